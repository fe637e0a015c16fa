"""A `sample` that is a formula is drawn in two passes, which must not change any draw."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import bayesband as bb
from bayesband.backend.elementwise import _is_formula

TABLE = np.arange(400.0)


def formula(a, b, rng):
    # The comparison would hide a draw that had failed as NaN.
    first = 1.0 if bb.scalar.gamma(rng, a) > b else 0.0
    return first + bb.scalar.beta(rng, a, b) + bb.scalar.normal(rng) * bb.scalar.uniform(rng)


def through_a_helper(a, b, rng):
    return formula(a, b, rng)


def truncated(a, b, rng):
    while True:
        draw = bb.scalar.beta(rng, a, b)
        if draw < 0.3:
            return draw


def looked_up(a, b, rng):
    return TABLE[int(bb.scalar.gamma(rng, a)) - 800]


def draws(sample, a, b, count):
    class Family:
        def parameters(a=1.0, b=1.0):
            return a, b

        def mean(a, b):
            return a / (a + b)

    Family.sample = sample
    posterior = bb.Conjugate(Family, len(a), a=a, b=b)
    return posterior.sample(count, torch.Generator().manual_seed(0)).numpy()


def test_both_passes_give_the_draws_of_one(rng):
    assert _is_formula(formula)
    assert not _is_formula(through_a_helper)
    a, b = np.exp(rng.uniform(math.log(0.2), math.log(500), (2, 2500)))
    expected = draws(through_a_helper, a, b, 8)
    np.testing.assert_allclose(draws(formula, a, b, 8), expected, rtol=0, atol=1e-13)


def test_a_rejection_loop_ends_with_its_distribution():
    prior = stats.beta(0.5, 1.0)
    values = draws(truncated, [0.5] * 50, 1.0, 100).ravel()
    assert stats.kstest(values, lambda x: prior.cdf(x) / prior.cdf(0.3)).pvalue > 0.01


def test_a_table_is_only_read_at_true_draws():
    values = draws(looked_up, [1000.0] * 50, 1.0, 100)
    assert values.mean() == pytest.approx(199.5, abs=2)
