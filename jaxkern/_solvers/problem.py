"""The `Problem` that a solver is given: the checked inputs of a fit, with the model's kernel and trend."""

from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import scipy.linalg
from jax import lax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxkern._base.masks import fill_masked, masked_differentiably
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Pytree, Tree, all_finite, row_count, static, take
from jaxkern._base.reductions import median
from jaxkern._base.rows import ObservedRows, points_of
from jaxkern._host.columns import Table
from jaxkern._host.matrices import BOUND_SLACK, breaks_bound
from jaxkern._host.tables import Labels
from jaxkern._host.unrounded import without_remainders
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Kernel, has_own_formula, mean_diagonal
from jaxkern._kernels.indexed import TaskIndicators
from jaxkern._kernels.observed import Observed, chosen_output, operator_rows, unobserved
from jaxkern._linalg.products import kernel_product
from jaxkern._linalg.trend import regression


class Trend(Pytree):
    """The part of a model that is not penalised: mean(x) + columns(x) @ b.

    The columns are the constant 1, so that b is the intercept, or else an indicator for each task. A row from `jk.at`
    observes its operator applied to the mean and to the columns. So a slope does not depend on the intercept.
    """

    mean: UserCode | None = None
    programs: dict[str, UserCode] | None = None  # each operator, traced on the columns and on the mean
    tasks: TaskIndicators | None = None
    output: jax.Array | None = None  # if a problem has one target of several, this is its number in the mean

    def columns(self, X: Tree, dtype: DTypeLike) -> jax.Array:
        """Returns the trend's columns, of shape (rows, terms)."""
        if not isinstance(X, ObservedRows):
            return self.tasks(X, dtype) if self.tasks else jnp.ones((row_count(X), 1), dtype)
        jets = None if X.value is None else X.value[:, None] * self.columns(X.points, dtype)
        return self._observed(X, jets, "level", dtype, self.tasks)

    def mean_at(self, X: Tree, dtype: DTypeLike) -> jax.Array | None:
        """Returns the mean, of shape (rows, 1) or (rows, t), or None if there is none."""
        if self.mean is None:
            return None
        mean = jax.vmap(self.mean)
        if isinstance(X, ObservedRows):
            values = self._observed(X, None if X.value is None else X.of(mean), "mean", dtype, self.mean)
        else:
            values = mean(X)
        return values if self.output is None else lax.dynamic_slice_in_dim(values, self.output, 1, axis=1)

    def values(self, X: Tree, offsets: jax.Array) -> jax.Array:
        """Returns the trend, of shape (rows, t), for offsets of shape (terms, t)."""
        values, mean = matmul(self.columns(X, offsets.dtype), offsets), self.mean_at(X, offsets.dtype)
        return values if mean is None else values + mean

    def _observed(
        self, X: ObservedRows, jets: jax.Array | None, name: str, dtype: DTypeLike, *arguments: Tree
    ) -> jax.Array:
        """Returns what each row observes: `jets` for values and slopes, and its operator's program for the rest."""
        parts, one = [] if jets is None else [jets], jnp.ones((), dtype)
        for i, (x, output) in operator_rows(X):
            assert self.programs is not None
            program = partial(self.programs[f"{i} {name}"], *arguments)
            parts.append(jax.vmap(chosen_output)(jax.vmap(program, (0, None))(x, one), output))
        return sum(parts[1:], parts[0])


class NoTrend(Trend):
    """The zero trend of one component of a model. The intercept belongs to the whole model."""

    def columns(self, X: Tree, dtype: DTypeLike) -> jax.Array:
        return jnp.zeros((row_count(X), self.tasks.count if self.tasks else 1), dtype)


class TrendByClass(Trend):
    """An intercept for each of a softmax's classes, on rows of (a point, its loadings on the classes).

    Only differences between classes are observed, so the terms are a basis of the vectors that sum to zero.
    """

    of_points: Trend = Trend()

    def columns(self, X: Tree, dtype: DTypeLike) -> jax.Array:
        points, loadings = X
        return self.of_points.columns(points, dtype) * matmul(
            loadings, class_contrasts(loadings.shape[1], dtype)
        )


