"""Places rows in a space whose distances follow the kernel's own scaling, so that near rows are strongly related."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.pytree import Tree
from jaxkern._base.rows import points_of
from jaxkern._kernels.base import Combination, Constant, Kernel, On, formula_dispatch
from jaxkern._kernels.categorical import Categorical, scattered
from jaxkern._kernels.dot_product import Linear, Polynomial
from jaxkern._kernels.indexed import Tasks
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.periodic import Cosine, SpectralMixture
from jaxkern._kernels.stationary import Stationary
from jaxkern._kernels.vector import by_feature, flatten_rows


def coordinates(k: Kernel, A: Tree, dtype: DTypeLike) -> jax.Array:
    """Returns (rows, d) coordinates for embedded rows, which may be observations. They carry no derivative."""
    k, A = lax.stop_gradient((k, points_of(A)))
    return flatten_rows(scaled_features(k, A) or A, dtype)


@formula_dispatch
def scaled_features(k: Kernel, A: Tree) -> list[Tree]:
    """Returns each part's features over its lengthscales. The default knows no scale, and leaves them as they are."""
    return [A]


@scaled_features.register
def _(k: Combination, A: Tree) -> list[Tree]:
    return scaled_features(k.left, A[0]) + scaled_features(k.right, A[1])


@scaled_features.register
def _(k: On | Observed, A: Tree) -> list[Tree]:
    return scaled_features(k.kernel, A)


@scaled_features.register
def _(k: Constant | Cosine | Linear | Polynomial | Tasks, A: Tree) -> list[Tree]:
    """These have finitely many features, and do not fade with distance. So any row shows them as well as another."""
    return []


@scaled_features.register
def _(k: Stationary, A: jax.Array) -> list[Tree]:
    points, _, gamma = k._measured(A, A)
    return [points * by_feature(gamma, points)[None] ** (1 / k._power)]


@scaled_features.register
def _(k: SpectralMixture, A: jax.Array) -> list[Tree]:
    return [A * jnp.sqrt(k._tables(A.shape[1])[1].max(axis=0, keepdims=True))]


@scaled_features.register
def _(k: Categorical, A: Tree) -> list[Tree]:
    """Categories have no order, so each gets a random place, about as far from the others as γ says."""
    return [
        3
        * scattered(A, jnp.ones((1, 1), jnp.uint32), k.gamma.dtype)[..., 0]
        * jnp.sqrt(k.gamma).reshape(1, -1)
    ]
