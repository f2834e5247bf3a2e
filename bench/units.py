"""Kinds of problem whose parts have unlike units. Each gives `tune`'s test error in raw units and in standard ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.metrics import roc_auc_score

import jaxkern as jk
from bench.data import rmse


class Line(NamedTuple):
    slope: jax.Array

    def __call__(self, x):
        return self.slope * x[0]


def a_mean(rng, is_raw):
    t, later = rng.uniform(0, 40, 160), np.linspace(40, 60, 50)
    y, origin = 1.8 * t + 2 * np.sin(t) + 0.3 * rng.normal(size=160), 1980 * is_raw
    model = jk.tune(jk.RBF(), t + origin, y + 340 * is_raw, mean=Line(jnp.zeros(())))[0]
    truth = 1.8 * later + 2 * np.sin(later)
    return rmse(model(later + origin) - 340 * is_raw, truth) / truth.std()


def values_and_slopes(rng, is_raw):
    def f(x):
        return jnp.sin(3 * x[0]) * jnp.cos(2 * x[1])

    X, Z, units = rng.uniform(size=(15, 2)), rng.uniform(size=(200, 2)), np.array([1500, 0.01]) ** is_raw
    observed = [jk.at(X * units), jk.at(X * units, lambda f, x: jax.grad(f)(x))]
    model = jk.tune(jk.RBF(np.ones(2)), observed, [jax.vmap(f)(X), jax.vmap(jax.grad(f))(X) / units])[0]
    return rmse(model(Z * units), jax.vmap(f)(Z)) / jax.vmap(f)(Z).std()


def tasks(rng, is_raw):
    levels, sizes = is_raw * np.array([1013, 15, 0.6]), np.array([3, 2, 0.1]) ** is_raw
    rows, queries = ({"x": rng.uniform(0, 10, n), "task": np.arange(n) % 3} for n in (120, 300))
    y = np.sin(rows["x"] + rows["task"]) + 0.1 * rng.normal(size=120)
    k = jk.RBF().on(lambda row: row["x"]) * jk.Tasks(3).on(lambda row: row["task"])
    model = jk.tune(k, rows, levels[rows["task"]] + sizes[rows["task"]] * y, noise_groups=rows["task"])[0]
    truth = np.sin(queries["x"] + queries["task"])
    return rmse((model(queries) - levels[queries["task"]]) / sizes[queries["task"]], truth) / truth.std()


def targets(rng, is_raw):
    (x, z), sizes = rng.uniform(0, 30, (2, 120, 1)), np.array([1000, 0.01]) ** is_raw
    model = jk.tune(jk.RBF(), x, sizes * (np.sin(x / [6, 1]) + 0.05 * rng.normal(size=(120, 2))))[0]
    return rmse(model(z) / sizes, np.sin(z / [6, 1])) / np.sin(z / [6, 1]).std()


def class_weights(rng, is_raw):
    """The error is 1 − AUC. In raw units the weights are balanced, and otherwise there are none."""
    labels, truth = (np.arange(n) % 25 == 0 for n in (400, 5000))
    X, Z = (rng.normal(size=(len(part), 3)) + 1.5 * part[:, None] for part in (labels, truth))
    weights = np.where(labels, 12.5, 12.5 / 24) if is_raw else None
    return 1 - roc_auc_score(truth, jk.tune(jk.RBF(), X, labels, weights=weights, loss=jk.Logistic())[0](Z))


KINDS = a_mean, values_and_slopes, tasks, targets, class_weights


def report(seeds):
    print("| Worst error over the seeds | Raw units | Standard units |\n|---|---|---|")
    for kind in KINDS:
        worst = (max(kind(np.random.default_rng(seed), is_raw) for seed in seeds) for is_raw in (1, 0))
        print(
            f"| {kind.__name__.replace('_', ' ')} | " + " | ".join(f"{one:.4f}" for one in worst) + " |",
            flush=True,
        )
