"""How a computation went."""

import jax
import jax.numpy as jnp

from jaxkern._pytree import Pytree

RESIDUAL_LIMIT = 1e-3


class FitError(ValueError):
    """A fit that cannot be trusted or cannot be run. The message names the cause and the cure."""


class Info(Pytree):
    """`ok` says whether the answer can be trusted. Under `vmap`, each field has an entry a member."""

    ok: jax.Array
    residual: jax.Array  # ‖y − Aα‖ / ‖y‖, computed afresh from the answer
    steps: jax.Array
    jitter: jax.Array  # added to λ on request, or by Nyström to its centres' diagonal
    standard_error: jax.Array  # of a stochastic likelihood
    gap: jax.Array  # for a loss with kinks, a bound on how far the objective is above its least value

    @classmethod
    def of(cls, residual: jax.Array, limit: float | jax.Array, steps: jax.Array | int = 1) -> "Info":
        zero = jnp.zeros_like(residual)
        return cls(residual <= limit, residual, jnp.asarray(steps, jnp.int32), zero, zero, zero)

    def _joined(self) -> "Info":
        """One report for a stack of independent columns."""
        worst = jnp.where(jnp.isnan(self.residual), jnp.inf, self.residual).max()
        error = jnp.linalg.norm(self.standard_error)
        return Info(self.ok.all(), worst, self.steps.max(), self.jitter.max(), error, self.gap.sum())

    def _requiring(self, condition: jax.Array) -> "Info":
        return self._replace(ok=self.ok & condition)


def nan_unless(ok: jax.Array, value: jax.Array) -> jax.Array:
    """For results with no `info` beside them. A product, so that the gradient is NaN too."""
    return value * jnp.where(ok, 1, jnp.nan).astype(value.dtype)
