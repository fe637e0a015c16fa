"""The options that `bayesband run` and all its subcommands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

import typer

Seed = Annotated[
    int, typer.Option(min=0, help="Seed of all randomness.  [default: 0]", show_default=False)
]


class Settings(NamedTuple):
    rounds: Annotated[int, typer.Option(min=1, help="Rounds in each run.")]
    runs: Annotated[int, typer.Option(min=1, help="Independent runs of each policy.")] = 20
    seed: Seed = 0
    device: Annotated[str, typer.Option(help="cpu or cuda.  [default: cpu]")] = "cpu"
    dtype: Annotated[
        str, typer.Option(help="float64 or float32, for large tables.  [default: float64]")
    ] = "float64"
    out: Annotated[
        Path,
        typer.Option(help="Folder for regret.png and regret.csv.  [default: bayesband-results]"),
    ] = Path("bayesband-results")
    workers: Annotated[
        int | None, typer.Option(min=1, help="Spread the runs over this many local Dask workers.")
    ] = None
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the runs over a Dask cluster.")
    ] = None
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep progress here, and resume from it.")
    ] = None


_OPTIONS = get_type_hints(Settings, include_extras=True)


def with_settings(**defaults: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command the shared options. Its first parameter gets them as `Settings`.

    They may stand before or after a subcommand's name, so to Typer each has the default `None`.
    """

    def decorate(body: Callable[..., None]) -> Callable[..., None]:
        def command(context: typer.Context, **arguments: Any) -> None:
            if context.invoked_subcommand is None:
                before = context.parent.params if context.parent else {}
                chosen = dict(defaults)
                for name in _OPTIONS:
                    for value in (before.get(name), arguments.pop(name)):
                        if value is not None:
                            chosen[name] = value
                body(Settings(**chosen), **arguments)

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
