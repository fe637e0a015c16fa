"""A folder that holds a study's settings, and one file for each shard that has made progress."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import bayesband
from bayesband.experiments.player import Progress
from bayesband.saving.file import Contents, PathLike, as_path, read_file, write_file
from bayesband.saving.reader import blaming

_SETTINGS = "study.checkpoint"


@cache
def own_version() -> str:
    """With a digest of the source, since installs from git share one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(bayesband.__file__).parent.rglob("*.py"), key=lambda it: it.parts):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{bayesband.__version__}+{digest.hexdigest()[:8]}"


class Checkpoint:
    """`settings` are JSON. `shards` are each policy's, unless the folder already has others.

    `packages` are the versions of the installed packages from which the study has parts.
    """

    def __init__(
        self,
        folder: PathLike,
        settings: dict[str, Any],
        shards: list[list[range]],
        packages: dict[str, str],
    ) -> None:
        self._folder = folder = as_path(folder, "checkpoint")
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"checkpoint must be a folder, but {folder} is a file")
        folder.mkdir(parents=True, exist_ok=True)
        path, versions = folder / _SETTINGS, {"bayesband": own_version(), **packages}
        if not path.exists():
            if any(folder.glob("*.checkpoint")):
                raise ValueError(f"{folder} has lost its {_SETTINGS}; use an empty folder")
            ends = [[[runs.start, runs.stop] for runs in own] for own in shards]
            description = {"settings": settings, "versions": versions, "shards": ends}
            write_file(path, Contents(description, []))
        study = read_file(path)
        with blaming(path):
            used = dict(study.description.get("versions", {"bayesband": "an earlier one"}))
        for name in filter(used.__contains__, versions):
            if used[name] != versions[name]:
                raise ValueError(
                    f"the checkpoint in {folder} was written with another version of {name} "
                    f"({used[name]} then, {versions[name]} now), whose results may differ; finish "
                    "it with that version, or use another folder"
                )
        with blaming(path):
            written = dict(study.description["settings"])
            self.shards = [[range(*ends) for ends in own] for own in study.description["shards"]]
        for name in {**settings, **written}:
            if (then := written.get(name)) != (now := settings.get(name)):
                values = f" ({then} then, {now} now)" if isinstance(now, int) else ""
                if name.startswith(("the problem", "the policy ")):
                    values = " (its arguments, its state, your code or a value that the code reads)"
                raise ValueError(
                    f"the checkpoint in {folder} was written for other settings, which differ in "
                    f"{name}{values}; use another folder, or delete this one"
                )
        self._study = study.digest()

    def read(self, policy: int, runs: range) -> Progress | None:
        path = self._path(policy, runs)
        if not path.exists():
            return None
        try:
            description, arrays = read_file(path)
            with blaming(path):
                if description["of"] != [self._study, path.name]:
                    raise ValueError("it belongs to another study")
                state, names = description["snapshot"], description["metrics"]
                regret, *metrics = arrays[(last := -1 - len(names)) :]
                snapshot = None if state is None else Contents(state, arrays[:last])
                own = description["played"], regret, description["seconds"], snapshot
                return Progress(*own, dict(zip(names, metrics, strict=True)))
        except ValueError as error:
            raise ValueError(f"{error}; delete it to play its runs again") from None

    def write(self, policy: int, runs: range, progress: Progress) -> None:
        path, (state, arrays) = self._path(policy, runs), progress.snapshot or (None, ())
        description = {
            "of": [self._study, path.name],
            "played": progress.played,
            "seconds": progress.seconds,
            "snapshot": state,
            "metrics": list(progress.metrics),
        }
        write_file(
            path, Contents(description, [*arrays, progress.regret, *progress.metrics.values()])
        )

    def _path(self, policy: int, runs: range) -> Path:
        return self._folder / f"policy-{policy}-run-{runs.start}.checkpoint"
