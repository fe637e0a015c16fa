"""Programs that are right on the CPU and wrong on CUDA, to show that the checks catch them."""

import itertools

import torch

from bayesband.backend.program import Program
from bayesband.backend.routine import routine


@routine
def _running_total(run, lane, x):
    x[run, lane] += x[run, max(lane - 1, 0)]


def _repeated(plan):
    def scenario(device):
        program = Program(1, device)
        x = program.buffer(3, fill=1.0)
        plan(program, x)
        program.run(8)
        return [x]

    return scenario


def _dense(step):
    return _repeated(lambda program, x: program.dense(lambda: step(x)))


def _counting_in_python(program, x):
    counter = itertools.count()
    program.dense(lambda: x.add_(next(counter)))


MISTAKES = {
    "lanes that depend on their order": (
        _repeated(lambda program, x: program.launch(_running_total, x, lanes=3)),
        "simulator",
        "_running_total",
    ),
    "a host tensor": (_dense(lambda x: x.add_(torch.ones(3))), "pretend", "both the CPU and CUDA"),
    "a wait": (_dense(lambda x: x.add_(float(x[0, 0]))), "pretend", "needs the host"),
    "a boolean index": (_dense(lambda x: x.add_(x[x > 0].sum())), "pretend", "needs the host"),
    "Python state in a graph": (_repeated(_counting_in_python), "pretend", "Not equal"),
}
"""By name: a scenario, the check that it must fail, and a part of the message."""
