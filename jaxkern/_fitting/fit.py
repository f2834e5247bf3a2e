"""The entry points `fit` and `log_marginal_likelihood`."""

from __future__ import annotations

import warnings
from typing import Literal, overload

import jax

from jaxkern._base.info import Info, nan_derivatives_unless, nan_unless
from jaxkern._base.pytree import is_traced
from jaxkern._base.types import ArrayLike, Observations, Scalar
from jaxkern._fitting.by_target import each_target, fit_each
from jaxkern._fitting.choice import choose_solver, storage_of
from jaxkern._fitting.conditioning import needs_float64, precision_for, solver_and_precision
from jaxkern._fitting.failures import explain, has_failed
from jaxkern._fitting.model import Model, solve_model
from jaxkern._host.compiling import compiled
from jaxkern._host.padding import is_eager
from jaxkern._host.placement import runs_on_device_of
from jaxkern._host.precision import Flag, Precision, scalar_precisely
from jaxkern._inputs.problem import bind_loss, padded_for, read_problem, takes_padding
from jaxkern._kernels.base import KernelLike, Mean
from jaxkern._losses.base import SQUARED, Loss, obeys_rules
from jaxkern._losses.minimise import log_likelihood, masked_for_likelihood
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cg import CG
from jaxkern._solvers.problem import Problem


@runs_on_device_of("X")
def fit(
    k: KernelLike,
    X: Observations,
    y: ArrayLike,
    lam: Scalar = 1.0,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    loss: Loss = SQUARED,
    solver: Solver | None = None,
    *,
    mean: Mean | None = None,
) -> Model:
    """Minimise Σ wᵢ L(yᵢ, f(xᵢ) + b) + (λ/2) ‖f‖². With the squared loss, α = (K + λI)⁻¹y.

    It works under `jit` and `vmap`, and has derivatives of any order in the kernel, X, y, λ and the weights.

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
            Or observations from `at`; with a list of those, y and `weights` are lists too.
        y: the targets, (n,) or (n, t). A classifier takes one label for each row.
        lam: λ, one number, not negative. It is a Gaussian process's noise variance, and an SVM's 1/C.
        weights: (n,), not negative; all 1 by default. A row of weight zero is ignored, whatever it holds.
            With y's shape, each target has its own, and a zero masks that entry alone.
        intercept: whether to fit b, which is not penalised.
        loss: L, such as `Squared()`, `Logistic()` or `Hinge()`.
        solver: `Cholesky()`, `CG()`, `Nystrom(m)`, `StateSpace()`, `Vecchia()` or `Grid()`. By default an exact one:
            `StateSpace` for a long series, else `Cholesky` while it fits in memory, and then `CG`.
        mean: a function of one point, which is added to f. It gives one number, or one for each target.

    Returns:
        A `Model` in the inputs' float type. Called on m points, it gives (m,) or (m, t) values.

    Raises:
        ValueError: for NaN, shapes that disagree, or a value out of range.
        TypeError: if `k`, `loss` or `solver` is the wrong kind of object.
        FitError: if the answer cannot be trusted, with the cause and the cure. Under `jit` or `vmap` nothing can
            be raised for a traced value: read `model.info.ok`, or call `model.check()` afterwards.

    >>> model = jk.fit(jk.Linear(), [-1.0, 0.0, 1.0], [98.0, 100.0, 102.0], lam=1e-3, intercept=True)
    >>> print(f"{model([2.0])[0]:.1f}")
    104.0
    """
    for_padding = is_eager() and takes_padding(solver)
    problem = read_problem(
        k, X, y, lam, weights, intercept, mean=mean, solver=solver, for_padding=for_padding, by_target=True
    )
    model = fit_each(problem, lambda part: solve_model(part, *_bind_and_choose(part, loss, solver)))
    if has_failed(model.info):
        jax.lax.stop_gradient(model).check()
    return model


