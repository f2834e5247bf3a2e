"""The Gaussian log density without a factor: one run of conjugate gradients on the targets and on probes.

For probes z of covariance P, log|A| = log|P| + E[zᵀP^-½ log(P^-½ A P^-½) P^-½ z], which Lanczos quadrature
gives, and tr(A⁻¹ dA) = E[(A⁻¹z)ᵀ dA P⁻¹z].
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Tree
from jaxkern._base.tangents import LastingRule, push_forward
from jaxkern._linalg import implicit
from jaxkern._linalg.cg import Coefficients, column_sizes
from jaxkern._linalg.iterative import IterativeInverse
from jaxkern._linalg.systems import System
from jaxkern._linalg.trend import less_trend, remove_trend, with_trend


class Estimate(NamedTuple):
    value: jax.Array
    standard_error: jax.Array
    residual: jax.Array  # relative, in the worst column
    steps: jax.Array


def _log_quadrature(coefficients: Coefficients, steps: jax.Array) -> jax.Array:
    """e₁ᵀ log(T) e₁ for each column's Lanczos matrix T.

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
    probes = inverse.preconditioner.draw(key, count)
    smoothed = inverse.preconditioner.solve(probes)
    B = jnp.column_stack([probes, with_trend(Y, trend)])
    frozen, balance = lax.stop_gradient(B), system.balance()

    def allowed(X: jax.Array) -> jax.Array:
        targets = inverse.allowed(balance, frozen[:, count:], X[:, count:])
        return jnp.concatenate([inverse.aim * column_sizes(balance * probes)[0], targets])

    solution, coefficients = inverse.run(lax.stop_gradient(system), frozen, allowed, inverse.max_steps + 1)
    X = implicit.attach(system, inverse, B, solution).X
    beta, R, offsets = remove_trend(X[:, count:], Y, trend)
    residual = less_trend(solution.residual[:, count:], offsets)
    samples = implicit.inner(probes, smoothed) * _log_quadrature(coefficients, solution.steps)[:count]
    log_determinant = inverse.preconditioner.log_determinant() + samples.mean()
    value = -(jnp.sum((R + residual) * beta) + Y.shape[1] * log_determinant) / 2
    return Estimate(
        _with_trace_rule(
            lax.stop_gradient(value), (system, Y, trend), (beta, offsets, X[:, :count], smoothed)
        ),
        Y.shape[1] / 2 * samples.std(ddof=1) / count**0.5,
        jnp.maximum(
            implicit.relative_residual(residual, Y, balance),
            implicit.relative_residual(solution.residual[:, :count], probes, balance),
        ),
        solution.steps,
    )


@LastingRule
def _with_trace_rule(value: jax.Array, inputs: Tree, solved: Tree) -> jax.Array:
    return value


@partial(_with_trace_rule.defjvp, symbolic_zeros=True)
def _trace_rule(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The solutions' own changes are not needed here. They enter when this rule is differentiated."""
    beta, offsets, solved_probes, smoothed = primals[2]
    left = jnp.column_stack([beta, -beta.shape[1] / smoothed.shape[1] * solved_probes])

    def stationary_form(system: System, Y: jax.Array, trend: jax.Array | None) -> jax.Array:
        R = less_trend(with_trend(Y, trend), offsets)
        return jnp.sum(left * system.times(jnp.column_stack([beta, smoothed]))) / 2 - jnp.sum(R * beta)

    return _with_trace_rule(*primals), push_forward(stationary_form, primals[1], tangents[1])
