import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close, data
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jaxkern as jk

x = np.linspace(0, 6, 40)
y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=40)
z = np.linspace(0.1, 5.9, 7)


def test_reaches_scikit_learns_optimum():
    X, y, _ = data(80, 2)
    prior = kernels.ConstantKernel() * kernels.Matern([1.0, 1.0]) + kernels.WhiteKernel()
    best = GaussianProcessRegressor(prior, alpha=0).fit(X, y).log_marginal_likelihood_value_
    model, trace = jk.tune(jk.Matern(np.ones(2)), X, y, intercept=False)
    assert trace.converged
    assert isinstance(model.kernel, jk.Matern)
    assert len(trace.loss) == trace.steps + 1
    assert_close(-trace.loss.min(), best, 1e-5)
    assert_close(jk.log_marginal_likelihood(model.kernel, X, y, model.lam), best, 1e-5)


@pytest.mark.parametrize("unit", [1000, 1e-4])
@pytest.mark.hard
def test_units_do_not_matter(unit, dtype):
    expected = jk.tune(jk.RBF(), x, y)[0](z)
    model, _ = jk.tune(jk.RBF(), unit * x, 1e5 * y + 3e5)
    assert_close(expected, np.sin(z), 0.15)
    assert_close((model(unit * z) - 3e5) / 1e5, expected, 2e-3)


@pytest.mark.parametrize("case", ["noiseless", "one row", "constant column", "constant target", "repeats"])
@pytest.mark.hard
def test_degenerate_data_gives_a_usable_model(case, dtype):
    X, y = {
        "noiseless": (x, np.sin(x)),
        "one row": (x[:1], y_one := np.array([3.0])),
        "constant column": (np.column_stack([x, np.full(40, 7.0)]), np.sin(x)),
        "constant target": (x, np.repeat(y_one, 40)),
        "repeats": (np.round(x), np.sin(np.round(x))),
    }[case]
    model, trace = jk.tune(jk.RBF(np.ones(2) if X.ndim == 2 else 1.0), X, y)
    assert model.info.ok
    assert np.isfinite(model.variance(X)).all()
    assert_close(model(X), y, 5e-3)
    if case == "noiseless":
        assert trace.lam_at_bound


def test_frozen_parameters_and_given_start():
    model, trace = jk.tune(jk.RBF(0.7, 2.0), x, y, lam=0.3, start="given", freeze=["lam", "variance"])
    assert (model.lam, model.kernel.variance) == (0.3, 2.0)
    assert_close(-trace.loss[0], jk.log_marginal_likelihood(jk.RBF(0.7, 2.0), x, y, 0.3, intercept=True))
    assert trace.loss[-1] < trace.loss[0] - 0.1
    with pytest.raises(ValueError, match="'width'.*gamma, variance, lam"):
        jk.tune(jk.RBF(), x, y, freeze="width")


def test_any_optimiser_and_the_best_model_seen():
    model, trace = jk.tune(jk.RBF(), x, y, optimizer=optax.adam(1.5), max_steps=8)
    assert not trace.converged
    assert trace.loss.min() < min(trace.loss[0], trace.loss[-1])
    evidence = jk.log_marginal_likelihood(model.kernel, x, y, model.lam, intercept=True)
    assert_close(-evidence, trace.loss.min())


def test_restarts_leave_a_poor_start():
    stuck = dict(k=jk.RBF(0.05, 0.01), X=x, y=np.sin(4 * x) + y - np.sin(x), lam=0.5, start="given")
    with pytest.warns(UserWarning, match="nothing to explain"):
        alone = jk.tune(**stuck)[1]
    assert jk.tune(**stuck, restarts=10)[1].loss.min() < alone.loss.min() - 10


def test_a_subset_tunes_and_all_rows_are_fitted():
    X, Y = np.concatenate([x, x + 6]), np.concatenate([y, np.sin(x + 6)])
    model, _ = jk.tune(jk.RBF(), X, Y, subset=np.arange(40))
    assert_close(model.kernel.gamma, jk.tune(jk.RBF(), x, y)[0].kernel.gamma, 1e-3)
    assert_close(model(z + 6), np.sin(z + 6), 0.1)
    assert_close(jk.tune(jk.RBF(), X, Y, subset=40)[0](z + 6), np.sin(z + 6), 0.1)


def test_survives_failed_factorisations():
    def k(gamma, a, b):  # the likelihood is best at about 0.15, and past 0.1 there is no factor
        return jnp.where(gamma < 0.1, 1.0, -1.0) * jnp.exp(-gamma * jnp.sum((a - b) ** 2))

    model, trace = jk.tune(jk.kernel(k, 0.01, positive=True), x, y)
    assert model.info.ok
    assert 0.05 < model.kernel.params < 0.1
    assert trace.loss.min() < trace.loss[0] - 10


def test_under_jit_and_vmap():
    ys = np.stack([y, 5 * y[::-1], np.full(40, np.nan)])
    models, traces = jax.jit(jax.vmap(lambda y: jk.tune(jk.RBF(), x, y)))(ys)
    assert models.info.ok.tolist() == traces.converged.tolist() == [True, True, False]
    for curve, y_one in zip(jax.vmap(lambda model: model(z))(models)[:2], ys[:2], strict=True):
        assert_close(curve, jk.tune(jk.RBF(), x, y_one)[0](z), 1e-4)


@pytest.mark.hard
def test_a_poor_start_reaches_the_noiseless_optimum(float32):
    """From γ = 0.001 the draw of x decides whether the search ends at the local minimum of pure noise, near 200."""
    x = np.random.default_rng(0).uniform(0, 6, 200)
    model, trace = jk.tune(jk.RBF(0.1), x, np.sin(2 * x), lam=1e-3, start="given")
    assert np.all(np.diff(trace.loss) <= 0)
    assert trace.loss[-1] < -2000
    assert_close(model(z), np.sin(2 * z), 1e-4)


def test_a_failed_line_search_restarts():
    uphill_after_two_steps = optax.scale_by_schedule(lambda count: jnp.where(count < 2, -1.0, 1.0))
    optimizer = optax.chain(
        optax.scale_by_lbfgs(),
        uphill_after_two_steps,
        optax.scale_by_zoom_linesearch(max_linesearch_steps=15),
    )
    _, trace = jk.tune(jk.RBF(1.0), x, y, lam=1.0, start="given", optimizer=optimizer)
    best = jk.tune(jk.RBF(), x, y)[1].loss[-1]
    assert trace.loss[3] > best + 1
    assert abs(trace.loss[-1] - best) < 0.05


def test_a_line_search_that_always_fails_has_not_converged():
    uphill = optax.chain(optax.scale(1.0), optax.scale_by_zoom_linesearch(max_linesearch_steps=3))
    x = np.linspace(0, 6, 30)
    _, trace = jk.tune(jk.RBF(), x, np.sin(2 * x), optimizer=uphill)
    assert not trace.converged
    assert trace.steps <= 2
