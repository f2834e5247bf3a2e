"""Kernel matrices and their products, on embedded rows, a tile at a time."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._kernels.base import Kernel
from jaxkern._linalg.tiles import even_size, map_rows, merge, split
from jaxkern._platform import matmul, plan
from jaxkern._pytree import Tree, row_count


def product_entries(k: Kernel, B: Tree, V: jax.Array) -> int:
    return k._block_entries(B) * (plan().float32_stretch if V.dtype == jnp.float32 else 1)


def _tile_shape(entries: int, A: Tree, B: Tree) -> tuple[int, int]:
    """Square tiles, stretched when one side has few rows."""
    height = even_size(row_count(A), max(math.isqrt(entries), entries // row_count(B)))
    return height, even_size(row_count(B), max(1, entries // max(1, height)))


def kernel_matrix(k: Kernel, A: Tree, B: Tree) -> jax.Array:
    height, width = _tile_shape(k._block_entries(B), A, B)
    return map_rows(lambda a: map_rows(lambda b: k._block(a, b), B, width, axis=1), A, height)


def kernel_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    """K(A, B) V for V of shape (m, t), in memory linear in the rows, under `grad` too."""
    height, width = _tile_shape(product_entries(k, B, V), A, B)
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
