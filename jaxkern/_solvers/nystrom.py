"""The approximate solver, whose answer is a sum over a few centres."""

from collections.abc import Callable
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxkern._base import reading
from jaxkern._base.columns import Labels, column_labels, reordered
from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, static, take
from jaxkern._base.types import Points
from jaxkern._kernels.casting import read_queries
from jaxkern._linalg import implicit
from jaxkern._linalg.curvature import Curvature
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.direct import DirectInverse
from jaxkern._linalg.factor import Factor, cholesky
from jaxkern._linalg.gaussian import inverse_matrix, log_determinant
from jaxkern._linalg.low_rank import pivoted_cholesky
from jaxkern._linalg.products import kernel_matrix
from jaxkern._linalg.systems import KernelSystem, MatrixSystem
from jaxkern._solvers.base import Fitted, Posterior, Solver, Stored
from jaxkern._solvers.center_span import CenterSpan
from jaxkern._solvers.determinants import likelihood_constant, uncoupled_log_determinant
from jaxkern._solvers.features import ERROR_LIMIT, HIGHER_ORDERS, Features, FeatureSystem
from jaxkern._solvers.nystrom_posterior import NystromPosterior
from jaxkern._solvers.problem import Problem


class Nystrom(Solver):
    """Approximate: the best function in the span of m centres, in n·m² operations and m² values of memory.

    Args:
        centers: how many rows to use as centres, or the points themselves, shaped as X, which are then differentiable.
        mesh: devices among which to share the rows.
        method: "uniform" draws the rows evenly; "pivoted" favours those that the others do not explain.
        key: for that draw.

    Raises:
        ValueError: for a count below 1, or another method.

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
    _labels: Labels = static()  # of the points' columns

    def __init__(
        self,
        centers: int | Points,
        mesh: Mesh | None = None,
        *,
        method: str = "uniform",
        key: jax.Array | None = None,
    ) -> None:
        if method not in ("uniform", "pivoted"):
            raise ValueError(f'method must be "uniform" or "pivoted", not {method!r}.')
        counted = np.isscalar(centers) or getattr(centers, "ndim", None) == 0
        self._set(
            _count=reading.as_count(centers, "centers") if counted else None,
            _points=None if counted else reading.as_rows(centers, "centers"),
            method=method,
            _devices=Devices(mesh),
            _key=key,
            _labels=None if counted else column_labels(centers),
        )

    @property
    def centers(self) -> int | Points:
        """As given: a count, or the points."""
        return self._count or self._points

    def __repr__(self) -> str:
        return f"Nystrom({self._count or reading.shapes(self._points)}, method={self.method!r})"

    def bind(self, problem: Problem, *, settle: bool = False) -> Self:
        if settle:
            return (
                self._replace(_count=None, _points=self._choose(problem))
                if self.method == "pivoted"
                else self
            )
        if self._count:
            return self
        reading.check_not_empty(self._points, "centers")
        points = self._points_for(problem.labels)
        points = read_queries(problem.kernel, points, problem.X, problem.y.dtype, "X", "centers")
        return self._replace(_points=points, _labels=problem.labels)

    def _points_for(self, labels: Labels) -> Tree:
        return reordered(self._points, self._labels, labels, "centers")

    def _choose(self, problem: Problem) -> Tree:
        if self._count is None:
            return self._points
        count, key = min(self._count, problem.size), jax.random.key(0) if self._key is None else self._key
        if self.method == "uniform":
            return take(problem.X, problem.random_rows(key)[:count])
        system = lax.stop_gradient(KernelSystem.of(problem.kernel, problem.X, problem.weights, problem.lam))
        run = self._devices.run(
            lambda *inputs: pivoted_cholesky(inputs[0], count, inputs[1], self._devices, 0.0).pivots
        )
        return take(problem.X, run(system, key))

    def _equations(self, problem: Problem) -> tuple[Tree, FeatureSystem]:
        centers, k = self._choose(problem), problem.kernel
        features = Features.of(k, k._embed(centers), problem.intercept)
        return centers, FeatureSystem.of(
            features, k._embed(problem.X), problem.weights, problem.lam, self._devices
        )

    def solve(self, problem: Problem) -> Fitted:
        centers, system = self._equations(problem)
        Y, means = problem.centred()
        frozen, targets = lax.stop_gradient((system, Y))
        moments, B = frozen.moments(targets)
        held = frozen.features.normal_matrix(moments, frozen.lam)
        inverse, U, info = solve_normal_equations(
            frozen.features, frozen.lam, held, B, lambda U: frozen.residual(U, targets)
        )
        U = implicit.implicit_root(_conditions, _inverse_jacobian, U, (system, inverse, Y))
        return NystromPosterior(system.features, system, inverse, problem.lam).fitted(centers, U, means, info)

    def posterior(self, stored: Stored) -> Posterior:
        k, problem, essentials = stored.kernel, stored.problem, stored.essentials
        L = essentials["factor"]
        centers = k._embed(stored.centers)
        prior = MatrixSystem(essentials["jitter"], kernel_matrix(k, centers, centers))
        features = Features(k, centers, prior, essentials["basis"])
        system = (
            MatrixSystem(jnp.zeros_like(L[0]), matmul(L, L.T))
            if problem is None
            else FeatureSystem.of(features, k._embed(problem.X), problem.weights, stored.lam, self._devices)
        )
        return NystromPosterior(features, system, DirectInverse(Factor.of(L)), stored.lam)

    def span(self, problem: Problem, classes: int = 1, hold: bool = True) -> CenterSpan:
        centers, system = self._equations(problem)
        return CenterSpan(centers, problem.lam, problem.intercept, None, None, system)

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        """Titsias's lower bound: the likelihood under the centres' kernel Q, less Σ w (k − Q)ᵢᵢ / 2λ."""
        system, (Y, _), lam = self._equations(problem)[1], problem.centred(), problem.lam
        weights, m = problem.weights, system.features.count
        (moments, B), penalty = system.moments(Y), system.features.differentiable_penalty()
        whole = MatrixSystem(system.shift, moments + lam * penalty)
        solution = implicit.solve(whole, DirectInverse(cholesky(whole)), B)
        squares = jnp.sum(weights[:, None] * Y**2)
        misfit = (squares - jnp.sum(B * solution.X)) / lam

        trace, counted = (
            jnp.sum(weights * problem.kernel._diagonal(system.rows)),
            jnp.sum(weights != 0, dtype=lam.dtype),
        )
        log_ratio, missed = _determinant_bound(moments[None, None, :m, :m], penalty[:m, :m], trace, lam)
        value = -(misfit + Y.shape[1] * (log_ratio + counted * jnp.log(lam) + missed)) / 2
        info = Info.of(implicit.relative_residual(solution.residual, B), RESIDUAL_LIMIT, solution.steps)
        info = info._requiring(_resolved((trace + squares / Y.shape[1]) / lam, misfit + missed, counted))
        return value + likelihood_constant(problem), info._replace(jitter=system.features.prior.shift.mean())

    def log_determinant(self, problem: Problem, curvature: Curvature) -> tuple[jax.Array, Info]:
        """An upper bound, as in `log_likelihood`. Coupled classes need a matrix of m · classes rows."""
        if curvature.shares is None:
            return uncoupled_log_determinant(self, problem, curvature)
        system, lam = self._equations(problem._replace(intercept=False))[1], problem.lam
        squares, (rows, classes) = curvature.scale**2, curvature.scale.shape
        first, second = np.tril_indices(classes)
        weights = (
            jnp.where((first == second)[None], squares[:, first], 0)
            - squares[:, first] * curvature.shares[:, second]
        )
        lower = lax.map(lambda column: system._replace(weights=column).moments(0 * column)[0], weights.T)
        places = np.zeros((classes, classes), int)
        places[first, second] = places[second, first] = np.arange(len(first))
        trace = jnp.sum(curvature.diagonal().sum(axis=1) * problem.kernel._diagonal(system.rows))
        log_ratio, missed = _determinant_bound(
            lower[places], system.features.differentiable_penalty(), trace, lam
        )
        resolved = _resolved(trace / lam, missed, jnp.asarray(rows, lam.dtype)) & jnp.isfinite(log_ratio)
        return log_ratio + missed, Info.of(jnp.zeros_like(lam), RESIDUAL_LIMIT)._requiring(resolved)


def _determinant_bound(
    moments: jax.Array, penalty: jax.Array, trace: jax.Array, lam: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """log |I + W Q/λ| and tr W (K − Q)/λ, from tr W K and the moments (classes, classes, m, m) under W."""
    classes, m = moments.shape[1:3]
    prior = MatrixSystem(jnp.zeros_like(penalty[0]), penalty)
    blocks = moments + lam * jnp.eye(classes, dtype=lam.dtype)[:, :, None, None] * penalty[None, None]
    posterior = MatrixSystem(jnp.tile(prior.shift, classes), blocks.swapaxes(1, 2).reshape(classes * m, -1))
    factor = cholesky(prior)
    in_prior = classes * (log_determinant(prior, factor) + m * jnp.log(lam))
    missed = (trace - jnp.sum(inverse_matrix(prior, factor) * jnp.trace(moments))) / lam
    return log_determinant(posterior, cholesky(posterior)) - in_prior, missed


def _resolved(sums: jax.Array, difference: jax.Array, rows: jax.Array) -> jax.Array:
    """Whether rounding in large sums moves their small difference by only about two nats, or little beside it."""
    return float(jnp.finfo(sums.dtype).eps) * sums <= 4 + 5e-3 * rows + 2e-4 * difference


def solve_normal_equations(
    features: Features,
    lam: jax.Array,
    held: MatrixSystem,
    B: jax.Array,
    residual: Callable[[jax.Array], jax.Array],
) -> tuple[DirectInverse, jax.Array, Info]:
    """Rounding in the moments can outweigh λ, and the factor then gets a margin. It must not move the answer,
    and nor must the centres' jitter."""
    rounding = 2 * float(jnp.finfo(B.dtype).eps) * held.size**0.5 * held.diagonal()
    safely_definite = jnp.isfinite(cholesky(held._replace(shift=-rounding)).pivots).all()
    margin = jnp.where(safely_definite, 0, rounding)
    inverse = DirectInverse(cholesky(held._replace(shift=margin)))
    solution = inverse.refined(B, residual)
    info = Info.of(implicit.relative_residual(solution.residual, B), ERROR_LIMIT, solution.steps)
    U = solution.X
    # The residual's first order is its whole effect. It is mostly rounding, so a factor on it would refuse by luck.
    shifts = lam * features.jitter_gradient(U) + margin[:, None] * U
    change = inverse.apply(held, shifts + solution.residual / HIGHER_ORDERS)
    error = features.relative_error(U, change)
    return inverse, U, info._requiring(inverse.resolves(held) & (error <= ERROR_LIMIT))


def _conditions(U: jax.Array, inputs: tuple[FeatureSystem, DirectInverse, jax.Array]) -> jax.Array:
    return -inputs[0].residual(U, inputs[2])


def _inverse_jacobian(U: jax.Array, inputs: tuple[FeatureSystem, DirectInverse, jax.Array]) -> Callable:
    return partial(implicit.apply_inverse, *inputs[:2])
