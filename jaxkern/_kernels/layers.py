"""Computes how one layer of an infinitely wide network changes the covariance of two inputs."""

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

# Angles are computed from 1 − cos θ and 1 + cos θ, so that values and derivatives stay accurate at θ = 0 and π.
# The derivative rules only save time. JAX may drop them in a loop, so the bodies are safe to differentiate too.

# These are the degrees of `_series`. Its function is singular at x = 3, so each Chebyshev term divides the error by
# 3 + √8 ≈ 5.8, and these degrees bring it down to about each type's ε.
_DEGREES = {"float32": 8, "float64": 20}
# An angle below this many ε counts as zero. The value is a judgement: above a few operations' rounding, but tiny.
_KINK = 16


def inverse_root(value: jax.Array) -> jax.Array:
    """Returns 1/√value, except that at zero the result and its derivative are zero."""
    return jnp.where(value == 0, 0, lax.rsqrt(jnp.where(value == 0, 1, value)))


def root(value: jax.Array) -> jax.Array:
    """Returns √value, with derivative zero at zero."""
    return jnp.where(value == 0, 0, jnp.sqrt(jnp.where(value == 0, 1, value)))


def _least_squared_angle(like: jax.Array) -> float:
    return (_KINK * float(jnp.finfo(like.dtype).eps)) ** 2


@functools.cache
def _series(degree: int) -> list[float]:
    """Returns the coefficients, highest power first, of a polynomial in 2t − 1 for arccos(1 − t)/√t.

    On a CPU, XLA's own arccos is several times slower.
    """

    def quotient(x: np.ndarray) -> np.ndarray:
        return 2 * np.arcsin(np.sqrt((x + 1) / 4)) / np.sqrt((x + 1) / 2)

    return Chebyshev.interpolate(quotient, degree).convert(kind=Polynomial).coef[::-1].tolist()


@jax.custom_jvp
def angle(gap: jax.Array, rest: jax.Array) -> jax.Array:
    """Returns θ, where `gap` is 1 − cos θ and `rest` is 1 + cos θ."""
    t = jnp.where(gap <= rest, gap, rest)
    t = jnp.where(2 * t < _least_squared_angle(t), 0, t)
    x, (highest, *lower) = 2 * t - 1, _series(_DEGREES[t.dtype.name])
    acute = root(t) * functools.reduce(lambda total, c: total * x + c, lower, jnp.full_like(x, highest))
    return jnp.where(gap <= rest, acute, math.pi - acute)


@angle.defjvp
def _angle_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """At 0 and π the angle has a kink as a function of the points. The rule gives zero, the mean of its slopes."""
    squared_sine = primals[0] * primals[1]
    at_kink = squared_sine < _least_squared_angle(squared_sine)
    return angle(*primals), inverse_root(jnp.where(at_kink, 0, squared_sine)) * tangents[0]


@jax.custom_jvp
def relu_gap(gap: jax.Array, rest: jax.Array) -> jax.Array:
    """Returns 1 − E relu(u) relu(v) / √(E relu(u)² E relu(v)²), which is `gap` after the activation."""
    theta = angle(gap, rest)
    # The terms of sin θ − θ cos θ cancel at small angles, so there it comes from its Taylor series.
    squared = theta * theta
    series = theta * squared * (1 / 3 - squared * (1 / 30 - squared * (1 / 840 - squared / 45360)))
    is_small = theta < (4e6 * float(jnp.finfo(theta.dtype).eps)) ** 0.1 / 2
    return gap - jnp.where(is_small, series, root(gap * rest) - theta * (1 - gap)) / math.pi


@relu_gap.defjvp
def _relu_gap_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return relu_gap(*primals), (1 - angle(*primals) / math.pi) * tangents[0]


# An activation φ maps two jointly Gaussian variables u and v to the moments E φ(u) φ(v) and E φ′(u) φ′(v).

# A correlation within this many ε of ±1 counts as ±1. The value is a judgement of the rounding in a sum of a few terms.
_ROUNDING = 16


