"""How often `evaluate`'s intervals hold the truth, on simulated logs whose own means mislead.

Each world draws a log from a generator, and gives it with a policy and that policy's true value.
"""

from functools import cache, partial

import numpy as np
import pandas as pd

import bayesband as bb
from reproductions.report import table

REPETITIONS = 400


def fixed(order, k=1, oracle=None, **settings):
    """A policy that always prefers the arms in this order."""
    means = -np.argsort(order).astype(float)
    posterior = bb.BetaBernoulli(len(order), 1e9 * np.exp(means), 1e9)
    return bb.Policy(posterior, bb.Greedy(), oracle or bb.TopK(k), **settings)


@cache
def undecided(size, k=1):
    """A random policy, and its probabilities of each arm at each position, [K, L]."""
    posterior = bb.BetaBernoulli(size, np.linspace(2, 5, size), 4)
    policy = bb.Policy(posterior, bb.Thompson(), bb.TopK(k), seed=1)
    actions = policy.ask(users=1_000_000).numpy()
    return policy, np.stack([np.bincount(it, minlength=size) for it in actions.T]) / len(actions)


def pick(rng, probabilities):
    """One arm for each row, and its propensity."""
    items = (rng.random((len(probabilities), 1)) > probabilities.cumsum(1)[:, :-1]).sum(1)
    return items, probabilities[np.arange(len(items)), items]


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


RATES = np.array([[0.6, 0.5, 0.7, 0.4, 0.6], [0.1, 0.3, 0.05, 0.2, 0.04]])
LOGGING = np.array([[0.05, 0.05, 0.3, 0.1, 0.5], [0.3, 0.4, 0.05, 0.2, 0.05]])


def segments(rng, rows=2000, scale=1.0, logging=LOGGING, is_told=True, is_random=False):
    """Keen users are mostly shown the last arm, which so looks better than it is."""
    segment = rng.integers(2, size=rows)
    items, propensities = pick(rng, logging[segment])
    clicks = rng.random(rows) < scale * RATES[segment, items]
    log = pd.DataFrame({"item": items, "click": clicks, "propensity": propensities})
    if is_told:
        log["context"] = np.array(["keen", "idle"])[segment]
    policy, chances = undecided(5) if is_random else (fixed([4, 0, 1, 2, 3]), np.eye(5)[4:])
    return policy, log, scale * RATES.mean(0) @ chances[0]


def with_idle_users_shown_the_last_arm(probability):
    logging = LOGGING.copy()
    logging[1] = np.append(np.full(4, (1 - probability) / 4), probability)
    return logging


def blind_spot(rng, share):
    """A `share` of the users, who never click, are never shown the policy's arm."""
    is_hidden = rng.random(2000) < share
    items, propensities = pick(rng, np.where(is_hidden[:, None], [0.5, 0.5, 0], [0.4, 0.4, 0.2]))
    clicks = ~is_hidden & (rng.random(2000) < np.array([0.3, 0.4, 0.6])[items])
    log = pd.DataFrame({"item": items, "click": clicks, "propensity": propensities})
    return fixed([2, 0, 1]), log, 0.6 * (1 - share)


def revenue(rng):
    """Most users pay nothing, and the others a log-normal amount. The policy has margins."""
    _, log, rate = segments(rng, 5000, 0.1)
    margins = np.array([1.0, 1.2, 2.0, 1.0, 1.5])
    log["click"] = log["click"] * rng.lognormal(3, 1, len(log))
    return fixed([4, 0, 1, 2, 3], weights=margins), log, 1.5 * rate * np.exp(3.5)


@cache
def _linear_world():
    rng = np.random.default_rng(0)
    features, theta = rng.normal(size=(6, 4)), np.array([1.0, -1.0, 0.5, 2.0])
    policy = bb.Policy(bb.BayesianLinear(features, 1, 1), bb.Thompson(), bb.TopK(1), seed=1)
    for arm, context in zip(rng.integers(6, size=4), rng.normal(size=(4, 4)), strict=True):
        policy.tell([arm], [features[arm] * context @ theta], context=context)

    def means(contexts):
        return 100 + contexts @ (features * theta).T + np.abs(contexts[:, :1])

    contexts = rng.normal(size=(1_000_000, 4))
    actions = policy.ask(context=contexts).numpy()
    return policy, means, np.take_along_axis(means(contexts), actions, 1).mean()


def contextual(rng, rows=2000):
    """Real rewards that are not linear, and a random policy that looks at the context."""
    policy, means, truth = _linear_world()
    contexts = rng.normal(size=(rows, 4))
    table = means(contexts)
    items, propensities = pick(rng, 0.02 + 0.88 * softmax(100 - table))
    rewards = table[np.arange(rows), items] + rng.normal(size=rows)
    log = {"item": items, "reward": rewards, "propensity": propensities, "context": list(contexts)}
    return policy, pd.DataFrame(log), truth


