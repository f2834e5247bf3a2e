"""Rows of weight zero, which no value may depend on, but whose weights have derivatives.

A masked row normally takes a counted row's values, so that nothing in it can spoil a result. The derivative in its
weight needs its own values. So where the weights are differentiated, a masked row keeps them if they can be used.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import compress

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._base.derivatives import (
    for_whole_batch,
    moving,
    scan_safe_custom_jvp,
    select,
    substitute,
    zero_tangents,
)
from jaxkern._base.pytree import Tree, is_float

# A probe is a callable pytree. It computes what will later be computed from the rows, with an entry for each row.
Probe = Callable[[Tree], Tree]


def fill_masked(rows: Tree, weights: jax.Array, kept: jax.Array | None = None) -> Tree:
    """Returns the rows with each one of weight zero replaced by the first counted row, unless it is `kept`."""
    active = weights != 0
    first = jnp.argmax(active, keepdims=True)  # a single index would make XLA gather sharded rows

    def fill(leaf: jax.Array) -> jax.Array:
        stand_in = jnp.where(active.any(), leaf[first], jnp.ones_like(leaf[first]))
        return jnp.where(
            (active if kept is None else kept).reshape(-1, *[1] * (leaf.ndim - 1)), leaf, stand_in
        )

    return jax.tree.map(fill, rows)


def masked_differentiably(
    rows: Tree, weights: jax.Array, probe: Probe | None = None
) -> tuple[Tree, jax.Array]:
    """Returns the filled rows and the weights. A weight has no derivative if its row has lost its own values."""
    kept = _kept_rows(weights, rows, probe)
    return fill_masked(rows, weights, kept), jnp.where(kept, weights, 0)


@scan_safe_custom_jvp
def _kept_rows(weights: jax.Array, rows: Tree, probe: Probe | None) -> jax.Array:
    # Under `vmap`, JAX needs a result to be batched if its rule's is, so this one depends on all that the rule reads.
    empty = [leaf.ravel()[:0].astype(bool) for leaf in jax.tree.leaves((rows, probe)) if _is_number(leaf)]
    return (weights != 0) | jnp.concatenate(empty).any()


@partial(_kept_rows.defjvp, symbolic_zeros=True)
def _kept_rows_jvp(primals: tuple, tangents: tuple) -> tuple[Tree, Tree]:
    found = _kept_rows(*primals)
    if any(moving(tangents[0])):
        rows, probe = lax.stop_gradient(primals[1:])
        mask = moving(tangents[2])

        def probed(parameters: list[jax.Array]) -> Tree:
            return probe and substitute(probe, mask, parameters)(rows)

        # A derivative that is NaN in one row would spoil every parameter's, although that row's weight is zero.
        parameters = select(probe, mask)
        values = jax.jvp(probed, (parameters,), (list(map(jnp.ones_like, parameters)),))
        found |= are_usable((rows, values))
    return found, zero_tangents(found)


def _is_number(leaf: jax.Array) -> bool:
    return not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def are_usable(rows: Tree) -> jax.Array | bool:
    """Returns, for each row, whether its values are finite, and small enough that sums of their squares are too."""
    usable: jax.Array | bool = True
    for leaf in filter(is_float, jax.tree.leaves(rows)):
        usable &= jnp.isfinite(jnp.sum((1e3 * leaf.reshape(len(leaf), -1)) ** 2, axis=1))
    return usable


# The rest of this file adds terms that vanish with the masked rows' weights, but have derivatives in those weights.
#
# Such a term should cost nothing, not even a trace, unless the weights are differentiated. That may happen only after
# other derivatives have been taken, which a `custom_jvp` would not survive. So it is a primitive that holds its
# function unevaluated, gives zeros, and transforms the function until a derivative in the weights calls for it.


_vanishing_p = Primitive("vanishing")
_vanishing_p.multiple_results = True


def add_term(to: Tree, fn: Callable[..., Tree], weights: jax.Array, *inputs: Tree, order: int = 1) -> Tree:
    """Returns `to + fn(masked, *inputs)`, where `masked` is zero but has the derivatives of the zero weights.

    `fn` must go to zero like `masked ** order`, whatever the inputs are, and must close over no traced value. It is
    first evaluated for a derivative of that order.
    """
    leaves, structure = jax.tree.flatten(inputs)
    values, result_structure = jax.tree.flatten(to)

    def flat(masked: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(fn(masked, *jax.tree.unflatten(structure, leaves)))

    any_masked, masked = ~for_whole_batch(jnp.all(weights != 0)), jnp.where(weights == 0, weights, 0)
    terms = _vanishing_p.bind(any_masked, masked, *leaves, fn=flat, shapes=_shapes(values), order=order)
    return jax.tree.unflatten(result_structure, list(map(jnp.add, values, terms)))


def _shapes(values: list[Tree]) -> tuple[jax.core.ShapedArray, ...]:
    return tuple(jax.core.ShapedArray(one.shape, one.dtype) for one in values)


def _zeros(*_: jax.Array, shapes: tuple[jax.core.ShapedArray, ...], **__: object) -> list[jax.Array]:
    return [jnp.zeros(one.shape, one.dtype) for one in shapes]


def _term_jvp(
    primals: Tree, tangents: Tree, *, fn: Callable[..., Tree], shapes: Tree, order: int
) -> tuple[Tree, Tree]:
    """The derivative in the inputs vanishes to the term's order, and that in the weights to one order less."""
    any_masked, *arguments = primals
    moving = [type(one) is not ad.Zero for one in tangents[1:]]

    def part(mask: tuple[bool, ...], order: int) -> list[jax.Array]:
        def change(*both: jax.Array) -> list[jax.Array]:
            given, moves = list(both[: len(mask)]), list(both[len(mask) :])
            of_moving = lambda values: fn(*substitute(given, mask, values))  # noqa: E731
            return jax.jvp(of_moving, (list(compress(given, mask)),), (moves,))[1]

        both = *arguments, *compress(tangents[1:], mask)
        if order:
            return _vanishing_p.bind(any_masked, *both, fn=change, shapes=shapes, order=order)
        return lax.cond(any_masked, change, partial(_zeros, shapes=shapes), *both)

    masks = {(moving[0], *[False] * len(moving[1:])): order - 1, (False, *moving[1:]): order}
    parts = [part(mask, own) for mask, own in masks.items() if any(mask)]
    changes = [reduce(jnp.add, each) for each in zip(*parts, strict=True)]
    return _vanishing_p.bind(*primals, fn=fn, shapes=shapes, order=order), changes


