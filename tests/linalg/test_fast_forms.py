"""Shortcuts that depend on a shape or a kernel give what the plain formulas do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROUTES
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
from jaxkern._base.platform import chosen_plan

X, y, Z = data()


@pytest.mark.parametrize("spread", [1.0, 1000.0])  # by a matrix product, and by differences
@pytest.mark.parametrize("moving", [(0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)])
def test_derivatives_of_distances_for_any_inputs_that_move(moving, spread):
    shifts = (spread - 1) * (np.arange(41) % 2)[:, None]
    inputs = np.linspace(0.1, 0.4, 4), X + shifts, data(seed=1)[0] + shifts
    weights = np.random.default_rng(0).normal(size=(41, 41))

    def plain(k, A, B=None):
        return jnp.exp(-jnp.sum(k.gamma[None, None] * (A[:, None] - (A if B is None else B)[None]) ** 2, -1))

    def derivatives(gram):
        def total(*moved):
            gamma, A, B = (dict(enumerate(inputs)) | dict(zip(moving, moved, strict=True))).values()
            return jnp.sum(weights * (gram(jk.RBF(gamma), A, B) + gram(jk.RBF(gamma), A)))

        at = tuple(inputs[index] for index in moving)
        gradient = jax.grad(total, tuple(range(len(at))))
        return jax.jit(lambda *at: jax.jvp(gradient, at, jax.tree.map(jnp.cos, at)))(*at)

    jax.tree.map(assert_close, derivatives(jk.gram), derivatives(plain))


def test_a_factor_from_one_call_serves_fits_likelihoods_and_batches():
    weights = uneven_weights()
    mean, covariance, likelihood = gaussian_process(X, y, Z, 0.1, weights, True)

    def run(gamma):
        inputs = jk.RBF(gamma), X, y, 0.1, weights, True
        model = jk.fit(*inputs)
        return model(Z), model.covariance(Z), jk.log_marginal_likelihood(*inputs)

    with chosen_plan(ROUTES["tiled"]._replace(one_call_rows=100)):
        found = jax.vmap(run)(jnp.array([0.1, 0.3]))
        jax.tree.map(lambda a, b: assert_close(a[1], b), found, (mean, covariance, likelihood))
        check_derivatives(lambda gamma: run(gamma)[2], (0.3,), order=1)
        assert not jk.solve(-np.eye(41), y, 0.0, with_info=True)[1].ok


def test_a_ridge_head_has_the_derivatives_of_ridge_on_its_features():
    W = np.random.default_rng(0).normal(size=(4, 6))

    def ours(W, variance, X):
        model = jk.fit(jk.Linear(variance).on(lambda x: jnp.tanh(x @ W)), X, y, 0.1)
        return jnp.sum(model(Z) ** 2)

    def by_hand(W, variance, X):
        F = jnp.tanh(X @ W)
        return jnp.sum(
            (jnp.tanh(Z @ W) @ jnp.linalg.solve(F.T @ F + 0.1 / variance * jnp.eye(6), F.T @ y)) ** 2
        )

    found, expected = (jax.jit(jax.value_and_grad(fn, (0, 1, 2)))(W, 2.0, X) for fn in (ours, by_hand))
    jax.tree.map(assert_close, found, expected)


def test_a_traced_model_is_still_differentiable_in_its_own_centres():
    @jax.jit
    def slopes(X):
        model = jk.fit(jk.RBF(0.3).on(jnp.tanh), X, y, 0.1)
        plain = lambda X: jnp.sum(jk.gram(jk.RBF(0.3), jnp.tanh(Z), jnp.tanh(X)) @ model.alpha)  # noqa: E731
        return jax.grad(lambda model: model(Z).sum(), allow_int=True)(model).centers, jax.grad(plain)(X)

    assert_close(*slopes(X))


@pytest.mark.parametrize("route", ["tiled"], indirect=True)
def test_matvec_of_points_with_themselves(route):
    X, V, _ = data(190, targets=(2,))
    assert_close(jk.matvec(jk.RBF(0.3), X, X, V), rbf(X, X) @ V)
    assert_close(jk.matvec(lambda x, z: x[0] - z[0], X, X, V), (X[:, :1] - X[:, 0]) @ V)
    assert_close(jk.matvec(jk.Linear(2.0), X, X, V), 2 * X @ X.T @ V)
    check_derivatives(lambda X: jnp.sum(jk.matvec(jk.RBF(0.3), X, X, V) ** 2), (X,), order=1)


def test_a_path_over_many_targets_holds_few_values_at_once(float32_only):
    shapes = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(1000, 8), (1000, 1000), (30,)])
    assert temporary_bytes(lambda *inputs: jk.lambda_path(jk.RBF(), *inputs).best_lam, *shapes) < 60e6


@pytest.mark.parametrize("route", ["tiled"], indirect=True)
def test_a_path_taken_in_parts(route):
    Y, lams = data(targets=(60,))[1], np.array([0.01, 0.1, 1.0, 10.0])
    path = jk.lambda_path(jk.RBF(0.3), X, Y, lams)
    inverses = np.linalg.inv(rbf(X, X) + lams[:, None, None] * np.eye(41))
    errors = np.mean((inverses @ Y / np.diagonal(inverses, 0, 1, 2)[..., None]) ** 2, axis=1)
    assert_close(path.alpha, inverses @ Y)
    assert_close(path.errors, errors)
    assert_close(path.best_lam, lams[errors.argmin(axis=0)])
    check_derivatives(lambda gamma: jk.lambda_path(jk.RBF(gamma), X, Y, lams).errors.sum(), (0.3,), order=1)
