"""The variances of a Nyström fit, corrected for the jitter on its centres."""

from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import Info
from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._base.tiles import map_rows, query_tile
from jaxkern._base.user_code import compiled
from jaxkern._kernels.base import Kernel
from jaxkern._linalg import implicit
from jaxkern._linalg.direct import DirectInverse
from jaxkern._linalg.factor import Factor
from jaxkern._linalg.products import expansion_values, kernel_matrix
from jaxkern._linalg.systems import System
from jaxkern._solvers.base import Fitted, Posterior, Solver
from jaxkern._solvers.features import Features
from jaxkern._solvers.problem import Problem

# Both were set against float64 on the problems of `bench.sweep`.
_HIGHER_ORDERS = 6  # the jitter's effect beyond its first order, as a multiple of the second
_ROUNDING_LEVEL = 30  # in ε of the prior variance. A smaller variance is rounding, and is not judged
_CURE = "Use fewer centres, a larger lam or float64."


class NystromPosterior(Posterior):
    features: Features
    system: System
    inverse: DirectInverse
    lam: jax.Array

    def fitted(self, centers: Tree, U: jax.Array, means: jax.Array, info: Info) -> Fitted:
        alpha, offsets = self.features.expand(U)
        return Fitted(
            centers, alpha, means + offsets, self, info._replace(jitter=self.features.prior.shift.mean())
        )

    def explained(self, kernel: Kernel, Z: Tree, full: bool) -> jax.Array:
        """What the centres' values explain, less the uncertainty that remains in those.

        The jitter leaves a little of the prior unexplained, which the data would have explained. That is taken
        back, and where the rest may be most of a variance above rounding level, float32 gives NaN.
        """
        psi, m = self.features._replace(kernel=kernel).at(Z), self.features.count
        known = implicit.quadratic(
            _WhitePrior(self.system.shift[:m], self.features), _Identity(), psi[:m], full
        )
        remaining = self.lam * implicit.quadratic(self.system, self.inverse, psi, full)
        sizes, eps = kernel._diagonal(Z), float(jnp.finfo(psi.dtype).eps)
        outside = (kernel_matrix(kernel, Z, Z) if full else sizes) - known
        missed, left, sizes = lax.stop_gradient(
            [*(jnp.diagonal(a) if full else a for a in (outside, remaining)), sizes]
        )
        first_order, beyond = lax.stop_gradient(self)._jitter_effects(lax.stop_gradient(psi))
        excess = first_order + beyond + 3 * eps * sizes
        kept = jnp.where(missed > excess, 1 - excess / missed, 0)
        doubtful = jnp.minimum(beyond, missed - first_order) > jnp.maximum(
            kept * missed + left, _ROUNDING_LEVEL * eps * sizes
        )
        kept = jnp.where(doubtful & (psi.itemsize < 8), jnp.nan, kept)
        shares = jnp.sqrt(kept[:, None] * kept[None]) if full else kept
        return known + lax.stop_gradient((1 - shares) * outside) - remaining

    def _jitter_effects(self, psi: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Of the variances at these features: its first order, and from the second a guess at all the rest."""
        features, m = self.features, self.features.count
        basis, jitter = features.basis[:m], features.prior.shift[:, None]
        before = matmul(basis[:, :m], psi[:m])  # the centres' weights in each point's value, without the data
        after = self.lam * matmul(basis, self.inverse.factor.solve(psi))
        first = jnp.sum(jitter * before**2, axis=0)
        second = jnp.sum(matmul((jitter * before).T, basis[:, :m]) ** 2, axis=1)
        first_order = jnp.maximum(first - jnp.sum(jitter * after**2, axis=0), 0)
        return first_order, jnp.where(first > 0, _HIGHER_ORDERS * first_order * second / first, 0)

    def leave_one_out(self, problem: Problem, fitted: Fitted) -> tuple[jax.Array, jax.Array]:
        """The centres stay, even the one that came from the row left out."""
        k = problem.kernel

        def spreads(rows: Tree) -> jax.Array:
            within = implicit.quadratic(self.system, self.inverse, self.features.at(rows), False)
            return jnp.stack([within, k._diagonal(rows) - self.explained(k, rows, False)], axis=1)

        rows = k._embed(problem.X)
        within, variances = map_rows(spreads, rows, query_tile(self.features.count)).T
        leverage = problem.weights * within
        errors = problem.Y - expansion_values(k, problem.X, fitted.centers, fitted.alpha, fitted.offsets)
        return errors / (1 - leverage)[:, None], variances + self.lam * within * leverage / (1 - leverage)

    def cure(self) -> str:
        return _CURE

    def essentials(self) -> dict[str, jax.Array]:
        features = self.features
        return {
            "basis": features.basis,
            "jitter": features.prior.shift,
            "factor": cast(Factor, self.inverse.factor).matrix(),
        }


class DeferredPosterior(Posterior):
    """Of an iterative fit, which leaves no factor. The direct route's gives a variance for less than a solve would."""

    problem: Problem
    direct: Solver
    is_complete = False

    @compiled
    def completed(self) -> Posterior:
        return cast(Posterior, self.direct.solve(self.problem).posterior)

    def variances(self, kernel: Kernel, Z: Tree, centers: int) -> jax.Array:
        return self.completed().variances(kernel, Z, centers)

    def explained(self, kernel: Kernel, Z: Tree, full: bool) -> jax.Array:
        return self.completed().explained(kernel, Z, full)

    def leave_one_out(self, problem: Problem, fitted: Fitted) -> tuple[jax.Array, jax.Array]:
        return self.completed().leave_one_out(problem, fitted)

    def cure(self) -> str:
        return _CURE

    def essentials(self) -> dict[str, jax.Array]:
        return {}


class _WhitePrior(System):
    """The centres' Gram matrix in the basis: the identity, but with a derivative."""

    features: Features

    def times(self, V: jax.Array) -> jax.Array:
        basis = self.features.basis[: self.size, : self.size]
        return matmul(basis.T, self.features.prior.times(matmul(basis, V)))


class _Identity(implicit.Inverse):
    def apply(self, system: System, B: jax.Array) -> jax.Array:
        return B

    def quadratic(self, system: System, B: jax.Array, full: bool) -> jax.Array:
        return implicit.inner(B, B, full)
