"""What can be known of an accelerator without one: each computation lowers, and how."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxkern as jk
from jaxkern._linalg.factor import Factor

RBF, KEY = jk.RBF, jax.random.key(0)


def asked_everything(solver):
    def run(gamma, X, y):
        model = jk.fit(RBF(gamma), X, y, intercept=True, solver=solver)
        evidence = jk.log_marginal_likelihood(RBF(gamma), X, y, intercept=True, solver=solver)
        grown = model.update(X[:2], y[:2])
        return evidence, model.variance(X), model.sample(KEY, X[:9]), model.leave_one_out(), grown.norm()

    return run


def under(loss, solver=None, evidence=False):
    def run(gamma, X, y):
        if evidence:
            return jk.log_marginal_likelihood(RBF(gamma), X, y, intercept=True, solver=solver, loss=loss)
        return jk.fit(RBF(gamma), X, y, intercept=True, loss=loss, solver=solver)(X)

    return run


def every_kernel(gamma, X, y):
    k = (
        jk.Matern(gamma)
        + jk.Laplacian(gamma) * jk.Periodic(gamma)
        + jk.RationalQuadratic(gamma)
        + jk.Linear()
    )
    k += jk.Polynomial(gamma=gamma).on(lambda x: X[:5] @ x) + (lambda x, z: gamma * x @ z)
    return jk.solve(jk.gram(k, X), jk.matvec(k, X, X, y)), k(X[0], X[1])


def feature_maps(gamma, X, y):
    weights = jk.Expansion(jk.Polynomial(gamma=gamma), X, y).primal_weights()
    return weights, jk.taylor_features(RBF(gamma), X, 2), jk.fourier_features(jk.Matern(gamma), X)


def densities(gamma, X, y):
    density = jk.parzen(X, "leave_one_out")
    return density(X), density.sample(KEY, 3), jk.nadaraya_watson(X, y, gamma, window="epanechnikov")(X)


def networks(gamma, X, y):
    real = jk.tangent_kernel(lambda w, x: jnp.tanh(w @ x) @ w[:, 0], X[:3])
    images = jk.ConvNTK(2, gamma, readout="average").on(lambda x: x[None])
    k = jk.NTK(2, gamma).on(lambda x: jnp.tile(x, 2)) + images + jk.Tanimoto() * jk.SpectralMixture(2)
    return jk.fit(k + real, X, y)(X), jk.matvec(real, X, X, y)


def series(gamma, X, y):
    k, t = jk.Matern(gamma) + jk.Cosine(), X[:, 0]
    return jk.fit(k, t, y)(t), jk.gram(k, t[:9]), jk.log_marginal_likelihood(k, t, y)


def statistics(gamma, X, y):
    tests = jk.two_sample_test(X, 2 * X), jk.independence_test(X[:99], y[:99])
    return jk.mmd(RBF(gamma), X, 2 * X), jk.hsic(RBF(gamma), RBF(), X, y), [test.statistic for test in tests]


def observations(gamma, X, y):
    model = jk.fit(RBF(gamma), jk.at(X[:2000], lambda f, x: jax.grad(f)(x)), X[:2000], mean=lambda x: x @ x)
    return model.variance(X), model.sample_functions(KEY, 2)(X)


COMPUTATIONS = {
    "networks": networks,
    "statistics": statistics,
    "observations": observations,
    "kernels": every_kernel,
    "cholesky": asked_everything(jk.Cholesky("auto")),
    "small": lambda gamma, X, y: asked_everything(None)(gamma, X[:50], y[:50]),
    "cg": asked_everything(jk.CG()),
    "nystrom": asked_everything(jk.Nystrom(100, method="pivoted")),
    "iterative": lambda gamma, X, y: jk.fit(RBF(gamma), X, y, solver=jk.Nystrom(100, iterative=True))(X),
    "series": series,
    "logistic": under(jk.Logistic(), jk.Nystrom(100), evidence=True),
    "softmax": under(jk.Softmax(3), evidence=True),
    "poisson": under(jk.Poisson(), jk.CG()),
    "hinge": under(jk.Hinge()),
    "tune": lambda gamma, X, y: jk.tune(RBF(), X, y)[0](X),
    "path": lambda gamma, X, y: jk.lambda_path(RBF(gamma), X, y, [0.1, 1.0]).errors,
    "features": feature_maps,
    "densities": densities,
    "pca": lambda gamma, X, y: [jk.kernel_pca(RBF(gamma), rows, 2)(X) for rows in (X, X[:50])],
    "diagnose": lambda gamma, X, y: jk.diagnose(RBF(gamma), X).degrees_of_freedom,
}


def lowered(fn, platforms=("cuda", "tpu")):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(), (10_000, 5), (10_000,)]]
    with jk.target_platform("gpu"):
        return jax.jit(fn).trace(*arguments).lower(lowering_platforms=platforms).as_text()


def loose_products(text):
    return [line for line in text.splitlines() if "dot_general" in line and "[HIGHEST, HIGHEST]" not in line]


@pytest.mark.parametrize("fn", COMPUTATIONS.values(), ids=COMPUTATIONS)
@pytest.mark.slow
def test_values_and_gradients_lower_with_no_callback_or_loose_product(fn, float32_only):
    def total(*arguments):
        return sum(leaf.sum() for leaf in jax.tree.leaves(fn(*arguments)))

    text = lowered(jax.value_and_grad(total, (0, 1, 2)))
    assert "dot_general" in text
    assert loose_products(text) == []
    assert not re.search("callback|stablehlo.send|f64", text)


def test_the_branch_in_float64_lowers_too(float32):
    text = lowered(jax.grad(lambda lam, X, y: jk.fit(RBF(), X[:50], y[:50], lam).variance(X[:9]).sum()))
    assert "f64" in text and "callback" not in text
    assert loose_products(text) == []


def test_a_looser_precision_is_the_users_choice(float32):
    with jk.matmul_precision("default"):
        assert loose_products(lowered(every_kernel))


def test_the_inverse_of_a_whole_factor_takes_under_n_cubed_operations(float32):
    n, operations = 4096, 0
    with jk.target_platform("gpu"):
        traced = jax.jit(lambda L: Factor(L[None], jnp.diagonal(L)).inverse()).trace(
            jax.ShapeDtypeStruct((n, n), "f")
        )
    for line in traced.lower(lowering_platforms=("tpu",)).as_text().splitlines():
        sides = [int(side) for pair in re.findall(r"tensor<(\d+)x(\d+)xf32>", line) for side in pair]
        if "dot_general" in line:
            operations += 2 * sides[0] * sides[1] * sides[3]
        elif "call @_solve_triangular" in line:
            operations += sides[0] ** 2 * sides[3]
    assert 2 / 3 < operations / n**3 < 1


def test_accelerator_tiles_are_large(float32):
    text = lowered(lambda gamma, X, y: jk.matvec(RBF(gamma), X, X, y), ("cuda",))
    assert max(int(a) * int(b) for a, b in re.findall(r"tensor<(\d+)x(\d+)xf32>", text)) > 10_000**2 / 5
