"""The finite sum that the representer theorem promises."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base import casts, reading
from jaxkern._base.columns import Labels, by_feature_name, column_labels, in_order
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree, row_count, show, static
from jaxkern._base.small import MANY_QUERIES, at_padded_rows, is_eager, padded_size, resized
from jaxkern._base.types import ArrayLike, Points
from jaxkern._base.user_code import compiled
from jaxkern._kernels.base import Kernel, KernelLike, as_given, as_kernel, prepare
from jaxkern._kernels.casting import check_cast, read_queries
from jaxkern._kernels.dot_product import Linear, Polynomial
from jaxkern._kernels.routes import on_one_route
from jaxkern._linalg.products import kernel_product, product_on_route
from jaxkern._linalg.tiles import map_rows
from jaxkern._solvers.problem import Problem


class Expansion(Pytree):
    """f(x) = Σᵢ αᵢ k(x, centersᵢ) + intercept.

    Args:
        k: a kernel, or a function of two points.
        centers: n points, in any form that `fit` takes for X.
        alpha: (n,) or (n, t).
        intercept: one number, or (t,).

    Raises:
        ValueError: for NaN, shapes that disagree, a value out of range, or input that float32 would ruin.

    >>> f = jk.Expansion(jk.Linear(), [1.0, 2.0], [3.0, -1.0])
    >>> f([10.0]).tolist()
    [10.0]
    """

    _kernel: Kernel
    centers: Tree
    alpha: jax.Array
    intercept: jax.Array
    _labels: Labels = static()

    def __init__(self, k: KernelLike, centers: Points, alpha: ArrayLike, intercept: ArrayLike = 0.0) -> None:
        dtype, labels = reading.float_type(centers, alpha), column_labels(centers)
        k, centers = as_kernel(k), reading.as_rows(centers, "centers")
        reading.check_not_empty(centers, "centers")
        intercept = by_feature_name(intercept, column_labels(alpha), "intercept")
        alpha = reading.as_columns(alpha, "alpha", centers, "centers")
        intercept = reading.as_small(intercept, "intercept")
        if intercept.shape not in ((), alpha.shape[1:]):
            raise ValueError(f"intercept has shape {intercept.shape} but alpha has shape {alpha.shape}.")
        for name, value in {"centers": centers, "alpha": alpha, "intercept": intercept.reshape(-1)}.items():
            reading.check_finite(value, name)
        rows = casts.points_to_device(centers, dtype, "centers")
        self._set(
            _kernel=prepare(k, rows, dtype),
            centers=rows,
            alpha=reading.to_device(alpha, dtype, "alpha"),
            intercept=jnp.broadcast_to(reading.to_device(intercept, dtype, "intercept"), alpha.shape[1:]),
            _labels=labels,
        )
        casts.check_rounding(centers, "centers", dtype, lengths=k._lengths())
        check_cast(self._kernel, centers, "centers", dtype)

    @staticmethod
    def _of(problem: Problem, centers: Tree, alpha: jax.Array, intercept: jax.Array) -> "Expansion":
        return Expansion._assembled(
            _kernel=problem.kernel, centers=centers, alpha=alpha, intercept=intercept, _labels=problem.labels
        )

    @property
    def kernel(self) -> KernelLike:
        """In the form in which it was given."""
        return as_given(self._kernel)

    def __call__(self, Z: Points) -> jax.Array:
        """The values, (m,) or (m, t), at m points in the centres' form. Raises `ValueError` for NaN or other shapes."""
        Z = self._read(Z)
        f, embedded = self._padded_for(Z), vars(self).get("_embedded")
        return at_padded_rows(
            lambda Z: _evaluate(f._kernel, f.centers, f.alpha, f.intercept, Z, embedded), Z, len(f.alpha)
        )

    def norm(self) -> jax.Array:
        """‖f‖ = √(αᵀKα) in the kernel's function space. The intercept has no part in it.

        Returns:
            A scalar, or (t,).
        """
        return _norm(self._kernel, self.centers, self.alpha)

    def primal_weights(self) -> jax.Array:
        """θ = Σ αₙ φ(xₙ), so that f = kernel.features(Z) @ θ.

        Returns:
            (p,) or (p, t), for a kernel with p features.

        Raises:
            TypeError: for any kernel but `Polynomial` and `Linear`.
        """
        if not isinstance(self._kernel, Polynomial | Linear):
            raise TypeError(f"Only Polynomial and Linear kernels have primal weights, not {self._kernel!r}.")
        return matmul(self._kernel.features(self.centers).T, self.alpha)

    def _padded_size(self, Z: Tree) -> int | None:
        return padded_size((self.centers, self.alpha)) if row_count(Z) <= MANY_QUERIES else None

    def _padded_for(self, Z: Tree) -> Self:
        """The same function with centres of α zero added, if that spares compiling. It is for compiled code only."""
        size = self._padded_size(Z)
        if size is None:
            return self
        return self._replace(centers=resized(self.centers, size), alpha=resized(self.alpha, size, 0))

    def _read(self, Z: Points) -> Tree:
        """Checked queries, for compiled code only."""
        return read_queries(
            self._kernel, in_order(Z, self._labels, "Z"), *self._points(), for_padding=is_eager()
        )

    def _points(self) -> tuple[Tree, np.dtype]:
        """The centres and the float type, to check queries against."""
        return self.centers, np.dtype(self.alpha.dtype)

    def __repr__(self) -> str:
        return (
            f"Expansion(kernel={self._kernel!r}, alpha={show(self.alpha)}, intercept={show(self.intercept)})"
        )


@compiled
def _evaluate(
    k: Kernel, centers: Tree, alpha: jax.Array, intercept: jax.Array, Z: Tree, embedded: Tree
) -> jax.Array:
    B, V = k._embed(centers) if embedded is None else embedded, alpha.reshape(len(alpha), -1)

    def on_route(routed: Kernel) -> jax.Array:
        return map_rows(
            lambda z: product_on_route(routed, k._embed(z), B, V) + intercept.reshape(1, -1),
            Z,
            plan().query_rows,
        )

    return on_one_route(on_route, k, B).reshape(row_count(Z), *alpha.shape[1:])


@compiled
def _norm(k: Kernel, centers: Tree, alpha: jax.Array) -> jax.Array:
    rows, V = k._embed(centers), alpha.reshape(len(alpha), -1)
    squares = jnp.sum(V * kernel_product(k, rows, rows, V), axis=0).reshape(alpha.shape[1:])
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))
