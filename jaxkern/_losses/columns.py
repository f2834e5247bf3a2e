"""Fits the columns of the targets one by one, for losses under which they share no matrix."""

from collections.abc import Callable

import jax
from jax import lax

from jaxkern._info import Info
from jaxkern._linalg.saddle import Pair


def each_column(
    fit: Callable[[jax.Array, jax.Array, jax.Array | None], tuple[Pair, Info]],
    Y: jax.Array,
    offsets: jax.Array,
    start: jax.Array | None,
) -> tuple[Pair, Info]:
    if Y.shape[1] == 1:
        return fit(Y, offsets, start)
    columns = Y.T[:, :, None], offsets[:, None], None if start is None else start.T[:, :, None]
    (alpha, offsets), info = lax.map(lambda column: fit(*column), columns)
    return (alpha[:, :, 0].T, offsets[:, 0]), info._joined()
