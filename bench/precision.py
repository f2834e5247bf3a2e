"""Whether `info.ok` can be believed in float32, over kernels, dimensions, spreads, repeated rows, noise and λ."""

import argparse
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

KERNELS = {
    "RBF": jk.RBF,
    "Matern 1/2": lambda gamma: jk.Matern(gamma, 0.5),
    "Matern 3/2": jk.Matern,
    "Matern 5/2": lambda gamma: jk.Matern(gamma, 2.5),
    "RationalQuadratic": jk.RationalQuadratic,
    "Laplacian": jk.Laplacian,
    "Periodic": lambda gamma: jk.Periodic(gamma, period=5.0),
    "Polynomial": lambda gamma: jk.Polynomial(3, 1.0, gamma),
    "Linear": lambda gamma: jk.Linear(),
}


@jax.jit
def outputs(k, X, y, lam, Z):
    def total(y):
        model = jk.fit(k, X, y, lam)
        return jnp.sum(model(Z) ** 2), (model(Z), model.info)

    gradient, (mean, info) = jax.grad(total, has_aux=True)(y)
    return info, mean, gradient, jk.log_marginal_likelihood(k, X, y, lam)


def error(found, expected):
    return np.nan_to_num(np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected), nan=np.inf)


def sweep(n):
    rng = np.random.default_rng(0)
    choices = KERNELS.values(), (1, 3, 10), (0.3, 1.0, 30.0), (0, n // 5), (0.0, 0.1)
    for make, d, spread, repeats, noise in itertools.product(*choices):
        X, Z = (spread * rng.normal(size=(rows, d)).astype("float32") for rows in (n, 100))
        X[:repeats] = X[n - repeats :]
        y = (np.sin(X.sum(axis=1) / spread / d**0.5) + noise * rng.normal(size=n)).astype("float32")
        for lam in 10.0 ** -np.arange(11):
            info, mean, gradient, evidence = outputs(make(0.5 / d), X, y, lam, Z)
            wide_info, *wide = outputs(make(0.5 / d), X.astype(float), y.astype(float), lam, Z.astype(float))
            assert wide_info.ok or not info.ok
            evidence_error = abs(float(evidence) - float(wide[2])) / max(n, abs(float(wide[2])))
            yield lam, info.ok, info.steps, error(mean, wide[0]), error(gradient, wide[1]), evidence_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=300)
    jax.config.update("jax_enable_x64", True)
    lam, ok, steps, mean, gradient, evidence = np.array(list(sweep(parser.parse_args().n)), float).T
    ok, good = ok > 0, mean < 1e-3
    print(f"{len(ok)} problems, {ok.sum()} ok, {(ok & (steps > 1)).sum()} of those refined")
    print(f"ok but over 1% off: {(ok & (mean > 0.01)).sum()} (target 0); worst ok: {mean[ok].max():.2%}")
    print(f"flagged among the {good.sum()} within 0.1%: {(~ok[good]).mean():.1%} (target under 5%)")
    print(f"worst likelihood that was given, off by {np.nanmax(evidence):.2%} of max(n, |value|)")
    for value in np.unique(lam[ok])[::-1]:
        median, tail = np.percentile(gradient[ok & (lam == value)], [50, 95])
        print(
            f"λ = {value:g}: error of an ok fit's gradient in y, median {median:.1e}, 95th percentile {tail:.1e}"
        )
    raise SystemExit(bool((ok & (mean > 0.01)).any() or (~ok[good]).mean() >= 0.05))


if __name__ == "__main__":
    main()
