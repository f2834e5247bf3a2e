"""Turns what users bring into arrays, and checks it.

Host values stay in NumPy, at their full width, until they have been checked. A large array on a device is
checked there, and comes to the host only to word an error or settle a doubt. Traced values have only their shapes
checked here; a fit tests their values itself and reports through `info.ok`.
"""

import functools
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import DTypeLike

from jaxkern._base.pytree import Tree, is_float, is_traced, row_count
from jaxkern._base.rows import SEGMENT, SparseRows, is_observation, is_sparse
from jaxkern._base.types import Array, ArrayLike, Points
from jaxkern._host.padding import copied_like, is_small, on_device_of
from jaxkern._host.placement import Shards, beside, check_size, gathered, on_device
from jaxkern._host.tables import columns_of, has_mask
from jaxkern._host.unrounded import on_host, without_remainders

USE_FLOAT64 = 'use float64, with jax.config.update("jax_enable_x64", True)'
_CATEGORIES = "Encode or drop it. A kernel can leave columns out by k.on, and jk.Categorical takes text."


def as_array(value: Tree, name: str) -> Array:
    """Returns the value as a real array, JAX's or NumPy's, without changing its numeric type."""
    if type(value) in (np.ndarray, float):
        array: Array = np.asarray(value)
    elif isinstance(value, Shards):
        array = value.array
    elif is_sparse(value) or is_jax_sparse(value):
        array = densified(value, name)
    elif is_traced(value):
        array = gathered(jnp.asarray(value))
    elif on_device(value) and len(value.devices()) == 1 and jax.sharding.get_abstract_mesh().empty:
        array = value
    elif hasattr(value, "columns"):
        named = zip(value.columns, columns_of(value), strict=True)
        columns = [(label, as_array(column, f"Column {label!r} of {name}")) for label, column in named]
        array = np.column_stack([column for _, column in columns])
        for label, column in columns:
            check_distinct(column, array.dtype, f"Column {label!r} of {name}")
    elif hasattr(getattr(value, "dtype", None), "numpy_dtype") and value.dtype.kind in "biuf":
        # One of pandas's nullable types.
        missing = value.isna().any()
        array = value.to_numpy(float, na_value=np.nan) if missing else value.to_numpy(value.dtype.numpy_dtype)
    elif has_mask(value):
        array = np.ma.filled(np.ma.array(value).astype(float), np.nan)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: its rows differ in length.") from error
    if array.dtype == object:
        array = np.frompyfunc(_none_if_missing, 1, 1)(array, out=np.empty_like(array))
        for index, item in np.ndenumerate(array):
            if item is not None and (isinstance(item, str | bytes) or not hasattr(item, "__float__")):
                place = f" at index {list(index)}" if index else ""
                raise ValueError(f"{name} holds {item!r}{place}, which is not a number. {_CATEGORIES}")
        return array.astype(float)
    if array.dtype.kind not in "biu" and not is_float(array):
        kinds = {"U": "text", "S": "text", "M": "dates", "m": "durations", "c": "complex numbers"}
        held = kinds.get(array.dtype.kind, array.dtype)
        raise ValueError(f"{name} holds {held}, not real numbers. {_CATEGORIES}")
    return array


def _none_if_missing(item: object) -> object:
    return None if type(item).__name__ == "NAType" else item  # pandas's, which has no float value


def as_small(value: Tree, name: str) -> Array:
    """Reads a few numbers into NumPy, where they are quicker to check. Traced ones stay traced."""
    return as_array(np.asarray(value) if on_device(value) else value, name)


def as_concrete_array(
    value: Tree, dtype: DTypeLike | None = None, shape: int | tuple[int, ...] | None = None
) -> jax.Array:
    """Returns a JAX array, broadcast to `shape`. A concrete value stays concrete under `jit`, and can be checked."""
    with jax.ensure_compile_time_eval():
        array = jnp.asarray(value, dtype)
        return array if shape is None else jnp.broadcast_to(array, shape)


