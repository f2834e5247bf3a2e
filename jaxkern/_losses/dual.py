"""The dual of a loss with kinks, and sequential minimal optimisation (SMO) on it.

The problem is to minimise ½ αᵀKα − Σ (targetᵢ αᵢ − ε |αᵢ|) in a box, with Σα = 0 if there is an intercept. A `gradient`
is that of the smooth part, Kα − target. A row is free if its α is off the bounds and off the kink at zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import take
from jaxkern._base.reductions import typical_size
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.saddle import Pair
from jaxkern._linalg.systems import KernelSystem

_BLOCK = 256  # rows in a working set, few enough that their kernel matrix fits a CPU's cache


class DualProblem(NamedTuple):
    """The dual's linear terms and bounds. Each field has an entry for each row."""

    target: jax.Array
    epsilon: jax.Array
    lower: jax.Array
    upper: jax.Array

    def free(self, alpha: jax.Array) -> jax.Array:
        return (alpha > self.lower) & (alpha < self.upper) & ((alpha != 0) | (self.epsilon == 0))

    def bound_at(self, alpha: jax.Array, residual: jax.Array) -> jax.Array:
        """Returns the bound, or zero, on which each α that is not free lies. It carries the bounds' derivatives.

        A masked row's box is a point, so its residual y − f − b says which bound its α would follow.
        """
        side = jnp.where(
            self.lower < self.upper, alpha, jnp.where(jnp.abs(residual) > self.epsilon, residual, 0)
        )
        return jnp.where(side > 0, self.upper, jnp.where(side < 0, self.lower, 0))

    def piece(self, alpha: jax.Array) -> Pair:
        """Returns the least and the greatest value that each α can reach without crossing a bound or the kink."""
        kinked = self.epsilon > 0
        return jnp.where(kinked & (alpha > 0), 0, self.lower), jnp.where(kinked & (alpha < 0), 0, self.upper)

    def one_sided_derivatives(self, alpha: jax.Array, gradient: jax.Array) -> Pair:
        """Returns the dual's right and left derivatives in each α. They are infinite where a bound stops that move."""
        right = gradient + jnp.where(alpha >= 0, self.epsilon, -self.epsilon)
        left = gradient + jnp.where(alpha > 0, self.epsilon, -self.epsilon)
        return jnp.where(alpha < self.upper, right, jnp.inf), jnp.where(alpha > self.lower, left, -jnp.inf)

    def violation(self, alpha: jax.Array, gradient: jax.Array, intercept: bool) -> jax.Array:
        """Returns the violation of the KKT conditions, which put −b between each row's left and right derivative."""
        right, left = self.one_sided_derivatives(alpha, gradient)
        gap = (
            left.max() - right.min()
            if intercept
            else jnp.maximum(left.max(), 0) - jnp.minimum(right.min(), 0)
        )
        return jnp.where(jnp.isfinite(gradient).all(), jnp.maximum(gap, 0), jnp.nan)

    def intercept(self, alpha: jax.Array, gradient: jax.Array) -> jax.Array:
        """Returns the mean intercept that the free rows imply. With none, it is the middle of the optimal range."""
        free, (right, left) = self.free(alpha), self.one_sided_derivatives(alpha, gradient)
        on_kink = jnp.sum(jnp.where(free, right, 0)) / jnp.maximum(free.sum(dtype=right.dtype), 1)
        high, low = right.min(), left.max()
        middle = jnp.where(high == jnp.inf, low, jnp.where(low == -jnp.inf, high, (high + low) / 2))
        return -jnp.where(free.any(), on_kink, middle)

    def gap(self, alpha: jax.Array, residual: jax.Array) -> jax.Array:
        """Returns the duality gap over λ: the sum over rows of the loss at y − f − b, less its lower bound from α."""
        self, residual = lax.stop_gradient((self, residual))
        low, high, found = (a * residual - self.epsilon * jnp.abs(a) for a in (self.lower, self.upper, alpha))
        return jnp.sum(jnp.maximum(jnp.maximum(low, high), 0) - found)

    def unit(self, largest_kernel_value: jax.Array) -> jax.Array:
        """Returns the scale by which violations are measured, which is a typical target's size."""
        unit = typical_size(self.target[:, None], self.lower < self.upper)[0]
        # If the targets are nearly all equal, an outlier could be the median of the rest. So a bound on f caps it.
        reach = jnp.sum(self.upper - self.lower) * largest_kernel_value
        return jnp.minimum(jnp.where(unit > 0, unit, 1), jnp.where(reach > 0, reach, 1))


def _solve_block(
    box: DualProblem, K: jax.Array, alpha: jax.Array, gradient: jax.Array, tol: jax.Array
) -> jax.Array:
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


def smo_descend(
    system: KernelSystem,
    box: DualProblem,
    alpha: jax.Array,
    gradient: jax.Array,
    intercept: bool,
    tol: jax.Array,
    most: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Runs SMO until the violation is at most `tol`, or for `most` blocks. Returns α and the number of blocks.

    It never holds K.
    """
    n, k = len(alpha), system.kernel
    size = min(n, _BLOCK)
    # With no intercept, a spare α that costs nothing and has no bounds absorbs Σα.
    reach = 0.0 if intercept else jnp.inf
    spare = 0.0, 0.0, -reach, reach

    def choose(alpha: jax.Array, gradient: jax.Array, last: jax.Array) -> jax.Array:
        """Returns the next working set: the worst rows on each side, and half of the last set, to stop zigzags."""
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
        block = DualProblem(
            *(jnp.append(part[chosen], extra) for part, extra in zip(box, spare, strict=True))
        )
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
