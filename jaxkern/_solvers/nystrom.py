"""The approximate solver, whose answer is a sum over a few centres."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from jaxkern import _inputs
from jaxkern._columns import Labels, column_labels, reordered
from jaxkern._info import RESIDUAL_LIMIT, Info
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.casting import read_queries
from jaxkern._linalg import implicit
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.direct import DirectInverse
from jaxkern._linalg.factor import Factor, cholesky
from jaxkern._linalg.gaussian import inverse_matrix, log_determinant
from jaxkern._linalg.low_rank import pivoted_cholesky
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.systems import KernelSystem, MatrixSystem, System
from jaxkern._linalg.tiles import map_rows, query_tile
from jaxkern._platform import matmul
from jaxkern._problem import Problem
from jaxkern._pytree import Tree, static, take
from jaxkern._solvers.base import Fitted, Posterior, Solver
from jaxkern._solvers.exact import likelihood_constant
from jaxkern._solvers.features import DOUBT_LIMIT, Features, FeatureSystem
from jaxkern._solvers.spans import CenterSpan, Span

_UNSEEN = 6
_ROUNDING_LEVEL = 30  # in ε, of the prior variance


class Nystrom(Solver):
    """Approximate: the best function in the span of m centres, in n·m² operations and m² values of memory.

    Args:
        centers: how many rows to use as centres, or the points themselves, which are then differentiable.
        mesh: devices among which to share the rows.
        method: "uniform" draws the rows evenly; "pivoted" favours those that the others do not explain.
        key: for that draw.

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
        self, centers: Any, mesh: Mesh | None = None, *, method: str = "uniform", key: jax.Array | None = None
    ) -> None:
        if method not in ("uniform", "pivoted"):
            raise ValueError(f'method must be "uniform" or "pivoted", not {method!r}.')
        counted = np.isscalar(centers) or getattr(centers, "ndim", None) == 0
        self._set(
            _count=_inputs.as_count(centers, "centers") if counted else None,
            _points=None if counted else _inputs.as_rows(centers, "centers"),
            method=method,
            _devices=Devices(mesh),
            _key=key,
            _labels=None if counted else column_labels(centers),
        )

    @property
    def centers(self) -> Any:
        return self._count or self._points

    @property
    def mesh(self) -> Mesh | None:
        return self._devices.mesh

    def __repr__(self) -> str:
        return f"Nystrom({self._count or _inputs.shapes(self._points)}, method={self.method!r})"

    def _bind(self, problem: Problem) -> Self:
        if self._count:
            return self
        _inputs.check_not_empty(self._points, "centers")
        points = self._points_for(problem.labels)
        points = read_queries(problem.kernel, points, problem.X, problem.y.dtype, "X", "centers")
        return self._replace(_points=points, _labels=problem.labels)

    def _points_for(self, labels: Labels) -> Tree:
        return reordered(self._points, self._labels, labels, "centers")

    def _settled(self, problem: Problem) -> Self:
        return self._replace(_count=None, _points=self._choose(problem)) if self.method == "pivoted" else self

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

    def _ridge(self, problem: Problem) -> Fitted:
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

    def _restore(self, essentials: dict[str, jax.Array], problem: Problem | None, model: Any) -> Posterior:
        k, L = model._kernel, essentials["factor"]
        centers = k._embed(model.centers)
        prior = MatrixSystem(essentials["jitter"], kernel_matrix(k, centers, centers))
        features = Features(k, centers, prior, essentials["basis"])
        system = (
            MatrixSystem(jnp.zeros_like(L[0]), matmul(L, L.T))
            if problem is None
            else FeatureSystem.of(features, k._embed(problem.X), problem.weights, model.lam, self._devices)
        )
        return NystromPosterior(features, system, DirectInverse(Factor.of(L)), model.lam)

    def _span(self, problem: Problem, hold: bool = True) -> Span:
        centers, system = self._equations(problem)
        return CenterSpan(centers, problem.lam, problem.intercept, system)

    def _log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        """Titsias's lower bound: the likelihood under the centres' kernel Q, less Σ w (k − Q)ᵢᵢ / 2λ."""
        system, (Y, _), lam = self._equations(problem)[1], problem.centred(), problem.lam
        features, weights, m = system.features, problem.weights, system.features.count
        moments, B = system.moments(Y)
        penalty = features.penalised(jnp.eye(system.size, dtype=lam.dtype))
        penalty = features.penalty() + (penalty - lax.stop_gradient(penalty))
        whole = MatrixSystem(system.shift, moments + lam * penalty)
        inverse = DirectInverse(cholesky(whole))
        solution = implicit.solve(whole, inverse, B)
        misfit = (jnp.sum(weights[:, None] * Y**2) - jnp.sum(B * solution.X)) / lam

        prior, posterior = (MatrixSystem(system.shift[:m], A[:m, :m]) for A in (penalty, whole.K))
        prior_factor, counted = cholesky(prior), jnp.sum(weights != 0, dtype=lam.dtype)
        volume = log_determinant(posterior, cholesky(posterior)) - log_determinant(prior, prior_factor)
        total = jnp.sum(weights * problem.kernel._diagonal(system.rows))
        missed = (total - jnp.sum(inverse_matrix(prior, prior_factor) * moments[:m, :m])) / lam
        value = -(misfit + Y.shape[1] * (volume + (counted - m) * jnp.log(lam) + missed)) / 2

        # Both the misfit and the missed variance are small differences of large sums.
        rounding = (
            float(jnp.finfo(lam.dtype).eps) * (total + jnp.sum(weights[:, None] * Y**2) / Y.shape[1]) / lam
        )
        info = Info.of(implicit.relative_residual(solution.residual, B), RESIDUAL_LIMIT, solution.steps)
        info = info._requiring(rounding <= 4 + 5e-3 * counted + 2e-4 * (misfit + missed))
        return value + likelihood_constant(problem), info._replace(jitter=features.prior.shift.mean())


