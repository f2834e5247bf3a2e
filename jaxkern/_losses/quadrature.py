"""Integrals and roots in one variable, by rules of a fixed size. Each function is for one number, and is vmapped."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

Function = Callable[[jax.Array], jax.Array]

# A standard normal density is negligible past this. The panels between these edges resolve it.
REACH = 9.0
NORMAL_EDGES = np.array([-REACH, -5, -3, -1.5, 0, 1.5, 3, 5, REACH])
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)  # in each panel
_PANELS = 10  # on each side of a peak
_NEGLIGIBLE = 50.0  # a node this far below the highest, in logarithms, adds nothing


def edges_around(peak: jax.Array, width: jax.Array, reach: float) -> jax.Array:
    """Returns the edges of panels that grow geometrically on each side of a peak, from half its width to `reach`."""
    finest = jnp.clip(jnp.nan_to_num(width, nan=1.0) / 2, 1e-12, 0.5)
    offsets = finest * (reach / finest) ** jnp.linspace(0, 1, _PANELS, dtype=peak.dtype)
    return jnp.concatenate([peak - offsets, peak[None], peak + offsets])


def log_integral(log_fn: Function, *edges: jax.Array) -> jax.Array:
    """Returns log ∫ exp(`log_fn`), by Gauss–Legendre panels between all the edges. The nodes have no derivative."""
    ends = lax.stop_gradient(jnp.sort(jnp.concatenate(edges)))
    middle, half = (ends[1:] + ends[:-1])[:, None] / 2, jnp.diff(ends)[:, None] / 2
    nodes = (middle + half * jnp.asarray(_NODES, ends.dtype)[None]).ravel()
    log_weights = jnp.log(half * jnp.asarray(_WEIGHTS, ends.dtype)[None]).ravel()
    # Far out, the function may overflow. Such nodes are moved, or their derivatives would be NaN.
    terms = lax.stop_gradient(log_fn(nodes)) + log_weights
    best = jnp.nanargmax(terms)
    is_negligible = ~(terms > terms[best] - _NEGLIGIBLE)
    values = log_fn(jnp.where(is_negligible, nodes[best], nodes))
    return logsumexp(values + jnp.where(is_negligible, -jnp.inf, log_weights))


def crossing(fn: Function, lowest: jax.Array, highest: jax.Array) -> jax.Array:
    """Returns a point at which `fn` rises through zero, by bisection. It has no derivative."""

    def halve(_: int, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (ends[0] + ends[1]) / 2
        is_below = lax.stop_gradient(fn(middle)) < 0
        return jnp.where(is_below, middle, ends[0]), jnp.where(is_below, ends[1], middle)

    steps = int(jnp.finfo(lowest.dtype).nmant)
    return lax.fori_loop(0, steps, halve, lax.stop_gradient((lowest, highest)))[1]


def root(fn: Function, lowest: jax.Array, highest: jax.Array) -> jax.Array:
    """Acts as `crossing`, with derivatives by the implicit function theorem."""
    return lax.custom_root(
        fn, lowest, lambda fn, _: crossing(fn, lowest, highest), lambda slope, y: y / slope(jnp.ones_like(y))
    )
