"""Computes a model's uncertainty: variances, samples, leave-one-out values and averaged class probabilities."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jax.scipy.special import ndtr

from jaxkern._base.info import nan_unless
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.tiles import map_rows, query_tile, split
from jaxkern._fitting.choice import Storage, choose_solver
from jaxkern._host.compiling import compiled
from jaxkern._linalg.eigen import symmetric_root
from jaxkern._losses.base import Loss
from jaxkern._losses.laplace import for_each_class, gaussian_problems
from jaxkern._losses.terms import terms_of
from jaxkern._solvers.base import Fitted, Posterior, Solver, by_class_process, with_centers
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.exact import MaskedRows
from jaxkern._solvers.nystrom_direct import NystromPosterior, completed
from jaxkern._solvers.problem import Problem, Process


class LeaveOneOut(NamedTuple):
    """For each training row, what the model fitted without that row gives there."""

    mean: jax.Array
    variance: jax.Array  # the variance of f + b, without the noise


def for_each_target(variances: jax.Array, scales: jax.Array | None) -> jax.Array:
    """Returns shared variances, (m,), in the units of each of t targets, (m, t), if those have scales."""
    return variances if scales is None else variances[:, None] * scales[None] ** 2


def between_targets(covariance: jax.Array, scales: jax.Array | None) -> jax.Array:
    """Returns a shared covariance, (m, m), as that of t independent targets, (m, t, m, t), if those have scales."""
    return covariance if scales is None else covariance[:, None, :, None] * jnp.diag(scales**2)[None, :, None]


def _not_negative(variance: jax.Array) -> jax.Array:
    return jnp.where(variance < 0, 0, variance)


@partial(compiled, static_argnums=3)
def variance(process: Process, posterior: Posterior, Z: Tree, centers: int) -> jax.Array:
    return _not_negative(posterior.variances(process, Z, centers))


@compiled
def covariance(process: Process, posterior: Posterior, Z: Tree) -> jax.Array:
    C = posterior.covariance(process, Z)
    index = jnp.arange(len(C))
    return ((C + C.T) / 2).at[index, index].set(_not_negative(jnp.diagonal(C)))


@partial(compiled, static_argnums=(3, 4))
def blocks(process: Process, posterior: Posterior, Z: Tree, centers: int, size: int) -> jax.Array:
    """Returns the blocks on the covariance's diagonal, for consecutive groups of `size` rows."""

    def tile(groups: Tree) -> jax.Array:
        count = row_count(groups)
        C = covariance(
            process, posterior, jax.tree.map(lambda leaf: leaf.reshape(count * size, *leaf.shape[2:]), groups)
        )
        return jnp.diagonal(C.reshape(count, size, count, size), axis1=0, axis2=2).transpose(2, 0, 1)

    return map_rows(tile, split(Z, size), max(min(query_tile(centers), 1024) // size, 1))


@partial(compiled, static_argnums=3)
def sample(
    key: jax.Array, mean: jax.Array, covariance: jax.Array, count: int, scales: jax.Array | None
) -> jax.Array:
    noise = jax.random.normal(key, (count, *mean.shape), mean.dtype)
    noise = noise if scales is None else noise * scales[None, None]
    draws = matmul(jnp.moveaxis(noise, 1, -1), symmetric_root(covariance))
    return mean[None] + jnp.moveaxis(draws, -1, 1)


@compiled
def leave_one_out(problem: Problem, posterior: Posterior, fitted: Fitted) -> LeaveOneOut:
    process, masked = problem.process, problem.masked_differentiably()
    alpha = fitted.alpha.reshape(len(fitted.alpha), -1)
    fitted = fitted._replace(alpha=alpha, offsets=fitted.offsets.reshape(-1, alpha.shape[1]))
    errors, variances = posterior.leave_one_out(masked, fitted)
    mean = masked.Y - errors
    if problem.is_weighted:
        # A masked row is already left out. If it is not finite, it takes another row's values.
        finite = [
            jnp.isfinite(leaf).reshape(problem.size, -1).all(axis=1) for leaf in jax.tree.leaves(problem.X)
        ]
        Z = problem._replace(given_weights=jnp.stack(finite).all(axis=0).astype(mean.dtype)).masked().X
        values = fitted.values(process, Z)
        found = jnp.column_stack([values, variance(process, posterior, Z, len(fitted.alpha))])
        if rows := MaskedRows.of(masked):
            found = rows.add_term(found, _without_own_row, posterior, masked, values)
        active = problem.weights != 0
        mean = jnp.where(active[:, None], mean, found[:, :-1])
        variances = jnp.where(active, variances, found[:, -1])
    return LeaveOneOut(mean.reshape(problem.y.shape), _not_negative(variances))


def _without_own_row(
    precisions: jax.Array, posterior: Posterior, problem: Problem, values: jax.Array
) -> jax.Array:
    """Returns how leaving out a masked row changes its value and variance, as its weight rises from zero."""
    posterior = completed(posterior)
    if isinstance(posterior, NystromPosterior):
        # A row cannot lower the variance that lies outside the centres' span.
        spreads = posterior.variances_in_span(problem)[:, None]
    else:
        spreads = posterior.variances(problem.process, problem.X, problem.size)[:, None]
    leverage = precisions[:, None] * spreads
    return leverage / (1 - leverage) * jnp.hstack([values - problem.Y, spreads])


# Laplace's approximation. Under the prior K/λ, its covariance is that of a least-squares fit whose weights are the
# loss's curvature, divided by λ. A softmax couples its classes, so there each row is observed once for each class.


class Gaussian(NamedTuple):
    """A least-squares problem, of which only the uncertainty matters."""

    problem: Problem
    solver: Solver
    classes: int  # how many classes it couples, or 0

    def queries(self, process: Process, Z: Tree) -> tuple[Process, Tree]:
        if not self.classes:
            return process, Z
        return by_class_process(process), for_each_class(Z, self.classes, self.problem.lam)


def gaussians(problem: Problem, loss: Loss, solver: Solver, fitted: Fitted) -> list[Gaussian]:
    """Returns a `Gaussian` for each output of a masked problem, or a single one if the loss couples them."""
    parts, classes, centers = _laplace_problems(problem, loss, fitted), loss._coupled_classes, fitted.centers
    if classes == 1:
        return [Gaussian(one, with_centers(solver, centers), 0) for one in parts]
    solver = choose_solver(None, parts[0], Storage()) if isinstance(solver, Cholesky) else solver
    solver = with_centers(solver, for_each_class(centers, classes, problem.lam))
    return [Gaussian(parts[0], solver, classes)]


@compiled
def _laplace_problems(problem: Problem, loss: Loss, fitted: Fitted) -> list[Problem]:
    terms, f = terms_of(loss, problem), fitted._replace(alpha=fitted.alpha.reshape(len(fitted.alpha), -1))
    return gaussian_problems(terms, f.f_at_rows(problem) + (f.offsets.ravel() - terms.centre)[None], problem)


@compiled
def posterior_of(problem: Problem, solver: Solver) -> tuple[Posterior, jax.Array]:
    """Returns the posterior, and the factor on its variances, which is NaN if the solve failed."""
    # Any targets serve to test the solve, as long as they are not zero.
    problem = problem._replace(y=lax.stop_gradient(_smooth_targets(problem)))
    fitted = solver.solve(problem)
    assert fitted.posterior is not None
    return completed(fitted.posterior), nan_unless(fitted.info.ok, 1 / problem.lam)


@compiled
def cavities(
    problem: Problem, loss: Loss, fitted: Fitted, parts: list[tuple[Problem, Solver]]
) -> LeaveOneOut:
    """Returns Laplace's leave-one-out values, (n, t). Without a row, f moves by its variance times that row's pull."""

    def left_out(gaussian: Problem, solver: Solver) -> jax.Array:
        gaussian = gaussian._replace(y=lax.stop_gradient(_smooth_targets(gaussian)))
        solved = solver.solve(gaussian)
        assert solved.posterior is not None
        return nan_unless(solved.info.ok, solved.posterior.leave_one_out(gaussian, solved)[1]) / gaussian.lam

    spreads = _not_negative(jnp.stack([left_out(*part) for part in parts], axis=1))
    terms = terms_of(loss, problem)
    fitted = fitted._replace(
        alpha=fitted.alpha.reshape(len(fitted.alpha), -1), offsets=fitted.offsets.reshape(1, -1)
    )
    f = fitted.f_at_rows(problem)
    pulls = terms.slopes(f + (fitted.offsets - terms.centre[None]))
    return LeaveOneOut(f + problem.trend.values(problem.X, fitted.offsets) + spreads * pulls, spreads)


def _smooth_targets(problem: Problem) -> jax.Array:
    k, rows = problem.kernel, problem.kernel._embed(problem.X)
    return k._block(rows, jax.tree.map(lambda leaf: leaf[:1], rows))[:, 0]


# Class probabilities, averaged over the posterior.

# This trades time for accuracy. Half are mirror images, and Sobol points are balanced only in powers of two.
_SOFTMAX_DRAWS = 4096


@compiled
def averaged_logistic(mean: jax.Array, variance: jax.Array) -> jax.Array:
    """Returns both classes' probabilities, (…, 2), averaged over a normal f to about 10⁻⁷.

    Each is the chance that ±f exceeds a logistic variable. The quadrature runs over the narrower of the two.
    """
    spread = jnp.sqrt(jnp.maximum(variance, 1e-30))[..., None, None]
    mean = jnp.stack([-mean, mean], axis=-1)[..., None]
    nodes = jnp.linspace(-1, 1, 97, dtype=mean.dtype).reshape(*[1] * (mean.ndim - 1), -1)
    normal, wide = 8 * nodes, 24 * nodes
    over_f = jnp.sum(jax.nn.softmax(-(normal**2) / 2) * jax.nn.sigmoid(mean + spread * normal), axis=-1)
    density = jax.nn.softmax(jax.nn.log_sigmoid(wide) + jax.nn.log_sigmoid(-wide))
    over_logistic = jnp.sum(density * ndtr((mean + wide) / jnp.maximum(spread, 1)), axis=-1)
    return jnp.where(spread[..., 0] < 2, over_f, over_logistic)


@compiled
def averaged_softmax(mean: jax.Array, covariance: jax.Array) -> jax.Array:
    """Returns the softmax averaged over a normal f, to about 10⁻³, by fixed quasi-random draws.

    The mean is (m, classes), and the covariance is (m, classes, classes).
    """
    return _over_draws(lambda f: jax.nn.softmax(f).mean(axis=0), mean, covariance)


@compiled
def log_softmax_of(signs: jax.Array, counts: jax.Array, mean: jax.Array, covariance: jax.Array) -> jax.Array:
    """Returns the log probability, (m, 1), of `counts` labels of the class whose sign is positive, as above."""

    def one(f: jax.Array, signs: jax.Array, count: jax.Array) -> jax.Array:
        logs = jnp.sum(jnp.where(signs[None] > 0, jax.nn.log_softmax(f), 0), axis=1, keepdims=True)
        return jax.nn.logsumexp(count[None] * logs, axis=0) - jnp.log(jnp.asarray(len(f), f.dtype))

    return _over_draws(one, mean, covariance, signs, jnp.broadcast_to(counts, (len(mean), 1)))


def _over_draws(
    fn: Callable[..., jax.Array], mean: jax.Array, covariance: jax.Array, *others: jax.Array
) -> jax.Array:
    classes = mean.shape[1]
    half = scipy.special.ndtri(scipy.stats.qmc.Sobol(classes, seed=0).random(_SOFTMAX_DRAWS // 2))
    normal = jnp.asarray(np.vstack([half, -half]), mean.dtype)

    def one(query: tuple[jax.Array, ...]) -> jax.Array:
        margin = 100 * float(jnp.finfo(mean.dtype).eps) * jnp.trace(query[1]) + 1e-30
        root = jnp.linalg.cholesky(query[1] + margin * jnp.eye(classes, dtype=mean.dtype))
        return fn(query[0][None] + matmul(normal, root.T), *query[2:])

    return lax.map(jax.checkpoint(one), (mean, covariance, *others), batch_size=64)
