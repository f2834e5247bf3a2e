import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import every_route, tiled
from reference import (
    assert_close,
    check_derivatives,
    data,
    gaussian_process,
    rbf,
    temporary_bytes,
    uneven_weights,
)

import jaxkern as jk
from jaxkern._host import placement
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.low_rank import pivoted_cholesky
from jaxkern._linalg.systems import KernelSystem

X, Y, Z = data(101, targets=(2,))
WEIGHTS = uneven_weights(101)


@tiled
def test_mean_and_variances(route, dtype):
    mean, covariance, _ = gaussian_process(X, Y + 3, Z, 0.1, WEIGHTS, intercept=True)
    model = jk.fit(jk.RBF(0.3), X, Y + 3, 0.1, WEIGHTS, intercept=True, solver=jk.CG(rank=8))
    tolerance = {"float32": 1e-3, "float64": 1e-7}[dtype]
    assert model.info.steps > 5
    assert_close(model(Z), mean, tolerance)
    assert_close(model.variance(Z), np.diag(covariance), tolerance)
    assert_close(model.covariance(Z), covariance, tolerance)


@every_route
def test_a_users_kernel_on_an_even_number_of_tiles(route):
    X, y, _ = data(120)
    model = jk.fit(lambda x, z: jnp.exp(-0.3 * jnp.sum((x - z) ** 2)), X, y, 0.1, solver=jk.CG(rank=0))
    assert_close(model(Z), gaussian_process(X, y, Z, 0.1)[0], 1e-7)


@tiled
@pytest.mark.slow
def test_derivatives_to_second_order(route):
    def outputs(k, X, Y, lam, weights):
        model = jk.fit(k, X, Y, lam, weights, intercept=True, solver=jk.CG(tol=1e-12, rank=8))
        return jnp.sin(model(Z)).sum() + model.variance(Z).sum()

    check_derivatives(outputs, (jk.RBF(0.3), X, Y, 0.1, WEIGHTS))


@pytest.mark.hard
def test_stopping_early_is_reported_with_the_true_residual(dtype):
    solver = jk.CG(max_steps=20, rank=4)
    model = jax.jit(jk.fit, static_argnames="lam")(jk.RBF(0.3), X, Y[:, 0], lam=1e-6, solver=solver)
    residual = Y[:, 0] - (rbf(X, X) + 1e-6 * np.eye(101)) @ np.asarray(model.alpha, float)
    assert not model.info.ok
    assert model.info.steps == 20
    assert_close(model.info.residual, np.linalg.norm(residual) / np.linalg.norm(Y[:, 0]), 1e-2)
    with pytest.raises(jk.FitError, match="after 20 steps.*max_steps"):
        jk.fit(jk.RBF(0.3), X, Y[:, 0], 1e-6, solver=solver)


@pytest.mark.slow
def test_solves_with_no_info_of_their_own_fail_loudly():
    solver = jk.CG(max_steps=2, rank=2)
    with pytest.raises(jk.FitError, match="variances"):
        jk.fit(jk.RBF(0.3), X, 0 * Y, 0.1, solver=solver).variance(Z)
    assert np.isnan(jax.grad(lambda Y: jk.fit(jk.RBF(0.3), X, Y, 0.1, solver=solver)(Z).sum())(0 * Y)).all()


@pytest.mark.slow
def test_warm_start_and_progress(capsys):
    def fit(**options):
        return jk.fit(jk.RBF(0.3), X, Y, 0.1, WEIGHTS, intercept=True, solver=jk.CG(rank=8, **options))

    rough, cold = fit(tol=1e-6, progress=True), fit()
    assert "CG" in capsys.readouterr().err
    warm = fit(start=rough)
    assert 2 * warm.info.steps < cold.info.steps
    assert_close(warm(Z), cold(Z), 1e-7)


def test_preconditioner_stops_at_numerical_rank(dtype):
    system = KernelSystem.of(jk.Linear(), jnp.asarray(X), jnp.ones(101), jnp.zeros(()))
    R = np.asarray(jax.jit(lambda A: pivoted_cholesky(A, 64, jax.random.key(0), Devices(), 0.0).R)(system))
    assert R.any(axis=1).sum() == 4
    assert_close(R.T @ R, X @ X.T, 1e-4)


