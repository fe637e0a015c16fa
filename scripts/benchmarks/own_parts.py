"""Users' own parts in `simulate`, beside built-in parts and beside loops written by hand."""

import copy
import math

import numpy as np
import torch

import bayesband as bb
from benchmarks.bandits import simulation
from benchmarks.harness import Row, Work

_ROUNDS = 2000


@bb.Index
def ucb1(sample_mean, count, t):
    if count == 0:
        return math.inf
    return sample_mean + math.sqrt(1.5 * math.log(t) / count)


class Beta:
    def parameters(count, total):
        return 1 + total, 1 + count - total

    def mean(a, b):
        return a / (a + b)

    def sample(a, b, rng):
        return bb.scalar.beta(rng, a, b)


def compiled():
    for size, k in ((16, 4), (1000, 10)):
        problem = bb.problems.Bernoulli(np.linspace(0.1, 0.6, size), bb.TopK(k))

        def work(posterior, rule, problem=problem):
            policy = bb.Policy(posterior, rule, problem.oracle)
            return simulation(problem, policy, 160_000 // problem.num_arms, 20)

        ours = bb.BetaBernoulli(size)
        pairs = {
            "Index": (work(ours, ucb1), work(ours, bb.UCB1()), "UCB1"),
            "Conjugate": (
                work(bb.Conjugate(Beta, size), bb.Thompson()),
                work(ours, bb.Thompson()),
                "BetaBernoulli",
            ),
        }
        for name, pair in pairs.items():
            yield Row(f"a user's {name}, L={size:,}, per run and round", *pair, 1 / 1.3)


MEANS, TOP = np.linspace(0.1, 0.6, 16), bb.TopK(4)


class Normal:
    def __init__(self):
        self.mean, self.count = np.zeros(16), np.ones(16)

    def sample(self, rng):
        return self.mean + rng.standard_normal(16) / np.sqrt(self.count)

    def update(self, arms, values):
        self.count[arms] += 1
        self.mean[arms] += (values - self.mean[arms]) / self.count[arms]


def best_four(scores):
    return np.argsort(-scores)[:4]


class Learner(Normal):
    def reset(self, rng):
        self.rng = rng

    def ask(self):
        return best_four(self.sample(self.rng))

    tell = Normal.update


def sample(rng):
    return rng.random(16) < MEANS


class World(bb.Problem):
    def step(self, action, rng):
        return rng.random(4) < MEANS[action], 2.2 - MEANS[action].sum()


def plain():
    """The bare loop only calls the user's code, on fixed inputs. It has no world and no regret."""
    problem, rng = bb.problems.Bernoulli(MEANS, TOP), np.random.default_rng(0)
    action, outcome, world = np.arange(4), np.ones(4), World(16, TOP, outcome_range={0, 1})
    model, learner = Normal(), Learner()
    learner.reset(rng)

    def policy(posterior=None, oracle=TOP):
        return bb.Policy(posterior or bb.BetaBernoulli(16), bb.Thompson(), oracle)

    solver = bb.Oracle.from_function(best_four)
    cases = {
        "learner": (problem, copy.deepcopy(learner), lambda: learner.tell(learner.ask(), outcome)),
        "posterior": (
            problem,
            policy(bb.Posterior.from_model(Normal())),
            lambda: (model.sample(rng), model.update(action, outcome)),
        ),
        "oracle": (problem, policy(oracle=solver), lambda: best_four(MEANS)),
        "problem, by sample": (
            bb.problems.Sampled(MEANS, TOP, sample, outcome_range=(0, 1)),
            policy(),
            lambda: sample(rng),
        ),
        "problem, by step": (world, policy(), lambda: world.step(action, rng)),
    }
    for runs in (20, 1):
        for name, (*study, bare) in cases.items():
            ours = simulation(*study, 4 * _ROUNDS // min(runs, 4), runs)
            yield Row(
                f"a plain {name}, runs={runs}, per run and round",
                ours,
                Work(bare),
                "its calls alone",
                most_seconds=3e-6,
            )


def torch_ucb(posterior, *, t, maximize, generator):
    return posterior.sample_means + torch.sqrt(1.5 * math.log(t) / (posterior.counts + 1e-9))


def torch_thompson(posterior, *, t, maximize, generator):
    return posterior.sample(1, generator)[0]


def numpy_loop(runs, is_thompson):
    rng, rows = np.random.default_rng(0), np.arange(runs)[:, None]
    counts, sums, regret = np.zeros((runs, 16)), np.zeros((runs, 16)), np.zeros(runs)
    for t in range(1, _ROUNDS + 1):
        if is_thompson:
            scores = rng.beta(1 + sums, 1 + counts - sums)
        else:
            seen = counts + 1e-9
            scores = sums / seen + np.sqrt(1.5 * math.log(t) / seen)
        action = np.argpartition(-scores, 4, axis=1)[:, :4]
        means = MEANS[action]
        counts[rows, action] += 1
        sums[rows, action] += rng.random(action.shape) < means
        regret += 2.2 - means.sum(1)


def batched():
    problem = bb.problems.Bernoulli(MEANS, TOP)
    for name, rule in (("UCB", torch_ucb), ("Thompson", torch_thompson)):
        for runs in (20, 100, 1000):
            ours = simulation(problem, bb.Policy(bb.BetaBernoulli(16), rule, TOP), _ROUNDS, runs)
            peer = Work(
                lambda runs=runs, rule=rule: numpy_loop(runs, rule is torch_thompson),
                runs * _ROUNDS,
            )
            label = f"a user's torch {name}, {runs:,} runs, per run and round"
            yield Row(label, ours, peer, "a batched NumPy loop", 1.5, turns=3)


def rows():
    for group in (compiled, plain, batched):
        yield from group()
