"""Which device a call's arrays are on, and how much memory it has."""

import math
import os
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.small import copied_like

_EXPORT_BYTES = 63e9  # JAX's share of an 80 GB card, assumed when a CPU compiles for an accelerator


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
    return on_device(leaf) and leaf.committed and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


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
