"""Helpers for derivative and batching rules. They do no work for inputs that are not being differentiated."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxkern._base.pytree import Tree, is_float

Mask = tuple[bool, ...]  # one flag for each leaf of a pytree

# `scan_safe_custom_jvp` wraps a call in this many checkpoints. Each of JAX's passes over a loop removes one, and six
# are enough for loops that are nested three deep.
_CHECKPOINT_DEPTH = 6


def moving(tangents: Tree) -> Mask:
    """Returns, for each leaf, whether it is being differentiated."""
    return tuple(not isinstance(leaf, SymbolicZero) and is_float(leaf) for leaf in jax.tree.leaves(tangents))


def select(tree: Tree, mask: Mask) -> list[jax.Array]:
    """Returns the leaves that `mask` marks."""
    return [leaf for leaf, chosen in zip(jax.tree.leaves(tree), mask, strict=True) if chosen]


def substitute(tree: Tree, mask: Mask, values: list[jax.Array]) -> Tree:
    """Returns `tree` with `values` in place of the leaves that `mask` marks. It is the inverse of `select`."""
    leaves, structure = jax.tree.flatten(tree)
    new = iter(values)
    return jax.tree.unflatten(
        structure, [next(new) if chosen else leaf for leaf, chosen in zip(leaves, mask, strict=True)]
    )


def push_forward(fn: Callable[..., Tree], primals: tuple[Tree, ...], tangents: tuple[Tree, ...]) -> Tree:
    """Returns the tangent of `fn(*primals)`, for tangents that may hold symbolic zeros."""
    mask = moving(tangents)
    of_moving = lambda values: fn(*substitute(primals, mask, values))  # noqa: E731
    return jax.jvp(of_moving, (select(primals, mask),), (select(tangents, mask),))[1]


def linearised(fn: Callable[[jax.Array], jax.Array], at: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns the product with `fn`'s Jacobian. Unlike `jax.linearize`, it takes user code that has only a `vjp`."""
    value, pull_back = jax.vjp(fn, at)
    return lambda tangent: jax.linear_transpose(pull_back, value)((tangent,))[0]


def zero_tangents(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf) if is_float(leaf) else np.zeros(np.shape(leaf), jax.dtypes.float0),
        tree,
    )


def instantiated(tangents: Tree) -> Tree:
    """Returns the tangents with arrays in place of symbolic zeros."""

    def array(leaf: Tree) -> Tree:
        if not isinstance(leaf, SymbolicZero):
            return leaf
        return (jnp if is_float(leaf) else np).zeros(leaf.shape, leaf.dtype)

    return jax.tree.map(array, tangents)


def with_value(formula: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value` with the derivatives of `formula`, which equals it but for rounding.

    It has no custom rule, since JAX drops those from a differentiated loop, and a second derivative would be zero.
    """
    # The clamp keeps a fused multiply-add from finding a remainder in the difference.
    largest = np.asarray(jnp.finfo(formula.dtype).max)
    formula = jax.lax.clamp(-largest, formula, largest)
    return jax.lax.stop_gradient(value) + (formula - jax.lax.stop_gradient(formula))


class scan_safe_custom_jvp:
    """A `jax.custom_jvp` for a function whose body has no derivative, or a wrong one.

    When JAX differentiates a `scan`, it replaces such calls by their bodies as it hoists constants, and a second
    derivative would be silently wrong. So the body is the same call again, inside nested checkpoints. Each pass removes
    only one checkpoint, and the inner rule survives.
    """

    def __init__(self, body: Callable[..., Tree], nondiff_argnums: tuple[int, ...] = ()) -> None:
        inner = jax.custom_jvp(body, nondiff_argnums)

        def checkpointed(*arguments: Tree) -> Tree:
            fixed = {index: arguments[index] for index in nondiff_argnums}

            def call(arrays: dict[int, Tree]) -> Tree:
                return inner(*(value for _, value in sorted((arrays | fixed).items())))

            for _ in range(_CHECKPOINT_DEPTH):
                call = jax.checkpoint(call, prevent_cse=False)
            return call({index: value for index, value in enumerate(arguments) if index not in fixed})

        self._both = inner, jax.custom_jvp(checkpointed, nondiff_argnums)

    def __call__(self, *arguments: Tree) -> Tree:
        return self._both[1](*arguments)

    def defjvp(self, rule: Callable[..., Tree], symbolic_zeros: bool = False) -> Callable[..., Tree]:
        for fn in self._both:
            fn.defjvp(rule, symbolic_zeros=symbolic_zeros)
        return rule


@scan_safe_custom_jvp
def is_differentiated(tree: Tree) -> jax.Array:
    """Returns whether a derivative is being taken through any of these arrays. Under `jit`, the answer is traced."""
    return jnp.array(False)


@partial(is_differentiated.defjvp, symbolic_zeros=True)
def _is_differentiated_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, Tree]:
    found = is_differentiated(*primals) | any(moving(tangents))
    return found, zero_tangents(found)


@jax.custom_batching.custom_vmap
def for_whole_batch(holds: jax.Array) -> jax.Array:
    """Returns whether `holds` is true for all members of a `vmap`. A `cond` on this runs only one branch."""
    return holds


@for_whole_batch.def_vmap
def _(size: int, batched: list[bool], holds: jax.Array) -> tuple[jax.Array, bool]:
    return for_whole_batch(jnp.all(holds)), False
