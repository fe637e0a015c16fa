"""Files that a release wrote open whole, and the format's names stay as they are."""

import json

import numpy as np
import pytest
import saved_examples
from saved_examples import EXAMPLES, EXPECTED, FOLDER, observe

RELEASED = json.loads(EXPECTED.read_text())
NUMBERS = {"belief", "next belief", "predicted"}


def assert_as_released(name, loaded):
    seen = json.loads(json.dumps(observe(loaded)))
    assert seen.keys() == RELEASED[name].keys()
    for key, expected in RELEASED[name].items():
        if key in NUMBERS or (key == "next" and name in ("ball", "polytope", "ranges")):
            np.testing.assert_allclose(seen[key], expected, rtol=1e-4, atol=1e-6, err_msg=key)
        else:
            assert seen[key] == expected


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_released_file_opens_whole_and_continues(name, tmp_path):
    saved_examples.load(name).save(tmp_path / "again.bb")
    assert_as_released(name, saved_examples.load(name))
    assert_as_released(name, saved_examples.load(name, tmp_path / "again.bb"))


def test_every_fixture_is_used():
    assert {path.name for path in FOLDER.glob("*.bb")} == {f"{name}-v1.bb" for name in EXAMPLES}
