"""Adds rows to a fitted problem. Reserved rows are masked rows at the end, which a factor holds as the identity."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.info import RESIDUAL_LIMIT
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, take
from jaxkern._base.readings import Readings, aligned
from jaxkern._base.small import bound_like, padded_size
from jaxkern._base.sparse import equally_wide
from jaxkern._base.user_code import compiled
from jaxkern._linalg.direct import DirectInverse
from jaxkern._linalg.factor import Factor
from jaxkern._linalg.systems import KernelSystem, add_to_diagonal, scaled_block
from jaxkern._solvers.base import Fitted
from jaxkern._solvers.exact import exact_ridge
from jaxkern._solvers.problem import Problem


def joinable(problem: Problem, new: Problem) -> tuple[Problem, Problem]:
    """With rows of one structure, and the kernel that takes them all."""
    rows, dtype = [problem.X, new.X], problem.y.dtype
    if any(isinstance(one, Readings) for one in rows):
        rows = aligned(
            [one if isinstance(one, Readings) else Readings.of_values(one, dtype) for one in rows], dtype
        )
    old, added = equally_wide(*rows)
    return problem._replace(kernel=new.kernel, X=old), new._replace(X=added)


def joined_if_small(problem: Problem, new: Problem) -> Problem | None:
    """All the rows, joined in NumPy, if they are concrete and few enough to pad."""
    if not all(padded_size((part.X, part.y)) for part in (problem, new)):
        return None
    weighted = problem.is_weighted or new.is_weighted

    def by_row(part: Problem) -> Tree:
        ones = np.ones(part.size, part.y.dtype) if weighted else None
        return part.X, part.y, part.given_weights if part.is_weighted else ones

    def join(old: jax.Array, added: jax.Array) -> Tree:
        return bound_like(np.concatenate([np.asarray(old), np.asarray(added, old.dtype)]), old)

    X, y, weights = jax.tree.map(join, by_row(problem), by_row(new))
    return problem._replace(X=X, y=y, given_weights=weights) if padded_size((X, y)) else None


@partial(compiled, static_argnums=2)
def padded(problem: Problem, factor: Factor | None, size: int) -> tuple[Problem, Factor | None]:
    grown = problem.rows(jnp.minimum(jnp.arange(size), problem.size - 1))
    return grown._replace(
        given_weights=jnp.pad(problem.weights, (0, size - problem.size))
    ), factor and factor.padded(size)


@compiled
def filled(
    problem: Problem, factor: Factor | None, jitter: jax.Array, new: Problem, first: jax.Array
) -> tuple[Problem, Factor | None]:
    """With `new` in the masked rows from `first` on. Rows past the end are left out, for the caller to report."""
    places = first + jnp.arange(new.size, dtype=first.dtype)
    X, y, weights = jax.tree.map(
        lambda old, values: old.at[places].set(values, mode="drop"),
        (problem.X, problem.y, problem.weights),
        (new.X, new.y, new.weights),
    )
    problem = problem._replace(X=X, y=y, given_weights=weights)
    if factor is None:
        return problem, None
    masked = lax.stop_gradient(problem).masked()
    system = KernelSystem.of(masked.kernel, masked.X, masked.weights, masked.lam + jitter)
    points = system.rows, system.scale
    columns = scaled_block(system.kernel, points, take(points, places))
    left = factor.whiten(
        jnp.where(jnp.arange(problem.size, dtype=first.dtype)[:, None] < first, columns, 0)
    ).T
    corner = lax.linalg.cholesky(
        add_to_diagonal(columns[places], system.shift[places]) - matmul(left, left.T)
    )
    return problem, factor.with_rows(places, left.at[:, places].set(corner, mode="drop"))


@compiled
def refitted(problem: Problem, factor: Factor, jitter: jax.Array) -> Fitted:
    shifted = problem.masked()._replace(lam=problem.lam + jitter)
    fitted = exact_ridge(shifted, lambda _: DirectInverse(factor), RESIDUAL_LIMIT)
    return fitted._replace(info=fitted.info._replace(jitter=jitter))
