"""Checks points against a kernel and casts them to a fit's float type.

Points that the cast would ruin, such as Unix times in float32, are kept exactly, as `Unrounded`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, cast_floats, is_float, is_traced, row_count, take
from jaxkern._base.rows import SparseRows, points_of
from jaxkern._base.types import Array, Scalar
from jaxkern._host import reading
from jaxkern._host.compiling import compiled
from jaxkern._host.float64 import in_float64
from jaxkern._host.padding import placed
from jaxkern._host.placement import beside, on_device, uncommitted
from jaxkern._host.precision import call_in_float64, can_widen, without_derivatives
from jaxkern._host.reading import (
    USE_FLOAT64,
    as_rows_like,
    check_alike,
    check_distinct,
    check_finite,
    extent,
    to_device,
)
from jaxkern._host.unrounded import Unrounded, is_unrounded, on_host, without_remainders

# A cast may move a value by this fraction of the kernel's lengthscale, or of the column's spread. It is a judgement,
# like the other thresholds in this file: a stricter one sends more calls to float64, and a looser one loses accuracy.
_ROUNDING_LIMIT = 1e-3
# A sparse column is checked only if it holds a value above `_LARGE`, below which float32 rounds by less than 1e-4. The
# check makes columns dense, so `_MOST_COLUMNS` bounds its memory.
_LARGE, _MOST_COLUMNS = 2**10, 256
# Where the kernel is unknown, a cast may merge one in this many distinct values. That counts as ordinary rounding.
ONE_MERGE_IN = 100


class RuinedByCast(ValueError):
    """Raised for points that need float64. It reaches a user only where float64 is not available."""


class AnyKernel(Protocol):
    """What this module calls on a `Kernel`, which is defined in a later layer."""

    def _embed(self, X: Tree) -> Tree: ...

    def _pair(self, a: Tree, b: Tree) -> jax.Array: ...

    def _diagonal(self, A: Tree) -> jax.Array: ...

    def _walk(self) -> list[Tree]: ...

    def _check_parameters(self) -> None: ...


Bound = TypeVar("Bound", bound=AnyKernel)


@functools.singledispatch
def bind_kernel(k: AnyKernel, X: Tree, dtype: np.dtype) -> Tree:
    """Returns the kernel, checked against the shapes of X, and with any user code in it traced."""
    raise NotImplementedError


@functools.singledispatch
def lengthscales(k: AnyKernel) -> np.ndarray | None:
    """Returns the distance over which the kernel changes, for each feature, if that is known."""
    return None


@functools.singledispatch
def domain_error(k: AnyKernel) -> str | None:
    """Returns the rule that the kernel's points must obey, if any. It embeds a row that breaks the rule as NaN."""
    return None


@functools.singledispatch
def takes_row_numbers(k: AnyKernel) -> bool:
    return False


def known(value: Scalar) -> np.ndarray | None:
    """Returns a parameter's value, or None if it is traced."""
    return None if is_traced(value) else np.asarray(value, float)


def prepare(k: Bound, X: Tree, dtype: np.dtype) -> Bound:
    """Returns the kernel checked, cast to `dtype` and bound, ready to be an argument of a compiled function."""
    k._check_parameters()
    return beside(bind_kernel(cast_floats(k, dtype), X, dtype), X)


# Reading and casting points.


def read_queries(
    k: AnyKernel,
    Z: Tree,
    X: Tree,
    dtype: np.dtype,
    X_name: str = "the training data",
    name: str = "Z",
    weights: Tree = None,
    for_padding: bool = False,
) -> Tree:
    """Returns Z, checked and in the form of the points X with which the bound kernel k will compare it."""
    X = points_of(X)
    if is_unrounded(Z) and is_traced(Z):  # a model's own centres
        return Z
    given, rows = cast_queries(Z, without_remainders(X), dtype, X_name, name, weights, for_padding)
    if not is_unrounded(X):
        return cast_or_exact(k, given, rows, name, dtype, weights, among=X)
    if any(is_traced(leaf) and leaf.dtype == np.float32 for leaf in jax.tree.leaves(given)):
        raise ValueError(
            f"float32 cannot tell nearby values of {X_name} apart, and {name} was cast to it when it was traced. "
            f"Close over {name}, subtract an offset from all the points, or {reading.USE_FLOAT64}."
        )
    _check_domain(k, given, name, dtype, weights)
    return exact_points(given, rows)


