"""Prepares the scikit-learn estimators' tables, by scikit-learn's own encoders and imputer. Only they import it."""

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder

from jaxkern._base.pytree import Tree
from jaxkern._base.rows import is_sparse
from jaxkern._host.columns import Seen, column_uses, holds_text, reads_columns
from jaxkern._host.parameters import Parametrised, map_parts
from jaxkern._host.placement import check_size
from jaxkern._host.tables import Labels, columns_of, is_missing
from jaxkern._kernels.base import On


def _columns(X: Tree) -> list[Tree] | None:
    """Returns a dense table's columns. Anything else is left for scikit-learn to judge."""
    if hasattr(X, "columns"):
        return columns_of(X)
    if is_sparse(X):
        return None
    array = (
        X
        if isinstance(X, np.ndarray)
        else np.array(X, object)
        if isinstance(X, list | tuple)
        else np.asarray(X)
    )
    return list(np.asarray(array).T) if array.ndim == 2 else None


def _as_floats(column: Tree) -> np.ndarray:
    if getattr(column.dtype, "kind", "O") in "biuf" and isinstance(column.dtype, np.dtype):
        return np.asarray(column, float)
    return np.array(
        [np.nan if is_missing(item) else item for item in np.asarray(column, object)], object
    ).astype(float)


def _is_text(column: Tree) -> bool:
    """Whether it holds categories. An array has one type for all its columns, so its text may stand for numbers."""
    if getattr(column.dtype, "name", None) == "category":
        return True
    if not (holds_text(column) and any(isinstance(item, str | bytes) for item in np.asarray(column, object))):
        return False
    try:
        _as_floats(column)
    except ValueError:
        return True
    return not isinstance(column, np.ndarray)


def _as_labels(column: Tree) -> np.ndarray:
    """Returns (n, 1) texts, in which 1 and 1.0 agree, and a missing entry is a label of its own."""

    def text(item: Tree) -> str:
        is_whole = isinstance(item, float | np.floating | bool | np.bool_) and item % 1 == 0
        return "" if is_missing(item) else f"={int(item) if is_whole else item}"

    return np.array(list(map(text, np.asarray(column, object))), object)[:, None]


class TableEncoder:
    """Turns text, categories and missing entries into numbers, in two steps.

    `coded` keeps the table's shape, for scikit-learn to check. It numbers the categories, and zeroes unused columns.
    `expanded` fills in missing numbers, and gives an indicator to each category that no `Categorical` takes.
    """

    def __init__(self, X: Tree, labels: Labels, kernels: list[Tree]) -> None:
        columns, self.labels = _columns(X) or [], labels
        self.count, seen = len(columns), Seen(tuple(range(len(columns))), labels)
        uses = [column_uses(k, seen) for k in kernels] if columns else []
        self.unused = [j for j in range(self.count) if not any(j in one for one in uses)]
        used = [j for j in range(self.count) if j not in self.unused]
        compared = [j for j in used if all(one.get(j, True) for one in uses)]
        self.indicated = [j for j in used if j not in compared and _is_text(columns[j])]
        knows_positions = any(
            reads_columns(k) or any(isinstance(part, On) for part in k._walk())
            for k in kernels
            if hasattr(k, "_walk")
        )
        if self.indicated and knows_positions:
            raise ValueError(
                f"{self._name(self.indicated[0])} holds categories, and the kernel picks its own columns. Give "
                "that one to jk.Categorical().on(...), and the others to the rest of the kernel."
            )
        self.ordinals = {
            j: OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(
                _as_labels(columns[j])
            )
            for j in compared + self.indicated
        }
        self.imputer: Tree = None

    def _name(self, j: int) -> str:
        return f"Column {self.labels[j] if self.labels else j!r} of X"

    def coded(self, X: Tree) -> Tree:
        """Returns X with only numbers in it. Its times must be numbers already."""
        columns = _columns(X)
        if columns is None or len(columns) != self.count:
            return X
        changed = {j: np.zeros(len(columns[j])) for j in self.unused}
        changed |= {j: self._numbered(j, columns[j]) for j in self.ordinals}
        changed |= {
            j: self._numbers(j, column)
            for j, column in enumerate(columns)
            if j not in changed and getattr(column.dtype, "kind", "O") in "OUS"
        }
        if not changed:
            return X
        if not hasattr(X, "iloc"):
            return np.column_stack([changed.get(j, column) for j, column in enumerate(columns)])
        X = X.copy()
        for j, values in changed.items():
            X.isetitem(j, values)
        return X

    def _numbered(self, j: int, column: Tree) -> np.ndarray:
        return self.ordinals[j].transform(_as_labels(column)).ravel() if len(column) else np.zeros(0)

    def _numbers(self, j: int, column: Tree) -> np.ndarray:
        try:
            return _as_floats(column)
        except (ValueError, TypeError) as error:
            raise type(error)(
                f"{self._name(j)} must hold numbers, or in training be text: {error}."
            ) from error

    def refuse_infinity(self, X: Tree) -> None:
        rows, columns = np.nonzero(np.isinf(X))
        if len(rows):
            raise ValueError(
                f"{self._name(columns[0])} holds infinity in row {rows[0]}. Replace it, or make it NaN."
            )

    def fit_expansion(self, X: Tree, weights: np.ndarray | None) -> None:
        """Learns from the coded rows that count."""
        self.sources = np.arange(X.shape[1])  # the column of X from which each feature comes
        if is_sparse(X):
            return
        self.imputer = SimpleImputer(keep_empty_features=True).set_output(transform="default").fit(X)
        if weights is not None:  # the imputer takes none
            means = np.ma.average(np.ma.masked_invalid(X), axis=0, weights=weights)
            self.imputer.statistics_ = np.ma.filled(means, 0)
        self.indicators = {
            j: OneHotEncoder(handle_unknown="ignore", sparse_output=False)
            .set_output(transform="default")
            .fit(X[:, [j]])
            for j in self.indicated
        }
        counts = [len(self.indicators[j].categories_[0]) if j in self.indicators else 1 for j in self.sources]
        self.sources = np.repeat(self.sources, counts)
        what = f"{self._name(int(np.argmax(counts)))}, as {max(counts):,} indicators,"
        if self.indicated:
            check_size(what, 32 * len(X) * len(self.sources), np.zeros(()), "Drop it, or use jk.Categorical.")

    def expanded(self, X: Tree) -> Tree:
        if self.imputer is None or not X.shape[0] or (is_sparse(X) and not self.indicated):
            return X
        X = self.imputer.transform(X.toarray() if is_sparse(X) else X)
        if not self.indicated:
            return X
        return np.hstack(
            [
                self.indicators[j].transform(X[:, [j]]) if j in self.indicators else X[:, [j]]
                for j in range(X.shape[1])
            ]
        )

    def for_features(self, k: Tree) -> Tree:
        """Returns the kernel, with each column's entry of a parameter repeated for that column's indicators."""

        def repeated(part: Parametrised) -> Parametrised:
            names = [name for name, rule in part._positive.items() if rule.shape == "features"]
            values = {
                name: getattr(part, name) for name in names if getattr(part, name).shape == (self.count,)
            }
            return part._replace(**{name: value[self.sources] for name, value in values.items()})

        return map_parts(repeated, k) if self.indicated and isinstance(k, Parametrised) else k
