"""The starts that the data suggest: lengthscales from the rows' spread to their spacing, noise levels and periods."""

import itertools
from functools import partial
from itertools import compress
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

from jaxkern._base.derivatives import Mask, select, substitute
from jaxkern._base.pytree import Tree, take
from jaxkern._host.compiling import compiled
from jaxkern._host.parameters import is_user_defined, positive_flags
from jaxkern._kernels.base import Plain, Sum
from jaxkern._kernels.periodic import Cosine, Periodic, SpectralMixture
from jaxkern._losses.base import Loss
from jaxkern._losses.student import StudentT
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.guess import Guess
from jaxkern._tuning.kernel_starts import SPECTRAL_STARTS, parameter_scales, scaled_to_data
from jaxkern._tuning.mean_starts import start_of_mean
from jaxkern._tuning.names import Parameter, Tunable, parameters_of
from jaxkern._tuning.objectives import scales_of
from jaxkern._tuning.periodogram import PERIOD_COUNT
from jaxkern._tuning.space import Anchor, Candidates, Limits, Space, in_common_units

# Pairs of `Guess.fineness` and `sharpness`, which give lengthscales from about three times the rows' spread down to
# their spacing. The last, None, keeps the given lengthscales.
_LENGTHS = [(0.0, 0.1), (0.0, 1.0), (0.2, 1.0), (0.4, 1.0), (0.6, 1.0), (0.8, 1.0), (1.0, 1.0), None]
# λ's lower bound is this many times the rounding of a factor, so that the final fit and later updates can be trusted
# there too. A larger margin would smooth noiseless data more.
_MARGIN = 8
# The starting values of λ divided by the targets' variance: one for noisy data, and one for nearly clean data.
_NOISE = [0.1, 0.003]
# A start with a period from the periodogram also tries this value, since that finds waves under heavier noise. Without
# it, such a start would score worse than those that bend to the noise.
_NOISE_OVER_A_WAVE = 0.6
# How many starts the periodogram gives for each parameter that is a period or a frequency.
_PERIOD_STARTS = {
    (Periodic, "period"): PERIOD_COUNT,
    (Cosine, "period"): PERIOD_COUNT,
    (SpectralMixture, "frequency"): SPECTRAL_STARTS,
}


class Choice(NamedTuple):
    """The choices behind one start, or with arrays for fields, behind all. All but `noise` are as in `Guess`."""

    fineness: Tree
    sharpness: Tree
    keeps_lengths: Tree
    left_is_finer: Tree
    in_logs: Tree
    peaks: Tree
    noise: Tree


class Layout(NamedTuple):
    """Which parameters there are to tune."""

    free: Mask
    groups: int  # how many noises there are in place of λ, or 0
    has_scales: bool  # whether each target has a scale
    learns_scales: bool  # whether those are tuned. If not, they are the targets' spreads
    holds_lam: bool  # whether λ stays at 1 because the kernel's variance does its work


class Starts(NamedTuple):
    space: Space  # anchored at the given values
    candidates: Candidates | None
    typical: Problem  # the problem at one of the starts
    zero: jax.Array  # a zero of λ's type, for `Criterion.extra_lam` and `tether`


def least_lam_ratio(rows: int, dtype: DTypeLike) -> float:
    """Returns λ's lower bound divided by the kernel's variance. It is well above a Cholesky factor's rounding."""
    return _MARGIN * float(jnp.finfo(dtype).eps) * max(min(rows, 20 * rows**0.5), 40)


def starts_for(
    problem: Problem, loss: Loss, limits: Limits, layout: Layout, rows: int, from_data: bool
) -> Starts:
    """Returns the space and the starts for a masked problem. `rows` is the number of rows in the final fit."""
    floor = least_lam_ratio(rows, problem.lam.dtype)
    choices = _choices(problem, layout) if from_data and any(layout.free) else None
    periods = tuple(compress(_period_counts(problem, layout.free), layout.free))
    families = None if choices is None else _families(choices)
    return _starts(problem, loss, layout, tuple(map(bool, periods)), limits, floor, choices, families)


