"""`jk.at`, against Gaussian processes written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from conftest import every_route
from reference import assert_close
from scipy.special import erf
from workloads.equations import poisson

import jaxkern as jk

rng = np.random.default_rng(0)
GAMMA, LAM = np.array([0.4, 0.9]), 0.01
K = jk.RBF(GAMMA, 1.5)
X0, X1, X2, Z = (rng.uniform(0, 3, (n, 2)) for n in (7, 12, 5, 4))
Y0, Y1, Y2 = (
    5 + np.sin(X0.sum(axis=1)),
    np.cos(X1.sum(axis=1, keepdims=True)) * np.ones(2),
    rng.normal(size=5),
)


def slope(f, x):
    return jax.grad(f)(x)


def helmholtz(f, x):
    return jnp.trace(jax.hessian(f)(x)) + x[0] * f(x)


def stencil(X, operator):
    """Points and coefficients of central differences, so that the reference needs only the kernel's values."""
    if operator is None:
        return X, np.eye(len(X))
    h, steps = 2e-2, np.arange(-3, 4)
    first, second = (
        np.array([-1, 9, -45, 0, 45, -9, 1]) / (60 * h),
        np.array([2, -27, 270, -490, 270, -27, 2]) / (180 * h**2),
    )
    points = (X[:, None, None] + h * steps[:, None] * np.eye(2)[:, None]).reshape(-1, 2)
    if operator is slope:
        return points, np.kron(np.eye(2 * len(X)), first)
    return points, np.kron(np.eye(len(X)), np.tile(second, 2)) + np.kron(np.diag(X[:, 0]), np.arange(14) == 3)


def between(first, second):
    def block(a, b):
        (P, A), (Q, B) = stencil(*a), stencil(*b)
        return A @ (1.5 * np.exp(-((P[:, None] - Q) ** 2) @ GAMMA)) @ B.T

    return np.block([[block(a, b) for b in second] for a in first])


def observed(groups, fn):
    return np.concatenate([A @ fn(P) for P, A in (stencil(*group) for group in groups)])


def process(groups, y, queries, weights=1.0, intercept=False, mean=lambda P: 0 * P[:, 0]):
    """The mean and covariance at the queries, and the log likelihood."""
    ones = lambda P: np.ones(len(P))  # noqa: E731
    A, cross = between(groups, groups) + LAM * np.eye(len(y)) / weights, between(queries, groups)
    inverse, h, r = np.linalg.inv(A), observed(groups, ones), y - observed(groups, mean)
    b, left = (
        intercept * (h @ inverse @ r) / (h @ inverse @ h + 1e-30),
        observed(queries, ones) - cross @ inverse @ h,
    )
    covariance = between(queries, queries) - cross @ inverse @ cross.T
    covariance += np.outer(left, left) / (h @ inverse @ h) if intercept else 0
    likelihood = -((r - b * h) @ inverse @ (r - b * h) + np.linalg.slogdet(2 * np.pi * A)[1]) / 2
    return cross @ inverse @ r + b * left + observed(queries, mean), covariance, likelihood


def ats(groups):
    return [jk.at(*group) for group in groups]


def flat(parts):
    return np.concatenate([np.ravel(part) for part in parts])


JETS, ALL = [(X0, None), (X1, slope)], [(X0, None), (X1, slope), (X2, helmholtz)]
QUERIES = [(Z, None), (Z, slope), (Z, helmholtz)]


@every_route
def test_gram_and_product_of_slopes(route):
    expected = between(JETS, JETS)
    assert_close(jk.gram(K, ats(JETS)), expected, 1e-7)
    many = [(np.tile(X1, (2, 1)), slope)]
    v = rng.normal(size=48)
    assert_close(jk.matvec(K, ats(JETS), ats(many), v), between(JETS, many) @ v, 1e-7)


@pytest.mark.parametrize(
    "solver",
    [None, *(pytest.param(one, marks=pytest.mark.slow) for one in (jk.CG(rank=8), jk.Nystrom(36)))],
    ids=repr,
)
@pytest.mark.slow
def test_three_kinds_with_weights_an_intercept_and_a_mean(solver):
    weights = [1.0, np.linspace(1, 3, 12), 0.5]
    options = dict(lam=LAM, weights=weights, intercept=True, solver=solver, mean=lambda x: x[0] ** 2 * x[1])
    model = jk.fit(K, ats(ALL), [Y0, Y1, Y2], **options)
    by_row = np.r_[np.ones(7), np.repeat(weights[1], 2), np.full(5, 0.5)]
    mean, covariance, likelihood = process(
        ALL, flat([Y0, Y1, Y2]), QUERIES, by_row, True, lambda P: P[:, 0] ** 2 * P[:, 1]
    )
    values = model(ats(QUERIES))
    assert [part.shape for part in values] == [(4,), (4, 2), (4,)]
    assert_close(flat(values), mean, 1e-4)
    assert_close(model(Z), mean[:4], 1e-4)
    assert_close(model.covariance(ats(QUERIES)), covariance, 1e-4)
    assert_close(model.variance(jk.at(Z, slope)), np.diag(covariance)[4:12].reshape(4, 2), 1e-3)
    if solver is None:
        assert_close(jk.log_marginal_likelihood(K, ats(ALL), [Y0, Y1, Y2], **options), likelihood, 1e-4)


