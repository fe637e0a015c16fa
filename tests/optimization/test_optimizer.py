import math
import pickle

import numpy as np
import pandas as pd
import pytest
from campaigns import SQUARE, TABLE, bowl, crop, played
from helpers import assert_close
from scipy.spatial.distance import pdist

import bayesband as bb
from bayesband.readers.experiments import read_experiments


def test_a_table_is_searched_in_the_users_terms():
    optimizer = played(TABLE, crop, 6, batch=3)
    history, best = optimizer.history, optimizer.best()
    assert history.index.is_unique and history[TABLE.columns].equals(TABLE.loc[history.index])
    assert best.tolist() == ["DMF", 80, 0.4, "B"] and best.name == crop(TABLE).idxmax()
    predicted = optimizer.predict(TABLE.iloc[:, ::-1])
    assert ((predicted["mean"] - crop(TABLE)).abs() < 3 * predicted["std"]).mean() > 0.9


def test_every_kind_of_range():
    def loss(rate, depth, kind, size, share, fixed):
        assert isinstance(depth, int) and size in (16, 64, 256) and fixed == 3
        return (
            math.log10(rate / 1e-3) ** 2
            + (depth - 7) ** 2 / 9
            + (kind is not None)
            + (size != 64)
            + share
        )

    space = {
        "rate": bb.Log(1e-6, 1),
        "depth": bb.Integer(1, 12),
        "kind": ["a", None, (1, 2)],
        "size": [256, 16, 64],
        "share": (0, 1),
        "fixed": (3, 3),
    }
    assert loss(**bb.minimize(loss, space, 50, seed=0).best()) < 0.2


def test_a_small_discrete_space_is_tried_once_each():
    optimizer = bb.maximize(lambda n, on: n * on, {"n": bb.Integer(1, 3), "on": [True, False]}, 20)
    assert len(optimizer.history) == 6 and optimizer.best().tolist() == [3, True]
    with pytest.raises(ValueError, match="exhausted"):
        optimizer.ask()


@pytest.mark.parametrize(("space", "function"), [(TABLE, crop), (SQUARE, bowl)])
@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (3600, 600), (1, 1e4), (-1, 0)])
def test_suggestions_do_not_depend_on_the_unit(space, function, unit, offset):
    plain = played(space, function, 8, 2).history
    moved = played(
        space, lambda rows: unit * function(rows) + offset, 8, 2, maximize=unit > 0
    ).history
    assert plain.drop(columns="value").equals(moved.drop(columns="value"))


def test_the_start_fills_the_space_and_a_batch_spreads_out():
    start = bb.Optimizer(SQUARE, seed=0).ask(16)
    assert sorted((start.y / 10 * 16).astype(int)) == list(range(16))
    assert bb.Optimizer(TABLE, seed=0).ask(3).solvent.nunique() == 3
    optimizer = played(SQUARE, bowl, 6)
    assert pdist(pd.concat([optimizer.ask(3), optimizer.ask(2)]) / [4, 10]).min() > 0.02


@pytest.mark.parametrize("extra", [(0, 50), bb.Integer(0, 50)])
def test_mixtures(extra):
    space = {"a": (0, 100), "b": (10, 100), "c": extra, "heat": (300, 400)}
    rules = [({"a": 1, "b": 1, "c": 1}, "==", 100), ({"a": -1, "c": 1}, ">=", -20)]
    optimizer = played(
        space, lambda rows: rows.a - (rows.heat - 350) ** 2 / 100, 10, 3, constraints=rules
    )
    history = optimizer.history
    assert_close(history.a + history.b + history.c, 100)
    assert (history.a - history.c).max() <= 20 + 1e-8 and history.b.min() >= 10
    assert optimizer.best().a == pytest.approx(55, abs=0.5)


def test_constraints_filter_a_table():
    rows = bb.Optimizer(TABLE, constraints=[({"heat": 1, "dose": 100}, "<=", 40)]).ask(9)
    assert set(rows.index) == set(TABLE.query("heat + 100 * dose <= 40").index)


def test_pending_failed_and_cancelled_rows():
    optimizer = bb.Optimizer(TABLE.iloc[:6], seed=0)
    optimizer.add_pending(TABLE.loc["r0"])
    optimizer.tell_failed(TABLE.loc[["r1"]].reset_index(drop=True))
    asked = optimizer.ask(4)
    assert sorted(asked.index) == ["r2", "r3", "r4", "r5"]
    optimizer.cancel(asked.iloc[:1])
    assert optimizer.ask().index[0] == asked.index[0]
    optimizer.tell(asked.iloc[::-1, ::-1], crop(asked))
    history = optimizer.history
    assert history.status.value_counts().to_dict() == {"done": 4, "pending": 1, "failed": 1}
    assert history.value[asked.index].equals(crop(asked).rename("value"))


def test_a_rounded_row_closes_the_pending_one():
    optimizer = bb.Optimizer(SQUARE, seed=0)
    rows = optimizer.ask(3)
    optimizer.tell(rows.round(1).iloc[:2], [1, 2])
    optimizer.tell(rows.round(4).to_dict("records")[2], 3)
    assert optimizer.history.status.tolist() == ["done"] * 3


def test_a_failure_is_not_a_zero_and_its_region_is_left_alone():
    optimizer = bb.maximize(
        lambda x, y: None if x > 1 else 100 + x - (y - 5) ** 2 / 25, SQUARE, 40, seed=0
    )
    history = optimizer.history
    assert optimizer.predict({"x": 1.5, "y": 5})["mean"].item() > 100
    assert (history.status == "failed").sum() < 20 and history.value.max() > 100.85


