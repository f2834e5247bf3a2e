"""Cholesky factors. A small one is a matrix. A large one keeps only its lower tiles, which halves the memory.

Nothing here is differentiated: `implicit` and `gaussian` supply the derivatives.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree
from jaxkern._base.tiles import Index, balanced_tile_size, merge, pick, place, split
from jaxkern._linalg.systems import System, TileAt, add_to_diagonal

State = TypeVar("State")

# Products treat the triangular tiles on the diagonal as full, so fewer tiles along a side would waste too much work.
_TILES_A_SIDE = 8
# Up to this many columns, an accelerator's solve does twice the arithmetic to avoid unrolling. It is a judgement.
_FEW_COLUMNS = 16


def tile_size(n: int) -> int:
    """Returns the side of a tile in a factor of n rows. It is n if the factor is one matrix."""
    least, greatest = plan().factor_tile
    return (
        n
        if n <= plan().whole_rows
        else balanced_tile_size(n, min(max(-(-n // _TILES_A_SIDE), least), greatest))
    )


def stored_entries(n: int) -> int:
    size = tile_size(n)
    return _slot(-(-n // size), 0) * size**2


def _slot(i: Index | np.ndarray, j: Index | np.ndarray) -> Tree:
    """Returns the index at which lower tile (i, j) is stored, as an integer for integers and otherwise as an array."""
    return (i * (i + 1) >> 1) + j


def _tile(tiles: jax.Array, i: Index, j: Index) -> jax.Array:
    return pick(tiles, _slot(i, j))


def _layout_barrier(tile: jax.Array) -> jax.Array:
    """Isolates a tile for cuSOLVER, which is column-major. XLA would otherwise copy the whole factor to that order."""
    return lax.optimization_barrier(tile.ravel()).reshape(tile.shape) if plan().avoid_waits else tile


def _solve_diagonal(tiles: jax.Array, i: Index, B: jax.Array, transposed: bool = False) -> jax.Array:
    return solve_triangular(_layout_barrier(_tile(tiles, i, i)).T, B, lower=False, trans=int(not transposed))


def _outer_loop(start: int, stop: Index, body: Callable[[Index, State], State], state: State) -> State:
    """Acts as `fori_loop`, but is unrolled on an accelerator, so that the loops inside it have known lengths."""
    if not (plan().avoid_waits and isinstance(stop, int)):
        return lax.fori_loop(start, stop, body, state)
    for index in range(start, stop):
        state = body(index, state)
    return state


def _solve_loops(count: Index, B: jax.Array) -> tuple[Callable[..., jax.Array], Callable[..., jax.Array]]:
    """Returns the outer and inner loops of a triangular solve, over rows of tiles and along each.

    With few columns, an accelerator runs the inner loop over the whole row and masks it, which is cheaper than
    unrolling the outer loop.
    """
    if not (plan().avoid_waits and isinstance(count, int) and B.shape[1] <= _FEW_COLUMNS):
        return _outer_loop, lax.fori_loop

    def masked(start: Index, stop: Index, body: Callable[..., jax.Array], first: jax.Array) -> jax.Array:
        return lax.fori_loop(
            0, count, lambda k, r: jnp.where((start <= k) & (k < stop), body(k, r), r), first
        )

    return lax.fori_loop, masked


class Factor(Pytree):
    """L with L Lᵀ = A, stored as tiles (0, 0), (1, 0), (1, 1), (2, 0), …. It is NaN if A is not positive definite."""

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
        """Returns L⁻¹ B, by forward substitution."""
        if self.count == 1:
            return solve_triangular(self.tiles[0], B, lower=True)

        outer, inner = _solve_loops(self._in_use(), B)

        def row(i: Index, X: jax.Array) -> jax.Array:
            rest = inner(0, i, lambda k, r: r - matmul(_tile(self.tiles, i, k), pick(X, k)), pick(X, i))
            return place(X, i, _solve_diagonal(self.tiles, i, rest))

        return merge(outer(0, self._in_use(), row, split(B, self.size, zeros=True)), len(B))

    def solve(self, B: jax.Array) -> jax.Array:
        """Returns A⁻¹ B."""
        if self.count == 1:
            return cho_solve((self.tiles[0], True), B)

        count = self._in_use()
        outer, inner = _solve_loops(count, B)

        def row(step: Index, X: jax.Array) -> jax.Array:
            i = count - 1 - step
            rest = inner(
                i + 1, count, lambda k, r: r - matmul(pick(X, k).T, _tile(self.tiles, k, i)).T, pick(X, i)
            )
            return place(X, i, _solve_diagonal(self.tiles, i, rest, transposed=True))

        return merge(outer(0, count, row, split(self.whiten(B), self.size, zeros=True)), len(B))

    def padded(self, n: int) -> "Factor":
        """Returns the factor of the block-diagonal matrix diag(A, I) that has n rows."""
        size, old = tile_size(n), len(self.pivots)
        across, down = jnp.arange(size)[None], jnp.arange(size)[:, None]

        def tile(index: jax.Array) -> jax.Array:
            rows, columns = index[0] * size + down, index[1] * size + across
            kept = jnp.where(columns <= rows, self.tiles[self._places(rows, columns)], 0)
            return jnp.where(rows < old, kept, (rows == columns).astype(kept.dtype))

        tiles = lax.map(tile, jnp.asarray(np.transpose(np.tril_indices(-(-n // size)))))
        return Factor(tiles, jnp.pad(self.pivots, (0, n - old), constant_values=1))

    def with_rows(self, numbers: jax.Array, values: jax.Array) -> "Factor":
        """Returns the factor with these rows of L replaced. Row numbers past the end are ignored."""
        n = len(self.pivots)
        rows, columns = numbers[:, None], jnp.arange(n, dtype=numbers.dtype)[None]
        slots, down, across = self._places(rows, columns)
        slots = jnp.where((columns <= rows) & (rows < n), slots, len(self.tiles))
        pivots = self.pivots.at[numbers].set(values[jnp.arange(len(numbers)), numbers], mode="drop")
        return Factor(self.tiles.at[slots, down, across].set(values, mode="drop"), pivots)

    def _places(self, rows: jax.Array, columns: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return _slot(rows // self.size, columns // self.size), rows % self.size, columns % self.size

    def inverse(self) -> jax.Array:
        """Returns A⁻¹ as a matrix."""
        n = len(self.pivots)
        if self.count == 1 and plan().avoid_waits and n >= plan().factor_tile[0] // 2:
            return _inverse_by_strips(self.tiles[0])
        return self.solve(jnp.eye(n, dtype=self.tiles.dtype))

    def inverse_tiles(self) -> Callable[[Index, Index], jax.Array]:
        """Returns a function that gives tile (i, j ≤ i) of A⁻¹ = L⁻ᵀ L⁻¹. All tiles cost about 2n³/3 operations."""
        count, M = self.count, self._inverted()

        def entry(M: jax.Array, i: Index, j: Index) -> jax.Array:
            start = jnp.zeros(M.shape[1:], M.dtype)
            return lax.fori_loop(i, count, lambda k, t: t + matmul(_tile(M, k, i), _tile(M, k, j).T), start)

        if not plan().avoid_waits:
            return partial(entry, M)

        # The caller's i is traced, so its loop would have an unknown length. No later tile reads slot (i, j).
        def row(i: Index, M: jax.Array) -> jax.Array:
            return lax.fori_loop(0, i + 1, lambda j, M: place(M, _slot(i, j), entry(M, i, j)), M)

        return partial(_tile, _outer_loop(0, count, row, M))

    def _inverted(self) -> jax.Array:
        """Returns the tiles of L⁻¹, each transposed, since XLA's CPU products are slow for Aᵀ B."""
        count, identity = self.count, jnp.eye(self.size, dtype=self.tiles.dtype)

        # LAPACK's threads spin after each call and halve the speed of products, so its calls come first.
        def invert_diagonal(i: jax.Array, M: jax.Array) -> jax.Array:
            return place(M, _slot(i, i), _layout_barrier(_solve_diagonal(M, i, identity).T))

        def finish_row(k: Index, M: jax.Array) -> jax.Array:
            """Completes row k of L⁻¹, and eliminates it from the rows below."""

            def divide(j: jax.Array, M: jax.Array) -> jax.Array:
                return place(M, _slot(k, j), matmul(_tile(M, k, j), _tile(M, k, k)))

            def eliminate(i: jax.Array, M: jax.Array) -> jax.Array:
                def subtract(j: jax.Array, M: jax.Array) -> jax.Array:
                    so_far = jnp.where(j == k, 0, _tile(M, i, j))  # slot (i, k) still holds L's tile
                    return place(M, _slot(i, j), so_far - matmul(_tile(M, k, j), _tile(M, i, k).T))

                return lax.fori_loop(0, k + 1, subtract, M)

            return lax.fori_loop(k + 1, count, eliminate, lax.fori_loop(0, k, divide, M))

        return _outer_loop(0, count, finish_row, lax.fori_loop(0, count, invert_diagonal, self.tiles))


