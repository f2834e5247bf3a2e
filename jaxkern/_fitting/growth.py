"""Adds rows to a fitted problem. Reserved rows are masked rows at the end, which a factor holds as the identity."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.info import RESIDUAL_LIMIT
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, Tree, static, take
from jaxkern._base.rows import ObservedRows, aligned, equally_wide
from jaxkern._host.compiling import compiled
from jaxkern._host.padding import on_device_of, padded_size
from jaxkern._host.precision import unrounded_result
from jaxkern._host.unrounded import exactly, holds_unrounded
from jaxkern._linalg.factor import Factor
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._linalg.systems import KernelSystem, add_to_diagonal, scaled_block
from jaxkern._solvers.base import Fitted
from jaxkern._solvers.exact import exact_ridge
from jaxkern._solvers.problem import Problem


def joinable(problem: Problem, new: Problem) -> tuple[Problem, Problem]:
    """Returns both problems with rows of one structure, and a kernel and trend that take them all."""
    if holds_unrounded((problem.X, new.X)):
        old, added = unrounded_result(
            lambda *rows: [*map(exactly, _in_one_structure(np.dtype(float), *rows))], True, problem.X, new.X
        )
    else:
        old, added = _in_one_structure(problem.y.dtype, problem.X, new.X)
    return problem.with_process(new.process)._replace(X=old), new._replace(X=added)


def _in_one_structure(dtype: np.dtype, *rows: Tree) -> tuple[Tree, Tree]:
    if any(isinstance(one, ObservedRows) for one in rows):
        observed = [
            one if isinstance(one, ObservedRows) else ObservedRows.of_values(one, dtype) for one in rows
        ]
        return equally_wide(*aligned(observed, dtype))
    return equally_wide(*rows)


def joined_if_small(problem: Problem, new: Problem) -> Problem | None:
    """Returns a problem with all the rows, joined in NumPy, if they are concrete and few enough to pad."""
    if not all(padded_size((part.X, part.y)) for part in (problem, new)):
        return None
    weighted = problem.is_weighted or new.is_weighted

    def by_row(part: Problem) -> Tree:
        ones = np.ones(part.size, part.y.dtype) if weighted else None
        return part.X, part.y, part.given_weights if part.is_weighted else ones

    def join(old: jax.Array, added: jax.Array) -> Tree:
        return on_device_of(np.concatenate([np.asarray(old), np.asarray(added, old.dtype)]), old)

    X, y, weights = jax.tree.map(join, by_row(problem), by_row(new))
    return problem._replace(X=X, y=y, given_weights=weights) if padded_size((X, y)) else None


@partial(compiled, static_argnums=1)
def padded(problem: Problem, size: int) -> Problem:
    """Returns the problem with masked rows added, up to `size` in all."""
    grown = problem.rows(jnp.minimum(jnp.arange(size), problem.size - 1))
    return grown._replace(given_weights=jnp.pad(problem.weights, (0, size - problem.size)))


@compiled
def filled(problem: Problem, new: Problem, first: jax.Array) -> Problem:
    """Writes `new` into the masked rows from `first` on. Rows past the end are dropped, for the caller to report."""
    places = first + jnp.arange(new.size, dtype=first.dtype)
    X, y, weights = jax.tree.map(
        lambda old, values: old.at[places].set(values, mode="drop"),
        (problem.X, problem.y, problem.weights),
        (new.X, new.y, new.weights),
    )
    return problem._replace(X=X, y=y, given_weights=weights)


class FactorExtension(Pytree):
    """A Cholesky factor, to be extended to the `count` rows that its problem has gained from `first` on."""

    factor: Factor
    jitter: jax.Array
    first: jax.Array
    count: int = static()

    def solve(self, problem: Problem) -> Fitted:
        """Fits the masked problem, which holds the new rows, by extending the factor."""
        problem = problem._replace(lam=problem.lam + self.jitter)
        factor = lax.stop_gradient(self)._grown(lax.stop_gradient(problem))
        fitted = exact_ridge(problem, lambda _: DirectInverse(factor), RESIDUAL_LIMIT)
        return fitted._replace(info=fitted.info._replace(jitter=self.jitter))

    def _grown(self, problem: Problem) -> Factor:
        factor = self.factor if len(self.factor.pivots) == problem.size else self.factor.padded(problem.size)
        if not self.count:
            return factor
        first, places = self.first, self.first + jnp.arange(self.count, dtype=self.first.dtype)
        system = KernelSystem.of(problem.kernel, problem.X, problem.weights, problem.lam)
        points = system.rows, system.scale
        columns = scaled_block(system.kernel, points, take(points, places))
        left = factor.whiten(
            jnp.where(jnp.arange(problem.size, dtype=first.dtype)[:, None] < first, columns, 0)
        ).T
        corner = lax.linalg.cholesky(
            add_to_diagonal(columns[places], system.shift[places]) - matmul(left, left.T)
        )
        return factor.with_rows(places, left.at[:, places].set(corner, mode="drop"))
