import copy
import math
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import assert_close, thompson_ranker

import bayesband as bb

DIAMOND = bb.Graph([("s", "a"), ("a", "t"), ("s", "b"), ("b", "t"), ("t", "s")])


def asks(policy, n=5):
    return [policy.ask().tolist() for _ in range(n)]


def test_a_cascade_counts_only_what_was_examined(device):
    policy = thompson_ranker(6, 4).to(device)
    policy.tell([3, 1, 0, 5], [0, 1, 0, 1])
    policy.tell([2, -1, 4], [0, 1, 0])
    assert policy.posterior.counts.tolist() == [0, 1, 1, 1, 1, 0]
    assert policy.posterior.sample_means.tolist() == [0, 1, 0, 0, 0, 0]
    assert policy.t == 3
    assert policy.ask().device == device


def test_a_log_equals_its_rounds(device, rng):
    actions, clicks = rng.integers(-1, 16, (300, 4)), rng.random((300, 4)) < 0.3
    whole, stepwise = thompson_ranker().to(device), thompson_ranker()
    whole.tell(actions, clicks)
    for action, outcome in zip(actions, clicks, strict=True):
        stepwise.tell(action, outcome)
    assert whole.t == stepwise.t == 301
    assert asks(whole) == asks(stepwise)


def test_a_batched_policy_keeps_its_runs_apart(device):
    posterior = bb.BetaBernoulli(5, alpha=torch.ones(2, 3, 5, device=device))
    policy = bb.Policy(posterior, bb.Thompson(), bb.TopK(2), seed=0)
    action = policy.ask()
    assert action.shape == (2, 3, 2)
    policy.tell(action, torch.ones(2, 3, 2))
    assert_close(posterior.counts, torch.zeros(2, 3, 5).scatter(2, action.cpu(), 1.0))
    with pytest.raises(ValueError, match=r"\[2, 3, K\]"):
        policy.tell(action[0], torch.ones(3, 2))


def test_seeds_decide_and_global_generators_do_not():
    torch.manual_seed(1)
    first, state = asks(thompson_ranker(seed=3)), torch.manual_seed(2).get_state()
    assert first == asks(thompson_ranker(seed=3)) != asks(thompson_ranker(seed=4))
    assert asks(thompson_ranker(seed=None)) != asks(thompson_ranker(seed=None))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_continues_alike_and_apart(duplicate):
    policy = thompson_ranker()
    policy.tell(policy.ask(), [0, 0, 1, 0])
    twin = duplicate(policy)
    assert asks(twin) == asks(policy)
    twin.tell([0], [1])
    assert (policy.t, policy.posterior.counts.sum()) == (2, 3)


def test_moving_keeps_the_belief_and_the_stream(device):
    moved, still = thompson_ranker(), thompson_ranker()
    for target in (device, "cpu"):
        assert asks(moved) == asks(still)
        moved.posterior.to(target)
        for policy in (moved, still):
            policy.tell([1, 2], [0, 1])
    assert asks(moved) == asks(still)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda p: p.tell([0, 16], [0, 0]), IndexError, "arm 16 is out of range for 16 arms"),
        (lambda p: p.tell([0, -2], [0, 0]), IndexError, "arm -2"),
        (lambda p: p.tell([0, 1], [0, 0.5]), ValueError, "0 or 1, but got 0.5"),
        (lambda p: p.tell([0, 1], [1, math.nan]), ValueError, "NaN"),
        (lambda p: p.tell([0, 1], [1, None]), ValueError, "NaN"),
        (lambda p: p.tell([[0], [1]], [[1], [2]]), ValueError, "0 or 1"),
        (lambda p: p.tell([0, 1], [1]), ValueError, "shape"),
        (lambda p: p.tell([0, 1], "01"), ValueError, "numbers"),
        (lambda p: p.ask([False] * 16), ValueError, "no arm is available"),
        (lambda p: p.ask([True] * 3), ValueError, "shape"),
    ],
)
def test_a_call_that_raises_changes_nothing(call, error, cause, device):
    policy = thompson_ranker().to(device)
    with pytest.raises(error, match=cause):
        call(policy)
    assert (policy.t, policy.posterior.counts.sum()) == (1, 0)
    assert asks(policy) == asks(thompson_ranker())


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ((bb.BetaBernoulli(3), bb.Thompson(), bb.TopK(4)), "k=4"),
        ((bb.BetaBernoulli(3), bb.Thompson, bb.TopK(1)), "acquisition must be"),
        ((bb.BetaBernoulli(3), bb.TopK(1), bb.Thompson()), "oracle must be"),
        ((bb.BetaBernoulli(3), bb.Thompson(), bb.TopK(1), bb.Cascade), "feedback must be"),
        ((bb.NormalGamma(2), bb.ExpectedImprovement(), bb.Knapsack([1, 1], 2)), "only ranks"),
        ((bb.BayesianLinear([[1.0]]), bb.UCB1(), bb.TopK(1)), "UCB1 does not work"),
        ((bb.NormalGamma(3), bb.Thompson(), bb.ShortestPath(DIAMOND, "s", "t")), "5 arms, not 3"),
    ],
)
def test_parts_that_do_not_fit_are_refused(parts, cause):
    with pytest.raises(ValueError, match=cause):
        bb.Policy(*parts)


