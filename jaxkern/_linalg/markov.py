"""State-space forms, for kernels of time whose processes solve a linear stochastic differential equation."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree
from jaxkern._base.rows import ObservedRows
from jaxkern._host.parameters import is_user_defined
from jaxkern._kernels.base import Constant, Kernel, On, Product, Sum, formula_dispatch
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.periodic import Cosine, phases
from jaxkern._kernels.stationary import Laplacian, Matern, has_closed_form

# exp(−r) underflows to zero from about r = 745 in float64. Capping r keeps the polynomial beside it finite.
_MAX_SCALED_GAP = 1e3

# For each Matérn order, the drift and the stationary covariance of f and its derivatives, at unit rate.
_MATERN = {
    0.5: ([[-1]], [[1]]),
    1.5: ([[0, 1], [-1, -2]], [[1, 0], [0, 1]]),
    2.5: ([[0, 1, 0], [0, 0, 1], [-1, -3, -3]], [[1, 0, -1 / 3], [0, 1 / 3, 0], [-1 / 3, 0, 1]]),
}


class Markov(NamedTuple):
    """A state-space form. For rows i and j a time τ ≥ 0 apart, k = loadingsᵢᵀ (I + change(τ)) diag(prior) loadingsⱼ.

    `change` is the transition matrix less the identity, so that a short gap keeps its digits.
    """

    times: jax.Array | None  # (n,), unless the kernel is constant
    loadings: jax.Array  # (n, p), or (1, p) if all rows share them
    prior: jax.Array  # (p,)
    change: Callable[[jax.Array], jax.Array]  # from gaps (…, 1, 1, lanes) to (…, p, p, lanes)
    has_kink: bool = False  # whether k has no derivative at τ = 0
    is_mapped: bool = False  # whether the times came through a user's function

    @property
    def size(self) -> int:
        return len(self.prior)


def _broadcastable(matrix: np.ndarray, gaps: jax.Array) -> jax.Array:
    return jnp.asarray(matrix[..., None], gaps.dtype).reshape(*(1,) * (gaps.ndim - 3), *matrix.shape, 1)


def _of_first_state(
    A: jax.Array, variance: jax.Array, size: int, change: Callable[[jax.Array], jax.Array], has_kink: bool
) -> Markov | None:
    if not isinstance(A, jax.Array | np.ndarray) or A.shape[1] != 1:
        return None
    return Markov(
        A[:, 0], jnp.eye(1, size, dtype=A.dtype), jnp.broadcast_to(variance, size), change, has_kink
    )


def constant(loadings: jax.Array, variance: jax.Array) -> Markov:
    """Returns the form of variance · loadingsᵢᵀ loadingsⱼ, whose state never changes."""
    size = loadings.shape[1]
    return Markov(
        None,
        loadings,
        jnp.broadcast_to(variance, size),
        lambda gaps: _broadcastable(np.zeros((size, size)), gaps) * jnp.zeros_like(gaps),
    )


@functools.cache
def _drift(nu: float) -> np.ndarray:
    """Returns the Matérn drift matrix, in a basis where the states are uncorrelated and of equal variance."""
    drift, covariance = map(np.array, _MATERN[nu])
    root = np.linalg.cholesky(covariance)
    return np.linalg.solve(root, drift @ root)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _poisson_tail(count: int, r: jax.Array) -> jax.Array:
    """Returns the probability that a Poisson variable of mean r is at least `count`."""
    return -jnp.expm1(-r) - jnp.exp(-r) * sum(r**k / math.factorial(k) for k in range(1, count))


# Term by term, the derivative would cancel at small r, where the derivative in γ divides it by r.
_poisson_tail.defjvp(
    lambda count, r, dr: (
        _poisson_tail(count, r[0]),
        jnp.exp(-r[0]) * r[0] ** (count - 1) / math.factorial(count - 1) * dr[0],
    )
)


def matern_rate(nu: float, gamma: jax.Array) -> jax.Array:
    """Returns √(4νγ). At γ = 0 the root's slope is infinite, and the kernel's slope in the rate is zero unless ν = ½.

    Adding the least positive number to γ keeps both finite and their product right. With ν = ½ the kernel has a kink
    there, at which its derivative is taken as zero, as under any solver.
    """
    rate = jnp.sqrt(4 * nu * (gamma + float(jnp.finfo(gamma.dtype).tiny)))
    return jnp.where(gamma == 0, 0, rate) if nu < 1 else rate


def matern(A: jax.Array, nu: float, rate: jax.Array, variance: jax.Array) -> Markov | None:
    F = _drift(nu)
    size = len(F)

    def change(gaps: jax.Array) -> jax.Array:
        """Returns exp(r F) − I, as a polynomial in F, since (F + I)^size is zero."""
        r = jnp.minimum(rate.reshape(()) * gaps, _MAX_SCALED_GAP)
        weights = {1: [], 2: [r], 3: [r + r * r, r * r / 2]}[size]
        powers = [
            _broadcastable(np.linalg.matrix_power(F, k), gaps) * one for k, one in enumerate(weights, 1)
        ]
        return jnp.exp(-r) * sum(powers) - _poisson_tail(size, r) * _broadcastable(np.eye(size), gaps)

    return _of_first_state(A, variance, size, change, nu < 1)


def rotation(A: jax.Array, angles: Callable[[jax.Array], jax.Array], variance: jax.Array) -> Markov | None:
    def change(gaps: jax.Array) -> jax.Array:
        theta, turn = angles(gaps), np.array([[0, -1], [1, 0]])
        return jnp.sin(theta) * _broadcastable(turn, gaps) - 2 * jnp.sin(theta / 2) ** 2 * _broadcastable(
            np.eye(2), gaps
        )

    return _of_first_state(A, variance, 2, change, False)


def _joined(
    left: Markov, right: Markov, loadings: jax.Array, prior: jax.Array, change: Callable[..., jax.Array]
) -> Markov | None:
    timed = [one for one in (left, right) if one.times is not None]
    is_mapped = any(one.is_mapped for one in timed)
    if is_mapped and len(timed) == 2:  # each side may have a time of its own
        return None
    times, has_kink = timed[0].times if timed else None, left.has_kink or right.has_kink
    return Markov(
        times,
        loadings,
        prior,
        lambda gaps: change(left.change(gaps), right.change(gaps)),
        has_kink,
        is_mapped,
    )


def added(left: Markov, right: Markov) -> Markov | None:
    """Returns the form of a sum of kernels, whose state is the two states stacked."""

    def change(a: jax.Array, b: jax.Array) -> jax.Array:
        def placed(block: jax.Array, *around: int) -> jax.Array:
            return jnp.pad(block, [(0, 0)] * (block.ndim - 3) + [around, around, (0, 0)])

        return placed(a, 0, right.size) + placed(b, left.size, 0)

    rows = max(len(left.loadings), len(right.loadings))
    loadings = jnp.hstack([jnp.broadcast_to(one.loadings, (rows, one.size)) for one in (left, right)])
    return _joined(left, right, loadings, jnp.concatenate([left.prior, right.prior]), change)


def multiplied(left: Markov, right: Markov) -> Markov | None:
    """Returns the form of a product of kernels, whose state is the Kronecker product of the two states."""
    size = left.size * right.size

    def change(a: jax.Array, b: jax.Array) -> jax.Array:
        def outer(a: jax.Array, b: jax.Array) -> jax.Array:
            return a[..., :, None, :, None, :] * b[..., None, :, None, :, :]

        first, second = (_broadcastable(np.eye(one.size), a) for one in (left, right))
        return (outer(a, second + b) + outer(first, b)).reshape(*a.shape[:-3], size, size, a.shape[-1])

    loadings = (left.loadings[:, :, None] * right.loadings[:, None]).reshape(-1, size)
    return _joined(left, right, loadings, jnp.kron(left.prior, right.prior), change)


@formula_dispatch
def markov_form(k: Kernel, A: Tree) -> Markov | None:
    """Returns the kernel's state-space form on these embedded rows, or None if it has none."""
    return None


