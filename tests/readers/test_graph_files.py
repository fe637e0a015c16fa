import gzip

import networkx as nx
import pytest

import bayesband as bb

PATH = [(1, 2), (2, 3)]
BANNER = "%%MatrixMarket matrix coordinate"


def edges_of(graph):
    return graph.endpoints(range(graph.num_edges))


@pytest.mark.parametrize("kind", [nx.MultiGraph, nx.MultiDiGraph])
@pytest.mark.parametrize("form", ["graphml", "gml", "gexf", "pajek"])
def test_formats_of_networkx(form, kind, tmp_path, write):
    network = kind()
    network.add_weighted_edges_from([("oak", "ash", 2.5), ("oak", "ash", 4), ("ash", "elm", 1.5)])
    network.add_node("yew")
    getattr(nx, f"write_{form}")(network, path := tmp_path / "trees")
    graph = bb.read_graph(write(gzip.compress(path.read_bytes()), f"a.{form.upper()}.gz"))
    assert edges_of(graph) == [("oak", "ash"), ("oak", "ash"), ("ash", "elm")]
    assert (graph.directed, graph.num_nodes) == (network.is_directed(), 4)
    assert {name: c.tolist() for name, c in graph.edge_data.items()} == {"weight": [2.5, 4, 1.5]}


@pytest.mark.parametrize(
    ("text", "directed", "num_nodes", "weights"),
    [
        (f"{BANNER} real general\n% a path\n4 4 2\n1 2 0.5\n2 3 7\n", True, 4, [0.5, 7]),
        ("c a path\np sp 4 2\nc its arcs\na 1 2 5\na 2 3 7\n", True, 4, [5, 7]),
        ("p edge 3 2\ne 1 2\ne 2 3\n", False, 3, None),
        ("*Vertices 4\n*Arcs\n*Edges\n1 2 5\n% then\n2 3\n", False, 4, [5, 1]),
        ("1 2 {'weight': 5}\n2 3 {'weight': 7}\n", True, 3, [5, 7]),
        ("1,2,{'weight': 5, 'a': 1}\n2,3,{'weight': 7}\n", True, 3, [5, 7]),
        ("Edges: 2\n1 2\n2 3\n", True, 3, None),
        ("% sym positive\n% 2 3 3\n1 2 5\n2 3 7\n", False, 3, [5, 7]),
        ("% asym unweighted\n1 2\n2 3\n", True, 3, None),
        ("# Undirected graph: a path\n# Nodes: 3 Edges: 2\n1\t2\n2\t3\n", False, 3, None),
        ("Source,Target,Type\n1,2,Undirected\n2,3,undirected\n", False, 3, None),
        ("3 3 2\n1 2 5\n2 3 7\n", True, 3, [5, 7]),
        ("# sizes\n3 2\n1 2 5\n2 3 7\n", True, 3, [5, 7]),
        ("id,street,node1,node2\n71,Elm,1,2\n72,Elm,2,3\n", True, 3, None),
        ("a,b,weight\n1,2,5\n2,3,7\n", True, 3, [5, 7]),
        ("share,a,b\n0.5,1,2\n0.25,2,3\n", True, 3, None),
        (",0,1\n0,1,2\n1,2,3\n", True, 3, None),
        ("2026-01-30,1,2,50%\n2026-01-31,2,3,7%\n", True, 3, [0.5, 0.07]),
        ("start,end,from,to\n08:00,09:00,1,2\n08:30,09:10,2,3\n", True, 3, None),
    ],
)
def test_what_a_file_says_of_itself(text, directed, num_nodes, weights, write):
    graph = bb.read_graph(write(text))
    assert (edges_of(graph), graph.directed, graph.num_nodes) == (PATH, directed, num_nodes)
    assert weights == (graph.edge_data["weight"].tolist() if "weight" in graph.edge_data else None)


@pytest.mark.parametrize(
    "top", [f"{BANNER} pattern symmetric\n", f"{BANNER[1:]} pattern symmetric\n%"]
)
def test_a_symmetric_matrix_runs_both_ways(top, write):
    path = write(top + "3 3 3\n2 1\n3 2\n3 3\n")
    assert not bb.read_graph(path).directed and bb.read_graph(path).num_edges == 3
    assert edges_of(bb.read_graph(path, True)) == [(2, 1), (3, 2), (3, 3), (1, 2), (2, 3)]


def test_each_edge_may_have_its_own_type(write):
    graph = bb.read_graph(write("Source,Target,Type,km\na,b,Directed,1\nb,c,Undirected,2\n"))
    assert edges_of(graph) == [("a", "b"), ("b", "c"), ("c", "b")]
    assert graph.edge_data["km"].tolist() == [1, 2, 2]


def test_a_line_of_sizes_as_wide_as_the_edges(write):
    square = "1 2\n2 3\n3 4\n4 1\n1 3\n"
    assert bb.read_graph(write("4 5\n" + square)).num_edges == 5
    assert bb.read_graph(write("2 5\n" + square)).num_edges == 6


