"""What the built-in kernels share: a point is a vector of features, and rows, dense or sparse, have inner products."""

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
from jaxkern._host.parameters import in_column_order
from jaxkern._host.points import check_cast, check_rounding, lengthscales, points_to_device, prepare
from jaxkern._host.tables import feature_labels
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
    def _embed(self, X: Tree) -> Tree:
        return X if isinstance(X, SparseRows) else flatten_rows(X, jax.tree.leaves(self)[0].dtype)

    def _read(self, X: Points) -> tuple[Self, jax.Array]:
        """The kernel and a user's points, checked, for a feature map."""
        if has_own_formula(self):
            raise TypeError(f"{type(self).__name__} has a formula of its own, so its features are unknown.")
        k, rows = read_points(self, X)
        return k, k._embed(rows)


def read_points(k: SomeKernel, X: Tree) -> tuple[SomeKernel, Tree]:
    """The bound kernel and a user's points, checked."""
    k = in_column_order(k, feature_labels(X))
    dtype, X = reading.float_type(X), reading.as_rows(X, "X")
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
    return jnp.broadcast_to(parameter, A.shape[-1:])


def as_vector(x: Tree, like: jax.Array) -> jax.Array:
    """One point's features, in the float type of `like`. Embedded rows are such vectors already."""
    return flatten_rows(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], x), like.dtype)[0]


@functools.singledispatch
def inner_products(A: Tree, B: Tree, gamma: jax.Array | None = None) -> jax.Array:
    """Σⱼ γⱼ aⱼ bⱼ between all rows of two tiles, dense or sparse. Sparse rows take one γ for all features."""
    return matmul(A, (B if gamma is None else by_feature(gamma, B)[None] * B).T)


@inner_products.register
def _(A: SparseRows, B: SparseRows, gamma: jax.Array | None = None) -> jax.Array:
    return (1 if gamma is None else gamma) * sparse_inner_products(A, B)


@functools.singledispatch
def squared_norms(A: Tree, gamma: jax.Array | None = None) -> jax.Array:
    """Σⱼ γⱼ aⱼ², for each row."""
    return jnp.sum((A if gamma is None else by_feature(gamma, A)[None] * A) * A, axis=-1)


@squared_norms.register
def _(A: SparseRows, gamma: jax.Array | None = None) -> jax.Array:
    return (1 if gamma is None else gamma) * sparse_squared_norms(A)


@functools.singledispatch
def summed_differences(A: Tree, B: Tree, gamma: jax.Array, term: Term) -> jax.Array:
    """Σⱼ term(γⱼ, aⱼ − bⱼ) between all rows of two tiles."""
    return distances.by_differences(term, by_feature(gamma, B), A, B)


@summed_differences.register
def _(A: SparseRows, B: SparseRows, gamma: jax.Array, term: Term) -> jax.Array:
    return gamma * sparse_differences(term, A, B)


@functools.singledispatch
def squared_distances(A: Tree, B: Tree, gamma: jax.Array, allowed: jax.Array | bool) -> jax.Array:
    """Σⱼ γⱼ (aⱼ − bⱼ)² between all rows of two tiles. It takes a matrix product where that is `allowed` and accurate."""
    return distances.by_either_route(by_feature(gamma, B), A, B, allowed=allowed)


@squared_distances.register
def _(A: SparseRows, B: SparseRows, gamma: jax.Array, allowed: jax.Array | bool) -> jax.Array:
    return sparse_squared_distances(gamma, A, B, allowed)
