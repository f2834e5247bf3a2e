"""Principal components in a kernel's feature space."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base import reading
from jaxkern._base.info import FitError, Info
from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, is_float, show
from jaxkern._base.sparse import is_sparse
from jaxkern._base.types import Points
from jaxkern._base.user_code import compiled
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.failures import has_failed
from jaxkern._kernels.base import KernelLike
from jaxkern._kernels.dot_product import Linear
from jaxkern._linalg import eigen
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.iterative import default_limit
from jaxkern._linalg.products import kernel_product
from jaxkern._linalg.symmetric import MatrixFreeSystem
from jaxkern._linalg.systems import KernelSystem, System
from jaxkern._solvers.problem import Problem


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


def kernel_pca(
    k: KernelLike, X: Points, components: int, *, method: str | None = None, key: jax.Array | None = None
) -> KernelPCA:
    """The directions of greatest variance in feature space. Components past the kernel's rank are zero.

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
        components: how many, at most n.
        method: "dense", or "iterative", which never holds K and is the default for few components of many rows.
        key: for the iterative method's start.

    Returns:
        A `KernelPCA`.

    Raises:
        ValueError: for NaN, shapes that disagree, a value out of range, or input that float32 would ruin.
        FitError: if the components are lost in the rounding of K, or were not found.

    >>> pca = jk.kernel_pca(jk.Linear(), [[0.0, 0.0], [1.0, 1.0], [5.0, 5.0]], 1)
    >>> print(f"{pca([[3.0, 3.0]])[0, 0]:.3f}")
    1.414
    """
    problem = Problem.without_targets(k, X)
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
    pca = _components(problem, jax.random.key(0) if key is None else key, count, iterative)
    if has_failed(pca.info):
        raise FitError(
            f"The components cannot be trusted: they are lost in the rounding of K, or were not found (their "
            f"relative residual is {float(pca.info.residual):.2g}). Centre X, raise gamma or use float64. Also check "
            'that the kernel is symmetric and finite, and try method="dense".'
        )
    return pca


def _centred_if_linear(problem: Problem) -> Problem:
    """α sums to zero, so moving a linear kernel's centres changes no component. Far from zero, K would cancel."""
    if type(problem.kernel) is not Linear or is_sparse(problem.X):
        return problem

    def centred(leaf: jax.Array) -> jax.Array:
        mean = lax.stop_gradient(leaf.mean(axis=0, keepdims=True))
        return leaf - jnp.where(jnp.abs(mean) > 3 * leaf.std(axis=0, keepdims=True), mean, 0)

    return problem._replace(X=jax.tree.map(lambda leaf: centred(leaf) if is_float(leaf) else leaf, problem.X))


def _stands_out(values: jax.Array, system: System, rows: Tree) -> jax.Array:
    """Whether a component that is lost in rounding, and so given as zero, is nothing beside the first."""
    all_equal = jnp.stack([jnp.all(leaf == leaf[:1]) for leaf in jax.tree.leaves(rows)]).all()
    rounding = eigen.rounding_level(system)
    return all_equal | (values[-1] > 10 * rounding) | (values[0] > 1e3 * rounding)


@partial(compiled, static_argnums=(2, 3))
def _components(problem: Problem, key: jax.Array, count: int, iterative: bool) -> KernelPCA:
    given, problem = problem.X, _centred_if_linear(problem)
    whole = KernelSystem.of(problem.kernel, problem.X, problem.weights, problem.lam)
    system = MatrixFreeSystem.on(Devices(), whole) if iterative else whole.dense()
    frozen = lax.stop_gradient(system)
    found, steps = (
        eigen.by_iteration(frozen, count, key) if iterative else eigen.by_decomposition(frozen, count)
    )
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
    k = problem.kernel
    values_at_rows = (
        kernel_product(k, k._embed(given), whole.rows, alpha) if type(k) is Linear else system.times(alpha)
    )
    expansion = Expansion._of(problem, problem.X, alpha, -values_at_rows.mean(axis=0))
    valid = problem.valid() & jnp.isfinite(found.values).all() & _stands_out(found.values, frozen, whole.rows)
    return KernelPCA(
        **vars(expansion), eigenvalues=jnp.where(resolved, values, 0), info=info._requiring(valid)
    )
