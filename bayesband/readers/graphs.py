"""Edge lists and TNTP road networks."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayesband.graph import Graph
from bayesband.readers.files import read_text
from bayesband.readers.tables import Table

_ROLES = {
    "source": ("source", "from", "tail", "src", "origin", "start", "u", "initnode", "fromnodeid"),
    "target": ("target", "to", "head", "dst", "destination", "end", "v", "termnode", "tonodeid"),
}
_KNOWN_NAMES = {name for names in _ROLES.values() for name in names} - {"u", "v"}
_TNTP_COLUMNS = ("capacity", "length", "free_flow_time", "b", "power", "speed", "toll", "link_type")


def read_graph(
    path: str | os.PathLike[str],
    directed: bool = True,
    *,
    within: Mapping[str, tuple[float, float]] | None = None,
) -> Graph:
    """An edge list or a TNTP network, with its numeric columns as `edge_data`.

    Without a header, the third column is `weight` and later ones are `column 4` and so on. With
    `directed=False`, a file that lists every edge in both directions gives each edge once.

    `within={"chance": (0, 1)}` demands a column, in any letter case, whose values lie in that
    range. It is in `edge_data` under the name given here, and an error names a bad value's line.
    """
    text = read_text(path)
    metadata = {
        key.strip().upper(): value.strip()
        for key, value in re.findall(r"(?m)^[ \t]*<([A-Za-z ]+)>(.*)$", text[:10_000])
    }
    is_tntp = bool({"END OF METADATA", "NUMBER OF LINKS"} & set(metadata))
    table = Table(_tntp_links(text) if is_tntp else _without_counts(text), path, _KNOWN_NAMES)
    del text  # it may be a gigabyte
    ends = table.assign(_ROLES)
    table.name_columns(["", "", *(_TNTP_COLUMNS if is_tntp else ["weight"])])
    demanded = {table.find(name): name for name in within or {}}
    if taken := set(demanded) & set(ends):
        raise ValueError(f"{path}: {table.title(taken.pop())} holds nodes, not a value of an edge")
    numeric = sorted({*table.layout.numeric_columns, *demanded} - set(ends))
    table.load([*ends, *numeric], ids=ends)
    codes, labels = table.labels(*ends)
    data = {}
    for column in numeric:
        name = demanded.get(column, table.names[column])
        if name in data:
            raise ValueError(f"{path} has two columns named {name!r}")
        data[name] = table.numbers(column, *(within or {}).get(name, ()))
    zones = _tntp_zones(metadata, labels, len(codes), path) if is_tntp else []
    if not directed:
        kept = _one_way(codes, list(data.values()))
        codes, data = codes[kept], {name: column[kept] for name, column in data.items()}
    return Graph(labels[codes], directed, edge_data=data, zones=zones)


def _tntp_links(text: str) -> str:
    """Only the rows of links, on their own line numbers."""
    text = re.sub(r"(?m)^[ \t]*[<~].*$", "", text)
    return text.replace(";", " ").replace("\t", " ")


def _tntp_zones(
    metadata: dict[str, str], labels: np.ndarray, links: int, path: object
) -> list[int]:
    def stated(key: str, default: int) -> int:
        if not re.fullmatch("[0-9]{1,18}", metadata.get(key, "0")):
            raise ValueError(f"{path}: <{key}> must be a whole number, but is {metadata[key]!r}")
        return int(metadata.get(key, default))

    if stated("NUMBER OF LINKS", links) != links:
        raise ValueError(f"{path} states {metadata['NUMBER OF LINKS']} links, but lists {links}")
    if labels.dtype.kind != "i":
        raise ValueError(f"{path}: the nodes of a TNTP network must be whole numbers")
    return labels[labels < stated("FIRST THRU NODE", 0)].tolist()


def _without_counts(text: str) -> str:
    """Blank out a first line of node and edge counts, known by its width and its edge count."""
    found = re.match(r"[ \t]*\d++[ \t]++(\d++)[ \t\d]*+\n\s*+(.+)", text)
    if found is None:
        return text
    first = text[: text.index("\n")]
    if len(first.split()) == len(found[2].split()):
        return text
    rest = text[len(first) :]
    rows = rest.count("\n") - sum(1 for _ in re.finditer(r"\n[ \t]*(?![^\n])", rest))
    return rest if str(rows) == found[1] else text


def _one_way(codes: np.ndarray, data: list[np.ndarray]) -> np.ndarray:
    """Which rows to keep: one of each mirrored pair if every row has a mirror, or else all."""
    tails, heads = codes.T
    direction, everything = np.sign(heads - tails), np.ones(len(codes), dtype=bool)
    if direction.sum() or (heads - tails).sum():
        return everything
    pairs = np.minimum(tails, heads) * (codes.max() + 1) + np.maximum(tails, heads)
    same_edge = pd.factorize(pairs)[0]
    for column in data:
        same_edge = pd.factorize(same_edge * len(codes) + pd.factorize(column)[0])[0]
    if np.bincount(same_edge, direction).any():
        return everything
    # Edges are numbered as they first appear.
    is_first = np.diff(np.maximum.accumulate(same_edge), prepend=-1) > 0
    return direction == direction[is_first][same_edge]
