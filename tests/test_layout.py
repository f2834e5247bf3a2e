"""The package is laid out as docs/architecture.md says, and its public names explain themselves."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import jaxkern as jk
from jaxkern._base.pytree import Node
from jaxkern._saving.names import NAMES

PACKAGE = Path(jk.__file__).parent
TABLE = (Path(__file__).parents[1] / "docs/architecture.md").read_text().partition("## ")[0]
LAYERS = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
PUBLIC = {name: getattr(jk, name) for name in jk.__all__}


def imported(pattern):
    """Pairs of a file and a module of ours that it imports, each as its path below the package."""
    for file in PACKAGE.glob(pattern):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, *parts in ((prefix + alias.name).split(".") for alias in node.names):
                    assert top != "jax" or "_src" not in parts, f"{file} imports a private part of JAX"
                    if top == "jaxkern":
                        yield file.relative_to(PACKAGE).with_suffix("").parts, parts


def test_the_top_holds_only_layers():
    assert {path.stem for path in PACKAGE.iterdir()} - {"__init__", "__pycache__", "py"} == set(RANK)
    assert all((PACKAGE / name).is_dir() for name in RANK if name[0] == "_")


def test_imports_run_one_way():
    pairs = list(imported("_*/*.py"))
    assert len(pairs) > 100
    assert [(file, to) for file, to in pairs if not to or RANK.get(to[0], len(LAYERS)) > RANK[file[0]]] == []


def test_a_loss_names_no_solver():
    solvers = {"cholesky", "cg", "nystrom", "choice"}
    assert [file for file, to in imported("_losses/*.py") if to[0] == "_solvers" and to[1] in solvers] == []


def test_every_public_class_has_a_stored_name():
    classes = {thing for thing in PUBLIC.values() if isinstance(thing, type) and issubclass(thing, Node)}
    assert classes - set(NAMES) == {jk.Kernel, jk.Stationary, jk.Loss}


@pytest.mark.parametrize("name", PUBLIC)
def test_help_explains_and_types_every_argument(name):
    thing = PUBLIC[name]
    text = inspect.getdoc(thing)
    assert text
    made_by_users = name not in ("FitError", "Model", "KernelPCA")
    for argument in inspect.signature(thing).parameters.values() if made_by_users else ():
        if argument.name[0] != "_":
            assert re.search(rf"^ +(\w+, )*\*?{argument.name}(, \w+)*:", text, re.MULTILINE), argument.name
            assert argument.annotation is not argument.empty, argument.name
            assert not re.fullmatch(r"(typing\.)?Any( \| None)?", str(argument.annotation)), argument.name
