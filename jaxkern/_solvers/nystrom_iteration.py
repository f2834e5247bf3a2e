"""Nyström's iterative method, and the estimate of when it costs less than the direct method.

With Φ = K(rows, centres), it solves (ΦᵀWΦ + λ K_mm) α = ΦᵀWy by the conjugate gradients of `_linalg/centers.py`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.pytree import Tree, row_count
from jaxkern._host.unrounded import without_remainders
from jaxkern._linalg.centers import (
    CenterPreconditioner,
    CenterPrior,
    CenterSystem,
    LeastSquaresState,
    least_squares_cg,
    lightest,
    solved,
)
from jaxkern._linalg.cg import column_sizes
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.implicit import implicit_root, inner
from jaxkern._linalg.routes import Operator, values_per_pair
from jaxkern._linalg.saddle import Pair
from jaxkern._solvers.base import Fitted, Structure
from jaxkern._solvers.nystrom_direct import (
    ERROR_LIMIT,
    HIGHER_ORDERS,
    ROWS_A_CENTRE,
    all_rows_count,
    spread_of,
)
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Span, span_resolves, span_tolerances

# How many random rows estimate the part of the kernel that the centres miss, for the preconditioner. More rows would
# steady that estimate, at m² operations each.
PROBES = 256
# The direct method is more accurate, so it is chosen until it costs this many times more. The value is a judgement.
_DIRECT_PREFERENCE = 1.5
# These are rough counts of CG steps in one Newton step, of which the direct method takes about ten. A smooth loss takes
# about twice as many here, and a loss with kinks about ten times as many: see docs/nystrom.md.
_SMOOTH_STEPS, _SPARSE_STEPS = 25, 120


def iterative_tolerances(tol: float | None, dtype: DTypeLike) -> tuple[float, float]:
    """Returns the error that this method aims for, and the error that it accepts if rounding stops it."""
    return (tol, tol) if tol else (1e-3, 5e-3) if dtype == jnp.float32 else (1e-7, RESIDUAL_LIMIT)


def is_cheaper(problem: Problem, m: int, tol: float | None, structure: Structure) -> bool:
    """Returns whether this method costs less than the direct one, in operations at a matrix product's speed."""
    k, n = problem.kernel, problem.size

    def operations(X: Tree) -> jax.Array:
        """Returns an array whose length is the cost of one kernel value, so that `eval_shape` can read it."""
        rows = k._embed(X)
        features = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))
        return jnp.zeros(25 * values_per_pair(k, rows) + 5 * features // 2)

    entry = jax.eval_shape(operations, without_remainders(problem.X)).size + 2 * problem.Y.shape[1]
    product = (2 * n + 2 * m) * m * entry
    if not structure.is_constant:
        direct = 2.5 * min(n, ROWS_A_CENTRE * m) * m**2 + 10 * product
        return (
            _DIRECT_PREFERENCE
            * ((_SPARSE_STEPS if structure.is_sparse else _SMOOTH_STEPS) * product + 0.35 * m**3)
            < direct
        )
    steps = 10 * math.log10(1 / iterative_tolerances(tol, problem.y.dtype)[0]) ** 1.3
    return (
        _DIRECT_PREFERENCE * (steps * product + 0.7 * m**3) < 2.5 * n * m**2 + 2.3 * m**3 + 5 * n * m * entry
    )


def equations(
    problem: Problem, centers: Tree, probes: Tree, devices: Devices
) -> tuple[CenterSystem, CenterPrior]:
    """Returns the normal equations and the centres' prior. `probes` are rows drawn at random."""
    k = problem.kernel
    unshifted = jnp.zeros(row_count(centers), problem.lam.dtype), k, k._embed(centers), k._embed(problem.X)
    system = CenterSystem(*unshifted, problem.weights, problem.lam, problem.trend_at(problem.X), devices)
    return CenterPrior.of(system, k._embed(probes))


def fit_iteratively(
    problem: Problem, centers: Tree, probes: Tree, tol: float | None, devices: Devices
) -> Fitted:
    """Returns the fit under the squared loss. It has no posterior."""
    (Y, first_offsets), tolerances = problem.centred(), iterative_tolerances(tol, problem.y.dtype)
    system, prior = equations(problem, centers, probes, devices)
    frozen, units = lax.stop_gradient((system, column_sizes(Y)))
    if problem.given_weights is None:  # equal masses save a pass over the rows
        masses = jnp.full(system.size, frozen.weights.sum() / system.size)
    else:
        masses = frozen.masses(frozen.nearest(), frozen.weights)
    preconditioner = CenterPreconditioner.of(frozen, prior, masses)
    targets = lax.stop_gradient(Y) / units
    end = least_squares_cg(
        frozen,
        preconditioner.solve,
        frozen.centred(targets),
        _target_sum_of_squares(frozen, masses, targets),
        *tolerances,
    )

    def inverse_jacobian(_: jax.Array, inputs: Tree) -> Callable[[jax.Array], jax.Array]:
        def checked(_: Callable, B: jax.Array) -> jax.Array:
            X, size = solved(inputs[0], inputs[1].solve, B, *tolerances)
            return jnp.where(size <= tolerances[1], X, jnp.nan)

        return lambda B: lax.custom_linear_solve(inputs[0].times, B, checked, symmetric=True)

    def conditions(alpha: jax.Array, inputs: Tree) -> jax.Array:
        return -inputs[0].residual(alpha, inputs[2])

    alpha = implicit_root(conditions, inverse_jacobian, end.alpha * units, (system, preconditioner, Y))
    errors = Y - system.values(alpha)
    offsets = system.offsets(errors)
    drift = frozen.centred(lax.stop_gradient(errors) / units) - end.errors
    resolved = _resolves(frozen, preconditioner, end, targets, drift, tolerances[1])
    info = Info.of(end.size, tolerances[1], end.steps)._requiring(resolved)
    return Fitted(centers, alpha, first_offsets + offsets, None, info._replace(jitter=system.shift.mean()))


def _capped_weights(weights: jax.Array) -> jax.Array:
    """Returns the weights, capped at their geometric mean."""
    logs = jnp.log(jnp.where(weights != 0, weights, 1))
    return jnp.minimum(weights, jnp.exp(jnp.mean(logs, where=weights != 0)))


def _target_sum_of_squares(system: CenterSystem, masses: jax.Array, Y: jax.Array) -> jax.Array:
    """Returns the Σ w y² to which a squared error is compared.

    A constant offset in y counts little. The weights are scaled down to those of the most lightly weighted region,
    whose errors would otherwise go unnoticed.
    """
    weights = _capped_weights(system.weights)[:, None]
    mean = jnp.sum(weights * Y, axis=0, keepdims=True) / weights.sum()
    share = jnp.minimum(1, system.size * lightest(masses + system.lam / system.sizes()) / weights.sum())
    return share * jnp.sum(weights * ((Y - mean) ** 2 + (mean / 30) ** 2), axis=0)


def _resolves(
    system: CenterSystem,
    preconditioner: CenterPreconditioner,
    end: LeastSquaresState,
    Y: jax.Array,
    drift: jax.Array,
    limit: float,
) -> jax.Array:
    """Returns whether the jitter, and the rounding of coefficients that cancel, move f little relative to its spread.

    `drift` is the rounding error that has built up in the residuals that CG updates at each step.
    """
    f = Y - end.errors
    spread = spread_of(f)
    room = max(limit, ERROR_LIMIT) * spread - jnp.maximum(
        system.rounding(end.alpha), jnp.abs(drift).max(axis=0)
    )
    if Y.itemsize == 8:  # in float64, the jitter is part of the model and not an error
        return jnp.all(room >= 0)
    # The penalty that the jitter adds is at least four times Σ w δf² for its first-order effect δf. Only if that
    # bound is too loose does the solve for the effect itself take any steps.
    jitter_gradient = system.lam * system.shift[:, None] * end.alpha
    bound = jnp.sqrt(inner(end.alpha, jitter_gradient) / _capped_weights(system.weights).sum()) / 2
    bounded = jnp.all(HIGHER_ORDERS * bound <= room)
    aim = jnp.where(bounded, jnp.inf, 3e-2).astype(Y.dtype)
    moved = system.prior().times(solved(system, preconditioner.solve, jitter_gradient, aim, aim)[0])
    moved -= moved.mean(axis=0, keepdims=True) * int(system.trend is not None)
    return bounded | jnp.all(HIGHER_ORDERS * jnp.quantile(jnp.abs(moved), 0.9, axis=0) <= room)


class IterativeSpan(Span):
    """The span of the centres for the iterative method. The coefficients are α, and any intercept as a last row."""

    system: CenterSystem
    prior: CenterPrior
    nearest: jax.Array  # the index of each row's nearest centre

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
        """Returns one preconditioner for all classes, in which each centre has its nearest rows' curvature."""
        masses = self.system.masses(self.nearest, curvature.diagonal().mean(axis=1))
        rough = CenterPreconditioner.of(self.system, self.prior, masses)
        if not self.intercept:
            return rough.solve
        # This is the α that best imitates an intercept.
        level = rough.second.solve(jnp.ones_like(masses)[:, None])

        def bordered(V: jax.Array) -> jax.Array:
            offsets = (V[-1] - jnp.sum(level * V[:-1], axis=0)) / (rough.ridge * level.sum())
            return self._joined(rough.solve(V[:-1]) - level * offsets[None], offsets)

        return bordered

    def solve(self, curvature: Curvature, rhs: jax.Array, tol: jax.Array | float) -> Pair:
        step, rough = _NewtonStep(self, curvature), self._preconditioner(curvature)
        aim = jnp.maximum(tol, iterative_tolerances(None, rhs.dtype)[0] / 10)
        return solved(
            step, lambda V: curvature.centred(rough(V)), curvature.centred(rhs), aim, aim, coupled=True
        )


@span_resolves.register
def _(span: IterativeSpan, coefficients: jax.Array, curvature: Curvature, margin: float = 1) -> jax.Array:
    system, (alpha, offsets) = span.system, span.expand(coefficients)
    f, error = span._at_centers(coefficients), system.rounding(alpha)
    if f.itemsize < 8:  # in float64, the jitter is part of the model and not an error
        jitter_gradient = span._joined(span.lam * system.shift[:, None] * alpha, jnp.zeros_like(offsets))
        moved = jnp.abs(span._at_centers(span.solve(curvature, jitter_gradient, 3e-2)[0]))
        error += HIGHER_ORDERS * jnp.quantile(moved, 0.9, axis=0)
    spread = spread_of(f)
    counted = all_rows_count(system.weights, system.size, span.lam / system.sizes().max())
    return counted & jnp.all(margin * error <= ERROR_LIMIT / 3 * spread)


@span_tolerances.register
def _(span: IterativeSpan, aim: float, limit: float) -> tuple[float, float]:
    own = iterative_tolerances(span.tol, span.lam.dtype)
    return own if span.tol else (max(aim, own[0]), max(limit, own[1]))


class _NewtonStep(NamedTuple):
    """The normal equations of one Newton step, in the form that `least_squares_cg` takes."""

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