@pytest.mark.slow
def test_likelihood_is_within_its_standard_error(dtype):
    @jax.jit
    @jax.vmap
    def estimate(key):
        solver = jk.CG(rank=16, probes=16, key=key)
        return jk.log_marginal_likelihood(jk.RBF(0.3), X, Y, 0.1, WEIGHTS, True, solver, with_info=True)

    values, info = estimate(jax.random.split(jax.random.key(0), 200))
    errors = np.asarray(values) - gaussian_process(X, Y, Z, 0.1, WEIGHTS, intercept=True)[2]
    assert info.ok.all()
    assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(200)
    assert 0.7 < errors.std() / info.standard_error.mean() < 1.4


@pytest.mark.slow
def test_likelihood_gradient_and_curvature():
    def derivatives(solver):
        def evidence(p):
            return jk.log_marginal_likelihood(jk.RBF(p[0]), X, p[2] * Y, p[1], WEIGHTS ** p[3], True, solver)

        return jax.jit(lambda p: jax.jvp(jax.grad(evidence), (p,), (p,)))(np.array([0.3, 0.1, 1.0, 1.0]))

    for found, exact in zip(derivatives(jk.CG(probes=2000)), derivatives(jk.Cholesky()), strict=True):
        assert_close(found, exact, 0.02)


@pytest.mark.slow
def test_tunes_on_all_rows():
    X, y, _ = data(300, 2)
    model, _ = jk.tune(jk.RBF(), X, y, solver=jk.CG())
    best = -jk.tune(jk.RBF(), X, y)[1].loss.min()
    assert jk.log_marginal_likelihood(model.kernel, X, y, model.lam, intercept=True) > best - 1


@pytest.mark.hard
def test_default_solver_changes_with_memory_and_the_answer_does_not(monkeypatch, dtype):
    dense = jk.fit(jk.RBF(0.3), X, Y, 0.1)
    monkeypatch.setattr(placement, "_statistics", lambda data: {"bytes_limit": 30_000})
    free = jk.fit(jk.RBF(0.3), X, Y, 0.1)
    assert (type(dense.solver), type(free.solver)) == (jk.Cholesky, jk.CG)
    assert_close(free(Z), dense(Z), {"float32": 1e-3, "float64": 1e-7}[dtype])
    monkeypatch.setattr(placement, "_statistics", lambda data: {"bytes_limit": 10**8})  # room for the probes
    with pytest.warns(UserWarning, match="stochastic"):
        jax.eval_shape(jk.log_marginal_likelihood, jk.RBF(0.3), np.ones((10_000, 2)), np.ones(10_000))


@pytest.mark.slow
def test_memory_grows_linearly(float32):
    def bytes_at(n):
        gradient = jax.grad(lambda k, X, y: jk.fit(k, X, y, solver=jk.CG(rank=256))(X[:5]).sum(), (0, 1))
        return temporary_bytes(gradient, jk.Matern(), jnp.zeros((n, 8)), jnp.zeros(n))

    assert bytes_at(300_000) < 11 * bytes_at(30_000)


@pytest.mark.parametrize("route", ["tiled"], indirect=True)
@pytest.mark.parametrize("hold", [False, True])
def test_holding_k_changes_only_the_memory(route, hold):
    X, y, Z = data()
    mean, covariance, _ = gaussian_process(X, y, Z, 0.1)
    model = jk.fit(jk.RBF(0.3), X, y, 0.1, solver=jk.CG(tol=1e-11, rank=8, hold=hold))
    assert_close(model(Z), mean)
    assert_close(model.variance(Z), np.diag(covariance))
    rows = jax.ShapeDtypeStruct((2000, 4), float)
    used = temporary_bytes(
        lambda X: jk.fit(jk.RBF(), X, X[:, 0], solver=jk.CG(rank=8, hold=hold)).alpha, rows
    )
    assert (used > 4 * 2000**2) == hold
