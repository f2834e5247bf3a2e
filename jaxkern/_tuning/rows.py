"""Prepares the rows for tuning: subsets, holes, the validation split, and the merging of copies."""

import math
from functools import partial
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.pytree import Tree, is_traced
from jaxkern._base.reductions import median, segment_sum
from jaxkern._base.rows import ObservedRows
from jaxkern._base.types import Array, ArrayLike, Observations
from jaxkern._host import reading
from jaxkern._host.padding import is_sharded, on_device_of
from jaxkern._solvers.problem import Problem

HeldOut = float | tuple[Observations, ArrayLike] | tuple[Observations, ArrayLike, ArrayLike | None]


def subset_of(problem: Problem, subset: ArrayLike | None, key: jax.Array) -> Problem:
    """Returns the rows that `subset` selects. It is a count of random rows, or row numbers."""
    if subset is None:
        return problem
    if reading.as_small(subset, "subset").ndim == 0:
        return problem.rows(jnp.sort(problem.random_rows(key)[: reading.as_count(subset, "subset")]))
    return problem.rows(reading.as_row_numbers(subset, "subset", problem.size))


def is_validation_data(validation: HeldOut | None) -> bool:
    """Returns whether `validation` holds rows, as opposed to a share to hold out."""
    return isinstance(validation, tuple | list) and len(validation) in (2, 3)


def with_holes_filled(problem: Problem) -> Problem:
    """Puts each target's median in its holes, so that the starts, which look at whole rows, see nothing wild."""
    if problem.target_weights is None:
        return problem
    seen = problem.entry_weights != 0
    return problem._replace(y=jnp.where(seen, problem.Y, median(problem.Y, seen)[None]))


def split_for_validation(problem: Problem, validation: Tree, key: jax.Array) -> tuple[Problem, Problem]:
    """Returns the rows to fit, and the masked rows to validate on."""
    share = 0.25 if validation is None else validation
    if not isinstance(share, float) or not 0 < round(share * problem.size) < problem.size:
        raise ValueError(
            f"validation must be (X, y), (X, y, weights) or a share that splits {problem.size} rows in two, "
            f"not {share!r}."
        )
    # Hold out every few rows in order of y, so that each class and range of targets is on both sides.
    order = problem.random_rows(key)
    order = order[jnp.argsort(jnp.where(problem.weights != 0, problem.Y[:, 0], jnp.inf)[order], stable=True)]
    count = round(share * problem.size)
    held = np.zeros(problem.size, bool)
    held[((np.arange(count) + 0.5) * problem.size / count).astype(int)] = True
    return problem.rows(order[~held]), problem.rows(order[held]).masked_differentiably()


# Copied rows.
#
# A copy predicts its original exactly, whatever the kernel is. So copies let the likelihood grow without limit as λ
# falls, and leak across a validation split. One row with their total weight gives the same fit. Repeated measurements
# are never merged, however little they scatter, since their scatter is what shows the noise.


# Points coincide if they are this near, in units of the columns' ranges. It allows for float32's seven digits.
_SAME = 1e-6
# Rows with equal targets are copies within this share of the usual distance between neighbours. Two pairs so near can
# send λ to its lower bound, and a larger share would risk merging true neighbours.
_NEAR = 0.03
# The usual distance is measured from this many rows. Each steadies it, and costs a pass over all rows.
_SPACING_PROBES = 16
# Rows are sorted along a random direction, and each is compared with this many before it. More would miss fewer near
# copies, at a proportional cost.
_WINDOW = 6
# Copies are merged only if there are more than this many for each repeated measurement. Fewer may agree by chance,
# and can lower λ only fivefold.
_COPIES_A_MEASUREMENT = 4


def without_copies(problem: Problem, floor: float) -> Problem:
    """Masks copies, and leaves their originals' weights. It is for a likelihood whose weights are counts."""
    merged = with_copies_merged(problem, floor, ties_show_noise=True)
    return (
        problem
        if merged is problem
        else problem._replace(given_weights=problem.weights * jnp.sign(merged.weights))
    )


def copies_a_measurement(problem: Problem, merged: Problem) -> jax.Array | None:
    """Returns the `Problem.copies` of a λ that is tuned on `merged`."""
    if merged is problem:
        return None
    before, after = (jnp.sum(one.weights != 0, dtype=problem.lam.dtype) for one in (problem, merged))
    return jnp.maximum(before, 1) / jnp.maximum(after, 1)


def with_copies_merged(problem: Problem, floor: float, *, ties_show_noise: bool) -> Problem:
    """Returns the problem with each group of copies' weight moved to one of its rows, which masks the others.

    `floor` is λ's lower bound divided by the targets' variance. A smaller scatter counts as none. With
    `ties_show_noise`, coarsely rounded readings that agree count as measurements, and not as copies.
    """
    if isinstance(problem.X, ObservedRows):
        return problem
    weights = problem.given_weights
    inputs = (
        (problem.X, problem.noise_groups),
        problem.y,
        np.ones(problem.size, problem.y.dtype) if weights is None else weights,
    )
    if not is_traced(inputs) and not any(map(is_sharded, jax.tree.leaves(inputs))):  # NumPy compiles nothing
        X, y, on_host = jax.device_get(inputs)
        merged, any_copies = _merged(np, X, y, on_host, floor, ties_show_noise)
        merged = on_device_of(merged, problem.y)
    else:
        merged, any_copies = _merged_on_device(*inputs, floor, ties_show_noise)
    return problem._replace(given_weights=merged) if is_traced(any_copies) or any_copies else problem