def at_compile_time(fn: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Returns `fn(*arguments)`, which is concrete under `jit` if all that it reads is."""
    with jax.ensure_compile_time_eval():
        return fn(*arguments)


def is_one_array(value: object) -> bool:
    """Returns whether a node of X is one array. A list of rows is, but a dict or tuple of arrays is a pytree."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        if any(isinstance(item, Mapping) for item in value):
            raise ValueError("Pass a dict of arrays with one row a point, not a list of dicts.")
        return isinstance(value, list) or not any(getattr(item, "ndim", 0) for item in value)
    return isinstance(value, SparseRows) or is_jax_sparse(value)


def as_rows(X: Points, name: str, *, may_be_sparse: bool = False) -> Tree:
    """Returns X as a pytree of arrays with the same number of rows. A lone vector becomes a column."""
    if is_observation(X):
        raise ValueError(
            f"{name} must be points here. jk.at is for fits, their likelihoods and their queries."
        )
    X = on_host(X)
    if may_be_sparse and is_worth_keeping(X):
        return X if isinstance(X, SparseRows) else sparse_rows(X)
    rows = _map_with_path(
        lambda path, leaf: as_array(leaf, name + jax.tree_util.keystr(path)), X, is_leaf=is_one_array
    )
    found = [leaf.shape for leaf in jax.tree.leaves(rows)]
    if not found or () in found:
        raise ValueError(
            f"{name} must have one row a point, as (n,) or (n, d), but has shape {shapes(rows)}."
        )
    if len({shape[0] for shape in found}) > 1:
        raise ValueError(f"The arrays in {name} differ in their number of rows: {shapes(rows)}.")
    if any(0 in shape[1:] for shape in found):
        raise ValueError(f"{name} has no columns: its shape is {shapes(rows)}.")
    return _reshaped(rows, len(rows), 1) if getattr(rows, "ndim", 0) == 1 else beside(rows, rows)


def as_rows_like(Z: Points, name: str, X: Tree) -> Tree:
    """Reads Z as `as_rows` does. The result is sparse if and only if X is."""
    rows = as_rows(Z, name, may_be_sparse=isinstance(X, SparseRows))
    return sparse_rows(rows) if isinstance(X, SparseRows) and getattr(rows, "ndim", 0) == 2 else rows


def as_point(x: Points, name: str) -> Tree:
    """Returns one point as a table of one row."""
    if is_sparse(x) and len(row := as_array(x, name)) == 1:
        return row.reshape(1, -1)
    return as_rows(jax.tree.map(lambda leaf: as_small(leaf, name)[None], x, is_leaf=is_one_array), name)


def as_columns(value: ArrayLike, name: str, rows: Tree, rows_name: str = "X") -> Array:
    """Returns an (n,) or (n, t) array with a row for each of `rows`."""
    array = as_array(value, name)
    n = row_count(rows)
    if array.ndim not in (1, 2) or array.shape[0] != n or 0 in array.shape[1:]:
        raise ValueError(
            f"{name} has shape {array.shape} but {rows_name} has shape {shapes(rows)}. "
            f"{name} must be ({n},) or ({n}, t)."
        )
    return beside(array, rows)


def as_weights(weights: ArrayLike, rows: Tree, *, may_vanish: bool = False, rows_name: str = "X") -> Array:
    """Returns an (n,) array of finite weights that are not negative. With `may_vanish`, all may be zero."""
    array = as_array(weights, "weights")
    n = row_count(rows)
    if not array.ndim:
        array = jnp.broadcast_to(array, n) if is_traced(array) else np.full(n, array)
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"weights has shape {array.shape} but {rows_name} has shape {shapes(rows)}. "
            f"It must be ({n},) or one number."
        )
    array = beside(_reshaped(array, n), rows)
    if is_traced(array):
        return array
    span = extent(array)
    if not (span.finite and np.all(span.lowest >= 0)):
        check_range(array, "weights")
    if not (may_vanish or np.any(span.highest > 0)):
        raise ValueError("Every weight is zero, so there are no rows to fit.")
    return array


def as_parameter(
    value: ArrayLike, name: str, dtype: DTypeLike = float, *, shape: str = "scalar", zero: bool = True
) -> jax.Array:
    """Returns an array of positive numbers, which may be zero if `zero`. `shape` is as for `positive`."""
    array = as_small(value, name)
    if shape != "any" and array.ndim > (shape == "features"):
        wanted = "a number or one number a feature" if shape == "features" else "one number"
        raise ValueError(f"{name} must be {wanted}, but has shape {array.shape}.")
    check_range(array, name, zero=zero)
    return to_device(array, jax.dtypes.canonicalize_dtype(dtype), name)


