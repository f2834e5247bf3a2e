"""A loss's second derivatives at each row, which are the weights of a Newton step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


def root_above(values: jax.Array, least: float) -> jax.Array:
    """The square root, but zero with derivative zero at or below `least`."""
    return jnp.where(values <= least, 0, jnp.sqrt(jnp.where(values <= least, 1, values)))


class Curvature(NamedTuple):
    """Each row's Hessian, S Sᵀ, where S = diag(scale) − shares scaleᵀ. Only the softmax has shares."""

    scale: jax.Array
    shares: jax.Array | None = None

    def root(self, V: jax.Array) -> jax.Array:
        V = self.scale * V
        return V if self.shares is None else V - self.shares * V.sum(axis=1, keepdims=True)

    def root_transposed(self, V: jax.Array) -> jax.Array:
        return self.scale * (V if self.shares is None else V - (self.shares * V).sum(axis=1, keepdims=True))

    def times(self, V: jax.Array) -> jax.Array:
        return self.root(self.root_transposed(V))

    def centred(self, V: jax.Array) -> jax.Array:
        """Without the part that is common to all of a softmax's classes, which changes nothing."""
        return V if self.shares is None else V - V.mean(axis=1, keepdims=True)

    def on_range(self, V: jax.Array) -> jax.Array:
        """V without the direction that S maps to zero."""
        if self.shares is None:
            return V
        unit = jnp.sqrt(self.shares)
        return V - unit * (unit * V).sum(axis=1, keepdims=True)

    def columns(self) -> jax.Array:
        """(rows, classes, classes): at [i, c], column c of row i's S."""
        units = jnp.eye(self.scale.shape[1], dtype=self.scale.dtype)[None]
        return self.scale[:, :, None] * (units if self.shares is None else units - self.shares[:, None])

    def over(self, lam: jax.Array) -> "Curvature":
        return self._replace(scale=self.scale * jax.lax.rsqrt(lam))

    def diagonal(self) -> jax.Array:
        return self.scale**2 * (1 if self.shares is None else 1 - self.shares)
