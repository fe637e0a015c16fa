"""Small uses of the package that, between them, reach every routine.

Each takes a device and returns a list of tensors or numbers. `test_portability.py` checks them all,
and names any routine that none reaches. Keep them tiny: the simulator gives each work item a
Python thread.
"""

import copy
from importlib.util import find_spec

import numpy as np
import pandas as pd
import torch
from helpers import matern, seeded
from own_parts import GammaPoisson, Greedy, PositionBased, moss, noisy

import bayesband as bb
from bayesband import algorithms, problems


def uniform(*shape):
    return np.random.default_rng(shape).uniform(0.05, 0.95, shape)


def played(problem, *policies, rounds=8):
    """A simulation, long enough to be captured as a graph. A policy may be a function of it."""

    def scenario(device):
        named = {str(i): p(problem) if callable(p) else p for i, p in enumerate(policies)}
        settings = {"rounds": rounds, "runs": 2, "records": 1, "progress": False}
        return list(bb.simulate(problem, named, device=device, **settings).regret.values())

    return scenario


def identified(problem, *algorithms, **settings):
    def scenario(device):
        named = {it.__name__: it(problem.num_arms, problem.oracle) for it in algorithms}
        found = bb.identify(problem, named, runs=2, device=device, progress=False, **settings)
        return [*found.samples.values(), *found.answers.values(), *found.regret.values()]

    return scenario


def known_noise(device):
    learner = algorithms.clucb(2, bb.TopK(1), noise_std=1.0).to(device)
    learner.tell([0, 1], [0.0, 1.0])
    return learner.intervals


def solved(oracle, num_scores=None):
    """Direct calls of an oracle on a batch, with and without a mask."""

    def scenario(device):
        scores = torch.tensor(uniform(3, num_scores or oracle.num_arms), device=device)
        actions = oracle(scores), oracle(scores, np.arange(scores.shape[1]) != 1)
        return [*actions, oracle.value(actions[0], scores)]

    return scenario


def vetted(*oracles):
    """A policy whose oracle is a user's subclass has each of its actions checked."""

    def scenario(device):
        regrets = []
        for oracle in oracles:
            twin = copy.copy(oracle)
            twin.__class__ = type("Subclass", (type(oracle),), {})
            size = oracle.num_arms or 4
            policy = bb.Policy(bb.NormalGamma(size), bb.Thompson(), twin)
            regrets += played(problems.Gaussian(uniform(size), oracle), policy, rounds=5)(device)
        return regrets

    return scenario


def queried(make):
    """A new posterior is updated and then read in every way."""

    def scenario(device):
        posterior = make().to(device)
        posterior.update([0, 1, 1, 2], [1.0, 0.0, 1.0, 0.0])
        posterior.update([2], [1.0])
        draws = posterior.sample(2, seeded())
        return [posterior.mean, posterior.variance, posterior.quantile(0.8), draws]

    return scenario


def asked(make, outcome):
    """A new learner is asked and told live."""

    def scenario(device):
        learner = make().to(device)
        learner.tell(learner.ask(), outcome)
        return [learner.ask()]

    return scenario


def logged(device):
    learner = bb.HybridFTRL(4, bb.TopK(2), seed=0).to(device)
    learner.tell([[0, 1], [3, 1], [2, 0]], uniform(3, 2))
    return [learner.probabilities]


def waves(device):
    from bayesband.backend.program import Program
    from bayesband.posteriors.gp.stationary import fill_waves

    program = Program(1, torch.device(device))
    turns, out = program.constant(9 * uniform(2, 3)), program.buffer(2, 6)[0]
    program.launch(fill_waves, turns, out, lanes=2)
    program.run()
    return [out]


def many_observations(device):
    """Inducing points, a fitted product kernel, known errors and the peaks of paths."""
    from unittest.mock import patch

    from bayesband.posteriors.gp import summarising

    points, kernel = uniform(12, 2), matern() * matern()
    posterior = bb.GaussianProcess(points, kernel, fit=True).to(device)
    with patch.object(summarising, "MOST_EXACT", 4):
        posterior.update(range(10), points[:10, 0], std=0.1)
    posterior.freeze()
    posterior.update([10, 11], [0.5, 0.5])
    peaks = posterior.sample_paths(1, seeded()).maximize([[0.5, 0.5], [0.501, 0.501]])
    return [posterior.mean.round(decimals=3), peaks.round(decimals=2)]


