"""The Gaussian likelihood with its gradient and an estimate of its curvature, all from one factor.

With β = A⁻¹(y − T b), the average information of Gilmour, Thompson and Cullis (1995) is ½ (∂ᵢA β)ᵀ A⁻¹ (∂ⱼA β). It is
the mean of the observed and the expected curvature, less their traces, so it costs O(n²) for each parameter.
"""

from collections.abc import Callable
from itertools import compress
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxkern._base.derivatives import linearised, select, substitute
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._base.tiles import map_rows
from jaxkern._host.parameters import is_user_defined
from jaxkern._kernels.base import Kernel, On, Product, Sum, formula_dispatch, has_own_formula
from jaxkern._kernels.stationary import RBF, Matern, RationalQuadratic
from jaxkern._kernels.tangent import Tangent
from jaxkern._kernels.vector import squared_distances
from jaxkern._linalg.factor import cholesky
from jaxkern._linalg.gaussian import log_density
from jaxkern._linalg.products import block_entries
from jaxkern._linalg.trend import regression, remove_trend, white_residuals, with_trend
from jaxkern._solvers.base import Solver, likelihood_constant
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.exact import scaled_equations
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.vecchia import Vecchia
from jaxkern._tuning.names import parameters_of
from jaxkern._tuning.space import Space, Values, in_common_units

# Each parameter costs a product with K, except that a γ for each feature costs one in all. Past this many products the
# information costs more than the steps that it saves. Past the second limit, so do its own solves.
_MOST_PRODUCTS, _MOST_COLUMNS = 32, 1024
# Up to this many products share each tile of K. More would hold too many tiles at once.
_SHARED_PRODUCTS = 4
# A strip of K has at least this many rows, or its matrix products would be slow.
_LEAST_HEIGHT = 64
# Under `Vecchia`, each parameter costs a pass over the rows. Past this many, those cost more than the steps they save.
_MOST_PASSES = 12


