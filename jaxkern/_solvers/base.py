"""The interface of a solver, and the log determinants that are computed through it.

A solver solves weighted least squares. It is told the structure of a loss's curvature, but never the loss.
"""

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
from jaxkern._solvers.problem import Design, Predictor, Problem, Process, TrendByClass
from jaxkern._solvers.spans import Span


class Structure(NamedTuple):
    """What a solver is told of a loss: the structure of its curvature, which gives the weights of each solve."""

    is_constant: bool = False  # the weights never change, so one solve is the whole fit
    classes: int = 1  # how many outputs of a row the weights couple
    is_sparse: bool = False  # the weights are large in a few rows and zero in the rest, as at kinks


CONSTANT_CURVATURE = Structure(is_constant=True)


class Posterior(Pytree):
    """What a least-squares fit keeps in order to give variances.

    A subclass defines `explained` and `leave_one_out`, and overrides the others only if it has a quicker way. Each
    query brings its own kernel or process, since those of a slope or a component differ from the fit's.
    """

    def explained(self, kernel: Kernel, queries: Design, full: bool) -> jax.Array:
        """Returns the prior covariance minus the posterior covariance, or only its diagonal unless `full`."""
        raise NotImplementedError

    def leave_one_out(self, problem: Problem, fitted: "Fitted") -> tuple[jax.Array, jax.Array]:
        """Returns, for each unmasked row, the error and the variance of the model fitted without it."""
        raise NotImplementedError

    def variances(self, process: Process, Z: Tree, centers: int) -> jax.Array:
        """Returns the variances at rows Z, which are not embedded. The number of `centers` sets the tile size."""

        def tile(z: Tree) -> jax.Array:
            k, rows = process.kernel, process.kernel._embed(z)
            prior = k._diagonal(rows)
            return prior - self.explained(k, Design(rows, process.trend.columns(z, prior.dtype)), full=False)

        return map_rows(tile, Z, query_tile(centers))

    def covariance(self, process: Process, Z: Tree) -> jax.Array:
        """Returns the posterior covariance between rows Z, which are not embedded."""
        k, rows = process.kernel, process.kernel._embed(Z)
        prior = kernel_matrix(k, rows, rows)
        return prior - self.explained(k, Design(rows, process.trend.columns(Z, prior.dtype)), full=True)


class Fitted(NamedTuple):
    """A fit's expansion, with its posterior and its report."""

    centers: Tree
    alpha: jax.Array  # (centers, t)
    offsets: jax.Array  # the trend's coefficients, (terms, t), or one row of zeros with no intercept
    posterior: Posterior | None
    info: Info
    predictor: Predictor | None = None  # if there is one, f comes from it

    def values(self, process: Process, Z: Tree) -> jax.Array:
        """Returns f with the trend at rows Z, of shape (rows, t)."""
        return process.values(Z, self.centers, self.alpha, self.offsets, self.predictor)

    def f_at_rows(self, problem: Problem) -> jax.Array:
        """Returns f without the trend at the problem's own rows."""
        return (self.predictor or Predictor()).values(problem.process, problem.X, self.centers, self.alpha)


class Solver(Pytree):
    """The base of `Cholesky` and the other solvers. These methods are for the library: they take masked problems."""

    # The library applies these options around a solver's work. A solver that lacks one has this default.
    jitter = cast(float | str, 0.0)
    _devices = Devices()

    _is_exact = True  # whether every row is a centre

    @property
    def mesh(self) -> Mesh | None:
        """The devices among which the rows are shared, if any."""
        return self._devices.mesh

    def bind(self, problem: Problem) -> Self:
        """Returns the solver with its options checked against a problem. It is called before any other method."""
        return self

    def solve(self, problem: Problem) -> Fitted:
        """Returns the minimiser of Σ wᵢ (yᵢ − f(xᵢ) − trend(xᵢ))² + λ ‖f‖², with its posterior."""
        raise NotImplementedError

    def span(self, problem: Problem, structure: Structure) -> Span:
        """Returns the problem prepared for many solves, under changing weights of this structure."""
        raise NotImplementedError

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        """Returns log N(y; trend, K + λ/w), summed over the targets."""
        raise NotImplementedError


@functools.singledispatch
def with_centers(solver: Solver, centers: Tree) -> Solver:
    """Returns a solver for another problem on the same rows, which keeps the centres that a fit chose."""
    return solver


@functools.singledispatch
def fallback(solver: Solver, problem: Problem, structure: Structure) -> Solver | None:
    """Returns a solver with the same centres, to try if a method that this one chose itself fails, or None."""
    return None


def as_tolerance(tol: float | None) -> float | None:
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"tol is a relative residual, and must lie between 0 and 1, not at {tol!r}.")
    return tol and float(tol)


def likelihood_constant(problem: Problem) -> jax.Array:
    """Returns the constant that turns the log density of the scaled equations into the log marginal likelihood."""
    active = problem.weights != 0
    terms = jnp.log(jnp.where(active, problem.weights, 1)) - math.log(2 * math.pi)
    return problem.Y.shape[1] / 2 * jnp.sum(jnp.where(active, terms, 0))


def curvature_log_determinant(
    solver: Solver, problem: Problem, curvature: Curvature
) -> tuple[jax.Array, Info]:
    """Returns log |I + W K/λ|, where W is a loss's curvature."""
    if curvature.shares is not None:
        return coupled_log_determinant(solver, problem, curvature)
    # λ goes into the weights, or its derivative would be a difference of two large traces, one of them estimated.
    by_column, info = lax.map(
        partial(_from_likelihood, solver, problem), curvature.diagonal().T / problem.lam
    )
    return by_column.sum(), info._joined()


@functools.singledispatch
def coupled_log_determinant(solver: Solver, problem: Problem, curvature: Curvature) -> tuple[jax.Array, Info]:
    """Returns log |I + W K/λ| where W couples the classes. The default uses the likelihood of `by_class_problem`."""
    entries = by_class_problem(problem, curvature.over(problem.lam))
    return _from_likelihood(solver, entries, (curvature.scale.ravel() != 0).astype(problem.lam.dtype))


def by_class_problem(problem: Problem, curvature: Curvature) -> Problem:
    """Returns a problem with a row for each point and class, and targets of zero.

    Each row observes the classes' functions through one column of the curvature's square root.
    """
    n, classes = curvature.scale.shape
    points = jax.tree.map(lambda leaf: jnp.repeat(leaf, classes, axis=0), problem.X)
    return problem.with_process(by_class_process(problem.process))._replace(
        X=(points, curvature.columns().reshape(n * classes, classes)),
        y=jnp.zeros(n * classes, problem.lam.dtype),
        given_weights=None if problem.given_weights is None else jnp.repeat(problem.weights, classes),
    )


def by_class_process(process: Process) -> Process:
    """Returns the process that has an independent function for each class, and no mean."""
    return Process(
        ByClass._assembled(kernel=process.kernel), TrendByClass(of_points=process.trend._replace(mean=None))
    )


def _from_likelihood(solver: Solver, problem: Problem, weights: jax.Array) -> tuple[jax.Array, Info]:
    """Returns log |I + diag(weights) K|, from the likelihood of targets that are zero."""
    gaussian = problem.without_mean()._replace(
        y=jnp.zeros_like(weights), given_weights=weights, lam=jnp.ones_like(problem.lam), intercept=False
    )
    value, info = solver.log_likelihood(gaussian)
    return 2 * (likelihood_constant(gaussian) - value), info
