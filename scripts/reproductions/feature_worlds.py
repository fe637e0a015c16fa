"""The robustness panel's worlds whose arms have features."""

from functools import partial

import numpy as np
from scipy.special import expit

import bayesband as bb
from bayesband import problems

_RUNS = 16


def _raw(rng, features):
    """The same features, each in a unit and with an offset of its own."""
    units = 10.0 ** rng.uniform(-3, 5, features.shape[1])
    return (features + rng.normal(0, 10, features.shape[1])) * units


def _linear(rng, size, width, explained=1.0):
    """Features, and means of variance 1, of which they explain a share."""
    features = rng.normal(size=(size, width))
    signal = features @ rng.normal(size=width)
    rest = rng.normal(size=size)
    return features, explained**0.5 * signal / signal.std() + (1 - explained) ** 0.5 * rest


def _shop(rng, size):
    """A price in dollars, a count of reviews, a rating, and one of eight categories."""
    price, reviews = rng.lognormal(4, 1, size), rng.pareto(1.5, size).round() * 10
    rating, category = rng.uniform(3, 5, size), np.eye(8)[rng.integers(8, size=size)]
    means = (
        rating - 0.6 * np.log(price) + 0.2 * np.log1p(reviews) + category @ rng.normal(0, 0.5, 8)
    )
    return np.c_[price, reviews, rating, category], (means - means.mean()) / means.std()


def _real(means, k, noise):
    return partial(problems.Gaussian, means, bb.TopK(k), noise)


def _clicks(log_odds, k):
    return partial(problems.Bernoulli, expit(log_odds), bb.TopK(k))


def _families(rng):
    """Each is a family, a label, features, what makes the problem from those, and the rounds."""
    for size, width, k, noise in ((50, 5, 1, 1.0), (400, 12, 4, 3.0)):
        x, means = _linear(rng, size, width)
        yield "raw features", f"{k} of {size}", _raw(rng, x), _real(means + 90, k, noise), 3000
    x, means = _linear(rng, 200, 6)
    yield "raw features", "clicks at 3%", _raw(rng, x), _clicks(0.7 * means - 3.5, 3), 5000
    x, means = _shop(rng, 150)
    yield "raw features", "a shop's clicks", x, _clicks(0.6 * means - 2.5, 2), 5000

    for explained, family in ((0.0, "useless features"), (0.5, "half-useful features")):
        x, means = _linear(rng, 30, 8, explained)
        yield family, "1 of 30", x, _real(means, 1, 1.0), 3000
        x, means = _linear(rng, 300, 5, explained)
        yield family, "3 of 300", x, _real(means, 3, 2.0), 3000
        x, means = _linear(rng, 60, 5, explained)
        yield family, "clicks at 20%", x, _clicks(0.8 * means - 1.5, 1), 5000
        x, means = _linear(rng, 100, 10, explained)
        ranking = partial(problems.Ranking, expit(0.8 * means - 4.5), 4)
        yield family, "a ranking at 1%", x, ranking, 10_000

    x, means = _linear(rng, 200, 3)
    wide = np.c_[x, rng.normal(size=(200, 27))]
    yield "clean features", "3 of 30 matter", wide, _real(means, 2, 1.0), 2000
    x, means = _linear(rng, 200, 8)
    yield "clean features", "8 matter", x, _real(means, 2, 1.0), 2000
    yield "clean features", "rates near 90%", x, _clicks(0.5 * means + 2, 2), 4000

    x = rng.uniform(-1, 1, (80, 2))
    bump = 3 * np.exp(-np.square(x - rng.uniform(-0.5, 0.5, 2)).sum(1) / 0.3)
    yield "wrong model", "a bump", x, _real(bump, 1, 1.0), 3000
    x, means = _linear(rng, 40, 4)
    means[means.argsort()[25]] = means.max() + 0.5
    yield "wrong model", "one arm breaks the rule", x, _real(means, 1, 1.0), 3000


def worlds(seed):
    """Each is a family, a label, the problem, its rounds and runs, and it without features."""
    for family, label, features, make, rounds in _families(np.random.default_rng(seed)):
        yield family, label, make(features=features), rounds, _RUNS, make()
