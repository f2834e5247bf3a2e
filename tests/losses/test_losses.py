import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import tiled
from reference import assert_close, check_derivatives, data, rbf, uneven_weights
from scipy import optimize, special
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVC, SVR

import jaxkern as jk

X, y, Z = data(41, 2)
WEIGHTS, NOISY = uneven_weights(), y + 0.4 * np.random.default_rng(1).normal(size=41)
SIGNS, CLASSES, COUNTS = np.sign(NOISY), np.digitize(NOISY, [-0.3, 0.3]), np.round(np.exp(1 + NOISY))

# For each name: the loss, its targets, and its formula.
SMOOTH = {
    "squared": (jk.Squared(), NOISY, lambda y, f: (y - f) ** 2 / 2),
    "logistic": (jk.Logistic(), SIGNS, lambda y, f: np.logaddexp(0, -y * f)),
    "softmax": (jk.Softmax(3), CLASSES, lambda y, f: special.logsumexp(f, 1) - f[np.arange(len(y)), y]),
    "squared hinge": (jk.SquaredHinge(), SIGNS, lambda y, f: np.maximum(0, 1 - y * f) ** 2),
    "huber": (jk.Huber(0.2), NOISY, lambda y, f: special.huber(0.2, y - f)),
    "poisson": (jk.Poisson(), COUNTS, lambda y, f: np.exp(f) - y * f + special.gammaln(y + 1)),
    "own": (jk.loss(lambda y, f: jnp.sqrt(1 + (y - f) ** 2)), NOISY, lambda y, f: np.hypot(1, y - f)),
}
# Here the formula is the lines whose greatest is the loss.
KINKED = {
    "hinge": (jk.Hinge(), SIGNS, lambda y, f: [0 * f, 1 - y * f]),
    "insensitive": (jk.EpsilonInsensitive(0.2), NOISY, lambda y, f: [0 * f, y - f - 0.2, f - y - 0.2]),
    "quantile": (jk.Quantile(0.8), NOISY, lambda y, f: [0.8 * (y - f), 0.2 * (f - y)]),
}
LOSSES = SMOOTH | KINKED
CUBIC = jk.Polynomial(3, 1.0, 0.5)


def cubic_features(X):
    """Monomials with the weights that make their inner product (x·z/2 + 1)³."""
    monomials = PolynomialFeatures(3).fit(X)
    powers = np.column_stack([monomials.powers_, 3 - monomials.powers_.sum(1)])
    return monomials.transform(X * 0.5**0.5) * np.sqrt(6 / special.factorial(powers).prod(1))


@functools.cache
def best_weights(name, lam, centers=None):
    """Minimises over explicit feature weights and an intercept, and gives the values at Z.

    With `centers`, the weights stay in the span of so many of the first rows' features.
    """
    _, y, formula = LOSSES[name]
    basis = np.linalg.qr(cubic_features(X[:centers]).T)[0]
    features, size = np.column_stack([cubic_features(X) @ basis, np.ones(41)]), basis.shape[1] + 1
    shape = (size, 3) if name == "softmax" else (size,)
    if name in SMOOTH:

        def objective(theta):
            theta = theta.reshape(shape)
            return WEIGHTS @ formula(y, features @ theta) + lam / 2 * np.sum(theta[:-1] ** 2)

        theta = optimize.minimize(objective, np.zeros(shape).ravel(), jac="3-point", tol=1e-10).x.reshape(
            shape
        )
    else:
        slack = lambda v: np.ravel(v[size:] - np.array(formula(y, features @ v[:size])))  # noqa: E731
        theta = optimize.minimize(
            lambda v: WEIGHTS @ v[size:] + lam / 2 * np.sum(v[: size - 1] ** 2),
            np.zeros(size + 41),
            constraints={"type": "ineq", "fun": slack},
            tol=1e-13,
            options={"maxiter": 900},
        ).x[:size]
    values = cubic_features(Z) @ basis @ theta[:-1] + theta[-1]
    return values - values.mean(1, keepdims=True) if name == "softmax" else values


