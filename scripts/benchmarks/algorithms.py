"""Every named algorithm, live and simulated, beside the same rule written plainly in NumPy."""

import math
from functools import partial
from itertools import cycle

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import betaincinv

import bayesband as bb
from bayesband import algorithms, problems
from benchmarks.bandits import klucb_compiled, live_round, settled, simulation
from benchmarks.harness import Row, duration, print_head, print_row, times

_RNG = np.random.default_rng(0)
_TARGETS = {"Shared draw, 10 of 100": 10}
_KL_BOUND = np.vectorize(klucb_compiled)


def _hoeffding(c):
    return lambda mean, count, t: mean + np.sqrt(c * math.log(t) / count)


def _kl(mean, count, t):
    return _KL_BOUND(mean, math.log(t) / count, 1e-4)


def _bernstein(mean, count, t):
    share = math.log(t) / count
    return mean + np.sqrt(4 * mean * (1 - mean) * share) + 6 * share


def _shared_normal(mean, count, t):
    share = math.log(t + 1) / (count + 1)
    return mean + _RNG.normal() * np.maximum(np.sqrt(mean * (1 - mean) * share), share)


def _beta_draw(mean, count, t):
    return _RNG.beta(1 + mean * count, 1 + (1 - mean) * count)


def _shared_quantile(mean, count, t):
    return betaincinv(1 + mean * count, 1 + (1 - mean) * count, _RNG.random())


def _top_10(scores):
    top = np.argpartition(-scores, 10)[:10]
    return top[np.argsort(-scores[top])]


def _matched(scores):
    rows, columns = linear_sum_assignment(scores.reshape(10, 10), maximize=True)
    return 10 * rows + columns


def _plain_counts(rule, solve, respond, size, censor):
    sums, counts, clock = np.zeros(size), np.ones(size), iter(range(2, 10**9))

    def step():
        arms = solve(rule(sums / counts, counts, next(clock)))
        values = respond(arms)
        if censor and values.any():
            arms, values = arms[: values.argmax() + 1], values[: values.argmax() + 1]
        counts[arms] += 1
        sums[arms] += values

    return step


def _plain_linear(choose, respond, size):
    covariance, moment = np.eye(size), np.zeros(size)

    def step():
        x = choose(covariance @ moment, covariance)
        gain = covariance @ x
        covariance[:] -= np.outer(gain, gain / (1 + x @ gain))
        moment[:] += respond(x) * x

    return step


def _plain_exponential_weights(respond, stages):
    """The chain's stages are independent, which a general solver cannot assume."""
    log_weights, rows = np.zeros((stages, 2)), np.arange(stages)

    def step():
        upper = 1 / (1 + np.exp(log_weights[:, 1] - log_weights[:, 0]))
        chances = 0.97 * np.stack([upper, 1 - upper], axis=1) + 0.015
        choice = (_RNG.random(stages) > chances[:, 0]).astype(int)
        gains = np.full((stages, 2), 0.02)
        gains[rows, choice] += 1 - respond(2 * rows + choice)
        log_weights[:] += 1e-3 * gains / chances

    return step


def _both_ways(label, problem, policy, respond, plain):
    """Simulation first: the live rounds change the policy."""
    simulated, peer = Row(
        "", simulation(problem, policy, 2000, 20), settled(plain), turns=3
    ).measure()
    (live,) = Row("", settled(live_round(policy, respond)), turns=3).measure()
    target = _TARGETS.get(label)
    verdict = f"{target}x" + " MISSED" * (peer / simulated < target) if target else ""
    print_row(label, *map(duration, (live, simulated, peer)), times(peer / simulated), verdict)


def _responder(means):
    table = cycle((_RNG.random((997, len(means))) < means) * 1.0)
    return lambda arms: next(table)[arms]


