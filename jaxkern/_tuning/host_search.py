"""The default search on concrete values: SciPy's L-BFGS, so that only the objective has to compile."""

from collections.abc import Callable

import jax
import numpy as np
from scipy.optimize import OptimizeResult, minimize

from jaxkern._tuning.search import (
    LINE_SEARCH_STEPS,
    MEMORY,
    Objective,
    Outcome,
    evaluate,
    has_stalled,
    is_minimum,
)


def minimise_on_host(
    objective: Objective, start: np.ndarray, max_steps: int, tol: float, report: Callable[[float], None]
) -> Outcome:
    """As `search.minimise`, with NumPy's arrays in the outcome."""
    seen: dict[bytes, tuple[float, np.ndarray]] = {}
    position = start.astype(float)

    def at(position: np.ndarray) -> tuple[float, np.ndarray]:
        rounded = position.astype(start.dtype)
        if rounded.tobytes() not in seen:
            value, gradient = jax.device_get(evaluate(objective, rounded))
            seen[rounded.tobytes()] = float(value), gradient.astype(float)
        return seen[rounded.tobytes()]

    def finite_at(position: np.ndarray) -> tuple[float, np.ndarray]:
        """The line search interpolates, so a failure is shown to it as a rise."""
        value, gradient = at(position)
        return min(value, history[-1] + 1) if np.isinf(value) else value, gradient

    def accept(intermediate_result: OptimizeResult) -> None:
        nonlocal position
        value = at(intermediate_result.x)[0]
        if value <= history[-1]:
            position = intermediate_result.x.copy()
        history.append(min(value, history[-1]))
        report(history[-1])
        if has_stalled(history[-2], history[-1], tol):
            raise StopIteration

    history = [at(start)[0]]
    converged = np.isfinite(history[0]) and np.all(np.abs(at(start)[1]) <= tol)
    while np.isfinite(history[0]) and not converged and len(history) <= max_steps:
        before = len(history)  # each run starts down the gradient, with its memory clear
        options = {
            "maxcor": MEMORY,
            "maxls": LINE_SEARCH_STEPS,
            "maxiter": max_steps + 1 - before,
            "maxfun": np.inf,
        }
        options |= {"gtol": tol, "ftol": 0}
        minimize(finite_at, position, method="L-BFGS-B", jac=True, callback=accept, options=options)
        slope = np.abs(at(position)[1]).max()
        ended_on_a_stall = len(history) > before and has_stalled(history[-2], history[-1], tol)
        if slope > tol and len(history) <= max_steps and not ended_on_a_stall:
            history.append(history[-1])  # a line search failed
        stalled = len(history) > before and has_stalled(history[-2], history[-1], tol)
        at_once = stalled and len(history) == before + 1
        converged = is_minimum(slope, stalled, at_once, tol)
        if at_once:
            break
    values = np.pad(history, (0, max_steps + 1 - len(history)), "edge").astype(start.dtype)
    return Outcome(
        position.astype(start.dtype), values[-1], values, np.int32(len(history) - 1), np.bool(converged)
    )
