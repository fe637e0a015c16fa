"""The formats of graphs, known by extension or banner, as a table and what the file says of it."""

from __future__ import annotations

import io
import re
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import lazy_loader
import pandas as pd

from bayesband.readers.cells import plain_name
from bayesband.readers.files import File, extension, read_file, reading

nx = lazy_loader.load("networkx")

MOST_STATED_NODES = 1 << 24
MATRIX_MARKET = re.compile(r"(?i)\s*%+ ?MatrixMarket\b")
_HEAD = 1 << 16
_EDGE_WITH_DICT = re.compile(r"(?m)^[^\s,]++([ \t,])[^\s,]++\1\{'")
_SIZES = re.compile(r"[0-9]{1,18}( [0-9]{1,18})+")
_TNTP_HEADER = re.compile(r"~\s*+(?:init|tail|from|a_).*?\s(?:term|head|to|b_)\w*+(?: node)?(.*)")
_TNTP_NAMES = ("capacity", "length", "free_flow_time", "b", "power", "speed", "toll", "link_type")
_TNTP_SPELLINGS = {"speed_limit": "speed", "type": "link_type", "fftt": "free_flow_time"}
_DIMACS_NAMES = {"max": ["capacity"], "min": ["low", "capacity", "cost"]}


class GraphFile(NamedTuple):
    rows: str | pd.DataFrame
    names: Sequence[str] | None = None
    """If given, rows without a header are the source, the target, and values of these names."""
    directed: bool | None = None
    num_edges: int | None = None
    nodes: Sequence[Hashable] = ()
    """Those that it has, whether or not an edge does; if a range, it has no others."""
    first_thru_node: int | None = None


def read_graph_file(path: File) -> GraphFile:
    text, suffix = read_file(path), extension(path)
    if isinstance(text, pd.DataFrame):
        return GraphFile(text)
    head = text[:_HEAD]
    banner = "".join(re.findall(r"(?m)(?:^|\?>)(<graphml|<gexf|graph(?=\s*+\[))", head)[:1])
    is_tntp = suffix == ".tntp" or re.search("(?i)<(END OF META|NUMBER OF LINKS>)", head)
    for name, read, is_it in (
        ("GraphML", _graphml, suffix == ".graphml" or banner == "<graphml"),
        ("GEXF", _gexf, suffix == ".gexf" or banner == "<gexf"),
        ("GML", _gml, suffix == ".gml" or banner == "graph"),
        ("Pajek", _pajek, re.search(r"(?im)^ *\*vertices\s+\d", head)),
        ("Matrix Market", read_matrix_market, suffix == ".mtx" or MATRIX_MARKET.match(head)),
        ("TNTP", _tntp, is_tntp),
        ("DIMACS", _dimacs, re.match(r"(\s*+c\b.*+)*+\s*+p +[a-z]+ +\d+ +\d+\s", head)),
        ("a NetworkX edge list", _edge_list, _EDGE_WITH_DICT.search(head)),
    ):
        if is_it:
            with reading(path, name):
                return read(text)
    return _plain_edges(text, path)


