"""Cholesky factors. A small one is a matrix. A large one keeps only its lower tiles, which halves the memory.

Nothing here is differentiated: `implicit` and `gaussian` supply the derivatives.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxkern._linalg.systems import System, add_to_diagonal
from jaxkern._linalg.tiles import even_size, merge, pick, place, split
from jaxkern._platform import matmul, plan
from jaxkern._pytree import Pytree


def tile_size(n: int) -> int:
    least, greatest = plan().factor_tile
    return n if n <= plan().whole_rows else even_size(n, min(max(-(-n // 8), least), greatest))


def stored_entries(n: int) -> int:
    size = tile_size(n)
    return _slot(-(-n // size), 0) * size**2


def _slot(i: Any, j: Any) -> Any:
    return (i * (i + 1) >> 1) + j


def _tile(tiles: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    return pick(tiles, _slot(i, j))


class Factor(Pytree):
    """L with L Lᵀ = A, as its tiles (0, 0), (1, 0), (1, 1), (2, 0), …. NaN if A is not positive definite."""

    tiles: jax.Array
    pivots: jax.Array  # the diagonal of L

    @staticmethod
    def of(L: jax.Array) -> "Factor":
        return Factor(L[None], jnp.diagonal(L)).padded(len(L))

    def matrix(self) -> jax.Array:
        index = jnp.arange(len(self.pivots))
        return jnp.tril(self.tiles[self._places(index[:, None], index[None])])

    @property
    def size(self) -> int:
        return self.tiles.shape[-1]

    @property
    def count(self) -> int:
        return math.isqrt(2 * len(self.tiles))

    def _in_use(self) -> int | jax.Array:
        return self.count

    def log_determinant(self) -> jax.Array:
        return 2 * jnp.log(self.pivots).sum()

    def whiten(self, B: jax.Array) -> jax.Array:
        """L⁻¹ B."""
        if self.count == 1:
            return solve_triangular(self.tiles[0], B, lower=True)

        def row(i: jax.Array, X: jax.Array) -> jax.Array:
            rest = lax.fori_loop(
                0, i, lambda k, r: r - matmul(_tile(self.tiles, i, k), pick(X, k)), pick(X, i)
            )
            return place(X, i, solve_triangular(_tile(self.tiles, i, i), rest, lower=True))

        return merge(lax.fori_loop(0, self._in_use(), row, split(B, self.size, zeros=True)), len(B))

    def solve(self, B: jax.Array) -> jax.Array:
        """A⁻¹ B."""
        if self.count == 1:
            return cho_solve((self.tiles[0], True), B)

        count = self._in_use()

        def row(step: jax.Array, X: jax.Array) -> jax.Array:
            i = count - 1 - step
            rest = lax.fori_loop(
                i + 1,
                count,
                lambda k, r: r - matmul(pick(X, k).T, _tile(self.tiles, k, i)).T,
                pick(X, i),
            )
            return place(X, i, solve_triangular(_tile(self.tiles, i, i), rest, lower=True, trans=1))

        return merge(lax.fori_loop(0, count, row, split(self.whiten(B), self.size, zeros=True)), len(B))

    def padded(self, n: int) -> "Factor":
        """The factor of the matrix with an identity after it, up to n rows."""
        size, old = tile_size(n), len(self.pivots)
        across, down = jnp.arange(size)[None], jnp.arange(size)[:, None]

        def tile(index: jax.Array) -> jax.Array:
            rows, columns = index[0] * size + down, index[1] * size + across
            kept = jnp.where(columns <= rows, self.tiles[self._places(rows, columns)], 0)
            return jnp.where(rows < old, kept, (rows == columns).astype(kept.dtype))

        tiles = lax.map(tile, jnp.asarray(np.transpose(np.tril_indices(-(-n // size)))))
        return Factor(tiles, jnp.pad(self.pivots, (0, n - old), constant_values=1))

    def with_rows(self, numbers: jax.Array, values: jax.Array) -> "Factor":
        """With these rows of L replaced. Numbers past the end are ignored."""
        n = len(self.pivots)
        rows, columns = numbers[:, None], jnp.arange(n, dtype=numbers.dtype)[None]
        slots, down, across = self._places(rows, columns)
        slots = jnp.where((columns <= rows) & (rows < n), slots, len(self.tiles))
        pivots = self.pivots.at[numbers].set(values[jnp.arange(len(numbers)), numbers], mode="drop")
        return Factor(self.tiles.at[slots, down, across].set(values, mode="drop"), pivots)

    def _places(self, rows: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return _slot(rows // self.size, columns // self.size), rows % self.size, columns % self.size

    def inverse_tiles(self) -> Callable[[jax.Array, jax.Array], jax.Array]:
        """A function giving tile (i, j ≤ i) of A⁻¹ = L⁻ᵀ L⁻¹. All of them cost 2n³/3 operations."""
        zeros, identity = jnp.zeros_like(self.tiles[0]), jnp.eye(self.size, dtype=self.tiles.dtype)

        # Slot (i, j) comes to hold tile (i, j) of L⁻¹, transposed: XLA's CPU products are slow for Aᵀ B.
        def invert_row(i: jax.Array, M: jax.Array) -> jax.Array:
            def entry(j: jax.Array, M: jax.Array) -> jax.Array:
                total = lax.fori_loop(j, i, lambda k, t: t - matmul(_tile(M, k, j), _tile(M, i, k).T), zeros)
                return place(M, _slot(i, j), matmul(total, diagonal))

            diagonal = _tile(M, i, i)
            return lax.fori_loop(0, i, entry, M)

        # LAPACK's threads spin after each call and halve the speed of products, so its calls come first.
        def invert_diagonal(i: jax.Array, M: jax.Array) -> jax.Array:
            return place(M, _slot(i, i), solve_triangular(_tile(M, i, i), identity, lower=True).T)

        M = lax.fori_loop(
            1, self.count, invert_row, lax.fori_loop(0, self.count, invert_diagonal, self.tiles)
        )
        return lambda i, j: lax.fori_loop(
            i, self.count, lambda k, t: t + matmul(_tile(M, k, i), _tile(M, k, j).T), zeros
        )


class _LeadingFactor(Factor):
    """Only the first `used` rows of tiles are filled, and a solve leaves the other rows as they are."""

    used: jax.Array

    def _in_use(self) -> jax.Array:
        return self.used


def cholesky(system: System) -> Factor:
    system = lax.stop_gradient(system)
    n, size = system.size, tile_size(system.size)
    if size == n:
        # The transpose is the same matrix, in the column order that LAPACK wants.
        L = lax.linalg.cholesky(system.dense().matrix().T, symmetrize_input=False)
        return Factor(L[None], jnp.diagonal(L))
    tile_at = system.tiles(size)
    shifts = jnp.pad(system.shift, (0, -n % size), constant_values=1).reshape(-1, size)
    count = system.tiles_in_use(size)

    def column(j: jax.Array, factor: Factor) -> Factor:
        def eliminate(i: jax.Array, L: jax.Array) -> jax.Array:
            rest = lax.fori_loop(
                0, j, lambda k, t: t - matmul(_tile(L, i, k), _tile(L, j, k).T), tile_at(i, j)
            )
            return place(L, _slot(i, j), rest)

        def divide(i: jax.Array, L: jax.Array) -> jax.Array:
            tile = solve_triangular(diagonal, _tile(L, i, j).T, lower=True).T
            return place(L, _slot(i, j), tile)

        L = lax.fori_loop(j, count, eliminate, factor.tiles)
        diagonal = lax.linalg.cholesky(
            add_to_diagonal(_tile(L, j, j), pick(shifts, j)), symmetrize_input=False
        )
        L = lax.fori_loop(j + 1, count, divide, place(L, _slot(j, j), diagonal))
        return Factor(L, place(factor.pivots, j, jnp.diagonal(diagonal)))

    factor = lax.fori_loop(
        0, count, column, Factor(jnp.zeros((_slot(len(shifts), 0), size, size), shifts.dtype), shifts)
    )
    parts = factor.tiles, merge(factor.pivots, n)
    return Factor(*parts) if isinstance(count, int) else _LeadingFactor(*parts, count)
