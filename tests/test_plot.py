import matplotlib.pyplot as plt
import numpy as np
import pytest
from reference import assert_close, data, gaussian_process

import jaxkern as jk
from jaxkern import plot

X, y, _ = data(d=2)
plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_fit_draws_the_mean_and_its_bands():
    ax = plot.fit(jk.fit(jk.RBF(0.3), X[:, 0], y, 0.1), limits=(-4, 4))
    x, drawn = ax.lines[1].get_data()
    mean, covariance, _ = gaussian_process(X[:, :1], y, x[:, None], 0.1)
    assert_close(drawn, mean)
    for band, noise in zip(ax.collections, (0, 0.1), strict=True):
        assert_close(
            band.get_paths()[0].vertices[:, 1].max(), max(mean + 1.96 * (np.diag(covariance) + noise) ** 0.5)
        )


@pytest.mark.slow
def test_the_band_for_y_follows_noise_that_changes():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 100)
    model = jk.tune(jk.RBF(), x, np.sin(x) + 0.03 * 20 ** (x / 6) * rng.normal(size=100), noise=jk.RBF())[0]
    corners = plot.fit(model, limits=(0, 6)).collections[1].get_paths()[0].vertices
    tops = np.array([corners[corners[:, 0] == end, 1].max() for end in (0, 6)])
    assert_close(tops, model.interval([0.0, 6.0])[1], 1e-3)


def test_boundary_colours_each_side():
    model = jk.fit(jk.Linear(), [[-1, 0], [1, 0]], [-1, 1], loss=jk.SquaredHinge())
    regions = plot.boundary(model).collections[0].get_array()
    assert (regions[:, :150] == 0).all() and (regions[:, 150:] == 1).all()


def test_density():
    x, height = plot.density(jk.parzen(X[:, 0])).lines[0].get_data()
    assert_close(np.trapezoid(height, x), 1.0, 0.01)
    assert_close(plot.density(jk.parzen(X)).lines[0].get_xydata(), X)


def test_trace_and_path():
    trace = jk.Trace(np.array([3.0, 2.0, 1.0, 1.0]), np.int32(2), np.True_, np.False_)
    assert plot.trace(trace).lines[0].get_ydata().tolist() == [3, 2, 1]
    path = jk.lambda_path(jk.RBF(0.3), X, y, [10, 0.1, 1])
    curve, best = plot.path(path).lines
    assert curve.get_xdata().tolist() == [0.1, 1, 10]
    assert_close(best.get_xydata()[0], [path.best_lam, path.errors.min()])


def test_wrong_objects_are_refused():
    model = jk.fit(jk.RBF(0.3), X, y)
    with pytest.raises(ValueError, match=r"\(n, 1\).*\(41, 2\)"):
        plot.fit(model)
    with pytest.raises(ValueError, match="classifier"):
        plot.boundary(model)
