"""The tangent kernel of a user's network.

At one point, a dense layer's gradient is its input times its output's cotangent. Such a gradient is kept as its two
factors, so the inner product of two costs the layer's width, and not its number of weights.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxkern._base.derivatives import select, substitute
from jaxkern._base.platform import matmul, plan
from jaxkern._base.pytree import Tree, is_float, one_row, row_count, show
from jaxkern._base.tiles import balanced_tile_size, map_rows, split, sum_tiles
from jaxkern._base.types import ArrayLike, Scalar
from jaxkern._host import reading
from jaxkern._host.parameters import positive
from jaxkern._host.points import bind_kernel
from jaxkern._host.user_code import TracedMethod, UserCode, call_stateless, map_code
from jaxkern._kernels.base import Kernel, Plain, Point, describe, has_own_formula

Params = TypeVar("Params")
Factors = tuple[jax.Array, ...]  # vectors whose outer product holds an array's entries, in some fixed order
# These primitives at most reorder an array's entries, so its factors still hold.
_REORDERS = "transpose", "reshape", "squeeze", "copy"


def tangent_kernel(
    apply: Callable[[Params, Point], ArrayLike], params: Params, *, variance: Scalar = 1.0
) -> Kernel:
    """The kernel of a real network: variance · ∇apply(params, x) · ∇apply(params, z), with gradients in `params`.

    Its product with a vector takes one backward and one forward pass over the rows, and holds no Jacobian.

    Args:
        apply: `apply(params, x)` gives one number for one point, in JAX operations.
        params: any pytree, such as Flax's parameters or an Equinox module. The gradient is in its arrays of floats.
            They are leaves of the kernel, so gradients reach them, but `tune` leaves them as they are.
        variance: one number, not negative: that of each parameter under the prior.

    Returns:
        The kernel, with `.params` and `.variance`.

    Raises:
        ValueError: if `params` holds no floats or holds NaN, and when the kernel is used, if `apply` gives more than
            one number.

    >>> k = jk.tangent_kernel(lambda p, x: p["w"] @ x + p["b"], {"w": np.zeros(2), "b": 0.0})
    >>> float(k([1.0, 2.0], [3.0, 4.0]))
    12.0
    """

    def is_array(leaf: object) -> bool:
        return isinstance(leaf, jax.Array | np.ndarray)

    def is_code(node: object) -> bool:
        return callable(node) and not all(map(is_array, jax.tree.leaves(node)))

    def held(path: tuple[object, ...], node: Tree) -> Tree:
        if is_code(node):
            return UserCode.of(node)
        name = "params" + jax.tree_util.keystr(path)
        return (
            node if isinstance(node, jax.Array) else reading.as_concrete_array(reading.as_array(node, name))
        )

    k = Tangent(UserCode.of(apply), jax.tree.map_with_path(held, params, is_leaf=is_code), variance)
    if not _size(k._weights()):
        raise ValueError("params holds no floats, so the network has no gradient. Write 1.0 for 1.")
    reading.check_finite(
        [weight.reshape(-1) if not weight.ndim else weight for weight in k._weights()], "params"
    )
    return k


class Tangent(Plain, built_in=True):
    """The kernel that `tangent_kernel` returns. Its `_code` is the user's `apply`."""

    _params: Tree  # a part that holds more than arrays, as an Equinox module does, is `UserCode`
    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")

    def _construct(self, values: dict[str, Tree]) -> None:
        self._set(**values | {"variance": reading.as_parameter(values["variance"], "variance")})

    @property
    def params(self) -> Tree:
        return map_code(lambda code: code.fn, self._params)

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        first, second = (jax.grad(self._network)(self._weights(), point) for point in (x, z))
        return self.variance * sum(jnp.sum(a * b) for a, b in zip(first, second, strict=True))

    def _applied(self, x: Point) -> Tree:
        return call_stateless(self.fn, self.params, x)

    def _floats(self) -> tuple[bool, ...]:
        return tuple(map(is_float, jax.tree.leaves(self._params)))

    def _weights(self) -> list[jax.Array]:
        return select(self._params, self._floats())

    def _network(self, weights: list[jax.Array], x: Point) -> jax.Array:
        k = self._replace(_params=substitute(self._params, self._floats(), weights))
        return self._traced(k, x) if self._traced else jnp.reshape(k._applied(x), ())

    def _outputs(self, weights: list[jax.Array], A: Tree) -> jax.Array:
        return jax.vmap(self._network, (None, 0))(weights, A)

    def _features(self, x: Point) -> list[Factors]:
        return factored(functools.partial(jax.grad(self._network), self._weights()), x)

    def _sizes(self, A: Tree) -> tuple[int, int]:
        """Returns the number of values in one row's features, and the number that its backward pass saves."""

        def saved(count: int) -> int:
            rows = jax.tree.map(lambda leaf: jnp.zeros((count, *leaf.shape[1:]), leaf.dtype), A)
            return _size(
                jax.eval_shape(lambda: jax.vjp(lambda w: self._outputs(w, rows), self._weights())[1])
            )

        return _size(jax.eval_shape(self._features, one_row(A))), max(saved(3) - saved(2), 1)

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self._inner(self._features(a), self._features(b), lambda u, v: jnp.sum(u * v))

    def _inner(self, first: list[Factors], second: list[Factors], dot: Callable[..., jax.Array]) -> jax.Array:
        terms = (functools.reduce(operator.mul, map(dot, *both)) for both in zip(first, second, strict=True))
        return self.variance * functools.reduce(operator.add, terms)

    def _diagonal(self, A: Tree) -> jax.Array:
        def own(x: Point) -> jax.Array:
            features = self._features(x)
            return self._inner(features, features, lambda u, v: jnp.sum(u * v))

        return map_rows(jax.vmap(own), A, _rows_for(sum(self._sizes(A))))

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        most, features = _rows_for(sum(self._sizes(A))), jax.vmap(self._features)

        def strip(a: Tree) -> jax.Array:
            first = features(a)
            return map_rows(
                lambda b: self._inner(first, features(b), lambda U, V: matmul(U, V.T)), B, most, axis=1
            )

        return map_rows(strip, A, most)

    def jacobian_product(self, A: Tree, B: Tree, columns: int) -> Callable[[jax.Array], jax.Array] | None:
        """Returns the map from V to variance · J(A) J(B)ᵀ V, or None if tiles are quicker for so many columns.

        J is the network's Jacobian. Each column takes a backward pass over B and a forward pass over A.
        """
        (features, activations), n, m = self._sizes(A), row_count(A), row_count(B)
        most, weights = _rows_for(activations), self._weights()
        work = 3 * max(_size(weights), activations)  # multiplications in one row's pass
        side = min(_rows_for(features + activations), plan().kernel_entries ** 0.5)
        tiles = n * m * features + work * (n * -(-m // side) + m * -(-n // side))
        if not n or (columns > 2 and tiles < columns * (n + m) * work):
            return None

        def pulled_back(v: jax.Array) -> list[jax.Array]:
            def part(tile: tuple[Tree, jax.Array]) -> list[jax.Array]:
                return jax.vjp(lambda weights: self._outputs(weights, tile[0]), weights)[1](tile[1])[0]

            size = balanced_tile_size(m, most)
            if size == m:
                return jax.checkpoint(part, prevent_cse=False)((B, v))
            return sum_tiles(part, (split(B, size), split(v, size, zeros=True)))

        def column(v: jax.Array) -> jax.Array:
            direction = pulled_back(v)
            return map_rows(
                lambda a: jax.jvp(lambda w: self._outputs(w, a), (weights,), (direction,))[1], A, most
            )

        return lambda V: self.variance * lax.map(jax.checkpoint(column, prevent_cse=False), V.T).T


@has_own_formula.register
def _(k: Tangent) -> bool:
    return False  # any network gives a kernel


@describe.register
def _(k: Tangent) -> str:
    count = sum(leaf.size for leaf in k._weights())
    return f"tangent_kernel({k._code!r}, {count:,} parameters, variance={show(k.variance)})"


@bind_kernel.register
def _(k: Tangent, X: Tree, dtype: np.dtype) -> Kernel:
    def finish(value: Tree) -> jax.Array:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(value)]
        if len(shapes) != 1 or np.prod(shapes[0]) != 1:
            raise ValueError(
                f"apply must give one number for one point, but gave shape {reading.shapes(value)}. Choose an "
                "output, as in lambda params, x: apply(params, x)[0], or give each row the number of its own."
            )
        return jnp.asarray(jax.tree.leaves(value)[0], dtype).reshape(())

    return k._replace(_traced=TracedMethod.trace(k, "_applied", finish, one_row(X), is_user_defined=False))


def _size(tree: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _rows_for(values: int) -> int:
    """Returns how many rows to hold at once, if each holds this many values."""
    return max(1, min(plan().factor_tile[1], plan().network_values // values))


# Finding the gradients that are outer products.


class _Value(NamedTuple):
    array: jax.Array
    factors: Factors | None = None


def factored(fn: Callable[[Tree], list[jax.Array]], x: Tree) -> list[Factors]:
    """Returns the factors of each array of `fn(x)`. Under `jit`, an array that its factors replace is not computed."""
    results = _run(jax.make_jaxpr(fn)(x), list(map(_Value, jax.tree.leaves(x))))
    return [factors or (jax.numpy.ravel(array),) for array, factors in results]


def _run(closed: ClosedJaxpr, arguments: list[_Value]) -> list[_Value]:
    """Evaluates a jaxpr, and keeps the factors of each value that is an outer product."""
    jaxpr = closed.jaxpr
    known = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(_Value, closed.consts), *arguments], strict=True)
    )

    def read(variable: Tree) -> _Value:
        return _Value(variable.val) if isinstance(variable, Literal) else known[variable]

    for eqn in jaxpr.eqns:
        inputs = list(map(read, eqn.invars))
        if eqn.primitive.name == "jit":
            outputs = _run(eqn.params["jaxpr"], inputs)
        else:
            alone = jaxpr.replace(
                constvars=[],
                invars=[variable for variable in eqn.invars if not isinstance(variable, Literal)],
                outvars=eqn.outvars,
                eqns=[eqn],
            )
            arrays = jax.core.eval_jaxpr(alone, [], *(known[variable].array for variable in alone.invars))
            outputs = [_Value(array, _outer_factors(eqn, inputs)) for array in arrays]
        known.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _outer_factors(eqn: JaxprEqn, inputs: list[_Value]) -> Factors | None:
    name, arrays = eqn.primitive.name, [value.array for value in inputs]
    if name in _REORDERS:
        return inputs[0].factors
    if name == "dot_general":
        (summed, _), (batch, _) = eqn.params["dimension_numbers"]
        if math.prod(arrays[0].shape[axis] for axis in (*summed, *batch)) == 1:
            return tuple(map(jax.numpy.ravel, arrays))
    if name == "mul":  # a scalar multiple keeps its factors, as where a layer scales its weights
        for value, other in (inputs, inputs[::-1]):
            if value.factors and not jax.numpy.ndim(other.array):
                return value.factors[0] * other.array, *value.factors[1:]
    return None
