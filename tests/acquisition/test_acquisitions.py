import math

import numpy as np
import pytest
import torch
from helpers import assert_close, seeded
from scipy import special, stats

import bayesband as bb

COUNTS, SUMS = np.array([10.0, 4, 3, 200]), np.array([3.0, 0, 3, 150])
MEANS = SUMS / COUNTS


@pytest.fixture
def posterior(device):
    """Four seen arms and an unseen one."""
    posterior = bb.BetaBernoulli(5).to(device)
    for arm, (count, total) in enumerate(zip(COUNTS.astype(int), SUMS, strict=True)):
        posterior.update([arm] * count, np.arange(count) < total)
    return posterior


@pytest.mark.parametrize("sign", [1, -1])
def test_rules_equal_their_formulas(posterior, sign):
    def scores(acquisition):
        return acquisition(posterior, t=50, maximize=sign > 0, generator=None).cpu().numpy()

    beta = stats.beta(np.append(SUMS, 0) + 1, np.append(COUNTS - SUMS, 0) + 1)
    assert_close(scores(bb.Greedy()), beta.mean())
    assert_close(scores(bb.UCB(4)), beta.mean() + sign * 2 * beta.std())
    assert_close(
        scores(bb.UCB(lambda t, p: t / p.num_arms)), beta.mean() + sign * 10**0.5 * beta.std()
    )
    assert_close(scores(bb.UCB(4, cap=0.4)), np.minimum(beta.mean() + sign * 2 * beta.std(), 0.4))
    assert_close(scores(bb.BayesUCB()), beta.ppf(0.5 + sign * 0.48))
    assert_close(scores(bb.BayesUCB(0.1)), beta.ppf(0.5 + sign * 0.4))
    assert_close(scores(bb.UCB1())[:4], MEANS + sign * np.sqrt(1.5 * math.log(49) / COUNTS))
    assert_close(scores(bb.UCB1(2, lag=0))[:4], MEANS + sign * np.sqrt(2 * math.log(50) / COUNTS))

    bound = scores(bb.KLUCB())[:4]
    free = (sign > 0) != MEANS  # a bound cannot pass the end at which its mean already is
    divergence = special.rel_entr(MEANS, bound) + special.rel_entr(1 - MEANS, 1 - bound)
    assert_close((COUNTS * divergence)[free], math.log(50) + 3 * math.log(math.log(50)))
    assert (sign * (bound - MEANS) >= 0).all()


@pytest.mark.parametrize("acquisition", [bb.UCB1(), bb.KLUCB()])
@pytest.mark.parametrize("t", [1, 2, 3, 10**9])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_unseen_arm_has_the_best_finite_score(posterior, acquisition, t, sign):
    scores = sign * acquisition(posterior, t=t, maximize=sign > 0)
    assert scores.isfinite().all() and (scores[4] > scores[:4]).all()


def test_thompson_is_one_joint_draw(device):
    posterior = bb.BayesianLinear([[1.0], [2.0]], 1.0, 1.0).to(device)
    scores = bb.Thompson()(posterior, t=1, maximize=True, generator=seeded())
    assert torch.equal(scores, posterior.sample(1, seeded())[0])
    assert_close(scores[1], 2 * scores[0])
    assert not torch.equal(bb.Thompson()(posterior), bb.Thompson()(posterior))


def test_bad_settings():
    with pytest.raises(ValueError, match="beta must be at least 0"):
        bb.UCB(-1)
    with pytest.raises(ValueError, match="t must be at least 1"):
        bb.UCB1()(bb.BetaBernoulli(2), t=0)
    with pytest.raises(ValueError, match="KLUCB does not work with BayesianLinear"):
        bb.KLUCB()(bb.BayesianLinear([[1.0]]))


def test_a_routine_of_the_users_is_planned_as_ours_are(device):
    """Released programs import these two names from these modules."""
    from bayesband.acquisition.base import Acquisition
    from bayesband.backend.routine import routine

    @routine
    def count_bonus(run, arm, means, counts, sign, out):
        out[run, arm] = means[run, arm] + sign / (1.0 + counts[run, arm])

    class CountBonus(Acquisition):
        def plan(self, program, posterior, now):
            seen = posterior.plan_sample_means(program), posterior.plan_counts(program)
            return program.map(count_bonus, posterior.num_arms, *seen, now.sign)

    policy = bb.Policy(bb.BetaBernoulli(2), CountBonus(), bb.TopK(1)).to(device)
    policy.tell([0], [1])
    assert CountBonus()(policy.posterior).tolist() == [1.5, 1] and policy.ask().tolist() == [0]
