"""Holds `Vecchia`'s neighbours fixed during a search, so that its objective is smooth, and then finds them again."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Tree, is_traced
from jaxkern._host.compiling import compiled
from jaxkern._solvers.vecchia import Vecchia, with_neighbours
from jaxkern._tuning.objectives import Criterion
from jaxkern._tuning.search import Outcome, Stopping, minimise, position_of

# A search finds its neighbours up to this many times. They change little after the second.
_ROUNDS = 3


def has_neighbours(criterion: Criterion) -> bool:
    return isinstance(criterion.solver, Vecchia)


def with_neighbours_at(criterion: Criterion, position: Tree) -> Criterion:
    """Returns the objective, with any neighbours fixed as they are at this position."""
    if not has_neighbours(criterion):
        return criterion
    return criterion._replace(solver=_found(criterion, position))


@partial(compiled, runs="few times")
def _found(criterion: Criterion, position: jax.Array) -> Vecchia:
    assert isinstance(criterion.solver, Vecchia)
    return with_neighbours(criterion.solver, criterion.space.at(position))


def minimise_in_rounds(
    criterion: Criterion,
    start: Tree,
    max_steps: int,
    stopping: Stopping,
    report: Callable[[Tree, Tree], None],
) -> Outcome:
    """Acts as `minimise`, and goes on from where that ends with the neighbours that hold there."""
    position = position_of(start)
    xp = jnp if is_traced((criterion, start, stopping)) else np

    def one_round(objective: Criterion, start: Tree, so_far: Outcome) -> Outcome:
        new = minimise(objective, start, max_steps, stopping._replace(steps_taken=so_far.steps), report)
        since = xp.arange(max_steps + 1, dtype=np.int32) - so_far.steps
        history = xp.where(since < 0, so_far.history, new.history[xp.maximum(since, 0)])
        return new._replace(history=history, steps=so_far.steps + xp.maximum(new.steps, 0))

    unknown = xp.full(max_steps + 1, np.inf, position.dtype)
    outcome = Outcome(position, unknown[0], unknown, xp.array(0, np.int32), xp.array(False))
    if xp is jnp:
        return lax.fori_loop(
            0,
            _ROUNDS,
            lambda _, old: one_round(with_neighbours_at(criterion, old.position), old.position, old),
            outcome,
        )
    graph = None
    for _ in range(_ROUNDS):
        objective = with_neighbours_at(criterion, outcome.position)
        before, graph = graph, jax.tree.leaves(objective.solver)
        if before is not None and all(map(np.array_equal, before, graph)):
            break
        outcome = one_round(objective, start if before is None else outcome.position, outcome)
    return outcome
