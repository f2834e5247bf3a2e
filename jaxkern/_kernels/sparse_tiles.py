"""Inner products and distances between all rows of two sparse tiles, without making them dense."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.derivatives import push_forward
from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree
from jaxkern._base.reductions import add_runs, segment_sum
from jaxkern._base.rows import SEGMENT, SparseRows
from jaxkern._base.tiles import pick
from jaxkern._kernels.distances import Term, is_product_accurate, square

Pairwise = Callable[[jax.Array, jax.Array], jax.Array]

# A `_Table` holds a few of one tile's rows in dense form. The first limit is on its values, 8 MiB in float32, and the
# second on its rows. Both are judgements: a larger table takes fewer passes over the other tile, but leaves the cache.
_TABLE_VALUES, _MOST_TABLE_ROWS = 2**21, 32
# These are the segments in a batch that reads from the table, and in one that writes its few rows. Both are judgements:
# larger batches take fewer turns of the loop, but skip less padding.
_READ_BATCH, _WRITE_BATCH = 512, 64


def sparse_inner_products(A: SparseRows, B: SparseRows) -> jax.Array:
    return _over_entries(jnp.multiply, A, B)


def through_features(A: SparseRows, B: SparseRows, v: jax.Array) -> jax.Array:
    """Returns A (Bᵀ v) for one vector v, in time linear in the rows."""
    by_feature = segment_sum((B.values * v[:, None]).ravel(), B.indices.ravel(), B.features)
    return jnp.sum(A.values * _gather(jnp.pad(by_feature, (0, 1)), A.indices), axis=1)


def sparse_squared_norms(A: SparseRows) -> jax.Array:
    return jnp.sum(A.values**2, axis=1)


def sparse_differences(term: Term, A: SparseRows, B: SparseRows) -> jax.Array:
    """Returns Σⱼ term(1, aⱼ − bⱼ), summed over a's entries and then over those that only b has."""
    one: Tree = np.ones((), A.dtype)
    in_a = _over_entries(lambda a, b: term(one, a - b), A, B)
    marks = A._replace(values=jnp.ones_like(A.values))
    return in_a + _over_entries(lambda b, in_a: term(one, b) * (1 - in_a), B, marks).T


def sparse_by_product(A: SparseRows, B: SparseRows) -> jax.Array:
    """Returns ‖a − b‖² from inner products, which take one pass over the entries where differences take two."""
    return sparse_squared_norms(A)[:, None] + sparse_squared_norms(B)[None] - 2 * sparse_inner_products(A, B)


def sparse_product_is_accurate(gamma: jax.Array, B: SparseRows, allowed: jax.Array | bool) -> jax.Array:
    """Whether B's rows are near enough to zero that `sparse_by_product` does not cancel."""
    return is_product_accurate(*lax.stop_gradient((gamma * sparse_squared_norms(B), allowed)))


def sparse_squared_distances(
    gamma: jax.Array, A: SparseRows, B: SparseRows, allowed: jax.Array | bool
) -> jax.Array:
    """Returns γ ‖a − b‖², by a product where that is accurate.

    An accelerator instead chooses once for all tiles, in `choose_distance_method` in `_linalg/routes.py`.
    """
    differences = partial(sparse_differences, square)
    if plan().avoid_waits:
        return gamma * differences(A, B)
    return gamma * lax.cond(
        sparse_product_is_accurate(gamma, B, allowed), sparse_by_product, differences, A, B
    )


