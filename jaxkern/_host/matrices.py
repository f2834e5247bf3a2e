"""Reads a kernel matrix that a user gives, and refuses what plainly is not one, such as a matrix of distances.

Any kernel is symmetric, and has k(x, z)² ≤ k(x, x) k(z, z) with k(x, x) ≥ 0.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.info import FitError
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.types import Array
from jaxkern._host import reading
from jaxkern._host.compiling import compiled
from jaxkern._host.tables import in_row_order

# These tolerances allow for rounding, since K may once have been in float32. They are judgements, loose enough that
# only a plain mistake is refused. An entry may pass its bound by `BOUND_SLACK` of that bound, plus `_ROUNDING` of the
# largest k(x, x).
BOUND_SLACK, _ROUNDING = 1e-2, 1e-4
# K and its transpose may differ by this fraction of the largest entry.
_ASYMMETRY = 1e-4

_CURE = "For a distance d, use a kernel such as exp(−d²)."


def breaks_bound(values: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns where the `values` k(x, z) break the bound that `first`, k(x, x), and `second`, k(z, z), set."""
    rounding = _ROUNDING * jnp.abs(first).max()
    bound = jnp.sqrt(jnp.maximum(first, 0)) * jnp.sqrt(jnp.maximum(second, 0))
    return jnp.abs(values) > (1 + BOUND_SLACK) * bound + rounding


def bound_error(name: str, i: int, j: int, value: Tree, first: Tree, second: Tree) -> FitError:
    """Returns the error for an entry K[i, j] that `breaks_bound` has found."""
    found = f"K[{i}, {i}] is {first:g}"
    if first >= 0:
        found = f"K[{i}, {j}] is {value:g}, where {found} and K[{j}, {j}] is {second:g}"
    return FitError(
        f"{name} is not positive semi-definite: {found}. A kernel has K[i, j]² ≤ K[i, i] K[j, j], and no negative "
        f"K[i, i]. {_CURE}"
    )


@compiled
def is_kernel_matrix(K: jax.Array) -> jax.Array:
    return ~_broken_entries(K).any()


def _broken_entries(K: jax.Array) -> jax.Array:
    return breaks_bound(K, jnp.diagonal(K)[:, None], jnp.diagonal(K)[None])


def check_kernel_matrix(K: jax.Array) -> None:
    """Raises `FitError` if an entry of the concrete matrix K breaks the bound."""
    with jax.ensure_compile_time_eval():
        if not is_kernel_matrix(K):
            i, j = map(int, np.argwhere(np.asarray(_broken_entries(K)))[0])
            i, j = (j, i) if K[j, j] < 0 else (i, j)
            raise bound_error("K", i, j, K[i, j], K[i, i], K[j, j])


def as_square_matrix(K: Tree) -> Array:
    matrix = reading.as_array(in_row_order(K), "K")
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(
            f"K has shape {matrix.shape}, but must be square, over the training rows and the queries together."
        )
    reading.check_finite(matrix, "K")
    return matrix


def symmetrised(K: Array) -> jax.Array:
    """Returns the mean of K and its transpose. An invalid K raises an error, or becomes NaN if it is traced."""
    K = reading.to_device(K, reading.float_type(K), "K")
    with jax.ensure_compile_time_eval():
        gaps, limit = jnp.abs(K - K.T), _ASYMMETRY * jnp.abs(K).max()
        if is_traced(K):
            return jnp.where((gaps.max() > limit) | ~is_kernel_matrix(K), jnp.nan, K / 2 + K.T / 2)
        if gaps.max() > limit:
            i, j = np.unravel_index(np.argmax(gaps), K.shape)
            raise ValueError(
                f"K is not symmetric: K[{i}, {j}] is {K[i, j]:g} but K[{j}, {i}] is {K[j, i]:g}. Its rows and "
                "columns must be the same things, in the same order."
            )
        check_kernel_matrix(K)
        return K / 2 + K.T / 2
