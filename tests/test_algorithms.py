"""Each named algorithm against its rule written plainly, and a few against published regret."""

import math

import numpy as np
import pytest
import torch
from helpers import assert_close, final_regret, matern, seeded
from scipy import stats

import bayesband as bb
from bayesband import algorithms, problems


def scores_of(policy, generator=None):
    return policy.acquisition(policy.posterior, t=policy.t, generator=generator).cpu().numpy()


def taught(policy, rng):
    """After 99 rounds of one arm each; also the counts and sample means."""
    arms, values = np.arange(99) % 5, rng.random(99) < 0.4
    policy.tell(arms[:, None], values[:, None])
    return policy, np.bincount(arms), np.bincount(arms, values) / np.bincount(arms)


@pytest.mark.parametrize(
    ("make", "budget"),
    [
        (algorithms.comb_ucb1, 1.5 * math.log(99)),
        (algorithms.cucb, 1.5 * math.log(100)),
        (algorithms.omm, 2 * math.log(99)),
        (algorithms.llr, 4 * math.log(100)),
    ],
)
def test_hoeffding_radii(make, budget, rng):
    policy, counts, means = taught(make(5, bb.TopK(3)), rng)
    assert_close(scores_of(policy), means + np.sqrt(budget / counts))


def test_variance_aware_rules(device, rng):
    policy, counts, means = taught(algorithms.cascade_ucb_v(5, 2).to(device), rng)
    share = math.log(100) / counts
    assert_close(scores_of(policy), means + np.sqrt(4 * means * (1 - means) * share) + 6 * share)

    policy, counts, means = taught(algorithms.ts_cascade(5, 2).to(device), rng)
    share, generator = math.log(101) / (counts + 1), seeded()
    spread = np.maximum(np.sqrt(means * (1 - means) * share), share)
    normals = np.array([(scores_of(policy, generator) - means) / spread for _ in range(300)])
    assert (
        np.ptp(normals, axis=1).max() < 1e-12 and stats.kstest(normals[:, 0], "norm").pvalue > 1e-4
    )


def test_a_shared_draw_puts_every_arm_at_one_uniform_quantile(device, rng):
    policy, counts, means = taught(algorithms.shared_ts(5, bb.TopK(2)).to(device), rng)
    belief, generator = stats.beta(1 + counts * means, 1 + counts * (1 - means)), seeded()
    levels = np.array([belief.cdf(scores_of(policy, generator)) for _ in range(300)])
    assert (
        np.ptp(levels, axis=1).max() < 1e-9 and stats.kstest(levels[:, 0], "uniform").pvalue > 1e-4
    )


def test_published_multipliers():
    features, pool = np.eye(20), np.linspace(0, 1, 1000)
    c = math.sqrt(20 * math.log(1 + 4000 / 20) + 2 * math.log(4000)) + 1
    assert algorithms.cascade_lin_ucb(features, 4, horizon=1000).acquisition.beta == pytest.approx(
        c * c
    )
    policy = algorithms.gp_ucb(pool, matern(), 0.1)
    betas = [policy.acquisition.beta(t, policy.posterior) for t in (1, 1000)]
    assert betas == pytest.approx([19.42, 47.05], abs=0.005)
    v = 0.5 * math.sqrt(24 * math.log(1000) * 20 * math.log(20))
    assert algorithms.lin_ts(features, 0.5, horizon=1000).posterior.noise_std == pytest.approx(v)
    with pytest.raises(ValueError, match="horizon"):
        algorithms.comb_lin_ucb(features, bb.TopK(2))


def oful_scores(candidates, played, rewards, ridge=2.0):
    gram = ridge * np.eye(played.shape[1]) + played.T @ played
    log_det = np.linalg.slogdet(gram / ridge)[1]
    radius = 0.5 * math.sqrt(log_det + 2 * math.log(10)) + 3 * math.sqrt(ridge)
    widths = np.sqrt((candidates @ np.linalg.inv(gram) * candidates).sum(1))
    return candidates @ np.linalg.solve(gram, played.T @ rewards) + radius * widths


OFUL = {"noise_std": 0.5, "norm_bound": 3, "ridge": 2, "delta": 0.1}


def test_lin_ucb_on_action_vectors(device, rng):
    actions, rows, rewards = rng.normal(size=(9, 3)), rng.integers(9, size=20), rng.normal(size=20)
    policy = algorithms.lin_ucb(actions, **OFUL).to(device)
    policy.tell(rows[:, None], rewards)
    assert_close(scores_of(policy), oful_scores(actions, actions[rows], rewards))


@pytest.mark.parametrize("history", ["random", "one direction", "no reward"])
def test_lin_ucb_on_the_ball_beats_every_other_direction(history, device, rng):
    played = (
        np.tile([1.0, 0, 0], (30, 1)) if history == "one direction" else rng.normal(size=(30, 3))
    )
    rewards = rng.normal(1, 1, 30) * (history != "no reward")
    policy = algorithms.lin_ucb(3, **OFUL).to(device)
    assert float(policy.ask().norm()) == pytest.approx(1)
    policy.tell(played, rewards)
    others = rng.normal(size=(50_000, 3))
    candidates = np.vstack([policy.ask().cpu(), others / np.linalg.norm(others, axis=1)[:, None]])
    assert oful_scores(candidates, played, rewards).argmax() == 0


