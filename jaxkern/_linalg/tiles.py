"""Cutting rows into tiles of one static size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._platform import plan
from jaxkern._pytree import Tree, row_count


def even_size(n: int, largest: int) -> int:
    """A tile size of at most `largest` that covers n rows with little left over."""
    if n <= largest:
        return n
    count = -(-n // largest)
    return min(largest, -(-n // (16 * count)) * 16)


def query_tile(centers: int) -> int:
    """How many queries to solve for at once."""
    return max(plan().factor_tile[0], 4 * plan().kernel_entries // centers)


def split(rows: Tree, size: int, *, zeros: bool = False) -> Tree:
    """(n, …) to (tiles, size, …). The last row, which any kernel accepts, fills the last tile, or zeros do."""

    def cut(leaf: jax.Array) -> jax.Array:
        missing = -len(leaf) % size
        if missing:
            filler = jnp.zeros_like(leaf[-1:]) if zeros else leaf[-1:]
            leaf = jnp.concatenate([leaf, jnp.broadcast_to(filler, (missing, *leaf.shape[1:]))])
        return leaf.reshape(len(leaf) // size, size, *leaf.shape[1:])

    return jax.tree.map(cut, rows)


def merge(tiles: Tree, n: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])[:n], tiles)


def pick(tiles: Tree, index: jax.Array) -> Tree:
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False),
        tiles,
    )


def place(tiles: Tree, index: jax.Array, tile: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf, new: lax.dynamic_update_index_in_dim(leaf, new, index, 0, allow_negative_indices=False),
        tiles,
        tile,
    )


def add_at(tiles: Tree, index: jax.Array, tile: Tree) -> Tree:
    return place(tiles, index, jax.tree.map(jnp.add, pick(tiles, index), tile))


def map_rows(fn: Callable[[Tree], jax.Array], rows: Tree, largest: int, axis: int = 0) -> jax.Array:
    """`fn` on a tile of rows at a time, joined along `axis`. A gradient recomputes each tile.

    The last tile overlaps the one before, so neither the rows nor the result are copied for padding.
    """
    n = row_count(rows)
    size = even_size(n, largest)
    if size == n:
        return fn(rows)
    fn = jax.jit(fn)  # so that its shape and its loop share one trace

    def tile(start: jax.Array | int) -> jax.Array:
        return fn(jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows))

    def write(result: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        values = jax.checkpoint(tile, prevent_cse=False)(start)
        return lax.dynamic_update_slice_in_dim(result, values, start, axis), None

    one = jax.eval_shape(tile, 0)
    result = jnp.zeros((*one.shape[:axis], n, *one.shape[axis + 1 :]), one.dtype)
    return lax.scan(write, result, jnp.minimum(jnp.arange(0, n, size), n - size))[0]
