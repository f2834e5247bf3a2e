"""Makes a user's profile safe at s = 0, where one that takes a root of s has no derivative."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

Profile = Callable[[jax.Array], jax.Array]

_NEXT_TO_ZERO = 1e-30  # float32 holds it, and the derivative of its root
# Over a step the size of a matrix product's rounding in s, a gentle profile changes by at most so many steps.
_STEEPEST = 30


def guarded(profile: Profile, s: jax.Array) -> jax.Array:
    """`profile` at each entry of s. If its slope at zero is not finite, the slope just beside zero stands in.

    At coincident points s itself has slope zero, so the chain rule needs only a finite number there.
    """
    s = s - lax.stop_gradient(jnp.minimum(s, 0))  # rounding in a matrix product can leave s below zero
    zero, beside, near = (jnp.asarray(at, s.dtype) for at in (0, _NEXT_TO_ZERO, jnp.finfo(s.dtype).eps))
    slope = lambda at: lax.stop_gradient(jax.jvp(profile, (at,), (jnp.ones_like(at),))[1])  # noqa: E731
    singular = (s == 0) & ~jnp.isfinite(slope(zero))
    limit = profile(beside) + lax.stop_gradient(profile(zero) - profile(beside)) + slope(near) * s
    return jnp.where(singular, limit, jnp.vectorize(profile)(jnp.where(singular, 1, s)))


def is_gentle(profile: Profile, dtype: DTypeLike) -> jax.Array:
    """False for a profile such as exp(−√s), which would turn an error of ε in s into √ε."""
    step = 100 * jnp.asarray(jnp.finfo(dtype).eps, dtype)
    top, below = lax.stop_gradient((profile(0 * step), profile(step)))
    return jnp.abs(top - below) <= _STEEPEST * step * jnp.abs(top)