def cast_queries(
    Z: Tree,
    X: Tree,
    dtype: np.dtype,
    X_name: str = "the training data",
    name: str = "Z",
    weights: Array | None = None,
    for_padding: bool = False,
) -> tuple[Tree, Tree]:
    """Returns Z in the form of the points X with which it will be compared, both before and after its cast."""
    Z = beside(as_rows_like(Z, name, X), X)
    check_alike(Z, name, X, X_name)
    check_finite(Z, name, weights)
    for (path, new), old in zip(jax.tree.leaves_with_path(Z), jax.tree.leaves(X), strict=True):
        if path and is_float(new) and not is_float(old):
            raise ValueError(
                f"{name}{jax.tree_util.keystr(path)} holds floats where {X_name} holds integers. Use one type."
            )

    def cast(new: Array, old: Array) -> jax.Array:
        stays_integer = old is not X and not is_float(old)
        return (
            to_device([new], dtype, name)[0]
            if stays_integer
            else points_to_device(new, dtype, name, for_padding=for_padding)
        )

    return Z, jax.tree.map(cast, Z, X)


def points_to_device(rows: Tree, dtype: np.dtype, name: str, *, for_padding: bool = False) -> Tree:
    """Casts as `to_device` does. Traced integers cannot be refused, so a column that the cast merges becomes NaN."""
    floats = to_device(rows, dtype, name, for_padding=for_padding)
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


def exact_points(given: Tree, rows: Tree) -> Unrounded:
    """Returns the `given` points exactly, in the structure of `rows`, which are those points after their cast."""

    def exact(given: Tree, rows: Tree) -> Unrounded:
        return Unrounded.of(
            jax.tree.map(lambda old, new: to_device(old, float, "") if is_float(new) else new, given, rows)
        )

    if is_traced(given):
        return in_float64(exact, given, rows)
    with jax.core.eval_context():
        return placed(in_float64(exact, given, rows))


def cast_or_exact(
    k: AnyKernel,
    given: Tree,
    rows: Tree,
    name: str,
    dtype: np.dtype,
    weights: Tree = None,
    among: Tree = None,
    *,
    trust_lengths: bool = True,
) -> Tree:
    """Returns `rows`, which are the `given` points after their cast, or the exact points if the cast ruined them.

    The kernel is bound. Without `trust_lengths` its parameters are still to be tuned, and the points' spread is used.
    """

    def check() -> None:
        lengths = lengthscales(k) if trust_lengths else None
        check_rounding(given, name, dtype, lengths=lengths, weights=weights, among=among)
        if trust_lengths:
            check_cast(k, given, name, dtype, weights, among)

    return unless_ruined(check, given, rows, dtype)


def unless_ruined(check: Callable[[], None], given: Tree, rows: Tree, dtype: np.dtype) -> Tree:
    """Returns `rows`, or the `given` points exactly if `check` raises `RuinedByCast` and float64 is available."""
    try:
        check()
    except RuinedByCast:
        if not can_widen(dtype):
            raise
        return exact_points(given, rows)
    return rows


