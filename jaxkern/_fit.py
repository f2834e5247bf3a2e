"""The public entry points that solve: `fit`, `log_marginal_likelihood` and `solve`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _inputs
from jaxkern._failures import explain, has_failed, solve_error
from jaxkern._info import Info, nan_unless
from jaxkern._kernels.user_code import compiled
from jaxkern._linalg.systems import MatrixSystem
from jaxkern._losses.base import SQUARED, Loss, bind_loss, storage_of
from jaxkern._model import Model, solve_model
from jaxkern._problem import Problem
from jaxkern._solvers.base import Solver
from jaxkern._solvers.choice import choose_solver, placed_for
from jaxkern._solvers.cholesky import Cholesky


def fit(
    k: Any,
    X: Any,
    y: Any,
    lam: Any = 1.0,
    weights: Any = None,
    intercept: bool = False,
    loss: Loss = SQUARED,
    solver: Solver | None = None,
) -> Model:
    """Minimise Σ wᵢ L(yᵢ, f(xᵢ) + b) + (λ/2) ‖f‖². With the squared loss, α = (K + λI)⁻¹y.

    On concrete values a failure raises. Under a transformation, read `model.info.ok` or call `model.check()`.

    >>> model = jk.fit(jk.Linear(), [-1.0, 0.0, 1.0], [98.0, 100.0, 102.0], lam=1e-3, intercept=True)
    >>> print(f"{model([2.0])[0]:.1f}")
    104.0
    """
    problem = placed_for(solver, Problem.read(k, X, y, lam, weights, intercept))
    chosen = choose_solver(solver, problem, storage_of(loss))
    model = solve_model(problem, bind_loss(loss, problem, chosen), chosen)
    if has_failed(model.info):
        jax.lax.stop_gradient(model).check()
    return model


def log_marginal_likelihood(
    k: Any,
    X: Any,
    y: Any,
    lam: Any = 1.0,
    weights: Any = None,
    intercept: bool = False,
    solver: Solver | None = None,
    *,
    loss: Loss = SQUARED,
    with_info: bool = False,
) -> Any:
    """log N(y; b, K + λ/w), summed over targets. An intercept b takes its best value.

    For `Logistic`, `Softmax` and `Poisson` it is Laplace's approximation. With `CG` it is a stochastic
    estimate, and with `Nystrom` a lower bound.

    A value that cannot be trusted raises on concrete inputs and is NaN under a transformation.
    `with_info` does neither, and returns `(value, info)`.

    >>> print(f"{jk.log_marginal_likelihood(jk.RBF(), [0.0], [0.0], lam=0.0):.4f}")
    -0.9189
    """
    problem = placed_for(solver, Problem.read(k, X, y, lam, weights, intercept))
    chosen = choose_solver(solver, problem, storage_of(loss, for_likelihood=True), for_likelihood=True)
    loss = bind_loss(loss, problem, chosen)
    value, guarded, info = _log_likelihood(problem, loss, chosen)
    if with_info:
        return value, info
    if has_failed(info):
        problem, loss, chosen, info = jax.lax.stop_gradient((problem, loss, chosen, info))
        raise explain(
            problem, loss, chosen, info, lambda other, solver: _log_likelihood(other, loss, solver)[2].ok
        )
    return guarded


@compiled
def _log_likelihood(problem: Problem, loss: Loss, solver: Solver) -> tuple[jax.Array, jax.Array, Info]:
    problem = problem.masked()
    value, info = loss._log_evidence(problem, solver)
    info = info._requiring(problem.valid() & loss._valid(problem))
    return value, nan_unless(info.ok, value), info


def solve(K: Any, y: Any, lam: Any = 1.0, *, jitter: float | str = 0.0, with_info: bool = False) -> Any:
    """α = (K + λI)⁻¹y for a symmetric matrix K. `jitter` is as for `Cholesky`.

    Failures, and `with_info`, are as for `log_marginal_likelihood`.

    >>> alpha = jk.solve([[2, 1, 0], [1, 3, 1], [0, 1, 2]], [4, 6, 2], lam=1.0)
    >>> print([f"{15 * value:.2f}" for value in alpha])
    ['14.00', '18.00', '4.00']
    """
    dtype = _inputs.float_type(K, y)
    K = _inputs.as_array(K, "K")
    if K.ndim != 2 or K.shape[0] != K.shape[1] or not K.size:
        raise ValueError(f"K must be a square matrix with at least one row, but has shape {K.shape}.")
    y = _inputs.as_columns(y, "y", K, "K")
    _inputs.check_finite(K, "K")
    _inputs.check_finite(y, "y")
    K, y, solver = _inputs.to_device(K, dtype, "K"), _inputs.to_device(y, dtype, "y"), Cholesky(jitter)
    lam = _inputs.as_parameter(lam, "lam", dtype)
    alpha, guarded, info = _solve(K, y, lam, solver)
    if with_info:
        return alpha, info
    if has_failed(info):
        K, y, lam = jax.lax.stop_gradient((K, y, lam))
        _inputs.check_range(lam, "lam")
        raise solve_error(
            np.asarray(K), float(lam), info, lambda new: _solve(K, y, jnp.full_like(lam, new), solver)[2].ok
        )
    return guarded


@compiled
def _solve(K: jax.Array, y: jax.Array, lam: jax.Array, solver: Cholesky) -> tuple[jax.Array, jax.Array, Info]:
    alpha, info = solver._solve(MatrixSystem(jnp.full(len(K), lam), K), y.reshape(len(y), -1))
    alpha, info = alpha.reshape(y.shape), info._requiring(lam >= 0)
    return alpha, nan_unless(info.ok, alpha), info
