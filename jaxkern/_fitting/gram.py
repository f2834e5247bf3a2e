"""Gram matrices and their products."""

from __future__ import annotations

from functools import partial

import jax
import numpy as np

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.rows import given_points, is_observation
from jaxkern._base.types import ArrayLike, Observations
from jaxkern._fitting.conditioning import rows_need_float64
from jaxkern._host import reading
from jaxkern._host.columns import Table
from jaxkern._host.compiling import compiled
from jaxkern._host.parameters import in_column_order
from jaxkern._host.placement import check_size, runs_on_device_of
from jaxkern._host.points import exact_points, read_queries
from jaxkern._host.precision import precisely, rule_applies
from jaxkern._host.tables import check_same_rows, column_labels, feature_labels
from jaxkern._host.unrounded import is_unrounded
from jaxkern._inputs.kernels import prepare_with_rows, rows_for
from jaxkern._inputs.observations import at, observe, read_groups
from jaxkern._kernels.base import Kernel, KernelLike, as_kernel, takes_vectors
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.products import (
    gram_matrix,
    kernel_matrix,
    kernel_product,
    product_entries,
    symmetric_product,
)
from jaxkern._linalg.routes import choose_distance_method
from jaxkern._solvers.problem import Process, Trend

# A product uses symmetry beyond this many tiles. In a grid of 4 × 4, it saves only 6, since the diagonal is needed.
_MANY_TILES = 16


@runs_on_device_of("X")
def gram(k: KernelLike, X: Observations, Z: Observations | None = None) -> jax.Array:
    """The matrix of k(xᵢ, zⱼ).

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
            Observations from `at` have a row for each number.
        Z: m points in the same form; X by default.

    Returns:
        (n, m).

    Raises:
        ValueError: for NaN, shapes that disagree, or a value out of range.

    >>> jk.gram(lambda x, z: x @ z, [1.0, 2.0]).tolist()
    [[1.0, 2.0], [2.0, 4.0]]
    """
    dtype = reading.float_type(X, Z)
    k, X, Z = _read(k, X, Z, dtype)
    n, m = row_count(X), row_count(X if Z is None else Z)
    check_size(
        f"A Gram matrix of {n:,} by {m:,} points",
        n * m * dtype.itemsize,
        X,
        "Use jk.matvec, which holds none.",
    )
    return precisely(_gram, _needs_float64(X, Z, dtype), k, X, Z)


@runs_on_device_of("X")
def matvec(k: KernelLike, X: Observations, Z: Observations, V: ArrayLike) -> jax.Array:
    """`gram(k, X, Z) @ V`, a tile at a time, so that the matrix is never held.

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
            Observations from `at` have a row for each number.
        Z: m points in the same form. If it is X itself, a CPU computes a built-in kernel once for each pair.
        V: (m,) or (m, t).

    Returns:
        (n,) or (n, t).

    Raises:
        ValueError: for NaN, shapes that disagree, or a value out of range.

    >>> jk.matvec(jk.Linear(), [1.0, 2.0], [1.0, 2.0], [1.0, 1.0]).tolist()
    [3.0, 6.0]
    """
    dtype = reading.float_type(X, Z, V)
    check_same_rows(Z=Z, V=V)
    k, X, Z = _read(k, X, None if Z is X else Z, dtype)
    V = reading.as_columns(V, "V", X if Z is None else Z, "Z")
    reading.check_finite(V, "V")
    return precisely(_matvec, _needs_float64(X, Z, dtype), k, X, Z, reading.to_device(V, dtype, "V"))


def _needs_float64(X: Tree, Z: Tree, dtype: np.dtype) -> bool:
    return rule_applies(dtype) and rows_need_float64((X, Z))


def _read(k: KernelLike, X: Tree, Z: Tree, dtype: np.dtype) -> tuple[Kernel, Tree, Tree]:
    k = in_column_order(k, feature_labels(given_points(X)))
    if is_observation(X) or is_observation(Z):
        table = Table(k, column_labels(given_points(X)), keeps_numbers=True)
        groups = partial(read_groups, table=table, dtype=dtype)
        observed, X = observe(
            Process(as_kernel(k), Trend()), groups(X if is_observation(X) else at(X), name="X"), dtype, "X"
        )
        if Z is not None:
            observed, Z = observe(
                observed, groups(Z if is_observation(Z) else at(Z), name="Z"), dtype, "Z", among=X
            )
        return observed.kernel, X, Z
    Z = Table(k, column_labels(X)).read(Z, "Z")
    k, X = as_kernel(k), rows_for(k, X, "X")
    reading.check_not_empty(X, "X")
    prepared, rows = prepare_with_rows(k, X, "X", dtype)
    if Z is not None:
        Z = read_queries(prepared, Z, rows if is_unrounded(rows) else X, dtype, "X")
        reading.check_not_empty(Z, "Z")
    if is_unrounded(Z) and not is_unrounded(rows):
        rows = exact_points(X, rows)
    return prepared, rows, Z


def _embed(k: Kernel, X: Tree, Z: Tree) -> tuple[Tree, Tree]:
    A = k._embed(X)
    return A, A if Z is None else k._embed(Z)


@compiled
def _gram(k: Kernel, X: Tree, Z: Tree) -> jax.Array:
    A, B = _embed(k, X, Z)
    return choose_distance_method(lambda k: gram_matrix(k, A) if Z is None else kernel_matrix(k, A, B), k, B)


@compiled
def _matvec(k: Kernel, X: Tree, Z: Tree, V: jax.Array) -> jax.Array:
    (A, B), columns = _embed(k, X, Z), V.reshape(len(V), -1)
    many = len(V) ** 2 > _MANY_TILES * product_entries(k, A, B, columns)
    # A user's function need not be symmetric: it may be a kernel's derivative, for example.
    use_symmetry = Z is None and many and takes_vectors(k) and not plan().avoid_waits
    product = (
        symmetric_product(k, A, columns, Devices()) if use_symmetry else kernel_product(k, A, B, columns)
    )
    return product.reshape(-1, *V.shape[1:])
