"""Tables whose columns a kernel chooses: `Columns` picks some, and `Table` reads only those, with text as codes."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import numbers
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Tree, is_traced, take
from jaxkern._base.rows import is_sparse, points_of
from jaxkern._base.types import Array
from jaxkern._host import reading
from jaxkern._host.tables import Labels, column_labels, columns_of, in_order, is_missing, plain_label
from jaxkern._host.unrounded import is_unrounded, without_remainders

Uses = dict[Hashable, bool]  # for each column that is used, whether it is only ever compared for equality


@dataclasses.dataclass(frozen=True)
class Columns:
    """The function that `k.on` makes of names or numbers. It picks columns from a row, or entries from a dict."""

    keys: tuple[Hashable, ...]
    is_one: bool  # whether one key was given, and not a list
    positions: tuple[int, ...] | None = None  # where the last table with labels had them

    @classmethod
    def of(cls, given: Tree) -> Self:
        is_one = isinstance(given, str) or not np.iterable(given)
        keys = [given] if is_one else given.tolist() if hasattr(given, "tolist") else list(given)
        if not keys or any(isinstance(key, bool | np.bool_ | float | slice | list | None) for key in keys):
            raise TypeError(f"on takes a function, or the names or numbers of columns, not {given!r}.")
        return cls(tuple(map(plain_label, keys)), is_one)

    @property
    def __name__(self) -> str:
        return repr(self.keys[0] if self.is_one else list(self.keys))

    def located(self, labels: tuple[Hashable, ...]) -> Self:
        """Returns it with the keys' positions among `labels`, or with none if any is missing or ambiguous."""

        def places(key: Tree) -> set[int]:
            named = {place for place, label in enumerate(labels) if label == key}
            return named | ({key % len(labels)} if _is_position(key, len(labels)) else set())

        found = list(map(places, self.keys))
        is_clear = all(len(one) == 1 for one in found)
        return dataclasses.replace(self, positions=tuple(one.pop() for one in found) if is_clear else None)

    def among(self, count: int, labels: Labels = None) -> tuple[int, ...]:
        """Returns the positions in a row of `count` columns."""
        positions: Tree = self.positions or (self.keys if labels is None else [None])
        if not all(_is_position(one, count) for one in positions):
            has = f"the columns {list(labels)}" if labels else f"{count} columns, which have no names"
            raise ValueError(
                f"The kernel is on {self.__name__}, but the points have {has}. Each name or number must mean exactly "
                "one column. If a number is both a label and another position, rename the columns."
            )
        return tuple(one % count for one in positions)

    def entries_of(self, keys: list[Hashable]) -> tuple[Hashable, ...]:
        if missing := [key for key in self.keys if key not in keys]:
            raise ValueError(f"The kernel is on {missing[0]!r}, but the points have the entries {keys}.")
        return self.keys

    def __call__(self, x: Tree) -> Tree:
        if isinstance(x, Mapping | tuple):
            entries = _entries(x)
            chosen = OrderedDict((key, entries[key]) for key in self.entries_of(list(entries)))
            return chosen[self.keys[0]] if self.is_one else chosen
        # Static slices, unlike an index array, leave no numbers in the traced program.
        parts = [lax.index_in_dim(x, place, keepdims=False) for place in self.among(len(x))]
        return parts[0] if self.is_one else jnp.stack(parts)


def _is_position(key: Tree, count: int) -> bool:
    return type(key) is int and -count <= key < count


def _entries(x: Tree) -> dict[Hashable, Tree]:
    return dict(x) if isinstance(x, Mapping) else x._asdict() if hasattr(x, "_fields") else dict(enumerate(x))


