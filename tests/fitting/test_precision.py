"""A float32 call gives float64's answer: at each entry point, and under each transformation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from reference import assert_close, gaussian_process, rbf
from sklearn.decomposition import KernelPCA

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("float32")
rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 6, (60, 2)).astype("float32"), rng.uniform(1, 5, (7, 2)).astype("float32")
y, GAMMA, TINY = np.sin(X[:, 0]), np.float32(0.1), np.float32(1e-7)
X64, y64, Z64 = (part.astype(float) for part in (X, y, Z))


def smooth(A, B):
    return rbf(A, B, float(GAMMA))


def by_numpy(lam, rows=slice(None)):
    """Returns the mean and the variances, by solves, which keep more digits than an inverse."""
    A, cross = smooth(X64[rows], X64[rows]), smooth(X64[rows], Z64)
    solved = np.linalg.solve(A + float(lam) * np.eye(len(A)), cross)
    return solved.T @ y64[rows], 1 - np.sum(solved * cross, axis=0)


def assert_answers(model, lam, rows=slice(None)):
    mean, variance = by_numpy(lam, rows)
    assert model(Z).dtype == model.variance(Z).dtype == np.float32
    assert_close(model(Z), mean, 1e-4)
    np.testing.assert_allclose(model.variance(Z), variance, 2e-3)


def in_float64(fn, *arguments):
    with jax.enable_x64(True):
        return jax.device_get(fn(*jax.tree.map(lambda leaf: np.asarray(leaf, float), arguments)))


def assert_same(found, expected, tolerance=1e-3):
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == np.float32
        assert_close(ours, theirs, tolerance)


def assert_as_in_float64(fn, *arguments, tolerance=1e-3):
    assert_same(fn(*arguments), in_float64(fn, *arguments), tolerance)


def fit(gamma, X, y, lam):
    return jk.fit(jk.RBF(gamma), X, y, lam)


def score(gamma, X, y, lam):
    return fit(gamma, X, y, lam)(Z).sum()


def gradients_by_numpy(lam):
    """Of `score`, in γ, X, y and λ."""
    gamma, K, cross = float(GAMMA), smooth(X64, X64), smooth(X64, Z64)
    alpha, beta = np.linalg.solve(K + float(lam) * np.eye(60), np.column_stack([y64, cross.sum(1)])).T
    inside, outside = -np.outer(beta, alpha) * K, alpha[:, None] * cross
    to_rows, to_queries = X64[:, None] - X64[None], X64[:, None] - Z64[None]
    in_gamma = -np.sum(inside * (to_rows**2).sum(2)) - np.sum(outside * (to_queries**2).sum(2))
    in_X = np.einsum("ij,ijd->id", inside + inside.T, to_rows) + np.einsum("ij,ijd->id", outside, to_queries)
    return in_gamma, -2 * gamma * in_X, beta, -beta @ alpha


def gradient(fn):
    return jax.grad(fn, (0, 1, 2, 3))


def used_twice_after_jit(*arguments):
    model = jax.jit(fit)(*arguments)
    return model(Z[:3]).sum() + model(Z[3:]).sum()


def scanned_queries(*arguments):
    model = fit(*arguments)
    return lax.scan(lambda total, z: (total + model(z[None])[0], None), 0.0, Z)[0]


def batched(gamma, X, y, lam):
    both = jax.vmap(gradient(score), (None, None, None, 0))(gamma, X, y, jnp.stack([lam, 0.5]))
    return jax.tree.map(lambda leaf: leaf[0], both)


WAYS = {
    "grad alone": gradient(score),
    "jit": jax.jit(gradient(score)),
    "a model that crosses jit": gradient(used_twice_after_jit),
    "scan": jax.jit(gradient(scanned_queries)),
    "vmap": jax.jit(batched),
}


@pytest.mark.parametrize("way", WAYS)
def test_gradients(way):
    for lam in np.float32([1e-8, 1e-6, 1e-4, 0.5]):
        assert_same(WAYS[way](GAMMA, X, y, lam), gradients_by_numpy(lam), 2e-3)


def test_a_model_of_either_width_is_an_ordinary_one(tmp_path):
    models = [fit(GAMMA, X, y, lam) for lam in (TINY, 0.5)]
    assert [bool(model.info.wide) for model in models] == [True, False]
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(models)} == {1, 4}
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    jk.save(tmp_path / "models", [models[0], stack])
    loaded, stack = jk.load(tmp_path / "models")
    for model in (models[0], loaded, pickle.loads(pickle.dumps(models[0]))):
        assert_answers(model, TINY)
    assert_close(loaded.compact()(Z), by_numpy(TINY)[0], 1e-4)
    found = jax.jit(jax.vmap(lambda model: (model(Z), model.variance(Z))))(stack)
    np.testing.assert_allclose(np.swapaxes(found, 0, 1), [by_numpy(TINY), by_numpy(0.5)], 2e-3)
    exported = jax.export.export(
        jax.jit(lambda Z: (loaded(Z), loaded.variance(Z))), platforms=("cpu", "cuda")
    )(Z)
    np.testing.assert_allclose(jax.export.deserialize(exported.serialize()).call(Z), by_numpy(TINY), 2e-3)


def test_a_derivative_in_a_models_own_leaves_stays_there():
    found = jax.grad(lambda model: model(Z).sum(), allow_int=True)(fit(GAMMA, X, y, TINY))
    assert_close(found.alpha, smooth(X64, Z64).sum(axis=1), 1e-5)


def test_updates_widen_when_they_must():
    start = fit(GAMMA, X[:3], y[:3], 2e-3)
    assert not start.info.wide
    step = lambda model, row: (model.update(*row), model.info.wide)  # noqa: E731
    model, wide = lax.scan(step, start.reserve(60), (X[3:, None], y[3:, None]))
    assert not wide[0] and wide[-1] and model.info.ok
    assert_answers(model, 2e-3)
    assert_answers(fit(GAMMA, X[:50], y[:50], TINY).reserve(60).update(X[50:], y[50:]), TINY)


def test_nothing_widens_in_the_block():
    with jk.allow_float64(False):
        model = fit(GAMMA, X, y, 1e-3)
        assert model.info.ok and not model.info.wide
        assert "f64" not in jax.jit(gradient(score)).lower(GAMMA, X, y, TINY).as_text()
        with pytest.raises(jk.FitError, match="below what float32 resolves"):
            fit(GAMMA, X, y, TINY)
    assert_close(model(Z), by_numpy(1e-3)[0], 1e-2)


@pytest.mark.parametrize("entry", [lambda *inputs: jk.fit(*inputs)(Z), jk.log_marginal_likelihood])
def test_a_concrete_lam_settles_the_precision_while_tracing(entry):
    program = jax.jit(jax.grad(lambda gamma, X, y: entry(jk.RBF(gamma), X, y, 1.0).sum(), (0, 1)))
    assert "f64" not in program.lower(GAMMA, X, y).as_text()


def test_a_device_with_no_float64_says_when_it_needs_it():
    def reports(lam):
        likelihood = jk.log_marginal_likelihood(jk.RBF(GAMMA), X, y, lam, with_info=True)
        return jnp.stack([fit(GAMMA, X, y, lam).info.ok, likelihood[1].ok])

    with jk.target_platform("tpu"):
        assert jax.vmap(reports)(jnp.array([0.5, 1e-3])).tolist() == [[True, True], [False, False]]
        assert "f64" not in jax.jit(reports).lower(0.5).as_text()
        with pytest.raises(jk.FitError, match="needs float64.*allow_float64"):
            fit(GAMMA, X, y, 1e-3)
        with jk.allow_float64(False):
            assert_close(fit(GAMMA, X, y, 1e-3)(Z), by_numpy(1e-3)[0], 1e-2)


def test_the_gradient_through_a_failed_fit_is_nan():
    def results(y, lam):
        model = fit(
            GAMMA, X[[0, *range(59)]], y + np.float32(np.arange(60) == 0), lam
        )  # one point has two targets
        return jnp.stack([model(Z).sum(), model.alpha.sum(), model.leave_one_out().mean.sum()])

    with jk.allow_float64(False):
        failed, good = map(jax.jit(lambda lam: jax.jacrev(results)(y, lam)), (1e-6, 0.5))
    assert np.isnan(failed).all()
    assert_close(
        good[0], gaussian_process(X64[[0, *range(59)]], np.eye(60), Z64, 0.5, k=smooth)[0].sum(0), 1e-3
    )


def test_the_likelihood_and_solve():
    def likelihood(gamma, X, y, lam):
        return jk.log_marginal_likelihood(jk.RBF(gamma), X, y, lam)

    run, K = jax.jit(jax.value_and_grad(likelihood, (0, 1, 2, 3))), smooth(X64, X64).astype("float32")
    for lam in np.float32([1e-5, 0.5]):
        assert_as_in_float64(run, GAMMA, X, y, lam)
        assert_close(likelihood(GAMMA, X, y, lam), gaussian_process(X64, y64, Z64, lam, k=smooth)[2], 1e-4)
        expected = np.linalg.solve(K.astype(float) + float(lam) * np.eye(60), y64)
        assert_close([jk.solve(K, y, lam), jax.jit(jk.solve)(K, y, lam)], [expected] * 2, 1e-3)


@pytest.mark.slow
def test_second_derivatives():
    def both(logs):
        k, lam = jk.RBF(jnp.exp(logs[0])), jnp.exp(logs[1])
        data = X.astype(logs.dtype), y.astype(logs.dtype)
        return jnp.stack([jk.fit(k, *data, lam)(Z).sum(), jk.log_marginal_likelihood(k, *data, lam)])

    assert_as_in_float64(jax.jit(lambda logs: [*jax.hessian(both)(logs)]), np.log([GAMMA, TINY]))


@pytest.mark.slow
def test_a_users_code_and_what_it_closes_over():
    def run(W, scale, X, y):
        k = jk.RBF(3.0).on(lambda x: jnp.tanh(jax.nn.softplus(W @ x) / 9)) + jk.Linear().named("line")
        k += lambda x, z: jnp.exp(-scale * jnp.sum((x - z) ** 2))
        model = jk.fit(k, X, y, 1e-6, mean=lambda x: scale * x[0] ** 3)
        slopes = model(jk.at(Z, lambda f, x: jax.grad(f)(x)))
        return model(Z).sum() + slopes.sum() + model.component("line")(Z).sum()

    W = np.float32([[1, 0.25], [-0.5, 1]])
    assert_as_in_float64(jax.jit(jax.value_and_grad(run, (0, 1, 2, 3))), W, GAMMA, X, y)


@pytest.mark.slow
def test_the_rest_of_a_models_methods():
    def run(X, y):
        model, classifier = fit(GAMMA, X, y, TINY), jk.fit(jk.RBF(GAMMA), X, y > 0, 1e-5, loss=jk.Logistic())
        draws = model.sample_functions(jax.random.key(0), 2)(Z) - model(Z)[None]
        errors, variances = model.leave_one_out()
        return model.norm(), model.covariance(Z), errors - y, variances, draws, classifier.variance(Z)

    assert_as_in_float64(run, X, y, tolerance=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [jk.Nystrom(30), jk.Nystrom(30, iterative=True), jk.StateSpace()], ids=repr
)
def test_other_solvers(solver):
    def run(gamma, x, y):
        model = jk.fit(jk.Matern(gamma, 2.5), x, y, 1e-3, solver=solver)
        return model(Z[:, 0]).sum(), model.variance(Z[:, 0])

    assert_as_in_float64(jax.jit(jax.value_and_grad(run, (0, 1, 2), has_aux=True)), GAMMA, X[:, 0], y)


@jax.custom_vjp
def squash(x):
    return jnp.tanh(x / 9)


squash.defvjp(lambda x: (squash(x), x), lambda x, change: (change / 9 / jnp.cosh(x / 9) ** 2,))


def test_a_users_derivative_rule_works_in_float64_too():
    assert_as_in_float64(jax.grad(lambda X, y: jk.fit(jk.RBF(8.0).on(squash), X, y, TINY)(Z).sum()), X, y)


def test_a_streamed_model(tmp_path):
    batches = [(X[:30], y[:30]), (X[30:], y[30:])]
    model = jk.fit_batches(jk.RBF(GAMMA), batches, TINY, solver=jk.Nystrom(X))
    jk.save(tmp_path / "model", model)
    ask = lambda model: (model(Z), model.variance(Z))  # noqa: E731
    for found in (ask(model), jax.jit(ask)(jk.load(tmp_path / "model"))):
        np.testing.assert_allclose(found, by_numpy(TINY), 1e-2)


def test_a_path():
    path = jk.lambda_path(jk.RBF(GAMMA), X, y, [TINY, 0.5])
    assert path.info.ok.all() and path.info.wide.all()
    assert_close(path(Z), [by_numpy(TINY)[0], by_numpy(0.5)[0]], 1e-4)
    assert_close(path.best(Z), by_numpy(TINY)[0], 1e-4)
    found = jax.grad(lambda X: jk.lambda_path(jk.RBF(GAMMA), X, y, [TINY, 0.5])(Z)[0].sum())(X)
    assert_close(found, gradients_by_numpy(TINY)[1], 2e-3)


@pytest.mark.parametrize("k", [jk.Linear(), lambda x, z: x @ z], ids=["built in", "function"])
def test_components_far_from_the_origin(k):
    rows = (1000 + np.random.default_rng(0).normal(size=(200, 3)) * [3, 2, 1]).astype("float32")
    peer = KernelPCA(2).fit(rows.astype(float))
    for pca in (jk.kernel_pca(k, rows, 2), jax.jit(lambda rows: jk.kernel_pca(k, rows, 2))(rows)):
        assert_close(pca.eigenvalues, peer.eigenvalues_, 1e-5)
        assert_close(np.abs(pca(rows)), np.abs(peer.transform(rows.astype(float))), 1e-4)


def test_the_variance_of_a_finite_difference():
    x, z = np.linspace(0, 6, 40, dtype="float32")[:, None], np.float32([[1.0], [2.5]])
    model = jk.fit(jk.RBF(0.5), x, np.sin(x[:, 0]), 0.01)
    assert not model.info.wide
    h, exact = 3e-4, x.astype(float)
    cross = (rbf(exact, z.astype(float) + h, 0.5) - rbf(exact, z.astype(float), 0.5)) / h
    explained = np.sum(cross * np.linalg.solve(rbf(exact, exact, 0.5) + 0.01 * np.eye(40), cross), axis=0)
    found = model.variance(jk.at(z, lambda f, x: (f(x + h) - f(x)) / h))
    np.testing.assert_allclose(found, -2 * np.expm1(-0.5 * h**2) / h**2 - explained, 1e-3)


def test_statistics_far_from_the_origin():
    A, B = (np.random.default_rng(seed).normal(size=(200, 3)) for seed in (1, 2))
    A, B = (30_000 + A).astype("float32"), (30_000.3 + B + A / 2).astype("float32")
    k, (a, b) = jk.Linear(), (part - part.mean(axis=0, dtype=float) for part in (A, B))
    gap = A.mean(axis=0, dtype=float) - B.mean(axis=0, dtype=float)
    assert_close(jk.mmd(k, A, B, unbiased=False), gap @ gap, 1e-4)
    assert_close(
        jax.jit(lambda A: jk.hsic(k, k, A, B, unbiased=False))(A), np.sum((a.T @ b / 200) ** 2), 1e-4
    )
    test = jk.two_sample_test(A, B, k)
    assert_close(test.statistic, gap @ gap - (np.sum(a**2) + np.sum(b**2)) / (200 * 199), 1e-4)
    assert test.p_value < 0.01


def test_the_discrepancy_of_nearly_equal_samples():
    moved = (X + np.float32(1e-3)).astype(float)
    expected = np.mean(smooth(X64, X64) + smooth(moved, moved) - 2 * smooth(X64, moved))
    assert_close(jk.mmd(jk.RBF(GAMMA), X, moved, unbiased=False), expected, 1e-3)


@pytest.mark.parametrize("k", [jk.Linear(), jk.RBF(1e-4), jk.RBF(30.0)], ids=repr)
def test_variances_on_both_sides_of_the_limit(k):
    x = np.random.default_rng(0).normal(size=(1000, 1)).astype("float32")
    run = jax.jit(lambda x, lam: jk.fit(k, x, jnp.sin(x), lam).variance(x[:20]))
    for lam in np.geomspace(0.01, 1, 9, dtype="float32"):
        np.testing.assert_allclose(run(x, lam), in_float64(run, x, lam), 0.015)


def test_leaving_out_a_light_row():
    weights = np.float32([1e-6, *np.ones(59)])
    expected = gaussian_process(X64[1:], y64[1:], X64[:1], 1.0, k=smooth)[1]
    assert_close(jk.fit(jk.RBF(GAMMA), X, y, 1.0, weights).leave_one_out().variance[0], expected[0, 0], 1e-4)


@pytest.mark.slow
def test_a_loss_with_kinks_widens_for_its_gradient_alone():
    def run(x, y):
        model = jk.fit(jk.RBF(0.5), x, y, 0.1, intercept=True, loss=jk.Quantile(0.33))
        return model(Z[:, 0]).sum(), model.info.wide

    noisy = y + np.cos(np.arange(60, dtype="float32") ** 2) / 10
    differentiated = jax.grad(run, (0, 1), has_aux=True)
    found, wide = differentiated(X[:, 0], noisy)
    assert wide and not run(X[:, 0], noisy)[1]
    assert_same(found, in_float64(differentiated, X[:, 0], noisy)[0])


def test_a_tangent_kernel_on_nearly_equal_rows():
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=64) + 3e-4 * rng.normal(size=(6, 64))).astype("float32")
    targets = rng.normal(size=6).astype("float32")
    assert_as_in_float64(lambda X, y: jk.fit(jk.NTK(10), X, y, 0.01)(X), rows, targets)


def test_tuning_ends_where_float64_does_and_can_be_updated():
    def tuned(x, y):
        model, trace = jk.tune(jk.RBF(), x[:30], y[:30])
        return model.kernel.gamma, model.lam, model.update(x[30:31], y[30:31])(Z[:, 0]), trace.lam_at_bound

    (*found, at_bound), (*expected, _) = tuned(X[:, 0], y), in_float64(tuned, X[:, 0], y)
    assert at_bound and found[1] < 1e-10
    assert_same(found, expected, 1e-2)
    assert_close(found[2], np.sin(Z64[:, 0]), 1e-5)


@pytest.mark.slow
def test_tuning_under_jit_and_grad():
    def score(y):
        model = jk.tune(jk.RBF(), X[:40].astype(y.dtype), y, noise_groups=np.arange(40) % 2, start="given")[0]
        return model(Z).sum()

    noisy = y[:40] + np.cos(np.arange(40, dtype="float32") ** 2) / 10
    assert_same(jax.jit(jax.grad(score))(noisy), in_float64(jax.grad(score), noisy), 1e-2)


A = np.float32([[2, 0.5], [0.5, 1]])
USERS_CODE = {
    "loops": lambda x: (
        lax.fori_loop(0, 2, lambda _, h: jnp.sin(h), x) + lax.scan(lambda c, v: (c + v, c), 0.0, x)[1]
    ),
    "branches": lambda x: lax.cond(x[0] > 3, jnp.sin, jnp.sin, x) + jax.checkpoint(jnp.tanh)(x),
    "algebra": lambda x: jnp.linalg.solve(A + jnp.diag(x), x) + jnp.linalg.eigvalsh(jnp.outer(x, x) + A) / 9,
    "transforms": lambda x: jnp.fft.irfft(jnp.fft.rfft(x)) + jnp.convolve(x, A[0], "same") + jnp.cumsum(x),
    "indexing": lambda x: (
        jnp.sort(x).at[0].add(x[jnp.argmax(x)]) + jnp.interp(x, jnp.arange(7.0), jnp.arange(7.0))
    ),
    "pooling": lambda x: (
        lax.reduce_window(x, 0.0, lax.add, (2,), (1,), "SAME") + jax.nn.softmax(x) + jax.nn.relu(x)
    ),
    "random": lambda x: (
        x * (1 + jax.random.uniform(jax.random.key(0), (2,), jnp.float32).astype(x.dtype) / 9)
    ),
}


@pytest.mark.parametrize("name", USERS_CODE)
def test_any_operation_in_a_users_code_is_replayed_in_float64(name):
    def gradient(X):
        # A difference is an operator, so this works in float64 with no fit to compile.
        differences = jk.at(X, lambda f, x: (f(x + 2**-14) - f(x)) * 2**14)
        return jax.grad(lambda Z: jk.gram(jk.RBF(0.05).on(USERS_CODE[name]), differences, Z).sum())(
            X[:3] + 0.25
        )

    with jax.numpy_dtype_promotion("standard"):
        assert_as_in_float64(gradient, Z, tolerance=1e-4)
