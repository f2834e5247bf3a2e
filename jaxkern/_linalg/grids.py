"""Products with K for rows that lie on a grid.

The kernel is written as a sum of terms, each a product of factors that see different axes. A term scatters a vector
into its own array of cells, multiplies along each factor's axes, and gathers the result. A factor multiplies by its own
small matrix, or if it is stationary on evenly spaced axes, by FFT. `_inputs/grids.py` finds this layout.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree, static, take
from jaxkern._base.tiles import map_rows
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.vector import flatten_rows
from jaxkern._linalg.curvature import ByClass
from jaxkern._linalg.products import gram_matrix, kernel_matrix
from jaxkern._linalg.systems import KernelSystem

Path: TypeAlias = tuple[str, ...]  # the fields that lead from the whole kernel to one of its parts
Part: TypeAlias = tuple[
    Path, int | None
]  # and the one column that it sees, if it is a product over its columns
Spacing: TypeAlias = tuple[int, float, float, float]  # a column's axis, first value, step, and rounding


def _kernel_of(k: Kernel, part: Part) -> Kernel:
    k, column = functools.reduce(getattr, part[0], k), part[1]
    if column is None:
        return k
    own = {name: value[column] for name in k._positive if (value := getattr(k, name)).ndim}
    return k._replace(**own, **({"variance": jnp.ones_like(k.variance)} if column else {}))  # type: ignore[attr-defined]


def _rows_of(rows: Tree, part: Part) -> Tree:
    for field in part[0]:
        rows = rows if field == "kernel" else rows[field == "right"]
    return rows if part[1] is None else rows[:, part[1] : part[1] + 1]


def _with_rows(rows: Tree, part: Part, new: jax.Array) -> Tree:
    """Returns the embedded rows with `new` in place of what `_rows_of` gives."""
    path, column = part
    if not path:
        return new if column is None else rows.at[:, column : column + 1].set(new)
    if path[0] == "kernel":
        return _with_rows(rows, (path[1:], column), new)
    side = path[0] == "right"
    return tuple(_with_rows(one, (path[1:], column), new) if i == side else one for i, one in enumerate(rows))


class GridFactor(Pytree):
    """The parts of one term that share some axes."""

    parts: tuple[Part, ...] = static()
    shape: tuple[int, ...] = static()
    cells: jax.Array  # each row's flat index in an array of that shape

    def operator(self, k: Kernel, dtype: np.dtype) -> jax.Array:
        """Returns the array that `times` needs, which has the kernel's derivatives."""
        raise NotImplementedError

    def times(self, operator: jax.Array, V: jax.Array) -> jax.Array:
        """Multiplies V, of shape (anything, cells), by the factor's matrix."""
        raise NotImplementedError

    def locate(self, k: Kernel, rows: Tree, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        """Returns the cell of each embedded row, and whether the row really lies there."""
        raise NotImplementedError

    def snapped(self, rows: Tree) -> Tree:
        """Returns the embedded rows of the fit, moved to exactly where `times` takes them to be."""
        return rows


class Axis(GridFactor):
    """A factor with a matrix of its own. Its values may be any, such as tasks or scattered stations."""

    points: Tree  # a row of X for each value

    def operator(self, k: Kernel, dtype: np.dtype) -> jax.Array:
        rows = k._embed(self.points)
        matrices = (gram_matrix(_kernel_of(k, part), _rows_of(rows, part)) for part in self.parts)
        return functools.reduce(operator.mul, matrices)

    def times(self, operator: jax.Array, V: jax.Array) -> jax.Array:
        return matmul(V, operator)

    def locate(self, k: Kernel, rows: Tree, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        own, given = (
            flatten_rows([_rows_of(side, part) for part in self.parts], dtype)
            for side in (k._embed(self.points), rows)
        )
        direction = jnp.asarray(np.random.default_rng(0).uniform(1, 2, (1, own.shape[1])), dtype)
        keys = jnp.sum(own * direction, axis=1)
        order = jnp.argsort(keys).astype(jnp.int32)
        borders = jnp.append((keys[order[:-1]] + keys[order[1:]]) / 2, jnp.full(1, jnp.inf, dtype))
        cells = order[jnp.searchsorted(borders, jnp.sum(given * direction, axis=1))]
        return cells, jnp.all(own[cells] == given, axis=1)


class Lattice(GridFactor):
    """A stationary factor on evenly spaced axes. Its matrix is a corner of a circulant one, about twice as long."""

    spacings: tuple[tuple[Spacing, ...], ...] = static()  # for each part, for each of its columns

    @property
    def periods(self) -> list[int]:
        return [scipy.fft.next_fast_len(2 * size - 1, real=True) for size in self.shape]

    def operator(self, k: Kernel, dtype: np.dtype) -> jax.Array:
        """Returns the circulant matrix's eigenvalues."""
        wrapped = [
            (jnp.arange(size, dtype=jnp.int32) + size // 2) % size - size // 2 for size in self.periods
        ]
        lags = [one.ravel().astype(dtype) for one in jnp.meshgrid(*wrapped, indexing="ij")]

        def at_lags(part: Part, columns: tuple[Spacing, ...]) -> jax.Array:
            rows = jnp.stack([step * lags[axis] for axis, _, step, _ in columns], axis=1)
            return kernel_matrix(_kernel_of(k, part), jnp.zeros_like(rows[:1]), rows)

        values = functools.reduce(operator.mul, map(at_lags, self.parts, self.spacings))
        return _transform(values.reshape(1, *self.periods), self.periods)[0].real

    def times(self, operator: jax.Array, V: jax.Array) -> jax.Array:
        spectrum = _transform(V.reshape(len(V), *self.shape), self.periods)
        spectrum *= operator[None].astype(spectrum.dtype)
        # Each axis is cut back as soon as it is transformed, so that the later ones have less to do.
        for axis, size in enumerate(self.shape[:-1], 1):
            spectrum = jax.lax.slice_in_dim(jnp.fft.ifft(spectrum, axis=axis), 0, size, axis=axis)
        return jnp.fft.irfft(spectrum, self.periods[-1])[..., : self.shape[-1]].reshape(V.shape)

    def locate(self, k: Kernel, rows: Tree, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
        found: dict[int, jax.Array] = {}
        tests = []
        for values, (axis, origin, step, rounding) in self._columns(rows):
            nearest = jnp.clip(jnp.round((values - origin) / step), 0, self.shape[axis] - 1)
            tests.append(jnp.abs(origin + step * found.setdefault(axis, nearest) - values) <= rounding)
        index = tuple(found[axis].astype(jnp.int32) for axis in range(len(self.shape)))
        return flat_index(index, self.shape), jnp.stack(tests).all(axis=0)

    def snapped(self, rows: Tree) -> Tree:
        index = jnp.unravel_index(self.cells, self.shape)
        for part, columns in zip(self.parts, self.spacings, strict=True):
            dtype = _rows_of(rows, part).dtype
            exact = [origin + step * index[axis].astype(dtype) for axis, origin, step, _ in columns]
            rows = _with_rows(rows, part, jnp.stack(exact, axis=1))
        return rows

    def _columns(self, rows: Tree) -> Iterator[tuple[jax.Array, Spacing]]:
        for part, columns in zip(self.parts, self.spacings, strict=True):
            yield from zip(_rows_of(rows, part).T, columns, strict=True)


def _transform(V: jax.Array, periods: list[int]) -> jax.Array:
    """Returns the real FFT over all axes but the first. Each is padded with zeros only when its turn comes."""
    spectrum = jnp.fft.rfft(V, periods[-1])
    for axis in range(len(periods) - 1, 0, -1):
        spectrum = jnp.fft.fft(spectrum, periods[axis - 1], axis)
    return spectrum


def flat_index(index: tuple[Tree, ...], shape: tuple[int, ...]) -> Tree:
    return functools.reduce(lambda flat, one: flat * one[1] + one[0], zip(index, shape, strict=True), 0)


Term: TypeAlias = tuple[GridFactor, ...]


def sizes_of(term: Term) -> tuple[int, ...]:
    return tuple(math.prod(factor.shape) for factor in term)


def cells_of(term: Term) -> jax.Array:
    """Returns each row's flat index in the term's array of cells."""
    return flat_index(tuple(factor.cells for factor in term), sizes_of(term))


def along_each_axis(
    maps: Sequence[Callable[[jax.Array], jax.Array]], sizes: tuple[int, ...], V: jax.Array
) -> jax.Array:
    """Multiplies V, of shape (columns, cells), by a Kronecker product. Each map acts on the last axis of a matrix."""
    columns = len(V)
    for apply, size in zip(maps[::-1], sizes[::-1], strict=True):
        # The axis that is done goes to the front, so that after the last one they are all back in their places.
        V = apply(V.reshape(-1, size)).reshape(columns, -1, size).swapaxes(1, 2)
    return V.reshape(columns, -1)


class Layout(Pytree):
    """How the rows and the kernel lie on a grid."""

    terms: tuple[Term, ...]
    is_kronecker: bool = (
        static()
    )  # whether there is one term, of axes with matrices, and one row in each of its cells

    def operators(self, k: Kernel, dtype: np.dtype) -> list[list[jax.Array]]:
        return [[factor.operator(k, dtype) for factor in term] for term in self.terms]

    def snapped(self, rows: Tree) -> Tree:
        """A large α would magnify even the rounding of a grid's values, so every product must agree on them."""
        return functools.reduce(lambda rows, factor: factor.snapped(rows), sum(self.terms, ()), rows)

    def locate(self, k: Kernel, rows: Tree, dtype: np.dtype) -> tuple[list[jax.Array], jax.Array]:
        """Returns the embedded rows' cells in each term, and whether all of them lie on the grid."""
        found = [[factor.locate(k, rows, dtype) for factor in term] for term in self.terms]
        cells = [
            flat_index(tuple(cell for cell, _ in own), sizes_of(term))
            for own, term in zip(found, self.terms, strict=True)
        ]
        return cells, jnp.stack([is_there.all() for own in found for _, is_there in own]).all()

    def product(self, operators: list[list[jax.Array]], targets: list[jax.Array], V: jax.Array) -> jax.Array:
        """Returns K V at the cells `targets`, for V with a row for each of the fit's."""

        def of_term(term: Term, own: list[jax.Array], target: jax.Array) -> jax.Array:
            maps = [functools.partial(factor.times, one) for factor, one in zip(term, own, strict=True)]
            sizes = sizes_of(term)

            def tile(columns: jax.Array) -> jax.Array:
                # Rows seldom share a cell, so a GPU's order of adding them seldom shows.
                spread = (
                    jnp.zeros((len(columns), math.prod(sizes)), V.dtype).at[:, cells_of(term)].add(columns)
                )
                return along_each_axis(maps, sizes, spread)[:, target]

            return map_rows(tile, V.T, max(plan().kernel_entries // math.prod(sizes), 1)).T

        return functools.reduce(operator.add, map(of_term, self.terms, operators, targets))


class GridSystem(KernelSystem):
    """A system that multiplies through a layout. A softmax's has that layout's rows once for each class."""

    layout: Layout
    operators: list[list[jax.Array]]

    @classmethod
    def on(cls, layout: Layout, system: KernelSystem) -> Self:
        k, rows = system.kernel, system.rows
        if isinstance(k, ByClass):
            k, classes = k.kernel, rows[1].shape[1]
            points = layout.snapped(take(rows[0], slice(None, None, classes)))
            rows = jax.tree.map(lambda leaf: jnp.repeat(leaf, classes, axis=0), points), rows[1]
        else:
            rows = layout.snapped(rows)
        return cls(
            system.shift, system.kernel, rows, system.scale, layout, layout.operators(k, system.shift.dtype)
        )

    @jax.jit
    def kernel_times(self, V: jax.Array) -> jax.Array:
        times = functools.partial(self.layout.product, self.operators, list(map(cells_of, self.layout.terms)))
        if not isinstance(self.kernel, ByClass):
            return times(V)
        classes = self.rows[1].shape[1]
        mixing = self.rows[1].reshape(-1, classes, classes)
        by_class = matmul(mixing.mT, V.reshape(len(mixing), classes, -1))
        return matmul(mixing, times(by_class.reshape(len(mixing), -1)).reshape(by_class.shape)).reshape(
            V.shape
        )

    def held_if_small(self) -> Self:
        return self
