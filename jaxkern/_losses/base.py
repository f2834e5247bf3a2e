"""What a loss provides, and the squared loss."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxkern._info import FitError, Info
from jaxkern._problem import Problem
from jaxkern._pytree import Pytree, cast_floats, is_traced
from jaxkern._robust import median, winsorised
from jaxkern._solvers.base import Fitted, Solver
from jaxkern._solvers.choice import Storage

Rule = tuple[jax.Array, str]  # whether it holds, and what to say if not


class Loss(Pytree):
    """The L of Σ wᵢ L(yᵢ, f(xᵢ) + b) + (λ/2) ‖f‖². It minimises that sum through a solver."""

    _of_residual: ClassVar[bool] = False  # it depends only on y − f, so y may be centred
    _in_target_units: ClassVar[bool] = False  # f is on y's scale, not a logit's or a logarithm's
    _robust: ClassVar[bool] = False  # it is linear in a large residual, so an outlier's size has no effect
    _has_evidence: ClassVar[bool] = False
    _least_resolved: ClassVar[float] = 1e-4  # the share of a constant's loss below which gains stop mattering

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        """L at each row, for `_targets` Y."""
        raise NotImplementedError

    def _solve(self, problem: Problem, solver: Solver) -> Fitted:
        raise NotImplementedError

    def _fit(self, problem: Problem, solver: Solver) -> Fitted:
        def attempt(problem: Problem, solver: Solver) -> tuple[Fitted, Info]:
            fitted = self._solve(problem, solver)
            return fitted, fitted.info

        fitted, info = solver._with_options(attempt, problem)
        return fitted._replace(info=info)

    def _log_evidence(self, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
        raise NotImplementedError

    def _storage(self, for_likelihood: bool) -> Storage:
        return Storage()

    def _adapt(self, problem: Problem, solver: Solver) -> Self:
        """The loss with what it learns from the targets' form. It refuses shapes and solvers."""
        return self

    def _targets(self, problem: Problem) -> jax.Array:
        """A column for each of the function's outputs."""
        return problem.Y

    def _output_shape(self, problem: Problem) -> tuple[int, ...]:
        return problem.y.shape[1:]

    def _constant(self, Y: jax.Array, share: jax.Array) -> jax.Array:
        """A constant prediction to start from, for each column of centred targets."""
        return jnp.zeros_like(Y[0])

    def _scales(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        """The variance that f may have, and the loss of a constant. Tuning takes its units from them."""
        Y, share = self._centred_targets(problem)[0], problem.share[:, None]
        Y = winsorised(Y, problem.weights != 0) if self._robust else Y
        constant = self._constant(Y, problem.share)[None] + jnp.zeros_like(Y)
        mean = jnp.abs(jnp.sum(share * self._pointwise(Y, constant))) / problem.Y.shape[1]
        variance = jnp.sum(share * Y**2) / Y.shape[1] if self._in_target_units else jnp.ones_like(mean)
        return jnp.where(variance > 0, variance, 1), jnp.where(mean > 0, mean, 0.5)

    def _rules(self, problem: Problem) -> list[Rule]:
        """What a masked problem must satisfy. A rule with an entry a row names the first row that breaks it."""
        return [(problem.lam > 0, f"{type(self).__name__} needs lam above zero.")]

    def _explain(self, info: Info) -> FitError | None:
        """The error for a failure that is the loss's own."""
        return None

    def _predict(self, values: jax.Array) -> jax.Array:
        return values

    def _probabilities(self, values: jax.Array) -> jax.Array:
        raise TypeError(f"{self!r} gives no probabilities. Fit with jk.Logistic() or jk.Softmax(classes).")

    def _centred_targets(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        Y = self._targets(problem)
        centre = (
            median(Y, problem.weights != 0)
            if self._of_residual and problem.intercept
            else jnp.zeros_like(Y[0])
        )
        return Y - centre[None], centre

    def _valid(self, problem: Problem) -> jax.Array:
        return jnp.all(jnp.array([holds.all() for holds, _ in self._rules(problem)], bool))

    def _check(self, problem: Problem) -> None:
        for holds, message in self._rules(problem):
            if not is_traced(holds) and not holds.all():
                wrong = jnp.argwhere(~holds & (problem.weights != 0)[:, None])[0] if holds.ndim == 2 else None
                place = "" if wrong is None else f"y has {problem.Y[tuple(wrong)]:g} in row {wrong[0]}. "
                raise ValueError(place + message)


def storage_of(loss: Loss, *, for_likelihood: bool = False) -> Storage:
    if not isinstance(loss, Loss):
        raise TypeError(f"loss must be a loss such as jk.Squared(), or jk.loss(fn), not {loss!r}.")
    if for_likelihood and not loss._has_evidence:
        raise ValueError(f'{loss!r} has no marginal likelihood. Tune it with objective="validation".')
    return loss._storage(for_likelihood)


def bind_loss(loss: Loss, problem: Problem, solver: Solver) -> Loss:
    if isinstance(loss, Squared):
        return loss
    masked = problem.masked()
    loss = cast_floats(loss, problem.y.dtype)._adapt(problem, solver)
    loss._check(masked)
    return loss


class Squared(Loss):
    """½ (y − f)²: kernel ridge regression, and the mean of a Gaussian process with noise variance λ/w."""

    _of_residual = _in_target_units = _has_evidence = True

    def _pointwise(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return (Y - F) ** 2 / 2

    def _rules(self, problem: Problem) -> list[Rule]:
        return []

    def _centred_targets(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        return problem.centred()

    def _fit(self, problem: Problem, solver: Solver) -> Fitted:
        return solver._ridge(problem)

    def _log_evidence(self, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
        return solver._log_likelihood(problem)


SQUARED = Squared()
