"""Isolates one term of a sum of kernels, as a kernel that takes the whole sum's embedded rows."""

import jax
import jax.numpy as jnp

from jaxkern._base.pytree import Tree
from jaxkern._host.points import bind_kernel
from jaxkern._kernels.base import Constant, Kernel, On, Product, Sum


class _Silent(Kernel, built_in=True):
    """The zero kernel, with another kernel's embedded rows and leaves. XLA drops the work of computing its values."""

    kernel: Kernel

    def _embed(self, X: Tree) -> Tree:
        return self.kernel._embed(X)

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return jnp.zeros_like(self.kernel._pair(a, b))

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return jnp.zeros_like(self.kernel._block(A, B))


@bind_kernel.register
def _(k: _Silent, X: Tree, dtype: Tree) -> "_Silent":
    return k._replace(kernel=bind_kernel(k.kernel, X, dtype))


def only_term(k: Kernel, name: str) -> Kernel:
    """Returns k with every term of its sums set to zero but the named one. Factors that multiply that term stay."""
    wanted = k.part(name)

    def contains_wanted(part: Kernel) -> bool:
        return any(inner is wanted for inner in part._walk())

    def visit(part: Kernel) -> Kernel:
        if part is wanted:
            return part
        if isinstance(part, On):
            return part._replace(kernel=visit(part.kernel))
        if isinstance(part, Sum | Product):
            own, other = ("left", "right") if contains_wanted(part.left) else ("right", "left")
            inner, rest = getattr(part, own), getattr(part, other)
            if isinstance(part, Sum):
                return part._replace(**{own: visit(inner), other: _Silent._assembled(kernel=rest)})
            if inner is not wanted or isinstance(rest, Constant):
                return part._replace(**{own: visit(inner)})
        raise ValueError(f"{name!r} is no term of a sum: it is inside {part!r}. Name that as a whole.")

    return visit(k)
