"""The `Kernel` base class, and the sums, products and maps that make new kernels from old."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import ClassVar, Concatenate, Generic, ParamSpec, Self, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Node, Tree, derived, one_row, take
from jaxkern._base.types import ArrayLike, Points
from jaxkern._host import reading
from jaxkern._host.columns import Columns, Seen, Table, Uses, column_uses
from jaxkern._host.compiling import compiled
from jaxkern._host.parameters import Parametrised, in_column_order, is_user_defined, positive
from jaxkern._host.points import bind_kernel, cast_or_exact, lengthscales, prepare
from jaxkern._host.precision import in_float64_if_unrounded
from jaxkern._host.tables import by_feature_name, own_labels
from jaxkern._host.user_code import TracedMethod, UserCode, one_number, unbound

Point: TypeAlias = Tree  # one row of X, as JAX arrays: a vector, or a dict or tuple like X
Number = TypeVar("Number", float, jax.Array)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ONE_NUMBER = "A kernel must give one number for two points"
# `Kernel.named` refuses these names, since they would be mistaken for fields or parameters.
_RESERVED = {"left", "right", "kernel", "lam", "gamma", "lengthscale", "variance", "period"}


class Kernel(Parametrised, built_in=True):
    """A symmetric, positive semi-definite function of two points, and a pytree of its parameters.

    To write one, subclass this, declare the parameters as fields, and define `evaluate`. The fields are the
    constructor's arguments: see `positive` and `static`. Sums and products of kernels and numbers are kernels.

    >>> class Wiener(jk.Kernel):
    ...     variance: jax.Array = jk.positive(1.0)
    ...     def evaluate(self, x, z): return self.variance * jnp.minimum(x, z).prod()
    >>> k = 2.0 * Wiener(variance=3.0) + jk.Linear()
    >>> float(k(1.0, 2.0))
    8.0
    """

    _given_name: str | None = derived(None, static=True)
    _point_axes: ClassVar[int] = 1  # the number of axes that one point has, for a built-in kernel
    __array_ufunc__: ClassVar[None] = None  # so that a NumPy number times a kernel is a kernel

    def __init_subclass__(cls, built_in: bool = False) -> None:
        super().__init_subclass__(built_in)
        # These are faster forms of the parent's formula, so a user's subclass with a new formula must not inherit them.
        for name in ("_pair", "_block", "_diagonal") if is_user_defined(cls._assembled(), "evaluate") else ():
            setattr(cls, name, getattr(Kernel, name))

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        """The formula, in JAX operations. It checks nothing: to use a kernel, call it.

        Args:
            x, z: one row each. For X of shape (n, d) they are (d,), and for (n,) they are (1,). For a dict or
                tuple of arrays they are dicts or tuples.

        Returns:
            k(x, z), one number.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define evaluate(self, x, z), giving one number."
        )

    def __call__(self, x: Points, z: Points) -> jax.Array:
        """k(x, z), a scalar, for two points of the same shape. Raises `ValueError` for shapes that differ."""
        dtype = reading.float_type(x, z)
        table = Table(in_column_order(self, own_labels(x)), None)
        a = reading.as_point(table.read_point(x, "x"), "x")
        b = reading.as_point(table.read_point(by_feature_name(z, own_labels(x), "z"), "z"), "z")
        reading.check_alike(a, "x", b, "z")
        if getattr(a, "ndim", 0) > 1 + max(
            getattr(part, "_point_axes", 1) for part in self._walk()
        ) and takes_vectors(self):
            raise ValueError(
                f"k(x, z) takes two points, but x has shape {a.shape[1:]}. Use jk.gram(k, X, Z)."
            )
        points = reading.to_device(a, dtype, "x"), reading.to_device(b, dtype, "z")
        k = prepare(table.kernel, points[0], dtype)
        return in_float64_if_unrounded(
            _evaluate,
            k,
            cast_or_exact(k, a, points[0], "x", dtype, among=b),
            cast_or_exact(k, b, points[1], "z", dtype, among=a),
        )

    def on(self, fn: Callable[[Point], Points] | str | int | Iterable[str | int]) -> Kernel:
        """Apply the kernel to a function of the points, or to some of their columns.

        Args:
            fn: takes one point and gives another. It runs once for each row. If it is a pytree, such as an
                Equinox module, its arrays are parameters of the kernel. Or it is a column's name or number, a dict's
                key, or a list of those. A column that no part of a kernel uses may hold anything.

        Returns:
            The kernel k(fn(x), fn(z)), on which k's parameters can still be read by name.

        >>> first_column = jk.RBF().on(0)
        >>> float(first_column([1.0, 2.0], [1.0, 9.0]))
        1.0
        """
        return On(self, UserCode.of(fn if callable(fn) else Columns.of(fn)))

    def named(self, name: str) -> Self:
        """Give the kernel a name, which `freeze`, `bounds` and its printed form put before its parameters'.

        Args:
            name: a word that is not itself a parameter's name.

        Returns:
            The same kernel, of the same class.

        Raises:
            ValueError: for any other name.

        >>> jk.Linear() + jk.RBF().named("trend")
        (Linear(variance=1) + RBF(trend.gamma=1, trend.variance=1))
        """
        fields = {field for part in self._walk() for field in part.__dataclass_fields__}
        if not (isinstance(name, str) and re.fullmatch(r"[^.\s]+", name)) or name in fields | _RESERVED:
            raise ValueError(
                f"A kernel's name must be one word, with no dot, and no parameter's. It is {name!r}."
            )
        return self._replace(_given_name=name)

    def part(self, name: str) -> Kernel:
        """Find a named part of a sum, product or map.

        Args:
            name: as given to `named`.

        Returns:
            That kernel.

        Raises:
            ValueError: unless exactly one part has the name.

        >>> float((jk.RBF() + jk.Periodic(period=7.0).named("week")).part("week").period)
        7.0
        """
        named = [part for part in self._walk() if getattr(part, "_given_name", None)]
        found = [part for part in named if part._given_name == name]
        if len(found) != 1:
            names = [part._given_name for part in named]
            raise ValueError(f"{len(found)} parts of the kernel are named {name!r}. Its names are {names}.")
        return found[0]

    def __repr__(self) -> str:
        text, name = describe(self), self._given_name
        if name is None:
            return text
        prefixed, count = re.subn(r"(?<=[( ])([^\s(=]+)=", lambda field: f"{name}.{field[0]}", text)
        return prefixed if count else f"{text}.named({name!r})"

    def __add__(self, other: KernelLike | ArrayLike) -> Kernel:
        return Sum(self, _as_term(other))

    def __radd__(self, other: KernelLike | ArrayLike) -> Kernel:
        return self if isinstance(other, int) and other == 0 else Sum(_as_term(other), self)

    def __mul__(self, other: KernelLike | ArrayLike) -> Kernel:
        return Product(self, _as_term(other))

    def __rmul__(self, other: KernelLike | ArrayLike) -> Kernel:
        return Product(_as_term(other), self)

    # A built-in kernel may override the next four methods for speed. Its other abilities are functions that dispatch
    # on its class.

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        """Returns the kernel's value at two embedded rows."""
        return self._traced(self, a, b) if self._traced else self.evaluate(a, b)

    def _embed(self, X: Tree) -> Tree:
        """Returns the embedded rows: the result of whatever work is done once for each row."""
        return X

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        """Returns a tile: `_pair` at all pairs. An override must not let one row of A affect another's values."""
        return jax.vmap(lambda a: jax.vmap(lambda b: self._pair(a, b))(B))(A)

    def _diagonal(self, A: Tree) -> jax.Array:
        """Returns k(a, a) for each embedded row."""
        return jax.vmap(lambda a: self._pair(a, a))(A)


