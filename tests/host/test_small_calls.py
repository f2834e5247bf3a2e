"""Small eager calls share programs by padding, which no user may see."""

import contextlib
import os
import pickle
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import assert_close, data, gaussian_process, rbf, uneven_weights

import jaxkern as jk

X, y, Z = data(64)
K = jk.RBF(0.3)


@contextlib.contextmanager
def nothing_compiles(caplog):
    caplog.clear()
    with jax.log_compiles():
        yield
    assert [line for line in caplog.messages if line.startswith("Compiling")] == []


@pytest.mark.parametrize("form", [np.asarray, jax.device_put])
@pytest.mark.parametrize("weighted", [False, True])
def test_nearby_sizes_share_programs_and_are_right(form, weighted, caplog):
    def check(n, m):
        weights = uneven_weights(n) if weighted else None
        inputs = form(X[:n]), form(y[:n]), 0.1, weights, True
        model, queries = jk.fit(K, *inputs), form(Z[:m])
        mean, covariance, likelihood = gaussian_process(X[:n], y[:n], Z[:m], 0.1, weights, True)
        for one in (model, jax.tree.map(lambda leaf: leaf, model)):
            assert_close(one(queries), mean)
            assert_close(one.variance(queries), np.diag(covariance))
            assert_close(one.covariance(queries), covariance)
        assert_close(jk.log_marginal_likelihood(K, *inputs), likelihood)
        left_out = gaussian_process(
            X[: n - 1], y[: n - 1], X[n - 1 : n], 0.1, weights[:-1] if weighted else None, True
        )
        found = np.asarray(model.leave_one_out())
        assert found.shape == (2, n)
        assert_close(found[:, -1], np.array([left_out[0][0], left_out[1][0, 0]]))

    check(40, 7)
    with nothing_compiles(caplog):
        for n, m in [(33, 1), (50, 4), (63, 7), (64, 5)]:
            check(n, m)


@pytest.mark.parametrize("loss", [jk.Squared(), jk.Logistic()])
def test_a_model_is_what_jit_gives_leaf_for_leaf(loss):
    rows, labels = {"a": X[:21], "id": np.arange(21)}, (y[:21] > 0).astype(float)
    fit = lambda rows, labels: jk.fit(K, rows, labels, 0.1, uneven_weights(21), True, loss)  # noqa: E731
    eager, traced = fit(rows, labels), jax.jit(fit)(rows, labels)
    assert "alpha" in dir(eager)
    assert jax.tree.structure(eager) == jax.tree.structure(traced)
    for ours, theirs in zip(jax.tree.leaves(eager), jax.tree.leaves(traced), strict=True):
        assert isinstance(ours, jax.Array)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, atol=1e-7)


def test_files_pickles_and_errors_hold_no_padding(tmp_path):
    fit = lambda: jk.fit(K, X[:21], y[:21], 0.1)  # noqa: E731
    jk.save(tmp_path / "model", fit())
    with np.load(tmp_path / "model") as archive:
        assert {archive[name].shape[:1] for name in archive if name != "jaxkern"} == {(), (21,)}
    for copy in (jk.load(tmp_path / "model"), pickle.loads(pickle.dumps(fit()))):
        assert {leaf.shape[:1] for leaf in jax.tree.leaves(vars(copy))} == {(), (1,), (21,)}
        assert_close(copy(Z), fit()(Z))
    with pytest.raises(ValueError, match=r"the training data has shape \(21, 4\)"):
        fit()(Z[:, :2])
    with pytest.raises(jk.FitError, match=r"repeated rows \(3 and 20\)"):
        jk.fit(K, X[[*range(20), 3]], y[:21], 0.0)
    assert np.isfinite(jk.fit(K, X[:21], y[:21], 0.0).alpha).all()  # the padding repeats a row


def test_a_model_first_read_inside_jit_keeps_no_tracer():
    model, expected = jk.fit(K, X[:21], y[:21], 0.1), gaussian_process(X[:21], y[:21], Z, 0.1)
    with jax.checking_leaks():
        assert_close(jax.jit(lambda Z: model.variance(Z))(Z), np.diag(expected[1]))
    assert_close(rbf(Z, model.centers) @ model.alpha, expected[0])


def test_a_float64_model_first_read_with_float64_off_is_whole():
    model = jk.fit(K, X[:21], y[:21], 0.1)
    with jax.enable_x64(False):
        assert {leaf.dtype.name for leaf in jax.tree.leaves(model)} == {"float64", "int32", "bool"}


