"""Time, compile time and memory of contenders that take turns, so that a noisy machine treats them alike."""

import functools
import multiprocessing
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from jaxkern._host.placement import total_bytes


def narrow(fn):
    """Keeps a benchmark's float32 calls from working in float64, as its peers' float32 never does."""

    @functools.wraps(fn)
    def run(*arguments, **options):
        with jk.allow_float64(False):
            return fn(*arguments, **options)

    return run


def seconds(run):
    began = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - began, result


def resident_bytes(field="VmHWM"):
    """This process's greatest (VmHWM) or present (VmRSS) resident memory, on Linux."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def in_fresh_process(fn, *arguments):
    """So that its peak memory is its own, and a GPU's memory is all free again afterwards."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *arguments).result()


def _peak_of(run):
    if jax.default_backend() == "gpu":
        torch = sys.modules.get("torch")
        run()
        return torch.cuda.max_memory_allocated() if torch else None
    if sys.platform != "linux":
        return None
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = resident_bytes("VmRSS")
    run()
    return resident_bytes() - before


def prepare(contender):
    """A warm function of nothing, and its record. JAX's memory is XLA's own count: temporaries and results."""
    if callable(contender):
        return contender, {"compile": None, "bytes": _peak_of(contender)}
    fn, arguments = contender[0], jax.device_put(tuple(contender[1]))
    jax.clear_caches()
    taken, program = seconds(lambda: jax.jit(fn).lower(*arguments).compile())
    memory = program.memory_analysis()
    record = {"compile": taken, "bytes": memory.temp_size_in_bytes + memory.output_size_in_bytes}
    if record["bytes"] > (0.5 if jax.default_backend() == "cpu" else 0.7) * total_bytes(arguments):
        return None, record
    jax.block_until_ready(program(*arguments))
    return lambda: program(*arguments), record


def race(contenders, repeats, calls=1):
    """For each name, a record with the median time and the answer. Each turn has so many `calls` in a row."""
    prepared = {name: prepare(contender) for name, contender in contenders.items()}
    for name in [name for name, (run, _) in prepared.items() if run is None]:
        print(f"skipping {name}: it needs {prepared.pop(name)[1]['bytes'] / 1e9:.0f} GB", file=sys.stderr)
    times = {name: [] for name in prepared}
    for _ in range(repeats):
        for name, (run, record) in prepared.items():
            time.sleep(
                0.2 * (jax.default_backend() == "cpu")
            )  # lets the last library's threads stop spinning
            for _ in range(calls):
                taken, answer = seconds(run)
                times[name].append(taken)
            record["answer"] = [np.ravel(np.asarray(part, float)) for part in jax.tree.leaves(answer)]
    return {
        name: record | {"seconds": float(np.median(times[name]))} for name, (_, record) in prepared.items()
    }


def disagreement(answer, expected):
    """The worst relative distance among the parts of two answers."""
    pairs = zip(answer, expected, strict=True)
    return float(np.max([np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b) for a, b in pairs]))


def product_rate(dtype):
    """Operations a second in a large matrix product, at best."""
    n = 2048 if jax.default_backend() == "cpu" else 8192
    A = jnp.ones((n, n), dtype)
    product = jax.jit(lambda A: jnp.matmul(A, A, precision="highest"))
    return 2 * n**3 / min(seconds(lambda: product(A))[0] for _ in range(6))
