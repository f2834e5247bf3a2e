"""Laplace's approximation to the marginal likelihood, under the prior f ~ GP(0, k/λ).

It is −Σ w L − (λ/2) ‖f‖² − ½ log|I + W K/λ| at the optimum, where W is the loss's curvature.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._info import RESIDUAL_LIMIT, Info
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.gaussian import inverse_matrix, log_determinant
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.systems import MatrixSystem
from jaxkern._problem import Problem
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.exact import likelihood_constant


def log_evidence(loss: Any, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
    fitted, k, Y = loss._fit(problem, solver), problem.kernel, loss._targets(problem)
    f = kernel_product(k, k._embed(problem.X), k._embed(fitted.centers), fitted.alpha)
    F, weights = f + fitted.offsets[None], problem.counted_weights[:, None]
    penalty = -jnp.sum(weights * loss._slopes(Y, F) * f)  # λ‖f‖², by the optimality conditions
    volume, info = loss._log_volume(problem, solver, Y, F)
    value = -jnp.sum(weights * loss._pointwise(Y, F)) - (penalty + volume) / 2
    return value, fitted.info._replace(standard_error=info.standard_error)._requiring(info.ok)


def diagonal_volume(problem: Problem, solver: Solver, curvatures: jax.Array) -> tuple[jax.Array, Info]:
    """It is the part of a Gaussian likelihood that does not depend on the targets, so any solver gives it."""

    def column(weights: jax.Array) -> tuple[jax.Array, Info]:
        weights = jnp.where(weights > 1e-15, weights, 0)
        gaussian = problem._replace(y=jnp.zeros_like(weights), given_weights=weights, intercept=False)
        value, info = solver._log_likelihood(gaussian)
        counted = jnp.sum(weights != 0, dtype=weights.dtype)
        return 2 * (likelihood_constant(gaussian) - value) - counted * jnp.log(problem.lam), info

    volumes, info = lax.map(column, curvatures.T)
    return volumes.sum(), info._joined()


def softmax_volume(problem: Problem, solver: Solver, F: jax.Array) -> tuple[jax.Array, Info]:
    """With Bc = I + √(w pc) K √(w pc)/λ, the determinant is |Σc √pc Bc⁻¹ √pc| Πc |Bc|."""
    if not isinstance(solver, Cholesky):
        raise ValueError(
            f"Softmax has a marginal likelihood with Cholesky only, not with {type(solver).__name__}. "
            'Tune with objective="validation", or on a subset of rows.'
        )
    rows, active = problem.kernel._embed(problem.X), problem.weights != 0
    scale = jnp.where(active, jnp.sqrt(jnp.where(active, problem.weights, 1) / problem.lam), 0)
    K = scale[:, None] * kernel_matrix(problem.kernel, rows, rows) * scale[None]

    @jax.checkpoint
    def one_class(total: jax.Array, roots: jax.Array) -> tuple[jax.Array, jax.Array]:
        outer = roots[:, None] * roots[None]
        system = MatrixSystem(jnp.ones_like(roots), outer * K)
        factor = cholesky(system)
        return total + outer * inverse_matrix(system, factor), log_determinant(system, factor)

    total, volumes = lax.scan(one_class, jnp.zeros_like(K), jnp.exp(jax.nn.log_softmax(F) / 2).T)
    coupling = MatrixSystem(jnp.zeros_like(scale), total)
    volume = volumes.sum() + log_determinant(coupling, cholesky(coupling))
    return volume, Info.of(jnp.zeros_like(volume), RESIDUAL_LIMIT)._requiring(jnp.isfinite(volume))