def is_worthwhile(solver: Solver, space: Space) -> bool:
    """Returns whether the solver's likelihood has an information, and there are few enough parameters for it to pay."""
    if space.start.target_weights is not None:  # then the targets share no factor
        return False
    if isinstance(solver, Vecchia):
        # Its information needs forward derivatives, which a user's code may lack.
        owners = [one.owner for one in compress(parameters_of(space.start)[:-1], space.free)]
        is_built_in = not any(map(has_own_formula, space.start.kernel._walk()))
        is_built_in &= not any(owner is None or isinstance(owner, On | Tangent) for owner in owners)
        return is_built_in and 0 < len(space.origin()) <= _MOST_PASSES
    if not isinstance(solver, Cholesky) or solver.jitter:
        return False

    def slopes(problem: Problem) -> list[jax.Array | None]:
        rows = problem.kernel._embed(problem.X)
        return _free(space, _tile_slopes(problem.kernel, rows, rows, problem.Y, 1.0))

    count = len(space.anchor.values) + (0 if space.target_steps is None else len(space.target_steps))
    by_feature = sum(one.shape[-1] for one in jax.tree.leaves(jax.eval_shape(slopes, space.start)))
    return (
        0 < count * (space.start.y.size // space.start.size) <= _MOST_COLUMNS
        and count - by_feature <= _MOST_PRODUCTS
    )


def likelihood_terms(space: Space, values: Values) -> tuple[jax.Array, Values, jax.Array]:
    """Returns the negative log likelihood, its gradient, and its information in the flattened values."""

    def problem_at(values: Values) -> Problem:
        return in_common_units(space.problem_with(values))

    system, Y, trend, _ = scaled_equations(problem_at(values))
    factor = cholesky(system)
    beta = remove_trend(factor.solve(with_trend(Y, trend)), Y, trend)[0]

    def equations(values: Values) -> jax.Array:
        """A mean's information has no half, so only the matrix's side is divided by √2."""
        system, Y, _, _ = scaled_equations(problem_at(values))
        return system.times(beta) / 2**0.5 - Y

    scale = system.scale[:, None]
    known = _free(space, _slopes_in_gamma(system.kernel, system.rows, scale * beta))
    known = jax.tree.map(lambda slopes: scale[..., None] * slopes / 2**0.5, known)
    slopes = _jacobian(equations, values, known + [None] * (values.target_factors is not None))
    white = factor.whiten(with_trend(slopes.reshape(len(Y), -1), trend))
    if trend is not None:  # the trend's coefficients follow the parameters, and take up a part of each move
        white, columns = white[:, : -trend.shape[1]], white[:, -trend.shape[1] :]
        white -= matmul(columns, regression(columns, white))
    white = white.reshape(Y.size, -1)
    # Once the information is found, the gradient may overwrite the factor.
    information, factor = lax.optimization_barrier((matmul(white.T, white), factor))

    def negative_likelihood(values: Values) -> jax.Array:
        problem = problem_at(values)
        return -log_density(*scaled_equations(problem)[:3], factor).value - likelihood_constant(problem)

    return *jax.value_and_grad(negative_likelihood)(values), information


def vecchia_terms(solver: Vecchia, space: Space, values: Values) -> tuple[jax.Array, Values, jax.Array]:
    """Acts as `likelihood_terms`, for a likelihood that is a product over the rows of one Gaussian each.

    A row with scaled error w and deviation e^s has the Fisher information (dw + w ds)² + 2 ds².
    """
    flat, unravel = ravel_pytree(values)

    def by_row(flat: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        problem = in_common_units(space.problem_with(unravel(flat)))
        white, pivots = solver._whitened(problem)
        return white_residuals(white, problem.Y.shape[1]), jnp.log(pivots), likelihood_constant(problem)

    along = jax.vmap(lambda unit: jax.jvp(by_row, (flat,), (unit,)), out_axes=(None, 0))
    (w, s, constant), (dw, ds, d_constant) = along(jnp.eye(len(flat), dtype=flat.dtype))
    targets, errors = w.shape[1], (dw + w[None] * ds[..., None]).reshape(len(flat), -1)
    return (
        jnp.sum(w**2) / 2 + targets * s.sum() - constant,
        unravel(jnp.sum(w[None] * dw, axis=(1, 2)) + targets * ds.sum(axis=1) - d_constant),
        matmul(errors, errors.T) + 2 * targets * matmul(ds, ds.T),
    )


def _jacobian(fn: Callable[[Values], jax.Array], values: Values, known: list[jax.Array | None]) -> jax.Array:
    """Returns `fn`'s derivatives in all the values, along a last axis. `known` has those of some leaves already."""
    mask = tuple(slopes is None for slopes in known)
    if not any(mask):
        return jnp.concatenate(jax.tree.leaves(known), axis=-1)
    flat, unravel = ravel_pytree(select(values, mask))
    times = linearised(lambda flat: fn(substitute(values, mask, unravel(flat))), flat)
    units = jnp.eye(len(flat), dtype=flat.dtype)
    found = jax.vmap(times)(units) if len(flat) <= _SHARED_PRODUCTS else lax.map(times, units)
    by_leaf = iter(jax.vmap(jax.vmap(unravel))(jnp.moveaxis(found, 0, -1)))
    return jnp.concatenate(
        [next(by_leaf).reshape(*found.shape[1:], -1) if slopes is None else slopes for slopes in known],
        axis=-1,
    )


def _free(space: Space, by_leaf: list[jax.Array | None]) -> list[jax.Array | None]:
    """From an entry for each of the kernel's leaves, returns one for each free leaf of the space."""
    padded = by_leaf + [None] * (len(space.free) - len(by_leaf))
    return [one for one, is_free in zip(padded, space.free, strict=True) if is_free]


def _slopes_in_gamma(k: Kernel, rows: Tree, V: jax.Array) -> list[jax.Array | None]:
    """Returns, for each of k's leaves that is a γ for each feature, the derivatives of K V in it, (n, t, features)."""

    def tile(some: Tree) -> list[jax.Array | None]:
        return _tile_slopes(k, some, rows, V, 1.0)

    def of_leaf(index: int) -> jax.Array:
        height = max(block_entries(k, rows, rows) // len(V), _LEAST_HEIGHT)
        return map_rows(lambda some: cast(jax.Array, tile(some)[index]), rows, height)

    return [None if one is None else of_leaf(index) for index, one in enumerate(jax.eval_shape(tile, rows))]


@formula_dispatch
def _tile_slopes(k: Kernel, A: Tree, B: Tree, V: jax.Array, others: Tree) -> list[jax.Array | None]:
    """Returns `_slopes_in_gamma` for rows A, when k's tile is multiplied by `others`."""
    return [None] * len(jax.tree.leaves(k))


@_tile_slopes.register
def _(k: Sum, A: Tree, B: Tree, V: jax.Array, others: Tree) -> list[jax.Array | None]:
    return _tile_slopes(k.left, A[0], B[0], V, others) + _tile_slopes(k.right, A[1], B[1], V, others)


@_tile_slopes.register
def _(k: Product, A: Tree, B: Tree, V: jax.Array, others: Tree) -> list[jax.Array | None]:
    left = _tile_slopes(k.left, A[0], B[0], V, others * k.right._block(A[1], B[1]))
    return left + _tile_slopes(k.right, A[1], B[1], V, others * k.left._block(A[0], B[0]))


@_tile_slopes.register
def _(k: On, A: Tree, B: Tree, V: jax.Array, others: Tree) -> list[jax.Array | None]:
    return _tile_slopes(k.kernel, A, B, V, others) + [None] * len(jax.tree.leaves(k._code))


@_tile_slopes.register
def _(
    k: RBF | Matern | RationalQuadratic, A: Tree, B: Tree, V: jax.Array, others: Tree
) -> list[jax.Array | None]:
    """With W = ∂K/∂s, the sum over b of W v (a − b)² expands into products of W with v, v b and v b²."""
    slopes: list[jax.Array | None] = [None] * len(jax.tree.leaves(k))
    if not k.gamma.ndim or is_user_defined(k, "profile"):
        return slopes
    distances = squared_distances(A, B, k.gamma, k._allows_products())
    W = others * jax.jvp(k._at, (distances,), (jnp.ones_like(distances),))[1]
    a, b = ((rows - B.mean(axis=0, keepdims=True))[:, None] for rows in (A, B))
    powers = V[..., None] * jnp.concatenate([jnp.ones_like(b[..., :1]), b, b**2], axis=-1)
    sums = matmul(W, powers.reshape(len(B), -1)).reshape(len(A), *powers.shape[1:])
    total, first, second = jnp.split(sums, [1, 1 + A.shape[1]], axis=-1)
    return [a**2 * total - 2 * a * first + second, *slopes[1:]]
