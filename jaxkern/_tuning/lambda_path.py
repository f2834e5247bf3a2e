"""Fits the squared loss for many values of λ from one eigendecomposition."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.derivatives import push_forward, scan_safe_custom_jvp
from jaxkern._base.info import RESIDUAL_LIMIT, FitError, Info, nan_unless
from jaxkern._base.masks import add_term
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree, is_traced
from jaxkern._base.types import ArrayLike, Observations
from jaxkern._fitting import twins
from jaxkern._fitting.conditioning import TOO_COARSE, needs_float64, points_survive_cast
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.twins import Origin, Remainders
from jaxkern._fitting.variances import leave_one_out
from jaxkern._host import reading
from jaxkern._host.compiling import compiled
from jaxkern._host.float64 import in_float64
from jaxkern._host.placement import check_size, runs_on_device_of
from jaxkern._host.precision import NO_FLOAT64, Flag, Precision, without_derivatives
from jaxkern._host.unrounded import rounded, without_remainders
from jaxkern._inputs.problem import check_problem, read_problem
from jaxkern._kernels.base import KernelLike
from jaxkern._linalg import implicit
from jaxkern._linalg.eigen import check_decomposable
from jaxkern._linalg.systems import MatrixSystem, System
from jaxkern._linalg.trend import less_trend, remove_trend, with_trend
from jaxkern._losses.base import SQUARED
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.exact import exact_ridge, scaled_equations, without_trend
from jaxkern._solvers.problem import Problem


class LambdaPath(Pytree):
    """What `lambda_path` returns: fits at L values of λ. If y has t columns, each shape but `lams`'s ends in t.

    A λ that cannot be solved has `info.ok` false, is NaN throughout, and is never the best.

    Attributes:
        lams: (L,).
        alpha, intercept: (L, n) and (L,).
        errors: (L,), the weighted mean of the squared leave-one-out errors.
        best_lam: the λ of the least error, for each target.
        best: an `Expansion`, with each target's fit at its best λ.
        info: an `Info`, with an entry for each λ.
    """

    lams: jax.Array
    alpha: jax.Array
    intercept: jax.Array
    errors: jax.Array
    best_lam: jax.Array
    best: Expansion
    info: Info
    _remainders: Remainders | None  # what rounding to float32 took from the result of `_fits`

    def __call__(self, Z: Observations) -> jax.Array:
        """Returns every fit's values at m points, of shape (L, m) or (L, m, t)."""
        fits = self._fits()._extended(_is_wide=self.best._is_wide)
        return jax.tree.map(lambda values: jnp.moveaxis(values, 1 - self.alpha.ndim, 0), fits(Z))

    def _fits(self) -> Expansion:
        """Returns all the fits as one expansion, with an output for each λ and target."""
        alpha = jnp.moveaxis(self.alpha, 0, 1)
        return self.best._replace(
            alpha=alpha, intercept=_by_term(self.best, self.intercept), _remainders=self._remainders
        )

    def _to_float32(self, problem: Problem, *others: Tree) -> Self:
        remainders = Remainders.of(in_float64(LambdaPath._fits, self))
        narrow = in_float64(rounded, self._replace(best=None))
        return narrow._replace(best=self.best._to_float32(problem), _remainders=remainders)


