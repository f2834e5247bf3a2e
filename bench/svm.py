"""Support vector machines on scikit-learn's data sets as they come, beside SVC. Each has two classes."""

import jax
import numpy as np
from sklearn import datasets
from sklearn.svm import SVC

import jaxkern as jk
from bench.measure import seconds

# Name: the data, the class to tell from the rest, and SVC's options.
PROBLEMS = {
    "breast cancer, linear": (datasets.load_breast_cancer, 1, {"kernel": "linear", "C": 1.0}),
    "wine, linear": (datasets.load_wine, 1, {"kernel": "linear", "C": 1.0}),
    "iris, cubic": (datasets.load_iris, 1, {"kernel": "poly", "gamma": 1.0, "coef0": 1.0, "C": 1.0}),
    "breast cancer, RBF": (datasets.load_breast_cancer, 1, {"kernel": "rbf", "C": 1000.0}),
    "wine, RBF": (datasets.load_wine, 1, {"kernel": "rbf", "C": 1000.0}),
    "iris, hard margin": (datasets.load_iris, 0, {"kernel": "linear", "C": np.inf}),
}


def problem(name):
    """X, y, and our kernel and λ for SVC's."""
    load, chosen, options = PROBLEMS[name]
    X, labels = load(return_X_y=True)
    kernels = {"linear": jk.Linear(), "poly": jk.Polynomial(3), "rbf": jk.RBF(1 / (X.shape[1] * X.var()))}
    return X, (labels == chosen).astype(int), kernels[options["kernel"]], 1 / options["C"]


def main():
    print("| Warm seconds, and labels that differ | float64 | float32 | SVC |\n" + "|---" * 4 + "|")
    for name, (_, _, options) in PROBLEMS.items():
        (peer_time, peer), cells = seconds(lambda: SVC(**options).fit(*problem(name)[:2])), []  # noqa: B023
        for wide in (True, False):
            with jax.enable_x64(wide):
                X, y, k, lam = problem(name)
                fits = [seconds(lambda: jk.fit(k, X, y, lam, None, True, jk.Hinge())) for _ in range(4)]  # noqa: B023
                differ = np.sum(fits[0][1].predict(X) != peer.predict(X))
                cells.append(f"{np.median([taken for taken, _ in fits[1:]]):.3f}, {differ}")
        print(f"| {name} | {' | '.join(cells)} | {peer_time:.3f} |", flush=True)


if __name__ == "__main__":
    main()
