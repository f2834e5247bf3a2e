import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from conftest import every_route
from reference import assert_close, check_derivatives, data, rbf, temporary_bytes, uneven_weights

import jaxkern as jk

X, y, _ = data()
Z = data(50, seed=1)[0] + 0.5
W, V = uneven_weights(), uneven_weights(50)[::-1]


def mean_of(K, u, v, hollow=False):
    weights = np.outer(u, v) * (1 - hollow * np.eye(len(u), len(v)))
    return np.sum(weights * K) / weights.sum()


def mmd(X, Z, w=None, v=None, unbiased=True, k=rbf):
    w, v = np.ones(len(X)) if w is None else w, np.ones(len(Z)) if v is None else v
    return mean_of(k(X, X), w, w, unbiased) + mean_of(k(Z, Z), v, v, unbiased) - 2 * mean_of(k(X, Z), w, v)


def hsic(K, L, w, unbiased):
    """By its definition, as a mean over four rows."""
    rows = range(len(K))
    i, j, p, q = np.array(
        list(itertools.permutations(rows, 4) if unbiased else itertools.product(*[rows] * 4))
    ).T
    return np.average(K[i, j] * (L[i, j] + L[p, q] - 2 * L[i, p]), weights=w[i] * w[j] * w[p] * w[q])


@every_route
@pytest.mark.parametrize("unbiased", [True, False])
def test_mmd_is_its_definition(route, unbiased):
    assert_close(jk.mmd(jk.RBF(0.3), X, Z, unbiased=unbiased), mmd(X, Z, unbiased=unbiased))
    masked = np.where(W[:, None] > 0, X, np.nan)
    assert_close(jk.mmd(jk.RBF(0.3), masked, Z, weights=(W, V), unbiased=unbiased), mmd(X, Z, W, V, unbiased))


@every_route
@pytest.mark.parametrize("unbiased", [True, False])
def test_hsic_is_its_definition(route, unbiased):
    n = 12 if route == "whole" else 30
    K, L = rbf(X[:n], X[:n]), np.outer(y[:n], y[:n])
    for w in (None, W[:n]):
        found = jk.hsic(jk.RBF(0.3), jk.Linear(), X[:n], y[:n], weights=w, unbiased=unbiased)
        assert_close(found, hsic(K, L, np.ones(n) if w is None else w, unbiased))


@pytest.mark.parametrize("route", ["tiled", "gpu"], indirect=True)
@pytest.mark.slow
def test_derivatives_in_the_kernel_points_and_weights(route):
    check_derivatives(lambda k, X, Z, w: jk.mmd(k, X, Z, weights=(w, None)), (jk.Matern(0.3), X, Z, W))
    check_derivatives(lambda k, X, y, w: jk.hsic(k, k, X, y, weights=w), (jk.RBF(0.3), X, y, W), order=1)


@pytest.mark.slow
def test_batches_users_kernels_and_other_forms_of_input():
    expected = mmd(X, Z)
    frames = pd.DataFrame(X, columns=list("abcd")), pd.DataFrame(Z, columns=list("abcd"))[list("dcba")]
    words = [scipy.sparse.csr_array(np.pad(rows, ((0, 0), (2000, 0)))) for rows in (X, Z)]
    for samples in (frames, words, (X.tolist(), Z.tolist()), ({"x": X}, {"x": Z})):
        assert_close(jk.mmd(jk.RBF(0.3), *samples), expected)
    assert_close(jk.mmd(lambda x, z: jnp.exp(-0.3 * jnp.sum((x - z) ** 2)), X, Z), expected)
    weights = np.stack([W, np.arange(41) == 3, -W])
    found = jax.vmap(lambda w: jk.mmd(jk.RBF(0.3), X, Z, weights=(w, None)))(weights)
    assert_close(found[0], mmd(X, Z, W))
    assert np.isnan(found[1:]).all()
    assert jk.two_sample_test(words[0], words[1] * 3, permutations=99).p_value < 0.02