class Seen(NamedTuple):
    """The columns that one part of a kernel is given."""

    columns: tuple[Hashable, ...]  # positions in the whole table, or a dict's keys
    labels: Labels = None
    are_keys: bool = False
    is_one_entry: bool = False  # whether it is the inside of one entry of a dict, which is read as a whole

    def through(self, chosen: Columns) -> Seen:
        if self.is_one_entry:
            return self
        if self.are_keys:
            return Seen(chosen.entries_of(list(self.columns)), None, True, chosen.is_one)
        places = chosen.among(len(self.columns), self.labels)
        return Seen(
            tuple(self.columns[one] for one in places),
            self.labels and tuple(self.labels[one] for one in places),
        )


@functools.singledispatch
def column_uses(k: object, seen: Seen) -> Uses:
    """Returns the columns that a kernel reads. By default it reads them all, as numbers."""
    return dict.fromkeys(seen.columns, False)


def reads_columns(k: Tree) -> bool:
    """Whether any part of the kernel chooses columns or takes categories."""
    return hasattr(k, "_walk") and any(part._columns or part._takes_categories for part in k._walk())


class Table(NamedTuple):
    """How to read points for a kernel, whose `Columns` have been located among the `labels`."""

    kernel: Tree
    labels: Labels  # the training table's
    like: Tree = None  # the training rows, if they have been read
    keeps_numbers: bool = False  # whether other code than the kernel sees the rows, as a mean does

    def read(self, X: Tree, name: str) -> Tree:
        """Returns X in the training order, with codes for categories, and with zeros in the columns that are unused."""
        if not reads_columns(self.kernel) or X is None or is_unrounded(X):
            return in_order(X, self.labels, name)
        if hasattr(X, "columns"):
            return self._frame(in_order(X, self.labels, name) if self.keeps_numbers else X, name)
        if is_sparse(X) or reading.is_jax_sparse(X) or (isinstance(X, list) and is_traced(X)):
            X = reading.as_array(X, name)
        elif not reading.is_one_array(X) and isinstance(X, Mapping | tuple):
            return self._by_entries(in_order(X, self.labels, name), name)
        array = X if isinstance(X, jax.Array | np.ndarray) else _without_conversion(X, name)
        if array.ndim < 2:
            return (
                self._column(array, column_uses(self.kernel, Seen((0,))).get(0), name)
                if array.ndim
                else array
            )
        uses = column_uses(self.kernel, Seen(tuple(range(array.shape[1]))))
        if array.dtype.kind in "OUS" or np.ma.isMaskedArray(array):
            named = [(f"Column {j} of {name}", array[:, j], uses.get(j)) for j in range(array.shape[1])]
            return _stacked([(own, self._column(values, use, own)) for own, values, use in named])
        if self.keeps_numbers or len(uses) == array.shape[1]:
            return array
        is_used = np.isin(np.arange(array.shape[1]), np.array(list(uses), int)).reshape(
            1, -1, *[1] * (array.ndim - 2)
        )
        xp = np if isinstance(array, np.ndarray) else jnp
        return reading.at_compile_time(lambda: xp.where(is_used, array, xp.zeros((), array.dtype)))

    def read_point(self, x: Tree, name: str) -> Tree:
        if not reads_columns(self.kernel) or isinstance(x, jax.Array):
            return x

        def one(value: Tree) -> Array:
            return (value if isinstance(value, jax.Array) else _without_conversion(value, name))[None]

        return take(self.read(jax.tree.map(one, x, is_leaf=reading.is_one_array), name), 0)

    def _frame(self, X: Tree, name: str) -> np.ndarray:
        found, columns = column_labels(X) or (), columns_of(X)
        labels = self.labels or found
        uses, named = column_uses(self.kernel, Seen(tuple(range(len(labels))), labels)), []
        for place, label in enumerate(labels):
            own, use = f"Column {label!r} of {name}", uses.get(place)
            if found != labels and use is not None and found.count(label) != 1:
                raise ValueError(f"{name} must have the column {label!r} once, but has {list(found)}.")
            values = columns[place if found == labels else found.index(label) if label in found else 0]
            named.append((own, self._column(values, use, own)))
        return _stacked(named)

    def _by_entries(self, X: Tree, name: str) -> Tree:
        entries = _entries(X)
        uses = column_uses(self.kernel, Seen(tuple(entries), are_keys=True))
        # Labels are kept for each leaf in turn, so a dict that holds tables must keep all its entries.
        if isinstance(X, Mapping) and not self.labels:
            like = None if self.like is None else points_of(without_remainders(self.like))
            wanted = like if isinstance(like, Mapping) else entries if self.keeps_numbers else uses
            entries = {key: value for key, value in entries.items() if key in wanted}
            self = self._replace(keeps_numbers=True)
        read = {key: self._column(value, uses.get(key), f"{name}[{key!r}]") for key, value in entries.items()}
        if isinstance(X, Mapping):
            return OrderedDict(read) if isinstance(X, OrderedDict) else read
        return type(X)(*read.values()) if hasattr(X, "_fields") else tuple(read.values())

    def _column(self, values: Tree, use: bool | None, name: str) -> Tree:
        if use is not None:
            return as_codes(values, name) if use else values
        if self.keeps_numbers and not holds_text(values):
            return values
        return np.zeros(
            len(
                values
                if reading.is_one_array(values) or hasattr(values, "shape")
                else jax.tree.leaves(values)[0]
            ),
            bool,
        )


