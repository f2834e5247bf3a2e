"""Shares rows among the devices of a mesh. With no mesh, every operation here is the identity.

Each device holds all points and vectors, which take O(n) memory, and works on its own rows alone.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from jaxkern._base.pytree import Tree

SHARED = PartitionSpec()


@dataclasses.dataclass(frozen=True)
class Devices:
    mesh: Mesh | None = None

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
        """`fn` on every device. The methods below are for use inside it."""
        if self.mesh is None:
            return fn
        # With automatic axes, results mix freely with arrays that know of no mesh. Under `jax.set_mesh`
        # every array knows of it, and the axes must keep their types.
        is_set = jax.sharding.get_abstract_mesh() == self.mesh.abstract_mesh
        mesh = self.mesh if is_set else Mesh(self.mesh.devices, self.mesh.axis_names)
        return jax.shard_map(fn, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    def own(self, n: int) -> tuple[jax.Array, jax.Array]:
        """This device's share of range(n), and which entries of it are not padding."""
        size = -(-n // self.count)
        index = jnp.arange(size, dtype=jnp.int32)
        if self.mesh:
            index += size * lax.axis_index(self.mesh.axis_names)
        return jnp.minimum(index, n - 1), index < n

    def sum(self, tree: Tree) -> Tree:
        return lax.psum(tree, self.mesh.axis_names) if self.mesh else tree

    def join(self, rows: jax.Array, n: int) -> jax.Array:
        return lax.all_gather(rows, self.mesh.axis_names, tiled=True)[:n] if self.mesh else rows
