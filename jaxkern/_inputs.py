"""Turns what users bring into arrays, and checks it.

Host values stay in NumPy, at their full width, until they have been checked. An array on a device is checked
there, and comes to the host only to word an error or settle a doubt. Traced values have only their shapes
checked here; a fit tests their values itself and reports through `info.ok`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._placement import beside, on_device
from jaxkern._pytree import Tree, is_float, is_traced, row_count

# A cast may move a value by this fraction of the scale at which it matters.
_ROUNDING_LIMIT = 1e-3
ONE_MERGE_IN = 100  # where the kernel is unknown, rarer merges count as rounding like any other
USE_FLOAT64 = 'use float64, with jax.config.update("jax_enable_x64", True)'


def as_array(value: Any, name: str) -> Any:
    """A real array, JAX's or NumPy's, of the value's own type."""
    if is_traced(value):
        array: Any = jnp.asarray(value)
    elif on_device(value) and len(value.devices()) == 1 and jax.sharding.get_abstract_mesh().empty:
        array = value
    elif hasattr(value, "columns"):
        columns = [as_array(value[label], f"Column {label!r} of {name}") for label in value.columns]
        array = np.column_stack(columns)
        for label, column in zip(value.columns, columns, strict=True):
            _check_distinct(column, array.dtype, f"Column {label!r} of {name}")
    elif np.ma.isMaskedArray(value):
        array = np.ma.filled(value.astype(float), np.nan)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: its rows differ in length.") from error
    if array.dtype == object:
        for index, item in np.ndenumerate(array):
            if item is not None and (isinstance(item, str | bytes) or not hasattr(item, "__float__")):
                place = f" at index {list(index)}" if index else ""
                raise ValueError(f"{name} holds {item!r}{place}, which is not a number. Encode or drop it.")
        return array.astype(float)
    if array.dtype.kind not in "biu" and not is_float(array):
        kinds = {"U": "text", "S": "text", "M": "dates", "m": "durations", "c": "complex numbers"}
        held = kinds.get(array.dtype.kind, array.dtype)
        raise ValueError(f"{name} holds {held}, not real numbers. Encode it as real numbers or drop it.")
    return array


def _check_distinct(array: Any, dtype: np.dtype, name: str) -> None:
    """Integers past 2⁵³, such as hashes, can merge even in float64."""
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


def as_small(value: Any, name: str) -> Any:
    """A few numbers, which are quicker to check on the host."""
    return as_array(np.asarray(value) if on_device(value) else value, name)


def _is_table(value: Any) -> bool:
    """Whether a node of X is one array. Lists of rows are; dicts and tuples of arrays are pytrees."""
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        if any(isinstance(item, Mapping) for item in value):
            raise ValueError("Pass a dict of arrays with one row a point, not a list of dicts.")
        return isinstance(value, list) or not any(getattr(item, "ndim", 0) for item in value)
    return False


def as_rows(X: Any, name: str) -> Tree:
    """A pytree of arrays with the same number of rows. A lone vector becomes a column."""
    rows = jax.tree_util.tree_map_with_path(
        lambda path, leaf: as_array(leaf, name + jax.tree_util.keystr(path)), X, is_leaf=_is_table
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


def _reshaped(array: Any, *shape: int) -> Any:
    with (
        jax.ensure_compile_time_eval()
    ):  # or under jit a concrete array would become traced, and go unchecked
        return array.reshape(shape)


def as_point(x: Any, name: str) -> Tree:
    """One point, as a table of one row."""
    return as_rows(jax.tree.map(lambda leaf: as_small(leaf, name)[None], x, is_leaf=_is_table), name)


def as_columns(value: Any, name: str, rows: Tree, rows_name: str = "X") -> Any:
    """An (n,) or (n, t) array with a row for each of `rows`."""
    array = as_array(value, name)
    n = row_count(rows)
    if array.ndim not in (1, 2) or array.shape[0] != n or 0 in array.shape[1:]:
        raise ValueError(
            f"{name} has shape {array.shape} but {rows_name} has shape {shapes(rows)}. "
            f"{name} must be ({n},) or ({n}, t)."
        )
    return beside(array, rows)


def as_weights(weights: Any, rows: Tree, *, may_vanish: bool = False) -> Any:
    array = as_array(weights, "weights")
    n = row_count(rows)
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"weights has shape {array.shape} but X has shape {shapes(rows)}. It must be ({n},)."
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
    value: Any, name: str, dtype: Any = float, *, per_feature: bool = False, zero: bool = True
) -> jax.Array:
    """A number that is not negative, or with `per_feature` a vector of them."""
    array = as_small(value, name)
    if array.ndim > per_feature:
        wanted = "a number or one number a feature" if per_feature else "one number"
        raise ValueError(f"{name} must be {wanted}, but has shape {array.shape}.")
    check_range(array, name, zero=zero)
    return to_device(array, jax.dtypes.canonicalize_dtype(dtype), name)


