"""What can be told, how the space may change, and where constrained designs fall."""

import numpy as np
import pandas as pd
import pytest
from campaigns import SQUARE, TABLE, assert_continues_after_saving, bowl, crop, played
from scipy import stats
from scipy.spatial.distance import pdist

import bayesband as bb

PARTS = list("abcdef")


@pytest.mark.parametrize(("relation", "high"), [("<=", 1), ("==", 1), ("<=", 100)])
def test_a_simplex_is_sampled_uniformly(relation, high):
    rules = [(dict.fromkeys(PARTS, 1), relation, 1)]
    start = bb.Optimizer(dict.fromkeys(PARTS, (0, high)), constraints=rules, seed=0)._space._start
    share = stats.beta(1, 6 if relation == "<=" else 5)
    assert min(stats.kstest(part, share.cdf).pvalue for part in start.T) > 1e-5
    if relation == "<=":
        assert stats.kstest(start.sum(1), stats.beta(6, 1).cdf).pvalue > 1e-5


def test_a_constraint_keeps_a_log_scale_and_whole_numbers():
    space = {"rate": bb.Log(1e-6, 1), "n": bb.Integer(0, 99), "x": (0, 1)}
    rules = [({"rate": 1, "n": 0.1, "x": 10}, "<=", 3)]
    rows = bb.Optimizer(space, constraints=rules, seed=0).ask(100)
    slack = 3 - rows.rate - 0.1 * rows.n - 10 * rows.x
    assert slack.min() >= -1e-9 and slack.median() > 0.5 and rows.n.dtype == int
    assert 1e-4 < rows.rate.median() < 1e-2


@pytest.mark.parametrize("space", [{"x": (0, 1), "y": (0, 1)}, dict.fromkeys("xy", range(120))])
def test_a_batch_is_diverse_where_the_optimum_is_sure(space):
    optimizer = played(space, lambda rows: rows.x + rows.y, 2, 6)
    batch = pd.concat([optimizer.ask(5), optimizer.ask(3)])
    assert pdist(batch / max(space["x"])).min() > 0.029


@pytest.mark.parametrize("digits", [{"heat": 0, "molar": 2}, {"heat": -1, "molar": 1}])
@pytest.mark.parametrize("is_table", [False, True])
def test_rounded_settings_close_their_trials_as_told(digits, is_table, rng):
    space = {"heat": (20, 100), "molar": (0.05, 0.2)}
    table = pd.DataFrame({name: rng.uniform(*ends, 50) for name, ends in space.items()})
    optimizer = bb.Optimizer(table if is_table else space, seed=0)
    asked = optimizer.ask(4)
    optimizer.tell(asked.round(digits).to_dict("records")[::-1], [4, 3, 2, 1])
    expected = asked.round(digits).assign(value=[1.0, 2, 3, 4], status="done")
    pd.testing.assert_frame_equal(optimizer.history, expected)


def test_a_table_takes_rows_that_it_does_not_list(tmp_path):
    optimizer = played(TABLE, crop, 2, 4)
    odd = {"solvent": ["oil", "DMF", "THF"], "heat": [80, 125, 20.1], "dose": 0.1, "lab": [*"BCB"]}
    with pytest.warns(UserWarning, match="is a new choice"):
        optimizer.tell(odd, [45, 0, -70])
    assert optimizer.history.index[-3:].tolist() == ["extra 1", "extra 2", "r0"]
    assert optimizer.history[TABLE.columns][-3:].to_dict("list") == odd | {"dose": [0.1] * 3}
    assert optimizer.best().solvent == "oil" and optimizer.remaining == 81
    assert_continues_after_saving(optimizer, tmp_path)
    assert set(optimizer.ask(5).index) < set(TABLE.index)


def test_ranges_take_values_outside_them(tmp_path):
    space = {"dose": bb.Log(0.1, 10), "n": bb.Integer(1, 5), "size": [8, 16], "time": (3, 3)}
    optimizer = bb.Optimizer(space, seed=0, initial=0)
    odd = {"dose": [0, 1, 1e9], "n": [2.5, 7, 1], "size": [8, 12, 16], "time": [3, 3, 4]}
    optimizer.tell(odd, [1, 3, 2])
    assert optimizer.history[list(odd)].to_dict("list") == odd
    assert_continues_after_saving(optimizer, tmp_path)
    rows = optimizer.ask(3)
    assert rows.dose.between(0.1, 10).all() and rows.n.isin(range(1, 6)).all()
    assert rows["size"].isin([8, 16]).all() and (rows.time == 3).all()


def test_the_space_changes_in_mid_campaign(tmp_path):
    optimizer = played(TABLE, crop, 3, 4)
    pending, before = optimizer.ask(2), optimizer.history
    wider = {"lab": ["B"], "heat": (60, 200), "dose": (0, 1), "solvent": ["DMF", "oil"]}
    optimizer.set_space(wider, constraints=[({"heat": 1}, "<=", 150)])
    assert optimizer.history.solvent.tolist() == before.solvent.tolist()
    optimizer.tell(pending, crop(pending))
    assert (optimizer.history.status == "done").all()
    assert_continues_after_saving(optimizer, tmp_path)
    rows = optimizer.ask(3)
    assert rows.solvent.isin(["DMF", "oil"]).all() and rows.heat.between(60, 150).all()
    optimizer.set_space(TABLE)
    assert optimizer.history.index[:14].equals(before.index)


def test_choices_that_look_alike_stay_apart():
    choices = [None, "", " ", "-", 0, False, 1, True]
    history = bb.maximize(lambda c: len(repr(c)), {"c": choices}, 8, seed=0).history
    assert sorted(map(repr, history.c)) == sorted(map(repr, choices))
    assert history.value.tolist() == [len(repr(c)) for c in history.c]


def test_a_list_that_was_meant_as_a_range_is_named():
    with pytest.warns(UserWarning, match=r"ends after 2 .* the tuple \(0.0, 1.0\)"):
        optimizer = bb.minimize(lambda x: x, {"x": [0.0, 1.0]})
    with pytest.raises(ValueError, match="which is two choices"):
        optimizer.ask()


def test_a_far_row_leaves_pending_ones_open():
    optimizer = bb.Optimizer(SQUARE, seed=0)
    rows = optimizer.ask() + 0.61
    optimizer.tell(rows, bowl(rows))
    assert optimizer.history.status.tolist() == ["pending", "done"]


def test_large_constrained_mixtures_stay_feasible():
    names = [f"w{i}" for i in range(12)]
    rules = [(dict.fromkeys(names, 1), "==", 1), ({"w0": 1, "w1": -1}, "==", 0)]
    rows = bb.Optimizer(dict.fromkeys(names, (0, 1)), constraints=rules, seed=0).ask(40)
    assert np.allclose(rows.sum(axis=1), 1) and np.allclose(rows.w0, rows.w1)
    assert rows.min().min() > 0 and rows.std().min() > 0.03
