"""Laplace's approximation, draws as functions, and the estimate of variances."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close
from scipy.integrate import quad
from scipy.linalg import block_diag
from scipy.special import expit, softmax
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessClassifier, kernels
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 4, (30, 2)), rng.uniform(-1, 5, (5, 2))
y = np.sin(X.sum(axis=1)) + 0.1 * rng.normal(size=30)
LABELS, COUNTS, WEIGHTS = np.digitize(y, [-0.4, 0.4]), rng.poisson(np.exp(1 + y)), np.arange(30) % 4 / 2
K, CROSS, PRIOR = (rbf_kernel(a, b, 0.5) for a, b in [(X, X), (Z, X), (Z, Z)])
KEY = jax.random.key(0)
SOLVERS = [None, *(pytest.param(one, marks=pytest.mark.slow) for one in (jk.CG(), jk.Nystrom(X)))]
by_name = lambda one: type(one).__name__  # noqa: E731


class Probit(jk.Loss):
    is_likelihood = True

    def evaluate(self, y, f):
        return -jax.scipy.special.log_ndtr(y * f)


def laplace(W, lam, classes=1, intercept=False):
    """The covariance at Z under the prior K/λ, for a Hessian W over (row, class)."""
    flat = 1e5 * intercept * (np.eye(classes) - 1 / classes)  # a wide prior on intercepts that sum to zero
    full, cross, prior = (
        np.kron(part, np.eye(classes)) / lam + np.kron(np.ones_like(part), flat) for part in (K, CROSS, PRIOR)
    )
    return prior - cross @ np.linalg.solve(np.eye(len(W)) + W @ full, W) @ cross.T


@pytest.mark.parametrize("solver", SOLVERS, ids=by_name)
def test_logistic_is_scikit_learns(solver):
    peer = GaussianProcessClassifier(5 * kernels.RBF(1.0), optimizer=None).fit(X, y > 0)
    model = jk.fit(jk.RBF(0.5), X, y > 0, 0.2, loss=jk.Logistic(), solver=solver)
    assert_close(model.variance(Z), peer.latent_mean_and_variance(Z)[1], 1e-5)
    assert_close(model.predict_proba(Z, averaged=True), peer.predict_proba(Z), 1e-3)


@pytest.mark.parametrize("lam", [3.0, 1e-3])
def test_averaged_probabilities_are_the_integral(lam, dtype):
    model = jk.fit(jk.RBF(0.5), X, y > 0, lam, loss=jk.Logistic())
    expected = [
        quad(lambda f, m=m, s=s: expit(f) * norm.pdf(f, m, s), m - 9 * s, m + 9 * s, points=[0], limit=200)[0]
        for m, s in zip(
            np.asarray(model(Z), float), np.sqrt(np.asarray(model.variance(Z), float)), strict=True
        )
    ]
    assert_close(model.predict_proba(Z, averaged=True)[:, 1], expected, 1e-5)


def test_poisson_with_weights_a_mean_and_two_columns():
    counts = np.column_stack([COUNTS, COUNTS[::-1]])
    model = jk.fit(jk.RBF(0.5), X, counts, 0.7, WEIGHTS, loss=jk.Poisson(), mean=lambda x: x[0] / 4)
    expected = [laplace(np.diag(WEIGHTS * rates), 0.7) for rates in np.asarray(model.predict(X)).T]
    assert_close(model.variance(Z), np.column_stack(list(map(np.diag, expected))), 1e-6)
    assert_close(model.covariance(Z).transpose(1, 0, 3, 2).reshape(10, 10), block_diag(*expected), 1e-6)


def test_your_own_likelihood_with_an_intercept(tmp_path):
    signs = np.sign(y)
    model = jk.fit(jk.RBF(0.5), X, signs, 0.5, intercept=True, loss=Probit())
    margins = signs * np.asarray(model(X))
    ratio = norm.pdf(margins) / norm.cdf(margins)
    cross, noise = CROSS / 0.5 + 1e6, np.diag(1 / (ratio * (ratio + margins)))
    expected = PRIOR / 0.5 + 1e6 - cross @ np.linalg.solve(K / 0.5 + 1e6 + noise, cross.T)
    jk.save(tmp_path / "model.npz", model)
    assert_close(jk.load(tmp_path / "model.npz", [Probit]).covariance(Z), expected, 1e-5)


def test_two_classes_are_as_uncertain_under_softmax_as_under_the_logistic_loss():
    rare = np.arange(30) < 3
    both = jk.fit(jk.RBF(0.5), X, rare, 10.0, intercept=True, loss=jk.Softmax(2)).covariance(Z)
    expected = jk.fit(jk.RBF(0.5), X, rare, 5.0, intercept=True, loss=jk.Logistic()).covariance(Z)
    assert_close(np.einsum("iajb,a,b->ij", both, [-1, 1], [-1, 1]), expected, 1e-6)


@pytest.mark.parametrize(
    "solver, intercept",
    [
        (None, False),
        *(pytest.param(one, True, marks=pytest.mark.slow) for one in (None, jk.CG(), jk.Nystrom(X))),
    ],
    ids=by_name,
)
def test_softmax(solver, intercept):
    model = jk.fit(jk.RBF(0.5), X, LABELS, 0.3, WEIGHTS, intercept, jk.Softmax(3), solver)
    shares = np.asarray(model.predict_proba(X))
    expected = laplace(
        block_diag(*[w * (np.diag(p) - np.outer(p, p)) for w, p in zip(WEIGHTS, shares, strict=True)]),
        0.3,
        3,
        intercept,
    )
    assert_close(model.covariance(Z).reshape(15, 15), expected, 1e-4 if intercept else 1e-5)
    assert_close(model.variance(Z), np.diag(expected).reshape(5, 3), 1e-4 if intercept else 1e-5)
    draws = (
        np.random.default_rng(0).multivariate_normal(np.ravel(model(Z)), expected, 100_000).reshape(-1, 5, 3)
    )
    assert_close(model.predict_proba(Z, averaged=True), softmax(draws, axis=2).mean(axis=0), 1e-2)
    assert_close(np.cov(model.sample(KEY, Z, 20_000).reshape(-1, 15).T), expected, 0.05)


@pytest.mark.slow
def test_laplace_under_transformations():
    value = jax.jit(
        lambda gamma: jk.fit(jk.RBF(gamma), X, y > 0, loss=jk.Logistic()).predict_proba(Z, averaged=True)[
            0, 1
        ]
    )
    assert_close(jax.grad(value)(0.5), (value(0.5001) - value(0.4999)) / 2e-4, 1e-5)
    assert_close(jax.vmap(value)(jnp.array([0.5, 1.0]))[1], value(1.0))


def test_a_loss_that_is_no_likelihood_has_no_variance():
    with pytest.raises(TypeError, match="a loss that is a likelihood"):
        jk.fit(jk.RBF(), X, y, loss=jk.Huber(1.0)).variance(Z)


FEATURED = [
    2.0 * jk.RBF([0.5, 0.2]),
    jk.Matern(0.3, nu=0.5) + jk.RationalQuadratic(0.4, 0.7) * jk.Periodic(period=3.0) + 0.3,
    (jk.RBF(0.1) + jk.Laplacian(0.5)) * (jk.Matern(2.0) + jk.Linear(0.1)).on(jnp.sin),
]


@pytest.mark.parametrize("k", FEATURED, ids=["scaled", "sum", "product"])
def test_fourier_features_of_sums_and_products(k):
    features = jk.fourier_features(k, X, 60_000)
    assert_close(features @ features.T, jk.gram(k, X), 0.03)
    assert_close(jk.fourier_features(k, X[3:5], 60_000), features[3:5], 1e-6)


def moments_agree(model, queries, count=4000):
    draws = np.asarray(model.sample_functions(KEY, count)(queries)).reshape(count, -1)
    covariance = np.reshape(model.covariance(queries), (draws.shape[1], -1))
    deviations = np.sqrt(np.diag(covariance))
    assert np.all(np.abs(draws.mean(axis=0) - np.ravel(model(queries))) < 0.08 * deviations)
    assert np.all(np.abs(np.cov(draws.T) - covariance) < 0.12 * np.outer(deviations, deviations))


@pytest.mark.parametrize(
    "solver", [*SOLVERS[:2], pytest.param(jk.Nystrom(8), marks=pytest.mark.slow)], ids=by_name
)
@pytest.mark.slow
def test_draws_have_the_posteriors_moments(solver):
    model = jk.fit(
        jk.RBF(0.5) + jk.Matern(0.1), X, y, 1e-3, WEIGHTS, True, solver=solver, mean=lambda x: x[0]
    )
    moments_agree(model, np.vstack([Z, X[1:3]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, targets",
    [(jk.Poisson(), np.c_[COUNTS, LABELS]), (jk.Softmax(3), LABELS)],
    ids=["Poisson", "Softmax"],
)
def test_draws_under_laplace(loss, targets):
    moments_agree(jk.fit(jk.RBF(0.5), X, targets, 0.3, intercept=True, loss=loss), Z)


@pytest.mark.slow
def test_draws_from_observations():
    groups = [jk.at(X[:9], lambda f, x: jax.grad(f)(x)), jk.at(X[9:], lambda f, x: f(x + 1) - f(x) / 2)]
    moments_agree(jk.fit(jk.RBF(0.5), groups, [X[:9], y[9:]], 0.01), jk.at(Z, lambda f, x: jax.grad(f)(x)))


def test_a_draw_is_one_differentiable_function(dtype):
    draws = jk.fit(jk.RBF(0.5), X, np.c_[y, -y], 0.01).sample_functions(KEY, 3)
    values = draws(Z)
    assert values.shape == (3, 5, 2) and values.dtype == dtype
    assert_close(jax.jit(lambda draws: draws(Z[2:]))(draws), values[:, 2:], 1e-4)
    step = np.array([1e-2, 0])
    differences = (draws(Z[:1] + step) - draws(Z[:1] - step))[1, 0, 0] / 2e-2
    assert_close(jax.grad(lambda z: draws(z[None])[1, 0, 0])(Z[0])[0], differences, 2e-2)
    with pytest.raises(TypeError, match="sample_functions is for the built-in"):
        jk.fit(lambda a, b: a @ b, X, y).sample_functions(KEY)


@pytest.mark.parametrize("k", [jk.RBF(0.5), jk.Matern(0.5, nu=2.5)], ids=repr)
@pytest.mark.slow
def test_the_estimates_error_is_as_stated(k):
    points = np.random.default_rng(1).uniform(0, 6, (900, 2))
    model = jk.fit(k, points[:600], np.sin(points[:600, 0]), 1e-3, intercept=True, solver=jk.CG())
    exact = jk.fit(k, points[:600], np.zeros(600), 1e-3, intercept=True).variance(points[600:])
    ratios = model.variance_estimator()(points[600:]) / exact
    assert np.median(exact) < 1e-2
    assert abs(ratios.mean() - 1) < 0.08
    assert np.sqrt(np.mean((ratios - 1) ** 2)) < 1.4 * np.sqrt(2 / 128)
