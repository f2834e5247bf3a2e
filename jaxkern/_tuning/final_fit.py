"""The fit of all rows where a search ended, which may need a larger λ than the search found."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.loops import repeat
from jaxkern._base.pytree import is_traced
from jaxkern._base.user_code import compiled
from jaxkern._fitting.model import Model, solve_model
from jaxkern._kernels.base import Kernel
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Solver
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.objectives import Criterion
from jaxkern._tuning.search import Outcome, at_minimum
from jaxkern._tuning.space import with_noises

Search = Callable[[Criterion], tuple[Criterion, Outcome]]

_RETUNE_FROM = 8  # a factor on λ. After a smaller rise, a second search predicts no better


class Tuned(NamedTuple):
    model: Model
    problem: Problem  # with λ as the search left it
    outcome: Outcome  # with the history as it is reported
    over_floor: jax.Array  # the least noise, in floors

    def raised_by(self) -> float:
        return float(self.model.lam) / float(self.problem.lam) if float(self.problem.lam) else 1.0


class FinalFit(NamedTuple):
    problem: Problem
    loss: Loss
    solver: Solver
    highest_lam: float

    def at(self, criterion: Criterion, outcome: Outcome) -> Tuned:
        position = outcome.position
        if is_traced(criterion):
            position = at_minimum(criterion, position, outcome.converged)
        kernel, noises, over_floor, history = _read(criterion, position, outcome.history)
        problem = with_noises(self.problem._replace(kernel=kernel), noises)
        if criterion.space.free[-1]:
            model = _fit_raising_lam(problem, self.loss, self.solver, self.highest_lam)
        else:
            model = solve_model(problem, self.loss, self.solver)
        return Tuned(model, problem, outcome._replace(history=history), over_floor)

    def retuned(self, first: Tuned, criterion: Criterion, search: Search) -> Tuned:
        """If λ had to rise far, the kernel does not suit it. So search again, with the floor where the fit worked.

        It takes all the starts, since from the first optimum so much noise can switch useful features off.
        """
        if is_traced(first) or not first.model.info.ok or first.raised_by() < _RETUNE_FROM:
            return first
        floor = criterion.space.floor * first.over_floor * first.raised_by()
        second = self.at(*search(criterion._replace(space=criterion.space._replace(floor=floor))))
        return second if second.model.info.ok and second.raised_by() < first.raised_by() else first


@compiled
def _read(
    criterion: Criterion, position: jax.Array, history: jax.Array
) -> tuple[Kernel, jax.Array, jax.Array, jax.Array]:
    space = criterion.space
    kernel, noises = space.parameters(position)
    over_floor = jnp.where(space.free[-1], jnp.min(noises / space.least_lam(kernel)), jnp.inf)
    history = lax.stop_gradient(criterion).reported(history.astype(noises.dtype))
    return kernel, noises, lax.stop_gradient(over_floor), history


def _fit_raising_lam(problem: Problem, loss: Loss, solver: Solver, highest: float) -> Model:
    """Noisy targets, or rows that tuning did not see, may need more than the floor."""
    frozen = lax.stop_gradient(problem)

    def fit(lam: jax.Array) -> Model:
        return solve_model(frozen._replace(lam=lam), *lax.stop_gradient((loss, solver)))

    def again(state: tuple[Model, jax.Array]) -> tuple[Model, jax.Array]:
        return fit(2 * state[0].lam), 2 * state[1]

    model, factor = fit(frozen.lam), cast(jax.Array, 1)
    if is_traced(model.info.ok) or not model.info.ok:
        start = model, jnp.ones_like(frozen.lam)
        may_double = lambda model, factor: (factor < 4096) & (2 * model.lam <= highest)  # noqa: E731
        model, factor = repeat(lambda state: ~state[0].info.ok & may_double(*state), again, start)
    if is_traced((problem, loss, solver)):
        return solve_model(problem._replace(lam=factor * problem.lam), loss, solver)
    return model
