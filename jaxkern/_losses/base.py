"""The interface of a loss, the squared loss, losses made from functions, and the base class of classifiers."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxkern._base.pytree import derived, static
from jaxkern._base.types import Scalar
from jaxkern._host.parameters import Parametrised, is_user_defined
from jaxkern._host.reading import as_count
from jaxkern._host.user_code import TracedMethod, UserCode, one_number
from jaxkern._solvers.base import Structure
from jaxkern._solvers.problem import Problem

Rule = tuple[jax.Array, str]  # whether a requirement holds, and the error message if it does not
ONE_NUMBER = "A loss must give one number for one y and f"


class Loss(Parametrised, built_in=True):
    """The L of Σ wᵢ L(yᵢ, f(xᵢ) + b) + (λ/2) ‖f‖², and a pytree of its parameters.

    To write one, subclass this, declare any parameters as fields, and define `evaluate`. The fields are the
    constructor's arguments: see `positive` and `static`. Gradients reach them. `tune` learns a likelihood's positive
    fields, so L must then include every term that depends on them.

    Attributes:
        is_likelihood: set it if L is −log p(y | f). Then `log_marginal_likelihood` and `tune` use Laplace's
            approximation, under the prior K/λ.

    >>> class Probit(jk.Loss):
    ...     is_likelihood = True
    ...     def evaluate(self, y, f): return -jax.scipy.special.log_ndtr(y * f)
    >>> model = jk.fit(jk.RBF(), [0.0, 3.0], [-1, 1], loss=Probit())
    >>> bool(model([2.5])[0] > 0)
    True
    """

    is_likelihood: ClassVar[bool] = False
    _of_residual: ClassVar[bool] = False  # whether L depends only on y − f, so that y may be centred
    _is_quadratic: ClassVar[bool] = False  # whether one least-squares solve minimises L
    _has_kinks: ClassVar[bool] = False
    _curvature_bound: ClassVar[float | None] = None  # a bound on L″, if one holds for all targets
    _matrices: ClassVar[tuple[float, float]] = 1.25, 3  # how many n × n matrices a fit and a likelihood hold

    def __init_subclass__(cls, built_in: bool = False) -> None:
        super().__init_subclass__(built_in)
        parent = next(base for base in cls.__mro__ if vars(base).get("_is_built_in"))
        if is_user_defined(cls._assembled(), "evaluate") and parent is not Loss:
            raise TypeError(
                f"{cls.__name__} changes the formula on which {parent.__name__}'s methods rest. Subclass jk.Loss."
            )

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        """Returns the loss, computed in JAX operations. It must be convex in f, with a continuous derivative.

        Args:
            y: one target, as it was given but in floats.
            f: the model's value there, with the intercept.

        Returns:
            L(y, f), one number.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define evaluate(self, y, f), giving one number."
        )

    def predict(self, f: jax.Array) -> jax.Array:
        """Turns the model's values into what `Model.predict` returns.

        Args:
            f: the model's values, (m,) or (m, t).

        Returns:
            f itself, unless a subclass makes labels or rates of it.
        """
        return f

    # The library calls the methods below. As defined here, they serve any smooth loss.

    def _bind(self, problem: Problem) -> Self:
        """Returns the loss with what it learns from the targets, such as their labels, and any user code traced."""
        if not is_user_defined(self, "evaluate"):
            return self
        number = jax.ShapeDtypeStruct((), problem.y.dtype)
        finish = one_number(number.dtype, ONE_NUMBER)
        return self._replace(_traced=TracedMethod.trace(self, "evaluate", finish, number, number))

    def _rules(self, problem: Problem) -> list[Rule]:
        """Returns what a masked problem must satisfy. A rule with an entry for each row names the first to fail."""
        return [(problem.lam > 0, f"{type(self).__name__} needs lam above zero.")]

    def _targets(self, problem: Problem) -> jax.Array:
        """Returns the targets as the loss takes them, with a column for each of the function's outputs."""
        return problem.Y

    def _start(self, Y: jax.Array, share: jax.Array) -> jax.Array:
        """Returns a constant prediction to start from, for each column of centred targets."""
        return jnp.zeros_like(Y[0])

    def _probabilities(self, f: jax.Array) -> jax.Array:
        raise TypeError(f"{self!r} gives no probabilities. Fit with jk.Logistic() or jk.Softmax(classes).")

    @property
    def _structure(self) -> Structure:
        """All that a solver is told of this loss."""
        return Structure(self._is_quadratic, self._coupled_classes, self._has_kinks)

    @property
    def _coupled_classes(self) -> int:
        return 1

    @property
    def _is_user_defined(self) -> bool:
        """Whether a user wrote the formula. If so, it may be negative, or not convex after all."""
        return is_user_defined(self, "evaluate")

    def _values(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        """Returns L at each row, where Y comes from `_targets`."""
        if not self._is_user_defined:
            return self.evaluate(Y, F)
        return jnp.vectorize(lambda y, f: self._traced(self, y, f) if self._traced else self.evaluate(y, f))(
            Y, F
        )


def obeys_rules(loss: Loss, problem: Problem) -> jax.Array:
    """Returns whether `check_rules` would pass. It works on traced values."""
    return jnp.all(jnp.array([loss._in_range(), *(holds.all() for holds, _ in loss._rules(problem))], bool))


class FunctionLoss(Loss, built_in=True):
    """The loss that `jk.loss` makes from a user's function."""

    _code: UserCode

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        return self._code.fn(y, f)

    @property
    def _is_user_defined(self) -> bool:
        return True

    def _bind(self, problem: Problem) -> Self:
        number = jax.ShapeDtypeStruct((), problem.y.dtype)
        return self._replace(_code=self._code.bind(one_number(number.dtype, ONE_NUMBER), number, number)[0])

    def _values(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jnp.vectorize(self._code.__call__)(Y, F)

    def __repr__(self) -> str:
        return f"loss({self._code!r})"


def loss(fn: Callable[[jax.Array, jax.Array], Scalar]) -> Loss:
    """Make a loss from a function. For parameters or a likelihood, subclass `Loss` instead.

    Args:
        fn: `fn(y, f)` takes two numbers and gives one, in JAX operations. It must be convex in f, with a
            continuous derivative. Gradients reach the values that it closes over.

    Returns:
        The loss, for `fit` and `tune` with any solver.

    Raises:
        TypeError: if `fn` cannot be called.

    >>> soft = jk.loss(lambda y, f: jnp.sqrt(1 + (y - f) ** 2))
    >>> bool(jk.fit(jk.RBF(), [0.0, 1.0], [1.0, 50.0], loss=soft).info.ok)
    True
    """
    return FunctionLoss(UserCode.of(fn))


class Squared(Loss, built_in=True):
    """½ (y − f)²: kernel ridge regression, and the mean of a Gaussian process with noise variance λ/w.

    It takes no arguments. It is the default loss, and the one under which a model has variances.

    >>> float(jk.Squared().evaluate(3.0, 1.0))
    2.0
    """

    is_likelihood = _of_residual = _is_quadratic = True
    _matrices = 0, 0
    _curvature_bound = 1.0

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        return (y - f) ** 2 / 2

    def _rules(self, problem: Problem) -> list[Rule]:
        return []


SQUARED = Squared()


class Classifier(Loss, built_in=True):
    """A loss on class labels. f has a column for each class, or for two, one that is positive for the second."""

    classes: int | None = static(None)
    _boolean: bool = derived(False, static=True)  # whether the labels came as booleans
    _lowest: jax.Array | None = derived(None)  # the first class's label, 0 or −1

    def __post_init__(self) -> None:
        if self.classes is not None:
            self._set(classes=as_count(self.classes, "classes", least=2))

    def predict(self, f: jax.Array) -> jax.Array:
        return self._label((f > 0).astype(int) if self._binary else jnp.argmax(f, axis=-1))

    @property
    def _binary(self) -> bool:
        return self.classes == 2

    def _bind(self, problem: Problem) -> Self:
        y = problem.masked().y
        return self._replace(_lowest=-(jnp.any(y == -1) & (self.classes == 2)).astype(y.dtype))

    def _targets(self, problem: Problem) -> jax.Array:
        """Returns +1 for a row's class and −1 for the others."""
        Y = problem.Y
        chosen = jnp.equal(Y, 1 if self._binary else jnp.arange(self.classes, dtype=Y.dtype)[None])
        return 2 * chosen.astype(Y.dtype) - 1

    def _rules(self, problem: Problem) -> list[Rule]:
        Y, name, classes = problem.Y, type(self).__name__, self.classes or 2
        if classes == 2:
            holds = (Y == 1) | (self._lowest == Y)
            more = "Softmax" if name == "Logistic" else name
            message = f"Two classes are 0 and 1, −1 and +1, or booleans. For more, use jk.{more}(classes)."
        else:
            holds = (jnp.round(Y) == Y) & (Y >= 0) & (classes > Y)
            message = f"The labels of {classes} classes are the integers from 0 to {classes - 1}."
        return [*super()._rules(problem), (holds, message)]

    def _every_class(self, problem: Problem) -> list[Rule]:
        """Requires a row in every class. A loss that never reaches zero would send a missing one's intercept to −∞."""
        targets = self._targets(problem)
        present = jnp.all(jnp.any(targets > 0, axis=0) & jnp.any(targets < 0, axis=0))
        message = (
            "A class has no rows, so no intercept is best. Give every class a row, or use intercept=False."
        )
        return [(present, message)] if problem.intercept else []

    def _label(self, index: jax.Array) -> jax.Array:
        assert self._lowest is not None
        return index > 0 if self._boolean else jnp.where(index > 0, index, self._lowest.astype(index.dtype))
