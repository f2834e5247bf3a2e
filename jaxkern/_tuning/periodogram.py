"""Finds the periods that may explain the targets, from a periodogram that allows uneven spacing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import Tree
from jaxkern._base.reductions import segment_sum
from jaxkern._tuning.guess import Guess

# `likely_periods` returns four peaks, two multiples of the first, and the best peak at any frequency.
PERIOD_COUNT = 7
# A peak is about one cycle per span wide, and the grid of frequencies has this many points across it.
_STEPS_A_PEAK = 8
# The grid reaches this many cycles per span for each row, within these limits, which bound the time and the memory.
_CYCLES_A_ROW, _CYCLES = 32, (2**11, 2**16)
# Times are rounded to this many bins in the shortest cycle, which then loses a twentieth of its power.
_BINS_A_CYCLE = 8
# A peak is compared with the mean power in a block of 32 peaks' widths: wide beside a peak, yet still local.
_BACKGROUND = 32 * _STEPS_A_PEAK
# Past the frequency that the rows' spacing resolves, a peak may be an alias of a lower one, or the largest of very many
# by chance. So it loses this share of its power for each octave, and this many nats of likelihood.
_ALIAS_DISCOUNT, _CHANCE_NATS = 0.03, 10.0
# Times lie on a grid if, at some frequency, their own spectrum has this share of its power at zero.
_SAME_PHASE = 0.94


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

    @classmethod
    def of(cls, A: jax.Array, guess: Guess) -> "_Series":
        A, share, y = lax.stop_gradient((A, guess.share, guess.signal))
        largest = jnp.abs(y).max()  # the FFT is in float32, whose range raw units might pass
        return cls(A - A.min(axis=0, keepdims=True), y / jnp.where(largest > 0, largest, 1), share)

    @property
    def cycles(self) -> jax.Array:
        """The grid of frequencies, for a span of 1. It is the same for a problem and for its padded form."""
        most = min(max(1 << (_CYCLES_A_ROW * len(self.y) - 1).bit_length(), _CYCLES[0]), _CYCLES[1])
        return jnp.arange(most * _STEPS_A_PEAK, dtype=self.y.dtype) / _STEPS_A_PEAK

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

    def power(self, t: jax.Array) -> jax.Array:
        """Returns the variance that a wave of each frequency explains, for times t between 0 and 1, by one FFT."""
        size = len(self.cycles)
        bins = size // _STEPS_A_PEAK * _BINS_A_CYCLE
        binned = segment_sum(self.share * self.y, jnp.round(t * bins).astype(jnp.int32), bins + 1)
        return (
            2
            * jnp.abs(jnp.fft.rfft(binned.astype(jnp.float32), bins * _STEPS_A_PEAK)[:size]).astype(t.dtype)
            ** 2
        )

    def nyquist(self, t: jax.Array, resolved: jax.Array) -> jax.Array:
        """Returns the frequency past which peaks only repeat, if the times lie on a grid, and else infinity."""
        window = self._replace(y=jnp.ones_like(self.y)).power(t) / 2
        first = jnp.min(self.cycles, where=(self.cycles > resolved) & (window > _SAME_PHASE), initial=jnp.inf)
        return jnp.maximum(first / 2, resolved)

    def discounted(self, power: jax.Array, resolved: jax.Array, nyquist: jax.Array) -> jax.Array:
        """Returns the power, less what may be aliasing or chance at frequencies above `resolved`."""
        octaves = jnp.log2(jnp.maximum(self.cycles / resolved, 1))
        by_chance = 2 * _CHANCE_NATS * jnp.sum(self.share**2) * jnp.maximum(self.variance() - power, 0)
        rest = jnp.where(octaves > 0, power * (1 - _ALIAS_DISCOUNT * (1 + octaves)) - by_chance, power)
        return jnp.where((self.cycles >= 1) & (self.cycles <= nyquist), rest, -jnp.inf)


def _most_cycles(T: jax.Array) -> jax.Array:
    """Returns the highest frequency that the spacing resolves. For evenly spaced rows it is Nyquist's."""
    gaps = jnp.diff(jnp.sort(T, axis=0), axis=0)
    usual = jnp.exp(jnp.mean(jnp.log(jnp.where(gaps > 0, gaps, 1)), where=gaps > 0))
    return jnp.fmin(0.5 / jnp.min(gaps, where=gaps > 0, initial=1), 1 / usual)


def _peaks(power: jax.Array, cycles: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the power and the frequencies, with each peak moved to the top of the parabola through it.

    Across a long gap, neighbouring peaks differ by less than the grid's steps would lose.
    """
    before, after = jnp.roll(power, 1), jnp.roll(power, -1)
    shift = jnp.where(
        (power >= before) & (power > after), (after - before) / (2 * (2 * power - before - after)), 0
    )
    return power + shift * (after - before) / 4, cycles + shift / _STEPS_A_PEAK


def likely_periods(A: jax.Array, guess: Guess) -> jax.Array:
    """Returns `PERIOD_COUNT` periods for A's columns to share, the likeliest first."""
    series = _Series.of(A, guess)
    span = jnp.where(series.A.max() > 0, series.A.max(), 1)
    cycles, most = series.cycles, _most_cycles(series.A / span)

    def add(total: jax.Array, t: jax.Array) -> Tree:
        return total + series.detrended(t).power(t), (series.detrended(t).y, series.nyquist(t, most))

    power, (residuals, nyquist) = lax.scan(add, jnp.zeros_like(cycles), series.A.T / span)
    power, cycles = _peaks(power, cycles)
    anywhere = jnp.argmax(series._replace(y=residuals[0]).discounted(power, most, nyquist.min()))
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
    # The strongest line may be a harmonic.
    return jnp.stack([*found, 2 * found[0], 3 * found[0], span / jnp.maximum(cycles[anywhere], 1)])


def spectral_peaks(A: jax.Array, guess: Guess, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns the frequencies, (count, d), of the strongest waves, and their shares of the variance.

    The waves are found by matching pursuit, and each runs along one column.
    A trend that outweighs the last wave takes its place, with frequency zero.
    """
    whole = _Series.of(A, guess)
    spans = jnp.where(whole.A.max(axis=0) > 0, whole.A.max(axis=0), 1)
    T, cycles = whole.A.T / spans[:, None], whole.cycles
    most = jax.vmap(_most_cycles)(T)
    nyquist = lax.map(lambda column: whole.nyquist(*column), (T, most))
    series = whole._replace(
        y=lax.scan(lambda y, t: (whole._replace(y=y).detrended(t).y, None), whole.y, T)[0]
    )

    def strongest(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple, tuple]:
        residual, allowed = series._replace(y=state[0]), state[1]
        power = lax.map(lambda one: residual.discounted(residual.power(one[0]), *one[1:]), (T, most, nyquist))
        power = jnp.where(allowed, power, -jnp.inf)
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

    allowed = jnp.ones((len(T), len(cycles)), bool)
    frequencies, sizes = lax.scan(strongest, (series.y, allowed), length=count)[1]
    trend = whole.variance() - series.variance()
    frequencies = frequencies.at[-1].multiply(jnp.where(trend > sizes[-1], 0, jnp.ones_like(trend)))
    sizes = jnp.maximum(sizes.at[-1].max(trend), 1e-4 * whole.variance() + 1e-30)
    return frequencies, sizes / sizes.sum()
