"""Defines `at`, and turns its groups of observations into rows, targets and weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from jaxkern._base.masks import fill_masked, masked_differentiably
from jaxkern._base.platform import working_type
from jaxkern._base.pytree import Tree, cast_floats, is_float, is_traced, one_row, row_count, take
from jaxkern._base.rows import At, ObservedRows, aligned, floats_of, groups_of, is_sparse, points_of
from jaxkern._base.types import Array, ArrayLike, Points
from jaxkern._host import reading
from jaxkern._host.columns import Table
from jaxkern._host.compiling import compiled
from jaxkern._host.points import (
    cast_or_exact,
    check_rounding,
    lengthscales,
    points_to_device,
    prepare,
    read_queries,
    unless_ruined,
)
from jaxkern._host.precision import unrounded_result
from jaxkern._host.unrounded import exactly, holds_unrounded, is_unrounded, without_remainders
from jaxkern._host.user_code import UserCode
from jaxkern._inputs import operators
from jaxkern._inputs.operators import Form, bound_trend, check_smooth, with_operators
from jaxkern._kernels.base import Kernel, Point
from jaxkern._kernels.observed import Observed, trace_operator_call, unobserved
from jaxkern._kernels.vector import flatten_rows
from jaxkern._solvers.problem import Process

Builder = Callable[[Tree], ObservedRows]  # a `Partial`, so that it is also a pytree


def at(X: Points, operator: Callable[[Callable[[Point], jax.Array], Point], ArrayLike] | None = None) -> At:
    """Observations of anything linear in f, to use in place of points: in a fit, alone or in a list, and in queries.

    Args:
        X: the points, (n, d) or (n,), a DataFrame, or a dict or tuple of arrays with n rows.
        operator: `operator(f, x)` gives a number or an array for one row x, in JAX operations. It may call f at any
            points, and differentiate it. By default it is f(x).

    Returns:
        A pytree. Its targets, and the values at it, have the shape (n, …), with the operator's shape after n.

    Raises:
        TypeError: for an operator that is not callable. One that is not linear, or takes more derivatives than the
            kernel has, is refused when it is used.

    >>> x, slope = np.linspace(0.0, 3.0, 10), lambda f, x: jax.grad(f)(x)
    >>> model = jk.fit(jk.RBF(0.2), [jk.at([0.0]), jk.at(x, slope)], [[0.0], np.cos(x)], lam=1e-4)
    >>> print(f"{model([np.pi / 2])[0]:.2f} {model(jk.at([1.0], slope))[0, 0]:.2f}")
    1.00 0.54
    """
    if not (operator is None or callable(operator)):
        raise TypeError(f"operator must be a function of (f, x), not {operator!r}.")
    return At(X, None if operator is None else UserCode.of(operator))


class Group(NamedTuple):
    """One `at` after reading. Only its shapes have been checked."""

    rows: Tree
    operator: UserCode | None
    form: Form

    @property
    def shape(self) -> tuple[int, ...]:
        return row_count(self.rows), *self.form.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_groups(X: Tree, table: Table, dtype: np.dtype, name: str) -> list[Group]:
    if any(group.operator for group in groups_of(X)):  # an operator may read any column
        table = table._replace(keeps_numbers=True)

    def read(group: At) -> Group:
        rows = reading.as_rows(table.read(group.X, name), name)
        reading.check_not_empty(rows, name)
        x = one_row(
            reading.to_device(
                jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape[1:]), leaf.dtype), rows), dtype, name
            )
        )
        form = operators.form_of(group.operator, x, dtype) if group.operator else Form((), 0, True, x)
        return Group(rows, group.operator, form)

    return list(map(read, groups_of(X)))


def observe(
    process: Process,
    groups: list[Group],
    dtype: np.dtype,
    name: str,
    *,
    among: Tree = None,
    counted: list[Tree] | None = None,
    trust_lengths: bool = True,
) -> tuple[Process, ObservedRows]:
    """Returns the process, bound and with the groups' operators, and a row for each number observed.

    If the training rows `among` are given, the process is bound already. `counted` holds a weight for each point of
    each group.
    """
    if is_sparse(without_remainders(among)):
        raise ValueError("This model keeps its rows sparse, so it takes no jk.at. Fit it on X.toarray().")
    parts, sources, fresh, observed = [], [], among is None, Observed.around(process.kernel)
    known = len(observed._operators)
    for group, weights in zip(groups, counted or [None] * len(groups), strict=True):
        rows = _checked_rows(observed, group, dtype, name, among, weights, trust_lengths)
        masked = partial(_masked, weights=weights, dtype=dtype)
        observed, build = _builder(observed, group, masked(without_remainders(rows)), dtype)
        part = build(masked(without_remainders(rows)))
        if among is None:
            observed = observed._replace(kernel=prepare(observed.kernel, part.points, dtype))
            if trust_lengths and _takes_points(group) and not is_unrounded(rows):
                rows = cast_or_exact(observed.kernel, group.rows, rows, name, dtype, weights)
            among = masked(rows) if _takes_points(group) else part.points
        points = without_remainders(points_of(among))
        reading.check_alike(part.points, "The point that f takes", points, "the other points")
        if group.operator:
            check_smooth(observed.kernel, group.operator, group.form.order, part)
        parts.append(part)
        sources.append((build, masked(rows)))
    trend = (
        bound_trend(cast_floats(process.trend, dtype), observed, points, dtype) if fresh else process.trend
    )
    if fresh or len(observed._operators) > known or observed._dtype is None:
        observed, trend = (
            observed.traced(points, dtype),
            trend if fresh else with_operators(trend, observed, dtype),
        )
    if holds_unrounded(sources):
        return Process(observed, trend), unrounded_result(_built_exactly, True, sources)
    return Process(observed, trend), parts[0] if len(parts) == 1 else _joined(parts, dtype)


def _masked(rows: Tree, weights: Tree, dtype: np.dtype) -> Tree:
    if weights is None:
        return rows
    weights = jnp.asarray(weights, dtype)
    return masked_differentiably(rows, weights)[0] if is_traced(weights) else fill_masked(rows, weights)


def _built_exactly(sources: list[tuple[Builder, Tree]]) -> ObservedRows:
    return exactly(_joined([build(rows) for build, rows in sources], np.dtype(float)))


def _takes_points(group: Group) -> bool:
    """Whether the operator's x has the shape of f's points. It need not: x may be an interval, for example."""
    x = jax.tree.map(lambda leaf: leaf.shape[1:], group.rows)
    return x == reading.shapes(group.form.domain)


def _checked_rows(
    k: Kernel, group: Group, dtype: np.dtype, name: str, among: Tree, weights: Tree, trust: bool
) -> Tree:
    if among is not None and _takes_points(group) and trust:
        return read_queries(unobserved(k), group.rows, among, dtype, name=name, weights=weights)
    reading.check_finite(group.rows, name, weights)
    lengths = lengthscales(k) if trust and _takes_points(group) else None
    check = partial(check_rounding, group.rows, name, dtype, lengths=lengths, weights=weights)
    return unless_ruined(check, group.rows, points_to_device(group.rows, dtype, name), dtype)


def _builder(k: Observed, group: Group, rows: Tree, dtype: np.dtype) -> tuple[Observed, Builder]:
    """Returns the kernel with the group's operator, and a function that turns the group's rows into `ObservedRows`."""
    code, form, one = group.operator, group.form, np.ones((), dtype)
    if code is None:
        return k, Partial(_value_rows, one)
    code = cast_floats(code, dtype)
    nonlinear = operators.nonlinear_rows(code, rows, dtype)
    if form.is_jet:
        job = trace_operator_call(operators.jet, code.fn, None, one_row(rows), one)
        jets = Partial(lambda job, one, rows: _jet_rows(job, rows, one, form.order), job, one)
        return k, Partial(_nan_where_nonlinear, jets, nonlinear)
    same = [
        i for i, (other, x) in enumerate(k._operators) if other.fn is code.fn and one_row(rows) == _shapes(x)
    ]
    if not same:
        k = k._replace(_operators=(*k._operators, (code, lax.stop_gradient(take(rows, 0)))))
    slot = same[0] if same else len(k._operators) - 1

    def build(rows: Tree) -> ObservedRows:
        points = rows if _takes_points(group) else _placeholder_points(rows, form.domain)
        return _operator_rows(points, rows, math.prod(form.shape), slot)

    return k, Partial(_nan_where_nonlinear, Partial(build), nonlinear)


def _nan_where_nonlinear(build: Builder, nonlinear: jax.Array | None, rows: Tree) -> ObservedRows:
    """Returns `build(rows)`, with NaN where the operator is not linear, since a traced call cannot raise."""
    observed = build(rows)
    if nonlinear is None:
        return observed

    def mark(leaf: jax.Array) -> jax.Array:
        wrong = nonlinear[observed.owners].reshape(-1, *[1] * (leaf.ndim - 1))
        return jnp.where(wrong, jnp.nan, leaf) if is_float(leaf) else leaf

    # The points are left finite if possible, so that the error message can tell this case from NaN in X.
    value, applied = jax.tree.map(mark, (observed.value, observed.applied))
    points = observed.points if floats_of((value, applied)) else jax.tree.map(mark, observed.points)
    return observed._replace(points=points, value=value, applied=applied)


def _value_rows(one: jax.Array, rows: Tree) -> ObservedRows:
    return ObservedRows.of_values(rows, one.dtype)


def _shapes(x: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)


def _placeholder_points(rows: Tree, domain: Tree) -> Tree:
    """Returns placeholder points for an operator whose x is not a point of f. Only tuning's starts read them.

    They are filled with x's first numbers, which are likely to be in the right units.
    """
    numbers = lax.stop_gradient(flatten_rows(rows, float))

    def like(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        values = numbers[:, np.arange(leaf.size) % numbers.shape[1]].reshape(-1, *leaf.shape)
        return (
            values.astype(working_type(leaf.dtype)) if is_float(leaf) else jnp.zeros_like(values, leaf.dtype)
        )

    return jax.tree.map(like, domain)


def _repeated(rows: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, count, axis=0), rows)


@partial(compiled, static_argnums=3)
def _jet_rows(job: UserCode, rows: Tree, one: jax.Array, order: int) -> ObservedRows:
    value, slope = jets = operators.at_each(job, rows, one)
    n, count = value.shape
    value, slope = jax.tree.map(lambda part: part.reshape(n * count, *part.shape[2:]), jets)
    points, owners = _repeated((rows, jnp.arange(n, dtype=jnp.int32)), count)
    return ObservedRows(points, value, slope if order else None, (), owners, n)


@partial(compiled, static_argnums=(2, 3))
def _operator_rows(points: Tree, rows: Tree, count: int, slot: int) -> ObservedRows:
    n = row_count(rows)
    points, rows, owners = _repeated((points, rows, jnp.arange(n, dtype=jnp.int32)), count)
    return ObservedRows(
        points,
        None,
        None,
        (*[None] * slot, (rows, jnp.tile(jnp.arange(count, dtype=jnp.int32), n))),
        owners,
        n,
    )


@partial(compiled, static_argnums=1)
def _joined(parts: list[ObservedRows], dtype: np.dtype) -> ObservedRows:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *aligned(parts, dtype))


# Targets, weights and results, which users give and get as an array for each group.


def shaped(values: jax.Array, groups: list[Group], X: Tree, axis: int = 0) -> Tree:
    """Splits values that have an entry for each row along `axis` into an array for each group of X."""
    parts = jnp.split(values, np.cumsum([group.size for group in groups])[:-1], axis)
    arrays = [
        part.reshape(*part.shape[:axis], *group.shape, *part.shape[axis + 1 :])
        for part, group in zip(parts, groups, strict=True)
    ]
    return arrays[0] if isinstance(X, At) else arrays


def flat_targets(y: Tree, groups: list[Group], X: Tree) -> Array:
    """Returns all groups' targets in one array, of shape (rows,) or (rows, t)."""
    parts: list[Array] = []
    for name, value, group in _by_group(y, "y", groups, X):
        array, shape = reading.as_array(value, name), group.shape
        if _squeezed(array.shape) == _squeezed(shape) and array.shape[:1] == shape[:1]:
            parts.append(array.reshape(-1))
        elif array.shape[:-1] == shape and array.size:
            parts.append(array.reshape(group.size, -1))
        else:
            raise ValueError(f"{name} has shape {array.shape}, but its observations have shape {shape}.")
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            f"The groups differ in their number of targets: {[part.shape[1:] for part in parts]}."
        )
    return _concatenated(parts)


