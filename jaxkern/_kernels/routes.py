"""On an accelerator, the choice between differences and matrix products is made once for many tiles."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree, row_count
from jaxkern._kernels.base import Kernel

_FEW_ROWS = 256  # up to here, differences take less time than the wait for a choice


def on_one_route(fn: Callable[[Kernel], Tree], k: Kernel, B: Tree) -> Tree:
    """`fn(k)`, with distances by matrix products if they are accurate. One side of each tile must be rows of B."""
    if not plan().avoid_waits or row_count(B) <= _FEW_ROWS:
        return fn(k)
    quick, conditions = k._by_products(B)
    if not conditions:
        return fn(k)
    # Without the checkpoint, a gradient would hold the intermediate values of both branches.
    branch = jax.checkpoint(fn, prevent_cse=False)
    return lax.cond(jnp.stack(conditions).all(), lambda: branch(quick), lambda: branch(k))
