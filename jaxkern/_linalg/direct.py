"""A⁻¹ through a Cholesky factor, with iterative refinement."""

from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import plan
from jaxkern._linalg.implicit import Inverse, Solution, inner, relative_residual
from jaxkern._linalg.systems import System

_REFINE_ABOVE = 3e-4
_MOST_REFINEMENTS = 3
_SMALL_ROWS = 512  # up to here an accelerator always refines once, rather than wait to learn whether it must
# Past this, repeated rows leave the residual small but α, and gradients in single rows, wrong.
PIVOT_ROUNDING_LIMIT = 1 / 30

# The best solution so far, its relative residual, and whether to go on.
_Refining = tuple[Solution, jax.Array, jax.Array]


class Triangular(Protocol):
    """A Cholesky factor L, in any layout."""

    @property
    def pivots(self) -> jax.Array: ...
    def whiten(self, B: jax.Array) -> jax.Array: ...
    def solve(self, B: jax.Array) -> jax.Array: ...


class DirectInverse(Inverse):
    factor: Triangular

    def solve(self, system: System, B: jax.Array) -> Solution:
        return self.refined(B, lambda X: B - system.times(X))

    def refined(self, B: jax.Array, residual: Callable[[jax.Array], jax.Array]) -> Solution:
        """Solves, then refines while the residual is large and still shrinking. `steps` counts the solves."""

        def step(state: _Refining) -> _Refining:
            old, before, _ = state
            X = old.X + self.factor.solve(old.residual)
            new = Solution(X, residual(X), old.steps + 1)
            after = relative_residual(new.residual, B)
            better = (after < before) | (old.steps == 0)
            best, least = jax.tree.map(lambda a, b: jnp.where(better, a, b), (new, after), (old, before))
            return (
                best,
                least,
                (after > _REFINE_ABOVE) & (after < 0.8 * before) & (new.steps <= _MOST_REFINEMENTS),
            )

        start = Solution(jnp.zeros_like(B), B, jnp.int32(0)), jnp.ones((), B.dtype), jnp.array(True)
        if plan().avoid_waits and len(B) <= _SMALL_ROWS:
            return step(step(start))[0]
        return lax.while_loop(lambda state: state[2], step, start)[0]

    def apply(self, system: System, B: jax.Array) -> jax.Array:
        return self.factor.solve(B)

    def quadratic(self, system: System, B: jax.Array, full: bool) -> jax.Array:
        white = self.factor.whiten(B)
        return inner(white, white, full)

    def resolves(self, system: System) -> jax.Array:
        return jnp.all(pivot_rounding(system, self.factor.pivots) <= PIVOT_ROUNDING_LIMIT)


def pivot_rounding(system: System, pivots: jax.Array) -> jax.Array:
    """The relative error that rounding A leaves in each squared pivot."""
    return lax.stop_gradient(float(jnp.finfo(pivots.dtype).eps) * system.diagonal() / pivots**2)
