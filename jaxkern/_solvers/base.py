"""What a solver provides."""

from typing import NamedTuple

import jax

from jaxkern._info import Info
from jaxkern._kernels.base import Kernel
from jaxkern._problem import Problem
from jaxkern._pytree import Pytree, Tree


class Posterior(Pytree):
    """What a fit keeps in order to give variances."""

    def explained(self, kernel: Kernel, Z: Tree, full: bool) -> jax.Array:
        """Prior less posterior covariance at embedded rows Z, or its diagonal."""
        raise NotImplementedError


class Fitted(NamedTuple):
    centers: Tree
    alpha: jax.Array  # (centers, t)
    offsets: jax.Array  # (t,)
    posterior: Posterior | None
    info: Info


class Solver(Pytree):
    """Solves weighted least squares in a kernel's function space. Problems arrive masked."""

    def _check(self, problem: Problem) -> None:
        """Refuse, from shapes alone, a problem that this solver cannot run."""

    def _ridge(self, problem: Problem) -> Fitted:
        raise NotImplementedError

    def _log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        raise NotImplementedError