def test_best_trusts_replicates_over_one_lucky_outcome(rng):
    optimizer = bb.Optimizer(pd.DataFrame({"x": np.arange(11)}))
    tried = np.append(np.repeat([0, 3, 5, 7, 10], 12), 2)
    values = np.append(-abs(tried[:-1] - 7) + rng.normal(0, 3, 60).clip(-2.5, 2.5), 2.6)
    optimizer.tell({"x": tried}, values)
    assert values.argmax() == 60 and optimizer.best().x == 7


@pytest.mark.parametrize("space", [TABLE, SQUARE])
@pytest.mark.parametrize("value", [0.0, 5.0])
def test_identical_outcomes(space, value):
    optimizer = played(space, lambda rows: [value] * len(rows), 5, 2)
    assert not optimizer.history.duplicated().any()
    assert_close(optimizer.predict(optimizer.ask())["mean"], value)


def test_looking_and_pickling_change_nothing():
    looked, left = played(SQUARE, bowl, 7), played(SQUARE, bowl, 7)
    for optimizer in (looked, left):
        optimizer.tell({"x": 0, "y": 1}, -4)
        if optimizer is looked:
            optimizer.best()
        optimizer.tell({"x": 1, "y": 1}, -4)
    assert looked.ask(2).equals(pickle.loads(pickle.dumps(left)).ask(2))


def test_outcomes_survive_an_error_in_the_function():
    outcomes = iter([1, 2])
    with pytest.raises(StopIteration) as stop:
        bb.minimize(lambda x, y: next(outcomes), SQUARE)
    assert stop.value.optimizer.history.value.dropna().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("space", "call", "cause"),
    [
        (TABLE, lambda o: o.tell(TABLE.iloc[:1].assign(solvent=None), [1]), "choice is missing"),
        (TABLE, lambda o: o.tell(TABLE.iloc[:1, 1:], [1]), "column 'solvent'"),
        (
            TABLE,
            lambda o: o.tell(TABLE.iloc[:2], [1, math.nan]),
            "r1 has the value NaN.*tell_failed",
        ),
        (TABLE, lambda o: o.tell(TABLE.iloc[:2], [1, 2], std=[1, -1]), "at least 0"),
        (TABLE, lambda o: o.retract(TABLE.iloc[:1]), "no such result"),
        (TABLE, lambda o: o.set_space(SQUARE), "same inputs"),
        (TABLE, lambda o: o.tell(TABLE.iloc[:2], [1]), "for 2 rows"),
        (TABLE, lambda o: o.cancel(TABLE.iloc[:1]), "not pending"),
        (TABLE, lambda o: o.ask(91), "only 90"),
        (TABLE, lambda o: o.best(), "no outcome"),
        (SQUARE, lambda o: o.tell({"x": [0, math.inf], "y": [1, 1]}, [1, 2]), "infinite"),
        (SQUARE, lambda o: o.ask(10**9), "limit"),
    ],
)
def test_a_bad_call_changes_nothing(space, call, cause):
    optimizer = bb.Optimizer(space, seed=0)
    with pytest.raises(ValueError, match=cause):
        call(optimizer)
    assert optimizer.history.empty and optimizer.ask(2).equals(bb.Optimizer(space, seed=0).ask(2))


@pytest.mark.parametrize(
    ("space", "constraints", "cause"),
    [
        ({"x": (1, 0)}, None, "high end of 'x'"),
        ({"x": "abc"}, None, "list of choices"),
        (pd.DataFrame({"x": ["1", "2", "n/a"]}), None, "row 2, column 'x': 'n/a' is not a number"),
        (pd.DataFrame({"x": [1, None]}), None, "missing"),
        (pd.DataFrame({"x": [f"id{i}" for i in range(3000)]}), None, "'x' alone has 3,000"),
        (SQUARE, [({"x": 1}, ">=", 3)], "meets the constraints"),
        (SQUARE, [({"z": 1}, "<=", 3)], "'z'"),
        (SQUARE, ["x <= 1"], "coefficient"),
    ],
)
def test_a_bad_space_names_its_cause(space, constraints, cause):
    with pytest.raises(ValueError, match=cause):
        bb.Optimizer(space, constraints=constraints)


def test_decimal_commas_are_numbers():
    written = TABLE.assign(dose=TABLE.dose.astype(str).str.replace(".", ","))
    history = played(written, lambda rows: crop(TABLE.loc[rows.index]), 10).history
    assert history.index.equals(played(TABLE, crop, 10).history.index)


def test_plots_show_the_model():
    optimizer = played(SQUARE, lambda rows: -bowl(rows), 14, maximize=False)
    assert_close(optimizer.plot_progress().lines[1].get_ydata(), optimizer.history.value.cummin())
    x, mean = optimizer.plot_posterior("x").lines[0].get_data()
    assert x[mean.argmin()] == pytest.approx(0.5, abs=0.15)
    assert np.corrcoef(optimizer.plot_predictions().lines[0].get_data())[0, 1] > 0.7
    axes = played(TABLE, crop, 8).plot_posterior("solvent", "heat")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["DMF", "THF", "water"]


def test_the_default_beats_random_search_on_real_reactions(data):
    table = read_experiments(data / "edbo/direct_arylation/experiment_index.csv", "yield")
    rows, rivals = table.inputs.assign(y=table.outcomes), {"ours": bb.Optimizer, "random": None}
    regret = bb.compare_optimizers(rows, rivals, objectives={"y": "max"}, runs=8).regret
    assert table.left_out == ["entry"] and regret["ours"].mean() < regret["random"].mean()
