import subprocess
import sys

import pandas as pd
import pytest

ROADS = "from,to,minutes\nhome,a,5\na,work,5\nhome,b,3\nb,work,9\nisland,home,1\n"


def final_regrets(folder):
    assert (folder / "regret.png").read_bytes().startswith(b"\x89PNG")
    frame = pd.read_csv(folder / "regret.csv")
    return frame[frame["round"] == frame["round"].max()].groupby("policy").regret.mean()


def test_help_loads_nothing_heavy():
    code = "import sys, bayesband.cli.main; print({'torch', 'numpy', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_built_in_comparison(run, tmp_path, device):
    status, out, _ = run("run", "--rounds", 5000, "--runs", 4, "--device", device)
    regret = final_regrets(tmp_path / "bayesband-results")
    assert status == 0 and f"{regret['CascadeUCB1']:.1f}" in out
    assert regret["Default"] < regret["Thompson"] < regret["CascadeKL-UCB"] < regret["CascadeUCB1"]


def test_routing_takes_options_on_either_side(run, write, tmp_path):
    route = "routing", write(ROADS), "--source", "home", "--target", "work"
    status, out, _ = run("run", "--rounds", 300, "--out", "a/b", *route, "--runs", 3)
    assert status == 0 and "minutes 10" in out and "300 rounds" in out and "3 runs" in out
    assert final_regrets(tmp_path / "a/b")["Thompson"] < 100
    flow = write("From To Cost\nb work 1\nhome b 1\nisland home 1\nhome a 5\na work 5\n", "flow")
    assert "Cost 2)" in run("run", *route, "--flow", flow, "--rounds", 2)[1]


def test_ranking_depends_on_the_seed_and_not_on_the_row_order(run, write, rng):
    rows = [f"u{u},i{i},{rng.integers(1, 6)}" for u in range(30) for i in range(12)]

    def table(rows, seed):
        return run("run", "ranking", write("\n".join(rows)), "--rounds", 50, "--seed", seed)[:2]

    assert table(rows, 1) == table(rows[::-1], 1) != table(rows, 2)
    assert "4 of 12 items for 15 users" in table(rows, 1)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--rounds 0", "--rounds"),
        ("--rouns 5", "--rouns"),
        ("--device tpu", "device"),
        ("--dtype float16", "float64 or float32"),
        ("--runs 9999999999", "limit"),
        ("--out input.csv", "is a file"),
        ("ranking missing.csv", "missing.csv: No such file"),
        ("ranking .", "directory"),
        ("ranking input.csv -k 9", "k=9"),
        ("ranking input.csv --liked 99", "no rating reaches 99"),
        ("routing input.csv --source home", "--target"),
        ("routing input.csv --source home --target mars", "no node 'mars'"),
        ("routing input.csv --source home --target island", "unreachable"),
        ("routing input.csv --source home --target work --cost km", "one of: minutes"),
    ],
)
def test_a_mistake_gets_one_line(run, write, arguments, cause):
    write(ROADS)
    status, _, error = run("run", *arguments.split())
    assert status != 0 and cause in error and error.count("\n") == 1


def test_movielens(run, data, tmp_path):
    assert run("run", "ranking", data / "ml-latest-small/ratings.csv", "--runs", 2)[0] == 0
    regret = final_regrets(tmp_path / "bayesband-results")
    assert 800 < regret["CascadeLinTS"] < 1500 and 7500 < regret["Thompson"] < 9700
    assert regret["Default"] < regret["CascadeLinTS"]


def test_trees_and_matchings(run, write, tmp_path, device):
    common = "--rounds", 2000, "--runs", 4, "--device", device
    assert (
        "4 of 5 edges (best tree: minutes 14)"
        in run("run", "spanning-tree", write(ROADS), *common)[1]
    )
    regret = final_regrets(tmp_path / "bayesband-results")
    assert regret["Default"] < regret["OMM"] / 2
    assert run("run", "matching", "--rows", 3, "--columns", 6, *common)[0] == 0
    regret = final_regrets(tmp_path / "bayesband-results")
    assert regret["Default"] < regret["CombUCB1"] / 2 < regret["LLR"]


@pytest.mark.parametrize(
    ("command", "file", "options", "rival"),
    [
        ("spanning-tree", "rocketfuel/1221/latencies.intra", "", "OMM"),
        ("spanning-tree", "rocketfuel/1755/latencies.intra", "", "OMM"),
        ("routing", "tntp/Anaheim/Anaheim_net.tntp", "--source 3 --target 25", "CombUCB1"),
    ],
)
def test_public_networks(run, data, tmp_path, command, file, options, rival):
    assert run("run", command, data / file, *options.split(), "--runs", 4)[0] == 0
    regret = final_regrets(tmp_path / "bayesband-results")
    assert regret["Default"] < regret[rival] / 2