def test_an_ordinary_model_answers_for_its_slopes(dtype):
    model = jk.fit(K, X0, Y0, LAM, intercept=True)
    mean, covariance, _ = process([(X0, None)], Y0, QUERIES[1:], intercept=True)
    assert_close(flat(model(ats(QUERIES[1:]))), mean, 1e-3)
    assert_close(flat(model.variance(ats(QUERIES[1:]))), np.diag(covariance), 1e-3)
    assert model.sample(jax.random.key(0), jk.at(Z, slope), 3).shape == (3, 4, 2)


@pytest.mark.parametrize("solver", [None, jk.CG(), jk.Nystrom(24)], ids=repr)
def test_slopes_alone_leave_the_intercept_at_zero(solver):
    model = jax.jit(lambda X: jk.fit(K, jk.at(X, slope), Y1, LAM, intercept=True, solver=solver))(X1).check()
    mean, covariance, _ = process(JETS[1:], Y1.ravel(), QUERIES[:1])
    assert model.intercept == 0
    assert_close(model(Z), mean, 1e-5)
    assert_close(model.variance(Z), np.diag(covariance), 1e-5)


@pytest.mark.parametrize(
    "operator, is_quick",
    [
        (lambda f, x: jnp.append(f(x), slope(f, x)), True),
        (lambda f, x: x @ jax.jacfwd(f)(x) - 2 * f(x), True),
        (lambda f, x: slope(f, x + 1), False),
        (lambda f, x: f(x[::-1]), False),
    ],
)
def test_values_and_slopes_at_x_take_the_quick_route(operator, is_quick):
    model = jk.fit(K, X0, Y0, LAM)
    expected = jax.vmap(lambda z: operator(lambda u: model(u[None])[0], z))(Z)
    assert_close(model(jk.at(Z, operator)), expected, 1e-8)
    assert (not jk.fit(K, jk.at(Z, operator), expected).centers.applied) == is_quick


@pytest.mark.slow
def test_integrals_over_intervals():
    nodes, shares = np.polynomial.legendre.leggauss(12)

    def integral(f, ends):
        half = (ends[1] - ends[0]) / 2
        return half * jax.vmap(f)(ends.mean() + half * nodes) @ shares

    ends = np.column_stack([np.arange(8), np.arange(8) + 1.5]) / 2
    x = np.linspace(0.5, 3.5, 5)
    expected = np.sqrt(np.pi) / 2 * (erf(ends[:, 1:] - x) - erf(ends[:, :1] - x))
    assert_close(jk.gram(jk.RBF(), jk.at(ends, integral), x), expected)
    totals = np.cos(ends[:, 0]) - np.cos(ends[:, 1]) + 7 * 0.75
    model, _ = jk.tune(jk.RBF(), jk.at(ends, integral), totals)
    assert_close(model(x), 7 + np.sin(x), 1e-4)


@pytest.mark.slow
def test_poissons_equation():
    error, deviation = poisson()
    assert np.abs(error).max() < 1e-4
    assert np.all(np.abs(error) < 3 * deviation + 1e-6) and deviation.max() < 1e-3


@pytest.mark.parametrize(
    "k",
    [
        jk.Matern(0.5, nu=1.5) + jk.Polynomial(2),
        (jk.Matern(nu=2.5) * jk.Periodic(period=4.0)).on(lambda x: jnp.tanh(x) * x[::-1]),
        lambda a, b: 1 / (1 + jnp.sum((a - b) ** 2)),
    ],
    ids=["sum", "map", "function"],
)
def test_slopes_under_other_kernels(k):
    h, steps = 1e-5, np.eye(2)[None]
    up, down = ((X1[:, None] + sign * h * steps).reshape(-1, 2) for sign in (1, -1))
    by_differences = (jk.gram(k, up) - jk.gram(k, up, down) - jk.gram(k, down, up) + jk.gram(k, down)) / (
        4 * h * h
    )
    assert_close(jk.gram(k, jk.at(X1, slope)), by_differences, 1e-4)


