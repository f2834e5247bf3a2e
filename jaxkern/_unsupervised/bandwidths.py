"""The entry points `parzen` and `nadaraya_watson`, and the rules by which they choose a bandwidth."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.info import nan_unless
from jaxkern._base.masks import masked_differentiably
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.types import ArrayLike, Points
from jaxkern._host import reading
from jaxkern._host.placement import runs_on_device_of
from jaxkern._host.points import check_rounding, points_to_device
from jaxkern._host.tables import by_feature_name, check_same_rows, column_labels
from jaxkern._tuning.optimum import at_minimum
from jaxkern._tuning.search import Objective, Stopping, minimise
from jaxkern._unsupervised.parzen import WINDOWS, Parzen, Smoother

_RULES = ("scott", "silverman", "leave_one_out")
# A tuned bandwidth stays within a factor of e^±9, about 8,000, of Scott's. The limit is meant to be met only when
# repeated values drive the bandwidth to zero, which is then reported.
_REACH = 9.0


@runs_on_device_of("X")
def parzen(
    X: Points,
    bandwidth: ArrayLike | str = "scott",
    weights: ArrayLike | None = None,
    *,
    window: str = "gaussian",
) -> Parzen:
    """The density p(x) = (1/N) Σ window(x − xₙ).

    Args:
        X: the points, (n, d) or (n,).
        bandwidth: the window's standard deviation, one for each feature, or its covariance matrix. Or
            "scott" or "silverman", which scale the data's covariance as SciPy does, or "leave_one_out",
            which rescales each feature of Scott's to maximise the leave-one-out likelihood.
        weights: (n,), not negative; equal by default.
        window: "gaussian" or "epanechnikov". Either has the covariance that `bandwidth` names.

    Returns:
        A `Parzen`.

    Raises:
        ValueError: for NaN, shapes that disagree, or a singular bandwidth. Under a transformation, traced input
            that would be refused gives a density of NaN.

    >>> print(f"{jk.parzen([0.0], bandwidth=1.0)([0.0])[0]:.4f}")
    0.3989
    """
    return _estimate(X, bandwidth, weights, window, reading.float_type(X))


@runs_on_device_of("X")
def nadaraya_watson(
    X: Points,
    y: ArrayLike,
    bandwidth: ArrayLike | str = "scott",
    weights: ArrayLike | None = None,
    *,
    window: str = "gaussian",
) -> Smoother:
    """The smoother f(x) = Σ window(x − xₙ) yₙ / Σ window(x − xₙ).

    Args:
        X: the points, (n, d) or (n,).
        y: the targets, (n,) or (n, t).
        bandwidth: as for `parzen`: a number, (d,), (d, d) or a rule's name. A rule reads X alone.
        weights: (n,), not negative; equal by default.
        window: "gaussian" or "epanechnikov".

    Returns:
        A `Smoother`.

    Raises:
        ValueError: as for `parzen`.

    >>> print(f"{jk.nadaraya_watson([0.0, 1.0], [2.0, 4.0], bandwidth=1.0)([0.5])[0]:.2f}")
    3.00
    """
    dtype = reading.float_type(X, y)
    check_same_rows(X=X, y=y)
    density = _estimate(X, bandwidth, weights, window, dtype)
    y = reading.as_columns(y, "y", density.centers)
    reading.check_finite(y, "y", density.weights)
    targets, shares = _masked_targets(reading.to_device(y, dtype, "y"), density.weights)
    return Smoother(density._replace(weights=shares), targets)


_masked_targets = jax.jit(masked_differentiably)


def _estimate(
    X: Points, bandwidth: ArrayLike | str, weights: ArrayLike | None, window: str, dtype: np.dtype
) -> Parzen:
    if window not in WINDOWS:
        raise ValueError(f"window must be one of {WINDOWS}, not {window!r}.")
    check_same_rows(X=X, weights=weights)
    labels, X = column_labels(X), reading.as_rows(X, "X")
    if getattr(X, "ndim", 0) != 2:
        raise ValueError(f"A density needs X of shape (n,) or (n, d), not {reading.shapes(X)}.")
    reading.check_not_empty(X, "X")
    weights = np.ones(len(X)) if weights is None else reading.as_weights(weights, X)
    reading.check_finite(X, "X", weights)
    rule = bandwidth if isinstance(bandwidth, str) else None
    if rule is not None and rule not in _RULES:
        raise ValueError(f"bandwidth must be numbers or one of {_RULES}, not {rule!r}.")
    given = None if rule else _read_bandwidth(by_feature_name(bandwidth, labels, "bandwidth"), X.shape, dtype)
    rows, shares = points_to_device(X, dtype, "X"), reading.to_device(weights, dtype, "weights")
    rows, shares, root = _prepare(rows, shares, given, rule)
    density = Parzen(rows, shares, root, window, labels)
    singular = not is_traced(density._root) and not jnp.isfinite(density._root).all()
    check_rounding(X, "X", dtype, lengths=None if singular else density._lengths(), weights=weights)
    if singular:
        raise ValueError(
            "The covariance of X is singular: a column is constant or follows from the others, or there are too "
            "few rows. Drop such columns, or give the bandwidth as numbers."
            if rule
            else "The bandwidth matrix is singular or not a covariance. It must be symmetric and positive definite."
        )
    return _cross_validated(density) if rule == "leave_one_out" else density


def _read_bandwidth(bandwidth: ArrayLike | str, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    array, d = reading.as_small(bandwidth, "bandwidth"), shape[1]
    if array.shape not in ((), (d,), (d, d)):
        raise ValueError(
            f"bandwidth has shape {array.shape} but X has shape {shape}. It must be a number, ({d},) or ({d}, {d})."
        )
    if array.ndim == 2:
        return reading.to_device(array, dtype, "bandwidth")
    return jnp.broadcast_to(reading.as_parameter(array, "bandwidth", dtype, shape="features", zero=False), d)


@partial(jax.jit, static_argnums=3)
def _prepare(X: jax.Array, weights: jax.Array, given: Tree, rule: str | None) -> tuple[jax.Array, ...]:
    """Returns the masked rows, weights that sum to 1, and `Parzen._root`, which is NaN for invalid input."""
    X, weights = masked_differentiably(X, weights)
    share, valid, d = weights / weights.sum(), jnp.all(weights >= 0) & jnp.isfinite(X).all(), X.shape[1]
    if rule:
        shifted = X - X[jnp.argmax(share, keepdims=True)]  # leaves a constant column exactly zero
        centred = shifted - jnp.sum(share[:, None] * shifted, axis=0, keepdims=True)
        effective = 1 / jnp.sum(share**2)
        factor = (effective * ((d + 2) / 4 if rule == "silverman" else 1)) ** (-2 / (d + 4))
        given = factor * matmul(centred.T * share[None], centred) / (1 - 1 / effective)
    if given.ndim == 1:
        return X, share, nan_unless(valid & jnp.all(given > 0), given)
    root, sizes = jnp.linalg.cholesky(given), jnp.sqrt(jnp.diagonal(given))
    eps = float(jnp.finfo(X.dtype).eps)
    symmetric = jnp.all(jnp.abs(given - given.T) <= 1e-4 * sizes[:, None] * sizes[None])
    return (
        X,
        share,
        nan_unless(valid & symmetric & jnp.all((jnp.diagonal(root) / sizes) ** 2 > 100 * eps), root),
    )


class _HeldOutLoss(Objective):
    """The negative leave-one-out log likelihood, as a function of the log factor on each feature's bandwidth."""

    density: Parzen

    def at(self, position: jax.Array) -> Parzen:
        factors = jnp.exp(jnp.clip(position, -_REACH, _REACH)).astype(self.density.weights.dtype)
        return self.density._replace(_root=factors[:, None] * self.density._root)

    def __call__(self, position: jax.Array) -> jax.Array:
        # The Gaussian is always used, since a window of bounded support gives an isolated point no density.
        return -jnp.sum(self.density.weights * self.at(position)._replace(window="gaussian").leave_one_out())


def _cross_validated(density: Parzen) -> Parzen:
    objective = _HeldOutLoss(density)
    start = np.zeros(len(density._root), jax.dtypes.canonicalize_dtype(float))
    search = minimise(lax.stop_gradient(objective), start, 100, Stopping(1e-5, 1e-7), lambda *_: None)
    collapsed = search.position <= -_REACH + 1
    if not is_traced(collapsed) and collapsed.any():
        raise ValueError(
            f"Column {collapsed.argmax()} of X repeats its values, so the leave-one-out likelihood grows without "
            'limit as the bandwidth shrinks. Use bandwidth="scott", or numbers.'
        )
    density = objective.at(at_minimum(objective, search.position, search.converged))
    return density._replace(_root=nan_unless(~collapsed.any(), density._root))
