"""Whether a float32 call gives float64's answer, on awkward data.

Means, variances and gradients are compared with those of the same call in float64, on the same numbers. `CG`'s means
are also compared with `Cholesky`'s. A case is wrong if any is over 1% off, or if only float32 refuses it.
A gradient is not judged where float64's own is rounding noise: where a change in the 14th digit of X moves it by 0.3%.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

LOSSES = {
    "squared": (jk.Squared(), lambda y: y),
    "huber": (jk.Huber(0.2), lambda y: y),
    "quantile": (jk.Quantile(0.33), lambda y: y),
    "epsilon": (jk.EpsilonInsensitive(0.05), lambda y: y),
    "own": (jk.loss(lambda y, f: jnp.sqrt(1 + (y - f) ** 2)), lambda y: y),
    "poisson": (jk.Poisson(), lambda y: np.round(np.minimum(3 * np.abs(y), 1e4))),
    "logistic": (jk.Logistic(), lambda y: y > np.median(y)),
    "softmax": (jk.Softmax(3), lambda y: np.searchsorted(np.quantile(y, [0.3, 0.7]), y)),
    "hinge": (jk.Hinge(2), lambda y: y > np.median(y)),
    "squared hinge": (jk.SquaredHinge(2), lambda y: y > np.median(y)),
}
KINKED = ("quantile", "epsilon", "hinge")
TOLERANCE = 0.01


def _with(array, rows, value):
    array = array.copy()
    array[rows] = value
    return array


HAZARDS = {
    "plain": lambda X, y, w: (X, y, w),
    "outlier": lambda X, y, w: (X, _with(y, 0, 1e8), w),
    "low outlier": lambda X, y, w: (X, _with(y, 7, -999_999), w),
    "weight 1e4": lambda X, y, w: (X, y, _with(w, 3, 1e4)),
    "weight 1e9": lambda X, y, w: (X, y, _with(w, 3, 1e9)),
    "weight 1e12": lambda X, y, w: (X, y, _with(w, 0, 1e12)),
    "half heavy": lambda X, y, w: (X, y, _with(w, X[:, 0] < 3, 1e5)),
    "half light": lambda X, y, w: (X, y, _with(w, X[:, 0] < 3, 1e-6)),
    "offset X": lambda X, y, w: (X + 1000, y, w),
    "offset y": lambda X, y, w: (X, y + 1000, w),
    "copies": lambda X, y, w: (_with(X, slice(40), X[-40:]), _with(y, slice(40), y[-40:]), w),
}


class Outcome(NamedTuple):
    case: str
    ok: bool
    wide: bool
    refused: bool  # although float64 is `ok`
    noisy: bool  # whether float64's own gradient is, if that was in question
    mean_error: float  # the greatest, as a share of the spread of float64's values
    variance_error: float  # the greatest, as a share of that variance
    gradient_error: float  # in the worst of γ, X, y and the weights, as a share of its norm

    @property
    def wrong(self):
        return self.refused or (self.ok and not all(error <= TOLERANCE for error in self[-3:]))


def problems(hazards, lams, dimensions, n=200):
    for d, hazard, lam in itertools.product(dimensions, hazards, lams):
        rng = np.random.default_rng(d)
        X = rng.uniform(0, 6, (n, d))
        X, y, weights = HAZARDS[hazard](X, np.sin(X[:, 0]) + 0.1 * rng.normal(size=n), np.ones(n))
        Z = (X[40:90] + X[np.linalg.norm(X[40:90, None] - X[None], axis=2).argsort()[:, 3]]) / 2
        padded = [np.pad(rows, ((0, 0), (0, 3 - d))) for rows in (X, Z)]  # so that one program serves each d
        yield f"d = {d}, {hazard}, λ = {lam:g}", padded[0], y, weights, lam, padded[1]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _answers(loss, solver, differentiate, gamma, X, y, weights, lam, Z):
    def score(gamma, X, y, weights):
        chosen = jk.Nystrom(X[50:90]) if solver == "Nystrom" else getattr(jk, solver)()
        model = jk.fit(jk.RBF(gamma), X, y, lam, weights, True, LOSSES[loss][0], chosen)
        mean, variance = model(Z), model.variance(Z) if loss == "squared" else jnp.zeros(0)
        signs = jnp.cos(jnp.arange(mean.size, dtype=mean.dtype))
        return jnp.sum(signs * mean.ravel()), (model.info, mean, variance)

    if not differentiate:
        return (), score(gamma, X, y, weights)[1]
    return jax.grad(score, (0, 1, 2, 3), has_aux=True)(gamma, X, y, weights)


def _worst(found, expected, sizes):
    """The greatest relative error. Where float64 gives NaN, so may float32."""
    errors = [np.abs(a - b).max(initial=0) / size for a, b, size in zip(found, expected, sizes, strict=True)]
    kept = [error for error, b in zip(errors, expected, strict=True) if np.isfinite(b).all()]
    return float(np.nan_to_num(np.max(kept, initial=0), nan=np.inf))


def _gradient_error(found, expected, inputs):
    """Each gradient is scaled by its input's size. One that is zero beside the others is judged beside them."""
    units = [1.0, 1.0, 1.0, inputs[3]]
    found, expected = ([unit * part for unit, part in zip(units, parts)] for parts in (found, expected))  # noqa: B905
    norms = list(map(np.linalg.norm, expected))
    distances = [np.linalg.norm(a - b) for a, b in zip(found, expected, strict=True)]
    floor = 1e-3 * np.fmax.reduce([*norms, 1e-3])
    return _worst(np.array(distances), 0 * np.array(norms), np.fmax(norms, floor))


def outcomes(loss, solver, cases):
    """Needs `jax_enable_x64`."""
    for case, X, y, weights, lam, Z in cases:
        narrow = [np.asarray(part, "float32") for part in (0.5, X, LOSSES[loss][1](y), weights, lam, Z)]
        wide = [part.astype(float) for part in narrow]
        gradients, (info, mean, variance) = jax.device_get(_answers(loss, solver, True, *narrow))
        true_gradients, (true_info, *true) = jax.device_get(_answers(loss, solver, True, *wide))
        means, was_wide = [true[0]], info.wide
        if loss in KINKED and info.ok:  # which widens whenever it is differentiated
            _, (info, mean, variance) = jax.device_get(_answers(loss, solver, False, *narrow))
        if solver == "CG" and info.ok:
            _, (exact_info, exact_mean, _) = jax.device_get(_answers(loss, "Cholesky", False, *wide))
            means += [exact_mean] * bool(exact_info.ok)
        spread = max(np.ptp(true[0]), 1e-3 * np.abs(true[0]).max(), 0.1)
        error, noisy = _gradient_error(gradients, true_gradients, wide), False
        for change in (1e-14, -2e-14, 3e-14) if was_wide and error > TOLERANCE / 2 else ():
            moved = _answers(loss, solver, True, wide[0], wide[1] * (1 + change), *wide[2:])[0]
            noisy = noisy or _gradient_error(jax.device_get(moved), true_gradients, wide) > 0.3 * TOLERANCE
        yield Outcome(
            case,
            bool(info.ok),
            bool(info.wide),
            bool(true_info.ok and not info.ok),
            noisy,
            _worst([mean] * len(means), means, [spread] * len(means)),
            _worst(variance, true[1], np.maximum(true[1], 1e-13)),
            0.0 if noisy else error,
        )
