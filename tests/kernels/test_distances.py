import jax
import numpy as np
import pytest
from conftest import ROUTES
from reference import KERNELS, STATIONARY, assert_close, data

import jaxkern as jk
from jaxkern._base.platform import chosen_plan

pytestmark = pytest.mark.hard


@pytest.fixture(autouse=True, params=["cpu", "gpu"])
def platform(request):
    with jk.target_platform(request.param):
        yield


@pytest.mark.parametrize("name", STATIONARY)
@pytest.mark.parametrize("d", [1, 6])
def test_float32_gram_wherever_the_points_lie(name, d, float32):
    make, formula = STATIONARY[name]
    rng = np.random.default_rng(0)
    offset, clusters = (
        500 + rng.random((600, d)),
        rng.normal(size=(600, d)) + 3000 * (np.arange(600) % 2)[:, None],
    )
    for points in (offset, clusters, np.tile(np.arange(3400.0, 4000)[:, None], d)):
        X = points.astype("float32")
        assert_close(jk.gram(make(0.5), X), formula(X.astype(float), X.astype(float), 0.5), 1e-5)


def test_4000_integers(dtype):
    x = np.arange(4000.0)
    assert_close(jk.gram(jk.RBF(0.3), x), np.exp(-0.3 * np.subtract.outer(x, x) ** 2), 1e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_gradients_at_coincident_and_at_distant_points(name, dtype):
    k, x = KERNELS[name][0](0.5), np.array([0.3, -1.0, 2.0, 0.5])
    gradient = jax.jit(jax.grad(lambda k, X: jk.gram(k, X).sum(), (0, 1)))
    in_kernel, in_points = gradient(k, np.tile(x, (40, 1)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((in_kernel, in_points)))
    if name in STATIONARY:
        assert not jax.jit(jax.grad(k))(x, x).any()
        assert np.abs(in_points).max() < 1e-4
    if name in STATIONARY and name != "periodic":
        for gap in (1e6, 1e25):
            assert abs(gradient(k, gap * np.arange(160.0).reshape(40, 4))[0].gamma) < 1e-20


@pytest.mark.parametrize(("nu", "curvature"), [(1.5, 3), (2.5, 5 / 3)])
@pytest.mark.parametrize("d", [1, 5])
def test_mixed_second_derivative_at_coincident_points(nu, curvature, d, dtype):
    k, X = jk.Matern(lengthscale=1.0, nu=nu), data(40, d)[0]
    for pair in (k, lambda x, z: jk.gram(k, x[None] + (X - X[0]), z[None] + (X - X[0]))[0, 0]):
        assert_close(jax.jit(jax.jacfwd(jax.grad(pair), 1))(X[0], X[0]), curvature * np.eye(d), 1e-2)
    assert_close(jax.jit(jax.jacrev(jax.grad(k), 1))(X[0], X[0]), curvature * np.eye(d), 1e-6)


def test_a_gram_matrix_that_is_copied_across_its_diagonal():
    X, W = (np.random.default_rng(0).normal(size=shape) for shape in ((150, 2), (150, 150)))
    with chosen_plan(ROUTES["tiled"]):
        K, pull_back = jax.vjp(lambda X: jk.gram(jk.RBF(0.5), X), X)
    differences = X[:, None] - X[None]
    expected = np.exp(-np.sum(differences**2, axis=2) / 2)
    assert_close(K, expected)
    assert_close(pull_back(W)[0], -np.einsum("ij,ijd->id", (W + W.T) * expected, differences))
