"""Outliers, heavy weights and small λ: the right answer, or a flag with the true cause."""

import jax
import numpy as np
import pytest
from reference import assert_close, gaussian_process, rbf
from scipy.special import softmax
from workloads import sweep

import jaxkern as jk

pytestmark = pytest.mark.hard
rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 6, (200, 2)), rng.uniform(0, 6, (30, 2))
y = np.sin(X[:, 0]) + 0.1 * rng.normal(size=200)


def first_is(value, rest=y):
    return np.append(value, rest[1:])


@pytest.mark.parametrize("loss", [jk.Huber(0.2), jk.Quantile(0.33), jk.EpsilonInsensitive()], ids=repr)
@pytest.mark.slow
def test_an_outliers_size_does_not_matter(loss, float32):
    expected, *found = (
        jk.fit(jk.RBF(0.5), X, first_is(value), 0.1, intercept=True, loss=loss)(Z)
        for value in (100, 999_999, 1e8)
    )
    assert_close(found, [expected] * 2, 1e-3)
    assert_close(expected, np.sin(Z[:, 0]), 0.35)


@pytest.mark.slow
def test_nor_does_it_in_tuning(float32):
    def tuned(value):
        rows, held_out = (X[:60], first_is(value)[:60]), (X[60:], first_is(value, y[60:]))
        return jk.tune(jk.RBF(), *rows, loss=jk.Huber(0.2), validation=held_out)[0](Z)

    assert_close(tuned(1e8), tuned(100), 2e-2)
    assert_close(tuned(1e8), np.sin(Z[:, 0]), 0.3)


@pytest.mark.parametrize("weight", [1e9, 1e12])
def test_one_heavy_weight_under_cg(weight, dtype):
    weights = first_is(weight, np.ones(200))
    model = jk.fit(jk.RBF(0.3), X, y, 0.1, weights, True, solver=jk.CG())
    mean, covariance, _ = gaussian_process(X, y, Z, 0.1, weights, True)
    assert_close(model(Z), mean, 2e-3)
    assert_close(model.variance(Z), np.diag(covariance), 1e-2)


def test_one_heavy_weight_in_tuning(float32):
    model, trace = jk.tune(jk.RBF(), X, first_is(np.sin(X[0, 0])), weights=first_is(1e9, np.ones(200)))
    assert_close(model(Z), np.sin(Z[:, 0]), 0.2)
    assert not trace.lam_at_bound


@pytest.mark.parametrize("weight", [1.0, 1e9])
@pytest.mark.slow
def test_a_nearly_separable_softmax_reaches_its_optimum(weight):
    labels, weights = np.searchsorted([-0.5, 0.5], y), first_is(weight, np.ones(200))
    model = jk.fit(jk.RBF(0.3), X, labels, 1e-4, weights, True, jk.Softmax(3))
    alpha = np.asarray(model.alpha)
    slopes = weights[:, None] * (
        softmax(rbf(X, X) @ alpha + np.asarray(model.intercept), axis=1) - np.eye(3)[labels]
    )
    assert_close(1e-4 * alpha, -slopes, 1e-3)
    assert np.abs(alpha.sum(axis=0)).max() < 1e-6 * np.abs(alpha).max()


def test_weights_that_a_solver_cannot_resolve_are_named(float32_only):
    with pytest.raises(jk.FitError, match="weights are too uneven.*Row 0"):
        jk.fit(jk.RBF(0.3), X, y, 0.1, first_is(1e12, np.ones(200)), solver=jk.Nystrom(30))


@pytest.mark.parametrize("noise", [0.01, 0.1])
def test_nystrom_at_a_small_lam(noise, float32):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(0, 6, (2000, 1)), np.linspace(1.0, 5.0, 30)[:, None]
    y = np.sin(x[:, 0]) + noise * rng.normal(size=2000)
    model = jk.fit(jk.RBF(0.3), x, y, 1e-4, solver=jk.Nystrom(50))
    A, cross = rbf(x, x) + 1e-4 * np.eye(2000), rbf(x, z)  # so many centres span all that matters
    assert_close(model(z), cross.T @ np.linalg.solve(A, y), 1e-2)
    variance = 1 - np.sum(cross * np.linalg.solve(A, cross), axis=0)
    for found in (model.variance(z), np.diag(model.covariance(z))):
        np.testing.assert_allclose(found, variance, 1e-2)
    beyond = rbf(x, np.array([[-0.2]]))  # past the centres, where float32's jitter would decide it
    assert_close(model.variance([-0.2]), 1 - beyond.T[0] @ np.linalg.solve(A, beyond), 1e-2)


def test_components_that_are_lost_in_rounding(float32_only):
    rows = 1000 + np.random.default_rng(0).normal(size=(200, 3)) * [3, 2, 1]
    for k in (lambda x, z: x @ z, jk.RBF(1e-9)):
        with pytest.raises(jk.FitError, match="lost in the rounding"):
            jk.kernel_pca(k, rows, 2)


def test_a_sampler_sees_the_whole_posterior(float32):
    x = np.linspace(0, 6, 100)[:, None]
    y = np.sin(x[:, 0]) + 0.01 * np.random.default_rng(0).normal(size=100)
    likelihood = jax.jit(
        lambda gamma, variance, lam: jk.log_marginal_likelihood(jk.RBF(gamma, variance), x, y, lam)
    )
    for gamma, variance, lam in [(0.125, 3.0, 1e-4), (0.08, 6.0, 1e-4), (0.2, 1.0, 6e-5), (0.125, 3.0, 2e-4)]:
        expected = gaussian_process(x, y, x, lam, k=lambda A, B, g=gamma, v=variance: v * rbf(A, B, g))[2]
        assert abs(likelihood(gamma, variance, lam) - expected) < 1


@pytest.mark.parametrize(
    ("loss", "solver"),
    [("squared", "Cholesky"), ("squared", "CG"), ("squared", "Nystrom"), ("huber", "Nystrom")],
)
@pytest.mark.slow
def test_part_of_the_sweep(loss, solver):
    # Whether Newton's method ends in time on this one turns on the 14th digit of X, in float64 too.
    edge = "huber", "d = 1, half light, λ = 1e-08"
    cases = sweep.problems(sweep.HAZARDS, (1.0, 1e-3, 1e-8), (1, 2))
    found = list(sweep.outcomes(loss, solver, (one for one in cases if (loss, one[0]) != edge)))
    assert [one for one in found if one.wrong] == []
    assert all(
        one.ok
        for one in found
        if one.case.endswith("λ = 1") and "heavy" not in one.case and "weight" not in one.case
    )


@pytest.mark.slow
def test_kinks_on_centres_among_light_rows_are_right_or_flagged():
    cases = sweep.problems(["plain", "half light"], (1.0, 1e-2), (1,))
    found = list(sweep.outcomes("epsilon", "Nystrom", cases))
    assert [one for one in found if one.wrong] == []
    assert found[0].ok
