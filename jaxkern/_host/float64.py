"""float64 arithmetic inside a float32 program, under every transformation and with no JAX setting changed.

`jax.enable_x64` alone is not enough, since JAX differentiates, batches and lowers a program later, outside that block,
and would narrow some of its steps. So the work is one primitive that holds a traced program. Each of the primitive's
rules enters the block again, transforms the program, and gives the same primitive.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jaxkern._base.derivatives import substitute
from jaxkern._base.platform import is_widened
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._host.padding import is_eager


class _Float64Call(Primitive):
    multiple_results = True

    def is_high(self, *_: Tree, **__: Tree) -> bool:
        """JAX must not expand the program's steps itself, outside the block. Lowering expands them inside it."""
        return False


_float64_p = _Float64Call("in_float64")


@contextlib.contextmanager
def float64_work() -> Iterator[None]:
    """Turns 64-bit types on for work on concrete values. Traced ones must go through `in_float64`."""
    with jax.enable_x64(True), is_widened(True):
        yield


def in_float64(fn: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Returns `fn(*arguments)` with 64-bit types on. Nothing is cast, and `fn` must close over no traced value."""
    if is_eager() and not is_traced(arguments):
        with float64_work():
            return fn(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    shapes = list(map(jax.typeof, leaves))
    with float64_work():
        program, result = jax.make_jaxpr(
            lambda *leaves: fn(*jax.tree.unflatten(structure, leaves)), return_shape=True
        )(*shapes)
    return jax.tree.unflatten(jax.tree.structure(result), _float64_p.bind(*leaves, program=program))


def evaluate_steps(
    steps: Iterable[JaxprEqn],
    values: dict[Var, Tree],
    results: Iterable[Var | Literal],
    apply: Callable[[JaxprEqn, list[Tree]], Tree],
) -> list[Tree]:
    """Runs some equations of a jaxpr, each by `apply`, and returns the `results`. `values` holds their inputs."""

    def read(atom: Var | Literal) -> Tree:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for step in steps:
        with step.ctx.manager:
            found = apply(step, list(map(read, step.invars)))
        values.update(zip(step.outvars, found if step.primitive.multiple_results else [found], strict=True))
    return list(map(read, results))


def as_traced(step: JaxprEqn, inputs: list[Tree]) -> Tree:
    """Evaluates one equation of a jaxpr without any change."""
    return step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))


# The primitive's rules.


def _traced(fn: Callable[..., Tree], shapes: Iterable[Tree]) -> ClosedJaxpr:
    with float64_work():
        return jax.make_jaxpr(fn)(*shapes)


@_float64_p.def_impl
def _run(*inputs: jax.Array, program: ClosedJaxpr) -> list[jax.Array]:
    with float64_work():
        return jaxpr_as_fun(program)(*inputs)


@_float64_p.def_effectful_abstract_eval
def _abstract_eval(*_: Tree, program: ClosedJaxpr) -> Tree:
    return program.out_avals, program.effects


def _lower(context: Tree, *inputs: Tree, program: ClosedJaxpr) -> Tree:
    if context.dim_var_values:
        # An export for several platforms passes each function their index, whose type is now wider.
        index = ir.RankedTensorType.get((), ir.IntegerType.get_signless(64))
        context = context.replace(
            dim_var_values=[stablehlo.convert(index, value) for value in context.dim_var_values],
            module_context=context.module_context.replace(lowering_cache={}, cached_primitive_lowerings={}),
        )
    with float64_work():
        return mlir.lower_fun(jaxpr_as_fun(program))(context, *inputs)


def _batch(axis: Tree, inputs: Sequence[jax.Array], axes: Sequence[int | None], program: ClosedJaxpr) -> Tree:
    """A result that is the same for all members, such as the factor in a batch of targets, stays unbatched."""
    is_batched = [False] * len(program.out_avals)
    if all(one is None for one in axes):
        return _float64_p.bind(*inputs, program=program), [None] * len(is_batched)
    observe = jax.custom_batching.custom_vmap(lambda results: results)

    @observe.def_vmap
    def _(size: int, batched: list[list[bool]], results: list[jax.Array]) -> Tree:
        is_batched[:] = batched[0]
        return results, batched[0]

    def member(*inputs: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        results = jaxpr_as_fun(program)(*inputs)
        observe(results)
        return list(compress(results, is_batched)), list(compress(results, [not one for one in is_batched]))

    def whole(*inputs: jax.Array) -> list[jax.Array]:
        parts = jax.vmap(member, tuple(axes), (0, None), axis_name=axis.name, axis_size=axis.size)(*inputs)
        batched, shared = map(iter, parts)
        return [next(batched if one else shared) for one in is_batched]

    results = _float64_p.bind(*inputs, program=_traced(whole, map(jax.typeof, inputs)))
    return results, [0 if one else None for one in is_batched]


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Tree], program: ClosedJaxpr) -> Tree:
    """The forward work is done once. What the derivative needs of it, such as a factor, passes on in float64."""
    moving = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    given_tangents, count, outputs = list(compress(tangents, moving)), len(primals), len(program.out_avals)

    def linearised(*both: jax.Array) -> list[jax.Array]:
        def of_moving(*values: jax.Array) -> list[jax.Array]:
            return jaxpr_as_fun(program)(*substitute(list(both[:count]), moving, list(values)))

        results, linear = jax.linearize(of_moving, *compress(both[:count], moving))
        return [*results, *linear(*both[count:])]

    both = _traced(linearised, [*program.in_avals, *map(jax.typeof, given_tangents)])
    inputs, outvars = both.jaxpr.invars, both.jaxpr.outvars
    constants = dict(zip(both.jaxpr.constvars, both.consts, strict=True))
    linear_steps, forward_steps, linear = [], [], set(inputs[count:])
    for step in both.jaxpr.eqns:
        if linear.isdisjoint(_variables(step.invars)):
            forward_steps.append(step)
        else:
            linear_steps.append(step)
            linear.update(step.outvars)
    read = dict.fromkeys(variable for step in linear_steps for variable in _variables(step.invars))
    residuals = [variable for variable in read if variable not in linear and variable not in constants]
    has_tangent = tuple(not isinstance(atom, Literal) and atom in linear for atom in outvars[outputs:])

    def part(steps: list[JaxprEqn], given: Sequence[Var], results: list[Var | Literal]) -> ClosedJaxpr:
        def run(*values: jax.Array) -> list[jax.Array]:
            return evaluate_steps(
                steps, constants | dict(zip(given, values, strict=True)), results, as_traced
            )

        return _traced(run, [variable.aval for variable in given])

    # A residual that is an input is taken as it is, so that a loop or a branch need not store a copy.
    known = dict(zip(inputs[:count], primals, strict=True))
    made = [variable for variable in residuals if variable not in known]
    found = _float64_p.bind(
        *primals, program=part(forward_steps, inputs[:count], [*outvars[:outputs], *made])
    )
    known.update(zip(made, found[outputs:], strict=True))
    derivative = part(
        linear_steps, [*residuals, *inputs[count:]], list(compress(outvars[outputs:], has_tangent))
    )
    moved = iter(
        _float64_p.bind(*(known[variable] for variable in residuals), *given_tangents, program=derivative)
    )
    return found[:outputs], [
        next(moved) if one else ad.Zero(shape.to_tangent_aval())
        for one, shape in zip(has_tangent, program.out_avals, strict=True)
    ]


def _variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _transpose(cotangents: Sequence[Tree], *inputs: Tree, program: ClosedJaxpr) -> list[Tree]:
    linear = tuple(map(ad.is_undefined_primal, inputs))
    used = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    known = [value for value, one in zip(inputs, linear, strict=True) if not one]
    if not any(used):
        return [None] * len(inputs)

    def transposed(*both: jax.Array) -> tuple[jax.Array, ...]:
        def of_linear(*values: jax.Array) -> list[jax.Array]:
            fixed, free = iter(both), iter(values)
            results = jaxpr_as_fun(program)(*(next(free if one else fixed) for one in linear))
            return list(compress(results, used))

        return jax.linear_transpose(of_linear, *compress(program.in_avals, linear))(list(both[len(known) :]))

    given = [*known, *compress(cotangents, used)]
    found = iter(_float64_p.bind(*given, program=_traced(transposed, map(jax.typeof, given))))
    return [next(found) if one else None for one in linear]


mlir.register_lowering(_float64_p, _lower)
batching.fancy_primitive_batchers[_float64_p] = _batch
ad.primitive_jvps[_float64_p] = _jvp
ad.primitive_transposes[_float64_p] = _transpose


# The rest of this file runs a user's code, which was traced in float32, in float64.
#
# Tracing the function again would not do. What it closes over may have changed since the fit, its random numbers would
# differ, and layers such as convolutions refuse inputs that are wider than their weights. So the traced steps are
# replayed, with each float32 replaced by float64.


_WIDER = {np.dtype("float32"): np.dtype("float64"), np.dtype("complex64"): np.dtype("complex128")}
# These read a number's bits, or call code that JAX cannot see into. They run as they were traced.
_OPAQUE = {
    "bitcast_convert_type",
    "custom_vmap_call",
    "ffi_call",
    "io_callback",
    "pallas_call",
    "pure_callback",
}

# The float64 form of each nested program, so that it is traced only once.
_retraced_programs: weakref.WeakKeyDictionary[Jaxpr | ClosedJaxpr, Tree] = weakref.WeakKeyDictionary()


def replay_in_float64(jaxpr: Jaxpr, constants: Sequence[Tree], *arguments: Tree) -> list[jax.Array]:
    """Like `jax.core.eval_jaxpr`, but with float64 in place of float32. Call it with 64-bit types on."""
    variables, given = [*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments]
    results = evaluate_steps(
        jaxpr.eqns, dict(zip(variables, given, strict=True)), jaxpr.outvars, _replay_step
    )
    return _widened(results, jaxpr.outvars)


def _wider(dtype: Tree) -> Tree:
    return _WIDER.get(dtype, dtype)


def _avals(atoms: Sequence[Tree]) -> list[Tree]:
    return [atom.aval for atom in atoms]


def _widened(values: Sequence[Tree], atoms: Sequence[Tree]) -> list[Tree]:
    def one(value: Tree, dtype: Tree) -> Tree:
        if dtype not in _WIDER:
            return value
        if isinstance(value, jax.Array):
            return lax.convert_element_type(value, _WIDER[dtype])
        return np.asarray(value, _WIDER[dtype])

    return [one(value, getattr(atom.aval, "dtype", None)) for value, atom in zip(values, atoms, strict=True)]


def _replay_step(step: JaxprEqn, inputs: list[Tree]) -> Tree:
    name = step.primitive.name
    if name in _OPAQUE:
        pairs = zip(inputs, _avals(step.invars), strict=True)
        return as_traced(step, [lax.convert_element_type(value, shape.dtype) for value, shape in pairs])
    inputs = _widened(inputs, step.invars)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return _replay_custom_rule(step, inputs)
    return step.primitive.bind(*inputs, **step.primitive.get_bind_params(_widened_parameter(step.params)))


def _widened_parameter(value: Tree) -> Tree:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _retraced_programs:
            _retraced_programs[value] = _retraced(value)
        return _retraced_programs[value]
    if isinstance(value, dict):
        return {name: _widened_parameter(item) for name, item in value.items()}
    if isinstance(value, tuple) and any(isinstance(item, Jaxpr | ClosedJaxpr) for item in value):
        items = list(map(_widened_parameter, value))
        return tuple(items) if type(value) is tuple else type(value)(*items)
    return _wider(value) if isinstance(value, np.dtype) else value


def _retraced(program: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
    jaxpr, constants = (program.jaxpr, program.consts) if isinstance(program, ClosedJaxpr) else (program, [])
    shapes = [
        shape.update(dtype=_wider(shape.dtype), weak_type=False) if shape.dtype in _WIDER else shape
        for shape in _avals(jaxpr.invars)
    ]
    closed = jax.make_jaxpr(partial(replay_in_float64, jaxpr, constants))(*shapes)
    return closed if isinstance(program, ClosedJaxpr) else closed.jaxpr


def _replay_custom_rule(step: JaxprEqn, inputs: list[Tree]) -> list[jax.Array]:
    """Replays a call that has a derivative rule. The rule is traced in float32 on demand, and is replayed too."""
    shapes, results, body = _avals(step.invars), _avals(step.outvars), step.params["call_jaxpr"]
    moving = tuple(
        index >= step.params["num_consts"] and jnp.issubdtype(shape.dtype, jnp.inexact)
        for index, shape in enumerate(shapes)
    )
    floats = tuple(jnp.issubdtype(shape.dtype, jnp.inexact) for shape in results)
    had_64_bits = any(getattr(shape.dtype, "itemsize", 0) == 8 for shape in shapes + results)

    def of_moving(given: list[Tree], moved: list[Tree]) -> list[jax.Array]:
        return as_traced(step, substitute(given, moving, moved))

    def replayed(
        rule: Tree, given: Sequence[Tree], extra_shapes: list[Tree], extra: list[Tree]
    ) -> list[Tree]:
        with jax.enable_x64(had_64_bits), is_widened(False):
            closed = jax.make_jaxpr(rule)(shapes, extra_shapes)
        with jax.enable_x64(True):
            return replay_in_float64(closed.jaxpr, closed.consts, *given, *extra)

    def value(*given: Tree) -> list[jax.Array]:
        return replay_in_float64(body.jaxpr, body.consts, *given)

    def pushed(given: list[Tree], moves: list[Tree]) -> list[jax.Array]:
        changes = jax.jvp(partial(of_moving, given), (list(compress(given, moving)),), (moves,))[1]
        return list(compress(changes, floats))

    def pulled(given: list[Tree], cotangents: list[Tree]) -> list[jax.Array]:
        of_floats = lambda moved: list(compress(of_moving(given, moved), floats))  # noqa: E731
        return jax.vjp(of_floats, list(compress(given, moving)))[1](cotangents)[0]

    def jvp_rule(given: Sequence[Tree], moves: Sequence[Tree]) -> Tree:
        changes = replayed(pushed, given, list(compress(shapes, moving)), list(compress(moves, moving)))
        nothing = [np.zeros(shape.shape, jax.dtypes.float0) for shape in results]
        return function(*given), substitute(nothing, floats, changes)

    def vjp_rule(given: Sequence[Tree], cotangents: Sequence[Tree]) -> tuple[Tree, ...]:
        found = iter(
            replayed(pulled, given, list(compress(results, floats)), list(compress(cotangents, floats)))
        )
        return tuple(next(found) if one else None for one in moving)

    function: Tree
    if step.primitive.name == "custom_jvp_call":
        function = jax.custom_jvp(value)
        function.defjvp(jvp_rule)
    else:
        function = jax.custom_vjp(value)
        function.defvjp(lambda *given: (function(*given), given), vjp_rule)
    return function(*inputs)
