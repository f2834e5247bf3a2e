"""Chooses a kernel's parameters and λ."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxkern import _inputs
from jaxkern._failures import has_failed
from jaxkern._kernels.user_code import compiled
from jaxkern._linalg.tangents import Mask
from jaxkern._losses.base import SQUARED, Loss
from jaxkern._model import Model, solve_model
from jaxkern._problem import Problem
from jaxkern._progress import progress_bar
from jaxkern._pytree import Pytree, Tree, is_traced, take
from jaxkern._solvers.base import Solver
from jaxkern._solvers.choice import choose_solver
from jaxkern._tuning.search import LBFGS, evaluate, minimise, repeat
from jaxkern._tuning.space import Space, free_parameters, relative_floor, start_from_data

# Multiples of the γ that the data's spread suggests. Too smooth a start reads a wiggly signal as noise.
_SHARPNESS = (1.0, 10.0, 100.0, 1000.0)


class Trace(Pytree):
    """How tuning went, in the run that gave the model."""

    loss: jax.Array  # the negative log marginal likelihood, at the start and after each step
    steps: jax.Array
    converged: jax.Array
    lam_at_bound: jax.Array  # λ ended at the least value that the float type can solve


class _Evidence(Pytree):
    """The negative log marginal likelihood a target value."""

    space: Space
    loss: Loss
    solver: Solver

    @property
    def count(self) -> jax.Array:
        problem = self.space.start
        return (jnp.maximum(jnp.sum(problem.weights != 0), 1) * problem.Y.shape[1]).astype(problem.lam.dtype)

    def __call__(self, position: jax.Array) -> jax.Array:
        return -self.loss._log_evidence(self.space.at(position), self.solver)[0] / self.count


def tune(
    k: Any,
    X: Any,
    y: Any,
    lam: Any = None,
    weights: Any = None,
    intercept: bool = True,
    solver: Solver | None = None,
    *,
    start: str = "data",
    freeze: str | Collection[str] = (),
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 200,
    tol: float = 1e-5,
    restarts: int = 0,
    subset: Any = None,
    key: jax.Array | None = None,
    progress: bool | None = None,
) -> tuple[Model, Trace]:
    """Maximise the marginal likelihood over the kernel's parameters and λ. Returns the best model and a trace.

    Args:
        lam: λ's value if it is frozen or `start="given"`; 1 if not given.
        start: "data" starts from the scales of X and y, "given" from `k` and `lam`.
        freeze: parameters that keep their given values, as "lam", "variance" or "left.gamma".
        optimizer: any optax optimiser, in place of L-BFGS.
        tol: stop when the gradient of the loss a row is this small, or a step gains a hundredth of it.
        restarts: further runs, from random starts.
        subset: tune on this many random rows, or on these row numbers, and then fit all.
        key: for `restarts` and `subset`.
        progress: show a bar; by default only on long interactive runs.

    >>> x = np.linspace(0.0, 6000.0, 40)
    >>> model, trace = jk.tune(jk.RBF(), x, 5.0 + np.sin(x / 1000))
    >>> print(f"{model([1570.8])[0]:.2f}")
    6.00
    """
    if start not in ("data", "given"):
        raise ValueError(f'start must be "data" or "given", not {start!r}.')
    max_steps, restarts = (
        _inputs.as_count(max_steps, "max_steps", 0),
        _inputs.as_count(restarts, "restarts", 0),
    )
    _inputs.check_range(tol, "tol")
    loss = SQUARED
    problem = Problem.read(
        k, X, y, 1.0 if lam is None else lam, weights, intercept, trust_lengths=start == "given"
    )
    problem = _not_differentiable(problem)
    free = free_parameters(problem.kernel, freeze)
    subset_key, restart_key = jax.random.split(jax.random.key(0) if key is None else key)
    sample = _rows_to_tune_on(problem, subset, subset_key)
    final_solver, solver = choose_solver(solver, problem), choose_solver(solver, sample)
    floor = relative_floor(problem.size, problem.lam.dtype)

    sharpnesses = _SHARPNESS if start == "data" else (None,)
    starts = [_Evidence(_space(sample, free, floor, sharpness), loss, solver) for sharpness in sharpnesses]
    origin = starts[0].space.origin()
    objective = _lowest(starts, [evaluate(candidate, origin)[0] for candidate in starts])
    positions = [
        origin,
        *(objective.space.scatter(jax.random.fold_in(restart_key, i)) for i in range(restarts)),
    ]
    count = objective.count.astype(origin.dtype)
    with progress_bar("tune", max_steps * len(positions), progress and not is_traced(objective)) as bar:

        def report(value: jax.Array) -> None:
            bar.set_postfix(loss=float(value) * float(count), refresh=False)
            bar.update()

        run = partial(
            minimise, objective, optimizer=optimizer or LBFGS, max_steps=max_steps, tol=tol, report=report
        )
        searches = [run(position) for position in positions]
    search = _lowest(searches, [search.best_value for search in searches])

    tuned, on_floor = _tuned(problem, objective.space, search.best_position)
    model = (
        _fit_raising_lam(tuned, loss, final_solver) if free[-1] else solve_model(tuned, loss, final_solver)
    )
    if has_failed(model.info):
        model.check()
    history = (search.history * count).astype(problem.lam.dtype)
    history = history if is_traced(history) else history[: int(search.steps) + 1]
    return model, Trace(history, search.steps, search.converged, on_floor | (model.lam > tuned.lam))


def _rows_to_tune_on(problem: Problem, subset: Any, key: jax.Array) -> Problem:
    if subset is None:
        return problem
    if np.ndim(subset) == 0:
        draws = jnp.where(problem.weights != 0, jax.random.uniform(key, (problem.size,)), 2)
        rows = jnp.sort(jnp.argsort(draws)[: _inputs.as_count(subset, "subset")])
    else:
        rows = _inputs.as_row_numbers(subset, "subset", problem.size)
    X, y, weights = take((problem.X, problem.y, problem.given_weights), rows)
    return problem._replace(X=X, y=y, given_weights=weights)


@partial(compiled, static_argnums=(1, 2))
def _space(problem: Problem, free: Mask, floor: float, sharpness: float | None) -> Space:
    problem = problem.masked()
    if sharpness is not None:
        problem = start_from_data(problem, free, jnp.asarray(sharpness, problem.lam.dtype))
    return Space.around(problem, free, floor)


def _lowest(candidates: list[Tree], values: list[jax.Array]) -> Tree:
    best = jnp.argmin(jnp.stack(values))
    if is_traced(best):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[best], *candidates)
    return candidates[int(best)]


@compiled
def _tuned(problem: Problem, space: Space, position: jax.Array) -> tuple[Problem, jax.Array]:
    best = space.at(position)
    on_floor = space.free[-1] & (best.lam < 2 * space.floor * best.kernel_scale())
    return problem._replace(kernel=best.kernel, lam=best.lam), on_floor


def _fit_raising_lam(problem: Problem, loss: Loss, solver: Solver) -> Model:
    """Noisy targets, or rows that tuning did not see, may need more than the floor."""

    def again(state: tuple[Model, jax.Array]) -> tuple[Model, jax.Array]:
        return solve_model(problem._replace(lam=3 * state[0].lam), loss, solver), state[1] + 1

    start = solve_model(problem, loss, solver), jnp.int32(0)
    return repeat(lambda state: ~state[0].info.ok & (state[1] < 8), again, start)[0]


@jax.custom_jvp
def _not_differentiable(problem: Problem) -> Problem:
    return problem


@_not_differentiable.defjvp
def _(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "tune cannot be differentiated. Give it jax.lax.stop_gradient of its inputs, then fit its kernel."
    )
