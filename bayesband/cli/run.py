"""The arguments of `bayesband run` and its subcommands."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from bayesband.cli.settings import Settings, with_settings

app = typer.Typer(rich_markup_mode=None)

Cost = Annotated[str | None, typer.Option(help="The column of mean costs.")]
Noise = Annotated[
    float, typer.Option(min=0, max=1, help="Each cost varies by up to this share of its mean.")
]
TableFile = Annotated[
    Path, typer.Argument(help="A table of experiments: CSV, TSV, xlsx or Parquet.")
]
Target = Annotated[str, typer.Option(help="The column of outcomes, by name or number.")]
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
    from bayesband.cli import studies

    studies.report(studies.built_in(), settings)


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
    from bayesband.cli import studies
    from bayesband.readers.ratings import read_ratings

    ratings = read_ratings(file, user=user_column, item=item_column, rating=rating_column)
    studies.report(studies.ranking(ratings, k, items, dimensions, liked, settings), settings)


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
    from bayesband.cli import networks, studies

    network = networks.read_costs(file, (source_column, target_column), undirected, cost, flow)
    studies.report(studies.routing(network, source, target, noise), settings)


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
    from bayesband.cli import networks, studies

    network = networks.read_costs(file, (source_column, target_column), True, cost)
    studies.report(studies.spanning_tree(network, noise), settings)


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
    from bayesband.cli import studies

    studies.report(studies.matching(rows, columns, settings.seed), settings)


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
    from bayesband.cli import networks, studies

    network = networks.read_network(file, (source_column, target_column), undirected, probability)
    studies.report(studies.influence(network, k, epsilon, settings.rounds), settings)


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
    from bayesband.cli import optimization_studies, studies
    from bayesband.readers.experiments import read_experiments

    experiments = read_experiments(table, target, ignore or (), category or (), sheet)
    print(optimization_studies.describe_pool(experiments), file=sys.stderr)
    compare = partial(optimization_studies.pool, experiments, not minimize, batch, settings)
    studies.publish(f"Finding the {'least' if minimize else 'most'} {target}", compare, settings)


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
    from bayesband.cli import optimization_studies, studies

    study = optimization_studies.sensors(
        file, test, in_rows, ignore or (), sheet, not minimize, settings
    )
    studies.report(study, settings)
