"""The covariances of a dense layer's outputs, scale · x·z + bias, with angles that are exact for parallel rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._base.sparse import SparseRows
from jaxkern._base.tangents import with_value
from jaxkern._kernels import distances, entries
from jaxkern._kernels.activations import Pair
from jaxkern._kernels.angles import inverse_root

_FEW_FEATURES = 8  # up to here, differences cost little beside the layers that follow
_SKETCH_ROUNDING = 16  # in units of the last place, and times the root of the number of terms


def feature_count(A: Tree) -> int:
    return A.features if isinstance(A, SparseRows) else A.shape[-1]


def variances(scale: jax.Array, bias: jax.Array, A: Tree) -> jax.Array:
    return scale * (entries.squared_norms(A) if isinstance(A, SparseRows) else jnp.sum(A * A, axis=-1)) + bias


def at_points(scale: jax.Array, bias: jax.Array, x: jax.Array, z: jax.Array) -> Pair:
    first, second = variances(scale, bias, x), variances(scale, bias, z)
    r, s = inverse_root(first), inverse_root(second)
    sides = [(scale * jnp.sum((r * x - t * z) ** 2) + bias * (r - t) ** 2) / 2 for t in (s, -s)]
    return Pair(first, second, scale * jnp.sum(x * z) + bias, *sides)


def at_all_pairs(scale: jax.Array, bias: jax.Array, A: Tree, B: Tree) -> Pair:
    first, second = variances(scale, bias, A)[:, None], variances(scale, bias, B)[None]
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
    directions = jnp.asarray(np.random.default_rng(0).normal(size=(2, feature_count(A))).astype(A.dtype))
    if isinstance(A, SparseRows):
        chosen = (directions.T.at[rows.indices].get(mode="fill", fill_value=0) for rows in (A, B))
        sketches = [
            jnp.sum(rows.values[..., None] * c, axis=1) for rows, c in zip((A, B), chosen, strict=True)
        ]
        return entries.inner_products(A, B), sketches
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
