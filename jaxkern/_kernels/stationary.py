"""Kernels that depend only on x − z."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.pytree import Tree, is_float, static
from jaxkern._base.rows import SparseRows
from jaxkern._host.parameters import default_of, is_user_defined, positive
from jaxkern._host.points import bind_kernel, known, lengthscales
from jaxkern._host.reading import as_choice, as_parameter, as_small
from jaxkern._host.user_code import TracedMethod, one_number
from jaxkern._kernels import distances
from jaxkern._kernels.base import Kernel, Point, bind_formula, describe, has_own_formula
from jaxkern._kernels.bessel import matern_correlation
from jaxkern._kernels.vector import (
    VectorKernel,
    as_vector,
    by_feature,
    flatten_rows,
    squared_distances,
    summed_differences,
)

Profile = Callable[[jax.Array], jax.Array]

# This is the furthest that a cast may move a point, in lengthscales. A move this large changes a fit by about 1%.
_CAST_LIMIT = 3e-3


class Stationary(VectorKernel, built_in=True):
    """variance · profile(s), with s = Σⱼ γⱼ (xⱼ − zⱼ)² and lengthscale = (2γ)^−½.

    To write one, subclass this and define `profile`. It gets the fast tiles of the built-in kernels, and a start
    for tuning from the data's scales. In the constructor, fields of your own come between `gamma` and `variance`.

    Args:
        gamma: one number, or (d,) with one for each feature; 1 by default.
        variance: one number, not negative.
        lengthscale: in place of `gamma`, and shaped as it.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> class Cauchy(jk.Stationary):
    ...     def profile(self, s): return 1 / (1 + s)
    >>> float(Cauchy(gamma=0.25)(0.0, 2.0))
    0.5
    """

    gamma: jax.Array = positive(1.0, allow_zero=True, shape="features")
    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")
    _gamma_at_unit_length: ClassVar[float] = 0.5
    _power: ClassVar[int] = 2
    _term = staticmethod(distances.square)

    def profile(self, s: jax.Array) -> jax.Array:
        """The kernel's shape, in JAX operations. It may take the root of s: derivatives at s = 0 are taken care of.

        Args:
            s: the scaled squared distance between two points, one number that is not negative.

        Returns:
            One number, usually 1 at s = 0.
        """
        raise NotImplementedError(f"{type(self).__name__} must define profile(self, s), giving one number.")

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        A, B, gamma = self._measured(as_vector(x, self.gamma)[None], as_vector(z, self.gamma)[None])
        return self._at(self._term(by_feature(gamma, A), A[0] - B[0]).sum())

    @property
    def lengthscale(self) -> jax.Array:
        """The distance that γ stands for, shaped as γ."""
        return (self._gamma_at_unit_length / self.gamma) ** (1 / self._power)

    @classmethod
    def _arguments(cls, fields: list[inspect.Parameter]) -> list[inspect.Parameter]:
        gamma, variance, *own = fields
        gamma = gamma.replace(default=None, annotation="ArrayLike | None")
        lengthscale = gamma.replace(name="lengthscale", kind=gamma.KEYWORD_ONLY)
        return [*super()._arguments([gamma, *own, variance]), lengthscale]

    def _construct(self, values: dict[str, Tree]) -> None:
        gamma, lengthscale = values["gamma"], values["lengthscale"]
        if lengthscale is not None:
            if gamma is not None:
                raise ValueError("Give gamma or lengthscale, not both: each determines the other.")
            length = as_parameter(lengthscale, "lengthscale", shape="features", zero=False)
            gamma = self._gamma_at_unit_length / length**self._power
        default = default_of(self.__dataclass_fields__["gamma"])
        super()._construct(values | {"gamma": default if gamma is None else gamma})
        if lengthscale is not None:
            self._keep_labels(values | {"gamma": lengthscale})

    def _embed(self, X: Tree) -> Tree:
        """Returns the rows as floats. An integer that the cast moves by more than `_CAST_LIMIT` becomes NaN."""
        A = super()._embed(X)
        if isinstance(X, SparseRows) or all(
            is_float(leaf) or leaf.dtype == bool for leaf in jax.tree.leaves(X)
        ):
            return A

        def cast_error(leaf: jax.Array) -> jax.Array:
            exact = is_float(leaf) or leaf.dtype == bool
            back = leaf if exact else leaf.astype(A.dtype).astype(leaf.dtype)
            return (
                jnp.zeros(leaf.shape, A.dtype) if exact else jnp.maximum(leaf, back) - jnp.minimum(leaf, back)
            )

        errors = flatten_rows(jax.tree.map(cast_error, X), A.dtype)
        return jnp.where(
            by_feature(self.gamma, A)[None] * errors**self._power > _CAST_LIMIT**self._power, jnp.nan, A
        )

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self.evaluate(a, b)

    def _own_profile(self, s: jax.Array) -> jax.Array:
        return self._traced(self, s) if self._traced else jnp.asarray(self.profile(s), s.dtype)

    def _at(self, s: jax.Array) -> jax.Array:
        """Returns the kernel's values at an array of scaled squared distances."""
        shape = guarded_profile(self._own_profile, s) if is_user_defined(self, "profile") else self.profile(s)
        return self.variance * shape

    def _measured(self, A: Tree, B: Tree) -> tuple[Tree, Tree, jax.Array]:
        """Returns the two sets of points between which `_term` is summed, and γ."""
        return A, B, self.gamma

    def _allows_products(self) -> bool:
        """Whether s may come from a matrix product, where the rows allow it."""
        return self._power == 2

    def _is_gentle(self) -> jax.Array | bool:
        """Whether the profile keeps a matrix product's rounding small. A user's is tested by its values."""
        return is_gentle(self._own_profile, self.gamma.dtype) if is_user_defined(self, "profile") else True

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        if self._allows_products():
            return self._at(squared_distances(*self._measured(A, B), self._is_gentle()))
        return self._at(summed_differences(*self._measured(A, B), self._term))

    def _diagonal(self, A: jax.Array) -> jax.Array:
        at_zero = self._at(jnp.zeros((), A.dtype)) if is_user_defined(self, "profile") else self.variance
        return jnp.broadcast_to(at_zero, len(A))


