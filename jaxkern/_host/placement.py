"""Which device a call's arrays are on, how they are sharded, and how much memory the device has."""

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

# By default, JAX takes three quarters of a GPU's memory. A card of unknown size is assumed to have 16 GB, a cautious
# guess.
_CARD_SHARE, _SMALL_CARD = 0.75, 16e9
# A CPU that compiles for an accelerator assumes this much memory, which is JAX's share of an 80 GB card.
_EXPORT_BYTES = 63e9
# The limit on a count that costs time but little memory, such as a depth or a number of restarts. It is a judgement:
# high enough for real use, and low enough that a mistaken value is refused and does not hang.
MOST_REPEATS = 100_000
# Making and transforming a random draw holds about this many arrays of its size. It is a rough allowance.
COPIES_OF_A_DRAW = 8


class Shards:
    """A wrapper that marks a sharded array, so that reading it does not gather it."""

    def __init__(self, array: jax.Array) -> None:
        self.array, self.dtype, self.ndim = array, array.dtype, array.ndim


def on_device(value: object) -> TypeGuard[jax.Array]:
    """Returns whether the value is a concrete JAX array."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def devices_of(tree: Tree) -> set[jax.Device]:
    """Returns the devices of the first concrete JAX array, or else the default device."""
    for leaf in filter(on_device, jax.tree.leaves(tree)):
        return leaf.devices()
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return {default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]}


def beside(tree: Tree, anchor: Tree) -> Tree:
    """Returns `tree` in a form that can enter one program with `anchor`.

    JAX refuses arrays that are committed to different devices, so those on another device are released.
    """
    if not any(map(_is_committed, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(
        lambda leaf: (
            uncommitted(leaf) if _is_committed(leaf) and leaf.devices() != devices_of(anchor) else leaf
        ),
        tree,
    )


def uncommitted(tree: Tree) -> Tree:
    """Returns the tree with arrays that any device or mesh may take. Only a copy through the host releases one."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda leaf: jnp.asarray(np.asarray(leaf)) if _is_committed(leaf) else leaf, tree)


def _is_committed(leaf: object) -> bool:
    """Returns whether an array is committed and not sharded. One that is still sharded was left so on purpose."""
    is_data = on_device(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return is_data and leaf.committed and not is_sharded(leaf)  # type: ignore[attr-defined]


def with_shards_kept(tree: Tree, mesh: Mesh) -> Tree:
    """Spreads each sharded array by rows over the whole mesh, with automatic axes, and wraps it in `Shards`."""
    by_rows = NamedSharding(Mesh(mesh.devices, mesh.axis_names), PartitionSpec(mesh.axis_names))

    def kept(leaf: Tree) -> Tree:
        return (
            Shards(jax.device_put(leaf, by_rows)) if is_sharded(leaf) and not len(leaf) % mesh.size else leaf
        )

    return jax.tree.map(kept, tree) if any(map(is_sharded, jax.tree.leaves(tree))) else tree


def runs_on_device_of(name: str) -> Callable[[Function], Function]:
    """Makes an entry point plan for the device to which its argument `name` is committed, or for its solver's mesh.

    Under `jit` a program's place is not known while it is traced, and the default device's plan is used.
    """

    def decorate(fn: Function) -> Function:
        position = list(inspect.signature(fn).parameters).index(name)

        @functools.wraps(fn)
        def call(*arguments: Tree, **keywords: Tree) -> Tree:
            anchor = arguments[position] if position < len(arguments) else keywords.get(name)
            device = _device_for(anchor, (*arguments, *keywords.values()))
            if device is None or device.platform == platform() or is_traced(jax.device_put(np.float32(0))):
                return fn(*arguments, **keywords)
            with jax.default_device(device):
                return fn(*arguments, **keywords)

        return cast(Function, call)

    return decorate


def _device_for(anchor: Tree, arguments: tuple[Tree, ...]) -> jax.Device | None:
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
    """Returns whether it is a list of numbers or rows. Those are on the host, and need not be searched."""
    return isinstance(node, list) and not (node and isinstance(node[0], Node))


# Memory.


def total_bytes(data: Tree = None, statistics: dict[str, int] | None = None) -> float:
    """Returns the memory of the device that the data are on, or with no data, of the device that the plan is for."""
    if limit := (_statistics(data) if statistics is None else statistics).get("bytes_limit"):
        return limit
    is_export = plan().avoid_waits and platform() == "cpu" and (data is None or is_traced(data))
    return _EXPORT_BYTES if is_export else _host_bytes()


def free_bytes(data: Tree) -> float:
    statistics = _statistics(data)
    return total_bytes(data, statistics) - statistics.get("bytes_in_use", 0)


def _statistics(data: Tree) -> dict[str, int]:
    """Returns the memory statistics of the data's device.

    A GPU has none under the "platform" allocator. Then its size stands in, or a small card's if that is unknown.
    """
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
    """Returns the machine's memory, or less if a container or a batch job limits this process or a group above it."""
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


def check_size(what: str, needed: int, data: Tree, cure: str) -> None:
    """Raises `FitError` unless the device of `data` has `needed` bytes free. `what` names what sets the size."""
    if needed > (free := free_bytes(data)):
        raise FitError(
            f"{what} needs {needed:,} bytes ({needed / 1e9:.1f} GB), and the device has {free / 1e9:.1f} GB free. "
            f"{cure}"
        )


# On a mesh with explicit axes, as `jax.make_mesh` gives, a traced array's type says how it is sharded. JAX then refuses
# most slices of its rows, and any array that is typed by another mesh.


def explicit_mesh(leaves: list[Tree]) -> AbstractMesh | None:
    """Returns the mesh of the first traced leaf that has explicit axes, if there is one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves if isinstance(leaf, jax.core.Tracer))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def is_sharded_by_type(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and any(jax.typeof(leaf).sharding.spec)


def gathered(array: jax.Array) -> jax.Array:
    """Returns the array replicated over its mesh, if its type says that it is sharded."""
    if not is_sharded_by_type(array):
        return array
    return jax.reshard(array, NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec()))
