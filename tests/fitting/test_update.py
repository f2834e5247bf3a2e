import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import TOLERANCE, assert_close, check_derivatives, data, gaussian_process, uneven_weights

import jaxkern as jk

X, y, Z = data()
WEIGHTS = uneven_weights()


def test_equals_refitting(route, dtype):
    model = jk.fit(jk.RBF(0.3), X[:14], y[:14], 0.1, WEIGHTS[:14], intercept=True)
    model = model.update(X[14:], y[14:, None].tolist(), WEIGHTS[14:])
    mean, covariance, _ = gaussian_process(X, y, Z, 0.1, WEIGHTS, True)
    assert_close(model(Z), mean, TOLERANCE[dtype])
    assert_close(model.variance(Z), np.diag(covariance), TOLERANCE[dtype])


def test_no_factorisation_larger_than_the_new_rows():
    model = jk.fit(jk.RBF(), X, y)
    text = str(jax.make_jaxpr(lambda model: model.update(X[:2], y[:2]))(model))
    assert text.count("= cholesky") == text.count("f64[2,2] = cholesky") == 1


def test_a_reserved_loop_compiles_once_and_reports_overflow(route):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def add(model, X, y):
        return jax.lax.scan(lambda model, row: (model.update(*row), None), model, (X[:, None], y[:, None]))[0]

    model = jk.fit(jk.RBF(0.3), X[:5], y[:5], 0.1).reserve(41)
    model = add(add(model, X[5:23], y[5:23]), X[23:], y[23:])
    mean, covariance, _ = gaussian_process(X, y, Z, 0.1)
    assert_close(model.check()(Z), mean)
    assert_close(model.variance(Z), np.diag(covariance))
    overfull = add(model, X[23:], y[23:])
    assert not overfull.info.ok
    with pytest.raises(jk.FitError, match="59 rows.*capacity of 41"):
        overfull.check()
    with pytest.raises(jk.FitError, match="42 rows.*capacity of 41"):
        model.update(X[:1], y[:1])


@pytest.mark.slow
def test_other_losses_and_solvers_refit():
    options = dict(loss=jk.Logistic(), solver=jk.CG())
    model = jk.fit(jk.RBF(), X[:30], y[:30] > 0, **options).update(X[30:], y[30:] > 0)
    assert_close(model(Z), jk.fit(jk.RBF(), X, y > 0, **options)(Z), 1e-7)
    with pytest.raises(ValueError, match="y has 5"):
        model.update(X[:11], np.full(11, 5))


def test_derivatives():
    def outputs(k, X, y):
        model = jk.fit(k, X[:30], y[:30], 0.1).reserve(45).update(X[30:], y[30:])
        return jnp.sum(model(Z) + model.variance(Z))

    check_derivatives(outputs, (jk.RBF(0.3), X, y), order=1)
