"""The kernels of infinitely wide networks, fully connected and convolutional."""

import math
from collections.abc import Callable
from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree, row_count, static
from jaxkern._base.types import Array
from jaxkern._host import reading
from jaxkern._host.parameters import positive
from jaxkern._host.placement import MOST_REPEATS
from jaxkern._host.points import bind_kernel
from jaxkern._host.reading import as_count
from jaxkern._kernels.base import Kernel, Point, bind_formula
from jaxkern._kernels.layers import (
    ACTIVATIONS,
    Moments,
    Pair,
    inverse_root,
    layer_at_all_pairs,
    layer_at_points,
    layer_variances,
    relu_gap,
    root,
)
from jaxkern._kernels.vector import VectorKernel, as_vector

# A CPU vectorises along the last axis, so a tile with fewer columns than this, and more rows, is computed transposed.
# The value is a judgement of when a row is too short to fill the vector units.
_FEW_COLUMNS = 64


class WideNetwork(VectorKernel, built_in=True):
    """The base of the fully connected and the convolutional kernels."""

    depth: int = static()
    weight_variance: jax.Array = positive(2.0, shape="scalar")
    bias_variance: jax.Array = positive(0.01, allow_zero=True, shape="scalar")
    activation: str = "relu"
    _is_tangent: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not (isinstance(self.activation, str) and self.activation in ACTIVATIONS):
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, not {self.activation!r}.")
        self._set(depth=as_count(self.depth, "depth", most=MOST_REPEATS))

    def _moments(self, pair: Pair) -> Moments:
        return ACTIVATIONS[self.activation](pair)

    def _squares(self, variance: jax.Array) -> jax.Array:
        """Returns E φ(u)², for the activation φ and a Gaussian u of this variance."""
        return variance / 2 if self.activation == "relu" else self._moments(Pair.of_one(variance)).values

    def _affine(self, moment: jax.Array) -> jax.Array:
        return self.weight_variance * moment + self.bias_variance

    def _input_sizes(self, A: Tree) -> jax.Array:
        """Returns each row's mean square."""
        raise NotImplementedError


def through_layers(layer: Callable[[Tree], Tree], state: Tree, count: int) -> Tree:
    """Applies `layer` to the state `count` times, in a loop, so that compile time does not grow with the depth."""
    if count < 2:
        return layer(state) if count else state
    return lax.scan(
        lambda state, _: (jax.checkpoint(layer, prevent_cse=False)(state), None), state, length=count
    )[0]


class DenseNetwork(WideNetwork, built_in=True):
    """The base of `NNGP` and `NTK`."""

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        x, z = as_vector(x, self.weight_variance), as_vector(z, self.weight_variance)
        return self._output(layer_at_points(*self._first(x), x, z))

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        if row_count(B) < min(row_count(A), _FEW_COLUMNS):
            return self._block(B, A).T
        return self._output(layer_at_all_pairs(*self._first(A), A, B))

    def _diagonal(self, A: Tree) -> jax.Array:
        return self._output(Pair.of_one(layer_variances(*self._first(A), A)))

    def _input_sizes(self, A: Tree) -> jax.Array:
        return layer_variances(self._first(A)[0], jnp.zeros_like(self.bias_variance), A)

    def _first(self, A: Tree) -> tuple[jax.Array, jax.Array]:
        """Returns the scale and the bias of the first layer's covariance."""
        return self.weight_variance / A.shape[-1], self.bias_variance

    def _output(self, pair: Pair) -> jax.Array:
        state = pair, pair.covariance if self._is_tangent else None
        pair, tangent = self._layer(through_layers(self._layer, state, self.depth - 1))
        return pair.covariance if tangent is None else tangent

    def _layer(self, state: tuple[Pair, jax.Array | None]) -> tuple[Pair, jax.Array | None]:
        pair, tangent = state
        moments, squares = self._moments(pair), (self._squares(pair.first), self._squares(pair.second))
        after = Pair.of(*map(self._affine, (*squares, moments.values)))
        if self.activation == "relu":
            # ReLU's kernels depend on the angle itself, so 1 − correlation is updated without cancellation.
            r, s = inverse_root(after.first), inverse_root(after.second)
            u, v = root(self.weight_variance * squares[0]) * r, root(self.weight_variance * squares[1]) * s
            gap = ((u - v) ** 2 + self.bias_variance * (r - s) ** 2) / 2
            gap += u * v * relu_gap(pair.gap, pair.rest)
            after = after._replace(gap=gap, rest=2 - gap)
        if tangent is None:
            return after, None
        return after, after.covariance + self.weight_variance * moments.slopes * tangent