def class_contrasts(classes: int, dtype: DTypeLike) -> jax.Array:
    """Returns an orthonormal basis of the vectors that sum to zero, of shape (classes, classes − 1)."""
    return jnp.asarray(scipy.linalg.helmert(classes).T, dtype)


class Design(NamedTuple):
    """Embedded rows, together with the trend's columns at those rows."""

    embedded: Tree
    trend: jax.Array | None  # None if the trend is not fitted


class Process(NamedTuple):
    """What a model assumes of f before it sees any targets: its covariance, and its trend."""

    kernel: Kernel
    trend: Trend

    @property
    def is_whole(self) -> bool:
        """Whether it is surely that of f's own values. Only observations and components use another."""
        return not (isinstance(self.kernel, Observed) or isinstance(self.trend, NoTrend))

    def values(
        self,
        Z: Tree,
        centers: Tree,
        alpha: jax.Array,
        offsets: jax.Array,
        predictor: "Predictor | None" = None,
    ) -> jax.Array:
        """Returns a fit's values at rows Z, of shape (rows, t). Neither Z nor the centres are embedded."""
        return (predictor or Predictor()).values(self, Z, centers, alpha) + self.trend.values(Z, offsets)


class Predictor(Pytree):
    """Gives a fit's f. This class sums Σ αᵢ k(z, xᵢ), and a solver may leave a subclass that knows a quicker way."""

    def values(self, process: Process, Z: Tree, centers: Tree, alpha: jax.Array) -> jax.Array:
        """Returns f without the trend, of shape (rows, t). The process may be that of a slope or a component."""
        k = process.kernel
        return kernel_product(k, k._embed(Z), k._embed(centers), alpha)


