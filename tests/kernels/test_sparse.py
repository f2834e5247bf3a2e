"""SciPy's sparse matrices give what the same dense arrays do, and wide ones are never made dense."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from conftest import every_route
from jax.experimental.sparse import BCOO
from reference import assert_close, temporary_bytes
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import manhattan_distances, rbf_kernel

import jaxkern as jk
from jaxkern.sklearn import KernelClassifier, KernelRegressor


def words(n, features=1100, seed=0, longest=70):
    """With common and rare columns, an empty row and a long one."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(n), [0, longest, *rng.integers(3, 14, n - 2)])
    columns = (features ** rng.uniform(size=len(rows))).astype(int)
    return sp.csr_matrix((rng.uniform(-0.2, 0.5, len(rows)), (rows, columns)), (n, features))


X, Z = words(45), words(11, seed=1, longest=20)
y = np.sin(3 * X[:, :9].sum(axis=1).A1)
D, E = X.toarray(), Z.toarray()


class Cauchy(jk.Stationary):
    def profile(self, s):
        return 1 / (1 + s)


KERNELS = [
    jk.Linear(2.0),
    0.5 * jk.RBF(0.7) + jk.Polynomial(2, 0.5, 0.3) * Cauchy(),
    jk.Matern(0.4, nu=0.5) * jk.Laplacian(0.2),
    jk.RBF(np.linspace(0.1, 1, 1100)),
    lambda a, b: jnp.exp(a @ b),
]


@every_route
@pytest.mark.parametrize("k", KERNELS[:3], ids=["linear", "mixed", "kinked"])
@pytest.mark.slow
def test_gram_and_product(k, route):
    K = jk.gram(k, D, E)
    assert_close(jk.gram(k, X, Z), K)
    assert_close(jk.matvec(k, Z, X, y), K.T @ y)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_many_rows_that_share_columns(platform):
    """Rows are looked up a group at a time, and no group may see what the one before stored."""
    many = words(150, seed=2, longest=400)
    dense = many.toarray()
    with jk.target_platform(platform):
        assert_close(jk.gram(jk.Linear(), X, many), D @ dense.T)
        assert_close(jk.gram(jk.Laplacian(0.2), X, many), np.exp(-0.2 * manhattan_distances(D, dense)))
        model = jk.fit(jk.Linear(), many, np.sin(np.arange(150.0)))
        assert_close(jax.grad(lambda z: model(z).sum())(E[:1])[0], dense.T @ model.alpha)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_linear_product_of_many_rows_goes_through_the_features(platform):
    A, B = words(600, seed=3), words(700, seed=4)
    V = np.random.default_rng(0).normal(size=(700, 2))
    with jk.target_platform(platform):
        values, pull_back = jax.vjp(lambda V: jk.matvec(jk.Linear(2.0), A, B, V), V)
        assert_close(values, 2 * (A @ (B.T @ V)))
        assert_close(pull_back(values)[0], 2 * (B @ (A.T @ np.asarray(values))))


@pytest.mark.parametrize("offset", [0.0, 1e6], ids=["by products", "by differences"])
def test_an_accelerator_chooses_an_accurate_route_for_all_tiles(offset):
    near, v = words(300, seed=3), np.sin(np.arange(300.0))
    rows = sp.hstack([near, np.full((300, 1), offset)]).tocsr()
    K = rbf_kernel(near, gamma=0.05)
    with jk.target_platform("gpu"):
        assert_close(jk.gram(jk.RBF(0.05), rows), K)
        assert_close(jk.fit(jk.RBF(0.05), rows, v).alpha, np.linalg.solve(K + np.eye(300), v))
        slope = jax.grad(lambda gamma: jk.matvec(jk.RBF(gamma), rows, rows, v) @ v)(0.05)
    assert_close(slope, v @ (K * np.log(K) / 0.05) @ v)


