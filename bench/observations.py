"""Fits to slopes, forces and a differential equation, and the cost of CG's variances."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from bench.data import generated
from bench.measure import disagreement, in_fresh_process, narrow, race, resident_bytes, seconds
from tests.workloads.equations import poisson

NAMES = "positions", "forces", "test_positions", "test_forces"


def slope(f, x):
    return jax.grad(f)(x)


def force(f, x):
    return -jax.grad(f)(x)


def inverse_distances(atoms):
    first, second = np.triu_indices(len(atoms), 1)
    return 1 / jnp.linalg.norm(atoms[first] - atoms[second], axis=1)


def ethanol(path, count):
    """Matérn 5/2 of the inverse distances, fitted to forces alone."""
    jax.config.update("jax_enable_x64", True)
    data, k = np.load(path), jk.Matern(lengthscale=10.0, nu=2.5).on(inverse_distances)
    shapes, forces, tests, truth = (data[name][:count].astype(float) for name in NAMES)
    taken, model = seconds(lambda: jk.fit(k, jk.at(shapes, force), forces, 1e-10))
    error = 1000 * np.abs(model(jk.at(tests, force)) - truth).mean()
    return f"ethanol, {forces.size:,} rows: {error:.1f} meV/Å, {taken:.0f} s, {resident_bytes() / 1e9:.1f} GB"


@narrow
def beside_gpytorch(n=400, d=10):
    import gpytorch
    import torch

    X = generated(n, d, float)[0]
    Y = np.column_stack(
        [np.sin(X.sum(axis=1) / 3), np.cos(X.sum(axis=1, keepdims=True) / 3) / 3 * np.ones(d)]
    )

    def ours(X, Y):
        both = jk.at(X, lambda f, x: jnp.append(f(x), slope(f, x)))
        return jk.fit(jk.RBF(lengthscale=2.0), both, Y, 0.01).alpha

    def theirs(X, Y):
        k = gpytorch.kernels.RBFKernelGrad().to(X.dtype)
        k.lengthscale = 2.0
        with torch.no_grad(), gpytorch.settings.max_cholesky_size(10**6):
            return k(X).evaluate_kernel().add_jitter(0.01).solve(Y.reshape(-1, 1)).numpy()

    for dtype in ("float64", "float32"):
        inputs = X.astype(dtype), Y.astype(dtype)
        contenders = {
            "jaxkern": (ours, inputs),
            "GPyTorch": lambda inputs=inputs: theirs(*map(torch.tensor, inputs)),
        }
        first, second = race(contenders, 5).values()
        print(
            f"values and slopes, {dtype}: {first['seconds']:.2f} s, GPyTorch {second['seconds']:.2f} s, "
            f"α apart by {disagreement(first['answer'], second['answer']):.0e}",
            flush=True,
        )


@narrow
def estimate(n=16_384, m=8192, checked=256):
    X, y = generated(n + m, 4, np.float32)
    model, Z = jk.fit(jk.Matern(0.3, nu=2.5), X[:n], y[:n], 0.1, solver=jk.CG()), X[n:]
    making, estimator = seconds(model.variance_estimator)
    mean, cheap = race({"mean": lambda: model(Z), "estimate": lambda: estimator(Z)}, 3).values()
    taken, exact = seconds(lambda: model.variance(Z[:checked]))
    error = np.sqrt(np.mean((estimator(Z[:checked]) / exact - 1) ** 2))
    print(
        f"CG, {n:,} rows, µs a query: mean {1e6 * mean['seconds'] / m:.0f}, estimate {1e6 * cheap['seconds'] / m:.0f} "
        f"after {making:.0f} s, exact {1e6 * taken / checked:.0f}. The estimate is {error:.0%} off"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ethanol", help=f"an .npz file of rMD17's ethanol, with the arrays {', '.join(NAMES)}"
    )
    options = parser.parse_args()
    for count in (200, 1000) if options.ethanol else ():
        print(in_fresh_process(ethanol, options.ethanol, count), flush=True)
    jax.config.update("jax_enable_x64", True)
    error, deviation = poisson()
    print(
        f"Poisson's equation: greatest error {np.abs(error).max():.1e}, and deviation {deviation.max():.1e}"
    )
    beside_gpytorch()
    estimate()


if __name__ == "__main__":
    main()
