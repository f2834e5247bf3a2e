"""The objects in tests/saved. Run this only to add the files of a new format version: released ones never change."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import scipy.sparse

import jaxkern as jk

FOLDER = Path(__file__).with_name("saved")
X = np.column_stack([np.sin(np.arange(12.0)), np.cos(np.arange(12.0) ** 2)]).astype(np.float32)
y, Z, WEIGHTS = X[:, 0] - X[:, 1] ** 2, X[:3] + 0.25, np.arange(12) % 4
LABELS = np.arange(12) % 3


class Scales(NamedTuple):
    gamma: float


def embed(x):
    return jnp.tanh(x)


def pair(params, x, z):
    return jnp.exp(-params.gamma * jnp.sum((x - z) ** 2))


def soft(y, f):
    return jnp.sqrt(1 + (y - f) ** 2)


def network(params, x):
    return jnp.sum(jnp.tanh(params["weights"] * x))


def as_image(x):
    return jnp.outer(x, x + 1)


def as_number(x):
    return jnp.sum(x > 0)


def shifted(f, x):
    return f(x + 1) - f(x)


FUNCTIONS = {
    "own": [embed, pair, Scales(0), lambda x, z: x @ z, soft],
    "networks": [as_image, network],
    "tables": [as_number],
    "series": [jnp.sum],
    "observed": [jnp.sum, shifted],
}


def _fit(targets=y, k=None, **options):
    return jk.fit(k or jk.RBF(), X, targets, 0.1, WEIGHTS, True, **options)


def _as_words(points):
    return scipy.sparse.csr_array(np.pad(points, ((0, 0), (2000, 0))))


def _every_kernel():
    stationary = jk.Matern([1, 2], 2.5) + jk.RationalQuadratic() + jk.Laplacian() * jk.Periodic(period=3)
    return 2 * stationary + jk.Polynomial(2) + jk.Linear()


def _own():
    k = jk.RBF().on(embed) + jk.kernel(pair, Scales(0.5)) + FUNCTIONS["own"][3]
    return _fit(k=k, loss=jk.loss(soft))


def _networks():
    images = jk.ConvNNGP(1) + jk.ConvNTK(2, readout="average")
    real = jk.tangent_kernel(network, {"weights": np.float32([1, 2])}, variance=0.5)
    return _fit(k=jk.NNGP(2, activation="erf") + jk.NTK(1, 1.5, 0.1) + images.on(as_image) + real)


def _tables():
    tables = jk.Tasks(3, 1) + jk.Precomputed(np.eye(3) + 1, 0.5)
    return _fit(k=tables.on(as_number) * jk.SpectralMixture(2) + jk.Tanimoto(2.0))


def _observed():
    groups = [jk.at(X, lambda f, x: jax.grad(f)(x)), jk.at(X, shifted)]
    return jk.fit(jk.RBF(), groups, [X, y], 0.1, mean=jnp.sum)


def _losses():
    regressions = [jk.Huber(0.3), jk.EpsilonInsensitive(), jk.Quantile(0.8), jk.Poisson()]
    classifiers = [jk.Softmax(3), jk.Hinge(), jk.SquaredHinge()]
    fits = [_fit(y + 2, loss=loss) for loss in regressions] + [
        _fit(LABELS, loss=loss) for loss in classifiers
    ]
    return [*fits, _fit(LABELS > 0, loss=jk.Logistic())]


MAKERS = {
    "cholesky": lambda: jk.fit(
        _every_kernel(), pd.DataFrame(X, columns=["a", "b"]), y, solver=jk.Cholesky(0.01)
    ),
    "cg": lambda: _fit(solver=jk.CG(rank=4, key=jax.random.key(3))),
    "nystrom": lambda: _fit(np.column_stack([y, -y]), solver=jk.Nystrom(X[:5])),
    "streamed": lambda: jk.fit_batches(jk.RBF(), [(X, y)], 0.1, True, solver=jk.Nystrom(5)),
    "reserved": lambda: _fit().reserve(16),
    "compact": lambda: _fit().compact(),
    "tuned": lambda: jk.tune(jk.RBF(), X, y, max_steps=2),
    "own": _own,
    "named": lambda: _fit(k=jk.RBF().named("trend") + (2 * jk.Periodic()).named("season")),
    "sparse": lambda: jk.fit(jk.RBF(), _as_words(X), y),
    "widened": lambda: jk.fit(jk.Linear(), X + 3000, LABELS > 0, intercept=True, loss=jk.Hinge()),
    "series": lambda: _fit(k=(jk.Matern() * jk.Cosine(3.0)).on(jnp.sum), solver=jk.StateSpace()),
    "iterative": lambda: _fit(solver=jk.Nystrom(X[:5], tol=1e-4, iterative=True)),
    "maps": lambda: [
        _fit(k=jk.Matern(nu=1.3, learn_nu=True).on(jk.unit_sphere), solver=jk.Vecchia(3)),
        jk.fit(jk.Matern() + jk.RBF(), np.argwhere(np.ones((4, 4)))[: len(y)], y, solver=jk.Grid()),
    ],
    "forecasts": lambda: [
        _fit(k=jk.RBF().on(0) * jk.Categorical().on([1]), loss=jk.StudentT(3.0, 0.5)),
        _fit(LABELS, loss=jk.NegativeBinomial(0.2)),
        jk.fit(jk.RBF(), X, X, 0.1, X > 0),
        jk.tune(jk.RBF(), X, y, noise=jk.RBF(), max_steps=2)[0],
        jk.tune(jk.RBF(), X, y, noise_groups=LABELS, max_steps=2)[0],
    ],
    "networks": _networks,
    "tables": _tables,
    "observed": _observed,
    "losses": _losses,
    "others": lambda: {
        "expansion": jk.Expansion(jk.RBF(), X, y, 2.0),
        "density": jk.parzen(X, weights=WEIGHTS, window="epanechnikov"),
        "smoother": jk.nadaraya_watson(X, y, 0.5),
        "pca": jk.kernel_pca(jk.RBF(), X, 2),
        "path": jk.lambda_path(jk.RBF(), X, y, [0.1, 1.0]),
        "diagnosis": jk.diagnose(jk.RBF(), X),
        "kernel": jk.Matern(),
    },
}


def answers(thing):
    """What a user could ask of it, as one vector."""
    if isinstance(thing, tuple | list | dict):
        parts = map(answers, thing.values() if isinstance(thing, dict) else thing)
    elif isinstance(thing, jk.Model):
        points = _as_words(Z) if hasattr(thing.centers, "tocsr") else Z
        parts = [thing(points), thing.predict(points), thing.lam, thing.info.ok]
        if thing._noise:
            parts.append(thing.noise(Z, noise_groups=[0, 1, 2] if hasattr(thing._noise, "labels") else None))
        if thing._posterior:
            parts.append(thing.covariance(points))
        if thing._posterior and thing._problem:
            parts.append(thing.leave_one_out().mean)
    elif isinstance(thing, jk.Kernel):
        parts = [jk.gram(thing, Z)]
    else:
        parts = [thing(Z)] if callable(thing) else jax.tree.leaves(thing)
    return np.concatenate([np.ravel(part) for part in parts], dtype=float)


if __name__ == "__main__":
    from jaxkern._saving.archive import FORMAT_VERSION

    (folder := FOLDER / f"v{FORMAT_VERSION}").mkdir(parents=True)
    objects = {name: make() for name, make in MAKERS.items()}
    for name, thing in objects.items():
        jk.save(folder / f"{name}.npz", thing)
    np.savez(folder / "answers.npz", **{name: answers(thing) for name, thing in objects.items()})
