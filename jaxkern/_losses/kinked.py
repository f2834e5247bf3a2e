"""Piecewise linear losses. Most α are exactly zero or on a bound."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxkern import _inputs
from jaxkern._info import Info
from jaxkern._linalg.saddle import Pair
from jaxkern._losses import dual
from jaxkern._losses.base import Loss, Rule
from jaxkern._losses.columns import each_column
from jaxkern._losses.labels import Classifier
from jaxkern._losses.smo import Box
from jaxkern._problem import Problem
from jaxkern._pytree import is_traced
from jaxkern._solvers.base import Fitted, Solver
from jaxkern._solvers.choice import Storage
from jaxkern._solvers.nystrom import Nystrom


class Kinked(Loss):
    """The greatest of a (y − f) − ε |a| over the a between two slopes."""

    def _shape(self, Y: jax.Array) -> tuple[Any, Any, Any]:
        """ε and the two slopes."""
        raise NotImplementedError

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        epsilon, lower, upper = self._shape(Y)
        return upper * jax.nn.relu(Y - F - epsilon) - lower * jax.nn.relu(F - Y - epsilon)

    def _storage(self, for_likelihood: bool) -> Storage:
        return Storage(0.6)

    def _adapt(self, problem: Problem, solver: Solver) -> Self:
        if isinstance(solver, Nystrom):
            raise ValueError(
                f"{type(self).__name__} cannot be solved by Nystrom, since its optimum needs every row as a possible "
                "centre. Use jk.CG(), or a smooth loss such as jk.SquaredHinge() or jk.Huber(delta)."
            )
        return super()._adapt(problem, solver)

    def _solve(self, problem: Problem, solver: Solver) -> Fitted:
        Y, means = self._centred_targets(problem)
        span: Any = solver._span(problem, hold=False)
        reach = problem.counted_weights / problem.lam

        def column(Y: jax.Array, _: jax.Array, start: jax.Array | None) -> tuple[Pair, Info]:
            epsilon, lower, upper = self._shape(Y[:, 0])
            return dual.minimise(
                span,
                Box(Y[:, 0], epsilon * jnp.ones_like(reach), lower * reach, upper * reach),
                None if start is None else start[:, 0],
            )

        (alpha, offsets), info = each_column(column, Y, means, solver._guess(Y))
        return Fitted(problem.X, alpha, means + offsets, None, info)


class Hinge(Classifier, Kinked):
    """max(0, 1 − y f): the support vector machine, with C = 1/λ. More classes are fitted one against the rest.

    `classes` is read from the labels if they are concrete. Give it when more than two are traced.

    >>> model = jk.fit(jk.Linear(), [-3.0, -1.0, 1.0, 4.0], [0, 0, 1, 1], lam=0.1, intercept=True, loss=jk.Hinge())
    >>> model.alpha.tolist()
    [0.0, -0.5, 0.5, 0.0]
    """

    def __init__(self, classes: int | None = None) -> None:
        super().__init__(classes)

    def _shape(self, Y: jax.Array) -> tuple[Any, Any, Any]:
        return 0.0, jnp.minimum(Y, 0), jnp.maximum(Y, 0)


class EpsilonInsensitive(Kinked):
    """max(0, |y − f| − epsilon): support vector regression, with C = 1/λ."""

    epsilon: jax.Array
    _of_residual = _in_target_units = _robust = True

    def __init__(self, epsilon: Any = 0.1) -> None:
        self._set(epsilon=_inputs.as_parameter(epsilon, "epsilon"))

    def _shape(self, Y: jax.Array) -> tuple[Any, Any, Any]:
        return self.epsilon, -1.0, 1.0

    def _rules(self, problem: Problem) -> list[Rule]:
        return [*super()._rules(problem), (self.epsilon >= 0, "epsilon must not be negative.")]


class Quantile(Kinked):
    """q (y − f) above f and (1 − q) (f − y) below it, so that about a share q of the targets lie below f."""

    q: jax.Array
    _of_residual = _in_target_units = _robust = True

    def __init__(self, q: Any = 0.5) -> None:
        self._set(q=_inputs.as_parameter(q, "q", zero=False))
        if not is_traced(q) and float(q) >= 1:
            raise ValueError(f"q is {float(q):g}, but must lie between 0 and 1.")

    def _shape(self, Y: jax.Array) -> tuple[Any, Any, Any]:
        return 0.0, self.q - 1, self.q

    def _rules(self, problem: Problem) -> list[Rule]:
        return [*super()._rules(problem), ((self.q > 0) & (self.q < 1), "q must lie between 0 and 1.")]
