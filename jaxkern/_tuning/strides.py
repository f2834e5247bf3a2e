"""How far a unit move takes each of a mean's parameters."""

import jax
import jax.numpy as jnp

from jaxkern._base.pytree import Tree, is_float, take
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.guess import spread_rows
from jaxkern._kernels.observed import has_mean
from jaxkern._solvers.problem import Problem

_FEW = 8


def strides_of_mean(problem: Problem, variance: jax.Array) -> Kernel:
    """Shaped as the kernel: 1, but for the mean's arrays about the move that shifts it by the targets' spread."""
    k: Tree = problem.kernel
    ones = jax.tree.map(jnp.ones_like, k)
    if not has_mean(k):
        return ones

    def at(mean: Tree, row: Tree) -> jax.Array:
        return k._replace(_mean=mean)._known(row).sum()

    rows = take(problem.X, spread_rows(problem.share)[:, None])
    gradients = jax.vmap(jax.grad(at, allow_int=True), (None, 0))(k._mean, rows)

    def stride(one: jax.Array, gradient: jax.Array) -> jax.Array:
        if not is_float(one):
            return one
        # In a large array, such as a network's, an entry may have next to no effect now and much later.
        squares = (
            jnp.mean(gradient**2, axis=0) if one.size <= _FEW else jnp.sum(gradient**2) / len(gradient) * one
        )
        return jnp.where(squares > 0, jnp.sqrt(variance) / jnp.sqrt(squares), 1)

    return ones._replace(_mean=jax.tree.map(stride, ones._mean, gradients))
