"""Finds the periods that may explain the targets, from a periodogram that allows uneven spacing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._tuning.guess import Guess

# `likely_periods` returns four peaks, and two multiples of the first.
PERIOD_COUNT = 6
# A longer series is subsampled. More rows would show weaker peaks, but each frequency costs a pass over them.
_MOST_ROWS = 2048
# A peak is about one cycle per span wide, and the grid of frequencies has this many points across it.
_STEPS_A_PEAK = 8
# The grid has at most `_MOST_STEPS` frequencies, or 8,192 cycles per span, which bounds the time. They are computed
# `_CHUNK` at a time, which bounds the memory.
_MOST_STEPS, _CHUNK = 2**16, 256
# A peak is compared with the mean power in a block of 32 peaks' widths: wide beside a peak, yet still local. The
# block must divide `_CHUNK`, since the grid is a whole number of chunks.
_BACKGROUND = 32 * _STEPS_A_PEAK


def starting_period(period: jax.Array, A: jax.Array, guess: Guess) -> jax.Array:
    """Returns the period at which tuning starts: the given one, or the likely one that `guess` selects."""
    peak = next(guess.peaks)
    if period.ndim:
        found = lax.map(lambda column: likely_periods(column[:, None], guess), A.T).T
    else:
        found = likely_periods(A, guess)
    return jnp.where(peak < 0, period, found[peak])


class _Series(NamedTuple):
    """The rows and targets of a periodogram, with their weights."""

    A: jax.Array  # each column starts at zero
    y: jax.Array
    share: jax.Array
    cycles: jax.Array  # the grid of frequencies, for a span of 1

    @classmethod
    def of(cls, A: jax.Array, guess: Guess) -> "_Series":
        A, share, y = lax.stop_gradient((A, guess.share, guess.signal))
        if len(A) > _MOST_ROWS:  # scattered, since every tenth row of a series would hide its short periods
            order = jax.random.uniform(jax.random.key(0), share.shape, jnp.float32)
            rows = jnp.argsort(jnp.where(share > 0, order, 2))[:_MOST_ROWS]
            A, y, share = A[rows], y[rows], share[rows] / share[rows].sum()
        size = max(_CHUNK, min(_MOST_STEPS, 2**26 // len(A)) // _CHUNK * _CHUNK)
        return cls(
            A - A.min(axis=0, keepdims=True), y, share, jnp.arange(size, dtype=A.dtype) / _STEPS_A_PEAK
        )

    def without(self, values: jax.Array, part: jax.Array) -> jax.Array:
        """Returns `values` less their weighted projection on `part`."""
        return values - part * jnp.sum(self.share * values * part) / (jnp.sum(self.share * part**2) + 1e-12)

    def detrended(self, t: jax.Array) -> "_Series":
        """Returns the series with the least-squares parabola in t taken from y."""
        one = jnp.ones_like(t)
        line = self.without(t, one)
        parabola = self.without(self.without(t**2, one), line)
        return self._replace(y=self.without(self.without(self.without(self.y, one), line), parabola))

    def variance(self) -> jax.Array:
        return jnp.sum(self.share * (self.y - jnp.sum(self.share * self.y)) ** 2)

    def power(self, t: jax.Array, most: jax.Array) -> jax.Array:
        """Returns the periodogram for times t between 0 and 1. It is computed only up to about `most` cycles."""

        def at(cycle: jax.Array) -> jax.Array:
            angles, y = 2 * jnp.pi * cycle * t, self.share * self.y
            return jnp.sum(y * jnp.cos(angles)) ** 2 + jnp.sum(y * jnp.sin(angles)) ** 2

        chunks = self.cycles.reshape(-1, _CHUNK)
        needed = jnp.sum(chunks[:, 0] <= most, dtype=jnp.int32)
        add = lambda i, power: power.at[i].set(jax.vmap(at)(chunks[i]))  # noqa: E731
        return lax.fori_loop(0 * needed, needed, add, jnp.zeros_like(chunks)).ravel()


def _most_cycles(T: jax.Array) -> jax.Array:
    """Returns the highest frequency to try. Past the Nyquist frequency, evenly spaced rows repeat lower peaks."""
    gaps = jnp.diff(jnp.sort(T, axis=0), axis=0)
    usual = jnp.exp(jnp.mean(jnp.log(jnp.where(gaps > 0, gaps, 1)), where=gaps > 0))
    return jnp.fmin(0.5 / jnp.min(gaps, where=gaps > 0, initial=1), 1 / usual)


def likely_periods(A: jax.Array, guess: Guess) -> jax.Array:
    """Returns `PERIOD_COUNT` periods for A's columns to share, the likeliest first."""
    series = _Series.of(A, guess)
    span = jnp.where(series.A.max() > 0, series.A.max(), 1)
    cycles, most = series.cycles, _most_cycles(series.A / span)
    power = lax.map(lambda t: series.detrended(t).power(t, most), series.A.T / span).sum(axis=0)
    allowed = (cycles >= 1) & (cycles <= most)
    is_peak = allowed & (power >= jnp.roll(power, 1)) & (power > jnp.roll(power, -1))
    # A trend's power is great but broad, and a season's is a narrow line.
    blocks = power.reshape(-1, _BACKGROUND).mean(axis=1, where=allowed.reshape(-1, _BACKGROUND))
    background = jnp.repeat(blocks, _BACKGROUND)
    scores = {"power": jnp.where(is_peak, power, 0), "line": jnp.where(is_peak, power / background, 0)}
    found = []
    for kind in ("power", "line", "power", "line"):
        best = jnp.argmax(scores[kind])
        found.append(span / jnp.maximum(cycles[best], 1))
        scores = {name: jnp.where(jnp.abs(cycles - cycles[best]) < 2, 0, s) for name, s in scores.items()}
    return jnp.stack([*found, 2 * found[0], 3 * found[0]])  # the strongest line may be a harmonic


