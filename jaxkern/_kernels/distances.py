"""Computes weighted distances between all rows of two tiles, accurately even for rows far from the origin.

There are two routes. Summing differences is always accurate. A matrix product is faster, but its terms cancel, so it
is used only for rows that lie near their centre.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxkern._base.derivatives import for_whole_batch, select, substitute
from jaxkern._base.platform import matmul, plan

Term = Callable[[jax.Array, jax.Array], jax.Array]  # one feature's term, from its γ and a difference

Inputs = tuple[jax.Array, ...]  # γ, A and B, or for A against itself only γ and A
Tangents = tuple[jax.Array | None, ...]  # their tangents

# The limits below affect only speed and memory, and are judgements.
# With at most 3 features, or at most 512 terms in the whole tile, differences cost no more than a matrix product.
_FEW_FEATURES, _FEW_TERMS = 3, 512
# Up to this many pairs, an array with a value for each pair and feature is small, so differences need no loop.
_FEW_PAIRS = 16 * 16
# A small eager call unrolls its sum over features, which compiles as one loop with no branch. The limit on features
# keeps that program short, and the limit on pairs bounds the time lost by not using a matrix product.
_WRITTEN_OUT_FEATURES, _WRITTEN_OUT_PAIRS = 16, 256 * 256


def square(gamma: jax.Array, difference: jax.Array) -> jax.Array:
    # In this order the derivative stays finite when the square overflows.
    return (gamma * difference) * difference


def absolute(gamma: jax.Array, difference: jax.Array) -> jax.Array:
    # Unlike `abs`, this has derivative zero at the kink.
    return gamma * (jnp.sign(difference) * difference)


def _is_written_out(A: jax.Array, B: jax.Array) -> bool:
    few = A.shape[1] <= _WRITTEN_OUT_FEATURES and len(A) * len(B) <= _WRITTEN_OUT_PAIRS
    return few and plan().is_small_call


def by_differences(term: Term, gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
    """Returns Σⱼ term(γⱼ, aⱼ − bⱼ). Even under `grad`, it keeps no array with a value for each pair and feature."""
    if plan().avoid_waits:
        return unrolled_differences(term, gamma, A, B)
    if _is_written_out(A, B):
        terms = lambda g, a, b: map(term, g, differences(a, b))  # noqa: E731
        return jax.checkpoint(lambda *inputs: total(terms(*inputs)))(gamma, A, B)
    if len(A) * len(B) <= _FEW_PAIRS:
        return jax.checkpoint(lambda g, a, b: term(g[None, None], a[:, None] - b[None]).sum(-1))(gamma, A, B)
    return _by_feature(term, gamma, A, B)


def _by_feature(term: Term, gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
    # XLA's CPU back end vectorises one feature at a time well, and a fused sum over features badly.
    feature = jax.checkpoint(lambda g, a, b: term(g, a[:, None] - b[None, :]), prevent_cse=False)
    start = jnp.zeros((len(A), len(B)), A.dtype)
    return lax.scan(lambda total, column: (total + feature(*column), None), start, (gamma, A.T, B.T))[0]


def by_product(gamma: jax.Array, A: jax.Array, B: jax.Array, centre: jax.Array) -> jax.Array:
    """Returns Σⱼ γⱼ (aⱼ − bⱼ)², computed by a matrix product. Rounding may leave a sum just below 0."""
    cross = matmul(A - centre, (-2 * gamma[None] * (B - centre)).T)
    return norms(gamma, A, centre)[:, None] + norms(gamma, B, centre)[None, :] + cross


def centre_for_product(
    gamma: jax.Array, B: jax.Array, slack: int = 1, allowed: jax.Array | bool = True
) -> tuple[jax.Array, jax.Array]:
    """Returns B's centre, and whether `by_product` is accurate between B's rows and any others.

    The product's error is about ε (‖a‖² + ‖b‖²) ≤ ε (3‖b‖² + 2‖a − b‖²), measured from B's centre. So the
    test needs B alone, and a query never changes the route of the others in its batch. `slack`
    multiplies the error allowed, for results that will not be factorised.
    """
    centre = lax.stop_gradient(B.mean(axis=0, keepdims=True))
    return centre, is_product_accurate(norms(gamma, B, centre), allowed, slack)


def is_product_accurate(norms: jax.Array, allowed: jax.Array | bool, slack: int = 1) -> jax.Array:
    """Whether a matrix product is allowed, and accurate for rows with these weighted squared norms."""
    # The error is about 3 ε ‖b‖², so these limits hold it to about 50 ε in float32 and 800 ε in float64.
    limit = slack * (16 if norms.dtype == jnp.float32 else 256)
    return for_whole_batch(allowed & jnp.all(norms <= limit))


def norms(gamma: jax.Array, rows: jax.Array, centre: jax.Array) -> jax.Array:
    """Returns each row's weighted squared distance from `centre`."""
    return square(gamma[None], rows - centre).sum(axis=1)


