"""What is plainly no kernel, a network in training mode, and sizes that no device holds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from reference import assert_close, data, rbf

import jaxkern as jk
from jaxkern.sklearn import KernelClassifier

X, y, Z = data()
DISTANCES, KEY = np.linalg.norm(X[:, None] - X[None], axis=2), jax.random.key(0)


class Distance(jk.Stationary):
    def profile(self, s):
        return jnp.sqrt(s)


def test_a_matrix_of_distances_is_refused():
    for call in (
        lambda: jk.Precomputed(DISTANCES),
        lambda: jk.Precomputed(-rbf(X, X)),
        lambda: jk.solve(DISTANCES, y, 1e3),
        lambda: KernelClassifier("precomputed", loss=jk.Hinge()).fit(DISTANCES, y > 0),
    ):
        with pytest.raises(ValueError, match=r"not positive semi-definite: K\[0, [01]\] is"):
            call()
    is_ok = jax.jit(lambda K: jk.fit(jk.Precomputed(K), np.arange(41), y, 1e3).info.ok)
    assert is_ok(rbf(X, X).astype("float32").astype(float)) and not is_ok(DISTANCES)


@pytest.mark.parametrize(
    "k", [lambda x, z: jnp.abs(x - z).sum(), Distance().on(jnp.tanh)], ids=["function", "profile"]
)
def test_a_function_that_is_a_distance_is_refused(k):
    """With so large a λ, the solve itself succeeds."""
    for call in (
        lambda: jk.fit(k, X, y, 1e3),
        lambda: jk.lambda_path(k, X, y, [1e3]),
        lambda: jk.kernel_pca(k, X, 1),
    ):
        with pytest.raises(jk.FitError, match=r"not positive semi-definite.*For a distance"):
            call()
    assert np.isnan(jax.jit(lambda X: jk.log_marginal_likelihood(k, X, y, 1e3))(X))


def test_an_unconstrained_kernel_is_refused(tmp_path):
    jk.save(tmp_path / "raw.npz", jk.unconstrain(2.0 * jk.RBF(3.0, variance=3.0).named("first")))
    raw = jk.load(tmp_path / "raw.npz")
    for call in (
        lambda: jk.fit(raw, X, y),
        lambda: jax.jit(lambda raw: jk.gram(raw.right.on(jnp.tanh), X))(raw),
        lambda: raw(X[0], X[1]),
        lambda: jk.tune(raw, X, y),
        lambda: jk.unconstrain(raw),
        lambda: jk.gram(jk.unconstrain(jk.kernel(lambda c, x, z: c * x @ z, 3.0, positive=True)), X),
    ):
        with pytest.raises(ValueError, match=r"jk\.constrain"):
            call()
    assert_close(jk.gram(jk.constrain(raw), X), 6 * rbf(X, X, 3.0))


USES = {
    "on": lambda net: jk.gram(jk.RBF().on(net), X),
    "closed over": lambda net: jk.gram(jk.RBF().on(lambda x: net(x)), X),
    "traced": lambda net: nnx.jit(lambda net: jk.gram(jk.RBF().on(net), X))(net),
    "merged": lambda net: jk.gram(jk.RBF().on(lambda x: nnx.merge(*nnx.split(net))(x)), X),
    "mean": lambda net: jk.fit(jk.RBF(), X, y, mean=net)(X),
    "tangent": lambda net: jk.gram(jk.tangent_kernel(lambda net, x: net(x), net), X),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("layer", ["BatchNorm", "Dropout"])
def test_a_network_with_state_is_refused_until_it_is_in_inference_mode(layer, use, float32):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        rngs = nnx.Rngs(0)
        middle = nnx.BatchNorm(3, rngs=rngs) if layer == "BatchNorm" else nnx.Dropout(0.5, rngs=rngs)
        net = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), middle, nnx.Linear(3, 1, rngs=rngs))
        with pytest.raises(ValueError, match=r"net\.eval\(\).*whole batch"):
            USES[use](net)
        net.eval()
        found, features = USES[use](net), np.asarray(net(X))
        assert np.isfinite(found).all()
        if use not in ("mean", "tangent"):
            assert_close(found, rbf(features, features, 1.0), 1e-5)


def test_a_function_may_change_the_row_that_it_is_given():
    assert_close(jk.gram(jk.RBF(0.3).on(lambda row: row.pop("x")), {"x": X}), rbf(X, X))


def test_batch_statistics_in_linen_are_refused(float32):
    layer = linen.BatchNorm()
    variables = layer.init(KEY, X, use_running_average=False)

    def on(training):
        return jk.RBF().on(lambda x: layer.apply(variables, x, not training, mutable=["batch_stats"])[0])

    with pytest.raises(ValueError, match="BatchNorm in training mode"):
        jk.gram(on(True), X)
    assert_close(jk.gram(on(False), X), rbf(X, X, 1.0), 1e-4)


HUGE, MANY = 10**11, np.zeros((10**6, 4))
SIZES = {
    "count=.* points": lambda model: model.sample(KEY, Z, HUGE),
    "sample_functions with count=": lambda model: model.sample_functions(KEY, HUGE),
    "variance_estimator with count=": lambda model: model.variance_estimator(KEY, HUGE),
    "covariance at Z's 1,000,000": lambda model: model.covariance(MANY),
    "capacity=": lambda model: model.reserve(HUGE),
    "values at each": lambda _: jk.Expansion(jk.RBF(), X[:1], np.ones((1, 10**6)))(MANY),
    "count=.* rows": lambda _: jk.fourier_features(jk.RBF(), X, HUGE),
    "degree=": lambda _: jk.taylor_features(jk.RBF(), X, HUGE),
    "count=": lambda _: jk.parzen(X).sample(KEY, HUGE),
    "probes=": lambda _: jk.log_marginal_likelihood(jk.RBF(), X, y, solver=jk.CG(probes=HUGE)),
    "max_steps=": lambda _: jk.log_marginal_likelihood(jk.RBF(), X, y, solver=jk.CG(max_steps=HUGE)),
    "batch_size=": lambda _: jk.tune(jk.RBF(), X, y, solver=jk.Nystrom(5), batch_size=HUGE),
    "rank=": lambda _: jk.fit(jk.RBF(), MANY, MANY[:, 0], solver=jk.CG(rank=HUGE)),
    "1,000,000 centers": lambda _: jk.fit(jk.RBF(), MANY, MANY[:, 0], solver=jk.Nystrom(HUGE)),
    "restarts is": lambda _: jk.tune(jk.RBF(), X, y, restarts=10**9),
    "max_steps is": lambda _: jk.tune(jk.RBF(), X, y, max_steps=10**9),
    "classes=": lambda _: jk.fit(jk.RBF(), X, y > 0, loss=jk.Softmax(HUGE)),
    "Tasks of count=": lambda _: jk.Tasks(10**9),
    "count is": lambda _: jk.SpectralMixture(10**9),
    "depth is": lambda _: jk.NTK(10**9),
    "Gram matrix of 1,000,000": lambda _: jk.gram(jk.RBF(), MANY),
    "permutations=": lambda _: jk.two_sample_test(X, Z, permutations=HUGE),
    "permutations=1": lambda _: jk.independence_test(X, y, permutations=HUGE),
}


@pytest.mark.parametrize("named", SIZES)
def test_an_absurd_size_is_refused_with_its_bytes_or_limit(named):
    with pytest.raises(ValueError, match=named + r".*(needs [\d,]+ bytes|limit)"):
        SIZES[named](jk.fit(jk.RBF(), X, y))
