"""Change points, and GLR restarts against a plain test that keeps every outcome."""

import copy
import math

import numpy as np
import pytest
from helpers import assert_close
from own_parts import GammaPoisson
from scipy.special import rel_entr

import bayesband as bb
from bayesband import algorithms, problems
from bayesband.experiments.fingerprint import fingerprint

MEANS = [(0.3, 0.5, 0.9), (0.3, 0.2, 0.9), (0.3, 0.2, 0.1), (0.7, 0.2, 0.1), (0.7, 0.5, 0.1)]
PUBLISHED = problems.Drifting(MEANS, bb.TopK(1), change_points=[1001, 2001, 3001, 4001])


def watching(posterior, restarts=None, **settings):
    restarts = restarts or bb.GLR()
    return bb.Policy(posterior, bb.Thompson(), bb.TopK(1), restarts=restarts, seed=0, **settings)


def told(posterior, outcomes, restarts=None):
    policy = watching(posterior, restarts)
    policy.tell(np.zeros((len(outcomes), 1), int), np.reshape(outcomes, (-1, 1)))
    return policy.posterior


def plain_glr(outcomes, delta):
    """The number of outcomes at the first alarm, and how many of them follow the best split."""
    sums = np.cumsum(outcomes)
    for n in range(2, len(outcomes) + 1):
        s, mean = np.arange(1, n), sums[n - 1] / n
        ratios = sum(
            rel_entr(total, count * mean) + rel_entr(count - total, count * (1 - mean))
            for count, total in ((s, sums[: n - 1]), (n - s, sums[n - 1] - sums[: n - 1]))
        )
        if ratios.max() >= math.log(3 * n**1.5 / delta):
            return n, n - 1 - ratios.argmax()
    raise AssertionError("no alarm")


@pytest.mark.parametrize("posterior", [bb.BetaBernoulli, bb.NormalGamma])
@pytest.mark.parametrize("before", [11, 400])
def test_alarms_come_when_the_plain_test_gives_them(posterior, before, device, rng):
    outcomes = rng.random(before + 60) < np.r_[np.full(before, 0.97), np.full(60, 0.05)]
    alarm, recent = plain_glr(outcomes, 0.05)
    assert told(posterior(1).to(device), outcomes[: alarm - 1]).counts == alarm - 1
    restarted = told(posterior(1).to(device), outcomes[:alarm])
    assert restarted.counts == recent
    assert_close(restarted.sample_means, [outcomes[alarm - recent : alarm].mean()])


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1, 1e9), (-1e30, 0)])
def test_any_unit_gives_the_same_restarts(unit, origin, rng):
    outcomes = rng.normal(np.repeat([0, 2, -1], 300))
    plain, scaled = (told(bb.NormalGamma(1), it) for it in (outcomes, origin + unit * outcomes))
    assert plain.counts == scaled.counts and 280 < plain.counts < 320


@pytest.mark.parametrize("kind", ["normal", "lognormal", "rare", "constant", "huge"])
def test_steady_outcomes_raise_no_alarm(kind, rng):
    outcomes = {
        "normal": rng.normal(size=5000),
        "lognormal": rng.lognormal(0, 2, 5000),
        "rare": 100.0 * (rng.random(5000) < 0.005),
        "constant": np.full(5000, 0.1),
        "huge": rng.normal(size=5000) + 1e12 * (np.arange(5000) == 2000),
    }
    assert told(bb.NormalGamma(1), outcomes[kind]).counts == 5000


@pytest.mark.parametrize(
    "outliers", [{0: -1e100}, {300: 1e6}, {505: 1e4}, {9: 1e3, 100: -999, 250: 1e9, 480: 50}]
)
def test_outliers_hide_no_change(outliers, device, rng):
    outcomes = rng.normal(np.repeat([0, 3], [500, 60]))
    outcomes[list(outliers)] = list(outliers.values())
    assert 55 <= told(bb.NormalGamma(1).to(device), outcomes).counts <= 65


