"""How much forgetting suits means that drift."""

import numpy as np

import bayesband as bb
from reproductions.report import final_regret, table, with_error


def drift():
    chance, top = np.random.default_rng(7), bb.TopK(3)
    problems = {
        "3 of 20, jumps every 2,000": bb.problems.Drifting(chance.random((6, 20)), top, 2000),
        "the same, gradual": bb.problems.Drifting(chance.random((6, 20)), top, 2000, gradual=True),
        "click rates under 20%": bb.problems.Drifting(chance.random((6, 20)) / 5, top, 5000),
        "real outcomes": bb.problems.Drifting(chance.normal(size=(6, 20)), top, 500, noise_std=1),
    }
    shares = 0.05, 0.15, 0.5, None

    def row(name, problem):
        default = bb.default_policy(problem)
        parts = default.posterior, default.acquisition, default.oracle
        policies = (
            bb.Policy(*parts, half_life=share and share * problem.period) for share in shares
        )
        return name, *(with_error(final_regret(problem, it, 20_000, 10)) for it in policies)

    header = "Problem", *(f"{share} periods" if share else "No forgetting" for share in shares)
    table("Regret after 20,000 rounds, by half-life", header, map(row, problems, problems.values()))
