"""The Kalman filter, which is the Cholesky factorisation of S K S + diag(shift) for a `Markov` kernel in linear time.

The smoother gives posterior variances. All loops have known lengths, so JAX differentiates them as they are, to any
order.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern._base.derivatives import moving, select, substitute
from jaxkern._base.platform import plan, precision
from jaxkern._base.pytree import Pytree, Tree
from jaxkern._linalg.markov import Markov
from jaxkern._linalg.series import (
    Series,
    at_rows,
    cuts_for,
    form_of,
    in_lanes,
    in_rows,
    lane_starts,
    moved,
    order_of,
    scan_recurrence,
    scan_steps,
    sorted_product,
    times,
)
from jaxkern._linalg.series import transposed as T
from jaxkern._linalg.systems import KernelSystem, System


class SeriesSystem(KernelSystem):
    """A kernel system that keeps its rows' order in time, and multiplies by scans."""

    order: jax.Array  # the permutation that sorts the rows by time
    cuts: jax.Array  # each row's place in that order, as `cuts_for` gives it

    @classmethod
    def along(cls, system: KernelSystem) -> Self:
        form = form_of(system.kernel, system.rows)
        order = order_of(form)
        cuts = cuts_for(Series.of(form, order), form)
        return cls(system.shift, system.kernel, system.rows, system.scale, order, cuts)

    def series(self) -> Series:
        return Series.of(form_of(self.kernel, self.rows), self.order)

    def kernel_times(self, V: jax.Array) -> jax.Array:
        series = self.series()
        return sorted_product(series.form, series, self.cuts, V[self.order])

    def held_if_small(self) -> System:
        return self

    def with_ties_reversed(self) -> Self:
        mirrored = self.cuts.sum(axis=0, dtype=jnp.int32)[self.order] - jnp.arange(
            1, self.size + 1, dtype=jnp.int32
        )
        return self._replace(order=self.order[mirrored])


def even_at_ties(fn: Callable[..., Tree], system: SeriesSystem, *inputs: Tree) -> Tree:
    """Returns `fn(system, side, *inputs)`. At a kink, its derivative in the times averages both orders of tied rows."""
    if len(system.cuts) == 1:
        return fn(system, "right", *inputs)
    return _at_kinks(fn, system, inputs)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _at_kinks(fn: Callable[..., Tree], system: SeriesSystem, inputs: Tree) -> Tree:
    return fn(system, "right", *inputs)


@partial(_at_kinks.defjvp, symbolic_zeros=True)
def _at_kinks_jvp(fn: Callable[..., Tree], primals: tuple, tangents: tuple) -> tuple[Tree, Tree]:
    mask = moving(tangents)

    def value(leaves: list[jax.Array]) -> Tree:
        system, inputs = substitute(primals, mask, leaves)
        found = fn(system, "right", *inputs)
        if not any(moving((tangents[0].rows, tangents[1]))):
            return found
        return jax.tree.map(lambda a, b: (a + b) / 2, found, fn(system.with_ties_reversed(), "left", *inputs))

    return jax.jvp(value, (select(primals, mask),), (select(tangents, mask),))


class _Run(NamedTuple):
    """A run of rows, summarised given the state x before it, as in Särkkä and García-Fernández's parallel filter."""

    transition: jax.Array  # given x and the rows, the last state's mean is this times x, plus a constant
    covariance: jax.Array  # of the last state, given x and the rows
    information: jax.Array  # the precision that the rows add to x


def _solve_in_lanes(A: jax.Array, B: jax.Array) -> jax.Array:
    A, B = jnp.moveaxis(A, 2, 0), jnp.moveaxis(B, 2, 0)
    with jax.default_matmul_precision(precision()):
        if plan().has_float64:
            return jnp.moveaxis(jnp.linalg.solve(A, B), 0, 2)
        # A TPU emulates float64, for a user who passes it, in a QR decomposition but not in an LU.
        Q, R = jnp.linalg.qr(A)
        return jnp.moveaxis(solve_triangular(R, Q.mT @ B), 0, 2)


