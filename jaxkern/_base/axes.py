"""Traced arrays on a mesh with explicit axes, as `jax.make_mesh` gives.

Their types say how they are sharded. JAX then refuses most slices of their rows, and any array typed by another mesh.
"""

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxkern._base.pytree import Tree


def explicit_mesh(leaves: list[Tree]) -> AbstractMesh | None:
    """That of the first traced leaf which is on one."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in leaves if isinstance(leaf, jax.core.Tracer))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def is_sharded_by_type(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and any(jax.typeof(leaf).sharding.spec)


def gathered(array: jax.Array) -> jax.Array:
    if not is_sharded_by_type(array):
        return array
    return jax.reshard(array, NamedSharding(jax.typeof(array).sharding.mesh, PartitionSpec()))
