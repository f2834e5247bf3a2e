"""`StateSpace` and `Cosine`, against NumPy's dense algebra and `Cholesky`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from conftest import every_route, tiled
from reference import KERNELS, assert_close, gaussian_process, temporary_bytes, uneven_weights

import jaxkern as jk

SERIES, DENSE = jk.StateSpace(), jk.Cholesky()
rng = np.random.default_rng(0)
t = rng.uniform(0, 10, 41)
t[[5, 9, 30]], t[12] = t[2], t[20] + 1e-9
y = 3 + np.sin(2 * t) + 0.2 * rng.normal(size=41)
z, W = np.r_[-40.0, -0.3, t[2], t[3], 4.4, t.max(), 11.0], uneven_weights()


def matern(nu, gamma):
    return lambda X, Z: KERNELS[f"matern{round(2 * nu)}2"][1](X, Z, gamma)


def mixed():
    return 2.0 * jk.Matern(0.4, 2.5) + jk.Cosine(3.0, 0.5) * jk.Laplacian(0.1) + 0.3


def mixed_formula(X, Z):
    return (
        2 * matern(2.5, 0.4)(X, Z)
        + 0.5 * np.cos(2 * np.pi * (X - Z.T) / 3) * np.exp(-0.1 * abs(X - Z.T))
        + 0.3
    )


def agree(fn, tolerance=1e-8):
    for found, expected in zip(*(jax.tree.leaves(fn(solver)) for solver in (SERIES, DENSE)), strict=True):
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize(
    ("route", "make", "formula"),
    [
        ("whole", lambda: jk.Matern(0.7, 0.5), matern(0.5, 0.7)),
        ("gpu", lambda: jk.Matern([0.7], 1.5), matern(1.5, 0.7)),
        ("tiled", mixed, mixed_formula),
    ],
    indirect=["route"],
)
def test_everything_is_the_gaussian_process(route, make, formula):
    Y, kept = np.column_stack([y, np.cos(t)]), W > 0
    options = dict(X=np.where(kept, t, np.nan), y=Y, lam=0.05, weights=W, intercept=True, solver=SERIES)
    mean, covariance, evidence = gaussian_process(
        t[kept, None], Y[kept], z[:, None], 0.05, W[kept], True, formula
    )
    model = jk.fit(make(), **options)
    assert_close(model(z), mean)
    assert_close(model.variance(z), np.diag(covariance))
    assert_close(model.covariance(z), covariance)
    assert_close(jk.log_marginal_likelihood(make(), **options), evidence)
    agree(lambda solver: jk.fit(make(), t, y, 0.05, W, True, solver=solver).leave_one_out())


@tiled
@pytest.mark.slow
@pytest.mark.parametrize("nu", [0.5, 2.5])
def test_gradients_are_choleskys_at_repeated_times_too(route, nu):
    def total(solver, k, t, y, lam, weights, z):
        model = jk.fit(k, t, y, lam, weights, True, solver=solver)
        answers = model(z), model.variance(z), model.leave_one_out().variance
        return jk.log_marginal_likelihood(k, t, y, lam, weights, True, solver) + sum(map(jnp.sum, answers))

    arguments = jk.Matern(0.7, nu), t, y, 0.05, W, z
    agree(lambda solver: jax.jit(jax.grad(total, range(1, 7)))(solver, *arguments), 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["gpu"], indirect=True)
def test_hessians_and_batches(route):
    def total(solver, p):
        k = jk.Matern(p[0]) * jk.Cosine(p[1])
        evidence = jk.log_marginal_likelihood(k, p[3] * t, y, p[2], solver=solver)
        return evidence + jk.fit(k, p[3] * t, y, p[2], solver=solver)(z).sum()

    point = np.array([0.3, 3.0, 0.1, 1.0])
    agree(lambda solver: jax.jit(jax.hessian(total, 1))(solver, point), 1e-7)
    agree(lambda solver: jax.vmap(total, (None, 0))(solver, np.stack([point, 2 * point])))


LOSSES = [
    (jk.Logistic(), y > 3),
    (jk.Softmax(3), np.digitize(y, [2.5, 3.5])),
    (jk.Huber(0.1), y),
    (jk.Hinge(), y > 3),
    (jk.Quantile(0.8), y),
]


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "targets"), LOSSES, ids=[type(loss).__name__ for loss, _ in LOSSES])
def test_every_loss(loss, targets):
    def answers(solver, gamma):
        model = jk.fit(jk.Matern(gamma), t, targets, 0.1, W, True, loss, solver)
        if not loss.is_likelihood:
            return model(z).var(), model(z)
        evidence = jk.log_marginal_likelihood(jk.Matern(gamma), t, targets, 0.1, W, True, solver, loss=loss)
        return evidence, model.variance(z)

    agree(lambda solver: jax.value_and_grad(answers, 1, has_aux=True)(solver, 0.7), 1e-5)


@pytest.mark.slow
def test_means_maps_components_slopes_updates_and_files(tmp_path):
    def time_of(row):
        return row[1]

    def answers(solver):
        k = jk.Matern(0.1, 2.5).named("slow") + jk.Matern(2.0) * jk.Cosine(3.0)
        model = jk.fit(k, t, y, 0.05, mean=jnp.sum, solver=solver).update([2.0], [3.0])
        jk.save(tmp_path / "model", model)
        model = jk.load(tmp_path / "model", [jnp.sum])
        mapped = jk.fit(2.0 * k.on(time_of), np.column_stack([y, t]), y, solver=solver)
        return (
            model.variance(z),
            model.component("slow").variance(z),
            model.variance(jk.at(z, lambda f, x: jax.grad(f)(x))),
            model.sample_functions(jax.random.key(0), 2)(z),
            mapped.variance(np.column_stack([z, z])),
        )

    agree(answers, 1e-7)


@every_route
def test_one_row_and_no_noise(route):
    assert_close(jk.fit(jk.Matern(), [1.0], [2.0], solver=SERIES).variance([1.0]), [0.5])
    grid = np.arange(40.0)
    assert_close(jk.fit(jk.Matern(nu=0.5), grid, y[:40], 0.0, solver=SERIES)(grid), y[:40])


@pytest.mark.parametrize("route", ["tiled", "gpu"], indirect=True)
def test_a_long_product_is_scanned_with_any_solver(route):
    X, Z, V = (
        rng.uniform(0, 10, (1500, 1)).round(2),
        rng.uniform(-1, 11, (1000, 1)).round(2),
        rng.normal(size=1500),
    )
    k = jk.Laplacian(0.1) * jk.Cosine(3.0)
    assert "sort" in str(jax.make_jaxpr(lambda: jk.matvec(k, Z, X, V))())
    envelope, angles = np.exp(-0.1 * abs(Z - X.T)), 2 * np.pi * (Z - X.T) / 3
    slopes = -envelope * (0.1 * np.sign(Z - X.T) * np.cos(angles) + 2 * np.pi / 3 * np.sin(angles))
    values, moves = jax.jvp(lambda Z: jk.matvec(k, Z, X, V), (Z,), (np.ones_like(Z),))
    assert_close(values, envelope * np.cos(angles) @ V)
    assert_close(moves, slopes @ V)


@pytest.mark.slow
def test_memory_is_linear():
    def total(k, t):
        model = jk.fit(k, t, t, 0.1, intercept=True, solver=SERIES)
        return jk.log_marginal_likelihood(k, t, t, solver=SERIES) + jnp.sum(model(t) * model.variance(t))

    used = temporary_bytes(jax.grad(total), jk.Matern(), jax.ShapeDtypeStruct((10**6,), float))
    assert used < 1000 * 8 * 10**6  # a thousand values a row, where K has a million


@pytest.mark.hard
@pytest.mark.parametrize("nu", [0.5, 2.5])
@pytest.mark.slow
def test_float32_is_right(nu):
    grid = np.linspace(0, 100, 4000, dtype=np.float32)
    targets = (np.sin(grid) + 0.05 * np.random.default_rng(0).normal(size=4000)).astype(np.float32)

    @jax.jit
    def run(grid, targets, gamma, lam):
        model = jk.fit(jk.Matern(gamma, nu), grid, targets, lam, solver=SERIES)
        value, info = jk.log_marginal_likelihood(
            model.kernel, grid, targets, lam, solver=SERIES, with_info=True
        )
        return model(grid[::40] + 0.01), model.info.ok, value, info.ok

    for gamma, lam in [(g, lam) for g in (1e-4, 0.5, 100.0) for lam in (1.0, 1e-2, 1e-4, 1e-7)]:
        found, expected = (run(grid.astype(d), targets.astype(d), gamma, lam) for d in ("float32", "float64"))
        assert found[1] and found[3], (gamma, lam)
        assert_close(found[0], expected[0], 1e-2)
        assert abs(float(found[2]) - float(expected[2])) < 2 + 2e-3 * abs(float(expected[2]))


@pytest.mark.hard
@pytest.mark.slow
def test_a_long_series_gets_the_same_answers_by_default(dtype):
    times = np.random.default_rng(0).uniform(0, 100, 2100).astype(np.float32)
    k, targets = jk.Matern(1e-6) + jk.Matern(1e-4) * jk.Cosine(6.25), np.sin(times)
    model = jk.fit(k, times.astype(dtype), targets.astype(dtype), 0.01)
    assert isinstance(model.solver, jk.StateSpace)
    found = model(z), model.variance(z)
    with jax.enable_x64(True):
        dense = jk.fit(k, times.astype(float), targets.astype(float), 0.01, solver=DENSE)
        assert_close(found[0], dense(z), 1e-3 if dtype == "float32" else 1e-8)
        assert_close(
            np.asarray(found[1], float) / dense.variance(z), np.ones(7), 0.03 if dtype == "float32" else 1e-7
        )


@pytest.mark.slow
def test_tuning_finds_a_cosines_period():
    times = rng.uniform(0, 100, 300)
    targets = np.sin(2 * np.pi * times / 7) + 0.1 * rng.normal(size=300)
    model, _ = jk.tune(jk.Matern(nu=0.5) * jk.Cosine(), times, targets, solver=SERIES)
    assert_close(model.kernel.right.period, 7.0, 0.01)


def test_a_cosine_is_a_plane_wave():
    X, periods = rng.normal(size=(9, 2)), np.array([2.0, 5.0])
    expected, k = 3 * np.cos(2 * np.pi * ((X[:, None] - X) / periods).sum(-1)), jk.Cosine(periods, 3.0)
    assert_close(jk.gram(k, X), expected)
    assert_close(k(X[0], X[1]), expected[0, 1])
    features = jk.fourier_features(k * k, X, 20_000)
    assert_close(features @ features.T, expected**2, 0.05)


class Flatter(jk.Matern):
    def profile(self, s):
        return 1 / (1 + s)


@pytest.mark.parametrize(
    ("k", "X", "message"),
    [
        (jk.Matern() + jk.Matern() * jk.Periodic(), t, "not Periodic"),
        (2.0 * jk.RBF(), t, "not RBF"),
        (Flatter(), t, "not Flatter"),
        (lambda x, z: x @ z, t, "not <lambda>"),
        (jk.Matern(), np.column_stack([t, t]), r"one time a row.*\(41, 2\)"),
        (jk.Matern(), scipy.sparse.eye_array(41, 2000), "one time a row"),
        (jk.Matern().on(jnp.sin) + jk.Matern(), t, "to the whole kernel"),
        (jk.Matern(), jk.at(t, lambda f, x: jax.grad(f)(x)[0]), "jk.at"),
    ],
)
def test_anything_else_is_refused_by_name(k, X, message):
    with pytest.raises(ValueError, match=message):
        jk.fit(k, X, y, solver=SERIES)
