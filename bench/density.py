"""`log_prob` of a Parzen estimate beside its peers: 16,384 points, 4,096 queries, d = 8, Scott's bandwidth."""

import jax
import numpy as np
import scipy.stats
from sklearn.neighbors import KernelDensity

import jaxkern as jk
from bench.data import generated
from bench.measure import disagreement, race


def compare(dtype):
    X, Z = generated(16_384, 8, dtype)[0], generated(4096, 8, dtype, seed=1)[0]
    scipys = scipy.stats.gaussian_kde(X.T)
    # scikit-learn has only round windows, so it gets whitened points.
    whiten = np.linalg.inv(np.linalg.cholesky(scipys.covariance)).T
    tree, log_determinant = KernelDensity().fit(X @ whiten), np.linalg.slogdet(whiten)[1]
    contenders = {
        "jaxkern": (lambda X, Z: jk.parzen(X).log_prob(Z), (X, Z)),
        "SciPy": lambda: scipys.logpdf(Z.T),
        "scikit-learn": lambda: tree.score_samples(Z @ whiten) + log_determinant,
        "jax.scipy": (lambda X, Z: jax.scipy.stats.gaussian_kde(X.T).logpdf(Z.T), (X, Z)),
    }
    records = race(contenders, 3)
    for name, record in records.items():
        taken, gap = record["seconds"], disagreement(record["answer"], records["SciPy"]["answer"])
        ratio, megabytes = taken / records["jaxkern"]["seconds"], (record["bytes"] or np.nan) / 1e6
        print(f"| {dtype} | {name} | {taken:.3g} | {ratio:.1f} | {megabytes:.0f} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    print("| Type | Library | Seconds | ÷ ours | Peak MB | Off SciPy by |\n" + "|---" * 6 + "|")
    for dtype in ("float64", "float32"):
        with jax.enable_x64(dtype == "float64"):
            compare(dtype)
