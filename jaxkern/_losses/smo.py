"""Sequential minimal optimisation (SMO) of the dual of a loss with kinks, a block of rows at a time."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import take
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.systems import KernelSystem
from jaxkern._losses.dual import Box

_BLOCK = 256  # rows in a working set, whose kernel matrix then fits a CPU's cache


def _solve_block(box: Box, K: jax.Array, alpha: jax.Array, gradient: jax.Array, tol: jax.Array) -> jax.Array:
    """Moves the best pair of α at a time, until the block's violation is a tenth of what it was."""
    diagonal, index = jnp.diagonal(K), jnp.arange(len(K))
    least = float(jnp.finfo(K.dtype).eps) * diagonal.max() + 1e-30
    enough = jnp.maximum(box.violation(alpha, gradient, True) / 10, tol / 2)

    def step(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        alpha, gradient, _, steps = state
        right, left = box.one_sided_derivatives(alpha, gradient)
        i = jnp.argmin(right)
        violation = jnp.maximum(left - right[i], 0)
        curvature = jnp.maximum(diagonal[i] + diagonal - 2 * K[i], least)
        j = jnp.argmax(violation * lax.rsqrt(curvature))
        floors, ceilings = box.piece(alpha)
        room_up, room_down = ceilings[i] - alpha[i], alpha[j] - floors[j]
        move = jnp.minimum(violation[j] / curvature[j], jnp.minimum(room_up, room_down))
        raised, lowered = (
            jnp.where(move == room_up, ceilings, alpha + move),
            jnp.where(move == room_down, floors, alpha - move),
        )
        alpha = jnp.where(index == i, raised, jnp.where(index == j, lowered, alpha))
        return alpha, gradient + move * (K[i] - K[j]), violation.max(), steps + 1

    start: tuple = alpha, gradient, jnp.full_like(enough, jnp.inf), 0
    return lax.while_loop(lambda state: (state[2] > enough) & (state[3] < 8 * _BLOCK), step, start)[0]


def descend(
    system: KernelSystem,
    box: Box,
    alpha: jax.Array,
    gradient: jax.Array,
    intercept: bool,
    tol: jax.Array,
    most: jax.Array,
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
        right, left = box.one_sided_derivatives(alpha, gradient)
        chosen = last[size // 2 :]
        for score in (left.max() - right, left - right.min()):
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
