"""Posterior draws as functions, by Matheron's rule: a draw from the prior, less the fit to its own noisy values."""

from __future__ import annotations

import math
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import nan_unless
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, Tree, row_count, static
from jaxkern._base.types import Observations
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.variances import Gaussian
from jaxkern._host.compiling import compiled
from jaxkern._host.user_code import UserCode
from jaxkern._inputs.operators import bound_mean, with_operators
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.observed import unobserved
from jaxkern._kernels.waves import waves
from jaxkern._losses.laplace import for_each_class
from jaxkern._solvers.base import Fitted, Solver, by_class_process, with_centers
from jaxkern._solvers.kriging import Kriging
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Predictor, Problem, Process, Trend, class_contrasts

# A prior draw sums this many random Fourier features, and this many draws share one set of them. Both are judgements:
# more features, or fewer draws to a set, make the draws' variance more exact and each call slower.
_WAVES, _DRAWS_PER_SET = 512, 16


class Draws(Pytree):
    """What `Model.sample_functions` returns."""

    _mean: Expansion
    _deviations: Expansion
    _scales: jax.Array | None  # the targets'

    def __call__(self, Z: Observations) -> jax.Array:
        """Returns every draw at m points, (count, m) or (count, m, t). A draw is the same function in every call."""
        axis = -(self._deviations.alpha.ndim - 1)

        def draws(mean: jax.Array, deviations: jax.Array) -> jax.Array:
            return mean[None] + jnp.moveaxis(_scaled(deviations, self._scales), axis, 0)

        return jax.tree.map(draws, self._mean(Z), self._deviations(Z))


class VarianceEstimate(Pytree):
    """What `Model.variance_estimator` returns."""

    _deviations: Expansion
    _scales: jax.Array | None  # the targets'

    def __call__(self, Z: Observations) -> jax.Array:
        """Returns the estimate at m points, shaped as `Model.variance`'s result."""

        def estimate(deviations: jax.Array) -> jax.Array:
            shared = jnp.mean(deviations**2, axis=-(self._deviations.alpha.ndim - 1))
            return shared if self._scales is None else _scaled(shared[..., None], self._scales**2)

        return jax.tree.map(estimate, self._deviations(Z))


def _scaled(values: jax.Array, scales: jax.Array | None) -> jax.Array:
    """Multiplies the last axis by `scales`, if there are any."""
    return values if scales is None else values * jnp.expand_dims(scales, range(values.ndim - 1))


