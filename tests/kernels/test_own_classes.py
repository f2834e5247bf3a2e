"""A user's subclass of Kernel, Stationary or Loss works wherever a built-in one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, check_derivatives, data, gaussian_process
from scipy import optimize, special, stats
from sklearn.base import clone

import jaxkern as jk
from jaxkern.sklearn import KernelRegressor

X, y, Z = data(41, 2)
X, Z, SIGNS = np.abs(X), np.abs(Z), np.sign(y)


class Wiener(jk.Kernel):
    variance: jax.Array = jk.positive(1.0)

    def evaluate(self, x, z):
        return self.variance * jnp.minimum(x, z).prod()


class Cauchy(jk.Stationary):
    def profile(self, s):
        return 1 / (1 + s)


class Probit(jk.Loss):
    is_likelihood = True

    def evaluate(self, y, f):
        return -jax.scipy.special.log_ndtr(y * f)


class Power(jk.Kernel):
    inner: jk.Kernel
    degree: int = 2
    origin: float = 0.0

    def evaluate(self, x, z):
        return self.inner.evaluate(x - self.origin, z - self.origin) ** self.degree


def wiener(A, B):
    return np.minimum(A[:, None], B[None]).prod(-1)


def cauchy(A, B):
    return 1 / (1 + 0.7 * ((A[:, None] - B[None]) ** 2).sum(-1))


BOTH = Wiener(2.0) + Cauchy(0.7)


def both(A, B):
    return 2 * wiener(A, B) + cauchy(A, B)


def probit_optimum(lam):
    """The values at Z and Laplace's approximation, by SciPy in whitened coordinates."""
    root = np.linalg.cholesky(both(X, X))
    ratio = lambda f: stats.norm.pdf(f) / special.ndtr(SIGNS * f)  # noqa: E731
    found = optimize.minimize(
        lambda u: lam / 2 * u @ u - special.log_ndtr(SIGNS * (root @ u)).sum(),
        np.zeros(41),
        jac=lambda u: lam * u - root.T @ (SIGNS * ratio(root @ u)),
        tol=1e-10,
    )
    f = root @ found.x
    curvature = ratio(f) * (ratio(f) + SIGNS * f)
    log_determinant = np.linalg.slogdet(np.eye(41) + curvature[:, None] * both(X, X) / lam)[1]
    return both(Z, X) @ np.linalg.solve(root.T, found.x), -found.fun - log_determinant / 2


@pytest.mark.parametrize(
    "solver", [jk.Cholesky(), jk.CG(rank=8), jk.Nystrom(X)], ids=["Cholesky", "CG", "Nystrom"]
)
@pytest.mark.slow
def test_with_every_solver_and_through_a_file(solver, tmp_path):
    models = jk.fit(BOTH, X, y, 0.1, solver=solver), jk.fit(BOTH, X, SIGNS, 0.5, loss=Probit(), solver=solver)
    jk.save(path := tmp_path / "models", models)
    with pytest.raises(ValueError, match=r"functions=\[Wiener, Cauchy, Probit\]"):
        jk.load(path)
    mean, covariance, _ = gaussian_process(X, y, Z, 0.1, k=both)
    for regression, classifier in (models, jk.load(path, [Wiener, Cauchy, Probit])):
        assert_close(regression(Z), mean, 1e-6)
        assert_close(regression.variance(Z), np.diag(covariance), 1e-6)
        assert_close(classifier(Z), probit_optimum(0.5)[0], 1e-6)


def test_derivatives_in_both_modes():
    check_derivatives(lambda k, lam: jnp.sin(jk.fit(k, X, y, lam)(Z)).sum(), (BOTH, 0.1))


def test_a_batch_of_laplace_likelihoods():
    lams = np.array([0.5, 2.0])
    found = jax.jit(jax.vmap(lambda lam: jk.log_marginal_likelihood(BOTH, X, SIGNS, lam, loss=Probit())))(
        lams
    )
    assert_close(found, [probit_optimum(lam)[1] for lam in lams], 1e-7)


def test_tune_reaches_scipys_optimum():
    def objective(logs):
        variance, lam = np.exp(logs)
        return -gaussian_process(X, y, Z, lam, intercept=True, k=lambda A, B: variance * wiener(A, B))[2]

    y = np.linalg.cholesky(3 * wiener(X, X) + 0.1 * np.eye(41)) @ np.random.default_rng(0).normal(size=41)
    model, trace = jk.tune(Wiener(), X, y)
    assert trace.converged
    assert_close([model.kernel.variance, model.lam], np.exp(optimize.minimize(objective, [0, 0]).x), 1e-2)


