"""Minimises an objective from one start, by an optax optimiser or by SciPy's L-BFGS, with the same stopping rules.

On concrete values the loop runs in Python, so that Ctrl-C works. On traced values it is compiled.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from scipy.optimize import OptimizeResult, minimize

from jaxkern._base.info import nan_derivatives_unless
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._host.compiling import compiled
from jaxkern._host.progress import repeat
from jaxkern._linalg.implicit import implicit_root

Objective = Callable[[jax.Array], jax.Array]  # It must also be a pytree.

# L-BFGS remembers `MEMORY` steps, twice SciPy's default, which costs little beside a fit. A line search tries at most
# `LINE_SEARCH_STEPS` points. Each is a fit, so this bounds the cost of a search that fails.
MEMORY, LINE_SEARCH_STEPS = 20, 12
LBFGS = optax.lbfgs(
    memory_size=MEMORY,
    linesearch=optax.scale_by_zoom_linesearch(
        max_linesearch_steps=LINE_SEARCH_STEPS, initial_guess_strategy="one"
    ),
)

# After a stalled step, a gradient within this many tolerances has converged. A larger one clears the optimiser's
# memory. The factor trades needless restarts against stopping short.
_FLAT = 100
# If the step down the gradient then stalls too, a slope up to this is put down to rounding, and has converged. A
# larger limit would pass more failed line searches as minima.
_NOISY_SLOPE = 0.03
# `EarlyStopping` measures progress over this many steps, so that one slow step does not end a run.
_RECENT_STEPS = 5


def has_stalled(before: Tree, after: Tree, tol: float) -> Tree:
    """Returns whether a step gained next to nothing, as on a plateau, at the level of rounding, or after a failure."""
    return (before - after > tol / 100) ^ True  # as `not`, for numbers and traced arrays alike


def is_minimum(slope: Tree, stalled: Tree, restarted: Tree, tol: float) -> Tree:
    """Returns whether a search has converged. `slope` is the gradient's largest absolute entry."""
    nearly_flat = (restarted & (slope <= _NOISY_SLOPE)) | ((restarted ^ True) & (slope <= _FLAT * tol))
    return (slope <= tol) | (stalled & nearly_flat)


class EarlyStopping(NamedTuple):
    """Stops a run if `patience` times the gain of its last few steps would not bring it down to `value`.

    A run with a patience of zero does not begin unless `value` is infinite.
    """

    value: Tree = math.inf
    patience: Tree = 0.0

    def is_out_of_reach(self, history: Tree, steps: Tree) -> Tree:
        now, before = history[steps], history[(steps - _RECENT_STEPS) % (steps + 1)]
        return (steps > _RECENT_STEPS) & (now - self.value > self.patience * abs(before - now))


NO_EARLY_STOPPING = EarlyStopping()


class Outcome(NamedTuple):
    """How a run ended."""

    position: Tree  # the best seen
    value: Tree
    history: Tree  # the last value fills the steps not taken
    steps: Tree
    converged: Tree


class Search(NamedTuple):
    """The state of `minimise` between steps."""

    position: jax.Array
    value: jax.Array
    gradient: jax.Array
    optimizer_state: optax.OptState
    best_position: jax.Array
    best_value: jax.Array
    history: jax.Array
    steps: jax.Array
    converged: jax.Array
    running: jax.Array
    restarted: jax.Array  # whether the optimiser's memory was cleared after the last step