@pytest.mark.parametrize(
    ("problem", "policy", "published"),
    [
        (problems.two_level_ranking(16, 4, 0.15), algorithms.cascade_ucb1(16, 4), 986.8),
        (problems.two_level_ranking(16, 4, 0.15), algorithms.cascade_kl_ucb(16, 4), 275.1),
        (
            problems.two_level_ranking(16, 8, 0.15),
            algorithms.cascade_ucb1(16, 8, order="worst_first"),
            181.4,
        ),
        (problems.two_level_ranking(16, 4, 0.15, stop=0.8), algorithms.dcm_kl_ucb(16, 4), 239),
        (problems.grid(3, 0.4), algorithms.comb_ucb1(24, problems.grid(3, 0.4).oracle), 700),
    ],
)
def test_published_regret_and_the_default_halves_it(problem, policy, published, device):
    settings = {"rounds": 100_000, "runs": 20, "device": device}
    assert final_regret(problem, policy, **settings).mean() == pytest.approx(published, rel=0.1)
    assert final_regret(problem, bb.default_policy(problem), **settings).mean() < published / 2


def test_comb_lin_ts_has_its_published_regret():
    problem = problems.linear_grid(30, 200, runs=20)
    policy = algorithms.comb_lin_ts(problem.features, problem.oracle, 10, 1)
    assert final_regret(problem, policy, rounds=150).mean() == pytest.approx(1.56e4, rel=0.1)


def test_the_default_does_not_stay_on_a_bad_action_as_thompson_does():
    problem, settings = problems.disjoint_actions([0.7, 0.9], 50), {"rounds": 10_000, "runs": 100}
    assert final_regret(problem, algorithms.comb_ts(100, problem.oracle), **settings).max() > 50_000
    assert final_regret(problem, bb.default_policy(problem), **settings).max() < 5000


@pytest.mark.parametrize(
    ("problem", "rival"),
    [
        (problems.disjoint_paths(40, 8, 0.8), algorithms.comb_ucb1),
        (problems.one_per_group(20, 4, 0.2), algorithms.omm),
        (
            problems.Bernoulli([0.2, 0.7, 0.5], bb.Enumerated([[0, 1], [1, 2], [0]])),
            algorithms.cucb,
        ),
    ],
)
def test_the_default_halves_the_regret_elsewhere(problem, rival, device):
    policies = rival(problem.num_arms, problem.oracle), bb.default_policy(problem)
    theirs, ours = (
        final_regret(problem, p, rounds=20_000, runs=40, device=device) for p in policies
    )
    assert ours.mean() < theirs.mean() / 2


def test_the_default_ignores_true_values_and_keeps_the_structure():
    first, second = (
        bb.default_policy(problems.Ranking(w, 2, [0.1, 0.9]), seed=0)
        for w in ([0.9, 0.1, 0.5], [0, 1, 0])
    )
    assert all(torch.equal(first.ask(), second.ask()) for _ in range(20))
    assert first.oracle([0.1, 0.9, 0.5]).tolist() == [2, 1]
    assert isinstance(first.feedback, bb.DependentClick)


@pytest.mark.parametrize("ball", [True, False])
def test_linear_bandits_learn(ball, device, rng):
    actions = None if ball else rng.uniform(-0.5, 0.5, (40, 3))
    problem, given = problems.linear([0.6, -0.8, 0], actions, 0.2), 3 if ball else actions
    policies = {
        "ucb": algorithms.lin_ucb(given, 0.2),
        "ts": algorithms.lin_ts(given, v=0.2),
        "default": bb.default_policy(problem),
    }
    results = bb.simulate(problem, policies, rounds=1000, runs=4, device=device, progress=False)
    assert (results.summary().worst < 100).all()


def test_llr_learns_to_split_traffic():
    """One unit over three routes, none of which takes more than 0.6."""
    oracle = bb.Polytope(np.vstack([np.eye(3), np.ones(3)]), [0.6, 0.6, 0.6, 1])
    policy, means = algorithms.llr(3, oracle, seed=0), np.array([0.05, 1, 0.7])
    for _ in range(600):
        amounts = policy.ask()
        policy.tell(amounts, np.where(amounts > 0, means, np.nan))
    assert policy.posterior.counts[0] < 60
    assert_close(oracle(policy.posterior.sample_means), [0, 0.6, 0.4])
    assert final_regret(problems.Bernoulli(means, oracle), policy, rounds=50, runs=2).max() < 10


def test_pricing_earns_revenue_and_not_sales():
    problem = problems.pricing([1, 2, 4], [[0.9, 0.7, 0.1], [0.9, 0.5, 0.4]])
    sales = bb.Policy(bb.BetaBernoulli(6, [1e9, 1, 1] * 2, 1e6), bb.Greedy(), problem.oracle)
    assert_close(final_regret(problem, sales, rounds=100), 100 * (0.5 + 0.7))
    assert final_regret(problem, bb.default_policy(problem), rounds=5000).mean() < 150
