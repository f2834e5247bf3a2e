"""Measures how well a kernel suits some data, and advises on what to change."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import Pytree, Tree, is_traced, static
from jaxkern._base.rows import SparseRows
from jaxkern._base.types import Points, Scalar
from jaxkern._host import reading
from jaxkern._host.compiling import Call, compiled
from jaxkern._host.placement import runs_on_device_of
from jaxkern._host.precision import in_float64_if_unrounded
from jaxkern._inputs.problem import read_without_targets
from jaxkern._kernels import distances
from jaxkern._kernels.base import Constant, Kernel, KernelLike, On, Product
from jaxkern._kernels.periodic import Periodic
from jaxkern._kernels.stationary import Stationary
from jaxkern._kernels.vector import flatten_rows, summed_differences
from jaxkern._linalg.eigen import check_decomposable
from jaxkern._linalg.products import kernel_matrix
from jaxkern._solvers.problem import Problem

_NEIGHBOURS = 10  # the low end of the range that Levina and Bickel advise for their estimate of dimension


class Diagnosis(Pytree):
    """Numbers that say how a kernel suits data. Print it for a summary with advice.

    Distances are the kernel's own if it is one stationary kernel, perhaps scaled or on a map, and else X's.

    Attributes:
        rows, sampled: how many rows X has, and how many were measured.
        ambient_dimension: the number of features.
        intrinsic_dimension: by maximum likelihood from the nearest neighbours.
        distance_spread: the standard deviation of the distances over their mean.
        nearest_similarity, mean_similarity: the mean correlation under k with a point's nearest neighbour, and
            with all other points.
        suggested_gamma: shaped as the kernel's γ. It puts the median pair at a distance of 1.
        lam, degrees_of_freedom: λ, and tr K (K + λI)⁻¹ as a fit on all rows would have it.
        smallest_eigenvalue: of K, over the largest.
        mercer: whether K is symmetric and positive semi-definite, to rounding.
        concentrated, nearly_identity, nearly_constant: whether distances, or K, have that fault.
        warnings: a sentence of advice for each fault found.
    """

    rows: int = static()
    sampled: int = static()
    ambient_dimension: int = static()
    intrinsic_dimension: jax.Array
    distance_spread: jax.Array
    nearest_similarity: jax.Array
    mean_similarity: jax.Array
    suggested_gamma: jax.Array
    lam: jax.Array
    degrees_of_freedom: jax.Array
    smallest_eigenvalue: jax.Array
    mercer: jax.Array

    @property
    def concentrated(self) -> jax.Array:
        return (self.distance_spread < 0.1) & (self.sampled > _NEIGHBOURS)

    @property
    def nearly_identity(self) -> jax.Array:
        return self.nearest_similarity < 0.05

    @property
    def nearly_constant(self) -> jax.Array:
        return self.mean_similarity > 0.99

    @property
    def warnings(self) -> list[str]:
        gamma = self.suggested_gamma
        advice = f"Try gamma={gamma.item():.3g}" if gamma.size == 1 else "Try gamma=suggested_gamma"
        findings = [
            (
                ~self.mercer,
                "The kernel fails Mercer's condition here: K is not symmetric and positive semi-definite, so a fit "
                "has no minimum. Build the kernel from valid ones by sums, products and k.on(fn).",
            ),
            (
                self.concentrated,
                f"Distances have concentrated, varying by only {self.distance_spread:.1%}: the curse of "
                "dimensionality. No gamma tells near from far. Drop or project features, tune one gamma a feature, "
                "or use a linear kernel.",
            ),
            (
                self.nearly_identity,
                f"K is nearly the identity, so a fit only memorises. {advice}, or jk.tune.",
            ),
            (self.nearly_constant, f"K is nearly constant, so a fit can hardly bend. {advice}, or jk.tune."),
        ]
        return [text for found, text in findings if found]

    def __repr__(self) -> str:
        if is_traced(self) or self.lam.ndim:
            return super().__repr__()
        lines = {
            "rows": f"{self.rows:,}" + f", of which {self.sampled:,} sampled" * (self.sampled < self.rows),
            "dimension": f"about {self.intrinsic_dimension:.1f} intrinsic, {self.ambient_dimension} ambient",
            "distances": f"vary by {self.distance_spread:.0%} of their mean",
            "similarity": f"{self.nearest_similarity:.3f} to the nearest point, {self.mean_similarity:.3f} on average",
            "degrees of freedom": f"{self.degrees_of_freedom:.1f} at lam={self.lam:.3g}",
            "Mercer's condition": f"{'met' if self.mercer else 'broken'}; "
            f"least eigenvalue {self.smallest_eigenvalue:.2g} of the largest",
        }
        notes = [textwrap.fill(f"Warning: {text}", 100) for text in self.warnings] or ["No problem found."]
        return "\n".join([f"{name:<20}{text}" for name, text in lines.items()] + notes)


@runs_on_device_of("X")
def diagnose(
    k: KernelLike, X: Points, lam: Scalar = 1.0, *, max_rows: int = 1000, key: jax.Array | None = None
) -> Diagnosis:
    """Measure how a kernel suits X.

    Args:
        k: a kernel, or a function of two points.
        X: the points, (n, d) or (n,), a DataFrame, a sparse matrix, or a dict or tuple of arrays with n rows.
        lam: the λ at which to count degrees of freedom.
        max_rows: at most so many random rows are measured.
        key: a random key for choosing those rows.

    Returns:
        A `Diagnosis`. Print it for advice.

    Raises:
        ValueError: for NaN, or fewer than 3 rows.

    >>> noise = np.random.default_rng(0).normal(size=(100, 500))
    >>> bool(jk.diagnose(jk.RBF(), noise).concentrated)
    True
    """
    problem = read_without_targets(k, X, lam)
    rows, max_rows = problem.size, reading.as_count(max_rows, "max_rows", least=3)
    if rows < 3:
        raise ValueError(f"A diagnosis needs at least 3 rows, but X has {rows}.")
    check_decomposable(min(rows, max_rows), problem.y, "A diagnosis", "Lower max_rows.")
    if rows > max_rows:
        problem = problem.rows(problem.random_rows(jax.random.key(0) if key is None else key)[:max_rows])
    return in_float64_if_unrounded(Call(_measure, (rows,)), problem)


def _stationary_part(k: Kernel) -> tuple[Stationary | None, Callable[[Tree], jax.Array]]:
    """Returns the one stationary kernel in k or None, and a function that finds its embedded rows among k's."""
    if isinstance(k, On):
        return _stationary_part(k.kernel)
    if isinstance(k, Product) and isinstance(k.left, Constant) != isinstance(k.right, Constant):
        side = int(isinstance(k.left, Constant))
        core, find = _stationary_part((k.left, k.right)[side])
        return core, lambda rows: find(rows[side])
    return (k if isinstance(k, Stationary) and not isinstance(k, Periodic) else None), lambda rows: rows


