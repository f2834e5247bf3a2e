"""Built-in stationary kernels, with their sums and products, as arithmetic on one difference a feature.

Fused products are written against this form. It uses only what Mosaic GPU lowers, and has no derivatives.
"""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._base.pytree import Tree
from jaxkern._base.readings import Readings
from jaxkern._base.sparse import SparseRows
from jaxkern._kernels import matern
from jaxkern._kernels.base import Constant, Kernel, On, Product, Sum
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.stationary import RBF, Laplacian, Matern, Periodic, RationalQuadratic, Stationary
from jaxkern._kernels.unrolled import total

Arrays = Sequence[jax.Array]
Formula = Callable[[Arrays, Arrays], jax.Array]  # of the parameters and the differences


class Elementwise(NamedTuple):
    """k(aᵢ, bⱼ) = scale · formula(parameters, A[i] − B[j])."""

    formula: Formula
    parameters: jax.Array
    scale: jax.Array
    A: jax.Array
    B: jax.Array


def elementwise(k: Kernel, A: Tree, B: Tree) -> Elementwise | None:
    """The form of k between embedded rows, if it has one."""
    if isinstance(A, SparseRows | Readings) or isinstance(B, Readings):
        return None
    if isinstance(k, On | Observed):
        return elementwise(k.kernel, A, B)
    if isinstance(k, Sum | Product):
        left, right = elementwise(k.left, A[0], B[0]), elementwise(k.right, A[1], B[1])
        return left and right and _joined(left, right, isinstance(k, Sum))
    if type(k) is Constant:
        nothing = jnp.zeros(0, A.dtype)
        return Elementwise(
            lambda *_: jnp.ones((), A.dtype), nothing, k.variance, A[:, None][:, :0], B[:, None][:, :0]
        )
    # By exact type, since a subclass may change the formula.
    if isinstance(k, Stationary) and type(k) in (RBF, Matern, RationalQuadratic, Laplacian, Periodic):
        return _stationary(k, A, B)
    return None


def _joined(left: Elementwise, right: Elementwise, is_sum: bool) -> Elementwise:
    count, features, formulas = len(left.parameters), left.A.shape[1], (left.formula, right.formula)

    def formula(parameters: Arrays, differences: Arrays) -> jax.Array:
        first = formulas[0](parameters[:count], differences[:features])
        second = formulas[1](parameters[count:-2], differences[features:])
        return parameters[-2] * first + parameters[-1] * second if is_sum else first * second

    return Elementwise(
        formula,
        jnp.hstack([left.parameters, right.parameters, left.scale, right.scale]),
        jnp.ones_like(left.scale) if is_sum else left.scale * right.scale,
        jnp.hstack([left.A, right.A]),
        jnp.hstack([left.B, right.B]),
    )


def _stationary(k: Stationary, A: jax.Array, B: jax.Array) -> Elementwise:
    gamma, A, B = k._measured(A, B)
    shared, squared = not k.gamma.ndim, k._power == 2
    nu, rational = getattr(k, "nu", None), isinstance(k, RationalQuadratic)

    def formula(parameters: Arrays, differences: Arrays) -> jax.Array:
        sizes = differences if squared else [jnp.abs(difference) for difference in differences]
        # A γ that all features share is applied once, which saves a third of the work on each.
        terms = sizes if shared else list(map(operator.mul, parameters, sizes))
        distance = total(map(operator.mul, terms, sizes) if squared else terms)
        distance = parameters[0] * distance if shared else distance
        if nu:
            return matern.value(nu, distance)
        return jnp.exp(-(parameters[-1] * _log1p(distance) if rational else distance))

    gamma = gamma[:1] if shared else gamma
    if isinstance(k, RationalQuadratic):
        return Elementwise(formula, jnp.append(gamma / k.alpha, k.alpha), k.variance, A, B)
    return Elementwise(formula, 4 * nu * gamma if nu else gamma, k.variance, A, B)


def _log1p(x: jax.Array) -> jax.Array:
    """Mosaic GPU has no log1p. Below 1/4, the series of 2 artanh(x / (2 + x)) reaches float32's accuracy."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    z = x / (2 + x)
    return jnp.where(x < 0.25, z * (2 + z * z * (2 / 3 + z * z * (2 / 5 + z * z * (2 / 7)))), jnp.log(1 + x))