def test_a_finished_table_is_replayed(run, write, tmp_path):
    table = "x,y,loss\n" + "".join(
        f"{x},{y},{(x - 3) ** 2 + y}\n" for x in range(15) for y in range(9)
    )
    options = "--target", "loss", "--minimize", "--rounds", 16, "--runs", 3, "--batch", 2
    assert "best of 135 designs" in run("run", "pool", write(table + "3,0,1\n4,4,\n"), *options)[1]
    regret = final_regrets(tmp_path / "bayesband-results")
    assert regret["Default"] == 0 < regret["Random"]


def test_readings_in_any_layout(run, write, rng):
    readings = pd.DataFrame(rng.normal(size=(30, 2)) @ rng.normal(size=(2, 6)) + 20).round(3)
    layouts = [
        readings.to_csv(header=False, index=False),
        readings.T.to_csv(header=False, index=False),
        readings.to_csv(header=[7001, 7005, 7002, 7010, 7003, 7004], index=False),
        readings.add_prefix("s").rename_axis("Time").to_csv(sep=";", decimal=","),
    ]
    tables = [run("run", "sensors", write(text), "--rounds", 5, "--runs", 3)[1] for text in layouts]
    assert "6 sensors" in tables[0] and len({table.split("\n", 1)[1] for table in tables}) == 1


@pytest.mark.parametrize(
    ("file", "option", "found"),
    [
        ("intel-lab/intelTemperatureTrain.csv", "--seed=0", "highest of 50 sensors"),
        ("metr-la/los_speed.csv", "--minimize", "lowest of 207 sensors (columns; prior from 1,344"),
    ],
)
def test_public_sensors(run, data, file, option, found):
    assert found in run("run", "sensors", data / file, option, "--runs", 3)[1]


@pytest.mark.parametrize(
    ("command", "text", "said"),
    [
        (
            "seeds {} -k 1 --source-column b --target-column 2",
            "# links\nlink,a,b,p\n7,1,2,5%\n8,3,2,5%\n",
            "3 nodes and 2 directed edges, from column 'b' to column 'a'. Lines skipped as titles "
            "or comments: 1.",
        ),
        (
            "run routing {} --source 1 --target 3 --cost km",
            "from,to,km,cost\n1,2,1,?\n2,3,1,4\n1,3,inf,4\n",
            "2 directed edges, from column 'from' to column 'to'. Closed links left out: 1.",
        ),
        (
            "run spanning-tree {}",
            "1 2 5\n2 1 5\n2 3 4\n3 2 4\n",
            "2 undirected edges, from column 1 to column 2. Rows that mirror an edge: 2.",
        ),
        (
            "run ranking {} -k 1 --user-column 2 --item-column 1 --rating-column 3",
            "7 a 5\n8 b 5\n7 b 1\n7 b 5\n",
            "item in column 1, the rating in column 3. Ratings replaced by a later one",
        ),
        (
            "seeds {} -k 1",
            "from,to\nAnn,Bo\nBO,Cy\n",
            "nodes 'Bo' and 'BO' differ only in letter case",
        ),
        (
            "run sensors {} --ignore volts",
            "day,a,b,c,volts\n1,4,2,,9\n2,5,,,9\n3,3,1,,9\n4,,7,1,9\n5,2,2,1,9\n",
            "5 gaps. Left out: day, volts. Left out, with fewer than 2 readings for the prior: c.",
        ),
    ],
    ids=lambda value: value[:12],
)
def test_a_command_says_what_it_understood(run, write, command, text, said):
    briefly = ("--rounds", 2, "--runs", 2) * command.startswith("run")
    status, _, remarks = run(*(word.format(write(text)) for word in command.split()), *briefly)
    assert status == 0 and said in remarks


@pytest.mark.parametrize(
    ("command", "text", "cause"),
    [
        ("run spanning-tree", "from,to,lanes,cost\n1,2,1,50 min\n", "'50 min' is not a number"),
        ("run spanning-tree", "from,to,lanes,cost\n1,2,1,high\n", "'high' is not a number"),
        ("run spanning-tree", "from,to,lanes,wait\n1,2,1,50 min\n", "one of: lanes, wait"),
        ("run spanning-tree", "from,to,id\n1,2,7\n", "no numeric column of costs"),
        ("run spanning-tree", "from,to,lanes,time_min\n1,2,1,5\n", "one of: lanes, time_min"),
        ("seeds -k 1", "from,to,p,weight\n1,2,low,0.5\n", "'low' is not a number"),
        ("seeds -k 1", "from,to,p\n1,2,0.5\n2,3,inf\n", "line 3"),
    ],
)
def test_no_column_stands_in_for_the_one_that_is_meant(run, write, command, text, cause):
    status, _, error = run(*command.split(), write(text))
    assert status == 1 and cause in error
