"""The leading eigenpairs of a centred kernel matrix, with derivatives that ignore how the rest are spaced."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.info import FitError
from jaxkern._base.platform import matmul, plan
from jaxkern._host.placement import check_size
from jaxkern._linalg.cg import conjugate_gradients, default_aim
from jaxkern._linalg.implicit import implicit_root, inner, relative_residual
from jaxkern._linalg.systems import System

_DEPTH, _SPARE, _MOST_RESTARTS = 4, 8, 60


class Eigenpairs(NamedTuple):
    values: jax.Array  # falling
    vectors: jax.Array


def _centre(V: jax.Array) -> jax.Array:
    return V - V.mean(axis=0, keepdims=True)


def centred_times(system: System, V: jax.Array) -> jax.Array:
    return _centre(system.times(_centre(V)))


def check_decomposable(n: int, data: jax.Array, what: str, cure: str, *, wide: bool = False) -> None:
    """Refuse an eigendecomposition of n rows, in the float type and on the device of `data`, that would fail."""
    needed, start = 4 * n**2 * (8 if wide else data.dtype.itemsize), f"{what} of {n:,} rows"
    if n > plan().eigh_rows:
        raise FitError(
            f"{start} needs an eigendecomposition, which this device gives up to {plan().eigh_rows:,}. {cure}"
        )
    check_size(start, needed, data, cure)


def _leading(matrix: jax.Array, count: int) -> Eigenpairs:
    values, vectors = jnp.linalg.eigh(matrix)
    return Eigenpairs(values[::-1][:count], vectors[:, ::-1][:, :count])


def krylov_size(count: int) -> int:
    return _DEPTH * (count + _SPARE)


def by_decomposition(system: System, count: int) -> tuple[Eigenpairs, jax.Array]:
    """The leading pairs, with one more than `count` if there is one."""
    return _leading(_centre(_centre(system.dense().K).T), count + 1), jnp.int32(1)


def by_iteration(system: System, count: int, key: jax.Array) -> tuple[Eigenpairs, jax.Array]:
    """As `by_decomposition`, by restarted block Lanczos. Also returns how many products it took."""
    width, dtype = count + _SPARE, system.shift.dtype
    State = tuple[Eigenpairs, jax.Array, jax.Array, jax.Array]

    def restart(state: State) -> State:
        def extend(index: jax.Array, built: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            basis, images, block = built
            # Householder's QR stays orthogonal when the new block adds nothing, as with a kernel of low rank.
            put = partial(lax.dynamic_update_slice_in_dim, start_index=index * width, axis=1)
            block = lax.dynamic_slice_in_dim(jnp.linalg.qr(put(basis, block))[0], index * width, width, 1)
            image = centred_times(system, block)
            return put(basis, block), put(images, image), image

        blank = jnp.zeros((system.size, _DEPTH * width), dtype)
        basis, images, _ = lax.fori_loop(0, _DEPTH, extend, (blank, blank, state[0].vectors))
        small = _leading(inner(basis, images, full=True), width)
        vectors = matmul(basis, small.vectors)
        errors = jnp.linalg.norm(matmul(images, small.vectors) - vectors * small.values[None], axis=0)
        return (
            Eigenpairs(small.values, vectors),
            errors[:count].max() / small.values[0],
            state[1],
            state[3] + 1,
        )

    def going(state: State) -> jax.Array:
        rounding = (state[1] < 1000 * float(jnp.finfo(dtype).eps)) & (state[1] > state[2] / 2)
        return (state[1] > default_aim(dtype) / 100) & ~rounding & (state[3] < _MOST_RESTARTS)

    start = Eigenpairs(jnp.zeros(width, dtype), jax.random.normal(key, (system.size, width), dtype))
    far = jnp.asarray(jnp.inf, dtype)
    found, _, _, restarts = lax.while_loop(going, restart, (start, far, far, jnp.int32(0)))
    return Eigenpairs(found.values[: count + 1], found.vectors[:, : count + 1]), _DEPTH * restarts


def rounding_level(system: System) -> jax.Array:
    """Below this, an eigenvalue may be made of the rounding in K."""
    return 10 * float(jnp.finfo(system.shift.dtype).eps) * jnp.abs(system.diagonal()).sum()


def is_resolved(pairs: Eigenpairs, system: System) -> jax.Array:
    return pairs.values > rounding_level(system)


def _conditions(pairs: Eigenpairs, system: System) -> Eigenpairs:
    values, V = pairs
    return Eigenpairs((inner(V, V) - 1) / 2, centred_times(system, V) - V * values[None])


def _inverse_jacobian(pairs: Eigenpairs, system: System) -> Callable[[Eigenpairs], Eigenpairs]:
    """Among the kept vectors it divides by gaps. Outside them, λⱼ − K is positive definite, so CG solves."""
    (values, V), resolved = pairs, is_resolved(pairs, system)[None]
    gaps, aim = values[:, None] - values[None], default_aim(values.dtype)
    rounding = 100 * float(jnp.finfo(values.dtype).eps) * values[0]
    gains = jnp.where((jnp.abs(gaps) > rounding) & resolved, 1 / gaps, 0)

    def outside(W: jax.Array) -> jax.Array:
        return jnp.where(resolved, W - matmul(V, inner(V, W, full=True)), 0)

    def times(W: jax.Array) -> jax.Array:
        return outside(W * (values + rounding / 10)[None] - centred_times(system, W))

    def solve(_: Callable, B: jax.Array) -> jax.Array:
        B = outside(outside(B))
        found = conjugate_gradients(times, lambda W: W, B, aim, 2000)[0]
        return jnp.where(relative_residual(found.residual, B) <= 100 * aim, found.X, jnp.nan)

    def apply(rhs: Eigenpairs) -> Eigenpairs:
        along = inner(V, rhs.vectors, full=True)
        rest = lax.custom_linear_solve(times, rhs.vectors, solve, symmetric=True)
        return Eigenpairs(-jnp.diagonal(along), V * rhs.values[None] + matmul(V, gains * along) - rest)

    return apply


def with_derivatives(pairs: Eigenpairs, system: System) -> Eigenpairs:
    return implicit_root(_conditions, _inverse_jacobian, pairs, system)


def _spectrum(C: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(C))
    return jnp.sqrt(jnp.maximum(values, 0)), vectors


@jax.custom_jvp
def symmetric_root(C: jax.Array) -> jax.Array:
    roots, vectors = _spectrum(C)
    return matmul(vectors * roots[None], vectors.T)


@symmetric_root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Solves S dS + dS S = dC. The derivative of `eigh` itself divides by gaps between eigenvalues."""
    root = symmetric_root(*primals)
    roots, vectors = _spectrum(*primals)
    sums = roots[:, None] + roots[None, :]
    resolved = sums > jnp.sqrt(jnp.finfo(sums.dtype).eps) * roots[-1]
    gains = jnp.where(resolved, 1 / jnp.where(resolved, sums, 1), 0)

    def solve(_: object, change: jax.Array) -> jax.Array:
        return matmul(matmul(vectors, gains * matmul(matmul(vectors.T, change), vectors)), vectors.T)

    return root, lax.custom_linear_solve(
        lambda dS: matmul(root, dS) + matmul(dS, root), tangents[0], solve, symmetric=True
    )
