"""`save` and `load`. A file is one .npz of plain arrays and a JSON description, as docs/saving.md specifies."""

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Node, Tree, is_float, is_traced
from jaxkern._fitting.expansion import Expansion
from jaxkern._host.columns import Columns
from jaxkern._host.parameters import Parametrised
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.indexed import Tasks
from jaxkern._kernels.sphere import unit_sphere
from jaxkern._saving import rebuilding
from jaxkern._saving.names import (
    CLASSES,
    NAMES,
    NOT_STORED,
    UNSET,
    migrated,
    with_added_values,
    with_mean_in_kernel,
    with_mean_in_trend,
)
from jaxkern._solvers.problem import Problem

# This rises whenever a stored field is added or removed. `names.migrated` reads the older versions.
FORMAT_VERSION = 6
_HEADER = "jaxkern"  # the archive's member that holds the JSON


class Encoded(NamedTuple):
    """The contents of a file."""

    root: Tree  # the JSON description
    arrays: dict[str, np.ndarray]
    names: list[str]  # the names of the user's functions, classes and containers, which are left out
    version: int = FORMAT_VERSION


def save(path: str | os.PathLike[str], model: object) -> None:
    """Write a file that every later release opens. A failed write leaves `path` as it was.

    Args:
        path: the file to write, as it is: no suffix is added.
        model: a fitted object, a kernel, a loss, or a tuple, list or dict of them with numbers, text and arrays.

    Raises:
        TypeError: for traced values, or an object that cannot be stored.
        FileNotFoundError: if the folder does not exist.

    >>> jk.save("model.npz", jk.fit(jk.Linear(), [1.0], [4.0]))
    >>> jk.load("model.npz")([1.0]).round(3).tolist()
    [2.0]
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The path comes first, as in jk.save(path, model), but got {type(path).__name__}.")
    path, encoded = Path(path).resolve(), encode(model)[0]
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {path.parent} in which to save {path.name}.")
    header = json.dumps({"version": FORMAT_VERSION, "functions": encoded.names, "root": encoded.root})
    members: dict[str, Tree] = {_HEADER: np.frombuffer(header.encode(), np.uint8), **encoded.arrays}
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], functions: object = (), *, mean_only: bool = False) -> Tree:
    """Read what `save` wrote. No code in the file is run.

    Args:
        path: the file.
        functions: your own function or class, or a list of them, if the model used any. A file holds no code, and
            the error names what to pass, in order. An instance may stand for its class.
        mean_only: skip rebuilding the factor that variances need, which takes about as long as a fit.

    Returns:
        What was saved.

    Raises:
        ValueError: for a damaged, foreign or newer file, for missing or changed code of your own, and for a float64
            model while `jax_enable_x64` is off.
    """
    own: list[Tree] = list(cast(list, functions)) if type(functions) in (list, tuple) else [functions]
    own = [one for one in own if one is not unit_sphere]  # a file names it, so it need not be passed
    encoded = _read(Path(path))
    if not encoded.names and '"Readings"' in json.dumps(encoded.root):
        # Operators of values and slopes are stored as numbers. The user need not know that, and may still pass one.
        own = []
    if len(own) != len(encoded.names):
        wanted = f"functions=[{', '.join(encoded.names)}]"
        raise ValueError(
            f"{path} uses code of your own, which a file never holds. Pass it again: jk.load(path, {wanted})."
            if encoded.names
            else f"{path} uses no function of your own, so leave `functions` out."
        )
    return decode(encoded, own, mean_only)


def _read(path: Path) -> Encoded:
    foreign = ValueError(f"{path} was not written by jk.save.")
    with path.open("rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise foreign
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive) if _HEADER in archive else {}
            header: Tree = arrays and json.loads(arrays.pop(_HEADER).tobytes())
            version = header and int(header["version"])
            encoded = version in range(1, FORMAT_VERSION + 1) and Encoded(
                header["root"], arrays, header["functions"], version
            )
        except MemoryError:
            raise
        except Exception as error:  # zipfile, its decompressors and NumPy raise many kinds for a damaged file
            raise ValueError(f"{path} is truncated or damaged. Copy or save it again.") from error
    if version and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxkern reads up to {FORMAT_VERSION}. Upgrade jaxkern."
        )
    if not encoded:
        raise foreign
    return encoded


# Converting between objects and the contents of a file.


def _own_fields(cls: type[Node]) -> dict[str, str]:
    """Returns the stored fields of a user's class, which keep their own names."""
    return {
        field.name: field.name
        for field in dataclasses.fields(cls)
        if field.name not in (*NOT_STORED, "_given_name", "_labels", "_is_unconstrained")
    }


