"""Minimises an objective from one start, by L-BFGS on top of whatever curvature the objective knows.

Each turn of the loop evaluates one point, so an accelerator waits for the host once a turn. The arithmetic between
evaluations is written once, for `xp`. That is NumPy on concrete values, which compiles nothing and lets Ctrl-C work,
and `jax.numpy` on traced ones. The names are those of Nocedal and Wright, Numerical Optimization, chapters 3, 7 and 18.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Pytree, Tree, all_finite, is_traced
from jaxkern._host.compiling import compiled

# L-BFGS remembers this many steps, which costs little beside a fit. It needs few beside the objective's own curvature,
# and older ones would only describe where the search no longer is.
_MEMORY, _MEMORY_WITH_CURVATURE = 30, 3
# No entry of a step exceeds this, or twice the largest of the step before. Further out, a quadratic is a poor model of
# a function of logarithms.
_RADIUS = 2.0
# Armijo's share of the predicted gain that a step must reach, and Powell's least share of the predicted curvature.
_ARMIJO, _POWELL = 1e-4, 0.2
# A line search ends after this many points. Each is a fit, so this bounds the cost of a search that fails.
_LINE_SEARCH_STEPS = 12
# After a stalled step, a gradient within this many tolerances has converged. A larger one clears the optimiser's
# memory. The factor trades needless restarts against stopping short.
_FLAT = 100
# If the step down the gradient then stalls too, a slope up to this is put down to rounding, and has converged. A
# larger limit would pass more failed line searches as minima.
_NOISY_SLOPE = 0.03
# Early stopping measures progress over this many steps, so that one slow step does not end a run.
_RECENT_STEPS = 5


class Objective(Pytree):
    """A function of a vector, to be minimised."""

    has_curvature: ClassVar[bool] = False

    def __call__(self, position: jax.Array) -> jax.Array:
        raise NotImplementedError

    def derivatives(self, position: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """Returns the value, the gradient, and if it `has_curvature`, an estimate of the Hessian."""
        return *jax.value_and_grad(self)(position), None


class Point(NamedTuple):
    """A position, with the objective there. A failure has an infinite value, from which a search backs away."""

    position: Tree
    value: Tree
    gradient: Tree
    curvature: Tree  # a positive semi-definite estimate of the Hessian, or None


def position_of(start: Tree) -> Tree:
    return start.position if isinstance(start, Point) else start


@partial(compiled, runs="few times")
def evaluate(objective: Objective, position: jax.Array) -> Point:
    value, gradient, curvature = objective.derivatives(position)
    ok = all_finite((value, gradient, curvature))
    slopes = jax.tree.map(lambda part: jnp.where(ok, part, 0), (gradient, curvature))
    return Point(position, jnp.where(ok, value, jnp.inf).astype(position.dtype), *slopes)


class Stopping(NamedTuple):
    """When a run ends, short of its last step.

    It stops early if `patience` times the gain of its last few steps would not bring it down to `rival`. A run with a
    patience of zero does not begin unless `rival` is infinite.
    """

    tol: Tree  # for the gradient's largest entry
    least_gain: Tree  # a step that gains less has stalled
    rival: Tree = math.inf
    patience: Tree = 1.0
    steps_taken: Tree = 0  # by earlier rounds of the same run

    @property
    def begins(self) -> Tree:
        return (self.patience > 0) | (self.rival == math.inf)

    def is_minimum(self, slope: Tree, stalled: Tree, restarted: Tree) -> Tree:
        """Returns whether a search has converged. `slope` is the gradient's largest absolute entry."""
        nearly_flat = (slope <= _FLAT * self.tol) | (restarted & (slope <= _NOISY_SLOPE))
        return (slope <= self.tol) | (stalled & nearly_flat)

    def is_out_of_reach(self, history: Tree, steps: Tree) -> Tree:
        now, before = history[steps], history[(steps - _RECENT_STEPS) % (steps + 1)]
        return (steps > _RECENT_STEPS) & (now - self.rival > self.patience * abs(before - now))


class Outcome(NamedTuple):
    """How a run ended."""

    position: Tree  # the best seen
    value: Tree
    history: Tree  # the last value fills the steps not taken
    steps: Tree
    converged: Tree


class Search(NamedTuple):
    """The state of `minimise` between evaluations."""

    best: Point
    step: Tree  # from there to the point that is evaluated next
    length: Tree  # the step is this many times the quasi-Newton one
    backtracks: Tree  # how many points of this line search have failed
    S: Tree  # the latest steps, oldest first, and zero where there are none yet
    Y: Tree  # the changes in the gradient over them
    history: Tree
    steps: Tree  # it is −1 until the start has been evaluated
    converged: Tree
    running: Tree


def minimise(
    objective: Objective,
    start: Tree,
    max_steps: int,
    stopping: Stopping,
    report: Callable[[Tree, Tree], None],
) -> Outcome:
    """Searches from `start`, which is a position or an evaluated `Point`.

    On concrete values, `report` gets the best position and its value after each evaluation.
    """
    xp = jnp if is_traced((objective, start, stopping)) else np
    advance = partial(_advance, xp, stopping=stopping)

    def turn(search: Search) -> Search:
        point = evaluate(objective, search.best.position + search.step)
        return advance(search, point if xp is jnp else jax.device_get(point))

    search = _before_start(xp, position_of(start), objective.has_curvature, max_steps, stopping)
    with np.errstate(all="ignore"):  # a failure has an infinite value
        search = advance(search, start) if isinstance(start, Point) else search
        if xp is jnp:
            search = lax.while_loop(lambda search: search.running, turn, search)
        while xp is np and search.running:
            search = turn(search)
            report(search.best.position, search.best.value)
    return Outcome(search.best.position, search.best.value, search.history, search.steps, search.converged)


