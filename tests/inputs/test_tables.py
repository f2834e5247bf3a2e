"""Kernels on chosen columns, and categories."""

import jax
import numpy as np
import pandas as pd
import pytest
from reference import assert_close, rbf
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxkern as jk
from jaxkern.sklearn import KernelClassifier, KernelRegressor

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "note": [None, "a remark", 3.0] * 10,
        "age": rng.normal(size=30),
        "kind": rng.choice(["cat", "dog", "eel"], 30),
        "gap": np.where(np.arange(30) % 4, 1.0, np.nan),
        "size": rng.normal(size=30),
        "day": pd.date_range("2020-01-01", periods=30),
    }
)
TABLE.loc[[27, 28, 29], "kind"] = "fox", "gnu", "fox"
y = (np.sin(TABLE["age"]) + (TABLE["kind"] == "dog")).to_numpy()
NUMBERS, KINDS = TABLE[["size", "age"]].to_numpy(), TABLE["kind"].to_numpy(str)
GRAM = rbf(NUMBERS, NUMBERS, np.array([0.1, 0.7])) * np.exp(-0.5 * (KINDS[:, None] != KINDS))
EXPECTED = GRAM[24:, :24] @ np.linalg.solve(GRAM[:24, :24] + 0.1 * np.eye(24), y[:24])


def kernel(numbers=("size", "age"), kind="kind"):
    return jk.RBF([0.1, 0.7]).on(numbers) * jk.Categorical(0.5).on(kind)


