"""No choice of `tune` depends on the units or the origin of a column, a target, a task, a slope or a weight."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, rbf
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score

import jaxkern as jk
from jaxkern.sklearn import KernelRegressor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
KEY = jax.random.key(0)


def error(found, truth):
    return np.sqrt(np.mean((np.asarray(found) - truth) ** 2, axis=0)) / truth.std(axis=0)


_rng = np.random.default_rng(0)
X, Z = _rng.uniform(size=(2, 48, 2))
Y = np.column_stack([np.sin(5 * X[:, 0]) + X[:, 1] ** 2, np.cos(4 * X.sum(1))]) + 0.1 * _rng.normal(
    size=(48, 2)
)
POWERS, SHIFTS = (st.lists(st.floats(-end, end), min_size=4, max_size=4).map(np.array) for end in (6, 1000))


@given(POWERS, SHIFTS)
def test_rescaling_or_shifting_any_column_or_target_changes_only_the_units(powers, shifts):
    (by_column, by_target), (origins, levels) = np.split(10**powers, 2), np.split(shifts, 2)
    expected = jk.tune(jk.Matern(np.ones(2)), X, Y)[0]
    model = jk.tune(jk.Matern(np.ones(2)), by_column * (X + origins), by_target * (Y + levels))[0]
    queries = by_column * (Z + origins)
    np.testing.assert_allclose(model.kernel.lengthscale / by_column, expected.kernel.lengthscale, 1e-2)
    assert_close(np.asarray(model(queries)) / by_target - levels, expected(Z), 2e-3)
    assert_close(np.asarray(model.variance(queries)) / by_target**2, expected.variance(Z), 1e-2)


# Means.


class Powers(NamedTuple):
    coefficients: jax.Array

    def __call__(self, x):
        return jnp.polyval(self.coefficients, x[0])


class Growth(NamedTuple):
    size: jax.Array
    rate: jax.Array

    def __call__(self, x):
        return self.size * jnp.exp(self.rate * (x[0] - 1980))


DATES = np.linspace(1980, 2020, 160)
SEASON = 2 * np.sin(DATES) + 0.3 * np.random.default_rng(1).normal(size=160)


@pytest.mark.parametrize("intercept", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_line_through_dates(intercept, dtype):
    y = 340 + 1.8 * (DATES - 1980) + SEASON
    model, trace = jk.tune(jk.RBF(), DATES, y, intercept=intercept, mean=Powers(jnp.zeros(2)))
    assert trace.converged
    assert abs(model.mean.coefficients[0] - 1.8) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    "mean, truth",
    [
        (Powers(np.zeros(3)), lambda t: 0.05 * (t - 1980) ** 2),
        (Growth(np.array(0.0), np.array(0.01)), lambda t: 30 * np.exp(0.04 * (t - 1980))),
    ],
)
def test_a_curved_mean_extrapolates(mean, truth):
    model, _ = jk.tune(jk.RBF(), DATES, 340 + truth(DATES) + SEASON, mean=mean)
    np.testing.assert_allclose(model([2040.0]) - 340, truth(2040), 0.08)


# Observations.


def slopes(f, x):
    return jax.grad(f)(x)


def value_and_slopes(f, x):
    return jnp.append(f(x), jax.grad(f)(x))


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_values_and_each_slope_have_their_own_noise(together, dtype):
    U, units = X[:15], np.array([1500, 0.01])
    values = np.sin(3 * U[:, 0]) * np.cos(2 * U[:, 1])
    rates = np.column_stack(
        [3 * np.cos(3 * U[:, 0]) * np.cos(2 * U[:, 1]), -2 * np.sin(3 * U[:, 0]) * np.sin(2 * U[:, 1])]
    )
    if together:
        observed = jk.at(U * units, value_and_slopes), np.column_stack([values, rates / units])
    else:
        observed = [jk.at(U * units), jk.at(U * units, slopes)], [values, rates / units]
    model, _ = jk.tune(jk.RBF(np.ones(2)), *observed)
    assert error(model(Z * units), np.sin(3 * Z[:, 0]) * np.cos(2 * Z[:, 1])) < 0.005


# Tasks.

LEVELS, NOISES, SIZES = np.array([1013, 15, 0.6]), np.array([0.3, 0.2, 0.01]), np.array([3, 2, 0.1])
ROWS = {"x": _rng.uniform(0, 10, 120), "task": np.arange(120) % 3}
BY_TASK = (LEVELS[ROWS["task"]] + SIZES[ROWS["task"]] * np.sin(ROWS["x"] + ROWS["task"])) + NOISES[
    ROWS["task"]
] * _rng.normal(size=120)
FAR = {"x": np.array([2.0, 5.0, 8.0, 1e3, 1e3, 1e3]), "task": np.arange(6) % 3}


def place(row):
    return row["x"]


def task(row):
    return row["task"]


def test_each_task_has_its_own_level_and_noise(dtype):
    model, trace = jk.tune(
        jk.RBF().on(place) * jk.Tasks(3).on(task), ROWS, BY_TASK, noise_groups=ROWS["task"]
    )
    np.testing.assert_allclose(np.sqrt(model.lam / model.weights)[:3], NOISES, 0.3)
    assert np.all(np.abs(model.intercept - LEVELS) < SIZES)
    assert_close(model(FAR)[3:], model.intercept)
    again = jk.log_marginal_likelihood(model.kernel, ROWS, BY_TASK, model.lam, model.weights, True)
    assert abs(again + trace.loss[-1]) < 0.05


TASKS = jk.Tasks(3, own_levels=True)
COVARIANCE = np.asarray(TASKS.covariance)
LEVELLED = jk.RBF(0.5).on(place) * TASKS.on(task)


def with_a_level_each(rows=ROWS, y=BY_TASK):
    """The levels, and the mean and covariance at `FAR`, by universal kriging."""

    def k(a, b):
        return rbf(a["x"][:, None], b["x"][:, None], 0.5) * COVARIANCE[a["task"]][:, b["task"]]

    inverse, T = np.linalg.inv(k(rows, rows) + 0.1 * np.eye(len(y))), np.eye(3)[rows["task"]]
    levels, gains = np.linalg.solve(T.T @ inverse @ T, T.T @ inverse @ y), k(FAR, rows) @ inverse
    unmatched = np.eye(3)[FAR["task"]] - gains @ T
    spread = k(FAR, FAR) - gains @ k(rows, FAR) + unmatched @ np.linalg.solve(T.T @ inverse @ T, unmatched.T)
    return levels, gains @ y + unmatched @ levels, spread


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jk.Cholesky(), jk.CG(tol=1e-10), jk.Nystrom(ROWS)], ids=type)
def test_levels_serve_every_method_of_a_model(solver, tmp_path, dtype):
    solver = jk.CG() if dtype == "float32" and isinstance(solver, jk.CG) else solver
    levels, mean, covariance = with_a_level_each()
    model = jk.fit(LEVELLED.named("all"), ROWS, BY_TASK, 0.1, intercept=True, solver=solver)
    jk.save(tmp_path / "model", (model, model.compact()))
    loaded, compact = jk.load(tmp_path / "model", [place, task])
    np.testing.assert_allclose(model.intercept, levels, atol=0.02)
    for one in (model, loaded, compact, jax.jit(lambda model: model)(model)):
        np.testing.assert_allclose(one(FAR), mean, atol=0.02)
    for one in (model, loaded):
        assert_close(one.covariance(FAR), covariance, 1e-2)
    np.testing.assert_allclose(model.component("all")(FAR) + model.intercept[FAR["task"]], mean, atol=0.02)
    without = jk.fit(LEVELLED, ROWS, BY_TASK, 0.1, np.arange(120) > 0, True)
    np.testing.assert_allclose(model.leave_one_out().mean[0], without(ROWS)[0], atol=0.02)


@pytest.mark.slow
def test_levels_serve_every_entry_point():
    _, mean, covariance = with_a_level_each()
    first, rest = (
        jax.tree.map(lambda leaf, part=part: leaf[part], (ROWS, BY_TASK)) for part in np.s_[:60, 60:]
    )
    model = jk.fit(LEVELLED, *first, 0.1, intercept=True).update(*rest)
    assert_close(model(FAR), mean, 1e-8)
    streamed = jk.fit_batches(LEVELLED, [first, rest], 0.1, True, solver=jk.Nystrom(ROWS))
    assert_close(streamed(FAR), mean, 1e-6)
    path = jk.lambda_path(LEVELLED, ROWS, np.column_stack([BY_TASK, -BY_TASK]), [0.1, 1e3], intercept=True)
    assert_close(path(FAR)[0], np.column_stack([mean, -mean]), 1e-8)
    assert_close(path.best(FAR), path(FAR)[0], 1e-8)
    np.testing.assert_allclose(model.sample_functions(KEY, 400)(FAR).var(axis=0), np.diag(covariance), 0.4)
    average = jk.at(FAR, lambda f, row: (f(row) + f(row | {"x": row["x"] + 1})) / 2)
    assert_close(model(average), (mean + model(FAR | {"x": FAR["x"] + 1})) / 2, 1e-8)
    with pytest.raises(ValueError, match="own_levels=True are for the squared loss"):
        jk.fit(LEVELLED, ROWS, BY_TASK, intercept=True, loss=jk.Huber())


# Targets.


@pytest.mark.parametrize("objective", ["likelihood", pytest.param("validation", marks=pytest.mark.slow)])
def test_targets_of_unlike_scales_are_both_fitted(objective, dtype):
    x, z = 30 * np.random.default_rng(0).uniform(size=120), np.linspace(1, 29, 50)
    truth = lambda x: np.column_stack([1000 * np.sin(x / 6), 0.01 * np.sin(x)])  # noqa: E731
    model, _ = jk.tune(jk.RBF(), x, truth(x), objective=objective)
    assert np.all(error(model(z), truth(z)) < 0.01)


@pytest.fixture(scope="module")
def scaled():
    return jk.tune(jk.RBF(), X, Y * [1000, 0.01])


def test_targets_scales_reach_the_likelihoods_optimum(scaled):
    def loss(logs):
        """Each target has its best level and scale."""
        A = rbf(X, X, np.exp(logs[0])) + np.exp(logs[1]) * np.eye(48)
        inverse = np.linalg.inv(A)
        R = (Y - inverse.sum(0) @ Y / inverse.sum()) * [1000, 0.01]
        return (
            24 * np.log(2 * np.pi * np.e * np.sum(R * (inverse @ R), 0) / 48).sum() + np.linalg.slogdet(A)[1]
        )

    assert abs(scaled[1].loss[-1] - minimize(loss, [1, -4]).fun) < 1e-3


def test_each_targets_uncertainty_is_in_its_own_units(scaled, tmp_path):
    model, scales = scaled[0], np.asarray(scaled[0].target_scales)
    shared = jk.fit(model.kernel, X, Y, model.lam, intercept=True)
    expected = np.asarray(shared.variance(Z))[:, None] * scales**2
    jk.save(tmp_path / "model", model)
    np.testing.assert_allclose(np.sqrt(model.lam) * scales, [100, 0.001], 0.3)
    for one in (model, jk.load(tmp_path / "model"), model.update(X[:1], Y[:1], [0.0]), model.reserve(50)):
        np.testing.assert_allclose(one.variance(Z), expected, 1e-6)
    np.testing.assert_allclose(np.diag(model.covariance(Z).reshape(96, 96)), expected.ravel(), 1e-6)
    np.testing.assert_allclose(
        model.leave_one_out().variance, np.outer(shared.leave_one_out().variance, scales**2)
    )
    estimates = model.sample(KEY, Z, 400).var(0), model.sample_functions(KEY, 400)(Z).var(0)
    for found in (*estimates, model.variance_estimator(count=400)(Z)):
        np.testing.assert_allclose(np.mean(found / expected, axis=0), 1, 0.3)
    deviations = (
        KernelRegressor(tune=True, standardize=False).fit(X, Y * [1000, 0.01]).predict(Z, return_std=True)[1]
    )
    np.testing.assert_allclose(deviations**2, expected, 2e-2)


# Periods.


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_uneven_times_show_a_period_shorter_than_their_spacing(seed):
    rng = np.random.default_rng(seed)
    t = np.sort(rng.choice(930, 150, replace=False)) + rng.uniform(-0.15, 0.15, 150)
    y = np.sin(2 * np.pi * t / 0.61) + 0.2 * rng.normal(size=150)
    k = jk.tune(jk.SpectralMixture(2), t, y)[0].kernel
    assert abs(k.frequency[k.variance.argmax()] - 1 / 0.61) < 1e-3
    assert abs(jk.tune(jk.Periodic(), t, y)[0].kernel.period - 0.61) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_nearly_even_times_keep_the_longest_alias(seed):
    t = np.arange("2000-01", "2012-07", dtype="datetime64[M]").astype("datetime64[D]").astype(float)
    y = np.sin(2 * np.pi * t / 365.25) + 0.7 * np.random.default_rng(seed).normal(size=150)
    k = jk.tune(jk.SpectralMixture(2), t, y)[0].kernel
    assert abs(k.frequency[k.variance.argmax()] * 365.25 - 1) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_season_is_found_under_as_much_noise(seed):
    t = 30.4 * np.arange(186)
    season = np.sin(2 * np.pi * t / 365.25)
    y = season[:150] + 0.7 * np.random.default_rng(seed).normal(size=150)
    model = jk.tune(jk.RBF() * jk.Periodic(), t[:150], y)[0]
    assert np.mean((model(t[150:]) - season[150:]) ** 2) < 0.4 * season.var()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3])
def test_a_weak_season_scores_as_well_as_from_its_true_period(seed):
    t = np.arange("2000-01", "2012-07", dtype="datetime64[M]").astype("datetime64[D]").astype(float)
    y = np.sin(2 * np.pi * t / 365.25) + 1.4 * np.random.default_rng(seed).normal(size=150)
    informed = jk.tune(jk.RBF(1e-8) * jk.Periodic(gamma=0.5, period=365.25), t, y, 2.0, start="given")[1]
    assert jk.tune(jk.RBF() * jk.Periodic(), t, y)[1].loss[-1] < informed.loss[-1] + 0.5


# Other likelihoods.


def rare_class(seed, n):
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % 25 == 0
    return rng.normal(size=(n, 3)) + 1.5 * labels[:, None], labels


@pytest.mark.slow
@pytest.mark.parametrize("loss", [jk.Logistic(), jk.Softmax(2)], ids=type)
def test_balanced_weights_make_a_classifier_no_worse(loss):
    queries, truth = rare_class(9, 5000)
    for seed in range(2 if isinstance(loss, jk.Logistic) else 1):
        points, labels = rare_class(seed, 200)
        balanced = np.where(labels, 12.5, 12.5 / 24)
        plain, weighted, larger = (
            jk.tune(jk.RBF(), points, labels, weights=w, loss=loss)[0]
            for w in (None, balanced, 96 * balanced)
        )
        before, after = (
            roc_auc_score(truth, model.predict_proba(queries)[:, 1]) for model in (plain, weighted)
        )
        assert after > before - 0.01
        assert weighted.predict(queries)[truth].mean() > plain.predict(queries)[truth].mean() + 0.1
        assert_close(larger.variance(queries[:9]), weighted.variance(queries[:9]), 1e-3)


LABELS = Y[:, 0] + 0.5 * _rng.normal(size=48) > 0.5


@pytest.mark.slow
def test_counts_tune_as_repeated_rows_do():
    counts = np.arange(48) % 3 + 1
    expected = jk.tune(jk.RBF(), X.repeat(counts, axis=0), LABELS.repeat(counts), loss=jk.Logistic())[0]
    assert_close(jk.tune(jk.RBF(), X, LABELS, weights=counts, loss=jk.Logistic())[0](Z), expected(Z), 1e-2)


def by_amplitude(p, x, z):
    return p["amplitude"] ** 2 * jnp.exp(-p["gamma"] * jnp.sum((x - z) ** 2))


@pytest.mark.parametrize(
    "k, options",
    [
        (jk.RBF(), {"lam": 3.0}),
        pytest.param(2.0 * jk.RBF().on(lambda x: x), {"freeze": "left"}, marks=pytest.mark.slow),
        pytest.param(
            jk.kernel(by_amplitude, {"amplitude": 1.0, "gamma": 1.0}, positive=True),
            {},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_tuned_kernel_is_a_classifiers_prior(k, options):
    by_lam = jk.tune(jk.RBF(), X, LABELS, loss=jk.Logistic(), freeze="variance")[0]
    model = jk.tune(k, X, LABELS, loss=jk.Logistic(), **options)[0]
    assert model.lam == 1 and by_lam.lam < 0.5
    assert_close(jk.gram(model.kernel, Z), jk.gram(by_lam.kernel, Z) / by_lam.lam, 2e-2)
