"""The entry point `tune`, which reads its options, runs the stages of the search, and fits the result."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxkern._base.derivatives import substitute
from jaxkern._base.pytree import Pytree, Tree, is_traced
from jaxkern._base.rows import given_points, is_observation
from jaxkern._base.types import ArrayLike, Observations, Scalar
from jaxkern._fitting.by_target import fit_each
from jaxkern._fitting.choice import choose_solver, storage_of
from jaxkern._fitting.conditioning import solver_and_precision
from jaxkern._fitting.failures import has_failed
from jaxkern._fitting.model import Model, solve_model
from jaxkern._fitting.noise import NoiseGroups
from jaxkern._host import reading
from jaxkern._host.float64 import in_float64
from jaxkern._host.padding import copied_like, is_eager, placed
from jaxkern._host.parameters import positive_flags
from jaxkern._host.placement import MOST_REPEATS, check_size, runs_on_device_of
from jaxkern._host.precision import can_widen, precisely, unrounded_result, without_derivatives
from jaxkern._host.tables import feature_labels
from jaxkern._host.unrounded import exactly, holds_unrounded, rounded
from jaxkern._host.user_code import UserCode, one_number, unbound
from jaxkern._inputs.noise_groups import group_numbers, labels_in, name_of_column
from jaxkern._inputs.observations import read_groups
from jaxkern._inputs.problem import (
    bind_loss,
    check_rules,
    padded_for,
    placed_for,
    read_more_rows,
    read_problem,
)
from jaxkern._kernels.base import KernelLike, Mean, as_given
from jaxkern._kernels.observed import unobserved
from jaxkern._losses.base import SQUARED, Loss
from jaxkern._losses.student import StudentT
from jaxkern._solvers.base import Solver, with_centers
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem
from jaxkern._tuning import changing_noise, minibatches, rows, units
from jaxkern._tuning.baseline import Verdict, warn_of
from jaxkern._tuning.changing_noise import LOG_VARIANCE
from jaxkern._tuning.monitor import Monitor, TuningInterrupted
from jaxkern._tuning.names import Tunable, free_parameters
from jaxkern._tuning.objectives import Criterion, LeaveOneOut, Likelihood, Validation
from jaxkern._tuning.rows import with_copies_merged
from jaxkern._tuning.runs import Settings, anchored
from jaxkern._tuning.search import Outcome
from jaxkern._tuning.space import Bounds, bounds_in_order, read_bounds, with_noises
from jaxkern._tuning.stages import Result, begin, conclude, result_at, search
from jaxkern._tuning.starts import Layout, least_lam_ratio

_OBJECTIVES = {"likelihood": Likelihood, "leave_one_out": LeaveOneOut, "validation": Validation}
# Minibatches begin where an exact search on `_FIRST_ROWS` rows ends, after at most `_FIRST_STEPS` steps a run. That
# need only be a rough start, so both are kept small.
_FIRST_ROWS, _FIRST_STEPS = 1000, 50


class Trace(Pytree):
    """How tuning went, in the run that gave the model.

    Attributes:
        loss: the objective, less any log prior, at the start and after each step, (steps + 1,). If tuning was
            traced it is (max_steps + 1,), and the last value fills the steps not taken.
        steps: how many were taken.
        converged: whether the run ended at a local minimum.
        lam_at_bound: whether λ ended at the least value that can be solved.
        explains_nothing: whether the result scores about as a constant does, as when all is taken for noise or
            K is nearly diagonal. It is None in a trace from a file that lacks it.
    """

    loss: jax.Array
    steps: jax.Array
    converged: jax.Array
    lam_at_bound: jax.Array
    explains_nothing: jax.Array | None = None


@runs_on_device_of("X")
def tune(
    k: KernelLike,
    X: Observations,
    y: ArrayLike,
    lam: Scalar | None = None,
    weights: ArrayLike | None = None,
    intercept: bool = True,
    loss: Loss = SQUARED,
    solver: Solver | None = None,
    *,
    mean: Mean | None = None,
    noise: KernelLike | None = None,
    noise_groups: ArrayLike | None = None,
    objective: str | None = None,
    validation: rows.HeldOut | None = None,
    start: str = "data",
    freeze: str | Collection[str] = (),
    bounds: Bounds | None = None,
    prior: Callable[[Tree, jax.Array], ArrayLike] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 200,
    tol: float = 1e-5,
    restarts: int = 0,
    subset: ArrayLike | None = None,
    batch_size: int | None = None,
    key: jax.Array | None = None,
    progress: bool | None = None,
) -> tuple[Model, Trace]:
    """Choose the kernel's parameters and λ, and fit.

    The model is differentiable in the data, through the optimum. That derivative is NaN unless tuning converged.

    Args:
        k: the kernel. Its parameters are tuned; give γ the shape (d,) to tune each feature's scale.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
            Or observations from `at`; with a list of those, y and `weights` are lists too.
        y: the targets, (n,) or (n, t), in any units: see `Model.target_scales`. A classifier takes one label a row.
        lam: λ's value if it is frozen, and otherwise one of its starts; 1 if not given. Under a likelihood other than
            the squared loss it ends at 1, if it is not bounded and the kernel has a variance to tune in its place.
        weights: (n,), not negative; all 1 by default. A row of weight zero is ignored, whatever it holds. With
            y's shape, a zero masks that entry alone. A classifier's are rescaled, unless they are whole numbers
            that vary within a class.
        intercept: whether to fit b. Unlike in `fit`, it is on by default.
        loss: as for `fit`. A likelihood's positive fields are tuned, under the name "loss".
        solver: as for `fit`.
        mean: as for `fit`. If it is a pytree, its arrays are tuned, under the name "mean".
        noise: a kernel for the logarithm of the noise's variance, which then changes with x. It is for the squared
            loss. Its parameters' names start with "noise.". The result's `noise`, `log_prob` and `interval` use it.
        noise_groups: a label for each row, or with a list of observations, for each of those. Each group gets a noise
            of its own, and a row's is then `model.lam / model.weights`. Bounds on "lam" hold for each. By default,
            observations of unlike kinds get a noise each.
        objective: "likelihood", the default where the loss has one; "leave_one_out"; or "validation".
        validation: (X, y) or (X, y, weights) to validate on, or the share of rows to hold out; by default 0.25.
        start: "data" runs from the best few of many starts that X and y suggest, and from `k` and `lam` too.
            "given" runs only from those.
        freeze: parameters that keep their given values, as "lam", "variance", "left.gamma" or, for a part that
            was `named`, "season.period".
        bounds: from such names, or "lengthscale", to `(lowest, highest)`. Either may be None, and for a parameter
            with a value for each feature, either may have one too.
        prior: `prior(k, lam)` gives a log density, which is added to the log likelihood.
        optimizer: any optax optimiser, in place of L-BFGS on all the rows.
        max_steps: the most steps that the optimiser takes in each run.
        tol: stop when the gradient of the loss per row is this small, or is nearly so and next to nothing is left to
            gain. A line search that fails elsewhere restarts, and if it fails again the run ends unconverged.
        restarts: how many further runs to make, from random starts.
        subset: tune on this many random rows, or on these row numbers, and then fit all.
        batch_size: with `Nystrom` and the squared loss, go on from the result on `subset` (by default 1,000 rows) with
            `max_steps` steps of Adam, each on so many random rows. These move the centres too. It cannot be traced.
        key: a random key for `restarts`, `subset`, `validation` and the batches.
        progress: show a bar with the time left; by default only on long interactive runs.

    Returns:
        `(model, trace)`: the best `Model` seen, with the choices as `model.kernel` and `model.lam`, and a `Trace`.

    Raises:
        ValueError: as for `fit`, and for an objective that the loss lacks or an unknown name in `freeze` or `bounds`.
        FitError: if the final fit cannot be trusted. Not converging raises nothing: read `trace.converged`.
        TuningInterrupted: on Ctrl-C. It holds the best parameters so far.

    Warns:
        UserWarning: on concrete values, if the result explains nothing, if targets of unlike sizes must share one
            scale, or if over ten minutes are left and `progress` is not False.

    >>> x = np.linspace(0.0, 6000.0, 40)
    >>> model, trace = jk.tune(jk.RBF(), x, 5.0 + np.sin(x / 1000))
    >>> print(f"{model([1570.8])[0]:.2f}")
    6.00
    """
    if start not in ("data", "given"):
        raise ValueError(f'start must be "data" or "given", not {start!r}.')
    max_steps = reading.as_count(max_steps, "max_steps", least=0, most=100 * MOST_REPEATS)
    restarts = reading.as_count(restarts, "restarts", least=0, most=MOST_REPEATS)
    reading.check_range(tol, "tol")
    bounds = bounds_in_order(bounds, feature_labels(given_points(X)))
    options = _Options(
        loss,
        solver,
        objective,
        validation,
        start == "data",
        (),
        freeze,
        bounds,
        prior,
        restarts,
        subset,
        batch_size,
        key,
    )
    settings = partial(_settings, optimizer, max_steps, tol, progress)
    given = _Given(k, X, y, 1.0 if lam is None else lam, weights, intercept, mean)
    if noise is None:
        model, trace, verdict = _read_and_tune(given, noise_groups, options, settings)
    else:
        model, trace, verdict = _with_changing_noise(given, noise, noise_groups, options, settings)
    warn_of(verdict)
    return model, trace


def _settings(
    optimizer: optax.GradientTransformation | None, max_steps: int, tol: float, progress: bool | None
) -> Settings:
    return Settings(optimizer, max_steps, tol, Monitor(progress))


class _Given(NamedTuple):
    """The arguments of `tune` that `fit` has too."""

    k: KernelLike
    X: Observations
    y: ArrayLike
    lam: Scalar
    weights: ArrayLike | None
    intercept: bool
    mean: Mean | None


class _Options(NamedTuple):
    """The arguments of `tune` that have these names."""

    loss: Loss
    solver: Solver | None
    objective: str | None
    validation: rows.HeldOut | None
    from_data: bool  # whether `start` is "data"
    groups: tuple[Hashable, ...]  # the labels of any `noise_groups`
    freeze: str | Collection[str]
    bounds: Bounds | None
    prior: Callable[[Tree, jax.Array], ArrayLike] | None
    restarts: int
    subset: ArrayLike | None
    batch_size: int | None
    key: jax.Array | None
    group_column: Hashable = None  # the name of X's column that holds those labels, if one does


def _read_and_tune(
    given: _Given, noise_groups: Tree, options: _Options, settings: Callable[[], Settings]
) -> tuple[Model, Trace, Verdict]:
    X, read = given.X, partial(read_problem, mean=given.mean, solver=options.solver, by_target=True)
    problem, ids = read(*given[:-1], trust_lengths=not options.from_data), None
    if noise_groups is not None:
        groups = read_groups(X, problem.table, problem.y.dtype, "X") if is_observation(X) else None
        options = options._replace(
            groups=labels_in(noise_groups, X), group_column=name_of_column(noise_groups, X)
        )
        ids = group_numbers(noise_groups, X, groups, problem.size, options.groups)
    elif getattr(options.loss, "_is_quadratic", False) and free_parameters(problem, options.freeze)[-1]:
        ids = units.noise_groups_by_units(X, problem)
        options = options._replace(groups=() if ids is None else tuple(range(ids.max() + 1)))
    problem = problem._replace(noise_groups=placed(ids))
    model, trace, verdict = _tune(problem, options, settings())
    if options.from_data and not is_traced(model._kernel):
        # Only now are the lengthscales known, which say whether float32 holds the points.
        exact = read(*given._replace(k=model.kernel, lam=1.0)[:-1]).X
        if holds_unrounded(exact) and not holds_unrounded(problem.X):
            model, trace, verdict = _tune(problem._replace(X=exact), options, settings())
    if has_failed(model.info):
        lax.stop_gradient(model).check()
    return model, trace, verdict


def _with_changing_noise(
    given: _Given, k: KernelLike, noise_groups: Tree, options: _Options, settings: Callable[[], Settings]
) -> tuple[Model, Trace, Verdict]:
    """Tunes f and the logarithm of the noise in turn, as `changing_noise` describes."""
    changing_noise.check(k, given.X, options.loss, noise_groups)
    (freeze, own_freeze), (bounds, own_bounds) = changing_noise.split_names(options.freeze, options.bounds)
    options = options._replace(freeze=freeze, bounds=bounds)
    subset = _FIRST_ROWS if options.batch_size and options.subset is None else options.subset
    own = options._replace(loss=LOG_VARIANCE, freeze=own_freeze, bounds=own_bounds, subset=subset)
    own = own._replace(objective=None, validation=None, prior=None, restarts=0, batch_size=None)
    model, trace, verdict = _read_and_tune(given, None, options, settings)
    base = model.weights
    for _ in range(changing_noise.ROUNDS):
        squares, counts = changing_noise.evidence(model, base)
        found = _read_and_tune(_Given(k, given.X, squares, 1.0, counts, True, None), None, own, settings)[0]
        noise, factors = changing_noise.as_function(found)
        k, own = found.kernel, own._replace(from_data=False)
        given = given._replace(
            k=model.kernel, lam=model.lam, weights=changing_noise.times(base, factors), mean=model.mean
        )
        model, trace, verdict = _read_and_tune(given, None, options, settings)
    return model._with_noise(noise), trace, verdict


def _tune(problem: Problem, options: _Options, settings: Settings) -> tuple[Model, Trace, Verdict]:
    """Searches, and fits the result.

    A float32 call searches in float64, since it may pass through small λ wherever it ends. The final fit chooses its
    own float type.
    """
    job, wide = _prepared(problem, options), can_widen(problem.y.dtype)
    problem, solver = job.problem, job.final_solver
    first_stage = partial(
        begin, kind=job.kind, layout=job.layout, rows=problem.size, from_data=options.from_data
    )
    criterion, candidates = unrounded_result(first_stage, wide, *job.inputs)

    def with_result(result: Result) -> Problem:
        tunable = substitute(Tunable.of(problem), job.layout.free[:-1], result.leaves)
        return with_noises(tunable.within(problem), result.noises)._replace(
            target_scales=result.target_scales
        )

    def fitted(result: Result) -> Model:
        tuned = with_result(result)
        loss, tuned = tuned.likelihood or job.loss, tuned._replace(likelihood=None)

        def fit_one(part: Problem) -> Model:
            return solve_model(
                part, loss, *solver_and_precision(part, loss, solver, is_default=options.solver is None)
            )

        model = fit_each(tuned, fit_one)
        if not options.groups:
            return model
        return model._with_noise(
            NoiseGroups.of(problem, options.groups, options.group_column, tuned.lam / result.noises)
        )

    try:
        with contextlib.closing(settings.monitor):
            first = settings._replace(optimizer=None, max_steps=_FIRST_STEPS) if job.batch_size else settings
            scatter_keys = [jax.random.fold_in(job.keys()[2], i) for i in range(options.restarts)]
            inputs = without_derivatives((criterion, candidates, scatter_keys, settings.tol))
            anchor, outcome, verdict = unrounded_result(partial(search, settings=first), wide, *inputs)
        criterion = anchored(criterion, anchor)
        if job.batch_size:
            learn = partial(
                minibatches.learn, batch_size=job.batch_size, settings=settings, key=job.keys()[1]
            )
            outcome, centers = unrounded_result(learn, wide, criterion, outcome, problem, solver)
            if wide:
                centers = in_float64(exactly if holds_unrounded(problem.X) else rounded, centers)
            solver = with_centers(solver, centers)._replace(_labels=problem.labels)
        result = precisely(conclude, wide, criterion, outcome)
        model = fitted(result)
        if not is_traced(model.info):
            model.info.ok.block_until_ready()  # so that Ctrl-C during the fit is caught here too
    except KeyboardInterrupt:
        if settings.monitor.best is None or not is_eager():
            raise
        best = precisely(result_at, wide, *settings.monitor.best, np.zeros(1, np.float32))
        tuned = with_result(best)
        raise TuningInterrupted(
            as_given(unobserved(tuned.kernel)), tuned.lam, lambda: fitted(best).check()
        ) from None
    return model, _trace(result.history, outcome, result.at_floor, verdict.explains_nothing), verdict


class _Job(NamedTuple):
    """A call of `tune`, checked and ready to search."""

    problem: Problem  # for the final fit
    loss: Loss
    final_solver: Solver
    kind: type[Criterion]
    layout: Layout
    inputs: tuple[Tree, ...]  # for `begin`
    batch_size: int | None
    keys: Callable[[], jax.Array]


def _prepared(problem: Problem, options: _Options) -> _Job:
    loss, solver, validation, groups = options.loss, options.solver, options.validation, len(options.groups)
    subset, batch_size, key = options.subset, options.batch_size, options.key
    final_solver = choose_solver(solver, problem, storage_of(loss))
    loss = bind_loss(loss, rows.with_holes_filled(problem), final_solver)
    kind = _objective_kind(options.objective, loss, validation)
    problem = units.with_task_levels(problem) if loss._is_quadratic else problem
    held_out: list[Problem] = []
    if rows.is_validation_data(validation):
        more = rows.with_holes_filled(
            read_more_rows(problem, *cast(Tree, validation), name="the validation data")
        )
        check_rules(loss, more._replace(intercept=False))
        held_out, problem = (
            [more.masked_differentiably()],
            problem.with_process(more.process),
        )  # with any new operator
    if loss.is_likelihood and any(positive_flags(loss)):
        problem = problem._replace(likelihood=loss)
    free, wide = free_parameters(problem, options.freeze), can_widen(problem.y.dtype)
    limits = read_bounds(options.bounds, problem, free)
    if groups and not (loss._is_quadratic and free[-1]):
        raise ValueError(
            "noise_groups is for the squared loss, with lam not frozen. For known noises, give weights."
        )
    has_scales = loss._is_quadratic and free[-1] and problem.y.size > problem.size
    may_hold_lam = loss.is_likelihood and not loss._is_quadratic and free[-1] and not limits[-1]
    if held := may_hold_lam and units.with_lam_in_kernel(problem, free):
        problem, free, limits = held, (*free[:-1], False), limits[:-1]
    layout = Layout(free, groups, has_scales, has_scales and kind is not Validation, bool(held))
    sample, problem = units.without_class_weights(problem, loss) if kind is Likelihood else (problem, problem)
    sample = rows.with_holes_filled(sample)
    if held_out and held_out[0].target_weights is not None and sample.target_weights is None:
        sample = sample._replace(target_weights=jnp.ones_like(sample.Y))

    @functools.cache
    def keys() -> jax.Array:
        """Returns keys for the subset, split and restarts. Most calls need none, and so compile nothing for them."""
        return jax.random.split(jax.random.key(0) if key is None else key, 3)

    if key is not None:
        keys()  # This raises an error for an invalid key, even if it would go unused.
    if batch_size is not None:
        minibatches.check(problem, loss, final_solver, kind)
        batch_size = reading.as_count(batch_size, "batch_size")
        needed = 3 * batch_size * cast(Nystrom, final_solver)._size(problem) * problem.lam.itemsize
        check_size(f"batch_size={batch_size:,}", needed, problem.X, "Lower it.")
        solver, subset = None, _FIRST_ROWS if subset is None else subset
    sample = sample if subset is None else rows.subset_of(sample, subset, keys()[0])
    floor = least_lam_ratio(problem.size, float if wide else problem.y.dtype)
    if not held_out if kind is Validation else loss._is_quadratic:
        merged = with_copies_merged(sample, floor, ties_show_noise=kind is not Validation)
        if loss._is_quadratic and free[-1]:
            problem = problem._replace(copies=rows.copies_a_measurement(sample, merged))
        sample = merged
    elif isinstance(loss, StudentT):  # copies would send its scale to zero, as they do λ
        sample = rows.without_copies(sample, floor)
    if kind is Validation:
        sample, *held_out = placed_for(
            solver,
            (sample, *held_out) if held_out else rows.split_for_validation(sample, validation, keys()[1]),
        )
    storage = storage_of(loss, for_likelihood=kind is Likelihood)
    solver = choose_solver(solver, sample, storage, for_likelihood=kind is Likelihood, wide=wide)
    sample, *held_out = (placed(padded_for(solver, part)) for part in (sample, *held_out))
    inputs = sample, held_out, loss, solver, limits, _read_prior(options.prior, kind, sample)
    return _Job(problem, loss, final_solver, kind, layout, inputs, batch_size, keys)


def _trace(history: jax.Array, outcome: Outcome, at_floor: jax.Array, explains_nothing: jax.Array) -> Trace:
    parts = outcome.steps, outcome.converged, at_floor, explains_nothing
    if is_traced((history, parts)):
        return Trace(history, *parts)
    taken = np.asarray(history)[: int(outcome.steps) + 1]
    return Trace(*(copied_like(np.asarray(part), history) for part in (taken, *parts)))


def _read_prior(
    prior: Callable[..., Tree] | None, kind: type[Criterion], problem: Problem
) -> UserCode | None:
    if prior is None:
        return None
    if kind is Validation:
        raise ValueError("prior adds to a log likelihood, and a validation loss is none. Use bounds.")
    if not callable(prior):
        raise TypeError(f"prior must be a function of (k, lam), not {prior!r}.")
    finish = one_number(problem.lam.dtype, "A prior must give one number")
    return UserCode.of(prior).bind(finish, unbound(unobserved(problem.kernel)), problem.lam)[0]


def _objective_kind(objective: str | None, loss: Loss, validation: rows.HeldOut | None) -> type[Criterion]:
    objective = objective or ("likelihood" if loss.is_likelihood and validation is None else "validation")
    if objective not in _OBJECTIVES:
        raise ValueError(f"objective must be one of {list(_OBJECTIVES)}, not {objective!r}.")
    if validation is not None and objective != "validation":
        raise ValueError(f"validation is given, but objective={objective!r} would not use it.")
    if objective == "leave_one_out" and not loss._is_quadratic:
        raise ValueError(f'leave_one_out is for the squared loss, not {loss!r}. Use objective="validation".')
    return _OBJECTIVES[objective]