def as_choice(value: object, name: str) -> bool | None:
    """Returns an option that must be True, False or None."""
    if value not in (None, True, False):
        raise ValueError(f"{name} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)


def as_count(value: object, name: str, least: int = 1, most: float = math.inf) -> int:
    if not isinstance(value, int | float | np.integer | np.floating) or value % 1 or value < least:
        raise ValueError(f"{name} must be a fixed whole number, at least {least}, not {value!r}.")
    if value > most:
        raise ValueError(f"{name} is {int(value):,}, past the limit of {most:,}.")
    return int(value)


def as_row_numbers(value: ArrayLike, name: str, n: int) -> jax.Array:
    rows = as_small(value, name)
    in_range = is_traced(rows) or np.all((rows >= 0) & (rows < n))
    if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "iu" or not in_range:
        raise ValueError(f"{name} must be a count, or a list of row numbers from 0 to {n - 1}.")
    return jnp.asarray(rows)


def shapes(rows: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.shape, without_remainders(rows), is_leaf=is_sparse)


# Casting and reshaping.


def float_type(*values: Tree) -> np.dtype:
    """Returns the widest float type among the arrays, and at least float32. Lists and integers are ignored."""
    widths = [
        dtype.itemsize
        for leaf in jax.tree.leaves(values)
        for own in (leaf.dtypes if hasattr(leaf, "columns") else [getattr(leaf, "dtype", None)])
        if isinstance(dtype := getattr(own, "numpy_dtype", own), np.dtype)
        and (dtype.kind == "f" or jnp.issubdtype(dtype, jnp.floating))
    ]
    return np.dtype(jax.dtypes.canonicalize_dtype("float32" if max(widths, default=8) <= 4 else "float64"))


def to_device(rows: Tree, dtype: DTypeLike, name: str, *, for_padding: bool = False) -> Tree:
    """Cast to `dtype`. Integers inside a pytree stay integers, since they may be indices.

    `for_padding` leaves copies of small arrays in NumPy, for a caller that will pad them there.
    """

    def cast(path: tuple[object, ...], leaf: Array) -> Array:
        wanted = np.dtype(dtype if not path or is_float(leaf) else jax.dtypes.canonicalize_dtype(leaf.dtype))
        narrows = leaf.dtype != wanted and leaf.dtype.itemsize >= wanted.itemsize
        if narrows and leaf.size and not is_traced(leaf):
            limit = np.finfo(wanted).max if wanted.kind == "f" else np.iinfo(wanted.name).max
            largest = extent(leaf).largest.max() if leaf.ndim else abs(leaf.item())
            if float(limit) < largest < math.inf:
                raise ValueError(
                    f"{name} holds {largest:g}, too large for {wanted}. Rescale it, or {USE_FLOAT64}."
                )
        if on_device(leaf) and leaf.dtype == wanted and not leaf.weak_type:
            return leaf
        if for_padding and _prefers_numpy(leaf):
            return on_device_of(np.array(leaf, wanted), leaf)
        with jax.ensure_compile_time_eval():  # so that under jit, concrete values can still be read
            return (
                copied_like(np.asarray(leaf, wanted), leaf)
                if _prefers_numpy(leaf)
                else jnp.asarray(leaf, wanted)
            )

    return _map_with_path(cast, rows)


def _map_with_path(
    fn: Callable[..., Tree], tree: Tree, is_leaf: Callable[[object], bool] | None = None
) -> Tree:
    """Like `jax.tree.map_with_path`, but quicker for one NumPy array, which nearly every tree is."""
    return fn((), tree) if type(tree) is np.ndarray else jax.tree.map_with_path(fn, tree, is_leaf=is_leaf)


def _reshaped(array: Array, *shape: int) -> Array:
    if array.shape == shape or isinstance(array, np.ndarray):
        return array.reshape(shape)
    # Under jit a concrete array would become traced, and go unchecked.
    with jax.ensure_compile_time_eval():
        return (
            copied_like(np.asarray(array).reshape(shape), array)
            if _prefers_numpy(array)
            else array.reshape(shape)
        )


def _prefers_numpy(array: Array) -> bool:
    """Returns whether to work on the array in NumPy. On a device, each operation would compile for each shape."""
    return not isinstance(array, jax.core.Tracer) and is_small(array)


# Checks.


def check_not_empty(rows: Tree, name: str) -> None:
    if row_count(rows) == 0:
        raise ValueError(f"{name} has no rows: its shape is {shapes(rows)}. At least one is needed.")


def check_alike(rows: Tree, name: str, other: Tree, other_name: str) -> None:
    """Refuses two sets of points that differ in anything but their number of rows."""
    mine: Tree = jax.tree.flatten(rows, is_leaf=is_sparse)
    theirs: Tree = jax.tree.flatten(other, is_leaf=is_sparse)
    if mine[1] != theirs[1] or any(
        a.shape[1:] != b.shape[1:] for a, b in zip(mine[0], theirs[0], strict=True)
    ):
        raise ValueError(
            f"{name} has shape {shapes(rows)} but {other_name} has shape {shapes(other)}. "
            "They must agree in all but the number of rows; one point of d features is (1, d)."
        )


def check_distinct(array: Array, dtype: np.dtype, name: str) -> None:
    """Refuses integers that would merge even in float64, as hashes and others past 2⁵³ can."""
    if array.dtype.kind in "iu" and array.dtype.itemsize == 8 and dtype.kind == "f" and array.size:
        if extent(array).largest.max() < 2**53:
            return
        distinct = np.unique(np.asarray(array))
        merged = np.flatnonzero(np.diff(distinct.astype(float)) == 0)
        if len(merged):
            raise ValueError(
                f"{name} holds the integers {distinct[merged[0]]} and {distinct[merged[0] + 1]}, which no float type "
                "can tell apart. Subtract an offset, or number ids from 0."
            )


def check_range(value: ArrayLike, name: str, *, zero: bool = True) -> None:
    """Refuses concrete values that are negative or not finite, and also zeros unless `zero`."""
    if is_traced(value):
        return
    array = np.asarray(value, float)
    if not array.ndim and 0 < float(array) < math.inf:  # the usual case, in a tenth of the time
        return
    bad = ~(np.isfinite(array) & ((array >= 0) if zero else (array > 0)))
    if bad.any():
        place = "".join(f"[{index}]" for index in np.argwhere(bad)[0]) if array.ndim else ""
        wanted = "not negative" if zero else "positive"
        raise ValueError(f"{name}{place} is {array[bad][0]:g}, but must be finite and {wanted}.")


def check_finite(rows: Tree, name: str, weights: Array | None = None, cure: str = "") -> None:
    """Refuse NaN and infinity, except in rows or entries of weight zero."""
    for path, leaf in jax.tree.leaves_with_path(rows):
        if is_traced((leaf, weights)) or not is_float(leaf):
            continue
        on_host = isinstance(leaf, np.ndarray) or is_small(leaf)
        if np.isfinite(np.asarray(leaf)).all() if on_host else extent(leaf, weights).finite:
            continue
        bad = ~np.isfinite(np.asarray(leaf))
        if weights is not None:
            bad[np.asarray(weights) == 0] = False
        if bad.any():
            row, *column = np.argwhere(bad)[0]
            if isinstance(rows, SparseRows):
                path, column = (), [rows.indices[row, column[0]]]
            place = f"row {row}" + (f", column {column[0]}" if len(column) == 1 else "")
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has {np.asarray(leaf)[bad][0]} in {place}. "
                f"Fill it in or drop the row; a fit also ignores a row of weight zero.{cure}"
            )


