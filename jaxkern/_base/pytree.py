"""The frozen dataclass pytree that every kernel, loss, solver and model is, and small helpers for pytrees."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, cast, dataclass_transform

import jax
import jax.numpy as jnp
from jax.tree_util import tree_leaves
from jax.typing import DTypeLike

from jaxkern._base.types import Array

Tree: TypeAlias = Any  # any pytree: Python's types cannot describe one
Value = TypeVar("Value")
REQUIRED: Tree = dataclasses.MISSING  # marks a field that has no default


def static(default: Value = REQUIRED) -> Value:
    """Declare a field that is part of an object's structure: it is never traced, tuned or differentiated.

    Fields annotated `int`, `bool` or `str` are static without it.

    Args:
        default: a hashable value, such as a tuple or a function. Without one, the field must be given.

    Returns:
        A dataclass field, for the body of a `Kernel` or a `Loss`.

    >>> class Columns(jk.Kernel):
    ...     chosen: tuple = jk.static((0,))
    ...     def evaluate(self, x, z): return sum(x[j] * z[j] for j in self.chosen)
    >>> float(Columns((1,))([1.0, 2.0], [3.0, 4.0]))
    8.0
    """
    return cast(Value, dataclasses.field(default=default, metadata={"static": True}))


def derived(default: Value, *, static: bool = False) -> Value:
    """Declare a field that the library fills in, and that is not an argument of the constructor."""
    return dataclasses.field(default=default, init=False, metadata={"static": static})


class Node:
    """A base class that makes each subclass a frozen dataclass and registers it as a pytree.

    Unflattening skips `__init__`, so a constructor may check its arguments although gradients share its class.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field]]
    _field_names: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
        fields = sorted(dataclasses.fields(cls), key=lambda field: not field.init)
        fixed = [field.name for field in fields if field.metadata.get("static")]
        children = [field.name for field in fields if field.name not in fixed]

        names, keys = fixed + children, list(map(jax.tree_util.GetAttrKey, children))
        cls._field_names = names

        def flatten(node: Node) -> tuple[list[Tree], tuple[Hashable, ...]]:
            return [getattr(node, name) for name in children], tuple([getattr(node, name) for name in fixed])

        def flatten_with_keys(node: Node) -> tuple[list[tuple[Hashable, Tree]], tuple[Hashable, ...]]:
            values, structure = flatten(node)
            return list(zip(keys, values, strict=True)), structure

        def unflatten(structure: tuple[Hashable, ...], values: Iterable[Tree]) -> Node:
            node = object.__new__(cls)
            vars(node).update(zip(names, (*structure, *values), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def _assembled(cls, **fields: object) -> Self:
        """Returns an instance with these fields, without running the constructor and its checks."""
        node = object.__new__(cls)
        node._set(**fields)
        return node

    def _set(self, **fields: object) -> None:
        vars(self).update(fields)

    def _replace(self, **fields: object) -> Self:
        return self._assembled(**vars(self) | fields)

    def _extended(self, **attributes: object) -> Self:
        """Returns a copy that keeps any attributes that are not fields, and gains these. Flattening drops them."""
        return self._assembled(**vars(self) | attributes)

    def __repr__(self) -> str:
        fields = (f"{name}={show(value)}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(fields)})"


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
class Pytree(Node):
    """A node whose constructor takes its fields as they are, unless it has one of its own."""


def show(value: object) -> str:
    """Returns a short text for a field: the digits of a small array, or the shape of a large one."""
    if not isinstance(value, jax.Array):
        return repr(value)
    if is_traced(value) or value.size > 8 or value.ndim > 1:
        return f"{value.dtype.name}{list(value.shape)}"
    digits = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in value.ravel().tolist()]
    return f"[{', '.join(digits)}]" if value.ndim else digits[0]


# Helpers for any pytree of arrays.


def is_traced(tree: Tree) -> bool:
    return any([isinstance(leaf, jax.core.Tracer) for leaf in tree_leaves(tree)])


def is_float(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.numpy.floating)


def cast_floats(tree: Tree, dtype: DTypeLike) -> Tree:
    def cast(leaf: Tree) -> Tree:
        if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type or not is_float(leaf):
            return leaf
        with jax.ensure_compile_time_eval():  # so that under jit, concrete values can still be read
            return jax.numpy.asarray(leaf, dtype)

    return jax.tree.map(cast, tree)


def row_count(rows: Tree) -> int:
    return tree_leaves(rows)[0].shape[0]


def take(tree: Tree, index: int | slice | tuple[int, ...] | Array) -> Tree:
    """Returns the tree with each leaf indexed by `index`."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def one_row(X: Tree) -> Tree:
    """Returns the shapes and types of one row of X, without its values."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), X)


def all_finite(tree: Tree) -> jax.Array:
    return jnp.all(jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))
