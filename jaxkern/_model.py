"""A fitted model."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _growth, _inputs, _variances
from jaxkern._expansion import Expansion
from jaxkern._failures import explain, has_failed
from jaxkern._info import FitError, Info
from jaxkern._kernels.user_code import compiled
from jaxkern._linalg.eigen import check_decomposable
from jaxkern._linalg.factor import Factor
from jaxkern._losses.base import Loss, Squared
from jaxkern._problem import Problem
from jaxkern._pytree import Tree, is_traced, show, take
from jaxkern._solvers.base import Fitted, Posterior, Solver
from jaxkern._solvers.choice import choose_solver
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._variances import LeaveOneOut


class Model(Expansion):
    """What `fit` and `tune` return: an expansion, with what is needed for variances, updates and errors."""

    info: Info
    loss: Loss
    solver: Solver
    lam: jax.Array
    _problem: Problem | None
    _posterior: Posterior | None
    _used: jax.Array | None  # with a reserved capacity, how many rows have been asked of it

    def __init__(self, problem: Problem, loss: Loss, solver: Solver, fitted: Fitted) -> None:
        shape, masked = loss._output_shape(problem), problem.masked()
        alpha = fitted.alpha.reshape(len(fitted.alpha), *shape)
        self._set(
            **vars(Expansion._of(problem, fitted.centers, alpha, fitted.offsets.reshape(shape))),
            info=fitted.info._requiring(masked.valid() & loss._valid(masked) & jnp.any(problem.weights != 0)),
            loss=loss,
            solver=solver,
            lam=problem.lam,
            _problem=problem,
            _posterior=fitted.posterior,
            _used=None,
        )

    def predict(self, Z: Any) -> jax.Array:
        """Class labels for a classifier, rates for `Poisson`, and otherwise the values f + b."""
        return self.loss._predict(self(Z))

    def predict_proba(self, Z: Any) -> jax.Array:
        """The probability of each class, along the last axis, for `Logistic` and `Softmax`."""
        return self.loss._probabilities(self(Z))

    def variance(self, Z: Any) -> jax.Array:
        """The posterior variance of f + b at each row, without the noise. All targets share it."""
        return self._solved(
            _variances.variance(self._kernel, self._uncertainty(), self._read(Z), len(self.alpha))
        )

    def covariance(self, Z: Any) -> jax.Array:
        """The posterior covariance of f + b between the rows of Z."""
        return self._solved(_variances.covariance(self._kernel, self._uncertainty(), self._read(Z)))

    def sample(self, key: jax.Array, Z: Any, count: int = 1) -> jax.Array:
        """Joint posterior draws of f + b, of shape (count, m) or (count, m, t)."""
        mean = self(Z)
        check_decomposable(len(mean), mean, "A joint sample", "Ask at fewer points.")
        return _variances.sample(key, mean, self.covariance(Z), _inputs.as_count(count, "count", least=0))

    def leave_one_out(self) -> LeaveOneOut:
        """The `mean` and `variance` at each training row of the model fitted without it, in closed form."""
        posterior, problem = self._uncertainty(), self._rows("leave_one_out")
        if problem.intercept and problem.size == 1:
            raise ValueError("With an intercept, leave_one_out needs at least two rows.")
        fitted = Fitted(
            self.centers, self.alpha.reshape(len(self.alpha), -1), self.intercept.ravel(), None, self.info
        )
        found = _variances.leave_one_out(problem, posterior, fitted)
        return found._replace(variance=self._solved(found.variance))

    def reserve(self, capacity: int) -> Self:
        """The same model with room for `capacity` rows in all, so that `update` changes no shape.

        >>> model = jk.fit(jk.RBF(), [0.0], [1.0]).reserve(10)
        >>> model.update([1.0, 2.0], [0.0, 1.0]).alpha.shape
        (10,)
        """
        problem = self._rows("reserve")
        capacity = _inputs.as_count(capacity, "capacity", least=problem.size)
        used = jnp.int32(problem.size) if self._used is None else self._used
        problem, factor = _growth.padded(problem, self._factor(), capacity)
        return self._regrown(problem, factor, used)

    def update(self, X_new: Any, y_new: Any, weights: Any = None) -> Self:
        """The model refitted with more rows. With the squared loss and `Cholesky`, each costs O(n²).

        Past a reserved capacity it raises, or under a transformation sets `info.ok` false.
        """
        problem, factor, first = self._rows("update"), self._factor(), self._used
        new = problem.with_rows(X_new, y_new, weights, name="the new data")
        if first is None:
            first = jnp.int32(problem.size)
            problem, factor = _growth.padded(problem, factor, problem.size + new.size)
        problem, factor = _growth.filled(problem, factor, self.info.jitter, new, first)
        return self._regrown(problem, factor, None if self._used is None else first + new.size)

    def compact(self) -> Self:
        """The model for predicting only: without the centres whose α is zero, and without its factor."""
        if is_traced(self) or self.lam.ndim:
            raise TypeError("compact() changes shapes by value, so it needs one concrete model.")
        alpha = np.asarray(self.check().alpha)
        used = np.flatnonzero(alpha.reshape(len(alpha), -1).any(axis=1))
        centers, alpha = take((self.centers, self.alpha), used if len(used) else np.array([0]))
        return self._replace(centers=centers, alpha=alpha, _problem=None, _posterior=None, _used=None)

    def check(self) -> Self:
        """Raise what `fit` would have raised on concrete values, for the first failed member of a batch."""
        if is_traced(self):
            raise TypeError("check() needs concrete values. Return the model from the traced function first.")
        failed = np.argwhere(~np.asarray(self.info.ok))
        if not len(failed):
            return self
        try:
            raise take(self, tuple(failed[0]))._error()
        except ValueError as error:
            if self.info.ok.ndim:
                error.args = (f"{error} (Member {failed[0].tolist()} of the batch; {len(failed)} failed.)",)
            raise

    def _error(self) -> ValueError:
        if self._used is not None and self._problem and self._used > self._problem.size:
            return FitError(
                f"The model was given {self._used} rows, but has a capacity of {self._problem.size}. "
                "Call model.reserve with a larger capacity before the updates."
            )
        works = lambda problem, solver: solve_model(problem, self.loss, solver).info.ok  # noqa: E731
        return explain(self._problem, self.loss, self.solver, self.info, works)

    def _regrown(self, problem: Problem, factor: Factor | None, used: jax.Array | None) -> Self:
        model = _regrown(
            problem,
            self.loss,
            choose_solver(self.solver, problem, self.loss._storage(False)),
            factor,
            self.info,
            used,
        )
        if has_failed(model.info):
            jax.lax.stop_gradient(model).check()
        return model

    def _factor(self) -> Factor | None:
        posterior: Any = self._posterior
        return posterior.inverse.factor if posterior and isinstance(self.solver, Cholesky) else None

    def _rows(self, purpose: str) -> Problem:
        self._refuse_batch()
        if self._problem is None:
            raise ValueError(f"{purpose} needs the training rows, which a compact or streamed model lacks.")
        return self._problem

    def _uncertainty(self) -> Posterior:
        if not isinstance(self.loss, Squared):
            raise TypeError(f"Variances and samples are for the squared loss, not for {self.loss!r}.")
        if self._posterior is None:
            raise ValueError("This model was compacted, or loaded for its mean only, so it has no variances.")
        return self._posterior

    def _solved(self, variances: jax.Array) -> jax.Array:
        if not is_traced(variances) and not jnp.isfinite(variances).all():
            self.check()
            raise FitError(
                f"{self.solver!r} could not resolve the variances. "
                + (
                    "Use fewer centres, a larger lam or float64."
                    if isinstance(self.solver, Nystrom)
                    else "Raise max_steps, rank or lam."
                )
            )
        return variances

    def _refuse_batch(self) -> None:
        if self.lam.ndim:
            raise ValueError(
                "This is a batch of models. Use it under vmap: jax.vmap(lambda m: m(Z))(models)."
            )

    def _read(self, Z: Any) -> Tree:
        self._refuse_batch()
        return super()._read(Z)

    def __repr__(self) -> str:
        shown = {"kernel": self._kernel, "lam": self.lam, "loss": self.loss, "solver": self.solver}
        shown |= {
            "alpha": self.alpha,
            "intercept": self.intercept,
            "ok": self.info.ok,
            "residual": self.info.residual,
        }
        return "Model(\n" + "".join(f"  {name}={show(value)},\n" for name, value in shown.items()) + ")"


def _solve_model(problem: Problem, loss: Loss, solver: Solver) -> Model:
    return Model(problem, loss, solver, loss._fit(problem.masked(), solver))


_compiled_solve_model = compiled(_solve_model)


def solve_model(problem: Problem, loss: Loss, solver: Solver) -> Model:
    stepwise = (
        isinstance(loss, Squared) and solver._runs_in_python(problem) and not is_traced((problem, solver))
    )
    return (_solve_model if stepwise else _compiled_solve_model)(problem, loss, solver)


@compiled
def _regrown(
    problem: Problem, loss: Loss, solver: Solver, factor: Factor | None, before: Info, used: jax.Array | None
) -> Model:
    fitted = (
        loss._fit(problem.masked(), solver)
        if factor is None
        else _growth.refitted(problem, factor, before.jitter)
    )
    model = Model(problem, loss, solver, fitted)
    fits = jnp.array(True) if used is None else used <= problem.size
    return model._replace(_used=used, info=model.info._requiring(fits))
