"""Student's t, the one loss that is not convex, and what Newton's method and Laplace's approximation need for it.

Its curvature is negative at far residuals. A Newton step takes those as zero, so it is still weighted least squares and
still descends.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import Tree
from jaxkern._host.parameters import positive
from jaxkern._linalg.cg import conjugate_gradients
from jaxkern._linalg.curvature import Curvature, root_above
from jaxkern._linalg.implicit import relative_residual
from jaxkern._linalg.saddle import transposable_solve
from jaxkern._losses.base import Loss
from jaxkern._losses.newton import first_point, inverse_of_true_hessian, size_of_targets
from jaxkern._losses.smooth import log_rising
from jaxkern._losses.terms import Terms, terms_of
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Span, inverse_hessian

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
    return lax.while_loop(lambda state: (state[1] > terms.loss.scale) & (terms.loss.scale > 0), step, start)[
        0
    ]


@inverse_of_true_hessian.register
def _(terms: _StudentTerms, span: Span, F: jax.Array, tol: float) -> Callable[[Tree], Tree]:
    """Corrects the inverse for the negative curvature N², by Woodbury's identity.

    With C the covariance under the positive curvature alone, I − N C N is positive definite at a minimum.
    """
    convex = inverse_hessian(span, terms.curvature(F), tol)
    N, zero = root_above(terms.weighted(-terms._second(F)), 0), span.constant(jnp.zeros_like(F[0]))

    def response(u: jax.Array) -> Tree:
        return convex(span.conditions(zero, N * u))

    def times(u: jax.Array) -> jax.Array:
        return u - N * span.values(response(u))

    def solve(rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
        found, _ = conjugate_gradients(times, lambda r: r, rhs, 10 * tol, _MAX_CG_STEPS)
        return found.X, relative_residual(found.residual, rhs)

    def apply(rhs: Tree) -> Tree:
        first = convex(rhs)
        return jax.tree.map(
            jnp.add, first, response(transposable_solve(times, solve)(N * span.values(first)))
        )

    return apply
