"""A function's gradient, with each array that is an outer product left as its two factors.

At one point, a dense layer's gradient is its input times its output's cotangent. So the inner product of two such
gradients costs the layer's width, and not its number of weights.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxkern._base.pytree import Tree

Factors = tuple[jax.Array, ...]  # vectors whose outer product holds an array's entries, in some fixed order
_REORDERS = "transpose", "reshape", "squeeze", "copy"


class _Value(NamedTuple):
    array: jax.Array
    factors: Factors | None = None


def factored(fn: Callable[[Tree], list[jax.Array]], x: Tree) -> list[Factors]:
    """For each array of `fn(x)`. Under `jit`, an array that its factors replace is never computed."""
    results = _run(jax.make_jaxpr(fn)(x), list(map(_Value, jax.tree.leaves(x))))
    return [factors or (jax.numpy.ravel(array),) for array, factors in results]


def _run(closed: ClosedJaxpr, arguments: list[_Value]) -> list[_Value]:
    jaxpr = closed.jaxpr
    known = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(_Value, closed.consts), *arguments], strict=True)
    )

    def read(variable: Tree) -> _Value:
        return _Value(variable.val) if isinstance(variable, Literal) else known[variable]

    for eqn in jaxpr.eqns:
        inputs = list(map(read, eqn.invars))
        if eqn.primitive.name == "jit":
            outputs = _run(eqn.params["jaxpr"], inputs)
        else:
            alone = jaxpr.replace(
                constvars=[],
                invars=[variable for variable in eqn.invars if not isinstance(variable, Literal)],
                outvars=eqn.outvars,
                eqns=[eqn],
            )
            arrays = jax.core.eval_jaxpr(alone, [], *(known[variable].array for variable in alone.invars))
            outputs = [_Value(array, _factors(eqn, inputs)) for array in arrays]
        known.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _factors(eqn: JaxprEqn, inputs: list[_Value]) -> Factors | None:
    name, arrays = eqn.primitive.name, [value.array for value in inputs]
    if name in _REORDERS:
        return inputs[0].factors
    if name == "dot_general":
        (summed, _), (batch, _) = eqn.params["dimension_numbers"]
        if math.prod(arrays[0].shape[axis] for axis in (*summed, *batch)) == 1:
            return tuple(map(jax.numpy.ravel, arrays))
    if name == "mul":  # by one number, as where a weight is scaled before its product
        for value, other in (inputs, inputs[::-1]):
            if value.factors and not jax.numpy.ndim(other.array):
                return value.factors[0] * other.array, *value.factors[1:]
    return None
