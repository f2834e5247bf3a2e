"""How a computation went."""

import jax
import jax.numpy as jnp

from jaxkern._base.pytree import Pytree

RESIDUAL_LIMIT = 1e-3  # in `bench.precision`, it keeps every `ok` fit's predictions within 1%


class FitError(ValueError):
    """A fit that cannot be trusted or cannot be run. The message names the cause and the cure."""


class Info(Pytree):
    """How a computation went. Each field is a scalar, or under `vmap` has an entry a member.

    Attributes:
        ok: whether the answer can be trusted.
        residual: ‖y − Aα‖ / ‖y‖, computed afresh. For other losses, the relative distance from optimality.
        steps: solves, CG steps, Newton steps or blocks of SMO.
        jitter: what was added to λ on request, or by `Nystrom` to its centres' diagonal.
        standard_error: of a likelihood from `CG`.
        gap: for a loss with kinks, a bound on how far the objective is above its least value.
    """

    ok: jax.Array
    residual: jax.Array
    steps: jax.Array
    jitter: jax.Array
    standard_error: jax.Array
    gap: jax.Array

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
