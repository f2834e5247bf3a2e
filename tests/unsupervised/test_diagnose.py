import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, data, rbf

import jaxkern as jk

X = data(200)[0]


def test_finds_a_sheet(dtype):
    rng = np.random.default_rng(0)
    found = jk.diagnose(jk.RBF(0.05), np.sin(rng.uniform(size=(3000, 3)) @ rng.normal(size=(3, 100))))
    assert 2.5 < found.intrinsic_dimension < 3.5
    assert (found.ambient_dimension, found.sampled, found.warnings) == (100, 1000, [])


def test_warns_on_noise(dtype):
    found = jk.diagnose(jk.RBF(1e-3), data(200, 500)[0])
    assert_close(found.distance_spread, (2 * 500) ** -0.5, 0.1)
    assert "curse of" in str(found)


@pytest.mark.parametrize(("gamma", "finding"), [(1e3, "identity"), (1e-5, "constant")])
@pytest.mark.parametrize("make", [jk.RBF, lambda gamma: 3 * jk.Laplacian(gamma).on(lambda x: 20 * x)])
def test_the_suggested_gamma_cures(make, gamma, finding):
    found = jk.diagnose(make(gamma), X)
    assert f"nearly the {finding}" in str(found) or f"nearly {finding}" in str(found)
    assert jk.diagnose(make(found.suggested_gamma), X).warnings == []


@pytest.mark.parametrize(
    "k", [lambda x, z: jnp.tanh(x @ z - 1), lambda x, z: jnp.exp(-((x - 2 * z) ** 2).sum())]
)
def test_catches_an_invalid_kernel(k, dtype):
    assert "fails Mercer" in str(jk.diagnose(k, X))


def test_degrees_of_freedom_and_their_gradient():
    def expected(lam):
        return np.trace(np.linalg.solve(rbf(X, X) + lam * np.eye(200), rbf(X, X)))

    value, slope = jax.jit(
        jax.value_and_grad(lambda lam: jk.diagnose(jk.RBF(0.3), X, lam).degrees_of_freedom)
    )(0.5)
    assert_close(value, expected(0.5))
    assert_close(slope, (expected(0.5001) - expected(0.4999)) / 2e-4, 1e-6)
    assert_close(jk.diagnose(jk.RBF(0.3), X, 0.5, max_rows=150).degrees_of_freedom, value, 0.15)


def test_degenerate_data_gives_numbers():
    found = jk.diagnose(jk.RBF(), np.ones((5, 2)))
    assert np.isfinite(jax.tree.leaves(found)).all()
    assert found.nearly_constant
