"""Pictures of fitted objects. Each function draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.ticker import MaxNLocator

from jaxkern import LambdaPath, Model, Parzen, Trace
from jaxkern._base.pytree import Tree
from jaxkern._base.types import ArrayLike
from jaxkern._fitting.noise import NoiseFunction
from jaxkern._host.tables import Labels
from jaxkern._losses.base import Classifier

__all__ = ["boundary", "density", "fit", "path", "trace"]


def fit(model: Model, ax: Axes | None = None, *, limits: ArrayLike | None = None) -> Axes:
    """A model of one feature over its data, with 95% bands for f and for new targets if it has variances.

    Args:
        model: fitted on X of shape (n,) or (n, 1).
        ax: the axes to draw on; a new figure's by default.
        limits: (lowest, highest); a little more than the data's range by default.

    Returns:
        The axes.

    Raises:
        ValueError: for a model of more features.
    """
    X, y = _training_rows(model, 1)
    (x,), ax = _grid(X, limits, 1000), _axes(ax)
    mean = np.asarray(model.predict(x.astype(X.dtype))).reshape(len(x), -1)
    has_bands = model._posterior is not None
    variance = np.asarray(model.variance(x.astype(X.dtype))).reshape(len(x), -1) if has_bands else None
    changes = isinstance(model._noise, NoiseFunction)
    noises = (
        np.asarray(model.noise(x.astype(X.dtype))).reshape(mean.shape) if changes else model._unit_noise()
    )
    noises = np.broadcast_to(noises, mean.shape)
    for target, values in enumerate(mean.T):
        colour, hide = f"C{target}", "_" * (target > 0)  # a legend skips labels with an underscore
        if y is not None:
            dots = "black" if mean.shape[1] == 1 else colour
            ax.plot(
                X[:, 0],
                y[:, target],
                ".",
                color=dots,
                markersize=min(6, 2 + 100 / len(X)),
                label=hide + "data",
            )
        ax.plot(x, values, color=colour, label=hide + "fit")
        if variance is not None:
            for noise, alpha, label in [(0, 0.3, "95% for f"), (noises[:, target], 0.12, "95% for y")]:
                half = 1.96 * np.sqrt(np.broadcast_to(variance, mean.shape)[:, target] + noise)
                ax.fill_between(
                    x, values - half, values + half, color=colour, alpha=alpha, lw=0, label=hide + label
                )
    ax.set(xlabel=(model._labels or ["x"])[0], ylabel="y", xlim=(x[0], x[-1]))
    ax.legend()
    return ax


def boundary(model: Model, ax: Axes | None = None, *, limits: ArrayLike | None = None) -> Axes:
    """A classifier's regions on two features, under its data.

    Args:
        model: a classifier, fitted on X of shape (n, 2).
        ax: the axes to draw on; a new figure's by default.
        limits: a (lowest, highest) for each feature; a little more than the data's range by default.

    Returns:
        The axes.

    Raises:
        ValueError: for any other model.
    """
    if not isinstance(model.loss, Classifier):
        raise ValueError(f"A decision boundary needs a classifier, not a fit under {model.loss!r}.")
    X, y = _training_rows(model, 2)
    axes, ax, classes = _grid(X, limits, 300), _axes(ax), model.loss.classes or 2
    labels = np.asarray(model.predict(_points(axes, X.dtype)), int).reshape(300, 300)
    colours: dict[str, Tree] = {
        "cmap": ListedColormap([f"C{index}" for index in range(classes)]),
        "norm": BoundaryNorm(np.arange(classes + 1) - 0.5, classes),
    }
    ax.pcolormesh(*axes, np.maximum(labels, 0), alpha=0.2, **colours)
    if y is not None:
        dots = ax.scatter(
            X[:, 0], X[:, 1], c=np.maximum(y[:, 0], 0), s=14, edgecolors="white", lw=0.4, **colours
        )
        ax.legend(
            dots.legend_elements(num=np.unique(np.maximum(y[:, 0], 0)).tolist())[0],
            [f"{label:g}" for label in np.unique(y)],
            title="class",
            loc="upper right",  # "best" would search the whole mesh, which takes seconds
        )
    return _label_features(ax, model._labels)


def density(estimate: Parzen, ax: Axes | None = None, *, limits: ArrayLike | None = None) -> Axes:
    """A density of one feature as a curve, or of two as contours, with its points.

    Args:
        estimate: from `jk.parzen`.
        ax: the axes to draw on; a new figure's by default.
        limits: a (lowest, highest) for each feature; a little more than the data's range by default.

    Returns:
        The axes.

    Raises:
        ValueError: for a density of more features.
    """
    X = np.asarray(estimate.centers)[np.asarray(estimate.weights) > 0]
    if X.shape[1] > 2:
        raise ValueError(f"A picture needs a density of 1 or 2 features, but this one has {X.shape[1]}.")
    reach = 2 * np.sqrt(np.diag(estimate.covariance))
    axes, ax = (
        _grid(np.concatenate([X - reach, X + reach]), limits, 500 if X.shape[1] == 1 else 150),
        _axes(ax),
    )
    values = np.asarray(estimate(_points(axes, X.dtype)))
    if X.shape[1] == 1:
        ax.plot(axes[0], values)
        ax.plot(X[:, 0], np.zeros(len(X)), "|", color="black", alpha=0.4)
        ax.set(xlabel=(estimate._labels or ["x"])[0], ylabel="density", xlim=axes[0][[0, -1]])
        return ax
    ax.figure.colorbar(ax.contourf(*axes, values.reshape(150, 150), 12, cmap="Blues"), ax=ax, label="density")
    ax.plot(X[:, 0], X[:, 1], ".", color="black", markersize=1.5, scalex=False, scaley=False)
    return _label_features(ax, estimate._labels)


def trace(history: Trace, ax: Axes | None = None) -> Axes:
    """The objective at each step of tuning.

    Args:
        history: from `jk.tune`.
        ax: the axes to draw on; a new figure's by default.

    Returns:
        The axes.
    """
    ax = _axes(ax)
    ax.plot(np.asarray(history.loss)[: int(history.steps) + 1], ".-")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="step", ylabel="objective", title="Converged" if history.converged else "Not converged")
    return ax


def path(fits: LambdaPath, ax: Axes | None = None) -> Axes:
    """Each target's leave-one-out error against λ, with the best marked.

    Args:
        fits: from `jk.lambda_path`.
        ax: the axes to draw on; a new figure's by default.

    Returns:
        The axes.
    """
    ax, order = _axes(ax), np.argsort(fits.lams)
    errors = np.asarray(fits.errors).reshape(len(order), -1)
    ax.loglog(np.asarray(fits.lams)[order], errors[order], ".-")
    ax.plot(
        np.ravel(fits.best_lam),
        np.nanmin(errors, axis=0),
        "o",
        color="black",
        fillstyle="none",
        ms=10,
        label="best",
    )
    ax.set(xlabel="λ", ylabel="leave-one-out mean squared error")
    ax.legend()
    return ax


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _training_rows(model: Model, features: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns X and Y for the rows of positive weight, or the centres and None if the model keeps no data."""
    problem, shape = model._problem, getattr(model.centers, "shape", "of a pytree")
    if shape[1:] != (features,):
        raise ValueError(f"This picture needs X of shape (n, {features}), but the model's has shape {shape}.")
    if problem is None:
        return np.asarray(model.centers), None
    counted = np.asarray(problem.weights) > 0
    return np.asarray(problem.X)[counted], np.asarray(problem.Y)[counted]


def _grid(X: np.ndarray, limits: ArrayLike | None, count: int) -> list[np.ndarray]:
    """Returns `count` evenly spaced values for each feature."""
    if limits is None:
        margin = np.where(np.ptp(X, axis=0) > 0, np.ptp(X, axis=0) / 12, 1)
        limits = np.column_stack([X.min(axis=0) - margin, X.max(axis=0) + margin])
    return [
        np.linspace(lowest, highest, count)
        for lowest, highest in np.reshape(np.asarray(limits), (X.shape[1], 2))
    ]


def _points(axes: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    return np.column_stack([values.ravel() for values in np.meshgrid(*axes)]).astype(dtype)


def _label_features(ax: Axes, labels: Labels) -> Axes:
    first, second = labels or ("x₀", "x₁")
    ax.set(xlabel=first, ylabel=second)
    return ax