@pytest.mark.parametrize("name", LOSSES)
def test_the_representer_theorem(name, dtype):
    loss, y, _ = LOSSES[name]
    hidden = np.where(WEIGHTS > 0, y, np.nan)
    model = jk.fit(CUBIC, X, hidden, 0.5, WEIGHTS, True, loss)
    assert_close(model(Z), best_weights(name, 0.5), {"float32": 1e-3, "float64": 1e-5}[dtype])
    assert not model.alpha[WEIGHTS == 0].any()


@tiled
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    ("solver", "centers"), [(jk.CG(rank=4), None), (jk.Nystrom(X[:6]), 6)], ids=["CG", "Nystrom"]
)
@pytest.mark.slow
def test_every_solver_serves_every_loss(name, solver, centers, route):
    loss, y, _ = LOSSES[name]
    assert_close(
        jk.fit(CUBIC, X, y, 0.5, WEIGHTS, True, loss, solver)(Z), best_weights(name, 0.5, centers), 1e-5
    )


@tiled
@pytest.mark.parametrize(
    ("name", "solver"),
    [("logistic", jk.Cholesky()), ("poisson", jk.Nystrom(14)), ("softmax", jk.Nystrom(14))],
)
@pytest.mark.slow
def test_a_tiled_factor_and_dependent_centres(name, solver, route):
    loss, y, _ = LOSSES[name]
    assert_close(jk.fit(CUBIC, X, y, 0.5, WEIGHTS, True, loss, solver)(Z), best_weights(name, 0.5), 1e-5)


def test_kinks_on_a_few_centres_in_float32(float32):
    model = jk.fit(CUBIC, X, NOISY, 0.5, WEIGHTS, True, jk.Quantile(0.8), jk.Nystrom(X[:6]))
    assert_close(model(Z), best_weights("quantile", 0.5, 6), 3e-3)


def test_agrees_with_scikit_learn():
    X, y, Z = data(600)
    options = dict(C=10.0, gamma=0.3, tol=1e-9)
    for loss, targets, peer, method in (
        (jk.Hinge(), y > 0, SVC(**options), "decision_function"),
        (jk.EpsilonInsensitive(0.1), y, SVR(epsilon=0.1, **options), "predict"),
    ):
        model = jk.fit(jk.RBF(0.3), X, targets, 0.1, intercept=True, loss=loss)
        np.testing.assert_allclose(model(Z), getattr(peer.fit(X, targets), method)(Z), atol=1e-4)
        assert np.flatnonzero(model.alpha).tolist() == sorted(peer.support_)
        assert abs(model.info.gap) < 1e-7
        assert len(model.compact().centers) == len(peer.support_)
        assert_close(model.compact()(Z), model(Z))
    peer = LogisticRegression(C=10, tol=1e-12, solver="newton-cholesky").fit(X, y > 0)
    model = jk.fit(jk.Linear(), X, y > 0, 0.1, intercept=True, loss=jk.Logistic())
    np.testing.assert_allclose(model(Z), peer.decision_function(Z), atol=1e-5)
    assert_close(model.predict_proba(Z), peer.predict_proba(Z), 1e-6)


