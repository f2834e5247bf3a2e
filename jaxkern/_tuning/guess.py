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

# The number of rows whose nearest neighbours are found. Each steadies the estimate, and costs a pass over all rows.
_PROBES = 32
# The scaled distance Σⱼ γⱼ (aⱼ − bⱼ)² between neighbours at the shortest lengthscale tried. An RBF kernel still
# correlates them by e^−0.25 = 0.78 there, so K is not yet diagonal.
_AT_NEIGHBOURS = 0.25


# The number of pairs of rows on which a user's kernel is measured. It trades a steady estimate against time.
_LENGTH_PAIRS = 24
# A user's lengthscale is sought within a factor of e^±18, about 10^±8, of the rows' spread, to allow for raw units.
_LENGTH_REACH = 18


class Guess(NamedTuple):
    """The data, and the choices, from which `scaled_to_data` makes one starting kernel."""

    share: jax.Array  # the rows' weights, scaled to sum to 1
    signal: jax.Array  # one column of targets
    variance: jax.Array  # the variance that this kernel should explain
    fineness: jax.Array  # from 0, for a lengthscale of the rows' spread, to 1 for their spacing
    sharpness: jax.Array  # a further factor on γ
    keeps_lengths: jax.Array  # whether to scale only the variances
    left_is_finer: jax.Array  # whether the left term of a sum takes the shorter lengthscale
    in_logs: jax.Array  # whether a user's parameters that may be negative are taken for logarithms
    peaks: Iterator[jax.Array]  # for each periodic kernel in turn, which period to try; −1 keeps its own

    def column_sizes(self, A: jax.Array, power: int = 2) -> jax.Array:
        """Returns each column's weighted mean of |a − mean|^power, which by default is its variance."""
        shifted = A - A[:1]  # leaves a constant column exactly zero
        centred = shifted - jnp.sum(self.share[:, None] * shifted, axis=0, keepdims=True)
        return jnp.sum(self.share[:, None] * jnp.abs(centred) ** power, axis=0)

    def neighbours(self, A: jax.Array, gamma: jax.Array, power: int = 2) -> jax.Array:
        """Returns Σⱼ γⱼ |aⱼ − bⱼ|^power between each of a few rows and every row."""
        gaps = jnp.abs(A[spread_rows(self.share)][:, None] - A[None]) ** power
        return jnp.sum(jnp.broadcast_to(gamma, A.shape[1:])[None, None] * gaps, axis=2)

    def factor_on_gamma(self, distances: jax.Array) -> jax.Array:
        """Returns the factor on γ that gives the lengthscale which `fineness` and `sharpness` ask for.

        `distances` run from a few rows to all, under a γ that makes them about 1 on average.
        """
        apart = (distances > 1e-12) & (self.share > 0)[None]  # a copy is no neighbour
        nearest = jnp.min(distances, axis=1, where=apart, initial=1)
        span = jnp.maximum(jnp.log(_AT_NEIGHBOURS) - jnp.log(nearest).mean(), jnp.log(4))
        return self.sharpness * jnp.exp(self.fineness * span)

    def for_term(self, is_left: bool) -> Guess:
        """Returns the guess for one term of a sum. The two differ, since like terms that start equal stay equal."""
        finer = self.left_is_finer == is_left
        return self._replace(
            variance=self.variance / 2,
            fineness=jnp.where(finer, 1, 0.3).astype(self.fineness.dtype) * self.fineness,
            sharpness=jnp.where(finer, 2 * self.sharpness, self.sharpness / 2),
        )


def spread_rows(share: jax.Array, count: int = _PROBES) -> jax.Array:
    """Returns `count` row numbers, evenly spaced among the rows of positive weight."""
    seen = jnp.cumsum(share > 0, dtype=jnp.float32)
    wanted = (jnp.arange(count, dtype=jnp.float32) + 0.5) / count * seen[-1]
    return jnp.sum(seen[None] < wanted[:, None], axis=1)


def rescaled(k: SomeKernel, A: Tree, guess: Guess) -> SomeKernel:
    """Returns k with the lengthscale and variance that `guess` asks for, as far as its parameters allow.

    This serves kernels whose formula is unknown. Their derivatives show which parameters act as a length and which as
    a variance.
    """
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
    frozen, no_move = lax.stop_gradient(k), jnp.zeros(len(chosen), points.dtype)

    def correlations(k: SomeKernel, log_distance: jax.Array) -> jax.Array:
        """Returns the correlation of each pair of rows, once its distance is multiplied by e^log_distance."""
        other = jax.tree.map(
            lambda a, b: a + jnp.exp(log_distance) * (b - a) if is_float(a) else a, first, second
        )
        return jax.vmap(k._pair)(first, other) * lax.rsqrt(k._diagonal(first)) * lax.rsqrt(k._diagonal(other))

    def log_length(k: SomeKernel) -> jax.Array:
        """Returns the log distance at which the correlation has first made half of its whole fall."""
        grid = jnp.linspace(-_LENGTH_REACH, _LENGTH_REACH, 4 * _LENGTH_REACH + 1, dtype=points.dtype)
        falls = jnp.nan_to_num(jax.vmap(lambda at: 1 - correlations(k, at).mean())(grid), posinf=0, neginf=0)
        return grid[jnp.argmax(falls >= jnp.minimum(falls.max(), 1) / 2)]

    def log_variance(k: SomeKernel) -> jax.Array:
        return jnp.log(mean_diagonal(k, A, guess.share))

    near = log_length(frozen) - jnp.array([0, 0.5, 1], points.dtype)

    def shape(logs: jax.Array, shift: jax.Array) -> jax.Array:
        return jax.vmap(lambda at: correlations(moved(frozen, logs), at + shift))(near).ravel()

    by_parameter, by_distance = map(_finite, jax.jacrev(shape, (0, 1))(no_move, no_move[0]))
    of_variance = _finite(jax.jacrev(lambda logs: log_variance(moved(frozen, logs)))(no_move))
    # Each parameter scales as a power of the length and a power of the variance. These are −2 and 0 for γ, and 0 and
    # ½ for an amplitude.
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
    """Solves J u = change by least squares, and rounds u to twelfths, since a large move would magnify its error."""
    normal = matmul(J.T, J) + 1e-4 * jnp.eye(J.shape[1], dtype=J.dtype)
    return jnp.round(12 * jax.scipy.linalg.solve(normal, matmul(J.T, change), assume_a="pos")) / 12
