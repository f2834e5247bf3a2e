"""Class probabilities, averaged over a Gaussian belief about f."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads `stats` on first use, and so spares start-up its cost
from jax import lax
from jax.scipy.special import ndtr

from jaxkern._base.platform import matmul
from jaxkern._base.user_code import compiled

_DRAWS = 4096


@compiled
def logistic(mean: jax.Array, variance: jax.Array) -> jax.Array:
    """(…, 2), to about 10⁻⁷. The chance that f exceeds a logistic variable, summed over the narrower one."""
    spread = jnp.sqrt(jnp.maximum(variance, 1e-30))[..., None, None]
    mean = jnp.stack([-mean, mean], axis=-1)[..., None]
    nodes = jnp.linspace(-1, 1, 97, dtype=mean.dtype).reshape(*[1] * (mean.ndim - 1), -1)
    normal, wide = 8 * nodes, 24 * nodes
    over_f = jnp.sum(jax.nn.softmax(-(normal**2) / 2) * jax.nn.sigmoid(mean + spread * normal), axis=-1)
    density = jax.nn.softmax(jax.nn.log_sigmoid(wide) + jax.nn.log_sigmoid(-wide))
    over_logistic = jnp.sum(density * ndtr((mean + wide) / jnp.maximum(spread, 1)), axis=-1)
    return jnp.where(spread[..., 0] < 2, over_f, over_logistic)


@compiled
def softmax(mean: jax.Array, covariance: jax.Array) -> jax.Array:
    """For (m, classes) and (m, classes, classes), to about 10⁻³, by fixed quasi-random draws."""
    classes = mean.shape[1]
    half = scipy.special.ndtri(scipy.stats.qmc.Sobol(classes, seed=0).random(_DRAWS // 2))
    normal = jnp.asarray(np.vstack([half, -half]), mean.dtype)

    def one(query: tuple[jax.Array, jax.Array]) -> jax.Array:
        margin = 100 * float(jnp.finfo(mean.dtype).eps) * jnp.trace(query[1]) + 1e-30
        root = jnp.linalg.cholesky(query[1] + margin * jnp.eye(classes, dtype=mean.dtype))
        return jax.nn.softmax(query[0][None] + matmul(normal, root.T)).mean(axis=0)

    return lax.map(jax.checkpoint(one), (mean, covariance), batch_size=64)