@pytest.mark.slow
def test_one_against_the_rest_and_no_free_rows():
    model = jk.fit(jk.RBF(0.3), X, CLASSES, 30.0, intercept=True, loss=jk.Hinge())
    peers = [SVC(C=1 / 30, gamma=0.3, tol=1e-9).fit(X, label == CLASSES) for label in range(3)]
    expected = np.column_stack([peer.decision_function(Z) for peer in peers])
    assert_close(model(Z), expected, 1e-5)
    assert model.predict(Z).tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize(
    ("name", "intercept", "solver", "order"),
    [
        ("logistic", False, None, 2),
        ("softmax", True, None, 2),
        ("huber", True, jk.CG(), 1),
        ("poisson", True, jk.Nystrom(X[:9] + 0.1), 1),
        ("hinge", True, None, 1),
        ("insensitive", True, None, 1),
        ("quantile", False, None, 1),
        ("insensitive", True, jk.Nystrom(X[:9] + 0.1), 1),
    ],
)
@pytest.mark.slow
def test_derivatives(name, intercept, solver, order):
    loss, y, _ = LOSSES[name]

    def outputs(k, X, lam, weights, loss, real=None):
        return jnp.sin(
            jk.fit(k, X, y if real is None else real, lam, weights, intercept, loss, solver)(Z)
        ).sum()

    real = y if y is NOISY else None
    check_derivatives(outputs, (jk.RBF(0.7), X, 0.2, WEIGHTS, loss, real), order, tolerance=1e-5, step=1e-6)


@tiled
@pytest.mark.slow
def test_kinked_derivatives_with_only_the_free_rows_factored(route):
    test_derivatives("insensitive", True, None, 1)


@pytest.mark.parametrize("loss", [jk.Logistic(), jk.Hinge()])
@pytest.mark.slow
def test_under_vmap_with_a_bad_member(loss):
    labels = np.stack([SIGNS, SIGNS > 0, CLASSES]).astype(int)
    models = jax.jit(jax.vmap(lambda y: jk.fit(jk.RBF(), X, y, 0.1, intercept=True, loss=loss)))(labels)
    assert models.info.ok.tolist() == [True, True, False]
    signs, bits, _ = jax.vmap(lambda model: model.predict(Z))(models)
    assert set(signs.tolist()) == {-1, 1}
    assert (signs == 2 * bits - 1).all()
    with pytest.raises(ValueError, match="y has 2 in row"):
        models.check()


@pytest.mark.parametrize("loss", [jk.Logistic(), jk.Softmax(2)])
@pytest.mark.hard
def test_the_likeliest_class_is_the_predicted_class(loss, dtype):
    model, grid = jk.fit(jk.RBF(), [-2.0, 2.0], [False, True], loss=loss), np.linspace(-9, 9, 50)
    assert model.predict([-2, 2]).tolist() == [False, True]
    assert model.predict_proba(grid).argmax(1).tolist() == model.predict(grid).tolist()


@pytest.mark.hard
def test_separable_data_and_tiny_lam(dtype):
    for seed in range(10):
        rows = data(41, 2, seed=seed)[0]
        labels = rows[:, 0] > 0
        model = jk.fit(jk.Linear(), rows, labels, 1e-4, intercept=True, loss=jk.Logistic())
        peer = LogisticRegression(C=1e4, tol=1e-13, solver="newton-cholesky").fit(rows, labels)
        assert_close(model(Z), peer.decision_function(Z), 1e-3)


@pytest.mark.hard
def test_a_start_that_is_already_the_optimum(float32):
    for count in range(1, 30):
        model = jk.fit(jk.RBF(), [0.0, 1.0], [count, count], intercept=True, loss=jk.Poisson())
        assert_close(model.predict([0.5]), [count], 1e-5)


def test_huber_with_no_row_in_its_quadratic_part_at_first(dtype):
    y = 1000 * NOISY + 5e4
    model = jk.fit(jk.RBF(variance=1e4), X, y, 1.0, intercept=True, loss=jk.Huber(1.0))
    alpha = np.asarray(model.alpha, float)
    assert_close(alpha, np.clip(y - 1e4 * rbf(X, X, 1.0) @ alpha - float(model.intercept), -1, 1), 0.05)
    assert abs(alpha.sum()) < 1e-3


