"""Reads tables, such as pandas's: their labels, masks and times. A later table is put in an earlier one's order.

Labels may be anything, and may repeat. So they are only ever compared, and columns are taken by position.
"""

from collections.abc import Hashable
from functools import partial

import jax
import numpy as np

from jaxkern._base.pytree import Tree

Labels = tuple[Tree, ...] | None  # names, or for a pytree of tables, each leaf's labels
Kinds = dict[int, str]  # what each column of times holds, by its position


def _has_columns(value: object) -> bool:
    return hasattr(value, "columns")


def plain_label(label: Tree) -> Hashable:
    """Returns a label that equals itself and can be saved. Dates, intervals and NaN become their text."""
    if isinstance(label, tuple):
        return tuple(map(plain_label, label))
    label = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    return (
        label if label is None or (type(label) in (str, int, bool, float) and label == label) else str(label)
    )


def column_labels(X: Tree) -> Labels:
    """Returns a table's column names. For a dict or tuple that holds tables, it returns each leaf's labels."""
    if _has_columns(X):
        return tuple(map(plain_label, X.columns))
    if isinstance(X, list | np.ndarray):
        return None
    labels = [column_labels(leaf) if _has_columns(leaf) else None for leaf in _flatten_tables(X)[0]]
    return tuple(labels) if any(labels) else None


def feature_labels(X: Tree) -> Labels:
    """Returns a name for each feature that a kernel sees, if there are any: a table's columns, or a dict's keys."""
    if not isinstance(X, dict | tuple) or hasattr(X, "shape"):  # one of SciPy's sparse formats is a dict
        return column_labels(X)
    names: list[Hashable] = []
    for path, leaf in jax.tree.leaves_with_path(X, is_leaf=lambda node: isinstance(node, list)):
        key = getattr(path[-1], "key", getattr(path[-1], "name", None))
        if not _has_columns(leaf) and (
            key is None or np.shape(leaf[:1] if isinstance(leaf, list) else leaf)[1:] not in ((), (1,))
        ):
            return None
        names += column_labels(leaf) or [plain_label(key)]
    return tuple(names)


def _flatten_tables(X: Tree) -> tuple[list[Tree], Tree]:
    return jax.tree.flatten(X, is_leaf=lambda node: isinstance(node, list))


def columns_of(table: Tree) -> list[Tree]:
    if hasattr(table, "iloc"):
        return [column for _, column in table.items()]
    return [table[label] for label in table.columns]


def in_order(table: Tree, labels: Labels, name: str) -> Tree:
    """Returns `table` with its columns in the order of `labels`. If either has no names, position decides."""
    found = column_labels(table)
    if not (found and labels) or found == labels:
        return table
    if not _has_columns(table):
        parts, structure = _flatten_tables(table)
        if len(parts) != len(labels) or not all(isinstance(one, tuple | None) for one in labels):
            return table  # its structure differs, which the check of shapes reports
        return structure.unflatten(in_order(*pair, name) for pair in zip(parts, labels, strict=True))
    return (table.iloc if hasattr(table, "iloc") else table)[:, positions(found, labels, name)]


def reordered(rows: Tree, found: Labels, labels: Labels, name: str) -> Tree:
    """Like `in_order`, for arrays that came from tables with the `found` labels."""
    if not (found and labels) or found == labels:
        return rows
    leaves, structure = jax.tree.leaves(rows), jax.tree.structure(rows)
    if leaves[0] is not rows:
        if len(found) != len(labels) or not all(isinstance(one, tuple | None) for one in labels):
            return rows
        return jax.tree.unflatten(structure, map(partial(reordered, name=name), leaves, found, labels))
    return rows[:, positions(found, labels, name)]


def positions(found: tuple[Hashable, ...], labels: tuple[Hashable, ...], name: str) -> list[int]:
    """Returns the position of each of `labels` among those `found`, or raises if they cannot be matched."""
    if found == labels:
        return list(range(len(labels)))
    if len(set(found)) < len(found) or len(found) != len(labels) or set(found) != set(labels):
        repeat = " Labels that repeat cannot be matched by name." * (len(set(labels)) < len(labels))
        raise ValueError(
            f"{name} has columns {list(found)}, not {list(labels)}.{repeat} Select those, in that order."
        )
    places = {label: place for place, label in enumerate(found)}
    return [places[label] for label in labels]


def own_labels(value: Tree) -> Labels:
    """Returns the labels along the last axis of a pandas Series or of a table."""
    if _has_columns(value):
        return column_labels(value)
    return tuple(map(plain_label, value.index)) if hasattr(value, "iloc") else None


