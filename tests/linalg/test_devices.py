import contextlib
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from conftest import ROUTES
from jax.extend.core import jaxprs_in_params
from reference import assert_close, data, gaussian_process, rbf, uneven_weights

import jaxkern as jk
from jaxkern._base.platform import chosen_plan
from jaxkern._base.reductions import segment_sum
from jaxkern._linalg.systems import HeldSystem, KernelSystem

X, y, Z = data()
SOLVERS = {
    "cg": lambda mesh: jk.CG(tol=1e-11, rank=8, mesh=mesh),
    "nystrom": lambda mesh: jk.Nystrom(16, mesh, method="pivoted"),
}
MESHES = {
    "explicit": lambda: jax.make_mesh((3,), ("rows",)),
    "automatic": lambda: jax.sharding.Mesh(np.reshape(jax.devices(), (1, 3)), ("a", "b")),
}


@pytest.mark.parametrize("solver", SOLVERS.values(), ids=SOLVERS)
@pytest.mark.slow
def test_a_mesh_changes_no_value_or_gradient(solver):
    def run(mesh):
        def outputs(k, X):
            arguments = k, X, y, 0.1, uneven_weights(), True
            model = jk.fit(*arguments, solver=solver(mesh))
            return model(Z).sum() + jk.log_marginal_likelihood(*arguments, solver(mesh)), model.variance(Z)

        return jax.tree.leaves(jax.jit(jax.value_and_grad(outputs, (0, 1), has_aux=True))(jk.RBF(0.3), X))

    expected = run(None)
    for found, wanted in zip(run(MESHES["explicit"]()), expected, strict=True):
        assert_close(found, wanted, 1e-8)


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
@pytest.mark.parametrize("n", [2, 41])
def test_any_mesh_and_any_number_of_rows(mesh, n):
    model = jk.fit(jk.RBF(0.3), X[:n], y[:n], 0.1, solver=jk.CG(rank=8, mesh=mesh(), progress=n > 2))
    assert_close(model(Z), gaussian_process(X[:n], y[:n], Z, 0.1)[0], 1e-7)
    shards = model._posterior.inverse.preconditioner.R.addressable_shards
    assert [shard.data.shape[1] for shard in shards] == [-(-n // 3)] * 3


@pytest.mark.parametrize("mesh", MESHES.values(), ids=MESHES)
def test_the_mesh_may_also_be_set_for_the_whole_program(mesh):
    with jax.set_mesh(mesh()):
        found = jk.fit(jk.RBF(0.3), X, y, 0.1, solver=jk.CG(rank=8, mesh=mesh()))(Z)
    assert_close(found, gaussian_process(X, y, Z, 0.1)[0], 1e-7)


def by_rows(mesh, *arrays):
    return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P(mesh.axis_names)))


def test_nystrom_is_traced_under_a_set_mesh():
    mesh, X, y = MESHES["explicit"](), *data(12)[:2]
    with jax.set_mesh(mesh):
        found = jax.jit(lambda X: jk.fit(jk.RBF(0.3), X, y, 0.1, solver=jk.Nystrom(12, mesh))(Z))(X)
    assert_close(found, gaussian_process(X, y, Z, 0.1)[0], 1e-7)


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize(
    "solver",
    [
        lambda mesh: None,
        pytest.param(lambda mesh: jk.CG(tol=1e-11, rank=4), marks=pytest.mark.slow),
        pytest.param(SOLVERS["cg"], marks=pytest.mark.slow),
        pytest.param(lambda mesh: jk.Nystrom(12, mesh), marks=pytest.mark.slow),
    ],
    ids=["default", "cg", "cg on the mesh", "nystrom on the mesh"],
)
def test_a_training_step_takes_a_batch_on_explicit_axes(solver, is_set):
    mesh, X, y = MESHES["explicit"](), *data(12)[:2]
    solver = solver(mesh)

    def error(shift, X, y):
        return jnp.sum((jk.fit(jk.RBF(0.3), X, y, 0.1, solver=solver)(X + shift) - y) ** 2)

    def expected(shift):
        return np.sum((gaussian_process(X, y, X + shift, 0.1)[0] - y) ** 2)

    warns = pytest.warns(UserWarning, match="hold all rows.*jax.sharding.Mesh")
    with (
        jax.set_mesh(mesh) if is_set else contextlib.nullcontext(),
        warns if isinstance(solver, jk.Nystrom) else contextlib.nullcontext(),
    ):
        value, slope = jax.jit(jax.value_and_grad(error))(0.2, *by_rows(mesh, X, y))
    assert_close(value, expected(0.2), 1e-7)
    assert_close(slope, (expected(0.2 + 1e-5) - expected(0.2 - 1e-5)) / 2e-5, 1e-6)


