"""Sparse rows like a text's word counts, 4,000 by 60,000, beside KernelRidge. Each fit has a process of its own."""

import jax
import numpy as np
import scipy.sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize

import jaxkern as jk
from bench.measure import in_fresh_process, resident_bytes, seconds


def documents(n, words, seed=0):
    """Word frequencies follow Zipf's law. Lengths are log-normal about 100, so the longest is some 20 times that."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(n), rng.lognormal(np.log(100), 0.9, n).astype(int) + 1)
    columns = (words ** rng.uniform(size=len(rows))).astype(int)
    X = normalize(scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)), (n, words)).sqrt())
    return X, X @ rng.normal(size=words)


def measure(library, kernel):
    jax.config.update("jax_enable_x64", True)
    X, y = documents(4500, 60_000)

    def run():
        if library == "jaxkern":
            return jk.fit({"linear": jk.Linear(), "rbf": jk.RBF(0.5)}[kernel], X[:4000], y[:4000], 0.1)(
                X[4000:]
            )
        return KernelRidge(0.1, kernel=kernel, gamma=0.5).fit(X[:4000], y[:4000]).predict(X[4000:])

    (first, values), warm = seconds(run), np.median([seconds(run)[0] for _ in range(5)])
    return f"{library}: {first:.1f} s, warm {warm:.2f} s, {resident_bytes() / 1e9:.2f} GB", np.asarray(values)


def main():
    for kernel in ("linear", "rbf"):
        ours, theirs = (in_fresh_process(measure, name, kernel) for name in ("jaxkern", "scikit-learn"))
        print(
            f"{kernel}. {ours[0]}. {theirs[0]}. Apart by {np.abs(ours[1] - theirs[1]).max():.0e}", flush=True
        )


if __name__ == "__main__":
    main()
