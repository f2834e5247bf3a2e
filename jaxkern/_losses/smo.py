"""Sequential minimal optimisation of the dual of a loss with kinks, a block of rows at a time.

The dual is to minimise ½ αᵀKα − Σ (targetᵢ αᵢ − ε |αᵢ|) within a box, with Σα = 0 if there is an intercept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.systems import KernelSystem
from jaxkern._pytree import take

_BLOCK = 256


class Box(NamedTuple):
    """Each field has an entry a row."""

    target: jax.Array
    epsilon: jax.Array
    lower: jax.Array
    upper: jax.Array

    def prices(self, alpha: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The cost of raising each α and the gain of lowering it. At the optimum no gain exceeds a cost."""
        cost = gradient + jnp.where(alpha >= 0, self.epsilon, -self.epsilon)
        gain = gradient + jnp.where(alpha > 0, self.epsilon, -self.epsilon)
        return jnp.where(alpha < self.upper, cost, jnp.inf), jnp.where(alpha > self.lower, gain, -jnp.inf)

    def piece(self, alpha: jax.Array) -> tuple[jax.Array, jax.Array]:
        """How far down and up each α can go before it meets a bound or the kink at zero."""
        kinked = self.epsilon > 0
        return jnp.where(kinked & (alpha > 0), 0, self.lower), jnp.where(kinked & (alpha < 0), 0, self.upper)

    def violation(self, alpha: jax.Array, gradient: jax.Array, intercept: bool) -> jax.Array:
        cost, gain = self.prices(alpha, gradient)
        gap = (
            gain.max() - cost.min() if intercept else jnp.maximum(gain.max(), 0) - jnp.minimum(cost.min(), 0)
        )
        return jnp.where(jnp.isfinite(gradient).all(), jnp.maximum(gap, 0), jnp.nan)


def _solve_block(box: Box, K: jax.Array, alpha: jax.Array, gradient: jax.Array, tol: jax.Array) -> jax.Array:
    """Moves the best pair of α at a time, until the block's violation is a tenth of what it was."""
    diagonal, index = jnp.diagonal(K), jnp.arange(len(K))
    least = float(jnp.finfo(K.dtype).eps) * diagonal.max() + 1e-30
    enough = jnp.maximum(box.violation(alpha, gradient, True) / 10, tol / 2)

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        alpha, gradient, _, steps = state
        cost, gain = box.prices(alpha, gradient)
        i = jnp.argmin(cost)
        profit = jnp.maximum(gain - cost[i], 0)
        stiffness = jnp.maximum(diagonal[i] + diagonal - 2 * K[i], least)
        j = jnp.argmax(profit * lax.rsqrt(stiffness))
        floors, ceilings = box.piece(alpha)
        room_up, room_down = ceilings[i] - alpha[i], alpha[j] - floors[j]
        move = jnp.minimum(profit[j] / stiffness[j], jnp.minimum(room_up, room_down))
        raised, lowered = (
            jnp.where(move == room_up, ceilings, alpha + move),
            jnp.where(move == room_down, floors, alpha - move),
        )
        alpha = jnp.where(index == i, raised, jnp.where(index == j, lowered, alpha))
        return alpha, gradient + move * (K[i] - K[j]), profit.max(), steps + 1

    start: tuple = alpha, gradient, jnp.full_like(enough, jnp.inf), 0
    return lax.while_loop(lambda state: (state[2] > enough) & (state[3] < 8 * _BLOCK), step, start)[0]


def descend(
    system: KernelSystem,
    box: Box,
    alpha: jax.Array,
    gradient: jax.Array,
    intercept: bool,
    tol: jax.Array,
    most: int,
) -> tuple[jax.Array, jax.Array]:
    """α with a violation of at most `tol`, or after `most` blocks, and the number of blocks. K is never held."""
    n, k = len(alpha), system.kernel
    size = min(n, _BLOCK)
    # With no intercept, a spare α that costs nothing and has no bounds absorbs Σα.
    reach = 0.0 if intercept else jnp.inf
    spare = 0.0, 0.0, -reach, reach

    def choose(alpha: jax.Array, gradient: jax.Array, last: jax.Array) -> jax.Array:
        """The worst rows on each side, and the newer half of the last block, which stops zigzags."""
        if size == n:
            return last
        cost, gain = box.prices(alpha, gradient)
        chosen = last[size // 2 :]
        for score in (gain.max() - cost, gain - cost.min()):
            score = (
                jnp.clip(jnp.nan_to_num(score / tol), -1e30, 1e30)
                .astype(jnp.float32)
                .at[chosen]
                .set(-jnp.inf)
            )
            chosen = jnp.concatenate([chosen, lax.top_k(score, size // 4)[1]])
        return chosen

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        alpha, gradient, last, steps = state
        chosen = choose(alpha, gradient, last)
        rows = take(system.rows, chosen)
        block = Box(*(jnp.append(part[chosen], extra) for part, extra in zip(box, spare, strict=True)))
        K = jnp.pad(kernel_matrix(k, rows, rows), (0, 1))
        new = _solve_block(block, K, jnp.pad(alpha[chosen], (0, 1)), jnp.pad(gradient[chosen], (0, 1)), tol)[
            :-1
        ]
        change = kernel_product(k, system.rows, rows, (new - alpha[chosen])[:, None])[:, 0]
        return alpha.at[chosen].set(new), gradient + change, chosen, steps + 1

    start: tuple = alpha, gradient, jnp.arange(size, dtype=jnp.int32), jnp.int32(0)
    alpha, _, _, steps = lax.while_loop(
        lambda state: (box.violation(state[0], state[1], intercept) > tol) & (state[3] < most), step, start
    )
    return alpha, steps
