"""K V for a kernel with a `Markov` form, by one pass forwards in time and one backwards."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, row_count
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.markov import Markov
from jaxkern._linalg.scans import arriving, at_rows, in_lanes, moved, times, transposed

_LEAST_TILES = 256  # a product of fewer takes less time than a scan takes to compile
_PAIRS_A_STEP = 64  # that cost as much as a scan's step, for each entry of its transition


def form_of(k: Kernel, A: Tree) -> Markov:
    """With a time and loadings for every row."""
    form, n = k._markov(A), row_count(A)
    assert form is not None
    moments = jnp.zeros(n, form.prior.dtype) if form.times is None else form.times
    return form._replace(times=moments, loadings=jnp.broadcast_to(form.loadings, (n, form.size)))


def order_of(form: Markov) -> jax.Array:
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
        """From the row before to each row, in lanes. The first row forgets all that came before."""
        gaps = in_lanes(jnp.diff(self.times, prepend=self.times[:1])[:, None, None])
        is_first = jnp.arange(gaps.size).reshape(gaps.shape) == 0
        return jnp.where(is_first, self._forgetting()[None], self.form.change(gaps))

    def _forgetting(self) -> jax.Array:
        return -jnp.eye(self.form.size, dtype=self.times.dtype)[..., None]

    def cuts(self, z: jax.Array, side: str) -> jax.Array:
        """How many rows come before each time z."""
        return jnp.searchsorted(*lax.stop_gradient((self.times, z)), side).astype(jnp.int32)

    def since(self, z: jax.Array, cuts: jax.Array) -> jax.Array:
        """The change to each z from the row before its cut. Where there is none, it forgets everything."""
        gaps = jnp.where(cuts > 0, z - self.times[cuts - 1], 0)
        return jnp.where((cuts > 0)[None, None], self.form.change(gaps[None, None]), self._forgetting())

    def backwards(self) -> Self:
        return self._replace(times=-self.times[::-1], loadings=self.loadings[::-1])


def cuts_for(series: Series, queries: Markov) -> jax.Array:
    """(ways, m). At a kink, a tie is counted on each side in turn, so that its derivative is zero."""
    assert queries.times is not None
    return jnp.stack([series.cuts(queries.times, side) for side in ("right", "left")[: 1 + queries.has_kink]])


def sorted_product(queries: Markov, series: Series, cuts: jax.Array, V: jax.Array) -> jax.Array:
    """For V in the series' order."""
    assert queries.times is not None

    def from_the_past(side: Tree) -> jax.Array:
        moments, loadings, V, z, cuts = side
        past = series._replace(times=moments, loadings=loadings)
        changes, inputs = past.changes(), in_lanes(loadings[:, :, None]) * in_lanes(V[:, None])
        states = moved(changes, arriving(changes, inputs)) + inputs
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


def is_quicker(k: Kernel, A: Tree, B: Tree) -> bool:
    n, m = row_count(A), row_count(B)
    if n * m <= _LEAST_TILES * plan().kernel_entries:
        return False
    form, other = k._markov(A), k._markov(B)
    return bool(form and other and n * m > _PAIRS_A_STEP * form.size**2 * (n + m))


def product(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    queries, form = form_of(k, A), form_of(k, B)
    series = Series.of(form, order := order_of(form))
    return sorted_product(queries, series, cuts_for(series, queries), V[order])
