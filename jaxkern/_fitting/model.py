"""A fitted model."""

from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base import reading
from jaxkern._base.info import FitError, Info
from jaxkern._base.parameters import is_users
from jaxkern._base.platform import plan
from jaxkern._base.pytree import cast_floats, is_float, is_traced, show, take
from jaxkern._base.readings import Readings
from jaxkern._base.small import at_padded_rows, placed, resized
from jaxkern._base.types import ArrayLike, Observations
from jaxkern._base.user_code import compiled
from jaxkern._fitting import growth, variances
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.failures import explain, has_failed
from jaxkern._fitting.uncertainty import Uncertain
from jaxkern._fitting.variances import LeaveOneOut
from jaxkern._fitting.widening import NARROW, WIDE, split
from jaxkern._linalg.factor import Factor
from jaxkern._losses.base import Loss, minimise, obeys_rules, storage_of
from jaxkern._solvers.base import Fitted, Solver
from jaxkern._solvers.choice import choose_solver
from jaxkern._solvers.problem import Problem

_LONG_RUN_ROWS = 8192  # about where an iterative solve on a CPU takes long enough to want a progress bar


class Model(Uncertain):
    """What `fit` and `tune` return: an expansion, with what is needed for variances, updates and errors.

    Call it on m points for the values f + b, of shape (m,) or (m, t). Points take the form that X had.

    Attributes:
        alpha, centers, intercept, kernel, mean: as for `Expansion`.
        lam, loss, solver: those of the fit.
        info: an `Info`, which says whether the fit can be trusted.

    >>> model = jk.fit(jk.RBF(), [0.0], [1.0], lam=1.0)
    >>> print(f"{model([0.0])[0]:.2f} {model.variance([0.0])[0]:.2f}")
    0.50 0.50
    """

    _used: jax.Array | None  # with a reserved capacity, how many rows have been asked of it

    def __init__(self, problem: Problem, loss: Loss, solver: Solver, fitted: Fitted) -> None:
        outputs, masked = len(fitted.offsets), problem.masked()
        shape = problem.y.shape[1:] if outputs == problem.Y.shape[1] else (outputs,)
        alpha = fitted.alpha.reshape(len(fitted.alpha), *shape)
        self._set(
            **vars(Expansion._of(problem, fitted.centers, alpha, fitted.offsets.reshape(shape))),
            info=fitted.info._requiring(
                masked.valid() & obeys_rules(loss, masked) & jnp.any(problem.weights != 0)
            ),
            loss=loss,
            solver=solver,
            lam=problem.lam,
            _problem=problem,
            _posterior=fitted.posterior,
            _used=None,
        )

    @property
    def weights(self) -> jax.Array:
        """Of the training rows, (n,). Under the squared loss, a row's noise variance is `lam` over its weight."""
        return self._rows("weights").weights

    def predict(self, Z: Observations) -> jax.Array:
        """Class labels for a classifier, rates for `Poisson`, and otherwise the values f + b.

        Args:
            Z: m points, in the form that X had.

        Returns:
            (m,) or (m, t). Labels have the form in which they were given.
        """
        # A user's `predict` may look at all the rows together, so it gets no padding.
        if is_users(self.loss.predict) or self.loss._is_quadratic:
            return self.loss.predict(self(Z))
        return at_padded_rows(lambda f: self.loss.predict(placed(f)), self(Z))

    def leave_one_out(self) -> LeaveOneOut:
        """At each training row, what the model fitted without it gives. It raises as `variance` does.

        Returns:
            A pair of `mean`, shaped as y, and `variance`, of shape (n,) and without the noise.
        """
        posterior, problem = self._uncertainty(), self._rows("leave_one_out")
        if problem.intercept and problem.size == 1:
            raise ValueError("With an intercept, leave_one_out needs at least two rows.")
        padded, (longer, size) = self.solver.padded(problem), self._padded_posterior(problem.y)
        if padded.size != size:
            padded, longer, size = problem, posterior, len(self.alpha)
        centers, alpha = resized(self.centers, size), resized(self.alpha, size, 0)
        found = variances.leave_one_out(
            padded, longer, Fitted(centers, alpha, self.intercept, None, self.info)
        )
        found = placed(resized(found, problem.size)) if padded.size > problem.size else found
        return found._replace(variance=self._resolved(found.variance))

    def reserve(self, capacity: int) -> Self:
        """Make room for later rows, so that `update` changes no shape and can run in `lax.scan`.

        Args:
            capacity: the number of rows in all, at least the present number.

        Returns:
            The same model, with masked rows added.

        Raises:
            ValueError: for a model that keeps no rows.

        >>> model = jk.fit(jk.RBF(), [0.0], [1.0]).reserve(10)
        >>> model.update([1.0, 2.0], [0.0, 1.0]).alpha.shape
        (10,)
        """
        problem = self._rows("reserve")
        capacity = reading.as_count(capacity, "capacity", least=problem.size)
        used = jnp.int32(problem.size) if self._used is None else self._used
        problem, factor = growth.padded(problem, self._factor(), capacity)
        if isinstance(problem.X, Readings):  # so that later rows change no structure
            problem = problem._replace(X=problem.X._replace(point_count=None))
        return self._regrown(problem, factor, used)

    def update(self, X_new: Observations, y_new: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """Refit with more rows. With the squared loss and `Cholesky`, each costs O(n²).

        Up to 1,024 rows, an eager call without `reserve` solves afresh, which is quicker than compiling.

        Args:
            X_new: r points, in the form that X had, or observations from `at`.
            y_new: (r,) or (r, t).
            weights: (r,); all 1 by default.

        Returns:
            The model that `fit` would give on all the rows.

        Raises:
            ValueError, FitError: as for `fit`. Going past a reserved capacity is a `FitError`.
        """
        problem, factor, first = self._rows("update"), self._factor(), self._used
        new = problem.with_rows(X_new, y_new, weights, name="the new data")
        problem, new = growth.joinable(problem, new)
        if first is None and self.solver._takes_padding and (joined := growth.joined_if_small(problem, new)):
            model = solve_model(joined, self.loss, self.solver)  # the fit's own program, so nothing compiles
            return cast(Self, model.check() if has_failed(model.info) else model)
        if first is None:
            first = jnp.int32(problem.size)
            problem, factor = growth.padded(problem, factor, problem.size + new.size)
        problem, factor = growth.filled(problem, factor, self.info.jitter, new, first)
        return self._regrown(problem, factor, None if self._used is None else first + new.size)

    def compact(self) -> Self:
        """Drop the factor, the targets and the centres whose α is zero.

        Returns:
            A model that can only predict.

        Raises:
            TypeError: for a traced model or a batch, since the shapes depend on values.
        """
        if is_traced(self) or self.lam.ndim:
            raise TypeError("compact() changes shapes by value, so it needs one concrete model.")
        alpha = np.asarray(self.check().alpha)
        used = np.flatnonzero(alpha.reshape(len(alpha), -1).any(axis=1))
        used = used if len(used) else np.array([0])
        return self._replace(
            centers=take(self.centers, used),
            alpha=self.alpha[used],
            _remainders=self._remainders and (self._remainders[0][used], self._remainders[1]),
            _problem=None,
            _posterior=None,
            _used=None,
        )

    def check(self) -> Self:
        """Raise what `fit` would have raised on concrete values, for the first failed member of a batch.

        Returns:
            The model itself, if every member is `ok`.

        Raises:
            ValueError, FitError: as for `fit`.
            TypeError: for a model that is still traced.
        """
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
        with jax.enable_x64(True):
            if (wide := self._refitted_in_float64()) and not wide.info.ok:
                return wide._error()
        if wide:
            return FitError(
                "The result cannot be trusted: float32 cannot resolve this fit, and under jit, vmap or grad it is not "
                f"redone in float64. Standardise X's columns, raise lam, or {reading.USE_FLOAT64}."
            )
        works = lambda problem, solver: solve_model(problem, self.loss, solver).info.ok  # noqa: E731
        return explain(self._problem, self.loss, self.solver, self.info, works)

    def _refitted_in_float64(self) -> "Model | None":
        """For a concrete model that failed, where that is allowed. Call it with 64-bit types on."""
        problem = self._problem
        if not (self.loss._may_widen and plan().has_float64 and problem and self.lam.dtype == NARROW):
            return None
        problem, loss, solver = cast_floats((problem, self.loss, self.solver), WIDE)
        try:
            problem = problem._replace(kernel=problem.kernel._bind(problem.X, WIDE))
            wide = solve_model(problem, loss, choose_solver(solver, problem, storage_of(loss)))
        except (TypeError, FitError):  # the user's code runs in float32 only, or the memory does not suffice
            return None
        lost = jax.tree.leaves(split(list(filter(is_float, jax.tree.leaves(wide.centers))))[1])
        return None if any(map(np.any, lost)) else wide  # as for centres that k-means made

    def _widened_if_failed(self) -> Self:
        if not (self.loss._may_widen and has_failed(self.info)) or is_traced(self):
            return self
        with jax.enable_x64(True):
            wide = self._refitted_in_float64()
            if not (wide and wide.info.ok):
                return self
            (alpha, intercept), remainders = split((wide.alpha, wide.intercept))
            centers, info = cast_floats((wide.centers, wide.info), NARROW)
        return self._replace(
            centers=centers, alpha=alpha, intercept=intercept, info=info, _remainders=remainders
        )

    def _regrown(self, problem: Problem, factor: Factor | None, used: jax.Array | None) -> Self:
        model = _regrown(
            problem,
            self.loss,
            choose_solver(self.solver, problem, storage_of(self.loss)),
            factor,
            self.info,
            used,
        )
        if used is None or is_traced(used) or used <= problem.size:
            model = model._widened_if_failed()
        if has_failed(model.info):
            jax.lax.stop_gradient(model).check()
        return model

    def _factor(self) -> Factor | None:
        return self._posterior.row_factor() if self._posterior else None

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
    return Model(problem, loss, solver, minimise(problem.masked(), loss, solver))


_compiled_solve_model = compiled(_solve_model)
_compiled_least_squares = compiled(_solve_model, short_sums=True)


def solve_model(problem: Problem, loss: Loss, solver: Solver) -> Model:
    """A long iterative solve on concrete values compiles each step apart, to show progress between them."""
    shows_progress = problem.size >= _LONG_RUN_ROWS if solver._progress is None else solver._progress
    stepwise = loss._is_quadratic and shows_progress and not is_traced((problem, solver))
    padded = solver.padded(problem)
    if padded is not problem:
        run = _compiled_least_squares if loss._is_quadratic else _compiled_solve_model
        return run(padded, loss, solver)._cut_to(problem.size)._widened_if_failed()
    model = (_solve_model if stepwise else _compiled_solve_model)(problem, loss, solver)
    if has_failed(model.info) and (other := solver.fallback(problem, loss._kind)):
        return solve_model(problem, loss, other)
    if model._posterior and is_traced(embedded := model._posterior.embedded_centers()):
        # So that a gradient through the fit and its predictions passes a network once. It is no field, so a model
        # that is itself differentiated or changed loses it.
        model._set(_embedded=embedded)
    return model._widened_if_failed()


@compiled
def _regrown(
    problem: Problem, loss: Loss, solver: Solver, factor: Factor | None, before: Info, used: jax.Array | None
) -> Model:
    fitted = (
        minimise(problem.masked(), loss, solver)
        if factor is None
        else growth.refitted(problem, factor, before.jitter)
    )
    model = Model(problem, loss, solver, fitted)
    fits = jnp.array(True) if used is None else used <= problem.size
    return model._replace(_used=used, info=model.info._requiring(fits))
