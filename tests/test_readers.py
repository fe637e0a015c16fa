import gzip
import unicodedata

import pytest

import bayesband as bb
from bayesband.readers.readings import read_readings

RATINGS = [["ann", 10, 4.5], ["bob", 7, 3.0], ["ann", 7, 1.0]]
SAVED_RATINGS = {
    "plain": "user,item,rating\nann,10,4.5\nbob,7,3\nann,7,1\n",
    "no header": "ann,10,4.5\nbob,7,3\nann,7,1",
    "windows": '\ufeff"UserID";"Movie ID";"RATING"\r\nann;10;4,5\r\nbob;7;3\r\nann;7;1\r\n',
    "title": "Ratings, 2026\n\nuser\titem\trating\nann\t10\t4.5\nbob\t7\t3\nann\t7\t1\n",
    "sheet": "My ratings,,,\n,,,\nwho,what,stars,\nann,10,4.5,\n,,,\nbob,7,3,\nann,7,1,\n,,,\n",
    "spaces": "user , item , rating\n ann , 10 , 4.5 \n  \nbob, 7, 3\nann, 7, 1\n",
    "aligned": "# export\n ann   10  4.5\n bob    7  3\n ann    7  1\n",
    "reordered": "time,rating,movieId,userId\n1,4.5,10,ann\n2,3,7,bob\n3,1,7,ann\n",
    "ids as floats": "user,item,rating\nann,10.0,4.5\nbob,7.0,3\nann,7,1\n",
    "ids with exponents": "user,item,rating\nann,1e+01,4.5\nbob,7.000000e+00,3\nann,7,1\n",
    "row numbers": ",a,b,c\n0,ann,10,4.5\n1,bob,7,3\n2,ann,7,1\n",
}


@pytest.mark.parametrize("name", SAVED_RATINGS)
def test_ratings_as_people_save_them(name, write):
    assert bb.read_ratings(write(SAVED_RATINGS[name])).to_numpy().tolist() == RATINGS


