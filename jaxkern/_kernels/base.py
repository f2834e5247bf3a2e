"""What a kernel is, and the sums, products and maps that make new kernels from old."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern import _inputs
from jaxkern._columns import by_feature_name, point_labels
from jaxkern._kernels.casting import check_cast
from jaxkern._kernels.user_code import UserCode, compiled, map_code
from jaxkern._placement import beside
from jaxkern._platform import last_places, rounding_differently
from jaxkern._pytree import Pytree, Tree, cast_floats, is_traced, show, static, take


class Kernel(Pytree):
    """A pure function of two points, and a pytree of its parameters.

    >>> k = 2.0 * jk.RBF(gamma=0.5) + jk.Linear()
    >>> print(f"{k([1.0, 0.0], [1.0, 1.0]):.4f}")
    2.2131
    """

    _positive: ClassVar[tuple[str, ...]] = ()  # fields that are tuned in log space
    _never_zero: ClassVar[tuple[str, ...]] = ()
    __array_ufunc__: ClassVar[None] = None  # so that a NumPy number times a kernel is a kernel

    def __call__(self, x: Any, z: Any) -> jax.Array:
        dtype = _inputs.float_type(x, z)
        a, b = _inputs.as_point(x, "x"), _inputs.as_point(by_feature_name(z, point_labels(x), "z"), "z")
        _inputs.check_alike(a, "x", b, "z")
        if getattr(a, "ndim", 0) > 2 and not any(isinstance(part, On | Plain) for part in self._walk()):
            raise ValueError(
                f"k(x, z) takes two points, but x has shape {a.shape[1:]}. Use jk.gram(k, X, Z)."
            )
        _inputs.check_rounding(a, "x", dtype, lengths=self._lengths(), among=b)
        points = _inputs.to_device(a, dtype, "x"), _inputs.to_device(b, dtype, "z")
        k = prepare(self, points[0], dtype)
        check_cast(k, a, "x", dtype, among=b)
        check_cast(k, b, "z", dtype, among=a)
        return _evaluate(k, *points)

    def on(self, fn: Callable[[Any], Any]) -> "Kernel":
        """The kernel k(fn(x), fn(z)). `fn` takes one point and runs once a row.

        If `fn` is a pytree, such as an Equinox module, its arrays are parameters of the kernel.

        >>> first_column = jk.RBF().on(lambda x: x[0])
        >>> float(first_column([1.0, 2.0], [1.0, 9.0]))
        1.0
        """
        return On(self, UserCode.of(fn))

    def __add__(self, other: Any) -> "Kernel":
        return Sum(self, _as_term(other))

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else Sum(_as_term(other), self)

    def __mul__(self, other: Any) -> "Kernel":
        return Product(self, _as_term(other))

    def __rmul__(self, other: Any) -> "Kernel":
        return Product(_as_term(other), self)

    # A new kernel defines `_pair`. The rest is optional.

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        """The value at two embedded rows."""
        raise NotImplementedError

    def _embed(self, X: Tree) -> Tree:
        """The work that is done once a row."""
        return X

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        """`_pair` at all pairs. An override must not let one row of A affect another's values."""
        return jax.vmap(lambda a: jax.vmap(lambda b: self._pair(a, b))(B))(A)

    def _values_per_pair(self, B: Tree) -> int:
        """About how many arrays the size of a `_block` its gradient holds."""
        return sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(B))

    def _by_products(self, B: Tree) -> tuple["Kernel", list[jax.Array]]:
        """For tiles against rows of B: this kernel with distances by matrix products, and when that is accurate."""
        return self, []

    def _diagonal(self, A: Tree) -> jax.Array:
        return jax.vmap(lambda a: self._pair(a, a))(A)

    def _bind(self, X: Tree, dtype: np.dtype) -> Self:
        """Check the kernel against the shapes of X, and trace any user code in it."""
        return self

    def _lengths(self) -> np.ndarray | None:
        """The distance over which the kernel changes, by feature, if that is known."""
        return None

    def _scaled_to(self, A: Tree, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        """Where tuning starts: parameters that suit embedded rows A and a target of this variance.

        `share` weighs the rows and sums to 1. `sharpness` multiplies the γ that the data suggest.
        """
        return self

    def _mean_diagonal(self, A: Tree, share: jax.Array) -> jax.Array:
        mean = jnp.sum(share * self._diagonal(A))
        return jnp.where(mean > 0, mean, 1)

    def _walk(self) -> list["Kernel"]:
        inner = [part for child in vars(self).values() if isinstance(child, Kernel) for part in child._walk()]
        return [self, *inner]

    def _in_range(self) -> jax.Array:
        """Whether every parameter is allowed, for values that were traced and so escaped `prepare`."""
        tests = [
            jnp.all(getattr(part, name) > 0 if name in part._never_zero else getattr(part, name) >= 0)
            for part in self._walk()
            for name in part._positive
        ]
        return jnp.all(jnp.array(tests, bool))


class Constant(Kernel):
    """k(x, z) = variance. A number in a sum or product of kernels becomes one.

    >>> 2.0 * jk.Linear()
    (Constant(variance=2) * Linear(variance=1))
    """

    variance: jax.Array
    _positive = ("variance",)

    def __init__(self, variance: Any = 1.0) -> None:
        self._set(variance=_inputs.as_parameter(variance, "variance"))

    def _embed(self, X: Tree) -> jax.Array:
        return jnp.zeros(jax.tree.leaves(X)[0].shape[:1], self.variance.dtype)

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self.variance

    def _scaled_to(self, A: Tree, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        return self._replace(variance=variance)


class _Binary(Kernel):
    left: Kernel
    right: Kernel
    _symbol: ClassVar[str]

    def _join(self, left: jax.Array, right: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self._join(self.left._pair(a[0], b[0]), self.right._pair(a[1], b[1]))

    def _embed(self, X: Tree) -> Tree:
        return self.left._embed(X), self.right._embed(X)

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self._join(self.left._block(A[0], B[0]), self.right._block(A[1], B[1]))

    def _values_per_pair(self, B: Tree) -> int:
        return self.left._values_per_pair(B[0]) + self.right._values_per_pair(B[1])

    def _by_products(self, B: Tree) -> tuple[Kernel, list[jax.Array]]:
        (left, first), (right, second) = self.left._by_products(B[0]), self.right._by_products(B[1])
        return self._replace(left=left, right=right), first + second

    def _bind(self, X: Tree, dtype: np.dtype) -> Self:
        return self._replace(left=self.left._bind(X, dtype), right=self.right._bind(X, dtype))

    def _lengths(self) -> np.ndarray | None:
        left, right = self.left._lengths(), self.right._lengths()
        return right if left is None else left if right is None else np.minimum(left, right)

    def __repr__(self) -> str:
        return f"({self.left!r} {self._symbol} {self.right!r})"


class Sum(_Binary):
    _symbol = "+"

    def _join(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return left + right

    def _scaled_to(self, A: Tree, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        # Two like terms that started equal would stay equal.
        return self._replace(
            left=self.left._scaled_to(A[0], share, variance / 2, sharpness / 2),
            right=self.right._scaled_to(A[1], share, variance / 2, sharpness * 2),
        )


class Product(_Binary):
    _symbol = "*"

    def _join(self, left: jax.Array, right: jax.Array) -> jax.Array:
        return left * right

    def _scaled_to(self, A: Tree, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        left = self.left._scaled_to(A[0], share, variance, sharpness)
        rest = variance / left._mean_diagonal(A[0], share)
        return self._replace(left=left, right=self.right._scaled_to(A[1], share, rest, sharpness))


class On(Kernel):
    kernel: Kernel
    _code: UserCode

    @property
    def fn(self) -> Any:
        return self._code.fn

    def _embed(self, X: Tree) -> Tree:
        return self.kernel._embed(jax.vmap(self._code)(X))

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self.kernel._pair(a, b)

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self.kernel._block(A, B)

    def _values_per_pair(self, B: Tree) -> int:
        return self.kernel._values_per_pair(B)

    def _by_products(self, B: Tree) -> tuple[Kernel, list[jax.Array]]:
        kernel, conditions = self.kernel._by_products(B)
        return self._replace(kernel=kernel), conditions

    def _bind(self, X: Tree, dtype: np.dtype) -> Self:
        built_in = not any(isinstance(part, On | Plain) for part in self.kernel._walk())

        def finish(point: Tree) -> Tree:
            row = _inputs.as_point(point, "fn(x)")
            # A built-in kernel casts integers itself, and knows whether that is safe.
            return take(
                _inputs.to_device([row], dtype, "fn(x)")[0]
                if built_in
                else _inputs.to_device(row, dtype, "fn(x)"),
                0,
            )

        code, point = self._code.bind(finish, _one_row(X))
        mapped = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), point)
        return self._replace(kernel=self.kernel._bind(mapped, dtype), _code=code)

    def _scaled_to(self, A: Tree, share: jax.Array, variance: jax.Array, sharpness: jax.Array) -> Self:
        return self._replace(kernel=self.kernel._scaled_to(A, share, variance, sharpness))

    def __repr__(self) -> str:
        return f"{self.kernel!r}.on({self._code!r})"


class Plain(Kernel):
    """A user's function of (x, z)."""

    _code: UserCode

    @property
    def fn(self) -> Any:
        return self._code.fn

    def _arguments(self) -> tuple[Tree, ...]:
        return ()

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self._code(*self._arguments(), a, b)

    def _bind(self, X: Tree, dtype: np.dtype) -> Self:
        def finish(value: Any) -> jax.Array:
            value = _inputs.as_array(value, "The kernel's value")
            if value.size != 1:
                raise ValueError(
                    f"A kernel must give one number for two points, but gave shape {value.shape}."
                )
            return jnp.asarray(value, dtype).reshape(())

        return self._replace(_code=self._code.bind(finish, *self._arguments(), _one_row(X), _one_row(X))[0])

    def __repr__(self) -> str:
        return repr(self._code)


class Function(Plain):
    """A user's function of (params, x, z)."""

    params: Tree
    positive: bool = static()

    def _arguments(self) -> tuple[Tree, ...]:
        return (self.params,)

    def __repr__(self) -> str:
        return f"kernel({self._code!r}, {jax.tree.map(show, self.params)})".replace("'", "")


def kernel(fn: Callable[[Any, Any, Any], Any], params: Tree, *, positive: bool = False) -> Kernel:
    """The kernel `fn(params, x, z)`, with `params` as its leaves.

    With `positive`, `tune` and `unconstrain` work on the logarithms of the parameters.

    >>> k = jk.kernel(lambda p, x, z: p["scale"] * jnp.minimum(x, z), {"scale": 2.0}, positive=True)
    >>> float(k(3.0, 4.0))
    6.0
    """

    def as_leaf(value: Any) -> jax.Array:
        array = _inputs.as_array(value, "params")
        if positive:
            _inputs.check_range(array, "params")
        return jnp.asarray(array, None if hasattr(value, "dtype") and not positive else float)

    return Function(UserCode.of(fn), jax.tree.map(as_leaf, params), positive)


def as_kernel(k: Any) -> Kernel:
    if isinstance(k, type):
        raise TypeError(f"The kernel is the class {k.__name__}. Call it first: {k.__name__}().")
    return k if isinstance(k, Kernel) else Plain(UserCode.of(k))


def check_parameters(k: Kernel) -> None:
    for part in k._walk():
        for name in part._positive:
            label = f"{type(part).__name__}.{name}"
            _inputs.check_range(getattr(part, name), label, zero=name not in part._never_zero)


def prepare(k: Kernel, X: Tree, dtype: np.dtype) -> Kernel:
    """The kernel checked, in `dtype`, and ready to be an argument of a compiled function."""
    check_parameters(k)
    return beside(_nudged(cast_floats(k, dtype))._bind(X, dtype), X)


def _nudged(k: Kernel) -> Kernel:
    """For `rounding_error`. A few dozen units in the last place change how each of the kernel's values rounds."""
    if not rounding_differently.value:
        return k
    parts = {name: _nudged(part) for name, part in vars(k).items() if isinstance(part, Kernel)}
    scales = {name: last_places(getattr(k, name)) for name in k._positive if name != "period"}
    return k._replace(**parts, **scales)


def as_given(k: Kernel) -> Any:
    """Undo `as_kernel` and `prepare`, for handing a kernel back."""
    k = map_code(UserCode.unbound, k)
    return k.fn if type(k) is Plain else k


def known(value: jax.Array) -> np.ndarray | None:
    return None if is_traced(value) else np.asarray(value, float)


def _as_term(value: Any) -> Kernel:
    return as_kernel(value) if callable(value) else Constant(value)


def _one_row(X: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), X)


@compiled
def _evaluate(k: Kernel, a: Tree, b: Tree) -> jax.Array:
    return k._pair(take(k._embed(a), 0), take(k._embed(b), 0))
