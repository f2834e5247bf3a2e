"""The normal equations of least squares in the span of m centres, their preconditioner, and their iterative solution.

With Φ = K(rows, centres) and C the centres' own Gram matrix, the equations are (ΦᵀW Φ + λC) α = ΦᵀW y. Each product
computes n·m kernel values.
"""

from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, Tree, static
from jaxkern._base.reductions import segment_sum
from jaxkern._base.tiles import map_rows, query_tile
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.cg import column_sizes
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.factor import Factor, cholesky
from jaxkern._linalg.implicit import inner
from jaxkern._linalg.jitter import jitter_for_centers
from jaxkern._linalg.products import kernel_matrix, kernel_product, transposed_product
from jaxkern._linalg.routes import Operator
from jaxkern._linalg.systems import KernelSystem, System
from jaxkern._linalg.trend import regression

# The preconditioner factorises C with this multiple of the jitter. More magnifies rounding less, but resembles C less.
_JITTER_MARGIN = 4
# A row affects more centres than its nearest, so this share of the curvature is spread over all. It is a judgement.
_SHARED_MASS = 0.2
# In the preconditioner, a row's weight is capped at this multiple of the usual weight near it. See `masses` for why.
_WEIGHT_CAP = 4
# The preconditioner's ridge grows by this multiple of the missed variance. From 1 to 10 take about as many steps.
_MISSED_FACTOR = 3


class CenterSystem(System):
    """The matrix ΦᵀW Φ + λ (C + diag(shift)). The trend is eliminated by projecting it out of each column of Φ V."""

    kernel: Kernel
    centers: Tree  # embedded
    rows: Tree  # embedded
    weights: jax.Array
    lam: jax.Array
    trend: jax.Array | None  # the trend's columns at the rows, if it is fitted
    devices: Devices = static()

    def prior(self) -> KernelSystem:
        return KernelSystem(self.shift, self.kernel, self.centers, jnp.ones_like(self.shift))

    def values(self, alpha: jax.Array) -> jax.Array:
        return self.devices.map_rows(
            lambda shared, rows: kernel_product(shared[0], rows, *shared[1:]),
            (self.kernel, self.centers, alpha),
            self.rows,
        )

    def transposed(self, V: jax.Array) -> jax.Array:
        """Returns ΦᵀV."""
        return self.devices.sum_rows(
            lambda shared, rows, V: transposed_product(shared[0], rows, shared[1], V),
            (self.kernel, self.centers),
            self.rows,
            V,
        )

    def nearest(self) -> jax.Array:
        """Returns, for each row, the index of the centre with which it is most correlated."""

        def search(shared: Tree, rows: Tree) -> jax.Array:
            k, centers, scales = shared
            best = lambda tile: jnp.argmax(jnp.abs(kernel_matrix(k, tile, centers)) * scales[None], axis=1)  # noqa: E731
            return map_rows(best, rows, query_tile(self.size)).astype(jnp.int32)

        return self.devices.map_rows(search, (self.kernel, self.centers, lax.rsqrt(self.sizes())), self.rows)

    def masses(self, nearest: jax.Array, curvature: jax.Array) -> jax.Array:
        """Returns each centre's share of the rows' weighted curvature, given each row's `nearest` centre.

        A heavy row counts for little more than its neighbours. That costs steps, but a mass that is too great would
        hide the neighbours' errors from the stopping test.
        """

        def total(values: jax.Array) -> jax.Array:
            return self.devices.sum_rows(
                lambda _, centers, V: segment_sum(V[:, 0], centers, self.size), None, nearest, values[:, None]
            )

        active = (self.weights != 0).astype(curvature.dtype)
        weights = jnp.where(self.weights != 0, self.weights, 1)
        logs, counts = total(jnp.log(weights)), total(active)
        usual = jnp.exp(jnp.where(counts > 0, logs / counts, logs.sum() / counts.sum()))
        counted = active * jnp.minimum(1, _WEIGHT_CAP * usual[nearest] / weights)
        own = total(counted * curvature)
        shared = usual * counts.mean() * own.sum() / jnp.sum(counted * weights)
        return (1 - _SHARED_MASS) * own + _SHARED_MASS * shared + 1e-20 * self.lam / self.sizes()

    def sizes(self) -> jax.Array:
        """Returns C's diagonal, with ones in place of zeros."""
        sizes = self.kernel._diagonal(self.centers)
        return jnp.where(sizes > 0, sizes, 1)

    def rounding(self, alpha: jax.Array) -> jax.Array:
        """Estimates the greatest rounding error in each column of Φ α, which comes from coefficients that cancel."""
        signs = jax.random.rademacher(jax.random.key(0), alpha.shape, jnp.float32).astype(alpha.dtype)
        return float(jnp.finfo(alpha.dtype).eps) * jnp.abs(self.prior().times(signs * alpha)).max(axis=0)

    def offsets(self, V: jax.Array) -> jax.Array:
        """Returns the trend's coefficients that fit each column best."""
        return jnp.zeros_like(V[:1]) if self.trend is None else regression(self.trend, V, self.weights)

    def centred(self, V: jax.Array) -> jax.Array:
        return V if self.trend is None else V - matmul(self.trend, self.offsets(V))

    def moves(self, V: jax.Array) -> jax.Array:
        """Returns the change in the fitted values when α changes by V and the trend is fitted again."""
        return self.centred(self.values(V))

    def weighted(self, F: jax.Array) -> jax.Array:
        return self.weights[:, None] * F

    def penalised(self, V: jax.Array) -> jax.Array:
        return self.lam * self.prior().times(V)

    def times(self, V: jax.Array) -> jax.Array:
        return self.transposed(self.weighted(self.moves(V))) + self.penalised(V)

    def residual(self, alpha: jax.Array, Y: jax.Array) -> jax.Array:
        return self.transposed(self.weighted(self.centred(Y - self.values(alpha)))) - self.penalised(alpha)


