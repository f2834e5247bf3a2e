"""Where a loss meets a solver: the method that minimises each loss, and the one that gives its likelihood."""

import functools
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.derivatives import for_whole_batch
from jaxkern._base.info import Info
from jaxkern._base.pytree import Tree
from jaxkern._linalg.jitter import with_jitter
from jaxkern._linalg.saddle import Pair
from jaxkern._losses import active_set, laplace, multipliers, newton
from jaxkern._losses.base import Loss, Squared
from jaxkern._losses.kinked import Hinge, Kinked
from jaxkern._losses.smooth import Softmax
from jaxkern._losses.terms import Terms, fit_columns, terms_of
from jaxkern._solvers.base import Fitted, Solver, fallback
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Span, as_dual


@functools.singledispatch
def optimum(loss: Loss, problem: Problem, solver: Solver) -> Fitted:
    """Returns the fit, by the method that is registered for the loss. The default is Newton's method."""
    return newton.fit(terms_of(loss, problem), solver.span(problem, loss._structure))


@optimum.register
def _(loss: Squared, problem: Problem, solver: Solver) -> Fitted:
    return solver.solve(problem)


@optimum.register
def _(loss: Softmax, problem: Problem, solver: Solver) -> Fitted:
    """A function that is common to all classes changes no probability, so it is taken out."""
    fitted = optimum.dispatch(Loss)(loss, problem, solver)
    alpha, offsets = (part - part.mean(axis=-1, keepdims=True) for part in (fitted.alpha, fitted.offsets))
    return fitted._replace(alpha=alpha, offsets=offsets)


@optimum.register
def _(loss: Kinked, problem: Problem, solver: Solver) -> Fitted:
    def column(terms: Terms, span: Span) -> tuple[Pair, Info]:
        # The method of multipliers serves any span. Where α is the dual variable, SMO is faster: see `bench.kinks`.
        box, dual = loss._box(terms, span), as_dual(span)
        return multipliers.minimise(terms, span, box) if dual is None else active_set.minimise(dual, box)

    return fit_columns(column, terms_of(loss, problem), solver.span(problem, loss._structure))


@optimum.register
def _(loss: Hinge, problem: Problem, solver: Solver) -> Fitted:
    """A hard margin, at λ = 0, is solved as a soft one with bounds so large that no α reaches them."""
    hard, eps = problem.lam == 0, float(jnp.finfo(problem.lam.dtype).eps)
    if problem.is_weighted:  # a hard margin holds for every unmasked row
        problem = problem._replace(given_weights=jnp.where(hard, jnp.sign(problem.weights), problem.weights))
    # The first steps of the method of multipliers are as long as the bounds, so it needs smaller bounds.
    least = lax.stop_gradient(problem.kernel_scale()) * (eps if solver._is_exact else 1e-4)
    fitted = optimum.dispatch(Kinked)(loss, problem._replace(lam=jnp.where(hard, least, problem.lam)), solver)
    separated = ~hard | _separates(*lax.stop_gradient((problem, loss._targets(problem), fitted)))
    return fitted._replace(info=fitted.info._requiring(separated))


def _separates(problem: Problem, signs: jax.Array, fitted: Fitted) -> jax.Array:
    F = fitted.values(problem.process, problem.X)
    return jnp.all((signs * F > 0.99) | (problem.weights == 0)[:, None])


def minimise(problem: Problem, loss: Loss, solver: Solver) -> Fitted:
    """Returns the fit of a masked problem. It never raises for a bad value, but reports a failure in `Info`."""

    def attempt(inputs: tuple[Problem, Loss, Solver], lam: jax.Array) -> tuple[Fitted, Info]:
        fitted = _with_fallback(inputs[0]._replace(lam=lam), *inputs[1:])
        return fitted, fitted.info

    problem = _agreed(problem, solver)
    fitted, info = with_jitter(
        solver.jitter, attempt, (problem, loss, solver), problem.lam, problem.kernel_scale
    )
    # All devices hold the same values here, but must also agree on the cotangents, which come from the user's code.
    alpha, offsets = solver._devices.agreed((fitted.alpha, fitted.offsets))
    return fitted._replace(alpha=alpha, offsets=offsets, info=info)


def _with_fallback(problem: Problem, loss: Loss, solver: Solver) -> Fitted:
    """Returns the optimum, by the solver's fallback if the first try fails. The branch is in the compiled program."""
    fitted, other = optimum(loss, problem, solver), fallback(solver, problem, loss._structure)
    if other is None:
        return fitted
    first = fitted.alpha, fitted.offsets, fitted.info

    # Without the checkpoint, the other branch would have to fill in all that this one stores for a gradient.
    @partial(jax.checkpoint, prevent_cse=False)
    def retried() -> Tree:
        second = optimum(loss, problem, other)
        return jax.tree.map(
            partial(jnp.where, fitted.info.ok), first, (second.alpha, second.offsets, second.info)
        )

    alpha, offsets, info = lax.cond(for_whole_batch(fitted.info.ok), lambda: first, retried)
    return fitted._replace(alpha=alpha, offsets=offsets, info=info)


def log_likelihood(problem: Problem, loss: Loss, solver: Solver) -> tuple[jax.Array, Info]:
    """Returns a masked problem's log marginal likelihood: exact for the squared loss, and otherwise Laplace's."""

    def attempt(inputs: tuple[Problem, Loss, Solver], lam: jax.Array) -> tuple[jax.Array, Info]:
        problem, loss, solver = inputs[0]._replace(lam=lam), *inputs[1:]
        if loss._is_quadratic:
            return solver.log_likelihood(problem)
        return laplace.log_likelihood(
            terms_of(loss, problem), _with_fallback(problem, loss, solver), problem, solver
        )

    problem = _agreed(problem, solver)
    return with_jitter(solver.jitter, attempt, (problem, loss, solver), problem.lam, problem.kernel_scale)


def _agreed(problem: Problem, solver: Solver) -> Problem:
    """Returns the problem with the first device's values on all devices. Sharded rows have only one copy anyway."""
    if solver.mesh is None:
        return problem
    names = ["kernel", "trend", "lam"] + ([] if solver._devices.sharded else ["X", "y", "given_weights"])
    return problem._replace(**solver._devices.agreed({name: getattr(problem, name) for name in names}))


def masked_for_likelihood(problem: Problem, loss: Loss) -> Problem:
    """Masks a problem for its likelihood. A Gaussian's has no derivative at a weight of zero, where it tends to −∞."""
    return problem.masked() if loss._is_quadratic else problem.masked_differentiably()
