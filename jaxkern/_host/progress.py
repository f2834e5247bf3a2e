"""Loops that run in Python on concrete values, so that Ctrl-C and a progress bar work, and compile otherwise."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from jax import lax

from jaxkern._base.pytree import Tree, is_traced

with warnings.catch_warnings(action="ignore"):  # it warns in every notebook that lacks ipywidgets
    from tqdm.auto import tqdm

State = TypeVar("State")


def repeat(going: Callable[[State], jax.Array], step: Callable[[State], State], state: State) -> State:
    """Like `lax.while_loop`, but runs in Python for as long as the condition is concrete."""
    while not is_traced(condition := going(state)):
        if not condition:
            return state
        state = step(state)
    return lax.while_loop(going, step, state)


def progress_bar(name: str, total: int | None, progress: bool | None, **options: Tree) -> tqdm:
    """Returns a bar. With `progress=None`, it appears after two seconds, in a terminal or a notebook only."""
    if progress is None:
        # tqdm would hide the bar in a notebook, which is no terminal.
        options = {"delay": 2, "disable": False if "ipykernel" in sys.modules else None} | options
    else:
        options |= {"delay": 0, "disable": not progress}
    return tqdm(desc=name, total=total, leave=False, **options)


@contextlib.contextmanager
def python_loop(name: str, progress: bool | None) -> Iterator[Callable[..., Tree]]:
    """Yields a loop for the core to iterate by, with a bar that shows the residual of each step that has one."""
    with progress_bar(name, None, progress) as bar:

        def loop(
            going: Callable[[State], jax.Array],
            step: Callable[[State], State],
            state: State,
            residual: Callable[[State], jax.Array] | None,
        ) -> State:
            def step_and_report(state: State) -> State:
                state = step(state)
                if residual and not is_traced(state):
                    bar.set_postfix(residual=float(residual(state)), refresh=False)
                    bar.update()
                return state

            return repeat(going, step_and_report, state)

        yield loop
