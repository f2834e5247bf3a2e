"""Independent answers, in NumPy and float64."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxkern as jk

TOLERANCE = {"float32": 2e-4, "float64": 1e-9}


def data(n=41, d=4, targets=(), seed=0):
    rng = np.random.default_rng(seed)
    X, Z = rng.normal(size=(n, d)), rng.normal(size=(7, d))
    y = np.sin(X @ rng.normal(size=(d, *targets)) / 2) + 0.1 * rng.normal(size=(n, *targets))
    return X, y, Z


def uneven_weights(n=41):
    return np.where(np.arange(n) % 7 == 0, 0.0, np.linspace(0.5, 2.0, n))


def rbf(X, Z, gamma=0.3):
    return np.exp(-(gamma * (X[:, None] - Z[None]) ** 2).sum(-1))


def _matern(nu, polynomial):
    def formula(X, Z, gamma):
        r = np.sqrt(4 * nu * (gamma * (X[:, None] - Z[None]) ** 2).sum(-1))
        return polynomial(r) * np.exp(-r)

    return lambda gamma: jk.Matern(gamma, nu), formula


# For each name: the kernel for a given γ, and its formula.
STATIONARY = {
    "rbf": (jk.RBF, rbf),
    "matern12": _matern(0.5, lambda r: 1),
    "matern32": _matern(1.5, lambda r: 1 + r),
    "matern52": _matern(2.5, lambda r: 1 + r + r**2 / 3),
    "rational": (
        lambda gamma: jk.RationalQuadratic(gamma, alpha=2.0),
        lambda X, Z, gamma: (1 + (gamma * (X[:, None] - Z[None]) ** 2).sum(-1) / 2) ** -2,
    ),
    "laplacian": (jk.Laplacian, lambda X, Z, gamma: np.exp(-(gamma * abs(X[:, None] - Z[None])).sum(-1))),
    "periodic": (
        lambda gamma: jk.Periodic(gamma, period=3.0),
        lambda X, Z, gamma: np.exp(-(gamma * np.sin(np.pi * (X[:, None] - Z[None]) / 3) ** 2).sum(-1)),
    ),
}
KERNELS = STATIONARY | {
    "polynomial": (
        lambda gamma: jk.Polynomial(3, 0.5, gamma),
        lambda X, Z, gamma: (gamma * X @ Z.T + 0.5) ** 3,
    ),
    "linear": (lambda gamma: jk.Linear(), lambda X, Z, gamma: X @ Z.T),
}


def gaussian_process(X, y, Z, lam, weights=None, intercept=False, k=rbf):
    """Mean, covariance and log marginal likelihood, on the rows that count."""
    weights = np.ones(len(X)) if weights is None else weights
    X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    A, cross = k(X, X) + np.diag(lam / weights), k(Z, X)
    inverse = np.linalg.inv(A)
    offset = intercept * inverse.sum(0) @ y / inverse.sum()
    unmatched = intercept * (1 - cross @ inverse.sum(0))
    covariance = k(Z, Z) - cross @ inverse @ cross.T + np.outer(unmatched, unmatched) / inverse.sum()
    alpha = inverse @ (y - offset)
    normaliser = y.size / len(y) * np.linalg.slogdet(2 * np.pi * A)[1]
    return cross @ alpha + offset, covariance, -(np.sum((y - offset) * alpha) + normaliser) / 2


def assert_close(actual, expected, tolerance=1e-9):
    """Equal shapes, and equal values to a fraction of the largest expected one."""
    assert np.shape(actual) == np.shape(expected)
    expected = np.asarray(expected, float)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def check_derivatives(fn, arguments, order=2, tolerance=1e-6, step=1e-5):
    """A scalar function's derivatives in both modes against central differences, in each leaf on its own."""
    point, unravel = ravel_pytree(arguments)
    point, rng = np.asarray(point), np.random.default_rng(0)

    def flat(point):
        return fn(*unravel(point))

    @jax.jit
    def derivatives(point, direction):
        if order == 1:
            value, push = jax.linearize(flat, point)  # so that the two modes compile one fit
            return value, *jax.linear_transpose(push, point)(1.0), push(direction), None
        values, changes = jax.jvp(jax.value_and_grad(flat), (point,), (direction,))
        return *values, *changes

    owners = np.repeat(*zip(*enumerate(map(np.size, jax.tree.leaves(arguments))), strict=True))
    for leaf in np.unique(owners):
        direction = rng.normal(size=point.shape) * (owners == leaf) * (point != 0)  # a mask stays a mask
        above, below = (derivatives(point + sign * step * direction, direction) for sign in (1, -1))
        _, gradient, slope, curvature = derivatives(point, direction)
        expected = (above[0] - below[0]) / (2 * step)
        np.testing.assert_allclose([gradient @ direction, slope], expected, tolerance, tolerance / 10)
        if order == 2:
            assert_close(curvature, (above[1] - below[1]) / (2 * step), 10 * tolerance)


def temporary_bytes(fn, *arguments):
    return jax.jit(fn).lower(*arguments).compile().memory_analysis().temp_size_in_bytes
