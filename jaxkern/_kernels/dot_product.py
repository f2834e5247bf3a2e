"""Kernels that depend only on x·z."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._inputs import as_count, as_parameter
from jaxkern._kernels import monomials
from jaxkern._kernels.vector import VectorKernel, by_feature, inverse_size
from jaxkern._platform import matmul
from jaxkern._pytree import static


class Polynomial(VectorKernel):
    """(Σⱼ γⱼ xⱼ zⱼ + c)^degree.

    >>> float(jk.Polynomial(degree=2, c=1.0)([1.0, 2.0], [3.0, 4.0]))
    144.0
    """

    degree: int = static()
    c: jax.Array
    gamma: jax.Array
    _positive = ("c", "gamma")

    def __init__(self, degree: int = 3, c: Any = 1.0, gamma: Any = 1.0) -> None:
        self._set(
            degree=as_count(degree, "degree"),
            c=as_parameter(c, "c"),
            gamma=as_parameter(gamma, "gamma", per_feature=True),
        )

    def features(self, X: Any) -> jax.Array:
        """The weighted monomials of up to `degree`, whose inner product is the kernel.

        >>> [f"{value:.3f}" for value in jk.Polynomial(degree=2, c=1.0, gamma=2.0).features([3.0])[0]]
        ['1.000', '6.000', '18.000']
        """
        k, A = self._read(X)
        table = monomials.factors(A.shape[1] + 1, self.degree, A)
        columns = jnp.column_stack(
            [jnp.full(len(A), jnp.sqrt(k.c)), A * jnp.sqrt(by_feature(k.gamma, A))[None]]
        )
        return monomials.products(
            columns, table, np.sqrt(np.arange(1, self.degree + 1) / monomials.repeats(table))
        )

    def feature_names(self, columns: int | Sequence[str]) -> list[str]:
        """The names of `features`, given the number of X's columns or their names.

        >>> jk.Polynomial(degree=2).feature_names(["a", "b"])
        ['1', 'a', 'b', 'a^2', 'a b', 'b^2']
        """
        labels = [f"x{j}" for j in range(columns)] if isinstance(columns, int) else list(map(str, columns))
        return monomials.names(monomials.factors(len(labels) + 1, self.degree), labels)

    def _pair(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return (jnp.sum(self.gamma * a * b) + self.c) ** self.degree

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        return (matmul(A, (by_feature(self.gamma, B)[None] * B).T) + self.c) ** self.degree

    def _scaled_to(self, A: jax.Array, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        half = variance ** (1 / self.degree) / 2
        sizes = jnp.sum(share[:, None] * A**2, axis=0)
        return self._replace(c=jnp.where(self.c > 0, half, 0), gamma=half * inverse_size(self.gamma, sizes))


class Linear(VectorKernel):
    """variance · x·z.

    >>> float(jk.Linear()([1.0, 2.0], [3.0, 4.0]))
    11.0
    """

    variance: jax.Array
    _positive = ("variance",)

    def __init__(self, variance: Any = 1.0) -> None:
        self._set(variance=as_parameter(variance, "variance"))

    def features(self, X: Any) -> jax.Array:
        """√variance · X."""
        k, A = self._read(X)
        return jnp.sqrt(k.variance) * A

    def _pair(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.variance * jnp.sum(a * b)

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        return self.variance * matmul(A, B.T)

    def _scaled_to(self, A: jax.Array, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        sizes = jnp.sum(share[:, None] * A**2, axis=0)
        return self._replace(variance=variance * inverse_size(self.variance, sizes))
