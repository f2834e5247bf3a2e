"""What kernels and losses share: declared fields, a constructor that checks them, and positive parameters."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import ClassVar, Literal, NamedTuple, NoReturn, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import REQUIRED, Node, Tree, Value, derived, is_float
from jaxkern._base.types import ArrayLike
from jaxkern._host import reading
from jaxkern._host.columns import Columns
from jaxkern._host.tables import Labels, are_names, own_labels, positions
from jaxkern._host.user_code import TracedMethod, UserCode

Shape = Literal["any", "scalar", "features"]
_STATIC_TYPES = (int, bool, str, "int", "bool", "str")


class Positive(NamedTuple):
    """The options that `positive` stores in a field's metadata."""

    allow_zero: bool
    shape: Shape


def positive(default: ArrayLike = REQUIRED, *, allow_zero: bool = False, shape: Shape = "any") -> jax.Array:
    """Declare a positive parameter: a leaf that `tune` and `unconstrain` move in log space.

    Args:
        default: a number or an array. Without one, the parameter must be given.
        allow_zero: whether zero is a valid value too.
        shape: "scalar" allows one number, "features" one number or one for each feature, and "any" any array.

    Returns:
        A dataclass field, for the body of a `Kernel` or a `Loss`. The class's constructor turns its value into
        an array of floats, and raises `ValueError` for one that is out of range.

    >>> class Wiener(jk.Kernel):
    ...     variance: jax.Array = jk.positive(1.0)
    ...     def evaluate(self, x, z): return self.variance * jnp.minimum(x, z).prod()
    >>> jk.unconstrain(Wiener())
    Wiener(variance=0)
    """
    if shape not in ("any", "scalar", "features"):
        raise ValueError(f'shape must be "any", "scalar" or "features", not {shape!r}.')
    return cast(jax.Array, _field(default, {"positive": Positive(allow_zero, shape)}))


def _field(default: object, metadata: dict[str, object]) -> object:
    """Returns a field whose default comes from a factory, since a dataclass refuses a list or an array as one."""
    factory: Tree = REQUIRED if default is REQUIRED else lambda: default
    return dataclasses.field(default_factory=factory, metadata=metadata)


def is_user_defined(part: object, method: str) -> bool:
    """Returns whether a user wrote this method of a kernel or loss. If so, it may read values that change."""
    return not _defining_class(cast(Hashable, type(part)), method).get("_is_built_in")


@functools.cache
def _defining_class(cls: type, method: str) -> Mapping[str, object]:
    return next(vars(base) for base in cls.__mro__ if method in vars(base))


