"""Arrays that are already on a device, and that device's memory."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, data, gaussian_process, rbf, temporary_bytes, uneven_weights

import jaxkern as jk
from jaxkern._base.platform import PLANS, plan
from jaxkern._host import placement
from jaxkern.sklearn import KernelRegressor

X, y, Z = data()
H100 = {"bytes_limit": 63.7e9, "bytes_in_use": 0}


@pytest.fixture
def card(monkeypatch):
    """Call it with what `memory_stats()` is to return."""

    def install(statistics, **fields):
        device = types.SimpleNamespace(id=0, process_index=0, memory_stats=lambda: statistics, **fields)
        monkeypatch.setattr(placement, "devices_of", lambda tree: [device])

    return install


def chosen(n, **options):
    rows = jax.ShapeDtypeStruct((n,), "float32")
    with jk.target_platform("gpu"):
        return type(jax.eval_shape(lambda x: jk.fit(jk.RBF(), x, x, **options), rows).solver)


def test_an_h100_keeps_cholesky_for_as_long_as_it_fits(card):
    card(H100)
    assert (chosen(131_072), chosen(200_000)) == (jk.Cholesky, jk.CG)
    assert chosen(30_000, loss=jk.Softmax(100)) == jk.CG
    card(H100 | {"bytes_in_use": 40e9})
    assert chosen(131_072) == jk.CG
    with pytest.raises(jk.FitError, match=r"23\.7 GB free"):
        chosen(131_072, solver=jk.Cholesky())


@pytest.mark.parametrize("statistics", [None, {}, {"bytes_in_use": 10}, {"bytes_limit": 0}])
def test_a_device_that_states_no_limit(statistics, card):
    card(statistics)
    assert isinstance(jk.fit(jk.RBF(), X, y).solver, jk.Cholesky)
    with pytest.raises(jk.FitError, match="bytes"):
        jk.fit(jk.RBF(), np.zeros(10**7), np.zeros(10**7), solver=jk.Cholesky())


@pytest.mark.hard  # so that it compiles as for a user
def test_the_budget_covers_what_softmax_compiles_to(card, float32):
    def run(x):
        return jk.fit(jk.RBF(), x, x, loss=jk.Softmax(100), solver=jk.Cholesky()).alpha

    rows = jax.ShapeDtypeStruct((3000,), "float32")
    needed = temporary_bytes(run, rows)
    card({"bytes_limit": 1.2 * needed})
    assert jax.eval_shape(lambda x: run(x), rows).shape == (3000, 100)
    card({"bytes_limit": 0.99 * needed})
    with pytest.raises(jk.FitError, match="with this loss"):
        jax.eval_shape(lambda x: run(x), rows)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jk.lambda_path(jk.RBF(), x, x, [1.0]),
        lambda x: jk.kernel_pca(jk.RBF(), x, 2, method="dense"),
        lambda x: jk.diagnose(jk.RBF(), x, max_rows=len(x)),
        lambda x: jk.fit(jk.RBF(), x[:3], x[:3]).sample(jax.random.key(0), x),
    ],
)
def test_eigendecompositions_past_cusolvers_limit_are_refused(call):
    with (
        jk.target_platform("gpu"),
        pytest.raises(jk.FitError, match="25,000 rows needs an eigendecomposition"),
    ):
        jax.eval_shape(call, jax.ShapeDtypeStruct((25_000,), "float32"))


def test_large_device_arrays_are_not_copied_to_the_host(monkeypatch):
    X, y, _ = data(1100)
    rows, targets, weights = (jnp.asarray(part, "float32") for part in (X, y, uneven_weights(1100)))
    as_array = np.asarray

    def guarded(value, *arguments, **options):
        assert not (isinstance(value, jax.Array) and value.size >= 1100)
        return as_array(value, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(np, "asarray", guarded)
        model = jk.fit(jk.RBF(0.3), rows.at[0].set(np.nan), targets, 0.1, weights, intercept=True)
        found = [model(queries) for queries in (X, rows, jnp.asarray(X))]
        jk.matvec(jk.Linear(), jnp.arange(1100), rows[:, 0], targets)
        jk.Expansion(jk.Linear(), rows, targets)(X)
    assert_close(found, [gaussian_process(X, y, X, 0.1, uneven_weights(1100), True)[0]] * 3, 2e-4)


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit])
def test_device_arrays_are_still_checked(transform, float32):
    x = jnp.arange(5000.0)
    spoiled, negative, times = x.at[4500].set(np.nan), x.at[3].set(-1), 1_700_000_000 + jnp.arange(50)
    for message, call in {
        "X has nan in row 4500": lambda: jk.fit(jk.RBF(), spoiled, x),
        r"weights\[3\] is -1": lambda: jk.fit(jk.RBF(), x, x, weights=negative),
    }.items():
        with pytest.raises(ValueError, match=message):
            transform(call)()
    assert_close(transform(lambda: jk.gram(jk.RBF(0.3), times))(), rbf(*[np.arange(50.0)[:, None]] * 2), 1e-6)


@pytest.mark.skipif(jax.device_count() < 3, reason="needs three devices")
def test_a_fit_runs_where_its_points_are_wherever_the_rest_is():
    first, second, third = jax.devices()[:3]
    k, rows, targets = jax.device_put((jk.RBF(0.3), X, y), (first, second, third))
    expected = gaussian_process(X, y, Z, 0.1)[0]
    model = jk.fit(k, rows[:-1], targets[:-1], 0.1).update(jax.device_put(X[-1:], first), targets[-1:])
    assert model.alpha.devices() == placement.devices_of(rows) == {second}
    assert_close(model(jax.device_put(Z, third)), expected)
    assert_close(jk.matvec(k, jax.device_put(Z, first), rows, targets), rbf(Z, X) @ y)
    mesh = jax.make_mesh((3,), ("rows",))
    shared = jk.fit(k, rows, targets, 0.1, solver=jk.Nystrom(jax.device_put(X, first), mesh))
    assert_close(shared(jax.device_put(Z, third)), expected, 1e-7)


def test_a_gpu_without_statistics_has_its_own_memory_and_not_the_hosts(card):
    card(None, platform="gpu", device_memory_bytes_limit=2 * 10**9)
    assert (chosen(4000), chosen(30_000)) == (jk.Cholesky, jk.CG)
    card(None, platform="gpu", device_memory_bytes_limit=85 * 10**9)
    assert chosen(131_072) == jk.Cholesky


@pytest.mark.parametrize(
    "listing, limits",
    [
        ("0::/", {"memory.max": 2**28}),
        ("0::/job/step", {"job/memory.max": 2**28, "job/step/memory.max": "max"}),
        ("3:cpu:/\n4:memory:/hidden", {"memory/memory.limit_in_bytes": 2**28}),
    ],
)
def test_a_containers_limit_is_the_hosts_memory(listing, limits, tmp_path):
    files = {"proc/self/cgroup": listing} | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert placement._host_bytes(tmp_path) == 2**28


def test_the_plan_follows_the_data_and_not_the_default_device(monkeypatch):
    """On a host whose default is a GPU. A user's function sees the plan of the call that traces it."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    seen, on_cpu = [], jax.device_put(X, jax.devices("cpu")[1])
    k = jk.RBF().on(lambda x: seen.append(plan()) or x)
    slope = lambda f, x: seen.append(plan()) or jax.grad(f)(x)  # noqa: E731
    jk.fit(k, on_cpu, y).variance(jk.at(Z, slope))
    jax.grad(lambda X: jk.gram(k, X).sum())(on_cpu)
    jk.mmd(k, X=on_cpu, Z=Z)
    with jax.default_device(jax.devices("cpu")[0]):
        jk.gram(k, X)
    assert set(seen) == {PLANS["cpu"]}
    jk.gram(k, X)
    assert seen[-1] == PLANS["gpu"]


def test_a_tpu_is_asked_for_nothing_that_it_lacks():
    def series(t):
        return jk.fit(jk.Matern(), t, t, solver=jk.StateSpace()).variance(t)

    with jk.target_platform("tpu"):
        wrapped = KernelRegressor(loss=jk.Huber()).fit(X, y)
        traced = jax.jit(series).trace(np.zeros(100))
        found = traced.lower().compile()(np.linspace(0, 9, 100))
    assert wrapped.model_.alpha.dtype == "float32"
    assert_close(wrapped.predict(Z), KernelRegressor(loss=jk.Huber()).fit(X, y).predict(Z), 1e-3)
    assert "LuDecomposition" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    t = np.linspace(0, 9, 100)
    assert_close(found, jk.fit(jk.Matern(), t, t).variance(t))
