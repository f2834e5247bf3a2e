"""K V as a Pallas Mosaic GPU kernel, in float32.

A block of 128 threads copies some centres, with their rows of V, to shared memory. Each thread keeps a few query
rows and their sums in registers, so one load of a centre serves several pairs. XLA adds the blocks' sums, which
keeps each running sum short and its rounding small.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._base.platform import plan
from jaxkern._base.tiles import overlapping_product

# The kernel, as a function of its parameters and of one difference for each feature.
Formula = Callable[[Sequence[jax.Array], Sequence[jax.Array]], jax.Array]

_THREADS = 128  # one warpgroup, which is Mosaic GPU's unit of execution
_CENTRES = 256  # the longest side that one asynchronous copy allows
_REGISTERS = 176  # for points and sums, which leaves the rest of a thread's 255 for the formula
_UNROLL = 2  # centres in each turn of the inner loop, which trades its overhead against code size


def product(formula: Formula, parameters: jax.Array, A: jax.Array, B: jax.Array, V: jax.Array) -> jax.Array:
    """Returns Σⱼ formula(parameters, A[i] − B[j]) V[j], for each i."""
    features, columns = A.shape[1], V.shape[1]
    free = _REGISTERS - len(parameters)
    height = _THREADS * next((rows for rows in (4, 2) if rows * (features + columns) <= free), 1)
    # The blocks' sums for one launch take no more memory than a stored tile would.
    entries = min(4 * plan().fused_entries, plan().kernel_entries * _CENTRES // columns)
    rows = _even_multiple(len(A), max(math.isqrt(entries), entries // len(B)), height)
    centres = _even_multiple(len(B), entries // rows, _CENTRES)
    launch = partial(_launch, formula, parameters, height)
    return overlapping_product(launch, A, B, V, rows, centres)


def _even_multiple(n: int, about: int, unit: int) -> int:
    """Returns a multiple of `unit` that cuts n into even parts of size near `about`."""
    count = -(-n // max(about, unit))
    return -(-n // (count * unit)) * unit


def _launch(
    formula: Formula, parameters: jax.Array, height: int, A: jax.Array, B: jax.Array, V: jax.Array
) -> jax.Array:
    (n, features), columns = A.shape, V.shape[1]
    queries = jnp.pad(A, ((0, -n % height), (0, 0))).T
    # Padding centres have zeros in V. Rows of 16 bytes suit both the copy and the widest load.
    centres = jnp.pad(jnp.hstack([B, V]), ((0, -len(B) % _CENTRES), (0, -(features + columns) % 4)))
    grid = queries.shape[1] // height, len(centres) // _CENTRES
    sums = plgpu.kernel(
        partial(_block, formula, height),
        out_type=jax.ShapeDtypeStruct((grid[1], columns, queries.shape[1]), V.dtype),
        scratch_types=[plgpu.SMEM((_CENTRES, centres.shape[1]), V.dtype), plgpu.Barrier()],
        grid=grid,
        grid_names=("queries", "centres"),
        compiler_params=plgpu.CompilerParams(approx_math=True),  # the hardware's exp and root: two ulps
    )(parameters, queries, centres)
    return sums.sum(axis=0).T[:n]


def _block(
    formula: Formula,
    height: int,
    parameters: jax.Ref,
    queries: jax.Ref,
    centres: jax.Ref,
    out: jax.Ref,
    shared: jax.Ref,
    arrived: jax.Ref,
) -> None:
    features, columns, part = queries.shape[0], out.shape[1], lax.axis_index("centres")
    rows = pl.ds(lax.axis_index("queries") * height, height)
    plgpu.copy_gmem_to_smem(centres.at[pl.ds(part * _CENTRES, _CENTRES)], shared, arrived)  # type: ignore[arg-type]
    layout = plgpu.Layout.WG_STRIDED((height,), vec_size=height // _THREADS)
    point = [plgpu.layout_cast(queries[feature, rows], layout) for feature in range(features)]
    held = [parameters[index] for index in range(parameters.shape[0])]
    plgpu.barrier_wait(arrived)  # type: ignore[arg-type]

    def add_centres(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        for offset in range(_UNROLL):
            j = step * _UNROLL + offset
            values = formula(held, [x - shared[j, feature] for feature, x in enumerate(point)])
            sums = [total + values * shared[j, features + column] for column, total in enumerate(sums)]
        return sums

    zeros = plgpu.layout_cast(jnp.zeros(height, out.dtype), layout)
    sums = lax.fori_loop(jnp.int32(0), jnp.int32(_CENTRES // _UNROLL), add_centres, [zeros] * columns)
    for column, total in enumerate(sums):
        out[part, column, rows] = total
