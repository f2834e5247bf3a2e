"""The precision rule: a float32 call works in float32 where that is accurate, and in float64 where it is not.

Each entry point has a test of whether it needs float64. The test's result is a Python boolean if it is known while
tracing, and then only one program is made. Otherwise it is a traced boolean, and the program branches on it.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.derivatives import for_whole_batch, moving, select, substitute, zero_tangents
from jaxkern._base.info import FitError, nan_unless
from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._host.compiling import Call, cached_if_traced, compiled, compiled_call
from jaxkern._host.float64 import in_float64
from jaxkern._host.unrounded import holds_unrounded, rounded, widened

Flag: TypeAlias = bool | jax.Array  # a Python boolean if it is known while tracing

NO_FLOAT64 = (
    "The result cannot be trusted: it needs float64, and this device lacks that type or the memory for it. Raise lam, "
    "use another device or solver, or accept float32's accuracy in a `with jk.allow_float64(False):` block."
)

_allowed = jax.make_user_context(True)  # it is part of jit's cache key, so changing it recompiles


def allow_float64(allowed: bool = True) -> contextlib.AbstractContextManager[None]:
    """Choose whether float32 calls in this block may work in float64, as they do by default where they need it.

    Without float64, `info.ok` speaks for the predictions alone, and variances and derivatives may be far less
    accurate. Put the block around `jit` and `grad`, not inside them.

    Args:
        allowed: True or False.

    Returns:
        A context manager.

    Raises:
        ValueError: for any other value.

    >>> x = np.linspace(0.0, 6.0, 50, dtype="float32")
    >>> with jk.allow_float64(False):
    ...     print(jk.fit(jk.RBF(), x, np.sin(x), lam=1e-3).info.wide)
    False
    """
    if allowed not in (True, False):
        raise ValueError(f"allowed must be True or False, not {allowed!r}.")
    return _allowed(bool(allowed))


def rule_applies(dtype: DTypeLike) -> bool:
    """Returns whether a call in this float type must find out if it needs float64."""
    return dtype == np.float32 and _allowed.value


def can_widen(dtype: DTypeLike) -> bool:
    """Returns whether a call in this float type may work in float64 on this device."""
    return rule_applies(dtype) and plan().has_float64


def without_derivatives(tree: Tree) -> Tree:
    """Stops gradients. Under `grad` alone this gives concrete values, on which a test can be decided at once.

    Concrete leaves are left alone, since under `jit` even `stop_gradient` would make them traced.
    """
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def settled(needed: Flag) -> Flag:
    """Returns a test's result, as a Python boolean if it is concrete."""
    return needed if isinstance(needed, jax.core.Tracer) else bool(needed)


def any_of(first: Flag, second: Flag) -> Flag:
    """Returns `first | second`, which is known while tracing if either is known to be true."""
    if isinstance(first, bool):
        return first or second
    return (second or first) if isinstance(second, bool) else first | second


class Precision(NamedTuple):
    """The choice of float type for a call that reports through `info`."""

    wide: Flag  # whether to work in float64
    sufficient: Flag  # false if no precision that it can have is enough

    @classmethod
    def of(cls, needed: Flag, has_memory: bool = True) -> "Precision":
        return cls(needed, True) if plan().has_float64 and has_memory else cls(False, needed ^ True)

    def requiring(self, condition: Flag) -> "Precision":
        return self._replace(sufficient=self.sufficient & condition)

    @property
    def valid(self) -> Flag | None:
        """Returns `sufficient` as an argument for a compiled function, which is None in the usual case."""
        return None if self.sufficient is True else self.sufficient


def precisely(fn: Callable[..., Tree], needed: Flag, *arguments: Tree) -> Tree:
    """Returns `fn(*arguments)`, computed in float64 and rounded if that is `needed`. `fn` must be hashable.

    On a device with no float64, a call that needs it raises, or if the need is traced, gives NaN.
    """
    if needed is False:
        return fn(*arguments)
    if not plan().has_float64:
        return nan_if_needed(needed, lambda: fn(*arguments))
    return call_in_float64(fn, *arguments) if needed is True else _branch(fn, needed, arguments)