def _families(choices: Choice) -> np.ndarray:
    """Returns, for each choice of periods, which starts may stand for it.

    The given lengthscales may make K diagonal. On noisy data that scores well, yet no search from there sees a period.
    """
    alike = np.all(np.unique(choices.peaks, axis=0)[:, None] == choices.peaks[None], axis=2)
    return alike & ~choices.keeps_lengths[None]


def _period_counts(problem: Problem, free: Mask) -> list[int | None]:
    """Returns, for each parameter that is a period or a frequency, how many starts it has. The others have None."""

    def count(one: Parameter, is_free: bool) -> int | None:
        found = (
            n
            for (kind, name), n in _PERIOD_STARTS.items()
            if isinstance(one.owner, kind) and one.paths[0][-1] == name
        )
        return next((n * is_free for n in found), None)

    return list(map(count, parameters_of(problem), free))


def _choices(problem: Problem, layout: Layout) -> Choice:
    """Returns every combination of choices that can matter for this kernel."""
    free = layout.free
    parts, parameters = problem.kernel._walk(), parameters_of(problem)
    moving = [one for one, is_free in zip(parameters, free, strict=True) if is_free]
    period_counts = [count for count in _period_counts(problem, free) if count is not None]
    may_be_logs = any(
        (isinstance(one.owner, Plain) or is_user_defined(one.owner, "evaluate"))
        and one.paths[0][-1] not in one.owner._positive
        for one in moving
        if one.owner
    )

    def noises(length: tuple[float, float] | None, peaks: tuple[int, ...]) -> list[float]:
        if length is None or not (free[-1] or layout.holds_lam):
            return _NOISE[:1]
        return [*_NOISE, _NOISE_OVER_A_WAVE] if max(peaks, default=-1) >= 0 else _NOISE

    rows = [
        (*(length or (0.0, 1.0)), length is None, left_is_finer, in_logs, peaks, noise)
        for length, left_is_finer, in_logs, peaks in itertools.product(
            _LENGTHS,
            [False, True][: 1 + any(isinstance(part, Sum) for part in parts)],
            [False, True][: 1 + may_be_logs],
            _peaks(period_counts),
        )
        for noise in noises(length, peaks)
    ]
    kinds: Tree = problem.lam.dtype, problem.lam.dtype, bool, bool, bool, np.int32, problem.lam.dtype
    return Choice(*(np.array([row[field] for row in rows], kind) for field, kind in enumerate(kinds)))


def _peaks(counts: list[int]) -> list[tuple[int, ...]]:
    """Returns the values of `Guess.peaks` to try.

    These keep all the given periods, or give one kernel each likely period, or give two kernels two of the three
    likeliest.
    """
    moving = np.flatnonzero(counts).tolist()
    changes: list[dict[int, int]] = [{}, *({one: peak} for one in moving for peak in range(counts[one]))]
    for pair in itertools.combinations(moving, 2):
        changes += [dict(zip(pair, peaks, strict=True)) for peaks in itertools.permutations(range(3), 2)]
    return [tuple(change.get(one, -1) for one in range(len(counts))) for change in changes]


