"""Scales a kernel to the data: where each of its parameters starts, and how far a step of tuning moves it."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.pytree import Tree, take
from jaxkern._base.rows import ObservedRows, SparseRows, points_of
from jaxkern._host.parameters import is_user_defined
from jaxkern._kernels.base import Combination, Constant, Kernel, On, Product, Sum, mean_diagonal
from jaxkern._kernels.categorical import Categorical
from jaxkern._kernels.dot_product import Linear, Polynomial, Tanimoto
from jaxkern._kernels.indexed import Precomputed, Tasks
from jaxkern._kernels.networks import WideNetwork
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.periodic import Cosine, Periodic, SpectralMixture
from jaxkern._kernels.sparse_tiles import sparse_differences
from jaxkern._kernels.stationary import Stationary
from jaxkern._kernels.tangent import Tangent
from jaxkern._tuning.guess import Guess, rescaled, spread_rows
from jaxkern._tuning.periodogram import spectral_peaks, starting_period

# A `SpectralMixture` has two starts from the data: the spectrum's peaks, and slow waves of several lengthscales.
SPECTRAL_STARTS = 2


@functools.singledispatch
def scaled_to_data(k: Kernel, A: Tree, guess: Guess) -> Kernel:
    """Returns k with starting parameters that suit the embedded rows A, as `guess` directs."""
    return rescaled(k, A, guess)


@scaled_to_data.register
def _(k: Constant | Tanimoto, A: Tree, guess: Guess) -> Kernel:
    return k._replace(variance=guess.variance)


@scaled_to_data.register
def _(k: Sum, A: Tree, guess: Guess) -> Kernel:
    return k._replace(
        left=scaled_to_data(k.left, A[0], guess.for_term(is_left=True)),
        right=scaled_to_data(k.right, A[1], guess.for_term(is_left=False)),
    )


@scaled_to_data.register
def _(k: Product, A: Tree, guess: Guess) -> Kernel:
    left = scaled_to_data(k.left, A[0], guess)
    rest = guess._replace(variance=guess.variance / mean_diagonal(left, A[0], guess.share))
    return k._replace(left=left, right=scaled_to_data(k.right, A[1], rest))


@scaled_to_data.register
def _(k: On, A: Tree, guess: Guess) -> Kernel:
    return k._replace(kernel=scaled_to_data(k.kernel, A, guess))


@scaled_to_data.register
def _(k: Polynomial, A: Tree, guess: Guess) -> Kernel:
    half = guess.variance ** (1 / k.degree) / 2
    sizes = _mean_squares(A, guess)
    return k._replace(c=jnp.where(k.c > 0, half, 0), gamma=half * inverse_size(k.gamma, sizes))


@scaled_to_data.register
def _(k: Linear, A: Tree, guess: Guess) -> Kernel:
    sizes = _mean_squares(A, guess)
    return k._replace(variance=guess.variance * inverse_size(k.variance, sizes))


@scaled_to_data.register
def _(k: Tasks, A: jax.Array, guess: Guess) -> Kernel:
    """Each task's variance follows that of its own targets."""
    members = k._one_hot(A) if is_user_defined(k, "evaluate") else A
    shares, mean = guess.share[:, None] * members, jnp.sum(guess.share * guess.signal)
    sizes = jnp.sum(shares * (guess.signal - mean)[:, None] ** 2, axis=0) / shares.sum(axis=0)
    sizes /= jnp.sum(guess.share * (guess.signal - mean) ** 2)
    growth = guess.variance * jnp.where(sizes > 0, sizes, 1) / jnp.diagonal(k.covariance)
    growth = lax.stop_gradient(jnp.where(jnp.isfinite(growth), growth, 1))
    return k._replace(factor=k.factor * jnp.sqrt(growth)[:, None], variance=k.variance * growth)


@scaled_to_data.register
def _(k: Precomputed | Tangent, A: jax.Array, guess: Guess) -> Kernel:
    unit = k._replace(variance=jnp.ones_like(k.variance))
    return k._replace(variance=guess.variance / mean_diagonal(unit, A, guess.share))


@scaled_to_data.register
def _(k: WideNetwork, A: Tree, guess: Guess) -> Kernel:
    """The bias takes from a half to a thousandth of the first layer's variance, and the weights set k(x, x)."""
    shallow = k._replace(weight_variance=jnp.ones_like(k.weight_variance))
    inputs = jnp.sum(guess.share * shallow._input_sizes(A))
    ratio = jnp.where(inputs > 0, inputs, 1) * 1e-3**guess.fineness * jnp.sign(k.bias_variance)
    ratio = jnp.where(guess.keeps_lengths, k.bias_variance / k.weight_variance, ratio)

    def at(weight_variance: jax.Array) -> WideNetwork:
        return k._replace(weight_variance=weight_variance, bias_variance=ratio * weight_variance)

    def nearer(_: int, weight_variance: jax.Array) -> jax.Array:
        shortfall = guess.variance / mean_diagonal(at(weight_variance), A, guess.share)
        return weight_variance * shortfall ** (1 / (k.depth + 1))

    found = lax.fori_loop(0, 8, nearer, k.weight_variance)
    return k._replace(weight_variance=found, bias_variance=ratio * found)


@scaled_to_data.register
def _(k: Observed, A: Tree, guess: Guess) -> Kernel:
    scaled = k._replace(kernel=scaled_to_data(k.kernel, points_of(A), guess))
    if not isinstance(A, ObservedRows):
        return scaled
    # Scale again, since an observation need not have f's variance. A slope's is f's over a squared lengthscale. Each
    # row is compared with its own variance, so that none counts for more through its units.
    variances, squares = scaled._diagonal(A), guess.share * guess.signal**2
    ratio = jnp.sum(jnp.where(variances > 0, squares / variances, 0)) / squares.sum()
    growth = lax.stop_gradient(
        guess.variance * jnp.where(ratio > 0, ratio, 1 / mean_diagonal(scaled, A, guess.share))
    )
    return k._replace(
        kernel=scaled_to_data(k.kernel, A.points, guess._replace(variance=guess.variance * growth))
    )


