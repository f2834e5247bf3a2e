"""Linear solves and roots, differentiated through their equations, to any order and in both modes.

An `Inverse` does the numerical work and carries no derivative. `DirectInverse` is the one that uses a factor.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxkern._base.derivatives import push_forward, scan_safe_custom_jvp, zero_tangents
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree
from jaxkern._linalg.systems import System


class Solution(NamedTuple):
    X: jax.Array
    residual: jax.Array  # B − A X
    steps: jax.Array


class Inverse(Pytree):
    """A solver's prepared means of applying A⁻¹. It holds no derivatives, so it may work in any way.

    A subclass must define `apply` and `resolves`. The other methods follow from `apply`, unless it knows a better way.
    """

    def apply(self, system: System, B: jax.Array) -> jax.Array:
        """Returns A⁻¹B."""
        raise NotImplementedError

    def solve(self, system: System, B: jax.Array) -> Solution:
        """Returns A⁻¹B with its residual, by which a fit is judged."""
        X = self.apply(system, B)
        return Solution(X, B - system.times(X), jnp.int32(1))

    def quadratic(self, system: System, B: jax.Array, full: bool) -> jax.Array:
        """Returns Bᵀ A⁻¹ B if `full`, and otherwise its diagonal."""
        return inner(B, self.apply(system, B), full)

    def resolves(self, system: System) -> jax.Array:
        """Whether all of the system's eigenvalues are positive and above rounding, which no residual shows."""
        raise NotImplementedError


def inner(U: jax.Array, V: jax.Array, full: bool = False) -> jax.Array:
    """Returns Uᵀ V if `full`, and otherwise its diagonal."""
    return matmul(U.T, V) if full else jnp.sum(U * V, axis=0)


def relative_residual(residual: jax.Array, B: jax.Array, balance: jax.Array | int = 1) -> jax.Array:
    """Returns ‖residual‖ / ‖B‖ in the worst column, with rows scaled by `balance`. NaN becomes infinity."""
    residual, B = lax.stop_gradient((balance * residual, balance * B))
    largest = jnp.max(jnp.abs(B), axis=0, keepdims=True)
    unit = jnp.where(largest > 0, largest, 1)
    squares = jnp.sum((residual / unit) ** 2, axis=0) / jnp.maximum(jnp.sum((B / unit) ** 2, axis=0), 1)
    return jnp.sqrt(jnp.max(jnp.where(jnp.isnan(squares), jnp.inf, squares)))


def apply_inverse(system: System, inverse: Inverse, B: jax.Array) -> jax.Array:
    """Returns A⁻¹B, differentiable in the system and in B."""
    frozen = lax.stop_gradient(system)
    return lax.custom_linear_solve(system.times, B, lambda _, rhs: inverse.apply(frozen, rhs), symmetric=True)


def solve(system: System, inverse: Inverse, B: jax.Array) -> Solution:
    """Returns A⁻¹B with its residual. Only the solution has a derivative."""
    return attach(system, inverse, B, inverse.solve(*lax.stop_gradient((system, B))))


@scan_safe_custom_jvp
def attach(system: System, inverse: Inverse, B: jax.Array, solution: Solution) -> Solution:
    """Gives a solution, found outside differentiation, the derivative dX = A⁻¹ (dB − dA X)."""
    return solution


