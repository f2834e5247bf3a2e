"""Predicts each query from a few rows around it, and gives the exact variance of that prediction's error.

A query's rows are its nearest, and those nearest to some probes that are scattered further out. Deep in a gap the
nearest all lie on one shore, and the probes find the others. No query changes another's answer.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy.special import ndtri

from jaxkern._base.pytree import Tree, row_count, static, take
from jaxkern._base.tiles import map_padded
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.coordinates import coordinates
from jaxkern._linalg import implicit
from jaxkern._linalg.neighbours import KDTree
from jaxkern._linalg.products import kernel_product
from jaxkern._linalg.sparse_factor import local_system, systems_at_once
from jaxkern._linalg.systems import KernelSystem
from jaxkern._linalg.trend import solve_terms
from jaxkern._solvers.base import Fitted, Posterior
from jaxkern._solvers.problem import Design, Predictor, Problem, Process

# Each probe adds this many rows, which show a shore's slope as well as its level.
_ROWS_PER_PROBE = 3
# The probes lie from 1 to this many times as far away as the last of the nearest rows, and most of them within twice.
_FURTHEST_PROBE = 8


def _probe_offsets(pairs: int, d: int) -> np.ndarray:
    """Returns pairs of opposite directions, each as unlike the earlier ones as can be, at growing distances."""
    candidates = ndtri(np.outer(np.arange(1, 257), np.sqrt(np.pi + np.arange(d))) % 1)
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    chosen = candidates[:0]
    for _ in range(pairs):
        chosen = np.vstack([chosen, candidates[np.argmin(np.sum((candidates @ chosen.T) ** 16, axis=1))]])
    distances = _FURTHEST_PROBE ** (np.arange(1, 2 * pairs + 1) / (2 * pairs)) ** 2.5
    return distances[:, None] * np.stack([chosen, -chosen], axis=1).reshape(-1, d)


class _Local(NamedTuple):
    """One query's kriging."""

    rows: jax.Array  # their numbers, with −1 for none
    cross: jax.Array  # its covariance with their scaled targets
    weights: jax.Array  # of those targets


