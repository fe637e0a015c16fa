"""`bayesband run` and its subcommands: the options of each, and what it compares.

`--help` must load neither NumPy nor torch, so what needs them is reached through the lazy `bb` or
imported inside a command.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import bayesband as bb
from bayesband.cli.report import publish, report
from bayesband.cli.settings import Settings, with_settings

_USUAL_SEEDS = 10
_GP_UCB_PAPERS_SCALE = 0.2

app = typer.Typer(rich_markup_mode=None)

Cost = Annotated[str | None, typer.Option(help="The column of mean costs.")]
Noise = Annotated[
    float, typer.Option(min=0, max=1, help="Each cost varies by up to this fraction of its mean.")
]
TableFile = Annotated[
    Path, typer.Argument(help="A table of experiments: CSV, TSV, xlsx or Parquet.")
]
Target = Annotated[list[str], typer.Option(help="The column of outcomes, by name or number.")]
Batch = Annotated[int, typer.Option(min=1, help="Experiments chosen at a time.")]
Minimize = Annotated[bool, typer.Option("--minimize", help="Less is better.")]
Ignore = Annotated[list[str] | None, typer.Option(help="A column that is no input. Repeatable.")]
Category = Annotated[
    list[str] | None, typer.Option(help="A column of choices, even if numeric. Repeatable.")
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of an xlsx file that has several.")]
GraphFile = Annotated[
    Path,
    typer.Argument(help="An edge list, TNTP, DIMACS, GraphML, GML, GEXF, Pajek or Matrix Market."),
]
SourceColumn = Annotated[str | None, typer.Option(help="Where edges start, by name or number.")]
TargetColumn = Annotated[str | None, typer.Option(help="Where edges end, by name or number.")]
Undirected = Annotated[bool, typer.Option("--undirected", help="Edges run both ways.")]
Probability = Annotated[
    str | None,
    typer.Option(
        "-p",
        "--probability",
        help="A column, a number, or 1/in-degree.  [default: the file's column, or 1/in-degree]",
    ),
]
Epsilon = Annotated[
    float, typer.Option(help="Seeds reach at least 1 - 1/e - epsilon of the best spread.")
]


@app.callback(invoke_without_command=True)
@with_settings(rounds=100_000)
def built_in(settings: Settings) -> None:
    """Compare algorithms: print a table, and write a regret plot and a CSV.

    With no subcommand, rank 4 of 16 items from clicks, in 20 runs of 100,000 rounds.
    """
    problem = bb.problems.Ranking([0.2] * 4 + [0.05] * 12, k=4)
    policies = {"CascadeUCB1": bb.algorithms.cascade_ucb1(16, 4), **_click_policies(16, 4)}
    report("Ranking 4 of 16 items from clicks", problem, policies, settings)


@app.command()
@with_settings(rounds=20_000, runs=10)
def ranking(
    settings: Settings,
    file: Annotated[Path, typer.Argument(help="A table of user, item and rating.")],
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="Items in a list.")] = 4,
    items: Annotated[int, typer.Option(min=1, help="Keep this many most liked items.")] = 3000,
    dimensions: Annotated[int, typer.Option(min=1, help="Features of each item.")] = 20,
    liked: Annotated[
        float | None,
        typer.Option(
            help="The least rating that is a like.  [default: 60% up the scale, or any count]"
        ),
    ] = None,
    user_column: Annotated[str | None, typer.Option(help="The users, by name or number.")] = None,
    item_column: Annotated[str | None, typer.Option(help="The items, likewise.")] = None,
    rating_column: Annotated[str | None, typer.Option(help="The ratings, likewise.")] = None,
) -> None:
    """Learn which items to list, from ratings.

    An SVD of half the users gives item features, and the other half are replayed. By default there
    are 10 runs of 20,000 rounds.
    """
    from bayesband.validation.cells import lookalikes

    ratings = bb.read_ratings(file, user=user_column, item=item_column, rating=rating_column)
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
    report(title, problem, policies, settings, summary)


@app.command()
@with_settings(rounds=2_000)
def routing(
    settings: Settings,
    file: GraphFile,
    source: Annotated[str, typer.Option(help="The node where the route starts.")],
    target: Annotated[str, typer.Option(help="The node where the route ends.")],
    cost: Cost = None,
    flow: Annotated[
        Path | None, typer.Option(help="Take the costs from this file, such as a TNTP flow file.")
    ] = None,
    noise: Noise = 0.5,
    undirected: Undirected = False,
    source_column: SourceColumn = None,
    target_column: TargetColumn = None,
) -> None:
    """Learn the cheapest route through a network.

    By default there are 20 runs of 2,000 rounds.
    """
    from bayesband.cli.networks import read_costs

    ends = source_column, target_column
    graph, means, column, summary = read_costs(file, ends, undirected, cost, flow)
    oracle = bb.ShortestPath(graph, _node(graph, source), _node(graph, target))
    problem, best = _noisy_costs(means, noise, oracle), oracle(means)
    title = (
        f"Routing from {source} to {target} over {graph.num_edges:,} edges "
        f"(best route: {len(best)} edges, {column} {float(oracle.value(best, means)):.6g})"
    )
    policies = _cost_policies(problem, "CombUCB1", bb.algorithms.comb_ucb1)
    report(title, problem, policies, settings, summary)


@app.command()
@with_settings(rounds=2_000)
def spanning_tree(
    settings: Settings,
    file: GraphFile,
    cost: Cost = None,
    noise: Noise = 0.5,
    source_column: SourceColumn = None,
    target_column: TargetColumn = None,
) -> None:
    """Learn the cheapest tree that joins all nodes.

    Edges run both ways. By default there are 20 runs of 2,000 rounds.
    """
    from bayesband.cli.networks import read_costs

    graph, means, column, summary = read_costs(file, (source_column, target_column), True, cost)
    oracle = bb.SpanningTree(graph)
    problem, best = _noisy_costs(means, noise, oracle), oracle(means)
    kind = "tree" if len(best) == graph.num_nodes - 1 else "forest"
    title = (
        f"Spanning {graph.num_nodes:,} nodes with {len(best):,} of {graph.num_edges:,} edges "
        f"(best {kind}: {column} {float(oracle.value(best, means)):.6g})"
    )
    report(title, problem, _cost_policies(problem, "OMM", bb.algorithms.omm), settings, summary)


@app.command()
@with_settings(rounds=20_000)
def matching(
    settings: Settings,
    rows: Annotated[int, typer.Option(min=1, help="Rows, such as ads.")] = 10,
    columns: Annotated[int, typer.Option(min=1, help="Columns, such as slots.")] = 5,
) -> None:
    """Learn which row to pair with which column.

    Each pair's click rate is drawn from [0, 1]. By default there are 20 runs of 20,000 rounds.
    """
    import numpy as np

    from bayesband.backend.arrays import CPU, check_size

    oracle, size = bb.Matching(rows, columns), rows * columns
    check_size((rows, columns), CPU)
    problem = bb.problems.Bernoulli(np.random.default_rng(settings.seed).random(size), oracle)
    policies = {
        "LLR": bb.algorithms.llr(size, oracle),
        "CombUCB1": bb.algorithms.comb_ucb1(size, oracle),
        "Thompson": bb.algorithms.comb_ts(size, oracle),
    }
    title = f"Matching {rows:,} rows to {columns:,} columns from clicks"
    report(title, problem, policies, settings)


@app.command()
@with_settings(rounds=100, runs=4)
def influence(
    settings: Settings,
    file: GraphFile,
    k: Annotated[
        int | None,
        typer.Option("-k", "--k", min=1, help="Seeds.  [default: 10, or a quarter of the nodes]"),
    ] = None,
    probability: Probability = None,
    undirected: Undirected = False,
    epsilon: Epsilon = 0.1,
    source_column: SourceColumn = None,
    target_column: TargetColumn = None,
) -> None:
    """Learn whom to seed, from the edges that each cascade tries.

    The policies do not know the probabilities. By default there are 4 runs of 100 rounds.
    """
    from bayesband.cli.networks import describe, read_network

    network = read_network(file, (source_column, target_column), undirected, probability)
    graph = network.graph
    k = k or max(min(_USUAL_SEEDS, graph.num_nodes // 4), 1)
    problem = bb.problems.Influence(graph, network.values, k, epsilon=epsilon)
    linear = graph, k, bb.edge_features(graph)
    policies = {
        "CUCB": bb.algorithms.cucb(graph.num_edges, problem.oracle),
        "Thompson": bb.algorithms.comb_ts(graph.num_edges, problem.oracle),
        "IMLinUCB": bb.algorithms.im_lin_ucb(*linear, horizon=settings.rounds, epsilon=epsilon),
        "IMLinTS": bb.algorithms.im_lin_ts(*linear, epsilon=epsilon),
    }
    report(f"Seeding {k} of {describe(network)}", problem, policies, settings, network.summary)


@app.command()
@with_settings(rounds=50, runs=12)
def pool(
    settings: Settings,
    table: TableFile,
    target: Target,
    batch: Batch = 1,
    minimize: Minimize = False,
    ignore: Ignore = None,
    category: Category = None,
    sheet: Sheet = None,
) -> None:
    """Replay a finished table of experiments.

    After 5 random designs, each strategy chooses the rest. By default there are 12 runs of 50.
    """
    from bayesband.cli.pool import compare, only_target

    column = only_target(target)
    experiments = bb.read_experiments(table, column, ignore or (), category or (), sheet)
    summary = experiments.summary
    if unused := experiments.outcomes.isna().sum():
        summary += f" Rows left out for want of an outcome: {unused:,}."
    print(summary, file=sys.stderr)
    title = f"Finding the {'least' if minimize else 'most'} {target[0]}"
    publish(title, partial(compare, experiments, not minimize, batch, settings), settings)


@app.command()
@with_settings(rounds=50, runs=50)
def sensors(
    settings: Settings,
    file: Annotated[Path, typer.Argument(help="A matrix of readings over time.")],
    test: Annotated[
        Path | None, typer.Option(help="Readings to search.  [default: the last third of FILE]")
    ] = None,
    in_rows: Annotated[
        bool | None,
        typer.Option(
            "--sensors-in-rows/--sensors-in-columns",
            help="[default: as the header shows, or else the shorter side]",
        ),
    ] = None,
    minimize: Minimize = False,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A column that holds no readings. Repeatable.")
    ] = None,
    sheet: Sheet = None,
) -> None:
    """Find the sensor with the highest reading.

    Earlier times give the prior, and each run searches a later one. By default there are 50 runs
    of 50 rounds.
    """

    def read(path: Path) -> Any:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # as in its summary
            return bb.read_readings(path, in_rows, ignore=ignore or (), sheet=sheet)

    earlier = read(file)
    in_rows, summary = earlier.attrs["sensors_in_rows"], earlier.attrs["summary"]
    if empty := earlier.isna().all(axis=1).sum():
        earlier = earlier.dropna(how="all")
        summary += f" Times left out, with no reading: {empty:,}."
    if test is None:
        split = 2 * len(earlier) // 3
        earlier, later = earlier.iloc[:split], earlier.iloc[split:]
    else:
        later = read(test)
        summary += f" For the runs: {later.attrs['summary']}"
        if sorted(later.columns) != sorted(earlier.columns):
            raise ValueError(f"{test} and {file} do not have the same sensors")
        later = later[earlier.columns] if earlier.columns.is_unique else later
    if (known := earlier.count().to_numpy() > 1).any() and not known.all():
        unknown = ", ".join(map(str, earlier.columns[~known]))
        summary += f" Left out, with fewer than 2 readings for the prior: {unknown}."
        earlier, later = earlier.loc[:, known], later.loc[:, known]
    problem = bb.problems.Sensors(
        earlier, later, runs=settings.runs, maximize=not minimize, seed=settings.seed
    )
    rules = {
        "GP-UCB": bb.UCB(bb.schedules.FinitePool(scale=_GP_UCB_PAPERS_SCALE)),
        "GP Thompson": bb.Thompson(),
        "Probability of improvement": bb.ProbabilityOfImprovement(margin=problem.noise_std / 4),
        "Mean only": bb.Greedy(),
    }
    policies = {
        name: bb.Policy(problem.prior, rule, problem.oracle) for name, rule in rules.items()
    }
    title = (
        f"Finding the {'lowest' if minimize else 'highest'} of {problem.num_arms:,} sensors "
        f"({'rows' if in_rows else 'columns'}; prior from {len(earlier):,} times, "
        f"runs from {len(later):,})"
    )
    report(title, problem, policies, settings, summary)


def _click_policies(num_items: int, k: int) -> dict[str, bb.Policy]:
    thompson = bb.Policy(bb.BetaBernoulli(num_items), bb.Thompson(), bb.TopK(k), bb.Cascade())
    return {"CascadeKL-UCB": bb.algorithms.cascade_kl_ucb(num_items, k), "Thompson": thompson}


def _noisy_costs(means: Any, noise: float, oracle: bb.Oracle) -> bb.problems.Problem:
    return bb.problems.Uniform(means * (1 - noise), means * (1 + noise), oracle)


def _cost_policies(
    problem: bb.problems.Problem, name: str, published: Callable[..., bb.Policy]
) -> dict[str, bb.Policy]:
    size, oracle = problem.num_arms, problem.oracle
    return {
        name: published(size, oracle, max_outcome=problem.outcome_range.high or 1.0),
        "Greedy": bb.Policy(bb.NormalGamma(size), bb.Greedy(), oracle),
        "Thompson": bb.Policy(bb.NormalGamma(size), bb.Thompson(), oracle),
    }


def _node(graph: bb.Graph, typed: str) -> Hashable:
    """The label that the user typed; a file's labels are ints if all of them can be."""
    return next((node for node in graph.nodes if str(node) == typed.strip()), typed)
