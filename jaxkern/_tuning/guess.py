"""What tuning knows of the data when it chooses a start, and how it brings a user's kernel to those units."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, is_float, take
from jaxkern._host.parameters import positive_flags
from jaxkern._kernels.base import SomeKernel, mean_diagonal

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

    def for_term(self, is_left: bool) -> Guess:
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


_LENGTH_PAIRS = 24
_LENGTH_REACH = 18  # a kernel's own length is sought within e^±18 of the rows' spread


def rescaled(k: SomeKernel, A: Tree, guess: Guess) -> SomeKernel:
    """With the length and the variance that `guess` asks for, as far as its parameters allow."""
    columns = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(A) if is_float(leaf)]
    points = jnp.concatenate(columns or [jnp.zeros_like(guess.share)[:, None]], axis=1)
    (leaves, structure), positive = jax.tree.flatten_with_path(k), positive_flags(k)
    chosen = [
        index
        for index, (path, leaf) in enumerate(leaves)
        if is_float(leaf) and leaf.size in (1, points.shape[1]) and "._" not in jax.tree_util.keystr(path)
    ]
    if not chosen:
        return k
    in_logs = [(guess.in_logs | jnp.all(leaves[i][1] <= 0)) & (not positive[i]) for i in chosen]

    def moved(k: SomeKernel, logs: Tree) -> SomeKernel:
        values = jax.tree.leaves(k)
        for index, is_log, log in zip(chosen, in_logs, logs, strict=True):
            values[index] = jnp.where(is_log, values[index] + log, values[index] * jnp.exp(log))
        return jax.tree.unflatten(structure, values)

    first = take(A, spread_rows(guess.share, _LENGTH_PAIRS))
    second = jax.tree.map(lambda leaf: jnp.roll(leaf, _LENGTH_PAIRS // 3, axis=0), first)
    frozen, still = lax.stop_gradient(k), jnp.zeros(len(chosen), points.dtype)

    def correlations(k: SomeKernel, log_distance: jax.Array) -> jax.Array:
        """Of pairs of rows, with their distances scaled."""
        other = jax.tree.map(
            lambda a, b: a + jnp.exp(log_distance) * (b - a) if is_float(a) else a, first, second
        )
        return jax.vmap(k._pair)(first, other) * lax.rsqrt(k._diagonal(first)) * lax.rsqrt(k._diagonal(other))

    def log_length(k: SomeKernel) -> jax.Array:
        """Where the correlation first falls by half of all that it ever does."""
        grid = jnp.linspace(-_LENGTH_REACH, _LENGTH_REACH, 4 * _LENGTH_REACH + 1, dtype=points.dtype)
        falls = jnp.nan_to_num(jax.vmap(lambda at: 1 - correlations(k, at).mean())(grid), posinf=0, neginf=0)
        return grid[jnp.argmax(falls >= jnp.minimum(falls.max(), 1) / 2)]

    def log_variance(k: SomeKernel) -> jax.Array:
        return jnp.log(mean_diagonal(k, A, guess.share))

    near = log_length(frozen) - jnp.array([0, 0.5, 1], points.dtype)

    def shape(logs: jax.Array, shift: jax.Array) -> jax.Array:
        return jax.vmap(lambda at: correlations(moved(frozen, logs), at + shift))(near).ravel()

    by_parameter, by_distance = map(_finite, jax.jacrev(shape, (0, 1))(still, still[0]))
    of_variance = _finite(jax.jacrev(lambda logs: log_variance(moved(frozen, logs)))(still))
    # The power of a length that each parameter is, and then of a variance: −2 and 0 for γ, 0 and ½ for an amplitude.
    length_powers = _powers(by_parameter, -by_distance)
    variance_powers = _powers(
        jnp.vstack([by_parameter, of_variance]), jnp.append(jnp.zeros_like(by_distance), 1)
    )

    sizes = guess.column_sizes(points)
    mean_size = jnp.where(sizes.sum() > 0, sizes.sum(), 1)
    by_column = jnp.where(sizes > 0, jnp.log(sizes / mean_size) / 2, 0)
    length_powers = jnp.where(guess.keeps_lengths, 0, length_powers)
    logs = [
        power * by_column.reshape(leaves[index][1].shape) if leaves[index][1].size > 1 else 0 * power
        for index, power in zip(chosen, length_powers, strict=True)
    ]
    standard = jnp.where(sizes > 0, 1 / (2 * len(sizes) * sizes), 0)
    wanted = -jnp.log(guess.factor_on_gamma(guess.neighbours(points, standard))) / 2
    stretch = wanted - log_length(moved(frozen, logs))
    logs = [log + power * stretch for log, power in zip(logs, length_powers, strict=True)]
    growth = jnp.log(guess.variance) - log_variance(moved(frozen, logs))
    logs = [log + power * growth for log, power in zip(logs, variance_powers, strict=True)]
    return moved(k, lax.stop_gradient(logs))


def _finite(values: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def _powers(J: jax.Array, change: jax.Array) -> jax.Array:
    """The least-squares solution of J u = change, to the nearest twelfth, since a large move magnifies its error."""
    normal = matmul(J.T, J) + 1e-4 * jnp.eye(J.shape[1], dtype=J.dtype)
    return jnp.round(12 * jax.scipy.linalg.solve(normal, matmul(J.T, change), assume_a="pos")) / 12
