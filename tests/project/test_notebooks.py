import os
import re
import runpy
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
SMALL = {"RUNS": 2, "ROUNDS": 4, "BATCHES": 2}
SIZE = re.compile(rf"^({'|'.join(SMALL)}) = [\d_]+$", re.MULTILINE)


@pytest.fixture(scope="module")
def execute():
    runner = runpy.run_path(str(ROOT / "scripts" / "notebook_runner.py"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        with runner["shared_kernel"]() as execute:
            yield execute


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def count_plots(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


@each_notebook
def test_a_notebook_runs(path, execute):
    notebook = nbformat.read(path, as_version=4)
    stored, first = count_plots(notebook), notebook.cells[1]
    first.source, sizes = SIZE.subn(lambda it: f"{it[1]} = {SMALL[it[1]]}", first.source)
    assert sizes and count_plots(execute(notebook)) == stored


@each_notebook
def test_a_notebook_is_stored_with_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert count_plots(notebook) and path.stat().st_size < 250_000
    for output in outputs(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"/tmp/|/home/|site-packages| at 0x", text)


@each_notebook
def test_a_notebook_is_listed_and_answers_its_question(path):
    cells = nbformat.read(path, as_version=4).cells
    question = cells[0].source.splitlines()[0].removeprefix("# ")
    assert f"[{question}]({path.name})" in (path.parent / "README.md").read_text(encoding="utf-8")
    assert question.endswith("?") and cells[-1].source.startswith("## Answer")
    assert sum(cell.source.count("# <- your file here") for cell in cells) == 1
