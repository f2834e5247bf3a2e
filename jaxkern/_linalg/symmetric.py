"""The matrix-free system of the iterative solvers. A stored tile serves both its rows and its columns."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, static, take
from jaxkern._base.user_code import compiled
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.routes import on_one_route
from jaxkern._linalg import fused
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.products import product_entries, product_on_route
from jaxkern._linalg.systems import KernelSystem, System
from jaxkern._linalg.tiles import even_size, merge, split


class MatrixFreeSystem(KernelSystem):
    devices: Devices = static()

    @classmethod
    def on(cls, devices: Devices, system: KernelSystem) -> "MatrixFreeSystem":
        return cls(system.shift, system.kernel, system.rows, system.scale, devices)

    @compiled
    def kernel_times(self, V: jax.Array) -> jax.Array:
        return self.devices.run(partial(symmetric_product, devices=self.devices))(self.kernel, self.rows, V)

    def held_if_small(self) -> System:
        return self


def symmetric_product(k: Kernel, rows: Tree, V: jax.Array, devices: Devices) -> jax.Array:
    # These two store no tile, so have none to share between a pair's rows.
    if k._factors(rows, rows) or fused.product_for(k, rows, rows, V):
        own = take(rows, devices.own(len(V))[0]) if devices.mesh else rows
        return devices.join(product_on_route(k, own, rows, V), len(V))
    return devices.sum(on_one_route(lambda k: _each_pair_once(k, rows, V, devices), k, rows))


def _each_pair_once(k: Kernel, rows: Tree, V: jax.Array, devices: Devices) -> jax.Array:
    """Row tile i meets tiles i, i + 1, … half way round the circle, so every tile has equal work."""
    size = even_size(len(V), min(math.isqrt(product_entries(k, rows, rows, V)), -(-len(V) // devices.count)))
    tiles = split(rows, size), split(V, size, zeros=True)
    count = len(tiles[1])
    mine, real = devices.own(count)

    def pair(both: Tree) -> tuple[jax.Array, jax.Array]:
        (a, u), (b, v) = both
        K = k._block(a, b)
        # The barriers keep XLA from rewriting uᵀK as Kᵀu, which takes twice as long on a CPU.
        return matmul(K, v), lax.optimization_barrier(matmul(lax.optimization_barrier(u.T), K)).T

    def meet(offset: jax.Array) -> jax.Array:
        theirs = (mine + offset) % count
        here, there = lax.map(
            jax.checkpoint(pair, prevent_cse=False), (take(tiles, mine), take(tiles, theirs))
        )
        mirrored = real & (2 * offset % count != 0)  # else the other tile computes this pair too
        total = jnp.zeros_like(tiles[1]).at[mine].add(jnp.where(real[:, None, None], here, 0))
        return total.at[theirs].add(jnp.where(mirrored[:, None, None], there, 0))

    term, offsets = jax.checkpoint(meet, prevent_cse=False), jnp.arange(count // 2 + 1, dtype=jnp.int32)
    total = lax.scan(lambda total, offset: (total + term(offset), None), jnp.zeros_like(tiles[1]), offsets)[0]
    return merge(total, len(V))
