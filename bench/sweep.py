"""Whether a float32 call gives float64's answer, for every loss and solver, on awkward data.

tests/workloads/sweep.py has the cases, and says when one is wrong.
"""

import argparse
import collections
import itertools
import time

import jax
import numpy as np

from tests.workloads.sweep import HAZARDS, LOSSES, outcomes, problems

SOLVERS = ("Cholesky", "CG", "Nystrom")
LAMS = (1.0, 0.1, 1e-2, 1e-4, 1e-6, 1e-8)
_SMALL, _MILD = 1e-2, ("plain", "outlier", "half light", "offset X", "copies")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", nargs="+", default=list(LOSSES), choices=list(LOSSES))
    parser.add_argument("--solvers", nargs="+", default=SOLVERS, choices=SOLVERS)
    parser.add_argument("--lams", nargs="+", default=LAMS, type=float)
    options, totals = parser.parse_args(), collections.Counter()
    jax.config.update("jax_enable_x64", True)
    print(
        "| Loss | Solver | Cases | ok | In float32 | Noisy | Wrong | Worst mean | Variance | Gradient | Seconds |"
    )
    print("|---" * 11 + "|")
    for loss, solver in itertools.product(options.losses, options.solvers):
        began = time.perf_counter()
        cases = list(
            problems(HAZARDS, [lam for lam in options.lams if lam >= _SMALL or loss == "squared"], (1, 2, 3))
        )
        if loss != "squared":  # at a small λ an iteration may take a minute to fail, in either float type
            cases += problems(_MILD, [lam for lam in options.lams if lam < _SMALL], (2,))
        found = list(outcomes(loss, solver, cases))
        ok, wrong = [one for one in found if one.ok], [one for one in found if one.wrong]
        counts = dict(
            cases=len(found),
            ok=len(ok),
            narrow=sum(not one.wide for one in ok),
            noisy=sum(one.noisy for one in ok),
            wrong=len(wrong),
        )
        worst = (f"{error:.2%}" for error in np.max([one[-3:] for one in ok], axis=0))
        cells = loss, solver, *counts.values(), *worst, f"{time.perf_counter() - began:.0f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        for one in wrong:
            print("   ", one, flush=True)
        totals.update(counts)
        jax.clear_caches()
    print(dict(totals))
    raise SystemExit(bool(totals["wrong"]))


if __name__ == "__main__":
    main()