def _independent_arms():
    means = _RNG.uniform(0, 0.3, 100)
    ranking, matching = problems.Ranking(means, 10), problems.Bernoulli(means, bb.Matching(10, 10))
    top, respond = problems.Bernoulli(means, bb.TopK(10)), _responder(means)
    lists = {
        "CascadeUCB1": (algorithms.cascade_ucb1(100, 10), _hoeffding(1.5)),
        "CascadeUCB-V": (algorithms.cascade_ucb_v(100, 10), _bernstein),
        "TS-Cascade": (algorithms.ts_cascade(100, 10), _shared_normal),
        "dcmKL-UCB": (algorithms.dcm_kl_ucb(100, 10), _kl),
        "Default": (bb.default_policy(ranking), _beta_draw),
    }
    for name, (policy, rule) in lists.items():
        plain = _plain_counts(rule, _top_10, respond, 100, censor=True)
        _both_ways(f"{name}, 10 of 100", ranking, policy, respond, plain)
    sets = {
        "OMM, 10 of 100": (algorithms.omm, _hoeffding(2), top),
        "LLR, 10x10 matching": (algorithms.llr, _hoeffding(11), matching),
        "CUCB, 10x10 matching": (algorithms.cucb, _hoeffding(1.5), matching),
        "CombUCB1, 10x10 matching": (algorithms.comb_ucb1, _hoeffding(1.5), matching),
        "Thompson, 10x10 matching": (algorithms.comb_ts, _beta_draw, matching),
        "Shared draw, 10 of 100": (algorithms.shared_ts, _shared_quantile, top),
    }
    for label, (make, rule, problem) in sets.items():
        plain = _plain_counts(rule, _top_10 if problem is top else _matched, respond, 100, False)
        _both_ways(label, problem, make(100, problem.oracle), respond, plain)


def _linear_bandits():
    actions, theta = _RNG.normal(size=(1000, 10)) / 3, _RNG.normal(size=10) / 3

    def optimistic(mean, covariance):
        widths = np.sqrt(np.einsum("ld,ld->l", actions @ covariance, actions))
        return actions[(actions @ mean + 5 * widths).argmax()]

    def drawn(mean, covariance):
        return mean + np.linalg.cholesky(covariance) @ _RNG.normal(size=10)

    def along_a_draw(mean, covariance):
        draw = drawn(mean, covariance)
        return draw / np.linalg.norm(draw)

    def farthest(mean, covariance):
        values, axes = np.linalg.eigh(25 * covariance)
        centre = mean @ axes + 1e-9
        gap = math.sqrt(values[-1]) * abs(centre[-1])
        for _ in range(8):
            pulls = values * (centre / (gap + values[-1] - values)) ** 2
            gap += (pulls.sum() ** 1.5 - pulls.sum()) / (pulls / (gap + values[-1] - values)).sum()
        point = axes @ (centre + centre * values / (gap + values[-1] - values))
        return point / np.linalg.norm(point)

    def reward(x):
        return x @ theta + _RNG.normal()

    lin_ts = partial(algorithms.lin_ts, v=1.0)
    cases = {
        "LinUCB, 1,000 actions, d=10": (algorithms.lin_ucb, actions, optimistic),
        "LinTS, 1,000 actions, d=10": (
            lin_ts,
            actions,
            lambda *belief: actions[(actions @ drawn(*belief)).argmax()],
        ),
        "LinUCB, unit ball, d=10": (algorithms.lin_ucb, None, farthest),
        "LinTS, unit ball, d=10": (lin_ts, None, along_a_draw),
    }
    for label, (make, given, choose) in cases.items():
        policy = make(10 if given is None else given)
        respond = reward if given is None else lambda row: reward(actions[row[0]])
        plain = _plain_linear(choose, reward, 10)
        _both_ways(label, problems.linear(theta, given), policy, respond, plain)


def print_table():
    columns = "`ask` + `tell`", "`simulate`, per run and round", "Plain NumPy"
    print_head("Algorithm", *columns, "NumPy over `simulate`", "Target")
    _independent_arms()
    _linear_bandits()
    chain = bb.Graph([(stage, stage + 1) for stage in range(50) for _ in range(2)])
    learner = algorithms.adversarial_path(chain, 0, 50, horizon=100_000)
    problem, respond = (
        problems.Adversarial(_RNG.random((997, 100)), learner.oracle),
        _responder(_RNG.random(100)),
    )
    plain = _plain_exponential_weights(respond, 50)
    _both_ways("Adversarial path, 100 edges", problem, learner, respond, plain)
