"""Runs a sequence of launches on CPU threads with no Python between them.

Each routine is compiled once, to a C function that reads its arguments from a table of integers.
A tape lists (function, table) pairs, and one compiled loop replays it. So any mix of parts runs at
the speed of a hand-fused loop, and no mix needs a compilation of its own.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import pairwise
from time import perf_counter
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bayesband.backend.clock import compiling
from bayesband.backend.compile_cache import compile_cached
from bayesband.backend.interrupts import Uninterrupted, can_be_interrupted
from bayesband.backend.routine import Launch, TensorKind, entry_name, rebind, translate

_ELEMENT_TYPES = {
    torch.float64: types.float64,
    torch.float32: types.float32,
    torch.int64: types.int64,
    torch.int16: types.int16,
    torch.uint32: types.uint32,
    torch.bool: types.boolean,
}
_WORD = ir.IntType(64)
_ENTRY_SIGNATURE = types.void(types.int64, types.int64, types.int64, types.CPointer(types.int64))
# Without Numba's runtime there is no reference counting, and an allocation fails to compile.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

# Waking a thread costs about 50 microseconds, more while torch's own threads are still spinning.
_SECONDS_WORTH_THREADS = 5e-4
_SECONDS_PER_ITEM_GUESS = 1e-8
_LANES_WORTH_THREADS = 1 << 15
# A small run's steps each wait for the one before, so the processor overlaps those of a few runs.
_RUNS_TOGETHER, _MOST_NUMBERS_TOGETHER = 8, 4096
# Work runs aside, so that this thread can take signals, if it last took this long or could take
# that long. Another input may need a hundred times the last one's time.
_LONG_SECONDS, _MOST_SECONDS_DEAF = 0.01, 0.3
_SECONDS_BETWEEN_LOOKS = 0.1

# The templates below see these under other values; see `rebind`.
body: Any = None
unpack: Any = None

_entries: dict[str, Any] = {}


@intrinsic
def _as_index(_: Any, value: Any) -> Any:
    """Promise that a value is not negative: Numba's test for that spoils vector loads."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        builder.assume(builder.icmp_signed(">=", operands[0], _WORD(0)))
        return operands[0]

    return types.int64(types.int64), generate


def _run_entry(run: int, first: int, last: int, table: Any) -> None:
    body(_as_index(run), *unpack(table))


def _lanes_entry(run: int, first: int, last: int, table: Any) -> None:
    arguments = unpack(table)
    for lane in range(first, last):
        body(_as_index(run), _as_index(lane), *arguments)


def _jit(function: Any, reorders_sums: bool, checks_bounds: bool) -> Any:
    return numba.njit(
        boundscheck=checks_bounds,
        forceinline=True,
        fastmath={"contract", "reassoc"} if reorders_sums else {"contract"},
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
        **_OPTIONS,
    )(function)


def _pack(arguments: Sequence[Any], words: list[int]) -> int:
    """Append the arguments to `words`, and return how many numbers their tensors hold."""
    numbers = 0
    for argument in arguments:
        if isinstance(argument, tuple):
            numbers += _pack(argument, words)
        elif isinstance(argument, torch.Tensor):
            words += [argument.data_ptr(), *argument.shape]
            numbers += argument.numel()
        elif isinstance(argument, float):
            words += struct.unpack("q", struct.pack("d", argument))
        else:
            words.append(argument)
    return numbers


def numba_type(kind: Any) -> Any:
    """The type under which a routine sees one entry of a layout, or a whole layout."""
    if isinstance(kind, TensorKind):
        return types.Array(_ELEMENT_TYPES[kind.dtype], kind.axes, "C")
    if isinstance(kind, tuple):
        return types.Tuple([numba_type(member) for member in kind])
    return types.float64 if kind is float else types.int64


