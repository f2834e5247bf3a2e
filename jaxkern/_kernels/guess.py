"""What a kernel is told of the data, so that it can choose where tuning starts."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

_PROBES = 32  # rows whose nearest neighbours are found
_AT_NEIGHBOURS = 0.25  # s between neighbours, at the shortest lengthscale tried


class Guess(NamedTuple):
    share: jax.Array  # weighs the rows, and sums to 1
    signal: jax.Array  # one column of targets
    variance: jax.Array  # for this kernel to explain
    fineness: jax.Array  # from 0, for a lengthscale of the rows' spread, to 1 for their spacing
    sharpness: jax.Array  # a further factor on γ
    keeps_lengths: jax.Array  # whether to scale only the variances
    left_is_finer: jax.Array  # in a sum
    in_logs: jax.Array  # whether a user's parameters that may be negative are taken for logarithms
    peaks: Iterator[jax.Array]  # for each periodic kernel in turn, which period to try; −1 keeps its own

    def column_sizes(self, A: jax.Array, power: int = 2) -> jax.Array:
        """Each column's mean distance from its mean, to this power."""
        shifted = A - A[:1]  # leaves a constant column exactly zero
        centred = shifted - jnp.sum(self.share[:, None] * shifted, axis=0, keepdims=True)
        return jnp.sum(self.share[:, None] * jnp.abs(centred) ** power, axis=0)

    def neighbours(self, A: jax.Array, gamma: jax.Array, power: int = 2) -> jax.Array:
        """Σⱼ γⱼ |aⱼ − bⱼ|^power from a few rows to all."""
        gaps = jnp.abs(A[spread_rows(self.share)][:, None] - A[None]) ** power
        return jnp.sum(jnp.broadcast_to(gamma, A.shape[1:])[None, None] * gaps, axis=2)

    def factor_on_gamma(self, distances: jax.Array) -> jax.Array:
        """For a γ under which `distances`, from a few rows to all, are about 1 on average."""
        apart = (distances > 1e-12) & (self.share > 0)[None]  # a copy is no neighbour
        nearest = jnp.min(distances, axis=1, where=apart, initial=1)
        span = jnp.maximum(jnp.log(_AT_NEIGHBOURS) - jnp.log(nearest).mean(), jnp.log(4))
        return self.sharpness * jnp.exp(self.fineness * span)

    def for_term(self, is_left: bool) -> "Guess":
        """The terms of a sum take different scales. Two like terms that started equal would stay equal."""
        finer = self.left_is_finer == is_left
        return self._replace(
            variance=self.variance / 2,
            fineness=jnp.where(finer, 1, 0.3).astype(self.fineness.dtype) * self.fineness,
            sharpness=jnp.where(finer, 2 * self.sharpness, self.sharpness / 2),
        )


def spread_rows(share: jax.Array, count: int = _PROBES) -> jax.Array:
    """Row numbers, evenly spaced among those that count."""
    seen = jnp.cumsum(share > 0, dtype=jnp.float32)
    wanted = (jnp.arange(count, dtype=jnp.float32) + 0.5) / count * seen[-1]
    return jnp.sum(seen[None] < wanted[:, None], axis=1)
