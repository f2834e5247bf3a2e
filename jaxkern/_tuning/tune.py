"""Chooses a kernel's parameters and λ."""

import functools
from collections.abc import Collection
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkern._base import reading
from jaxkern._base.loops import progress_bar, repeat
from jaxkern._base.pytree import Pytree, Tree, is_traced
from jaxkern._base.small import copied_like, placed
from jaxkern._base.types import ArrayLike, Points, Scalar
from jaxkern._base.user_code import compiled
from jaxkern._fitting.failures import has_failed
from jaxkern._fitting.model import Model, solve_model
from jaxkern._kernels.base import Kernel, KernelLike, as_given
from jaxkern._losses.base import Loss, bind_loss, storage_of
from jaxkern._losses.squared import SQUARED
from jaxkern._solvers.base import Solver
from jaxkern._solvers.choice import choose_solver, placed_for
from jaxkern._solvers.problem import Problem
from jaxkern._tuning import rows
from jaxkern._tuning.host_search import minimise_on_host
from jaxkern._tuning.objectives import Criterion, LeaveOneOut, Likelihood, Validation
from jaxkern._tuning.search import LBFGS, Outcome, at_minimum, evaluate, minimise
from jaxkern._tuning.space import free_parameters, space_for

# Multiples of the γ that the data's spread suggests. Too smooth a start reads a wiggly signal as noise.
_SHARPNESS = (1.0, 10.0, 100.0, 1000.0)
_OBJECTIVES = {"likelihood": Likelihood, "leave_one_out": LeaveOneOut, "validation": Validation}


class Trace(Pytree):
    """How tuning went, in the run that gave the model.

    Attributes:
        loss: the objective at the start and after each step, (steps + 1,). If tuning was traced it is
            (max_steps + 1,), and the last value fills the steps not taken.
        steps: how many were taken.
        converged: whether the run ended at a local minimum.
        lam_at_bound: whether λ ended at the least value that the float type can solve.
    """

    loss: jax.Array
    steps: jax.Array
    converged: jax.Array
    lam_at_bound: jax.Array


