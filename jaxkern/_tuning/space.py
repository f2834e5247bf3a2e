"""The parameters that tuning may move, as one vector that is zero at a start and respects any bounds."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import compress
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxkern._base.derivatives import Mask, select, substitute
from jaxkern._base.pytree import Pytree, Tree, is_traced, static
from jaxkern._base.types import ArrayLike
from jaxkern._host import reading
from jaxkern._host.parameters import positive_flags
from jaxkern._host.tables import Labels, by_feature_name
from jaxkern._kernels.base import Kernel
from jaxkern._solvers.problem import Problem, Process
from jaxkern._tuning.names import matching, parameters_of

Bounds: TypeAlias = Mapping[str, tuple[ArrayLike | None, ArrayLike | None]]
# `Interval.fold` starts to turn this near a bound, in logarithms for a positive parameter. A wider turn is smoother
# for the optimiser, but moves a start further from its bound.
_BEND = 0.1
# A positive parameter stays within e^±30 of its start, so that nothing overflows on degenerate data.
_REACH = 30.0
# One feature's γ reaches zero at this move, where an exponential would have fallen to a twentieth.
_ZERO_AT = -3.0


class Interval(Pytree):
    """One parameter's bounds, which `fold` enforces.

    That map is the identity inside, and turns back smoothly at each end. So an optimum on a bound is an ordinary
    minimum, which a search reaches and the implicit function theorem can differentiate.
    """

    lowest: Tree
    highest: Tree
    positive: bool = static()

    def inside(self, value: jax.Array) -> jax.Array:
        """Returns the nearest value that `fold` leaves unchanged, for use as a start."""
        low, high, bend = self._ends()
        undo = jnp.exp if self.positive else jnp.asarray
        return jnp.clip(value, undo(low + bend), undo(high - bend))

    def fold(self, value: jax.Array) -> jax.Array:
        """Maps any value into the interval, by reflecting it at the ends and rounding each corner to a parabola."""
        low, high, bend = self._ends()
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        first, last = jnp.where(has_low, low - bend, 0), jnp.where(has_high, high + bend, 0)
        z, period = (
            jnp.log(value) if self.positive else value,
            jnp.where(has_low & has_high, last - first, 1) * 2,
        )
        z = jnp.where(has_low, first + jnp.abs(z - first), z)
        z = jnp.where(has_low & has_high, first + jnp.mod(z - first, period), z)
        z = jnp.where(has_high, last - jnp.abs(last - z), z)
        z = jnp.where(has_low & (z < low + bend), first + bend + (z - first) ** 2 / (4 * bend), z)
        z = jnp.where(has_high & (z > high - bend), last - bend - (last - z) ** 2 / (4 * bend), z)
        return jnp.clip(jnp.exp(z) if self.positive else z, self.lowest, self.highest)

    def _ends(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        low, high = (
            jnp.log(end) if self.positive else jnp.asarray(end) for end in (self.lowest, self.highest)
        )
        return (
            low,
            high,
            jnp.clip(
                (high - low) / 4, 1e-5 * (1 + jnp.abs(jnp.where(jnp.isfinite(high - low), low, 0))), _BEND
            ),
        )


Limits: TypeAlias = list[Interval | None]  # for each free leaf


def bounds_in_order(bounds: Bounds | None, labels: Labels) -> Bounds | None:
    """Returns the bounds, with any end that is a pandas Series put in the order of the features' `labels`."""
    if not isinstance(bounds, Mapping):
        return bounds
    return {
        name: jax.tree.map(partial(by_feature_name, labels=labels, name=f"bounds[{name!r}]"), pair)
        for name, pair in bounds.items()
    }