def row_product(device):
    from bayesband.backend.state import Plans
    from bayesband.posteriors.gp.products import negated_product

    weights = torch.tensor(uniform(5), device=device).float()
    table = torch.tensor(99 * uniform(6, 3), device=device).short()
    return [negated_product(Plans(), "", weights, table).round(decimals=1)]


def other_ways(device):
    """A small table for one user, and the whole functions that the CPU otherwise does in stages."""
    from bayesband.acquisition.confidence import kl_ucb
    from bayesband.posteriors.conjugate.beta_bernoulli import Beta

    posterior = bb.Conjugate(Beta, 3, alpha=2.0, beta=3.0).to(device)
    posterior.update([0, 1], [0.5, 0.25])
    policy = on_linear(bb.Greedy()).to(device)
    policy.tell([0, 1], [0.5, 0.25])
    action = policy.ask(features=uniform(5, 3))
    return [action, posterior.quantile(0.3), bb.Index(kl_ucb)(posterior, t=5)]


def asked_with_mask(device):
    learner = algorithms.hybrid_ftrl(4, 2, seed=0).to(device)
    learner.tell(learner.ask([True, True, False, True]), [0.2, 0.9])
    return [learner.probabilities]


PAIRS = bb.Enumerated([[0, 1], [1, 2], [3]])


def grown_paths(device):
    posterior = bb.GaussianProcess(FEATURES[:3], matern(), 0.5).to(device, torch.float32)
    posterior.update([0, 1], [1.0, 0.0])
    posterior.add_arms(FEATURES[3:])
    posterior.forget(0.5)
    return [posterior.counts, *posterior.sample_paths(2, seeded()).top_k(1, uniform(64, 3))]


def forgotten_log(device):
    policy = bb.Policy(bb.NormalGamma(5), bb.Thompson(), TOP, half_life=2).to(device)
    policy.tell([[0, 1], [1, 2]], uniform(2, 2))
    return [policy.posterior.mean]


def ordered_blocks(device):
    policy = algorithms.top_rank(3, 2, delta=1).to(device)
    policy.tell([[0, 1]] * 5, [[1, 0]] * 5)
    policy.remove_arms([2])
    return [policy.posterior.mean]


def restarted(device):
    policy = bb.Policy(bb.NormalGamma(2), bb.Greedy(), bb.TopK(1), restarts=bb.GLR()).to(device)
    policy.tell([[0]] * 40, uniform(40, 1) + 9 * (np.arange(40) >= 30)[:, None])
    return [policy.posterior.counts]


def removed_arms(device):
    posterior = bb.NormalGamma(4).to(device)
    posterior.update([0, 1, 2], [0.25, 3.0, 0.5])
    posterior.remove_arms([1])
    posterior.forget(0.5)
    return [posterior.mean]


def in_contexts(device):
    posterior = bb.ContextualGaussianProcess(5, 2, FEATURES, num_landmarks=2).to(device)
    arms = np.r_[0, 1, 1, 2, 3, np.full(2044, -1)]  # long enough to be split
    posterior.update(arms, np.resize(MEANS, 2049), context=uniform(2049, 2))
    policy = bb.Policy(posterior, bb.GuardedThompson(), TOP, half_life=50, seed=0)
    policy.tell([4, 0], [0.5, 0.25], context=[0.3, 0.6])
    users = policy.ask(context=uniform(2, 2)), policy.ask(context=[0.5, 0.5], users=2)
    return [*users, *posterior.predict([0.5, 0.5])]


def daily_totals(device):
    posterior = bb.BetaBernoulli(3).to(device)
    posterior.update([0, 1, 2], [0.25, np.nan, 0.5], counts=[4, 0, 6])
    return [posterior.mean]


MEANS, FEATURES, TOP = uniform(5), uniform(5, 3), bb.TopK(2)
GRID = problems.grid_graph(2)
CORNERS = GRID.nodes[0], GRID.nodes[-1]
STREETS = bb.Graph(GRID.endpoints(range(GRID.num_edges)), directed=False)
BERNOULLI, GAUSSIAN = problems.Bernoulli(MEANS, TOP), problems.Gaussian(MEANS, TOP, 0.5)
LOG = pd.DataFrame({"item": np.arange(30) % 5, "position": 1, "reward": uniform(30).round()})
ADAPTIVE = problems.AdaptiveCoverage(MEANS, uniform(5, 6) < 0.5, 2)
DAG_PATH = bb.ShortestPath(GRID, *CORNERS)
TANGLE = bb.Graph([(a, b) for a in range(4) for b in range(4) if a != b])
CHANCES = uniform(12) ** 3
BEST_ONE = bb.Oracle.from_function(lambda scores: [scores.argmax()])


