import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, check_derivatives, data, temporary_bytes
from sklearn.decomposition import KernelPCA

import jaxkern as jk

X, _, Z = data(101)
methods = pytest.mark.parametrize("method", ["dense", "iterative"])


@methods
def test_agrees_with_scikit_learn(method, dtype):
    expected = KernelPCA(3, kernel="rbf", gamma=0.3, eigen_solver="dense").fit(X)
    pca, tolerance = (
        jk.kernel_pca(jk.RBF(0.3), X, 3, method=method),
        {"float32": 1e-3, "float64": 1e-8}[dtype],
    )
    assert (pca.info.steps > 1) == (method == "iterative")
    assert_close(pca.eigenvalues, expected.eigenvalues_, tolerance)
    signs = np.sign(np.asarray(pca(Z))[0] * expected.transform(Z)[0])
    assert_close(np.asarray(pca(Z)) * signs, expected.transform(Z), tolerance)


@methods
def test_components_past_the_rank_are_zero(method):
    values = np.asarray(jk.kernel_pca(jk.Linear(), X + 5, 6, method=method)(X + 5))
    U, S, _ = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    assert_close(np.abs(values), np.pad(np.abs(U * S), ((0, 0), (0, 2))), 1e-8)


@methods
@pytest.mark.parametrize("k", [jk.RBF(0.3), jk.Polynomial(1)], ids=["rbf", "repeated zeros"])
@pytest.mark.slow
def test_derivatives(k, method):
    def outputs(k, X):
        pca = jk.kernel_pca(k, X, 2, method=method)
        return jnp.sin(pca(Z)).sum() + pca.eigenvalues.sum()

    check_derivatives(outputs, (k, X), order=1, tolerance=1e-5)


def test_gradient_is_finite_when_every_eigenvalue_repeats():
    assert jax.grad(lambda gamma: jk.kernel_pca(jk.RBF(gamma), 1e3 * X, 2)(Z).sum())(1.0) == 0


def test_many_rows_take_linear_memory(float32):
    gradient = jax.grad(lambda X: jk.kernel_pca(jk.RBF(), X, 2)(X[:5]).sum())
    assert temporary_bytes(gradient, jnp.zeros((100_000, 4))) < 200e6


def test_too_many_components():
    with pytest.raises(ValueError, match="3 rows, too few for 4"):
        jk.kernel_pca(jk.RBF(), X[:3], 4)
