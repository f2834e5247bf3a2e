"""The accelerator's products and distances, by value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROUTES
from reference import STATIONARY, TOLERANCE, assert_close, check_derivatives, data, gaussian_process, rbf

import jaxkern as jk
from jaxkern._base.platform import ALGORITHMS, PLANS, chosen_plan, matmul
from jaxkern._linalg.fused import elementwise

GAMMA = np.array([0.1, 0.2, 0.3, 0.4])
matern, periodic = STATIONARY["matern32"], STATIONARY["periodic"]
FORMS = STATIONARY | {
    "composite": (
        lambda gamma: (
            2.0 * jk.RBF(gamma, 1.5) * periodic[0](gamma) + matern[0](0.3).on(lambda x: x[:2]) + 0.5
        ),
        lambda X, Z, gamma: (
            3 * rbf(X, Z, gamma) * periodic[1](X, Z, gamma) + matern[1](X[:, :2], Z[:, :2], 0.3) + 0.5
        ),
    )
}
needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="Mosaic GPU's interpreter is public from JAX 0.11"
)


@pytest.fixture(autouse=True)
def small_gpu_tiles():
    with chosen_plan(ROUTES["gpu"]):
        yield


@pytest.fixture
def interpreted(monkeypatch, float32):
    """Runs the Mosaic kernel on any platform, and gives a list that gains an entry each time it is traced."""
    from jax.experimental.pallas import mosaic_gpu

    traces = []
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda V, cuda, default: traces.append(1) or cuda(V))
    jax.clear_caches()
    with (
        chosen_plan(PLANS["gpu"]._replace(fused_entries=2**16)),
        jk.fused_products(),
        mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams()),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield traces
    jax.clear_caches()


@pytest.mark.parametrize("name", FORMS)
def test_products_fused_by_xla(name, dtype):
    (make, formula), (X, V, _), Z = FORMS[name], data(83, targets=(2,)), data(50, seed=1)[0]
    assert_close(jk.matvec(make(GAMMA), Z, X, V), formula(Z, X, GAMMA) @ V, TOLERANCE[dtype] / 20)


@needs_interpreter
@pytest.mark.parametrize("name", ["composite", "matern12", "rational", "laplacian"])
def test_products_fused_by_mosaic(name, interpreted):
    (make, formula), (X, V, Z) = FORMS[name], data(70, targets=(3,))
    assert_close(jk.matvec(make(GAMMA), Z, X, V), formula(Z, X, GAMMA) @ V, 1e-5)
    assert interpreted


@needs_interpreter
@pytest.mark.parametrize(("queries", "centres", "columns"), [(515, 530, 1), (3, 1, 69)])
def test_mosaic_across_blocks_launches_and_groups_of_columns(queries, centres, columns, interpreted):
    (X, V, _), Z = data(centres, 1, (columns,)), data(queries, 1, seed=1)[0]
    assert_close(jk.matvec(jk.RBF(0.3), Z, X, V), rbf(Z, X) @ V, 1e-5)
    assert interpreted


@needs_interpreter
def test_mosaic_under_vmap_and_derivatives(interpreted):
    X, V, Z = data(targets=(3,))
    gammas, squares = np.array([0.3, 0.6]), ((Z[:, None] - X[None]) ** 2).sum(-1)

    def objective(gamma):
        return jnp.sum(jk.matvec(jk.RBF(gamma), Z, X, V) ** 2) / 2

    def expected(gamma):
        value, slope = rbf(Z, X, gamma) @ V, -(squares * rbf(Z, X, gamma)) @ V
        return np.sum(value**2) / 2, np.sum(value * slope)

    found = jax.jit(jax.vmap(jax.value_and_grad(objective)))(gammas)
    assert_close(np.transpose(found), list(map(expected, gammas)), 1e-5)
    assert interpreted


@pytest.mark.parametrize("d", [4, 35])
def test_derivatives_of_a_product_in_every_mode(d):
    X, V, _ = data(40, d, (2,))
    arguments = jk.Matern(np.linspace(0.5, 1.5, d) / d, 2.5), X[:9] + 0.1, X, V
    check_derivatives(lambda *inputs: jnp.sin(jk.matvec(*inputs)).sum(), arguments)


def test_other_kernels_types_and_platforms_take_the_usual_route():
    X, V, Z = data(targets=(16,))
    with jk.fused_products():
        assert_close(jk.matvec(jk.RBF(0.3), Z, X, V), rbf(Z, X) @ V)
        assert_close(jk.matvec(jk.RBF(0.3) + jk.Linear(), Z, X, V), (rbf(Z, X) + Z @ X.T) @ V)
        narrow = [part.astype("float32") for part in (Z, X, V)]
        assert_close(jk.matvec(jk.RBF(0.3), *narrow), rbf(Z, X) @ V, 1e-5)


def test_a_subclass_keeps_its_own_formula():
    class Cauchy(jk.RBF):
        def profile(self, distance):
            return 1 / (1 + distance)

    assert elementwise(Cauchy(), jnp.ones((2, 1)), jnp.ones((2, 1))) is None


@pytest.mark.parametrize("spread", [1.0, 3000.0])
def test_many_features_near_together_or_far_apart(spread, float32):
    X, y, Z = data(300, 40)
    X = (X + spread * (np.arange(300) % 2)[:, None]).astype("float32").astype(float)
    k, formula = jk.RBF(0.02), lambda X, Z: rbf(X, Z, 0.02)
    with jk.target_platform("gpu"):
        assert_close(jk.gram(k, X), formula(X, X), 1e-5)
        assert_close(jk.fit(k, X, y, 0.1)(Z), gaussian_process(X, y, Z, 0.1, k=formula)[0], 2e-4)


def test_cg_on_the_fused_product():
    X, y, Z = data()
    for mesh in (None, jax.make_mesh((jax.device_count(),), ("rows",))):
        model = jk.fit(jk.RBF(0.3), X, y, 0.1, solver=jk.CG(rank=8, mesh=mesh))
        assert_close(model(Z), gaussian_process(X, y, Z, 0.1)[0], 1e-7)


def test_likelihood_by_the_inverse_of_a_whole_factor():
    with chosen_plan(ROUTES["gpu"]._replace(whole_rows=64)):
        check_derivatives(
            lambda *inputs: jk.log_marginal_likelihood(*inputs), (jk.RBF(GAMMA), *data()[:2], 0.1), 1
        )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_product_algorithms_reach_a_gpu_in_float32_only(name):
    def lowered(dtype):
        X = jax.ShapeDtypeStruct((32, 16), dtype)
        return jax.jit(jk.gram).trace(jk.Linear(), X).lower(lowering_platforms=("cuda",)).as_text()

    X = data(32, 16)[0]
    with jk.matmul_precision(getattr(jax.lax.DotAlgorithmPreset, name)):
        assert f"num_primitive_operations = {name[-1]}" in lowered("float32")
        assert "algorithm" not in lowered("float64")
        assert_close(jk.gram(jk.Linear(), X.astype("float32")), X @ X.T, 1e-4)


@pytest.mark.parametrize("axes", [(0, None), (None, 1), (1, 0)])
def test_a_product_by_an_algorithm_has_every_transformation(axes):
    def derivatives(product):
        total = lambda a, b: jnp.sin(product(a, b)).sum()  # noqa: E731
        return jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1)), axes))(*operands)

    shapes = [list(shape) for shape in ((2, 9, 10), (10, 11))]
    for shape, axis in zip(shapes, axes, strict=True):
        if axis is not None:
            shape.insert(axis, 3)
    operands = [np.random.default_rng(0).normal(size=shape).astype("float32") for shape in shapes]
    with jk.matmul_precision("TF32_TF32_F32_X3"):
        found = derivatives(matmul)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), found, derivatives(jnp.matmul))
