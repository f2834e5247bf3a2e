"""The test of whether a fit needs float64. It is made before the fit, so that the fit is made only once.

Rounding in K reaches variances and derivatives magnified by the condition number of K + λI. That is at most the trace
of K over λ, with each row counted by its weight and its loss's curvature. The limits were set by `bench.sweep` and
`bench.precision`, to keep every error well under 1%.
"""

import functools
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.derivatives import is_differentiated
from jaxkern._base.masks import fill_masked
from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_float, is_traced, take
from jaxkern._base.reductions import median, typical_size
from jaxkern._base.rows import ObservedRows, is_sparse, points_of
from jaxkern._fitting.choice import choose_solver, has_float64_for, storage_of
from jaxkern._host.compiling import compiled
from jaxkern._host.padding import is_small
from jaxkern._host.parameters import is_user_defined
from jaxkern._host.placement import on_device
from jaxkern._host.precision import Flag, Precision, any_of, rule_applies, settled, without_derivatives
from jaxkern._host.unrounded import Unrounded, holds_unrounded, is_unrounded
from jaxkern._inputs.problem import padded_for
from jaxkern._kernels.base import (
    Combination,
    Constant,
    Kernel,
    On,
    Product,
    Sum,
    formula_dispatch,
    mean_diagonal,
)
from jaxkern._kernels.categorical import Categorical
from jaxkern._kernels.dot_product import Tanimoto
from jaxkern._kernels.networks import WideNetwork
from jaxkern._kernels.observed import Observed, unobserved
from jaxkern._kernels.periodic import Cosine, Periodic, SpectralMixture
from jaxkern._kernels.stationary import Stationary
from jaxkern._kernels.vector import flatten_rows
from jaxkern._linalg.cg import default_aim
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.jitter import least_jitter
from jaxkern._linalg.products import kernel_matrix
from jaxkern._linalg.systems import MatrixSystem
from jaxkern._losses.base import Loss
from jaxkern._losses.kinked import Kinked
from jaxkern._losses.smooth import Counts
from jaxkern._losses.student import StudentT
from jaxkern._losses.terms import Terms, terms_of
from jaxkern._solvers.base import Solver, Structure
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.vecchia import Vecchia


class Limit(NamedTuple):
    """How large the bound on the condition number may be in float32."""

    for_one_row: float  # errors in separate rows partly cancel, so the limit for n rows is √n times this
    ceiling: float  # the limit for any number of rows
    at_low_rank: float  # the ceiling if one eigenvalue is nearly all the trace, so that the bound is tight


# The limits for a fit and for a likelihood. docs/precision.md gives the errors that the two benchmarks find under them.
_FIT, _LIKELIHOOD = Limit(1500.0, 2.0**17, 4.2e4), Limit(2500.0, 5e5, 5e5)
# Those limits are this many times lower if k(x, x) differs between rows, since the diagonal is then rounded too.
_UNEVEN_DIAGONAL = 3.5
# The largest eigenvalue's share of the trace is estimated from about this many rows, few enough to cost little.
_PROBES = 32
# Leave-one-out needs float64 if the total weight is this many times a row's. Times float32's ε, that is 0.4%.
_LIGHTEST_ROW = 3e4


def solver_and_precision(
    problem: Problem, loss: Loss, solver: Solver, *, is_default: bool, for_likelihood: bool = False
) -> tuple[Solver, Precision]:
    """Returns the solver and the precision for a call whose loss and solver are bound.

    A float64 factor is twice as large, so it may be refused, or another solver may become the default.
    """
    needed = needs_float64(problem, loss, solver, for_likelihood=for_likelihood)
    if needed is True and isinstance(solver, Cholesky) and plan().has_float64:
        storage = storage_of(loss, for_likelihood=for_likelihood)
        solver = choose_solver(
            None if is_default else solver, problem, storage, for_likelihood=for_likelihood, wide=True
        )
    return solver, precision_for(problem, loss, solver, needed, for_likelihood=for_likelihood)


def precision_for(
    problem: Problem, loss: Loss, solver: Solver, needed: Flag, *, for_likelihood: bool = False
) -> Precision:
    """Returns the precision that a call can have on this device, given whether it needs float64."""
    storage = storage_of(loss, for_likelihood=for_likelihood)
    precision = Precision.of(needed, needed is False or has_float64_for(solver, problem, storage))
    return precision.requiring(points_survive_cast(problem))


