"""Sums over features, in the forms that an accelerator's compiler fuses."""

import functools
import operator
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

Term = Callable[[jax.Array, jax.Array], jax.Array]  # of γ and a difference
Inputs = tuple[jax.Array, jax.Array, jax.Array]

FUSED_FEATURES = 32  # with more terms than this, XLA stores some of them


def total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def differences(A: jax.Array, B: jax.Array) -> list[jax.Array]:
    """For each feature, aⱼ − bⱼ at all pairs."""
    # Stored by feature, neighbouring threads read neighbouring values, and XLA slices inside one kernel.
    A, B = lax.optimization_barrier((A.T, B.T))
    return [a[:, None] - b[None] for a, b in zip(A, B, strict=True)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def by_differences(term: Term, gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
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


@functools.partial(by_differences.defjvp, symbolic_zeros=True)
def _by_differences_jvp(term: Term, primals: Inputs, tangents: Inputs) -> tuple[jax.Array, jax.Array]:
    def terms(gamma: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
        return term(gamma[:, None, None], A[:, :, None] - B[:, None]).sum(axis=0)

    def varying(index: int, inputs: list[jax.Array], part: jax.Array) -> jax.Array:
        return terms(*[*inputs[:index], part, *inputs[index + 1 :]])

    @jax.checkpoint
    def change(inputs: Inputs, moves: dict[int, jax.Array]) -> jax.Array:
        """Each input's share reads its own copy of the points. XLA would store differences that they shared."""
        shares, copy = [], [part.T for part in inputs]
        for index, move in moves.items():
            copy = lax.optimization_barrier(copy)
            of_one = functools.partial(varying, index, copy)
            shares.append(jax.jvp(of_one, (copy[index],), (move.T,))[1])
        return total(shares)

    moves = {index: move for index, move in enumerate(tangents) if not isinstance(move, SymbolicZero)}
    return by_differences(term, *primals), change(primals, moves)