def test_tntp_names_its_columns_and_closes_links(write):
    text = (
        "<NUMBER OF LINKS> -1\n<FIRST THRU NODE> -1\n<END OF METADATA>\n"
        "~ Init node \tTerm node \tFree Flow Time (min) \tCapacity \tLanes\t;\n"
        "\t1\t2\t4\tinf\t2\t;\n\t1\t9\tinf\t900\t2\t;\n\t2\t3\t5\t900\t1\t;\n"
    )
    with pytest.warns(UserWarning, match="closed links left out: 1"):
        graph = bb.read_graph(write(text))
    assert (edges_of(graph), graph.nodes) == (PATH, (1, 2, 3, 9))
    data = {name: column.tolist() for name, column in graph.edge_data.items()}
    assert data == {"free_flow_time": [4, 5], "lanes": [2, 1]}


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("Tail Head : Volume Cost ;", ["volume", "cost"]),
        ("Init node Term node Free Flow Time Speed limit ;", ["free_flow_time", "speed"]),
        ("links of the old town", ["capacity", "length"]),
    ],
)
def test_tntp_headers_without_tabs(header, names, write):
    graph = bb.read_graph(write(f"<NUMBER OF LINKS> 1\n~ {header}\n1 2 70 4 ;\n"))
    assert list(graph.edge_data) == names


def test_only_the_columns_in_use_must_be_clean(write):
    path = write('u,v,osmid,length,lanes,cost\n1,2,7,80.5,,1\n2,3,"[8, 9]",41,2,x\n')
    graph = bb.read_graph(path, within={"length": (0, 100)})
    assert list(graph.edge_data) == ["length"]
    with pytest.raises(KeyError, match="line 2, column 'lanes': the value is missing"):
        graph.edge_data["lanes"]
    with pytest.raises(ValueError, match="line 3, column 'cost': 'x' is not a number"):
        bb.read_graph(path)


def test_the_nodes_can_be_chosen(write):
    path = write("link,a,b,minutes\n0,1,2,5\n1,2,3,4\n")
    assert edges_of(bb.read_graph(path, source="A", target=3)) == PATH
    path = write("fan,idol\nAnn,Bo\nBo,Cy\n")
    assert edges_of(bb.read_graph(path, source="idol", target="fan")) == [
        ("Bo", "Ann"),
        ("Cy", "Bo"),
    ]
    assert bb.read_graph(path, source=1, target=2).num_edges == 3


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("# tags\n#go a\n#go b\n# more of them\n%c a\n", [("#go", "a"), ("#go", "b"), ("%c", "a")]),
        ("from,to,km\n# 1,a,4\n# no, not, this\na,b,5\n", [("# 1", "a"), ("a", "b")]),
        ("Gate 1,Gate 2\nGate 2,Gate 3\n", [("Gate 1", "Gate 2"), ("Gate 2", "Gate 3")]),
        ("a,b\nb,start\nstart,end\n", [("a", "b"), ("b", "start"), ("start", "end")]),
        ("node1 node2\nnode2 u\nu v\n", [("node1", "node2"), ("node2", "u"), ("u", "v")]),
        ("here,there,km\na,b,4\nb,c,5\n", [("a", "b"), ("b", "c")]),
    ],
)
def test_rows_that_are_neither_comments_nor_headers(text, edges, write):
    assert edges_of(bb.read_graph(write(text))) == edges


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.graph", "3 2\n2\n1 3\n2\n", "METIS"),
        ("a.gml", "graph [ node [", "cannot be read as GML"),
        ("a", "link,a,b,minutes\n0,1,2,5\n1,2,3,4\n", "--source-column, --target-column"),
        ("a", "fan,idol\nAnn,Bo\nBo,Cy\n", "no column is clearly the source"),
        ("a", "1 7 8\n2 8 9\n3 7 9\n4 9 7\n", "no column is clearly the source"),
        ("a", "1700000000 7 8\n1700000020 8 9\n", "no column is clearly the source"),
        ("a", "0 1 1 0\n1 0 0 1\n1 0 0 0\n0 1 0 0\n", "adjacency matrix"),
        ("a", "4 3\n1 2\n2 3\n3 4\n", "an edge, or the numbers of nodes and edges"),
        ("a", "1 2\n#2 3\n3 4\n", "line 2, column 1: '#2' stands where"),
        ("a", "a,b,?\nb,c,4\nc,a,5\n", "line 1, column 3: '\\?' is not a number"),
        ("a", "a,b,about 3\nb,c,4\nc,a,5\n", "line 1, column 3: 'about 3' is not a number"),
        ("a", "% bip unweighted\n1 1\n1 2\n", "bipartite"),
        ("a", "% sym unweighted\n% 3 3 3\n1 2\n2 3\n", "states 3 links, but lists 2"),
        ("a", f"{BANNER} pattern general\n2 3 1\n1 2\n", "not square"),
        ("a", f"{BANNER} pattern general\n3 3 2\n1 2\n", "Matrix Market: Truncated"),
        ("a", f"{BANNER} pattern general\n3 3 9000000000\n1 2\n", "9,000,000,000 entries"),
        ("a", f"{BANNER} pattern general\n9000000000 9000000000 1\n1 2\n", "above the limit"),
        ("a", "p sp 9000000000 1\na 1 2 3\n", "above the limit"),
        ("a", "p sp 2 1\na 1 3 3\n", "states nodes 1 to 2"),
        ("a", "*Vertices 9000000000\n*Arcs\n1 2\n", "above the limit"),
        ("a", "*Vertices 3\n*Arcs\n1 2\n*Edges\n2 3\n", "has \\*arcs and \\*edges"),
        ("a", "*Vertices 3\n*Arcslist\n1 2 3\n", "has \\*arcslist"),
        ("a", '*Vertices 2\n1 "a"\n2 "a"\n*Arcs\n1 2\n', "2 vertices, but has 1"),
        ("a", "<TOTAL OD FLOW> 9\n<END OF METADATA>\nOrigin 1\n2 : 9;\n", "table of trips"),
    ],
)
def test_a_file_that_is_not_read_is_named(name, text, cause, write):
    with pytest.raises(ValueError, match=cause):
        bb.read_graph(write(text, name))
