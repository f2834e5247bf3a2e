"""Input that the cast to float32 would ruin keeps its digits, or where it cannot, is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import assert_close, rbf

import jaxkern as jk

pytestmark = [pytest.mark.hard, pytest.mark.usefixtures("float32")]
OFFSETS = np.concatenate([np.arange(50), 10**7 + np.arange(50)])  # two bursts, so the spread hides the detail
TIMES, IDS = 1_700_000_000 + OFFSETS, np.array([5, 2**24, 2**24 + 1])


def plain(x, z):
    return jnp.exp(-0.01 * jnp.sum((x - z) ** 2))


RUINED = {
    "on": (jk.RBF(0.01).on(lambda x: x), TIMES.astype(float)),
    "on, less an offset": (jk.RBF(0.01).on(lambda x: x - 1.7e9), TIMES.astype(float)),
    "function": (plain, TIMES.astype(float)),
    "float leaf": (jk.RBF(0.01), {"t": TIMES.astype(float)}),
    "integer leaf": (jk.RBF(0.01), {"t": TIMES, "u": np.zeros(100)}),
    "integer leaf, cast by the user": (jk.RBF(36.0).on(lambda x: x["t"].astype(float) / 60), {"t": TIMES}),
    "periodic, far apart": (jk.Periodic(period=600.0), 1.7e9 + 10_007.0 * np.arange(100)),
    "Julian dates that all move alike": (jk.RBF(0.05).on(lambda x: x), 2_460_000.6 + np.arange(20)),
    "ids": (lambda x, z: jnp.all(x == z), IDS),
    "ids behind on": (jk.RBF().on(lambda x: x["id"]), {"id": IDS}),
}


@pytest.mark.parametrize(("k", "X"), RUINED.values(), ids=RUINED)
def test_every_entry_point_keeps_the_digits(k, X):
    y = np.cos(np.arange(len(jax.tree.leaves(X)[0])) / 5)
    with jax.enable_x64(True):
        K = np.asarray(jk.gram(k, X))
    A = K + np.eye(len(y))
    alpha = np.linalg.solve(A, y)
    for call, expected in [
        (lambda: jk.gram(k, X), K),
        (lambda: jk.fit(k, X, y)(X), K @ alpha),
        (lambda: jk.Expansion(k, X, y)(X), K @ y),
        (
            lambda: jax.jit(lambda y: jk.log_marginal_likelihood(k, X, y))(y),
            -(y @ alpha + np.linalg.slogdet(2 * np.pi * A)[1]) / 2,
        ),
    ]:
        assert_close(call(), expected, 1e-5)
        with jk.allow_float64(False), pytest.raises(ValueError, match="cannot tell nearby values"):
            call()


def test_later_rows_keep_theirs_too():
    k, steps = jk.RBF(1e-4).on(lambda x: x), 2**17 * np.arange(20.0)
    exact, ones, near = 1.7e9 + steps, np.ones(20), np.exp(-0.25)
    model = jk.fit(k, exact, ones)
    assert_close(model(exact + 50), ones * near / 2, 1e-5)
    assert_close(model.update(exact + 50, ones)(exact), ones * (1 + near) / (2 + near), 1e-5)
    assert_close(
        jk.fit(k, exact, ones, solver=jk.Nystrom(exact + 50))(exact), ones * near**2 / (1 + near**2), 1e-5
    )
    assert_close(k(exact[0], exact[0] + 50), near, 1e-5)


@pytest.mark.parametrize("offset", [1_700_000_000, 2_460_000.5], ids=["Unix", "Julian"])
def test_a_model_of_times_is_an_ordinary_one(offset, tmp_path):
    def answers(offset):
        t, z, k = (
            offset + np.arange(40),
            offset + np.arange(3) + 0.3,
            jk.RBF(0.05).named("a") + jk.Matern(0.01),
        )
        slope = lambda f, x: jax.grad(f)(x)  # noqa: E731
        model = jk.fit(k, t + 0.1, np.sin(np.arange(40) / 4), 0.01).update(jk.at(z, slope), np.zeros(3))
        jk.save(tmp_path / "model", model)
        loaded = jk.load(tmp_path / "model")
        found = loaded(z), loaded.variance(jk.at(z, slope)), model.component("a")(z), jk.mmd(k, t + 0.1, z)
        return [*found, jax.jit(lambda model: model(z))(model), jk.kernel_pca(k, t + 0.1, 1)(z) ** 2]

    for found, expected in zip(answers(offset), answers(0), strict=True):
        assert_close(found, expected, 1e-3)


def test_tuning_keeps_the_digits_that_its_lengthscale_needs():
    x = np.linspace(0, 30, 300)
    y = np.sin(3 * x) + 0.3 * np.random.default_rng(0).normal(size=300)
    assert_close(jk.tune(jk.RBF(), 1e5 + x, y)[0](1e5 + x), jk.tune(jk.RBF(), x, y)[0](x), 1e-3)


def test_times_that_jit_has_cast_are_flagged():
    steps, k = 10.0 * np.arange(100), jk.RBF(lengthscale=50.0)
    fit = jax.jit(lambda t: jk.fit(k, t, np.sin(steps / 50), 0.01))
    with pytest.raises(jk.FitError, match="cannot tell nearby values.*Subtract an offset"):
        fit(1.7e9 + steps).check()
    assert_close(fit(1e6 + steps).check()(1e6 + steps), np.sin(steps / 50), 2e-2)
    with pytest.raises(ValueError, match="Z was cast"):
        jax.jit(jk.fit(k, 1.7e9 + steps, steps).__call__)(1.7e9 + steps)


def test_what_survives_the_cast_is_accepted():
    months = jk.RBF().on(lambda x: x / 3e6)
    assert_close(jk.gram(months, TIMES), rbf(OFFSETS[:, None] / 3e6, OFFSETS[:, None] / 3e6, 1.0), 1e-4)
    assert_close(jk.gram(lambda x, z: x["id"] == z["id"], {"id": IDS}), np.eye(3))
    exact = jk.RBF(0.01).on(lambda x: x["t"] - 1_700_000_000)
    assert_close(jk.gram(exact, {"t": TIMES}), rbf(OFFSETS[:, None], OFFSETS[:, None], 0.01), 1e-6)


@pytest.mark.parametrize("X", [TIMES, {"t": TIMES}])
def test_traced_integers_that_merge_are_flagged(X):
    assert not jax.jit(lambda X: jk.fit(jk.RBF(0.01), X, np.ones(100)).info.ok)(X)


@pytest.mark.parametrize("form", [np.asarray, lambda ids: pd.DataFrame({"id": ids, "x": [0.5, 0.5]})])
def test_ids_that_float64_merges(form):
    with jax.enable_x64(True), pytest.raises(ValueError, match="no float type can tell apart"):
        jk.gram(jk.RBF(), form(np.array([2**60, 2**60 + 1])))


def test_concrete_times_under_a_traced_kernel():
    found = jax.jit(lambda gamma: jk.gram(jk.RBF(gamma), TIMES.astype(float)))(0.01)
    assert_close(found, rbf(OFFSETS[:, None], OFFSETS[:, None], 0.01), 1e-6)