class Parametrised(Node):
    """The base of kernels and losses. Those that one holds in its fields are called its parts.

    A subclass declares its fields. `__post_init__` may check them, and runs only in the constructor.
    """

    _traced: TracedMethod | None = derived(None)  # a user's `evaluate` or `profile`, once bound
    # For each leaf that was given with labels, this holds its field, its index in that field, and the labels.
    _labels: tuple[tuple[str, int, Tree], ...] | None = derived(None, static=True)
    _is_unconstrained: bool = derived(False, static=True)  # whether positive parameters hold their logarithms
    _maps_points: ClassVar[bool] = False  # whether its parts see a function of the points
    _takes_categories: ClassVar[bool] = False  # whether it only compares columns for equality
    _is_built_in: ClassVar[bool]
    _positive: ClassVar[dict[str, Positive]]
    _signature: ClassVar[inspect.Signature]  # the signature of the constructor that is made from the fields

    def __init__(self, *values: object, **fields: object) -> None:
        raise NotImplementedError

    def __init_subclass__(cls, built_in: bool = False) -> None:
        """The methods of a `built_in` class read nothing but its fields, so they need not be traced on each call."""
        cls._is_built_in = built_in
        _declare_fields(cls)
        writes_init = "__init__" in vars(cls)
        inherits_written_init = cls.__init__ is not Parametrised.__init__ and not hasattr(
            cls.__init__, "__signature__"
        )
        cls.__init__ = cls.__init__  # type: ignore[method-assign]  # so that the dataclass writes none
        super().__init_subclass__()
        fields = [field for field in dataclasses.fields(cls) if field.init]
        cls._positive = {one.name: one.metadata["positive"] for one in fields if "positive" in one.metadata}
        cls._signature = inspect.Signature(cls._arguments(list(map(_argument, fields))))
        cls.__setattr__ = _refuse_assignment  # type: ignore[method-assign, assignment]
        if not (writes_init or inherits_written_init):
            cls.__init__ = _constructor(cls)  # type: ignore[method-assign]

    @classmethod
    def _arguments(cls, fields: list[inspect.Parameter]) -> list[inspect.Parameter]:
        """Returns the constructor's arguments. A required one that follows one with a default is keyword-only."""
        first = next((i for i, one in enumerate(fields) if one.default is not one.empty), len(fields))
        late = [one for one in fields[first:] if one.default is one.empty]
        keywords = [one.replace(kind=one.KEYWORD_ONLY) for one in late]
        return [one for one in fields if one.name not in {one.name for one in late}] + keywords

    def _construct(self, values: dict[str, Tree]) -> None:
        for field in dataclasses.fields(self):
            if field.init:
                self._set(**{field.name: _read_field(field, values[field.name])})
        self._keep_labels(values)
        self.__post_init__()

    def _keep_labels(self, values: dict[str, Tree]) -> None:
        found = [
            (name, index, labels)
            for name, value in values.items()
            if name in self.__dataclass_fields__ and not isinstance(value, Node | numbers.Number | jax.Array)
            for index, leaf in enumerate(jax.tree.leaves(value))
            if (labels := own_labels(leaf))
        ]
        if found:
            self._set(_labels=tuple(found))

    def __post_init__(self) -> None:
        pass

    @property
    def _columns(self) -> Columns | None:
        """The columns that it picks for its parts, if it does."""
        return None

    def _inner_fields(self) -> dict[str, Tree]:
        """Returns the fields that may hold other kernels or losses."""
        return {
            name: value
            for name, value in vars(self).items()
            if name[0] != "_"
            and not isinstance(value, jax.Array)
            and not self.__dataclass_fields__[name].metadata.get("static")
        }

    def _walk(self) -> list[Tree]:
        """Returns this object and all its parts, outermost first."""
        parts = filter(_is_part, jax.tree.leaves(list(self._inner_fields().values()), is_leaf=_is_part))
        return [self, *(inner for part in parts for inner in part._walk())]

    def _map_positive(self, fn: Callable[[jax.Array], Tree]) -> Self:
        """Returns a copy with `fn` applied to its own positive parameters, and not to those of its parts."""
        return self._replace(**{name: jax.tree.map(fn, getattr(self, name)) for name in self._positive})

    def _check_parameters(self) -> None:
        for part in self._walk():
            if part._is_unconstrained:
                raise ValueError(
                    f"This {type(part).__name__} holds the logarithms of its parameters, from jk.unconstrain. Pass it "
                    "through jk.constrain before using it."
                )
            for name, rule in part._positive.items():
                reading.check_range(
                    getattr(part, name), f"{type(part).__name__}.{name}", zero=rule.allow_zero
                )

    def _in_range(self) -> jax.Array:
        """Returns whether all positive parameters are in range. Unlike `_check_parameters`, it takes traced ones."""
        tests = [
            jnp.all(getattr(part, name) >= 0 if rule.allow_zero else getattr(part, name) > 0)
            for part in self._walk()
            for name, rule in part._positive.items()
        ]
        return jnp.all(jnp.array(tests, bool))


