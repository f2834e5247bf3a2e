import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, data, temporary_bytes

import jaxkern as jk

pytestmark = pytest.mark.hard


@pytest.mark.slow
def test_a_million_queries(float32):
    X, y, _ = data(500)
    model = jk.fit(jk.RBF(0.3), X, y, 0.1)
    Z = np.random.default_rng(1).normal(size=(10**6, 4)).astype("float32")
    Z[5] = 1e4  # an outlier must not change how its neighbours are computed
    assert (
        temporary_bytes(lambda model, Z: (model(Z), model.variance(Z)), model, Z) < 80e6
    )  # in both precisions
    assert_close(model(Z)[:7], model(Z[:7]), 1e-5)
    assert_close(model(Z)[-7:], model(Z[-7:]), 1e-5)
    assert_close(model.variance(Z[:20_000])[:7], model.variance(Z[:7]), 1e-5)


def users_rbf(gamma):
    return jk.kernel(lambda gamma, x, z: jnp.exp(-jnp.sum(gamma * (x - z) ** 2)), gamma)


@pytest.mark.parametrize("make", [jk.Matern, jk.Laplacian, users_rbf])
@pytest.mark.parametrize("entry", [jk.log_marginal_likelihood, lambda k, X, y: jk.fit(k, X, y)(X).sum()])
def test_gradient_in_64_gammas_and_in_the_points(make, entry, float32):
    X, y, _ = data(1000, 64)
    gradient = jax.grad(lambda gamma, X, y: entry(make(gamma), X, y), (0, 1))
    grams = (
        16 if make is users_rbf else 8
    )  # its variance is unknown while tracing, so both precisions compile
    assert temporary_bytes(gradient, jnp.full(64, 0.01), X, y) <= grams * 4 * 1000**2


def test_a_dense_solve_too_large_is_refused_at_once():
    x = np.linspace(0, 1, 2_000_000)
    with pytest.raises(jk.FitError, match=r"needs [\d,]+ bytes.*jk\.CG"):
        jk.fit(jk.RBF(), x, x, solver=jk.Cholesky())
