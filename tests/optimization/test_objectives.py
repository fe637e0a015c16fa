import numpy as np
import pandas as pd
import pytest
import torch
from botorch.utils.multi_objective.box_decompositions.dominated import DominatedPartitioning
from campaigns import SQUARE, TABLE, assert_continues_after_saving, bowl, crop, played

import bayesband as bb
from bayesband.optimization.pareto import is_on_front, log_hypervolume_improvement, open_boxes

GOALS = {"yield": "max", "cost": "min"}


def measured(rows):
    return pd.DataFrame({"cost": rows.heat * rows.dose, "yield": crop(rows), "note": "ok"})


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_gain_in_hypervolume_is_botorchs(count, rng):
    def volume(points):
        boxes = DominatedPartitioning(torch.zeros(count).double(), torch.tensor(points))
        return float(boxes.compute_hypervolume())

    points, new = rng.random((10, count)), torch.tensor(rng.uniform(0.4, 1.2, (3, count)))
    boxes = open_boxes(points[is_on_front(points)], np.zeros(count))
    gains = log_hypervolume_improvement(new, 0 * new, boxes).exp()
    expected = [volume(np.vstack([points, it])) - volume(points) for it in new.numpy()]
    assert gains.tolist() == pytest.approx(expected, abs=1e-9)
    draws = new[0] + 0.3 * torch.tensor(rng.normal(size=(4000, count)))
    sampled = log_hypervolume_improvement(draws, 0 * draws, boxes).exp()
    exact = log_hypervolume_improvement(new[:1], 0 * new[:1] + 0.3, boxes).exp()
    assert abs(exact - sampled.mean()) < 5 * sampled.std() / 4000**0.5


def test_the_front_is_found(tmp_path):
    optimizer = played(TABLE, lambda rows: measured(rows)[::-1], 7, 4, objectives=GOALS)
    truth = measured(TABLE)[list(GOALS)]
    wanted = truth.index[is_on_front(truth.to_numpy() * [1, -1])]
    front = optimizer.pareto()
    assert len(front.index.intersection(wanted)) >= len(wanted) - 1
    assert front[list(GOALS)].equals(truth.loc[front.index])
    assert front["yield"].is_monotonic_decreasing and front.cost.is_monotonic_decreasing
    assert np.allclose(optimizer.predict(front)["cost", "mean"], front.cost, atol=1)
    assert np.array_equal(optimizer.plot_pareto().lines[-1].get_xydata(), front[list(GOALS)])
    with pytest.raises(ValueError, match="see pareto"):
        optimizer.best()
    assert_continues_after_saving(optimizer, tmp_path)


@pytest.mark.parametrize("limits", [(None, 100), (80, 100)])
def test_the_best_design_is_within_the_limits(limits):
    optimizer = played(
        SQUARE, lambda rows: {"value": bowl(rows), "heat": 25 * rows.y}, 20, limits={"heat": limits}
    )
    best = optimizer.best()
    assert 3.7 < best.y <= 4 and abs(best.x - 0.5) < 0.3
    shown = optimizer.plot_progress().lines[1].get_ydata()[-1]
    assert shown == pytest.approx(bowl(best), abs=0.05)


def test_every_form_of_results(tmp_path):
    optimizer, rows = bb.Optimizer(TABLE, objectives=GOALS), TABLE.iloc[:2]
    table = measured(rows)[list(GOALS)]
    reversed_columns = dict(table[::-1].items())
    for values in (
        table.to_numpy(),
        table.to_dict("list"),
        table.to_dict("records"),
        reversed_columns,
    ):
        optimizer.tell(rows, values, std={"yield": 0.5})
    optimizer.tell(rows.iloc[0], table.iloc[0][::-1])
    optimizer.tell(rows.iloc[1], {"yield": table["yield"].iloc[1], "cost": None})
    expected = pd.concat([table] * 5)
    expected.iloc[-1, 1] = np.nan
    assert optimizer.history[list(GOALS)].equals(expected)
    assert_continues_after_saving(optimizer, tmp_path)
    with pytest.raises(ValueError, match="no column 'cost'"):
        optimizer.tell(rows, table[["yield"]])
    with pytest.raises(ValueError, match="for 2 rows of"):
        optimizer.tell(rows, [1, 2])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"maximize": "min"}, "maximize must be True or False"),
        ({"maximize": [False]}, "maximize must be True or False"),
        ({"objectives": GOALS, "maximize": False}, "leave out maximize"),
        ({"objectives": {"yield": True}}, '"max" or "min"'),
        ({"objectives": {"heat": "min"}}, "cannot be an input"),
        ({"objectives": GOALS, "acquisition": "ucb"}, 'need acquisition="ei"'),
        ({"limits": {"cost": 3}}, r"\(low, high\)"),
        ({"limits": {"cost": (3, 1)}}, "below the high one"),
    ],
)
def test_doubtful_goals_are_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        bb.Optimizer(TABLE, **settings)
