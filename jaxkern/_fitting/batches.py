"""A Nyström fit in one pass over data that does not fit in memory."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Sized
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.info import FitError
from jaxkern._base.pytree import Tree, cast_floats, is_traced
from jaxkern._base.rows import is_sparse
from jaxkern._base.types import ArrayLike, Points, Scalar
from jaxkern._fitting.conditioning import error_growth, is_past_limit, solver_needs_float64
from jaxkern._fitting.model import Model
from jaxkern._host import reading
from jaxkern._host.columns import Table
from jaxkern._host.compiling import Call, compiled
from jaxkern._host.float64 import in_float64
from jaxkern._host.parameters import in_column_order
from jaxkern._host.placement import beside, runs_on_device_of
from jaxkern._host.precision import NO_FLOAT64, can_widen, rule_applies, unrounded_result
from jaxkern._host.progress import progress_bar
from jaxkern._host.tables import Labels, in_order
from jaxkern._host.unrounded import Unrounded, without_remainders
from jaxkern._inputs.problem import placed_for, read_problem
from jaxkern._kernels.base import KernelLike
from jaxkern._linalg.devices import Devices
from jaxkern._losses.base import SQUARED
from jaxkern._solvers.base import CONSTANT_CURVATURE
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.nystrom_direct import Features, FeatureSystem, NystromPosterior, solve_normal_equations
from jaxkern._solvers.problem import Problem

Batch = tuple[Points, ArrayLike] | tuple[Points, ArrayLike, ArrayLike]

# A batch is far from the centres if they miss this share of the variance among them, and this multiple of what they
# miss in the first batch. Both are judgements: lower values catch more sorted data, but raise more false alarms.
_MISSED_SHARE, _MISSED_MORE = 0.2, 4


def fit_batches(
    k: KernelLike,
    batches: Iterable[Batch],
    lam: Scalar = 1.0,
    intercept: bool = False,
    *,
    solver: Nystrom,
    progress: bool | None = None,
) -> Model:
    """A Nyström fit under the squared loss, in one pass over data that need not fit in memory.

    It runs on the host, so it cannot be traced.

    Args:
        k: a kernel, or a function of two points.
        batches: gives (X, y) or (X, y, weights), each as for `fit`. It is read once.
        lam: λ, one number, not negative.
        intercept: whether to fit b, which is not penalised.
        solver: a `Nystrom`. Centres given as a count are drawn from the first batch, which should be a fair sample.
        progress: show a bar; by default only on long interactive runs.

    Returns:
        A `Model` with variances. It keeps no rows, so it cannot be updated.

    Raises:
        ValueError: as for `fit`, with the batch's number, and if there are no rows.
        TypeError: for another solver, or traced input.
        FitError: if the answer cannot be trusted.

    Warns:
        UserWarning: if a later batch lies far from every centre, as when the batches are sorted.

    >>> batches = ((x, np.sin(x)) for x in np.random.default_rng(0).uniform(0, 6, (10, 200)))
    >>> model = jk.fit_batches(jk.RBF(), batches, lam=0.01, solver=jk.Nystrom(np.linspace(0, 6, 15)))
    >>> print(f"{model([np.pi / 2])[0]:.2f}")
    1.00
    """
    if not isinstance(solver, Nystrom):
        raise TypeError(f"fit_batches needs solver=jk.Nystrom(...), not {solver!r}.")
    if solver.iterative:
        raise ValueError("fit_batches reads each batch once, so it cannot take Nystrom's iterative method.")
    counted = (placed_for(solver, problem) for problem in _problems(k, batches, lam, intercept))
    first = next(counted, None)
    if first is None:
        raise ValueError("There are no rows to fit: the batches are empty, or the iterator was used up.")
    return _fit_all(first.X, first, counted, solver, progress)


@runs_on_device_of("X")
def _fit_all(
    X: Tree, first: Problem, rest: Iterator[Problem], solver: Nystrom, progress: bool | None
) -> Model:
    """Fits every batch. X holds the first batch's points, on whose device the work is done."""
    solver = placed_for(solver, solver.bind(first))
    if (solver._count or 0) > first.size:
        raise ValueError(
            f"The first batch has {first.size} rows, too few to draw {solver._count} centres from. "
            "Use larger batches, or give the centres as points."
        )
    # The later rows are not known yet, so the fit works in float64 whenever that is allowed.
    wide, like = can_widen(first.y.dtype), without_remainders(first)
    centers, features, means = unrounded_result(_choose_features, wide, first, solver)
    totals, missed, rows = [np.zeros(()), np.zeros(())], [], 0
    with progress_bar("rows", None, progress) as bar:
        for problem in itertools.chain([first], rest):
            narrow = without_remainders(problem)
            if is_sparse(like.X) != is_sparse(narrow.X):
                narrow = problem = problem._replace(X=reading.as_rows_like(problem.X, "X", like.X))
            reading.check_alike((narrow.X, narrow.y), "A later batch", (like.X, like.y), "the first")
            problem = beside(cast_floats(problem, first.y.dtype), X)
            sums, variances = unrounded_result(
                Call(_compiled_batch_sums, (solver._devices,)), wide, problem, features, means
            )
            # The totals are kept in float64 on the host, so that adding many batches loses no digits.
            totals = [total + np.asarray(new, float) for total, new in zip(totals, sums, strict=True)]
            missed.append(np.asarray(variances, float))
            rows += problem.size
            bar.update(problem.size)
    _, priors, weights = by_batch = np.transpose(missed)
    _warn_if_far(np.asarray(features.prior.K), float(first.lam), *by_batch)
    if rule_applies(first.y.dtype) and not wide:
        condition = error_growth(solver) * (priors @ weights) / np.asarray(first.lam)
        if is_past_limit(condition, rows) or solver_needs_float64(solver, first, CONSTANT_CURVATURE):
            raise FitError(NO_FLOAT64)
    totals = [total.astype(float if wide else first.y.dtype) for total in totals]
    model = unrounded_result(_finish, wide, first, solver, centers, features, *totals, means)
    if not model.info.ok:
        raise FitError(
            "The result cannot be trusted: rounding, or the jitter on the centres, decides it. Use fewer centres, "
            'method="pivoted" or a larger lam, and check that the kernel is positive semi-definite.'
        )
    return _as_float32(model, first, solver) if wide else model