def _term_transpose(
    cotangents: Tree,
    any_masked: Tree,
    masked: Tree,
    *inputs: Tree,
    fn: Callable[..., Tree],
    shapes: Tree,
    order: int,
) -> Tree:
    linear = tuple(map(ad.is_undefined_primal, inputs))
    known = [one for one, is_linear in zip(inputs, linear, strict=True) if not is_linear]
    results, count = _shapes([one.aval for one in compress(inputs, linear)]), len(known)

    def pulled_back(masked: jax.Array, *arguments: jax.Array) -> list[jax.Array]:
        def of_linear(values: list[jax.Array]) -> list[jax.Array]:
            fixed, moved = iter(arguments[:count]), iter(values)
            return fn(masked, *(next(moved if is_linear else fixed) for is_linear in linear))

        return jax.vjp(of_linear, _zeros(shapes=results))[1](list(arguments[count:]))[0]

    cotangents = map(ad.instantiate_zeros, cotangents)
    found = iter(
        _vanishing_p.bind(
            any_masked, masked, *known, *cotangents, fn=pulled_back, shapes=results, order=order
        )
    )
    return None, None, *(next(found) if is_linear else None for is_linear in linear)


def _term_batch(
    operands: Tree, axes: Tree, *, fn: Callable[..., Tree], shapes: Tree, order: int
) -> tuple[Tree, list[int]]:
    size = next(one.shape[axis] for one, axis in zip(operands, axes, strict=True) if axis is not None)
    batched = jax.vmap(fn, tuple(axes[1:]), axis_size=size)
    shapes = tuple(jax.core.ShapedArray((size, *one.shape), one.dtype) for one in shapes)
    terms = _vanishing_p.bind(jnp.any(operands[0]), *operands[1:], fn=batched, shapes=shapes, order=order)
    return terms, [0] * len(terms)


_vanishing_p.def_impl(_zeros)
_vanishing_p.def_abstract_eval(lambda *_, shapes, **__: shapes)
mlir.register_lowering(_vanishing_p, mlir.lower_fun(_zeros))
ad.primitive_jvps[_vanishing_p] = _term_jvp
ad.primitive_transposes[_vanishing_p] = _term_transpose
batching.primitive_batchers[_vanishing_p] = _term_batch