def unconstrain(k: Value) -> Value:
    """Replace positive parameters by their logarithms, for an optimiser to update freely.

    Args:
        k: a kernel, a loss of your own, or any pytree that holds some. Other leaves stay as they are.

    Returns:
        A pytree whose leaves have the same shapes. It cannot be used until it has passed through `constrain`.

    >>> jk.unconstrain(jk.RBF(gamma=1.0))
    RBF(gamma=0, variance=0)
    """
    return map_parts(partial(_reparametrised, to_logs=True), k)


def constrain(raw: Value) -> Value:
    """The inverse of `unconstrain`.

    Args:
        raw: what `unconstrain` gave, after any updates.

    Returns:
        A pytree with the original structure, whose kernels are ready for use.

    >>> jk.constrain(jk.unconstrain(jk.RBF(gamma=2.0)))
    RBF(gamma=2, variance=1)
    """
    return map_parts(partial(_reparametrised, to_logs=False), raw)


def _reparametrised(part: Parametrised, to_logs: bool) -> Parametrised:
    """Takes a part's positive parameters to logarithms or back. As logarithms, it is marked so that it is refused."""
    if to_logs and part._is_unconstrained:
        raise ValueError(
            f"This {type(part).__name__} is unconstrained already. Pass it through jk.constrain first."
        )
    has_any = bool(part._positive) or bool(np.any(getattr(part, "positive", False)))
    return part._map_positive(jnp.log if to_logs else jnp.exp)._replace(_is_unconstrained=to_logs and has_any)


def map_parts(fn: Callable[[Parametrised], Parametrised], tree: Tree) -> Tree:
    """Apply `fn` to every kernel and loss in a pytree, and to their parts."""

    def visit(node: Tree) -> Tree:
        return fn(node._replace(**map_parts(fn, node._inner_fields()))) if _is_part(node) else node

    return jax.tree.map(visit, tree, is_leaf=_is_part)


def positive_flags(tree: Tree) -> list[bool]:
    """Returns, for each leaf, whether it is a positive parameter."""
    unset = jax.tree.map(lambda _: False, tree)
    return jax.tree.leaves(map_parts(lambda part: part._map_positive(lambda _: True), unset))


def default_of(field: dataclasses.Field) -> Tree:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _is_part(node: object) -> bool:
    return isinstance(node, Parametrised)


# Building a class's fields and its constructor.


def _declare_fields(cls: type[Parametrised]) -> None:
    """Turns plain defaults into fields. A new default for an inherited field keeps that field's kind."""
    inherited, body = cls.__dataclass_fields__, vars(cls)
    annotations = {
        one.name: one.type for one in dataclasses.fields(cls) if one.name in body and one.name[0] != "_"
    }
    cls.__annotations__ = annotations | inspect.get_annotations(cls)
    for name, kind in cls.__annotations__.items():
        default = body.get(name, REQUIRED)
        if not isinstance(default, dataclasses.Field) and "ClassVar" not in str(kind):
            metadata = inherited[name].metadata if name in inherited else {"static": kind in _STATIC_TYPES}
            hashable = default is not REQUIRED and metadata.get("static")  # and so readable on the class
            field = dataclasses.field(default=default, metadata=metadata) if hashable else None
            setattr(cls, name, field or _field(default, dict(metadata)))


def _argument(field: dataclasses.Field) -> inspect.Parameter:
    default = default_of(field)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=inspect.Parameter.empty if default is REQUIRED else default,
        annotation="ArrayLike" if field.type in (jax.Array, "jax.Array") else field.type,
    )


def _constructor(cls: type[Parametrised]) -> Callable[..., None]:
    def __init__(self: Parametrised, *values: object, **fields: object) -> None:
        # Positions are this class's, and names are those of a subclass that calls `super().__init__`.
        try:
            given = self._signature.bind(**cls._signature.bind_partial(*values).arguments, **fields)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}({', '.join(self._signature.parameters)}): {error}") from None
        given.apply_defaults()
        self._construct(given.arguments)

    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    vars(__init__)["__signature__"] = inspect.Signature([first, *cls._signature.parameters.values()])
    return __init__


