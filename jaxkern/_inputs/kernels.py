"""Reads a kernel together with its points, and refuses a formula that is plainly not a kernel."""

import jax
import numpy as np

from jaxkern._base.info import FitError
from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.rows import is_sparse
from jaxkern._base.types import Points
from jaxkern._host import reading
from jaxkern._host.columns import Table, reads_columns
from jaxkern._host.matrices import bound_error
from jaxkern._host.parameters import in_column_order
from jaxkern._host.points import cast_or_exact, points_to_device, prepare
from jaxkern._host.tables import column_labels, feature_labels
from jaxkern._host.unrounded import on_host
from jaxkern._kernels.base import Combination, Constant, Kernel, KernelLike, as_kernel, formula_dispatch
from jaxkern._kernels.dot_product import Linear, Polynomial, Tanimoto
from jaxkern._kernels.networks import DenseNetwork
from jaxkern._kernels.periodic import Periodic
from jaxkern._kernels.stationary import Stationary
from jaxkern._solvers.problem import check_adjacent_rows, is_kernel


@formula_dispatch
def takes_sparse(k: Kernel) -> bool:
    """Whether `_block` and `_diagonal` take `SparseRows`. For any other kernel they are made dense."""
    return False


@takes_sparse.register
def _(k: Constant | Linear | Tanimoto | DenseNetwork) -> bool:
    return True


@takes_sparse.register
def _(k: Combination) -> bool:
    return takes_sparse(k.left) and takes_sparse(k.right)


@takes_sparse.register
def _(k: Polynomial | Stationary) -> bool:
    return not k.gamma.ndim


@takes_sparse.register
def _(k: Periodic) -> bool:
    return False


def rows_for(k: KernelLike, X: Points, name: str) -> Tree:
    """Returns X as rows. A sparse X stays sparse only if the kernel takes sparse rows."""
    X = (
        Table(in_column_order(k, feature_labels(X)), column_labels(X)).read(X, name)
        if reads_columns(k)
        else X
    )
    X = on_host(X)
    return reading.as_rows(X, name, may_be_sparse=is_sparse(X) and takes_sparse(as_kernel(k)))


def prepare_with_rows(
    k: KernelLike,
    X: Tree,
    name: str,
    dtype: np.dtype,
    weights: Tree = None,
    *,
    trust_lengths: bool = True,
    for_padding: bool = False,
) -> tuple[Kernel, Tree]:
    """Checks and casts the rows from `rows_for`, and returns the kernel bound to them and the rows."""
    reading.check_finite(X, name, weights)
    rows = points_to_device(X, dtype, name, for_padding=for_padding)
    k = prepare(as_kernel(k), rows, dtype)
    return k, cast_or_exact(k, X, rows, name, dtype, weights, trust_lengths=trust_lengths)


def check_kernel(k: Kernel, X: Tree) -> None:
    """Raises if a user's formula is asymmetric, or breaks the Cauchy–Schwarz bound, between neighbouring rows."""
    if is_kernel(k, X):
        return
    (own, there, back), broken, lopsided = jax.device_get(check_adjacent_rows(k, X))
    i = int(np.argmax(lopsided if lopsided.any() else own < 0 if (own < 0).any() else broken))
    j = (i + 1) % row_count(X)
    if lopsided.any():
        raise FitError(
            f"The kernel is not symmetric: between rows {i} and {j} it gives {there[i]:g} and {back[i]:g}. "
            "Make k(x, z) equal k(z, x)."
        )
    raise bound_error("The kernel", i, j, there[i], own[i], own[j])
