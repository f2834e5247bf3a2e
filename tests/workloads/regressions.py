"""Small regression problems of the kinds that users bring. Each has a name, a seed and a kernel given with no hints."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    name: str
    kernel: str  # the name of a kernel to tune
    X: np.ndarray
    y: np.ndarray
    Z: np.ndarray
    truth: np.ndarray  # without noise, unless the data are real


def line(high, n):
    return lambda rng, count=n: rng.uniform(0, high, (count, 1))


def cube(d, n):
    return lambda rng, count=n: rng.uniform(0, 1, (count, d))


def clusters(apart, width, d, n):
    return lambda rng, count=n: apart * rng.integers(0, 4, (count, 1)) + rng.uniform(0, width, (count, d))


def nights(rng, count=150):
    """Each time is near a whole number, and they lie about six apart."""
    return rng.integers(0, 930, (count, 1)) + rng.uniform(-0.15, 0.15, (count, 1))


def in_units(draw, units, origins=0.0):
    return lambda rng, *count: origins + np.array(units) * draw(rng, *count)


def branin(a, b, *_):
    a, b = 15 * a - 5, 15 * b
    return (
        (b - 5.1 / (4 * np.pi**2) * a**2 + 5 / np.pi * a - 6) ** 2
        + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a)
        + 10
    )


def friedman(a, b, c, d, e, *_):
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def arm(a, b, c, d, *_):
    """No column tells anything alone."""
    return np.sin(2 * np.pi * a) * np.cos(2 * np.pi * b) * (1 + 0.5 * c) + 0.3 * np.sin(2 * np.pi * (a + d))


def wave(x, period):
    return np.sin(2 * np.pi * x / period)


# Name: the kernel, the points, the function of their columns, the noise, and the share of rows that are copied.
RECIPES = {
    "trend, line and ripple": ("rbf", line(30, 120), lambda x: x / 3 + np.sin(2 * x), 0.1, 0),
    "trend, curve and ripple": ("matern", line(10, 200), lambda x: x**2 / 10 + 0.5 * np.sin(9 * x), 0.1, 0),
    "trend, two scales": ("rbf + rbf", line(50, 200), lambda x: 5 * np.sin(x / 8) + np.sin(3 * x), 0.1, 0),
    "trend, chirp": ("matern", line(6, 150), lambda x: np.sin(x**2), 0.1, 0),
    "season, alone": ("periodic", line(100, 80), lambda x: wave(x, 7.3), 0.1, 0),
    "season, peaked": ("periodic", line(400, 120), lambda x: np.exp(2 * wave(x, 29.5)), 0.3, 0),
    "season, on a trend": ("rbf + periodic", line(120, 150), lambda x: (x / 40) ** 2 + wave(x, 12), 0.2, 0),
    "season, by RBF": ("rbf", line(20, 200), lambda x: wave(x, 0.9), 0.2, 0),
    "clusters, far apart": ("rbf", clusters(1000, 10, 1, 160), lambda x: np.sin(2 * x), 0.05, 0),
    "clusters, in a plane": ("ard", clusters(200, 4, 2, 200), lambda a, b: np.sin(a) * np.cos(b), 0.05, 0),
    "copies, no noise": ("ard", cube(2, 15), lambda a, b: np.sin(2 * a) + b, 0, 0.67),
    "copies, noisy": ("matern", line(6, 60), np.sin, 0.2, 0.5),
    "copies, of every row": ("ard", cube(3, 60), lambda a, b, c: np.sin(5 * a) * b + c, 0.1, 1),
    "irrelevant, 5 of 10": ("ard", cube(10, 150), friedman, 1.0, 0),
    "irrelevant, 18 of 20": ("ard", cube(20, 120), lambda a, b, *_: np.sin(8 * a) + 2 * b**2, 0.1, 0),
    "irrelevant, 12 of 16": ("ard", cube(16, 300), arm, 0.1, 0),
    "units, large": ("rbf", line(5e5, 80), lambda x: 3e6 + 1e5 * np.sin(x / 3e4), 1e4, 0),
    "units, small": ("matern", line(2e-4, 80), lambda x: 1e-5 * np.sin(x / 2e-5), 1e-6, 0),
    "units, mixed": (
        "ard",
        in_units(cube(3, 100), [1e4, 1e-3, 30], [0, 0, 1990]),
        lambda a, b, c: 500 * np.sin(a / 2e3) + 4e5 * b + 10 * c,
        20,
        0,
    ),
    "season, shorter than the spacing": ("periodic", nights, lambda x: wave(x, 0.61), 0.2, 0),
    "no noise, sine": ("rbf", line(6, 30), np.sin, 0, 0),
    "no noise, Branin": ("ard", cube(2, 40), branin, 0, 0),
    "no noise, kink": ("matern", line(2, 50), lambda x: np.abs(x - 0.7), 0, 0),
    "heavy noise, sine": ("rbf", line(12, 200), np.sin, 1.0, 0),
    "heavy noise, plane": ("ard", cube(3, 200), lambda a, b, c: np.sin(4 * a) + b, 1.0, 0),
}


def generated_case(name, seed):
    kernel, draw, fn, noise, copied = RECIPES[name]
    rng = np.random.default_rng([seed, *name.encode()])
    X, Z = draw(rng), draw(rng, 500)
    y = fn(*X.T) + noise * rng.normal(size=len(X))
    rows = np.r_[: len(X), : round(copied * len(X))]
    return Case(f"{name} ({seed})", kernel, X[rows], y[rows], Z, fn(*Z.T))
