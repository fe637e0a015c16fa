"""Damaged files give a result or a ValueError that names the file, and the same one either way."""

import gzip
import io
import random
import warnings
import zipfile

import pandas as pd
import pytest

import bayesband as bb
from bayesband.readers import tables

SAMPLES = [
    "source,target,yield\n1,2,0.5\n2,3,1e-05\n3,1,7\n2,1,0.5\n10,0,-2\n",
    "4 4 1\n1 2\n2 1\n3\t4\n4 3\n",
    "# votes\n1 20 4.5 900\n2 20 3 901\n2 30 1 902\n",
    'Title\n\nuser;item;yield;click\n"a;b";7;4,5;1\nZoë;8;;0\nc;9;pending;1\n',
    "1::2::5::99\n3::4::1::99\n",
    "<FIRST THRU NODE> 2\n<NUMBER OF LINKS> 2\n<END OF METADATA>\n~ a b c ;\n1 2 9 ;\n2 3 1.5 ;\n",
    "<NUMBER OF LINKS> -1\n~\tTail\tHead\tCost\t;\n1\t2\tinf\t;\n2\t3\t1.5\t;\n",
    "%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 0.5\n3 1 4\n",
    "% sym weighted\n% 2 3 3\n1 2 4\n2 3 5\n",
    "c roads\np sp 3 2\na 1 2 4\na 2 3 5\n",
    '*Vertices 3\n1 "a"\n2 "b"\n3 "c"\n*Arcs\n*Edges\n1 2 4\n2 3\n',
    "0 1 {'weight': 2}\n1 2 {'weight': 3}\n",
    "Source,Target,Type,p\n#a,b,Undirected,1%\nb,c,Directed,20%\n",
    "id,a,b,km\n1,7,8,5\n2,8,9,6\n3,9,7,5\n4,7,9,1\n",
    "red,tan,jet\n0,1,0\n1,,1\n",
    "Yr Mo Dy a b\n" + "".join(f"61 1 {day} {day % 3}.5 NaN\n" for day in range(1, 10)),
    "NAME,x,yield\nTYPE,DATA,DATA\n0,'-a,PENDING\n1,b,4\n0,'-a,5,4.5,0.1\n",
]
NAMED_SAMPLES = {
    "a.gml": 'graph [ node [ id 0 label "a" ] node [ id 1 ] edge [ source 0 target 1 w 2 ] ]',
    "a.graphml": '<graphml><graph><node id="a"/><edge source="a" target="b"/></graph></graphml>',
    "a.gexf": '<gexf xmlns="http://www.gexf.net/1.2draft"><graph><nodes><node id="a"/></nodes>'
    '<edges><edge source="a" target="b" weight="2"/></edges></graph></gexf>',
}
PIECES = [
    *",;\t |\n\n\r\"'#%<>~:.-+e0019\0\x0c\x1c\x85\xa0\u2028\u2212\ufeff\u0663\xb2",
    *("nan", "inf", "1e999", "1e200", "1e+05", "007", "-0", "1,234", "1.234", "9" * 19, "9" * 5000),
    *("yield", "source", "Total", "failed", "n/a", "PENDING", "2026-01-31", "\n\n", '""', "_"),
]


def _graph(path, directed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*closed links")
        graph = bb.read_graph(path, directed)
    data = {name: column.tolist() for name, column in graph.edge_data.items()}
    return graph.endpoints(range(graph.num_edges)), data, graph.zones, graph.nodes, graph.directed


READERS = [
    lambda path: _graph(path, None),
    lambda path: _graph(path, True),
    lambda path: _graph(path, False),
    lambda path: bb.read_ratings(path).to_dict("split"),
    lambda path: bb.read_log(path).to_dict("split"),
    lambda path: bb.read_readings(path).to_dict("split"),
    lambda path: bb.read_experiments(path, "yield").inputs.to_dict("split"),
]


def damaged(text, rng):
    for _ in range(rng.choice([1, 1, 2, 6])):
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        piece = rng.choice([rng.choice(PIECES), rng.choice(PIECES), "", text[other : other + 12]])
        text = text[:at] + piece + text[at + rng.choice([0, 0, 1, 1, 3, 30]) :]
    return text


def outcome(read, path):
    try:
        with warnings.catch_warnings(action="error"):
            return repr(read(path))
    except ValueError as error:
        assert str(error).startswith(str(path))
        return str(error)


def check_text(seed, write, monkeypatch):
    rng = random.Random(seed)
    text, read = damaged(rng.choice(SAMPLES), rng), rng.choice(READERS)
    path = write(text)
    quick = outcome(read, path)
    with monkeypatch.context() as patch:
        patch.setattr(tables, "read_plain_numbers", lambda *_: {})
        assert outcome(read, path) == quick, text


def test_damaged_text(write, monkeypatch):
    for seed in range(1000):
        check_text(seed, write, monkeypatch)


@pytest.mark.parametrize("name", NAMED_SAMPLES)
def test_damaged_graph_formats(name, write):
    assert outcome(READERS[0], write(NAMED_SAMPLES[name], name)).startswith("([(")
    for seed in range(60):
        outcome(READERS[0], write(damaged(NAMED_SAMPLES[name], random.Random(seed)), name))


def test_damaged_parquet(write):
    pytest.importorskip("pyarrow")
    whole = pd.DataFrame({"from": [1, 2], "to": [2, 3], "yield": [0.5, None]}).to_parquet()
    for seed in range(40):
        rng, broken = random.Random(seed), bytearray(whole)
        broken[rng.randrange(len(broken))] = rng.randrange(256)
        outcome(rng.choice(READERS), write(bytes(broken), "a.parquet"))


@pytest.fixture(scope="module")
def workbook():
    pytest.importorskip("openpyxl")
    file = io.BytesIO()
    frame = pd.DataFrame({"kind": list("aab"), "x": [1, 2, 3], "yield": [0.5, 1, None]})
    frame.assign(f="=B2").set_index(["kind", "x"]).to_excel(file)  # which merges the kinds
    return file.getvalue()


def check_archive(seed, write, workbook):
    rng, file = random.Random(seed), io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(workbook)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            text = old.read(name).decode()
            new.writestr(name, damaged(text, rng) if rng.random() < 0.2 else text)
    outcome(READERS[-1], write(file.getvalue(), "a.xlsx"))
    for name, whole in ("a.xlsx", workbook), ("a.gz", gzip.compress(SAMPLES[0].encode(), mtime=0)):
        broken = bytearray(whole)
        broken[rng.randrange(len(broken))] = rng.randrange(256)
        outcome(READERS[-1], write(bytes(broken), name))


def test_damaged_archives(write, workbook):
    for seed in range(40):
        check_archive(seed, write, workbook)


@pytest.mark.parametrize(
    "text",
    [
        "#" * 900_000 + ",\n",
        "1 " + "1" * 900_000 + "x\n",
        "1 2" + "\n" * 900_000,
        "1," * 9_999 + "1" + "\n" * 100_000,
        '"' * 900_001,
        "1,2," + "1" * 900_000 + "x\n1,2,3\n",
        "# a\n" * 200_000 + "1 2\n",
        "c" + " " * 900_000 + "\n1 2\n",
        "<NUMBER OF LINKS> 1\n~ from" + "(" * 900_000 + "\n1 2\n",
    ],
    ids=range(9),
)
def test_long_repeats_neither_hang_nor_fill_the_memory(text, write):
    outcome(READERS[0], write(text))  # which checks the error, if there is one
