"""Flattens what is given for each group of observations: targets, weights and noise groups."""

import math

import jax.numpy as jnp
import numpy as np

from jaxkern._base import reading
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.readings import At
from jaxkern._base.types import Array
from jaxkern._kernels.observations import Group


def flat_targets(y: Tree, groups: list[Group], X: Tree) -> Array:
    """(rows,) or (rows, t)."""
    parts: list[Array] = []
    for name, value, group in _by_group(y, "y", groups, X):
        array, shape = reading.as_array(value, name), group.shape
        if _squeezed(array.shape) == _squeezed(shape) and array.shape[:1] == shape[:1]:
            parts.append(array.reshape(-1))
        elif array.shape[:-1] == shape and array.size:
            parts.append(array.reshape(group.size, -1))
        else:
            raise ValueError(f"{name} has shape {array.shape}, but its observations have shape {shape}.")
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(
            f"The groups differ in their number of targets: {[part.shape[1:] for part in parts]}."
        )
    return _joined(parts)


def spread(values: Tree, name: str, groups: list[Group], X: Tree) -> list[Array]:
    """For each group, (points, outputs), from one number, one a point or one an observation."""
    if not isinstance(values, list | tuple) and np.shape(values) == (sum(group.size for group in groups),):
        ends = np.cumsum([group.size for group in groups])
        array = reading.as_array(values, name)
        return [
            array[end - one.size : end].reshape(one.shape[0], -1)
            for end, one in zip(ends, groups, strict=True)
        ]
    values = [values] * len(groups) if not isinstance(X, At) and not np.iterable(values) else values
    parts = []
    for own_name, value, group in _by_group(values, name, groups, X):
        array, (n, *outputs) = reading.as_array(value, own_name), group.shape
        if array.shape not in ((), (n,), (n, 1), group.shape):
            raise ValueError(
                f"{own_name} has shape {array.shape}, but must be one number, ({n},) or {group.shape}."
            )
        xp = jnp if is_traced(array) else np
        parts.append(xp.broadcast_to(array.reshape(n if array.ndim else 1, -1), (n, math.prod(outputs))))
    return parts


def flat(parts: list[Array]) -> Array:
    return _joined([part.reshape(-1) for part in parts])


def _by_group(values: Tree, name: str, groups: list[Group], X: Tree) -> list[tuple[str, Tree, Group]]:
    if isinstance(X, At):
        return [(name, values, groups[0])]
    if not isinstance(values, list | tuple) or len(values) != len(groups):
        raise ValueError(
            f"X is a list of {len(groups)} groups, so {name} must be a list with an entry for each."
        )
    return [(f"{name}[{index}]", value, groups[index]) for index, value in enumerate(values)]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _joined(parts: list[Array]) -> Array:
    if len(parts) == 1 or not is_traced(parts):
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
    return jnp.concatenate([jnp.asarray(part, float) for part in parts])
