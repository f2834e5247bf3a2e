"""Orders rows from coarse to fine, and finds near neighbours, in O(n log n) and by loops of known length.

Both come from one balanced k-d tree, which is just the rows sorted so that each node is a run of 2ᵏ positions. Every
2ᵗ-th position is then an even sample of the rows, called level t. The order takes the coarse levels first: one position
comes before another if it has a 0 at the lowest bit in which they differ.

A search walks down the tree and keeps a fixed number of the nearest nodes. So in many dimensions it may miss a
neighbour and take a further one, which is still a valid row to condition on.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.platform import plan
from jaxkern._base.tiles import map_rows
from jaxkern._kernels.distances import total

# A leaf has 2³ rows, and a step of the search goes down three levels of the tree, to 2³ children.
_BITS = 3
_FAN = 1 << _BITS
# Ties, of which a grid is full, are broken by changes of about this relative size, and not by rounding.
_NUDGE = 1e-3


def tree_order(points: jax.Array, active: jax.Array) -> jax.Array:
    """Returns the row at each position of the tree. Rows that are not `active` come last, and change nothing."""
    (n, d), positions = points.shape, jnp.arange(len(points), dtype=jnp.int32)
    nudges = jnp.asarray(_NUDGE * np.sqrt(np.arange(2, d + 2)) / d, points.dtype)[None]

    def split(order: jax.Array, bits: jax.Array) -> tuple[jax.Array, None]:
        """Sorts each node of 2^bits positions along its widest axis."""
        rows, nodes = points[order], jnp.where(active[order], positions >> bits, n)
        low, high = (
            reduce(rows, nodes, n // _FAN + 1, mode="drop")
            for reduce in (jax.ops.segment_min, jax.ops.segment_max)
        )
        direction = (
            jax.nn.one_hot(jnp.argmax((high - low) * (1 + nudges), axis=1), d, dtype=rows.dtype) + nudges
        )
        along = jnp.sum((rows - low[positions >> bits]) * direction[positions >> bits], axis=1)
        return lax.sort((nodes, along, order), num_keys=2)[2], None

    return lax.scan(split, positions, jnp.arange(_depth(n) + _BITS, _BITS - 1, -1, dtype=jnp.int32))[0]


def _depth(n: int) -> int:
    """Returns how many levels of nodes lie below the root."""
    return ((n - 1) // _FAN).bit_length()


def coarse_to_fine(order: jax.Array, active: jax.Array) -> jax.Array:
    """Returns the rows in the order in which each conditions only on earlier ones."""
    bits = max((len(order) - 1).bit_length(), 1)
    counting = jnp.arange(1 << bits, dtype=jnp.int32)
    positions = total(((counting >> bit) & 1) << (bits - 1 - bit) for bit in range(bits))
    groups = jnp.where(positions >= len(order), 2, jnp.where(positions >= active.sum(dtype=jnp.int32), 1, 0))
    return order[lax.sort((groups, positions), num_keys=1)[1][: len(order)]]


class KDTree(NamedTuple):
    order: jax.Array  # as `tree_order` gives it
    points: jax.Array  # by position, and scaled to a box of side 1
    size: jax.Array  # how many positions hold an active row
    boxes: (
        jax.Array
    )  # (nodes, 2, d), the low corner and minus the high one. Node i has children 2i and 2i + 1
    origin: jax.Array
    side: jax.Array

    @classmethod
    def of(cls, points: jax.Array, active: jax.Array, order: jax.Array) -> Self:
        (n, d), depth = points.shape, _depth(len(points))
        origin = jnp.min(points, axis=0, keepdims=True, where=active[:, None], initial=jnp.inf)
        side = jnp.max(points - origin, where=active[:, None], initial=0)
        side = jnp.where(side > 0, side, 1)
        points = ((points - origin) / side)[order]
        corners = jnp.where(active[order][:, None, None], jnp.stack([points, -points], axis=1), jnp.inf)
        corners = jnp.pad(corners, ((0, (_FAN << depth) - n), (0, 0), (0, 0)), constant_values=jnp.inf)
        leaves = corners.reshape(-1, _FAN, 2, d).min(axis=1)

        def merge(_: jax.Array, boxes: jax.Array) -> jax.Array:
            return jnp.concatenate([jnp.minimum(boxes[::2], boxes[1::2]), leaves])

        boxes = lax.fori_loop(0, depth, merge, jnp.concatenate([leaves, leaves]))
        return cls(order, points, active.sum(dtype=jnp.int32), boxes, origin, side)

    def earlier(self, count: int) -> jax.Array:
        """Returns, for each row, the numbers of its nearest earlier rows, (n, count), with −1 where there are too few.

        A row that is not active comes after all those that are.
        """
        positions = jnp.arange(len(self.order), dtype=jnp.int32)

        def tile(own: jax.Array) -> jax.Array:
            is_active = own < self.size
            level = jnp.where(is_active, lax.population_count((own & -own) - 1), 0)
            # Between a half and all of a row's own level comes before it, so the search must cover twice the count.
            return self._search(self.points[own], level, jnp.where(is_active, own, -1), count, 2 * count)

        found = map_rows(tile, positions, self._height(2 * count))
        return jnp.zeros_like(found).at[self.order].set(found, unique_indices=True)

    def nearest(self, queries: jax.Array, count: int) -> jax.Array:
        """Returns the numbers of each query's nearest rows, (m, count), nearest first and with −1 for too few."""

        def tile(points: jax.Array) -> jax.Array:
            level = jnp.zeros(len(points), jnp.int32)
            return self._search((points - self.origin) / self.side, level, level - 1, count, count)

        return map_rows(tile, queries, self._height(count))

    def _beam(self, covered: int) -> int:
        """Returns about how many leaves meet a ball that holds this many rows."""
        d = min(self.points.shape[1], 4)
        return min(int(((covered / _FAN) ** (1 / d) + 1.2) ** d) + 1, 1 << _depth(len(self.order)))

    def _height(self, covered: int) -> int:
        return max(plan().kernel_entries // (self._beam(covered) * _FAN * self.points.shape[1]), 1)

    def _search(
        self, queries: jax.Array, level: jax.Array, before: jax.Array, count: int, covered: int
    ) -> jax.Array:
        """Searches each query's own level, among the positions that come `before` one, or all if that is −1."""
        depth, beam = _depth(len(self.order)), self._beam(covered)
        level, before = jnp.minimum(level, depth + _BITS)[:, None], before[:, None]

        def children(nodes: jax.Array) -> jax.Array:
            offsets = jnp.arange(_FAN, dtype=jnp.int32)[None, None]
            return (nodes[..., None] * _FAN + offsets).reshape(len(nodes), beam * _FAN)

        def least(gaps: jax.Array, candidates: jax.Array, allowed: jax.Array, kept: int) -> jax.Array:
            """Returns the nearest candidates. Any that are not allowed, or are infinitely far, become −1."""
            nudges = (
                _NUDGE / 2**32 * (candidates.astype(jnp.uint32) * np.uint32(2654435761)).astype(jnp.float32)
            )
            squares = total(gaps[..., j] ** 2 for j in range(gaps.shape[-1])).astype(jnp.float32)
            keys, chosen = lax.top_k(jnp.where(allowed, -(squares + 1e-30) * (1 + nudges), -jnp.inf), kept)
            return jnp.where(keys > -jnp.inf, jnp.take_along_axis(candidates, chosen, axis=1), -1)

        def descend(nodes: jax.Array, steps_left: jax.Array) -> tuple[jax.Array, None]:
            # A leaf of level t is a node t levels higher in the tree. Above the root, the only node is the root.
            width = 1 << jnp.maximum(depth - level - _BITS * steps_left, 0)
            candidates = children(nodes)
            boxes = self.boxes.at[width + candidates].get(mode="clip", wrap_negative_indices=False)
            gaps = jnp.maximum(boxes[:, :, 0] - queries[:, None], queries[:, None] + boxes[:, :, 1])
            return least(
                jnp.maximum(gaps, 0), candidates, (candidates >= 0) & (candidates < width), beam
            ), None

        # The beam holds all the nodes of the first levels, so the walk starts below those.
        steps = -(-max(depth - beam.bit_length() + 1, 0) // _BITS)
        first, width = (
            jnp.arange(beam, dtype=jnp.int32)[None],
            1 << jnp.maximum(depth - level - _BITS * steps, 0),
        )
        leaves = lax.scan(
            descend, jnp.where(first < width, first, -1), jnp.arange(steps, dtype=jnp.int32)[::-1]
        )[0]
        positions = jnp.maximum(children(leaves), -1) << level
        differing = positions ^ before
        is_earlier = (before < 0) | (before & differing & -differing != 0)
        gaps = self.points.at[positions].get(mode="clip", wrap_negative_indices=False) - queries[:, None]
        found = least(gaps, positions, (positions >= 0) & (positions < self.size) & is_earlier, count)
        return jnp.where(found < 0, -1, self.order[found])