def as_count(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, int | float | np.integer | np.floating) or value % 1 or value < least:
        raise ValueError(f"{name} must be a fixed whole number, at least {least}, not {value!r}.")
    return int(value)


def shapes(rows: Tree) -> Any:
    return jax.tree.map(lambda leaf: leaf.shape, rows)


def float_type(*values: Any) -> np.dtype:
    """The widest float type among the arrays, at least float32. Lists and integers have no say."""
    widths = [
        dtype.itemsize
        for leaf in jax.tree.leaves(values)
        for dtype in (leaf.dtypes if hasattr(leaf, "columns") else [getattr(leaf, "dtype", None)])
        if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    ]
    return np.dtype(jax.dtypes.canonicalize_dtype("float32" if max(widths, default=8) <= 4 else "float64"))


def check_not_empty(rows: Tree, name: str) -> None:
    if row_count(rows) == 0:
        raise ValueError(f"{name} has no rows: its shape is {shapes(rows)}. At least one is needed.")


def check_alike(rows: Tree, name: str, other: Tree, other_name: str) -> None:
    """Points are compared only with points of the same structure and shape."""
    mine: Any = jax.tree.flatten(rows)
    theirs: Any = jax.tree.flatten(other)
    if mine[1] != theirs[1] or any(
        a.shape[1:] != b.shape[1:] for a, b in zip(mine[0], theirs[0], strict=True)
    ):
        raise ValueError(
            f"{name} has shape {shapes(rows)} but {other_name} has shape {shapes(other)}. "
            "They must agree in all but the number of rows; one point of d features is (1, d)."
        )


def check_range(value: Any, name: str, *, zero: bool = True) -> None:
    if is_traced(value):
        return
    array = np.asarray(value, float)
    bad = ~(np.isfinite(array) & ((array >= 0) if zero else (array > 0)))
    if bad.any():
        place = "".join(f"[{index}]" for index in np.argwhere(bad)[0]) if array.ndim else ""
        wanted = "not negative" if zero else "positive"
        raise ValueError(f"{name}{place} is {array[bad][0]:g}, but must be finite and {wanted}.")


class _Extent(NamedTuple):
    finite: Any  # whether every value is
    lowest: Any  # of each column's finite values
    highest: Any

    @property
    def largest(self) -> np.ndarray:
        return np.maximum(np.maximum(-self.lowest, self.highest), 0)


def extent(array: Any, weights: Any = None) -> _Extent:
    """Over the rows whose weight is not zero, and computed where the array is."""
    if on_device(array):
        with jax.ensure_compile_time_eval():
            found = jax.device_get(_extent_on_device(array, beside(weights, array)))
    else:
        found = _extent_by(np, np.asarray(array, float), None if weights is None else np.asarray(weights))
    return _Extent(bool(found.finite), found.lowest.astype(float), found.highest.astype(float))


def _extent_by(xp: Any, array: Any, weights: Any) -> _Extent:
    values = array.reshape(len(array), array[:1].size).astype(
        "float64" if array.dtype == "float64" else "float32"
    )
    finite = xp.isfinite(values)
    counted = xp.ones_like(finite) if weights is None else (weights.astype(bool))[:, None]
    return _Extent(
        xp.all(finite | ~counted),
        xp.min(values, axis=0, where=finite & counted, initial=np.inf),
        xp.max(values, axis=0, where=finite & counted, initial=-np.inf),
    )


