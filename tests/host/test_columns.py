"""A table that meets an earlier one is matched to it by its columns' names."""

import numpy as np
import pandas as pd
import pytest
from reference import assert_close, data, gaussian_process, rbf

import jaxkern as jk

pytestmark = pytest.mark.hard
X, Y, Z = data(targets=(2,))
GAMMA = np.array([0.1, 0.2, 0.4, 0.8])
K = jk.RBF(GAMMA)
TABLE, TARGETS, QUERIES = (
    pd.DataFrame(values, columns=list(names)) for values, names in [(X, "abcd"), (Y, "uv"), (Z, "abcd")]
)
MEAN = gaussian_process(X, Y, Z, 1.0, k=lambda A, B: rbf(A, B, GAMMA))[0]


def turned(table):
    return table[[*table.columns[1:], table.columns[0]]]


def test_queries_and_points():
    assert_close(jk.fit(K, TABLE, TARGETS)(turned(QUERIES)), MEAN)
    assert_close(jk.fit(K, {"t": TABLE}, TARGETS)({"t": turned(QUERIES)}), MEAN)
    assert_close(jk.gram(K, TABLE, turned(QUERIES)), rbf(X, Z, GAMMA))
    assert_close(K(TABLE.iloc[0], turned(QUERIES).iloc[0]), rbf(X, Z, GAMMA)[0, 0])


def test_new_rows_and_targets_after_saving(tmp_path):
    jk.save(tmp_path / "model", jk.fit(K, TABLE[:30], TARGETS[:30]))
    assert_close(jk.load(tmp_path / "model").update(turned(TABLE[30:]), turned(TARGETS[30:]))(Z), MEAN)


def test_centres_and_batches():
    solver = jk.Nystrom(turned(TABLE))
    assert_close(jk.fit(K, TABLE, TARGETS, solver=solver)(Z), MEAN, 1e-7)
    batches = [(TABLE[:30], TARGETS[:30]), (turned(TABLE[30:]), turned(TARGETS[30:]))]
    assert_close(jk.fit_batches(K, batches, solver=solver)(Z), MEAN, 1e-7)


def test_validation_data():
    validation = turned(QUERIES), turned(pd.DataFrame(MEAN + 1, columns=["u", "v"]))
    options = {"validation": validation, "start": "given", "max_steps": 0}
    trace = jk.tune(K, TABLE, TARGETS, 1.0, None, False, **options)[1]
    squares = np.mean(Y**2, axis=0)  # each target's error of 1 counts in units of its own size
    assert_close(trace.loss, [np.mean(np.sqrt(squares.prod()) / squares)], 1e-6)


def test_bandwidths():
    for named, plain in [(turned(TABLE).std(), X.std(axis=0, ddof=1)), (turned(TABLE).cov(), np.cov(X.T))]:
        assert_close(jk.parzen(TABLE, named)(turned(QUERIES)), jk.parzen(X, plain)(Z))


def test_other_names_are_refused():
    model, renamed = jk.fit(K, TABLE, TARGETS), QUERIES.rename(columns={"a": "e"})
    for call in (
        lambda: model(renamed),
        lambda: model.update(TABLE, TARGETS.rename(columns={"u": "w"})),
        lambda: jk.fit(K, TABLE, TARGETS, solver=jk.Nystrom(renamed)),
    ):
        with pytest.raises(ValueError, match="has columns .*, not "):
            call()
