"""The experiments on paths, and the failure of combinatorial Thompson sampling."""

import numpy as np
import torch

import bayesband as bb
from reproductions.report import beside, final_regret, table, with_error

# gap: m = 1 to 7, from Figure 1c of Kveton, Wen, Ashkan and Szepesvari (2015).
GRID = {0.8: (40, 160, 370, 650, 1030, 1480, 1990), 0.4: (90, 320, 700, 1260, 1930, 2800, 3800)}
# (m, d): (Bayes regret, our runs). The first two are in the text of Wen, Kveton and Ashkan (2015),
# and the rest were read by eye from its Figure 1.
LINEAR = {
    (30, 200): (15_600, 200),
    (250, 200): (65_600, 40),
    (10, 200): (12_000, 100),
    (20, 200): (14_500, 100),
    (50, 200): (19_000, 60),
    (100, 200): (26_000, 60),
    (30, 110): (8_000, 100),
    (30, 210): (16_500, 100),
    (30, 310): (29_000, 60),
    (30, 410): (43_000, 40),
    (30, 510): (60_000, 40),
}
_FEATURES_AT_A_TIME = 60_000_000


def grid():
    def row(m):
        for gap, figures in GRID.items():
            problem = bb.problems.grid(m, gap)
            policy = bb.algorithms.comb_ucb1(problem.num_arms, problem.oracle)
            yield beside(
                figures[m - 1], final_regret(problem, policy, 100_000, 400 if m == 1 else 40)
            )

    rows = ((m, *row(m)) for m in range(1, 8))
    table("CombUCB1 on a grid", ["m", *(f"Gap {gap}" for gap in GRID)], rows)


def linear_regret(m, d, runs, make, rounds=150):
    """Every run has its own features, so large grids go a few runs at a time."""
    step = max(_FEATURES_AT_A_TIME // (2 * m * (m + 1) * d), 2)
    parts = []
    for first in range(0, runs, step):
        problem = bb.problems.linear_grid(m, d, runs=min(step, runs - first), seed=first)
        parts.append(final_regret(problem, make(problem), rounds, problem.runs, seed=first))
    return torch.cat(parts)


def comb_lin_ts(problem):
    return bb.algorithms.comb_lin_ts(problem.features, problem.oracle, 10.0, 1.0)


def linear_grid():
    rows = (
        (*size, runs, beside(figure, linear_regret(*size, runs, comb_lin_ts)))
        for size, (figure, runs) in LINEAR.items()
    )
    table("CombLinTS on a grid", ["m", "d", "Runs", "Bayes regret"], rows)


def chain_problem():
    chain = bb.Graph([(stage, stage + 1) for stage in range(5) for _ in range(2)])
    losses = np.random.default_rng(0).uniform([0, 0.32] * 5, 1, (10_000, 10))
    learner = bb.algorithms.adversarial_path(chain, 0, 5, horizon=10_000)
    return bb.problems.Adversarial(losses, learner.oracle), learner


def adversarial():
    problem, learner = chain_problem()
    constants = [f"{value:.4g}" for value in learner.tuning]
    bound = f"{bb.bounds.adversarial_path(10_000, learner):,.0f}"
    regret = with_error(final_regret(problem, learner, 10_000, 30))
    title = "Adversarial paths on a chain of five stages (published as a plot only)"
    table(title, ["eta", "gamma", "beta", "Bound", "Regret"], [(*constants, bound, regret)])


def thompson_failure():
    def row(size):
        problem = bb.problems.disjoint_actions([0.7, 0.9], size // 2)
        makers = bb.algorithms.comb_ts, bb.algorithms.shared_ts, bb.algorithms.comb_ucb1
        for policy in (
            *(make(size, problem.oracle) for make in makers),
            bb.default_policy(problem),
        ):
            regret = final_regret(problem, policy, 10_000, 150)
            yield f"{regret.mean():,.0f} / {regret.max():,.0f}"

    title = "Two disjoint actions with means 0.7 and 0.9: mean / worst of 150 runs"
    header = ["L", "Thompson", "Shared draw", "CombUCB1", "Default"]
    table(title, header, ((size, *row(size)) for size in (10, 50, 90, 100, 130)))
