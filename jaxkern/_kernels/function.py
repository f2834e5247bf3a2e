"""A kernel from a user's function and its parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, show, static
from jaxkern._base.types import ArrayLike, Flags
from jaxkern._host import reading
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Kernel, Plain, Point, describe

Params = TypeVar("Params")


class Function(Plain, built_in=True):
    """A kernel that wraps a user's function of (params, x, z). It is what `kernel` returns."""

    params: Tree
    positive: bool | tuple[bool, ...] = static()  # one flag for all leaves of `params`, or one for each

    def _construct(self, values: dict[str, Tree]) -> None:
        self._set(**values)  # `params` keeps the user's own structure

    def _inner_fields(self) -> dict[str, Tree]:
        return {}

    def _parameters(self) -> tuple[Tree, ...]:
        return (self.params,)

    def _map_positive(self, fn: Callable[[jax.Array], Tree]) -> Self:
        # A partitioned kernel has None in place of some leaves, which keep their flags.
        leaves, structure = _flatten(self.params)
        flags = np.broadcast_to(self.positive, len(leaves))
        mapped = [jax.tree.map(fn, leaf) if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
        return self._replace(params=jax.tree.unflatten(structure, mapped))


@describe.register
def _(k: Function) -> str:
    return f"kernel({k._code!r}, {jax.tree.map(show, k.params)})".replace("'", "")


def kernel(
    fn: Callable[[Params, Point, Point], ArrayLike], params: Params, *, positive: Flags = False
) -> Kernel:
    """Make a kernel from a function and its parameters.

    Args:
        fn: `fn(params, x, z)` gives one number for two points, in JAX operations.
        params: a pytree of numbers and arrays. They become the kernel's leaves.
        positive: which parameters `tune` and `unconstrain` move in log space: one boolean for all, or a pytree of
            booleans shaped as `params`, in which one boolean may stand for a whole branch.

    Returns:
        The kernel, with the parameters as `.params`.

    Raises:
        ValueError: if a positive parameter is negative, or `positive` does not match `params`.

    >>> shifted = lambda p, x, z: p["scale"] * (x - p["origin"]) @ (z - p["origin"])
    >>> k = jk.kernel(shifted, {"scale": 2.0, "origin": -1.0}, positive={"scale": True, "origin": False})
    >>> float(k(3.0, 4.0))
    40.0
    """

    def as_leaf(path: tuple[object, ...], value: ArrayLike, is_positive: bool) -> jax.Array:
        name = "params" + jax.tree_util.keystr(path)
        array = reading.as_array(value, name)
        if is_positive:
            reading.check_range(array, name)
        return jnp.asarray(array, None if hasattr(value, "dtype") and not is_positive else float)

    flags = _flags_for(params, positive)
    each = tuple(map(bool, _flatten(flags)[0]))
    leaves = jax.tree_util.tree_map_with_path(as_leaf, params, flags)
    k = Function(UserCode.of(fn), leaves, each[0] if len(set(each)) == 1 else each)
    k._keep_labels({"params": params})
    return k


def _flatten(tree: Tree) -> tuple[list[Tree], Tree]:
    return jax.tree.flatten(tree, is_leaf=lambda node: node is None)


def _flags_for(params: Tree, positive: Flags) -> Tree:
    """Returns `positive`, checked and broadcast to one boolean for each leaf of `params`."""
    for flag in jax.tree.leaves(positive):
        if np.ndim(flag) or flag not in (True, False):
            raise ValueError(f"positive must hold one boolean for each array of params, not {flag!r}.")
    try:
        return jax.tree.broadcast(False if positive is None else positive, params)
    except ValueError as error:
        raise ValueError(
            f"positive must be one boolean, or booleans shaped as params: {jax.tree.map(lambda _: True, params)}. "
            f"It is {positive!r}."
        ) from error
