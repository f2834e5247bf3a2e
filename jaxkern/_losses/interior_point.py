"""Mehrotra's interior-point method for the dual of a loss with kinks.

It takes some twenty solves on all rows, however badly K is conditioned. So it serves where SMO crawls, as it does on
columns in raw units. α is split into its positive and negative parts, which are the rows of each (2, n) array.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._linalg.curvature import Curvature
from jaxkern._losses.dual import Box
from jaxkern._solvers.row_span import RowSpan

_MOST_STEPS = 80
_TO_BOUNDARY = 0.99  # the share of the way that a step may go


class _Point(NamedTuple):
    slacks: jax.Array  # (2, 2, n): from each part down to zero, and up to its bound
    prices: jax.Array  # their multipliers
    offset: jax.Array


class _Progress(NamedTuple):
    point: _Point
    binding: jax.Array  # whether each slack is falling faster than its price
    steps: jax.Array
    running: jax.Array


def minimise(span: RowSpan, box: Box, unit: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Nearly optimal α, with those that tend to a bound put on it, and the steps taken. None are unless `wanted`."""
    dtype, n = box.target.dtype, len(box.target)
    eps, signs = float(jnp.finfo(dtype).eps), jnp.array([[1], [-1]], dtype)
    caps = jnp.stack([box.upper, -box.lower])
    live, largest = (caps > 0)[None], jnp.maximum(span.largest_kernel_value(), 1e-30)
    count = 2 * jnp.maximum(live.sum(dtype=dtype), 1)
    # With more free rows than K's rank, a step is defined only by a shift at the level of rounding.
    shift = 10 * eps * n**0.5 * largest

    def complementarity(point: _Point) -> jax.Array:
        return jnp.sum(point.slacks * point.prices, where=live) / count

    def moved(point: _Point, change: _Point, share: float) -> _Point:
        values, moves = jnp.stack(point[:2]), jnp.stack(change[:2])
        room = jnp.min(-values / moves, where=live[None] & (moves < 0), initial=jnp.inf)
        return jax.tree.map(lambda old, new: old + jnp.minimum(share * room, 1) * new, point, change)

    def step(old: _Progress) -> _Progress:
        slacks, prices, offset = point = old.point
        alpha = jnp.sum(signs * slacks[0], axis=0, where=live[0])
        gradient = span.kernel_times(alpha[:, None])[:, 0] - box.target + offset
        slopes = signs * gradient[None] + box.epsilon[None]
        ease = jnp.where(live[0], 1 / (jnp.sum(prices / slacks, axis=0) + shift), 0)
        root = jnp.sqrt(ease.sum(axis=0))[:, None]
        saddle = span.saddle(Curvature(root), jnp.ones_like(shift), jnp.ones_like(shift)).prepared()

        def direction(products: jax.Array) -> _Point:
            """Newton's step towards these products of slacks and prices."""
            push = ease * (products[0] / slacks[0] - products[1] / slacks[1] - slopes)
            total = jnp.sum(signs * push, axis=0)[:, None]
            rhs = jnp.where(root > 0, total / root, 0), -alpha.sum(keepdims=True) * int(span.intercept)
            (beta, rise), _ = saddle.solve(rhs, eps**0.6)
            # Each part takes its share of the row's change, which spares a product that would cancel.
            shares = jnp.where(live[0], ease / root.T**2, 0)
            change = signs * shares * (root * beta).T + push - signs * shares * total.T
            changes = jnp.stack([change, -change])
            return _Point(
                changes, jnp.where(live, (products - prices * changes) / slacks - prices, 0), rise[0]
            )

        def predict_then_correct(products: jax.Array, _: None) -> tuple[jax.Array, _Point]:
            change, now = direction(products), complementarity(point)
            centring = (complementarity(moved(point, change, 1.0)) / now) ** 3
            return centring * now - change.slacks * change.prices, change

        changes = lax.scan(predict_then_correct, jnp.zeros_like(slacks), length=2)[1]
        new = moved(point, jax.tree.map(lambda both: both[1], changes), _TO_BOUNDARY)
        sound = jnp.isfinite(complementarity(new) + new.offset)
        # At the end, each slack or its price moves f by less than the tolerance or its rounding.
        rounding = eps * largest * jnp.linalg.norm(alpha)
        small = jnp.maximum(eps**0.6 * unit, rounding)
        unsettled = jnp.any(live & (jnp.minimum(new.slacks * largest, new.prices) > small))
        return _Progress(
            jax.tree.map(lambda a, b: jnp.where(sound, a, b), new, point),
            jnp.where(sound, new.slacks / slacks < new.prices / prices, old.binding),
            old.steps + 1,
            sound & unsettled & (rounding < unit / 30) & (old.steps < _MOST_STEPS),
        )

    # Under a hard margin the bounds are far beyond any α that matters.
    inside = jnp.minimum(caps / 2, eps**-0.4 * unit / largest)
    slacks = jnp.where(live, jnp.stack([inside, caps - inside]), 1)
    alpha = jnp.sum(signs * inside, axis=0)
    size = unit + jnp.abs(span.kernel_times(alpha[:, None])).max()
    start = _Point(slacks, size * slacks[:1] / slacks, jnp.zeros_like(unit))
    end = lax.while_loop(
        lambda progress: progress.running,
        step,
        _Progress(start, jnp.zeros(slacks.shape, bool), jnp.int32(0), wanted),
    )
    (above, below), binding = end.point.slacks, end.binding
    parts = jnp.where(binding[0] & (above <= below), 0, jnp.where(binding[1] & (below < above), caps, above))
    return jnp.sum(signs * parts, axis=0, where=live[0]), end.steps
