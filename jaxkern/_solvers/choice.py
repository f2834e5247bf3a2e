"""Whether a dense solve fits the device, and so what `solver=None` means."""

import warnings
from typing import NamedTuple

from jaxkern._info import FitError
from jaxkern._linalg.factor import stored_entries, tile_size
from jaxkern._placement import free_bytes, uncommitted
from jaxkern._platform import plan
from jaxkern._problem import Problem
from jaxkern._pytree import Tree
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky

_DEFAULT_SHARE = (
    0.7  # of the free memory. The rest is left to the libraries' workspaces and the user's program
)
_WORKING_MATRICES, _WORKING_TILES, _VECTORS = 3, 18, 100


class Storage(NamedTuple):
    """What a loss holds at once under `Cholesky`, with a gradient. The counts are from compiled programs."""

    matrices: float = 0.0  # of n × n
    factors: int = 1

    def bytes_for(self, n: int, itemsize: int) -> int:
        whole = tile_size(n) == n
        # XLA copies a whole factor, or on an accelerator a batch of them, into another order.
        copies = 2 if whole or (self.factors > 1 and plan().avoid_waits) else 1
        factors = self.factors * (copies * stored_entries(n) + _VECTORS * n)
        working = (_WORKING_MATRICES if whole else _WORKING_TILES) * tile_size(n) ** 2
        return int((self.matrices * n**2 + factors + working) * itemsize)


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
    return placed_for(solver, solver._bind(problem))


def placed_for(solver: Solver | None, tree: Tree) -> Tree:
    """A mesh refuses arrays that are committed to one device."""
    return tree if getattr(solver, "mesh", None) is None else uncommitted(tree)
