"""The exact optimum of a loss with kinks: SMO finds which α are strictly inside their bounds, and a linear
solve on those rows finishes. The same linear system gives the derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._info import RESIDUAL_LIMIT, Info
from jaxkern._linalg.implicit import implicit_root
from jaxkern._linalg.iterative import default_aim
from jaxkern._linalg.saddle import Curvature, Pair, Saddle, linear_form
from jaxkern._losses import smo
from jaxkern._losses.smo import Box
from jaxkern._solvers.spans import RowSpan

_ROUNDS = 60


class _Optimum(NamedTuple):
    span: RowSpan
    box: Box
    alpha: jax.Array  # with no derivative: it only says where each row is


def _free(box: Box, alpha: jax.Array) -> jax.Array:
    return (alpha > box.lower) & (alpha < box.upper) & ((alpha != 0) | (box.epsilon == 0))


def _gradient(span: RowSpan, box: Box, alpha: jax.Array) -> jax.Array:
    return span.kernel_times(alpha[:, None])[:, 0] - box.target


def _saddle(span: RowSpan, free: jax.Array, damped: bool) -> Saddle:
    """The free rows' K may be singular, so its preconditioner has a shift at the level of rounding."""
    sizes = span.system.kernel._diagonal(span.system.rows)
    shift = 10 * float(jnp.finfo(sizes.dtype).eps) * len(free) ** 0.5 * jnp.maximum(sizes.max(), 1e-30)
    return span.saddle(Curvature(free[:, None].astype(sizes.dtype)), shift * int(damped), shift)


