"""Refuses an operator that takes more derivatives than a kernel's functions have."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.parameters import is_users
from jaxkern._base.pytree import Tree, is_traced, row_count, take
from jaxkern._base.readings import Readings, along, embedded, floats_of, with_floats
from jaxkern._base.user_code import UserCode, compiled
from jaxkern._kernels.base import Kernel, On, Plain, Product, Sum
from jaxkern._kernels.stationary import Matern

_PROBED_ROWS = 16


def check_smooth(k: Kernel, operator: UserCode, order: int, rows: Readings) -> None:
    """For a bound kernel, and the rows of one operator that takes so many derivatives."""
    if not order:
        return
    parts = k._walk()
    is_own = any(isinstance(part, Plain) or part._traced for part in parts)
    if not (is_own or any(part._derivatives() < order for part in parts)):
        return
    # Where values are traced, made-up ones show as well which columns are differentiated.
    spaced = np.linspace(0, row_count(rows) - 1, min(row_count(rows), _PROBED_ROWS)).astype(int)
    k, rows = jax.tree.map(_concrete, (k, rows))
    rows = take(rows, spaced)._replace(applied=())
    if rows.slope is None:
        rows = rows._replace(slope=[np.ones_like(leaf) for leaf in floats_of(rows.points)])
    with jax.core.eval_context():
        for part in _moved_parts(k, _embedded(k, rows)):
            if (count := part._derivatives()) < order:
                raise ValueError(
                    f"The operator {operator!r} takes {order} derivative{'s' * (order > 1)} of f, but under "
                    f"{type(part).__name__}{f'(nu={part.nu})' if isinstance(part, Matern) else ''} f has {count}. "
                    "Use a smoother kernel: jk.Matern(nu=1.5) has 1, nu=2.5 has 2, and jk.RBF has all."
                )
        if is_own and not _agrees_with_differences(k, rows):
            raise ValueError(
                f"The operator {operator!r} takes a derivative of f, but the kernel's second derivative where two "
                "points meet does not exist, or autodiff gets it wrong, as it does through a square root. Use a "
                "smoother kernel, or a built-in one."
            )


def _concrete(leaf: Tree) -> np.ndarray:
    if not is_traced(leaf):
        return np.asarray(leaf)
    return np.random.default_rng(0).uniform(0.3, 0.9, leaf.shape).astype(leaf.dtype)


def _moved_parts(k: Kernel, rows: Tree) -> list[Kernel]:
    """The parts whose input the slopes change. `rows` is like the embedded points, and holds those changes."""
    if isinstance(k, On):
        return _moved_parts(k.kernel, rows)
    if isinstance(k, Sum | Product) and not is_users(k.evaluate):
        return _moved_parts(k.left, rows[0]) + _moved_parts(k.right, rows[1])
    return k._walk() if any(np.any(np.nan_to_num(leaf)) for leaf in floats_of(rows)) else []


@compiled
def _embedded(k: Kernel, rows: Readings) -> Tree:
    found = embedded(rows, k._embed)
    assert found.slope is not None
    return with_floats(found.points, found.slope)


@compiled
def _agrees_with_differences(k: Kernel, rows: Readings) -> jax.Array:
    """Whether a slope's variance is, for some step h, that of (f(x + h) − f(x))/h."""
    points, slope = rows.points, rows.slope
    assert slope is not None

    def pairs(first: Tree, second: Tree) -> jax.Array:
        return jax.vmap(k._pair)(k._embed(first), k._embed(second))

    exact = along(lambda a: along(lambda b: pairs(a, b), points, slope)[1], points, slope)[1]

    def at(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        moved = with_floats(points, [x + step * v for x, v in zip(floats_of(points), slope, strict=True)])
        ends = pairs(moved, moved) + pairs(points, points)
        difference = ends - 2 * pairs(points, moved)
        resolved = jnp.abs(difference) > 100 * float(jnp.finfo(step.dtype).eps) * jnp.abs(ends)
        return resolved, resolved & (jnp.abs(difference / step**2 - exact) <= 0.2 * exact)

    resolved, agrees = lax.map(at, jnp.logspace(-8, 8, 49, dtype=exact.dtype))
    usable = jnp.isfinite(pairs(points, points))
    return jnp.all(~usable | agrees.any(axis=0) | (~resolved.any(axis=0) & jnp.isfinite(exact)))
