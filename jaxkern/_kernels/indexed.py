"""Kernels whose points are indices into a table: a covariance between tasks, and a precomputed matrix."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, Tree, show, static
from jaxkern._base.types import ArrayLike, Scalar
from jaxkern._host import reading
from jaxkern._host.matrices import as_square_matrix, symmetrised
from jaxkern._host.parameters import is_user_defined, positive
from jaxkern._host.placement import check_size
from jaxkern._host.points import bind_kernel, domain_error, takes_row_numbers
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Combination, Kernel, On, Point, bind_formula, describe


class Tasks(Kernel, built_in=True):
    """k(i, j) = (factor factorᵀ + diag(variance))[i, j], for task numbers i and j. Multiply it by a kernel of x.

    Args:
        count: how many tasks there are. They are numbered from 0.
        rank: how many columns `factor` has. By default it has `count`, which allows any covariance.
        factor: (count, rank). By default the tasks have variance 1 and are mildly correlated.
        variance: the variance that each task does not share: one number or (count,), not negative.
        own_levels: whether each task has an intercept of its own, which needs the squared loss. With None they share
            one, but `tune` may change that to True.

    Raises:
        ValueError: for a parameter that is out of range or has another shape, and when the kernel is used, for a
            number that names no task.

    >>> k = jk.Tasks(2, factor=[[1.0], [-2.0]], variance=0.5)
    >>> k.covariance.tolist()
    [[1.5, -2.0], [-2.0, 4.5]]
    """

    count: int = static()
    rank: int = static()
    factor: jax.Array
    variance: jax.Array = positive(0.5, allow_zero=True)
    own_levels: bool | None = static(default=None)

    def __init__(
        self,
        count: int,
        rank: int | None = None,
        *,
        factor: ArrayLike | None = None,
        variance: ArrayLike = 0.5,
        own_levels: bool | None = None,
    ) -> None:
        if own_levels not in (None, True, False):
            raise ValueError(f"own_levels must be True, False or None, not {own_levels!r}.")
        count = reading.as_count(count, "count")
        given = None if factor is None else reading.as_small(factor, "factor")
        rank = (
            reading.as_count(rank, "rank", least=0)
            if rank is not None
            else count
            if given is None
            else given.shape[-1]
        )
        check_size(
            f"Tasks of count={count:,} and rank={rank:,}",
            24 * count * (count + rank),
            None,
            "Use fewer tasks.",
        )
        if given is None:
            # Tuning could not separate two equal columns or move a row of zeros, so the default has neither.
            uneven = 0.25 + np.eye(count, rank)
            given = uneven / np.sqrt(2 * np.sum(uneven**2, axis=1, keepdims=True))
        own = reading.as_parameter(variance, "variance", shape="any")
        if given.shape != (count, rank) or own.shape not in ((), (count,)):
            raise ValueError(
                f"factor has shape {given.shape} and variance {own.shape}. They must be ({count}, {rank}), and "
                f"({count},) or one number."
            )
        reading.check_finite(given, "factor")
        self._set(
            count=count,
            rank=rank,
            factor=reading.as_concrete_array(given, float),
            variance=reading.as_concrete_array(own, shape=count),
            own_levels=None if own_levels is None else bool(own_levels),
        )

    @property
    def covariance(self) -> jax.Array:
        """The covariance between the tasks, of shape (count, count)."""
        return matmul(self.factor, self.factor.T) + jnp.diag(self.variance)

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        rows = (self._one_hot(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], one))[0] for one in (x, z))
        return Tasks._pair(
            self, *rows
        )  # a subclass that calls this has the general `_pair`, which would call it back

    def _one_hot(self, X: Tree) -> jax.Array:
        return _one_hot(X, self.count, self.variance.dtype)

    def _embed(self, X: Tree) -> Tree:
        return X if is_user_defined(self, "evaluate") else self._one_hot(X)

    def _pair(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.sum(a[:, None] * self.covariance * b[None])

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        return matmul(matmul(A, self.covariance), B.T)

    def _diagonal(self, A: jax.Array) -> jax.Array:
        return jnp.sum(A * jnp.diagonal(self.covariance)[None], axis=1)


def _one_hot(X: Tree, count: int, dtype: DTypeLike) -> jax.Array:
    """Returns one-hot rows, with NaN for a number that names no task."""
    numbers = lax.stop_gradient(jax.tree.leaves(X)[0].reshape(-1, 1).astype(dtype))
    hot = numbers == jnp.arange(count, dtype=numbers.dtype)[None]
    return jnp.where(hot.any(axis=1, keepdims=True), hot.astype(numbers.dtype), jnp.nan)


class TaskIndicators(Pytree):
    """Finds each point's task as a `Tasks` inside a kernel does, through the maps of `Kernel.on` that enclose it."""

    maps: tuple[UserCode, ...]
    count: int = static()

    def __call__(self, X: Tree, dtype: DTypeLike) -> jax.Array:
        for code in self.maps:
            X = jax.vmap(code)(X)
        return _one_hot(X, self.count, dtype)


