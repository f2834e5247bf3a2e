"""Weights of y's shape, which give each target its own holes."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import assert_close, check_derivatives, data, gaussian_process

import jaxkern as jk

X, Y, Z = data(41, 2, targets=(2,))
WEIGHTS = np.where(np.arange(82).reshape(41, 2) % 5 < [2, 1], 0, np.linspace(0.3, 7, 82).reshape(41, 2))
HOLEY, K, KEY = np.where(WEIGHTS > 0, Y, np.nan), jk.RBF(0.3).named("a"), jax.random.key(0)


def test_each_target_is_its_own_fit(dtype):
    model = jk.fit(K, X, HOLEY, 0.1, WEIGHTS, True)
    assert isinstance(model, jk.Model) and np.array_equal(model.weights, WEIGHTS.astype(dtype))
    assert_close(jk.gram(K, Z, model.centers) @ model.alpha + model.intercept[None], model(Z), 1e-4)
    total = 0
    for j in range(2):
        mean, covariance, likelihood = gaussian_process(X, Y[:, j], Z, 0.1, WEIGHTS[:, j], True)[:3]
        assert_close(model(Z)[:, j], mean, 1e-4)
        assert_close(model.variance(Z)[:, j], np.diag(covariance), 1e-4)
        assert_close(model.covariance(Z)[:, j, :, j], covariance, 1e-4)
        total += likelihood
    assert_close(jk.log_marginal_likelihood(K, X, HOLEY, 0.1, WEIGHTS, True), total, 1e-4)


@pytest.mark.slow
def test_all_that_a_model_gives(tmp_path):
    def answers(model, Y):
        updated = model.update(Z, Y[:7], 1 + (Y[:7] > 0))
        return (
            model(Z),
            model.log_prob(Z, Y[:7]),
            *model.interval(Z, 0.7, conformal=True),
            *model.leave_one_out(),
            model.component("a")(Z),
            model.norm(),
            model.compact()(Z),
            updated.variance(Z),
        )

    def mean(x):
        return jnp.array([1.0, -2.0]) * x

    jk.save(tmp_path / "model.npz", jk.fit(K, X, HOLEY, 0.1, WEIGHTS, True, mean=mean))
    model = jk.load(tmp_path / "model.npz", [mean])
    alone = jk.fit(K, X, Y[:, 1], 0.1, WEIGHTS[:, 1], True, mean=lambda x: -2 * x[1])
    for ours, expected in zip(answers(model, Y), answers(alone, Y[:, 1]), strict=True):
        assert_close(ours[..., 1], expected)
    for draws in (model.sample(KEY, Z, 400), model.sample_functions(KEY, 400)(Z)):
        assert np.all(abs(draws.mean(axis=0) - model(Z)) < 0.25 * np.sqrt(model.variance(Z)))


@pytest.mark.slow
def test_derivatives():
    def predictions(gamma, weights, Y):
        return jk.fit(jk.RBF(gamma), X, jnp.where(WEIGHTS > 0, Y, jnp.nan), 0.1, weights * WEIGHTS)(Z).sum()

    check_derivatives(predictions, (0.3, np.ones_like(Y), Y), order=1)


def test_a_table_of_weights_is_matched_by_name():
    targets, weights = (pd.DataFrame(part, columns=["a", "b"]) for part in (HOLEY, WEIGHTS))
    assert_close(
        jk.fit(K, X, targets, 0.1, weights[["b", "a"]], True)(Z), jk.fit(K, X, HOLEY, 0.1, WEIGHTS, True)(Z)
    )


@pytest.mark.slow
def test_tune_ends_at_the_optimum_of_the_entries_that_are_seen():
    units = np.array([[1.0, 1e4]])
    model, trace = jk.tune(jk.RBF(), X, HOLEY * units, weights=WEIGHTS)

    def likelihood(logs):
        gamma, variance, lam, ratio = np.exp(logs)
        return sum(
            float(
                jk.log_marginal_likelihood(
                    jk.RBF(gamma, s * variance), X, (Y * units)[:, j], s * lam, WEIGHTS[:, j], True
                )
            )
            for j, s in enumerate([ratio**2, ratio**-2])
        )

    best = np.log([model.kernel.gamma, model.kernel.variance, model.lam, model.target_scales[0]])
    assert trace.converged and abs(likelihood(best) + trace.loss[-1]) < 1e-6
    assert all(likelihood(best + step) < likelihood(best) for step in np.vstack([np.eye(4), -np.eye(4)]) / 20)
    assert_close(model.noise(Z)[0], model.lam * model.target_scales**2)


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (None, r"weights=~np.isnan\(y\)"),
        (np.ones((41, 2)), "nan in row 0, column 0"),
        (np.ones((41, 3)), "y's shape"),
        (WEIGHTS * [1, 0], "Every weight of target 1"),
        (-WEIGHTS, "not negative"),
    ],
)
def test_refusals(weights, words):
    with pytest.raises(ValueError, match=words):
        jk.fit(K, X, HOLEY, 0.1, weights)
