"""The saddle-point system of a Newton step on all rows: Sᵀ K S + shift, bordered by the intercept's constraint."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul, precision
from jaxkern._linalg.cg import column_sizes, restarted
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.implicit import Solution, relative_residual
from jaxkern._linalg.routes import Operator

Pair = tuple[jax.Array, jax.Array]  # a value for each row and class, and one for each class


class Attempt(NamedTuple):
    """A preconditioner that is built only if it is needed, and the number of steps to try it for."""

    build: Callable[[], Operator]
    max_steps: int


def solve_block(
    times: Operator,
    precondition: Operator,
    B: jax.Array,
    tol: jax.Array | float,
    max_steps: int,
    balance: jax.Array | int = 1,
) -> Pair:
    """Runs conjugate gradients on all of B as one vector. Returns the solution and its relative residual."""

    def flat(operator: Operator) -> Operator:
        return lambda v: operator(v.reshape(B.shape)).reshape(-1, 1)

    column, balance = B.reshape(-1, 1), (balance * jnp.ones_like(B)).reshape(-1, 1)
    start = Solution(jnp.zeros_like(column), column, jnp.int32(0))
    found = restarted(
        flat(times),
        flat(precondition),
        start,
        lambda _: tol * column_sizes(balance * column)[0],
        max_steps,
        balance=balance,
    )[0]
    return found.X.reshape(B.shape), relative_residual(found.residual, column, balance)


def transposable_solve(times: Callable, solve: Callable) -> Callable:
    """Wraps a symmetric solve as a linear function that JAX can transpose, and that gives NaN if the solve fails."""

    def checked(_: Callable, rhs: Pair) -> Pair:
        solution, residual = solve(rhs)
        limit = 1e-2 if residual.dtype == jnp.float32 else 1e-5
        return jax.tree.map(lambda part: jnp.where(residual <= limit, part, jnp.nan), solution)

    return lambda rhs: lax.custom_linear_solve(times, rhs, checked, symmetric=True)


class Saddle(NamedTuple):
    """The equations A β + T b = B and Tᵀβ = c, where T b = Sᵀ 1 bᵀ. With no intercept, T and b are zero."""

    kernel_times: Operator
    curvature: Curvature
    shift: jax.Array
    intercept: bool
    attempts: Sequence[Attempt]
    balance: jax.Array | int = 1

    def _matrix(self, V: jax.Array) -> jax.Array:
        return self.curvature.root_transposed(self.kernel_times(self.curvature.root(V))) + self.shift * V

    def _trend(self, offsets: jax.Array) -> jax.Array:
        return self.curvature.root_transposed(jnp.broadcast_to(offsets, self.curvature.scale.shape))

    def _sums(self, V: jax.Array) -> jax.Array:
        return self.curvature.root(V).sum(axis=0)

    def times(self, pair: Pair) -> Pair:
        if not self.intercept:
            return self._matrix(pair[0]), pair[1]
        return self._matrix(pair[0]) + self._trend(pair[1]), self._sums(pair[0])

    def prepared(self) -> "Saddle":
        """Returns the system with its first preconditioner built, for several solves to share."""
        first, built = self.attempts[0], self.attempts[0].build()
        return self._replace(attempts=[first._replace(build=lambda: built), *self.attempts[1:]])

    def _regression(self, metric: Operator) -> tuple[Operator, Operator]:
        """Returns the maps b ↦ M T b and c ↦ (Tᵀ M T)⁺ c, where M is the `metric`."""
        classes = self.curvature.scale.shape[1]
        images = jax.vmap(lambda unit: metric(self._trend(unit)))(jnp.eye(classes, dtype=self.shift.dtype))
        normal = jax.vmap(self._sums)(images)
        image: Operator = lambda b: jnp.sum(b[:, None, None] * images, axis=0)  # noqa: E731
        if classes == 1:  # which saves compiling an eigendecomposition
            return image, lambda c: c * jnp.where(normal[0] == 0, 0, 1 / normal[0])
        # Scale to a unit diagonal, so that a class with little curvature is not lost beside the others.
        sizes = jnp.sqrt(jnp.where(jnp.diagonal(normal) > 0, jnp.diagonal(normal), 1))
        outer = sizes[:, None] * sizes[None]
        # Adding one number to all classes changes no softmax, so that direction is filled in and then unused.
        filler = 0 if self.curvature.shares is None else outer / jnp.trace(outer)
        with jax.default_matmul_precision(precision()):
            inverse = jnp.linalg.pinv(normal / outer + filler, hermitian=True) / outer
        return image, partial(matmul, inverse)

    def solve(self, rhs: Pair, tol: jax.Array | float) -> tuple[Pair, jax.Array]:
        """Returns (β, b) and the relative residual, by projected CG with each preconditioner in turn.

        CG works in the null space of Tᵀ, so the intercept costs no further right-hand side.
        """
        B, on_range = rhs[0], self.curvature.on_range
        particular, off_trend = jnp.zeros_like(B), on_range
        if self.intercept:
            regress = self._regression(lambda V: V)[1]
            particular = self._trend(regress(rhs[1]))
            off_trend = lambda V: on_range(V - self._trend(regress(self._sums(V))))  # noqa: E731
            B = B - self._matrix(particular)

        # Project twice, since B may lie almost wholly along T. If only rounding is left, it lay wholly along T.
        eps, once = float(jnp.finfo(B.dtype).eps), off_trend(B)
        twice = off_trend(once)
        projected = jnp.where(jnp.abs(twice).max() < 100 * eps * jnp.abs(once).max(), 0, twice)

        def run(attempt: Attempt) -> Pair:
            unprojected = attempt.build()
            in_range: Operator = lambda V: on_range(unprojected(V))  # noqa: E731
            precondition = in_range
            if self.intercept:
                image, fit = self._regression(in_range)
                precondition = lambda V: off_trend((W := in_range(V)) - image(fit(self._sums(W))))  # noqa: E731
            return solve_block(
                lambda V: off_trend(self._matrix(V)),
                precondition,
                projected,
                tol,
                attempt.max_steps,
                self.balance,
            )

        found = run(self.attempts[0])
        enough = jnp.maximum(2 * tol, 1e4 * eps)
        for attempt in self.attempts[1:]:
            found = lax.cond(found[1] <= enough, lambda kept: kept, lambda _, a=attempt: run(a), found)
        offsets = regress(self._sums(B - self._matrix(found[0]))) if self.intercept else rhs[1]
        return (particular + found[0], offsets), found[1]
