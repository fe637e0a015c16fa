"""Finds how many samples policies need to name the best action, and how often they are wrong."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch

from bayesband.acquisition.exploration import CLUCB, as_confidence
from bayesband.acquisition.sequences import is_bounded
from bayesband.backend.arrays import CPU, allocate, as_device
from bayesband.backend.copying import shallow_copy
from bayesband.backend.digest import is_ours
from bayesband.experiments.exploration.plain import PlainContestant
from bayesband.experiments.exploration.player import Explorer
from bayesband.experiments.exploration.results import Identification
from bayesband.experiments.parallel.dispatch import Dispatch
from bayesband.experiments.parallel.shards import split
from bayesband.experiments.parallel.workers import as_executor
from bayesband.experiments.simulate import checked_policies
from bayesband.feedback import SemiBandit
from bayesband.policies.identifier import Identifier, check_exact, posterior_for
from bayesband.policies.learner import Learner
from bayesband.policies.plain import PlainLearner
from bayesband.problems.base import Problem, as_problem
from bayesband.problems.fixed_means import FixedMeans
from bayesband.validation.arrays import as_count, as_scalar

_USUAL_MOST_SAMPLES, _MOST_SAMPLES = 10**6, 10**12
# With a step in Python, all runs of a shard go on as long as its slowest, so it is kept small.
_RUNS_PER_HOST_SHARD = 64
_TIE = 2.0**-44


def identify(
    problem: Problem,
    policies: Mapping[str, Any] | Any,
    *,
    confidence: float | None = None,
    budget: int | None = None,
    tolerance: float = 0.0,
    runs: int = 100,
    max_samples: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    executor: Executor | None = None,
    progress: bool = True,
) -> Identification:
    """Let each policy sample the arms until it names the oracle's best action, in many runs.

    A sample is one outcome of one arm. An `Identifier` answers and stops by its own rule, with the
    `confidence` and `tolerance` given here, and the problem's range of outcomes if it has none.
    Any other policy of `simulate` only chooses the samples, and is judged by that same rule. A
    plain object may have its own `answer()` and `may_stop()`, which may take `confidence`.

    Args:
        problem: One with fixed means and an exact oracle: `Bernoulli`, `Gaussian`, `Uniform` or
            `Sampled`.
        policies: One policy, or a dict from names to policies. They are left untouched.
        confidence: A run stops when its answer is right with this probability, such as 0.95.
        budget: Or else, a run answers after this many samples.
        tolerance: An answer within this of the best action's value is right.
        runs: How many of each.
        max_samples: With a confidence, a run that has not stopped is given up after so many; by
            default a million.
        seed: Decides the worlds, and replaces the policies' own seeds.
        device: "cpu" or "cuda".
        executor: As for `simulate`. The results are the same.
        progress: Whether to show a progress bar, in terminals and notebooks.

    Examples:
        >>> problem = bb.problems.Bernoulli([0.1, 0.5, 0.9], bb.TopK(2))
        >>> found = bb.identify(problem, bb.algorithms.clucb(3, problem.oracle), confidence=0.95)
        >>> found.summary().error_rate.item()
        0.0
    """
    if (confidence is None) == (budget is None):
        raise ValueError("give either confidence=, such as 0.95, or budget=, a number of samples")
    if budget is not None and max_samples is not None:
        raise ValueError("max_samples goes with a confidence; a budget is already such a limit")
    confidence = None if confidence is None else as_confidence(confidence)
    name, limit = ("max_samples", max_samples) if budget is None else ("budget", budget)
    limit = _USUAL_MOST_SAMPLES if limit is None else as_count(limit, name)
    if limit > _MOST_SAMPLES:
        raise ValueError(f"{name} must be at most {_MOST_SAMPLES:,}, but got {limit:,}")
    tolerance, runs = as_scalar(tolerance, "tolerance", low=0), as_count(runs, "runs")
    seed, asked, device = as_count(seed, "seed", least=0), str(device), as_device(device)
    problem, executor = _as_fixed(problem), as_executor(executor)
    if confidence and not tolerance and max_samples is None:
        _refuse_ties(problem)

    rule = CLUCB(confidence or 0.95, tolerance=tolerance, outcome_range=problem.outcome_range)
    posterior = posterior_for(rule, problem.num_arms)
    referee = Identifier(posterior, rule, problem.oracle, weights=problem.weights, seed=0)
    settings: dict[str, Any] = {
        "any_card": asked == "cuda",
        "referee": referee,
        "stops": not budget,
    }
    players = {}
    for name, learner in checked_policies(problem, policies, range(runs), True).items():
        try:
            entrant = _entered(learner, problem, confidence, tolerance, limit)
        except ValueError as error:
            raise ValueError(f"{name!r} does not fit the problem: {error}") from None
        players[name] = Explorer(problem, entrant, [limit], seed, device, **settings)
    regret = {name: allocate((runs, 1), CPU) for name in players}
    shards = [_shards(player, runs, executor is not None) for player in players.values()]
    study = Dispatch(players, shards, regret, 100)
    study.unit = "% of runs"
    study.play(executor, progress)

    samples, stopped, answers = (
        {name: study.metrics[metric][name] for name in players}
        for metric in ("samples", "stopped", "answers")
    )
    finished = {name: it if confidence else torch.ones_like(it) for name, it in stopped.items()}
    if late := [name for name, it in finished.items() if not it.all()]:
        warnings.warn(
            f"some runs of {', '.join(map(repr, late))} had not stopped after {limit:,} samples; "
            "raise max_samples or the tolerance",
            RuntimeWarning,
            stacklevel=2,
        )
    shortfalls = {name: it[:, 0] for name, it in regret.items()}
    budget = None if confidence else limit
    return Identification(
        samples, answers, shortfalls, finished, confidence, budget, tolerance, study.seconds
    )


def _as_fixed(problem: object) -> FixedMeans:
    check_exact(as_problem(problem).oracle)
    if not isinstance(problem, FixedMeans):
        raise ValueError(
            "identify needs arms with fixed means whose sum is an action's value, as in problems."
            f"Bernoulli, Gaussian, Uniform and Sampled, but got {type(problem).__name__}"
        )
    if type(problem.feedback) is not SemiBandit:
        raise ValueError(
            f"a sample is one arm's outcome, so identify cannot use {problem.feedback}"
        )
    return problem


def _refuse_ties(problem: FixedMeans) -> None:
    """No number of samples tells two equal actions apart, so every run would go to the limit."""
    oracle, worth = problem.oracle, problem._worth.numpy()

    def chosen(scores: np.ndarray) -> np.ndarray:
        is_chosen = np.zeros((len(worth), problem.num_arms + 1), bool)
        np.put_along_axis(is_chosen, oracle(scores).numpy(), True, 1)
        return is_chosen[:, :-1]

    best = chosen(worth)
    nudge = oracle.sign * _TIE * (np.abs(worth) + np.abs(worth[worth != 0]).min(initial=1.0))
    scores = np.where(best, worth - nudge, worth + nudge).clip(*oracle.score_range[:2])
    # An arm with the weight 0 is known to add nothing.
    matters = True if problem.weights is None else problem.weights.numpy() != 0
    if ((chosen(scores) != best) & matters).any():
        raise ValueError(
            "several actions are equally good, so no run could ever be sure of one; give a "
            "tolerance above 0, or else max_samples"
        )


def _entered(
    learner: Learner, problem: Problem, confidence: float | None, tolerance: float, limit: int
) -> Learner:
    """`learner` as it takes part. The original is not changed."""
    if type(learner.feedback) is not SemiBandit:
        raise ValueError(f"it uses {learner.feedback!r}, but a sample is one arm's outcome")
    own = learner._learner if isinstance(learner, PlainLearner) else learner
    if isinstance(own, Identifier):
        weights = [1.0 if it.weights is None else it.weights.numpy() for it in (own, problem)]
        if np.any(weights[0] != weights[1]):
            raise ValueError("it has other weights than the problem, and so seeks another action")
        own, rule = shallow_copy(own), shallow_copy(own._rule)
        vars(rule).update(confidence=confidence or rule.confidence, tolerance=tolerance)
        if rule.learns_scale and is_bounded(problem.outcome_range):
            vars(rule)["outcome_range"] = problem.outcome_range.of_means
        vars(own).update(acquisition=rule, _rule=rule)
    if isinstance(learner, PlainLearner):
        return PlainContestant(own, problem.num_arms, confidence, limit)
    return own


def _shards(player: Explorer, runs: int, spread: bool) -> list[range]:
    learner = player.replicate(range(1))
    needs_host = player.plan(learner, range(1))[0].program.needs_host
    shards = split(player, range(runs), spread and not needs_host, None)
    if not (needs_host and player.policy._state.is_divisible and is_ours(type(player.problem))):
        return shards
    size = _RUNS_PER_HOST_SHARD
    return [shard[i : i + size] for shard in shards for i in range(0, len(shard), size)]
