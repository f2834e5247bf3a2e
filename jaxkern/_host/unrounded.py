"""Moves arrays between float32 and float64, and holds float64 values exactly in float32 arrays."""

from collections.abc import Callable
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.pytree import Pytree, Tree, is_float, is_traced, row_count
from jaxkern._base.rows import ObservedRows
from jaxkern._host.padding import copied_like, is_eager, is_small


class Unrounded(Pytree):
    """Values that float32 cannot hold, such as Unix times, as the sum of three float32 pytrees of one structure.

    With 64-bit types off, a float64 array would be narrowed without notice by a pickle or by `jnp.where`. Each part
    has a copy of any integer leaf.
    """

    parts: tuple[Tree, ...]  # the largest first

    @classmethod
    def of(cls, values: Tree) -> Self:
        """Splits float64 values into the three parts. Call it with 64-bit types on."""
        rest = remainder(values)
        return cls((rounded(values), rounded(rest), rounded(remainder(rest))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    def __len__(self) -> int:
        return row_count(self.parts[0])

    def __bool__(self) -> bool:
        return True

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(on_host(self), dtype)


def is_unrounded(node: object) -> bool:
    return isinstance(node, Unrounded)


def holds_unrounded(tree: Tree) -> bool:
    return any(map(is_unrounded, jax.tree.leaves(tree, is_leaf=is_unrounded)))


def without_remainders(tree: Tree) -> Tree:
    """Returns the tree with each `Unrounded` rounded to float32."""
    if isinstance(tree, np.ndarray):  # the usual case, for which the walk would take longer than the work
        return tree
    return jax.tree.map(
        lambda node: node.parts[0] if is_unrounded(node) else node, tree, is_leaf=is_unrounded
    )


def on_host(values: Tree) -> Tree:
    """Returns a concrete `Unrounded` in NumPy's float64, and anything else as it is."""
    if not is_unrounded(values):
        return values
    return jax.tree.map(
        lambda *parts: _added(np, *parts) if is_float(parts[0]) else np.asarray(parts[0]), *values.parts
    )


def widened(tree: Tree) -> Tree:
    """Returns the tree with float64 in place of float32 and of each `Unrounded`. Call it with 64-bit types on."""

    def add(*parts: Tree) -> Tree:
        return _elementwise(_added, *parts) if _has_type(parts[0], "float32") else parts[0]

    return jax.tree.map(
        lambda node: jax.tree.map(add, *node.parts) if is_unrounded(node) else add(node),
        tree,
        is_leaf=is_unrounded,
    )


def rounded(tree: Tree) -> Tree:
    """Returns the tree with float32 in place of float64."""
    return _map_float64(lambda xp, values: xp.asarray(values, "float32"), tree)


def remainder(tree: Tree) -> Tree:
    """Returns the error that `rounded` makes in float64 values, itself in float64. It has no derivative."""

    def left_over(xp: ModuleType, values: Tree) -> Tree:
        if xp is np:
            return np.nan_to_num(values - values.astype("float32"), posinf=0, neginf=0)
        # XLA may drop a cast to float32 and back, but it keeps this form of the same rounding.
        # float32 has 8 bits of exponent and 23 of mantissa.
        values = lax.stop_gradient(values)
        return jnp.nan_to_num(values - lax.reduce_precision(values, 8, 23), posinf=0, neginf=0)

    return _map_float64(left_over, tree)


def exactly(rows: Tree) -> Tree:
    """Returns float64 rows of any kind in float32 arrays that hold their points exactly. It needs 64-bit types on."""
    if not isinstance(rows, ObservedRows):
        return Unrounded.of(rows)
    applied = tuple(one and (Unrounded.of(one[0]), one[1]) for one in rows.applied)
    return rounded(rows._replace(points=Unrounded.of(rows.points), applied=applied))


def _added(xp: ModuleType, *parts: Tree) -> Tree:
    first, *rest = (xp.asarray(part, "float64") for part in reversed(parts))
    return sum(rest, first)


def _has_type(leaf: object, name: str) -> bool:
    return is_float(leaf) and leaf.dtype == name  # type: ignore[attr-defined]


def _map_float64(fn: Callable[..., Tree], tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: _elementwise(fn, leaf) if _has_type(leaf, "float64") else leaf, tree)


def _elementwise(fn: Callable[..., Tree], *arrays: Tree) -> jax.Array:
    """Returns `fn(module, *arrays)`. Small concrete arrays use NumPy, since on a device each shape would compile."""
    if is_eager() and not is_traced(arrays) and is_small(arrays[0]):
        with np.errstate(over="ignore", invalid="ignore"):
            return copied_like(fn(np, *map(np.asarray, arrays)), arrays[0])
    return fn(jnp, *arrays)
