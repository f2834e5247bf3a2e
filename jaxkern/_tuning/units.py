"""What `tune` does by default to free observations, tasks, class weights and a prior's scale of their units."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.derivatives import Mask
from jaxkern._base.pytree import Tree, take
from jaxkern._base.rows import is_observation, points_of
from jaxkern._host.compiling import compiled
from jaxkern._host.parameters import map_parts
from jaxkern._host.unrounded import without_remainders
from jaxkern._inputs.observations import read_groups
from jaxkern._inputs.operators import bound_trend, made_up_if_traced
from jaxkern._kernels.base import Constant, Kernel, On, Product, Sum, formula_dispatch
from jaxkern._kernels.categorical import Categorical
from jaxkern._kernels.dot_product import Linear, Polynomial, Tanimoto
from jaxkern._kernels.indexed import Precomputed, Tasks, tasks_with_levels
from jaxkern._kernels.observed import Observed, unobserved
from jaxkern._kernels.periodic import Cosine, SpectralMixture
from jaxkern._kernels.stationary import Stationary
from jaxkern._kernels.tangent import Tangent
from jaxkern._losses.base import Classifier, Loss
from jaxkern._solvers.problem import Problem

# Tasks get their own levels if they have this many rows on average. With fewer, the levels would explain the targets.
_ROWS_A_LEVEL = 3
# A user's kernel is tested for a parameter that scales it on this many rows.
_PROBED_ROWS = 8


def noise_groups_by_units(X: Tree, problem: Problem) -> np.ndarray | None:
    """Returns a noise group for each row of observations, or None if one serves them all.

    f's own values share a group. Each other `at` has its own, or if it takes derivatives, one for each of its outputs.
    """
    if not is_observation(X):
        return None
    labels = []
    for index, group in enumerate(read_groups(X, problem.table, problem.y.dtype, "X")):
        outputs = math.prod(group.form.shape)
        own = np.arange(outputs) if group.form.order else np.zeros(outputs, int)
        labels.append(np.tile(own + (1 + index) * problem.size if group.operator else own, group.shape[0]))
    found, numbers = np.unique(np.concatenate(labels), return_inverse=True)
    return numbers.astype(np.int32) if len(found) > 1 else None


def with_task_levels(problem: Problem) -> Problem:
    """Gives own levels to the tasks of a product, unless the user has chosen. A lone `Tasks` is itself their levels."""
    if not problem.intercept or problem.trend.tasks:
        return problem

    def in_product(part: Tree) -> Tree:
        is_open = (
            isinstance(part, Tasks) and part.own_levels is None and problem.size >= _ROWS_A_LEVEL * part.count
        )
        return part._replace(own_levels=True) if is_open else part

    def anywhere(part: Tree) -> Tree:
        is_scaled = isinstance(part, Product) and Constant in (type(part.left), type(part.right))
        return map_parts(in_product, part) if isinstance(part, Product) and not is_scaled else part

    k = map_parts(anywhere, problem.kernel)
    if not (tasks := tasks_with_levels(unobserved(k))):
        return problem
    points = points_of(without_remainders(problem.X))
    return problem._replace(
        kernel=k, trend=bound_trend(problem.trend._replace(tasks=tasks), k, points, problem.y.dtype)
    )


def without_class_weights(problem: Problem, loss: Loss) -> tuple[Problem, Problem]:
    """Returns a classifier's problem for its likelihood, in which a weight counts observations, and for its final fit.

    Whole numbers that vary within a class are counts, and stay. Any others say what matters. For the likelihood they
    get a mean of 1 in each class, and for the fit they add up to the effective number of rows.
    """
    if not (isinstance(loss, Classifier) and problem.is_weighted):
        return problem, problem
    searched, fitted = _as_observed(problem.weights, loss._targets(problem.masked()))
    return problem._replace(given_weights=searched), problem._replace(given_weights=fitted)


@compiled
def _as_observed(weights: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    # A softmax's targets are one-hot, and other classifiers' are signs, so a row's class shows in which are positive.
    is_positive = targets > 0
    members = jnp.hstack([is_positive, ~is_positive.any(axis=1, keepdims=True)]) & (weights != 0)[:, None]
    shares = members.astype(weights.dtype)
    means = jnp.sum(shares * weights[:, None], axis=0) / jnp.maximum(shares.sum(axis=0), 1)
    own = jnp.sum(shares * means[None], axis=1) / jnp.maximum(shares.sum(axis=1), 1)
    own = jnp.where(own > 0, own, means.max())
    are_counts = jnp.all(weights % 1 == 0) & jnp.any((weights != 0) & (jnp.abs(weights - own) > 1e-5 * own))
    effective = weights * (weights.sum() / jnp.sum(weights**2))  # Kish's effective sample size
    return jnp.where(are_counts, weights, weights / own), jnp.where(are_counts, weights, effective)


# Under a likelihood other than the squared loss, the prior is K/λ. So λ stays at 1 if the kernel can scale itself.


def with_lam_in_kernel(problem: Problem, free: Mask) -> Problem | None:
    """Returns the same prior with λ = 1, or None if the kernel's free parameters cannot scale it."""
    k, points = unobserved(problem.kernel), points_of(without_remainders(problem.X))
    leaves, structure = jax.tree.flatten(k)
    with jax.core.eval_context():
        made_up, points = jax.tree.map(made_up_if_traced, (k, take(points, slice(_PROBED_ROWS))))
        powers = _scaling_powers(made_up, lambda: made_up._embed(points), list(free[: len(leaves)]))
    if powers is None:
        return None
    k = jax.tree.unflatten(
        structure,
        [leaf * problem.lam**-one if one else leaf for leaf, one in zip(leaves, powers, strict=True)],
    )
    k = problem.kernel._replace(kernel=k) if isinstance(problem.kernel, Observed) else k
    return problem._replace(kernel=k, lam=jnp.ones_like(problem.lam))


