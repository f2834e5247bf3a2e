"""Parzen's density estimate, and the Nadaraya–Watson smoother on the same window."""

from __future__ import annotations

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern._base.info import nan_unless
from jaxkern._base.masks import add_term
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, is_traced, static
from jaxkern._base.tiles import balanced_tile_size, map_rows, split
from jaxkern._base.types import Points
from jaxkern._host import reading
from jaxkern._host.placement import COPIES_OF_A_DRAW, check_size, runs_on_device_of
from jaxkern._host.points import cast_queries, check_rounding
from jaxkern._host.tables import Labels, in_order
from jaxkern._kernels.distances import by_either_route

WINDOWS = ("gaussian", "epanechnikov")


class Parzen(Pytree):
    """p(x) = Σₙ weightsₙ window(x − centersₙ), as `parzen` returns it.

    Attributes:
        centers: (n, d).
        weights: (n,), which sum to 1.
        window: "gaussian" or "epanechnikov".
        covariance: the window's, (d, d).
    """

    centers: jax.Array
    weights: jax.Array  # they sum to 1
    _root: jax.Array  # the window's standard deviations, or the Cholesky factor of its covariance
    window: str = static()
    _labels: Labels = static()

    @property
    def covariance(self) -> jax.Array:
        return jnp.diag(self._root**2) if self._root.ndim == 1 else matmul(self._root, self._root.T)

    @runs_on_device_of("self")
    def log_prob(self, Z: Points) -> jax.Array:
        """The log density, which does not underflow far from the data.

        Args:
            Z: (m, d), or (m,) for one feature.

        Returns:
            (m,).
        """
        return _log_prob(self, self._read(Z))

    def __call__(self, Z: Points) -> jax.Array:
        """Returns the density at m points, of shape (m,)."""
        return jnp.exp(self.log_prob(Z))

    @jax.jit
    def leave_one_out(self) -> jax.Array:
        """The log density at each centre, as estimated from the other centres.

        Returns:
            (n,).
        """
        return self._log_density(self.centers, skip_own=True) - jnp.log1p(-self.weights)

    @runs_on_device_of("self")
    def sample(self, key: jax.Array, count: int = 1) -> jax.Array:
        """Draw from the density.

        Args:
            key: a JAX random key.
            count: how many draws.

        Returns:
            (count, d).
        """
        count = reading.as_count(count, "count", least=0)
        needed = COPIES_OF_A_DRAW * count * (self.centers.shape[1] + 1) * self.centers.itemsize
        check_size(f"count={count:,}", needed, self.centers, "Lower count.")
        return _sample(self, key, count)

    def _read(self, Z: Points) -> jax.Array:
        dtype = np.dtype(self.centers.dtype)
        given, rows = cast_queries(in_order(Z, self._labels, "Z"), self.centers, dtype)
        check_rounding(given, "Z", dtype, lengths=self._lengths(), among=self.centers)
        return rows

    def _lengths(self) -> np.ndarray | None:
        return None if is_traced(self._root) else np.asarray(self._diagonal(), float)

    def _diagonal(self) -> jax.Array:
        return self._root if self._root.ndim == 1 else jnp.diagonal(self._root)

    def _sums(self, Z: jax.Array, V: jax.Array, skip_own: bool = False) -> tuple[jax.Array, jax.Array]:
        X, gamma = self.centers, 0.5 / self._diagonal() ** 2
        if self._root.ndim == 2 and X.shape[1] > 1:
            origin = lax.stop_gradient(X.mean(axis=0, keepdims=True))
            whiten = solve_triangular(self._root, jnp.eye(X.shape[1], dtype=X.dtype), lower=True).T
            X, Z, gamma = matmul(X - origin, whiten), matmul(Z - origin, whiten), jnp.full_like(gamma, 0.5)
        return window_sums(self.window, gamma, Z, X, self.weights, V, skip_own)

    def _log_density(self, Z: jax.Array, skip_own: bool = False) -> jax.Array:
        scale, sums = self._sums(Z, jnp.ones_like(self.weights)[:, None], skip_own)
        empty = sums[:, 0] == 0
        logs = jnp.where(empty, -jnp.inf, scale + jnp.log(jnp.where(empty, 1, sums[:, 0])))
        return logs + log_height(self.window, Z.shape[1]) - jnp.log(self._diagonal()).sum()

    def __repr__(self) -> str:
        n, d = self.centers.shape[-2:]
        return f"Parzen({n} points in {d} dimensions, window={self.window!r})"


@jax.jit
def _log_prob(density: Parzen, Z: jax.Array) -> jax.Array:
    return density._log_density(Z)


@partial(jax.jit, static_argnums=2)
def _sample(density: Parzen, key: jax.Array, count: int) -> jax.Array:
    keys, X, root = jax.random.split(key), density.centers, density._root
    noise = draw_from_window(density.window, keys[0], count, X.shape[1], X.dtype)
    chosen = jax.random.choice(keys[1], len(X), (count,), p=density.weights)
    return X[chosen] + (noise * root[None] if root.ndim == 1 else matmul(noise, root.T))


