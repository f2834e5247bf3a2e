"""How an expansion that was found in float64 keeps that accuracy in float32 arrays.

Its α is large, and the terms of every prediction cancel, as do those of a derivative. Rounding α would ruin both.

- The float64 expansion itself, the *twin*, stays beside the float32 one and answers for it. It is not a field, so
  all float32 models have one structure, and can be stacked.
- An expansion loses its twin when it crosses `jit`, `vmap` or `scan`, or is saved. The twin is then restored from the
  `Remainders`, which are a field. Its derivatives and its factor come from solving again.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.derivatives import (
    instantiated,
    is_differentiated,
    moving,
    push_forward,
    scan_safe_custom_jvp,
    select,
    substitute,
    zero_tangents,
)
from jaxkern._base.pytree import Pytree, Tree, is_traced, static
from jaxkern._fitting.conditioning import rows_need_float64
from jaxkern._host.compiling import Call, cached_if_traced, compiled
from jaxkern._host.float64 import in_float64
from jaxkern._host.precision import (
    Flag,
    allow_float64,
    any_of,
    branch,
    nan_if_needed,
    rule_applies,
    unrounded_result,
    without_derivatives,
)
from jaxkern._host.unrounded import remainder, rounded, widened
from jaxkern._host.user_code import UserCode
from jaxkern._kernels.observed import Observed, unobserved
from jaxkern._solvers.problem import NoTrend, Process


class Origin(Pytree):
    """A call that computes an expansion again."""

    make: Callable[..., "Twinned"] = static()
    arguments: tuple[Tree, ...]

    def __call__(self) -> "Twinned":
        return self.make(*self.arguments)


class Remainders(Pytree):
    """The digits that an expansion lost in rounding to float32. They are zero if it was found in float32."""

    wide: jax.Array  # whether the expansion was found in float64
    alpha: jax.Array
    intercept: jax.Array
    differentiated: jax.Array  # whether a derivative is being taken through the call that found α
    origin: Origin | None = None  # a model has none, since it holds its problem

    @classmethod
    def zeros(cls, alpha: jax.Array, intercept: jax.Array) -> Self:
        return cls(jnp.array(False), jnp.zeros_like(alpha), jnp.zeros_like(intercept), jnp.array(False))

    @classmethod
    def of(cls, twin: "Twinned") -> Self:
        coefficients = twin.alpha, twin.intercept
        alpha, intercept = in_float64(lambda values: rounded(remainder(values)), coefficients)
        return cls(jnp.array(True), alpha, intercept, is_differentiated(coefficients))


class Twinned(Protocol):
    """What this module needs of an `Expansion`, whose methods call it."""

    @property
    def centers(self) -> Tree: ...
    @property
    def alpha(self) -> jax.Array: ...
    @property
    def intercept(self) -> jax.Array: ...
    @property
    def _process(self) -> Process: ...
    @property
    def _remainders(self) -> Remainders | None: ...
    @property
    def _twin(self) -> "Twinned | None": ...
    @property
    def _is_wide(self) -> bool | None: ...
    @property
    def _twin_for_values(self) -> "Twinned": ...
    @property
    def _twin_for_variances(self) -> "Twinned": ...
    def _with_process(self, process: Process) -> Self: ...
    def _as_just_fitted(self) -> Self: ...
    def _can_restore(self, variances: bool) -> bool: ...
    def _restored(self, variances: bool) -> "Twinned": ...


# Making a twin.


def compute_with_twin(make: Callable[..., Tree], needed: Flag, *arguments: Tree) -> Tree:
    """Returns `make(*arguments)`, with a twin if float64 is `needed`. The result must have a `_to_float32` method."""
    if needed is False:
        made, twin = make(*arguments), None
    elif needed is True:
        made, twin = cached_if_traced(Call(_with_twin, (make,)), arguments)
    else:
        made, twin = _made_by_either(make, needed, arguments)
    return made._extended(_twin=twin, _is_wide=needed if isinstance(needed, bool) else None)


def _with_twin(arguments: tuple[Tree, ...], make: Callable[..., Tree]) -> tuple[Tree, Tree]:
    twin = unrounded_result(make, True, *arguments)
    return _to_float32(twin, arguments), twin


@compiled
def _to_float32(twin: Tree, arguments: tuple[Tree, ...]) -> Tree:
    return twin._to_float32(*arguments)


@partial(compiled, static_argnums=0)
def _made_by_either(make: Callable[..., Tree], needed: jax.Array, arguments: tuple[Tree, ...]) -> Tree:
    def narrow(arguments: tuple[Tree, ...]) -> tuple[Tree, Tree]:
        with allow_float64(True):  # so that it has remainders, as the other branch has
            return make(*arguments), in_float64(lambda: blank(twin))

    # The cache lets `eval_shape` and the float64 branch share one trace.
    wide = partial(cached_if_traced, Call(_with_twin, (make,)))
    twin = jax.eval_shape(wide, arguments)[1]
    return branch(needed, wide, narrow, arguments)


def blank(shapes: Tree) -> Tree:
    """Returns zeros of these shapes, to stand in for what only the other precision computes."""
    return jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)


# Answering queries.


def is_wide(f: Twinned) -> Flag:
    """Whether f was found in float64. It is known for a concrete expansion, and for one that has just been made."""
    if f._is_wide is not None:
        return f._is_wide
    assert f._remainders is not None
    flag = without_derivatives(f._remainders.wide)
    return flag if is_traced(flag) else bool(np.any(jax.device_get(flag)))


def call_precisely(
    f: Twinned,
    fn: Callable[..., Tree],
    process: Process,
    *queries: Tree,
    variances: bool = False,
    cancels: Flag = False,
) -> Tree:
    """Returns `fn(f, *queries)`, computed in the precision that f and the queries need. `fn` must be hashable.

    `process` is f's, with any operators that the queries bring. `variances` says whether `fn` reads the posterior, and
    `cancels` whether it needs float64 even if the fit did not.
    """
    needed, twin = is_wide(f), f._twin
    cancels = needed is not True and any_of(rows_need_float64(queries), cancels)
    if cancels is not False and rule_applies(f.intercept.dtype):
        needed, twin = any_of(cancels, needed), None
    if needed is False:
        return fn(f._with_process(process), *queries)
    if twin is None and not f._can_restore(variances):
        return nan_if_needed(needed, lambda: fn(f._with_process(process), *queries))
    is_fresh = twin is not None
    if twin is None and not is_traced(f):
        twin = f._twin_for_variances if variances else f._twin_for_values
    wide = Call(_answer_in_float64, (fn, variances, is_fresh))
    if needed is True:
        return cached_if_traced(wide, f if twin is None else None, twin, process, queries)
    return _answer_by_either(fn, wide, needed, f, twin, process, queries)


def _answer_in_float64(
    f: Twinned,
    twin: Twinned | None,
    process: Process,
    queries: tuple[Tree, ...],
    fn: Callable[..., Tree],
    variances: bool,
    is_fresh: bool,
) -> Tree:
    def run(f: Twinned, twin: Twinned | None, process: Process, queries: tuple[Tree, ...]) -> Tree:
        twin = f._restored(variances) if twin is None else twin._as_just_fitted() if is_fresh else twin
        asked = twin._process if process.is_whole else _with_arrays_of(twin._process, widened(process))
        return rounded(fn(twin._with_process(asked), *widened(queries)))

    return in_float64(run, f, twin, process, queries)


@partial(compiled, static_argnums=(0, 1))
def _answer_by_either(fn: Callable[..., Tree], wide: Call, needed: jax.Array, *inputs: Tree) -> Tree:
    def narrow(f: Twinned, twin: Twinned | None, process: Process, queries: tuple[Tree, ...]) -> Tree:
        f = f if twin is None else f._as_just_fitted()
        return fn(f if process.is_whole else f._with_process(process), *queries)

    # Without the checkpoint, the float32 branch would have to fill in all that the float64 one's gradient stores.
    return branch(needed, jax.checkpoint(wide.__call__, prevent_cse=False), narrow, *inputs)


def _with_arrays_of(fitted: Process, asked: Process) -> Process:
    """Returns the query's process with the twin's own arrays, so that their derivatives cancel α's before rounding."""

    def shared(
        own: dict[str, UserCode] | None, others: dict[str, UserCode] | None
    ) -> dict[str, UserCode] | None:
        return own and {name: (others or {}).get(name, program) for name, program in own.items()}

    k, trend = asked
    own = jax.tree.unflatten(jax.tree.structure(unobserved(k)), jax.tree.leaves(unobserved(fitted.kernel)))
    if isinstance(k, Observed):
        # A component's programs were traced through its own term, so the fit's cannot stand for them.
        is_whole = isinstance(fitted.kernel, Observed) and not isinstance(trend, NoTrend)
        own = k._replace(
            kernel=own,
            _programs=shared(k._programs, cast(Observed, fitted.kernel)._programs if is_whole else None),
        )
    return Process(
        own,
        trend._replace(
            mean=trend.mean and fitted.trend.mean, programs=shared(trend.programs, fitted.trend.programs)
        ),
    )


