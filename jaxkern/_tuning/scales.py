"""The units in which tuning starts and stops, read from the targets."""

import jax
import jax.numpy as jnp

from jaxkern._base.robust import winsorised
from jaxkern._losses.base import Loss
from jaxkern._losses.terms import Terms
from jaxkern._solvers.problem import Problem

_UNIT_LOSS = 0.5  # the squared loss of a residual of 1


def is_robust(loss: Loss) -> bool:
    """Whether it is linear in a large residual, so that an outlier's size has no effect."""
    return loss._of_residual and not loss._is_quadratic


def scales_of(loss: Loss, problem: Problem) -> tuple[jax.Array, jax.Array]:
    """The variance that f may have, and the mean loss of a constant."""
    if loss._is_users and loss.is_likelihood:  # it may lack its normalising term, so its size says nothing
        return jnp.ones_like(problem.lam), jnp.full_like(problem.lam, _UNIT_LOSS)
    Y, share = (
        problem.centred()[0] if loss._is_quadratic else Terms.of(loss, problem).Y,
        problem.share[:, None],
    )
    Y = winsorised(Y, problem.weights != 0) if is_robust(loss) else Y
    constant = loss._start(Y, problem.share)[None] + jnp.zeros_like(Y)
    mean = jnp.abs(jnp.sum(share * loss._values(Y, constant))) / problem.Y.shape[1]
    on_targets_scale = loss._of_residual or loss._is_users  # and not on a logit's or a logarithm's
    variance = jnp.sum(share * Y**2) / Y.shape[1] if on_targets_scale else jnp.ones_like(mean)
    return jnp.where(variance > 0, variance, 1), jnp.where(mean > 0, mean, _UNIT_LOSS)