@partial(compiled, static_argnums=(2, 3), runs="once")
def _starts(
    problem: Problem,
    loss: Loss,
    layout: Layout,
    periods: Mask,
    limits: Limits,
    floor: float,
    choices: Choice | None,
    families: Tree,
) -> Starts:
    free, groups, steps = layout.free, layout.groups, None
    if layout.has_scales:
        problem, steps = _with_target_scales(problem)
    variance, typical_loss = scales_of(loss, problem.masked().with_capped_weights())
    floors = floor * 2 * typical_loss / variance  # the quotient is the loss's curvature
    steps = steps if layout.learns_scales else None
    space = Space(problem, free, limits, floors, Anchor(None, None), groups, periods, target_steps=steps)
    frozen, loss, variance, typical_loss = lax.stop_gradient((space, loss, variance, typical_loss))
    frozen = frozen._replace(start=frozen.start.masked())
    trend, of_mean, basis = start_of_mean(frozen.start, free, variance, loss._is_quadratic)
    space = space._replace(anchor=_anchor(frozen, *frozen.given(), of_mean), mean_basis=basis)
    if choices is None:
        return Starts(space, None, frozen.start, jnp.zeros_like(problem.lam))
    given = frozen.start._replace(trend=trend)
    even = given.with_capped_weights()
    if basis is not None:  # the kernel has only to explain what the fitted mean leaves
        variance, typical_loss = scales_of(loss, even)
    signal = (in_common_units(even).centred()[0] if loss._is_quadratic else loss._targets(even))[:, 0]

    def anchor(choice: Choice) -> Anchor:
        lam = 2 * choice.noise * typical_loss * jnp.sum(even.share * even.weights)
        guess_variance, start = variance / lam if layout.holds_lam else variance, Tunable.of(given)
        if isinstance(student := start.likelihood, StudentT):
            # Its scale holds the noise, and the prior K/λ is in the targets' units.
            lam = given.kernel_scale() / variance if free[-1] else given.lam
            guess_variance, scale = variance * lam, jnp.sqrt(choice.noise * variance)
            start = start._replace(likelihood=student._replace(scale=scale))
        guess = Guess(even.share, signal, guess_variance, *choice[:5], iter(()))

        def scaled(parts: Tunable) -> Tunable:
            k, peaks = parts.kernel, itertools.cycle(choice.peaks)
            return parts._replace(kernel=scaled_to_data(k, k._embed(given.X), guess._replace(peaks=peaks)))

        if groups:
            lam *= frozen.group_means(signal**2 + 1e-30) / jnp.sum(even.share * signal**2 + 1e-30)
        if all(frozen.positive()):
            return _anchor(frozen, scaled(start), lam, of_mean)
        # A parameter that may be negative moves by steps, which grow by the factor that scaled it.
        mask = tuple(
            is_free and not flag for is_free, flag in zip(free[:-1], positive_flags(start), strict=True)
        )

        def total(values: list[jax.Array]) -> tuple[jax.Array, Tunable]:
            parts = scaled(substitute(start, mask, values))
            return jnp.stack([leaf.sum() for leaf in select(parts, mask)]).sum(), parts

        growth, parts = jax.grad(total, has_aux=True)(select(start, mask))
        return _anchor(
            frozen,
            parts,
            lam,
            substitute(of_mean, mask, jax.tree.map(jnp.multiply, select(of_mean, mask), growth)),
        )

    anchors = jax.vmap(anchor)(choices)
    middle = frozen._replace(anchor=take(anchors, len(choices.noise) // 4))
    return Starts(
        space,
        Candidates(anchors, families),
        middle.at(jnp.asarray(middle.origin())),
        jnp.zeros_like(given.lam),
    )


def _anchor(space: Space, parts: Tunable, lam: jax.Array, growth: Tunable) -> Anchor:
    """Returns the start at these values, moved inside any bounds. `growth` multiplies the parameters' scales."""
    values = select((parts, lam), space.free)
    values = [one.inside(value) if one else value for value, one in zip(values, space.intervals, strict=True)]
    if space.free[-1]:
        least = space.least_lam(substitute(space.given(), space.free, values)[0].kernel)
        values[-1] = jnp.maximum(values[-1] - least, least)
    k, ones = parts.kernel, jax.tree.map(jnp.ones_like, parts)
    scales = ones._replace(kernel=parameter_scales(k, k._embed(space.start.X)))
    factors = (select((part, jnp.ones_like(lam)), space.free) for part in (scales, growth))
    return Anchor(
        *(ravel_pytree(part)[0].astype(lam.dtype) for part in (values, jax.tree.map(jnp.multiply, *factors)))
    )


def _with_target_scales(problem: Problem) -> tuple[Problem, jax.Array]:
    """Returns the problem with its targets' spreads as their scales, and the `Space.target_steps`.

    The scales have a geometric mean of 1. A constant target has no spread, and its scale stays at 1.
    """
    even = problem.with_capped_weights()
    squares = jnp.sum(even.share[:, None] * even.centred()[0] ** 2, axis=0)
    varies = squares > 0
    logs, count = jnp.log(jnp.where(varies, squares, 1)) / 2, jnp.maximum(varies.sum(dtype=squares.dtype), 1)
    scales = jnp.exp(jnp.where(varies, logs - logs.sum() / count, 0))
    # Each scale moves one target's part of the objective, so with many targets it takes longer steps.
    return problem._replace(target_scales=scales), jnp.where(varies, jnp.sqrt(count) / 2, 0)
