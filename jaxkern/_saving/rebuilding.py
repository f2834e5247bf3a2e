"""What a file leaves out of an expansion, and how loading makes it again.

Traced user code is never stored. Nor is an exact solver's factor, which is large and laid out for one device.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._expansion import Expansion
from jaxkern._kernels.user_code import compiled
from jaxkern._losses.smooth import UserLoss
from jaxkern._model import Model
from jaxkern._pytree import row_count, take
from jaxkern._solvers.choice import Storage, choose_solver

_PROBES = 16


def notes(expansion: Expansion) -> dict[str, Any]:
    """What `rebuilt` needs besides the fields."""
    rank = _batch_rank(expansion)
    return {"batch_rank": rank, **_for_each_member(_notes, rank)(expansion)}


def rebuilt(expansion: Expansion, notes: dict[str, Any], mean_only: bool) -> Expansion:
    for_each = lambda fn: _for_each_member(fn, notes["batch_rank"])  # noqa: E731
    if notes["probes"]:
        expansion = for_each(_bound)(expansion)
        for found, saved in zip(for_each(_probes)(expansion), notes["probes"], strict=True):
            tolerance = 1e-3 if saved.dtype == jnp.float32 else 1e-8
            if not np.allclose(found, saved, 0, tolerance * np.nanmax(np.abs(saved)), equal_nan=True):
                raise ValueError(
                    "The functions given do not compute what the saved ones did. Pass the same functions, "
                    "closing over the same values, in the same order."
                )
    if notes["posterior"] is None or mean_only:
        return expansion
    assert isinstance(expansion, Model)
    if expansion._problem is not None and not notes["batch_rank"]:
        choose_solver(expansion.solver, expansion._problem, Storage())  # refuses a factor too large here
    return expansion._replace(_posterior=for_each(_posterior)(expansion, notes["posterior"]))


def _for_each_member(fn: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return _for_each_member(jax.vmap(fn), rank - 1) if rank else fn


def _kernel_code(expansion: Expansion) -> list[Any]:
    return [part._code for part in expansion._kernel._walk() if hasattr(part, "_code")]


def _batch_rank(expansion: Expansion) -> int:
    """How many axes `vmap` has added. The outermost user code was traced on one row without them."""
    if isinstance(expansion, Model):
        return expansion.lam.ndim
    for code in _kernel_code(expansion):
        return jax.tree.leaves(expansion.centers)[-1].ndim - 1 - code.program.value[0].invars[-1].aval.ndim
    return 0


def _notes(expansion: Expansion) -> dict[str, Any]:
    posterior = getattr(expansion, "_posterior", None)
    return {"probes": _probes(expansion), "posterior": posterior and posterior.essentials()}


def _has_users_loss(expansion: Any) -> bool:
    return isinstance(expansion, Model) and isinstance(expansion.loss, UserLoss) and bool(expansion._problem)


def _probes(expansion: Any) -> list[jax.Array]:
    """A few values of the user's code, by which to know it again."""
    values, k = [], expansion._kernel
    if _kernel_code(expansion):
        rows = k._embed(_few(expansion.centers))
        values.append(k._block(rows, rows))
    if _has_users_loss(expansion):
        Y = _few(expansion._problem.masked().Y)
        values.append(expansion.loss._pointwise(Y, Y[::-1] / 2))
    return values


def _few(rows: Any) -> Any:
    return take(rows, slice(None, None, -(-row_count(rows) // _PROBES)))


def _bound(expansion: Any) -> Expansion:
    k = expansion._kernel._bind(expansion.centers, expansion.alpha.dtype)
    if getattr(expansion, "_problem", None):
        expansion = expansion._replace(_problem=expansion._problem._replace(kernel=k))
    if _has_users_loss(expansion):
        expansion = expansion._replace(loss=expansion.loss._adapt(expansion._problem, expansion.solver))
    return expansion._replace(_kernel=k)


@compiled
def _posterior(model: Model, essentials: dict[str, jax.Array]) -> Any:
    problem = model._problem and model._problem.masked()
    return model.solver._restore(essentials, problem, model)
