"""Linear and Gaussian process policies, against libraries that share one model across arms."""

import numpy as np

import bayesband as bb
from benchmarks.bandits import clicks_from, live_round, settled
from benchmarks.harness import Row, Work


def _peer_round(score, learn, features, respond, k):
    def step():
        scores = score(features)
        top = np.argpartition(-scores, k)[:k]
        ranking = top[np.argsort(-scores[top])]
        clicks = respond(ranking)
        seen = clicks.argmax() + 1 if clicks.any() else k
        learn(features[ranking[:seen]], clicks[:seen].astype(float))

    return settled(step)


def linear_rows():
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


def gp_rows():
    from gpytorch.kernels import MaternKernel
    from sklearn.gaussian_process import GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern

    pool = np.random.default_rng(0).random((10_000, 6))
    truth = np.sin(5 * pool).sum(1) / 2
    kernel = MaternKernel(nu=2.5).double()
    kernel.lengthscale = 0.5
    state = {}

    def start_from_480_points():
        policy = bb.algorithms.gp_ucb(pool, kernel, 0.1, seed=0)
        policy.tell(np.arange(480)[:, None], truth[:480, None])
        state["step"] = live_round(policy, truth.__getitem__)

    def refit_and_choose():
        model = GaussianProcessRegressor(Matern(0.5, nu=2.5), alpha=0.01, optimizer=None)
        mean, std = model.fit(pool[:500], truth[:500]).predict(pool, return_std=True)
        return (mean + 6 * std).argmax()

    start_from_480_points()
    ours = Work(lambda: state["step"](), reset=start_from_480_points, calls_per_turn=40)
    label = "GP-UCB step, pool of 10,000 in 6-d, n=480 to 520"
    yield Row(label, ours, Work(refit_and_choose), "scikit-learn", 50)
