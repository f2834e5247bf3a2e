"""`Expansion`, a weighted sum of kernel functions, which is the form of every fitted function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.masks import fill_masked
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Pytree, Tree, is_traced, row_count, show, static
from jaxkern._base.reductions import segment_sum
from jaxkern._base.rows import SparseRows, is_observation, points_of
from jaxkern._base.tiles import map_rows
from jaxkern._base.types import ArrayLike, Observations, Points
from jaxkern._fitting import twins
from jaxkern._fitting.twins import Origin, Remainders
from jaxkern._host import reading
from jaxkern._host.columns import Table, reads_columns
from jaxkern._host.compiling import compiled
from jaxkern._host.float64 import in_float64
from jaxkern._host.padding import MANY_QUERIES, at_padded_rows, is_eager, padded_size, resized
from jaxkern._host.parameters import in_column_order
from jaxkern._host.placement import check_size, runs_on_device_of
from jaxkern._host.points import read_queries
from jaxkern._host.precision import can_widen
from jaxkern._host.tables import Labels, by_feature_name, check_same_rows, column_labels, feature_labels
from jaxkern._host.unrounded import exactly, holds_unrounded, is_unrounded, rounded, without_remainders
from jaxkern._inputs import observations
from jaxkern._inputs.kernels import prepare_with_rows, rows_for
from jaxkern._kernels.base import Kernel, KernelLike, as_given, as_kernel
from jaxkern._kernels.dot_product import Linear, Polynomial
from jaxkern._kernels.observed import unobserved
from jaxkern._linalg.markov import markov_form
from jaxkern._linalg.products import product_by_chosen_method
from jaxkern._linalg.routes import choose_distance_method
from jaxkern._solvers.problem import Predictor, Problem, Process, Trend


class Expansion(Pytree):
    """f(x) = Σᵢ αᵢ k(x, centersᵢ) + intercept.

    Args:
        k: a kernel, or a function of two points.
        centers: n points, in any form that `fit` takes for X.
        alpha: (n,) or (n, t).
        intercept: one number, or (t,).

    Raises:
        ValueError: for NaN, shapes that disagree, or a value out of range.

    >>> f = jk.Expansion(jk.Linear(), [1.0, 2.0], [3.0, -1.0])
    >>> f([10.0]).tolist()
    [10.0]
    """

    _kernel: Kernel
    _trend: Trend
    centers: Tree
    alpha: jax.Array
    intercept: jax.Array
    _labels: Labels = static()
    _remainders: Remainders | None  # None if it could not have been found in float64
    _predictor: Predictor | None  # the solver's own way to give f, if it has one

    # A new expansion may also hold these, for speed. They are not fields, so copies and transforms drop them.
    _twin: ClassVar[Expansion | None] = None  # the float64 expansion that `twins` describes
    _embedded: ClassVar[Tree] = None  # the centres, as the fit embedded them

    def __init__(self, k: KernelLike, centers: Points, alpha: ArrayLike, intercept: ArrayLike = 0.0) -> None:
        dtype, labels = reading.float_type(centers, alpha), column_labels(centers)
        check_same_rows(centers=centers, alpha=alpha)
        k = as_kernel(in_column_order(k, feature_labels(centers)))
        centers = rows_for(k, centers, "centers")
        reading.check_not_empty(centers, "centers")
        intercept = by_feature_name(intercept, column_labels(alpha), "intercept")
        alpha = reading.as_columns(alpha, "alpha", centers, "centers")
        intercept = reading.as_small(intercept, "intercept")
        if intercept.shape not in ((), alpha.shape[1:]):
            raise ValueError(f"intercept has shape {intercept.shape} but alpha has shape {alpha.shape}.")
        k, rows = prepare_with_rows(k, centers, "centers", dtype)
        for name, value in {"alpha": alpha, "intercept": intercept.reshape(-1)}.items():
            reading.check_finite(value, name)
        self._set(
            _kernel=k,
            _trend=Trend(),
            centers=rows,
            alpha=reading.to_device(alpha, dtype, "alpha"),
            intercept=jnp.broadcast_to(reading.to_device(intercept, dtype, "intercept"), alpha.shape[1:]),
            _labels=labels,
            _remainders=None,
            _predictor=None,
        )

    @staticmethod
    def _of(
        problem: Problem,
        centers: Tree,
        alpha: jax.Array,
        intercept: jax.Array,
        predictor: Predictor | None = None,
    ) -> Expansion:
        return Expansion._assembled(
            _kernel=problem.kernel,
            _trend=problem.trend,
            centers=centers,
            alpha=alpha,
            intercept=intercept,
            _labels=problem.labels,
            _remainders=Remainders.zeros(alpha, intercept) if can_widen(alpha.dtype) else None,
            _predictor=predictor,
        )

    @property
    def kernel(self) -> KernelLike:
        """The kernel, in the form in which it was given."""
        return as_given(unobserved(self._kernel))

    @property
    def mean(self) -> Callable[[Tree], jax.Array] | None:
        """The mean function, in the form in which it was given, if there is one."""
        return self._trend.mean.fn if self._trend.mean else None

    @runs_on_device_of("self")
    def __call__(self, Z: Observations) -> jax.Array:
        """Returns the values, (m,) or (m, t), at m points in the centres' form, or at observations from `at`.

        Raises `ValueError` for NaN or other shapes.
        """
        process, Z, shaped = self._read_queries(Z)
        if (outputs := self.intercept.size // (self._trend.tasks.count if self._trend.tasks else 1)) > 1:
            needed = row_count(Z) * outputs * self.intercept.itemsize
            check_size(
                f"{outputs:,} values at each of Z's {row_count(Z):,} points",
                needed,
                self.intercept,
                "Ask at fewer.",
            )
        return shaped(twins.call_precisely(self, Expansion._values, process, Z))

    @property
    def _process(self) -> Process:
        return Process(self._kernel, self._trend)

    def _read_queries(self, Z: Tree, weights: Tree = None) -> tuple[Process, Tree, Callable[..., jax.Array]]:
        """Reads queries. Returns the process for them, their rows, and a function that gives a result their shape."""
        self._refuse_batch()
        if not is_observation(Z):
            return self._process, self._read(Z, weights), lambda values, axis=0: values
        (centers, dtype), groups = self._points(), self._groups(Z)
        process, rows = observations.observe(self._process, groups, dtype, "Z", among=centers)
        return process, rows, partial(observations.shaped, groups=groups, X=Z)

    def _groups(self, Z: Tree) -> list[observations.Group]:
        return observations.read_groups(Z, self._table(), self._float_type(), "Z")

    def _with_process(self, process: Process) -> Self:
        """Returns this expansion with the process's kernel and trend."""
        if process.kernel is self._kernel and process.trend is self._trend:
            return self
        return self._replace(_kernel=process.kernel, _trend=process.trend)

    def _refuse_batch(self) -> None:
        pass

    def _bare(self) -> Expansion:
        """Returns a plain `Expansion` that holds only what the values need."""
        bare = Expansion._assembled(**{name: getattr(self, name) for name in Expansion._field_names})
        return bare._with_origin(self._origin())._with_twin_of(self)

    def _values(self, Z: Tree) -> jax.Array:
        f = self._padded_for(Z)
        return at_padded_rows(
            lambda Z: _evaluate(f._process, f.centers, f.alpha, f.intercept, Z, self._embedded, f._predictor),
            Z,
            len(f.alpha),
        )

    @runs_on_device_of("self")
    def norm(self) -> jax.Array:
        """‖f‖ = √(αᵀKα) in the kernel's function space. The intercept has no part in it.

        Returns:
            A scalar, or (t,).
        """
        return twins.call_precisely(self, _norm_of, self._process)

    @runs_on_device_of("self")
    def primal_weights(self) -> jax.Array:
        """θ = Σ αₙ φ(xₙ), so that f = kernel.features(Z) @ θ.

        Returns:
            (p,) or (p, t), for a kernel with p features.

        Raises:
            TypeError: for any kernel but `Polynomial` and `Linear`, and for a model with a mean.
        """
        if self._trend.mean:
            raise TypeError("A model with a mean function is no weighted sum of its kernel's features.")
        if not isinstance(self._kernel, Polynomial | Linear):
            raise TypeError(f"Only Polynomial and Linear kernels have primal weights, not {self._kernel!r}.")
        return twins.call_precisely(self, _primal_weights, self._process)

    def __getstate__(self) -> dict[str, Tree]:
        return {name: getattr(self, name) for name in self._field_names}

    def _replace(self, **fields: object) -> Self:
        return self._assembled(**self.__getstate__() | fields)

    def _with_twin_of(self, other: Expansion) -> Self:
        return self._extended(_twin=other._twin, _is_wide=other._is_wide)

    @functools.cached_property
    def _is_wide(self) -> bool | None:
        """Whether it was found in float64, or None if only the running program can know."""
        flag = holds_unrounded(self) or (self._remainders is not None and self._remainders.wide)
        return None if is_traced(flag) else bool(np.any(jax.device_get(flag)))

    # A concrete expansion that has lost its twin caches the restored ones, since a posterior costs as much as a fit.

    @functools.cached_property
    def _twin_for_values(self) -> Expansion:
        return twins.restored_now(self, variances=False)

    @functools.cached_property
    def _twin_for_variances(self) -> Expansion:
        return twins.restored_now(self, variances=True)

    def _to_float32(self, problem: Problem, *others: Tree) -> Self:
        """Returns the float32 expansion that stands for this twin, given the float32 arguments that made it."""
        exact = exactly if holds_unrounded((problem, others)) else rounded
        narrow = in_float64(rounded, self._replace(_kernel=None, _trend=None, centers=None))
        centers = in_float64(exact, self.centers)
        return narrow._replace(
            _kernel=problem.kernel, _trend=problem.trend, centers=centers, _remainders=Remainders.of(self)
        )

    def _origin(self) -> Origin | None:
        return self._remainders.origin if self._remainders else None

    def _with_origin(self, origin: Origin | None) -> Self:
        return self._extended(_remainders=self._remainders and self._remainders._replace(origin=origin))

    def _can_restore(self, variances: bool) -> bool:
        return plan().has_float64

    def _restored(self, variances: bool) -> Expansion:
        return twins.restored(self)

    def _as_just_fitted(self) -> Self:
        """Returns it with any work that it can reuse from the fit. No leaf may have changed since then."""
        return self

    def _float_type(self) -> np.dtype:
        return np.dtype(self.intercept.dtype)

    def _padded_size(self, Z: Tree) -> int | None:
        may_pad = row_count(Z) <= MANY_QUERIES and self._predictor is None
        return padded_size((self.centers, self.alpha)) if may_pad else None

    def _padded_for(self, Z: Tree) -> Expansion:
        """Returns the same function, padded with centres of zero α if that spares compiling, for compiled code only."""
        size = self._padded_size(Z)
        if size is None:
            return self
        return self._replace(centers=resized(self.centers, size), alpha=resized(self.alpha, size, 0))

    def _read(self, Z: Points, weights: Tree = None) -> Tree:
        """Returns the checked queries, which may be passed only to compiled code. Zero `weights` mask them."""
        table = self._table() if reads_columns(self._kernel) else Table(None, self._labels)
        Z, (centers, dtype) = table.read(Z, "Z"), self._points()
        if weights is None or is_unrounded(Z):
            return read_queries(self._kernel, Z, centers, dtype, for_padding=is_eager())
        Z, given = (
            reading.as_rows_like(Z, "Z", without_remainders(points_of(centers))),
            reading.as_small(weights, "weights"),
        )
        counted = (given != 0).any(axis=1) if given.ndim == 2 else given != 0
        if (
            counted.shape != (row_count(Z),) or not counted.size
        ):  # whoever reads the weights reports a wrong shape
            return read_queries(self._kernel, Z, centers, dtype)
        return fill_masked(
            read_queries(self._kernel, Z, centers, dtype, weights=counted), counted.astype(dtype)
        )

    def _table(self) -> Table:
        return Table(self._kernel, self._labels, self._points()[0], self._trend.mean is not None)

    def _points(self) -> tuple[Tree, np.dtype]:
        """Returns the centres and the float type, against which queries are checked."""
        return self.centers, self._float_type()

    def __repr__(self) -> str:
        return (
            f"Expansion(kernel={self._kernel!r}, alpha={show(self.alpha)}, intercept={show(self.intercept)})"
        )