@overload
def log_marginal_likelihood(
    k: KernelLike,
    X: Observations,
    y: ArrayLike,
    lam: Scalar = 1.0,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    solver: Solver | None = None,
    *,
    loss: Loss = SQUARED,
    mean: Mean | None = None,
    with_info: Literal[False] = False,
) -> jax.Array: ...
@overload
def log_marginal_likelihood(
    k: KernelLike,
    X: Observations,
    y: ArrayLike,
    lam: Scalar = 1.0,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    solver: Solver | None = None,
    *,
    loss: Loss = SQUARED,
    mean: Mean | None = None,
    with_info: Literal[True],
) -> tuple[jax.Array, Info]: ...
@runs_on_device_of("X")
def log_marginal_likelihood(
    k: KernelLike,
    X: Observations,
    y: ArrayLike,
    lam: Scalar = 1.0,
    weights: ArrayLike | None = None,
    intercept: bool = False,
    solver: Solver | None = None,
    *,
    loss: Loss = SQUARED,
    mean: Mean | None = None,
    with_info: bool = False,
) -> jax.Array | tuple[jax.Array, Info]:
    """log N(y; b, K + λ/w), summed over targets. An intercept b takes its best value.

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
            Or observations from `at`; with a list of those, y and `weights` are lists too.
        y: the targets, (n,) or (n, t). A classifier takes one label for each row.
        lam: λ, the noise variance of a row of weight 1.
        weights: (n,), not negative; all 1 by default. A row of weight zero is ignored, whatever it holds.
            With y's shape, each target has its own, and a zero masks that entry alone.
        intercept: whether to fit b, which is not penalised.
        solver: as for `fit`. With `CG` the value is a stochastic estimate, and with `Nystrom` a lower bound.
        loss: one that is a likelihood. For any but the squared, the value is Laplace's approximation under the
            prior K/λ.
        mean: a function of one point, which is added to f. It gives one number, or one for each target.
        with_info: return an `Info` too, and neither raise nor give NaN for a doubtful value.

    Returns:
        A scalar, or with `with_info` the pair `(value, info)`.

    Raises:
        ValueError: as for `fit`, and for a loss that is not a likelihood.
        FitError: if the value cannot be trusted. Under `jit` or `vmap` it is NaN instead, and so is its gradient.

    >>> print(f"{jk.log_marginal_likelihood(jk.RBF(), [0.0], [0.0], lam=0.0):.4f}")
    -0.9189
    """
    problem = read_problem(k, X, y, lam, weights, intercept, mean=mean, solver=solver, by_target=True)
    values, reports = [], []
    for part in each_target(problem):
        bound, chosen, precision = _bind_and_choose(part, loss, solver, for_likelihood=True)
        value, guarded, info = _log_likelihood(part, bound, chosen, precision)
        if not with_info and has_failed(info):
            raise explain(*jax.lax.stop_gradient((part, bound, chosen, info)), _likelihood_is_ok)
        values.append(value if with_info else guarded)
        reports.append(info)
    total = sum(values[1:], values[0])
    return (total, Info._of_all(reports)) if with_info else total


def _bind_and_choose(
    problem: Problem, loss: Loss, solver: Solver | None, *, for_likelihood: bool = False
) -> tuple[Loss, Solver, Precision]:
    """Returns the loss and the solver, bound to the problem, and the precision in which to solve it."""
    storage = storage_of(loss, for_likelihood=for_likelihood)
    chosen = choose_solver(solver, problem, storage, for_likelihood=for_likelihood)
    loss = bind_loss(loss, problem, chosen)
    if isinstance(chosen, CG) and chosen._progress and not loss._is_quadratic:
        warnings.warn("progress=True shows a bar for the squared loss only.", stacklevel=4)
    return loss, *solver_and_precision(
        problem, loss, chosen, is_default=solver is None, for_likelihood=for_likelihood
    )


def _likelihood_is_ok(problem: Problem, loss: Loss, solver: Solver) -> jax.Array:
    needed = needs_float64(problem, loss, solver, for_likelihood=True)
    precision = precision_for(problem, loss, solver, needed, for_likelihood=True)
    return _log_likelihood(problem, loss, solver, precision)[2].ok


def _log_likelihood(
    problem: Problem, loss: Loss, solver: Solver, precision: Precision
) -> tuple[jax.Array, jax.Array, Info]:
    """Returns the value, a copy that is NaN if the solve failed, and the `Info`."""
    value, (guarded, info) = scalar_precisely(
        _log_likelihood_as_given, precision.wide, padded_for(solver, problem), loss, solver, precision.valid
    )
    return value, nan_unless(info.ok, value) if is_traced(value) else guarded, info


@compiled
def _log_likelihood_as_given(
    problem: Problem, loss: Loss, solver: Solver, valid: Flag | None
) -> tuple[jax.Array, tuple[jax.Array, Info]]:
    """Runs the core in the float type of its arguments."""
    value, info = log_likelihood(masked_for_likelihood(problem, loss), loss, solver)
    problem = problem.masked()
    info = info._requiring(problem.valid() & obeys_rules(loss, problem))._requiring(valid)
    return nan_derivatives_unless(info.ok, value), (nan_unless(info.ok, value), info)
