"""The likelihood of a long series with its gradient, in float64: `StateSpace` beside tinygp's quasiseparable solver."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from bench.measure import disagreement, race


def ours(seasonal):
    def likelihood(p, t, y):
        k = jk.Matern(lengthscale=p[0], variance=p[1])
        k = k + jk.Matern(lengthscale=10 * p[0], nu=0.5) * jk.Cosine(p[3]) if seasonal else k
        return jk.log_marginal_likelihood(k, t, y, p[2], solver=jk.StateSpace())

    return likelihood


def theirs(seasonal):
    from tinygp import GaussianProcess
    from tinygp.kernels import quasisep

    def likelihood(p, t, y):
        k = quasisep.Matern32(p[0], jnp.sqrt(p[1]))
        k = k + quasisep.Exp(10 * p[0]) * quasisep.Cosine(p[3]) if seasonal else k
        return GaussianProcess(k, t, diag=p[2], assume_sorted=True).log_probability(y)

    return likelihood


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[8000, 10**5, 10**6])
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    print(
        "| Kernel | Rows | Seconds | tinygp's | MB | tinygp's | To compile | tinygp's | Apart by |\n"
        + "|---" * 9
        + "|"
    )
    for seasonal in (False, True):
        for n in parser.parse_args().sizes:
            t = np.sort(rng.uniform(0, n / 20, n))
            inputs = np.array([2.0, 1.5, 0.1, 6.0]), t, np.sin(t) + 0.3 * rng.normal(size=n)
            a, b = race(
                {make: (jax.value_and_grad(make(seasonal)), inputs) for make in (ours, theirs)}, 3
            ).values()
            print(
                f"| Matérn 3/2{' and a season' * seasonal} | {n:,} | {a['seconds']:.3g} | {b['seconds']:.3g} | "
                f"{a['bytes'] / 1e6:.0f} | {b['bytes'] / 1e6:.0f} | {a['compile']:.1f} | {b['compile']:.1f} | "
                f"{disagreement(a['answer'], b['answer']):.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
