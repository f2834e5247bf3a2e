"""Student's t, the negative binomial, and tuning a likelihood's own parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, check_derivatives, data, rbf, uneven_weights
from scipy import optimize, stats

import jaxkern as jk

X, y, Z = data(30, 1)
WILD = y + np.isin(np.arange(30), [3, 11, 20]) * np.resize([4.0, -0.6, 0.9], 30)
COUNTS = np.random.default_rng(0).negative_binomial(2, 2 / (2 + np.exp(1 + 2 * y)))
STUDENT = jk.StudentT(3.0, 0.1)


def curve(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 6, n)
    return x, np.sin(2 * x) + x / 2, rng


def laplace(log_density, information, weights, lam=0.5):
    """The mode at Z, the variances there and the likelihood, by SciPy in the whitened prior."""
    values, vectors = np.linalg.eigh(rbf(np.vstack([X, Z]), np.vstack([X, Z])) / lam)
    root = (vectors * np.sqrt(np.maximum(values, 0)))[:, values > 1e-13]
    at_rows, at_queries = root[: len(X)], root[len(X) :]
    found = optimize.minimize(
        lambda u: u @ u / 2 - weights @ log_density(at_rows @ u),
        np.linalg.lstsq(at_rows, y, 1e-2)[0],
        jac="3-point",
        tol=1e-9,
    )
    precision = np.eye(root.shape[1]) + at_rows.T * (weights * information(at_rows @ found.x)) @ at_rows
    variances = np.diag(at_queries @ np.linalg.solve(precision, at_queries.T))
    return at_queries @ found.x, variances, -found.fun - np.linalg.slogdet(precision)[1] / 2


CASES = {
    "student": (STUDENT, WILD, lambda f: stats.t.logpdf(WILD, 3, f, 0.1), lambda f: 4 / 6 / 0.1**2),
    "binomial": (
        jk.NegativeBinomial(0.5),
        COUNTS,
        lambda f: stats.nbinom.logpmf(COUNTS, 2, 2 / (2 + np.exp(f))),
        lambda f: (COUNTS + 2) * 2 * np.exp(f) / (2 + np.exp(f)) ** 2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fit_and_laplaces_approximation(name):
    (loss, targets, *formulas), weights = CASES[name], uneven_weights(30)
    mode, variances, likelihood = laplace(*formulas, weights)
    model = jk.fit(jk.RBF(0.3), X, targets, 0.5, weights, loss=loss)
    assert_close(model(Z), mode, 1e-5)
    assert_close(model.variance(Z), variances, 1e-5)
    assert_close(
        jk.log_marginal_likelihood(jk.RBF(0.3), X, targets, 0.5, weights, loss=loss), likelihood, 1e-6
    )


def test_the_formulas_hold_at_extreme_parameters():
    counts = np.array([0.0, 3.0, 1e5])
    for dispersion in (1e-3, 0.1, 50.0):
        expected = stats.nbinom.logpmf(counts, 1 / dispersion, 1 / (1 + dispersion * np.exp(2.0)))
        assert np.allclose(-jk.NegativeBinomial(dispersion).evaluate(counts, 2.0), expected, 1e-7)
    assert np.allclose(
        -jk.NegativeBinomial(1e-14).evaluate(counts, 2.0), stats.poisson.logpmf(counts, np.exp(2)), 1e-7
    )
    for df in (0.3, 17.0, 1e9):
        residuals = np.array([0.0, 0.3, 1e30])
        assert np.allclose(
            -jk.StudentT(df, 2.0).evaluate(residuals, 0.0), stats.t.logpdf(residuals, df, 0, 2), 1e-7
        )


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, jk.Nystrom(8)], ids=repr)
def test_students_derivatives_use_the_true_curvature(solver):
    def predictions(gamma, loss, targets):
        return jk.fit(jk.RBF(gamma), X, targets, 0.5, intercept=True, loss=loss, solver=solver)(Z) @ Z[:, 0]

    # Some rows must have a negative curvature, or Fisher's would nearly do.
    assert np.sum(np.abs(WILD - y) > 0.1 * 3**0.5) == 3
    check_derivatives(predictions, (0.3, STUDENT, WILD), order=1, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jk.CG(), jk.Nystrom(X), jk.StateSpace(), jk.Vecchia(30)], ids=repr)
def test_student_with_every_solver(solver):
    ours, exact = (jk.fit(jk.Matern(), X, WILD, 0.5, None, True, STUDENT, one) for one in (solver, None))
    assert_close(ours(Z), exact(Z), 1e-4)


def test_a_small_scale_does_not_leave_the_signal_as_outliers(dtype):
    x, f, rng = curve(60)
    targets = 100 * f + 0.01 * rng.normal(size=60) + 1e30 * (np.arange(60) == 7)
    model = jk.fit(jk.RBF(0.5, 1e4), x, targets, intercept=True, loss=jk.StudentT(4.0, 0.01))
    assert np.abs(model(x) - 100 * f).max() < 0.05


@pytest.mark.slow
def test_tuned_student_ignores_a_tenth_of_wild_targets_in_any_units():
    errors = []
    for seed, unit in enumerate([1.0, 1e4, 1e-4]):
        x, f, rng = curve(120, seed)
        clean = f + 0.1 * rng.normal(size=120)
        wild = clean + (np.arange(120) < 12) * 10 ** (1 + seed) * rng.normal(size=120)
        models = (
            jk.tune(jk.RBF(), x, unit * clean)[0],
            jk.tune(jk.RBF(), x, unit * wild, loss=jk.StudentT())[0],
        )
        errors.append([np.mean((model(x) / unit - f) ** 2) for model in models])
        assert 0.07 < models[1].loss.scale / unit < 0.14 and models[1].lam == 1
    assert np.sqrt(np.divide(*np.mean(errors, axis=0)[::-1])) < 1.5


class Gaussian(jk.Loss):
    variance: jax.Array = jk.positive(1.0)
    offset: float = 0.0
    is_likelihood = True

    def evaluate(self, y, f):
        return ((y - f - self.offset) ** 2 / self.variance + jnp.log(2 * jnp.pi * self.variance)) / 2


@pytest.mark.slow
def test_tune_learns_a_users_positive_fields_unless_they_are_frozen():
    """Laplace's approximation is exact for this loss, so the optimum is the squared loss's."""
    exact = jk.tune(jk.RBF(), X, y, intercept=False)[0]
    model, trace = jk.tune(jk.RBF(), X, y, intercept=False, loss=Gaussian())
    assert trace.converged and model.loss.offset == 0
    assert_close(model.loss.variance, exact.lam, 1e-2)
    assert_close(model.interval(Z)[1], exact.interval(Z)[1], 1e-2)
    frozen = jk.tune(jk.RBF(), X, y, intercept=False, loss=Gaussian(0.01), freeze="loss")[0]
    assert frozen.loss.variance == 0.01