class NNGP(DenseNetwork, built_in=True):
    """The covariance of an infinitely wide, fully connected network's output, over its random weights.

    Each layer, the readout too, is √(weight_variance / fan_in) W x + √bias_variance b, with W and b standard normal.

    Args:
        depth: the number of hidden layers, fixed and at least 1.
        weight_variance: one positive number.
        bias_variance: one number, not negative.
        activation: "relu", "erf" or "gelu". The last is exact, and not the approximation by tanh.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> float(jk.NNGP(3, bias_variance=0.0)([1.0, 1.0], [1.0, 1.0]))
    2.0
    """


class NTK(DenseNetwork, built_in=True):
    """The neural tangent kernel of the network that `NNGP` describes: ∇f(x)·∇f(z), in every W and b.

    Args:
        depth: the number of hidden layers, fixed and at least 1.
        weight_variance: one positive number.
        bias_variance: one number, not negative.
        activation: "relu", "erf" or "gelu". The last is exact, and not the approximation by tanh.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> float(jk.NTK(3, bias_variance=0.0)([1.0, 1.0], [1.0, 1.0]))
    8.0
    """

    _is_tangent = True


# Convolutional networks.

_READOUTS = "flatten", "average"


class _Grid(NamedTuple):
    """All pairs of positions in two images that have one displacement, which wraps at the edges.

    The pairs lie along one axis, on which the first position runs over its image row by row. The images take later
    axes, which a CPU vectorises well.
    """

    height: int
    width: int
    shift: jax.Array | int = 0  # the second's offset, as rows down · width + columns right

    def _seconds(self) -> list[Array]:
        """Returns the second position's row for each of the first's, and likewise its column."""
        moves = self.shift // self.width, self.shift % self.width
        return [
            (np.arange(size, dtype=np.int32) + move) % size
            for move, size in zip(moves, self[:2], strict=True)
        ]

    def at_second(self, values: jax.Array) -> jax.Array:
        """Takes values by position, along the second axis, and returns them at each pair's second position."""
        rows, columns = self._seconds()
        places = (rows[:, None] * self.width + columns[None]).ravel()
        return values if isinstance(self.shift, int) else values[:, places]

    def window_means(self, values: jax.Array) -> jax.Array:
        """Returns the means over 3 × 3 windows, counting zero wherever either position leaves its image.

        Each direction is a product with a banded matrix, which is quicker than adding shifted copies.
        """

        def band(second: Array) -> jax.Array:
            first = np.arange(len(second), dtype=np.int32)
            steps = first[:, None] - first[None]
            inside = (abs(steps) <= 1) & (second[:, None] - second[None] == steps)
            return jnp.asarray(inside, values.dtype) / 3

        down, across = map(band, self._seconds())
        means = matmul(down, values.reshape(self.height, values.size // self.height))
        means = means.reshape(self.height, self.width, math.prod(values.shape[1:]))
        return matmul(jnp.broadcast_to(across, (self.height, *across.shape)), means).reshape(values.shape)


class ConvolutionalNetwork(WideNetwork, built_in=True):
    """The base of `ConvNNGP` and `ConvNTK`, which stack 3 × 3 convolutions.

    A layer mixes the covariance of two positions only with those of pairs that have the same displacement. So each
    displacement passes through the network separately, in the memory of one image.
    """

    readout: str = "flatten"
    _point_axes = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.readout, str) and self.readout in _READOUTS):
            raise ValueError(f"readout must be one of {list(_READOUTS)}, not {self.readout!r}.")

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return self._block(*(self._embed(jnp.asarray(image)[None]) for image in (x, z)))[0, 0]

    def _embed(self, X: Tree) -> jax.Array:
        images = jax.tree.leaves(X)[0].astype(self.weight_variance.dtype)
        return images if images.ndim == 4 else images[..., None]

    def _input_sizes(self, A: jax.Array) -> jax.Array:
        return jnp.mean(A * A, axis=(1, 2, 3))

    def _block(self, A: jax.Array, B: jax.Array) -> jax.Array:
        unmoved, count = _Grid(*A.shape[1:3]), A.shape[1] * A.shape[2]
        A, B = (images.reshape(len(images), count, A.shape[3]).T for images in (A, B))
        first, second = self._variances(A, unmoved), self._variances(B, unmoved)

        def at(shift: jax.Array | int) -> jax.Array:
            grid = unmoved._replace(shift=shift)
            products = [a[:, :, None] * b[:, None] for a, b in zip(A, grid.at_second(B), strict=True)]
            return self._readout(sum(products[1:], products[0]) / len(A), first, grid.at_second(second), grid)

        if self.readout == "flatten":
            return at(0)
        term, start = jax.checkpoint(at, prevent_cse=False), jnp.zeros((A.shape[2], B.shape[2]), A.dtype)
        shifts = jnp.arange(count, dtype=jnp.int32)
        return lax.scan(lambda total, shift: (total + term(shift), None), start, shifts)[0] / count

    def _variances(self, A: jax.Array, grid: _Grid) -> jax.Array:
        """Returns the variances before each activation, (depth, positions, rows). A is (channels, positions, rows)."""

        def layer(squares: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            variance = self._affine(grid.window_means(squares))
            return self._squares(variance), variance

        return lax.scan(layer, jnp.mean(A * A, axis=0), length=self.depth)[1]

    def _readout(self, products: jax.Array, first: jax.Array, second: jax.Array, grid: _Grid) -> jax.Array:
        """Returns the output's mean over positions, for each pair of images."""

        @partial(jax.checkpoint, prevent_cse=False)
        def layer(state: Tree, variances: Tree) -> tuple[Tree, None]:
            values, inherited = state
            covariance = self._affine(grid.window_means(values))
            moments: Moments = self._moments(
                Pair.of(variances[0][:, :, None], variances[1][:, None], covariance)
            )
            if inherited is None:
                return (moments.values, None), None
            tangent = covariance + self.weight_variance * grid.window_means(inherited)
            return (moments.values, moments.slopes * tangent), None

        start = products, jnp.zeros_like(products) if self._is_tangent else None
        values, inherited = lax.scan(layer, start, (first, second))[0]
        return self._affine(jnp.mean(values if inherited is None else values + inherited, axis=0))


@bind_kernel.register
def _(k: ConvolutionalNetwork, X: Tree, dtype: np.dtype) -> Kernel:
    if [leaf.ndim for leaf in jax.tree.leaves(X)] not in ([3], [4]):
        raise ValueError(
            f"{type(k).__name__} takes images, (n, height, width) or (n, height, width, channels), but the "
            f"points have shape {reading.shapes(X)}. Reshape them."
        )
    return bind_formula(k, X, dtype)


class ConvNNGP(ConvolutionalNetwork, built_in=True):
    """`NNGP` for a convolutional network, on images of shape (height, width) or (height, width, channels).

    Each hidden layer is a 3 × 3 convolution with stride 1, padded with zeros to keep its size. Its fan-in is 9
    times its input's channels. A dense layer reads the last one out.

    Args:
        depth: the number of convolutions, fixed and at least 1.
        weight_variance, bias_variance, activation: as for `NNGP`.
        readout: "flatten" passes every position to the dense layer, and "average" their mean. With p positions, a
            value costs about p · depth operations under the first, and p² · depth under the second.

    Raises:
        ValueError: for a parameter that is out of range or has another shape, and when the kernel is used, for
            points that are not images.

    >>> jk.gram(jk.ConvNNGP(2), np.ones((5, 8, 8, 3))).shape
    (5, 5)
    """


class ConvNTK(ConvolutionalNetwork, built_in=True):
    """The neural tangent kernel of the network that `ConvNNGP` describes.

    Args:
        depth, weight_variance, bias_variance, activation, readout: as for `ConvNNGP`.

    Raises:
        ValueError: for a parameter that is out of range or has another shape, and when the kernel is used, for
            points that are not images.

    >>> jk.gram(jk.ConvNTK(2, readout="average"), np.ones((5, 8, 8))).shape
    (5, 5)
    """

    _is_tangent = True
