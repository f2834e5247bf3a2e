"""Sᵀ K S + I for a curvature S Sᵀ that couples the classes. It has a row for each point and class."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._kernels import markov
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.curvature import Curvature, root_above
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.gaussian import inverse_matrix, log_determinant
from jaxkern._linalg.systems import KernelSystem, MatrixSystem, System

NEGLIGIBLE_CURVATURE = 1e-15  # taken as zero, since second derivatives of its root would overflow float32


class ByClass(Kernel):
    """The system's entries, between rows of (a point, a column of S)."""

    kernel: Kernel

    def _embed(self, X: Tree) -> Tree:
        return self.kernel._embed(X[0]), X[1]

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self.kernel._pair(a[0], b[0]) * jnp.sum(a[1] * b[1])

    def _diagonal(self, A: Tree) -> jax.Array:
        return self.kernel._diagonal(A[0]) * jnp.sum(A[1] ** 2, axis=1)

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self.kernel._block(A[0], B[0]) * matmul(A[1], B[1].T)

    def _markov(self, A: Tree) -> markov.Markov | None:
        form = self.kernel._markov(A[0])
        return form and markov.multiplied(form, markov.constant(A[1], jnp.ones((), A[1].dtype)))

    def _values_per_pair(self, B: Tree) -> int:
        return self.kernel._values_per_pair(B[0]) + 1


class CoupledSystem(System):
    """Its product computes each kernel value once, for all classes."""

    points: KernelSystem  # unweighted
    curvature: Curvature

    @classmethod
    def of(cls, points: KernelSystem, curvature: Curvature) -> Self:
        return cls(jnp.ones_like(curvature.scale).ravel(), points, curvature)

    def times(self, V: jax.Array) -> jax.Array:
        shape = *self.curvature.scale.shape, V.shape[1]
        spread = jax.vmap(self.curvature.root, 2, 2)(V.reshape(shape))
        images = self.points.kernel_times(spread.reshape(shape[0], -1)).reshape(shape)
        return (
            jax.vmap(self.curvature.root_transposed, 2, 2)(images).reshape(V.shape) + self.shift[:, None] * V
        )

    def by_entries(self) -> KernelSystem:
        """The same matrix, in the form from which a preconditioner draws rows."""
        scale = self.curvature.scale
        rows = jax.tree.map(lambda leaf: jnp.repeat(leaf, scale.shape[1], axis=0), self.points.rows)
        return KernelSystem(
            self.shift,
            ByClass._assembled(kernel=self.points.kernel),
            (rows, self.curvature.columns().reshape(scale.size, -1)),
            (scale.ravel() != 0).astype(scale.dtype),
        )


def softmax_log_determinant(K: jax.Array, curvature: Curvature) -> jax.Array:
    """log |I + Sᵀ K S| from factors of n × n matrices, as in Rasmussen and Williams's algorithm 3.3.

    With Bc = I + sc K sc for class c's scales sc and shares pc, the determinant is |Σc √pc Bc⁻¹ √pc| Πc |Bc|.
    """
    assert curvature.shares is not None

    @jax.checkpoint
    def one_class(total: jax.Array, column: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scale, roots = column
        system = MatrixSystem(jnp.ones_like(scale), scale[:, None] * K * scale[None])
        factor = cholesky(system)
        return total + roots[:, None] * inverse_matrix(system, factor) * roots[None], log_determinant(
            system, factor
        )

    columns = curvature.scale.T, root_above(curvature.shares, NEGLIGIBLE_CURVATURE).T
    total, by_class = jax.lax.scan(one_class, jnp.zeros_like(K), columns)
    coupling = MatrixSystem(jnp.zeros_like(K[0]), total)
    return by_class.sum() + log_determinant(coupling, cholesky(coupling))