class Extent(NamedTuple):
    """The range of each column of an array."""

    finite: bool  # whether every value is finite
    lowest: np.ndarray  # the least of each column's finite values
    highest: np.ndarray

    @property
    def largest(self) -> np.ndarray:
        return np.maximum(np.maximum(-self.lowest, self.highest), 0)


def extent(array: Array, weights: Array | None = None) -> Extent:
    """Returns the columns' ranges over the rows whose weight is not zero. A large array stays on its device."""
    if on_device(array) and not is_small(array):
        with jax.ensure_compile_time_eval():
            found = jax.device_get(_extent_on_device(array, beside(weights, array)))
    else:
        found = _extent_by(np, np.asarray(array, float), None if weights is None else np.asarray(weights))
    return Extent(bool(found.finite), found.lowest.astype(float), found.highest.astype(float))


def _extent_by(xp: ModuleType, array: Array, weights: Array | None) -> Extent:
    values = array.reshape(len(array), array[:1].size).astype(
        "float64" if array.dtype == "float64" else "float32"
    )
    finite = xp.isfinite(values)
    counted = (
        xp.ones_like(finite)
        if weights is None
        else weights.astype(bool).reshape(len(values), weights[:1].size)
    )
    return Extent(
        xp.all(finite | ~counted),
        xp.min(values, axis=0, where=finite & counted, initial=np.inf),
        xp.max(values, axis=0, where=finite & counted, initial=-np.inf),
    )


