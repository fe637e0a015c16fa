"""A saved object for every savable class and kind of state.

The files in tests/fixtures are never written again. Those of `EXAMPLES` are from 0.2.0, which made
format 1, and those of `LATER` from the version that first had their kind of state.
`python tests/saved_examples.py` writes those that are missing, and records in `expected-v1.json`
what it saw in each.
"""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from gpytorch import kernels, priors
from helpers import matern, thompson_ranker
from own_parts import GammaPoisson, moss

import bayesband as bb
from bayesband.acquisition.clicks import ShuffledThompson

FOLDER = Path(__file__).parent / "fixtures"
EXPECTED = FOLDER / "expected-v1.json"
DIAMOND = [("s", "a"), ("s", "b"), ("a", "b"), ("a", "t"), ("b", "t")]
POINTS = np.linspace(0, 1, 9)
FEATURES = np.vander(POINTS, 3)
GRAPH = bb.Graph(DIAMOND, edge_data={"length": range(5)}, zones=["s"])


def answer(policy, action):
    """The arguments of `tell`, in a world that depends only on the round."""
    if policy.oracle.chooses_nodes:
        graph = policy.oracle.graph
        action = np.flatnonzero(np.isin(graph.tails, graph.labels.indices(action)))
    shape = tuple(action.shape) if hasattr(action, "shape") else len(action)
    values = (np.random.default_rng(policy.t).random(shape) < 0.4) * 1.0
    if isinstance(policy.feedback, bb.FullInformation):
        values = np.resize(values, policy.num_arms)
    return action, values.sum() if isinstance(policy.feedback, bb.Total) else values


def play(policy, rounds):
    """The actions taken."""
    actions = []
    for _ in range(rounds):
        action = policy.ask()
        actions.append(action.tolist() if torch.is_tensor(action) else action)
        policy.tell(*answer(policy, action))
    return actions


def search(optimizer, rounds):
    tried = []
    for _ in range(rounds):
        rows = optimizer.ask()
        optimizer.tell(rows, -((rows["x"].astype(float) - 3) ** 2))
        tried += rows["x"].tolist()
    return tried


def observe(loaded):
    """What an object holds and how it continues, as JSON."""
    if isinstance(loaded, bb.Results):
        regret = {str(name): values.tolist() for name, values in loaded.regret.items()}
        return {"repr": repr(loaded), "rounds": loaded.rounds.tolist(), "regret": regret}
    if isinstance(loaded, bb.Optimizer):
        seen = {"repr": repr(loaded), "history": loaded.history.to_csv()}
        predicted = loaded.predict(loaded.history).to_numpy().tolist()
        return {**seen, "predicted": predicted, "next": search(loaded, 2)}

    def belief():
        if isinstance(loaded, bb.AdversarialPath):
            return loaded.edge_probabilities.tolist()
        posterior = loaded.posterior
        return torch.stack([posterior.mean, posterior.variance, posterior.counts]).tolist()

    seen = {"t": loaded.t, "labels": repr(getattr(loaded, "labels", None)), "belief": belief()}
    return {**seen, "next": play(loaded, 4), "next belief": belief()}


def held(loaded):
    """What an object holds, as text and numbers that no change of a rule or a fit should move."""
    if isinstance(loaded, bb.Optimizer):
        return {"history": loaded.history.to_csv()}
    if not hasattr(loaded, "oracle"):
        metrics = getattr(loaded, "metrics", {})
        tables = {name: [it.tolist() for it in own.values()] for name, own in metrics.items()}
        return {"regret": [it.tolist() for it in loaded.regret.values()], **tables}
    if not hasattr(loaded, "posterior"):
        return {"t": loaded.t, "belief": loaded._state.gains.tolist()}
    posterior = loaded.posterior
    mean = posterior.predict(np.ones(posterior.context_size))[0] if loaded.takes_context else None
    belief = [(posterior.mean if mean is None else mean).tolist(), posterior.counts.tolist()]
    return {"t": loaded.t, "labels": repr(getattr(loaded, "labels", None)), "belief": belief}


