"""Builds the objects that a file describes. It can build nothing but the package's own parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from bayesband.backend.arrays import as_device
from bayesband.saving import modules
from bayesband.saving.file import Contents, PathLike, damaged, read_file
from bayesband.saving.layouts import class_named, parameters_by_key
from bayesband.saving.savable import Savable
from bayesband.saving.supplied import NotAsSaved, UserParts
from bayesband.saving.values import Decoder
from bayesband.validation.arrays import as_count


def read(path: PathLike, passed: dict[str, Any] | None = None) -> Any:
    return unpack(read_file(path), passed or {}, path)


def unpack(contents: Contents, passed: dict[str, Any], path: PathLike) -> Any:
    description, arrays = contents
    with blaming(path), torch.inference_mode(False):
        table = description["parts"]
        reader = _Reader(arrays, UserParts(table, passed, path))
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
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{path} needs {error.name}, which is not installed; install the release of that "
            "library with which the file was saved"
        ) from error
    except KeyError as error:
        raise damaged(path, f"{error} is missing or unknown") from error
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise damaged(path, error) from error


class _Reader(Decoder):
    def __init__(self, arrays: Any, user_parts: UserParts) -> None:
        super().__init__(arrays)
        self._user_parts = user_parts
        self._built: list[Any] = []

    def build(self, entry: dict[str, Any]) -> None:
        """An entry refers only to those before it."""
        state = self.decode(entry.get("state"))
        if "given" in entry:
            part = self._user_parts.take(entry, state)
        elif "module" in entry:
            part = modules.build(*self.decode(entry["module"]))
        else:
            kind, parameters = class_named(entry["class"]), parameters_by_key(entry["class"])
            arguments = {
                parameters.get(key, key): self.decode(node) for key, node in entry["with"].items()
            }
            part = kind._rebuild(arguments) if issubclass(kind, Savable) else kind(**arguments)
            if isinstance(part, Savable):
                part._restore(state)
        self._built.append(part)

    def _tagged(self, tag: str, content: Any) -> Any:
        return self._built[content] if tag == "part" else super()._tagged(tag, content)


def load(
    path: PathLike, *, seed: int | None = None, device: str | torch.device = "cpu", **parts: Any
) -> Any:
    """Open a saved policy, optimizer or results, ready to continue as the original would.

    The file holds no pickle, and nothing in it is run as code.

    Args:
        path: A file that `save` wrote.
        seed: Starts a new random stream in place of the saved one, as replicas of one file need.
        device: Where a policy is to live, such as "cpu" or "cuda".
        **parts: Those that you wrote, which a file cannot hold, such as
            `acquisition=my_function`. The error for a missing one says what to pass.

    Examples:
        >>> policy = bb.algorithms.comb_ts(10, bb.TopK(3), seed=0)
        >>> policy.save("policy.bb")
        >>> bb.load("policy.bb").ask().tolist() == policy.ask().tolist()
        True
    """
    device = as_device(device)
    seed = None if seed is None else as_count(seed, "seed", least=0)
    loaded = read(path, parts)
    kind = type(loaded).__name__
    if not hasattr(loaded, "save"):
        raise ValueError(f"{path} holds no policy, optimizer or results")
    if seed is not None:
        if not hasattr(loaded, "_reseed"):
            raise ValueError(f"{path} holds {kind}, which has no random stream to seed")
        loaded._reseed(seed)
    if hasattr(loaded, "to"):
        return loaded.to(device)
    if device.type != "cpu":
        raise ValueError(f"{path} holds {kind}, which lives on the CPU")
    return loaded
