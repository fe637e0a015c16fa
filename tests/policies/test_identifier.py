"""The learners of pure exploration, live, against plain versions."""

import copy
import math
from itertools import combinations, permutations

import numpy as np
import pytest
import torch
from helpers import assert_close
from scipy import integrate, optimize, special

import bayesband as bb
from bayesband.acquisition.sequences import bounded_interval, normal_radius, student_radius
from bayesband.algorithms import clucb, top_two_ts

COSTS = [3, 4, 2, 5, 3]
SUBSETS = [list(it) for size in range(6) for it in combinations(range(5), size)]
ORACLES = {
    "top": (bb.TopK(2), 5, [it for it in SUBSETS if len(it) == 2]),
    "cheapest matching": (
        bb.Matching(3, 3, maximize=False),
        9,
        [[3 * row + column for row, column in enumerate(it)] for it in permutations(range(3))],
    ),
    "knapsack": (
        bb.Knapsack(COSTS, 8),
        5,
        [it for it in SUBSETS if sum(COSTS[arm] for arm in it) <= 8],
    ),
}


def test_an_interval_ends_where_its_mixture_reaches_the_level():
    values, level = np.random.default_rng(0).normal(3, 2, 12), 4.0
    count, mean = len(values), values.mean()

    def mixed(ratio):
        """The log of a likelihood ratio's mean over standard normal effects."""
        total = integrate.quad(lambda it: ratio(it) * math.exp(-it * it / 2), -9, 9)[0]
        return math.log(total / math.sqrt(2 * math.pi))

    errors = values - mean - normal_radius(count, level)
    assert_close(mixed(lambda it: math.exp(it * errors.sum() - count * it * it / 2)), level)

    errors = values - mean - student_radius(count, count, count * values.var(), level)

    def likelihood(effect):
        """With the precision's root integrated out under the scale-invariant prior."""

        def density(root):
            return root ** (count - 1) * math.exp(-((root * errors - effect) ** 2).sum() / 2)

        return integrate.quad(density, 0, 3, epsabs=0)[0]

    assert_close(mixed(lambda it: likelihood(it) / likelihood(0)), level, 1e-6)


@pytest.mark.parametrize(("count", "total"), [(1, 0.5), (9, 0), (9, 2.5), (400, 400), (1e6, 1e3)])
def test_a_bounded_interval_is_a_little_wider_than_the_beta_mixtures(count, total):
    def log_mixture(p):
        own = special.xlogy(total, p) + special.xlog1py(count - total, -p)
        return special.betaln(total + 0.5, count - total + 0.5) - math.log(math.pi) - own

    for end in bounded_interval(count, 5 + 2 * total / count, 5.0, 7.0, 4.0):
        assert min(end - 5, 7 - end) < 1e-9 or 4 <= log_mixture((end - 5) / 2) < 4.5


def plain_intervals(outcomes, kind):
    """For each arm's list of outcomes, at a confidence of 0.9."""
    level = math.log(len(outcomes) / 0.1)

    def of(values):
        n, mean = len(values), np.mean(values)
        if kind == "range":
            budget = (level + math.log(2 * n**0.5)) / n

            def excess(q):
                return special.rel_entr([mean, 1 - mean], [q, 1 - q]).sum() - budget

            return [optimize.brentq(excess, end, mean) for end in (1e-300, 1 - 1e-16)]
        if kind == "noise":
            radius = 0.3 * math.sqrt((n + 1) * (2 * level + math.log(n + 1))) / n
        else:
            a = (math.exp(-2 * level) / (n + 1)) ** (1 / n)
            radius = np.std(values) * math.sqrt((n + 1) * (1 - a) / ((n + 1) * a - 1))
        return mean - radius, mean + radius

    return np.array([of(values) for values in outcomes])


def plain_rival(leader, intervals, actions, sign):
    """The most dangerous one, and its lead."""
    low, high = np.sort(sign * intervals).T
    scores = np.where(np.isin(np.arange(len(low)), leader), low, high)
    rival = max(actions, key=lambda it: scores[it].sum())
    return rival, scores[rival].sum() - scores[leader].sum()


