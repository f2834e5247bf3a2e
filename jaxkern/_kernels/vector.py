"""What the built-in kernels share: a point is a vector of features, and γ may differ by feature."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _inputs
from jaxkern._kernels.base import Kernel, prepare
from jaxkern._kernels.casting import check_cast
from jaxkern._pytree import Tree


class VectorKernel(Kernel):
    def _embed(self, X: Tree) -> jax.Array:
        return flatten_rows(X, jax.tree.leaves(self)[0].dtype)

    def _read(self, X: Any) -> tuple[Self, jax.Array]:
        """The kernel and a user's points, checked, for a feature map."""
        dtype, X = _inputs.float_type(X), _inputs.as_rows(X, "X")
        _inputs.check_finite(X, "X")
        _inputs.check_rounding(X, "X", dtype, lengths=self._lengths())
        rows = _inputs.points_to_device(X, dtype, "X")
        k: Any = prepare(self, rows, dtype)
        check_cast(k, X, "X", dtype)
        return k, k._embed(rows)

    def _values_per_pair(self, B: Tree) -> int:
        return 2

    def _bind(self, X: Tree, dtype: np.dtype) -> Self:
        features = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(X))
        for name in self._positive:
            shape = getattr(self, name).shape
            if shape not in ((), (features,)):
                raise ValueError(
                    f"{type(self).__name__}.{name} has shape {shape} but the points have shape "
                    f"{_inputs.shapes(X)}. It must be one number or ({features},)."
                )
        return self


def flatten_rows(X: Tree, dtype: Any) -> jax.Array:
    columns = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in jax.tree.leaves(X)]
    return jnp.concatenate([column.astype(dtype) for column in columns], axis=1)


def by_feature(parameter: jax.Array, A: jax.Array) -> jax.Array:
    return jnp.broadcast_to(parameter, A.shape[-1:])


def inverse_size(like: jax.Array, sizes: jax.Array) -> jax.Array:
    """A γ shaped as `like` for which Σ γⱼ sizesⱼ is 1. Features of size zero count as of size one."""
    sizes = sizes * len(sizes) if like.ndim else sizes.sum()
    return 1 / jnp.where(sizes > 0, sizes, 1)
