import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from conftest import every_route
from reference import assert_close, check_derivatives, data, gaussian_process, uneven_weights

import jaxkern as jk

X, Y, Z = data(targets=(2,))
INPUTS = jk.Matern(np.array([0.1, 0.2, 0.3, 0.4]), 2.5, 1.3), X, Y, 0.1, uneven_weights()


def test_mean_and_variance_to_second_order(route):
    def outputs(k, X, Y, lam, weights, Z):
        model = jk.fit(k, X, Y, lam, weights, intercept=True)
        return jnp.sin(model(Z)).sum() + jnp.log(model.variance(Z)).sum()

    check_derivatives(outputs, (*INPUTS, Z))


@every_route
@pytest.mark.slow
def test_likelihood_to_second_order(route):
    check_derivatives(lambda *inputs: jk.log_marginal_likelihood(*inputs, intercept=True), INPUTS)


def test_covariance_samples_and_solve():
    def outputs(k, Z, lam):
        model = jk.fit(k, X, Y, lam)
        drawn = model.sample(jax.random.key(0), Z, 2)
        return jnp.sin(drawn).sum() + jnp.sum(jk.solve(model.covariance(Z), Z, lam) ** 2)

    check_derivatives(outputs, (jk.RBF(0.3), Z, 0.1), order=1)


@pytest.mark.slow
def test_hessians_by_either_mode(route):
    def objective(p):
        k = jk.RBF(p[0])
        return jk.log_marginal_likelihood(k, X, Y, p[1]) + jk.fit(k, X, Y, p[1])(Z).sum()

    def expected(p):
        mean, _, evidence = gaussian_process(X * np.sqrt(p[0] / 0.3), Y, Z * np.sqrt(p[0] / 0.3), p[1])
        return evidence + mean.sum()

    p, steps = np.array([0.3, 0.2]), 1e-4 * np.eye(2)
    hessian = [
        [(expected(p + a + b) - expected(p + a - b) - expected(p - a + b) + expected(p - a - b)) / 4e-8]
        for a in steps
        for b in steps
    ]
    assert_close(jax.jit(jax.hessian(objective))(p), np.reshape(hessian, (2, 2)), 1e-5)
    assert_close(jax.jit(jax.jacrev(jax.grad(objective)))(p), np.reshape(hessian, (2, 2)), 1e-5)


def test_backward_pass_of_the_mean_does_no_cubic_work():
    n = len(X)
    _, pull_back = jax.vjp(lambda k, X: jk.fit(k, X, Y)(Z), jk.RBF(), X)
    text = str(jax.make_jaxpr(pull_back)(jnp.ones((len(Z), 2))))
    assert "cholesky" not in text
    solved = re.findall(r"f64\[(\d+),(\d+)\] = triangular_solve", text)
    assert set(solved) == {(str(n), "2")}


def test_32_tasks_of_unequal_size_in_one_vmap(route):
    tasks = [data(seed=seed) for seed in range(32)]
    masks = np.arange(41) < np.arange(5, 37)[:, None]
    Xs = np.where(masks[..., None], [task[0] for task in tasks], np.nan)
    ys = np.where(masks, [task[1] for task in tasks], np.nan)

    def run(X, y, mask):
        evidence = jax.value_and_grad(lambda lam: jk.log_marginal_likelihood(jk.RBF(0.3), X, y, lam, mask))
        return jk.fit(jk.RBF(0.3), X, y, 0.1, mask)(Z), *evidence(0.1)

    for X, y, mask, *results in zip(Xs, ys, masks, *jax.jit(jax.vmap(run))(Xs, ys, masks), strict=True):
        below, at, above = (gaussian_process(X, y, Z, 0.1 + h, 1.0 * mask) for h in (-1e-6, 0, 1e-6))
        for result, expected in zip(results, (at[0], at[2], (above[2] - below[2]) / 2e-6), strict=True):
            assert_close(result, expected, 1e-6)


@pytest.mark.parametrize("through", ["fit", "likelihood"])
def test_a_network_trains(through, float32):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 8))
    y = np.sin(2 * X[:, 0])  # seven columns are distractions
    layers = [jnp.asarray(rng.normal(size=shape) / 3) for shape in ((8, 16), (16, 2))]

    def kernel(layers):
        return jk.RBF(1.0).on(lambda x: jnp.tanh(x @ layers[0]) @ layers[1])

    def error(layers, rows):
        return jnp.mean((jk.fit(kernel(layers), X[:80], y[:80], 0.05)(X[rows]) - y[rows]) ** 2)

    def loss(layers):
        if through == "fit":
            return error(layers, slice(80, 160))
        return -jk.log_marginal_likelihood(kernel(layers), X[:160], y[:160], 0.05)

    @jax.jit
    def step(layers, state):
        gradient = jax.grad(loss)(layers)
        with jax.numpy_dtype_promotion("standard"):  # optax needs it
            updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(layers, updates), state

    optimizer = optax.adam(0.03)
    before, state = error(layers, slice(160, None)), optimizer.init(layers)
    for _ in range(200):
        layers, state = step(layers, state)
    assert error(layers, slice(160, None)) < before / 5


@pytest.mark.parametrize(
    "solver", [None, pytest.param(jk.CG(tol=1e-11), marks=pytest.mark.slow)], ids=["dense", "cg"]
)
def test_second_derivatives_through_a_users_loop(solver):
    points = np.linspace(0, 3, 8)
    targets = np.stack([np.sin(points), np.cos(points)])

    def one(gamma, stretch, y):
        arguments = jk.RBF(gamma), points + y, y, 0.1
        model, evidence = (
            jk.fit(*arguments, solver=solver),
            jk.log_marginal_likelihood(*arguments, solver=solver),
        )
        return stretch * (model(stretch * points).sum() + model.variance(points).sum() + evidence)

    def derivatives(over):
        def total(gamma, stretch):
            return over(lambda y: one(gamma, stretch, y), targets).sum()

        # In the second, the first derivative does not pass through the fit.
        return jax.jit(lambda: [jax.jacfwd(jax.grad(total, inner))(0.7, 1.0) for inner in (0, 1)])()

    assert_close(derivatives(jax.lax.map), derivatives(lambda fn, rows: jax.vmap(fn)(rows)), 1e-7)