def clicks(arms, values):
    import pyro

    rates = pyro.sample("means", pyro.distributions.Beta(torch.ones(4), 1.0).to_event(1))
    pyro.sample("click", pyro.distributions.Bernoulli(rates[arms]).to_event(1), obs=values)


def one_draw(posterior, *, t, maximize, generator):
    return posterior.sample(1, generator)[0]


def best_one(scores):
    return [int(scores.argmax())]


def at_most_two(arms):
    return len(arms) < 3


def halving(items, states):
    return np.full(9, 0.5 ** states.sum())


def growing(t, posterior):
    return t**0.5


class Averages:
    def __init__(self):
        self.counts, self.sums = np.ones(4), np.zeros(4)

    mean = property(lambda self: self.sums / self.counts)
    variance = property(lambda self: 1 / self.counts)
    quantile = None

    def sample(self, rng):
        return rng.normal(self.mean, self.variance)

    def update(self, arms, values):
        np.add.at(self.counts, arms, 1)
        np.add.at(self.sums, arms, values)


class OwnBeta(bb.BetaBernoulli):
    pass


class OwnPolicy(bb.Policy):
    pass


class OwnKernel(kernels.RBFKernel):
    pass


def policy(posterior, rule=None, oracle=None, feedback=None, **settings):
    parts = posterior, rule or bb.Thompson(), oracle or bb.TopK(2), feedback
    return bb.Policy(*parts, seed=0, **settings)


def on_oracle(oracle):
    return policy(bb.NormalGamma(5, 1.0), oracle=oracle)


def own_policy():
    return OwnPolicy(bb.NormalGamma(9), bb.GuardedThompson(), bb.TopK(3), seed=0)


def grown(learner, *arguments, **details):
    play(learner, 10)
    learner.add_arms(*arguments, **details)
    return learner


def in_contexts(posterior):
    learner, rng = policy(posterior), np.random.default_rng(0)
    for _ in range(12):
        context = rng.normal(size=3)
        learner.tell(learner.ask(context=context), rng.integers(2, size=2), context=context)
    return learner


def among_users(posterior):
    learner, rng = policy(posterior), np.random.default_rng(0)
    for age in range(30):
        user = {"age": age / 30, "town": "uv"[age % 2]}
        learner.tell(learner.ask(context=user), rng.integers(2, size=2), context=user)
    return learner


def shrunk(learner):
    play(learner, 10)
    learner.remove_arms([0])
    return learner


def with_open_ask(learner):
    learner.ask(np.arange(learner.num_arms) > 0)
    return learner


def summarised():
    from bayesband.posteriors.gp import conditioning, summarising

    posterior = Process(np.linspace(0, 1, 30), matern(2.0), 0.5)
    with (
        mock.patch.object(conditioning, "MOST_EXACT", 20),
        mock.patch.object(summarising, "MOST_EXACT", 20),
    ):
        posterior.update(range(30), np.linspace(0, 1, 30))
    assert posterior.num_inducing
    return policy(posterior)


def from_tasks():
    from botorch.models import MultiTaskGP

    x = torch.tensor(np.c_[np.arange(6) % 2, POINTS[:6]])
    model = MultiTaskGP(x, x[:, 1:].sin(), 0)
    return policy(Process.from_botorch(model, POINTS[:, None], output=1))


def with_residuals():
    play(learner := policy(Linear(FEATURES)), 20)
    return policy(Process(FEATURES, learner.posterior.process(), 0.5), bb.UCB(1.0))


def two_objectives():
    table = MIXED[["x", "kind"]]
    results = pd.DataFrame({"gain": POINTS, "cost": POINTS**2, "waste": 1 - POINTS})
    optimizer = bb.Optimizer(
        table,
        objectives={"gain": "max", "cost": "min"},
        limits={"waste": (None, 0.9)},
        descriptors={"kind": pd.DataFrame({"mass": [1.0, 2.0, 4.0]}, list("uvw"))},
        related=[table[:4].join(results)],
        seed=0,
    )
    optimizer.tell(table[:6], results[:6], std={"gain": 0.1})
    optimizer.ask()
    return optimizer


def study(function, **settings):
    problem = bb.problems.Bernoulli([0.9, 0.1, 0.2], bb.TopK(1))
    return function(problem, bb.algorithms.comb_ts(3, problem.oracle), runs=2, **settings)