def by_either_route(
    gamma: jax.Array, A: jax.Array, B: jax.Array, slack: int = 1, allowed: jax.Array | bool = True
) -> jax.Array:
    """Returns Σⱼ γⱼ (aⱼ − bⱼ)², by a matrix product where that is accurate and a branch costs nothing.

    An accelerator instead chooses once for all tiles, in `choose_distance_method` in `_linalg/routes.py`.
    """
    few = A.shape[1] <= _FEW_FEATURES or len(A) * len(B) * A.shape[1] <= _FEW_TERMS
    if plan().avoid_waits or few or _is_written_out(A, B):
        return by_differences(square, gamma, A, B)
    centre, safe = centre_for_product(*lax.stop_gradient((gamma, B)), slack, allowed)
    return _by_either(safe, centre, (gamma, A) if A is B else (gamma, A, B))


@jax.custom_jvp
def _by_either(safe: jax.Array, centre: jax.Array, inputs: Inputs) -> jax.Array:
    """Only the bare product is inside the branch, so that XLA can fuse the norms with what follows."""
    gamma, A, B = inputs[0], inputs[1], inputs[-1]
    left, right = A - centre, -2 * gamma[None] * (B - centre)
    cross = lax.cond(safe, lambda: matmul(left, right.T), lambda: _by_feature(square, gamma, A, B))
    first, second = (jnp.where(safe, norms(gamma, rows, centre), 0) for rows in (A, B))
    return first[:, None] + second[None] + cross


