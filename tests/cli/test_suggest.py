import gzip
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest

import bayesband as bb
from bayesband.cli.main import main

HEADER = ["entry", "Ligand", "Conc", "Temp", "Yield"]
ROWS = [
    [
        str(i + 1),
        ligand,
        conc,
        temp,
        f"{10 * (ligand == 'C#N') + 50 * float(conc) + i % 3:.1f}" * (i % 4 == 0),
    ]
    for i, (ligand, conc, temp) in enumerate(
        (ligand, conc, temp)
        for ligand in ("C#N", "NA", "P(Ph)3, dry")
        for conc in ("0.10", "0.25", "0.5")
        for temp in ("20", "60", "90")
    )
]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
CLEAN = FRAME.to_csv(index=False)


@pytest.fixture
def suggest(run, write):
    def call(text, *options, name="input.csv"):
        path = write(text, name)
        before = path.read_bytes()
        status, out, error = run("suggest", path, "--target", "yield", "--batch", 3, *options)
        assert path.read_bytes() == before
        return pd.read_csv(io.StringIO(out), dtype=str, na_filter=False) if status == 0 else error

    return call


def workbook(**sheets):
    file = io.BytesIO()
    with pd.ExcelWriter(file) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False, startrow=2)
    return file.getvalue()


def test_candidates_come_back_as_written(suggest):
    rows = suggest(CLEAN)
    assert list(rows.columns) == [*HEADER, "predicted_mean", "predicted_std"]
    assert all(row in ROWS and row[-1] == "" for row in rows[HEADER].to_numpy().tolist())
    assert rows.Conc[0] == "0.5" and suggest(CLEAN, "--minimize").Conc[0] == "0.10"


SAVED = {
    "input.tsv": FRAME.to_csv(index=False, sep="\t").replace("\t\n", "\n"),
    "european.csv": "\ufeff"
    + FRAME.to_csv(index=False, sep=";").replace(".", ",").replace("\n", "\r\n"),
    "titled.csv": "Yield screen,,,,\n\n" + CLEAN.replace("\n5,", "\n,,,,\n5,") + ",,,,\n",
    "indexed.csv": FRAME.to_csv(),
    "book.xlsx": workbook(
        notes=pd.DataFrame({"Ask Bo": ["about the oven"]}),
        runs=FRAME.assign(Conc=FRAME.Conc.astype(float), Yield=pd.to_numeric(FRAME.Yield)),
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it(suggest, name):
    columns = ["entry", "Ligand", "predicted_mean", "predicted_std"]
    assert suggest(SAVED[name], name=name)[columns].equals(suggest(CLEAN)[columns])


def test_ids_constants_and_ignored_columns_are_no_inputs(write, suggest):
    padded = FRAME.assign(
        n=np.arange(27)[::-1], vial=[f"V{i}" for i in range(27)], lab="B", cost=np.arange(27) ** 2
    )
    padded["note"] = ["cloudy", *[""] * 26]
    table = bb.read_experiments(write(padded.to_csv(index=False)), "Yield", ignore=["COST"])
    assert table.left_out == ["entry", "n", "vial", "note"] and list(table.inputs) == [
        *HEADER[1:4],
        "lab",
    ]
    assert suggest(padded.to_csv(index=False), "--ignore", "cost").predicted_mean.equals(
        suggest(CLEAN).predicted_mean
    )


def test_pending_and_failed_rows_are_not_suggested(suggest):
    first = suggest(CLEAN).entry.astype(int) - 1
    marked = FRAME.copy()
    marked.loc[first, "Yield"] = ["Pending", "FAILED", "pending"]
    assert not set(suggest(marked.to_csv(index=False)).entry.astype(int) - 1) & set(first)


def test_a_fresh_table_and_a_short_one(suggest):
    rows = suggest(FRAME.assign(Yield="").to_csv(index=False))
    assert rows.Ligand.nunique() == 3 and (rows.predicted_mean == "").all()
    assert suggest("x,yield\n1,3\n2,\n3,5\n").x.tolist() == ["2"]


def test_text_stays_text(suggest):
    rows = suggest("name,x,yield\n=1+1,-2,\n@home,-2,\n-,+3,\n").sort_values("name")
    assert rows[["name", "x"]].to_numpy().tolist() == [
        ["'=1+1", "-2"],
        ["'@home", "-2"],
        ["-", "+3"],
    ]


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (CLEAN.replace("3,C#N,0.10", "3,C#N,n/a"), "a.csv", "line 4, column 'Conc': 'n/a' is not"),
        (CLEAN.replace("3,C#N,0.10", "3,C#N,0.1 M"), "a.csv", "--category"),
        (CLEAN.replace(",0.10,", ",n/a,").replace(",0.25,", ",-,"), "a.csv", "not a number"),
        (
            CLEAN.replace("3,C#N,0.10", "3,C#N,"),
            "a.csv",
            "line 4, column 'Conc': the value is miss",
        ),
        (CLEAN.replace("3,C#N", "3,c#n"), "a.csv", "differ only in letter case"),
        (CLEAN + "Total,,7.65,1530,99\n", "a.csv", "line 29: delete the 'Total' row"),
        (CLEAN.replace("15.0", "trace"), "a.csv", '"pending" or "failed"'),
        (CLEAN.replace("Yield", "Purity"), "a.csv", "no columns named 'yield' among: entry"),
        (CLEAN.replace("Temp", "Conc"), "a.csv", "two columns"),
        (FRAME.assign(Yield=1).to_csv(index=False), "a.csv", "no candidates"),
        (workbook(one=FRAME, two=FRAME), "a.xlsx", "--sheet one of"),
        (CLEAN, "a.xlsx", "cannot be read as an xlsx"),
    ],
    ids=range(12),
)
def test_a_bad_table_gets_one_line(suggest, text, name, cause):
    error = suggest(text, name=name)
    assert cause in error and error.count("\n") == 1