def read_bounds(bounds: Bounds | None, problem: Problem, free: Mask) -> Limits:
    """Checks `tune`'s `bounds`, and returns an `Interval` or None for each free leaf."""
    if not isinstance(bounds, Mapping | None):
        raise TypeError(f'bounds must be a dict such as {{"lam": (1e-3, None)}}, not {bounds!r}.')
    intervals: list[Interval | None] = [None] * len(free)
    dtype, leaves = problem.lam.dtype, jax.tree.leaves((problem.process, problem.lam))
    parameters, positive = (
        (parameters_of(problem.process), [*positive_flags(problem.process), True]) if bounds else ([], [])
    )
    for name, pair in (bounds or {}).items():
        found = np.flatnonzero(np.array(matching(parameters, name, "bound")) & free)
        if not len(found):
            raise ValueError(f"{name!r} is both frozen and bounded. Choose one.")
        for index in found:
            parameter, earlier = parameters[index], intervals[index]
            low, high = _read_pair(name, pair, leaves[index].shape, positive[index])
            if name.endswith("lengthscale") and parameter.is_gamma:
                owner: Tree = parameter.owner
                # The slack keeps the lengthscale within its bounds when it is computed back from γ.
                slack = 1 + 8 * float(np.finfo(dtype).eps)
                with np.errstate(divide="ignore"):
                    low, high = (owner._gamma_at_unit_length / end**owner._power for end in (high, low))
                low, high = (
                    np.minimum(low * slack, high),
                    np.maximum(high / slack, np.minimum(low * slack, high)),
                )
            if earlier:
                low, high = np.maximum(low, earlier.lowest), np.minimum(high, earlier.highest)
                if np.any(low > high):
                    raise ValueError(f"The bounds leave {parameter.shown} no value.")
            intervals[index] = Interval(
                _rounded(low, high, dtype), _rounded(high, low, dtype), positive[index]
            )
    return [one for one, is_free in zip(intervals, free, strict=True) if is_free]


def _read_pair(name: str, pair: Tree, shape: tuple[int, ...], positive: bool) -> list[np.ndarray]:
    if is_traced(pair):
        raise TypeError(
            f"bounds[{name!r}] is traced, but bounds must be fixed numbers. A prior may be traced."
        )
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"bounds[{name!r}] must be (lowest, highest), with None for no bound, not {pair!r}.")
    low, high = (
        np.asarray(reading.as_small(default if end is None else end, f"bounds[{name!r}]"), float)
        for end, default in zip(pair, (-np.inf, np.inf), strict=True)
    )
    if any(end.shape not in ((), shape) for end in (low, high)):
        raise ValueError(
            f"bounds[{name!r}] has shapes {low.shape} and {high.shape}, for a parameter of shape {shape}."
        )
    if not np.all((low <= high) & (low < np.inf) & (high > (0 if positive else -np.inf))):
        raise ValueError(f"bounds[{name!r}] is {pair!r}, which leaves no {'positive ' * positive}value.")
    return [np.broadcast_to(end, shape) for end in (np.maximum(low, 0) if positive else low, high)]


