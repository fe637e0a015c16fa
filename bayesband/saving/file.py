"""The file: arrays and a JSON description under one checksum, replaced in one step."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

import bayesband

FORMAT, VERSION = "bayesband", 1

PathLike = str | os.PathLike[str]


class Contents(NamedTuple):
    description: Any
    """JSON, which refers to the arrays by position."""
    arrays: Sequence[np.ndarray]

    def digest(self) -> str:
        return _checksum(json.dumps(self.description), self.arrays)


def as_path(path: PathLike, name: str = "path") -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(f"{name} must be a string or a Path, not {path!r}")
    return Path(os.path.expanduser(path))


def damaged(path: PathLike, cause: object) -> ValueError:
    return ValueError(f"{path} is damaged and cannot be loaded: {cause}")


def write_file(path: PathLike, contents: Contents) -> None:
    """Whenever the process dies, `path` holds either the whole old file or the whole new one."""
    target = Path(os.path.realpath(as_path(path)))
    if os.fspath(path).endswith(("/", os.sep)) or (target.exists() and not target.is_file()):
        raise ValueError(f"cannot save to {path}: it is a folder or a device, not a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    # A rename would replace even a file that its owner has made read-only.
    for place in (target.parent, target):
        if place.exists() and not os.access(place, os.W_OK):
            raise PermissionError(f"cannot save to {path}: {place} is read-only")
    text = json.dumps(contents.description)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "written_by": bayesband.__version__,
        "contents": text,
        "sha256": _checksum(text, contents.arrays),
    }
    draft = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.tmp")
    try:
        # Made here to learn what the umask allows, since safetensors chooses a mode of its own.
        draft.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        try:
            save_file({str(i): array for i, array in enumerate(contents.arrays)}, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot save to {path}: {error}") from None
        _flush(draft, os.O_RDWR)
        draft.chmod(mode)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # not every system lets a folder be opened
        _flush(target.parent, os.O_RDONLY)


def read_file(path: PathLike) -> Contents:
    """The arrays are copies, so the file may change afterwards."""
    path = as_path(path)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device, not a file saved by bayesband")
    with open(path, "rb") as file:
        start = file.read(9)
    foreign = ValueError(f"{path} is not a file saved by bayesband")
    if len(start) < 9:
        raise damaged(path, f"it is truncated to {len(start)} bytes, or was not saved by bayesband")
    if start[4:] != b"\0\0\0\0{":  # the header's length, then its first character
        raise foreign
    try:
        with safe_open(path, framework="numpy") as opened:
            metadata = opened.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise foreign
            _check_version(path, metadata)
            names = map(str, range(len(opened.keys())))
            arrays = [np.require(opened.get_tensor(name), None, ["O", "W"]) for name in names]
    except (SafetensorError, TypeError) as error:
        raise damaged(path, f"it is truncated or corrupt ({error})") from None
    text = metadata.get("contents", "")
    if _checksum(text, arrays) != metadata.get("sha256"):
        raise damaged(path, "it is corrupt (its checksum does not match)")
    try:
        return Contents(json.loads(text), arrays)
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from None


def _check_version(path: PathLike, metadata: dict[str, str]) -> None:
    version = metadata.get("version", "")
    if not version.isdecimal() or int(version) < 1:
        raise damaged(path, f"its format version is {version!r}")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, which is newer than the version {VERSION} that "
            f"bayesband {bayesband.__version__} reads; upgrade bayesband"
        )


def _checksum(text: str, arrays: Sequence[np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
