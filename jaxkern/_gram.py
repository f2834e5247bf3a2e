"""Gram matrices and their products."""

from typing import Any

import jax

from jaxkern import _inputs
from jaxkern._columns import column_labels, in_order
from jaxkern._kernels.base import Kernel, as_kernel, prepare
from jaxkern._kernels.casting import check_cast, read_queries
from jaxkern._kernels.routes import on_one_route
from jaxkern._kernels.user_code import compiled
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._pytree import Tree


def gram(k: Any, X: Any, Z: Any = None) -> jax.Array:
    """The matrix of k(xᵢ, zⱼ). Z is X by default.

    >>> jk.gram(lambda x, z: x @ z, [1.0, 2.0]).tolist()
    [[1.0, 2.0], [2.0, 4.0]]
    """
    return _gram(*_read(k, X, Z, _inputs.float_type(X, Z)))


def matvec(k: Any, X: Any, Z: Any, V: Any) -> jax.Array:
    """`gram(k, X, Z) @ V`, a tile at a time, so that the matrix is never held.

    >>> jk.matvec(jk.Linear(), [1.0, 2.0], [1.0, 2.0], [1.0, 1.0]).tolist()
    [3.0, 6.0]
    """
    dtype = _inputs.float_type(X, Z, V)
    k, X, Z = _read(k, X, Z, dtype)
    V = _inputs.as_columns(V, "V", X if Z is None else Z, "Z")
    _inputs.check_finite(V, "V")
    return _matvec(k, X, Z, _inputs.to_device(V, dtype, "V"))


def _read(k: Any, X: Any, Z: Any, dtype: Any) -> tuple[Kernel, Tree, Tree]:
    Z = in_order(Z, column_labels(X), "Z")
    k, X = as_kernel(k), _inputs.as_rows(X, "X")
    _inputs.check_not_empty(X, "X")
    _inputs.check_finite(X, "X")
    rows = _inputs.points_to_device(X, dtype, "X")
    prepared = prepare(k, rows, dtype)
    _inputs.check_rounding(X, "X", dtype, lengths=k._lengths())
    check_cast(prepared, X, "X", dtype)
    if Z is not None:
        Z = read_queries(prepared, Z, X, dtype, "X")
        _inputs.check_not_empty(Z, "Z")
    return prepared, rows, Z


def _embed(k: Kernel, X: Tree, Z: Tree) -> tuple[Tree, Tree]:
    A = k._embed(X)
    return A, A if Z is None else k._embed(Z)


@compiled
def _gram(k: Kernel, X: Tree, Z: Tree) -> jax.Array:
    A, B = _embed(k, X, Z)
    return on_one_route(lambda k: kernel_matrix(k, A, B), k, B)


@compiled
def _matvec(k: Kernel, X: Tree, Z: Tree, V: jax.Array) -> jax.Array:
    return kernel_product(k, *_embed(k, X, Z), V.reshape(len(V), -1)).reshape(-1, *V.shape[1:])
