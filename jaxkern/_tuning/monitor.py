"""Follows an eager `tune`: it shows the progress, estimates the time left, and keeps the best parameters for Ctrl-C."""

import math
import warnings
from collections.abc import Callable
from time import monotonic

import jax
import numpy as np
from tqdm import tqdm

from jaxkern._base.pytree import Tree
from jaxkern._fitting.model import Model
from jaxkern._host.padding import SMALL_ROWS
from jaxkern._host.progress import progress_bar
from jaxkern._kernels.base import KernelLike
from jaxkern._tuning.objectives import Criterion

# Past this many seconds still to go, `tune` names the quicker ways.
_LONG = 600
# About how many evaluations one size takes, with curvature and without, as counted in `bench.tuning`.
_EVALUATIONS = {True: 12, False: 40}


class TuningInterrupted(KeyboardInterrupt):
    """What Ctrl-C raises in `tune`, once it has any result. If it was not caught, it is `sys.last_value`.

    Args:
        kernel, lam: the best so far. They may come from a subset of the rows.
        fit: a function of no arguments, which fits all the rows with them and returns the `Model`.
    """

    def __init__(self, kernel: KernelLike, lam: jax.Array, fit: Callable[[], Model]) -> None:
        super().__init__(
            f"The best so far is {kernel!r} with lam={float(lam):.4g}. This exception has them as .kernel and .lam, "
            "and .fit() gives their model. At a prompt or in a notebook, it is sys.last_value."
        )
        self.kernel, self.lam, self.fit = kernel, lam, fit


class Monitor:
    """Is told of each evaluation on concrete values. A traced search tells it nothing, and shows no bar."""

    def __init__(self, progress: bool | None) -> None:
        self.progress = progress
        self.best: tuple[Criterion, Tree] | None = None  # an objective with its anchor, and a position
        self._bar: tqdm | None = None
        self._began = self._last = monotonic()
        self._has_warned = progress is False

    def begin_size(self, rows: int, later: list[int], power: float, unit: float, has_curvature: bool) -> None:
        """Starts on so many rows. `later` are the sizes to come, and time grows at least as this `power` of them."""
        self._rows, self._all_rows, self._unit = rows, [rows, *later][-1], unit
        self._expected = _EVALUATIONS[has_curvature]
        self._later = sum((size / rows) ** power for size in later) * _EVALUATIONS[True]
        self._value, self._count, self._seconds, self._last = math.inf, 0, math.inf, monotonic()
        if self._bar is None:
            # One evaluation of a large problem may take minutes, and the bar cannot appear during it.
            delay, form = (
                2 * (self._all_rows <= SMALL_ROWS),
                "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}",
            )
            self._bar = progress_bar("tune", 1, self.progress, delay=delay, bar_format=form, miniters=0)
            self._bar.set_postfix_str(
                f"{rows:,} of {self._all_rows:,} rows", refresh=bool(self.progress) or not delay
            )

    def report(self, objective: Criterion, position: Tree, value: Tree, *, keep: bool = True) -> None:
        """Takes a run's best point. Without `keep` it is on other rows, so its value cannot be compared."""
        if keep and value < self._value:
            self._value, self.best = float(value), (objective, position)
        now, self._count = monotonic(), self._count + 1
        self._seconds, self._last = min(self._seconds, now - self._last), now
        # The first evaluation also compiles, so it says nothing of those on more rows.
        if self._count > 1 or not self._later:
            left = self._seconds * (max(self._expected - self._count, 2) + self._later)
            self._show(float(objective.reported(np, self._value, self._unit)), now - self._began, left)

    def _show(self, loss: float, elapsed: float, left: float) -> None:
        assert self._bar is not None
        if left > _LONG and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"tune will need over {left // 60:.0f} more minutes for {self._all_rows:,} rows. It is quicker to tune "
                "on fewer, with subset=3000, or with solver=jk.Nystrom(1000) and batch_size=1024. Ctrl-C keeps the "
                "best parameters so far.",
                stacklevel=2,
            )
        if not self._bar.disable:
            size = f"{self._rows:,} of {self._all_rows:,} rows"
            text = f"{size}, loss {loss:.6g}, about {tqdm.format_interval(left)} left"
            self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(elapsed / (elapsed + left) - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
