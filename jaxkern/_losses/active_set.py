"""The exact optimum of a loss with kinks, when every row is a centre.

Sequential minimal optimisation (SMO) finds roughly which rows are free. If it is too slow, an interior-point method
does so instead. An active-set method then finishes by linear solves on those rows, and the same linear system gives the
derivatives. `dual.py` states the problem and defines its terms.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._linalg.cg import default_aim, default_limit
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.implicit import implicit_root
from jaxkern._linalg.saddle import Pair, Saddle, transposable_solve
from jaxkern._losses.dual import DualProblem, smo_descend
from jaxkern._solvers.spans import RowSpan, span_tolerances, without_held_matrix

# The most rounds of SMO followed by active-set steps. It is generous: a well-conditioned kernel takes two or three.
_MAX_ROUNDS = 60
# The interior-point method is tried after this many rounds, which is about twice the usual number.
_ROUNDS_BEFORE_INTERIOR_POINT = 5
# The search gives up when estimated rounding is this many times the accepted violation. The estimate is rough, so the
# factor trades time wasted against fits refused too soon.
_GIVE_UP_FACTOR = 10
# SMO's tolerance in the first round. Most free rows are known by then, and solves finish faster than SMO would.
_FIRST_TOLERANCE = 3e-2


def minimise(span: RowSpan, box: DualProblem) -> tuple[Pair, Info]:
    """Returns α and the intercept, with derivatives from the optimality conditions, and the report."""
    found, residual, info = _search(*lax.stop_gradient((span, box)))
    alpha = implicit_root(
        _conditions,
        _inverse_jacobian,
        (found, jnp.zeros_like(found[0])),
        _Optimum(span, box, found, residual),
    )[0]
    gradient = _gradient(cast(RowSpan, without_held_matrix(span)), box, alpha)
    offset = box.intercept(found, gradient) if span.intercept else jnp.zeros_like(found[0])
    gap = lax.stop_gradient(span.lam) * box.gap(found, -gradient - offset)
    return (alpha[:, None], offset[None]), info._replace(gap=gap)


class _Optimum(NamedTuple):
    span: RowSpan
    box: DualProblem
    alpha: jax.Array  # this and the residual carry no derivative, and only say which rows are free
    residual: jax.Array


def _gradient(span: RowSpan, box: DualProblem, alpha: jax.Array) -> jax.Array:
    return span.kernel_times(alpha[:, None])[:, 0] - box.target


def _saddle(span: RowSpan, free: jax.Array, damped: bool) -> Saddle:
    """Returns the free rows' system. Their K may be singular, so it is preconditioned with a rounding-sized shift."""
    sizes = span.system.kernel._diagonal(span.system.rows)
    shift = 10 * float(jnp.finfo(sizes.dtype).eps) * len(free) ** 0.5 * jnp.maximum(sizes.max(), 1e-30)
    saddle = span.saddle(Curvature(free[:, None].astype(sizes.dtype)), shift * int(damped), shift)
    return saddle._replace(attempts=saddle.attempts[-1:])  # with no λ, only the best preconditioner works


def _solve_free(
    span: RowSpan, free: jax.Array, damped: bool, rhs: Pair, tol: float
) -> tuple[Pair, jax.Array]:
    order, span = span.among(free)
    B = jnp.where(free[:, None], rhs[0], 0)[order]
    (beta, offset), residual = _saddle(span, free[order], damped).solve((B, rhs[1]), tol)
    return (jnp.zeros_like(beta).at[order].set(beta), offset), residual


class _Iterate(NamedTuple):
    alpha: jax.Array
    gradient: jax.Array
    free: jax.Array
    piece: Pair  # the interval in which each free α is to stay
    changes: jax.Array  # how many rows the last step freed or fixed


