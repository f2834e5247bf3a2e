"""The parts of `tune(noise=k)`, which learns the logarithm of the noise's variance as a second function of x.

A row's leave-one-out error has the variance v + s, of which s is its noise. Scaled by s / (v + s), its square has the
mean s and a gamma distribution, so log s is a fit under a convex likelihood. A row whose error is mostly v says little
about s, and counts for the same share. The noises then weight the next fit of f.
"""

from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp

from jaxkern._base.masks import fill_masked
from jaxkern._base.pytree import Tree
from jaxkern._base.rows import is_observation
from jaxkern._fitting import twins
from jaxkern._fitting.by_target import ByTarget
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.model import Model
from jaxkern._fitting.noise import NoiseFunction
from jaxkern._host.compiling import compiled
from jaxkern._kernels.base import KernelLike, as_kernel
from jaxkern._losses.base import Loss
from jaxkern._tuning.space import Bounds

# The first round's errors come from a fit that smooths the quiet rows too much. Each further round would
# cost two more searches.
ROUNDS = 2
# Errors cannot show a noise far below v, so this share of v is added to their squares. Without it, a stretch of
# constant targets would get such weights that f's whole variance is tuned away.
_UNRESOLVED = 0.05


class LogVariance(Loss, built_in=True):
    """−log of the density of a normal error whose square is y and whose variance is exp(f), less a constant."""

    is_likelihood = True
    _curvature_bound = 10.0  # it is half of a square over its variance

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        return (f + y * jnp.exp(-f) + 1) / 2

    def _start(self, Y: jax.Array, share: jax.Array) -> jax.Array:
        return jnp.log(jnp.sum(share[:, None] * Y, axis=0))


LOG_VARIANCE = LogVariance()


def check(k: KernelLike, X: Tree, loss: Loss, noise_groups: Tree) -> None:
    if not getattr(loss, "_is_quadratic", False):
        raise ValueError(f"noise is for the squared loss, not {loss!r}.")
    if noise_groups is not None:
        raise ValueError(
            "Give noise or noise_groups. For both, make the group a column, under jk.Categorical in noise."
        )
    if is_observation(X):
        raise ValueError("noise is for f's own values. For observations from jk.at, use noise_groups.")
    as_kernel(k)  # This raises an error for what is no kernel, before the first search.


def split_names(
    freeze: str | Collection[str], bounds: Bounds | None
) -> tuple[tuple[list[str], list[str]], tuple[Bounds | None, Bounds | None]]:
    """Returns `freeze` and `bounds`, each as a pair of f's part and the noise's."""

    def is_own(name: str) -> bool:
        return isinstance(name, str) and name.startswith("noise.")

    names = [freeze] if isinstance(freeze, str) else freeze
    frozen = [name for name in names if not is_own(name)], [name[6:] for name in names if is_own(name)]
    if not isinstance(bounds, Mapping):
        return frozen, (bounds, None)
    own = {name[6:]: pair for name, pair in bounds.items() if is_own(name)}
    return frozen, ({name: pair for name, pair in bounds.items() if not is_own(name)}, own)


def evidence(model: Model, base: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each row's estimate of its noise, over λ and for the user's weights `base`, and how much it counts."""
    parts = model._parts if isinstance(model, ByTarget) else [model]
    each = [(part._left_out(), part._rows("noise").Y) for part in parts]
    return _evidence(each, base)


@compiled
def _evidence(each: list[tuple[Tree, jax.Array]], base: jax.Array) -> tuple[jax.Array, jax.Array]:
    squares, shares = [], []
    for (left_out, Y), given in zip(
        each, jnp.split(base.reshape(len(base), -1), len(each), axis=1), strict=True
    ):
        (mean, total, weights), seen = left_out.entries(), left_out.weights != 0
        errors = jnp.where(seen, Y, 0) - jnp.where(seen, mean, 0)
        total = jnp.where(seen, total, 1)
        unresolved = _UNRESOLVED * jnp.where(seen, left_out.variance, 0) / left_out.noise
        squares.append((errors**2 / total / weights + unresolved) * given)
        shares.append(jnp.where(seen, left_out.noise / weights / total, 0))
    by_entry = jnp.hstack(shares)
    counts = by_entry.sum(axis=1)
    return jnp.sum(by_entry * jnp.hstack(squares), axis=1) / jnp.where(counts > 0, counts, 1), counts


def as_function(fitted: Model) -> tuple[NoiseFunction, jax.Array]:
    """Returns the noise, and its weights at the training rows. Their geometric mean is 1, so λ is the typical noise."""
    problem = fitted._rows("noise")
    logs = twins.call_precisely(
        fitted, Expansion._values, fitted._process, fill_masked(problem.X, problem.weights)
    )
    level = jnp.mean(logs, where=problem.weights != 0)
    return NoiseFunction(fitted._bare(), level), jnp.exp(level - logs)


def times(base: jax.Array, factors: jax.Array) -> jax.Array:
    return base * (factors if base.ndim == 1 else factors[:, None])
