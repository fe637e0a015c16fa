"""Besson's table of change points, and the default under drift beside tuned half-lives."""

import numpy as np

import bayesband as bb
from reproductions.report import beside, final_regret, table, with_error


def first_problem():
    means = (0.3, 0.5, 0.9), (0.3, 0.2, 0.9), (0.3, 0.2, 0.1), (0.7, 0.2, 0.1), (0.7, 0.5, 0.1)
    return bb.problems.Drifting(means, bb.TopK(1), change_points=[1001, 2001, 3001, 4001])


def change_points():
    problem, one = first_problem(), bb.TopK(1)
    tuning = {"horizon": 5000, "changes": 4}
    local = bb.algorithms.glr_klucb(3, **tuning)
    kl_ucb = bb.Policy(bb.BetaBernoulli(3), local.acquisition(c=1, exploration=0), one)
    policies = {
        "GLR-klUCB, local restarts": (74, local),
        "GLR-klUCB, global restarts": (97, bb.algorithms.glr_klucb(3, **tuning, restart="global")),
        "klUCB, with ln t": (270, kl_ucb),
        "`KLUCB()`, with ln t + 3 ln ln t": (270, bb.Policy(bb.BetaBernoulli(3), bb.KLUCB(), one)),
        "Thompson sampling": (493, bb.algorithms.comb_ts(3, one)),
        "GLR-klUCB, local, `c=1`": (None, bb.algorithms.glr_klucb(3, **tuning, c=1)),
        "The default": (None, bb.default_policy(problem)),
    }

    def row(name):
        figure, policy = policies[name]
        regret = final_regret(problem, policy, 5000, 1000)
        return name, beside(figure, regret) if figure else with_error(regret)

    table(
        "Change points: Besson's thesis, problem 1; 1,000 runs of 5,000 rounds",
        ["Algorithm", "Regret"],
        map(row, policies),
    )


def drift():
    rng = np.random.default_rng(2028)  # the default was tuned on others
    x = np.random.default_rng(2029).normal(size=(100, 5))

    def linear():
        return rng.normal(size=(6, 5)) @ x.T / 2 + rng.normal(0, 0.5, (6, 100))

    totals = {"feedback": bb.Total()}
    kinds = {
        "3 of 20 rates": (lambda: rng.random((6, 20)), 3, 2000, None),
        "3 of 20 rates under 20%": (lambda: rng.random((6, 20)) / 5, 3, 5000, None),
        "3 of 20 real means": (lambda: rng.normal(size=(6, 20)), 3, 500, 1.0),
        "1 of 8 rates": (lambda: rng.random((6, 8)), 1, 1000, None),
        "10 of 60 real means": (lambda: rng.normal(500, 30, (6, 60)), 10, 4000, 50.0),
        "3 of 100 real means, with features": (linear, 3, 2500, 1.0, {"features": x}),
        "3 of 15 real means, from totals": (lambda: rng.normal(size=(6, 15)), 3, 2000, 1.0, totals),
    }

    def regrets(gradual, draw, k, period, noise_std, given=None):
        problem = bb.problems.Drifting(
            draw(), bb.TopK(k), period, gradual=gradual, noise_std=noise_std, **given or {}
        )
        default = bb.default_policy(problem)
        parts = default.posterior, bb.GuardedThompson(), default.oracle, default.feedback
        policies = default, bb.Policy(*parts, half_life=0.15 * period), bb.Policy(*parts)
        return [float(final_regret(problem, it, 20_000, 5).mean()) for it in policies]

    def row(name, gradual):
        default, *others = np.mean([regrets(gradual, *kinds[name]) for _ in range(4)], 0)
        change = "gradual" if gradual else "jumps"
        return name, change, f"{default:,.0f}", *(f"{it / default:.2f} times" for it in others)

    header = "Problem", "Change", "Default", "Half-life of 0.15 periods", "No forgetting"
    rows = (row(name, gradual) for name in kinds for gradual in (False, True))
    table("Regret after 20,000 rounds, over 4 instances each", header, rows)
