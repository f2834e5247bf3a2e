"""Kernels that depend only on x − z."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._inputs import as_parameter
from jaxkern._kernels import distances, matern
from jaxkern._kernels.base import Kernel, known
from jaxkern._kernels.unrolled import FUSED_FEATURES
from jaxkern._kernels.vector import VectorKernel, by_feature, flatten_rows, inverse_size
from jaxkern._pytree import Tree, is_float, static


class Stationary(VectorKernel):
    """variance · profile(Σⱼ γⱼ (xⱼ − zⱼ)²), unless a subclass measures distance otherwise."""

    gamma: jax.Array
    variance: jax.Array
    _positive: ClassVar[tuple[str, ...]] = ("gamma", "variance")
    _gamma_at_unit_length: ClassVar[float] = 0.5
    _power: ClassVar[int] = 2
    _term = staticmethod(distances.square)

    def _set_scales(self, gamma: Any, variance: Any, lengthscale: Any) -> None:
        if lengthscale is not None:
            if gamma is not None:
                raise ValueError("Give gamma or lengthscale, not both: each determines the other.")
            length = as_parameter(lengthscale, "lengthscale", per_feature=True, zero=False)
            gamma = self._gamma_at_unit_length / length**self._power
        self._set(
            gamma=as_parameter(1.0 if gamma is None else gamma, "gamma", per_feature=True),
            variance=as_parameter(variance, "variance"),
        )

    @property
    def lengthscale(self) -> jax.Array:
        return (self._gamma_at_unit_length / self.gamma) ** (1 / self._power)

    def _embed(self, X: Tree) -> jax.Array:
        """An integer that the cast moves by a telling share of a lengthscale becomes NaN."""
        A = super()._embed(X)
        if all(is_float(leaf) or leaf.dtype == bool for leaf in jax.tree.leaves(X)):
            return A

        def move(leaf: jax.Array) -> jax.Array:
            exact = is_float(leaf) or leaf.dtype == bool
            back = leaf if exact else leaf.astype(A.dtype).astype(leaf.dtype)
            return (
                jnp.zeros(leaf.shape, A.dtype) if exact else jnp.maximum(leaf, back) - jnp.minimum(leaf, back)
            )

        moves = flatten_rows(jax.tree.map(move, X), A.dtype)
        return jnp.where(by_feature(self.gamma, A)[None] * moves**self._power > 3e-3**self._power, jnp.nan, A)

    def _profile(self, distance: jax.Array) -> jax.Array:
        return jnp.exp(-distance)

    def _at(self, distance: jax.Array) -> jax.Array:
        return self.variance * self._profile(distance)

    def _pair(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self._at(self._term(self.gamma, a - b).sum())

    def _measured(self, A: jax.Array, B: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """γ, and the two sets of points between which `_term` is summed."""
        return by_feature(self.gamma, B), A, B

    def _allows_products(self) -> bool:
        return self._power == 2

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        if self._allows_products():
            return distances.squared_distances(*self._measured(A, B), self._at)
        return self._at(distances.by_differences(self._term, *self._measured(A, B)))

    def _by_products(self, B: jax.Array) -> tuple[Kernel, list[jax.Array]]:
        gamma, _, points = self._measured(B, B)
        if len(gamma) <= FUSED_FEATURES or not self._allows_products():
            return self, []
        centre, accurate = distances.centre_for_product(gamma, points)
        return _ByProduct(self, centre), [accurate]

    def _diagonal(self, A: jax.Array) -> jax.Array:
        return jnp.broadcast_to(self.variance, len(A))

    def _lengths(self) -> np.ndarray | None:
        gamma = known(self.gamma)
        if gamma is None:
            return None
        return (self._gamma_at_unit_length / np.maximum(gamma, 1e-300)) ** (1 / self._power)

    def _scaled_to(self, A: jax.Array, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        shifted = A - A[:1]  # leaves a constant column exactly zero
        centred = shifted - jnp.sum(share[:, None] * shifted, axis=0, keepdims=True)
        sizes = jnp.sum(share[:, None] * jnp.abs(centred) ** self._power, axis=0)
        return self._replace(gamma=sharpness / 2 * inverse_size(self.gamma, sizes), variance=variance)


class _ByProduct(Kernel):
    """Gives a stationary kernel's tiles only, for rows that were found to lie near `centre`."""

    kernel: Stationary
    centre: jax.Array

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        return self.kernel._at(distances.by_product(*self.kernel._measured(A, B), self.centre))

    def _values_per_pair(self, B: Tree) -> int:
        return self.kernel._values_per_pair(B)


class RBF(Stationary):
    """variance · exp(−Σⱼ γⱼ (xⱼ − zⱼ)²). γ is 1 by default, and lengthscale = (2γ)^−½.

    >>> jk.RBF(lengthscale=2.0)
    RBF(gamma=0.125, variance=1)
    """

    def __init__(self, gamma: Any = None, variance: Any = 1.0, *, lengthscale: Any = None) -> None:
        self._set_scales(gamma, variance, lengthscale)