class Problem(Pytree):
    """The objective Σ wᵢ L(yᵢ, f(xᵢ) + trend(xᵢ)) + (λ/2) ‖f‖², without its loss. All floats have one type."""

    kernel: Kernel
    trend: Trend
    X: Tree
    y: jax.Array
    given_weights: jax.Array | None  # booleans mark only the padding of a problem that had no weights
    lam: jax.Array
    intercept: bool = static()  # whether the trend's coefficients are fitted. If not, they are zero
    labels: Labels = static()  # the names of X's columns, if it was a DataFrame
    boolean: bool = static()  # whether y came as booleans
    target_labels: Labels = static()
    noise_groups: jax.Array | None = None  # each row's group, from 0, while `tune` learns their noises
    # If `tune` gives these, target j has the covariance target_scales[j]² (K + λ/w). They change no prediction.
    target_scales: jax.Array | None = None
    # If `tune` merged copied rows, the mean number of rows for each measurement. One measurement's noise is λ over it.
    copies: jax.Array | None = None
    # If each target has its own weights, these (n, t) factors multiply the rows'. A solver sees only `for_target`.
    target_weights: jax.Array | None = None
    likelihood: Tree = None  # the loss, while `tune` learns its parameters
    keeps_masked_rows: bool = static(default=False)  # set by `masked_differentiably`

    @property
    def process(self) -> Process:
        return Process(self.kernel, self.trend)

    @property
    def table(self) -> Table:
        """How to read more points."""
        return Table(self.kernel, self.labels, self.X, self.trend.mean is not None)

    def with_process(self, process: Process) -> Self:
        return self._replace(kernel=process.kernel, trend=process.trend)

    def without_mean(self) -> Self:
        return self._replace(trend=self.trend._replace(mean=None))

    def trend_at(self, X: Tree) -> jax.Array | None:
        """Returns the trend's columns at rows X, of shape (rows, terms), or None if it is not fitted."""
        return self.trend.columns(X, self.y.dtype) if self.intercept else None

    @property
    def trend_terms(self) -> int:
        """How many columns of the trend are fitted."""
        return jax.eval_shape(self.trend_at, self.X).shape[1] if self.intercept else 0

    def design(self, X: Tree = None) -> Design:
        """Returns the design of rows X, which by default are the problem's own."""
        X = self.X if X is None else X
        return Design(self.kernel._embed(X), self.trend_at(X))

    @property
    def by_row(self) -> tuple[Tree, ...]:
        """The fields that have an entry for each row."""
        return self.X, self.y, self.given_weights, self.noise_groups, self.target_weights

    def with_rows(self, by_row: tuple[Tree, ...]) -> Self:
        X, y, weights, groups, factors = by_row
        return self._replace(X=X, y=y, given_weights=weights, noise_groups=groups, target_weights=factors)

    def rows(self, index: jax.Array) -> Self:
        return self.with_rows(take(self.by_row, index))

    def for_target(self, index: jax.Array) -> Self:
        """Returns the problem of one of the targets, whose y is (n, 1)."""
        y, weights, scales = jax.tree.map(
            lambda values: lax.dynamic_slice_in_dim(values, index, 1, axis=-1),
            (self.Y, self.entry_weights, self.target_scales),
        )
        trend = self.trend._replace(output=index)
        return self._replace(
            trend=trend, y=y, given_weights=weights[:, 0], target_scales=scales, target_weights=None
        )

    @property
    def size(self) -> int:
        return row_count(self.X)

    @property
    def Y(self) -> jax.Array:
        return self.y.reshape(self.size, -1)

    @property
    def weights(self) -> jax.Array:
        if self.given_weights is None:
            return jnp.ones(self.size, self.y.dtype)
        return self.given_weights if self.is_weighted else self.given_weights.astype(self.y.dtype)

    @property
    def entry_weights(self) -> jax.Array:
        """The weight of each entry of Y."""
        return self.weights[:, None] * (
            jnp.ones_like(self.Y) if self.target_weights is None else self.target_weights
        )

    @property
    def is_weighted(self) -> bool:
        """Whether weights were given. If not, every row holds valid values, and has weight 1 or is padding."""
        return self.given_weights is not None and self.given_weights.dtype != bool

    @property
    def share(self) -> jax.Array:
        """The weights, normalised to sum to 1."""
        total = self.weights.sum()
        return self.weights / jnp.where(total > 0, total, 1)

    def masked(self) -> Self:
        """Returns the problem with each masked row's values copied from an unmasked row.

        A weight of zero then has no derivative.
        """
        if not self.is_weighted:
            return self
        X, y = fill_masked((self.X, self.y), self.weights)
        weights = jnp.where(self.weights != 0, self.weights, 0)
        return self._replace(X=X, y=y, given_weights=weights, keeps_masked_rows=False)

    def masked_differentiably(self) -> Self:
        """Masks the problem for a solve. If the weights are differentiated, a masked row may keep finite values."""
        if not self.is_weighted:
            return self
        (X, y), weights = masked_differentiably(
            (self.X, self.y), self.weights, Partial(_variances_and_mean, self.process)
        )
        return self._replace(X=X, y=y, given_weights=weights, keeps_masked_rows=True)

    def mean_at_rows(self, outputs: int) -> jax.Array | None:
        """Returns the mean at the problem's rows, of shape (rows, 1) or (rows, outputs), or None."""
        mean = self.trend.mean_at(self.X, self.y.dtype)
        if mean is not None and mean.shape[1] not in (1, outputs):
            raise ValueError(f"The mean gives {mean.shape[1]} numbers a point, but the model has {outputs}.")
        return mean

    def centred(self) -> tuple[jax.Array, jax.Array]:
        """Returns Y less the mean and a first estimate of the trend, and that estimate's offsets, (terms, t).

        A large offset would cost the solve its digits, so only the small correction to it is solved for.
        """
        mean, T = self.mean_at_rows(self.Y.shape[1]), self.trend_at(self.X)
        Y = self.Y if mean is None else self.Y - mean
        if T is None:
            return Y, jnp.zeros_like(Y[:1])
        if type(self.trend) is not Trend or isinstance(self.X, ObservedRows):
            offsets = lax.stop_gradient(regression(T, Y, self.share))
            return Y - matmul(T, offsets), offsets
        # Averaging differences from a counted row leaves constant targets exactly zero.
        first = Y[jnp.argmax(self.weights != 0, keepdims=True)] if self.is_weighted else Y[:1]
        offsets = lax.stop_gradient(first + jnp.sum(self.share[:, None] * (Y - first), axis=0, keepdims=True))
        if not self.trend.tasks:
            return Y - offsets, offsets
        # A task with no rows keeps the overall mean.
        offsets += lax.stop_gradient(regression(T, Y - offsets, self.share))
        return Y - matmul(T, offsets), offsets

    def shaped_offsets(self, offsets: jax.Array, outputs: tuple[int, ...]) -> jax.Array:
        """Returns a fit's offsets as the user's intercept, which has a first axis only for tasks' own levels."""
        return offsets.reshape(-1, *outputs) if self.trend.tasks else offsets.reshape(outputs)

    def random_ranks(self, key: jax.Array) -> jax.Array:
        """Returns a random number for each row. Masked rows get the highest."""
        return jnp.where(self.weights != 0, jax.random.uniform(key, (self.size,), jnp.float32), 2)

    def random_rows(self, key: jax.Array) -> jax.Array:
        """Returns the row numbers shuffled, with masked rows last."""
        return jnp.argsort(self.random_ranks(key))

    def with_capped_weights(self) -> Self:
        """Returns the problem with its weights capped at 100 times their median, for choosing scales."""
        if not self.is_weighted:
            return self
        usual = median(self.weights[:, None], self.weights != 0)[0]
        return self._replace(given_weights=jnp.minimum(self.weights, 100 * usual))

    def kernel_scale(self) -> jax.Array:
        """Returns the mean of wᵢ k(xᵢ, xᵢ), which is the scale that λ is compared with."""
        counted = jnp.maximum(jnp.sum(self.weights != 0), 1).astype(self.y.dtype)
        return mean_diagonal(
            self.kernel, self.kernel._embed(self.X), self.with_capped_weights().weights / counted
        )

    def valid(self) -> jax.Array:
        """Returns whether a masked problem would pass `check_problem`. It works on traced values."""
        in_range = (self.lam >= 0) & self.kernel._in_range() & jnp.all(self.weights >= 0)
        return all_finite((self.X, self.lam)) & in_range & is_kernel(self.kernel, self.X)


