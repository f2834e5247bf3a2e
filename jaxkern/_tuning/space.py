"""The parameters that tuning may move, as one vector that is zero at the start."""

import math
import re
from collections.abc import Collection
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxkern._base.pytree import Pytree, is_float, static
from jaxkern._base.user_code import compiled
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.constraints import map_positive
from jaxkern._linalg.tangents import Mask, select, substitute
from jaxkern._losses.base import Loss
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.scales import scales_of

# A positive parameter stays within e^±30 of its start, so that nothing overflows on degenerate data.
_REACH = 30.0
# The move at which one feature's γ reaches zero. An exponential would be at a twentieth there.
_ZERO_AT = -3.0


def free_parameters(kernel: Kernel, freeze: str | Collection[str]) -> Mask:
    """For each leaf of the kernel and then for λ, whether no name in `freeze` matches part of its path."""
    leaves = jax.tree.leaves_with_path(kernel)
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    paths = [path.replace("_code.fn_arrays", "fn") for path in paths] + ["lam"]
    floats = [is_float(leaf) for _, leaf in leaves] + [True]
    tunable = [
        real and not re.search(r"_(code|traced)\.captured", path)
        for path, real in zip(paths, floats, strict=True)
    ]
    names = [freeze] if isinstance(freeze, str) else list(freeze)
    choices = [path for path, allowed in zip(paths, tunable, strict=True) if allowed]
    for name in names:
        if not any(f".{name}." in f".{path}." for path in choices):
            raise ValueError(f"Cannot freeze {name!r}. The parameters are {', '.join(choices)}.")
    return tuple(path in choices and not any(f".{name}." in f".{path}." for name in names) for path in paths)


def _factor(move: jax.Array) -> jax.Array:
    """About exp(move). For one value a feature, it turns into a square that reaches zero at `_ZERO_AT`.

    In logarithms, a feature that was switched off too early has no gradient left to bring it back.
    """
    move = jnp.clip(move, -_REACH, _REACH)
    return (jnp.sinh((move - _ZERO_AT) / 2) / math.sinh(_ZERO_AT / 2)) ** 2 if move.ndim else jnp.exp(move)


class Space(Pytree):
    """Positive parameters move by factors and others by steps, so units do not matter. λ stays above a floor."""

    start: Problem  # masked. Its `lam` is the part above the floor, if λ is free
    free: Mask = static()
    floor: jax.Array  # over the mean of wᵢ k(xᵢ, xᵢ)

    def origin(self) -> np.ndarray:
        size = sum(leaf.size for leaf in select((self.start.kernel, self.start.lam), self.free))
        return np.zeros(size, jax.dtypes.canonicalize_dtype(float))

    def positive(self) -> list[bool]:
        flags = map_positive(lambda _: True, jax.tree.map(lambda _: False, self.start.kernel))
        return [flag for flag, free in zip([*jax.tree.leaves(flags), True], self.free, strict=True) if free]

    def at(self, position: jax.Array) -> Problem:
        parameters = self.start.kernel, self.start.lam
        starts = select(parameters, self.free)
        moves = ravel_pytree(starts)[1](position.astype(self.start.lam.dtype)) if starts else []
        moved = [
            start * _factor(move) if positive else start + move
            for start, move, positive in zip(starts, moves, self.positive(), strict=True)
        ]
        kernel, lam = substitute(parameters, self.free, moved)
        problem = self.start._replace(kernel=kernel)
        return problem._replace(lam=lam + self.floor * problem.kernel_scale()) if self.free[-1] else problem

    def scatter(self, key: jax.Array) -> jax.Array:
        """A random restart: positive parameters by a factor of about e^±1.5, others by about their own size."""
        starts = select((self.start.kernel, self.start.lam), self.free)
        spreads = [
            jnp.full(start.shape, 1.5 if positive else jnp.sqrt(jnp.mean(start**2)), float)
            for start, positive in zip(starts, self.positive(), strict=True)
        ]
        origin = self.origin()
        return (
            ravel_pytree(spreads)[0] * jax.random.normal(key, origin.shape, origin.dtype)
            if starts
            else jnp.asarray(origin)
        )


def space_for(problem: Problem, loss: Loss, free: Mask, rows: int, sharpness: float | None) -> Space:
    """Starts from the given values, or with a `sharpness` from the scales of X and y.

    The floor keeps λ well above the rounding in a factor of `rows` rows.
    """
    floor = 20 * float(jnp.finfo(problem.lam.dtype).eps) * max(rows, 400) ** 0.5
    return _space(problem, loss, free, floor, sharpness)


@partial(compiled, static_argnums=2)
def _space(problem: Problem, loss: Loss, free: Mask, floor: float, sharpness: float | None) -> Space:
    problem = problem.masked()
    even = problem.evened()
    variance, typical_loss = scales_of(loss, even)
    floors = floor * 2 * typical_loss / variance  # the quotient is the loss's curvature
    start = problem
    if sharpness is not None:
        k = problem.kernel
        k = k._scaled_to(k._embed(problem.X), even.share, variance, jnp.asarray(sharpness, variance.dtype))
        start = _with_free(problem, free, (k, typical_loss * jnp.sum(even.share * even.weights) / 5))
    if free[-1]:
        least = floors * start.kernel_scale()
        start = start._replace(lam=jnp.maximum(start.lam - least, least))
    return Space(_with_free(problem, free, lax.stop_gradient((start.kernel, start.lam))), free, floors)


def _with_free(problem: Problem, free: Mask, parameters: tuple[Kernel, jax.Array]) -> Problem:
    kernel, lam = substitute((problem.kernel, problem.lam), free, select(parameters, free))
    return problem._replace(kernel=kernel, lam=lam)
