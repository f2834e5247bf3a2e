"""Products K V that store no kernel value: by XLA for a column or two, and by Mosaic GPU for more."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import matmul, plan, wants_mosaic
from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.tiles import merge, split, sum_tiles, tile_shape
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.elementwise import Elementwise, elementwise
from jaxkern._kernels.unrolled import FUSED_FEATURES, differences

Product = Callable[[Kernel, Tree, Tree, jax.Array], jax.Array]

# A thread's registers hold the sums of this many columns. Past two such groups, the matrix product outweighs
# the kernel's values, and storing them costs little.
_MOSAIC_GROUP = 68


def product_for(k: Kernel, A: Tree, B: Tree, V: jax.Array) -> Product | None:
    """The fused product for these shapes, if there is one. It has no derivatives."""
    columns = V.shape[1]
    mosaic = wants_mosaic() and V.dtype == jnp.float32 and columns <= 2 * _MOSAIC_GROUP and _card_has_mosaic()
    if not (plan().fused_columns and row_count(A) and (mosaic or columns <= plan().fused_columns)):
        return None
    points = jax.eval_shape(lambda *inputs: (form := elementwise(*inputs)) and form.A, k, A, B)
    if points is None or not 0 < points.shape[1] <= FUSED_FEATURES:
        return None
    return partial(_product, mosaic)


def _card_has_mosaic() -> bool:
    """With no card, the program is being compiled for one elsewhere, and the user's choice stands."""
    capabilities = [getattr(device, "compute_capability", "9.0") for device in jax.local_devices()]
    return all(capability.split(".")[0] in ("9", "10") for capability in capabilities)


def _product(mosaic: bool, k: Kernel, A: Tree, B: Tree, V: jax.Array) -> jax.Array:
    form = elementwise(k, A, B)
    assert form is not None
    if mosaic:
        return form.scale * lax.platform_dependent(
            V, cuda=partial(_by_mosaic, form), default=partial(_by_xla, form)
        )
    return form.scale * _by_xla(form, V)


def _by_xla(form: Elementwise, V: jax.Array) -> jax.Array:
    def tile(a: jax.Array, b: jax.Array, v: jax.Array) -> jax.Array:
        return matmul(form.formula(list(form.parameters), differences(a, b)), v)

    fuses = V.shape[1] <= plan().fused_columns
    height, width = tile_shape(plan().fused_entries if fuses else plan().kernel_entries, form.A, form.B)
    # XLA stores a tile that two columns read, so each column computes its own.
    return _in_groups(
        lambda V: sum_tiles(tile, form.A, form.B, V, height, width), V, 1 if fuses else V.shape[1]
    )


def _by_mosaic(form: Elementwise, V: jax.Array) -> jax.Array:
    from jaxkern._linalg import mosaic  # Pallas takes a while to import

    return _in_groups(partial(mosaic.product, form), V, _MOSAIC_GROUP)


def _in_groups(product: Callable[[jax.Array], jax.Array], V: jax.Array, largest: int) -> jax.Array:
    columns = V.shape[1]
    if columns <= largest:
        return product(V)
    size = -(-columns // -(-columns // largest))
    return merge(lax.map(lambda group: product(group.T).T, split(V.T, size)), columns).T
