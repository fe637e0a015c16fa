"""Every feature at a small size, a usual one and ten times that, through each interface."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
from gpytorch.kernels import MaternKernel

import bayesband as bb
from benchmarks.harness import Row, Work, duration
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


# Each has its usual number of arms, the problem, and the policy if that is not the default.
_POLICIES = {
    "ranking": (1000, _ranking),
    "ranking, KL-UCB": (1000, _ranking, lambda it: bb.algorithms.cascade_kl_ucb(it.num_arms, 4)),
    "features, 0/1 outcomes": (3000, _featured),
    "logistic, Thompson": (3000, _featured, _with(lambda it: bb.BayesianLogistic(it.features))),
    "contexts": (1000, lambda size: bb.problems.Contextual(_uniform(16), _TOP, size)),
    "drift": (1000, lambda size: bb.problems.Drifting(_uniform(3, size), _TOP, 500)),
    "Gaussian process": (3000, _smooth),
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


def _live(problem, policy):
    given = {"features": problem.features} if isinstance(problem, bb.problems.Contextual) else {}
    outcomes = (_uniform(101, problem.num_arms) < 0.1) * 1.0

    def play():
        action = policy.ask(**given)
        if problem.chooses_nodes:
            action = np.arange(policy.t % 50, problem.num_arms, 50)
        policy.tell(action, outcomes[policy.t % 101, : len(action)], **given)

    # Past the first rounds, in which a model is refitted nearly every time.
    for _ in range(0 if problem.chooses_nodes or problem.oracle.fractional else 300):
        play()
    return Work(play, calls_per_turn=30)


def _simulated(problem, policy):
    rounds = 30 if problem.chooses_nodes or problem.oracle.fractional else 100
    run = partial(bb.simulate, problem, policy, rounds=rounds, runs=4, records=1, progress=False)
    return Work(run, 4 * rounds, calls_per_turn=1)


def _playing(interface, problem_of, policy_of, size):
    problem = problem_of(size)
    return interface(problem, policy_of(problem))


def _table(rows):
    table = pd.DataFrame(_uniform(rows, 4).round(4), columns=list("abcd"))
    return table.assign(y=np.sin(5 * table).sum(axis=1))


def _optimizer(rows):
    table = _table(rows)
    optimizer = bb.Optimizer(table[list("abcd")], seed=0)
    optimizer.tell(table[:30], table.y[:30])
    return Work(
        lambda: optimizer.tell(new := optimizer.ask(), table.y[new.index]), calls_per_turn=3
    )


def _saving(size):
    policy, path = bb.default_policy(_featured(size)), Path(tempfile.mkdtemp(), "policy.bb")
    return Work(lambda: (policy.save(path), bb.load(path), path.unlink()))


def _many_runs(runs):
    problem = _ranking(16)
    return Work(partial(bb.simulate, problem, bb.default_policy(problem), rounds=100, runs=runs))


def _on_graph(call):
    return lambda edges: Work(partial(call, power_law_graph(edges)), calls_per_turn=1)


_CALLS = {
    "`Optimizer` step, candidates": (2000, _optimizer),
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
    "`run influence`, edges": (10_000, _edge_list, "run influence", *_QUICK),
    "`run pool`, rows": (2000, _table, "run pool", "--target", "y", *_QUICK),
    "`run sensors`, sensors": (
        100,
        lambda n: pd.DataFrame(_uniform(3000, n)).add_prefix("s"),
        "run sensors",
        *_QUICK,
    ),
}


def _command_seconds(table_of, command, options, size):
    with tempfile.TemporaryDirectory() as folder:
        table_of(size).to_csv(Path(folder, "input.csv"), index=False)
        words = [sys.executable, "-m", "bayesband", *command.split(), "input.csv", *options]
        start = perf_counter()
        subprocess.run(words, cwd=folder, check=True, capture_output=True)
        return perf_counter() - start


def _seconds(work_of, size):
    return Row("", work_of(size), turns=3).measure()[0]


def _cases():
    for name, (usual, problem_of, *own) in _POLICIES.items():
        for kind, interface in (("live round", _live), ("simulated round", _simulated)):
            work_of = partial(_playing, interface, problem_of, *(own or [bb.default_policy]))
            yield f"{name}, {kind}, arms", usual, partial(_seconds, work_of)
    for name, (usual, work_of) in _CALLS.items():
        yield name, usual, partial(_seconds, work_of)
    for name, (usual, table_of, command, *options) in _COMMANDS.items():
        yield name, usual, partial(_command_seconds, table_of, command, options)


def print_table():
    print("| Work, and what is counted | Usual size | A tenth | Usual | Ten times | Growth |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, usual, seconds_of in _cases():
        seconds = [seconds_of(size) for size in (usual // 10, usual, 10 * usual)]
        growth = seconds[2] / seconds[1]
        verdict = f"{growth:.1f}x" + " STEEP" * (growth > _MOST_GROWTH)
        print(
            f"| {' | '.join([name, f'{usual:,}', *map(duration, seconds), verdict])} |", flush=True
        )
