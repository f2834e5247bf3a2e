"""The model of several targets that each have their own weights. They share no factor, so each has its own model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self, cast

import jax
import jax.numpy as jnp

from jaxkern._base.info import Info
from jaxkern._base.masks import fill_masked
from jaxkern._base.pytree import Pytree, Tree, row_count, static
from jaxkern._base.rows import At, is_observation
from jaxkern._base.types import ArrayLike, Observations, Scalar
from jaxkern._fitting.draws import Draws, VarianceEstimate
from jaxkern._fitting.model import Component, Model
from jaxkern._fitting.variances import LeaveOneOut
from jaxkern._host import reading
from jaxkern._host.tables import in_order
from jaxkern._inputs.problem import check_rows_agree
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem


def each_target(problem: Problem) -> list[Problem]:
    """Returns a problem for each target if they have weights of their own, and otherwise the problem alone."""
    if problem.target_weights is None:
        return [problem]
    # The factors alone mask a row, so that a weight of zero keeps its derivative.
    with jax.ensure_compile_time_eval():  # so that under jit, concrete values can still be read
        problem = problem._replace(given_weights=jnp.where(problem.weights != 0, problem.weights, 1))
        return [problem.for_target(jnp.int32(index)) for index in range(problem.Y.shape[1])]


def fit_each(problem: Problem, fit_one: Callable[[Problem], Model]) -> Model:
    """Returns the problem's model, from `fit_one` of each of `each_target`."""
    parts = list(map(fit_one, each_target(problem)))
    return parts[0] if problem.target_weights is None else ByTarget.of(parts)


def _joined(results: Sequence[Tree], is_shared: bool = False) -> Tree:
    """Joins the targets' results along their last axis. `is_shared` marks variances, which lack that axis."""
    return jax.tree.map(
        lambda *each: jnp.stack(each, -1) if is_shared else jnp.concatenate(each, -1), *results
    )


class _JoinedCalls(Pytree):
    """Stands for `Draws` or a `VarianceEstimate`."""

    parts: tuple[Callable[[Observations], jax.Array], ...]
    is_shared: bool = static(default=False)

    def __call__(self, Z: Observations) -> jax.Array:
        return _joined([part(Z) for part in self.parts], self.is_shared)


