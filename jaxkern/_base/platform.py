"""The settings that depend on the device: tile sizes, routes and the precision of matrix products."""

import contextlib
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.lax import DotAlgorithmPreset
from jax.typing import DTypeLike

from jaxkern._base.pytree import Tree


class Plan(NamedTuple):
    """The tile sizes and the choices of algorithm that suit one kind of device."""

    kernel_entries: int  # kernel values stored at once
    float32_stretch: int  # multiplies `kernel_entries` for float32 values that are used once and dropped
    pair_values: int  # values of any kind stored at once: a user's function may hold one per pair and feature
    whole_rows: int  # up to here a system is one matrix and one library Cholesky
    factor_tile: tuple[int, int]  # least and greatest side of a tile of a larger factor
    query_rows: int  # queries handled at once
    avoid_waits: bool  # whether to avoid branches and loops of unknown length, which wait for the host
    eigh_rows: float = math.inf  # the largest matrix that the platform's `eigh` takes
    one_call_rows: int = 0  # up to here a tiled factor still comes from one library call
    batch_flops: int = 2**62  # arithmetic in one library call that factors a batch of matrices
    fused_columns: int = 0  # up to here a product computes the kernel for each column, and stores none of it
    fused_entries: int = 0  # kernel values in one launch of such a product
    network_values: int = 2**25  # entries of a network's gradients or activations stored at once
    has_float64: bool = True
    scatters_in_order: bool = True  # whether a scatter-add rounds the same in every run
    is_small_call: bool = False  # whether compiling outweighs running, so that one short route is best
    mosaic: bool = False  # whether products use the Mosaic GPU kernel, unless `fused_products` says otherwise


# CPU tiles fit the cache. Accelerator tiles are large enough to hide the cost of a launch. `bench/plans.py` times other
# values on a GPU.
_ACCELERATOR = Plan(2**25, 1, 2**26, 8192, (1024, 8192), 2**17, avoid_waits=True, network_values=2**28)
PLANS = {
    # From 200,000 operations, jaxlib shares a batch among its threads, and blocks one of them until it is done. If as
    # many such calls run at once as there are cores, none ever ends.
    "cpu": Plan(
        2**18, 4, 2**19, 1024, (256, 1024), 2**13, avoid_waits=False, one_call_rows=8192, batch_flops=199_000
    ),
    # cuSOLVER's eigh is reported to fail from about 25,000 rows.
    "gpu": _ACCELERATOR._replace(
        eigh_rows=24_576, fused_columns=2, fused_entries=2**28, scatters_in_order=False
    ),
    "tpu": _ACCELERATOR._replace(has_float64=False),
}

# These settings are part of jit's cache key, so changing one recompiles.
chosen_plan = jax.make_user_context(None)  # a plan that overrides the platform's own
_mosaic = jax.make_user_context(None)  # set by `fused_products`
_precision = jax.make_user_context("highest")  # set by `matmul_precision`
is_widened = jax.make_user_context(False)  # whether a float32 call is now working in float64


def platform() -> str:
    """Returns the platform on which work now runs. `placement.runs_on_device_of` makes it that of a call's data."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.default_backend() if device is None else getattr(device, "platform", device)


def plan() -> Plan:
    """Returns the plan now in force. An unknown platform is taken for an accelerator."""
    return chosen_plan.value or PLANS.get(platform(), _ACCELERATOR)


def target_platform(name: str) -> contextlib.AbstractContextManager[None]:
    """Use the tiles and routes of a platform in a `with` block, as when exporting for another device.

    Args:
        name: "cpu", "gpu" or "tpu".

    Returns:
        A context manager.

    Raises:
        ValueError: for any other name.

    >>> with jk.target_platform("gpu"):
    ...     K = jk.gram(jk.RBF(), [0.0, 1.0])
    """
    if name not in PLANS:
        raise ValueError(f"The platform must be one of {list(PLANS)}, not {name!r}.")
    return chosen_plan(PLANS[name])


def fused_products(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """In this block, compute K V by a Pallas Mosaic GPU kernel that never stores a kernel value.

    It serves float32, the built-in stationary kernels with their sums and products, up to 32 features and
    up to 136 columns of V, on cards of compute capability 9 or 10. Anything else takes the usual route.
    Put the block around `jit` and `grad`, not inside them.

    Args:
        enabled: True or False.

    Returns:
        A context manager.

    Raises:
        ValueError: for any other value.

    >>> with jk.fused_products():
    ...     values = jk.matvec(jk.RBF(), [0.0, 1.0], [0.0, 1.0], np.ones((2, 16)))
    """
    if enabled not in (True, False):
        raise ValueError(f"enabled must be True or False, not {enabled!r}.")
    return _mosaic(bool(enabled))


def wants_mosaic() -> bool:
    return plan().mosaic if _mosaic.value is None else _mosaic.value


def working_type(dtype: DTypeLike | None) -> np.dtype:
    """Returns the float type in which a call that was given `dtype` is now working."""
    return np.dtype("float64" if is_widened.value else dtype)


# The precision of matrix products.


ALGORITHMS = ("TF32_TF32_F32_X3", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9")
_PRECISIONS = ("highest", "high", "default")
# A product with a side this short is bound by memory, so tensor cores would gain nothing. The cut is a judgement.
_SHORT_SIDE = 8


def matmul_precision(name: str | DotAlgorithmPreset) -> contextlib.AbstractContextManager[None]:
    """Choose how float32 matrix products run in this block. float64 products are not affected.

    Args:
        name: "highest", the default, is float32 arithmetic. "high" and "default" are TF32 on a GPU, with about
            three digits, and `info` is then computed as loosely. "TF32_TF32_F32_X3", "BF16_BF16_F32_X6" and
            "BF16_BF16_F32_X9" use tensor cores in several passes, at about float32's accuracy, and
            "BF16_BF16_F32_X3" at about five digits. These four may also be given as `jax.lax.DotAlgorithmPreset`.
            A device that lacks the algorithm, such as a card before Ampere, uses "highest".

    Returns:
        A context manager.

    Raises:
        ValueError: for any other value.

    >>> with jk.matmul_precision("TF32_TF32_F32_X3"):
    ...     K = jk.gram(jk.Linear(), [0.0, 1.0])
    """
    name = name.name if isinstance(name, DotAlgorithmPreset) else name
    if name not in _PRECISIONS + ALGORITHMS:
        raise ValueError(f"The precision must be one of {list(_PRECISIONS + ALGORITHMS)}, not {name!r}.")
    return _precision(name)


def precision() -> str:
    """Returns the precision for products whose float type is unknown, such as those that JAX or a user writes.

    It is never one of `ALGORITHMS`, which would narrow float64.
    """
    return "highest" if _precision.value in ALGORITHMS else _precision.value


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a @ b` at the precision that `matmul_precision` chose. JAX's default would be TF32 on a GPU."""
    name = _precision.value
    if name not in ALGORITHMS or a.dtype != jnp.float32 or min(*a.shape[-2:], *b.shape[-2:]) <= _SHORT_SIDE:
        return jnp.matmul(a, b, precision=precision())
    return matmul_by(a, b, name)