@compiled
def evaluate(objective: Objective, position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the value and the gradient. A failure gives an infinite value, from which a line search backs away."""
    value, gradient = jax.value_and_grad(objective)(position)
    ok = jnp.isfinite(value) & jnp.isfinite(gradient).all()
    return jnp.where(ok, value, jnp.inf).astype(position.dtype), jnp.where(ok, gradient, 0)


@jax.custom_jvp
def _guarded(objective: Objective, position: jax.Array) -> jax.Array:
    return evaluate(objective, position)[0]


@_guarded.defjvp
def _guarded_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    value, gradient = evaluate(*primals)
    return value, jnp.sum(gradient * tangents[1])


@partial(compiled, static_argnums=(0, 1))
def _begin(
    optimizer: optax.GradientTransformation,
    max_steps: int,
    position: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
    tol: float,
) -> Search:
    converged = jnp.isfinite(value) & jnp.all(jnp.abs(gradient) <= tol)
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), optimizer.init(position))  # no weak types
    history, running = jnp.full(max_steps + 1, value), jnp.isfinite(value) & ~converged & (max_steps > 0)
    return Search(
        position,
        value,
        gradient,
        state,
        position,
        value,
        history,
        jnp.int32(0),
        converged,
        running,
        jnp.array(True),
    )


@partial(compiled, static_argnums=0)
def _advance(
    optimizer: optax.GradientTransformation,
    objective: Objective,
    old: Search,
    tol: float,
    stopping: EarlyStopping,
) -> Search:
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        updates, state = optax.with_extra_args_support(optimizer).update(
            old.gradient,
            old.optimizer_state,
            old.position,
            value=old.value,
            grad=old.gradient,
            value_fn=partial(_guarded, objective),
        )
    state = jax.tree.map(lambda new, was: jnp.asarray(new, was.dtype), state, old.optimizer_state)
    position, steps = old.position + updates, old.steps + 1
    value, gradient = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
    if value is None or gradient is None:  # the optimiser has no line search
        (value, gradient), stalled = evaluate(objective, position), jnp.array(False)
    else:
        stalled = has_stalled(old.value, value, tol)
        position, value, gradient = _choose(
            value <= old.value, (position, value, gradient), (old.position, old.value, old.gradient)
        )
        state = _choose(stalled, optimizer.init(position), state)
    converged = jnp.isfinite(value) & is_minimum(
        jnp.abs(gradient).max(initial=0), stalled, old.restarted, tol
    )
    better = value < old.best_value
    history = jnp.where(jnp.arange(len(old.history), dtype=steps.dtype) >= steps, value, old.history)
    stuck = (stalled & old.restarted) | stopping.is_out_of_reach(history, steps)
    return Search(
        position,
        value,
        gradient,
        state,
        jnp.where(better, position, old.best_position),
        jnp.where(better, value, old.best_value),
        history,
        steps,
        converged,
        jnp.isfinite(value) & ~converged & ~stuck & (steps < len(old.history) - 1),
        stalled,
    )


def _choose(condition: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, jnp.asarray(a, b.dtype), b), chosen, otherwise)


def minimise(
    objective: Objective,
    position: jax.Array,
    max_steps: int,
    tol: float,
    report: Callable[[float], None],
    optimizer: optax.GradientTransformation,
    stopping: EarlyStopping = NO_EARLY_STOPPING,
) -> Outcome:
    """Runs an optax optimiser from `position`. On concrete values, `report` gets the best value after each step."""

    def step(search: Search) -> Search:
        search = _advance(optimizer, objective, search, tol, stopping)
        if not is_traced(search):
            report(float(search.best_value))
        return search

    search = _begin(optimizer, max_steps, position, *evaluate(objective, position), tol)
    if is_traced(stopping):
        search = search._replace(
            running=search.running & ((stopping.patience > 0) | jnp.isinf(stopping.value))
        )
    search = repeat(lambda search: search.running, step, search) if position.size else search
    return Outcome(search.best_position, search.best_value, search.history, search.steps, search.converged)


def minimise_on_host(
    objective: Objective,
    start: np.ndarray,
    max_steps: int,
    tol: float,
    report: Callable[[float], None],
    stopping: EarlyStopping,
) -> Outcome:
    """Does as `minimise` does, but by SciPy's L-BFGS, which needs no compiling. The outcome holds NumPy's arrays."""
    position = start.astype(float)

    @functools.lru_cache(LINE_SEARCH_STEPS + 2)
    def evaluated(packed: bytes) -> tuple[float, np.ndarray]:
        value, gradient = jax.device_get(evaluate(objective, np.frombuffer(packed, start.dtype)))
        return float(value), gradient

    def at(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluated(point.astype(start.dtype).tobytes())
        return value, gradient.astype(float)

    def finite_at(point: np.ndarray) -> tuple[float, np.ndarray]:
        """The line search interpolates, so a failure is shown to it as a rise."""
        value, gradient = at(point)
        return history[-1] + 1 if np.isinf(value) else value, gradient

    def stalled_since(length: int) -> bool:
        return len(history) > length and has_stalled(history[-2], history[-1], tol)

    def accept(intermediate_result: OptimizeResult) -> None:
        nonlocal position
        value = at(intermediate_result.x)[0]
        if value <= history[-1]:
            position = intermediate_result.x.copy()
        history.append(min(value, history[-1]))
        report(history[-1])
        if has_stalled(history[-2], history[-1], tol) or stopping.is_out_of_reach(history, len(history) - 1):
            raise StopIteration

    history = [at(start)[0]]
    converged = np.isfinite(history[0]) and np.all(np.abs(at(start)[1]) <= tol)
    settings = {"maxcor": MEMORY, "maxls": LINE_SEARCH_STEPS, "maxfun": np.inf, "gtol": tol, "ftol": 0}
    while np.isfinite(history[0]) and not converged and len(history) <= max_steps:
        before = len(history)  # each run starts down the gradient, with its memory clear
        options = settings | {"maxiter": max_steps + 1 - before}
        minimize(finite_at, position, method="L-BFGS-B", jac=True, callback=accept, options=options)
        slope = np.abs(at(position)[1]).max()
        if slope > tol and len(history) <= max_steps and not stalled_since(before):
            history.append(history[-1])  # a line search failed
        stalled_at_once = stalled_since(before) and len(history) == before + 1
        converged = is_minimum(slope, stalled_since(before), stalled_at_once, tol)
        if stalled_at_once or stopping.is_out_of_reach(history, len(history) - 1):
            break
    values = np.pad(history, (0, max_steps + 1 - len(history)), "edge").astype(start.dtype)
    return Outcome(
        position.astype(start.dtype), values[-1], values, np.int32(len(history) - 1), np.bool(converged)
    )


def _gradient(position: jax.Array, objective: Objective) -> jax.Array:
    return jax.grad(objective)(position)


def _inverse_hessian(position: jax.Array, objective: Objective) -> Callable[[jax.Array], jax.Array]:
    """Returns a product with the Hessian's pseudo-inverse, so that a parameter with no effect does not move."""
    _, times = jax.linearize(partial(_gradient, objective=objective), position)
    hessian = lax.map(times, jnp.eye(len(position), dtype=position.dtype))
    values, vectors = jnp.linalg.eigh(hessian)
    gains = jnp.where(jnp.abs(values) > 1e-5 * jnp.abs(values).max(), 1 / values, 0)
    return partial(matmul, matmul(vectors * gains[None], vectors.T))


@compiled
def at_minimum(objective: Objective, position: jax.Array, converged: jax.Array) -> jax.Array:
    """Returns the position, with the derivative in the objective's data that keeps it a minimum."""
    if not position.size:
        return position
    return nan_derivatives_unless(converged, implicit_root(_gradient, _inverse_hessian, position, objective))
