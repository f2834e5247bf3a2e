"""Losses with a continuous derivative. Each is its formula, and Newton's method does the rest."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxkern._base.types import Scalar
from jaxkern._host import reading
from jaxkern._host.parameters import positive
from jaxkern._linalg.curvature import Curvature, root_above
from jaxkern._losses.base import Classifier, Loss, Rule
from jaxkern._losses.terms import Terms, terms_of
from jaxkern._solvers.problem import Problem


class Logistic(Classifier, built_in=True):
    """log(1 + exp(−y f)), for two classes labelled 0 and 1, −1 and +1, or by booleans. It takes no arguments.

    >>> model = jk.fit(jk.RBF(), [-2.0, 2.0], [0, 1], loss=jk.Logistic())
    >>> model.predict([-1.0, 3.0]).tolist()
    [0, 1]
    """

    is_likelihood = True
    _curvature_bound = 0.25

    def __init__(self) -> None:
        super().__init__(2)

    def __repr__(self) -> str:
        return "Logistic()"

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        return jax.nn.softplus(-y * f)

    def predict(self, f: jax.Array) -> jax.Array:
        return self._label(jnp.argmax(self._probabilities(f), axis=-1))

    def _probabilities(self, f: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(jnp.stack([-f, f], axis=-1))

    def _rules(self, problem: Problem) -> list[Rule]:
        return super()._rules(problem) + self._every_class(problem)


class SquaredHinge(Classifier, built_in=True):
    """max(0, 1 − y f)². More than two classes are fitted one against the rest.

    Args:
        classes: how many there are. It is read from concrete labels, so give it only if more than two are traced.

    >>> jk.fit(jk.RBF(), [0.0, 2.0, 4.0], [0, 1, 2], loss=jk.SquaredHinge()).predict([2.1]).tolist()
    [1]
    """

    _curvature_bound = 2.0

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        return jax.nn.relu(1 - y * f) ** 2


class Huber(Loss, built_in=True):
    """r²/2 where |r| = |y − f| is at most delta, and delta (|r| − delta/2) beyond, so outliers count less.

    Args:
        delta: one positive number, in the units of y.

    Raises:
        ValueError: for a delta that is not positive.

    >>> float(jk.Huber(1.0).evaluate(10.0, 0.0))
    9.5
    """

    delta: Scalar = 1.0
    _of_residual = True
    _curvature_bound = 1.0

    def __post_init__(self) -> None:
        reading.as_parameter(self.delta, "delta", zero=False)

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        size = jnp.abs(y - f)
        return jnp.where(size <= self.delta, (y - f) ** 2 / 2, self.delta * (size - self.delta / 2))

    def _rules(self, problem: Problem) -> list[Rule]:
        return [*super()._rules(problem), (jnp.greater(self.delta, 0), "delta must be positive.")]


class Counts(Loss, built_in=True):
    """A likelihood for counts, in which f is the logarithm of their mean."""

    is_likelihood = True

    def predict(self, f: jax.Array) -> jax.Array:
        return jnp.exp(f)

    def _start(self, Y: jax.Array, share: jax.Array) -> jax.Array:
        return jnp.log(jnp.maximum(jnp.sum(share[:, None] * Y, axis=0), 1e-30))

    def _rules(self, problem: Problem) -> list[Rule]:
        some = jnp.any(problem.Y > 0, axis=0).all() | (not problem.intercept)
        return [
            *super()._rules(problem),
            (problem.Y >= 0, "Counts cannot be negative."),
            (some, "Every count is zero, so no intercept is best. Use intercept=False."),
        ]


class Poisson(Counts, built_in=True):
    """exp(f) − y f + log y!, for counts y. It takes no arguments. f is the rate's logarithm; `predict` gives the rate.

    >>> model = jk.fit(jk.RBF(), [0.0, 1.0], [7, 7], intercept=True, loss=jk.Poisson())
    >>> print(f"{model.predict([0.5])[0]:.2f}")
    7.00
    """

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        return jnp.exp(f) - y * f + gammaln(y + 1)


def log_rising(a: jax.Array, b: jax.Array | float) -> jax.Array:
    """Returns log Γ(a + b) − log Γ(a). For a large a that would cancel, so Stirling's series is subtracted by terms."""

    def series(x: jax.Array) -> jax.Array:
        return (1 / 12 - (1 / 360 - (1 / x) ** 2 / 1260) * (1 / x) ** 2) / x

    is_large = a > 20  # where the series is good to 10⁻¹²
    large = jnp.where(is_large, a, 20)
    by_series = (
        (large - 0.5) * jnp.log1p(b / large)
        + b * (jnp.log(large + b) - 1)
        + series(large + b)
        - series(large)
    )
    return jnp.where(is_large, by_series, gammaln(a + b) - gammaln(a))