# A product by one of `ALGORITHMS` falls back to plain float32 on a device that lacks it. Only lowering knows the
# device, and `lax.platform_dependent` cannot tell one card from another, so the product is a primitive.

_TPU_ALGORITHMS = ("BF16_BF16_F32_X3", "BF16_BF16_F32_X6")
_MIN_CAPABILITY = 8  # the compute capability of Ampere, NVIDIA's first cards with TF32 and bfloat16

_matmul_p = Primitive("matmul_by_algorithm")  # takes (..., n, k) and (..., k, m), with equal leading axes


@partial(jax.jit, static_argnums=2)
def matmul_by(a: jax.Array, b: jax.Array, algorithm: str) -> jax.Array:
    """Returns `a @ b` by the named algorithm, for matrices or stacks of them."""
    product = partial(_matmul_p.bind, algorithm=algorithm)
    with jax.numpy_rank_promotion("allow"):
        return jnp.vectorize(product, signature="(n,k),(k,m)->(n,m)")(a, b)


def _lower(context: Tree, a: Tree, b: Tree, *, algorithm: str, platform: str | None) -> Tree:
    if platform == "cuda":
        backend = context.module_context.backend  # an export has none, and there the user's choice stands
        cards = [device for device in (backend.devices() if backend else []) if device.platform == "gpu"]
        supported = all(float(card.compute_capability) >= _MIN_CAPABILITY for card in cards)
    else:
        supported = platform == "tpu" and algorithm in _TPU_ALGORITHMS
    product = partial(jnp.matmul, precision=algorithm if supported else "highest")
    return mlir.lower_fun(product, multiple_results=False)(context, a, b)


def _batch(operands: Tree, axes: Tree, *, algorithm: str) -> tuple[jax.Array, int]:
    """An operand that the batch shares is not copied: the other one's batch joins its rows or its columns."""
    (a, b), product = operands, partial(_matmul_p.bind, algorithm=algorithm)
    if axes[1] is None:
        a = jnp.moveaxis(a, axes[0], -3)
        return product(jax.lax.collapse(a, a.ndim - 3, a.ndim - 1), b).reshape(*a.shape[:-1], -1), a.ndim - 3
    if axes[0] is None:
        b = jnp.moveaxis(b, axes[1], -2)
        return product(a, jax.lax.collapse(b, b.ndim - 2)).reshape(*a.shape[:-1], *b.shape[-2:]), b.ndim - 2
    return product(jnp.moveaxis(a, axes[0], 0), jnp.moveaxis(b, axes[1], 0)), 0


_matmul_p.def_impl(matmul_by)
_matmul_p.def_abstract_eval(
    lambda a, b, algorithm: a.update(shape=(*a.shape[:-1], b.shape[-1]), weak_type=False)
)
ad.defbilinear(
    _matmul_p,
    lambda cotangent, _, b, **options: _matmul_p.bind(cotangent, b.mT, **options),
    lambda cotangent, a, _, **options: _matmul_p.bind(a.mT, cotangent, **options),
)
batching.primitive_batchers[_matmul_p] = _batch
for _platform in (None, "cuda", "tpu"):
    mlir.register_lowering(_matmul_p, partial(_lower, platform=_platform), _platform)
