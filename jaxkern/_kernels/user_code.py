"""A user's callable, held so that jit and custom derivatives can see all that it depends on."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._kernels.fingerprint import fingerprint
from jaxkern._platform import precision
from jaxkern._pytree import Pytree, Tree, static


class _Keyed:
    """A static field that carries `value` but compares by `key`, which need not be hashable."""

    def __init__(self, value: Any, key: Any) -> None:
        self.value, self.key, self._hash = value, key, hash(key[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


class UserCode(Pytree):
    """The callable's own arrays are leaves, and after `bind` so are the arrays that it closes over.

    `bind` traces the callable on every call of the library. Gradients therefore reach closed-over values,
    and a changed global variable gives a new program, not a stale one from jit's cache.
    """

    fn_arrays: Tree
    captured: tuple[jax.Array, ...]
    skeleton: _Keyed = static()
    program: _Keyed | None = static()

    @classmethod
    def of(cls, fn: Any) -> Self:
        if not callable(fn):
            raise TypeError(f"Expected a kernel or a function, but got {type(fn).__name__}.")
        leaves, structure = jax.tree.flatten(fn)
        skeleton = structure, [None if _is_array(leaf) else leaf for leaf in leaves]
        arrays = jax.tree.unflatten(structure, [leaf if _is_array(leaf) else None for leaf in leaves])
        return cls(arrays, (), _Keyed(skeleton, skeleton), None)

    @property
    def fn(self) -> Any:
        structure, others = self.skeleton.value
        arrays = iter(jax.tree.leaves(self.fn_arrays))
        return structure.unflatten(next(arrays, None) if other is None else other for other in others)

    def bind(self, finish: Callable[[Any], Any], *arguments: Tree) -> tuple[Self, Tree]:
        """Trace `finish(fn(*arguments))`. Returns the traced code and the shapes of its result."""

        def run(arrays: Tree, *values: Tree) -> Tree:
            return finish(self._replace(fn_arrays=arrays).fn(*values))

        with jax.default_matmul_precision(precision()):
            closed, result = jax.make_jaxpr(run, return_shape=True)(self.fn_arrays, *arguments)
        structure = jax.tree.structure(result)
        program = _Keyed((closed.jaxpr, structure), (fingerprint(closed.jaxpr), structure))
        with jax.ensure_compile_time_eval():
            return self._replace(captured=tuple(map(jnp.asarray, closed.consts)), program=program), result

    def unbound(self) -> Self:
        return self._replace(captured=(), program=None)

    def __call__(self, *arguments: Tree) -> Tree:
        assert self.program is not None
        jaxpr, structure = self.program.value
        values = jax.tree.leaves((self.fn_arrays, arguments))
        return structure.unflatten(jax.core.eval_jaxpr(jaxpr, self.captured, *values))

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


def map_code(fn: Callable[[UserCode], Any], tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: fn(node) if isinstance(node, UserCode) else node,
        tree,
        is_leaf=lambda node: isinstance(node, UserCode),
    )


def compiled(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, keyed on what bound user code computes, so that a fresh lambda does not compile again."""
    jitted = jax.jit(fn, **options)

    @functools.wraps(fn)
    def call(*arguments: Any) -> Any:
        skeletons: list[_Keyed] = []

        def hide(code: UserCode) -> UserCode:
            skeletons.append(code.skeleton)
            return code._replace(skeleton=_Keyed(None, (skeletons.index(code.skeleton),)))

        result = jitted(*map_code(hide, arguments))
        return map_code(lambda code: code._replace(skeleton=skeletons[code.skeleton.key[0]]), result)

    return call