def _as_float32(twin: Model, first: Problem, solver: Nystrom) -> Model:
    """Returns the float32 model. It has no rows to solve again, so it keeps every digit of the twin's posterior."""
    model = twin._replace(_posterior=None)._to_float32(first, SQUARED, solver)
    return model._replace(_problem=None, _posterior=in_float64(Unrounded.of, twin._posterior))


def _warn_if_far(
    C: np.ndarray, lam: float, missed: np.ndarray, prior: np.ndarray, weights: np.ndarray
) -> None:
    """Warns if over 2% of the weight lies in batches that are far from every centre.

    C is the centres' Gram matrix. The other arrays hold what `_batch_sums` reports for each batch.
    """
    # A constant or linear term may dominate the prior, but adds little to the variance among nearby centres.
    among = np.diagonal(C).mean(dtype=float) - C.mean(dtype=float)
    far = missed > max(_MISSED_MORE * missed[0], _MISSED_SHARE * among, lam / weights.sum())
    far |= missed * prior[0] > prior * (prior[0] + missed[0]) / 2
    if weights[far].sum() > weights.sum() / 50:
        first = np.argmax(far)
        warnings.warn(
            f"{far.sum()} of {len(far)} batches lie far from every centre: in batch {first}, the centres miss "
            f"{missed[first]:.2g} of the kernel's variance of {prior[first]:.2g}, and in the first "
            f"{max(missed[0], 0):.2g}. The fit is poor there. Shuffle the rows, or give Nystrom more centres, as "
            "points from all of the data.",
            stacklevel=5,
        )


def _problems(k: KernelLike, batches: Iterable[Batch], lam: Scalar, intercept: bool) -> Iterator[Problem]:
    labels: tuple[Labels, Labels] = None, None
    for number, batch in enumerate(batches):
        if problem := _read_batch(k, batch, number, lam, intercept, labels):
            labels = labels[0] or problem.labels, labels[1] or problem.target_labels
            yield problem


def _read_batch(
    k: KernelLike, batch: Batch, number: int, lam: Scalar, intercept: bool, labels: tuple[Labels, Labels]
) -> Problem | None:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise ValueError(f"Batch {number} must be (X, y) or (X, y, weights).")
    X, y, weights = batch[0], batch[1], batch[2] if len(batch) == 3 else None
    if is_traced((k, batch, lam)):
        raise TypeError(
            "fit_batches cannot be traced. Under jit or grad, use jk.fit with solver=jk.Nystrom(...)."
        )
    if not len(cast(Sized, y)) or (weights is not None and not reading.as_array(weights, "weights").any()):
        return None
    try:
        located = in_column_order(k, labels[0])
        points = Table(located, labels[0]).read(X, "X") if labels[0] else X
        problem = read_problem(located, points, in_order(y, labels[1], "y"), lam, weights, intercept)
        return problem._replace(labels=labels[0] or problem.labels)
    except ValueError as error:
        raise ValueError(f"In batch {number}: {error}") from error


@compiled
def _choose_features(problem: Problem, solver: Nystrom) -> tuple[Tree, Features, jax.Array]:
    problem = problem.masked()
    centers = solver._choose(problem)
    return centers, solver._equations(problem, centers).features, problem.centred()[1]


def _batch_sums(
    problem: Problem, features: Features, means: jax.Array, devices: Devices
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Returns a batch's terms of the normal equations, and three numbers that describe it.

    They are the mean variance that the centres miss, the mean prior variance, and the total weight.
    """
    problem = problem.masked()
    system = FeatureSystem.of(features, problem.design(), problem.weights, problem.lam, devices)
    sums, weight = system.moments(problem.Y - problem.trend.values(problem.X, means)), problem.weights.sum()
    prior = jnp.sum(problem.weights * problem.kernel._diagonal(system.rows.embedded)) / weight
    return sums, jnp.stack([prior - jnp.diagonal(sums[0])[: features.count].sum() / weight, prior, weight])


_compiled_batch_sums = compiled(_batch_sums, static_argnums=3)


@compiled
def _finish(
    first: Problem,
    solver: Nystrom,
    centers: Tree,
    features: Features,
    moments: jax.Array,
    B: jax.Array,
    means: jax.Array,
) -> Model:
    system = features.normal_matrix(moments, first.lam)
    inverse, U, info = solve_normal_equations(features, first.lam, system, B, lambda U: B - system.times(U))
    fitted = NystromPosterior(features, system, inverse, first.lam).fitted(centers, U, means, info)
    return Model(first, SQUARED, solver, fitted)._replace(_problem=None)
