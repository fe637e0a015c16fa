from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.test_functions import Branin, BraninCurrin, Cosine8
from botorch.test_functions.synthetic import ConstrainedHartmann
from campaigns import TABLE, crop

import bayesband as bb

FINISHED = TABLE.assign(crop=crop(TABLE), cost=TABLE.heat * TABLE.dose)
compare = partial(bb.compare_optimizers, runs=2, progress=False)


class Fixed:
    """Asks for the same design every time."""

    def __init__(self, design, space, objectives, seed):
        self.rows = pd.DataFrame([design], columns=list(space))

    def ask(self, n):
        return self.rows

    def tell(self, rows, values):
        assert values.index.equals(rows.index)


def test_a_table_with_shared_starts_on_an_executor_and_from_a_checkpoint(tmp_path):
    rivals = {"random": None, "greedy": partial(bb.Optimizer, acquisition="greedy")}
    study = partial(compare, FINISHED, objectives={"crop": "max", "cost": "min"}, experiments=7)
    with ThreadPoolExecutor(2) as executor:
        first = study(
            {"random": None, "ours": bb.Optimizer}, executor=executor, checkpoint=tmp_path
        )
    assert torch.equal(first.regret["random"][:, :5], first.regret["ours"][:, :5])
    assert torch.equal(first.regret["random"], study({"random": None}).regret["random"])
    again = study({"random": None, "ours": bb.Optimizer}, checkpoint=tmp_path)
    assert torch.equal(again.regret["ours"], first.regret["ours"])
    with pytest.raises(ValueError, match="optimizers"):
        study(rivals, checkpoint=tmp_path)


def test_the_whole_table_leaves_no_regret():
    rows = FINISHED.iloc[::6]
    for objectives in ({"cost": "min"}, {"crop": "max", "cost": "min"}):
        regret = compare(rows, {"random": None}, objectives=objectives).regret["random"]
        assert regret.shape == (2, 15) and regret[:, -1].abs().max() < 1e-12 < regret[:, 0].max()


@pytest.mark.parametrize("negate", [False, True])
@pytest.mark.parametrize("kind", [Branin, Cosine8])
def test_a_functions_optimum_has_no_regret(kind, negate):
    function = kind(noise_std=5.0, negate=negate)
    rivals = {"random": None, "knows": partial(Fixed, function.optimizers[0].tolist())}
    regret = compare(function, rivals, experiments=6).regret
    assert regret["knows"][:, -1].abs().max() < 1e-4 < regret["random"].min()


@pytest.mark.parametrize("negate", [False, True])
def test_a_functions_hypervolume(negate):
    function, design = BraninCurrin(negate=negate), [0.05, 0.95]
    sides = np.array([18, 6]) - function.evaluate_true(torch.tensor(design).double()).numpy()
    results = compare(function, {"one": partial(Fixed, design)}, experiments=1, starts=0)
    assert results.regret["one"][0, 0] == pytest.approx(1 - sides.prod() / function.max_hv, 1e-4)


@pytest.mark.parametrize(
    ("problem", "rivals", "objectives", "cause"),
    [
        (FINISHED, {"a": None}, None, "needs objectives"),
        (FINISHED, {"a": None}, {"purity": "max"}, "no column 'purity'"),
        (FINISHED, {"a": bb.Optimizer(TABLE)}, {"crop": "max"}, "that build one"),
        (ConstrainedHartmann(), {"a": None}, None, "no constraints"),
        (sum, {"a": None}, None, "BoTorch test function"),
    ],
)
def test_a_bad_study_names_its_cause(problem, rivals, objectives, cause):
    with pytest.raises(ValueError, match=cause):
        compare(problem, rivals, objectives=objectives)