def _plain_edges(text: str, path: File) -> GraphFile:
    """KONECT and SNAP describe a graph in the comments on top, and others in a line of sizes."""
    top = re.match(r"(\s*+[#%].*+)*+\s*+", text)[0]  # type: ignore[index]
    if re.match(r"% *bip\s", top):
        raise ValueError(f"{path} is bipartite: its two columns number different sets of nodes")
    directed = False if re.search(r"(?im)^(% *sym|[#%] *undirected)\b", top) else None
    if konect := re.match(r"% *a?sym\b.*\n% *(\d{1,18})( +\d+){2}\s", top):
        return GraphFile(text, (), directed, int(konect[1]))
    first, *rows = [line.split() for line in text[len(top) : len(top) + _HEAD].split("\n")]
    if not _SIZES.fullmatch(" ".join(first)) or not (rows := list(filter(None, rows))):
        return GraphFile(text, directed=directed)
    # Nodes and edges, or a matrix's rows, columns and entries.
    is_matrix = first[1:-1] == first[:1]
    nodes, edges = int(first[0]), int(first[1 + is_matrix])
    ids = (cell for row in rows for cell in row[:2] if cell.isdecimal())
    is_unlike = len(first) != len(rows[0])
    could_fit = is_unlike or max(map(float, ids), default=0) <= nodes
    if could_fit and edges <= text.count("\n") <= 3 * edges + top.count("\n") + 100:
        rest = text[text.index("\n", len(top)) :]
        if rest.count("\n") - len(re.findall(r"\n[ \t]*+(?![^\n#%])", rest)) == edges:
            if is_unlike or is_matrix or edges > nodes:
                return GraphFile(f"{top}#{rest}", directed=directed)
            if edges > 2:
                raise ValueError(
                    f"{path}: its first row could be an edge, or the numbers of nodes and edges; "
                    "delete it, or write the header 'source target' above it"
                )
    return GraphFile(text, directed=directed)


def _numbered(count: int) -> range:
    if count > MOST_STATED_NODES:
        raise ValueError(f"it states {count:,} nodes, above the limit of {MOST_STATED_NODES:,}")
    return range(1, count + 1)


def read_matrix_market(text: str, is_graph: bool = True) -> GraphFile:
    from scipy.io import mminfo, mmread
    from scipy.sparse import coo_array

    # The Network Repository writes the banner with one %, or the sizes as a comment.
    text = MATRIX_MARKET.sub("%%MatrixMarket", text[:_HEAD], 1) + text[_HEAD:]
    data = re.sub(r"\A((?:%.*+\n)+)% *(\d+ \d+ \d+ *\n)(?=\d)", r"\1\2", text).encode() + b"\n"
    height, width, entries, _, field, symmetry = mminfo(io.BytesIO(data))
    if is_graph and height != width:
        raise ValueError(f"a matrix of {height:,} by {width:,} is not square, as a graph's is")
    nodes = _numbered(max(height, width))
    if entries > len(data):
        raise ValueError(f"it states {entries:,} entries, but lists fewer")
    matrix = coo_array(mmread(io.BytesIO(data)))
    frame = pd.DataFrame({"source": matrix.row + 1, "target": matrix.col + 1})
    frame = frame if field == "pattern" else frame.assign(weight=matrix.data)
    if symmetry == "symmetric" and is_graph:
        return GraphFile(frame[frame.source >= frame.target], directed=False, nodes=nodes)
    return GraphFile(frame, nodes=nodes)


def _dimacs(text: str) -> GraphFile:
    problem, nodes, edges = re.search(r"(?m)^[ \t]*+p +(\w+) +(\d+) +(\d+)", text).groups()  # type: ignore[union-attr]
    rows = re.sub(r"\n[ \t]*+(?:[ae]\s|[cpn]\b.*)", "\n", "\n" + text)[1:]
    names, directed = _DIMACS_NAMES.get(problem, ["weight"]), bool(re.search(r"\na\s", text))
    return GraphFile(rows, names, directed, int(edges), _numbered(int(nodes)))


