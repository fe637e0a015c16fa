"""The `bayesband` command. Nothing heavy is imported until a command runs."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import bayesband as bb
from bayesband.cli import run
from bayesband.cli.settings import Seed

app = typer.Typer(add_completion=False, rich_markup_mode=None)
app.add_typer(run.app, name="run")

# Typer exports only this child of its usage error, whose module differs between versions.
_UsageError: Any = typer.BadParameter.__mro__[1]


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Show the version."),
) -> None:
    """Bayesian decisions over sets: which items to rank, which experiment to run next."""
    if version:
        print(f"bayesband {bb.__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _repeatable(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=f"{text} Repeatable.")


Words = list[str] | None


@app.command()
def suggest(
    table: run.TableFile,
    target: Annotated[list[str], _repeatable("COLUMN[:min]", "An objective, by name or number.")],
    batch: run.Batch = 1,
    minimize: run.Minimize = False,
    ignore: run.Ignore = None,
    category: run.Category = None,
    sheet: run.Sheet = None,
    limit: Annotated[Words, _repeatable("COLUMN<=X", "A limit on an outcome, or with >=.")] = None,
    descriptors: Annotated[Words, _repeatable("COLUMN=FILE", "Numbers for each choice.")] = None,
    related: Annotated[list[Path] | None, _repeatable("FILE", "An earlier campaign.")] = None,
    factor: Annotated[
        Words, _repeatable("COLUMN=VALUES", "An input, as a,b,c or LOW..HIGH, in place of a grid.")
    ] = None,
    same: Annotated[Words, _repeatable("COLUMN", "An input that the batch shares.")] = None,
    at_most: Annotated[Words, _repeatable("COLUMN=N", "The most rows with one value.")] = None,
    budget: Annotated[
        Words, typer.Option(metavar="COLUMN=TOTAL", help="The most that the batch may cost.")
    ] = None,
    seed: Seed = 0,
) -> None:
    """Print the experiments to run next, as CSV.

    Rows whose target is empty are the candidates. Write "pending" or "failed" as the target of a
    row that is under way or gave no outcome. The table is never changed.
    """
    from bayesband.cli import suggest

    options = suggest.Options(
        target=target,
        batch=batch,
        minimize=minimize,
        ignore=ignore or [],
        category=category or [],
        sheet=sheet,
        limit=limit or [],
        descriptors=descriptors or [],
        related=related or [],
        factor=factor or [],
        same=same or [],
        at_most=at_most or [],
        budget=budget or [],
        seed=seed,
    )
    suggest.suggest(table, options)


@app.command()
def seeds(
    file: run.GraphFile,
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="How many seeds to choose.")],
    probability: run.Probability = None,
    undirected: run.Undirected = False,
    epsilon: run.Epsilon = 0.1,
    source_column: run.SourceColumn = None,
    target_column: run.TargetColumn = None,
    seed: Seed = 0,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
) -> None:
    """Print the nodes from which an independent cascade spreads furthest, best first."""
    from bayesband.cli import networks

    network = networks.read_network(file, (source_column, target_column), undirected, probability)
    networks.print_seeds(network, k, epsilon, seed, device)


def _describe(error: BaseException) -> str:
    if isinstance(error, _UsageError):
        return error.format_message()
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "out of memory; try fewer runs or a smaller input"
    return str(error.args[0]) if isinstance(error, KeyError) else str(error)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends it with one line and a non-zero status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected, it would otherwise have the locale's encoding, and could not be read back.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        command = typer.main.get_command(app)
        status = command.main(arguments, prog_name="bayesband", standalone_mode=False)
    except (_UsageError, ValueError, LookupError, OSError, MemoryError) as error:
        print(f"bayesband: {' '.join(_describe(error).split())}", file=sys.stderr)
        status = 2 if isinstance(error, _UsageError) else 1
    sys.exit(status or 0)
