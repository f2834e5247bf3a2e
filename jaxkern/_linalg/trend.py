"""The unpenalised intercept, by generalised least squares: one more right-hand side, the trend."""

import jax
import jax.numpy as jnp


def with_trend(Y: jax.Array, trend: jax.Array | None) -> jax.Array:
    return Y if trend is None else jnp.column_stack([Y, trend])


def remove_trend(solved: jax.Array, Y: jax.Array, trend: jax.Array | None) -> tuple[jax.Array, ...]:
    """From A⁻¹[Y, trend]: A⁻¹R, R = Y − trend bᵀ, and the offsets b that minimise Rᵀ A⁻¹ R."""
    if trend is None:
        return solved, Y, jnp.zeros(Y.shape[1], Y.dtype)
    products = jnp.sum(trend[:, None] * solved, axis=0)
    offsets = products[:-1] / jnp.where(products[-1] == 0, 1, products[-1])
    return less_trend(solved, offsets), less_trend(with_trend(Y, trend), offsets), offsets


def less_trend(columns: jax.Array, offsets: jax.Array) -> jax.Array:
    """The columns for Y, less `offsets` times the last column if that is the trend's."""
    return columns if columns.shape[1] == len(offsets) else columns[:, :-1] - columns[:, -1:] * offsets[None]
