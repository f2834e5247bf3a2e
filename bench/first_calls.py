"""Small problems called eagerly, in float32: each contender's time in a new process, compiling included."""

import argparse
import time

import jax
import numpy as np

import jaxkern as jk
from bench.data import generated
from bench.measure import in_fresh_process

GAMMA, LAM = 0.2, 0.1
ROWS, TARGETS = generated(300, 5, np.float32)
QUERIES = ROWS[-50:]


def our_posterior():
    def run(n):
        model = jk.fit(jk.RBF(GAMMA), ROWS[:n], TARGETS[:n], LAM)
        return model(QUERIES), model.variance(QUERIES)

    return run


def tinygp_posterior():
    from tinygp import GaussianProcess, kernels

    @jax.jit
    def posterior(X, y, Z):
        k = kernels.ExpSquared((2 * GAMMA) ** -0.5)
        process = GaussianProcess(k, X, diag=LAM).condition(y, Z, diag=0.0).gp
        return process.loc, process.variance

    return lambda n: posterior(ROWS[:n], TARGETS[:n], QUERIES)


def sklearn_posterior():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    def run(n):
        process = GaussianProcessRegressor(kernels.RBF((2 * GAMMA) ** -0.5), alpha=LAM, optimizer=None)
        mean, spread = process.fit(ROWS[:n], TARGETS[:n]).predict(QUERIES, return_std=True)
        return mean, spread**2

    return run


def our_tuning():
    return lambda n: jk.tune(jk.RBF(), ROWS[:n], TARGETS[:n])[0](QUERIES)


def sklearn_tuning():
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    k = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()
    return lambda n: GaussianProcessRegressor(k, normalize_y=True).fit(ROWS[:n], TARGETS[:n]).predict(QUERIES)


def our_updates():
    models = []

    def run(n):
        new = ROWS[n - 1 : n], TARGETS[n - 1 : n]
        models.append(
            models[-1].update(*new) if models else jk.fit(jk.RBF(GAMMA), ROWS[:n], TARGETS[:n], LAM)
        )
        return models[-1](QUERIES)

    return run


def our_ridge():
    return lambda n: jk.fit(jk.RBF(GAMMA), ROWS[:n], TARGETS[:n], LAM)(QUERIES)


def sklearn_ridge():
    from sklearn.kernel_ridge import KernelRidge

    ridge = lambda: KernelRidge(alpha=LAM, kernel="rbf", gamma=GAMMA)  # noqa: E731
    return lambda n: ridge().fit(ROWS[:n], TARGETS[:n]).predict(QUERIES)


POSTERIORS = {"jaxkern": our_posterior, "tinygp, jitted": tinygp_posterior, "scikit-learn": sklearn_posterior}
TUNERS = {"jaxkern": our_tuning, "scikit-learn": sklearn_tuning}
# The sizes that are not timed, those that are, and the contenders.
WORKS = {
    "first fit": ([], [200], POSTERIORS),
    "first tune": ([], [200], TUNERS),
    "40 sizes": ([], range(20, 60), POSTERIORS),
    "40 updates": ([200], range(201, 241), {"jaxkern": our_updates, "scikit-learn": sklearn_ridge}),
    "10 more tunes": ([200], range(201, 211), TUNERS),
    "1,000 warm fits": ([100] * 10, [100] * 1000, {"jaxkern": our_ridge, "scikit-learn": sklearn_ridge}),
}


def measure(work, who):
    """Seconds, the calls that compiled, and the last answer. Imports and the device's start are not timed."""
    before, sizes, contenders = WORKS[work]
    run, compiling, current = contenders[who](), set(), None
    jax.devices()
    for n in before:
        run(n)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: "backend_compile" in event and compiling.add(current)
    )
    began = time.perf_counter()
    for current in sizes:
        answer = jax.block_until_ready(run(current))
    return time.perf_counter() - began, len(compiling), np.ravel(jax.device_get(answer))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", default=list(WORKS), choices=list(WORKS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print("| Work | Library | Seconds | ÷ first | Calls that compiled | Off by |\n" + "|---" * 6 + "|")
    for work in options.works:
        names = list(WORKS[work][2])
        turns = [[in_fresh_process(measure, work, who) for who in names] for _ in range(options.repeats)]
        times, expected = np.median([[one[0] for one in turn] for turn in turns], axis=0), turns[0][0][2]
        for who, taken, (_, compiles, answer) in zip(names, times, turns[0], strict=True):
            gap = np.linalg.norm(answer - expected) / np.linalg.norm(expected)
            print(
                f"| {work} | {who} | {taken:.3g} | {taken / times[0]:.2f} | {compiles} | {gap:.0e} |",
                flush=True,
            )
            if gap > 0.05:  # the tuners treat the mean differently
                raise SystemExit("The answers disagree.")


if __name__ == "__main__":
    main()
