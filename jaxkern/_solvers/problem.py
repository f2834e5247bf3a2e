"""What a solver is given: the checked inputs of a fit, as one pytree, with the trend that lies beside the kernel's part."""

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
from jaxkern._host.matrices import BOUND_SLACK, breaks_bound
from jaxkern._host.tables import Labels
from jaxkern._host.unrounded import without_remainders
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Kernel, has_own_formula, mean_diagonal
from jaxkern._kernels.observed import chosen_output, operator_rows, unobserved
from jaxkern._linalg.products import kernel_product
from jaxkern._linalg.trend import regression


class Trend(Pytree):
    """mean(x) + columns(x) @ b. Here there is one column, the constant 1, and b is the intercept.

    A row from `jk.at` observes its operator applied to the mean and to the constant. A slope sees no intercept.
    """

    mean: UserCode | None = None
    programs: dict[str, UserCode] | None = None  # each operator, traced on the constant and on the mean

    def columns(self, X: Tree, dtype: DTypeLike) -> jax.Array:
        """(rows, terms), for rows that may be embedded or not."""
        if not isinstance(X, ObservedRows):
            return jnp.ones((row_count(X), 1), dtype)
        return self._observed(X, X.value, "level", dtype)[:, None]

    def mean_at(self, X: Tree, dtype: DTypeLike) -> jax.Array | None:
        """(rows, 1) or (rows, t), if there is a mean."""
        if self.mean is None:
            return None
        mean = jax.vmap(self.mean)
        if not isinstance(X, ObservedRows):
            return mean(X)
        return self._observed(X, None if X.value is None else X.of(mean), "mean", dtype, self.mean)

    def values(self, X: Tree, offsets: jax.Array) -> jax.Array:
        """(rows, t), for offsets of shape (terms, t)."""
        values, mean = matmul(self.columns(X, offsets.dtype), offsets), self.mean_at(X, offsets.dtype)
        return values if mean is None else values + mean

    def _observed(
        self, X: ObservedRows, jets: jax.Array | None, name: str, dtype: DTypeLike, *arguments: Tree
    ) -> jax.Array:
        """`jets`, which hold what the rows of values and slopes observe, with a program's results in the other rows."""
        parts, one = [] if jets is None else [jets], jnp.ones((), dtype)
        for i, (x, output) in operator_rows(X):
            assert self.programs is not None
            program = partial(self.programs[f"{i} {name}"], *arguments)
            parts.append(jax.vmap(chosen_output)(jax.vmap(program, (0, None))(x, one), output))
        return sum(parts[1:], parts[0])


class NoTrend(Trend):
    """For one component of a model, which leaves the intercept to the whole."""

    def columns(self, X: Tree, dtype: DTypeLike) -> jax.Array:
        return jnp.zeros((row_count(X), 1), dtype)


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
    """(classes, classes − 1): an orthonormal basis of the vectors that sum to zero."""
    return jnp.asarray(scipy.linalg.helmert(classes).T, dtype)


class Design(NamedTuple):
    """Rows as a solver takes them."""

    embedded: Tree
    trend: jax.Array | None  # its columns, or None if it is not fitted


class Process(NamedTuple):
    """What a model assumes of f before it sees any targets: its covariance, and its trend."""

    kernel: Kernel
    trend: Trend

    def values(self, Z: Tree, centers: Tree, alpha: jax.Array, offsets: jax.Array) -> jax.Array:
        """A fit's values at rows Z, of shape (rows, t). Neither Z nor the centres are embedded."""
        k = self.kernel
        return kernel_product(k, k._embed(Z), k._embed(centers), alpha) + self.trend.values(Z, offsets)


