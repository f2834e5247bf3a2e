"""Maps in float64, compiling included: `Vecchia` and `Grid` beside GPBoost. Each contender runs in a new process."""

import argparse
from pathlib import Path

import jax
import numpy as np
from scipy.stats import norm

import jaxkern as jk
from bench.data import rmse
from bench.measure import in_fresh_process, resident_bytes, seconds


def satellite(folder):
    image = np.load(Path(folder) / "satellite.npz")
    X, y = np.stack(np.meshgrid(image["lon"], image["lat"]), axis=-1), image["temperature"].astype(float)
    train = image["train"]
    test = ~train & np.isfinite(y)
    return X[train], y[train], X[test], y[test]


def argo(folder):
    """The temperature at 100 dbar against longitude and latitude, with a random tenth of the rows held out."""
    floats = np.load(Path(folder) / "argo.npz")
    X, y = (
        np.column_stack([floats["lon"], floats["lat"]]).astype(float),
        floats["temperature"][:, 0].astype(float),
    )
    test = np.random.default_rng(0).permutation(len(y)) < len(y) // 10
    return X[~test], y[~test], X[test], y[test]


def scores(mean, variance, truth):
    deviation = np.sqrt(variance)
    z = (truth - mean) / deviation
    crps = np.mean(deviation * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5))
    return f"RMSE {rmse(mean, truth):.3f}, CRPS {crps:.3f}, 95% cover {np.mean(abs(z) < 1.96):.3f}"


def by_vecchia(X, y, Z, on_sphere):
    jax.config.update("jax_enable_x64", True)
    k = jk.Matern(nu=0.5).on(jk.unit_sphere) if on_sphere else jk.Matern(nu=0.5)

    def run():
        model = jk.tune(k, X, y, solver=jk.Vecchia(), progress=False)[0]
        tuned = [float(one) for one in (model.kernel.lengthscale, model.kernel.variance, model.lam)]
        return np.asarray(model(Z)), np.asarray(model.variance(Z) + model.lam), tuned

    return seconds(run)


def by_gpboost(X, y, Z, on_sphere):
    import gpboost

    X, Z = (np.asarray(jk.unit_sphere(rows), float) if on_sphere else rows for rows in (X, Z))

    def run():
        model = gpboost.GPModel(gp_coords=X, cov_function="exponential", gp_approx="vecchia")
        model.fit(y=y, X=np.ones((len(y), 1)))
        found = model.predict(gp_coords_pred=Z, X_pred=np.ones((len(Z), 1)), predict_var=True)
        return found["mu"], found["var"], np.ravel(model.get_cov_pars())[:3][::-1].tolist()

    return seconds(run)


def by_grid(X, y, Z, lengthscale, variance, lam):
    jax.config.update("jax_enable_x64", True)
    k = jk.Matern(nu=0.5, variance=variance, lengthscale=lengthscale)

    def run():
        model = jk.fit(k, X, y, lam, intercept=True, solver=jk.Grid())
        return np.asarray(model(Z)), int(model.info.steps)

    return seconds(run), seconds(run)[0]


def beside_gpboost(name, folder, peers):
    X, y, Z, truth = {"satellite": satellite, "argo": argo}[name](folder)
    found = {}
    for who, run in ({"Vecchia": by_vecchia} | ({"GPBoost": by_gpboost} if peers else {})).items():
        taken, (mean, variance, found[who]) = in_fresh_process(run, X, y, Z, name == "argo")
        print(f"{name}, {who}: {taken:.1f} s, {scores(mean, variance, truth)}, at {found[who]}", flush=True)
    if name == "satellite":
        (first, (mean, steps)), warm = in_fresh_process(by_grid, X, y, Z, *found["Vecchia"])
        print(f"{name}, Grid: {first:.1f} s, warm {warm:.1f} s, {steps} steps, RMSE {rmse(mean, truth):.3f}")


def generated_points(n):
    jax.config.update("jax_enable_x64", True)
    X = np.random.default_rng(0).uniform(size=(n, 2))
    fit = jax.jit(lambda X, y: jk.fit(jk.Matern(50.0, nu=0.5), X, y, 0.01, solver=jk.Vecchia())(X[:1000]))
    program = fit.lower(X, X[:, 0]).compile()
    taken = min(seconds(lambda: program(X, np.sin(20 * X).sum(axis=1)))[0] for _ in range(2))
    return f"Vecchia, {n:,} rows: {taken:.2f} s, process {resident_bytes() / 1e9:.2f} GB"


def full_grid(side):
    jax.config.update("jax_enable_x64", True)
    X = np.argwhere(np.ones((side, side))) / side
    y = np.sin(20 * X).sum(axis=1)
    gradient = jax.jit(
        jax.value_and_grad(lambda k: jk.log_marginal_likelihood(k, X, y, 0.01, solver=jk.Grid()))
    )
    first, warm = (seconds(lambda: gradient(jk.RBF([50.0, 80.0])))[0] for _ in range(2))
    return f"Grid, likelihood with gradient on {len(X):,} cells: {first:.1f} s, warm {warm:.1f} s"


def preconditioners(folder):
    """`CG` chooses Vecchia's factor for a rough kernel here, unless it is given a rank."""
    jax.config.update("jax_enable_x64", True)
    X, y = (part[::2] for part in argo(folder)[:2])
    for nu, lengthscale in [(0.5, 0.5), (1.5, 0.1)]:
        k = jk.Matern(nu=nu, variance=30.0, lengthscale=lengthscale).on(jk.unit_sphere)
        for name, rank in {"Vecchia's factor": None, "low rank": len(y) // 8}.items():
            solver = jk.CG(rank=rank, progress=False)
            taken, model = seconds(lambda: jk.fit(k, X, y, 0.5, intercept=True, solver=solver))  # noqa: B023
            print(
                f"CG on {len(y):,} rows, ν = {nu}, {name}: {model.info.steps} steps, {taken:.1f} s",
                flush=True,
            )


def main():
    works = ["satellite", "argo", "scale", "preconditioners"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", help="holds satellite.npz and argo.npz, as docs/performance.md describes them"
    )
    parser.add_argument("--works", nargs="+", default=works, choices=works)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    for work in options.works:
        if work == "scale":
            for run, size in [(generated_points, 10**5), (generated_points, 10**6), (full_grid, 1000)]:
                print(in_fresh_process(run, size), flush=True)
        elif work == "preconditioners":
            preconditioners(options.folder)
        else:
            beside_gpboost(work, options.folder, not options.no_peers)


if __name__ == "__main__":
    main()
