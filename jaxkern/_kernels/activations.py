"""What an activation φ makes of two Gaussian variables u and v: E φ(u) φ(v) and E φ′(u) φ′(v)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._base.tangents import with_value
from jaxkern._kernels.angles import angle, inverse_root, relu_gap, root

_ROUNDING = 16  # of a correlation that was summed from a few terms, in units of the last place


class Pair(NamedTuple):
    """The fields broadcast. The correlation is held as its distances from ±1, which keep their digits near there."""

    first: jax.Array  # u's variance
    second: jax.Array
    covariance: jax.Array
    gap: jax.Array  # 1 − correlation
    rest: jax.Array  # 1 + correlation

    @classmethod
    def of(cls, first: jax.Array, second: jax.Array, covariance: jax.Array) -> "Pair":
        """A correlation within rounding of ±1 counts as that, since the angle would magnify the rounding."""
        correlation = covariance * inverse_root(first) * inverse_root(second)
        rounding = _ROUNDING * float(jnp.finfo(covariance.dtype).eps)
        sides = (1 - correlation, 1 + correlation)
        return cls(first, second, covariance, *(with_value(s, jnp.where(s < rounding, 0, s)) for s in sides))

    @classmethod
    def of_one(cls, variance: jax.Array) -> "Pair":
        """A variable with itself."""
        return cls(variance, variance, variance, jnp.zeros_like(variance), jnp.full_like(variance, 2))

    @property
    def determinant(self) -> jax.Array:
        product = self.first * self.second
        return with_value(product - self.covariance**2, product * self.gap * self.rest)


class Moments(NamedTuple):
    values: jax.Array
    slopes: jax.Array


def relu(pair: Pair) -> Moments:
    size = root(pair.first / 2) * root(pair.second / 2)
    return Moments(
        size * (1 - relu_gap(pair.gap, pair.rest)), 0.5 - angle(pair.gap, pair.rest) / (2 * math.pi)
    )


def erf(pair: Pair) -> Moments:
    inverse = jax.lax.rsqrt(1 + 2 * (pair.first + pair.second) + 4 * pair.determinant)
    return Moments(2 / math.pi * jnp.arctan(2 * pair.covariance * inverse), 4 / math.pi * inverse)


def gelu(pair: Pair) -> Moments:
    """Of the exact form, u Φ(u)."""
    spread = 1 + pair.first + pair.second + pair.determinant
    tangent = pair.covariance * jax.lax.rsqrt(spread)
    both_positive = 0.25 + jnp.arctan(tangent) / (2 * math.pi)
    first, second = 1 / (1 + pair.first), 1 / (1 + pair.second)
    ends = tangent * (pair.covariance * first) * second
    ends += (pair.first * first) * (pair.second * second) * jnp.sqrt(spread)
    return Moments(
        pair.covariance * both_positive + ends / (2 * math.pi),
        both_positive + tangent * (1 / spread + first + second) / (2 * math.pi),
    )


ACTIVATIONS: dict[str, Callable[[Pair], Moments]] = {"relu": relu, "erf": erf, "gelu": gelu}
