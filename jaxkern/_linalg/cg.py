"""Preconditioned conjugate gradients, on all columns at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._base.loops import repeat
from jaxkern._linalg.implicit import Solution, inner

Operator = Callable[[jax.Array], jax.Array]


class Coefficients(NamedTuple):
    """Each step's length and direction ratio, by column. They define the Lanczos matrix."""

    lengths: jax.Array  # zero once a column has converged
    ratios: jax.Array


class _Iterate(NamedTuple):
    X: jax.Array
    residual: jax.Array
    direction: jax.Array
    energy: jax.Array
    steps: jax.Array
    active: jax.Array
    coefficients: Coefficients


def column_sizes(B: jax.Array) -> jax.Array:
    """The norms as a row, safe from overflow, and one for a column of zeros."""
    largest = jnp.max(jnp.abs(B), axis=0, keepdims=True)
    return jnp.where(largest == 0, 1, largest * jnp.linalg.norm(B / largest, axis=0, keepdims=True))


def conjugate_gradients(
    times: Operator,
    precondition: Operator,
    B: jax.Array,
    tol: jax.Array | float,
    max_steps: jax.Array | int,
    record: int = 0,
    report: Callable[[jax.Array], None] = lambda residual: None,
    balance: jax.Array | int = 1,
) -> tuple[Solution, Coefficients]:
    """One run from zero, to a relative residual of `tol` by the recurrence, which rounding makes optimistic."""
    sizes = column_sizes(balance * B)

    def step(old: _Iterate) -> _Iterate:
        smooth = precondition(old.residual)
        energy = inner(old.residual, smooth)
        ratio = jnp.where(old.active & (old.steps > 0), energy / old.energy, 0)
        direction = smooth + ratio[None] * old.direction
        image = times(direction)
        curvature = inner(direction, image)
        moving = old.active & (curvature > 0) & (energy > 0)
        length = jnp.where(moving, energy / curvature, 0)
        residual = old.residual - length[None] * image
        norms = jnp.linalg.norm(balance * residual, axis=0)
        report(norms)
        coefficients = old.coefficients
        if record:
            coefficients = Coefficients(
                *(a.at[old.steps].set(b) for a, b in zip(coefficients, (length, ratio), strict=True))
            )
        X = old.X + length[None] * direction
        return _Iterate(X, residual, direction, energy, old.steps + 1, moving & (norms > tol), coefficients)

    zeros, blank = jnp.zeros_like(B), jnp.zeros((record, B.shape[1]), B.dtype)
    active = jnp.linalg.norm(balance * B / sizes, axis=0) > tol
    start = _Iterate(zeros, B / sizes, zeros, zeros[0], jnp.int32(0), active, Coefficients(blank, blank))
    end = repeat(lambda state: state.active.any() & (state.steps < max_steps), step, start)
    return Solution(end.X * sizes, end.residual * sizes, end.steps), end.coefficients


def restarted(
    times: Operator,
    precondition: Operator,
    start: Solution,
    allowed: Callable[[jax.Array], jax.Array],
    max_steps: int,
    record: int = 0,
    report: Callable[[jax.Array], None] = lambda residual: None,
    balance: jax.Array | int = 1,
) -> tuple[Solution, Coefficients]:
    """Runs until the true residual's norms are at most `allowed(X)`, or a run fails to halve the excess.

    Norms are taken with rows scaled by `balance`. The coefficients are those of the first run.
    """
    State = tuple[Solution, Coefficients, jax.Array]

    def excess(solution: Solution) -> jax.Array:
        ratios = column_sizes(balance * solution.residual)[0] / allowed(solution.X)
        return jnp.where(jnp.all(solution.residual == 0, axis=0), 0, ratios)

    def run(state: State) -> State:
        old, kept, _ = state
        before = excess(old)
        tol = jnp.where(before > 1, 0.9 / before, 2)
        change, found = conjugate_gradients(
            times, precondition, old.residual, tol, max_steps - old.steps, record, report, balance
        )
        X = old.X + change.X
        new = Solution(X, start.residual - times(X - start.X), old.steps + change.steps)
        after = excess(new)
        improving = jnp.any((after > 1) & ((after < before / 2) | (old.steps == 0))) & (change.steps > 0)
        kept = jax.tree.map(lambda a, b: jnp.where(old.steps == 0, a, b), found, kept)
        return new, kept, improving & (new.steps < max_steps)

    blank = jnp.zeros((record, start.X.shape[1]), start.X.dtype)
    return repeat(
        lambda state: state[2], run, (start, Coefficients(blank, blank), jnp.any(excess(start) > 1))
    )[:2]