@scaled_to_data.register
def _(k: Cosine, A: jax.Array, guess: Guess) -> Kernel:
    return k._replace(period=starting_period(k.period, A, guess), variance=guess.variance)


@scaled_to_data.register
def _(k: Periodic, A: Tree, guess: Guess) -> Kernel:
    # The lengthscale is relative to the period, so the rows' spacing says nothing about it.
    gamma = jnp.full_like(k.gamma, 2 / A.shape[1]) * 8 ** (guess.fineness - 0.3)
    return k._replace(
        gamma=jnp.where(guess.keeps_lengths, k.gamma, gamma),
        period=starting_period(k.period, A, guess),
        variance=guess.variance,
    )


@scaled_to_data.register
def _(k: Categorical, A: Tree, guess: Guess) -> Kernel:
    # Categories start well correlated, since γ has no gradient left once they are independent.
    columns = sum(leaf[0].size for leaf in jax.tree.leaves(A))
    gamma = jnp.full_like(k.gamma, 0.3 / columns) * 4**guess.fineness
    return k._replace(gamma=jnp.where(guess.keeps_lengths, k.gamma, gamma), variance=guess.variance)


@scaled_to_data.register
def _(k: SpectralMixture, A: jax.Array, guess: Guess) -> Kernel:
    start, order = next(guess.peaks), jnp.arange(k.count, dtype=A.dtype)[:, None]
    lines, shares = spectral_peaks(A, guess, k.count)
    spans = jnp.ptp(A, axis=0)[None]
    slow = (order + 1) / (4 * k.count * jnp.where(spans > 0, spans, 1))
    gamma = inverse_size(A[0], guess.column_sizes(A)) / 2
    gamma = gamma[None] * guess.factor_on_gamma(guess.neighbours(A, gamma))
    frequency = jnp.where((start == 0) & (lines > 0), lines, slow).reshape(k.frequency.shape)
    gamma = (gamma / jnp.where(start == 1, 4**order, 4)).reshape(k.gamma.shape)
    return k._replace(
        frequency=jnp.where(start < 0, k.frequency, frequency),
        gamma=jnp.where(guess.keeps_lengths, k.gamma, gamma),
        variance=guess.variance * jnp.where(start == 0, shares, 1 / k.count),
    )


@scaled_to_data.register
def _(k: Stationary, A: Tree, guess: Guess) -> Kernel:
    if isinstance(A, SparseRows):
        apart = sparse_differences(k._term, take(A, spread_rows(guess.share)), A)
        gamma = inverse_size(k.gamma, guess.share * apart.mean(axis=0))
        gamma *= guess.factor_on_gamma(gamma * apart)
    else:
        gamma = inverse_size(k.gamma, guess.column_sizes(A, k._power)) / 2
        gamma *= guess.factor_on_gamma(guess.neighbours(A, gamma, k._power))
    return k._replace(gamma=jnp.where(guess.keeps_lengths, k.gamma, gamma), variance=guess.variance)


def _mean_squares(A: Tree, guess: Guess) -> jax.Array:
    """Returns each column's weighted mean square. Sparse rows have one γ, for which only the total counts."""
    return jnp.sum(guess.share[:, None] * (A.values if isinstance(A, SparseRows) else A) ** 2, axis=0)


def inverse_size(like: jax.Array, sizes: jax.Array) -> jax.Array:
    """Returns a γ, shaped as `like`, for which Σⱼ γⱼ sizesⱼ is 1. A feature of size zero counts as of size one."""
    sizes = sizes * len(sizes) if like.ndim else sizes.sum()
    return 1 / jnp.where(sizes > 0, sizes, 1)


def period_scale(period: jax.Array, A: jax.Array) -> jax.Array:
    """Returns 1 / (cycles in the data), at most 1, so that a unit move shifts the last cycle by about one period."""
    spans = jnp.ptp(A, axis=0)
    return jnp.minimum(period / (spans if period.ndim else spans.max()), 1)


@functools.singledispatch
def parameter_scales(k: Kernel, A: Tree) -> Kernel:
    """Returns how far a unit move takes each parameter, so that the objective curves about equally in all of them."""
    return _ones(k)


@parameter_scales.register
def _(k: Combination, A: Tree) -> Kernel:
    return _ones(k)._replace(left=parameter_scales(k.left, A[0]), right=parameter_scales(k.right, A[1]))


@parameter_scales.register
def _(k: On, A: Tree) -> Kernel:
    return _ones(k)._replace(kernel=parameter_scales(k.kernel, A))


@parameter_scales.register
def _(k: Observed, A: Tree) -> Kernel:
    return _ones(k)._replace(kernel=parameter_scales(k.kernel, points_of(A)))


@parameter_scales.register
def _(k: Cosine | Periodic, A: jax.Array) -> Kernel:
    return _ones(k)._replace(period=period_scale(k.period, A))


@parameter_scales.register
def _(k: SpectralMixture, A: jax.Array) -> Kernel:
    cycles = k.frequency * (jnp.ptp(A, axis=0)[None] if k.frequency.ndim > 1 else jnp.ptp(A))
    return _ones(k)._replace(frequency=1 / jnp.maximum(cycles, 1))


def _ones(k: Kernel) -> Kernel:
    return jax.tree.map(jnp.ones_like, k)
