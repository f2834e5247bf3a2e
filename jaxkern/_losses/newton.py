"""Newton's method, for any smooth convex loss. Each step is one weighted least-squares solve in a span."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import Info
from jaxkern._base.pytree import Tree
from jaxkern._base.reductions import winsorised
from jaxkern._linalg.cg import default_aim, default_limit
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.implicit import implicit_root
from jaxkern._linalg.saddle import Pair
from jaxkern._losses.terms import Terms, fit_columns
from jaxkern._solvers.base import Fitted
from jaxkern._solvers.spans import (
    Span,
    inverse_hessian,
    longest_step,
    span_resolves,
    span_tolerances,
    without_held_matrix,
)

# Most fits take about ten steps, but Huber's loss with a narrow quadratic part can take hundreds.
_MAX_STEPS = 300
# A step's solve is given the last step's relative size as its tolerance, within these bounds.
# The loosest trades cheap early solves against poor directions.
# The tightest saves CG steps near the optimum, where the next Newton step corrects what is left.
_LOOSEST, _TIGHTEST = 0.03, 1e-3
# A solve with a larger relative residual says nothing about the step's size, so it cannot show convergence. The value
# is a judgement: a lower one would distrust solves that are merely loose.
_FAILED_SOLVE = 0.3
# These are enough for a line search to shrink a step by 4⁴⁰, and then to bisect it to rounding.
_MAX_LINE_SEARCH_STEPS = 80


class Descent(NamedTuple):
    """The state of Newton's method."""

    coefficients: Tree
    F: jax.Array  # the function's values at the rows
    size: jax.Array  # the size of the last step in f, relative to f
    steps: jax.Array
    running: jax.Array
    tightness: jax.Array  # multiplies the tolerance of a step's solve


def fit(terms: Terms, span: Span) -> Fitted:
    """Returns the minimiser of a smooth loss in the span."""
    return fit_columns(_minimise, terms, span)


def _minimise(terms: Terms, span: Span) -> tuple[Pair, Info]:
    """Returns α and the intercept, with derivatives from the optimality conditions, and the report."""
    coefficients, info = _search(*lax.stop_gradient((terms, span)))
    return span.expand(implicit_root(_conditions, _inverse_jacobian, coefficients, (terms, span))), info


def _search(terms: Terms, span: Span) -> tuple[Tree, Info]:
    aim, limit = span_tolerances(span, default_aim(terms.Y.dtype), default_limit(terms.Y.dtype))
    target_size = size_of_targets(terms)
    end = descend(terms, span, first_point(terms, span), target_size, aim, limit)
    slopes, curvature = terms.slopes(end.F), terms.curvature(end.F)
    # An intercept with no curvature takes no step, though it may have far to go. So test its own condition too.
    allowed_move = limit * _scale_of(terms, end.F, slopes, curvature, target_size)
    slack = jnp.abs(slopes) / 100 + allowed_move * curvature.diagonal()
    intercept_converged = jnp.all(jnp.abs(slopes.sum(axis=0)) <= slack.sum(axis=0)) | (not span.intercept)
    ok = intercept_converged & terms.is_convex(end.F) & span_resolves(span, end.coefficients, curvature)
    return end.coefficients, Info.of(end.size, limit, end.steps)._requiring(ok)


def descend(
    terms: Terms,
    span: Span,
    start: Tree,
    target_size: jax.Array,
    aim: jax.Array | float,
    limit: jax.Array | float,
    max_steps: int = _MAX_STEPS,
) -> Descent:
    """Takes Newton steps until one is smaller than `aim`, or is smaller than `limit` and over half the last."""
    dtype = terms.Y.dtype

    def step(old: Descent) -> Descent:
        F, slopes = old.F, terms.slopes(old.F)
        # A floor under the curvature gives the intercept a direction when no row has any.
        floor = 1e-9 * jnp.abs(slopes).sum() / terms.weights.sum() / jnp.maximum(target_size, 1e-20)
        curvature = terms.curvature(F, floor)
        rhs = jax.tree.map(jnp.negative, span.conditions(old.coefficients, slopes))
        change, residual = span.solve(curvature, rhs, old.tightness * jnp.clip(old.size, _TIGHTEST, _LOOSEST))
        moves = span.values(change)
        along, squared = span.inner(old.coefficients, change, moves), span.inner(change, change, moves)

        def slope(length: jax.Array) -> jax.Array:
            return jnp.sum(terms.slopes(F + length * moves) * moves) + span.lam * (along + length * squared)

        move = _largest(terms, moves)
        size = jnp.where(move == 0, 0, move / _scale_of(terms, F + moves, slopes, curvature, target_size))
        size = jnp.where(residual < _FAILED_SOLVE, size, jnp.maximum(size, residual))
        # Take the full Newton step near the optimum, where rounding swamps the line search's slope.
        first, longest = slope(jnp.zeros_like(size)), longest_step(span, change, squared)
        searched = jnp.where((first < 0) | (size < _LOOSEST), step_length(slope, first, longest), 0)
        length = jnp.where(size < aim, 1, searched)
        coefficients = jax.tree.map(lambda a, b: a + length * b, old.coefficients, change)
        # A loose solve need not give a direction that descends, so repeat such a step with a tighter one.
        retry = (length == 0) & (old.tightness > 1e3 * float(jnp.finfo(dtype).eps))
        tightness = jnp.where(retry, old.tightness / 100, old.tightness)
        # A short step is not the last if a row loses its curvature in it: that row may have been holding f still.
        released = jnp.any((terms.curvature(F).scale > 0) & (terms.curvature(F + moves).scale == 0))
        size = jnp.where(released, jnp.maximum(size, 2 * limit), size)
        stalled = (size <= limit) & (size > old.size / 2)
        finished = (size <= aim) | stalled | ~jnp.isfinite(size) | ((length == 0) & ~retry)
        running = ~finished & (old.steps + 1 < max_steps)
        return Descent(coefficients, span.values(coefficients), size, old.steps + 1, running, tightness)

    infinite, one = jnp.asarray(jnp.inf, dtype), jnp.ones((), dtype)
    first = Descent(start, span.values(start), infinite, jnp.int32(0), jnp.array(True), one)
    return lax.while_loop(lambda state: state.running, step, first)