def _tntp(text: str) -> GraphFile:
    top = re.match(r"(\s*+[<~].*+)*+", text)[0]  # type: ignore[index]
    stated = {plain_name(key): value.strip() for key, value in re.findall(r"<([^<>]*)>(.*)", top)}
    if "totalodflow" in stated:
        raise ValueError("it is a table of trips; give the network's file")
    counts = [stated.get(key, "-1") for key in ("numberoflinks", "firstthrunode")]
    if wrong := [count for count in counts if not re.fullmatch("-1|[0-9]{1,18}", count)]:
        raise ValueError(f"{wrong[0]!r} stands in its metadata where a whole number must")
    header = "".join(_TNTP_HEADER.findall(re.sub(r"\([^()]*\)|[;:]", "", top.lower()))[-1:])
    header = re.sub(r"(?<=free) |(?<=flow) (?=time)| (?=limit)|(?<=link) ", "_", header.strip())
    cells = header.split("\t") if "\t" in header else header.split()
    own = ["_".join(cell.split()) for cell in cells if cell.strip()]
    names = [_TNTP_SPELLINGS.get(name, name) for name in own]
    names += [name for name in _TNTP_NAMES[len(own) :] if name not in names]
    lines = (line.replace(":", "").strip(" \t;") for line in text.split("\n"))
    rows = "\n".join("" if line[:1] in "<~" else line for line in lines)
    links, first_thru_node = map(int, counts)
    return GraphFile(rows, names, True, None if links < 0 else links, (), first_thru_node)


def _from_networkx(graph: Any, defaults: dict[str, Any] | None = None) -> GraphFile:
    """An edge that lacks a value which others have gets the format's default, or the file's."""
    edges = list(graph.edges(data=True))
    ends = pd.DataFrame([edge[:2] for edge in edges], columns=["source", "target"], dtype=str)
    values = pd.DataFrame([graph.graph.get("edge_default", {}) | edge[2] for edge in edges])
    values = values.drop(columns=[*ends, "id", "networkx_key"], errors="ignore").fillna(
        defaults or {}
    )
    nodes = list(map(str, nx.isolates(graph)))
    return GraphFile(ends.join(values), (), graph.is_directed(), None, nodes)


def _graphml(text: str) -> GraphFile:
    return _from_networkx(nx.parse_graphml(text, force_multigraph=True))


def _gexf(text: str) -> GraphFile:
    return _from_networkx(nx.read_gexf(io.BytesIO(text.encode())), {"weight": 1.0})


def _gml(text: str) -> GraphFile:
    # NetworkX refuses parallel edges unless the file announces them, which few do.
    graph = nx.parse_gml(re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1), "id")
    labels = nx.get_node_attributes(graph, "label")
    is_labelled = len(set(map(str, labels.values()))) == len(graph)
    return _from_networkx(nx.relabel_nodes(graph, labels) if is_labelled else graph)


def _pajek(text: str) -> GraphFile:
    # NetworkX takes every line below the first list of links for a link of that list.
    lines = "\n".join(line for line in map(str.strip, text.split("\n")) if line[:1] not in "%")
    sections = [part.strip() for part in re.split(r"(?m)^(?=\*)", lines) if part[:1] == "*"]
    vertices, *links = [s for s in sections if not re.match(r"(?i)\*network|\*(arcs|edges)\w*$", s)]
    kinds = [section.split()[0].lower() for section in links]
    if kinds not in (["*arcs"], ["*edges"], ["*matrix"]):
        raise ValueError(
            f"it has {' and '.join(kinds) or 'no links'}; one list of *Arcs or *Edges is read"
        )
    numbers = _numbered(int(vertices.split()[1]))
    listed = vertices.split("\n")[1:]
    if kinds == ["*matrix"] and len(vertices.partition("\n")[0].split()) > 2:
        raise ValueError("the *Matrix of a two-mode network is not read")
    graph = nx.parse_pajek([f"*vertices {len(listed)}", *listed, *links[0].split("\n")])
    if listed and not len(graph) == len(listed) == len(numbers):
        raise ValueError(
            f"it states {len(numbers):,} vertices, but has {len(graph):,} different labels"
        )
    file = _from_networkx(graph, {"weight": 1.0})
    return file if listed else file._replace(nodes=numbers)


def _edge_list(text: str) -> GraphFile:
    lines = [line for line in text.split("\n") if line.strip() and not line.startswith("# ")]
    separator = _EDGE_WITH_DICT.findall(text[:_HEAD])[0]
    graph = nx.parse_edgelist(lines, None, separator, nx.MultiDiGraph)
    return _from_networkx(graph)._replace(directed=None, num_edges=len(lines))
