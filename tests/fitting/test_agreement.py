"""Eager, jitted and vmapped fits give one answer and one status."""

import jax
import numpy as np
import pytest
from reference import assert_close, data, rbf

import jaxkern as jk

LAMS = 10.0 ** -np.arange(2, 9)
GAMMA = 0.25
TOLERANCE = {"float32": 2e-4, "float64": 1e-5}  # the condition number reaches 3e9


def problem(d):
    """Numbers that float32 holds exactly, so that NumPy solves the same problem."""
    return [part.astype("float32").astype(float) for part in data(41, d)]


def by_numpy(X, y, Z, lam):
    return rbf(Z, X, GAMMA) @ np.linalg.solve(rbf(X, X, GAMMA) + lam * np.eye(len(X)), y)


def outcome(X, y, Z, lam):
    model = jk.fit(jk.RBF(GAMMA), X, y, lam)
    return model.info.ok, model(Z)


jitted, vmapped = jax.jit(outcome), jax.vmap(outcome, (None, None, None, 0))


def each_way(X, y, Z, lams):
    """For each kind of traced call, the statuses and the answers."""
    return {
        "jit": jax.tree.map(lambda *parts: np.stack(parts), *(jitted(X, y, Z, lam) for lam in lams)),
        "vmap": vmapped(X, y, Z, lams),
    }


# In one feature K is singular to rounding, so λ sets the condition number. In four, jit has its own distances.
@pytest.mark.parametrize("d", [1, 4])
def test_every_lam_is_fitted_each_way(d, dtype):
    X, y, Z = problem(d)
    found = each_way(X, y, Z, LAMS) | {"eager": zip(*(outcome(X, y, Z, lam) for lam in LAMS), strict=True)}
    for way, (oks, answers) in found.items():
        assert np.all(oks), (way, oks)
        for lam, answer in zip(LAMS, answers, strict=True):
            assert answer.dtype == dtype
            assert_close(answer, by_numpy(X, y, Z, lam), TOLERANCE[dtype])


def test_repeated_rows_with_no_lam_fail_each_way(dtype):
    X, y, Z = problem(4)
    X[-10:] = X[:10]  # with other targets, so that no function passes through them all
    with pytest.raises(jk.FitError, match="repeated rows"):
        outcome(X, y, Z, 0.0)
    lams = np.r_[0.0, LAMS[1:]]
    for way, (oks, answers) in each_way(X, y, Z, lams).items():
        assert oks.tolist() == (lams > 0).tolist(), way
        assert_close(answers[1], by_numpy(X, y, Z, lams[1]), TOLERANCE[dtype])
