"""A value that is equal for two traced functions only if they compute the same, derivatives included.

A jaxpr's text will not do: it leaves out arrays, the constants of a nested `jit`, and custom derivative rules.
"""

import hashlib
import weakref
from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_DEEPEST_RULE = 4  # a rule may call a new function with a rule of its own, without end

Rules = frozenset[Hashable]  # those being read, further out

# A nested `jit` gives the same object each time, so its constants are read once.
_of_nested_jit: weakref.WeakKeyDictionary[ClosedJaxpr, Hashable] = weakref.WeakKeyDictionary()


def fingerprint(jaxpr: Jaxpr, outer: Rules | None = frozenset()) -> Hashable:
    """The values of the jaxpr's own constants are not part of it. With `outer=None`, nor are derivative rules."""
    numbers: dict[Var, int] = {}

    def define(variables: list[Var]) -> Hashable:
        for variable in variables:
            numbers.setdefault(variable, len(numbers))
        return tuple(variable.aval for variable in variables)

    def use(atoms: list[Var | Literal]) -> Hashable:
        return tuple(
            (_array(one.val), one.aval) if isinstance(one, Literal) else numbers[one] for one in atoms
        )

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    steps = [(use(eqn.invars), _operation(jaxpr, eqn, outer), define(eqn.outvars)) for eqn in jaxpr.eqns]
    return inputs, tuple(steps), use(jaxpr.outvars)


def _operation(jaxpr: Jaxpr, eqn: JaxprEqn, outer: Rules | None) -> Hashable:
    name = eqn.primitive.name
    if name == "jit" and outer == frozenset():
        if eqn.params["jaxpr"] not in _of_nested_jit:
            _of_nested_jit[eqn.params["jaxpr"]] = _parameter(eqn.params["jaxpr"], outer)
        return name, _of_nested_jit[eqn.params["jaxpr"]]
    if name not in _CUSTOM_RULES:
        return eqn.primitive, _parameter(eqn.params, outer)
    value = name, _parameter(eqn.params["call_jaxpr"], None)
    if outer is None or len(outer) >= _DEEPEST_RULE:
        return value
    try:
        rule = _derivative(jaxpr, eqn)
    except Exception as error:  # a rule that fails is an error only once the user differentiates
        return value, repr(error)
    # Most rules call their own function again.
    first_order = value, _parameter(rule, None)
    return first_order if first_order in outer else (value, _parameter(rule, outer | {first_order}))


def _derivative(jaxpr: Jaxpr, eqn: JaxprEqn) -> ClosedJaxpr:
    """One step's custom rule, traced. Its leading inputs are closed-over values, which have no derivative."""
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


def _parameter(value: object, outer: Rules | None) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return fingerprint(value.jaxpr, outer), tuple(map(_array, value.consts))
    if isinstance(value, Jaxpr):
        return fingerprint(value, outer)
    if isinstance(value, dict):
        return tuple((name, _parameter(item, outer)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(_parameter(item, outer) for item in value)
    if isinstance(value, np.ndarray | jax.Array):
        return _array(value)
    return (type(value), value) if isinstance(value, Hashable) else object()  # which equals nothing


def _array(value: object) -> Hashable:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
