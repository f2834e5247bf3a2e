"""Each option of a solver takes effect under every loss, and a failure names the option that caused it."""

import jax
import numpy as np
import pytest
from reference import assert_close, data

import jaxkern as jk

X, y, Z = data()
K = jk.RBF(0.3)
LOSSES = pytest.mark.parametrize("loss", [jk.Huber(0.1), jk.Quantile(0.3)], ids=repr)


@LOSSES
@pytest.mark.slow
def test_jitter_adds_to_lam(loss):
    model = jk.fit(K, X, y, 0.1, loss=loss, solver=jk.Cholesky(jitter=10.0))
    assert_close(model(Z), jk.fit(K, X, y, 10.1, loss=loss)(Z), 1e-7)
    assert model.info.jitter == 10


def test_jitter_reaches_all_of_laplaces_approximation():
    found = jk.log_marginal_likelihood(K, X, y > 0, 0.1, loss=jk.Logistic(), solver=jk.Cholesky(jitter=10.0))
    assert_close(found, jk.log_marginal_likelihood(K, X, y > 0, 10.1, loss=jk.Logistic()))


@LOSSES
@pytest.mark.slow
def test_tol_and_start(loss):
    exact = jk.fit(K, X, y, 0.01, intercept=True, loss=loss)
    loose, warm = (
        jk.fit(K, X, y, 0.01, intercept=True, loss=loss, solver=jk.CG(0.3, start=start))
        for start in (0 * exact.alpha, exact.alpha)
    )
    assert 1e-6 < loose.info.residual <= 0.3
    assert warm.info.steps < loose.info.steps or warm.info.residual < loose.info.residual / 100
    assert np.abs(warm(Z) - exact(Z)).max() < np.abs(loose(Z) - exact(Z)).max()


@pytest.mark.slow
def test_too_few_steps_are_blamed():
    X, y, _ = data(200, 2)
    with pytest.raises(jk.FitError, match="CG stopped after 2 steps.*max_steps"):
        jk.fit(jk.RBF(2.0), X, y, 1e-3, loss=jk.Huber(1.0), solver=jk.CG(max_steps=2, rank=1))


def test_too_tight_a_tolerance_is_blamed(float32_only):
    with pytest.raises(jk.FitError, match="tol=1e-12 is below what float32 reaches"):
        jk.fit(K, X, y, 0.1, solver=jk.CG(tol=1e-12))


@pytest.mark.parametrize("weights", [None, np.arange(41) > 0])
def test_concrete_labels_are_counted_under_jit(weights):
    labels, shapes = np.arange(41) % 3, []
    jax.eval_shape(
        lambda X: shapes.append(jk.fit(K, X, labels, weights=weights, loss=jk.Hinge()).alpha.shape), X
    )
    assert shapes == [(41, 3)]


@pytest.mark.parametrize(
    "entry", [jk.log_marginal_likelihood, lambda *a, **k: jk.tune(*a, objective="likelihood", **k)]
)
def test_a_users_loss_has_no_likelihood(entry):
    with pytest.raises(ValueError, match="has no marginal likelihood"):
        entry(K, X, y, loss=jk.loss(lambda y, f: (y - f) ** 2))
