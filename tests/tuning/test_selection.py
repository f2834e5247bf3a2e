import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, check_derivatives, data, gaussian_process, rbf, uneven_weights
from sklearn.datasets import load_digits

import jaxkern as jk

X, Y, Z = data(targets=(2,))
WEIGHTS, LAMS = uneven_weights(), np.array([1e-3, 0.03, 1.0])


def by_refitting(lam, k=rbf):
    fits = [gaussian_process(X, Y, X[[i]], lam, WEIGHTS * (np.arange(41) != i), True, k) for i in range(41)]
    return np.concatenate([fit[0] for fit in fits]), np.array([fit[1].item() for fit in fits])


@pytest.mark.parametrize("solver", [jk.Cholesky(), jk.CG(), jk.Nystrom(X)], ids=["cholesky", "cg", "nystrom"])
def test_leave_one_out_equals_refitting(solver):
    found = jk.fit(jk.RBF(0.3), X, Y, 0.1, WEIGHTS, True, solver=solver).leave_one_out()
    mean, variance = by_refitting(0.1)
    assert_close(found.mean, mean, 1e-6)
    assert_close(found.variance, variance, 1e-6)


def test_path_equals_separate_fits(dtype):
    path, tolerance = (
        jk.lambda_path(jk.RBF(0.3), X, Y, LAMS, WEIGHTS, True),
        {"float32": 2e-3, "float64": 1e-9}[dtype],
    )
    means = np.array([gaussian_process(X, Y, Z, lam, WEIGHTS, True)[0] for lam in LAMS])
    errors = np.array([WEIGHTS @ (Y - by_refitting(lam)[0]) ** 2 / WEIGHTS.sum() for lam in LAMS])
    assert_close(path(Z), means, tolerance)
    assert_close(path.errors, errors, tolerance)
    assert_close(path.best_lam, LAMS[errors.argmin(0)], 1e-6)
    assert_close(path.best(Z), means[errors.argmin(0), :, [0, 1]].T, tolerance)


def test_each_target_gets_its_own_lam_and_failures_are_flagged():
    repeated = np.vstack([X[:-1], X[:1]])
    targets = np.column_stack([np.sin(repeated[:, 0]), np.random.default_rng(0).normal(size=41)])
    with pytest.warns(UserWarning, match="1 of the fits"):
        path = jk.lambda_path(jk.RBF(0.1), repeated, targets, [0, 1e-4, 100])
    assert path.info.ok.tolist() == [False, True, True]
    assert path.best_lam.tolist() == [1e-4, 100]


@pytest.mark.slow
def test_derivatives_of_leave_one_out_and_of_the_path():
    def outputs(k, X, lams):
        left_out = jk.fit(k, X, Y, lams[1], WEIGHTS, True).leave_one_out()
        path = jk.lambda_path(k, X, Y, lams, WEIGHTS, True)
        return jnp.sin(left_out.mean).sum() + left_out.variance.sum() + path.errors.sum() + path(Z).sum()

    check_derivatives(outputs, (jk.RBF(0.3), X, LAMS + 0.01), order=1)


@pytest.mark.slow
def test_tuning_by_leave_one_out():
    def score(model):
        mean, variance = model.leave_one_out()
        spread = variance + model.lam
        return np.sum((Y[:, 0] - mean) ** 2 / spread + np.log(2 * np.pi * spread)) / 2

    model, trace = jk.tune(jk.RBF(), X, Y[:, 0], objective="leave_one_out")
    assert_close(trace.loss.min(), score(model), 1e-6)
    assert score(model) < score(jk.tune(jk.RBF(), X, Y[:, 0])[0])


@pytest.mark.slow
def test_tune_is_differentiable_in_its_data():
    def outputs(X, y, variance):
        model, _ = jk.tune(jk.RBF(variance=variance), X, y, freeze="variance", tol=1e-11)
        return model(Z).sum() + jnp.log(model.lam * model.kernel.gamma)

    arguments = X, Y[:, 0], 2.0
    rng, run = np.random.default_rng(0), jax.jit(jax.value_and_grad(outputs, (0, 1, 2)))
    for index, gradient in enumerate(run(*arguments)[1]):
        step = 1e-3 * rng.normal(size=np.shape(gradient))
        above, below = (
            run(*(a + sign * step if i == index else a for i, a in enumerate(arguments)))[0]
            for sign in (1, -1)
        )
        assert_close(np.sum(gradient * step), (above - below) / 2, 1e-2)


@pytest.mark.parametrize(("loss", "unit"), [(jk.Quantile(0.5), 1e5), (jk.Huber(0.1), 1.0)])
@pytest.mark.slow
def test_tuning_by_validation(loss, unit):
    x = np.random.default_rng(0).uniform(0, 6, 120)
    y = np.sin(3 * x) + 0.05 * np.random.default_rng(1).standard_t(2, 120)
    model, trace = jk.tune(jk.RBF(), x, unit * y, loss=loss)
    assert trace.loss.min() < trace.loss[0]
    assert np.median(np.abs(model(x) / unit - np.sin(3 * x))) < 0.05


def test_tuning_on_given_validation_rows():
    model, trace = jk.tune(jk.RBF(), X[:30], Y[:30], validation=(X[30:], Y[30:]))
    assert_close(
        trace.loss.min(), np.sum((model(X[30:]) - Y[30:]) ** 2 / model.target_scales[None] ** 2) / 22, 1e-6
    )


@pytest.mark.slow
def test_poisson_rate_is_recovered():
    x = np.linspace(0, 6, 120)
    rate = np.exp(3 + np.sin(2 * x))
    model, _ = jk.tune(jk.RBF(), x, np.random.default_rng(0).poisson(rate), loss=jk.Poisson())
    assert np.mean(np.abs(model.predict(x) / rate - 1)) < 0.08


@pytest.mark.hard
def test_a_tuned_softmax_reads_digits(float32):
    images, labels = load_digits(return_X_y=True)
    train, test = np.split(np.random.default_rng(0).permutation(len(labels)), [1350])
    model, _ = jk.tune(jk.RBF(), images[train], labels[train], loss=jk.Softmax(10), subset=300)
    assert np.mean(model.predict(images[test]) == labels[test]) >= 0.98