def _combine_runs(before: _Run, after: _Run) -> _Run:
    matrix = times(before.covariance, after.information) + _identity(before.covariance)
    transition, covariance = jnp.split(
        _solve_in_lanes(matrix, jnp.concatenate(before[:2], axis=1)), 2, axis=1
    )
    return _Run(
        times(after.transition, transition),
        _symmetric(times(times(after.transition, covariance), T(after.transition))) + after.covariance,
        _symmetric(times(T(transition), times(after.information, before.transition))) + before.information,
    )


def _identity(like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(len(like), dtype=like.dtype)[..., None], like.shape)


def _symmetric(A: jax.Array) -> jax.Array:
    return (A + T(A)) / 2


def _predicted(covariance: jax.Array, change: jax.Array, prior: jax.Array) -> jax.Array:
    """Returns the covariance after a transition. The prior is stationary, so only the difference from it changes."""
    deviation = covariance - _identity(covariance) * prior[:, None, None]
    half = times(change, deviation)
    return covariance + _symmetric(2 * half + times(half, T(change)))


class _Rows(NamedTuple):
    changes: jax.Array  # the transition from the row before, less the identity
    seen: jax.Array  # the observation vector
    noises: jax.Array

    @classmethod
    def of(cls, series: Series, scale: jax.Array, shift: jax.Array) -> Self:
        seen = in_lanes((scale[:, None] * series.loadings)[..., None])
        return cls(series.changes(), seen, in_lanes(shift[:, None, None], 1))


class _Filtered(NamedTuple):
    gains: jax.Array
    spreads: jax.Array  # the variance of each innovation
    covariances: jax.Array  # of the state, given the rows so far


def _filtered(rows: _Rows, prior: jax.Array) -> _Filtered:
    def step(covariance: jax.Array, row: _Rows) -> tuple[jax.Array, _Filtered]:
        predicted = _predicted(covariance, row.changes, prior)
        cross = times(predicted, row.seen)
        variance = times(T(row.seen), cross) + row.noises
        gain = cross / variance
        covariance = predicted - gain * T(cross)
        return covariance, _Filtered(gain, variance, covariance)

    def extended(run: _Run, row: _Rows) -> tuple[_Run, None]:
        gain, variance, covariance = step(run.covariance, row)[1]
        transition = moved(row.changes, run.transition)
        observed = times(T(row.seen), transition)
        return _Run(
            transition - gain * observed, covariance, run.information + T(observed) * (observed / variance)
        ), None

    start = zero = jnp.zeros_like(rows.changes[0])
    if zero.shape[2] > 1:
        runs = scan_steps(extended, _Run(_identity(zero), zero, zero), rows)[0]
        start = lane_starts(_combine_runs, _Run(*[zero[..., :1]] * 3), runs).covariance
    return scan_steps(step, start, rows)[1]


def smoothed(system: SeriesSystem, queries: Markov, past: jax.Array, future: jax.Array) -> jax.Array:
    """Returns each query's posterior variance, given the first `past` rows and the last `future` rows."""
    forwards, backwards = _smoothing_factors(system, queries, past, future)
    return times(T(forwards), backwards)[0, 0]


def smoothed_covariance(system: SeriesSystem, queries: Markov, past: jax.Array) -> jax.Array:
    """Returns the posterior covariance between all queries. `past` counts the rows that come before each.

    The covariance of the earlier query with the filter's error is carried to the later one by the filter's own
    transitions (Durbin and Koopman, section 4.7). Subtracting the explained part from k would cancel digits.
    """
    assert queries.times is not None
    series, order, z, n = system.series(), system.order, queries.times, system.size
    forwards, backwards = _smoothing_factors(system, queries, past, n - past)
    rows = _Rows.of(series, system.scale[order], system.shift[order])
    factor, following = KalmanFactor.of(system), jnp.minimum(past, n - 1)

    entering = moved(
        queries.change(jnp.where(past < n, series.times[following] - z, 0)[None, None]), forwards
    )
    entering -= at_rows(factor.gains, following) * times(T(at_rows(rows.seen, following)), entering)
    inputs = in_lanes(
        jnp.where(jnp.arange(n, dtype=past.dtype)[:, None, None] == past[None, None], entering[None, :, 0], 0)
    )
    errors = moved(factor.changes, scan_recurrence(factor.changes, inputs)) + inputs
    across = times(T(backwards), moved(series.since(z, past), at_rows(errors, jnp.maximum(past - 1, 0))))[0]

    # Between queries with no row in between, the prior's transition alone carries it.
    ranks = jnp.argsort(jnp.argsort(z))
    is_ordered = ranks[:, None] <= ranks[None]

    def from_one(earlier: tuple[jax.Array, jax.Array]) -> jax.Array:
        gaps, state = earlier
        return times(T(backwards), moved(queries.change(gaps[None, None]), state[:, None, None]))[0, 0]

    direct = lax.map(from_one, (jnp.where(is_ordered, z[None] - z[:, None], 0), forwards[:, 0].T))
    upper = jnp.where(past[:, None] == past[None], direct, across)
    return jnp.where(is_ordered, upper, upper.T)


