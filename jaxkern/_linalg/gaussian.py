"""The Gaussian log density −½ Σ rᵀA⁻¹r − (t/2) log|A| of t columns r = y − T b, exact or estimated by CG.

Its derivative in A is the trace rule, ⟨W, dA⟩ with W = ½ (ββᵀ − t A⁻¹) and β = A⁻¹r. The offsets b maximise
the density, so their own change adds nothing to it.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.derivatives import (
    Mask,
    moving,
    push_forward,
    scan_safe_custom_jvp,
    select,
    substitute,
    zero_tangents,
)
from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._base.tiles import add_at, merge, pick, split
from jaxkern._linalg import implicit
from jaxkern._linalg.cg import Coefficients, IterativeInverse, column_sizes
from jaxkern._linalg.factor import Factor, cholesky, tile_size
from jaxkern._linalg.implicit import PIVOT_ROUNDING_LIMIT, DirectInverse, pivot_rounding
from jaxkern._linalg.systems import KernelSystem, MatrixSystem, System, scaled_block
from jaxkern._linalg.trend import less_trend, remove_trend, white_residuals, with_trend


class Density(NamedTuple):
    """A log density, with the by-products from which its rounding error is judged."""

    value: jax.Array
    residual: jax.Array  # r − Aβ
    pivots: jax.Array
    beta: jax.Array

    def resolved(self, system: KernelSystem, Y: jax.Array) -> jax.Array:
        """Whether rounding, in A and the solve, moves the value by at most about two nats plus a small share of it."""
        system, Y, beta = lax.stop_gradient((system, Y, self.beta))
        in_pivots = pivot_rounding(system, self.pivots)
        in_quadratic = float(jnp.finfo(Y.dtype).eps) * jnp.sum(system.diagonal()[:, None] * beta * beta)
        in_solve = jnp.abs(jnp.sum(beta * self.residual)) / 3  # what `log_density`'s correction may leave
        allowed = 4 + 5e-3 * Y.shape[1] * jnp.sum(system.scale != 0, dtype=Y.dtype) + 2e-3 * jnp.sum(Y * beta)
        # This bounds twice the error, and is seldom reached.
        bound = in_quadratic + in_solve + Y.shape[1] * in_pivots.sum()
        return jnp.all(in_pivots <= PIVOT_ROUNDING_LIMIT) & (bound <= allowed)


def log_density(
    system: KernelSystem, Y: jax.Array, trend: jax.Array | None, factor: Factor | None = None
) -> Density:
    """Returns the exact log density of Y, by the system's Cholesky factor, which is computed unless it is given."""
    whole = tile_size(system.size) == system.size
    density = (_whole_density if whole else _tiled_density)(system, Y, trend, factor)
    # With this term, the solve's error enters only as its square.
    return density._replace(
        value=density.value - lax.stop_gradient(jnp.sum(density.beta * density.residual)) / 2
    )


def whitened_density(white: jax.Array, pivots: jax.Array, targets: int) -> Density:
    """Returns the log density from L⁻¹ [Y, T] and L's diagonal. Nothing is solved, so scaled innovations replace β."""
    white = white_residuals(white, targets)
    value = -jnp.sum(white**2) / 2 - targets * jnp.log(pivots).sum()
    pivots, white = lax.stop_gradient((pivots, white))
    return Density(value, jnp.zeros_like(white), pivots, white / pivots[:, None])


def whitened_info(system: KernelSystem, density: Density) -> Info:
    """Returns the report on a `whitened_density`."""
    innovations = density.beta * density.pivots[:, None] ** 2
    return Info.of(jnp.zeros_like(density.value), RESIDUAL_LIMIT)._requiring(
        density.resolved(system, innovations)
    )


def _whole_density(
    system: KernelSystem, Y: jax.Array, trend: jax.Array | None, factor: Factor | None
) -> Density:
    held = system.dense()
    factor = factor or cholesky(held)
    solved = implicit.apply_inverse(held, DirectInverse(factor), with_trend(Y, trend))
    beta, R, _ = remove_trend(solved, Y, trend)
    value = -(jnp.sum(R * beta) + Y.shape[1] * log_determinant(held, factor)) / 2
    return Density(value, *lax.stop_gradient((R - held.times(beta), factor.pivots, beta)))


@scan_safe_custom_jvp
def log_determinant(system: MatrixSystem, factor: Factor) -> jax.Array:
    return factor.log_determinant()


@log_determinant.defjvp
def _log_determinant_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return log_determinant(*primals), jnp.sum(inverse_matrix(*primals) * tangents[0].matrix())


@scan_safe_custom_jvp
def inverse_matrix(system: MatrixSystem, factor: Factor) -> jax.Array:
    return factor.inverse()


@inverse_matrix.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = inverse_matrix(*primals)
    return inverse, -matmul(inverse, tangents[0].times(inverse))