SomeKernel = TypeVar("SomeKernel", bound=Kernel)
Mean: TypeAlias = Callable[[Point], ArrayLike]
KernelLike: TypeAlias = Kernel | Callable[[Point, Point], ArrayLike]


class formula_dispatch(Generic[Arguments, Result]):
    """A `functools.singledispatch` for a function that relies on a built-in kernel's formula.

    A user's subclass with another `evaluate` gets the default, and not what its parent registered.
    """

    def __init__(self, default: Callable[Concatenate[Kernel, Arguments], Result]) -> None:
        self._default, self._by_class = default, functools.singledispatch(default)
        self.register, self.__doc__ = self._by_class.register, default.__doc__

    def __call__(self, k: Kernel, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return (self._default if is_user_defined(k, "evaluate") else self._by_class)(
            k, *arguments, **keywords
        )


@bind_kernel.register(Kernel)
def bind_formula(k: SomeKernel, X: Tree, dtype: np.dtype) -> SomeKernel:
    """Checks the parameters' shapes against X, and returns the kernel with a user's `evaluate` traced."""
    features = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(X))
    for name, rule in k._positive.items():
        shape = getattr(k, name).shape
        if rule.shape != "any" and shape not in ((), (features,)):
            raise ValueError(
                f"{type(k).__name__}.{name} has shape {shape} but the points have shape "
                f"{reading.shapes(X)}. It must be one number or ({features},)."
            )
    if not is_user_defined(k, "evaluate"):
        return k
    point = one_row(jax.eval_shape(k._embed, X))
    return k._replace(_traced=TracedMethod.trace(k, "evaluate", one_number(dtype, _ONE_NUMBER), point, point))


