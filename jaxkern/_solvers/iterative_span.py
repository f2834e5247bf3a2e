"""The span of Nyström's centres on the iterative route, which holds two half matrices of m × m and no basis."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._linalg.centers import CenterPreconditioner, CenterPrior, CenterSystem
from jaxkern._linalg.cg import Operator
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.least_squares import solved
from jaxkern._linalg.saddle import Pair, linear_form
from jaxkern._solvers.center_span import all_rows_count
from jaxkern._solvers.features import ERROR_LIMIT, HIGHER_ORDERS, spread_of
from jaxkern._solvers.nystrom_iteration import own_tolerances
from jaxkern._solvers.span import Span


class IterativeSpan(Span):
    """The coefficients are α, and then any intercept as a last row."""

    system: CenterSystem
    prior: CenterPrior
    nearest: jax.Array  # each row's centre

    def constant(self, offsets: jax.Array) -> jax.Array:
        return self._joined(jnp.zeros((self.system.size, len(offsets)), offsets.dtype), offsets)

    def expand(self, coefficients: jax.Array) -> Pair:
        last = coefficients[-1]
        return coefficients[: self.system.size], last if self.intercept else jnp.zeros_like(last)

    def _joined(self, alpha: jax.Array, offsets: jax.Array) -> jax.Array:
        return jnp.concatenate([alpha, offsets[None]]) if self.intercept else alpha

    def values(self, coefficients: jax.Array) -> jax.Array:
        alpha, offsets = self.expand(coefficients)
        return self.system.values(alpha) + offsets[None]

    def _at_centers(self, coefficients: jax.Array) -> jax.Array:
        alpha, offsets = self.expand(coefficients)
        return self.system.prior().times(alpha) + offsets[None]

    def transposed(self, F: jax.Array) -> jax.Array:
        return self._joined(self.system.transposed(F), F.sum(axis=0))

    def penalised(self, coefficients: jax.Array) -> jax.Array:
        alpha, offsets = self.expand(coefficients)
        return self._joined(self.system.prior().times(alpha), jnp.zeros_like(offsets))

    def inner(self, coefficients: jax.Array, other: jax.Array, other_values: jax.Array) -> jax.Array:
        return jnp.sum(coefficients * self.penalised(other))

    def conditions(self, coefficients: jax.Array, slopes: jax.Array) -> jax.Array:
        return self.transposed(slopes) + self.lam * self.penalised(coefficients)

    def _preconditioner(self, curvature: Curvature) -> Operator:
        """One for all classes, in which each centre has the curvature of the rows nearest to it."""
        masses = self.system.masses(self.nearest, curvature.diagonal().mean(axis=1))
        rough = CenterPreconditioner.of(self.system, self.prior, masses)
        if not self.intercept:
            return rough.solve
        # The α that stands in best for an intercept.
        level = rough.second.solve(jnp.ones_like(masses)[:, None])

        def bordered(V: jax.Array) -> jax.Array:
            offsets = (V[-1] - jnp.sum(level * V[:-1], axis=0)) / (rough.ridge * level.sum())
            return self._joined(rough.solve(V[:-1]) - level * offsets[None], offsets)

        return bordered

    def solve(self, curvature: Curvature, rhs: jax.Array, tol: jax.Array | float) -> Pair:
        step, rough = _NewtonStep(self, curvature), self._preconditioner(curvature)
        aim = jnp.maximum(tol, own_tolerances(None, rhs.dtype)[0] / 10)
        return solved(
            step, lambda V: curvature.centred(rough(V)), curvature.centred(rhs), aim, aim, coupled=True
        )

    def inverse(self, curvature: Curvature, tol: float) -> Callable[[jax.Array], jax.Array]:
        return linear_form(
            lambda V: self.conditions(V, curvature.times(self.values(V))),
            partial(self.solve, curvature, tol=tol),
        )

    def resolves(self, coefficients: jax.Array, curvature: Curvature, margin: float = 1) -> jax.Array:
        system, (alpha, offsets) = self.system, self.expand(coefficients)
        f, error = self._at_centers(coefficients), system.rounding(alpha)
        if f.itemsize < 8:  # float64's jitter is part of what `Nystrom` means
            pull = self._joined(self.lam * system.shift[:, None] * alpha, jnp.zeros_like(offsets))
            moved = jnp.abs(self._at_centers(self.solve(curvature, pull, 3e-2)[0]))
            error += HIGHER_ORDERS * jnp.quantile(moved, 0.9, axis=0)
        spread = spread_of(f)
        counted = all_rows_count(system.weights, system.size, self.lam / system.sizes().max())
        return counted & jnp.all(margin * error <= ERROR_LIMIT / 3 * spread)

    def tolerances(self, aim: float, limit: float) -> tuple[float, float]:
        own = own_tolerances(self.tol, self.lam.dtype)
        return own if self.tol else (max(aim, own[0]), max(limit, own[1]))

    def largest_kernel_value(self) -> jax.Array:
        return self.system.kernel._diagonal(self.system.rows).max()


class _NewtonStep(NamedTuple):
    """Its normal equations."""

    span: IterativeSpan
    curvature: Curvature

    def moves(self, V: jax.Array) -> jax.Array:
        return self.span.values(V)

    def weighted(self, F: jax.Array) -> jax.Array:
        return self.curvature.times(F)

    def transposed(self, F: jax.Array) -> jax.Array:
        return self.curvature.centred(self.span.transposed(F))

    def penalised(self, V: jax.Array) -> jax.Array:
        return self.span.lam * self.span.penalised(V)
