"""What a file leaves out of an expansion, and how loading makes it again.

Traced user code is never stored. Nor is an exact solver's factor, which is large and laid out for one device.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, row_count, take
from jaxkern._base.rows import points_of
from jaxkern._fitting.choice import Storage, choose_solver
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.model import Model
from jaxkern._fitting.twins import blank
from jaxkern._host.compiling import compiled
from jaxkern._host.points import bind_kernel
from jaxkern._host.precision import unrounded_result
from jaxkern._host.unrounded import Unrounded, is_unrounded, without_remainders
from jaxkern._inputs.operators import bound_trend
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.observed import Observed
from jaxkern._linalg.factor import Factor
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._linalg.kalman import SeriesSystem
from jaxkern._linalg.products import kernel_matrix
from jaxkern._linalg.systems import KernelSystem, MatrixSystem, System
from jaxkern._solvers.base import Posterior, Solver
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky, direct_inverse
from jaxkern._solvers.exact import ExactPosterior, MaskedRows
from jaxkern._solvers.kriging import Kriging
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.nystrom_direct import Features, FeatureSystem, NystromPosterior
from jaxkern._solvers.problem import Problem, Process
from jaxkern._solvers.state_space import SeriesPosterior, StateSpace, filter_inverse

# A user's kernel is compared with the saved one on at most this many rows. Their 256 values add little to a file.
# Saved files hold those values, so the number must not change.
_PROBE_ROWS = 16


class Stored(NamedTuple):
    """The parts of a loaded model from which its posterior is rebuilt."""

    process: Process
    centers: Tree
    lam: jax.Array
    jitter: jax.Array
    problem: Problem | None  # this is masked, and a streamed model has none
    essentials: dict[str, jax.Array]


@functools.singledispatch
def essentials(posterior: Posterior) -> dict[str, jax.Array]:
    """Returns what a file holds of a posterior, in a form for any device. `restored_posterior` rebuilds the rest."""
    return {}


@essentials.register
def _(posterior: ExactPosterior) -> dict[str, jax.Array]:
    return {"solved": posterior.solved}


@essentials.register
def _(posterior: NystromPosterior) -> dict[str, jax.Array]:
    features, factor = posterior.features, cast(Factor, posterior.inverse.factor)
    return {"basis": features.basis, "jitter": features.prior.shift, "factor": factor.matrix()}


@functools.singledispatch
def restored_posterior(solver: Solver, stored: Stored) -> Posterior:
    """Returns the posterior of a loaded model. By default, it solves the problem again."""
    assert stored.problem is not None
    return cast(Posterior, solver.solve(stored.problem._replace(lam=stored.lam + stored.jitter)).posterior)


@restored_posterior.register
def _(solver: Cholesky, stored: Stored) -> Posterior:
    system = _system(stored, stored.lam + stored.jitter)
    return ExactPosterior(system, direct_inverse(system), *_solved(stored))


@restored_posterior.register
def _(solver: CG, stored: Stored) -> Posterior:
    system, terms = (
        solver._matrix_free(_system(stored, stored.lam)),
        cast(Problem, stored.problem).trend_terms,
    )
    return ExactPosterior(system, solver._invert(system, terms), *_solved(stored))


@restored_posterior.register
def _(solver: StateSpace, stored: Stored) -> Posterior:
    system = SeriesSystem.along(_system(stored, stored.lam))
    return SeriesPosterior(system, filter_inverse(system), *_solved(stored))


@restored_posterior.register
def _(solver: Nystrom, stored: Stored) -> Posterior:
    (k, trend), problem, kept = stored.process, stored.problem, stored.essentials
    if problem is not None and not kept:
        return solver._deferred(problem, stored.centers)
    L, centers = kept["factor"], k._embed(stored.centers)
    prior = MatrixSystem(kept["jitter"], kernel_matrix(k, centers, centers))
    T = trend.columns(stored.centers, L.dtype) if len(L) > prior.size else None
    features = Features(k, centers, T, prior, kept["basis"])
    system: System = MatrixSystem(jnp.zeros_like(L[0]), matmul(L, L.T))
    if problem is not None:
        system = FeatureSystem.of(features, problem.design(), problem.weights, stored.lam, solver._devices)
    return NystromPosterior(features, system, DirectInverse(Factor.of(L)), stored.lam)


def _system(stored: Stored, lam: jax.Array) -> KernelSystem:
    problem = cast(Problem, stored.problem)
    return KernelSystem.of(problem.kernel, problem.X, problem.weights, lam)


def _solved(stored: Stored) -> tuple[jax.Array, MaskedRows | None, jax.Array | None]:
    """Returns the last three fields of an `ExactPosterior`."""
    problem = cast(Problem, stored.problem)
    return stored.essentials["solved"], MaskedRows.of(problem), problem.trend_at(problem.X)


# What `encode` and `decode` call for each expansion.


def notes(expansion: Expansion) -> dict[str, Tree]:
    """Returns what a file must hold for `rebuilt`, besides the expansion's fields."""
    rank = _batch_rank(expansion)
    return {"batch_rank": rank, **_for_each_member(_notes, rank)(expansion)}


def rebuilt(expansion: Expansion, notes: dict[str, Tree], mean_only: bool) -> Expansion:
    """Returns a loaded expansion with the user's code traced and checked, and with its posterior unless `mean_only`."""
    for_each = lambda fn: _for_each_member(fn, notes["batch_rank"])  # noqa: E731
    if notes["probes"]:
        expansion = for_each(_with_code_traced)(expansion)
        # Files before format version 4 lack the last probes, which cover every row.
        for found, saved in zip(for_each(_probes)(expansion), notes["probes"], strict=False):
            tolerance = 1e-3 if saved.dtype == jnp.float32 else 1e-8
            if not np.allclose(found, saved, 0, tolerance * np.nanmax(np.abs(saved)), equal_nan=True):
                raise ValueError(
                    "The functions given do not compute what the saved ones did. Pass the same functions, "
                    "closing over the same values, in the same order."
                )
    if isinstance(expansion._predictor, Kriging):
        expansion = expansion._replace(
            _predictor=expansion._predictor._replace(_fitted_kernel=expansion._kernel)
        )
    if notes["posterior"] is None or mean_only:
        return expansion
    assert isinstance(expansion, Model)
    if expansion._problem is not None and not notes["batch_rank"]:
        choose_solver(expansion.solver, expansion._problem, Storage())  # refuses a factor too large here
    if is_unrounded(notes["posterior"]):
        exact = lambda *inputs: Unrounded.of(_posterior(*inputs))  # noqa: E731
        return expansion._replace(_posterior=unrounded_result(exact, True, expansion, notes["posterior"]))
    inputs = without_remainders(expansion), notes["posterior"]
    if np.all(expansion.info.wide):  # its posterior is made in float64, when a variance first needs it
        return expansion._replace(_posterior=blank(jax.eval_shape(for_each(_posterior), *inputs)))
    return expansion._replace(_posterior=for_each(_posterior)(*inputs))


def _for_each_member(fn: Callable[..., Tree], rank: int) -> Callable[..., Tree]:
    return _for_each_member(jax.vmap(fn), rank - 1) if rank else fn


def _parts_with_user_code(expansion: Expansion) -> list[Kernel]:
    """Returns the parts of the kernel that hold the user's traced code, outermost first."""
    return [part for part in expansion._kernel._walk() if _code_of(part) and _code_of(part).program]


def _code_of(part: Tree) -> Tree:
    return part._traced or getattr(part, "_code", None)


def _batch_rank(expansion: Expansion) -> int:
    """Returns how many axes `vmap` has added. The user's code was traced without them."""
    if isinstance(expansion, Model):
        return expansion.lam.ndim
    for part in _parts_with_user_code(expansion):
        inputs, parameters = (
            _code_of(part).program.value[0].invars,
            jax.tree.leaves(part._replace(_traced=None)),
        )
        if part._traced and parameters:
            return parameters[0].ndim - inputs[0].aval.ndim
        # The outermost part was traced on one row of X.
        return jax.tree.leaves(expansion.centers)[-1].ndim - 1 - inputs[-1].aval.ndim
    return 0


def _notes(expansion: Expansion) -> dict[str, Tree]:
    posterior = getattr(expansion, "_posterior", None)
    return {"probes": _probes(expansion), "posterior": posterior and _essentials(posterior)}


def _essentials(posterior: Tree) -> Tree:
    return (
        Unrounded(tuple(map(_essentials, posterior.parts)))
        if is_unrounded(posterior)
        else essentials(posterior)
    )


def _has_users_loss(expansion: Tree) -> bool:
    return isinstance(expansion, Model) and expansion.loss._is_user_defined and bool(expansion._problem)


def _probes(expansion: Tree) -> list[jax.Array]:
    """Returns values by which to recognise the user's code: first among a few rows, and then at every row."""
    values, at_each, (k, trend), dtype = [], [], expansion._process, expansion.intercept.dtype
    if isinstance(k, Observed) or trend.mean or any(map(_code_of, k._walk())):
        rows = k._embed(few := _probe_rows(without_remainders(expansion.centers)))
        values += jax.tree.leaves((k._block(rows, rows), trend.mean_at(few, dtype)))
        at_each += jax.tree.leaves(_at_each_row(expansion._process, without_remainders(expansion.centers)))
    if isinstance(k, Observed):
        values += k.probes(rows)
    if _has_users_loss(expansion):
        Y = expansion._problem.masked().Y
        values.append(expansion.loss._values(_probe_rows(Y), _probe_rows(Y)[::-1] / 2))
        at_each.append(expansion.loss._values(Y, Y[::-1] / 2))
    return values + at_each


@compiled
def _at_each_row(process: Process, X: Tree) -> tuple[jax.Array, jax.Array | None]:
    k = process.kernel
    sums = kernel_matrix(k, k._embed(X), k._embed(_probe_rows(X))).sum(axis=1)
    return sums, process.trend.mean_at(X, sums.dtype)


def _probe_rows(rows: Tree) -> Tree:
    return take(rows, slice(None, None, -(-row_count(rows) // _PROBE_ROWS)))


def _with_code_traced(expansion: Tree) -> Expansion:
    rows, dtype = without_remainders(expansion.centers), expansion.alpha.dtype
    k = bind_kernel(expansion._kernel, rows, dtype)
    process = Process(k, bound_trend(expansion._trend, k, points_of(rows), dtype))
    if getattr(expansion, "_problem", None):
        expansion = expansion._replace(_problem=expansion._problem.with_process(process))
    if _has_users_loss(expansion):
        expansion = expansion._replace(loss=expansion.loss._bind(expansion._problem))
    return expansion._with_process(process)


@compiled
def _posterior(model: Model, kept: dict[str, jax.Array]) -> Posterior:
    problem = model._problem.masked_differentiably() if model._problem else None
    return restored_posterior(
        model.solver, Stored(model._process, model.centers, model.lam, model.info.jitter, problem, kept)
    )