def spread_over_groups(values: Tree, name: str, groups: list[Group], X: Tree) -> list[Array]:
    """Returns a (points, outputs) array for each group, from one number, one per point or one per observation."""
    if not isinstance(values, list | tuple) and np.shape(values) == (sum(group.size for group in groups),):
        ends = np.cumsum([group.size for group in groups])
        array = reading.as_array(values, name)
        return [
            array[end - one.size : end].reshape(one.shape[0], -1)
            for end, one in zip(ends, groups, strict=True)
        ]
    values = [values] * len(groups) if not isinstance(X, At) and not np.iterable(values) else values
    parts = []
    for own_name, value, group in _by_group(values, name, groups, X):
        array, (n, *outputs) = reading.as_array(value, own_name), group.shape
        if array.shape not in ((), (n,), (n, 1), group.shape):
            raise ValueError(
                f"{own_name} has shape {array.shape}, but must be one number, ({n},) or {group.shape}."
            )
        xp = jnp if is_traced(array) else np
        parts.append(xp.broadcast_to(array.reshape(n if array.ndim else 1, -1), (n, math.prod(outputs))))
    return parts


def flattened(parts: list[Array]) -> Array:
    return _concatenated([part.reshape(-1) for part in parts])


def _by_group(values: Tree, name: str, groups: list[Group], X: Tree) -> list[tuple[str, Tree, Group]]:
    if isinstance(X, At):
        return [(name, values, groups[0])]
    if not isinstance(values, list | tuple) or len(values) != len(groups):
        raise ValueError(
            f"X is a list of {len(groups)} groups, so {name} must be a list with an entry for each."
        )
    return [(f"{name}[{index}]", value, groups[index]) for index, value in enumerate(values)]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _concatenated(parts: list[Array]) -> Array:
    if len(parts) == 1 or not is_traced(parts):
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    return jnp.concatenate([jnp.asarray(part, float) for part in parts])
