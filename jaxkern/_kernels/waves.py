"""Draws random Fourier features, or waves: k(a, b) = E amplitude(a) · amplitude(b) · cos(angle(a) − angle(b))."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp, ndtri
from jax.typing import DTypeLike

from jaxkern._base.platform import matmul
from jaxkern._base.pytree import Tree
from jaxkern._kernels.base import Constant, Kernel, On, Product, Sum, has_own_formula
from jaxkern._kernels.categorical import Categorical, scattered
from jaxkern._kernels.dot_product import Linear
from jaxkern._kernels.indexed import Tasks
from jaxkern._kernels.periodic import Cosine, Periodic, SpectralMixture
from jaxkern._kernels.stationary import RBF, Laplacian, Matern, RationalQuadratic, has_closed_form
from jaxkern._kernels.vector import by_feature

# With `stretch`, frequencies come from a mixture of this many scaled copies of the spectrum. The value is a judgement:
# more copies cover the tail more evenly, but leave fewer draws for the spectrum itself.
_STRETCHES = 4


class Waves(NamedTuple):
    amplitudes: jax.Array  # (rows, count)
    angles: jax.Array


def check_has_waves(k: Kernel, purpose: str) -> None:
    for part in k._walk():
        if waves.dispatch(type(part)) is waves.dispatch(Kernel) or has_own_formula(part):
            raise TypeError(
                f"{purpose} is for the built-in stationary kernels, Linear, Tasks and Categorical, with their sums, "
                f"products and maps, not for {part!r}."
            )


def term_count(k: Kernel) -> int:
    """Returns the least number of waves that gives one to each of the kernel's terms."""
    if isinstance(k, Sum):
        return term_count(k.left) + term_count(k.right)
    if isinstance(k, Product):
        return max(term_count(k.left), term_count(k.right))
    return term_count(k.kernel) if isinstance(k, On) else k.count if isinstance(k, SpectralMixture) else 1


