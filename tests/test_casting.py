"""Input that the cast to float32 would ruin is refused, wherever it reaches the kernel. Other input is not."""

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
    "ids": (lambda x, z: jnp.all(x == z), IDS),
    "ids behind on": (jk.RBF().on(lambda x: x["id"]), {"id": IDS}),
}


@pytest.mark.parametrize(("k", "X"), RUINED.values(), ids=RUINED)
def test_every_entry_point_refuses(k, X):
    y = np.ones(len(jax.tree.leaves(X)[0]))
    for call in (
        lambda: jk.gram(k, X),
        lambda: jk.fit(k, X, y),
        lambda: jk.Expansion(k, X, y),
        lambda: jax.jit(lambda y: jk.log_marginal_likelihood(k, X, y))(y),
    ):
        with pytest.raises(ValueError, match="cannot tell nearby values"):
            call()


def test_later_rows_are_checked_too():
    k, exact = jk.RBF(1e-4).on(lambda x: x), 1.7e9 + 2**17 * np.arange(20.0)
    model = jk.fit(k, exact, np.ones(20))
    for call in (
        lambda: model(exact + 50),
        lambda: model.update(exact + 50, np.ones(20)),
        lambda: jk.fit(k, exact, np.ones(20), solver=jk.Nystrom(exact + 50)),
        lambda: k(exact[0], exact[0] + 50),
    ):
        with pytest.raises(ValueError, match="cannot tell nearby values"):
            call()


def test_tuning_checks_the_lengthscale_that_it_finds():
    x = 1e5 + np.linspace(0, 30, 300)
    with pytest.raises(ValueError, match="cannot tell nearby values"):
        jk.tune(jk.RBF(), x, np.sin(3 * x) + 0.3 * np.random.default_rng(0).normal(size=300))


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
    with pytest.raises(ValueError, match="cannot tell nearby values"):
        jax.jit(lambda gamma: jk.gram(jk.RBF(gamma), TIMES.astype(float)))(0.01)
