"""Every feature at a small size, a usual one and ten times that, through each interface."""

import io
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from gpytorch.kernels import MaternKernel

import bayesband as bb
from bayesband import algorithms
from bayesband.cli.main import main
from benchmarks import refitted
from benchmarks.harness import Row, Work, duration, print_head, print_row
from benchmarks.influence import power_law_graph
from benchmarks.oracles import grid_edges

_MOST_GROWTH = 12
_TOP = bb.TopK(4)


def _uniform(*shape):
    return np.random.default_rng(shape).random(shape)


def _grid(edges, directed=False):
    return bb.Graph(grid_edges(round((edges / 2) ** 0.5)), directed)


def _on_grid(kind, directed=False):
    def build(edges):
        graph = _grid(edges, directed)
        ends = () if kind is bb.SpanningTree else (0, graph.num_nodes - 1)
        return bb.problems.Uniform(
            cost := 1 + _uniform(graph.num_edges), 2 * cost, kind(graph, *ends)
        )

    return build


def _clicks(oracle_of):
    def build(size):
        oracle = oracle_of(size)
        return bb.problems.Bernoulli(_uniform(oracle.num_arms or size), oracle)

    return build


def _featured(size):
    features = _uniform(size, 16) / 16
    return bb.problems.Bernoulli(features.sum(1), _TOP, features=features)


def _smooth(size):
    points = _uniform(size, 3)
    prior = bb.GaussianProcess(points, MaternKernel(), 0.1)
    return bb.problems.Gaussian(np.sin(4 * points).sum(1), bb.TopK(1), 0.1, prior=prior)


def _adversary(edges):
    graph = _grid(edges, True)
    oracle = bb.ShortestPath(graph, 0, graph.num_nodes - 1)
    return bb.problems.Adversarial(_uniform(20, graph.num_edges), oracle)


def _with(posterior_of):
    return lambda it: bb.Policy(posterior_of(it), bb.Thompson(), it.oracle, it.feedback)


def _ranking(size):
    return bb.problems.Ranking(_uniform(size) / 5, 4)


def _top(size):
    return bb.problems.Bernoulli(_uniform(size) / 2, _TOP)


def _by_position(size):
    return bb.problems.Ranking(_uniform(size) / 5, 4, examination=[1, 0.6, 0.4, 0.3])


def _users(size):
    contexts = _uniform(500, 10)
    return bb.problems.Classification(contexts, 1.0 * (contexts @ _uniform(10, size) > 3))


def _losses(size):
    return bb.problems.Adversarial(_uniform(20, size), bb.TopK(4, maximize=False))


def _named(algorithm, **settings):
    return lambda it: algorithm(it.num_arms, it.oracle, **settings)


def _of_lists(algorithm, **settings):
    return lambda it: algorithm(it.num_arms, 4, **settings)


def _shared_prior(problem):
    return bb.PyroPosterior(refitted.shared_prior_model(problem.num_arms), problem.num_arms)


