"""Nyström's iterative route, its tuning from minibatches, and its warning on sorted batches."""

import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from conftest import every_route, tiled
from reference import assert_close, data, rbf, temporary_bytes, uneven_weights

import jaxkern as jk
from jaxkern._solvers import nystrom_iteration

X, Y, Z = data(120, targets=(2,))
W, CENTERS = uneven_weights(120), X[1:25] + 0.1


def best_in_span(X, Y, Z, centers, lam, weights, gamma=0.3):
    """With an intercept, by least squares on whitened features."""
    values, vectors = np.linalg.eigh(rbf(centers, centers, gamma))
    basis = (vectors / np.sqrt(np.maximum(values, 1e-300)))[:, values > 1e-13]
    F, G = (np.column_stack([rbf(rows, centers, gamma) @ basis, np.ones(len(rows))]) for rows in (X, Z))
    return G @ np.linalg.solve(
        (F.T * weights) @ F + lam * np.diag([1.0] * basis.shape[1] + [0]), (F.T * weights) @ Y
    )


@every_route
def test_the_iterative_route_finds_the_best_function_in_the_span(route):
    masked = np.where(W[:, None] > 0, X, np.nan)
    model = jk.fit(jk.RBF(0.3), masked, Y + 5, 0.1, W, True, solver=jk.Nystrom(CENTERS, iterative=True))
    assert 5 < model.info.steps < 60
    assert_close(model(Z), best_in_span(X, Y + 5, Z, CENTERS, 0.1, W), 1e-6)


@pytest.mark.slow
@tiled
def test_both_routes_have_the_same_derivatives(route):
    def total(iterative, gamma, X, Y, lam, weights, centers):
        model = jk.fit(
            jk.RBF(gamma), X, Y, lam, weights, True, solver=jk.Nystrom(centers, iterative=iterative)
        )
        return (model(Z) ** 2).sum()

    def derivatives(iterative):
        inputs = iterative, 0.3, X, Y, 0.1, W, CENTERS
        return jax.tree.leaves((jax.grad(total, range(1, 7))(*inputs), jax.hessian(total, 1)(*inputs)))

    for found, expected in zip(derivatives(True), derivatives(False), strict=True):
        assert_close(found, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "y"),
    [(jk.Softmax(3), np.digitize(Y[:, 0], [-0.3, 0.3])), (jk.Quantile(0.7), Y[:, 0])],
    ids=["smooth", "kinked"],
)
def test_both_routes_agree_under_other_losses(loss, y):
    masked = np.where(W[:, None] > 0, X, np.nan)

    def answers(iterative):
        def total(gamma, lam, centers):
            solver = jk.Nystrom(centers, iterative=iterative)
            values = jk.fit(jk.RBF(gamma), masked, y, lam, W, True, loss=loss, solver=solver)(Z)
            return (values**2).sum(), values

        return jax.tree.leaves(jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(0.3, 0.1, CENTERS))

    for found, expected in zip(answers(True), answers(False), strict=True):
        assert_close(found, expected, 1e-4)


@pytest.mark.slow
def test_both_routes_have_the_same_uncertainty_and_files(tmp_path):
    def answers(iterative):
        solver = jk.Nystrom(24, iterative=iterative)
        model = jk.fit(jk.RBF(0.3), X, Y, 0.1, W, True, solver=solver, mean=lambda x: x[0])
        jk.save(tmp_path / "model", model)
        loaded, batch = jk.load(tmp_path / "model", [model.mean]), np.array([0.1, 1.0])
        return [
            model.variance(Z),
            model.covariance(Z),
            *model.leave_one_out(),
            loaded.variance(Z),
            model.update(Z, Z[:, :2])(Z),
            model.sample_functions(jax.random.key(0), 2)(Z),
            jk.fit(jk.RBF(0.3), X, Y[:, 0] > 0, loss=jk.Logistic(), solver=solver).variance(Z),
            jax.vmap(lambda lam: jk.fit(jk.RBF(0.3), X, Y * [0, 1], lam, solver=solver)(Z))(batch),
        ]

    for found, expected in zip(answers(True), answers(False), strict=True):
        assert_close(found, expected, 1e-5)


@pytest.mark.hard
@pytest.mark.parametrize("d", [1, 4])
@pytest.mark.slow
def test_float32_is_right_or_flagged(d, float32):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, d)).astype("f").astype(float)
    signal, even = np.sin(2 * rows.sum(axis=1) / d**0.5), np.ones(3000)
    noisy, centers, accepted = signal + 0.2 * rng.normal(size=3000), rows[:200], 0
    solver = jk.Nystrom(centers, iterative=True)
    run = jax.jit(lambda gamma, y, lam, w: jk.fit(jk.RBF(gamma), rows, y, lam, w, True, solver=solver))
    cases = [
        (gamma, y, lam, even)
        for gamma in (0.02, 0.3, 3.0)
        for y in (signal, noisy)
        for lam in (1.0, 1e-2, 1e-5)
    ]
    cases += [(0.3, noisy + 1e3, 0.1, even), (0.3, noisy, 0.1, np.r_[1e7, even[1:]])]
    cases += [(0.3, noisy, 0.1, np.where(rows[:, 0] > 0, 1e4, 1))]
    for gamma, y, lam, weights in cases:
        model, expected = (
            run(gamma, y, lam, weights),
            best_in_span(rows, y, centers, centers, lam, weights, gamma),
        )
        accepted += int(model.info.ok)
        assert model.info.ok or lam < 1, gamma
        error = np.quantile(np.abs(model(centers) - expected), 0.9) / np.ptp(expected)
        assert not model.info.ok or error < 0.015, (gamma, lam, weights.max(), error)
    assert accepted >= 10


