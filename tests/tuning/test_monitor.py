"""A long `tune` says how it is going, and Ctrl-C loses nothing."""

import itertools
import re
import signal
import sys

import numpy as np
import pytest
from reference import assert_close

import jaxkern as jk
from jaxkern._tuning import monitor, search

x = np.linspace(0, 6, 40)
y = np.sin(x) + 0.1 * np.random.default_rng(0).normal(size=40)


@pytest.fixture
def slow_clock(monkeypatch):
    """Makes each evaluation seem to take a minute."""
    minutes = itertools.count(0, 60)
    monkeypatch.setattr(monitor, "monotonic", lambda: next(minutes))


def test_a_bar_only_on_request_outside_a_terminal(capsys):
    jk.tune(jk.RBF(), x, y)
    assert not capsys.readouterr().err
    jk.tune(jk.RBF(), x, y, progress=True)
    assert "40 of 40 rows" in capsys.readouterr().err


def test_a_notebook_shows_the_size_the_objective_and_the_time_left(capsys, monkeypatch):
    make = monitor.progress_bar
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    monkeypatch.setattr(
        monitor, "progress_bar", lambda *a, **k: make(*a, **k | {"delay": 0, "mininterval": 0})
    )
    trace = jk.tune(jk.RBF(), x, y)[1]
    losses = re.findall(r"40 of 40 rows, loss (\S+), about \d\d:\d\d left", capsys.readouterr().err)
    assert_close(float(losses[-1]), trace.loss[-1], 1e-4)


def test_one_message_names_the_quicker_ways(slow_clock):
    with pytest.warns(
        UserWarning, match=r"over \d+ more minutes for 40 rows.*subset=.*batch_size="
    ) as caught:
        jk.tune(jk.RBF(), x, y)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_no_message_without_progress(slow_clock):
    assert jk.tune(jk.RBF(), x, y, progress=False)[1].converged


def test_ctrl_c_keeps_the_best_parameters(monkeypatch, dtype):
    values, evaluate = [], search.evaluate

    def interrupting(objective, position):
        if len(values) == 4:
            signal.default_int_handler(signal.SIGINT, None)
        point = evaluate(objective, position)
        values.append(40 * float(point.value))
        return point

    monkeypatch.setattr(search, "evaluate", interrupting)
    with pytest.raises(KeyboardInterrupt, match="best so far is RBF") as caught:
        jk.tune(jk.RBF(), x, y)
    best = caught.value
    assert isinstance(best, jk.TuningInterrupted) and min(values) < values[0]
    assert_close(-jk.log_marginal_likelihood(best.kernel, x, y, best.lam, intercept=True), min(values), 1e-3)
    assert_close(best.fit()(x), jk.fit(best.kernel, x, y, best.lam, intercept=True)(x), 1e-4)
