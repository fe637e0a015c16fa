"""Files that a release wrote open whole, and the format's names stay as they are."""

import inspect
import json
import sys

import numpy as np
import pytest
import saved_examples
from saved_examples import EXAMPLES, EXPECTED, FOLDER, LATER, held, observe

import bayesband as bb
from bayesband.experiments.fingerprint import fingerprint
from bayesband.saving import layouts
from bayesband.saving.file import Contents, read_file, write_file
from bayesband.saving.layouts import LAYOUTS, Layout
from bayesband.saving.reader import read
from bayesband.saving.savable import Savable
from bayesband.saving.writer import save

RELEASED = json.loads(EXPECTED.read_text())
NUMBERS = {"belief", "next belief", "predicted"}
NEW_PRIORS = "botorch.models.utils.priors"

# These hold what they held, and go on under a better rule than the release's.
IMPROVED = {"replicated", "learned-linear", "linear-contexts"}


IMPROVED |= {"routes", "learned-prior", "own-posterior", "own-policy", "adaptive"}
# This one held draws, and now holds the exact posterior that they stood for, under other keys.
MIGRATED = {"pyro"}


def assert_as_released(name, loaded):
    seen = json.loads(json.dumps(observe(loaded)))
    assert seen.keys() == RELEASED[name].keys()
    for key, expected in RELEASED[name].items():
        if key.startswith("next") and name in IMPROVED | MIGRATED:
            continue
        if key in NUMBERS or (key == "next" and name in ("ball", "polytope", "ranges")):
            rtol = 0.12 if name in MIGRATED else 1e-4
            np.testing.assert_allclose(seen[key], expected, rtol=rtol, atol=1e-6, err_msg=key)
        else:
            assert seen[key] == expected


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_file_opens_whole_and_continues(name, tmp_path):
    saved_examples.load(name).save(tmp_path / "again.bb")
    assert_as_released(name, saved_examples.load(name))
    assert_as_released(name, saved_examples.load(name, tmp_path / "again.bb"))


def skip_if_too_new(name):
    if name == "tasks":
        pytest.importorskip(NEW_PRIORS, reason="the file holds a prior of BoTorch 0.18")


def test_a_file_from_a_newer_library_names_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, NEW_PRIORS, None)
    with pytest.raises(ValueError, match=r"needs botorch\.models\..*not installed"):
        saved_examples.load("tasks")


@pytest.mark.parametrize("name", LATER)
def test_a_later_file_opens_whole(name):
    skip_if_too_new(name)
    seen = held(saved_examples.load(name))
    assert seen.keys() == RELEASED[name].keys()
    for key, expected in RELEASED[name].items():
        if key in NUMBERS:
            np.testing.assert_allclose(seen[key], expected, rtol=1e-4, atol=1e-6)
        else:
            assert seen[key] == expected


@pytest.mark.parametrize("name", ["replicated", "linear-contexts"])
def test_a_released_linear_model_keeps_its_data_through_a_refit(name):
    posterior = saved_examples.load(name).posterior
    mean, variance = posterior.mean, posterior.variance
    posterior._refit(list(range(posterior.runs)))
    assert ((posterior.mean - mean).abs() < variance.sqrt()).all()
    assert 0.5 < (posterior.variance / variance).mean() < 2


def test_every_fixture_is_used():
    names = {f"{name}-v1.bb" for name in EXAMPLES | LATER}
    assert {path.name for path in FOLDER.glob("*.bb")} == names


BUILT = [name for name, layout in LAYOUTS.items() if layout.arguments is not None]


def entries(path):
    return [entry for entry in read_file(path).description["parts"] if "class" in entry]


def test_every_class_in_the_table_is_in_a_fixture():
    found = {entry["class"] for path in FOLDER.glob("*.bb") for entry in entries(path)}
    # A learner builds these three itself, so they reach a file only if a user passes one on.
    inner = {"FromFunction", "FunctionGain", "StepByStep"}
    assert set(BUILT) - found == inner | {"GLR", "RestartedKLUCB"}


def test_every_exported_part_has_a_layout():
    classes = [it for name in bb.__all__ if isinstance(it := getattr(bb, name), type)]
    parts = [it for it in classes if issubclass(it, Savable) and not inspect.isabstract(it)]
    assert {it.__name__ for it in parts} - set(BUILT) == {"Acquisition", "Feedback", "Problem"}


