"""The options that `bayesband run` and all its subcommands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

Seed = Annotated[int | None, typer.Option(min=0, help="Seed of all randomness.  [default: 0]")]

_OPTIONS = {
    "rounds": Annotated[int | None, typer.Option(min=1, help="Rounds in each run.")],
    "runs": Annotated[int | None, typer.Option(min=1, help="Independent runs of each policy.")],
    "seed": Seed,
    "device": Annotated[str | None, typer.Option(help="cpu or cuda.  [default: cpu]")],
    "dtype": Annotated[
        str | None, typer.Option(help="float64 or float32, for large tables.  [default: float64]")
    ],
    "out": Annotated[
        Path | None,
        typer.Option(help="Folder for regret.png and regret.csv.  [default: bayesband-results]"),
    ],
    "workers": Annotated[
        int | None, typer.Option(min=1, help="Spread the runs over this many local Dask workers.")
    ],
    "scheduler": Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the runs over a Dask cluster.")
    ],
    "checkpoint": Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep progress here, and resume from it.")
    ],
}


class Settings(NamedTuple):
    rounds: int
    runs: int = 20
    seed: int = 0
    device: str = "cpu"
    dtype: str = "float64"
    out: Path = Path("bayesband-results")
    workers: int | None = None
    scheduler: str | None = None
    checkpoint: Path | None = None


def with_settings(**defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the shared options. Its first parameter gets them as `Settings`.

    They may stand before or after a subcommand's name.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        def command(context: typer.Context, **arguments: Any) -> None:
            if context.invoked_subcommand is None:
                before = context.parent.params if context.parent else {}
                own = {name: arguments.pop(name) for name in _OPTIONS}
                given = [*((name, before.get(name)) for name in _OPTIONS), *own.items()]
                chosen = {name: value for name, value in given if value is not None}
                body(Settings(**defaults | chosen), **arguments)

        _, *parameters = inspect.signature(body, eval_str=True).parameters.values()
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            inspect.Parameter("context", kind, annotation=typer.Context),
            *(parameter.replace(kind=kind) for parameter in parameters),
            *(inspect.Parameter(n, kind, default=None, annotation=a) for n, a in _OPTIONS.items()),
        ]
        command.__name__, command.__doc__ = body.__name__, body.__doc__
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return command

    return decorate