@pytest.mark.parametrize("k", [KERNELS[1], *KERNELS[3:]], ids=["mixed", "by feature", "function"])
@pytest.mark.slow
def test_a_model_takes_queries_in_either_form(k):
    model, dense = jk.fit(k, X, y, 0.1, intercept=True), jk.fit(k, D, y, 0.1, intercept=True)
    for values in (model(Z), model(E), dense(Z), model(Z.tocoo())):
        assert_close(values, dense(E))
    assert_close(model.variance(Z), dense.variance(E))
    assert_close(model(model.centers), dense(D))


@pytest.mark.parametrize("form", [sp.csc_array, sp.coo_matrix, sp.lil_array, sp.dok_matrix])
def test_every_format_and_type(form, dtype):
    counts = (X * 10).astype(np.int8)
    assert_close(jk.gram(jk.RBF(0.01), form(counts)), rbf_kernel(counts.toarray() * 1.0, gamma=0.01), 1e-5)


def test_jaxs_own_sparse_matrix():
    assert_close(jk.gram(jk.RBF(), BCOO.fromdense(E), X), rbf_kernel(E, D, 1.0))


def test_repeated_entries_add_and_the_users_matrix_is_untouched():
    matrix = sp.csr_array((np.array([1.0, 2.0, 4.0]), np.array([7, 3, 7]), np.array([0, 3])), (1, 2000))
    assert jk.gram(jk.Linear(), matrix).item() == 29
    assert matrix.indices.tolist() == [7, 3, 7]


@pytest.mark.hard
def test_a_column_far_from_zero_does_not_cancel(dtype):
    def beside(offset):
        return sp.hstack([offset + np.arange(45.0)[:, None] % 3, X]).tocsr()

    for offset in (1e6, 1.7e9):
        assert_close(jk.gram(jk.RBF(0.5), beside(offset)), rbf_kernel(beside(0), gamma=0.5), 1e-5)


def fitted(X, Z, **options):
    return jk.fit(jk.RBF(0.7), X, y > 0.3, 0.1, np.arange(45) % 5, True, **options)(Z)


CALLS = {
    "CG": lambda X, Z: fitted(X, Z, solver=jk.CG(rank=8)),
    "Nystrom": lambda X, Z: fitted(X, Z, solver=jk.Nystrom(Z)),
    "hinge": lambda X, Z: fitted(X, Z, loss=jk.Hinge()),
    "softmax": lambda X, Z: jk.log_marginal_likelihood(
        jk.Linear(), X, np.arange(45) % 3, loss=jk.Softmax(3), solver=jk.CG()
    ),
    "tune": lambda X, Z: jk.tune(jk.RBF() + jk.Linear(), X, y)[0](Z),
    "gradient": lambda X, Z: jax.grad(lambda g: jk.log_marginal_likelihood(jk.RBF(g), X, y, 0.1))(0.7),
    "slopes": lambda X, Z: jax.grad(lambda z: jk.fit(jk.RBF(300.0) + jk.RBF(), X, y)(z).sum())(E[:2]),
    "path": lambda X, Z: jk.lambda_path(jk.Linear(), X, y, [0.1, 1.0])(Z),
    "update": lambda X, Z: jk.fit(jk.RBF(), X[2:], y[2:]).update(X[:2], y[:2]).leave_one_out().mean,
    "reserve": lambda X, Z: jk.fit(jk.RBF(), X[2:], y[2:]).reserve(50).update(D[:2], y[:2])(Z),
    "batches": lambda X, Z: jk.fit_batches(
        jk.RBF(), [(X[20:], y[20:]), (D[:9], y[:9]), (X[9:20], y[9:20])], solver=jk.Nystrom(10)
    )(Z),
    "weights": lambda X, Z: jk.Expansion(jk.Linear(2.0), X, y).primal_weights(),
    "PCA": lambda X, Z: jk.kernel_pca(jk.Linear(), X, 2)(Z),
    "diagnose": lambda X, Z: jk.diagnose(jk.RBF(), X).suggested_gamma,
    "parzen": lambda X, Z: jk.parzen(X[:, 1:3], 0.3).log_prob(Z[:, 1:3]),
    "features": lambda X, Z: jk.fourier_features(jk.RBF(), X, 8),
    "pair": lambda X, Z: jk.RBF()(X[1], Z[2]),
    "solve": lambda X, Z: jk.solve(X @ X.T, y),
    "regressor": lambda X, Z: KernelRegressor().fit(X, y).predict(Z),
    "polynomial": lambda X, Z: KernelRegressor("polynomial").fit(X, y).predict(Z),
    "classifier": lambda X, Z: KernelClassifier("linear").fit(X, y > 0.3).decision_function(Z),
}
SLOW = ("Nystrom", "hinge", "softmax", "tune", "CG", "batches", "reserve", "slopes", "classifier")


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[pytest.mark.slow] * (one in SLOW)) for one in CALLS]
)
def test_every_entry_point(name):
    assert_close(CALLS[name](X, Z), CALLS[name](D, E), 1e-3 if name == "tune" else 1e-6)


