"""Weighted distances between all rows of two tiles, accurate wherever the rows lie."""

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

Term = Callable[[jax.Array, jax.Array], jax.Array]  # of γ and a difference

Inputs = tuple[jax.Array, ...]  # γ, A and B, or for A against itself only γ and A
Moves = tuple[jax.Array | None, ...]  # their tangents

# With this few features, or terms in all, differences cost no more than a matrix product.
_FEW_FEATURES, _FEW_TERMS = 3, 512
_FEW_PAIRS = 16 * 16  # up to here they need no loop
# Up to here a small call writes out its sum over features, which compiles as one loop with no second route.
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
    """Σⱼ term(γⱼ, aⱼ − bⱼ), with no array of a value per pair and feature, under `grad` too."""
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
    """Σⱼ γⱼ (aⱼ − bⱼ)² by a matrix product. Rounding may leave a sum just below 0."""
    cross = matmul(A - centre, (-2 * gamma[None] * (B - centre)).T)
    return norms(gamma, A, centre)[:, None] + norms(gamma, B, centre)[None, :] + cross


def centre_for_product(
    gamma: jax.Array, B: jax.Array, slack: int = 1, allowed: jax.Array | bool = True
) -> tuple[jax.Array, jax.Array]:
    """B's centre, and whether `by_product` is accurate between B's rows and any others.

    The product's error is about ε (‖a‖² + ‖b‖²) ≤ ε (3‖b‖² + 2‖a − b‖²), measured from B's centre. So the
    test needs B alone, and a query never changes the route of the others in its batch. `slack`
    multiplies the error allowed, for results that will not be factorised.
    """
    centre = lax.stop_gradient(B.mean(axis=0, keepdims=True))
    return centre, is_product_accurate(norms(gamma, B, centre), allowed, slack)


def is_product_accurate(norms: jax.Array, allowed: jax.Array | bool, slack: int = 1) -> jax.Array:
    # So s is off by at most about 50 ε in float32, and 800 ε in float64.
    limit = slack * (16 if norms.dtype == jnp.float32 else 256)
    return for_whole_batch(allowed & jnp.all(norms <= limit))


def norms(gamma: jax.Array, rows: jax.Array, centre: jax.Array) -> jax.Array:
    return square(gamma[None], rows - centre).sum(axis=1)


def by_either_route(
    gamma: jax.Array, A: jax.Array, B: jax.Array, slack: int = 1, allowed: jax.Array | bool = True
) -> jax.Array:
    """Σⱼ γⱼ (aⱼ − bⱼ)², by a matrix product where that is safe and a branch costs nothing.

    An accelerator chooses once for all tiles instead, in `routes`.
    """
    few = A.shape[1] <= _FEW_FEATURES or len(A) * len(B) * A.shape[1] <= _FEW_TERMS
    if plan().avoid_waits or few or _is_written_out(A, B):
        return by_differences(square, gamma, A, B)
    centre, safe = centre_for_product(*lax.stop_gradient((gamma, B)), slack, allowed)
    return _by_either(safe, centre, (gamma, A) if A is B else (gamma, A, B))


@jax.custom_jvp
def _by_either(safe: jax.Array, centre: jax.Array, inputs: Inputs) -> jax.Array:
    """The branch holds the bare product, so that XLA fuses the norms with what follows and shares the rest."""
    gamma, A, B = inputs[0], inputs[1], inputs[-1]
    left, right = A - centre, -2 * gamma[None] * (B - centre)
    cross = lax.cond(safe, lambda: matmul(left, right.T), lambda: _by_feature(square, gamma, A, B))
    first, second = (jnp.where(safe, norms(gamma, rows, centre), 0) for rows in (A, B))
    return first[:, None] + second[None] + cross


