"""The Matérn profiles as functions of s = r².

Autodiff through √s fails at coincident points. Each profile's derivative in s is written in terms of the
next rougher profile instead, which is exact there to every order that exists.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def value(nu: float, s: jax.Array) -> jax.Array:
    # Past the cap exp(−r) is zero, and an infinite r would make the product NaN.
    r = jnp.sqrt(jnp.clip(s, 0, 1e6))
    if nu == 0.5:
        return jnp.exp(-r)
    return (1 + r if nu == 1.5 else 1 + r + r * r * (1 / 3)) * jnp.exp(-r)


def _half(s: jax.Array) -> jax.Array:
    coincident = s <= 0
    return jnp.where(coincident, 1, value(0.5, jnp.where(coincident, 1, s)))


@jax.custom_jvp
def _three_halves(s: jax.Array) -> jax.Array:
    return value(1.5, s)


@jax.custom_jvp
def _five_halves(s: jax.Array) -> jax.Array:
    return value(2.5, s)


_three_halves.defjvps(lambda ds, _, s: -_half(s) / 2 * ds)
_five_halves.defjvps(lambda ds, _, s: -_three_halves(s) / 6 * ds)

PROFILES: dict[float, Callable[[jax.Array], jax.Array]] = {0.5: _half, 1.5: _three_halves, 2.5: _five_halves}
