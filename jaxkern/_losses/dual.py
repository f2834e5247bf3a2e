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
from jaxkern._robust import typical_size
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
    saddle = span.saddle(Curvature(free[:, None].astype(sizes.dtype)), shift * int(damped), shift)
    return saddle._replace(attempts=saddle.attempts[-1:])  # with no λ, only the strongest one serves


def _solve_free(
    span: RowSpan, free: jax.Array, damped: bool, rhs: Pair, tol: float
) -> tuple[Pair, jax.Array]:
    order, span = span.among(free)
    B = jnp.where(free[:, None], rhs[0], 0)[order]
    (beta, offset), residual = _saddle(span, free[order], damped).solve((B, rhs[1]), tol)
    return (jnp.zeros_like(beta).at[order].set(beta), offset), residual


class _Guess(NamedTuple):
    alpha: jax.Array
    gradient: jax.Array
    free: jax.Array
    piece: Pair  # the interval in which each free α is to stay
    changes: jax.Array  # how many rows the last step freed or fixed


def _newton_step(span: RowSpan, box: Box, guess: _Guess, bold: jax.Array, slack: jax.Array) -> _Guess:
    """A step on the free rows. A careful one stops at the first bound, and always descends. A bold one goes
    all the way, fixes every α that it takes out of bounds, and frees every α that would gain by moving."""
    alpha, gradient, free, (floors, ceilings), _ = guess
    slopes = gradient + jnp.where(ceilings > 0, box.epsilon, -box.epsilon)
    rhs = -slopes[:, None], -alpha.sum(keepdims=True) * int(span.intercept)
    (change, offset), residual = _solve_free(span, free, True, rhs, 1e-6 if alpha.itemsize > 4 else 1e-2)
    change = jnp.where(free & (residual < 0.5), change[:, 0], 0)
    stops = jnp.where(change > 0, ceilings, floors)
    room = jnp.where(change == 0, jnp.inf, (stops - alpha) / change)
    length = jnp.where(bold, 1, jnp.minimum(room.min(), 1))
    stopped, overshot = room <= length, alpha + length * change
    alpha = jnp.where(stopped, stops, jnp.clip(overshot, floors, ceilings))

    gradients = span.kernel_times(jnp.stack([alpha, overshot], axis=1)) - box.target[:, None]
    cost, gain = box.prices(alpha, gradients[:, 1] + offset[0])
    up, down = (bold & ~free & (profit > slack) for profit in (-cost, gain))
    piece = box.piece(jnp.where(alpha == 0, jnp.where(up, box.upper, box.lower), alpha))
    freed = up | down
    piece = jnp.where(freed, piece[0], floors), jnp.where(freed, piece[1], ceilings)
    return _Guess(
        alpha, gradients[:, 0], free & ~stopped | freed, piece, (stopped | freed).sum(dtype=jnp.int32)
    )


def _polish(
    span: RowSpan, box: Box, alpha: jax.Array, gradient: jax.Array, bold: jax.Array, slack: jax.Array
) -> Pair:
    """Newton steps until the free rows settle. Bold steps can diverge, so a worse result is discarded."""

    def going(state: tuple[_Guess, jax.Array, jax.Array]) -> jax.Array:
        guess, fewest, steps = state
        settling = (guess.changes > 0) & (guess.changes <= 2 * fewest + 4)
        return settling & (steps < jnp.where(bold, 12, 30))

    def step(state: tuple[_Guess, jax.Array, jax.Array]) -> tuple[_Guess, jax.Array, jax.Array]:
        guess, fewest, steps = state
        return _newton_step(span, box, guess, bold, slack), jnp.minimum(fewest, guess.changes), steps + 1

    before = box.violation(alpha, gradient, span.intercept)
    unsettled = jnp.where(before > slack, jnp.int32(len(alpha)), 0)
    start: tuple = _Guess(alpha, gradient, _free(box, alpha), box.piece(alpha), unsettled), unsettled, 0
    new = lax.while_loop(going, step, start)[0]
    rounding = 10 * float(jnp.finfo(alpha.dtype).eps) * jnp.abs(alpha).sum()
    balanced = jnp.abs(new.alpha.sum()) * int(span.intercept) <= rounding
    keep = ~bold | balanced & (box.violation(new.alpha, new.gradient, span.intercept) < before)
    return jnp.where(keep, new.alpha, alpha), jnp.where(keep, new.gradient, gradient)


