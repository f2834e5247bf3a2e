"""Moves the positive parameters of kernels to log space and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._kernels.base import Function, Kernel
from jaxkern._pytree import Tree


def map_positive(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    """Apply `fn` to the positive fields of every kernel in a pytree."""

    def visit(node: Any) -> Any:
        if not isinstance(node, Kernel):
            return node
        positive = ("params",) if isinstance(node, Function) and node.positive else node._positive
        changed = {name: visit(child) for name, child in vars(node).items()}
        return node._replace(**changed | {name: jax.tree.map(fn, getattr(node, name)) for name in positive})

    return jax.tree.map(visit, tree, is_leaf=lambda node: isinstance(node, Kernel))


def unconstrain(k: Tree) -> Tree:
    """A kernel, or a pytree holding kernels, with positive fields replaced by their logarithms.

    The result is for an optimiser to update. Pass it through `constrain` before using it as a kernel.

    >>> jk.unconstrain(jk.RBF(gamma=1.0))
    RBF(gamma=0, variance=0)
    """
    return map_positive(jnp.log, k)


def constrain(raw: Tree) -> Tree:
    """The inverse of `unconstrain`.

    >>> jk.constrain(jk.unconstrain(jk.RBF(gamma=2.0)))
    RBF(gamma=2, variance=1)
    """
    return map_positive(jnp.exp, raw)
