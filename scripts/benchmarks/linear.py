"""Linear policies, against libraries that share one model across arms."""

from functools import partial

import numpy as np

import bayesband as bb
from benchmarks.bandits import clicks_from, live_round, settled
from benchmarks.harness import Row, Work

_ROUNDS = 500


def _peer_round(score, learn, features, respond, k):
    def step():
        scores = score(features)
        top = np.argpartition(-scores, k)[:k]
        ranking = top[np.argsort(-scores[top])]
        clicks = respond(ranking)
        seen = clicks.argmax() + 1 if clicks.any() else k
        learn(features[ranking[:seen]], clicks[:seen].astype(float))

    return settled(step)


def _default_on_totals(means, k):
    """From the first round, so that building it and all its refits count."""
    problem = bb.problems.Gaussian(means, bb.TopK(k), 1.0, feedback=bb.Total())
    policy, rng = bb.default_policy(problem, seed=0), np.random.default_rng(0)
    for _ in range(_ROUNDS):
        arms = policy.ask()
        policy.tell(arms, means[arms].sum() + rng.normal())


def _kalman(means, k, rounds):
    rng, mean, covariance = np.random.default_rng(0), np.zeros_like(means), np.eye(len(means))
    for _ in range(rounds):
        draw = mean + np.linalg.cholesky(covariance) @ rng.normal(size=len(means))
        arms = np.argpartition(-draw, k)[:k]
        column = covariance[arms].sum(0)
        gain = column / (column[arms].sum() + 1)
        mean += gain * (means[arms].sum() + rng.normal() - mean[arms].sum())
        covariance -= np.outer(gain, column)


def _square_root_kalman(means, k, rounds):
    rng, mean, factor = np.random.default_rng(0), np.zeros_like(means), np.eye(len(means))
    for _ in range(rounds):
        arms = np.argpartition(-(mean + factor @ rng.normal(size=len(means))), k)[:k]
        seen = factor[arms].sum(0)
        variance = seen @ seen + 1
        gain = factor @ seen / variance
        mean += gain * (means[arms].sum() + rng.normal() - mean[arms].sum())
        factor -= np.outer(gain / (1 + variance**-0.5), seen)


_DENSE_FILTERS = {
    "NumPy Kalman": (20, _kalman),
    "NumPy square-root Kalman": (100, _square_root_kalman),
}


def rows():
    from bayesianbandits import NormalRegressor
    from contextualbandits.linreg import LinearRegression

    chance = np.random.default_rng(0)
    features = chance.dirichlet(np.full(20, 0.3), 3000)
    respond = clicks_from(features @ chance.uniform(0, 0.3, 20))

    ridge = LinearRegression(fit_intercept=False, use_float=False).fit(features[:1], np.zeros(1))
    peer = _peer_round(ridge.predict_ucb, ridge.partial_fit, features, respond, 4)
    ours = settled(live_round(bb.algorithms.cascade_lin_ucb(features, 4, c=1.0), respond))
    yield Row("ask + tell LinUCB, L=3,000, d=20, K=4", ours, peer, "contextualbandits", 4)

    normal = NormalRegressor(alpha=1.0, beta=1.0, random_state=0).fit(features[:1], np.zeros(1))
    peer = _peer_round(lambda x: normal.sample(x)[0], normal.partial_fit, features, respond, 4)
    ours = settled(live_round(bb.algorithms.cascade_lin_ts(features, 4), respond))
    yield Row("ask + tell LinTS, L=3,000, d=20, K=4", ours, peer, "bayesianbandits", 15)

    means = chance.normal(size=1000)
    ours = Work(partial(_default_on_totals, means, 10), _ROUNDS, calls_per_turn=1)
    for name, (rounds, play) in _DENSE_FILTERS.items():
        peer = Work(partial(play, means, 10, rounds), rounds, calls_per_turn=1)
        yield Row("the default under Total(), L=1,000, K=10", ours, peer, name, 2, turns=2)
