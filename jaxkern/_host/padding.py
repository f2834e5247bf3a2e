"""Small concrete calls, whose time is nearly all compiling. They compile quickly, and for a few sizes only."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax.extend.core import find_top_trace

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_traced, row_count
from jaxkern._base.types import Array

SMALL_ROWS = 1024
_SMALL_VALUES = SMALL_ROWS**2
MANY_QUERIES = 2**16  # past here, the work of padded centres may cost more than compiling


with jax.core.eval_context():
    _NO_TRANSFORMATION = find_top_trace(())


def is_eager() -> bool:
    """Whether calls run compiled, now, and may take NumPy's arrays. In `jit` even concrete ones give tracers."""
    guarded = jax.config.jax_transfer_guard_host_to_device not in (None, "allow")  # type: ignore[attr-defined]
    return find_top_trace(()) is _NO_TRANSFORMATION and not (guarded or jax.config.jax_disable_jit)  # type: ignore[attr-defined]


def is_small(leaf: object) -> bool:
    shape = getattr(leaf, "shape", ())
    few = not shape or (shape[0] <= SMALL_ROWS and getattr(leaf, "size", 0) <= _SMALL_VALUES)
    return few and not is_sharded(leaf)


def is_sharded(leaf: object) -> bool:
    """Whether it is concrete, and no device holds all of it."""
    return (
        isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and not leaf.is_fully_replicated
    )


def may_be_sharded(tree: Tree) -> bool:
    """A traced array's type does not say whether it is sharded over automatic axes."""
    return is_traced(tree) or any(map(is_sharded, jax.tree.leaves(tree)))


def padded_size(rows: Tree) -> int | None:
    """16, 32, 64, 80, 96, 112, 128, 160, …, or None for rows that are not to be padded."""
    n = row_count(rows)
    if not (n and is_eager() and all(map(is_small, jax.tree.leaves(rows)))):
        return None
    power = 1 << (n - 1).bit_length()
    step = max(power, 16) if n <= 64 else min(power // 8, 64)
    size = -(-n // step) * step
    return size if size <= plan().whole_rows else None


def resized(rows: Tree, size: int, fill: float | None = None) -> Tree:
    """Cut or lengthened in NumPy, which compiles nothing. New rows hold `fill`, or else copy the first row.

    A compiled function takes the results as they are. Any that a user will hold must go through `placed`.
    """

    def resize(leaf: Array) -> Array:
        if len(leaf) == size:
            return leaf
        old = np.asarray(leaf)
        new = np.empty((size, *old.shape[1:]), old.dtype)
        new[: len(old)], new[len(old) :] = old[:size], old[0] if fill is None else fill
        return bound_like(new, leaf)

    return jax.tree.map(resize, rows)


def at_padded_rows(fn: Callable[[Tree], jax.Array], rows: Tree, centers: int = 0, axes: int = 1) -> jax.Array:
    """`fn(rows)`, whose result's leading `axes` run over the rows. Against many `centers`, padding costs too much."""
    size, n = padded_size(rows) if centers <= SMALL_ROWS else None, row_count(rows)
    if size is None or size == n:
        return fn(rows)
    values = fn(resized(rows, size))
    return copied_like(np.asarray(values)[(slice(n),) * axes], values)


def bound_like(values: np.ndarray, original: Array) -> Tree:
    """On the original's device if that is committed to one, and else still in NumPy."""
    committed = isinstance(original, jax.Array) and original.committed and len(original.devices()) == 1
    return jax.device_put(values, *cast(jax.Array, original).devices()) if committed else values


def placed(tree: Tree) -> Tree:
    """With JAX's arrays for NumPy's, whose memory they may share. `jnp.asarray` would compile for each shape."""
    leaves, structure = jax.tree.flatten(tree)
    moved = iter(jax.device_put([leaf for leaf in leaves if isinstance(leaf, np.ndarray)]))
    return jax.tree.unflatten(
        structure, [next(moved) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    )


def copied_like(values: np.ndarray, original: Array) -> jax.Array:
    """A JAX array that later changes to `values` do not reach."""
    copy = bound_like(np.array(values, order="C"), original)
    if isinstance(copy, jax.Array):
        return copy
    return _scalar(copy) if not copy.ndim and is_eager() else jax.device_put(copy)


_scalar = jax.jit(lambda value: value)  # a fifth of `device_put`'s time
