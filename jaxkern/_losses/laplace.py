"""Laplace's approximation to the marginal likelihood, under the prior f ~ GP(0, k/λ).

It is −Σ w L − (λ/2) ‖f‖² − ½ log|I + W K/λ| at the optimum, where W is the loss's curvature.
"""

import jax
import jax.numpy as jnp

from jaxkern._base.info import Info
from jaxkern._linalg.coupled import NEGLIGIBLE_CURVATURE
from jaxkern._linalg.products import kernel_product
from jaxkern._losses.terms import Terms
from jaxkern._solvers.base import Fitted, Solver
from jaxkern._solvers.problem import Problem


def log_likelihood(terms: Terms, fitted: Fitted, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
    k = problem.kernel
    f = kernel_product(k, k._embed(problem.X), k._embed(fitted.centers), fitted.alpha)
    F = f + (fitted.offsets - terms.centre)[None]
    penalty = -jnp.sum(terms.slopes(F) * f)  # λ‖f‖², by the optimality conditions
    log_determinant, info = solver.log_determinant(
        problem, terms.curvature(F, negligible=NEGLIGIBLE_CURVATURE)
    )
    value = (
        -jnp.sum(terms.weights[:, None] * terms.loss._values(terms.Y, terms.with_mean(F)))
        - (penalty + log_determinant) / 2
    )
    return value, fitted.info._replace(standard_error=info.standard_error)._requiring(info.ok)
