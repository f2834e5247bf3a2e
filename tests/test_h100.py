"""What XLA makes of the GPU route when it compiles for an H100. This needs the `h100` extra, but no card."""

import re

import jax
import jax.numpy as jnp
import pytest
from workloads import h100
from workloads.calls import convolutional, gradient, in_cg, likelihood, mmd, ntk, predictions, product, shapes
from workloads.h100 import compile_for_h100

import jaxkern as jk
from jaxkern._base.platform import ALGORITHMS
from jaxkern._base.rows import SparseRows
from jaxkern._fitting.choice import storage_of

pytestmark = pytest.mark.skipif(not h100.can_compile(), reason="compiling for an H100 needs jax[cuda13]")
MIB = 2**20


@pytest.fixture(autouse=True)
def as_users_compile(float32):
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.numpy_dtype_promotion("standard"), jk.target_platform("gpu"):
        yield
    jax.config.update("jax_disable_most_optimizations", True)


def grams(fn, n, d=8):
    return compile_for_h100(fn, *shapes(n, d)).temporary_bytes / (4 * n**2)


def users_rbf(gamma):
    return jk.kernel(lambda gamma, x, z: jnp.exp(-jnp.sum(gamma * (x - z) ** 2)), gamma)


def composite(gamma):
    return 2.0 * jk.Periodic(gamma) + jk.Matern(gamma)


def test_likelihood_gradient_in_the_points_and_64_gammas():
    assert grams(gradient(likelihood()), 4096, 64) <= 5


@pytest.mark.parametrize("make", [composite, users_rbf])
@pytest.mark.parametrize("entry", [likelihood, predictions])
def test_that_gradient_for_any_kernel_and_entry_point(entry, make):
    # The variance of a user's kernel is unknown while tracing, so the program holds both precisions.
    assert grams(gradient(entry(make)), 1000, 64) <= (16 if make is users_rbf else 8)


def test_a_traced_lam_costs_a_likelihood_one_wait_and_twice_the_memory():
    def value(lam, X, y):
        return jk.log_marginal_likelihood(jk.RBF(), X, y, lam[0])

    found = compile_for_h100(gradient(value), *shapes(4096))
    assert found.waits == 1
    assert found.temporary_bytes <= 2 * 5 * 4 * 4096**2


def test_a_widened_fit_and_its_gradient_share_one_factor():
    found = compile_for_h100(gradient(predictions(lam=1e-6)), *shapes(4096))
    assert len(re.findall(r'custom_call_target="\w*potrf', found.text)) == 1
    assert found.waits == 1


def test_vecchias_likelihood_gradient_of_ten_million_rows_fits_and_never_waits():
    found = compile_for_h100(gradient(likelihood(jk.Matern, solver=jk.Vecchia())), *shapes(10**7, 2))
    assert found.temporary_bytes <= 20e9
    assert found.waits == 0


def test_product_gradient_in_64_features():
    assert compile_for_h100(gradient(product), *shapes(16_384, 64)).temporary_bytes <= 1e9


@pytest.mark.parametrize("d", [8, 32])
@pytest.mark.parametrize("fn", [product, lambda gamma, X, v: in_cg(X, v)], ids=["matvec", "cg"])
def test_a_product_of_a_million_rows_stores_no_tile_and_never_waits(fn, d):
    found = compile_for_h100(fn, *shapes(10**6, d))
    assert found.temporary_bytes <= 128 * MIB
    assert found.waits == 0


@pytest.mark.parametrize("d", [8, 64])
def test_small_vmapped_fits_never_wait(d):
    fits = jax.vmap(gradient(predictions()), (None, 0, 0))
    assert compile_for_h100(fits, (d,), (256, 64, d), (256, 64)).waits == 0


@pytest.mark.parametrize(("n", "d"), [(32_768, 8), (100_003, 64)])
def test_a_large_fit_waits_at_most_twice_and_holds_one_factor(n, d):
    found = compile_for_h100(lambda gamma, X, y: jk.fit(jk.RBF(gamma), X, y), *shapes(n, d))
    assert found.waits <= 2
    assert found.temporary_bytes + found.result_bytes <= storage_of(jk.Squared()).bytes_for(n, 4)


def test_a_large_likelihood_gradient_stays_within_its_budget():
    found = compile_for_h100(gradient(likelihood()), *shapes(32_768))
    assert found.temporary_bytes <= storage_of(jk.Squared(), for_likelihood=True).bytes_for(32_768, 4)