class _Batches(NamedTuple):
    """The rows' entries, cut into segments and grouped in batches.

    One long row makes the others mostly padding. So segments of padding go last, where they can be skipped.
    """

    indices: jax.Array  # (batches, size, SEGMENT)
    values: jax.Array
    owners: jax.Array  # the row that each segment belongs to
    needed: jax.Array | int  # how many batches hold entries

    @classmethod
    def of(cls, A: SparseRows, size: int, skip: bool) -> "_Batches":
        if plan().avoid_waits:  # skipping takes a loop of unknown length
            size, skip = max(size, plan().pair_values // (SEGMENT * _MOST_TABLE_ROWS)), False
        indices, values = A.indices.reshape(-1, SEGMENT), A.values.reshape(-1, SEGMENT)
        stored, size = indices[:, 0] < A.features, min(size, len(indices))
        places = jnp.where(stored, jnp.cumsum(stored, dtype=jnp.int32) - 1, len(stored))
        rows = jnp.arange(len(stored), dtype=jnp.int32)
        order = jnp.full_like(rows, len(rows)).at[places].set(rows, mode="drop")
        order = _in_groups(order, size, len(rows))
        return cls(
            indices.at[order].get(mode="fill", fill_value=A.features),
            values.at[order].get(mode="fill", fill_value=0),
            jnp.minimum(order // (len(rows) // len(A)), len(A) - 1),
            -(-stored.sum(dtype=jnp.int32) // size) if skip else len(order),
        )

    def fold(self, step: Callable[..., jax.Array], start: jax.Array) -> jax.Array:
        """Applies `step(state, indices, values, owners)` to each batch in turn, and returns the last state."""
        return lax.fori_loop(
            0 * self.needed, self.needed, lambda i, state: step(state, *(part[i] for part in self[:3])), start
        )


def _in_groups(array: jax.Array, size: int, fill: int) -> jax.Array:
    padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=fill).reshape(-1, size, *array.shape[1:])


def _gather(array: jax.Array, indices: jax.Array) -> jax.Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


class _Table(NamedTuple):
    """A few rows, held dense in only the features that they store, so that they fit in the cache."""

    slots: jax.Array  # each feature's row of `values`, or 0, which stays empty
    values: jax.Array  # (1 + entries, rows)

    def __call__(self, indices: jax.Array) -> jax.Array:
        return _gather(self.values, _gather(self.slots, indices))

    def holding(self, rows: _Batches) -> "_Table":
        """Returns the table with these rows written in. A feature's slot is the position of any one of its entries."""
        places = 1 + jnp.arange(rows.indices.size, dtype=jnp.int32).reshape(rows.indices.shape)
        slots = rows._replace(values=places).fold(lambda slots, at, new, _: slots.at[at].set(new), self.slots)
        return _Table(slots, self.values)._written(rows)

    def without(self, rows: _Batches) -> "_Table":
        values = self._written(rows._replace(values=jnp.zeros_like(rows.values))).values
        return _Table(rows.fold(lambda slots, at, *_: slots.at[at].set(0), self.slots), values)

    def _written(self, rows: _Batches) -> "_Table":
        def write(table: jax.Array, at: jax.Array, values: jax.Array, owners: jax.Array) -> jax.Array:
            return table.at[_gather(self.slots, at), owners[:, None]].set(values)

        return self._replace(values=rows.fold(write, self.values))


def _sums(fn: Pairwise, skip: bool, A: SparseRows, B: SparseRows) -> jax.Array:
    size = min(max(math.isqrt(_TABLE_VALUES // B.values.shape[1]), 1), _MOST_TABLE_ROWS, len(B))
    read = _Batches.of(A, _READ_BATCH, skip)

    def batches(group: tuple[jax.Array, jax.Array]) -> _Batches:
        return _Batches.of(SparseRows(*group, A.features), _WRITE_BATCH, skip)

    def against(held: tuple[_Table, _Batches], group: Tree) -> tuple[tuple[_Table, _Batches], jax.Array]:
        def add(total: jax.Array, indices: jax.Array, values: jax.Array, owners: jax.Array) -> jax.Array:
            terms = [fn(values[:, j, None], table(indices[:, j])) for j in range(SEGMENT)]
            return add_runs(total, sum(terms[1:], terms[0]), owners)

        # Clearing is quicker than a new table. If it came after the reads, XLA would copy the table.
        table = held[0].without(held[1]).holding(rows := batches(group))
        return (table, rows), read.fold(add, jnp.zeros((len(A), size), A.dtype))

    groups = _in_groups(B.indices, size, A.features), _in_groups(B.values, size, 0)
    first = batches(pick(groups, 0))
    empty = _Table(jnp.zeros(A.features + 1, jnp.int32), jnp.zeros((1 + first.indices.size, size), A.dtype))
    totals = lax.scan(jax.checkpoint(against, prevent_cse=False), (empty, first), groups)[1]
    return totals.transpose(1, 0, 2).reshape(len(A), len(totals) * size)[:, : len(B)]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _over_entries(fn: Pairwise, A: SparseRows, B: SparseRows) -> jax.Array:
    """Returns, for each pair of rows, Σ fn(aⱼ, bⱼ) over the j that a stores. fn(0, 0) must be 0."""
    return _sums(fn, True, A, B) if len(A) and len(B) else jnp.zeros((len(A), len(B)), A.dtype)


@partial(_over_entries.defjvp, symbolic_zeros=True)
def _over_entries_jvp(fn: Pairwise, primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    """The tangent does not skip padding, since JAX cannot reverse a loop of unknown length."""
    return _over_entries(fn, *primals), push_forward(partial(_sums, fn, False), primals, tangents)
