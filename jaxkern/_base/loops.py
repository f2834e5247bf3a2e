"""Loops that run in Python on concrete values, where Ctrl-C and a progress bar work, and else compile."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from jaxkern._base.pytree import is_traced

with warnings.catch_warnings(action="ignore"):  # it warns in every notebook that lacks ipywidgets
    from tqdm.auto import tqdm

State = TypeVar("State")


def repeat(going: Callable[[State], jax.Array], step: Callable[[State], State], state: State) -> State:
    while not is_traced(condition := going(state)):
        if not condition:
            return state
        state = step(state)
    return lax.while_loop(going, step, state)


def progress_bar(name: str, total: int | None, progress: bool | None) -> tqdm:
    """With `progress=None`, it appears after two seconds, in a terminal or a notebook only."""
    if progress is None:
        return tqdm(desc=name, total=total, delay=2, disable=None, leave=False)
    return tqdm(desc=name, total=total, disable=not progress, leave=False)
