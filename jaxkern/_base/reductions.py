"""Sums by group that round alike in every run, and centres and scales that no single row can spoil."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import plan

# Sums by group that give the same bits in every run and on every device.
#
# A GPU does a scatter-add by atomic additions, in no fixed order. Devices that repeat such a sum would then disagree, and
# if one left a loop before the others, they would wait for it for ever.


def segment_sum(values: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """As `jax.ops.segment_sum`."""
    total = jnp.zeros((count, *values.shape[1:]), values.dtype)
    if not plan().scatters_in_order:
        order = jnp.argsort(groups)
        values, groups = values.at[order].get(unique_indices=True), groups[order]
    return add_runs(total, values, groups)


def add_runs(total: jax.Array, values: jax.Array, groups: jax.Array) -> jax.Array:
    """`total.at[groups].add(values)`, where each group's rows are next to each other."""
    if plan().scatters_in_order:
        return total.at[groups].add(values, mode="drop")
    n, index = len(groups), jnp.arange(len(groups), dtype=jnp.int32)

    def doubled(sums: jax.Array, reach: jax.Array) -> tuple[jax.Array, None]:
        """Hillis and Steele's scan: a row holds the sum of `reach` rows of its group, and then of twice as many."""
        joins = (index >= reach) & (jnp.roll(groups, reach) == groups)
        return sums + jnp.where(
            joins.reshape(n, *[1] * (sums.ndim - 1)), jnp.roll(sums, reach, axis=0), 0
        ), None

    sums = lax.scan(doubled, values, 2 ** jnp.arange((n - 1).bit_length(), dtype=jnp.int32))[0]
    is_last = (jnp.roll(groups, -1) != groups) | (index == n - 1)
    # Every other row gets a place of its own past the end.
    places = jnp.where(is_last, groups.astype(jnp.int32), len(total) + 1 + index)
    return total.at[places].add(sums, mode="drop", unique_indices=True)


_FAR = 20  # typical distances from the median


def median(Y: jax.Array, counted: jax.Array) -> jax.Array:
    """Of each column's counted entries; the lower of the middle two, and zero if none count."""
    counted = jnp.broadcast_to(counted.reshape(len(Y), -1), Y.shape)
    # XLA would sort constant targets while it compiles, which takes seconds.
    values = lax.optimization_barrier(jnp.where(counted, lax.stop_gradient(Y), jnp.inf))
    ordered, count = jnp.sort(values, axis=0), counted.sum(axis=0)
    return jnp.where(
        count > 0, jnp.take_along_axis(ordered, (jnp.maximum(count - 1, 0) // 2)[None], axis=0)[0], 0
    )


def typical_size(Y: jax.Array, counted: jax.Array) -> jax.Array:
    """The median size of each column's counted entries, among those that are not zero."""
    return median(jnp.abs(Y), counted.reshape(len(Y), -1) & (Y != 0))


def winsorised(Y: jax.Array, counted: jax.Array) -> jax.Array:
    """With far outliers pulled in."""
    middle = median(Y, counted)[None]
    reach = _FAR * typical_size(Y - middle, counted)[None]
    return jnp.clip(Y, middle - reach, middle + reach)
