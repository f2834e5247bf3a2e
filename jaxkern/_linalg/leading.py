"""A kernel system of which only the first rows count. How many may be traced, and the work follows it."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.tiles import even_size, merge, pick, place, split
from jaxkern._base.user_code import compiled
from jaxkern._linalg.products import block_entries
from jaxkern._linalg.systems import KernelSystem


class LeadingSystem(KernelSystem):
    """Vectors must be zero past `leading` rows, and results there mean nothing. It has no reverse derivative."""

    leading: jax.Array

    def tiles_in_use(self, size: int) -> jax.Array:
        return -(-self.leading // size)

    @compiled
    def kernel_times(self, V: jax.Array) -> jax.Array:
        size = even_size(len(V), math.isqrt(block_entries(self.kernel, self.rows, self.rows)))
        rows, columns, count = split(self.rows, size), split(V, size, zeros=True), self.tiles_in_use(size)

        def strip(i: jax.Array, result: jax.Array) -> jax.Array:
            def add(j: jax.Array, total: jax.Array) -> jax.Array:
                return total + matmul(self.kernel._block(pick(rows, i), pick(rows, j)), pick(columns, j))

            return place(result, i, lax.fori_loop(0, count, add, jnp.zeros_like(columns[0])))

        return merge(lax.fori_loop(0, count, strip, jnp.zeros_like(columns)), len(V))