def encode(value: object) -> tuple[Encoded, list[Tree]]:
    """Returns what a file would hold, and the user's functions, classes and containers, which `decode` will need."""
    if is_traced(value):
        raise TypeError("Only concrete values can be saved. Return the model from the traced function first.")
    arrays: dict[str, np.ndarray] = {}
    own: list[Tree] = []
    identities: list[Tree] = []

    def array(value: Tree) -> str:
        value = np.asarray(value)
        # NumPy's files cannot name a type from outside NumPy, such as bfloat16.
        if value.dtype.isbuiltin == 2:
            value = value.astype(np.float32 if is_float(value) else np.int8)
        # Arrays are named by their content, so that rows which are also the centres are stored once.
        name = hashlib.sha256(f"{value.dtype}{value.shape}".encode() + value.tobytes()).hexdigest()[:24]
        arrays[name] = value
        return name

    def user_entry(thing: Tree, identity: Tree, leaves: Tree) -> dict[str, Tree]:
        if identity not in identities:
            identities.append(identity)
            own.append(thing)
        return {"number": identities.index(identity), "leaves": list(map(node, jax.tree.leaves(leaves)))}

    def field(owner: Node, name: str) -> Tree:
        value = getattr(owner, name)
        is_function = owner.__dataclass_fields__[name].metadata.get("static") and callable(value)
        return {"callable": user_entry(value, value, None)["number"]} if is_function else node(value)

    def node(value: Tree) -> Tree:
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
        if kind is UserCode and value.fn is unit_sphere:
            return {"built_in": "unit_sphere"}
        if kind is UserCode and isinstance(value.fn, Columns):
            return {"columns": node(dataclasses.astuple(value.fn))}
        if kind is UserCode:
            return {"function": user_entry(value.fn, value.skeleton, value.fn_arrays)}
        if isinstance(value, Kernel) and value._given_name:
            return {"named": value._given_name, "kernel": node(value._replace(_given_name=None))}
        if isinstance(value, Parametrised) and (value._labels or value._is_unconstrained):
            plain = node(value._replace(_labels=None, _is_unconstrained=False))
            return {"labels": node(value._labels), "unconstrained": value._is_unconstrained, "object": plain}
        if kind in NAMES:
            owner = with_mean_in_kernel(value) if isinstance(value, Problem | Expansion) else value
            fields = {stored: field(owner, name) for stored, name in CLASSES[NAMES[kind]].fields.items()}
            extra = {"rebuild": node(rebuilding.notes(value))} if isinstance(value, Expansion) else {}
            return {"class": NAMES[kind], "fields": fields, **extra}
        if isinstance(value, Parametrised):
            number = user_entry(kind, kind, None)["number"]
            return {"subclass": number, "fields": {name: field(value, name) for name in _own_fields(kind)}}
        if not jax.tree_util.all_leaves([value]):
            return {"container": user_entry(value, jax.tree.structure(value), value)}
        raise TypeError(f"jk.save stores jaxkern's objects, arrays, numbers and text, not {kind.__name__}.")

    root = node(value)
    names = [getattr(thing, "__name__", f"any {type(thing).__name__} of the same structure") for thing in own]
    return Encoded(root, arrays, names), own


def decode(encoded: Encoded, own: list[Tree], mean_only: bool = False) -> Tree:
    """Reverses `encode`, given the user's functions, classes and containers as `own`."""
    arrays = encoded.arrays
    on_device = functools.cache(lambda name: _on_device(arrays[name]))

    def refilled(template: Tree, number: int, leaves: list[Tree]) -> Tree:
        structure: Tree = jax.tree.structure(template)
        if structure.num_leaves != len(leaves):
            raise ValueError(
                f"functions[{number}] holds {structure.num_leaves} arrays, but the one saved held {len(leaves)}. "
                f"Pass {encoded.names[number]}."
            )
        return structure.unflatten(map(node, leaves))

    def assembled(cls: type[Node], values: dict[str, Tree]) -> Tree:
        return cls._assembled(
            **{field.name: (NOT_STORED | UNSET | values)[field.name] for field in dataclasses.fields(cls)}
        )

    def subclass(number: int, fields: dict[str, Tree]) -> Tree:
        cls = own[number] if isinstance(own[number], type) else type(own[number])
        if issubclass(cls, Tasks):
            fields = migrated(encoded.version, "Tasks", fields)
        if not issubclass(cls, Parametrised) or _own_fields(cls).keys() != fields.keys():
            raise ValueError(
                f"functions[{number}] must be the class {encoded.names[number]}, with the fields {list(fields)}, "
                f"but is {own[number]!r}."
            )
        return assembled(cls, {name: node(item) for name, item in fields.items()})

    def node(stored: Tree, as_given: bool = False) -> Tree:
        """`as_given` marks arrays that were never cast: those beside a model, and an unused solver's points."""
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
            case {"built_in": "unit_sphere"}:
                return UserCode.of(unit_sphere)
            case {"columns": dict(fields)}:
                return UserCode.of(Columns(*node(fields)))
            case {"container": {"number": int(number), "leaves": list(leaves)}} if number < len(own):
                return refilled(own[number], number, leaves)
            case {"named": str(name), "kernel": dict(kernel)} if isinstance(found := inner(kernel), Kernel):
                return found._replace(_given_name=name)
            case {"labels": labels, "unconstrained": bool(mark), "object": dict(plain)}:
                return inner(plain)._replace(_labels=node(labels), _is_unconstrained=mark)
            case {"callable": int(number)} if number < len(own):
                return own[number]
            case {"subclass": int(number), "fields": dict(fields)} if number < len(own):
                return subclass(number, fields)
            case {"class": str(name), "fields": dict(fields)} if name in CLASSES:
                (cls, attributes), fields = CLASSES[name], migrated(encoded.version, name, fields)
                if fields.keys() == attributes.keys():
                    uncast = as_given and name == "Nystrom"
                    built = assembled(
                        cls, {attributes[key]: node(item, uncast) for key, item in fields.items()}
                    )
                    built = with_mean_in_trend(built) if isinstance(built, Problem | Expansion) else built
                    built, notes = with_added_values(encoded.version, built), node(stored.get("rebuild"))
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
