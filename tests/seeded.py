"""Seeded actions and regret, which a change that is meant to keep behaviour must leave as they are.

`python tests/seeded.py` records the runs that `fixtures/seeded.json` lacks. To change a result on
purpose, delete its line first.
"""

import json
from pathlib import Path

import numpy as np
import torch
from helpers import matern
from saved_examples import answer, play
from scenarios import CHANCES, FEATURES, MEANS, SCENARIOS, TANGLE, TOP, uniform
from scipy import stats

import bayesband as bb
from bayesband import problems

RECORD = Path(__file__).parent / "fixtures" / "seeded.json"


class Normal:
    def __init__(self):
        self.mean, self.variance = np.zeros(5), np.ones(5)

    def update(self, arms, values):
        self.variance[arms] /= 1 + self.variance[arms]
        self.mean[arms] += self.variance[arms] * (values - self.mean[arms])

    def sample(self, rng):
        return rng.normal(self.mean, self.variance**0.5)

    def quantile(self, q):
        return stats.norm.ppf(q, self.mean, self.variance**0.5)


def best_of_two(posterior, *, t, maximize, generator):
    return posterior.sample(2, generator).amax(0)


POSTERIORS = {
    "beta": lambda: bb.BetaBernoulli(5, uniform(5), 2.0),
    "learned beta": lambda: bb.BetaBernoulli(5, None, None),
    "guessed beta": lambda: bb.BetaBernoulli(5, None, None, guess=MEANS),
    "normal": lambda: bb.NormalGamma(5),
    "given normal": lambda: bb.NormalGamma(5, MEANS, prior_std=0.3, noise_std=0.5),
    "linear": lambda: bb.BayesianLinear(FEATURES),
    "logistic": lambda: bb.BayesianLogistic(FEATURES),
    "process": lambda: bb.GaussianProcess(FEATURES, matern()),
    "plain": lambda: bb.Posterior.from_model(Normal()),
}
CASCADES = problems.Influence(TANGLE, CHANCES, 2, epsilon=0.6)
RULES = [bb.Thompson(), bb.GuardedThompson(), bb.UCB(2.0), bb.BayesUCB(), best_of_two]
INDICES = [bb.UCB1(), bb.UCB1(0.5, lag=0, max_outcome=2), bb.KLUCB(), bb.UCBV()]


def regret(problem, policies, rounds=40):
    named = {str(number): policy for number, policy in enumerate(policies)}
    settings = {"rounds": rounds, "runs": 2, "records": 2, "progress": False}
    return list(bb.simulate(problem, named, **settings).regret.values())


def every_rule(make):
    policies = (bb.Policy(make(), rule, TOP) for rule in RULES)
    return lambda: regret(problems.Bernoulli(MEANS, TOP), policies)


def every_index(oracle):
    rules = [*INDICES, bb.CascadeThompson()]
    policies = (bb.Policy(bb.BetaBernoulli(5), rule, oracle) for rule in rules)
    return lambda: regret(problems.Bernoulli(MEANS, oracle), policies, 3000)


def live(make, **settings):
    def run():
        policy = bb.Policy(make(), bb.GuardedThompson(), TOP, seed=1, **settings)
        actions = play(policy, 12)
        policy.tell(*answer(policy, policy.ask(users=6)))
        masked = policy.ask(uniform(3, 5) < 0.8), policy.ask(np.arange(5) > 0)
        chances = policy.decide(draws=20).probabilities
        return [actions, *masked, chances, policy.ask(), policy.posterior.mean]

    return run


def in_contexts(make):
    def run():
        policy, actions = bb.Policy(make(), bb.Thompson(), TOP, half_life=9, seed=2), []
        for table in uniform(10, 5, 3):
            actions.append(policy.ask(features=table, context=table[0]))
            policy.tell(*answer(policy, actions[-1]), table, context=table[0])
        crowds = policy.ask(features=uniform(7, 5, 3)), policy.ask(context=uniform(3, 3))
        return [*actions, *crowds, policy.posterior.mean]

    return run


def plain_parts():
    oracle = bb.Oracle.from_function(lambda scores: np.argsort(-scores)[:2])
    problem = problems.Sampled(MEANS, oracle, lambda rng: rng.normal(MEANS))
    return regret(problem, [bb.Policy(POSTERIORS["plain"](), bb.Thompson(), oracle)])


RUNS = {
    **{name: lambda run=run: run(torch.device("cpu")) for name, run in SCENARIOS.items()},
    **{f"rules over {name}": every_rule(make) for name, make in POSTERIORS.items()},
    **{f"live {name}": live(make) for name, make in POSTERIORS.items()},
    **{
        f"forgetting {name}": live(make, half_life=4)
        for name, make in POSTERIORS.items()
        if name != "plain"
    },
    **{f"contexts of {name}": in_contexts(POSTERIORS[name]) for name in ("linear", "logistic")},
    "indices of rewards": every_index(TOP),
    "indices of costs": every_index(bb.TopK(2, maximize=False)),
    "plain parts": plain_parts,
    # The oracle's sample follows its scores' last bits, so these must be the same on any machine.
    "influence": lambda: regret(
        CASCADES, [bb.Policy(bb.BetaBernoulli(12), bb.Greedy(), CASCADES.oracle)]
    ),
}


def outcome_of(name):
    return [np.asarray(part, float).ravel().tolist() for part in RUNS[name]()]


if __name__ == "__main__":
    known = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    lines = (f"{json.dumps(n)}: {json.dumps(known.get(n) or outcome_of(n))}" for n in RUNS)
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