@runs_on_device_of("X")
def lambda_path(
    k: KernelLike,
    X: Observations,
    y: ArrayLike,
    lams: ArrayLike,
    weights: ArrayLike | None = None,
    intercept: bool = False,
) -> LambdaPath:
    """Squared-loss fits and their leave-one-out errors, for many λ from one eigendecomposition.

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
        y: the targets, (n,) or (n, t).
        lams: (L,), not negative.
        weights: (n,), not negative; all 1 by default. A row of weight zero is ignored, whatever it holds.
        intercept: whether to fit b, which is not penalised.

    Returns:
        A `LambdaPath`. If some λ cannot be solved, it warns.

    Raises:
        ValueError: for NaN, shapes that disagree, or a value out of range.
        FitError: if no λ can be solved, or the decomposition is too large for the device.

    >>> x = np.linspace(0.0, 6.0, 50)
    >>> path = jk.lambda_path(jk.RBF(), x, np.sin(x), [0.01, 1.0, 100.0])
    >>> print(f"{path.best_lam:.2f}", path(x).shape)
    0.01 (3, 50)
    """
    problem = read_problem(k, X, y, 0.0, weights, intercept)
    lams = reading.as_small(lams, "lams")
    if lams.ndim != 1 or not lams.size:
        raise ValueError(f"lams must be a list of one or more numbers, but has shape {lams.shape}.")
    lams = reading.as_parameter(lams, "lams", problem.y.dtype, shape="features")
    least = without_derivatives(lams)
    least = jnp.min(least) if is_traced(least) else np.asarray(least).min()
    precision = Precision.of(needs_float64(problem._replace(lam=least), SQUARED, Cholesky()))
    check_decomposable(
        problem.size, problem.y, "A path", "Use fewer rows, or jk.tune.", wide=precision.wide is True
    )
    check_size(
        f"{len(lams):,} lams",
        len(lams) * (problem.y.size + 3 * problem.size) * lams.itemsize,
        problem.X,
        "Use fewer.",
    )
    precision = precision.requiring(points_survive_cast(problem))
    path = _with_origins(
        twins.compute_with_twin(_path, precision.wide, problem, lams, precision.valid), problem, lams
    )
    if not is_traced(path.info.ok) and not path.info.ok.all():
        if not precision.sufficient:
            raise FitError(NO_FLOAT64 if points_survive_cast(problem) else TOO_COARSE)
        check_problem(without_remainders(without_derivatives(problem)))
        failed = np.asarray(lax.stop_gradient(path.lams))[~np.asarray(path.info.ok)]
        message = (
            f"{len(failed)} of the fits cannot be trusted, up to lam={failed.max():g}. That is too small for "
            f"{'float64' if path.info.wide[0] else problem.y.dtype}, or the kernel is not positive semi-definite. "
            "Raise lams."
        )
        if len(failed) == len(lams):
            raise FitError(message)
        warnings.warn(message + " Those fits are NaN.", stacklevel=3)
    return path


def _with_origins(path: Tree, problem: Problem, lams: jax.Array) -> LambdaPath:
    """Gives the path's float64 twin to its best fit, and records how both expansions can be made again."""
    best = path.best._with_origin(Origin(_best_fit, (problem, lams)))
    best = best._extended(_twin=path._twin and path._twin.best, _is_wide=path._is_wide)
    remainders = path._remainders and path._remainders._replace(origin=Origin(_all_fits, (problem, lams)))
    return path._extended(best=best, _remainders=remainders, _twin=None)


def _by_term(best: Expansion, intercepts: jax.Array) -> jax.Array:
    """Returns the intercepts of all λ as those of one expansion, in which any axis for tasks comes first."""
    return jnp.moveaxis(intercepts, 0, 1) if best._trend.tasks else intercepts


def _best_fit(problem: Problem, lams: jax.Array) -> Expansion:
    return _path(problem, lams, None).best


def _all_fits(problem: Problem, lams: jax.Array) -> Expansion:
    return _path(problem, lams, None)._fits()


class _EigenInverse(implicit.Inverse):
    """The inverse of K + λI, from K's eigenvectors. `solve` adds one step of iterative refinement."""

    vectors: jax.Array
    gains: jax.Array  # 1 / (eigenvalue + λ)

    def apply(self, system: System, B: jax.Array) -> jax.Array:
        return matmul(self.vectors, self.gains[:, None] * matmul(B.T, self.vectors).T)

    def resolves(self, system: System) -> jax.Array:
        return jnp.array(True)  # `_path` tests the eigenvalues, for all λ together

    def solve(self, system: System, B: jax.Array) -> implicit.Solution:
        X = self.apply(system, B)
        X += self.apply(system, B - system.times(X))
        return implicit.Solution(X, B - system.times(X), jnp.int32(2))


@scan_safe_custom_jvp
def _inverse_diagonals(K: jax.Array, lams: jax.Array, vectors: jax.Array, gains: jax.Array) -> jax.Array:
    """Returns the diagonal of (K + λI)⁻¹ for each λ. Only the derivative rule reads `K` and `lams`."""
    return matmul(gains, (vectors**2).T)


