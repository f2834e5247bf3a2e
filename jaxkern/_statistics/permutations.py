"""Tests by permutation, which hold their level exactly at any sample size."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.platform import plan, working_type
from jaxkern._base.pytree import Tree, is_traced, row_count, take
from jaxkern._base.tiles import map_rows
from jaxkern._base.types import Points
from jaxkern._host import reading
from jaxkern._host.compiling import Call, compiled
from jaxkern._host.placement import check_size, runs_on_device_of
from jaxkern._host.precision import precisely
from jaxkern._host.unrounded import holds_unrounded
from jaxkern._kernels.base import Kernel, KernelLike, as_given
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.products import kernel_matrix, symmetric_product
from jaxkern._linalg.routes import choose_distance_method
from jaxkern._statistics import bandwidths
from jaxkern._statistics.samples import Centred, Sample, needs_float64, pooled, read_paired, read_samples

# Statistics within this many standard deviations count as tied. Discrete data give exact ties, which rounding must
# not break. A larger value would only make the test more conservative.
_TIE = 1e-3


class PermutationTest(NamedTuple):
    """The result of `two_sample_test` or `independence_test`.

    Args:
        statistic: the unbiased `mmd` or `hsic` under `kernel`.
        p_value: the share of the orders, the given one among them, that score at least as high as it does.
        null: the statistic under each permutation, (permutations,).
        kernel: the one given, or the bandwidth that stood out most. For `independence_test` it is a pair.
    """

    statistic: jax.Array
    p_value: jax.Array
    null: jax.Array
    kernel: KernelLike | tuple[KernelLike, KernelLike]


@runs_on_device_of("X")
def two_sample_test(
    X: Points,
    Z: Points,
    k: KernelLike | None = None,
    key: jax.Array | None = None,
    *,
    permutations: int = 999,
) -> PermutationTest:
    """Test whether two samples of independent rows come from one distribution, by their `mmd`.

    All permutations share one pass over a kernel, and memory is a few times (n + m) · permutations values.

    Args:
        X: n points, in any form that `fit` takes.
        Z: m points in the same form.
        k: a kernel that was not chosen by comparing these samples. By default, RBF kernels of several bandwidths on
            the pooled columns' ranks, with the choice among them counted in the p-value.
        key: for the permutations; a fixed one by default.
        permutations: how many to draw. The least p-value is 1 / (permutations + 1).

    Returns:
        A `PermutationTest`, with `p_value` and `statistic`.

    Raises:
        ValueError: for NaN, shapes that disagree, or a sample of one row.

    >>> x = np.linspace(-1.0, 1.0, 50)
    >>> bool(jk.two_sample_test(x, 3 * x).p_value < 0.01)
    True
    """
    dtype, count = reading.float_type(X, Z), reading.as_count(permutations, "permutations")
    first, second = read_samples(bandwidths.reader(k), X, Z, (None, None), dtype, 2)
    values = 5 * (count + 2) * (row_count(first.rows) + row_count(second.rows))
    check_size(f"permutations={count:,}", values * dtype.itemsize, first, "Use fewer permutations.")
    needed = holds_unrounded((first, second)) if k is None else needs_float64(dtype, (first, second))
    found = precisely(Call(_two_samples, (count, dtype, k is None)), needed, first, second, _key(key))
    return _checked(found._replace(kernel=found.kernel if k is None else as_given(first.kernel)))


@runs_on_device_of("X")
def independence_test(
    X: Points,
    Y: Points,
    k: KernelLike | None = None,
    l: KernelLike | None = None,  # noqa: E741
    key: jax.Array | None = None,
    *,
    permutations: int = 999,
) -> PermutationTest:
    """Test whether x and y are independent, by their `hsic`. Different rows must be independent.

    Each kernel's matrix is computed once and held, and each permutation reads it.

    Args:
        X, Y: n points each, in any form that `fit` takes. Row i of each is one observation.
        k, l: kernels for X and for Y, not chosen by comparing the two. By default, RBF kernels of several bandwidths
            on the columns' ranks, with the choice among them counted in the p-value.
        key: for the permutations; a fixed one by default.
        permutations: how many to draw. The least p-value is 1 / (permutations + 1).

    Returns:
        A `PermutationTest`, with `p_value` and `statistic`.

    Raises:
        ValueError: for NaN, shapes that disagree, fewer than four rows, or matrices too large for the device.

    >>> x = np.linspace(-1.0, 1.0, 50)
    >>> bool(jk.independence_test(x, x**2).p_value < 0.01)
    True
    """
    dtype, count = reading.float_type(X, Y), reading.as_count(permutations, "permutations")
    samples = read_paired((bandwidths.reader(k), bandwidths.reader(l)), X, Y, None, dtype, 4)
    chosen = k is None, l is None
    n = row_count(samples[0].rows)
    values = (4 + 2 * bandwidths.COUNT * sum(chosen)) * n**2
    check_size(f"A test of {n:,} rows", values * dtype.itemsize, samples, "Use fewer rows.")
    check_size(f"permutations={count:,}", 8 * count * (n + 2), samples, "Use fewer permutations.")
    given = [(sample,) for sample, is_chosen in zip(samples, chosen, strict=True) if not is_chosen]
    needed = holds_unrounded(samples) or needs_float64(dtype, *given)
    found = precisely(Call(_independence, (count, dtype, chosen)), needed, *samples, _key(key))
    kernels = zip(found.kernel, samples, chosen, strict=True)
    return _checked(
        found._replace(kernel=tuple(own if new else as_given(one.kernel) for own, one, new in kernels))
    )


def _key(key: jax.Array | None) -> jax.Array:
    if key is not None and not isinstance(key, jax.Array):
        raise TypeError(f"key must be a key such as jax.random.key(0), not {key!r}.")
    return jax.random.key(0) if key is None else key


def _checked(found: PermutationTest) -> PermutationTest:
    if not is_traced(found) and np.isnan(found.p_value):
        raise ValueError(
            "The kernel's values are not finite on these rows. Rescale them, or use another kernel."
        )
    return found


def _orders(key: jax.Array, count: int, n: int) -> jax.Array:
    """Returns count + 1 orders of n rows: the given order, and then random permutations."""
    given = jnp.arange(n, dtype=jnp.int32)
    return jnp.vstack(
        [given, lax.map(lambda key: jax.random.permutation(key, given), jax.random.split(key, count))]
    )


def _test_result(statistics: jax.Array) -> tuple[jax.Array, PermutationTest]:
    """Returns the best kernel's number and the test's result, from statistics of shape (kernels, orders).

    Each order is scored by its own best kernel, so the p-value accounts for the choice.
    """
    deviations = statistics - statistics.mean(axis=1, keepdims=True)
    # Where every order gives one value but for rounding, the floor makes them all ties.
    floor = 1e5 * float(jnp.finfo(deviations.dtype).eps) * jnp.abs(statistics).max(axis=1, keepdims=True)
    largest = jnp.abs(deviations).max(axis=1, keepdims=True)
    unit = jnp.maximum(
        largest * (deviations / jnp.where(largest > 0, largest, 1)).std(axis=1, keepdims=True), floor
    )
    scores = deviations / jnp.where(unit > 0, unit, 1)
    best, highest = jnp.argmax(scores[:, 0]), scores.max(axis=0)
    share = jnp.mean(highest >= highest[0] - _TIE, dtype=scores.dtype)
    p_value = jnp.where(jnp.isfinite(statistics).all(), share, jnp.nan)
    return best, PermutationTest(statistics[best, 0], p_value, statistics[best, 1:], None)  # type: ignore[arg-type]


def _candidates(sample: Sample, A: Tree, key: jax.Array, choose: bool) -> Kernel:
    """Returns the kernels to try, along a leading axis."""
    if choose:
        return bandwidths.kernels_for(A, key)
    return jax.tree.map(lambda leaf: leaf[None], sample.kernel)


def _each(fn: Tree, kernels: Kernel, choose: bool) -> jax.Array:
    return lax.map(fn, kernels) if choose else fn(take(kernels, 0))[None]


@partial(compiled, static_argnums=(3, 4, 5))
def _two_samples(
    first: Sample, second: Sample, key: jax.Array, count: int, dtype: np.dtype, choose: bool
) -> PermutationTest:
    dtype = working_type(dtype)
    n, m, keys = row_count(first.rows), row_count(second.rows), jax.random.split(key)
    A = pooled(first.embedded(), second.embedded())
    A, ordered = bandwidths.on_ranks(A) if choose else (A, None)
    # The smaller sample is the one marked. The other's sums follow from the totals, with little cancellation.
    few, many = sorted((n, m))
    marks = ((_orders(keys[0], count, n + m) < n) == (n <= m)).T.astype(dtype)

    def statistics(k: Kernel) -> jax.Array:
        columns = jnp.column_stack([jnp.ones(n + m, dtype), marks])
        product = symmetric_product(*Centred.of(k, A, True), columns, Devices())
        inside, touching = jnp.sum(marks * product[:, 1:], axis=0), jnp.sum(marks * product[:, :1], axis=0)
        outside = product[:, 0].sum() - 2 * touching + inside
        return (
            inside / (few * (few - 1.0))
            + outside / (many * (many - 1.0))
            - 2 * (touching - inside) / float(n * m)
        )

    kernels = _candidates(first, A, keys[1], choose)
    best, found = _test_result(_each(statistics, kernels, choose))
    chosen: Tree = bandwidths.rank_kernel(take(kernels, best), ordered) if choose else None
    return _valid(found._replace(kernel=chosen), first)


@partial(compiled, static_argnums=(3, 4, 5))
def _independence(
    first: Sample, second: Sample, key: jax.Array, count: int, dtype: np.dtype, choose: tuple[bool, bool]
) -> PermutationTest:
    n, keys = row_count(first.rows), jax.random.split(key, 3)

    def matrices(sample: Sample, key: jax.Array, choose: bool) -> tuple[Tree, jax.Array]:
        """Returns the kernels, and their matrices as (n, n, kernels), so that one look-up serves every bandwidth."""
        A, ordered = bandwidths.on_ranks(sample.embedded()) if choose else (sample.embedded(), None)
        kernels = _candidates(sample, A, key, choose)
        return (kernels, ordered), jnp.moveaxis(_each(lambda k: _u_centred(k, A), kernels, choose), 0, 2)

    (of_x, K), (of_y, L) = map(matrices, (first, second), keys[1:], choose)

    def statistics(order: jax.Array) -> jax.Array:
        def strip(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
            return jnp.sum(rows[0] * L[rows[1][:, None], order[None]], axis=1)

        return map_rows(strip, (K, order), max(1, plan().kernel_entries // n)).sum(axis=0) / (n * (n - 3.0))

    best, found = _test_result(lax.map(statistics, _orders(keys[0], count, n)).T)
    kernels: Tree = tuple(
        bandwidths.rank_kernel(take(tried, best), ordered) if new else None
        for (tried, ordered), new in zip((of_x, of_y), choose, strict=True)
    )
    return _valid(_valid(found._replace(kernel=kernels), first), second)


def _valid(found: PermutationTest, sample: Sample) -> PermutationTest:
    return found._replace(p_value=jnp.where(sample.kernel._in_range(), found.p_value, jnp.nan))


def _u_centred(k: Kernel, A: Tree) -> jax.Array:
    """Returns the U-centred K, whose diagonal and row sums are zero. The unbiased HSIC is an inner product of two."""
    (centred, rows), n = Centred.of(k, A, True), row_count(A)
    K = choose_distance_method(lambda k: kernel_matrix(k, rows, rows), centred, rows)
    offsets = K.sum(axis=1) / (n - 2) - K.sum() / (2 * (n - 1.0) * (n - 2))
    return jnp.where(rows.numbers[:, None] == rows.numbers[None], 0, K - offsets[:, None] - offsets[None])
