"""The dense, exact solver."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern import _inputs, _platform
from jaxkern._info import RESIDUAL_LIMIT, Info
from jaxkern._linalg import implicit
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.direct import DirectInverse
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.gaussian import log_density
from jaxkern._linalg.low_rank import low_rank
from jaxkern._linalg.systems import KernelSystem, MatrixSystem, System
from jaxkern._problem import Problem
from jaxkern._pytree import Tree, static
from jaxkern._solvers.base import Fitted, Solver
from jaxkern._solvers.exact import ExactPosterior, exact_ridge, likelihood_constant, scaled_equations
from jaxkern._solvers.spans import RowSpan, Span

_LIKELIHOOD_RESIDUAL = 3e-2  # `Density.resolved` weighs its effect on the value


class Cholesky(Solver):
    """Exact, in n³/3 operations and a little over n²/2 values of memory.

    `jitter` is a number to add to λ, or "auto" for the least on a tenfold ladder that makes the fit `ok`.
    `info.jitter` reports it.

    >>> model = jk.fit(jk.RBF(), [0.0, 0.0], [1.0, 2.0], lam=0.0, solver=jk.Cholesky(jitter="auto"))
    >>> bool(model.info.jitter > 0)
    True
    """

    jitter: float | str = static()

    def __init__(self, jitter: float | str = 0.0) -> None:
        if not (isinstance(jitter, str) and jitter == "auto"):
            _inputs.as_parameter(jitter, 'jitter (a number or "auto")')
            jitter = float(jitter)
        self._set(jitter=jitter)

    def _ridge(self, problem: Problem) -> Fitted:
        def attempt(problem: Problem, jitter: jax.Array) -> tuple[Fitted, Info]:
            fitted = exact_ridge(problem._replace(lam=problem.lam + jitter), _invert, RESIDUAL_LIMIT)
            return fitted, fitted.info

        fitted, info = self._with_jitter(attempt, problem, problem.kernel_scale())
        return fitted._replace(info=info)

    def _log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        def attempt(problem: Problem, jitter: jax.Array) -> tuple[jax.Array, Info]:
            system, Y, trend, _ = scaled_equations(problem._replace(lam=problem.lam + jitter))
            density = log_density(system, Y, trend)
            info = Info.of(implicit.relative_residual(density.residual, Y), _LIKELIHOOD_RESIDUAL)
            return density.value + likelihood_constant(problem), info._requiring(density.resolved(system, Y))

        return self._with_jitter(attempt, problem, problem.kernel_scale())

    def _with_options(
        self, attempt: Callable[[Problem, Solver], tuple[Tree, Info]], problem: Problem
    ) -> tuple[Tree, Info]:
        def shifted(problem: Problem, jitter: jax.Array) -> tuple[Tree, Info]:
            return attempt(problem._replace(lam=problem.lam + jitter), self._replace(jitter=0.0))

        return self._with_jitter(shifted, problem, problem.kernel_scale())

    def _restore(self, essentials: dict[str, jax.Array], problem: Any, model: Any) -> ExactPosterior:
        system = KernelSystem.of(problem.kernel, problem.X, problem.weights, problem.lam + model.info.jitter)
        return ExactPosterior(system, _invert(system), essentials["solved"], problem.intercept)

    def _span(self, problem: Problem, hold: bool = True) -> Span:
        system = KernelSystem.of(problem.kernel, problem.X, jnp.ones_like(problem.weights), problem.lam)
        held = (
            lax.stop_gradient(system).dense().K
            if hold or problem.size <= _platform.plan().whole_rows
            else None
        )
        return RowSpan.of(problem, system, held, self)

    def _preconditioners(self, rows: int, classes: int) -> list[tuple[Callable[[KernelSystem], Any], int]]:
        """A large factor costs a hundred products with K, so a low-rank one gets the first try."""
        exact = cholesky, 20 if classes == 1 else 1000
        if rows <= _platform.plan().whole_rows:
            return [exact]
        rank = max(rows // (8 * classes), 8)
        return [(lambda system: low_rank(system, rank, jax.random.key(0), Devices()), 50 * classes), exact]

    def _solve(self, system: MatrixSystem, Y: jax.Array) -> tuple[jax.Array, Info]:
        def attempt(inputs: tuple[MatrixSystem, jax.Array], jitter: jax.Array) -> tuple[jax.Array, Info]:
            shifted, Y = inputs[0]._replace(shift=inputs[0].shift + jitter), inputs[1]
            inverse = _invert(shifted)
            solution = implicit.solve(shifted, inverse, Y)
            info = Info.of(implicit.relative_residual(solution.residual, Y), RESIDUAL_LIMIT, solution.steps)
            return solution.X, info._requiring(inverse.resolves(shifted))

        return self._with_jitter(attempt, (system, Y), jnp.abs(jnp.diagonal(system.K)).mean())

    def _with_jitter(
        self, attempt: Callable[[Any, jax.Array], tuple[Any, Info]], inputs: Any, scale: jax.Array
    ) -> tuple[Any, Info]:
        if self.jitter == "auto":
            # The search is outside the derivative, where a failed factor would leave NaN in the gradient.
            frozen, scale = lax.stop_gradient((inputs, scale))
            jitter = lax.while_loop(
                lambda jitter: (jitter < scale) & ~attempt(frozen, jitter)[1].ok,
                lambda jitter: jnp.maximum(10 * jitter, 10 * jnp.finfo(scale.dtype).eps * scale),
                jnp.zeros_like(scale),
            )
        else:
            jitter = jnp.asarray(self.jitter, scale.dtype)
        result, info = attempt(inputs, jitter)
        return result, info._replace(jitter=jitter)


def _invert(system: System) -> DirectInverse:
    return DirectInverse(cholesky(system))