class NegativeBinomial(Counts, built_in=True):
    """−log of the probability of a count y with the mean μ = exp(f) and the variance μ + dispersion · μ².

    It is for counts that scatter more than Poisson's. `predict` gives μ, and `tune` learns the dispersion.

    Args:
        dispersion: one positive number. As it falls to zero, the loss becomes `Poisson`.

    Raises:
        ValueError: for a dispersion that is not one positive number.

    >>> model = jk.fit(jk.RBF(), [0.0, 0.0], [2, 12], intercept=True, loss=jk.NegativeBinomial(0.5))
    >>> print(f"{model.predict([0.0])[0]:.2f}")
    7.00
    """

    dispersion: jax.Array = positive(1.0, shape="scalar")

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        size, log_odds = 1 / self.dispersion, f + jnp.log(self.dispersion)
        ways = log_rising(size, y) - gammaln(y + 1)
        return size * jax.nn.softplus(log_odds) + y * jax.nn.softplus(-log_odds) - ways


class Softmax(Classifier, built_in=True):
    """log Σ exp(f) − f[y], for labels from 0. f has a column for each class, and the columns sum to zero.

    Args:
        classes: how many there are, at least 2.

    Raises:
        ValueError: for a count that is not a whole number, or is below 2.

    >>> model = jk.fit(jk.RBF(), [0.0, 2.0, 4.0], [0, 1, 2], loss=jk.Softmax(3))
    >>> model.predict_proba([3.9]).argmax(axis=1).tolist()
    [2]
    """

    is_likelihood = True
    _matrices = 2, 8
    _curvature_bound = 0.5

    def __init__(self, classes: int) -> None:
        super().__init__(reading.as_count(classes, "classes", least=2))

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        """Here y and f have an entry for each class, and y is positive at the true one."""
        return -jnp.sum(jnp.where(y > 0, jax.nn.log_softmax(f), 0), axis=-1, keepdims=True)

    def predict(self, f: jax.Array) -> jax.Array:
        return self._label(jnp.argmax(self._probabilities(f), axis=-1))

    def _probabilities(self, f: jax.Array) -> jax.Array:
        return jax.nn.softmax(f)

    @property
    def _binary(self) -> bool:
        return False

    @property
    def _coupled_classes(self) -> int:
        return self.classes or 2

    def _targets(self, problem: Problem) -> jax.Array:
        return super()._targets(problem._replace(y=jnp.maximum(problem.y, 0)))

    def _rules(self, problem: Problem) -> list[Rule]:
        return super()._rules(problem) + self._every_class(problem)


class _SoftmaxTerms(Terms):
    def _first(self, F: jax.Array) -> jax.Array:
        # The true class's p − 1 is minus the others' sum, which does not cancel.
        others = jnp.where(self.Y > 0, 0, jax.nn.softmax(self.with_mean(F)))
        return jnp.where(self.Y > 0, -others.sum(axis=1, keepdims=True), others)

    def curvature(self, F: jax.Array, floor: jax.Array | float = 0, negligible: float = 0) -> Curvature:
        shares = (jax.nn.softmax(self.with_mean(F)) + floor) / (1 + floor * F.shape[1])
        return Curvature(root_above(self.weights[:, None] * shares, negligible), shares)


@terms_of.register
def _(loss: Softmax, problem: Problem) -> Terms:
    return _SoftmaxTerms.of(loss, problem)
