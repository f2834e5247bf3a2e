import jax
import numpy as np
import pytest
from reference import KERNELS, TOLERANCE, assert_close, check_derivatives, data, rbf
from sklearn.preprocessing import PolynomialFeatures

import jaxkern as jk

X, Y, Z = data(targets=(2,))
GAMMA = np.array([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(("degree", "c"), [(1, 1.0), (3, 0.5), (4, 0.0)])
def test_polynomial_features_give_the_kernel(degree, c, dtype):
    k = jk.Polynomial(degree, c, GAMMA)
    assert_close(np.inner(k.features(X), k.features(Z)), (GAMMA * X @ Z.T + c) ** degree, TOLERANCE[dtype])


def test_names_belong_to_their_columns():
    plain, k = PolynomialFeatures(3).fit(X), jk.Polynomial(3)
    assert k.feature_names(4) == list(plain.get_feature_names_out())
    assert_close(k.features(X) / k.features(np.ones((1, 4))), plain.transform(X))


def test_too_many_features_are_counted():
    with pytest.raises(ValueError, match="46,897,636,623,981 features"):
        jk.Polynomial(10).features(np.ones((2, 100)))


@pytest.mark.parametrize("k", [jk.Linear(2.0), jk.Polynomial(2)], ids=["linear", "polynomial"])
def test_primal_weights_and_norm_are_those_of_ridge_regression(k):
    model, phi = jk.fit(k, X, Y, 0.1), np.asarray(k.features(X))
    theta = np.linalg.solve(phi.T @ phi + 0.1 * np.eye(phi.shape[1]), phi.T @ Y)
    assert_close(model.primal_weights(), theta)
    assert_close(model.norm(), np.linalg.norm(theta, axis=0))
    with pytest.raises(TypeError, match="Polynomial and Linear"):
        jk.Expansion(jk.RBF(), X, Y).primal_weights()


def test_taylor_features_converge():
    features = [np.asarray(jk.taylor_features(jk.RBF(GAMMA, 2.0), X, degree)) for degree in (0, 2, 8, 24)]
    errors = [np.abs(phi @ phi.T - 2 * rbf(X, X, GAMMA)).max() for phi in features]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 1e-8


def test_taylor_features_of_high_degree_do_not_overflow(float32):
    phi = np.asarray(jk.taylor_features(jk.RBF(0.5), [7.0, 8.0], 200))
    assert_close(phi[0] @ phi[1], np.exp(-0.5), 1e-4)


@pytest.mark.parametrize("name", ["rbf", "matern12", "matern32", "matern52"])
def test_fourier_features(name):
    make, formula = KERNELS[name]
    phi, psi = (np.asarray(jk.fourier_features(make(GAMMA), rows, 100_001)) for rows in (X, Z))
    assert phi.shape == (41, 100_001)
    assert_close(phi @ psi.T, formula(X, Z, GAMMA), 0.015)


def test_derivatives():
    def outputs(k, polynomial, X):
        maps = jk.taylor_features(k, X, 3), jk.fourier_features(k, X, 8), polynomial.features(X)
        return sum(jax.numpy.sin(phi).sum() for phi in maps) + jk.Expansion(k, X, Y).norm().sum()

    check_derivatives(outputs, (jk.RBF(GAMMA), jk.Polynomial(2), X), order=1)
