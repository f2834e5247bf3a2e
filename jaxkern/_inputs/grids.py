"""Finds how a problem's rows and kernel lie on a grid. It works in NumPy, since shapes depend on X's values."""

import itertools
import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, is_float, is_traced, take
from jaxkern._base.rows import ObservedRows, is_sparse
from jaxkern._host.parameters import is_user_defined
from jaxkern._host.placement import check_size
from jaxkern._host.precision import unrounded_result
from jaxkern._host.unrounded import holds_unrounded
from jaxkern._kernels.base import Combination, Constant, Kernel, On, Sum, has_own_formula
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.periodic import Cosine, Periodic, SpectralMixture
from jaxkern._kernels.stationary import RBF, Laplacian, Stationary
from jaxkern._linalg.grids import (
    Axis,
    GridFactor,
    Lattice,
    Layout,
    Part,
    Path,
    Spacing,
    Term,
    flat_index,
    sizes_of,
)
from jaxkern._solvers.problem import Problem

# A grid may have at most this many cells for each row. An emptier one is more likely scattered points.
_MOST_CELLS_PER_ROW = 20
# An axis of up to this many values gets a matrix of its own even if FFT could serve, since that allows an exact
# likelihood. A longer one's eigendecomposition would take too long.
_LONGEST_MATRIX = 4096
_CURE = "Use jk.Vecchia() or jk.CG()."


class _Labels(NamedTuple):
    """A partition of the rows into groups."""

    groups: np.ndarray  # each row's
    first: np.ndarray  # each group's first row

    @classmethod
    def of(cls, values: np.ndarray) -> "_Labels":
        _, first, index = np.unique(values, return_index=True, return_inverse=True)
        return cls(index, first)

    @property
    def key(self) -> bytes:
        """It is the same for equal partitions, whatever their values."""
        return self.first[self.groups].tobytes()


class _Seen(NamedTuple):
    """A part of the kernel, with the columns that it sees."""

    kernel: Kernel
    part: Part
    columns: list[np.ndarray]
    labels: list[_Labels]

    @property
    def axes(self) -> dict[bytes, _Labels]:
        return {one.key: one for one in self.labels if len(one.first) > 1}


def find_layout(problem: Problem) -> Layout | None:
    """Returns the problem's layout, or None with a warning if its points are traced. It raises if there is no grid."""
    if isinstance(problem.X, ObservedRows) or is_sparse(problem.X):
        raise ValueError(
            "Grid takes dense points, and not sparse rows or observations from jk.at. Use jk.CG()."
        )
    paths = _terms(problem.kernel, ())
    maps = [part._code.captured for part in problem.kernel._walk() if _is_fixed_map(part)]
    if is_traced((problem.X, maps)):
        warnings.warn(
            "Grid cannot find the axes of traced points, so its products take as long as CG's. Close over X, and "
            "over any array that `on` uses, in place of passing them to the transformed function.",
            stacklevel=5,
        )
        return None
    with jax.core.eval_context():
        inputs = {path: _inputs_of(problem, path) for path in set(sum(paths, ()))}
        weights = problem.given_weights
        active = (
            np.ones(problem.size, bool) if weights is None or is_traced(weights) else np.asarray(weights) != 0
        )
        for column in (column for _, columns in inputs.values() for column in columns):
            active &= np.isfinite(column)
        rows = np.flatnonzero(active) if active.any() else np.zeros(1, int)
        seen = {
            path: _split(k, path, [one[rows] for one in columns]) for path, (k, columns) in inputs.items()
        }
        terms = tuple(_term(problem, rows, [one for path in term for one in seen[path]]) for term in paths)
        return Layout(jax.tree.map(jnp.asarray, terms), weights is None and _is_kronecker(terms))


def _is_fixed_map(k: Kernel) -> bool:
    """A map with parameters may mix the axes once it is tuned, so it is never looked into."""
    return isinstance(k, On) and not any(map(is_float, jax.tree.leaves(k._code.fn_arrays)))


