"""A checkpoint must notice every edit to a user's script, and nothing else."""

import copy
import subprocess
import sys

import pytest

import bayesband as bb
from bayesband.experiments.fingerprint import fingerprint

IMPORTS = """
import collections, dataclasses, enum, functools, logging, random, threading, types
import numba, numpy as np, pandas as pd, scipy.stats, torch
"""
# Each defines `beta`, and is run with two numbers in place of `#`.
SCRIPTS = [
    "B = #\ndef beta(t, p): return B",
    "B = {'a': [#]}\ndef beta(t, p): return sum(B[k][0] for k in 'a')",
    "def helper(): return #\ndef beta(t, p): return helper()",
    "def make(b): return lambda t, p: b[0]\nbeta = make([#])",
    "def make(b): return lambda t, p: b.b\nbeta = make(types.SimpleNamespace(b=#))",
    "def beta(t, p): return beta.b\nbeta.b = #",
    "c = types.ModuleType('c'); c.c = c; c.b = #\ndef beta(t, p): return c.c.b",
    "class B:\n def __call__(self, t, p): return #\nbeta = B()",
    "class A: b = #\nclass B(A):\n def __call__(self, t, p): return self.b\nbeta = B()",
    "class B:\n b = property(lambda s: #)\n def f(s, t, p): return s.b\nbeta = B().f",
    "class B:\n __slots__ = '_b'\n def f(s, t, p): return s._b\nb = B(); b._b = #; beta = b.f",
    "class E(enum.Enum): B = #\ndef beta(t, p): return E.B.value",
    "C = dataclasses.make_dataclass('C', ['b']); c = C(#)\ndef beta(t, p): return c.b",
    "@functools.cache\ndef b(): return #\ndef beta(t, p): return b()",
    "@numba.njit\ndef b(): return #\ndef beta(t, p): return b.py_func()",
    "@torch.no_grad()\ndef beta(t, p): return #",
    "get = {0: #}.get\ndef beta(t, p): return get(0)",
    "d = collections.deque([#])\ndef beta(t, p): return d[0]",
    "d = pd.DataFrame({'b': [#]})\ndef beta(t, p): return d.b[0]",
    "d = torch.tensor(#).bfloat16()\ndef beta(t, p): return float(d)",
    "d = np.ma.array([#])\ndef beta(t, p): return d[0]",
    "d = torch.tensor([#]).to_sparse()\ndef beta(t, p): return d.sum()",
    "class P:\n __getattr__ = lambda s, n: 1 / 0\nd = P()\ndef beta(t, p): return d and #",
    "d = scipy.stats.norm(#)\ndef beta(t, p): return d.mean()",
    "d = [#]; d += [d, d]\ndef beta(t, p): return d[0]",
    "r = np.random.default_rng(#)\ndef beta(t, p): return 1 if t else r.random()",
    "r = random.Random(#)\ndef beta(t, p): return 1 if t else r.random()",
    "k, g = threading.Lock(), logging.getLogger('g')\ndef beta(t, p): return k and g and #",
    "f = lambda: #\nfor _ in range(300): f = lambda g=f: g()\ndef beta(t, p): return f()",
]


def policy_from(script, number):
    exec(IMPORTS + script.replace("#", str(number)), scope := {"__name__": "__main__"})
    return bb.Policy(bb.NormalGamma(3), bb.UCB(scope["beta"]), bb.TopK(1))


def digests():
    return [fingerprint(policy_from(script, 1)) for script in SCRIPTS]


@pytest.mark.parametrize("script", SCRIPTS)
def test_an_edited_script_cannot_reuse_a_checkpoint(script, tmp_path):
    def study(policy):
        problem = bb.problems.Bernoulli([0.2, 0.4, 0.5], bb.TopK(1))
        return bb.simulate(problem, policy, rounds=2, runs=1, checkpoint=tmp_path)

    first = study(policy := policy_from(script, 1))
    copy.deepcopy(policy)
    for same in (policy, policy_from(script, 1)):
        assert study(same).seconds == first.seconds
    with pytest.raises(ValueError, match="the policy in place 1.*a value that the code reads"):
        study(policy_from(script, 2))


def test_another_process_gets_the_same_digests():
    script = f"import runpy; print(*runpy.run_path({__file__!r})['digests']())"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert printed.stdout.split() == digests(), printed.stderr