@has_own_formula.register
def _(k: Stationary) -> bool:
    return is_user_defined(k, "evaluate") or is_user_defined(k, "profile")


@lengthscales.register
def _(k: Stationary) -> np.ndarray | None:
    gamma = known(k.gamma)
    if gamma is None:
        return None
    return (k._gamma_at_unit_length / np.maximum(gamma, 1e-300)) ** (1 / k._power)


@bind_kernel.register
def _(k: Stationary, X: Tree, dtype: np.dtype) -> Kernel:
    bound = bind_formula(k, X, dtype)
    if is_user_defined(k, "evaluate") or not is_user_defined(k, "profile"):
        return bound
    finish, s = one_number(dtype, "A profile must give one number"), jax.ShapeDtypeStruct((), dtype)
    return bound._replace(_traced=TracedMethod.trace(bound, "profile", finish, s))


class RBF(Stationary, built_in=True):
    """variance · exp(−Σⱼ γⱼ (xⱼ − zⱼ)²), with lengthscale = (2γ)^−½.

    Args:
        gamma: one number, or (d,) with one for each feature; 1 by default.
        variance: one number, not negative.
        lengthscale: in place of `gamma`, and shaped as it.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> jk.RBF(lengthscale=2.0)
    RBF(gamma=0.125, variance=1)
    """

    def profile(self, s: jax.Array) -> jax.Array:
        return jnp.exp(-s)


