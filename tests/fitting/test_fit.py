import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import every_route
from reference import TOLERANCE, assert_close, data, gaussian_process, rbf, uneven_weights
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge

import jaxkern as jk

X, y, Z = data()


def test_three_points_by_hand(dtype):
    alpha = jk.solve([[2, 1, 0], [1, 3, 1], [0, 1, 2]], [4, 6, 2], lam=1)
    assert_close(alpha, [14 / 15, 6 / 5, 4 / 15], TOLERANCE[dtype] / 100)


def test_solve_takes_many_targets(route):
    Y = data(targets=(2,))[1]
    assert_close(jk.solve(rbf(X, X), Y, 0.1), np.linalg.solve(rbf(X, X) + 0.1 * np.eye(len(X)), Y))


@pytest.mark.parametrize("n", [41, 1100])
def test_agrees_with_scikit_learn(n):
    X, y, Z = data(n)
    k = jk.RBF(0.3)
    model = jk.fit(k, X, y, lam=0.1)
    process = GaussianProcessRegressor(kernels.RBF(0.6**-0.5), alpha=0.1, optimizer=None).fit(X, y)
    assert_close(model(Z), KernelRidge(alpha=0.1, kernel="rbf", gamma=0.3).fit(X, y).predict(Z))
    assert_close(model.variance(Z), process.predict(Z, return_std=True)[1] ** 2)
    assert_close(jk.log_marginal_likelihood(k, X, y, 0.1), process.log_marginal_likelihood_value_)


@every_route
def test_weights_intercept_and_many_targets(route, dtype):
    Y, weights = data(targets=(2,))[1] + [3, -5], uneven_weights()
    mean, covariance, evidence = gaussian_process(X, Y, Z, 0.1, weights, intercept=True)
    model = jk.fit(jk.RBF(0.3), X, Y, 0.1, weights, intercept=True)
    results = model.predict(Z), model.variance(Z), model.covariance(Z)
    results += (jk.log_marginal_likelihood(jk.RBF(0.3), X, Y, 0.1, weights, intercept=True),)
    for result, expected in zip(results, (mean, np.diag(covariance), covariance, evidence), strict=True):
        assert result.dtype == dtype
        assert_close(result, expected, TOLERANCE[dtype])
    assert model.info.ok
    assert not model.alpha[weights == 0].any()
    assert_close(rbf(Z, X) @ np.asarray(model.alpha) + np.asarray(model.intercept), mean, TOLERANCE[dtype])


def test_float32_data_stays_float32_when_float64_is_on():
    model, _ = jk.tune(jk.RBF(), X.astype("float32"), y.astype("float32"), max_steps=2)
    assert {model(Z).dtype, model.variance(Z).dtype, model.lam.dtype} == {np.dtype("float32")}


def test_samples_have_the_posterior_moments_even_at_repeated_queries():
    queries = np.vstack([Z, Z[:1]])
    mean, covariance, _ = gaussian_process(X, y, queries, 0.1)
    draws = np.asarray(jk.fit(jk.RBF(0.3), X, y, 0.1).sample(jax.random.key(0), queries, 20_000))
    assert_close(draws.mean(axis=0), mean, 0.03)
    assert_close(np.cov(draws.T), covariance, 0.03)


def test_new_values_do_not_retrace():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def predict(model):
        return model(Z)

    for gamma in (0.3, 1):
        model = jk.fit(jk.RBF(gamma), X, y, lam=gamma)
        assert_close(
            predict(model), gaussian_process(X, y, Z, gamma, k=lambda a, b, g=gamma: rbf(a, b, g))[0]
        )


def test_eager_calls_compile_once_a_shape(caplog):
    def run(scale):
        model = jk.fit(lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2)), scale * X, y, lam=scale)
        return model(Z), model.variance(Z), jk.log_marginal_likelihood(jk.RBF(scale), X, y)

    run(1.0)
    with jax.log_compiles():
        run(2.0)
    assert "Compiling" not in caplog.text
