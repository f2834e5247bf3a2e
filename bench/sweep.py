"""Whether `info.ok` can be believed in float32, for every loss and solver, on awkward data.

Each result is compared with float64's for the same numbers: by `Cholesky`, or for `Nystrom` on the same centres.
"""

import argparse
import collections
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk

LOSSES = {
    "squared": (jk.Squared(), lambda y: y),
    "huber": (jk.Huber(0.2), lambda y: y),
    "quantile": (jk.Quantile(0.33), lambda y: y),
    "epsilon": (jk.EpsilonInsensitive(0.05), lambda y: y),
    "own": (jk.loss(lambda y, f: jnp.sqrt(1 + (y - f) ** 2)), lambda y: y),
    "poisson": (jk.Poisson(), lambda y: np.round(np.minimum(3 * np.abs(y), 1e4))),
    "logistic": (jk.Logistic(), lambda y: y > np.median(y)),
    "softmax": (jk.Softmax(3), lambda y: np.searchsorted(np.quantile(y, [0.3, 0.7]), y)),
    "hinge": (jk.Hinge(2), lambda y: y > np.median(y)),
    "squared hinge": (jk.SquaredHinge(2), lambda y: y > np.median(y)),
}
SOLVERS = ("Cholesky", "CG", "Nystrom")
KINKED = ("quantile", "epsilon", "hinge")
ROUNDING_LEVEL = 30 * np.finfo("float32").eps  # of a variance, for a kernel of variance 1


def _with(array, rows, value):
    array = array.copy()
    array[rows] = value
    return array


HAZARDS = {
    "plain": lambda X, y, w: (X, y, w),
    "outlier": lambda X, y, w: (X, _with(y, 0, 1e8), w),
    "low outlier": lambda X, y, w: (X, _with(y, 7, -999_999), w),
    "weight 1e4": lambda X, y, w: (X, y, _with(w, 3, 1e4)),
    "weight 1e9": lambda X, y, w: (X, y, _with(w, 3, 1e9)),
    "weight 1e12": lambda X, y, w: (X, y, _with(w, 0, 1e12)),
    "half heavy": lambda X, y, w: (X, y, _with(w, X[:, 0] < 3, 1e5)),
    "half light": lambda X, y, w: (X, y, _with(w, X[:, 0] < 3, 1e-6)),
    "offset X": lambda X, y, w: (X + 1000, y, w),
    "offset y": lambda X, y, w: (X, y + 1000, w),
    "copies": lambda X, y, w: (_with(X, slice(40), X[-40:]), _with(y, slice(40), y[-40:]), w),
}


class Outcome(NamedTuple):
    case: str
    ok: bool
    mean_error: float  # the greatest, as a share of the spread of float64's values
    variance_ratio: float  # the worst among those given and above rounding level
    gradient_error: float = 0.0
    estimated_error: float = 0.0  # by `jk.rounding_error`

    @property
    def wrong(self):
        unnoticed = self.gradient_error > 0.05 and self.estimated_error < min(self.gradient_error, 1) / 10
        return self.ok and (not self.mean_error <= 0.01 or self.variance_ratio > 2 or unnoticed)


def problems(hazards, lams, dimensions, n=200):
    for d, hazard, lam in itertools.product(dimensions, hazards, lams):
        rng = np.random.default_rng(d)
        X = rng.uniform(0, 6, (n, d))
        X, y, weights = HAZARDS[hazard](X, np.sin(X[:, 0]) + 0.1 * rng.normal(size=n), np.ones(n))
        Z = (X[40:90] + X[np.linalg.norm(X[40:90, None] - X[None], axis=2).argsort()[:, 3]]) / 2
        padded = [np.pad(rows, ((0, 0), (0, 3 - d))) for rows in (X, Z)]  # so that one program serves each d
        yield f"d = {d}, {hazard}, λ = {lam:g}", padded[0], y, weights, lam, padded[1]


