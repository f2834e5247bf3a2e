"""Student's t, the one loss that is not convex, and what Newton's method and Laplace's approximation need for it.

Its curvature is negative at far residuals. A Newton step takes those as zero, so it is still weighted least squares and
still descends.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import nan_unless
from jaxkern._base.pytree import Tree
from jaxkern._host.parameters import positive
from jaxkern._linalg.curvature import Curvature, root_above
from jaxkern._losses.base import Loss
from jaxkern._losses.newton import first_point, inverse_of_true_hessian, size_of_targets
from jaxkern._losses.smooth import log_rising
from jaxkern._losses.terms import Terms, terms_of
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Span, hessian_times, inverse_hessian

# A step of the warm-up need only find roughly which rows are outliers, so its solve is loose.
_WARM_UP_TOLERANCE = 1e-2
_FAR = 1e8  # past this, 1 + r² rounds to r², whose powers could overflow float32
_MAX_CG_STEPS = 200  # a generous cap for the correction to a gradient, which usually takes under ten


class StudentT(Loss, built_in=True):
    """−log of Student's t density of y − f, for noise with heavy tails. A wild target has next to no effect.

    It is not convex. A fit finds the local minimum that it reaches by lowering the scale gradually, from the targets'
    spread. `tune` learns both parameters, and keeps df at 2 or more unless you bound it.

    Args:
        df: the degrees of freedom, one positive number. With 1 the noise is Cauchy's, and with many it is Gaussian.
        scale: one positive number, in the units of y.

    Raises:
        ValueError: for a parameter that is not one positive number.

    >>> x = np.linspace(0.0, 1.0, 9)
    >>> model = jk.fit(jk.RBF(), x, np.where(x == 0.5, 100.0, x), loss=jk.StudentT(scale=0.05))
    >>> print(f"{model([0.5])[0]:.1f}")
    0.5
    """

    df: jax.Array = positive(4.0, shape="scalar")
    scale: jax.Array = positive(1.0, shape="scalar")
    is_likelihood = _of_residual = True

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        normaliser = jnp.log(self.scale * jnp.sqrt(jnp.pi * self.df)) - log_rising(self.df / 2, 0.5)
        r = (y - f) / (self.scale * jnp.sqrt(self.df))
        near, far = jnp.log1p(jnp.clip(r, -_FAR, _FAR) ** 2) / 2, jnp.log(jnp.maximum(jnp.abs(r) / _FAR, 1))
        return normaliser + (self.df + 1) * (near + far)


class _StudentTerms(Terms):
    loss: StudentT

    def information(self, F: jax.Array) -> Curvature:
        """This is Fisher's information, the curvature's mean over the noise, which is positive."""
        df, scale = self.loss.df, self.loss.scale
        return Curvature(root_above(self.weighted(jnp.full_like(F, (df + 1) / (df + 3))), 0) / scale)


@terms_of.register
def _(loss: StudentT, problem: Problem) -> Terms:
    return _StudentTerms.of(loss, problem)


@first_point.register
def _(terms: _StudentTerms, span: Span) -> Tree:
    """Takes a step of reweighted least squares at each of a halving series of scales.

    At the true scale, most rows would look like outliers from a constant, and the fit would stay near it.
    """

    def step(state: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
        coefficients, scale = state
        wider, F, df = (
            terms._replace(loss=terms.loss._replace(scale=scale)),
            span.values(coefficients),
            terms.loss.df,
        )
        weights = terms.weighted((df + 1) / (df + jnp.clip((terms.Y - F) / scale, -_FAR, _FAR) ** 2))
        rhs = jax.tree.map(jnp.negative, span.conditions(coefficients, wider.slopes(F)))
        change, _ = span.solve(Curvature(jnp.sqrt(weights) / scale), rhs, _WARM_UP_TOLERANCE)
        return jax.tree.map(jnp.add, coefficients, change), scale / 2

    start = first_point.dispatch(Terms)(terms, span), jnp.nan_to_num(size_of_targets(terms), posinf=0)
    # The second test ends the loop if the scale is invalid, which the fit then reports.
    end = lax.while_loop(lambda state: (state[1] > terms.loss.scale) & (terms.loss.scale > 0), step, start)
    return end[0]


@inverse_of_true_hessian.register
def _(terms: _StudentTerms, span: Span, F: jax.Array, tol: float) -> Callable[[Tree], Tree]:
    """Corrects the inverse for the negative curvature N², by Woodbury's identity.

    With C the covariance under the positive curvature alone, I − N C N is positive definite at a minimum.
    """
    curvature = terms.curvature(F)
    N, zero = root_above(terms.weighted(-terms._second(F)), 0), span.constant(jnp.zeros_like(F[0]))
    convex = inverse_hessian(span, curvature, tol)

    def into(u: jax.Array) -> Tree:
        return span.conditions(zero, N * u)

    def out(coefficients: Tree) -> jax.Array:
        return N * span.values(coefficients)

    def hessian(v: Tree) -> Tree:
        return jax.tree.map(jnp.subtract, hessian_times(span, curvature, v), into(out(v)))

    def transposed(fn: Callable, like: Tree) -> Callable:
        return lambda v: jax.linear_transpose(fn, like)(v)[0]

    forwards = partial(_corrected, convex, into, out, 10 * tol)
    backwards = partial(
        _corrected, transposed(convex, zero), transposed(out, zero), transposed(into, F), 10 * tol
    )
    return lambda rhs: lax.custom_linear_solve(
        hessian, rhs, lambda _, b: forwards(b), lambda _, b: backwards(b)
    )


class _Correction(NamedTuple):
    solution: Tree
    source: Tree  # the right-hand side of the next solve
    residual: jax.Array
    direction: jax.Array
    goal: jax.Array  # for the residual's squared norm
    steps: jax.Array


def _corrected(solve: Callable, into: Callable, out: Callable, tol: float, rhs: Tree) -> Tree:
    """Returns solve(rhs + into(u)), where u = out(that), by conjugate gradients on u. It is NaN if they fail.

    The first step only solves for `rhs`. So `solve`, which is slow to compile, appears in the program once.
    """

    def step(old: _Correction) -> _Correction:
        solved, is_first = solve(old.source), old.steps == 0
        image, before = old.direction - out(solved), jnp.sum(old.residual**2)
        length = jnp.where(is_first, 1, before / jnp.sum(old.direction * image))
        residual = old.residual - length * image
        after = jnp.sum(residual**2)
        direction = residual + jnp.where(is_first, 0, after / before) * old.direction
        solution = jax.tree.map(lambda total, part: total + length * part, old.solution, solved)
        goal = jnp.where(is_first, tol**2 * after, old.goal)
        return _Correction(solution, into(direction), residual, direction, goal, old.steps + 1)

    def is_unfinished(state: _Correction) -> jax.Array:
        return jnp.sum(state.residual**2) > state.goal

    nothing = jax.tree.map(jnp.zeros_like, rhs)
    zeros = jnp.zeros_like(out(nothing))
    start = _Correction(nothing, rhs, zeros, zeros, jnp.full((), -1, zeros.dtype), jnp.int32(0))
    end = lax.while_loop(lambda state: is_unfinished(state) & (state.steps < _MAX_CG_STEPS), step, start)
    return jax.tree.map(partial(nan_unless, ~is_unfinished(end)), end.solution)
