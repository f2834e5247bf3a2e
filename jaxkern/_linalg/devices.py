"""Shares rows among the devices of a mesh. With no mesh, every operation here is the identity.

Each device works on its own rows alone. It holds all points and vectors, unless they arrived `sharded`.
"""

import dataclasses
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxkern._base.derivatives import select, substitute
from jaxkern._base.pytree import Tree, is_float, row_count, take

SHARED = PartitionSpec()


@dataclasses.dataclass(frozen=True)
class Devices:
    """An optional mesh, with the operations that divide rows among its devices and combine their results."""

    mesh: Mesh | None = None
    sharded: bool = False  # whether the rows given to `map_rows` and `sum_rows` are already sharded

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh | None):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, not {self.mesh!r}.")

    @property
    def count(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def by_columns(self) -> PartitionSpec:
        return PartitionSpec(None, self.mesh.axis_names if self.mesh else None)

    def run(
        self, fn: Callable[..., Tree], inputs: Tree = SHARED, outputs: Tree = SHARED
    ) -> Callable[..., Tree]:
        """Wraps `fn` to run on every device. `own`, `sum` and `join` are for use inside it."""
        if self.mesh is None:
            return fn
        # With automatic axes, results mix freely with arrays that know of no mesh. Under `jax.set_mesh`
        # every array knows of it, and the axes must keep their types.
        is_set = jax.sharding.get_abstract_mesh() == self.mesh.abstract_mesh
        mesh = self.mesh if is_set else Mesh(self.mesh.devices, self.mesh.axis_names)
        return jax.shard_map(fn, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def agreed(self, tree: Tree) -> Tree:
        """Copies the first device's floats to all devices, and does likewise with their cotangents.

        Each device computes its own copy of a user's values, and on GPUs those may round differently. The devices
        would then leave a loop at different steps, and wait for each other for ever.
        """
        if self.mesh is None:
            return tree
        mask = tuple(map(is_float, jax.tree.leaves(tree)))

        def firsts(leaves: list[jax.Array]) -> list[jax.Array]:
            is_first = lax.axis_index(cast(Mesh, self.mesh).axis_names) == 0
            return self.sum([jnp.where(is_first, leaf, 0) for leaf in leaves])

        return substitute(tree, mask, self.run(firsts)(select(tree, mask))) if any(mask) else tree

    def _by_rows(self, rows: Tree) -> PartitionSpec | None:
        even = self.sharded and not row_count(rows) % self.count
        whole = (
            jax.sharding.get_abstract_mesh().explicit_axes
        )  # under explicit axes, the rows were gathered when read
        return PartitionSpec(self.mesh.axis_names) if self.mesh and even and not whole else None

    def map_rows(self, fn: Callable[[Tree, Tree], jax.Array], shared: Tree, rows: Tree) -> jax.Array:
        """Returns `fn(shared, rows)`, which must give one row of output for each row of input."""
        if spec := self._by_rows(rows):
            return self.run(fn, (SHARED, spec), spec)(shared, rows)
        n = row_count(rows)
        own = lambda rows: take(rows, self.own(n)[0]) if self.mesh else rows  # noqa: E731
        return self.run(lambda shared, rows: self.join(fn(shared, own(rows)), n))(shared, rows)

    def sum_rows(
        self, fn: Callable[[Tree, Tree, jax.Array], Tree], shared: Tree, rows: Tree, V: jax.Array
    ) -> Tree:
        """Returns `fn(shared, rows, V)`, which must be a sum over the rows to which a zero row of V adds nothing."""
        if (spec := self._by_rows(rows)) or not self.mesh:
            return self.run(lambda *inputs: self.sum(fn(*inputs)), (SHARED, spec, spec))(shared, rows, V)

        def own_share(shared: Tree, rows: Tree, V: jax.Array) -> Tree:
            mine, real = self.own(len(V))
            return self.sum(fn(shared, take(rows, mine), jnp.where(real[:, None], V[mine], 0)))

        return self.run(own_share)(shared, rows, V)

    def least(self, values: jax.Array, count: int) -> jax.Array:
        """Returns `argsort(values)[:count]`, without gathering the values on one device."""

        def own_least(_: None, rows: Tree) -> jax.Array:
            return take(rows, jnp.argsort(rows[0])[:count])

        if not self._by_rows(values):
            return jnp.argsort(values)[:count]
        return own_least(None, self.map_rows(own_least, None, (values, jnp.arange(len(values)))))[1]

    def own(self, n: int) -> tuple[jax.Array, jax.Array]:
        """Returns this device's share of range(n), and a mask of the entries that are not padding."""
        size = -(-n // self.count)
        index = jnp.arange(size, dtype=jnp.int32)
        if self.mesh:
            index += size * lax.axis_index(self.mesh.axis_names)
        return jnp.minimum(index, n - 1), index < n

    def sum(self, tree: Tree) -> Tree:
        return lax.psum(tree, self.mesh.axis_names) if self.mesh else tree

    def join(self, rows: jax.Array, n: int) -> jax.Array:
        return lax.all_gather(rows, self.mesh.axis_names, tiled=True)[:n] if self.mesh else rows
