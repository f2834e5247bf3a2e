"""The exact solver that needs only products with K: preconditioned conjugate gradients."""

from __future__ import annotations

from typing import Protocol, Self, cast

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxkern._base.info import Info
from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, static
from jaxkern._base.rows import ObservedRows, SparseRows
from jaxkern._base.types import ArrayLike
from jaxkern._host import reading
from jaxkern._host.placement import COPIES_OF_A_DRAW, beside, check_size, total_bytes
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.coordinates import scaled_features
from jaxkern._kernels.stationary import Laplacian, LearntMatern, Matern
from jaxkern._linalg.cg import IterativeInverse, Preconditioning, default_aim, default_limit
from jaxkern._linalg.curvature import CoupledSystem, Curvature
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.gaussian import estimate_log_density
from jaxkern._linalg.low_rank import low_rank
from jaxkern._linalg.sparse_factor import Graph
from jaxkern._linalg.systems import KernelSystem, MatrixFreeSystem, System
from jaxkern._solvers.base import (
    Fitted,
    Solver,
    Structure,
    as_tolerance,
    coupled_log_determinant,
    likelihood_constant,
    with_centers,
)
from jaxkern._solvers.exact import ExactPosterior, exact_ridge, scaled_equations, unweighted_system
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Preconditioner, RowSpan, SparsePreconditioner, shaped_guess

# The cap on the default rank trades fewer steps against a preconditioner that takes about 3 n · rank² operations and
# holds n · rank values.
_MAX_RANK = 2048
# The default `max_steps` trades finishing hard solves against the time that a hopeless one takes to fail.
DEFAULT_CG_STEPS = 1000
# K is held by default if that takes at most this share of the device's memory. The rest is left for the preconditioner
# and the user's program.
_HELD_SHARE = 1 / 8
# Past this many rows of at most this many features, a rough kernel's preconditioner is Vecchia's factor, with this many
# neighbours. `bench.maps` compares the two.
_LOW_RANK_ROWS, _FEW_FEATURES, _NEIGHBOURS = 4096, 4, 16


def _is_rough(k: Kernel) -> bool:
    """Whether its functions may lack a second derivative."""
    return isinstance(k, Laplacian | LearntMatern) or (isinstance(k, Matern) and k.nu <= 2)


class HasAlpha(Protocol):
    """An earlier model, whose α can start a solve."""

    @property
    def alpha(self) -> jax.Array: ...


