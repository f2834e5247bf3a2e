"""The stored names of classes and fields, which never change with the code's, and the migration of older files."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._base.info import Info
from jaxkern._base.pytree import Node, Pytree, Tree
from jaxkern._base.rows import ObservedRows, SparseRows
from jaxkern._fitting.by_target import ByTarget
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.model import Model
from jaxkern._fitting.noise import NoiseFunction, NoiseGroups
from jaxkern._fitting.twins import Remainders
from jaxkern._host.precision import can_widen
from jaxkern._host.unrounded import Unrounded
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Constant, Kernel, On, Plain, Product, Sum
from jaxkern._kernels.categorical import Categorical
from jaxkern._kernels.dot_product import Linear, Polynomial, Tanimoto
from jaxkern._kernels.function import Function
from jaxkern._kernels.indexed import Precomputed, Tasks, tasks_with_levels
from jaxkern._kernels.networks import NNGP, NTK, ConvNNGP, ConvNTK
from jaxkern._kernels.observed import Observed, operators_of, unobserved
from jaxkern._kernels.periodic import Cosine, Periodic, SpectralMixture
from jaxkern._kernels.stationary import RBF, Laplacian, LearntMatern, Matern, RationalQuadratic
from jaxkern._kernels.tangent import Tangent
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.grids import Axis, Lattice, Layout
from jaxkern._losses.base import FunctionLoss, Squared
from jaxkern._losses.kinked import EpsilonInsensitive, Hinge, Quantile
from jaxkern._losses.smooth import Huber, Logistic, NegativeBinomial, Poisson, Softmax, SquaredHinge
from jaxkern._losses.student import StudentT
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.grid import Grid, OnGrid
from jaxkern._solvers.kriging import Kriging
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem, Trend
from jaxkern._solvers.state_space import StateSpace
from jaxkern._solvers.vecchia import Vecchia
from jaxkern._statistics.bandwidths import RankRBF
from jaxkern._tuning.lambda_path import LambdaPath
from jaxkern._tuning.tune import Trace
from jaxkern._unsupervised.diagnosis import Diagnosis
from jaxkern._unsupervised.parzen import Parzen, Smoother
from jaxkern._unsupervised.pca import KernelPCA


class StoredKernel(Pytree):
    """How a file holds a kernel together with the mean and the operators that it was fitted with."""

    kernel: Kernel
    mean: UserCode | None
    operators: tuple[tuple[UserCode, Tree], ...]
    has_intercept: bool  # this is true in every file
    output: jax.Array | None


def with_mean_in_kernel(owner: Problem | Expansion) -> Tree:
    """Returns a problem or an expansion as a file holds it, with its mean and operators in a `StoredKernel`."""
    name, (k, trend) = (
        ("kernel", owner.process) if isinstance(owner, Problem) else ("_kernel", owner._process)
    )
    if trend.mean is None and not isinstance(k, Observed):
        return owner
    return owner._replace(
        **{name: StoredKernel(unobserved(k), trend.mean, operators_of(k), True, trend.output)}
    )


def with_mean_in_trend(owner: Tree) -> Tree:
    """The reverse of `with_mean_in_kernel`."""
    prefix, problem = ("", owner) if isinstance(owner, Problem) else ("_", getattr(owner, "_problem", None))
    k, mean, output = getattr(owner, prefix + "kernel"), None, None
    if isinstance(stored := k, StoredKernel):
        rows = problem.X if problem else owner.centers
        is_observed = stored.operators or stored.mean is None or isinstance(rows, ObservedRows)
        k = Observed.around(stored.kernel, _operators=stored.operators) if is_observed else stored.kernel
        mean, output = stored.mean, stored.output
    # An expansion's intercept has a first axis only for tasks' levels, and then as many axes as α.
    has_levels = owner.intercept if isinstance(owner, Problem) else owner.intercept.ndim == owner.alpha.ndim
    trend = Trend(mean, tasks=tasks_with_levels(unobserved(k)) if has_levels else None, output=output)
    return owner._replace(**{prefix + "kernel": k, prefix + "trend": trend})


class Entry(NamedTuple):
    cls: type[Node]
    fields: dict[str, str]  # from the stored name to the attribute


def _entry(cls: type[Node], fields: str = "") -> Entry:
    """Each word of `fields` is `stored=attribute`, or one name for both."""
    pairs = [word.partition("=") for word in fields.split()]
    return Entry(cls, {stored: attribute or stored for stored, _, attribute in pairs})


_CLASSIFIER = "classes boolean=_boolean lowest=_lowest"
_NETWORK = "depth weight_variance bias_variance activation"
_EXPANSION = (
    "kernel=_kernel centers alpha intercept labels=_labels remainders=_remainders predictor=_predictor"
)
_MODEL = _EXPANSION + " info loss solver lam problem=_problem used=_used noise=_noise"

CLASSES = {
    "Constant": _entry(Constant, "variance"),
    "Sum": _entry(Sum, "left right"),
    "Product": _entry(Product, "left right"),
    "On": _entry(On, "kernel code=_code"),
    "Plain": _entry(Plain, "code=_code"),
    "Function": _entry(Function, "code=_code params positive"),
    "RBF": _entry(RBF, "gamma variance"),
    "RankRBF": _entry(RankRBF, "gamma variance sorted=_sorted"),
    "Matern": _entry(Matern, "gamma variance nu"),
    "LearntMatern": _entry(LearntMatern, "gamma variance nu"),
    "RationalQuadratic": _entry(RationalQuadratic, "gamma variance alpha"),
    "Laplacian": _entry(Laplacian, "gamma variance"),
    "Periodic": _entry(Periodic, "gamma variance period"),
    "Cosine": _entry(Cosine, "period variance"),
    "Polynomial": _entry(Polynomial, "degree c gamma"),
    "Linear": _entry(Linear, "variance"),
    "Tasks": _entry(Tasks, "count rank factor variance own_levels"),
    "Categorical": _entry(Categorical, "gamma variance"),
    "Tanimoto": _entry(Tanimoto, "variance"),
    "SpectralMixture": _entry(SpectralMixture, "count frequency gamma variance"),
    "Precomputed": _entry(Precomputed, "K=_matrix variance"),
    "NNGP": _entry(NNGP, _NETWORK),
    "NTK": _entry(NTK, _NETWORK),
    "ConvNNGP": _entry(ConvNNGP, _NETWORK + " readout"),
    "ConvNTK": _entry(ConvNTK, _NETWORK + " readout"),
    "Tangent": _entry(Tangent, "code=_code params=_params variance"),
    "Observed": _entry(StoredKernel, "kernel mean operators has_intercept output"),
    "Readings": _entry(ObservedRows, "points value slope applied owners point_count"),
    "Squared": _entry(Squared),
    "Logistic": _entry(Logistic, _CLASSIFIER),
    "Softmax": _entry(Softmax, _CLASSIFIER),
    "SquaredHinge": _entry(SquaredHinge, _CLASSIFIER),
    "Hinge": _entry(Hinge, _CLASSIFIER),
    "Huber": _entry(Huber, "delta"),
    "Poisson": _entry(Poisson),
    "NegativeBinomial": _entry(NegativeBinomial, "dispersion"),
    "StudentT": _entry(StudentT, "df scale"),
    "EpsilonInsensitive": _entry(EpsilonInsensitive, "epsilon"),
    "Quantile": _entry(Quantile, "q"),
    "UserLoss": _entry(FunctionLoss, "code=_code"),
    "Cholesky": _entry(Cholesky, "jitter"),
    "CG": _entry(CG, "tol max_steps rank probes progress=_progress key=_key"),
    "Nystrom": _entry(Nystrom, "count=_count points=_points method key=_key labels=_labels tol iterative"),
    "StateSpace": _entry(StateSpace),
    "Vecchia": _entry(Vecchia, "neighbors"),
    "Kriging": _entry(Kriging, "scale shift targets order count"),
    "Grid": _entry(Grid, "tol max_steps rank probes progress=_progress key=_key layout=_layout"),
    "OnGrid": _entry(OnGrid, "layout"),
    "Layout": _entry(Layout, "terms is_kronecker"),
    "Axis": _entry(Axis, "parts shape cells points"),
    "Lattice": _entry(Lattice, "parts shape cells spacings"),
    "SparseRows": _entry(SparseRows, "indices values features"),
    "Problem": _entry(
        Problem, "kernel X y given_weights lam intercept labels boolean target_labels target_scales copies"
    ),
    "Info": _entry(Info, "ok residual steps jitter standard_error gap wide"),
    "Unrounded": _entry(Unrounded, "parts"),
    "Remainders": _entry(Remainders, "wide alpha intercept differentiated"),
    "Expansion": _entry(Expansion, _EXPANSION),
    "Model": _entry(Model, _MODEL),
    "ByTarget": _entry(ByTarget, _MODEL + " parts=_parts"),
    "NoiseFunction": _entry(NoiseFunction, "log level"),
    "NoiseGroups": _entry(NoiseGroups, "labels name by_group column values by_value"),
    "KernelPCA": _entry(KernelPCA, _EXPANSION + " eigenvalues info"),
    "Parzen": _entry(Parzen, "centers weights root=_root window labels=_labels"),
    "Smoother": _entry(Smoother, "density targets"),
    "LambdaPath": _entry(LambdaPath, "lams alpha intercept errors best_lam best info remainders=_remainders"),
    "Trace": _entry(Trace, "loss steps converged lam_at_bound explains_nothing"),
    "Diagnosis": _entry(
        Diagnosis,
        "rows sampled ambient_dimension intrinsic_dimension distance_spread nearest_similarity mean_similarity "
        "suggested_gamma lam degrees_of_freedom smallest_eigenvalue mercer",
    ),
}
NAMES = {entry.cls: name for name, entry in CLASSES.items()}

# These attributes belong to one machine or one run. A loaded object gets the values given here.
NOT_STORED = {"_devices": Devices(), **dict.fromkeys(["_start", "_hold", "_posterior", "_traced", "_graph"])}
# These are either unset in anything that is saved, or set later in loading.
UNSET = {
    **dict.fromkeys(["_given_name", "_labels", "trend", "_trend", "origin", "_fitted_kernel"]),
    **dict.fromkeys(["noise_groups", "target_weights", "likelihood"]),
    **dict.fromkeys(["_is_unconstrained", "keeps_masked_rows"], False),
}


# The fields that each released version added, with their values for an older file.
_ADDED_IN: dict[int, dict[str, dict[str, object]]] = {
    3: {
        "Problem": {"target_labels": None},
        "Nystrom": {"labels": None, "tol": None, "iterative": None},
        "Trace": {"explains_nothing": None},
        **dict.fromkeys(("Expansion", "Model", "KernelPCA"), {"remainders": None}),
    },
    4: {"Info": {"wide": None}, "LambdaPath": {"remainders": None}},
    5: {"Tasks": {"own_levels": None}, "Problem": {"target_scales": None}},
    6: {
        **dict.fromkeys(("Expansion", "KernelPCA"), {"predictor": None}),
        "Model": {"predictor": None, "noise": None},
        "Observed": {"output": None},
        "Problem": {"copies": None},
    },
}


def migrated(version: int, name: str, fields: dict[str, object]) -> dict[str, object]:
    """Returns an object's stored fields, with defaults for those that later versions added."""
    if version == 1 and name == "Function":
        # Any `positive` that was not false or empty meant every parameter.
        flags = fields.get("positive")
        return fields | {"positive": any(flags.values()) if isinstance(flags, dict) else bool(flags)}
    later = [_ADDED_IN[one].get(name, {}) for one in _ADDED_IN if one > version]
    return {field: value for added in later for field, value in added.items()} | fields


def with_added_values(version: int, built: Tree) -> Tree:
    """Completes an object that was built from `migrated` fields, with the values that depend on its arrays."""
    if version >= 4:
        return built
    if isinstance(built, Info):
        return built._replace(wide=jnp.zeros_like(built.ok))
    if not isinstance(built, Model):
        return built
    # Version 3 stored a pair of arrays here, for a support vector machine that worked in float64.
    stored: Tree = built._remainders
    if stored is None and not can_widen(built.alpha.dtype):
        return built
    wide = jnp.full_like(built.info.ok, stored is not None)
    alpha, intercept = stored or map(jnp.zeros_like, (built.alpha, built.intercept))
    remainders = Remainders(wide, alpha, intercept, jnp.zeros_like(wide))
    return built._replace(_remainders=remainders, info=built.info._replace(wide=wide))
