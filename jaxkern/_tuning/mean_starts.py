"""Scales a mean's parameters to the data: where they start, and in which directions tuning moves them.

In raw units they may be far apart in size and all but collinear, as are a level and a slope in dates near 2000. So they
move along the directions that whiten their effect on the mean, and a least-squares fit gives their start.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxkern._base.derivatives import Mask, linearised, select, substitute
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, take
from jaxkern._host.parameters import positive_flags
from jaxkern._linalg.trend import regression
from jaxkern._solvers.problem import Problem, Trend
from jaxkern._tuning.guess import spread_rows
from jaxkern._tuning.names import Tunable

# A mean is fitted and whitened if it has few parameters, or if it is linear in up to `_MOST_LINEAR`. A network is not,
# since its entries may have next to no effect now and much later.
_FEW, _MOST_LINEAR = 8, 256
# The fit sees at most this many rows, and takes this many steps of Gauss–Newton. It need only be a start.
_ROWS, _STEPS = 2048, 12


def start_of_mean(
    problem: Problem, free: Mask, variance: jax.Array, fits_targets: bool
) -> tuple[Trend, Tunable, jax.Array | None]:
    """Returns the trend from which the data's starts begin, factors on the parameters' scales, and a `mean_basis`.

    A move of 1 shifts the mean by about the spread of what is left to explain, which at first has this `variance`.
    Without `fits_targets`, the mean is on another scale than the targets, and starts as it was given.
    """
    ones, trend = jax.tree.map(jnp.ones_like, Tunable.of(problem)), problem.trend
    mask = free[-1 - len(jax.tree.leaves(trend)) : -1]
    if not any(mask):
        return trend, ones, None
    given, unravel = ravel_pytree(select(trend, mask))
    shared = _shared_scales(problem, mask, variance)
    if len(given) > _MOST_LINEAR or any(select(positive_flags(trend), mask)):
        return trend, ones._replace(trend=substitute(ones.trend, mask, shared)), None
    if problem.size > _ROWS:
        problem = problem.rows(spread_rows(problem.share, _ROWS))
    root, T = jnp.sqrt(problem.with_capped_weights().share)[:, None], problem.trend_at(problem.X)

    def scaled(values: jax.Array) -> jax.Array:
        values = values if problem.target_scales is None else values / problem.target_scales[None]
        return root * values / values.shape[1] ** 0.5

    def detrended(values: jax.Array) -> jax.Array:
        """The intercept is fitted afresh at each step, so it takes up a part of any move."""
        return (values if T is None else values - matmul(root * T, regression(root * T, values))).ravel()

    def misfit(flat: jax.Array) -> jax.Array:
        mean: Tree = substitute(trend, mask, unravel(flat)).mean_at(problem.X, flat.dtype)
        return scaled(mean - problem.Y if fits_targets else mean)

    def whitened(flat: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _whitened(jax.vmap(linearised(misfit, flat))(jnp.eye(len(flat), dtype=flat.dtype)), detrended)

    def step(_: int, flat: jax.Array) -> jax.Array:
        basis, effects = whitened(flat)
        move = -matmul(basis, matmul(effects.T, detrended(misfit(flat))))
        tries = flat[None] + jnp.array([0, 1, 0.3, 0.1, 0.01, 0.001], flat.dtype)[:, None] * move[None]
        errors = jax.vmap(lambda one: jnp.sum(detrended(misfit(one)) ** 2))(tries)
        return tries[jnp.argmin(jnp.where(jnp.isfinite(errors), errors, jnp.inf))]

    fitted = lax.fori_loop(0, _STEPS, step, given) if fits_targets else given
    left = jnp.sum(detrended(misfit(fitted)) ** 2) if fits_targets else variance
    basis, plain = (
        whitened(fitted)[0] * jnp.sqrt(jnp.where(left > 0, left, variance)),
        ravel_pytree(shared)[0],
    )
    usable = jnp.isfinite(basis).all() & (len(given) <= _FEW or _is_linear(misfit, given, plain))
    start = substitute(trend, mask, unravel(jnp.where(usable, fitted, given)))
    return start, ones, jnp.where(usable, basis, jnp.diag(plain))


def _whitened(slopes: jax.Array, detrended: Callable[[jax.Array], jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns directions whose effects are orthonormal, and those effects. One with none keeps a plain length."""
    sizes = jnp.sqrt(jnp.sum(slopes**2, axis=(1, 2)))
    sizes = jnp.where(sizes > 0, sizes, 1)
    J = jax.vmap(detrended)(slopes).T / sizes[None]
    _, values, Vt = jnp.linalg.svd(J, full_matrices=len(J) < len(sizes))
    values = jnp.pad(values, (0, len(sizes) - len(values)))
    has_effect = values > 1e3 * float(jnp.finfo(J.dtype).eps)
    directions = Vt.T / jnp.where(has_effect, values, 1)[None]
    return directions / sizes[:, None], jnp.where(has_effect[None], matmul(J, directions), 0)


def _is_linear(fn: Callable[[jax.Array], jax.Array], at: jax.Array, move: jax.Array) -> jax.Array:
    before, middle, after = (fn(at + sign * move) for sign in (-1, 0, 1))
    change = 2 * linearised(fn, at)(move)
    errors = jnp.abs(before + after - 2 * middle) + jnp.abs(after - before - change)
    return errors.max() <= 1e-3 * jnp.abs(change).max()


def _shared_scales(problem: Problem, mask: Mask, variance: jax.Array) -> list[jax.Array]:
    """Returns one scale for all the entries of each free array, which shifts the mean by about the targets' spread."""

    def at(values: list[jax.Array], row: Tree) -> jax.Array:
        mean: Tree = substitute(problem.trend, mask, values).mean_at(row, variance.dtype)
        return mean.sum()

    rows, values = take(problem.X, spread_rows(problem.share)[:, None]), select(problem.trend, mask)
    squares = [jnp.sum(one**2) / len(one) for one in jax.vmap(jax.grad(at), (None, 0))(values, rows)]
    return [
        jnp.full_like(value, jnp.where(one > 0, jnp.sqrt(variance) / jnp.sqrt(one), 1))
        for value, one in zip(values, squares, strict=True)
    ]
