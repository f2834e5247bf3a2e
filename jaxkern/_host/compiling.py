"""Compiles a function of the core for the call at hand: quickly if it is small, and once for equal user code."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from functools import partial
from typing import Literal

import jax
import numpy as np

from jaxkern._base.platform import chosen_plan, plan, platform
from jaxkern._base.pytree import Tree, is_traced
from jaxkern._host.padding import is_eager, is_light, is_sharded, is_small
from jaxkern._host.placement import explicit_mesh
from jaxkern._host.user_code import Keyed, UserCode, is_code, map_code

_SUITS_QUICK_OPTIONS = {"often": is_small, "few times": lambda leaf: not is_sharded(leaf), "once": is_light}


def compiled(
    fn: Callable[..., Tree],
    static_argnums: int | tuple[int, ...] = (),
    *,
    short_sums: bool = False,
    runs: Literal["often", "few times", "once"] = "often",
) -> Callable[..., Tree]:
    """Like `jax.jit`, but keyed on what bound user code computes, so that a fresh lambda does not compile again.

    A small eager call on a CPU is a separate program, which is compiled with `quick_options`. So is a large one of a
    function that `runs` a few times for each shape. One that runs once, in linear time, is not even optimised.
    """

    @functools.wraps(fn)
    def in_small_form(*arguments: Tree) -> Tree:
        with chosen_plan(plan()._replace(is_small_call=True)):
            return fn(*arguments)

    @functools.cache
    def quick(small: bool, short_sums: bool) -> Callable[..., Tree]:
        options = quick_options(short_sums, is_optimised=runs != "once")
        return jax.jit(
            in_small_form if small else fn, static_argnums=static_argnums, compiler_options=options
        )

    usual, suits = jax.jit(fn, static_argnums=static_argnums), _SUITS_QUICK_OPTIONS[runs]

    @functools.wraps(fn)
    def call(*arguments: Tree) -> Tree:
        leaves = jax.tree.leaves(arguments, is_leaf=is_code)
        jitted: Callable[..., Tree] = usual
        if is_eager() and platform() == "cpu" and all(map(suits, leaves)):
            if runs == "often":
                jitted = quick(True, short_sums)
            else:  # float64 has the digits for any sum in one pass
                is_wide = not any(getattr(leaf, "dtype", None) == np.float32 for leaf in leaves)
                jitted = quick(all(map(is_small, leaves)), short_sums or is_wide)
        if (mesh := explicit_mesh(leaves)) and jax.sharding.get_abstract_mesh().empty:
            jitted = functools.partial(_on_mesh, mesh, jitted)
        if not any(map(is_code, leaves)):
            return jitted(*arguments)
        # A skeleton holds the callable itself, so each is replaced by its number while jit looks in its cache.
        skeletons: list[Keyed] = []

        def hide(code: UserCode) -> UserCode:
            skeletons.append(code.skeleton)
            return code._replace(skeleton=Keyed(None, (skeletons.index(code.skeleton),)))

        result = jitted(*map_code(hide, arguments))
        return map_code(lambda code: code._replace(skeleton=skeletons[code.skeleton.key[0]]), result)

    return call


def quick_options(short_sums: bool, is_optimised: bool) -> dict[str, Tree]:
    """Returns options for XLA on a CPU that shorten compiling, and do not slow a small program.

    `short_sums` adds in one pass and not in a tree, which is accurate only for sums over rows, not over pairs.
    """
    level = int(is_optimised and not jax.config.values.get("jax_disable_most_optimizations"))
    options: dict[str, Tree] = {
        "xla_backend_optimization_level": level,
        "xla_llvm_disable_expensive_passes": True,
    }
    if short_sums:
        options["xla_disable_hlo_passes"] = "tree_reduction_rewriter"
    if jax.__version_info__ < (0, 11):  # later versions have only the slower way to emit code
        options |= {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1 + level}
    return options


def _on_mesh(mesh: jax.sharding.AbstractMesh, fn: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Calls `fn` as if under `jax.set_mesh`, so that the arrays it makes have the type of those it is given."""
    with jax.sharding.use_abstract_mesh(mesh):
        return fn(*arguments)


@dataclasses.dataclass(frozen=True)
class Call:
    """A function with its last arguments fixed. Unlike a `partial` it compares by value, so jit can cache on it."""

    fn: Callable[..., Tree]
    options: tuple[Hashable, ...] = ()

    def __call__(self, *arguments: Tree) -> Tree:
        return self.fn(*arguments, *self.options)


def cached_if_traced(fn: Callable[..., Tree], *arguments: Tree) -> Tree:
    """Returns `fn(*arguments)`. Under a transformation it is compiled, so that a repeated call is not traced again."""
    return fn(*arguments) if is_eager() and not is_traced(arguments) else compiled_call(fn, arguments)


@partial(compiled, static_argnums=0)
def compiled_call(fn: Callable[..., Tree], arguments: tuple[Tree, ...]) -> Tree:
    return fn(*arguments)
