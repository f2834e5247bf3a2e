"""Support vector machines on scikit-learn's data sets as they come, beside SVC. Each has two classes."""

import jax
import numpy as np
from sklearn.svm import SVC

import jaxkern as jk
from bench.measure import seconds
from tests.workloads.classifications import PROBLEMS, problem


def main():
    print("| Warm seconds, and labels that differ | float64 | float32 | SVC |\n" + "|---" * 4 + "|")
    for name, (_, _, options) in PROBLEMS.items():
        (peer_time, peer), cells = seconds(lambda: SVC(**options).fit(*problem(name)[:2])), []  # noqa: B023
        for wide in (True, False):
            with jax.enable_x64(wide):
                X, y, k, lam = problem(name)
                fits = [seconds(lambda: jk.fit(k, X, y, lam, None, True, jk.Hinge())) for _ in range(4)]  # noqa: B023
                differ = np.sum(fits[0][1].predict(X) != peer.predict(X))
                cells.append(f"{np.median([taken for taken, _ in fits[1:]]):.3f}, {differ}")
        print(f"| {name} | {' | '.join(cells)} | {peer_time:.3f} |", flush=True)


if __name__ == "__main__":
    main()
