"""The square root of a covariance matrix that may be singular or have repeated eigenvalues."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul


def _spectrum(C: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(C))
    return jnp.sqrt(jnp.maximum(values, 0)), vectors


@jax.custom_jvp
def symmetric_root(C: jax.Array) -> jax.Array:
    roots, vectors = _spectrum(C)
    return matmul(vectors * roots[None], vectors.T)


@symmetric_root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Solves S dS + dS S = dC. The derivative of `eigh` itself divides by gaps between eigenvalues."""
    root = symmetric_root(*primals)
    roots, vectors = _spectrum(*primals)
    sums = roots[:, None] + roots[None, :]
    resolved = sums > jnp.sqrt(jnp.finfo(sums.dtype).eps) * roots[-1]
    gains = jnp.where(resolved, 1 / jnp.where(resolved, sums, 1), 0)

    def solve(_: object, change: jax.Array) -> jax.Array:
        return matmul(matmul(vectors, gains * matmul(matmul(vectors.T, change), vectors)), vectors.T)

    return root, lax.custom_linear_solve(
        lambda dS: matmul(root, dS) + matmul(dS, root), tangents[0], solve, symmetric=True
    )
