"""Notices a user's function whose Python numbers keep changing. They are part of a program, so each compiles."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import CodeType

from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

_ALLOWED_VERSIONS = 2

# For each function's code, and each sequence of operations that it gave, the numbers seen. None once it has warned.
_seen: weakref.WeakKeyDictionary[CodeType, dict[int, set[int]] | None] = weakref.WeakKeyDictionary()


def warn_if_numbers_change(fn: Callable[..., object], jaxpr: Jaxpr) -> None:
    inner = inspect.unwrap(getattr(fn, "func", fn))  # inside a `partial`, or a wrapper like `jax.checkpoint`
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    is_ours = str(getattr(inner, "__module__", "")).startswith("jaxkern.")
    if is_ours or code is None or (by_operations := _seen.setdefault(code, {})) is None:
        return
    operations, numbers = zip(("", ""), *_steps(jaxpr), strict=True)
    versions = by_operations.setdefault(hash(operations), set())
    versions.add(hash(numbers))
    if len(versions) > _ALLOWED_VERSIONS:
        _seen[code] = None
        warnings.warn_explicit(
            f"{code.co_name} reads a Python number that keeps changing, and each new value compiles again. Make it "
            "an array, with jnp.asarray(value), or a parameter, with jk.kernel(fn, params) or a field of a class.",
            UserWarning,
            code.co_filename,
            code.co_firstlineno,
        )


def _steps(jaxpr: Jaxpr) -> Iterator[tuple[object, object]]:
    for eqn in jaxpr.eqns:
        numbers = [str(atom.val) for atom in eqn.invars if isinstance(atom, Literal)]
        yield (eqn.primitive, *(atom.aval for atom in eqn.invars)), tuple(numbers)
        for nested in jaxprs_in_params(eqn.params):
            yield from _steps(nested)
