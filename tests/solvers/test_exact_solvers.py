"""A model does not depend on which exact solver was chosen for it."""

import jax
import numpy as np
import pytest
from reference import STATIONARY, assert_close, gaussian_process

import jaxkern as jk

rng = np.random.default_rng(0)
x, z = rng.uniform(0, 10, (30, 1)), np.array([[-1.0], [1.25], [3.0], [3.01], [12.0]])
y = np.sin(x[:, 0]) + 3 + 0.2 * rng.normal(size=30)
weights = np.where(np.arange(30) == 4, 0, rng.uniform(0.5, 2, 30))
slope = lambda f, x: jax.grad(f)(x)[0]  # noqa: E731


def smooth(A, B):
    return STATIONARY["matern52"][1](A, B, 0.3)


def formula(A, B):
    return smooth(A, B) + 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [jk.Cholesky(), jk.CG(tol=1e-12), jk.StateSpace()], ids=lambda one: type(one).__name__
)
def test_every_method_under_every_exact_solver(solver, tmp_path):
    def reference(at, rows=slice(None)):
        return gaussian_process(x[rows], y[rows], at, 0.1, weights[rows], True, formula)

    k, key = jk.Matern(0.3, 2.5).named("smooth") + 0.5, jax.random.key(0)
    model = jk.fit(k, x, y, 0.1, weights, True, solver=solver)
    mean, covariance, _ = reference(z)
    alpha, deviations = np.asarray(model.alpha), np.diag(covariance) ** 0.5

    for found in (model(z), model.predict(z), model.compact()(z), formula(z, x) @ alpha + model.intercept):
        assert_close(found, mean, 1e-8)
    assert_close(model.variance(z), np.diag(covariance), 1e-8)
    assert_close(model.covariance(z), covariance, 1e-8)
    assert_close(model.norm(), (alpha @ formula(x, x) @ alpha) ** 0.5, 1e-8)
    assert_close(model.component("smooth")(z), smooth(z, x) @ alpha, 1e-8)

    left_out = [reference(x[[row]], np.arange(30) != row) for row in range(30)]
    assert_close(model.leave_one_out().mean, [one[0][0] for one in left_out], 1e-7)
    assert_close(model.leave_one_out().variance, [one[1][0, 0] for one in left_out], 1e-7)

    for draws in (model.sample(key, z, 2000), model.sample_functions(key, 2000)(z)):
        assert np.all(np.abs(draws.mean(axis=0) - mean) < 0.1 * deviations)
        np.testing.assert_allclose(
            np.cov(draws.T / deviations[:, None]), covariance / np.outer(*[deviations] * 2), atol=0.15
        )
    np.testing.assert_allclose(model.variance_estimator(key, 2000)(z), deviations**2, rtol=0.15)

    differences = np.kron(np.eye(len(z)), [-500, 500])
    near, among, _ = reference((z + np.array([[-1e-3, 1e-3]])).reshape(-1, 1))
    assert_close(model(jk.at(z, slope)), differences @ near, 1e-4)
    assert_close(model.variance(jk.at(z, slope)), np.diag(differences @ among @ differences.T), 1e-4)

    jk.save(tmp_path / "model.npz", jk.fit(k, x[:20], y[:20], 0.1, weights[:20], True, solver=solver))
    grown = jk.load(tmp_path / "model.npz").reserve(30).update(x[20:], y[20:], weights[20:])
    assert_close(grown(z), mean, 1e-8)
    assert_close(grown.variance(z), np.diag(covariance), 1e-8)

    # A slope is the limit of a difference, so conditioning on that difference gives the same.
    near, among, _ = reference(np.vstack([z, [[5 - 1e-3], [5 + 1e-3]]]))
    seen = np.r_[np.zeros(len(z)), -500, 500]
    expected = near + among @ seen * (2 - seen @ near) / (seen @ among @ seen + 0.1)
    assert_close(model.update(jk.at([5.0], slope), [2.0])(z), expected[: len(z)], 1e-4)


@pytest.mark.hard
def test_the_joint_posterior_of_a_long_series(float32_only):
    times, at = np.sort(rng.uniform(0, 10, 50_000)), [1.25, 3, 5, 7.5]
    model = jk.fit(jk.Matern(lengthscale=2, nu=2.5), times, np.sin(times), 0.1)
    variances = model.variance(at)
    np.testing.assert_allclose(variances, 5.8e-5, rtol=0.1)
    np.testing.assert_allclose(np.diag(model.covariance(at)), variances, rtol=1e-3)
    np.testing.assert_allclose(model.sample(jax.random.key(0), at, 4000).var(axis=0), variances, rtol=0.1)


@pytest.mark.hard
@pytest.mark.parametrize(
    "nu, dtype", [(0.5, "float64"), (1.5, "float32"), (2.5, "float64")], indirect=["dtype"]
)
def test_the_derivative_in_gamma_at_zero(nu, dtype):
    """There k falls as γ ν/(ν − 1) times the squared distance. At ν = ½ it has a kink, and so derivative zero."""
    gradient = jax.jit(
        jax.grad(
            lambda gamma: jk.log_marginal_likelihood(jk.Matern(gamma, nu), x, y, 1.0, solver=jk.StateSpace())
        )
    )
    inverse = np.linalg.inv(1 + np.eye(30))
    expected = -np.sum((np.outer(inverse @ y, inverse @ y) - inverse) * (x - x.T) ** 2) / 2 * nu / (nu - 1)
    for gamma in (0.0, 1e-20) if nu > 1 else (0.0,):
        assert_close(gradient(gamma), expected * (nu > 1), 1e-3)


@pytest.mark.hard
def test_a_long_series_is_not_refused_in_float32(float32):
    """Over so short a span the kernel is nearly constant, and float32's scan would gather too much rounding."""
    times = np.random.default_rng(0).uniform(0, 10, 50_000)
    model = jk.fit(jk.Matern(lengthscale=200, nu=2.5), times, np.sin(times), 1.3)
    with jax.enable_x64(True):
        expected = jk.fit(jk.Matern(lengthscale=200, nu=2.5), times, np.sin(times), 1.3)(z)
    assert_close(model(z), expected, 1e-4)
