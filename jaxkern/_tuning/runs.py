"""Searches from several starts, keeps the best run, and judges whether it explains anything.

`tune` calls three stages in turn: `begin`, `search` and `conclude`. Only `search` has no derivative.
"""

import math
import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkern._base.derivatives import Mask, select
from jaxkern._base.pytree import Tree, is_traced, take
from jaxkern._host.compiling import compiled
from jaxkern._host.padding import SMALL_ROWS
from jaxkern._host.progress import progress_bar
from jaxkern._host.user_code import UserCode
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Solver, with_centers
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.objectives import Criterion, Validation
from jaxkern._tuning.search import (
    LBFGS,
    EarlyStopping,
    Outcome,
    at_minimum,
    evaluate,
    minimise,
    minimise_on_host,
)
from jaxkern._tuning.space import Anchor, Limits
from jaxkern._tuning.starts import starts_for

# Up to this many rows, a run is cheap, so more starts are tried. It trades time against the risk of a poor optimum.
_FEW_ROWS = 512
# The `EarlyStopping.patience` of each start from the data, best first, by whether there are few rows. So four starts
# are run for few rows and two for many. More patience makes the same trade.
_PATIENCE = {True: (math.inf, 10.0, 10.0, 10.0), False: (3.0, 3.0)}
# If no run has beaten a constant model, up to this many starts are tried, each to the end. It bounds the time that is
# spent on pure noise.
_MOST_STARTS = 8
# `tune` warns at this ratio of the targets' spreads, where the smaller has a hundredth of the larger's variance.
_UNEVEN_TARGETS = 10
# These limit the gain over a constant model that is put down to chance, in nats a row. A gain below the first never
# counts, however many rows there are, and one above the second always does.
_CHANCE_GAIN_LIMITS = 0.002, 0.04


class Settings(NamedTuple):
    optimizer: optax.GradientTransformation | None
    max_steps: int
    tol: float
    progress: bool | None


class Run(NamedTuple):
    """Where one search starts, and how soon it may be stopped."""

    anchor: Anchor
    position: Tree
    patience: float  # as in `EarlyStopping`


class Verdict(NamedTuple):
    """What `warn_of` needs to know about a result."""

    explains_nothing: Tree  # whether the result scores about as a constant does
    spreads: Tree  # of the targets, if their units matter


# The runs.


def best_run(
    criterion: Criterion, anchors: Anchor | None, restart_keys: list[jax.Array], settings: Settings
) -> tuple[Anchor, Outcome]:
    """Returns the best run's start and outcome. `anchors` has a row for each start that the data suggest."""
    anchors = anchors if is_traced(anchors) else jax.device_get(anchors)
    runs, (optimizer, max_steps, tol, progress) = _runs(criterion, anchors, restart_keys), settings
    traced = is_traced((criterion, runs, tol))
    xp, useful = jnp if traced else np, chance_threshold(criterion)
    with progress_bar("tune", max_steps * len(runs), progress and not traced) as bar:

        def report(value: float) -> None:
            if not bar.disable:
                bar.set_postfix(loss=float(_reported(criterion, value)), refresh=False)
            bar.update()

        def search(best: Tree, run: Run) -> tuple[Tree, Outcome]:
            # A run may cross a plateau before it finds a signal, so none is stopped early until one has found it.
            stopping = EarlyStopping(
                xp.where(best < useful, best, np.inf).astype(run.position.dtype), run.patience
            )
            objective = anchored(criterion, run.anchor)
            if optimizer is None and not traced:
                outcome = minimise_on_host(
                    objective, np.asarray(run.position), max_steps, float(tol), report, stopping
                )
            else:
                outcome = minimise(
                    objective, run.position, max_steps, tol, report, optimizer or LBFGS, stopping
                )
            return xp.minimum(best, outcome.value if traced else float(outcome.value)), outcome

        if traced:  # one loop, so that the search compiles once
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)
            outcomes = lax.scan(search, jnp.array(jnp.inf, float), stacked)[1]
            ranks = jnp.where(outcomes.converged, outcomes.value, outcomes.value + tol)
            return take((stacked.anchor, outcomes), jnp.argmin(ranks))
        best, ends = math.inf, []
        for run in runs:
            if run.patience == 0 and best < useful:
                continue
            best, outcome = search(best, run)
            ends.append((run.anchor, outcome))
    # Of two runs that end alike, only one that converged has a derivative.
    return min(ends, key=lambda end: float(end[1].value) + tol * (not end[1].converged))


