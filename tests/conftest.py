import gc
import re
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch

from bayesband.cli.main import main

matplotlib.use("Agg")
# At its usual pace the collector spends a seventh of the time on the objects of imports and Numba.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption(
        "--pretend-cuda",
        action="store_true",
        help="run the CUDA tests on the stand-in of tests/pretend_cuda.py; use with -k cuda",
    )
    parser.addoption(
        "--may-lack",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="skip the files and tests that fail to import this package",
    )


def _skipped_if_lacking(report, node):
    found = report.failed and re.search(r"ModuleNotFoundError: .*?'(\w+)", report.longreprtext)
    if found and found[1] in node.config.getoption("--may-lack"):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {found[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skipped_if_lacking((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skipped_if_lacking((yield), item)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cpu":
        yield torch.device("cpu")
    elif request.config.getoption("--pretend-cuda"):
        from pretend_cuda import pretend_cuda

        with pretend_cuda() as card:
            yield card
    elif torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        pytest.skip("needs a CUDA device")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def data():
    """The folder of public data sets, which the project does not ship."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets")
    return folder


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="input.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_file


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