@pytest.mark.hard
def test_a_kernel_that_is_nearly_constant_keeps_its_digits(float32):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(2, 1500, 1)).astype(np.float32) + np.float32([100, 100.3])[:, None, None]
    expected = mmd(A.astype(float), B.astype(float), k=lambda X, Z: X @ Z.T)
    assert_close(jk.mmd(jk.Linear(), A, B), expected, 2e-3)


def test_one_heavy_row_and_extreme_units_are_right_or_refused(float32):
    heavy = np.r_[1e9, np.ones(40)]
    assert_close(jk.mmd(jk.RBF(0.3), X, Z, weights=(heavy, None)), mmd(X, Z, heavy), 1e-4)
    uneven = lambda: jk.hsic(jk.RBF(), jk.RBF(), X, y, weights=np.minimum(heavy, 1e4))  # noqa: E731
    with jax.enable_x64(True):
        expected = uneven()
    assert_close(uneven(), expected, 1e-3)
    with jk.allow_float64(False), pytest.raises(ValueError, match="Nearly all the weight"):
        uneven()
    found = [
        jk.independence_test(unit * y.astype("f"), y, permutations=9).statistic for unit in (1e-22, 1, 1e20)
    ]
    assert_close(found, [found[1]] * 3, 1e-5)


@pytest.mark.parametrize("loss", [jk.mmd, lambda k, X, Z: jk.hsic(k, k, X, Z)], ids=["mmd", "hsic"])
def test_memory_is_linear_under_grad(loss, float32):
    rows = jax.ShapeDtypeStruct((10**5, 16), jnp.float32)
    assert (
        temporary_bytes(jax.value_and_grad(loss, (0, 1, 2)), jk.RBF(), rows, rows) < 400e6
    )  # with both precisions compiled


@every_route
@pytest.mark.slow
def test_the_tests_report_the_statistics_of_their_kernels(route):
    for first, second in ((X, Z), (Z, X)):
        found = jk.two_sample_test(first, second, jk.RBF(0.3), permutations=50)
        assert_close(found.statistic, mmd(X, Z))
        assert_close(found.p_value, (1 + np.sum(found.null >= found.statistic)) / 51)
    chosen = jk.two_sample_test(X, Z, permutations=50)
    assert_close(chosen.statistic, jk.mmd(chosen.kernel, X, Z))
    for other in (None, jk.Linear()):
        found = jk.independence_test(X, y, l=other, permutations=50)
        assert_close(found.statistic, jk.hsic(*found.kernel, X, y))


def test_the_null_holds_the_statistics_of_other_orders():
    A, B = X[:3], Z[:3]
    both = np.vstack([A, B])
    splits = [mmd(both[list(s)], np.delete(both, s, 0)) for s in itertools.combinations(range(6), 3)]
    found = jk.two_sample_test(A, B, jk.RBF(0.3))
    assert np.abs(np.subtract.outer(found.null, splits)).min(axis=1).max() < 1e-12
    assert abs(found.p_value - np.mean(np.array(splits) >= splits[0] - 1e-12)) < 0.06
    K, L = rbf(X[:5], X[:5]), rbf(Z[:5], Z[:5])
    orders = [hsic(K, L[np.ix_(o, o)], np.ones(5), True) for o in itertools.permutations(range(5))]
    found = jk.independence_test(X[:5], Z[:5], jk.RBF(0.3), jk.RBF(0.3))
    assert np.abs(np.subtract.outer(found.null, orders)).min(axis=1).max() < 1e-12


def rejections(test, first, second):
    keys = jax.random.split(jax.random.key(1), len(first))
    run = jax.jit(
        lambda *all_: jax.lax.map(lambda one: test(*one[:2], key=one[2], permutations=99).p_value, all_)
    )
    return np.mean(run(jnp.asarray(first, float), jnp.asarray(second, float), keys) <= 0.0501)


