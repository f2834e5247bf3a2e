"""What a loss provides, and the squared loss."""

import jax

from jaxkern._info import Info
from jaxkern._problem import Problem
from jaxkern._pytree import Pytree
from jaxkern._solvers.base import Fitted, Solver


class Loss(Pytree):
    """The L of Σ wᵢ L(yᵢ, f(xᵢ) + b) + (λ/2) ‖f‖². It minimises that sum through a solver."""

    def _fit(self, problem: Problem, solver: Solver) -> Fitted:
        raise NotImplementedError

    def _log_evidence(self, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
        raise NotImplementedError

    def _predict(self, values: jax.Array) -> jax.Array:
        return values


class Squared(Loss):
    """½ (y − f)²: kernel ridge regression, and the mean of a Gaussian process with noise variance λ/w."""

    def _fit(self, problem: Problem, solver: Solver) -> Fitted:
        return solver._ridge(problem)

    def _log_evidence(self, problem: Problem, solver: Solver) -> tuple[jax.Array, Info]:
        return solver._log_likelihood(problem)


SQUARED = Squared()
