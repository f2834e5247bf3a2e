"""Analyses a user's `operator(f, x)` by applying it to test functions, and traces it on the trend."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_traced, one_row, row_count, take
from jaxkern._base.rows import ObservedRows, along, embedded, floats_of, with_floats
from jaxkern._base.tiles import map_rows
from jaxkern._host import reading
from jaxkern._host.compiling import compiled
from jaxkern._host.parameters import is_user_defined
from jaxkern._host.precision import without_derivatives
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Kernel, On, Plain, Product, Sum
from jaxkern._kernels.indexed import TaskIndicators, tasks_with_levels
from jaxkern._kernels.networks import WideNetwork
from jaxkern._kernels.observed import (
    LinearOperator,
    applied,
    applied_to_columns,
    as_argument,
    operators_of,
    trace_operator_call,
    unobserved,
)
from jaxkern._kernels.stationary import Laplacian, Matern
from jaxkern._solvers.problem import Trend

_MARK = "jaxkern point "  # names the points at which f is called, in an operator's jaxpr
# This is the relative error that the test of linearity allows. A linear operator should pass exactly, so the value is
# only a margin, and a judgement.
_LINEARITY_TOLERANCE = 1e-3
NOT_LINEAR = (
    "is not linear in f{}. It may scale, add and differentiate f's values, but not multiply them together or add a "
    "constant: move a known term into y."
)


class Form(NamedTuple):
    """What `form_of` finds out about an operator."""

    shape: tuple[int, ...]  # the shape of the result
    order: int  # the order of the highest derivative
    is_local: bool  # whether f is called only at x
    domain: Tree  # the shapes of the point that f takes

    @property
    def is_jet(self) -> bool:
        """Whether the operator has the form value · f(x) + slope · ∇f(x)."""
        return self.is_local and self.order <= 1


def form_of(code: UserCode, x: Tree, dtype: np.dtype) -> Form:
    """Returns the operator's `Form`, by tracing it on a function that records how it is called."""
    orders, domains = {0}, []

    @functools.cache
    def derivative(order: int) -> Callable[[jax.Array], jax.Array]:
        """Returns a function that records in `orders` when it is differentiated."""

        def rule(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
            orders.add(order + 1)
            return derivative(order)(*primals), derivative(order + 1)(*primals) * tangents[0]

        function = jax.custom_jvp(lambda u: jnp.sin(u))
        function.defjvp(rule)
        return function

    def probe(u: Tree) -> jax.Array:
        u = as_argument(u, dtype)
        domains.append(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), u))
        marked = [checkpoint_name(leaf, f"{_MARK}{index}") for index, leaf in enumerate(jax.tree.leaves(u))]
        return sum((derivative(0)(leaf).sum() for leaf in floats_of(marked)), jnp.zeros((), dtype))

    closed, result = jax.make_jaxpr(lambda x: jnp.asarray(code.fn(probe, x)), return_shape=True)(x)
    if not domains or not result.size:
        raise ValueError(
            f"The operator {code!r} is not linear in f: it must call f, and give one or more numbers."
        )
    if any(domain != domains[0] for domain in domains):
        raise ValueError(
            f"The operator {code!r} calls f on points of different shapes: {reading.shapes(domains)}."
        )
    inputs = {f"{_MARK}{index}": variable for index, variable in enumerate(closed.jaxpr.invars)}
    at_x = all(mark.invars[0] is inputs.get(mark.params["name"]) for mark in _marks(closed.jaxpr))
    return Form(result.shape, max(orders), at_x and domains[0] == x, domains[0])


