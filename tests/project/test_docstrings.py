"""`help()` explains everything public, and its examples are true."""

import doctest
import inspect
import re
from functools import cached_property

import numpy as np
import pandas as pd
import pytest
import torch

import bayesband as bb


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("bayesband")


def members(kind):
    for name in dir(kind):
        value = inspect.getattr_static(kind, name)
        if name.startswith("_") and name != "__call__":
            continue
        if isinstance(value, property | cached_property):
            if is_ours(getattr(value, "fget", None) or value.func):
                yield name, value
        elif inspect.isroutine(value) and is_ours(getattr(kind, name)):
            yield name, getattr(kind, name)


def exported():
    for name in bb.__all__:
        value = getattr(bb, name)
        if not inspect.ismodule(value):
            yield name, value
            continue
        own = (n for n, it in vars(value).items() if getattr(it, "__module__", 0) == value.__name__)
        for member in getattr(value, "__all__", None) or own:
            if not member.startswith("_"):
                yield f"{name}.{member}", getattr(value, member)


PUBLIC = dict(exported())


def with_members(name):
    yield name, (value := PUBLIC[name])
    if inspect.isclass(value):
        yield from ((f"{name}.{member}", it) for member, it in members(value))


def faults(name, value):
    text = (vars(value).get("__doc__") if inspect.isclass(value) else inspect.getdoc(value)) or ""
    if not text:
        yield f"{name} has no docstring"
    elif callable(value):
        wanted = [it for it in inspect.signature(value).parameters if it != "self"]
        # The planning interface names its arguments in a sentence, and all take a `program`.
        is_plan = name.rpartition(".")[2].startswith("plan")
        form = r"\b{}\b" if is_plan else r"(?m)^ +\*{{0,2}}(\w+, )*{}(, \w+)*: "
        for argument in wanted:
            if argument != "program" and not re.search(form.format(argument), text):
                yield f"{name} does not explain {argument}"


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_explained(name):
    if found := [fault for each in with_members(name) for fault in faults(*each)]:
        pytest.fail("\n".join(found), pytrace=False)


EXAMPLES = {
    text: label
    for name in reversed(PUBLIC)
    for label, value in with_members(name)
    if ">>>" in (text := inspect.getdoc(value) or "")
}


@pytest.mark.parametrize("text", EXAMPLES, ids=EXAMPLES.values())
def test_an_example_gives_what_it_shows(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"bb": bb, "np": np, "pd": pd, "torch": torch, "__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(text, scope, EXAMPLES[text], None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert not runner.run(example).failed