_extent_on_device = jax.jit(functools.partial(_extent_by, jnp))


# Sparse input.

# Rows stay sparse only with at least `_LEAST_FEATURES` columns, and at most `_MOST_DENSITY` of the entries stored. The
# cuts are judgements of where dense rows, with their faster products, cease to win.
_LEAST_FEATURES, _MOST_DENSITY = 1024, 0.1
# A call may make about this many copies of its rows as it checks, casts and tiles them. It is a rough allowance.
_WORKING_COPIES = 8


def sparse_rows(matrix: Tree) -> SparseRows:
    """Returns the rows of a real matrix, sparse or dense, as `SparseRows`."""
    n, features = matrix.shape
    if is_traced(matrix):
        every = jnp.broadcast_to(jnp.arange(features, dtype=jnp.int32), matrix.shape)
        return SparseRows(every, matrix.astype(float), features).widened(-(-features // SEGMENT) * SEGMENT)
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    matrix = scipy.sparse.csr_array(matrix).astype(dtype)  # a copy, so the user's is left as it was
    matrix.sum_duplicates()
    lengths = np.diff(matrix.indptr)
    # Rounding the width up leaves few widths, and so few programs to compile.
    longest = int(lengths.max(initial=1))
    step = max(SEGMENT, 1 << longest.bit_length() >> 3)
    stored = np.arange(-(-longest // step) * step) < lengths[:, None]
    # An entry takes at most 12 bytes: 4 for its index and 8 for its value.
    _check_room(stored.size * 12, f"{n:,} sparse rows, each padded to the longest's {longest:,} entries,")
    indices, values = np.full(stored.shape, features, np.int32), np.zeros(stored.shape, dtype)
    indices[stored], values[stored] = matrix.indices, matrix.data
    return SparseRows(indices, values, features)


def is_jax_sparse(value: object) -> bool:
    """Returns whether the value is one of JAX's sparse arrays, such as a `BCOO`.

    As a pytree it would be read as a row for each stored entry, so it is made dense.
    """
    return hasattr(value, "todense") and hasattr(value, "nse")


def is_worth_keeping(matrix: Tree) -> bool:
    """Returns whether the matrix is sparse, and wide and empty enough to be kept so."""
    if isinstance(matrix, SparseRows):
        return True
    if not scipy.sparse.issparse(matrix) or matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        return False
    n, features = matrix.shape
    return features >= _LEAST_FEATURES and matrix.nnz <= _MOST_DENSITY * n * features


def densified(matrix: Tree, name: str) -> np.ndarray:
    size = int(np.prod(matrix.shape, dtype=object)) * (4 if matrix.dtype == np.float32 else 8)
    _check_room(
        size,
        f"{name} is sparse, of shape {matrix.shape}, but this call needs it dense. Its rows",
        " Rows stay sparse with Linear, Polynomial, Tanimoto, NNGP, NTK and the stationary kernels but Periodic, "
        "with one γ for all features, and with their sums and products.",
    )
    matrix = matrix.tocsr() if isinstance(matrix, SparseRows) else matrix
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix.todense()


def _check_room(size: int, what: str, cure: str = "") -> None:
    check_size(
        f"{what} would take {size:,} bytes, and the work on them",
        _WORKING_COPIES * size,
        np.zeros(()),
        f"Use fewer rows or columns.{cure}",
    )
