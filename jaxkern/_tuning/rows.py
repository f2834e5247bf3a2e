"""Which rows tuning fits, and on which it validates."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base import reading
from jaxkern._base.types import ArrayLike, Points
from jaxkern._losses.base import Loss, check_rules
from jaxkern._solvers.problem import Problem

HeldOut = float | tuple[Points, ArrayLike] | tuple[Points, ArrayLike, ArrayLike | None]


def subset_of(problem: Problem, subset: ArrayLike | None, key: jax.Array) -> Problem:
    if subset is None:
        return problem
    if reading.as_small(subset, "subset").ndim == 0:
        return problem.rows(jnp.sort(problem.random_rows(key)[: reading.as_count(subset, "subset")]))
    return problem.rows(reading.as_row_numbers(subset, "subset", problem.size))


def split_for_validation(
    problem: Problem, validation: HeldOut | None, loss: Loss, key: jax.Array
) -> tuple[Problem, Problem]:
    """The rows to fit, and the masked rows to validate on."""
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        held_out = problem.with_rows(*validation, name="the validation data").masked()
        check_rules(loss, held_out._replace(intercept=False))
        return problem, held_out
    share = 0.25 if validation is None else validation
    if not isinstance(share, float) or not 0 < round(share * problem.size) < problem.size:
        raise ValueError(
            f"validation must be (X, y), (X, y, weights) or a share that splits {problem.size} rows in two, "
            f"not {share!r}."
        )
    # Every few rows in order of y, so that each class and range of targets is on both sides.
    order = problem.random_rows(key)
    order = order[jnp.argsort(jnp.where(problem.weights != 0, problem.Y[:, 0], jnp.inf)[order], stable=True)]
    count = round(share * problem.size)
    held = np.zeros(problem.size, bool)
    held[((np.arange(count) + 0.5) * problem.size / count).astype(int)] = True
    return problem.rows(order[~held]), problem.rows(order[held]).masked()
