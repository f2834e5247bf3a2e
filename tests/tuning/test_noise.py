"""Noise that differs between rows, and what new observations get of it."""

import jax
import numpy as np
import pytest
from reference import assert_close
from scipy import stats

import jaxkern as jk
from jaxkern.sklearn import KernelRegressor

pytestmark = pytest.mark.slow


def test_intervals_follow_noise_that_grows_twentyfold(tmp_path):
    def deviation(x):
        return 0.03 * 20 ** (x / 6)

    rng = np.random.default_rng(0)
    x, z = rng.uniform(0, 6, 400), np.linspace(0, 6, 100)
    targets = 1e3 * (np.sin(3 * x) + deviation(x) * rng.normal(size=400))
    targets[:20] = np.nan
    model = jk.tune(
        jk.RBF(),
        x,
        targets,
        weights=np.isfinite(targets),
        noise=jk.RBF(),
        bounds={"noise.lengthscale": (2, None)},
    )[0]
    truth = stats.norm(1e3 * np.sin(3 * z), 1e3 * deviation(z))
    lower, upper = model.interval(z, 0.9)
    assert np.all(abs((truth.cdf(upper) - truth.cdf(lower)).reshape(5, -1).mean(axis=1) - 0.9) < 0.05)
    assert_close(model.noise(x[20:]), model.lam / model.weights[20:])
    assert_close(
        model.log_prob(z, z), stats.norm.logpdf(z, model(z), np.sqrt(model.variance(z) + model.noise(z)))
    )
    updated = model.update([np.nan, *z[:2]], [np.nan, *z[:2]], [0.0, 1.0, 3.0])
    assert_close(updated.lam / updated.weights[-2:], model.noise(z[:2], [1.0, 3.0]))
    jk.save(tmp_path / "model.npz", updated)
    assert_close(jax.jit(jk.Model.noise)(jk.load(tmp_path / "model.npz"), z), model.noise(z))

    # A constant stretch has no noise at all, which must not silence the rest. This shares the programs above.
    targets = np.where(x < 3, 0, np.sin(2 * x) + 0.1 * rng.normal(size=400))
    model = jk.tune(
        jk.RBF(), x, targets, weights=np.ones(400), noise=jk.RBF(), bounds={"noise.lengthscale": (0.3, None)}
    )[0]
    assert abs(model([4.0])[0] - np.sin(8)) < 0.1


def test_a_new_row_gets_its_groups_noise_from_its_task_or_its_label():
    rng = np.random.default_rng(0)
    rows = {"x": rng.uniform(0, 3, 60), "task": np.arange(60) % 3}
    names = np.where(rows["task"] == 1, "loud", "quiet")
    targets = np.sin(2 * rows["x"]) + np.where(names == "loud", 0.5, 0.02) * rng.normal(size=60)
    k = jk.RBF().on("x") * jk.Tasks(3, 1).on("task")
    model = jk.tune(k, rows, targets, noise_groups=names, start="given")[0]
    new, noises = rows | {"x": rows["x"] + 0.01}, model.lam / model.weights
    assert noises[1] > 100 * noises[0]
    assert_close(model.noise(new), noises)
    assert_close(jax.jit(model.noise)(new), noises)
    assert_close(model.noise(new, noise_groups=names[::-1]), noises[::-1])
    assert_close(model.noise(new, weights=2.0), np.full(60, model.lam / 2))
    with pytest.raises(ValueError, match="holds 'odd'"):
        model.interval(new, noise_groups="odd")
    unrelated = jk.tune(
        k, rows, targets, noise_groups=np.roll(names, 1)[np.argsort(rows["x"])], start="given"
    )[0]
    with pytest.raises(ValueError, match="Pass noise_groups"):
        unrelated.log_prob(new, targets)


def test_values_and_slopes_get_their_own_noises():
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 16)

    def both(x):
        return [x, jk.at(x, lambda f, x: jax.grad(f)(x)[0])]

    targets = [np.sin(x) + 0.01 * rng.normal(size=16), np.cos(x) + 0.3 * rng.normal(size=16)]
    model = jk.tune(jk.RBF(), both(x), targets, start="given")[0]
    assert_close(np.concatenate(model.noise(both(x + 0.1))), model.lam / model.weights)
    assert_close(model.noise(x + 0.1), model.lam / model.weights[:16])


def test_the_column_of_labels_decides_even_if_the_kernel_ignores_it():
    rng, x = np.random.default_rng(0), np.repeat(np.arange(8.0), 4)
    rows = {"x": x, "site": np.where(x % 2, "B", "A")}
    targets = np.sin(x / 2) + np.where(x % 2, 0.5, 0.02) * rng.normal(size=32)
    model = jk.tune(jk.RBF().on("x"), rows, targets, noise_groups=rows["site"], start="given")[0]
    assert_close(
        model.noise({"x": [2.0, 2.5], "site": ["B", "A"]}), (model.lam / model.weights)[np.array([4, 0])]
    )
    mask = np.arange(32) % 3 > 0
    assert_close(model.log_prob(rows, targets, 1 * mask), np.where(mask, model.log_prob(rows, targets), 0))
    for call, words in [
        (lambda: model.noise({"x": [2.0]}), "Pass noise_groups"),
        (lambda: model.compact().noise(rows), "compacted"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_copied_rows_leave_the_noise_of_a_new_row_as_it_was(tmp_path):
    rng = np.random.default_rng(0)
    x, z = rng.uniform(0, 6, 60), np.linspace(0, 6, 5)
    y = np.sin(x) + 0.2 * rng.normal(size=60)
    plain, tripled = jk.tune(jk.RBF(), x, y)[0], jk.tune(jk.RBF(), np.tile(x, 3), np.tile(y, 3))[0]
    traced = jax.jit(lambda y: jk.tune(jk.RBF(), np.tile(x, 3), y)[0])(np.tile(y, 3))
    jk.save(tmp_path / "model.npz", tripled)
    for model in (tripled, traced, jk.load(tmp_path / "model.npz")):
        assert_close(model.noise(z), plain.noise(z), 1e-2)
        assert_close(model.interval(z)[1], plain.interval(z)[1], 1e-2)
    assert_close(tripled.update([1.0], [0.8]).noise(z), plain.noise(z), 1e-2)
    wrapped = [KernelRegressor(tune=True).fit(np.tile(x, n)[:, None], np.tile(y, n)) for n in (1, 3)]
    assert_close(wrapped[1].noise_, wrapped[0].noise_, 1e-2)
    frozen = jk.tune(jk.RBF(), np.tile(x, 3), np.tile(y, 3), 0.1, freeze="lam")[0]
    assert_close(frozen.noise(z), np.full(5, 0.1))
