"""Piecewise linear losses. Most of their dual variables are exactly zero or on a bound."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxkern._base.types import Scalar
from jaxkern._host import reading
from jaxkern._host.points import known
from jaxkern._losses.base import Classifier, Loss, Rule
from jaxkern._losses.dual import DualProblem
from jaxkern._losses.terms import Terms
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Span


class Kinked(Loss, built_in=True):
    """A piecewise linear loss, which is the maximum of a (y − f) − ε |a| over all a between two slopes."""

    _matrices = 0.6, 0.6
    _has_kinks = True

    def _shape(self, y: jax.Array) -> tuple[Scalar, Scalar, Scalar]:
        """Returns ε, the lower slope and the upper slope."""
        raise NotImplementedError

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        epsilon, lower, upper = self._shape(y)
        return jax.nn.relu(y - f - epsilon) * upper - jax.nn.relu(f - y - epsilon) * lower

    def _box(self, terms: Terms, span: Span) -> DualProblem:
        """Returns the dual problem's targets and bounds, for one column of targets."""
        y, C = terms.Y[:, 0], terms.weights / span.lam
        epsilon, lower, upper = self._shape(y)
        target = y if terms.known is None else y - terms.known[:, 0]
        return DualProblem(target, jnp.ones_like(C) * epsilon, C * lower, C * upper)


class Hinge(Classifier, Kinked, built_in=True):
    """max(0, 1 − y f): the support vector machine, with C = 1/λ.

    More than two classes are fitted one against the rest. `lam=0` asks for a hard margin, which is refused unless the
    kernel separates the classes.

    Args:
        classes: how many there are. It is read from concrete labels, so give it only if more than two are traced.

    >>> model = jk.fit(jk.Linear(), [-3.0, -1.0, 1.0, 4.0], [0, 0, 1, 1], lam=0.1, intercept=True, loss=jk.Hinge())
    >>> model.alpha.tolist()
    [0.0, -0.5, 0.5, 0.0]
    """

    def _shape(self, y: jax.Array) -> tuple[Scalar, Scalar, Scalar]:
        return 0.0, jnp.minimum(y, 0), jnp.maximum(y, 0)

    def _rules(self, problem: Problem) -> list[Rule]:
        return super()._rules(problem)[1:]  # all but the one that refuses λ = 0


class EpsilonInsensitive(Kinked, built_in=True):
    """max(0, |y − f| − epsilon): support vector regression, with C = 1/λ.

    Args:
        epsilon: one number, not negative, in the units of y.

    Raises:
        ValueError: for an epsilon that is negative.

    >>> float(jk.EpsilonInsensitive(0.5).evaluate(2.0, 0.0))
    1.5
    """

    epsilon: Scalar = 0.1
    _of_residual = True

    def __post_init__(self) -> None:
        reading.as_parameter(self.epsilon, "epsilon")

    def _shape(self, y: jax.Array) -> tuple[Scalar, Scalar, Scalar]:
        return self.epsilon, -1.0, 1.0

    def _rules(self, problem: Problem) -> list[Rule]:
        return [
            *super()._rules(problem),
            (jnp.greater_equal(self.epsilon, 0), "epsilon must not be negative."),
        ]


class Quantile(Kinked, built_in=True):
    """q (y − f) above f and (1 − q) (f − y) below it, so that about a share q of the targets lie below f.

    Args:
        q: one number, strictly between 0 and 1.

    Raises:
        ValueError: for a q outside that range.

    >>> float(jk.Quantile(0.75).evaluate(2.0, 0.0))
    1.5
    """

    q: Scalar = 0.5
    _of_residual = True

    def __post_init__(self) -> None:
        reading.as_parameter(self.q, "q", zero=False)
        if (q := known(self.q)) is not None and q >= 1:
            raise ValueError(f"q is {float(q):g}, but must lie between 0 and 1.")

    def _shape(self, y: jax.Array) -> tuple[Scalar, Scalar, Scalar]:
        return 0.0, self.q - 1, self.q

    def _rules(self, problem: Problem) -> list[Rule]:
        inside = jnp.greater(self.q, 0) & jnp.less(self.q, 1)
        return [*super()._rules(problem), (inside, "q must lie between 0 and 1.")]
