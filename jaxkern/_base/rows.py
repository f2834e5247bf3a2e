"""The kinds of row besides dense arrays: sparse rows, and rows that observe something linear in f."""

from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxkern._base.derivatives import select, substitute
from jaxkern._base.pytree import Pytree, Tree, is_float, row_count, static

# This many entries of a sparse row are read together, so the rows' width is a multiple of it. It is a judgement: a
# longer segment means fewer loop steps, but more padding and more unrolled code.
SEGMENT = 16


class SparseRows(Pytree):
    """Sparse rows, padded to one width.

    Each row's entries come first. The padding after them has the index `features` and the value zero.
    """

    indices: Tree
    values: Tree
    features: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.features

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.values)

    def tocsr(self) -> scipy.sparse.csr_array:
        """Returns the rows as a SciPy sparse array."""
        indices, values = np.asarray(self.indices), np.asarray(self.values)
        stored = indices < self.features
        return scipy.sparse.csr_array((values[stored], (np.nonzero(stored)[0], indices[stored])), self.shape)

    def widened(self, width: int) -> Self:
        """Returns the rows padded to at least `width` entries."""
        extra = (0, 0), (0, width - self.values.shape[1])
        if extra[1][1] <= 0:
            return self
        return self._replace(
            indices=jnp.pad(self.indices, extra, constant_values=self.features),
            values=jnp.pad(self.values, extra),
        )


def equally_wide(first: Tree, second: Tree) -> tuple[Tree, Tree]:
    """Returns two sets of rows that can be concatenated. Only sparse rows need a change."""
    if not isinstance(first, SparseRows):
        return first, second
    return first.widened(second.values.shape[1]), second.widened(first.values.shape[1])


def is_sparse(value: object) -> bool:
    return isinstance(value, SparseRows) or scipy.sparse.issparse(value)


class At(Pytree):
    """Points and the operator that is observed at them, as `at` returns them."""

    X: Tree
    operator: Tree  # a `UserCode`, or None for f's values


class ObservedRows(Pytree):
    """Rows that each observe something linear in f.

    A row observes value · f(point) + slope · ∇f(point), or else one output of an operator that is not of that form. A
    kernel embeds the points and slopes.
    """

    points: Tree
    value: jax.Array | None  # None if every row observes an operator
    slope: list[jax.Array] | None  # an array for each of the points' arrays of floats
    applied: tuple[tuple[Tree, jax.Array] | None, ...]  # for each operator: its x, and which output or −1
    owners: jax.Array  # rows with one owner share their point
    point_count: int | None = static()  # the owners are below this, if it is known

    @classmethod
    def of_values(cls, points: Tree, dtype: Tree) -> Self:
        """Returns rows that observe f's own value at each point."""
        n = row_count(points)
        return cls(points, jnp.ones(n, dtype), None, (), jnp.arange(n, dtype=jnp.int32), n)

    def of(self, fn: Callable[[Tree], jax.Array], axis: int = 0) -> jax.Array:
        """Returns value · fn + slope · ∇fn for each row. `fn` gives an entry for each point along `axis`."""
        assert self.value is not None
        values, changes = (fn(self.points), 0) if self.slope is None else along(fn, self.points, self.slope)
        return (
            jnp.expand_dims(self.value, [one for one in range(values.ndim) if one != axis]) * values + changes
        )


def is_observation(X: object) -> bool:
    return isinstance(X, At) or (isinstance(X, list | tuple) and any(isinstance(one, At) for one in X))


def groups_of(X: Tree) -> list[At]:
    """Returns X as a list of `At`, in which plain points have no operator."""
    return [
        one if isinstance(one, At) else At(one, None) for one in (X if isinstance(X, list | tuple) else [X])
    ]


def given_points(X: Tree) -> Tree:
    """Returns X as the user gave it, with its labels. For observations, it returns the first group's points."""
    return groups_of(X)[0].X if is_observation(X) else X


def points_of(rows: Tree) -> Tree:
    return rows.points if isinstance(rows, ObservedRows) else rows


def floats_of(points: Tree) -> list[jax.Array]:
    return list(filter(is_float, jax.tree.leaves(points)))


def with_floats(points: Tree, floats: list[jax.Array]) -> Tree:
    """Returns the points with `floats` in place of their arrays of floats."""
    return substitute(points, tuple(map(is_float, jax.tree.leaves(points))), floats)


def along(fn: Callable[[Tree], Tree], points: Tree, slope: list[jax.Array]) -> tuple[Tree, Tree]:
    """Returns `fn(points)` and its derivative along `slope`. Integers, such as ids, are held fixed."""
    return jax.jvp(lambda floats: fn(with_floats(points, floats)), (floats_of(points),), (slope,))


def embedded(rows: ObservedRows, embed: Callable[[Tree], Tree]) -> ObservedRows:
    """Returns the rows with their points embedded, and their slopes carried along by the chain rule."""
    if rows.slope is None:
        return rows._replace(points=embed(rows.points))
    points, changes = along(embed, rows.points, rows.slope)
    return rows._replace(points=points, slope=select(changes, tuple(map(is_float, jax.tree.leaves(points)))))


def aligned(parts: Sequence[ObservedRows], dtype: Tree) -> list[ObservedRows]:
    """Returns the parts with one pytree structure and with distinct owners, so that they can be concatenated."""
    operator_count = max(len(part.applied) for part in parts)
    applied = [(*part.applied, *[None] * (operator_count - len(part.applied))) for part in parts]
    examples = [next(filter(None, slot), None) for slot in zip(*applied, strict=True)]
    counts = [part.point_count or 0 for part in parts]

    def filled(index: int, part: ObservedRows) -> ObservedRows:
        n, value, slope = len(part.owners), part.value, part.slope
        if value is None and any(other.value is not None for other in parts):
            value = jnp.zeros(n, dtype)
        if slope is None and any(other.slope is not None for other in parts):
            slope = list(map(jnp.zeros_like, floats_of(part.points)))

        def unused(example: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
            x = jax.tree.map(lambda leaf: jnp.repeat(leaf[:1], n, axis=0), example[0])
            return x, jnp.full(n, -1, jnp.int32)

        own = tuple(
            one or (other and unused(other)) for one, other in zip(applied[index], examples, strict=True)
        )
        total = sum(counts) if all(counts) else None
        return ObservedRows(part.points, value, slope, own, part.owners + sum(counts[:index]), total)

    return [filled(index, part) for index, part in enumerate(parts)]
