"""The least jitter on a tenfold ladder for which a factor or a fit succeeds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.info import Info
from jaxkern._base.pytree import Tree, Value

_CENTERS_MOST_JITTER = (
    2e-3  # of the diagonal. A matrix that needs more is no kernel's, and its fit is refused
)


def climb(
    attempt: Callable[[jax.Array], tuple[Value, jax.Array]],
    first: jax.Array,
    second: jax.Array,
    enough: jax.Array | float,
) -> tuple[jax.Array, Value]:
    """Tries the jitters `first`, `second`, ten times that, and so on, up to the first that is at least `enough`.

    `attempt` gives a result and whether it is good. Returns the last jitter tried, with its result.
    """
    State = tuple[
        jax.Array, jax.Array, Tree, jax.Array
    ]  # the last jitter, the next, the result, and whether it is good

    def step(state: State) -> State:
        jitter = state[1]
        return jitter, jnp.maximum(10 * jitter, second), *attempt(jitter)

    attempt = jax.jit(attempt)  # so that its shape and its loop share one trace
    start: Tree = -jnp.ones_like(first), first, *jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, first))
    jitter, _, result, _ = lax.while_loop(lambda state: ~state[3] & (state[0] < enough), step, start)
    return jitter, result


def jitter_for_centers(
    factorise: Callable[[jax.Array], tuple[Value, jax.Array]], count: int, dtype: DTypeLike
) -> tuple[jax.Array, Value]:
    """For the Gram matrix of so many centres, as a share of its diagonal. It starts at ten times the factor's rounding."""
    first = jnp.asarray(10 * float(jnp.finfo(dtype).eps) * count**0.5, dtype)
    return climb(factorise, first, 10 * first, _CENTERS_MOST_JITTER)


def least_jitter(option: float | str) -> float:
    return 0.0 if isinstance(option, str) else option


def with_jitter(
    option: float | str,
    attempt: Callable[[Tree, jax.Array], tuple[Value, Info]],
    inputs: Tree,
    lam: jax.Array,
    kernel_scale: Callable[[], jax.Array],
) -> tuple[Value, Info]:
    """`attempt(inputs, lam + jitter)`. "auto" takes the least jitter on a tenfold ladder for which that is `ok`."""
    if not option:
        return attempt(inputs, lam)
    if option == "auto":
        # The search is outside the derivative, where a failed factor would leave NaN in the gradient.
        frozen, given, scale = lax.stop_gradient((inputs, lam, kernel_scale()))
        least = 10 * jnp.finfo(scale.dtype).eps * scale
        works = lambda jitter: (None, attempt(frozen, given + jitter)[1].ok)  # noqa: E731
        jitter = climb(works, jnp.zeros_like(scale), least, scale)[0]
    else:
        jitter = jnp.asarray(option, lam.dtype)
    result, info = attempt(inputs, lam + jitter)
    return result, info._replace(jitter=jitter)