def test_a_mistyped_result_is_named(run, write):
    text = "x,yield\n" + "".join(f"{x},{900 if x == 4 else x}\n" for x in range(12)) + "20,\n"
    status, _, error = run("suggest", write(text), "--target", "yield")
    assert status == 0 and error.count("Check") == 1 and "Check line 6: 900 does not" in error


@pytest.mark.parametrize("factors", [(), ("--factor", "s=THF,DMF", "--factor", "heat=20..80")])
def test_a_mistyped_input_is_named(factors, run, write):
    grid = "".join(f"{s},{heat},\n" for s in ("THF", "DMF") for heat in (20, 50, 80))
    text = "s,heat,yield\nTHF,20,5\nDFM,80,9\nDMF,800,7\nDMF,51,6\n" + grid * (not factors)
    status, _, error = run("suggest", write(text), "--target", "yield", *factors)
    assert status == 0 and error.count("Check") == 2
    assert "line 3: the s DFM is" in error and "line 4: the heat 800 is" in error
    status, _, error = run("suggest", write(text.replace("DFM", "dmf")), "--target", 3, *factors)
    assert status != 0 and "letter case" in error


def test_a_stray_word_may_be_declared_a_choice(suggest):
    assert len(suggest(CLEAN.replace(",20,", ",rt,"), "--category", "Temp")) == 3


GRID = "vial,n,group,dose,yield\n" + "".join(
    f"V{n},{n},{group},{dose},\n"
    for n, (group, dose) in enumerate(
        (group, dose) for group in ("-OMe", "# 1", "Zoë") for dose in (0.1, 1 / 3, 0.5, 1.0, 2.0)
    )
)


