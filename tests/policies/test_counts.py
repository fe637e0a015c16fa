"""Outcomes that are means of several, such as a day's clicks over its impressions."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, matern
from own_parts import PositionBased

import bayesband as bb

POINTS = np.linspace(0, 1, 4)[:, None]
GIVEN = {
    "beta": lambda: bb.BetaBernoulli(4),
    "linear": lambda: bb.BayesianLinear(np.c_[POINTS, POINTS**2], 1.0, 0.5),
    "process": lambda: bb.GaussianProcess(POINTS, matern(), 0.5),
}


def policy_on(posterior, feedback=None, **settings):
    return bb.Policy(posterior, bb.Greedy(), bb.TopK(2), feedback, seed=0, **settings)


def assert_same(first, second):
    first, second = (getattr(it, "posterior", it) for it in (first, second))
    for name in ("mean", "variance", "counts"):
        assert_close(getattr(first, name), getattr(second, name), 1e-8)


@pytest.mark.parametrize("kind", GIVEN)
def test_a_mean_tells_what_its_outcomes_do(kind, device):
    single, direct, policy = GIVEN[kind](), GIVEN[kind](), policy_on(GIVEN[kind]()).to(device)
    single.update([0, 0, 0, 0, 2, 2], [1, 0, 0, 0, 1, 1])
    direct.update([0, 1, 2, -1], [0.25, np.nan, 1, 7], counts=[4, 0, 2, np.nan])
    policy.tell([[0, 1], [2]], [[0.25, np.nan], [1]], counts=[[4, 0], [2]])
    assert_same(direct, single)
    assert_same(policy, single)


def test_counts_go_by_label_or_by_round():
    day = pd.DataFrame({"clicks": [3, 0, 1], "views": [10, 0, 4]}, index=list("cab"))
    labelled, plain = policy_on(GIVEN["beta"](), labels=list("abcd")), policy_on(GIVEN["beta"]())
    labelled.tell(list("abc"), day.clicks / day.views, counts=day.views[::-1])
    labelled.tell(list("ad"), {"d": 0.5, "a": 1}, counts={"d": 2, "a": 3})
    labelled.tell([list("ab"), list("cd")], [[0, 0.5], [1, 0]], counts=[[2], [5]])
    plain.tell([1, 2, 0, 3], [0.25, 0.3, 1, 0.5], counts=[4, 10, 3, 2])
    plain.tell([0, 1], [0, 0.5], counts=2)
    plain.tell([2, 3], [1, 0], counts=5)
    assert_same(labelled, plain)


@pytest.mark.parametrize(
    ("kind", "feedback", "outcome", "extras"),
    [
        ("linear", bb.Total(), 1.5, {}),
        ("process", bb.Total(), 1.5, {}),
        ("beta", bb.FullInformation(), [0.5, 0, 1, 0.25], {}),
        ("beta", PositionBased(), [0.5, 0.25], {}),
        ("linear", None, [0.5, 2], {"context": [2, -1]}),
        ("linear", None, [0.5, 2], {"features": [[2, -1], [0, 3]]}),
    ],
)
def test_counts_under_other_feedback_and_with_features(kind, feedback, outcome, extras):
    at_once, one_by_one = (policy_on(GIVEN[kind](), feedback) for _ in range(2))
    at_once.tell(
        [[1, 3], [0, 2]], [outcome, np.nan * np.array(outcome)], counts=[[3], [0]], **extras
    )
    for _ in range(3):
        one_by_one.tell([1, 3], outcome, **extras)
    assert_same(at_once, one_by_one)


def test_a_day_is_one_round_of_a_half_life():
    policy = policy_on(GIVEN["beta"](), half_life=1)
    policy.tell([[0], [1]], [[0.5], [0.25]], counts=[[8], [4]])
    assert policy.t == 3
    assert_close(policy.posterior.counts, [4, 4, 0, 0])


@pytest.mark.parametrize("kernel", [None, matern()])
def test_a_process_learns_the_noise_of_one_outcome(kernel, rng, tmp_path):
    x, arms = np.linspace(0, 1, 40), np.arange(240) % 40
    counts = np.ceil(rng.lognormal(7, 1, 240))
    means = np.sin(5 * x[arms]) + 6 * rng.normal(size=240) / counts**0.5
    process = bb.GaussianProcess(x, kernel)
    process.update(arms[:120], means[:120], counts=counts[:120])
    policy_on(process).save(tmp_path / "half.bb")
    process = bb.load(tmp_path / "half.bb").posterior
    process.update(arms[120:], means[120:], counts=counts[120:])
    assert float(process.noise_std) == pytest.approx(6, rel=0.15)
    assert_close(process.mean, np.sin(5 * x), 0.15)


def test_a_hierarchical_prior_is_fitted_to_the_first_days_totals(rng):
    pytest.importorskip("pyro")
    posterior, clicks = bb.HierarchicalBernoulli(12), rng.binomial(500, 0.04, 11)
    posterior.update(range(11), clicks / 500, counts=500)
    assert float(posterior.mean[-1]) == pytest.approx(0.04, abs=0.02)


class Tally:
    outcome_range = frozenset({0, 1})

    def __init__(self):
        self.mean, self.told = np.zeros(4), []

    def update(self, arms, values, weights, counts):
        self.told.append([it.tolist() for it in (arms, values, weights, counts)])


def test_a_plain_model_of_zeros_and_ones_gets_means():
    policy = policy_on(bb.Posterior.from_model(model := Tally()), PositionBased())
    policy.tell([0, 3], [0.5, 0.25], counts=[2, 8])
    policy.tell([0, 3], [np.nan, 0.25], counts=[0, 8])
    assert model.told == [[[0, 3], [0.5, 0.5], [2, 4], [2, 8]], [[3], [0.5], [4], [8]]]
    with pytest.raises(ValueError, match="0 or 1"):
        policy.posterior.update([0], [0.5])


@pytest.mark.parametrize(
    ("outcome_range", "outcomes"), [({0, 1}, [1, 0, 0, 0, 1]), ((0, 1), [0.25] * 4 + [1])]
)
def test_a_plain_model_without_weights_gets_each_outcome(outcome_range, outcomes):
    told = []
    model = SimpleNamespace(mean=np.zeros(4), outcome_range=outcome_range)
    model.update = lambda arms, values: told.append([arms.tolist(), values.tolist()])
    posterior = bb.Posterior.from_model(model)
    posterior.update([2, 1, 0], [0.25, np.nan, 1], counts=[4, 0, 1])
    with pytest.raises(ValueError, match="counts must be whole"):
        posterior.update([2], [0.25], counts=4.5)
    assert told == [[[2, 2, 2, 2, 0], outcomes]] and posterior.counts.tolist() == [1, 0, 4, 0]


@pytest.mark.parametrize(
    ("feedback", "outcome", "counts", "cause"),
    [
        (None, [0.5, 0.5], [1, -1], "counts must be in"),
        (None, [0.5, 0.5], [1, np.nan], "counts must be finite"),
        (None, [0.5, 0.5], [1, 2, 3], "counts has shape"),
        (None, [0.5, np.nan], [1, 2], "outcomes must be finite"),
        (None, [3, 1], [9, 9], r"outcomes must be in \[0, 1\]"),
        (bb.Cascade(), [0, 1], [2, 2], "each user's own clicks"),
    ],
)
def test_bad_counts_change_nothing(feedback, outcome, counts, cause):
    policy = policy_on(GIVEN["beta"](), feedback)
    with pytest.raises(ValueError, match=cause):
        policy.tell([0, 1], outcome, counts=counts)
    assert policy.t == 1 and not policy.posterior.counts.any()
