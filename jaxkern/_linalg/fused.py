"""Fused products K V, which store no kernel value. XLA computes a column or two, and Mosaic GPU computes more.

They serve the built-in stationary kernels, with their sums and products, written as arithmetic on one difference for
each feature. That elementwise form uses only operations that Mosaic GPU can lower, and has no derivatives.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul, plan, wants_mosaic
from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.rows import ObservedRows, SparseRows
from jaxkern._base.tiles import merge, overlapping_product, split, tile_shape
from jaxkern._kernels.base import Constant, Kernel, On, Product, Sum, formula_dispatch, has_own_formula
from jaxkern._kernels.distances import FUSED_FEATURES, differences, total
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.periodic import Periodic
from jaxkern._kernels.stationary import (
    RBF,
    Laplacian,
    Matern,
    RationalQuadratic,
    Stationary,
    has_closed_form,
    matern_profile,
)
from jaxkern._kernels.vector import by_feature

Arrays = Sequence[jax.Array]
Formula = Callable[[Arrays, Arrays], jax.Array]  # of the parameters and the differences


class Elementwise(NamedTuple):
    """A kernel in the form k(aᵢ, bⱼ) = scale · formula(parameters, A[i] − B[j])."""

    formula: Formula
    parameters: jax.Array
    scale: jax.Array
    A: jax.Array
    B: jax.Array


@formula_dispatch
def elementwise(k: Kernel, A: Tree, B: Tree) -> Elementwise | None:
    """Returns the elementwise form of k between embedded rows, or None if it has none."""
    return None


@elementwise.register
def _(k: On | Observed, A: Tree, B: Tree) -> Elementwise | None:
    return None if isinstance(A, ObservedRows) or isinstance(B, ObservedRows) else elementwise(k.kernel, A, B)


@elementwise.register
def _(k: Sum | Product, A: Tree, B: Tree) -> Elementwise | None:
    left, right = elementwise(k.left, A[0], B[0]), elementwise(k.right, A[1], B[1])
    return left and right and _sum_or_product(left, right, isinstance(k, Sum))


@elementwise.register
def _(k: Constant, A: Tree, B: Tree) -> Elementwise | None:
    nothing = jnp.zeros(0, A.dtype)
    return Elementwise(
        lambda *_: jnp.ones((), A.dtype), nothing, k.variance, A[:, None][:, :0], B[:, None][:, :0]
    )


@elementwise.register
def _(k: RBF | Matern | RationalQuadratic | Laplacian | Periodic, A: Tree, B: Tree) -> Elementwise | None:
    needs_table = isinstance(k, Matern) and not has_closed_form(k)
    return None if has_own_formula(k) or needs_table or isinstance(A, SparseRows) else _stationary(k, A, B)


def _sum_or_product(left: Elementwise, right: Elementwise, is_sum: bool) -> Elementwise:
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
    A, B, gamma = k._measured(A, B)
    gamma = by_feature(gamma, B)
    shared, squared = not k.gamma.ndim, k._power == 2
    nu, rational = getattr(k, "nu", None), isinstance(k, RationalQuadratic)

    def formula(parameters: Arrays, differences: Arrays) -> jax.Array:
        sizes = differences if squared else [jnp.abs(difference) for difference in differences]
        # A γ that all features share is applied once, which saves a third of the work on each.
        terms = sizes if shared else list(map(operator.mul, parameters, sizes))
        distance = total(map(operator.mul, terms, sizes) if squared else terms)
        distance = parameters[0] * distance if shared else distance
        if nu:
            return matern_profile(nu, distance)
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


# The products, which are written against the elementwise form.

FusedProduct = Callable[[Kernel, Tree, Tree, jax.Array], jax.Array]

# A thread's registers hold the sums for this many columns. Past two such groups, the matrix product costs more than
# the kernel's values, so storing those costs little.
_MOSAIC_GROUP = 68


def product_for(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> FusedProduct | None:
    """Returns the fused product for these shapes, or None if there is none. It has no derivatives."""
    columns = V.shape[1]
    mosaic = wants_mosaic() and V.dtype == jnp.float32 and columns <= 2 * _MOSAIC_GROUP and _card_has_mosaic()
    if not (plan().fused_columns and row_count(A) and (mosaic or columns <= plan().fused_columns)):
        return None
    points = jax.eval_shape(lambda *inputs: (form := elementwise(*inputs)) and form.A, k, A, B)
    if points is None or not 0 < points.shape[1] <= FUSED_FEATURES:
        return None
    return partial(_product, mosaic)


def _card_has_mosaic() -> bool:
    """Whether the local GPUs run Mosaic. It is true with no GPU, since the program is then compiled for elsewhere."""
    capabilities = [getattr(device, "compute_capability", "9.0") for device in jax.local_devices()]
    return all(capability.split(".")[0] in ("9", "10") for capability in capabilities)


def _product(mosaic: bool, k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    form = elementwise(k, A, B)
    assert form is not None
    if mosaic:
        return form.scale * lax.platform_dependent(
            V, cuda=partial(_by_mosaic, form), default=partial(_by_xla, form)
        )
    return form.scale * _by_xla(form, V)


def _by_xla(form: Elementwise, V: jax.Array) -> jax.Array:
    def tile(a: jax.Array, b: jax.Array, v: jax.Array) -> jax.Array:
        return matmul(form.formula(list(form.parameters), differences(a, b)), v)

    fuses = V.shape[1] <= plan().fused_columns
    height, width = tile_shape(plan().fused_entries if fuses else plan().kernel_entries, form.A, form.B)
    # XLA stores a tile that two columns read, so each column computes its own.
    return _in_groups(
        lambda V: overlapping_product(tile, form.A, form.B, V, height, width), V, 1 if fuses else V.shape[1]
    )


def _by_mosaic(form: Elementwise, V: jax.Array) -> jax.Array:
    from jaxkern._linalg import mosaic

    return _in_groups(
        partial(mosaic.product, form.formula, form.parameters, form.A, form.B), V, _MOSAIC_GROUP
    )


def _in_groups(product: Callable[[jax.Array], jax.Array], V: jax.Array, largest: int) -> jax.Array:
    columns = V.shape[1]
    if columns <= largest:
        return product(V)
    size = -(-columns // -(-columns // largest))
    return merge(lax.map(lambda group: product(group.T).T, split(V.T, size)), columns).T
