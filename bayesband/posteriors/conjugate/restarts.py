"""Restarts of a posterior's arms, when a test finds that their means have changed."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bayesband.backend.arrays import allocate
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine
from bayesband.parts.base import Frozen
from bayesband.parts.observations import FORGOTTEN, Observations, degrees_of, weight_of
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.conjugate.base import Conjugate
from bayesband.posteriors.conjugate.glr import (
    COUNT,
    MEAN,
    NUM_BLOCKS,
    append,
    find_change,
    keep_from,
)
from bayesband.posteriors.linear.hierarchical import HierarchicalRegression
from bayesband.posteriors.lists import ListPosterior
from bayesband.posteriors.schedule import plan_on_marked
from bayesband.validation.arrays import UNIT, as_count, as_scalar

# A restart can rebuild these from the blocks. The last is left at 0.
_REBUILT = "_counts", "_num_values", "_means", "_squares", "_sums", "_skews"
_CHANGES, _WATCHED, _OWED = range(3)
# Where nothing is found, the memory is then a fixed part of the past, which follows a faint drift.
_PRIOR_CHANGES, _PRIOR_WATCHED = 2.0, 1000.0
# What a regression keeps of the past at a restart, and how much it may owe before it forgets.
_KEPT_AT_RESTART, _MOST_OWED = 0.05, 0.2


class Watch(NamedTuple):
    """What a `GLR` keeps for one policy. It is all 0 at first."""

    blocks: Tensor  # [runs, L, NUM_BLOCKS + 1, 6]
    sizes: Tensor  # [runs, L, 2]: the blocks in use, and the outcomes in the last
    restarted: Tensor  # [runs, L], how many rounds had been told at the last restart
    tally: Tensor  # [runs, 2 or 3]: the changes found, the outcomes watched, and any decay owed


@routine
def _restart(
    run: int, arm: int, first: int, moment: tuple[float, ...], watch: tuple, fresh: Array
) -> None:
    """Keep the blocks from `first` on. `moment` is the slots, the rounds and the decay so far."""
    blocks, sizes, (slots, rounds, decay) = watch[0][run, arm], watch[1][run, arm], moment
    sizes[0] = keep_from(blocks, first, sizes[0]) if first < sizes[0] else 0
    sizes[1], watch[2][run, arm] = 0, rounds
    for row in range(4):
        fresh[run, arm, row] = blocks[NUM_BLOCKS, row] if sizes[0] else 0.0
    fresh[run, arm, 4], fresh[run, arm, 5] = slots, decay


@routine
def _watch(
    run: int,
    seen: tuple[Array, ...],
    t: Array,
    test: tuple[float, int, int, int, int],
    fading: tuple[int, float, float],
    watch: tuple[Array, ...],
    out: tuple[Array, ...],
) -> None:
    """Go through the rounds in order. `decay` is minus the logarithm of what has been kept."""
    (log_level, every, is_unit, is_global, keeps_recent), (width, rate, per_change) = test, fading
    (arms, _, values, weights, _, _), (blocks, sizes, _, tally) = seen, watch
    (fresh, decays, has_news, new), decay = out, 0.0
    has_news[run] = False
    for slot in range(arms.shape[1]):
        if slot % width == 0:
            decay += rate + per_change * _hazard(tally[run])
        arm, weight, decays[run, slot] = arms[run, slot, 0], weight_of(weights, run, slot), decay
        if arm < 0 or weight <= 0.0:
            continue
        own, size, value = blocks[run, arm], sizes[run, arm], values[run, slot]
        outcome = weight, degrees_of(seen, run, slot), value, 0.0, value, value
        size[0] = append(own, size[0], outcome, size[1] == 0)
        size[1] = size[1] + 1 if size[1] + 1 < every else 0
        tally[run, _WATCHED] += 1.0
        first = find_change(own, size[0], log_level, is_unit) if size[1] == 0 else 0
        if first:
            has_news[run], moment = True, (slot + 1.0, t[run] + slot // width, decay)
            tally[run, _CHANGES] += 1.0
            for other in range(blocks.shape[1]) if is_global else range(arm, arm + 1):
                start = first if keeps_recent and other == arm else NUM_BLOCKS
                _restart(run, other, start, moment, watch, fresh)
    has_news[run] |= decay > 0.0
    for slot in range(arms.shape[1]):
        arm, kept = arms[run, slot, 0], math.exp(decays[run, slot] - decay)
        is_current = arm >= 0 and slot >= fresh[run, arm, 4] and kept >= FORGOTTEN
        new[0][run, slot, 0] = arm if is_current else -1
        new[3][run, slot] = kept * weight_of(weights, run, slot)
    decays[run, arms.shape[1]] = decay


@routine
def _hazard(tally: Array) -> float:
    """How often an arm changes, for each outcome that is watched."""
    return (tally[_CHANGES] + _PRIOR_CHANGES) / (tally[_WATCHED] + _PRIOR_WATCHED)


@routine
def _renew(
    run: int, fresh: Array, decays: Array, has_news: Array, kinds: Array, tables: tuple[Array, ...]
) -> None:
    """Discount each arm's statistics, or replace them by what its restart has left."""
    if not has_news[run]:
        return
    decay = decays[run, decays.shape[1] - 1]
    keep = math.exp(-decay)
    for place in range(len(tables) - 1, -1, -1):
        # The counts are first, and so are changed last.
        table, counts, kind = tables[place][run], tables[0][run], kinds[place]
        factor = 1.0 if kind in (2, 5) else keep
        for arm in range(len(table)):
            table[arm] *= factor if counts[arm] * keep >= FORGOTTEN else 0.0
    for arm in range(fresh.shape[1]):
        left = fresh[run, arm]
        if left[4] > 0.0:
            kept = math.exp(left[5] - decay)
            kept = kept if kept * left[COUNT] >= FORGOTTEN else 0.0
            for place in range(len(tables)):
                kind, value = kinds[place], 0.0
                if kind == 4:
                    value = kept * left[COUNT] * left[MEAN]
                elif kind < 4 and kept > 0.0:
                    value = left[kind] if kind == MEAN else kept * left[kind]
                tables[place][run, arm] = value
            left[4] = 0.0