def test_a_slope_in_one_column_of_a_dict():
    k = (
        jk.RBF().on(lambda r: r["x"])
        * jk.Matern(nu=0.5).on(lambda r: r["t"])
        * jk.Tasks(2).on(lambda r: r["task"])
    )
    rows = {"x": X1[:, 0], "t": X1[:, 1], "task": np.arange(12) % 2}
    along = lambda name: lambda f, r: jax.grad(lambda u: f(r | {name: u}))(r[name])  # noqa: E731
    moved = lambda h: jk.gram(k, rows | {"x": rows["x"] + h}, rows)  # noqa: E731
    assert_close(jk.gram(k, jk.at(rows, along("x")), rows), (moved(1e-5) - moved(-1e-5)) / 2e-5, 1e-6)
    with pytest.raises(ValueError, match=r"Matern\(nu=0.5\) f has 0"):
        jk.gram(k, jk.at(rows, along("t")))


def test_masks_and_tables():
    broken, targets = np.vstack([X1, [np.nan, 0]]), np.vstack([Y1, [0, np.nan]])
    weights = np.r_[np.ones((12, 2)), np.zeros((1, 2))]
    table = lambda X: pd.DataFrame(X, columns=["a", "b"])  # noqa: E731
    model = jk.fit(K, [table(X0), jk.at(table(broken)[["b", "a"]], slope)], [Y0, targets], LAM, [1, weights])
    assert_close(model(table(Z)[["b", "a"]]), process(JETS, flat([Y0, Y1]), QUERIES[:1])[0], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, jk.CG()], ids=repr)
def test_derivatives_reach_points_and_what_an_operator_reads(solver):
    def value(inputs):
        groups = [
            jk.at(X0 * inputs[0], lambda f, x: inputs[1] * jax.grad(f)(x) + f(x)),
            jk.at(X2 + inputs[0], lambda f, x: f(x + inputs[2]) - 2 * f(x)),
        ]
        model = jk.fit(jk.RBF(inputs[3]), groups, [X0, Y2], 0.1, intercept=True, solver=solver)
        return model(jk.at(Z, slope)).sum() + model.variance(Z).sum()

    at, value = jnp.array([1.0, 0.7, 0.4, 0.5]), jax.jit(value)
    expected = np.array([(value(at + step) - value(at - step)) / 2e-4 for step in 1e-4 * np.eye(4)])
    assert_close(jax.grad(value)(at), expected, 1e-4)
    assert_close(jax.vmap(value)(jnp.stack([at, at]))[1], value(at), 1e-6)


@pytest.mark.slow
def test_update_save_path_and_leave_one_out(tmp_path):
    expected = process(ALL, flat([Y0, Y1, Y2]), QUERIES, intercept=True)[0]
    model = (
        jk.fit(K, X0, Y0, LAM, intercept=True).update(jk.at(X1, slope), Y1).update(jk.at(X2, helmholtz), Y2)
    )
    jk.save(tmp_path / "model.npz", model)
    with pytest.raises(ValueError, match="do not compute what the saved ones did"):
        jk.load(tmp_path / "model.npz", [lambda f, x: 2 * helmholtz(f, x)])
    for one in (model, jk.load(tmp_path / "model.npz", [helmholtz])):
        assert_close(flat(one(ats(QUERIES))), expected, 1e-4)

    jets = jk.fit(K, ats(JETS), [Y0, Y1], LAM, intercept=True)
    jk.save(tmp_path / "jets.npz", jets)
    start = jk.fit(K, [X0, jk.at(X1[:2], slope)], [Y0, Y1[:2]], LAM, intercept=True).reserve(31)
    step = lambda model, row: (model.update(jk.at(row[0][None], slope), row[1][None]), None)  # noqa: E731
    for one in (
        jk.load(tmp_path / "jets.npz"),
        jk.load(tmp_path / "jets.npz", [slope]),
        jax.lax.scan(step, start, (X1[2:], Y1[2:]))[0],
    ):
        assert_close(one.variance(Z), jets.variance(Z), 1e-6)
    assert_close(
        jk.lambda_path(K, ats(JETS), [Y0, Y1], [LAM], intercept=True)(jk.at(Z, slope))[0],
        jets(jk.at(Z, slope)),
        1e-6,
    )
    without_first = jk.fit(K, [X0[1:], jk.at(X1, slope)], [Y0[1:], Y1], LAM, intercept=True)
    assert_close(jets.leave_one_out().mean[0], without_first(X0[:1])[0], 1e-6)


