"""Plain data as JSON and arrays. What JSON lacks is written as {tag: content}."""

from __future__ import annotations

import datetime as dt
import json
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, owned
from bayesband.saving.savable import Unsavable

# Longer lists go into an array, since safetensors limits the size of its header.
_LONGEST_INLINE = 256
_AS_TEXT: dict[type, tuple[str, Callable[[Any], str], Callable[[str], Any]]] = {
    float: ("float", repr, float),
    complex: ("complex", repr, complex),
    bytes: ("bytes", bytes.hex, bytes.fromhex),
    UUID: ("uuid", str, UUID),
    Decimal: ("decimal", str, Decimal),
    Fraction: ("fraction", str, lambda text: Fraction(*map(int, text.split("/")))),
    dt.date: ("date", dt.date.isoformat, dt.date.fromisoformat),
    dt.time: ("time", dt.time.isoformat, dt.time.fromisoformat),
    type(Path()): ("path", PurePath.as_posix, Path),
    torch.device: ("device", lambda _: "cpu", lambda _: CPU),
}
_FROM_TEXT = {tag: read for tag, _, read in _AS_TEXT.values()}
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_FROM_LIST: dict[str, Callable[..., Any]] = {
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "range": range,
    "timedelta": dt.timedelta,
    "datetime": lambda text, zone, fold: dt.datetime.fromisoformat(text).replace(
        tzinfo=zone, fold=fold
    ),
    "zone": ZoneInfo,
    "offset": dt.timezone,
    "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0] if data else np.dtype(dtype).type(),
    "objects": lambda shape, items: np.fromiter(items, object, len(items)).reshape(shape),
    "raw": lambda shape, dtype, data: np.frombuffer(data, dtype).reshape(shape),
    "broadcast": np.broadcast_to,
    "tensor": lambda array: owned(array, CPU),
}


def zone_of(zone: dt.tzinfo | None, moment: dt.datetime | None = None) -> dt.tzinfo | None:
    """The standard library's equal of a time zone; failing that, its offset at `moment`."""
    if zone is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return ZoneInfo(name)
    return dt.timezone(zone.utcoffset(moment) or dt.timedelta())


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self.keeps_types = False
        """Whether to refuse what would come back equal but of another type."""

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in _AS_TEXT:
            return {_AS_TEXT[kind][0]: _AS_TEXT[kind][1](value)}
        if kind is list:
            return self._list(value)
        for tag, collection in _COLLECTIONS.items():
            if kind is collection:
                # In an order that does not depend on the process's string hashes.
                return {tag: self._list(sorted(value, key=repr) if "set" in tag else value)}
        if isinstance(value, Tensor) and value.dtype != torch.bfloat16 and not value.is_sparse:
            return self.tagged("tensor", value.numpy(force=True))
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if isinstance(value, np.generic) and not value.dtype.names:
            return self.tagged("scalar", value.dtype.str, value.tobytes())
        if kind is dict or (isinstance(value, Mapping) and not self.keeps_types):
            return self.tagged("dict", list(value), list(value.values()))
        if kind is range:
            return self.tagged("range", value.start, value.stop, value.step)
        if kind is dt.timedelta:
            return self.tagged("timedelta", value.days, value.seconds, value.microseconds)
        if kind is dt.datetime:
            text = value.replace(tzinfo=None).isoformat()
            return self.tagged("datetime", text, zone_of(value.tzinfo, value), value.fold)
        if kind is ZoneInfo:
            return self.tagged("zone", value.key)
        if kind is dt.timezone:
            return self.tagged("offset", value.utcoffset(None))
        if kind.__module__.partition(".")[0] == "pandas":
            from bayesband.saving.frames import describe

            return self.tagged("pandas", *describe(value, zone_of))
        if isinstance(value, tuple) and not self.keeps_types:
            return self.encode(tuple(value))
        raise Unsavable(f"a {kind.__name__} cannot be saved")

    def tagged(self, tag: str, *fields: Any) -> Any:
        return {tag: [self.encode(field) for field in fields]}

    def _list(self, items: Sequence[Any]) -> Any:
        if len(items) <= _LONGEST_INLINE:
            return [self.encode(item) for item in items]
        kinds = set(map(type, items))
        if kinds == {float} or (kinds == {int} and max(map(abs, items)) < 2**63):
            return {"numbers": self._array(np.array(items))}
        text = json.dumps(items if kinds == {str} else [self.encode(item) for item in items])
        return {"json": self._array(np.frombuffer(text.encode(), np.uint8))}

    def _array(self, array: np.ndarray) -> Any:
        shape, dtype = list(array.shape), array.dtype
        if dtype.names:
            raise Unsavable("an array of records cannot be saved")
        if dtype.kind in "OT":
            return self.tagged("objects", shape, array.ravel().tolist())
        if array.size > 1 and not any(array.strides):
            return self.tagged("broadcast", array.flat[:1], shape)
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative:
            return self.tagged("raw", shape, dtype.str, array.ravel().view(np.uint8))
        self.arrays.append(np.require(array, requirements=["C"]))
        return {"array": len(self.arrays) - 1}


class Decoder:
    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays

    def decode(self, node: Any) -> Any:
        if type(node) is list:
            return [self.decode(item) if type(item) in (list, dict) else item for item in node]
        if type(node) is not dict:
            return node
        ((tag, content),) = node.items()
        return self._tagged(tag, content)

    def _tagged(self, tag: str, content: Any) -> Any:
        if tag == "array":
            return self._arrays[content]
        if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](content)
        content = self.decode(content)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](content)
        if tag == "numbers":
            return content.tolist()
        if tag == "json":
            return self.decode(json.loads(content.tobytes()))
        if tag == "pandas":
            from bayesband.saving.frames import BUILDERS

            return BUILDERS[content[0]](*content[1:])
        return _FROM_LIST[tag](*content)
