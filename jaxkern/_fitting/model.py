"""`Model`, and the shell around the solve that makes or updates one."""

from __future__ import annotations

import functools
import math
from functools import partial
from typing import ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.info import FitError, Info, nan_derivatives_unless, nan_unless
from jaxkern._base.platform import is_widened
from jaxkern._base.pytree import Pytree, Tree, is_traced, row_count, show, take
from jaxkern._base.rows import ObservedRows, is_observation, is_sparse, points_of
from jaxkern._base.types import ArrayLike, Observations, Scalar
from jaxkern._fitting import draws, forecasts, growth, twins, variances
from jaxkern._fitting.choice import Storage, has_float64_for, solver_for_more_rows
from jaxkern._fitting.conditioning import has_light_rows, needs_float64, precision_for
from jaxkern._fitting.cutting import BY_ROW, CutOnDemand, cut_fields, resized_posterior
from jaxkern._fitting.draws import Draws, VarianceEstimate
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.failures import explain, has_failed, variance_error
from jaxkern._fitting.forecasts import Forecast
from jaxkern._fitting.growth import FactorExtension
from jaxkern._fitting.new_rows import NewRows
from jaxkern._fitting.noise import NoiseFunction, NoiseGroups
from jaxkern._fitting.twins import Origin
from jaxkern._fitting.variances import (
    Gaussian,
    LeaveOneOut,
    averaged_logistic,
    averaged_softmax,
    gaussians,
    posterior_of,
)
from jaxkern._host import reading
from jaxkern._host.compiling import Call, compiled
from jaxkern._host.padding import MANY_QUERIES, at_padded_rows, is_eager, placed, resized
from jaxkern._host.parameters import is_user_defined
from jaxkern._host.placement import COPIES_OF_A_DRAW, check_size, runs_on_device_of
from jaxkern._host.precision import Flag, Precision, any_of
from jaxkern._host.progress import python_loop
from jaxkern._host.reading import extent
from jaxkern._host.unrounded import widened, without_remainders
from jaxkern._inputs.operators import with_operators
from jaxkern._inputs.problem import padded_for, read_more_rows, takes_padding, targets_for
from jaxkern._kernels.observed import Observed, unobserved
from jaxkern._kernels.terms import only_term
from jaxkern._kernels.waves import check_has_waves
from jaxkern._linalg.cg import iterating_by
from jaxkern._linalg.eigen import check_decomposable
from jaxkern._losses.base import Loss, obeys_rules
from jaxkern._losses.minimise import minimise
from jaxkern._solvers.base import Fitted, Posterior, Solver, fallback, with_centers
from jaxkern._solvers.cg import CG
from jaxkern._solvers.exact import ExactPosterior, row_factor
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.nystrom_direct import DeferredPosterior
from jaxkern._solvers.problem import NoTrend, Problem, Process

# Any solver holds roughly this many values for each row. `reserve` uses it only to refuse an impossible capacity.
_VALUES_PER_ROW = 20
# From about this many rows, an iterative solve on a CPU takes long enough to want a progress bar.
_LONG_RUN_ROWS = 8192