def misses(arms, values):
    """Unlike `clicks`, it is not conjugate, and is held as draws."""
    import pyro

    rates = pyro.sample("means", pyro.distributions.Beta(torch.ones(4), 1.0).to_event(1))
    pyro.sample("miss", pyro.distributions.Bernoulli(1 - rates[arms]).to_event(1), obs=1 - values)


def from_botorch():
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize

    x = torch.tensor(FEATURES[::2, :2] * 5)
    model = SingleTaskGP(x, x[:, :1].sin(), input_transform=Normalize(2))
    return policy(bb.GaussianProcess.from_botorch(model, FEATURES[:, :2] * 5))


def composite_kernel():
    rough = kernels.MaternKernel(1.5, lengthscale_prior=priors.LogNormalPrior(0.0, 1.0))
    return kernels.ScaleKernel(rough) + kernels.PeriodicKernel() * kernels.LinearKernel()


def campaign(space, **settings):
    optimizer = bb.Optimizer(space, seed=0, initial=3, **settings)
    search(optimizer, 5)
    optimizer.tell_failed(optimizer.ask())
    optimizer.ask()
    return optimizer


def results():
    problem = bb.problems.Ranking([0.5, 0.4] + [0.1] * 6, 2)
    return bb.simulate(problem, thompson_ranker(8, 2), rounds=20, runs=2, records=2)


def joinable_results(**settings):
    problem = bb.problems.Ranking([0.5, 0.25] + [0.125] * 6, 2)
    return bb.simulate(problem, bb.default_policy(problem), rounds=20, runs=2, **settings)


def first_optimizer():
    optimizer = bb.Optimizer(pd.DataFrame({"x": range(12)}, list("abcdefghijkl")), seed=0)
    search(optimizer, 6)
    return optimizer


