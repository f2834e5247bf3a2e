"""Densities and intervals of new observations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, check_derivatives, data, gaussian_process, uneven_weights
from scipy import integrate, special, stats

import jaxkern as jk
from jaxkern._losses.predictive import central_interval, log_density

X, Y, Z = data(41, 2, targets=(2,))
y, NEW, K = Y[:, 0], np.linspace(-1, 1, 7), jk.RBF(0.3)


def test_the_squared_loss_in_closed_form(dtype):
    weights, own = uneven_weights(), np.linspace(0.5, 3, 7)
    model = jk.fit(K, X, y, 0.1, weights, True)
    mean, covariance = gaussian_process(X, y, Z, 0.1, weights, True)[:2]
    for given, noise in [(None, 0.1), (own, 0.1 / own)]:
        normal = stats.norm(mean, np.sqrt(np.diag(covariance) + noise))
        assert model.log_prob(Z, NEW, given).dtype == dtype
        assert_close(model.log_prob(Z, NEW, given), normal.logpdf(NEW), 1e-4)
        assert_close(np.stack(model.interval(Z, 0.8, given)), np.stack(normal.interval(0.8)), 1e-4)
        assert np.allclose(model.noise(Z, given), noise)


def test_a_masked_entry_counts_for_nothing():
    model, seen = jk.fit(K, X, Y, 0.1), np.arange(14).reshape(7, 2) % 3 > 0
    targets = np.column_stack([NEW, -NEW])
    assert_close(
        model.log_prob(Z, np.where(seen, targets, np.nan), seen),
        np.where(seen, model.log_prob(Z, targets), 0),
    )
    assert np.array_equal(np.isinf(model.interval(Z, weights=seen)[0]), ~seen)
    holey = np.where(seen[:, :1], Z, np.nan)
    assert_close(model.log_prob(holey, targets, seen[:, 0]), model.log_prob(Z, targets, seen[:, 0]))


def test_observations_give_an_array_for_each_group():
    model, slope = jk.fit(K, X, y, 0.1), jk.at(Z, lambda f, x: jax.grad(f)(x))
    values, slopes = model.log_prob([Z, slope], [NEW, Z], [1.0, 4.0])
    assert_close(values, model.log_prob(Z, NEW))
    assert_close(slopes, stats.norm.logpdf(Z, model(slope), np.sqrt(model.variance(slope) + 0.1 / 4)))


def mean_over_f(fn, mean, deviation, peak):
    """The trapezoid rule on a grid that is fine both across the normal and at the likelihood's peak."""
    f = np.union1d(
        mean + deviation * np.linspace(-40, 40, 40001), peak + 1e-3 * np.sinh(np.linspace(-12, 12, 40001))
    )
    return integrate.simpson(fn(f) * stats.norm.pdf(f, mean, deviation), x=f)


def binomial(f):
    return stats.nbinom(2, special.expit(np.log(2) - f) + 1e-300)


