"""The parameters that tuning may move, as one vector that is zero at a start and respects any bounds."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import compress
from types import ModuleType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxkern._base.derivatives import Mask, select, substitute
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, Tree, is_traced, static
from jaxkern._base.types import ArrayLike
from jaxkern._host import reading
from jaxkern._host.parameters import positive_flags
from jaxkern._host.tables import Labels, by_feature_name
from jaxkern._kernels.base import Kernel
from jaxkern._losses.student import StudentT
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.names import Tunable, matching, parameters_of

Bounds: TypeAlias = Mapping[str, tuple[ArrayLike | None, ArrayLike | None]]
# `Interval.fold` starts to turn this near a bound, in logarithms for a positive parameter. A wider turn is smoother
# for the optimiser, but moves a start further from its bound.
_BEND = 0.1
# A positive parameter stays within e^±30 of its start, so that nothing overflows on degenerate data.
_REACH = 30.0
# One feature's γ reaches zero at this move, where an exponential would have fallen to a twentieth.
_ZERO_AT = -3.0
# On few rows, noise has peaks a cycle apart that gain a few nats. This factor makes it cost more to move to one.
_PERIOD_STIFFNESS = 100
# The default lower bound of `StudentT`'s df. A few wild targets would take it to about ½, at which the ordinary ones
# count so unequally that the error grows by half.
_LEAST_DF = 2.0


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
    dtype, leaves = problem.lam.dtype, jax.tree.leaves((Tunable.of(problem), problem.lam))
    parameters, positive = (
        (parameters_of(problem), [*positive_flags(Tunable.of(problem)), True]) if bounds else ([], [])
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
    if isinstance(problem.likelihood, StudentT):
        df = matching(parameters_of(problem), "loss.df", "bound").index(True)
        intervals[df] = intervals[df] or Interval(
            np.asarray(_LEAST_DF, dtype), np.asarray(np.inf, dtype), True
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


def _factor(move: jax.Array) -> jax.Array:
    return jnp.exp(jnp.clip(move, -_REACH, _REACH))


def _vanishing_factor(move: jax.Array) -> jax.Array:
    """Returns a square that grows as fast as exp(move), but reaches zero at `_ZERO_AT`.

    Under an exponential, a feature that was switched off too early would have no gradient left to bring it back.
    """
    return (jnp.sinh((jnp.clip(move, -_REACH, _REACH) - _ZERO_AT) / 2) / math.sinh(_ZERO_AT / 2)) ** 2


class Anchor(NamedTuple):
    """A start. Each field is a vector over the free parameters."""

    values: Tree  # for λ, the part above its lower bound
    scales: Tree  # what a move of 1 adds to the parameter, or to its logarithm if it is positive


class Values(NamedTuple):
    """What a position stands for."""

    leaves: list[jax.Array]  # the free ones
    target_factors: jax.Array | None  # the reciprocals of the targets' scales, if those are learnt


class Candidates(NamedTuple):
    """The starts that the data suggest."""

    anchors: Anchor  # with a row for each start
    families: Tree  # a row for each choice of periods, which marks the starts that may stand for it


class Space(Pytree):
    """Maps a position, which is a vector that is zero at the `anchor`, to the parameters that it stands for.

    Positive parameters move by factors and others by scaled steps, so units do not matter. λ stays above its lower
    bound. The position has an entry for each free number, then one for each array that `_may_vanish`, and last one for
    each target's scale, if those are learnt.
    """

    start: Problem  # masked, with the given values
    free: Mask = static()
    intervals: list[Interval | None]  # for each free leaf
    floor: jax.Array  # λ's lower bound, divided by the mean of wᵢ k(xᵢ, xᵢ)
    anchor: Anchor
    groups: int = static()  # how many noises there are in place of λ, or 0
    periods: Mask = static(default=())  # for each free leaf, whether it is a period or a frequency
    mean_basis: jax.Array | None = None  # its columns are the directions in which the mean's parameters move
    target_steps: jax.Array | None = None  # what a move of 1 adds to the logarithm of each target's scale

    def given(self) -> tuple[Tunable, jax.Array]:
        return Tunable.of(self.start), jnp.broadcast_to(self.start.lam, self.groups or ())

    def origin(self) -> np.ndarray:
        size = (
            len(self.anchor.values)
            + sum(self._may_vanish())
            + (0 if self.target_steps is None else len(self.target_steps))
        )
        return np.zeros(size, jax.dtypes.canonicalize_dtype(float))

    def positive(self) -> list[bool]:
        return list(compress([*positive_flags(Tunable.of(self.start)), True], self.free))

    def leaves(self, vector: jax.Array) -> list[jax.Array]:
        """Splits a vector into arrays that are shaped as the free parameters."""
        given = select(self.given(), self.free)
        return ravel_pytree(given)[1](vector) if given else []

    def at(self, position: jax.Array) -> Problem:
        """Returns the problem with the parameters at this position."""
        return self.problem_with(self.values(position))

    def problem_with(self, values: Values) -> Problem:
        tunable, noises = substitute(self.given(), self.free, values.leaves)
        scales = self.start.target_scales if values.target_factors is None else 1 / values.target_factors
        return with_noises(tunable.within(self.start), noises)._replace(target_scales=scales)

    def parameters(self, position: jax.Array) -> tuple[Tunable, jax.Array]:
        """Returns the parts with the parameters at this position, and λ or each group's noise."""
        return substitute(self.given(), self.free, self.values(position).leaves)

    def values(self, position: jax.Array) -> Values:
        position, count, vanishing = (
            position.astype(self.start.lam.dtype),
            len(self.anchor.values),
            self._may_vanish(),
        )
        own, common = position[:count], iter(position[count:])
        if self.mean_basis is not None:
            own = own.at[self._of_mean()].set(matmul(self.mean_basis, own[self._of_mean()]))

        def moved(
            start: jax.Array, scale: jax.Array, move: jax.Array, positive: bool, may_vanish: bool
        ) -> jax.Array:
            if may_vanish:
                return start * _vanishing_factor(scale * move) * _factor(scale.min() * next(common))
            return start * _factor(scale * move) if positive else start + scale * move

        values = list(map(moved, *map(self.leaves, (*self.anchor, own)), self.positive(), vanishing))
        folded = [
            one.fold(value) if one else value for value, one in zip(values, self.intervals, strict=True)
        ]
        if self.free[-1]:
            lam = values[-1] + self.least_lam(substitute(self.given(), self.free, folded)[0].kernel)
            folded[-1] = self.intervals[-1].fold(lam) if self.intervals[-1] else lam
        return Values(folded, self._target_factors(position[count + sum(vanishing) :]))

    def squared_distance(self, position: jax.Array) -> jax.Array:
        """Returns how far a position is from the anchor. A period's move counts for more, as its peak is narrow."""
        moves = (
            compress(self.leaves(position[: len(self.anchor.values)]), self.periods)
            if any(self.periods)
            else []
        )
        return jnp.sum(position**2) + sum(_PERIOD_STIFFNESS * jnp.sum(move**2) for move in moves)

    def revived(self, xp: ModuleType, position: Tree) -> Tree:
        """Returns the position with each entry that `_may_vanish` at least one unit from zero.

        Zero is often a local optimum for a feature's γ. More rows may show a better one, but only to a search that
        starts clear of it.
        """
        sizes = [leaf.size for leaf in select(self.given(), self.free)]
        may_vanish, own = np.repeat(np.array(self._may_vanish(), bool), sizes), position[: sum(sizes)]
        is_off = may_vanish & (xp.abs(self.anchor.scales * own - _ZERO_AT) < 1)
        lifted = (_ZERO_AT + 1) / xp.where(is_off, self.anchor.scales, 1)
        return xp.concatenate([xp.where(is_off, lifted.astype(own.dtype), own), position[len(own) :]])

    def _may_vanish(self) -> list[bool]:
        """Returns, for each free leaf, whether it is a positive array with no bounds, such as a γ for each feature.

        Each entry moves by `_vanishing_factor`, and all of them by a common factor too. The likelihood has a long ridge
        on which the variance rises as all of γ falls, and that factor keeps the ridge straight.
        """
        leaves = jax.tree.leaves(Tunable.of(self.start))
        arrays = compress([*(leaf.size > 1 for leaf in leaves), False], self.free)
        flags = zip(arrays, self.positive(), self.intervals, strict=True)
        return [is_array and positive and not interval for is_array, positive, interval in flags]

    def _of_mean(self) -> slice:
        """Returns where the mean's parameters lie in a position: after the others, and before the noises."""
        end = len(self.anchor.values) - self.free[-1] * max(self.groups, 1)
        return slice(end - (0 if self.mean_basis is None else len(self.mean_basis)), end)

    def _target_factors(self, position: jax.Array) -> jax.Array | None:
        """The scales keep a geometric mean of 1, since the kernel's variance and λ set their common size."""
        if self.target_steps is None:
            return None
        assert self.start.target_scales is not None
        moves = jnp.clip(self.target_steps * position, -_REACH, _REACH)
        logs = jnp.log(self.start.target_scales) + moves
        moving = self.target_steps > 0
        return jnp.exp(jnp.where(moving, logs.sum() / jnp.maximum(moving.sum(dtype=logs.dtype), 1) - logs, 0))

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
            (1.5 if positive else jnp.sqrt(jnp.mean(start**2))) / scale
            for start, scale, positive in zip(starts, scales, self.positive(), strict=True)
        ]
        origin = self.origin()
        flat = ravel_pytree(spreads)[0].astype(origin.dtype).at[self._of_mean()].set(1)
        flat = jnp.pad(jnp.where(flat > 0, flat, 1), (0, len(origin) - len(flat)))
        return flat * jax.random.normal(key, origin.shape, origin.dtype)


def in_common_units(problem: Problem) -> Problem:
    """Returns a least-squares problem with any mean taken from its targets, and each divided by its scale."""
    if problem.target_scales is None:
        return problem
    mean = problem.mean_at_rows(problem.Y.shape[1])
    Y = (problem.Y if mean is None else problem.Y - mean) / problem.target_scales[None]
    return problem.without_mean()._replace(y=Y, target_scales=None)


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
