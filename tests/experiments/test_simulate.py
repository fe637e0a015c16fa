import sys
import time
from itertools import combinations

import numpy as np
import pytest
import torch
from helpers import assert_close, final_regret, matern, thompson_ranker

import bayesband as bb
from bayesband.backend.arrays import CPU
from bayesband.experiments.player import plan_step
from bayesband.problems.replay import best_coverage, pack_users

RANKING = bb.problems.Ranking([0.2] * 4 + [0.05] * 12, k=4)


def always(arms, size, feedback=None, maximize=True):
    """A policy that is sure of these arms, in this order, and counts what it sees."""
    prior = np.zeros(size)
    prior[arms] = np.arange(len(arms), 0, -1) * (1e6 if maximize else -1e6)
    posterior = bb.NormalGamma(size, prior, prior_std=1e-9, noise_std=1.0)
    return bb.Policy(posterior, bb.Greedy(), bb.TopK(len(arms), maximize), feedback)


def observed(problem, policy, device, rounds=500, runs=40):
    learner = policy.replicate(runs, device, 0)
    program, regret = plan_step(problem, learner, runs, 0)
    program.run(rounds)
    posterior = learner.posterior
    return posterior.counts.cpu() / rounds, posterior.sample_means.cpu(), regret.cpu() / rounds


def test_ranking_is_the_cascade_model(device):
    problem = bb.problems.Ranking([0.5, 0.2, 0.4, 0.6], k=3)
    counts, means, regret = observed(problem, always([1, 0, 2], 4, bb.Cascade()), device)
    assert_close(counts.mean(0), [0.8, 1, 0.4, 0], 0.02)
    assert_close(means.mean(0), [0.5, 0.2, 0.4, 0], 0.02)
    assert_close(regret, 0.8 * 0.5 * 0.6 - 0.4 * 0.5 * 0.6)


@pytest.mark.parametrize(
    ("make", "spread"),
    [
        (bb.problems.Bernoulli, [0.3, 0.5]),
        (lambda means, oracle: bb.problems.Gaussian(means, oracle, [2, 0.1, 1]), [2, 0.1]),
        (lambda means, oracle: bb.problems.Uniform(means - 1, means + 1, oracle), [3**-0.5] * 2),
        (lambda means, oracle: bb.problems.Replay([means - 1, means + 1], oracle), [1, 1]),
    ],
)
@pytest.mark.parametrize("maximize", [True, False])
def test_outcomes_and_regret_follow_the_true_values(make, spread, maximize, device):
    problem = make(np.array([0.9, 0.5, 0.6]), bb.TopK(2, maximize))
    _, means, regret = observed(problem, always([0, 1], 3, None, maximize), device, 100, 2000)
    assert_close(means.mean(0), [0.9, 0.5, 0], 0.02)
    assert_close(10 * means.std(0)[:2] / torch.tensor(spread), 1.0, 0.05)
    assert_close(regret, 0.1 if maximize else 0.3)


def test_a_user_who_may_read_on_after_a_click(device):
    problem = bb.problems.Ranking([0.5, 0.2, 0.4], k=2, stop=[0.3, 0.9])
    _, clicks, regret = observed(problem, always([0, 1], 3), device)
    assert_close(clicks.mean(0), [0.5, 0.85 * 0.2, 0], 0.01)
    assert_close(regret, (1 - 0.15) * (1 - 0.18) - (1 - 0.12) * (1 - 0.45))


def test_arms_of_a_group_share_their_luck(device):
    problem = bb.problems.Bernoulli([0.5] * 3, bb.TopK(3), groups=[7, 7, 2])
    means = observed(problem, always([0, 1, 2], 3), device)[1]
    assert torch.equal(means[:, 0], means[:, 1]) and not torch.equal(means[:, 0], means[:, 2])


def test_replayed_lists_are_worth_the_users_that_they_reach(device, rng):
    likes = rng.random((150, 9)) < 0.3
    problem = bb.problems.Replay(likes, bb.TopK(3), bb.Cascade())
    best = max(likes[:, items].any(1).mean() for items in combinations(range(9), 3))
    counts, means, regret = observed(problem, always([4, 2, 7], 9, bb.Cascade()), device)
    assert_close(regret, best - likes[:, [4, 2, 7]].any(1).mean())
    assert_close(counts.mean(0)[2], 1 - likes[:, 4].mean(), 0.02)
    assert_close(means.mean(0)[2], likes[~likes[:, 4], 2].mean(), 0.02)


def test_the_best_list_equals_brute_force(rng):
    for _ in range(200):
        likes, k = rng.random((rng.integers(1, 90), 9)) < rng.random(), rng.integers(1, 6)
        best = max(likes[:, items].any(1).sum() for items in combinations(range(9), k))
        assert best_coverage(pack_users(likes), k) == (best, True)


def test_a_simulated_run_is_the_live_policy():
    """With certain clicks only the policy's stream is random, and run 0 has the seed's stream."""
    means = np.array([0.0, 1, 0, 0, 1, 0])
    policy = bb.Policy(bb.BetaBernoulli(6), bb.Thompson(), bb.TopK(2), seed=7)
    results = bb.simulate(bb.problems.Bernoulli(means, bb.TopK(2)), policy, rounds=30, seed=7)
    shortfalls = []
    for _ in range(30):
        action = policy.ask()
        policy.tell(action, means[action])
        shortfalls.append(2 - means[action].sum())
    assert results.regret["policy"][0].tolist() == np.cumsum(shortfalls).tolist()