@pytest.mark.parametrize("way", ["lines", "lines and header", "sheet", "inputs only"])
def test_results_pasted_below_the_grid_plate_after_plate(way, run, write):
    text, seen = GRID, []
    for _ in range(3):
        status, out, error = run("suggest", write(text), "--target", "yield", "--batch", 5)
        assert status == 0 and "Inputs: group (3 choices), dose (number)." in error
        plate = pd.read_csv(io.StringIO(out))
        assert list(plate)[4:] == ["yield", "predicted_mean", "predicted_std"]
        seen += plate.vial.tolist()
        plate["yield"] = plate.dose * 10
        if way.startswith("lines"):
            text += plate.to_csv(index=False, header=way != "lines")
        else:
            plate = plate if way == "sheet" else plate[["group", "dose", "yield"]].round(8)
            both = pd.concat([pd.read_csv(io.StringIO(text)), plate])
            text = both.to_csv(index=False)
    assert len(set(seen)) == 15
    assert "no candidates" in run("suggest", write(text), "--target", "yield")[2]


def test_one_cell_beyond_the_header_is_no_prediction(suggest):
    assert "line 29: 6 values" in suggest(CLEAN + "28,NA,0,5,20,7\n")
    assert "a whole row stands in this cell" in suggest("a;b;yield\nu;v;\nw;v;\nu,v,3,2.5,1\n")


def test_candidates_that_only_their_names_tell_apart(suggest):
    text = "molecule,heat,yield\n" + "".join(f"M{n},{n % 2},{'5' * (n < 2)}\n" for n in range(14))
    assert len(suggest(text)) == 3
    assert suggest(text.replace(",\n", ",7\n", 11)).molecule.tolist() == ["M13"]


def test_redirected_output_is_utf8(write, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["suggest", str(write("ligand,yield\nβ-é,\nb,1\n")), "--target", "yield"])
    sys.stdout.flush()
    assert "β-é" in raw.getvalue().decode()


def test_tables_of_other_optimizers(write, suggest):
    edbo = "x,priority,yield,ee,yield_predicted_mean\n5,1,PENDING,PENDING,2\n7,-1,3,9,3\n"
    table = bb.read_experiments(write(edbo), "yield")
    assert list(table.inputs) == ["x"] and not table.pending.any()
    assert suggest(edbo).x.tolist() == ["5"]
    assert suggest("x,yield\n5,PENDING\n7,3\n9,\n").x.tolist() == ["9"]
    assert "no candidates" in suggest("x,yield\n5,pending\n7,3\n")
    summit = "NAME,x,y,clock\nTYPE,DATA,DATA,METADATA\n0,4,1,0.3\n1,6,2,0.2\n"
    assert bb.read_experiments(write(summit), "y").inputs.to_dict("list") == {"x": [4, 6]}
    bare = bb.read_experiments(write("3,a,5%\n7,b,\n3,b,20%\n"), 3)
    assert bare.inputs.to_numpy().tolist() == [[3, "a"], [7, "b"], [3, "b"]]
    assert bare.outcomes.fillna(0).tolist() == [0.05, 0, 0.2]


def sheet(rows, merged=()):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(file)
    return file.getvalue()


def test_merged_cells_and_notes_in_the_margin(write):
    rows = [["Screen"], ["gas", "x", "y"], ["air", 1, 5, None, 7], [None, 3], ["neon", 3, 6]]
    rows += [[], [None, None, None, None, "ask Bo"]]
    table = bb.read_experiments(write(sheet(rows, ["A1:C1", "A3:A4"]), "a.xlsx"), "y")
    assert table.inputs.to_numpy().tolist() == [["air", 1], ["air", 3], ["neon", 3]]
    assert table.left_out == ["column 5"]


def test_a_formula_without_a_value_is_named_where_it_is_used(write):
    path = write(sheet([["x", "z", "y"], [2, "=A2*2", 5], [4, "=A3*2", None]]), "a.xlsx")
    with pytest.raises(ValueError, match="line 2, column 'z': a formula has no stored value"):
        bb.read_experiments(path, "y")
    assert list(bb.read_experiments(path, "y", ignore=["z"]).inputs) == ["x"]


