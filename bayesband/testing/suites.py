"""One suite for each kind of part."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from bayesband.acquisition.index import Index
from bayesband.experiments.defaults import default_policy
from bayesband.experiments.fingerprint import fingerprint
from bayesband.experiments.player import plan_step
from bayesband.experiments.simulate import simulate
from bayesband.feedback import FullInformation
from bayesband.oracles.base import Oracle
from bayesband.policies.learner import Learner
from bayesband.policies.policy import Policy
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.conjugate.normal_gamma import NormalGamma
from bayesband.problems.base import Problem
from bayesband.testing.promises import close, expect, expect_error
from bayesband.testing.state import check_copies, check_interrupts

_DRAWS = 4000
_STANDARD_ERRORS = 6.0
_MOMENTS = 8
"""At how many points of a call Ctrl-C is tried."""


def _moments(posterior: Posterior) -> Tensor:
    variance = posterior.variance if "variance" in posterior.supports else posterior.counts
    return torch.stack([posterior.mean, variance]).cpu()


def _state(posterior: Posterior) -> list[Tensor]:
    return [_moments(posterior), posterior.counts]


def check_posterior(make: Callable[[], Posterior], *, order_tolerance: float = 1e-8) -> None:
    """Check a posterior's moments, draws, updates, batches and copies, with 0/1 outcomes.

    Args:
        make: `make()` builds a new, unbatched posterior.
        order_tolerance: How far its moments may depend on how the data were split into calls, as
            they do where scales are refitted on a schedule.
    """
    rng, whole, stepwise = np.random.default_rng(0), make(), make()
    size = whole.num_arms
    arms, values = rng.integers(size, size=60), rng.integers(2, size=60).astype(float)
    _check_draws(whole)
    whole.update(arms, values)
    for arm, value in zip(arms, values, strict=True):
        stepwise.update([arm], [value])
    before = _moments(whole)
    expect(before.shape == (2, size), "mean and variance are [L]")
    expect(before.isfinite().all() and (before[1] >= 0).all(), "moments are finite")
    expect(not close(before, _moments(make())), "data change the posterior")
    expect(close(_moments(stepwise), before, order_tolerance), "one by one equals all at once")
    _check_draws(whole)

    whole.mean.zero_(), whole.counts.zero_()
    whole.update([-1, 0], [math.nan, math.nan], mask=[True, False])
    expect(close(_moments(whole), before), "reads are copies; padding and masks are skipped")
    for bad in ([0, size], [1, 1]), ([0, -2], [1, 1]), ([0, 0], [1, math.nan]), ([0, 0], [1]):
        expect_error(lambda bad=bad: whole.update(*bad), f"update{bad} raises")  # type: ignore[misc]
    expect(close(_moments(whole), before), "an update that raises changes nothing")

    batch, twin = whole.replicate(3, whole.device), copy.deepcopy(whole)
    batch.update([[-1], [0], [-1]], [[1.0]] * 3)
    twin.update([0], [1.0])
    expect(close(_moments(whole), before), "copies are independent of the original")
    expect(close(_moments(batch)[:, 0], before), "runs of a batch are independent")
    expect(close(_moments(batch)[:, 1], _moments(twin)), "a run of a batch equals a single one")
    if "sample" in whole.supports:
        expect(batch.sample(2).shape == (2, 3, size), "draws are [n, ..., L]")

    def learn(posterior: Posterior) -> None:
        posterior.update([0, size - 1], [1.0, 0.0])

    check_copies(whole, learn, _state)
    check_interrupts(whole, learn, _state, _MOMENTS)


def _check_draws(posterior: Posterior) -> None:
    if not {"sample", "variance"} <= posterior.supports:
        return

    def draw() -> Tensor:
        return posterior.sample(_DRAWS, torch.Generator().manual_seed(0)).cpu()

    global_state = torch.get_rng_state()
    draws, (mean, variance) = draw(), _moments(posterior)
    expect(draws.shape == (_DRAWS, posterior.num_arms), "draws are [n, L]")
    expect(torch.equal(draws, draw()), "the same generator gives the same draws")
    expect(torch.equal(global_state, torch.get_rng_state()), "the global generator is untouched")
    slack = _STANDARD_ERRORS / math.sqrt(_DRAWS)
    expect(((draws.mean(0) - mean).abs() <= slack * variance.sqrt()).all(), "draws have the mean")
    squares = (draws - mean).square()
    expect(((squares.mean(0) - variance).abs() <= slack * squares.std(0)).all(), "and the variance")
    for q in (0.1, 0.5, 0.9) if "quantile" in posterior.supports else ():
        share = (draws <= posterior.quantile(q).cpu()).double().mean(0)
        expect(((share - q).abs() <= slack * math.sqrt(q * (1 - q))).all(), "and the quantiles")


def check_oracle(
    oracle: Oracle,
    num_arms: int,
    feasible: Callable[[set[int]], Iterable[Sequence[int]]],
    *,
    instances: int = 40,
    seed: int = 0,
    device: str = "cpu",
) -> None:
    """Check an exact oracle against brute force, with ties, zeros, negative scores and masks.

    Args:
        oracle: One whose action is a list of arms, worth the sum of their scores.
        num_arms: L, small enough for every action to be listed.
        feasible: `feasible(available)` lists the actions that are allowed when only that set of
            arms is available.
        instances: How many random score vectors are tried.
        seed: Decides the scores and masks.
        device: Where the scores are put.

    Examples:
        >>> def singletons(available):
        ...     return [[arm] for arm in available]
        >>> bb.testing.check_oracle(bb.TopK(1), 4, singletons, instances=5)
    """
    rng = np.random.default_rng(seed)
    shape = instances, num_arms
    tied = rng.random((instances, 1)) < 0.5
    drawn = np.where(tied, rng.integers(-2, 3, shape) / 2, rng.uniform(-1, 1, shape))
    scores = torch.tensor(drawn.clip(*oracle.score_range[:2]), device=device)
    masks = (rng.random(shape) < 0.8) | (rng.random((instances, 1)) < 0.4)
    untouched, solved, answers = scores.clone(), [], []
    for row, mask in enumerate(masks):
        allowed = [sorted(action) for action in feasible(set(np.flatnonzero(mask).tolist()))]
        available = None if mask.all() else mask
        if not allowed:
            expect_error(lambda: oracle(scores[row], available), "nothing feasible is an error")  # noqa: B023
            continue
        action, weights = oracle(scores[row], available), scores[row].cpu().numpy()
        expect(action.dtype == torch.int64 and action.device == scores.device, "arms are int64")
        expect(sorted(action.tolist()) in allowed, f"{action.tolist()} is feasible")
        best = (max if oracle.maximize else min)(weights[arms].sum() for arms in allowed)
        expect(abs(weights[action.tolist()].sum() - best) < 1e-9, f"{action.tolist()} is the best")
        expect(abs(oracle.value(action, scores[row]) - best) < 1e-9, "value is the sum")
        solved.append(row)
        answers.append(action.tolist())
    if solved:
        batch = oracle(scores[solved][None], masks[solved][None])[0].tolist()
        padded = [arms + [-1] * (len(batch[0]) - len(arms)) for arms in answers]
        expect(batch == padded, "a batch equals single calls, padded with -1")

        def solve(each: Oracle) -> list[Tensor]:
            return [each(scores[solved[0]], masks[solved[0]])]

        check_copies(oracle, solve, solve)
        check_interrupts(oracle, solve, solve, _MOMENTS)
    expect(torch.equal(scores, untouched), "the scores are left as they were")
    for bad in (math.nan, math.inf):
        scores[0, -1] = bad
        expect_error(lambda: oracle(scores[0]), f"a score of {bad} is an error")


def check_acquisition(acquisition: Callable[..., Any], posterior: Posterior) -> None:
    """Check that scores have the right shape, are numbers, and depend only on the generator.

    Args:
        acquisition: An `Index`, another acquisition that gives scores, or a plain function.
        posterior: Unbatched. It is left as it is.
    """
    size, before = posterior.num_arms, _moments(posterior)

    def scores(each: Posterior, t: int, maximize: bool) -> Tensor:
        generator = torch.Generator(posterior.device).manual_seed(0)
        return torch.as_tensor(acquisition(each, t=t, maximize=maximize, generator=generator))

    global_state = torch.get_rng_state()
    for each in (posterior, posterior.replicate(3, posterior.device)):
        for t, maximize in product((1, 2, 10**9), (True, False)):
            result = scores(each, t, maximize)
            expect(result.shape == (*each.batch_shape, size), "scores are [..., L]")
            allows_infinity = getattr(acquisition, "allows_infinity", False)
            expect(
                (~result.isnan() if allows_infinity else result.isfinite()).all(),
                f"scores are finite in round {t}",
            )
            expect(torch.equal(result, scores(each, t, maximize)), "the generator decides")
    expect(torch.equal(global_state, torch.get_rng_state()), "the global generator is untouched")
    expect(close(_moments(posterior), before), "the posterior is left as it was")


def check_learner(learner: Learner, answer: Callable[[Any, Any], tuple[Any, ...]]) -> None:
    """Check that a policy stays whole when it is copied, sent to a process or interrupted.

    Args:
        learner: It is left as it is.
        answer: `answer(learner, action)` gives the arguments of `tell` for an action from `ask`.
    """

    def read(each: Any) -> list[Tensor]:
        own = (vars(each._state)[name].clone() for name in each._state._per_run)
        state = _state(each.posterior) if hasattr(each, "posterior") else own
        picks = torch.tensor([(each.t, 0), *getattr(each, "picks", ())])
        return [*state, picks, each._stream.counters.clone()]

    def tell(each: Any) -> None:
        each.tell(*told[each.t, len(getattr(each, "picks", ()))])

    def play(each: Any) -> None:
        each.tell(*answer(each, each.ask()))

    check_copies(copy.deepcopy(learner), play, read)
    check_interrupts(learner, lambda each: each.ask(), read, _MOMENTS)
    scout, told = cast(Any, copy.deepcopy(learner)), {}
    for _ in range(2):
        told[scout.t, len(getattr(scout, "picks", ()))] = arguments = answer(scout, scout.ask())
        scout.tell(*arguments)
    check_interrupts(learner, tell, read, _MOMENTS)


def check_policy(policy: Any, problem: Problem, *, rounds: int = 50) -> None:
    """Check that a policy plays feasible actions, repeatably, and leaves no trace of a run.

    Args:
        policy: Anything that `simulate` takes as one, such as an object with `ask` and `tell`.
        problem: Where it plays.
        rounds: The length of each run.
    """
    before, runs = fingerprint(policy), problem.runs or 3

    def play() -> Tensor:
        return simulate(problem, policy, rounds=rounds, runs=runs, progress=False).regret["policy"]

    expect(
        torch.equal(play(), play()), "the seed decides; draw only from the generator that is given"
    )
    expect(fingerprint(policy) == before, "all state is in the object, and none in its class")


def check_problem(problem: Problem, *, rounds: int = 200) -> None:
    """Check that a problem is repeatable, and that its outcomes have the `means` that it states.

    Args:
        problem: It is played at random. If it, or its feedback, makes outcomes in plain Python,
            they are read through that feedback.
        rounds: The length of each run.
    """
    size, feedback, runs = problem.num_arms, problem.feedback, problem.runs or 20
    means = getattr(problem, "means", None)
    if feedback.is_total and problem._makes_outcomes:
        return check_policy(default_policy(problem), problem, rounds=rounds)
    if means is not None and not problem._makes_outcomes:
        feedback = FullInformation()
    policy = Policy(NormalGamma(size), Index(lambda uniform: uniform), problem.oracle, feedback)

    def play() -> tuple[Tensor, Any]:
        learner = policy.replicate(runs, policy.device, seed=0)
        program, regret = plan_step(problem, learner, runs, seed=0)
        program.run(rounds)
        return regret, learner.posterior

    regret, seen = play()
    expect(torch.equal(regret, play()[0]), "the seed decides")
    expect(regret.isfinite().all(), "regret is finite")
    if means is not None:
        errors = seen.sample_means - torch.as_tensor(means)
        slack = _STANDARD_ERRORS * (seen.variance.sum(0).sqrt() / len(errors)) + 1e-9
        expect((errors.mean(0).abs() <= slack).all(), "outcomes have the stated means")
        expect((regret >= 0).all(), "no action beats the oracle's answer on the true means")
