"""Parallel scans along a time series, and K V for a kernel with a `Markov` form, by one scan in each direction.

The rows are cut into runs, one for each lane. Lanes advance together, in a CPU's vector units or an accelerator's
threads. A first pass summarises each run, a scan over the lanes gives each run its starting state, and a second pass
gives every row's state. Small matrices have the shape (…, rows, columns, lanes), with the steps first.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, row_count
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.markov import Markov, markov_form

# A lane holds this many rows on an accelerator. Each step launches a few kernels, while fewer steps make more lanes.
_ACCELERATOR_STEPS = 32


def _steps(n: int) -> int:
    if plan().avoid_waits:
        return min(n, _ACCELERATOR_STEPS)
    return n if n <= plan().whole_rows else math.isqrt(n)


def in_lanes(rows: jax.Array, fill: float = 0) -> jax.Array:
    """Rearranges (n, a, b) as (steps, a, b, lanes), padded with `fill`. `in_rows` undoes it."""
    steps = _steps(len(rows))
    padded = jnp.pad(rows, [(0, -len(rows) % steps), (0, 0), (0, 0)], constant_values=fill)
    return jnp.moveaxis(padded.reshape(len(padded) // steps, steps, *rows.shape[1:]), 0, 3)


def in_rows(lanes: jax.Array, n: int) -> jax.Array:
    return jnp.moveaxis(lanes, 3, 0).reshape(len(lanes) * lanes.shape[3], *lanes.shape[1:3])[:n]


def at_rows(lanes: jax.Array, index: jax.Array) -> jax.Array:
    """Returns the matrices of the given rows, with shape (a, b, len(index))."""
    return jnp.moveaxis(lanes[index % len(lanes), :, :, index // len(lanes)], 0, 2)


def times(A: jax.Array, B: jax.Array) -> jax.Array:
    """Returns the matrix product in each lane."""
    return jnp.sum(A[..., :, :, None, :] * B[..., None, :, :, :], axis=-3)


def transposed(A: jax.Array) -> jax.Array:
    return A.swapaxes(-3, -2)


def moved(change: jax.Array, X: jax.Array) -> jax.Array:
    """Returns (I + change) X."""
    return X + times(change, X)


def scan_steps(step: Callable[[Tree, Tree], tuple[Tree, Tree]], start: Tree, rows: Tree) -> tuple[Tree, Tree]:
    return lax.scan(jax.checkpoint(step, prevent_cse=False), start, rows)


def lane_starts(combine: Callable[[Tree, Tree], Tree], first: Tree, runs: Tree) -> Tree:
    """Returns, for each lane, `first` combined with the summaries of all the runs before it."""
    if plan().avoid_waits:
        shifted = jax.tree.map(lambda one, rest: jnp.concatenate([one, rest[..., :-1]], axis=2), first, runs)
        return _by_doubling(combine, shifted)
    one_by_one = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 2, 0)[..., None], runs)
    found = scan_steps(lambda so_far, run: (combine(so_far, run), so_far), first, one_by_one)[1]
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf[..., 0], 0, 2), found)


def _by_doubling(combine: Callable[[Tree, Tree], Tree], runs: Tree) -> Tree:
    """Hillis and Steele's parallel scan. `lax.associative_scan` unrolls its levels, and takes minutes to compile."""
    lanes = jax.tree.leaves(runs)[0].shape[2]
    numbers = jnp.arange(lanes, dtype=jnp.int32)

    def level(runs: Tree, reach: jax.Array) -> tuple[Tree, None]:
        joined = combine(jax.tree.map(lambda leaf: jnp.roll(leaf, reach, axis=2), runs), runs)
        return jax.tree.map(functools.partial(jnp.where, (numbers >= reach)[None, None]), joined, runs), None

    return scan_steps(level, runs, 2 ** jnp.arange((lanes - 1).bit_length(), dtype=jnp.int32))[0]


def scan_recurrence(changes: jax.Array, inputs: jax.Array, reverse: bool = False) -> jax.Array:
    """Returns the state x that reaches each row, in the recurrence x ← x + change x + input that starts from zero."""
    if reverse:
        return jnp.flip(scan_recurrence(jnp.flip(changes, (0, 3)), jnp.flip(inputs, (0, 3))), (0, 3))

    def combine(before: Tree, after: Tree) -> Tree:
        return moved(after[0], before[0]) + after[0], moved(after[0], before[1]) + after[1]

    rows = changes, inputs
    start = nothing = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), rows)
    if inputs.shape[3] > 1:
        runs = scan_steps(lambda run, row: (combine(run, row), None), nothing, rows)[0]
        start = lane_starts(combine, jax.tree.map(lambda leaf: leaf[..., :1], nothing), runs)
    return scan_steps(lambda x, row: (moved(row[0], x) + row[1], x), start[1], rows)[1]