class CG(Solver):
    """An exact solver, by preconditioned conjugate gradients.

    Each step takes n²/2 kernel values, and a solve holds at least n·rank values.

    Args:
        tol: the `info.residual` to reach, under any loss. By default it aims for 1e-4 in float32 and 1e-8 in float64,
            and accepts 1e-3 and 1e-6 if rounding stops it.
        max_steps: the most steps in one solve. A fit with the squared loss that needs more is not `ok`.
        rank: the rank of the preconditioner. By default it is an eighth of the rows, and at most 2,048. But a rough
            kernel on many rows of few features then gets `Vecchia`'s factor instead.
        mesh: devices among which to share the rows.
        start: an earlier model, or its α of shape (n,) or (n, t), to start from. It may have fewer rows.
        probes: how many random vectors estimate the likelihood.
        key: the random key for the preconditioner and the probes.
        progress: whether to show a bar, for the squared loss. By default, only long interactive runs do.
        hold: whether to keep half of K during a least-squares solve, and so compute it once. By default it is kept
            if that takes at most an eighth of the device's memory. It is never kept with a mesh.

    Raises:
        ValueError: for a `tol` outside (0, 1), or a count that is not a whole number.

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
    _hold: bool | None = static()
    _start: jax.Array | None
    _key: jax.Array | None
    _neighbours_if_smooth = 0  # a smooth kernel nearly has a low rank

    def __init__(
        self,
        tol: float | None = None,
        max_steps: int = DEFAULT_CG_STEPS,
        rank: int | None = None,
        mesh: Mesh | None = None,
        *,
        start: HasAlpha | ArrayLike | None = None,
        probes: int = 64,
        key: jax.Array | None = None,
        progress: bool | None = None,
        hold: bool | None = None,
    ) -> None:
        self._set(
            tol=as_tolerance(tol),
            max_steps=reading.as_count(max_steps, "max_steps"),
            rank=None if rank is None else reading.as_count(rank, "rank", least=0),
            probes=reading.as_count(probes, "probes", least=2),
            _devices=Devices(mesh),
            _progress=progress,
            _hold=reading.as_choice(hold, "hold"),
            _start=None if start is None else _first_guess(start),
            _key=key,
        )

    def solve(self, problem: Problem) -> Fitted:
        terms = problem.trend_terms

        def invert(system: Tree) -> IterativeInverse:
            if self._start is None:
                return self._invert(system, terms)
            rows, targets = problem.Y.shape
            guess = shaped_guess(self._start.astype(problem.y.dtype), rows, targets, targets + terms)
            guess /= system.scale[:, None]
            return self._invert(system, terms, jnp.where(jnp.isfinite(guess), guess, 0))

        return exact_ridge(problem, invert, self._tolerances(problem.y.dtype)[1], self._matrix_free)

    def span(self, problem: Problem, structure: Structure) -> RowSpan:
        system = self._matrix_free(unweighted_system(problem))
        rank = -(-self._rank_for(system) // structure.classes)
        preconditioner = Preconditioner(self.max_steps, rank, self._devices, self._keys()[0])
        if not structure.is_sparse and (neighbours := self._neighbours_for(system)):
            graph = Graph.of(system._replace(scale=jnp.sign(problem.weights)), neighbours)
            preconditioner = SparsePreconditioner(self.max_steps, neighbours, graph=graph)
        guess = None if self._start is None else self._start.astype(problem.y.dtype)
        return RowSpan.of(problem, system, [preconditioner])._replace(tol=self.tol, guess=guess)

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        system, Y, trend, _ = scaled_equations(problem)
        system = self._matrix_free(system)
        value, info = self._log_density(system, self._invert(system, problem.trend_terms), Y, trend)
        return value + likelihood_constant(problem), info

    def bind(self, problem: Problem) -> Self:
        if self._start is not None and len(self._start) > problem.size:
            raise ValueError(f"start has shape {self._start.shape} but y has shape {problem.y.shape}.")
        return beside(self, problem.X)

    def _matrix_free(self, system: KernelSystem) -> KernelSystem:
        fits = system.size * system.shift.nbytes / 2 <= _HELD_SHARE * total_bytes()
        hold = not self.mesh and (
            fits and system.size > plan().whole_rows if self._hold is None else self._hold
        )
        return MatrixFreeSystem.on(self._devices, system, hold)

    def _tolerances(self, dtype: DTypeLike) -> tuple[float, float]:
        return (self.tol, self.tol) if self.tol else (default_aim(dtype), default_limit(dtype))

    def _keys(self) -> jax.Array:
        return jax.random.split(jax.random.key(0) if self._key is None else self._key)

    def _rank_for(self, system: KernelSystem) -> int:
        if self.rank is not None:
            rank = max(min(self.rank, system.size), 1)
            needed = rank * system.size * system.shift.itemsize // self._devices.count
            check_size(f"rank={self.rank:,} on {system.size:,} rows", needed, None, "Lower rank.")
            return rank
        # The preconditioner may take an eighth of the memory.
        affordable = self._devices.count * total_bytes() / (8 * system.shift.nbytes)
        return int(max(32, min(system.size // 8, _MAX_RANK, affordable)))

    def _neighbours_for(self, system: KernelSystem) -> int:
        """Returns how many neighbours Vecchia's factor needs as a preconditioner, or 0 if a low-rank one is better."""
        if self.rank is not None or self.mesh or system.size <= _LOW_RANK_ROWS:
            return 0
        kinds = jax.tree.leaves(system.rows, is_leaf=lambda rows: isinstance(rows, SparseRows | ObservedRows))
        if any(isinstance(rows, SparseRows | ObservedRows) for rows in kinds):
            return 0
        features = jax.tree.leaves(jax.eval_shape(scaled_features, system.kernel, system.rows))
        if not 0 < sum(leaf.size for leaf in features) <= _FEW_FEATURES * system.size:
            return 0
        is_rough = any(map(_is_rough, system.kernel._walk()))
        return _NEIGHBOURS if is_rough else self._neighbours_if_smooth

    def _preconditioner(self, system: KernelSystem) -> Preconditioning:
        if neighbours := self._neighbours_for(system):
            return SparsePreconditioner(self.max_steps, neighbours).build(system)
        return low_rank(system, self._rank_for(system), self._keys()[0], self._devices)

    def _invert(self, system: KernelSystem, terms: int, start: jax.Array | None = None) -> IterativeInverse:
        aim, limit = self._tolerances(system.shift.dtype)
        return IterativeInverse(self._preconditioner(system), start, aim, limit, self.max_steps, terms)

    def _log_density(
        self, system: System, inverse: IterativeInverse, Y: jax.Array, trend: jax.Array | None
    ) -> tuple[jax.Array, Info]:
        needed = COPIES_OF_A_DRAW * self.probes * (system.size + self.max_steps) * Y.itemsize
        what = f"A likelihood of {system.size:,} rows with probes={self.probes:,} and max_steps={self.max_steps:,}"
        check_size(what, needed, None, "Lower those.")
        found = estimate_log_density(system, inverse, Y, trend, self._keys()[1], self.probes)
        info = Info.of(found.residual, inverse.limit, found.steps)
        return found.value, info._replace(standard_error=found.standard_error)


@with_centers.register
def _(solver: CG, centers: Tree) -> CG:
    return solver._replace(_start=None, _progress=False)


@coupled_log_determinant.register
def _(solver: CG, problem: Problem, curvature: Curvature) -> tuple[jax.Array, Info]:
    system = CoupledSystem.of(solver._matrix_free(unweighted_system(problem)), curvature.over(problem.lam))
    inverse = solver._invert(system.by_entries(), 0)
    value, info = solver._log_density(system, inverse, jnp.zeros_like(system.shift)[:, None], None)
    return -2 * value, info


def _first_guess(start: HasAlpha | ArrayLike) -> jax.Array:
    """Returns α as columns. A model with an intercept adds the solution for the trend's column."""
    posterior = getattr(start, "_posterior", None)
    if isinstance(posterior, ExactPosterior):
        solved, alpha = posterior.system.scale[:, None] * posterior.solved, cast(HasAlpha, start).alpha
        # The posterior of a model that worked in float64 is zeros, and then its α serves for the targets.
        alpha = alpha.reshape(len(solved), -1)
        return jnp.where(solved.any(), solved, solved.at[:, : alpha.shape[1]].set(alpha))
    alpha = jnp.asarray(reading.as_array(getattr(start, "alpha", start), "start"))
    if alpha.ndim not in (1, 2):
        raise ValueError(f"start must be a model or its alpha, but has shape {alpha.shape}.")
    return alpha.reshape(len(alpha), -1)
