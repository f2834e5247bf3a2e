"""Named columns. A table that meets an earlier one is put in that one's order."""

from collections.abc import Hashable
from functools import partial

import jax

from jaxkern._base.pytree import Tree

Labels = tuple[Tree, ...] | None  # names, or for a pytree of tables, each leaf's labels


def _has_columns(value: object) -> bool:
    return hasattr(value, "columns")


def column_labels(X: Tree) -> Labels:
    """A table's column names. For a dict or tuple that holds tables, each leaf's labels."""
    if _has_columns(X):
        return tuple(X.columns)
    if isinstance(X, list):
        return None
    labels = [tuple(leaf.columns) if _has_columns(leaf) else None for leaf in _parts(X)[0]]
    return tuple(labels) if any(labels) else None


def _parts(X: Tree) -> tuple[list[Tree], Tree]:
    return jax.tree.flatten(X, is_leaf=lambda node: isinstance(node, list))


def in_order(table: Tree, labels: Labels, name: str) -> Tree:
    """`table` with its columns in the order of `labels`. If either has no names, position decides."""
    found = column_labels(table)
    if not (found and labels) or found == labels:
        return table
    if not _has_columns(table):
        parts, structure = _parts(table)
        if len(parts) != len(labels) or not all(isinstance(one, tuple | None) for one in labels):
            return table  # its structure differs, which the check of shapes reports
        return structure.unflatten(in_order(*pair, name) for pair in zip(parts, labels, strict=True))
    _check_same(found, labels, name)
    return table[list(labels)]


def reordered(rows: Tree, found: Labels, labels: Labels, name: str) -> Tree:
    """`in_order` for arrays that came from tables with the `found` labels."""
    if not (found and labels) or found == labels:
        return rows
    leaves, structure = jax.tree.leaves(rows), jax.tree.structure(rows)
    if leaves[0] is not rows:
        if len(found) != len(labels) or not all(isinstance(one, tuple | None) for one in labels):
            return rows
        return jax.tree.unflatten(structure, map(partial(reordered, name=name), leaves, found, labels))
    _check_same(found, labels, name)
    return rows[:, [found.index(label) for label in labels]]


def _check_same(found: tuple[Hashable, ...], labels: tuple[Hashable, ...], name: str) -> None:
    if len(set(found)) < len(found) or len(found) != len(labels) or set(found) != set(labels):
        raise ValueError(
            f"{name} has columns {list(found)}, not {list(labels)}. Select those, in that order."
        )


def by_feature_name(value: Tree, labels: Labels, name: str) -> Tree:
    """A pandas Series with an entry a feature, or a table with a row and a column for each, in `labels`' order."""
    if not (
        labels and hasattr(value, "loc") and set(value.index) == set(labels) and len(value) == len(labels)
    ):
        return value
    return in_order(value.loc[list(labels)], labels, name)


def point_labels(x: Tree) -> Labels:
    """The feature names of one row of a pandas table."""
    return tuple(x.index) if hasattr(x, "loc") and not _has_columns(x) else None
