import json

import pytest
from helpers import assert_close
from seeded import RECORD, RUNS, outcome_of

RECORDED = json.loads(RECORD.read_text())


@pytest.mark.parametrize("name", RUNS)
def test_seeded_results_are_as_recorded(name):
    # A fit's last digits depend on the machine; another action would change far more.
    for actual, expected in zip(outcome_of(name), RECORDED[name], strict=True):
        assert_close(actual, expected, 1e-5)