def _check_domain(k: AnyKernel, rows: Tree, name: str, dtype: np.dtype, weights: Tree) -> None:
    rule = next(filter(None, (domain_error(part) for part in k._walk())), None)
    if rule is None:
        return
    if getattr(rows, "dtype", None) == np.bool_ and any(takes_row_numbers(part) for part in k._walk()):
        raise ValueError(
            f"{name} holds booleans, but the kernel takes row numbers. For a mask, use np.flatnonzero."
        )
    if is_traced((rows, weights)):
        return
    with jax.ensure_compile_time_eval():
        broken = _is_outside_domain(lax.stop_gradient(k), reading.to_device(rows, dtype, name))
    if not is_traced(broken) and len(
        found := np.flatnonzero(np.asarray(broken) & (weights is None or np.asarray(weights) != 0))
    ):
        raise ValueError(f"The kernel cannot take row {found[0]} of {name}: {rule}.")


@compiled
def _is_outside_domain(k: AnyKernel, rows: Tree) -> jax.Array:
    embedded = k._embed(rows)
    parts = jax.tree.leaves((k._diagonal(embedded), embedded))
    return jnp.stack([jnp.isnan(part).any(axis=tuple(range(1, part.ndim))) for part in parts]).any(axis=0)


# Judging a cast by how far it moves the values.


def check_rounding(
    rows: Tree,
    name: str,
    dtype: np.dtype,
    *,
    lengths: np.ndarray | None = None,
    weights: Array | None = None,
    among: Tree = None,
) -> None:
    """Raises `RuinedByCast` for values that a cast to `dtype` would move enough to change the answer.

    A move is judged against the kernel's `lengths` if it has them, else against the column's spread.
    `among` holds other points with which these will be compared.
    """
    if isinstance(rows, SparseRows):
        return _check_sparse(rows, name, dtype, lengths, weights, among)
    others = [] if is_traced(among) else jax.tree.leaves(among)
    weights = None if is_traced(weights) else weights
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(rows)):
        kept_as_integers = bool(path) and not is_float(leaf)
        if not (kept_as_integers or is_traced(leaf)):
            check_distinct(leaf, dtype, name)
        if is_traced(leaf) or leaf.dtype == dtype or dtype == np.float64 or kept_as_integers or not leaf.size:
            continue
        parts = [(leaf, weights), *[(other, None) for other in others[index : index + 1]]]
        if any(on_device(part) for part, _ in parts) and _cast_is_safe(
            parts, dtype, None if path else lengths
        ):
            continue
        values = np.asarray(leaf, float).reshape(len(leaf), -1)
        if weights is not None:
            values = values[np.asarray(weights) != 0]
        values = values[(np.abs(values) <= np.finfo(dtype).max).all(axis=1)]
        if others:
            values = np.concatenate([values, np.asarray(others[index], float).reshape(-1, values.shape[1])])
        column = _ruined_column(values, dtype, None if path else lengths) if len(values) > 1 else None
        if column is not None:
            raise _rounding_error(name + jax.tree_util.keystr(path), dtype, column, values[:, column])


def _rounding_error(name: str, dtype: np.dtype, column: int, values: np.ndarray) -> RuinedByCast:
    return RuinedByCast(
        f"{dtype} cannot tell nearby values of {name} apart: column {column} runs from {values.min():.12g} to "
        f"{values.max():.12g}. Subtract an offset before passing it, or {USE_FLOAT64}."
    )


def _check_sparse(
    rows: SparseRows,
    name: str,
    dtype: np.dtype,
    lengths: np.ndarray | None,
    weights: Array | None,
    among: Tree,
) -> None:
    """Checks only the columns that hold large values, such as a time beside word counts."""
    if is_traced(rows) or dtype in (rows.dtype, np.float64):
        return
    counted = rows if weights is None or is_traced(weights) else take(rows, np.asarray(weights) != 0)
    columns = np.unique(np.asarray(counted.indices)[np.abs(counted.values) > _LARGE])[:_MOST_COLUMNS]
    parts = [counted, *([] if among is None or is_traced(among) else [among])]
    if len(columns):
        values = np.concatenate([part.tocsr()[:, columns].toarray() for part in parts])
        if (column := _ruined_column(values, dtype, lengths)) is not None:
            raise _rounding_error(name, dtype, columns[column], values[:, column])