def _runs(criterion: Criterion, anchors: Anchor | None, restart_keys: list[jax.Array]) -> list[Run]:
    """Returns the runs in order. The one from the given values, and the restarts, are never stopped early."""
    space, origin = criterion.space, criterion.space.origin()
    runs = [Run(space.anchor, origin, math.inf)]
    if anchors is not None:
        patience = [*_PATIENCE[space.start.size <= _FEW_ROWS], *[0.0] * _MOST_STARTS][:_MOST_STARTS]
        rows = _ranked(criterion, anchors)
        anchors = jax.tree.map(jnp.asarray, anchors) if is_traced(rows) else anchors
        runs += [Run(take(anchors, row), origin, one) for row, one in zip(rows, patience, strict=False)]
    for key in restart_keys:
        anchor = space.anchor
        if anchors is not None:
            key, other = jax.random.split(key)
            row = jax.random.randint(other, (), 0, len(anchors.values))
            anchor = take(jax.tree.map(jnp.asarray, anchors), row)
        runs.append(Run(anchor, space._replace(anchor=anchor).scatter(key), math.inf))
    return runs


def _ranked(criterion: Criterion, anchors: Anchor) -> Tree:
    """Returns the starts' row numbers, best first. Freezing and bounds can make repeats, which go last or are cut."""
    origin = criterion.space.origin()
    if is_traced((criterion, anchors)):
        scores = lax.map(lambda anchor: _score(anchored(criterion, anchor), origin), anchors)
        repeats = jnp.tril(scores[:, None] == scores[None], -1).any(axis=1)
        return jnp.argsort(jnp.where(repeats, jnp.inf, scores))
    # For few rows, computing an unused gradient costs less than compiling a second program.
    score = _score if criterion.space.start.size > SMALL_ROWS else lambda *inputs: evaluate(*inputs)[0]
    rows = np.sort(np.unique(anchors.values, axis=0, return_index=True)[1])
    return sorted(rows, key=lambda row: float(score(anchored(criterion, take(anchors, row)), origin)))


def anchored(criterion: Criterion, anchor: Anchor) -> Criterion:
    """Returns the objective with its origin at `anchor`."""
    return criterion._replace(space=criterion.space._replace(anchor=anchor))


@compiled
def _score(criterion: Criterion, position: jax.Array) -> jax.Array:
    value = criterion(position)
    return jnp.where(jnp.isfinite(value), value, jnp.inf)


@compiled
def _reported(criterion: Criterion, value: jax.Array) -> jax.Array:
    return criterion.reported(value.astype(criterion.space.floor.dtype))


# The stages that `tune` calls.


def begin(
    sample: Problem,
    held_out: list[Problem],
    loss: Loss,
    solver: Solver,
    limits: Limits,
    prior: UserCode | None,
    *,
    kind: type[Criterion],
    free: Mask,
    rows: int,
    groups: int,
    from_data: bool,
) -> tuple[Criterion, Anchor | None]:
    """Returns the objective, anchored at the given values, and the starts that the data suggest."""
    sample = _masked(sample, loss._is_quadratic and kind is not Validation)
    starts = starts_for(sample, loss, free, limits, rows, groups, from_data)
    if (
        isinstance(solver, Nystrom) and solver.method == "pivoted"
    ):  # its pivots would jump as the kernel moves
        solver = with_centers(solver, solver._choose(lax.stop_gradient(starts.typical)))
    return kind(starts.space, loss, solver, prior, starts.zero, *held_out), starts.anchors


@partial(compiled, static_argnums=1)
def _masked_in_program(problem: Problem, is_gaussian: bool) -> Problem:
    return problem.masked() if is_gaussian else problem.masked_differentiably()


def _masked(problem: Problem, is_gaussian: bool) -> Problem:
    """Masks the rows of weight zero. A Gaussian log density has no derivative in such a weight, so none is kept."""
    return _masked_in_program(problem, is_gaussian) if problem.is_weighted else problem


def search(
    criterion: Criterion,
    anchors: Anchor | None,
    restart_keys: list[jax.Array],
    tol: float,
    *,
    settings: Settings,
) -> tuple[Anchor, Outcome, Verdict]:
    """Returns the best run's start, its outcome, and whether it explains anything. These have no derivative."""
    anchor, outcome = best_run(criterion, anchors, restart_keys, settings._replace(tol=tol))
    criterion = anchored(criterion, anchor)
    at_a_failure = criterion.prior and not is_traced(outcome) and np.isinf(float(outcome.value))
    if at_a_failure and not np.isfinite(value := criterion.log_prior(criterion.space.at(outcome.position))):
        raise ValueError(
            f"The prior is not finite where tuning starts: it is {value}. For limits, use bounds."
        )
    # Once 64-bit types are off again, JAX would narrow NumPy's arrays.
    return jax.device_put(anchor), jax.device_put(outcome), judge(criterion, outcome)


def conclude(
    criterion: Criterion, outcome: Outcome
) -> tuple[list[jax.Array], jax.Array, jax.Array, jax.Array]:
    """Returns the results at the optimum, with their derivatives by the implicit function theorem.

    They are the free parameters of the kernel and the mean, λ or each group's noise, whether any noise is at its
    lower bound, and the history of the objective.
    """
    position = outcome.position
    if is_traced(criterion):
        position = at_minimum(criterion, position, outcome.converged)
    return _read_result(criterion, position, outcome.history)


