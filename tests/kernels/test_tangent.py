import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import every_route
from flax import nnx
from jax.flatten_util import ravel_pytree
from reference import assert_close, check_derivatives, data, rbf, temporary_bytes

import jaxkern as jk

X, y, Z = data()


@pytest.fixture(autouse=True)
def as_frameworks_need():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def mlp(params, x):
    for weights, biases in params[:-1]:
        x = jnp.tanh(0.5 * weights @ x + biases)
    return params[-1][0] @ x + params[-1][1]


def layers(*widths):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(b, a)), rng.normal(size=b)) for a, b in zip(widths, widths[1:], strict=False)]


def jacobian(apply, params, X):
    flat, unravel = ravel_pytree(params)
    return np.asarray(jax.jacrev(lambda flat: jax.vmap(lambda x: apply(unravel(flat), x).sum())(X))(flat))


class Convolutional(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.gelu(nn.Conv(3, (2,))(x[:, None]))
        return nn.Dense(1)(nn.LayerNorm()(nn.Dense(5)(x)).ravel())


def tied(params, x):
    return jnp.sum(params["w"] @ jnp.sin(params["w"] @ x)) * params["scale"]


def networks():
    yield mlp, layers(4, 6, 5, 1)
    yield jax.jit(mlp), layers(4, 4, 1)
    yield Convolutional().apply, jax.tree.map(np.float64, Convolutional().init(jax.random.key(0), X[0]))
    yield tied, {"w": np.eye(4) + 0.3, "scale": 2.0}


@pytest.mark.parametrize("index", range(4))
@pytest.mark.slow
def test_matrix_product_and_pair_are_those_of_the_jacobian(index):
    apply, params = list(networks())[index]
    k, J = jk.tangent_kernel(apply, params), jacobian(apply, params, X)
    assert_close(jk.gram(k, X), J @ J.T)
    assert_close(jk.matvec(k, X[:9], X, y), J[:9] @ J.T @ y)
    assert_close([k(X[0], X[1]), k.evaluate(X[0], X[1])], [J[0] @ J[1]] * 2)


@every_route
@pytest.mark.parametrize("solver", [None, jk.CG(tol=1e-11)], ids=repr)
def test_error_bars_are_those_of_the_linearised_network(route, solver):
    params = layers(4, 6, 1)
    J, Q = (jacobian(mlp, params, points) for points in (X, Z))
    k = 0.5 * jk.tangent_kernel(mlp, params, variance=4.0)
    model = jk.fit(k, X, y, 0.1, solver=solver, mean=lambda x: mlp(params, x))
    covariance = np.linalg.inv(J.T @ J / 0.1 + np.eye(J.shape[1]) / 2)
    outputs = [jax.vmap(lambda x: mlp(params, x)[0])(points) for points in (X, Z)]
    assert_close(model.variance(Z), np.diag(Q @ covariance @ Q.T), 1e-7)
    assert_close(model(Z), outputs[1] + Q @ covariance @ J.T @ (y - outputs[0]) / 0.1, 1e-7)


@pytest.mark.parametrize("route", ["tiled"], indirect=True)
def test_sums_and_derivatives_in_the_parameters_and_points(route):
    params = layers(4, 3, 1)
    J = jacobian(mlp, params, X)
    assert_close(jk.matvec(jk.tangent_kernel(mlp, params) + jk.RBF(0.3), X, X, y), (J @ J.T + rbf(X, X)) @ y)

    def total(params, Z):
        k = jk.tangent_kernel(mlp, params)
        return jk.matvec(k, Z, X, y).sum() + jk.gram(k, Z).sum()

    check_derivatives(total, (params, Z), order=1)


def test_a_million_parameters_hold_no_jacobian(float32):
    params = jax.tree.map(jnp.asarray, layers(8, 1000, 1000, 1))
    rows = jax.ShapeDtypeStruct((10**4, 8), jnp.float32)

    def fit(params, X):
        return jk.fit(2.0 * jk.tangent_kernel(mlp, params) + 1.0, X, X[:, 0], solver=jk.CG()).alpha

    assert temporary_bytes(fit, params, rows) < 400e6  # the Jacobian is 40 GB


def test_an_equinox_module_is_tuned_around_and_saved(tmp_path):
    def apply(module, x):
        return module(x)

    module, other = (eqx.nn.MLP(4, "scalar", 5, 1, key=jax.random.key(seed)) for seed in (0, 1))
    arrays, rest = eqx.partition(module, eqx.is_array)
    J = jacobian(lambda arrays, x: eqx.combine(arrays, rest)(x), arrays, X)
    assert_close(jk.gram(jk.tangent_kernel(apply, module), X), J @ J.T)
    model, _ = jk.tune(jk.tangent_kernel(apply, module), X, y)
    assert eqx.tree_equal(model.kernel.params, module)
    assert_close(jk.gram(model.kernel, X), model.kernel.variance * J @ J.T)
    jk.save(tmp_path / "model", model)
    assert_close(jk.load(tmp_path / "model", [apply, other]).variance(Z), model.variance(Z))


def test_an_nnx_module():
    module = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    graph, state = nnx.split(module)
    for k in (
        jk.tangent_kernel(lambda state, x: nnx.merge(graph, state)(x), state),
        jk.tangent_kernel(lambda module, x: module(x), module),
    ):
        assert_close(jk.gram(k, X), X @ X.T + 1)


@pytest.mark.parametrize(
    ("params", "message"),
    [(layers(4, 3), "one number for one point"), ([], "no floats"), ([(np.ones((1, 4)), np.nan)], "nan")],
)
def test_bad_networks_are_refused(params, message):
    with pytest.raises(ValueError, match=message):
        jk.gram(jk.tangent_kernel(mlp, params), X)


def test_token_ids_go_in_a_dict():
    k, ids = jk.tangent_kernel(lambda p, x: p[jax.tree.leaves(x)[0]].sum(), np.ones(3)), np.array([0, 2, 0])
    assert_close(jk.gram(k, {"ids": ids}), ids[:, None] == ids)
    with pytest.raises(TypeError, match="pass X as a dict"):
        jk.gram(k, ids)


@pytest.mark.slow
def test_a_networks_error_bars_are_the_linearised_laplace_approximation():
    """The recipe of docs/networks.md, in which the prior is centred on zero weights."""
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 200) * rng.choice([-1, 1], 200)
    y, z = np.sin(2 * x) + 0.1 * rng.normal(size=200), np.array([-5.0, 2.0, 5.0])
    first, bias = rng.normal(size=(2, 50))
    hidden = np.tanh(np.outer(x, first) + bias)
    last = np.linalg.solve(hidden.T @ hidden + 0.01 * np.eye(50), hidden.T @ y)
    params = jax.tree.map(jnp.asarray, (first, bias, last))

    def apply(params, x):
        return jnp.tanh(x[0] * params[0] + params[1]) @ params[2]

    def at_zero_weights(x):
        value, change = jax.jvp(lambda params: apply(params, x), (params,), (params,))
        return value - change

    def linearised(x):
        hidden = np.tanh(np.outer(x, first) + bias)
        J = np.hstack([(1 - hidden**2) * last * x[:, None], (1 - hidden**2) * last, hidden])
        return J, hidden @ last - J @ np.concatenate([first, bias, last])

    model, _ = jk.tune(jk.tangent_kernel(apply, params), x, y, intercept=False, mean=at_zero_weights)
    (J, offset), (asked, offset_there) = linearised(x), linearised(z)
    covariance = np.linalg.inv(J.T @ J / model.lam + np.eye(150) / model.kernel.variance)
    assert_close(model.variance(z), np.diag(asked @ covariance @ asked.T), 1e-6)
    assert_close(model(z), offset_there + asked @ covariance @ J.T @ (y - offset) / model.lam, 1e-6)
    deviations = model.variance(z) ** 0.5
    assert 0.007 < model.lam < 0.014 and deviations[1] < 0.05 and min(deviations[0], deviations[2]) > 0.3
