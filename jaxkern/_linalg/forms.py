"""uᵀ K v, whose value and gradient come from one pass over the kernel's tiles."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Tree
from jaxkern._base.tangents import moving, select, substitute
from jaxkern._base.tiles import add_at, even_size, pick, split, tile_shape
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.routes import on_one_route
from jaxkern._linalg.products import block_entries


def bilinear_form(k: Kernel, A: Tree, u: jax.Array, B: Tree = None, v: jax.Array | None = None) -> jax.Array:
    """Σᵢⱼ uᵢ k(aᵢ, bⱼ) vⱼ, for embedded rows. Without B and v it is A's with itself, and each pair is computed once."""
    entries = block_entries(k, A, A if B is None else B)
    if v is None:
        size = even_size(len(u), math.isqrt(entries))
        sides = [(split(A, size), split(u, size, zeros=True))]
    else:
        height, width = tile_shape(entries, A, B)
        sides = [
            (split(A, height), split(u, height, zeros=True)),
            (split(B, width), split(v, width, zeros=True)),
        ]
    return on_one_route(lambda k: _form(k, sides), k, A if B is None else B)


def _tile(k: Kernel, first: Tree, second: Tree) -> jax.Array:
    return jnp.sum(first[1] * jnp.sum(k._block(first[0], second[0]) * second[1][None], axis=1))


def _over_tiles(step: Callable[..., tuple[Tree, jax.Array]], state: Tree, sides: list[Tree]) -> Tree:
    """Folds `step(state, i, j, factor)` over pairs of tiles. Gives the state, and the sum of the steps' values."""
    count, others = len(sides[0][1]), len(sides[-1][1])
    dtype, step = sides[0][1].dtype, jax.checkpoint(step, prevent_cse=False)
    offsets = np.arange(count // 2 + 1 if len(sides) == 1 else others, dtype=np.int32)
    # Half way round the circle, a pair stands for its mirror image too, unless that has a turn of its own.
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
def _form(k: Kernel, sides: list[Tree]) -> jax.Array:
    def step(_: None, i: jax.Array, j: jax.Array, factor: jax.Array) -> tuple[None, jax.Array]:
        return None, factor * _tile(k, pick(sides[0], i), pick(sides[-1], j))

    return _over_tiles(step, None, sides)[1]


@partial(_form.defjvp, symbolic_zeros=True)
def _form_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """JAX's own gradient would compute each tile for the value, and again on the way back."""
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
