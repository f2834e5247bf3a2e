"""Blocked, randomly pivoted Cholesky: S K S ≈ RᵀR from a few of its rows, and the preconditioner from it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, static, take
from jaxkern._base.tiles import balanced_tile_size, pick, place
from jaxkern._linalg.devices import SHARED, Devices
from jaxkern._linalg.systems import KernelSystem, scaled_block

# At most this many pivots are drawn at once. Larger blocks make faster products, but draw more near-duplicates.
_BLOCK = 128


class Pivoted(NamedTuple):
    R: jax.Array  # (rank, this device's rows), zero past the numerical rank
    pivots: jax.Array
    left: jax.Array  # the diagonal of S K S − RᵀR


def pivoted_cholesky(
    system: KernelSystem, rank: int, key: jax.Array, devices: Devices, enough: jax.Array | float
) -> Pivoted:
    """Draws pivots in proportion to the residual diagonal, until that is only rounding or sums to at most `enough`."""
    n, points = system.size, (system.rows, system.scale)
    size = balanced_tile_size(rank, min(_BLOCK, max(rank // 8, 1)))
    count = -(-rank // size)
    mine, real = devices.own(n)
    own = take(system.rows, mine), jnp.where(real, system.scale[mine], 0)
    diagonal = system.scale**2 * system.kernel._diagonal(system.rows)
    noise = 100 * float(jnp.finfo(diagonal.dtype).eps) * diagonal.max()

    def add_block(state: tuple[jax.Array, Pivoted]) -> tuple[jax.Array, Pivoted]:
        step, (R, pivots, left) = state
        draws = jax.random.exponential(jax.random.fold_in(key, step), (n,), left.dtype)
        chosen = lax.top_k(jnp.where(system.scale != 0, left / draws, -1), size)[1]
        local = chosen - mine[0]
        is_mine = (local >= 0) & (local < len(mine)) & real[0]

        def at_chosen(block: jax.Array) -> jax.Array:
            return devices.sum(jnp.where(is_mine[:, None], block[:, local].T, 0))

        def eliminate(index: jax.Array, rest: jax.Array) -> jax.Array:
            return rest - matmul(at_chosen(pick(R, index)), pick(R, index))

        rest = lax.fori_loop(
            jnp.int32(0), step, eliminate, scaled_block(system.kernel, take(points, chosen), own)
        )
        # A block may hold nearly equal rows, on which a plain Cholesky factorisation would fail.
        values, vectors = jnp.linalg.eigh(at_chosen(rest))
        inverse_roots = jnp.where(values > noise, lax.rsqrt(jnp.maximum(values, noise)), 0)
        block = matmul(inverse_roots[:, None] * vectors.T, rest)
        left = jnp.maximum(left - devices.join(jnp.sum(block**2, axis=0), n), 0).at[chosen].set(0)
        return step + 1, Pivoted(place(R, step, block), place(pivots, step, chosen), left)

    def unfinished(state: tuple[jax.Array, Pivoted]) -> jax.Array:
        return (state[0] < count) & (state[1].left.max() > noise) & (state[1].left.sum() > enough)

    # The barrier stops XLA from folding unit weights at compile time, which takes seconds for many rows.
    first = jnp.full((count, size), jnp.argmax(lax.optimization_barrier(system.scale) != 0), jnp.int32)
    start = Pivoted(jnp.zeros((count, size, len(mine)), diagonal.dtype), first, diagonal)
    R, pivots, left = lax.while_loop(unfinished, add_block, (jnp.int32(0), start))[1]
    return Pivoted(R.reshape(count * size, -1), pivots.ravel()[:rank], left)


class LowRank(Pytree):
    """The preconditioner P = RᵀR + diag(shift), inverted by the Woodbury identity. Only R's columns are sharded."""

    R: jax.Array
    core: jax.Array  # L⁻¹, where L Lᵀ = I + R diag(shift)⁻¹ Rᵀ
    shift: jax.Array
    devices: Devices = static()

    @jax.jit
    def solve(self, V: jax.Array) -> jax.Array:
        def explained(R: jax.Array, core: jax.Array, V: jax.Array) -> jax.Array:
            reduced = self.devices.sum(matmul(R, V[self.devices.own(len(V))[0]]))
            return self.devices.join(matmul(matmul(matmul(core, reduced).T, core), R).T, len(V))

        V = V / self.shift[:, None]
        run = self.devices.run(explained, (self.devices.by_columns, SHARED, SHARED))
        return V - run(self.R, self.core, V) / self.shift[:, None]

    def log_determinant(self) -> jax.Array:
        return jnp.log(self.shift).sum() - 2 * jnp.log(jnp.diagonal(self.core)).sum()

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """Returns `count` random columns whose covariance is P."""
        n, dtype, keys = len(self.shift), self.shift.dtype, jax.random.split(key)
        run = self.devices.run(
            lambda R, signs: self.devices.join(matmul(signs, R).T, n), (self.devices.by_columns, SHARED)
        )
        low = run(self.R, jax.random.rademacher(keys[0], (count, len(self.core)), dtype))
        return low + jnp.sqrt(self.shift)[:, None] * jax.random.rademacher(keys[1], (n, count), dtype)


@partial(jax.jit, static_argnums=(1, 3))
def low_rank(system: KernelSystem, rank: int, key: jax.Array, devices: Devices) -> LowRank:
    """Builds the system's preconditioner from a pivoted Cholesky factorisation of about this rank."""

    def build(system: KernelSystem, key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        active = system.scale != 0
        lam = jnp.max(jnp.where(active, system.shift, 0))
        R, _, left = pivoted_cholesky(system, min(rank, system.size), key, devices, lam)
        inner = devices.sum(matmul(R, R.T))
        # What R misses acts as more noise. The floor keeps P⁻¹ positive definite in spite of rounding.
        floor = 30 * float(jnp.finfo(lam.dtype).eps) * jnp.abs(inner).sum(axis=1).max()
        shift = jnp.maximum(lam + left.sum() / jnp.maximum(active.sum(), 1).astype(lam.dtype) / 2, floor)
        shift = jnp.where(shift > 0, shift, 1)
        identity = jnp.eye(len(inner), dtype=lam.dtype)
        core = solve_triangular(lax.linalg.cholesky(identity + inner / shift), identity, lower=True)
        return R, core, jnp.where(active, shift, system.shift)

    run = devices.run(build, outputs=(devices.by_columns, SHARED, SHARED))
    R, core, shift = run(lax.stop_gradient(system), key)
    return LowRank(R, core, shift, devices)