@pytest.mark.parametrize("n", [4096, 12_000])
def test_softmax_stays_within_its_budget(n):
    found = compile_for_h100(predictions(lam=1.0, loss=jk.Softmax(20)), *shapes(n))
    assert found.temporary_bytes <= storage_of(jk.Softmax(20)).bytes_for(n, 4)


@pytest.mark.parametrize("make", [jk.Matern, composite])
def test_the_mosaic_kernel_compiles_ragged_batched_and_differentiated(make):
    def values(gamma, X, V):
        return jk.matvec(make(gamma), X[:-7], X, V)

    with jk.fused_products():
        found = compile_for_h100(
            jax.vmap(gradient(values), (0, None, None)), (2, 3), (10_007, 3), (10_007, 17)
        )
    assert re.search('custom_call_target="mosaic_gpu', found.text)
    assert found.waits == 0


@pytest.mark.parametrize("name", ["TF32_TF32_F32_X3", "BF16_BF16_F32_X6"])
def test_product_algorithms_compile(name):
    with jk.matmul_precision(name):
        text = compile_for_h100(gradient(likelihood()), *shapes(1024)).text
    assert name[:4].lower() in text


@pytest.mark.skipif(not h100.can_count(), reason="counting instructions needs nvidia-cuda-nvdisasm")
def test_instructions_a_pair():
    arithmetic = 3 * 8 + 16
    assert arithmetic < h100.instructions_a_pair(product, *shapes(16_384, 8, 16)) <= 45


@pytest.mark.parametrize("wide", [True, False])
def test_a_hundred_million_rows_with_50_000_centres_fit_the_card(wide):
    def checked(gamma, X, y):
        model = jk.fit(jk.RBF(gamma), X, y, 0.1, solver=jk.Nystrom(50_000))
        return model(X[:1024]), model.info.ok

    with jk.allow_float64(wide):
        found = compile_for_h100(checked, *shapes(10**8, 9))
    assert found.temporary_bytes <= 40e9
    # The jitter's ladder, and the stopping tests of the fit and, in float32, of the solve for the jitter's effect.
    assert found.waits == 3 - wide


def test_a_product_of_sparse_rows_never_waits():
    def on_text(indices, values, v):
        X = SparseRows(indices.astype(jnp.int32), values, 100_000)
        return jk.matvec(jk.Linear(), X, X, v)

    found = compile_for_h100(on_text, (5000, 1280), (5000, 1280), (5000,))
    assert found.temporary_bytes <= 1e9
    assert found.waits == 0


def test_distances_between_sparse_rows_wait_once_outside_every_loop():
    def on_text(indices, values, v):
        X = SparseRows(indices.astype(jnp.int32), values, 100_000)
        return jk.matvec(jk.RBF(), X, X, v)

    found = compile_for_h100(on_text, (5000, 1280), (5000, 1280), (5000,))
    assert found.temporary_bytes <= 1e9
    assert found.waits == found.text.partition("\nENTRY ")[2].count(" conditional(") == 1


def test_a_step_of_tuning_with_curvature_waits_once():
    def tuned(gamma, X, y):
        return jk.tune(jk.Matern(gamma), X, y, start="given")[0].lam

    assert set(compile_for_h100(tuned, *shapes(2000)).waits_in_loops()) == {0}


def test_a_long_series_never_waits():
    def both(gamma, X, y):
        model = jk.fit(jk.Matern(gamma), X, y, 0.1)
        return likelihood(jk.Matern)(gamma, X, y) + (model(X) * model.variance(X)).sum()

    found = compile_for_h100(both, *shapes(10**6, 1))
    assert found.temporary_bytes <= 1e9
    assert found.waits == 1  # whether to refine the solve


@pytest.mark.parametrize(
    ("fn", "n", "d"),
    [(mmd, 10**5, 16), (predictions(ntk), 4096, 784), (predictions(convolutional), 4096, 64)],
)
def test_network_kernels_and_mmd_hold_tiles_only(fn, n, d):
    found = compile_for_h100(gradient(fn), *shapes(n, d))
    assert found.temporary_bytes <= 2e9
    assert found.waits <= 1


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_card_that_lacks_an_algorithm_multiplies_in_float32(name):
    fn = jax.grad(lambda X: jnp.sum(jk.gram(jk.Linear(), X) ** 2))
    with jk.matmul_precision(name):
        new, old = (compile_for_h100(fn, (64, 32), capability=one).text for one in (h100.HOPPER, h100.TURING))
    assert re.search("tf32|bf16", new, re.IGNORECASE) and not re.search("tf32|bf16", old, re.IGNORECASE)
