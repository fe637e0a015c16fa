import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, final_regret
from scipy import stats

import bayesband as bb
from bayesband.experiments.offline import mean_interval

RATES = np.array([0.1, 0.5, 0.3, 0.7, 0.2])


def uniform_log(rng, rows, rates=RATES, attention=None):
    """With `attention`, an item's rate is multiplied by that of its position."""
    log = {"item": rng.integers(len(rates), size=rows)}
    chances = rates[log["item"]]
    if attention is not None:
        log["position"] = rng.integers(len(attention), size=rows) + 1
        chances = chances * np.array(attention)[log["position"] - 1]
    return pd.DataFrame(log | {"reward": (rng.random(rows) < chances).astype(float)})


def thompson(size=5, k=1):
    return bb.Policy(bb.BetaBernoulli(size), bb.Thompson(), bb.TopK(k))


def fixed(k=1):
    """Always shows 3, 1, 2, 4, 0."""
    return bb.Policy(bb.BetaBernoulli(5, 1e9 * RATES, 1e9), bb.Greedy(), bb.TopK(k))


@pytest.mark.parametrize(("k", "attention"), [(1, None), (2, None), (2, [1, 0.5]), (1, [1, 0.5])])
@pytest.mark.parametrize("linear", [False, True])
def test_replay_equals_asking_for_every_row(device, rng, k, attention, linear):
    log, features, prior = uniform_log(rng, 400, attention=attention), rng.random((5, 3)), RATES + 1

    def build():
        posterior = bb.BayesianLinear(features, 1, 1) if linear else bb.BetaBernoulli(5, prior)
        return bb.Policy(posterior, bb.UCB(2.0), bb.TopK(k))

    plain, policy, rows = build(), build(), []
    for row, logged in enumerate(log.itertuples()):
        shown = plain.ask().tolist()
        if logged.item in (shown[logged.position - 1 : logged.position] if attention else shown):
            plain.tell([logged.item], [logged.reward])
            rows.append(row)
    result = bb.replay(policy, log, device=device)
    assert result.rows.tolist() == rows and result.matched == len(rows) and policy.t == 1
    assert_close(result.rewards, log.reward[rows])
    assert result.estimate == pytest.approx(log.reward[rows].mean())
    comparable = log[log.position <= k] if attention else log
    assert result.logged_rate == pytest.approx(comparable.reward.mean())
    assert result.logged_rows == len(comparable)


def test_a_learning_policy_earns_what_it_would_online(rng):
    replays = [bb.replay(thompson(), uniform_log(rng, 600), seed=seed) for seed in range(250)]
    offline = np.array([result.rewards[:70].mean() for result in replays])
    problem = bb.problems.Bernoulli(RATES, bb.TopK(1))
    online = 0.7 - final_regret(problem, thompson(), rounds=70, runs=5000).mean() / 70
    assert abs(offline.mean() - online) < 4 * offline.std() / 250**0.5 < 0.025


def test_a_slate_is_valued_by_position(rng):
    result = bb.replay(fixed(3), uniform_log(rng, 300_000, attention=[1, 0.5, 0.1]), level=0.9999)
    low, high = result.interval
    assert high - 0.02 < low < (0.7 + 0.5 * 0.5 + 0.3 * 0.1) / 3 < high


def test_the_interval_covers_with_a_handful_of_clicks(rng):
    """About 3 clicks a replay. At a true coverage of 90% this fails once in 1,000 seeds."""
    rates, covered = RATES / 20, 0
    for seed in range(250):
        log = uniform_log(rng, 800, rates)
        result = bb.replay(thompson(), log, level=0.9, seed=seed)
        truth = rates[log.item[result.rows.numpy()]].mean()
        covered += result.interval[0] <= truth <= result.interval[1]
    assert covered >= stats.binom.ppf(1e-3, 250, 0.9)


@pytest.mark.parametrize(("clicks", "rows"), [(0, 1), (0, 300), (2, 300), (46, 10_000), (7, 7)])
def test_the_interval_of_clicks_is_clopper_and_pearsons(clicks, rows):
    interval = mean_interval((np.arange(rows) < clicks).astype(float), 0.0, 1.0, 0.9)
    assert_close(interval, stats.binomtest(clicks, rows).proportion_ci(0.9), 1e-8)


@pytest.mark.parametrize("share", [0.01, 1.0])
def test_the_interval_covers_rare_and_common_amounts(rng, share):
    amounts = rng.exponential(30, (1000, 2000)) * (rng.random((1000, 2000)) < share)
    low, high = np.array([mean_interval(x[:200], x.min(), x.max(), 0.9) for x in amounts]).T
    assert ((low <= 30 * share) & (30 * share <= high)).mean() > 0.9
    assert np.median(high - low) < 2 * 3.3 * amounts.std() / 200**0.5


def test_host_steps_and_empty_actions(rng):
    log = uniform_log(rng, 300)
    turns = iter(range(1000))
    oracle = bb.Oracle.from_function(lambda scores: [3] if next(turns) >= 50 else [])
    result = bb.replay(bb.Policy(bb.NormalGamma(5), bb.Thompson(), oracle), log)
    assert result.rows.tolist() == [row for row in range(50, 300) if log.item[row] == 3]


