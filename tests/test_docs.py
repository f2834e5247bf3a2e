import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk

ROOT = Path(__file__).parents[1]
MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(jk.__path__, "jaxkern.")]
EXAMPLES = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring(example, float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs = {"jax": jax, "jnp": jnp, "np": np, "jk": jk}
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
            exec(block, namespace)
    assert "model" not in namespace or namespace["model"].info.ok


def test_reference_names_everything_public():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in jk.__all__ if not re.search(rf"`(jk\.)?{name}\b", reference)] == []
