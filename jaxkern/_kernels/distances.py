"""Weighted distances between all rows of two tiles, accurate wherever the rows lie."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._platform import matmul, plan

Term = Callable[[jax.Array, jax.Array], jax.Array]
Profile = Callable[[jax.Array], jax.Array]

# With this few features, or pairs, differences cost no more than a matrix product.
_FEW_FEATURES = 3
_FEW_PAIRS = 16 * 16


def square(gamma: jax.Array, difference: jax.Array) -> jax.Array:
    # In this order the derivative stays finite when the square overflows.
    return (gamma * difference) * difference


def absolute(gamma: jax.Array, difference: jax.Array) -> jax.Array:
    # Unlike `abs`, this has derivative zero at the kink.
    return gamma * (jnp.sign(difference) * difference)


def by_differences(term: Term, gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
    """Σⱼ term(γⱼ, aⱼ − bⱼ), with no array of a value per pair and feature, under `grad` too."""
    if len(A) * len(B) <= _FEW_PAIRS or not plan().loop_over_features:
        return jax.checkpoint(lambda g, a, b: term(g[None, None], a[:, None] - b[None]).sum(-1))(gamma, A, B)

    # XLA's CPU back end vectorises one feature at a time well, and a fused sum over features badly.
    feature = jax.checkpoint(lambda g, a, b: term(g, a[:, None] - b[None, :]), prevent_cse=False)
    start = jnp.zeros((len(A), len(B)), A.dtype)
    return lax.scan(lambda total, column: (total + feature(*column), None), start, (gamma, A.T, B.T))[0]


def squared_distances(
    gamma: jax.Array, A: jax.Array, B: jax.Array, then: Profile = lambda distances: distances, slack: int = 1
) -> jax.Array:
    """then(Σⱼ γⱼ (aⱼ − bⱼ)²), by a matrix product where that is safe. Rounding may leave a sum just below 0.

    The product's error is about ε (‖a‖² + ‖b‖²) ≤ ε (3‖b‖² + 2‖a − b‖²), measured from B's centre. So the
    test needs B alone, and a query never changes the route of the others in its batch. `slack`
    multiplies the error allowed, for results that will not be factorised. `then` runs inside the chosen
    branch, where XLA can fuse it with the product.
    """
    if A.shape[1] <= _FEW_FEATURES or len(A) * len(B) <= _FEW_PAIRS:
        return then(by_differences(square, gamma, A, B))
    centre = lax.stop_gradient(B.mean(axis=0, keepdims=True))

    def norms(rows: jax.Array) -> jax.Array:
        return square(gamma[None], rows - centre).sum(axis=1)

    def by_product() -> jax.Array:
        cross = matmul(A - centre, (-2 * gamma[None] * (B - centre)).T)
        return then(norms(A)[:, None] + B_norms[None, :] + cross)

    B_norms = norms(B)
    limit = slack * (16 if B.dtype == jnp.float32 else 256)
    safe = _for_whole_batch(jnp.all(B_norms <= limit))
    return lax.cond(safe, by_product, lambda: then(by_differences(square, gamma, A, B)))


@jax.custom_batching.custom_vmap
def _for_whole_batch(holds: jax.Array) -> jax.Array:
    """One decision for all members of a `vmap`, under which a batched `cond` would run both branches."""
    return holds


@_for_whole_batch.def_vmap
def _(size: int, batched: list[bool], holds: jax.Array) -> tuple[jax.Array, bool]:
    return _for_whole_batch(jnp.all(holds)), False
