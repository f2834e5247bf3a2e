import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import sys, jax, optax
before = dict(jax.config.values)
import jaxkern as jk
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"sklearn", "matplotlib", "equinox", "flax"} & set(sys.modules)
print(jk.__file__, jk.fit(jk.Linear(), [1.0], [4.0])([1.0]).round(3))
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("form", ["wheel", "git"])
@pytest.mark.slow
def test_installs_and_runs_outside_the_checkout(form, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jaxkern", source / "jaxkern", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = sys.executable, "-m", "pip", "-q"
    if form == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Source"]):
            run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, package)
    printed = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert printed.strip() == f"{site / 'jaxkern/__init__.py'} [2.]"
    assert (site / "jaxkern/py.typed").exists()