@routine
def _errors(run: int, slot: int, seen: tuple[Array, ...], means: Array, out: tuple) -> None:
    """How far each value is from what was predicted, as an outcome of arm 0."""
    arms, amounts, values, _, _, _ = seen
    out[0][run, slot, 0], out[2][run, slot] = -1, values[run, slot]
    for term in range(arms.shape[2]):
        if arms[run, slot, term] >= 0:
            out[0][run, slot, 0] = 0
            out[2][run, slot] -= amounts[run, slot, term] * means[run, arms[run, slot, term]]


@routine
def _owe(
    run: int, found: tuple[Array, ...], weights: Array, watch: tuple, out: tuple[Array, Array]
) -> None:
    """Add up the decay, and once there is enough of it, give what to keep and a mark."""
    (fresh, decays, _), (_, sizes, _, tally), (keeps, marks) = found, watch, out
    if fresh[run, 0, 4] > 0.0 or 2 * weights.shape[1] > tally[run, _WATCHED]:
        # The model is about to change so much that its next errors would look like a change too.
        sizes[run, 0, 0], sizes[run, 0, 1] = 0, 0
    tally[run, _OWED] += decays[run, decays.shape[1] - 1]
    for slot in range(weights.shape[1]):
        weight = weights[run, slot] * (_KEPT_AT_RESTART if slot + 1 < fresh[run, 0, 4] else 1.0)
        weights[run, slot] = weight if weight >= FORGOTTEN else 0.0
    if fresh[run, 0, 4] > 0.0:
        tally[run, _OWED] -= math.log(_KEPT_AT_RESTART)
        fresh[run, 0, 4] = 0.0
    marks[run] = tally[run, _OWED] > _MOST_OWED
    if marks[run]:
        keeps[run], tally[run, _OWED] = max(math.exp(-tally[run, _OWED]), FORGOTTEN), 0.0


