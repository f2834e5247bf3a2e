"""Gives the minimum that a search found its derivative in the data, by the implicit function theorem."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import nan_derivatives_unless
from jaxkern._base.platform import matmul
from jaxkern._host.compiling import compiled
from jaxkern._linalg.implicit import implicit_root
from jaxkern._tuning.search import Objective


def _gradient(position: jax.Array, objective: Objective) -> jax.Array:
    return jax.grad(objective)(position)


def _inverse_hessian(position: jax.Array, objective: Objective) -> Callable[[jax.Array], jax.Array]:
    """Returns a product with the Hessian's pseudo-inverse, so that a parameter with no effect does not move."""
    _, times = jax.linearize(partial(_gradient, objective=objective), position)
    hessian = lax.map(times, jnp.eye(len(position), dtype=position.dtype))
    values, vectors = jnp.linalg.eigh(hessian)
    gains = jnp.where(jnp.abs(values) > 1e-5 * jnp.abs(values).max(), 1 / values, 0)
    return partial(matmul, matmul(vectors * gains[None], vectors.T))


@compiled
def at_minimum(objective: Objective, position: jax.Array, converged: jax.Array) -> jax.Array:
    """Returns the position, with the derivative in the objective's data that keeps it a minimum."""
    if not position.size:
        return position
    return nan_derivatives_unless(converged, implicit_root(_gradient, _inverse_hessian, position, objective))
