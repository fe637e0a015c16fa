import re
from pathlib import Path

import pytest

import bayesband as bb

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)), scope)
    assert "bb" in scope


@pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_everything_public():
    text = "".join(page.read_text("utf-8") for page in (ROOT / "docs/reference").iterdir())
    assert set(bb.__all__) - set(re.findall(r"(?m)^::: bayesband\.(\w+)$", text)) == {"Problem"}
    assert "Problem" in bb.problems.__all__


def test_every_measured_table_stands_once():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    included = re.findall(r"(?m)^\[Table\]\(figures/(.*)\)$", text)
    assert sorted(included) == sorted(page.name for page in (ROOT / "docs/figures").iterdir())
