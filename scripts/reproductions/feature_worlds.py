"""Seeded families of worlds whose arms have features, for `robustness`.

Each run has features and means of its own. In a single draw, a wrong model may be lucky enough to
favour the best arm.
"""

from functools import partial

import numpy as np
from scipy.special import expit

import bayesband as bb
from bayesband import problems
from reproductions.worlds import World

_RUNS = 32


def _standard(means):
    return (means - means.mean(1, keepdims=True)) / means.std(1, keepdims=True)


def _linear(rng, size, width, explained=1.0):
    """Features, and means of variance 1, of which they explain a share."""
    features = rng.normal(size=(_RUNS, size, width))
    signal = _standard((features @ rng.normal(size=(_RUNS, width, 1)))[:, :, 0])
    rest = rng.normal(size=signal.shape)
    return features, explained**0.5 * signal + (1 - explained) ** 0.5 * rest


def _raw(rng, features):
    """The same features, each in a unit and with an offset of its own."""
    shape = _RUNS, 1, features.shape[2]
    return (features + rng.normal(0, 10, shape)) * 10.0 ** rng.uniform(-3, 5, shape)


def _world(label, features, make, rounds):
    return World(label, make(features=features), rounds, _RUNS, make())


def _real(means, k, noise):
    return partial(problems.Gaussian, means, bb.TopK(k), noise)


def _clicks(log_odds, k):
    return partial(problems.Bernoulli, expit(log_odds), bb.TopK(k))


def clean_features(rng):
    x, means = _linear(rng, 200, 8)
    yield _world("2 of 200", x, _real(means, 2, 1.0), 2000)
    yield _world("Rates near 90%", x, _clicks(0.5 * means + 2, 2), 4000)
    x, means = _linear(rng, 200, 3)
    wide = np.concatenate([x, rng.normal(size=(_RUNS, 200, 27))], 2)
    yield _world("3 of 30 features matter", wide, _real(means, 2, 1.0), 2000)


def raw_features(rng):
    for size, width, k, noise in ((50, 5, 1, 1.0), (400, 12, 4, 3.0)):
        x, means = _linear(rng, size, width)
        yield _world(f"{k} of {size}", _raw(rng, x), _real(means + 90, k, noise), 3000)
    x, means = _linear(rng, 200, 6)
    yield _world("Clicks at 3%", _raw(rng, x), _clicks(0.7 * means - 3.5, 3), 4000)


def _explaining(rng, share):
    x, means = _linear(rng, 30, 8, share)
    yield _world("1 of 30", x, _real(means, 1, 1.0), 3000)
    x, means = _linear(rng, 300, 5, share)
    yield _world("3 of 300", x, _real(means, 3, 2.0), 3000)
    x, means = _linear(rng, 60, 5, share)
    yield _world("Clicks at 20%", x, _clicks(0.8 * means - 1.5, 1), 4000)
    x, means = _linear(rng, 100, 10, share)
    yield _world("A ranking at 1%", x, partial(problems.Ranking, expit(0.8 * means - 4.5), 4), 6000)


def useless_features(rng):
    return _explaining(rng, 0.0)


def half_useful_features(rng):
    return _explaining(rng, 0.5)


def wrong_features(rng):
    x = rng.uniform(-1, 1, (_RUNS, 80, 2))
    bump = 3 * np.exp(-np.square(x - rng.uniform(-0.5, 0.5, (_RUNS, 1, 2))).sum(2) / 0.3)
    yield _world("A bump", x, _real(bump, 1, 1.0), 3000)
    x, means = _linear(rng, 40, 4)
    means[np.arange(_RUNS), means.argsort(1)[:, 25]] = means.max(1) + 0.5
    yield _world("One arm breaks the rule", x, _real(means, 1, 1.0), 3000)
    prices = np.geomspace(2, 100, 6)
    demand = 0.4 * np.exp(-prices / rng.uniform(20, 50))
    sales = partial(problems.Replay, prices * (rng.random((20_000, 6)) < demand), bb.TopK(1))
    yield _world("Revenue by price", prices[:, None], sales, 10_000)


def catalogues(rng):
    """A price in dollars, a count of reviews, a rating, and one of eight categories."""
    shape = _RUNS, 120
    price, reviews = rng.lognormal(4, 1, shape), rng.pareto(1.5, shape).round() * 10
    rating, category = rng.uniform(3, 5, shape), np.eye(8)[rng.integers(8, size=shape)]
    x = np.concatenate([np.stack([price, reviews, rating], 2), category], 2)
    appeal = rating - 0.6 * np.log(price) + 0.2 * np.log1p(reviews)
    appeal = _standard(appeal + (category * rng.normal(0, 0.5, (_RUNS, 1, 8))).sum(2))
    yield _world("Clicks", x, _clicks(0.6 * appeal - 2.5, 2), 4000)
    minutes = 5 * np.exp(0.5 * appeal)
    reading = partial(problems.Uniform, 0 * minutes, 2 * minutes, bb.TopK(3))
    yield _world("Minutes of reading", x, reading, 2000)
    shelves = bb.PartitionMatroid(np.arange(120) // 30, 1)
    yield _world("Four shelves", x, partial(problems.Gaussian, 40 + 4 * appeal, shelves, 10), 2000)


TUNED_ON = clean_features, raw_features, useless_features, half_useful_features, wrong_features
HELD_OUT = (catalogues,)
