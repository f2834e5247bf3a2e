"""Everything that depends on the device: tile sizes, routes, product precision and memory."""

import contextlib
import math
import os
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Plan(NamedTuple):
    kernel_entries: int  # kernel values computed at once
    float32_stretch: int  # how many times as many, for float32 values that are multiplied and dropped
    pair_values: int  # the same for a user's function, which may hold a value per pair and feature
    whole_rows: int  # up to here a system is one matrix and one library Cholesky
    factor_tile: tuple[int, int]  # least and greatest side of a tile of a larger factor
    query_rows: int  # queries handled at once
    loop_over_features: bool  # else broadcast the differences and let the compiler fuse their sum


# CPU tiles fit the cache. Accelerator tiles are large enough to hide the cost of a launch.
_ACCELERATOR = Plan(2**26, 1, 2**28, 4096, (2048, 8192), 2**17, loop_over_features=False)
PLANS = {
    "cpu": Plan(2**18, 3, 2**19, 1024, (256, 1024), 2**13, loop_over_features=True),
    "gpu": _ACCELERATOR,
    "tpu": _ACCELERATOR,
}

# These are part of jit's cache key, so changing one recompiles.
chosen_plan = jax.make_user_context(None)
_precision = jax.make_user_context("highest")


def plan() -> Plan:
    return chosen_plan.value or PLANS.get(jax.default_backend(), _ACCELERATOR)


def target_platform(name: str) -> contextlib.AbstractContextManager[None]:
    """Use the tiles and routes of "cpu", "gpu" or "tpu" in this block, as when exporting for another device.

    >>> with jk.target_platform("gpu"):
    ...     K = jk.gram(jk.RBF(), [0.0, 1.0])
    """
    if name not in PLANS:
        raise ValueError(f"The platform must be one of {list(PLANS)}, not {name!r}.")
    return chosen_plan(PLANS[name])


def matmul_precision(name: str) -> contextlib.AbstractContextManager[None]:
    """Run float32 products in this block at "highest" (the default), "high" or "default" precision.

    The last two are TF32 on a GPU, with about three digits. `info` is then computed as loosely.

    >>> with jk.matmul_precision("default"):
    ...     K = jk.gram(jk.Linear(), [0.0, 1.0])
    """
    if name not in ("highest", "high", "default"):
        raise ValueError(f'The precision must be "highest", "high" or "default", not {name!r}.')
    return _precision(name)


def precision() -> str:
    return _precision.value


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, precision=precision())


def device_bytes() -> float:
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf
