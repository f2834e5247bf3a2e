"""Works out why a solve failed. It runs on the host, and only after a failure."""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxkern._base.info import RESIDUAL_LIMIT, FitError, Info
from jaxkern._base.platform import is_widened
from jaxkern._base.pytree import is_traced, take
from jaxkern._fitting.conditioning import TOO_COARSE, is_too_coarse, needs_float64, precision_for
from jaxkern._host.precision import NO_FLOAT64, unrounded_result
from jaxkern._inputs.problem import check_problem, check_rules
from jaxkern._linalg.cg import default_limit
from jaxkern._linalg.products import kernel_matrix
from jaxkern._losses.base import Loss
from jaxkern._losses.kinked import Hinge
from jaxkern._solvers import nystrom_iteration
from jaxkern._solvers.base import Solver, Structure, fallback
from jaxkern._solvers.cg import CG, DEFAULT_CG_STEPS
from jaxkern._solvers.grid import Grid
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem

# K is examined on at most this many rows, so that its eigenvalues take about a second.
_SAMPLE_ROWS = 1024
# Any solver should resolve this ratio of weights. It is a judgement, used only to test whether weights are to blame.
_SAFE_WEIGHT_RATIO = 100


def has_failed(info: Info) -> bool:
    """Whether `ok` is concrete and false. It is concrete under `grad` alone, as are inputs after `stop_gradient`."""
    return not is_traced(info.ok) and not info.ok


def variance_error(solver: Solver) -> FitError:
    cures: dict[type, str] = {
        **dict.fromkeys((CG, Grid), "Raise max_steps, rank or lam."),
        Nystrom: "Use fewer centres or a larger lam.",
    }
    return FitError(f"{solver!r} could not resolve the variances. {cures.get(type(solver), 'Raise lam.')}")


class Suspect(NamedTuple):
    """An option that may have made a fit fail."""

    without: "Solver"  # if this solver succeeds, the option is to blame
    message: str
    used_up: bool = False  # whether the steps reported reach the option's limit


@functools.singledispatch
def suspects(solver: Solver, problem: Problem, structure: Structure, info: Info) -> list[Suspect]:
    """Returns the solver's options that may have made this fit fail, the likeliest first."""
    return []


@suspects.register
def _(solver: CG, problem: Problem, structure: Structure, info: Info) -> list[Suspect]:
    dtype, reached = info.residual.dtype, f"a relative residual of {float(info.residual):.2g}"
    steps = (
        f"CG stopped after {solver.max_steps} steps, and the fit has {reached}. Raise max_steps, rank or lam."
    )
    longer = solver._replace(max_steps=max(DEFAULT_CG_STEPS, 2 * solver.max_steps), _progress=False)
    found = [Suspect(longer, steps, used_up=bool(info.steps >= solver.max_steps))]
    if solver.tol and solver.tol < default_limit(dtype):
        message = f"tol={solver.tol:g} is below what {dtype} reaches here: {reached}. Raise tol."
        found.append(Suspect(longer._replace(tol=None), message))
    return found


@suspects.register
def _(solver: Nystrom, problem: Problem, structure: Structure, info: Info) -> list[Suspect]:
    tried_direct = not solver._iterates(problem, structure) or fallback(solver, problem, structure)
    if tried_direct or (not solver.iterative and solver._direct_share(problem) > 1):
        return []
    cause = "converged, but its jitter and rounding may move f by over 1%. Use float64"
    if not info.residual <= nystrom_iteration.iterative_tolerances(solver.tol, info.residual.dtype)[1]:
        cause = (
            f"stopped at a relative error of {float(info.residual):.2g}, after {int(info.steps)} steps. "
            "Raise tol or lam"
        )
    return [
        Suspect(
            solver._replace(iterative=False), f"Nystrom's iterative method {cause}, or pass iterative=False."
        )
    ]


def explain(
    problem: Problem | None,
    loss: Loss,
    solver: Solver,
    info: Info,
    works: Callable[[Problem, Loss, Solver], jax.Array],
) -> ValueError:
    """Returns the error for a concrete call that failed. `works` says whether it succeeds with other inputs."""
    if problem is None:
        return FitError(f"The result cannot be trusted: its relative residual is {float(info.residual):.2g}.")
    if problem.y.dtype == np.float32 and is_too_coarse(problem.kernel, problem.X, problem.given_weights):
        return FitError(TOO_COARSE)
    if info.wide and not is_widened.value:
        return unrounded_result(partial(explain, works=works), True, problem, loss, solver, info)
    return _explain(problem, loss, solver, info, lambda problem, solver: works(problem, loss, solver))


def _explain(
    problem: Problem, loss: Loss, solver: Solver, info: Info, works: Callable[[Problem, Solver], jax.Array]
) -> ValueError:
    check_problem(problem)
    problem = problem.masked()
    check_rules(loss, problem)
    if not precision_for(problem, loss, solver, needs_float64(problem, loss, solver)).sufficient:
        return FitError(NO_FLOAT64)
    for suspect in suspects(solver, problem, loss._structure, info):
        # Under the squared loss the reported steps are the solver's own, so reaching its limit needs no second try.
        if (loss._is_quadratic and suspect.used_up) or works(problem, suspect.without):
            return FitError(suspect.message)
    if isinstance(loss, Hinge) and problem.lam == 0:
        return FitError(
            f"lam=0 asks for a hard margin, but the kernel does not separate the classes by one that {solver!r} "
            f"resolves in {problem.y.dtype}. Give lam above zero for a soft margin."
        )
    weights = np.asarray(problem.weights)
    counted = np.flatnonzero(weights)
    usual = np.quantile(weights[counted], 0.1, method="lower")
    capped = problem._replace(given_weights=jax.numpy.minimum(problem.weights, _SAFE_WEIGHT_RATIO * usual))
    if weights.max() > 10 * _SAFE_WEIGHT_RATIO * usual and works(capped, solver):
        return FitError(
            f"The result cannot be trusted: the weights are too uneven for {solver!r} in {weights.dtype}. Row "
            f"{weights.argmax()} has {weights.max():.3g}, and others {usual:.3g}. Lower the largest, or use "
            "jk.Cholesky()."
        )
    if loss._is_user_defined:
        return FitError(
            f"Newton's method found no minimum of {loss!r} in {int(info.steps)} steps. The loss must be finite and "
            "convex in f, with a continuous derivative. For a kink, use jk.Hinge, jk.EpsilonInsensitive or "
            "jk.Quantile. Otherwise raise lam."
        )
    sample = problem.kernel._embed(take(problem.X, _evenly_spaced(counted)))
    leaves = jax.tree.leaves(problem.X)
    points = np.column_stack([np.asarray(leaf, float).reshape(len(leaf), -1)[counted] for leaf in leaves])
    return _matrix_error(
        np.asarray(kernel_matrix(problem.kernel, sample, sample)),
        _repeated_pair(points, counted) if loss._is_quadratic else None,
        float(problem.lam),
        float(problem.kernel_scale()),
        info,
        lambda lam: works(problem._replace(lam=jax.numpy.full_like(problem.lam, lam)), solver),
    )


def solve_error(K: np.ndarray, lam: float, info: Info, works: Callable[[float], jax.Array]) -> ValueError:
    """Returns the error for a failed `jk.solve`. `works` says whether it succeeds with another λ."""
    rows = np.arange(len(K))
    sample = K[np.ix_(_evenly_spaced(rows), _evenly_spaced(rows))]
    return _matrix_error(
        sample, _repeated_pair(K, rows), lam, float(np.abs(np.diag(K)).mean()) or 1.0, info, works
    )


def _evenly_spaced(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // _SAMPLE_ROWS)]


def _repeated_pair(points: np.ndarray, rows: np.ndarray) -> tuple[int, int] | None:
    _, first, group = np.unique(points, axis=0, return_index=True, return_inverse=True)
    later = np.flatnonzero(first[group] != np.arange(len(points)))
    return (rows[first[group[later[0]]]], rows[later[0]]) if len(later) else None


def _matrix_error(
    K: np.ndarray,
    repeats: tuple[int, int] | None,
    lam: float,
    scale: float,
    info: Info,
    works: Callable[[float], jax.Array],
) -> FitError:
    """Returns an error that blames K or λ, and names a λ that works if it finds one."""
    eps = float(np.finfo(K.dtype).eps)
    wider = ", or let it work in float64" * (K.itemsize < 8)
    residual = float(info.residual)
    symptom = (
        f"its relative residual is {residual:.2g}" if residual > RESIDUAL_LIMIT else "rounding decides it"
    )
    symptom = symptom if math.isfinite(residual) else "the solve broke down"
    start = f"The result cannot be trusted: {symptom}."
    if not np.isfinite(K).all():
        return FitError(
            f"{start} The kernel gives NaN or infinity on these rows. Check it, or rescale X{wider}."
        )
    if np.abs(K - K.T).max() > 1e3 * eps * np.abs(K).max():
        return FitError(f"{start} The kernel is not symmetric. Make k(x, z) equal k(z, x).")
    values = np.linalg.eigvalsh(K.astype(float))
    if values[0] < -100 * eps * np.abs(values).max():
        cause = f"The kernel is not positive semi-definite: K has the eigenvalue {values[0]:.3g}"
        cure, lam = "Use a valid kernel", max(lam, -values[0] / 2)
    elif repeats:
        cause = f"X has repeated rows ({repeats[0]} and {repeats[1]}), so K is singular, and lam={lam:.3g} is too small"
        cure = f"Merge repeated rows into one with their mean target and total weight{wider}"
    else:
        cause = f"lam={lam:.3g} is below what {K.dtype} resolves beside kernel values of about {scale:.3g}"
        cure = f"Raise lam{wider}"
    lowest = math.floor(math.log10(max(lam, eps * scale)) + 1e-6) + 1
    working = next((10.0**power for power in range(lowest, lowest + 12) if works(10.0**power)), None)
    return FitError(f"{start} {cause}. {cure}." + (f" lam={working:g} works." if working else ""))
