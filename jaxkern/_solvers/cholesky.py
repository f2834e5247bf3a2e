"""The dense, exact solver."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.platform import plan
from jaxkern._base.pytree import static
from jaxkern._host import reading
from jaxkern._linalg import implicit
from jaxkern._linalg.curvature import Curvature, softmax_log_determinant
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.gaussian import log_density
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._linalg.systems import System
from jaxkern._solvers.base import Fitted, Solver, Structure, coupled_log_determinant, likelihood_constant
from jaxkern._solvers.exact import exact_ridge, scaled_equations, unweighted_system
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Preconditioner, RowSpan

# The largest relative residual of a likelihood's solve. It is loose, and catches only gross failures, since
# `Density.resolved` tests the residual's effect on the value.
_LIKELIHOOD_RESIDUAL = 3e-2


class Cholesky(Solver):
    """An exact solver, by a Cholesky factorisation of n³/3 operations.

    It holds a little over n²/2 values, or 3n²/2 on a CPU with up to 8,192 rows.

    Args:
        jitter: a number to add to λ, or "auto" to raise it by factors of ten until the fit is `ok`.
            `info.jitter` reports it.

    Raises:
        ValueError: for a jitter that is negative.

    >>> model = jk.fit(jk.RBF(), [0.0, 0.0], [1.0, 2.0], lam=0.0, solver=jk.Cholesky(jitter="auto"))
    >>> bool(model.info.jitter > 0)
    True
    """

    jitter: float | str = static()

    def __init__(self, jitter: float | str = 0.0) -> None:
        if not (isinstance(jitter, str) and jitter == "auto"):
            if type(jitter) is not float or jitter:  # most fits build the default, which needs no check
                reading.as_parameter(jitter, 'jitter (a number or "auto")')
            jitter = float(jitter)
        self._set(jitter=jitter)

    def solve(self, problem: Problem) -> Fitted:
        return exact_ridge(problem, direct_inverse, RESIDUAL_LIMIT)

    def span(self, problem: Problem, structure: Structure) -> RowSpan:
        system, small = unweighted_system(problem), problem.size <= plan().whole_rows
        # With one class the factor is exact but for rounding. Coupled classes get one each, so CG needs more steps.
        factor = Preconditioner(20 if structure.classes == 1 else 1000)
        # A large factor costs about a hundred products with K, so fifty steps with a low-rank one are tried first.
        rough = Preconditioner(50 * structure.classes, max(problem.size // (8 * structure.classes), 8))
        # SMO needs few products, so a large K is not held for a loss with kinks.
        held = lax.stop_gradient(system).dense().K if small or not structure.is_sparse else None
        return RowSpan.of(problem, system, [factor] if small else [rough, factor], held)

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        system, Y, trend, _ = scaled_equations(problem)
        density = log_density(system, Y, trend)
        info = Info.of(implicit.relative_residual(density.residual, Y), _LIKELIHOOD_RESIDUAL)
        return density.value + likelihood_constant(problem), info._requiring(density.resolved(system, Y))


@coupled_log_determinant.register
def _(solver: Cholesky, problem: Problem, curvature: Curvature) -> tuple[jax.Array, Info]:
    value = softmax_log_determinant(unweighted_system(problem).dense().K, curvature.over(problem.lam))
    return value, Info.of(jnp.zeros_like(value), RESIDUAL_LIMIT)._requiring(jnp.isfinite(value))


def direct_inverse(system: System) -> DirectInverse:
    return DirectInverse(cholesky(system))