class NystromPosterior(Posterior):
    features: Features
    system: System
    inverse: DirectInverse
    lam: jax.Array

    def fitted(self, centers: Tree, U: jax.Array, means: jax.Array, info: Info) -> Fitted:
        alpha, offsets = self.features.expand(U)
        return Fitted(
            centers, alpha, means + offsets, self, info._replace(jitter=self.features.prior.shift.mean())
        )

    def explained(self, kernel: Kernel, Z: Tree, full: bool) -> jax.Array:
        """What the centres' values explain, less the uncertainty that remains in those.

        The jitter leaves a little of the prior unexplained, which the data would have explained. That is taken
        back, and where the rest may be most of a variance above rounding level, float32 gives NaN.
        """
        psi, m = self.features.at(Z), self.features.count
        known = implicit.quadratic(
            _WhitePrior(self.system.shift[:m], self.features), _Identity(), psi[:m], full
        )
        remaining = self.lam * implicit.quadratic(self.system, self.inverse, psi, full)
        sizes, eps = kernel._diagonal(Z), float(jnp.finfo(psi.dtype).eps)
        outside = (kernel_matrix(kernel, Z, Z) if full else sizes) - known
        missed, left, sizes = lax.stop_gradient(
            [*(jnp.diagonal(a) if full else a for a in (outside, remaining)), sizes]
        )
        seen, unseen = lax.stop_gradient(self)._jitters_part(lax.stop_gradient(psi))
        excess = seen + unseen + 3 * eps * sizes
        kept = jnp.where(missed > excess, 1 - excess / missed, 0)
        doubtful = jnp.minimum(unseen, missed - seen) > jnp.maximum(
            kept * missed + left, _ROUNDING_LEVEL * eps * sizes
        )
        kept = jnp.where(doubtful & (psi.itemsize < 8), jnp.nan, kept)
        shares = jnp.sqrt(kept[:, None] * kept[None]) if full else kept
        return known + lax.stop_gradient((1 - shares) * outside) - remaining

    def _jitters_part(self, psi: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of the variances at these features: its first order, and from the second a guess at all the rest."""
        features, m = self.features, self.features.count
        basis, jitter = features.basis[:m], features.prior.shift[:, None]
        before = matmul(basis[:, :m], psi[:m])  # the centres' weights in each point's value, without the data
        after = self.lam * matmul(basis, self.inverse.factor.solve(psi))
        first = jnp.sum(jitter * before**2, axis=0)
        second = jnp.sum(matmul((jitter * before).T, basis[:, :m]) ** 2, axis=1)
        seen = jnp.maximum(first - jnp.sum(jitter * after**2, axis=0), 0)
        return seen, jnp.where(first > 0, _UNSEEN * seen * second / first, 0)

    def leave_one_out(self, problem: Problem, fitted: Fitted) -> tuple[jax.Array, jax.Array]:
        """The centres stay, even the one that came from the row left out."""
        k = problem.kernel

        def spreads(rows: Tree) -> jax.Array:
            within = implicit.quadratic(self.system, self.inverse, self.features.at(rows), False)
            return jnp.stack([within, k._diagonal(rows) - self.explained(k, rows, False)], axis=1)

        rows = k._embed(problem.X)
        within, variances = map_rows(spreads, rows, query_tile(self.features.count)).T
        leverage = problem.weights * within
        errors = (
            problem.Y - kernel_product(k, rows, self.features.centers, fitted.alpha) - fitted.offsets[None]
        )
        return errors / (1 - leverage)[:, None], variances + self.lam * within * leverage / (1 - leverage)

    def essentials(self) -> dict[str, jax.Array]:
        features = self.features
        return {
            "basis": features.basis,
            "jitter": features.prior.shift,
            "factor": self.inverse.factor.matrix(),
        }


class _WhitePrior(System):
    """The centres' Gram matrix in the basis: the identity, but with a derivative."""

    features: Features

    def times(self, V: jax.Array) -> jax.Array:
        basis = self.features.basis[: self.size, : self.size]
        return matmul(basis.T, self.features.prior.times(matmul(basis, V)))


class _Identity(implicit.Inverse):
    def apply(self, system: System, B: jax.Array) -> jax.Array:
        return B

    def quadratic(self, system: System, B: jax.Array, full: bool) -> jax.Array:
        return implicit.inner(B, B, full)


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
    info = Info.of(implicit.relative_residual(solution.residual, B), DOUBT_LIMIT, solution.steps)
    U = solution.X
    change = inverse.apply(held, lam * features.jitter_pull(U) + margin[:, None] * U + solution.residual)
    doubt = features.doubt(U, change)
    return inverse, U, info._requiring(inverse.resolves(held) & (doubt <= DOUBT_LIMIT))


def _conditions(U: jax.Array, inputs: tuple[FeatureSystem, DirectInverse, jax.Array]) -> jax.Array:
    return -inputs[0].residual(U, inputs[2])


def _inverse_jacobian(U: jax.Array, inputs: tuple[FeatureSystem, DirectInverse, jax.Array]) -> Callable:
    return partial(implicit.apply_inverse, *inputs[:2])
