"""The rule that picks an episode's next item, and the episode that a live learner has open."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU
from bayesband.backend.program import Program
from bayesband.backend.routine import Array, routine, row_of
from bayesband.oracles.top_k import TopK
from bayesband.policies.adaptive.gains import Gain, Picks
from bayesband.validation.arrays import BINARY


@routine
def best_item(run: int, scores: Array, gains: Array, unused: Array) -> int:
    """The unused item with the greatest score x gain, or -1. Ties go to the greater score."""
    best, best_worth, best_score = -1, -1.0, 0.0
    for item in range(gains.shape[1]):
        score = scores[row_of(scores, run), item]
        worth = score * gains[run, item]
        if unused[run, item] and (
            best < 0 or worth > best_worth or (worth == best_worth and score > best_score)
        ):
            best, best_worth, best_score = item, worth, score
    return best


@routine
def _pick(run: int, scores: Array, gains: Array, items: Array, unused: Array, out: Array) -> None:
    for slot in range(items.shape[1]):
        if items[run, slot] >= 0:
            unused[run, items[run, slot]] = False
    out[run] = best_item(run, scores, gains, unused)


class StepByStep(TopK):
    """The choices of an episode: k items, each picked after the last one's state is seen."""

    def __init__(self, k: int) -> None:
        super().__init__(k)

    def __repr__(self) -> str:
        return f"StepByStep({self.k})"


class OpenEpisode:
    """NumPy views of a live learner's open episode, and the program that makes its next pick."""

    def __init__(self, picks: Picks, scores: Tensor, gain: Gain) -> None:
        self._program = program = Program(1, CPU)
        unused = program.buffer(gain.num_items, dtype=torch.bool)
        item = program.buffer(dtype=torch.int64)
        program.launch(_pick, scores, gain.plan(program, picks), picks.items, unused, item)
        self._item = item.numpy()
        self.items, self.states, self.scores, self._unused = (
            tensor.numpy()[0] for tensor in (*picks, scores, unused)
        )

    def followed_by(self, items: list[int], states: list[float]) -> tuple[list[int], list[float]]:
        """The episode's items and states with these added, once they are checked."""
        told, k, size = self.items.tolist(), len(self.items), len(self.scores)
        length = told.index(-1)  # an open episode is never full
        del told[length:]
        if length + len(items) > k:
            raise ValueError(f"an episode has at most k={k} picks, not {length + len(items)}")
        for item, state in zip(items, states, strict=True):
            if not 0 <= item < size:
                raise IndexError(f"item {item} is out of range for {size} items")
            if item in told:
                raise ValueError(f"item {item} was already told in this episode")
            if state not in (0, 1):
                raise BINARY.error("a state", state)
            told.append(item)
        return told, self.states.tolist()[:length] + states

    def clear(self) -> None:
        self.items[:], self.states[:], self.scores[:] = -1, 0.0, 0.0

    def pick(self, available: np.ndarray | bool) -> Tensor:
        self._unused[:] = available
        self._program.run()
        if self._item[0] < 0:
            raise ValueError("no available item is left in this episode; call end_episode()")
        return torch.from_numpy(np.array(self._item[0]))
