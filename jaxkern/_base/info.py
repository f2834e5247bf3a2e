"""How failure is reported: by `Info`, by `FitError`, or by NaN where neither is possible."""

import jax
import jax.numpy as jnp

from jaxkern._base.platform import is_widened
from jaxkern._base.pytree import Pytree, Tree, is_float

# The greatest relative residual of a fit that is `ok`. In `bench.precision`, this limit keeps the predictions of every
# such fit within 1%.
RESIDUAL_LIMIT = 1e-3


class FitError(ValueError):
    """A fit that cannot be trusted or cannot be run. The message names the cause and the cure."""


class Info(Pytree):
    """A report on a computation. Each field is a scalar, or under `vmap` has one entry for each member.

    Attributes:
        ok: whether the answer can be trusted.
        residual: ‖y − Aα‖ / ‖y‖, computed afresh. For other losses, the relative distance from optimality.
        steps: the number of solves, CG steps, Newton steps or blocks of SMO.
        jitter: what was added to λ on request, or by `Nystrom` to its centres' diagonal.
        standard_error: the standard error of a likelihood from `CG`.
        gap: for a loss with kinks, a bound on how far the objective is above its least value.
        wide: whether this float32 call worked in float64.
    """

    ok: jax.Array
    residual: jax.Array
    steps: jax.Array
    jitter: jax.Array
    standard_error: jax.Array
    gap: jax.Array
    wide: jax.Array

    @classmethod
    def of(cls, residual: jax.Array, limit: float | jax.Array, steps: jax.Array | int = 1) -> "Info":
        """Returns a report that is `ok` if the residual is within `limit`."""
        zero, wide = jnp.zeros_like(residual), jnp.asarray(is_widened.value)
        return cls(residual <= limit, residual, jnp.asarray(steps, jnp.int32), zero, zero, zero, wide)

    def _joined(self) -> "Info":
        """Returns one report for a stack of independent columns."""
        worst = jnp.where(jnp.isnan(self.residual), jnp.inf, self.residual).max()
        error = jnp.linalg.norm(self.standard_error)
        return Info(
            self.ok.all(), worst, self.steps.max(), self.jitter.max(), error, self.gap.sum(), self.wide.any()
        )

    @staticmethod
    def _of_all(reports: "list[Info]") -> "Info":
        return jax.tree.map(lambda *each: jnp.stack(each), *reports)._joined() if reports[1:] else reports[0]

    def _requiring(self, condition: jax.Array | bool | None) -> "Info":
        """Returns a copy that is `ok` only if `condition` also holds. None adds no condition."""
        return self if condition is None else self._replace(ok=self.ok & condition)


def nan_unless(ok: jax.Array, value: jax.Array) -> jax.Array:
    """Returns `value` if `ok`, and otherwise NaN. It multiplies by NaN, so that the gradient is NaN too."""
    return value * jnp.where(ok, 1, jnp.nan).astype(value.dtype)


def nan_derivatives_unless(ok: jax.Array, values: Tree) -> Tree:
    """Returns the same values, whose derivatives are NaN unless `ok`."""
    return jax.tree.map(lambda leaf: _guard_derivative(ok, leaf) if is_float(leaf) else leaf, values)


@jax.custom_jvp
def _guard_derivative(ok: jax.Array, value: jax.Array) -> jax.Array:
    return value


_guard_derivative.defjvps(None, lambda change, _, ok, value: nan_unless(ok, change))
