"""A check on any result that has no `info`, such as a gradient."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxkern._base.platform import rounding_differently
from jaxkern._base.pytree import is_float

Result = TypeVar("Result")


def rounding_error(fn: Callable[..., Result], *arguments: object) -> tuple[Result, jax.Array]:
    """`fn(*arguments)`, and an estimate of the relative error that the fits inside it leave in that result.

    It calls `fn` a second time, with fits that round differently, stop later and take another jitter. So it
    costs one more call, and works under `jit`. The estimate is usually within a few times the true error.

    Args:
        fn: any function that calls this library and returns a pytree of arrays, such as `jax.grad(loss)`.
        *arguments: what to call it with.

    Returns:
        The result, and a scalar: the norm of the two results' difference over the first's, in the worst array.

    Raises:
        ValueError: if the result holds no floats.

    >>> x = np.linspace(0.0, 6.0, 50)
    >>> slopes = jax.grad(lambda y: jk.fit(jk.RBF(), x, y, lam=0.1)([2.0])[0])
    >>> gradient, error = jk.rounding_error(slopes, np.sin(x))
    >>> bool(error < 1e-3)
    True
    """
    result = fn(*arguments)
    with rounding_differently(True):
        other = fn(*arguments)

    def distance(first: jax.Array, second: jax.Array) -> jax.Array:
        gap = jnp.linalg.norm(jnp.ravel(first - second))
        return jnp.where(gap == 0, 0, gap / jnp.linalg.norm(jnp.ravel(first))).astype(float)

    pairs = zip(jax.tree.leaves(result), jax.tree.leaves(other), strict=True)
    errors = [distance(first, second) for first, second in pairs if is_float(first)]
    if not errors:
        raise ValueError("fn returned no array of floats, so there is nothing to compare.")
    return result, jnp.nan_to_num(jnp.stack(errors), nan=jnp.inf, posinf=jnp.inf).max()
