"""The approximate solver, whose answer is a sum over a few centres.

This file chooses the centres and the method, and bounds the likelihood. The two methods are in `nystrom_direct.py` and
`nystrom_iteration.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.pytree import Tree, row_count, static, take
from jaxkern._base.rows import ObservedRows
from jaxkern._base.types import Points
from jaxkern._host import reading
from jaxkern._host.columns import with_text_as_codes
from jaxkern._host.padding import may_be_sharded
from jaxkern._host.placement import check_size, total_bytes
from jaxkern._host.points import read_queries
from jaxkern._host.tables import Labels, column_labels, reordered
from jaxkern._linalg import implicit
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.gaussian import inverse_matrix, log_determinant
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._linalg.low_rank import pivoted_cholesky
from jaxkern._linalg.systems import KernelSystem, MatrixSystem
from jaxkern._solvers import nystrom_iteration
from jaxkern._solvers.base import (
    CONSTANT_CURVATURE,
    Fitted,
    Posterior,
    Solver,
    Structure,
    as_tolerance,
    coupled_log_determinant,
    fallback,
    likelihood_constant,
    with_centers,
)
from jaxkern._solvers.nystrom_direct import (
    DeferredPosterior,
    Features,
    FeatureSystem,
    NystromPosterior,
    WhitenedSpan,
    solve_normal_equations,
)
from jaxkern._solvers.nystrom_iteration import IterativeSpan, fit_iteratively
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Span

# The direct method is allowed this many m × m matrices, for K, the basis, the moments, factors and their copies. It is
# an estimate, which trades a risk of running out of memory against iterating needlessly.
_DIRECT_MATRICES = 10

# The direct method is a fallback only if it takes at most this share of the device's memory. That trades a second try
# against the memory that a program reserves for it, even if it never runs.
_FALLBACK_SHARE = 1 / 8


class Nystrom(Solver):
    """An approximate solver, which finds the best function in the span of m centres. It holds a few m² values.

    The direct method takes n·m² operations. The iterative one takes m³, and n·m kernel values in each of some 30 steps.

    Args:
        centers: how many rows to use as centres, or the points themselves, shaped as X, which are then differentiable.
        mesh: devices among which to share the rows.
        method: "uniform" draws the rows evenly; "pivoted" favours those that the others do not explain.
        key: the random key for that draw.
        tol: the `info.residual` at which the iterative method stops, which is about f's relative error at the rows. By
            default it aims for 1e-3 in float32 and 1e-7 in float64, and accepts 5e-3 and 1e-3 if rounding stops it.
        iterative: whether to use the iterative method. By default it is used if it costs less, or if the direct
            method would not fit in memory.

    Raises:
        ValueError: for a count below 1, another method, or a `tol` outside (0, 1).

    >>> x = np.linspace(0.0, 6.0, 500)
    >>> model = jk.fit(jk.RBF(), x, np.sin(x), lam=0.01, solver=jk.Nystrom(20, method="pivoted"))
    >>> model.alpha.shape
    (20,)
    """

    _count: int | None = static()
    _points: Tree
    method: str = static()
    _devices: Devices = static()
    _key: jax.Array | None
    _labels: Labels = static()  # the names of the points' columns
    tol: float | None = static()
    iterative: bool | None = static()
    _is_exact = False

    def __init__(
        self,
        centers: int | Points,
        mesh: Mesh | None = None,
        *,
        method: str = "uniform",
        key: jax.Array | None = None,
        tol: float | None = None,
        iterative: bool | None = None,
    ) -> None:
        if method not in ("uniform", "pivoted"):
            raise ValueError(f'method must be "uniform" or "pivoted", not {method!r}.')
        counted = np.isscalar(centers) or getattr(centers, "ndim", None) == 0
        self._set(
            _count=reading.as_count(centers, "centers") if counted else None,
            _points=None
            if counted
            else reading.as_rows(with_text_as_codes(centers, "centers"), "centers", may_be_sparse=True),
            method=method,
            _devices=Devices(mesh),
            _key=key,
            _labels=None if counted else column_labels(centers),
            tol=as_tolerance(tol),
            iterative=reading.as_choice(iterative, "iterative"),
        )

    @property
    def centers(self) -> int | Points:
        """The `centers` argument, which is a count or the points."""
        return self._count or self._points

    def __repr__(self) -> str:
        given = {"method": self.method, "tol": self.tol, "iterative": self.iterative}
        options = ", ".join(f"{name}={value!r}" for name, value in given.items() if value is not None)
        return f"Nystrom({self._count or reading.shapes(self._points)}, {options})"

    def bind(self, problem: Problem) -> Self:
        if self.mesh and may_be_sharded(problem.X):
            self = self._replace(_devices=Devices(self.mesh, sharded=True))
        m = self._size(problem)
        check_size(f"Nystrom with {m:,} centers", m**2 * problem.lam.itemsize, problem.X, "Use fewer.")
        if self._count:
            return self
        reading.check_not_empty(self._points, "centers")
        if isinstance(self._points, ObservedRows):  # an earlier fit chose these, so they are already read
            return self
        points = problem.table._replace(labels=None).read(self._points_for(problem.labels), "centers")
        points = read_queries(problem.kernel, points, problem.X, problem.y.dtype, "X", "centers")
        return self._replace(_points=points, _labels=problem.labels)

    def _points_for(self, labels: Labels) -> Tree:
        return reordered(self._points, self._labels, labels, "centers")

    def _choose(self, problem: Problem) -> Tree:
        if self._count is None:
            return self._points
        # A centre may be a masked row, if too few are unmasked, and must then hold an unmasked row's values.
        problem = problem.masked() if problem.keeps_masked_rows else problem
        count, key = min(self._count, problem.size), jax.random.key(0) if self._key is None else self._key
        if self.method == "uniform":
            return self._drawn(problem, key, count)
        system = lax.stop_gradient(KernelSystem.of(problem.kernel, problem.X, problem.weights, problem.lam))
        run = self._devices.run(
            lambda *inputs: pivoted_cholesky(inputs[0], count, inputs[1], self._devices, 0.0).pivots
        )
        return take(problem.X, run(system, key))

    def _drawn(self, problem: Problem, key: jax.Array, count: int) -> Tree:
        return take(problem.X, self._devices.least(problem.random_ranks(key), count))

    def _size(self, problem: Problem) -> int:
        return min(self._count, problem.size) if self._count else row_count(self._points)

    def _direct_share(self, problem: Problem) -> float:
        """Returns the share of the device's memory that the direct method takes.

        It reads the total memory and not the free memory, since all hosts must choose the same method.
        """
        return _DIRECT_MATRICES * self._size(problem) ** 2 * problem.lam.dtype.itemsize / total_bytes()

    def _iterates(self, problem: Problem, structure: Structure) -> bool:
        if self.iterative is not None:
            return self.iterative
        cheaper = nystrom_iteration.is_cheaper(problem, self._size(problem), self.tol, structure)
        return cheaper or self._direct_share(problem) > 1

    def _probes(self, problem: Problem) -> Tree:
        return self._drawn(problem, jax.random.key(1), nystrom_iteration.PROBES)

    def _equations(self, problem: Problem, centers: Tree) -> FeatureSystem:
        rows = problem.design()
        seen = None if rows.trend is None else jnp.any(rows.trend * problem.weights[:, None] != 0, axis=0)
        features = Features.of(problem.kernel, problem.design(centers), seen)
        return FeatureSystem.of(features, rows, problem.weights, problem.lam, self._devices)

    def solve(self, problem: Problem) -> Fitted:
        centers = self._choose(problem)
        if self._iterates(problem, CONSTANT_CURVATURE):
            fitted = fit_iteratively(problem, centers, self._probes(problem), self.tol, self._devices)
            return fitted._replace(posterior=self._deferred(problem, centers))
        system = self._equations(problem, centers)
        Y, first_offsets = problem.centred()
        frozen, targets = lax.stop_gradient((system, Y))
        moments, B = frozen.moments(targets)
        held = frozen.features.normal_matrix(moments, frozen.lam)
        inverse, U, info = solve_normal_equations(
            frozen.features, frozen.lam, held, B, lambda U: frozen.residual(U, targets)
        )
        U = implicit.implicit_root(_conditions, _inverse_jacobian, U, (system, inverse, Y))
        return NystromPosterior(system.features, system, inverse, problem.lam).fitted(
            centers, U, first_offsets, info
        )

    def _deferred(self, problem: Problem, centers: Tree) -> Posterior:
        return DeferredPosterior(problem, with_centers(self, centers)._replace(iterative=False))

    def span(self, problem: Problem, structure: Structure) -> Span:
        k, centers = problem.kernel, self._choose(problem)
        common = (
            centers,
            problem.lam,
            problem.intercept,
            k._diagonal(k._embed(problem.X)).max(),
            self.tol,
            None,
        )
        if not self._iterates(problem, structure):
            return WhitenedSpan(*common, self._equations(problem, centers))
        sums, prior = nystrom_iteration.equations(problem, centers, self._probes(problem), self._devices)
        return IterativeSpan(*common, sums, prior, lax.stop_gradient(sums).nearest())

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        """Returns Titsias's lower bound: the likelihood under the centres' kernel Q, less Σ w (k − Q)ᵢᵢ / 2λ."""
        system, (Y, _), lam = self._equations(problem, self._choose(problem)), problem.centred(), problem.lam
        weights, m = problem.weights, system.features.count
        (moments, B), penalty = system.moments(Y), system.features.differentiable_penalty()
        whole = MatrixSystem(system.shift, moments + lam * penalty)
        solution = implicit.solve(whole, DirectInverse(cholesky(whole)), B)
        squares = jnp.sum(weights[:, None] * Y**2)
        misfit = (squares - jnp.sum(B * solution.X)) / lam

        trace, counted = (
            jnp.sum(weights * problem.kernel._diagonal(system.rows.embedded)),
            jnp.sum(weights != 0, dtype=lam.dtype),
        )
        log_ratio, trace_term = _determinant_bound(moments[None, None, :m, :m], penalty[:m, :m], trace, lam)
        value = -(misfit + Y.shape[1] * (log_ratio + counted * jnp.log(lam) + trace_term)) / 2
        info = Info.of(implicit.relative_residual(solution.residual, B), RESIDUAL_LIMIT, solution.steps)
        info = info._requiring(_resolved((trace + squares / Y.shape[1]) / lam, misfit + trace_term, counted))
        return value + likelihood_constant(problem), info._replace(jitter=system.features.prior.shift.mean())


@fallback.register
def _(solver: Nystrom, problem: Problem, structure: Structure) -> Solver | None:
    chose_to_iterate = solver.iterative is None and solver._iterates(problem, structure)
    has_room = solver._direct_share(problem) <= _FALLBACK_SHARE
    return solver._replace(iterative=False) if chose_to_iterate and has_room else None


@with_centers.register
def _(solver: Nystrom, centers: Tree) -> Nystrom:
    return solver._replace(_count=None, _points=centers)


@coupled_log_determinant.register
def _(solver: Nystrom, problem: Problem, curvature: Curvature) -> tuple[jax.Array, Info]:
    """Returns an upper bound, as in `log_likelihood`. Coupled classes need a matrix of m · classes rows."""
    assert curvature.shares is not None
    system, lam = solver._equations(problem._replace(intercept=False), solver._choose(problem)), problem.lam
    squares, (rows, classes) = curvature.scale**2, curvature.scale.shape
    first, second = np.tril_indices(classes)
    weights = (
        jnp.where((first == second)[None], squares[:, first], 0)
        - squares[:, first] * curvature.shares[:, second]
    )
    lower = lax.map(lambda column: system._replace(weights=column).moments(0 * column)[0], weights.T)
    places = np.zeros((classes, classes), int)
    places[first, second] = places[second, first] = np.arange(len(first))
    trace = jnp.sum(curvature.diagonal().sum(axis=1) * problem.kernel._diagonal(system.rows.embedded))
    log_ratio, trace_term = _determinant_bound(
        lower[places], system.features.differentiable_penalty(), trace, lam
    )
    resolved = _resolved(trace / lam, trace_term, jnp.asarray(rows, lam.dtype)) & jnp.isfinite(log_ratio)
    return log_ratio + trace_term, Info.of(jnp.zeros_like(lam), RESIDUAL_LIMIT)._requiring(resolved)


def _determinant_bound(
    moments: jax.Array, penalty: jax.Array, trace: jax.Array, lam: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns log |I + W Q/λ| and tr W (K − Q)/λ, given tr W K and the moments under W, (classes, classes, m, m)."""
    classes, m = moments.shape[1:3]
    prior = MatrixSystem(jnp.zeros_like(penalty[0]), penalty)
    blocks = moments + lam * jnp.eye(classes, dtype=lam.dtype)[:, :, None, None] * penalty[None, None]
    posterior = MatrixSystem(jnp.tile(prior.shift, classes), blocks.swapaxes(1, 2).reshape(classes * m, -1))
    factor = cholesky(prior)
    in_prior = classes * (log_determinant(prior, factor) + m * jnp.log(lam))
    trace_term = (trace - jnp.sum(inverse_matrix(prior, factor) * jnp.trace(moments))) / lam
    return log_determinant(posterior, cholesky(posterior)) - in_prior, trace_term


def _resolved(sums: jax.Array, difference: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns whether rounding in large sums moves their difference by only about two nats, or a small share of it."""
    return float(jnp.finfo(sums.dtype).eps) * sums <= 4 + 5e-3 * rows + 2e-4 * difference


def _conditions(U: jax.Array, inputs: tuple[FeatureSystem, DirectInverse, jax.Array]) -> jax.Array:
    return -inputs[0].residual(U, inputs[2])


def _inverse_jacobian(U: jax.Array, inputs: tuple[FeatureSystem, DirectInverse, jax.Array]) -> Callable:
    return partial(implicit.apply_inverse, *inputs[:2])