def on_linear(acquisition, feedback=None):
    return bb.Policy(bb.BayesianLinear(FEATURES, 1.0, 0.5), acquisition, TOP, feedback)


def on_beta(acquisition, oracle=TOP):
    return bb.Policy(bb.BetaBernoulli(5), acquisition, oracle, seed=0)


def clicks_model(arms, values):
    import pyro

    rates = pyro.sample("means", pyro.distributions.Beta(torch.ones(4), 1.0).to_event(1))
    pyro.sample("click", pyro.distributions.Bernoulli(rates[arms]).to_event(1), obs=values)


def shared_level(arms, values):
    import pyro

    level = pyro.sample("level", pyro.distributions.Gamma(2.0, 1.0))
    rates = pyro.sample("means", pyro.distributions.Beta(level.expand(4), 1.0).to_event(1))
    pyro.sample("click", pyro.distributions.Bernoulli(rates[arms]).to_event(1), obs=values)


class Paid(bb.Problem):
    def step(self, action, rng):
        return MEANS[action], 1.0 * (0 in action)


def late_study(device):
    metrics = ["reward", "optimal", "pulls", "actions"]
    settings = {"rounds": 8, "runs": 2, "records": 1, "delay": 1, "progress": False}
    each = (
        bb.simulate(it, on_beta(bb.Greedy()), metrics=metrics, device=device, **settings)
        for it in (BERNOULLI, Paid(5, TOP, outcome_range=(0, 1)))
    )
    return [table["policy"] for results in each for table in results.metrics.values()]


