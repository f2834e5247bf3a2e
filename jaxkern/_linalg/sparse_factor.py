"""Vecchia's sparse factor U, with UᵀU ≈ A⁻¹. Row i is the scaled error of predicting row i from its neighbours.

Its transposed products are scatter-adds, so on a GPU their last digits vary between runs. It is never used with a mesh.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxkern._base.platform import chosen_plan, plan
from jaxkern._base.pytree import Pytree, Tree, take
from jaxkern._base.tiles import map_padded, split
from jaxkern._kernels.coordinates import coordinates
from jaxkern._linalg import implicit
from jaxkern._linalg.factor import Factor
from jaxkern._linalg.neighbours import KDTree, coarse_to_fine, tree_order
from jaxkern._linalg.routes import values_per_pair
from jaxkern._linalg.systems import KernelSystem, MatrixSystem


class Graph(NamedTuple):
    """Which rows each row conditions on."""

    order: jax.Array  # as `tree_order` gives it
    active: jax.Array  # whether a row may be conditioned on
    neighbours: jax.Array  # (n, m) row numbers, with −1 for none

    @classmethod
    def of(cls, system: KernelSystem, count: int) -> Self:
        """Finds up to `count` neighbours for each row, among the rows that are not masked."""
        points, active = coordinates(system.kernel, system.rows, system.shift.dtype), system.scale != 0
        tree = KDTree.of(points, active, tree_order(points, active))
        return cls(tree.order, active, tree.earlier(min(count, system.size)))


class _LocalSystem(MatrixSystem):
    def times(self, V: jax.Array) -> jax.Array:
        """XLA fuses a sum with the formula of K's derivative, where a product would store that."""
        return jnp.sum(self.K[None] * V.T[:, None], axis=2).T + self.shift[:, None] * V


def local_system(system: KernelSystem, index: jax.Array) -> tuple[MatrixSystem, Factor]:
    """Returns the system among a few rows, and its factor. An index of −1 gives a row of the identity."""
    rows, scale = take(system.rows, index), jnp.where(index < 0, 0, system.scale[index])
    with chosen_plan(plan()._replace(is_small_call=True)):  # so that distances take no loop and no branch
        K = scale[:, None] * system.kernel._block(rows, rows) * scale[None]
    local = _LocalSystem(jnp.where(index < 0, 1, system.shift[index]), K)
    L = lax.linalg.cholesky(lax.stop_gradient(local).matrix().T, symmetrize_input=False)
    return local, Factor(L[None], jnp.diagonal(L))


