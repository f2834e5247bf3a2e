"""Names, bounds and priors in `tune`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from workloads.regressions import branin

import jaxkern as jk
from jaxkern.sklearn import KernelRegressor

x = np.linspace(0, 6, 40)
y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=40)
NAMED = jk.RBF().named("trend") + (jk.RBF() * jk.Periodic(period=2.5)).named("season")


def by_scipy(log_prior=lambda *_: 0, bounds=((None, None),) * 3):
    """The best lengthscale, variance and λ of an RBF kernel with no intercept, and the loss there."""

    def loss(logs):
        length, variance, lam = np.exp(logs)
        K = variance * np.exp(-((x[:, None] - x) ** 2) / (2 * length**2)) + lam * np.eye(len(x))
        return -multivariate_normal(cov=K).logpdf(y) - log_prior(length, variance, lam)

    limits = [[end and np.log(end) for end in pair] for pair in bounds]
    best = minimize(loss, np.log([1, 1, 0.05]), bounds=limits, method="L-BFGS-B")
    return np.exp(best.x), best.fun


def found(model):
    return np.array([model.kernel.lengthscale, model.kernel.variance, model.lam])


@pytest.mark.parametrize("how", ["eager", "given", pytest.param("jit", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "ends",
    [
        [(0.3, 0.8), (None, None), (0.05, None)],
        [(2.5, None), (None, 2.0), (None, 0.005)],
        [(0.1, 50.0), (0.7, 0.7), (1e-6, 10.0)],
    ],
)
def test_bounds_give_the_constrained_optimum(ends, how):
    bounds = dict(zip(["lengthscale", "variance", "lam"], ends, strict=True))
    tune = lambda y: jk.tune(  # noqa: E731
        jk.RBF(), x, y, intercept=False, bounds=bounds, start="given" if how == "given" else "data"
    )
    model, trace = (jax.jit(tune) if how == "jit" else tune)(y)
    expected, loss = by_scipy(bounds=ends)
    assert trace.converged
    np.testing.assert_allclose(found(model), expected, 5e-3)
    assert abs(trace.loss[-1] - loss) < 1e-3
    for value, (low, high) in zip(found(model), ends, strict=True):
        assert (low or 0) <= value <= (high or np.inf)


def test_bounds_hold_in_float32_for_each_feature_and_any_optimiser(float32):
    X = np.column_stack([x, np.cos(40 * x)])
    bounds = {"lengthscale": ([0.1, 0.2], [0.7, 3.0])}
    for optimizer in (None, optax.adam(0.3)):
        lengths = jk.tune(jk.RBF(np.ones(2)), X, y, bounds=bounds, optimizer=optimizer)[0].kernel.lengthscale
        assert np.all(np.asarray(lengths, float) <= [0.7, 3.0])
        assert_close(lengths, [0.7, 3.0], 1e-2)


def test_equal_bounds_pin_a_parameter(float32):
    model, _ = jk.tune(jk.RBF(), x, y, bounds={"lam": (0.01, 0.01), "lengthscale": (1.5, 1.5)})
    np.testing.assert_allclose([model.lam, model.kernel.lengthscale], [0.01, 1.5], 1e-6)


def test_a_bound_on_a_parameter_that_may_be_negative():
    k = jk.kernel(lambda p, a, b: (a - p["origin"]) @ (b - p["origin"]), {"origin": -4.0})
    tuned = lambda **options: jk.tune(k, x, x - 2 + y - np.sin(x), intercept=False, **options)[0].kernel  # noqa: E731
    assert_close(tuned().params["origin"], 2, 0.05)
    assert_close(tuned(bounds={"origin": (-5, -1)}).params["origin"], -1, 1e-3)


def test_a_prior_is_added_to_the_likelihood():
    def log_prior(length, variance, lam):
        return -20 * jnp.log(length / 0.5) ** 2 - 30 * lam - variance

    prior = lambda k, lam: log_prior(k.lengthscale, k.variance, lam)  # noqa: E731
    model, trace = jk.tune(jk.RBF(), x, y, intercept=False, prior=prior)
    expected, loss = by_scipy(log_prior)
    np.testing.assert_allclose(found(model), expected, 5e-3)
    assert abs(trace.loss[-1] - loss) < 1e-3


@pytest.mark.slow
def test_derivatives_through_a_prior_and_a_bound():
    def value(inputs):
        prior = lambda k, lam: -5 * (jnp.log(k.lengthscale) - inputs[0]) ** 2  # noqa: E731
        model, _ = jk.tune(
            jk.RBF(), x, y + inputs[1] * x, prior=prior, bounds={"lam": (0.05, None)}, tol=1e-9
        )
        return model.kernel.lengthscale + model.lam

    at = jnp.array([-0.5, 0.1])
    differences = [(value(at + step) - value(at - step)) / 2e-3 for step in 1e-3 * np.eye(2)]
    assert_close(jax.grad(value)(at), np.array(differences), 5e-3)


def documented_prior(k, lam):
    lengths = jnp.log(k.lengthscale / (0.3 * len(k.gamma) ** 0.5))
    return -jnp.sum(lengths**2) / 2 - jnp.log(lam / (1e-3 * k.variance)) ** 2 / 8


@pytest.mark.filterwarnings("ignore:tune found nothing")
def test_the_documented_prior_suits_five_points(dtype):
    for seed in range(20):
        X = np.random.default_rng(seed).uniform(size=(5, 2))
        model, _ = jk.tune(jk.Matern(np.ones(2), nu=2.5), X, branin(*X.T), prior=documented_prior)
        assert np.all((model.kernel.lengthscale > 0.05) & (model.kernel.lengthscale < 3))


def test_a_parts_parameters_read_through_a_map():
    k = jk.Matern(lengthscale=[2.0, 3.0], variance=5.0).on(jnp.tanh).named("x") * jk.Tasks(2).on(jnp.sum)
    assert_close(k.part("x").lengthscale, [2, 3])
    assert_close(k.right.covariance, jk.Tasks(2).covariance)
    assert_close((k * jk.RBF(lengthscale=4.0, variance=2.0)).lengthscale, [2, 3, 4])
    assert_close((2.0 * k).variance, 10)
    assert not hasattr(jk.Linear().on(jnp.tanh), "features") and not hasattr(k.part("x"), "period")


@pytest.mark.slow
def test_the_documented_prior_takes_a_product():
    rng = np.random.default_rng(0)
    rows = {"x": rng.uniform(size=(10, 2)), "task": np.arange(10) % 2}
    k = jk.Matern(np.ones(2), nu=2.5).on(lambda row: row["x"]) * jk.Tasks(2).on(lambda row: row["task"])
    model, trace = jk.tune(k, rows, branin(*rows["x"].T) * (1 + rows["task"]), prior=documented_prior)
    assert trace.converged and np.all((model.kernel.lengthscale > 0.05) & (model.kernel.lengthscale < 3))


def test_names_and_the_old_paths_mean_the_same():
    options = dict(X=x, y=y, start="given", max_steps=5)
    model, _ = jk.tune(NAMED, **options, freeze="season.period", bounds={"trend.lengthscale": (10, 100)})
    old, _ = jk.tune(NAMED, **options, freeze="right.right.period", bounds={"left.gamma": (0, None)})
    for k in (model.kernel, old.kernel):
        assert k.part("season").right.period == k.right.right.period == 2.5
        assert "season.period=2.5" in repr(k)
    assert 10 <= model.kernel.part("trend").lengthscale <= 100
    k = jk.tune(NAMED, **options, freeze=["season", "lengthscale"])[0].kernel
    assert np.array_equal(jax.tree.leaves(k.right), jax.tree.leaves(NAMED.right))
    assert k.left.gamma == 1 != k.left.variance
    with pytest.raises(ValueError, match="'season.width'.*trend.gamma.*season.period, lam"):
        jk.tune(NAMED, x, y, freeze="season.width")


def test_a_name_changes_nothing_else_and_is_kept(tmp_path):
    k = (NAMED.on(jnp.tanh).named("all") + jk.Linear()).named("top")
    assert_close(
        jk.gram(k, x), jk.gram((jk.RBF() + jk.RBF() * jk.Periodic(period=2.5)).on(jnp.tanh) + jk.Linear(), x)
    )
    jk.save(tmp_path / "model.npz", jk.fit(k, x, y))
    for other in (jk.load(tmp_path / "model.npz", [jnp.tanh]).kernel, jk.constrain(jk.unconstrain(k))):
        assert repr(other) == repr(k)
        assert isinstance(other.part("trend"), jk.RBF)
    estimator = KernelRegressor(NAMED).set_params(kernel__left__gamma=3.0)
    assert estimator.kernel.part("trend").gamma == 3


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jk.RBF().named("a.b"), "no dot"),
        (lambda: jk.RBF().named("variance"), "no parameter's"),
        (lambda: NAMED.part("cycle"), r"0 parts.*\['trend', 'season'\]"),
        (lambda: jk.tune(jk.RBF(), x, y, bounds={"width": (1, 2)}), "Cannot bound 'width'"),
        (lambda: jk.tune(jk.RBF(), x, y, bounds={"lam": (2, 1)}), "leaves no positive value"),
        (lambda: jk.tune(jk.RBF(), x, y, bounds={"lam": (np.nan, 1)}), "leaves no positive value"),
        (lambda: jk.tune(jk.RBF(), x, y, bounds={"lam": 1.0}), r"must be \(lowest, highest\)"),
        (lambda: jk.tune(jk.RBF(), x, y, bounds={"gamma": ([1, 2], 3)}), "shapes"),
        (lambda: jk.tune(jk.RBF(), x, y, bounds={"gamma": (1, 2), "lengthscale": (5, 6)}), "no value"),
        (lambda: jk.tune(jk.RBF(), x, y, bounds={"lam": (1, 2)}, freeze="lam"), "frozen and bounded"),
        (lambda: jk.tune(jk.RBF(), x, y, prior=lambda k, lam: jnp.ones(2)), "one number"),
        (lambda: jk.tune(jk.RBF(), x, y, prior=lambda k, lam: 0.0, objective="validation"), "Use bounds"),
        (lambda: jk.tune(jk.RBF(), x, y, prior=lambda k, lam: jnp.log(-lam)), "prior is not finite"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