def test_a_traced_tune_on_a_mesh_equals_an_eager_one_without():
    def tuned(X, mesh):
        solver = jk.Nystrom(8, mesh)
        return jk.tune(jk.RBF(0.3), X, y, start="given", solver=solver, tol=1e-9, progress=False)[0](Z)

    assert_close(jax.jit(lambda X: tuned(X, MESHES["automatic"]()))(X), tuned(X, None), 1e-3)


def test_products_take_traced_rows_on_explicit_axes():
    X, y, _ = data(12)
    product = jax.jit(lambda X, y: jk.matvec(jk.RBF(0.3), X, X, y) - y)
    assert_close(product(*by_rows(MESHES["explicit"](), X, y)), rbf(X, X) @ y - y)


def test_rows_stay_sharded_under_a_set_mesh_of_automatic_axes():
    mesh, X, y = MESHES["automatic"](), *data(12)[:2]
    with jax.set_mesh(mesh):
        model = jk.fit(jk.RBF(0.3), *by_rows(mesh, X, y), 0.1, solver=jk.Nystrom(12, mesh))
        assert_close(model(Z), gaussian_process(X, y, Z, 0.1)[0], 1e-7)
    assert [len(shard.data) for shard in model._problem.X.addressable_shards] == [4] * 3


def test_a_function_under_a_set_mesh_is_refused_with_the_cure():
    mesh = MESHES["explicit"]()
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"Leave jax\.set_mesh out"):
        jk.fit(lambda a, b: jnp.exp(-jnp.sum((a - b) ** 2)), X, y, solver=jk.Nystrom(8, mesh))


@pytest.mark.parametrize("iterative", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_sharded_rows_are_never_gathered(iterative):
    mesh, (X, y, Z) = jax.sharding.Mesh(jax.devices(), ("rows",)), data(1203)
    rows = by_rows(mesh, X, y, uneven_weights(1203))

    def run(X, y, weights, mesh=mesh):
        return jk.fit(jk.RBF(0.3), X, y, 0.1, weights, True, solver=jk.Nystrom(20, mesh, iterative=iterative))

    model = run(*rows)
    assert [shard.data.shape for shard in model._problem.X.addressable_shards] == [(401, 4)] * 3
    assert_close(model(Z), run(X, y, uneven_weights(1203), None)(Z), 1e-6)
    assert not re.search(
        r"f\d\d\[120\d", jax.jit(lambda *rows: run(*rows)(Z)).lower(*rows).compile().as_text()
    )


@pytest.mark.slow
def test_another_loss_iterates_on_sharded_rows():
    mesh, (X, y, Z) = jax.sharding.Mesh(jax.devices(), ("rows",)), data(303)
    rows = by_rows(mesh, X, y > 0)
    found = jk.fit(jk.RBF(0.3), *rows, 0.1, loss=jk.Logistic(), solver=jk.Nystrom(20, mesh, iterative=True))
    assert_close(
        found(Z), jk.fit(jk.RBF(0.3), X, y > 0, 0.1, loss=jk.Logistic(), solver=jk.Nystrom(20))(Z), 1e-5
    )


WORKER = """
import sys, jax, numpy as np
address, number, folder = sys.argv[1:]
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    address, 2, int(number), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import jaxkern as jk
X, y, Z = np.load(f"{folder}/data.npz").values()
mesh = jax.make_mesh((2,), ("rows",))
models = [jk.fit(jk.RBF(0.3), X, y, 0.1, solver=s) for s in (jk.CG(rank=8, mesh=mesh), jk.Nystrom(X, mesh))]
X, y = np.vstack([X, X[:1]]), np.append(y, np.nan)
mine = slice(21 * int(number), 21 * int(number) + 21)
by_rows = jax.NamedSharding(mesh, jax.P("rows"))
X, y, w = (jax.make_array_from_process_local_data(by_rows, a[mine]) for a in (X, y, 1.0 * (np.arange(42) < 41)))
for iterative in (False, True):
    models.append(jk.fit(jk.RBF(0.3), X, y, 0.1, w, solver=jk.Nystrom(41, mesh, tol=1e-10, iterative=iterative)))
jk.save(f"{folder}/{number}.npz", models[-1].compact())
models.append(jk.load(f"{folder}/{number}.npz"))
np.save(f"{folder}/{number}.npy", [model(Z) for model in models])
"""


@pytest.mark.slow
def test_two_processes_on_loopback(tmp_path):
    np.savez(tmp_path / "data.npz", X, y, Z)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, address, number, tmp_path]) for number in "01"]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for number in "01":
        assert_close(np.load(tmp_path / f"{number}.npy"), [gaussian_process(X, y, Z, 0.1)[0]] * 5, 1e-7)


