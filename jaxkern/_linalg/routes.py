"""What each kernel offers to a product: a size for its tiles, distances by matrix products, or no tiles at all."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Tree, row_count, take
from jaxkern._base.reductions import segment_sum
from jaxkern._base.rows import ObservedRows, SparseRows, along, floats_of, points_of, with_floats
from jaxkern._base.tiles import widest_pair
from jaxkern._kernels import distances
from jaxkern._kernels.base import Combination, Constant, Kernel, On, Product, Sum, formula_dispatch
from jaxkern._kernels.distances import FUSED_FEATURES
from jaxkern._kernels.dot_product import Linear
from jaxkern._kernels.indexed import Precomputed, Tasks
from jaxkern._kernels.networks import ConvolutionalNetwork, WideNetwork
from jaxkern._kernels.observed import Observed, unobserved
from jaxkern._kernels.periodic import Cosine, SpectralMixture
from jaxkern._kernels.sparse_tiles import sparse_by_product, sparse_product_is_accurate, through_features
from jaxkern._kernels.stationary import Stationary
from jaxkern._kernels.tangent import Tangent
from jaxkern._kernels.vector import VectorKernel, by_feature

Operator = Callable[[jax.Array], jax.Array]

Tiled: TypeAlias = Callable[[Kernel, Tree, Tree, jax.Array], jax.Array]  # K V for any kernel


# The memory that a tile needs, which sets its size.

# Up to this many features, one array is assumed for each. Tracing the tile to count them would save too little.
_FEW_FEATURES = 16


@formula_dispatch
def values_per_pair(k: Kernel, B: Tree) -> int:
    """Estimates how many arrays the size of a tile the kernel's gradient holds, for tiles against rows of B."""
    features = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(B))
    return features if features <= _FEW_FEATURES else min(features, 4 * widest_pair(k._block, B))


@values_per_pair.register
def _(k: Combination, B: Tree) -> int:
    return values_per_pair(k.left, B[0]) + values_per_pair(k.right, B[1])


@values_per_pair.register
def _(k: On, B: Tree) -> int:
    return values_per_pair(k.kernel, B)


@values_per_pair.register
def _(k: Tasks, B: Tree) -> int:
    return 1


@values_per_pair.register
def _(k: Precomputed | VectorKernel, B: Tree) -> int:
    return 2


@values_per_pair.register
def _(k: WideNetwork, B: Tree) -> int:
    return 2 + 2 * min(k.depth, 16)


@values_per_pair.register
def _(k: ConvolutionalNetwork, B: jax.Array) -> int:
    return B.shape[1] * B.shape[2] * (2 + k.depth)


@values_per_pair.register
def _(k: Observed, B: Tree) -> int:
    values = values_per_pair(k.kernel, points_of(B))
    if k._operators:  # a second derivative on each side holds d⁴ values
        return 8 * values * min(sum(leaf[0].size for leaf in floats_of(points_of(B))) ** 4, 4096)
    return values * (3 if isinstance(B, ObservedRows) and B.slope else 1)


@values_per_pair.register
def _(k: SpectralMixture, B: Tree) -> int:
    return 4 + B.shape[1]


@values_per_pair.register
def _(k: Tangent, B: Tree) -> int:
    return 1  # `_block` bounds its own memory, and each tile costs two passes over its rows


# Distances by matrix products, ‖a‖² + ‖b‖² − 2 aᵀb, which are quicker than differences but may cancel.

# Up to this many rows, differences are judged to take less time than the host's wait for a branch.
_FEW_ROWS = 256


def choose_distance_method(fn: Callable[[Kernel], Tree], k: Kernel, B: Tree) -> Tree:
    """Returns `fn(k)`, with distances by matrix products if those are accurate.

    One side of each tile must be rows of B. An accelerator chooses here, once, so that the loops in `fn` have no branch
    for the host to wait on.
    """
    if not plan().avoid_waits or row_count(B) <= _FEW_ROWS:
        return fn(k)
    quick, conditions = by_products(k, B)
    if not conditions:
        return fn(k)
    # Without the checkpoint, a gradient would hold the intermediate values of both branches.
    branch = jax.checkpoint(fn, prevent_cse=False)
    return lax.cond(jnp.stack(conditions).all(), lambda: branch(quick), lambda: branch(k))


