"""The dense solver beside its peers, on this machine's default device: a table, JSON and a plot over n."""

import argparse
import itertools
import json
import sys
from pathlib import Path

import jax
import numpy as np

from bench.measure import disagreement, product_rate, race
from bench.works import WORKS, Problem

AGREEMENT = {"float32": 1e-2, "float64": 1e-6}


def run(works, sizes, dtypes, only, repeats):
    jax.jit(jax.numpy.linalg.cholesky)(np.eye(2))  # loads the compiler and LAPACK before anything is timed
    for dtype, name in itertools.product(dtypes, works):
        jax.config.update("jax_enable_x64", dtype == "float64")
        work, rate = WORKS[name], product_rate(dtype)
        for n in sizes or work.sizes:
            problem, contenders = Problem.make(n, work.d, dtype), {}
            for who, build in work.contenders.items():
                try:
                    if not only or who in only:
                        contenders[who] = build(problem)
                except (ImportError, NotImplementedError) as reason:
                    print(f"{name}, {dtype}: skipping {who}: {reason}", file=sys.stderr)
            for who, record in race(contenders, repeats).items():
                answer = [part[:256].tolist() for part in record["answer"]]
                case = {"work": name, "dtype": dtype, "n": n, "who": who, "floor": work.operations(n) / rate}
                yield case | record | {"answer": answer}


def cases(records, *fields):
    groups = {}
    for record in records:
        groups.setdefault(tuple(record[field] for field in fields), []).append(record)
    return groups


def print_table(records):
    """Returns whether all answers agree with the first of their case."""
    print("| Work | Type | n | Library | Seconds | ÷ first | Compile | Peak, in Grams | ÷ floor | Off by |")
    print("|---" * 10 + "|")
    agree = True
    for (work, dtype, n), group in cases(records, "work", "dtype", "n").items():
        gram = np.dtype(dtype).itemsize * n * (64 if work.startswith("batch") else n)
        for record in group:
            gap = disagreement(record["answer"], group[0]["answer"])
            agree &= gap <= AGREEMENT[dtype]
            taken, compiled, peak = record["seconds"], record["compile"], record["bytes"]
            cells = [work, dtype, n, record["who"], f"{taken:.3g}", f"{taken / group[0]['seconds']:.2f}"]
            cells += [f"{compiled:.2f}" if compiled else "", f"{peak / gram:.2f}" if peak else ""]
            print("|", " | ".join(map(str, cells)), f"| {taken / record['floor']:.1f} | {gap:.0e} |")
    return agree


def save_plot(records, path):
    import matplotlib.pyplot as plt

    panels = {
        key: group for key, group in cases(records, "work", "dtype").items() if len(cases(group, "n")) > 1
    }
    panels = panels or cases(records, "work", "dtype")
    figure, axes = plt.subplots(
        1, len(panels), figsize=(4 * len(panels), 4), squeeze=False, layout="constrained"
    )
    colours = {who: f"C{index}" for index, (who,) in enumerate(cases(records, "who"))}
    for ax, (title, group) in zip(axes[0], panels.items(), strict=True):
        for (who,), line in cases(group, "who").items():
            ax.loglog(
                [r["n"] for r in line], [r["seconds"] for r in line], "o-", color=colours[who], label=who
            )
        floors = dict(sorted((r["n"], r["floor"]) for r in group))
        ax.loglog(list(floors), list(floors.values()), "k:", label="floor")
        ax.set(title=", ".join(title), xlabel="n", ylabel="seconds")
        ax.set_xticks(list(floors), list(floors))
        ax.set_xticks([], minor=True)
        ax.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", default=list(WORKS), choices=list(WORKS))
    parser.add_argument("--sizes", nargs="+", type=int, help="in place of each work's own")
    parser.add_argument("--dtypes", nargs="+", default=list(AGREEMENT), choices=list(AGREEMENT))
    parser.add_argument("--only", nargs="+", help="libraries to run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("out/dense"), help="for the .json and the .png")
    parser.add_argument("--no-plot", action="store_true")
    options = parser.parse_args()
    records = []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report = {"device": jax.devices()[0].device_kind, "jax": jax.__version__, "records": records}
    for record in run(options.works, options.sizes, options.dtypes, options.only, options.repeats):
        records.append(record)
        # Written as it grows, since a peer that exhausts memory ends the process.
        options.out.with_suffix(".json").write_text(json.dumps(report))
    agree = print_table(records)
    if not options.no_plot:
        save_plot(records, options.out.with_suffix(".png"))
    if not agree:
        raise SystemExit("The answers disagree.")


if __name__ == "__main__":
    main()
