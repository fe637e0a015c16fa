"""Execute the notebooks and store their outputs, and draw the README's plot."""

from __future__ import annotations

import argparse
import base64
import io
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbformat import NotebookNode
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
_RESET = "get_ipython().reset()"
_SECONDS_FOR_A_CELL = 600


@contextmanager
def shared_kernel() -> Iterator[Callable[[NotebookNode], NotebookNode]]:
    """A function that executes a notebook, in an empty namespace and a temporary folder.

    All calls share one kernel, as its start and the imports take longer than most notebooks.
    """
    # With no folders to search, "python3" is this interpreter, whatever kernels are installed.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(nbformat.v4.new_notebook(), manager, record_timing=False)
    client.timeout, client.coalesce_streams = _SECONDS_FOR_A_CELL, True

    def execute(notebook: NotebookNode) -> NotebookNode:
        client.nb = notebook
        client.wait_for_reply(client.kc.execute(_RESET, silent=True))
        client.reset_execution_trackers()
        for place, cell in enumerate(notebook.cells):
            client.execute_cell(cell, place, client.code_cells_executed + 1)
        return notebook

    with tempfile.TemporaryDirectory() as folder:
        if os.name == "posix":  # opens no port
            manager.transport, manager.ip = "ipc", str(Path(folder, "kernel"))
        settings = {"IPYTHONDIR": folder, "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
        settings["PYTHONWARNINGS"] = "ignore:IProgress not found"  # Pyro, without ipywidgets
        with client.setup_kernel(cwd=folder, env=os.environ | settings, cleanup_kc=True):
            yield execute


def with_palette(png: bytes) -> bytes:
    """The picture in 256 colours, which takes about a third of the space."""
    picture, file = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(file, "PNG", optimize=True)
    return file.getvalue()


def store(notebook: NotebookNode, path: Path) -> None:
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if "image/png" in (data := output.get("data", {})):
                png = with_palette(base64.b64decode(data["image/png"]))
                data["image/png"] = base64.b64encode(png).decode()
    nbformat.write(notebook, path)


def draw_readme_plot() -> None:
    """Run the README's first example, and keep its figure as docs/regret.png."""
    import matplotlib.pyplot as plt

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    plt.switch_backend("Agg")
    with plt.rc_context({"figure.figsize": (7.2, 4.2)}):
        exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {})
    plt.savefig(file := io.BytesIO(), dpi=110, bbox_inches="tight")
    (ROOT / "docs" / "regret.png").write_bytes(with_palette(file.getvalue()))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/notebooks", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of file names, or 'regret'; by default all")
    names = parser.parse_args().names or [""]
    for name in names:
        if name != "regret" and not any(name in path.name for path in NOTEBOOKS):
            parser.error(f"no notebook has {name!r} in its name")
    with shared_kernel() as execute:
        for path in NOTEBOOKS:
            if any(name in path.name for name in names):
                began = time.perf_counter()
                store(execute(nbformat.read(path, as_version=4)), path)
                print(f"{path.name}: {time.perf_counter() - began:.1f} s", flush=True)
    if {"", "regret"} & set(names):
        draw_readme_plot()


if __name__ == "__main__":
    main()
