"""CUDA against this library on the CPU. It needs no peers."""

import torch

import bayesband as bb
from benchmarks.bandits import attractions, simulation
from benchmarks.harness import Row, Work
from benchmarks.oracles import grid_edges, on_fresh_weights


def _batch_on_cuda(oracle, num_arms, batch=4096):
    generator = torch.Generator("cuda").manual_seed(0)
    scores = torch.rand(batch, num_arms, dtype=torch.float64, device="cuda", generator=generator)

    def call():
        oracle(scores)
        torch.cuda.synchronize()

    return Work(call, batch)


def rows():
    problem = bb.problems.Ranking(attractions(16, 4), 4)
    for name, acquisition in (("Thompson", bb.Thompson()), ("KL-UCB", bb.KLUCB())):
        policy = bb.Policy(bb.BetaBernoulli(16), acquisition, bb.TopK(4), bb.Cascade())
        for runs, rounds in ((20, 20_000), (1000, 10_000), (1_000_000, 500)):
            cuda = simulation(problem, policy, rounds, runs, "cuda")
            cpu = simulation(problem, policy, 2000, min(runs, 100))
            yield Row(f"CUDA simulate {name}, {runs:,} runs, per run and round", cuda, cpu, "CPU")
    grid = bb.Graph(grid_edges(30), directed=False)
    oracles = {
        "shortest path, 30x30 grid": bb.ShortestPath(grid, 0, 899),
        "longest path, 30x30 grid": bb.LongestPath(bb.Graph(grid_edges(30)), 0, 899),
        "spanning tree, 30x30 grid": bb.SpanningTree(grid),
        "matching, 50x50": bb.Matching(50, 50),
    }
    for name, oracle in oracles.items():
        works = (
            _batch_on_cuda(oracle, oracle.num_arms),
            on_fresh_weights(oracle, (oracle.num_arms,)),
        )
        yield Row(f"CUDA {name}, per input of 4,096", *works, "CPU", 20)
    yield _sample_paths()


def _sample_paths():
    from gpytorch.kernels import MaternKernel

    pool = torch.rand(1_000_000, 6, dtype=torch.float64, device="cuda")
    posterior = bb.GaussianProcess(pool[:1000], MaternKernel(), 0.1)
    posterior.update(range(1000), pool[:1000].sin().sum(1))

    def call():
        posterior.sample_paths(1000).top_k(10, pool)
        torch.cuda.synchronize()

    return Row(
        "CUDA top 10 of 1,000 sample paths at 1,000,000 points, n=1,000", Work(call), turns=3
    )
