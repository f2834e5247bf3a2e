"""What one layer of an infinitely wide network does to the covariance of two inputs."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import Chebyshev, Polynomial

from jaxkern._base.derivatives import with_value
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._base.rows import SparseRows
from jaxkern._kernels import distances
from jaxkern._kernels.vector import inner_products, squared_norms

# Angles from 1 − cos θ and 1 + cos θ, with values and derivatives that hold at θ = 0 and π.
#
# The rules only save time. A second derivative in a loop differentiates the bodies, so those are safe too.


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


_FEW_FEATURES = 8  # up to here, differences cost little beside the layers that follow
_SKETCH_ROUNDING = 16  # in units of the last place, and times the root of the number of terms


def layer_variances(scale: jax.Array, bias: jax.Array, A: Tree) -> jax.Array:
    return scale * squared_norms(A) + bias


def layer_at_points(scale: jax.Array, bias: jax.Array, x: jax.Array, z: jax.Array) -> Pair:
    first, second = layer_variances(scale, bias, x), layer_variances(scale, bias, z)
    r, s = inverse_root(first), inverse_root(second)
    sides = [(scale * jnp.sum((r * x - t * z) ** 2) + bias * (r - t) ** 2) / 2 for t in (s, -s)]
    return Pair(first, second, scale * jnp.sum(x * z) + bias, *sides)


def layer_at_all_pairs(scale: jax.Array, bias: jax.Array, A: Tree, B: Tree) -> Pair:
    first, second = layer_variances(scale, bias, A)[:, None], layer_variances(scale, bias, B)[None]
    r, s = inverse_root(first), inverse_root(second)
    is_narrow = not isinstance(A, SparseRows) and A.shape[1] <= _FEW_FEATURES
    products, sketches = (matmul(A, B.T), None) if is_narrow else _with_sketches(A, B)
    covariance = scale * products + bias
    sides = 1 - covariance * r * s, 1 + covariance * r * s
    if is_narrow:
        values = _by_differences(*lax.stop_gradient((scale, bias, A, B, r, s)))
    else:
        terms = jax.tree.leaves(A)[0].shape[1]
        values = _snapped(terms, *lax.stop_gradient((scale, bias, sketches, r, s, sides)))
    return Pair(first, second, covariance, *map(with_value, sides, values))


def _by_differences(
    scale: jax.Array, bias: jax.Array, A: jax.Array, B: jax.Array, r: jax.Array, s: jax.Array
) -> list[jax.Array]:
    def side(t: jax.Array) -> jax.Array:
        columns = zip((r * A).T, (t.T * B).T, strict=True)
        squares = (distances.square(scale, a[:, None] - b[None]) for a, b in columns)
        return sum(squares, bias * (r - t) ** 2) / 2

    return [side(s), side(-s)]


def _with_sketches(A: Tree, B: Tree) -> tuple[jax.Array, list[jax.Array]]:
    """A Bᵀ, and each side's projections on two random directions."""
    directions = jnp.asarray(np.random.default_rng(0).normal(size=(2, A.shape[-1])).astype(A.dtype))
    if isinstance(A, SparseRows):
        chosen = (directions.T.at[rows.indices].get(mode="fill", fill_value=0) for rows in (A, B))
        sketches = [
            jnp.sum(rows.values[..., None] * c, axis=1) for rows, c in zip((A, B), chosen, strict=True)
        ]
        return inner_products(A, B), sketches
    if len(A) < len(B):
        products, sketches = _with_sketches(B, A)
        return products.T, sketches[::-1]
    both = matmul(A, jnp.vstack([B, directions]).T)  # one pass over the longer side
    return both[:, :-2], [both[:, -2:], matmul(B, directions.T)]


def _snapped(
    terms: int, scale: jax.Array, bias: jax.Array, sketches: Tree, r: jax.Array, s: jax.Array, sides: Tree
) -> list[jax.Array]:
    """A product's rounding ε would be an angle of √ε. The sketches show which rows are truly parallel."""
    eps = float(jnp.finfo(r.dtype).eps)
    a, b = (jnp.sqrt(scale) * sketch + jnp.sqrt(bias) for sketch in sketches)
    a, b = r * a, s * b.T

    def side(value: jax.Array, b: jax.Array) -> jax.Array:
        apart = jnp.abs(a[:, :1] - b[:1]) + jnp.abs(a[:, 1:] - b[1:])
        is_parallel = (apart <= _SKETCH_ROUNDING * terms**0.5 * eps) & (value < 1024 * eps)
        return jnp.where(is_parallel | (value < 0), 0, value)

    return [side(sides[0], b), side(sides[1], -b)]
