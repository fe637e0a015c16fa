from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from campaigns import SQUARE, TABLE, crop, played

import bayesband as bb
from bayesband.optimization.plates import Plate, _worth
from bayesband.optimization.space import Options

RANGES = {"solvent": ["THF", "DMF", "water"], "heat": (20, 110), "dose": (0.1, 0.4)}
PRICES = 10 * TABLE.dose + 5 * (TABLE.solvent == "DMF")


@pytest.mark.parametrize("space", [TABLE, RANGES])
@pytest.mark.parametrize("plates", [0, 2])
def test_a_plate_meets_all_its_rules(space, plates):
    optimizer = played(space, crop, plates, 6)
    plate = optimizer.ask(4, same="heat", at_most={"solvent": 2}, budget=("dose", 0.8))
    assert len(plate) == 4 and plate.heat.nunique() == 1 and not plate.duplicated().any()
    assert plate.solvent.value_counts().max() <= 2 and plate.dose.sum() <= 0.8 + 1e-6
    assert not plates or (60 <= plate.heat.iloc[0] <= 100 and plate.solvent.iloc[0] == "DMF")


def test_a_completion_is_the_best_by_brute_force(rng):
    for _ in range(6):
        table = pd.DataFrame({"a": rng.integers(4, size=12), "b": rng.integers(3, size=12)})
        table["price"], scores = rng.random(12), rng.normal(size=12)
        designs, worth = table.to_numpy(), _worth(scores)
        plate = Plate(bb.Optimizer(table)._space, True, None, {"a": 1, "b": 2}, ("price", 1), None)
        totals = {
            rows: worth[list(rows)].sum()
            for rows in combinations(range(12), 3)
            for a, b, price in [designs[list(rows)].T]
            if len(set(a)) == 3 and len(set(b)) > 1 and price.sum() <= 1
        }
        plan = plate._complete(3, Options(designs, np.arange(12), scores), [])
        assert totals[tuple(sorted(plan))] >= 0.99 * max(totals.values()) if totals else not plan


def test_a_budget_that_only_the_cheapest_plate_meets():
    optimizer = played(TABLE, crop, 2, 5)
    least = PRICES.drop(optimizer.history.index).nsmallest(5).sum()
    with pytest.raises(ValueError, match="no 5 open designs .* budget"):
        optimizer.ask(5, budget=(PRICES, least - 0.1))
    assert PRICES[optimizer.ask(5, budget=(PRICES[::-1], least)).index].sum() == least


def test_only_what_is_available_is_suggested():
    optimizer = played(TABLE, crop, 2, 5)
    assert (optimizer.ask(3, available=(TABLE.heat < 40)[::-1]).heat < 40).all()
    for each in (optimizer, played(RANGES, crop, 2, 5)):
        rows = each.ask(3, available={"solvent": ["THF", "water"], "heat": [30, 50]})
        assert rows.solvent.isin(["THF", "water"]).all() and rows.heat.isin([30, 50]).all()


def test_an_oracle_chooses_the_batch():
    optimizer = played(TABLE, crop, 2, 5)
    plate = optimizer.ask(oracle=bb.PartitionMatroid(TABLE.solvent[::-1], 2))
    assert plate.solvent.value_counts().tolist() == [2, 2, 2]
    plate = optimizer.ask(oracle=bb.Knapsack(PRICES, 20), available=TABLE.heat > 40)
    assert 17 < PRICES[plate.index].sum() <= 20 and (plate.heat > 40).all()
    assert optimizer.history.index.is_unique
    unruled = played(TABLE, crop, 2, 5).ask(3)
    assert played(TABLE, crop, 2, 5).ask(oracle=bb.TopK(3)).equals(unruled)


@pytest.mark.parametrize(
    ("space", "rules", "cause"),
    [
        (TABLE, {"same": ["colour"]}, "no input 'colour'"),
        (TABLE, {"same": ["heat", "dose"]}, "no 4 open designs .* same"),
        (TABLE, {"at_most": {"solvent": 1}}, "at_most"),
        (TABLE, {"at_most": 2}, "dict of counts"),
        (TABLE, {"budget": 300}, "budget must be"),
        (TABLE, {"budget": ("solvent", 3)}, "holds choices"),
        (TABLE, {"budget": ([1, 2], 3)}, "for 90 candidates"),
        (TABLE, {"available": {"solvent": ["oil"]}}, "'oil' is outside"),
        (TABLE, {"available": TABLE.heat > 999}, "not available"),
        (TABLE, {"oracle": bb.TopK(2), "same": "heat"}, "decides alone"),
        (TABLE, {"oracle": bb.TopK(2, maximize=False)}, "maximises"),
        (TABLE, {"oracle": bb.Knapsack([1, 2], 2)}, "not 90"),
        (SQUARE, {"oracle": bb.TopK(2)}, "must be a DataFrame"),
    ],
)
def test_a_bad_rule_changes_nothing(space, rules, cause):
    optimizer = bb.Optimizer(space, seed=0)
    with pytest.raises(ValueError, match=cause):
        optimizer.ask(4, **rules)
    assert optimizer.history.empty
