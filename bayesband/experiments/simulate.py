"""Plays policies against a problem, many runs at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch

from bayesband.backend.arrays import CPU, allocate, as_device, check_size
from bayesband.backend.precision import as_dtype, name_of
from bayesband.experiments.fingerprint import fingerprint
from bayesband.experiments.lateness import ON_TIME, Lateness
from bayesband.experiments.metrics import as_metrics
from bayesband.experiments.parallel.dispatch import Dispatch
from bayesband.experiments.parallel.shards import split
from bayesband.experiments.parallel.workers import as_executor
from bayesband.experiments.player import Player
from bayesband.experiments.results import Results
from bayesband.parts.base import overrides
from bayesband.policies.learner import Learner
from bayesband.policies.plain import PlainLearner
from bayesband.problems.base import Problem, as_problem
from bayesband.saving.file import PathLike
from bayesband.validation.arrays import as_count, as_indices

_MOST_ROUNDS = 10**12
_RECORDS = 200
_RECORDED_NUMBERS = 10**7


def simulate(
    problem: Problem,
    policies: Mapping[str, Any] | Any,
    *,
    rounds: int,
    runs: int = 20,
    seed: int = 0,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    progress: bool = True,
    records: int | Sequence[int] | str | None = None,
    metrics: Any = (),
    delay: int = 0,
    batch: int = 1,
    keep_policies: bool = False,
    first_run: int | None = None,
    share_size: int | None = None,
) -> Results:
    """Play independent runs of each policy against a problem, and record their regret.

    The given policies are left untouched; copies start from what they have learned. Run r has the
    same random stream and the same world whichever other runs and policies there are.

    Any object with `ask()` and `tell(action, outcome)` is a policy. Each run gets a deep copy, and
    `reset(rng)`, if it exists, is first called with that run's NumPy generator. One that has
    `batched = True` gets `reset(rng, runs)` instead, and then steps all those runs in each call.

    Args:
        problem: The world.
        policies: One policy, or a dict from names to policies.
        rounds: The horizon.
        runs: How many of each.
        seed: Decides the worlds, and replaces the policies' own seeds.
        device: "cpu" or "cuda".
        dtype: As for `Policy.to`; by default each policy keeps its own.
        executor: A `concurrent.futures` executor or a Dask client, to play shards of the runs side
            by side. The results are the same.
        checkpoint: A folder, from which a stopped study resumes.
        progress: Whether to show a progress bar, in terminals and notebooks.
        records: At how many evenly spaced rounds regret is recorded: 200 by default, and fewer
            above 50,000 runs. Or those rounds, to which the last is added; or "log".
        metrics: What else to record, in a list or by name in a dict. "reward" adds up the actions'
            expected values (in a plain `Problem`, their outcomes), and "optimal" counts the rounds
            without regret; both are [runs, R].
            "pulls" is [runs, L], and "actions" [runs, rounds, K]. A function `f(action, outcome)`
            of one round of one run is added up. One whose only argument is named `policy` gets a
            copy at each record, as `keep_policies` gives it, and returns [runs].
        delay: Round t is told just before round t + delay + 1.
        batch: Feedback is held until so many rounds are over, and then for the `delay`.
        keep_policies: Whether `results.policies` gets them as they have learned: ours with a batch
            of runs, and yours as a list of copies. Each policy's runs are then one shard.
        first_run: Makes these runs a part of a larger study, for `Results.join`.
        share_size: The runs in one shard; by default as many as suit the memory.

    Examples:
        >>> problem = bb.problems.Bernoulli([0.1, 0.5, 0.9], bb.TopK(2))
        >>> results = bb.simulate(problem, {"default": bb.default_policy(problem)}, rounds=50)
        >>> results.regret["default"].shape
        torch.Size([20, 50])
    """
    rounds, runs = as_count(rounds, "rounds"), as_count(runs, "runs")
    seed, asked, device = as_count(seed, "seed", least=0), str(device), as_device(device)
    dtype = None if dtype is None else as_dtype(dtype)
    for name, count in (
        ("rounds", rounds),
        ("first_run", as_count(first_run or 0, "first_run", 0)),
    ):
        if count > _MOST_ROUNDS:
            raise ValueError(f"{name} must be at most {_MOST_ROUNDS:,}, but got {count:,}")
    share_size = None if share_size is None else as_count(share_size, "share_size")
    own = range(first_run or 0, (first_run or 0) + runs)
    named, executor = (
        checked_policies(problem, policies, own, first_run is None),
        as_executor(executor),
    )
    recorded, metrics = _recorded(records, rounds, runs), as_metrics(metrics)
    lateness = Lateness(as_count(delay, "delay", least=0), as_count(batch, "batch"))
    if keep_policies and checkpoint is not None:
        raise ValueError("a checkpoint holds no finished policies; leave out it or keep_policies")
    if "actions" in metrics:
        check_size((len(named), runs, rounds, problem.oracle._most_choices(problem.num_arms)), CPU)
    regret = {name: allocate((runs, len(recorded)), CPU) for name in named}
    settings = recorded, seed, device, dtype, asked == "cuda", lateness, metrics, keep_policies
    players = {name: Player(problem, it, *settings) for name, it in named.items()}
    digest = fingerprint(problem if lateness == ON_TIME else (problem, *lateness))
    digests = {name: _digest(it, dtype) for name, it in named.items()}
    shards = [split(player, own, executor is not None, share_size) for player in players.values()]
    study = Dispatch(players, shards, regret, rounds)
    if checkpoint is not None:
        compared = {
            "rounds": rounds,
            "runs": runs,
            "seed": seed,
            "records": len(recorded),
            "the recorded rounds": recorded,
            "metrics": fingerprint(metrics),
            **lateness._asdict(),
            "first_run": own.start,
            "share_size": share_size,
            "device": device.type,
            "the problem": digest,
            "the policies' names or order": fingerprint(list(named)),
            "dtype": [name_of(dtype or it._state.dtype) for it in named.values()],
            **{f"the policy in place {i}": it for i, it in enumerate(digests.values(), 1)},
        }
        study.keep_in(checkpoint, compared)
    study.play(executor, progress)
    results = Results(
        torch.tensor(recorded, device=CPU),
        regret,
        problem.comparator,
        study.seconds,
        spans=((seed, own.start, runs),),
        problem_digest=digest,
        policy_digests=digests,
        metrics={
            metric: {name: study.metrics[metric][name] for name in named} for metric in metrics
        },
    )
    results.policies.update({name: study.policies[name] for name in named if keep_policies})
    return results


def _recorded(records: Any, rounds: int, runs: int) -> list[int]:
    usual = min(max(min(_RECORDS, _RECORDED_NUMBERS // runs), 1), rounds)
    if isinstance(records, str):
        if records != "log":
            raise ValueError(
                f'records must be a number, a list of rounds or "log", not {records!r}'
            )
        records = np.geomspace(rounds, 1, usual).round().astype(np.int64).clip(max=rounds)
    if records is None or np.ndim(records) == 0:
        count = usual if records is None else min(as_count(records, "records"), rounds)
        check_size((runs, count), CPU)
        return [(i + 1) * rounds // count for i in range(count)]
    listed = as_indices(records, "records").ravel()
    if len(outside := listed[(listed < 1) | (listed > rounds)]):
        raise ValueError(f"records has the round {outside[0]}, but rounds go from 1 to {rounds:,}")
    return sorted({*listed.tolist(), rounds})


def _digest(policy: Learner, dtype: torch.dtype | None) -> str:
    return fingerprint(policy if dtype in (None, policy._state.dtype) else (policy, name_of(dtype)))


def checked_policies(
    problem: Problem, policies: Any, runs: range, are_all: bool
) -> dict[str, Learner]:
    def covers(rows: int) -> bool:
        return rows in (1, runs.stop) or (rows > runs.stop and not are_all)

    wanted = f"runs={len(runs)}" + ("" if are_all else f" from first_run={runs.start}")
    if not covers(as_problem(problem).runs or 1):
        raise ValueError(f"the problem has true values for {problem.runs} runs, but {wanted}")
    if not isinstance(policies, Mapping):
        is_one = isinstance(policies, Learner) or hasattr(policies, "ask")
        policies = {"policy": policies} if is_one else {}
    if not policies:
        raise ValueError("policies must be a policy, or a dict from names to at least one policy")
    learners = {}
    for name, policy in policies.items():
        try:
            learners[name] = learner = _as_learner(policy, problem)
            if len(batch := learner._state.batch_shape) > 1 or not covers(learner._state.runs):
                raise ValueError(f"a batch of shape {batch} cannot serve {wanted}")
        except ValueError as error:
            raise ValueError(f"{name!r} does not fit the problem: {error}") from None
    return learners


def _as_learner(policy: Any, problem: Problem) -> Learner:
    if not isinstance(policy, Learner):
        policy = PlainLearner(policy, problem.num_arms, problem.oracle, problem.feedback)
    elif replaced := vars(policy).keys() & {"ask", "tell"}:
        raise ValueError(
            f"it overrides {min(replaced)} on the object, which a copy cannot; use a subclass"
        )
    elif overrides(policy, "ask", "plan_ask") or overrides(policy, "tell", "plan_tell"):
        problem.check_learner(policy)
        policy = PlainLearner(policy, problem.num_arms, problem.oracle, policy.feedback)
    problem.check_learner(policy)
    return policy