# Each has a loss, the distribution of y given f, and cases of (y, mean, deviation).
LIKELIHOODS = {
    "student": (
        jk.StudentT(3.0, 0.1),
        lambda f: stats.t(3, f, 0.1),
        [(0.2, 0, 0.01), (0.2, 0, 0.1), (2.5, 0, 0.5), (30, 0, 20), (1e4, 0, 1)],
    ),
    "near normal": (jk.StudentT(300.0, 0.1), lambda f: stats.t(300, f, 0.1), [(1.0, 0, 0.1), (0, 0, 1)]),
    "poisson": (
        jk.Poisson(),
        lambda f: stats.poisson(np.exp(np.minimum(f, 40))),
        [(0, -3, 0.1), (0, 1, 3), (4, 1, 0.5), (5000, 2, 1), (3000, 8, 0.01)],
    ),
    "binomial": (jk.NegativeBinomial(0.5), binomial, [(0, 0, 2), (7, 1, 0.3), (900, 5, 0.05)]),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_quadrature_whichever_of_f_and_the_noise_is_wider(name):
    loss, given, cases = LIKELIHOODS[name]
    density, ends = (
        jax.jit(lambda *numbers, fn=fn: fn(loss, *numbers)) for fn in (log_density, central_interval)
    )
    is_count = not isinstance(loss, jk.StudentT)
    for target, mean, deviation in np.array(cases, float):

        def averaged(method, at, mean=mean, deviation=deviation):
            peak = np.log(max(at, 0) + 1) if is_count else at
            return mean_over_f(lambda f: getattr(given(f), method)(at), mean, deviation, peak)

        expected = np.log(averaged("pmf" if is_count else "pdf", target))
        assert abs(density(target, mean, deviation**2, 1.0) - expected) < 1e-5
        for end, share in zip(np.asarray(ends(mean, deviation**2, 0.05, None)), (0.05, 0.95), strict=True):
            if is_count:
                assert averaged("cdf", end - 1) < share <= averaged("cdf", end)
            else:
                assert abs(averaged("cdf", end) - share) < 1e-5


def test_labels(dtype):
    model = jk.fit(4 * K, X, y > 0, 0.1, loss=jk.Logistic())
    shares, labels = np.asarray(model.predict_proba(Z, averaged=True)), NEW > 0
    assert_close(model.log_prob(Z, labels), np.log(shares[np.arange(7), labels.astype(int)]), 1e-4)
    lower, upper = model.interval(Z, 0.6)
    assert np.array_equal(lower, shares[:, 0] < 0.2) and np.array_equal(upper, shares[:, 1] > 0.2)
    with pytest.raises(ValueError, match="y has 2 in row 0"):
        model.log_prob(Z, np.full(7, 2))


@pytest.mark.slow
def test_softmax():
    model, labels = jk.fit(K, X, np.digitize(y, [-0.3, 0.3]), loss=jk.Softmax(3)), np.arange(7) % 3
    assert_close(
        model.log_prob(Z, labels), np.log(model.predict_proba(Z, averaged=True)[np.arange(7), labels])
    )
    with pytest.raises(TypeError, match="predict_proba"):
        model.interval(Z)


class Exponential(jk.Loss):
    constant: float = 0.0
    is_likelihood = True

    def evaluate(self, y, f):
        return f + y * jnp.exp(-f) + self.constant

    def predict(self, f):
        return jnp.exp(f)


@pytest.mark.slow
def test_a_users_likelihood_has_intervals_if_it_adds_up_to_one():
    model = jk.fit(K, X, np.exp(y), loss=Exponential())
    mean, deviation = model(Z)[0], model.variance(Z)[0] ** 0.5
    for end, share in zip(model.interval(Z, 0.9), (0.05, 0.95), strict=True):
        found = mean_over_f(
            lambda f, end=end: stats.expon.cdf(end[0], scale=np.exp(f)), float(mean), float(deviation), 0
        )
        assert abs(found - share) < 1e-3
    with pytest.raises(TypeError, match="does not add up to 1"):
        jk.fit(K, X, np.exp(y), loss=Exponential(0.3)).interval(Z)


@pytest.mark.slow
@pytest.mark.parametrize("student", [False, True])
def test_derivatives(student):
    def answers(gamma, noise, level, targets):
        loss = jk.StudentT(10 * noise, noise) if student else jk.Squared()
        model = jk.fit(jk.RBF(gamma), X[:12], y[:12], noise, loss=loss)
        return jnp.concatenate([model.log_prob(Z, targets), *model.interval(Z, level)]) @ np.linspace(
            1, 2, 21
        )

    check_derivatives(answers, (0.3, 0.4, 0.9, NEW), order=1, tolerance=1e-4)


def test_a_conformal_interval_takes_the_ranks_of_refits_errors():
    weights = uneven_weights()
    counted, errors = np.flatnonzero(weights), []
    for row in counted:
        mean, covariance = gaussian_process(X, y, X[[row]], 0.1, weights * (np.arange(41) != row))[:2]
        errors.append((y[row] - mean[0]) / np.sqrt(covariance[0, 0] + 0.1 / weights[row]))
    mean, covariance = gaussian_process(X, y, Z, 0.1, weights)[:2]
    expected = mean + np.sort(errors)[[2, -3], None] * np.sqrt(np.diag(covariance) + 0.1)  # 36 · 0.1 is 3.6
    model = jk.fit(K, X, np.where(weights > 0, y, np.nan), 0.1, weights)
    assert_close(np.stack(model.interval(Z, 0.8, conformal=True)), expected)
    assert np.all([-np.inf, np.inf] == np.stack(model.interval(Z, 0.99, conformal=True)).T)


@pytest.mark.parametrize(
    "loss",
    [
        jk.Squared(),
        *(pytest.param(one, marks=pytest.mark.slow) for one in (jk.StudentT(4.0, 0.02), jk.Poisson())),
    ],
    ids=repr,
)
def test_conformal_intervals_cover_under_skewed_noise_and_a_wrong_kernel(loss):
    rng, covers = np.random.default_rng(0), []
    for k in (jk.RBF(0.01), jk.RBF(3.0)) * 2:
        x = rng.uniform(0, 6, 1300)
        targets = np.sign(np.sin(2 * x)) + rng.exponential(0.5, 1300)
        targets = np.round(20 * (targets + 1) ** 2) if isinstance(loss, jk.Poisson) else targets
        model = jk.fit(k, x[:300], targets[:300], 0.01, intercept=True, loss=loss)
        ends = [model.interval(x[300:], 0.9, conformal=flag) for flag in (False, True)]
        covers.append(
            [[np.mean(targets[300:] < lower), np.mean(targets[300:] > upper)] for lower, upper in ends]
        )
    plain, conformal = np.mean(covers, axis=0)
    assert plain.sum() > 0.3 and np.all(abs(conformal - 0.05) < 0.02)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda model: model.interval(Z, 95), ValueError, "between 0 and 1"),
        (lambda model: model.log_prob(Z, NEW[:3]), ValueError, "y has shape"),
        (lambda model: model.log_prob(Z, np.ones((7, 2))), ValueError, "the model has 1"),
        (lambda model: model.log_prob(Z, NEW * np.nan), ValueError, "nan in row 0"),
        (lambda model: model.interval(Z, weights=-1.0), ValueError, "not negative"),
        (lambda model: model.noise(Z, noise_groups=0), ValueError, "tuned with them"),
        (lambda model: model._replace(loss=jk.Huber()).interval(Z), TypeError, "a likelihood"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(jk.fit(K, X, y, 0.1))
