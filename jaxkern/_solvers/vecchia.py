"""The solver for rough data in a few dimensions, by Vecchia's approximation."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.pytree import static
from jaxkern._base.rows import ObservedRows, is_sparse
from jaxkern._host import reading
from jaxkern._host.placement import check_size
from jaxkern._host.points import takes_row_numbers
from jaxkern._linalg.curvature import ByClass, Curvature
from jaxkern._linalg.gaussian import whitened_density, whitened_info
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._linalg.sparse_factor import Graph, SparseFactor, Substitution, whitened
from jaxkern._linalg.systems import KernelSystem
from jaxkern._linalg.trend import cross_products, less_trend, regression, with_trend
from jaxkern._solvers.base import (
    Fitted,
    Solver,
    Structure,
    coupled_log_determinant,
    likelihood_constant,
    with_centers,
)
from jaxkern._solvers.exact import scaled_equations, unweighted_system, without_trend
from jaxkern._solvers.kriging import Kriging, KrigingPosterior
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import RowSpan, SparsePreconditioner, as_dual, span_predictor

_MAX_CG_STEPS = 1000  # a generous cap for a Newton step, which usually takes tens
# A gradient holds about this many arrays the size of one local system, and this many values for each neighbour.
_LOCAL_MATRICES, _VALUES_PER_NEIGHBOUR = 40, 3


class Vecchia(Solver):
    """An approximate solver for rough data in up to about four dimensions. Its time and memory are linear in n.

    The rows are ordered from coarse to fine, and each conditions only on its nearest earlier rows. A query is predicted
    from the rows around it. Nearness follows the kernel's lengthscales and any `on`, and has no derivative.

    Args:
        neighbors: how many rows each conditions on. The time grows as its square or more. With as many as there are
            rows, the answer is `Cholesky`'s.

    Raises:
        ValueError: for a count that is not a whole number, and when it is used, for sparse rows or those from `at`.

    >>> X = np.random.default_rng(0).uniform(size=(500, 2))
    >>> model = jk.fit(jk.Matern(nu=0.5), X, X.sum(axis=1), 1e-3, solver=jk.Vecchia(10))
    >>> print(f"{model([[0.5, 0.5]])[0]:.1f}")
    1.0
    """

    neighbors: int = static()
    _graph: Graph | None  # `tune` holds the neighbours fixed for a while, so that its objective is smooth
    _is_exact = False

    def __init__(self, neighbors: int = 30) -> None:
        self._set(neighbors=reading.as_count(neighbors, "neighbors"), _graph=None)

    def bind(self, problem: Problem) -> Self:
        if isinstance(problem.X, ObservedRows):
            raise ValueError(
                "Vecchia fits f's values, and not observations from jk.at. Use jk.Cholesky() or jk.CG()."
            )
        if is_sparse(problem.X):
            raise ValueError("Vecchia is for points of a few features, and not for sparse rows. Use jk.CG().")
        if any(map(takes_row_numbers, problem.kernel._walk())):
            raise ValueError(
                "Vecchia needs points to find near rows, and Precomputed has only numbers. Use jk.CG()."
            )
        m = min(self.neighbors, problem.size)
        needed = m * (_LOCAL_MATRICES * m + _VALUES_PER_NEIGHBOUR * problem.size) * problem.lam.itemsize
        check_size(f"Vecchia with {m:,} neighbors of {problem.size:,} rows", needed, problem.X, "Use fewer.")
        return self._replace(_graph=None)

    def solve(self, problem: Problem) -> Fitted:
        system, Y, trend, first_offsets = scaled_equations(problem.masked())
        factor = SparseFactor.of(system, self._graph_for(system))
        white = factor.whiten(with_trend(Y, trend))
        solved, offsets, precision = factor.transposed_times(white), jnp.zeros_like(Y[:1]), None
        if trend is not None:
            of_targets, of_trend = jnp.split(white, [Y.shape[1]], axis=1)
            offsets, precision = regression(of_trend, of_targets), cross_products(of_trend, of_trend)
        alpha = system.scale[:, None] * less_trend(solved, offsets)
        kriging = self._kriging(system, less_trend(with_trend(Y, trend), offsets), factor.graph)
        diagonal = without_trend(factor.inverse_diagonal(), solved, trend)
        # Nothing is solved, so there is no residual.
        info = Info.of(jnp.zeros_like(problem.lam), RESIDUAL_LIMIT)
        info = info._requiring(DirectInverse(factor).resolves(system) & jnp.isfinite(alpha).all())
        posterior = KrigingPosterior(kriging, system.rows, trend, precision, diagonal)
        return Fitted(problem.masked().X, alpha, first_offsets + offsets, posterior, info, kriging)

    def span(self, problem: Problem, structure: Structure) -> RowSpan:
        """The weights change, so the approximation is that of K alone. A small nugget lets rows repeat."""
        plain = unweighted_system(problem)
        variances = plain.kernel._diagonal(plain.rows)
        nugget = float(jnp.finfo(variances.dtype).eps) ** 0.5 * jnp.where(variances > 0, variances, 1)
        prior = plain._replace(shift=nugget)
        seen = prior._replace(scale=(problem.weights != 0).astype(nugget.dtype))
        graph = self._graph_for(seen)
        system = _LatentSystem(**vars(plain), solves=Substitution.of(SparseFactor.of(prior, graph)))
        preconditioner = SparsePreconditioner(
            _MAX_CG_STEPS, self.neighbors, graph=None if structure.is_sparse else graph
        )
        span = _LatentSpan.of(problem, system, [preconditioner])
        return span._replace(kriging=self._kriging(seen, nugget[:, None], graph))

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        density = whitened_density(*self._whitened(problem), problem.Y.shape[1])
        info = whitened_info(scaled_equations(problem.masked())[0], density)
        return density.value + likelihood_constant(problem), info

    def _count_for(self, system: KernelSystem) -> int:
        """A softmax has a row for each point and class, and `neighbors` counts points."""
        return self.neighbors * (system.rows[1].shape[1] if isinstance(system.kernel, ByClass) else 1)

    def _graph_for(self, system: KernelSystem) -> Graph:
        return self._graph or Graph.of(system, self._count_for(system))

    def _whitened(self, problem: Problem) -> tuple[jax.Array, jax.Array]:
        """Returns U [Y, T] and the pivots, of which the likelihood is made."""
        system, Y, trend, _ = scaled_equations(problem.masked())
        return whitened(system, self._graph_for(system), with_trend(Y, trend))

    def _kriging(self, system: KernelSystem, targets: jax.Array, graph: Graph) -> Kriging:
        return Kriging(
            system.kernel, system.scale, system.shift, targets, graph.order, self._count_for(system)
        )


def with_neighbours(solver: Vecchia, problem: Problem) -> Vecchia:
    """Returns a solver for this masked problem, which keeps the neighbours that its kernel has now."""
    return solver._replace(_graph=Graph.of(lax.stop_gradient(scaled_equations(problem)[0]), solver.neighbors))


@with_centers.register
def _(solver: Vecchia, centers: object) -> Vecchia:
    return solver._replace(_graph=None)


@coupled_log_determinant.register
def _(solver: Vecchia, problem: Problem, curvature: Curvature) -> tuple[jax.Array, Info]:
    """Each class of a point conditions on all classes of its neighbours, and on its own earlier classes."""
    graph, classes = solver._graph_for(scaled_equations(problem)[0]), curvature.scale.shape[1]
    each, first = jnp.arange(classes, dtype=jnp.int32), classes * jnp.arange(problem.size, dtype=jnp.int32)
    points = graph.neighbours[..., None]
    others = jnp.where(points < 0, -1, classes * points + each[None, None]).reshape(problem.size, -1)
    own = jnp.where((each[None] < each[:, None])[None], first[:, None, None] + each[None, None], -1)
    neighbours = jnp.hstack([jnp.repeat(others, classes, axis=0), own.reshape(-1, classes)])
    by_class = solver._replace(_graph=graph._replace(neighbours=neighbours))
    return coupled_log_determinant.dispatch(Solver)(by_class, problem, curvature)


class _LatentSystem(KernelSystem):
    """A system whose K is the matrix that the sparse factor stands for."""

    solves: Substitution

    def kernel_times(self, V: jax.Array) -> jax.Array:
        return self.solves.covariance_times(V)


class _LatentSpan(RowSpan):
    kriging: Kriging | None = None  # it interpolates f at the rows, once that is known


@as_dual.register
def _(span: _LatentSpan) -> None:
    """SMO would read the kernel's own entries, which differ from the approximation's."""


@span_predictor.register
def _(span: _LatentSpan, alpha: jax.Array) -> Kriging:
    assert span.kriging is not None
    return span.kriging._replace(targets=span.kriging.scale[:, None] * span.kernel_times(alpha))
