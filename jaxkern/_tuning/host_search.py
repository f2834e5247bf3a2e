"""The default search on concrete values: SciPy's L-BFGS, so that only the objective has to compile."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from scipy.optimize import OptimizeResult, minimize

from jaxkern._tuning.search import (
    LINE_SEARCH_STEPS,
    MEMORY,
    Objective,
    Outcome,
    Rival,
    evaluate,
    has_stalled,
    is_minimum,
)


def minimise_on_host(
    objective: Objective,
    start: np.ndarray,
    max_steps: int,
    tol: float,
    report: Callable[[float], None],
    rival: Rival,
) -> Outcome:
    """As `search.minimise`, with NumPy's arrays in the outcome."""
    position = start.astype(float)

    @functools.lru_cache(LINE_SEARCH_STEPS + 2)
    def evaluated(packed: bytes) -> tuple[float, np.ndarray]:
        value, gradient = jax.device_get(evaluate(objective, np.frombuffer(packed, start.dtype)))
        return float(value), gradient

    def at(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = evaluated(point.astype(start.dtype).tobytes())
        return value, gradient.astype(float)

    def finite_at(point: np.ndarray) -> tuple[float, np.ndarray]:
        """The line search interpolates, so a failure is shown to it as a rise."""
        value, gradient = at(point)
        return history[-1] + 1 if np.isinf(value) else value, gradient

    def stalled_since(length: int) -> bool:
        return len(history) > length and has_stalled(history[-2], history[-1], tol)

    def accept(intermediate_result: OptimizeResult) -> None:
        nonlocal position
        value = at(intermediate_result.x)[0]
        if value <= history[-1]:
            position = intermediate_result.x.copy()
        history.append(min(value, history[-1]))
        report(history[-1])
        if has_stalled(history[-2], history[-1], tol) or rival.is_out_of_reach(history, len(history) - 1):
            raise StopIteration

    history = [at(start)[0]]
    converged = np.isfinite(history[0]) and np.all(np.abs(at(start)[1]) <= tol)
    settings = {"maxcor": MEMORY, "maxls": LINE_SEARCH_STEPS, "maxfun": np.inf, "gtol": tol, "ftol": 0}
    while np.isfinite(history[0]) and not converged and len(history) <= max_steps:
        before = len(history)  # each run starts down the gradient, with its memory clear
        options = settings | {"maxiter": max_steps + 1 - before}
        minimize(finite_at, position, method="L-BFGS-B", jac=True, callback=accept, options=options)
        slope = np.abs(at(position)[1]).max()
        if slope > tol and len(history) <= max_steps and not stalled_since(before):
            history.append(history[-1])  # a line search failed
        stalled_at_once = stalled_since(before) and len(history) == before + 1
        converged = is_minimum(slope, stalled_since(before), stalled_at_once, tol)
        if stalled_at_once or rival.is_out_of_reach(history, len(history) - 1):
            break
    values = np.pad(history, (0, max_steps + 1 - len(history)), "edge").astype(start.dtype)
    return Outcome(
        position.astype(start.dtype), values[-1], values, np.int32(len(history) - 1), np.bool(converged)
    )