def _terms(k: Tree, path: Path) -> list[tuple[Path, ...]]:
    """Multiplies out the kernel's sums and products. Returns, for each term, the paths of its factors."""
    if isinstance(k, Combination):
        left, right = _terms(k.left, (*path, "left")), _terms(k.right, (*path, "right"))
        return left + right if isinstance(k, Sum) else [a + b for a, b in itertools.product(left, right)]
    return _terms(k.kernel, (*path, "kernel")) if _is_fixed_map(k) or isinstance(k, Observed) else [(path,)]


def _inputs_of(problem: Problem, path: Path) -> tuple[Kernel, list[np.ndarray]]:
    """Returns the part of the kernel at this path, and the columns of the points as it sees them."""
    k, codes = problem.kernel, []
    for field in path:
        codes += [k._code] if isinstance(k, On) else []
        k = getattr(k, field)

    def mapped(codes: list[Tree], points: Tree) -> Tree:
        for code in codes:
            points = jax.vmap(code)(points)
        return points

    leaves = jax.tree.leaves(unrounded_result(mapped, holds_unrounded(problem.X), codes, problem.X))
    columns = [column for leaf in leaves for column in np.asarray(leaf).reshape(problem.size, -1).T]
    return k, [] if isinstance(k, Constant) else columns


def _split(k: Kernel, path: Path, columns: list[np.ndarray]) -> list[_Seen]:
    """Returns the part, or one for each column if it is a product over them and they form a grid."""
    whole = _Seen(k, (path, None), columns, list(map(_Labels.of, columns)))
    if not isinstance(k, RBF | Laplacian | Periodic) or has_own_formula(k) or len(whole.axes) < 2:
        return [whole]
    if math.prod(len(one.first) for one in whole.axes.values()) > _MOST_CELLS_PER_ROW * len(columns[0]):
        return [whole]
    return [_Seen(k, (path, j), [columns[j]], [whole.labels[j]]) for j in range(len(columns))]


def _term(problem: Problem, rows: np.ndarray, parts: list[_Seen]) -> Term:
    groups: list[list[_Seen]] = []
    for part in parts:  # those that share an axis form one factor
        shares = [any(part.axes.keys() & other.axes.keys() for other in group) for group in groups]
        joined = [other for group in itertools.compress(groups, shares) for other in group]
        groups = [
            *(group for group, shared in zip(groups, shares, strict=True) if not shared),
            [*joined, part],
        ]
    has_others = sum(any(part.axes for part in group) for group in groups) > 1
    term = tuple(_factor(problem, rows, group, has_others) for group in groups)
    if math.prod(sizes_of(term)) > min(_MOST_CELLS_PER_ROW * problem.size, 2**31 - 1):
        raise ValueError(_nearly_empty(problem, [size for factor in term for size in factor.shape]))
    return term


