"""CUDA against this library on the CPU, and against BoTorch on the same card."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
import torch

import bayesband as bb
from benchmarks.bandits import attractions, simulation
from benchmarks.harness import Row, Work
from benchmarks.many_observations import Regression, botorch_draws
from benchmarks.oracles import grid_edges, on_fresh_weights

_POINTS_PER_BOTORCH_CHUNK = 1 << 15


@dataclass
class Goal:
    """A row, with what it must meet beside its ratio."""

    row: Row
    most_seconds: float | None = None
    most_bytes: float | None = None


@dataclass
class Bench:
    """`small` shrinks every size, to try the code where the times do not matter."""

    device: str = "cuda"
    small: bool = False

    def size(self, full: int, small: int) -> int:
        return small if self.small else full

    def work(self, call, units=1) -> Work:
        def finished():
            call()
            if self.device == "cuda":
                torch.cuda.synchronize()

        return Work(finished, units)

    def uniform(self, *shape):
        generator = torch.Generator(self.device).manual_seed(0)
        return torch.rand(shape, dtype=torch.float64, device=self.device, generator=generator)

    def ranking(self, acquisition, runs, rounds) -> Work:
        problem = bb.problems.Ranking(attractions(16, 4), 4)
        policy = bb.Policy(bb.BetaBernoulli(16), acquisition, bb.TopK(4), bb.Cascade())
        return simulation(problem, policy, self.size(rounds, 10), runs, self.device)

    def solving(self, oracle, batch) -> Work:
        return self.work(partial(oracle, self.uniform(batch, oracle.num_arms)), batch)


def _rankings(bench, runs, rounds):
    for name, acquisition in (("Thompson", bb.Thompson()), ("KL-UCB", bb.KLUCB())):
        ours = bench.ranking(acquisition, runs, rounds)
        cpu = Bench("cpu", bench.small).ranking(acquisition, min(runs, 100), 2000)
        yield Row(f"simulate {name}, {runs:,} runs, per run and round", ours, cpu, "CPU")


def many_runs(bench: Bench) -> Iterator[Goal]:
    for row in _rankings(bench, bench.size(1_000_000, 100), 500):
        yield Goal(row, most_seconds=1 / 1000e6)


def few_runs(bench: Bench) -> Iterator[Goal]:
    for row in _rankings(bench, 20, 20_000):
        yield Goal(row, most_seconds=10e-6 / 20)


def sample_paths(bench: Bench) -> Iterator[Goal]:
    from botorch.models import SingleTaskGP
    from gpytorch.kernels import MaternKernel

    pool, n = bench.uniform(bench.size(1_000_000, 500), 6), bench.size(1000, 20)
    values = pool[:n].sin().sum(1, keepdim=True)
    posterior = bb.GaussianProcess(pool[:n], MaternKernel(), 0.1)
    posterior.update(range(n), values[:, 0])
    noise = torch.full_like(values, 0.01)
    model = SingleTaskGP(
        pool[:n], values, noise, covar_module=MaternKernel(), outcome_transform=None
    ).eval()

    def peer():
        size = _POINTS_PER_BOTORCH_CHUNK
        tops = [values.topk(10) for values in botorch_draws(model, n, pool, size)]
        best, kept = torch.cat([top.values for top in tops], 1).topk(10)
        rows = torch.cat([top.indices + i * size for i, top in enumerate(tops)], 1)
        return best, rows.gather(1, kept)

    label = f"top 10 of {n:,} sample paths at {len(pool):,} points, n={n:,}"

    def ours(dtype):
        return bench.work(lambda: posterior.sample_paths(n, dtype=dtype).top_k(10, pool))

    row = Row(f"{label}, float64", ours(torch.float64), bench.work(peer), "BoTorch", 2, turns=3)
    yield Goal(row, 0.25, 4e9)
    yield Goal(Row(f"{label}, float32", ours(torch.float32), turns=3), 0.25, 4e9)
    box = torch.stack([pool.amin(0), pool.amax(0)])
    paths = posterior.sample_paths(bench.size(1000, 2))
    yield Goal(
        Row(f"the maxima of {paths.n:,} paths", bench.work(lambda: paths.maximize(box)), turns=1)
    )


def many_observations(bench: Bench) -> Iterator[Goal]:
    data = Regression(bench.size(100_000, 100), bench.size(50_000, 100), bench.device)
    label = (
        f"GP fit to {len(data.points):,} observations, then 96 draws over {len(data.candidates):,}"
    )
    yield Goal(Row(label, bench.work(data.fit_and_draw), turns=3), 5.0, 4e9)


def _oracles():
    grid = bb.Graph(grid_edges(30), directed=False)
    return {
        "shortest path, 30x30 grid": bb.ShortestPath(grid, 0, 899),
        "longest path, 30x30 grid": bb.LongestPath(bb.Graph(grid_edges(30)), 0, 899),
        "spanning tree, 30x30 grid": bb.SpanningTree(grid),
        "matching, 50x50": bb.Matching(50, 50),
    }


def batched_oracles(bench: Bench) -> Iterator[Goal]:
    batch = bench.size(4096, 4)
    for name, oracle in _oracles().items():
        works = bench.solving(oracle, batch), on_fresh_weights(oracle, (oracle.num_arms,))
        yield Goal(Row(f"{name}, per input of {batch:,}", *works, "CPU", 50))


def influence(bench: Bench) -> Iterator[Goal]:
    from benchmarks.influence import power_law_graph

    graph = power_law_graph(bench.size(10_000_000, 2000))
    chances = torch.as_tensor(1 / np.bincount(graph.heads)[graph.heads], device=bench.device)
    ours = bench.work(partial(bb.InfluenceMaximization(graph, 50), chances))
    yield Goal(Row(f"influence, k=50, {graph.num_edges:,} edges", ours, turns=3), 1.0)


GOALS = {
    "G1": many_runs,
    "G2": few_runs,
    "G3": sample_paths,
    "G4": batched_oracles,
    "G5": influence,
    "G6": many_observations,
}
GROWING = {
    "simulate Thompson, runs": lambda bench, size: bench.ranking(
        bb.Thompson(), size, max(min(400_000 // size, 4000), 200)
    ),
    "shortest path, 30x30 grid, inputs": lambda bench, size: bench.solving(
        _oracles()["shortest path, 30x30 grid"], size
    ),
}
"""Work of a given size, for finding the size at which CUDA starts to win."""


def rows() -> Iterator[Row]:
    goals = (goal.row for make in GOALS.values() for goal in make(Bench()))
    for row in chain(_rankings(Bench(), 1000, 10_000), goals):
        yield replace(row, label=f"CUDA {row.label}")