def _geometry(problem: Problem, embedded: Tree) -> dict[str, Tree]:
    """Returns the fields of a `Diagnosis` that depend on distances alone."""
    core, find = _stationary_part(problem.kernel)
    term, A = core._term if core else distances.square, find(embedded) if core else problem.X
    shape = core.gamma / core.gamma.mean() if core and core.gamma.ndim else jnp.ones_like(problem.lam)
    A = A if isinstance(A, SparseRows) else flatten_rows(A, problem.lam.dtype)
    terms = summed_differences(A, A, shape, term)
    apart = terms > 0  # leaves out each point itself, and its repeats
    lengths = jnp.where(apart, terms, 1) ** (1 / (core._power if core else 2))
    near = -lax.top_k(jnp.where(apart, -lengths, -jnp.inf), min(_NEIGHBOURS, len(A) - 1))[0]
    usable = jnp.isfinite(near[:, -1:])
    logs = jnp.log(jnp.where(usable, near, 1))
    mean_log_ratio = jnp.mean(logs[:, -1:] - logs[:, :-1], where=usable)
    some = apart.any()
    return {
        "ambient_dimension": A.shape[1],
        "intrinsic_dimension": jnp.where(some, jnp.fmin(1 / mean_log_ratio, A.shape[1]), 0),
        "distance_spread": jnp.where(some, lengths.std(where=apart) / lengths.mean(where=apart), 0),
        "suggested_gamma": shape / jnp.where(some, jnp.nanmedian(jnp.where(apart, terms, jnp.nan)), 1),
    }


@partial(compiled, static_argnums=1)
def _measure(problem: Problem, rows: int) -> Diagnosis:
    k, n = problem.kernel, problem.size
    embedded, others = k._embed(problem.X), ~jnp.eye(n, dtype=bool)
    K = kernel_matrix(k, embedded, embedded)
    sizes = jnp.abs(jnp.diagonal(K))
    sizes = jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
    similarity = K / sizes[:, None] / sizes[None]
    values = jnp.linalg.eigvalsh(K)
    largest, eps = jnp.maximum(jnp.abs(values).max(), 1e-30), float(jnp.finfo(K.dtype).eps)
    symmetric = jnp.abs(K - K.T).max() <= 1e3 * eps * jnp.abs(K).max()
    spectrum = jnp.where(values > 10 * eps * largest, values, 0) * (rows / n)
    return Diagnosis(
        rows=rows,
        sampled=n,
        nearest_similarity=jnp.where(others, jnp.abs(similarity), 0).max(axis=1).mean(),
        mean_similarity=similarity.mean(where=others),
        lam=problem.lam,
        degrees_of_freedom=jnp.sum(spectrum / jnp.where(spectrum > 0, spectrum + problem.lam, 1)),
        smallest_eigenvalue=values[0] / largest,
        mercer=symmetric & (values[0] >= -100 * eps * largest),
        **_geometry(problem, embedded),
    )
