"""Kernel ridge regression on all rows, given any means of inverting its matrix.

With S = diag(√w) and A = S K S + λI, it solves A β = S (y − T b) and gives α = S β. Unlike K + λ/w, this form stays
finite as weights go to zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp

from jaxkern._base.info import Info
from jaxkern._base.masks import add_term
from jaxkern._base.pytree import Pytree, Tree
from jaxkern._base.tiles import map_rows, query_tile
from jaxkern._kernels.base import Kernel
from jaxkern._linalg import implicit
from jaxkern._linalg.factor import Factor
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._linalg.products import kernel_matrix
from jaxkern._linalg.routes import low_rank_factors
from jaxkern._linalg.systems import KernelSystem, System
from jaxkern._linalg.trend import cross_products, less_trend, remove_trend, solve_terms, with_trend
from jaxkern._solvers.base import Fitted, Posterior
from jaxkern._solvers.problem import Design, Problem


class MaskedRows(Pytree):
    """Adds the terms that give derivatives in weights of zero. The last section of this file has the formulas."""

    weights: jax.Array  # of all rows
    lam: jax.Array

    def add_term(self, to: jax.Array, fn: Callable[..., jax.Array], *inputs: Tree) -> jax.Array:
        """Returns `to + fn(D, *inputs)`, where D holds the masked rows' weights over λ.

        At λ = 0 a row with any positive weight is interpolated, so there is no derivative, and D is zero.
        """

        def term(masked: jax.Array, lam: jax.Array, *inputs: Tree) -> jax.Array:
            return fn(masked * jnp.where(lam > 0, 1 / jnp.where(lam > 0, lam, 1), 0), *inputs)

        return add_term(to, term, self.weights, self.lam, *inputs)

    @classmethod
    def of(cls, problem: Problem) -> Self | None:
        return cls(problem.weights, problem.lam) if problem.keeps_masked_rows else None


class ExactPosterior(Posterior):
    """The posterior of a fit in which every row is a centre."""

    system: KernelSystem
    inverse: implicit.Inverse
    solved: jax.Array  # A⁻¹ times the scaled targets, and then the trend's scaled columns
    masked: MaskedRows | None
    trend: jax.Array | None  # the trend's columns at the rows, not scaled

    def explained(self, kernel: Kernel, queries: Design, full: bool) -> jax.Array:
        cross = kernel_matrix(kernel, queries.embedded, self.system.rows).T
        explained = implicit.quadratic(self.system, self.inverse, self.system.scale[:, None] * cross, full)
        if self.masked:
            change = partial(change_in_quadratic, full=full)
            explained = self.masked.add_term(explained, change, self.system, self.inverse, cross)
        if self.trend is None:
            return explained
        assert queries.trend is not None
        return explained - self._of_trend(
            queries.trend.T - implicit.inner(self._trends_alpha(), cross, full=True), full
        )

    def _trends_alpha(self) -> jax.Array:
        """Returns the α of a fit with no trend, whose targets are the trend's own columns."""
        assert self.trend is not None
        return row_scale(self.system)[:, None] * self.solved[:, -self.trend.shape[1] :]

    def _of_trend(self, unmatched: jax.Array, full: bool) -> jax.Array:
        """Returns the variance that estimating the trend adds: equation 2.41 of Rasmussen and Williams."""
        assert self.trend is not None
        precision = cross_products(self.trend, self._trends_alpha())
        return implicit.inner(unmatched, solve_terms(precision, unmatched), full)

    def inverse_diagonal(self) -> jax.Array:
        n = self.system.size

        def tile(index: jax.Array) -> jax.Array:
            units = (jnp.arange(n)[:, None] == index[None]).astype(self.solved.dtype)
            return implicit.quadratic(self.system, self.inverse, units, False)

        return map_rows(tile, jnp.arange(n), query_tile(n))

    def leave_one_out(self, problem: Problem, fitted: Fitted) -> tuple[jax.Array, jax.Array]:
        diagonal, scale = self.inverse_diagonal(), self.system.scale
        if self.masked:
            diagonal = self.masked.add_term(diagonal, _change_in_diagonal, self.system, self.inverse)
        trend = None if self.trend is None else row_scale(self.system)[:, None] * self.trend
        diagonal = without_trend(diagonal, self.solved, trend)
        weights = jnp.where(scale != 0, scale**2, 1)
        return fitted.alpha / (weights * diagonal)[:, None], (1 / diagonal - self.system.shift) / weights


def _change_in_diagonal(precisions: jax.Array, system: KernelSystem, inverse: implicit.Inverse) -> jax.Array:
    def tile(index: jax.Array) -> jax.Array:
        units = jnp.where(jnp.arange(system.size)[:, None] == index[None], 1 / row_scale(system)[:, None], 0)
        return change_in_quadratic(precisions, system, inverse, units, full=False)

    return map_rows(tile, jnp.arange(system.size), query_tile(system.size))


def without_trend(diagonal: jax.Array, solved: jax.Array, trend: jax.Array | None) -> jax.Array:
    """Given A⁻¹'s diagonal, returns the diagonal of the matrix that takes y to β when the trend is refitted."""
    if trend is None:
        return diagonal
    of_trend = solved[:, -trend.shape[1] :]
    return diagonal - implicit.inner(of_trend.T, solve_terms(cross_products(trend, of_trend), of_trend.T))