def _unpacker(layout: tuple[Any, ...]) -> Any:
    """The compiled inverse of `_pack`."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        words = (builder.load(builder.gep(operands[0], [_WORD(i)])) for i in range(1 << 16))

        def read(member: Any) -> Any:
            if isinstance(member, types.BaseTuple):
                return context.make_tuple(builder, member, [read(part) for part in member])
            if not isinstance(member, types.Array):
                return builder.bitcast(next(words), context.get_value_type(member))
            array = context.make_array(member)(context, builder)
            data = builder.inttoptr(next(words), array.data.type)
            shape = [next(words) for _ in range(member.ndim)]
            strides = [_WORD(context.get_abi_sizeof(context.get_data_type(member.dtype)))]
            for extent in shape[:0:-1]:
                strides.insert(0, builder.mul(strides[0], extent))
            context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
            )
            return array._getvalue()

        return read(signature.return_type)

    return intrinsic(lambda _, table: (numba_type(layout)(table), generate))


def _entry(function: Any, layout: tuple[Any, ...], has_lanes: bool) -> Any:
    name = entry_name(function, layout, has_lanes)
    if name not in _entries:
        template = _lanes_entry if has_lanes else _run_entry
        with compiling():
            source = rebind(
                template, name, body=translate(function, _jit), unpack=_unpacker(layout)
            )
        entry = compile_cached(source, partial(numba.cfunc, _ENTRY_SIGNATURE, **_OPTIONS))
        # Another thread's tape may already point into an entry of this name, which must live on.
        _entries.setdefault(name, entry)
    return _entries[name]


@intrinsic
def _call(_: Any, address: Any, run: Any, first: Any, last: Any, table: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        pointer = _WORD.as_pointer()
        entry = ir.FunctionType(ir.VoidType(), [_WORD, _WORD, _WORD, pointer])
        function = builder.inttoptr(operands[0], entry.as_pointer())
        builder.call(function, [*operands[1:4], builder.inttoptr(operands[4], pointer)])

    return types.void(*[types.int64] * 5), generate


@intrinsic
def _is_set(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        byte = builder.load(builder.inttoptr(operands[0], ir.IntType(8).as_pointer()))
        return builder.icmp_unsigned("!=", byte, byte.type(0))

    return types.boolean(types.int64), generate


def _replay_source(tape: Any, first_run: int, last_run: int, repeats: int, together: int) -> None:
    # Runs are independent, so a few `together` do all their repeats while their state is cached.
    for first in range(first_run, last_run, together):
        for _ in range(repeats):
            i = 0
            while i < tape.shape[0]:
                address = tape[i, 0]
                if address == 0:  # another thread has stopped this tape
                    return
                for run in range(first, min(first + together, last_run)):
                    _call(address, run, tape[i, 1], tape[i, 2], tape[i, 3])
                i += 1 - tape[i, 4] if tape[i, 4] and _is_set(tape[i, 5] + first) else 1


_REPLAY_SIGNATURE = types.void(types.int64[:, ::1], *[types.int64] * 4)
_replay = compile_cached(_replay_source, partial(numba.njit, _REPLAY_SIGNATURE, nogil=True))
_replay = _replay.get_overload(_REPLAY_SIGNATURE)  # which spares each call a look at its types


@cache
def _pool() -> ThreadPoolExecutor:
    # Numba's own thread pools are either unsafe after a fork or unsafe under a caller's threads.
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="bayesband")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def _in_parallel(work: Callable[[int, int], None], count: int, threads: int) -> None:
    """Call `work(first, last)` on even parts of `range(count)`."""
    own, *others = pairwise(count * i // threads for i in range(threads + 1))
    futures = [_pool().submit(work, *share) for share in others]
    try:
        work(*own)
    finally:
        wait(futures)
    for future in futures:
        future.result()


def _run_aside(work: Callable[[], None], stop: Callable[[], None]) -> None:
    """Python handles no signal during compiled code, so this thread only waits for `work`."""
    done: Future[None] = Future()

    def attempt() -> None:
        try:
            work()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)

    try:
        threading.Thread(target=attempt, name="bayesband", daemon=True).start()
        while not wait([done], _SECONDS_BETWEEN_LOOKS).done:  # not every signal ends a wait
            pass
    except BaseException:
        with Uninterrupted():
            stop()
            # A launch that outlasts this is left to finish alone, in memory that nothing else uses.
            wait([done], _SECONDS_BETWEEN_LOOKS)
        raise
    done.result()


class Tape:
    """Consecutive launches, bound to their tensors. Uses up to `torch.get_num_threads()`.

    With `on_stop`, a signal that raises stops long work, for good, and that is called. `most_work`
    bounds the steps of any loops that the sizes of the tensors do not.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        runs: int,
        on_stop: Callable[[], None] | None = None,
        most_work: float = 0.0,
    ) -> None:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("bayesband needs Numba's compiler; unset NUMBA_DISABLE_JIT")
        self._launches = launches  # keeps alive the memory that the tables point to
        self._runs = runs
        self._tables, rows, widths, numbers = [], [], [], 0
        for each in launches:
            words: list[int] = []
            numbers += _pack(each.arguments, words)
            self._tables.append(table := np.array(words, dtype=np.int64))
            entry = _entry(each.routine, each.layout, each.lanes is not None)
            length, going = each.closes_loop or (0, None)
            jump = length, 0 if going is None else going.data_ptr()
            rows.append((entry.address, 0, width := each.width, table.ctypes.data, *jump))
            widths.append(width * (_LANES_WORTH_THREADS if each.coarse else each.items_per_lane))
        self._tape = np.array(rows, dtype=np.int64)
        self._coarse = {place for place, each in enumerate(launches) if each.coarse}
        in_loops = {place - back for place, row in enumerate(rows) for back in range(row[4])}
        self._wide = {
            place: width * _SECONDS_PER_ITEM_GUESS
            for place, width in enumerate(widths)
            if width >= _LANES_WORTH_THREADS and place not in in_loops
        }
        """The seconds that each launch with many lanes takes, by its place."""
        is_small = numbers <= _MOST_NUMBERS_TOGETHER * runs and not (in_loops or most_work)
        self._together = _RUNS_TOGETHER if is_small else 1
        self._divisible = runs > 1 or bool(self._wide)
        self._seconds = runs * sum(widths) * _SECONDS_PER_ITEM_GUESS
        self._on_stop, self._most_seconds = on_stop, most_work * _SECONDS_PER_ITEM_GUESS
        self._elapsed = numbers * _SECONDS_PER_ITEM_GUESS
        """How long a repeat took last, or at first a guess."""

    def single_run(self) -> Callable[[], None]:
        """What runs it once, for as long as it lives. Brief work then passes through no Python."""
        return (
            self
            if self._divisible or self._is_long(1)
            else partial(_replay, self._tape, 0, 1, 1, 1)
        )

    def __call__(self, repeats: int = 1) -> None:
        worth_threads = self._divisible and self._seconds * repeats > _SECONDS_WORTH_THREADS
        threads = torch.get_num_threads() if worth_threads else 1
        if self._is_long(repeats) and can_be_interrupted():
            _run_aside(partial(self._run, repeats, threads), self._stop)
        elif threads > 1:
            with Uninterrupted():
                self._run(repeats, threads)
        else:
            self._run(repeats, 1)

    def _is_long(self, repeats: int) -> bool:
        could_be = self._most_seconds * repeats > _MOST_SECONDS_DEAF
        return self._on_stop is not None and (could_be or self._elapsed > _LONG_SECONDS)

    def _stop(self) -> None:
        self._tape[:, 0] = 0
        assert self._on_stop is not None
        self._on_stop()

    def _run(self, repeats: int, threads: int) -> None:
        start = perf_counter()
        if threads == 1:
            _replay(self._tape, 0, self._runs, repeats, self._together)
        elif self._runs > 1:
            threads = min(threads, self._runs)
            rest = repeats, self._together
            _in_parallel(lambda *runs: _replay(self._tape, *runs, *rest), self._runs, threads)
        else:
            for _ in range(repeats):
                self._share_lanes(threads)
        self._elapsed = (perf_counter() - start) / repeats
        self._seconds = self._elapsed * threads

    def _share_lanes(self, threads: int) -> None:
        """Split the wide launches of a single run, each only if it is long enough by itself."""
        done = 0
        for place, seconds in self._wide.items():
            _replay(self._tape[done:place], 0, 1, 1, 1)
            is_long = seconds > _SECONDS_WORTH_THREADS or place in self._coarse
            own_threads, start = threads if is_long else 1, perf_counter()
            _in_parallel(partial(self._replay_lanes, place), self._tape[place, 2], own_threads)
            self._wide[place], done = (perf_counter() - start) * own_threads, place + 1
        _replay(self._tape[done:], 0, 1, 1, 1)

    def _replay_lanes(self, place: int, first: int, last: int) -> None:
        address, _, _, table, _, _ = self._tape[place]
        _replay(np.array([[address, first, last, table, 0, 0]], dtype=np.int64), 0, 1, 1, 1)
