"""A kernel less its rows' typical values, which MMD and HSIC ignore. Left in, they would cancel and cost digits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import Tree, row_count, static, take
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.products import kernel_product

_REFERENCES = 32  # rows against which a row's typical value is taken


class Rows(NamedTuple):
    points: Tree  # embedded
    offsets: jax.Array
    numbers: jax.Array


class Centred(Kernel):
    """k(a, b) − offset(a) − offset(b), on `Rows`. If `hollow`, it is zero between rows of the same number."""

    kernel: Kernel
    hollow: bool = static()

    @classmethod
    def of(cls, k: Kernel, A: Tree, hollow: bool) -> tuple["Centred", Rows]:
        """For embedded rows. The offsets have no derivative, since any would serve."""
        n = row_count(A)
        few = slice(None, None, -(-n // _REFERENCES))
        frozen, points = lax.stop_gradient((k, A))
        dtype, count = jax.eval_shape(k._diagonal, A).dtype, len(range(n)[few])
        shares = jnp.full((count, 1), 1 / count, dtype)
        means = kernel_product(frozen, points, take(points, few), shares)[:, 0]
        rows = Rows(A, means - means[few].mean() / 2, jnp.arange(n, dtype=jnp.int32))
        return cls._assembled(kernel=k, hollow=hollow), rows

    def _block(self, A: Rows, B: Rows) -> jax.Array:
        values = self.kernel._block(A.points, B.points) - (A.offsets[:, None] + B.offsets[None])
        return jnp.where(A.numbers[:, None] == B.numbers[None], 0, values) if self.hollow else values

    def _values_per_pair(self, B: Rows) -> int:
        return self.kernel._values_per_pair(B.points)

    def _by_products(self, B: Rows) -> tuple[Kernel, list[jax.Array]]:
        kernel, conditions = self.kernel._by_products(B.points)
        return self._replace(kernel=kernel), conditions