def points_survive_cast(problem: Problem) -> Flag:
    """False if tracing has cast the points to a float32 that cannot hold them, which no precision can undo."""
    if not (rule_applies(problem.y.dtype) and is_traced(problem.X)):
        return True
    return (
        settled(is_too_coarse(*without_derivatives((problem.kernel, problem.X, problem.given_weights))))
        ^ True
    )


def needs_float64(problem: Problem, loss: Loss, solver: Solver, *, for_likelihood: bool = False) -> Flag:
    """Whether a float32 call must work in float64. It is a Python boolean unless it depends on traced values."""
    if not rule_applies(problem.y.dtype):
        return False
    if rows_need_float64(problem.X):
        return True
    # With kinks, a derivative depends on exactly which rows lie on one, however large λ is.
    inputs = problem, loss, solver
    needed = loss._has_kinks and is_traced(inputs) and settled(is_differentiated(inputs))
    problem, loss, solver = without_derivatives(inputs)
    limit = _LIKELIHOOD if for_likelihood else _FIT
    needed = needed is True or any_of(needed, _is_ill_conditioned(problem, loss, solver, limit))
    return needed is True or any_of(needed, settled(solver_needs_float64(solver, problem, loss._structure)))


def rows_need_float64(rows: Tree) -> bool:
    """Whether float32 cannot hold these rows, or they hold an operator, which may cancel as a difference does."""
    nodes = jax.tree.leaves(rows, is_leaf=lambda node: isinstance(node, Unrounded | ObservedRows))
    return any(
        any(node.applied) or is_unrounded(node.points)
        if isinstance(node, ObservedRows)
        else is_unrounded(node)
        for node in nodes
    )


def has_light_rows(problem: Problem) -> Flag:
    """Whether leave-one-out needs float64, since it subtracts a row's noise, which may dwarf the variance."""
    if not rule_applies(problem.y.dtype) or holds_unrounded(problem.X):
        return False
    return settled(_has_light_rows(padded_for(None, without_derivatives(problem))))


@compiled
def _has_light_rows(problem: Problem) -> jax.Array:
    k, weights = problem.kernel, problem.weights
    of_prior = problem.lam / mean_diagonal(k, k._embed(problem.masked().X), problem.share)
    return weights.sum() + of_prior > _LIGHTEST_ROW * jnp.min(weights, where=weights != 0, initial=jnp.inf)


def is_past_limit(bound: Tree, rows: Tree, limit: Limit = _FIT, share: Tree = 1.0) -> Tree:
    """Whether the bound is NaN or too large for float32. `share` is the largest eigenvalue over the trace."""
    within = (
        (bound <= limit.for_one_row * rows**0.5)
        & (bound <= limit.ceiling)
        & (bound * share <= limit.at_low_rank)
    )
    return within ^ True


def _is_ill_conditioned(problem: Problem, loss: Loss, solver: Solver, limit: Limit) -> Flag:
    """Tests the bound, on the host if it is known there and K's spectrum cannot change the answer."""
    jitter, growth = least_jitter(solver.jitter), error_growth(solver)
    variance, weights = known_variance(problem.kernel, problem.X), problem.given_weights
    is_on_host = not is_traced((problem.lam, weights)) and (is_small(weights) or not on_device(weights))
    if variance is not None and loss._curvature_bound is not None and is_on_host:
        total, rows = float(problem.size), problem.size
        if weights is not None:
            total, rows = (
                float(np.asarray(weights).sum(dtype=float)),
                int(np.count_nonzero(np.asarray(weights))),
            )
        lam = float(problem.lam) + jitter
        bound = growth * total * loss._curvature_bound * variance / lam if lam else math.inf
        if (needed := is_past_limit(bound, rows, limit)) == is_past_limit(bound, rows, limit, share=0):
            return needed
    always = any(map(_depends_on_angles, problem.kernel._walk()))
    return always or settled(_test_in_program(padded_for(solver, problem), loss, limit, jitter, growth))


def _depends_on_angles(k: Kernel) -> bool:
    """ReLU's tangent kernel needs the angle between rows, which loses half its digits if they are close."""
    return isinstance(k, WideNetwork) and k._is_tangent and k.activation == "relu"