class Matern(Stationary):
    """variance · p(r) · exp(−r), with r = √(4ν Σⱼ γⱼ (xⱼ − zⱼ)²) and lengthscale = (2γ)^−½.

    p is 1, 1 + r or 1 + r + r²/3 for ν = 0.5, 1.5 or 2.5.

    >>> print(f"{jk.Matern(lengthscale=1.0, nu=0.5)(0.0, 1.0):.4f}")
    0.3679
    """

    nu: float = static()

    def __init__(
        self, gamma: Any = None, nu: float = 1.5, variance: Any = 1.0, *, lengthscale: Any = None
    ) -> None:
        if not isinstance(nu, float | np.floating) or nu not in matern.PROFILES:
            raise ValueError(f"nu must be the fixed number 0.5, 1.5 or 2.5, not {nu!r}. The limit is jk.RBF.")
        self._set_scales(gamma, variance, lengthscale)
        self._set(nu=float(nu))

    def _profile(self, distance: jax.Array) -> jax.Array:
        return matern.PROFILES[self.nu](4 * self.nu * distance)

    def _allows_products(self) -> bool:
        return self.nu != 0.5  # its square root would turn a product's error of ε into √ε


class RationalQuadratic(Stationary):
    """variance · (1 + Σⱼ γⱼ (xⱼ − zⱼ)² / alpha)^−alpha, with lengthscale = (2γ)^−½.

    >>> print(f"{jk.RationalQuadratic(gamma=1.0, alpha=1.0)(0.0, 1.0):.2f}")
    0.50
    """

    alpha: jax.Array
    _positive = ("gamma", "variance", "alpha")
    _never_zero = ("alpha",)

    def __init__(
        self, gamma: Any = None, alpha: Any = 1.0, variance: Any = 1.0, *, lengthscale: Any = None
    ) -> None:
        self._set_scales(gamma, variance, lengthscale)
        self._set(alpha=as_parameter(alpha, "alpha", zero=False))

    def _profile(self, distance: jax.Array) -> jax.Array:
        capped = jnp.minimum(distance, float(jnp.finfo(distance.dtype).max) ** 0.8)  # keeps gradients finite
        return jnp.exp(-self.alpha * jnp.log1p(capped / self.alpha))


class Laplacian(Stationary):
    """variance · exp(−Σⱼ γⱼ |xⱼ − zⱼ|), with lengthscale = 1/γ.

    >>> print(f"{jk.Laplacian(0.5)([0.0, 0.0], [1.0, 1.0]):.4f}")
    0.3679
    """

    _gamma_at_unit_length = 1.0
    _power = 1
    _term = staticmethod(distances.absolute)

    def __init__(self, gamma: Any = None, variance: Any = 1.0, *, lengthscale: Any = None) -> None:
        self._set_scales(gamma, variance, lengthscale)


class Periodic(Stationary):
    """variance · exp(−Σⱼ γⱼ sin²(π (xⱼ − zⱼ) / periodⱼ)), with lengthscale = (2/γ)^½.

    >>> print(f"{jk.Periodic(1.0, period=7.0)(1.0, 15.0):.4f}")
    1.0000
    """

    period: jax.Array
    _positive = ("gamma", "variance", "period")
    _never_zero = ("period",)
    _gamma_at_unit_length = 2.0

    def __init__(
        self, gamma: Any = None, period: Any = 1.0, variance: Any = 1.0, *, lengthscale: Any = None
    ) -> None:
        self._set_scales(gamma, variance, lengthscale)
        self._set(period=as_parameter(period, "period", per_feature=True, zero=False))

    def _on_circle(self, A: jax.Array, origin: jax.Array) -> jax.Array:
        """Points whose squared distances are 4 sin²(π (x − z) / period)."""
        period = by_feature(self.period, A)[None]
        # The remainder is exact however large A is. The derivative is best taken from a nearby origin.
        exact = lax.stop_gradient(jnp.fmod(A, period) / period)
        smooth = (A - lax.stop_gradient(origin)) / period
        angle = 2 * jnp.pi * (exact + (smooth - lax.stop_gradient(smooth)))
        return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=1)

    def _measured(self, A: jax.Array, B: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return (
            jnp.tile(by_feature(self.gamma, B), 2) / 4,
            self._on_circle(A, B[:1]),
            self._on_circle(B, B[:1]),
        )

    def _pair(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self._block(a[None], b[None])[0, 0]

    def _lengths(self) -> np.ndarray | None:
        length, period = super()._lengths(), known(self.period)
        return None if length is None or period is None else length * period / (2 * np.pi)

    def _scaled_to(self, A: Tree, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        # The period is the user's knowledge: no scale of the data suggests one.
        return self._replace(gamma=jnp.full_like(self.gamma, 2 / A.shape[1]), variance=variance)