_extent_on_device = jax.jit(functools.partial(_extent_by, jnp))


def check_finite(rows: Tree, name: str, weights: Any = None) -> None:
    """Refuse NaN and infinity, except in rows of weight zero."""
    for path, leaf in jax.tree.leaves_with_path(rows):
        if is_traced((leaf, weights)) or not is_float(leaf):
            continue
        if extent(leaf, weights).finite if on_device(leaf) else np.isfinite(leaf).all():
            continue
        bad = ~np.isfinite(np.asarray(leaf))
        if weights is not None:
            bad[np.asarray(weights) == 0] = False
        if bad.any():
            row, *column = np.argwhere(bad)[0]
            place = f"row {row}" + (f", column {column[0]}" if len(column) == 1 else "")
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} has {np.asarray(leaf)[bad][0]} in {place}. "
                "Fill it in or drop the row; a fit also ignores a row of weight zero."
            )


def check_rounding(
    rows: Tree, name: str, dtype: np.dtype, *, lengths: Any = None, weights: Any = None, among: Tree = None
) -> None:
    """Refuse values that a cast to `dtype` would move enough to change the answer.

    A move is judged against the kernel's `lengths` if it has them, else against the column's spread.
    `among` holds other points with which these will be compared.
    """
    others = [] if is_traced(among) else jax.tree.leaves(among)
    weights = None if is_traced(weights) else weights
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(rows)):
        kept_as_integers = bool(path) and not is_float(leaf)
        if not (kept_as_integers or is_traced(leaf)):
            _check_distinct(leaf, dtype, name)
        if is_traced(leaf) or leaf.dtype == dtype or dtype == np.float64 or kept_as_integers or not leaf.size:
            continue
        parts = [(leaf, weights), *[(other, None) for other in others[index : index + 1]]]
        if any(on_device(part) for part, _ in parts) and _surely_kept(
            parts, dtype, None if path else lengths
        ):
            continue
        values = np.asarray(leaf, float).reshape(len(leaf), -1)
        if weights is not None:
            values = values[np.asarray(weights) != 0]
        values = values[(np.abs(values) <= np.finfo(dtype).max).all(axis=1)]
        if others:
            values = np.concatenate([values, np.asarray(others[index], float).reshape(-1, values.shape[1])])
        column = _spoiled_column(values, dtype, None if path else lengths) if len(values) > 1 else None
        if column is not None:
            raise ValueError(
                f"{dtype} cannot tell nearby values of {name}{jax.tree_util.keystr(path)} apart: column "
                f"{column} runs from {values[:, column].min():.12g} to {values[:, column].max():.12g}. "
                f"Subtract an offset before passing it, or {USE_FLOAT64}."
            )


def _surely_kept(parts: list[tuple[Any, Any]], dtype: np.dtype, lengths: Any) -> bool:
    """A bound from the extents of (array, weights) pairs, which nearly always spares `_spoiled_column` its copy."""

    def greatest_move(array: Any, weights: Any) -> Any:
        if is_float(array) and array.dtype.itemsize <= dtype.itemsize:
            return 0.0
        moves = extent(array, weights).largest * float(np.finfo(dtype).eps) / 2
        return moves if is_float(array) else np.where(moves < 1, 0, moves)

    moves = functools.reduce(np.maximum, [greatest_move(*part) for part in parts])
    if lengths is None:
        extents = [extent(*part) for part in parts]
        width = np.max([one.highest for one in extents], 0) - np.min([one.lowest for one in extents], 0)
        lengths = width / (2 * sum(len(array) for array, _ in parts)) ** 0.5  # the least spread of that width
    return bool(np.all(moves <= _ROUNDING_LIMIT * lengths / 2))


