"""Runs a user's optax optimiser from one start, under the stopping rules of the default search."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxkern._base.pytree import Tree, is_traced
from jaxkern._host.compiling import compiled
from jaxkern._host.progress import repeat
from jaxkern._tuning.search import Objective, Outcome, Point, Stopping, evaluate


class Search(NamedTuple):
    """The state of `minimise_by` between steps."""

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


@jax.custom_jvp
def _guarded(objective: Objective, position: jax.Array) -> jax.Array:
    return evaluate(objective, position).value


@_guarded.defjvp
def _guarded_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    _, value, gradient, _ = evaluate(*primals)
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
    stopping: Stopping,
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
        (value, gradient), stalled = evaluate(objective, position)[1:3], jnp.array(False)
    else:
        stalled = ~(old.value - value > stopping.least_gain)
        position, value, gradient = _choose(
            value <= old.value, (position, value, gradient), (old.position, old.value, old.gradient)
        )
        state = _choose(stalled, optimizer.init(position), state)
    converged = jnp.isfinite(value) & stopping.is_minimum(
        jnp.abs(gradient).max(initial=0), stalled, old.restarted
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


def minimise_by(
    optimizer: optax.GradientTransformation,
    objective: Objective,
    start: Tree,
    max_steps: int,
    stopping: Stopping,
    report: Callable[[Tree, Tree], None],
) -> Outcome:
    """Acts as `search.minimise`, by this optimiser."""

    def step(search: Search) -> Search:
        search = _advance(optimizer, objective, search, stopping)
        if not is_traced(search):
            report(search.best_position, search.best_value)
        return search

    start = start if isinstance(start, Point) else evaluate(objective, start)
    search = _begin(optimizer, max_steps, *start[:3], stopping.tol)
    search = search._replace(running=search.running & stopping.begins)
    search = repeat(lambda search: search.running, step, search) if start.position.size else search
    outcome = Outcome(search.best_position, search.best_value, search.history, search.steps, search.converged)
    return outcome if is_traced(outcome) else jax.device_get(outcome)
