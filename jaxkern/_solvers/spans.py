"""The functions among which a solver searches, in the terms that Newton's method needs."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.leading import LeadingSystem
from jaxkern._linalg.saddle import Attempt, Curvature, Pair, Saddle, linear_form, solve_block
from jaxkern._linalg.systems import KernelSystem, balance_of
from jaxkern._platform import matmul
from jaxkern._problem import Problem
from jaxkern._pytree import Pytree, Tree, static, take
from jaxkern._robust import median
from jaxkern._solvers.features import DOUBT_LIMIT, FeatureSystem


class Span(Pytree):
    """Coefficients are a pytree, linear in the function. Values have a row a point and a column a class."""

    centers: Tree
    lam: jax.Array
    intercept: bool = static()

    def constant(self, offsets: jax.Array) -> Tree:
        """Coefficients of the function that is `offsets` if there is an intercept, and else zero."""
        raise NotImplementedError

    def values(self, coefficients: Tree) -> jax.Array:
        raise NotImplementedError

    def inner(self, coefficients: Tree, other: Tree, other_values: jax.Array) -> jax.Array:
        """The function space's inner product."""
        raise NotImplementedError

    def conditions(self, coefficients: Tree, slopes: jax.Array) -> Tree:
        """Zero at the optimum, given the weighted loss's derivatives."""
        raise NotImplementedError

    def solve(self, curvature: Curvature, rhs: Tree, tol: Any, linear: bool = False) -> tuple[Tree, Any]:
        """The inverse of the conditions' Jacobian, and its residual. With `linear`, it can be transposed."""
        raise NotImplementedError

    def expand(self, coefficients: Tree) -> Pair:
        raise NotImplementedError

    def differentiable(self) -> Self:
        return self

    def tolerances(self, aim: float, limit: float) -> tuple[float, float]:
        """What to work towards and what to accept, given the loss's own choices."""
        return aim, limit

    def resolves(self, coefficients: Tree, curvature: Curvature) -> jax.Array:
        """False if the optimum in this span may be far from the one that exact arithmetic would give."""
        return jnp.array(True)


def _solved(times: Callable, solve: Callable, rhs: Tree, linear: bool) -> tuple[Tree, Any]:
    return (linear_form(times, solve)(rhs), None) if linear else solve(rhs)


