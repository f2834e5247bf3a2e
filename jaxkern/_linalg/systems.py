"""The symmetric matrices that fits solve with: a matrix or a kernel, plus a diagonal."""

import math
from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree, row_count, static
from jaxkern._base.tiles import balanced_tile_size, merge, pick, place, split
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.products import (
    block_entries,
    gram_matrix,
    kernel_matrix,
    kernel_operator,
    left_product,
    symmetric_product,
)
from jaxkern._linalg.routes import choose_distance_method

TileAt = Callable[[jax.Array, jax.Array], jax.Array]


class System(Pytree):
    """The matrix K + diag(shift), where a subclass says what K is."""

    shift: jax.Array

    @property
    def size(self) -> int:
        return len(self.shift)

    def times(self, V: jax.Array) -> jax.Array:
        raise NotImplementedError

    def diagonal(self) -> jax.Array:
        raise NotImplementedError

    def dense(self) -> "MatrixSystem":
        raise NotImplementedError

    def tiles(self, size: int) -> TileAt:
        """Returns a function that gives tile (i, j) of K, padded with zeros past its edge."""
        raise NotImplementedError

    def tiles_in_use(self, size: int) -> int | jax.Array:
        return -(-self.size // size)

    def balance(self) -> jax.Array:
        """Returns a column of factors for the rows of a residual, under which no row outweighs the rest."""
        return jnp.ones_like(self.shift)[:, None]

    def for_many_products(self, B: jax.Array) -> "System":
        """Returns the same matrix, prepared for many products with columns like B's. It may lack derivatives."""
        return self

    def held_if_small(self) -> "System":
        """Returns a small system as a matrix, which is cheaper to keep than to compute twice."""
        return self.dense() if self.size <= plan().whole_rows else self


class MatrixSystem(System):
    K: jax.Array

    def times(self, V: jax.Array) -> jax.Array:
        return matmul(self.K, V) + self.shift[:, None] * V

    def diagonal(self) -> jax.Array:
        return jnp.diagonal(self.K) + self.shift

    def dense(self) -> Self:
        return self

    def matrix(self) -> jax.Array:
        return add_to_diagonal(self.K, self.shift)

    def tiles(self, size: int) -> TileAt:
        padded = jnp.pad(self.K, (0, -self.size % size))
        return lambda i, j: lax.dynamic_slice(padded, (i * size, j * size), (size, size))


class KernelSystem(System):
    """The matrix S K S + diag(shift), where S = diag(scale) holds the square roots of the weights."""

    kernel: Kernel
    rows: Tree  # embedded
    scale: jax.Array

    @classmethod
    def of(cls, kernel: Kernel, X: Tree, weights: jax.Array, lam: jax.Array) -> Self:
        """Builds the system for rows X. A masked row becomes a row of the identity, whatever λ is."""
        active = weights != 0
        scale = jnp.where(active, jnp.sqrt(jnp.where(active, weights, 1)), 0)
        return cls(jnp.where(active, lam, 1), kernel, kernel._embed(X), scale)

    def times(self, V: jax.Array) -> jax.Array:
        scale = self.scale[:, None]
        return scale * self.kernel_times(scale * V) + self.shift[:, None] * V

    def kernel_times(self, V: jax.Array) -> jax.Array:
        return symmetric_product(self.kernel, self.rows, V, Devices())

    def diagonal(self) -> jax.Array:
        return self.scale**2 * self.kernel._diagonal(self.rows) + self.shift

    def balance(self) -> jax.Array:
        return balance_of(self.scale**2, self.kernel._diagonal(self.rows).mean(), self.shift)

    def dense(self) -> MatrixSystem:
        def scaled(k: Kernel) -> jax.Array:
            return self.scale[:, None] * gram_matrix(k, self.rows) * self.scale[None]

        K = choose_distance_method(scaled, self.kernel, self.rows)
        return MatrixSystem(self.shift, K)

    def split_points(self, size: int) -> Tree:
        return split(self.rows, size), split(self.scale, size, zeros=True)

    def tiles(self, size: int) -> TileAt:
        points = self.split_points(size)
        return lambda i, j: scaled_block(self.kernel, pick(points, i), pick(points, j))


def balance_of(weights: jax.Array, kernel_size: jax.Array, lam: jax.Array) -> jax.Array:
    """Returns row factors that undo the weights, except where λ outweighs them. Equal weights give ones."""
    sizes = lax.stop_gradient(weights * jnp.abs(kernel_size) + lam)
    counted = (weights != 0) & (sizes > 0)
    return jnp.sqrt(jnp.where(counted, jnp.min(jnp.where(counted, sizes, jnp.inf)) / sizes, 1))[:, None]


def scaled_block(kernel: Kernel, first: Tree, second: Tree) -> jax.Array:
    """Returns a block of S K S, for two pairs of (rows, scale)."""
    return first[1][:, None] * kernel_matrix(kernel, first[0], second[0]) * second[1][None, :]


def add_to_diagonal(matrix: jax.Array, values: jax.Array) -> jax.Array:
    return matrix + jnp.where(jnp.eye(len(matrix), dtype=bool), values[:, None], 0)


class LeadingSystem(KernelSystem):
    """A system that computes only the tiles of its first `leading` rows, a number that may be traced.

    Vectors must be zero past those rows, and results there mean nothing. It has no reverse-mode derivative.
    """

    leading: jax.Array

    def tiles_in_use(self, size: int) -> jax.Array:
        return -(-self.leading // size)

    @jax.jit
    def kernel_times(self, V: jax.Array) -> jax.Array:
        size = balanced_tile_size(len(V), math.isqrt(block_entries(self.kernel, self.rows, self.rows)))
        rows, columns, count = split(self.rows, size), split(V, size, zeros=True), self.tiles_in_use(size)

        def strip(i: jax.Array, result: jax.Array) -> jax.Array:
            def add(j: jax.Array, total: jax.Array) -> jax.Array:
                return total + matmul(self.kernel._block(pick(rows, i), pick(rows, j)), pick(columns, j))

            return place(result, i, lax.fori_loop(0, count, add, jnp.zeros_like(columns[0])))

        return merge(lax.fori_loop(0, count, strip, jnp.zeros_like(columns)), len(V))


class MatrixFreeSystem(KernelSystem):
    """A system whose products compute K afresh, with the work divided among devices."""

    devices: Devices = static()
    hold: bool = static()  # whether there is room for K during a solve

    @classmethod
    def on(cls, devices: Devices, system: KernelSystem, hold: bool = False) -> "MatrixFreeSystem":
        return cls(system.shift, system.kernel, system.rows, system.scale, devices, hold)

    def for_many_products(self, B: jax.Array) -> System:
        is_worth_it = self.hold and kernel_operator(self.kernel, self.rows, self.rows, B).stores_tiles
        return HeldSystem.holding(self) if is_worth_it else self

    @jax.jit
    def kernel_times(self, V: jax.Array) -> jax.Array:
        return self.devices.run(partial(symmetric_product, devices=self.devices))(self.kernel, self.rows, V)

    def held_if_small(self) -> System:
        return self


class HeldSystem(KernelSystem):
    """A system that keeps K's lower tiles in memory. They carry no derivative."""

    lower: jax.Array

    @classmethod
    def holding(cls, system: KernelSystem) -> "HeldSystem":
        frozen = lax.stop_gradient(system)
        return cls(
            system.shift, system.kernel, system.rows, system.scale, _lower_tiles(frozen.kernel, frozen.rows)
        )

    @jax.jit
    def kernel_times(self, V: jax.Array) -> jax.Array:
        tiles = split(V, self.lower.shape[1], zeros=True)
        i, j = np.tril_indices(len(tiles))

        def pair(parts: Tree) -> tuple[jax.Array, jax.Array]:
            K, u, v = parts
            return matmul(K, v), left_product(u, K)

        # One column is bound by memory, and a batch of products reads it fastest.
        parts = self.lower, tiles[i], tiles[j]
        direct, transposed = jax.vmap(pair)(parts) if V.shape[1] == 1 else lax.map(pair, parts)
        # The parts are gathered and summed, since a GPU would scatter them in no fixed order.
        places = np.empty((len(tiles),) * 2, int)
        places[j, i] = len(i) + np.arange(len(i))
        places[i, j] = np.arange(len(i))
        return merge(jnp.concatenate([direct, transposed])[places].sum(axis=1), len(V))


@jax.jit
def _lower_tiles(k: Kernel, rows: Tree) -> jax.Array:
    tiles = split(rows, balanced_tile_size(row_count(rows), plan().factor_tile[1]))

    def fill(k: Kernel) -> jax.Array:
        pairs = tuple(map(jnp.asarray, np.tril_indices(row_count(tiles))))
        return lax.map(lambda at: kernel_matrix(k, pick(tiles, at[0]), pick(tiles, at[1])), pairs)

    return choose_distance_method(fill, k, rows)
