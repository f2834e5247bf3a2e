"""The Matérn profiles as functions of s = r².

Autodiff through √s fails at coincident points. Each profile's derivative in s is written in terms of the
next rougher profile instead, which is exact there to every order that exists.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def _root(s: jax.Array) -> jax.Array:
    # Past the cap exp(−r) is zero, and an infinite r would make the product NaN.
    return jnp.sqrt(jnp.clip(s, 0, 1e6))


def _half(s: jax.Array) -> jax.Array:
    coincident = s <= 0
    return jnp.where(coincident, 1, jnp.exp(-_root(jnp.where(coincident, 1, s))))


@jax.custom_jvp
def _three_halves(s: jax.Array) -> jax.Array:
    r = _root(s)
    return (1 + r) * jnp.exp(-r)


@jax.custom_jvp
def _five_halves(s: jax.Array) -> jax.Array:
    r = _root(s)
    return (1 + r + r * r / 3) * jnp.exp(-r)


_three_halves.defjvps(lambda ds, value, s: -_half(s) / 2 * ds)
_five_halves.defjvps(lambda ds, value, s: -_three_halves(s) / 6 * ds)

PROFILES: dict[float, Callable[[jax.Array], jax.Array]] = {0.5: _half, 1.5: _three_halves, 2.5: _five_halves}