def slates(rng, rounds=2000):
    """Three of six items. Attention falls with position, and a user likes all items or few."""
    rates, attention = np.linspace(0.9, 0.2, 6), np.array([1.0, 0.5, 0.2])
    is_greedy, mood = rng.random(rounds) < 0.6, rng.choice([0.1, 1.0], (rounds, 1))
    items = np.where(is_greedy[:, None], [0, 1, 2], rng.random((rounds, 6)).argsort(1)[:, :3])
    log = {
        "round": np.arange(rounds).repeat(3),
        "position": np.tile([1, 2, 3], rounds),
        "item": items.ravel(),
        "click": (rng.random((rounds, 3)) < mood * attention * rates[items]).ravel(),
        "propensity": (0.4 / 6 + 0.6 * (items == [0, 1, 2])).ravel(),
    }
    return fixed([3, 1, 0, 2, 4, 5], 3), pd.DataFrame(log), 0.55 * attention @ rates[[3, 1, 0]]


def learning(rng, k=1, rounds=400, is_random=True, half_life=None):
    """Thompson sampling logs through `decide` as it learns, with rough propensities."""
    rates, attention = np.linspace(0.6, 0.3, 5), np.array([1.0, 0.5])[:k]
    parts = bb.BetaBernoulli(5), bb.Thompson(), bb.TopK(k)
    live = bb.Policy(*parts, half_life=half_life, seed=int(rng.integers(2**31)))
    log = []
    for _ in range(rounds):
        decision = live.decide(draws=100)
        clicks = rng.random(k) < attention * rates[decision.action.numpy()]
        live.tell(decision.action, clicks)
        log.append((decision, clicks))
    policy, chances = undecided(5, k) if is_random else (fixed([2, 1, 0, 3, 4]), np.eye(5)[2:3])
    return policy, log, attention @ chances @ rates


def learning_by_context(rng, rounds=400):
    """A contextual policy logs through `decide` as it learns whom each arm suits."""
    parts = bb.ContextualLinear(3, 1), bb.Thompson(), bb.TopK(1)
    live, log = bb.Policy(*parts, seed=int(rng.integers(2**31))), []
    for context in rng.uniform(-1, 1, (rounds, 1)):
        decision = live.decide(context=context, draws=127)
        reward = 5 + (decision.action.numpy() - 1) * context / 2 + rng.normal()
        live.tell(decision.action, reward, context=context)
        log.append((decision, reward, context))
    return fixed([2, 1, 0]), log, 5.0


def stock(rng, rounds=2000):
    """The best arm is in stock only on slow days."""
    is_slow = rng.random(rounds) < 0.5
    available = np.column_stack([np.ones((rounds, 4), bool), is_slow])
    odds = available * np.arange(1, 6)
    items, propensities = pick(rng, odds / odds.sum(1, keepdims=True))
    rates = np.array([0.5, 0.2, 0.2, 0.2, 0.9])
    clicks = rng.random(rounds) < np.where(is_slow, 0.4, 1) * rates[items]
    log = {"item": items, "click": clicks, "propensity": propensities, "available": list(available)}
    return fixed([4, 0, 1, 2, 3]), pd.DataFrame(log), (0.4 * 0.9 + 0.5) / 2


WORLDS = {
    "Logging by segment": segments,
    "The same, with the segment not logged": partial(segments, is_told=False),
    "The same, for a random policy": partial(segments, is_random=True),
    "The same, from 100 rounds": partial(segments, rows=100),
    "Rare clicks: about 12 in the log": partial(segments, rows=3000, scale=0.01),
    "Heavy weights, up to 500": partial(segments, logging=with_idle_users_shown_the_last_arm(2e-3)),
    "Revenue, mostly zero, with margins": revenue,
    "Real rewards, contextual policy": contextual,
    "Slates with position bias": slates,
    "Changing stock": stock,
    "Learning logger, random policy": learning,
    "Learning logger, fixed policy": partial(learning, is_random=False),
    "Learning logger that forgets": partial(learning, is_random=False, half_life=30),
    "The same, with slates": partial(learning, k=2, half_life=30),
    "Learning logger with contexts": learning_by_context,
    "30% of users never shown the arm": partial(blind_spot, share=0.3),
    "10% never shown it": partial(blind_spot, share=0.1),
    "5% never shown it": partial(blind_spot, share=0.05),
}


def row(name, repetitions=REPETITIONS, seed=0):
    rng, results = np.random.default_rng(seed), []
    for repetition in range(repetitions):
        policy, log, truth = WORLDS[name](rng)
        results.append(bb.evaluate(policy, log, draws=10_000, seed=repetition))
    cells = [name, f"{truth:.4g}", f"{np.mean([it.logged.value for it in results]):.4g}"]
    for estimator in ("importance_weighted", "doubly_robust"):
        values, lows, highs = np.array([getattr(it, estimator) for it in results]).T
        covered = ((lows <= truth) & (truth <= highs)).mean()
        cells += [f"{np.nanmean(values):.4g}", f"{covered:.1%}"]
    error, reach = np.nanmean((values - truth) ** 2) ** 0.5, np.median(highs - lows) / 2
    return [*cells, f"{error:.2g}", f"{reach:.2g}"]


def coverage():
    header = ["Log", "Truth", "Log's mean", "Weighted", "Covers", "Doubly robust", "Covers"]
    header += ["Its error", "Half width"]
    table(f"95% intervals of evaluate, over {REPETITIONS} logs", header, map(row, WORLDS))
