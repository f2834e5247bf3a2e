"""The objectives that tuning minimises. Each is a pytree, and a function of a position in a `Space`."""

import math
from functools import partial
from types import ModuleType
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxkern._base.info import nan_unless
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._base.reductions import median, winsorised
from jaxkern._host.user_code import UserCode, unbound
from jaxkern._kernels.observed import unobserved
from jaxkern._losses.base import Loss
from jaxkern._losses.minimise import log_likelihood, minimise
from jaxkern._losses.student import StudentT
from jaxkern._losses.terms import Terms
from jaxkern._solvers.base import Solver
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.vecchia import Vecchia
from jaxkern._tuning.information import likelihood_terms, vecchia_terms
from jaxkern._tuning.search import Objective
from jaxkern._tuning.space import Space, in_common_units

_UNIT_LOSS = 0.5  # the squared loss of a residual of 1


class Criterion(Objective):
    """An objective of `tune`. It is a mean over rows and targets, so that one tolerance suits any size of data."""

    space: Space
    loss: Loss
    solver: Solver
    prior: UserCode | None
    extra_lam: jax.Array  # added to λ; zero except when finding what a constant model scores
    tether: (
        jax.Array
    )  # the precision of a Gaussian prior on the position; zero except on a subset of the rows

    def __call__(self, position: jax.Array) -> jax.Array:
        problem = self.space.at(position)
        total = self.over_targets(in_common_units(self._muted(problem))) + log_of_scales(problem)
        return (total + self._penalty(problem, position)) / self.count()

    def over_targets(self, problem: Problem) -> jax.Array:
        """Returns `total` under the problem's likelihood. Targets with weights of their own are taken one by one."""
        criterion = self._replace(loss=problem.likelihood or self.loss)
        if problem.target_weights is None:
            return criterion.total(problem)

        def one(index: jax.Array) -> jax.Array:
            return criterion._for_target(index).total(problem.for_target(index).masked())

        return lax.map(one, jnp.arange(problem.Y.shape[1], dtype=jnp.int32)).sum()

    def _for_target(self, index: jax.Array) -> Self:
        return self

    def _penalty(self, problem: Problem, position: jax.Array) -> jax.Array:
        return self.tether * self.space.squared_distance(
            position.astype(self.tether.dtype)
        ) / 2 - self.log_prior(problem)

    def _muted(self, problem: Problem) -> Problem:
        return problem._replace(lam=problem.lam + self.extra_lam)

    @property
    def has_formula_for_a_constant(self) -> bool:
        return self.loss._is_quadratic and not isinstance(self, Validation)

    def large_lam(self, problem: Problem) -> jax.Array:
        """Returns a λ so large that the kernel explains at most about a thousandth of the targets."""
        variance, typical_loss = scales_of(self.loss, problem.with_capped_weights())
        return 1e3 * self.count() * problem.kernel_scale() * 2 * typical_loss / variance

    def log_prior(self, problem: Problem) -> jax.Array | float:
        return self.prior(unbound(unobserved(problem.kernel)), problem.lam) if self.prior else 0.0

    def total(self, problem: Problem) -> jax.Array:
        raise NotImplementedError

    def unit(self) -> jax.Array:
        """Returns the factor that `reported` needs."""
        return self.count()

    @staticmethod
    def reported(xp: ModuleType, values: Tree, unit: Tree) -> Tree:
        """Converts values of the objective to the units of `Trace.loss`. `xp` is NumPy or `jax.numpy`."""
        return values * unit

    def count(self) -> jax.Array:
        """Returns the number of target values whose weight is not zero."""
        return jnp.maximum(jnp.sum(self.space.start.entry_weights != 0, dtype=self.space.start.lam.dtype), 1)


def log_of_scales(problem: Problem) -> jax.Array | float:
    """Returns what `in_common_units` takes from a negative log density. It is zero unless the targets have holes."""
    if problem.target_scales is None or problem.target_weights is None:
        return 0.0
    return jnp.sum(jnp.where(problem.entry_weights != 0, jnp.log(problem.target_scales)[None], 0))


class Likelihood(Criterion):
    """The negative log marginal likelihood."""

    def total(self, problem: Problem) -> jax.Array:
        value, info = log_likelihood(problem, self.loss, self.solver)
        # Laplace's formula holds only at the optimum, and may be far too high anywhere else.
        return -value if self.loss._is_quadratic else -nan_unless(info.ok, value)


