"""`solve`, for a Gram matrix that the user already has."""

from __future__ import annotations

from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.info import RESIDUAL_LIMIT, FitError, Info, nan_derivatives_unless, nan_unless
from jaxkern._base.types import ArrayLike, Scalar
from jaxkern._fitting.conditioning import is_past_limit
from jaxkern._fitting.failures import has_failed, solve_error
from jaxkern._host import reading
from jaxkern._host.compiling import compiled
from jaxkern._host.matrices import check_kernel_matrix, is_kernel_matrix
from jaxkern._host.placement import runs_on_device_of
from jaxkern._host.precision import (
    NO_FLOAT64,
    Flag,
    Precision,
    precisely,
    rule_applies,
    settled,
    unrounded_result,
    without_derivatives,
)
from jaxkern._host.tables import check_same_rows, in_row_order
from jaxkern._linalg import implicit
from jaxkern._linalg.jitter import least_jitter, with_jitter
from jaxkern._linalg.systems import MatrixSystem
from jaxkern._solvers.cholesky import Cholesky, direct_inverse


@overload
def solve(
    K: ArrayLike,
    y: ArrayLike,
    lam: Scalar = 1.0,
    *,
    jitter: float | str = 0.0,
    with_info: Literal[False] = False,
) -> jax.Array: ...
@overload
def solve(
    K: ArrayLike, y: ArrayLike, lam: Scalar = 1.0, *, jitter: float | str = 0.0, with_info: Literal[True]
) -> tuple[jax.Array, Info]: ...
@runs_on_device_of("K")
def solve(
    K: ArrayLike, y: ArrayLike, lam: Scalar = 1.0, *, jitter: float | str = 0.0, with_info: bool = False
) -> jax.Array | tuple[jax.Array, Info]:
    """α = (K + λI)⁻¹y, for a Gram matrix of your own.

    Args:
        K: (n, n), symmetric and positive semi-definite.
        y: (n,) or (n, t).
        lam: λ, one number, not negative.
        jitter: a number to add to λ, or "auto", as for `Cholesky`.
        with_info: return an `Info` too, and neither raise nor give NaN for a doubtful answer.

    Returns:
        α, shaped as y, or with `with_info` the pair `(alpha, info)`.

    Raises:
        ValueError: for NaN, shapes that disagree, or a negative λ.
        FitError: if α cannot be trusted. Under `jit` or `vmap` it is NaN instead, and so is its gradient.

    >>> alpha = jk.solve([[2, 1, 0], [1, 3, 1], [0, 1, 2]], [4, 6, 2], lam=1.0)
    >>> print([f"{15 * value:.2f}" for value in alpha])
    ['14.00', '18.00', '4.00']
    """
    dtype = reading.float_type(K, y)
    check_same_rows(K=K, y=y)
    K = reading.as_array(in_row_order(K), "K")
    if K.ndim != 2 or K.shape[0] != K.shape[1] or not K.size:
        raise ValueError(f"K must be a square matrix with at least one row, but has shape {K.shape}.")
    y = reading.as_columns(y, "y", K, "K")
    reading.check_finite(K, "K")
    reading.check_finite(y, "y")
    K, y, solver = reading.to_device(K, dtype, "K"), reading.to_device(y, dtype, "y"), Cholesky(jitter)
    lam = reading.as_parameter(lam, "lam", dtype)
    alpha, guarded, info = _solve_precisely(K, y, lam, solver)
    if with_info:
        return alpha, info
    if has_failed(info):
        raise unrounded_result(_error, bool(info.wide), *jax.lax.stop_gradient((K, y, lam, solver, info)))
    return guarded


def _error(K: jax.Array, y: jax.Array, lam: jax.Array, solver: Cholesky, info: Info) -> ValueError:
    reading.check_range(lam, "lam")
    check_kernel_matrix(K)
    if not _precision(K, lam, solver).sufficient:
        return FitError(NO_FLOAT64)
    works = lambda new: _solve_precisely(K, y, jnp.full_like(lam, new), solver)[2].ok  # noqa: E731
    return solve_error(np.asarray(K), float(lam), info, works)


def _precision(K: jax.Array, lam: jax.Array, solver: Cholesky) -> Precision:
    needed = rule_applies(K.dtype) and settled(_is_ill_conditioned(*without_derivatives((K, lam, solver))))
    return Precision.of(needed)


@compiled
def _is_ill_conditioned(K: jax.Array, lam: jax.Array, solver: Cholesky) -> jax.Array:
    return is_past_limit(jnp.abs(jnp.diagonal(K)).sum() / (lam + least_jitter(solver.jitter)), len(K))


def _solve_precisely(
    K: jax.Array, y: jax.Array, lam: jax.Array, solver: Cholesky
) -> tuple[jax.Array, jax.Array, Info]:
    """Returns α, a copy that is NaN if the solve failed, and the `Info`."""
    precision = _precision(K, lam, solver)
    return precisely(_solve, precision.wide, K, y, lam, solver, precision.valid)


@compiled
def _solve(
    K: jax.Array, y: jax.Array, lam: jax.Array, solver: Cholesky, valid: Flag | None
) -> tuple[jax.Array, jax.Array, Info]:
    def attempt(inputs: tuple[jax.Array, jax.Array], lam: jax.Array) -> tuple[jax.Array, Info]:
        system, Y = MatrixSystem(jnp.full(len(K), lam), inputs[0]), inputs[1]
        inverse = direct_inverse(system)
        solution = implicit.solve(system, inverse, Y)
        info = Info.of(implicit.relative_residual(solution.residual, Y), RESIDUAL_LIMIT, solution.steps)
        return solution.X, info._requiring(inverse.resolves(system))

    inputs = K, y.reshape(len(y), -1)
    alpha, info = with_jitter(solver.jitter, attempt, inputs, lam, lambda: jnp.abs(jnp.diagonal(K)).mean())
    alpha, info = alpha.reshape(y.shape), info._requiring((lam >= 0) & is_kernel_matrix(K))._requiring(valid)
    return nan_derivatives_unless(info.ok, alpha), nan_unless(info.ok, alpha), info
