"""The span of Nyström's few centres."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxkern._base.pytree import take
from jaxkern._base.robust import median
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.factor import Factor, cholesky
from jaxkern._linalg.saddle import Pair, linear_form, solve_block
from jaxkern._solvers.features import ERROR_LIMIT, FeatureSystem
from jaxkern._solvers.span import Span, by_class

ROWS_A_CENTRE = 8  # so many rows, drawn in proportion to their weights, precondition about as well as all
_MAX_STEPS = 500  # of conjugate gradients, which with that preconditioner usually takes about ten


class CenterSpan(Span):
    """The coefficients are those of the centres' features."""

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

    def _times(self, curvature: Curvature, U: jax.Array) -> jax.Array:
        return self.conditions(U, curvature.times(self.values(U)))

    def _rough_factor(self, weights: jax.Array) -> Factor:
        system, kept = self.system._replace(weights=weights), ROWS_A_CENTRE * self.system.size
        if len(weights) > kept:
            sums = jnp.cumsum(weights)
            drawn = jnp.searchsorted(sums, sums[-1] * (jnp.arange(kept, dtype=sums.dtype) + 0.5) / kept)
            system = system._replace(rows=take(system.rows, drawn), weights=jnp.full(kept, sums[-1] / kept))
        held = system.dense()
        return cholesky(held._replace(shift=100 * float(jnp.finfo(weights.dtype).eps) * held.diagonal()))

    def solve(self, curvature: Curvature, rhs: jax.Array, tol: jax.Array | float) -> Pair:
        precondition, times = (
            by_class(self._rough_factor, curvature.diagonal()),
            partial(self._times, curvature),
        )
        centred = curvature.centred
        return solve_block(
            lambda U: centred(times(U)), lambda U: centred(precondition(U)), centred(rhs), tol, _MAX_STEPS
        )

    def inverse(self, curvature: Curvature, tol: float) -> Callable[[jax.Array], jax.Array]:
        return linear_form(partial(self._times, curvature), partial(self.solve, curvature, tol=tol))

    def resolves(self, coefficients: jax.Array, curvature: Curvature, margin: float = 1) -> jax.Array:
        features, weights = self.system.features, self.system.weights
        change = self.solve(curvature, self.lam * features.jitter_gradient(coefficients), 1e-2)[0]
        error = margin * features.relative_error(coefficients, change)
        largest = features.prior.diagonal().max()
        return all_rows_count(weights, features.count, self.lam / largest) & (error <= ERROR_LIMIT / 3)

    def expand(self, coefficients: jax.Array) -> Pair:
        return self.system.features.expand(coefficients)

    def largest_kernel_value(self) -> jax.Array:
        return self.system.features.kernel._diagonal(self.system.rows).max()


def all_rows_count(weights: jax.Array, centers: int, ridge: jax.Array) -> jax.Array:
    """False if sums over the rows would lose the ordinary ones beside one that is far heavier."""
    ordinary = (
        median(weights[:, None], weights != 0)[0] * jnp.sum(weights != 0, dtype=weights.dtype) / centers
    )
    return 100 * float(jnp.finfo(weights.dtype).eps) * weights.max() <= ordinary + ridge
