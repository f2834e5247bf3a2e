"""Reads `noise_groups`: a label for each row, or for each of a list of observations."""

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.rows import At, is_observation
from jaxkern._base.types import Array
from jaxkern._host.tables import check_same_rows, column_labels, columns_of, plain_label
from jaxkern._inputs.observations import Group, flattened, spread_over_groups


def labels_in(ids: Tree, X: Tree) -> tuple[Hashable, ...]:
    """Returns the distinct labels, sorted."""
    if is_traced(ids):
        raise TypeError(
            "noise_groups must be concrete, since it sets the number of parameters. Close over it."
        )
    return tuple(map(plain_label, np.unique(np.concatenate([part.ravel() for part in _parts(ids, X)]))))


def group_numbers(
    ids: Tree, X: Tree, groups: list[Group] | None, rows: int, labels: tuple[Tree, ...]
) -> Array:
    """Returns the position of each row's label among `labels`. A traced label that is not there gets −1."""
    check_same_rows(X=X, noise_groups=ids)
    places = {label: place for place, label in enumerate(labels)}

    def numbered(part: Array) -> Array:
        if is_traced(part):
            matches = jnp.stack([part.astype(float) == label for label in labels], axis=-1)
            return jnp.where(matches.any(axis=-1), jnp.argmax(matches, axis=-1), -1)
        found, index = np.unique(part, return_inverse=True)
        if unknown := [label for label in map(plain_label, found) if label not in places]:
            raise ValueError(f"noise_groups holds {unknown[0]!r}, but the model's groups are {list(labels)}.")
        return np.array([places[plain_label(label)] for label in found], np.int32)[index].reshape(part.shape)

    parts = list(map(numbered, _parts(ids, X)))
    numbers: Tree = parts if _is_list(ids, X) else parts[0]
    if groups is not None:
        numbers = flattened(spread_over_groups(numbers, "noise_groups", groups, X))
    if numbers.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"noise_groups has shape {numbers.shape}, but must have a label a row: ({rows},).")
    return (numbers.ravel() + np.zeros(rows, numbers.dtype)).astype(np.int32)


def _named_columns(X: Tree) -> dict[Hashable, Tree]:
    if hasattr(X, "columns"):
        return dict(zip(column_labels(X) or (), columns_of(X), strict=True))
    return X if isinstance(X, dict) and not hasattr(X, "shape") else {}


def name_of_column(ids: Tree, X: Tree) -> Hashable:
    """Returns the name of the column of a table or a dict that holds these labels, or None."""

    def holds_them(column: Tree) -> bool:
        is_plain = getattr(column, "ndim", 0) == 1 and not is_traced(column)
        return is_plain and np.array_equal(np.asarray(column).astype(str), np.asarray(ids).astype(str))

    return next((name for name, column in _named_columns(X).items() if holds_them(column)), None)


def column_named(X: Tree, name: Hashable) -> Tree:
    return None if name is None else _named_columns(X).get(name)


def _is_list(ids: Tree, X: Tree) -> bool:
    return is_observation(X) and not isinstance(X, At) and isinstance(ids, list | tuple)


def _parts(ids: Tree, X: Tree) -> list[Array]:
    def read(part: Tree) -> Array:
        if is_traced(part):
            return jnp.asarray(part)
        array = np.asarray(part)
        is_missing = np.ma.is_masked(part) or (hasattr(part, "isna") and np.any(part.isna()))
        if is_missing or (array.dtype.kind == "f" and np.isnan(array).any()):
            raise ValueError("noise_groups holds NaN or a masked entry. Give every row a group.")
        return array

    return list(map(read, ids if _is_list(ids, X) else [ids]))