def lightest(masses: jax.Array) -> jax.Array:
    """Returns the mean mass, or less if uneven weights leave some centre with less than its shared part of it."""
    return jnp.minimum(masses.mean(), masses.min() / _SHARED_MASS)


class CenterPrior(Pytree):
    """The part of the preconditioner that does not depend on the weights."""

    factor: Factor  # of C, with a margin on its jitter
    missed: jax.Array  # the mean variance that the centres leave at a row

    @classmethod
    def of(cls, system: CenterSystem, probes: Tree) -> tuple[CenterSystem, Self]:
        """Returns the system with the least jitter that lets C factorise, and the prior. `probes` are sample rows."""
        frozen, probes = lax.stop_gradient((system, probes))
        k, prior, sizes = frozen.kernel, frozen.prior(), frozen.sizes()

        def factorise(jitter: jax.Array) -> tuple[Factor, jax.Array]:
            factor = cholesky(prior._replace(shift=_JITTER_MARGIN * jitter * sizes))
            return factor, jnp.isfinite(factor.pivots).all()

        jitter, factor = jitter_for_centers(factorise, frozen.size, sizes.dtype)
        explained = jnp.sum(factor.whiten(kernel_matrix(k, frozen.centers, probes)) ** 2, axis=0)
        missed = jnp.maximum(k._diagonal(probes) - explained, 0).mean()
        return system._replace(shift=jitter * sizes), cls(factor, missed)


class CenterPreconditioner(Pytree):
    """Falkon's preconditioner, in which the centres stand in for the rows: ΦᵀW Φ + λC ≈ C D C + μC.

    D holds each centre's mass. μ is λ plus a term for the variance at the rows that the centres do not explain. Without
    that term, the number of steps would grow as √(n/λ).
    """

    first: Factor  # of C
    second: Factor  # of C + μ/D
    masses: jax.Array  # D
    ridge: jax.Array  # μ

    @classmethod
    def of(cls, system: CenterSystem, prior: CenterPrior, masses: jax.Array) -> Self:
        system, masses = lax.stop_gradient((system, masses))
        ridge = system.lam + _MISSED_FACTOR * prior.missed * lightest(masses)
        second = cholesky(system.prior()._replace(shift=_JITTER_MARGIN * system.shift + ridge / masses))
        return cls(prior.factor, second, masses, ridge)

    def solve(self, V: jax.Array) -> jax.Array:
        return self.first.solve(self.second.solve(V) / self.masses[:, None])


# Conjugate gradients on the normal equations. Both limits trade time against the chance that a slow run converges.

_MAX_STEPS = 500  # over ten times the usual 30, so only a solve that is failing reaches it
_PATIENCE = 15, 40  # steps allowed without a gain: 15 if the answer is already acceptable, and otherwise 40


class NormalEquations(Protocol):
    """The products with Φ, W, Φᵀ and the penalty P, in that order.

    They are kept separate so that dᵀ(ΦᵀW Φ)d can be computed as a sum of squares, which rounds far less.
    """

    def moves(self, V: jax.Array, /) -> jax.Array: ...
    def weighted(self, F: jax.Array, /) -> jax.Array: ...
    def transposed(self, F: jax.Array, /) -> jax.Array: ...
    def penalised(self, V: jax.Array, /) -> jax.Array: ...


