"""Programs: the steps of a call, planned once over fixed tensors and then run many times."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import allocate, as_tensor, refuse_forked_cuda
from bayesband.backend.copying import with_own_objects
from bayesband.backend.locks import every_guard
from bayesband.backend.routine import Launch

Plan = TypeVar("Plan")

_MOST_FLAGS = 16
_NO_FLAG_SET = bytes(8 * _MOST_FLAGS)
# Eager repeats before a CUDA graph is captured: they compile the kernels and settle lazy state.
_WARM_UP_REPEATS = 3


class Program:
    """An ordered list of steps over `runs` independent runs.

    Parts add their steps in `plan_*` methods and pass each other the tensors that those steps will
    fill. Nothing is computed until `run`, so a tensor given to a step must be updated in place and
    never replaced. The runs may be a shard of a larger study, which starts at `first_run`.

    Ctrl-C stops a long run where it is, unless the program `changes_state`.
    """

    def __init__(
        self, runs: int, device: torch.device, first_run: int = 0, *, changes_state: bool = False
    ) -> None:
        self.runs = runs
        self.device = device
        self.first_run = first_run
        self.memories: list[Tensor] = []
        self.numbers = 0
        """How many numbers of working memory each run has."""
        self.needs_host = False
        self.separates_runs = True
        """Whether a run's results are the same, to the last bit, in any batch."""
        self.hides_state = False
        """Set by a step that hands something to the next repeat outside `memory`."""
        self._steps: list[Launch | Callable[[], object]] = []
        self._bound: list[Callable[..., object]] | None = None
        self._single_runs: list[Callable[[], object]] = []
        self._upkeep: dict[object, Callable[[], object]] = {}
        self._shared: dict[Hashable, Any] = {}
        self._only_launches = True
        self._errors: list[Callable[[], Exception]] = []
        self._flags = Port(allocate((_MOST_FLAGS,), device, torch.int64))
        self._changes_state = changes_state
        self._stop: Tensor | None = None
        self._most_work = 0.0
        self._eager_repeats = 0
        self._replay_graph: Callable[[], None] | None = None

    def buffer(self, *shape: int, dtype: torch.dtype = torch.float64, fill: float = 0) -> Tensor:
        """Working memory [runs, *shape]."""
        self.numbers += math.prod(shape)
        return allocate((self.runs, *shape), self.device, dtype, fill)

    def memory(self, *shape: int, dtype: torch.dtype = torch.float64, fill: float = 0) -> Tensor:
        """As `buffer`, for what one repeat hands to the next, and so a checkpoint must hold."""
        self.memories.append(self.buffer(*shape, dtype=dtype, fill=fill))
        return self.memories[-1]

    def rows(self, table: Tensor) -> Tensor:
        """As `constant`, for a table with one row for all runs or one for each run of the study."""
        own = slice(self.first_run, self.first_run + self.runs)
        return self.constant(table if len(table) == 1 else table[own])

    def constant(self, values: Tensor | np.ndarray) -> Tensor:
        """Read-only data, on the program's device."""
        return torch.as_tensor(values, device=self.device).contiguous()

    def flag(self, error: str | Callable[[], Exception]) -> Tensor:
        """A tensor [1] that a routine sets to make `run` raise `error`, or a ValueError."""
        self._errors.append((lambda: ValueError(error)) if isinstance(error, str) else error)
        return self._flags.tensor[len(self._errors) - 1].view(1)

    def stop_flag(self, most_work: float) -> Tensor:
        """A tensor [1] that is set when a run is given up, for a routine's long loop to watch.

        `most_work` is about how many steps that loop can take in each run.
        """
        self._most_work += most_work * self.runs
        if self._stop is None:
            self._stop = allocate((1,), self.device, torch.int64)
        return self._stop

    def launch(
        self,
        routine: Callable[..., None],
        *arguments: Any,
        lanes: int | None = None,
        coarse: bool = False,
        items_per_lane: int = 1,
    ) -> None:
        """Add `routine(run, *arguments)`, or `routine(run, lane, *arguments)` for every lane."""
        if lanes != 0:
            self._steps.append(
                Launch(routine, self._argument(arguments), lanes, coarse, items_per_lane)
            )

    def map(self, routine: Callable[..., None], lanes: int, *arguments: Any) -> Tensor:
        """Launch `routine(run, lane, *arguments, out)` and return the new `out`, [runs, lanes]."""
        out = self.buffer(lanes)
        self.launch(routine, *arguments, out, lanes=lanes)
        return out

    def once(self, key: Hashable, plan: Callable[[], Plan]) -> Plan:
        """What `plan()` returns, shared by all steps that ask under `key`.

        A program reads a state before it updates it, so what is derived from it can be shared.
        """
        if key not in self._shared:
            self._shared[key] = plan()
        return self._shared[key]

    def copies(self, part: Plan) -> list[Plan]:
        """A user's object for each run, so that no run sees what another has stored in it."""
        self.hides_state = True
        runs = range(self.runs)
        return self.once(
            id(part), lambda: [with_own_objects(part) if self.runs > 1 else part for _ in runs]
        )

    def dense(self, step: Callable[[], object]) -> None:
        """Add torch operations that have static shapes and never wait for the device."""
        self._only_launches = self.separates_runs = False
        self._steps.append(step)

    def upkeep(self, step: Callable[[], object], drop: Callable[[], object]) -> None:
        """As `dense`, for a step that only keeps a cache current. A run that fails calls `drop`."""
        self.dense(step)
        self._upkeep[step] = drop

    def host(self, step: Callable[[], object], *, run_by_run: bool = False) -> None:
        """Add any Python. It runs only if no earlier step has set a flag."""
        self.needs_host, self._only_launches = True, False
        self.separates_runs &= run_by_run
        self._steps += [self._raise_if_flagged, step]

    @property
    def num_steps(self) -> int:
        return len(self._steps)

    def rearranged(self, sections: Iterable[slice]) -> Program:
        """Another program on the same memory, with these `sections` of the steps in turn."""
        twin = copy.copy(self)
        twin._steps = [step for section in sections for step in self._steps[section]]
        twin._bound, twin._replay_graph, twin._eager_repeats = None, None, 0
        return twin

    @contextmanager
    def loop(self, going: Tensor) -> Iterator[None]:
        """The steps added in here run once, and again while they leave `going` [runs] set.

        On a CPU tape each run stops by itself. Elsewhere the host repeats them for all runs, so
        they must change no result of a run that has stopped, and take no keys from a stream.
        """
        first = len(self._steps)
        yield
        body: list[Any] = self._steps[first:]
        if self.device.type == "cpu" and all(isinstance(step, Launch) for step in body):
            self._steps[-1] = replace(body[-1], closes_loop=(len(body), going))
            return
        bound, port = cache(partial(self._bind_steps, body)), Port(going)

        def repeat() -> None:
            while True:
                for step in bound():
                    step()
                if not port.on_host().any():
                    return

        del self._steps[first:]
        self.host(repeat, run_by_run=True)

    @property
    def is_one_call(self) -> bool:
        """Whether all but its upkeep is one call of compiled code, which nothing can interrupt."""
        are_launches = (isinstance(it, Launch) or it in self._upkeep for it in self._steps)
        return self.device.type == "cpu" and all(are_launches)

    def run(self, repeats: int = 1) -> None:
        """Run all the steps, `repeats` times over, then raise the first flag that was set."""
        steps = self._bound if self._bound is not None else self.bind()
        try:
            if repeats == 1:
                for step in self._single_runs:
                    step()
            elif self.device.type == "cuda" and not self.needs_host:
                self._repeat_as_graph(repeats)
            elif self._only_launches and steps:
                steps[0](repeats)
            else:
                for _ in range(repeats):
                    self._run_once()
            if self._errors:
                self._raise_if_flagged()
        except BaseException:
            for drop in self._upkeep.values():
                drop()
            if self._errors:
                self._flags.write(np.zeros((), np.int64))
            raise

    def _argument(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._argument, value))
        if not isinstance(value, Tensor):
            return int(value) if isinstance(value, Integral | np.bool_) else float(value)
        # Compiled code trusts both, and would read the wrong memory.
        if value.device != self.device or not value.is_contiguous():
            raise ValueError(f"a routine needs contiguous tensors on {self.device}")
        return value

    def bind(self) -> list[Callable[..., object]]:
        """Compile the steps, which the first `run` otherwise does."""
        if self._changes_state and self.is_one_call:
            self._steps.sort(key=lambda step: not isinstance(step, Launch))
        bound: list[Any] = self._bind_steps(self._steps)
        self._single_runs = [it.single_run() if hasattr(it, "single_run") else it for it in bound]
        self._bound = bound
        return bound

    def _bind_steps(self, planned: list[Any]) -> list[Callable[..., object]]:
        bound: list[Any] = []
        for are_launches, group in groupby(planned, lambda step: isinstance(step, Launch)):
            steps = list(group)
            bound += [self._bind_launches(steps)] if are_launches else steps
        return bound

    def _bind_launches(self, launches: list[Any]) -> Callable[..., None]:
        # Imported here, since Numba takes a while to load and numba-cuda is optional.
        if self.device.type == "cuda":
            from bayesband.backend.cuda import Kernels

            return Kernels(launches, self.runs, self.device)
        from bayesband.backend.cpu import Tape

        on_stop = None if self._changes_state else partial(_give_up, self._stop)
        return Tape(launches, self.runs, on_stop, self._most_work)

    def _run_once(self) -> None:
        for step in self._single_runs:
            step()

    def _repeat_as_graph(self, repeats: int) -> None:
        from bayesband.backend.cuda import capture

        for _ in range(repeats):
            if self._replay_graph is None and self._eager_repeats == _WARM_UP_REPEATS:
                self._replay_graph = capture(self._run_once, self.device)
            if self._replay_graph is None:
                self._eager_repeats += 1
                self._run_once()
            else:
                self._replay_graph()

    def _raise_if_flagged(self) -> None:
        flags = self._flags.on_host()
        if flags.tobytes() != _NO_FLAG_SET:
            raise self._errors[np.flatnonzero(flags)[0]]()