class Matern(Stationary, built_in=True):
    """variance · 2^(1−ν) r^ν K_ν(r) / Γ(ν), with r = √(4ν Σⱼ γⱼ (xⱼ − zⱼ)²) and lengthscale = (2γ)^−½.

    Its functions have every derivative of an order below ν. For ν of 0.5, 1.5 and 2.5 the formula is exp(−r) times 1,
    1 + r and 1 + r + r²/3. Those three are several times quicker, and only they suit `StateSpace`.

    Args:
        gamma: one number, or (d,) with one for each feature; 1 by default.
        nu: ν, one positive number.
        variance: one number, not negative.
        lengthscale: in place of `gamma`, and shaped as it.
        learn_nu: whether ν is a parameter, which `tune` moves and gradients reach. If not, it must be concrete.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> print(f"{jk.Matern(lengthscale=1.0, nu=0.5)(0.0, 1.0):.4f} {jk.Matern(lengthscale=1.0, nu=1)(0.0, 1.0):.4f}")
    0.3679 0.4443
    """

    nu: float = static(1.5)
    learn_nu: ClassVar[bool] = False

    def __new__(cls, *values: object, **fields: object) -> Self:
        """A field is a leaf or not by its class, so a ν that is learnt needs another."""
        return object.__new__(
            cast(type[Self], LearntMatern) if cls is Matern and fields.get("learn_nu") else cls
        )

    @classmethod
    def _arguments(cls, fields: list[inspect.Parameter]) -> list[inspect.Parameter]:
        flag = inspect.Parameter(
            "learn_nu", inspect.Parameter.KEYWORD_ONLY, default=cls.learn_nu, annotation="bool"
        )
        return [*super()._arguments(fields), flag]

    def _construct(self, values: dict[str, Tree]) -> None:
        if bool(as_choice(values["learn_nu"], "learn_nu")) != self.learn_nu:
            raise ValueError(
                "learn_nu can be chosen only when jk.Matern itself is called, and not in a subclass."
            )
        if not self.learn_nu:
            nu = known(as_small(values["nu"], "nu"))
            if nu is None or nu.ndim or not 0 < nu < np.inf:
                raise ValueError(
                    f"nu must be one fixed, positive number, not {values['nu']!r}. The limit is jk.RBF. To "
                    "differentiate or map over it, pass learn_nu=True."
                )
            values = values | {"nu": float(nu)}
        super()._construct(values)

    def profile(self, s: jax.Array) -> jax.Array:
        if has_closed_form(self):
            return MATERN_PROFILES[self.nu](4 * self.nu * s)
        return matern_correlation(jnp.asarray(self.nu, s.dtype), s)

    def _allows_products(self) -> bool:
        return (
            not self.learn_nu and self.nu >= 1
        )  # a rougher profile would turn a product's error of ε into ε^ν


# `help` and grid searches read a class's arguments from its `__new__`, if it has one.
vars(Matern.__new__)["__signature__"] = inspect.signature(Matern.__init__)


class LearntMatern(Matern, built_in=True):
    """What `Matern(learn_nu=True)` makes."""

    nu: jax.Array = positive(1.5, shape="scalar")  # type: ignore[assignment]
    learn_nu = True


@describe.register
def _(k: LearntMatern) -> str:
    return describe.dispatch(Kernel)(k).replace("LearntMatern", "Matern", 1)[:-1] + ", learn_nu=True)"


def has_closed_form(k: Matern) -> bool:
    return not k.learn_nu and k.nu in MATERN_PROFILES


class RationalQuadratic(Stationary, built_in=True):
    """variance · (1 + Σⱼ γⱼ (xⱼ − zⱼ)² / alpha)^−alpha, with lengthscale = (2γ)^−½.

    Args:
        gamma: one number, or (d,) with one for each feature; 1 by default.
        alpha: one positive number. As it grows, the kernel tends to `RBF`.
        variance: one number, not negative.
        lengthscale: in place of `gamma`, and shaped as it.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> print(f"{jk.RationalQuadratic(gamma=1.0, alpha=1.0)(0.0, 1.0):.2f}")
    0.50
    """

    alpha: jax.Array = positive(1.0, shape="scalar")

    def profile(self, s: jax.Array) -> jax.Array:
        capped = jnp.minimum(s, float(jnp.finfo(s.dtype).max) ** 0.8)  # keeps gradients finite
        return jnp.exp(-self.alpha * jnp.log1p(capped / self.alpha))