def call_in_float64(fn: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Returns `fn` of the arguments cast to float64, with its results rounded to float32."""
    return cached_if_traced(Call(_call_in_float64, (fn,)), arguments)


def _call_in_float64(arguments: tuple[Tree, ...], fn: Callable[..., Tree]) -> Tree:
    return in_float64(lambda given: rounded(fn(*widened(given))), arguments)


def in_float64_if_unrounded(fn: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Calls a function that loses no digits, and so needs float64 only for points that float32 cannot hold."""
    return precisely(fn, holds_unrounded(arguments), *arguments)


def branch(
    needed: jax.Array, wide: Callable[..., Tree], narrow: Callable[..., Tree], *arguments: Tree
) -> Tree:
    """Like `lax.cond`, but a whole batch is wide if any member needs it. A batched `cond` would run both branches."""
    return lax.cond(~for_whole_batch(~needed), wide, narrow, *arguments)


@partial(compiled, static_argnums=0)
def _branch(fn: Callable[..., Tree], needed: jax.Array, arguments: tuple[Tree, ...]) -> Tree:
    return branch(needed, partial(call_in_float64, fn), fn, *arguments)


def nan_if_needed(needed: Flag, narrow: Callable[[], Tree]) -> Tree:
    """Returns `narrow()`, for a call that has no `info` and cannot have float64.

    If float64 is `needed`, it raises `FitError`, or gives NaN if that flag is traced.
    """
    if needed is True:
        raise FitError(NO_FLOAT64)
    return jax.tree.map(partial(nan_unless, jnp.logical_not(needed)), narrow())


def unrounded_result(fn: Callable[..., Tree], wide: bool, *arguments: Tree) -> Tree:
    """Returns `fn(*arguments)`. If `wide`, it works in float64 and leaves the results so, for a later step."""
    return in_float64(lambda given: fn(*widened(given)), arguments) if wide else fn(*arguments)


def scalar_precisely(fn: Callable[..., tuple[jax.Array, Tree]], needed: Flag, *arguments: Tree) -> Tree:
    """Like `precisely`, for a function that returns a scalar together with a report that has no derivative.

    Where the program branches, the gradient is computed in the same branch as the value. JAX's own rule would branch
    a second time, and in between store what the derivatives of both branches need.
    """
    if isinstance(needed, bool):
        return precisely(fn, needed, *arguments)
    return compiled_call(Call(_scalar_branch, (fn,)), (needed, arguments))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _scalar_branch(needed: jax.Array, arguments: tuple[Tree, ...], fn: Callable[..., Tree]) -> Tree:
    return branch(needed, partial(call_in_float64, fn), fn, *arguments)


@partial(_scalar_branch.defjvp, symbolic_zeros=True)
def _scalar_branch_jvp(fn: Callable[..., Tree], primals: tuple, tangents: tuple) -> tuple[Tree, Tree]:
    (needed, arguments), mask = primals, moving(tangents[1])
    differentiated = Call(_with_gradients, (fn, mask))
    (value, report), gradients = branch(
        needed, partial(call_in_float64, differentiated), differentiated, arguments
    )
    changes = (jnp.sum(a * b) for a, b in zip(gradients, select(tangents[1], mask), strict=True))
    return (value, report), (sum(changes, jnp.zeros_like(value)), zero_tangents(report))


def _with_gradients(arguments: tuple[Tree, ...], fn: Callable[..., Tree], mask: tuple[bool, ...]) -> Tree:
    of_moving = lambda values: fn(*substitute(arguments, mask, values))  # noqa: E731
    return jax.value_and_grad(of_moving, has_aux=True)(select(arguments, mask))
