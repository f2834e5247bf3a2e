"""The exact solver for long series, by the Kalman filter."""

from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import RESIDUAL_LIMIT, Info
from jaxkern._base.pytree import Tree
from jaxkern._base.rows import ObservedRows
from jaxkern._base.tiles import map_rows, query_tile
from jaxkern._host.unrounded import without_remainders
from jaxkern._kernels.base import Kernel, On, Product, Sum
from jaxkern._kernels.observed import unobserved
from jaxkern._linalg.gaussian import Density, whitened_density, whitened_info
from jaxkern._linalg.implicit import DirectInverse, relative_residual
from jaxkern._linalg.kalman import KalmanFactor, SeriesSystem, even_at_ties, smoothed, smoothed_covariance
from jaxkern._linalg.markov import Markov, markov_form
from jaxkern._linalg.products import kernel_matrix, kernel_product
from jaxkern._linalg.series import form_of
from jaxkern._linalg.trend import with_trend
from jaxkern._solvers.base import Fitted, Solver, Structure, likelihood_constant
from jaxkern._solvers.exact import (
    ExactPosterior,
    change_in_quadratic,
    exact_ridge,
    scaled_equations,
    unweighted_system,
)
from jaxkern._solvers.problem import Problem, Process
from jaxkern._solvers.spans import Preconditioner, RowSpan

# The most estimated rounding in a prediction, relative to the targets' size. The greatest error is up to five times the
# estimate, so this holds it to about 1%.
_ROUNDING_LIMIT = 2e-3


class StateSpace(Solver):
    """An exact solver for points of one feature, such as times. Its time and memory are linear in n.

    The kernel must be made of `Matern` with ν of 0.5, 1.5 or 2.5, `Laplacian`, `Cosine` and numbers, by sums and
    products. The times may be unsorted, repeated and unevenly spaced. It takes no arguments.

    Raises:
        ValueError: when it is used with any other kernel, or on points of more features.

    >>> t = np.linspace(0.0, 60.0, 500)
    >>> model = jk.fit(jk.Matern(0.01) * jk.Cosine(6.0), t, np.cos(np.pi * t / 3), 0.01, solver=jk.StateSpace())
    >>> print(f"{model([27.0])[0]:.1f}")
    -1.0
    """

    def bind(self, problem: Problem) -> Self:
        if state_size(problem.kernel, problem.X) is None:
            raise ValueError(
                f"StateSpace {_refusal(unobserved(problem.kernel), without_remainders(problem.X))}"
            )
        return self

    def solve(self, problem: Problem) -> Fitted:
        fitted = exact_ridge(problem, filter_inverse, RESIDUAL_LIMIT, SeriesSystem.along)
        posterior = SeriesPosterior(**vars(fitted.posterior))
        sums = _sums_resolve(*lax.stop_gradient((posterior.system, fitted.alpha, problem.centred()[0])))
        return fitted._replace(posterior=posterior, info=fitted.info._requiring(sums))

    def span(self, problem: Problem, structure: Structure) -> RowSpan:
        system = SeriesSystem.along(unweighted_system(problem))
        return _SeriesSpan.of(problem, system, [_Filter(20 if structure.classes == 1 else 1000)])

    def log_likelihood(self, problem: Problem) -> tuple[jax.Array, Info]:
        system, Y, trend, _ = scaled_equations(problem)
        density = even_at_ties(_density, SeriesSystem.along(system), Y, trend)
        return density.value + likelihood_constant(problem), whitened_info(system, density)


def state_size(k: Kernel, X: Tree) -> int | None:
    """Returns the dimension of the state, or None if the kernel has no `Markov` form on these points."""
    prior = jax.eval_shape(
        lambda X: (form := markov_form(k, k._embed(X))) and form.prior, without_remainders(X)
    )
    return None if prior is None else prior.size


def _refusal(k: Kernel, X: Tree) -> str:
    """Returns the reason why the kernel has no state-space form on these points."""
    if isinstance(X, ObservedRows):
        return "fits f's values, and not observations from jk.at. Use jk.Cholesky() or jk.CG()."
    one_time = jnp.zeros((1, 1), jax.tree.leaves(k)[0].dtype) if jax.tree.leaves(k) else None
    for part in k._walk():
        if (
            isinstance(part, Kernel)
            and not isinstance(part, On | Product | Sum)
            and not markov_form(part, one_time)
        ):
            return (
                "takes Matern of nu 0.5, 1.5 or 2.5, Laplacian and Cosine, with their sums, products and scalings, "
                f"not {part!r}. "
                "Use another solver, or Matern(nu=2.5) for RBF and a sum of Cosine terms for Periodic."
            )
    shapes = [leaf.shape for leaf in jax.tree.leaves(X)]
    return (
        f"needs one time a row, which all the kernel's parts share, and the points have shape {shapes[0]}"
        f"{' and more' * (len(shapes) > 1)}. To choose a column, apply `on` once, to the whole kernel."
    )


