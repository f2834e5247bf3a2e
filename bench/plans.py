"""Trials of the settings in `jaxkern._base.platform`, for `bench.gpu`. Each prints its winner after "best: "."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import jaxkern as jk
from bench.data import generated
from bench.measure import disagreement, seconds
from jaxkern._base.platform import ALGORITHMS, chosen_plan, plan

GAMMA = np.linspace(0.06, 0.18, 8, dtype=np.float32)
_MARGIN = 1.03  # a challenger must beat the first candidate by more than the noise


def with_plan(**changes):
    return lambda: chosen_plan(plan()._replace(**changes))


def fastest(title, fn, arguments, candidates, *, expected=None, tolerance=1e-3):
    """The quickest of `candidates`, each a context in which to trace `fn`, that gives the expected answer.

    By default that is the first one's. A candidate that fails is reported, and the rest go on.
    """
    platform = "tpu" if jax.default_backend() == "tpu" else "gpu"
    arguments, programs, times = jax.device_put(arguments), {}, {}

    @contextlib.contextmanager
    def surviving(name):
        try:
            yield
        except Exception as error:
            print(f"{title}, {name}: failed with {error!r:.300}")

    with ThreadPoolExecutor() as pool:  # compiling takes longer than running
        for name, context in candidates.items():
            with surviving(name), jk.target_platform(platform), context():
                programs[name] = pool.submit(jax.jit(fn).lower(*arguments).compile)
    for name, future in programs.items():
        with surviving(name):
            program = future.result()
            answer = jax.device_get(jax.tree.leaves(program(*arguments)))
            taken = min(seconds(lambda program=program: program(*arguments))[0] for _ in range(2))
            expected = expected or answer
            gap = disagreement(answer, expected)
            print(f"{title}, {name}: {taken:.3g} s, off by {gap:.0e}")
            if gap <= tolerance:
                times[name] = taken * (_MARGIN if times else 1)
    return min(times, key=times.get)


def likelihood(gamma, X, y):
    return jax.value_and_grad(lambda gamma: jk.log_marginal_likelihood(jk.RBF(gamma), X, y, 0.1))(gamma)


def fastest_product(title, n, columns, candidates):
    X, V = generated(n, 8, np.float32)[0], generated(n, columns, np.float32, 1)[0]
    last = np.exp(-(GAMMA * (X[-16:, None].astype(float) - X[None]) ** 2).sum(-1)) @ V

    def product(gamma, X, V):
        return jax.lax.optimization_barrier(jk.matvec(jk.RBF(gamma), X, X, V))[-16:]

    return fastest(
        f"{title}, {columns} columns", product, (GAMMA, X, V), candidates, expected=[last], tolerance=1e-4
    )


def fastest_likelihood(title, n, candidates):
    return fastest(f"{title}, n = {n:,}", likelihood, (GAMMA, *generated(n, 8, np.float32)), candidates)


def whole_or_tiled(sizes):
    limit = sizes["whole"][0] // 2
    for n in sizes["whole"]:
        candidates = {"whole": with_plan(whole_rows=n), "tiled": with_plan(whole_rows=0)}
        if fastest_likelihood("factor", n, candidates) == "tiled":
            break
        limit = n
    print(f"best: whole_rows={limit}")


def factor_tiles(sizes):
    candidates = {tile: with_plan(whole_rows=0, factor_tile=tile) for tile in sizes["tiles"]}
    print(f"best: factor_tile={fastest_likelihood('tiles', sizes['table'][-1], candidates)}")


def product_tiles(sizes):
    n = sizes["product"]
    stored = {
        2**power: with_plan(kernel_entries=2**power, pair_values=2 * 2**power) for power in (25, 22, 27)
    }
    entries = fastest_product("stored entries", n // 2, 16, stored)
    print(f"best: kernel_entries={entries}, pair_values={2 * entries}")
    fused = {2**power: with_plan(fused_entries=2**power) for power in (28, 25, 30)}
    print(f"best: fused_entries={fastest_product('fused entries', n, 1, fused)}")
    limit = 0
    for columns in (1, 2, 4):
        candidates = {"fused": with_plan(fused_columns=columns), "stored": with_plan(fused_columns=0)}
        if fastest_product("XLA", n // 2, columns, candidates) == "stored":
            break
        limit = columns
    print(f"best: fused_columns={limit}")


def mosaic(sizes):
    candidates = {"XLA": contextlib.nullcontext, "Mosaic": jk.fused_products}
    winners = [fastest_product("product", sizes["product"] // 2 + 3, t, candidates) for t in (1, 16, 65)]
    ran = jax.default_backend() == "gpu"  # elsewhere both candidates are XLA's
    print(f"best: mosaic={ran and set(winners) == {'Mosaic'}}")


def algorithms(sizes):
    candidates = {name: lambda name=name: jk.matmul_precision(name) for name in ("highest", *ALGORITHMS)}
    best = fastest_likelihood("products by", sizes["whole"][-1], candidates)
    print(f'fastest accurate products: jk.matmul_precision("{best}")')
