"""The compile cache is only a cache: nothing that happens to it changes a result."""

import enum
import errno
import importlib
import os
import subprocess
import sys
import threading
from collections import namedtuple
from functools import partial
from itertools import count
from types import ModuleType, SimpleNamespace

import numba
import numpy as np
import pytest
import torch

import bayesband as bb
from bayesband.backend import clock, cpu
from bayesband.backend.arrays import CPU
from bayesband.backend.compile_cache import compile_cached
from bayesband.backend.digest import fingerprint
from bayesband.backend.program import Program
from bayesband.backend.routine import Launch, routine


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def doubled(x):
    return 2 * x


def compiled():
    function = compile_cached(doubled, partial(numba.njit, "int64(int64)"))
    assert function(21) == 42
    return function


def was_loaded():
    return bool(compiled().stats.cache_hits)


def zeroed_inside(content):
    """It still unpickles, so only a checksum can tell."""
    start = content.find(b"\x7fELF") + 64 if b"\x7fELF" in content else len(content) // 2
    return content[:start] + bytes(16) + content[start + 16 :]


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbage": lambda content: content[::-1],
    "zeroed inside": zeroed_inside,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_rebuilt(folder, damage):
    assert not was_loaded()
    for suffix in ("nbi", "nbc", "sha256"):
        (file,) = folder.rglob(f"*.{suffix}")
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
        assert not was_loaded() and was_loaded()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
