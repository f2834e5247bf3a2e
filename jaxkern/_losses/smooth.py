"""Losses with a continuous derivative."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxkern import _inputs
from jaxkern._info import FitError, Info
from jaxkern._kernels.user_code import UserCode
from jaxkern._linalg.saddle import Curvature, Pair
from jaxkern._losses import laplace, newton
from jaxkern._losses.base import Loss, Rule
from jaxkern._losses.columns import each_column
from jaxkern._losses.labels import Classifier
from jaxkern._problem import Problem
from jaxkern._solvers.base import Fitted, Solver
from jaxkern._solvers.choice import Storage


class Smooth(Loss):
    """A subclass defines `_pointwise`, entry by entry. Its derivatives come from autodiff."""

    def _slopes(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jax.grad(lambda F: self._pointwise(Y, F).sum())(F)

    def _second(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jax.jvp(lambda F: self._slopes(Y, F), (F,), (jnp.ones_like(F),))[1]

    def _curvature(self, Y: jax.Array, F: jax.Array, weights: jax.Array, floor: Any) -> Curvature:
        return Curvature(jnp.sqrt(weights[:, None] * jnp.maximum(self._second(Y, F), floor)))

    def _storage(self, for_likelihood: bool) -> Storage:
        return Storage(3 if for_likelihood else 1.25)

    def _convex_at(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jnp.array(True)

    def _minimise(self, task: newton.Task, offsets: jax.Array, start: jax.Array | None) -> tuple[Pair, Info]:
        return each_column(
            lambda Y, *first: newton.minimise(task._replace(Y=Y), *first), task.Y, offsets, start
        )

    def _solve(self, problem: Problem, solver: Solver) -> Fitted:
        Y, means = self._centred_targets(problem)
        span = solver._span(problem)
        task = newton.Task(self, span, Y, problem.counted_weights)
        (alpha, offsets), info = self._minimise(task, self._constant(Y, problem.share), solver._guess(Y))
        return Fitted(span.centers, alpha, means + offsets, None, info)

    def _log_volume(
        self, problem: Problem, solver: Solver, Y: jax.Array, F: jax.Array
    ) -> tuple[jax.Array, Info]:
        return laplace.diagonal_volume(problem, solver, problem.counted_weights[:, None] * self._second(Y, F))

    def _log_evidence(self, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
        return solver._with_options(partial(laplace.log_evidence, self), problem)


class Logistic(Classifier, Smooth):
    """log(1 + exp(−y f)), for two classes.

    >>> model = jk.fit(jk.RBF(), [-2.0, 2.0], [0, 1], loss=jk.Logistic())
    >>> model.predict([-1.0, 3.0]).tolist()
    [0, 1]
    """

    _has_evidence = True

    def __init__(self) -> None:
        super().__init__(2)

    def __repr__(self) -> str:
        return "Logistic()"

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jax.nn.softplus(-Y * F)

    def _rules(self, problem: Problem) -> list[Rule]:
        return super()._rules(problem) + self._every_class(problem)

    def _probabilities(self, values: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(jnp.stack([-values, values], axis=-1))

    def _predict(self, values: jax.Array) -> jax.Array:
        return self._label(jnp.argmax(self._probabilities(values), axis=-1))


class Softmax(Classifier, Smooth):
    """log Σ exp(f) − f[y], with a column of f a class. The columns sum to zero.

    >>> model = jk.fit(jk.RBF(), [0.0, 2.0, 4.0], [0, 1, 2], loss=jk.Softmax(3))
    >>> model.predict_proba([3.9]).argmax(axis=1).tolist()
    [2]
    """

    _has_evidence = True

    def __init__(self, classes: int) -> None:
        super().__init__(_inputs.as_count(classes, "classes", least=2))

    @property
    def _binary(self) -> bool:
        return False

    def _storage(self, for_likelihood: bool) -> Storage:
        return Storage(8 if for_likelihood else 2, self.classes or 2)

    def _targets(self, problem: Problem) -> jax.Array:
        return super()._targets(problem._replace(y=jnp.maximum(problem.y, 0)))

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return -jnp.sum(jnp.where(Y > 0, jax.nn.log_softmax(F), 0), axis=1, keepdims=True)

    def _slopes(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        # The true class's p − 1 is minus the others' sum, which does not cancel.
        others = jnp.where(Y > 0, 0, jax.nn.softmax(F))
        return jnp.where(Y > 0, -others.sum(axis=1, keepdims=True), others)

    def _curvature(self, Y: jax.Array, F: jax.Array, weights: jax.Array, floor: Any) -> Curvature:
        shares = (jax.nn.softmax(F) + floor) / (1 + floor * F.shape[1])
        return Curvature(jnp.sqrt(weights[:, None] * shares), shares)

    def _minimise(self, task: newton.Task, offsets: jax.Array, start: jax.Array | None) -> tuple[Pair, Info]:
        found, info = newton.minimise(task, offsets, start)
        return jax.tree.map(lambda part: part - part.mean(axis=-1, keepdims=True), found), info

    def _log_volume(
        self, problem: Problem, solver: Solver, Y: jax.Array, F: jax.Array
    ) -> tuple[jax.Array, Info]:
        return laplace.softmax_volume(problem, solver, F)

    def _rules(self, problem: Problem) -> list[Rule]:
        return super()._rules(problem) + self._every_class(problem)

    def _probabilities(self, values: jax.Array) -> jax.Array:
        return jax.nn.softmax(values)

    def _predict(self, values: jax.Array) -> jax.Array:
        return self._label(jnp.argmax(self._probabilities(values), axis=-1))


class SquaredHinge(Classifier, Smooth):
    """max(0, 1 − y f)². `classes` is as for `Hinge`."""

    def __init__(self, classes: int | None = None) -> None:
        super().__init__(classes)

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jax.nn.relu(1 - Y * F) ** 2


class Huber(Smooth):
    """r²/2 where |r| = |y − f| is at most delta, and delta (|r| − delta/2) beyond, so outliers count less."""

    delta: jax.Array
    _of_residual = _in_target_units = _robust = True

    def __init__(self, delta: Any = 1.0) -> None:
        self._set(delta=_inputs.as_parameter(delta, "delta", zero=False))

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        size = jnp.abs(Y - F)
        return jnp.where(size <= self.delta, (Y - F) ** 2 / 2, self.delta * (size - self.delta / 2))

    def _rules(self, problem: Problem) -> list[Rule]:
        return [*super()._rules(problem), (self.delta > 0, "delta must be positive.")]


class Poisson(Smooth):
    """exp(f) − y f + log y!, for counts. f is the logarithm of the rate, and `predict` gives the rate."""

    _has_evidence = True

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jnp.exp(F) - Y * F + gammaln(Y + 1)

    def _constant(self, Y: jax.Array, share: jax.Array) -> jax.Array:
        return jnp.log(jnp.maximum(jnp.sum(share[:, None] * Y, axis=0), 1e-30))

    def _rules(self, problem: Problem) -> list[Rule]:
        some = jnp.any(problem.Y > 0, axis=0).all() | (not problem.intercept)
        return [
            *super()._rules(problem),
            (problem.Y >= 0, "Counts cannot be negative."),
            (some, "Every count is zero, so no intercept is best. Use intercept=False."),
        ]

    def _predict(self, values: jax.Array) -> jax.Array:
        return jnp.exp(values)


class UserLoss(Smooth):
    _code: UserCode
    _least_resolved = 1.0  # it may be negative
    _in_target_units = True

    def _adapt(self, problem: Problem, solver: Solver) -> Self:
        def finish(value: Any) -> jax.Array:
            if jnp.size(value) != 1:
                raise ValueError(
                    f"A loss must give one number for one y and f, but gave shape {jnp.shape(value)}."
                )
            return jnp.asarray(value, problem.y.dtype).reshape(())

        number = jax.ShapeDtypeStruct((), problem.y.dtype)
        return self._replace(_code=self._code.bind(finish, number, number)[0])

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jax.vmap(jax.vmap(self._code))(Y, F)

    def _convex_at(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        second = self._second(Y, F)
        return jnp.all(second >= -1e-4 * jnp.abs(second).max())

    def _explain(self, info: Info) -> FitError:
        return FitError(
            f"Newton's method found no minimum of {self!r} in {int(info.steps)} steps. The loss must be finite and "
            "convex in f, with a continuous derivative. For a kink, use jk.Hinge, jk.EpsilonInsensitive or "
            "jk.Quantile. Otherwise raise lam, or use float64."
        )

    def __repr__(self) -> str:
        return f"loss({self._code!r})"


def loss(fn: Callable[[Any, Any], Any]) -> Loss:
    """The loss `fn(y, f)` of two numbers. It must be convex in f, with a continuous derivative.

    >>> soft = jk.loss(lambda y, f: jnp.sqrt(1 + (y - f) ** 2))
    >>> bool(jk.fit(jk.RBF(), [0.0, 1.0], [1.0, 50.0], loss=soft).info.ok)
    True
    """
    return UserLoss(UserCode.of(fn))
