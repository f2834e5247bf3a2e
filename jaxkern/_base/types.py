"""Names for the kinds of value that public functions take."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeAlias

import jax
import numpy as np


class SupportsArray(Protocol):
    """Anything that NumPy can read, such as a pandas table or column."""

    def __array__(self) -> np.ndarray: ...


class SparseMatrix(Protocol):
    """A SciPy sparse matrix or array."""

    def toarray(self) -> np.ndarray: ...


Array: TypeAlias = jax.Array | np.ndarray
Scalar: TypeAlias = float | np.number | Array  # one number, which may be traced
ArrayLike: TypeAlias = Scalar | SupportsArray | SparseMatrix | Sequence["ArrayLike"]
# Points are (n,) or (n, d), or a dict or tuple of arrays with n rows. One point is the same without the first axis.
Points: TypeAlias = ArrayLike | Mapping[str, "Points"] | tuple["Points", ...]
Flags: TypeAlias = bool | Mapping[str, "Flags"] | Sequence["Flags"]  # a pytree of booleans


class Observation(Protocol):
    """Points with an operator to observe at them, as `at` returns them."""

    @property
    def operator(self) -> object: ...


Observations: TypeAlias = Points | Observation | Sequence[Points | Observation]