@functools.singledispatch
def describe(k: Kernel) -> str:
    """Returns the kernel's printed form, without its name."""
    return Node.__repr__(k)


@functools.singledispatch
def has_own_formula(k: Kernel) -> bool:
    """Whether a user wrote the formula, so that it may not be symmetric and positive semi-definite."""
    return is_user_defined(k, "evaluate")


def takes_vectors(k: Kernel) -> bool:
    """Whether only built-in kernels see the points. They flatten a point, and cast its integers themselves."""
    return not any(isinstance(part, On | Plain) or is_user_defined(part, "evaluate") for part in k._walk())


def mean_diagonal(k: Kernel, A: Tree, share: jax.Array) -> jax.Array:
    """Returns the mean of k(a, a) over embedded rows, weighted by `share`, or 1 if that is not positive."""
    mean = jnp.sum(share * k._diagonal(A))
    return jnp.where(mean > 0, mean, 1)


class Constant(Kernel, built_in=True):
    """k(x, z) = variance. A number in a sum or product of kernels becomes one.

    Args:
        variance: one number, not negative.

    Raises:
        ValueError: for a parameter that is out of range or has another shape.

    >>> 2.0 * jk.Linear()
    (Constant(variance=2) * Linear(variance=1))
    """

    variance: jax.Array = positive(1.0, allow_zero=True, shape="scalar")

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return self.variance

    def _embed(self, X: Tree) -> jax.Array:
        return jnp.zeros(jax.tree.leaves(X)[0].shape[:1], self.variance.dtype)


@column_uses.register
def _(k: Constant, seen: Seen) -> Uses:
    return {}


class Combination(Kernel, built_in=True):
    """The base of `Sum` and `Product`. An embedded row is the pair of the two kernels' embedded rows."""

    left: Kernel
    right: Kernel
    _symbol: ClassVar[str]

    def _join(self, left: Number, right: Number) -> Number:
        raise NotImplementedError

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return self._join(self.left.evaluate(x, z), self.right.evaluate(x, z))

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self._join(self.left._pair(a[0], b[0]), self.right._pair(a[1], b[1]))

    def _embed(self, X: Tree) -> Tree:
        return self.left._embed(X), self.right._embed(X)

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self._join(self.left._block(A[0], B[0]), self.right._block(A[1], B[1]))

    def _diagonal(self, A: Tree) -> jax.Array:
        return self._join(self.left._diagonal(A[0]), self.right._diagonal(A[1]))


@describe.register
def _(k: Combination) -> str:
    return f"({k.left!r} {k._symbol} {k.right!r})"


@lengthscales.register
def _(k: Combination) -> np.ndarray | None:
    left, right = lengthscales(k.left), lengthscales(k.right)
    return right if left is None else left if right is None else np.minimum(left, right)


@bind_kernel.register
def _(k: Combination, X: Tree, dtype: np.dtype) -> Kernel:
    return k._replace(left=bind_kernel(k.left, X, dtype), right=bind_kernel(k.right, X, dtype))


@column_uses.register
def _(k: Combination, seen: Seen) -> Uses:
    left, right = column_uses(k.left, seen), column_uses(k.right, seen)
    return {column: left.get(column, True) and right.get(column, True) for column in left | right}


class Sum(Combination, built_in=True):
    _symbol = "+"

    def _join(self, left: Number, right: Number) -> Number:
        return left + right


class Product(Combination, built_in=True):
    """The product of two kernels. It has a `variance`, `gamma` and `lengthscale`, as a single kernel has."""

    _symbol = "*"

    @property
    def variance(self) -> jax.Array:
        """The product of the factors' variances. One with a covariance between tasks gives its mean diagonal."""
        left, right = (
            jnp.diagonal(one.covariance).mean() if hasattr(one, "covariance") else one.variance
            for one in cast(Tree, (self.left, self.right))
        )
        return left * right

    @property
    def gamma(self) -> jax.Array:
        """The γ of the factors that have lengthscales, as one vector."""
        return self._joined("gamma")

    @property
    def lengthscale(self) -> jax.Array:
        """The factors' lengthscales, as one vector."""
        return self._joined("lengthscale")

    def _joined(self, name: str) -> jax.Array:
        found = [getattr(one, name).ravel() for one in (self.left, self.right) if hasattr(one, "lengthscale")]
        if not found:
            raise AttributeError(f"No factor of {self!r} has a lengthscale.")
        return jnp.concatenate(found)

    def _join(self, left: Number, right: Number) -> Number:
        return left * right


