"""The checked inputs of a fit, as one pytree."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base import casts, reading
from jaxkern._base.columns import Labels, column_labels, in_order
from jaxkern._base.placement import beside
from jaxkern._base.pytree import Pytree, Tree, row_count, static, take
from jaxkern._base.robust import median
from jaxkern._base.small import resized
from jaxkern._base.types import ArrayLike, Points, Scalar
from jaxkern._kernels.base import Kernel, KernelLike, as_kernel, prepare
from jaxkern._kernels.casting import check_cast, read_queries


class Problem(Pytree):
    kernel: Kernel
    X: Tree
    y: jax.Array
    given_weights: jax.Array | None  # booleans mark only the padding of a problem that had no weights
    lam: jax.Array
    intercept: bool = static()
    labels: Labels = static()  # of a DataFrame's columns
    boolean: bool = static()  # whether y came as booleans
    target_labels: Labels = static()

    @classmethod
    def read(
        cls,
        k: KernelLike,
        X: Points,
        y: ArrayLike,
        lam: Scalar,
        weights: ArrayLike | None,
        intercept: bool,
        *,
        trust_lengths: bool = True,
        for_padding: bool = False,
    ) -> Self:
        if intercept not in (True, False):
            raise ValueError(f"intercept must be True or False, not {intercept!r}.")
        dtype, labels, target_labels = reading.float_type(X, y), column_labels(X), column_labels(y)
        X = reading.as_rows(X, "X")
        reading.check_not_empty(X, "X")
        y = reading.as_columns(y, "y", X)
        boolean = y.dtype == bool
        weights = None if weights is None else reading.as_weights(weights, X)
        reading.check_finite(X, "X", weights)
        reading.check_finite(y, "y", weights)
        rows = casts.points_to_device(X, dtype, "X", for_padding=for_padding)
        kernel = prepare(as_kernel(k), rows, dtype)
        lengths = as_kernel(k)._lengths() if trust_lengths else None
        casts.check_rounding(X, "X", dtype, lengths=lengths, weights=weights)
        if trust_lengths:
            check_cast(kernel, X, "X", dtype, weights)
        if intercept:  # without one, y's offset is part of what is fitted, and rounding is small beside it
            casts.check_rounding(y, "y", dtype, weights=weights)
        y = reading.to_device(y, dtype, "y", for_padding=for_padding)
        weights = reading.to_device(weights, dtype, "weights", for_padding=for_padding)
        return cls(
            kernel,
            rows,
            y,
            weights,
            reading.as_parameter(lam, "lam", dtype),
            bool(intercept),
            labels,
            boolean,
            target_labels,
        )

    @classmethod
    def without_targets(cls, k: KernelLike, X: Points, lam: Scalar = 0.0) -> Self:
        return cls.read(k, X, np.zeros(row_count(reading.as_rows(X, "X")), int), lam, None, False)

    def with_rows(self, X: Points, y: ArrayLike, weights: ArrayLike | None = None, *, name: str) -> Self:
        """The same problem on other rows, which are checked against these."""
        dtype = np.dtype(self.y.dtype)
        X, y = in_order(X, self.labels, f"X in {name}"), in_order(y, self.target_labels, f"y in {name}")
        X = beside(reading.as_rows(X, "X"), self.X)
        reading.check_not_empty(X, name)
        y = reading.as_columns(y, "y", X)
        if y.size // len(y) != self.y.size // self.size:
            raise ValueError(f"y has shape {y.shape} in {name}, but {self.y.shape} in the training data.")
        weights = None if weights is None else reading.as_weights(weights, X, may_vanish=True)
        reading.check_finite(y, "y", weights)
        X = read_queries(self.kernel, X, self.X, dtype, name="X", weights=weights)
        if self.intercept:
            casts.check_rounding(y, "y", dtype, weights=weights, among=self.y)
        y = reading.to_device(y, dtype, "y").reshape(len(y), *self.y.shape[1:])
        return self._replace(X=X, y=y, given_weights=reading.to_device(weights, dtype, "weights"))

    def rows(self, index: jax.Array) -> Self:
        X, y, weights = take((self.X, self.y, self.given_weights), index)
        return self._replace(X=X, y=y, given_weights=weights)

    def padded(self, size: int) -> Self:
        """A concrete problem with masked rows added, for passing to a compiled function."""
        weights = np.ones(self.size, bool) if self.given_weights is None else self.given_weights
        return self._replace(
            X=resized(self.X, size), y=resized(self.y, size), given_weights=resized(weights, size, 0)
        )

    def cut(self, size: int) -> Self:
        """The reverse of `padded`."""
        X, y, weights = resized((self.X, self.y, self.given_weights if self.is_weighted else None), size)
        return self._replace(X=X, y=y, given_weights=weights)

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
    def counted_weights(self) -> jax.Array:
        """The weights, with no derivative at zero: a masked row holds a stand-in's values."""
        return jnp.where(self.weights != 0, self.weights, 0)

    @property
    def share(self) -> jax.Array:
        total = self.weights.sum()
        return self.weights / jnp.where(total > 0, total, 1)

    def masked(self) -> Self:
        if not self.is_weighted:
            return self
        X, y = fill_masked((self.X, self.y), self.weights)
        return self._replace(X=X, y=y)

    def centred(self) -> tuple[jax.Array, jax.Array]:
        """Y less a constant that the intercept absorbs, and that constant. It keeps an offset out of the solve."""
        if not self.intercept:
            return self.Y, jnp.zeros_like(self.Y[0])
        origin = self.Y[0]
        mean = jax.lax.stop_gradient(origin + jnp.sum(self.share[:, None] * (self.Y - origin[None]), axis=0))
        return self.Y - mean[None], mean

    def random_rows(self, key: jax.Array) -> jax.Array:
        """The row numbers shuffled, with masked rows last."""
        return jnp.argsort(
            jnp.where(self.weights != 0, jax.random.uniform(key, (self.size,), jnp.float32), 2)
        )

    def evened(self) -> Self:
        """With the few weights that are far above the rest lowered, for choosing scales."""
        if not self.is_weighted:
            return self
        usual = median(self.weights[:, None], self.weights != 0)[0]
        return self._replace(given_weights=jnp.minimum(self.weights, 100 * usual))

    def kernel_scale(self) -> jax.Array:
        """The mean of wᵢ k(xᵢ, xᵢ), against which λ is large or small."""
        counted = jnp.maximum(jnp.sum(self.weights != 0), 1).astype(self.y.dtype)
        return self.kernel._mean_diagonal(self.kernel._embed(self.X), self.evened().weights / counted)

    def valid(self) -> jax.Array:
        """For a masked problem, whether `check` would pass."""
        in_range = (self.lam >= 0) & self.kernel._in_range() & jnp.all(self.weights >= 0)
        return reading.all_finite((self.X, self.lam)) & in_range

    def check(self) -> None:
        """Check values that were traced when they were read."""
        reading.as_weights(self.weights, self.X)
        reading.check_finite(self.X, "X", self.weights)
        reading.check_finite(self.y, "y", self.weights)
        self.kernel._check_parameters()
        reading.check_range(self.lam, "lam")
        check_cast(self.kernel, self.X, "X", self.y.dtype, self.weights)


def fill_masked(rows: Tree, weights: jax.Array) -> Tree:
    """Rows of weight zero copy the first counted row, so nothing in them reaches a value or a gradient."""
    active = weights != 0
    first = jnp.argmax(active)

    def fill(leaf: jax.Array) -> jax.Array:
        stand_in = jnp.where(active[first], leaf[first], jnp.ones_like(leaf[first]))
        return jnp.where(active.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, stand_in[None])

    return jax.tree.map(fill, rows)