def _factor_and_solve(
    system: KernelSystem, Y: jax.Array, trend: jax.Array | None, factor: Factor | None
) -> tuple[Factor, jax.Array, jax.Array, jax.Array, jax.Array]:
    factor = factor or cholesky(system)
    beta, R, offsets = remove_trend(factor.solve(with_trend(Y, trend)), Y, trend)
    return factor, beta, R, offsets, -(jnp.sum(R * beta) + Y.shape[1] * factor.log_determinant()) / 2


@scan_safe_custom_jvp
def _tiled_density(
    system: KernelSystem, Y: jax.Array, trend: jax.Array | None, factor: Factor | None
) -> Density:
    factor, beta, R, _, value = _factor_and_solve(system, Y, trend, factor)
    return Density(value, R - system.times(beta), factor.pivots, beta)


@partial(_tiled_density.defjvp, symbolic_zeros=True)
def _tiled_density_jvp(primals: tuple, tangents: tuple) -> tuple[Density, Density]:
    mask = moving(tangents)
    density, gradients = _density_and_gradients(mask, *primals)
    changes = [jnp.sum(g * t) for g, t in zip(gradients, select(tangents, mask), strict=True)]
    return density, zero_tangents(density)._replace(value=sum(changes, jnp.zeros_like(density.value)))


@partial(scan_safe_custom_jvp, nondiff_argnums=(0,))
def _density_and_gradients(
    mask: Mask, system: KernelSystem, Y: jax.Array, trend: jax.Array | None, factor: Factor | None
) -> tuple[Density, list[jax.Array]]:
    """Returns the density, and its gradients in the leaves that `mask` selects.

    Each lower tile of W is computed, contracted with its tile of dA and dropped, so A⁻¹ is never held.
    """
    flags, given = jax.tree.unflatten(jax.tree.structure((system, Y, trend, factor)), mask)[0], factor
    factor, beta, R, offsets, value = _factor_and_solve(system, Y, trend, factor)
    factor, beta = lax.optimization_barrier((factor, beta))  # after the solve, the inverse may overwrite it
    n, size = system.size, factor.size
    kernel_mask = tuple(jax.tree.leaves(flags.kernel))
    point_mask = tuple(jax.tree.leaves((flags.rows, flags.scale)))
    points, betas = system.split_points(size), split(beta, size, zeros=True)
    inverse_at = factor.inverse_tiles()

    def visit(i: jax.Array, j: jax.Array, sums: Tree) -> Tree:
        kernel_sums, point_sums, shift_sums, product = sums
        first, second = pick(points, i), pick(points, j)
        beta_i, beta_j = pick(betas, i), pick(betas, j)
        half_if_diagonal = jnp.where(i == j, 0.5, 1).astype(beta.dtype)
        W = half_if_diagonal * (matmul(beta_i, beta_j.T) - Y.shape[1] * inverse_at(i, j))
        K, pull_back = jax.vjp(
            lambda k, a, b: scaled_block(
                substitute(system.kernel, kernel_mask, k),
                substitute(first, point_mask, a),
                substitute(second, point_mask, b),
            ),
            select(system.kernel, kernel_mask),
            select(first, point_mask),
            select(second, point_mask),
        )
        d_kernel, d_first, d_second = pull_back(W)
        product = add_at(product, i, half_if_diagonal * matmul(K, beta_j))
        return (
            jax.tree.map(jnp.add, kernel_sums, d_kernel),
            add_at(add_at(point_sums, i, d_first), j, d_second),
            add_at(shift_sums, i, jnp.where(i == j, jnp.diagonal(W), 0)),
            add_at(product, j, half_if_diagonal * matmul(beta_i.T, K).T),
        )

    start = select(system.kernel, kernel_mask), select(points, point_mask), points[1], betas
    kernel_sums, *by_row = lax.scan(
        lambda sums, index: (visit(index[0], index[1], sums), None),
        jax.tree.map(jnp.zeros_like, start),
        tuple(map(jnp.asarray, np.tril_indices(factor.count))),
    )[0]
    point_sums, shift_sums, product = merge(by_row, n)
    d_rows, d_scale = substitute((system.rows, system.scale), point_mask, point_sums)
    d_system = KernelSystem(shift_sums, substitute(system.kernel, kernel_mask, kernel_sums), d_rows, d_scale)
    d_trend = None if trend is None else matmul(beta, offsets.T)
    residual = R - product - system.shift[:, None] * beta
    return Density(value, residual, factor.pivots, beta), select((d_system, -beta, d_trend, given), mask)


