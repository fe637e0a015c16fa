"""State that lives in tensors with one row per run, and can be moved or copied along a batch."""

from __future__ import annotations

import math
from typing import Any, Self, cast

import torch
from torch import Tensor

from bayesband.backend.arrays import as_device, check_size, owned
from bayesband.backend.copying import own_attributes, shallow_copy
from bayesband.backend.digest import is_ours
from bayesband.backend.precision import as_dtype, name_of
from bayesband.backend.program import Program
from bayesband.backend.random import ShardSeed
from bayesband.backend.state import Change, Plans
from bayesband.parts.base import Named
from bayesband.validation.arrays import as_count


class BatchedState(Named):
    """What is known about L arms, for each member of a batch of shape `...`.

    Inside, the batch is flattened to one axis of `runs`.
    """

    _changes = True
    _by_member: tuple[str, ...] = ()
    """The constants [1 or runs, ...], which have a row for each run if they differ between runs."""

    _removals = 0
    """How often arms were removed, by which a learner can tell that its numbers are out of date."""

    dtype = torch.float64
    """That of any large tables. All other state, and every result, is float64."""

    def __init__(self, num_arms: int, batch_shape: tuple[int, ...], device: torch.device) -> None:
        self.num_arms = as_count(num_arms, "num_arms")
        self.batch_shape = tuple(as_count(size, "each batch size") for size in batch_shape)
        check_size((*self.batch_shape, self.num_arms), device)
        self.device = device
        self.plans = Plans()
        """Every plan that points into this state, its policies' included."""

    @property
    def runs(self) -> int:
        """The number of members of the batch; 1 if there is no batch."""
        return math.prod(self.batch_shape)

    def to(
        self,
        device: str | torch.device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Move to a device, or change the precision of any large tables, in place.

        Args:
            device: Such as "cuda"; by default it stays. A dtype here is taken as `dtype`.
            dtype: `torch.float32` or `torch.float64`. Results are float64 in either case.
        """
        if isinstance(device, torch.dtype) and dtype is None:
            device, dtype = None, device
        target = None if device is None else as_device(cast(str, device))
        with self.plans.lock, Change(self):
            if dtype is not None:
                self._set_dtype(as_dtype(dtype))
            if target is not None:
                self._relocate(target, None)
            self.plans.clear()
        return self

    def replicate(self, runs: int, device: torch.device) -> Self:
        """An independent copy with the batch shape (runs,).

        Args:
            runs: The copy's batch size. The original has one member, or this many.
            device: Where the copy lives.
        """
        if self.batch_shape not in ((), (1,), (runs,)):
            raise ValueError(f"a batch of shape {self.batch_shape} cannot serve {runs} runs")
        check_size((runs, self.num_arms), device)
        with self.plans.lock:
            twin = shallow_copy(self)
            vars(twin)["batch_shape"] = (runs,)
            twin._relocate(device, runs)
            copied = [name for name, own in vars(twin).items() if own is not vars(self).get(name)]
            if not is_ours(type(self)):
                vars(twin).update(own_attributes(self, {}, (*copied, *self._by_member)))
        return twin

    def back_up(self, *tensors: Tensor) -> None:
        """Keep copies, to be restored if the current `Change` fails.

        Args:
            *tensors: Those about to be overwritten.
        """
        if (backups := self.plans.backups) is not None:
            backups += [(tensor, tensor.clone()) for tensor in tensors]

    def apply(self, program: Program) -> None:
        """Run a program that `changes_state`, whole or not at all. The caller holds the lock."""
        with Change(self):
            program.run()

    @property
    def is_divisible(self) -> bool:
        """Whether `select` knows of everything that differs between runs."""
        known = (*self._per_run, *self._by_member)
        others = (value for name, value in vars(self).items() if name not in known)
        shapes = ((len(v),) if isinstance(v, list) else getattr(v, "shape", ()) for v in others)
        return self.runs == 1 or all(shape[:1] != (self.runs,) for shape in shapes)

    def rows_for(self, runs: int, seed: int) -> slice:
        """The members of the batch that serve a shard of a study.

        Args:
            runs: The number of runs in the shard.
            seed: The shard's seed, which holds its first run. A plain integer selects all members.
        """
        if not isinstance(seed, ShardSeed) or self.runs in (1, runs):
            return slice(None)
        return slice(seed.first_run, seed.first_run + runs)

    def select(self, rows: slice) -> Self:
        """A view of some members of the batch, to be replicated.

        Args:
            rows: A slice of the flattened batch.
        """
        if rows == slice(None):
            return self
        view, names = shallow_copy(self), {*self._per_run, *self._by_member} & vars(self).keys()
        tables = {name: vars(self)[name] for name in names}
        own = {
            name: table[rows]
            for name, table in tables.items()
            if table is not None and len(table) > 1
        }
        vars(view).update(own, batch_shape=(len(range(self.runs)[rows]),))
        return view

    def numbers_per_run(self, rounds: int) -> int:
        """About how many numbers a run holds.

        Args:
            rounds: How many more rounds it will have played.
        """
        own = (vars(self).get(name) for name in self._per_run)
        return sum(table.numel() for table in own if isinstance(table, Tensor)) // self.runs

    @property
    def work_per_run(self) -> int:
        """About how many numbers of its own a run goes through in a round."""
        return self.numbers_per_run(0)

    @property
    def numbers_shared(self) -> int:
        """How many numbers all the runs have in common."""
        constants = (v for k, v in vars(self).items() if k not in self._per_run)
        return sum(v.numel() for v in constants if isinstance(v, Tensor) and v.shape[:1] == (1,))

    def _set_dtype(self, dtype: torch.dtype) -> None:
        if dtype != self.dtype:
            self._convert(dtype)
            vars(self)["dtype"] = dtype

    def _convert(self, dtype: torch.dtype) -> None:
        """Store the large tables in `dtype`, or raise and change nothing."""

    def _relocate(self, device: torch.device, runs: int | None) -> None:
        def moved(name: str, table: Tensor) -> Tensor:
            if name in self._per_run:
                return owned(table, device, runs)
            if runs is None or name in self._by_member or is_ours(type(self)):
                return table.to(device)
            # A subclass may change a tensor that it has not declared, and index it by run.
            return owned(table, device, runs if table.shape[:1] == (1,) else None)

        tables = {
            name: moved(name, it) for name, it in vars(self).items() if isinstance(it, Tensor)
        }
        vars(self).update(tables, device=device)

    def _guard_of_state(self) -> Plans:
        return self.plans

    def _saved_state(self) -> dict[str, Any]:
        narrow = {} if self.dtype == torch.float64 else {"dtype": name_of(self.dtype)}
        return {"batch_shape": self.batch_shape, **narrow, **super()._saved_state()}

    def _restore(self, state: dict[str, Any]) -> None:
        self._set_dtype(as_dtype(state.get("dtype", "float64")))
        batch_shape = tuple(as_count(size, "each batch size") for size in state["batch_shape"])
        if batch_shape != self.batch_shape:  # it was replicated after it was built
            vars(self).update(vars(self.replicate(math.prod(batch_shape), self.device)))
            vars(self)["batch_shape"] = batch_shape
        super()._restore(state)

    def _as_given(self, table: Tensor) -> Tensor:
        """A constant [1 or runs, ...] as a constructor takes it."""
        return table[0] if len(table) == 1 else self._shaped(table)

    def _shaped(self, per_run: Tensor) -> Tensor:
        return per_run.view((*self.batch_shape, *per_run.shape[1:]))
