"""Traces and checks a user's callable, and holds it so that jit and custom derivatives see all that it depends on."""

import contextlib
import hashlib
import inspect
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import CodeType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import DTypeLike

from jaxkern._base.platform import is_widened, precision
from jaxkern._base.pytree import Node, Pytree, Tree, static
from jaxkern._host.float64 import replay_in_float64
from jaxkern._host.reading import as_array


class Keyed:
    """A static field that carries `value` but compares by `key`, which need not be hashable."""

    def __init__(self, value: Tree, key: Tree) -> None:
        self.value, self.key, self._hash = value, key, hash(key[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and self.key == other.key

    def __hash__(self) -> int:
        return self._hash


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


class UserCode(Pytree):
    """A user's callable as a pytree. Its own arrays are leaves, and after `bind` so are those that it closes over.

    `bind` traces the callable on every call of the library. Gradients therefore reach closed-over values,
    and a changed global variable gives a new program, not a stale one from jit's cache.
    """

    fn_arrays: Tree
    captured: tuple[jax.Array, ...]
    skeleton: Keyed = static()  # the callable's structure, and its leaves that are not arrays
    program: Keyed | None = static()  # once bound, its jaxpr and its result's structure

    @classmethod
    def of(cls, fn: object) -> Self:
        if not callable(fn):
            raise TypeError(f"Expected a kernel or a function, but got {type(fn).__name__}.")
        leaves, structure = jax.tree.flatten(fn)
        skeleton = structure, [None if _is_array(leaf) else leaf for leaf in leaves]
        arrays = jax.tree.unflatten(structure, [leaf if _is_array(leaf) else None for leaf in leaves])
        return cls(arrays, (), Keyed(skeleton, skeleton), None)

    @property
    def fn(self) -> Callable[..., Tree]:
        structure, others = self.skeleton.value
        arrays = iter(jax.tree.leaves(self.fn_arrays))
        return structure.unflatten(next(arrays, None) if other is None else other for other in others)

    def bind(
        self, finish: Callable[[Tree], Tree], *arguments: Tree, is_user_defined: bool = True
    ) -> tuple[Self, Tree]:
        """Trace `finish(fn(*arguments))`. Returns the traced code and the shapes of its result."""

        def run(arrays: Tree, *values: Tree) -> Tree:
            return finish(call_stateless(self._replace(fn_arrays=arrays).fn, *values))

        try:
            with jax.default_matmul_precision(precision()):
                closed, result = jax.make_jaxpr(run, return_shape=True)(self.fn_arrays, *arguments)
        except (TypeError, ValueError) as error:
            if "integer" in str(error):
                error.add_note(
                    "A lone array of integers is read as floats. To keep ids, pass X as a dict of arrays."
                )
            raise
        structure = jax.tree.structure(result)
        program = Keyed((closed.jaxpr, structure), (fingerprint(closed.jaxpr), structure))
        if is_user_defined:
            _warn_if_numbers_change(self.fn, closed.jaxpr)
        with jax.ensure_compile_time_eval():
            return self._replace(captured=tuple(map(jnp.asarray, closed.consts)), program=program), result

    def unbound(self) -> Self | None:
        return self._replace(captured=(), program=None)

    def __call__(self, *arguments: Tree) -> Tree:
        assert self.program is not None
        jaxpr, structure = self.program.value
        values = jax.tree.leaves((self.fn_arrays, arguments))
        evaluate: Callable[..., Tree] = replay_in_float64 if is_widened.value else jax.core.eval_jaxpr
        try:
            return structure.unflatten(evaluate(jaxpr, self.captured, *values))
        except ValueError as error:
            if "context mesh" in str(error):
                error.add_note(
                    "A function that was traced under jax.set_mesh cannot run on a solver's mesh. "
                    "Leave jax.set_mesh out: mesh= needs none."
                )
            raise

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


class TracedMethod(UserCode):
    """A method of a user's class. Its first argument is the object, and only a bound object has one."""

    @classmethod
    def trace(
        cls,
        owner: Node,
        name: str,
        finish: Callable[[Tree], Tree],
        *arguments: Tree,
        is_user_defined: bool = True,
    ) -> Self:
        method = cls.of(getattr(type(owner), name))
        return method.bind(finish, owner._replace(_traced=None), *arguments, is_user_defined=is_user_defined)[
            0
        ]

    def __call__(self, *arguments: Tree) -> Tree:
        return super().__call__(arguments[0]._replace(_traced=None), *arguments[1:])

    def unbound(self) -> None:
        return None


def one_number(dtype: DTypeLike, rule: str) -> Callable[[Tree], jax.Array]:
    """Returns a `finish` for `UserCode.bind` that requires a scalar. `rule` is the start of the error's message."""

    def finish(value: Tree) -> jax.Array:
        array = as_array(value, "The result")
        if array.size != 1:
            raise ValueError(f"{rule}, but gave shape {array.shape}.")
        return jnp.asarray(array, dtype).reshape(())

    return finish


def is_code(node: object) -> bool:
    return isinstance(node, UserCode)


def map_code(fn: Callable[[UserCode], Tree], tree: Tree) -> Tree:
    return jax.tree.map(lambda node: fn(node) if is_code(node) else node, tree, is_leaf=is_code)


def unbound(tree: Tree) -> Tree:
    """Returns the tree with the traced program and captured arrays dropped from all its user code."""
    return map_code(lambda code: code.unbound(), tree)


# Refusing networks that are in training mode.
#
# A kernel calls a user's code on one row at a time, and again for each query. A layer that takes statistics over the
# batch would see a batch of one, and state that a layer changes, such as its random key, would be lost.


_CURE = (
    "jaxkern calls it on one row at a time and keeps no state, so layers such as BatchNorm and Dropout must be in "
    "inference mode: call net.eval() first, or pass use_running_average=True and deterministic=True. To train "
    "with them, apply the network to the whole batch yourself, as in jk.fit(k, net(X), y)."
)


def call_stateless(fn: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Returns `fn(*arguments)`, or raises if it changes its own arrays or those of a module among its arguments."""
    # A function may change a dict that it is given, such as a row, as it likes.
    owners = jax.tree.leaves((fn, arguments), is_leaf=lambda node: not isinstance(node, dict | list | tuple))
    before = jax.tree.leaves(owners)
    try:
        with _without_batch_statistics():
            result = fn(*arguments)
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # Flax's, for a module that `fn` closes over
            raise ValueError(f"The function changes a module's state when it is called. {_CURE}") from error
        raise
    kept = set(map(id, jax.tree.leaves(owners)))
    if any(isinstance(leaf, jax.core.Tracer) and id(leaf) not in kept for leaf in before):
        raise ValueError(f"The network changes its own state when it is called. {_CURE}")
    return result


@contextlib.contextmanager
def _without_batch_statistics() -> Iterator[None]:
    """Refuses a `flax.linen` BatchNorm in training mode. It changes nothing in place, so its calls are intercepted."""
    linen = sys.modules.get("flax.linen")

    def watch(call: Callable[..., Tree], arguments: Tree, keywords: Tree, context: Tree) -> Tree:
        layer = context.module
        if linen and isinstance(layer, linen.BatchNorm) and context.method_name == "__call__":
            given = [layer.use_running_average, keywords.get("use_running_average"), *arguments[1:2]]
            if not any(given):
                raise ValueError(f"The network has a BatchNorm in training mode. {_CURE}")
        return call(*arguments, **keywords)

    with linen.intercept_methods(watch) if linen else contextlib.nullcontext():
        yield


# Warning of Python numbers that keep changing.

# A function may be seen with this many sets of numbers before it warns. It is a judgement: a second set may be a
# deliberate comparison, but a third suggests a loop.
_ALLOWED_VERSIONS = 2

# This holds the numbers seen for each function's code and each sequence of operations, or None once it has warned.
_seen: weakref.WeakKeyDictionary[CodeType, dict[int, set[int]] | None] = weakref.WeakKeyDictionary()


def _warn_if_numbers_change(fn: Callable[..., object], jaxpr: Jaxpr) -> None:
    """Python numbers are part of a program, so a function in which they keep changing compiles on every call."""
    inner = inspect.unwrap(getattr(fn, "func", fn))  # inside a `partial`, or a wrapper like `jax.checkpoint`
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    if isinstance(inner, Node) or code is None or (by_operations := _seen.setdefault(code, {})) is None:
        return
    operations, numbers = zip(("", ""), *_operations_and_numbers(jaxpr), strict=True)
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


def _operations_and_numbers(jaxpr: Jaxpr) -> Iterator[tuple[object, object]]:
    for eqn in jaxpr.eqns:
        numbers = [str(atom.val) for atom in eqn.invars if isinstance(atom, Literal)]
        yield (eqn.primitive, *(atom.aval for atom in eqn.invars)), tuple(numbers)
        for nested in jaxprs_in_params(eqn.params):
            yield from _operations_and_numbers(nested)


# Fingerprints of traced functions, on which compiled programs are keyed.
#
# A jaxpr's text will not do: it leaves out arrays, the constants of a nested `jit`, and custom derivative rules.


_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
# Custom rules are read to this order, since a rule may call a new function with a rule of its own, without end. It is a
# judgement: each order costs a trace, and derivatives past the fourth are rare.
_DEEPEST_RULE = 4

Rules = frozenset[Hashable]  # the enclosing rules that are being read

# A nested `jit` gives the same object each time, so its constants are read once.
_of_nested_jit: weakref.WeakKeyDictionary[ClosedJaxpr, Hashable] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Jaxpr, outer: Rules | None = frozenset()) -> Hashable:
    """Returns a value that is equal for two jaxprs only if they compute the same, derivatives included.

    The values of the jaxpr's own constants are not part of it. With `outer=None`, nor are derivative rules.
    """
    numbers: dict[Var, int] = {}

    def define(variables: list[Var]) -> Hashable:
        for variable in variables:
            numbers.setdefault(variable, len(numbers))
        return tuple(variable.aval for variable in variables)

    def use(atoms: list[Var | Literal]) -> Hashable:
        return tuple(
            (_array_key(one.val), one.aval) if isinstance(one, Literal) else numbers[one] for one in atoms
        )

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    steps = [(use(eqn.invars), _operation_key(jaxpr, eqn, outer), define(eqn.outvars)) for eqn in jaxpr.eqns]
    return inputs, tuple(steps), use(jaxpr.outvars)


def _operation_key(jaxpr: Jaxpr, eqn: JaxprEqn, outer: Rules | None) -> Hashable:
    name = eqn.primitive.name
    if name == "jit" and outer == frozenset():
        if eqn.params["jaxpr"] not in _of_nested_jit:
            _of_nested_jit[eqn.params["jaxpr"]] = _parameter_key(eqn.params["jaxpr"], outer)
        return name, _of_nested_jit[eqn.params["jaxpr"]]
    if name not in _CUSTOM_RULES:
        return eqn.primitive, _parameter_key(eqn.params, outer)
    value = name, _parameter_key(eqn.params["call_jaxpr"], None)
    if outer is None or len(outer) >= _DEEPEST_RULE:
        return value
    try:
        rule = _traced_rule(jaxpr, eqn)
    except Exception as error:  # a rule that fails is an error only once the user differentiates
        return value, repr(error)
    # Most rules call their own function again.
    first_order = value, _parameter_key(rule, None)
    return first_order if first_order in outer else (value, _parameter_key(rule, outer | {first_order}))


def _traced_rule(jaxpr: Jaxpr, eqn: JaxprEqn) -> ClosedJaxpr:
    """Returns one equation's custom rule, traced. Its leading inputs are closed over, and have no derivative."""
    inputs = list(dict.fromkeys(atom for atom in eqn.invars if not isinstance(atom, Literal)))
    alone = jaxpr.replace(
        constvars=[],
        invars=inputs,
        outvars=eqn.outvars,
        eqns=[eqn],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    moving = [
        index
        for index, variable in enumerate(inputs)
        if variable in eqn.invars[eqn.params["num_consts"] :]
        and jnp.issubdtype(jnp.result_type(variable.aval), jnp.inexact)
    ]

    def differentiate(values: list[jax.Array], changes: list[jax.Array], outputs: list[jax.Array]) -> object:
        def step(*moved: jax.Array) -> list[jax.Array]:
            results = jax.core.eval_jaxpr(
                alone, (), *(dict(enumerate(values)) | dict(zip(moving, moved, strict=True))).values()
            )
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        primals = [values[index] for index in moving]
        if eqn.primitive.name == "custom_jvp_call":
            return jax.jvp(step, primals, [changes[index] for index in moving])
        results, pull_back = jax.vjp(step, *primals)
        return results, pull_back([output for output in outputs if jnp.issubdtype(output.dtype, jnp.inexact)])

    shapes = [variable.aval for variable in inputs]
    return jax.make_jaxpr(differentiate)(shapes, shapes, [variable.aval for variable in eqn.outvars])


def _parameter_key(value: object, outer: Rules | None) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return fingerprint(value.jaxpr, outer), tuple(map(_array_key, value.consts))
    if isinstance(value, Jaxpr):
        return fingerprint(value, outer)
    if isinstance(value, dict):
        return tuple((name, _parameter_key(item, outer)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(_parameter_key(item, outer) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return _array_key(value)
    return (type(value), value) if isinstance(value, Hashable) else object()  # which equals nothing


def _array_key(value: object) -> Hashable:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
