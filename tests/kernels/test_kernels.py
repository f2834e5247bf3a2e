import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import every_route
from reference import KERNELS, STATIONARY, TOLERANCE, assert_close, check_derivatives, data, rbf
from sklearn.gaussian_process import kernels as sk

import jaxkern as jk

X, y, Z = data()
GAMMA = np.array([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize("name", KERNELS)
def test_matrix_route_and_vmapped_function_match_the_formula(name, dtype):
    make, formula = KERNELS[name]
    k, expected = make(GAMMA), formula(X, X, GAMMA)
    K = jk.gram(k, X)
    assert K.dtype == dtype
    assert_close(K, expected, TOLERANCE[dtype] / 50)
    assert_close(jk.gram(lambda x, z: k(x, z), X), expected, TOLERANCE[dtype] / 50)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda: jk.RBF(lengthscale=1.7), sk.RBF(1.7)),
        (lambda: jk.Matern(lengthscale=1.7, nu=2.5), sk.Matern(1.7, nu=2.5)),
        (lambda: jk.RationalQuadratic(lengthscale=1.7, alpha=0.6), sk.RationalQuadratic(1.7, 0.6)),
        (lambda: jk.Periodic(lengthscale=1.7, period=2.0), sk.ExpSineSquared(1.7, 2.0)),
    ],
)
def test_lengthscales_mean_what_they_do_in_scikit_learn(ours, theirs):
    assert_close(jk.gram(ours(), X[:, 0]), theirs(X[:, :1]))
    assert_close(ours().lengthscale, 1.7)


@every_route
def test_sums_products_and_maps_in_tiles(route):
    k = np.float64(2) * jk.RBF(0.3) + jk.Linear().on(lambda x: x[:2]) * jk.Laplacian(0.5) + 1
    expected = 2 * rbf(X, X) + X[:, :2] @ X[:, :2].T * KERNELS["laplacian"][1](X, X, 0.5) + 1
    assert_close(jk.gram(k, X), expected)
    assert_close(jk.matvec(k, X, X, y), expected @ y)
    assert_close(k(X[0], X[1]), expected[0, 1])


def test_function_of_pytree_points():
    points = {"place": X, "group": np.arange(len(X)) % 3}
    table = jnp.array([[2.0, 1.0, 0.0], [1.0, 2.0, 1.0], [0.0, 1.0, 2.0]])
    k = jk.kernel(lambda p, x, z: p[x["group"], z["group"]], table) * jk.RBF(0.3).on(lambda x: x["place"])
    K = np.asarray(table)[np.ix_(points["group"], points["group"])] * rbf(X, X)
    assert_close(jk.fit(k, points, y, 0.1)(points), K @ np.linalg.solve(K + 0.1 * np.eye(len(X)), y))


def test_map_runs_once_a_row():
    seen = []

    def features(x):
        jax.debug.callback(seen.append, x)
        return x

    jk.gram(jk.RBF().on(features), X[:5], Z).block_until_ready()
    assert len(seen) == 5 + len(Z)


def test_closed_over_values_are_neither_stale_nor_constant():
    settings = {"gamma": 0.3}

    def k(x, z):
        return jnp.exp(-settings["gamma"] * jnp.sum((x - z) ** 2))

    for gamma in (0.3, 0.3 + 1e-7):
        settings["gamma"] = gamma
        assert_close(jk.gram(k, X), rbf(X, X, gamma), 1e-12)

    def evidence(gamma):
        return jk.log_marginal_likelihood(lambda x, z: jnp.exp(-gamma * jnp.sum((x - z) ** 2)), X, y)

    check_derivatives(evidence, (0.3,), order=1)


def test_constrain_inverts_unconstrain_and_leaves_free_parameters_alone():
    k = 2.0 * jk.Periodic(GAMMA, period=3.0) + jk.kernel(lambda p, x, z: p**2 * (x @ z), -1.5)
    raw = jk.unconstrain(k)
    assert_close(raw.left.right.period, np.log(3.0))
    assert raw.right.params == -1.5
    assert_close(jk.gram(jk.constrain(raw), X), jk.gram(k, X))


def test_expansion_by_hand():
    centers = np.sqrt(-2 * np.log([0.9, 0.2, 0.05]))
    assert_close(jk.Expansion(jk.RBF(0.5), centers, [1.1, 0.8, -0.3])([0.0]), [1.135])


@pytest.mark.parametrize("name", STATIONARY)
def test_parameter_and_point_derivatives(name):
    check_derivatives(lambda k, X: jk.matvec(k, X, X, y) @ y, (STATIONARY[name][0](GAMMA), X), order=1)