@formula_dispatch
def _scaling_powers(k: Kernel, rows: Callable[[], Tree], free: list[bool]) -> list[float] | None:
    """Returns the power of a factor by which each leaf must grow for k to grow by that factor, or None if none will do.

    By default, it looks for one free number to which k is proportional, or its square, or its exponential.
    """
    leaves, structure = jax.tree.flatten(k)
    A, powers = rows(), [0.0] * len(leaves)

    def block(index: int, value: Tree) -> np.ndarray:
        return np.asarray(
            _block(jax.tree.unflatten(structure, [*leaves[:index], value, *leaves[index + 1 :]]), A)
        )

    for index in (index for index, leaf in enumerate(leaves) if free[index] and leaf.size == 1):
        value = np.asarray(leaves[index])
        before, after = block(index, value), block(index, value + 1 + np.abs(value))
        growth = np.trace(after) / np.trace(before)
        if abs(growth - 1) > 0.01 and np.allclose(after, growth * before, 1e-3, 0):
            powers[index] = round(math.log(2 + 1 / value.item(), growth), 2) if value > 0 else 0.0
            powers[index] *= powers[index] in (0.5, 1)
            return powers
    return None


@compiled
def _block(k: Kernel, A: Tree) -> jax.Array:
    return k._block(A, A)


def _of_fields(k: Kernel, free: list[bool], **powers: float) -> list[float] | None:
    by_leaf = [
        powers.get(jax.tree_util.keystr(path[:1], simple=True), 0.0)
        for path, _ in jax.tree.leaves_with_path(k)
    ]
    return by_leaf if all(is_free for power, is_free in zip(by_leaf, free, strict=True) if power) else None


@_scaling_powers.register
def _(
    k: Stationary
    | Categorical
    | Constant
    | Linear
    | Tanimoto
    | Cosine
    | SpectralMixture
    | Precomputed
    | Tangent,
    rows: Callable[[], Tree],
    free: list[bool],
) -> list[float] | None:
    return _of_fields(k, free, variance=1)


@_scaling_powers.register
def _(k: Tasks, rows: Callable[[], Tree], free: list[bool]) -> list[float] | None:
    return _of_fields(k, free, factor=0.5, variance=1)


@_scaling_powers.register
def _(k: Polynomial, rows: Callable[[], Tree], free: list[bool]) -> list[float] | None:
    return _of_fields(k, free, c=1 / k.degree, gamma=1 / k.degree)


@_scaling_powers.register
def _(k: On, rows: Callable[[], Tree], free: list[bool]) -> list[float] | None:
    count = len(jax.tree.leaves(k.kernel))
    inner = _scaling_powers(k.kernel, rows, free[:count])
    return inner and inner + [0.0] * (len(free) - count)


@_scaling_powers.register
def _(k: Sum | Product, rows: Callable[[], Tree], free: list[bool]) -> list[float] | None:
    count = len(jax.tree.leaves(k.left))
    left = _scaling_powers(k.left, lambda: rows()[0], free[:count])
    if left and isinstance(k, Product):
        return left + [0.0] * (len(free) - count)
    right = _scaling_powers(k.right, lambda: rows()[1], free[count:])
    left = [0.0] * count if isinstance(k, Product) else left
    return None if left is None or right is None else left + right
