"""The maximum mean discrepancy, and the Hilbert–Schmidt independence criterion."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.info import nan_unless
from jaxkern._base.platform import is_widened, working_type
from jaxkern._base.pytree import Tree, is_traced, take
from jaxkern._base.types import ArrayLike, Points
from jaxkern._host import reading
from jaxkern._host.compiling import Call, compiled
from jaxkern._host.placement import runs_on_device_of
from jaxkern._host.precision import precisely, rule_applies, settled
from jaxkern._host.unrounded import holds_unrounded
from jaxkern._kernels.base import Kernel, KernelLike, Product
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.products import bilinear_form, symmetric_product
from jaxkern._statistics.samples import (
    Centred,
    Sample,
    masked,
    needs_float64,
    pooled,
    read_paired,
    read_samples,
)

# The unbiased HSIC divides by the chance that four rows drawn by weight are distinct. That chance has a rounding
# error of about ε, so it must be this many times ε to keep three digits.
_LEAST_DISTINCT = 1000
# A float32 MMD below this share of k(x, x) is computed again in float64. It is about 40 times float32's ε, so a
# smaller value is near the rounding of its terms.
_LEAST_MMD = 5e-6


@runs_on_device_of("X")
def mmd(
    k: KernelLike,
    X: Points,
    Z: Points,
    *,
    weights: tuple[ArrayLike | None, ArrayLike | None] | None = None,
    unbiased: bool = True,
) -> jax.Array:
    """The squared maximum mean discrepancy, E k(x, x′) + E k(z, z′) − 2 E k(x, z), between two samples.

    Memory is linear in the rows, under `grad` too.

    Args:
        k: a kernel, or a function of two points.
        X: n points, in any form that `fit` takes.
        Z: m points in the same form.
        weights: a pair, (n,) for X and (m,) for Z, of which either may be None. Each is scaled to sum to 1, and zero
            is an exact mask.
        unbiased: leave out each row's pair with itself. The estimate may then be negative.

    Returns:
        A scalar. It is NaN for traced values that would have been refused.

    Raises:
        ValueError: for NaN, shapes that disagree, a value out of range, or if `unbiased`, a sample of one row.

    >>> print(f"{jk.mmd(jk.Linear(), [0.0, 2.0], [3.0, 5.0], unbiased=False):.2f}")
    9.00
    """
    if weights is not None and not (isinstance(weights, tuple | list) and len(weights) == 2):
        raise ValueError("weights must be a pair: X's weights and Z's. Either may be None.")
    dtype = reading.float_type(X, Z)
    samples = read_samples(k, X, Z, weights or (None, None), dtype, 2 if _checked_flag(unbiased) else 1)
    options = dtype, bool(unbiased)
    value, cancels = (None, True) if holds_unrounded(samples) else _mmd(*samples, *options)
    return precisely(
        Call(_mmd_unless_known, options), rule_applies(dtype) and settled(cancels), value, *samples
    )


@runs_on_device_of("X")
def hsic(
    k: KernelLike,
    l: KernelLike,  # noqa: E741
    X: Points,
    Y: Points,
    *,
    weights: ArrayLike | None = None,
    unbiased: bool = True,
) -> jax.Array:
    """The Hilbert–Schmidt independence criterion: the squared MMD between (x, y) and independent x and y.

    Memory is linear in the rows, under `grad` too.

    Args:
        k, l: kernels for X and for Y.
        X, Y: n points each, in any form that `fit` takes. Row i of each is one observation.
        weights: (n,), scaled to sum to 1. Zero is an exact mask.
        unbiased: average over distinct rows only, as Song and others (2012) do. The estimate may then be negative.
            Otherwise it is tr(K H L H) / n², where H centres.

    Returns:
        A scalar. It is NaN for traced values that would have been refused.

    Raises:
        ValueError: for NaN, shapes that disagree, a value out of range, or if `unbiased`, fewer than four rows.

    >>> print(f"{jk.hsic(jk.Linear(), jk.Linear(), [0.0, 2.0], [1.0, 7.0], unbiased=False):.2f}")
    9.00
    """
    dtype = reading.float_type(X, Y)
    samples = read_paired((k, l), X, Y, weights, dtype, 4 if _checked_flag(unbiased) else 2)
    needed = needs_float64(dtype, samples[:1], samples[1:])
    value = precisely(Call(_hsic, (dtype, bool(unbiased))), needed, *samples)
    if weights is not None and unbiased and not is_traced(value) and np.isnan(value):
        raise ValueError(
            "Nearly all the weight is on three rows or fewer, so rounding decides a mean over four distinct "
            "ones. Lower the largest weights, or pass unbiased=False."
        )
    return value


def _checked_flag(unbiased: bool) -> bool:
    if unbiased not in (True, False):
        raise ValueError(f"unbiased must be True or False, not {unbiased!r}.")
    return unbiased


def _mmd_unless_known(
    value: jax.Array, first: Sample, second: Sample, dtype: np.dtype, unbiased: bool
) -> jax.Array:
    """Computes the MMD again if the call has been widened to float64, and otherwise returns `value`."""
    return _mmd(first, second, dtype, unbiased)[0] if is_widened.value else value


@partial(compiled, static_argnums=(2, 3))
def _mmd(first: Sample, second: Sample, dtype: np.dtype, unbiased: bool) -> tuple[jax.Array, jax.Array]:
    """Returns the squared MMD, and whether it is so small beside its terms that it needs float64."""
    dtype, (first,), (second,) = working_type(dtype), masked(first), masked(second)
    shares = [sample.shares(dtype, 1 + unbiased) for sample in (first, second)]
    k, rows = Centred.of(first.kernel, pooled(first.embedded(), second.embedded()), unbiased)
    sides = take(rows, slice(len(shares[0]))), take(rows, slice(len(shares[0]), None))
    total = -2 * bilinear_form(k, sides[0], shares[0], sides[1], shares[1])
    for A, w in zip(sides, shares, strict=True):
        if not unbiased:
            total += bilinear_form(k, A, w)
            continue
        # With uneven weights, the offsets of `Centred` do not cancel over pairs of distinct rows, so they are added
        # back. For a heavy row, 1 − w would lose its digits, so the other weights are summed.
        pairs = w * jnp.where(w > 0.5, jnp.sum(w, where=w <= 0.5), 1 - w)
        total += bilinear_form(k, A, w) / pairs.sum() + 2 * jnp.sum(
            (pairs / pairs.sum() - w) * (A.offsets - A.offsets.mean())
        )
    return total, ~(jnp.abs(total) > _LEAST_MMD * jnp.abs(first.kernel._diagonal(rows.points)).mean())


@partial(compiled, static_argnums=(2, 3))
def _hsic(first: Sample, second: Sample, dtype: np.dtype, unbiased: bool) -> jax.Array:
    dtype, (first, second) = working_type(dtype), masked(first, second)
    w = (first.shares(dtype, 2 + 2 * unbiased) + second.shares(dtype, 0)) / 2
    (k, A), (other, B) = (Centred.of(one.kernel, one.embedded(), unbiased) for one in (first, second))
    powers = jnp.stack([w, w * w][: 1 + unbiased], axis=1)
    both = Product._assembled(left=k, right=other)
    parts: list[tuple[Kernel, Tree]] = [(k, A), (other, B), (both, (A, B))]
    U, V, UV = (symmetric_product(kernel, rows, powers, Devices()).T for kernel, rows in parts)
    u, v, means = U[0], V[0], jnp.sum(w * U[0]) * jnp.sum(w * V[0])
    if not unbiased:
        return jnp.sum(w * (UV[0] - 2 * u * v)) + means
    # The weighted mean of Kᵢⱼ (Lᵢⱼ + Lₚₛ − 2 Lᵢₚ) over four distinct rows, by inclusion and exclusion.
    s2, s3, s4 = (jnp.sum(w**power) for power in (2, 3, 4))
    same = jnp.sum(w * ((1 - s2 - 2 * w) * UV[0] + 2 * w * UV[1]))
    shared = jnp.sum(w * ((1 + w) * u * v - U[1] * v - u * V[1]))
    distinct = 1 - 6 * s2 + 3 * s2**2 + 8 * s3 - 6 * s4
    return nan_unless(
        distinct > _LEAST_DISTINCT * float(jnp.finfo(dtype).eps), (same + means - 2 * shared) / distinct
    )