def _refuse_assignment(self: Parametrised, name: str, value: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(
        f"Cannot assign to {name!r}: a {type(self).__name__} is immutable. Make a new one. In an __init__ of your "
        f"own, declare the field and call super().__init__({name}=...)."
    )


def _read_field(field: dataclasses.Field, value: Tree) -> Tree:
    rule = field.metadata.get("positive")
    if field.metadata.get("static"):
        return tuple(value) if isinstance(value, list) else value
    if rule:
        return reading.as_parameter(value, field.name, shape=rule.shape, zero=rule.allow_zero)

    def as_leaf(leaf: Tree) -> Tree:
        if isinstance(leaf, Node):
            return leaf
        if callable(leaf) or isinstance(leaf, str):
            raise TypeError(
                f"{field.name} holds {leaf!r}, which is no array. Declare the field with jk.static(), or apply a "
                "network with k.on(network)."
            )
        array = reading.as_small(leaf, field.name)
        # An array of integers may be a table of indices. Other numbers are parameters.
        stays_integer = hasattr(leaf, "dtype") and np.ndim(array) and not is_float(array)
        return reading.as_concrete_array(array, None if stays_integer else float)

    return jax.tree.map(as_leaf, value, is_leaf=lambda node: isinstance(node, Node) or _holds_numbers(node))


def _holds_numbers(node: object) -> bool:
    return (
        isinstance(node, list | tuple)
        and not hasattr(node, "_fields")
        and bool(node)
        and all(isinstance(item, numbers.Number) or _holds_numbers(item) for item in node)
    )


# A parameter may have an entry for each named feature, as a pandas Series does. These are matched to X's columns.


def in_column_order(k: Value, labels: Labels) -> Value:
    """Returns the kernel with its labelled parameters in the order of the points' `labels`, and its `Columns` located.

    If the points have no labels, position decides.
    """
    if not (
        labels and isinstance(k, Parametrised) and any(part._labels or part._columns for part in k._walk())
    ):
        return k
    return _in_label_order(k, labels, is_mapped=False)


def _in_label_order(part: Tree, labels: tuple[Tree, ...], is_mapped: bool) -> Tree:
    inner = labels, is_mapped or part._maps_points
    if part._columns and not is_mapped:
        located = part._columns.located(labels)
        part = part if located == part._columns else part._replace(_code=UserCode.of(located))
        inner = (tuple(labels[one] for one in located.positions), False) if located.positions else inner

    def visit(node: Tree) -> Tree:
        return _in_label_order(node, *inner) if isinstance(node, Parametrised) else node

    part = part._replace(
        **jax.tree.map(visit, part._inner_fields(), is_leaf=lambda node: isinstance(node, Parametrised))
    )
    matched = []
    for field, index, found in part._labels or ():
        name = f"{type(part).__name__}.{field}"
        is_by_feature = field in part._positive and part._positive[field].shape == "features"
        if is_mapped:
            _check_unambiguous(name, found, labels)
        elif set(found) == set(labels) or (is_by_feature and are_names(found, labels)):
            leaves, structure = jax.tree.flatten(getattr(part, field))
            with jax.ensure_compile_time_eval():  # so that under jit, concrete values can still be read
                leaves[index] = leaves[index][..., np.array(positions(found, labels, name))]
            part, found = part._replace(**{field: jax.tree.unflatten(structure, leaves)}), labels
        matched.append((field, index, found))
    return part._replace(_labels=tuple(matched) or None)


def _check_unambiguous(name: str, found: tuple[Tree, ...], labels: tuple[Tree, ...]) -> None:
    in_their_order = tuple(label for label in labels if label in found)
    if are_names(found, labels) and set(found) == set(in_their_order) and found != in_their_order:
        raise ValueError(
            f"{name} is labelled {list(found)}, and X has those columns in another order. Inside `on` they have no "
            "names, so give an array in the order of the function's result."
        )