def test_a_bounded_rule_refuses_outcomes_beyond_its_bound():
    policy = bb.Policy(bb.NormalGamma(3), bb.KLUCB(), bb.TopK(1))
    with pytest.raises(ValueError, match=r"in \[0, 1\], but got 7"):
        policy.tell([0], [7])


@pytest.mark.parametrize("posterior", [bb.BetaBernoulli, bb.NormalGamma])
def test_ties_are_broken_evenly(posterior):
    policy = bb.Policy(posterior(5), bb.Greedy(), bb.TopK(1), seed=0)
    assert all(150 < n < 250 for n in np.bincount(np.ravel(asks(policy, 1000)), minlength=5))
    router = bb.Policy(posterior(5), bb.UCB1(), bb.ShortestPath(DIAMOND, "s", "t"), seed=0)
    routes = Counter(map(tuple, asks(router, 400)))
    assert 150 < routes[0, 1] < 250 and routes[0, 1] + routes[2, 3] == 400


def test_a_minimising_oracle_learns_from_raw_costs():
    policy = bb.Policy(bb.NormalGamma(5), bb.Thompson(), bb.ShortestPath(DIAMOND, "s", "t"), seed=0)
    chance, costs = np.random.default_rng(0), np.array([600, 700, 650, 500, 1])
    for _ in range(100):
        route = policy.ask()
        policy.tell(route, chance.normal(costs[route], 30))
    assert asks(policy) == [[2, 3]] * 5
    assert policy.ask([True, True, False, True, True]).tolist() == [0, 1]


def test_weights_multiply_the_scores():
    posterior = bb.BetaBernoulli(3, alpha=[9, 5, 1], beta=[1, 5, 9])
    assert bb.Policy(posterior, bb.Greedy(), bb.TopK(3), weights=[1, 3, 4]).ask().tolist() == [
        1,
        0,
        2,
    ]


def test_a_plain_function_is_an_acquisition(device):
    def rotate(posterior, *, t, maximize, generator):
        return torch.eye(3)[t % 3] + 1e-3 * posterior.sample(1, generator)[0].cpu()

    policy = bb.Policy(bb.BetaBernoulli(3), rotate, bb.TopK(1)).to(device)
    assert policy.ask().tolist() == [1]
    policy.tell([0], [1])
    assert policy.ask().tolist() == [2]
    for scores, cause in (([0, math.nan, 1], "NaN"), ([0, 1], "shape")):
        with pytest.raises(ValueError, match=cause):
            bb.Policy(bb.BetaBernoulli(3), lambda _, s=scores, **kw: s, bb.TopK(1)).ask()


def test_threads_lose_no_update():
    policy = bb.Policy(bb.BetaBernoulli(9), bb.Thompson(), bb.TopK(2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: policy.tell(policy.ask(), [1, 0]), range(4000)))
    assert (policy.t, policy.posterior.counts.sum()) == (4001, 8000)