@pytest.mark.parametrize("call", ["os.replace", "os.makedirs", "pathlib.Path.write_bytes"])
def test_a_cache_that_cannot_be_written_is_done_without(folder, monkeypatch, call, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(call, refuse)
        assert not was_loaded()
    assert not was_loaded() and was_loaded()


def test_a_file_that_cannot_be_removed_is_done_without(folder):
    compiled()
    (file,) = folder.rglob("*.nbi")
    file.unlink()
    file.mkdir()
    assert not was_loaded()


def test_a_faulty_function_still_raises(folder):
    with pytest.raises(ValueError, match='test_compile_cache.py", line .*\n +return 2 . x'):
        compile_cached(doubled, partial(numba.njit, "int64(none)"))


def test_a_new_process_rebuilds_its_entries_and_its_loop(folder):
    def run():
        source = "import bayesband as bb; print(bb.TopK(1)([1.0, 3.0, 2.0]).tolist())"
        done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
        assert (done.stdout, done.stderr) == ("[1]\n", "")

    run()
    files = list(folder.rglob("*.nb?"))
    assert any("_replay" in file.name for file in files)
    for file in files:
        file.write_bytes(b"")
    run()
    assert all(file.stat().st_size for file in files)


class StandInKernel:
    """For what numba-cuda would build with a driver."""

    built = 0
    codegen = None
    launch_config_sensitive = False

    def __init__(self, *_, **__):
        type(self).built += 1

    def bind(self):
        pass

    def _reduce_states(self):
        return {}

    @classmethod
    def _rebuild(cls):
        return object.__new__(cls)


@routine
def fill(run, out):
    out[run] = 1.0


def test_a_damaged_cuda_kernel_is_rebuilt(folder, monkeypatch):
    pytest.importorskip("numba_cuda")
    from numba.cuda import dispatcher

    from bayesband.backend import cuda

    monkeypatch.setattr(dispatcher, "_Kernel", StandInKernel)
    monkeypatch.setattr(dispatcher.CUDADispatcher, "add_overload", lambda *_: None)
    monkeypatch.setattr(dispatcher.CUDACache, "_index_key", lambda _, signature, __: signature)
    monkeypatch.setattr(dispatcher.CUDACache, "load_overload", dispatcher.CUDACache._load_overload)

    def was_built():
        before, out = StandInKernel.built, torch.zeros(2, dtype=torch.float64)
        monkeypatch.setattr(cuda, "_kernels", {})
        cuda._kernel(Launch(fill, (out,), None), (2, 1, (out.numpy(),)))
        return StandInKernel.built > before

    assert was_built() and not was_built()
    for suffix in ("nbi", "nbc"):
        (file,) = folder.rglob(f"*.{suffix}")
        file.write_bytes(b"")
        assert was_built() and not was_built()


def module_of(**values):
    module = ModuleType("settings")
    vars(module).update(values)
    return module


def result_of(function):
    program = Program(1, CPU)
    program.launch(function, out := program.buffer())
    program.run()
    return out.item()


# Each defines `fill` from the number #, which it then writes.
WAYS_TO_READ = {
    "module": "settings = module_of(X=#)\ndef fill(run, out): out[run] = settings.X",
    "nested module": "a = module_of(b=module_of(X=#))\ndef fill(run, out): out[run] = a.b.X",
    "module's array": "a = module_of(X=np.full(2000, #))\ndef fill(run, out): out[run] = a.X[999]",
    "mixed tuple": "X = (np.ones(2), (1, #))\ndef fill(run, out): out[run] = X[1][1]",
    "named tuple": "X = Pair(0, #)\ndef fill(run, out): out[run] = X.second",
    "enum": "class E(enum.Enum): X = #\ndef fill(run, out): out[run] = E.X.value",
    "default": "def fill(run, out, x=#): out[run] = x",
    "closure": "def make(x):\n def fill(run, out): out[run] = x\n return fill\nfill = make(#)",
    "inner function": "X = #\ndef fill(run, out):\n def read(): return X\n out[run] = read()",
    "captured routine": (
        "def make(f):\n def fill(run, out): out[run] = f()\n return fill\n"
        "fill = make(routine(lambda: #))"
    ),
    "jitted helper": "X = #\nf = numba.njit(lambda: X)\ndef fill(run, out): out[run] = f()",
    "library function": "f = [0, min, max][#]\ndef fill(run, out): out[run] = f(1, 2)",
}
Pair = namedtuple("Pair", "first second")


def defined(source, number):
    tools = {"enum": enum, "np": np, "numba": numba, "routine": routine}
    scope = {"__name__": __name__, "module_of": module_of, "Pair": Pair, **tools}
    exec(source.replace("#", str(number)), scope)
    return routine(scope["fill"])


@pytest.mark.parametrize("way", WAYS_TO_READ)
def test_a_routine_sees_an_edit(folder, way):
    first, again, edited = (defined(WAYS_TO_READ[way], number) for number in (1, 1, 2))
    assert fingerprint(first) == fingerprint(again) != fingerprint(edited)
    assert (result_of(first), result_of(edited)) == (1, 2)


@pytest.mark.parametrize(
    "source",
    [
        "class C: X = #\ndef fill(run, out): out[run] = C.X",
        "X = 'text #'\ndef fill(run, out): out[run] = len(X)",
        "X = [0, np.float32, np.float64][#]\ndef fill(run, out): out[run] = X(0.1)",
        "X = (1, [0, 2, 2.0][#])\ndef fill(run, out): out[run] = X[1]",
        "a = module_of(X=#); a.a = a\ndef fill(run, out): out[run] = a.a.X",
        "f = numba.njit(lambda: 0, fastmath=# > 1)\ndef fill(run, out): out[run] = f()",
    ],
)
def test_other_edits_change_the_name(source):
    first, again, edited = (fingerprint(defined(source, number)) for number in (1, 1, 2))
    assert first == again != edited


@pytest.mark.parametrize(
    "helper",
    [
        "g = numba.njit(lambda n: X * n)\nf = numba.njit(lambda n: g(n))",
        "f = numba.njit('int64(int64)')(lambda n: X * n)",
        "@numba.njit\ndef f(n): return X if n < 1 else f(n - 1)",
        "f = numba.vectorize(lambda n: X * n)",
    ],
)
def test_a_helper_that_numba_has_compiled_reads_its_constants_anew(folder, helper):
    function = defined(f"X = #\n{helper}\nf(1)\ndef fill(run, out): out[run] = f(1)", 1)
    function.__globals__["X"] = 2
    assert result_of(function) == 2


def test_a_module_that_is_reloaded_is_read_again(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    (file := folder / "reloaded_settings.py").write_text("X = 1")
    source = "import reloaded_settings\ndef fill(run, out): out[run] = reloaded_settings.X"
    function = defined(source, 0)
    assert result_of(function) == 1
    file.write_text("X = 25")
    importlib.reload(sys.modules["reloaded_settings"])
    del sys.modules["reloaded_settings"]
    assert result_of(function) == 25


@pytest.fixture
def time(monkeypatch):
    """A clock that moves only when a test moves it."""
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(clock, "perf_counter", lambda: now.seconds)
    monkeypatch.setattr(clock, "_pauses", clock._Pauses())
    return now


def test_results_count_no_compilation(time, monkeypatch):
    translate, numbers = cpu.translate, count()

    def slow_translate(*arguments):
        time.seconds += 1000
        return translate(*arguments)

    def rule(posterior, **_):
        time.seconds += 1
        bb.Matching(1, 2 + (more := next(numbers)))(
            np.ones(2 + more)
        )  # planned in the midst of a round
        with numba.core.event.trigger_event("numba:compiler_lock"):
            time.seconds += 1000
        return posterior.mean

    monkeypatch.setattr(cpu, "translate", slow_translate)
    monkeypatch.setattr(cpu, "_entries", {})
    policy = bb.Policy(bb.BetaBernoulli(3), rule, bb.TopK(1))
    results = bb.simulate(bb.problems.Bernoulli([0.1, 0.2, 0.3], bb.TopK(1)), policy, rounds=7)
    assert results.seconds == {"policy": 7}


def test_only_the_compiling_threads_clock_stands_still(time):
    def compile_for_a_while():
        with clock.compiling(), clock.compiling():
            time.seconds += 5
        readings.append(clock.work_clock())

    readings, thread = [], threading.Thread(target=compile_for_a_while)
    thread.start()
    thread.join()
    assert [*readings, clock.work_clock()] == [0, 5]