STATED = {"range": {"outcome_range": (0, 1)}, "noise": {"noise_std": 0.3}, "unknown": {}}


@pytest.mark.parametrize(("name", "kind"), list(zip(ORACLES, STATED, strict=True)))
def test_clucb_matches_a_plain_version(name, kind, device):
    (oracle, size, actions), rng = ORACLES[name], np.random.default_rng(1)
    means = rng.permutation(np.linspace(0.15, 0.85, size) ** 1.1)
    outcomes = (means[:, None] + rng.uniform(-0.1, 0.1, (size, 30))).tolist()
    learner = clucb(size, oracle, 0.9, tolerance=0.01, **STATED[kind]).to(device)
    learner.tell(np.arange(size).repeat(30), np.ravel(outcomes))
    for _ in range(20):
        intervals, averages = plain_intervals(outcomes, kind), np.array([*map(np.mean, outcomes)])
        best = max(actions, key=lambda it: oracle.sign * averages[it].sum())
        rival, lead = plain_rival(best, intervals, actions, oracle.sign)
        assert_close(learner.intervals, intervals, 1e-7)
        assert sorted(learner.answer().tolist()) == best
        assert learner.regret_bound() == pytest.approx(lead, abs=1e-6)
        assert learner.may_stop() == (lead <= 0.01)
        widths, (arm,) = np.ptp(intervals, axis=1), learner.ask().tolist()
        disputed = list(set(best) ^ set(rival) or range(size))
        assert arm in disputed and widths[arm] == pytest.approx(widths[disputed].max())
        outcomes[arm].append(means[arm] + rng.uniform(-0.1, 0.1))
        learner.tell([arm], outcomes[arm][-1:])


def test_top_two_chooses_as_often_as_a_plain_version():
    (oracle, size, actions), rng = ORACLES["top"], np.random.default_rng(0)
    wins, counts = np.array([30, 14, 9, 3, 2]), np.array([40, 25, 20, 12, 30])
    learner = top_two_ts(size, oracle, 0.9, outcome_range=(0, 1), seed=0)
    learner.tell(np.arange(size), wins / counts, counts=counts)
    intervals = plain_intervals(
        [np.arange(n) < w for w, n in zip(wins, counts, strict=True)], "range"
    )
    widths, chosen = np.ptp(intervals, axis=1), []
    for draws in rng.beta(1 + wins, 1 + counts - wins, (1500, 3, size)):
        leader, *others = (sorted(it) for it in draws.argsort()[:, -2:].tolist())
        rivals = [it for it in others if it != leader] or plain_rival(leader, intervals, actions, 1)
        one, other = (leader, rivals[0])[:: 1 if rng.random() < 0.5 else -1]
        chosen.append(max(set(one) - set(other), key=widths.__getitem__))
    expected = np.bincount(chosen, minlength=size) / len(chosen)
    np.testing.assert_allclose(learner.chances(draws=4000), expected, atol=0.05)


def test_outcomes_of_two_values_are_taken_as_bounded_by_them():
    learner, stated = clucb(2, bb.TopK(1)), clucb(2, bb.TopK(1), outcome_range=(-3, 50))
    for it in (learner, stated):
        it.tell([0, 1] * 200, [-3] * 400)
    assert not learner.may_stop() and learner.intervals.isinf().all()
    for it in (learner, stated):
        it.tell([0, 1] * 30, [50] * 60)
    assert_close(learner.intervals, stated.intervals)


