"""The kernel product K v in float32, d = 8, beside KeOps, PyTorch in chunks and plain JAX tilings."""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk
from bench.data import generated
from bench.measure import disagreement, race
from bench.works import on_torch_device, plain_rbf
from tests.workloads.calls import GAMMA, in_cg


def plain_tiling(height, width):
    def product(X, v):
        columns = X.reshape(-1, width, X.shape[1]), v.reshape(-1, width)

        def strip(rows):
            def add(total, column):
                K = plain_rbf(np.float32(np.log(GAMMA)), rows, column[0])
                return total + jnp.matmul(K, column[1], precision="highest"), None

            return lax.scan(add, jnp.zeros(height, X.dtype), columns)[0]

        return lax.map(strip, X.reshape(-1, height, X.shape[1])).ravel()

    return product


def keops(X, v):
    from pykeops.numpy import LazyTensor

    squares = LazyTensor(X[:, None]).sqdist(LazyTensor(X[None]))
    return lambda: (-GAMMA * squares).exp() @ v[:, None]


def chunked_torch(X, v):
    import torch

    X, v = on_torch_device(X, v)
    norms, height = GAMMA * (X**2).sum(1), max(1, (2**28 if X.is_cuda else 2**20) // len(X))

    def strip(rows, row_norms):
        return torch.addmm(-norms[None], rows, X.T, alpha=2 * GAMMA).sub_(row_norms[:, None]).exp_() @ v

    return lambda: torch.cat(list(map(strip, X.split(height), norms.split(height)))).cpu()


def run(n, repeats=3):
    X, v = generated(n, 8, np.float32)
    contenders = {
        "jaxkern, in CG": (in_cg, (X, v)),
        "jaxkern, matvec": (lambda X, v: jk.matvec(jk.RBF(GAMMA), X, X, v), (X, v)),
        "jaxkern, matvec of two sets": (lambda X, Z, v: jk.matvec(jk.RBF(GAMMA), X, Z, v), (X, X.copy(), v)),
    }
    on_cpu = jax.default_backend() == "cpu"
    tilings = (
        [(128, 512), (256, 1024), (512, 512), (1024, 1024), (32, n)] if on_cpu else [(8192, 8192), (1024, n)]
    )
    for height, width in tilings:
        contenders[f"plain JAX, {height} × {width}"] = plain_tiling(min(height, n), min(width, n)), (X, v)
    for name, build in {"KeOps": keops, "PyTorch in chunks": chunked_torch}.items():
        try:
            contenders[name] = build(X, v)
        except ImportError as reason:
            print(f"skipping {name}: {reason}", file=sys.stderr)
    records = race(contenders, repeats)
    first = records["jaxkern, in CG"]
    print("| Product | Seconds | ÷ first | 10⁹ entries a second | Off by |\n" + "|---" * 5 + "|")
    for name, record in records.items():
        taken, gap = record["seconds"], disagreement(record["answer"], first["answer"])
        print(
            f"| {name} | {taken:.3g} | {taken / first['seconds']:.2f} | {n * n / taken / 1e9:.2f} | {gap:.0e} |"
        )
        if gap > 1e-3:
            raise SystemExit("The answers disagree.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32_768, help="a power of two")
    run(parser.parse_args().rows)
