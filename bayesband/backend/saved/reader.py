"""Builds the objects that a file describes. It can build nothing but the package's own parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

import bayesband
from bayesband.backend.saved import modules
from bayesband.backend.saved.file import Contents, PathLike, damaged, read_file
from bayesband.backend.saved.given import Given, NotAsSaved
from bayesband.backend.saved.savable import Savable
from bayesband.backend.saved.values import Decoder


def read(path: PathLike, passed: dict[str, Any] | None = None) -> Any:
    return unpack(read_file(path), passed or {}, path)


def unpack(contents: Contents, passed: dict[str, Any], path: PathLike) -> Any:
    description, arrays = contents
    with blaming(path), torch.inference_mode(False):
        table = description["parts"]
        reader = _Reader(arrays, Given(table, passed, path))
        for entry in table:
            reader.build(entry)
        return reader.decode(description["root"])


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Whatever goes wrong while a file's contents are taken in is the file's fault."""
    try:
        yield
    except NotAsSaved as error:
        raise ValueError(str(error)) from None
    except KeyError as error:
        raise damaged(path, f"{error} is missing or unknown") from error
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise damaged(path, error) from error


class _Reader(Decoder):
    def __init__(self, arrays: Any, given: Given) -> None:
        super().__init__(arrays)
        self._given = given
        self._built: list[Any] = []

    def build(self, entry: dict[str, Any]) -> None:
        """An entry refers only to those before it."""
        state = self.decode(entry.get("state"))
        if "given" in entry:
            part = self._given.take(entry, state)
        elif "module" in entry:
            part = modules.build(*self.decode(entry["module"]))
        else:
            kind = _find_class(entry["class"], entry["in"])
            arguments = {name: self.decode(node) for name, node in entry["with"].items()}
            part = kind._rebuild(arguments) if issubclass(kind, Savable) else kind(**arguments)
            if isinstance(part, Savable):
                part._restore(state)
        self._built.append(part)

    def _tagged(self, tag: str, content: Any) -> Any:
        return self._built[content] if tag == "part" else super()._tagged(tag, content)


def _find_class(name: str, module: str) -> Any:
    """A public class is found by its name alone, so it may move within the package."""
    if name in dir(bayesband) and isinstance(kind := getattr(bayesband, name), type):
        return kind
    package, *inner = module.split(".")
    if package == "bayesband" and all(word.isidentifier() and word[0] != "_" for word in inner):
        try:
            kind = vars(import_module(module)).get(name)
        except ModuleNotFoundError:
            kind = None
        if isinstance(kind, type) and issubclass(kind, Savable):
            return kind
    raise ValueError(f"{name} is no part of bayesband {bayesband.__version__}")