@pytest.mark.slow
def test_one_class():
    ones = np.ones(41)
    assert (jk.fit(jk.RBF(), X, ones, loss=jk.Logistic()).predict(X) == 1).all()
    assert (jk.fit(jk.RBF(), X, 0 * ones, intercept=True, loss=jk.Hinge()).predict(Z) == 0).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(y=np.ones(41), loss=jk.Logistic(), intercept=True), "A class has no rows"),
        (dict(y=CLASSES, loss=jk.Logistic()), "y has 2 in row.*Softmax"),
        (dict(y=CLASSES + 1, loss=jk.Softmax(3)), "y has 3 in row.*0 to 2"),
        (dict(y=CLASSES - 1, loss=jk.Hinge()), "y has 0 in row"),
        (dict(y=np.eye(3)[CLASSES], loss=jk.Softmax(3)), "one class label a row"),
        (dict(y=SIGNS, loss=jk.Poisson()), "negative"),
        (dict(y=y, loss=jk.Huber(), lam=0), "above zero"),
        (dict(y=y, loss=jk.loss(lambda y, f: jnp.abs(y - f)), lam=0.01), "continuous derivative"),
        (dict(y=30 * y, loss=jk.loss(lambda y, f: jnp.log1p((y - f) ** 2))), "convex"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        jk.fit(jk.RBF(), X, **arguments)


@pytest.mark.slow
def test_a_quantile_covers_its_share_of_new_points(float32):
    x, noise = np.random.default_rng(0).uniform(0, 6, 6000), np.random.default_rng(1).normal(size=6000)
    y = np.sin(x) + (0.1 + x / 10) * noise
    model = jk.fit(jk.RBF(), x[:3000], y[:3000], 1.0, intercept=True, loss=jk.Quantile(0.9))
    assert 0.88 < np.mean(y[3000:] < model(x[3000:])) < 0.92


@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson"])
@pytest.mark.slow
def test_laplace_likelihood(name):
    loss, y, formula = LOSSES[name]
    model, K = jk.fit(jk.RBF(0.7), X, y, 0.2, WEIGHTS, True, loss), rbf(X, X, 0.7)
    f, alpha = np.asarray(model(X)), np.asarray(model.alpha)
    if name == "softmax":
        blocks = [
            w * (np.diag(p) - np.outer(p, p)) for w, p in zip(WEIGHTS, special.softmax(f, 1), strict=True)
        ]
        product = np.einsum("iab,ij->iajb", blocks, K).reshape(123, 123)
    else:
        product = (WEIGHTS * (np.exp(f) if name == "poisson" else special.expit(f) * special.expit(-f)))[
            :, None
        ] * K
    log_determinant = np.linalg.slogdet(np.eye(len(product)) + product / 0.2)[1]

    def evidence(k, lam):
        return jk.log_marginal_likelihood(k, X, y, lam, WEIGHTS, True, loss=loss)

    assert_close(
        evidence(jk.RBF(0.7), 0.2),
        -WEIGHTS @ formula(y, f) - 0.1 * np.sum(alpha * (K @ alpha)) - log_determinant / 2,
        1e-7,
    )
    if name != "poisson":
        check_derivatives(evidence, (jk.RBF(0.7), 0.2), order=1, tolerance=1e-5)


@pytest.mark.parametrize(
    ("solver", "tolerance"), [(jk.Nystrom(14), 1e-5), (jk.CG(rank=40), 1e-2)], ids=["Nystrom", "CG"]
)
@pytest.mark.slow
def test_a_softmaxs_likelihood_by_the_other_solvers(solver, tolerance):
    """These centres and this rank span the cubic's features, so the bound is tight and the estimate close."""

    @jax.jit
    def evidence(solver):
        def value(k, lam):
            return jk.log_marginal_likelihood(k, X, CLASSES, lam, WEIGHTS, True, solver, loss=jk.Softmax(3))

        return jnp.hstack(jax.tree.leaves(jax.value_and_grad(value, (0, 1))(CUBIC, 0.5)))

    assert_close(evidence(solver), evidence(jk.Cholesky()), tolerance)