def filter_inverse(system: Tree) -> DirectInverse:
    """Returns the system's inverse by the Kalman filter, which carries no derivative."""
    return DirectInverse(KalmanFactor.of(lax.stop_gradient(system)))


def _sums_resolve(system: SeriesSystem, alpha: jax.Array, Y: jax.Array) -> jax.Array:
    """Returns whether rounding each term of a prediction moves it little.

    The scan's own residual cannot show that, since it may be small by chance.
    """
    signs = jax.random.rademacher(jax.random.key(0), alpha.shape, jnp.float32).astype(alpha.dtype)
    scale, noise = system.scale[:, None], float(jnp.finfo(Y.dtype).eps) * system.kernel_times(signs * alpha)
    return relative_residual(scale * noise, scale * Y, system.balance()) <= _ROUNDING_LIMIT


def _density(system: SeriesSystem, _: str, Y: jax.Array, trend: jax.Array | None) -> Density:
    factor = KalmanFactor.of(system)
    return whitened_density(factor.whiten(with_trend(Y, trend)), factor.pivots, Y.shape[1])


class _Filter(Preconditioner):
    def build(self, system: Tree) -> KalmanFactor:
        return KalmanFactor.of(lax.stop_gradient(system))


class _SeriesSpan(RowSpan):
    has_cheap_solves = True

    def among(self, chosen: jax.Array) -> tuple[jax.Array, Self]:
        return jnp.arange(len(chosen)), self


class SeriesPosterior(ExactPosterior):
    """An exact posterior whose variances come from Kalman filters, in time linear in n."""

    system: SeriesSystem

    def variances(self, process: Process, Z: Tree, centers: int) -> jax.Array:
        """Slopes and components have no state-space form here, so each of those queries costs a pass over the rows."""
        if state_size(process.kernel, Z) is None:
            return super().variances(process, Z, centers)
        return self._by_filters(process, Z, full=False)

    def covariance(self, process: Process, Z: Tree) -> jax.Array:
        if state_size(process.kernel, Z) is None:
            return super().covariance(process, Z)
        return self._by_filters(process, Z, full=True)

    def _by_filters(self, process: Process, Z: Tree, full: bool) -> jax.Array:
        kernel, rows = process.kernel, process.kernel._embed(Z)
        found = even_at_ties(_covariance if full else _variances, self.system, rows)
        if self.masked:
            change = partial(_change_by_masked_rows, full=full)
            found = self.masked.add_term(found, change, self.system, self.inverse, kernel, rows)
        if self.trend is None:
            return found
        matched = kernel_product(kernel, rows, self.system.rows, self._trends_alpha())
        return found + self._of_trend((process.trend.columns(Z, found.dtype) - matched).T, full)

    def inverse_diagonal(self) -> jax.Array:
        return 1 / (
            self.system.scale**2 * even_at_ties(_leave_one_out_variances, self.system) + self.system.shift
        )


def _change_by_masked_rows(
    precisions: jax.Array,
    system: SeriesSystem,
    inverse: DirectInverse,
    kernel: Kernel,
    rows: Tree,
    *,
    full: bool,
) -> jax.Array:
    def tile(some: Tree) -> jax.Array:
        cross = kernel_matrix(kernel, some, system.rows).T
        return -change_in_quadratic(precisions, system, inverse, cross, full=full)

    return tile(rows) if full else map_rows(tile, rows, query_tile(system.size))


def _locate_queries(system: SeriesSystem, side: str, rows: Tree) -> tuple[Markov, jax.Array]:
    """Returns the queries' state-space form, and how many rows come before each query."""
    queries = form_of(system.kernel, rows)
    assert queries.times is not None
    return queries, system.series().cuts(queries.times, side)


def _variances(system: SeriesSystem, side: str, rows: Tree) -> jax.Array:
    queries, past = _locate_queries(system, side, rows)
    return smoothed(system, queries, past, system.size - past)


def _covariance(system: SeriesSystem, side: str, rows: Tree) -> jax.Array:
    return smoothed_covariance(system, *_locate_queries(system, side, rows))


def _leave_one_out_variances(system: SeriesSystem, _: str) -> jax.Array:
    """Returns the variance at each row, given all the other rows."""
    past = jnp.zeros_like(system.order).at[system.order].set(jnp.arange(system.size, dtype=jnp.int32))
    return smoothed(system, system.series().form, past, system.size - 1 - past)
