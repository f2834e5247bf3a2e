"""A loss's second derivatives at each row, which weight a Newton step, and the system in which they couple classes."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.coordinates import scaled_features
from jaxkern._linalg import markov
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.gaussian import inverse_matrix, log_determinant
from jaxkern._linalg.markov import markov_form
from jaxkern._linalg.routes import values_per_pair
from jaxkern._linalg.systems import KernelSystem, MatrixSystem, System

# A smaller curvature is taken as zero, since the second derivatives of its square root could overflow float32.
NEGLIGIBLE_CURVATURE = 1e-15


def root_above(values: jax.Array, least: float) -> jax.Array:
    """Returns the square root, or zero with derivative zero for values at or below `least`."""
    return jnp.where(values <= least, 0, jnp.sqrt(jnp.where(values <= least, 1, values)))


class Curvature(NamedTuple):
    """Each row's Hessian S Sᵀ, where S = diag(scale) − shares scaleᵀ. Only a softmax has shares: its probabilities."""

    scale: jax.Array
    shares: jax.Array | None = None

    def root(self, V: jax.Array) -> jax.Array:
        V = self.scale * V
        return V if self.shares is None else V - self.shares * V.sum(axis=1, keepdims=True)

    def root_transposed(self, V: jax.Array) -> jax.Array:
        return self.scale * (V if self.shares is None else V - (self.shares * V).sum(axis=1, keepdims=True))

    def times(self, V: jax.Array) -> jax.Array:
        return self.root(self.root_transposed(V))

    def centred(self, V: jax.Array) -> jax.Array:
        """Removes the part of V that is common to all classes, since it does not change a softmax."""
        return V if self.shares is None else V - V.mean(axis=1, keepdims=True)

    def on_range(self, V: jax.Array) -> jax.Array:
        """Removes from V the direction that S maps to zero."""
        if self.shares is None:
            return V
        unit = jnp.sqrt(self.shares)
        return V - unit * (unit * V).sum(axis=1, keepdims=True)

    def columns(self) -> jax.Array:
        """Returns an array of shape (rows, classes, classes), whose entry [i, c] is column c of row i's S."""
        units = jnp.eye(self.scale.shape[1], dtype=self.scale.dtype)[None]
        return self.scale[:, :, None] * (units if self.shares is None else units - self.shares[:, None])

    def over(self, lam: jax.Array) -> "Curvature":
        """Returns the curvature divided by λ."""
        return self._replace(scale=self.scale * jax.lax.rsqrt(lam))

    def diagonal(self) -> jax.Array:
        return self.scale**2 * (1 if self.shares is None else 1 - self.shares)


# The system I + Sᵀ K S of a softmax, which has a row for each pair of a point and a class.


class ByClass(Kernel, built_in=True):
    """The kernel whose Gram matrix is Sᵀ K S. Each of its rows is a point together with one column of S."""

    kernel: Kernel

    def _embed(self, X: Tree) -> Tree:
        return self.kernel._embed(X[0]), X[1]

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self.kernel._pair(a[0], b[0]) * jnp.sum(a[1] * b[1])

    def _diagonal(self, A: Tree) -> jax.Array:
        return self.kernel._diagonal(A[0]) * jnp.sum(A[1] ** 2, axis=1)

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self.kernel._block(A[0], B[0]) * matmul(A[1], B[1].T)


@values_per_pair.register
def _(k: ByClass, B: Tree) -> int:
    return values_per_pair(k.kernel, B[0]) + 1


@scaled_features.register
def _(k: ByClass, A: Tree) -> list[Tree]:
    return scaled_features(k.kernel, A[0]) or [A[0]]


@markov_form.register
def _(k: ByClass, A: Tree) -> markov.Markov | None:
    form = markov_form(k.kernel, A[0])
    return form and markov.multiplied(form, markov.constant(A[1], jnp.ones((), A[1].dtype)))


class CoupledSystem(System):
    """The matrix I + Sᵀ K S. Its product computes each kernel value once, for all classes."""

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
        """Returns the same matrix as a `KernelSystem`, from which a preconditioner can draw rows."""
        scale = self.curvature.scale
        rows = jax.tree.map(lambda leaf: jnp.repeat(leaf, scale.shape[1], axis=0), self.points.rows)
        return KernelSystem(
            self.shift,
            ByClass._assembled(kernel=self.points.kernel),
            (rows, self.curvature.columns().reshape(scale.size, -1)),
            (scale.ravel() != 0).astype(scale.dtype),
        )


def softmax_log_determinant(K: jax.Array, curvature: Curvature) -> jax.Array:
    """Returns log |I + Sᵀ K S| from factors of n × n matrices, as in Rasmussen and Williams's algorithm 3.3.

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