def _before_start(
    xp: ModuleType, position: Tree, has_curvature: bool, max_steps: int, stopping: Stopping
) -> Search:
    size, zeros = len(position), partial(xp.zeros, dtype=position.dtype)
    nowhere = Point(position, zeros(()) + np.inf, zeros(size), zeros((size, size)) if has_curvature else None)
    memory = zeros((_MEMORY_WITH_CURVATURE if has_curvature else _MEMORY, size))
    history, counts = zeros(max_steps + 1) + np.inf, xp.array([0, -1], np.int32)
    flags = xp.array(False), xp.array(stopping.begins)
    return Search(nowhere, zeros(size), zeros(()), counts[0], memory, memory, history, counts[1], *flags)


def _advance(xp: ModuleType, old: Search, new: Point, stopping: Stopping) -> Search:
    """Takes in the point at the end of `old.step`, and proposes the next step."""
    s, is_first = old.step, old.steps < 0
    slope, gain = xp.sum(old.best.gradient * s), old.best.value - new.value
    accepted = is_first | (gain >= -_ARMIJO * slope)
    # The minimum of the parabola through what is known, as a share of the step.
    shorter = xp.clip(xp.nan_to_num(slope / (2 * (gain + slope))), 0.1, 0.5)
    failed = ~accepted & (
        (-slope * shorter <= stopping.least_gain) | (old.backtracks + 1 >= _LINE_SEARCH_STEPS)
    )
    # A small gain at the end of a step that is still steep, as on a plateau, calls for longer steps.
    is_steep = (old.backtracks == 0) & (xp.sum(new.gradient * s) < 0.9 * slope)
    stalled = failed | (accepted & (gain <= stopping.least_gain) & ~is_steep)
    restarted = ~is_first & ~xp.any(old.S != 0)

    def chosen(condition: Tree, first: Tree, second: Tree) -> Tree:
        return jax.tree.map(partial(xp.where, condition), first, second)

    best = chosen(accepted, new, old.best)
    pair = s, _damped(xp, s, new.gradient - old.best.gradient, -old.length * old.best.gradient)
    S, Y = (
        xp.where(stalled, 0, xp.where(accepted & ~is_first, xp.concatenate([rows[1:], one[None]]), rows))
        for rows, one in zip((old.S, old.Y), pair, strict=True)
    )
    radius = xp.maximum(_RADIUS, 2 * xp.abs(s).max(initial=0))
    direction = _quasi_newton_step(xp, best, S, Y, radius)
    length = xp.minimum(1, radius / xp.abs(direction).max(initial=0))
    moved = accepted | failed
    step, length = chosen(moved, (length * direction, length), (shorter * s, shorter * old.length))

    steps = old.steps + moved.astype(np.int32)
    history = xp.where(xp.arange(len(old.history), dtype=np.int32) >= steps, best.value, old.history)
    # Curvature says how much is left to gain, so no step need be spent to find that out.
    would_stall = (
        moved & (best.curvature is not None) & (-xp.sum(best.gradient * direction) / 2 <= stopping.tol)
    )
    converged = xp.isfinite(best.value) & stopping.is_minimum(
        xp.abs(best.gradient).max(initial=0), stalled | would_stall, stalled & restarted
    )
    stuck = ~xp.isfinite(best.value) | (stalled & restarted) | stopping.is_out_of_reach(history, steps)
    backtracks = xp.where(moved, 0, old.backtracks + 1)
    running = ~converged & ~stuck & (steps + stopping.steps_taken < len(history) - 1)
    return Search(best, step, length, backtracks, S, Y, history, steps, converged, running)


def _damped(xp: ModuleType, s: Tree, y: Tree, Bs: Tree) -> Tree:
    """Returns y moved towards the model's own B s, until it shows enough curvature. So steps grow on a plateau."""
    measured, predicted = xp.sum(s * y), xp.sum(s * Bs)
    share = xp.where(measured < _POWELL * predicted, (1 - _POWELL) * predicted / (predicted - measured), 1)
    return share * y + (1 - share) * Bs


def promise(xp: ModuleType, point: Point) -> Tree:
    """Returns the gain that the point's own curvature predicts, or zero if it has none."""
    if point.curvature is None:
        return xp.zeros_like(point.value)
    none = xp.zeros((1, len(point.gradient)), point.gradient.dtype)
    return -xp.sum(point.gradient * _quasi_newton_step(xp, point, none, none, _RADIUS)) / 2


def _quasi_newton_step(xp: ModuleType, point: Point, S: Tree, Y: Tree, radius: Tree) -> Tree:
    """Returns −H g, by the two-loop recursion, in which each loop is one triangular solve."""
    times = partial(xp.matmul, precision="highest") if xp is jnp else xp.matmul
    g, products = point.gradient, times(S, Y.T)
    sy = xp.where(xp.diagonal(products) > 0, xp.diagonal(products), 1)
    R = xp.triu(products, 1) + xp.diag(sy)
    alpha = xp.linalg.solve(R, times(S, g))
    q = g - times(alpha, Y)
    if point.curvature is None:
        yy = xp.sum(Y[-1] ** 2)
        r = q * xp.where(yy > 0, sy[-1] / yy, 1 / xp.sqrt(xp.sum(g**2) + np.finfo(g.dtype).tiny))
    else:
        # This damping keeps a parameter of little curvature within the radius, and vanishes at the minimum.
        diagonal = xp.diagonal(point.curvature)
        damping = xp.abs(g) / radius + np.finfo(g.dtype).eps ** 0.5 * diagonal + np.finfo(g.dtype).eps
        r = xp.linalg.solve(point.curvature + xp.diag(damping), q)
    return -r - times(xp.linalg.solve(R.T, sy * alpha - times(Y, r)), S)