@pytest.mark.slow
def test_float32_hides_no_light_rows_or_short_features_and_takes_a_large_lam(float32):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 2)).astype("f").astype(float)
    y, centers, even = (
        np.sin(2 * rows[:, 0]) + rows[:, 1] + 0.1 * rng.normal(size=3000),
        rows[:60],
        np.ones(3000),
    )
    solver = jk.Nystrom(centers, iterative=True)
    run = jax.jit(lambda lam, w: jk.fit(jk.RBF(3.0), rows, y, lam, w, True, solver=solver))
    few, most = np.r_[even[3:], [1e4] * 3], rows[:, 0] > -1.3
    cases = [(0.1, few, True), (0.1, 1 + 30.0 * most, True), (0.1, 1 + 1e4 * most, False), (1e4, even, True)]
    for lam, weights, must_fit in cases:
        model, expected = run(lam, weights), best_in_span(rows, y, rows, centers, lam, weights, 3.0)
        assert model.info.ok or not must_fit
        assert not model.info.ok or np.abs(model(rows) - expected).max() < 0.01 * np.ptp(expected)
    linear = jax.jit(
        lambda X: jk.fit(jk.Linear(), X, y[:600], 0.1, solver=jk.Nystrom(X[:40], iterative=True))
    )
    for raw in (rows[:600] * [1, length] for length in (1, 30, 100, 300)):
        model, expected = linear(raw), raw @ np.linalg.solve(raw.T @ raw + 0.1 * np.eye(2), raw.T @ y[:600])
        assert model.info.ok
        assert_close(model(raw), expected, 1e-4)


def test_many_centres_iterate_by_default_and_hold_two_half_matrices(float32_only):
    rows = jax.ShapeDtypeStruct((10**6, 8), "float32")
    used = temporary_bytes(lambda X: jk.fit(jk.RBF(), X, X[:, 0], solver=jk.Nystrom(10_000)).alpha, rows)
    assert used < 2.2 * 4 * 10_000**2


@pytest.mark.slow
def test_an_iteration_that_fails_falls_back_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(nystrom_iteration, "is_cheaper", lambda *_: True)
    model = jk.fit(jk.RBF(0.3), X, Y, 0.1, W, True, solver=jk.Nystrom(CENTERS, tol=1e-30))
    assert_close(model(Z), best_in_span(X, Y, Z, CENTERS, 0.1, W))
    with pytest.raises(jk.FitError, match="iterative=False"):
        jk.fit(jk.RBF(0.3), X, Y, solver=jk.Nystrom(CENTERS, tol=1e-30, iterative=True))

    def total(lam, **options):
        model = jk.fit(jk.RBF(0.3), X, Y, lam, W, True, solver=jk.Nystrom(CENTERS, **options))
        return model(Z).sum(), model.info.ok

    lams, step = np.array([0.1, 0.2]), 1e-5
    (values, ok), slopes = jax.jit(jax.vmap(jax.value_and_grad(partial(total, tol=1e-30), has_aux=True)))(
        lams
    )
    expected = lambda lams: np.array([best_in_span(X, Y, Z, CENTERS, lam, W).sum() for lam in lams])  # noqa: E731
    assert ok.all()
    assert_close(values, expected(lams))
    assert_close(slopes, (expected(lams + step) - expected(lams - step)) / (2 * step), 1e-5)


@pytest.mark.slow
def test_minibatches_learn_the_kernel_the_noise_and_the_centres(dtype):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.uniform(0, 6, (5000, 2)) * [1, 100], columns=["a", "b"])
    signal = 40 + np.sin(2 * rows["a"]) * np.cos(rows["b"] / 200)
    y, options = signal + 0.1 * rng.normal(size=5000), dict(solver=jk.Nystrom(30), subset=200)
    model, trace = jk.tune(jk.RBF([1.0, 1.0]), rows, y, batch_size=256, **options)
    before = jk.tune(jk.RBF([1.0, 1.0]), rows, y, batch_size=256, max_steps=0, **options)[0]

    def bound(one):
        with jax.enable_x64(True):
            return float(
                jk.log_marginal_likelihood(one.kernel, rows, y, one.lam, intercept=True, solver=one.solver)
            )

    assert np.std(model(rows[["b", "a"]]) - signal) < 0.02
    assert 0.008 < model.lam < 0.013
    assert bound(model) > bound(before) + 100
    assert trace.loss.shape == (201,)
    assert abs(trace.loss[-40:].mean() + bound(model)) < 0.05 * 5000


@pytest.mark.parametrize("options", [{}, {"solver": jk.Nystrom(5), "loss": jk.Huber()}])
def test_minibatches_are_for_nystrom_and_the_squared_loss(options):
    with pytest.raises(ValueError, match="batch_size is for"):
        jk.tune(jk.RBF(), X, Y, batch_size=10, **options)


@pytest.mark.parametrize(
    "k", [jk.RBF(), pytest.param(jk.RBF() + jk.Linear() + 10, marks=pytest.mark.slow)], ids=["plain", "trend"]
)
def test_sorted_batches_are_warned_of(k):
    x = np.random.default_rng(0).uniform(0, 30, 1000)

    def streamed(x):
        return jk.fit_batches(k, [(one, np.sin(one)) for one in x.reshape(5, -1)], solver=jk.Nystrom(40))

    with pytest.warns(UserWarning, match="4 of 5 batches lie far from every centre"):
        streamed(np.sort(x))
    with warnings.catch_warnings(action="error"):
        streamed(x)


@pytest.mark.parametrize("make", [lambda: jk.Nystrom(5, iterative="no"), lambda: jk.CG(hold="no")])
def test_a_choice_of_route_is_true_false_or_none(make):
    with pytest.raises(ValueError, match="True, False or None"):
        make()
