"""The Matérn correlation for any ν > 0, which is a Bessel function K that JAX lacks.

It is a mixture of RBF kernels: the mean of exp(−s/u), where u has a gamma distribution of shape ν and mean 1. With
u = e^τ and g = e^τ − 1 − τ, that mean and all its derivatives are ratios of the moments

    H(p, j) = ∫ gʲ exp(p τ − ν g − s e^−τ) dτ,   for which   ∂H/∂s = −H(p − 1, j)   and   ∂H/∂ν = −H(p, j + 1).

The trapezoid rule gives them to rounding, but needs hundreds of nodes. All of a tile shares one ν, so the rule only
fills a table of log H against log s, in Chebyshev pieces, from which each value is read.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import logsumexp

from jaxkern._base.derivatives import with_value
from jaxkern._base.platform import matmul

# The table has a piece for each unit of log s between these. Below, s nears float32's least number. Above, the
# correlation has underflowed for any ν over 0.002.
_LOWEST, _HIGHEST = -80, 24
# For each float type, the Chebyshev terms of a piece and the nodes of the rule that bring the error down to rounding.
_TERMS, _NODES = {4: 7, 8: 14}, {4: 224, 8: 512}
# The rule spans the range in which the integrand's logarithm is within this of its peak.
_DEPTH = 45


def matern_correlation(nu: jax.Array, s: jax.Array) -> jax.Array:
    """Returns 2^(1−ν) r^ν K_ν(r) / Γ(ν) at r = √(4νs), for one number ν and an array s."""
    ratio = _moment(0, 0, nu, s) / _at_zero(0, 0, nu)
    return with_value(ratio, jnp.where(s <= 0, 1, ratio))


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _moment(p: int, j: int, nu: jax.Array, s: jax.Array) -> jax.Array:
    """Returns H(p, j). The body is safe to differentiate, but only the rule has the right slope at s = 0."""
    terms, coincident = _TERMS[s.dtype.itemsize], s <= 0
    angles = np.pi * (np.arange(terms) + 0.5) / terms
    knots = np.arange(_LOWEST, _HIGHEST)[:, None] + (1 + np.cos(angles))[None] / 2
    transform = np.cos(np.outer(np.arange(terms), angles)) * np.where(np.arange(terms), 2, 1)[:, None] / terms
    table = matmul(jnp.asarray(transform, s.dtype), _log_integral(p, j, nu, jnp.asarray(knots, s.dtype)).T)

    x = jnp.clip(jnp.log(jnp.where(coincident, 1, s)), _LOWEST, _HIGHEST)
    start = jnp.minimum(jnp.floor(x), _HIGHEST - 1)
    piece, t = (jnp.nan_to_num(start) - _LOWEST).astype(jnp.int32), 2 * (x - start) - 1
    coefficients = [row.at[piece].get(mode="promise_in_bounds", wrap_negative_indices=False) for row in table]
    last = before = jnp.zeros_like(t)
    for coefficient in coefficients[:0:-1]:  # Clenshaw's recurrence
        last, before = coefficient + 2 * t * last - before, last
    return jnp.where(coincident, _at_zero(p, j, nu), jnp.exp(coefficients[0] + t * last - before))


@partial(_moment.defjvp, symbolic_zeros=True)
def _moment_jvp(p: int, j: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    pairs = zip(((p, j + 1), (p - 1, j)), tangents, strict=True)
    changes = [
        -_moment(*orders, *primals) * one for orders, one in pairs if not isinstance(one, SymbolicZero)
    ]
    return _moment(p, j, *primals), sum(changes[1:], changes[0])


def _at_zero(p: int, j: int, nu: jax.Array) -> jax.Array:
    """Returns H(p, j) at s = 0. Where that is infinite, the kernel lacks the derivative, which is taken as zero."""
    if j:
        return -jax.grad(partial(_at_zero, p, j - 1))(nu)
    # The gamma function's recurrence steps down from p = 2, whose integrand has a short tail however small ν is.
    exists, value = nu + p > 0, jnp.exp(_log_integral(2, 0, nu, jnp.full((), -jnp.inf, nu.dtype)))
    for order in range(p, 2):
        value *= nu / jnp.where(exists, nu + order, 1)
    return jnp.where(exists, value, 0)


def _log_integral(p: int, j: int, nu: jax.Array, log_s: jax.Array) -> jax.Array:
    """Returns log H(p, j) at each s, by the trapezoid rule on a range around that integrand's own peak."""
    # The barrier keeps XLA from computing the table as it compiles, which is slow.
    nu, log_s = lax.optimization_barrier((nu, log_s[..., None]))

    def exponent(nu: jax.Array, tau: jax.Array) -> jax.Array:
        return p * tau - nu * _excess(tau) - jnp.exp(jnp.minimum(log_s - tau, 60))

    def along_last_axis(values: np.ndarray) -> jax.Array:
        return jnp.asarray(values, nu.dtype).reshape(*[1] * (log_s.ndim - 1), -1)

    fixed = lax.stop_gradient(nu)
    # The peak is the root of a quadratic in e^τ, in the form that does not cancel.
    half, product = (1 + p / fixed) / 2, jnp.exp(log_s) / fixed
    size = jnp.abs(half) + jnp.sqrt(half**2 + product)
    peak = jnp.log(jnp.where(half > 0, size, product / size))
    reaches, top = along_last_axis(2 ** np.arange(-16, 7.1, 0.25)), exponent(fixed, peak)
    left, right = (
        jnp.min(
            jnp.where(top - exponent(fixed, peak + side * reaches) > _DEPTH, reaches, 2**7), -1, keepdims=True
        )
        for side in (-1, 1)
    )
    count = _NODES[nu.dtype.itemsize]
    step = (left + right) / count
    tau = peak - left + step * along_last_axis(np.arange(count) + 0.5)
    logs = exponent(nu, tau) + (j * jnp.log(_excess(tau)) if j else 0)
    return logsumexp(logs, axis=-1) + jnp.log(step[..., 0])


def _excess(tau: jax.Array) -> jax.Array:
    """Returns e^τ − 1 − τ, by its series where that would cancel."""
    series = tau**2 / 2 * (1 + tau / 3 * (1 + tau / 4 * (1 + tau / 5 * (1 + tau / 6))))
    is_small = jnp.abs(tau) < float(jnp.finfo(tau.dtype).eps) ** (1 / 6)
    return jnp.where(is_small, series, jnp.expm1(jnp.minimum(tau, 60)) - tau)