@pytest.mark.parametrize("name", BUILT)
def test_the_table_leads_to_each_class_and_parameter(name):
    kind = layouts.class_named(name)
    assert layouts.name_in_files(kind) == name
    named = (it for it in inspect.signature(kind).parameters.values() if it.kind != it.VAR_KEYWORD)
    assert [*layouts.parameters_by_key(name).values()] == [it.name for it in named]
    saved = {*layouts.attributes_by_key(kind).values(), *getattr(kind, "_not_saved", ())}
    assert set(getattr(kind, "_per_run", ())) <= saved


@pytest.mark.parametrize("name", EXAMPLES | LATER)
def test_what_is_written_has_the_released_keys_and_no_others_than_the_tables(name, tmp_path):
    skip_if_too_new(name)
    saved_examples.load(name).save(tmp_path / "again.bb")
    pairs = zip(entries(FOLDER / f"{name}-v1.bb"), entries(tmp_path / "again.bb"), strict=True)
    for old, new in pairs:
        assert old["class"] == new["class"] and old["with"].keys() <= new["with"].keys()
        bases = filter(None, map(layouts.name_in_files, layouts.class_named(new["class"]).__mro__))
        words = " ".join(f"{LAYOUTS[it].attributes} {LAYOUTS[it].derived}" for it in bases).split()
        then, now = ({*(it["state"] or {"dict": [[]]})["dict"][0]} for it in (old, new))
        assert then <= now or name in MIGRATED
        assert then | now <= {word.partition("=")[0] for word in words}


@pytest.mark.parametrize("name", ["ball", "botorch", "compact-domain", "plain-model"])
def test_a_module_may_move(name, tmp_path):
    description, arrays = read_file(FOLDER / f"{name}-v1.bb")
    moved = json.dumps(description).replace('"in": "bayesband.', '"in": "bayesband.elsewhere.')
    write_file(tmp_path / "moved.bb", Contents(json.loads(moved), arrays))
    assert_as_released(name, saved_examples.load(name, tmp_path / "moved.bb"))


def test_an_attribute_and_a_parameter_may_be_renamed(monkeypatch, tmp_path):
    class Renamed(Savable):
        def __init__(self, size):
            self.size, self._tally = size, 0

    old = {"class": "Old", "with": {"n": 3}, "state": {"dict": [["count"], [5]]}}
    write_file(tmp_path / "old.bb", Contents({"root": {"part": 0}, "parts": [old]}, []))
    Renamed.__module__ = "bayesband.graph"
    monkeypatch.setattr("bayesband.graph.Renamed", Renamed, raising=False)
    monkeypatch.setitem(LAYOUTS, "Old", Layout("n=size", "count=_tally", home="graph.Renamed"))
    monkeypatch.setitem(layouts._NAMES_IN_FILES, "Renamed", "Old")
    loaded = read(tmp_path / "old.bb")
    assert vars(loaded) == {"size": 3, "_tally": 5}
    save(loaded, tmp_path / "new.bb")
    assert entries(tmp_path / "new.bb") == [old | {"in": "bayesband.graph"}]


def test_results_of_the_released_default_join_new_ones_only_on_request():
    released = saved_examples.load("joinable-results")
    more = saved_examples.joinable_results(first_run=2)
    assert released.problem_digest == more.problem_digest
    with pytest.raises(ValueError, match="names different policies"):
        released.join(more)
    assert len(released.join(more, strict=False).regret["policy"]) == 4


def test_studies_have_their_released_digests():
    """Otherwise a release's results would not join later ones."""
    means, roads = [0.25, 0.5, 0.75], bb.Graph([(0, 1), (1, 2), (0, 2)])
    released = {
        "7c4401e3a100": bb.problems.Bernoulli(means, bb.ShortestPath(roads, 0, 2)),
        "7e601b27bab6": bb.problems.AdaptiveCoverage(means, np.eye(3), 2),
        "ab9a3c7ba629": bb.problems.Coverage(roads, means, 1),
        "e1a51c222135": bb.algorithms.comb_ucb1(3, bb.SpanningTree(roads), max_outcome=2),
        "5f456c3c16de": bb.algorithms.cascade_lin_ts(np.eye(3), 1),
        "f702b73dcbb1": bb.Policy(bb.BayesianLogistic(np.eye(3), 1), bb.Thompson(), bb.TopK(1)),
        "d86e5f612110": bb.Policy(bb.NormalGamma(3), bb.Thompson(), bb.TopK(1)),
    }
    assert [fingerprint(part)[:12] for part in released.values()] == list(released)
    # The release's rule was another, whose rounds must not be joined with this one's.
    default = bb.Policy(bb.BetaBernoulli(3), bb.GuardedThompson(), bb.TopK(1))
    assert fingerprint(default)[:12] != "bb3960b85b6c"
