"""Off-policy evaluation of Thompson sampling over 34 arms, by the length of the log."""

from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd

import bayesband as bb
from benchmarks.harness import Work, duration, print_head, print_row

_ARMS, _COLUMNS = 34, 10
_LENGTHS = 1000, 10_000, 100_000, 1_000_000


def print_table():
    rng = np.random.default_rng(0)
    one, three = (bb.Policy(bb.BetaBernoulli(_ARMS), bb.Thompson(), bb.TopK(k)) for k in (1, 3))
    posterior = bb.BayesianLinear(rng.normal(size=(_ARMS, _COLUMNS)), 1, 1)
    linear = bb.Policy(posterior, bb.Thompson(), bb.TopK(1))
    cells = defaultdict(list)
    for rows in _LENGTHS:
        items, clicks = rng.integers(_ARMS, size=rows), rng.random(rows) < 0.05
        log = pd.DataFrame({"item": items, "click": clicks, "propensity": 1 / _ARMS})
        contexts, masks = rng.normal(size=(rows, _COLUMNS)), rng.random((rows, _ARMS)) < 0.9
        slates = log.assign(position=rng.integers(3, size=rows))
        cases = {
            "one item": partial(bb.evaluate, one, log),
            "three positions": partial(bb.evaluate, three, slates),
            "contexts for the model": partial(bb.evaluate, one, log, context=contexts),
            "contexts for the policy too": partial(bb.evaluate, linear, log, context=contexts),
            "a mask for each row": partial(bb.evaluate, one, log, available=masks),
        }
        for name, call in cases.items():
            work = Work(call, calls_per_turn=1)
            if rows == _LENGTHS[0]:
                work.warm_up()
            cells[name].append(duration(work.turn()))
    print_head("`evaluate`", *(f"{rows:,} rows" for rows in _LENGTHS))
    for name, own in cells.items():
        print_row(name, *own)
