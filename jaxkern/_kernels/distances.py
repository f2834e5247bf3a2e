"""Weighted distances between all rows of two tiles, accurate wherever the rows lie."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul, plan
from jaxkern._base.small import compiling_quickly
from jaxkern._kernels import unrolled
from jaxkern._kernels.profiles import Profile
from jaxkern._kernels.unrolled import Term

# With this few features, or pairs, differences cost no more than a matrix product.
_FEW_FEATURES = 3
_FEW_PAIRS = 16 * 16
# Up to here a small call writes out its sum over features, which compiles as one loop with no second route.
_WRITTEN_OUT_FEATURES, _WRITTEN_OUT_PAIRS = 16, 256 * 256


def square(gamma: jax.Array, difference: jax.Array) -> jax.Array:
    # In this order the derivative stays finite when the square overflows.
    return (gamma * difference) * difference


def absolute(gamma: jax.Array, difference: jax.Array) -> jax.Array:
    # Unlike `abs`, this has derivative zero at the kink.
    return gamma * (jnp.sign(difference) * difference)


def _is_written_out(A: jax.Array, B: jax.Array) -> bool:
    few = A.shape[1] <= _WRITTEN_OUT_FEATURES and len(A) * len(B) <= _WRITTEN_OUT_PAIRS
    return few and compiling_quickly.value


def by_differences(term: Term, gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
    """Σⱼ term(γⱼ, aⱼ − bⱼ), with no array of a value per pair and feature, under `grad` too."""
    if plan().avoid_waits:
        return unrolled.by_differences(term, gamma, A, B)
    if _is_written_out(A, B):
        terms = lambda g, a, b: map(term, g, unrolled.differences(a, b))  # noqa: E731
        return jax.checkpoint(lambda *inputs: unrolled.total(terms(*inputs)))(gamma, A, B)
    if len(A) * len(B) <= _FEW_PAIRS:
        return jax.checkpoint(lambda g, a, b: term(g[None, None], a[:, None] - b[None]).sum(-1))(gamma, A, B)

    # XLA's CPU back end vectorises one feature at a time well, and a fused sum over features badly.
    feature = jax.checkpoint(lambda g, a, b: term(g, a[:, None] - b[None, :]), prevent_cse=False)
    start = jnp.zeros((len(A), len(B)), A.dtype)
    return lax.scan(lambda total, column: (total + feature(*column), None), start, (gamma, A.T, B.T))[0]


def by_product(
    gamma: jax.Array, A: jax.Array, B: jax.Array, centre: jax.Array, B_norms: jax.Array
) -> jax.Array:
    """Σⱼ γⱼ (aⱼ − bⱼ)² by a matrix product. Rounding may leave a sum just below 0."""
    cross = matmul(A - centre, (-2 * gamma[None] * (B - centre)).T)
    return norms(gamma, A, centre)[:, None] + B_norms[None, :] + cross


def centre_for_product(
    gamma: jax.Array, B: jax.Array, slack: int = 1, allowed: jax.Array | bool = True
) -> tuple[jax.Array, jax.Array]:
    """B's centre, and whether `by_product` is accurate between B's rows and any others.

    The product's error is about ε (‖a‖² + ‖b‖²) ≤ ε (3‖b‖² + 2‖a − b‖²), measured from B's centre. So the
    test needs B alone, and a query never changes the route of the others in its batch. `slack`
    multiplies the error allowed, for results that will not be factorised.
    """
    centre = lax.stop_gradient(B.mean(axis=0, keepdims=True))
    # So s is off by at most about 50 ε in float32, and 800 ε in float64.
    limit = slack * (16 if B.dtype == jnp.float32 else 256)
    return centre, _for_whole_batch(allowed & jnp.all(norms(gamma, B, centre) <= limit))


def norms(gamma: jax.Array, rows: jax.Array, centre: jax.Array) -> jax.Array:
    return square(gamma[None], rows - centre).sum(axis=1)


def squared_distances(
    gamma: jax.Array,
    A: jax.Array,
    B: jax.Array,
    then: Profile = lambda distances: distances,
    slack: int = 1,
    allowed: jax.Array | bool = True,
) -> jax.Array:
    """then(Σⱼ γⱼ (aⱼ − bⱼ)²), by a matrix product where that is safe and a branch costs nothing.

    `then` runs inside the chosen branch, where XLA can fuse it with the product. An accelerator chooses once
    for all tiles instead, in `routes`.
    """
    few = A.shape[1] <= _FEW_FEATURES or len(A) * len(B) <= _FEW_PAIRS
    if plan().avoid_waits or few or _is_written_out(A, B):
        return then(by_differences(square, gamma, A, B))
    centre, safe = centre_for_product(gamma, B, slack, allowed)
    B_norms = norms(gamma, B, centre)  # the test has them already, which the branch cannot see
    return lax.cond(
        safe,
        lambda: then(by_product(gamma, A, B, centre, B_norms)),
        lambda: then(by_differences(square, gamma, A, B)),
    )


@jax.custom_batching.custom_vmap
def _for_whole_batch(holds: jax.Array) -> jax.Array:
    """One decision for all members of a `vmap`, under which a batched `cond` would run both branches."""
    return holds


@_for_whole_batch.def_vmap
def _(size: int, batched: list[bool], holds: jax.Array) -> tuple[jax.Array, bool]:
    return _for_whole_batch(jnp.all(holds)), False