@partial(_inverse_diagonals.defjvp, symbolic_zeros=True)
def _inverse_diagonals_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Differentiates a solve for each λ in turn, since the derivative of `eigh` fails at equal eigenvalues."""

    def by_solves(K: jax.Array, lams: jax.Array) -> jax.Array:
        def one(member: tuple[jax.Array, jax.Array]) -> jax.Array:
            system, inverse = (
                MatrixSystem(jnp.full(len(K), member[0]), K),
                _EigenInverse(primals[2], member[1]),
            )
            return jnp.diagonal(implicit.apply_inverse(system, inverse, jnp.eye(len(K), dtype=K.dtype)))

        return lax.map(jax.checkpoint(one), (lams, primals[3]))

    return _inverse_diagonals(*primals), push_forward(by_solves, primals[:2], tangents[:2])


def _masked_rows_term(masked: jax.Array, problem: Problem, inverse: _EigenInverse) -> tuple[jax.Array, ...]:
    """Returns what the masked rows' weights add to α, the intercept and the weighted sum of squared errors."""

    def parts(problem: Problem) -> tuple[jax.Array, ...]:
        fitted = exact_ridge(problem, lambda _: inverse, RESIDUAL_LIMIT)
        errors = problem.Y - leave_one_out(problem, fitted.posterior, fitted).mean.reshape(problem.Y.shape)
        return fitted.alpha, fitted.offsets, jnp.sum(problem.weights[:, None] * errors**2, axis=0)

    problem = problem._replace(given_weights=jnp.where(problem.weights == 0, masked, problem.weights))
    return jax.tree.map(jnp.subtract, parts(problem), parts(problem.masked()))


@compiled
def _path(problem: Problem, lams: jax.Array, valid: Flag | None) -> LambdaPath:
    problem = problem.masked_differentiably()
    system, Y, trend, means = scaled_equations(problem)
    active = (problem.weights != 0)[:, None]
    K = system.dense().matrix()  # a masked row is a row of the identity
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(K), symmetrize_input=False)
    shifted = values[None] + lax.stop_gradient(lams)[:, None]
    resolved = shifted[:, 0] > 10 * float(jnp.finfo(K.dtype).eps) * values[-1]
    gains = 1 / jnp.where(resolved[:, None], shifted, 1)

    usable = resolved & (lams >= 0) & problem.valid()

    def one(member: tuple[jax.Array, ...]) -> tuple[Tree, ...]:
        lam, gains, diagonal, usable = member
        solution = implicit.solve(
            MatrixSystem(jnp.full(len(K), lam), K), _EigenInverse(vectors, gains), with_trend(Y, trend)
        )
        beta, _, offsets = remove_trend(solution.X, Y, trend)
        residual = implicit.relative_residual(less_trend(solution.residual, offsets), Y, system.balance())
        info = Info.of(residual, RESIDUAL_LIMIT, solution.steps)._requiring(usable)._requiring(valid)
        scaled_errors = jnp.where(active, beta / without_trend(diagonal, solution.X, trend)[:, None], 0)
        parts = system.scale[:, None] * beta, means + offsets, jnp.sum(scaled_errors**2, axis=0)
        if problem.keeps_masked_rows:
            inputs = problem._replace(lam=lam), _EigenInverse(vectors, gains)
            parts = add_term(parts, _masked_rows_term, problem.weights, *inputs)
        parts = *parts[:2], parts[2] / problem.weights.sum()
        return *(jnp.where(info.ok, part, jnp.nan) for part in parts), info

    # With many targets, a few λ at a time keep the device busy, and all at once would take too much memory.
    members = lams, gains, _inverse_diagonals(K, lams, vectors, gains), usable
    together = max(1, 4 * plan().kernel_entries // Y.size)
    together = next(count for count in range(min(together, len(lams)), 0, -1) if len(lams) % count == 0)
    *fits, info = (
        jax.vmap(one)(members)
        if together == len(lams)
        else lax.map(jax.checkpoint(one, prevent_cse=False), members, batch_size=together)
    )
    best = jnp.argmin(jnp.where(info.ok[:, None], fits[2], jnp.inf), axis=0)
    shape, targets = problem.y.shape[1:], jnp.arange(Y.shape[1])
    alpha, offsets, best_lam = (
        nan_unless(info.ok.any(), part).reshape(*part.shape[:-1], *shape)
        for part in (fits[0][best, :, targets].T, fits[1][best, :, targets].T, lams[best])
    )
    alphas, intercepts, errors = (part.reshape(*part.shape[:-1], *shape) for part in fits)
    intercepts = jax.vmap(lambda one: problem.shaped_offsets(one, shape))(intercepts)
    chosen = Expansion._of(problem, problem.X, alpha, problem.shaped_offsets(offsets, shape))
    remainders = chosen._remainders and Remainders.zeros(
        jnp.moveaxis(alphas, 0, 1), _by_term(chosen, intercepts)
    )
    return LambdaPath(lams, alphas, intercepts, errors, best_lam, chosen, info, remainders)
