"""Prepares samples for a statistic: reads them, finds the precision that they need, and centres their kernel."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxkern._base.masks import fill_masked, masked_differentiably
from jaxkern._base.pytree import Tree, is_traced, row_count, static, take
from jaxkern._base.rows import equally_wide, is_sparse
from jaxkern._base.types import Array, ArrayLike, Points
from jaxkern._host import reading
from jaxkern._host.columns import Table
from jaxkern._host.compiling import compiled
from jaxkern._host.parameters import in_column_order
from jaxkern._host.points import read_queries
from jaxkern._host.precision import Flag, rule_applies, settled, without_derivatives
from jaxkern._host.tables import check_same_rows, column_labels, feature_labels
from jaxkern._host.unrounded import holds_unrounded, without_remainders
from jaxkern._inputs.kernels import prepare_with_rows, rows_for
from jaxkern._kernels.base import Kernel, KernelLike, as_kernel
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.routes import by_products, values_per_pair

# The points' variance in feature space is estimated from `_PROBES` rows of each sample, which keeps the test cheap.
# Below `_LEAST_SPREAD` of k(x, x), cancellation would cost three of float32's seven digits, so float64 is used.
_PROBES, _LEAST_SPREAD = 16, 1e-3


class Sample(NamedTuple):
    """Rows and their weights, with the kernel that compares them."""

    kernel: Kernel  # already bound to the rows
    rows: Tree
    weights: jax.Array | None

    def embedded(self) -> Tree:
        return self.kernel._embed(self.rows)

    def shares(self, dtype: np.dtype, least: int) -> jax.Array:
        """Returns weights that sum to 1, or NaN for traced values that reading would have refused."""
        n = row_count(self.rows)
        weights = jnp.ones(n, dtype) if self.weights is None else self.weights
        valid = self.kernel._in_range() & jnp.all(weights >= 0) & (jnp.sum(weights > 0) >= least)
        return weights / jnp.where(valid, weights.sum(), jnp.nan)


def masked(*samples: Sample) -> tuple[Sample, ...]:
    """Masks the rows of weight zero in samples that share their weights, so that those cannot spoil a result."""
    kernels, rows, (weights, *_) = zip(*samples, strict=True)
    if weights is None:
        return samples
    rows, weights = masked_differentiably(rows, weights, Partial(_diagonals, kernels))
    return tuple(Sample(k, own, weights) for k, own in zip(kernels, rows, strict=True))


def _diagonals(kernels: tuple[Kernel, ...], rows: tuple[Tree, ...]) -> list[jax.Array]:
    return [k._diagonal(k._embed(own)) for k, own in zip(kernels, rows, strict=True)]


def needs_float64(dtype: np.dtype, *groups: tuple[Sample, ...]) -> Flag:
    """Returns whether a statistic would cancel in float32. Each group holds the samples that one kernel compares."""
    if not (rule_applies(dtype) and groups):
        return False
    return holds_unrounded(groups) or settled(_cancels(without_derivatives(groups)))


@compiled
def _cancels(groups: tuple[tuple[Sample, ...], ...]) -> jax.Array:
    """Returns whether the points' variance in feature space, a statistic's scale, is tiny beside k(x, x)."""
    tests = []
    for samples in groups:
        k = samples[0].kernel
        few = k._embed(functools.reduce(pooled, map(_few_rows, samples)))
        size = jnp.abs(k._diagonal(few)).mean()
        tests.append(~(size - kernel_matrix(k, few, few).mean() > _LEAST_SPREAD * size))
        # The chance that rows drawn by weight are distinct cancels too, if a few rows have most of the weight.
        tests += [4 * one.weights.max() > one.weights.sum() for one in samples if one.weights is not None]
    return jnp.stack(tests).any()


def _few_rows(sample: Sample) -> Tree:
    rows = sample.rows if sample.weights is None else fill_masked(sample.rows, sample.weights)
    return take(rows, slice(None, None, -(-row_count(rows) // _PROBES)))


def pooled(first: Tree, second: Tree) -> Tree:
    """Returns the rows of both samples, the first's and then the second's."""

    def joined(*both: Tree) -> Tree:
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *equally_wide(*both))

    return jax.tree.map(joined, first, second, is_leaf=is_sparse)


def read_sample(
    k: KernelLike, X: Points, name: str, weights: ArrayLike | None, dtype: np.dtype, least: int
) -> Sample:
    """Checks and reads one sample, which must have at least `least` rows of positive weight."""
    check_same_rows(**{name: X}, weights=weights)
    k, given = as_kernel(in_column_order(k, feature_labels(X))), rows_for(k, X, name)
    counted = _read_weights(weights, given, name, least)
    bound, rows = prepare_with_rows(k, given, name, dtype, counted)
    return Sample(bound, rows, reading.to_device(counted, dtype, "weights"))


def read_samples(
    k: KernelLike, X: Points, Z: Points, weights: Tree, dtype: np.dtype, least: int
) -> tuple[Sample, Sample]:
    """Reads two samples of one kind of point, for one kernel. `weights` is a pair."""
    first = read_sample(k, X, "X", weights[0], dtype, least)
    check_same_rows(Z=Z, weights=weights[1])
    given = reading.as_rows_like(
        Table(first.kernel, column_labels(X)).read(Z, "Z"), "Z", without_remainders(first.rows)
    )
    counted = _read_weights(weights[1], given, "Z", least)
    rows = read_queries(first.kernel, given, first.rows, dtype, "X", weights=counted)
    return first, Sample(first.kernel, rows, reading.to_device(counted, dtype, "weights"))


def read_paired(
    kernels: tuple[KernelLike, KernelLike], X: Points, Y: Points, weights: Tree, dtype: np.dtype, least: int
) -> tuple[Sample, Sample]:
    """Reads two samples whose rows are paired. Each has its own kernel, and they share their weights."""
    check_same_rows(X=X, Y=Y)
    counts = [row_count(rows_for(*both)) for both in zip(kernels, (X, Y), "XY", strict=True)]
    if counts[0] != counts[1]:
        raise ValueError(
            f"X has {counts[0]} rows but Y has {counts[1]}. Row i of each must be one observation."
        )
    return (
        read_sample(kernels[0], X, "X", weights, dtype, least),
        read_sample(kernels[1], Y, "Y", weights, dtype, least),
    )


def _read_weights(weights: ArrayLike | None, rows: Tree, name: str, least: int) -> Array | None:
    count, kind = row_count(rows), ""
    array = None if weights is None or not count else reading.as_weights(weights, rows, rows_name=name)
    if array is not None and not is_traced(array):
        count, kind = int(np.count_nonzero(np.asarray(array))), " of weight above zero"
    if count < least:
        raise ValueError(
            f"{name} has {count} row{'s' * (count != 1)}{kind}, and this statistic needs at least {least}. Its shape "
            f"is {reading.shapes(rows)}, with a row for each point."
        )
    return array


# A row's offset is its mean kernel value with at most this many rows. Any offsets give the same statistic, so a rough
# mean will do.
_REFERENCES = 32


class Rows(NamedTuple):
    """The rows of a `Centred` kernel, each with its offset and its row number."""

    points: Tree  # embedded
    offsets: jax.Array
    numbers: jax.Array


class Centred(Kernel, built_in=True):
    """k(a, b) − offset(a) − offset(b), which has the same MMD and HSIC as k but smaller terms, and so less rounding.

    It takes `Rows`. If `hollow`, it is zero between a row and itself, as the unbiased estimates need.
    """

    kernel: Kernel
    hollow: bool = static()

    @classmethod
    def of(cls, k: Kernel, A: Tree, hollow: bool) -> tuple["Centred", Rows]:
        """Returns the kernel and `Rows` for embedded rows A. Any offsets would serve, so they have no derivative."""
        n = row_count(A)
        few = slice(None, None, -(-n // _REFERENCES))
        frozen, points = lax.stop_gradient((k, A))
        dtype, count = jax.eval_shape(k._diagonal, A).dtype, len(range(n)[few])
        shares = jnp.full((count, 1), 1 / count, dtype)
        means = kernel_product(frozen, points, take(points, few), shares)[:, 0]
        rows = Rows(A, means - means[few].mean() / 2, jnp.arange(n, dtype=jnp.int32))
        return cls._assembled(kernel=k, hollow=hollow), rows

    def _block(self, A: Rows, B: Rows) -> jax.Array:
        values = self.kernel._block(A.points, B.points) - (A.offsets[:, None] + B.offsets[None])
        return jnp.where(A.numbers[:, None] == B.numbers[None], 0, values) if self.hollow else values


@by_products.register
def _(k: Centred, B: Rows) -> tuple[Kernel, list[jax.Array]]:
    kernel, conditions = by_products(k.kernel, B.points)
    return k._replace(kernel=kernel), conditions


@values_per_pair.register
def _(k: Centred, B: Rows) -> int:
    return values_per_pair(k.kernel, B.points)
