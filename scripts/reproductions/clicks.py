"""Kveton et al. (2015) on cascades, and Katariya et al. (2016) on dependent clicks."""

from itertools import product

import bayesband as bb
from bayesband.problems import two_level_ranking
from reproductions.report import beside, final_regret, table, with_error
from reproductions.rivals import ImpatientUsers, LastClick, RankedKLUCB

ROUNDS, RUNS = 100_000, 100

# (L, K, gap): UCB1 and KL-UCB in Table 1, then in Table 2.
CASCADE = {
    (16, 2, 0.15): (1290.1, 357.9, 1160.2, 333.3),
    (16, 4, 0.15): (986.8, 275.1, 660.0, 209.4),
    (16, 8, 0.15): (574.8, 149.1, 181.4, 60.4),
    (32, 2, 0.15): (2695.9, 761.2, 2471.6, 716.0),
    (32, 4, 0.15): (2256.8, 633.2, 1615.3, 482.3),
    (32, 8, 0.15): (1581.0, 435.4, 595.0, 201.9),
    (16, 2, 0.075): (2077.0, 766.0, 1989.8, 785.8),
    (16, 4, 0.075): (1520.4, 538.5, 1239.5, 484.2),
    (16, 8, 0.075): (725.4, 321.0, 336.4, 139.7),
}
# (L, gap): K = 2, 4 and 8 in Figure 2a.
DEPENDENT = {(16, 0.15): (288, 239, 156), (32, 0.15): (626, 531, 431), (16, 0.075): (621, 447, 255)}


def cascade():
    algorithms = bb.algorithms.cascade_ucb1, bb.algorithms.cascade_kl_ucb
    for number, order in ((1, "best_first"), (2, "worst_first")):

        def row(setting, number=number, order=order):
            figures, problem = CASCADE[setting][2 * number - 2 :], two_level_ranking(*setting)
            policies = [make(*setting[:2], order=order) for make in algorithms]
            ours = [final_regret(problem, policy, ROUNDS, RUNS) for policy in policies]
            return *setting, *map(beside, figures, ours)

        title = f"Cascading bandits, Table {number}: lists {order.replace('_', ' ')}"
        table(title, ["L", "K", "Gap", "CascadeUCB1", "CascadeKL-UCB"], map(row, CASCADE))


def _last_click():
    return bb.Policy(bb.BetaBernoulli(16), bb.KLUCB(), bb.TopK(4), LastClick())


def misspecified():
    def row(habits):
        problem = ImpatientUsers(two_level_ranking(16, 4, 0.15).attraction, 4, *habits)
        ours = [final_regret(problem, p, ROUNDS, 20) for p in (_last_click(), RankedKLUCB(16, 4))]
        return *habits, *map(with_error, ours), f"{ours[1].mean() / ours[0].mean():.1f}"

    header = [
        "Satisfied by a click",
        "Reads on",
        "CascadeKL-UCB",
        "One KL-UCB per position",
        "Ratio",
    ]
    title = "Cascading bandits under another user model (published ratio: about 3)"
    table(title, header, map(row, product((1.0, 0.7), repeat=2)))


def dependent_clicks():
    def row(setting):
        items, gap = setting
        for k, figure in zip((2, 4, 8), DEPENDENT[setting], strict=True):
            problem = two_level_ranking(items, k, gap, stop=0.8)
            yield beside(
                figure, final_regret(problem, bb.algorithms.dcm_kl_ucb(items, k), ROUNDS, RUNS)
            )

    rows = ((*setting, *row(setting)) for setting in DEPENDENT)
    table("Dependent clicks, Figure 2a: dcmKL-UCB", ["L", "Gap", "K = 2", "K = 4", "K = 8"], rows)

    problem = two_level_ranking(16, 4, 0.15, stop=0.5)
    rivals = [
        ("dcmKL-UCB", 162, bb.algorithms.dcm_kl_ucb(16, 4)),
        ("First click only", 195, bb.algorithms.cascade_kl_ucb(16, 4)),
        ("Last click only", 207, _last_click()),
        ("One KL-UCB per position", 512, RankedKLUCB(16, 4)),
    ]
    rows = ((n, beside(figure, final_regret(problem, p, ROUNDS, RUNS))) for n, figure, p in rivals)
    table("Dependent clicks, Figure 3", ["Algorithm", "Regret"], rows)