def tune(
    k: KernelLike,
    X: Points,
    y: ArrayLike,
    lam: Scalar | None = None,
    weights: ArrayLike | None = None,
    intercept: bool = True,
    loss: Loss = SQUARED,
    solver: Solver | None = None,
    *,
    objective: str | None = None,
    validation: rows.HeldOut | None = None,
    start: str = "data",
    freeze: str | Collection[str] = (),
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 200,
    tol: float = 1e-5,
    restarts: int = 0,
    subset: ArrayLike | None = None,
    key: jax.Array | None = None,
    progress: bool | None = None,
) -> tuple[Model, Trace]:
    """Choose the kernel's parameters and λ, and fit.

    The model is differentiable in the data, through the optimum. That derivative is NaN unless tuning converged.

    Args:
        k: the kernel. Its parameters are tuned; give γ the shape (d,) to tune each feature's scale.
        X: the points, (n, d) or (n,), or a DataFrame, or a dict or tuple of arrays with n rows.
        y: the targets, (n,) or (n, t). A classifier takes one label a row.
        lam: λ's value if it is frozen or `start="given"`; 1 if not given.
        weights: (n,), not negative; all 1 by default. A row of weight zero is ignored, whatever it holds.
        intercept: whether to fit b. Unlike in `fit`, it is on by default.
        loss: as for `fit`. Its own parameters stay as they are.
        solver: as for `fit`.
        objective: "likelihood", the default where the loss has one; "leave_one_out"; or "validation".
        validation: (X, y) or (X, y, weights) to validate on, or the share of rows to hold out; by default 0.25.
        start: "data" starts from the scales of X and y, "given" from `k` and `lam`.
        freeze: parameters that keep their given values, as "lam", "variance" or "left.gamma".
        optimizer: any optax optimiser, in place of L-BFGS.
        max_steps: of the optimiser, in each run.
        tol: stop when the gradient of the loss a row is this small, or is nearly so and a step gains a hundredth
            of it. A line search that fails elsewhere restarts, and if it fails again the run ends unconverged.
        restarts: further runs, from random starts.
        subset: tune on this many random rows, or on these row numbers, and then fit all.
        key: for `restarts`, `subset` and `validation`.
        progress: show a bar; by default only on long interactive runs.

    Returns:
        `(model, trace)`: the best `Model` seen, with the choices as `model.kernel` and `model.lam`, and a `Trace`.

    Raises:
        ValueError: as for `fit`, and for an objective that the loss lacks or an unknown name in `freeze`.
        FitError: if the final fit cannot be trusted. Not converging raises nothing: read `trace.converged`.

    >>> x = np.linspace(0.0, 6000.0, 40)
    >>> model, trace = jk.tune(jk.RBF(), x, 5.0 + np.sin(x / 1000))
    >>> print(f"{model([1570.8])[0]:.2f}")
    6.00
    """
    if start not in ("data", "given"):
        raise ValueError(f'start must be "data" or "given", not {start!r}.')
    max_steps = reading.as_count(max_steps, "max_steps", least=0)
    restarts = reading.as_count(restarts, "restarts", least=0)
    reading.check_range(tol, "tol")
    lam = 1.0 if lam is None else lam
    problem = placed_for(
        solver, Problem.read(k, X, y, lam, weights, intercept, trust_lengths=start == "given")
    )
    free = free_parameters(problem.kernel, freeze)
    final_solver = choose_solver(solver, problem, storage_of(loss))
    loss = bind_loss(loss, problem, final_solver)
    kind = _objective_kind(objective, loss, validation)

    @functools.cache
    def keys() -> jax.Array:
        """For the subset, the split and the restarts. Most calls need none, and so compile nothing for them."""
        return jax.random.split(jax.random.key(0) if key is None else key, 3)

    if key is not None:
        keys()  # which refuses what is no key
    sample = problem if subset is None else rows.subset_of(problem, subset, keys()[0])
    held_out: list[Problem] = []
    if kind is Validation:
        sample, *held_out = placed_for(solver, rows.split_for_validation(sample, validation, loss, keys()[1]))
    solver = choose_solver(
        solver, sample, storage_of(loss, for_likelihood=kind is Likelihood), for_likelihood=kind is Likelihood
    )
    sample, *held_out = (placed(solver.padded(part)) for part in (sample, *held_out))
    spaces = [
        space_for(sample, loss, free, problem.size, sharpness)
        for sharpness in (_SHARPNESS if start == "data" else (None,))
    ]
    solver = solver.bind(lax.stop_gradient(spaces[min(1, len(spaces) - 1)].start), settle=True)
    candidates = [kind(space, loss, solver, *held_out) for space in spaces]
    origin = spaces[0].origin()
    criterion = _lowest(candidates, [evaluate(lax.stop_gradient(one), origin)[0] for one in candidates])

    frozen = lax.stop_gradient(criterion)
    starts = [origin, *(frozen.space.scatter(jax.random.fold_in(keys()[2], i)) for i in range(restarts))]
    outcome = _best_run(frozen, starts, optimizer, max_steps, tol, progress)
    position = (
        at_minimum(criterion, outcome.position, outcome.converged)
        if is_traced(criterion)
        else outcome.position
    )
    kernel, tuned_lam, on_floor, history = _tuned(criterion, position, outcome.history)
    tuned = problem._replace(kernel=kernel, lam=tuned_lam)
    model = (_fit_raising_lam if free[-1] else solve_model)(tuned, loss, final_solver)
    if start == "data" and not is_traced(tuned):  # only now are the lengthscales known
        Problem.read(as_given(tuned.kernel), X, y, 1.0, weights, intercept)
    if has_failed(model.info):
        lax.stop_gradient(model).check()
    return model, _trace(
        outcome._replace(history=history), on_floor, *lax.stop_gradient((tuned.lam, model.lam))
    )