def test_items_may_be_labels(rng):
    log, policy, labels = uniform_log(rng, 300), thompson(), ("e", "d", "c", "b", "a")
    expected = bb.replay(policy, log).rows.tolist()
    policy = bb.Policy(policy.posterior, policy.acquisition, policy.oracle, labels=labels)
    named = pd.DataFrame({"Item ID": np.array(labels)[log.item], "click": log.reward > 0})
    assert bb.replay(policy, named).rows.tolist() == expected
    with pytest.raises(ValueError, match="not among the policy's labels"):
        bb.replay(policy, log)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.assign(propensity=0.1 + log.item / 20), "run from 0.1 to 0.3"),
        (lambda log: log.assign(propensity=0.1), "propensity is 0.1, not 0.2"),
        (lambda log: log[log.item != 2], "item 2 has 0 rows"),
        (lambda log: log[(log.item != 4) | (log.index > 1500)], "not uniform.*item 4"),
        (lambda log: log.assign(position=log.item % 2), "not uniform.*position number"),
        (lambda log: log.assign(position=1), "more items than the log has positions, 1"),
        (lambda log: log.assign(position=log.index % 2 * 2), "no gap"),
        (lambda log: log.assign(item=log.item + 1), "item 5 is not among"),
        (lambda log: log.assign(item="hat"), "'hat' is not among"),
        (lambda log: log.assign(reward=log.reward * 2), r"rewards must be in \[0, 1\]"),
        (lambda log: log.assign(reward=log.reward.where(log.index != 7)), "row 7 .* no reward"),
        (lambda log: log.drop(columns="reward"), "no column for the reward"),
        (lambda log: log[:0], "no rows"),
        (lambda log: log[log.item == 0][:2], "none of the log's 2 rows"),
        (lambda log: log.to_numpy(), "DataFrame"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(rng, change, message):
    with pytest.raises(ValueError, match=message):
        bb.replay(fixed(2), change(uniform_log(rng, 3000)))


def test_many_slightly_uneven_counts_are_refused_and_sparse_ones_are_not(rng):
    uneven = pd.DataFrame({"item": np.repeat(np.arange(100), [80, 120] * 50), "reward": 0})
    with pytest.raises(ValueError, match="not uniform"):
        bb.replay(thompson(100), uneven)
    for _ in range(30):
        log = uniform_log(rng, 60, np.zeros(5000)).assign(propensity=0.0002)
        assert bb.replay(thompson(5000, 2000), log).interval[1] > 0


def test_policies_that_a_log_cannot_serve_are_refused(rng):
    for policy, message in (
        (bb.algorithms.oasm(5, bb.CoverageGain(np.eye(5)), 2), "needs a Policy"),
        (bb.algorithms.lin_ts(5, v=1.0), "amounts"),
        (bb.algorithms.cucb(2, bb.Coverage(bb.Graph([(0, 1), (2, 3)]), 1)), "chooses nodes"),
        (bb.Policy(bb.BetaBernoulli(5), bb.Greedy(), bb.TopK(1), bb.FullInformation()), "all"),
    ):
        with pytest.raises(ValueError, match=message):
            bb.replay(policy, uniform_log(rng, 100))


def test_a_log_saved_from_booleans_and_ids_that_are_digits(rng, tmp_path):
    log = uniform_log(rng, 500)
    log.astype({"item": str, "reward": bool}).to_csv(tmp_path / "log.csv")
    policy = bb.Policy(bb.BetaBernoulli(5), bb.Thompson(), bb.TopK(1), labels=list("01234"))
    assert bb.replay(policy, tmp_path / "log.csv").rewards.equal(bb.replay(thompson(), log).rewards)


def test_read_log_finds_columns_by_name(write):
    path = write(
        ",when,Age,Product ID,Click,rank,pscore,size\n"
        "0,Mon,31,b7,0,1,0.5,1\n1,Tue,,a,1,2,0.5,n/a\n2,Tue,40,a,1,2,0.5,3\n3,Wed,9,a,0,1,0.5,3\n"
    )
    log = bb.read_log(path)
    assert list(log) == ["item", "reward", "position", "propensity", "Age", "size"]
    assert log.iloc[0].tolist() == ["b7", 0, 1, 0.5, 31, "1"] and np.isnan(log.Age[1])
    assert bb.read_log(path, item="when", reward="rank").iloc[1, :2].tolist() == ["Tue", 2]
    assert bb.read_log(write("7,0\n9,1\n")).to_numpy().tolist() == [[7, 0], [9, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,position\n1,1\n2,2\n", "no column for the reward"),
        ("1,0,3\n2,1,3\n", "no column for the item"),
        ("item,click,conversion\n1,0,0\n", "could each be the reward"),
        ("item,click\n1,0\n2,\n", "line 3.*missing"),
        ("item,click\n1,0\n2,yes\n3,1\n4,1\n", "line 3.*not a number"),
    ],
)
def test_read_log_names_what_is_wrong(write, text, message):
    with pytest.raises(ValueError, match=message):
        bb.read_log(write(text))


def test_the_open_bandit_dataset(data):
    path = data / "obd" / "random" / "men" / "men.csv"
    assert bb.read_log(path).shape == (10_000, 4 + 34)
    result = bb.replay(thompson(34, 3), path)
    assert result.logged_rate == 0.0046 and 220 < result.matched < 370
    assert "total reward of 46 in 10,000 rows" in repr(result)
    with pytest.raises(ValueError, match="not uniform over the policy's 40 items"):
        bb.replay(thompson(40, 3), path)
