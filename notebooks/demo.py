"""Tune, fit and differentiate a model of diabetes progression (Efron et al., 2004; shipped with scikit-learn)."""

from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import jaxkern as jk

data = load_diabetes(scaled=False)
train, test = np.split(np.random.default_rng(0).permutation(len(data.target)), [350])
X, y, Z, truth = data.data[train], data.target[train], data.data[test], data.target[test]

model, trace = jk.tune(jk.Matern(gamma=np.ones(X.shape[1])), X, y)
mean, spread = model(Z), np.sqrt(model.variance(Z) + model.lam)
print(f"Tuned on {len(X)} patients in {trace.steps} steps; converged: {trace.converged}.")
print(f"Held-out RMSE: {np.sqrt(np.mean((mean - truth) ** 2)):.1f}", end=" ")
print(f"(predicting the training mean: {np.sqrt(np.mean((y.mean() - truth) ** 2)):.1f})")


def held_out_error(weights):
    refit = jk.fit(model.kernel, X, y, model.lam, weights, intercept=True)
    return ((refit(Z) - truth) ** 2).mean()


influence = jax.grad(held_out_error)(np.ones(len(X)))
print(f"Gradient through the fit: more weight on training row {influence.argmax()} would hurt the most.")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left.errorbar(truth, mean, spread, fmt="o", markersize=3, elinewidth=0.5)
left.axline((150, 150), slope=1, color="gray")
left.set(xlabel="observed", ylabel="predicted, ± 1 standard deviation", title="Held-out patients")
right.scatter(y - model(X), influence, s=8)
right.set(xlabel="training residual", ylabel="∂ held-out MSE / ∂ weight", title="Influence of each row")
Path("out").mkdir(exist_ok=True)
figure.savefig("out/demo.png", dpi=120)
print("Saved out/demo.png.")