class LeastSquaresState(NamedTuple):
    """The state of `least_squares_cg`, which is also its result."""

    alpha: jax.Array
    errors: jax.Array  # at the rows
    penalised: jax.Array  # P α
    residual: jax.Array  # of the normal equations
    direction: jax.Array
    rz: jax.Array  # residualᵀ z for the preconditioned residual z, which is about Σ w (f − the best f)²
    size: jax.Array  # √rz relative to the targets' size, in the worst column
    best: jax.Array  # the last size that was a clear gain
    idle: jax.Array  # steps since then
    steps: jax.Array


def least_squares_cg(
    system: NormalEquations,
    precondition: Operator,
    targets: jax.Array,
    scale: jax.Array | None,
    aim: jax.Array | float,
    limit: jax.Array | float,
    coupled: bool = False,
) -> LeastSquaresState:
    """Solves the normal equations by preconditioned conjugate gradients.

    With a `scale`, `targets` are values at the rows, and `scale` is about their weighted sum of squares. Each step then
    recomputes its residual from the rows' errors, so that early rounding does not stay in it. With no scale, `targets`
    is the right-hand side itself.

    It stops at a relative error of `aim`, or when progress stalls, for which it waits less once the error is below
    `limit`. If `coupled`, the columns are treated as one vector.
    """

    def dot(U: jax.Array, V: jax.Array) -> jax.Array:
        return inner(U, V).sum(keepdims=True) if coupled else inner(U, V)

    at_rows = scale is not None
    errors = targets if at_rows else jnp.zeros_like(targets[:0])
    residual = system.transposed(system.weighted(errors)) if at_rows else targets
    direction = precondition(residual)
    rz = dot(residual, direction)
    unit = rz if scale is None else jnp.minimum(scale, rz)

    def size_of(rz: jax.Array) -> jax.Array:
        shares = jnp.where(unit == 0, 0, jnp.abs(rz / unit))
        return jnp.sqrt(jnp.max(jnp.where(jnp.isnan(shares), jnp.inf, shares)))

    def step(old: LeastSquaresState) -> LeastSquaresState:
        moves, penalty_gradient = system.moves(old.direction), system.penalised(old.direction)
        curvature = dot(system.weighted(moves), moves) + dot(old.direction, penalty_gradient)
        step_size = jnp.where(curvature > 0, dot(old.direction, old.residual) / curvature, 0)[None]
        penalised = old.penalised + step_size * penalty_gradient
        errors = old.errors - step_size * moves if at_rows else old.errors
        if at_rows:
            residual = system.transposed(system.weighted(errors)) - penalised
        else:
            residual = old.residual - step_size * (
                system.transposed(system.weighted(moves)) + penalty_gradient
            )
        z = precondition(residual)
        rz = dot(residual, z)
        # The Polak–Ribière formula discards a direction that rounding has spoilt.
        beta = dot(residual - old.residual, z) / old.rz
        direction, size = z + jnp.where(beta > 0, beta, 0)[None] * old.direction, size_of(rz)
        gained = size < 0.8 * old.best
        best, idle = jnp.where(gained, size, old.best), jnp.where(gained, 0, old.idle + 1)
        alpha = old.alpha + step_size * old.direction
        return LeastSquaresState(
            alpha, errors, penalised, residual, direction, rz, size, best, idle, old.steps + 1
        )

    def unfinished(state: LeastSquaresState) -> jax.Array:
        patient = state.idle < jnp.where(state.size <= limit, _PATIENCE[0], _PATIENCE[1])
        return (state.size > aim) & jnp.isfinite(state.size) & patient & (state.steps < _MAX_STEPS)

    zero, none, size = jnp.zeros_like(residual), jnp.int32(0), size_of(rz)
    start = LeastSquaresState(zero, errors, zero, residual, direction, rz, size, size + jnp.inf, none, none)
    return lax.while_loop(unfinished, step, start)


def solved(
    system: NormalEquations,
    precondition: Operator,
    B: jax.Array,
    aim: jax.Array | float,
    limit: jax.Array | float,
    coupled: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns the system's inverse times B, and the relative error of that solution."""
    sizes = column_sizes(B.reshape(-1, 1) if coupled else B)
    end = least_squares_cg(system, precondition, B / sizes, None, aim, limit, coupled)
    return end.alpha * sizes, end.size
