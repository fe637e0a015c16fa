"""Small spaces and outcomes that the optimizer's tests share."""

import pickle
from itertools import product

import numpy as np
import pandas as pd

import bayesband as bb

TABLE = pd.DataFrame(
    product(["THF", "DMF", "water"], range(20, 120, 10), [0.1, 0.2, 0.4]),
    columns=["solvent", "heat", "dose"],
).assign(lab="B")
TABLE.index = [f"r{i}" for i in range(len(TABLE))]
ROWS = TABLE.iloc[np.random.default_rng(0).permutation(90)[:30]]
SQUARE = {"x": (-2.0, 2.0), "y": (0.0, 10.0)}


def crop(rows):
    return 30 * (rows.solvent == "DMF") - (rows.heat - 80) ** 2 / 50 + 20 * rows.dose


def bowl(rows):
    return -((rows.x - 0.5) ** 2) - (rows.y - 7) ** 2 / 9


def played(space, function, steps, batch=1, **settings):
    optimizer = bb.Optimizer(space, seed=0, **settings)
    for _ in range(steps):
        rows = optimizer.ask(batch)
        optimizer.tell(rows, function(rows))
    return optimizer


def assert_continues_after_saving(optimizer, folder, **parts):
    if not parts:
        optimizer = pickle.loads(pickle.dumps(optimizer))
    optimizer.save(folder / "optimizer.bb")
    loaded = bb.load(folder / "optimizer.bb", **parts)
    assert loaded.ask(2).equals(optimizer.ask(2)) and loaded.history.equals(optimizer.history)
    assert loaded.predict(loaded.history).equals(optimizer.predict(optimizer.history))


def told(rows, values, space=TABLE, **settings):
    optimizer = bb.Optimizer(space, seed=0, **settings)
    optimizer.tell(rows, values)
    return optimizer
