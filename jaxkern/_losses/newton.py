"""Newton's method with a line search, for any smooth convex loss and any solver's span."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._info import RESIDUAL_LIMIT, Info
from jaxkern._linalg.implicit import implicit_root
from jaxkern._linalg.iterative import default_aim
from jaxkern._linalg.saddle import Curvature, Pair
from jaxkern._pytree import Tree
from jaxkern._robust import winsorised
from jaxkern._solvers.spans import Span

MAX_STEPS = 300


class Task(NamedTuple):
    loss: Any
    span: Span
    Y: jax.Array
    weights: jax.Array

    def slopes(self, F: jax.Array) -> jax.Array:
        return self.weights[:, None] * self.loss._slopes(self.Y, F)

    def curvature(self, F: jax.Array, floor: Any = 0) -> Curvature:
        return self.loss._curvature(self.Y, F, self.weights, floor)

    def differentiable(self) -> Self:
        return self._replace(span=self.span.differentiable())


class _State(NamedTuple):
    coefficients: Tree
    size: jax.Array  # of the last step in f, relative to f
    steps: jax.Array
    running: jax.Array
    tightness: jax.Array  # multiplies the tolerance of a step's linear solve


def step_length(slope: Callable[[jax.Array], jax.Array], first: jax.Array) -> jax.Array:
    """Where a convex function's slope, `first` at zero, has nearly vanished. It tries 1 first.

    Slopes stay accurate near the optimum, where differences of values are lost to rounding.
    """

    def narrow(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        length, low, high, _, tries = state
        found = slope(length)
        # Past the minimum, a slight slope over a long way can outweigh a steep fall at the start.
        done = (jnp.abs(found) <= -first / 20) & ((found <= 0) | (slope(length / 2) + found < 0))
        low, high = jnp.where(found < 0, length, low), jnp.where(found < 0, high, length)  # NaN is too far
        between = jnp.where(high == jnp.inf, 2 * low, jnp.where(low == 0, high / 4, (low + high) / 2))
        return jnp.where(done, length, between), low, high, done, tries + 1

    start: tuple = jnp.ones_like(first), jnp.zeros_like(first), jnp.full_like(first, jnp.inf), ~(first < 0), 0
    length, low, _, done, _ = lax.while_loop(lambda state: ~state[3] & (state[4] < 80), narrow, start)
    return jnp.where(done, length, low)


def _first(task: Task, offsets: jax.Array, guess: jax.Array | None) -> Tree:
    """A constant, plus the multiple of a guess at α that helps most."""
    span = task.span
    constant = span.constant(offsets)
    if guess is None:
        return constant
    counted = (task.weights != 0)[:, None]
    guess = jnp.where(counted, guess, 0)
    change = guess, jnp.zeros_like(offsets)
    F, moves = span.values(constant), span.values(change)

    def slope(length: jax.Array) -> jax.Array:
        return jnp.sum(task.slopes(F + length * moves) * moves) + length * span.lam * jnp.sum(guess * moves)

    first = slope(jnp.zeros_like(span.lam))
    return jnp.where(first < 0, step_length(slope, first), 0) * guess, constant[1]


def _descend(task: Task, offsets: jax.Array, guess: jax.Array | None) -> tuple[Tree, Info]:
    span, dtype = task.span, task.Y.dtype
    aim, limit = span.tolerances(default_aim(dtype), min(RESIDUAL_LIMIT, 100 * default_aim(dtype)))
    counted = (task.weights != 0)[:, None]
    target_size = jnp.max(jnp.abs(jnp.where(counted, winsorised(task.Y, counted), 0)))

    def largest(F: jax.Array) -> jax.Array:
        return jnp.max(jnp.where(counted, jnp.where(jnp.isnan(F), jnp.inf, jnp.abs(F)), 0))

    def scale_of(F: jax.Array, slopes: jax.Array, curvature: Curvature) -> jax.Array:
        """What a change in f is large or small beside. An offset counts a little, for the rounding that it brings."""
        unit = jnp.fmin(jnp.abs(slopes).sum() / curvature.diagonal().sum(), target_size)
        middle = jnp.mean(F, where=jnp.broadcast_to(counted, F.shape))
        return largest(F - middle) + unit + jnp.abs(middle) / 100

    def step(old: _State) -> _State:
        F = span.values(old.coefficients)
        slopes = task.slopes(F)
        # The floor gives the intercept a direction when no row has curvature.
        floor = 1e-9 * jnp.abs(slopes).sum() / task.weights.sum() / jnp.maximum(target_size, 1e-20)
        curvature = task.curvature(F, floor)
        rhs = jax.tree.map(jnp.negative, span.conditions(old.coefficients, slopes))
        change, residual = span.solve(curvature, rhs, old.tightness * jnp.clip(old.size, 1e-3, 0.03))
        moves = span.values(change)
        along, squared = span.inner(old.coefficients, change, moves), span.inner(change, change, moves)

        def slope(length: jax.Array) -> jax.Array:
            return jnp.sum(task.slopes(F + length * moves) * moves) + span.lam * (along + length * squared)

        size = jnp.where(largest(moves) == 0, 0, largest(moves) / scale_of(F + moves, slopes, curvature))
        size = jnp.where(residual < 0.3, size, jnp.maximum(size, residual))
        # So near the optimum the line search would read only rounding.
        first = slope(jnp.zeros_like(size))
        length = jnp.where(
            size < aim, 1, jnp.where((first < 0) | (size < 0.03), step_length(slope, first), 0)
        )
        coefficients = jax.tree.map(lambda a, b: a + length * b, old.coefficients, change)
        # A loose solve need not give a direction that descends.
        retry = (length == 0) & (old.tightness > 1e3 * float(jnp.finfo(dtype).eps))
        tightness = jnp.where(retry, old.tightness / 100, old.tightness)
        # A row that is about to lose its curvature can pin f, and the next step is then a long one.
        pinned = jnp.any((task.curvature(F, 0).scale > 0) & (task.curvature(F + moves, 0).scale == 0))
        size = jnp.where(pinned, jnp.maximum(size, 2 * limit), size)
        finished = (
            (size <= aim)
            | ((size <= limit) & (size > old.size / 2))
            | ~jnp.isfinite(size)
            | ((length == 0) & ~retry)
        )
        return _State(coefficients, size, old.steps + 1, ~finished & (old.steps + 1 < MAX_STEPS), tightness)

    start = _State(
        _first(task, offsets, guess),
        jnp.asarray(jnp.inf, dtype),
        jnp.int32(0),
        jnp.array(True),
        jnp.ones((), dtype),
    )
    end = lax.while_loop(lambda state: state.running, step, start)
    F = span.values(end.coefficients)
    slopes, curvature = task.slopes(F), task.curvature(F, 0)
    # An intercept with no curvature takes no step, though it may have far to go.
    slack = jnp.abs(slopes) / 100 + limit * scale_of(F, slopes, curvature) * curvature.diagonal()
    level = jnp.all(jnp.abs(slopes.sum(axis=0)) <= slack.sum(axis=0)) | (not span.intercept)
    sound = level & task.loss._convex_at(task.Y, F) & span.resolves(end.coefficients, curvature)
    return end.coefficients, Info.of(end.size, limit, end.steps)._requiring(sound)


def _conditions(coefficients: Tree, task: Task) -> Tree:
    task = task.differentiable()
    return task.span.conditions(coefficients, task.slopes(task.span.values(coefficients)))


def _inverse_jacobian(coefficients: Tree, task: Task) -> Callable[[Tree], Tree]:
    curvature = task.curvature(task.span.values(coefficients))
    return lambda rhs: task.span.solve(curvature, rhs, default_aim(task.Y.dtype) / 100, linear=True)[0]


def minimise(task: Task, offsets: jax.Array, guess: jax.Array | None) -> tuple[Pair, Info]:
    """α and the intercept. Their derivatives come from the optimality conditions."""
    coefficients, info = _descend(*lax.stop_gradient((task, offsets, guess)))
    return task.span.expand(implicit_root(_conditions, _inverse_jacobian, coefficients, task)), info
