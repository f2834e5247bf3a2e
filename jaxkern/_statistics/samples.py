"""Reads samples and their weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base import casts, reading
from jaxkern._base.columns import column_labels, in_order
from jaxkern._base.pytree import Tree, is_traced, row_count
from jaxkern._base.robust import fill_masked
from jaxkern._base.types import Array, ArrayLike, Points
from jaxkern._kernels.base import Kernel, KernelLike, as_kernel, prepare, rows_for
from jaxkern._kernels.casting import check_cast, read_queries


class Sample(NamedTuple):
    kernel: Kernel  # bound
    rows: Tree
    weights: jax.Array | None

    def embedded(self) -> Tree:
        return self.kernel._embed(self.rows if self.weights is None else fill_masked(self.rows, self.weights))

    def shares(self, dtype: np.dtype, least: int) -> jax.Array:
        """Weights that sum to 1, or NaN for traced values that reading would have refused."""
        n = row_count(self.rows)
        weights = (
            jnp.ones(n, dtype) if self.weights is None else jnp.where(self.weights != 0, self.weights, 0)
        )
        valid = self.kernel._in_range() & jnp.all(weights >= 0) & (jnp.sum(weights > 0) >= least)
        return weights / jnp.where(valid, weights.sum(), jnp.nan)


def read_sample(
    k: KernelLike, X: Points, name: str, weights: ArrayLike | None, dtype: np.dtype, least: int
) -> Sample:
    k, given = as_kernel(k), rows_for(k, X, name)
    counted = _read_weights(weights, given, name, least)
    reading.check_finite(given, name, counted)
    rows = casts.points_to_device(given, dtype, name)
    bound = prepare(k, rows, dtype)
    casts.check_rounding(given, name, dtype, lengths=k._lengths(), weights=counted)
    check_cast(bound, given, name, dtype, counted)
    return Sample(bound, rows, reading.to_device(counted, dtype, "weights"))


def read_samples(
    k: KernelLike, X: Points, Z: Points, weights: Tree, dtype: np.dtype, least: int
) -> tuple[Sample, Sample]:
    """Two samples of one kind of point. `weights` is a pair."""
    first = read_sample(k, X, "X", weights[0], dtype, least)
    given = reading.as_rows_like(in_order(Z, column_labels(X), "Z"), "Z", first.rows)
    counted = _read_weights(weights[1], given, "Z", least)
    rows = read_queries(first.kernel, given, first.rows, dtype, "X", weights=counted)
    return first, Sample(first.kernel, rows, reading.to_device(counted, dtype, "weights"))


def read_paired(
    kernels: tuple[KernelLike, KernelLike], X: Points, Y: Points, weights: Tree, dtype: np.dtype, least: int
) -> tuple[Sample, Sample]:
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
