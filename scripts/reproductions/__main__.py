"""Prints Markdown tables: each published figure, then ours with its standard error."""

import argparse

from figures import recorded

from reproductions import (
    adaptive,
    adversaries,
    campaigns,
    changing,
    clicks,
    contextual,
    defaults,
    identification,
    influence,
    off_policy,
    optimization,
    optimizer_peers,
    paths,
    positions,
    precision,
    priors,
    processes,
    pyro_zoo,
    robustness,
)

EXPERIMENTS = {
    "cascade": clicks.cascade,
    "misspecified": clicks.misspecified,
    "dependent-clicks": clicks.dependent_clicks,
    "position-based": positions.position_based,
    "stops-by-item": positions.stops_by_item,
    "grid": paths.grid,
    "linear-grid": paths.linear_grid,
    "adversarial": paths.adversarial,
    "authors-code": adversaries.authors_code,
    "default-adversary": adversaries.default,
    "totals": adversaries.totals,
    "thompson-failure": paths.thompson_failure,
    "stars-and-rays": influence.stars_and_rays,
    "influence": influence.networks,
    "drift": changing.drift,
    "change-points": changing.change_points,
    "contexts": contextual.tables,
    "synthetic-contexts": contextual.synthetic,
    "adaptive": adaptive.coverage,
    "open-bandit": adaptive.open_bandit,
    "off-policy": off_policy.coverage,
    "identification": identification.every,
    "gp-ucb": optimization.gp_ucb,
    "gp-paths": processes.path_errors,
    "gp-intervals": processes.intervals,
    "gp-exact": processes.against_exact,
    "gp-sequences": processes.sequences,
    "first-example": defaults.first_example,
    "default-published": defaults.published,
    "default-untuned": defaults.untuned,
    "robustness": robustness.panel,
    "learned-priors": priors.learned,
    "pyro-accuracy": pyro_zoo.accuracy,
    "pyro-regret": pyro_zoo.regret,
    "pyro-memory": pyro_zoo.memory,
    "float32": precision.errors,
    "functions": optimization.functions,
    "tables": optimization.tables,
    "optimizer-peers": optimizer_peers.cold,
    "slips": campaigns.slips,
    "descriptors": campaigns.descriptors,
    "related": campaigns.related,
    "related-peers": optimizer_peers.related,
    "fronts": campaigns.fronts,
    "fidelity": campaigns.fidelity,
    "tuning": campaigns.tuning,
}

parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__)
parser.add_argument("experiments", nargs="*", help=f"any of: {', '.join(EXPERIMENTS)}")
parser.add_argument("--write", action="store_true", help="also replace the tables in docs/figures")
arguments = parser.parse_args()
if unknown := set(arguments.experiments) - set(EXPERIMENTS):
    parser.error(f"unknown experiment {unknown.pop()!r}")
for name in arguments.experiments or EXPERIMENTS:
    with recorded(name, f"scripts/reproduce {name}", arguments.write):
        EXPERIMENTS[name]()
