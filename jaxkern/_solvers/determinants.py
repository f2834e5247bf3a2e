"""The parts of a Gaussian likelihood that do not depend on the targets."""

import math

import jax
import jax.numpy as jnp

from jaxkern._base.info import Info
from jaxkern._linalg.curvature import Curvature
from jaxkern._solvers.base import Solver
from jaxkern._solvers.problem import Problem


def likelihood_constant(problem: Problem) -> jax.Array:
    """What turns the density of the scaled equations into the log marginal likelihood."""
    active = problem.weights != 0
    terms = jnp.log(jnp.where(active, problem.weights, 1)) - math.log(2 * math.pi)
    return problem.Y.shape[1] / 2 * jnp.sum(jnp.where(active, terms, 0))


def uncoupled_log_determinant(
    solver: Solver, problem: Problem, curvature: Curvature
) -> tuple[jax.Array, Info]:
    """`Solver.log_determinant` for classes that are not coupled, from the likelihood of targets that are zero."""

    def column(weights: jax.Array) -> tuple[jax.Array, Info]:
        # With λ in the weights, its derivative is no difference of two large traces, one of them estimated.
        gaussian = problem._replace(
            kernel=problem.kernel._without_mean(),
            y=jnp.zeros_like(weights),
            given_weights=weights / problem.lam,
            lam=jnp.ones_like(problem.lam),
            intercept=False,
        )
        value, info = solver.log_likelihood(gaussian)
        return 2 * (likelihood_constant(gaussian) - value), info

    by_column, info = jax.lax.map(column, curvature.diagonal().T)
    return by_column.sum(), info._joined()