@markov_form.register
def _(k: Constant, A: Tree) -> Markov:
    return constant(jnp.ones((1, 1), k.variance.dtype), k.variance)


@markov_form.register
def _(k: Sum, A: Tree) -> Markov | None:
    left, right = markov_form(k.left, A[0]), markov_form(k.right, A[1])
    return left and right and added(left, right)


@markov_form.register
def _(k: Product, A: Tree) -> Markov | None:
    left, right = markov_form(k.left, A[0]), markov_form(k.right, A[1])
    return left and right and multiplied(left, right)


@markov_form.register
def _(k: On, A: Tree) -> Markov | None:
    form = markov_form(k.kernel, A)
    return form and form._replace(is_mapped=True)


@markov_form.register
def _(k: Observed, A: Tree) -> Markov | None:
    return None if isinstance(A, ObservedRows) else markov_form(k.kernel, A)


@markov_form.register
def _(k: Cosine, A: jax.Array) -> Markov | None:
    def angles(gaps: jax.Array) -> jax.Array:
        period = k.period.reshape(())
        return phases(gaps, 1 / period, jnp.zeros_like(period), period)

    return rotation(A, angles, k.variance)


@markov_form.register
def _(k: Matern, A: Tree) -> Markov | None:
    if is_user_defined(k, "profile") or not has_closed_form(k):
        return None
    return matern(A, k.nu, matern_rate(k.nu, k.gamma), k.variance)


@markov_form.register
def _(k: Laplacian, A: Tree) -> Markov | None:
    return None if is_user_defined(k, "profile") else matern(A, 0.5, k.gamma, k.variance)
