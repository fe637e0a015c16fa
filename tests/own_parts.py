"""Parts as a user writes them."""

import math

import numpy as np

import bayesband as bb


@bb.Index
def moss(sample_mean, count, t, num_arms, *, c=1.0):
    if count == 0:
        return math.inf
    return sample_mean + math.sqrt(c * max(math.log(t / (num_arms * count)), 0.0) / count)


@bb.Index
def noisy(mean, variance, sign, uniform, normal, shared_uniform):
    return mean + math.sqrt(variance) * normal + sign * uniform * shared_uniform


class GammaPoisson:
    outcome_range = 0, math.inf

    def parameters(count, total, shape=1.0, rate=1.0):
        return shape + total, rate + count

    def mean(shape, rate):
        return shape / rate

    def variance(shape, rate):
        return shape / rate**2

    def quantile(shape, rate, q):
        return bb.scalar.gamma_quantile(shape, q) / rate

    def sample(shape, rate, rng):
        return bb.scalar.gamma(rng, shape) / rate


class PositionBased(bb.Feedback):
    requires = frozenset({"weights"})
    examination = np.array([1.0, 0.5])

    def observe(self, action, clicks):
        return clicks / self.examination[: len(action)], self.examination[: len(action)]

    def outcome(self, action, attractive, rng):
        return attractive * (rng.random(len(action)) < self.examination[: len(action)])


class Greedy:
    """A plain learner that does what `Greedy()` over a `BetaBernoulli` with this prior does."""

    def __init__(self, alpha, k):
        self.hits, self.trials, self.k = np.array(alpha, float), np.array(alpha) + 1.0, k

    def ask(self):
        return np.argsort(-self.hits / self.trials)[: self.k]

    def tell(self, action, outcome):
        self.hits[action] += outcome
        self.trials[action] += 1