@functools.singledispatch
def waves(k: Kernel, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    """Returns `count` random waves at the embedded rows A.

    `stretch` draws more high frequencies and weights them less, by importance sampling. That suits a posterior, whose
    variance lies in the frequencies that the data do not resolve and the prior seldom draws.
    """
    raise NotImplementedError


@waves.register
def _(k: On, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    return waves(k.kernel, A, key, count, stretch)


@waves.register
def _(k: Sum, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    first = count * term_count(k.left) // term_count(k)
    parts = map(waves, (k.left, k.right), A, _keys(key), (first, count - first), (stretch, stretch))
    weighted = [
        part._replace(amplitudes=part.amplitudes * (count / part.angles.shape[1]) ** 0.5) for part in parts
    ]
    return jax.tree.map(lambda *both: jnp.concatenate(both, axis=1), *weighted)


@waves.register
def _(k: Product, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    left, right = map(waves, (k.left, k.right), A, _keys(key), (count, count), (stretch, stretch))
    # Without the shuffle, a product of two sums would pair each term only with those in the same place.
    order = jax.random.permutation(_keys(key)[2], count)
    return Waves(left.amplitudes * right.amplitudes[:, order], left.angles + right.angles[:, order])


@waves.register
def _(k: Constant, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    amplitudes = jnp.full((len(A), count), jnp.sqrt(k.variance))
    return Waves(amplitudes, jnp.zeros_like(amplitudes))


@waves.register
def _(k: Cosine, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    angles = _signs(key, 1, count, A.dtype) * k._angles(A, 0 * A[:1])
    return Waves(jnp.full((len(A), count), jnp.sqrt(k.variance)), angles)


@waves.register
def _(k: Linear | Tasks, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    """These have finitely many features, whose sums under random signs are waves of frequency zero."""
    roots = jnp.sqrt(k.variance)
    features = matmul(A, jnp.hstack([k.factor, jnp.diag(roots)])) if isinstance(k, Tasks) else roots * A
    amplitudes = matmul(features, _signs(key, features.shape[1], count, A.dtype))
    return Waves(amplitudes, jnp.zeros_like(amplitudes))


@waves.register
def _(k: Categorical, A: Tree, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    """Each category adds a normal angle of its own. Two that differ then have E cos = exp(−γ)."""
    columns = sum(leaf[0].size if len(leaf) else 1 for leaf in jax.tree.leaves(A))
    shares = scattered(A, jax.random.bits(_keys(key)[0], (columns, count), jnp.uint32), k.gamma.dtype)
    normal = ndtri(jnp.maximum(shares, 2.0**-25))
    angles = jnp.sum(jnp.sqrt(k.gamma).reshape(1, -1, 1) * normal, axis=1)
    return Waves(jnp.full(angles.shape, jnp.sqrt(k.variance)), angles)


def _keys(key: jax.Array) -> list[jax.Array]:
    return [jax.random.fold_in(key, 100 + index) for index in range(3)]


def _signs(key: jax.Array, rows: int, count: int, dtype: DTypeLike) -> jax.Array:
    return jax.random.rademacher(_keys(key)[0], (rows, count), jnp.float32).astype(dtype)


@waves.register
def _(k: SpectralMixture, A: jax.Array, key: jax.Array, count: int, stretch: bool = False) -> Waves:
    """Each component has its own waves: those of an RBF kernel, with its frequencies added under random signs."""
    parts, (frequencies, gammas) = [], k._tables(A.shape[1])
    for q in range(k.count):
        keys, own = jax.random.split(jax.random.fold_in(key, q)), len(range(q, count, k.count))
        envelope = RBF._assembled(gamma=gammas[q], variance=k.variance[q] * count / own)
        amplitudes, angles = waves(envelope, A, keys[0], own, stretch)
        signs = jax.random.rademacher(keys[1], (A.shape[1], own), jnp.float32).astype(A.dtype)
        parts.append(Waves(amplitudes, angles + matmul(A, 2 * jnp.pi * frequencies[q][:, None] * signs)))
    return jax.tree.map(lambda *each: jnp.concatenate(each, axis=1), *parts)


@waves.register
def _(
    k: RBF | Laplacian | Matern | Periodic | RationalQuadratic,
    A: jax.Array,
    key: jax.Array,
    count: int,
    stretch: bool = False,
) -> Waves:
    A, _, gamma = k._measured(A, A)
    gamma = by_feature(gamma, A)
    keys, d = jax.random.split(key, 3), A.shape[1]

    def draw(sampler: Callable[..., jax.Array], key: jax.Array, *shape: int) -> jax.Array:
        return sampler(key, shape, jnp.float32).astype(A.dtype)  # both float types get the same draws

    def stretched(
        values: jax.Array, most: float, log_ratio: Callable[..., jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Scales each draw by one of a few factors, and returns the draws and their importance weights.

        `log_ratio` gives the log of the ratio of the density under a factor to the true density.
        """
        if not stretch:
            return values, jnp.ones(count, A.dtype)
        factors = jnp.geomspace(1, most, _STRETCHES, dtype=A.dtype)
        values = (
            values
            * factors[jax.random.randint(jax.random.fold_in(key, 100), (1, count), 0, _STRETCHES, jnp.int32)]
        )
        ratios = log_ratio(factors[:, None], values)
        return values, _STRETCHES * jnp.exp(-logsumexp(ratios, axis=0))

    normal = draw(jax.random.normal, keys[0], d, count)
    if isinstance(k, Laplacian):
        frequencies, weights = (
            draw(jax.random.cauchy, keys[0], d, count) * gamma[:, None],
            jnp.ones(count, A.dtype),
        )
    elif isinstance(k, Matern):  # its spectrum is Student's t with 2ν degrees of freedom
        if has_closed_form(k):  # a sum of squares needs no loop of unknown length, as a gamma variable does
            squares = jnp.mean(
                draw(jax.random.normal, keys[1], round(2 * k.nu), count) ** 2, axis=0, keepdims=True
            )
        else:
            squares = (
                jax.random.gamma(keys[1], jnp.asarray(k.nu, A.dtype), (1, count), A.dtype) / k.nu + 1e-30
            )
        squares, weights = stretched(squares, 1e-4, lambda c, u: -k.nu * (jnp.log(c) + u / c - u))
        frequencies = normal * jnp.sqrt(2 * gamma)[:, None] / jnp.sqrt(squares)
    else:
        normal, weights = stretched(
            normal,
            (1 + 10 / d**0.5) ** 0.5,
            lambda c, z: jnp.sum(z**2, axis=0, keepdims=True) * (1 - c**-2) / 2 - d * jnp.log(c),
        )
        frequencies = normal * jnp.sqrt(2 * gamma)[:, None]
        if isinstance(k, RationalQuadratic):  # a mixture of RBF kernels
            frequencies *= jnp.sqrt(jax.random.gamma(keys[1], k.alpha, (1, count), A.dtype) / k.alpha + 1e-30)
    angles = matmul(A, frequencies)
    return Waves(jnp.broadcast_to(jnp.sqrt(k.variance) * jnp.sqrt(weights)[None], angles.shape), angles)
