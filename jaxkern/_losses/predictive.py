"""The distribution of one new observation, when f is normal: its density, and its quantiles.

Under `Squared`, `variance` includes the noise. Each function is for one number, and is vmapped.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import log_ndtr, ndtr, ndtri

from jaxkern._losses.base import Loss, Squared
from jaxkern._losses.quadrature import NORMAL_EDGES, REACH, crossing, edges_around, log_integral, root
from jaxkern._losses.smooth import Counts, Logistic
from jaxkern._losses.student import StudentT

_FARTHEST = 40.0  # roots are sought within about e to this power


def _deviation(variance: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).tiny ** 0.5))


def _log_normal(z: jax.Array) -> jax.Array:
    return -(z**2 + math.log(2 * math.pi)) / 2


@functools.singledispatch
def log_density(
    loss: Loss, y: jax.Array, mean: jax.Array, variance: jax.Array, count: jax.Array
) -> jax.Array:
    """Returns log E exp(−count · L(y, f)).

    The integral runs over z = (f − mean) / deviation. The likelihood may be far narrower than the normal, or far out in
    its tail, so there are also panels around the product's peak. Heavy tails can give it a second peak, at y.
    """
    deviation = _deviation(variance)

    def log_product(z: jax.Array) -> jax.Array:
        return _log_normal(z) - count * loss._values(jnp.full_like(z, y), mean + deviation * z)

    def rise(t: jax.Array) -> jax.Array:
        slope = -jax.grad(log_product)(jnp.sinh(t))
        return jnp.where(jnp.isnan(slope), t, slope)  # only far out can the loss overflow

    def around(z: jax.Array) -> jax.Array:
        width = lax.rsqrt(jnp.abs(jax.grad(jax.grad(log_product))(z)))
        # A logit or a log rate has features of about unit width, which may lie off the peak.
        return edges_around(z, width if loss._of_residual else jnp.fmin(width, 1 / deviation), REACH)

    far, normal = jnp.full_like(mean, _FARTHEST), jnp.asarray(NORMAL_EDGES, mean.dtype)
    peak = jnp.sinh(crossing(rise, -far, far))
    second = [around((y - mean) / deviation)] if loss._of_residual else []
    return log_integral(log_product, normal, peak + normal, around(peak), *second)


@log_density.register
def _(loss: Squared, y: jax.Array, mean: jax.Array, variance: jax.Array, count: jax.Array) -> jax.Array:
    return _log_normal((y - mean) / _deviation(variance)) - jnp.log(_deviation(variance))


@functools.singledispatch
def central_interval(
    loss: Loss, mean: jax.Array, variance: jax.Array, tail: jax.Array, seen: jax.Array
) -> jax.Array:
    """Returns the quantiles at `tail` and 1 − `tail`, or NaN if they cannot be found. `seen` holds the targets' range.

    A user's likelihood does not say which values y may take. So its density is tabulated on each kind of support that
    the targets allow, and the first on which it adds up to 1 is used.
    """
    centre, steps = loss.predict(mean[None])[0].astype(mean.dtype), jnp.arange(_TABLE, dtype=mean.dtype)
    centre, (lowest, highest) = lax.stop_gradient((centre, seen))
    stretch = jnp.sinh(_STRETCH * (2 * jnp.arange(_TABLE + 1, dtype=mean.dtype) / _TABLE - 1)) * _FINEST
    on_line = centre + jnp.where(highest > lowest, highest - lowest, 1) * stretch
    on_half_line = jnp.where(centre > 0, centre, highest) * jnp.exp(jnp.clip(stretch, -_FARTHEST, _FARTHEST))
    whole = jnp.maximum(jnp.round(centre) - _TABLE // 2, 0) + steps
    are_whole, is_pair = (lowest % 1 == 0) & (highest % 1 == 0), steps < 2

    def cells(edges: jax.Array, allowed: jax.Array | bool = True) -> jax.Array:
        return jnp.stack([edges[:-1], edges[1:], jnp.where(allowed, jnp.diff(edges), 0)])

    def points(values: jax.Array, allowed: jax.Array) -> jax.Array:
        return jnp.stack([values, values, jnp.where(allowed, jnp.ones_like(values), 0)])

    def masses(support: jax.Array) -> jax.Array:
        values = jax.vmap(lambda y: log_density(loss, y, mean, variance, jnp.ones_like(y)))(
            support[:2].mean(axis=0)
        )
        return jnp.where((support[2] > 0) & ~jnp.isnan(values), support[2] * jnp.exp(values), 0)

    def adds_up(support: jax.Array) -> jax.Array:
        """It is enough to test the likelihood at one f."""
        y = support[:2].mean(axis=0)
        densities = jnp.exp(-loss._values(y, jnp.full_like(y, mean)))
        return jnp.abs(jnp.nansum(support[2] * densities, where=support[2] > 0) - 1) < _MASS_ERROR

    supports = jnp.stack(
        [
            cells(on_line),
            cells(on_half_line, lowest >= 0),
            points(whole, are_whole & (lowest >= 0)),
            points(jnp.where(steps == 0, lowest, highest), are_whole & is_pair),
        ]
    )
    fits = jax.vmap(adds_up)(supports)
    support = supports[jnp.argmax(fits)]
    mass = masses(support)
    shares = jnp.stack([tail, 1 - tail]) * mass.sum()
    cell = jnp.minimum(jnp.sum(jnp.cumsum(mass)[None] < shares[:, None], axis=1), _TABLE - 1)
    ends = (
        support[1, cell]
        - (support[1, cell] - support[0, cell]) * (jnp.cumsum(mass)[cell] - shares) / mass[cell]
    )
    return jnp.where(fits.any() & (jnp.abs(mass.sum() - 1) < _MASS_ERROR), ends, jnp.nan)


# A user's density is tabulated in this many cells. They grow as a sinh, from a small share of the targets' range to
# thousands of times that range.
_TABLE, _FINEST, _STRETCH = 1024, 1e-4, 18.0
_MASS_ERROR = 2e-3  # a table may miss this much of the probability


@central_interval.register
def _(loss: Squared, mean: jax.Array, variance: jax.Array, tail: jax.Array, seen: jax.Array) -> jax.Array:
    return mean + ndtri(tail) * _deviation(variance) * jnp.array([1, -1], mean.dtype)


@central_interval.register
def _(loss: StudentT, mean: jax.Array, variance: jax.Array, tail: jax.Array, seen: jax.Array) -> jax.Array:
    """The noise is normal with the variance scale² e^−τ, where e^τ has a gamma distribution. The sum runs over τ."""
    extent = lax.stop_gradient(
        46 / loss.df + jnp.sqrt(92 / loss.df)
    )  # beyond which e^−23 of the probability lies
    tau = jnp.linspace(-jnp.minimum(extent, 2 * _FARTHEST), jnp.log1p(extent), 192, dtype=mean.dtype)
    shares = jax.nn.softmax(-loss.df / 2 * (jnp.expm1(tau) - tau))
    unit = _deviation(variance + loss.scale**2)
    log_spreads = jnp.log(variance / unit**2 + (loss.scale / unit) ** 2 * jnp.exp(-tau)) / 2

    def excess(log_width: jax.Array) -> jax.Array:
        return tail - jnp.sum(shares * ndtr(-jnp.exp(log_width - log_spreads)))

    far = jnp.full_like(mean, _FARTHEST)
    return mean + unit * jnp.exp(root(excess, -far, far)) * jnp.array([-1, 1], mean.dtype)


@central_interval.register
def _(loss: Counts, mean: jax.Array, variance: jax.Array, tail: jax.Array, seen: jax.Array) -> jax.Array:
    """P(count ≥ c | f) has the slope c · p(c | f) in f. So by parts, its mean is ∫ c · p(c | g) P(f > g) dg."""
    deviation = _deviation(variance)

    def quantile(share_above: jax.Array) -> jax.Array:
        def excess(log_count: jax.Array) -> jax.Array:
            c = jnp.exp(log_count)

            def log_term(g: jax.Array) -> jax.Array:
                return (
                    log_count - loss._values(c, g) + log_ndtr(jnp.maximum((mean - g) / deviation, -4 * REACH))
                )

            step = mean + deviation * jnp.asarray(NORMAL_EDGES, mean.dtype)
            return jnp.log(share_above) - log_integral(
                log_term, step, edges_around(log_count, lax.rsqrt(c), 30.0)
            )

        # The upper end is far in the tail of any likelihood here, and keeps the search from counts that round badly.
        highest = jnp.logaddexp(mean + REACH * deviation, 3.0) + 10
        return jnp.ceil(jnp.exp(crossing(excess, jnp.zeros_like(mean), highest)) - 1e-6) - 1

    return jnp.where(jnp.isnan(mean + variance), jnp.nan, jax.vmap(quantile)(jnp.stack([1 - tail, tail])))


@central_interval.register
def _(loss: Logistic, mean: jax.Array, variance: jax.Array, tail: jax.Array, seen: jax.Array) -> jax.Array:
    """Returns the labels, as numbers."""
    assert loss._lowest is not None
    one = jnp.ones_like(mean)
    first = jnp.exp(log_density(loss, -one, mean, variance, one))
    return jnp.where(
        jnp.isnan(first), jnp.nan, jnp.where(first < jnp.stack([tail, 1 - tail]), one, loss._lowest)
    )


# Conformal intervals hold for any centre and spread. Good ones make their width follow the model's own uncertainty.


@functools.singledispatch
def centre_and_spread(loss: Loss, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
    return loss.predict(mean).astype(mean.dtype), jnp.ones_like(variance)


@centre_and_spread.register
def _(loss: Squared, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
    return mean, _deviation(variance)


@centre_and_spread.register
def _(loss: StudentT, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
    return mean, _deviation(variance + loss.scale**2)


@centre_and_spread.register
def _(loss: Counts, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
    rate = jnp.exp(mean)
    return rate, _deviation(rate + (variance + getattr(loss, "dispersion", 0)) * rate**2)