def test_later_changes_to_the_inputs_do_not_reach_a_model():
    # JAX would share the memory of an array that is aligned to 64 bytes.
    memory = np.empty(64 * 5 + 8)
    aligned = memory[-memory.ctypes.data % 64 // 8 :][: 64 * 5]
    rows, targets = aligned[:256].reshape(64, 4), aligned[256:]
    rows[:], targets[:] = X, y
    models = [
        jk.fit(K, rows, targets, 0.1),
        jk.fit(K, rows[:21], targets[:21], 0.1),
        jk.Expansion(K, rows, targets),
    ]
    aligned[:] = 0
    for model in models:
        assert_close(model.centers, X[: len(model.alpha)], 0)
    assert_close(models[1].update(X[21:], y[21:])(Z), gaussian_process(X, y, Z, 0.1)[0])


def test_a_model_shares_no_buffer_with_its_inputs():
    k, rows, targets = jk.RBF(0.3), jnp.array(X[:21]), jnp.array(y[:21])
    jax.jit(lambda model: model, donate_argnums=0)(jk.fit(k, rows, targets, 0.1))
    model = jk.fit(k, rows, targets, 0.1)
    rows.delete(), targets.delete(), k.gamma.delete()
    assert_close(model(Z), gaussian_process(X[:21], y[:21], Z, 0.1)[0])
    assert_close(model.update(X[21:], y[21:])(Z), gaussian_process(X, y, Z, 0.1)[0])


def test_without_jit_and_under_a_transfer_guard():
    mean, covariance, _ = gaussian_process(X[:5], y[:5], Z, 0.1)
    with jax.disable_jit():
        assert_close(jk.fit(K, X[:5], y[:5], 0.1)(Z), mean)
    model, queries = jk.fit(K, X[:5], y[:5], 0.1), jnp.array(Z)
    with jax.transfer_guard("disallow"):
        found = model(queries), model.variance(queries)
    assert_close(np.array(found), np.array([mean, np.diag(covariance)]))
    assert model.covariance(Z[:0]).shape == (0, 0)


def test_padding_does_not_count_as_rows_for_classes():
    with pytest.raises(ValueError, match="labels of 4 classes"):
        jk.fit(K, X[:3], [0, 1, 10], loss=jk.Hinge())
    with pytest.raises(ValueError, match=r"y has shape \(3, 2\)"):
        jk.fit(K, X[:3], np.ones((3, 2)), loss=jk.Softmax(3))


def test_one_more_row_compiles_nothing(caplog):
    labels = y > 0
    model, classifier = jk.fit(K, X[:40], y[:40], 0.1), jk.fit(K, X[:40], labels[:40], loss=jk.Logistic())
    model(Z), classifier.predict(Z), classifier.predict_proba(Z), jk.tune(K, X[:40], y[:40])
    with nothing_compiles(caplog):
        for n in range(41, 45):
            model = model.update(X[n - 1 : n], y[n - 1 : n])
            assert_close(model(Z), gaussian_process(X[:n], y[:n], Z, 0.1)[0])
        assert jk.tune(K, X[:41], y[:41])[0].alpha.shape == (41,)
        assert (classifier.predict(Z[:3]).shape, classifier.predict_proba(Z[:3]).shape) == ((3,), (3, 2))
        assert classifier.update(X[40:41], labels[40:41]).alpha.shape == (41,)
        assert jk.fit(K, X[:42], labels[:42], loss=jk.Logistic()).alpha.shape == (42,)


def test_the_search_on_the_host_ends_where_optax_does():
    k = jk.RBF(np.ones(4))
    (ours, trace), (theirs, _) = (jk.tune(k, X[:50], y[:50], optimizer=one) for one in (None, optax.lbfgs()))
    assert trace.converged and trace.loss.shape == (trace.steps + 1,) and np.all(np.diff(trace.loss) <= 0)
    assert_close(ours(Z), theirs(Z), 1e-2)
    assert_close(
        trace.loss[-1], -jk.log_marginal_likelihood(ours.kernel, X[:50], y[:50], ours.lam, intercept=True)
    )
    short = jk.tune(k, X[:50], y[:50], max_steps=3)[1]
    assert (short.steps, short.converged) == (3, False)


def test_a_changing_python_number_warns_once_and_an_array_compiles_nothing(caplog):
    def gram(gamma):
        return jk.gram(lambda x, z: jnp.exp(-gamma * jnp.sum((x - z) ** 2)), Z)

    with pytest.warns(UserWarning, match=r"jnp\.asarray") as caught:
        for gamma in (0.1, 0.2, 0.3, 0.4):
            assert_close(gram(gamma), rbf(Z, Z, gamma))
    assert len(caught) == 1

    def other(gamma):
        return jk.gram(lambda x, z: jnp.exp(-gamma * jnp.sum((x - z) ** 2)), Z)

    other(jnp.asarray(0.5))
    with warnings.catch_warnings(action="error"), nothing_compiles(caplog):
        for gamma in (0.1, 0.2, 0.3, 0.4):
            assert_close(other(jnp.asarray(gamma)), rbf(Z, Z, gamma))


_CACHED = """
import collections, sys, jax, numpy as np
import jaxkern as jk
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
x = np.linspace(0, 6, int(sys.argv[1]))
model = jk.tune(jk.RBF().on(lambda x: 2 * x), x, np.sin(x) + np.cos(99 * x) / 9)[0]
model(x), model.variance(x)
print(events["cache_hits"], events["cache_misses"])
"""


@pytest.mark.slow
def test_a_second_process_finds_every_program_in_the_persistent_cache(tmp_path):
    def run(rows):
        command = [sys.executable, "-c", _CACHED, str(rows)]
        settings = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        return [
            *map(int, subprocess.run(command, env=settings, capture_output=True, check=True).stdout.split())
        ]

    (_, stored), (hits, misses) = run(40), run(41)
    assert stored > 0 and hits >= stored and misses == 0
