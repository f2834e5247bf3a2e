"""The kernel for categories, which asks only whether two values are equal."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.pytree import Tree, is_float
from jaxkern._host.columns import Seen, Uses, column_uses
from jaxkern._host.parameters import positive
from jaxkern._kernels.base import Kernel, Point


class Categorical(Kernel, built_in=True):
    """variance · exp(−Σⱼ γⱼ [xⱼ ≠ zⱼ]), for columns of text, categories or integers. An unseen one differs from all.

    Args:
        gamma: one number, or (d,) with one for each column. Two categories have the correlation exp(−γ).
        variance: one number, not negative.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> jk.gram(jk.Categorical(np.log(2)), ["cat", "dog"], ["dog"]).round(2).tolist()
    [[0.5], [1.0]]
    """

    gamma: jax.Array = positive(1.0, allow_zero=True, shape="features")
    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")
    _takes_categories = True

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        def differs(a: jax.Array, b: jax.Array) -> jax.Array:
            """Integers are compared as they are, since a cast could merge them."""
            found = jnp.ravel(a != b).astype(self.variance.dtype)
            return jnp.where(jnp.ravel(jnp.isnan(a) | jnp.isnan(b)), jnp.nan, found)

        apart = jnp.concatenate(jax.tree.leaves(jax.tree.map(differs, x, z)))
        return self.variance * jnp.exp(-jnp.sum(self.gamma * apart))


@column_uses.register
def _(k: Categorical, seen: Seen) -> Uses:
    return dict.fromkeys(seen.columns, True)


def scattered(A: Tree, seeds: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Returns (rows, columns, seeds) numbers in [0, 1), which are equal for one category and otherwise as if random."""

    def bits(leaf: jax.Array) -> jax.Array:
        leaf = lax.stop_gradient(leaf).reshape(len(leaf), -1)
        if not is_float(leaf):
            return leaf.astype(jnp.uint32)
        high = jnp.where(leaf == 0, 0, leaf).astype(jnp.float32)  # −0 is the same category as 0
        low = (leaf - high.astype(leaf.dtype)).astype(jnp.float32)
        return lax.bitcast_convert_type(high, jnp.uint32) + 3 * lax.bitcast_convert_type(
            jnp.abs(low), jnp.uint32
        )

    mixed = jnp.hstack([bits(leaf) for leaf in jax.tree.leaves(A)])[..., None] ^ seeds[None]
    for multiplier in (
        0x85EBCA6B,
        0xC2B2AE35,
        0x85EBCA6B,
    ):  # MurmurHash3's, which spread each bit over all the others
        mixed = (mixed ^ (mixed >> 16)) * jnp.uint32(multiplier)
    return (mixed >> 8).astype(dtype) / 2**24