def _trace(outcome: Outcome, on_floor: jax.Array, tuned_lam: jax.Array, fitted_lam: jax.Array) -> Trace:
    if is_traced((outcome.history, on_floor, tuned_lam, fitted_lam)):
        return Trace(outcome.history, outcome.steps, outcome.converged, on_floor | (fitted_lam > tuned_lam))
    at_bound = bool(on_floor) or float(fitted_lam) > float(tuned_lam)
    history = np.asarray(outcome.history)[: int(outcome.steps) + 1]
    return Trace(
        *(
            copied_like(np.asarray(part), on_floor)
            for part in (history, outcome.steps, outcome.converged, at_bound)
        )
    )


def _objective_kind(objective: str | None, loss: Loss, validation: rows.HeldOut | None) -> type[Criterion]:
    objective = objective or ("likelihood" if loss.is_likelihood and validation is None else "validation")
    if objective not in _OBJECTIVES:
        raise ValueError(f"objective must be one of {list(_OBJECTIVES)}, not {objective!r}.")
    if validation is not None and objective != "validation":
        raise ValueError(f"validation is given, but objective={objective!r} would not use it.")
    if objective == "leave_one_out" and not loss._is_quadratic:
        raise ValueError(f'leave_one_out is for the squared loss, not {loss!r}. Use objective="validation".')
    return _OBJECTIVES[objective]


def _best_run(
    criterion: Criterion,
    starts: list[Tree],
    optimizer: optax.GradientTransformation | None,
    max_steps: int,
    tol: float,
    progress: bool | None,
) -> Outcome:
    with progress_bar("tune", max_steps * len(starts), progress and not is_traced(criterion)) as bar:

        def report(value: float) -> None:
            if not bar.disable:
                bar.set_postfix(loss=float(_reported(criterion, value)), refresh=False)
            bar.update()

        if optimizer is None and not is_traced((criterion, starts, tol)):
            outcomes = [
                minimise_on_host(criterion, np.asarray(one), max_steps, float(tol), report) for one in starts
            ]
        else:
            outcomes = [
                minimise(criterion, one, max_steps, tol, report, optimizer or LBFGS) for one in starts
            ]
    return _lowest(outcomes, [outcome.value for outcome in outcomes])


def _lowest(candidates: list[Tree], values: list[jax.Array]) -> Tree:
    if is_traced(values):
        best = jnp.argmin(jnp.stack(values))
        return jax.tree.map(lambda *leaves: jnp.stack(leaves)[best], *candidates)
    return candidates[np.argmin(jax.device_get(values))]


@compiled
def _reported(criterion: Criterion, values: jax.Array) -> jax.Array:
    return lax.stop_gradient(criterion).reported(values.astype(criterion.space.floor.dtype))


@compiled
def _tuned(
    criterion: Criterion, position: jax.Array, history: jax.Array
) -> tuple[Kernel, jax.Array, jax.Array, jax.Array]:
    """The kernel, λ, whether λ is on its floor, and the history as it is reported."""
    space = criterion.space
    best = space.at(position)
    on_floor = space.free[-1] & (best.lam < 2 * space.floor * best.kernel_scale())
    return best.kernel, best.lam, on_floor, _reported(criterion, history)


def _fit_raising_lam(problem: Problem, loss: Loss, solver: Solver) -> Model:
    """Noisy targets, or rows that tuning did not see, may need more than the floor."""
    frozen = lax.stop_gradient(problem)

    def fit(lam: jax.Array) -> Model:
        return solve_model(frozen._replace(lam=lam), *lax.stop_gradient((loss, solver)))

    def again(state: tuple[Model, jax.Array]) -> tuple[Model, jax.Array]:
        return fit(2 * state[0].lam), 2 * state[1]

    model, factor = fit(frozen.lam), cast(jax.Array, 1)
    if is_traced(model.info.ok) or not model.info.ok:
        start = model, jnp.ones_like(frozen.lam)
        model, factor = repeat(lambda state: ~state[0].info.ok & (state[1] < 4096), again, start)
    if is_traced((problem, loss, solver)):
        return solve_model(problem._replace(lam=factor * problem.lam), loss, solver)
    return model
