"""The growing subsets of the rows on which `tune` searches before it takes them all.

Scattered rows show the long scales, but take fine detail for noise. Rows that lie together show it as all the rows do,
but miss the long scales. So beside the growing, scattered subsets there is one of clusters.
"""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.rows import points_of
from jaxkern._host.padding import SMALL_ROWS, copied_like
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.grid import Grid
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.vecchia import Vecchia
from jaxkern._tuning.rows import on_unit_cube

# The rows that lie together form this many clusters. With more, each would be too small to show a long ripple.
_CLUSTERS = 4
# A subset's size is a multiple of this, so that problems of about one size share their programs.
_ROUND = 64
# Up to this many rows, a factor is quicker than `CG` and takes under a gigabyte.
_FACTOR_ROWS = 8192
# A subset of a grid is no quicker than all of it, unless it is small enough for a quick factor.
_BESIDE_A_GRID = 2560


def least_power(solver: Solver) -> int:
    """Returns a power of the number of rows at which the solver's time grows, or more."""
    return 2 if isinstance(solver, Cholesky | CG) else 1


def subset_sizes(solver: Solver, rows: int) -> list[int]:
    """Returns the subsets' sizes, least first.

    Each costs under a tenth of the next. The least is where compiling one more would cost more than it saves.
    """
    growth, least = (
        (4, 160) if least_power(solver) > 1 else (12, 256 if isinstance(solver, Vecchia) else 4096)
    )
    sizes = [rows]
    while rows > SMALL_ROWS and solver.mesh is None and sizes[0] >= growth * least:
        sizes.insert(0, -(-sizes[0] // (growth * _ROUND)) * _ROUND)
    return [size for size in sizes[:-1] if size <= _BESIDE_A_GRID or not isinstance(solver, Grid)]


def solver_for_subset(solver: Solver, size: int) -> Solver:
    return Cholesky() if isinstance(solver, CG) and size <= _FACTOR_ROWS else solver


def subsets(problem: Problem, sizes: list[int]) -> tuple[list[Problem], Problem]:
    """Returns a scattered subset of each size, and a clustered one of the least. Masked rows are taken last."""
    by_row = problem.by_row
    xp = jnp if is_traced(by_row) else np
    by_row = by_row if xp is jnp else jax.device_get(by_row)
    counted = np.ones(problem.size, bool) if by_row[2] is None else by_row[2] != 0
    orders = _orders(xp, on_unit_cube(xp, points_of(by_row[0]), counted, problem.y.dtype), counted)

    def subset(order: Tree, size: int) -> Problem:
        index = xp.sort(order[:size])
        cut = jax.tree.map(lambda leaf: leaf[index], by_row)
        return problem.with_rows(
            cut if xp is jnp else jax.tree.map(lambda leaf: copied_like(leaf, problem.y), cut)
        )

    return [subset(orders[0], size) for size in sizes], subset(orders[1], sizes[0])


def _orders(xp: ModuleType, points: Tree, counted: Tree) -> tuple[Tree, Tree]:
    """Returns the rows in a fixed random order, and in order of their distance from the first few of those."""
    ranks = np.random.default_rng(0).permutation(len(points)).astype(np.int32)
    scattered = xp.argsort(xp.where(counted, ranks, len(points)), stable=True)
    squares = (xp.sum((points - centre[None]) ** 2, axis=1) for centre in points[scattered[:_CLUSTERS]])
    return scattered, xp.argsort(
        xp.where(counted, functools.reduce(xp.minimum, squares), np.inf), stable=True
    )
