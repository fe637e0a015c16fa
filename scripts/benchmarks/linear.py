"""Linear policies, against libraries that share one model across arms."""

import numpy as np

import bayesband as bb
from benchmarks.bandits import clicks_from, live_round, settled
from benchmarks.harness import Row


def _peer_round(score, learn, features, respond, k):
    def step():
        scores = score(features)
        top = np.argpartition(-scores, k)[:k]
        ranking = top[np.argsort(-scores[top])]
        clicks = respond(ranking)
        seen = clicks.argmax() + 1 if clicks.any() else k
        learn(features[ranking[:seen]], clicks[:seen].astype(float))

    return settled(step)


def rows():
    from bayesianbandits import NormalRegressor
    from contextualbandits.linreg import LinearRegression

    chance = np.random.default_rng(0)
    features = chance.dirichlet(np.full(20, 0.3), 3000)
    respond = clicks_from(features @ chance.uniform(0, 0.3, 20))

    ridge = LinearRegression(fit_intercept=False, use_float=False).fit(features[:1], np.zeros(1))
    peer = _peer_round(ridge.predict_ucb, ridge.partial_fit, features, respond, 4)
    ours = settled(live_round(bb.algorithms.cascade_lin_ucb(features, 4, c=1.0), respond))
    yield Row("ask + tell LinUCB, L=3,000, d=20, K=4", ours, peer, "contextualbandits", 2)

    normal = NormalRegressor(alpha=1.0, beta=1.0, random_state=0).fit(features[:1], np.zeros(1))
    peer = _peer_round(lambda x: normal.sample(x)[0], normal.partial_fit, features, respond, 4)
    ours = settled(live_round(bb.algorithms.cascade_lin_ts(features, 4), respond))
    yield Row("ask + tell LinTS, L=3,000, d=20, K=4", ours, peer, "bayesianbandits", 5)