SCENARIOS = {
    "ranking": played(
        problems.Ranking(MEANS, 2),
        bb.default_policy,
        algorithms.cascade_ucb1(5, 2),
        algorithms.cascade_kl_ucb(5, 2),
        algorithms.cascade_ucb_v(5, 2),
        algorithms.ts_cascade(5, 2),
    ),
    "positions": played(
        problems.Ranking(MEANS, 2, examination=[0.9, 0.5]),
        bb.default_policy,
        algorithms.pbm_ucb(5, 2),
        algorithms.pbm_ts(5, 2, [0.9, 0.5]),
        algorithms.top_rank(5, 2, delta=1),
        bb.Policy(bb.BetaBernoulli(5), bb.Greedy(), TOP, bb.PositionBased([0.9, 0.5])),
        rounds=5,
    ),
    "stops by item": played(problems.Ranking(MEANS, 2, item_stop=0.5), bb.default_policy, rounds=5),
    "ordered blocks": ordered_blocks,
    "restarts": restarted,
    "change points": played(
        problems.Drifting(uniform(2, 5), TOP, change_points=[3]),
        algorithms.glr_klucb(5, TOP, horizon=5),
        rounds=5,
    ),
    "replayed clicks": played(
        problems.Replay(uniform(70, 5) < 0.3, TOP, bb.Cascade()), bb.default_policy
    ),
    "replayed values": played(
        problems.Replay(uniform(7, 5), TOP, bb.SemiBandit()), bb.default_policy
    ),
    "bernoulli": played(
        BERNOULLI, *map(on_beta, (bb.BayesUCB(), bb.UCB(2.0), bb.Thompson(shared=True)))
    ),
    "uniform": played(problems.Uniform(MEANS, MEANS + 1, TOP), bb.default_policy),
    "linear": played(
        GAUSSIAN,
        *map(on_linear, (bb.UCB(2.0), bb.BayesUCB(), bb.ProbabilityOfImprovement())),
        on_linear(bb.Thompson(), bb.Total()),
    ),
    "residuals of sums": played(
        GAUSSIAN, bb.Policy(bb.BayesianLinear(FEATURES), bb.Thompson(), TOP, bb.Total())
    ),
    "linear actions": played(problems.linear(MEANS[:3], FEATURES), algorithms.lin_ucb(FEATURES, 1)),
    "unit ball": played(problems.linear(MEANS[:3]), algorithms.lin_ucb(3, 1.0)),
    "gaussian process": played(
        GAUSSIAN, bb.Policy(bb.GaussianProcess(FEATURES, matern(), 0.5), bb.Thompson(), TOP)
    ),
    "float32": played(
        GAUSSIAN,
        on_linear(bb.UCB(2.0)).to(torch.float32),
        bb.Policy(bb.GaussianProcess(FEATURES, matern(), 0.5), bb.Thompson(), TOP).to(
            torch.float32
        ),
    ),
    "float32, learned": queried(lambda: bb.BayesianLinear(FEATURES).to(torch.float32)),
    "float32 paths": grown_paths,
    "row product": row_product,
    "waves": waves,
    "many observations": many_observations,
    "adversary": played(
        problems.Adversarial(uniform(8, GRID.num_edges), DAG_PATH), bb.default_policy
    ),
    "adversary, horizon": played(
        problems.Adversarial(uniform(8, GRID.num_edges), DAG_PATH),
        algorithms.adversarial_path(GRID, DAG_PATH.source, DAG_PATH.target, horizon=50),
    ),
    "adversary, top-k": played(
        problems.Adversarial(uniform(8, 4), bb.TopK(2)),
        bb.default_policy,
        algorithms.exp3m(4, 2, gamma=0.5),
        algorithms.ftpl(4, bb.TopK(2), horizon=200),
    ),
    "adversary, past its trial": played(
        problems.Adversarial(np.vstack([[1e9, 1e9], uniform(16, 2)]), bb.TopK(1)),
        bb.default_policy,
        rounds=16,
    ),
    "adversary, masked": asked_with_mask,
    "adversary, from a log": logged,
    "whole actions": played(
        problems.Bernoulli(uniform(4), bb.TopK(2)),
        algorithms.escb(4, bb.TopK(2)),
        algorithms.bg_cts(4, bb.TopK(2)),
        algorithms.lin_ucb(uniform(4, 2), oracle=bb.TopK(2)),
    ),
    "listed actions": played(
        problems.Bernoulli(uniform(5), PAIRS),
        algorithms.escb(5, PAIRS),
        bb.Policy(bb.GaussianProcess(uniform(5, 2), matern(), 0.5), bb.UCB(2.0), PAIRS, bb.Total()),
        rounds=2,
    ),
    "adaptive": played(ADAPTIVE, bb.default_policy),
    "adaptive, live": asked(
        lambda: bb.AdaptiveSubmodular(bb.BetaBernoulli(5), bb.Thompson(), ADAPTIVE.gain, 2, seed=0),
        1,
    ),
    "influence": played(problems.Influence(TANGLE, CHANCES, 2, epsilon=0.6), bb.default_policy),
    "scaled": played(problems.Coverage(TANGLE, CHANCES, 1, regret="scaled"), bb.default_policy),
    "identify": identified(BERNOULLI, algorithms.clucb, confidence=0.5, tolerance=1.5),
    "known noise": lambda device: [known_noise(device)],
    "top two": identified(problems.Gaussian([0, 1], bb.TopK(1)), algorithms.top_two_ts, budget=9),
    "coverage": played(problems.Coverage(TANGLE, CHANCES, 2), bb.default_policy),
    "contexts": played(problems.Contextual(MEANS[:3], TOP, 5), bb.default_policy, rounds=4),
    "logistic contexts": played(
        problems.Contextual(MEANS[:3], TOP, uniform(2, 5, 3), None), bb.default_policy, rounds=4
    ),
    "classification": played(
        problems.Classification(uniform(6, 2), uniform(6, 5), TOP), bb.default_policy, rounds=4
    ),
    "classified clicks": played(
        problems.Classification(uniform(6, 2), uniform(6, 5) < 0.4, TOP, bb.Cascade()),
        bb.Policy(
            bb.ContextualLinear(5, 2, prior_std=1, noise_std=1), bb.Thompson(), TOP, bb.Cascade()
        ),
    ),
    "contextual process": in_contexts,
    "residuals": played(
        problems.Gaussian(MEANS, TOP, 0.5, features=FEATURES), bb.default_policy, rounds=3
    ),
    "logistic residuals": played(
        problems.Bernoulli(MEANS, TOP, features=FEATURES), bb.default_policy, rounds=3
    ),
    "drift": played(problems.Drifting(uniform(2, 5), TOP, 3), bb.default_policy),
    "real drift": played(problems.Drifting(uniform(2, 5), TOP, 3, noise_std=1), bb.default_policy),
    "linear half-life": played(
        GAUSSIAN, bb.Policy(bb.BayesianLinear(FEATURES), bb.Thompson(), TOP, half_life=2), rounds=4
    ),
    "linear drift": played(
        problems.Drifting(uniform(2, 5), TOP, 3, features=FEATURES), bb.default_policy, rounds=4
    ),
    "many users": lambda device: [on_linear(bb.UCB(1.0)).to(device).ask(context=uniform(3, 3))],
    "other ways": other_ways,
    "BayesianLogistic": queried(lambda: bb.BayesianLogistic(FEATURES)),
    "logged": lambda device: [bb.replay(on_beta(bb.Thompson(), BEST_ONE), LOG, device=device).rows],
    "live": asked(lambda: on_beta(bb.ExpectedImprovement()), [0, 1]),
    "BetaBernoulli": queried(lambda: bb.BetaBernoulli(4)),
    "real default": played(problems.Gaussian(uniform(5), TOP), bb.default_policy),
    "NormalGamma": queried(lambda: bb.NormalGamma(4)),
    "BayesianLinear": queried(lambda: bb.BayesianLinear(FEATURES)),
    "GaussianProcess": queried(lambda: bb.GaussianProcess(FEATURES)),
    "InfluenceMaximization": lambda device: [
        *bb.InfluenceMaximization(TANGLE, 1, 0.22).solve(torch.tensor(CHANCES, device=device))
    ],
    "own indices": played(BERNOULLI, on_beta(moss), on_beta(noisy)),
    "own index of costs": lambda device: [
        moss(bb.BetaBernoulli(3).to(device), maximize=False).clamp(-9, 9)
    ],
    "own family": queried(lambda: bb.Conjugate(GammaPoisson, 4, shape=[2000, 1, 2, 0.5])),
    "own rounds": played(
        BERNOULLI,
        Greedy(MEANS, 2),
        bb.Policy(bb.Conjugate(GammaPoisson, 5), bb.Thompson(), TOP, PositionBased()),
        rounds=3,
    ),
    "a forgotten log": forgotten_log,
    "daily totals": daily_totals,
    "removed arms": removed_arms,
    "TopK": solved(TOP, 9),
    "PartitionMatroid": solved(bb.PartitionMatroid([0, 0, 0, 1, 1], [2, 1])),
    "one large group": solved(bb.PartitionMatroid([0] * 7 + [1], 2)),
    "SpanningTree": solved(bb.SpanningTree(STREETS)),
    "ShortestPath": solved(bb.ShortestPath(STREETS, *CORNERS)),
    "LongestPath": solved(bb.LongestPath(GRID, *CORNERS)),
    "Matching": solved(bb.Matching(4, 4)),
    "Knapsack": solved(bb.Knapsack(uniform(8), 1.5)),
    "Enumerated": solved(bb.Enumerated([[0, 1], [2], [0, 3]]), 4),
    "Polytope": solved(bb.Polytope(uniform(2, 3), [1, 1])),
    "feasibility": vetted(
        bb.Matching(2, 2),
        bb.Knapsack(uniform(4), 1.5),
        bb.Enumerated([[0, 1], [2], [0, 3]]),
        DAG_PATH,
        bb.SpanningTree(STREETS),
        bb.UnitBall(3),
    ),
}
SCENARIOS["metrics and late feedback"] = late_study
if find_spec("pyro"):
    SCENARIOS["PyroPosterior, by draws"] = queried(
        lambda: bb.PyroPosterior(shared_level, 4, num_draws=8)
    )
    SCENARIOS["HierarchicalNormal"] = queried(lambda: bb.HierarchicalNormal(4))
    SCENARIOS["HierarchicalPoisson"] = queried(lambda: bb.HierarchicalPoisson(4, refit_growth=None))
    SCENARIOS["PyroPosterior"] = queried(lambda: bb.PyroPosterior(clicks_model, 4, num_draws=8))
    SCENARIOS["HierarchicalBernoulli"] = played(
        BERNOULLI, bb.Policy(bb.HierarchicalBernoulli(5, [0, 0, 1, 1, 1]), bb.Thompson(), TOP)
    )
