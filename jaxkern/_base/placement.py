"""Which device a call's arrays are on, and how much memory it has."""

import math
import os
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.small import copied_like, is_sharded

_EXPORT_BYTES = 63e9  # JAX's share of an 80 GB card, assumed when a CPU compiles for an accelerator


class Shards:
    """An array that is not to be gathered."""

    def __init__(self, array: jax.Array) -> None:
        self.array, self.dtype, self.ndim = array, array.dtype, array.ndim


def on_device(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def devices_of(tree: Tree) -> set[jax.Device]:
    """Those of the first array that is on any, or else the default device."""
    for leaf in filter(on_device, jax.tree.leaves(tree)):
        return leaf.devices()
    with jax.ensure_compile_time_eval():
        return copied_like(np.zeros((), np.float32), np.zeros(())).devices()


def beside(tree: Tree, anchor: Tree) -> Tree:
    """`tree`, fit for one program with `anchor`. JAX refuses arrays that are committed to different devices."""
    if not any(map(_is_committed, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(
        lambda leaf: (
            uncommitted(leaf) if _is_committed(leaf) and leaf.devices() != devices_of(anchor) else leaf
        ),
        tree,
    )


def uncommitted(tree: Tree) -> Tree:
    """With arrays that any device or mesh may take. Only a copy through the host releases a committed one."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)) if _is_committed(leaf) else leaf, tree)


def _is_committed(leaf: object) -> bool:
    """To one place. What is still sharded was left so on purpose."""
    is_data = on_device(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return is_data and leaf.committed and not is_sharded(leaf)  # type: ignore[attr-defined]


def with_shards_kept(tree: Tree, mesh: Mesh) -> Tree:
    """Sharded arrays, spread by rows over all of the mesh with automatic axes, and marked for reading to leave so."""
    by_rows = NamedSharding(Mesh(mesh.devices, mesh.axis_names), PartitionSpec(mesh.axis_names))

    def kept(leaf: Tree) -> Tree:
        return (
            Shards(jax.device_put(leaf, by_rows)) if is_sharded(leaf) and not len(leaf) % mesh.size else leaf
        )

    return jax.tree.map(kept, tree) if any(map(is_sharded, jax.tree.leaves(tree))) else tree


def total_bytes(data: Tree, statistics: dict[str, int] | None = None) -> float:
    """The memory of the device that the data are on. If it states no limit, the host's stands in."""
    if limit := (_statistics(data) if statistics is None else statistics).get("bytes_limit"):
        return limit
    if is_traced(data) and plan().avoid_waits and jax.default_backend() == "cpu":
        return _EXPORT_BYTES
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf


def free_bytes(data: Tree) -> float:
    statistics = _statistics(data)
    return total_bytes(data, statistics) - statistics.get("bytes_in_use", 0)


def _statistics(data: Tree) -> dict[str, int]:
    local = (device for device in devices_of(data) if device.process_index == jax.process_index())
    return min(local, key=lambda device: device.id).memory_stats() or {}