def _feasible(span: RowSpan, box: Box, guess: jax.Array) -> Pair:
    """The guess within its bounds, and its gradient. To make Σα zero, the heavier side shrinks."""
    alpha = jnp.clip(guess, box.lower, box.upper)
    if span.intercept:
        up, down = jax.nn.relu(alpha).sum(), jax.nn.relu(-alpha).sum()
        alpha = jnp.where(alpha == 0, 0, alpha * jnp.minimum(up, down) / jnp.where(alpha > 0, up, down))
    return alpha, _gradient(span, box, alpha)


def _search(span: RowSpan, box: Box, start: jax.Array | None) -> tuple[jax.Array, Info]:
    n, dtype = len(box.target), box.target.dtype
    aim, limit = span.tolerances(default_aim(dtype) / 10, min(RESIDUAL_LIMIT, 100 * default_aim(dtype)))
    unit = typical_size(box.target[:, None], box.lower < box.upper)[0]
    # If the targets are nearly all equal, an outlier could be the median of the rest. f cannot exceed this.
    reach = jnp.sum(box.upper - box.lower) * span.system.kernel._diagonal(span.system.rows).max()
    unit = jnp.minimum(jnp.where(unit > 0, unit, 1), jnp.where(reach > 0, reach, 1))
    State = tuple[jax.Array, ...]

    def violation(alpha: jax.Array, gradient: jax.Array) -> jax.Array:
        return box.violation(alpha, gradient, span.intercept) / unit

    def one_round(state: State) -> State:
        alpha, gradient, tol, steps, rounds, _ = state
        before = violation(alpha, gradient)
        alpha, blocks = smo.descend(
            span.system, box, alpha, gradient, span.intercept, tol * unit, 20 + n // 4
        )
        gradient = _gradient(span, box, alpha)
        reached = violation(alpha, gradient)
        # Where SMO crawls, the kernel is ill-conditioned, and each careful step settles one more row.
        bold = reached <= tol
        alpha, gradient = _polish(span, box, alpha, gradient, bold, aim * unit)
        after = violation(alpha, gradient)
        stalled = (after <= limit) & (after > before / 2)
        going = (after > aim) & ~stalled & (rounds + 1 < _ROUNDS)
        return (
            alpha,
            gradient,
            jnp.maximum(jnp.minimum(reached, after) / 10, aim / 2),
            steps + blocks,
            rounds + 1,
            going,
        )

    first: tuple = (
        *((jnp.zeros_like(box.target), -box.target) if start is None else _feasible(span, box, start)),
        jnp.full_like(unit, 3e-2),
        jnp.int32(0),
        0,
        jnp.array(True),
    )
    alpha, gradient, _, steps, _, _ = lax.while_loop(lambda state: state[5], one_round, first)
    return alpha, Info.of(violation(alpha, gradient), limit, steps)


def _conditions(root: Pair, optimum: _Optimum) -> Pair:
    """A free row lies exactly on its kink, and any other α stays on its bound or at zero."""
    (span, box, found), (alpha, offset) = optimum, root
    on_kink = _gradient(span.differentiable(), box, alpha) + offset + box.epsilon * jnp.sign(found)
    bound = jnp.where(found > 0, box.upper, jnp.where(found < 0, box.lower, 0))
    return jnp.where(_free(box, found), on_kink, alpha - bound), alpha.sum() if span.intercept else offset


def _inverse_jacobian(root: Pair, optimum: _Optimum) -> Callable[[Pair], Pair]:
    span, free = optimum.span, _free(optimum.box, optimum.alpha)
    solve = linear_form(
        _saddle(span, free, damped=False).times,
        lambda rhs: _solve_free(span, free, False, rhs, default_aim(root[0].dtype)),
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


def minimise(span: RowSpan, box: Box, start: jax.Array | None) -> tuple[Pair, Info]:
    found, info = _search(*lax.stop_gradient((span, box, start)))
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
