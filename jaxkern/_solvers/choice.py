"""Whether a dense solve fits the device, and so what `solver=None` means."""

import warnings

from jaxkern._base.info import FitError
from jaxkern._base.placement import free_bytes, uncommitted
from jaxkern._base.pytree import Tree
from jaxkern._base.small import is_eager, placed
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.storage import Storage

_DEFAULT_SHARE = 0.7  # of the free memory. The rest is for the libraries' workspaces and the user's program


def choose_solver(
    solver: Solver | None, problem: Problem, storage: Storage, *, for_likelihood: bool = False
) -> Solver:
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be None or a solver such as jk.Cholesky(), not {solver!r}.")
    needed, free = storage.bytes_for(problem.size, problem.y.dtype.itemsize), free_bytes(problem.X)
    if solver is None:
        solver = Cholesky() if needed <= _DEFAULT_SHARE * free else CG()
        if for_likelihood and isinstance(solver, CG):
            warnings.warn(
                f"{problem.size:,} rows are too many for a Cholesky factor here, so the likelihood is a stochastic "
                "estimate. Pass solver=jk.CG() to accept that, or use fewer rows.",
                stacklevel=3,
            )
    if isinstance(solver, Cholesky) and needed > free:
        raise FitError(
            f"A Cholesky solve of {problem.size:,} rows in {problem.y.dtype} needs {needed:,} bytes "
            f"({needed / 1e9:.1f} GB) with this loss, and the device has {free / 1e9:.1f} GB free. "
            "Use solver=jk.CG(), which is exact, or solver=jk.Nystrom(m)."
        )
    return placed_for(solver, solver.bind(problem if solver._takes_padding else placed(problem)))


def placed_for(solver: Solver | None, tree: Tree) -> Tree:
    """A mesh refuses arrays that are committed to one device."""
    return tree if getattr(solver, "mesh", None) is None else uncommitted(tree)


def may_pad(solver: Solver | None) -> bool:
    return is_eager() and (solver is None or getattr(solver, "_takes_padding", False))
