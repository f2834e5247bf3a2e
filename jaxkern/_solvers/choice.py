"""What `solver=None` means."""

from typing import Any

from jaxkern._problem import Problem
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cholesky import Cholesky


def choose_solver(solver: Any, problem: Problem) -> Solver:
    if solver is None:
        solver = Cholesky()
    if not isinstance(solver, Solver):
        raise TypeError(f"solver must be None or a solver such as jk.Cholesky(), not {solver!r}.")
    solver._check(problem)
    return solver
