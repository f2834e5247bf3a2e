"""Support vector machines on columns in raw units, and with a hard margin."""

import jax
import numpy as np
import pytest
from reference import assert_close
from sklearn.linear_model import Ridge
from sklearn.svm import SVC
from workloads.classifications import PROBLEMS, problem

import jaxkern as jk


def svm(k, X, y, lam, **options):
    return jk.fit(k, X, y, lam, intercept=True, loss=jk.Hinge(), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(PROBLEMS)[1:])
def test_raw_data_give_svcs_labels(name, dtype):
    X, y, k, lam = problem(name)
    model, peer = svm(k, X, y, lam), SVC(**PROBLEMS[name][2]).fit(X, y)
    clear = np.abs(peer.decision_function(X)) > 0.05  # SVC's own error is about that
    assert model.alpha.dtype == model(X).dtype == dtype
    assert clear.mean() > 0.98
    assert np.array_equal(model.predict(X)[clear], peer.predict(X)[clear])


@pytest.mark.hard
@pytest.mark.slow
def test_raw_breast_cancer_reaches_the_optimum(dtype):
    """SVC keeps K in float32, and on these columns its objective ends 2% too high. So duality is the reference."""
    X, y, k, lam = problem("breast cancer, linear")
    model, signs = svm(k, X, y, lam), 2 * y - 1
    w, alpha = np.asarray(model.primal_weights(), float), np.asarray(model.alpha, float)
    values = X @ w + float(model.intercept)
    primal, dual = np.maximum(0, 1 - signs * values).sum() + w @ w / 2, signs @ alpha - w @ w / 2
    assert np.all((signs * alpha >= 0) & (signs * alpha <= 1))
    assert abs(alpha.sum()) < 1e-5
    assert abs(primal - dual) < 1e-3
    assert_close(model(X), values, 1e-5)
    assert_close(model.norm(), np.linalg.norm(w), 1e-5)


@pytest.mark.slow
def test_a_widened_model_is_an_ordinary_one(float32, tmp_path):
    X, y, k, lam = problem("wine, linear")
    model = svm(k, X, y, lam)
    values = X @ np.asarray(model.primal_weights(), float) + float(model.intercept)
    jk.save(tmp_path / "model.npz", model)
    for other in (
        model.compact(),
        jax.jit(lambda X: svm(k, X, y, lam))(X).check(),
        jk.load(tmp_path / "model.npz"),
        svm(k, X[3:], y[3:], lam).update(X[:3], y[:3]),
        jax.jit(lambda Z: model(Z)),
        lambda Z: jax.vmap(jax.jit(jax.value_and_grad(lambda z: model(z[None])[0])))(Z)[0],
        lambda Z: jax.jit(lambda model: jax.vmap(lambda z: model(z[None])[0])(Z))(model),
    ):
        assert_close(other(X), values, 1e-4)
    assert_close(jax.grad(lambda z: model(z[None])[0])(X[0]), model.primal_weights(), 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "k",
    [
        jk.Polynomial(2),
        jk.Linear() + jk.Matern(1e-3) * jk.Periodic(),
        jk.Linear().on(lambda x: x[6:]),
        lambda a, b: a @ b,
    ],
    ids=["polynomial", "sum", "map", "function"],
)
def test_any_kernel_is_widened(k):
    X, y = problem("wine, linear")[:2]
    X = X.astype("float32") / (30 if isinstance(k, jk.Polynomial) else 1)
    expected = svm(k, X.astype(float), y, 1.0)(X)
    with jax.enable_x64(False):
        model = svm(k, X, y, 1.0)
        assert_close(model(X), expected, 1e-3)
        assert_close(jax.jit(lambda model, Z: model(Z))(model, X), expected, 1e-3)


@pytest.mark.parametrize("solver", [None, pytest.param(jk.Nystrom(12), marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_hard_margin(solver, dtype):
    X, y = problem("iris, hard margin")[:2]
    peer = SVC(kernel="linear", C=np.inf, tol=1e-8).fit(X, y)
    mislabelled = np.arange(150) == 70
    model = svm(jk.Linear(), X, y | mislabelled, 0.0, weights=~mislabelled * np.arange(1, 151), solver=solver)
    assert_close(model(X), peer.decision_function(X), 2e-3)
    for rows, labels in [(X, y | mislabelled), (np.ones_like(X), np.arange(150) % 2)]:
        with pytest.raises(jk.FitError, match="does not separate the classes.*soft margin"):
            svm(jk.Linear(), rows, labels, 0.0, weights=np.ones(150), solver=solver)


def test_more_centres_than_a_linear_kernel_has_dimensions():
    X, y = problem("wine, linear")[:2]
    model = jk.fit(jk.Linear(), X, y, intercept=True, solver=jk.Nystrom(40))
    assert_close(model(X), Ridge().fit(X, y).predict(X), 1e-3)