def test_several_targets_a_limit_and_plate_rules(run, write, suggest):
    cost = FRAME.Temp.astype(int) / 10
    tar = np.where(FRAME.Yield == "", "", FRAME.Conc)
    text = FRAME.assign(Cost=cost.where(FRAME.Yield != ""), tar=tar, price=cost).to_csv(index=False)
    goals = "--target", "cost:min", "--limit", "TAR<=0.3"
    rules = "--same", "conc", "--at-most", "2=1", "--budget", "price=14"
    rows = suggest(text, *goals, *rules)
    assert rows.Ligand.nunique() == 3 and rows.price.astype(float).sum() <= 14
    assert rows.Conc.tolist() == [rows.Conc[0]] * 3 and rows.Conc[0] != "0.5"
    assert rows.Cost_predicted_mean.astype(float).sub(rows.price.astype(float)).abs().max() < 1
    pasted = text + rows.assign(Yield=20, Cost=2, tar=0.1).to_csv(index=False, header=False)
    assert set(suggest(pasted, *goals, "--ignore", "price").entry).isdisjoint(rows.entry)
    status, _, error = run("run", "pool", write(text), "--target", "yield", "--target", "cost")
    assert status == 1 and "give one --target" in error


def test_descriptors_and_a_related_table(write, suggest):
    sizes = write("name,mass,kind\n" + "".join(f"M{n},{n},x\n" for n in range(20)), "sizes.csv")
    pool = "".join(f"M{n},{n if n in (0, 3, 7, 9, 12) else ''}\n" for n in range(20))
    rows = suggest("molecule,yield\n" + pool, "--descriptors", f"molecule={sizes}")
    assert int(rows.molecule[0][1:]) > 12
    earlier = write(CLEAN.replace("Ligand,Conc", "ligand,conc"), "earlier.csv")
    first = suggest(FRAME.assign(Yield="").to_csv(index=False), "--related", earlier)
    assert first.Conc[0] == "0.5" and first.Ligand[0] == "C#N"


def test_factors_see_the_results_in_a_file_with_no_line_feed(suggest):
    text = "heat,yield\n20,1\n50,3\n"
    packed = next(
        it for n in range(99) if b"\n" not in (it := gzip.compress(text.encode(), mtime=n))
    )
    expected = suggest(text, "--factor", "heat=20..90")
    assert expected.predicted_mean.ne("").all()
    for content, name in (text.replace("\n", "\r"), "mac.csv"), (packed, "packed.csv.gz"):
        assert suggest(content, "--factor", "heat=20..90", name=name).equals(expected)


def test_factors_in_place_of_a_grid(suggest):
    factors = ["heat=20..90", "dose=0.01..1:log", "n=1..9:int", "gas=air,neon", "size=1,2.5"]
    options, text = [word for it in factors for word in ("--factor", it)], ""
    for _ in range(2):
        rows = suggest(text, *options)
        assert rows.heat.astype(float).between(20, 90).all() and rows.n.str.isdigit().all()
        assert rows.gas.isin(["air", "neon"]).all() and rows["size"].isin(["1", "2.5"]).all()
        text += rows.assign(**{"yield": ["3", "", "5"]}).to_csv(index=False, header=not text)
    assert list(rows)[5:] == ["yield", "predicted_mean", "predicted_std"]
    assert rows.predicted_mean.astype(float).between(2, 6).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--target", "Yield"], "are one column"),
        (["--limit", "yield<3"], "must be like"),
        (["--same", "colour"], "no one column 'colour'"),
        (["--at-most", "Ligand=two"], "whole number"),
        (["--budget", "Temp"], "COLUMN=VALUE"),
        (["--factor", "Temp=hot..90"], "needs a number"),
    ],
)
def test_a_bad_option_gets_one_line(suggest, options, cause):
    assert cause in suggest(CLEAN, *options)