def _spoiled_column(values: np.ndarray, dtype: np.dtype, lengths: Any) -> int | None:
    moves = values.astype(dtype) - values
    if lengths is None:
        # The floor passes a column that is constant but for float64's own rounding.
        lengths = values.std(axis=0)
        lengths[lengths < 1e-14 * np.abs(values).max(axis=0)] = np.inf
    lengths = np.broadcast_to(lengths, values.shape[1])
    for column in np.flatnonzero(np.abs(moves).max(axis=0) > _ROUNDING_LIMIT * lengths / 2):
        order = np.argsort(values[:, column])
        gaps, changes = np.diff(values[order, column]), np.diff(moves[order, column])
        near = np.minimum(gaps, gaps + changes) < 10 * lengths[column]
        if (near & (np.abs(changes) > _ROUNDING_LIMIT * lengths[column])).any():
            return int(column)
    return None


def to_device(rows: Tree, dtype: Any, name: str) -> Tree:
    """Cast to `dtype`. Integers inside a pytree stay integers, since they may be indices."""

    def cast(path: Any, leaf: Any) -> jax.Array:
        wanted = np.dtype(dtype if is_float(leaf) or not path else jax.dtypes.canonicalize_dtype(leaf.dtype))
        if (
            not is_traced(leaf)
            and leaf.dtype != wanted
            and leaf.dtype.itemsize >= wanted.itemsize
            and leaf.size
        ):
            limit = np.finfo(wanted).max if wanted.kind == "f" else np.iinfo(wanted).max
            largest = extent(leaf if leaf.ndim else _reshaped(leaf, 1)).largest.max()
            if largest > limit:
                raise ValueError(
                    f"{name} holds {largest:g}, too large for {wanted}. Rescale it, or {USE_FLOAT64}."
                )
        with jax.ensure_compile_time_eval():  # so that under jit, concrete values can still be read
            return jnp.asarray(leaf, wanted)

    return jax.tree_util.tree_map_with_path(cast, rows)


def points_to_device(rows: Tree, dtype: Any, name: str) -> Tree:
    """`to_device`. Traced integers cannot be refused, so a column of them that the cast would merge becomes NaN."""
    floats = to_device(rows, dtype, name)
    if (
        not isinstance(rows, jax.core.Tracer)
        or is_float(rows)
        or 8 * rows.dtype.itemsize <= jnp.finfo(dtype).nmant
    ):
        return floats
    ordered = jnp.sort(rows, axis=0)
    merged = (ordered[1:] != ordered[:-1]) & (jnp.diff(ordered.astype(dtype), axis=0) == 0)
    common = ONE_MERGE_IN * merged.sum(axis=0) > (ordered[1:] != ordered[:-1]).sum(axis=0)
    return jnp.where(common[None], jnp.nan, floats)


def all_finite(tree: Tree) -> jax.Array:
    return jnp.all(jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def read_queries(
    Z: Any,
    X: Tree,
    dtype: np.dtype,
    lengths: Any,
    X_name: str = "the training data",
    name: str = "Z",
    weights: Any = None,
    check: Callable[[Tree], None] = lambda rows: None,
) -> Tree:
    """Checked points, in the form of the points X with which they will be compared."""
    Z = beside(as_rows(Z, name), X)
    check_alike(Z, name, X, X_name)
    check_finite(Z, name, weights)
    check_rounding(Z, name, dtype, lengths=lengths, weights=weights, among=X)
    for (path, new), old in zip(jax.tree.leaves_with_path(Z), jax.tree.leaves(X), strict=True):
        if path and is_float(new) and not is_float(old):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} holds floats where {X_name} holds integers. Use one type."
            )
    check(Z)

    def cast(new: Any, old: Any) -> jax.Array:
        stays_integer = old is not X and not is_float(old)
        return to_device([new], dtype, name)[0] if stays_integer else points_to_device(new, dtype, name)

    return jax.tree.map(cast, Z, X)


def as_row_numbers(value: Any, name: str, n: int) -> jax.Array:
    rows = as_small(value, name)
    in_range = is_traced(rows) or np.all((rows >= 0) & (rows < n))
    if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "iu" or not in_range:
        raise ValueError(f"{name} must be a count, or a list of row numbers from 0 to {n - 1}.")
    return jnp.asarray(rows)
