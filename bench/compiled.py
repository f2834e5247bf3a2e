"""Every main call, compiled for an H100 in float32: its memory, and how often the host waits for the card."""

import argparse
import itertools
import time

import jax

import jaxkern as jk
from bench import h100
from bench.product import in_cg

SOLVERS = {"Cholesky": (jk.Cholesky(), 4096), "CG": (jk.CG(), 10**5), "Nystrom": (jk.Nystrom(2000), 10**6)}
LOSSES = {"squared": jk.Squared(), "logistic": jk.Logistic(), "softmax": jk.Softmax(10), "hinge": jk.Hinge()}


def predictions(make=jk.RBF, **options):
    return lambda gamma, X, y: jk.fit(make(gamma), X, y, 0.1, **options)(X[:1024]).sum()


def likelihood(make=jk.RBF, **options):
    return lambda gamma, X, y: jk.log_marginal_likelihood(make(gamma), X, y, 0.1, **options)


def variances(solver):
    return lambda gamma, X, y: jk.fit(jk.RBF(gamma), X, y, 0.1, solver=solver).variance(X[:1024]).sum()


def product(gamma, X, V):
    return jk.matvec(jk.RBF(gamma), X, X, V)


def gradient(fn):
    """With the value, in γ and X."""
    return jax.value_and_grad(lambda *inputs: (fn(*inputs) ** 2).sum(), (0, 1))


def shapes(n, d=8, *columns):
    return (d,), (n, d), (n, *columns)


def calls():
    """(name, function, shapes)."""
    both = []
    for (name, (solver, n)), (family, loss) in itertools.product(SOLVERS.items(), LOSSES.items()):
        both.append((f"fit, {name}, {family}", predictions(solver=solver, loss=loss), shapes(n)))
    for name, (solver, n) in SOLVERS.items():
        both.append((f"likelihood, {name}", likelihood(solver=solver), shapes(n)))
        both.append((f"variance, {name}", variances(solver), shapes(n)))
    both += [
        ("likelihood, Cholesky, logistic", likelihood(loss=jk.Logistic()), shapes(4096)),
        ("likelihood, Cholesky, softmax", likelihood(loss=jk.Softmax(10)), shapes(4096)),
        ("likelihood, 64 γs", likelihood(), shapes(4096, 64)),
        ("likelihood, large", likelihood(), shapes(131_072)),
        ("fit, large", predictions(), shapes(32_768)),
        ("256 vmapped fits", jax.vmap(predictions(), (None, 0, 0)), ((8,), (256, 64, 8), (256, 64))),
        ("matvec, 64 γs", product, shapes(16_384, 64)),
        ("matvec, large", product, shapes(10**6)),
    ]
    for name, fn, sizes in both:
        yield name, fn, sizes
        yield f"{name}, gradient", gradient(fn), sizes
    yield "CG's product", lambda gamma, X, v: in_cg(X, v), shapes(10**6, 32)
    yield "tune", lambda gamma, X, y: jk.tune(jk.Matern(gamma), X, y)[0].alpha, shapes(2000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="compile only the calls whose names hold one of these")
    words = parser.parse_args().words or [""]
    if not h100.can_count():
        raise SystemExit("This needs NVIDIA's compiler, though no card: pip install '.[h100]'")
    print(f"Compiled for an H100 with JAX {jax.__version__}. Nothing was run.")
    print("| Call | X | Temporaries, MiB | Waits | Seconds to compile |\n" + "|---" * 5 + "|")
    for name, fn, sizes in calls():
        if any(word in name for word in words):
            began = time.perf_counter()
            found = h100.compile_for_h100(fn, *sizes)
            cells = name, sizes[1], f"{found.temporary_bytes / 2**20:,.0f}", found.waits
            print("|", " | ".join(map(str, cells)), f"| {time.perf_counter() - began:.0f} |", flush=True)
    if any(word in "instructions" for word in words):
        print("\n| Fused RBF product | Columns | Instructions a pair |\n" + "|---" * 3 + "|")
        for d, columns in itertools.product((3, 8), (1, 16)):
            print(
                f"| d = {d} | {columns} | {h100.instructions_a_pair(product, *shapes(16_384, d, columns)):.1f} |"
            )


if __name__ == "__main__":
    main()