@partial(attach.defjvp, symbolic_zeros=True)
def _attach_jvp(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
    system, inverse, B, _ = primals
    solution = attach(*primals)
    change = push_forward(lambda A, _, B: B - A.times(solution.X), primals[:3], tangents[:3])
    return solution, zero_tangents(solution)._replace(X=apply_inverse(system, inverse, change))


@partial(scan_safe_custom_jvp, nondiff_argnums=(3,))
def quadratic(system: System, inverse: Inverse, B: jax.Array, full: bool) -> jax.Array:
    return inverse.quadratic(system, B, full)


@partial(quadratic.defjvp, symbolic_zeros=True)
def _quadratic_jvp(full: bool, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    X = apply_inverse(*primals)

    def stationary_form(A: System, _: Inverse, B: jax.Array) -> jax.Array:
        return inner(X, B, full) + inner(B, X, full) - inner(X, A.times(X), full)

    return quadratic(*primals, full), push_forward(stationary_form, primals, tangents)


@partial(scan_safe_custom_jvp, nondiff_argnums=(0, 1))
def implicit_root(conditions: Callable, inverse_jacobian: Callable, root: Tree, inputs: Tree) -> Tree:
    """Returns `root`, a zero of `conditions(root, inputs)`, with its derivatives by the implicit function theorem.

    `inverse_jacobian(root, inputs)` gives a linear function, and is never differentiated.
    """
    return root


@partial(implicit_root.defjvp, symbolic_zeros=True)
def _implicit_root_jvp(
    conditions: Callable, inverse_jacobian: Callable, primals: tuple, tangents: tuple
) -> Tree:
    root, inputs = implicit_root(conditions, inverse_jacobian, *primals), primals[1]
    change = push_forward(partial(conditions, root), (inputs,), tangents[1:])
    invert = inverse_jacobian(*lax.stop_gradient((root, inputs)))
    # The leaves are joined in one vector, since JAX cannot transpose a solve whose right-hand side has a constant leaf.
    rhs, unravel = ravel_pytree(change)

    def jacobian(v: jax.Array) -> jax.Array:
        return ravel_pytree(jax.jvp(lambda root: conditions(root, inputs), (root,), (unravel(v),))[1])[0]

    def inverse(v: jax.Array) -> jax.Array:
        return ravel_pytree(invert(unravel(v)))[0]

    transposed = lambda _, v: jax.linear_transpose(inverse, v)(v)[0]  # noqa: E731
    return root, unravel(lax.custom_linear_solve(jacobian, -rhs, lambda _, v: inverse(v), transposed))


# The inverse by a Cholesky factor, with iterative refinement.

# Refinement ends at this relative residual, which is about a third of the `RESIDUAL_LIMIT` that a fit must meet.
_REFINE_ABOVE = 3e-4
# Each refinement costs a product with K, so this trades time against refusing a fit that converges slowly.
_MOST_REFINEMENTS = 3
# Up to this size, an accelerator always refines once. One small solve is judged cheaper than a wait for the host.
_SMALL_ROWS = 512
# This limits the relative rounding error of a squared pivot. Past it, repeated rows leave the residual small, while α
# and the gradients in single rows are wrong. A lower limit would refuse more fits whose predictions are right.
PIVOT_ROUNDING_LIMIT = 1 / 30

# The best solution so far, its relative residual, and whether to go on.
_Refining = tuple[Solution, jax.Array, jax.Array]


class Triangular(Protocol):
    """A Cholesky factor L, in any layout."""

    @property
    def pivots(self) -> jax.Array: ...
    def whiten(self, B: jax.Array) -> jax.Array: ...
    def solve(self, B: jax.Array) -> jax.Array: ...


class DirectInverse(Inverse):
    factor: Triangular

    def solve(self, system: System, B: jax.Array) -> Solution:
        return self.refined(B, lambda X: B - system.times(X))

    def refined(self, B: jax.Array, residual: Callable[[jax.Array], jax.Array]) -> Solution:
        """Solves, then refines while the residual is large and still shrinking. `steps` counts the solves."""

        def step(state: _Refining) -> _Refining:
            old, before, _ = state
            X = old.X + self.factor.solve(old.residual)
            new = Solution(X, residual(X), old.steps + 1)
            after = relative_residual(new.residual, B)
            better = (after < before) | (old.steps == 0)
            best, least = jax.tree.map(lambda a, b: jnp.where(better, a, b), (new, after), (old, before))
            return (
                best,
                least,
                (after > _REFINE_ABOVE) & (after < 0.8 * before) & (new.steps <= _MOST_REFINEMENTS),
            )

        start = Solution(jnp.zeros_like(B), B, jnp.int32(0)), jnp.ones((), B.dtype), jnp.array(True)
        if plan().avoid_waits and len(B) <= _SMALL_ROWS:
            return step(step(start))[0]
        return lax.while_loop(lambda state: state[2], step, start)[0]

    def apply(self, system: System, B: jax.Array) -> jax.Array:
        return self.factor.solve(B)

    def quadratic(self, system: System, B: jax.Array, full: bool) -> jax.Array:
        white = self.factor.whiten(B)
        return inner(white, white, full)

    def resolves(self, system: System) -> jax.Array:
        return jnp.all(pivot_rounding(system, self.factor.pivots) <= PIVOT_ROUNDING_LIMIT)


def pivot_rounding(system: System, pivots: jax.Array) -> jax.Array:
    """Returns the relative error that rounding A leaves in each squared pivot."""
    return lax.stop_gradient(float(jnp.finfo(pivots.dtype).eps) * system.diagonal() / pivots**2)
