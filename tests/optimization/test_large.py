"""The shortcuts for thousands of results, against the plain way. Here they start at 150."""

import numpy as np
import pandas as pd
import pytest
from campaigns import SQUARE, bowl, told

import bayesband as bb
from bayesband.optimization import large, surrogate
from bayesband.optimization.scoring import Scorer

RNG = np.random.default_rng(0)
POOL = pd.DataFrame({name: RNG.uniform(*ends, 1500) for name, ends in SQUARE.items()})
VALUES = bowl(POOL) + 0.3 * RNG.normal(size=len(POOL))


@pytest.fixture(autouse=True)
def _sooner(monkeypatch):
    monkeypatch.setattr(surrogate, "LEAST_SITES", 150)


def assert_is_plain(optimizer, monkeypatch):
    fast = optimizer._fitted()
    with monkeypatch.context() as patch:
        patch.setattr(surrogate, "LEAST_SITES", 10**9)
        plain = type(fast)(
            fast.encoding, fast.objectives, fast.done, optimizer._methods, fast.priors, False
        )
    assert isinstance(fast.surrogates[0].process, large.Large)
    assert not isinstance(plain.surrogates[0].process, large.Large)
    designs = POOL.to_numpy()[-600:]
    np.testing.assert_allclose(fast.predict(designs), plain.predict(designs), atol=1e-6)
    np.testing.assert_allclose(fast.fitted, plain.fitted, atol=1e-6)
    np.testing.assert_allclose(fast.expected, plain.expected, atol=1e-6)


def test_a_kept_factor_gives_the_plain_model_whatever_is_told(monkeypatch):
    optimizer = told(POOL[:190], VALUES[:190], POOL)
    optimizer.ask()
    for rows, std in [([190], None), ([191], None), ([192], None), ([3], None), ([193], 0.5)]:
        optimizer.tell(POOL.loc[rows], VALUES[rows] + 0.1, std)
        assert_is_plain(optimizer, monkeypatch)
    optimizer.retract(POOL[:1])
    assert_is_plain(optimizer, monkeypatch)


def test_outcomes_that_were_not_all_measured_give_the_plain_model(monkeypatch):
    outcomes = pd.DataFrame({"a": VALUES.mask(POOL.y < 1), "b": POOL.x.mask(POOL.y > 5)})
    optimizer = told(POOL[:200], outcomes[:200], POOL, objectives={"a": "max", "b": "min"})
    assert_is_plain(optimizer, monkeypatch)
    assert len(optimizer.ask(3).drop_duplicates()) == 3


@pytest.mark.parametrize(
    ("space", "constraints", "loss"),
    [(POOL, None, 1e-9), (SQUARE, None, 0.1), (SQUARE, [lambda rows: rows.x < 0], 0.1)],
)
def test_a_shortlist_keeps_the_best_design(space, constraints, loss, monkeypatch):
    fast, plain = (told(POOL[:200], VALUES[:200], space, constraints=constraints) for _ in "ab")
    scorer = Scorer(fast._fitted(), "ei", fast._trials, 0)
    assert scorer.rough
    pick = fast.ask()
    monkeypatch.setattr(Scorer, "rough", None)
    assert scorer(pick.to_numpy()) >= scorer(plain.ask().to_numpy()) - loss
    assert not constraints or pick.x.item() < 0


@pytest.mark.parametrize("space", [POOL, SQUARE])
def test_steps_share_a_factor_and_a_saved_optimizer_needs_none(space, tmp_path):
    optimizer, heads = told(POOL[:200], VALUES[:200], space), []
    for _ in range(3):
        optimizer.tell(row := optimizer.ask(), bowl(row))
        heads.append(optimizer._methods[0].cache._kept[2])
    assert heads[0] is heads[2]
    optimizer.save(tmp_path / "kept.bb")
    loaded = bb.load(tmp_path / "kept.bb")
    assert loaded.ask(2).equals(optimizer.ask(2))
    assert loaded.predict(POOL).equals(optimizer.predict(POOL))
