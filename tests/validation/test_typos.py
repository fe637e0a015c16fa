"""A slip in a label, or a table in another order, gives the clean result or names its cause."""

import numpy as np
import pandas as pd
import pytest

import bayesband as bb

GRID = pd.DataFrame({"solvent": ["THF", "DMF", "water"] * 2, "heat": [20] * 3 + [80] * 3})
FILMS = ["Alien", "Brazil", "Dune"]


@pytest.mark.parametrize("by", ["heat", "solvent"])
def test_results_beside_other_inputs_than_their_rows_are_refused(by):
    optimizer, plate = bb.Optimizer(GRID, objectives={"yield": "max"}), GRID.iloc[[3, 1, 2]]
    sheet = plate.assign(**{"yield": [90, 1, 2]}).sort_values(by, ignore_index=True)
    with pytest.raises(ValueError, match="in another order"):
        optimizer.tell(plate, sheet)
    assert optimizer.history.empty
    optimizer.tell(sheet, sheet)
    assert optimizer.history["yield"].to_dict() == {3: 90, 1: 1, 2: 2}


def test_results_beside_their_own_measured_inputs_are_taken():
    optimizer = bb.Optimizer({"x": (0, 1), "y": (0, 1)}, seed=0)
    plate = optimizer.ask(40)
    measured = plate + np.random.default_rng(0).uniform(-0.04, 0.04, plate.shape)
    measured.iloc[0, 0] = 5
    optimizer.tell(plate, measured.assign(value=plate.x).iloc[::-1].rename_axis("well"))
    assert optimizer.history.value.tolist() == plate.x.tolist()


def test_a_choice_or_an_outcome_that_is_spelt_otherwise_is_refused():
    lower = GRID.assign(solvent=GRID.solvent.str.lower(), value=range(6))
    with pytest.raises(ValueError, match="row 0, column 'solvent': 'THF' and 'thf' differ"):
        bb.Optimizer(GRID).tell(lower, lower.value)
    with pytest.raises(ValueError, match=r"related\[0\]: row 0.*letter case"):
        bb.Optimizer(GRID, related=[lower])
    both = {"yield": "max", "unit_cost": "min"}
    earlier = GRID.assign(**{"yield": range(6), "Unit cost": range(6)})
    with pytest.raises(ValueError, match="'Unit cost' is nearly the outcome 'unit_cost'"):
        bb.Optimizer(GRID, objectives=both, related=[earlier])
    with pytest.raises(ValueError, match="'Yield' is nearly the outcome 'yield'"):
        bb.Optimizer(GRID, objectives=both, limits={"Yield": (1, None)})


def test_choices_of_the_space_that_differ_only_in_case_stay_apart():
    optimizer = bb.Optimizer({"metal": ["Co", "CO", "Ni"]})
    optimizer.tell({"metal": ["CO", "Co"]}, [1, 2])
    assert optimizer.history.metal.tolist() == ["CO", "Co"]


def test_a_level_is_the_same_with_spaces_and_refused_in_another_case():
    posterior = bb.ContextualLinear(2, 1)
    cities = pd.DataFrame({"city": ["Rome", "Oslo "] * 10})
    posterior.update([0] * 20, [1, 0] * 10, context=cities)
    rome = posterior.predict({"city": "Rome"})[0]
    assert rome[0] > 0.9 > 0.1 > posterior.predict({"city": "Oslo"})[0][0]
    assert posterior.predict({"city": " Rome "})[0].equal(rome)
    with pytest.raises(ValueError, match="'Rome' and 'rome' differ only in letter case"):
        posterior.predict({"city": "rome"})
    with pytest.raises(ValueError, match="letter case"):
        bb.BayesianLinear(pd.DataFrame({"kind": ["a", "A"]}))
    assert bb.BayesianLinear(pd.DataFrame({"kind": pd.Categorical(["a", "A"])})).num_features == 2


def test_an_unknown_label_names_its_near_match():
    policy = bb.Policy(bb.BetaBernoulli(3), bb.Thompson(), bb.TopK(1), labels=["Dune", 7, "x"])
    for label, hint in ("dune", "letter case"), ("Dune ", "spaces"), ("7", "of the type int"):
        with pytest.raises(KeyError, match=hint):
            policy.tell([label], [1])


def test_new_arms_take_their_labels_from_their_table():
    shop = pd.DataFrame({"price": [1.0, 2.0, 4.0]}, FILMS)
    policy = bb.Policy(bb.BayesianLinear(shop[:2]), bb.Thompson(), bb.TopK(1), labels=FILMS[:2])
    policy.add_arms(shop[2:])
    assert list(policy.labels) == FILMS


def test_a_log_with_a_slip_is_refused_and_other_items_are_named():
    parts = bb.BetaBernoulli(3), bb.Greedy(), bb.TopK(1), bb.PositionBased([1.0])
    policy = bb.Policy(*parts, labels=FILMS)
    log = pd.DataFrame({"item": [*FILMS, "Heat"] * 5, "click": [0, 1] * 10, "propensity": 0.25})
    assert "lacks 1 of the log's items, such as 'Heat'" in repr(bb.evaluate(policy, log, draws=50))
    with pytest.raises(ValueError, match="'Dune' and 'dune' differ"):
        bb.evaluate(policy, log.replace("Dune", "dune"))
    with pytest.raises(ValueError, match="clicks must be in"):
        bb.evaluate(policy, log.assign(click=[10] + [0] * 19))
