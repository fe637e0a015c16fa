"""MkDocs hooks that bring the measured tables, the notebooks and the changelog into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# In the repository such a line is a link, and in the site it is the table itself.
_TABLE = re.compile(r"(?m)^\[Table\]\((figures/[\w-]+\.md)\)$")


def on_config(config):
    section = next(it for it in config.nav if "Notebooks" in it)
    section["Notebooks"] = ["notebooks/README.md", *(f"notebooks/{it.stem}.md" for it in NOTEBOOKS)]


def _outside_pages():
    yield "changelog.md", (ROOT / "CHANGELOG.md").read_text("utf-8")
    yield "notebooks/README.md", (ROOT / "notebooks/README.md").read_text("utf-8")
    for path in NOTEBOOKS:
        text, resources = MarkdownExporter().from_filename(path, {"unique_key": path.stem})
        yield f"notebooks/{path.stem}.md", text
        yield from ((f"notebooks/{name}", png) for name, png in resources["outputs"].items())


def on_files(files, config):
    for name, content in _outside_pages():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown, **_):
    markdown = _TABLE.sub(lambda it: (ROOT / "docs" / it[1]).read_text("utf-8"), markdown)
    moves = {"](../notebooks/": "](notebooks/", "](../docs/": "](../", ".ipynb)": ".md)"}
    for old, new in moves.items():
        markdown = markdown.replace(old, new)
    return markdown
