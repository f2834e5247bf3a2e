"""The kernel between observations, which is the user's kernel with linear operators applied to both arguments."""

import itertools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.platform import working_type
from jaxkern._base.pytree import Pytree, Tree, cast_floats, derived, one_row, static, take
from jaxkern._base.rows import ObservedRows, embedded, points_of
from jaxkern._host.columns import Seen, Uses, column_uses
from jaxkern._host.points import bind_kernel, lengthscales
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Kernel, describe

LinearOperator = Callable[..., Tree]


class OperatorCall(Pytree):
    """A call of `job(func, other, …)`, held as a pytree so that tracing finds all that the operators close over."""

    func: LinearOperator
    other: LinearOperator | None
    job: Callable[..., Tree] = static()

    def __call__(self, *arguments: Tree) -> Tree:
        return self.job(self.func, *filter(None, [self.other]), *arguments)


def trace_operator_call(
    job: Callable[..., Tree], operator: LinearOperator, other: LinearOperator | None, *arguments: Tree
) -> UserCode:
    """Traces `job(operator, other, *arguments)`, without `other` if it is None, and returns the traced code."""
    return UserCode.of(OperatorCall(operator, other, job)).bind(lambda result: result, *arguments)[0]


def applied(operator: LinearOperator, f: Callable[[Tree], jax.Array], x: Tree, dtype: np.dtype) -> jax.Array:
    """Returns the outputs of `operator(f, x)` as a vector."""
    return jnp.asarray(operator(lambda u: f(as_argument(u, dtype)), x), dtype).ravel()


def as_argument(u: Tree, dtype: np.dtype) -> Tree:
    """Returns a point at which an operator calls f, in the form and float type that a kernel takes."""
    if isinstance(u, dict | tuple):
        return cast_floats(jax.tree.map(jnp.asarray, u), dtype)
    point = jnp.asarray(u, dtype)
    return point if point.ndim else point[None]  # `atleast_1d` would hide from `form_of` that this is x


class Observed(Kernel, built_in=True):
    """The covariance between rows that are `ObservedRows`, or plain points, which observe f's values.

    Rows that observe value · f(x) + slope · ∇f(x), called jets, take derivatives of the inner kernel's own tiles. Any
    other operator is traced through the kernel.
    """

    kernel: Kernel
    _operators: tuple[tuple[UserCode, Tree], ...] = derived(())  # each operator, with an example of its x
    _dtype: np.dtype | None = derived(None, static=True)
    _programs: dict[str, UserCode] | None = derived(None)

    @staticmethod
    def around(k: Kernel, **changes: Tree) -> "Observed":
        """Returns k as an `Observed`, with the given fields replaced."""
        return (k if isinstance(k, Observed) else Observed._assembled(kernel=k))._replace(**changes)

    def traced(self, points: Tree, dtype: np.dtype) -> Self:
        """Returns a copy with a program for each operator and each pair of them. The inner kernel must be bound."""
        k, one, programs = self.kernel, np.ones((), dtype), {}
        for i, (code, x) in enumerate(self._operators):
            b = one_row(jax.eval_shape(k._embed, points))
            programs[f"{i} point"] = trace_operator_call(_against_point, code.fn, None, k, x, b, one)
            for j, (other, z) in enumerate(self._operators[: i + 1]):
                programs[f"{i} {j}"] = trace_operator_call(_against_operator, code.fn, other.fn, k, x, z, one)
        return self._replace(_programs=programs, _dtype=np.dtype(dtype))

    def _embed(self, X: Tree) -> Tree:
        return embedded(X, self.kernel._embed) if isinstance(X, ObservedRows) else self.kernel._embed(X)

    def probes(self, rows: Tree) -> list[jax.Array]:
        """Returns a few kernel values under each operator, even one that these embedded rows do not use."""
        b = take(points_of(rows), 0)
        return [self._run(f"{i} point", self.kernel, x, b) for i, (_, x) in enumerate(self._operators)]

    def _run(self, name: str, *arguments: Tree) -> jax.Array:
        assert self._programs is not None
        return self._programs[name](*arguments, jnp.ones((), working_type(self._dtype)))

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self._sum(A, B, self.kernel._block, _all_pairs, axis=1)

    def _diagonal(self, A: Tree) -> jax.Array:
        if not isinstance(A, ObservedRows):
            return self.kernel._diagonal(A)
        return self._sum(A, A, jax.vmap(self.kernel._pair), jax.vmap, axis=0)

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        if not (isinstance(a, ObservedRows) or isinstance(b, ObservedRows)):
            return self.kernel._pair(a, b)
        return self._block(*jax.tree.map(lambda leaf: leaf[None], (a, b)))[0, 0]

    def _sum(
        self, A: Tree, B: Tree, values: Callable[..., jax.Array], over: Callable[..., Tree], axis: int
    ) -> Tree:
        """Returns the covariance of A and B, as a sum over each pairing of their jets and operators.

        `values` gives the inner kernel's tile or diagonal, and `over` maps a function of two rows over the same
        pairs. B's rows run along `axis` of the result.
        """
        k, parts = self.kernel, []

        def against_point(i: int) -> Callable[[Tree, Tree], jax.Array]:
            return lambda a, b: chosen_output(self._run(f"{i} point", k, a[0], b), a[1])

        def against_operator(i: int, j: int, a: Tree, b: Tree) -> jax.Array:
            if i < j:
                return against_operator(j, i, b, a)
            return chosen_output(chosen_output(self._run(f"{i} {j}", k, a[0], b[0]), a[1]), b[1])

        if _has_jets(A) and _has_jets(B):
            parts.append(_jets(A, lambda a: _jets(B, lambda b: values(a, b), axis), 0))
        for i, rows in operator_rows(A) if _has_jets(B) else ():
            parts.append(_jets(B, lambda b: over(against_point(i))(rows, b), axis))  # noqa: B023
        for j, rows in operator_rows(B) if _has_jets(A) else ():
            parts.append(_jets(A, lambda a: over(lambda a, b: against_point(j)(b, a))(a, rows), 0))  # noqa: B023
        for (i, first), (j, second) in itertools.product(operator_rows(A), operator_rows(B)):
            parts.append(over(lambda a, b: against_operator(i, j, a, b))(first, second))  # noqa: B023
        return sum(parts[1:], parts[0])


