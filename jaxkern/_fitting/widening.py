"""float64 inside a float32 call.

On columns in raw units, a support vector machine's f is a sum of terms a million times its own size. float32 can then
neither find α nor evaluate it. Such a model keeps what rounding took from α, and evaluates in float64.
"""

import functools
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Tree, cast_floats, is_traced
from jaxkern._base.small import is_eager
from jaxkern._base.tangents import push_forward

WIDE, NARROW = np.dtype("float64"), np.dtype("float32")


def split(values: Tree) -> tuple[Tree, Tree]:
    """float64 arrays as float32 ones, and what that left over."""
    rounded = cast_floats(values, NARROW)
    return rounded, cast_floats(jax.tree.map(jnp.subtract, values, cast_floats(rounded, WIDE)), NARROW)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def in_float64(fn: Callable[..., jax.Array], widen: Callable[[Tree], Tree], inputs: Tree) -> jax.Array:
    """`fn(*widen(inputs))`, rounded to float32. Its derivative is that of `fn(*inputs)`."""
    return (
        _sealed(fn, widen, (), inputs) if is_traced(inputs) or not is_eager() else _run(fn, widen, (), inputs)
    )


def _run(fn: Callable[..., jax.Array], widen: Callable[[Tree], Tree], axes: Tree, inputs: Tree) -> jax.Array:
    """Under a `vmap` for each entry of `axes`, which has an axis for each leaf."""
    leaves, structure = jax.tree.flatten(inputs)

    def run(*leaves: jax.Array) -> jax.Array:
        return lax.convert_element_type(fn(*widen(jax.tree.unflatten(structure, leaves))), NARROW)

    with jax.enable_x64(True):
        return functools.reduce(jax.vmap, axes, run)(*leaves)


_jitted_run = jax.jit(_run, static_argnums=(0, 1, 2))


def _sealed(
    fn: Callable[..., jax.Array], widen: Callable[[Tree], Tree], axes: Tree, inputs: Tree
) -> jax.Array:
    """JAX would batch the program later, with 64-bit types off, and narrow its constants. This traces it again."""
    run = jax.custom_batching.custom_vmap(partial(_jitted_run, fn, widen, axes))

    @run.def_vmap
    def _(size: int, batched: Tree, inputs: Tree) -> tuple[jax.Array, bool]:
        return _sealed(
            fn, widen, (*axes, tuple(0 if one else None for one in jax.tree.leaves(batched))), inputs
        ), True

    return run(inputs)


@partial(in_float64.defjvp, symbolic_zeros=True)
def in_float64_jvp(
    fn: Callable[..., jax.Array], widen: Callable[[Tree], Tree], primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    return in_float64(fn, widen, *primals), push_forward(fn, primals[0], tangents[0])
