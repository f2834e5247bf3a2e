"""Finds the least jitter for which a factorisation or a fit succeeds, by raising it tenfold at each try."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.info import Info
from jaxkern._base.pytree import Tree, Value

# The search for the centres' jitter ends at this share of the diagonal, which is far more than rounding explains.
# A matrix that needs more is not positive semidefinite, and its fit is refused.
_CENTERS_MOST_JITTER = 2e-3


def jitter_search(
    attempt: Callable[[jax.Array], tuple[Value, jax.Array]],
    first: jax.Array,
    second: jax.Array,
    enough: jax.Array | float,
) -> tuple[jax.Array, Value]:
    """Tries the jitters `first`, `second`, ten times that, and so on, up to the first that is at least `enough`.

    `attempt` gives a result and whether it is good. Returns the last jitter tried, with its result.
    """
    # The state is the last jitter, the next jitter, the last result, and whether that was good.
    State = tuple[jax.Array, jax.Array, Tree, jax.Array]

    def step(state: State) -> State:
        jitter = state[1]
        return jitter, jnp.maximum(10 * jitter, second), *attempt(jitter)

    attempt = jax.jit(attempt)  # so that `eval_shape` and the loop share one trace
    start: Tree = -jnp.ones_like(first), first, *jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, first))
    jitter, _, result, _ = lax.while_loop(
        lambda state: ~state[3] & ((state[0] < 0) | (state[0] < enough)), step, start
    )
    return jitter, result


def jitter_for_centers(
    factorise: Callable[[jax.Array], tuple[Value, jax.Array]], count: int, dtype: DTypeLike
) -> tuple[jax.Array, Value]:
    """Returns the least jitter that lets the Gram matrix of `count` centres factorise, and the factor.

    The jitter is a share of the diagonal. It starts at 10 ε √count, which is ten times the factor's rounding error.
    """
    first = jnp.asarray(10 * float(jnp.finfo(dtype).eps) * count**0.5, dtype)
    return jitter_search(factorise, first, 10 * first, _CENTERS_MOST_JITTER)


def least_jitter(option: float | str) -> float:
    """Returns the jitter that a solver's option is sure to add, which is zero for "auto"."""
    return 0.0 if isinstance(option, str) else option


def with_jitter(
    option: float | str,
    attempt: Callable[[Tree, jax.Array], tuple[Value, Info]],
    inputs: Tree,
    lam: jax.Array,
    kernel_scale: Callable[[], jax.Array],
) -> tuple[Value, Info]:
    """Returns `attempt(inputs, lam + jitter)`. The option "auto" searches for the least jitter that is `ok`."""
    if not option:
        return attempt(inputs, lam)
    if option == "auto":
        # The search is outside the derivative, where a failed factor would leave NaN in the gradient.
        frozen, given, scale = lax.stop_gradient((inputs, lam, kernel_scale()))
        least = 10 * jnp.finfo(scale.dtype).eps * scale
        works = lambda jitter: (None, attempt(frozen, given + jitter)[1].ok)  # noqa: E731
        jitter = jitter_search(works, jnp.zeros_like(scale), least, scale)[0]
    else:
        jitter = jnp.asarray(option, lam.dtype)
    result, info = attempt(inputs, lam + jitter)
    return result, info._replace(jitter=jitter)