class _ByProduct(Kernel, built_in=True):
    """A stationary kernel with distances by matrix products, for rows near `centre`, or near zero if they are sparse.

    It computes only tiles.
    """

    kernel: Stationary
    centre: jax.Array

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        if isinstance(A, SparseRows):
            return self.kernel._at(self.kernel.gamma * sparse_by_product(A, B))
        A, B, gamma = self.kernel._measured(A, B)
        return self.kernel._at(distances.by_product(by_feature(gamma, B), A, B, self.centre))


@values_per_pair.register
def _(k: _ByProduct, B: Tree) -> int:
    return values_per_pair(k.kernel, B)


@formula_dispatch
def by_products(k: Kernel, B: Tree) -> tuple[Kernel, list[jax.Array]]:
    """Returns the kernel with distances by matrix products, and the conditions for its accuracy against rows of B."""
    return k, []


@by_products.register
def _(k: Combination, B: Tree) -> tuple[Kernel, list[jax.Array]]:
    (left, first), (right, second) = by_products(k.left, B[0]), by_products(k.right, B[1])
    return k._replace(left=left, right=right), first + second


@by_products.register
def _(k: On, B: Tree) -> tuple[Kernel, list[jax.Array]]:
    kernel, conditions = by_products(k.kernel, B)
    return k._replace(kernel=kernel), conditions


@by_products.register
def _(k: Observed, B: Tree) -> tuple[Kernel, list[jax.Array]]:
    kernel, conditions = (k.kernel, []) if k._operators else by_products(k.kernel, points_of(B))
    return k._replace(kernel=kernel), conditions


@by_products.register
def _(k: Stationary, B: Tree) -> tuple[Kernel, list[jax.Array]]:
    if not k._allows_products():
        return k, []
    if isinstance(B, SparseRows):
        accurate = sparse_product_is_accurate(k.gamma, B, k._is_gentle())
        return _ByProduct._assembled(kernel=k, centre=np.zeros((), B.dtype)), [accurate]
    _, points, gamma = k._measured(B, B)
    gamma = by_feature(gamma, points)
    if len(gamma) <= FUSED_FEATURES:
        return k, []
    centre, accurate = distances.centre_for_product(gamma, points, allowed=k._is_gentle())
    return _ByProduct._assembled(kernel=k, centre=centre), [accurate]


# Products that need no tiles.

# A pass over sparse rows, with their padding, is estimated to cost as much as this many columns of their tiles.
_SPARSE_PASS_COST = 128


@formula_dispatch
def low_rank_factors(k: Kernel, A: Tree, B: Tree) -> tuple[jax.Array, jax.Array] | None:
    """Returns F and G such that K(A, B) = F Gᵀ, or None unless they are cheap to compute."""
    return None


@low_rank_factors.register
def _(k: On, A: Tree, B: Tree) -> tuple[jax.Array, jax.Array] | None:
    return low_rank_factors(k.kernel, A, B)


@low_rank_factors.register
def _(k: Linear, A: Tree, B: Tree) -> tuple[jax.Array, jax.Array] | None:
    return None if isinstance(A, SparseRows) else (k.variance * A, B)


@low_rank_factors.register
def _(k: Tasks, A: jax.Array, B: jax.Array) -> tuple[jax.Array, jax.Array]:
    return matmul(A, k.covariance), B


@low_rank_factors.register
def _(k: Observed, A: Tree, B: Tree) -> tuple[jax.Array, jax.Array] | None:
    return (
        None
        if isinstance(A, ObservedRows) or isinstance(B, ObservedRows)
        else low_rank_factors(k.kernel, A, B)
    )


@low_rank_factors.register
def _(k: Cosine, A: jax.Array, B: jax.Array) -> tuple[jax.Array, jax.Array]:
    return k._waves(A, B)


@formula_dispatch
def own_product(k: Kernel, A: Tree, B: Tree, columns: int, tiled: Tiled) -> Operator | None:
    """Returns the kernel's own product with this many columns, or None unless it has one that is quicker than tiles."""
    return None


@own_product.register
def _(k: Sum, A: Tree, B: Tree, columns: int, tiled: Tiled) -> Operator | None:
    terms = list(zip((k.left, k.right), A, B, strict=True))
    if not any(own_product(term, a, b, columns, tiled) for term, a, b in terms):
        return None
    return lambda V: tiled(*terms[0], V) + tiled(*terms[1], V)


