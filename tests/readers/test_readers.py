import gzip
import unicodedata

import numpy as np
import pandas as pd
import pytest

import bayesband as bb
from bayesband.readers.experiments import read_descriptors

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
    "separators at the end": "who,what,mark\nann,10,4.5,\nbob,7,3,\nann,7,1,\n",
    "numbered rows": "id,who,what,mark\n1,ann,10,4.5\n2,bob,7,3\n3,ann,7,1\n",
    "dates first": "2026-01-30,ann,10,4.5\n2026-01-31,bob,7,3\n2026-02-01,ann,7,1\n",
    "times between": "ann 10 1700000000 4.5\nbob 7 1700000050 3\nann 7 1700000090 1\n",
    "header in a comment": "# item user rating\n10 ann 4.5\n7 bob 3\n7 ann 1\n",
    "header again": "user,item,rating\nann,10,4.5\nuser,item,rating\nbob,7,3\nann,7,1\n",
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
        ("user,rating\n1,2\n", "no column is clearly the item"),
        ("who,what,mark,cost\n1,2,3,4\n", "--user-column, --item-column, --rating-column"),
        ("user,item,mark,cost\n1,2,3,4\n", "no column is clearly the rating among: user, item"),
        ("0,7,1,5\n1,7,2,3\n2,8,1,4\n3,9,1,4\n", "no column is clearly the user"),
        ("user,Up,Jaws,Big,Her\nann,1,5,,2\nbob,4,,3,3\n", "a column of ratings for each item"),
        ("user,71,72\n1,0,1\n2,1,1\n", "a column of ratings for each item"),
        ("user,item,rating\n1,2,5\n1,3,4%\n1,4,3\n", "line 3, column 'rating': '4%' has a %"),
        ("user,item,rating\n1,2,5%\n1,3,4\n", "line 3, column 'rating': '4' has no %"),
        ("user,item,rating\n1,2,3\n1,3,4\nTotal,5,7\n", "line 4: delete the 'Total' row"),
        ("user,item,rating\n1,2,n/a\n1,3,4\n2,3,4\n", "line 2, column 'rating': 'n/a' is not a"),
        ("user,item,rating\n1,2,3\n\n1,,4\n2,3,4\n", "line 4, column 'item': the value is missing"),
        ("user,item,rating\n1,2,3\n1,3,4,5\n2,3,4\n", "line 3: 4 values"),
        ("1,2,3,5\n1,3,4\n2,3,4\n", "line 1: 4 values"),
        ("1,2\n1,3,4\n2,3,4\n", "line 1, column 3: the value is missing"),
        ("user;item;rating\n1;2;1,234\n1;3;4\n", "thousands or decimals"),
        ("user\titem\trating\tkg\n1\t2\t1.234\t0,5\n", "thousands or decimals"),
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


def test_the_columns_of_ratings_can_be_chosen(write):
    path = write("mark,cost,what,who\n4.5,9,10,ann\n3,?,7,bob\n1,9,7,ann\n")
    ratings = bb.read_ratings(path, user="WHO", item=3, rating="mark")
    assert ratings.to_numpy().tolist() == RATINGS
    assert "2 items by 2 users, with the user in column 'who'" in ratings.attrs["summary"]


@pytest.mark.parametrize(
    "text",
    [
        "user,item\n1,5\n2,5\n1,6\n",
        "user,item,date\n1,5,31/01/2026\n2,5,31/01/2026\n1,6,01/02/2026\n",
        "1,5,20260130\n2,5,20260131\n1,6,20260201\n",
        "1 5 1700000000\n2 5 1700000050\n1 6 1700000090\n",
        "%%MatrixMarket matrix coordinate pattern general\n2 6 3\n1 5\n2 5\n1 6\n",
    ],
)
def test_a_row_without_a_rating_is_a_like(text, write):
    assert bb.read_ratings(write(text)).to_numpy().tolist() == [[1, 5, 1], [2, 5, 1], [1, 6, 1]]


def test_a_column_of_clicks_for_each_item(write):
    ratings = bb.read_ratings(write("red,tan,jet\n0,0,0\n1,0,1\n"))
    assert len(ratings) == 6
    assert ratings.query("rating == 1").to_numpy().tolist() == [[2, "red", 1], [2, "jet", 1]]
    named = bb.read_ratings(write("name,red,tan,jet\nann,,1,0\nbob,1,0,1\n"))
    assert named.to_numpy().tolist()[:2] == [["ann", "tan", 1], ["ann", "jet", 0]]


