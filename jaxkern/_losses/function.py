"""A loss from a user's function."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

from jaxkern._base.types import Scalar
from jaxkern._base.user_code import UserCode, one_number
from jaxkern._losses.base import ONE_NUMBER, Loss
from jaxkern._solvers.problem import Problem


class FunctionLoss(Loss):
    _code: UserCode

    def evaluate(self, y: jax.Array, f: jax.Array) -> jax.Array:
        return self._code.fn(y, f)

    @property
    def _is_users(self) -> bool:
        return True

    def _bind(self, problem: Problem) -> Self:
        number = jax.ShapeDtypeStruct((), problem.y.dtype)
        return self._replace(_code=self._code.bind(one_number(number.dtype, ONE_NUMBER), number, number)[0])

    def _values(self, Y: jax.Array, F: jax.Array) -> jax.Array:
        return jnp.vectorize(self._code.__call__)(Y, F)

    def __repr__(self) -> str:
        return f"loss({self._code!r})"


def loss(fn: Callable[[jax.Array, jax.Array], Scalar]) -> Loss:
    """Make a loss from a function. For parameters or a likelihood, subclass `Loss` instead.

    Args:
        fn: `fn(y, f)` gives one number for two, in JAX operations. It must be convex in f, with a continuous
            derivative. Gradients reach the values that it closes over.

    Returns:
        The loss, for `fit` and `tune` with any solver.

    Raises:
        TypeError: if `fn` cannot be called.

    >>> soft = jk.loss(lambda y, f: jnp.sqrt(1 + (y - f) ** 2))
    >>> bool(jk.fit(jk.RBF(), [0.0, 1.0], [1.0, 50.0], loss=soft).info.ok)
    True
    """
    return FunctionLoss(UserCode.of(fn))
