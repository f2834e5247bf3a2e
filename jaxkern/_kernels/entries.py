"""Inner products and distances between all rows of two sparse tiles, in time that follows their stored entries."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Tree
from jaxkern._base.sparse import SEGMENT, SparseRows
from jaxkern._base.tangents import push_forward
from jaxkern._kernels import distances as dense
from jaxkern._kernels.unrolled import Term

Pairwise = Callable[[jax.Array, jax.Array], jax.Array]

_TABLE_VALUES, _MOST_TABLE_ROWS = 2**22, 16  # so many of one tile's rows are held dense at once
_READ, _WRITTEN = 512, 64  # segments in a batch


def inner_products(A: SparseRows, B: SparseRows) -> jax.Array:
    return _over_entries(jnp.multiply, A, B)


def squared_norms(A: SparseRows) -> jax.Array:
    return jnp.sum(A.values**2, axis=1)


def by_differences(term: Term, A: SparseRows, B: SparseRows) -> jax.Array:
    """Σⱼ term(1, aⱼ − bⱼ), over a's entries and then over those that only b has."""
    one: Tree = np.ones((), A.dtype)
    in_a = _over_entries(lambda a, b: term(one, a - b), A, B)
    marks = A._replace(values=jnp.ones_like(A.values))
    return in_a + _over_entries(lambda b, in_a: term(one, b) * (1 - in_a), B, marks).T


def squared_distances(gamma: jax.Array, A: SparseRows, B: SparseRows, allowed: jax.Array | bool) -> jax.Array:
    """γ ‖a − b‖², in one pass if B's rows are near enough to zero that it does not cancel."""
    safe = dense.is_product_accurate(*lax.stop_gradient((gamma * squared_norms(B), allowed)))
    return gamma * lax.cond(
        safe,
        lambda: squared_norms(A)[:, None] + squared_norms(B)[None] - 2 * inner_products(A, B),
        lambda: by_differences(dense.square, A, B),
    )


class _Batches(NamedTuple):
    """One long row makes most of the others padding. So segments of padding go last, where they can be skipped."""

    indices: jax.Array  # (batches, size, SEGMENT)
    values: jax.Array
    owners: jax.Array  # each segment's row
    needed: jax.Array | int  # how many batches hold entries

    @classmethod
    def of(cls, A: SparseRows, size: int, skip: bool) -> "_Batches":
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
        """`step(state, indices, values, owners)` for each batch."""
        return lax.fori_loop(
            0 * self.needed, self.needed, lambda i, state: step(state, *(part[i] for part in self[:3])), start
        )


def _in_groups(array: jax.Array, size: int, fill: int) -> jax.Array:
    padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, constant_values=fill).reshape(-1, size, *array.shape[1:])


def _sums(fn: Pairwise, skip: bool, A: SparseRows, B: SparseRows) -> jax.Array:
    size = min(max(_TABLE_VALUES // A.features, 1), _MOST_TABLE_ROWS, len(B))
    read = _Batches.of(A, _READ, skip)

    def against(table: jax.Array, rows: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        def add(total: jax.Array, indices: jax.Array, values: jax.Array, owners: jax.Array) -> jax.Array:
            found = (table.at[indices[:, j]].get(mode="promise_in_bounds") for j in range(SEGMENT))
            return total.at[owners].add(sum(fn(values[:, j, None], other) for j, other in enumerate(found)))

        written = _Batches.of(SparseRows(*rows, A.features), _WRITTEN, skip)
        table = written.fold(
            lambda table, at, values, owners: table.at[at, owners[:, None]].set(values), table
        )
        total = read.fold(add, jnp.zeros((len(A), size), A.dtype))
        # Clearing is quicker than a new table. The barrier makes it wait for the reads, so that it is done in place.
        table, total = lax.optimization_barrier((table, total))
        return written.fold(lambda table, at, _, owners: table.at[at, owners[:, None]].set(0), table), total

    groups = _in_groups(B.indices, size, A.features), _in_groups(B.values, size, 0)
    totals = lax.scan(against, jnp.zeros((A.features + 1, size), A.dtype), groups)[1]
    return totals.transpose(1, 0, 2).reshape(len(A), len(totals) * size)[:, : len(B)]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _over_entries(fn: Pairwise, A: SparseRows, B: SparseRows) -> jax.Array:
    """For each pair of rows, Σ fn(aⱼ, bⱼ) over the j that a stores. fn(0, 0) must be 0."""
    return _sums(fn, True, A, B) if len(A) and len(B) else jnp.zeros((len(A), len(B)), A.dtype)


@partial(_over_entries.defjvp, symbolic_zeros=True)
def _over_entries_jvp(fn: Pairwise, primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    """JAX cannot reverse a loop of unknown length."""
    return _over_entries(fn, *primals), push_forward(partial(_sums, fn, False), primals, tangents)
