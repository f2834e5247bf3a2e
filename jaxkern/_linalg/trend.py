"""Fits a linear trend T b, which is not penalised, by generalised least squares.

T has a row for each observation and a column for each term, and the intercept is one such column. Its columns are
solved for beside the targets', as more right-hand sides. The offsets b have shape (terms, targets).
"""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from jaxkern._base.platform import matmul


def with_trend(Y: jax.Array, T: jax.Array | None) -> jax.Array:
    return Y if T is None else jnp.hstack([Y, T])


def cross_products(T: jax.Array, V: jax.Array) -> jax.Array:
    """Returns Tᵀ V. For one term it is a sum, which XLA adds in a tree, and which rounds less than a product."""
    return jnp.sum(T * V, axis=0, keepdims=True) if T.shape[1] == 1 else matmul(T.T, V)


def solve_terms(G: jax.Array, B: jax.Array) -> jax.Array:
    """Returns G⁻¹ B, for the small Gram matrix G of the terms. A term that no row observes gets zero."""
    if len(G) == 1:  # a division compiles faster than a factorisation
        return B / jnp.where(G == 0, jnp.inf, G)
    unseen = jnp.diagonal(G) == 0
    root = jnp.linalg.cholesky(G + jnp.diag(unseen.astype(G.dtype)))
    return cho_solve((root, True), jnp.where(unseen[:, None], 0, B))


def regression(T: jax.Array, V: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Returns the offsets that fit each column of V best, by weighted least squares."""
    weighted = T if weights is None else weights[:, None] * T
    return solve_terms(cross_products(weighted, T), cross_products(weighted, V))


def remove_trend(solved: jax.Array, Y: jax.Array, T: jax.Array | None) -> tuple[jax.Array, ...]:
    """From A⁻¹[Y, T], returns A⁻¹R, the residuals R = Y − T b, and the offsets b that minimise Rᵀ A⁻¹ R."""
    targets = Y.shape[1]
    if T is None:
        return solved, Y, jnp.zeros((1, targets), Y.dtype)
    products = cross_products(T, solved)
    offsets = solve_terms(products[:, targets:], products[:, :targets])
    return less_trend(solved, offsets), Y - matmul(T, offsets), offsets


def white_residuals(white: jax.Array, targets: int) -> jax.Array:
    """From L⁻¹[Y, T], returns L⁻¹(Y − T b) at the offsets b that minimise it."""
    return (
        white
        if white.shape[1] == targets
        else less_trend(white, regression(white[:, targets:], white[:, :targets]))
    )


def less_trend(columns: jax.Array, offsets: jax.Array) -> jax.Array:
    """Given columns [U, V] that belong to [Y, T], returns U − V offsets. With no trend there is only U."""
    targets = offsets.shape[1]
    if columns.shape[1] == targets:
        return columns
    return columns[:, :targets] - matmul(columns[:, targets:], offsets)