def _variances_and_mean(process: Process, rows: tuple[Tree, jax.Array]) -> tuple[jax.Array, jax.Array | None]:
    k, X = process.kernel, without_remainders(rows[0])
    return k._diagonal(k._embed(X)), process.trend.mean_at(X, rows[1].dtype)


def _needs_kernel_test(k: Kernel, X: Tree) -> bool:
    """Returns whether to test the kernel, which is only if a user wrote part of it.

    Rows with operators are not tested, since their points may be placeholders outside the kernel's domain.
    """
    return any(has_own_formula(part) for part in k._walk()) and not getattr(X, "applied", None)


def check_adjacent_rows(k: Kernel, X: Tree) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Tests the kernel between each row x and the next row z.

    Returns the stack of k(x, x), k(x, z) and k(z, x), the rows where the Cauchy–Schwarz bound fails, and the rows where
    symmetry fails.
    """
    k, X = lax.stop_gradient((unobserved(k), points_of(X)))
    A = k._embed(X)

    def sides(order: tuple[int, ...]) -> Tree:
        return jax.tree.map(lambda rows: jnp.stack([jnp.roll(rows, -shift, axis=0) for shift in order]), A)

    own, forward, backward = values = jax.vmap(jax.vmap(k._pair))(sides((0, 0, 1)), sides((0, 1, 0)))
    broken = breaks_bound(forward, own, jnp.roll(own, -1)) | breaks_bound(own, own, own)
    return values, broken, jnp.abs(forward - backward) > BOUND_SLACK * jnp.abs(own).max()


def is_kernel(k: Kernel, X: Tree) -> jax.Array | bool:
    """Returns whether a user's formula passes the tests of `check_adjacent_rows`."""
    return ~jnp.stack(check_adjacent_rows(k, X)[1:]).any() if _needs_kernel_test(k, X) else True
