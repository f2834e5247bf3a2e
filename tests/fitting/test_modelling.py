"""Means, tasks, noise groups and components."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close
from scipy.optimize import minimize
from sklearn.metrics.pairwise import rbf_kernel

import jaxkern as jk

rng = np.random.default_rng(0)
x, z = rng.uniform(0, 6, (40, 1)), np.linspace(0, 8, 7)[:, None]
y = np.sin(2 * x[:, 0]) + x[:, 0] ** 2 / 4 + 0.1 * rng.normal(size=40)
SOLVERS = [None, *(pytest.param(one, marks=pytest.mark.slow) for one in (jk.CG(), jk.Nystrom(x)))]


class Line(NamedTuple):
    slope: jax.Array

    def __call__(self, x):
        return self.slope * x[0]


def square(x):
    return x[0] ** 2 / 4


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda one: type(one).__name__)
def test_a_mean_is_a_fit_to_what_it_leaves(solver, tmp_path):
    options, rest = dict(lam=0.1, intercept=True, solver=solver), y - square(x.T)
    model, plain = jk.fit(jk.RBF(), x, y, mean=square, **options), jk.fit(jk.RBF(), x, rest, **options)
    jk.save(tmp_path / "model.npz", model)
    for one in (model, jk.load(tmp_path / "model.npz", [square])):
        assert isinstance(one.kernel, jk.RBF) and one.mean is square
        assert_close(one(z), plain(z) + square(z.T), 1e-6)
        assert_close(one.variance(z), plain.variance(z), 1e-6)
    assert_close(model.leave_one_out().mean, plain.leave_one_out().mean + square(x.T), 1e-5)
    assert_close(
        jk.log_marginal_likelihood(jk.RBF(), x, y, mean=square, **options),
        jk.log_marginal_likelihood(jk.RBF(), x, rest, **options),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", [jk.Poisson(), jk.Logistic(), jk.SquaredHinge(), jk.Hinge(), jk.Huber(0.2)], ids=repr
)
def test_a_mean_under_another_loss(loss):
    classifies = hasattr(loss, "classes")
    targets = np.sign(np.sin(2 * x[:, 0])) if classifies else np.round(y + 1)
    model, K = (
        jk.fit(jk.RBF(), x, targets, 0.5, loss=loss, mean=lambda x: x[0] / 3 - 1),
        rbf_kernel(x, gamma=1),
    )

    def objective(alpha):
        return loss.evaluate(targets, K @ alpha + x[:, 0] / 3 - 1).sum() + 0.25 * alpha @ K @ alpha

    best = minimize(jax.jit(jax.value_and_grad(objective)), np.zeros(40), jac=True)
    assert objective(model.alpha) < best.fun + 1e-6
    assert_close(model(x), K @ model.alpha + x[:, 0] / 3 - 1)


def test_a_means_arrays_are_tuned_in_any_units(dtype):
    t, targets = 1000 * x, 4e4 * x[:, 0] + 1e3 * (y - square(x.T))
    model, trace = jk.tune(jk.RBF(), t, targets, mean=Line(jnp.array(0.0)))
    assert trace.converged
    assert_close(model.mean.slope, 40, 0.02)
    frozen, _ = jk.tune(jk.RBF(), t, targets, mean=Line(jnp.array(39.0)), freeze="mean.slope")
    assert frozen.mean.slope == 39


def test_a_gradient_reaches_the_mean():
    def value(slope):
        return jk.log_marginal_likelihood(jk.RBF(), x, y, 0.1, mean=lambda x: slope * x[0])

    A = rbf_kernel(x, gamma=1) + 0.1 * np.eye(40)
    assert_close(jax.grad(value)(0.5), x[:, 0] @ np.linalg.solve(A, y - 0.5 * x[:, 0]))
    with pytest.raises(ValueError, match="gives 3 numbers a point"):
        jk.fit(jk.RBF(), x, y, mean=lambda x: jnp.ones(3))


def by_task(tasks):
    return jk.RBF().on(lambda r: r["x"]) * tasks.on(lambda r: r["task"])


def test_tasks_give_their_covariance():
    tasks, ids = jk.Tasks(3, factor=[[1.0], [-2.0], [0.5]], variance=[0.1, 0.2, 0.3]), np.arange(40) % 3
    B = np.outer([1, -2, 0.5], [1, -2, 0.5]) + np.diag([0.1, 0.2, 0.3])
    assert_close(jk.gram(by_task(tasks), {"x": x, "task": ids}), rbf_kernel(x, gamma=1) * B[ids][:, ids])
    assert_close(jk.gram(tasks, ids * 1.0), B[ids][:, ids])
    assert_close(tasks(0, 1), -2)
    assert jk.Tasks(4, rank=2).factor.shape == (4, 2)


@pytest.mark.parametrize("wrong", [3, -1, 0.5])
def test_a_number_of_no_task_is_refused(wrong):
    ids, k = np.arange(40) % 3 * type(wrong)(1), by_task(jk.Tasks(3))
    rows = {"x": x, "task": np.where(np.arange(40) == 7, wrong, ids)}
    for call in (lambda: jk.fit(k, rows, y), lambda: jk.fit(k, {"x": x, "task": ids}, y)(rows)):
        with pytest.raises(ValueError, match="row 7.*from 0 to 2"):
            call()
    assert not jax.jit(lambda rows: jk.fit(k, rows, y))(rows).info.ok
    assert jk.fit(k, rows, y, weights=np.arange(40) != 7).info.ok


@pytest.mark.hard
def test_tasks_share_what_they_know_and_keep_their_own_noise(dtype):
    random = np.random.default_rng(1)
    rows = {
        "x": np.r_[random.uniform(0, 10, 70), random.uniform(0, 5, 50)],
        "task": np.r_[[0] * 70, [1] * 50],
    }
    noise = np.array([0.03, 0.3])[rows["task"]] * random.normal(size=120)
    targets = np.array([1, -3])[rows["task"]] * np.sin(rows["x"]) + noise
    model, _ = jk.tune(by_task(jk.Tasks(2)), rows, targets, noise_groups=rows["task"])
    np.testing.assert_allclose(np.asarray(model.lam / model.weights)[[0, -1]], [0.0009, 0.09], 0.45)
    unseen = np.linspace(6, 10, 9)
    assert_close(model({"x": unseen, "task": np.ones(9, int)}), -3 * np.sin(unseen), 0.15)


def test_noise_groups_reach_the_likelihoods_optimum():
    names, scales = np.array(["b", "a"])[np.arange(40) % 2], np.array([1.0, 6.0])[np.arange(40) % 2]
    targets = np.sin(x[:, 0]) + scales * (y - np.sin(2 * x[:, 0]) - square(x.T))
    model, trace = jk.tune(jk.RBF(), x, targets, intercept=False, noise_groups=names)

    def loss(logs):
        A = np.exp(logs[1]) * rbf_kernel(x, gamma=np.exp(logs[0])) + np.diag(
            np.exp(logs[2:])[np.arange(40) % 2]
        )
        return (targets @ np.linalg.solve(A, targets) + np.linalg.slogdet(2 * np.pi * A)[1]) / 2

    best = minimize(loss, [-1, 0, -3, -1])
    assert_close(trace.loss[-1], best.fun, 1e-4)
    np.testing.assert_allclose((model.lam / model.weights)[:2], np.exp(best.x[2:]), 1e-2)
    bounded, _ = jk.tune(jk.RBF(), x, targets, noise_groups=names, bounds={"lam": (0.05, 0.1)}, subset=30)
    np.testing.assert_allclose((bounded.lam / bounded.weights)[:2], [0.05, 0.1], 1e-2)
    for options, message in [
        ({"noise_groups": names[1:]}, "a label a row"),
        ({"noise_groups": names, "freeze": "lam"}, "not frozen"),
    ]:
        with pytest.raises(ValueError, match=message):
            jk.tune(jk.RBF(), x, targets, **options)


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda one: type(one).__name__)
def test_components(solver):
    k = 2.0 * (jk.RBF(0.05).named("trend") + (0.5 * jk.RBF(2.0)).named("ripple"))
    model = jk.fit(k, x, y, 0.1, intercept=True, solver=solver, mean=square)
    terms = {"trend": lambda a, b: 2 * rbf_kernel(a, b, 0.05), "ripple": lambda a, b: rbf_kernel(a, b, 2.0)}
    inverse = np.linalg.inv(sum(term(x, x) for term in terms.values()) + 0.1 * np.eye(40))
    inverse -= np.outer(inverse.sum(0), inverse.sum(0)) / inverse.sum()  # the intercept is estimated too
    for name, term in terms.items():
        part = model.component(name)
        assert_close(part(z), term(z, x) @ inverse @ (y - square(x.T)), 1e-4)
        assert_close(part.variance(z), np.diag(term(z, z) - term(z, x) @ inverse @ term(x, z)), 1e-3)
    slopes = part(jk.at(z, lambda f, x: jax.grad(f)(x)))[:, 0]
    assert_close(slopes, (part(z + 1e-4) - part(z - 1e-4)) / 2e-4, 1e-4)


def test_only_a_term_is_a_component():
    model = jk.fit(jk.RBF().named("decay") * jk.Periodic() + jk.Linear(), x, y)
    for name, message in [("decay", "no term of a sum"), ("trend", "0 parts")]:
        with pytest.raises(ValueError, match=message):
            model.component(name)
