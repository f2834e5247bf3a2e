import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from reference import KERNELS, STATIONARY, assert_close, data

import jaxkern as jk

X, y, Z = data()
gammas = st.floats(1e-3, 30)
numbers = st.floats(-20, 20, width=32, allow_subnormal=False)
MAKERS = {name: make for name, (make, _) in KERNELS.items()} | {
    "nngp": lambda gamma: jk.NNGP(2, gamma),
    "ntk": lambda gamma: jk.NTK(2, gamma),
    "gelu": lambda gamma: jk.NTK(2, gamma, activation="gelu"),
    "convolutional": lambda gamma: jk.ConvNNGP(2, gamma, readout="average").on(lambda x: x[None]),
    "tangent": lambda gamma: jk.tangent_kernel(lambda w, x: jnp.sin(w * x).sum(), gamma),
    "cosine": jk.Cosine,
    "tanimoto": jk.Tanimoto,
    "spectral": lambda gamma: jk.SpectralMixture(2, gamma=gamma),
}


@pytest.mark.parametrize(
    ("name", "d"), [(name, d) for name in MAKERS for d in ((1, 2, 5) if name in KERNELS else (2,))]
)
@given(gamma=gammas, points=arrays("float32", (40, 5), elements=numbers), seed=st.integers(0, 99))
@pytest.mark.hard
def test_gram_is_symmetric_and_positive_semi_definite(name, d, gamma, points, seed):
    for rows in (points[:, :d], data(40, d, seed=seed)[0].astype("float32")):
        K = np.asarray(jk.gram(MAKERS[name](gamma), rows), float)
        assert_close(K, K.T, 1e-5)
        assert np.linalg.eigvalsh(K)[0] >= -1e-6 * np.trace(K)


@given(order=st.permutations(range(41)), gamma=gammas)
def test_row_order_does_not_matter(order, gamma):
    k = jk.Matern(gamma)
    assert_close(jk.fit(k, X[order], y[order])(Z), jk.fit(k, X, y)(Z))
    assert_close(jk.log_marginal_likelihood(k, X[order], y[order]), jk.log_marginal_likelihood(k, X, y))


@pytest.mark.parametrize("name", STATIONARY)
@given(shift=arrays(float, 4, elements=st.floats(-1e6, 1e6)), gamma=gammas)
def test_a_shift_changes_nothing(name, shift, gamma):
    k = STATIONARY[name][0](gamma)
    assert_close(jk.gram(k, X + shift), jk.gram(k, X), 1e-7)


@given(order=st.permutations(range(41)), intercept=st.booleans())
def test_weight_two_is_a_repeat_and_zero_is_absence(order, intercept):
    weights = np.array([0] * 10 + [2] * 10 + [1] * 21)[order]
    weighted = jk.fit(jk.RBF(0.3), X, y, 0.1, weights, intercept)
    repeated = jk.fit(jk.RBF(0.3), X.repeat(weights, 0), y.repeat(weights), 0.1, None, intercept)
    assert_close(weighted(Z), repeated(Z))
    assert_close(weighted.variance(Z), repeated.variance(Z))
