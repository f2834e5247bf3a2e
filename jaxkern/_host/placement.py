"""Which device a call's arrays are on, and how much memory it has."""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxkern._base.info import FitError
from jaxkern._base.platform import plan, platform
from jaxkern._base.pytree import Node, Tree, is_traced
from jaxkern._host.padding import is_sharded

Function = TypeVar("Function", bound=Callable[..., object])

_CARD_SHARE, _SMALL_CARD = 0.75, 16e9  # the share is what JAX takes by default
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
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return {default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]}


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


def runs_beside(name: str) -> Callable[[Function], Function]:
    """Makes an entry point plan for the device to which its argument `name` is committed, or for its solver's mesh.

    Under `jit` a program's place is not known while it is traced, and the default device's plan is used.
    """

    def decorate(fn: Function) -> Function:
        place = list(inspect.signature(fn).parameters).index(name)

        @functools.wraps(fn)
        def call(*arguments: Tree, **keywords: Tree) -> Tree:
            anchor = arguments[place] if place < len(arguments) else keywords.get(name)
            device = _place_of(anchor, (*arguments, *keywords.values()))
            if device is None or device.platform == platform() or is_traced(jax.device_put(np.float32(0))):
                return fn(*arguments, **keywords)
            with jax.default_device(device):
                return fn(*arguments, **keywords)

        return cast(Function, call)

    return decorate


def _place_of(anchor: Tree, arguments: tuple[Tree, ...]) -> jax.Device | None:
    for argument in arguments:
        if isinstance(argument, Node) and isinstance(mesh := getattr(argument, "mesh", None), Mesh):
            return mesh.local_devices[0]
    # A model's intercept is beside its other arrays, and is quicker to reach.
    for leaf in jax.tree.leaves(getattr(anchor, "__dict__", {}).get("intercept", anchor), is_leaf=_is_list):
        value = leaf.to_concrete_value() if isinstance(leaf, jax.core.Tracer) else leaf
        if on_device(value) and value.committed:
            return next(iter(value.sharding.addressable_devices))
    return None


def _is_list(node: object) -> bool:
    """Of numbers or rows, which are on the host."""
    return isinstance(node, list) and not (node and isinstance(node[0], Node))


def total_bytes(data: Tree = None, statistics: dict[str, int] | None = None) -> float:
    """The memory of the device that the data are on. With no data, it is that of the device which the plan is for."""
    if limit := (_statistics(data) if statistics is None else statistics).get("bytes_limit"):
        return limit
    is_export = plan().avoid_waits and platform() == "cpu" and (data is None or is_traced(data))
    return _EXPORT_BYTES if is_export else _host_bytes()


def free_bytes(data: Tree) -> float:
    statistics = _statistics(data)
    return total_bytes(data, statistics) - statistics.get("bytes_in_use", 0)


def _statistics(data: Tree) -> dict[str, int]:
    """A GPU has none under the "platform" allocator. Then its size stands in, or if unknown a small card's."""
    local = (device for device in devices_of(data) if device.process_index == jax.process_index())
    device = min(local, key=lambda device: device.id)
    statistics = device.memory_stats() or {}
    if statistics.get("bytes_limit") or getattr(device, "platform", "cpu") == "cpu":
        return statistics
    return statistics | {
        "bytes_limit": int(_CARD_SHARE * getattr(device, "device_memory_bytes_limit", _SMALL_CARD))
    }


@functools.cache
def _host_bytes(root: Path = Path("/")) -> float:
    """The machine's memory, or less if a container or a batch job limits this process or any group above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf]
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, group = line.split(":", 2)
        # Version 2 of cgroups names no controllers, and version 1 has a line for memory.
        if controllers == "" or "memory" in controllers.split(","):
            folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            own = Path(group.lstrip("/"))
            for above in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # a group may be hidden, or have "max"
                    limits.append(int((root / "sys/fs/cgroup" / folder / above / name).read_text()))
    return min(limits)


# Of something that is done one after another, and so takes time but little memory.
MOST_REPEATS = 100_000
# Arrays the size of a random draw that making and transforming it holds.
COPIES_OF_A_DRAW = 8


def check_size(what: str, needed: int, data: Tree, cure: str) -> None:
    """`what` names the argument that sets the size, and needs so many bytes on the device of `data`."""
    if needed > (free := free_bytes(data)):
        raise FitError(
            f"{what} needs {needed:,} bytes ({needed / 1e9:.1f} GB), and the device has {free / 1e9:.1f} GB free. "
            f"{cure}"
        )


# Traced arrays on a mesh with explicit axes, as `jax.make_mesh` gives.
#
# Their types say how they are sharded. JAX then refuses most slices of their rows, and any array typed by another mesh.


def explicit_mesh(leaves: list[Tree]) -> AbstractMesh | None:
    """That of the first traced leaf which is on one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves if isinstance(leaf, jax.core.Tracer))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def is_sharded_by_type(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and any(jax.typeof(leaf).sharding.spec)


def gathered(array: jax.Array) -> jax.Array:
    if not is_sharded_by_type(array):
        return array
    return jax.reshard(array, NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec()))