def _without_conversion(values: Tree, name: str) -> np.ndarray:
    """Returns an array of numbers, or else of objects. NumPy would turn numbers beside text into text."""
    if holds_text(values):
        return np.asarray(values, object)
    return np.asarray(reading.as_array(values, name))


def _stacked(named: list[tuple[str, Tree]]) -> np.ndarray:
    columns = [(name, reading.as_array(values, name)) for name, values in named]
    array = np.stack([column for _, column in columns], axis=1)
    for name, column in columns:
        reading.check_distinct(column, array.dtype, name)
    return array


def holds_text(values: Tree) -> bool:
    """Whether any entry is neither a number nor missing."""
    if isinstance(values, Mapping) or is_traced(values) or is_sparse(values):
        return False
    if getattr(getattr(values, "dtype", None), "kind", "O") in "biuf" or isinstance(values, jax.Array):
        return False
    items = np.asarray(values, object).ravel()
    return np.asarray(values).dtype.kind in "Mm" or not all(
        _is_number(item) or is_missing(item) for item in items
    )


def _is_number(item: object) -> bool:
    return isinstance(item, numbers.Real | np.bool_)


def as_codes(values: Tree, name: str) -> Array:
    """Returns numbers as they are, and a code for any other label. A missing label becomes NaN.

    A code is a hash, so a model need keep no list of labels, and an unseen one differs from all. It has 30 bits, which
    float32 holds exactly.
    """
    if not holds_text(values):
        return values
    labels: dict[float, str] = {}

    @functools.cache
    def code(item: Tree) -> float:
        if is_missing(item) or _is_number(item):
            return float(item) if _is_number(item) else np.nan
        text = item.decode() if isinstance(item, bytes) else str(item)
        bits = int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:4])
        found = (-1) ** (bits >> 31) * (1 + bits % 2**23 / 2**23) * 2.0 ** ((bits >> 23) % 64 - 32)
        if labels.setdefault(found, text) != text:
            raise ValueError(
                f"{name} holds {labels[found]!r} and {text!r}, whose hashes are equal. With thousands of categories, "
                "number them yourself, and pass the integers."
            )
        return found

    each: Callable[..., np.ndarray] = np.frompyfunc(code, 1, 1)
    return each(np.ma.filled(np.ma.array(values, object), np.nan)).astype(float)


def with_text_as_codes(X: Tree, name: str) -> Tree:
    """Returns points with codes for all their text, when their kernel is not yet known."""
    if hasattr(X, "columns") and any(map(holds_text, columns_of(X))):
        return _stacked([(name, as_codes(column, name)) for column in columns_of(X)])
    if type(X) is dict:
        return {key: as_codes(value, name) for key, value in X.items()}
    return as_codes(X, name) if isinstance(X, np.ndarray) else X