@partial(_by_either.defjvp, symbolic_zeros=True)
def _by_either_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule for a branch would store the intermediate values of both sides."""
    safe, centre, inputs = primals
    nonzero = tuple(None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents[2])
    routes = partial(_jvp_by_product, centre), _jvp_by_differences
    branches = (jax.checkpoint(route, prevent_cse=False) for route in routes)
    return _by_either(*primals), lax.cond(safe, *branches, inputs, nonzero)


def _jvp_by_differences(inputs: Inputs, tangents: Tangents) -> jax.Array:
    mask = tuple(tangent is not None for tangent in tangents)

    def distances(moved: list[jax.Array]) -> jax.Array:
        gamma, *sides = substitute(inputs, mask, moved)
        return _by_feature(square, gamma, sides[0], sides[-1])

    return jax.jvp(distances, (select(inputs, mask),), (jax.tree.leaves(tangents),))[1]


def _jvp_by_product(centre: jax.Array, inputs: Inputs, tangents: Tangents) -> jax.Array:
    """Returns the tangent Σⱼ (aⱼ − bⱼ)(pⱼ − qⱼ), with p = dγ a + 2γ da and q likewise for b.

    Its transpose takes one matrix product for each side that has a tangent.
    """
    gamma, d_gamma = inputs[0][None], tangents[0]
    a, b = inputs[1] - centre, inputs[-1] - centre

    def side_term(own: jax.Array, tangent: jax.Array | None, other: jax.Array) -> jax.Array:
        p = total(
            ([] if d_gamma is None else [d_gamma[None] * own])
            + ([] if tangent is None else [2 * gamma * tangent])
        )
        return (own * p).sum(axis=1)[:, None] + matmul(-p, other.T)

    if tangents[1] is None and tangents[-1] is None:
        assert d_gamma is not None
        return by_product(d_gamma, inputs[1], inputs[-1], centre)
    if len(inputs) == 2:
        half = side_term(a, tangents[1], a)
        return half + half.T
    parts = [] if d_gamma is None and tangents[1] is None else [side_term(a, tangents[1], b)]
    if d_gamma is not None or tangents[2] is not None:
        # The barrier keeps XLA from merging the transpose into a product, which is twice as slow on a CPU.
        parts.append(lax.optimization_barrier(side_term(b, tangents[2], a)).T)
    return total(parts)


# Sums of differences, in the form that an accelerator's compiler fuses into one GPU kernel.

_GammaAndRows = tuple[jax.Array, jax.Array, jax.Array]

# This is the most features in one fused sum. With more, XLA stores some of the terms (see docs/gpu.md).
FUSED_FEATURES = 32


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """Returns the sum of the terms, without the initial zero that `sum` would add."""
    return functools.reduce(operator.add, terms)


def differences(A: jax.Array, B: jax.Array) -> list[jax.Array]:
    """Returns, for each feature j, the matrix of aⱼ − bⱼ at all pairs."""
    # Stored by feature, neighbouring threads read neighbouring values, and XLA slices inside one kernel.
    A, B = lax.optimization_barrier((A.T, B.T))
    return [a[:, None] - b[None] for a, b in zip(A, B, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def unrolled_differences(term: Term, gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
    """Returns Σⱼ term(γⱼ, aⱼ − bⱼ) at all pairs, unrolled over groups of up to `FUSED_FEATURES` features."""

    def group(gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
        return total(map(term, gamma, differences(A, B)))

    count = -(-len(gamma) // FUSED_FEATURES)
    if count == 1:
        return group(gamma, A, B)

    def in_groups(rows: jax.Array) -> jax.Array:
        padded = jnp.pad(rows, ((0, 0), (0, -len(gamma) % count)))
        return padded.reshape(len(rows), count, padded.shape[1] // count).swapaxes(0, 1)

    groups = in_groups(gamma[None])[:, 0], in_groups(A), in_groups(B)
    return lax.scan(
        lambda sums, one: (sums + group(*one), None), jnp.zeros((len(A), len(B)), A.dtype), groups
    )[0]


@functools.partial(unrolled_differences.defjvp, symbolic_zeros=True)
def _unrolled_differences_jvp(
    term: Term, primals: _GammaAndRows, tangents: _GammaAndRows
) -> tuple[jax.Array, jax.Array]:
    def terms(gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
        return term(gamma[:, None, None], A[:, :, None] - B[:, None]).sum(axis=0)

    def varying(index: int, inputs: list[jax.Array], part: jax.Array) -> jax.Array:
        return terms(*[*inputs[:index], part, *inputs[index + 1 :]])

    @jax.checkpoint
    def change(inputs: _GammaAndRows, nonzero: dict[int, jax.Array]) -> jax.Array:
        """Each input's term reads its own copy of the points, since XLA would store shared differences."""
        parts, copy = [], [part.T for part in inputs]
        for index, tangent in nonzero.items():
            copy = lax.optimization_barrier(copy)
            of_one = functools.partial(varying, index, copy)
            parts.append(jax.jvp(of_one, (copy[index],), (tangent.T,))[1])
        return total(parts)

    nonzero = {
        index: tangent for index, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)
    }
    return unrolled_differences(term, *primals), change(primals, nonzero)