def tasks_with_levels(k: Kernel) -> TaskIndicators | None:
    """Returns the indicators of the first `Tasks` in k that has `own_levels`, or None."""
    if isinstance(k, Combination):
        return tasks_with_levels(k.left) or tasks_with_levels(k.right)
    if isinstance(k, On):
        inner = tasks_with_levels(k.kernel)
        return inner and inner._replace(maps=(k._code, *inner.maps))
    return TaskIndicators((), k.count) if isinstance(k, Tasks) and k.own_levels else None


@domain_error.register
def _(k: Tasks) -> str:
    return f"a task's number must be a whole one from 0 to {k.count - 1}"


@bind_kernel.register
def _(k: Tasks, X: Tree, dtype: np.dtype) -> Kernel:
    if sum(np.prod(leaf.shape[1:], dtype=int) for leaf in jax.tree.leaves(X)) != 1:
        raise ValueError(
            f"Tasks takes one task number a row, but the points have shape {reading.shapes(X)}. Pick it out, as "
            'in jk.Tasks(3).on(lambda row: row["task"]).'
        )
    return bind_formula(k, X, dtype)


class Precomputed(Kernel, built_in=True):
    """k(i, j) = variance · K[i, j], for row numbers i and j. Pass those numbers in place of X and Z.

    Args:
        K: (N, N), symmetric and positive semi-definite, over the training rows and the queries. Gradients reach it,
            but `tune` leaves it as it is. A DataFrame's columns may name its rows in another order.
        variance: one number, not negative.

    Raises:
        ValueError: for a K that is not square, finite and symmetric, or has some K[i, j]² > K[i, i] K[j, j], as
            distances have; and when the kernel is used, for a number that names no row.

    >>> K = [[2.0, 1.0, 1.0], [1.0, 2.0, 0.0], [1.0, 0.0, 2.0]]
    >>> print(f"{jk.fit(jk.Precomputed(K), [0, 1], [3.0, 0.0], lam=0.0)([2])[0]:.2f}")
    2.00
    """

    _matrix: jax.Array
    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")

    def __init__(self, K: ArrayLike, variance: Scalar = 1.0) -> None:
        self._set(
            _matrix=symmetrised(as_square_matrix(K)), variance=reading.as_parameter(variance, "variance")
        )

    @property
    def K(self) -> jax.Array:
        """The matrix, of shape (N, N)."""
        return self._matrix

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        rows = (
            self._row_numbers(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], one))[0] for one in (x, z)
        )
        return Precomputed._pair(
            self, *rows
        )  # a subclass that calls this has the general `_pair`, which would call it back

    def _row_numbers(self, X: Tree) -> jax.Array:
        """Returns the row numbers, with NaN for an invalid one, for which JAX would silently read another row."""
        numbers = lax.stop_gradient(jax.tree.leaves(X)[0].reshape(-1).astype(self.variance.dtype))
        return jnp.where((numbers >= 0) & (numbers < len(self.K)) & (numbers % 1 == 0), numbers, jnp.nan)

    def _embed(self, X: Tree) -> Tree:
        return X if is_user_defined(self, "evaluate") else self._row_numbers(X)

    def _pair(self, a: jax.Array, b: jax.Array) -> jax.Array:
        values = self.K.at[a.astype(jnp.int32), b.astype(jnp.int32)].get(mode="clip")
        return self.variance * jnp.where(jnp.isnan(a + b), jnp.nan, values)


@describe.register
def _(k: Precomputed) -> str:
    return f"Precomputed(K={show(k.K)}, variance={show(k.variance)})"


@takes_row_numbers.register
def _(k: Precomputed) -> bool:
    return True


@domain_error.register
def _(k: Precomputed) -> str:
    return f"a row number of K must be a whole one from 0 to {len(k.K) - 1}, in a valid K"


@bind_kernel.register
def _(k: Precomputed, X: Tree, dtype: np.dtype) -> Kernel:
    if sum(np.prod(leaf.shape[1:], dtype=int) for leaf in jax.tree.leaves(X)) != 1:
        raise ValueError(
            f"Precomputed takes one row number a point, but the points have shape {reading.shapes(X)}. Pass "
            "np.arange(n) for K's first n rows."
        )
    return bind_formula(k, X, dtype)
