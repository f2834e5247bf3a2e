"""A loss with kinks in any span, by the method of multipliers (the augmented Lagrangian).

Given a guess at the dual variables, each kink is rounded off over a narrow width. Semismooth Newton steps minimise
that smooth loss, each by weighted least squares, and its slopes are the next guess. At a fixed point the width has
no effect, and the optimum is exact.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import Info
from jaxkern._base.pytree import Tree
from jaxkern._linalg.cg import default_aim, default_limit
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.implicit import implicit_root
from jaxkern._linalg.saddle import Pair
from jaxkern._losses import newton
from jaxkern._losses.dual import DualProblem
from jaxkern._losses.terms import Terms
from jaxkern._solvers.spans import Span, inverse_hessian, span_resolves, span_tolerances, without_held_matrix

_MAX_ROUNDS = 60  # a generous cap, since most fits take about ten rounds
# A generous cap on the Newton steps of a round, which are about seven unless rounding errors drive them.
_MAX_NEWTON_STEPS = 40
# Each round divides the width by this. A larger factor leaves Newton's method too few rows with curvature at its start.
_NARROWING = 5
# Each round of a derivative's solve multiplies its error by about the width, which is 1e-3 or less unless rounding
# stopped the narrowing. So four rounds leave little error.
_DERIVATIVE_ROUNDS = 4
# This multiplies the first-order estimate of error, which misses rows that cross their kinks. `bench.sweep` set it.
_SIDE_CHANGES = 2
# At this width, the curvature is that of many kinks together. The error is estimated there, and the search gives up if
# it cannot go narrower. The value is a judgement.
_BROAD_WIDTH = 0.1


def _least_width(dtype: jnp.dtype) -> float:
    """Returns the least width, relative to the targets' size. A solve's condition number grows as its inverse."""
    return 1e-3 if dtype == jnp.float32 else 1e-7


class _Envelope(Terms):
    """The Moreau envelope of the loss, shifted by the multipliers."""

    box: DualProblem
    lam: jax.Array
    multipliers: jax.Array  # in the box
    width: jax.Array  # the width of the rounded kink, relative to the targets' size
    penalty: jax.Array  # for each row, the box's size over that width

    def next_multipliers(self, F: jax.Array) -> jax.Array:
        box, residual = self.box, self.box.target - F[:, 0]
        above, below = (self.multipliers + self.penalty * (residual + side * box.epsilon) for side in (-1, 1))
        return jnp.clip(jnp.maximum(above, 0) + jnp.minimum(below, 0), box.lower, box.upper)

    def slopes(self, F: jax.Array) -> jax.Array:
        return -self.lam * self.next_multipliers(F)[:, None]

    def curvature(self, F: jax.Array, floor: jax.Array | float = 0, negligible: float = 0) -> Curvature:
        free = self.box.free(self.next_multipliers(F))
        # With no free row the intercept has no curvature. Any one row's gives it some, and leaves the step in f alone.
        lent = jnp.where(jnp.greater(floor, 0) & _stand_in(self.box, free), self.width, 0)
        second = self.lam * self.penalty * jnp.where(free, 1, lent)
        return Curvature(jnp.sqrt(second)[:, None])


def _stand_in(box: DualProblem, free: jax.Array) -> jax.Array:
    """If no row is free, marks one unmasked row to stand in for a free one."""
    widths = lax.optimization_barrier(box.upper - box.lower)  # XLA takes seconds to search a long constant
    return ~free.any() & (jnp.arange(len(free)) == jnp.argmax(widths))


class _Round(NamedTuple):
    coefficients: Tree
    multipliers: jax.Array
    width: jax.Array
    least_width: jax.Array
    violation: jax.Array  # relative to the targets' size
    steps: jax.Array
    rounds: jax.Array
    running: jax.Array


class _Optimum(NamedTuple):
    span: Span
    box: DualProblem
    multipliers: jax.Array  # these three carry no derivative, and only say which rows are free
    free: jax.Array
    penalty: jax.Array


def minimise(terms: Terms, span: Span, box: DualProblem) -> tuple[Pair, Info]:
    """Returns α and the intercept, with derivatives from the optimality conditions, and the report."""
    coefficients, optimum, info = _search(*lax.stop_gradient((terms, span, box)))
    found = optimum.multipliers
    root = implicit_root(
        _conditions, _inverse_jacobian, (coefficients, found), optimum._replace(span=span, box=box)
    )
    alpha, offset = span.expand(root[0])
    gradient = without_held_matrix(span).values(root[0])[:, 0] - box.target
    # With no free row, any intercept in an interval is optimal. Take its middle, as for the other solvers.
    move = jnp.where(span.intercept & ~box.free(found).any(), box.intercept(found, gradient), 0)
    return (alpha, offset + move), info._replace(
        gap=lax.stop_gradient(span.lam) * box.gap(found, -gradient - move)
    )


def _search(terms: Terms, span: Span, box: DualProblem) -> tuple[Tree, _Optimum, Info]:
    dtype, sizes = box.target.dtype, box.upper - box.lower
    aim, limit = span_tolerances(span, default_aim(dtype), default_limit(dtype))
    unit, target_size = box.unit(span.largest_kernel_value), newton.size_of_targets(terms)

    def envelope(multipliers: jax.Array, width: jax.Array) -> _Envelope:
        return _Envelope(
            **vars(terms),
            box=box,
            lam=span.lam,
            multipliers=multipliers,
            width=width,
            penalty=sizes / (width * unit),
        )

    def one_round(old: _Round) -> _Round:
        smooth, tol = envelope(old.multipliers, old.width), jnp.minimum(old.width, old.violation) / 10
        tolerances = jnp.maximum(tol, aim), jnp.maximum(tol, limit)
        end = newton.descend(smooth, span, old.coefficients, target_size, *tolerances, _MAX_NEWTON_STEPS)
        multipliers = smooth.next_multipliers(end.F)
        # The new point is exactly optimal for targets that are moved by this much.
        moved = old.width * jnp.max(jnp.where(sizes > 0, jnp.abs(multipliers - old.multipliers) / sizes, 0))
        # Where Newton's method fails, the kink is too narrow for the float type. Discard the round, and stay wider.
        solved = end.size <= tolerances[1]
        coefficients, multipliers, violation = jax.tree.map(
            partial(jnp.where, solved),
            (end.coefficients, multipliers, jnp.maximum(moved, end.size)),
            (old.coefficients, old.multipliers, old.violation),
        )
        least = jnp.where(solved, old.least_width, old.width * _NARROWING)
        stalled = (old.width <= least) & (violation <= limit) & (violation > old.violation / 2)
        running = (violation > aim) & ~stalled & (least < _BROAD_WIDTH) & (old.rounds + 1 < _MAX_ROUNDS)
        width = jnp.maximum(old.width / _NARROWING, least)
        return _Round(
            coefficients, multipliers, width, least, violation, old.steps + end.steps, old.rounds + 1, running
        )

    one, zero = jnp.ones_like(unit), jnp.int32(0)
    start = span.constant(terms.start), jnp.zeros_like(sizes), one, one * _least_width(dtype), one
    end = lax.while_loop(lambda state: state.running, one_round, _Round(*start, zero, zero, jnp.array(True)))

    # A multiplier within rounding of a bound is on it.
    floors, ceilings = box.piece(end.multipliers)
    near = lambda bound: jnp.abs(end.multipliers - bound) <= aim * sizes  # noqa: E731
    multipliers = jnp.where(near(floors), floors, jnp.where(near(ceilings), ceilings, end.multipliers))
    free = box.free(multipliers) | (span.intercept & _stand_in(box, box.free(multipliers)))
    optimum = _Optimum(span, box, multipliers, free, envelope(multipliers, end.least_width).penalty)
    curvature = envelope(multipliers, _BROAD_WIDTH * one).curvature(span.values(end.coefficients), floor=1)
    resolved = span_resolves(span, end.coefficients, curvature, _SIDE_CHANGES)
    return end.coefficients, optimum, Info.of(end.violation, limit, end.steps)._requiring(resolved)


def _conditions(root: tuple[Tree, jax.Array], optimum: _Optimum) -> tuple[Tree, jax.Array]:
    """The function is optimal for the multipliers. A free row lies on its kink, and any other stays on its bound."""
    (coefficients, multipliers), span, box = root, without_held_matrix(optimum.span), optimum.box
    residual = box.target - span.values(coefficients)[:, 0]
    on_kink = box.epsilon * jnp.sign(optimum.multipliers) - residual
    return (
        span.conditions(coefficients, -span.lam * multipliers[:, None]),
        jnp.where(optimum.free, on_kink, multipliers - box.bound_at(optimum.multipliers, residual)),
    )


def _inverse_jacobian(root: tuple[Tree, jax.Array], optimum: _Optimum) -> Callable[[Tree], Tree]:
    """Returns a solver of the conditions. They are linear, so each round of the method is one linear solve."""
    span, free, penalty = optimum.span, optimum.free, jnp.where(optimum.free, optimum.penalty, 0)
    inverse = inverse_hessian(
        span, Curvature(jnp.sqrt(span.lam * penalty)[:, None]), default_aim(penalty.dtype) / 100
    )

    def apply(rhs: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
        def one_round(state: tuple[Tree, jax.Array], _: None) -> tuple[tuple[Tree, jax.Array], None]:
            def updated(coefficients: Tree) -> jax.Array:
                return state[1] + penalty * (rhs[1] - span.values(coefficients)[:, 0])

            reached = span.conditions(state[0], -span.lam * updated(state[0])[:, None])
            coefficients = jax.tree.map(
                jnp.add, state[0], inverse(jax.tree.map(jnp.subtract, rhs[0], reached))
            )
            return (coefficients, updated(coefficients)), None

        start = jax.tree.map(lambda part: 0 * part, rhs[0]), jnp.where(free, 0, rhs[1])
        return lax.scan(one_round, start, length=_DERIVATIVE_ROUNDS)[0]

    return apply
