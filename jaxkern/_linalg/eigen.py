"""Leading eigenpairs of a centred kernel matrix, and matrix square roots, with derivatives safe at tied eigenvalues."""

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

# These three are judgements. More blocks in the Krylov basis take more memory, but need fewer restarts.
# More vectors beyond those asked for make each product dearer, but speed convergence where eigenvalues are close.
# The limit on restarts bounds the time spent on a run that does not converge.
_KRYLOV_BLOCKS, _OVERSAMPLING, _MOST_RESTARTS = 4, 8, 60


class Eigenpairs(NamedTuple):
    values: jax.Array  # in descending order
    vectors: jax.Array


def _centre(V: jax.Array) -> jax.Array:
    return V - V.mean(axis=0, keepdims=True)


def centred_times(system: System, V: jax.Array) -> jax.Array:
    return _centre(system.times(_centre(V)))


def check_decomposable(n: int, data: jax.Array, what: str, cure: str, *, wide: bool = False) -> None:
    """Raises if decomposing n rows would fail on the device of `data`, in its float type or in float64 if `wide`."""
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
    """Returns the number of basis vectors that `by_iteration` holds to find `count` eigenpairs."""
    return _KRYLOV_BLOCKS * (count + _OVERSAMPLING)


def by_decomposition(system: System, count: int) -> tuple[Eigenpairs, jax.Array]:
    """Returns the leading `count` + 1 pairs, or all if there are fewer, by `eigh`, and a step count of one."""
    return _leading(_centre(_centre(system.dense().K).T), count + 1), jnp.int32(1)


def by_iteration(system: System, count: int, key: jax.Array) -> tuple[Eigenpairs, jax.Array]:
    """Returns the leading `count` + 1 pairs by restarted block Lanczos, and the number of products it took."""
    width, dtype = count + _OVERSAMPLING, system.shift.dtype
    State = tuple[Eigenpairs, jax.Array, jax.Array, jax.Array]

    def restart(state: State) -> State:
        def extend(index: jax.Array, built: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            basis, images, block = built
            # Householder's QR stays orthogonal when the new block adds nothing, as with a kernel of low rank.
            put = partial(lax.dynamic_update_slice_in_dim, start_index=index * width, axis=1)
            block = lax.dynamic_slice_in_dim(jnp.linalg.qr(put(basis, block))[0], index * width, width, 1)
            image = centred_times(system, block)
            return put(basis, block), put(images, image), image

        blank = jnp.zeros((system.size, _KRYLOV_BLOCKS * width), dtype)
        basis, images, _ = lax.fori_loop(0, _KRYLOV_BLOCKS, extend, (blank, blank, state[0].vectors))
        ritz = _leading(inner(basis, images, full=True), width)
        vectors = matmul(basis, ritz.vectors)
        errors = jnp.linalg.norm(matmul(images, ritz.vectors) - vectors * ritz.values[None], axis=0)
        return (
            Eigenpairs(ritz.values, vectors),
            errors[:count].max() / ritz.values[0],
            state[1],
            state[3] + 1,
        )

    def unfinished(state: State) -> jax.Array:
        rounding = (state[1] < 1000 * float(jnp.finfo(dtype).eps)) & (state[1] > state[2] / 2)
        return (state[1] > default_aim(dtype) / 100) & ~rounding & (state[3] < _MOST_RESTARTS)

    start = Eigenpairs(jnp.zeros(width, dtype), jax.random.normal(key, (system.size, width), dtype))
    infinity = jnp.asarray(jnp.inf, dtype)
    found, _, _, restarts = lax.while_loop(unfinished, restart, (start, infinity, infinity, jnp.int32(0)))
    return Eigenpairs(found.values[: count + 1], found.vectors[:, : count + 1]), _KRYLOV_BLOCKS * restarts


def rounding_level(system: System) -> jax.Array:
    """Returns the level below which an eigenvalue may be only the rounding error of K."""
    return 10 * float(jnp.finfo(system.shift.dtype).eps) * jnp.abs(system.diagonal()).sum()


def is_resolved(pairs: Eigenpairs, system: System) -> jax.Array:
    return pairs.values > rounding_level(system)


# Derivatives of the eigenpairs, by the implicit function theorem.


def _conditions(pairs: Eigenpairs, system: System) -> Eigenpairs:
    values, V = pairs
    return Eigenpairs((inner(V, V) - 1) / 2, centred_times(system, V) - V * values[None])


def _inverse_jacobian(pairs: Eigenpairs, system: System) -> Callable[[Eigenpairs], Eigenpairs]:
    """Returns the function that inverts the Jacobian of `_conditions`.

    Within the span of the kept vectors, it divides by gaps between eigenvalues. Outside that span λⱼ − K is positive
    definite, so it solves by CG.
    """
    (values, V), resolved = pairs, is_resolved(pairs, system)[None]
    gaps, aim = values[:, None] - values[None], default_aim(values.dtype)
    rounding = 100 * float(jnp.finfo(values.dtype).eps) * values[0]
    inverse_gaps = jnp.where((jnp.abs(gaps) > rounding) & resolved, 1 / gaps, 0)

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
        return Eigenpairs(-jnp.diagonal(along), V * rhs.values[None] + matmul(V, inverse_gaps * along) - rest)

    return apply


def with_derivatives(pairs: Eigenpairs, system: System) -> Eigenpairs:
    """Returns the same pairs, with their derivatives with respect to the system attached."""
    return implicit_root(_conditions, _inverse_jacobian, pairs, system)


# The symmetric square root of a matrix, whose derivative stays finite at repeated eigenvalues.


def _spectrum(C: jax.Array) -> tuple[jax.Array, jax.Array]:
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(C))
    return jnp.sqrt(jnp.maximum(values, 0)), vectors


@jax.custom_jvp
def symmetric_root(C: jax.Array) -> jax.Array:
    roots, vectors = _spectrum(C)
    return matmul(vectors * roots[None], vectors.T)


@symmetric_root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Solves the Sylvester equation S dS + dS S = dC. The derivative of `eigh` would divide by eigenvalue gaps."""
    root = symmetric_root(*primals)
    roots, vectors = _spectrum(*primals)
    sums = roots[:, None] + roots[None, :]
    resolved = sums > jnp.sqrt(jnp.finfo(sums.dtype).eps) * roots[-1]
    inverse_sums = jnp.where(resolved, 1 / jnp.where(resolved, sums, 1), 0)

    def solve(_: object, change: jax.Array) -> jax.Array:
        return matmul(matmul(vectors, inverse_sums * matmul(matmul(vectors.T, change), vectors)), vectors.T)

    return root, lax.custom_linear_solve(
        lambda dS: matmul(root, dS) + matmul(dS, root), tangents[0], solve, symmetric=True
    )