class Kriging(Predictor):
    """Gives f from the scaled targets of the system S K S + diag(shift), whose rows are the centres."""

    _fitted_kernel: Kernel  # a query for a slope or a component brings another
    scale: jax.Array
    shift: jax.Array
    targets: jax.Array  # (n, t), less the trend, times the scale
    order: jax.Array  # as `tree_order` gives it
    count: int = static()  # how many of the nearest rows a query takes

    def values(self, process: Process, Z: Tree, centers: Tree, alpha: jax.Array) -> jax.Array:
        k = process.kernel
        return self.at_each(
            self.weighted_sum(self.targets), k, k._embed(Z), self._fitted_kernel._embed(centers)
        )

    @staticmethod
    def weighted_sum(values: jax.Array) -> Callable[[_Local], jax.Array]:
        return lambda local: jnp.sum(local.weights[:, None] * values[local.rows], axis=0)

    def at_each(
        self, fn: Callable[[_Local], jax.Array], kernel: Kernel, queries: Tree, rows: Tree
    ) -> jax.Array:
        """Returns `fn` of each embedded query's kriging, stacked. `rows` are the embedded centres."""
        return self.at_indices(fn, kernel, queries, rows, self.indices(queries, rows))

    def indices(self, queries: Tree, rows: Tree) -> jax.Array:
        """Returns the numbers of each query's rows. Some may be repeated."""
        points, at = (coordinates(self._fitted_kernel, side, self.scale.dtype) for side in (rows, queries))
        tree, n = KDTree.of(points, self.scale != 0, self.order), len(points)
        nearest = tree.nearest(at, min(self.count, n))
        if n <= self.count:
            return nearest
        reach = jnp.linalg.norm(points[nearest[:, -1]] - at, axis=1)[:, None, None]
        offsets = jnp.asarray(_probe_offsets(-(-self.count // 4), at.shape[1]), at.dtype)
        probes = (at[:, None] + reach * offsets[None]).reshape(-1, at.shape[1])
        around = tree.nearest(probes, _ROWS_PER_PROBE).reshape(len(at), len(offsets) * _ROWS_PER_PROBE)
        return jnp.hstack([nearest, around])

    def at_indices(
        self, fn: Callable[[_Local], jax.Array], kernel: Kernel, queries: Tree, rows: Tree, indices: jax.Array
    ) -> jax.Array:
        system = KernelSystem(self.shift, self._fitted_kernel, rows, self.scale)

        def one(query: Tree, index: jax.Array) -> jax.Array:
            index = jnp.where(jnp.tril(index[:, None] == index[None], -1).any(axis=1), -1, index)
            local, factor = local_system(system, index)
            cross = kernel._block(jax.tree.map(lambda leaf: leaf[None], query), take(rows, index))[0]
            cross *= jnp.where(index < 0, 0, self.scale[index])
            weights = implicit.apply_inverse(local, implicit.DirectInverse(factor), cross[:, None])
            return fn(_Local(index, cross, weights[:, 0]))

        height = systems_at_once(system, indices.shape[1])
        return map_padded(lambda tile: jax.vmap(one)(*tile), (queries, indices), height)


class KrigingPosterior(Posterior):
    kriging: Kriging
    rows: Tree  # embedded
    trend: jax.Array | None  # its columns at the rows, times the scale
    trend_precision: jax.Array | None
    diagonal: jax.Array  # of the matrix that takes the scaled targets to β

    def variances(self, process: Process, Z: Tree, centers: int) -> jax.Array:
        """The queries share one tree, so they are cut into tiles only after it is built."""
        k, rows = process.kernel, process.kernel._embed(Z)
        prior = k._diagonal(rows)
        return prior - self.explained(k, Design(rows, process.trend.columns(Z, prior.dtype)), full=False)

    def explained(self, kernel: Kernel, queries: Design, full: bool) -> jax.Array:
        def summary(local: _Local) -> jax.Array:
            first = local.weights if full else jnp.sum(local.weights * local.cross, keepdims=True)
            return first if self.trend is None else jnp.append(first, Kriging.weighted_sum(self.trend)(local))

        indices = self.kriging.indices(queries.embedded, self.rows)
        found = self.kriging.at_indices(summary, kernel, queries.embedded, self.rows, indices)
        own, matched = jnp.split(found, [indices.shape[1] if full else 1], axis=1)
        explained = self._jointly(kernel, queries.embedded, indices, own) if full else own[:, 0]
        if self.trend_precision is None or queries.trend is None:
            return explained
        unmatched = (queries.trend - matched).T
        return explained - implicit.inner(unmatched, solve_terms(self.trend_precision, unmatched), full)

    def _jointly(self, kernel: Kernel, queries: Tree, indices: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns W K_xz + K_zx Wᵀ − W A Wᵀ, for weights W. The prior less this is the errors' covariance."""
        k, scale, shift = self.kriging._fitted_kernel, self.kriging.scale, self.kriging.shift
        # A is needed only at the rows that some query uses, unless listing those would take longer than all the rows.
        is_listed = indices.size < len(scale)
        used = indices.ravel() if is_listed else jnp.arange(len(scale), dtype=indices.dtype)
        places = jnp.arange(indices.size).reshape(indices.shape) if is_listed else indices

        def against_all(query: tuple[jax.Array, jax.Array]) -> jax.Array:
            index, own = query
            rows, scaled = take(self.rows, index), (scale[index] * own)[:, None]
            image = scale[used] * kernel_product(k, take(self.rows, used), rows, scaled)[:, 0]
            image += shift[used] * jnp.sum(jnp.where(used[:, None] == index[None], own[None], 0), axis=1)
            return (
                kernel_product(kernel, queries, rows, scaled)[:, 0]
                - jnp.sum(weights * image[places], axis=1) / 2
            )

        if not row_count(queries):
            return jnp.zeros((0, 0), weights.dtype)
        half = lax.map(jax.checkpoint(against_all, prevent_cse=False), (indices, weights))
        return half + half.T

    def leave_one_out(self, problem: Problem, fitted: Fitted) -> tuple[jax.Array, jax.Array]:
        """Conditions each row on all the others, under the sparse inverse."""
        weights = jnp.where(self.kriging.scale != 0, self.kriging.scale**2, 1)
        return fitted.alpha / (weights * self.diagonal)[:, None], (
            1 / self.diagonal - self.kriging.shift
        ) / weights
