"""Helpers for derivative rules that do no work for inputs which are not being differentiated."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxkern._base.pytree import Tree, is_float

Mask = tuple[bool, ...]


def moving(tangents: Tree) -> Mask:
    """For each leaf, whether it is being differentiated."""
    return tuple(not isinstance(leaf, SymbolicZero) and is_float(leaf) for leaf in jax.tree.leaves(tangents))


def select(tree: Tree, mask: Mask) -> list[jax.Array]:
    return [leaf for leaf, chosen in zip(jax.tree.leaves(tree), mask, strict=True) if chosen]


def substitute(tree: Tree, mask: Mask, values: list[jax.Array]) -> Tree:
    """The inverse of `select`."""
    leaves, structure = jax.tree.flatten(tree)
    new = iter(values)
    return jax.tree.unflatten(
        structure, [next(new) if chosen else leaf for leaf, chosen in zip(leaves, mask, strict=True)]
    )


def push_forward(fn: Callable[..., Tree], primals: tuple[Tree, ...], tangents: tuple[Tree, ...]) -> Tree:
    """The tangent of `fn(*primals)`, for tangents that may hold symbolic zeros."""
    mask = moving(tangents)
    of_moving = lambda values: fn(*substitute(primals, mask, values))  # noqa: E731
    return jax.jvp(of_moving, (select(primals, mask),), (select(tangents, mask),))[1]


def zero_tangents(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf) if is_float(leaf) else np.zeros(leaf.shape, jax.dtypes.float0), tree
    )