def _newton_step(
    span: RowSpan, box: DualProblem, iterate: _Iterate, primal_dual: jax.Array, slack: jax.Array
) -> _Iterate:
    """Takes one Newton step on the free rows.

    A primal step stops at the first bound, and always descends. A primal-dual step goes all the way, fixes every α
    that it takes out of bounds, and frees every α whose KKT condition is violated by more than `slack`.
    """
    alpha, gradient, free, (floors, ceilings), _ = iterate
    slopes = gradient + jnp.where(ceilings > 0, box.epsilon, -box.epsilon)
    rhs = -slopes[:, None], -alpha.sum(keepdims=True) * int(span.intercept)
    (change, offset), residual = _solve_free(span, free, True, rhs, 1e-6 if alpha.itemsize > 4 else 1e-2)
    change = jnp.where(free & (residual < 0.5), change[:, 0], 0)
    stops = jnp.where(change > 0, ceilings, floors)
    room = jnp.where(change == 0, jnp.inf, (stops - alpha) / change)
    length = jnp.where(primal_dual, 1, jnp.minimum(room.min(), 1))
    stopped, overshot = room <= length, alpha + length * change
    alpha = jnp.where(stopped, stops, jnp.clip(overshot, floors, ceilings))

    gradients = span.kernel_times(jnp.stack([alpha, overshot], axis=1)) - box.target[:, None]
    right, left = box.one_sided_derivatives(alpha, gradients[:, 1] + offset[0])
    up, down = (primal_dual & ~free & (violation > slack) for violation in (-right, left))
    piece = box.piece(jnp.where(alpha == 0, jnp.where(up, box.upper, box.lower), alpha))
    freed = up | down
    piece = jnp.where(freed, piece[0], floors), jnp.where(freed, piece[1], ceilings)
    return _Iterate(
        alpha, gradients[:, 0], free & ~stopped | freed, piece, (stopped | freed).sum(dtype=jnp.int32)
    )


def _active_set_steps(
    span: RowSpan,
    box: DualProblem,
    alpha: jax.Array,
    gradient: jax.Array,
    primal_dual: jax.Array,
    slack: jax.Array,
) -> Pair:
    """Takes Newton steps until the free rows settle. Primal-dual steps can diverge, so a worse result is discarded."""

    def going(state: tuple[_Iterate, jax.Array, jax.Array]) -> jax.Array:
        iterate, fewest, steps = state
        settling = (iterate.changes > 0) & (iterate.changes <= 2 * fewest + 4)
        return settling & (steps < jnp.where(primal_dual, 12, 30))

    def step(state: tuple[_Iterate, jax.Array, jax.Array]) -> tuple[_Iterate, jax.Array, jax.Array]:
        iterate, fewest, steps = state
        return (
            _newton_step(span, box, iterate, primal_dual, slack),
            jnp.minimum(fewest, iterate.changes),
            steps + 1,
        )

    before = box.violation(alpha, gradient, span.intercept)
    unsettled = jnp.where(before > slack, jnp.int32(len(alpha)), 0)
    start: tuple = _Iterate(alpha, gradient, box.free(alpha), box.piece(alpha), unsettled), unsettled, 0
    new = lax.while_loop(going, step, start)[0]
    rounding = 10 * float(jnp.finfo(alpha.dtype).eps) * jnp.abs(alpha).sum()
    balanced = jnp.abs(new.alpha.sum()) * int(span.intercept) <= rounding
    keep = ~primal_dual | balanced & (box.violation(new.alpha, new.gradient, span.intercept) < before)
    return jnp.where(keep, new.alpha, alpha), jnp.where(keep, new.gradient, gradient)


def _feasible(span: RowSpan, box: DualProblem, guess: jax.Array) -> Pair:
    """Returns the guess clipped to its bounds, and its gradient. To make Σα zero, the larger sign's α are shrunk."""
    alpha = jnp.clip(guess, box.lower, box.upper)
    if span.intercept:
        up, down = jax.nn.relu(alpha).sum(), jax.nn.relu(-alpha).sum()
        alpha = jnp.where(alpha == 0, 0, alpha * jnp.minimum(up, down) / jnp.where(alpha > 0, up, down))
    return alpha, _gradient(span, box, alpha)


class _Round(NamedTuple):
    alpha: jax.Array
    gradient: jax.Array
    tol: jax.Array  # SMO's tolerance
    steps: jax.Array
    rounds: jax.Array
    since_rescue: jax.Array  # rounds since the interior-point method ran, or −1 if it has not
    running: jax.Array