class Pair(NamedTuple):
    """The joint distribution of two centred Gaussian variables, u and v. The fields broadcast against each other.

    The correlation is held as its distances from 1 and −1, which keep their digits where it is near either.
    """

    first: jax.Array  # u's variance
    second: jax.Array  # v's variance
    covariance: jax.Array
    gap: jax.Array  # 1 − correlation
    rest: jax.Array  # 1 + correlation

    @classmethod
    def of(cls, first: jax.Array, second: jax.Array, covariance: jax.Array) -> "Pair":
        """Makes a pair. A correlation within rounding of ±1 counts as ±1, since the angle would magnify the error."""
        correlation = covariance * inverse_root(first) * inverse_root(second)
        rounding = _ROUNDING * float(jnp.finfo(covariance.dtype).eps)
        sides = (1 - correlation, 1 + correlation)
        return cls(first, second, covariance, *(with_value(s, jnp.where(s < rounding, 0, s)) for s in sides))

    @classmethod
    def of_one(cls, variance: jax.Array) -> "Pair":
        """Makes the pair of a variable with itself."""
        return cls(variance, variance, variance, jnp.zeros_like(variance), jnp.full_like(variance, 2))

    @property
    def determinant(self) -> jax.Array:
        product = self.first * self.second
        return with_value(product - self.covariance**2, product * self.gap * self.rest)


class Moments(NamedTuple):
    """The moments of an activation φ: `values` is E φ(u) φ(v), and `slopes` is E φ′(u) φ′(v)."""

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
    """Returns the moments of the exact GELU, u Φ(u)."""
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


# The first layer has the covariance scale · x·z + bias. Its angles must be exactly zero for parallel rows.

# Up to this many features, angles come from differences, which are judged to cost little beside the later layers.
_FEW_FEATURES = 8
# Two rows' sketches count as equal within this many ε, times the root of the number of terms, as a sum's rounding
# grows. The value is a judgement: less would miss parallel rows, and more would merge distinct ones.
_SKETCH_ROUNDING = 16


def layer_variances(scale: jax.Array, bias: jax.Array, A: Tree) -> jax.Array:
    return scale * squared_norms(A) + bias


def layer_at_points(scale: jax.Array, bias: jax.Array, x: jax.Array, z: jax.Array) -> Pair:
    """Returns the `Pair` of the first layer's outputs at two points."""
    first, second = layer_variances(scale, bias, x), layer_variances(scale, bias, z)
    r, s = inverse_root(first), inverse_root(second)
    sides = [(scale * jnp.sum((r * x - t * z) ** 2) + bias * (r - t) ** 2) / 2 for t in (s, -s)]
    return Pair(first, second, scale * jnp.sum(x * z) + bias, *sides)


def layer_at_all_pairs(scale: jax.Array, bias: jax.Array, A: Tree, B: Tree) -> Pair:
    """Returns the `Pair` of the first layer's outputs at all pairs of rows of two tiles."""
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
    """Returns A Bᵀ, and the sketches of A and B, which are their rows' projections on two random directions."""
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
    both = matmul(A, jnp.vstack([B, directions]).T)  # this reads the longer side only once
    return both[:, :-2], [both[:, -2:], matmul(B, directions.T)]


def _snapped(
    terms: int, scale: jax.Array, bias: jax.Array, sketches: Tree, r: jax.Array, s: jax.Array, sides: Tree
) -> list[jax.Array]:
    """Returns `sides`, which are 1 ∓ correlation, set to zero where the sketches show that two rows are parallel.

    Otherwise a matrix product's rounding of ε would become an angle of √ε.
    """
    eps = float(jnp.finfo(r.dtype).eps)
    a, b = (jnp.sqrt(scale) * sketch + jnp.sqrt(bias) for sketch in sketches)
    a, b = r * a, s * b.T

    def side(value: jax.Array, b: jax.Array) -> jax.Array:
        apart = jnp.abs(a[:, :1] - b[:1]) + jnp.abs(a[:, 1:] - b[1:])
        is_parallel = (apart <= _SKETCH_ROUNDING * terms**0.5 * eps) & (value < 1024 * eps)
        return jnp.where(is_parallel | (value < 0), 0, value)

    return [side(sides[0], b), side(sides[1], -b)]
