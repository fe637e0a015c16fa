"""Baselines and a user model that the click papers use only for comparison."""

import bayesband as bb
from bayesband.backend.random import lane_state, next_uniform
from bayesband.backend.routine import routine
from bayesband.parts.observations import Played
from bayesband.policies.learner import Learner


@routine
def _keep_last(run, step, clicks, out):
    found = False
    for slot in range(clicks.shape[2] - 1, -1, -1):
        out[run, step, slot] = 0.0 if found else clicks[run, step, slot]
        found |= clicks[run, step, slot] != 0.0


class LastClick(bb.DependentClick):
    """Takes the last click for the only one."""

    def plan_observe(self, program, played, outcome, *limits):
        kept = program.buffer(*outcome.shape[1:])
        program.launch(_keep_last, outcome, kept, lanes=outcome.shape[1])
        return super().plan_observe(program, played, kept, *limits)


@routine
def _fill_from_the_top(run, scores, num_items, cells):
    for slot in range(cells.shape[1]):
        best = -1
        for cell in range(slot * num_items, (slot + 1) * num_items):
            is_free = True
            for above in range(slot):
                is_free &= cells[run, above] % num_items != cell % num_items
            if is_free and (best < 0 or scores[run, cell] > scores[run, best]):
                best = cell
        cells[run, slot] = best


@routine
def _item_of(run, slot, cells, num_items, ranking):
    ranking[run, slot] = cells[run, slot] % num_items


class _PositionByPosition(bb.Matching):
    def plan(self, program, scores, available):
        cells = self.new_action(program, self.num_arms)
        program.launch(_fill_from_the_top, scores, self.columns, cells)
        return cells


class RankedKLUCB(Learner):
    """One KL-UCB bandit for each position, which takes its best item that is not yet shown.

    It is for simulation only.
    """

    def __init__(self, num_items, k):
        oracle, clicks = _PositionByPosition(k, num_items), bb.DependentClick()
        self._bandits = bb.Policy(bb.BetaBernoulli(k * num_items), bb.KLUCB(), oracle)
        super().__init__(bb.BetaBernoulli(num_items), bb.TopK(k), clicks, clicks.outcome_range, 0)

    def replicate(self, runs, device, seed):
        twin = super().replicate(runs, device, seed)
        twin._bandits = self._bandits.replicate(runs, device, seed)
        return twin

    def plan_ask(self, program, available):
        self._cells = self._bandits.plan_ask(program, available)
        ranking = self.oracle.new_action(program, self.num_arms)
        program.launch(_item_of, self._cells, self.num_arms, ranking, lanes=self.oracle.k)
        return ranking

    def _plan_learning(self, program, played, outcome):
        self._bandits.plan_tell(program, Played(self._cells[:, None]), outcome)


@routine
def _browse(run, ranking, keys, attraction, satisfaction, persistence, value, clicks):
    reading, reach, value[run] = True, 1.0, 0.0
    for slot in range(ranking.shape[1]):
        p = attraction[ranking[run, slot]]
        draw, state = next_uniform(lane_state(keys, run, ranking[run, slot]))
        clicks[run, slot] = reading and draw < p
        reading &= draw >= p * satisfaction and next_uniform(state)[0] < persistence
        value[run] += reach * p * satisfaction
        reach *= (1.0 - p * satisfaction) * persistence


class ImpatientUsers(bb.problems.Ranking):
    """A click satisfies with one probability, and an unsatisfied user reads on with another."""

    def __init__(self, attraction, k, satisfaction, persistence):
        super().__init__(attraction, k, satisfaction)
        self._habits = satisfaction, persistence
        ps = self.attraction.topk(k).values * satisfaction
        reach = ((1 - ps) * persistence).cumprod(0)
        self._best = ps[:1] + (ps[1:] * reach[:-1]).sum()

    def plan_round(self, program, turn):
        value, clicks = program.buffer(), program.buffer(self.k)
        program.launch(
            _browse, turn.action, turn.keys, self.attraction, *self._habits, value, clicks
        )
        self._plan_regret(program, turn, self._best, value)
        return clicks
