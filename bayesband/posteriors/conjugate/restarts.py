"""Restarts of a conjugate posterior's arms, when a test finds that their means have changed."""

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
from bayesband.posteriors.conjugate import glr
from bayesband.posteriors.conjugate.base import Conjugate
from bayesband.posteriors.conjugate.glr import NUM_BLOCKS, append, find_change, keep_from
from bayesband.posteriors.lists import ListPosterior
from bayesband.validation.arrays import UNIT, as_count, as_scalar

# A restart can rebuild these from the blocks. The last is left at 0.
_REBUILT = "_counts", "_num_values", "_means", "_squares", "_sums", "_skews"
_COUNT, _NUM_VALUES, _MEAN, _SQUARES = glr.COUNT, glr.NUM_VALUES, glr.MEAN, glr.SQUARES
_CHANGES, _WATCHED = range(2)
# Where nothing is found, the memory is then a fixed part of the past, which follows a faint drift.
_PRIOR_CHANGES, _PRIOR_WATCHED = 2.0, 1000.0


class Watch(NamedTuple):
    """What a `GLR` keeps for one policy. It is all 0 at first."""

    blocks: Tensor  # [runs, L, NUM_BLOCKS + 1, 6]
    sizes: Tensor  # [runs, L, 2]: the blocks in use, and the outcomes in the last
    restarted: Tensor  # [runs, L], how many rounds had been told at the last restart
    tally: Tensor  # [runs, 2]: the changes found, and the outcomes watched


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
            kept = kept if kept * left[_COUNT] >= FORGOTTEN else 0.0
            for place in range(len(tables)):
                kind, value = kinds[place], 0.0
                if kind == 4:
                    value = kept * left[_COUNT] * left[_MEAN]
                elif kind < 4 and kept > 0.0:
                    value = left[kind] if kind == _MEAN else kept * left[kind]
                tables[place][run, arm] = value
            left[4] = 0.0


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

    Args:
        delta: About the most that an arm's probability of a false alarm can be.
        restart: "local" for the arm that has changed, or "global" for all.
        every: An arm is tested, and may be split, after every so many of its outcomes.
        keep_recent: Keep the arm's outcomes from after the best split. A `Conjugate` that sums a
            function of its own cannot, and always starts anew.
        forgetting: Also discount all arms in each round, at this many times the rate at which arms
            change, which is taken as (restarts + 2) / (outcomes + 1000). That brings back the arms
            which are not played.

    Example:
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
            posterior: It must have independent arms that can be restarted.
        """
        if not isinstance(posterior, Conjugate) or isinstance(posterior, ListPosterior):
            raise ValueError(
                f"restarts do not work with {posterior._lacking('forget')[0]}, which cannot start "
                "one arm anew; use a half_life, or BetaBernoulli, NormalGamma or a Conjugate"
            )
        arms, device = (posterior.runs, posterior.num_arms), posterior.device
        blocks = allocate((*arms, NUM_BLOCKS + 1, 6), device)
        sizes = allocate((*arms, 2), device, torch.int64)
        return Watch(blocks, sizes, allocate(arms, device), allocate((arms[0], 2), device))

    def plan_rounds(
        self,
        program: Program,
        posterior: Conjugate,
        watch: Watch,
        seen: Observations,
        clock: tuple[Tensor, int, float],
    ) -> None:
        """Teach `posterior` what was `seen`, with the restarts that its `watch` calls for.

        `clock` is the first round [runs], the number of rounds, and what each keeps of the past.
        """
        (t, rounds, keep), size, names = clock, seen.values.shape[1], posterior._statistics
        is_unit, can_rebuild = UNIT.covers(posterior.outcome_range), set(names) <= set(_REBUILT)
        level, is_global = math.log(3 / self.delta), self.restart == "global"
        test = level, self.every, is_unit, is_global, self.keep_recent and can_rebuild
        fading = size // rounds, -math.log(max(keep, 1e-300)), self.forgetting
        arms = program.buffer(size, 1, dtype=torch.int64)
        current = seen._replace(arms=arms, weights=program.buffer(size))
        found = (
            program.buffer(posterior.num_arms, 6),
            program.buffer(size + 1),
            program.buffer(dtype=torch.bool),
        )
        program.launch(_watch, seen, t, test, fading, watch, (*found, current))
        kinds = torch.tensor([(*_REBUILT, name).index(name) for name in names], device="cpu")
        tables = tuple(vars(posterior)[name] for name in names)
        program.launch(_renew, *found, program.constant(kinds), tables)
        posterior.plan_update(program, current)

    def __repr__(self) -> str:
        usual = vars(GLR())
        settings = (f"{name}={it!r}" for name, it in vars(self).items() if it != usual[name])
        return f"GLR({', '.join(settings)})"