def are_names(found: Labels, labels: Labels) -> bool:
    """Returns whether `found` is to be matched with `labels` by name. pandas's default 0, 1, … usually is not."""
    return bool(found and labels and (found != tuple(range(len(found))) or set(found) == set(labels)))


def by_feature_name(value: Tree, labels: Labels, name: str) -> Tree:
    """Puts a Series with an entry for each feature, or a table with a row and a column for each, in `labels`' order."""
    if not (labels and hasattr(value, "iloc")):
        return value
    if are_names(found := tuple(map(plain_label, value.index)), labels):
        value = value.iloc[positions(found, labels, name)]
    return in_order(value, labels, name) if are_names(column_labels(value), labels) else value


def in_row_order(K: Tree) -> Tree:
    """Returns K with its columns in the order of its rows, if it is a DataFrame whose columns name its rows."""
    if not (_has_columns(K) and hasattr(K, "iloc")):
        return K
    rows = tuple(map(plain_label, K.index))
    return in_order(K, rows, "K") if set(rows) == set(column_labels(K) or ()) else K


def check_same_rows(**tables: Tree) -> None:
    """Refuses pandas objects that label the same rows in different orders, since rows are paired by position."""
    indexes = [
        (name, leaf.index)
        for name, table in tables.items()
        for leaf in _flatten_tables(table)[0]
        if hasattr(leaf, "iloc")
    ]
    for name, index in indexes[1:]:
        first_name, first = indexes[0]
        alike = (len(index), index.nlevels) == (len(first), first.nlevels) and not index.equals(first)
        if alike and index.isin(first).all() and first.isin(index).all():
            raise ValueError(
                f"{name} and {first_name} label the same rows in different orders. To pair them by label, use "
                f"{name}.loc[{first_name}.index]; to pair them by position, use {name}.to_numpy()."
            )


# Masked arrays, and columns of times.


def has_mask(value: Tree) -> bool:
    """Returns whether the value is a masked array, or a list of them, which NumPy would silently unmask."""
    return any(map(np.ma.isMaskedArray, value if isinstance(value, list | tuple) else [value]))


def refuse_masks(**arrays: Tree) -> None:
    for name, array in arrays.items():
        if has_mask(array) and (mask := np.ma.getmaskarray(np.ma.array(array))).any():
            raise ValueError(
                f"{name} has a masked entry in row {np.argwhere(np.atleast_1d(mask))[0, 0]}, and what lies under a "
                "mask is no data. Fill it in, or drop the row."
            )


def kinds_of_time(X: Tree) -> Kinds:
    """Returns, for each column of times, whether it holds durations, or times with or without a zone."""
    if hasattr(X, "iloc") and X.ndim == 2:
        dtypes = list(X.dtypes)
    else:
        dtypes = [X.dtype] * X.shape[1] if isinstance(X, np.ndarray) and X.ndim == 2 else []
    return {column: _kind_of(dtype) for column, dtype in enumerate(dtypes) if dtype.kind in "Mm"}


def _kind_of(dtype: Tree) -> str:
    zone = getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)
    return "durations" if dtype.kind == "m" else "times with a zone" if zone else "times with no zone"


def check_same_times(X: Tree, expected: Kinds) -> None:
    for column, kind in kinds_of_time(X).items():
        if expected.get(column, kind) != kind:
            raise ValueError(
                f"Column {column} of X holds {kind}, but in the training data it held {expected[column]}. Give both "
                "the same kind, as by tz_localize."
            )


def as_numbers(X: Tree) -> Tree:
    """Returns X with its times as seconds, and without its labels unless they are distinct strings."""

    def seconds(times: Tree) -> np.ndarray:
        origin = np.zeros((), f"{times.dtype.kind}8[us]")
        return (np.asarray(times, origin.dtype) - origin) / np.timedelta64(1, "s")

    if isinstance(X, np.ndarray) and X.dtype.kind in "Mm":
        return seconds(X)
    if not (hasattr(X, "iloc") and X.ndim == 2):
        return X
    if not (X.columns.is_unique and all(isinstance(label, str) for label in X.columns)):
        X = X.set_axis(range(X.shape[1]), axis=1)
    for column in kinds_of_time(X):
        X = X.copy()
        X.isetitem(column, seconds(X.iloc[:, column]))
    return X


def is_missing(item: Tree) -> bool:
    """Whether one entry of a table is None, NaN, or one of pandas's marks for those."""
    return (
        item is None
        or type(item).__name__ in ("NAType", "NaTType")
        or (isinstance(item, float | np.floating) and item != item)
    )
