import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, check_derivatives

import jaxkern as jk

RNG = np.random.default_rng(0)


def grid(*axes):
    """The cells of a grid, shuffled. An axis may have several columns."""
    axes = [np.reshape(axis, (len(axis), -1)) for axis in axes]
    index = np.random.default_rng(0).permutation(np.argwhere(np.ones(list(map(len, axes)))))
    return np.hstack([axis[at] for axis, at in zip(axes, index.T, strict=True)])


def column(k, index):
    return k.on(lambda x: x[index])


EVEN = grid(5 + 0.3 * np.arange(12), np.linspace(-1, 2, 9))
UNEVEN = grid(RNG.uniform(0, 3, 12), RNG.uniform(0, 3, 9))
CASES = {
    "stationary": (jk.Matern([0.5, 1.0], nu=0.5) * jk.Cosine([3.0, 5.0]) + 0.5, EVEN),
    "separable": (jk.Laplacian([0.5, 1.0], 2.0) + column(jk.Matern(), 0), UNEVEN),
    "stations by time": (
        column(jk.Matern(), slice(2)) * (column(jk.Matern(), 2) + column(jk.Linear(), 2)),
        grid(RNG.uniform(0, 3, (12, 2)), np.arange(9.0) ** 0.5),
    ),
    "tasks by image": (
        column(jk.Tasks(3), 0) * column(jk.Matern(), slice(1, 3)),
        grid(np.arange(3), np.arange(6) / 3, np.arange(6) / 2),
    ),
}


def dense(k, X, Z, y, lam):
    return jk.gram(k, Z, X) @ np.linalg.solve(jk.gram(k, X) + lam * np.eye(len(X)), y)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow) if index else name for index, name in enumerate(CASES)],
)
def test_a_grid_with_holes_on_and_off_its_cells(name):
    k, cells = CASES[name]
    X, y = cells[:80], np.sin(cells[:80].sum(axis=1))
    model, off = jk.fit(k, X, y, 0.05, solver=jk.Grid()), cells + 0.01 * np.eye(cells.shape[1])[-1]
    assert_close(model(cells), dense(k, X, cells, y, 0.05), 1e-6)
    assert_close(model(off), dense(k, X, off, y, 0.05), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [jk.Squared(), jk.Softmax(3)], ids=repr)
def test_weights_masks_and_other_losses(loss):
    weights, Z = np.arange(108) % 4, EVEN[:5] + 0.1
    X, y = np.where(weights[:, None] > 0, EVEN, np.nan), np.arange(108) % 3
    ours, exact = (
        jk.fit(jk.Matern(), X, y, 0.1, weights, True, loss, one, mean=jnp.sum) for one in (jk.Grid(), None)
    )
    assert_close(ours(EVEN), exact(EVEN), 1e-6)
    assert_close(ours.variance(Z), exact.variance(Z), 1e-6)


@pytest.mark.slow
def test_a_full_grid_has_an_exact_likelihood_with_its_derivatives():
    Y = np.sin(UNEVEN)

    def derivatives(solver):
        def value(p):
            return jk.log_marginal_likelihood(
                jk.RBF(p[:2], p[2]), UNEVEN, Y, p[3], intercept=True, solver=solver
            )

        every = jax.jit(lambda p: (value(p), jax.grad(value)(p), jax.hessian(value)(p)))
        return every(np.array([0.05, 1.0, 2.0, 0.1]))  # the first axis has many eigenvalues of zero

    for ours, exact in zip(derivatives(jk.Grid()), derivatives(None), strict=True):
        assert_close(ours, exact, 1e-8)


@pytest.mark.slow
def test_derivatives_through_a_fit_and_in_queries_on_the_grid():
    def fn(gamma, y, lam, Z):
        model = jk.fit(jk.Matern(gamma), EVEN[:80], y, lam, solver=jk.Grid(1e-12))
        return jnp.sum(model(EVEN) ** 2) + jnp.sum(model(EVEN + Z[None]))

    check_derivatives(fn, (np.array([0.5, 1.0]), np.sin(EVEN[:80, 0]), 0.1, np.zeros(2)), 1, 1e-5)


@pytest.mark.slow
def test_traced_points_give_the_same_answer_with_a_warning():
    y = np.sin(EVEN[:, 0])
    with pytest.warns(UserWarning, match="Close over X"):
        values = jax.jit(lambda X: jk.fit(jk.Matern(), X, y, 0.1, solver=jk.Grid())(X))(EVEN)
    assert_close(values, dense(jk.Matern(), EVEN, EVEN, y, 0.1), 1e-6)


@pytest.mark.hard
def test_the_rounding_of_float32_axes_is_not_magnified(float32):
    X = grid(np.linspace(30, 33, 12), np.linspace(-1, 2, 9)).astype(np.float32)
    k, y = jk.Matern(0.02, nu=2.5), np.sin(3 * X).sum(axis=1)
    ours, exact = (jk.fit(k, X, y, 1e-8, solver=one) for one in (jk.Grid(), None))
    assert_close(ours(X + 0.1), exact(X + 0.1), 1e-3)


@pytest.mark.hard
def test_a_large_rough_image_takes_few_steps_and_has_a_precise_likelihood():
    X = grid(np.arange(80) / 80, np.arange(70) / 80)[:4500]
    k, y = jk.Matern(lengthscale=0.5, nu=0.5), np.sin(30 * X).sum(axis=1)
    model = jk.fit(k, X, y, 1e-4, solver=jk.Grid())
    assert model.info.steps < 40
    assert_close(jk.matvec(k, X, X, model.alpha) + 1e-4 * model.alpha, y, 1e-6)
    value, info = jk.log_marginal_likelihood(k, X, y, 1e-4, solver=jk.Grid(probes=16), with_info=True)
    assert abs(value - jk.log_marginal_likelihood(k, X, y, 1e-4)) < 4 * info.standard_error < 4


@pytest.mark.parametrize(
    "k, X, message",
    [
        (jk.Matern(), UNEVEN, "values that are not evenly spaced"),
        (jk.RBF(), RNG.uniform(size=(108, 2)), "needs rows on a grid"),
        (column(jk.RBF(), 0) * column(jk.RBF(), 1), RNG.uniform(size=(108, 2)), "needs rows on a grid"),
        (jk.Matern(), np.vstack([EVEN[1:], [[305.0, 2.0]]]), "nearly empty"),
        (jk.Polynomial(2), EVEN, "stationary kernel, or a product over the axes, not Polynomial"),
    ],
    ids=["uneven", "scattered", "scattered product", "empty", "kernel"],
)
def test_what_is_no_grid_is_named(k, X, message):
    with pytest.raises(ValueError, match=message):
        jk.fit(k, X, np.ones(108), solver=jk.Grid())