@pytest.mark.parametrize("test", [jk.two_sample_test, jk.independence_test])
def test_the_level_is_kept(test, float32):
    rng = np.random.default_rng(0)
    assert 0.025 < rejections(test, *rng.standard_t(3, (2, 600, 20, 2))) < 0.08
    assert rejections(test, *rng.integers(0, 2, (2, 600, 20, 2))) < 0.08
    assert test(np.ones(20), np.ones(20)).p_value == 1


@pytest.mark.slow
def test_there_is_power_at_every_scale_and_in_any_units(float32):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(2, 20, 150, 2))
    units, centres = np.array([1e4, 1e-3]), rng.integers(0, 3, (2, 20, 150, 1)) * 30.0
    assert rejections(jk.two_sample_test, A * units, (B + [0, 0.6]) * units) > 0.8
    assert rejections(jk.two_sample_test, A, 1.6 * B) > 0.8
    assert rejections(jk.two_sample_test, A[..., :1] + centres[0], 3 * B[..., :1] + centres[1]) > 0.8
    assert rejections(jk.independence_test, A * units, np.abs(A[..., 1:]) * B[..., :1]) > 0.8
    assert rejections(jk.independence_test, A[..., 0], np.sin(8 * A[..., 0]) + 0.3 * B[..., 0]) > 0.8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.mmd(jk.RBF(), X[:1], Z), "X has 1 row,"),
        (lambda: jk.mmd(jk.RBF(), X, Z[:0]), "Z has 0 rows"),
        (lambda: jk.mmd(jk.RBF(), X, Z, weights=(None, np.arange(50) == 0)), "Z has 1 row of weight"),
        (lambda: jk.mmd(jk.RBF(), X, Z, weights=W), "must be a pair"),
        (lambda: jk.mmd(jk.RBF(), X, Z, weights=(V, W)), "but X has shape"),
        (lambda: jk.mmd(jk.RBF(), X, Z[:, :2]), "must agree"),
        (lambda: jk.mmd(jk.RBF(), X, Z * np.nan), "Z has nan"),
        (lambda: jk.hsic(jk.RBF(), jk.RBF(), X, Z), "41 rows but Y has 50"),
        (lambda: jk.hsic(jk.RBF(), jk.RBF(), X[:3], y[:3]), "at least 4"),
        (lambda: jk.two_sample_test(X, Z[:1]), "Z has 1 row"),
        (lambda: jk.two_sample_test(X, Z, permutations=0), "permutations must be"),
        (lambda: jk.two_sample_test(X, Z, lambda x, z: jnp.log(x @ z)), "not finite"),
        (lambda: jk.independence_test(np.zeros(10**6), np.zeros(10**6)), "Use fewer rows"),
    ],
)
def test_bad_samples_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.hard
@pytest.mark.parametrize("spoil", ["outlier", "skew"])
def test_default_tests_survive_outliers_and_skew(spoil, float32):
    def spoiled(rows):
        first = np.exp(3 * rows[:, 0]) if spoil == "skew" else np.r_[9999, rows[1:, 0]]
        return np.column_stack([first, rows[:, 1:]])

    shifted, same, dependent = [], [], []
    for seed in range(20):
        rows = np.random.default_rng(seed).normal(size=(400, 3))
        moved = spoiled(rows + np.outer(np.arange(400) < 100, [0.8, 0, 0]))
        shifted.append(jk.two_sample_test(moved[:100], moved[100:], permutations=199).p_value)
        same.append(jk.two_sample_test(*np.split(spoiled(rows), [100]), permutations=199).p_value)
        dependent.append(
            jk.independence_test(
                spoiled(rows[:60, :2]), rows[:60, 0] + rows[:60, 2] / 2, permutations=199
            ).p_value
        )
    assert max(shifted) <= 0.02 and max(dependent) <= 0.02
    assert np.sum(np.less_equal(same, 0.05)) <= 3 and 0.3 < np.mean(same) < 0.7