def spectral_peaks(A: jax.Array, guess: Guess, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the frequencies, (count, d), of the strongest waves, and their shares of the variance.

    The waves are found by matching pursuit, and each runs along one column.
    A trend that outweighs the last wave takes its place, with frequency zero.
    """
    whole = _Series.of(A, guess)
    spans = jnp.where(whole.A.max(axis=0) > 0, whole.A.max(axis=0), 1)
    T, cycles = whole.A.T / spans[:, None], whole.cycles
    most = jnp.minimum(jax.vmap(_most_cycles)(T), cycles[-1] / len(T))
    series = whole._replace(
        y=lax.scan(lambda y, t: (whole._replace(y=y).detrended(t).y, None), whole.y, T)[0]
    )

    def strongest(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple, tuple]:
        residual, allowed = series._replace(y=state[0]), state[1]
        power = jnp.where(allowed, lax.map(lambda column: residual.power(*column), (T, most)), -1)
        column, best = jnp.divmod(jnp.argmax(power), len(cycles))
        angles, chosen = (
            2 * jnp.pi * cycles[best] * T[column],
            jnp.arange(len(T), dtype=column.dtype) == column,
        )
        after = residual._replace(
            y=residual.without(residual.without(residual.y, jnp.cos(angles)), jnp.sin(angles))
        )
        allowed &= ~(chosen[:, None] & (jnp.abs(cycles - cycles[best]) < 1.5)[None])
        return (after.y, allowed), (
            jnp.where(chosen, cycles[best] / spans, 0),
            residual.variance() - after.variance(),
        )

    allowed = (cycles[None] >= 1) & (cycles[None] <= most[:, None])
    frequencies, sizes = lax.scan(strongest, (series.y, allowed), length=count)[1]
    trend = whole.variance() - series.variance()
    frequencies = frequencies.at[-1].multiply(jnp.where(trend > sizes[-1], 0, jnp.ones_like(trend)))
    sizes = jnp.maximum(sizes.at[-1].max(trend), 1e-4 * whole.variance() + 1e-30)
    return frequencies, sizes / sizes.sum()
