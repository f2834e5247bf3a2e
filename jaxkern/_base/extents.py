"""The least and greatest value of each column, computed where the array is."""

import functools
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.placement import beside, on_device
from jaxkern._base.small import is_small
from jaxkern._base.types import Array


class Extent(NamedTuple):
    finite: bool  # whether every value is
    lowest: np.ndarray  # of each column's finite values
    highest: np.ndarray

    @property
    def largest(self) -> np.ndarray:
        return np.maximum(np.maximum(-self.lowest, self.highest), 0)


def extent(array: Array, weights: Array | None = None) -> Extent:
    """Over the rows whose weight is not zero, and computed where the array is, unless it is small."""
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
    counted = xp.ones_like(finite) if weights is None else (weights.astype(bool))[:, None]
    return Extent(
        xp.all(finite | ~counted),
        xp.min(values, axis=0, where=finite & counted, initial=np.inf),
        xp.max(values, axis=0, where=finite & counted, initial=-np.inf),
    )


_extent_on_device = jax.jit(functools.partial(_extent_by, jnp))
