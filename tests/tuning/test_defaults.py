"""`tune` finds the good optimum with no help, and says so when there is none."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close
from workloads.regressions import generated_case

import jaxkern as jk

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noisy(values, noise, seed=0):
    return values + noise * np.random.default_rng([seed, 1]).normal(size=np.shape(values))


def uniform(high, shape, seed=0):
    return np.random.default_rng(seed).uniform(0, high, shape)


def evidence(k, X, y, lam):
    return float(jk.log_marginal_likelihood(k, X, y, lam, intercept=True))


def error(model, Z, truth):
    return np.sqrt(np.mean((model(Z) - truth) ** 2)) / truth.std()


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return jk.tune(*arguments, **options)


@pytest.mark.hard
@pytest.mark.parametrize("unit", [1.0, 300.0])
def test_groups_far_apart(unit, dtype):
    x = uniform(10, 120) + 1000 * (np.arange(120) % 4)
    y = noisy(np.sin(2 * x), 0.05)
    _, trace = jk.tune(jk.RBF(), unit * x, y)
    assert -trace.loss[-1] > evidence(jk.RBF(0.5), x, y, 0.0025) - 0.5
    assert trace.converged and not trace.explains_nothing


@pytest.mark.parametrize("how", [lambda tune: tune, jax.jit])
@pytest.mark.slow
def test_a_ripple_on_a_trend(how, dtype):
    x = uniform(30, 120)
    y = noisy(x / 3 + np.sin(2 * x), 0.1)
    _, trace = how(lambda x: jk.tune(jk.RBF(), x, y))(100 * x)
    assert -trace.loss[-1] > evidence(jk.RBF(lengthscale=1.3, variance=10), x, y, 0.01) - 0.5


@pytest.mark.hard
def test_a_variance_too_large_for_float32_is_not_paid_for_in_noise(float32):
    """Friedman's function, with a noise of 1. At the best likelihood's variance, float32 needs a λ of about 30."""
    case = generated_case("irrelevant, 5 of 10", 0)
    model, _ = jk.tune(jk.Matern(np.ones(10)), case.X, case.y)
    assert model.lam < 5
    assert error(model, case.Z, case.truth) < 0.16  # scikit-learn's is 0.115, in float64


@pytest.mark.slow
def test_many_irrelevant_columns():
    X = uniform(2, (900, 16)) - 1
    truth = np.sin(2.4 * X[:, 3]) * np.cos(3.4 * X[:, 4]) * (1 + X[:, 9] / 2)
    model, _ = jk.tune(jk.RBF(np.ones(16)), X[:250], noisy(truth[:250], 0.1))
    assert error(model, X[250:], truth[250:]) < 0.2
    assert set(np.argsort(model.kernel.gamma)[-3:].tolist()) == {3, 4, 9}


@pytest.mark.parametrize("blur", [0, 1e-4])
@pytest.mark.parametrize("objective", ["likelihood", "leave_one_out"])
@pytest.mark.slow
def test_copied_rows_change_little(blur, objective):
    truth = lambda X: np.sin(2 * X[:, 0]) + X[:, 1]  # noqa: E731
    for seed in range(4):
        X, Z, rows = uniform(1, (15, 2), seed), uniform(1, (100, 2), 9), np.r_[:15, :10]
        alone = jk.tune(jk.Matern(np.ones(2)), X, truth(X), objective=objective)[0]
        copies = noisy(X[rows], blur)
        model = jk.tune(jk.Matern(np.ones(2)), copies, truth(X)[rows], objective=objective)[0]
        assert error(model, Z, truth(Z)) < 2 * error(alone, Z, truth(Z)) + 0.01


@pytest.mark.parametrize("how", [lambda tune: tune, jax.jit])
def test_copies_tune_as_weights_do(how):
    x = uniform(6, 40)
    y, counts = noisy(np.sin(x), 0.2), np.arange(40) % 3 + 1
    model, _ = how(lambda x, y: jk.tune(jk.Matern(), x, y))(np.repeat(x, counts), np.repeat(y, counts))
    expected, _ = jk.tune(jk.Matern(), x, y, weights=counts)
    assert_close(model.lam, expected.lam, 1e-2)
    assert_close(model(x), expected(x), 1e-3)


def test_copies_whose_targets_were_rounded(dtype):
    x, z = uniform(10, 50, seed=2), np.linspace(0.5, 9.5, 50)
    y = noisy(np.sin(2 * x), 0.1)
    for digits in (3, 7):
        assert error(jk.tune(jk.RBF(), np.tile(x, 2), np.r_[y, y.round(digits)])[0], z, np.sin(2 * z)) < 0.2


@pytest.mark.slow
def test_copies_do_not_leak_into_validation():
    x = uniform(6, 60)
    y = noisy(np.sin(x), 0.4)
    model, _ = jk.tune(jk.Matern(), np.tile(x, 4), np.tile(y, 4), objective="validation")
    assert error(model, x, np.sin(x)) < 0.35  # y's own is 0.55


def test_repeated_measurements_keep_the_exact_likelihood():
    x = np.repeat(np.arange(12.0), 5)
    y = np.round(noisy(3 * np.sin(x / 2), 0.7))
    model, trace = jk.tune(jk.RBF(), x, y)
    assert_close(-trace.loss[-1], evidence(model.kernel, x, y, model.lam))


@pytest.mark.slow
def test_never_worse_than_from_the_given_values():
    t = np.arange(120) / 12
    y = noisy(
        300 + t + t**2 / 10 + 3 * np.sin(2 * np.pi * t) + np.sin(4 * np.pi * t) + np.sin(3 * t) / 2, 0.2
    )
    k = (
        jk.RBF(lengthscale=67, variance=66**2)
        + jk.RBF(lengthscale=90, variance=2.4**2) * jk.Periodic(lengthscale=1.3)
        + jk.RationalQuadratic(lengthscale=1.2, alpha=0.78, variance=0.44)
    )
    given, default = (jk.tune(k, t, y, 0.04, start=start)[1] for start in ("given", "data"))
    assert default.loss[-1] <= given.loss[-1] + 0.01


def by_length(p, x, z):
    return p["amplitude"] ** 2 * jnp.exp(-jnp.sum(((x - z) / p["length"]) ** 2) / 2)


def by_logs(p, x, z):
    return jnp.exp(p[0] - jnp.exp(p[1]) * jnp.sum((x - z) ** 2))


class Bump(jk.Kernel):
    height: jax.Array = jk.positive(1.0)
    rate: jax.Array = jk.positive(1.0)

    def evaluate(self, x, z):
        return self.height / (1 + self.rate * jnp.sum((x - z) ** 2))


@jax.custom_vjp
def decay(s):
    return jnp.exp(-s)


decay.defvjp(lambda s: (jnp.exp(-s),) * 2, lambda value, change: (-value * change,))

OWN = {
    "reverse only": jk.kernel(lambda p, x, z: p[0] * decay(p[1] ** 2 * jnp.sum((x - z) ** 2)), (1.0, 1.0)),
    "positive": jk.kernel(by_length, {"amplitude": 1.0, "length": 1.0}, positive=True),
    "free": jk.kernel(by_length, {"amplitude": 1.0, "length": 1.0}),
    "logs": jk.kernel(by_logs, (0.0, 1.0)),
    "class": Bump(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OWN)
def test_your_own_kernel_takes_the_datas_units(name, dtype):
    x, z = uniform(12, 60), np.linspace(0.5, 11.5, 30)
    for unit, size in [(1, 1000), (1e4, 1e-3), (1e-3, 1e5)]:
        model, _ = jk.tune(OWN[name], unit * x, size * noisy(np.sin(x), 0.05))
        assert error(model, unit * z, size * np.sin(z)) < 0.06


def test_your_own_lengths_take_each_columns_units():
    X, units = uniform(3, (160, 2)), np.array([1e4, 1e-3])
    truth = 50 * np.sin(2 * X[:, 0]) * np.cos(X[:, 1])
    k = jk.kernel(by_length, {"amplitude": 1.0, "length": np.ones(2)}, positive=True)
    model, _ = jk.tune(k, X[:60] * units, noisy(truth[:60], 1))
    assert error(model, X[60:] * units, truth[60:]) < 0.1


@pytest.mark.parametrize("given", [1.0, 300.0])
@pytest.mark.parametrize("even", [False, True])
@pytest.mark.slow
def test_a_period_is_found(given, even, dtype):
    t = np.arange(150.0) if even else uniform(150, 150)
    season = np.sin(2 * np.pi * t / 11.3) + 1.5 * np.cos(4 * np.pi * t / 11.3)  # the harmonic is stronger
    model, _ = jk.tune(jk.RBF() + jk.Periodic(period=given), t, noisy(season + (t / 40) ** 2, 0.2))
    assert_close(model.kernel.right.period, 11.3, 5e-3)


def test_a_period_is_found_across_a_long_gap(dtype):
    t = np.r_[0:50, 2000:2050]
    model, _ = jk.tune(jk.Periodic(), t, noisy(np.sin(2 * np.pi * t / 7.3), 0.1))
    assert_close(model.kernel.period, 7.3, 5e-3)


@pytest.mark.slow
def test_two_periods_are_found():
    t = uniform(200, 200)
    y = noisy(np.sin(2 * np.pi * t / 7) + 2 * np.sin(2 * np.pi * t / 30.4), 0.2)
    k = jk.tune(jk.Periodic() + jk.Periodic(), t, y)[0].kernel
    assert_close(np.sort([k.left.period, k.right.period]), [7, 30.4], 1e-2)


def test_targets_that_must_share_their_units_get_the_cure():
    x = uniform(30, 120)
    Y = np.column_stack([1000 * np.sin(x / 6), 0.01 * np.sin(x)])
    with pytest.warns(UserWarning, match="Divide each column of y by its standard deviation"):
        jk.tune(jk.RBF(), x, Y, 1e-4, freeze="lam")
    model, _ = jk.tune(jk.RBF(), x, Y / Y.std(axis=0), 1e-4, freeze="lam")
    assert_close(model(x), Y / Y.std(axis=0), 0.02)


@pytest.mark.parametrize("options", [{}, {"objective": "leave_one_out"}, {"loss": jk.Logistic()}])
@pytest.mark.slow
def test_noise_is_reported(options):
    x, y = uniform(6, 120), np.sign(noisy(np.zeros(120), 1))
    with pytest.warns(UserWarning, match="nothing to explain"):
        assert jk.tune(jk.RBF(), x, y, **options)[1].explains_nothing
    assert not jk.tune(jk.RBF(), x, np.sign(noisy(np.sin(x), 0.5)), **options)[1].explains_nothing


@pytest.mark.slow
def test_a_diagonal_gram_matrix_is_reported_also_when_traced():
    x = np.arange(40.0)
    flag = lambda gamma, **options: jk.tune(jk.RBF(gamma), x, np.sin(x / 3), freeze="gamma", **options)[1]  # noqa: E731
    assert jax.vmap(flag)(jnp.array([0.1, 1e3])).explains_nothing.tolist() == [False, True]
    assert not flag(0.1, objective="validation").explains_nothing
    for objective in ("likelihood", "validation"):
        with pytest.warns(UserWarning, match="relates no row to another"):
            assert flag(1e3, objective=objective).explains_nothing


def test_a_constant_target_is_no_cause_for_a_warning():
    assert not jk.tune(jk.RBF(), uniform(6, 40), np.full(40, 3.0))[1].explains_nothing


@pytest.mark.slow
@pytest.mark.parametrize(
    "slope, noise, digits", [(2000, 1.0, 9), (2000, 1.0, 0), (2000, 0.2, 0), (50_000, 1.0, 9)]
)
def test_precise_measurements_are_not_copies(slope, noise, digits):
    x = np.repeat(np.linspace(0, 5, 20), 10)
    y = noisy(slope * x + 30 * np.sin(x), noise).round(digits)
    model, trace = jk.tune(jk.RBF(), x, y)
    np.testing.assert_allclose(
        -trace.loss[-1], jk.log_marginal_likelihood(model.kernel, x, y, model.lam, intercept=True), atol=0.1
    )
    assert 0.8 < model.lam / y.reshape(20, 10).var(axis=1, ddof=1).mean() < 1.6
