"""The derivative in a weight that is zero is the one-sided one, by which rows are reweighted and chosen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import TOLERANCE, assert_close, data, rbf, uneven_weights

import jaxkern as jk

rng = np.random.default_rng(0)
x, z = rng.uniform(0, 6, 14), np.array([0.7, 2.9, 5.2])
y = np.sin(x) + 0.3 * rng.normal(size=14)
labels = np.arange(14) % 3
weights = np.where(np.isin(np.arange(14), (0, 4, 9)), 0, rng.uniform(0.5, 2, 14))
k = jk.Matern(0.4)


def check(fn, tolerance=1e-4, step=1e-4):
    @jax.jit
    @jax.value_and_grad
    def value_and_grad(w):
        values = fn(w)
        return jnp.sum(np.random.default_rng(1).normal(size=values.shape) * values)

    moves, (value, found) = step * np.eye(len(weights)), value_and_grad(weights)
    at = lambda w: value_and_grad(w)[0]  # noqa: E731
    # Differences towards larger weights, of second order.
    expected = np.array(
        [(4 * at(weights + one) - at(weights + 2 * one) - 3 * value) / (2 * step) for one in moves]
    )
    assert np.abs(expected[weights == 0]).max() > 1e-3 * np.abs(expected).max()
    assert_close(found, expected, tolerance)


def test_a_fit_against_numpy_to_second_order():
    def reference(w, gamma):
        K, cross = (jnp.exp(-gamma * (a[:, None] - x[None]) ** 2) for a in (x, z))
        M = jnp.linalg.solve(w[:, None] * K + gamma / 3 * jnp.eye(14), jnp.diag(w))
        return jnp.sum(cross @ M @ y) + jnp.sum(1 - jnp.sum(cross @ M * cross, axis=1))

    def ours(w, gamma):
        model = jk.fit(jk.RBF(gamma), x, y, gamma / 3, w)
        return model(z).sum() + model.variance(z).sum()

    def derivatives(fn):
        # The inner derivative of the second is not in the weights.
        return jax.hessian(fn)(weights, 0.3), jax.grad(jax.grad(fn, 1))(weights, 0.3)

    for found, expected in zip(jax.jit(lambda: derivatives(ours))(), derivatives(reference), strict=True):
        assert_close(found, expected, 1e-8)


def test_eagerly_in_float32_and_with_rows_that_cannot_be_used(float32):
    """Row 0 holds NaN, row 4 is outside the function's domain, and row 9 is ordinary."""
    spoiled = np.where(np.arange(14) == 0, np.nan, np.where(np.arange(14) == 4, -1.0, x))

    def total(w, scale):
        return jk.fit(jk.RBF(0.3).on(lambda row: scale * jnp.sqrt(row)), spoiled, y, 0.1, w)(z).sum()

    in_weights, in_scale = jax.grad(total, (0, 1))(weights, 1.0)
    K, cross = rbf(x[:, None] ** 0.5, x[:, None] ** 0.5), rbf(z[:, None] ** 0.5, x[:, None] ** 0.5)
    inverse = np.linalg.inv(weights[:, None] * K + 0.1 * np.eye(14))
    expected = (cross @ inverse).sum(axis=0) * (y - K @ inverse @ (weights * y))
    assert_close(in_weights, np.where(np.isin(np.arange(14), (0, 4)), 0, expected), 1e-3)
    assert_close(in_scale, jax.grad(total, 1)(weights, 1.0), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [jk.Cholesky(), jk.CG(tol=1e-12), jk.StateSpace(), jk.Nystrom(np.linspace(0, 6, 7))], ids=repr
)
def test_every_solver(solver):
    def answers(w):
        model = jk.fit(k, x, y, 0.1, w, True, solver=solver)
        return jnp.concatenate([model(z), model.variance(z), *model.leave_one_out()])

    check(answers)


def laplace(loss, targets, **options):
    def answers(w):
        model = jk.fit(k, x, targets, 0.3, w, True, loss, **options)
        evidence = jk.log_marginal_likelihood(k, x, targets, 0.3, w, True, loss=loss, **options)
        return jnp.concatenate([model(z).ravel(), model.variance(z).ravel(), evidence[None]])

    return answers


def path(w):
    found = jk.lambda_path(k, x, y, [0.1, 1.0], w, True)
    return jnp.append(found(z), found.errors)


slope = lambda f, x: jax.grad(f)(x)[0]  # noqa: E731
CALLS = {
    "poisson": laplace(jk.Poisson(), labels),
    "softmax": laplace(jk.Softmax(3), labels),
    "hinge": lambda w: jk.fit(k, x, labels > 0, 0.3, w, True, jk.Hinge())(z),
    "quantile on centres": lambda w: jk.fit(k, x, y, 1.0, w, loss=jk.Quantile(0.3), solver=jk.Nystrom(x[:6]))(
        z
    ),
    "slopes": lambda w: jk.fit(k, jk.at(x, slope), y, 0.1, w)(z),
    "update": lambda w: jk.fit(k, x[:8], y[:8], 0.1, w[:8]).update(x[8:], y[8:], w[8:])(z),
    "path": path,
    "statistics": lambda w: jk.mmd(k, x, z, weights=(w, None)) + jk.hsic(k, k, x, y, weights=w),
    "densities": lambda w: jnp.append(
        jk.parzen(x, weights=w).log_prob(z), jk.nadaraya_watson(x, y, 0.5, w)(z)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_every_other_call(name):
    check(CALLS[name])


def test_a_batch_of_tasks_that_share_their_weights():
    def total(w, rows):
        return jk.fit(k, rows, y, 0.1, w)(z).sum()

    tasks = np.stack([x, 6 - x])
    together = jax.jit(jax.grad(lambda w: jax.vmap(total, (None, 0))(w, tasks).sum()))(weights)
    alone = jax.jit(jax.grad(total))
    assert_close(together, alone(weights, tasks[0]) + alone(weights, tasks[1]))
    assert np.all(together[weights == 0] != 0)


@pytest.mark.slow
def test_nan_in_a_masked_row_reaches_nothing(route, dtype):
    (X, y, Z), weights = data(), uneven_weights()
    kept = weights > 0

    @jax.jit
    @jax.value_and_grad
    def outputs(inputs):
        model = jk.fit(*inputs, intercept=True)
        return model(Z).sum() + model.variance(Z).sum() + jk.log_marginal_likelihood(*inputs)

    k = jk.Matern(0.3)
    value, gradients = outputs(
        (k, np.where(kept[:, None], X, np.nan), np.where(kept, y, np.inf), 0.1, weights)
    )
    expected, without = outputs((k, X[kept], y[kept], 0.1, weights[kept]))
    assert_close(value, expected, TOLERANCE[dtype])
    for found, wanted in zip(jax.tree.leaves(gradients), jax.tree.leaves(without), strict=True):
        assert_close(found[kept] if found.ndim else found, wanted, TOLERANCE[dtype])
        assert not found.ndim or not found[~kept].any()
