"""Precomputed, Tanimoto and SpectralMixture."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from conftest import every_route
from reference import assert_close, check_derivatives, data, rbf, uneven_weights
from scipy.spatial.distance import cdist
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import cross_val_predict
from sklearn.svm import SVC

import jaxkern as jk
from jaxkern.sklearn import KernelClassifier, KernelRegressor

X, y, Z = data()
K, TRAIN, TEST = rbf(np.vstack([Z, X]), np.vstack([Z, X])), np.arange(7, 48), np.arange(7)


@pytest.mark.parametrize(
    ("loss", "solver"),
    [(jk.Squared(), jk.CG(tol=1e-11)), (jk.Logistic(), jk.Nystrom(20)), (jk.Hinge(), None)],
    ids=repr,
)
@pytest.mark.slow
def test_a_table_fits_as_its_kernel_does(loss, solver):
    models = [
        jk.fit(k, rows, y > 0, 0.1, uneven_weights(), True, loss, solver)
        for k, rows in ((jk.Precomputed(K), TRAIN), (jk.RBF(0.3), X))
    ]
    assert_close(models[0](TEST), models[1](Z), 1e-6)


def test_tuning_moves_only_the_variance_and_gradients_reach_the_table():
    model, _ = jk.tune(jk.Precomputed(K), TRAIN, y)
    expected, _ = jk.tune(jk.RBF(0.3), X, y, freeze="gamma")
    assert_close(model.kernel.K, K)
    assert_close(model.variance(TEST), expected.variance(Z), 1e-2)
    check_derivatives(lambda F: jk.fit(jk.Precomputed(F @ F.T), TRAIN, y)(TEST).sum(), (K[:, :3],), order=1)


def test_a_frame_is_read_by_its_labels():
    frame = pd.DataFrame(K[:3, :3], list("abc"), list("abc"))[list("cab")]
    assert_close(jk.gram(jk.Precomputed(frame), [0, 1, 2]), K[:3, :3])


@pytest.mark.parametrize("number", [48, -1, 0.5])
def test_a_number_of_no_row_is_refused_everywhere(number):
    k, rows = jk.Precomputed(K), np.array([0, number])
    model = jk.fit(k, TRAIN, y)
    for call in (
        lambda: jk.fit(k, rows, y[:2]),
        lambda: jk.tune(k, rows, y[:2]),
        lambda: jk.fit(k, TRAIN, y, solver=jk.Nystrom(rows)),
        lambda: jk.gram(k, TEST, rows),
        lambda: jk.mmd(k, TEST, rows),
        lambda: k(0, number),
        lambda: model(rows),
        lambda: model.variance(rows),
        lambda: model.update(rows, y[:2]),
        lambda: jax.jit(lambda rows: jk.fit(k, rows, y[:2]))(rows).check(),
    ):
        with pytest.raises(ValueError, match="from 0 to 47"):
            call()
    assert np.isnan(jax.jit(model)(rows)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("table", "message"),
    [(K[:5], "must be square"), (np.triu(K), "not symmetric"), (K * np.nan, "K has nan")],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        jk.Precomputed(table)


def test_a_mask_is_not_read_as_rows_0_and_1():
    k, mask = jk.Precomputed(K), np.arange(48) > 6
    for call in (jk.fit(k, TRAIN, y), lambda rows: jk.fit(k, rows, K[0]), lambda rows: jk.mmd(k, rows, TEST)):
        with pytest.raises(ValueError, match="flatnonzero"):
            call(mask)


def test_the_wrappers_leave_bits_and_row_numbers_as_they_are():
    for k, rows in ((jk.Tanimoto(), X > 0), (jk.Precomputed(K), TRAIN[:, None])):
        assert_close(KernelRegressor(k).fit(rows, y).predict(rows), jk.fit(k, rows, y, intercept=True)(rows))


def test_a_traced_table_that_is_not_symmetric_fails_the_fit():
    oks = jax.vmap(lambda K: jk.fit(jk.Precomputed(K), TRAIN, y).info.ok)(np.stack([K, np.triu(K)]))
    assert oks.tolist() == [True, False]


@pytest.mark.slow
def test_scikit_learn_cross_validates_a_table(float32):
    table = K[7:, 7:]
    pairs = [
        (KernelRegressor("precomputed", lam=0.1, intercept=False), KernelRidge(0.1, kernel="precomputed"), y),
        (KernelClassifier("precomputed", loss=jk.Hinge()), SVC(kernel="precomputed", tol=1e-9), y > 0),
    ]
    for (*estimators, targets), method in zip(pairs, ("predict", "decision_function"), strict=True):
        assert_close(
            *(cross_val_predict(one, table, targets, cv=2, method=method) for one in estimators), 1e-5
        )


@pytest.mark.slow
def test_the_wrappers_treat_a_table_as_its_kernel(float32):
    table, cross, labels, weights = K[7:, 7:], K[:7, 7:], np.digitize(y, [-0.3, 0.3]), uneven_weights()
    ours = KernelClassifier("precomputed").fit(table, labels, weights)
    expected = KernelClassifier(gamma=0.3, standardize=False).fit(X, labels, weights).predict_proba(Z)
    assert_close(pickle.loads(pickle.dumps(ours)).predict_proba(cross), expected, 1e-6)

    tuned = KernelRegressor("precomputed", tune={"validation": (table[30:, :30], y[30:])})
    options = {"validation": (X[30:], y[30:]), "freeze": "gamma"}
    expected = KernelRegressor(gamma=0.3, standardize=False, tune=options).fit(X[:30], y[:30]).predict(Z)
    assert_close(tuned.fit(table[:30, :30], y[:30]).predict(cross[:, :30]), expected, 1e-2)
    with pytest.raises(ValueError, match="with itself"):
        tuned.predict(cross[:, :30], return_std=True)
    with pytest.raises(ValueError, match="Subtract it from y"):
        KernelRegressor("precomputed", tune={"mean": lambda x: x[0]}).fit(table, y)
    with pytest.raises(ValueError, match="square"):
        tuned.fit(cross, y[:7])


@every_route
def test_tanimoto_is_jaccards_similarity(route):
    bits = np.random.default_rng(0).random((41, 2048)) < 0.02
    bits[:2], bits[3] = False, bits[2]
    expected = 2 * (1 - cdist(bits, bits, "jaccard"))
    for rows in (bits, bits.astype(np.uint8), scipy.sparse.csr_array(bits)):
        assert_close(jk.gram(jk.Tanimoto(2.0), rows), expected)
    assert_close(jk.Tanimoto(2.0)(bits[4], bits[5]), expected[4, 5])
    assert np.isfinite(jax.grad(lambda X: jk.gram(jk.Tanimoto(), X).sum())(bits.astype(float))).all()


def mixture(X, Z, frequency, gamma, variance):
    apart = (X[:, None] - Z[None])[:, :, None]
    return (np.exp(-gamma * apart**2) * np.cos(2 * np.pi * frequency * apart)).prod(-1) @ variance


@every_route
def test_spectral_mixture_is_its_formula(route):
    frequency, gamma, variance = np.arange(8).reshape(2, 4) / 10, np.array([0.1, 0.4]), np.array([1.0, 2.0])
    k, expected = (
        jk.SpectralMixture(2, frequency, gamma, variance),
        mixture(X, X, frequency, gamma[:, None], variance),
    )
    assert_close(jk.gram(k, X), expected)
    assert_close(k(X[0], X[1]), expected[0, 1])
    if route == "whole":
        features = jk.fourier_features(k, X, 20_000)
        assert_close(features @ features.T, expected, 0.05)
        check_derivatives(lambda k, X: jk.matvec(k, X, X, y) @ y, (k, X))


@pytest.mark.parametrize(("unit", "dtype"), [(1.0, "float32"), (1e-3, "float64")], indirect=["dtype"])
@pytest.mark.slow
def test_tuning_finds_the_lines_and_extrapolates(unit, dtype):
    rng = np.random.default_rng(0)
    t, later = rng.uniform(0, 40, 200), np.linspace(40, 45, 50)

    def signal(t):
        return 3 * np.sin(2 * np.pi * 0.31 * t) + 0.5 * np.cos(2 * np.pi * 1.7 * t) + 0.05 * t

    model, _ = jk.tune(jk.SpectralMixture(3), t / unit, signal(t) + 0.1 * rng.normal(size=200))
    assert_close(np.sort(model.kernel.frequency)[1:] / unit, [0.31, 1.7], 0.01)
    assert np.std(model(later / unit) - signal(later)) < 0.1


@pytest.mark.slow
def test_tuning_finds_a_line_in_each_column():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 1, (250, 2))
    signal = np.sin(2 * np.pi * 9 * points[:, 0]) + np.cos(2 * np.pi * 14 * points[:, 1])
    model, _ = jk.tune(jk.SpectralMixture(2), points[:200], signal[:200] + 0.1 * rng.normal(size=200))
    assert np.std(model(points[200:]) - signal[200:]) < 0.1


@pytest.mark.parametrize(
    "call",
    [
        lambda: jk.SpectralMixture(2, frequency=[1.0, 2.0, 3.0]),
        lambda: jk.SpectralMixture(2, variance=jnp.ones((2, 2))),
        lambda: jk.gram(jk.SpectralMixture(2, gamma=np.ones((2, 3))), X),
    ],
)
def test_a_mixture_of_another_shape_is_refused(call):
    with pytest.raises(ValueError, match="has shape"):
        call()