def _marks(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "name" and eqn.params["name"].startswith(_MARK):
            yield eqn
        for nested in jaxprs_in_params(eqn.params):
            yield from _marks(nested)


def jet(operator: LinearOperator, x: Tree, one: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    """Returns each output's coefficients, for an operator of the form value · f(x) + slope · ∇f(x)."""

    def on_plane(value: jax.Array, slope: list[jax.Array]) -> jax.Array:
        def plane(u: Tree) -> jax.Array:
            parts = zip(slope, floats_of(u), floats_of(x), strict=True)
            return sum((jnp.sum(rate * (at_u - at_x)) for rate, at_u, at_x in parts), value)

        return applied(operator, plane, x, one.dtype)

    return jax.jacrev(on_plane, (0, 1))(one, list(map(jnp.zeros_like, floats_of(x))))


def level(operator: LinearOperator, tasks: TaskIndicators | None, x: Tree, one: jax.Array) -> jax.Array:
    """Returns the operator applied to each column of the trend. Terms that cancel up to rounding give exactly zero."""

    def columns(u: Tree) -> jax.Array:
        return tasks(jax.tree.map(lambda leaf: leaf[None], u), one.dtype)[0] if tasks else one[None]

    found = applied_to_columns(operator, columns, tasks.count if tasks else 1, x, one)
    uneven = applied(operator, lambda u: lax.stop_gradient(_test_wave(u, 1e3) * one), x, one.dtype)
    return jnp.where(
        jnp.abs(found) < 100 * float(jnp.finfo(one.dtype).eps) * jnp.abs(uneven)[:, None], 0, found
    )


def _test_wave(u: Tree, rate: float) -> jax.Array:
    phases = [
        jnp.sum(leaf.ravel() * jnp.linspace(0.7, 1.3, leaf.size, dtype=leaf.dtype)) for leaf in floats_of(u)
    ]
    return jnp.sin(rate * sum(phases) + 1)


def _is_nonlinear(operator: LinearOperator, x: Tree, one: jax.Array) -> jax.Array:
    """Whether the operator fails either of two tests of linearity at x.

    A linear operator commutes with scaling by a power of two, and has the same derivative at every function. Both
    hold to the last bit, however much the operator cancels. A large multiple reveals a weak nonlinearity.
    """

    def at(multiples: jax.Array) -> jax.Array:
        mixture = lambda u: multiples[0] * (_test_wave(u, 2.3) + 1.5) + multiples[1] * _test_wave(u, 1)  # noqa: E731
        return applied(operator, mixture, x, one.dtype)

    multiples = jnp.array([[1, 0], [0, 0], [-(2**16), 0], [2**-8, 0], [0, 1], [1, -3]], one.dtype)
    # This is a loop, since the lanes of a vectorised call may round differently.
    values, slopes = lax.map(lambda some: jax.jvp(at, (some,), (jnp.ones_like(some),)), multiples)

    def differs(found: jax.Array, expected: jax.Array) -> jax.Array:
        return jnp.any(
            ~(jnp.abs(found - expected) <= _LINEARITY_TOLERANCE * jnp.abs(expected))
            & jnp.isfinite(values[:1])
        )

    return differs(values[:4], multiples[:4, :1] * values[:1]) | differs(slopes, slopes[:1])


def nonlinear_rows(code: UserCode, rows: Tree, dtype: np.dtype) -> jax.Array | None:
    """Raises if the operator is not linear at some row.

    If that depends on traced values, it returns a mask of the rows where it is not linear. Otherwise it returns None.
    """

    one = np.ones((), dtype)
    x = jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), rows)
    test, rows = without_derivatives((trace_operator_call(_is_nonlinear, code.fn, None, x, one), rows))
    traced = is_traced((test, rows))
    # Most such operators are not linear anywhere, so made-up values let a traced call refuse them too.
    made_up = jax.tree.map(made_up_if_traced, (test, take(rows, slice(1)) if is_traced(rows) else rows))
    with jax.core.eval_context():
        found = np.flatnonzero(_at_every_row(*made_up, one))
    if len(found):
        raise ValueError(
            f"The operator {code!r} {NOT_LINEAR.format('' if traced else f' at row {found[0]}')}"
        )
    return _at_every_row(test, rows, one) if traced else None


@compiled
def _at_every_row(test: UserCode, rows: Tree, one: jax.Array) -> jax.Array:
    return map_rows(lambda some: at_each(test, some, one), rows, plan().factor_tile[1])


@compiled
def at_each(code: UserCode, rows: Tree, one: jax.Array) -> Tree:
    return jax.vmap(lambda x: code(x, one))(rows)


# Whether the kernel is smooth enough for an operator.

# `check_smooth` tests this many evenly spaced rows. It is a judgement: more would cost time, and seldom find more.
_PROBED_ROWS = 16


def check_smooth(k: Kernel, operator: UserCode, order: int, rows: ObservedRows) -> None:
    """Raises unless the bound kernel's functions have the `order` derivatives that the operator takes at its rows."""
    if not order:
        return
    parts = k._walk()
    is_own = any(isinstance(part, Plain) or part._traced for part in parts)
    if not (is_own or any(derivative_count(part) < order for part in parts)):
        return
    # Traced values are replaced by made-up ones, which show just as well which columns are differentiated.
    spaced = np.linspace(0, row_count(rows) - 1, min(row_count(rows), _PROBED_ROWS)).astype(int)
    k, rows = jax.device_get(jax.tree.map(made_up_if_traced, (k, rows)))
    rows = take(rows, spaced)._replace(applied=())
    if rows.slope is None:
        rows = rows._replace(slope=[np.ones_like(leaf) for leaf in floats_of(rows.points)])
    with jax.core.eval_context():
        for part in _differentiated_parts(k, _embedded_slopes(k, rows)):
            if (count := derivative_count(part)) < order:
                raise ValueError(
                    f"The operator {operator!r} takes {order} derivative{'s' * (order > 1)} of f, but under "
                    f"{type(part).__name__}{f'(nu={part.nu})' if isinstance(part, Matern) else ''} f has {count}. "
                    "Use a smoother kernel: jk.Matern(nu=1.5) has 1, nu=2.5 has 2, and jk.RBF has all."
                )
        if is_own and not _agrees_with_differences(k, rows):
            raise ValueError(
                f"The operator {operator!r} takes a derivative of f, but the kernel's second derivative where two "
                "points meet does not exist, or autodiff gets it wrong, as it does through a square root. Use a "
                "smoother kernel, or a built-in one."
            )


