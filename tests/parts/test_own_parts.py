"""What a user overrides is used or refused, and a simulation leaves their objects as they were."""

import copy
import threading

import numpy as np
import pytest
import torch
from helpers import final_regret, seeded

import bayesband as bb
from bayesband.backend.routine import routine
from bayesband.experiments.parallel import dispatch

PROBLEM = bb.problems.Bernoulli([0.4] * 7 + [0.55] * 3, bb.TopK(3))


def policy(posterior=None, rule=None, oracle=None, kind=bb.Policy):
    return kind(posterior or bb.BetaBernoulli(10), rule or bb.Thompson(), oracle or bb.TopK(3))


def overriding(base, method):
    return type("Mine", (base,), {method: lambda *_, **__: None})


@pytest.mark.parametrize(
    ("build", "method"),
    [
        *(
            (lambda m: policy(overriding(bb.BetaBernoulli, m)(10)), m)
            for m in ("update", "sample", "mean", "variance", "quantile", "forget")
        ),
        *((lambda m: policy(oracle=overriding(bb.TopK, m)(3)), m) for m in ("__call__", "value")),
    ],
)
def test_an_override_that_would_be_passed_over_is_refused(build, method):
    with pytest.raises(ValueError, match=f"Mine overrides {method}"):
        final_regret(PROBLEM, build(method), rounds=1)


def test_a_method_replaced_on_the_object_is_refused_too():
    learner = policy()
    learner.ask = lambda: [7, 8, 9]
    for call in (lambda: final_regret(PROBLEM, learner, rounds=1), lambda: bb.replay(learner, "")):
        with pytest.raises(ValueError, match="overrides ask"):
            call()


def test_an_acquisitions_own_call_is_used():
    class Knowing(bb.UCB1):
        def __call__(self, posterior, **settings):
            return 0 * super().__call__(posterior, **settings) + PROBLEM.means

    learner = policy(bb.NormalGamma(10), Knowing())
    assert not final_regret(PROBLEM, learner, rounds=20, runs=2).any()
    assert sorted(learner.ask().tolist()) == [7, 8, 9]
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        learner.tell([0], [5])


class Counting:
    """It acts otherwise once it has been called often, and holds what cannot be copied."""

    def __init__(self):
        self.calls, self.lock = [], threading.Lock()

    def is_early(self):
        self.calls.append(1)
        return len(self.calls) < 15

    def score(self, posterior, **_):
        return torch.arange(10.0).expand_as(posterior.mean) * (-1 if self.is_early() else 1)

    def beta(self, t, posterior):
        return 99.0 * self.is_early()

    def solve(self, scores):
        return [0, 1, 2] if self.is_early() else [7, 8, 9]

    def __call__(self, *given, **_):
        return self.score(*given) if len(given) == 1 else np.full(10, 1.0 * self.is_early())


class Own(bb.Thompson):
    def __init__(self, counting):
        super().__init__()
        self.counting = counting

    def __call__(self, posterior, **settings):
        return self.counting(posterior)


class Holding:
    def __init__(self, counting, name):
        self.counting, self.name = counting, name

    def __call__(self, *given):
        return getattr(self.counting, self.name)(*given)


STUDIES = {
    "acquisition": lambda it: (PROBLEM, policy(rule=it)),
    "method": lambda it: (PROBLEM, policy(rule=it.score)),
    "subclass": lambda it: (PROBLEM, policy(rule=Own(it))),
    "schedule": lambda it: (PROBLEM, policy(rule=bb.UCB(Holding(it, "beta")))),
    "solver": lambda it: (PROBLEM, policy(oracle=bb.Oracle.from_function(it.solve))),
    "adversary": lambda it: (bb.problems.Adversarial(it, bb.TopK(3), num_arms=10), policy()),
}


@pytest.mark.parametrize("name", STUDIES)
def test_each_call_and_share_has_its_own_copy_of_a_stateful_object(name):
    study = STUDIES[name](counting := Counting())
    whole = final_regret(*study, rounds=30, runs=2, share_size=1)
    assert torch.equal(whole[1:], final_regret(*study, rounds=30, runs=1, first_run=1))
    assert not counting.calls


@routine
def count_rounds(run, rounds):
    rounds[run, 0] += 1.0


@routine
def turn_round(run, arm, rounds, out):
    out[run, arm] = arm if rounds[run, 0] >= 5.0 else -arm


class Undeclared(bb.BetaBernoulli):
    def __init__(self):
        super().__init__(10)
        self.rounds, self.notes = torch.zeros(1, 1, dtype=torch.float64), []

    def plan_update(self, program, seen):
        super().plan_update(program, seen)
        program.launch(count_rounds, self.rounds)
        program.host(lambda: self.notes.append(1), run_by_run=True)

    def plan_mean(self, program):
        return program.map(turn_round, 10, self.rounds)


class Declared(Undeclared):
    _per_run = ("rounds",)


@pytest.mark.parametrize("kind", [Undeclared, Declared])
def test_a_subclasses_own_state_is_not_shared(kind):
    learner = policy(kind(), bb.Greedy())
    assert final_regret(PROBLEM, learner, rounds=20, runs=3).tolist() == pytest.approx([2.25] * 3)
    posterior = learner.posterior
    assert not (posterior.rounds.any() or posterior.notes or posterior.counts.any())


@pytest.mark.parametrize("build", [lambda: policy(Undeclared()), lambda: policy(rule=Counting())])
def test_a_checkpoint_takes_no_snapshot_that_would_miss_such_state(build, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "SECONDS_TO_FIRST_SNAPSHOT", 0.0)
    segments, write = [], dispatch.Checkpoint.write
    monkeypatch.setattr(
        dispatch.Checkpoint, "write", lambda *it: (segments.append(it[-1]), write(*it))
    )
    final_regret(PROBLEM, build(), rounds=50, runs=1, checkpoint=tmp_path)
    assert [segment.played for segment in segments] == [50]


def guarded(posterior, **settings):
    return bb.GuardedThompson()(posterior, **settings)


@pytest.mark.parametrize("rule", [bb.GuardedThompson(), guarded])
def test_guarded_thompson_keeps_its_correlation_when_called(rule, tmp_path):
    def lifts(posterior):
        draws = [guarded(posterior, t=10**12, generator=seeded(seed)) for seed in range(60)]
        return ((torch.stack(draws) - posterior.mean) / posterior.variance.sqrt()).mean(1)

    learner, unaware = policy(bb.BetaBernoulli(40), rule), bb.BetaBernoulli(40)
    arms, together = np.tile(np.arange(40), (50, 1)), np.repeat(np.arange(50)[:, None] % 2, 40, 1)
    learner.tell(arms, together), unaware.update(arms, together)
    learner.save(tmp_path / "p.bb")
    loaded = bb.load(tmp_path / "p.bb", **({"acquisition": rule} if rule is guarded else {}))
    # The shared term has the deviation 0.8 at a correlation of 1, and the draws' mean 0.36 / √40.
    assert 0.55 < lifts(learner.posterior).std() < 1.1 and lifts(unaware).std() < 0.2
    for twin in (loaded.posterior, copy.deepcopy(learner.posterior)):
        assert torch.equal(lifts(twin), lifts(learner.posterior))