class ByTarget(Model):
    """Answers as a `Model` does, from a model for each target. Its own fields are only there to be read."""

    _parts: tuple[Model, ...]

    @classmethod
    def of(cls, parts: Sequence[Model]) -> Self:
        first, alphas = parts[0], [part.alpha for part in parts]
        if first._problem is None or (isinstance(first.solver, Nystrom) and first.solver._count):
            # Each target has centres of its own.
            centers = jax.tree.map(lambda *each: jnp.concatenate(each), *(part.centers for part in parts))
            alpha = jax.scipy.linalg.block_diag(*alphas)
        elif isinstance(first.solver, Nystrom):
            centers, alpha = first.centers, _joined(alphas)
        else:
            centers, alpha = (
                fill_masked(first._problem.X, jnp.stack([part.weights for part in parts]).max(axis=0)),
                _joined(alphas),
            )
        return cls._assembled(
            **dict.fromkeys(cls._field_names)
            | {name: getattr(first, name) for name in ("_kernel", "_labels", "loss", "solver", "lam")}
            | {
                "_trend": first._trend._replace(output=None),
                "_parts": tuple(parts),
                "centers": centers,
                "alpha": alpha,
            }
            | {"intercept": _joined([part.intercept for part in parts])}
            | {"info": Info._of_all([part.info for part in parts])}
        )

    @property
    def weights(self) -> jax.Array:
        return jnp.stack([part.weights for part in self._parts], axis=-1)

    @property
    def target_scales(self) -> jax.Array | None:
        return _joined([part.target_scales for part in self._parts])

    def __call__(self, Z: Observations) -> jax.Array:
        return _joined([part(Z) for part in self._parts])

    def predict(self, Z: Observations) -> jax.Array:
        return _joined([part.predict(Z) for part in self._parts])

    def predict_proba(self, Z: Observations, *, averaged: bool = False) -> jax.Array:
        return jnp.concatenate([part.predict_proba(Z, averaged=averaged) for part in self._parts], axis=1)

    def variance(self, Z: Observations) -> jax.Array:
        return _joined([part.variance(Z) for part in self._parts], self._lacks_an_axis)

    def covariance(self, Z: Observations) -> jax.Array:
        first = self._parts[0]
        m, t = row_count(first._read_queries(Z)[1]), len(self._parts)
        first._check_size(
            f"The covariance of {t:,} targets at Z's {m:,} points", (m * t) ** 2, "Ask at fewer."
        )
        each = jnp.stack([part.covariance(Z).reshape(m, m) for part in self._parts], axis=1)
        return each[..., None] * jnp.eye(t, dtype=each.dtype)[None, :, None]

    def sample(self, key: jax.Array, Z: Observations, count: int = 1) -> jax.Array:
        return _joined([part.sample(own, Z, count) for part, own in self._with_keys(key)])

    def sample_functions(self, key: jax.Array, count: int = 1) -> Draws:
        return cast(
            Draws,
            _JoinedCalls(tuple(part.sample_functions(own, count) for part, own in self._with_keys(key))),
        )

    def variance_estimator(self, key: jax.Array | None = None, count: int = 128) -> VarianceEstimate:
        parts = tuple(part.variance_estimator(key, count) for part in self._parts)
        return cast(VarianceEstimate, _JoinedCalls(parts, self._lacks_an_axis))

    def log_prob(
        self,
        Z: Observations,
        y: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        noise_groups: ArrayLike | None = None,
    ) -> jax.Array:
        return _joined(
            [part.log_prob(Z, *own, noise_groups=noise_groups) for part, *own in self._split(Z, y, weights)]
        )

    def interval(
        self,
        Z: Observations,
        level: Scalar = 0.95,
        weights: ArrayLike | None = None,
        conformal: bool = False,
        *,
        noise_groups: ArrayLike | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        each = self._split(Z, None, weights)
        return _joined(
            [part.interval(Z, level, own, conformal, noise_groups=noise_groups) for part, _, own in each]
        )

    def noise(
        self, Z: Observations, weights: ArrayLike | None = None, *, noise_groups: ArrayLike | None = None
    ) -> jax.Array:
        return _joined(
            [part.noise(Z, own, noise_groups=noise_groups) for part, _, own in self._split(Z, None, weights)]
        )

    def component(self, name: str) -> Component:
        return Component(self._replace(_parts=tuple(part.component(name)._model for part in self._parts)))

    def leave_one_out(self) -> LeaveOneOut:
        means, variances = zip(*(part.leave_one_out() for part in self._parts), strict=True)
        return LeaveOneOut(_joined(means), _joined(variances, self._lacks_an_axis))

    def norm(self) -> jax.Array:
        return _joined([part.norm() for part in self._parts])

    def primal_weights(self) -> jax.Array:
        return _joined([part.primal_weights() for part in self._parts])

    def reserve(self, capacity: int) -> Self:
        return self.of([part.reserve(capacity) for part in self._parts])

    def update(self, X_new: Observations, y_new: ArrayLike, weights: ArrayLike | None = None) -> Self:
        return self.of([part.update(X_new, *own) for part, *own in self._split(X_new, y_new, weights)])

    def compact(self) -> Self:
        return self.of([part.compact() for part in self._parts])

    def check(self) -> Self:
        for index, part in enumerate(self._parts):
            try:
                part.check()
            except ValueError as error:
                error.args = (f"{error} (Target {index}.)",)
                raise
        return self

    def _with_noise(self, noise: Tree) -> Self:
        return self._replace(_parts=tuple(part._with_noise(noise) for part in self._parts))

    @property
    def _copies(self) -> jax.Array | int:
        return self._parts[0]._copies

    @property
    def _lacks_an_axis(self) -> bool:
        return self.loss._is_quadratic and self._parts[0].target_scales is None

    def _with_keys(self, key: jax.Array) -> list[tuple[Model, jax.Array]]:
        return [(part, jax.random.fold_in(key, index)) for index, part in enumerate(self._parts)]

    def _split(self, X: Tree, y: Tree, weights: Tree) -> list[tuple[Model, Tree, Tree]]:
        """Returns each target's model, with its column of y, and of the weights if they have one for each."""
        check_rows_agree(X, y, weights)
        problem, count = self._parts[0]._problem, len(self._parts)
        labels = problem.target_labels if problem else None

        def columns(values: Tree, name: str) -> list[Tree]:
            if values is None or (name == "weights" and is_observation(X)):
                return [values] * count
            if is_observation(X) and not isinstance(X, At) and isinstance(values, list | tuple):
                return list(map(list, zip(*(columns(one, name) for one in values), strict=True)))
            array = reading.as_array(values, name)
            if name == "weights" and array.shape[1:] in ((), (1,)):
                return [array] * count
            if array.ndim < 2 or array.shape[-1] != count:
                raise ValueError(f"{name} has shape {array.shape}, but the model has {count} targets.")
            array = reading.as_array(in_order(values, labels, name), name)
            return reading.at_compile_time(lambda: [array[..., index : index + 1] for index in range(count)])

        return list(zip(self._parts, columns(y, "y"), columns(weights, "weights"), strict=True))
