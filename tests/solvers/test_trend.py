"""Every solver fits a trend of several columns, of which the intercept is the simplest case."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import STATIONARY, assert_close

import jaxkern as jk
from jaxkern._inputs.problem import read_problem
from jaxkern._solvers.problem import Trend

rng = np.random.default_rng(0)
x, z = rng.uniform(0, 6, (24, 1)), np.array([[-1.0], [2.5], [8.0]])
y = np.sin(x[:, 0]) + 3 - 2 * x[:, 0] + 0.2 * rng.normal(size=24)
weights = rng.uniform(0.5, 2, 24)


class Line(Trend):
    """A level, a slope, and a term that no row observes."""

    def columns(self, X, dtype):
        return jnp.hstack([jnp.ones_like(X), X, 0 * X])


def universal_kriging():
    def k(A, B):
        return STATIONARY["matern32"][1](A, B, 0.3)

    A, T, Tz = k(x, x) + np.diag(0.1 / weights), np.hstack([x**0, x]), np.hstack([z**0, z])
    precision = T.T @ np.linalg.solve(A, T)
    offsets = np.linalg.solve(precision, T.T @ np.linalg.solve(A, y))
    residual, gains = y - T @ offsets, np.linalg.solve(A, k(x, z)).T
    unmatched = Tz - gains @ T
    covariance = k(z, z) - gains @ k(x, z) + unmatched @ np.linalg.solve(precision, unmatched.T)
    likelihood = -(residual @ np.linalg.solve(A, residual) + np.linalg.slogdet(2 * np.pi * A)[1]) / 2
    return offsets, gains @ residual + Tz @ offsets, np.diag(covariance), likelihood


SOLVERS = [jk.Cholesky(), jk.CG(), jk.StateSpace(), jk.Nystrom(x), jk.Nystrom(x, iterative=True)]


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS, ids=repr)
def test_a_line_is_fitted_by_generalised_least_squares(solver):
    problem = read_problem(jk.Matern(0.3), x, y, 0.1, weights, True)._replace(trend=Line())

    @jax.jit
    def run(problem, solver):
        fitted = solver.solve(problem)
        values = problem.process.values(z, fitted.centers, fitted.alpha, fitted.offsets)
        variances = fitted.posterior.variances(problem.process, jnp.asarray(z), problem.size)
        return fitted.info.ok, fitted.offsets[:, 0], values[:, 0], variances, *solver.log_likelihood(problem)

    ok, *found, likelihood, info = run(problem, solver.bind(problem))
    offsets, *expected, exact = universal_kriging()
    assert ok
    for one, other in zip(found, [[*offsets, 0], *expected], strict=True):
        assert_close(one, other, 1e-4)
    assert abs(likelihood - exact) < 1e-4 + 5 * info.standard_error
