"""Compiles a function of plain numbers to a loop over the arms.

The function names its inputs, so the routine that feeds it is generated. Its lanes are blocks of
arms: what is the same for all of them, such as the logarithm of the round, is then computed once.
"""

from __future__ import annotations

import dis
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.digest import BUILT_INTO_NUMBA, is_ours, variables_of
from bayesband.backend.program import Program
from bayesband.backend.random import FAILED, branch
from bayesband.backend.routine import GENERATED, routine, row_of

Function = Callable[..., Any]

ARMS_PER_LANE = {"cpu": 2048, "cuda": 1}
# For each kind of input: how a lane reads it, and how an arm does.
_READS = {
    "arm": ("inputs[{i}][row_of(inputs[{i}], run), first:]", "x{i}[arm]"),
    "run": ("inputs[{i}][row_of(inputs[{i}], run), 0]", "x{i}"),
    "number": ("inputs[{i}]", "x{i}"),
    "rng": ("inputs[{i}][run, start:]; key = inputs[-1][run]", "(x{i}, arm, hasty)"),
}
_SOURCE = """
def each_arm(run, lane, size, block, blocks, inputs, out):
    first = (lane if lane < blocks else lane % blocks) * block
    start = first if lane < blocks else first + lane // blocks * size
    {reads}
    results = out[run, start:]
    count = min(block, size - first)
    {blanking}
    {loops}
"""
_LOOP = """
    hasty = {hasty}
    for arm in range(count):
        if {is_needed}:
            {seeding}
            result = {call}
            results[arm] = math.nan if result is None or {has_failed} else result
"""
# Compiled code can only print an exception and leave the lane, so that must leave NaN behind.
_BLANKING = "for arm in range(count): results[arm] = math.nan"
_SEEDING = "{states}[arm] = np.int64(branch(key, start + arm))"


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    """Raises for what could never be compiled."""
    if not inspect.isfunction(function):
        raise ValueError(f"a plain Python function is needed, not {function!r}")
    return _parameters(function, function.__code__)


# Caches also go by a function's code, which a notebook's autoreload replaces in place.
@lru_cache(256)
def _parameters(function: Function, code: CodeType) -> Mapping[str, inspect.Parameter]:
    if any(step.opname == "RAISE_VARARGS" for step in dis.get_instructions(code)):
        raise ValueError(f"compiled code cannot raise; let {function.__name__} return math.nan")
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        raise ValueError(f"{function.__name__} must name each of its parameters")
    return inspect.signature(function).parameters


def settings_of(
    function: Function, inputs: Collection[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The parameters of `function` that are none of the `inputs`, as `given` or by default."""
    own = {name: it.default for name, it in parameters_of(function).items() if name not in inputs}
    if unknown := given.keys() - own.keys():
        raise ValueError(f"{function.__name__} has no setting {min(unknown)!r}, only {list(own)}")
    for name, value in (settings := {**own, **given}).items():
        if value is inspect.Parameter.empty:
            raise ValueError(
                f"{function.__name__} takes {name!r}, which is none of {', '.join(inputs)}; "
                "if it is a setting, give it a default"
            )
    return settings


def plan_elementwise(
    program: Program,
    size: int,
    function: Function,
    inputs: Mapping[str, Tensor | float],
    then: Function | None = None,
    extras: tuple[Tensor, ...] = (),
    keys: Tensor | None = None,
    draws: int = 1,
) -> Tensor:
    """`function(**inputs)` for each of `size` arms, [runs, draws * size].

    An input is a number, or a table [1 or runs] or [1 or runs, 1 or size]. With `then`, the result
    is `then(*function(**inputs), *extras)`. With `keys`, that takes an `rng` last.
    """
    names, block = tuple(parameters_of(function)), min(ARMS_PER_LANE[program.device.type], size)
    blocks, values, kinds = -(-size // block), [*(inputs[name] for name in names), *extras], []
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            rows = value if value.stride(0) else value[:1]
            values[place] = table = rows.view(len(rows), -1)
            kinds.append("arm" if table.shape[1] == size else "run")
        else:
            values[place] = float(value)
            kinds.append("number")
    if keys is not None:
        values += [program.buffer(draws * size, dtype=torch.int64), keys]
        kinds.append("rng")
    # A card has no vectors, and a failed draw could make a loop endless or an index invalid.
    is_hasty = keys is not None and program.device.type == "cpu" and _is_formula(then)
    out, codes = program.buffer(draws * size), (function.__code__, then and then.__code__)
    each_arm = _generate(function, then, tuple(kinds), is_hasty, codes)
    arguments = size, block, blocks, tuple(values), out
    program.launch(each_arm, *arguments, lanes=draws * blocks, items_per_lane=block)
    return out


@lru_cache(256)
def _generate(
    function: Any, then: Function | None, kinds: tuple[str, ...], is_hasty: bool, _: object
) -> Function:
    reads = [f"x{i} = {_READS[kind][0].format(i=i)}" for i, kind in enumerate(kinds)]
    uses = [_READS[kind][1].format(i=i) for i, kind in enumerate(kinds)]
    count = len(parameters_of(function))
    call = f"function({', '.join(uses[:count])})"
    states = f"x{len(kinds) - 1}"
    loop = partial(
        _LOOP.format,
        seeding=_SEEDING.format(states=states) if "rng" in kinds else "",
        call=f"then(*{call}, {', '.join(uses[count:])})" if then else call,
    )
    if is_hasty:  # a vectorised loop draws nine arms in ten, and a plain one the rest
        loops = loop(hasty=True, is_needed=True, has_failed=f"{states}[arm] == {FAILED}")
        loops += loop(hasty=False, is_needed="math.isnan(results[arm])", has_failed=False)
    else:
        loops = loop(hasty=False, is_needed=True, has_failed=False)
    blanking = "" if is_ours(function) else _BLANKING
    source = _SOURCE.format(reads="; ".join(reads), blanking=blanking, loops=loops)
    scope: dict[str, Any] = {"math": math, "np": np, "row_of": row_of, "branch": branch}
    scope |= {"function": _positional(function), "then": then and _positional(then)}
    # Under the function's module, since only our own routines are trusted never to change.
    scope["__name__"] = function.__module__
    exec(compile(source, GENERATED, "exec"), scope)
    return routine(scope["each_arm"])


def _is_formula(function: Any) -> bool:
    """Whether `function` has no loop and no subscript, and calls only the libraries and us."""
    for step in dis.get_instructions(function):
        is_subscript = "SUBSCR" in step.opname or step.argrepr == "[]"  # the latter in Python 3.14
        if is_subscript or "BACKWARD" in step.opname or isinstance(step.argval, CodeType):
            return False
    return all(
        value.__name__.partition(".")[0] in {"bayesband", *BUILT_INTO_NUMBA}
        if isinstance(value, ModuleType)
        else not callable(value) or hasattr(value, "is_routine")
        for value in variables_of(function).values()
    )


def _positional(function: Any) -> Function:
    """With no keyword-only parameters, which not every target can call."""
    code = function.__code__
    code = code.replace(co_argcount=code.co_argcount + code.co_kwonlyargcount, co_kwonlyargcount=0)
    copy = routine(FunctionType(code, function.__globals__, closure=function.__closure__))
    vars(copy)["checks_bounds"] = not hasattr(function, "is_routine")
    return copy
