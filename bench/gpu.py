"""Checks an accelerator in under 8 minutes, with no outside data. `--small` is the same at a size for a CPU.

Each part runs in its own process and has its own share of the time, so that one which crashes or hangs is
reported while the rest go on. Every line is also written to report.txt as it comes.
"""

import argparse
import contextlib
import io
import json
import os
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk
from bench import dense, plans, product
from bench.data import generated
from bench.measure import disagreement, race, seconds
from jaxkern._linalg.factor import stored_entries
from tests.workloads import h100
from tests.workloads.calls import in_cg

SIZES = {
    "full": dict(
        check=6000,
        table=(8192, 32_768),
        solve=65_000,
        batch=(64, 512, 4096),
        product=2**18,
        cg=10**6,
        whole=(4096, 8192, 16_384),
        tiles=((1024, 8192), (1024, 2048), (8192, 8192)),
    ),
    "small": dict(
        check=200,
        table=(256,),
        solve=1500,
        batch=(32,),
        product=512,
        cg=2000,
        whole=(128,),
        tiles=((128, 128), (64, 64)),
    ),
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


def widened(sizes):
    """A fit with its gradient at a λ that needs float64, beside the same in float64 and an easy one in float32."""

    def with_gradient(lam):
        def error(gamma, X, y, given):
            return jnp.sum(jk.fit(jk.RBF(gamma), X, y, lam or given)(X[:64] + 0.1) ** 2)

        return jax.value_and_grad(error, (0, 1))

    jax.config.update("jax_enable_x64", True)
    narrow = np.float32(0.125), *generated(sizes["check"], 8, np.float32), np.float32(1e-6)
    wide = [part.astype(float) for part in narrow]
    contenders = {
        "float64": (with_gradient(None), wide),
        "widened": (with_gradient(1e-6), narrow),
        "widened, λ traced": (with_gradient(None), narrow),
        "float32 at λ = 1": (with_gradient(1.0), narrow),
    }
    found = race(contenders, 3)
    for name, one in found.items():
        print(
            f"{name}: {one['seconds']:.3g} s, {one['seconds'] / found['float64']['seconds']:.2f} × float64's"
        )
    gap = max(disagreement(found[name]["answer"], found["float64"]["answer"]) for name in list(found)[1:3])
    print(f"Widened values and gradients are off float64's by {gap:.1e}")
    assert gap < 1e-2


def large_solve(sizes):
    X, y = generated(sizes["solve"], 8, np.float32)
    taken, model = seconds(lambda: jk.fit(jk.RBF(0.125), X, y, 0.1, solver=jk.Cholesky()))
    last = np.exp(-0.125 * ((X[-32:, None].astype(float) - X[None]) ** 2).sum(-1))
    gap = disagreement([last @ np.asarray(model.alpha) + 0.1 * np.asarray(model.alpha)[-32:]], [y[-32:]])
    print(
        f"n = {len(X):,}, {stored_entries(len(X)) / 2**31:.2f} × 2³¹ stored entries: {taken:.1f} s with compile"
    )
    print(f"NumPy finds the last rows' residual to be {gap:.1e}")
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


def product_rate(sizes):
    n, d = 2 * sizes["product"], 3
    # A difference, a scaling and a square for each feature, two for the exponential, and one for the sum.
    limit = h100.INSTRUCTIONS_A_SECOND / (3 * d + 3)
    arguments = plans.GAMMA[:d], *generated(n, d, np.float32)
    for name, fused in {"XLA": False, "Mosaic": True}.items():
        with jk.fused_products(fused):
            found = race({name: (lambda gamma, X, v: jk.matvec(jk.RBF(gamma), X, X, v), arguments)}, 3)
        rate = n * n / found[name]["seconds"]
        print(
            f"{name}, d = {d}: {rate:.2e} entries a second, {rate / limit:.1%} of an H100's limit of {limit:.2e}"
        )


def cg_step(sizes):
    X, y = generated(sizes["cg"], 8, np.float32)
    step = race({"step": (in_cg, (X, y))}, 1)["step"]["seconds"]
    few = (
        jax.jit(lambda X, y: jk.fit(jk.RBF(0.125), X, y, solver=jk.CG(1e-9, 2, rank=256)).info)
        .lower(X, y)
        .compile()
    )
    taken, info = seconds(lambda: few(X, y))
    print(
        f"n = {len(X):,}: a step's product {step:.3g} s; preconditioner, {info.steps} steps and check {taken:.3g} s"
    )


# With each one's seconds. Time that a part leaves goes to the next.
PARTS = {
    precision: 40,
    widened: 30,
    product_rate: 20,
    large_solve: 30,
    plans.mosaic: 25,
    plans.product_tiles: 35,
    plans.whole_or_tiled: 40,
    plans.factor_tiles: 40,
    plans.algorithms: 40,
    batches: 25,
    products: 20,
    cg_step: 20,
}
_HEADLINE_SECONDS = 70


class Report:
    def __init__(self, path):
        self.path, self.failed = path, []
        path.write_text("")

    def write(self, text):
        print(text, end="", flush=True)
        with self.path.open("a") as file:
            file.write(text)

    def run(self, name, deadline, *arguments, quiet=False):
        """Runs a module until it ends or the deadline comes."""
        if deadline <= time.monotonic():
            return self.write(f"{name}: no time left\n")
        environment = os.environ | {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95",
            "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "",
        }
        command = [sys.executable, "-u", "-m", *map(str, arguments)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            timer = threading.Timer(deadline - time.monotonic(), process.kill)
            timer.start()
            for line in process.stdout:
                self.write("" if quiet else line)
            status = process.wait()
            timer.cancel()
        if status:
            self.failed.append(name)
            self.write(
                f"{name}: {'out of time' if time.monotonic() >= deadline else f'failed with {status}'}\n"
            )


def dense_table(report, deadline, runs):
    """Runs are (float type, works, sizes, libraries)."""
    records = []
    for dtype, works, sizes, libraries in runs:
        name = "-".join([dtype, *works, *libraries]).replace(" ", "_")
        part = report.path.with_name(f"{name}.json")
        part.unlink(missing_ok=True)
        options = "--dtypes", dtype, "--works", *works, "--sizes", *sizes, "--only", *libraries
        report.run(
            name, deadline, "bench.dense", *options, "--repeats", 3, "--no-plot", "--out", part, quiet=True
        )
        records += json.loads(part.read_text())["records"] if part.exists() else []
    with contextlib.redirect_stdout(io.StringIO()) as table:
        agree = dense.print_table(records)
    report.write(f"\n{table.getvalue()}")
    if not agree:
        report.failed.append("agreement with the peers")


def run_all(report, sizes, flags, stretch):
    began, ns = time.monotonic(), sizes["table"]
    deadline = began + stretch * _HEADLINE_SECONDS
    dense_table(report, deadline, [("float32", ["likelihood"], ns, [who]) for who in ("jaxkern", "GPyTorch")])
    for part, share in PARTS.items():
        deadline += stretch * share
        report.run(part.__name__, deadline, "bench.gpu", "--check", part.__name__, *flags)
    winners = re.findall(r"^best: (.*)", report.path.read_text(), re.MULTILINE)
    report.write(
        f"\nFor PLANS in jaxkern/_base/platform.py, beside its other fields:\n    {', '.join(winners)}\n"
    )
    others = ["likelihood-d128", "likelihood-function", "fit-gradient"]
    runs = [("float32", ["fit"], ns, [who]) for who in ("jaxkern", "CuPy", "plain JAX")]
    runs += [("float64", ["likelihood"], ns, [who]) for who in ("jaxkern", "GPyTorch")]
    runs += [("float32", ["batch-of-64s"], [2 * ns[0]], ["jaxkern", "JAX solve"])]
    dense_table(
        report, began + stretch * BUDGET, [*runs, ("float32", others, ns[:1], ["jaxkern", "plain JAX"])]
    )


def main():
    checks = {part.__name__: part for part in PARTS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--check", choices=list(checks), help="run only this part, with no time limit")
    parser.add_argument("--out", type=Path, default=Path("out/gpu"))
    options = parser.parse_args()
    sizes = SIZES["small" if options.small else "full"]
    if options.check:
        print(f"\n{options.check}, on {jax.devices()[0].device_kind} with JAX {jax.__version__}")
        # The other parts tune and time the float32 routes, at sizes where a fit would widen.
        with jk.allow_float64(options.check in ("precision", "widened")):
            return checks[options.check](sizes)
    # Asked of another process, since this one must hold none of the card's memory.
    backend = subprocess.check_output(
        [sys.executable, "-c", "import jax; print(jax.default_backend())"], text=True
    )
    if backend.strip() == "cpu" and not options.small:
        raise SystemExit("JAX sees no accelerator. Install the cuda, cuda12 or tpu extra, or pass --small.")
    options.out.mkdir(parents=True, exist_ok=True)
    report = Report(options.out / "report.txt")
    run_all(report, sizes, ["--small"] * options.small, stretch=4 if options.small else 1)
    if report.failed:
        raise SystemExit(f"Failed: {', '.join(report.failed)}.")


if __name__ == "__main__":
    main()
