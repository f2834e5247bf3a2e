"""scikit-learn's data sets as they come, each with two classes, for support vector machines."""

import numpy as np
from sklearn import datasets

import jaxkern as jk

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
