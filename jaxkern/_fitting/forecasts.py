"""Densities and intervals of new observations, from the posterior of f at them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import nan_unless
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.tiles import map_rows
from jaxkern._base.types import Scalar
from jaxkern._host import reading
from jaxkern._host.compiling import compiled
from jaxkern._host.precision import can_widen, precisely
from jaxkern._losses.base import Classifier, Loss
from jaxkern._losses.predictive import central_interval, centre_and_spread, log_density
from jaxkern._losses.smooth import Counts
from jaxkern._solvers.problem import Problem

# Quadrature takes this many numbers at a time, each with some hundreds of nodes. A user's interval has a thousand
# times as many nodes.
_AT_ONCE, _USERS_AT_ONCE = 1024, 4


class Forecast(NamedTuple):
    """The posterior of f at m new rows. Each array is (m, t), or broadcasts to that."""

    loss: Loss
    mean: jax.Array
    variance: jax.Array
    noise: (
        jax.Array
    )  # at a weight of 1. It is zero for any loss but the squared, since the loss itself holds it
    weights: jax.Array

    def entries(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the mean, the variance with any noise, and the weights, with a stand-in for any that are zero."""
        weights = jnp.where(self.weights != 0, self.weights, 1)
        variance = jnp.where(weights > 0, self.variance + self.noise / weights, jnp.nan)
        return (
            self.mean,
            jnp.broadcast_to(variance, self.mean.shape),
            jnp.broadcast_to(weights, self.mean.shape),
        )


def read_tail(level: Scalar, dtype: Tree) -> jax.Array:
    """Returns the probability that lies beyond each end of an interval."""
    value = reading.as_small(level, "level")
    if value.ndim or not (is_traced(value) or 0 < value < 1):
        raise ValueError(f"level must be one number between 0 and 1, such as 0.95, not {level!r}.")
    tail = jnp.asarray((1 - value) / 2, dtype)
    return jnp.where((tail > 0) & (tail < 0.5), tail, jnp.nan) if is_traced(value) else tail


def log_prob(forecast: Forecast, Y: jax.Array) -> jax.Array:
    return _accurately(_log_prob, forecast, Y)


def check_has_interval(loss: Loss, weights: Tree, conformal: bool) -> None:
    if loss._coupled_classes > 1 or (conformal and isinstance(loss, Classifier)):
        raise TypeError(f"{loss!r} has no such interval. Use predict_proba(Z, averaged=True).")
    if weights is not None and not loss._is_quadratic:
        raise ValueError(
            f"Under {loss!r} a weight counts observations, and an interval is for one. Leave weights out."
        )


def interval(forecast: Forecast, tail: jax.Array, problem: Problem | None) -> jax.Array:
    """Returns the ends, (m, t, 2). A user's likelihood needs the training problem, to see what values y takes."""
    targets = problem.masked().y if problem and forecast.loss._is_user_defined else tail
    ends = _accurately(_interval, forecast, tail, jnp.stack([targets.min(), targets.max()]))
    if not is_traced(ends) and jnp.isnan(ends).any():
        raise TypeError(
            f"exp(−L) under {forecast.loss!r} does not add up to 1 over the real numbers, the positive ones, the "
            "counts or two labels, near its `predict`. Include its normalising term, or use conformal=True."
        )
    return ends


def _accurately(fn: Callable[..., jax.Array], forecast: Forecast, *others: jax.Array) -> jax.Array:
    """The terms of a count's probability cancel, so quadrature works in float64 where there is one."""
    return precisely(
        fn, not forecast.loss._is_quadratic and can_widen(forecast.mean.dtype), forecast, *others
    )


def _for_each_entry(fn: Callable[..., jax.Array], entries: tuple[jax.Array, ...], at_once: int) -> jax.Array:
    found = map_rows(lambda tile: jax.vmap(fn)(*tile), tuple(part.ravel() for part in entries), at_once)
    return found.reshape(*entries[0].shape, *found.shape[1:])


@compiled
def _log_prob(forecast: Forecast, Y: jax.Array) -> jax.Array:
    seen = forecast.weights != 0
    entries = jnp.where(seen, Y, 1), *forecast.entries()
    found = _for_each_entry(partial(log_density, forecast.loss), entries, _AT_ONCE)
    return jnp.where(seen, nan_unless(~jnp.isnan(sum(entries)), found), 0)


@compiled
def _interval(forecast: Forecast, tail: jax.Array, seen: jax.Array) -> jax.Array:
    loss = forecast.loss
    ends = _for_each_entry(
        partial(central_interval, loss, tail=tail, seen=seen),
        forecast.entries()[:2],
        _USERS_AT_ONCE if loss._is_user_defined else _AT_ONCE,
    )
    return _unbounded_if_masked(nan_unless(~jnp.isnan(tail), ends), forecast)


def _unbounded_if_masked(ends: jax.Array, forecast: Forecast) -> jax.Array:
    return jnp.where((forecast.weights != 0)[..., None], ends, jnp.array([[[-jnp.inf, jnp.inf]]], ends.dtype))


@compiled
def conformal_interval(forecast: Forecast, tail: jax.Array, left_out: Forecast, Y: jax.Array) -> jax.Array:
    """Returns the ends, (m, t, 2), from the ranks of the scaled errors that `left_out` makes on the training targets Y.

    A new error is as likely to have any of n + 1 ranks. If that leaves too few beyond an end, the end is infinite.
    """
    counted = jnp.broadcast_to(left_out.weights != 0, Y.shape)
    centre, spread = centre_and_spread(forecast.loss, *left_out.entries()[:2])
    errors = jnp.sort(jnp.where(counted, (jnp.where(counted, Y, 0) - centre) / spread, jnp.inf), axis=0)
    n = counted.sum(axis=0, dtype=jnp.int32)
    # The margin keeps a rank that should be a whole number from rounding down.
    rank = jnp.floor((n + 1).astype(Y.dtype) * lax.stop_gradient(tail) * (1 + 1e-6)).astype(jnp.int32)
    bounds = jnp.take_along_axis(errors, jnp.stack([rank - 1, n - rank]), axis=0, mode="clip").T
    centre, spread = centre_and_spread(forecast.loss, *forecast.entries()[:2])
    is_bounded = (rank > 0)[None, :, None]
    ends = centre[..., None] + spread[..., None] * jnp.where(is_bounded, bounds[None], 0)
    ends = jnp.where(is_bounded, ends, jnp.array([[[-jnp.inf, jnp.inf]]], ends.dtype))
    if isinstance(forecast.loss, Counts):
        ends = jnp.maximum(
            jnp.stack([jnp.floor(ends[..., 0] + 0.5), jnp.ceil(ends[..., 1] - 0.5)], axis=-1), 0
        )
    is_valid = ~jnp.isnan(tail) & ~jnp.isnan(errors).any()
    return _unbounded_if_masked(nan_unless(is_valid, ends), forecast)