def _primal_weights(f: Tree) -> jax.Array:
    rows = f.centers
    if not (isinstance(rows, SparseRows) and isinstance(f._kernel, Linear)):
        return matmul(f._kernel.features(rows).T, f.alpha)
    terms = rows.values[..., None] * f.alpha.reshape(len(rows), 1, -1) * jnp.sqrt(f._kernel.variance)
    totals = segment_sum(terms.reshape(-1, terms.shape[-1]), rows.indices.ravel(), rows.features)
    return totals.reshape(-1, *f.alpha.shape[1:])


def _norm_of(f: Expansion) -> jax.Array:
    return _norm(f._process, f.centers, f.alpha, f._predictor)


@compiled
def _evaluate(
    process: Process,
    centers: Tree,
    alpha: jax.Array,
    intercept: jax.Array,
    Z: Tree,
    embedded: Tree,
    predictor: Predictor | None,
) -> jax.Array:
    k, V = process.kernel, alpha.reshape(len(alpha), -1)
    offsets, shape = intercept.reshape(-1, V.shape[1]), (row_count(Z), *alpha.shape[1:])
    if predictor:
        return process.values(Z, centers, V, offsets, predictor).reshape(shape)
    B = k._embed(centers) if embedded is None else embedded

    def on_route(routed: Kernel) -> jax.Array:
        def tile(z: Tree) -> jax.Array:
            return product_by_chosen_method(routed, k._embed(z), B, V) + process.trend.values(z, offsets)

        # A series is scanned once for each tile of queries, so its tiles are as long as the series.
        return map_rows(tile, Z, max(plan().query_rows, len(V) if markov_form(k, B) else 0))

    return choose_distance_method(on_route, k, B).reshape(shape)


@compiled
def _norm(process: Process, centers: Tree, alpha: jax.Array, predictor: Predictor | None) -> jax.Array:
    V = alpha.reshape(len(alpha), -1)
    f = (predictor or Predictor()).values(process, centers, centers, V)
    squares = jnp.sum(V * f, axis=0).reshape(alpha.shape[1:])
    return jnp.where(squares <= 0, 0, jnp.sqrt(jnp.where(squares <= 0, 1, squares)))
