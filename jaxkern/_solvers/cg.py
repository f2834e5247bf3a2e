"""The matrix-free, exact solver."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxkern import _inputs
from jaxkern._info import RESIDUAL_LIMIT, FitError, Info
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.iterative import IterativeInverse, default_aim
from jaxkern._linalg.lanczos import estimate_log_density
from jaxkern._linalg.low_rank import LowRank, low_rank
from jaxkern._linalg.symmetric import MatrixFreeSystem
from jaxkern._linalg.systems import KernelSystem
from jaxkern._placement import beside, total_bytes
from jaxkern._problem import Problem
from jaxkern._pytree import Tree, static
from jaxkern._solvers.base import Fitted, Solver
from jaxkern._solvers.exact import ExactPosterior, exact_ridge, likelihood_constant, scaled_equations
from jaxkern._solvers.spans import RowSpan, Span

_LONG_RUN_ROWS = 8192


class CG(Solver):
    """Exact, by preconditioned conjugate gradients: n²/2 kernel values a step, and n·rank values of memory.

    Args:
        tol: the `info.residual` to reach, under any loss. By default it aims for 1e-4 in float32 and 1e-8 in float64,
            and accepts 1e-3 and 1e-6 if rounding stops it.
        max_steps: of one solve. Past this, a squared loss's fit is not `ok`.
        rank: of the preconditioner; by default an eighth of the rows, at most 2,048.
        mesh: devices among which to share the rows.
        start: an earlier model, or its α, to start from. It may have fewer rows.
        probes: random vectors for the likelihood's estimate.
        key: for the preconditioner and the probes.
        progress: show a bar, for the squared loss; by default only on long interactive runs.

    >>> x = np.linspace(0.0, 6.0, 500)
    >>> model = jk.fit(jk.RBF(), x, np.sin(x), lam=0.01, solver=jk.CG(tol=1e-3))
    >>> bool(model.info.residual <= 1e-3)
    True
    """

    tol: float | None = static()
    max_steps: int = static()
    rank: int | None = static()
    probes: int = static()
    _devices: Devices = static()
    _progress: bool | None = static()
    _start: jax.Array | None
    _key: jax.Array | None

    def __init__(
        self,
        tol: float | None = None,
        max_steps: int = 1000,
        rank: int | None = None,
        mesh: Mesh | None = None,
        *,
        start: Any = None,
        probes: int = 64,
        key: jax.Array | None = None,
        progress: bool | None = None,
    ) -> None:
        if tol is not None and not 0 < tol < 1:
            raise ValueError(f"tol is a relative residual, and must lie between 0 and 1, not at {tol!r}.")
        self._set(
            tol=tol and float(tol),
            max_steps=_inputs.as_count(max_steps, "max_steps"),
            rank=None if rank is None else _inputs.as_count(rank, "rank", least=0),
            probes=_inputs.as_count(probes, "probes", least=2),
            _devices=Devices(mesh),
            _progress=progress,
            _start=None if start is None else _first_guess(start),
            _key=key,
        )

    @property
    def mesh(self) -> Mesh | None:
        return self._devices.mesh

    def _bind(self, problem: Problem) -> Self:
        if self._start is not None and len(self._start) > problem.size:
            raise ValueError(f"start has shape {self._start.shape} but y has shape {problem.y.shape}.")
        return beside(self, problem.X)

    def _runs_in_python(self, problem: Problem) -> bool:
        return problem.size >= _LONG_RUN_ROWS if self._progress is None else self._progress

    def _system(self, system: KernelSystem) -> KernelSystem:
        return MatrixFreeSystem.on(self._devices, system)

    def _tolerances(self, dtype: Any) -> tuple[float, float]:
        if self.tol:
            return self.tol, self.tol
        return default_aim(dtype), min(RESIDUAL_LIMIT, 100 * default_aim(dtype))

    def _keys(self) -> jax.Array:
        return jax.random.split(jax.random.key(0) if self._key is None else self._key)

    def _rank_for(self, system: KernelSystem) -> int:
        if self.rank is not None:
            return max(self.rank, 1)
        affordable = self._devices.count * total_bytes(system) / (8 * system.shift.nbytes)
        return int(max(32, min(system.size // 8, 2048, affordable)))

    def _invert(self, system: KernelSystem, trend: bool, start: jax.Array | None = None) -> IterativeInverse:
        preconditioner = low_rank(system, self._rank_for(system), self._keys()[0], self._devices)
        aim, limit = self._tolerances(system.shift.dtype)
        return IterativeInverse(preconditioner, start, aim, limit, self.max_steps, trend, self._progress)

    def _fitted_start(self, Y: jax.Array, trend: bool) -> jax.Array:
        assert self._start is not None
        if self._start.shape[1] - Y.shape[1] not in (0, 1):
            raise ValueError(f"start has shape {self._start.shape} but α has shape {Y.shape}.")
        columns = Y.shape[1] + trend
        guess = jnp.nan_to_num(
            jax.lax.stop_gradient(self._start[:, :columns]).astype(Y.dtype), posinf=0, neginf=0
        )
        return jnp.pad(guess, ((0, len(Y) - len(guess)), (0, columns - guess.shape[1])))

    def _guess(self, Y: jax.Array) -> jax.Array | None:
        return None if self._start is None else self._fitted_start(Y, False)

    def _with_options(
        self, attempt: Callable[[Problem, Solver], tuple[Tree, Info]], problem: Problem
    ) -> tuple[Tree, Info]:
        if self._progress:
            warnings.warn("progress=True shows a bar for the squared loss only.", stacklevel=2)
        return attempt(problem, self)

    def _ridge(self, problem: Problem) -> Fitted:
        def invert(system: Any) -> IterativeInverse:
            if self._start is None:
                return self._invert(system, problem.intercept)
            guess = self._fitted_start(problem.Y, problem.intercept) / system.scale[:, None]
            return self._invert(system, problem.intercept, jnp.where(jnp.isfinite(guess), guess, 0))

        return exact_ridge(problem, invert, self._tolerances(problem.y.dtype)[1], self._system)

    def _log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        system, Y, trend, _ = scaled_equations(problem)
        system = self._system(system)
        inverse = self._invert(system, problem.intercept)
        found = estimate_log_density(system, inverse, Y, trend, self._keys()[1], self.probes)
        info = Info.of(found.residual, inverse.limit, found.steps)._replace(
            standard_error=found.standard_error
        )
        return found.value + likelihood_constant(problem), info

    def _restore(self, essentials: dict[str, jax.Array], problem: Any, model: Any) -> ExactPosterior:
        system = self._system(scaled_equations(problem)[0])
        return ExactPosterior(
            system, self._invert(system, problem.intercept), essentials["solved"], problem.intercept
        )

    def _span(self, problem: Problem, hold: bool = True) -> Span:
        system = KernelSystem.of(problem.kernel, problem.X, jnp.ones_like(problem.weights), problem.lam)
        return RowSpan.of(problem, self._system(system), None, self)

    def _preconditioners(self, rows: int, classes: int) -> list[tuple[Callable[[KernelSystem], Any], int]]:
        def build(system: KernelSystem) -> LowRank:
            return low_rank(system, -(-self._rank_for(system) // classes), self._keys()[0], self._devices)

        return [(build, self.max_steps)]

    def _relaxed(self, info: Info) -> list[tuple[Self, str]]:
        reached = f"a relative residual of {float(info.residual):.2g}"
        steps = f"CG stopped after {self.max_steps} steps, and the fit has {reached}. Raise max_steps, rank or lam."
        tol = f"tol={self.tol or 0:g} is below what {info.residual.dtype} reaches here: {reached}. Raise tol."
        patient = self._replace(max_steps=max(1000, 2 * self.max_steps), _progress=False)
        tight = self.tol and self.tol < min(RESIDUAL_LIMIT, 100 * default_aim(info.residual.dtype))
        return [(patient, steps)] + [(patient._replace(tol=None), tol)] * bool(tight)

    def _explain(self, info: Info) -> FitError | None:
        """For the squared loss, whose steps are CG's own."""
        return FitError(self._relaxed(info)[0][1]) if info.steps >= self.max_steps else None


def _first_guess(start: Any) -> jax.Array:
    """α as columns. A model with an intercept also has the solution for that, which a bare α lacks."""
    posterior = getattr(start, "_posterior", None)
    if isinstance(posterior, ExactPosterior):
        return posterior.system.scale[:, None] * posterior.solved
    alpha = jnp.asarray(_inputs.as_array(getattr(start, "alpha", start), "start"))
    if alpha.ndim not in (1, 2):
        raise ValueError(f"start must be a model or its alpha, but has shape {alpha.shape}.")
    return alpha.reshape(len(alpha), -1)