@compiled
def _read_result(
    criterion: Criterion, position: jax.Array, history: jax.Array
) -> tuple[list[jax.Array], jax.Array, jax.Array, jax.Array]:
    space = criterion.space
    process, noises = space.parameters(position)
    at_floor = jnp.any(noises < 2 * space.least_lam(process.kernel)) & space.free[-1]
    history = lax.stop_gradient(criterion).reported(history.astype(noises.dtype))
    return select(process, space.free[:-1]), noises, at_floor, history


# The comparison with a constant model.


class _Baseline(NamedTuple):
    """The score of a constant model, and what is needed to compare a run with it."""

    constant: Tree  # the objective of a constant model
    by_chance: Tree  # what tuning would gain over that on pure noise
    spreads: Tree  # of the targets
    count: Tree  # the number of target values


def chance_threshold(criterion: Criterion) -> Tree:
    """Returns the objective below which a run has beaten a constant model by more than chance."""
    baseline = _baseline(criterion, criterion.space.origin())
    return baseline.constant - baseline.by_chance


def judge(criterion: Criterion, outcome: Outcome) -> Verdict:
    """Compares the outcome with a constant model."""
    constant, by_chance, spreads, count = baseline = _baseline(criterion, outcome.position)
    traced = is_traced((baseline, outcome))
    gain = constant - (outcome.value if traced else float(outcome.value))
    # A frozen parameter can leave the likelihood far below a constant's, yet predict well.
    small = (gain if isinstance(criterion, Validation) else abs(gain)) < by_chance
    # A large λ silences the kernel but not a mean, so then there is no constant to compare with.
    small &= criterion.has_formula_for_a_constant or criterion.space.start.trend.mean is None
    nothing = small & (spreads.max() > 0) & (count > 2)
    return Verdict(nothing, spreads if criterion.loss._of_residual else spreads[:0])


def _baseline(criterion: Criterion, position: Tree) -> _Baseline:
    baseline, extra_lam = _baseline_terms(criterion, position)
    if baseline.constant is None:
        baseline = baseline._replace(constant=evaluate(criterion._replace(extra_lam=extra_lam), position)[0])
    return baseline if is_traced(baseline) else jax.device_get(baseline)


def warn_of(verdict: Verdict) -> None:
    """Warns if the result explains nothing, or if the targets' scales are far apart."""
    if is_traced(verdict):
        return
    spreads = np.asarray(verdict.spreads)[np.asarray(verdict.spreads) > 0]
    if verdict.explains_nothing:
        warnings.warn(
            "tune found nothing to explain: the model scores about as a constant does, so it takes y for noise or "
            "relates no row to another. If y does depend on X, try more rows, fewer columns, another kernel, a "
            "variance to tune (as in 1.0 * k), restarts, or a prior or bounds for the lengthscale.",
            stacklevel=4,
        )
    if len(spreads) and spreads.max() > _UNEVEN_TARGETS * spreads.min():
        warnings.warn(
            f"The targets have very different scales, from {spreads.min():.3g} to {spreads.max():.3g}. They share "
            "one kernel and λ, so tune serves the largest and may ignore the rest. Divide each column of y by its "
            "standard deviation, or tune each on its own.",
            stacklevel=4,
        )


@compiled
def _baseline_terms(criterion: Criterion, position: jax.Array) -> tuple[_Baseline, jax.Array | None]:
    """Returns the baseline and None, or if its `constant` has no formula, a λ that leaves only a constant model."""
    problem, count = criterion.space.at(position), criterion.count()
    at_optimum, problem = problem, problem.without_mean()
    Y, weights = problem.centred()[0], problem.weights
    squares = jnp.sum(weights[:, None] * Y**2, axis=0)
    # Tuning on pure noise gains about half a nat a parameter. A validation loss's logarithm changes twice as fast.
    by_chance = jnp.clip((2 + 0.75 * position.size) / count, *_CHANCE_GAIN_LIMITS) * (
        1 + isinstance(criterion, Validation)
    )
    baseline = _Baseline(None, by_chance.astype(position.dtype), jnp.sqrt(squares / weights.sum()), count)
    if not criterion.has_formula_for_a_constant:
        return baseline, criterion.large_lam(problem)
    noise = jnp.maximum(squares.sum() / count, 0 if criterion.space.free[-1] else problem.lam)
    in_weights = Y.shape[1] * jnp.log(jnp.where(weights != 0, weights, 1)).sum()
    total = (squares.sum() / noise + count * jnp.log(2 * math.pi * noise) - in_weights) / 2
    return baseline._replace(
        constant=((total - criterion.log_prior(at_optimum)) / count).astype(position.dtype)
    ), None
