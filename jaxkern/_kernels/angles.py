"""Angles from 1 − cos θ and 1 + cos θ, with values and derivatives that hold at θ = 0 and π.

The rules only save time. A second derivative in a loop differentiates the bodies, so those are safe too.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

_DEGREES = {"float32": 8, "float64": 20}
_KINK = 16  # an angle of so many units in the last place is rounding


def inverse_root(value: jax.Array) -> jax.Array:
    """Zero at zero, where its derivative is zero too."""
    return jnp.where(value == 0, 0, lax.rsqrt(jnp.where(value == 0, 1, value)))


def root(value: jax.Array) -> jax.Array:
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def _kink(like: jax.Array) -> float:
    return (_KINK * float(jnp.finfo(like.dtype).eps)) ** 2


@functools.cache
def _series(degree: int) -> list[float]:
    """Of arccos(1 − t)/√t in 2t − 1, highest power first. On a CPU, XLA's own arccos is several times slower."""

    def quotient(x: np.ndarray) -> np.ndarray:
        return 2 * np.arcsin(np.sqrt((x + 1) / 4)) / np.sqrt((x + 1) / 2)

    return Chebyshev.interpolate(quotient, degree).convert(kind=Polynomial).coef[::-1].tolist()


@jax.custom_jvp
def angle(gap: jax.Array, rest: jax.Array) -> jax.Array:
    """θ, where `gap` is 1 − cos θ and `rest` is 1 + cos θ."""
    t = jnp.where(gap <= rest, gap, rest)
    t = jnp.where(2 * t < _kink(t), 0, t)
    x, (highest, *lower) = 2 * t - 1, _series(_DEGREES[t.dtype.name])
    acute = root(t) * functools.reduce(lambda total, c: total * x + c, lower, jnp.full_like(x, highest))
    return jnp.where(gap <= rest, acute, math.pi - acute)


@angle.defjvp
def _angle_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """At 0 and π the angle is a cone in the points, and zero is the mean of its slopes."""
    squared_sine = primals[0] * primals[1]
    at_kink = squared_sine < _kink(squared_sine)
    return angle(*primals), inverse_root(jnp.where(at_kink, 0, squared_sine)) * tangents[0]


@jax.custom_jvp
def relu_gap(gap: jax.Array, rest: jax.Array) -> jax.Array:
    """1 − E relu(u) relu(v) / √(E relu(u)² E relu(v)²)."""
    theta = angle(gap, rest)
    # sin θ − θ cos θ, whose terms cancel at small angles.
    squared = theta * theta
    series = theta * squared * (1 / 3 - squared * (1 / 30 - squared * (1 / 840 - squared / 45360)))
    is_small = theta < (4e6 * float(jnp.finfo(theta.dtype).eps)) ** 0.1 / 2
    return gap - jnp.where(is_small, series, root(gap * rest) - theta * (1 - gap)) / math.pi


@relu_gap.defjvp
def _relu_gap_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return relu_gap(*primals), (1 - angle(*primals) / math.pi) * tangents[0]
