"""The CUDA path, checked without a card over the table in `scenarios.py`."""

import ast
import importlib.util
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import portability
import pytest
import torch
from mistakes import MISTAKES
from portability import assert_same
from scenarios import SCENARIOS

import bayesband as bb
from bayesband.backend import arrays

PACKAGE = Path(bb.__file__).parent


@cache
def report(check):
    if importlib.util.find_spec("numba_cuda") is None:
        pytest.skip("needs numba-cuda")
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": str(int(check == "simulator"))}
    command = [sys.executable, portability.__file__, check]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize("check", ["ptx", "simulator", "pretend"])
def test_every_scenario_passes(check):
    failures = [f"{n}: {why}" for n, why in report(check)["failures"].items() if n in SCENARIOS]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_the_checks_catch(name):
    _, check, message = MISTAKES[name]
    assert message in report(check)["failures"].get(name, "")


@pytest.mark.slow
def test_every_routine_is_reached_by_a_scenario():
    routines = {
        f"{path.relative_to(PACKAGE)}: {node.name}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if any(ast.unparse(d).endswith("routine") for d in getattr(node, "decorator_list", ()))
    }
    assert "oracles/top_k.py: _top_k".replace("/", os.sep) in routines
    missed = sorted(routines - set(report("simulator")["reached"]))
    assert not missed, f"add a line to SCENARIOS in tests/scenarios.py that reaches {missed}"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", SCENARIOS)
def test_cuda_gives_the_cpus_answer(name):
    assert_same(SCENARIOS[name](torch.device("cuda", 0)), SCENARIOS[name](arrays.CPU))


@pytest.mark.parametrize(
    ("build", "card", "extra", "cause"),
    [
        (None, False, False, "this build of torch has no CUDA support"),
        ("13.0", False, True, "torch finds no CUDA device"),
        ("13.0", True, False, "install bayesband with its 'cuda' extra"),
        ("12.8", True, True, r"no NVVM compiler; pip install 'numba-cuda\[cu12\]'"),
    ],
)
def test_what_is_missing_is_named(monkeypatch, build, card, extra, cause):
    monkeypatch.setattr("numba.cuda.is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: card)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: extra or None)
    for ask_for_it in (SCENARIOS["ranking"], bb.BetaBernoulli(3).to):
        with pytest.raises(ValueError, match=f"^CUDA was asked for, but .*{cause}"):
            ask_for_it("cuda")
