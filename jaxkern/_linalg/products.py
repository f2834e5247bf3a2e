"""Kernel matrices and their products, on embedded rows, a tile at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.tangents import push_forward
from jaxkern._base.tiles import map_rows, merge, split, tile_shape
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.routes import on_one_route
from jaxkern._linalg import by_points, fused, series

_FEW_VALUES = 2**19  # a tile that holds no more is not worth cutting


def block_entries(k: Kernel, A: Tree, B: Tree) -> int:
    """How many kernel values to store at once, so that a gradient holds only a few times the whole matrix."""
    values = min(plan().pair_values, max(row_count(A) * row_count(B), _FEW_VALUES))
    return max(1, min(plan().kernel_entries, values // k._values_per_pair(B)))


def product_entries(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> int:
    return block_entries(k, A, B) * (plan().float32_stretch if V.dtype == jnp.float32 else 1)


def kernel_matrix(k: Kernel, A: Tree, B: Tree) -> jax.Array:
    height, width = tile_shape(block_entries(k, A, B), A, B)
    return map_rows(lambda a: map_rows(lambda b: k._block(a, b), B, width, axis=1), A, height)


def kernel_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    """K(A, B) V for V of shape (m, t), in memory linear in the rows, under `grad` too."""
    return on_one_route(lambda k: product_on_route(k, A, B, V), k, B)


def product_on_route(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    """`kernel_product` for use in a loop, outside which the route was chosen."""
    if factors := k._factors(A, B):
        return matmul(factors[0], matmul(V.T, factors[1]).T)
    if times := k._multiplier(A, B, V.shape[1], product_on_route):
        return times(V)
    if series.is_quicker(k, A, B):
        return series.product(k, A, B, V)
    if by_points.is_quicker(A, B, V):
        return by_points.product(product_on_route, k, A, B, V)
    product = fused.product_for(k, A, B, V)
    return _fused_product(product, k, A, B, V) if product else _stored_product(k, A, B, V)


def transposed_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    """K(A, B)ᵀ V from the very values that `kernel_product` multiplies by. Those of K(B, A) may round otherwise."""
    if not stores_tiles(k, B, A, V):
        return kernel_product(k, B, A, V)
    height, width = tile_shape(product_entries(k, A, B, V), A, B)
    rows = split(A, height), split(V, height, zeros=True)

    def strip(k: Kernel, b: Tree) -> jax.Array:
        @partial(jax.checkpoint, prevent_cse=False)
        def tile(a: Tree, v: jax.Array) -> jax.Array:
            return left_product(v, k._block(a, b))

        def add(sums: Tree, row: Tree) -> tuple[Tree, None]:
            """With Kahan's compensation, since there may be a great many tiles."""
            term = tile(*row) - sums[1]
            total = sums[0] + term
            return (total, (total - sums[0]) - term), None

        zero = jnp.zeros((width, V.shape[1]), V.dtype)
        return lax.scan(add, (zero, zero), rows)[0][0]

    def on_route(k: Kernel) -> jax.Array:
        return lax.map(jax.checkpoint(partial(strip, k), prevent_cse=False), split(B, width))

    return merge(on_one_route(on_route, k, B), row_count(B))


def left_product(V: jax.Array, K: jax.Array) -> jax.Array:
    """Kᵀ V. The barriers keep XLA from transposing K, which takes twice as long on a CPU."""
    return lax.optimization_barrier(matmul(lax.optimization_barrier(V.T), K)).T


def stores_tiles(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> bool:
    own = k._factors(A, B) or k._multiplier(A, B, V.shape[1], product_on_route) or series.is_quicker(k, A, B)
    return not (own or by_points.is_quicker(A, B, V) or fused.product_for(k, A, B, V))


def beyond_the_kernel(k: Kernel, Z: Tree, A: Tree, offsets: jax.Array) -> jax.Array:
    """What rows Z, embedded as A, observe of the intercept and the mean. It broadcasts to (rows, t)."""
    levels, known = k._levels(A), k._known(Z)
    values = offsets.reshape(1, -1) if levels is None else levels[:, None] * offsets.reshape(1, -1)
    return values if known is None else values + known


def expansion_values(k: Kernel, Z: Tree, centers: Tree, alpha: jax.Array, offsets: jax.Array) -> jax.Array:
    """A fit's values at rows Z, (rows, t). Neither Z nor the centres are embedded."""
    A = k._embed(Z)
    return kernel_product(k, A, k._embed(centers), alpha) + beyond_the_kernel(k, Z, A, offsets)


def _stored_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    height, width = tile_shape(product_entries(k, A, B, V), A, B)
    columns = split(B, width), split(V, width, zeros=True)

    def tile(a: Tree, b: Tree, v: jax.Array) -> jax.Array:
        return matmul(k._block(a, b), v)

    def strip(a: Tree) -> jax.Array:
        if width == len(V):
            return tile(a, B, V)
        term = jax.checkpoint(tile, prevent_cse=False)
        start = jnp.zeros((height, V.shape[1]), V.dtype)
        return lax.scan(lambda total, column: (total + term(a, *column), None), start, columns)[0]

    if height == row_count(A):
        return strip(A)
    return merge(lax.map(jax.checkpoint(strip, prevent_cse=False), split(A, height)), row_count(A))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused_product(product: Callable[..., jax.Array], k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    return product(k, A, B, V)


@partial(_fused_product.defjvp, symbolic_zeros=True)
def _fused_product_jvp(
    product: Callable[..., jax.Array], primals: tuple[Tree, ...], tangents: tuple[Tree, ...]
) -> tuple[jax.Array, jax.Array]:
    """A gradient reads each kernel value several times, so it stores tiles."""
    return _fused_product(product, *primals), push_forward(_stored_product, primals, tangents)
