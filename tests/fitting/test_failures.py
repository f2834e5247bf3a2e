import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, data, gaussian_process, rbf

import jaxkern as jk

pytestmark = pytest.mark.hard
X, y, Z = data()
REPEATED = np.vstack([X[:-1], X[2:3]])


@pytest.mark.parametrize(
    "entry", [jk.fit, jk.log_marginal_likelihood, lambda k, X, y, lam: jk.solve(jk.gram(k, X), y, lam)]
)
def test_repeated_rows_are_named_with_a_lam_that_works(entry, dtype):
    with pytest.raises(jk.FitError, match=r"repeated rows \(2 and 40\)") as caught:
        entry(jk.RBF(0.3), REPEATED, y, 0.0)
    entry(jk.RBF(0.3), REPEATED, y, float(re.search(r"lam=(\S+) works", str(caught.value))[1]))


def test_other_causes_are_named(float32_only):
    with pytest.raises(jk.FitError, match="below what float32 resolves.*float64"):
        jk.fit(jk.RBF(1e-3), X, y, 1e-9)
    with pytest.raises(jk.FitError, match="not positive semi-definite"):
        jk.fit(lambda x, z: jnp.sum((x - z) ** 2), X, y)
    with pytest.raises(jk.FitError, match="not symmetric"):
        jk.fit(lambda x, z: jnp.exp(-jnp.sum((x - z - 0.3) ** 2)), X, y)
    with pytest.raises(jk.FitError, match="repeated rows"):
        jax.grad(lambda y: jk.fit(jk.RBF(), REPEATED, y, 0.0)(Z).sum())(y)


def test_one_bad_member_spoils_no_other(route, dtype):
    def run(lam):
        gradient = jax.grad(lambda y: jk.fit(jk.RBF(0.3), REPEATED, y, lam)(Z).sum())(y)
        model = jk.fit(jk.RBF(0.3), REPEATED, y, lam)
        return model, model(Z), gradient, jk.log_marginal_likelihood(jk.RBF(0.3), REPEATED, y, lam)

    models, means, gradients, evidences = jax.jit(jax.vmap(run))(jnp.array([0.1, 0.0]))
    mean, _, evidence = gaussian_process(REPEATED, y, Z, 0.1)
    assert models.info.ok.tolist() == [True, False]
    assert_close(means[0], mean, 1e-4)
    assert_close(gradients[0], gaussian_process(REPEATED, np.eye(41), Z, 0.1)[0].sum(0), 1e-4)
    assert_close(evidences[0], evidence, 1e-4)
    assert np.isnan(evidences[1])
    with pytest.raises(jk.FitError, match=r"repeated rows.*Member \[1\]"):
        models.check()


def test_the_reported_residual_is_the_true_one(float32_only):
    model = jax.jit(jk.fit)(jk.RBF(0.01), X, y, 1e-5)
    A = rbf(X, X, 0.01) + 1e-5 * np.eye(41)
    residual = np.linalg.norm(y - A @ np.asarray(model.alpha, float)) / np.linalg.norm(y)
    assert residual / 3 < model.info.residual < 3 * residual


def test_jitter_only_on_request_and_reported(dtype):
    assert jk.fit(jk.RBF(0.3), X, y, 0.1).info.jitter == 0
    model = jk.fit(jk.RBF(0.3), REPEATED, y, 0.0, solver=jk.Cholesky(jitter="auto"))
    assert 0 < model.info.jitter < {"float32": 1e-2, "float64": 1e-10}[dtype]
    assert_close(model(Z), gaussian_process(REPEATED, y, Z, max(float(model.info.jitter), 1e-7))[0], 1e-2)
    fixed = jk.fit(jk.RBF(0.3), X, y, 0.0, solver=jk.Cholesky(jitter=0.1))
    assert_close(fixed(Z), gaussian_process(X, y, Z, 0.1)[0], 1e-4)


def test_likelihood_of_a_nearly_singular_matrix():
    x = np.linspace(0, 1, 200)
    assert abs(jk.log_marginal_likelihood(jk.RBF(0.5), x, np.sin(x), 1e-8) - 1610.98) < 0.01
    narrow = jk.RBF(0.5), x.astype("float32"), np.sin(x, dtype="float32"), 1e-8
    assert abs(jk.log_marginal_likelihood(*narrow) - 1610.98) < 0.01
    with jk.allow_float64(False), pytest.raises(jk.FitError, match="below what float32 resolves"):
        jk.log_marginal_likelihood(*narrow)


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_float32_on_repeated_points_is_right(noise):
    @jax.jit
    def run(k, X, y, lam):
        def outputs(k):
            model = jk.fit(k, X, y, lam)
            return model(Z).sum(), (model(Z), model.info.ok)

        gradient, (mean, ok) = jax.grad(outputs, has_aux=True)(k)
        evidence = jax.value_and_grad(lambda k: jk.log_marginal_likelihood(k, X, y, lam))(k)
        return ok, mean, gradient.gamma, evidence[0], evidence[1].gamma

    X = np.tile(data(20)[0], (3, 1))
    y = np.sin(X.sum(axis=1)) + noise * np.random.default_rng(1).normal(size=60)
    for lam in (1e-2, 1e-3, 1e-5, 1e-6):
        ok, *found = run(jk.RBF(0.3), X.astype("float32"), y.astype("float32"), lam)
        assert ok
        for value, wanted in zip(found, run(jk.RBF(0.3), X, y, lam)[1:], strict=True):
            assert_close(value, wanted, 1e-2)


def test_intercept_is_not_penalised(dtype):
    x = np.linspace(-1, 1, 21)
    assert_close(jk.fit(jk.Linear(), x, 100 + 2 * x, intercept=True)([0.0]), [100], 1e-6)


@pytest.mark.parametrize(
    ("lam", "dtype"), [(3e-2, "float32"), (1e-4, "float64"), (1e-8, "float64")], indirect=["dtype"]
)
def test_variances_are_never_negative(lam, dtype):
    X, Z = np.random.default_rng(0).random((2, 25, 2))
    model = jk.fit(jk.RBF(lengthscale=10.0, variance=1000.0), X, X.sum(axis=1), lam)
    assert (model.variance(Z) >= 0).all()
    np.testing.assert_allclose(
        model.variance(Z), np.diag(model.covariance(Z)), atol=4000 * np.finfo(dtype).eps
    )
