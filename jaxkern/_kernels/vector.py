"""Treats points as vectors of features, and computes inner products and distances of dense or sparse rows."""

import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._base.rows import SparseRows
from jaxkern._base.types import Points
from jaxkern._host import reading
from jaxkern._host.columns import Table
from jaxkern._host.parameters import in_column_order
from jaxkern._host.points import check_cast, check_rounding, lengthscales, points_to_device, prepare
from jaxkern._host.tables import column_labels, feature_labels
from jaxkern._kernels import distances
from jaxkern._kernels.base import Kernel, SomeKernel, has_own_formula
from jaxkern._kernels.distances import Term
from jaxkern._kernels.sparse_tiles import (
    sparse_differences,
    sparse_inner_products,
    sparse_squared_distances,
    sparse_squared_norms,
)


class VectorKernel(Kernel, built_in=True):
    """The base of the built-in kernels that embed a point by flattening it to a vector of floats."""

    def _embed(self, X: Tree) -> Tree:
        return X if isinstance(X, SparseRows) else flatten_rows(X, jax.tree.leaves(self)[0].dtype)

    def _read(self, X: Points) -> tuple[Self, jax.Array]:
        """Checks a user's points for a feature map, and returns the bound kernel and the embedded rows."""
        if has_own_formula(self):
            raise TypeError(f"{type(self).__name__} has a formula of its own, so its features are unknown.")
        k, rows = read_points(self, X)
        return k, k._embed(rows)


def read_points(k: SomeKernel, X: Tree) -> tuple[SomeKernel, Tree]:
    """Checks a user's points, and returns the kernel bound to them and the points as rows on the device."""
    k = in_column_order(k, feature_labels(X))
    dtype, X = reading.float_type(X), reading.as_rows(Table(k, column_labels(X)).read(X, "X"), "X")
    reading.check_finite(X, "X")
    check_rounding(X, "X", dtype, lengths=lengthscales(k))
    rows = points_to_device(X, dtype, "X")
    k = prepare(k, rows, dtype)
    check_cast(k, X, "X", dtype)
    return k, rows


def flatten_rows(X: Tree, dtype: DTypeLike) -> jax.Array:
    columns = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in jax.tree.leaves(X)]
    return jnp.concatenate([column.astype(dtype) for column in columns], axis=1)


def by_feature(parameter: jax.Array, A: jax.Array) -> jax.Array:
    """Broadcasts a parameter to one value for each of A's features."""
    return jnp.broadcast_to(parameter, A.shape[-1:])


def as_vector(x: Tree, like: jax.Array) -> jax.Array:
    """Returns one point's features, in the float type of `like`. Embedded rows are such vectors already."""
    return flatten_rows(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], x), like.dtype)[0]


@functools.singledispatch
def inner_products(A: Tree, B: Tree, gamma: jax.Array | None = None) -> jax.Array:
    """Returns Σⱼ γⱼ aⱼ bⱼ between all rows of two tiles. Sparse rows take one γ for all features."""
    return matmul(A, (B if gamma is None else by_feature(gamma, B)[None] * B).T)


@inner_products.register
def _(A: SparseRows, B: SparseRows, gamma: jax.Array | None = None) -> jax.Array:
    return (1 if gamma is None else gamma) * sparse_inner_products(A, B)


@functools.singledispatch
def squared_norms(A: Tree, gamma: jax.Array | None = None) -> jax.Array:
    """Returns Σⱼ γⱼ aⱼ² for each row."""
    return jnp.sum((A if gamma is None else by_feature(gamma, A)[None] * A) * A, axis=-1)


@squared_norms.register
def _(A: SparseRows, gamma: jax.Array | None = None) -> jax.Array:
    return (1 if gamma is None else gamma) * sparse_squared_norms(A)


@functools.singledispatch
def summed_differences(A: Tree, B: Tree, gamma: jax.Array, term: Term) -> jax.Array:
    """Returns Σⱼ term(γⱼ, aⱼ − bⱼ) between all rows of two tiles."""
    return distances.by_differences(term, by_feature(gamma, B), A, B)


@summed_differences.register
def _(A: SparseRows, B: SparseRows, gamma: jax.Array, term: Term) -> jax.Array:
    return gamma * sparse_differences(term, A, B)


@functools.singledispatch
def squared_distances(A: Tree, B: Tree, gamma: jax.Array, allowed: jax.Array | bool) -> jax.Array:
    """Returns Σⱼ γⱼ (aⱼ − bⱼ)² for all pairs of rows, by a matrix product where that is `allowed` and accurate."""
    return distances.by_either_route(by_feature(gamma, B), A, B, allowed=allowed)


@squared_distances.register
def _(A: SparseRows, B: SparseRows, gamma: jax.Array, allowed: jax.Array | bool) -> jax.Array:
    return sparse_squared_distances(gamma, A, B, allowed)
