"""Finite feature maps for kernels whose feature space is infinite."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import row_count
from jaxkern._base.types import Points
from jaxkern._host import reading
from jaxkern._host.placement import COPIES_OF_A_DRAW, check_size, runs_on_device_of
from jaxkern._kernels.base import Kernel, as_kernel
from jaxkern._kernels.dot_product import monomial_factors, monomial_products, monomial_repeats
from jaxkern._kernels.stationary import RBF
from jaxkern._kernels.vector import by_feature, read_points
from jaxkern._kernels.waves import check_has_waves, term_count, waves


@runs_on_device_of("X")
def taylor_features(k: RBF, X: Points, degree: int) -> jax.Array:
    """The Gaussian as a polynomial kernel: exp(−γ‖x‖²) times the weighted monomials of up to `degree`.

    Their inner product tends to k as the degree grows, fastest near the origin, so centre X first.

    Args:
        k: an `RBF`.
        X: the points, (n, d) or (n,).
        degree: the highest degree of the monomials, a whole number.

    Returns:
        (n, p), with the columns in the order of `jk.Polynomial(degree).feature_names`.

    Raises:
        TypeError: for another kernel.
        ValueError: for NaN, or more monomials than memory holds.

    >>> phi = jk.taylor_features(jk.RBF(0.5), [0.0, 1.0], degree=8)
    >>> print(f"{phi[0] @ phi[1]:.4f}")
    0.6065
    """
    if not isinstance(k, RBF):
        raise TypeError(f"taylor_features is for jk.RBF, not {k!r}.")
    k, A = k._read(X)
    A = A * jnp.sqrt(2 * by_feature(k.gamma, A))[None]
    table = monomial_factors(A.shape[1] + 1, reading.as_count(degree, "degree", least=0), A)
    # Each factor carries its share of the envelope and of the factorial, so that no partial product overflows.
    steps = max(table.shape[1], 1)
    envelope = jnp.exp(-jnp.sum(A**2, axis=1, keepdims=True) / (2 * steps))
    columns = envelope * jnp.pad(A, ((0, 0), (1, 0)), constant_values=1)
    values = monomial_products(columns, table, 1 / np.sqrt(monomial_repeats(table, first=1)))
    return jnp.sqrt(k.variance) * (values if table.shape[1] else envelope)


@runs_on_device_of("X")
def fourier_features(k: Kernel, X: Points, count: int = 1024, key: jax.Array | None = None) -> jax.Array:
    """Random cosines whose inner product is k on average, with an error of about variance/√count.

    Args:
        k: a built-in stationary kernel, `Linear` or `Tasks`, or any sum, product or map of them.
        X: the points, (n, d) or (n,).
        count: how many features.
        key: a random key for the frequencies. The same key and count give the same map, so use them for new points too.

    Returns:
        (n, count).

    Raises:
        TypeError: for another kernel.
        ValueError: for NaN.

    >>> phi = jk.fourier_features(jk.Matern(), [0.0, 0.5], count=4096)
    >>> bool(abs(phi[0] @ phi[1] - jk.Matern()(0.0, 0.5)) < 0.05)
    True
    """
    k = as_kernel(k)
    check_has_waves(k, "fourier_features")
    k, rows = read_points(k, X)
    count, key = (
        reading.as_count(count, "count", least=2 * term_count(k) - 1),
        jax.random.key(0) if key is None else key,
    )
    values = count * (
        3 * row_count(rows)
        + COPIES_OF_A_DRAW * sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))
    )
    check_size(
        f"count={count:,} for {row_count(rows):,} rows",
        values * reading.float_type(X).itemsize,
        rows,
        "Lower count.",
    )
    amplitudes, angles = waves(k, k._embed(rows), key, -(-count // 2))
    phases = jax.random.uniform(jax.random.split(key, 3)[2], (1, angles.shape[1]), jnp.float32)
    angles += 2 * jnp.pi * phases.astype(angles.dtype)
    return (2 / count) ** 0.5 * jnp.hstack([amplitudes * jnp.cos(angles), amplitudes * jnp.sin(angles)])[
        :, :count
    ]
