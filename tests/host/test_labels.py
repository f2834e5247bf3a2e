"""Labels and masks that the input carries are honoured or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from reference import assert_close, data, gaussian_process, rbf

import jaxkern as jk
from jaxkern.sklearn import KernelClassifier, KernelRegressor

X, y, Z = data(d=2)
TABLE, GAMMA = pd.DataFrame(X, columns=["a", "b"]), np.array([2.0, 0.1])
NAMED = pd.Series({"b": 0.1, "a": 2.0})


@pytest.mark.parametrize(
    "k",
    [
        jk.RBF(NAMED),
        jk.RBF(lengthscale=(2 * NAMED) ** -0.5),
        0.5 * jk.RBF(NAMED, 2.0),
        jk.RBF(pd.Series(GAMMA)),
        jk.SpectralMixture(1, 0.0, NAMED.to_frame().T),
        jk.kernel(lambda p, x, z: jnp.exp(-p["g"] @ (x - z) ** 2), {"g": NAMED}),
    ],
)
def test_a_parameter_is_matched_with_the_columns_by_name(k):
    assert_close(jk.gram(k, TABLE), rbf(X, X, GAMMA))


def test_at_every_entry_point(tmp_path):
    jk.save(tmp_path / "kernel.npz", jk.RBF(NAMED))
    k, plain = jk.load(tmp_path / "kernel.npz"), jk.RBF(GAMMA)
    expected = gaussian_process(X, y, Z, 0.1, k=lambda A, B: rbf(A, B, GAMMA))[0]
    assert_close(jk.fit(k, TABLE, y, 0.1)(Z), expected)
    assert_close(jax.jit(lambda k: jk.fit(k, TABLE, y, 0.1)(Z))(k), expected)
    assert_close(jk.gram(k, {"b": X[:, 1], "a": X[:, 0]}), rbf(X, X, GAMMA))
    assert_close(k(TABLE.iloc[0], TABLE.iloc[1]), rbf(X, X, GAMMA)[0, 1])
    assert_close(jk.mmd(k, TABLE, Z), jk.mmd(plain, X, Z))
    assert_close(jk.Expansion(k, TABLE, y)(Z), rbf(Z, X, GAMMA) @ y)
    assert_close(jk.fourier_features(k, TABLE, 8), jk.fourier_features(plain, X, 8))
    wrapped = KernelRegressor(gamma=NAMED, lam=0.1, intercept=False, standardize=False).fit(TABLE, y)
    assert_close(wrapped.predict(pd.DataFrame(Z, columns=["a", "b"])), expected)


@pytest.mark.slow
def test_bounds_are_matched_by_name():
    model, _ = jk.tune(jk.RBF(NAMED), TABLE, y, bounds={"gamma": (NAMED, NAMED)}, start="given")
    assert_close(model.kernel.gamma, GAMMA, 1e-6)


def test_a_parameter_with_other_labels_is_refused():
    with pytest.raises(ValueError, match=r"RBF.gamma has columns \['b', 'c'\], not \['a', 'b'\]"):
        jk.fit(jk.RBF(NAMED.rename({"a": "c"})), TABLE, y)
    with pytest.raises(ValueError, match="Inside `on`"):
        jk.fit(jk.RBF(NAMED).on(jnp.tanh), TABLE, y)
    with pytest.raises(ValueError, match="bandwidth has columns"):
        jk.parzen(TABLE, NAMED.rename({"a": "c"}))


LABELS = {
    "booleans": [True, False],
    "nan": [np.nan, 1.0],
    "intervals": pd.interval_range(0, 2),
    "dates": pd.date_range("2020-01-01", periods=2),
    "mixed": ["a", 0],
    "levels": pd.MultiIndex.from_tuples([("a", pd.Timestamp(0)), ("a", np.nan)]),
    "repeated": ["a", "a"],
}


@pytest.mark.parametrize("name", LABELS)
def test_any_column_labels(name, tmp_path):
    table, queries = (pd.DataFrame(rows, columns=LABELS[name]) for rows in (X, Z))
    queries = queries if name == "repeated" else queries.iloc[:, ::-1]
    expected = gaussian_process(X, y, Z, 0.1, k=lambda A, B: rbf(A, B, GAMMA))[0]
    k = jk.RBF(GAMMA if name == "repeated" else pd.Series(GAMMA, table.columns).iloc[::-1])
    jk.save(tmp_path / "model.npz", jk.fit(k, table, y, 0.1))
    assert_close(jk.load(tmp_path / "model.npz")(queries), expected)
    wrapped = KernelRegressor(k, lam=0.1, intercept=False, standardize=False).fit(table, y)
    assert_close(wrapped.predict(queries), expected)
    with pytest.raises(ValueError, match="has columns"):
        wrapped.predict(pd.DataFrame(Z, columns=[5, 6]))


def test_nullable_columns():
    table = TABLE.astype("Float32")
    model = jk.fit(jk.RBF(0.3), table, pd.Series(y, dtype="Float32"), 0.1)
    assert model.alpha.dtype == "float32"
    assert_close(model(Z), gaussian_process(X, y, Z, 0.1)[0], 1e-4)
    table.iloc[3, 1] = pd.NA
    with pytest.raises(ValueError, match="row 3, column 1"):
        jk.fit(jk.RBF(0.3), table, y)
    with pytest.raises(ValueError, match="row 3, column 1"):
        jk.fit(jk.RBF(0.3), table.astype(object), y)
    counted = pd.Series(np.arange(41) != 3, dtype="boolean")
    assert_close(
        jk.fit(jk.RBF(0.3), table, y, 0.1, counted)(Z),
        gaussian_process(X, y, Z, 0.1, 1.0 * counted.to_numpy(bool))[0],
        1e-4,
    )


def test_rows_that_are_labelled_in_another_order_are_refused():
    shuffled = pd.Series(y).iloc[::-1]
    for call in (
        lambda: jk.fit(jk.RBF(), TABLE, shuffled),
        lambda: jk.fit(jk.RBF(), TABLE, y, weights=shuffled.abs()),
        lambda: jk.fit(jk.RBF(), jk.at(TABLE), shuffled),
        lambda: jk.hsic(jk.RBF(), jk.RBF(), TABLE, shuffled),
        lambda: KernelRegressor().fit(TABLE, shuffled),
    ):
        with pytest.raises(ValueError, match="same rows in different orders"):
            call()
    assert_close(
        jk.fit(jk.RBF(0.3), TABLE, pd.Series(y, 100 + np.arange(41)), 0.1)(Z),
        gaussian_process(X, y, Z, 0.1)[0],
    )


def test_nothing_under_a_mask_is_read():
    masked = np.ma.masked_equal(np.where(np.arange(41)[:, None] == 5, -9999, X), -9999)
    fitted = KernelRegressor().fit(np.ma.array(X), y)
    for call in (
        lambda: KernelRegressor().fit(masked, y),
        lambda: KernelRegressor().fit(X, masked[:, 0]),
        lambda: KernelRegressor().fit(X, y, abs(masked[:, 0])),
        lambda: KernelClassifier().fit(list(masked), y > 0),
        lambda: KernelRegressor(tune={"validation": (masked, y)}).fit(X, y),
        lambda: fitted.predict(masked),
        lambda: jk.fit(jk.RBF(), list(masked), y),
    ):
        with pytest.raises(ValueError, match="in row 5"):
            call()
    with pytest.raises(ValueError, match="masked entry"):
        jk.tune(jk.RBF(), X, y, noise_groups=masked[:, 0] > 0)


def test_times_with_and_without_a_zone_do_not_mix():
    naive = pd.DataFrame({"t": pd.date_range("2020-01-01", periods=41, freq="h")})
    zoned = naive.assign(t=naive.t.dt.tz_localize("Asia/Tokyo"))
    model = KernelRegressor().fit(zoned, y)
    assert_close(model.predict(zoned.assign(t=zoned.t.dt.tz_convert("UTC"))), model.predict(zoned))
    for fitted, queries in (
        (model, naive),
        (KernelRegressor().fit(naive, y), zoned),
        (model, naive - naive.iloc[0]),
    ):
        with pytest.raises(ValueError, match="in the training data it held times"):
            fitted.predict(queries)