def _rounded(end: np.ndarray, other: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds `end` to `dtype` towards the other end, so that the interval never widens."""
    with np.errstate(over="ignore"):
        cast, towards = np.asarray(end, dtype), np.asarray(other, dtype)
    return np.where(np.where(other > end, cast < end, cast > end), np.nextafter(cast, towards), cast)


def _factor(move: jax.Array, may_vanish: bool) -> jax.Array:
    """Returns exp(move), or if `may_vanish`, a square that grows as fast but reaches zero at `_ZERO_AT`.

    The square serves parameters with a value for each feature. Under an exponential, a feature that was switched
    off too early would have no gradient left to bring it back.
    """
    move = jnp.clip(move, -_REACH, _REACH)
    return (jnp.sinh((move - _ZERO_AT) / 2) / math.sinh(_ZERO_AT / 2)) ** 2 if may_vanish else jnp.exp(move)


class Anchor(NamedTuple):
    """A start. Each field is a vector over the free parameters."""

    values: Tree  # for λ, the part above its lower bound
    scales: Tree  # what a move of 1 adds to the parameter, or to its logarithm if it is positive


class Space(Pytree):
    """Maps a position, which is a vector that is zero at the `anchor`, to the parameters that it stands for.

    Positive parameters move by factors and others by scaled steps, so units do not matter. λ stays above its lower
    bound.
    """

    start: Problem  # masked, with the given values
    free: Mask = static()
    intervals: list[Interval | None]  # for each free leaf
    floor: jax.Array  # λ's lower bound, divided by the mean of wᵢ k(xᵢ, xᵢ)
    anchor: Anchor
    groups: int = static()  # how many noises there are in place of λ, or 0

    def given(self) -> tuple[Process, jax.Array]:
        return self.start.process, jnp.broadcast_to(self.start.lam, self.groups or ())

    def origin(self) -> np.ndarray:
        return np.zeros(self.anchor.values.shape, jax.dtypes.canonicalize_dtype(float))

    def positive(self) -> list[bool]:
        return list(compress([*positive_flags(self.start.process), True], self.free))

    def leaves(self, vector: jax.Array) -> list[jax.Array]:
        """Splits a vector into arrays that are shaped as the free parameters."""
        given = select(self.given(), self.free)
        return ravel_pytree(given)[1](vector) if given else []

    def at(self, position: jax.Array) -> Problem:
        """Returns the problem with the parameters at this position."""
        process, noises = self.parameters(position)
        return with_noises(self.start.with_process(process), noises)

    def parameters(self, position: jax.Array) -> tuple[Process, jax.Array]:
        """Returns the kernel with its trend, and λ or each group's noise."""
        moves = self.leaves(self.anchor.scales * position.astype(self.start.lam.dtype))
        values = [
            start * _factor(move, move.ndim > 0 and not interval and not (self.groups and move is moves[-1]))
            if positive
            else start + move
            for start, move, positive, interval in zip(
                self.leaves(self.anchor.values), moves, self.positive(), self.intervals, strict=True
            )
        ]
        folded = [
            one.fold(value) if one else value for value, one in zip(values, self.intervals, strict=True)
        ]
        process, lam = substitute(self.given(), self.free, folded)
        if not self.free[-1]:
            return process, lam
        lam, interval = values[-1] + self.least_lam(process.kernel), self.intervals[-1]
        return process, interval.fold(lam) if interval else lam

    def least_lam(self, kernel: Kernel) -> jax.Array:
        """Returns the lower bound of λ, or of each group's noise."""
        problem = self.start._replace(kernel=kernel)
        if not self.groups:
            return self.floor * problem.kernel_scale()
        return self.floor * self.group_means(
            problem.with_capped_weights().weights * kernel._diagonal(kernel._embed(problem.X))
        )

    def group_means(self, values: jax.Array) -> jax.Array:
        """Returns each group's mean over its unmasked rows. A group that has none takes the mean of all."""
        assert self.start.noise_groups is not None
        counted = (self.start.weights != 0).astype(values.dtype)
        sums, counts = (
            jnp.where(_members(self.start.noise_groups, self.groups), part[:, None], 0).sum(axis=0)
            for part in (counted * values, counted)
        )
        return jnp.where(sums > 0, sums / jnp.maximum(counts, 1), sums.sum() / counts.sum())

    def scatter(self, key: jax.Array) -> jax.Array:
        """Returns a random position: positive parameters move by about e^±1.5 times, others by about their size."""
        starts, scales = (self.leaves(jnp.asarray(part)) for part in self.anchor)
        spreads = [
            ((1.5 if positive else jnp.sqrt(jnp.mean(start**2))) / scale).astype(float)
            for start, scale, positive in zip(starts, scales, self.positive(), strict=True)
        ]
        origin = self.origin()
        return (
            ravel_pytree(spreads)[0] * jax.random.normal(key, origin.shape, origin.dtype)
            if starts
            else jnp.asarray(origin)
        )


def with_noises(problem: Problem, noises: jax.Array) -> Problem:
    """Sets λ, or a noise for each group. In that case λ is their geometric mean, and the weights carry the rest."""
    if not noises.ndim:
        return problem._replace(lam=noises)
    lam = jnp.exp(jnp.log(noises).mean())
    factors = jnp.where(_members(problem.noise_groups, len(noises)), (lam / noises)[None], 0).sum(axis=1)
    return problem._replace(lam=lam, given_weights=problem.weights * factors, noise_groups=None)


def _members(groups: Tree, count: int) -> jax.Array:
    """Returns a (rows, groups) mask. It replaces indexing, whose gradient on a GPU adds in no fixed order."""
    return groups[:, None] == jnp.arange(count, dtype=groups.dtype)[None]