# The product. Both thresholds are estimates, and affect only which route is taken.

_LEAST_TILES = 256  # a product of fewer tiles takes less time than a scan takes to compile
_PAIRS_A_STEP = 64  # a scan's step costs as much as this many kernel values, for each entry of its transition


def form_of(k: Kernel, A: Tree) -> Markov:
    """Returns the state-space form of a kernel that has one, with a time and loadings for every row."""
    form, n = markov_form(k, A), row_count(A)
    assert form is not None
    moments = jnp.zeros(n, form.prior.dtype) if form.times is None else form.times
    return form._replace(times=moments, loadings=jnp.broadcast_to(form.loadings, (n, form.size)))


def order_of(form: Markov) -> jax.Array:
    """Returns the permutation that sorts the rows by time, and keeps tied rows in order."""
    assert form.times is not None
    t = lax.stop_gradient(form.times)
    given = jnp.arange(len(t), dtype=jnp.int32)
    sort = lambda: lax.sort((t, given), num_keys=1)[1]  # noqa: E731
    return sort() if plan().avoid_waits else lax.cond(jnp.all(t[1:] >= t[:-1]), lambda: given, sort)


class Series(NamedTuple):
    """Rows in order of time."""

    form: Markov
    times: jax.Array
    loadings: jax.Array

    @classmethod
    def of(cls, form: Markov, order: jax.Array) -> Self:
        assert form.times is not None
        return cls(form, form.times[order], form.loadings[order])

    def changes(self) -> jax.Array:
        """Returns `change` from the row before to each row, in lanes. The first row's transition is zero."""
        gaps = in_lanes(jnp.diff(self.times, prepend=self.times[:1])[:, None, None])
        is_first = jnp.arange(gaps.size).reshape(gaps.shape) == 0
        return jnp.where(is_first, self._forgetting()[None], self.form.change(gaps))

    def _forgetting(self) -> jax.Array:
        return -jnp.eye(self.form.size, dtype=self.times.dtype)[..., None]

    def cuts(self, z: jax.Array, side: str) -> jax.Array:
        """Returns how many rows come before each time z."""
        return jnp.searchsorted(*lax.stop_gradient((self.times, z)), side).astype(jnp.int32)

    def since(self, z: jax.Array, cuts: jax.Array) -> jax.Array:
        """Returns `change` to each z from the row before its cut. With no such row, the transition is zero."""
        gaps = jnp.where(cuts > 0, z - self.times[cuts - 1], 0)
        return jnp.where((cuts > 0)[None, None], self.form.change(gaps[None, None]), self._forgetting())

    def backwards(self) -> Self:
        return self._replace(times=-self.times[::-1], loadings=self.loadings[::-1])


def cuts_for(series: Series, queries: Markov) -> jax.Array:
    """Returns how many rows precede each query, with shape (1, m), or (2, m) if the kernel has a kink.

    At a kink, a tied row is counted on each side in turn, so that the averaged derivative is zero.
    """
    assert queries.times is not None
    return jnp.stack([series.cuts(queries.times, side) for side in ("right", "left")[: 1 + queries.has_kink]])


def sorted_product(queries: Markov, series: Series, cuts: jax.Array, V: jax.Array) -> jax.Array:
    """Returns K(queries, series) V, for V in the series' order."""
    assert queries.times is not None

    def from_the_past(side: Tree) -> jax.Array:
        moments, loadings, V, z, cuts = side
        past = series._replace(times=moments, loadings=loadings)
        changes, inputs = past.changes(), in_lanes(loadings[:, :, None]) * in_lanes(V[:, None])
        states = moved(changes, scan_recurrence(changes, inputs)) + inputs
        seen = (queries.loadings * queries.prior[None]).T[None]
        ways = [
            times(seen, moved(past.since(z, cut), at_rows(states, jnp.maximum(cut - 1, 0)))) for cut in cuts
        ]
        return transposed(sum(ways[1:], ways[0]))[:, 0].T / len(ways)

    forwards = *series[1:], V, queries.times, cuts
    backwards = *series.backwards()[1:], V[::-1], -queries.times, len(V) - cuts
    return lax.map(from_the_past, jax.tree.map(lambda *both: jnp.stack(both), forwards, backwards)).sum(
        axis=0
    )


def scan_is_quicker(k: Kernel, A: Tree, B: Tree) -> bool:
    n, m = row_count(A), row_count(B)
    if n * m <= _LEAST_TILES * plan().kernel_entries:
        return False
    form, other = markov_form(k, A), markov_form(k, B)
    return bool(form and other and n * m > _PAIRS_A_STEP * form.size**2 * (n + m))


def scanned_product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    queries, form = form_of(k, A), form_of(k, B)
    series = Series.of(form, order := order_of(form))
    return sorted_product(queries, series, cuts_for(series, queries), V[order])
