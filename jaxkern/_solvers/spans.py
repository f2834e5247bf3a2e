"""The functions among which a solver searches, prepared for many weighted least-squares solves."""

import functools
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, Tree, static, take
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.low_rank import low_rank
from jaxkern._linalg.saddle import Attempt, Pair, Saddle, transposable_solve
from jaxkern._linalg.sparse_factor import Graph, SparseFactor
from jaxkern._linalg.systems import KernelSystem, LeadingSystem, balance_of
from jaxkern._solvers.problem import Predictor, Problem


class Solves(Protocol):
    def solve(self, V: jax.Array, /) -> jax.Array: ...


class Span(Pytree):
    """The functions among which a solver searches. An exact solver uses `RowSpan`, and need not write one.

    Coefficients are a pytree that is linear in the function. Values have a row for each point and a column for each
    class. A subclass defines all six methods, and may register for the functions below.
    """

    centers: Tree
    lam: jax.Array
    intercept: bool = static()
    largest_kernel_value: jax.Array
    tol: float | None = static()  # the user's tolerance, which replaces a method's own
    guess: jax.Array | None  # the user's first guess at α

    def values(self, coefficients: Tree) -> jax.Array:
        """Returns the function's values at the rows, with the intercept."""
        raise NotImplementedError

    def inner(self, coefficients: Tree, other: Tree, other_values: jax.Array) -> jax.Array:
        """Returns the inner product of two functions in the kernel's function space."""
        raise NotImplementedError

    def constant(self, offsets: jax.Array) -> Tree:
        """Returns the coefficients of the constant function `offsets`, or of zero if there is no intercept."""
        raise NotImplementedError

    def expand(self, coefficients: Tree) -> Pair:
        """Returns α and the intercept."""
        raise NotImplementedError

    def conditions(self, coefficients: Tree, slopes: jax.Array) -> Tree:
        """Returns the optimality conditions, which are zero at the optimum, given the weighted loss's derivatives."""
        raise NotImplementedError

    def solve(self, curvature: Curvature, rhs: Tree, tol: jax.Array | float) -> tuple[Tree, jax.Array]:
        """Returns the inverse Jacobian of `conditions` times `rhs`, and the relative residual of that solve."""
        raise NotImplementedError


def hessian_times(span: Span, curvature: Curvature, coefficients: Tree) -> Tree:
    return span.conditions(coefficients, curvature.times(span.values(coefficients)))


@functools.singledispatch
def inverse_hessian(span: Span, curvature: Curvature, tol: float) -> Callable[[Tree], Tree]:
    """Returns `solve` as a linear function that JAX can transpose. That gives NaN if the solve fails."""
    return transposable_solve(
        partial(hessian_times, span, curvature), partial(span.solve, curvature, tol=tol)
    )


@functools.singledispatch
def as_dual(span: Span) -> "RowSpan | None":
    """Returns the span itself if its coefficients are the dual variables, one for each row, and else None."""
    return None


@functools.singledispatch
def span_predictor(span: Span, alpha: jax.Array) -> Predictor | None:
    """Returns the solver's own way to evaluate the function with this α, if it has one."""
    return None


@functools.singledispatch
def longest_step(span: Span, change: Tree, squared_norm: jax.Array) -> jax.Array | float:
    """Returns the multiple of a Newton step past which its rounding would matter."""
    return jnp.inf


@functools.singledispatch
def without_held_matrix(span: Span) -> Span:
    """Returns the span without the arrays that it caches for speed, which carry no derivative."""
    return span


@functools.singledispatch
def span_resolves(span: Span, coefficients: Tree, curvature: Curvature, margin: float = 1) -> jax.Array:
    """Returns False if rounding or jitter may have moved the optimum far. `margin` multiplies their estimate."""
    return jnp.array(True)


@functools.singledispatch
def span_tolerances(span: Span, aim: float, limit: float) -> tuple[float, float]:
    """Returns the error to aim for and the error to accept, given a method's defaults."""
    return (span.tol, span.tol) if span.tol else (aim, limit)