def test_gzip_double_colons_and_awkward_ids(write):
    packed = write(gzip.compress(b"1::2::5::99\n3::4::1::99\n"), "ratings.dat.gz")
    assert bb.read_ratings(packed).to_numpy().tolist() == [[1, 2, 5], [3, 4, 1]]
    ratings = bb.read_ratings(write("user,item,rating\nNA,007,1\n#tag,7,2\nZoë,7,3\n"))
    assert ratings.to_numpy().tolist() == [["NA", "007", 1], ["#tag", "7", 2], ["Zoë", "7", 3]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("user,item,rating\n", "no rows"),
        ("user,item\n1,2\n", "no column for the rating"),
        ("user,item,rating\n1,2,n/a\n1,3,4\n2,3,4\n", "line 2, column 'rating': 'n/a' is not a"),
        ("user,item,rating\n1,2,3\n\n1,,4\n2,3,4\n", "line 4, column 'item': the value is missing"),
        ("user,item,rating\n1,2,3\n1,3,4,5\n2,3,4\n", "line 3: 4 values"),
        ("1,2,3,5\n1,3,4\n2,3,4\n", "line 1: 4 values"),
        ("1,2\n1,3,4\n2,3,4\n", "line 1, column 3: the value is missing"),
        ("user;item;rating\n1;2;1,234\n1;3;4\n", "thousands or decimals"),
        ("user;item;rating\n1;2;1.234\n1;3;4\n", "thousands or decimals"),
        ("1 2 3 900\n1 4 901\n2 3 4 902\n", "line 2: 3 values, where the other rows have 4"),
        ("user,item,rating\n1,2,3\n1,n/a,4\n", "line 3, column 'item': 'n/a' stands where"),
        ('user,item,rating,text\n1,2,3,"so\nso"\n1,3,4,ok\n2,3,x,\n2,2,1,\n', "line 5, column"),
        ("item,rating,time\n1,2,3\n", "no column is clearly the user"),
        ("user;item;rating\n1;2;1,5\n1;3;4.5\n", "others have a point"),
        ("user,item,rating\n1,2,1e999\n", "too large"),
        ("user,item,rating,score\n1,2,3,4\n", "could each be the rating"),
        ('user,item,rating\n1,2,3\n1,"2,3\n1,2,3\n', "quotation mark"),
        ("user,item,rating\nZoë,2,3\n".encode("cp1252"), "not UTF-8"),
        ("user,item,rating\n1,2,3\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_table_names_its_cause(text, cause, write):
    with pytest.raises(ValueError, match=cause):
        bb.read_ratings(write(text))


def edges_of(graph):
    return graph.endpoints(range(graph.num_edges))


def test_edge_lists(write):
    graph = bb.read_graph(write("Minutes,To,From,Name\n2.5,Los Angeles,New York,I-80\n"))
    assert edges_of(graph) == [("New York", "Los Angeles")]
    assert {name: column.tolist() for name, column in graph.edge_data.items()} == {"Minutes": [2.5]}
    graph = bb.read_graph(write("Perth,+AU1 Hobart,+AU2 7\nHobart,+AU2 Perth,+AU3 1\n"))
    assert graph.nodes == ("Perth,+AU1", "Hobart,+AU2", "Perth,+AU3")
    assert graph.edge_data["weight"].tolist() == [7, 1]
    assert edges_of(bb.read_graph(write("source,target\na,b\n"))) == [("a", "b")]
    assert edges_of(bb.read_graph(write("a b\nb c\n"))) == [("a", "b"), ("b", "c")]
    assert edges_of(bb.read_graph(write("3 2 9\n1 2\n2 3\n"))) == [(1, 2), (2, 3)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("source,target,km\n1,2,3\n2,3\n3,1,4\n", "line 3, column 'km': the value is missing"),
        ("1 2\n2 3\n\n3\n3 1\n", "line 4, column 2: the value is missing"),
        ("1 2\n2 3\n\n3 1 5\n3 1\n", "line 4: 3 values, where the other rows have 2"),
        ("1 2 3\n" * 300 + "1 2 nan\n", "line 301, column 3: 'nan' is not a number"),
        ("1 2 3\n1 2 1e200\n", "line 2, column 3: the value must be at most"),
        ("from,to\n-,-\n1,2\n", "line 2, column 'from': '-' stands where"),
        ("from;to;km\na;b;1.200,5\nb;c;2.100,0\n", "line 2, column 'km'.*between thousands"),
        ("from,to,km\na,b,1\xa0200\nb,c,2\xa0100\n", "line 2, column 'km'.*between thousands"),
    ],
    ids=range(8),
)
def test_a_bad_edge_names_its_line(text, cause, write):
    with pytest.raises(ValueError, match=cause):
        bb.read_graph(write(text))


def test_labels_are_kept_apart_only_if_they_look_different(write):
    text = "from,to\nOrléans,Paris\n" + unicodedata.normalize("NFD", "Paris,Orléans\n")
    assert bb.read_graph(write(text)).nodes == ("Orléans", "Paris")
    assert bb.read_graph(write("7 8\n" * 300 + "007 8\n")).nodes == ("7", "8", "007")


def test_readings_as_people_save_them(write):
    text = "Roof\n\nTime;North;South\n08:00;\u22121,5;2\n09:00;0,5;3\n"
    assert read_readings(write(text))[0].to_dict("list") == {"North": [-1.5, 0.5], "South": [2, 3]}
    with pytest.raises(ValueError, match="line 6: delete the 'Total' row"):
        read_readings(write(text + "Total;-1;5\n"))
    with pytest.raises(ValueError, match="column 'Average' is no sensor"):
        read_readings(write(text.replace("South", "Average")))


def test_a_demanded_column_is_found_and_checked(write):
    def read(text, name="chance"):
        return bb.read_graph(write(text), within={name: (0, 1)}).edge_data[name].tolist()

    assert read("From;To;CHANCE\na;b;0,5\nb;c;1\n") == [0.5, 1]
    assert read("1 2 0.5\n2 3 0\n", "weight") == [0.5, 0]
    for text, cause in [
        ("from,to,chance\na,b,0.5\n\nb,c,1.5\n", r"line 4, column 'chance'.*in \[0, 1\].*1.5"),
        ("from,to,chance\na,b,low\nb,c,high\n", "line 2, column 'chance': 'low' is not a number"),
        ("from,to,p\na,b,0.5\n", "no columns named 'chance' among: from, to, p"),
        ("chance,to,p\n1,2,0.5\n", "column 'chance' holds nodes"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(text)


def test_only_a_fully_mirrored_file_is_halved(write):
    mirrored = write("1 2\n2 1\n3 3\n3 1\n1 3\n")
    assert edges_of(bb.read_graph(mirrored, directed=False)) == [(1, 2), (3, 3), (3, 1)]
    assert bb.read_graph(mirrored).num_edges == 5
    assert bb.read_graph(write("1 2\n2 1\n1 3\n"), directed=False).num_edges == 3


TNTP = """<NUMBER OF ZONES> 3
<FIRST THRU NODE> 4\t\t
<NUMBER OF LINKS> 4
<END OF METADATA>

~\tinit_node\tterm_node\tcapacity\tlength\tfree_flow_time\t;
\t1\t2\t900\t1\t0\t;
\t2\t3\t900\t1\t1\t;
\t1\t4\t900\t1\t5\t;
\t4\t3\t900\t1\t5.5\t;
"""


def test_routes_do_not_cross_a_tntp_zone(write):
    graph = bb.read_graph(write(TNTP, "net.tntp"))
    route = bb.ShortestPath(graph, 1, 3)(graph.edge_data["free_flow_time"])
    assert graph.endpoints(route) == [(1, 4), (4, 3)]
    with pytest.raises(ValueError, match="states 4 links, but lists 3"):
        bb.read_graph(write(TNTP.rsplit("\t4\t3", 1)[0]))


@pytest.mark.parametrize(
    ("name", "directed", "nodes", "edges"),
    [
        ("snap/facebook_combined.txt", False, 4039, 88_234),
        ("snap/CA-GrQc.txt", False, 5242, 14_484 + 12),
        ("snap/email-Eu-core.txt.gz", True, 1005, 25_571),
        ("snap/Email-Enron.txt", False, 36_692, 183_831),
        ("nethept/hep.txt", False, 15_233, 58_891),
        ("rocketfuel/1221/latencies.intra", False, 108, 153),
        ("rocketfuel/1755/latencies.intra", False, 87, 161),
        ("tntp/Anaheim/Anaheim_net.tntp", True, 416, 914),
        ("tntp/Anaheim/Anaheim_flow.tntp", True, 416, 914),
        ("tntp/Chicago-Sketch/ChicagoSketch_net.tntp", True, 933, 2950),
        ("tntp/Chicago-Sketch/ChicagoSketch_flow.tntp", True, 933, 2950),
        ("tntp/SiouxFalls/SiouxFalls_flow.tntp", True, 24, 76),
        ("tntp/SiouxFalls/SiouxFalls_net.tntp", True, 24, 76),
        ("tntp/chicago-regional/ChicagoRegional_net.tntp", True, 12_979, 39_018),
    ],
)
def test_public_graphs(data, name, directed, nodes, edges):
    graph = bb.read_graph(data / name, directed)
    assert (graph.num_nodes, graph.num_edges) == (nodes, edges)


def test_no_route_in_anaheim_crosses_a_zone(data):
    graph = bb.read_graph(data / "tntp/Anaheim/Anaheim_net.tntp")
    assert graph.zones == set(range(1, 39))
    for target in range(2, 39):
        route = bb.ShortestPath(graph, 1, target)(graph.edge_data["free_flow_time"])
        assert all(tail > 38 for tail, _ in graph.endpoints(route)[1:])
