"""Hides the padding of a small eager fit.

Cutting every array back to the user's rows takes longer than the fit, and predictions would only pad them again. So a
new model keeps the padded one, and cuts its per-row fields only when one of them is first read.
"""

import jax
import numpy as np

from jaxkern._base.pytree import Tree
from jaxkern._host.padding import on_device_of, placed, resized
from jaxkern._inputs.problem import without_padding
from jaxkern._linalg.factor import Factor
from jaxkern._linalg.implicit import DirectInverse
from jaxkern._solvers.base import Posterior
from jaxkern._solvers.exact import ExactPosterior, row_factor

# The fields of a model that have an entry for each row.
BY_ROW = ("centers", "alpha", "_remainders", "_problem", "_posterior")


class CutOnDemand:
    """A descriptor for a field in `BY_ROW`. It is used only if the model holds no value of its own."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, model: Tree, owner: type | None = None) -> Tree:
        return self if model is None else model._cut_fields[self.name]


def cut_fields(padded: Tree, size: int) -> dict[str, Tree]:
    """Returns the per-row fields of a padded model, cut to the first `size` rows."""
    # The first read may be inside a jitted function, or outside the block that allowed float64.
    with jax.ensure_compile_time_eval(), jax.enable_x64(True):
        remainders, posterior = padded._remainders, padded._posterior
        parts = (
            *resized((padded.centers, padded.alpha), size),
            remainders and remainders._replace(alpha=resized(remainders.alpha, size)),
            without_padding(padded._problem, size),
            posterior and resized_posterior(posterior, size),
        )
        return dict(zip(BY_ROW, placed(parts), strict=True))


def resized_posterior(posterior: Posterior, size: int) -> Posterior | None:
    """Returns a concrete posterior padded or cut to `size` rows, or None unless its factor is a single tile."""
    factor = row_factor(posterior)
    if factor is None or factor.count > 1:
        return None
    assert isinstance(posterior, ExactPosterior)
    system, masked = posterior.system, posterior.masked
    kept, L = min(size, factor.size), np.eye(size, dtype=factor.tiles.dtype)
    L[:kept, :kept] = np.asarray(factor.tiles)[0, :kept, :kept]
    return posterior._replace(
        system=system._replace(
            shift=resized(system.shift, size, 1),
            rows=resized(system.rows, size),
            scale=resized(system.scale, size, 0),
        ),
        inverse=DirectInverse(Factor(on_device_of(L[None], factor.tiles), resized(factor.pivots, size, 1))),
        solved=resized(posterior.solved, size, 0),
        masked=masked and masked._replace(weights=resized(masked.weights, size, 0)),
        trend=resized(posterior.trend, size),
    )