def _inverse_by_strips(L: jax.Array) -> jax.Array:
    """Returns (L Lᵀ)⁻¹ in 0.92 n³ operations, nearly all in large products. Solving against the identity takes 2n³."""
    n = len(L)
    strips = list(itertools.pairwise(np.unique(np.linspace(0, n, _TILES_A_SIDE + 1, dtype=int)).tolist()))

    def stacked(rows: list[jax.Array]) -> jax.Array:
        return jnp.concatenate([jnp.pad(row, ((0, 0), (0, n - row.shape[1]))) for row in rows])

    rows, rest = [], L[:, :0]
    for start, stop in strips:
        size = stop - start
        corner = solve_triangular(L[start:stop, start:stop], jnp.eye(size, dtype=L.dtype), lower=True)
        rows.append(jnp.hstack([matmul(corner, rest[:size]), corner]))
        rest = jnp.pad(rest[size:], ((0, 0), (0, size))) - matmul(L[stop:, start:stop], rows[-1])
    M = stacked(rows)
    lower = stacked([matmul(M[start:, start:stop].T, M[start:, :stop]) for start, stop in strips])
    return jnp.tril(lower) + jnp.tril(lower, -1).T


class _LeadingFactor(Factor):
    """Only the first `used` rows of tiles are filled, and a solve leaves the other rows as they are."""

    used: jax.Array

    def _in_use(self) -> jax.Array:
        return self.used


