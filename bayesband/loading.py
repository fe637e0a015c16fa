"""Opens what `save` wrote."""

from __future__ import annotations

from typing import Any

import torch

from bayesband.backend.arrays import as_count, as_device
from bayesband.backend.saved.file import PathLike
from bayesband.backend.saved.reader import read


def load(
    path: PathLike, *, seed: int | None = None, device: str | torch.device = "cpu", **parts: Any
) -> Any:
    """The policy, optimizer or results saved at `path`, ready to continue as the original would.

    A `seed` starts a new random stream instead, as replicas of one file need. `parts` are those
    that you wrote, such as `acquisition=my_function`; the error for a missing one says what to
    pass. Nothing in the file is run as code.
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