@own_product.register
def _(k: Product, A: Tree, B: Tree, columns: int, tiled: Tiled) -> Operator | None:
    number, other, side = (k.left, k.right, 1) if type(k.left) is Constant else (k.right, k.left, 0)
    if type(number) is Constant and (times := own_product(other, A[side], B[side], columns, tiled)):
        return lambda V: number.variance * times(V)
    return None


@own_product.register
def _(k: On, A: Tree, B: Tree, columns: int, tiled: Tiled) -> Operator | None:
    return own_product(k.kernel, A, B, columns, tiled)


@own_product.register
def _(k: Observed, A: Tree, B: Tree, columns: int, tiled: Tiled) -> Operator | None:
    if isinstance(A, ObservedRows) or isinstance(B, ObservedRows):
        return None
    return own_product(k.kernel, A, B, columns, tiled)


@own_product.register
def _(k: Linear, A: Tree, B: Tree, columns: int, tiled: Tiled) -> Operator | None:
    n, m = row_count(A), row_count(B)
    if not isinstance(A, SparseRows) or _SPARSE_PASS_COST * columns * (n + m) >= n * m:
        return None
    return lambda V: k.variance * lax.map(jax.checkpoint(partial(through_features, A, B)), V.T).T


@own_product.register
def _(k: Tangent, A: Tree, B: Tree, columns: int, tiled: Tiled) -> Operator | None:
    return k.jacobian_product(A, B, columns)


# K V for rows that observe several derivatives at each point, in the time of a product between the points.
#
# The rows of a point are summed into one slope before the product, and one gradient after it serves all the rows of a
# point. So no block between two gradients is ever formed.


# One column of this product is estimated to cost as much as this many entries of K, for each pair of points.
_POINT_PAIR_COST = 3


def points_are_quicker(A: Tree, B: Tree, V: jax.Array) -> bool:
    """Whether `product_by_points` applies to these rows, and is quicker than forming their tiles."""
    sides = [side for side in (A, B) if isinstance(side, ObservedRows)]
    if not sides or any(side.applied or side.point_count is None for side in sides):
        return False
    first, second = (
        min(getattr(side, "point_count", None) or row_count(side), row_count(side)) for side in (A, B)
    )
    return _POINT_PAIR_COST * V.shape[1] * first * second < row_count(A) * row_count(B)


def product_by_points(
    plain: Callable[..., jax.Array], k: Kernel, A: Tree, B: Tree, V: jax.Array
) -> jax.Array:
    """Returns K(A, B) V for observed rows, given `plain(k, A, B, V)`, which is the product between points."""
    A, B = (
        side if isinstance(side, ObservedRows) else ObservedRows.of_values(side, V.dtype) for side in (A, B)
    )
    (targets, places), (sources, owners) = _points(A), _points(B)

    def column(v: jax.Array) -> jax.Array:
        def total(by_row: jax.Array) -> jax.Array:
            weighted = v.reshape(-1, *[1] * (by_row.ndim - 1)) * by_row
            return segment_sum(weighted, owners, row_count(sources))

        value, slope = jax.tree.map(total, (B.value, B.slope))

        def function(floats: list[jax.Array]) -> jax.Array:
            def times(weights: jax.Array) -> Callable[[Tree], jax.Array]:
                return lambda sources: plain(
                    unobserved(k), with_floats(targets, floats), sources, weights[:, None]
                )[:, 0]

            values = times(value)(sources)
            return values if slope is None else values + along(times(jnp.ones_like(value)), sources, slope)[1]

        if A.slope is None:
            return A.value * function(floats_of(targets))[places]
        values, pull_back = jax.vjp(function, floats_of(targets))
        pairs = zip(A.slope, pull_back(jnp.ones_like(values))[0], strict=True)
        changes = [(own * gradient[places]).reshape(len(own), -1).sum(axis=1) for own, gradient in pairs]
        return sum(changes, A.value * values[places])

    return lax.map(jax.checkpoint(column, prevent_cse=False), V.T).T


def _points(rows: ObservedRows) -> tuple[Tree, jax.Array]:
    """Returns the distinct points, and each row's index among them."""
    index = jnp.arange(len(rows.owners), dtype=jnp.int32)
    if (rows.point_count or 0) >= len(index):
        return rows.points, index
    return take(rows.points, jnp.zeros(rows.point_count, jnp.int32).at[rows.owners].max(index)), rows.owners
