"""Distances as a jitted call finds them. A small eager call writes out its differences, and never comes this way.

Past three features, points near their centre take a matrix product, and all others fall back to differences.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, data, rbf

import jaxkern as jk

TOLERANCE = {"float32": 2e-5, "float64": 1e-12}


def problem(gap):
    """Two clusters, off the origin. At a gap of 3000 a matrix product would miss the tolerance by far."""
    shifts = 100 + gap * (np.arange(41) % 2)[:, None]
    A, B = data(41, 5)[0] + shifts, data(30, 5, seed=1)[0] + shifts[:30]
    return [part.astype("float32").astype(float) for part in (np.linspace(0.05, 0.25, 5), A, B)]


def gradients(weights, gamma, A, B):
    """Of Σ weights · K, in γ, A and B."""
    differences = A[:, None] - B[None]
    pulls = (weights * rbf(A, B, gamma))[..., None] * differences
    return -(pulls * differences).sum((0, 1)), -2 * gamma * pulls.sum(1), 2 * gamma * pulls.sum(0)


@pytest.mark.parametrize("sets", [1, 2], ids=["one set", "two sets"])
def test_values_and_gradients_near_the_centre_and_far_apart(sets, dtype):
    weights = np.random.default_rng(0).normal(size=(41, 41 if sets == 1 else 30))

    def total(gamma, *points):
        K = jk.gram(jk.RBF(gamma), *points)
        return jnp.sum(weights * K), K

    run = jax.jit(jax.grad(total, range(1 + sets), has_aux=True))
    for gap in (0, 3000):
        gamma, *points = problem(gap)[: 1 + sets]
        found, K = run(gamma, *points)
        in_gamma, in_rows, in_columns = gradients(weights, gamma, points[0], points[-1])
        expected = (in_gamma, in_rows + in_columns) if sets == 1 else (in_gamma, in_rows, in_columns)
        assert K.dtype == dtype
        assert_close(K, rbf(points[0], points[-1], gamma), TOLERANCE[dtype])
        for actual, wanted in zip(found, expected, strict=True):
            assert_close(actual, wanted, TOLERANCE[dtype])


def test_the_gradient_in_gamma_alone(dtype):
    """It has a shorter formula, and is the one that tuning takes."""
    run = jax.jit(jax.grad(lambda gamma, A, B: jk.gram(jk.RBF(gamma), A, B).sum()))
    for gap in (0, 3000):
        assert_close(run(*problem(gap)), gradients(1.0, *problem(gap))[0], TOLERANCE[dtype])


def test_these_shapes_reach_the_matrix_product():
    program = str(jax.make_jaxpr(lambda gamma, A, B: jk.gram(jk.RBF(gamma), A, B))(*problem(0)))
    assert "cond[" in program and "dot_general[" in program