def scatter_adds(fn, *arguments):
    """How many sums in `fn`'s program a GPU would take in no fixed order."""

    def count(jaxpr):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "scatter-add" and jnp.issubdtype(
                eqn.outvars[0].aval.dtype, jnp.floating
            ):
                yield not eqn.params["unique_indices"] and eqn.invars[1].aval.size > 1
            for nested in jaxprs_in_params(eqn.params):
                yield from count(nested)

    with chosen_plan(ROUTES["gpu"]._replace(fused_columns=0)):
        return sum(count(jax.make_jaxpr(fn)(*arguments).jaxpr))


SPARSE = scipy.sparse.random_array((41, 2000), density=0.02, rng=0).tocsr()
REPEATABLE = {
    "centres": lambda y: (
        jk.fit(jk.RBF(), X, y, 0.1, uneven_weights(), solver=jk.Nystrom(9, iterative=True)).alpha
    ),
    "sparse rows": lambda y: jk.fit(jk.Linear(), SPARSE, y).primal_weights(),
    "slopes": lambda y: jk.matvec(jk.RBF(), *[jk.at(X, lambda f, x: jax.grad(f)(x))] * 2, jnp.tile(y, 4)),
    "held": lambda y: HeldSystem.holding(KernelSystem.of(jk.RBF(), X, jnp.ones(41), 0.1)).times(y[:, None]),
    "tune": lambda y: jk.tune(jk.RBF(), X, y, noise_groups=np.arange(41) % 2, start="given")[0].lam,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPEATABLE)
def test_a_gpu_adds_in_a_fixed_order(name):
    assert scatter_adds(REPEATABLE[name], y) == 0


@pytest.mark.parametrize("n", [1, 8, 37])
def test_sums_by_group_on_a_gpus_route(n):
    values, groups = np.random.default_rng(0).normal(size=(n, 2)), np.random.default_rng(n).integers(0, 6, n)
    with jk.target_platform("gpu"):
        found = jax.jit(segment_sum, static_argnums=2)(values, groups, 5)
    assert_close(found, (np.arange(5)[:, None] == groups[None]) @ values)


@pytest.mark.slow
def test_devices_agree_although_their_copies_of_the_targets_do_not():
    mesh = MESHES["automatic"]()
    copies = [
        jax.device_put(y * (1 + 1e-3 * i * np.cos(np.arange(41))), one) for i, one in enumerate(jax.devices())
    ]
    targets = jax.make_array_from_single_device_arrays(y.shape, jax.NamedSharding(mesh, jax.P()), copies)

    def score(y):
        return jnp.sum(jk.fit(jk.RBF(0.3), X, y, 0.1, solver=jk.CG(tol=1e-11, rank=8, mesh=mesh))(X) * y)

    value, gradient = jax.jit(jax.value_and_grad(score))(targets)
    fitted = gaussian_process(X, y, X, 0.1)[0]
    assert_close(value.addressable_shards[0].data, fitted @ y, 1e-8)
    assert_close(gradient.addressable_shards[0].data, 2 * fitted, 1e-2)
