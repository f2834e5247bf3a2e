"""The base of every kernel, loss, solver and model: a frozen dataclass that is a pytree."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax

Tree = Any


def static(**options: Any) -> Any:
    """Mark a field as part of the tree's structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Pytree:
    """Unflattening skips `__init__`, so a constructor may validate although gradients share its class."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        children = [field.name for field in fields if field.name not in fixed]

        def flatten(node: Pytree) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            keyed = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in children]
            return keyed, tuple(getattr(node, name) for name in fixed)

        def unflatten(structure: tuple[Any, ...], values: Iterable[Any]) -> Pytree:
            node = object.__new__(cls)
            node._set(**dict(zip(fixed + children, (*structure, *values), strict=True)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def _replace(self, **fields: Any) -> Self:
        node = object.__new__(type(self))
        node._set(**(vars(self) | fields))
        return node

    def __repr__(self) -> str:
        fields = (f"{name}={show(value)}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(fields)})"


def show(value: Any) -> str:
    """A short text for a field: the digits of a small array, the shape of a large one."""
    if not isinstance(value, jax.Array):
        return repr(value)
    if is_traced(value) or value.size > 8 or value.ndim > 1:
        return f"{value.dtype.name}{list(value.shape)}"
    digits = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in value.ravel().tolist()]
    return f"[{', '.join(digits)}]" if value.ndim else digits[0]


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_float(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.numpy.floating)


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    with jax.ensure_compile_time_eval():  # so that under jit, concrete values can still be read
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf, dtype) if is_float(leaf) else leaf, tree)


def row_count(rows: Tree) -> int:
    return jax.tree.leaves(rows)[0].shape[0]


def take(tree: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], tree)
