"""Random sequences of public calls, against a list of weighted observations and dense algebra."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, matern

import bayesband as bb

COLUMNS = ["price", "size"]
KINDS = ["beta", "normal", "linear", "process"]


class Reference:
    def __init__(self, kind, half_life, rng):
        self.kind, self.keep = kind, 0.5 ** (1 / half_life) if half_life else 1.0
        self.labels, self.rows, self.prices = [], np.zeros((0, 2)), np.zeros(0)
        self.arms, self.values, self.weights, self.t = np.zeros(0, int), np.zeros(0), np.zeros(0), 1
        self.add(4, rng)

    def add(self, count, rng):
        self.labels += range(100 + 10 * len(self.labels), 100 + 10 * (len(self.labels) + count), 10)
        self.rows = np.vstack([self.rows, rng.normal(size=(count, 2))])
        self.prices = np.append(self.prices, rng.uniform(1, 2, count))

    def tables(self, arms, rng):
        """Features and prices, with their rows and columns in any order."""
        index = [self.labels[arm] for arm in arms]
        features = pd.DataFrame(self.rows[arms], index, COLUMNS)
        prices = pd.Series(self.prices[arms], index)
        return features.sample(frac=1, random_state=rng), prices.sample(frac=1, random_state=rng)

    def tell(self, arms, values):
        self.weights = np.append(self.weights * self.keep, np.ones(len(arms)))
        self.arms, self.values = np.append(self.arms, arms), np.append(self.values, values)
        self.t += 1

    def belief(self):
        size = len(self.labels)
        counts, sums = (np.bincount(self.arms, self.weights * v, size) for v in (1, self.values))
        if self.kind == "beta":
            return (2 + sums) / (5 + counts), counts
        prior = {
            "normal": lambda: np.eye(size),
            "linear": lambda: self.rows @ self.rows.T,
            "process": lambda: matern(1.0)(torch.tensor(self.rows)).to_dense().detach().numpy(),
        }[self.kind]()
        return prior @ np.linalg.solve(counts[:, None] * prior + 0.25 * np.eye(size), sums), counts


def build(reference, half_life, rng):
    features, prices = reference.tables(range(4), rng)
    posterior = {
        "beta": lambda: bb.BetaBernoulli(4, 2, 3),
        "normal": lambda: bb.NormalGamma(4, 0.0, prior_std=1, noise_std=0.5),
        "linear": lambda: bb.BayesianLinear(features, 1.0, 0.5),
        "process": lambda: bb.GaussianProcess(features, matern(1.0), 0.5),
    }[reference.kind]()
    settings = {"labels": reference.labels, "weights": prices, "half_life": half_life}
    return bb.Policy(posterior, bb.Greedy(), bb.TopK(2), seed=0, **settings)


def ask(policy, reference, rng, _):
    allowed = rng.permutation(len(reference.labels))[:3]
    scores = reference.belief()[0] * reference.prices
    chosen = [
        reference.labels.index(it) for it in policy.ask({reference.labels[i] for i in allowed})
    ]
    assert set(chosen) <= set(allowed)
    assert_close(scores[chosen], np.sort(scores[allowed])[:0:-1], 1e-5)


def tell(policy, reference, rng, _):
    count, size = rng.choice([1, 1, 3, 12]), len(reference.labels)
    log = [(rng.permutation(size)[: rng.integers(4)], rng.random(3)) for _ in range(count)]
    actions = [[reference.labels[arm] for arm in arms] for arms, _ in log]
    outcomes = [values[: len(arms)] for arms, values in log]
    if count > 1:
        policy.tell(actions, outcomes)
    else:
        policy.tell(actions[0], pd.Series(outcomes[0], actions[0]).sort_values())
    for (arms, _), values in zip(log, outcomes, strict=True):
        reference.tell(arms, values)


def make_a_mistake(policy, reference, rng, _):
    a, b = reference.labels[:2]
    mistakes = [
        lambda: policy.tell([[a], [b]], [[0.5], [np.nan]]),
        lambda: policy.tell([a, 7], [1, 0]),
        lambda: policy.tell([a, b], pd.Series({a: 1, 7: 0})),
        lambda: policy.tell([a, b], [1]),
        lambda: policy.tell([a], [1], context=[np.inf, 1]),
        lambda: policy.ask([]),
        lambda: policy.add_arms(labels=[a], weights=[1]),
        lambda: policy.add_arms(labels=[7], features=[[1, 2, 3]], weights=[1]),
        lambda: policy.posterior.forget(2),
    ]
    position = policy._stream.counters.clone()
    with pytest.raises((ValueError, KeyError)):
        rng.choice(mistakes)()
    assert torch.equal(policy._stream.counters, position)


def add_arms(policy, reference, rng, _):
    first = len(reference.labels)
    reference.add(rng.integers(1, 3), rng)
    features, prices = reference.tables(range(first, len(reference.labels)), rng)
    features = features[COLUMNS[::-1]] if reference.kind in ("linear", "process") else None
    policy.add_arms(labels=reference.labels[first:], features=features, weights=prices)


def forget(policy, reference, rng, _):
    policy.posterior.forget(keep := rng.uniform(0.3, 1))
    reference.weights = reference.weights * keep


def travel(policy, reference, rng, path):
    """One of the two goes on, and the other is taught nonsense."""
    ways = [
        copy.copy,
        copy.deepcopy,
        lambda it: pickle.loads(pickle.dumps(it)),
        lambda it: pickle.loads(ForkingPickler.dumps(it)),
        lambda it: it.save(path) or bb.load(path),
    ]
    with torch.inference_mode(bool(rng.integers(2))):
        pair = [policy, rng.choice(ways)(policy)]
    assert torch.equal(*(each._stream.counters for each in pair))
    pair.pop(rng.integers(2)).tell(reference.labels[:2], [1, 1])
    return pair[0]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_any_sequence_of_calls_equals_the_reference(kind, seed, tmp_path):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    # A Gaussian process puts off forgetting of under 5%, so here each round forgets more.
    half_life = 8 if seed % 2 else None
    policy = build(reference := Reference(kind, half_life, rng), half_life, rng)
    calls = [ask, ask, tell, tell, tell, make_a_mistake, add_arms, forget, travel, travel]
    for call in rng.choice(calls, 80):
        policy = call(policy, reference, rng, tmp_path / "saved.bb") or policy
        mean, counts = reference.belief()
        assert (policy.t, list(policy.labels)) == (reference.t, reference.labels), call.__name__
        assert_close(policy.posterior.mean, mean, 1e-5)
        assert_close(policy.posterior.counts, counts)
        assert_close(policy.weights, reference.prices)