@pytest.mark.slow
def test_tuning_finds_a_noise_for_each_kind(dtype):
    x, t = rng.uniform(0, 600, 40), rng.uniform(0, 600, 40)
    noise = np.random.default_rng(1).normal(size=(2, 40))
    targets = [20 + np.sin(x / 50) + 0.3 * noise[0], np.cos(t / 50) / 50 + 1e-3 * noise[1]]
    model, trace = jk.tune(jk.RBF(), [jk.at(x), jk.at(t, slope)], targets, noise_groups=["value", "slope"])
    deviations = np.sqrt(model.lam / model.weights)[np.array([0, -1])]
    np.testing.assert_allclose(deviations, [0.3, 1e-3], 0.35)
    assert isinstance(model.kernel, jk.RBF) and trace.converged
    assert np.abs(model(t) - 20 - np.sin(t / 50)).max() < 0.15


@pytest.mark.slow
def test_another_loss():
    outlier = Y1 + 100 * (np.arange(24) == 5).reshape(12, 2)
    model = jk.fit(K + 10.0, ats(JETS), [Y0, outlier], LAM, loss=jk.Huber(0.01))
    assert np.abs(model(jk.at(X1, slope)) - Y1).max() < 0.5
    with pytest.raises(ValueError, match="intercept=False"):
        jk.fit(K, ats(JETS), [Y0, Y1], intercept=True, loss=jk.Huber(1.0))


@pytest.mark.parametrize("how", [lambda fit: fit, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "k, operator, message",
    [
        (K, lambda f, x: f(x) ** 2, "not linear"),
        (K, lambda f, x: f(x) + 1e-3, "not linear"),
        (K, lambda f, x: jnp.abs(f(x)), "not linear"),
        (K, lambda f, x: jax.grad(f)(x)[0] * (1 + 1e-3 * f(x)), "not linear"),
        (K, lambda f, x: x[0], "must call f"),
        (jk.Matern(nu=0.5), lambda f, x: slope(f, x)[0], r"takes 1 derivative of f.*Matern\(nu=0.5\)"),
        (K + jk.Laplacian(), lambda f, x: slope(f, x)[0], "Laplacian f has 0"),
        (jk.Matern(), helmholtz, r"helmholtz takes 2 derivatives.*nu=1.5"),
        (lambda a, b: jnp.minimum(a, b).prod(), lambda f, x: slope(f, x)[0], "smoother kernel"),
    ],
)
def test_an_operator_is_refused_by_name(k, operator, message, how):
    with pytest.raises(ValueError, match=message):
        how(lambda X: jk.fit(k, jk.at(X, operator), Y0))(X0)


def test_bad_shapes_and_stale_operators_are_named():
    with pytest.raises(ValueError, match=r"y\[1\] has shape \(12,\).*\(12, 2\)"):
        jk.fit(K, ats(JETS), [Y0, Y1[:, 0]])
    with pytest.raises(ValueError, match="list of 2 groups"):
        jk.fit(K, ats(JETS), Y0)
    with pytest.raises(ValueError, match="must be points here"):
        jk.parzen(jk.at(X0))
    shift = np.array([0.5, 0.0])
    model = jk.fit(K, jk.at(X0, lambda f, x: f(x + shift)), Y0)
    shift = shift + 1
    with pytest.raises(ValueError, match="has changed since the fit"):
        model(jk.at(Z, helmholtz))


@pytest.mark.parametrize(
    "operator",
    [
        lambda f, x: jax.grad(f)(x)[0] - jnp.where(abs(x[0] - 3) < 0.6, 1.0, 0.0),
        lambda f, x: jnp.where(abs(x[0] - 3) < 0.2, f(x) ** 2, f(x + 1)),
        lambda f, x: jnp.where(abs(x[0] - 3) < 0.2, jnp.median(jnp.stack([f(x), f(x + 1), f(x + 2)])), f(x)),
    ],
    ids=["source", "square", "median"],
)
def test_linearity_is_tested_at_every_row(operator):
    x = np.linspace(0, 6, 30)
    with pytest.raises(ValueError, match=r"not linear in f at row 1[24]"):
        jk.fit(jk.RBF(), jk.at(x, operator), np.zeros(30), 0.01)
    model = jax.jit(lambda x: jk.fit(jk.RBF(), jk.at(x, operator), np.zeros(30), 0.01))(x)
    assert not model.info.ok
    with pytest.raises(ValueError, match="not linear in f"):
        model.check()


def test_rounding_does_not_make_an_operator_nonlinear(float32):
    """In float32, these second differences of a smooth function are all rounding."""
    x, h = np.linspace(0, 6, 500), 2.0**-12
    second = lambda f, x: (f(x + h) - 2 * f(x) + f(x - h)) / h**2  # noqa: E731
    model = jk.Expansion(jk.RBF(0.5), [3.0], [1.0])
    assert_close(model(jk.at(x, second)), ((x - 3) ** 2 - 1) * np.exp(-((x - 3) ** 2) / 2), 1e-3)
