"""Cuts rows into tiles of one static size, and maps and sums over the tiles."""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, one_row, row_count

Index = int | jax.Array

VECTOR = 32  # values in one turn of a CPU's vectorised loop


def balanced_tile_size(n: int, largest: int) -> int:
    """Returns a tile size of at most `largest` that covers n rows with little left over."""
    if n <= largest:
        return n
    count = -(-n // largest)
    return min(largest, -(-n // (16 * count)) * 16)


def tile_shape(entries: int, A: Tree, B: Tree) -> tuple[int, int]:
    """Returns the height and width of a tile of about `entries` values. It is square unless one side has few rows."""
    # The width takes what the height leaves. In taller tiles, a GPU would copy a whole factor to change its layout.
    tallest = max(min(math.isqrt(entries), entries // VECTOR), entries // max(1, row_count(B)), 1)
    height = balanced_tile_size(row_count(A), tallest)
    widest = max(1, entries // max(1, height))
    # A CPU computes what is left of a row, after whole vectors, one value at a time.
    return height, balanced_tile_size(row_count(B), widest if widest >= row_count(B) else in_vectors(widest))


def in_vectors(size: int) -> int:
    """Rounds a size down to a multiple of `VECTOR`, unless it is less than one."""
    return size // VECTOR * VECTOR or size


def widest_pair(block: Callable[[Tree, Tree], jax.Array], rows: Tree) -> int:
    """Returns the most values that one step of `block` holds for a pair of rows. An inner product holds one."""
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
    """Returns how many queries to solve for at once."""
    return max(plan().factor_tile[0], 4 * plan().kernel_entries // centers)


def split(rows: Tree, size: int, *, zeros: bool = False) -> Tree:
    """Reshapes (n, …) to (tiles, size, …).

    The last tile is filled with copies of the last row, which any kernel accepts, or with `zeros`.
    """

    def cut(leaf: jax.Array) -> jax.Array:
        missing = -len(leaf) % size
        if missing:
            filler = jnp.zeros_like(leaf[-1:]) if zeros else leaf[-1:]
            leaf = jnp.concatenate([leaf, jnp.broadcast_to(filler, (missing, *leaf.shape[1:]))])
        return leaf.reshape(len(leaf) // size, size, *leaf.shape[1:])

    return jax.tree.map(cut, rows)


def merge(tiles: Tree, n: int) -> Tree:
    """Undoes `split`, and returns the first n rows."""
    return jax.tree.map(lambda leaf: leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])[:n], tiles)


def pick(tiles: Tree, index: Index) -> Tree:
    """Returns the tile at `index`, which may be traced."""
    return jax.tree.map(
        lambda leaf: lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False),
        tiles,
    )


def place(tiles: Tree, index: Index, tile: Tree) -> Tree:
    """Returns the tiles with the one at `index` replaced by `tile`."""
    return jax.tree.map(
        lambda leaf, new: lax.dynamic_update_index_in_dim(leaf, new, index, 0, allow_negative_indices=False),
        tiles,
        tile,
    )


def add_at(tiles: Tree, index: Index, tile: Tree) -> Tree:
    return place(tiles, index, jax.tree.map(jnp.add, pick(tiles, index), tile))


def map_rows(fn: Callable[[Tree], jax.Array], rows: Tree, largest: int, axis: int = 0) -> jax.Array:
    """Applies `fn` to one tile of rows at a time, and joins the results along `axis`. A gradient recomputes each tile.

    The last tile overlaps the one before, so neither the rows nor the result are copied for padding.
    """
    n = row_count(rows)
    size = balanced_tile_size(n, largest)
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


def map_padded(fn: Callable[[Tree], jax.Array], rows: Tree, largest: int) -> jax.Array:
    """Acts as `map_rows`, but pads the last tile. That copies the rows, but a gradient's time stays linear in them."""
    n = row_count(rows)
    size = balanced_tile_size(n, largest)
    return (
        fn(rows) if size == n else merge(lax.map(jax.checkpoint(fn, prevent_cse=False), split(rows, size)), n)
    )


def sum_tiles(term: Callable[[Tree], Tree], tiles: Tree, *, compensated: bool = False) -> Tree:
    """Returns the sum of `term` over the leading axis of `tiles`. A gradient recomputes each term, and stores none.

    `compensated` uses Kahan's summation, for a great many tiles.
    """
    term = jax.jit(jax.checkpoint(term, prevent_cse=False))  # so that its shape and its loop share one trace
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, one_row(tiles)))

    def add(total: Tree, tile: Tree) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, total, term(tile)), None

    def add_with_error(sums: tuple[jax.Array, jax.Array], tile: Tree) -> tuple[Tree, None]:
        corrected = term(tile) - sums[1]
        total = sums[0] + corrected
        return (total, (total - sums[0]) - corrected), None

    return (
        lax.scan(add_with_error, (zero, zero), tiles)[0][0] if compensated else lax.scan(add, zero, tiles)[0]
    )


def tiled_product(
    tile: Callable[[Tree, Tree, jax.Array], jax.Array],
    A: Tree,
    B: Tree,
    V: jax.Array,
    height: int,
    width: int,
    *,
    compensated: bool = False,
) -> jax.Array:
    """Returns, for each `height` rows of A, the sum of `tile(a, b, v)` over each `width` rows of B and V.

    `tile` must be linear in v, because V is padded with zeros.
    """
    columns = split(B, width), split(V, width, zeros=True)

    def strip(a: Tree) -> jax.Array:
        if width >= len(V):
            return tile(a, B, V)
        return sum_tiles(lambda column: tile(a, *column), columns, compensated=compensated)

    if height >= row_count(A):
        return strip(A)
    return merge(lax.map(jax.checkpoint(strip, prevent_cse=False), split(A, height)), row_count(A))


def overlapping_product(
    tile: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    A: jax.Array,
    B: jax.Array,
    V: jax.Array,
    height: int,
    width: int,
) -> jax.Array:
    """Acts as `tiled_product`, but the last tiles overlap the ones before them, so no input is copied for padding.

    That suits a fused product, whose inputs are nearly all of its memory. Its gradient would be slow.
    """

    def strip(a: jax.Array) -> jax.Array:
        def term(first: jax.Array) -> jax.Array:
            start = jnp.minimum(first, len(V) - width)
            b, v = (lax.dynamic_slice_in_dim(rows, start, width) for rows in (B, V))
            is_new = start + jnp.arange(width, dtype=start.dtype) >= first
            return tile(a, b, jnp.where(is_new[:, None], v, 0))

        return tile(a, B, V) if width >= len(V) else sum_tiles(term, jnp.arange(0, len(V), width))

    return map_rows(strip, A, height)
