"""The kernels of wide networks, against textbook formulas, quadrature and finite networks."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from conftest import every_route
from reference import assert_close, check_derivatives, data, temporary_bytes

import jaxkern as jk

W, B = 1.7, 0.2
ACTIVATIONS = {
    "relu": jax.nn.relu,
    "erf": jax.scipy.special.erf,
    "gelu": lambda u: jax.nn.gelu(u, approximate=False),
}


def relu_moments(K):
    sizes = np.sqrt(np.outer(np.diag(K), np.diag(K)))
    theta = np.arccos(np.clip(K / np.where(sizes > 0, sizes, 1), -1, 1))
    theta[theta < 1e-7], theta[theta > np.pi - 1e-7] = 0, np.pi
    return sizes * (np.sin(theta) + (np.pi - theta) * np.cos(theta)) / (2 * np.pi), 0.5 - theta / (2 * np.pi)


def by_quadrature(phi, slope):
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)
    weights = np.outer(weights, weights) / (2 * np.pi)

    def moments(K):
        found = np.zeros((2, *K.shape))
        for i, j in np.ndindex(K.shape):
            u, along = np.sqrt(K[i, i]) * nodes[:, None], K[i, j] / np.sqrt(K[i, i])
            v = along * nodes[:, None] + np.sqrt(max(K[j, j] - along**2, 0)) * nodes[None]
            found[:, i, j] = [np.sum(weights * fn(u) * fn(v)) for fn in (phi, slope)]
        return found

    return moments


MOMENTS = {
    "relu": relu_moments,
    "erf": by_quadrature(scipy.special.erf, lambda u: 2 / np.sqrt(np.pi) * np.exp(-(u**2))),
    "gelu": by_quadrature(
        lambda u: u * scipy.special.ndtr(u),
        lambda u: scipy.special.ndtr(u) + u * np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi),
    ),
}


def dense_formula(X, depth, activation="relu", w=W, b=B):
    K = tangent = w * X @ X.T / X.shape[1] + b
    for _ in range(depth):
        values, slopes = MOMENTS[activation](K)
        K = w * values + b
        tangent = K + w * slopes * tangent
    return {jk.NNGP: K, jk.NTK: tangent}


def convolutional_formula(X, depth, readout):
    """With a covariance for every two positions."""
    n, height, width, channels = X.shape

    def convolved(K):
        padded = np.pad(K.reshape(n, height, width, n, height, width), [(0, 0), (1, 1), (1, 1)] * 2)
        windows = [(slice(None), slice(i, i + height), slice(j, j + width)) for i, j in np.ndindex(3, 3)]
        return W * sum(padded[window * 2] for window in windows).reshape(K.shape) / 9

    pixels = X.reshape(-1, channels)
    values, inherited = pixels @ pixels.T / channels, np.zeros((len(pixels),) * 2)
    for _ in range(depth):
        K = convolved(values) + B
        values, slopes = relu_moments(K)
        inherited = slopes * (K + convolved(inherited))

    def read(K):
        K = K.reshape(n, height * width, n, -1)
        return W * (K.mean((1, 3)) if readout == "average" else np.einsum("apbp->ab", K) / K.shape[1]) + B

    return {jk.ConvNNGP: read(values), jk.ConvNTK: read(values + inherited)}


def awkward(d, seed=0):
    """With equal, parallel, opposite and zero rows."""
    X = np.random.default_rng(seed).normal(size=(5, d)).astype(np.float32).astype(float)
    return np.vstack([X, X[0], 3 * X[1], -X[2], np.zeros(d)])


@pytest.mark.parametrize("activation", MOMENTS)
@pytest.mark.parametrize(("depth", "d"), [(1, 3), (4, 30)])
def test_dense_kernels_match_the_recursion(activation, depth, d, dtype):
    X = awkward(d) / 2
    for make, expected in dense_formula(X, depth, activation).items():
        k = make(depth, W, B, activation)
        assert_close(
            jk.gram(k, X), expected, 3e-6 if dtype == "float32" else 1e-6
        )  # the quadrature is no closer
        assert_close(k(X[0], X[1]), expected[0, 1], 1e-5)


@pytest.mark.parametrize("d", [1, 5, 40, 3000])
@pytest.mark.parametrize("bias", [0.0, 0.01])
@pytest.mark.hard
def test_equal_parallel_and_zero_rows_keep_every_digit(d, bias, float32):
    X = 50 * awkward(d)
    expected = dense_formula(X, 3, w=2.0, b=bias)[jk.NTK]
    k = jk.NTK(3, bias_variance=bias)
    found, scale = np.asarray(jk.gram(k, X, X[::-1]))[:, ::-1], np.sqrt(np.diag(expected) + 1e-30)
    chosen = np.ones_like(found, bool)
    if bias:  # it bends parallel rows by an angle near a product's rounding
        chosen[[1, 6, 2, 7], [6, 1, 7, 2]] = d <= 8
    assert (np.abs(found - expected) / np.outer(scale, scale))[chosen].max() < 5e-6
    gradients = jax.grad(lambda k, X: jk.gram(k, X).sum(), (0, 1))(k, jnp.asarray(X))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.hard
def test_close_points_in_few_features_stay_positive_semi_definite(float32):
    X = np.linspace(0.5, 0.6, 200)[:, None].astype(np.float32)
    assert_close(jk.gram(jk.NTK(3, W, B), X), dense_formula(X.astype(float), 3)[jk.NTK], 2e-6)


@pytest.mark.parametrize("d", [3, 12])
@pytest.mark.parametrize("k", [lambda: jk.NTK(2), lambda: jk.NNGP(3), lambda: jk.NTK(2, activation="gelu")])
@pytest.mark.slow
def test_derivatives_at_equal_and_zero_rows_are_central_differences(k, d):
    X, V = awkward(d), np.random.default_rng(1).normal(size=(9, 9))

    def total(k, X):
        return jnp.sum(V * jk.gram(k, X))

    gradient, move = jax.grad(total, 1)(k(), X), np.random.default_rng(2).normal(size=X.shape)
    expected = (total(k(), X + 1e-5 * move) - total(k(), X - 1e-5 * move)) / 2e-5
    assert_close(np.sum(gradient * move), expected, 1e-4)
    check_derivatives(lambda k: total(k, X), (k(),))
    check_derivatives(lambda A: jnp.sum(V[:5, :5] * jk.gram(k(), A)), (X[:5],), tolerance=1e-5)


def test_second_derivatives_at_orthogonal_rows():
    X, V = np.eye(3) + [[0.0], [0.0], [1.0]], np.random.default_rng(1).normal(size=(3, 3))
    moves = np.ones((3, 3))  # `check_derivatives` leaves zeros where they are
    check_derivatives(lambda t: jnp.sum(V * jk.gram(jk.NNGP(3, W, 0.0), X + (t - 1) * moves)), (1.0,))


@every_route
def test_fits_in_tiles_and_on_sparse_rows(route):
    X, y, Z = data(d=10)
    K = dense_formula(np.vstack([X, Z]), 2)[jk.NTK]
    expected = K[41:, :41] @ np.linalg.solve(K[:41, :41] + 0.1 * np.eye(41), y)
    assert_close(jk.fit(jk.NTK(2, W, B), X, y, 0.1)(Z), expected)
    words = scipy.sparse.csr_array(np.pad(awkward(10), ((0, 0), (2000, 0))))
    assert_close(jk.gram(jk.NTK(2, W, B), words), dense_formula(words.toarray(), 2)[jk.NTK])


def network(activation, readout=None):
    def apply(params, x):
        for index, (weights, biases) in enumerate(params):
            if weights.ndim == 4:
                x = jax.lax.conv_general_dilated(
                    x[None], weights, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
                )[0]
            else:
                x = (x.mean((0, 1)) if readout == "average" else x.ravel()) @ weights
            x = (W * weights.shape[-1] / weights.size) ** 0.5 * x + B**0.5 * jnp.broadcast_to(biases, x.shape)
            x = ACTIVATIONS[activation](x) if index < len(params) - 1 else x
        return x

    return apply


def finite_kernels(apply, shapes, X, draws):
    """The readout's gradients hold the last layer's activations, so they alone give the NNGP."""

    @jax.jit
    def one(params):
        gradients = jax.vmap(jax.grad(lambda p, x: apply(p, x)[0]), (None, 0))(params, X)
        grams = [(flat := leaf.reshape(len(X), -1)) @ flat.T for leaf in jax.tree.leaves(gradients)]
        return jnp.stack([sum(grams[-2:]), sum(grams)])

    rng = np.random.default_rng(0)
    found = [one([(rng.normal(size=s), rng.normal(size=s[-1])) for s in shapes]) for _ in range(draws)]
    return np.mean(found, axis=0)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_wide_finite_networks_agree(activation):
    X = awkward(4)[:7]
    found = finite_kernels(network(activation), [(4, 400), (400, 400), (400, 1)], X, 60)
    for make, expected in zip((jk.NNGP, jk.NTK), found, strict=True):
        assert_close(jk.gram(make(2, W, B, activation), X), expected, 0.06)


def images(n=4, shape=(3, 4, 2)):
    X = np.random.default_rng(0).normal(size=(n, *shape))
    X[1], X[2, :2] = X[0], 0
    return X


@pytest.mark.parametrize(("readout", "activation"), [("flatten", "relu"), ("average", "gelu")])
def test_wide_finite_convolutional_networks_agree(readout, activation):
    X, last = images(), 96 * (12 if readout == "flatten" else 1)
    found = finite_kernels(network(activation, readout), [(3, 3, 2, 96), (3, 3, 96, 96), (last, 1)], X, 60)
    for make, expected in zip((jk.ConvNNGP, jk.ConvNTK), found, strict=True):
        assert_close(jk.gram(make(2, W, B, activation, readout), X), expected, 0.06)


@pytest.mark.parametrize(("readout", "depth"), [("flatten", 3), ("average", 1), ("average", 3)])
@pytest.mark.hard
def test_convolutional_kernels_match_the_recursion(readout, depth, dtype):
    for X in (images(), images(3, (5, 1, 1))):
        for make, expected in convolutional_formula(X, depth, readout).items():
            assert_close(
                jk.gram(make(depth, W, B, readout=readout), X), expected, 5e-6 if dtype == "float32" else 1e-9
            )


@pytest.mark.parametrize("route", ["tiled", "gpu"], indirect=True)
@pytest.mark.slow
def test_a_convolutional_fit_and_its_derivatives(route):
    X, y = images(20, (3, 3, 1)), data(20)[1]
    k, K = (
        jk.ConvNTK(2, W, B, readout="average"),
        convolutional_formula(images(20, (3, 3, 1)), 2, "average")[jk.ConvNTK],
    )
    model, A = jk.fit(k, X[..., 0], y, 0.1), K + 0.1 * np.eye(20)
    assert_close(model(X[..., 0]), K @ np.linalg.solve(A, y))
    assert_close(model.variance(X[..., 0]), np.diag(K - K @ np.linalg.solve(A, K)))
    assert_close(k(X[0], X[3]), K[0, 3])
    check_derivatives(lambda k, A: jk.matvec(k, A, X[:3], y[:3]).sum(), (k, X[3:6]), order=1)


def test_images_need_memory_for_a_tile_only(float32):
    X, k = jax.ShapeDtypeStruct((2000, 16, 16), jnp.float32), jk.ConvNTK(3, readout="average")
    assert temporary_bytes(jax.grad(lambda X: jk.matvec(k, X, X, X[:, 0, 0]).sum()), X) < 100e6


@pytest.mark.parametrize("activation", ["relu", "erf"])
@pytest.mark.slow
def test_tuning_beats_the_given_variances_in_raw_units(activation):
    X, y, _ = data(60, 2)
    k = jk.NNGP(2, activation=activation)
    model, trace = jk.tune(k, 100 * X, y, intercept=False)
    assert trace.converged
    assert np.std(model.leave_one_out().mean - y) < 0.2


def test_slopes_need_a_smooth_enough_network():
    X, y, _ = data(6, 1)
    slopes = jk.at(X, lambda f, x: jax.grad(f)(x)[0])
    for k in (jk.NNGP(2), jk.NTK(2, activation="erf")):
        apart = [jk.gram(k, X + a, X + b) for a, b in itertools.product((1e-5, -1e-5), repeat=2)]
        assert_close(jk.gram(k, slopes), (apart[0] - apart[1] - apart[2] + apart[3]) / 4e-10, 1e-3)
    with pytest.raises(ValueError, match="under NTK f has 0"):
        jk.fit(jk.NTK(2), slopes, y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jk.NTK(0), "depth must be"),
        (lambda: jk.NTK(1.5), "depth must be"),
        (lambda: jk.NNGP(1, activation="tanh"), "activation must be one of"),
        (lambda: jk.NNGP(1, weight_variance=-1.0), "weight_variance is -1"),
        (lambda: jk.ConvNTK(1, readout="max"), "readout must be one of"),
        (lambda: jk.gram(jk.ConvNTK(1), np.ones((3, 64))), "takes images"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