def _factor(problem: Problem, rows: np.ndarray, parts: list[_Seen], has_others: bool) -> GridFactor:
    def by_row(cells: np.ndarray) -> Tree:
        spread = np.zeros(problem.size, np.int32)  # a masked row may lie anywhere
        spread[rows] = cells
        return spread

    axes, values = {key: one for part in parts for key, one in part.axes.items()}, _Labels.of(0 * rows)
    for axis in axes.values():
        values = _Labels.of(values.groups * len(axis.first) + axis.groups)
    names, count = tuple(part.part for part in parts), len(values.first)
    # A matrix among nearly all the rows would be no grid at all.
    may_be_matrix = has_others or count <= max(len(rows) // 2, 1)
    lattice = (
        None if may_be_matrix and len(axes) <= 1 and count <= _LONGEST_MATRIX else _lattice(problem, parts)
    )
    if isinstance(lattice, tuple):
        shape, index, spacings = lattice
        return Lattice(names, shape, by_row(flat_index(index, shape)), spacings)
    if not may_be_matrix:
        raise ValueError(lattice)
    check_size(
        f"Grid's matrix for an axis of {count:,} values",
        4 * count**2 * problem.lam.itemsize,
        problem.X,
        _CURE,
    )
    return Axis(names, (count,), by_row(values.groups), take(jax.device_get(problem.X), rows[values.first]))


def _lattice(
    problem: Problem, parts: list[_Seen]
) -> tuple[tuple[int, ...], tuple[np.ndarray, ...], tuple[tuple[Spacing, ...], ...]] | str:
    """Returns the axes' lengths, each row's index on each, and the columns' spacings. Or else it says why not."""
    axes: dict[bytes, np.ndarray] = {}
    spacings = []
    for part in parts:
        if not isinstance(part.kernel, Stationary | Cosine | SpectralMixture) or is_user_defined(
            part.kernel, "evaluate"
        ):
            return f"Grid needs a stationary kernel, or a product over the axes, not {part.kernel!r}. {_CURE}"
        own = []
        for number, (column, labels) in enumerate(zip(part.columns, part.labels, strict=True)):
            if (found := _even_steps(column[labels.first])) is None:
                return (
                    f"Grid needs rows on a grid. Column {part.part[1] or number} of what {part.kernel!r} sees has "
                    f"{len(labels.first):,} values that are not evenly spaced. That suits only a product of kernels "
                    f"over the axes, with many rows at each value. {_CURE}"
                )
            index = found[0][labels.groups]
            axes.setdefault(index.tobytes(), index)
            own.append((list(axes).index(index.tobytes()), *found[1:]))
        spacings.append(tuple(own))
    shape = tuple(int(index.max()) + 1 for index in axes.values())
    if math.prod(shape) > _MOST_CELLS_PER_ROW * problem.size:
        return _nearly_empty(problem, list(shape))
    return shape, tuple(axes.values()), tuple(spacings)


def _even_steps(values: np.ndarray) -> tuple[np.ndarray, float, float, float] | None:
    """Returns each sorted value's number of steps from the first, that first, the step, and the values' rounding."""
    values = values.astype(float)
    with np.errstate(over="ignore"):
        kind = np.float32 if np.all(values.astype(np.float32) == values) else np.float64
    rounding, gaps = 4 * float(np.finfo(kind).eps) * float(np.abs(values).max()), np.diff(values)
    # Whole numbers are exact even where float32's spacing nears their step.
    real = gaps[gaps > min(rounding, gaps.max(initial=0) / 1000)]
    if not len(real):
        return np.zeros(len(values), int), float(values[0]), 1.0, 0.0
    steps = np.append(0, np.round(gaps / real[real < 1.5 * real.min()].mean()).cumsum())
    step = float((values[-1] - values[0]) / steps[-1])
    # Values that were built by adding up steps, or from an offset that was later removed, have rounded more.
    rounding = min(rounding + 1e-7 * step, step / 100)
    is_even = np.abs(values[0] + step * steps - values).max() <= rounding and steps[-1] < 2**31
    return (steps.astype(int), float(values[0]), step, rounding) if is_even else None


def _nearly_empty(problem: Problem, shape: list[int]) -> str:
    return (
        f"Grid needs rows on a grid, but these {problem.size:,} would leave one of "
        f"{' × '.join(f'{size:,}' for size in shape if size > 1)} cells nearly empty. It takes up to "
        f"{_MOST_CELLS_PER_ROW} cells for each row. {_CURE}"
    )


def _is_kronecker(terms: tuple[Term, ...]) -> bool:
    sizes, cells = sizes_of(terms[0]), tuple(factor.cells for factor in terms[0])
    has_matrices = all(isinstance(factor, Axis) for factor in terms[0]) and max(sizes) <= _LONGEST_MATRIX
    is_full = len(cells[0]) == math.prod(sizes) and np.bincount(flat_index(cells, sizes)).max() == 1
    return bool(len(terms) == 1 and has_matrices and is_full)
