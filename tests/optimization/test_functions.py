"""Tuning a function: its kinds of input, how it is evaluated, and what is left to gain."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from campaigns import ROWS, SQUARE, TABLE, assert_continues_after_saving, bowl, crop, told
from scipy import stats

import bayesband as bb

MOMENTUM = {"momentum": (0.0, 1.0)}
METHODS = {"sgd": MOMENTUM, "rms": MOMENTUM, "adam": {"decay": {False: {}, True: {"by": [1, 2]}}}}


def valley(x, y):
    return (x - 0.5) ** 2 + (y - 7) ** 2 / 9


def test_integers_on_a_log_scale(tmp_path):
    optimizer = bb.Optimizer({"n": bb.Integer(1, 10**6, log=True)}, seed=0)
    rows = optimizer.ask(16)
    assert rows.n.dtype == int and 200 < rows.n.median() < 3000
    optimizer.tell(rows, -abs(np.log(rows.n / 50)))
    assert 25 < optimizer.ask().n.item() < 100
    assert_continues_after_saving(optimizer, tmp_path)
    assert sorted(bb.Optimizer({"n": bb.Integer(1, 9, log=True)}).ask(9).n) == [*range(1, 10)]


def test_inputs_that_exist_only_with_a_choice(tmp_path):
    def loss(method, momentum, decay, by):
        assert (momentum is None) == (method == "adam") != (decay is None)
        assert (by in (1, 2)) == (decay is True)
        return 0.5 if momentum is None else (momentum - 0.7) ** 2 + (method == "rms")

    optimizer = bb.minimize(loss, {"method": METHODS}, 14, seed=0)
    assert loss(**optimizer.best()) < 0.01 and not optimizer.history.duplicated().any()
    assert_continues_after_saving(optimizer, tmp_path)
    assert bb.Optimizer({"method": {"sgd": {}, "adam": METHODS["adam"]}}).remaining == 4


def test_any_object_is_a_choice(tmp_path):
    layers, marker = [[8], [8, 8], {"wide": 64}], object()
    optimizer = bb.maximize(lambda net, z: len(net) + z, {"net": layers, "z": (0, 1)}, 8, seed=0)
    assert optimizer.best().net is layers[1]
    optimizer.tell([{"net": {"wide": 64}, "z": 0.5}], [1.5])
    assert_continues_after_saving(optimizer, tmp_path)
    assert bb.maximize(lambda it: it is marker, {"it": [marker, len]}).best().it is marker


def test_a_constraint_that_is_a_function(tmp_path):
    rules = [lambda rows: rows.x**2 + rows.y**2 <= 25, ({"x": 1}, ">=", 0)]
    optimizer = bb.minimize(valley, SQUARE, 12, constraints=rules, seed=0)
    optimizer.ask(2, same="x")
    assert rules[0](optimizer.history).all() and optimizer.history.x.min() >= 0
    assert optimizer.best().y > 4.7
    assert_continues_after_saving(optimizer, tmp_path, constraints=rules)
    assert bb.Optimizer(TABLE, constraints=[lambda rows: rows.solvent == "DMF"]).remaining == 30


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bb.Integer(0, 9, log=True), "low"),
        (lambda: bb.Optimizer({"method": {"sgd": None}}), "a dict of inputs"),
        (lambda: bb.Optimizer({"method": METHODS, **MOMENTUM}), "may recur only"),
        (lambda: bb.Optimizer({"m": METHODS}, constraints=[({"by": 1}, "<=", 1)]), "always exist"),
        (lambda: bb.Optimizer(SQUARE, constraints=[lambda rows: rows.x]), "a boolean for each"),
        (lambda: bb.minimize(valley, bb.Optimizer(SQUARE)), "seeks the greatest"),
        (lambda: bb.maximize(valley, bb.Optimizer(SQUARE), seed=1), "leave out seed"),
        (lambda: bb.minimize(valley, SQUARE, executor=4), "Executor"),
    ],
)
def test_a_bad_argument_names_its_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_neither_an_executor_nor_an_error_changes_the_search():
    calls = iter([1, 1, 1, 1, 0, 1])
    plain = bb.minimize(valley, SQUARE, 8, batch=3, seed=0, initial=3).history
    with ThreadPoolExecutor(1) as executor:
        with pytest.raises(ZeroDivisionError) as stop:
            options = {"batch": 3, "seed": 0, "initial": 3, "executor": executor}
            bb.minimize(lambda x, y: valley(x, y) / next(calls), SQUARE, 8, **options)
        assert stop.value.optimizer.history.value.count() == 5
        resumed = bb.minimize(valley, stop.value.optimizer, 3, batch=3, executor=executor)
    assert resumed.history.equals(plain)


def test_a_function_with_several_outcomes():
    def outcomes(x):
        return {"loss": x, "time": math.nan if x > 0.9 else 1 - x}

    settings = {"objectives": {"loss": "min"}, "limits": {"time": (None, 0.5)}, "seed": 0}
    assert 0.5 <= bb.minimize(outcomes, {"x": (0, 1)}, 10, **settings).best().x < 0.55


def test_importance_is_each_inputs_share_of_the_variance():
    shares = told(ROWS, crop(ROWS)).importance()
    parts = {"heat": (TABLE.heat - 80) ** 2 / 50, "solvent": 30 * (TABLE.solvent == "DMF")}
    assert shares.index.tolist() == ["heat", "solvent", "dose", "lab"] and shares.lab == 0
    for name, part in parts.items():
        assert shares[name] == pytest.approx(part.var() / crop(TABLE).var(), abs=0.08)


def test_the_expected_gain_is_in_the_users_unit_and_changes_nothing():
    rows = bb.Optimizer(SQUARE, seed=0).ask(8)
    optimizer, twin = (told(rows, -1000 * bowl(rows), SQUARE, maximize=False) for _ in range(2))
    one, many = optimizer.expected_gain(1), optimizer.expected_gain(4)
    pick = optimizer.ask()
    assert pick.equals(twin.ask())
    now, (mean, std) = twin.predict(twin.best())["mean"].item(), twin.predict(pick).iloc[0]
    improvement = stats.norm(now - mean, std).expect(lambda gain: gain, lb=0)
    assert one == pytest.approx(improvement, rel=0.15) and many > one
    assert told(TABLE, crop(TABLE)).expected_gain() == 0