def _polish(span: RowSpan, box: Box, alpha: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A Newton step on the free rows, cut short at the first bound. Also returns whether it was."""
    free = _free(box, alpha)
    slopes = jnp.where(free, gradient + box.epsilon * jnp.sign(alpha), 0)
    total = alpha.sum(keepdims=True) * int(span.intercept)
    (change, _), residual = _saddle(span, free, damped=True).solve(
        (-slopes[:, None], -total), 1e-6 if alpha.itemsize > 4 else 1e-2
    )
    change = jnp.where(free & (residual < 0.5), change[:, 0], 0)
    floors, ceilings = box.piece(alpha)
    stops = jnp.where(change > 0, ceilings, floors)
    room = jnp.where(change == 0, jnp.inf, (stops - alpha) / change)
    length = jnp.minimum(room.min(), 1)
    return jnp.where(room <= length, stops, jnp.clip(alpha + length * change, floors, ceilings)), length < 1


def _search(span: RowSpan, box: Box) -> tuple[jax.Array, Info]:
    n, aim = len(box.target), default_aim(box.target.dtype) / 10
    counted = box.lower < box.upper
    unit = jnp.sqrt(jnp.sum(jnp.where(counted, box.target**2, 0)) / counted.sum(dtype=box.target.dtype))
    unit = jnp.where(unit > 0, unit, 1)
    limit = min(RESIDUAL_LIMIT, 1000 * aim)
    State = tuple[jax.Array, ...]

    def violation(alpha: jax.Array, gradient: jax.Array) -> jax.Array:
        return box.violation(alpha, gradient, span.intercept) / unit

    def polish(state: State) -> State:
        alpha, blocked = _polish(span, box, *state[:2])
        return alpha, _gradient(span, box, alpha), blocked, state[3] + 1

    def one_round(state: State) -> State:
        alpha, gradient, tol, steps, rounds, _ = state
        before = violation(alpha, gradient)
        alpha, blocks = smo.descend(
            span.system, box, alpha, gradient, span.intercept, tol * unit, 20 + n // 4
        )
        gradient = _gradient(span, box, alpha)
        # Where SMO crawls, the kernel is ill-conditioned, and each cut-short step settles one more row.
        reached = violation(alpha, gradient)
        tries = jnp.where(reached <= aim, 0, jnp.where(blocks < 20 + n // 4, 1, 30))
        start: tuple = alpha, gradient, jnp.array(True), jnp.zeros_like(tries)
        alpha, gradient, _, _ = lax.while_loop(lambda state: state[2] & (state[3] < tries), polish, start)
        after = violation(alpha, gradient)
        stalled = (after <= limit) & (after > before / 2)
        going = (after > aim) & ~stalled & (rounds + 1 < _ROUNDS)
        return (
            alpha,
            gradient,
            jnp.maximum(jnp.minimum(reached, after) / 30, aim / 2),
            steps + blocks,
            rounds + 1,
            going,
        )

    start: tuple = (
        jnp.zeros_like(box.target),
        -box.target,
        jnp.full_like(unit, 1e-4),
        jnp.int32(0),
        0,
        jnp.array(True),
    )
    alpha, gradient, _, steps, _, _ = lax.while_loop(lambda state: state[5], one_round, start)
    return alpha, Info.of(violation(alpha, gradient), limit, steps)


def _conditions(root: Pair, optimum: _Optimum) -> Pair:
    """A free row lies exactly on its kink, and any other α stays on its bound or at zero."""
    (span, box, found), (alpha, offset) = optimum, root
    on_kink = _gradient(span.differentiable(), box, alpha) + offset + box.epsilon * jnp.sign(found)
    bound = jnp.where(found > 0, box.upper, jnp.where(found < 0, box.lower, 0))
    return jnp.where(_free(box, found), on_kink, alpha - bound), alpha.sum() if span.intercept else offset


def _inverse_jacobian(root: Pair, optimum: _Optimum) -> Callable[[Pair], Pair]:
    span, free = optimum.span, _free(optimum.box, optimum.alpha)
    saddle = _saddle(span, free, damped=False)
    solve = linear_form(
        saddle.times,
        lambda rhs: saddle.solve((jnp.where(free[:, None], rhs[0], 0), rhs[1]), default_aim(root[0].dtype)),
    )

    def apply(rhs: Pair) -> Pair:
        fixed = jnp.where(free, 0, rhs[0])
        rest = jnp.where(free[:, None], rhs[0][:, None] - span.kernel_times(fixed[:, None]), 0)
        beta, offset = solve((rest, (rhs[1] - fixed.sum() * int(span.intercept))[None]))
        return fixed + jnp.where(free, beta[:, 0], 0), offset[0]

    return apply


def _intercept(box: Box, alpha: jax.Array, gradient: jax.Array) -> jax.Array:
    """The free rows' mean. With none, any value in an interval is optimal, and this is its middle."""
    free, (cost, gain) = _free(box, alpha), box.prices(alpha, gradient)
    on_kink = jnp.sum(jnp.where(free, cost, 0)) / jnp.maximum(free.sum(dtype=cost.dtype), 1)
    high, low = cost.min(), gain.max()
    middle = jnp.where(high == jnp.inf, low, jnp.where(low == -jnp.inf, high, (high + low) / 2))
    return -jnp.where(free.any(), on_kink, middle)


def minimise(span: RowSpan, box: Box) -> tuple[Pair, Info]:
    found, info = _search(*lax.stop_gradient((span, box)))
    alpha = implicit_root(
        _conditions, _inverse_jacobian, (found, jnp.zeros_like(found[0])), _Optimum(span, box, found)
    )[0]
    gradient = _gradient(span.differentiable(), box, alpha)
    offset = _intercept(box, found, gradient) if span.intercept else jnp.zeros_like(found[0])
    # The gap is the sum over rows of the loss less its lower bound from α.
    box, residual = lax.stop_gradient((box, -gradient - offset))
    worth = [a * residual - box.epsilon * jnp.abs(a) for a in (box.lower, box.upper, found)]
    gap = lax.stop_gradient(span.lam) * jnp.sum(jnp.maximum(jnp.maximum(worth[0], worth[1]), 0) - worth[2])
    return (alpha[:, None], offset[None]), info._replace(gap=gap)
