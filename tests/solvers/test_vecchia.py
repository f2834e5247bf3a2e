import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROUTES
from reference import assert_close, check_derivatives, data, gaussian_process, uneven_weights
from scipy.spatial.distance import cdist

import jaxkern as jk
from jaxkern._base.platform import chosen_plan
from jaxkern._linalg.neighbours import KDTree, coarse_to_fine, tree_order

X, Y, Z = data(41, 2, targets=(2,))
y, EVERY_ROW, FEW = Y[:, 0], jk.Vecchia(41), jk.Vecchia(6)
ROUGH = jk.Matern(lengthscale=0.3, nu=0.5)


def rough(A, B):
    return np.exp(-cdist(A, B) / 0.3)


def field(n, seed=0, noise=0.1):
    """A draw from the prior of `ROUGH` on the unit square, and the same with noise."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(size=(n, 2))
    f = np.linalg.cholesky(rough(points, points) + 1e-10 * np.eye(n)) @ rng.normal(size=n)
    return points, f, f + noise * rng.normal(size=n)


def test_with_every_row_as_a_neighbour_it_is_exact():
    weights = uneven_weights()
    model = jk.fit(ROUGH, X, y, 0.1, weights, True, solver=EVERY_ROW)
    mean, covariance = gaussian_process(X, y, Z, 0.1, weights, True, rough)[:2]
    assert_close(model(Z), mean)
    assert_close(model.variance(Z), np.diag(covariance))


@pytest.mark.slow
def test_all_that_a_model_gives_is_then_exact():
    k = 0.5 * jk.Matern([0.5, 2.0]).named("a") + jk.RBF().on(jnp.tanh)

    def answers(solver):
        options = dict(weights=uneven_weights(), intercept=True, solver=solver, mean=lambda x: x[0])
        model = jk.fit(k, X, Y, 0.1, **options)
        return (
            model.alpha,
            model.covariance(Z),
            *model.leave_one_out(),
            model.component("a").variance(Z),
            model(jk.at(Z, lambda f, x: jax.grad(f)(x))),
            model.norm(),
            model.sample_functions(jax.random.key(0), 2)(Z),
            jk.log_marginal_likelihood(k, X, Y, 0.1, **options),
        )

    for ours, exact in zip(answers(EVERY_ROW), answers(None), strict=True):
        assert_close(ours, exact, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, targets", [(jk.Softmax(3), np.arange(41) % 3), (jk.Quantile(0.3), y)], ids=["softmax", "quantile"]
)
def test_other_losses_are_then_exact(loss, targets):
    def answers(solver):
        options = dict(weights=uneven_weights(), intercept=True, solver=solver, loss=loss)
        model = jk.fit(ROUGH, X, targets, 0.1, **options)
        if not loss.is_likelihood:
            return [model(Z)]
        draws = model.sample_functions(jax.random.key(0), 2)(Z)
        return (
            model(Z),
            model.variance(Z),
            draws,
            jk.log_marginal_likelihood(ROUGH, X, targets, 0.1, **options),
        )

    for ours, exact in zip(answers(EVERY_ROW), answers(None), strict=True):
        assert_close(ours, exact, 1e-5)


@pytest.mark.parametrize("d, route", [(2, "whole"), pytest.param(3, "gpu", marks=pytest.mark.slow)])
def test_each_row_conditions_on_its_nearest_earlier_rows(d, route):
    points, active = np.random.default_rng(0).uniform(size=(700, d)), np.arange(700) % 7 > 0

    def graph(points, active):
        order = tree_order(points, active)
        return coarse_to_fine(order, active), KDTree.of(points, active, order).earlier(10)

    with chosen_plan(ROUTES[route]):
        sequence, neighbours = map(np.asarray, jax.jit(graph)(points, active))
    assert sorted(sequence) == list(range(700)) and active[sequence[:600]].all()
    hits = []
    for place, row in enumerate(sequence[1:], 1):
        earlier, found = sequence[: min(place, 600)], neighbours[row][neighbours[row] >= 0]
        assert len(set(found)) == min(place, 10) and np.isin(found, earlier).all()
        hits.append(np.isin(found, earlier[np.argsort(cdist(points[[row]], points[earlier])[0])[:10]]).mean())
    assert np.mean(hits) > 0.99


@pytest.mark.hard
def test_few_neighbours_come_close_in_raw_units_and_deep_in_a_gap():
    points, _, noisy = field(2000)
    kept = np.linalg.norm(points - 0.5, axis=1) > 0.25
    units, queries = np.array([1e4, 1e-2]), points[~kept][:60]
    k, rows = jk.Matern(lengthscale=0.3 * units, nu=0.5), points[kept] * units + [3e5, 0]
    model = jk.fit(k, rows, noisy[kept], 0.01, solver=jk.Vecchia())
    mean, covariance = gaussian_process(points[kept], noisy[kept], queries, 0.01, k=rough)[:2]
    found = model.covariance(queries * units + [3e5, 0])
    assert np.mean((model(queries * units + [3e5, 0]) - mean) ** 2 / np.diag(covariance)) < 0.05
    assert_close(found, covariance, 0.05)
    assert np.linalg.eigvalsh(found - covariance).min() > -1e-9  # fewer rows cannot know more
    assert_close(model.covariance(queries[:5] * units + [3e5, 0]), found[:5, :5])
    exact = jk.log_marginal_likelihood(ROUGH, points[kept], noisy[kept], 0.01)
    assert abs(jk.log_marginal_likelihood(k, rows, noisy[kept], 0.01, solver=jk.Vecchia()) - exact) < 2


@pytest.mark.hard
def test_masks_and_the_order_of_the_rows_change_nothing_on_a_grid():
    points = np.argwhere(np.ones((25, 24))) / 24
    values, kept = np.sin(5 * points).sum(axis=1), np.random.default_rng(0).permutation(600)[:200]
    weights = np.isin(np.arange(600), kept)
    masked = jk.fit(ROUGH, np.where(weights[:, None], points, np.nan), values, 0.01, weights, solver=FEW)
    plain = jk.fit(ROUGH, points[kept], values[kept], 0.01, solver=FEW)
    assert_close(masked(points), plain(points))
    assert_close(masked.alpha[kept], plain.alpha)


@pytest.mark.hard
@pytest.mark.parametrize("loss", [jk.Squared(), jk.Poisson()], ids=repr)
def test_repeated_points(loss):
    points, f, _ = field(300)
    rows, counts = np.tile(points, (3, 1)), np.random.default_rng(0).poisson(np.exp(np.tile(f, 3)))
    ours, exact = (jk.fit(ROUGH, rows, counts, 1.0, loss=loss, solver=one) for one in (jk.Vecchia(), None))
    assert_close(ours(points + 0.01), exact(points + 0.01), 0.05)
    assert_close(ours.variance(points + 0.01), exact.variance(points + 0.01), 0.1)


@pytest.mark.slow
def test_one_row_and_no_queries():
    model = jk.fit(ROUGH, [[0.0, 0.0]], [2.0], 1.0, solver=jk.Vecchia())
    assert_close(model([[0.3, 0.0]]), [np.exp(-1)])
    assert model(np.zeros((0, 2))).shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize("loss, order", [(jk.Squared(), 2), (jk.Logistic(), 1)], ids=repr)
def test_derivatives(loss, order):
    def fn(gamma, X, lam, weights, Z):
        arguments = jk.Matern(gamma), X, y if order == 2 else y > 0, lam, weights, True
        values = jk.fit(*arguments, solver=FEW, loss=loss)(Z).sum()
        return values + jk.log_marginal_likelihood(*arguments, solver=FEW) if order == 2 else values

    inputs = np.array([0.5, 2.0]), X, 0.2, uneven_weights() + 0.5, Z
    check_derivatives(fn, inputs, order, tolerance=1e-5, step=1e-6)


@pytest.mark.slow
def test_a_float32_model_crosses_vmap_and_jit(float32):
    def fit(lam):
        return jk.fit(ROUGH, X, y, lam, solver=EVERY_ROW)

    models = jax.jit(jax.vmap(fit))(jnp.array([1e-5, 0.1]))
    expected = [gaussian_process(X, y, Z, lam, k=rough)[0] for lam in (1e-5, 0.1)]
    assert_close(jax.vmap(lambda model: model(Z))(models), expected, 1e-4)


@pytest.mark.hard
def test_tune_finds_neighbours_again_as_the_lengthscales_part():
    points, _, noisy = field(1000)
    rows = np.column_stack([points, np.random.default_rng(1).uniform(size=1000)])
    (ours, trace), (exact, _) = (
        jk.tune(jk.Matern(np.ones(3), nu=0.5), rows, noisy, solver=one) for one in (jk.Vecchia(20), None)
    )
    assert trace.converged and ours.kernel.lengthscale[2] > 10 * ours.kernel.lengthscale[0]
    values = [
        jk.log_marginal_likelihood(one.kernel, rows, noisy, one.lam, None, True) for one in (ours, exact)
    ]
    assert values[0] > values[1] - 1
    assert abs(trace.loss[-1] + values[0]) < 3


def test_what_it_cannot_take_is_named():
    with pytest.raises(ValueError, match="neighbors must be a fixed whole number"):
        jk.Vecchia(0)
    with pytest.raises(ValueError, match="not observations from jk.at"):
        jk.fit(jk.RBF(), jk.at(X, lambda f, x: jax.grad(f)(x)), Y, solver=FEW)
    with pytest.raises(ValueError, match="Precomputed has only numbers"):
        jk.fit(jk.Precomputed(np.eye(3)), np.arange(3), np.ones(3), solver=FEW)


@pytest.mark.parametrize("neighbors", [10, 30])
def test_no_batch_of_factors_is_so_large_that_jaxlib_would_share_it_among_threads(neighbors):
    """Two such batches at once can block both threads of a machine with two cores for good."""
    points = np.random.default_rng(0).uniform(size=(5000, 2))
    likelihood = jax.jit(
        lambda k: jk.log_marginal_likelihood(k, points, points[:, 0], 0.1, solver=jk.Vecchia(neighbors))
    )
    text = likelihood.lower(ROUGH).as_text()
    batches = re.findall(r"potrf.*-> \(tensor<(\d+)x(\d+)x\d+xf", text)
    assert batches
    assert all(int(count) * int(size) ** 3 / 3 < 200_000 for count, size in batches)