class _PriorDraws(Pytree):
    """Draws from the prior, as a function of one point. Each call regenerates the features, so none are stored."""

    kernel: Kernel
    key_data: jax.Array
    scale: jax.Array
    count: int = static()

    def __call__(self, x: Tree) -> jax.Array:
        A = self.kernel._embed(jax.tree.map(lambda leaf: leaf[None], x))

        def one_set(key: jax.Array) -> jax.Array:
            first, second = jax.random.split(key)
            amplitudes, angles = waves(self.kernel, A, first, _WAVES, stretch=True)
            features = jnp.hstack([amplitudes * jnp.cos(angles), amplitudes * jnp.sin(angles)])
            weights = jax.random.normal(second, (2 * _WAVES, _DRAWS_PER_SET), jnp.float32).astype(
                features.dtype
            )
            return matmul(features, weights)[0]

        keys = jax.random.split(
            jax.random.wrap_key_data(self.key_data, impl="threefry2x32"), -(-self.count // _DRAWS_PER_SET)
        )
        return self.scale / _WAVES**0.5 * lax.map(jax.checkpoint(one_set), keys).ravel()[: self.count]


def with_prior_draws(
    process: Process, points: Tree, scale: jax.Array, key: jax.Array, shape: tuple[int, ...], parts: int
) -> tuple[Trend, jax.Array]:
    """Returns a trend whose mean is the prior's draws, and a key for the noise in each of the `parts` Gaussians."""
    keys, k = jax.random.split(key, parts + 1), process.kernel
    prior = _PriorDraws(unobserved(k), jax.random.bits(keys[0], (2,), jnp.uint32), scale, math.prod(shape))
    mean = bound_mean(UserCode.of(prior), points, scale.dtype)
    return with_operators(process.trend._replace(mean=mean, output=None), k, scale.dtype), keys[1:]


def deviations(
    problem: Problem,
    fitted: Fitted,
    parts: list[Gaussian],
    scale: jax.Array,
    keys: jax.Array,
    shape: tuple[int, ...],
) -> Expansion:
    """Returns posterior draws less their mean, as one expansion with outputs of `shape`, (count,) or (count, t).

    The problem's trend comes from `with_prior_draws`.
    """
    prior = _prior_at_rows(problem, with_centers(parts[0].solver, fitted.centers)).reshape(
        problem.size, shape[0], -1
    )
    columns = jnp.split(prior, len(parts), axis=2)
    found = [
        _correction(*part, values, scale, one) for part, values, one in zip(parts, columns, keys, strict=True)
    ]
    *sides, predictors = zip(*found, strict=True)
    alpha, offsets = (jnp.concatenate(side, axis=-1) for side in sides)
    predictor = fitted.predictor
    if isinstance(predictor, Kriging):  # it does not read α, so each Gaussian needs its own
        predictor = _KrigedDraws(predictors, parts[0].problem.X[1] if parts[0].classes else None, shape[0])
    coefficients = alpha.reshape(-1, *shape), problem.shaped_offsets(offsets, shape)
    return Expansion._of(problem, fitted.centers, *coefficients, predictor)


class _KrigedDraws(Predictor):
    """Joins the Gaussians' predictors. A softmax has one, whose rows are the centres with these loadings."""

    parts: tuple[Predictor, ...]
    loadings: jax.Array | None
    count: int = static()

    def values(self, process: Process, Z: Tree, centers: Tree, alpha: jax.Array) -> jax.Array:
        m, outputs = row_count(Z), alpha.shape[1] // self.count
        if self.loadings is None:
            shape = m, self.count, outputs // len(self.parts)
            found = [one.values(process, Z, centers, alpha).reshape(shape) for one in self.parts]
            return jnp.concatenate(found, axis=2).reshape(m, alpha.shape[1])
        queries, (points, _) = (for_each_class(rows, outputs, alpha) for rows in (Z, centers))
        by_class = self.parts[0].values(by_class_process(process), queries, (points, self.loadings), alpha)
        return by_class.reshape(m, outputs, self.count).swapaxes(1, 2).reshape(m, alpha.shape[1])


@compiled
def _prior_at_rows(problem: Problem, solver: Solver) -> jax.Array:
    """Returns the prior's draws at the rows. For `Nystrom`, they are projected onto the centres' span."""
    draws_at = partial(problem.trend.mean_at, dtype=problem.lam.dtype)
    if not isinstance(solver, Nystrom):
        return cast(jax.Array, draws_at(problem.X))
    centers = solver._choose(problem)
    system = solver._equations(problem._replace(intercept=False), centers)
    return system.values(matmul(system.features.basis.T, cast(jax.Array, draws_at(centers))))


@partial(compiled, static_argnums=2)
def _correction(
    problem: Problem,
    solver: Solver,
    classes: int,
    values: jax.Array,
    scale: jax.Array,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array, Predictor | None]:
    """Returns the α, intercept and predictor that cancel `values`, (rows, count, outputs), plus fresh noise."""
    shape = values.shape[1:]
    if classes:
        mixing = problem.X[1].reshape(-1, classes, classes)
        values = matmul(mixing, values.transpose(0, 2, 1))
    Y, counted = values.reshape(problem.size, -1), problem.weights != 0
    spread = scale * jnp.sqrt(problem.lam) * lax.rsqrt(jnp.where(counted, problem.weights, 1))
    noise = spread[:, None] * jax.random.normal(key, Y.shape, jnp.float32).astype(Y.dtype)
    problem = problem._replace(y=-Y - noise).masked()
    fitted = solver.solve(problem)
    alpha, offsets = fitted.alpha, fitted.offsets
    if classes:
        mixing = fitted.centers[1].reshape(-1, classes, classes)
        alpha = matmul(alpha.reshape(len(mixing), classes, -1).transpose(0, 2, 1), mixing)
        offsets = (
            matmul(class_contrasts(classes, alpha.dtype), offsets).T
            if problem.intercept
            else jnp.zeros(shape, alpha.dtype)
        )
    offsets = nan_unless(fitted.info.ok, offsets.reshape(-1, *shape))
    return alpha.reshape(row_count(alpha), *shape), offsets, fitted.predictor
