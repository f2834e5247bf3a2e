"""Kernels that depend only on inner products, and the monomials that are their features."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.types import Points
from jaxkern._host.parameters import positive
from jaxkern._host.placement import check_size
from jaxkern._host.reading import as_count
from jaxkern._kernels.base import Point
from jaxkern._kernels.vector import VectorKernel, as_vector, by_feature, inner_products, squared_norms


class Polynomial(VectorKernel, built_in=True):
    """(Σⱼ γⱼ xⱼ zⱼ + c)^degree.

    Args:
        degree: a fixed whole number, at least 1.
        c: one number, not negative.
        gamma: one number, or (d,) with one for each feature.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> float(jk.Polynomial(degree=2, c=1.0)([1.0, 2.0], [3.0, 4.0]))
    144.0
    """

    degree: int = 3
    c: jax.Array = positive(1.0, allow_zero=True, shape="scalar")
    gamma: jax.Array = positive(1.0, allow_zero=True, shape="features")

    def __post_init__(self) -> None:
        self._set(degree=as_count(self.degree, "degree"))

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return (jnp.sum(self.gamma * as_vector(x, self.c) * as_vector(z, self.c)) + self.c) ** self.degree

    def features(self, X: Points) -> jax.Array:
        """The weighted monomials of up to `degree`, whose inner product is the kernel.

        Args:
            X: (n, d) or (n,).

        Returns:
            (n, p), where p is the binomial coefficient of d + degree and d.

        >>> [f"{value:.3f}" for value in jk.Polynomial(degree=2, c=1.0, gamma=2.0).features([3.0])[0]]
        ['1.000', '6.000', '18.000']
        """
        k, A = self._read(X)
        table = monomial_factors(A.shape[1] + 1, self.degree, A)
        columns = jnp.column_stack(
            [jnp.full(len(A), jnp.sqrt(k.c)), A * jnp.sqrt(by_feature(k.gamma, A))[None]]
        )
        return monomial_products(
            columns, table, np.sqrt(np.arange(1, self.degree + 1) / monomial_repeats(table))
        )

    def feature_names(self, columns: int | Sequence[str]) -> list[str]:
        """The names of `features`, in their order.

        Args:
            columns: the number of X's columns, or their names.

        Returns:
            A name for each monomial.

        >>> jk.Polynomial(degree=2).feature_names(["a", "b"])
        ['1', 'a', 'b', 'a^2', 'a b', 'b^2']
        """
        table = monomial_factors((columns if isinstance(columns, int) else len(columns)) + 1, self.degree)
        labels = [f"x{j}" for j in range(columns)] if isinstance(columns, int) else list(map(str, columns))
        return monomial_names(table, labels)

    def _diagonal(self, A: Tree) -> jax.Array:
        return (squared_norms(A, self.gamma) + self.c) ** self.degree

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return (inner_products(A, B, self.gamma) + self.c) ** self.degree


class Linear(VectorKernel, built_in=True):
    """variance · x·z.

    Args:
        variance: one number, not negative.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> float(jk.Linear()([1.0, 2.0], [3.0, 4.0]))
    11.0
    """

    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return self.variance * jnp.sum(as_vector(x, self.variance) * as_vector(z, self.variance))

    def features(self, X: Points) -> jax.Array:
        """The features whose inner product is the kernel.

        Args:
            X: (n, d) or (n,).

        Returns:
            √variance · X, of shape (n, d).
        """
        k, A = self._read(X)
        return jnp.sqrt(k.variance) * A

    def _diagonal(self, A: Tree) -> jax.Array:
        return self.variance * squared_norms(A)

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self.variance * inner_products(A, B)


class Tanimoto(VectorKernel, built_in=True):
    """variance · x·z / (x·x + z·z − x·z): for bits, the share of those set in either that are set in both.

    It is a kernel on counts and real vectors too. Two rows of zeros are alike, with the value `variance`.

    Args:
        variance: one number, not negative.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> float(jk.Tanimoto()([1, 1, 0, 1], [0, 1, 1, 1]))
    0.5
    """

    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        x, z = as_vector(x, self.variance), as_vector(z, self.variance)
        return self._at(jnp.sum(x * z), jnp.sum(x * x) + jnp.sum(z * z))

    def _at(self, product: jax.Array, norms: jax.Array) -> jax.Array:
        return self.variance * jnp.where(norms == 0, 1, product / jnp.where(norms == 0, 1, norms - product))

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self._at(inner_products(A, B), squared_norms(A)[:, None] + squared_norms(B)[None])

    def _diagonal(self, A: Tree) -> jax.Array:
        return jnp.broadcast_to(self.variance, row_count(A))


# The monomials of a polynomial feature map.

# This is the most monomials that are built. Python lists them one by one, so the limit is a judgement of how long a
# user will wait. Memory is checked separately.
_MOST_FEATURES = 2_000_000


def monomial_factors(columns: int, degree: int, A: jax.Array | None = None) -> np.ndarray:
    """Returns a (monomials, degree) table that lists each monomial's columns in rising order.

    A holds the rows that will be expanded, and serves only to check that their features fit in memory.
    """
    count = math.comb(columns + degree - 1, degree)
    rows, itemsize = (1, 4) if A is None else (len(A), A.itemsize)
    if count > _MOST_FEATURES:
        raise ValueError(
            f"degree={degree:,} gives {count:,} features, too many to build: the limit is {_MOST_FEATURES:,}. "
            "Lower the degree, or use the kernel itself, which never builds them."
        )
    needed = count * (2 * rows * itemsize + 24 * degree)
    check_size(
        f"degree={degree:,}, with {count:,} features for each of {rows:,} rows,",
        needed,
        A,
        "Lower the degree.",
    )
    return np.array(list(itertools.combinations_with_replacement(range(columns), degree)), int).reshape(
        count, degree
    )


def monomial_repeats(table: np.ndarray, first: int = 0) -> np.ndarray:
    """Returns, for each entry of the table, how often its column has occurred so far in its monomial.

    Columns below `first` always count 1. The product along a row is Π aⱼ!, where aⱼ are the other columns' powers.
    """
    counts = np.ones(table.shape)
    for place in range(1, table.shape[1]):
        again = (table[:, place] == table[:, place - 1]) & (table[:, place] >= first)
        counts[again, place] = counts[again, place - 1] + 1
    return counts


def monomial_products(columns: jax.Array, table: np.ndarray, weights: np.ndarray) -> jax.Array:
    """Returns each monomial's value at each row. `weights` has a multiplier for each entry of the table."""

    def multiply(total: jax.Array, factor: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total * columns[:, factor[0]] * factor[1][None], None

    start = jnp.ones((len(columns), len(table)), columns.dtype)
    return jax.lax.scan(multiply, start, (jnp.asarray(table.T), jnp.asarray(weights.T, columns.dtype)))[0]


def monomial_names(table: np.ndarray, labels: list[str]) -> list[str]:
    """Returns a name such as "a^2 b" for each monomial. Column 0 is the constant, and `labels` names the rest."""

    def name(row: list[int]) -> str:
        powers = Counter(column for column in row if column)
        return (
            " ".join(labels[column - 1] + f"^{power}" * (power > 1) for column, power in powers.items())
            or "1"
        )

    return [name(row) for row in table.tolist()]