class Smoother(Pytree):
    """The mean of the targets near a point, weighted by a window, as `nadaraya_watson` returns it.

    Attributes:
        density: the `Parzen` estimate that has the window and the points.
        targets: (n,) or (n, t).
    """

    density: Parzen
    targets: jax.Array

    @runs_on_device_of("self")
    def __call__(self, Z: Points) -> jax.Array:
        """Returns the values at m points, (m,) or (m, t). Raises `ValueError` where the window holds no point."""
        values = _smooth(self, self.density._read(Z))
        if not is_traced(values) and jnp.isnan(values).any():
            raise ValueError(
                f"No training point is inside the window at row {jnp.argwhere(jnp.isnan(values))[0, 0]} of Z. "
                'Widen the bandwidth, or use window="gaussian".'
            )
        return values


@jax.jit
def _smooth(smoother: Smoother, Z: jax.Array) -> jax.Array:
    y = smoother.targets
    sums = smoother.density._sums(Z, jnp.column_stack([jnp.ones(len(y), y.dtype), y]))[1]
    return nan_unless(sums[:, :1] > 0, sums[:, 1:] / sums[:, :1]).reshape(len(Z), *y.shape[1:])


# The windows. Each has unit covariance, and r is the distance from its centre.


def log_height(window: str, d: int) -> float:
    """Returns the logarithm of the window at its centre. Epanechnikov's is 1 − r²/(d + 4), normalised."""
    if window == "gaussian":
        return -d / 2 * math.log(2 * math.pi)
    return math.lgamma(d / 2 + 2) - d / 2 * math.log(math.pi * (d + 4))


def draw_from_window(window: str, key: jax.Array, count: int, d: int, dtype: jnp.dtype) -> jax.Array:
    if window == "gaussian":
        return jax.random.normal(key, (count, d), dtype)
    # The first d coordinates of a uniform point on a sphere in d + 4 dimensions have Epanechnikov's density.
    normal = jax.random.normal(key, (count, d + 4), dtype)
    return math.sqrt(d + 4) * normal[:, :d] / jnp.linalg.norm(normal, axis=1, keepdims=True)


def window_sums(
    window: str,
    gamma: jax.Array,
    Z: jax.Array,
    X: jax.Array,
    share: jax.Array,
    V: jax.Array,
    skip_own: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Returns Σₙ shareₙ window(z − xₙ) Vₙ as `(log_scale, sums)`, with r²/2 = Σⱼ γⱼ (zⱼ − xⱼ)².

    For the Gaussian, the scale is each query's largest term, so nothing underflows however far the query is.
    """
    scale, sums = _counted_sums(window, skip_own, gamma, Z, X, share, V)
    return scale, add_term(
        sums, partial(_masked_sums, window, skip_own), share, share == 0, scale, V, gamma, Z, X
    )


def _masked_sums(
    window: str,
    skip_own: bool,
    share: jax.Array,
    is_masked: jax.Array,
    scale: jax.Array,
    V: jax.Array,
    *inputs: jax.Array,
) -> jax.Array:
    """Returns the sums over rows of zero share, on the other rows' `scale`. Only their derivative is not zero."""
    gamma, Z, X = inputs
    own, sums = _counted_sums(window, skip_own, gamma, Z, X, is_masked.astype(V.dtype), share[:, None] * V)
    return jnp.exp(jnp.minimum(own - scale, math.log(jnp.finfo(V.dtype).max) - 1))[:, None] * sums


def _counted_sums(
    window: str, skip_own: bool, gamma: jax.Array, Z: jax.Array, X: jax.Array, share: jax.Array, V: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns `window_sums` over the rows of nonzero share, by a running log-sum-exp over tiles."""
    entries, lowest = plan().kernel_entries, float(jnp.finfo(X.dtype).min)
    width = balanced_tile_size(len(X), max(2 * math.isqrt(entries), entries // max(len(Z), 1)))
    counted = share != 0
    log_share = jnp.where(counted, jnp.log(jnp.where(counted, share, 1)), 0)
    columns = split((X, log_share, V, jnp.arange(len(X))), width), split(counted, width, zeros=True)

    def strip(queries: tuple[jax.Array, jax.Array]) -> jax.Array:
        z, own = queries

        def add_tile(
            state: tuple[jax.Array, jax.Array], tile: tuple
        ) -> tuple[tuple[jax.Array, jax.Array], None]:
            (x, log_share, v, numbers), counted = tile
            counted = counted[None] & (own[:, None] != numbers[None]) if skip_own else counted[None]
            half_squares = by_either_route(gamma, z, x, slack=16)
            if window != "gaussian":
                heights = jax.nn.relu(1 - half_squares / (X.shape[1] / 2 + 2)) * jnp.exp(log_share)[None]
                return (jnp.zeros_like(state[0]), state[1] + matmul(jnp.where(counted, heights, 0), v)), None
            logs = jnp.where(counted, log_share[None] - half_squares, -jnp.inf)
            scale = lax.stop_gradient(jnp.maximum(state[0], logs.max(axis=1, keepdims=True)))
            return (scale, state[1] * jnp.exp(state[0] - scale) + matmul(jnp.exp(logs - scale), v)), None

        start = jnp.full((len(z), 1), lowest, X.dtype), jnp.zeros((len(z), V.shape[1]), X.dtype)
        return jnp.column_stack(lax.scan(jax.checkpoint(add_tile, prevent_cse=False), start, columns)[0])

    found = map_rows(strip, (Z, jnp.arange(len(Z))), max(1, entries // width))
    return found[:, 0], found[:, 1:]
