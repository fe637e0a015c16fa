"""One saved object of each kind. `python tests/saved_examples.py` writes tests/fixtures anew.

Do that only while no release has written the format; afterwards, add files for the new version.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from helpers import matern, thompson_ranker

import bayesband as bb

FOLDER = Path(__file__).parent / "fixtures"
DIAMOND = [("s", "a"), ("s", "b"), ("a", "b"), ("a", "t"), ("b", "t")]
POINTS = np.linspace(0, 1, 9)


def play(policy, rounds):
    """The actions taken in a world that depends only on the round."""
    actions = []
    for _ in range(rounds):
        actions.append(action := policy.ask().cpu().numpy())
        values = (np.random.default_rng(policy.t).random(len(action)) < 0.4).astype(float)
        if isinstance(policy.feedback, bb.FullInformation):
            values = np.resize(values, policy.num_arms)
        policy.tell(action, values.sum() if isinstance(policy.feedback, bb.Total) else values)
    return [action.tolist() for action in actions]


def search(optimizer, rounds):
    tried = []
    for _ in range(rounds):
        rows = optimizer.ask()
        optimizer.tell(rows, -((rows["x"].astype(float) - 3) ** 2))
        tried += rows["x"].tolist()
    return tried


def examples():
    route = bb.ShortestPath(bb.Graph(DIAMOND), "s", "t")
    features = np.vander(POINTS, 3)
    learners = {
        "ranking": thompson_ranker(8, 2),
        "routes": bb.Policy(bb.NormalGamma(5), bb.GuardedThompson(), route, seed=0),
        "linear": bb.algorithms.lin_ucb(features, seed=0),
        "process": bb.algorithms.gp_ucb(POINTS, matern(), 0.3, seed=0),
        "adversarial": bb.AdversarialPath(route.graph, "s", "t", seed=0),
    }
    for learner in learners.values():
        play(learner, 10)
    optimizer = bb.Optimizer(pd.DataFrame({"x": range(12)}, list("abcdefghijkl")), seed=0)
    search(optimizer, 6)
    problem = bb.problems.Ranking([0.5, 0.4] + [0.1] * 6, 2)
    results = bb.simulate(problem, thompson_ranker(8, 2), rounds=20, runs=2, records=2)
    return {**learners, "optimizer": optimizer, "results": results}


if __name__ == "__main__":
    for name, example in examples().items():
        example.save(FOLDER / f"{name}-v1.bb")
        if name != "results":
            print(name, (search if name == "optimizer" else play)(example, 3))
    print(example.regret)
