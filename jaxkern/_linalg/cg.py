"""Preconditioned conjugate gradients, on all columns at once."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._base.info import RESIDUAL_LIMIT
from jaxkern._base.pytree import Tree, static
from jaxkern._linalg.implicit import Inverse, Solution, inner, relative_residual
from jaxkern._linalg.routes import Operator
from jaxkern._linalg.systems import System
from jaxkern._linalg.trend import remove_trend

# A loop takes `lax.while_loop`'s arguments, and then a function of the state that gives the residual, or None.
Loop = Callable[
    [Callable[[Tree], jax.Array], Callable[[Tree], Tree], Tree, Callable[[Tree], jax.Array] | None], Tree
]
# For a long eager fit, the shell sets a loop that runs in Python, so that Ctrl-C and a progress bar work.
loop_driver: ContextVar[Loop] = ContextVar(
    "loop_driver", default=lambda going, step, state, _: lax.while_loop(going, step, state)
)


@contextlib.contextmanager
def iterating_by(loop: Loop) -> Iterator[None]:
    """Makes conjugate gradients use `loop` in place of `lax.while_loop`, within a `with` block."""
    token = loop_driver.set(loop)
    try:
        yield
    finally:
        loop_driver.reset(token)


class Coefficients(NamedTuple):
    """CG's α and β for each step and column. They define the tridiagonal Lanczos matrix."""

    lengths: jax.Array  # zero once a column has converged
    ratios: jax.Array


class _Iterate(NamedTuple):
    X: jax.Array
    residual: jax.Array
    direction: jax.Array
    rz: jax.Array
    steps: jax.Array
    active: jax.Array
    coefficients: Coefficients


def column_sizes(B: jax.Array) -> jax.Array:
    """Returns the columns' norms as a row, computed without overflow. A column of zeros gets one."""
    largest = jnp.max(jnp.abs(B), axis=0, keepdims=True)
    return jnp.where(largest == 0, 1, largest * jnp.linalg.norm(B / largest, axis=0, keepdims=True))


def conjugate_gradients(
    times: Operator,
    precondition: Operator,
    B: jax.Array,
    tol: jax.Array | float,
    max_steps: jax.Array | int,
    record: int = 0,
    balance: jax.Array | int = 1,
) -> tuple[Solution, Coefficients]:
    """Runs CG once from zero, to a relative residual of `tol`, and keeps the first `record` steps' coefficients.

    This is algorithm 9.1 of Saad's Iterative Methods for Sparse Linear Systems, in which z is the preconditioned
    residual. The residual is that of the recurrence, which rounding makes too small.
    """
    sizes = column_sizes(balance * B)

    def step(old: _Iterate) -> _Iterate:
        z = precondition(old.residual)
        rz = inner(old.residual, z)
        beta = jnp.where(old.active & (old.steps > 0), rz / old.rz, 0)
        direction = z + beta[None] * old.direction
        Ap = times(direction)
        curvature = inner(direction, Ap)
        moving = old.active & (curvature > 0) & (rz > 0)
        alpha = jnp.where(moving, rz / curvature, 0)
        residual = old.residual - alpha[None] * Ap
        coefficients = old.coefficients
        if record:
            coefficients = Coefficients(
                *(a.at[old.steps].set(b) for a, b in zip(coefficients, (alpha, beta), strict=True))
            )
        active = moving & (norms(residual) > tol)
        return _Iterate(
            old.X + alpha[None] * direction, residual, direction, rz, old.steps + 1, active, coefficients
        )

    def norms(residual: jax.Array) -> jax.Array:
        return jnp.linalg.norm(balance * residual, axis=0)

    zeros, blank = jnp.zeros_like(B), jnp.zeros((record, B.shape[1]), B.dtype)
    start = _Iterate(
        zeros, B / sizes, zeros, zeros[0], jnp.int32(0), norms(B / sizes) > tol, Coefficients(blank, blank)
    )
    end = loop_driver.get()(
        lambda state: state.active.any() & (state.steps < max_steps),
        step,
        start,
        lambda state: norms(state.residual).max(),
    )
    return Solution(end.X * sizes, end.residual * sizes, end.steps), end.coefficients