class Model(Expansion):
    """What `fit` and `tune` return: an expansion, with what is needed for variances, updates and errors.

    Call it on m points for the values f + b, of shape (m,) or (m, t). Points take the form that X had.

    Attributes:
        alpha, centers, intercept, kernel, mean: as for `Expansion`. If `Tasks` have `own_levels`, the intercept has a
            first axis for them.
        lam, loss, solver: those of the fit.
        info: an `Info`, which says whether the fit can be trusted.

    >>> model = jk.fit(jk.RBF(), [0.0], [1.0], lam=1.0)
    >>> print(f"{model([0.0])[0]:.2f} {model.variance([0.0])[0]:.2f}")
    0.50 0.50
    """

    info: Info
    loss: Loss
    solver: Solver
    lam: jax.Array
    _problem: Problem | None  # a compact or streamed model has none
    _posterior: Posterior | None
    _used: jax.Array | None  # after `reserve`, how many rows it has been given, which may exceed the capacity
    _noise: NoiseFunction | NoiseGroups | None  # how `tune` found the noise to vary

    # After a small eager fit, these hold the padded model and the user's number of rows. See `cutting`.
    _padded: ClassVar[Model | None] = None
    _size: ClassVar[int] = 0

    def __init__(self, problem: Problem, loss: Loss, solver: Solver, fitted: Fitted) -> None:
        outputs, masked = fitted.offsets.shape[1], problem.masked()
        shape = problem.y.shape[1:] if outputs == problem.Y.shape[1] else (outputs,)
        info = fitted.info._requiring(
            masked.valid() & obeys_rules(loss, masked) & jnp.any(problem.weights != 0)
        )
        coefficients = (
            fitted.alpha.reshape(len(fitted.alpha), *shape),
            problem.shaped_offsets(fitted.offsets, shape),
        )
        guarded = nan_derivatives_unless(info.ok, (*coefficients, fitted.predictor))
        self._set(
            **vars(Expansion._of(problem, fitted.centers, *guarded)),
            info=info,
            loss=loss,
            solver=solver,
            lam=problem.lam,
            _problem=problem,
            _posterior=fitted.posterior,
            _used=None,
            _noise=None,
        )

    @property
    def weights(self) -> jax.Array:
        """The training weights, (n,) or (n, t). Under the squared loss, a noise variance is `lam` over its weight."""
        return self._rows("weights").weights

    @property
    def target_scales(self) -> jax.Array | None:
        """The scales, (t,), that `tune` gave several targets, or None. Target j's kernel and noise are scale j squared
        times `kernel` and `lam`.
        """
        return None if self._problem is None else self._problem.target_scales

    def predict(self, Z: Observations) -> jax.Array:
        """Class labels for a classifier, the means of counts, and otherwise the values f + b.

        Args:
            Z: m points, in the form that X had.

        Returns:
            (m,) or (m, t). Labels have the form in which they were given.
        """
        # A user's `predict` may look at all the rows together, so it gets no padding.
        if is_user_defined(self.loss, "predict") or self.loss._is_quadratic:
            return self.loss.predict(self(Z))
        return at_padded_rows(lambda f: self.loss.predict(placed(f)), self(Z))

    @runs_on_device_of("self")
    def variance(self, Z: Observations) -> jax.Array:
        """The posterior variance of f + b, without the noise λ/w.

        For a likelihood other than the squared loss it is Laplace's approximation under the prior K/λ, and each
        call costs a solve.

        Args:
            Z: m points, in the form that X had, or observations from `at`.

        Returns:
            (m,), which all targets of the squared loss share. With `target_scales`, with weights for each target, or
            for another loss, it is shaped as the values.

        Raises:
            TypeError: for a loss that is not a likelihood.
            ValueError: for a model that was compacted, or loaded for its mean only.
            FitError: if the solver cannot resolve a variance. Under a transformation that one is NaN.
        """
        process, Z, shaped = self._read_queries(Z)
        found = self._resolved(twins.call_precisely(self, Model._variance, process, Z, variances=True))
        return shaped(variances.for_each_target(found, self.target_scales))

    @runs_on_device_of("self")
    def covariance(self, Z: Observations) -> jax.Array:
        """The posterior covariance of f + b, without the noise. It raises as `variance` does.

        Args:
            Z: m points, in the form that X had, or observations from `at`, which count one for each number.

        Returns:
            (m, m), which all targets of the squared loss share. With `target_scales`, with weights for each target, or
            for t outputs of another loss, (m, t, m, t).
        """
        process, Z, _ = self._read_queries(Z)
        if (scales := self.target_scales) is not None:
            what = f"The covariance of {len(scales):,} targets at Z's {row_count(Z):,} points"
            self._check_size(what, (row_count(Z) * len(scales)) ** 2, "Ask at fewer.")
        return variances.between_targets(self._joint_covariance(process, Z), scales)

    @runs_on_device_of("self")
    def sample(self, key: jax.Array, Z: Observations, count: int = 1) -> jax.Array:
        """Joint posterior draws of f + b, in time cubic in the queries. It raises as `variance` does.

        Args:
            key: a JAX random key.
            Z: m points, in the form that X had, or observations from `at`.
            count: how many draws.

        Returns:
            (count, m) or (count, m, t).
        """
        process, Z, shaped = self._read_queries(Z)
        mean, count = (
            twins.call_precisely(self, Expansion._values, process, Z),
            reading.as_count(count, "count", least=0),
        )
        joint = mean if self.loss._is_quadratic else mean.ravel()
        check_decomposable(
            len(joint), mean, "A joint sample", "Ask at fewer points, or use sample_functions."
        )
        self._check_size(
            f"count={count:,} at {len(mean):,} points", COPIES_OF_A_DRAW * count * mean.size, "Lower count."
        )
        covariance = self._joint_covariance(process, Z)
        found = variances.sample(
            key, joint, covariance.reshape(len(joint), len(joint)), count, self.target_scales
        )
        return shaped(found.reshape(count, *mean.shape), axis=1)

    @runs_on_device_of("self")
    def sample_functions(self, key: jax.Array, count: int = 1) -> Draws:
        """Posterior draws of f + b as functions, which can be called and differentiated anywhere.

        Making them costs one solve, and a call costs time linear in the queries. Their mean and covariance are the
        posterior's, and their prior is a sum of 512 random waves.

        Args:
            key: a JAX random key.
            count: how many draws.

        Returns:
            A callable pytree. At m points, or observations from `at`, it gives (count, m) or (count, m, t).

        Raises:
            TypeError: as for `variance`, and for a kernel of your own or a `Polynomial`.
            ValueError, FitError: as for `variance`.

        >>> draws = jk.fit(jk.RBF(), [0.0, 1.0], [1.0, 2.0], lam=1e-4).sample_functions(jax.random.key(0), 3)
        >>> np.round(draws([1.0])[:, 0]).tolist()
        [2.0, 2.0, 2.0]
        """
        shape = reading.as_count(count, "count"), *self.alpha.shape[1:]
        return Draws(self._bare(), self._deviations("sample_functions", key, shape), self.target_scales)

    @runs_on_device_of("self")
    def variance_estimator(self, key: jax.Array | None = None, count: int = 128) -> VarianceEstimate:
        """A cheap estimate of `variance`, which under `CG` costs a solve for each tile of queries.

        It costs one solve, and then each query costs a few times what the mean does. It is the mean square of `count`
        draws, so it is unbiased, with a relative standard error of about √(2/count) however small the variance is.
        It raises as `sample_functions` does.

        Args:
            key: a JAX random key for the draws; a fixed one by default.
            count: how many draws.

        Returns:
            A callable pytree, which takes and gives what `variance` does.
        """
        shape = reading.as_count(count, "count"), *(() if self.loss._is_quadratic else self.alpha.shape[1:])
        key = jax.random.key(0) if key is None else key
        return VarianceEstimate(self._deviations("variance_estimator", key, shape), self.target_scales)

    @runs_on_device_of("self")
    def predict_proba(self, Z: Observations, *, averaged: bool = False) -> jax.Array:
        """The probability of each class.

        Args:
            Z: m points, in the form that X had.
            averaged: average over Laplace's posterior for f. By default f is taken as known, which is overconfident.

        Returns:
            (m, classes), or (m, t, 2) for several columns of two-class labels.

        Raises:
            TypeError: for any loss but `Logistic` and `Softmax`.
        """
        mean = self(Z)
        at_mean = at_padded_rows(lambda f: self.loss._probabilities(placed(f)), mean)
        if not averaged:
            return at_mean
        if self.loss._coupled_classes == 1:
            return averaged_logistic(mean, self.variance(Z))
        process, Z, _ = self._read_queries(Z)
        blocks = twins.call_precisely(self, Model._class_covariances, process, Z, variances=True)
        return averaged_softmax(mean.reshape(blocks.shape[:2]), self._resolved(blocks)).reshape(mean.shape)

    @runs_on_device_of("self")
    def log_prob(
        self,
        Z: Observations,
        y: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        noise_groups: ArrayLike | None = None,
    ) -> jax.Array:
        """The log density or probability of each new observation by itself, with the noise and f's uncertainty.

        Args:
            Z: m points, in the form that X had, or observations from `at`.
            y: their targets, in the form that the training targets had.
            weights, noise_groups: as for `noise`. Under another loss than the squared, a weight counts repeats. An
                entry of weight zero gives 0, whatever y holds there.

        Returns:
            An array shaped as y.

        Raises:
            ValueError, TypeError, FitError: as for `variance` and `noise`, and for targets that `fit` would refuse.

        >>> print(f"{jk.fit(jk.RBF(), [0.0], [1.0], lam=1.0).log_prob([0.0], [0.5])[0]:.3f}")
        -1.122
        """
        self._require_likelihood()
        new, classes = self._new_rows(Z, weights), self.loss._coupled_classes
        weights = new.weights(weights, noise_groups, self._noise)
        Y, is_valid = new.read_targets(y, weights), None
        if not self.loss._is_quadratic:
            Y, is_valid = targets_for(self.loss, self._rows("log_prob"), Y, weights)
        if classes == 1:
            found = forecasts.log_prob(self._forecast(new, weights), Y)
        else:
            mean = twins.call_precisely(self, Expansion._values, new.process, new.rows)
            blocks = twins.call_precisely(
                self, Model._class_covariances, new.process, new.rows, variances=True
            )
            found = variances.log_softmax_of(Y, weights, mean, self._resolved(blocks))
        found = found if is_valid is None else nan_unless(is_valid, found)
        return new.shaped(found.reshape(len(Y), *self._target_shape()))

    @runs_on_device_of("self")
    def interval(
        self,
        Z: Observations,
        level: Scalar = 0.95,
        weights: ArrayLike | None = None,
        conformal: bool = False,
        *,
        noise_groups: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The central interval that holds a new observation, noise included, with the probability `level`.

        Args:
            Z: m points, in the form that X had, or observations from `at`.
            level: one number between 0 and 1. For counts and labels, the interval holds at least this much.
            weights, noise_groups: as for `noise`, and for the squared loss only.
            conformal: set the ends by the ranks of the leave-one-out errors, so that it covers even if the model is
                wrong. With fewer than about 2 / (1 − level) training rows, the ends are infinite.

        Returns:
            `(lower, upper)`, each shaped as the values.

        Raises:
            ValueError, TypeError, FitError: as for `variance` and `noise`. Also `TypeError` for `Softmax`, for a
                conformal interval of labels, and for a likelihood of your own that does not add up to 1.

        >>> lower, upper = jk.fit(jk.RBF(), [0.0], [1.0], lam=1.0).interval([0.0])
        >>> print(f"{lower[0]:.2f} {upper[0]:.2f}")
        -1.90 2.90
        """
        self._require_likelihood()
        forecasts.check_has_interval(self.loss, weights, bool(reading.as_choice(conformal, "conformal")))
        new = self._new_rows(Z, weights)
        tail, forecast = (
            forecasts.read_tail(level, new.dtype),
            self._forecast(new, new.weights(weights, noise_groups, self._noise)),
        )
        if conformal:
            ends = forecasts.conformal_interval(
                forecast, tail, self._left_out(), self._rows("conformal=True").Y
            )
        else:
            ends = forecasts.interval(forecast, tail, None if self.loss._is_quadratic else self._problem)
        lower, upper = (
            new.shaped(ends[..., side].reshape(len(ends), *self._target_shape())) for side in (0, 1)
        )
        return lower, upper

    @runs_on_device_of("self")
    def noise(
        self, Z: Observations, weights: ArrayLike | None = None, *, noise_groups: ArrayLike | None = None
    ) -> jax.Array:
        """The variance of the noise in a new observation, under the squared loss. It is `lam` over the row's weight.

        If `tune` merged copied rows, it is also divided by the mean number of rows for each measurement.

        Args:
            Z: m points, in the form that X had, or observations from `at`.
            weights: (m,) or (m, t); all 1 by default. They multiply those that `tune(noise=...)` learnt.
            noise_groups: each row's label, for a model that was tuned with groups. Without these, `weights` must
                include the group's, as `model.weights` do. But if they are all 0 or 1, each row's group is read from
                its task, its category or its kind of observation.

        Returns:
            An array shaped as the values.

        Raises:
            TypeError: for any other loss.
            ValueError: if a row's group is unknown. Under a transformation its result is NaN instead.

        >>> jk.fit(jk.RBF(), [0.0], [1.0], lam=0.5).noise([0.0, 1.0], weights=[1.0, 2.0]).tolist()
        [0.5, 0.25]
        """
        if not self.loss._is_quadratic:
            raise TypeError(f"noise is for the squared loss. Under {self.loss!r}, read model.loss.")
        if self._problem is None and self._posterior is None:
            raise ValueError("This model was compacted, so it no longer knows its noise.")
        new = self._new_rows(Z, weights)
        found = self._unit_noise() / new.weights(weights, noise_groups, self._noise)
        m = row_count(new.rows)
        return new.shaped(jnp.broadcast_to(found, (m, new.targets)).reshape(m, *self._target_shape()))

    def component(self, name: str) -> Component:
        """One term of the kernel's sum. The terms, the intercept and the mean add up to the model.

        Args:
            name: as given to `Kernel.named`.

        Returns:
            A callable pytree, with `variance`, `covariance` and `sample` as here.

        Raises:
            ValueError: unless exactly one term has the name.

        >>> k = jk.Linear().named("line") + jk.Periodic().named("season")
        >>> x = np.linspace(0.0, 4.0, 41)
        >>> print(f"{jk.fit(k, x, 3 * x + np.cos(2 * np.pi * x), 0.01).component('line')([2.0])[0]:.1f}")
        6.0
        """
        self._refuse_batch()
        k = only_term(unobserved(self._kernel), name)
        if isinstance(self._kernel, Observed):
            k = self._kernel._replace(kernel=k).traced(
                without_remainders(points_of(self.centers)), self._float_type()
            )
        trend = with_operators(NoTrend(None, self._trend.programs, self._trend.tasks), k, self._float_type())
        return Component(self._with_process(Process(k, trend))._with_twin_of(self))

    @runs_on_device_of("self")
    def leave_one_out(self) -> LeaveOneOut:
        """At each training row, what the model fitted without it gives. It raises as `variance` does.

        Returns:
            A pair of `mean`, shaped as y, and `variance`, which is without the noise and shaped as `variance`'s.
        """
        self._refuse_batch()
        cancels = self._problem is not None and has_light_rows(self._problem)
        found = twins.call_precisely(
            self, Model._leave_one_out, self._process, variances=True, cancels=cancels
        )
        variance = variances.for_each_target(self._resolved(found.variance), self.target_scales)
        return LeaveOneOut(nan_derivatives_unless(self.info.ok, found.mean), variance)

    @runs_on_device_of("self")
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
        self._check_size(f"capacity={capacity:,}", capacity * _VALUES_PER_ROW, "Reserve fewer rows.")
        used = jnp.int32(problem.size) if self._used is None else self._used
        problem = growth.padded(problem, capacity)
        if isinstance(problem.X, ObservedRows):  # so that later rows change no structure
            problem = problem._replace(X=problem.X._replace(point_count=None))
        return self._regrown(problem, used, 0, used)

    @runs_on_device_of("self")
    def update(self, X_new: Observations, y_new: ArrayLike, weights: ArrayLike | None = None) -> Self:
        """Refit with more rows. With the squared loss and `Cholesky`, each costs O(n²).

        Up to 1,024 rows, an eager call without `reserve` solves afresh, which is quicker than compiling.

        Args:
            X_new: r points, in the form that X had, or observations from `at`.
            y_new: (r,) or (r, t).
            weights: (r,); all 1 by default. They multiply those that `tune(noise=...)` learnt. They may be (r, t) if
                the fit's were (n, t).

        Returns:
            The model that `fit` would give on all the rows.

        Raises:
            ValueError, FitError: as for `fit`. Going past a reserved capacity is a `FitError`.
        """
        problem, first = self._rows("update"), self._used
        new = read_more_rows(problem, X_new, y_new, weights, name="the new data")
        if new.target_weights is not None:
            raise ValueError("To give new targets weights of their own, fit with weights of y's shape too.")
        if isinstance(self._noise, NoiseFunction):
            new = new._replace(given_weights=new.weights * self._noise.weights(X_new, weights))
        problem, new = growth.joinable(problem, new)
        if first is None and takes_padding(self.solver) and (joined := growth.joined_if_small(problem, new)):
            model = solve_model(joined, self.loss, self.solver)  # this reuses the fit's compiled program
            return cast(Self, (model.check() if has_failed(model.info) else model)._with_noise(self._noise))
        if first is None:
            first = jnp.int32(problem.size)
            problem = growth.padded(problem, problem.size + new.size)
        used = None if self._used is None else first + new.size
        return self._regrown(growth.filled(problem, new, first), first, new.size, used)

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
        # A predictor knows the centres by their numbers, so with one they all stay.
        used = np.flatnonzero(alpha.reshape(len(alpha), -1).any(axis=1) | (self._predictor is not None))
        used = used if len(used) else np.array([0])
        return self._replace(
            centers=take(self.centers, used),
            alpha=self.alpha[used],
            _remainders=self._remainders and self._remainders._replace(alpha=self._remainders.alpha[used]),
            _problem=None,
            _posterior=None,
            _used=None,
            _noise=None,
        )

    @runs_on_device_of("self")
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

    # New observations.

    def _with_noise(self, noise: NoiseFunction | NoiseGroups | None) -> Self:
        return self._extended(_noise=noise)

    def _target_shape(self) -> tuple[int, ...]:
        return self.alpha.shape[1:] if self.loss._coupled_classes == 1 else ()

    def _new_rows(self, Z: Observations, weights: ArrayLike | None) -> NewRows:
        queries, groups = self._read_queries(Z, weights), self._groups(Z) if is_observation(Z) else None
        labels = self._problem.target_labels if self._problem else None
        return NewRows(Z, *queries, groups, labels, math.prod(self._target_shape()), self._float_type())

    @property
    def _copies(self) -> jax.Array | int:
        return 1 if self._problem is None or self._problem.copies is None else self._problem.copies

    def _unit_noise(self) -> jax.Array:
        """Returns what `Forecast.noise` holds, (1, 1) or (1, t)."""
        noise = (self.lam / self._copies if self.loss._is_quadratic else jnp.zeros_like(self.lam)).reshape(
            1, 1
        )
        return noise if self.target_scales is None else noise * self.target_scales[None] ** 2

    def _forecast(self, new: NewRows, weights: jax.Array) -> Forecast:
        mean = twins.call_precisely(self, Expansion._values, new.process, new.rows)
        variance = self._resolved(
            twins.call_precisely(self, Model._variance, new.process, new.rows, variances=True)
        )
        return self._as_forecast(mean, variances.for_each_target(variance, self.target_scales), weights)

    def _left_out(self) -> Forecast:
        """Returns each training row's forecast from the other rows."""
        if self.loss._is_quadratic:
            mean, variance = self.leave_one_out()
        else:
            mean, variance = twins.call_precisely(
                self, Model._cavities, self._process, variances=True, cancels=True
            )
        return self._as_forecast(mean, variance, self.weights[:, None])

    def _cavities(self) -> LeaveOneOut:
        problem = self._rows("conformal=True").masked()
        return variances.cavities(problem, self.loss, self._fitted(), [one[:2] for one in self._gaussians()])

    def _as_forecast(self, mean: jax.Array, variance: jax.Array, weights: jax.Array) -> Forecast:
        mean, variance = (part if part.ndim == 2 else part[:, None] for part in (mean, variance))
        return Forecast(self.loss, mean, variance, self._unit_noise(), weights)

    # Variances and draws. `twins.call_precisely` calls the first few on the model, or on its float64 twin.

    def _leave_one_out(self) -> LeaveOneOut:
        posterior, problem = self._require_posterior(), self._rows("leave_one_out")
        if problem.intercept and problem.size == 1:
            raise ValueError("With an intercept, leave_one_out needs at least two rows.")
        padded, (longer, size) = padded_for(self.solver, problem), self._padded_posterior(problem.y)
        if padded.size != size:
            padded, longer, size = problem, posterior, len(self.alpha)
        centers, alpha = resized(self.centers, size), resized(self.alpha, size, 0)
        found = variances.leave_one_out(padded, longer, self._fitted()._replace(centers=centers, alpha=alpha))
        return placed(resized(found, problem.size)) if padded.size > problem.size else found

    def _variance(self, Z: Tree) -> jax.Array:
        if not self.loss._is_quadratic:
            columns = [
                scale * variances.variance(process, posterior, rows, size)
                for (process, rows), posterior, scale, size in self._laplace(Z)
            ]
            return jnp.stack(columns, axis=1).reshape(row_count(Z), *self.alpha.shape[1:])
        posterior, size = self._padded_posterior(Z)
        return at_padded_rows(lambda Z: variances.variance(self._process, posterior, Z, size), Z, size)

    def _joint_covariance(self, process: Process, Z: Tree) -> jax.Array:
        m = row_count(Z) * (1 if self.loss._is_quadratic else self.intercept.size)
        centers = row_count(self._points()[0]) * self.loss._coupled_classes
        self._check_size(
            f"The covariance at Z's {row_count(Z):,} points", 2 * m * (m + centers), "Ask at fewer."
        )
        return self._resolved(twins.call_precisely(self, Model._covariance, process, Z, variances=True))

    def _covariance(self, Z: Tree) -> jax.Array:
        if self.loss._is_quadratic:
            posterior, size = self._padded_posterior(Z)
            return at_padded_rows(partial(variances.covariance, self._process, posterior), Z, size, axes=2)
        found = jnp.stack(
            [
                scale * variances.covariance(process, one, rows)
                for (process, rows), one, scale, _ in self._laplace(Z)
            ]
        )
        apart = found.transpose(1, 0, 2)[..., None] * jnp.eye(len(found), dtype=found.dtype)[None, :, None]
        return apart.reshape((row_count(Z), *self.alpha.shape[1:]) * 2)

    def _class_covariances(self, Z: Tree) -> jax.Array:
        (((process, rows), posterior, scale, size),) = self._laplace(Z)
        return scale * variances.blocks(process, posterior, rows, size, self.loss._coupled_classes)

    def _deviations(self, purpose: str, key: jax.Array, shape: tuple[int, ...]) -> Expansion:
        points = without_remainders(points_of(self.centers))
        if is_sparse(points):
            raise ValueError(f"{purpose} needs dense rows. Fit on X.toarray().")
        check_has_waves(unobserved(self._kernel), purpose)
        self._require_likelihood()
        problem, needed = self._rows(purpose), twins.is_wide(self)
        values = COPIES_OF_A_DRAW * math.prod(shape) * problem.size
        self._check_size(f"{purpose} with count={shape[0]:,}", values, "Lower count.")
        scale = (
            jnp.ones_like(self.lam) if self.loss._is_quadratic else lax.rsqrt(self.lam + self._added_to_lam())
        )
        trend, keys = draws.with_prior_draws(self._process, points, scale, key, shape, self._gaussian_count())
        make = Call(_deviations_from, (shape,))
        arguments = problem._replace(trend=trend), self._replace(_posterior=None), scale, keys
        found = twins.compute_with_twin(make, needed, *arguments)._with_origin(Origin(make, arguments))
        if not is_traced(found.intercept) and not jnp.isfinite(found.intercept).all():
            raise FitError(f"{self.solver!r} could not resolve the draws. Raise lam.")
        return found

    def _gaussian_count(self) -> int:
        apart = not self.loss._is_quadratic and self.loss._coupled_classes == 1
        return math.prod(self.alpha.shape[1:]) if apart else 1

    def _added_to_lam(self) -> jax.Array | float:
        return self.info.jitter if self.solver.jitter else 0.0

    def _require_likelihood(self) -> None:
        if not self.loss.is_likelihood:
            raise TypeError(
                f"Variances and samples are for a loss that is a likelihood, not for {self.loss!r}."
            )

    def _gaussians(self) -> list[Gaussian]:
        self._require_likelihood()
        problem = self._rows("Laplace's approximation").masked_differentiably()
        problem = problem._replace(lam=problem.lam + self._added_to_lam())
        if self.loss._is_quadratic:
            return [Gaussian(problem.without_mean(), with_centers(self.solver, self.centers), 0)]
        classes = self.loss._coupled_classes
        self._check_size(
            f"Laplace's approximation for {classes:,} classes", 3 * problem.size * classes**2, "Use fewer."
        )
        return gaussians(problem, self.loss, self.solver, self._fitted())

    def _fitted(self) -> Fitted:
        return Fitted(self.centers, self.alpha, self.intercept, None, self.info, self._predictor)

    def _laplace(self, Z: Tree) -> list[tuple[Tree, ...]]:
        """Returns for each Gaussian its process and queries, its posterior, a scale and its number of centres."""
        return [
            (
                one.queries(self._process, Z),
                *posterior_of(one.problem, one.solver),
                len(self.alpha) * max(one.classes, 1),
            )
            for one in self._gaussians()
        ]

    def _require_posterior(self) -> Posterior:
        """Returns the posterior of a squared-loss fit, or raises if the model has none."""
        if not self.loss._is_quadratic:
            raise TypeError(f"leave_one_out is for the squared loss, not for {self.loss!r}.")
        if self._posterior is None:
            raise ValueError("This model was compacted, or loaded for its mean only, so it has no variances.")
        posterior = self._posterior
        if isinstance(posterior, DeferredPosterior) and is_eager() and not is_traced(posterior):
            return posterior.completed_once
        return posterior

    def _padded_posterior(self, Z: Tree) -> tuple[Posterior, int]:
        """Returns the posterior, padded if that spares compiling, and its number of centres."""
        if padded := self._as_fitted(Z):
            return padded._require_posterior(), len(padded.alpha)
        posterior, size = self._require_posterior(), self._padded_size(Z)
        longer = size and resized_posterior(posterior, size)
        return (longer, size) if longer and size else (posterior, len(self.alpha))

    def _resolved(self, values: jax.Array) -> jax.Array:
        """Returns these variances or covariances, but raises if they are concrete and not finite."""
        if not is_traced(values) and not extent(values).finite:
            self.check()
            raise variance_error(self.solver)
        return nan_derivatives_unless(self.info.ok, values) if is_traced(values) else values

    # Checks and errors.

    def _rows(self, purpose: str) -> Problem:
        """Returns the training problem, or raises an error that says `purpose` needs it."""
        self._refuse_batch()
        if self._problem is None:
            raise ValueError(f"{purpose} needs the training rows, which a compact or streamed model lacks.")
        return self._problem

    def _refuse_batch(self) -> None:
        if self.lam.ndim:
            raise ValueError(
                "This is a batch of models. Use it under vmap: jax.vmap(lambda m: m(Z))(models)."
            )

    def _check_size(self, what: str, values: int, cure: str) -> None:
        itemsize = 8 if twins.is_wide(self) is True else self._float_type().itemsize
        check_size(what, values * itemsize, self.intercept, cure)

    def _error(self) -> ValueError:
        if self._used is not None and self._problem and self._used > self._problem.size:
            return FitError(
                f"The model was given {self._used} rows, but has a capacity of {self._problem.size}. "
                "Call model.reserve with a larger capacity before the updates."
            )
        return explain(self._problem, self.loss, self.solver, self.info, _fit_is_ok)

    # Updates.

    def _regrown(self, problem: Problem, first: jax.Array, count: int, used: jax.Array | None) -> Self:
        """Fits a problem that has gained `count` rows from `first` on, and perhaps masked ones."""
        solver = solver_for_more_rows(self.solver, problem, self.loss, is_reserved=used is not None)
        was_wide, twin = twins.is_wide(self), cast(Model | None, self._twin)
        needed = was_wide is True or any_of(was_wide, needs_float64(problem, self.loss, solver))
        precision = precision_for(problem, self.loss, solver, needed)
        narrow = None if precision.wide is True else self._extension(first, count)
        wide = twin._extension(first, count) if twin and was_wide is True else None
        if used is not None:
            precision = precision.requiring(used <= problem.size)
        model = _solve_precisely(problem, self.loss, solver, precision, (narrow, wide))
        model = model._extended(_used=used, _noise=self._noise)
        if has_failed(model.info):
            jax.lax.stop_gradient(model).check()
        return cast(Self, model)

    def _extension(self, first: jax.Array, count: int) -> FactorExtension | None:
        factor = row_factor(self._posterior)
        return FactorExtension(factor, self.info.jitter, first, count) if factor else None

    # What `twins` asks of a model.

    def _to_float32(self, problem: Problem, *others: Tree) -> Self:
        loss, solver = others[:2]
        posterior = None
        if self._posterior is not None:
            inputs = without_remainders((problem, loss, solver))
            posterior = twins.blank(jax.eval_shape(_compiled_solve, *inputs, None, None)._posterior)
        light = self._replace(_problem=None, _posterior=None, loss=None, solver=None)
        return Expansion._to_float32(light, problem, solver)._replace(
            _problem=problem, _posterior=posterior, loss=loss, solver=solver, lam=problem.lam
        )

    def _origin(self) -> Origin | None:
        if self._problem is None:
            return None
        return Origin(solve_model, (self._problem, self.loss, with_centers(self.solver, self.centers)))

    def _can_restore(self, variances: bool) -> bool:
        if variances and self._problem:
            return has_float64_for(self.solver, self._problem, Storage())
        return super()._can_restore(variances)

    def _restored(self, variances: bool) -> Expansion:
        if self._problem is None:
            return twins.restored(self)
        light = self._replace(_posterior=None)
        return widened(light)._origin()() if variances and self._posterior else twins.restored(light)

    def _as_just_fitted(self) -> Self:
        """Keeps the fit's embedded rows, so that a gradient of its predictions passes through a network only once."""
        if isinstance(self._posterior, ExactPosterior) and is_traced(embedded := self._posterior.system.rows):
            return self._extended(_embedded=embedded)
        return self

    # Padding.

    def _cut_to(self, size: int) -> Self:
        """Returns the user's model, from one whose rows past `size` are padding."""
        fields = {name: value for name, value in vars(self).items() if name not in BY_ROW}
        twin = self._twin and cast(Model, self._twin)._cut_to(size)
        return self._assembled(**fields | {"_twin": twin, "_padded": self, "_size": size})

    @functools.cached_property
    def _cut_fields(self) -> dict[str, Tree]:
        return cut_fields(self._padded, self._size)

    def _as_fitted(self, Z: Tree) -> Model | None:
        """Returns the padded model, if there is one and it suits these queries."""
        return self._padded if row_count(Z) <= MANY_QUERIES and is_eager() else None

    def _padded_for(self, Z: Tree) -> Expansion:
        return self._as_fitted(Z) or super()._padded_for(Z)

    def _points(self) -> tuple[Tree, np.dtype]:
        if self._padded is None:
            return super()._points()
        return resized(self._padded.centers, self._size), self._float_type()

    def __repr__(self) -> str:
        shown = {"kernel": self._kernel, "lam": self.lam, "loss": self.loss, "solver": self.solver}
        shown |= {
            "alpha": self.alpha,
            "intercept": self.intercept,
            "ok": self.info.ok,
            "residual": self.info.residual,
        }
        return "Model(\n" + "".join(f"  {name}={show(value)},\n" for name, value in shown.items()) + ")"


# The descriptors are set after the class is made, or the dataclass would take them for defaults.
for _name in BY_ROW:
    setattr(Model, _name, CutOnDemand(_name))


class Component(Pytree):
    """What `Model.component` returns. Its methods take and give what the model's do."""

    _model: Model

    def __call__(self, Z: Observations) -> jax.Array:
        """The term's posterior mean."""
        return self._model(Z)

    def variance(self, Z: Observations) -> jax.Array:
        """The term's posterior variance. Terms that can replace each other are far less certain than their sum."""
        return self._model.variance(Z)

    def covariance(self, Z: Observations) -> jax.Array:
        """The term's posterior covariance."""
        return self._model.covariance(Z)

    def sample(self, key: jax.Array, Z: Observations, count: int = 1) -> jax.Array:
        """Joint posterior draws of the term."""
        return self._model.sample(key, Z, count)


# The solve, from the shell down to the core.


def solve_model(problem: Problem, loss: Loss, solver: Solver, precision: Precision | None = None) -> Model:
    """Fits a problem in the precision that it needs. A failure is reported in `info`, not raised."""
    precision = precision or precision_for(problem, loss, solver, needs_float64(problem, loss, solver))
    padded = padded_for(solver, problem)
    if padded is not problem:
        return _solve_precisely(padded, loss, solver, precision, is_padded=True)._cut_to(problem.size)
    model = _solve_precisely(problem, loss, solver, precision)
    return model._as_just_fitted() if precision.wide is False else model


def _fit_is_ok(problem: Problem, loss: Loss, solver: Solver) -> jax.Array:
    return solve_model(problem, loss, solver).info.ok


# The extensions of the factor in the given float type, and of the factor in float64.
Extensions = tuple[FactorExtension | None, FactorExtension | None]


def _solve_precisely(
    problem: Problem,
    loss: Loss,
    solver: Solver,
    precision: Precision,
    extensions: Extensions = (None, None),
    *,
    is_padded: bool = False,
) -> Model:
    make = Call(_solve_as_given, (is_padded,))
    return twins.compute_with_twin(make, precision.wide, problem, loss, solver, extensions, precision.valid)


def _solve_as_given(
    problem: Problem, loss: Loss, solver: Solver, extensions: Extensions, valid: Flag | None, is_padded: bool
) -> Model:
    """Runs the core in the float type of its arguments, in the form that is quickest for this call."""
    rest = extensions[is_widened.value], valid
    if is_padded:
        return (_compiled_small_solve if loss._is_quadratic else _compiled_solve)(
            problem, loss, solver, *rest
        )
    is_concrete = is_eager() and not is_traced((problem, loss, solver, rest))
    if is_concrete and isinstance(solver, CG) and loss._is_quadratic:
        is_long = problem.size >= _LONG_RUN_ROWS if solver._progress is None else solver._progress
        if is_long:  # the loop runs in Python, so that Ctrl-C works and a progress bar can move
            with python_loop("CG", solver._progress) as loop, iterating_by(loop):
                return _solve(problem, loss, solver, *rest)
    if is_concrete and isinstance(solver, Nystrom) and fallback(solver, problem, loss._structure):
        # The iteration nearly always succeeds, so the program with the fallback is compiled only if it does not.
        model = _compiled_solve(problem, loss, solver._replace(iterative=True), *rest)
        if model.info.ok:
            return model._replace(solver=solver)
    return _compiled_solve(problem, loss, solver, *rest)


def _solve(
    problem: Problem, loss: Loss, solver: Solver, extension: FactorExtension | None, valid: Flag | None
) -> Model:
    masked = problem.masked_differentiably()
    fitted = extension.solve(masked) if extension else minimise(masked, loss, solver)
    return Model(problem, loss, solver, fitted._replace(info=fitted.info._requiring(valid)))


_compiled_solve, _compiled_small_solve = compiled(_solve), compiled(_solve, short_sums=True)


def _deviations_from(
    with_draws: Problem, model: Model, scale: jax.Array, keys: jax.Array, shape: tuple[int, ...]
) -> Expansion:
    model = cast(Model, model._restored(False)) if is_widened.value else model
    return draws.deviations(with_draws.masked(), model._fitted(), model._gaussians(), scale, keys, shape)
