"""Laplace's approximation to the marginal likelihood, under the prior f ~ GP(0, k/λ).

It is −Σ w L − (λ/2) ‖f‖² − ½ log|I + W K/λ| at the optimum, where W is `Terms.information`.
"""

import jax
import jax.numpy as jnp

from jaxkern._base.info import Info
from jaxkern._base.masks import add_term
from jaxkern._base.pytree import Tree, row_count
from jaxkern._losses.terms import Terms
from jaxkern._solvers.base import Fitted, Solver, by_class_problem, curvature_log_determinant, with_centers
from jaxkern._solvers.problem import Problem


def log_likelihood(terms: Terms, fitted: Fitted, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
    """Returns Laplace's approximation at the optimum `fitted`."""
    f = fitted.f_at_rows(problem)
    terms, F = terms.differentiable_at(f + (fitted.offsets - terms.centre[None]))
    penalty = -jnp.sum(terms.slopes(F) * f)  # λ‖f‖², by the optimality conditions
    log_determinant, info = curvature_log_determinant(solver, problem, terms.information(F))
    if problem.keeps_masked_rows:
        inputs = terms, F, problem._replace(intercept=False), solver, fitted.centers
        log_determinant = add_term(log_determinant, _of_masked_rows, terms.weights, *inputs)
    value = (
        -jnp.sum(terms.weights[:, None] * terms.loss._values(terms.Y, terms.with_mean(F)))
        - (penalty + log_determinant) / 2
    )
    return value, fitted.info._replace(standard_error=info.standard_error)._requiring(info.ok)


def gaussian_problems(terms: Terms, F: jax.Array, problem: Problem) -> list[Problem]:
    """Returns a least-squares problem for each output, whose posterior covariance is λ times Laplace's.

    Their targets are zero. A softmax couples its classes, so it has one problem, with a row for each point and class.
    """
    terms, F = terms.differentiable_at(F)
    # The weights stay outside the curvature's root, which has no derivative at zero.
    curvature = terms._replace(weights=jnp.ones_like(terms.weights)).information(F)
    plain = problem.without_mean()._replace(y=jnp.zeros_like(terms.weights))
    if curvature.shares is None:
        return [plain._replace(given_weights=terms.weights * one) for one in curvature.diagonal().T]
    return [
        by_class_problem(
            plain._replace(given_weights=None if problem.given_weights is None else terms.weights), curvature
        )
    ]


def for_each_class(rows: Tree, classes: int, like: jax.Array) -> tuple[Tree, jax.Array]:
    """Returns each row once for each class, with the unit loadings that select that class."""
    units = jnp.tile(jnp.eye(classes, dtype=like.dtype), (row_count(rows), 1))
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, classes, axis=0), rows), units


def _of_masked_rows(
    masked: jax.Array, terms: Terms, F: jax.Array, problem: Problem, solver: Solver, centers: Tree
) -> jax.Array:
    """Returns the masked rows' part of the log determinant, log |I + D C|.

    D holds their weights, and C is their covariance given the other rows. The series is tr D C − ½ tr (D C)² + ….
    Since C falls by C D C as D rises, tr D C with C taken at half the weights is right to second order.
    """
    classes, total = terms.loss._coupled_classes, jnp.zeros_like(problem.lam)
    solver = with_centers(solver, for_each_class(centers, classes, F) if classes > 1 else centers)
    terms = terms._replace(weights=jnp.where(terms.weights == 0, masked, terms.weights))
    is_masked = jnp.repeat(terms.weights == 0, classes)
    for gaussian in gaussian_problems(terms, F, problem):
        masked = jnp.where(is_masked, gaussian.weights, 0)
        posterior = solver.solve(gaussian._replace(given_weights=gaussian.weights - masked / 2)).posterior
        assert posterior is not None
        total += (
            jnp.sum(masked * posterior.variances(gaussian.process, gaussian.X, gaussian.size)) / problem.lam
        )
    return total