def restarted(
    times: Operator,
    precondition: Operator,
    start: Solution,
    allowed: Callable[[jax.Array], jax.Array],
    max_steps: int,
    record: int = 0,
    balance: jax.Array | int = 1,
) -> tuple[Solution, Coefficients]:
    """Restarts CG until the true residual's norms are at most `allowed(X)`, or a run fails to halve the excess.

    Norms are taken with rows scaled by `balance`. The coefficients are those of the first run.
    """
    State = tuple[Solution, Coefficients, jax.Array]

    def excess(solution: Solution) -> jax.Array:
        ratios = column_sizes(balance * solution.residual)[0] / allowed(solution.X)
        return jnp.where(jnp.all(solution.residual == 0, axis=0), 0, ratios)

    def run(state: State) -> State:
        old, kept, _ = state
        before = excess(old)
        tol = jnp.where(before > 1, 0.9 / before, 2)
        change, found = conjugate_gradients(
            times, precondition, old.residual, tol, max_steps - old.steps, record, balance
        )
        X = old.X + change.X
        new = Solution(X, start.residual - times(X - start.X), old.steps + change.steps)
        after = excess(new)
        improving = jnp.any((after > 1) & ((after < before / 2) | (old.steps == 0))) & (change.steps > 0)
        kept = jax.tree.map(lambda a, b: jnp.where(old.steps == 0, a, b), found, kept)
        return new, kept, improving & (new.steps < max_steps)

    blank = jnp.zeros((record, start.X.shape[1]), start.X.dtype)
    first = start, Coefficients(blank, blank), jnp.any(excess(start) > 1)
    return loop_driver.get()(lambda state: state[2], run, first, None)[:2]


class Preconditioning(Protocol):
    """A matrix P near the system's. Only an estimate of the likelihood needs the last two methods."""

    def solve(self, V: jax.Array, /) -> jax.Array: ...
    def log_determinant(self) -> jax.Array: ...
    def draw(self, key: jax.Array, count: int) -> jax.Array: ...


class IterativeInverse(Inverse):
    """Applies A⁻¹ by restarted conjugate gradients."""

    preconditioner: Preconditioning
    start: jax.Array | None  # a guess for `solve`
    aim: float = static()  # the relative residual to work towards
    limit: float = static()  # the relative residual to accept, if rounding stops progress
    max_steps: int = static()
    terms: int = static()  # how many of the last columns given to `solve` are the trend's

    def run(
        self, system: System, B: jax.Array, allowed: Callable[[jax.Array], jax.Array], record: int = 0
    ) -> tuple[Solution, Coefficients]:
        system, start = system.for_many_products(B), Solution(jnp.zeros_like(B), B, jnp.int32(0))
        if self.start is not None:
            # The best multiple of the guess is never worse than no guess.
            image = system.times(self.start)
            curvature = inner(self.start, image)
            multiple = jnp.where(curvature > 0, inner(self.start, B) / curvature, 0)[None]
            start = start._replace(X=multiple * self.start, residual=B - multiple * image)
        return restarted(
            system.times, self.preconditioner.solve, start, allowed, self.max_steps, record, system.balance()
        )

    def allowed(self, balance: jax.Array, B: jax.Array, X: jax.Array) -> jax.Array:
        """Returns the residual norm that each column may have.

        The final residual is the targets' less the offsets times the trend's, and that sum must stay within the aim.
        """
        sizes, targets = self.aim * column_sizes(balance * B)[0], B.shape[1] - self.terms
        if not self.terms:
            return sizes
        offsets = remove_trend(X, B[:, :targets], B[:, targets:])[2]
        of_terms = jnp.min(sizes[None, :targets] / jnp.abs(offsets), axis=1) / self.terms
        return sizes.at[targets:].set(jnp.fmin(sizes[targets:], of_terms)) / 2

    def solve(self, system: System, B: jax.Array) -> Solution:
        return self.run(system, B, partial(self.allowed, system.balance(), B))[0]

    def _checked(self, system: System, B: jax.Array) -> Solution:
        """Solves, and gives NaN on failure, since no `Info` reports on these solves."""
        solution = self._replace(start=None, terms=0).solve(system, B)
        failed = relative_residual(solution.residual, B, system.balance()) > self.limit
        return solution._replace(X=jnp.where(failed, jnp.nan, solution.X))

    def apply(self, system: System, B: jax.Array) -> jax.Array:
        return self._checked(system, B).X

    def resolves(self, system: System) -> jax.Array:
        """CG's only test is to stop where the curvature is not positive, which leaves a large residual."""
        return jnp.array(True)

    def quadratic(self, system: System, B: jax.Array, full: bool) -> jax.Array:
        # A variance is a small difference of such terms, so solve tightly. The error is second order in the residual.
        X, residual, _ = self._replace(aim=min(self.aim, default_aim(B.dtype)))._checked(system, B)
        return inner(B, X, full) + inner(X, residual, full)


def default_aim(dtype: DTypeLike) -> float:
    """Returns the relative residual that iterations work towards, which is about the root of the float type's ε."""
    return 1e-4 if dtype == jnp.float32 else 1e-8


def default_limit(dtype: DTypeLike) -> float:
    """Returns the relative residual that iterations accept if rounding stops their progress."""
    return RESIDUAL_LIMIT if dtype == jnp.float32 else 1e-6