@pytest.mark.parametrize(
    ("name", "values", "liked"),
    [
        ("weight", [0, 2, 40, 9000], 2),
        ("n", [1, 1, 2, 30], 1),
        ("plays", [1, 1, 2, 6], 1),
        ("stars", [1, 1, 2, 6], 4),
        ("score", [0, 55, 70, 100], 60),
    ],
)
def test_any_count_is_a_like(name, values, liked, write):
    rows = "".join(f"{u},{i},{value}\n" for u in range(4) for i, value in enumerate(values))
    ratings = bb.read_ratings(write(f"user,item,{name}\n{rows}"))
    assert bb.problems.Ratings(ratings, 1).liked == liked


def test_parquet(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(RATINGS, columns=["user", "item", "rating"]).assign(tags=[[1], [], [2]])
    frame.set_index("user").to_parquet(path := tmp_path / "a.parquet")
    assert bb.read_ratings(path).to_numpy().tolist() == RATINGS
    assert bb.read_experiments(path, "rating", ["tags"]).inputs.item.tolist() == [10, 7, 7]
    frame.assign(rating=[1, None, 2]).to_parquet(path)
    with pytest.raises(ValueError, match="row 2, column 'rating': the value is missing"):
        bb.read_ratings(path)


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
    assert bb.read_graph(write("from,to\nLe Mans,Le\xa0Mans\n")).nodes == ("Le Mans",)
    assert bb.read_graph(write("7 8\n" * 300 + "007 8\n")).nodes == ("7", "8", "007")


def test_readings_as_people_save_them(write):
    text = "Roof\n\nTime;North;South\n08:00;\u22121,5;2\n09:00;0,5;3\n"
    assert bb.read_readings(write(text)).to_dict("list") == {"North": [-1.5, 0.5], "South": [2, 3]}
    with pytest.raises(ValueError, match="line 6: delete the 'Total' row"):
        bb.read_readings(write(text + "Total;-1;5\n"))
    with pytest.raises(ValueError, match="column 'Average' is no sensor"):
        bb.read_readings(write(text.replace("South", "Average")))


READINGS = np.random.default_rng(0).normal(20, 3, (12, 3)).round(2)
CLOCKS = {
    "Time (s)": [0, 1.5, 4, 4.5, 7, 8, 9.5, 11, 12, 15, 16, 18],
    "Zeit": np.arange(12) * 0.25,
    "No": np.arange(12) + 1,
    "when": [f"{hour}:30" for hour in range(12)],
    "logged": 1_700_000_000 + np.arange(12) * 60,
    "shift": ["day", "night"] * 6,
    "t": np.arange(12) % 4,
}


@pytest.mark.parametrize("name", CLOCKS)
def test_a_time_is_no_sensor(name, write):
    frame = pd.DataFrame(READINGS, columns=["T", "west", "east"])
    frame.insert(0, name, CLOCKS[name])
    readings = bb.read_readings(write(frame.to_csv(index=False)))
    assert readings.equals(frame.iloc[:, 1:]) and f"Left out: {name}." in readings.attrs["summary"]


def test_readings_without_names(write):
    frame = pd.DataFrame(READINGS)
    dated = frame.set_index([[99] * 12, np.arange(12) // 3 + 1, np.arange(12) % 3 + 1])
    across = frame.set_axis(pd.date_range("2026-01-01", periods=12)).T.rename("s{}".format)
    for text in frame.to_csv(), dated.to_csv(header=False, sep=" "), across.to_csv():
        assert (bb.read_readings(write(text)).to_numpy() == READINGS).all()
    meters = frame.cumsum()
    assert bb.read_readings(write(meters.to_csv(index=False, header=False))).shape == (12, 3)


def test_gaps_in_readings(write):
    readings = bb.read_readings(write("a,b,c\nNaN,,1\n2,n/a,3\n4,5,-\n6,7,8\n"))
    assert readings.fillna(0).to_numpy().tolist() == [[0, 0, 1], [2, 0, 3], [4, 5, 0], [6, 7, 8]]
    assert bb.read_readings(write("1.5,\n" * 300 + "2.5,3\n")).count().tolist() == [301, 1]
    for text, cause in [
        ("a b c\n1 2 3\n4 5\n6 7 8\n", "line 3: 2 values"),
        ("a,b\n1,20 °C\n2,21 °C\n", "line 2, column 'b': '20 °C' is not a number"),
        ("a,b\nK,K\n1,2\n3,4\n5,6\n", "line 2: delete this second row of names or units"),
        ("a,b,,\n1,5,2,5\n3,5,4,5\n", "column 3 is no sensor"),
        ("time,sensor,value\n1,7,2\n1,8,3\n2,7,4\n", "a row for each reading"),
    ]:
        with pytest.raises(ValueError, match=cause):
            bb.read_readings(write(text))


def test_a_gap_is_filled_from_the_sensors_that_move_with_it(rng):
    earlier = rng.normal(size=(400, 1)) * [1, 2, 3] + [10, 20, 30]
    whole = bb.problems.Sensors(earlier, earlier[:1], runs=1)
    earlier[rng.random(earlier.shape) < 0.05] = np.nan
    problem = bb.problems.Sensors(earlier, [[11, 22, np.nan], [np.nan] * 3], runs=2)
    assert problem.noise_std == pytest.approx(whole.noise_std, rel=0.03)
    assert np.asarray(problem.means) == pytest.approx(np.tile([11, 22, 33], (2, 1)), abs=0.3)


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


def test_a_column_of_an_unknown_name_is_a_rating_only_if_it_looks_like_one(write):
    rows = "\n1,7,{}\n1,8,{}\n2,7,{}\n"
    assert bb.read_ratings(write("user,item,nota" + rows.format(4, 2.5, 5))).rating.sum() == 11.5
    ages = write("user,item,age" + rows.format(30, 30, 44))
    with pytest.raises(ValueError, match="'age' does not look like ratings"):
        bb.read_ratings(ages)
    assert bb.read_ratings(ages, rating="age").rating.tolist() == [30, 30, 44]


@pytest.mark.parametrize("code", [-999, -9999, 9999, -99.9, 999.9, -999.900024])
def test_a_code_for_a_missing_reading_is_a_gap(write, code):
    text = f"hall,roof,dead\n21.5,-3.5,{code}\n{code},2.5,{code}\n20.5,,{code}\n"
    with pytest.warns(UserWarning, match=rf"missing value.*: {code:g} \(4 in all\)"):
        readings = bb.read_readings(write(text))
    gap = np.nan
    np.testing.assert_array_equal(readings, [[21.5, -3.5, gap], [gap, 2.5, gap], [20.5, gap, gap]])
    assert "with 5 gaps. Read as gaps" in readings.attrs["summary"]


@pytest.mark.parametrize(
    "values", [[1012, 999, 1020], [-71, -99, -64], [4000, 9999, 12], [5200, -99, 30], [0, 99.9, 3]]
)
def test_a_true_value_is_not_taken_for_a_code(write, values):
    path = write("gain,dose\n" + "".join(f"{value},{value}\n" for value in values))
    assert bb.read_readings(path).gain.tolist() == values
    table = bb.read_experiments(path, "gain")
    assert table.outcomes.tolist() == table.inputs.dose.tolist() == values


def test_a_code_among_experiments_is_refused(write):
    for row, cause in [
        ("20,-999", "column 'gain': -999 is a usual code.*\"failed\""),
        ("20,9999", "column 'gain': 9999 is a usual code"),
        ("-9999,3", "column 'depth': -9999 is a usual code.*fill it in"),
    ]:
        with pytest.raises(ValueError, match=f"line 3, {cause}"):
            bb.read_experiments(write(f"depth,gain\n10,85.5\n{row}\n40,12\n80,\n"), "gain")
    table = bb.read_experiments(write("depth,price\n10,49\n9999,999\n40,99\n"), "price")
    assert table.inputs.depth.max() == 9999 and table.outcomes.max() == 999


def test_descriptors_go_by_the_column_of_their_input(write):
    for text in ("name,mass\nA,1.5\nB,n/a\n", ",mass,Ligand\n0,1.5,A\n1,,B\n"):
        table = read_descriptors(write(text), "ligand")
        assert table.index.tolist() == ["A", "B"]
        np.testing.assert_array_equal(table, [[1.5], [np.nan]])
    for text, cause in [
        ("ligand,mass\n", "holds no rows"),
        ("ligand,kind\nA,x\nB,y\n", "no column of numbers"),
        ("ligand,mass\nA,1.5\nB,-999\n", "usual code"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read_descriptors(write(text), "ligand")