class InformedLikelihood(Likelihood):
    """The Gaussian likelihood under `Cholesky` or `Vecchia`, with its information as its curvature."""

    has_curvature: ClassVar[bool] = True

    def derivatives(self, position: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        space = self.space
        terms = partial(vecchia_terms, self.solver) if isinstance(self.solver, Vecchia) else likelihood_terms
        value, gradient, information = terms(space, space.values(position))

        def outer(position: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            """Has the objective's gradient, and the curvature that the priors and the map to the values add."""
            values = space.values(position)
            flat, penalty = ravel_pytree(values)[0], self._penalty(space.problem_with(values), position)
            return jnp.sum(ravel_pytree(gradient)[0] * flat) + penalty, (flat, penalty)

        def slopes(position: jax.Array) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
            slope, (flat, penalty) = jax.grad(outer, has_aux=True)(position)
            return (slope, flat), (slope, penalty)

        (bend, chain), (slope, penalty) = jax.jacrev(slopes, has_aux=True)(position)
        curvature = matmul(chain.T, matmul(information.astype(chain.dtype), chain))
        curvature += jnp.diag(jnp.maximum(jnp.diagonal(bend), 0))
        return jax.tree.map(
            lambda part: part / self.count().astype(part.dtype), (value + penalty, slope, curvature)
        )


class LeaveOneOut(Criterion):
    """The negative log density of each target, given the others."""

    def total(self, problem: Problem) -> jax.Array:
        fitted, active = minimise(problem, self.loss, self.solver), (problem.weights != 0)[:, None]
        assert fitted.posterior is not None
        errors, variances = fitted.posterior.leave_one_out(problem, fitted)
        variances = jnp.where(
            active, variances[:, None] + problem.lam / jnp.where(active, problem.weights[:, None], 1), 1
        )
        return jnp.sum(jnp.where(active, errors**2 / variances + jnp.log(2 * math.pi * variances), 0)) / 2


class Validation(Criterion):
    """The mean loss on held-out rows. Its arcsinh, nearly a logarithm, is minimised, so the tolerance is relative."""

    held_out: Problem  # masked

    def __call__(self, position: jax.Array) -> jax.Array:
        return jnp.arcsinh(self.over_targets(self._muted(self.space.at(position))) / self.unit())

    def _for_target(self, index: jax.Array) -> Self:
        start, held_out = (rows.for_target(index) for rows in (self.space.start, self.held_out))
        return self._replace(space=self.space._replace(start=start), held_out=held_out)

    def total(self, problem: Problem) -> jax.Array:
        fitted, rows = minimise(problem, self.loss, self.solver), self.held_out
        F = fitted.values(problem.process, rows.X)
        Y = self.loss._targets(rows)
        if problem.target_scales is not None:
            Y, F = (part / problem.target_scales[None] for part in (Y, F))
        mean = jnp.sum(rows.share[:, None] * self._losses(Y, F))
        return jnp.where(fitted.info.ok, mean, jnp.nan)

    def _losses(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        """Returns each row's loss. A constant is taken from an outlier's, so that it does not swamp the others."""
        loss, start = self.loss._values, self.space.start
        if not is_robust(self.loss) or self.loss.is_likelihood:  # Student's t grows only as a logarithm
            return loss(Y, F)
        targets, counted = (
            jnp.concatenate([Y, start.Y]),
            jnp.concatenate([self.held_out.weights, start.weights]) != 0,
        )
        near, middle = (
            winsorised(targets, counted)[: len(Y)],
            median(targets, counted)[None] + jnp.zeros_like(Y),
        )
        # The loss is linear this far from F and the median, so moving a target here changes no difference.
        reach = lax.stop_gradient(10 * (jnp.abs(near - middle) + jnp.abs(F - middle)))
        moved = jnp.clip(Y, middle - reach, middle + reach)
        return jnp.where(near == Y, loss(Y, F), loss(moved, F) - loss(moved, middle) + loss(near, middle))

    @staticmethod
    def reported(xp: ModuleType, values: Tree, unit: Tree) -> Tree:
        return xp.sinh(values) * unit

    def unit(self) -> jax.Array:
        """Returns the loss below which gains stop mattering. For a loss that may be negative, zero is arbitrary."""
        of_a_constant = lax.stop_gradient(scales_of(self.loss, self.space.start.with_capped_weights())[1])
        return of_a_constant * (
            1.0 if self.loss._is_user_defined or isinstance(self.loss, StudentT) else 1e-4
        )


def is_robust(loss: Loss) -> bool:
    """Returns whether the loss grows at most linearly in a large residual, so that an outlier's size hardly matters."""
    return loss._of_residual and not loss._is_quadratic


def scales_of(loss: Loss, problem: Problem) -> tuple[jax.Array, jax.Array]:
    """Returns the variance to expect of f, and the mean loss of a constant model."""
    if (
        loss._is_user_defined and loss.is_likelihood
    ):  # it may lack its normalising term, so its size says nothing
        return jnp.ones_like(problem.lam), jnp.full_like(problem.lam, _UNIT_LOSS)
    Y, share = (
        in_common_units(problem).centred()[0] if loss._is_quadratic else Terms.of(loss, problem).Y,
        problem.share[:, None],
    )
    Y = winsorised(Y, problem.weights != 0) if is_robust(loss) else Y
    constant = loss._start(Y, problem.share)[None] + jnp.zeros_like(Y)
    mean = jnp.abs(jnp.sum(share * loss._values(Y, constant))) / problem.Y.shape[1]
    mean = jnp.full_like(mean, _UNIT_LOSS) if isinstance(loss, StudentT) else mean  # it is free of y's units
    on_targets_scale = loss._of_residual or loss._is_user_defined  # and not on a logit's or a logarithm's
    variance = jnp.sum(share * Y**2) / Y.shape[1] if on_targets_scale else jnp.ones_like(mean)
    return jnp.where(variance > 0, variance, 1), jnp.where(mean > 0, mean, _UNIT_LOSS)
