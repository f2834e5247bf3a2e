"""The package is laid out as docs/architecture.md says, and its public names explain themselves."""

import ast
import graphlib
import inspect
import re
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._base.pytree import Node
from jaxkern._inputs.problem import bind_loss, read_problem
from jaxkern._losses.minimise import log_likelihood, minimise
from jaxkern._saving.names import CLASSES, NAMES, NOT_STORED, UNSET
from jaxkern._solvers.base import Solver

PACKAGE = Path(jk.__file__).parent
TABLE = (Path(__file__).parents[1] / "docs/architecture.md").read_text().partition("## ")[0]
LAYERS = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
CORE = set(re.findall(r"^\| `(\w+)` \| core \|", TABLE, re.MULTILINE))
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


def test_no_modules_import_each_other():
    """Imports inside functions, and those for type checkers, count too."""
    graph = {}
    for file, to in imported("_*/*.py"):
        graph.setdefault(file, set()).add(tuple(to[:2]))
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)  # a cycle raises


def names_in(pattern):
    """Pairs of a file, as its path below the package, and a name or attribute that its code uses."""
    for file in PACKAGE.glob(pattern):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Name | ast.Attribute):
                yield file.relative_to(PACKAGE).as_posix(), getattr(node, "id", None) or node.attr


def subclasses(cls):
    return {name for one in cls.__subclasses__() for name in (one.__name__, *subclasses(one))}


def test_a_loss_names_no_solver_and_a_solver_no_loss():
    assert [pair for pair in names_in("_losses/*.py") if pair[1] in subclasses(Solver)] == []
    assert [pair for pair in names_in("_solvers/*.py") if pair[1] in {"Loss", *subclasses(jk.Loss)}] == []
    for file in PACKAGE.glob("_losses/*.py"):
        assert not re.search(r"(isinstance|type)\((span|solver)\b", file.read_text()), file


def test_the_core_has_no_code_that_asks_whether_it_is_traced():
    questions = {"is_traced", "is_eager", "Tracer", "ensure_compile_time_eval", "eval_context", "device_get"}
    shell = questions | {"progress_bar", "padded_size", "precisely", "warn"}
    assert {"_base", "_kernels", "_linalg", "_solvers", "_losses"} == CORE
    found = {(file, name) for layer in CORE for file, name in names_in(f"{layer}/*.py") if name in shell}
    assert {file for file, _ in found} == {"_base/pytree.py"}  # which defines the question, and prints arrays


@pytest.mark.parametrize("solver", [jk.Cholesky("auto"), jk.CG(), jk.Nystrom(5), jk.StateSpace()], ids=repr)
@pytest.mark.parametrize("loss", [jk.Squared(), jk.Softmax(2), jk.Hinge()], ids=repr)
def test_the_core_runs_without_asking_whether_it_is_traced(solver, loss, monkeypatch):
    x = np.linspace(0.0, 3.0, 12)
    problem = read_problem(jk.Matern() + 1.0, x, x > 1, 0.1, 1 + x, True, mean=lambda x: x[0])
    inputs = problem, bind_loss(loss, problem, solver), solver.bind(problem)

    def refuse(*_):
        raise AssertionError("The core asked whether it is traced.")

    for module in [module for name, module in sys.modules.items() if name.startswith("jaxkern.")]:
        for name in {"is_traced", "is_eager"} & set(vars(module)):
            monkeypatch.setattr(module, name, refuse)

    def core(problem, loss, solver):
        fitted = minimise(problem.masked_differentiably(), loss, solver)
        if fitted.posterior is None:
            return fitted.alpha, problem.valid()
        variances = fitted.posterior.variances(problem.process, problem.X, problem.size)
        return fitted.alpha, variances, log_likelihood(problem.masked(), loss, solver)

    assert len(jax.eval_shape(core, *inputs)[0]) == (5 if isinstance(solver, jk.Nystrom) else 12)


def test_kernels_and_solvers_have_few_methods():
    """A new ability is a function that dispatches on their class, and not another method."""

    def methods(cls):
        return {name for name, value in vars(cls).items() if inspect.isfunction(value) and name[:2] != "__"}

    assert methods(jk.Kernel) - {"on", "named", "part"} == {
        "evaluate",
        "_pair",
        "_embed",
        "_block",
        "_diagonal",
    }
    assert methods(Solver) == {"bind", "solve", "span", "log_likelihood"}


def test_a_class_attribute_of_a_subclass_is_no_field():
    class Own(jk.Loss):
        is_likelihood = True

    assert jax.tree.leaves((Own(), jk.Poisson())) == []


def test_nothing_depends_on_the_name_of_a_module():
    assert [file for file, name in names_in("**/*.py") if name == "__module__"] == []


def test_tests_mirror_the_package_and_import_no_benchmark():
    tests = Path(__file__).parent
    folders = {file.parent.name for file in tests.glob("*/test_*.py")}
    assert folders == {name[1:] for name in RANK if name[0] == "_"}
    pattern = re.compile(r"^\s*(from|import) bench\b", re.MULTILINE)
    assert [file for file in tests.rglob("*.py") if pattern.search(file.read_text())] == []


def test_every_public_class_has_a_stored_name():
    classes = {thing for thing in PUBLIC.values() if isinstance(thing, type) and issubclass(thing, Node)}
    assert classes - set(NAMES) == {jk.Kernel, jk.Stationary, jk.Loss}


@pytest.mark.parametrize("name", CLASSES)
def test_a_stored_class_accounts_for_every_field(name):
    cls, stored = CLASSES[name]
    assert set(cls._field_names) <= {*stored.values(), *NOT_STORED, *UNSET}


@pytest.mark.parametrize("name", PUBLIC)
def test_help_explains_and_types_every_argument(name):
    thing = PUBLIC[name]
    text = inspect.getdoc(thing)
    assert text
    assert name == "FitError" or len(str(inspect.signature(thing))) < 1000  # it shows aliases by their names
    made_by_users = name not in ("FitError", "Model", "KernelPCA")
    for argument in inspect.signature(thing).parameters.values() if made_by_users else ():
        if argument.name[0] != "_":
            assert re.search(rf"^ +(\w+, )*\*?{argument.name}(, \w+)*:", text, re.MULTILINE), argument.name
            assert argument.annotation is not argument.empty, argument.name
            assert not re.fullmatch(r"(typing\.)?Any( \| None)?", str(argument.annotation)), argument.name
