"""Inverts K₁ ⊗ K₂ ⊗ … + λI, and gives its determinant, from the eigendecompositions of the axes' own matrices."""

import functools
import math
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree
from jaxkern._linalg.grids import GridSystem, along_each_axis, cells_of


class KroneckerFactor(Pytree):
    """The eigendecomposition of a system with no weights, whose layout `is_kronecker`. It carries no derivative."""

    vectors: list[jax.Array]  # for each axis
    values: jax.Array  # the whole system's, for each cell
    cells: jax.Array  # each row's

    @classmethod
    def of(cls, system: GridSystem) -> Self:
        system = lax.stop_gradient(system)
        values, vectors = zip(*map(jnp.linalg.eigh, system.operators[0]), strict=True)
        whole = _outer([jnp.maximum(one, 0) for one in values]) + system.shift[0]
        return cls(list(vectors), whole.ravel(), cells_of(system.layout.terms[0]))

    @property
    def pivots(self) -> jax.Array:
        return jnp.sqrt(self.values)

    def log_determinant(self) -> jax.Array:
        return jnp.log(self.values).sum()

    def whiten(self, B: jax.Array) -> jax.Array:
        by_cell = jnp.zeros_like(B).at[self.cells].set(B, unique_indices=True)
        return self._rotated(by_cell, self.vectors) / self.pivots[:, None]

    def solve(self, B: jax.Array) -> jax.Array:
        return self._rotated(self.whiten(B) / self.pivots[:, None], [one.T for one in self.vectors])[
            self.cells
        ]

    def resolves(self) -> jax.Array:
        """Whether the least eigenvalue is well above the rounding of the greatest."""
        return self.values.min() > 30 * float(jnp.finfo(self.values.dtype).eps) * self.values.max()

    @staticmethod
    def _rotated(B: jax.Array, bases: list[jax.Array]) -> jax.Array:
        maps = [partial(matmul, b=basis) for basis in bases]
        return along_each_axis(maps, tuple(map(len, bases)), B.T).T

    def differentiable_log_determinant(self, system: GridSystem) -> jax.Array:
        """Returns `log_determinant` with its first two derivatives in the system. Higher ones are NaN.

        `eigh` has no derivative at repeated eigenvalues, and a smooth kernel's small ones are equal to rounding. So the
        bases are held fixed. In them the system is D + E, where D is diagonal and E is zero but for its derivatives,
        and log |D + E| = log |D| − ½ tr (D⁻¹E)² + ….
        """
        rotated = [matmul(Q.T, matmul(K, Q)) for Q, K in zip(self.vectors, system.operators[0], strict=True)]
        diagonals = list(map(jnp.diagonal, rotated))
        D = _outer(diagonals) + system.shift[0]
        total = jnp.log(D).sum()
        for axis, matrix in enumerate(rotated):
            others = _outer([jnp.ones_like(one) if i == axis else one for i, one in enumerate(diagonals)])
            shares = lax.stop_gradient(jnp.moveaxis(others / D, axis, 0).reshape(len(matrix), -1))
            change = matrix - lax.stop_gradient(matrix)
            E = jnp.where(jnp.eye(len(matrix), dtype=bool), 0, change)
            total += _unknown_from(3, change).sum() - jnp.sum(E**2 * matmul(shares, shares.T)) / 2
        return total


def _outer(vectors: list[jax.Array]) -> jax.Array:
    shape = tuple(map(len, vectors))
    spread = (lax.broadcast_in_dim(one, shape, (axis,)) for axis, one in enumerate(vectors))
    return functools.reduce(jnp.multiply, spread)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unknown_from(order: int, x: jax.Array) -> jax.Array:
    """Returns zeros, whose derivatives in x are zero below this order, and NaN from it on."""
    return jnp.full_like(x, 0 if order > 0 else math.nan)


@_unknown_from.defjvp
def _(order: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    return _unknown_from(order, *primals), _unknown_from(order - 1, *primals) * tangents[0]
