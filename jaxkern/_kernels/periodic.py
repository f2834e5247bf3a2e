"""Kernels that oscillate: one pure wave, a periodic function of any shape, and a mixture of fading waves."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.derivatives import with_value
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, static
from jaxkern._base.types import ArrayLike
from jaxkern._host import reading
from jaxkern._host.parameters import positive
from jaxkern._host.placement import MOST_REPEATS
from jaxkern._host.points import bind_kernel, known, lengthscales
from jaxkern._host.reading import at_compile_time
from jaxkern._kernels import distances
from jaxkern._kernels.base import Kernel, Point, bind_formula
from jaxkern._kernels.stationary import Stationary
from jaxkern._kernels.vector import VectorKernel, as_vector, by_feature, flatten_rows


def phases(
    A: jax.Array, frequency: jax.Array, origin: jax.Array, period: jax.Array | None = None
) -> jax.Array:
    """Returns 2π · frequency · A, less whole turns.

    The remainder is exact however large A is. The derivative is taken about `origin`, which should be near the rows.
    """
    period = lax.stop_gradient(1 / frequency if period is None else period)
    smooth = (A - lax.stop_gradient(origin)) * frequency
    return 2 * jnp.pi * with_value(smooth, jnp.fmod(lax.stop_gradient(A), period) / period)


class Cosine(VectorKernel, built_in=True):
    """variance · cos(2π Σⱼ (xⱼ − zⱼ) / periodⱼ). Times a `Matern`, it is a season that may drift.

    Args:
        period: one positive number, or (d,) with one for each feature.
        variance: one number, not negative.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> print(f"{jk.Cosine(6.0)(1.0, 2.0):.2f}")
    0.50
    """

    period: jax.Array = positive(1.0, shape="features")
    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        x, z = as_vector(x, self.period)[None], as_vector(z, self.period)[None]
        return self.variance * jnp.cos(self._angles(x, z) - self._angles(z, z))[0, 0]

    def _angles(self, A: jax.Array, origin: jax.Array) -> jax.Array:
        """Returns each row's phase, of shape (rows, 1)."""
        period = by_feature(self.period, A)[None]
        return phases(A, 1 / period, origin, period).sum(axis=1, keepdims=True)

    def _waves(self, A: jax.Array, B: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns factors F and G for which the tile is F Gᵀ."""
        F, G = (
            jnp.hstack([jnp.cos(a), jnp.sin(a)]) for a in (self._angles(A, B[:1]), self._angles(B, B[:1]))
        )
        return self.variance * F, G

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        F, G = self._waves(A, B)
        return matmul(F, G.T)

    def _diagonal(self, A: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.variance, len(A))


@lengthscales.register
def _(k: Cosine) -> np.ndarray | None:
    period = known(k.period)
    return None if period is None else period / (2 * np.pi)


class Periodic(Stationary, built_in=True):
    """variance · exp(−Σⱼ γⱼ sin²(π (xⱼ − zⱼ) / periodⱼ)), with lengthscale = (2/γ)^½.

    Args:
        gamma: one number, or (d,) with one for each feature; 1 by default.
        period: one positive number, or (d,) with one for each feature.
        variance: one number, not negative.
        lengthscale: in place of `gamma`, and shaped as it.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> print(f"{jk.Periodic(1.0, period=7.0)(1.0, 15.0):.4f}")
    1.0000
    """

    period: jax.Array = positive(1.0, shape="features")
    _gamma_at_unit_length = 2.0

    def profile(self, s: jax.Array) -> jax.Array:
        return jnp.exp(-s)

    def _on_circle(self, A: jax.Array, origin: jax.Array) -> jax.Array:
        """Maps each feature to the unit circle, where squared distances are 4 sin²(π (x − z) / period)."""
        period = by_feature(self.period, A)[None]
        angle = phases(A, 1 / period, origin, period)
        return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=1)

    def _measured(self, A: Tree, B: Tree) -> tuple[Tree, Tree, jax.Array]:
        return (
            self._on_circle(A, B[:1]),
            self._on_circle(B, B[:1]),
            jnp.tile(by_feature(self.gamma, B), 2) / 4,
        )


@lengthscales.register
def _(k: Periodic) -> np.ndarray | None:
    length, period = lengthscales.dispatch(Stationary)(k), known(k.period)
    return None if length is None or period is None else length * period / (2 * np.pi)


class SpectralMixture(VectorKernel, built_in=True):
    """Σ_q variance_q Πⱼ exp(−γ_qj τⱼ²) cos(2π frequency_qj τⱼ), for τ = x − z. `tune` starts from y's spectrum.

    Args:
        count: the fixed number of components.
        frequency: in cycles per unit of x, and not negative. By default 1, 2, … over `count`.
        gamma: the inverse of twice the squared distance over which a wave keeps its phase. This and `frequency` may
            each be one number, (count,) or (count, d). A fit's kernel has one for each component and feature.
        variance: one number or (count,), not negative. By default the components share a variance of 1.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> print(f"{jk.SpectralMixture(1, frequency=0.5, gamma=0.0)(0.0, 3.0):.2f}")
    -1.00
    """

    count: int = static()
    frequency: jax.Array = positive(1.0, allow_zero=True)
    gamma: jax.Array = positive(1.0, allow_zero=True)
    variance: jax.Array = positive(1.0, allow_zero=True)

    def __init__(
        self,
        count: int,
        frequency: ArrayLike | None = None,
        gamma: ArrayLike = 1.0,
        variance: ArrayLike | None = None,
    ) -> None:
        self._set(count=reading.as_count(count, "count", most=MOST_REPEATS))
        given = {
            "frequency": np.arange(1, count + 1) / count if frequency is None else frequency,
            "gamma": gamma,
            "variance": 1 / count if variance is None else variance,
        }
        for name, value in given.items():
            array, by_feature = reading.as_parameter(value, name, shape="any"), name != "variance"
            if array.ndim > 1 + by_feature or array.shape[:1] not in ((), (count,)):
                raise ValueError(
                    f"{name} has shape {array.shape}, but must be one number or ({count},)"
                    f"{f', or ({count}, d)' * by_feature}."
                )
            self._set(**{name: array if array.ndim else reading.as_concrete_array(array, shape=self.count)})
        self._keep_labels(given)

    def _tables(self, features: int) -> list[jax.Array]:
        """Returns the frequencies and γ, each of shape (count, d)."""
        pairs = self.frequency, self.gamma
        return [jnp.broadcast_to(one.reshape(self.count, -1), (self.count, features)) for one in pairs]

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        apart = (as_vector(x, self.gamma) - as_vector(z, self.gamma))[None]
        frequency, gamma = self._tables(apart.shape[1])
        waves = jnp.exp(-distances.square(gamma, apart)) * jnp.cos(2 * jnp.pi * frequency * apart)
        return jnp.sum(self.variance * waves.prod(axis=1))

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        @partial(jax.checkpoint, prevent_cse=False)
        def times_wave(product: jax.Array, both: Tree) -> tuple[jax.Array, None]:
            # cos(a − b) = cos a cos b + sin a sin b, so no cosine is computed for each pair.
            a, b = both
            return product * (a[0][:, None] * b[0][None] + a[1][:, None] * b[1][None]), None

        @partial(jax.checkpoint, prevent_cse=False)
        def add(total: jax.Array, component: Tree) -> tuple[jax.Array, None]:
            variance, frequency, gamma = component
            angles = (phases(rows, frequency[None], B[:1]).T for rows in (A, B))
            circles = [jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1) for angle in angles]
            envelope = jnp.exp(-distances.by_differences(distances.square, gamma, A, B))
            return total + variance * lax.scan(times_wave, envelope, circles)[0], None

        start = jnp.zeros((len(A), len(B)), A.dtype)
        return lax.scan(add, start, (self.variance, *self._tables(A.shape[1])))[0]

    def _diagonal(self, A: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.variance.sum(), len(A))


@lengthscales.register
def _(k: SpectralMixture) -> np.ndarray | None:
    frequency, gamma = known(k.frequency), known(k.gamma)
    if frequency is None or gamma is None:
        return None
    rates = 2 * np.pi * frequency.reshape(k.count, -1) + np.sqrt(2 * gamma.reshape(k.count, -1))
    return 1 / np.maximum(rates.max(axis=0), 1e-150)


@bind_kernel.register
def _(k: SpectralMixture, X: Tree, dtype: np.dtype) -> Kernel:
    features = jax.eval_shape(partial(flatten_rows, dtype=dtype), X).shape[1]
    for name in ("frequency", "gamma"):
        if (shape := getattr(k, name).shape)[1:] not in ((), (features,)):
            raise ValueError(
                f"SpectralMixture.{name} has shape {shape} but the points have shape {reading.shapes(X)}. It "
                f"must be ({k.count},) or ({k.count}, {features})."
            )
    frequency, gamma = at_compile_time(k._tables, features) if features > 1 else (k.frequency, k.gamma)
    return bind_formula(k._replace(frequency=frequency, gamma=gamma), X, dtype)