def made_up_if_traced(leaf: Tree) -> Tree:
    """Returns the leaf, or made-up values of its shape if it is traced."""
    return (
        np.random.default_rng(0).uniform(0.3, 0.9, leaf.shape).astype(leaf.dtype) if is_traced(leaf) else leaf
    )


def _differentiated_parts(k: Kernel, rows: Tree) -> list[Kernel]:
    """Returns the parts of the kernel whose inputs are differentiated. `rows` holds the embedded points' tangents."""
    if isinstance(k, On):
        return _differentiated_parts(k.kernel, rows)
    if isinstance(k, Sum | Product) and not is_user_defined(k, "evaluate"):
        return _differentiated_parts(k.left, rows[0]) + _differentiated_parts(k.right, rows[1])
    return k._walk() if any(np.any(np.nan_to_num(leaf)) for leaf in floats_of(rows)) else []


@compiled
def _embedded_slopes(k: Kernel, rows: ObservedRows) -> Tree:
    found = embedded(rows, k._embed)
    assert found.slope is not None
    return with_floats(found.points, found.slope)


@compiled
def _agrees_with_differences(k: Kernel, rows: ObservedRows) -> jax.Array:
    """Whether a slope's variance is, for some step h, that of (f(x + h) − f(x))/h."""
    points, slope = rows.points, rows.slope
    assert slope is not None

    def pairs(first: Tree, second: Tree) -> jax.Array:
        return jax.vmap(k._pair)(k._embed(first), k._embed(second))

    exact = along(lambda a: along(lambda b: pairs(a, b), points, slope)[1], points, slope)[1]

    def at(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved = with_floats(points, [x + step * v for x, v in zip(floats_of(points), slope, strict=True)])
        ends = pairs(moved, moved) + pairs(points, points)
        difference = ends - 2 * pairs(points, moved)
        resolved = jnp.abs(difference) > 100 * float(jnp.finfo(step.dtype).eps) * jnp.abs(ends)
        return resolved, resolved & (jnp.abs(difference / step**2 - exact) <= 0.2 * exact)

    resolved, agrees = lax.map(at, jnp.logspace(-8, 8, 49, dtype=exact.dtype))
    usable = jnp.isfinite(pairs(points, points))
    return jnp.all(~usable | agrees.any(axis=0) | (~resolved.any(axis=0) & jnp.isfinite(exact)))


@functools.singledispatch
def derivative_count(k: Kernel) -> float:
    """Returns how many derivatives the kernel's functions have, without regard to the kernels inside it."""
    return math.inf


@derivative_count.register
def _(k: WideNetwork) -> float:
    return math.inf if k.activation != "relu" else 0 if k._is_tangent else 1


@derivative_count.register
def _(k: Matern) -> float:
    return math.ceil(float(k.nu)) - 1


@derivative_count.register
def _(k: Laplacian) -> float:
    return 0


# Tracing the trend: its mean, and each operator applied to the mean and to the constant.


def bound_mean(mean: UserCode | None, points: Tree, dtype: np.dtype) -> UserCode | None:
    """Returns a user's mean function traced on one of the points, or None if there is no mean."""

    def finish(value: Tree) -> jax.Array:
        array = reading.as_array(value, "The mean")
        if array.ndim > 1:
            raise ValueError(
                f"The mean must give one number, or one for each target, but gave {array.shape}."
            )
        return jnp.asarray(array, dtype).ravel()

    return mean and mean.bind(finish, one_row(points))[0]


def with_operators(trend: Trend, k: Kernel, dtype: np.dtype) -> Trend:
    """Returns the trend with a program for each of the kernel's operators. Its mean must be bound already."""
    one, programs = np.ones((), dtype), {}
    for i, (code, x) in enumerate(operators_of(k)):
        programs[f"{i} level"] = trace_operator_call(level, code.fn, None, trend.tasks, x, one)
        if trend.mean:
            programs[f"{i} mean"] = trace_operator_call(_of_mean, code.fn, None, trend.mean, x, one)
        before = trend.programs and trend.programs.get(f"{i} level")
        if before and _differ(before, programs[f"{i} level"]):
            raise ValueError(
                f"A value that the operator {code!r} reads has changed since the fit. Fit again."
            )
    return trend._replace(programs=programs or None)


def bound_trend(trend: Trend, k: Kernel, points: Tree, dtype: np.dtype) -> Trend:
    """Returns the trend with its mean and the kernel's operators traced afresh, and any tasks from the bound kernel."""
    tasks = trend.tasks and tasks_with_levels(unobserved(k))
    return with_operators(Trend(bound_mean(trend.mean, points, dtype), None, tasks, trend.output), k, dtype)


def _of_mean(operator: LinearOperator, mean: UserCode, x: Tree, one: jax.Array) -> jax.Array:
    assert mean.program is not None
    return applied_to_columns(operator, mean, mean.program.value[0].outvars[0].aval.size, x, one)


def _differ(before: UserCode, now: UserCode) -> bool:
    pairs = zip(before.captured, now.captured, strict=False)
    return before.program != now.program or any(
        not is_traced(pair) and not np.array_equal(*pair) for pair in pairs
    )
