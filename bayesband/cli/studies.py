"""What each `bayesband run` compares, and how it reports."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import bayesband as bb
from bayesband.backend.arrays import CPU, as_device, check_size
from bayesband.backend.precision import as_dtype
from bayesband.cli.cluster import cluster_of
from bayesband.cli.networks import Network, describe
from bayesband.cli.settings import Settings
from bayesband.policies.learner import Learner
from bayesband.readers.cells import lookalikes

_USUAL_SEEDS = 10


class Study(NamedTuple):
    title: str
    problem: bb.problems.Problem
    policies: dict[str, Learner]
    summary: str = ""
    """How its file was understood."""


def report(study: Study, settings: Settings) -> None:
    as_device(settings.device)  # checked before a cluster starts; "cuda" stays free for any card
    dtype = as_dtype(settings.dtype)
    policies = study.policies | {"Default": bb.default_policy(study.problem)}
    rounds, runs, seed, *_ = settings

    def compare(executor: Any) -> bb.Results:
        return bb.simulate(
            study.problem,
            policies,
            rounds=rounds,
            runs=runs,
            seed=seed,
            device=settings.device,
            dtype=dtype,
            executor=executor,
            checkpoint=settings.checkpoint,
        )

    if study.summary:
        print(study.summary, file=sys.stderr)
    publish(study.title, compare, settings)


def publish(title: str, compare: Callable[[Any], bb.Results], settings: Settings) -> None:
    """`compare` takes a Dask client or `None`."""
    out = Path(settings.out)
    if out.exists() and not out.is_dir():
        raise ValueError(f"--out must be a folder, but {out} is a file")
    out.mkdir(parents=True, exist_ok=True)
    # Made first, so that a folder that cannot be written is found before the work and not after.
    with TemporaryDirectory(dir=out) as scratch, cluster_of(settings) as client:
        print(title, flush=True)
        print(results := compare(client))
        figure = Figure(figsize=(8, 5), layout="constrained")
        figure.suptitle(title, parse_math=False, wrap=True)
        results.plot(figure.subplots())
        figure.savefig(Path(scratch, "regret.png"), dpi=150)
        results.to_frame().to_csv(Path(scratch, "regret.csv"), index=False)
        for name in ("regret.png", "regret.csv"):
            Path(scratch, name).replace(out / name)
    print(f"Wrote {out / 'regret.png'} and {out / 'regret.csv'}")


def _click_policies(num_items: int, k: int) -> dict[str, Learner]:
    thompson = bb.Policy(bb.BetaBernoulli(num_items), bb.Thompson(), bb.TopK(k), bb.Cascade())
    return {"CascadeKL-UCB": bb.algorithms.cascade_kl_ucb(num_items, k), "Thompson": thompson}


def built_in() -> Study:
    problem = bb.problems.Ranking([0.2] * 4 + [0.05] * 12, k=4)
    policies = {"CascadeUCB1": bb.algorithms.cascade_ucb1(16, 4), **_click_policies(16, 4)}
    return Study("Ranking 4 of 16 items from clicks", problem, policies)


def ranking(
    ratings: pd.DataFrame,
    k: int,
    items: int,
    dimensions: int,
    liked: float | None,
    settings: Settings,
) -> Study:
    problem = bb.problems.Ratings(
        ratings, k, items=items, dimensions=dimensions, liked=liked, seed=settings.seed
    )
    features = problem.features
    policies = {
        **_click_policies(problem.num_arms, k),
        "CascadeLinUCB": bb.algorithms.cascade_lin_ucb(features, k, horizon=settings.rounds),
        "CascadeLinTS": bb.algorithms.cascade_lin_ts(features, k),
    }
    title = (
        f"Ranking {k} of {problem.num_arms:,} items for {problem.num_rows:,} users, "
        f"who click at a rating of {problem.liked:g} or more"
    )
    summary = ratings.attrs["summary"]
    if repeats := ratings.duplicated(["user", "item"]).sum():
        summary += f" Ratings replaced by a later one of the same user and item: {repeats:,}."
    for role in ("user", "item"):
        if doubt := lookalikes(ratings[role].cat.categories):
            summary += f" The {role}s {doubt}, and are kept apart."
    return Study(title, problem, policies, summary)


def routing(network: Network, source: str, target: str, noise: float) -> Study:
    graph, means, column, summary = network
    oracle = bb.ShortestPath(graph, _node(graph, source), _node(graph, target))
    problem, best = _varying(means, noise, oracle), oracle(means)
    title = (
        f"Routing from {source} to {target} over {graph.num_edges:,} edges "
        f"(best route: {len(best)} edges, {column} {float(oracle.value(best, means)):.6g})"
    )
    policies = _cost_policies(problem, "CombUCB1", bb.algorithms.comb_ucb1)
    return Study(title, problem, policies, summary)


def spanning_tree(network: Network, noise: float) -> Study:
    graph, means, column, summary = network
    oracle = bb.SpanningTree(graph)
    problem, best = _varying(means, noise, oracle), oracle(means)
    kind = "tree" if len(best) == graph.num_nodes - 1 else "forest"
    title = (
        f"Spanning {graph.num_nodes:,} nodes with {len(best):,} of {graph.num_edges:,} edges "
        f"(best {kind}: {column} {float(oracle.value(best, means)):.6g})"
    )
    return Study(title, problem, _cost_policies(problem, "OMM", bb.algorithms.omm), summary)


def matching(rows: int, columns: int, seed: int) -> Study:
    oracle, size = bb.Matching(rows, columns), rows * columns
    check_size((rows, columns), CPU)
    problem = bb.problems.Bernoulli(np.random.default_rng(seed).random(size), oracle)
    policies: dict[str, Learner] = {
        "LLR": bb.algorithms.llr(size, oracle),
        "CombUCB1": bb.algorithms.comb_ucb1(size, oracle),
        "Thompson": bb.algorithms.comb_ts(size, oracle),
    }
    return Study(f"Matching {rows:,} rows to {columns:,} columns from clicks", problem, policies)


def influence(network: Network, k: int | None, epsilon: float, rounds: int) -> Study:
    graph = network.graph
    k = k or max(min(_USUAL_SEEDS, graph.num_nodes // 4), 1)
    problem = bb.problems.Influence(graph, network.values, k, epsilon=epsilon)
    linear = graph, k, bb.edge_features(graph)
    policies: dict[str, Learner] = {
        "CUCB": bb.algorithms.cucb(graph.num_edges, problem.oracle),
        "Thompson": bb.algorithms.comb_ts(graph.num_edges, problem.oracle),
        "IMLinUCB": bb.algorithms.im_lin_ucb(*linear, horizon=rounds, epsilon=epsilon),
        "IMLinTS": bb.algorithms.im_lin_ts(*linear, epsilon=epsilon),
    }
    return Study(f"Seeding {k} of {describe(network)}", problem, policies, network.summary)


def _varying(means: np.ndarray, noise: float, oracle: bb.Oracle) -> bb.problems.Problem:
    return bb.problems.Uniform(means * (1 - noise), means * (1 + noise), oracle)


def _cost_policies(
    problem: bb.problems.Problem, name: str, published: Callable[..., Learner]
) -> dict[str, Learner]:
    size, oracle = problem.num_arms, problem.oracle
    return {
        name: published(size, oracle, max_outcome=problem.outcome_range.high or 1.0),
        "Greedy": bb.Policy(bb.NormalGamma(size), bb.Greedy(), oracle),
        "Thompson": bb.Policy(bb.NormalGamma(size), bb.Thompson(), oracle),
    }


def _node(graph: bb.Graph, typed: str) -> Hashable:
    """The label that the user typed; a file's labels are ints if all of them can be."""
    return next((node for node in graph.nodes if str(node) == typed.strip()), typed)
