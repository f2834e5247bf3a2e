"""Conjugate gradients on normal equations (ΦᵀW Φ + P) α = b, stopped by the error in f and not by the residual."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._linalg.cg import Operator, column_sizes
from jaxkern._linalg.implicit import inner

_MAX_STEPS = 500
_PATIENCE = 15, 40  # steps without a gain, once the answer is acceptable, and before


class NormalEquations(Protocol):
    """Products with Φ, W, Φᵀ and P. Apart, they give a curvature as a sum of squares, which rounds far less."""

    def moves(self, V: jax.Array, /) -> jax.Array: ...
    def weighted(self, F: jax.Array, /) -> jax.Array: ...
    def transposed(self, F: jax.Array, /) -> jax.Array: ...
    def penalised(self, V: jax.Array, /) -> jax.Array: ...


class Descent(NamedTuple):
    alpha: jax.Array
    errors: jax.Array  # at the rows
    penalised: jax.Array  # P α
    residual: jax.Array  # of the normal equations
    direction: jax.Array
    energy: jax.Array  # of the residual, which is about Σ w (f − the best f)²
    size: jax.Array  # its root, relative to the targets', in the worst column
    best: jax.Array  # the last size that was a clear gain
    idle: jax.Array  # steps since then
    steps: jax.Array


def descend(
    system: NormalEquations,
    precondition: Operator,
    targets: jax.Array,
    scale: jax.Array | None,
    aim: jax.Array | float,
    limit: jax.Array | float,
    coupled: bool = False,
) -> Descent:
    """For `targets` at the rows, whose energies are about `scale`; or with no scale, for that right-hand side.

    With targets, each step takes its residual afresh from the rows' errors, so that early rounding does not stay in it.
    `coupled` columns are one vector.
    """

    def dot(U: jax.Array, V: jax.Array) -> jax.Array:
        return inner(U, V).sum(keepdims=True) if coupled else inner(U, V)

    at_rows = scale is not None
    errors = targets if at_rows else jnp.zeros_like(targets[:0])
    residual = system.transposed(system.weighted(errors)) if at_rows else targets
    direction = precondition(residual)
    energy = dot(residual, direction)
    unit = energy if scale is None else jnp.minimum(scale, energy)

    def size_of(energy: jax.Array) -> jax.Array:
        shares = jnp.where(unit == 0, 0, jnp.abs(energy / unit))
        return jnp.sqrt(jnp.max(jnp.where(jnp.isnan(shares), jnp.inf, shares)))

    def step(old: Descent) -> Descent:
        moves, pull = system.moves(old.direction), system.penalised(old.direction)
        curvature = dot(system.weighted(moves), moves) + dot(old.direction, pull)
        length = jnp.where(curvature > 0, dot(old.direction, old.residual) / curvature, 0)[None]
        penalised = old.penalised + length * pull
        errors = old.errors - length * moves if at_rows else old.errors
        if at_rows:
            residual = system.transposed(system.weighted(errors)) - penalised
        else:
            residual = old.residual - length * (system.transposed(system.weighted(moves)) + pull)
        smooth = precondition(residual)
        energy = dot(residual, smooth)
        # Polak and Ribière's form forgets a direction that rounding has spoilt.
        turn = dot(residual - old.residual, smooth) / old.energy
        direction, size = smooth + jnp.where(turn > 0, turn, 0)[None] * old.direction, size_of(energy)
        gained = size < 0.8 * old.best
        best, idle = jnp.where(gained, size, old.best), jnp.where(gained, 0, old.idle + 1)
        alpha = old.alpha + length * old.direction
        return Descent(alpha, errors, penalised, residual, direction, energy, size, best, idle, old.steps + 1)

    def going(state: Descent) -> jax.Array:
        patient = state.idle < jnp.where(state.size <= limit, _PATIENCE[0], _PATIENCE[1])
        return (state.size > aim) & jnp.isfinite(state.size) & patient & (state.steps < _MAX_STEPS)

    zero, none, size = jnp.zeros_like(residual), jnp.int32(0), size_of(energy)
    start = Descent(zero, errors, zero, residual, direction, energy, size, size + jnp.inf, none, none)
    return lax.while_loop(going, step, start)


def solved(
    system: NormalEquations,
    precondition: Operator,
    B: jax.Array,
    aim: jax.Array | float,
    limit: jax.Array | float,
    coupled: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """The system's inverse times B, and its relative error."""
    sizes = column_sizes(B.reshape(-1, 1) if coupled else B)
    end = descend(system, precondition, B / sizes, None, aim, limit, coupled)
    return end.alpha * sizes, end.size
