"""What a solver provides."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax

from jaxkern._info import FitError, Info
from jaxkern._kernels.base import Kernel
from jaxkern._linalg.systems import KernelSystem
from jaxkern._problem import Problem
from jaxkern._pytree import Pytree, Tree
from jaxkern._solvers.spans import Span


class Posterior(Pytree):
    """What a fit keeps in order to give variances."""

    def explained(self, kernel: Kernel, Z: Tree, full: bool) -> jax.Array:
        """Prior less posterior covariance at embedded rows Z, or its diagonal."""
        raise NotImplementedError

    def leave_one_out(self, problem: Problem, fitted: "Fitted") -> tuple[jax.Array, jax.Array]:
        """At each row that counts, the error and the variance of the model fitted without it."""
        raise NotImplementedError

    def essentials(self) -> dict[str, jax.Array]:
        """What a saved file holds, in a form that suits any device. `Solver._restore` makes the rest."""
        raise NotImplementedError


class Fitted(NamedTuple):
    centers: Tree
    alpha: jax.Array  # (centers, t)
    offsets: jax.Array  # (t,)
    posterior: Posterior | None
    info: Info


class Solver(Pytree):
    """Solves weighted least squares in a kernel's function space. Problems arrive masked."""

    def _bind(self, problem: Problem) -> Self:
        """The solver checked against a problem's shapes, and in its float type."""
        return self

    def _settled(self, problem: Problem) -> Self:
        """The solver with its choices made, so that they do not jump while the kernel is tuned."""
        return self

    def _runs_in_python(self, problem: Problem) -> bool:
        """Whether an eager fit should compile each step apart, to show progress between them."""
        return False

    def _explain(self, info: Info) -> FitError | None:
        """The error for a failure that is known to be the solver's own."""
        return None

    def _relaxed(self, info: Info) -> list[tuple[Self, str]]:
        """The solver without an option that may have made it fail, and what to say if that one succeeds."""
        return []

    def _guess(self, Y: jax.Array) -> jax.Array | None:
        """The user's guess at α, shaped as Y."""
        return None

    def _with_options(
        self, attempt: Callable[[Problem, "Solver"], tuple[Tree, Info]], problem: Problem
    ) -> tuple[Tree, Info]:
        """A loss's `attempt`, under the options that change the problem itself."""
        return attempt(problem, self)

    def _span(self, problem: Problem, hold: bool = True) -> Span:
        """Where other losses search. `hold` allows keeping K, for those that multiply by it often."""
        raise NotImplementedError

    def _preconditioners(self, rows: int, classes: int) -> list[tuple[Callable[[KernelSystem], Any], int]]:
        """For a `RowSpan`: things with a `solve`, cheapest first, and how many steps each deserves."""
        raise NotImplementedError

    def _ridge(self, problem: Problem) -> Fitted:
        raise NotImplementedError

    def _log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        raise NotImplementedError

    def _restore(self, essentials: dict[str, jax.Array], problem: Problem | None, model: Any) -> Posterior:
        """The posterior of a loaded model."""
        raise NotImplementedError