def _cast_is_safe(
    parts: list[tuple[Array, Array | None]], dtype: np.dtype, lengths: np.ndarray | None
) -> bool:
    """Returns whether the ranges of the (array, weights) pairs already show that the cast is harmless.

    They nearly always do, which spares the copy to the host that `_ruined_column` needs.
    """

    def greatest_move(array: Array, weights: Array | None) -> np.ndarray | float:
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


def _ruined_column(values: np.ndarray, dtype: np.dtype, lengths: np.ndarray | None) -> int | None:
    """Returns the first column in which the cast moves nearby values by too much, if there is one."""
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
        # A move that all the rows share counts too, since later points will not share it.
        largest = np.maximum(np.abs(changes), np.abs(moves[order[1:], column]))
        if (near & (largest > _ROUNDING_LIMIT * lengths[column])).any():
            return int(column)
    return None


# Judging a cast by the kernel's own values.
#
# A user's function states no lengthscale, and may cast integers itself. So where rounding is large beside the gaps
# between values, a few pairs are computed in both float types.

# These sizes bound the cost of the check, and larger ones would miss less. It computes `_PAIRS` pairs in each of at
# most `_PROBED_COLUMNS` columns, and it estimates a column's small gaps from its first `_SCREENED_ROWS` rows.
_PAIRS, _PROBED_COLUMNS, _SCREENED_ROWS = 128, 8, 512
# A column is probed if the cast moves a value by this fraction of its small gaps, or of one unit if that is less.
_DOUBTFUL_MOVE = 1e-3
# The float types may differ by this fraction of the kernel's size, which is of the same order as `_ROUNDING_LIMIT`.
_ALLOWED_ERROR = 2e-3