def test_a_run_does_not_depend_on_its_company_or_the_threads(device):
    policy, threads = thompson_ranker(), torch.get_num_threads()
    both = {"other": bb.algorithms.cascade_ucb1(16, 4), "policy": policy}
    many = final_regret(RANKING, both, rounds=3000, runs=30, seed=1, device=device)
    torch.set_num_threads(1)
    try:
        few = final_regret(RANKING, policy, rounds=3000, runs=3, seed=1, records=7)
    finally:
        torch.set_num_threads(threads)
    assert_close(many[:3], few)
    assert len(set(many.tolist())) == 30
    assert (policy.t, policy.posterior.counts.sum(), policy.device) == (1, 0, CPU)


POINTS = np.random.default_rng(0).random((30, 3))
LEARNERS = {
    "linear UCB": lambda: bb.algorithms.comb_lin_ucb(POINTS, bb.TopK(1), 1, 0.1, c=2),
    "linear TS": lambda: bb.algorithms.comb_lin_ts(POINTS, bb.TopK(1), 1, 0.1),
    "learned linear": lambda: bb.Policy(bb.BayesianLinear(POINTS), bb.BayesUCB(), bb.TopK(1)),
    "normal-gamma": lambda: bb.Policy(bb.NormalGamma(30), bb.BayesUCB(), bb.TopK(1)),
    "GP-UCB": lambda: bb.algorithms.gp_ucb(POINTS, matern(2.0), 0.1, scale=0.2),
    "GP-TS": lambda: bb.algorithms.gp_ts(POINTS, matern(2.0), 0.1),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_policies_learn_alike_on_every_device(name, device):
    means = POINTS @ [1, -1, 0.5]
    problem, settings = bb.problems.Gaussian(means, bb.TopK(1), 0.1), {"rounds": 300, "runs": 4}
    regret = final_regret(problem, LEARNERS[name](), device=device, **settings)
    assert regret.max() < 0.3 * 300 * (means.max() - means.mean())
    assert_close(regret, final_regret(problem, LEARNERS[name](), **settings), 1e-6)


def test_true_values_may_differ_by_run():
    problem = bb.problems.Bernoulli([[1, 0], [0.25, 1]], bb.TopK(1))
    assert final_regret(problem, always([0], 2), rounds=8, runs=2).tolist() == [0, 6]
    with pytest.raises(ValueError, match="for 2 runs, but runs=3"):
        final_regret(problem, always([0], 2), rounds=8, runs=3)


def test_results():
    policies = {"_$a$": thompson_ranker(), "b": bb.algorithms.cascade_ucb1(16, 4)}
    results = bb.simulate(RANKING, policies, rounds=1234, runs=5, progress=False)
    assert results.rounds[-1] == 1234 and (results.rounds.diff() > 0).all()
    assert results.regret["b"].shape == (5, 200) and (results.regret["b"].diff() >= 0).all()
    final, summary, frame = results.regret["b"][:, -1], results.summary(), results.to_frame()
    assert_close(
        summary.loc["b"].to_numpy(),
        [final.mean(), final.std() / 5**0.5, final.median(), final.max()],
    )
    assert frame.query("policy == 'b' and round == 1234").regret.tolist() == final.tolist()
    axes = results.plot()
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(policies)
    assert_close(axes.lines[1].get_ydata()[-1], final.mean())
    assert len(axes.collections) == 2 and results.comparator in repr(results)


@pytest.mark.parametrize(
    ("problem", "policy", "settings", "cause"),
    [
        (RANKING, thompson_ranker(15), {}, "15 arms"),
        (RANKING, thompson_ranker(16, 5), {}, r"TopK\(5\)"),
        (RANKING, {}, {}, "at least one policy"),
        (RANKING, {"x": bb.Thompson()}, {}, "'x'.*not a policy"),
        (RANKING, thompson_ranker(), {"rounds": 0}, "rounds"),
        (RANKING, thompson_ranker(), {"runs": 10**10}, "limit"),
        (RANKING, thompson_ranker(), {"seed": -1}, "seed"),
        (
            bb.problems.Gaussian([0, 1], bb.TopK(1)),
            bb.algorithms.comb_ucb1(2, bb.TopK(1)),
            {},
            r"\[0, 1\]",
        ),
        (bb.problems.Gaussian([0, 1], bb.TopK(1)), always([0], 2, maximize=False), {}, "maximize"),
    ],
)
def test_a_study_that_makes_no_sense_is_refused(problem, policy, settings, cause):
    with pytest.raises(ValueError, match=cause):
        bb.simulate(problem, policy, **{"rounds": 10, **settings})


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: bb.problems.Bernoulli([0.5, 1.2], bb.TopK(1)), r"means must be in \[0, 1\]"),
        (lambda: bb.problems.Gaussian([0, 1], bb.TopK(1), -1), "noise_std"),
        (lambda: bb.problems.Ranking([0.5], 2), "k=2"),
        (lambda: bb.problems.Ranking([0.5, 0.5], 2, stop=[1, 1, 1]), "stop has shape"),
        (lambda: bb.problems.Replay([[0, 2]], bb.TopK(1), bb.Cascade()), "only 0 and 1"),
        (lambda: bb.problems.Replay([[0, np.nan]], bb.TopK(1)), "NaN"),
    ],
)
def test_bad_problems(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


@pytest.mark.parametrize(("terminal", "wanted"), [(True, True), (True, False), (False, True)])
def test_a_slow_simulation_shows_progress_on_a_terminal(terminal, wanted, capsys, monkeypatch):
    def slow(posterior, **_):
        time.sleep(0.25)
        return posterior.mean

    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    policy = bb.Policy(bb.BetaBernoulli(16), slow, bb.TopK(4))
    bb.simulate(RANKING, {"slow": policy}, rounds=3, progress=wanted)
    assert ("slow:" in capsys.readouterr().err) == (terminal and wanted)
