"""The functions among which a solver searches, prepared for many weighted least-squares solves."""

from collections.abc import Callable
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import Pytree, Tree, static
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.saddle import Pair


class Span(Pytree):
    """Coefficients are a pytree, linear in the function. Values have a row a point and a column a class."""

    centers: Tree
    lam: jax.Array
    intercept: bool = static()
    tol: float | None = static()  # the user's, in place of a method's own tolerances
    guess: jax.Array | None  # the user's, at α

    def solve(self, curvature: Curvature, rhs: Tree, tol: jax.Array | float) -> tuple[Tree, jax.Array]:
        """Weighted least squares: the inverse of the Jacobian of `conditions`, and its relative residual."""
        raise NotImplementedError

    def inverse(self, curvature: Curvature, tol: float) -> Callable[[Tree], Tree]:
        """`solve` as a linear function that JAX can transpose. It gives NaN if it fails."""
        raise NotImplementedError

    def conditions(self, coefficients: Tree, slopes: jax.Array) -> Tree:
        """Zero at the optimum, given the weighted loss's derivatives."""
        raise NotImplementedError

    def constant(self, offsets: jax.Array) -> Tree:
        """Coefficients of the function that is `offsets` if there is an intercept, and else zero."""
        raise NotImplementedError

    def values(self, coefficients: Tree) -> jax.Array:
        raise NotImplementedError

    def inner(self, coefficients: Tree, other: Tree, other_values: jax.Array) -> jax.Array:
        """The function space's inner product."""
        raise NotImplementedError

    def expand(self, coefficients: Tree) -> Pair:
        """α and the intercept."""
        raise NotImplementedError

    def largest_kernel_value(self) -> jax.Array:
        raise NotImplementedError

    def longest_step(self, change: Tree, squared_norm: jax.Array) -> jax.Array | float:
        """The multiple of a Newton step past which its rounding would matter."""
        return jnp.inf

    def differentiable(self) -> Self:
        """Without what it holds for speed, which carries no derivative."""
        return self

    def resolves(self, coefficients: Tree, curvature: Curvature, margin: float = 1) -> jax.Array:
        """False if the optimum in this span may be far from exact arithmetic's. `margin` multiplies that estimate."""
        return jnp.array(True)

    def tolerances(self, aim: float, limit: float) -> tuple[float, float]:
        """What to work towards and what to accept, given a method's own choices."""
        return (self.tol, self.tol) if self.tol else (aim, limit)


class Solves(Protocol):
    def solve(self, V: jax.Array, /) -> jax.Array: ...


def by_class(invert: Callable[[jax.Array], Solves], weights: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """A preconditioner for each column, from that column's weights."""
    if weights.shape[1] == 1:
        return invert(weights[:, 0]).solve
    inverses = lax.map(invert, weights.T)
    return lambda V: jax.vmap(lambda inverse, v: inverse.solve(v[:, None])[:, 0], (0, 1), 1)(inverses, V)


def shaped_guess(guess: jax.Array, rows: int, targets: int, columns: int) -> jax.Array:
    """An earlier α as (rows, columns). It may have fewer rows, and one more column than there are targets."""
    if guess.shape[1] - targets not in (0, 1):
        raise ValueError(f"start has shape {guess.shape} but α has shape {(rows, targets)}.")
    guess = jnp.nan_to_num(lax.stop_gradient(guess[:, :columns]), posinf=0, neginf=0)
    return jnp.pad(guess, ((0, rows - len(guess)), (0, columns - guess.shape[1])))