def by_class(invert: Callable[[jax.Array], Solves], weights: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns a preconditioner that treats each column by itself, with that column's weights."""
    if weights.shape[1] == 1:
        return invert(weights[:, 0]).solve
    inverses = lax.map(invert, weights.T)
    return lambda V: jax.vmap(lambda inverse, v: inverse.solve(v[:, None])[:, 0], (0, 1), 1)(inverses, V)


def shaped_guess(guess: jax.Array, rows: int, targets: int, columns: int) -> jax.Array:
    """Pads or cuts an earlier α to (rows, columns). It may have fewer rows, and a column for the intercept."""
    if guess.shape[1] - targets not in (0, 1):
        raise ValueError(f"start has shape {guess.shape} but α has shape {(rows, targets)}.")
    guess = jnp.nan_to_num(lax.stop_gradient(guess[:, :columns]), posinf=0, neginf=0)
    return jnp.pad(guess, ((0, rows - len(guess)), (0, columns - guess.shape[1])))


class Preconditioner(Pytree):
    """How to build a preconditioner, and the most steps of conjugate gradients to take with it."""

    max_steps: int = static()
    rank: int | None = static(default=None)  # None for a whole Cholesky factor
    devices: Devices = static(default=Devices())
    key: jax.Array | None = None

    def build(self, system: KernelSystem) -> Solves:
        if self.rank is None:
            return cholesky(system)
        return low_rank(system, self.rank, jax.random.key(0) if self.key is None else self.key, self.devices)


class SparsePreconditioner(Preconditioner):
    """Builds Vecchia's factor, with `rank` neighbours. Without a graph, it finds them among the unmasked rows."""

    graph: Graph | None = None

    @jax.jit
    def build(self, system: KernelSystem) -> SparseFactor:
        assert self.rank is not None
        system = lax.stop_gradient(system)
        # What rounding leaves of a small shift could make a local system indefinite.
        least = self.rank * float(jnp.finfo(system.shift.dtype).eps) * 10 * system.diagonal()
        system = system._replace(shift=jnp.maximum(system.shift, least))
        return SparseFactor.of(system, self.graph or Graph.of(system, self.rank))


class RowSpan(Span):
    """The span in which every row is a centre. The coefficients are α and the intercept b."""

    system: KernelSystem  # unweighted
    held: jax.Array | None  # K, if there is room for it. It carries no derivative
    preconditioners: list[Preconditioner]  # tried in turn, cheapest first
    balance: jax.Array  # scales the rows of a residual, to undo uneven weights
    has_cheap_solves: ClassVar[bool] = False  # whether a solve costs about as much as a product with K

    @classmethod
    def of(
        cls,
        problem: Problem,
        system: KernelSystem,
        preconditioners: list[Preconditioner],
        held: jax.Array | None = None,
    ) -> Self:
        variances = system.kernel._diagonal(system.rows)
        balance = balance_of(problem.weights, variances.mean(), problem.lam)
        return cls(
            problem.X,
            problem.lam,
            problem.intercept,
            variances.max(),
            None,
            None,
            system,
            held,
            preconditioners,
            balance,
        )

    def kernel_times(self, V: jax.Array) -> jax.Array:
        return self.system.kernel_times(V) if self.held is None else matmul(self.held, V)

    def among(self, chosen: jax.Array) -> tuple[jax.Array, Self]:
        """Returns an order of the rows, and the span in that order, which may skip the rows that are not chosen."""
        if self.held is not None:
            return jnp.arange(len(chosen)), self
        order, system = jnp.argsort(~chosen), self.system
        rows, count = take(system.rows, order), chosen.sum(dtype=jnp.int32)
        return order, self._replace(
            system=LeadingSystem(system.shift, system.kernel, rows, system.scale, count)
        )

    def constant(self, offsets: jax.Array) -> Pair:
        return jnp.zeros((self.system.size, len(offsets)), offsets.dtype), offsets * int(self.intercept)

    def values(self, coefficients: Pair) -> jax.Array:
        return self.kernel_times(coefficients[0]) + coefficients[1][None]

    def inner(self, coefficients: Pair, other: Pair, other_values: jax.Array) -> jax.Array:
        return jnp.sum(coefficients[0] * (other_values - other[1][None]))

    def conditions(self, coefficients: Pair, slopes: jax.Array) -> Pair:
        alpha, offsets = coefficients
        return self.lam * alpha + slopes, alpha.sum(axis=0) if self.intercept else offsets

    def saddle(
        self, curvature: Curvature, shift: jax.Array, rough_shift: jax.Array, balance: jax.Array | int = 1
    ) -> Saddle:
        """Returns a step's saddle-point system. Its preconditioners are built with `rough_shift` for `shift`."""

        def attempt(preconditioner: Preconditioner) -> Attempt:
            def for_weights(weights: jax.Array) -> Solves:
                shifts = jnp.full_like(weights, rough_shift)
                return preconditioner.build(self.system._replace(scale=jnp.sqrt(weights), shift=shifts))

            return Attempt(lambda: by_class(for_weights, curvature.diagonal()), preconditioner.max_steps)

        attempts = list(map(attempt, self.preconditioners))
        return Saddle(self.kernel_times, curvature, shift, self.intercept, attempts, balance)

    def solve(self, curvature: Curvature, rhs: Pair, tol: jax.Array | float) -> tuple[Pair, jax.Array]:
        reduced, rest = self._reduced(curvature, rhs)
        (beta, offsets), residual = self.saddle(curvature, self.lam, self.lam, self.balance).solve(
            reduced, tol
        )
        return (curvature.root(beta) + rest, offsets), residual

    def _reduced(self, curvature: Curvature, rhs: Pair) -> tuple[Pair, jax.Array]:
        """Returns the saddle-point system's right-hand side, and the part of δα that needs no solve.

        The equation is λ δα + S Sᵀ δf = q. For any split q = S η + rest, δα = S β + rest/λ with β from the saddle.
        Dividing by S is accurate for rows that have curvature, and dividing by λ for those that have none.
        """
        q, total = rhs
        sizes = self.system.kernel._diagonal(self.system.rows)[:, None]
        curved = curvature.scale**2 * sizes * self.system.size > self.lam
        eta = curvature.on_range(q * jnp.where(curved, 1 / curvature.scale, 0))
        rest = (jnp.where(curved, 0, q) if curvature.shares is None else q - curvature.root(eta)) / self.lam
        rhs = (
            eta - curvature.root_transposed(self.kernel_times(rest)),
            total - rest.sum(axis=0) * int(self.intercept),
        )
        return rhs, rest

    def expand(self, coefficients: Pair) -> Pair:
        return coefficients


@inverse_hessian.register
def _(span: RowSpan, curvature: Curvature, tol: float) -> Callable[[Pair], Pair]:
    saddle = span.saddle(curvature, span.lam, span.lam, span.balance)

    def apply(rhs: Pair) -> Pair:
        reduced, rest = span._reduced(curvature, rhs)
        beta, offsets = transposable_solve(saddle.times, lambda rhs: saddle.solve(rhs, tol))(reduced)
        return curvature.root(beta) + rest, offsets

    return apply


@as_dual.register
def _(span: RowSpan) -> RowSpan:
    return span


@longest_step.register
def _(span: RowSpan, change: Pair, squared_norm: jax.Array) -> jax.Array:
    """A step longer than 2 magnifies α's part in K's null space, whose rounding can swamp ‖f‖²."""
    rounding = float(jnp.finfo(span.lam.dtype).eps) * span.largest_kernel_value * jnp.sum(change[0] ** 2)
    return jnp.sqrt(jnp.fmax(squared_norm / rounding, 1))


@without_held_matrix.register
def _(span: RowSpan) -> RowSpan:
    return span._replace(held=None)
