import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from reference import assert_close, data, gaussian_process, uneven_weights

import jaxkern as jk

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
        assert_close(np.load(tmp_path / f"{number}.npy"), [gaussian_process(X, y, Z, 0.1)[0]] * 2, 1e-7)
