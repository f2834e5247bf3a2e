"""Pads small eager calls to a few sizes, so that they share programs. Their time is nearly all compiling."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_traced, row_count
from jaxkern._base.types import Array

# An array is small up to this many rows. It equals the CPU plan's `whole_rows`, so a small system is one matrix.
SMALL_ROWS = 1024
_SMALL_VALUES = SMALL_ROWS**2  # the entries of the largest small kernel matrix
# A hundred unoptimised passes over this many values take about a tenth of a second.
_LIGHT_VALUES = 2**18
# Past this many queries, centres are not padded. It is a judgement of where the extra work costs more than compiling.
MANY_QUERIES = 2**16


with jax.core.eval_context():
    _NO_TRANSFORMATION = find_top_trace(())


def is_eager() -> bool:
    """Returns whether a compiled call would run at once, outside any transformation, and may take NumPy's arrays.

    The arguments cannot show this, since under `jit` even concrete ones give tracers.
    """
    guarded = jax.config.jax_transfer_guard_host_to_device not in (None, "allow")  # type: ignore[attr-defined]
    return find_top_trace(()) is _NO_TRANSFORMATION and not (guarded or jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def is_small(leaf: object) -> bool:
    shape = getattr(leaf, "shape", ())
    few = not shape or (shape[0] <= SMALL_ROWS and getattr(leaf, "size", 0) <= _SMALL_VALUES)
    return few and not is_sharded(leaf)


def is_light(leaf: object) -> bool:
    """Returns whether unoptimised code passes over the leaf in less time than optimising that code takes."""
    return getattr(leaf, "size", 0) <= _LIGHT_VALUES and not is_sharded(leaf)


def is_sharded(leaf: object) -> bool:
    """Returns whether the leaf is a concrete array of which no device holds the whole."""
    return (
        isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.is_fully_replicated
    )


def may_be_sharded(tree: Tree) -> bool:
    """Returns whether any leaf is sharded or traced. A tracer's type does not show sharding over automatic axes."""
    return is_traced(tree) or any(map(is_sharded, jax.tree.leaves(tree)))


def padded_size(rows: Tree) -> int | None:
    """Returns the next of the sizes 16, 32, 64, 80, 96, 112, 128, 160, …, or None if the rows are not to be padded."""
    n = row_count(rows)
    if not (n and is_eager() and all(map(is_small, jax.tree.leaves(rows)))):
        return None
    power = 1 << (n - 1).bit_length()
    step = max(power, 16) if n <= 64 else min(power // 8, 64)
    size = -(-n // step) * step
    return size if size <= plan().whole_rows else None


def resized(rows: Tree, size: int, fill: float | None = None) -> Tree:
    """Returns the rows cut or lengthened to `size`. New rows hold `fill`, or else copy the first row.

    It works in NumPy, which compiles nothing. A compiled function takes the results as they are, but any that a user
    will hold must go through `placed`.
    """

    def resize(leaf: Array) -> Array:
        if len(leaf) == size:
            return leaf
        old = np.asarray(leaf)
        new = np.empty((size, *old.shape[1:]), old.dtype)
        new[: len(old)], new[len(old) :] = old[:size], old[0] if fill is None else fill
        return on_device_of(new, leaf)

    return jax.tree.map(resize, rows)


def at_padded_rows(fn: Callable[[Tree], jax.Array], rows: Tree, centers: int = 0, axes: int = 1) -> jax.Array:
    """Returns `fn(rows)`, computed at padded rows and cut back along the result's leading `axes`.

    Against many `centers` the rows are not padded, since that would cost too much.
    """
    size, n = padded_size(rows) if centers <= SMALL_ROWS else None, row_count(rows)
    if size is None or size == n:
        return fn(rows)
    values = fn(resized(rows, size))
    return copied_like(np.asarray(values)[(slice(n),) * axes], values)


def on_device_of(values: np.ndarray, original: Array) -> Tree:
    """Returns `values` on the original's device if it is committed to one, and otherwise still in NumPy."""
    committed = isinstance(original, jax.Array) and original.committed and len(original.devices()) == 1
    return jax.device_put(values, *cast(jax.Array, original).devices()) if committed else values


def placed(tree: Tree) -> Tree:
    """Replaces NumPy's arrays by JAX's, which may share their memory. `jnp.asarray` would compile for each shape."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([leaf for leaf in leaves if isinstance(leaf, np.ndarray)]))
    return jax.tree.unflatten(
        structure, [next(moved) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    )


def copied_like(values: np.ndarray, original: Array) -> jax.Array:
    """Returns a JAX copy of `values`, on the original's device if it is committed to one."""
    copy = on_device_of(np.array(values, order="C"), original)
    if isinstance(copy, jax.Array):
        return copy
    return _put_scalar(copy) if not copy.ndim and is_eager() else jax.device_put(copy)


# This moves a scalar to the device in a fifth of `device_put`'s time.
_put_scalar = jax.jit(lambda value: value)
