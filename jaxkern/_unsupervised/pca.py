"""Principal components in a kernel's feature space."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import FitError, Info, nan_derivatives_unless
from jaxkern._base.platform import is_widened, plan
from jaxkern._base.pytree import Tree, show
from jaxkern._base.types import Points
from jaxkern._fitting import twins
from jaxkern._fitting.conditioning import TOO_COARSE, points_survive_cast, rows_need_float64
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.failures import has_failed
from jaxkern._fitting.twins import Origin
from jaxkern._host import reading
from jaxkern._host.compiling import Call, compiled
from jaxkern._host.placement import runs_on_device_of
from jaxkern._host.precision import NO_FLOAT64, Flag, Precision, rule_applies, settled, without_derivatives
from jaxkern._host.unrounded import without_remainders
from jaxkern._inputs.problem import check_problem, read_without_targets
from jaxkern._kernels.base import KernelLike
from jaxkern._linalg import eigen
from jaxkern._linalg.cg import default_limit
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.systems import KernelSystem, MatrixFreeSystem, System
from jaxkern._solvers.problem import Problem

# Float64 is needed if two eigenvalues are nearer than this share of K's trace. Rounding turns an eigenvector by about
# ε · trace / gap, which at this gap is 0.4% in float32.
_LEAST_GAP = 3e-5
_Eigensolution = tuple[eigen.Eigenpairs, jax.Array]  # the eigenpairs, and the steps taken to find them


class KernelPCA(Expansion):
    """What `kernel_pca` returns. Called on m points, it gives their coordinates, of shape (m, components).

    Attributes:
        eigenvalues: (components,), of the centred Gram matrix: n times each component's variance.
        info: an `Info`, which says whether the components can be trusted.
    """

    eigenvalues: jax.Array
    info: Info

    def __repr__(self) -> str:
        return f"KernelPCA(kernel={self._kernel!r}, eigenvalues={show(self.eigenvalues)})"


@runs_on_device_of("X")
def kernel_pca(
    k: KernelLike, X: Points, components: int, *, method: str | None = None, key: jax.Array | None = None
) -> KernelPCA:
    """The directions of greatest variance in feature space. Components past the kernel's rank are zero.

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
        components: how many to find, at most n.
        method: "dense", or "iterative", which never holds K and is the default for few components of many rows.
        key: a random key for the iterative method's start.

    Returns:
        A `KernelPCA`.

    Raises:
        ValueError: for NaN, shapes that disagree, or a value out of range.
        FitError: if the components are lost in the rounding of K, or were not found.

    >>> pca = jk.kernel_pca(jk.Linear(), [[0.0, 0.0], [1.0, 1.0], [5.0, 5.0]], 1)
    >>> print(f"{pca([[3.0, 3.0]])[0, 0]:.3f}")
    1.414
    """
    problem = read_without_targets(k, X)
    count = reading.as_count(components, "components")
    if count > problem.size:
        raise ValueError(f"There are {problem.size} rows, too few for {count} components.")
    if method not in (None, "dense", "iterative"):
        raise ValueError(f'method must be "dense" or "iterative", not {method!r}.')
    few = eigen.krylov_size(count) <= problem.size // (1 if method else 2)
    iterative = few and (method == "iterative" if method else problem.size > plan().whole_rows)
    if not iterative:
        cure = 'Use fewer rows, or few components and method="iterative".'
        eigen.check_decomposable(problem.size, problem.y, "A dense kernel_pca", cure)
    key, options = jax.random.key(0) if key is None else key, (count, iterative)
    search, needed = None, rule_applies(problem.y.dtype) and rows_need_float64(problem.X)
    if rule_applies(problem.y.dtype) and not needed:
        search, needed = _eigensolve(without_derivatives(problem), key, *options)
    precision, make = (
        Precision.of(settled(needed)).requiring(points_survive_cast(problem)),
        Call(_components, options),
    )
    pca = twins.compute_with_twin(make, precision.wide, problem, key, search, precision.valid)
    if has_failed(pca.info):
        if not precision.sufficient:
            raise FitError(NO_FLOAT64 if points_survive_cast(problem) else TOO_COARSE)
        check_problem(without_remainders(without_derivatives(problem)))
        raise FitError(
            f"The components cannot be trusted: they are lost in the rounding of K, or were not found (their "
            f"relative residual is {float(pca.info.residual):.2g}). Centre X or raise gamma. Also check "
            'that the kernel is symmetric and finite, and try method="dense".'
        )
    return pca._with_origin(Origin(make, (problem, key, None, None)))


def _system(problem: Problem, iterative: bool) -> System:
    whole = KernelSystem.of(problem.kernel, problem.X, problem.weights, problem.lam)
    return MatrixFreeSystem.on(Devices(), whole) if iterative else whole.dense()


@partial(compiled, static_argnums=(2, 3))
def _eigensolve(
    problem: Problem, key: jax.Array, count: int, iterative: bool
) -> tuple[_Eigensolution, jax.Array]:
    """Returns the leading eigenpairs with their steps, and whether any gap is so small that float64 is needed."""
    system = _system(problem, iterative)
    found, steps = (
        eigen.by_iteration(system, count, key) if iterative else eigen.by_decomposition(system, count)
    )
    gaps = -jnp.diff(found.values, append=jnp.zeros(1, found.values.dtype))[:count]
    kept = eigen.Eigenpairs(found.values[:count], found.vectors[:, :count])
    return (kept, steps), ~(gaps.min() > _LEAST_GAP * jnp.abs(system.diagonal()).sum())


def _lost_is_negligible(values: jax.Array, system: System, rows: Tree) -> jax.Array:
    """Returns whether any component that is lost in rounding, and so given as zero, is negligible beside the first."""
    all_equal = jnp.stack([jnp.all(leaf == leaf[:1]) for leaf in jax.tree.leaves(rows)]).all()
    rounding = eigen.rounding_level(system)
    return all_equal | (values[-1] > 10 * rounding) | (values[0] > 1e3 * rounding)


@partial(compiled, static_argnums=(4, 5))
def _components(
    problem: Problem,
    key: jax.Array,
    search: _Eigensolution | None,
    sufficient: Flag | None,
    count: int,
    iterative: bool,
) -> KernelPCA:
    """Builds the result. `search` holds the eigenpairs if they have already been found in float32."""
    system = _system(problem, iterative)
    frozen, rows = lax.stop_gradient((system, problem.kernel._embed(problem.X)))
    if search is None or is_widened.value:
        search = _eigensolve(lax.stop_gradient(problem), key, count, iterative)[0]
    found, steps = search
    signs = jnp.sign(found.vectors[jnp.abs(found.vectors).argmax(axis=0), jnp.arange(count)])
    found, resolved = found._replace(vectors=found.vectors * signs[None]), eigen.is_resolved(found, frozen)
    errors = eigen.centred_times(frozen, found.vectors) - found.vectors * found.values[None]
    residual = jnp.linalg.norm(jnp.where(resolved[None], errors, 0)) / jnp.where(
        resolved[0], found.values[0], 1
    )
    info = Info.of(residual, default_limit(residual.dtype), steps)

    values, vectors = eigen.with_derivatives(found, system)
    alpha = jnp.where(resolved[None], vectors * lax.rsqrt(jnp.where(resolved, values, 1))[None], 0)
    alpha -= alpha.mean(axis=0, keepdims=True)
    valid = (
        problem.valid() & jnp.isfinite(found.values).all() & _lost_is_negligible(found.values, frozen, rows)
    )
    info = info._requiring(valid)._requiring(sufficient)
    alpha, values = nan_derivatives_unless(info.ok, (alpha, jnp.where(resolved, values, 0)))
    expansion = Expansion._of(problem, problem.X, alpha, -system.times(alpha).mean(axis=0))
    return KernelPCA(**vars(expansion), eigenvalues=values, info=info)
