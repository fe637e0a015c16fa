"""The default against the best of the plain policies, in each of many worlds.

`python -m reproductions.robustness [--seed N] [--each] [FAMILY ...]` takes some of the families.
"""

import argparse
import math
from collections import defaultdict
from zlib import crc32

import numpy as np

import bayesband as bb
from reproductions import feature_worlds, worlds
from reproductions.report import table

SEED = 300
TUNED_ON = *worlds.TUNED_ON, *feature_worlds.TUNED_ON
HELD_OUT = *worlds.HELD_OUT, *feature_worlds.HELD_OUT
LONGER = 10
_BAD = 0.1  # an action is bad if it loses this fraction of what random ones do


@bb.Index
def epsilon_greedy(mean, uniform, shared_uniform, epsilon=0.05):
    return uniform if shared_uniform < epsilon else mean


def plain_posterior(problem):
    is_binary = problem.outcome_range.ends_only
    if problem.features is not None:
        return bb.BayesianLinear(problem.features, 1.0, 0.5 if is_binary else 1.0)
    if problem.prior is not None:
        return problem.prior
    return (bb.BetaBernoulli if is_binary else bb.NormalGamma)(problem.num_arms)


def plain_policy(problem, rule):
    parts = plain_posterior(problem), rule, problem.oracle, problem.feedback
    return bb.Policy(*parts, weights=problem.weights)


def regret(world, policy, seed, times=1):
    """[times, runs]: that of each stretch of the world's usual rounds."""
    settings = {"rounds": times * world.rounds, "runs": world.runs, "records": times}
    settings["batch"] = world.batch
    results = bb.simulate(world.problem, policy, seed=seed, progress=False, **settings)
    return np.diff(results.regret["policy"].numpy().T, axis=0, prepend=0)


def plain_regrets(world, seed):
    problem = world.problem
    has_rates = isinstance(plain_posterior(problem), bb.BetaBernoulli)
    rules = {
        "ε-greedy": epsilon_greedy,
        "Thompson": bb.Thompson(),
        "UCB": bb.KLUCB() if has_rates else bb.UCB(4.0),
    }
    means = {n: regret(world, plain_policy(problem, it), seed).mean() for n, it in rules.items()}
    if world.blind is not None:
        blind = world._replace(problem=world.blind)
        means["No features"] = regret(blind, bb.default_policy(world.blind), seed).mean()
    return means


def stuck_above(world, best_plain, seed):
    """A run is stuck if its last stretch loses more than this.

    Its actions are then bad ones, and after nine stretches of learning it loses faster than the
    best plain policy does from a cold start.
    """
    short = world._replace(rounds=world.rounds // 10, batch=1)
    at_random = regret(short, plain_policy(world.problem, epsilon_greedy(epsilon=1)), seed).mean()
    return max(best_plain, _BAD * at_random * world.rounds / short.rounds)


def _name(family):
    return family.__name__.replace("_", "-")


def families(seed):
    """Each one's name and worlds. A family's worlds do not depend on which others are drawn."""
    for family in (*TUNED_ON, *HELD_OUT):
        name = _name(family)
        yield name, family(np.random.default_rng([seed, crc32(name.encode())]))


def _summary(name, rows):
    ratios, stuck, runs = zip(*rows, strict=True)
    mean, worst = math.exp(np.nanmean(np.log(ratios))), np.nanmax(ratios)
    return name, len(rows), f"{mean:.2f}", f"{worst:.2f}", f"{sum(stuck)} of {sum(runs):,}"


def panel(names=(), seed=SEED, each=False):
    chosen, measured, unrated = dict(families(seed)), defaultdict(list), []
    if unknown := set(names) - set(chosen):
        raise SystemExit(f"unknown family {unknown.pop()!r}; there are {', '.join(chosen)}")

    def rows():
        for name in names or chosen:
            for world in chosen[name]:
                plain = plain_regrets(world, seed)
                best = min(plain, key=plain.get)
                ours = regret(world, bb.default_policy(world.problem), seed, LONGER)
                stuck = int((ours[-1] > stuck_above(world, plain[best], seed)).sum())
                # A wrong model can favour the best arm from the first round on, by sheer luck.
                ratio = ours[0].mean() / plain[best] if plain[best] else math.nan
                if not plain[best]:
                    unrated.append(f"{name}, {world.label}: {best} loses nothing")
                measured[name].append((ratio, stuck, world.runs))
                if each:
                    regrets = (f"{it:,.1f}" for it in (plain[best], ours[0].mean()))
                    yield name, world.label, best, *regrets, f"{ratio:.2f}", stuck
            if measured[name] and not each:
                yield _summary(name, measured[name])

    title = "The default's regret over that of the best plain policy"
    header = ["Family", "Worlds", "Geometric mean", "Worst", "Stuck runs"]

    def summaries():
        yield from (_summary(*it) for it in measured.items() if it[1]) if each else rows()
        held_out = [*map(_name, HELD_OUT)]
        for label, group in (("**Held out**", held_out), ("**All**", chosen)):
            if every := [row for name in group for row in measured[name]]:
                yield _summary(label, every)

    if each:
        columns = ["Family", "World", "Best plain", "Its regret", "Default", "Ratio", "Stuck runs"]
        table("Each world", columns, rows())
    table(title, header, summaries())
    for world in unrated:
        print(f"No ratio for {world}.\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAMILY")
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--each", action="store_true", help="print a row for each world too")
    panel(**vars(parser.parse_args()))
