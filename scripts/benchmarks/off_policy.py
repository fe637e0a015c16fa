"""Off-policy evaluation of Thompson sampling over 34 arms, by the length of the log."""

from functools import partial

import numpy as np
import pandas as pd

import bayesband as bb
from benchmarks.harness import Row, Work

_ARMS, _COLUMNS = 34, 10


def evaluations():
    rng = np.random.default_rng(0)
    one, three = (bb.Policy(bb.BetaBernoulli(_ARMS), bb.Thompson(), bb.TopK(k)) for k in (1, 3))
    posterior = bb.BayesianLinear(rng.normal(size=(_ARMS, _COLUMNS)), 1, 1)
    linear = bb.Policy(posterior, bb.Thompson(), bb.TopK(1))
    for rows in (1000, 10_000, 100_000, 1_000_000):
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
            yield Row(f"evaluate, {rows:,} rows, {name}", Work(call, calls_per_turn=1), turns=1)
