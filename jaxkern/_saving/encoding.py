"""Turns objects into JSON and arrays, and back. docs/saving.md describes the format.

A class is stored by name, with its fields. Renaming either changes the format, and needs a migration.
"""

import dataclasses
import functools
import hashlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._density.parzen import Parzen, Smoother
from jaxkern._diagnosis import Diagnosis
from jaxkern._expansion import Expansion
from jaxkern._info import Info
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.user_code import UserCode
from jaxkern._linalg.devices import Devices
from jaxkern._losses.base import Loss
from jaxkern._path import LambdaPath
from jaxkern._problem import Problem
from jaxkern._pytree import is_float, is_traced
from jaxkern._saving import rebuilding
from jaxkern._solvers.base import Solver
from jaxkern._tuning.tune import Trace

_FAMILIES = (Kernel, Loss, Solver, Expansion, Problem, Info, Parzen, Smoother, LambdaPath, Trace, Diagnosis)
# These belong to one machine or one run. A loaded object gets the values here.
_NOT_STORED = {"_devices": Devices(), "_start": None, "_posterior": None}
# Fields that files of earlier versions lack.
_ADDED = {"Problem": {"target_labels": None}, "Nystrom": {"labels": None}}


class Encoded(NamedTuple):
    root: Any  # JSON
    arrays: Any  # NumPy's, by name
    names: list[str]  # of the user's functions and containers, which are left out


def _classes(families: Any = _FAMILIES) -> dict[str, type]:
    ours = [cls for cls in families if cls.__module__.startswith("jaxkern.")]
    return {cls.__name__: cls for cls in ours} | {
        name: child for cls in ours for name, child in _classes(cls.__subclasses__()).items()
    }


def _stored_fields(cls: Any) -> dict[str, str]:
    return {
        field.name.lstrip("_"): field.name
        for field in dataclasses.fields(cls)
        if field.name not in _NOT_STORED
    }


def encode(value: Any) -> tuple[Encoded, list[Any]]:
    """Also returns the user's own things, which `decode` will need."""
    if is_traced(value):
        raise TypeError("Only concrete values can be saved. Return the model from the traced function first.")
    arrays: dict[str, np.ndarray] = {}
    classes, own = _classes(), []
    identities: list[Any] = []

    def array(value: Any) -> str:
        value = np.asarray(value)
        if value.dtype.type.__module__ == "ml_dtypes":  # such as bfloat16, which NumPy's files cannot name
            value = value.astype(np.float32 if is_float(value) else np.int8)
        # Named by content, so that rows which are also the centres are stored once.
        name = hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()[:24]
        arrays[name] = value
        return name

    def users(thing: Any, identity: Any, leaves: Any) -> dict[str, Any]:
        if identity not in identities:
            identities.append(identity)
            own.append(thing)
        return {"number": identities.index(identity), "leaves": list(map(node, jax.tree.leaves(leaves)))}

    def node(value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if isinstance(value, np.generic) and value.dtype.kind in "biufU" and value.dtype != np.longdouble:
            return value.item()
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return {"key": array(jax.random.key_data(value)), "impl": str(jax.random.key_impl(value))}
        if isinstance(value, jax.Array) or (kind is np.ndarray and _jax_holds(value.dtype)):
            return {"array": array(value)}
        if isinstance(value, np.ndarray) and not (value.dtype.hasobject or np.ma.isMaskedArray(value)):
            return {"numpy": array(value)}
        if kind in (tuple, list):
            return {kind.__name__: list(map(node, value))}
        if kind is dict:
            return {"dict": [[node(key), node(item)] for key, item in value.items()]}
        if kind is UserCode:
            return {"function": users(value.fn, value.skeleton, value.fn_arrays)}
        if classes.get(kind.__name__) is kind:
            fields = {name: node(getattr(value, field)) for name, field in _stored_fields(kind).items()}
            extra = {"rebuild": node(rebuilding.notes(value))} if isinstance(value, Expansion) else {}
            return {"class": kind.__name__, "fields": fields, **extra}
        if not jax.tree_util.all_leaves([value]):
            return {"container": users(value, jax.tree.structure(value), value)}
        raise TypeError(f"jk.save stores jaxkern's objects, arrays, numbers and text, not {kind.__name__}.")

    root = node(value)
    names = [getattr(thing, "__name__", f"any {type(thing).__name__} of the same structure") for thing in own]
    return Encoded(root, arrays, names), own


def decode(encoded: Encoded, own: list[Any], mean_only: bool = False) -> Any:
    classes = _classes()
    arrays = encoded.arrays
    on_device = functools.cache(lambda name: _on_device(arrays[name]))

    def refilled(template: Any, number: int, leaves: list[Any]) -> Any:
        structure: Any = jax.tree.structure(template)
        if structure.num_leaves != len(leaves):
            raise ValueError(
                f"functions[{number}] holds {structure.num_leaves} arrays, but the one saved held {len(leaves)}. "
                f"Pass {encoded.names[number]}."
            )
        return structure.unflatten(map(node, leaves))

    def node(stored: Any, as_given: bool = False) -> Any:
        """`as_given` is for what was never cast: things beside a model, and an unused solver's points."""
        inner = functools.partial(node, as_given=as_given)
        match stored:
            case None | bool() | int() | float() | str():
                return stored
            case {"array": str(name)} if name in arrays and as_given and not _jax_holds(arrays[name].dtype):
                return arrays[name].copy()
            case {"array": str(name)} if name in arrays:
                return on_device(name)
            case {"numpy": str(name)} if name in arrays:
                return arrays[name].copy()
            case {"key": str(name), "impl": str(impl)} if name in arrays:
                return jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=impl)
            case {"tuple": list(items)}:
                return tuple(map(inner, items))
            case {"list": list(items)}:
                return list(map(inner, items))
            case {"dict": list(pairs)}:
                return {node(key): inner(item) for key, item in pairs}
            case {"function": {"number": int(number), "leaves": list(leaves)}} if number < len(own):
                code = UserCode.of(own[number])
                return code._replace(fn_arrays=refilled(code.fn_arrays, number, leaves))
            case {"container": {"number": int(number), "leaves": list(leaves)}} if number < len(own):
                return refilled(own[number], number, leaves)
            case {"class": str(name), "fields": dict(fields)} if name in classes:
                cls: Any = classes[name]
                wanted, fields = _stored_fields(cls), _ADDED.get(name, {}) | fields
                if fields.keys() == wanted.keys():
                    values = _NOT_STORED | {
                        wanted[key]: node(item, as_given and name == "Nystrom")
                        for key, item in fields.items()
                    }
                    built = object.__new__(cls)
                    built._set(**{field.name: values[field.name] for field in dataclasses.fields(cls)})
                    notes = node(stored.get("rebuild"))
                    return rebuilding.rebuilt(built, notes, mean_only) if notes else built
        raise ValueError(f"The file is damaged: this jaxkern cannot read its entry {str(stored)[:80]}.")

    return node(encoded.root, as_given=True)


def _jax_holds(dtype: np.dtype) -> bool:
    common = dtype.isnative and dtype.kind in "biufc" and dtype not in (np.longdouble, np.clongdouble)
    return common and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _on_device(array: np.ndarray) -> jax.Array:
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrowed.dtype != array.dtype and (array.dtype.kind == "f" or (narrowed != array).any()):
        raise ValueError(
            f"The file holds {array.dtype} values, which JAX would cut to {narrowed.dtype}. "
            'Call jax.config.update("jax_enable_x64", True) before loading it.'
        )
    return jnp.asarray(narrowed)
