"""What a solver provides. It solves weighted least squares, and is told the structure of a loss's curvature, never the loss."""

import functools
import math
from functools import partial
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from jaxkern._base.info import Info
from jaxkern._base.pytree import Pytree, Tree
from jaxkern._base.tiles import map_rows, query_tile
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.curvature import ByClass, Curvature
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.products import kernel_matrix
from jaxkern._solvers.problem import Design, Problem, Process, TrendByClass
from jaxkern._solvers.spans import Span


class Structure(NamedTuple):
    """What a solver is told of a loss: the structure of its curvature, which gives the weights of each solve."""

    is_constant: bool = False  # the weights never change, so one solve is the whole fit
    classes: int = 1  # how many outputs of a row the weights couple
    is_sparse: bool = False  # the weights are large in a few rows and zero in the rest, as at kinks


CONSTANT_CURVATURE = Structure(is_constant=True)


class Posterior(Pytree):
    """What a least-squares fit keeps in order to give variances.

    A subclass defines `explained` and `leave_one_out`, and overrides the others only if it has a quicker way.
    Queries come with a process, since those of a slope or of a component are not those of the fit.
    """

    def explained(self, kernel: Kernel, queries: Design, full: bool) -> jax.Array:
        """The prior's covariance less the posterior's, or its diagonal."""
        raise NotImplementedError

    def leave_one_out(self, problem: Problem, fitted: "Fitted") -> tuple[jax.Array, jax.Array]:
        """At each row that counts, the error and the variance of the model fitted without it."""
        raise NotImplementedError

    def variances(self, process: Process, Z: Tree, centers: int) -> jax.Array:
        """At any number of rows Z, which are not embedded. The number of `centers` sets how many are taken at once."""

        def tile(z: Tree) -> jax.Array:
            k, rows = process.kernel, process.kernel._embed(z)
            prior = k._diagonal(rows)
            return prior - self.explained(k, Design(rows, process.trend.columns(z, prior.dtype)), full=False)

        return map_rows(tile, Z, query_tile(centers))

    def covariance(self, process: Process, Z: Tree) -> jax.Array:
        """Between rows Z, which are not embedded."""
        k, rows = process.kernel, process.kernel._embed(Z)
        prior = kernel_matrix(k, rows, rows)
        return prior - self.explained(k, Design(rows, process.trend.columns(Z, prior.dtype)), full=True)


class Fitted(NamedTuple):
    centers: Tree
    alpha: jax.Array  # (centers, t)
    offsets: jax.Array  # the trend's coefficients, (terms, t). With no intercept, they are one row of zeros
    posterior: Posterior | None
    info: Info


class Solver(Pytree):
    """`Cholesky`, `CG`, `Nystrom` or `StateSpace`. These methods are for the library: they take masked problems."""

    # These are options of some solvers, which the library applies around their work. The others lack them.
    jitter = cast(float | str, 0.0)
    _devices = Devices()

    _is_exact = True  # whether every row is a centre

    @property
    def mesh(self) -> Mesh | None:
        """The devices among which the rows are shared, if any."""
        return self._devices.mesh

    def bind(self, problem: Problem) -> Self:
        """The solver, with its options checked against a problem. The door calls this once, before any other method."""
        return self

    def solve(self, problem: Problem) -> Fitted:
        """The minimiser of Σ wᵢ (yᵢ − f(xᵢ) − trend(xᵢ))² + λ ‖f‖², with its posterior."""
        raise NotImplementedError

    def span(self, problem: Problem, structure: Structure) -> Span:
        """The same problem, prepared for many solves under changing weights of this structure."""
        raise NotImplementedError

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        """log N(y; trend, K + λ/w), summed over the targets."""
        raise NotImplementedError


@functools.singledispatch
def with_centers(solver: Solver, centers: Tree) -> Solver:
    """The solver for another problem on the same rows, in the span of the centres that a fit chose."""
    return solver


@functools.singledispatch
def fallback(solver: Solver, problem: Problem, structure: Structure) -> Solver | None:
    """What to try if a fit fails by a method that the solver itself chose. It must have the same centres."""
    return None


def as_tolerance(tol: float | None) -> float | None:
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"tol is a relative residual, and must lie between 0 and 1, not at {tol!r}.")
    return tol and float(tol)


def likelihood_constant(problem: Problem) -> jax.Array:
    """What turns the density of the scaled equations into the log marginal likelihood."""
    active = problem.weights != 0
    terms = jnp.log(jnp.where(active, problem.weights, 1)) - math.log(2 * math.pi)
    return problem.Y.shape[1] / 2 * jnp.sum(jnp.where(active, terms, 0))


def curvature_log_determinant(
    solver: Solver, problem: Problem, curvature: Curvature
) -> tuple[jax.Array, Info]:
    """log |I + W K/λ|, for the weights W of a loss's curvature."""
    if curvature.shares is not None:
        return coupled_log_determinant(solver, problem, curvature)
    # With λ in the weights, its derivative is no difference of two large traces, one of them estimated.
    by_column, info = lax.map(
        partial(_from_likelihood, solver, problem), curvature.diagonal().T / problem.lam
    )
    return by_column.sum(), info._joined()


@functools.singledispatch
def coupled_log_determinant(solver: Solver, problem: Problem, curvature: Curvature) -> tuple[jax.Array, Info]:
    """For weights that couple the classes. Any solver gives it from a problem with a row for each point and class."""
    entries = by_class_problem(problem, curvature.over(problem.lam))
    return _from_likelihood(solver, entries, (curvature.scale.ravel() != 0).astype(problem.lam.dtype))


def by_class_problem(problem: Problem, curvature: Curvature) -> Problem:
    """With each row observed once for each class, through a column of the curvature's root. It has no targets."""
    n, classes = curvature.scale.shape
    points = jax.tree.map(lambda leaf: jnp.repeat(leaf, classes, axis=0), problem.X)
    return problem.with_process(by_class_process(problem.process))._replace(
        X=(points, curvature.columns().reshape(n * classes, classes)),
        y=jnp.zeros(n * classes, problem.lam.dtype),
        given_weights=None if problem.given_weights is None else jnp.repeat(problem.weights, classes),
    )


def by_class_process(process: Process) -> Process:
    return Process(
        ByClass._assembled(kernel=process.kernel), TrendByClass(of_points=process.trend._replace(mean=None))
    )


def _from_likelihood(solver: Solver, problem: Problem, weights: jax.Array) -> tuple[jax.Array, Info]:
    """log |I + diag(weights) K|, from the likelihood of targets that are zero."""
    gaussian = problem.without_mean()._replace(
        y=jnp.zeros_like(weights), given_weights=weights, lam=jnp.ones_like(problem.lam), intercept=False
    )
    value, info = solver.log_likelihood(gaussian)
    return 2 * (likelihood_constant(gaussian) - value), info
