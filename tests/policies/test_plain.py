"""Any object with `ask` and `tell` is a policy to `simulate`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import final_regret
from own_parts import Greedy

import bayesband as bb
from bayesband.policies.learner import Learner

PRIOR = np.array([1.137, 2.291, 0.713, 1.871, 1.419])
MEANS, TOP = np.array([0.1, 0.3, 0.9, 0.2, 0.6]), bb.TopK(2)
COINS = bb.problems.Bernoulli(MEANS, TOP)


class BatchedGreedy(Greedy):
    batched = True

    def reset(self, rng, runs):
        self.hits, self.trials = np.tile(self.hits, (runs, 1)), np.tile(self.trials, (runs, 1))

    def ask(self):
        return np.argsort(-self.hits / self.trials)[:, : self.k]

    def tell(self, action, outcome):
        super().tell((np.arange(len(action))[:, None], action), outcome)


@pytest.mark.parametrize("kind", [Greedy, BatchedGreedy])
def test_it_meets_the_same_world_as_a_built_in_twin(kind, device):
    learner, twin = kind(PRIOR, 2), bb.Policy(bb.BetaBernoulli(5, PRIOR), bb.Greedy(), TOP)
    regrets = [final_regret(COINS, it, rounds=40, runs=6, device=device) for it in (learner, twin)]
    assert torch.equal(*regrets) and len(regrets[0].unique()) > 1
    assert np.array_equal(learner.hits, PRIOR)
    bb.testing.check_policy(learner, COINS)


class Random:
    def reset(self, rng):
        self.rng = rng

    def ask(self):
        return set(self.rng.choice(5, self.rng.integers(3), replace=False).tolist())

    def tell(self, action, outcome):
        assert action.shape == outcome.shape and (action >= 0).all()


def test_each_run_has_its_own_generator_however_runs_are_split(tmp_path):
    whole = final_regret(COINS, Random(), rounds=30, runs=6)
    assert len(whole.unique()) > 3
    assert torch.equal(whole[4:], final_regret(COINS, Random(), rounds=30, runs=2, first_run=4))
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            split = final_regret(
                COINS, Random(), rounds=30, runs=6, executor=pool, checkpoint=tmp_path
            )
            assert torch.equal(whole, split)


def told_by(problem, action, **members):
    """The arguments of the first `tell` of a learner that always takes `action`."""
    calls = []
    members = {"ask": lambda _: action, "tell": lambda _, *told: calls.append(told), **members}
    final_regret(problem, type("Fixed", (), members)(), rounds=1, runs=1)
    return [np.asarray(part).tolist() for part in calls[0]]


SURE = np.array([1.0, 0.0, 1.0])
CHAIN = bb.Graph([("a", "b"), ("b", "c"), ("c", "d")])


@pytest.mark.parametrize(
    ("problem", "action", "told"),
    [
        (bb.problems.Bernoulli(SURE, bb.TopK(1)), 2, [2, 1.0]),
        (bb.problems.Bernoulli(SURE, TOP), torch.tensor([1, 2]), [[1, 2], [0, 1]]),
        (bb.problems.Bernoulli(SURE, TOP), (2, -1), [[2], [1]]),
        (bb.problems.Bernoulli(SURE, TOP, feedback=bb.Total()), [0, 2], [[0, 2], 2]),
        (bb.problems.Bernoulli(SURE, TOP, feedback=bb.FullInformation()), [1], [[1], [1, 0, 1]]),
        (bb.problems.Ranking(SURE, 3), [1, 2, 0], [[1, 2, 0], [0, 1, 0]]),
        (bb.problems.linear([3, 4], noise_std=0), [0.6, 0.8], [[0.6, 0.8], 5]),
        (bb.problems.Influence(CHAIN, SURE, 1), ["a"], [[0, 1], [1, 0]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_it_is_told_what_the_problems_feedback_gives(problem, action, told):
    assert told_by(problem, action) == told


def test_it_sees_a_rounds_features_if_it_takes_them():
    class Knowing:
        def ask(self, features):
            return np.argmax(features @ [1, -2])

        def tell(self, action, outcome, features):
            assert outcome == pytest.approx(features[action] @ [1, -2])

    problem = bb.problems.Contextual([1, -2], bb.TopK(1), 6, noise_std=0)
    assert not final_regret(problem, Knowing(), rounds=20, runs=2).any()


def test_a_policy_that_passes_its_keywords_on_sees_the_features():
    class Counting(bb.Policy):
        def ask(self, **keywords):
            return super().ask(**keywords)

    problem = bb.problems.Contextual([1, -2], bb.TopK(1), 6)
    twins = (
        kind(bb.BayesianLinear(problem.features, 1, 1), bb.UCB(1), bb.TopK(1))
        for kind in (Counting, bb.Policy)
    )
    assert torch.allclose(*(final_regret(problem, it, rounds=20, runs=2) for it in twins))


def test_a_policy_that_overrides_ask_is_played_as_written():
    class Warmed(bb.Policy):
        def ask(self):
            return ["e", "c"] if self.t <= 10 else super().ask()

    policy = Warmed(bb.BetaBernoulli(5), bb.Thompson(), TOP, labels=list("abcde"), seed=0)
    regret = bb.simulate(COINS, policy, rounds=20, runs=8, progress=False).regret["policy"]
    assert not regret[:, :10].any() and len(regret[:, -1].unique()) > 3 and policy.t == 1


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ([0, 0], "Fixed.ask must give distinct"),
        ([0, 1, 2], "3 arms"),
        ([7], "out of range"),
        (None, "Fixed.ask"),
        (MEANS > 0.5, "boolean mask"),
        ([[0, 1]], "one action"),
    ],
)
def test_a_wrong_action_is_refused(action, cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        told_by(COINS, action)


def test_an_infeasible_action_and_a_non_policy_are_refused():
    with pytest.raises(ValueError, match="not feasible"):
        told_by(bb.problems.Bernoulli([0.5] * 4, bb.Matching(2, 2)), [0, 1])
    with pytest.raises(ValueError, match=r"needs reset\(rng, runs\)"):
        told_by(COINS, [0], batched=True)
    with pytest.raises(ValueError, match="the class Random, not a policy"):
        final_regret(COINS, Random, rounds=1)


def test_the_check_catches_a_global_generator_and_state_in_the_class():
    class Unseeded(Random):
        def reset(self, rng):
            self.rng = np.random.default_rng()

    class Sharing(Random):
        history = []  # noqa: RUF012

        def tell(self, action, outcome):
            self.history.append(1)

    for kind, promise in ((Unseeded, "seed decides"), (Sharing, "none in its class")):
        with pytest.raises(AssertionError, match=promise):
            bb.testing.check_policy(kind(), COINS)


def test_a_policy_inside_a_learner_gets_each_runs_own_stream():
    class Wrapper:
        def __init__(self):
            self.inner = bb.Policy(bb.BetaBernoulli(5), bb.Thompson(), TOP)
            self.ask, self.tell = self.inner.ask, self.inner.tell

    first, again = (final_regret(COINS, Wrapper(), rounds=1, runs=8) for _ in range(2))
    assert torch.equal(first, again) and len(first.unique()) > 2


def test_a_learner_that_only_plans_its_rounds_needs_no_ask():
    class BestTwo(Learner):
        def plan_ask(self, program, available):
            return program.buffer(2, dtype=torch.int64).copy_(torch.tensor([2, 4]))

        def _plan_learning(self, program, played, outcome):
            pass

    learner = BestTwo(bb.BetaBernoulli(5), TOP, bb.SemiBandit(), COINS.outcome_range, 0)
    assert not final_regret(COINS, learner, rounds=5).any()
