"""The kernels that a test tries when it is given none. They depend on the rows as a set, and not on their order."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import ndtri

from jaxkern._base.pytree import Tree, row_count, take
from jaxkern._base.rows import SparseRows
from jaxkern._host.points import lengthscales
from jaxkern._inputs.kernels import takes_sparse
from jaxkern._kernels import distances
from jaxkern._kernels.base import Kernel, KernelLike, Point
from jaxkern._kernels.sparse_tiles import sparse_differences
from jaxkern._kernels.stationary import RBF

# Each γ is one of `_FACTORS` divided by that quantile of the squared distances. The second is the median heuristic.
# The first is wider, to detect a shift, and the last two are narrower, to detect fine structure.
_QUANTILES, _FACTORS = (0.5, 0.5, 0.1, 0.01), (0.25, 1.0, 1.0, 1.0)
COUNT = len(_QUANTILES)
# The quantiles are taken among at most this many random rows. Their 130,000 pairs put 1,300 below the lowest
# quantile.
_MOST_ROWS = 512


class _Unscaled(RBF, built_in=True):
    """Reads rows for a bandwidth that is still to be chosen, so rounding is judged by the columns' spread."""

    def _embed(self, X: Tree) -> Tree:
        return super(RBF, self._replace(gamma=0 * self.gamma))._embed(X)


@lengthscales.register
def _(k: _Unscaled) -> None:
    return None


def reader(k: KernelLike | None) -> KernelLike:
    """Returns the kernel with which to read a sample: k, or a stand-in if the bandwidth is still to be chosen."""
    return _Unscaled() if k is None else k


def on_ranks(A: Tree) -> tuple[Tree, jax.Array | None]:
    """Returns embedded rows with each value's normal score in its place, and the sorted columns.

    Sparse rows stay as they are. They are never standardised, so there an outlier moves only its own row.
    """
    if isinstance(A, SparseRows):
        return A, None
    ordered = jnp.sort(lax.stop_gradient(A), axis=0)
    return normal_scores(ordered, A), ordered


def rank_kernel(k: RBF, ordered: jax.Array | None) -> Kernel:
    """Converts a kernel from `kernels_for` into one that takes the user's rows, and ranks them itself."""
    return k if ordered is None else RankRBF._assembled(gamma=k.gamma, variance=k.variance, _sorted=ordered)


def kernels_for(A: Tree, key: jax.Array) -> Kernel:
    """Returns `COUNT` kernels along a leading axis, for rows from `on_ranks`. Dense columns are standardised."""
    A = lax.stop_gradient(A)
    few = take(A, jax.random.permutation(key, jnp.arange(row_count(A), dtype=jnp.int32))[:_MOST_ROWS])
    if isinstance(A, SparseRows):
        gamma, squares = jnp.ones((), A.dtype), sparse_differences(distances.square, few, few)
    else:
        gamma = jnp.where(jnp.ptp(A, axis=0) == 0, 0, 1 / jnp.var(A, axis=0))
        squares = distances.by_differences(distances.square, gamma, few, few)
    apart = jnp.nanquantile(jnp.where(squares > 0, squares, jnp.nan), jnp.array(_QUANTILES, A.dtype))
    factors = jnp.array(_FACTORS, A.dtype) / jnp.where(apart > 0, apart, 1)
    return RBF._assembled(
        gamma=jax.vmap(lambda factor: factor * gamma)(factors), variance=jnp.ones(COUNT, A.dtype)
    )


class RankRBF(RBF, built_in=True):
    """An RBF kernel that first replaces each value by its normal score among the `_sorted` values of its column."""

    _sorted: jax.Array

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return self._pair(
            *(self._embed(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], one))[0] for one in (x, z))
        )

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return super().evaluate(a, b)

    def _embed(self, X: Tree) -> jax.Array:
        return normal_scores(self._sorted, super(RBF, self._replace(gamma=0 * self.gamma))._embed(X))


@takes_sparse.register
def _(k: RankRBF) -> bool:
    return False


@lengthscales.register
def _(k: RankRBF) -> None:
    return None


def normal_scores(ordered: jax.Array, A: jax.Array) -> jax.Array:
    """Returns van der Waerden's scores, which leave normal data about as they are. Ties share their mean rank."""

    def column(ordered: jax.Array, values: jax.Array) -> jax.Array:
        ranks = jnp.searchsorted(ordered, values, "left") + jnp.searchsorted(ordered, values, "right") + 1
        return ndtri(ranks.astype(A.dtype) / (2 * (len(ordered) + 1)))

    return jnp.where(jnp.isfinite(A), jax.vmap(column, 1, 1)(ordered, A), jnp.nan)