BY_NUMBER = kernel([4, 1], 2)
CODED = np.column_stack(
    [TABLE["gap"], TABLE["age"], np.unique(KINDS, return_inverse=True)[1], TABLE["gap"], TABLE["size"]]
)
FORMS = {
    "frame": (kernel(), TABLE),
    "category": (kernel(), TABLE.astype({"kind": "category"})),
    "numbers": (BY_NUMBER, TABLE),
    "objects": (BY_NUMBER, TABLE.to_numpy()),
    "lists": (BY_NUMBER, TABLE.to_numpy().tolist()),
    "array": (kernel([-1, 1], [2]), CODED),
    "dict": (
        kernel(),
        {name: column.to_numpy() for name, column in TABLE.items()} | {"tags": [[1], [1, 2]] * 15},
    ),
    "nested": (kernel().on(["kind", "age", "size", "note"]), TABLE),
    "series": (jk.RBF(pd.Series({"age": 0.7, "size": 0.1})).on(["size", "age"]) * kernel().right, TABLE),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_table(form, dtype):
    k, X = FORMS[form]
    train, test = (
        {name: column[rows] for name, column in X.items()} if isinstance(X, dict) else X[rows]
        for rows in (slice(24), slice(24, None))
    )
    model = jk.fit(k, train, y[:24], 0.1)
    assert not model.info.wide
    assert_close(model(test), EXPECTED, 1e-4)
    assert_close(jk.gram(k, test, train), GRAM[24:, :24], 1e-5)


def test_later_tables_need_only_the_columns_that_are_used(tmp_path):
    jk.save(tmp_path / "model.npz", jk.fit(kernel(), TABLE[:20], y[:20], 0.1))
    other = TABLE[["kind", "size", "age"]].assign(extra="text")
    model = jk.load(tmp_path / "model.npz").update(other[20:24], y[20:24])
    assert_close(model(other[24:]), EXPECTED)
    assert_close(jk.gram(model.kernel, other), GRAM)
    assert_close(kernel()(TABLE.iloc[0], other.reindex(columns=TABLE.columns).iloc[5]), GRAM[0, 5])
    assert "on(['size', 'age'])" in repr(model.kernel)


def test_traced_points_may_hold_nan_where_no_part_looks():
    predict = jax.jit(jax.value_and_grad(lambda X: jk.fit(BY_NUMBER, X[:24], y[:24], 0.1)(X[24:]).sum()))
    value, slopes = predict(CODED)
    assert_close(value, EXPECTED.sum())
    assert np.array_equal(np.any(slopes != 0, axis=0), [False, True, False, False, True])


@pytest.mark.slow
def test_other_entry_points():
    train, test = TABLE[:24], TABLE[24:]
    for solver in (jk.Nystrom(train), jk.Vecchia(24)):
        assert_close(jk.fit(kernel(), train, y[:24], 0.1, solver=solver)(test), EXPECTED, 1e-6)
    batches = [(train[:12], y[:12]), (train[12:].iloc[:, ::-1], y[12:24])]
    assert_close(jk.fit_batches(BY_NUMBER, batches, 0.1, solver=jk.Nystrom(train))(test), EXPECTED, 1e-6)
    signs = np.where(np.arange(30) < 24, 1 / 24, -1 / 6)
    assert_close(jk.mmd(kernel(), train, test, unbiased=False), signs @ GRAM @ signs)
    features = jk.fourier_features(kernel(), TABLE, 20_000)
    assert np.abs(features @ features.T - GRAM).max() < 0.05
    assert np.abs(jk.tune(kernel(), train, y[:24])[0](test[:3]) - y[24:27]).max() < 0.05


def test_integers_that_float32_would_merge_stay_apart(float32):
    ids = 2**30 + np.arange(3)
    for X in (ids, {"id": ids}):
        assert_close(jk.gram(jk.Categorical(50.0), X), np.eye(3), 1e-6)


@pytest.mark.parametrize(
    ("k", "X", "words"),
    [
        (kernel(["size", "agee"]), TABLE, r"'agee'.*have the columns \['note'"),
        (kernel(), CODED, "no names"),
        (kernel([4, 9], 2), CODED, "5 columns"),
        (kernel(), {"age": y}, "on 'size'"),
        (jk.RBF().on("kind"), TABLE, "Column 'kind' of X holds.*Categorical"),
        (jk.RBF().on("gap"), TABLE, "nan in row 0"),
        (jk.Categorical().on("note"), TABLE, "nan in row 0"),
        (jk.RBF().on(0), pd.DataFrame(NUMBERS, columns=[1, 0]), "exactly one column"),
    ],
)
def test_refusals(k, X, words):
    with pytest.raises(ValueError, match=words):
        jk.fit(k, X, y)


def test_the_estimators_encode_and_impute_as_a_pipeline_would():
    table = TABLE[["age", "kind", "size"]].assign(size=TABLE["size"] * TABLE["gap"])
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer(
        (numbers, ["age", "size"]), (OneHotEncoder(handle_unknown="ignore"), ["kind"])
    )
    expected = (
        make_pipeline(columns, KernelRidge(0.1, kernel="rbf", gamma=0.2))
        .fit(table[:24], y[:24])
        .predict(table[24:])
    )
    for X, gamma in [(table, 0.2), (table.astype({"kind": "category"}), [0.2] * 3), (table.to_numpy(), 0.2)]:
        ours = KernelRegressor(gamma=gamma, lam=0.1, intercept=False).fit(X[:24], y[:24])
        assert_close(ours.predict(X[24:]), expected)
    counts = np.arange(30) % 3
    repeated = ours.fit(table.loc[table.index.repeat(counts)], y.repeat(counts)).predict(table)
    assert_close(ours.fit(table, y, counts).predict(table), repeated)
    for value, words in [
        ("old", "Column 'age' of X must hold numbers"),
        (np.inf, "Column 'age' of X holds infinity"),
    ]:
        with pytest.raises(ValueError, match=words):
            ours.predict(table.assign(age=value))


def test_the_estimators_take_a_kernel_on_named_columns():
    ours = KernelRegressor(kernel(), lam=0.1, intercept=False, standardize=False).fit(TABLE[:24], y[:24])
    assert_close(ours.predict(TABLE[24:]), EXPECTED)
    labels = np.where(KINDS == "dog", "yes", "no")
    assert KernelClassifier(9 * jk.Categorical().on("kind")).fit(TABLE, labels).score(TABLE, labels) == 1


def test_the_regressors_intervals_and_noise_are_in_the_targets_units():
    targets = 50 + 1e3 * y
    ours = KernelRegressor(lam=0.1).fit(NUMBERS, targets)
    mean, deviation = ours.predict(NUMBERS, return_std=True)
    assert_close(ours.noise_, 0.1 * targets.var())
    assert_close(ours.predict_interval(NUMBERS)[1], mean + 1.959963985 * np.sqrt(deviation**2 + ours.noise_))
