"""Sums by group that round alike in every run, and medians and scales that no single row can spoil.

A GPU does a scatter-add by atomic additions, in no fixed order. Devices that repeat such a sum would then disagree, and
if one left a loop before the others, they would wait for it for ever.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import plan

# `winsorised` clips values at this many typical distances from the median. It is a judgement: a smaller number would
# alter ordinary data with heavy tails, and a larger one would let an outlier set the scale.
_OUTLIER_DISTANCE = 20


def segment_sum(values: jax.Array, groups: jax.Array, count: int) -> jax.Array:
    """Returns what `jax.ops.segment_sum` does, with the same bits in every run."""
    total = jnp.zeros((count, *values.shape[1:]), values.dtype)
    if not plan().scatters_in_order:
        order = jnp.argsort(groups)
        values, groups = values.at[order].get(unique_indices=True), groups[order]
    return add_runs(total, values, groups)


def add_runs(total: jax.Array, values: jax.Array, groups: jax.Array) -> jax.Array:
    """Returns `total.at[groups].add(values)`. Each group's rows must be next to each other."""
    if plan().scatters_in_order:
        return total.at[groups].add(values, mode="drop", wrap_negative_indices=False)
    n, index = len(groups), jnp.arange(len(groups), dtype=jnp.int32)

    def doubled(sums: jax.Array, stride: jax.Array) -> tuple[jax.Array, None]:
        """One step of Hillis and Steele's scan. A row's sum over `stride` rows of its group grows to twice as many."""
        same_group = (index >= stride) & (jnp.roll(groups, stride) == groups)
        return sums + jnp.where(
            same_group.reshape(n, *[1] * (sums.ndim - 1)), jnp.roll(sums, stride, axis=0), 0
        ), None

    sums = lax.scan(doubled, values, 2 ** jnp.arange((n - 1).bit_length(), dtype=jnp.int32))[0]
    is_last = (jnp.roll(groups, -1) != groups) | (index == n - 1)
    # Every other row gets a place of its own past the end.
    places = jnp.where(is_last, groups.astype(jnp.int32), len(total) + 1 + index)
    return total.at[places].add(sums, mode="drop", unique_indices=True)


def median(Y: jax.Array, counted: jax.Array) -> jax.Array:
    """Returns the median of each column's counted entries: the lower of the middle two, or zero if none count."""
    counted = jnp.broadcast_to(counted.reshape(len(Y), -1), Y.shape)
    # XLA would sort constant targets while it compiles, which takes seconds.
    values = lax.optimization_barrier(jnp.where(counted, lax.stop_gradient(Y), jnp.inf))
    ordered, count = jnp.sort(values, axis=0), counted.sum(axis=0)
    return jnp.where(
        count > 0, jnp.take_along_axis(ordered, (jnp.maximum(count - 1, 0) // 2)[None], axis=0)[0], 0
    )


def typical_size(Y: jax.Array, counted: jax.Array) -> jax.Array:
    """Returns the median absolute value of each column's counted entries, leaving out zeros."""
    return median(jnp.abs(Y), counted.reshape(len(Y), -1) & (Y != 0))


def winsorised(Y: jax.Array, counted: jax.Array) -> jax.Array:
    """Returns Y with far outliers clipped towards each column's median."""
    middle = median(Y, counted)[None]
    radius = _OUTLIER_DISTANCE * typical_size(Y - middle, counted)[None]
    return jnp.clip(Y, middle - radius, middle + radius)
