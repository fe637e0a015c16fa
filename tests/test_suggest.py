import io

import numpy as np
import pandas as pd
import pytest

from bayesband.readers.experiments import read_experiments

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
        runs=FRAME.assign(Conc=FRAME.Conc.astype(float), Yield=pd.to_numeric(FRAME.Yield))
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
    table = read_experiments(write(padded.to_csv(index=False)), "Yield", ignore=["COST"])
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


def test_a_stray_word_may_be_declared_a_choice(suggest):
    assert len(suggest(CLEAN.replace(",20,", ",rt,"), "--category", "Temp")) == 3