Beta, Linear, Process = bb.BetaBernoulli, bb.BayesianLinear, bb.GaussianProcess
COVERS = np.random.default_rng(0).random((9, 6)) < 0.4
MIXED = pd.DataFrame({"x": range(12), "kind": list("uvw") * 4, "plate": pd.Categorical([7, 9] * 6)})
EXAMPLES = {
    "ranking": lambda: thompson_ranker(8, 2),
    "routes": lambda: policy(
        bb.NormalGamma(5), bb.GuardedThompson(), bb.ShortestPath(bb.Graph(DIAMOND), "s", "t")
    ),
    "linear": lambda: bb.algorithms.lin_ucb(FEATURES, seed=0),
    "process": lambda: bb.algorithms.gp_ucb(POINTS, matern(), 0.3, seed=0),
    "adversarial": lambda: bb.AdversarialPath(bb.Graph(DIAMOND), "s", "t", seed=0),
    "optimizer": first_optimizer,
    "results": results,
    "joinable-results": joinable_results,
    "horizon": lambda: bb.AdversarialPath(GRAPH, "s", "t", horizon=100, seed=0),
    "learned-prior": lambda: policy(Beta(9, None, None), bb.GuardedThompson(), bb.TopK(4)),
    "guess": lambda: policy(Beta(9, None, None, guess=POINTS), bb.UCBV(), feedback=bb.Cascade()),
    "weights": lambda: policy(Beta(9, POINTS + 1, 3), bb.BayesUCB(0.1), weights=POINTS),
    "labels": lambda: policy(
        Beta(4), bb.KLUCB(), None, bb.DependentClick(), labels=[7, "b", (1, 2), 2.5]
    ),
    "half-life": lambda: policy(
        bb.NormalGamma(9, prior_std=2, noise_std=1), bb.UCB1(2.0), half_life=4
    ),
    "added-arms": lambda: grown(
        policy(Beta(3), bb.CascadeThompson(), labels=list("abc"), weights=[1, 2, 1]),
        ["d"],
        weights=[3],
        alpha=2,
    ),
    "batch": lambda: policy(Beta(5, [[1.0] * 5, [3.0] * 5]), bb.Thompson(shared=True)),
    "replicated": lambda: policy(Linear(FEATURES)).replicate(2, torch.device("cpu"), 0),
    "full-information": lambda: policy(bb.NormalGamma(9), bb.Greedy(), None, bb.FullInformation()),
    "learned-linear": lambda: grown(
        policy(Linear(FEATURES), bb.UCB(2.0, cap=3), half_life=9), FEATURES[:2] + 1
    ),
    "linear-contexts": lambda: in_contexts(Linear(FEATURES)),
    "float32": lambda: policy(Linear(FEATURES, 1, 0.5), feedback=bb.Total()).to(torch.float32),
    "ball": lambda: bb.algorithms.lin_ucb(3, seed=0),
    "logistic": lambda: grown(in_contexts(bb.BayesianLogistic(FEATURES, 2)), FEATURES[:1] - 1),
    "pyro": lambda: policy(bb.PyroPosterior(clicks, 4, num_draws=32, kept_per_arm=12)),
    "hierarchical": lambda: grown(
        policy(bb.HierarchicalBernoulli(6, list("uuuvvv"))), 1, groups=["v"]
    ),
    "learned-matern": lambda: grown(
        policy(Process(FEATURES[:, :2]), bb.ExpectedImprovement(), bb.TopK(1)), [[0.3, 0.9]]
    ),
    "learned-noise": lambda: policy(
        Process(POINTS, composite_kernel()),
        bb.ProbabilityOfImprovement(margin=0.1),
        bb.TopK(1),
        half_life=30,
    ),
    "process-float32": lambda: policy(Process(POINTS, matern(), 0.3), feedback=bb.Total()).to(
        torch.float32
    ),
    "covariance": lambda: policy(
        Process.from_covariance(POINTS, FEATURES @ FEATURES.T, 0.5),
        bb.UCB(bb.schedules.BoundedNorm(1, 0.01)),
    ),
    "compact-domain": lambda: policy(
        Process(POINTS, matern(), 0.3), bb.UCB(bb.schedules.CompactDomain(1))
    ),
    "linear-process": lambda: policy(
        Process(FEATURES, Linear(FEATURES, 1, 1).process(), 0.5), bb.UCB(1.0)
    ),
    "botorch": from_botorch,
    "adaptive": lambda: bb.AdaptiveSubmodular(
        Beta(9), bb.GuardedThompson(), bb.CoverageGain(COVERS, range(6)), 3, seed=0
    ),
    "influence": lambda: policy(Beta(5), oracle=bb.InfluenceMaximization(GRAPH, 1, 0.5, seed=3)),
    "coverage": lambda: policy(Beta(5), oracle=bb.Coverage(GRAPH, 2)),
    "order": lambda: on_oracle(bb.TopK(3, False, order=[2, 0, 1])),
    "partition": lambda: on_oracle(bb.PartitionMatroid(list("babca"), {"a": 1, "b": 5, "c": 0})),
    "spanning-tree": lambda: on_oracle(bb.SpanningTree(bb.Graph(DIAMOND, directed=False), True)),
    "longest-path": lambda: on_oracle(bb.LongestPath(GRAPH, "s", "t")),
    "matching": lambda: policy(bb.NormalGamma(6), oracle=bb.Matching(2, 3, False)),
    "knapsack": lambda: on_oracle(bb.Knapsack([1, 2, 3, 1.5, 1], 3.5)),
    "enumerated": lambda: on_oracle(bb.Enumerated([[4, 0], [1, 2, 3]])),
    "polytope": lambda: on_oracle(bb.Polytope(np.ones((1, 5)), [2])),
    "functions": lambda: policy(Beta(9), one_draw, bb.Oracle.from_function(best_one)),
    "matroid": lambda: policy(Beta(9), bb.UCB(growing), bb.Matroid(9, at_most_two)),
    "gain-function": lambda: bb.algorithms.oasm(9, halving, 3, seed=0),
    "plain-model": lambda: policy(bb.Posterior.from_model(Averages())),
    "own-posterior": lambda: policy(OwnBeta(9), bb.GuardedThompson()),
    "own-policy": own_policy,
    "own-kernel": lambda: policy(Process(POINTS, OwnKernel(), 0.3), bb.UCB(1.0)),
    "ranges": lambda: campaign(
        {"x": (0, 9), "rate": bb.Log(1, 100), "n": bb.Integer(1, 4), "c": ["a", None]},
        constraints=[({"x": 1, "n": 1}, "<=", 11)],
        maximize=False,
        acquisition="ucb",
    ),
    "candidates": lambda: campaign(MIXED),
}
LOOKS = [1.0, 0.5]
LATER = {
    "index": lambda: shrunk(policy(bb.Conjugate(GammaPoisson, 5, shape=2.0), moss(c=2.0))),
    "pbm-ucb": lambda: bb.algorithms.pbm_ucb(5, 2, LOOKS, seed=0),
    "position-based": lambda: policy(
        bb.PositionBasedModel(5, 2), ShuffledThompson(), feedback=bb.PositionBased()
    ),
    "dependent-clicks": lambda: policy(bb.DependentClickModel(5, 2), feedback=bb.DependentClick()),
    "top-rank": lambda: bb.algorithms.top_rank(5, 2, horizon=100, seed=0),
    "escb": lambda: bb.algorithms.escb(5, bb.TopK(2), seed=0),
    "boosted": lambda: bb.algorithms.bg_cts(5, bb.TopK(2), seed=0),
    "ftpl": lambda: with_open_ask(bb.FTPL(5, bb.TopK(2), learn_scale=True, seed=0)),
    "exp3m": lambda: bb.Exp3M(5, 2, 0.1, seed=0),
    "hybrid": lambda: bb.HybridFTRL(5, 2, seed=0),
    "clucb": lambda: bb.algorithms.clucb(5, bb.TopK(2), seed=0),
    "top-two": lambda: bb.algorithms.top_two_ts(5, bb.TopK(1), seed=0),
    "identification": lambda: study(bb.identify, budget=12),
    "metrics": lambda: study(bb.simulate, rounds=4, metrics=["reward", "pulls"]),
    "objectives": two_objectives,
    "encoded": lambda: policy(Linear(MIXED[:6]), labels=list("abcdef")),
    "residual-process": with_residuals,
    "contextual-linear": lambda: among_users(bb.ContextualLinear(3, 2)),
    "contextual-process": lambda: among_users(bb.ContextualGaussianProcess(3, 2, num_landmarks=4)),
    "fitted-kernel": lambda: policy(Process(POINTS, kernels.RBFKernel(), fit=True)),
    "summarised": summarised,
    "inducing": lambda: policy(Process(POINTS, summarised().posterior.process(), 0.5), bb.UCB(1.0)),
    "tasks": from_tasks,
    "pyro-draws": lambda: policy(bb.PyroPosterior(misses, 4, num_draws=32)),
    "hierarchical-normal": lambda: shrunk(policy(bb.HierarchicalNormal(6, list("uuuvvv")))),
    "hierarchical-poisson": lambda: policy(bb.HierarchicalPoisson(6, list("uuuvvv"))),
}
# What `load` must be passed.
PARTS = {
    "index": lambda: {"family": GammaPoisson, "acquisition": moss},
    "pyro-draws": lambda: {"model": misses},
    "pyro": lambda: {"model": clicks},
    "functions": lambda: {"acquisition": one_draw, "oracle": best_one},
    "matroid": lambda: {"beta": growing, "oracle": at_most_two},
    "gain-function": lambda: {"gain": halving},
    "plain-model": lambda: {"posterior": Averages()},
    "own-posterior": lambda: {"posterior": OwnBeta(9)},
    "own-policy": lambda: {"like": own_policy()},
    "own-kernel": lambda: {"kernel": OwnKernel()},
}


def load(name, path=None):
    return bb.load(path or FOLDER / f"{name}-v1.bb", **PARTS.get(name, dict)())


if __name__ == "__main__":
    expected = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    for name in LATER.keys() - expected.keys():
        if not (path := FOLDER / f"{name}-v1.bb").exists():
            example = LATER[name]()
            if hasattr(example, "oracle") and not example.takes_context:
                play(example, 10)
            example.save(path)
        expected[name] = held(load(name))
    lines = (f"{json.dumps(name)}: {json.dumps(expected[name])}" for name in EXAMPLES | LATER)
    EXPECTED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