def test_a_sparse_model_is_saved(tmp_path):
    model = jk.fit(jk.RBF(), X, y)
    jk.save(tmp_path / "model.npz", model)
    loaded = jk.load(tmp_path / "model.npz")
    assert_close(loaded.variance(Z), model.variance(Z))
    assert (loaded.centers.tocsr() != X).nnz == 0


@pytest.mark.slow
def test_rows_too_wide_to_be_dense():
    wide = words(3000, 2**24)
    targets = np.arange(60.0)
    expected = KernelRidge(kernel="rbf", gamma=0.5).fit(wide[:60], targets).predict(wide[60:70])
    assert_close(jk.fit(jk.RBF(0.5), wide[:60], targets)(wide[60:70]), expected)
    assert_close(jk.gram(jk.Laplacian(), wide[:9]), np.exp(-manhattan_distances(wide[:9])))
    for call in (jk.parzen, lambda X: jk.gram(jk.Periodic(), X), lambda X: jk.gram(lambda a, b: a @ b, X)):
        with pytest.raises(ValueError, match="402,653,184,000 bytes"):
            call(wide)


def test_a_gradient_in_the_queries_holds_no_value_for_each_pair_and_feature():
    model, queries = jk.fit(jk.RBF(0.5), words(500, 20_000), np.ones(500)), np.zeros((4, 20_000))
    slopes = jax.grad(lambda Z, model: model(Z).sum())
    assert temporary_bytes(slopes, queries, model) < 500 * queries.nbytes / 2


def test_bad_sparse_input_is_named():
    broken = X.tolil()
    broken[4, 900] = np.nan
    with pytest.raises(ValueError, match="X has nan in row 4, column 900"):
        jk.fit(jk.RBF(), broken, y)
    assert_close(
        jk.fit(jk.RBF(), broken, y, weights=np.arange(45) != 4)(Z),
        jk.fit(jk.RBF(), D, y, weights=np.arange(45) != 4)(E),
    )
    with pytest.raises(ValueError, match=r"\(11, 1099\).*\(45, 1100\)"):
        jk.fit(jk.RBF(), X, y)(Z[:, 1:])
    with pytest.raises(ValueError, match="complex"):
        jk.gram(jk.RBF(), X * 1j)


def test_one_weight_stands_for_all():
    assert_close(jk.fit(jk.RBF(), D, y, weights=2.0)(E), jk.fit(jk.RBF(), D, y, lam=0.5)(E))
    assert_close(
        jax.jit(lambda w: jk.fit(jk.RBF(), D, y, weights=w)(E))(2.0), jk.fit(jk.RBF(), D, y, lam=0.5)(E)
    )
    assert_close(KernelRegressor().fit(D, y, 2.0).predict(E), KernelRegressor(lam=0.5).fit(D, y).predict(E))