@pytest.mark.parametrize("restart", ["local", "global"])
@pytest.mark.parametrize("make", [bb.NormalGamma, lambda size: bb.Conjugate(GammaPoisson, size)])
def test_a_log_is_its_rounds_one_by_one(restart, make, device, rng):
    test = bb.GLR(restart=restart, forgetting=0.5)
    whole, single = (watching(make(3), test, half_life=500).to(device) for _ in range(2))
    arms = rng.random((300, 3)).argsort(1)[:, :2]
    outcomes = rng.poisson(2 + 20 * (arms == 0) * (np.arange(300) // 100 == 1)[:, None])
    whole.tell(arms, outcomes)
    for row in zip(arms, outcomes, strict=True):
        single.tell(*row)
    assert_close(whole.posterior.mean, single.posterior.mean)
    assert_close(whole.posterior.counts, single.posterior.counts)
    counts = whole.posterior.counts
    assert whole.posterior.mean[0] < 3 and (counts[1] < 1.4 * counts[0]) == (restart == "global")


def test_daily_rates_restart_at_once():
    policy = watching(bb.BetaBernoulli(1))
    policy.tell([[0]] * 6, [[0.050], [0.051], [0.049], [0.050], [0.051], [0.03]], counts=20_000)
    assert policy.posterior.sample_means == pytest.approx(0.03)


def test_live_with_labels_copies_and_files(tmp_path, device):
    policy = watching(bb.BetaBernoulli(3), labels=list("abc")).to(device)
    policy.tell([["c"]] * 50, [[1]] * 50)
    policy.add_arms(["d"])
    policy.remove_arms(["a"])
    policy.save(tmp_path / "policy.bb")
    for each in (copy.copy(policy), bb.load(tmp_path / "policy.bb", device=device), policy):
        each.tell([["c"]] * 9, [[0]] * 9)
        assert each.posterior.counts.tolist() == [0, 9, 0]
    assert "restarts=GLR()" in repr(policy)


@pytest.mark.parametrize(
    ("gradual", "expected"), [(False, [0, 0, 1, 2, 2, 2]), (True, [0, 0, 1, 1, 1, 1])]
)
def test_regret_follows_the_change_points(gradual, expected):
    means = [[1, 0], [0, 1], [1, 0]]
    problem = problems.Drifting(means, bb.TopK(1), change_points=[3, 5], gradual=gradual)
    first = bb.Policy(bb.BetaBernoulli(2, [99, 1], [1, 99]), bb.Greedy(), bb.TopK(1))
    assert bb.simulate(problem, first, rounds=6, runs=1).regret["policy"][0].tolist() == expected


def test_the_published_table_and_the_default():
    policies = {
        74: algorithms.glr_klucb(3, horizon=5000, changes=4),
        97: algorithms.glr_klucb(3, horizon=5000, changes=4, restart="global"),
        "default": bb.default_policy(PUBLISHED),
    }
    results = bb.simulate(PUBLISHED, policies, rounds=5000, runs=30, records=1, seed=0)
    regret = results.summary()["regret"]
    assert [regret[74], regret[97]] == pytest.approx([74, 97], rel=0.1) and regret["default"] < 74


@pytest.mark.parametrize("given", [{}, {"features": [[0], [1], [3]]}, {"feedback": bb.Total()}])
def test_the_default_does_not_know_when_the_means_change(given):
    timings = {"period": 7, "gradual": True}, {"period": 900}, {"change_points": [2, 3, 4, 5]}
    each = (problems.Drifting(MEANS, bb.TopK(2), **timing, **given) for timing in timings)
    assert len({fingerprint(bb.default_policy(it, seed=0)) for it in each}) == 1


@pytest.mark.parametrize("make", [bb.BayesianLinear, bb.BayesianLogistic])
def test_a_regression_keeps_a_twentieth_when_its_errors_change(make, device, rng):
    policy = watching(make([[0.0], [1.0], [2.0]])).to(device)
    arms = np.tile([0, 1, 2], 200)[:, None]
    for _ in range(3):
        policy.tell(arms, rng.random(arms.shape) < 0.1 + 0.1 * arms)
    assert policy.posterior.counts.sum() == 1800
    policy.tell(arms, rng.random(arms.shape) < 0.9 - 0.1 * arms)
    assert 0.05 * 1800 + 550 < policy.posterior.counts.sum() < 0.05 * 1800 + 600
    assert policy.posterior.mean.tolist() == pytest.approx([0.8, 0.72, 0.65], abs=0.1)
    before = policy.posterior.counts.sum().item()
    policy.tell(arms, rng.random(arms.shape) < 0.9 - 0.1 * arms)
    assert policy.posterior.counts.sum().item() == pytest.approx(before + 600)


def test_a_regression_forgets_under_restarts_as_under_a_half_life():
    policy = watching(bb.BayesianLinear([[0.0], [1.0]]), half_life=1)
    for _ in range(3):
        policy.tell([0], [5.0])
    assert_close(policy.posterior.counts, [1.75, 0])
    assert_close(policy.posterior.mean[0], 5.0)


def test_the_default_finds_a_change_in_totals():
    """To keep the first action costs 4,000."""
    settings = {"change_points": [1001], "noise_std": 0.5, "feedback": bb.Total()}
    problem = problems.Drifting([[2, 2, 0, 0], [0, 0, 2, 2]], bb.TopK(2), **settings)
    results = bb.simulate(problem, bb.default_policy(problem), rounds=2000, runs=2, records=1)
    assert results.regret["policy"].max() < 300


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: problems.Drifting(MEANS, bb.TopK(1)), "either"),
        (lambda: problems.Drifting(MEANS, bb.TopK(1), change_points=[5]), r"\(4,\)"),
        (lambda: problems.Drifting(MEANS[:3], bb.TopK(1), change_points=[5, 5]), "increasing"),
        (lambda: problems.Drifting(MEANS[:2], bb.TopK(1), change_points=[1]), "change_points"),
        (lambda: bb.GLR(restart="all"), "global"),
        (lambda: watching(bb.BetaBernoulli(2), "local"), "GLR"),
        (lambda: watching(bb.BayesianLinear(np.eye(2), 1.0)), "half_life"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