def size_of_targets(terms: Terms) -> jax.Array:
    """Returns the largest magnitude of the targets, after winsorising outliers."""
    return _largest(terms, winsorised(terms.Y, terms.weights != 0))


def _largest(terms: Terms, F: jax.Array) -> jax.Array:
    return jnp.max(jnp.where((terms.weights != 0)[:, None], jnp.where(jnp.isnan(F), jnp.inf, jnp.abs(F)), 0))


def _scale_of(
    terms: Terms, F: jax.Array, slopes: jax.Array, curvature: Curvature, target_size: jax.Array
) -> jax.Array:
    """Returns the scale by which a change in f is measured. An offset counts a little, for the rounding it brings."""
    unit = jnp.fmin(jnp.abs(slopes).sum() / curvature.diagonal().sum(), target_size)
    middle = jnp.mean(F, where=jnp.broadcast_to((terms.weights != 0)[:, None], F.shape))
    return _largest(terms, F - middle) + unit + jnp.abs(middle) / 100


@functools.singledispatch
def first_point(terms: Terms, span: Span) -> Tree:
    """Returns the starting point: a constant, plus the best multiple of any guess at α."""
    constant = span.constant(terms.start)
    if span.guess is None:
        return constant
    guess = jnp.where((terms.weights != 0)[:, None], span.guess, 0)
    F, moves = span.values(constant), span.values((guess, jnp.zeros_like(terms.start)))

    def slope(length: jax.Array) -> jax.Array:
        return jnp.sum(terms.slopes(F + length * moves) * moves) + length * span.lam * jnp.sum(guess * moves)

    first = slope(jnp.zeros_like(span.lam))
    return jnp.where(first < 0, step_length(slope, first), 0) * guess, constant[1]


def _conditions(coefficients: Tree, inputs: tuple[Terms, Span]) -> Tree:
    terms, span = inputs[0], without_held_matrix(inputs[1])
    terms, F = terms.differentiable_at(span.values(coefficients))
    return span.conditions(coefficients, terms.slopes(F))


def _inverse_jacobian(coefficients: Tree, inputs: tuple[Terms, Span]) -> Callable[[Tree], Tree]:
    terms, span = inputs
    return inverse_of_true_hessian(terms, span, span.values(coefficients), default_aim(terms.Y.dtype) / 100)


@functools.singledispatch
def inverse_of_true_hessian(terms: Terms, span: Span, F: jax.Array, tol: float) -> Callable[[Tree], Tree]:
    """Returns the inverse Jacobian of the optimality conditions. The default needs a curvature that is not negative."""
    return inverse_hessian(span, terms.curvature(F), tol)


def step_length(
    slope: Callable[[jax.Array], jax.Array], first: jax.Array, longest: jax.Array | float = jnp.inf
) -> jax.Array:
    """Returns a step at which a convex function's slope has fallen to a twentieth of `first`, its value at zero.

    This line search tries 1 first, and doubles the step only up to `longest`. It uses slopes, since they stay accurate
    near the optimum, where differences of values are lost to rounding.
    """

    def narrow(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        length, low, high, _, tries = state
        found = slope(length)
        # Accept a step past the minimum only if the function fell: a slight rise over a long way can undo the fall.
        done = (jnp.abs(found) <= -first / 20) & ((found <= 0) | (slope(length / 2) + found < 0))
        done |= (found < 0) & (high == jnp.inf) & (2 * length > longest)
        low, high = jnp.where(found < 0, length, low), jnp.where(found < 0, high, length)  # NaN is too far
        between = jnp.where(high == jnp.inf, 2 * low, jnp.where(low == 0, high / 4, (low + high) / 2))
        return jnp.where(done, length, between), low, high, done, tries + 1

    start: tuple = jnp.ones_like(first), jnp.zeros_like(first), jnp.full_like(first, jnp.inf), ~(first < 0), 0
    length, low, _, done, _ = lax.while_loop(
        lambda state: ~state[3] & (state[4] < _MAX_LINE_SEARCH_STEPS), narrow, start
    )
    return jnp.where(done, length, low)
