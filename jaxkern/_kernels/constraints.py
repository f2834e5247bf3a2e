"""Moves positive parameters to log space and back."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern._base.parameters import map_parts
from jaxkern._base.pytree import Tree, Value


def map_positive(fn: Callable[[jax.Array], Tree], tree: Tree) -> Tree:
    """Apply `fn` to the positive parameters of every kernel and loss in a pytree."""
    return map_parts(lambda part: part._map_positive(fn), tree)


def unconstrain(k: Value) -> Value:
    """Replace positive parameters by their logarithms, for an optimiser to update freely.

    Args:
        k: a kernel, a loss of your own, or any pytree that holds some. Other leaves stay as they are.

    Returns:
        A pytree of the same structure. Pass it through `constrain` before using it.

    >>> jk.unconstrain(jk.RBF(gamma=1.0))
    RBF(gamma=0, variance=0)
    """
    return map_positive(jnp.log, k)


def constrain(raw: Value) -> Value:
    """The inverse of `unconstrain`.

    Args:
        raw: what `unconstrain` gave, after any updates.

    Returns:
        A pytree of the same structure, whose kernels are ready for use.

    >>> jk.constrain(jk.unconstrain(jk.RBF(gamma=2.0)))
    RBF(gamma=2, variance=1)
    """
    return map_positive(jnp.exp, raw)
