"""Recurrences along a series, in lanes that advance together: a CPU's vector units, or an accelerator's threads.

The rows are cut into runs, one a lane. A first pass sums each run up, a scan over the lanes gives each its start,
and a second pass gives every row's state. Small matrices are (…, rows, columns, lanes), with the steps first.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree

_ACCELERATOR_STEPS = 32  # each is a few launches


def _steps(n: int) -> int:
    if plan().avoid_waits:
        return min(n, _ACCELERATOR_STEPS)
    return n if n <= plan().whole_rows else math.isqrt(n)


def in_lanes(rows: jax.Array, fill: float = 0) -> jax.Array:
    """(n, a, b) to (steps, a, b, lanes)."""
    steps = _steps(len(rows))
    padded = jnp.pad(rows, [(0, -len(rows) % steps), (0, 0), (0, 0)], constant_values=fill)
    return jnp.moveaxis(padded.reshape(len(padded) // steps, steps, *rows.shape[1:]), 0, 3)


def in_rows(lanes: jax.Array, n: int) -> jax.Array:
    return jnp.moveaxis(lanes, 3, 0).reshape(len(lanes) * lanes.shape[3], *lanes.shape[1:3])[:n]


def at_rows(lanes: jax.Array, index: jax.Array) -> jax.Array:
    """(a, b, len(index))."""
    return jnp.moveaxis(lanes[index % len(lanes), :, :, index // len(lanes)], 0, 2)


def times(A: jax.Array, B: jax.Array) -> jax.Array:
    terms = (A[..., :, k : k + 1, :] * B[..., k : k + 1, :, :] for k in range(A.shape[-2]))
    return functools.reduce(operator.add, terms)


def transposed(A: jax.Array) -> jax.Array:
    return A.swapaxes(-3, -2)


def moved(change: jax.Array, X: jax.Array) -> jax.Array:
    """(I + change) X."""
    return X + times(change, X)


def along(step: Callable[[Tree, Tree], tuple[Tree, Tree]], start: Tree, rows: Tree) -> tuple[Tree, Tree]:
    return lax.scan(jax.checkpoint(step, prevent_cse=False), start, rows)


def starts(combine: Callable[[Tree, Tree], Tree], first: Tree, runs: Tree) -> Tree:
    """For each lane, `first` combined with the summaries of all the runs before it."""
    if plan().avoid_waits:
        shifted = jax.tree.map(lambda one, rest: jnp.concatenate([one, rest[..., :-1]], axis=2), first, runs)
        return _by_doubling(combine, shifted)
    one_by_one = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 2, 0)[..., None], runs)
    found = along(lambda so_far, run: (combine(so_far, run), so_far), first, one_by_one)[1]
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf[..., 0], 0, 2), found)


def _by_doubling(combine: Callable[[Tree, Tree], Tree], runs: Tree) -> Tree:
    """Hillis and Steele's parallel scan. `lax.associative_scan` unrolls its levels, and takes minutes to compile."""
    lanes = jax.tree.leaves(runs)[0].shape[2]
    numbers = jnp.arange(lanes, dtype=jnp.int32)

    def level(runs: Tree, reach: jax.Array) -> tuple[Tree, None]:
        joined = combine(jax.tree.map(lambda leaf: jnp.roll(leaf, reach, axis=2), runs), runs)
        return jax.tree.map(functools.partial(jnp.where, (numbers >= reach)[None, None]), joined, runs), None

    return along(level, runs, 2 ** jnp.arange((lanes - 1).bit_length(), dtype=jnp.int32))[0]


def arriving(changes: jax.Array, inputs: jax.Array, reverse: bool = False) -> jax.Array:
    """The x that each row receives and passes on as x + change x + input. The first receives zero."""
    if reverse:
        return jnp.flip(arriving(jnp.flip(changes, (0, 3)), jnp.flip(inputs, (0, 3))), (0, 3))

    def combine(before: Tree, after: Tree) -> Tree:
        return moved(after[0], before[0]) + after[0], moved(after[0], before[1]) + after[1]

    rows = changes, inputs
    start = nothing = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), rows)
    if inputs.shape[3] > 1:
        runs = along(lambda run, row: (combine(run, row), None), nothing, rows)[0]
        start = starts(combine, jax.tree.map(lambda leaf: leaf[..., :1], nothing), runs)
    return along(lambda x, row: (moved(row[0], x) + row[1], x), start[1], rows)[1]
