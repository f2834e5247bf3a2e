"""Nyström's direct method: its features, its normal equations, its span for other losses, and its posterior.

It works in a whitened basis, whose functions are nearly orthonormal, so that K's condition number is not squared, which
float32 could not bear. The basis is a constant change of variables, so derivatives pass only through kernel values, and
never through a factorisation.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern._base.info import Info
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree, row_count, static, take
from jaxkern._base.reductions import median
from jaxkern._base.tiles import balanced_tile_size, map_rows, query_tile, split, sum_tiles
from jaxkern._kernels.base import Kernel
from jaxkern._linalg import implicit
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.factor import Factor, cholesky
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._linalg.jitter import jitter_for_centers
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.routes import choose_distance_method
from jaxkern._linalg.saddle import Pair, solve_block
from jaxkern._linalg.systems import MatrixSystem, System, add_to_diagonal
from jaxkern._linalg.trend import cross_products
from jaxkern._solvers.base import Fitted, Posterior, Solver
from jaxkern._solvers.problem import Design, Problem, Process
from jaxkern._solvers.spans import Span, by_class, hessian_times, span_resolves

# The ratio of the jitter's whole effect on f to its first-order effect, as set against float64 on `bench.sweep`.
HIGHER_ORDERS = 3
ERROR_LIMIT = 1e-2  # the error that `ok` allows, relative to f's spread, as docs/nystrom.md promises
# A Newton step's preconditioner uses this many rows for each centre, drawn in proportion to their weights. They
# precondition about as well as all rows do, and cost less.
ROWS_A_CENTRE = 8
_MAX_CG_STEPS = 500  # a generous cap, since CG usually takes about ten steps with that preconditioner


def spread_of(f: jax.Array) -> jax.Array:
    """Returns each column's range, or a thirtieth of its largest magnitude if it is nearly constant."""
    return jnp.maximum(jnp.ptp(f, axis=0), jnp.abs(f).max(axis=0) / 30)


