"""A fitted model."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _inputs
from jaxkern._expansion import Expansion
from jaxkern._failures import fit_error
from jaxkern._info import Info
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.user_code import compiled
from jaxkern._linalg.products import kernel_matrix
from jaxkern._linalg.roots import symmetric_root
from jaxkern._linalg.tiles import map_rows
from jaxkern._losses.base import Loss
from jaxkern._platform import matmul, plan
from jaxkern._problem import Problem
from jaxkern._pytree import Tree, is_traced, row_count, show, take
from jaxkern._solvers.base import Posterior, Solver


class Model(Expansion):
    """What `fit` and `tune` return: an expansion, with what is needed for variances and to explain a failure."""

    info: Info
    loss: Loss
    solver: Solver
    _problem: Problem
    _posterior: Posterior | None

    def __init__(self, problem: Problem, loss: Loss, solver: Solver) -> None:
        masked = problem.masked()
        fitted = loss._fit(masked, solver)
        shape = problem.y.shape[1:]
        self._set(
            _kernel=problem.kernel,
            centers=fitted.centers,
            alpha=fitted.alpha.reshape(len(fitted.alpha), *shape),
            intercept=fitted.offsets.reshape(shape),
            _labels=problem.labels,
            info=fitted.info._requiring(masked.valid() & jnp.any(problem.weights != 0)),
            loss=loss,
            solver=solver,
            _problem=problem,
            _posterior=fitted.posterior,
        )

    @property
    def lam(self) -> jax.Array:
        return self._problem.lam

    def predict(self, Z: Any) -> jax.Array:
        return self.loss._predict(self(Z))

    def variance(self, Z: Any) -> jax.Array:
        """The posterior variance of f + b at each row, without the noise. All targets share it."""
        return _variance(self._kernel, self._posterior, self._read(Z), len(self.alpha))

    def covariance(self, Z: Any) -> jax.Array:
        """The posterior covariance of f + b between the rows of Z."""
        return _covariance(self._kernel, self._posterior, self._read(Z))

    def sample(self, key: jax.Array, Z: Any, count: int = 1) -> jax.Array:
        """Joint posterior draws of f + b, of shape (count, m) or (count, m, t)."""
        return _sample(key, self(Z), self.covariance(Z), _inputs.as_count(count, "count", least=0))

    def check(self) -> Self:
        """Raise what `fit` would have raised on concrete values, for the first failed member of a batch."""
        if is_traced(self):
            raise TypeError("check() needs concrete values. Return the model from the traced function first.")
        failed = np.argwhere(~np.asarray(self.info.ok))
        if not len(failed):
            return self
        member = take(self, tuple(failed[0]))
        try:
            raise fit_error(
                member._problem,
                member.info,
                lambda problem: solve_model(problem, member.loss, member.solver).info.ok,
            )
        except ValueError as error:
            if self.info.ok.ndim:
                error.args = (f"{error} (Member {failed[0].tolist()} of the batch; {len(failed)} failed.)",)
            raise

    def _read(self, Z: Any) -> Tree:
        if self.lam.ndim:
            raise ValueError(
                "This is a batch of models. Use it under vmap: jax.vmap(lambda m: m(Z))(models)."
            )
        return super()._read(Z)

    def __repr__(self) -> str:
        return (
            f"Model(kernel={self._kernel!r}, lam={show(self.lam)}, loss={self.loss!r}, solver={self.solver!r}, "
            f"alpha={show(self.alpha)}, intercept={show(self.intercept)}, info={self.info!r})"
        )


@compiled
def solve_model(problem: Problem, loss: Loss, solver: Solver) -> Model:
    return Model(problem, loss, solver)


def _not_negative(variance: jax.Array) -> jax.Array:
    return jnp.where(variance < 0, 0, variance)


@partial(compiled, static_argnums=3)
def _variance(k: Kernel, posterior: Posterior, Z: Tree, centers: int) -> jax.Array:
    def tile(z: Tree) -> jax.Array:
        rows = k._embed(z)
        return _not_negative(k._diagonal(rows) - posterior.explained(k, rows, full=False))

    return map_rows(tile, Z, max(plan().factor_tile[0], 4 * plan().kernel_entries // centers))


@compiled
def _covariance(k: Kernel, posterior: Posterior, Z: Tree) -> jax.Array:
    rows = k._embed(Z)
    C = kernel_matrix(k, rows, rows) - posterior.explained(k, rows, full=True)
    return jnp.where(jnp.eye(row_count(Z), dtype=bool), _not_negative(C), (C + C.T) / 2)


@partial(compiled, static_argnums=3)
def _sample(key: jax.Array, mean: jax.Array, covariance: jax.Array, count: int) -> jax.Array:
    noise = jax.random.normal(key, (count, *mean.shape), mean.dtype)
    draws = matmul(jnp.moveaxis(noise, 1, -1), symmetric_root(covariance))
    return mean[None] + jnp.moveaxis(draws, -1, 1)