def scaled_equations(problem: Problem) -> tuple[KernelSystem, jax.Array, jax.Array | None, jax.Array]:
    """Returns S K S + λI, the right-hand sides, the trend's columns times S, and the offsets already taken out."""
    system = KernelSystem.of(problem.kernel, problem.X, problem.weights, problem.lam)
    (Y, offsets), T, scale = problem.centred(), problem.trend_at(problem.X), system.scale[:, None]
    return system, scale * Y, None if T is None else scale * T, offsets


def unweighted_system(problem: Problem) -> KernelSystem:
    """Returns K + λI, ignoring the problem's weights."""
    return KernelSystem.of(problem.kernel, problem.X, jnp.ones_like(problem.weights), problem.lam)


def exact_ridge(
    problem: Problem,
    invert: Callable[[System], implicit.Inverse],
    limit: float,
    arrange: Callable[[KernelSystem], KernelSystem] = lambda system: system,
) -> Fitted:
    """Returns a fit on all rows, with its posterior, its derivatives and its report.

    Args:
        problem: a masked problem.
        invert: prepares an inverse of the system, which it gets with no derivatives.
        limit: the greatest relative residual at which the fit is `ok`.
        arrange: gives the system another way to multiply, if the solver has one.
    """
    system, Y, trend, first_offsets = scaled_equations(problem)
    system = arrange(system)
    held = system.held_if_small()
    inverse = invert(jax.lax.stop_gradient(held))
    B = with_trend(Y, trend)
    # It costs less to differentiate a product through a kernel's low-rank factors than through a held matrix.
    differentiated = system if low_rank_factors(system.kernel, system.rows, system.rows) else held
    solution = implicit.attach(differentiated, inverse, B, inverse.solve(*jax.lax.stop_gradient((held, B))))
    solved, scale, masked = solution.X, system.scale, MaskedRows.of(problem)
    T = problem.trend_at(problem.X)
    if masked:
        scale, unscaled = row_scale(system), with_trend(problem.centred()[0], T)
        solved = masked.add_term(solved, change_in_solution, system, inverse, unscaled)
        trend = None if T is None else scale[:, None] * T
    beta, _, offsets = remove_trend(solved, Y, trend)
    residual = implicit.relative_residual(less_trend(solution.residual, offsets), Y, system.balance())
    posterior = ExactPosterior(system, inverse, solved, masked, T)
    info = Info.of(residual, limit, solution.steps)._requiring(inverse.resolves(system))
    return Fitted(problem.X, scale[:, None] * beta, first_offsets + offsets, posterior, info)


def row_factor(posterior: Posterior | None) -> Factor | None:
    """Returns the posterior's Cholesky factor over all rows, which new rows can extend, or None."""
    if isinstance(posterior, ExactPosterior) and isinstance(posterior.inverse, DirectInverse):
        return posterior.inverse.factor if isinstance(posterior.inverse.factor, Factor) else None
    return None


# The functions below give what masked rows add to a solve. That is zero, but its derivatives in their weights are not.
#
# The solvers work with S = √w, which has no derivative at zero. So a masked row is brought in as new data would be.
# With M = (K + λ/w)⁻¹ over the unmasked rows, and D holding the masked rows' weights over λ, M B gains (I − M K) G,
# where G = D (I − K M) (B − K G).


def row_scale(system: KernelSystem) -> jax.Array:
    """Returns the factors that turn β into α. They are S, but 1 in a masked row, where β is α itself."""
    return jnp.where(system.scale != 0, system.scale, 1)


def change_in_solution(
    precisions: jax.Array, system: KernelSystem, inverse: implicit.Inverse, B: jax.Array
) -> jax.Array:
    """Returns what masked rows add to β, for right-hand sides B that are not scaled."""
    G = _coefficients(precisions, system, inverse, _unexplained(system, inverse, B))
    return G - implicit.apply_inverse(system, inverse, system.scale[:, None] * system.kernel_times(G))


def change_in_quadratic(
    precisions: jax.Array, system: KernelSystem, inverse: implicit.Inverse, B: jax.Array, *, full: bool
) -> jax.Array:
    """Returns what masked rows add to Bᵀ M B, or only to its diagonal unless `full`."""
    residual = _unexplained(system, inverse, B)
    return implicit.inner(residual, _coefficients(precisions, system, inverse, residual), full)


def _unexplained(system: KernelSystem, inverse: implicit.Inverse, B: jax.Array) -> jax.Array:
    """Returns (I − K M) B."""
    scale = system.scale[:, None]
    return B - system.kernel_times(scale * implicit.apply_inverse(system, inverse, scale * B))


def _coefficients(
    precisions: jax.Array,
    system: KernelSystem,
    inverse: implicit.Inverse,
    residual: jax.Array,
    order: int = 1,
) -> jax.Array:
    """Returns G as a power series in D, from the term of this order on.

    A later term is traced only when a derivative of its order is taken.
    """
    term = precisions[:, None] * residual
    for _ in range(order - 1):
        term = -precisions[:, None] * _unexplained(system, inverse, system.kernel_times(term))
    rest = partial(_coefficients, order=order + 1)
    return add_term(term, rest, precisions, system, inverse, residual, order=order + 1)