class Laplacian(Stationary, built_in=True):
    """variance · exp(−Σⱼ γⱼ |xⱼ − zⱼ|), with lengthscale = 1/γ.

    Args:
        gamma: one number, or (d,) with one for each feature; 1 by default.
        variance: one number, not negative.
        lengthscale: in place of `gamma`, and shaped as it.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> print(f"{jk.Laplacian(0.5)([0.0, 0.0], [1.0, 1.0]):.4f}")
    0.3679
    """

    _gamma_at_unit_length = 1.0
    _power = 1
    _term = staticmethod(distances.absolute)

    def profile(self, s: jax.Array) -> jax.Array:
        return jnp.exp(-s)


# The Matérn profiles, as functions of s = r².
#
# Autodiff through √s fails at coincident points. Each profile's derivative in s is written in terms of the
# next rougher profile instead, which is exact there to every order that exists.


def matern_profile(nu: float, s: jax.Array) -> jax.Array:
    """Returns p(r) exp(−r) at r = √s. Its derivative fails at s = 0, where those of `MATERN_PROFILES` hold."""
    # Past the cap exp(−r) is zero, and an infinite r would make the product NaN.
    r = jnp.sqrt(jnp.clip(s, 0, 1e6))
    if nu == 0.5:
        return jnp.exp(-r)
    return (1 + r if nu == 1.5 else 1 + r + r * r * (1 / 3)) * jnp.exp(-r)


def _matern12(s: jax.Array) -> jax.Array:
    coincident = s <= 0
    return jnp.where(coincident, 1, matern_profile(0.5, jnp.where(coincident, 1, s)))


@jax.custom_jvp
def _matern32(s: jax.Array) -> jax.Array:
    return matern_profile(1.5, s)


@jax.custom_jvp
def _matern52(s: jax.Array) -> jax.Array:
    return matern_profile(2.5, s)


_matern32.defjvps(lambda ds, _, s: -_matern12(s) / 2 * ds)
_matern52.defjvps(lambda ds, _, s: -_matern32(s) / 6 * ds)

MATERN_PROFILES: dict[float, Callable[[jax.Array], jax.Array]] = {
    0.5: _matern12,
    1.5: _matern32,
    2.5: _matern52,
}


# A user's profile may take a root of s, and so have no derivative at s = 0.

# This stands for a point just beside zero. float32 holds both it and the derivative of its root, 5e14.
_NEXT_TO_ZERO = 1e-30
# This is the greatest relative slope at zero that `is_gentle` accepts. It is a judgement, which lies between the slope
# of 1 for exp(−s) and that of about 290 for exp(−√s), over the test's step in float32.
_STEEPEST = 30


def guarded_profile(profile: Profile, s: jax.Array) -> jax.Array:
    """Returns `profile` at each entry of s. If its slope at zero is not finite, a slope just beside zero is used.

    At coincident points s itself has slope zero, so the chain rule needs only a finite number there.
    """
    s = s - lax.stop_gradient(jnp.minimum(s, 0))  # rounding in a matrix product can leave s below zero
    zero, beside, near = (jnp.asarray(at, s.dtype) for at in (0, _NEXT_TO_ZERO, jnp.finfo(s.dtype).eps))
    slope = lambda at: lax.stop_gradient(jax.jvp(profile, (at,), (jnp.ones_like(at),))[1])  # noqa: E731
    singular = (s == 0) & ~jnp.isfinite(slope(zero))
    limit = profile(beside) + lax.stop_gradient(profile(zero) - profile(beside)) + slope(near) * s
    return jnp.where(singular, limit, jnp.vectorize(profile)(jnp.where(singular, 1, s)))


def is_gentle(profile: Profile, dtype: DTypeLike) -> jax.Array:
    """Whether the profile is not steep at zero. One such as exp(−√s) would turn an error of ε in s into √ε."""
    step = 100 * jnp.asarray(jnp.finfo(dtype).eps, dtype)
    top, below = lax.stop_gradient((profile(0 * step), profile(step)))
    return jnp.abs(top - below) <= _STEEPEST * step * jnp.abs(top)