@partial(jax.jit, static_argnums=(3, 4))
def _merged_on_device(
    X: Tree, y: jax.Array, weights: jax.Array, floor: float, ties_show_noise: bool
) -> tuple[Tree, Tree]:
    return _merged(jnp, *lax.stop_gradient((X, y)), weights, floor, ties_show_noise)


def _merged(
    xp: ModuleType, X: Tree, y: Array, weights: Array, floor: float, ties_show_noise: bool
) -> tuple[Tree, Tree]:
    """Returns the merged weights, and whether there were any copies. `xp` is NumPy or `jax.numpy`."""
    n, counted = len(y), weights != 0
    rows, points = xp.arange(n), on_unit_cube(xp, X, counted, y.dtype)
    direction = np.random.default_rng(0).normal(size=(1, points.shape[1])).astype(points.dtype)
    order = xp.argsort(xp.where(counted, xp.sum(points * direction, axis=1), np.inf), stable=True)
    points, Y, counted = points[order], y.reshape(n, -1)[order], counted[order]
    Y = xp.where(counted[:, None], Y, Y[:1])
    resolution = floor**0.5 * xp.std(Y, axis=0, keepdims=True, where=counted[:, None])
    earlier = xp.maximum(rows[None] - xp.arange(_WINDOW + 1)[:, None], 0)
    squares = xp.stack([xp.sum((points - points[index]) ** 2, axis=1) for index in earlier])

    def components(linked: Array) -> Array:
        """Returns, for each row, the first row of its connected component."""
        parent = xp.where(linked & counted[None], earlier, rows[None]).min(axis=0)
        for _ in range(n.bit_length()):
            parent = parent[parent]
        return parent

    def total(index: Tree, values: Tree) -> Array:
        return np.bincount(index, values, n) if xp is np else segment_sum(values, index, n)

    # Where targets differ at one point, the rows are measurements, and they show the noise.
    at_point = components(squares <= _SAME**2)
    gaps = xp.where(counted[:, None], xp.abs(Y - Y[at_point]), 0)
    differs = (gaps > resolution) & ~_is_rounding(xp, Y, Y[at_point]) & ~_is_rounding(xp, Y[at_point], Y)
    measured = total(at_point, differs.any(axis=1).astype(weights.dtype))[at_point] > 0
    agree = xp.all(xp.abs(Y[earlier] - Y[None]) <= resolution[None], axis=2)
    near = (squares <= _copy_distance(xp, points, Y, counted, resolution) ** 2) & agree
    original = components(near | (squares <= _SAME**2))
    is_copy = (original != rows) & ~measured
    is_copy &= xp.sum(is_copy) > _COPIES_A_MEASUREMENT * xp.sum(measured & (at_point != rows))
    if ties_show_noise:
        is_copy &= ~_ties_by_chance(xp, Y, xp.where(differs, gaps, 0), resolution)
    return total(order[xp.where(is_copy, original, rows)], weights[order]).astype(
        weights.dtype
    ), is_copy.any()


def _is_rounding(xp: ModuleType, a: Array, b: Array) -> Array:
    """Returns whether a is b rounded to float32 or to fewer decimal digits."""
    unit = 10 ** xp.ceil(xp.log10(xp.where(a == b, 1, 2 * xp.abs(a - b))))
    in_units = xp.abs(a / unit)
    is_decimal = xp.abs(in_units - xp.round(in_units)) <= 4 * float(np.finfo(a.dtype).eps) * in_units
    return is_decimal | (a == xp.clip(b, -1e38, 1e38).astype(np.float32).astype(b.dtype))


def _ties_by_chance(xp: ModuleType, Y: Array, gaps: Array, resolution: Array) -> Array:
    """Returns whether measurements differ by only a step or two of their resolution, so that many may agree."""
    steps = xp.diff(xp.sort(Y, axis=0), axis=0)
    least = xp.min(steps, axis=0, where=steps > resolution, initial=np.finfo(Y.dtype).max / len(Y) / 4)
    return xp.any(gaps > 0) & xp.all(gaps.sum(axis=0) <= 2 * least * xp.sum(gaps > 0, axis=0, dtype=Y.dtype))


def on_unit_cube(xp: ModuleType, X: Tree, counted: Array, dtype: np.dtype) -> Array:
    """Returns all of X's numbers as columns, each scaled so that the counted rows run from 0 to 1."""
    leaves = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])).astype(dtype) for leaf in jax.tree.leaves(X)]
    columns = xp.concatenate(leaves, axis=1)
    low = xp.min(columns, axis=0, keepdims=True, where=counted[:, None], initial=np.inf)
    above = xp.where(counted[:, None], columns, low) - low
    width = above.max(axis=0, keepdims=True)
    return above / xp.where(width > 0, width, 1)


def _copy_distance(xp: ModuleType, points: Array, Y: Array, counted: Array, resolution: Array) -> Array:
    """Returns the distance within which a row with an equal target is a copy. Masked rows must come last."""
    probes = xp.arange(_SPACING_PROBES) * xp.sum(counted) // _SPACING_PROBES
    squares = xp.stack([xp.sum((points - probe[None]) ** 2, axis=1) for probe in points[probes]])
    apart, differs = (
        counted[None] & (squares > _SAME**2),
        xp.any(xp.abs(Y[probes][:, None] - Y[None]) > resolution[None], axis=2),
    )
    spacing = xp.exp(xp.log(xp.min(squares, axis=1, where=apart & differs, initial=1)).mean() / 2)
    are_discrete = 20 * xp.sum(apart & ~differs) > xp.sum(apart)  # then neighbours agree by chance
    return xp.where(are_discrete, _SAME, xp.maximum(_NEAR * spacing, _SAME))
