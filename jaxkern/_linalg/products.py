"""Kernel matrices and their products, on embedded rows, a tile at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Tree, row_count
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.routes import on_one_route
from jaxkern._linalg import fused
from jaxkern._linalg.tangents import push_forward
from jaxkern._linalg.tiles import map_rows, merge, split, tile_shape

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
    product = fused.product_for(k, A, B, V)
    return _fused_product(product, k, A, B, V) if product else _stored_product(k, A, B, V)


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