def systems_at_once(system: KernelSystem, size: int) -> int:
    """Returns how many local systems of this size make one tile."""
    entries = min(
        plan().kernel_entries, plan().pair_values // max(values_per_pair(system.kernel, system.rows), 1)
    )
    return max(min(entries // size**2, 3 * plan().batch_flops // size**3), 1)


def _map_factor(
    fn: Callable[[jax.Array, jax.Array], jax.Array], system: KernelSystem, graph: Graph
) -> jax.Array:
    """Returns `fn(index, coefficients)` for each row of U, stacked. A row's own number and coefficient come last."""

    def row(neighbours: jax.Array, own: jax.Array) -> jax.Array:
        """The coefficients are the last column of the local inverse, over the root of its last entry."""
        local, factor = local_system(system, index := jnp.append(neighbours, own))
        unit = jnp.zeros_like(local.shift).at[-1].set(1)[:, None]
        column = solve_triangular(factor.tiles[0], unit, lower=True, trans=1) / factor.pivots[-1]
        solution = implicit.Solution(column, jnp.zeros_like(unit), jnp.int32(1))
        column = implicit.attach(local, implicit.DirectInverse(factor), unit, solution).X[:, 0]
        return fn(index, column * lax.rsqrt(column[-1]))

    rows = graph.neighbours, jnp.arange(system.size, dtype=jnp.int32)
    height = systems_at_once(system, graph.neighbours.shape[1] + 1)
    return map_padded(lambda tile: jax.vmap(row)(*tile), rows, height)


def whitened(system: KernelSystem, graph: Graph, B: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns U B and the pivots, without holding U."""

    def row(index: jax.Array, coefficients: jax.Array) -> jax.Array:
        return jnp.append(jnp.sum(coefficients[:, None] * B[index], axis=0), 1 / coefficients[-1])

    both = _map_factor(row, system, graph)
    return both[:, :-1], both[:, -1]


class SparseFactor(Pytree):
    """The factor, in the rows' given order. It is differentiable in the system from which it was made."""

    graph: Graph
    coefficients: jax.Array  # (n, m + 1): those of a row's neighbours, and last its own

    @classmethod
    def of(cls, system: KernelSystem, graph: Graph) -> Self:
        return cls(graph, _map_factor(lambda index, coefficients: coefficients, system, graph))

    @property
    def pivots(self) -> jax.Array:
        """Each row's standard deviation, given its neighbours."""
        return 1 / self.coefficients[:, -1]

    def log_determinant(self) -> jax.Array:
        """Returns that of the matrix (UᵀU)⁻¹, which stands for A."""
        return -2 * jnp.log(self.coefficients[:, -1]).sum()

    def whiten(self, B: jax.Array) -> jax.Array:
        """Returns U B."""

        def tile(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
            return jnp.sum(rows[1][:, :-1, None] * B[rows[0]], axis=1)

        height = max(plan().kernel_entries // (self.coefficients.shape[1] * B.shape[1]), 1)
        return self.coefficients[:, -1:] * B + map_padded(
            tile, (self.graph.neighbours, self.coefficients), height
        )

    def transposed_times(self, W: jax.Array) -> jax.Array:
        """Returns Uᵀ W."""
        return jax.vjp(self.whiten, W)[1](W)[0]

    @jax.jit
    def solve(self, B: jax.Array) -> jax.Array:
        """Returns UᵀU B, which stands for A⁻¹B."""
        return self.transposed_times(self.whiten(B))

    def inverse_diagonal(self) -> jax.Array:
        squares = self._replace(coefficients=self.coefficients**2)
        return squares.transposed_times(jnp.ones_like(self.coefficients[:, :1]))[:, 0]

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """Returns `count` random columns whose covariance is (UᵀU)⁻¹."""
        signs = jax.random.rademacher(key, (len(self.coefficients), count), self.coefficients.dtype)
        return Substitution.of(self).forwards(signs)


# Solves with U itself. They give products with (UᵀU)⁻¹, which stands for the kernel's matrix.

# A substitution takes this many rows at a step on a CPU, and on an accelerator. Each step solves a dense triangle, so
# more rows would waste arithmetic, and fewer would take more steps.
_STEP_ROWS, _ACCELERATOR_STEP_ROWS = 64, 1024


class Substitution(Pytree):
    """A factor together with its rows' order, cut into steps. It is the rows of one step that are solved together."""

    factor: SparseFactor
    steps: jax.Array  # (steps, rows) row numbers, padded with the number n
    places: jax.Array  # each row's place in the order

    @classmethod
    def of(cls, factor: SparseFactor) -> Self:
        sequence, n = coarse_to_fine(*factor.graph[:2]), len(factor.coefficients)
        size = min(_ACCELERATOR_STEP_ROWS if plan().avoid_waits else _STEP_ROWS, n)
        places = (
            jnp.zeros_like(sequence).at[sequence].set(jnp.arange(n, dtype=jnp.int32), unique_indices=True)
        )
        return cls(factor, split(jnp.pad(sequence, (0, -n % size), constant_values=n), size), places)

    def covariance_times(self, V: jax.Array) -> jax.Array:
        """Returns U⁻¹ U⁻ᵀ V, with derivatives in V and in the factor."""
        frozen, factor = lax.stop_gradient(self), self.factor
        solves = partial(_as_solve, frozen.forwards), partial(_as_solve, frozen.backwards)
        half = lax.custom_linear_solve(factor.transposed_times, V, *solves[::-1])
        return lax.custom_linear_solve(factor.whiten, half, *solves)

    def forwards(self, B: jax.Array) -> jax.Array:
        """Returns U⁻¹ B."""

        def step(X: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
            neighbours, earlier, triangle = self._block(rows)
            rest = B.at[rows].get(mode="fill", fill_value=0) - jnp.sum(earlier * X[neighbours], axis=1)
            return X.at[rows].set(solve_triangular(triangle, rest, lower=True), mode="drop"), None

        return lax.scan(step, jnp.zeros_like(B), self.steps)[0]

    def backwards(self, B: jax.Array) -> jax.Array:
        """Returns U⁻ᵀ B."""

        def step(X: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
            neighbours, earlier, triangle = self._block(rows)
            found = solve_triangular(triangle, X.at[rows].get(mode="fill", fill_value=0), lower=True, trans=1)
            return X.at[neighbours].add(-earlier * found[:, None]).at[rows].set(found, mode="drop"), None

        return lax.scan(step, B, self.steps, reverse=True)[0]

    def _block(self, rows: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns a step's neighbours, their coefficients if they are in earlier steps, and U among its own rows."""
        neighbours = self.factor.graph.neighbours.at[rows].get(mode="fill", fill_value=-1)
        coefficients = self.factor.coefficients.at[rows].get(mode="fill", fill_value=1)
        others = jnp.where(neighbours < 0, 0, coefficients[:, :-1])
        columns = self.places[neighbours] - self.places[rows[0]]
        triangle = jnp.diag(coefficients[:, -1]).at[jnp.arange(len(rows), dtype=jnp.int32)[:, None], columns]
        within = triangle.add(others, mode="drop", wrap_negative_indices=False)
        return neighbours, jnp.where(columns < 0, others, 0)[..., None], within


def _as_solve(solve: Tree, _: Tree, B: jax.Array) -> jax.Array:
    return solve(B)
