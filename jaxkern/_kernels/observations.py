"""`at`, and how its groups become rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base import casts, reading
from jaxkern._base.columns import Labels, in_order
from jaxkern._base.pytree import Tree, cast_floats, row_count, take
from jaxkern._base.readings import At, Readings, aligned, groups_of, points_of
from jaxkern._base.robust import fill_masked
from jaxkern._base.sparse import is_sparse
from jaxkern._base.types import ArrayLike, Points
from jaxkern._base.user_code import UserCode, compiled
from jaxkern._kernels import operators
from jaxkern._kernels.base import Kernel, Point, one_row, prepare
from jaxkern._kernels.casting import check_cast, read_queries
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.operators import Form
from jaxkern._kernels.smoothness import check_smooth
from jaxkern._kernels.vector import flatten_rows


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
    """One `at`, with only its shapes checked."""

    rows: Tree
    operator: UserCode | None
    form: Form

    @property
    def shape(self) -> tuple[int, ...]:
        return row_count(self.rows), *self.form.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def read_groups(X: Tree, labels: Labels, dtype: np.dtype, name: str) -> list[Group]:
    def read(group: At) -> Group:
        rows = reading.as_rows(in_order(group.X, labels, name), name)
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
    k: Kernel,
    groups: list[Group],
    dtype: np.dtype,
    name: str,
    *,
    among: Tree = None,
    counted: list[Tree] | None = None,
    trust_lengths: bool = True,
) -> tuple[Observed, Readings]:
    """The bound kernel and the rows. With training rows `among`, k is bound already. `counted` masks points."""
    if is_sparse(among):
        raise ValueError("This model keeps its rows sparse, so it takes no jk.at. Fit it on X.toarray().")
    parts, fresh, observed = [], among is None, Observed.around(k)
    known = len(observed._operators)
    for group, weights in zip(groups, counted or [None] * len(groups), strict=True):
        rows = _checked(observed, group, dtype, name, among, weights, trust_lengths)
        rows = rows if weights is None else fill_masked(rows, jnp.asarray(weights, dtype))
        observed, part = _as_readings(observed, group, rows, dtype)
        if among is None:
            among, inner = part.points, prepare(observed.kernel, part.points, dtype)
            observed = observed._replace(kernel=inner)
            if trust_lengths and _takes_points(group):
                check_cast(inner, group.rows, name, dtype, weights)
        reading.check_alike(part.points, "The point that f takes", points_of(among), "the other points")
        if group.operator:
            check_smooth(observed.kernel, group.operator, group.form.order, part)
        parts.append(part)
    if fresh:
        observed = observed.with_mean(cast_floats(observed._mean, dtype), among, dtype)
    elif len(observed._operators) > known or observed._dtype is None:
        observed = observed.traced(points_of(among), dtype)
    return observed, parts[0] if len(parts) == 1 else _joined(parts, dtype)


def shaped(values: jax.Array, groups: list[Group], X: Tree, axis: int = 0) -> Tree:
    """From an entry a row along `axis`, to an array for each group of X."""
    parts = jnp.split(values, np.cumsum([group.size for group in groups])[:-1], axis)
    arrays = [
        part.reshape(*part.shape[:axis], *group.shape, *part.shape[axis + 1 :])
        for part, group in zip(parts, groups, strict=True)
    ]
    return arrays[0] if isinstance(X, At) else arrays


def _takes_points(group: Group) -> bool:
    """Whether x has the form of f's points. An interval, say, has not."""
    x = jax.tree.map(lambda leaf: leaf.shape[1:], group.rows)
    return x == reading.shapes(group.form.domain)


def _checked(
    k: Kernel, group: Group, dtype: np.dtype, name: str, among: Tree, weights: Tree, trust: bool
) -> Tree:
    if among is not None and _takes_points(group) and trust:
        return read_queries(k._own(), group.rows, among, dtype, name=name, weights=weights)
    reading.check_finite(group.rows, name, weights)
    lengths = k._lengths() if trust and _takes_points(group) else None
    casts.check_rounding(group.rows, name, dtype, lengths=lengths, weights=weights)
    return casts.points_to_device(group.rows, dtype, name)


def _as_readings(k: Observed, group: Group, rows: Tree, dtype: np.dtype) -> tuple[Observed, Readings]:
    code, form, one = group.operator, group.form, np.ones((), dtype)
    if code is None:
        return k, Readings.of_values(rows, dtype)
    code = cast_floats(code, dtype)
    operators.check_linear(code, rows, dtype)
    if form.is_jet:
        job = operators.bound_job(operators.jet, code.fn, None, one_row(rows), one)
        return k, _jet_rows(job, rows, one, form.order)
    same = [
        i for i, (other, x) in enumerate(k._operators) if other.fn is code.fn and one_row(rows) == _shapes(x)
    ]
    if not same:
        k = k._replace(_operators=(*k._operators, (code, lax.stop_gradient(take(rows, 0)))))
    points = rows if _takes_points(group) else _stand_ins(rows, form.domain)
    slot = same[0] if same else len(k._operators) - 1
    return k, _operator_rows(points, rows, math.prod(form.shape), slot)


def _shapes(x: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)


def _stand_ins(rows: Tree, domain: Tree) -> Tree:
    """Points from which only tuning's starts are taken. x's first numbers are likely to be in their units."""
    numbers = lax.stop_gradient(flatten_rows(rows, float))

    def like(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        values = numbers[:, np.arange(leaf.size) % numbers.shape[1]].reshape(-1, *leaf.shape)
        return values.astype(leaf.dtype) * int(jnp.issubdtype(leaf.dtype, jnp.floating))

    return jax.tree.map(like, domain)


def _repeated(rows: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, count, axis=0), rows)


@partial(compiled, static_argnums=3)
def _jet_rows(job: UserCode, rows: Tree, one: jax.Array, order: int) -> Readings:
    value, slope = jets = operators.at_each(job, rows, one)
    n, count = value.shape
    value, slope = jax.tree.map(lambda part: part.reshape(n * count, *part.shape[2:]), jets)
    points, owners = _repeated((rows, jnp.arange(n, dtype=jnp.int32)), count)
    return Readings(points, value, slope if order else None, (), owners, n)


@partial(compiled, static_argnums=(2, 3))
def _operator_rows(points: Tree, rows: Tree, count: int, slot: int) -> Readings:
    n = row_count(rows)
    points, rows, owners = _repeated((points, rows, jnp.arange(n, dtype=jnp.int32)), count)
    return Readings(
        points,
        None,
        None,
        (*[None] * slot, (rows, jnp.tile(jnp.arange(count, dtype=jnp.int32), n))),
        owners,
        n,
    )


@partial(compiled, static_argnums=1)
def _joined(parts: list[Readings], dtype: np.dtype) -> Readings:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *aligned(parts, dtype))