class GLR(Frozen):
    """Change detection by a generalised likelihood ratio test, for `Policy(restarts=)`.

    An arm restarts from its prior once its N outcomes split into the first s and the rest with
    s kl(first, all) + (N - s) kl(rest, all) >= ln(3 N^1.5 / delta) (Besson and Kaufmann 2019). For
    outcomes in [0, 1], kl is the Bernoulli divergence. For others it is Bennett's rate, from their
    own variance and extremes, so any unit will do and one rare outcome is no change. Where some
    lie over five standard deviations out, the rest are tested too, so that outliers hide no change.

    It keeps about 160 numbers for each arm, and tries up to 23 splits, which are densest among the
    latest outcomes. It works with `BetaBernoulli`, `NormalGamma`, the hierarchical models and any
    `Conjugate`. An arm that is never played cannot be found to have changed.

    The arms of a `BayesianLinear` or `BayesianLogistic` with residuals change together. One test
    then follows the errors of its predictions, from before each call of `tell`, and at a change all
    earlier outcomes keep a twentieth of their weight. `restart` and `keep_recent` do not apply.

    Args:
        delta: About the most that an arm's probability of a false alarm can be.
        restart: "local" for the arm that has changed, or "global" for all.
        every: An arm is tested, and may be split, after every so many of its outcomes.
        keep_recent: Keep the arm's outcomes from after the best split. A `Conjugate` that sums a
            function of its own cannot, and always starts anew.
        forgetting: Also discount all arms in each round, at this many times the rate at which arms
            change, which is taken as (restarts + 2) / (outcomes + 1000). That brings back the arms
            which are not played.

    Examples:
        >>> policy = bb.Policy(bb.NormalGamma(2), bb.Thompson(), bb.TopK(1), restarts=bb.GLR())
        >>> policy.tell([[0]] * 110, [[900], [910]] * 50 + [[300], [310]] * 5)
        >>> policy.posterior.sample_means[0].item(), policy.posterior.counts[0].item()
        (305.0, 10.0)
    """

    def __init__(
        self,
        delta: float = 0.05,
        restart: str = "local",
        *,
        every: int = 1,
        keep_recent: bool = True,
        forgetting: float = 0.0,
    ) -> None:
        if restart not in ("local", "global"):
            raise ValueError(f"restart must be 'local' or 'global', not {restart!r}")
        self.delta, self.restart = as_scalar(delta, "delta", 1e-300, 1), restart
        self.every, self.keep_recent = as_count(every, "every"), bool(keep_recent)
        self.forgetting = as_scalar(forgetting, "forgetting", low=0)

    def watch(self, posterior: Posterior) -> Watch:
        """The memory with which to follow a posterior.

        Args:
            posterior: One of those named above.
        """
        is_conjugate = isinstance(posterior, Conjugate) and not isinstance(posterior, ListPosterior)
        is_regression = isinstance(posterior, HierarchicalRegression) and posterior._has_residuals
        if not (is_conjugate or is_regression):
            raise ValueError(
                f"restarts do not work with this {posterior._lacking('forget')[0]}; use a "
                "half_life, or BetaBernoulli, NormalGamma, a Conjugate, or a BayesianLinear or "
                "BayesianLogistic that has residuals"
            )
        arms, device = (posterior.runs, posterior.num_arms), posterior.device
        blocks = allocate((*arms, NUM_BLOCKS + 1, 6), device)
        sizes = allocate((*arms, 2), device, torch.int64)
        tally = allocate((arms[0], 2 + is_regression), device)
        return Watch(blocks, sizes, allocate(arms, device), tally)

    def plan_rounds(
        self,
        program: Program,
        posterior: Conjugate | HierarchicalRegression,
        watch: Watch,
        seen: Observations,
        clock: tuple[Tensor, int, float],
    ) -> None:
        """Teach `posterior` what was `seen`, with the restarts that its `watch` calls for.

        `clock` is the first round [runs], the number of rounds, and what each keeps of the past.
        """
        if isinstance(posterior, HierarchicalRegression):
            return self._plan_regression(program, posterior, watch, seen, clock)
        names = posterior._statistics
        is_unit, can_rebuild = UNIT.covers(posterior.outcome_range), set(names) <= set(_REBUILT)
        kind = is_unit, self.restart == "global", self.keep_recent and can_rebuild
        found, current = self._plan_test(program, watch, seen, clock, kind, self.forgetting)
        kinds = torch.tensor([(*_REBUILT, name).index(name) for name in names], device="cpu")
        tables = tuple(vars(posterior)[name] for name in names)
        program.launch(_renew, *found, program.constant(kinds), tables)
        posterior.plan_update(program, current)

    def _plan_regression(
        self,
        program: Program,
        posterior: HierarchicalRegression,
        watch: Watch,
        seen: Observations,
        clock: tuple[Tensor, int, float],
    ) -> None:
        """Arms that share coefficients change together, so one test follows all their errors."""
        size, keeps = seen.values.shape[1], program.buffer()
        arms, marks = program.buffer(size, 1, dtype=torch.int64), program.buffer(dtype=torch.bool)
        errors = seen._replace(arms=arms, values=program.buffer(size))
        program.launch(_errors, seen, posterior.plan_mean(program), errors, lanes=size)
        forgetting = self.forgetting * (size // clock[1])
        found, current = self._plan_test(program, watch, errors, clock, (False,) * 3, forgetting)
        program.launch(_owe, found, current.weights, watch, (keeps, marks))
        plan_on_marked(program, marks, lambda runs: posterior._fade(runs, keeps))
        posterior.plan_update(program, seen._replace(weights=current.weights))

    def _plan_test(
        self,
        program: Program,
        watch: Watch,
        seen: Observations,
        clock: tuple[Tensor, int, float],
        kind: tuple[bool, ...],
        forgetting: float,
    ) -> tuple[tuple[Tensor, ...], Observations]:
        """What `_watch` has found, and the observations as they count after that."""
        (t, rounds, keep), size = clock, seen.values.shape[1]
        test = math.log(3 / self.delta), self.every, *kind
        fading = size // rounds, -math.log(max(keep, 1e-300)), forgetting
        arms = program.buffer(size, 1, dtype=torch.int64)
        current = seen._replace(arms=arms, weights=program.buffer(size))
        found = (
            program.buffer(watch.blocks.shape[1], 6),
            program.buffer(size + 1),
            program.buffer(dtype=torch.bool),
        )
        program.launch(_watch, seen, t, test, fading, watch, (*found, current))
        return found, current

    def __repr__(self) -> str:
        usual = vars(GLR())
        settings = (f"{name}={it!r}" for name, it in vars(self).items() if it != usual[name])
        return f"GLR({', '.join(settings)})"