# Each has its usual number of arms, the problem, and the policy if that is not the default.
_POLICIES = {
    "ranking": (1000, _ranking),
    "ranking, KL-UCB": (1000, _ranking, _of_lists(algorithms.cascade_kl_ucb)),
    "dependent clicks": (1000, lambda size: bb.problems.Ranking(_uniform(size) / 5, 4, stop=0.5)),
    "position-based clicks": (1000, _by_position),
    "PBM-TS": (1000, _by_position, _of_lists(algorithms.pbm_ts)),
    "TopRank": (100, _by_position, _of_lists(algorithms.top_rank, horizon=10_000)),
    "real outcomes": (1000, lambda size: bb.problems.Gaussian(_uniform(size), _TOP)),
    "totals": (50, lambda size: bb.problems.Gaussian(_uniform(size), _TOP, feedback=bb.Total())),
    "shared draws": (1000, _top, _named(algorithms.shared_ts)),
    "ESCB": (1000, _top, _named(algorithms.escb)),
    "features, 0/1 outcomes": (3000, _featured),
    "linear, UCB": (3000, _featured, lambda it: algorithms.cascade_lin_ucb(it.features, 4, c=1)),
    "logistic, Thompson": (3000, _featured, _with(lambda it: bb.BayesianLogistic(it.features))),
    "features in each round": (1000, lambda size: bb.problems.Contextual(_uniform(16), _TOP, size)),
    "`ContextualLinear`": (100, _users, _with(lambda it: bb.ContextualLinear(it.num_arms, 10))),
    "`ContextualGaussianProcess`": (
        20,
        _users,
        _with(lambda it: bb.ContextualGaussianProcess(it.num_arms, 10)),
    ),
    "Gaussian process": (3000, _smooth),
    "`HierarchicalBernoulli`": (100, _top, _with(lambda it: bb.HierarchicalBernoulli(it.num_arms))),
    "Pyro, conjugate": (100, _top, _with(_shared_prior)),
    "drift": (1000, lambda size: bb.problems.Drifting(_uniform(3, size), _TOP, 500)),
    "restarts, GLR-klUCB": (1000, _top, _named(algorithms.glr_klucb, horizon=10_000)),
    "`HybridFTRL`": (1000, _losses, _named(bb.HybridFTRL)),
    "`FTPL`": (50, _losses, _named(bb.FTPL)),
    "`Exp3M`": (1000, _losses, _named(algorithms.exp3m, horizon=10_000)),
    "adaptive coverage": (
        200,
        lambda size: bb.problems.AdaptiveCoverage(_uniform(size) / 2, _uniform(size, 500) < 0.1, 4),
    ),
    "shortest path": (2000, _on_grid(bb.ShortestPath)),
    "longest path": (2000, _on_grid(bb.LongestPath, True)),
    "spanning tree": (2000, _on_grid(bb.SpanningTree)),
    "adversarial path": (2000, _adversary),
    "matching": (2000, _clicks(lambda size: bb.Matching(size // 10, 10))),
    "partition": (2000, _clicks(lambda size: bb.PartitionMatroid(np.arange(size) // 20, 2))),
    "knapsack": (300, _clicks(lambda size: bb.Knapsack(1 + _uniform(size, 1)[:, 0], 20))),
    "polytope": (200, _clicks(lambda size: bb.Polytope(0.1 + _uniform(3, size), [1, 1, 1]))),
    "coverage": (20_000, lambda size: bb.problems.Coverage(power_law_graph(size), 0.1, 5)),
    "influence": (
        20_000,
        lambda size: bb.problems.Influence(power_law_graph(size), "1/in-degree", 5),
    ),
}


def _live(problem, policy, rounds):
    given = {"features": problem.features} if isinstance(problem, bb.problems.Contextual) else {}
    outcomes, turns = (_uniform(101, problem.num_arms) < 0.1) * 1.0, cycle(range(101))
    contexts = _uniform(101, 10) if getattr(policy, "takes_context", False) else None
    is_one_number = problem.feedback.is_total or isinstance(policy, bb.AdaptiveSubmodular)

    def play():
        turn = next(turns)
        if contexts is not None:
            given["context"] = contexts[turn]
        action = policy.ask(**given)
        if problem.chooses_nodes:
            action = np.arange(turn % 50, problem.num_arms, 50)
        told = 0 if is_one_number else slice(len(action))
        policy.tell(action, outcomes[turn, told], **given)

    # Past the first rounds, in which a model is refitted nearly every time.
    for _ in range(rounds // 2):
        play()
    return Work(play, calls_per_turn=rounds)


def _simulation(problem, policy, rounds, runs):
    run = partial(bb.simulate, problem, policy, runs=runs, records=1, progress=False)
    rehearsal = partial(run, rounds=3)
    return Work(partial(run, rounds=rounds), rounds * runs, calls_per_turn=1, rehearsal=rehearsal)


def _round_seconds(problem_of, policy_of, size):
    """Live, and simulated."""
    problem = problem_of(size)
    policy = policy_of(problem)
    rounds = 20 if problem.chooses_nodes or problem.oracle.fractional else 200
    simulated = _seconds(_simulation(problem, policy, rounds, 2))
    return _seconds(_live(problem, policy, rounds)), simulated


def _table(rows):
    table = pd.DataFrame(_uniform(rows, 4).round(4), columns=list("abcd"))
    return table.assign(y=np.sin(5 * table).sum(axis=1))


def _optimizer(rows, results=30, batch=None, objectives=None, **rules):
    table = _table(rows).assign(z=lambda it: it.a * it.b, ligand=lambda it: it.index % 6)
    table["heat"] = table.index // 6 % 3
    inputs = [*"abcd", *["ligand", "heat"] * bool(rules)]
    optimizer = bb.Optimizer(table[inputs], objectives=objectives, seed=0)
    outcomes = table[list(objectives)] if objectives else table.y
    optimizer.tell(table[:results], outcomes[:results])

    def step():
        new = optimizer.ask(batch, **rules)
        optimizer.tell(new, outcomes.loc[new.index])

    return Work(step, calls_per_turn=2)


def _box(dimensions):
    points, space = _uniform(30, dimensions), dict.fromkeys(range(dimensions), (0, 1))
    optimizer = bb.Optimizer(space, seed=0)
    optimizer.tell(pd.DataFrame(points), np.sin(5 * points[:, 0]))
    return Work(
        lambda: optimizer.tell(new := optimizer.ask(), np.sin(5 * new[0])), calls_per_turn=2
    )


def _process(size):
    posterior = bb.GaussianProcess(points := _uniform(size, 3), MaternKernel(), 0.1)
    posterior.update(range(100), np.sin(4 * points[:100]).sum(1))
    return posterior


def _paths(size):
    posterior, points = _process(100), _uniform(size, 3)
    return Work(lambda: posterior.sample_paths(16)(points))


def _maxima(count):
    return Work(partial(_process(100).sample_paths(count).maximize, [[0] * 3, [1] * 3]))


def _identification(size):
    problem, learner = _top(size), algorithms.clucb(size, _TOP, noise_std=0.5)
    return Work(partial(bb.identify, problem, learner, budget=1000, runs=10, progress=False))


def _on_log(call):
    def build(rows):
        items, clicks = (_uniform(rows, 2) * [30, 1.05]).astype(int).T
        log = pd.DataFrame({"item": items, "click": clicks, "propensity": 1 / 30})
        return Work(partial(call, bb.Policy(bb.BetaBernoulli(30), bb.Thompson(), bb.TopK(1)), log))

    return build


def _pyro_fit(size):
    import pyro

    arms, model = np.arange(10 * size) % size, refitted.logistic(pyro, pyro.distributions, size)
    clicks = 1.0 * (_uniform(10 * size) < _uniform(size)[arms])
    return Work(lambda: bb.PyroPosterior(model, size).update(arms, clicks), calls_per_turn=1)


def _sweep(cells):
    def study(gap):
        problem = bb.problems.Bernoulli([0.5, 0.5 - gap], bb.TopK(1))
        return problem, bb.default_policy(problem)

    grid = {"gap": np.linspace(0.01, 0.4, cells).tolist()}
    return Work(partial(bb.sweep, study, grid, rounds=200, runs=10, progress=False))


def _saving(size):
    policy, path = bb.default_policy(_featured(size)), Path(tempfile.mkdtemp(), "policy.bb")
    return Work(lambda: (policy.save(path), bb.load(path), path.unlink()))


def _many_runs(runs):
    problem = _ranking(16)
    return replace(_simulation(problem, bb.default_policy(problem), 100, runs), units=1)


def _on_graph(call):
    return lambda edges: Work(partial(call, power_law_graph(edges)), calls_per_turn=1)


_CALLS = {
    "`Optimizer` step, candidates": (2000, _optimizer),
    "`Optimizer` step, results": (100, lambda size: _optimizer(2000, size)),
    "`Optimizer` step, ranges": (10, _box),
    "a batch of 8 for two objectives, candidates": (
        2000,
        partial(_optimizer, batch=8, objectives={"y": "max", "z": "min"}),
    ),
    "a plate of 12 under rules, candidates": (
        2000,
        partial(_optimizer, batch=12, same=["heat"], at_most={"ligand": 3}),
    ),
    "`select_batch` of 8, arms": (
        3000,
        lambda size: Work(partial(bb.select_batch, _process(size), bb.UCB(2.0), 8)),
    ),
    "16 sample paths, points": (10_000, _paths),
    "the maxima of sample paths, paths": (10, _maxima),
    "`identify`, 10 runs of 1,000 samples, arms": (50, _identification),
    "`evaluate`, rows": (10_000, _on_log(bb.evaluate)),
    "`replay`, rows": (100_000, _on_log(bb.replay)),
    "a logit-normal Pyro fit, arms with 10 clicks each": (50, _pyro_fit),
    "`sweep`, cells": (10, _sweep),
    "`save` and `load`, arms with 16 features": (20_000, _saving),
    "`explain`, arms": (1000, lambda size: Work(bb.default_policy(_ranking(size)).explain)),
    "`simulate` of 100 rounds, runs": (1000, _many_runs),
    "`expected_spread`, edges": (100_000, _on_graph(lambda g: bb.expected_spread(g, 0.02, [1, 2]))),
    "`edge_features`, edges": (100_000, _on_graph(bb.edge_features)),
}


def _edge_list(edges):
    graph = _grid(edges)
    return pd.DataFrame(
        {"from": graph.tails, "to": graph.heads, "weight": _uniform(graph.num_edges) / 3}
    )


def _ratings(rows):
    columns = (_uniform(rows, 3) ** [1, 3, 1] * [rows // 100, rows // 20, 5]).astype(int)
    return pd.DataFrame(columns, columns=["user", "item", "rating"])


def _half_done(rows):
    return _table(rows).assign(y=lambda table: table.y.where(table.index < 40))


_QUICK = "--rounds", "50", "--runs", "2"
_COMMANDS = {
    "`seeds`, edges": (100_000, _edge_list, "seeds", "-k", "10", "--undirected"),
    "`suggest`, rows": (5000, _half_done, "suggest", "--target", "y", "--batch", "5"),
    "`run ranking`, ratings": (100_000, _ratings, "run ranking", *_QUICK),
    "`run routing`, edges": (
        20_000,
        _edge_list,
        "run routing",
        "--source",
        "0",
        "--target",
        "99",
        *_QUICK,
    ),
    "`run spanning-tree`, edges": (20_000, _edge_list, "run spanning-tree", *_QUICK),
    "`run matching`, rows": (100, None, "run matching", *_QUICK, "--rows"),
    "`run influence`, edges": (10_000, _edge_list, "run influence", "--rounds", "5", "--runs", "2"),
    "`run pool`, rows": (2000, _table, "run pool", "--target", "y", *_QUICK),
    "`run sensors`, sensors": (
        100,
        lambda n: pd.DataFrame(_uniform(3000, n)).add_prefix("s"),
        "run sensors",
        *_QUICK,
    ),
}


def _seconds(work):
    return Row("", work, turns=1).measure()[0]


def _command_seconds(table_of, command, options, size):
    """Within this process, so that Python's start hides no growth."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if table_of:
            table_of(size).to_csv("input.csv", index=False)
        words = [*command.split(), *options, "input.csv" if table_of else str(size)]

        def run():
            try:
                with redirect_stdout(io.StringIO()), redirect_stderr(said := io.StringIO()):
                    main(words)
            except SystemExit as end:
                if end.code:
                    raise RuntimeError(said.getvalue()) from None

        return Work(run, calls_per_turn=1).turn()


def _sizes(usual):
    return usual // 10, usual, 10 * usual


def _cells(seconds):
    growth = seconds[2] / seconds[1]
    return ", ".join(map(duration, seconds)), f"{growth:.1f}x" + " STEEP" * (growth > _MOST_GROWTH)


def print_tables():
    """Each time is at a tenth of the usual size, at that size, and at ten times that."""
    print_head("Rounds", "Usual arms", "Live", "Growth", "Simulated", "Growth")
    for name, (usual, problem_of, *own) in _POLICIES.items():
        measure = partial(_round_seconds, problem_of, *(own or [bb.default_policy]))
        live, simulated = zip(*map(measure, _sizes(usual)), strict=True)
        print_row(name, f"{usual:,}", *_cells(live), *_cells(simulated))
    print()
    print_head("Work, and what is counted", "Usual size", "Time", "Growth")
    for name, (usual, work_of) in _CALLS.items():
        print_row(name, f"{usual:,}", *_cells([_seconds(work_of(it)) for it in _sizes(usual)]))
    for name, (usual, table_of, command, *options) in _COMMANDS.items():
        measure = partial(_command_seconds, table_of, command, options)
        measure(usual // 10)  # compiles
        print_row(name, f"{usual:,}", *_cells(list(map(measure, _sizes(usual)))))
