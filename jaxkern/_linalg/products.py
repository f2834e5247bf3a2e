"""Kernel matrices and their products, on embedded rows, a tile at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.derivatives import moving, push_forward, select, substitute
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Tree, row_count, take
from jaxkern._base.tiles import (
    VECTOR,
    add_at,
    balanced_tile_size,
    map_rows,
    merge,
    pick,
    split,
    sum_tiles,
    tile_shape,
    tiled_product,
)
from jaxkern._kernels.base import Kernel
from jaxkern._linalg import fused
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.routes import (
    Operator,
    choose_distance_method,
    low_rank_factors,
    own_product,
    points_are_quicker,
    product_by_points,
    values_per_pair,
)
from jaxkern._linalg.series import scan_is_quicker, scanned_product

# A tile of up to this many values is not worth cutting. It equals the CPU plan's `pair_values`.
_FEW_VALUES = 2**19
# A symmetric matrix in this many blocks a side takes 56% of the work of a full one.
_BLOCKS_A_SIDE = 8


def block_entries(k: Kernel, A: Tree, B: Tree) -> int:
    """Returns how many kernel values to store at once, so that a gradient holds only a few times the whole matrix."""
    values = min(plan().pair_values, max(row_count(A) * row_count(B), _FEW_VALUES))
    return max(1, min(plan().kernel_entries, values // values_per_pair(k, B)))


def product_entries(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> int:
    return block_entries(k, A, B) * (plan().float32_stretch if V.dtype == jnp.float32 else 1)


def kernel_matrix(k: Kernel, A: Tree, B: Tree) -> jax.Array:
    height, width = tile_shape(block_entries(k, A, B), A, B)
    return map_rows(lambda a: map_rows(lambda b: k._block(a, b), B, width, axis=1), A, height)


def gram_matrix(k: Kernel, rows: Tree) -> jax.Array:
    """Returns K(rows, rows). If that takes many tiles, the blocks above the diagonal are copied from those below."""
    n = row_count(rows)
    size = VECTOR * -(-n // (_BLOCKS_A_SIDE * VECTOR))
    if n <= size or n**2 <= _BLOCKS_A_SIDE * block_entries(k, rows, rows):
        return kernel_matrix(k, rows, rows)

    @partial(jax.checkpoint, prevent_cse=False)
    def block(*starts: jax.Array) -> jax.Array:
        cut = lambda start: jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size), rows)  # noqa: E731
        return kernel_matrix(k, *map(cut, starts))

    def write(K: jax.Array, starts: Tree) -> tuple[jax.Array, None]:
        values = block(*starts)
        return lax.dynamic_update_slice(
            lax.dynamic_update_slice(K, values.T, starts[::-1]), values, starts
        ), None

    starts = np.minimum(
        np.arange(0, n, size, dtype=np.int32), n - size
    )  # the last block overlaps the one before
    below, beside = np.tril_indices(len(starts))
    K = jnp.zeros((n, n), jax.eval_shape(k._diagonal, rows).dtype)
    return lax.scan(write, K, (starts[below], starts[beside]))[0]


class KernelOperator(NamedTuple):
    """A way to multiply by K(A, B)."""

    times: Operator
    stores_tiles: bool = False  # if so, a caller may use each tile twice, or keep it


def kernel_operator(k: Kernel, A: Tree, B: Tree, like: jax.Array) -> KernelOperator:
    """Chooses the quickest route to K(A, B) V, for any V of the shape and type of `like`. No other code chooses one."""
    if factors := low_rank_factors(k, A, B):
        return KernelOperator(lambda V: matmul(factors[0], matmul(V.T, factors[1]).T))
    if times := own_product(k, A, B, like.shape[1], product_by_chosen_method):
        return KernelOperator(times)
    if scan_is_quicker(k, A, B):
        return KernelOperator(partial(scanned_product, k, A, B))
    if points_are_quicker(A, B, like):
        return KernelOperator(partial(product_by_points, product_by_chosen_method, k, A, B))
    if product := fused.product_for(k, A, B, like):
        return KernelOperator(partial(_fused_product, product, k, A, B))
    return KernelOperator(partial(_stored_product, k, A, B), stores_tiles=True)


def kernel_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    """Returns K(A, B) V for V of shape (m, t), in memory linear in the rows, under `grad` too."""
    return choose_distance_method(lambda k: product_by_chosen_method(k, A, B, V), k, B)


def product_by_chosen_method(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    """Acts as `kernel_product`, for a kernel whose way of finding distances was already chosen by
    `choose_distance_method`.
    """
    return kernel_operator(k, A, B, V).times(V)


def transposed_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    """Returns K(A, B)ᵀ V from the same values that `kernel_product` uses. Those of K(B, A) may round differently."""
    if not kernel_operator(k, B, A, V).stores_tiles:
        return kernel_product(k, B, A, V)
    height, width = tile_shape(product_entries(k, A, B, V), A, B)

    def by_tiles(k: Kernel) -> jax.Array:
        return tiled_product(
            lambda b, a, v: left_product(v, k._block(a, b)), B, A, V, width, height, compensated=True
        )

    return choose_distance_method(by_tiles, k, B)


def left_product(V: jax.Array, K: jax.Array) -> jax.Array:
    """Returns Kᵀ V. The barriers keep XLA from transposing K, which takes twice as long on a CPU."""
    return lax.optimization_barrier(matmul(lax.optimization_barrier(V.T), K)).T


def _stored_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    def tile(a: Tree, b: Tree, v: jax.Array) -> jax.Array:
        # On a CPU, XLA fuses a kernel's formula with a sum but not with a product, and runs it up to four times faster.
        K = k._block(a, b)
        return jnp.sum(K * v.T, axis=1, keepdims=True) if v.shape[1] == 1 else matmul(K, v)

    return tiled_product(tile, A, B, V, *tile_shape(product_entries(k, A, B, V), A, B))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused_product(product: Callable[..., jax.Array], k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    return product(k, A, B, V)


@partial(_fused_product.defjvp, symbolic_zeros=True)
def _fused_product_jvp(
    product: Callable[..., jax.Array], primals: tuple[Tree, ...], tangents: tuple[Tree, ...]
) -> tuple[jax.Array, jax.Array]:
    """A gradient reads each kernel value several times, so it stores tiles."""
    return _fused_product(product, *primals), push_forward(_stored_product, primals, tangents)


def symmetric_product(k: Kernel, rows: Tree, V: jax.Array, devices: Devices) -> jax.Array:
    """Returns K(rows, rows) V, using each tile for its transpose too. With a mesh, call it inside `devices.run`."""
    if not kernel_operator(k, rows, rows, V).stores_tiles:  # then no tile can be used twice
        own = take(rows, devices.own(len(V))[0]) if devices.mesh else rows
        return devices.join(product_by_chosen_method(k, own, rows, V), len(V))
    return devices.sum(choose_distance_method(lambda k: _each_pair_once(k, rows, V, devices), k, rows))


def _each_pair_once(k: Kernel, rows: Tree, V: jax.Array, devices: Devices) -> jax.Array:
    """Pairs tile i with tiles i, i + 1, …, i + count/2, modulo the count, so that every tile has equal work."""
    size = balanced_tile_size(
        len(V), min(math.isqrt(product_entries(k, rows, rows, V)), -(-len(V) // devices.count))
    )
    tiles = split(rows, size), split(V, size, zeros=True)
    count = len(tiles[1])
    mine, real = devices.own(count)
    # Each dropped tile gets a place of its own past the end, so that a GPU needs no atomic additions.
    nowhere = count + jnp.arange(len(mine), dtype=mine.dtype)

    def pair(both: Tree) -> tuple[jax.Array, jax.Array]:
        (a, u), (b, v) = both
        K = k._block(a, b)
        return matmul(K, v), left_product(u, K)

    def at_offset(offset: jax.Array) -> jax.Array:
        theirs = (mine + offset) % count
        direct, transposed = lax.map(
            jax.checkpoint(pair, prevent_cse=False), (take(tiles, mine), take(tiles, theirs))
        )
        mirrored = real & (2 * offset % count != 0)  # else the other tile computes this pair too
        total = jnp.zeros_like(tiles[1])
        for kept, places, part in (real, mine, direct), (mirrored, theirs, transposed):
            total = total.at[jnp.where(kept, places, nowhere)].add(part, mode="drop", unique_indices=True)
        return total

    return merge(sum_tiles(at_offset, jnp.arange(count // 2 + 1, dtype=jnp.int32)), len(V))


# The bilinear form uᵀ K v, whose value and gradient come from one pass over the tiles.


def bilinear_form(k: Kernel, A: Tree, u: jax.Array, B: Tree = None, v: jax.Array | None = None) -> jax.Array:
    """Returns Σᵢⱼ uᵢ k(aᵢ, bⱼ) vⱼ, for embedded rows. B and v default to A and u, which computes each pair once."""
    entries = block_entries(k, A, A if B is None else B)
    if v is None:
        size = balanced_tile_size(len(u), math.isqrt(entries))
        sides = [(split(A, size), split(u, size, zeros=True))]
    else:
        height, width = tile_shape(entries, A, B)
        sides = [
            (split(A, height), split(u, height, zeros=True)),
            (split(B, width), split(v, width, zeros=True)),
        ]
    return choose_distance_method(lambda k: _bilinear(k, sides), k, A if B is None else B)


def _tile(k: Kernel, first: Tree, second: Tree) -> jax.Array:
    return jnp.sum(first[1] * jnp.sum(k._block(first[0], second[0]) * second[1][None], axis=1))


def _over_tiles(step: Callable[..., tuple[Tree, jax.Array]], state: Tree, sides: list[Tree]) -> Tree:
    """Folds `step(state, i, j, factor)` over pairs of tiles. Gives the state, and the sum of the steps' values."""
    count, others = len(sides[0][1]), len(sides[-1][1])
    dtype, step = sides[0][1].dtype, jax.checkpoint(step, prevent_cse=False)
    offsets = np.arange(count // 2 + 1 if len(sides) == 1 else others, dtype=np.int32)
    # In the symmetric case a tile counts twice, for its transpose, unless the loop visits that too.
    factors = np.where((len(sides) == 1) & (2 * offsets % count != 0), 2, 1).astype(dtype)

    @partial(jax.checkpoint, prevent_cse=False)
    def strip(state: Tree, i: jax.Array) -> tuple[Tree, jax.Array]:
        state, values = lax.scan(
            lambda s, at: step(s, i, (i + at[0]) % others, at[1]), state, (offsets, factors)
        )
        return state, values.sum()

    state, values = lax.scan(strip, state, np.arange(count, dtype=np.int32))
    return state, values.sum()


@jax.custom_jvp
def _bilinear(k: Kernel, sides: list[Tree]) -> jax.Array:
    def step(_: None, i: jax.Array, j: jax.Array, factor: jax.Array) -> tuple[None, jax.Array]:
        return None, factor * _tile(k, pick(sides[0], i), pick(sides[-1], j))

    return _over_tiles(step, None, sides)[1]


@partial(_bilinear.defjvp, symbolic_zeros=True)
def _bilinear_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Takes the value and gradient together. JAX's own gradient would compute each tile again in the backward pass."""
    k, sides = primals
    masks = moving(tangents[0]), moving(tangents[1][0]), moving(tangents[1][-1])

    def step(totals: Tree, i: jax.Array, j: jax.Array, factor: jax.Array) -> tuple[Tree, jax.Array]:
        inputs = k, pick(sides[0], i), pick(sides[-1], j)
        value, (of_kernel, *of_rows) = jax.value_and_grad(
            lambda moved: factor * _tile(*map(substitute, inputs, masks, moved))
        )(list(map(select, inputs, masks)))
        return [jax.tree.map(jnp.add, totals[0], of_kernel), *map(add_at, totals[1:], (i, j), of_rows)], value

    start = jax.tree.map(jnp.zeros_like, list(map(select, (k, sides[0], sides[-1]), masks)))
    gradients, value = _over_tiles(step, start, sides)
    moves = map(select, (tangents[0], tangents[1][0], tangents[1][-1]), masks)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(list(moves)), strict=True)
    return value, sum((jnp.sum(gradient * move) for gradient, move in pairs), jnp.zeros_like(value))