def check_cast(
    k: AnyKernel, rows: Tree, name: str, dtype: np.dtype, weights: Tree = None, among: Tree = None
) -> None:
    """Raises `RuinedByCast` if float32 would change the bound kernel's values at the rows, which are not yet cast.

    It also checks the kernel's domain. `among` holds points with which the rows will be compared.
    """
    rows = on_host(points_of(rows))
    _check_domain(k, rows, name, dtype, weights)
    if dtype != np.float32 or is_traced(rows) or not row_count(rows) or isinstance(rows, SparseRows):
        return
    doubtful = [
        (index, column)
        for index, leaf in enumerate(jax.tree.leaves(rows))
        for column in _doubtful_columns(leaf)
    ]
    if not doubtful:
        return
    k = uncommitted(without_derivatives(k))
    rows = jax.device_get(rows)
    if weights is not None and not is_traced(weights):
        rows = take(rows, np.asarray(weights) != 0)
    if among is not None and not is_traced(among):
        rows = jax.tree.map(_joined, rows, jax.device_get(among))
    for index, column in doubtful[:: -(-len(doubtful) // _PROBED_COLUMNS)]:
        path, leaf = jax.tree.leaves_with_path(rows)[index]
        values = leaf.reshape(len(leaf), -1)[:, column] if len(leaf) else leaf
        if len(values) < 2:
            continue
        if is_traced(k):  # its values are unknown. Integers in a pytree are not cast here
            ruined = (is_float(leaf) or not path) and _merges_many(values)
        else:
            ruined = _float32_error(k, *_probe_pairs(rows, index, column), name) > _ALLOWED_ERROR
        if ruined:
            raise RuinedByCast(
                f"float32 cannot tell nearby values of {name}{jax.tree_util.keystr(path)} apart, and the kernel "
                f"may depend on them: column {column} runs from {np.nanmin(values):.12g} to {np.nanmax(values):.12g}. "
                f"Subtract an offset before passing it, number ids from 0, or {reading.USE_FLOAT64}."
            )


def _joined(new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.concatenate([new, old], dtype=float if is_float(old) else None)


def _merges_many(values: np.ndarray) -> bool:
    """Returns whether float32 merges many values that differ by a whole unit or more, as ids and times do."""
    distinct = np.unique(values[np.isfinite(values)])
    merged = (np.diff(distinct) >= 1) & (np.diff(distinct.astype(np.float32)) == 0)
    return bool(ONE_MERGE_IN * merged.sum() > len(distinct))


def _doubtful_columns(leaf: jax.Array | np.ndarray) -> list[int]:
    """Returns the columns whose rounding to float32 is large enough to be worth probing."""
    if leaf.dtype.itemsize < (8 if is_float(leaf) else 4):
        return []
    if on_device(leaf) or not is_float(leaf):
        return np.flatnonzero(extent(leaf).largest > (2**14 if is_float(leaf) else 2**24 - 1)).tolist()
    values = leaf.reshape(len(leaf), -1)
    with np.errstate(invalid="ignore", over="ignore"):  # masked rows may hold anything
        moves = np.fmax.reduce(np.abs(values.astype(np.float32) - values), axis=0)
        gaps = np.diff(np.sort(values[:_SCREENED_ROWS], axis=0), axis=0, append=np.inf)
    small = np.sort(np.where(gaps > 0, gaps, np.inf), axis=0)[len(gaps) // 20]
    return np.flatnonzero(moves > _DOUBTFUL_MOVE * np.minimum(small, 1)).tolist()


def _probe_pairs(rows: Tree, index: int, column: int) -> tuple[Tree, Tree]:
    """Returns some rows, and copies of them that hold another row's value in one column.

    Half of the pairs span the gaps that the cast distorts most, and half span gaps of every size.
    """
    leaves, structure = jax.tree.flatten(rows)
    values, order = np.unique(leaves[index].reshape(len(leaves[index]), -1)[:, column], return_index=True)
    values, order = values[np.isfinite(values)].astype(float), order[np.isfinite(values)]
    half, last = _PAIRS // 2, len(values) - 1
    moves = values.astype(np.float32) - values
    distortion = np.append(np.abs(np.diff(moves)) / np.maximum(np.diff(values), 1e-300), -1)
    worst = np.resize(np.argsort(-distortion), half)
    apart = np.geomspace(1, max(last, 1), half).astype(int)
    anywhere = np.random.default_rng(0).integers(0, np.maximum(last - apart, 0) + 1)
    first = order[np.concatenate([worst, anywhere])]
    second = order[np.minimum(np.concatenate([worst + 1, anywhere + apart]), last)]
    changed = [leaf[first] for leaf in leaves]
    flat = changed[index].reshape(_PAIRS, -1).copy()
    flat[:, column] = leaves[index][second].reshape(_PAIRS, -1)[:, column]
    changed[index] = flat.reshape(changed[index].shape)
    return take(rows, first), jax.tree.unflatten(structure, changed)


def _float32_error(k: AnyKernel, A: Tree, B: Tree, name: str) -> float:
    """Returns the greatest difference between the kernel in float32 and in float64, as a fraction of its size."""
    host = (
        contextlib.nullcontext()
        if plan().has_float64
        else jax.default_device(jax.local_devices(backend="cpu")[0])
    )
    with jax.core.eval_context(), host:
        cast = [reading.to_device(rows, np.float32, name) for rows in (A, B)]
        exact = list(map(exact_points, (A, B), cast))
        # The second shows a move that all the rows share, and that later points will not.
        narrow = np.array([_kernel_values(k, *cast), call_in_float64(_kernel_values, k, cast[0], exact[1])])
        wide = np.asarray(call_in_float64(_kernel_values, k, *exact))
    known = np.isfinite(wide).all(axis=0)
    errors = np.nan_to_num(np.abs(narrow - wide), nan=np.inf) / np.maximum(np.abs(wide).max(axis=0), 1e-30)
    return errors[..., known].max(initial=0)


@compiled
def _kernel_values(k: AnyKernel, A: Tree, B: Tree) -> jax.Array:
    A, B = k._embed(A), k._embed(B)
    return jnp.stack([jax.vmap(k._pair)(A, B), k._diagonal(A), k._diagonal(B)])
