"""Matérn kernels of any smoothness, and the sphere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, data
from scipy.special import gammaln, kve
from sklearn.gaussian_process import kernels
from sklearn.metrics.pairwise import haversine_distances

import jaxkern as jk

X, y, Z = data(41, 2)
S = np.geomspace(1e-12, 50, 60)


def by_scipy(nu, s):
    r = np.sqrt(4 * nu * s)
    return np.exp((1 - nu) * np.log(2) + nu * np.log(r) - r - gammaln(nu)) * kve(nu, r)


@jax.jit
def with_slopes(nu, s):
    profile = jax.value_and_grad(lambda nu, s: jk.Matern(nu=nu, learn_nu=True).profile(s), (0, 1))
    return jax.vmap(profile, (None, 0))(nu, s)


@pytest.mark.parametrize("nu", [0.05, 0.5, 1.0, 1.3, 2.0, 7.7, 30.0])
def test_values_and_derivatives_are_scipys(nu, dtype):
    value, (by_nu, by_s) = jax.device_get(with_slopes(np.array(nu, dtype), np.append(S, 0).astype(dtype)))
    tight, loose = (1e-12, 1e-7) if dtype == "float64" else (5e-6, 1e-4)
    up, down = 1 + 1e-4, 1 - 1e-4
    assert_close(value, np.append(by_scipy(nu, S), 1), tight)
    np.testing.assert_allclose(
        nu * by_nu[:-1], (by_scipy(nu * up, S) - by_scipy(nu * down, S)) / 2e-4, atol=loose
    )
    np.testing.assert_allclose(
        S * by_s[:-1], (by_scipy(nu, S * up) - by_scipy(nu, S * down)) / 2e-4, atol=loose
    )
    np.testing.assert_allclose(
        [nu * by_nu[-1], by_s[-1]], [0, -nu / (nu - 1) if nu > 1 else 0], atol=10 * tight
    )


def test_a_gram_matrix_is_scikit_learns():
    k = jk.Matern(lengthscale=[0.5, 2.0], nu=1)
    assert_close(jk.gram(k, X), kernels.Matern([0.5, 2.0], nu=1.0)(X))
    assert len(jax.tree.leaves(k)) == 2 and repr(jk.Matern(nu=2, learn_nu=True)).endswith(
        "nu=2, learn_nu=True)"
    )


@pytest.mark.slow
def test_slopes_at_coincident_points_are_those_of_the_closed_form():
    def variance(k):
        slopes = jk.at(X[:6], lambda f, x: jax.grad(f)(x))
        return jk.fit(k, slopes, Z[:6], 0.1).variance(slopes)

    assert_close(variance(jk.Matern(nu=1.5, learn_nu=True)), variance(jk.Matern(nu=1.5)))
    with pytest.raises(ValueError, match=r"Matern\(nu=1.0\) f has 0"):
        variance(jk.Matern(nu=1.0))


@pytest.mark.hard
def test_tune_learns_the_smoothness():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (300, 1))
    f = np.linalg.cholesky(kernels.Matern(1.0, nu=0.9)(x) + 1e-6 * np.eye(300)) @ rng.normal(size=300)
    assert 0.7 < jk.tune(jk.Matern(nu=2.0, learn_nu=True), x, f)[0].kernel.nu < 1.1


@pytest.mark.parametrize("nu", [0, -1.0, np.inf, np.nan, [0.5, 1.5]])
def test_a_bad_nu_is_named(nu):
    with pytest.raises(ValueError, match="nu must be one fixed, positive number"):
        jk.Matern(nu=nu)


def test_only_the_closed_forms_have_a_state_space():
    with pytest.raises(ValueError, match="takes Matern of nu 0.5, 1.5 or 2.5"):
        jk.fit(jk.Matern(nu=1.3), X[:, 0], y, solver=jk.StateSpace())


def test_the_sphere_measures_chords_across_the_date_line_and_the_poles():
    places = np.array([[179, 10], [-179, 10], [181, 10], [0, 90], [77, 90], [30, -89], [-150, -89]])
    chords = 2 * np.sin(haversine_distances(np.deg2rad(places[:, ::-1])) / 2)
    k = jk.Matern(lengthscale=1.0, nu=0.5).on(jk.unit_sphere)
    assert_close(jk.gram(k, places), np.exp(-chords))
    assert_close(jk.unit_sphere(places), jax.vmap(jk.unit_sphere)(jnp.asarray(places, float)))
    with pytest.raises(ValueError, match=r"row 0 of X: a point is \(longitude, latitude\)"):
        jk.fit(k, places[:, ::-1], np.ones(7))
    with pytest.raises(ValueError, match="Pick them out"):
        jk.gram(k, np.ones((2, 3)))