def _search(span: RowSpan, box: DualProblem) -> tuple[jax.Array, jax.Array, Info]:
    """Returns α, the residuals y − f − b, and the report."""
    n, dtype = len(box.target), box.target.dtype
    aim, limit = span_tolerances(span, default_aim(dtype) / 10, default_limit(dtype))
    loosest = span.tol or RESIDUAL_LIMIT  # accepted where rounding allows no better
    largest, eps = span.largest_kernel_value, float(jnp.finfo(dtype).eps)
    unit = box.unit(largest)
    # This many blocks of SMO cost less than the interior-point method.
    affordable = 6 if span.has_cheap_solves else 6 + n // 48 + min(round((n / 500) ** 3), n)

    def violation(alpha: jax.Array, gradient: jax.Array) -> jax.Array:
        imbalance = jnp.abs(alpha.sum()) - 10 * eps * jnp.abs(alpha).sum()
        worst = box.violation(alpha, gradient, span.intercept)
        return jnp.maximum(worst, imbalance * largest * int(span.intercept)) / unit

    def rounding(alpha: jax.Array) -> jax.Array:
        """Estimates the violation that rounding leaves, which grows with α as the search goes on."""
        return eps * largest * jnp.linalg.norm(alpha) / unit

    def allowed(alpha: jax.Array) -> jax.Array:
        return jnp.clip(10 * rounding(alpha), limit, loosest)

    def one_round(old: _Round) -> _Round:
        before, rescued = violation(old.alpha, old.gradient), old.since_rescue >= 0
        max_blocks = jnp.where(rescued, affordable, jnp.minimum(affordable - old.steps, 20 + n // 4))
        alpha, blocks = smo_descend(
            span.system, box, old.alpha, old.gradient, span.intercept, old.tol * unit, max_blocks
        )
        gradient = _gradient(span, box, alpha)
        too_slow = violation(alpha, gradient) > jnp.maximum(old.tol, limit)
        rescue = ~rescued & (
            (too_slow & (old.steps + blocks >= affordable)) | (old.rounds >= _ROUNDS_BEFORE_INTERIOR_POINT)
        )
        rescue &= rounding(alpha) <= _GIVE_UP_FACTOR * loosest
        interior_alpha, solves = interior_point(span, box, unit, rescue)
        alpha = jnp.where(rescue, interior_alpha, alpha)
        gradient = lax.cond(rescue, lambda: _gradient(span, box, alpha), lambda: gradient)
        reached = violation(alpha, gradient)
        # Where SMO is slow, the kernel is ill-conditioned, and each primal step settles one more row.
        primal_dual = (reached <= old.tol) & ~rescue
        alpha, gradient = _active_set_steps(span, box, alpha, gradient, primal_dual, aim * unit)
        after, floor = violation(alpha, gradient), rounding(alpha)
        since = jnp.where(rescued | rescue, old.since_rescue + 1, -1)
        stalled = (after <= allowed(alpha)) & ((after > before / 2) | (after < floor))
        hopeless = (floor > _GIVE_UP_FACTOR * loosest) | ((since >= 2) & (floor > loosest / 3))
        return _Round(
            alpha,
            gradient,
            jnp.maximum(jnp.minimum(reached, after) / 10, aim / 2),
            old.steps + blocks + solves,
            old.rounds + 1,
            since,
            (after > aim) & ~stalled & ~hopeless & (old.rounds + 1 < _MAX_ROUNDS),
        )

    zero, guess = jnp.int32(0), span.guess
    start = (jnp.zeros_like(box.target), -box.target) if guess is None else _feasible(span, box, guess[:, 0])
    first = _Round(*start, jnp.full_like(unit, _FIRST_TOLERANCE), zero, zero, zero - 1, jnp.array(True))
    end = lax.while_loop(lambda state: state.running, one_round, first)
    residual = -end.gradient - (box.intercept(end.alpha, end.gradient) if span.intercept else 0)
    return end.alpha, residual, Info.of(violation(end.alpha, end.gradient), allowed(end.alpha), end.steps)


def _conditions(root: Pair, optimum: _Optimum) -> Pair:
    """A free row lies exactly on its kink, and any other α stays on its bound or at zero."""
    (span, box, found, residual), (alpha, offset) = optimum, root
    on_kink = (
        _gradient(cast(RowSpan, without_held_matrix(span)), box, alpha)
        + offset
        + box.epsilon * jnp.sign(found)
    )
    return jnp.where(
        box.free(found), on_kink, alpha - box.bound_at(found, residual)
    ), alpha.sum() if span.intercept else offset


def _inverse_jacobian(root: Pair, optimum: _Optimum) -> Callable[[Pair], Pair]:
    span, free = optimum.span, optimum.box.free(optimum.alpha)
    solve = transposable_solve(
        _saddle(span, free, damped=False).times,
        lambda rhs: _solve_free(span, free, False, rhs, default_aim(root[0].dtype)),
    )

    def apply(rhs: Pair) -> Pair:
        fixed = jnp.where(free, 0, rhs[0])
        rest = jnp.where(free[:, None], rhs[0][:, None] - span.kernel_times(fixed[:, None]), 0)
        beta, offset = solve((rest, (rhs[1] - fixed.sum() * int(span.intercept))[None]))
        return fixed + jnp.where(free, beta[:, 0], 0), offset[0]

    return apply


# Mehrotra's interior-point method for the dual of a loss with kinks.
#
# It takes some twenty solves on all rows, however badly K is conditioned. So it serves where SMO is slow, as on
# unscaled features. α is split into its positive and negative parts, which are the rows of each (2, n) array.


_MAX_INTERIOR_STEPS = 80  # a cap of about four times the usual number of steps
# The share of the way to the boundary that a step may go. More converges faster, but leaves the next step less room.
_FRACTION_TO_BOUNDARY = 0.99


class _Point(NamedTuple):
    slacks: jax.Array  # (2, 2, n): from each part down to zero, and up to its bound
    multipliers: jax.Array  # the slacks' Lagrange multipliers
    offset: jax.Array


class _Progress(NamedTuple):
    point: _Point
    binding: jax.Array  # whether each slack is falling faster than its multiplier
    steps: jax.Array
    running: jax.Array


def interior_point(
    span: RowSpan, box: DualProblem, unit: jax.Array, wanted: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns a nearly optimal α, and the number of steps taken, which is zero unless `wanted`.

    Each α that tends to a bound is put exactly on it.
    """
    dtype, n = box.target.dtype, len(box.target)
    eps, signs = float(jnp.finfo(dtype).eps), jnp.array([[1], [-1]], dtype)
    caps = jnp.stack([box.upper, -box.lower])
    live, largest = (caps > 0)[None], jnp.maximum(span.largest_kernel_value, 1e-30)
    count = 2 * jnp.maximum(live.sum(dtype=dtype), 1)
    # With more free rows than K's rank, a step is defined only by a shift at the level of rounding.
    shift = 10 * eps * n**0.5 * largest

    def complementarity(point: _Point) -> jax.Array:
        return jnp.sum(point.slacks * point.multipliers, where=live) / count

    def moved(point: _Point, change: _Point, share: float) -> _Point:
        values, moves = jnp.stack(point[:2]), jnp.stack(change[:2])
        room = jnp.min(-values / moves, where=live[None] & (moves < 0), initial=jnp.inf)
        return jax.tree.map(lambda old, new: old + jnp.minimum(share * room, 1) * new, point, change)

    def step(old: _Progress) -> _Progress:
        slacks, multipliers, offset = point = old.point
        alpha = jnp.sum(signs * slacks[0], axis=0, where=live[0])
        gradient = span.kernel_times(alpha[:, None])[:, 0] - box.target + offset
        slopes = signs * gradient[None] + box.epsilon[None]
        inverse_barrier = jnp.where(live[0], 1 / (jnp.sum(multipliers / slacks, axis=0) + shift), 0)
        root = jnp.sqrt(inverse_barrier.sum(axis=0))[:, None]
        saddle = span.saddle(Curvature(root), jnp.ones_like(shift), jnp.ones_like(shift)).prepared()

        def direction(products: jax.Array) -> _Point:
            """Returns Newton's step towards these products of slacks and multipliers."""
            push = inverse_barrier * (products[0] / slacks[0] - products[1] / slacks[1] - slopes)
            total = jnp.sum(signs * push, axis=0)[:, None]
            rhs = jnp.where(root > 0, total / root, 0), -alpha.sum(keepdims=True) * int(span.intercept)
            (beta, offset_change), _ = saddle.solve(rhs, eps**0.6)
            # Each part takes its share of the row's change, which spares a product that would cancel.
            shares = jnp.where(live[0], inverse_barrier / root.T**2, 0)
            change = signs * shares * (root * beta).T + push - signs * shares * total.T
            changes = jnp.stack([change, -change])
            return _Point(
                changes,
                jnp.where(live, (products - multipliers * changes) / slacks - multipliers, 0),
                offset_change[0],
            )

        def predict_then_correct(products: jax.Array, _: None) -> tuple[jax.Array, _Point]:
            change, now = direction(products), complementarity(point)
            centring = (complementarity(moved(point, change, 1.0)) / now) ** 3
            return centring * now - change.slacks * change.multipliers, change

        changes = lax.scan(predict_then_correct, jnp.zeros_like(slacks), length=2)[1]
        new = moved(point, jax.tree.map(lambda both: both[1], changes), _FRACTION_TO_BOUNDARY)
        finite = jnp.isfinite(complementarity(new) + new.offset)
        # At the end, each slack or its multiplier moves f by less than the tolerance or its rounding.
        rounding = eps * largest * jnp.linalg.norm(alpha)
        small = jnp.maximum(eps**0.6 * unit, rounding)
        unsettled = jnp.any(live & (jnp.minimum(new.slacks * largest, new.multipliers) > small))
        return _Progress(
            jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, point),
            jnp.where(finite, new.slacks / slacks < new.multipliers / multipliers, old.binding),
            old.steps + 1,
            finite & unsettled & (rounding < unit / 30) & (old.steps < _MAX_INTERIOR_STEPS),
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