class Problem(Pytree):
    """Σ wᵢ L(yᵢ, f(xᵢ) + trend(xᵢ)) + (λ/2) ‖f‖², without its loss. Every array is in one float type."""

    kernel: Kernel
    trend: Trend
    X: Tree
    y: jax.Array
    given_weights: jax.Array | None  # booleans mark only the padding of a problem that had no weights
    lam: jax.Array
    intercept: bool = static()  # whether the trend's coefficients are fitted. If not, they are zero
    labels: Labels = static()  # of a DataFrame's columns
    boolean: bool = static()  # whether y came as booleans
    target_labels: Labels = static()
    noise_groups: jax.Array | None = None  # while `tune` learns a noise for each: numbered from 0
    keeps_masked_rows: bool = static(default=False)  # set by `masked_differentiably`

    @property
    def process(self) -> Process:
        return Process(self.kernel, self.trend)

    def with_process(self, process: Process) -> Self:
        return self._replace(kernel=process.kernel, trend=process.trend)

    def without_mean(self) -> Self:
        return self._replace(trend=self.trend._replace(mean=None))

    def trend_at(self, X: Tree) -> jax.Array | None:
        """The trend's columns at any rows, (rows, terms), if it is fitted."""
        return self.trend.columns(X, self.y.dtype) if self.intercept else None

    @property
    def trend_terms(self) -> int:
        """How many columns of the trend are fitted."""
        return jax.eval_shape(self.trend_at, self.X).shape[1] if self.intercept else 0

    def design(self, X: Tree = None) -> Design:
        """Of the problem's own rows, or of others."""
        X = self.X if X is None else X
        return Design(self.kernel._embed(X), self.trend_at(X))

    def rows(self, index: jax.Array) -> Self:
        X, y, weights, groups = take((self.X, self.y, self.given_weights, self.noise_groups), index)
        return self._replace(X=X, y=y, given_weights=weights, noise_groups=groups)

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
    def is_weighted(self) -> bool:
        """If not, every row holds valid values, and has weight 1 or is padding."""
        return self.given_weights is not None and self.given_weights.dtype != bool

    @property
    def share(self) -> jax.Array:
        total = self.weights.sum()
        return self.weights / jnp.where(total > 0, total, 1)

    def masked(self) -> Self:
        """With a counted row's values in each masked row, whose weight then has no derivative."""
        if not self.is_weighted:
            return self
        X, y = fill_masked((self.X, self.y), self.weights)
        weights = jnp.where(self.weights != 0, self.weights, 0)
        return self._replace(X=X, y=y, given_weights=weights, keeps_masked_rows=False)

    def masked_differentiably(self) -> Self:
        """For solving. If the weights are differentiated, a masked row may hold any finite values of its own."""
        if not self.is_weighted:
            return self
        (X, y), weights = masked_differentiably(
            (self.X, self.y), self.weights, Partial(_variances_and_mean, self.process)
        )
        return self._replace(X=X, y=y, given_weights=weights, keeps_masked_rows=True)

    def mean_at_rows(self, outputs: int) -> jax.Array | None:
        """(rows, 1) or (rows, outputs), if there is a mean."""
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
        # The second pass removes the first one's rounding, so that constant targets leave exactly zero.
        first = regression(T, Y, self.share)
        offsets = lax.stop_gradient(first + regression(T, Y - matmul(T, first), self.share))
        return Y - matmul(T, offsets), offsets

    def random_ranks(self, key: jax.Array) -> jax.Array:
        """A random number a row, with the highest for masked rows."""
        return jnp.where(self.weights != 0, jax.random.uniform(key, (self.size,), jnp.float32), 2)

    def random_rows(self, key: jax.Array) -> jax.Array:
        """The row numbers shuffled, with masked rows last."""
        return jnp.argsort(self.random_ranks(key))

    def evened(self) -> Self:
        """With the few weights that are far above the rest lowered, for choosing scales."""
        if not self.is_weighted:
            return self
        usual = median(self.weights[:, None], self.weights != 0)[0]
        return self._replace(given_weights=jnp.minimum(self.weights, 100 * usual))

    def kernel_scale(self) -> jax.Array:
        """The mean of wᵢ k(xᵢ, xᵢ), against which λ is large or small."""
        counted = jnp.maximum(jnp.sum(self.weights != 0), 1).astype(self.y.dtype)
        return mean_diagonal(self.kernel, self.kernel._embed(self.X), self.evened().weights / counted)

    def valid(self) -> jax.Array:
        """For a masked problem, whether `check_problem` would pass."""
        in_range = (self.lam >= 0) & self.kernel._in_range() & jnp.all(self.weights >= 0)
        return all_finite((self.X, self.lam)) & in_range & is_kernel(self.kernel, self.X)


def _variances_and_mean(process: Process, rows: tuple[Tree, jax.Array]) -> tuple[jax.Array, jax.Array | None]:
    k, X = process.kernel, without_remainders(rows[0])
    return k._diagonal(k._embed(X)), process.trend.mean_at(X, rows[1].dtype)


def _is_in_doubt(k: Kernel, X: Tree) -> bool:
    """Built-in kernels need no test. The points of an operator's rows may be stand-ins, outside a kernel's domain."""
    return any(has_own_formula(part) for part in k._walk()) and not getattr(X, "applied", None)


def with_next_rows(k: Kernel, X: Tree) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns k(x, x), k(x, z) and k(z, x) with the next row for z; where the bound fails; and where symmetry does."""
    k, X = lax.stop_gradient((unobserved(k), points_of(X)))
    A = k._embed(X)

    def sides(order: tuple[int, ...]) -> Tree:
        return jax.tree.map(lambda rows: jnp.stack([jnp.roll(rows, -shift, axis=0) for shift in order]), A)

    own, there, back = values = jax.vmap(jax.vmap(k._pair))(sides((0, 0, 1)), sides((0, 1, 0)))
    broken = breaks_bound(there, own, jnp.roll(own, -1)) | breaks_bound(own, own, own)
    return values, broken, jnp.abs(there - back) > BOUND_SLACK * jnp.abs(own).max()


def is_kernel(k: Kernel, X: Tree) -> jax.Array | bool:
    """Whether a user's formula passes, between each row and the next."""
    return ~jnp.stack(with_next_rows(k, X)[1:]).any() if _is_in_doubt(k, X) else True