@partial(_by_either.defjvp, symbolic_zeros=True)
def _by_either_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule for a branch would store the intermediate values of both sides."""
    safe, centre, inputs = primals
    moves = tuple(None if isinstance(move, SymbolicZero) else move for move in tangents[2])
    routes = partial(_change_by_product, centre), _change_by_differences
    branches = (jax.checkpoint(route, prevent_cse=False) for route in routes)
    return _by_either(*primals), lax.cond(safe, *branches, inputs, moves)


def _change_by_differences(inputs: Inputs, moves: Moves) -> jax.Array:
    mask = tuple(move is not None for move in moves)

    def distances(moved: list[jax.Array]) -> jax.Array:
        gamma, *sides = substitute(inputs, mask, moved)
        return _by_feature(square, gamma, sides[0], sides[-1])

    return jax.jvp(distances, (select(inputs, mask),), (jax.tree.leaves(moves),))[1]


def _change_by_product(centre: jax.Array, inputs: Inputs, moves: Moves) -> jax.Array:
    """Σⱼ (aⱼ − bⱼ)(pⱼ − qⱼ), with p = dγ a + 2γ da and q likewise. Its transpose takes one product a moving side."""
    gamma, d_gamma = inputs[0][None], moves[0]
    a, b = inputs[1] - centre, inputs[-1] - centre

    def share(own: jax.Array, move: jax.Array | None, other: jax.Array) -> jax.Array:
        p = total(
            ([] if d_gamma is None else [d_gamma[None] * own]) + ([] if move is None else [2 * gamma * move])
        )
        return (own * p).sum(axis=1)[:, None] + matmul(-p, other.T)

    if moves[1] is None and moves[-1] is None:
        assert d_gamma is not None
        return by_product(d_gamma, inputs[1], inputs[-1], centre)
    if len(inputs) == 2:
        half = share(a, moves[1], a)
        return half + half.T
    parts = [] if d_gamma is None and moves[1] is None else [share(a, moves[1], b)]
    if d_gamma is not None or moves[2] is not None:
        # The barrier keeps XLA from merging the transpose into a product, which is twice as slow on a CPU.
        parts.append(lax.optimization_barrier(share(b, moves[2], a)).T)
    return total(parts)


_GammaAndRows = tuple[jax.Array, jax.Array, jax.Array]

FUSED_FEATURES = 32  # with more terms than this, XLA stores some of them


def total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def differences(A: jax.Array, B: jax.Array) -> list[jax.Array]:
    """For each feature, aⱼ − bⱼ at all pairs."""
    # Stored by feature, neighbouring threads read neighbouring values, and XLA slices inside one kernel.
    A, B = lax.optimization_barrier((A.T, B.T))
    return [a[:, None] - b[None] for a, b in zip(A, B, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def unrolled_differences(term: Term, gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
    """Σⱼ term(γⱼ, aⱼ − bⱼ) at all pairs."""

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
def _by_differences_jvp(
    term: Term, primals: _GammaAndRows, tangents: _GammaAndRows
) -> tuple[jax.Array, jax.Array]:
    def terms(gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
        return term(gamma[:, None, None], A[:, :, None] - B[:, None]).sum(axis=0)

    def varying(index: int, inputs: list[jax.Array], part: jax.Array) -> jax.Array:
        return terms(*[*inputs[:index], part, *inputs[index + 1 :]])

    @jax.checkpoint
    def change(inputs: _GammaAndRows, moves: dict[int, jax.Array]) -> jax.Array:
        """Each input's share reads its own copy of the points. XLA would store differences that they shared."""
        shares, copy = [], [part.T for part in inputs]
        for index, move in moves.items():
            copy = lax.optimization_barrier(copy)
            of_one = functools.partial(varying, index, copy)
            shares.append(jax.jvp(of_one, (copy[index],), (move.T,))[1])
        return total(shares)

    moves = {index: move for index, move in enumerate(tangents) if not isinstance(move, SymbolicZero)}
    return unrolled_differences(term, *primals), change(primals, moves)
