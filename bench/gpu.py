"""Checks an accelerator in under 8 minutes, with no outside data. `--small` is the same at a size for a CPU.

Each contender runs in its own process, so that none keeps the device's memory from another, and one that runs
out of memory or time is reported while the rest go on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk
from bench import dense, product
from bench.data import generated
from bench.measure import disagreement, race, seconds

SIZES = {
    "full": dict(
        check=6000, table=(8192, 32_768), solve=50_000, batch=(64, 512, 4096), product=2**18, cg=10**6
    ),
    "small": dict(check=200, table=(256,), solve=1500, batch=(32,), product=512, cg=2000),
}
BUDGET = 460  # seconds


def precision(sizes):
    def outputs(X, y, gamma, solver):
        def scalars(gamma, X):
            model = jk.fit(jk.RBF(gamma), X, y, 0.1, solver=solver)
            return jnp.sum(model(X[:64] + 0.1) ** 2) + model.variance(X[:4] + 0.1).sum()

        found = jax.value_and_grad(scalars, (0, 1))(gamma, X)
        if isinstance(solver, jk.Cholesky):
            found += jax.value_and_grad(lambda gamma: jk.log_marginal_likelihood(jk.RBF(gamma), X, y, 0.1))(
                gamma
            )
        return jax.tree.leaves(found)

    jax.config.update("jax_enable_x64", True)
    inputs = *generated(sizes["check"], 8, np.float64), np.full(8, 0.125)
    expected = jax.jit(outputs)(*inputs, jk.Cholesky())
    for solver in (jk.Cholesky(), jk.CG()):
        found = jax.jit(outputs)(*(part.astype(np.float32) for part in inputs), solver)
        gap = disagreement(found, expected[: len(found)])
        print(f"{type(solver).__name__}: float32 values and gradients are off float64's by {gap:.1e}")
        assert gap < 1e-2


def large_solve(sizes):
    X, y = generated(sizes["solve"], 8, np.float32)
    taken, model = seconds(lambda: jk.fit(jk.RBF(0.125), X, y, 0.1, solver=jk.Cholesky()))
    last = np.exp(-0.125 * ((X[-32:, None].astype(float) - X[None]) ** 2).sum(-1))
    gap = disagreement([last @ np.asarray(model.alpha) + 0.1 * np.asarray(model.alpha)[-32:]], [y[-32:]])
    print(f"n = {len(X):,}: {taken:.1f} s with compile; NumPy finds the last rows' residual to be {gap:.1e}")
    assert gap < 1e-2


def batches(sizes):
    def alpha(task):
        return jk.fit(jk.RBF(0.125), *task, 0.1).alpha

    for n in sizes["batch"]:
        count = max(sizes["batch"]) * 8 // n
        X, y = generated(count * n, 8, np.float32)
        tasks = ((X.reshape(count, n, 8), y.reshape(count, n)),)
        found = race(
            {"vmap": (jax.vmap(alpha), tasks), "lax.map": (lambda tasks: lax.map(alpha, tasks), tasks)}, 3
        )
        print(f"{count} fits of n = {n}:", *(f"{name} {one['seconds']:.3g} s" for name, one in found.items()))
        assert disagreement(found["vmap"]["answer"], found["lax.map"]["answer"]) < 1e-2


def products(sizes):
    product.run(sizes["product"])


def cg_step(sizes):
    X, y = generated(sizes["cg"], 8, np.float32)
    step = race({"step": (product.in_cg, (X, y))}, 1)["step"]["seconds"]
    few = (
        jax.jit(lambda X, y: jk.fit(jk.RBF(0.125), X, y, solver=jk.CG(1e-9, 2, rank=256)).info)
        .lower(X, y)
        .compile()
    )
    taken, info = seconds(lambda: few(X, y))
    print(
        f"n = {len(X):,}: a step's product {step:.3g} s; preconditioner, {info.steps} steps and check {taken:.3g} s"
    )


CHECKS = {check.__name__: check for check in (precision, large_solve, batches, products, cg_step)}


def run_module(deadline, *arguments, **options):
    """Whether it succeeded."""
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
    }
    try:
        return not subprocess.run(
            command, env=environment, timeout=deadline - time.monotonic(), **options
        ).returncode
    except subprocess.TimeoutExpired:
        print(f"out of time: {command[2:]}")
        return False


def table(deadline, sizes, out):
    """Whether ours ran, and all answers agree. float32 first, and our own first, in case time runs out."""
    records, ran = [], True
    others = ["likelihood-d128", "likelihood-function", "fit-gradient"]
    batch = ["--works", "batch-of-64s", "--sizes", 2 * sizes["table"][0]]
    runs = [
        ("float32", ["likelihood", "fit"], sizes["table"], who)
        for who in ("jaxkern", "GPyTorch", "CuPy", "plain JAX")
    ]
    runs += [("float64", *run[1:]) for run in runs] + [
        ("float32", others, sizes["table"], "jaxkern,plain JAX")
    ]
    commands = [
        ["--dtypes", dtype, "--works", *works, "--sizes", *ns, "--only", *who.split(",")]
        for dtype, works, ns, who in runs
    ]
    for number, options in enumerate([*commands, [*batch, "--dtypes", "float32"]]):
        part = out / f"dense{number}.json"
        part.unlink(missing_ok=True)
        common = "--repeats", 3, "--no-plot", "--out", part
        ran &= run_module(deadline, "bench.dense", *options, *common, stdout=subprocess.DEVNULL) or number > 0
        records += json.loads(part.read_text())["records"] if part.exists() else []
    (out / "dense.json").write_text(json.dumps(records))
    return dense.print_table(records) and ran


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--check", choices=list(CHECKS), help="run only this one")
    parser.add_argument("--out", type=Path, default=Path("out/gpu"))
    options = parser.parse_args()
    sizes, deadline = SIZES["small" if options.small else "full"], time.monotonic() + BUDGET
    if options.check:
        print(f"\n{options.check}, on {jax.devices()[0].device_kind} with JAX {jax.__version__}")
        if jax.default_backend() == "cpu" and not options.small:
            raise SystemExit("JAX sees no accelerator. Install the cuda or tpu extra, or pass --small.")
        return CHECKS[options.check](sizes)
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in CHECKS:
        if not run_module(deadline, "bench.gpu", "--check", name, *["--small"] * options.small):
            failed.append(name)
    if len(failed) == len(CHECKS) or not table(deadline, sizes, options.out) or failed:
        raise SystemExit(f"Failed: {', '.join(failed) or 'the table'}.")


if __name__ == "__main__":
    main()