@partial(compiled, static_argnums=(2, 3, 4))
def _test_in_program(problem: Problem, loss: Loss, limit: Limit, jitter: float, growth: float) -> jax.Array:
    problem, k = problem.masked(), problem.kernel
    embedded = k._embed(problem.X)
    variances = jnp.abs(k._diagonal(embedded))
    trace = jnp.sum(problem.weights * greatest_curvature(loss, problem) * variances)
    trace = jnp.where(variances.min() < variances.max(), _UNEVEN_DIAGONAL * trace, trace)
    rows, share = jnp.sum(problem.weights != 0, dtype=trace.dtype), jnp.ones_like(trace)
    if (
        not problem.is_weighted
        and min(limit.for_one_row * problem.size**0.5, limit.ceiling) > limit.at_low_rank
    ):
        probes = take(embedded, slice(None, None, problem.size // _PROBES))
        K = kernel_matrix(k, probes, probes)
        share = jnp.linalg.norm(K) / jnp.abs(jnp.trace(K))
    return is_past_limit(growth * trace / (problem.lam + jitter), rows, limit, share)


# Points that float32 cannot tell apart.

TOO_COARSE = (
    "float32 cannot tell nearby values of X apart on the kernel's scale, and they were cast to it before the fit, as "
    "the arguments of jit are. Subtract an offset first, or close over X."
)
# Smaller values are never called too coarse. This is a judgement: they are more likely labels under a tiny lengthscale.
_LEAST_COARSE_VALUE = 2**10


def is_too_coarse(k: Kernel, rows: Tree, weights: jax.Array | None) -> bool | jax.Array:
    """Whether float32's spacing in some column is large beside a lengthscale, where rows have near neighbours."""
    points, parts = points_of(rows), list(_stationary_parts(unobserved(k)))
    if not parts or holds_unrounded(points) or is_sparse(points):
        return False
    return any(map(is_float, jax.tree.leaves(points))) and _is_too_coarse(parts, points, weights)


def _stationary_parts(k: Kernel) -> Iterator[Stationary]:
    """Yields the stationary kernels in a sum or product that are applied to the points directly."""
    if isinstance(k, Sum | Product):
        yield from _stationary_parts(k.left)
        yield from _stationary_parts(k.right)
    elif isinstance(k, Stationary):
        yield k


@compiled
def _is_too_coarse(parts: list[Stationary], points: Tree, weights: jax.Array | None) -> jax.Array:
    # Integer leaves were not cast, so they are ignored.
    floats = jax.tree.map(lambda leaf: leaf if is_float(leaf) else jnp.zeros_like(leaf), points)
    A = flatten_rows(floats if weights is None else fill_masked(floats, weights), jnp.float32)
    lowest, highest = A.min(axis=0), A.max(axis=0)
    largest, width = jnp.maximum(-lowest, highest), highest - lowest
    spacing = jnp.nextafter(largest, jnp.inf) - largest
    are_whole = (largest < 2**24) & jnp.all(jnp.floor(A) == A, axis=0)

    def matters_to(k: Stationary) -> jax.Array:
        length = k.lengthscale * (k.period / (2 * jnp.pi) if isinstance(k, Periodic) else 1)
        # Values with a large offset probably lost digits in the cast, so their limit is stricter. Those that start
        # near zero may have been float32 all along.
        is_coarse = spacing > length * jnp.where(width < largest / 8, 1 / 50, 1 / 2).astype(A.dtype)
        return is_coarse & (width > 0) & (width / len(A) < 10 * jnp.maximum(length, spacing))

    return jnp.any(
        (largest > _LEAST_COARSE_VALUE) & ~are_whole & jnp.stack(list(map(matters_to, parts))).any(axis=0)
    )


# What is known of each kernel's diagonal before the program runs.


def _concrete_sum(value: jax.Array) -> float | None:
    return None if is_traced(value) else float(np.asarray(value).sum())


@formula_dispatch
def known_variance(k: Kernel, X: Tree) -> float | None:
    """Returns k(x, x) if it is concrete and the same at every row, so that a fit knows its precision while tracing."""
    return None


@known_variance.register
def _(k: Categorical | Constant | Tanimoto | Cosine | SpectralMixture, X: Tree) -> float | None:
    return _concrete_sum(k.variance)


@known_variance.register
def _(k: Combination, X: Tree) -> float | None:
    left, right = known_variance(k.left, X), known_variance(k.right, X)
    return None if left is None or right is None else k._join(left, right)


@known_variance.register
def _(k: On, X: Tree) -> float | None:
    return known_variance(k.kernel, X)


@known_variance.register
def _(k: Observed, X: Tree) -> float | None:
    return None if isinstance(X, ObservedRows) else known_variance(k.kernel, X)


@known_variance.register
def _(k: Stationary, X: Tree) -> float | None:
    return None if is_user_defined(k, "profile") else _concrete_sum(k.variance)


# What each solver adds to the test.

# Nyström stays in float32 only if its centres' Gram matrix is positive definite after this many jitters are subtracted.
# This is a judgement: a larger margin hides the jitter better from derivatives, but sends more fits to float64.
_JITTERS_TO_SPARE = 300


@functools.singledispatch
def error_growth(solver: Solver) -> float:
    """Returns a solver's errors in float32, as a multiple of a Cholesky factor's.

    The default is what `bench.sweep` shows for `CG`, which stops at a residual far above rounding, and for
    `StateSpace`, whose scans add their rows one after another.
    """
    return 100.0


@error_growth.register
def _(solver: Cholesky) -> float:
    return 1.0


@error_growth.register
def _(solver: Nystrom) -> float:
    return 10.0  # the jitter on its centres is ten times the rounding error


@error_growth.register
def _(solver: Vecchia) -> float:
    return 10.0  # its small systems are no worse conditioned than the whole, but each rounds in its own way


@functools.singledispatch
def solver_needs_float64(solver: Solver, problem: Problem, structure: Structure) -> Flag:
    """Whether this solver needs float64, however large λ is."""
    return False


@solver_needs_float64.register
def _(solver: CG, problem: Problem, structure: Structure) -> Flag:
    return solver.tol is not None and solver.tol < default_aim(problem.y.dtype)


@solver_needs_float64.register
def _(solver: Vecchia, problem: Problem, structure: Structure) -> Flag:
    """Under changing weights it factorises K with no λ, and float32 would need a nugget that shows."""
    return not structure.is_constant


@solver_needs_float64.register
def _(solver: Nystrom, problem: Problem, structure: Structure) -> Flag:
    """In float32, rounding would change the pivots, and the iterative method stops before derivatives converge."""
    pivots = solver._count and solver.method == "pivoted"
    if holds_unrounded(solver) or pivots or solver._iterates(problem, structure):
        return True
    return _nystrom_loses_digits(solver, problem)


@compiled
def _nystrom_loses_digits(solver: Nystrom, problem: Problem) -> jax.Array:
    """Whether the centres or the targets make Nyström inaccurate in float32.

    Nearly dependent centres let the jitter show in derivatives, and large targets make the likelihood's sums cancel.
    """
    k, problem = problem.kernel, problem.masked()
    centers = k._embed(solver._choose(problem))
    squares = jnp.sum(problem.weights[:, None] * problem.Y**2) / problem.lam
    K = kernel_matrix(k, centers, centers)
    margin = _JITTERS_TO_SPARE * 10 * float(jnp.finfo(K.dtype).eps) * len(K) ** 0.5 * jnp.diagonal(K)
    return ~jnp.isfinite(cholesky(MatrixSystem(-margin, K)).pivots).all() | (
        float(jnp.finfo(K.dtype).eps) * squares > 1
    )


# What each loss adds to the test.


@functools.singledispatch
def greatest_curvature(loss: Loss, problem: Problem) -> jax.Array | float:
    """Returns a rough upper bound on the loss's second derivative at each row."""
    if loss._curvature_bound is not None:
        return loss._curvature_bound
    terms = terms_of(loss, problem)
    Y, share = terms.Y, problem.share[:, None]
    mean = jnp.sum(share * Y, axis=0, keepdims=True)
    # The targets of an unknown loss cannot be centred, so their offset costs digits too.
    offset = jnp.abs(mean) / jnp.sqrt(jnp.sum(share * (Y - mean) ** 2, axis=0, keepdims=True))
    return ((1 + offset) * jnp.maximum(terms._second(Y), terms._second(jnp.zeros_like(Y)))).max(axis=1)


@greatest_curvature.register
def _(loss: Kinked, problem: Problem) -> jax.Array | float:
    """A kink has no curvature, but α is as large as under a smooth loss whose slope turns over the targets' spread.

    Where the heavy rows leave f undetermined, the lightest rows decide it, so they must not be lost to rounding.
    """
    Y, weights = Terms.of(loss, problem).Y, problem.weights
    spread = typical_size(Y - median(Y, weights != 0)[None], weights != 0).min()
    return (
        jnp.mean(weights, where=weights != 0) / jnp.min(weights, where=weights != 0, initial=jnp.inf) / spread
    )


@greatest_curvature.register
def _(loss: Counts, problem: Problem) -> jax.Array:
    return 1 + problem.Y.max(axis=1)  # the curvature is at most about the rate, which is fitted to the counts


@greatest_curvature.register
def _(loss: StudentT, problem: Problem) -> jax.Array | float:
    """Its curvature changes sign within a few scales, which makes derivatives about ten times as sensitive."""
    return 10 * (loss.df + 1) / loss.df / loss.scale**2