@describe.register
def _(k: Observed) -> str:
    return repr(k.kernel)


@lengthscales.register
def _(k: Observed) -> np.ndarray | None:
    return lengthscales(k.kernel)


@bind_kernel.register
def _(k: Observed, X: Tree, dtype: np.dtype) -> Kernel:
    points = points_of(X)
    return k._replace(kernel=bind_kernel(k.kernel, points, dtype)).traced(points, dtype)


def unobserved(k: Kernel) -> Kernel:
    """Returns the user's kernel, without the operators that observations have added to it."""
    return k.kernel if isinstance(k, Observed) else k


def operators_of(k: Kernel) -> tuple[tuple[UserCode, Tree], ...]:
    return k._operators if isinstance(k, Observed) else ()


def operator_rows(rows: Tree) -> list[tuple[int, tuple[Tree, jax.Array]]]:
    """Returns (i, (x, output)) for each operator i in the rows: each row's x, and which output it observes."""
    return [(i, one) for i, one in enumerate(rows.applied) if one] if isinstance(rows, ObservedRows) else []


def _has_jets(rows: Tree) -> bool:
    return not isinstance(rows, ObservedRows) or rows.value is not None


def _jets(rows: Tree, fn: Callable[[Tree], jax.Array], axis: int) -> jax.Array:
    return rows.of(fn, axis) if isinstance(rows, ObservedRows) else fn(rows)


def _all_pairs(fn: Callable[[Tree, Tree], jax.Array]) -> Callable[[Tree, Tree], jax.Array]:
    return jax.vmap(jax.vmap(fn, (None, 0)), (0, None))


def chosen_output(outputs: jax.Array, index: jax.Array) -> jax.Array:
    """Returns `outputs[index]`, or zero for an index of −1. Unlike a gather, this fuses with the work before it."""
    chosen = jnp.arange(len(outputs), dtype=index.dtype) == index
    return jnp.where(chosen.reshape(-1, *[1] * (outputs.ndim - 1)), outputs, 0).sum(axis=0)


def _embed_one(k: Kernel, u: Tree) -> Tree:
    return take(k._embed(jax.tree.map(lambda leaf: leaf[None], u)), 0)


def _against_point(operator: LinearOperator, k: Kernel, x: Tree, b: Tree, one: jax.Array) -> jax.Array:
    return applied(operator, lambda u: k._pair(_embed_one(k, u), b), x, one.dtype)


def _against_operator(
    operator: LinearOperator, other: LinearOperator, k: Kernel, x: Tree, z: Tree, one: jax.Array
) -> jax.Array:
    """Returns the covariances between two operators' outputs, with a row for each output of the first."""

    def at(u: Tree) -> jax.Array:
        return _against_point(other, k, z, _embed_one(k, u), one)

    return applied_to_columns(
        operator, at, jax.eval_shape(lambda: applied(other, lambda u: one, z, one.dtype)).size, x, one
    )


def applied_to_columns(
    operator: LinearOperator, f: Callable[[Tree], jax.Array], count: int, x: Tree, one: jax.Array
) -> jax.Array:
    """Applies the operator to each of the `count` numbers that f gives, and returns (outputs, count)."""
    columns = jnp.arange(count, dtype=jnp.int32)
    return jax.vmap(
        lambda column: applied(operator, lambda u: chosen_output(f(u), column), x, one.dtype), out_axes=1
    )(columns)


@column_uses.register
def _(k: Observed, seen: Seen) -> Uses:
    return column_uses(k.kernel, seen)