# Restoring a lost twin.


def restored_now(f: Twinned, variances: bool) -> Tree:
    """Returns the twin of a concrete expansion, computed at once even inside a traced function."""
    with jax.core.eval_context():
        return in_float64(lambda f: f._restored(variances), f)


def restored(expansion: Twinned) -> Tree:
    """Returns the twin of an expansion that has lost it. Call it with 64-bit types on."""
    f = widened(expansion)
    remainders, origin, twin = f._remainders, f._origin(), f._replace(_remainders=None)
    if remainders is None:
        return twin
    parts = f._process, f.centers, f.alpha + remainders.alpha, f.intercept + remainders.intercept
    if origin is not None and is_traced(origin):
        parts = _as_made_by(origin, remainders.differentiated, parts)
    return twin._with_process(parts[0])._replace(centers=parts[1], alpha=parts[2], intercept=parts[3])


@scan_safe_custom_jvp
def _as_made_by(origin: Origin, differentiated: jax.Array, parts: tuple[Tree, ...]) -> tuple[Tree, ...]:
    """Returns an expansion's parts unchanged, but replaces their rounded derivatives by exact ones from the origin.

    If the origin was not differentiated, the derivative is with respect to the expansion's own leaves, and is kept.
    """
    return parts


@partial(_as_made_by.defjvp, symbolic_zeros=True)
def _as_made_by_jvp(primals: tuple, tangents: tuple) -> tuple[Tree, Tree]:
    (origin, differentiated, parts), own = primals, instantiated(tangents[2])
    if not any(moving(tangents[0])):
        return _as_made_by(*primals), own
    floats = moving(own)

    def remade(origin: Origin) -> list[jax.Array]:
        f = origin()
        return select((_with_arrays_of(f._process, parts[0]), f.centers, f.alpha, f.intercept), floats)

    changes = branch(
        differentiated, lambda: push_forward(remade, (origin,), tangents[:1]), lambda: select(own, floats)
    )
    return _as_made_by(*primals), substitute(zero_tangents(parts), floats, changes)
