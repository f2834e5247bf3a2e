"""Cutting rows into tiles of one static size."""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, row_count

Index = int | jax.Array


def even_size(n: int, largest: int) -> int:
    """A tile size of at most `largest` that covers n rows with little left over."""
    if n <= largest:
        return n
    count = -(-n // largest)
    return min(largest, -(-n // (16 * count)) * 16)


def tile_shape(entries: int, A: Tree, B: Tree) -> tuple[int, int]:
    """Square tiles, stretched when one side has few rows."""
    height = even_size(row_count(A), max(math.isqrt(entries), entries // max(1, row_count(B))))
    return height, even_size(row_count(B), max(1, entries // max(1, height)))


def widest_pair(block: Callable[[Tree, Tree], jax.Array], rows: Tree) -> int:
    """The most values that one step of `block` holds for a pair of rows. An inner product holds one."""
    counts = 101, 103  # primes, so that a size shows whether it runs over both sides

    def sizes(jaxpr: Jaxpr) -> Iterator[int]:
        for eqn in jaxpr.eqns:
            yield from (getattr(variable.aval, "size", 0) for variable in eqn.outvars)
            for nested in jaxprs_in_params(eqn.params):
                yield from sizes(nested)

    def side(count: int) -> Tree:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype), rows)

    found, pairs = sizes(jax.make_jaxpr(block)(*map(side, counts)).jaxpr), math.prod(counts)
    return max([1, *(size // pairs for size in found if size % pairs == 0)])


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


def pick(tiles: Tree, index: Index) -> Tree:
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False),
        tiles,
    )


def place(tiles: Tree, index: Index, tile: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf, new: lax.dynamic_update_index_in_dim(leaf, new, index, 0, allow_negative_indices=False),
        tiles,
        tile,
    )


def add_at(tiles: Tree, index: Index, tile: Tree) -> Tree:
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


def sum_tiles(
    tile: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    A: jax.Array,
    B: jax.Array,
    V: jax.Array,
    height: int,
    width: int,
) -> jax.Array:
    """For each tile of A's rows, the sum of `tile(a, b, v)`, which is linear in v, over the tiles of B and V.

    The last tiles overlap the ones before, so no input is copied. Its gradient would be slow.
    """

    def strip(a: jax.Array) -> jax.Array:
        def add(total: jax.Array, first: jax.Array) -> tuple[jax.Array, None]:
            start = jnp.minimum(first, len(V) - width)
            b, v = (lax.dynamic_slice_in_dim(rows, start, width) for rows in (B, V))
            new = start + jnp.arange(width, dtype=start.dtype) >= first
            return total + tile(a, b, jnp.where(new[:, None], v, 0)), None

        if width >= len(V):
            return tile(a, B, V)
        return lax.scan(add, jnp.zeros((len(a), V.shape[1]), V.dtype), jnp.arange(0, len(V), width))[0]

    return map_rows(strip, A, height)
