"""The exact solver for rows on a grid: conjugate gradients with fast products, or on a full grid, none at all."""

from functools import partial
from typing import Self, cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.derivatives import for_whole_batch, moving, push_forward
from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.pytree import Tree, row_count
from jaxkern._kernels.base import Kernel
from jaxkern._linalg import implicit
from jaxkern._linalg.cg import Preconditioning
from jaxkern._linalg.grids import GridSystem, Layout
from jaxkern._linalg.kronecker import KroneckerFactor
from jaxkern._linalg.products import kernel_product
from jaxkern._linalg.systems import KernelSystem
from jaxkern._linalg.trend import less_trend, remove_trend, with_trend
from jaxkern._solvers.base import Fitted, Structure, likelihood_constant
from jaxkern._solvers.cg import CG, DEFAULT_CG_STEPS
from jaxkern._solvers.exact import scaled_equations
from jaxkern._solvers.problem import Predictor, Problem, Process
from jaxkern._solvers.spans import RowSpan, span_predictor

# Up to about this many queries, summing over the rows takes less time than a product on the whole grid.
_FEW_QUERIES = 64


class Grid(CG):
    """An exact solver for rows that lie on a grid, in any order and with any cells missing.

    It finds the axes from the rows, and is `CG` with products in about linear time. The kernel must be stationary on
    evenly spaced axes, or a product of kernels over any axes, or a sum of those. On a full grid with no weights, a
    product has an exact likelihood. Otherwise that is `CG`'s estimate.

    Args:
        tol, max_steps, rank, probes, key: as for `CG`.

    Raises:
        ValueError: as for `CG`, and when it is used, for any other kernel or a grid that is nearly empty.

    Warns:
        UserWarning: if X is traced. Its axes are then unknown, so the same answer takes `CG`'s time.

    >>> X = np.argwhere(np.ones((30, 20)))[::-1][:500] / 10
    >>> model = jk.fit(jk.Matern(), X, X.sum(axis=1), 1e-3, solver=jk.Grid())
    >>> print(f"{model([[1.0, 1.0]])[0]:.1f}")
    2.0
    """

    _layout: Layout | None  # the shell finds it, since its shapes depend on X's values
    _neighbours_if_smooth = 48  # a step is so cheap here that many take less time than a low-rank factor

    def __init__(
        self,
        tol: float | None = None,
        max_steps: int = DEFAULT_CG_STEPS,
        rank: int | None = None,
        *,
        probes: int = 64,
        key: jax.Array | None = None,
    ) -> None:
        super().__init__(tol, max_steps, rank, probes=probes, key=key, progress=False)
        self._set(_layout=None)

    def solve(self, problem: Problem) -> Fitted:
        return CG.solve(self._for(problem), problem)._replace(
            predictor=OnGrid(self._layout) if self._layout else None
        )

    def span(self, problem: Problem, structure: Structure) -> RowSpan:
        return _GridSpan(**vars(super().span(problem, structure)), layout=self._layout)

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        if not (self := self._for(problem))._is_kronecker:
            return CG.log_likelihood(self, problem)
        given, Y, trend, _ = scaled_equations(problem)
        system = cast(GridSystem, self._matrix_free(given))
        factor = KroneckerFactor.of(system)
        solution = implicit.solve(system, implicit.DirectInverse(factor), with_trend(Y, trend))
        beta, R, offsets = remove_trend(solution.X, Y, trend)
        value = -(jnp.sum(R * beta) + Y.shape[1] * factor.differentiable_log_determinant(system)) / 2
        info = Info.of(implicit.relative_residual(less_trend(solution.residual, offsets), Y), RESIDUAL_LIMIT)
        return value + likelihood_constant(problem), info._requiring(factor.resolves())

    @property
    def _is_kronecker(self) -> bool:
        return self._layout is not None and self._layout.is_kronecker

    def _for(self, problem: Problem) -> Self:
        """Weights spoil a Kronecker product's inverse. Other losses bring their own, after the layout was found."""
        if self._layout is None or (
            problem.given_weights is None and len(self._layout.terms[0][0].cells) == problem.size
        ):
            return self
        return self._replace(_layout=self._layout._replace(is_kronecker=False))

    def _matrix_free(self, system: KernelSystem) -> KernelSystem:
        return GridSystem.on(self._layout, system) if self._layout else super()._matrix_free(system)

    def _preconditioner(self, system: KernelSystem) -> Preconditioning:
        is_exact = self._is_kronecker and isinstance(system, GridSystem)
        return (
            cast(Tree, KroneckerFactor.of(cast(GridSystem, system)))
            if is_exact
            else super()._preconditioner(system)
        )


class OnGrid(Predictor):
    """Gives Σ αᵢ k(z, xᵢ) by the grid's product if all the queries lie on it, and otherwise by the sum itself."""

    layout: Layout

    def values(self, process: Process, Z: Tree, centers: Tree, alpha: jax.Array) -> jax.Array:
        may_be_quicker = process.is_whole and row_count(Z) > _FEW_QUERIES
        return (_by_either if may_be_quicker else _by_sum)(self.layout, process.kernel, Z, centers, alpha)


def _by_sum(layout: Layout, k: Kernel, Z: Tree, centers: Tree, alpha: jax.Array) -> jax.Array:
    return kernel_product(k, k._embed(Z), layout.snapped(k._embed(centers)), alpha)


def _on_grid_or_not(layout: Layout, k: Kernel, Z: Tree, centers: Tree, alpha: jax.Array) -> jax.Array:
    cells, on_grid = layout.locate(*lax.stop_gradient((k, k._embed(Z))), alpha.dtype)
    return lax.cond(
        for_whole_batch(on_grid),
        lambda: layout.product(layout.operators(k, alpha.dtype), cells, alpha),
        lambda: _by_sum(layout, k, Z, centers, alpha),
    )


_by_either = jax.custom_jvp(_on_grid_or_not)


@partial(_by_either.defjvp, symbolic_zeros=True)
def _by_either_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A query that moves leaves the grid."""
    route = _by_sum if any(moving(tangents[2])) else _on_grid_or_not
    return _by_either(*primals), push_forward(route, primals, tangents)


class _GridSpan(RowSpan):
    layout: Layout | None


@span_predictor.register
def _(span: _GridSpan, alpha: jax.Array) -> OnGrid | None:
    return OnGrid(span.layout) if span.layout else None