def by_class(invert: Callable[[jax.Array], Any], weights: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A preconditioner for each column, from that column's weights."""
    if weights.shape[1] == 1:
        return invert(weights[:, 0]).solve
    inverses = lax.map(invert, weights.T)
    return lambda V: jax.vmap(lambda inverse, v: inverse.solve(v[:, None])[:, 0], (0, 1), 1)(inverses, V)


class RowSpan(Span):
    """Every row is a centre, and the coefficients are α and b."""

    system: KernelSystem  # unweighted
    held: jax.Array | None  # K, if there is room for it. It carries no derivative
    solver: Any
    balance: jax.Array  # for the rows of a residual

    @classmethod
    def of(cls, problem: Problem, system: KernelSystem, held: jax.Array | None, solver: Any) -> Self:
        balance = balance_of(problem.weights, system.kernel._diagonal(system.rows).mean(), problem.lam)
        return cls(problem.X, problem.lam, problem.intercept, system, held, solver, balance)

    def kernel_times(self, V: jax.Array) -> jax.Array:
        return self.system.kernel_times(V) if self.held is None else matmul(self.held, V)

    def differentiable(self) -> Self:
        return self._replace(held=None)

    def tolerances(self, aim: float, limit: float) -> tuple[float, float]:
        tol = getattr(self.solver, "tol", None)
        return (tol, tol) if tol else (aim, limit)

    def among(self, chosen: jax.Array) -> tuple[jax.Array, Self]:
        """An order of the rows, and the span in that order, which may skip the work for rows not chosen."""
        if self.held is not None:
            return jnp.arange(len(chosen)), self
        order, system = jnp.argsort(~chosen), self.system
        rows, count = take(system.rows, order), chosen.sum(dtype=jnp.int32)
        return order, self._replace(
            system=LeadingSystem(system.shift, system.kernel, rows, system.scale, count)
        )

    def constant(self, offsets: jax.Array) -> Pair:
        return jnp.zeros((self.system.size, len(offsets)), offsets.dtype), offsets * int(self.intercept)

    def values(self, coefficients: Pair) -> jax.Array:
        return self.kernel_times(coefficients[0]) + coefficients[1][None]

    def inner(self, coefficients: Pair, other: Pair, other_values: jax.Array) -> jax.Array:
        return jnp.sum(coefficients[0] * (other_values - other[1][None]))

    def conditions(self, coefficients: Pair, slopes: jax.Array) -> Pair:
        alpha, offsets = coefficients
        return self.lam * alpha + slopes, alpha.sum(axis=0) if self.intercept else offsets

    def saddle(
        self, curvature: Curvature, shift: jax.Array, rough_shift: jax.Array, balance: jax.Array | int = 1
    ) -> Saddle:
        def attempt(invert: Callable[[KernelSystem], Any], max_steps: int) -> Attempt:
            def for_weights(weights: jax.Array) -> Any:
                shifts = jnp.full_like(weights, rough_shift)
                return invert(self.system._replace(scale=jnp.sqrt(weights), shift=shifts))

            return Attempt(lambda: by_class(for_weights, curvature.diagonal()), max_steps)

        attempts = [attempt(*way) for way in self.solver._preconditioners(*curvature.scale.shape)]
        return Saddle(self.kernel_times, curvature, shift, self.intercept, attempts, balance)

    def solve(self, curvature: Curvature, rhs: Pair, tol: Any, linear: bool = False) -> tuple[Pair, Any]:
        """Solves λ δα + S Sᵀ δf = q. For any split q = S η + rest, δα = S β + rest/λ with β from the saddle.

        Dividing by S is accurate for rows that have curvature, and dividing by λ for those that have none.
        """
        q, total = rhs
        sizes = self.system.kernel._diagonal(self.system.rows)[:, None]
        curved = curvature.scale**2 * sizes * self.system.size > self.lam
        eta = curvature.on_range(q * jnp.where(curved, 1 / curvature.scale, 0))
        rest = (jnp.where(curved, 0, q) if curvature.shares is None else q - curvature.root(eta)) / self.lam
        rhs = (
            eta - curvature.root_transposed(self.kernel_times(rest)),
            total - rest.sum(axis=0) * int(self.intercept),
        )
        saddle = self.saddle(curvature, self.lam, self.lam, self.balance)
        (beta, offsets), residual = _solved(saddle.times, lambda rhs: saddle.solve(rhs, tol), rhs, linear)
        return (curvature.root(beta) + rest, offsets), residual

    def expand(self, coefficients: Pair) -> Pair:
        return coefficients


class CenterSpan(Span):
    """A few centres, and the coefficients are those of their features."""

    system: FeatureSystem

    def constant(self, offsets: jax.Array) -> jax.Array:
        features = self.system.features
        if not self.intercept:
            return jnp.zeros((features.count, len(offsets)), offsets.dtype)
        return jnp.append(-features.penalty()[:-1, -1], 1)[:, None] * offsets[None]

    def values(self, coefficients: jax.Array) -> jax.Array:
        return self.system.values(coefficients)

    def inner(self, coefficients: jax.Array, other: jax.Array, other_values: jax.Array) -> jax.Array:
        return jnp.sum(coefficients * self.system.features.penalised(other))

    def conditions(self, coefficients: jax.Array, slopes: jax.Array) -> jax.Array:
        return self.system.project(slopes) + self.lam * self.system.features.penalised(coefficients)

    def solve(
        self, curvature: Curvature, rhs: jax.Array, tol: Any, linear: bool = False
    ) -> tuple[jax.Array, Any]:
        def times(U: jax.Array) -> jax.Array:
            return self.conditions(U, curvature.root(curvature.root_transposed(self.values(U))))

        def invert(weights: jax.Array) -> Any:
            system, kept = self.system._replace(weights=weights), 8 * self.system.size
            if len(weights) > kept:  # rows drawn in proportion to their weights precondition as well as all
                sums = jnp.cumsum(weights)
                drawn = jnp.searchsorted(sums, sums[-1] * (jnp.arange(kept, dtype=sums.dtype) + 0.5) / kept)
                system = system._replace(
                    rows=take(system.rows, drawn), weights=jnp.full(kept, sums[-1] / kept)
                )
            held = system.dense()
            return cholesky(held._replace(shift=100 * float(jnp.finfo(weights.dtype).eps) * held.diagonal()))

        def solve(rhs: jax.Array) -> Pair:
            precondition = by_class(invert, curvature.diagonal())
            if curvature.shares is None:
                return solve_block(times, precondition, rhs, tol, 500)
            centred = lambda U: U - U.mean(axis=1, keepdims=True)  # noqa: E731
            return solve_block(
                lambda U: centred(times(U)), lambda U: centred(precondition(U)), centred(rhs), tol, 500
            )

        return _solved(times, solve, rhs, linear)

    def resolves(self, coefficients: jax.Array, curvature: Curvature) -> jax.Array:
        features, weights = self.system.features, self.system.weights
        change = self.solve(curvature, self.lam * features.jitter_pull(coefficients), 1e-2)[0]
        # The sums over rows lose the ordinary ones beside one that is far heavier.
        ordinary = (
            median(weights[:, None], weights != 0)[0]
            * jnp.sum(weights != 0, dtype=weights.dtype)
            / features.count
        )
        felt = (
            100 * float(jnp.finfo(weights.dtype).eps) * weights.max()
            <= ordinary + self.lam / features.prior.diagonal().max()
        )
        return felt & (features.doubt(coefficients, change) <= DOUBT_LIMIT / 3)

    def expand(self, coefficients: jax.Array) -> Pair:
        return self.system.features.expand(coefficients)