class Features(Pytree):
    """The features ψ(x) = [k(x, centres), trend(x)] @ basis. The trend's columns are there only if it is fitted."""

    kernel: Kernel
    centers: Tree  # embedded
    trend: jax.Array | None  # the trend's columns at the centres, with no derivative
    prior: MatrixSystem  # the centres' Gram matrix, with the least shift that gives it a factor
    basis: jax.Array  # upper triangular

    @classmethod
    def of(cls, kernel: Kernel, centers: Design, seen: jax.Array | None) -> Self:
        """`seen` says, for each term of the trend, whether any row observes it. If none does, its feature is zero."""
        K = kernel_matrix(kernel, centers.embedded, centers.embedded)
        (frozen, T), m = lax.stop_gradient((K, centers.trend)), len(K)
        scale = jnp.where(jnp.diagonal(frozen) > 0, jnp.diagonal(frozen), 1)

        def factorise(jitter: jax.Array) -> tuple[jax.Array, jax.Array]:
            L = lax.linalg.cholesky(add_to_diagonal(frozen, jitter * scale))
            return L, jnp.isfinite(L[-1, -1])

        jitter, L = jitter_for_centers(factorise, m, K.dtype)
        basis = solve_triangular(L, jnp.eye(m, dtype=K.dtype), lower=True).T
        if T is not None and seen is not None:
            # The last features are the trend's terms less their parts in the centres' span. Otherwise they would be
            # nearly dependent on the other features.
            in_span, terms = matmul(basis, _part_in_span(basis, frozen, T)), jnp.eye(len(seen), dtype=K.dtype)
            last = jnp.vstack([-in_span, terms]) * seen[None].astype(K.dtype)
            basis = jnp.hstack([jnp.pad(basis, ((0, len(seen)), (0, 0))), last])
        return cls(kernel, centers.embedded, T, MatrixSystem(jitter * scale, K), basis)

    @property
    def count(self) -> int:
        return self.prior.size

    def at(self, rows: Design) -> jax.Array:
        """Returns ψ, with one column for each row."""
        return jnp.concatenate(self.in_blocks(self.strips(), rows))

    def strips(self) -> list[jax.Array]:
        """Returns the transposed basis in blocks of rows, without their trailing zeros."""
        size = len(self.basis)
        step = size if size < 2 * plan().factor_tile[0] else balanced_tile_size(size, -(-size // 4) + 15)
        return [self.basis[: start + step, start : start + step].T for start in range(0, size, step)]

    def in_blocks(self, strips: list[jax.Array], rows: Design) -> list[jax.Array]:
        K = kernel_matrix(self.kernel, self.centers, rows.embedded)
        K = K if self.trend is None or rows.trend is None else jnp.concatenate([K, rows.trend.T])
        return [matmul(strip, K[: strip.shape[1]]) for strip in strips]

    def _unseen(self) -> jax.Array:
        """Returns, for each term of the trend, 1 if no row observes it and otherwise 0."""
        return 1 - jnp.diagonal(self.basis)[self.count :]

    def expand(self, U: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns α and the trend's offsets, for coefficients U."""
        full = matmul(self.basis, U)
        return full[: self.count], jnp.zeros_like(full[:1]) if self.trend is None else full[self.count :]

    def values(self, rows: Design, U: jax.Array) -> jax.Array:
        alpha, offsets = self.expand(U)
        f = kernel_product(self.kernel, rows.embedded, self.centers, alpha)
        return f if rows.trend is None else f + matmul(rows.trend, offsets)

    def project(self, rows: Design, V: jax.Array) -> jax.Array:
        """Returns Σᵢ ψ(xᵢ) Vᵢ."""
        sums = kernel_product(self.kernel, self.centers, rows.embedded, V)
        sums = sums if rows.trend is None else jnp.concatenate([sums, cross_products(rows.trend, V)])
        return matmul(sums.T, self.basis).T

    def penalised(self, U: jax.Array) -> jax.Array:
        """Returns the gradient of ‖f‖²/2 with respect to U."""
        gradient = matmul(self.prior.times(self.expand(U)[0]).T, self.basis[: self.count]).T
        if self.trend is None:
            return gradient
        return gradient.at[self.count :].add(self._unseen()[:, None] * U[self.count :])

    def jitter_gradient(self, U: jax.Array) -> jax.Array:
        """Returns the jitter's part of `penalised`, or zero in float64, where the jitter is not counted as error."""
        if U.itemsize == 8:
            return jnp.zeros_like(U)
        return matmul((self.prior.shift[:, None] * self.expand(U)[0]).T, self.basis[: self.count]).T

    def relative_error(self, U: jax.Array, change: jax.Array) -> jax.Array:
        """Estimates how far f is from the jitter-free answer at nine centres in ten, relative to its spread.

        `change` is the first-order move of U towards that answer. It misses directions whose eigenvalues are far below
        the jitter, so it is multiplied by `HIGHER_ORDERS`. Large coefficients that cancel add their rounding. The
        result is that of the worst column.
        """
        self, U, change = lax.stop_gradient((self, U, change))
        (alpha, offsets), (moves, moved) = self.expand(U), self.expand(change)
        K = self.prior.K
        T = jnp.zeros_like(K[:, :1]) if self.trend is None else self.trend
        f, df = matmul(K, alpha) + matmul(T, offsets), matmul(K, moves) + matmul(T, moved)
        rounding = float(jnp.finfo(K.dtype).eps) * jnp.sqrt(matmul(K**2, alpha**2).max(axis=0))
        spread = spread_of(f)
        errors = HIGHER_ORDERS * jnp.quantile(jnp.abs(df), 0.9, axis=0) + rounding
        return jnp.max(jnp.where(errors == 0, 0, jnp.nan_to_num(errors / spread, nan=jnp.inf)))

    def penalty(self) -> jax.Array:
        """Returns the matrix that `penalised` applies, as it would be in exact arithmetic."""
        m = self.count
        identity = jnp.eye(m, dtype=self.basis.dtype)
        if self.trend is None:
            return identity
        last = (self._unseen() - 1)[None] * _part_in_span(self.basis[:m, :m], self.prior.K, self.trend)
        return jnp.block([[identity, last], [last.T, cross_products(last, last) + jnp.diag(self._unseen())]])

    def differentiable_penalty(self) -> jax.Array:
        """Returns the value of `penalty`, with the derivatives of `penalised`."""
        computed = self.penalised(jnp.eye(len(self.basis), dtype=self.basis.dtype))
        return self.penalty() + (computed - lax.stop_gradient(computed))

    def normal_matrix(self, moments: jax.Array, lam: jax.Array) -> MatrixSystem:
        return MatrixSystem(jnp.zeros_like(moments[0]), moments + lam * self.penalty())


def _part_in_span(basis: jax.Array, K: jax.Array, T: jax.Array) -> jax.Array:
    """Returns, for each of the trend's columns, the coefficients of the function that equals it at the centres.

    If only the jitter lets a column be fitted, as with a linear kernel, they would be huge and cancel, so are zeroed.
    """
    coefficients = cross_products(T, basis).T
    sizes = jnp.sum(coefficients**2, axis=0) * jnp.diagonal(K).mean()
    return jnp.where((sizes < 1e3 * jnp.sum(T**2, axis=0))[None], coefficients, 0)


class FeatureSystem(System):
    """The matrix Σᵢ wᵢ ψ(xᵢ) ψ(xᵢ)ᵀ + λ · penalty, computed a block of rows at a time. `shift` is zero."""

    features: Features
    rows: Design
    weights: jax.Array
    lam: jax.Array
    devices: Devices = static()

    @classmethod
    def of(
        cls, features: Features, rows: Design, weights: jax.Array, lam: jax.Array, devices: Devices
    ) -> Self:
        return cls(jnp.zeros_like(features.basis[0]), features, rows, weights, lam, devices)

    def values(self, U: jax.Array) -> jax.Array:
        return self.devices.map_rows(
            lambda both, rows: both[0].values(rows, both[1]), (self.features, U), self.rows
        )

    def project(self, V: jax.Array) -> jax.Array:
        return self.devices.sum_rows(Features.project, self.features, self.rows, V)

    def times(self, V: jax.Array) -> jax.Array:
        return self.project(self.weights[:, None] * self.values(V)) + self.lam * self.features.penalised(V)

    def residual(self, U: jax.Array, Y: jax.Array) -> jax.Array:
        """Returns the residual of the normal equations. Subtracting row by row keeps large sums from cancelling."""
        errors = self.weights[:, None] * (Y - self.values(U))
        return self.project(errors) - self.lam * self.features.penalised(U)

    def moments(self, Y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns Σᵢ wᵢ ψ(xᵢ) ψ(xᵢ)ᵀ and Σᵢ wᵢ ψ(xᵢ) Yᵢ. `project` would magnify the second sum's rounding."""

        def on_route(features: Features, rows: Design, V: jax.Array) -> Tree:
            return choose_distance_method(
                lambda k: _moments(features._replace(kernel=k), rows, V), features.kernel, features.centers
            )

        return self.devices.sum_rows(on_route, self.features, self.rows, jnp.column_stack([self.weights, Y]))

    def dense(self) -> MatrixSystem:
        return self.features.normal_matrix(self.moments(jnp.zeros_like(self.weights))[0], self.lam)


def _moments(features: Features, rows: Design, weights_and_targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    size, strips = len(features.basis), features.strips()  # cut here, or XLA copies them for each tile
    height = balanced_tile_size(row_count(rows), max(plan().factor_tile[1], plan().kernel_entries // size))

    def terms(tile: Tree) -> tuple[list[list[jax.Array]], jax.Array]:
        psi, weights, Y = features.in_blocks(strips, tile[0]), tile[1][:, :1], tile[1][:, 1:]
        pairs = [[matmul(a * weights.T, b.T) for b in psi[: i + 1]] for i, a in enumerate(psi)]
        return pairs, jnp.concatenate([matmul(block, weights * Y) for block in psi])

    pairs, B = sum_tiles(terms, (split(rows, height), split(weights_and_targets, height, zeros=True)))
    # Padded, since an empty block of zeros that enters a `shard_map` crashes JAX 0.11's compiler.
    lower = jnp.vstack([jnp.pad(row, ((0, 0), (0, size - row.shape[1]))) for row in map(jnp.hstack, pairs)])
    # A `where` between a large matrix and its transpose can hang XLA's CPU compiler.
    return jnp.tril(lower) + jnp.tril(lower, -1).T, B


def solve_normal_equations(
    features: Features,
    lam: jax.Array,
    held: MatrixSystem,
    B: jax.Array,
    residual: Callable[[jax.Array], jax.Array],
) -> tuple[DirectInverse, jax.Array, Info]:
    """Returns the inverse of the normal matrix, the coefficients U, and the report.

    Rounding in the moments can outweigh λ, and a margin is then added to the diagonal. The fit is `ok` only if that
    margin and the centres' jitter barely move the answer.
    """
    rounding = 2 * float(jnp.finfo(B.dtype).eps) * held.size**0.5 * held.diagonal()
    safely_definite = jnp.isfinite(cholesky(held._replace(shift=-rounding)).pivots).all()
    margin = jnp.where(safely_definite, 0, rounding)
    inverse = DirectInverse(cholesky(held._replace(shift=margin)))
    solution = inverse.refined(B, residual)
    info = Info.of(implicit.relative_residual(solution.residual, B), ERROR_LIMIT, solution.steps)
    U = solution.X
    # The residual has only a first-order effect, so `HIGHER_ORDERS` is divided out. It is mostly rounding, and
    # magnifying it would refuse fits at random.
    shifts = lam * features.jitter_gradient(U) + margin[:, None] * U
    change = inverse.apply(held, shifts + solution.residual / HIGHER_ORDERS)
    error = features.relative_error(U, change)
    return inverse, U, info._requiring(inverse.resolves(held) & (error <= ERROR_LIMIT))


class WhitenedSpan(Span):
    """The span of the centres for the direct method. The coefficients are those of the features ψ."""

    system: FeatureSystem

    def constant(self, offsets: jax.Array) -> jax.Array:
        features = self.system.features
        if not self.intercept:
            return jnp.zeros((features.count, len(offsets)), offsets.dtype)
        return jnp.append(-features.penalty()[:-1, -1], 1)[:, None] * offsets[None]

    def values(self, coefficients: jax.Array) -> jax.Array:
        return self.system.values(coefficients)

    def inner(self, coefficients: jax.Array, other: jax.Array, other_values: jax.Array) -> jax.Array:
        return jnp.sum(coefficients * self.system.features.penalised(other))

    def conditions(self, coefficients: jax.Array, slopes: jax.Array) -> jax.Array:
        return self.system.project(slopes) + self.lam * self.system.features.penalised(coefficients)

    def _rough_factor(self, weights: jax.Array) -> Factor:
        system, kept = self.system._replace(weights=weights), ROWS_A_CENTRE * self.system.size
        if len(weights) > kept:
            sums = jnp.cumsum(weights)
            drawn = jnp.searchsorted(sums, sums[-1] * (jnp.arange(kept, dtype=sums.dtype) + 0.5) / kept)
            system = system._replace(rows=take(system.rows, drawn), weights=jnp.full(kept, sums[-1] / kept))
        held = system.dense()
        return cholesky(held._replace(shift=100 * float(jnp.finfo(weights.dtype).eps) * held.diagonal()))

    def solve(self, curvature: Curvature, rhs: jax.Array, tol: jax.Array | float) -> Pair:
        precondition, times = (
            by_class(self._rough_factor, curvature.diagonal()),
            partial(hessian_times, self, curvature),
        )
        centred = curvature.centred
        return solve_block(
            lambda U: centred(times(U)), lambda U: centred(precondition(U)), centred(rhs), tol, _MAX_CG_STEPS
        )

    def expand(self, coefficients: jax.Array) -> Pair:
        alpha, offsets = self.system.features.expand(coefficients)
        return alpha, offsets[0]


@span_resolves.register
def _(span: WhitenedSpan, coefficients: jax.Array, curvature: Curvature, margin: float = 1) -> jax.Array:
    features, weights = span.system.features, span.system.weights
    change = span.solve(curvature, span.lam * features.jitter_gradient(coefficients), 1e-2)[0]
    error = margin * features.relative_error(coefficients, change)
    largest = features.prior.diagonal().max()
    return all_rows_count(weights, features.count, span.lam / largest) & (error <= ERROR_LIMIT / 3)


def all_rows_count(weights: jax.Array, centers: int, ridge: jax.Array) -> jax.Array:
    """Returns False if one row is so heavy that rounding would lose the ordinary rows from a sum."""
    ordinary = (
        median(weights[:, None], weights != 0)[0] * jnp.sum(weights != 0, dtype=weights.dtype) / centers
    )
    return 100 * float(jnp.finfo(weights.dtype).eps) * weights.max() <= ordinary + ridge


class NystromPosterior(Posterior):
    features: Features
    system: System
    inverse: DirectInverse
    lam: jax.Array

    def fitted(self, centers: Tree, U: jax.Array, means: jax.Array, info: Info) -> Fitted:
        alpha, offsets = self.features.expand(U)
        return Fitted(
            centers, alpha, means + offsets, self, info._replace(jitter=self.features.prior.shift.mean())
        )

    def explained(self, kernel: Kernel, queries: Design, full: bool) -> jax.Array:
        """Returns the covariance that the centres' values explain, less the uncertainty that remains in them."""
        psi, m = self.features._replace(kernel=kernel).at(queries), self.features.count
        known = implicit.quadratic(
            _WhitenedPrior(self.system.shift[:m], self.features), _Identity(), psi[:m], full
        )
        return known - self.lam * implicit.quadratic(self.system, self.inverse, psi, full)

    def variances_in_span(self, problem: Problem) -> jax.Array:
        """Returns, at each row, the part of the variance that lies in the centres' span, which data can lower."""

        def tile(rows: Design) -> jax.Array:
            return self.lam * implicit.quadratic(self.system, self.inverse, self.features.at(rows), False)

        return map_rows(tile, problem.design(), query_tile(self.features.count))

    def leave_one_out(self, problem: Problem, fitted: Fitted) -> tuple[jax.Array, jax.Array]:
        """Leaves out each row but keeps all the centres, even one that came from that row."""
        k = problem.kernel

        def spreads(rows: Design) -> jax.Array:
            within = implicit.quadratic(self.system, self.inverse, self.features.at(rows), False)
            return jnp.stack([within, k._diagonal(rows.embedded) - self.explained(k, rows, False)], axis=1)

        rows = problem.design()
        within, variances = map_rows(spreads, rows, query_tile(self.features.count)).T
        leverage = problem.weights * within
        errors = problem.Y - problem.process.values(problem.X, fitted.centers, fitted.alpha, fitted.offsets)
        return errors / (1 - leverage)[:, None], variances + self.lam * within * leverage / (1 - leverage)


class DeferredPosterior(Posterior):
    """The posterior of an iterative fit, which runs the direct method when a variance is first needed.

    The iteration leaves no factor, and the direct method's gives a variance for less than a solve would cost.
    """

    problem: Problem
    direct: Solver

    @jax.jit
    def completed(self) -> NystromPosterior:
        return cast(NystromPosterior, self.direct.solve(self.problem).posterior)

    @functools.cached_property
    def completed_once(self) -> NystromPosterior:
        """The cached result of `completed`, which costs as much as a fit. Use it only on a concrete posterior."""
        return self.completed()

    def explained(self, kernel: Kernel, queries: Design, full: bool) -> jax.Array:
        return self.completed().explained(kernel, queries, full)

    def leave_one_out(self, problem: Problem, fitted: Fitted) -> tuple[jax.Array, jax.Array]:
        return self.completed().leave_one_out(problem, fitted)

    def variances(self, process: Process, Z: Tree, centers: int) -> jax.Array:
        return self.completed().variances(process, Z, centers)


def completed(posterior: Posterior) -> Posterior:
    """Returns the posterior, after doing any work that it deferred."""
    return posterior.completed() if isinstance(posterior, DeferredPosterior) else posterior


class _WhitenedPrior(System):
    """The centres' Gram matrix in the whitened basis. It is the identity, but has a derivative."""

    features: Features

    def times(self, V: jax.Array) -> jax.Array:
        basis = self.features.basis[: self.size, : self.size]
        return matmul(basis.T, self.features.prior.times(matmul(basis, V)))


class _Identity(implicit.Inverse):
    def apply(self, system: System, B: jax.Array) -> jax.Array:
        return B
