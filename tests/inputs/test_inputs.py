import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import TOLERANCE, assert_close, data, gaussian_process

import jaxkern as jk

pytestmark = pytest.mark.hard
X, y, Z = data()
FORMS = {
    "int8": lambda a: a.astype("int8"),
    "uint8": lambda a: a.astype("uint8"),
    "list": lambda a: a.astype(int).tolist(),
    "tuple": lambda a: tuple(map(tuple, a.tolist())) if a.ndim == 2 else tuple(a.tolist()),
    "pandas": lambda a: pd.DataFrame(a.astype(int)) if a.ndim == 2 else pd.Series(a, range(len(a), 0, -1)),
    "nullable": lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a).astype("Int64"),
    "jax": lambda a: jnp.asarray(a.astype("int32")),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_other_forms_of_the_same_numbers(form, dtype):
    A, b, C = (np.round(np.abs(40 * values)) for values in (X, y, Z))
    weights = b % 3
    model = jk.fit(jk.RBF(0.3 / 40**2), form(A), form(b), 1, form(weights))
    assert_close(model(form(C)), gaussian_process(A / 40, b, C / 40, 1, weights)[0], TOLERANCE[dtype])


def test_booleans_and_vectors(dtype):
    assert_close(jk.gram(jk.Linear(), X > 0), (X > 0) @ (X > 0).T.astype(float))
    expected = gaussian_process(X[:, :1], 1.0 * (y > 0), Z[:, :1], 1)[0]
    assert_close(jk.fit(jk.RBF(0.3), X[:, 0], y > 0)(Z[:, :1]), expected, TOLERANCE[dtype])


def test_a_column_of_targets(dtype):
    mean, _, evidence = gaussian_process(X, y, Z, 1)
    assert_close(jk.log_marginal_likelihood(jk.RBF(0.3), X, y[:, None]), evidence, TOLERANCE[dtype])
    assert_close(jk.fit(jk.RBF(0.3), X, y[:, None])(Z), mean[:, None], TOLERANCE[dtype])


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "traced"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: jk.fit(jk.RBF(), X, y)(Z[:, :1]), r"\(7, 1\).*\(41, 4\)"),
        (lambda X: jk.fit(jk.RBF(), X, y).variance(Z[0]), r"\(4, 1\).*\(41, 4\)"),
        (lambda X: jk.gram(jk.RBF(np.ones(1)), X), r"\(1,\).*\(41, 4\)"),
        (lambda X: jk.gram(jk.RBF(np.ones(4)).on(lambda x: x[:2]), X), r"\(4,\).*2\)"),
        (lambda X: jk.fit(jk.RBF(), X, y[:1]), r"\(1,\).*\(41, 4\)"),
        (lambda X: jk.tune(jk.RBF(), X, y, weights=[1.0]), r"\(1,\).*\(41, 4\)"),
        (lambda X: jk.matvec(jk.RBF(), X, Z, y), r"\(41,\).*\(7, 4\)"),
        (lambda X: jk.solve(X, y), r"square.*\(41, 4\)"),
        (lambda X: jk.fit(jk.RBF(), X[:0], y[:0]), r"no rows.*\(0, 4\)"),
        (lambda X: jk.gram(lambda x, z: x * z, X), r"one number.*\(4,\)"),
        (lambda X: jk.RBF()(X, X), "two points"),
    ],
)
def test_wrong_shapes_are_refused(call, message, wrap):
    with pytest.raises(ValueError, match=message):
        wrap(call)(X)


def spoiled(values, value):
    values = values.copy()
    values[3] = value
    return values


@pytest.mark.parametrize("entry", [jk.fit, jk.log_marginal_likelihood, jk.tune])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoiled(X, np.nan)}, "X has nan in row 3"),
        ({"y": spoiled(y, np.inf)}, "y has inf in row 3"),
        ({"weights": spoiled(np.ones(41), -1)}, r"weights\[3\] is -1"),
        ({"weights": np.zeros(41)}, "Every weight is zero"),
        ({"lam": -0.01}, "lam is -0.01"),
        ({"X": pd.DataFrame({"size": y, "city": "Oslo"})}, "'city'.*'Oslo'"),
        ({"X": X + 1j}, "complex"),
    ],
)
def test_wrong_values_are_refused(entry, change, message, dtype):
    with pytest.raises(ValueError, match=message):
        entry(jk.RBF(), **{"X": X, "y": y} | change)


def test_wrong_values_that_were_traced_are_flagged_and_named_later():
    with pytest.raises(ValueError, match=r"gamma\[1\] is -1"):
        jk.RBF([1.0, -1.0])
    good = dict(gamma=0.3, X=X, y=y, lam=1.0, weights=np.ones(41))
    fit = jax.jit(lambda gamma, **rest: jk.fit(jk.RBF(gamma), **rest))
    bad = dict(gamma=-1e-4, X=spoiled(X, np.inf), y=spoiled(y, np.nan), lam=-1e-4)
    for name, value in (bad | {"weights": spoiled(np.ones(41), -1)}).items():
        model = fit(**good | {name: value})
        assert not model.info.ok
        with pytest.raises(ValueError, match=name):
            model.check()


def test_unix_times(dtype):
    seconds = np.arange(50.0)
    for times in (1.7e9 + seconds, 1_700_000_000 + np.arange(50), (1.7e9 + seconds).tolist()):
        for call in (jk.gram, lambda k, t: jk.fit(k, t, seconds)(t), lambda k, t: k(t[0], t[1])):
            assert_close(
                call(jk.RBF(), times), call(jk.RBF(), seconds), {"float32": 1e-6, "float64": 1e-9}[dtype]
            )