def test_fields_of_each_kind():
    k = Power(Wiener(2.0), 3, origin=-1)
    assert_close(jk.gram(k, X, Z), (2 * wiener(X + 1, Z + 1)) ** 3)
    assert_close(jax.tree.leaves(jk.unconstrain(k)), [np.log(2), -1])
    assert_close(jax.tree.leaves(jk.constrain(jk.unconstrain(k))), [2, -1])
    assert_close(Cauchy(lengthscale=2.0).gamma, 1 / 8)
    estimator = clone(KernelRegressor(k)).set_params(kernel__inner__variance=5.0)
    assert estimator.kernel.inner.variance == 5


def test_a_profile_may_take_a_root(dtype):
    class Exponential(jk.Stationary):
        def profile(self, s):
            return jnp.exp(-jnp.sqrt(2 * s))

    def outputs(k):
        return jk.gram(k, X), jax.grad(lambda X: jk.gram(k, X).sum())(X)

    for found, expected in zip(outputs(Exponential(0.7)), outputs(jk.Matern(0.7, 0.5)), strict=True):
        assert_close(found, expected, 1e-5)


def test_a_method_sees_what_changed_since_the_last_call():
    class Scaled(jk.Stationary):
        def profile(self, s):
            return 1 / (1 + scale * s)

    for scale in (0.35, 0.7):
        assert_close(jk.gram(Scaled(0.7 / scale), X), cauchy(X, X))


def test_a_new_formula_replaces_a_built_in_kernels_fast_forms():
    class Doubled(jk.RBF):
        def evaluate(self, x, z):
            return 2 * super().evaluate(x, z)

    assert_close(jk.gram(Doubled(0.7), X, Z), 2 * jk.gram(jk.RBF(0.7), X, Z))


def test_mistakes_are_named():
    class Empty(jk.Kernel):
        pass

    class Unsummed(jk.Kernel):
        def evaluate(self, x, z):
            return x * z

    with pytest.raises(NotImplementedError, match="Empty must define evaluate"):
        jk.fit(Empty(), X, y)
    with pytest.raises(ValueError, match="one number for two points"):
        jk.fit(Unsummed(), X, y)
    with pytest.raises(ValueError, match="variance"):
        Wiener(-1.0)
    with pytest.raises(TypeError, match=r"Wiener\(variance\)"):
        Wiener(scale=1.0)
    with pytest.raises(TypeError, match="Subclass jk.Loss"):
        type("Other", (jk.Hinge,), {"evaluate": lambda self, y, f: f})


def test_positive_takes_a_boolean_for_each_parameter():
    def shifted(p, x, z):
        return p["scale"] * (x - p["origin"]) @ (z - p["origin"])

    params = {"origin": -1.0, "scale": 2.0}
    raw = jk.unconstrain(jk.kernel(shifted, params, positive={"origin": False, "scale": True}))
    assert_close(jax.tree.leaves(raw), [-1, np.log(2)])
    assert_close(jk.gram(jk.constrain(raw), X), 2 * (X + 1) @ (X + 1).T)
    with pytest.raises(ValueError, match="shaped as params"):
        jk.kernel(shifted, params, positive={"scale": True})
    with pytest.raises(ValueError, match="origin"):
        jk.kernel(shifted, params, positive={"origin": True, "scale": False})


@pytest.mark.parametrize("parent", [jk.Tasks, jk.Precomputed])
def test_a_subclass_of_a_table_sees_its_row_numbers(parent):
    class Shifted(parent):
        def evaluate(self, x, z):
            return super().evaluate(x, z) + x[0] * z[0]

    table, numbers = np.array([[1.5, -2.0], [-2.0, 4.5]]), np.array([0, 1, 1])
    k = Shifted(2, factor=[[1.0], [-2.0]]) if parent is jk.Tasks else Shifted(table)
    assert_close(jk.gram(k, numbers), table[np.ix_(numbers, numbers)] + np.outer(numbers, numbers))


def test_a_class_is_the_users_whatever_its_module_is_called():
    scale = [1.0]

    class Scaled(jk.RBF):
        def evaluate(self, x, z):
            return scale[0] * jnp.sum(x * z)

    Scaled.__module__ = Scaled.evaluate.__module__ = "jaxkern.contrib"
    assert_close(jk.gram(Scaled(), [1.0, 2.0]), [[1.0, 2.0], [2.0, 4.0]])
    scale[0] = 3.0
    assert_close(jk.gram(Scaled(), [1.0, 2.0]), [[3.0, 6.0], [6.0, 12.0]])
