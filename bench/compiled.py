"""Every main call, compiled for an H100 in float32: its memory, and how often the host waits for the card."""

import argparse
import functools
import itertools
import math
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from tests.workloads import h100
from tests.workloads.calls import (
    convolutional,
    gradient,
    in_cg,
    likelihood,
    mmd,
    ntk,
    predictions,
    product,
    shapes,
)

SOLVERS = {"Cholesky": (jk.Cholesky(), 4096), "CG": (jk.CG(), 10**5), "Nystrom": (jk.Nystrom(2000), 10**6)}
LOSSES = {"squared": jk.Squared(), "logistic": jk.Logistic(), "softmax": jk.Softmax(10), "hinge": jk.Hinge()}


def variances(solver):
    return lambda gamma, X, y: jk.fit(jk.RBF(gamma), X, y, 0.1, solver=solver).variance(X[:1024]).sum()


def of_slopes(solver):
    def run(gamma, X, y):
        slopes = jk.at(X, lambda f, x: jax.grad(f)(x))
        return jk.fit(jk.RBF(gamma), slopes, y[:, None] * X, 0.1, solver=solver)(X[:1024]).sum()

    return run


def draws(gamma, X, y):
    return jk.fit(jk.RBF(gamma), X[:4096], y[:4096], 0.1).sample_functions(jax.random.key(0), 16)(X).sum()


def observations(loss):
    def run(gamma, X, y):
        model = jk.fit(jk.RBF(gamma), X, y, 0.1, loss=loss)
        return model.log_prob(X[:1024], y[:1024]).sum() + model.interval(X[:1024])[1].sum()

    return run


def on_a_grid(gamma, X, y):
    """The cells must be known while tracing, so only the shape of `X` is used."""
    side = math.isqrt(len(X))
    return jk.log_marginal_likelihood(
        jk.RBF(gamma), np.argwhere(np.ones((side, side))) / side, y, 0.1, solver=jk.Grid()
    )


def spectral(gamma):
    return jk.SpectralMixture(4, gamma=gamma[:4])


def tangent(gamma):
    """Of a million parameters."""
    layers = [gamma[0] * jnp.ones(shape) for shape in [(len(gamma), 1000), (1000, 1000), (1000, 1)]]
    return jk.tangent_kernel(lambda ws, x: functools.reduce(lambda h, w: jnp.tanh(h @ w), ws, x), layers)


def hsic(gamma, X, y):
    return jk.hsic(jk.RBF(gamma), jk.RBF(), X, y)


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
        ("fit, widened", predictions(lam=1e-6), shapes(4096)),
        ("fit, λ traced", lambda gamma, X, y: predictions(lam=gamma[0])(gamma, X, y), shapes(4096)),
        (
            "likelihood, λ traced",
            lambda gamma, X, y: jk.log_marginal_likelihood(jk.RBF(gamma), X, y, gamma[0]),
            shapes(4096),
        ),
        ("256 vmapped fits", jax.vmap(predictions(), (None, 0, 0)), ((8,), (256, 64, 8), (256, 64))),
        ("matvec, 64 γs", product, shapes(16_384, 64)),
        ("matvec, large", product, shapes(10**6)),
        ("fit, 50,000 centres", predictions(solver=jk.Nystrom(50_000)), shapes(10**8, 9)),
        (
            "fit, 50,000 centres, logistic",
            predictions(solver=jk.Nystrom(50_000), loss=jk.Logistic()),
            shapes(10**8, 9),
        ),
        ("fit, StateSpace", predictions(jk.Matern, solver=jk.StateSpace()), shapes(10**6, 1)),
        ("likelihood, StateSpace", likelihood(jk.Matern, solver=jk.StateSpace()), shapes(10**6, 1)),
        ("fit, Vecchia", predictions(jk.Matern, solver=jk.Vecchia()), shapes(10**7, 2)),
        ("likelihood, Vecchia", likelihood(jk.Matern, solver=jk.Vecchia()), shapes(10**7, 2)),
        ("likelihood, Grid", on_a_grid, shapes(10**6, 2)),
        ("intervals, squared", observations(jk.Squared()), shapes(4096)),
        ("intervals, Student", observations(jk.StudentT()), shapes(4096)),
        ("slopes, Cholesky", of_slopes(jk.Cholesky()), shapes(512)),
        ("slopes, CG", of_slopes(jk.CG()), shapes(12_500)),
        ("16 draws", draws, shapes(10**6)),
        ("NTK", predictions(ntk), shapes(4096, 784)),
        ("ConvNTK", predictions(convolutional), shapes(4096, 64)),
        ("SpectralMixture", likelihood(spectral), shapes(4096)),
        ("tangent kernel, CG", predictions(tangent, solver=jk.CG()), shapes(10**4)),
        ("mmd", mmd, shapes(10**5, 16)),
        ("hsic", hsic, shapes(10**5, 16)),
    ]
    for name, fn, sizes in both:
        yield name, fn, sizes
        yield f"{name}, gradient", gradient(fn), sizes
    yield "CG's product", lambda gamma, X, v: in_cg(X, v), shapes(10**6, 32)
    yield "two-sample test", lambda gamma, X, y: jk.two_sample_test(X, 2 * X).p_value, shapes(10**4)
    yield "independence test", lambda gamma, X, y: jk.independence_test(X, y).p_value, shapes(4096)
    yield "tune", lambda gamma, X, y: jk.tune(jk.Matern(gamma), X, y)[0].alpha, shapes(2000)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="compile only the calls whose names hold one of these")
    parser.add_argument("--narrow", action="store_true", help="compile in allow_float64(False)")
    options = parser.parse_args()
    with jk.allow_float64(not options.narrow):
        report(options.words or [""])


def report(words):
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