def _fit(loss, solver, X, y, weights, lam):
    solver = jk.Nystrom(X[50:90]) if solver == "Nystrom" else getattr(jk, solver)()
    return jk.fit(jk.RBF(0.5), X, y, lam, weights, True, LOSSES[loss][0], solver)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _answers(loss, solver, X, y, weights, lam, Z):
    model = _fit(loss, solver, X, y, weights, lam)
    return model.info.ok, model(Z), model.variance(Z) if loss == "squared" else jnp.zeros(0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradient(loss, solver, X, y, weights, lam, Z):
    signs = jnp.cos(jnp.arange(len(Z), dtype=Z.dtype))
    return jax.grad(lambda X: jnp.sum(signs * _fit(loss, solver, X, y, weights, lam)(Z)))(X)


def outcomes(loss, solver, cases, gradients=False):
    """Needs `jax_enable_x64`. A case that float64 cannot solve counts as wrong if float32 claims to."""
    exact = "Nystrom" if solver == "Nystrom" else "Cholesky"
    for case, X, y, weights, lam, Z in cases:
        narrow = [np.asarray(part, "float32") for part in (X, LOSSES[loss][1](y), weights, lam, Z)]
        wide = [part.astype(float) for part in narrow]
        (ok, mean, variance), (sure, *expected) = (
            _answers(loss, solver, *narrow),
            _answers(loss, exact, *wide),
        )
        mean, variance, expected = np.asarray(mean), np.asarray(variance), list(map(np.asarray, expected))
        size = max(np.ptp(expected[0]), 1e-3 * np.abs(expected[0]).max(), 0.1)
        telling = np.fmax(variance, expected[1]) > ROUNDING_LEVEL
        ratios = (np.maximum(variance, 1e-30) / np.maximum(expected[1], 1e-30))[telling & ~np.isnan(variance)]
        error = np.abs(mean - expected[0]).max() / size if sure else np.inf
        found = Outcome(case, bool(ok), error, np.exp(np.abs(np.log(ratios))).max(initial=1))
        if gradients and ok:
            gradient, estimate = jk.rounding_error(functools.partial(_gradient, loss, solver), *narrow)
            true = np.asarray(_gradient(loss, exact, *wide))
            error = np.linalg.norm(np.asarray(gradient) - true) / np.linalg.norm(true)
            found = found._replace(gradient_error=error, estimated_error=float(estimate))
        yield found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--losses", nargs="+", default=list(LOSSES), choices=list(LOSSES))
    parser.add_argument("--solvers", nargs="+", default=SOLVERS, choices=SOLVERS)
    parser.add_argument("--gradients", nargs="*", default=["squared", "logistic"], help="for these losses")
    options, totals = parser.parse_args(), collections.Counter()
    jax.config.update("jax_enable_x64", True)
    print(
        "| Loss | Solver | Cases | ok | Wrong | Worst mean | Worst variance | Gradients over 5% off |\n"
        + "|---" * 8
        + "|"
    )
    for loss, solver in itertools.product(options.losses, options.solvers):
        hazards, lams = list(HAZARDS), [1.0, 1e-2, 1e-4] + [1e-3, 1e-5] * (loss == "squared")
        if loss in KINKED:  # with weight / λ of 10⁴ on many rows, SMO takes minutes a case
            hazards, lams = [name for name in hazards if name != "half heavy"], lams[:2]
        cases = problems(hazards, lams, (1, 2, 3))
        found = list(outcomes(loss, solver, cases, loss in options.gradients))
        ok, wrong = [one for one in found if one.ok], [one for one in found if one.wrong]
        worst = f"{max(one.mean_error for one in ok):.2%}", f"{max(one.variance_ratio for one in ok):.2f}×"
        poor = sum(not one.gradient_error <= 0.05 for one in ok)
        print(
            "|",
            " | ".join(
                map(
                    str,
                    (
                        loss,
                        solver,
                        len(found),
                        len(ok),
                        len(wrong),
                        *worst,
                        poor if loss in options.gradients else "",
                    ),
                )
            ),
            "|",
            flush=True,
        )
        for one in wrong:
            print(f"    {one.case}:", *(f"{figure:.2g}" for figure in one[2:]))
        totals.update(cases=len(found), ok=len(ok), wrong=len(wrong), poor=poor)
    print(dict(totals))
    raise SystemExit(bool(totals["wrong"]))


if __name__ == "__main__":
    main()