def _smoothing_factors(
    system: SeriesSystem, queries: Markov, past: jax.Array, future: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns P h and P⁻¹ S h, for a query's loadings h and its state's covariance P given the past and S given all.

    This is a two-filter smoother. One that works back from a single filter would have an error that grows as k/λ.
    """
    assert queries.times is not None
    series, prior = system.series(), queries.prior

    def from_one_end(side: Tree) -> jax.Array:
        moments, loadings, scale, shift, z, count, is_backwards = side

        def change(gaps: jax.Array) -> jax.Array:
            return jnp.where(is_backwards, T(onwards := queries.change(gaps)), onwards)

        own = Series(queries._replace(change=change), moments, loadings)
        covariances = _filtered(_Rows.of(own, scale, shift), prior).covariances
        return _predicted(at_rows(covariances, jnp.maximum(count - 1, 0)), own.since(z, count), prior)

    scale, shift = system.scale[system.order], system.shift[system.order]
    forwards = *series[1:], scale, shift, queries.times, past, False
    backwards = *series.backwards()[1:], scale[::-1], shift[::-1], -queries.times, future, True
    both = lax.map(from_one_end, jax.tree.map(lambda *ends: jnp.stack(ends), forwards, backwards))
    # The posterior is (P⁻¹ + Q⁻¹ − I)⁻¹, in units of the prior. A state of no variance is left out.
    units = jnp.sqrt(jnp.where(prior > 0, prior, 1))[:, None, None]
    (P, Q), h = both / (units * T(units))[None], units * queries.loadings.T[:, None]
    matrix = P + Q - times(Q, P) + _identity(P) * (prior <= 0).astype(P.dtype)[:, None, None]
    return units * times(P, h), _solve_in_lanes(matrix, times(Q, h)) / units


class KalmanFactor(Pytree):
    """The Cholesky factor, held as the filter's gains and innovation variances. Each array but `order` is in lanes."""

    order: jax.Array
    changes: jax.Array  # the filtered mean's transition from the row before, less the identity
    foreseen: jax.Array  # what a row observes of the state at the row before
    gains: jax.Array
    spreads: jax.Array  # the variance of each innovation

    @classmethod
    def of(cls, system: SeriesSystem) -> Self:
        series, order = system.series(), system.order
        rows = _Rows.of(series, system.scale[order], system.shift[order])
        gains, spreads, _ = _filtered(rows, series.form.prior)
        foreseen = moved(T(rows.changes), rows.seen)
        return cls(order, rows.changes - gains * T(foreseen), foreseen, gains, spreads)

    def _as_given(self, lanes: jax.Array) -> jax.Array:
        rows = in_rows(lanes, len(self.order))[:, 0]
        return jnp.zeros_like(rows).at[self.order].set(rows, unique_indices=True)

    @property
    def pivots(self) -> jax.Array:
        return jnp.sqrt(self._as_given(self.spreads)[:, 0])

    def log_determinant(self) -> jax.Array:
        return jnp.log(self.spreads).sum()

    def _innovations(self, B: jax.Array) -> jax.Array:
        Y = in_lanes(B[self.order, None])
        return Y - times(T(self.foreseen), scan_recurrence(self.changes, self.gains * Y))

    def whiten(self, B: jax.Array) -> jax.Array:
        """Returns L⁻¹ B."""
        return self._as_given(self._innovations(B) * lax.rsqrt(self.spreads))

    def solve(self, B: jax.Array) -> jax.Array:
        """Returns A⁻¹ B."""
        scaled = self._innovations(B) / self.spreads
        later = scan_recurrence(T(self.changes), -self.foreseen * scaled, reverse=True)
        return self._as_given(scaled + times(T(self.gains), later))
