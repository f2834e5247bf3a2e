"""`save` and `load`: one .npz of plain arrays, with a JSON description of how they fit together."""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import cast

import numpy as np

from jaxkern._base.pytree import Tree
from jaxkern._saving.encoding import FORMAT_VERSION, Encoded, decode, encode

_HEADER = "jaxkern"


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
    encoded = _read(Path(path))
    if not encoded.names and '"Readings"' in json.dumps(encoded.root):
        own = []  # operators of values and slopes are stored as numbers, which whoever passes one need not know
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
        except Exception as error:  # damage reaches zipfile, its decompressors and NumPy in many forms
            raise ValueError(f"{path} is truncated or damaged. Copy or save it again.") from error
    if version and version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this jaxkern reads up to {FORMAT_VERSION}. Upgrade jaxkern."
        )
    if not encoded:
        raise foreign
    return encoded