def _give_up(stop: Tensor | None) -> None:
    if stop is not None:
        stop.numpy()[0] = 1
    # The stopped program must never run again, and any object may have it among its plans.
    for guard in every_guard():
        guard.clear()


class Port:
    """A program's input or output. On the CPU it goes through NumPy, which is quicker to call."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.axes = tensor, tensor.dim()
        self._array = tensor.numpy() if tensor.device.type == "cpu" else None

    def write(self, values: Any) -> None:
        """Copy in a NumPy array or a tensor that broadcasts to this shape."""
        if self._array is not None and type(values) is np.ndarray:
            self._array[...] = values
            return
        if self._array is None:
            refuse_forked_cuda()
        self.tensor.copy_(values if isinstance(values, Tensor) else as_tensor(np.asarray(values)))

    def on_host(self) -> np.ndarray:
        """The contents, valid until the program runs again."""
        return self._array if self._array is not None else self.tensor.cpu().numpy()

    def noted(self) -> Any:
        """A copy of the contents that `write` takes back, made with no wait for the device."""
        return self.tensor.clone() if self._array is None else self._array.copy()

    def read(self, length: int | None = None) -> Tensor:
        """A copy of the contents, or of the first `length` entries."""
        if self._array is None:
            return self.tensor[:length].clone(memory_format=torch.contiguous_format)
        return torch.from_numpy((self._array if length is None else self._array[:length]).copy())
