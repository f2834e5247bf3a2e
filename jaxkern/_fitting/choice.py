"""Estimates the memory of a Cholesky solve, and from that chooses what `solver=None` means."""

import warnings
from typing import NamedTuple

from jaxkern._base.platform import plan
from jaxkern._host.padding import placed
from jaxkern._host.placement import check_size, free_bytes
from jaxkern._inputs.grids import find_layout
from jaxkern._inputs.problem import placed_for, takes_padding
from jaxkern._linalg.factor import stored_entries, tile_size
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.grid import Grid
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.state_space import StateSpace, state_size

# A Cholesky solve needs memory beside its factor: whole matrices if that is one tile, tiles if not, and vectors of
# length n. They were counted in programs compiled for an H100, and tests/test_h100.py checks the total.
_WORKING_MATRICES, _WORKING_TILES, _VECTORS = 3, 18, 100

# The default solver may take this share of the free memory, a judgement that leaves the rest for the libraries'
# workspaces and the user's program.
_DEFAULT_SHARE = 0.7
# Up to about this many rows, factorising takes less time than compiling a Kalman filter.
_LONG_SERIES = 2048
# A rough ratio of costs: with a state of size s, the filter takes this times n s³ where a factor takes n³.
_FILTER_COST = 3000


class Storage(NamedTuple):
    """The large arrays that a loss holds at once under `Cholesky`, when its gradient is taken too."""

    matrices: float = 0.0  # how many n × n matrices it holds beside its factors
    factors: int = 1

    def bytes_for(self, n: int, itemsize: int) -> int:
        whole = tile_size(n) == n
        # XLA copies a whole factor, or on an accelerator a batch of them, into another order.
        copies = 2 if whole or (self.factors > 1 and plan().avoid_waits) else 1
        factors = self.factors * (copies * stored_entries(n) + _VECTORS * n)
        working = (_WORKING_MATRICES if whole else _WORKING_TILES) * tile_size(n) ** 2
        working += (
            (-(-n // tile_size(n)) * tile_size(n)) ** 2 if not whole and n <= plan().one_call_rows else 0
        )
        return int((self.matrices * n**2 + factors + working) * itemsize)


def storage_of(loss: Loss, *, for_likelihood: bool = False) -> Storage:
    """Returns the loss's `Storage`, after checking that it is a loss, and a likelihood if it must be."""
    if isinstance(loss, type):
        raise TypeError(f"The loss is the class {loss.__name__}. Call it first: {loss.__name__}().")
    if not isinstance(loss, Loss):
        raise TypeError(f"loss must be a loss such as jk.Squared(), or jk.loss(fn), not {loss!r}.")
    if for_likelihood and not loss.is_likelihood:
        raise ValueError(
            f'{loss!r} has no marginal likelihood. Tune it with objective="validation".'
            + " If it is −log p(y | f), write it as a jk.Loss with is_likelihood = True."
            * loss._is_user_defined
        )
    return Storage(loss._matrices[for_likelihood], loss._coupled_classes)


def choose_solver(
    solver: Solver | None,
    problem: Problem,
    storage: Storage,
    *,
    for_likelihood: bool = False,
    wide: bool = False,
) -> Solver:
    """Returns the given or default solver, bound to the problem. `wide` says that a float32 call needs float64."""
    if not isinstance(solver, Solver | None):
        raise TypeError(f"solver must be None or a solver such as jk.Cholesky(), not {solver!r}.")
    needed, free = _bytes_needed(problem, storage, wide), free_bytes(problem.X)
    if solver is None:
        solver = _default(problem, storage, needed <= _DEFAULT_SHARE * free)
        if for_likelihood and isinstance(solver, CG):
            warnings.warn(
                f"{problem.size:,} rows are too many for a Cholesky factor here, so the likelihood is a stochastic "
                "estimate. Pass solver=jk.CG() to accept that, or use fewer rows.",
                stacklevel=4,
            )
    if isinstance(solver, Cholesky) and needed > free:
        what = f"A Cholesky solve of {problem.size:,} rows in {'float64' if wide else problem.y.dtype}, with this loss,"
        check_size(what, needed, problem.X, "Use solver=jk.CG(), which is exact, or solver=jk.Nystrom(m).")
    if isinstance(solver, Grid):
        solver = solver._replace(_layout=find_layout(problem))
    return placed_for(solver, solver.bind(problem if takes_padding(solver) else placed(problem)))


def has_float64_for(solver: Solver, problem: Problem, storage: Storage) -> bool:
    """Whether the device has float64, and the memory to solve this float32 problem in it."""
    return plan().has_float64 and (
        not isinstance(solver, Cholesky) or _bytes_needed(problem, storage, True) <= free_bytes(problem.X)
    )


def _bytes_needed(problem: Problem, storage: Storage, wide: bool) -> int:
    """A model that works in float64 also holds a float32 factor of zeros, which is counted too."""
    n, itemsize = problem.size, problem.y.dtype.itemsize
    return storage.bytes_for(n, 8) + stored_entries(n) * itemsize if wide else storage.bytes_for(n, itemsize)


def _default(problem: Problem, storage: Storage, has_room: bool) -> Solver:
    """A filter replaces a factor that fits only if the loss holds no matrix, since one solve is as robust by either."""
    n = problem.size
    if not has_room or (n > max(_LONG_SERIES, plan().whole_rows) and not storage.matrices):
        size = state_size(problem.kernel, problem.X)
        if size and _FILTER_COST * size**3 < n**2:
            return StateSpace()
    return Cholesky() if has_room else CG()


def solver_for_more_rows(solver: Solver, problem: Problem, loss: Loss, *, is_reserved: bool) -> Solver:
    """Returns the solver for an update. `StateSpace`, perhaps a default, is replaced if it cannot take the rows."""
    if is_reserved and isinstance(
        solver, Grid
    ):  # a layout's shapes would change with the rows that are to come
        solver = CG(solver.tol, solver.max_steps, solver.rank, probes=solver.probes, key=solver._key)
    takes_them = not isinstance(solver, StateSpace) or state_size(problem.kernel, problem.X)
    return choose_solver(solver if takes_them else None, problem, storage_of(loss))