class On(Kernel, built_in=True):
    """The kernel k(fn(x), fn(z)), which `Kernel.on` returns."""

    kernel: Kernel
    _code: UserCode
    _maps_points = True

    @property
    def fn(self) -> Callable[..., Tree]:
        return self._code.fn

    @property
    def _columns(self) -> Columns | None:
        leaves = self._code.skeleton.value[1] if self._code.skeleton.value else []
        return leaves[0] if len(leaves) == 1 and isinstance(leaves[0], Columns) else None

    def __getattr__(self, name: str) -> Tree:
        """Reads the inner kernel's parameters. Its methods and parts are left out, since they would skip the map."""
        is_public = not name.startswith("_") and name != "kernel"
        if is_public and hasattr(self.kernel, name) and not callable(value := getattr(self.kernel, name)):
            return value
        raise AttributeError(
            f"A kernel from `on` has no attribute {name!r}, and its inner kernel no such parameter."
        )

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return self.kernel.evaluate(self.fn(x), self.fn(z))

    def _embed(self, X: Tree) -> Tree:
        return self.kernel._embed(jax.vmap(self._code)(X))

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self.kernel._pair(a, b)

    def _block(self, A: Tree, B: Tree) -> jax.Array:
        return self.kernel._block(A, B)


@describe.register
def _(k: On) -> str:
    return f"{k.kernel!r}.on({k._code!r})"


@bind_kernel.register
def _(k: On, X: Tree, dtype: np.dtype) -> Kernel:
    built_in = takes_vectors(k.kernel)

    def finish(point: Tree) -> Tree:
        row = reading.as_point(point, "fn(x)")
        # Inside a list, integers stay integers, for a built-in kernel to cast if that is safe.
        return take(
            reading.to_device([row], dtype, "fn(x)")[0]
            if built_in
            else reading.to_device(row, dtype, "fn(x)"),
            0,
        )

    code, point = k._code.bind(finish, one_row(X))
    mapped = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((1, *leaf.shape), leaf.dtype), point)
    return k._replace(kernel=bind_kernel(k.kernel, mapped, dtype), _code=code)


@column_uses.register
def _(k: On, seen: Seen) -> Uses:
    return column_uses(k.kernel, seen.through(k._columns)) if k._columns else column_uses(None, seen)


class Plain(Kernel, built_in=True):
    """A kernel that wraps a user's function of (x, z)."""

    _code: UserCode

    @property
    def fn(self) -> Callable[..., Tree]:
        return self._code.fn

    def _parameters(self) -> tuple[Tree, ...]:
        """Returns the arguments that `fn` takes before the two points."""
        return ()

    def evaluate(self, x: Point, z: Point) -> jax.Array:
        return self.fn(*self._parameters(), x, z)

    def _pair(self, a: Tree, b: Tree) -> jax.Array:
        return self._code(*self._parameters(), a, b)


@has_own_formula.register
def _(k: Plain) -> bool:
    return True


@describe.register
def _(k: Plain) -> str:
    return repr(k._code)


@bind_kernel.register
def _(k: Plain, X: Tree, dtype: np.dtype) -> Kernel:
    finish, point = one_number(dtype, _ONE_NUMBER), one_row(X)
    return k._replace(_code=k._code.bind(finish, *k._parameters(), point, point)[0])


def as_kernel(k: KernelLike) -> Kernel:
    """Returns a `Kernel` as it is, and wraps a plain function of two points in one."""
    if isinstance(k, type):
        raise TypeError(f"The kernel is the class {k.__name__}. Call it first: {k.__name__}().")
    return k if isinstance(k, Kernel) else Plain(UserCode.of(k))


def as_given(k: Kernel) -> KernelLike:
    """Returns the kernel in the form that the user gave it, by undoing `as_kernel` and `prepare`."""
    k = unbound(k)
    return k.fn if type(k) is Plain else k


def _as_term(value: KernelLike | ArrayLike) -> Kernel:
    return as_kernel(value) if callable(value) else Constant(value)


@compiled
def _evaluate(k: Kernel, a: Tree, b: Tree) -> jax.Array:
    return k._pair(take(k._embed(a), 0), take(k._embed(b), 0))
