"""A line search that reads only slopes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

_MOST_TRIES = 80  # enough to shrink a step by 4⁴⁰, and then to bisect it to rounding


def step_length(
    slope: Callable[[jax.Array], jax.Array], first: jax.Array, longest: jax.Array | float = jnp.inf
) -> jax.Array:
    """The step at which a convex function's slope, `first` at zero, has fallen to a twentieth. It tries 1 first.

    It doubles the step only up to `longest`.
    Slopes stay accurate near the optimum, where differences of values are lost to rounding.
    """

    def narrow(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        length, low, high, _, tries = state
        found = slope(length)
        # Accept a step past the minimum only if the function fell: a slight rise over a long way can undo the fall.
        done = (jnp.abs(found) <= -first / 20) & ((found <= 0) | (slope(length / 2) + found < 0))
        done |= (found < 0) & (high == jnp.inf) & (2 * length > longest)
        low, high = jnp.where(found < 0, length, low), jnp.where(found < 0, high, length)  # NaN is too far
        between = jnp.where(high == jnp.inf, 2 * low, jnp.where(low == 0, high / 4, (low + high) / 2))
        return jnp.where(done, length, between), low, high, done, tries + 1

    start: tuple = jnp.ones_like(first), jnp.zeros_like(first), jnp.full_like(first, jnp.inf), ~(first < 0), 0
    length, low, _, done, _ = lax.while_loop(
        lambda state: ~state[3] & (state[4] < _MOST_TRIES), narrow, start
    )
    return jnp.where(done, length, low)
