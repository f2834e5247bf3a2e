"""Compares a run with a constant model, to judge whether it explains anything."""

import math
import warnings
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, is_traced
from jaxkern._host.compiling import compiled
from jaxkern._tuning.neighbours import with_neighbours_at
from jaxkern._tuning.objectives import Criterion, Validation, log_of_scales
from jaxkern._tuning.search import Outcome, evaluate
from jaxkern._tuning.space import in_common_units

# `tune` warns at this ratio of the targets' spreads, where the smaller has a hundredth of the larger's variance.
_UNEVEN_TARGETS = 10
# These limit the gain over a constant model that is put down to chance, in nats a row. A gain below the first never
# counts, however many rows there are, and one above the second always does.
_CHANCE_GAIN_LIMITS = 0.002, 0.04


class Verdict(NamedTuple):
    """What `warn_of` needs to know about a result."""

    explains_nothing: Tree  # whether the result scores about as a constant does
    spreads: Tree  # of the targets, if their units matter


class Baseline(NamedTuple):
    """The score of a constant model, and what is needed to compare a run with it."""

    constant: Tree  # the objective of a constant model
    by_chance: Tree  # what tuning would gain over that on pure noise
    spreads: Tree  # of the targets
    count: Tree  # the number of target values
    unit: Tree  # as for `Criterion.reported`

    @property
    def threshold(self) -> Tree:
        """The objective below which a run has beaten a constant model by more than chance."""
        return self.constant - self.by_chance


def judge(criterion: Criterion, outcome: Outcome) -> Verdict:
    """Compares the outcome with a constant model."""
    constant, by_chance, spreads, count, _ = baseline_at(criterion, outcome.position)
    gain = constant - outcome.value
    # A frozen parameter can leave the likelihood far below a constant's, yet predict well.
    small = (gain if isinstance(criterion, Validation) else abs(gain)) < by_chance
    # A large λ silences the kernel but not a mean, so then there is no constant to compare with.
    small &= criterion.has_formula_for_a_constant or criterion.space.start.trend.mean is None
    nothing = small & (spreads.max() > 0) & (count > 2)
    share_units = criterion.loss._of_residual and criterion.space.start.target_scales is None
    return Verdict(nothing, spreads if share_units else spreads[:0])


def baseline_at(criterion: Criterion, position: Tree) -> Baseline:
    baseline, extra_lam = _baseline_terms(criterion, position)
    if baseline.constant is None:
        # With its neighbours in place, the criterion runs the program that the search has compiled.
        silenced = with_neighbours_at(criterion, position)._replace(extra_lam=extra_lam)
        baseline = baseline._replace(constant=evaluate(silenced, position).value)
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
            f"The targets have very different scales, from {spreads.min():.3g} to {spreads.max():.3g}. With this "
            "loss or a frozen lam they share one kernel and λ, so tune serves the largest and may ignore the rest. "
            "Divide each column of y by its standard deviation, or tune each on its own.",
            stacklevel=4,
        )


@partial(compiled, runs="once")
def _baseline_terms(criterion: Criterion, position: jax.Array) -> tuple[Baseline, jax.Array | None]:
    """Returns the baseline and None, or if its `constant` has no formula, a λ that leaves only a constant model."""
    problem, count = criterion.space.at(position), criterion.count()
    at_optimum, problem = problem, in_common_units(problem.without_mean())
    Y, weights = problem.centred()[0], problem.entry_weights
    squares = jnp.sum(weights * Y**2, axis=0)
    # Tuning on pure noise gains about half a nat a parameter. A validation loss's logarithm changes twice as fast.
    by_chance = jnp.clip((2 + 0.75 * position.size) / count, *_CHANCE_GAIN_LIMITS) * (
        1 + isinstance(criterion, Validation)
    )
    baseline = Baseline(
        None,
        by_chance.astype(position.dtype),
        jnp.sqrt(squares / weights.sum(axis=0)),
        count,
        criterion.unit(),
    )
    if not criterion.has_formula_for_a_constant:
        return baseline, criterion.large_lam(problem)
    noise = jnp.maximum(squares.sum() / count, 0 if criterion.space.free[-1] else problem.lam)
    in_weights = jnp.log(jnp.where(weights != 0, weights, 1)).sum()
    total = (squares.sum() / noise + count * jnp.log(2 * math.pi * noise) - in_weights) / 2
    return baseline._replace(
        constant=((total + log_of_scales(at_optimum) - criterion.log_prior(at_optimum)) / count).astype(
            position.dtype
        )
    ), None
