"""Baselines and a user model that the click papers use only for comparison."""

import numpy as np
import torch

import bayesband as bb
from bayesband.backend.routine import routine
from bayesband.backend.streams import lane_state, next_uniform
from bayesband.feedback import Played
from bayesband.learner import Learner


@routine
def _keep_last(run, step, clicks, out):
    found = False
    for slot in range(clicks.shape[2] - 1, -1, -1):
        out[run, step, slot] = 0.0 if found else clicks[run, step, slot]
        found |= clicks[run, step, slot] != 0.0


class LastClick(bb.DependentClick):
    """Takes the last click for the only one."""

    def plan_observed(self, program, arms, outcome):
        kept = program.buffer(*outcome.shape[1:])
        program.launch(_keep_last, outcome, kept, lanes=outcome.shape[1])
        return super().plan_observed(program, arms, kept)


@routine
def _is_shown(ranking, run, length, item):
    shown = False
    for slot in range(length):
        shown |= ranking[run, slot] == item
    return shown


@routine
def _fill_list(run, cells, num_items, keys, ranking):
    state = lane_state(keys, run, 0)
    for slot in range(cells.shape[1]):
        item = cells[run, slot] % num_items
        while _is_shown(ranking, run, slot, item):
            draw, state = next_uniform(state)
            item = int(draw * num_items)
        ranking[run, slot] = item


@routine
def _credit(run, slot, cells, num_items, ranking, clicks, out):
    was_shown = ranking[run, 0, slot] == cells[run, slot] % num_items
    out[run, slot] = clicks[run, 0, slot] if was_shown else 0.0


class RankedKLUCB(Learner):
    """One KL-UCB bandit for each position, for simulation only.

    A bandit that repeats a higher one's item gets 0, and a random item is shown in its place.
    """

    def __init__(self, num_items, k):
        positions = bb.PartitionMatroid(np.repeat(np.arange(k), num_items), 1)
        self._bandits = bb.Policy(bb.BetaBernoulli(k * num_items), bb.KLUCB(), positions)
        clicks = bb.DependentClick()
        super().__init__(bb.BetaBernoulli(num_items), bb.TopK(k), clicks, clicks.outcome_range, 0)

    def replicate(self, runs, device, seed):
        twin = super().replicate(runs, device, seed + 1)
        twin._bandits = self._bandits.replicate(runs, device, seed)
        return twin

    def plan_ask(self, program, available):
        self._cells = self._bandits.plan_ask(program, available)
        ranking, keys = torch.zeros_like(self._cells), self._stream.plan_keys(program)
        program.launch(_fill_list, self._cells, self.num_arms, keys, ranking)
        return ranking

    def _plan_learning(self, program, played, outcome):
        rewards = program.map(
            _credit, self.oracle.k, self._cells, self.num_arms, played.arms, outcome
        )
        self._bandits.plan_tell(
            program, Played(self._cells[:, None], played.amounts), rewards[:, None]
        )


@routine
def _browse(run, ranking, keys, attraction, satisfaction, persistence, value, clicks):
    reading, reach, value[run] = True, 1.0, 0.0
    for slot in range(ranking.shape[1]):
        chance = attraction[ranking[run, slot]]
        draw, state = next_uniform(lane_state(keys, run, ranking[run, slot]))
        clicks[run, slot] = reading and draw < chance
        reading &= draw >= chance * satisfaction and next_uniform(state)[0] < persistence
        value[run] += reach * chance * satisfaction
        reach *= (1.0 - chance * satisfaction) * persistence


class ImpatientUsers(bb.problems.Ranking):
    """A click satisfies with one chance, and an unsatisfied user reads on with another."""

    def __init__(self, attraction, k, satisfaction, persistence):
        super().__init__(attraction, k, satisfaction)
        self._habits = satisfaction, persistence
        chances = self.attraction.topk(k).values * satisfaction
        reach = ((1 - chances) * persistence).cumprod(0)
        self._best = chances[:1] + (chances[1:] * reach[:-1]).sum()

    def plan_round(self, program, turn):
        value, clicks = program.buffer(), program.buffer(self.k)
        program.launch(
            _browse, turn.action, turn.keys, self.attraction, *self._habits, value, clicks
        )
        self._plan_regret(program, turn, self._best, value)
        return clicks