def cholesky(system: System) -> Factor:
    """Factorises the system, by one library call if it is small and otherwise by left-looking tiled Cholesky."""
    system = lax.stop_gradient(system)
    n, size = system.size, tile_size(system.size)
    if size == n:
        # The transpose is the same matrix, in the column order that LAPACK wants.
        L = lax.linalg.cholesky(system.dense().matrix().T, symmetrize_input=False)
        return Factor(L[None], jnp.diagonal(L))
    tile_at = system.tiles(size)
    shifts = jnp.pad(system.shift, (0, -n % size), constant_values=1).reshape(-1, size)
    count = system.tiles_in_use(size)
    if isinstance(count, int) and n <= plan().one_call_rows:
        return _by_one_call(tile_at, shifts, n)

    rows, columns = map(jnp.asarray, np.tril_indices(len(shifts)))

    def fill(slot: jax.Array, L: jax.Array) -> jax.Array:
        return place(L, slot, tile_at(pick(rows, slot), pick(columns, slot)))

    def column(j: Index, factor: Factor) -> Factor:
        def eliminate(i: jax.Array, L: jax.Array) -> jax.Array:
            rest = lax.fori_loop(
                0, j, lambda k, t: t - matmul(_tile(L, i, k), _tile(L, j, k).T), _tile(L, i, j)
            )
            return place(L, _slot(i, j), rest)

        def divide(i: jax.Array, L: jax.Array) -> jax.Array:
            tile = solve_triangular(diagonal, _layout_barrier(_tile(L, i, j)).T, lower=True).T
            return place(L, _slot(i, j), _layout_barrier(tile))

        L = lax.fori_loop(j, count, eliminate, factor.tiles)
        diagonal = lax.linalg.cholesky(
            add_to_diagonal(_layout_barrier(_tile(L, j, j)), pick(shifts, j)), symmetrize_input=False
        )
        L = lax.fori_loop(j + 1, count, divide, place(L, _slot(j, j), _layout_barrier(diagonal)))
        return Factor(L, place(factor.pivots, j, jnp.diagonal(diagonal)))

    tiles = lax.fori_loop(0, _slot(count, 0), fill, jnp.zeros((len(rows), size, size), shifts.dtype))
    factor = _outer_loop(0, count, column, Factor(tiles, shifts))
    parts = factor.tiles, merge(factor.pivots, n)
    return Factor(*parts) if isinstance(count, int) else _LeadingFactor(*parts, count)


def _by_one_call(tile_at: TileAt, shifts: jax.Array, n: int) -> Factor:
    """Factorises the whole matrix in one LAPACK call and cuts it into tiles, which briefly holds one more matrix.

    Between calls on single tiles, LAPACK's idle threads would spin and halve the speed of XLA's products.
    """
    count, size = shifts.shape
    numbers, (rows, columns) = np.arange(count), np.tril_indices(count)

    def transposed(index: tuple[jax.Array, jax.Array]) -> jax.Array:
        i, j = index
        return add_to_diagonal(tile_at(j, i), jnp.where(i == j, pick(shifts, i), 0))

    # LAPACK works by columns, and reads only these upper tiles. One gather each way makes no other copy.
    filled = lax.map(transposed, (jnp.asarray(rows), jnp.asarray(columns)))
    slots = _slot(np.maximum(numbers[None], numbers[:, None]), numbers[:, None])
    upper = filled[slots].swapaxes(1, 2).reshape(shifts.size, shifts.size)
    L = lax.linalg.cholesky(upper.T, symmetrize_input=False)
    tiles = L.reshape(count, size, count, size)[rows, :, columns, :]
    slots, within = _slot(numbers, numbers)[:, None], np.arange(size)[None]
    return Factor(tiles, merge(tiles[slots, within, within], n))
