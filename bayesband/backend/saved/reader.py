"""Builds the objects that a file describes. It can build nothing but the package's own parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bayesband.backend.saved import modules
from bayesband.backend.saved.file import Contents, PathLike, damaged, read_file
from bayesband.backend.saved.given import Given, NotAsSaved
from bayesband.backend.saved.layouts import class_named, parameters_by_key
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
            kind, parameters = class_named(entry["class"]), parameters_by_key(entry["class"])
            arguments = {parameters[key]: self.decode(node) for key, node in entry["with"].items()}
            part = kind._rebuild(arguments) if issubclass(kind, Savable) else kind(**arguments)
            if isinstance(part, Savable):
                part._restore(state)
        self._built.append(part)

    def _tagged(self, tag: str, content: Any) -> Any:
        return self._built[content] if tag == "part" else super()._tagged(tag, content)
