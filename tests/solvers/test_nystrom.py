import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import tiled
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

X, Y, Z = data(101, targets=(2,))
WEIGHTS, CENTERS = uneven_weights(101), data(35, seed=1)[0]


def through_centers(A, B):
    return rbf(A, CENTERS) @ np.linalg.solve(rbf(CENTERS, CENTERS), rbf(CENTERS, B))


@pytest.mark.parametrize(("route", "intercept"), [("whole", False), ("tiled", True)], indirect=["route"])
def test_is_the_gaussian_process_of_the_centres_kernel(route, intercept, dtype):
    arguments = jk.RBF(0.3), X, Y + 3, 0.1, WEIGHTS, intercept
    mean, covariance, evidence = gaussian_process(X, Y + 3, Z, 0.1, WEIGHTS, intercept, through_centers)
    covariance += rbf(Z, Z) - through_centers(Z, Z)
    bound = evidence - WEIGHTS @ (1 - np.diag(through_centers(X, X))) / 0.1
    model, tolerance = (
        jk.fit(*arguments, solver=jk.Nystrom(CENTERS)),
        {"float32": 1e-3, "float64": 1e-9}[dtype],
    )
    assert_close(model(Z), mean, tolerance)
    assert_close(model.covariance(Z), covariance, tolerance)
    assert_close(model.variance(Z), np.diag(covariance), tolerance)
    assert_close(jk.log_marginal_likelihood(*arguments, solver=jk.Nystrom(CENTERS)), bound, tolerance)


@pytest.mark.parametrize("method", ["uniform", "pivoted"])
def test_enough_centres_are_exact_and_never_masked_rows(method):
    hidden = np.where(WEIGHTS[:, None] > 0, X, np.nan)
    model = jk.fit(jk.RBF(0.3), hidden, Y, 0.1, WEIGHTS, solver=jk.Nystrom(500, method=method))
    assert_close(model(Z), gaussian_process(X, Y, Z, 0.1, WEIGHTS)[0], 1e-7)


def test_pivoting_finds_a_small_far_cluster():
    x = np.concatenate([np.linspace(0, 1, 995), np.linspace(50, 51, 5)])
    model = jk.fit(jk.RBF(), x, np.sin(x), 1e-3, solver=jk.Nystrom(12, method="pivoted"))
    assert_close(model(x), np.sin(x), 0.02)


@pytest.mark.slow
def test_derivatives_to_second_order():
    def outputs(k, X, centers, lam, weights):
        arguments = k, X, Y, lam, weights, True
        model = jk.fit(*arguments, solver=jk.Nystrom(centers))
        bound = jk.log_marginal_likelihood(*arguments, solver=jk.Nystrom(centers))
        return jnp.sin(model(Z)).sum() + model.variance(Z).sum() + bound / 100

    check_derivatives(outputs, (jk.RBF(0.3), X, CENTERS[:12], 0.1, WEIGHTS))


@pytest.mark.hard
@pytest.mark.slow
def test_float32_with_many_rows_and_dependent_centres():
    X, y, Z = data(30_000, 2)
    for lam in (1e-2, 1e-4):
        narrow, wide = (
            jk.fit(jk.RBF(0.3), X.astype(dtype), y.astype(dtype), lam, intercept=True, solver=jk.Nystrom(200))
            for dtype in ("float32", "float64")
        )
        assert_close(narrow(Z), wide(Z), 1e-2)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.hard
def test_float32_does_not_depend_on_how_the_sums_round(seed):
    """Another order of the rows rounds as another processor would."""
    X, y, Z = data(30_000, 2)
    solver, order = jk.Nystrom(X[:200]), np.random.default_rng(seed).permutation(len(X))
    wide = jk.fit(jk.RBF(0.3), X, y, 1e-4, intercept=True, solver=solver)
    X, y = X[order].astype("float32"), y[order].astype("float32")
    assert_close(jk.fit(jk.RBF(0.3), X, y, 1e-4, intercept=True, solver=solver)(Z), wide(Z), 1e-2)


def test_never_holds_rows_by_centres(float32):
    def gradient(k, X, y):
        return jax.grad(lambda k: jk.log_marginal_likelihood(k, X, y, solver=jk.Nystrom(500)))(k)

    assert temporary_bytes(gradient, jk.RBF(), jnp.zeros((10**6, 4)), jnp.zeros(10**6)) < 4 * 500 * 10**6 / 10


@pytest.mark.slow
def test_tunes_on_the_bound():
    X, y, Z = data(300, 2)
    model, _ = jk.tune(jk.RBF(), X, y, solver=jk.Nystrom(40, method="pivoted"))
    assert_close(model(Z), jk.tune(jk.RBF(), X, y)[0](Z), 0.02)


@tiled
def test_batches_give_the_same_model(route):
    solver = jk.Nystrom(CENTERS)
    batches = ((X[rows], Y[rows] + 3, WEIGHTS[rows]) for rows in np.split(np.arange(101), [1, 1, 51]))
    streamed = jk.fit_batches(jk.RBF(0.3), batches, 0.1, intercept=True, solver=solver)
    whole = jk.fit(jk.RBF(0.3), X, Y + 3, 0.1, WEIGHTS, True, solver=solver)
    assert_close(streamed(Z), whole(Z))
    assert_close(streamed.variance(Z), whole.variance(Z))


def test_batches_take_a_thousand_centres():
    """At this size XLA's CPU compiler hangs on some ways of making a matrix symmetric."""
    X, y, Z = data(1200)
    solver = jk.Nystrom(X[:1000])
    streamed = jk.fit_batches(jk.Matern(), [(X, y)], 0.1, solver=solver)
    assert_close(streamed(Z), jk.fit(jk.Matern(), X, y, 0.1, solver=solver)(Z), 1e-7)


@pytest.mark.parametrize(
    ("batches", "centers", "message"),
    [
        ([], 5, "no rows"),
        ([(X, Y)], 200, "101 rows, too few"),
        ([(X, Y), (X, Y * np.nan)], 5, "batch 1: y has nan"),
        ([(X, Y), (X[:, :2], Y)], 5, r"\(101, 2\).*\(101, 4\)"),
        ([(X, Y)], CENTERS[:, :2], r"centers has shape \(35, 2\)"),
    ],
)
def test_bad_batches_are_refused(batches, centers, message):
    with pytest.raises(ValueError, match=message):
        jk.fit_batches(jk.RBF(), batches, solver=jk.Nystrom(centers))


def test_float32_keeps_its_accuracy_on_many_rows():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 300_000)
    y, z, solver = np.cos(4 * x) + rng.normal(size=len(x)), x[:50], jk.Nystrom(x[:40])
    exact = jk.fit(jk.RBF(2.0), x, y, 0.1, solver=solver)(z)
    x, y = x.astype("float32"), y.astype("float32")
    assert_close(jk.fit(jk.RBF(2.0), x, y, 0.1, solver=solver)(z), exact, 2e-3)
    assert_close(jk.fit_batches(jk.RBF(2.0), [(x, y)], 0.1, solver=solver)(z), exact, 2e-3)
