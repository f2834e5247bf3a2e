"""Laplace's approximation: the posterior of a Gaussian process whose noise is the inverse of the loss's curvature.

Under the prior K/λ its covariance is that of a least-squares fit with the curvature for weights, over λ. A softmax
couples its classes, so there each row is observed once for each class.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import nan_unless
from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.user_code import compiled
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.coupled import NEGLIGIBLE_CURVATURE, ByClass
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.products import kernel_product
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Posterior, Solver
from jaxkern._solvers.choice import choose_solver
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.storage import Storage


class Gaussian(NamedTuple):
    """A least-squares problem, of which only the uncertainty matters."""

    problem: Problem
    solver: Solver
    classes: int  # that it couples; or 0

    def queries(self, k: Kernel, Z: Tree) -> tuple[Kernel, Tree]:
        return (
            (ByClass._assembled(kernel=k), for_each_class(Z, self.classes, self.problem.lam))
            if self.classes
            else (k, Z)
        )


def gaussians(
    problem: Problem, loss: Loss, solver: Solver, centers: Tree, alpha: jax.Array, offsets: jax.Array
) -> list[Gaussian]:
    """One for each output of a masked problem, or one for all that are coupled."""
    curvature = _curvature(problem, loss, centers, alpha, offsets)
    plain = problem._replace(kernel=problem.kernel._without_mean(), y=jnp.zeros_like(problem.weights))
    if curvature.shares is None:
        weights = curvature.diagonal()
        return [Gaussian(plain._replace(given_weights=one), solver.keeping(centers), 0) for one in weights.T]
    n, classes = curvature.scale.shape
    rows = (
        for_each_class(problem.X, classes, problem.lam)[0],
        curvature.columns().reshape(n * classes, classes),
    )
    entries = plain._replace(
        kernel=ByClass._assembled(kernel=plain.kernel),
        X=rows,
        y=jnp.zeros(n * classes, alpha.dtype),
        given_weights=None,
        intercept=False,
    )
    solver = choose_solver(None, entries, Storage()) if isinstance(solver, Cholesky) else solver
    return [Gaussian(entries, solver.keeping(for_each_class(centers, classes, problem.lam)), classes)]


def for_each_class(rows: Tree, classes: int, like: jax.Array) -> tuple[Tree, jax.Array]:
    units = jnp.tile(jnp.eye(classes, dtype=like.dtype), (row_count(rows), 1))
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, classes, axis=0), rows), units


@compiled
def _curvature(
    problem: Problem, loss: Loss, centers: Tree, alpha: jax.Array, offsets: jax.Array
) -> Curvature:
    k, terms = problem.kernel, loss._terms(problem)
    f = kernel_product(k, k._embed(problem.X), k._embed(centers), alpha.reshape(len(alpha), -1))
    return terms.curvature(f + (offsets.ravel() - terms.centre)[None], negligible=NEGLIGIBLE_CURVATURE)


@compiled
def posterior_of(problem: Problem, solver: Solver) -> tuple[Posterior, jax.Array]:
    """And the factor on its variances, which is NaN if the solve failed."""
    # Any targets serve to test the solve, as long as they are not zero.
    problem = problem._replace(y=lax.stop_gradient(_smooth_targets(problem))).masked()
    fitted = solver.solve(problem)
    assert fitted.posterior is not None
    return fitted.posterior.completed(), nan_unless(fitted.info.ok, 1 / problem.lam)


def _smooth_targets(problem: Problem) -> jax.Array:
    k, rows = problem.kernel, problem.kernel._embed(problem.X)
    return k._block(rows, jax.tree.map(lambda leaf: leaf[:1], rows))[:, 0]
