"""Σ wᵢ L(yᵢ, fᵢ) as a function of the values f, with its derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import Info
from jaxkern._base.masks import are_usable, fill_masked
from jaxkern._base.pytree import Pytree, Tree, static
from jaxkern._base.reductions import median
from jaxkern._linalg.curvature import NEGLIGIBLE_CURVATURE, Curvature, root_above
from jaxkern._linalg.saddle import Pair
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Fitted
from jaxkern._solvers.problem import Problem
from jaxkern._solvers.spans import Span, shaped_guess, span_predictor


class Terms(Pytree):
    """The weighted loss as a function of F, the values at the rows. By default, autodiff gives its derivatives.

    Y and F have a row for each point and a column for each output.
    """

    loss: Loss
    Y: jax.Array  # the targets, less `centre`
    weights: jax.Array
    centre: jax.Array  # a constant that the intercept absorbs. It keeps an offset out of the solves
    start: jax.Array  # a constant to start from
    # The given mean, which is added to F. A loss of the residual subtracts it from Y instead, and has None here.
    known: jax.Array | None
    has_masks: bool = static()  # whether a masked row may hold values at which the loss is not finite

    @classmethod
    def of(cls, loss: Loss, problem: Problem) -> Self:
        Y, movable = loss._targets(problem), loss._of_residual and problem.intercept
        known = problem.mean_at_rows(Y.shape[1])
        if known is not None:
            Y, known = (Y - known, None) if loss._of_residual else (Y, jnp.broadcast_to(known, Y.shape))
        centre = median(Y, problem.weights != 0) if movable else jnp.zeros_like(Y[0])
        Y = Y - centre[None]
        start = loss._start(Y, problem.share)
        if known is not None:
            start -= lax.stop_gradient(jnp.sum(problem.share[:, None] * known, axis=0))
        return cls(loss, Y, problem.weights, centre, start, known, problem.keeps_masked_rows)

    def with_mean(self, F: jax.Array) -> jax.Array:
        return F if self.known is None else F + self.known

    def slopes(self, F: jax.Array) -> jax.Array:
        """Returns the weighted first derivatives."""
        return self.weighted(self._first(F))

    def weighted(self, values: jax.Array) -> jax.Array:
        weights = self.weights[:, None]
        return weights * (
            jnp.where((weights != 0) | jnp.isfinite(values), values, 0) if self.has_masks else values
        )

    def differentiable_at(self, F: jax.Array) -> tuple[Self, jax.Array]:
        """Returns the terms and F, with an unmasked row's values wherever a masked row's loss is not finite."""
        if not self.has_masks:
            return self, F
        frozen, at = lax.stop_gradient((self, F))
        values = frozen.loss._values(frozen.Y, frozen.with_mean(at))
        kept = (self.weights != 0) | are_usable((values, frozen._first(at), frozen._second(at)))
        Y, known, F = fill_masked((self.Y, self.known, F), self.weights, kept)
        return self._replace(Y=Y, known=known, weights=jnp.where(kept, self.weights, 0)), F

    def curvature(self, F: jax.Array, floor: jax.Array | float = 0, negligible: float = 0) -> Curvature:
        """Returns the second derivatives, raised to `floor`, then weighted, then zeroed if at most `negligible`."""
        second = self._second(F)
        return Curvature(root_above(self.weighted(jnp.where(second < floor, floor, second)), negligible))

    def information(self, F: jax.Array) -> Curvature:
        """Returns the weights of Laplace's approximation. For a convex loss they are its curvature."""
        return self.curvature(F, negligible=NEGLIGIBLE_CURVATURE)

    def is_convex(self, F: jax.Array) -> jax.Array:
        if not self.loss._is_user_defined:
            return jnp.array(True)
        second = jnp.where((self.weights != 0)[:, None], self._second(F), 0)
        return jnp.all(second >= -1e-4 * jnp.abs(second).max())  # a flat part's rounding may be below zero

    def _first(self, F: jax.Array) -> jax.Array:
        return jax.grad(lambda F: self.loss._values(self.Y, self.with_mean(F)).sum())(F)

    def _second(self, F: jax.Array) -> jax.Array:
        return jax.jvp(self._first, (F,), (jnp.ones_like(F),))[1]


@functools.singledispatch
def terms_of(loss: Loss, problem: Problem) -> Terms:
    """Returns a problem's `Terms`. A loss may register a subclass with its own derivatives."""
    return Terms.of(loss, problem)


def fit_columns(minimise: Callable[[Terms, Span], tuple[Pair, Info]], terms: Terms, span: Span) -> Fitted:
    """Minimises each column of the targets on its own, unless the loss couples them."""
    rows, columns = terms.Y.shape
    guess = None if span.guess is None else shaped_guess(span.guess, rows, columns, columns)

    def column(parts: tuple[Tree, ...]) -> tuple[Pair, Info]:
        return minimise(
            terms._replace(Y=parts[0], start=parts[1], known=parts[3]), span._replace(guess=parts[2])
        )

    if columns == terms.loss._coupled_classes:
        (alpha, offsets), info = column((terms.Y, terms.start, guess, terms.known))
    else:
        parts = jax.tree.map(lambda part: part.T[..., None], (terms.Y, terms.start, guess, terms.known))
        (alpha, offsets), info = lax.map(column, parts)
        alpha, offsets, info = alpha[:, :, 0].T, offsets[:, 0], info._joined()
    return Fitted(
        span.centers, alpha, (terms.centre + offsets)[None], None, info, span_predictor(span, alpha)
    )
