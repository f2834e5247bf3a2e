"""The three stages that `tune` calls in turn: `begin`, `search` and `conclude`. Only `search` has no derivative."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.derivatives import select
from jaxkern._base.pytree import is_traced
from jaxkern._host.compiling import compiled
from jaxkern._host.user_code import UserCode
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Solver, with_centers
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.baseline import Verdict, judge
from jaxkern._tuning.objectives import Criterion, Validation
from jaxkern._tuning.optimum import at_minimum
from jaxkern._tuning.runs import Settings, anchored, best_run
from jaxkern._tuning.search import Outcome
from jaxkern._tuning.space import Anchor, Candidates, Limits
from jaxkern._tuning.starts import Layout, starts_for


def begin(
    sample: Problem,
    held_out: list[Problem],
    loss: Loss,
    solver: Solver,
    limits: Limits,
    prior: UserCode | None,
    *,
    kind: type[Criterion],
    layout: Layout,
    rows: int,
    from_data: bool,
) -> tuple[Criterion, Candidates | None]:
    """Returns the objective, anchored at the given values, and the starts that the data suggest."""
    sample = _masked(sample, loss._is_quadratic and kind is not Validation)
    starts = starts_for(sample, loss, limits, layout, rows, from_data)
    # Nyström's pivots would jump as the kernel moves, so they are chosen once.
    if isinstance(solver, Nystrom) and solver.method == "pivoted":
        solver = with_centers(solver, solver._choose(lax.stop_gradient(starts.typical)))
    return kind(starts.space, loss, solver, prior, starts.zero, starts.zero, *held_out), starts.candidates


@partial(compiled, static_argnums=1, runs="once")
def _masked_in_program(problem: Problem, is_gaussian: bool) -> Problem:
    return problem.masked() if is_gaussian else problem.masked_differentiably()


def _masked(problem: Problem, is_gaussian: bool) -> Problem:
    """Masks the rows of weight zero. A Gaussian log density has no derivative in such a weight, so none is kept."""
    return _masked_in_program(problem, is_gaussian) if problem.is_weighted else problem


def search(
    criterion: Criterion,
    candidates: Candidates | None,
    restart_keys: list[jax.Array],
    tol: float,
    *,
    settings: Settings,
) -> tuple[Anchor, Outcome, Verdict]:
    """Returns the best run's start, its outcome, and whether it explains anything. These have no derivative."""
    candidates = candidates if is_traced(candidates) else jax.device_get(candidates)
    anchor, outcome = best_run(criterion, candidates, restart_keys, settings._replace(tol=tol))
    criterion = anchored(criterion, anchor)
    at_a_failure = criterion.prior and not is_traced(outcome) and np.isinf(float(outcome.value))
    if at_a_failure and not np.isfinite(value := criterion.log_prior(criterion.space.at(outcome.position))):
        raise ValueError(
            f"The prior is not finite where tuning starts: it is {value}. For limits, use bounds."
        )
    # Once 64-bit types are off again, JAX would narrow NumPy's arrays.
    return jax.device_put(anchor), jax.device_put(outcome), judge(criterion, outcome)


class Result(NamedTuple):
    """The parameters at a position."""

    leaves: list[jax.Array]  # the free ones of the kernel, the likelihood and the mean
    noises: jax.Array  # λ, or one for each group
    target_scales: jax.Array | None
    at_floor: jax.Array  # whether any noise is at its lower bound
    history: jax.Array  # in the units of `Trace.loss`


def conclude(criterion: Criterion, outcome: Outcome) -> Result:
    """Returns the result at the optimum, with its derivatives by the implicit function theorem."""
    position = outcome.position
    if is_traced(criterion):
        position = at_minimum(criterion, position, outcome.converged)
    return result_at(criterion, position, outcome.history)


@partial(compiled, runs="once")
def result_at(criterion: Criterion, position: jax.Array, history: jax.Array) -> Result:
    space = criterion.space
    tunable, noises = space.parameters(position)
    at_floor = jnp.any(noises < 2 * space.least_lam(tunable.kernel)) & space.free[-1]
    history = criterion.reported(jnp, history.astype(noises.dtype), lax.stop_gradient(criterion).unit())
    return Result(
        select(tunable, space.free[:-1]), noises, space.at(position).target_scales, at_floor, history
    )
