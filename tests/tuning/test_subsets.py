"""On many rows, `tune` climbs from a few to all, and ends at the optimum on all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import every_route
from jax.flatten_util import ravel_pytree
from reference import assert_close, data, uneven_weights
from workloads.regressions import arm

import jaxkern as jk
from jaxkern._inputs.problem import read_problem
from jaxkern._tuning import runs, search
from jaxkern._tuning.information import likelihood_terms
from jaxkern._tuning.names import free_parameters
from jaxkern._tuning.space import Anchor, Space, Values

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noisy(values, noise):
    return values + noise * np.random.default_rng(1).normal(size=np.shape(values))


def uniform(high, shape):
    return np.random.default_rng(0).uniform(0, high, shape)


def evidence(k, X, y, lam):
    return float(jk.log_marginal_likelihood(k, X, y, lam, intercept=True))


@jax.custom_vjp
def decay(s):
    return jnp.exp(-s)


decay.defvjp(lambda s: (jnp.exp(-s),) * 2, lambda value, change: (-value * change,))
REVERSE_ONLY = jk.kernel(lambda p, x, z: decay(jnp.sum(p * (x - z) ** 2)), np.array([0.2, 0.4]))


@pytest.mark.slow
@every_route
def test_the_average_information_is_that_of_its_formula(route):
    X, Y, _ = data(41, 2, targets=(2,))
    k, weights = (
        jk.Matern([0.3, 0.1]).on(jnp.tanh) * REVERSE_ONLY + jk.RBF([1.0, 2.0]),
        uneven_weights() + 0.5,
    )
    problem = read_problem(k, X, Y, 0.1, weights, True)
    free = free_parameters(problem, ())
    space = Space(problem, free, [None] * sum(free), np.zeros(()), Anchor(None, None), 0)
    values = Values(jax.tree.leaves((k, 0.1 * np.ones(()))), None)
    value, gradient, information = jax.jit(likelihood_terms)(space, values)

    flat, unravel = ravel_pytree((k, 0.1))

    def covariance(flat):
        k, lam = unravel(flat)
        return np.asarray(jk.gram(k, X)) + np.diag(float(lam) / weights)

    inverse = np.linalg.inv(covariance(flat))
    P = inverse - np.outer(inverse.sum(0), inverse.sum(0)) / inverse.sum()
    slopes = [(covariance(flat + step) - covariance(flat - step)) / 2e-5 for step in 1e-5 * np.eye(len(flat))]
    U = np.array([one @ P @ Y for one in slopes])
    assert_close(information, np.einsum("iat,ab,jbt->ij", U, P, U) / 2, 1e-6)
    assert_close(value, np.sum(Y * (P @ Y)) / 2 + np.linalg.slogdet(2 * np.pi * covariance(flat))[1])
    expected = [np.sum(inverse * one) - np.sum(P @ Y * u) / 2 for one, u in zip(slopes, U, strict=True)]
    assert_close(ravel_pytree(gradient)[0], np.array(expected), 1e-6)


@pytest.fixture
def early_subsets(monkeypatch):
    """Makes a few hundred rows count as many."""
    monkeypatch.setattr(runs, "_FEW_ROWS", 32)
    monkeypatch.setattr(runs, "subset_sizes", lambda solver, rows: [32, 96])


X = uniform(3, (256, 3))
y = noisy(np.sin(2 * X[:, 0]) * X[:, 1], 0.1)


def prior(k, lam):
    return -30 * jnp.log(k.variance) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"bounds": {"lam": (0.05, None), "lengthscale": (0.1, 2.0)}, "prior": prior},
        {
            "weights": np.arange(256) % 3,
            "noise_groups": np.arange(256) % 2,
            "y": np.column_stack([y, 50 * y**2]),
        },
        {"y": y > 0, "loss": jk.Logistic(), "freeze": "variance"},
    ],
    ids=["bounded", "grouped", "classes"],
)
def test_subsets_and_curvature_change_only_the_way(options, request):
    arguments = {"k": jk.Matern(np.ones(3)), "X": X, "y": y} | options
    expected = jk.tune(**arguments)[1]
    request.getfixturevalue("early_subsets")
    trace = jk.tune(**arguments)[1]
    assert trace.converged and abs(trace.loss[-1] - expected.loss[-1]) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 5, 10])
def test_a_weak_column_that_the_subsets_switch_off_comes_back(seed, early_subsets):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 3, (512, 3))[:384]
    y = np.sin(2 * X[:, 0]) * X[:, 1] + 0.1 * np.cos(3 * (X[:, 2] - 1.5)) + 0.1 * rng.normal(size=384)
    assert jk.tune(jk.RBF(np.ones(3)), X, y)[0].kernel.gamma[2] > 1e-3


@pytest.mark.slow
def test_a_traced_search_takes_the_eager_steps_and_has_a_derivative(early_subsets):
    def tuned(y):
        model, trace = jk.tune(jk.RBF(np.ones(2)), X[:, :2], y, tol=1e-8)
        return jnp.log(model.lam * model.kernel.gamma[0]), trace

    (_, traced), gradient = jax.jit(jax.value_and_grad(tuned, has_aux=True))(y)
    trace, step = tuned(y)[1], 1e-2 * np.cos(np.arange(256.0) ** 2)
    assert_close(traced.loss[:3], trace.loss[:3], 1e-5)
    assert_close(traced.loss[-1], trace.loss[-1], 1e-7)
    assert_close(gradient @ step, (tuned(y + step)[0] - tuned(y - step)[0]) / 2, 2e-2)


@pytest.mark.hard
def test_few_evaluations_on_all_rows_reach_their_optimum(monkeypatch):
    X = uniform(1, (1300, 8))
    y, sizes, evaluate = noisy(arm(*X.T) + 0.15 * X[:, 7], 0.1), [], search.evaluate

    def counted(objective, position):
        sizes.append(objective.space.start.size)
        return evaluate(objective, position)

    for module in (search, runs):
        monkeypatch.setattr(module, "evaluate", counted)
    model, trace = jk.tune(jk.Matern(np.ones(8)), X, y)
    assert trace.converged and sizes.count(1300) < 35
    assert_close(-trace.loss[-1], evidence(model.kernel, X, y, model.lam))
    further = jk.tune(model.kernel, X, y, model.lam, start="given", tol=1e-8, max_steps=10)[1]
    assert further.loss[-1] > trace.loss[-1] - 0.5
    assert model.kernel.gamma[7] > 10 * model.kernel.gamma[4:7].max()


@pytest.mark.hard
def test_fine_detail_that_scattered_rows_take_for_noise():
    x = uniform(100, 2600)
    y = noisy(3 * np.sin(x / 10) + 0.5 * np.sin(14 * x), 0.1)
    trace = jk.tune(jk.RBF(), x, y)[1]
    assert -trace.loss[-1] > evidence(jk.RBF(lengthscale=0.22, variance=4), x, y, 0.01)


@pytest.mark.hard
def test_a_short_and_weak_period():
    t = np.arange(2600.0)
    y = noisy(3 * np.sin((t / 700) ** 2) + 0.25 * np.sin(2 * np.pi * t / 3.7), 1.0)
    assert abs(jk.tune(jk.RBF() + jk.Cosine(), t, y)[0].kernel.right.period - 3.7) < 0.01