@partial(_density_and_gradients.defjvp, symbolic_zeros=True)
def _second_order(mask: Mask, primals: tuple, tangents: tuple) -> Tree:
    """Takes higher derivatives through `_whole_density`, which holds the whole matrix."""

    def held_in_full(*inputs: Tree) -> Tree:
        value = lambda values: _whole_density(*substitute(inputs, mask, values)).value  # noqa: E731
        return jax.value_and_grad(value)(select(inputs, mask))

    density, gradients = _density_and_gradients(mask, *primals)
    d_value, d_gradients = push_forward(held_in_full, primals, tangents)
    return (density, gradients), (zero_tangents(density)._replace(value=d_value), d_gradients)


# The estimate without a factor, by stochastic Lanczos quadrature and Hutchinson's trace estimator.
#
# For probes z of covariance P, log|A| = log|P| + E[zᵀP^-½ log(P^-½ A P^-½) P^-½ z], and
# tr(A⁻¹ dA) = E[(A⁻¹z)ᵀ dA P⁻¹z].


class Estimate(NamedTuple):
    value: jax.Array
    standard_error: jax.Array
    residual: jax.Array  # relative, in the worst column
    steps: jax.Array


def _log_quadrature(coefficients: Coefficients, steps: jax.Array) -> jax.Array:
    """Returns e₁ᵀ log(T) e₁ for each column's Lanczos matrix T.

    It integrates log x = ∫ 1/(1 + s) − 1/(x + s) ds by the trapezoid rule in log s, and gets each
    e₁ᵀ(T + s)⁻¹e₁ from the LDLᵀ recurrence. That is linear in the steps, where `eigh` would be cubic.
    """
    shifts = jnp.asarray(np.exp(np.arange(-40.0, 41.0))[:, None], coefficients.lengths.dtype)

    def step(index: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        total, weight, carried = state
        length, ratio = coefficients.lengths[index][None], coefficients.ratios[index + 1][None]
        pivot = 1 + length * carried  # times the length
        return total + weight * length / pivot, weight * ratio / pivot**2, shifts + ratio * carried / pivot

    ones = jnp.ones((len(shifts), coefficients.lengths.shape[1]), shifts.dtype)
    resolvents = lax.fori_loop(jnp.int32(0), steps, step, (0 * ones, ones, shifts * ones))[0]
    return jnp.sum(shifts / (1 + shifts) - shifts * resolvents, axis=0)


def estimate_log_density(
    system: System,
    inverse: IterativeInverse,
    Y: jax.Array,
    trend: jax.Array | None,
    key: jax.Array,
    count: int,
) -> Estimate:
    """Estimates the log density from one CG solve for the targets and `count` random probes together."""
    probes = inverse.preconditioner.draw(key, count)
    preconditioned = inverse.preconditioner.solve(probes)
    B = jnp.column_stack([probes, with_trend(Y, trend)])
    frozen, balance = lax.stop_gradient(B), system.balance()

    def allowed(X: jax.Array) -> jax.Array:
        targets = inverse.allowed(balance, frozen[:, count:], X[:, count:])
        return jnp.concatenate([inverse.aim * column_sizes(balance * probes)[0], targets])

    solution, coefficients = inverse.run(lax.stop_gradient(system), frozen, allowed, inverse.max_steps + 1)
    X = implicit.attach(system, inverse, B, solution).X
    beta, R, offsets = remove_trend(X[:, count:], Y, trend)
    residual = less_trend(solution.residual[:, count:], offsets)
    samples = implicit.inner(probes, preconditioned) * _log_quadrature(coefficients, solution.steps)[:count]
    log_determinant = inverse.preconditioner.log_determinant() + samples.mean()
    value = -(jnp.sum((R + residual) * beta) + Y.shape[1] * log_determinant) / 2
    return Estimate(
        _with_trace_rule(
            lax.stop_gradient(value), (system, Y, trend), (beta, offsets, X[:, :count], preconditioned)
        ),
        Y.shape[1] / 2 * samples.std(ddof=1) / count**0.5,
        jnp.maximum(
            implicit.relative_residual(residual, Y, balance),
            implicit.relative_residual(solution.residual[:, :count], probes, balance),
        ),
        solution.steps,
    )


@scan_safe_custom_jvp
def _with_trace_rule(value: jax.Array, inputs: Tree, solved: Tree) -> jax.Array:
    return value


@partial(_with_trace_rule.defjvp, symbolic_zeros=True)
def _trace_rule(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The tangents of the solutions are not needed here. They enter when this rule is itself differentiated."""
    beta, offsets, solved_probes, preconditioned = primals[2]
    left = jnp.column_stack([beta, -beta.shape[1] / preconditioned.shape[1] * solved_probes])

    def stationary_form(system: System, Y: jax.Array, trend: jax.Array | None) -> jax.Array:
        R = less_trend(with_trend(Y, trend), offsets)
        return jnp.sum(left * system.times(jnp.column_stack([beta, preconditioned]))) / 2 - jnp.sum(R * beta)

    return _with_trace_rule(*primals), push_forward(stationary_form, primals[1], tangents[1])
