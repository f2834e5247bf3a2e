import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import every_route, tiled
from reference import TOLERANCE, assert_close, check_derivatives, data, temporary_bytes, uneven_weights
from scipy import special, stats

import jaxkern as jk

X, Y, Z = data(101, targets=(2,))
X = X @ np.triu(np.ones((4, 4)))
WEIGHTS = uneven_weights(101)


def direct(X, Z, covariance):
    terms = [stats.multivariate_normal(x, covariance).logpdf(Z) for x in X]
    return special.logsumexp(terms, axis=0) - np.log(len(X))


@every_route
@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_agrees_with_scipy(rule, route, dtype):
    spoiled = np.where(WEIGHTS[:, None] > 0, X, np.nan)
    expected = stats.gaussian_kde(X[WEIGHTS > 0].T, rule, WEIGHTS[WEIGHTS > 0])
    density = jk.parzen(spoiled, rule, WEIGHTS)
    assert_close(density.covariance, expected.covariance, TOLERANCE[dtype])
    assert_close(density.log_prob(X[:50] + 0.1), expected.logpdf(X[:50].T + 0.1), TOLERANCE[dtype])


@pytest.mark.parametrize("window", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize(
    ("bandwidth", "covariance"),
    [(0.5, np.eye(2) / 4), ([0.5, 1], np.diag([0.25, 1])), ([[1, 0.3], [0.3, 0.5]],) * 2],
)
def test_mass_moments_and_samples(window, bandwidth, covariance):
    points, weights, axis = np.array([[0.0, 1.0], [1.0, -1.0]]), [3, 1], np.linspace(-8, 8, 401)
    density, grid = jk.parzen(points, bandwidth, weights, window=window), np.dstack(np.meshgrid(axis, axis))
    mass = np.asarray(density(grid.reshape(-1, 2))) * 0.04**2
    expected = np.cov(points.T, aweights=weights, ddof=0) + covariance
    assert_close(mass.sum(), 1.0, 1e-4)
    assert_close(np.cov(grid.reshape(-1, 2).T, aweights=mass, ddof=0), expected, 1e-3)
    assert_close(np.cov(density.sample(jax.random.key(0), 50_000).T), expected, 0.02)


@pytest.mark.hard
def test_narrow_data(dtype):
    assert 33 < jk.parzen(np.random.default_rng(0).normal(0, 0.01, 200))([0.0])[0] < 43


@tiled
@pytest.mark.parametrize(("d", "offset"), [(1, 1e3), (4, 50), (500, 1)])
@pytest.mark.hard
def test_far_tails_and_high_dimension(d, offset, route, dtype):
    X, _, Z = data(80, d)
    terms = stats.norm.logpdf(Z[:, None] + offset, X[None], 0.1).sum(axis=2)
    expected = special.logsumexp(terms, axis=1) - np.log(80)
    assert_close(jk.parzen(X, 0.1).log_prob(Z + offset), expected, TOLERANCE[dtype] / 100)


@pytest.mark.hard
def test_widely_spread_points(float32):
    X = np.arange(4000.0)[:, None] + np.zeros(5)
    assert_close(jk.parzen(X, 1.0).log_prob(X[::20] + 0.25), direct(X, X[::20] + 0.25, np.eye(5)), 1e-5)


@pytest.mark.slow
def test_leave_one_out_bandwidth_is_a_maximum_with_a_gradient():
    def held_out(covariance):
        return sum(direct(np.delete(X[:30, :2], i, 0), X[i, :2], covariance) for i in range(30))

    density = jk.parzen(X[:30, :2], "leave_one_out")
    best = held_out(density.covariance)
    assert_close(density.leave_one_out().sum(), best)
    for scales in ([0.95, 1], [1.05, 1], [1, 0.95], [1, 1.05]):
        assert held_out(np.outer(scales, scales) * np.asarray(density.covariance)) < best
    # Scaling the data scales the best covariance by its square.
    slope = jax.grad(lambda s: jk.parzen(s * X[:30, :2], "leave_one_out").covariance[0, 0])(1.0)
    assert_close(slope, 2 * density.covariance[0, 0], 1e-3)


@tiled
def test_derivatives(route):
    def outputs(X, Y, Z, weights, bandwidth):
        smoother = jk.nadaraya_watson(X, Y, bandwidth, weights, window="epanechnikov")
        return jk.parzen(X, "scott", weights).log_prob(Z).sum() + smoother(Z).sum()

    check_derivatives(outputs, (X, Y, Z, WEIGHTS, np.full(4, 2.0)), order=1)


def test_smoother(dtype):
    near = WEIGHTS * np.exp(-((Z[:, None] - X[None]) ** 2).sum(axis=2) / 2)
    expected = near @ Y / near.sum(axis=1, keepdims=True)
    assert_close(jk.nadaraya_watson(X, Y, 1.0, WEIGHTS)(Z), expected, TOLERANCE[dtype])
    assert jk.nadaraya_watson([0, 1], [2, 4], 0.1)([-500, 500]).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.parzen(X[:, [0, 0]]), "singular"),
        (lambda: jk.parzen(X * [1, 1, 1, 0]), "singular"),
        (lambda: jk.parzen(X[:1]), "singular"),
        (lambda: jk.parzen(X[:, :2], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: jk.parzen(X, [1, 2]), r"\(2,\).*\(101, 4\)"),
        (lambda: jk.parzen(X, 0), "positive"),
        (lambda: jk.parzen(X, "wide"), "scott"),
        (lambda: jk.parzen(X).log_prob(Z[:, :2]), r"\(7, 2\)"),
        (lambda: jk.parzen(np.arange(30) % 3, "leave_one_out"), "repeats"),
        (lambda: jk.nadaraya_watson([0, 1], [2, 4], 0.1, window="epanechnikov")([0, 9]), "row 1"),
    ],
)
def test_refusals(call, message, float32):
    with pytest.raises(ValueError, match=message):
        call()


def test_memory(float32):
    gradient = jax.grad(lambda X, Z: jk.parzen(X).log_prob(Z).sum(), (0, 1))
    assert temporary_bytes(gradient, jnp.zeros((16_384, 8)), jnp.zeros((4096, 8))) < 30e6