@pytest.mark.parametrize("usual", [[0.0], [0.0, 1e-4, -2e-4], [0.0] * 49 + [0.5]])
@pytest.mark.parametrize("algorithm", [clucb, top_two_ts])
def test_an_arm_that_hardly_varies_is_not_taken_as_known(algorithm, usual, device):
    """Until a jump of probability 1/1,000 would have shown, which is after 1,000 ln(2 / 0.05)."""
    learner, outcomes = algorithm(2, bb.TopK(1), seed=0).to(device), np.resize(usual, 3690)
    learner.tell([0] * 600, [0, 2] * 300)
    learner.tell([1] * 600, outcomes[:600])
    assert learner.intervals.isinf().tolist() == [[False, False], [True, True]]
    assert not learner.may_stop() and learner.ask().item() == 1
    learner.tell([1] * 3090, outcomes[600:])
    assert learner.may_stop()


def test_an_arm_that_hardly_varies_waits_for_those_in_dispute():
    learner = clucb(3, bb.TopK(1))
    learner.tell([0, 1, 2] * 200, [0, 2, 0, 2, 0, 0] * 100)
    assert learner.ask().item() < 2
    learner.tell([0, 1] * 7000, [0, 2, 2, 0] * 3500)
    assert learner.ask().item() == 2


@pytest.mark.parametrize("outcomes", [[5.0, 5.01], [5.0, 5.0, 5.01]])
def test_the_first_few_outcomes_do_not_bound_an_unseen_arm(outcomes):
    learner = clucb(4, bb.TopK(1), tolerance=1.0)
    learner.tell(range(len(outcomes)), outcomes)
    assert learner.regret_bound() == math.inf and learner.ask().item() >= len(outcomes)


def test_equal_means_of_many_outcomes_are_not_taken_for_noiseless():
    learner = clucb(2, bb.TopK(1))
    learner.tell([0, 1] * 3, [0.02, 0.03] * 3, counts=100)
    assert not learner.may_stop()


@pytest.mark.parametrize("algorithm", [clucb, top_two_ts])
def test_live_with_labels_weights_masks_and_files(algorithm, tmp_path):
    worth, rng = {"a": 900.0, "b": 500.0, "c": 100.0, "d": 60.0}, np.random.default_rng(0)
    learner = algorithm(4, bb.TopK(2), weights=[0, 1, 2, 1], labels=list(worth), seed=0)

    def finish(each, available=None):
        while not each.may_stop(available):
            assert each.t < 500
            (arm,) = each.ask(available)
            each.tell([arm], [worth[arm] + 50 * rng.normal()])

    finish(learner, ["a", "c", "d"])
    assert learner.answer(["a", "c", "d"]) == ["c", "d"]
    assert learner.posterior.counts[1] == 0 and not learner.may_stop()
    learner.save(tmp_path / "learner.bb")
    for twin in (bb.load(tmp_path / "learner.bb"), copy.deepcopy(learner)):
        assert torch.equal(twin.intervals, learner.intervals)
        finish(twin)
        assert twin.answer() == ["b", "c"]
    assert not learner.may_stop()
    twin.add_arms(["e"], weights=[1.0])
    assert not twin.may_stop() and twin.ask() == ["e"]
    twin.remove_arms(["e"])
    assert twin.may_stop()


def test_it_keeps_the_promises_of_a_learner(device):
    learner = top_two_ts(3, bb.TopK(1), seed=0).to(device)
    bb.testing.check_learner(learner, lambda each, arms: (arms, [0.3 * each.t]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: clucb(3, bb.TopK(1), 0.05), "such as 0.95"),
        (lambda: clucb(3, bb.UnitBall(3)), "only a set of arms"),
        (lambda: clucb(1, bb.Coverage(bb.Graph([(0, 1)]), 1)), "is approximate"),
        (lambda: clucb(3, bb.TopK(1), outcome_range=(0, 1)).tell([0], [2]), "outcomes must"),
        (lambda: bb.Identifier(bb.NormalGamma(3), bb.CLUCB(), bb.TopK(1)), "needs a bounded"),
        (lambda: bb.Identifier(bb.NormalGamma(3), bb.Thompson(), bb.TopK(1)), "must be CLUCB"),
        (lambda: bb.TopTwoThompson(redraws=6), "at most 5"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
