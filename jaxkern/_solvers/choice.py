"""What `solver=None` means."""

import warnings
from typing import Any

from jaxkern import _platform
from jaxkern._problem import Problem
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky, dense_bytes

# The likelihood's gradient needs two factors' worth, and a loss other than the squared one three.
_ROOM = 3


def choose_solver(solver: Any, problem: Problem, *, for_likelihood: bool = False) -> Solver:
    if solver is None:
        solver = Cholesky() if _ROOM * dense_bytes(problem) <= _platform.device_bytes() else CG()
        if for_likelihood and isinstance(solver, CG):
            warnings.warn(
                f"{problem.size:,} rows are too many for a Cholesky factor here, so the likelihood is a stochastic "
                "estimate. Pass solver=jk.CG() to accept that, or use fewer rows.",
                stacklevel=3,
            )
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be None or a solver such as jk.Cholesky(), not {solver!r}.")
    return solver._bind(problem)
