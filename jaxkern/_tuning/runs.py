"""Searches from several starts, on ever more of the rows, and keeps the best run.

On concrete values the loops over runs are Python's. On traced values each is one scan, whose search compiles once.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkern._base.pytree import Tree, is_traced, take
from jaxkern._host.compiling import compiled
from jaxkern._host.padding import SMALL_ROWS
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.baseline import baseline_at
from jaxkern._tuning.information import is_worthwhile
from jaxkern._tuning.monitor import Monitor
from jaxkern._tuning.neighbours import has_neighbours, minimise_in_rounds, with_neighbours_at
from jaxkern._tuning.objectives import Criterion, InformedLikelihood, Likelihood, Validation
from jaxkern._tuning.optimisers import minimise_by
from jaxkern._tuning.search import Outcome, Stopping, evaluate, minimise, position_of, promise
from jaxkern._tuning.space import Anchor, Candidates
from jaxkern._tuning.subsets import least_power, solver_for_subset, subset_sizes, subsets

# Up to this many rows, an evaluation is cheap. So more starts are tried, and curvature would not repay its compiling.
_FEW_ROWS = 512
# The `Stopping.patience` of each start from the data, best first: on few rows, on more, and beside a run from a
# smaller subset. More starts, or more patience, trade time against the risk of a poor optimum.
_PATIENCE_FEW, _PATIENCE_MANY, _PATIENCE_LATER = (math.inf, 10.0, 10.0, 10.0), (3.0, 3.0), (1.0,)
# If no run has beaten a constant model, up to this many starts are tried, each to the end. It bounds the time that is
# spent on pure noise.
_MOST_STARTS = 8
# On a subset, each entry of the position has a Gaussian prior of this precision. A parameter that few rows cannot see
# then stays near its start, where more rows can still move it. At three units it costs under half a nat.
_TETHER = 0.1
# A run on a subset ends when a step gains less than this many nats, since more rows will move its optimum by more.
_SUBSET_GAIN = 0.03
# A run that ends this many nats behind another on a subset is not tried on all the rows. Chance seldom does as much.
_DECISIVE = 20.0


class Settings(NamedTuple):
    optimizer: optax.GradientTransformation | None
    max_steps: int
    tol: float
    monitor: Monitor


class Run(NamedTuple):
    """Where one search starts, and how soon it may be stopped."""

    anchor: Anchor
    position: Tree  # on concrete values, it may be an evaluated `Point`
    patience: Tree = math.inf  # as in `Stopping`


def best_run(
    criterion: Criterion, candidates: Candidates | None, restart_keys: list[jax.Array], settings: Settings
) -> tuple[Anchor, Outcome]:
    """Returns the start and the outcome of the best run on all the rows."""
    space = criterion.space
    given, restarts = (
        Run(space.anchor, space.origin()),
        [_restart(criterion, candidates, key) for key in restart_keys],
    )
    if candidates is None:
        return _Stage(criterion, settings, []).best_of([given, *restarts])
    # Held-out rows lie far from a cluster, and the best λ for them changes with the number of rows.
    sizes = [] if isinstance(criterion, Validation) else subset_sizes(criterion.solver, space.start.size)
    if not sizes:
        stage = _Stage(criterion, settings, [])
        order, scores = stage.ranked(candidates.anchors)
        runs = _from_starts(candidates.anchors, order, given, stage.patience)
        if len(candidates.families) > 1:  # a start's score says little of its period, if its noise is far off
            best = _best_of_each(stage.xp, candidates.families, scores)
            is_new = ~stage.xp.any(best[:, None] == order[None, : len(stage.patience)], axis=1)
            patience = stage.xp.where(is_new & (scores[best] < np.inf), _PATIENCE_MANY[0], 0.0)
            runs += _from_starts(candidates.anchors, best, given, tuple(patience))
        return stage.best_of([given, *runs, *restarts])
    finalists, fresh = _climb(criterion, candidates, given, sizes, settings)
    stage = _Stage(criterion, settings, [])
    return stage.best_of([stage.most_promising(finalists), *fresh, *restarts])


def _climb(
    criterion: Criterion, candidates: Candidates, given: Run, sizes: list[int], settings: Settings
) -> tuple[list[Run], list[Run]]:
    """Searches on subsets of these sizes. Returns the runs that may go on to all the rows, and fresh ones to follow."""
    xp = jnp if is_traced((candidates, given)) else np
    (scattered, clustered), later = (
        subsets(criterion.space.start, sizes),
        [*sizes[1:], criterion.space.start.size],
    )
    anchors = jax.tree.map(
        lambda own, rest: xp.concatenate([own[None], rest]), given.anchor, candidates.anchors
    )

    stage = _Stage(_on_subset(criterion, scattered[0]), settings, later)
    order, scores = stage.ranked(anchors)
    coarse = stage.continued([given, *_from_starts(anchors, order, given, stage.patience)])
    near = _Stage(_on_subset(criterion, clustered), settings, later, is_shown=False)
    fine = near.continued(_from_starts(anchors, near.ranked(anchors)[0], given, _PATIENCE_MANY))
    for index, subset in enumerate(scattered[1:], 1):
        # More rows may show what the fewer could not, so the best starts compete again.
        stage = _Stage(_on_subset(criterion, subset), settings, later[index:])
        order = stage.ranked(anchors, order)[0]
        coarse = stage.continued([coarse, *_from_starts(anchors, order, given, _PATIENCE_LATER)])

    # Given values that beat every start from the data may come from an earlier search on all the rows.
    finalists = [coarse, fine, given._replace(patience=xp.where(order[0] == 0, 1.0, 0.0))]
    if len(candidates.families) > 1:
        # The periodogram saw all the rows, and a weak period may need as many. So they choose among the periods.
        best = 1 + _best_of_each(xp, candidates.families, scores[1:])
        finalists += stage.contenders(_from_starts(anchors, best, given, (math.inf,) * len(best)))
    return finalists, _from_starts(anchors, order, given, _PATIENCE_LATER if len(sizes) == 1 else ())


def _best_of_each(xp: ModuleType, families: Tree, scores: Tree) -> Tree:
    return xp.argmin(xp.where(families, scores[None], np.inf), axis=1)


def anchored(criterion: Criterion, anchor: Anchor) -> Criterion:
    """Returns the objective with its origin at `anchor`."""
    return criterion._replace(space=criterion.space._replace(anchor=anchor))


def _on_subset(criterion: Criterion, subset: Problem) -> Criterion:
    return criterion._replace(
        space=criterion.space._replace(start=subset),
        solver=solver_for_subset(criterion.solver, subset.size),
        tether=np.asarray(_TETHER, criterion.tether.dtype),
    )


def _from_starts(anchors: Anchor, order: Tree, given: Run, patience: tuple[float, ...]) -> list[Run]:
    """Returns runs from the starts in this order. Those past the end of `patience` have none."""
    anchors = jax.tree.map(jnp.asarray, anchors) if is_traced(order) else anchors
    padded = [*patience, *[0.0] * len(order)]
    return [Run(take(anchors, row), given.position, one) for row, one in zip(order, padded, strict=False)]


def _restart(criterion: Criterion, candidates: Candidates | None, key: jax.Array) -> Run:
    anchor = criterion.space.anchor
    if candidates is not None:
        (key, other), anchors = jax.random.split(key), jax.tree.map(jnp.asarray, candidates.anchors)
        anchor = take(anchors, jax.random.randint(other, (), 0, len(anchors.values)))
    return Run(anchor, criterion.space._replace(anchor=anchor).scatter(key))


class _Stage:
    """The runs on one set of rows. `later` holds the sizes still to come, so it is empty for all the rows."""

    def __init__(
        self, criterion: Criterion, settings: Settings, later: list[int], is_shown: bool = True
    ) -> None:
        self.settings, self.later, self.is_shown = settings, later, is_shown
        self.optimizer = None if later else settings.optimizer
        self.baseline = baseline_at(criterion, criterion.space.origin())
        self.xp = jnp if is_traced((criterion, self.baseline, settings.tol)) else np
        self.criterion = criterion if self.optimizer else _with_curvature(criterion)
        if self.xp is np and is_shown:
            rows = int(self.baseline.count) * criterion.space.start.size // criterion.space.start.y.size
            power, has_curvature = least_power(criterion.solver), self.criterion.has_curvature
            settings.monitor.begin_size(rows, later, power, float(self.baseline.unit), has_curvature)

    @property
    def patience(self) -> tuple[float, ...]:
        """That of the data's best starts, where no run comes from a smaller subset."""
        return _PATIENCE_FEW if self.criterion.space.start.size <= _FEW_ROWS else _PATIENCE_MANY

    def ranked(self, anchors: Anchor, among: Tree = None) -> tuple[Tree, Tree]:
        """Returns the row numbers of the best starts, best first, and the scores of all.

        Repeats, as freezing and bounds make, get an infinite score.
        """
        xp, space = self.xp, self.criterion.space
        among = xp.arange(len(anchors.values)) if among is None else among
        anchors = take(jax.tree.map(xp.asarray, anchors), among)
        is_new = ~xp.tril(xp.all(anchors.values[:, None] == anchors.values[None], axis=2), -1).any(axis=1)
        # For few rows, computing an unused gradient costs less than compiling a second program.
        score = (
            _score if xp is jnp or space.start.size > SMALL_ROWS else lambda *inputs: evaluate(*inputs).value
        )
        scores = self._each(
            lambda anchor: score(self._starting(anchor, space.origin()), space.origin()), anchors, is_new
        )
        return among[xp.argsort(scores, stable=True)[:_MOST_STARTS]], scores

    def most_promising(self, runs: list[Run]) -> Run:
        """Evaluates the runs that have any patience, and returns the one that should end lowest."""
        xp, stacked, points = self.xp, self._stacked(runs), {}

        def forecast(index: Tree) -> Tree:
            objective = self._starting(take(stacked.anchor, index), stacked.position[index])
            point = evaluate(objective, stacked.position[index])
            if xp is np:
                point = points[index] = jax.device_get(point)
                self._report(objective, point.position, point.value)
            return point.value - promise(xp, point)

        best = xp.argmin(self._each(forecast, xp.arange(len(runs)), stacked.patience > 0))
        return Run(take(stacked.anchor, best), points[best] if xp is np else stacked.position[best])

    def best_of(self, runs: list[Run]) -> tuple[Anchor, Outcome]:
        """Makes the runs, and returns the best one's start and outcome."""
        anchors, outcomes = self._ends(runs)
        # Of two runs that end alike, only one that converged has a derivative.
        ranks = self.xp.where(outcomes.converged, outcomes.value, outcomes.value + self.settings.tol)
        return take((anchors, outcomes), self.xp.argmin(ranks))

    def continued(self, runs: list[Run]) -> Run:
        """Makes the runs, and returns the best one, to go on with on more rows."""
        anchor, outcome = self.best_of(runs)
        return Run(anchor, self.criterion.space._replace(anchor=anchor).revived(self.xp, outcome.position))

    def contenders(self, runs: list[Run]) -> list[Run]:
        """Makes the runs, and returns them from where they ended. Those that ended far behind have no patience."""
        anchors, outcomes = self._ends(runs)
        behind = (outcomes.value - outcomes.value.min()) * self.baseline.count.astype(outcomes.value.dtype)
        ends = Run(anchors, outcomes.position, self.xp.where(behind < _DECISIVE, 1.0, 0.0))
        return [take(ends, row) for row in range(len(runs))]

    def _ends(self, runs: list[Run]) -> tuple[Anchor, Outcome]:
        """Makes the runs in turn, and returns their starts and outcomes, stacked."""
        xp, (_, max_steps, tol, _), dtype = self.xp, self.settings, self.criterion.space.origin().dtype
        least_gain = _SUBSET_GAIN / self.baseline.count.astype(dtype) if self.later else tol / 100
        tol = xp.maximum(tol, least_gain) if self.later else tol
        own: Tree = minimise_in_rounds if has_neighbours(self.criterion) else minimise

        def stopping(best: Tree, run: Run) -> Stopping:
            # A run may cross a plateau before it finds a signal, so none is stopped early until one has found it.
            rival = xp.where(best < self.baseline.threshold, best, np.inf)
            return Stopping(*(xp.asarray(one, dtype) for one in (tol, least_gain, rival, run.patience)))

        def search(best: Tree, run: Run) -> tuple[Tree, Outcome]:
            objective = anchored(self.criterion, run.anchor)
            report = partial(self._report, objective)
            inputs = run.position, max_steps, stopping(best, run), report
            if self.optimizer is None:
                outcome = own(objective, *inputs)
            else:
                outcome = minimise_by(
                    self.optimizer, self._starting(run.anchor, position_of(run.position)), *inputs
                )
            return xp.minimum(best, outcome.value), outcome

        best, ends = xp.asarray(np.inf, dtype), []
        if xp is jnp:
            stacked = self._stacked(runs)
            return stacked.anchor, lax.scan(search, best, stacked)[1]
        for run in runs:
            if stopping(best, run).begins:
                best, outcome = search(best, jax.device_get(run))
                ends.append((run.anchor, outcome))
        return self._stacked(ends)

    def _starting(self, anchor: Anchor, position: Tree) -> Criterion:
        return with_neighbours_at(anchored(self.criterion, anchor), position)

    def _report(self, objective: Criterion, position: Tree, value: Tree) -> None:
        self.settings.monitor.report(objective, position, value, keep=self.is_shown)

    def _stacked(self, items: list[Tree]) -> Tree:
        return jax.tree.map(lambda *leaves: self.xp.stack(leaves), *items)

    def _each(self, fn: Callable[[Tree], Tree], items: Tree, needed: Tree) -> Tree:
        """Returns the number that `fn` gives for each row of `items`, or infinity where it is not `needed`."""
        if self.xp is jnp:
            return jnp.where(needed, lax.map(fn, items), jnp.inf)
        return np.array([float(fn(take(items, row))) if one else np.inf for row, one in enumerate(needed)])


def _with_curvature(criterion: Criterion) -> Criterion:
    """Returns the objective with its average information, where it has one and that saves time."""
    is_gaussian = type(criterion) is Likelihood and criterion.loss._is_quadratic
    if (
        is_gaussian
        and criterion.space.start.size > _FEW_ROWS
        and is_worthwhile(criterion.solver, criterion.space)
    ):
        return InformedLikelihood(**vars(criterion))
    return criterion


@partial(compiled, runs="few times")
def _score(criterion: Criterion, position: jax.Array) -> jax.Array:
    value = criterion(position)
    return jnp.where(jnp.isfinite(value), value, jnp.inf)
