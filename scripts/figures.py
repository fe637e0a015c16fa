"""Keeps what a measuring script prints as a page under docs/figures, which the manual includes."""

import io
import platform
import re
import sys
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "figures"


class _Echoed(io.StringIO):
    def __init__(self, screen):
        super().__init__()
        self._screen = screen

    def write(self, text):
        print(text, end="", file=self._screen, flush=True)
        return super().write(text)


def machine():
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text("utf-8"))
    processor = model[1] if model else platform.machine()
    torch = version("torch").split("+")[0]
    return f"{processor}, torch {torch}, Numba {version('numba')}"


@contextmanager
def recorded(name, command, write):
    """If `write`, what the block prints becomes the page `name`, unless the block fails."""
    with redirect_stdout(_Echoed(sys.stdout)) as printed:
        yield
    if write:
        page = f"{printed.getvalue().strip()}\n\n<small>`{command}` ({machine()})</small>\n"
        (FOLDER / f"{name}.md").write_text(page, "utf-8")
