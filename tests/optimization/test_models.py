"""A user's acquisition, kernel or surrogate, and what the lab knew beforehand."""

from itertools import product

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from botorch.models import SingleTaskGP
from campaigns import ROWS, SQUARE, TABLE, assert_continues_after_saving, bowl, crop, played, told
from gpytorch.kernels import PeriodicKernel, RBFKernel
from pyro.distributions import LogNormal, Normal
from scipy.spatial.distance import pdist

import bayesband as bb
from bayesband.optimization import thompson


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("ei", bb.ExpectedImprovement()),
        ("ucb", bb.UCB(4.0)),
        ("greedy", lambda posterior, **_: posterior.mean),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_librarys_acquisitions_agree_with_the_named_ones(name, rule, sign):
    values = 500 + 7 * sign * crop(ROWS[:8])
    named, given = (
        told(ROWS[:8], values, acquisition=it, maximize=sign > 0) for it in (name, rule)
    )
    assert given.ask(3).equals(named.ask(3))


@pytest.mark.parametrize("is_table", [True, False])
@pytest.mark.parametrize("acquisition", [bb.Thompson(), "ei"])
def test_a_large_batch_comes_from_paths_and_holds_no_near_copies(
    is_table, acquisition, monkeypatch
):
    monkeypatch.setattr(thompson, "_MOST_BELIEVED", 2)
    drawn, draw = [], thompson.SamplePaths
    monkeypatch.setattr(thompson, "SamplePaths", lambda *it: drawn.append(it[2]) or draw(*it))
    rows = pd.DataFrame(np.random.default_rng(0).random((1000, 2)), columns=list(SQUARE))
    space = rows if is_table else SQUARE
    optimizer = told(rows[:30], -bowl(rows[:30]), space, acquisition=acquisition, maximize=False)
    batch = optimizer.ask(12)
    assert drawn == [10 if acquisition == "ei" else 12] and batch.index.is_unique
    assert pdist(batch).min() > 0.029 and np.median(bowl(batch)) > bowl(rows).quantile(0.9)
    optimizer.tell(batch, -bowl(batch))
    assert (optimizer.history.status == "done").sum() == len(optimizer.history) == 42


def test_thompson_sampling_climbs_one_path(tmp_path):
    optimizer = played(SQUARE, bowl, 14, acquisition=bb.Thompson())
    assert bowl(optimizer.history[-3:]).max() > -0.05
    assert_continues_after_saving(optimizer, tmp_path)


def test_a_kernel_is_fitted_and_left_unchanged(tmp_path):
    kernel, x = PeriodicKernel(), np.linspace(0, 0.5, 14)
    kernel.period_length = 0.26
    state = torch.get_rng_state()
    optimizer = told({"x": x}, 50 + np.sin(8 * np.pi * x), {"x": (0, 1)}, kernel=kernel)
    assert optimizer.predict({"x": 0.8125})["mean"].item() == pytest.approx(51, abs=0.05)
    assert kernel.period_length.item() == pytest.approx(0.26)
    assert torch.equal(state, torch.get_rng_state())
    assert_continues_after_saving(optimizer, tmp_path)


def quadratic(x, y):
    features = torch.cat([x.new_ones(len(x), 1), x, x**2], 1)
    weights = pyro.sample("weights", Normal(0.0, 10.0).expand([5]).to_event())
    means = (features @ weights)[:, None]
    pyro.sample("y", Normal(means, pyro.sample("noise", LogNormal(-2.0, 1.0))).to_event(), obs=y)
    return means


@pytest.mark.parametrize("surrogate", [SingleTaskGP, quadratic])
def test_a_surrogate_of_ones_own(surrogate, tmp_path, rng):
    rows, state = bb.Optimizer(SQUARE, seed=0).ask(16), torch.get_rng_state()
    optimizer = told(rows, bowl(rows) + rng.normal(0, 0.05, 16), SQUARE, surrogate=surrogate)
    assert bowl(optimizer.ask()).item() > -0.1 and optimizer.outliers().empty
    assert optimizer.predict({"x": 0.5, "y": 7})["mean"].item() == pytest.approx(0, abs=0.2)
    assert torch.equal(state, torch.get_rng_state()) and torch.get_default_dtype() == torch.float32
    optimizer.save(tmp_path / "own.bb")
    loaded = bb.load(tmp_path / "own.bb", surrogate=surrogate)
    assert loaded.predict(rows).equals(optimizer.predict(rows))


@pytest.mark.parametrize("model", ["related", "surrogate"])
def test_a_thompson_batch_from_a_table_under_any_model(model, rng):
    rows = pd.DataFrame(rng.uniform([-2, 0], [2, 10], (200, 2)), columns=list(SQUARE))
    given = [rows[-20:].assign(value=bowl(rows))] if model == "related" else quadratic
    values = bowl(rows[:16]) + rng.normal(0, 0.05, 16)
    optimizer = told(rows[:16], values, rows, acquisition=bb.Thompson(), **{model: given})
    assert bowl(optimizer.ask(4)).min() > bowl(rows).quantile(0.8)


@pytest.mark.parametrize("count", [30, 2500])
def test_descriptors_predict_choices_that_were_never_tried(count, tmp_path, rng):
    names, size = [f"m{i}" for i in range(count)], rng.uniform(0, 1, count)
    table = pd.DataFrame({"mass": 900 * size, "one": 1, "volume": size**2}, names)
    table.iloc[5, 2] = np.nan
    pool, values = pd.DataFrame({"molecule": names}), -((size - 0.6) ** 2)
    optimizer = told(pool[:12], values[:12], pool, descriptors={"molecule": table[::-1]})
    assert np.corrcoef(optimizer.predict(pool[12:])["mean"], values[12:])[0, 1] > 0.9
    assert_continues_after_saving(optimizer, tmp_path)


@pytest.mark.parametrize(("described", "is_smooth"), [("", False), ("a", False), ("ab", True)])
def test_the_prior_is_smooth_where_most_inputs_are_described(described, is_smooth, tmp_path):
    sizes = pd.DataFrame({"size": [1.0, 2.0, 4.0]}, list("xyz"))
    space = {"a": list("xyz"), "b": list("xyz"), "heat": (0.0, 1.0)}

    def peak(rows):
        return (rows.a == "y") - 8 * (rows.heat - 0.3) ** 2

    optimizer = played(space, peak, 18, descriptors=dict.fromkeys(described, sizes))
    assert (optimizer._priors[0].medians[0] > 1) == is_smooth
    assert optimizer.best().a == "y" and optimizer.best().heat == pytest.approx(0.3, abs=0.05)
    assert_continues_after_saving(optimizer, tmp_path)


def test_fingerprints_keep_their_distances(rng):
    bits = pd.DataFrame(rng.random((130, 100)) < rng.random(100), [f"m{i}" for i in range(130)])
    optimizer = bb.Optimizer({"molecule": list(bits.index)}, descriptors={"molecule": bits})
    points = optimizer._encoding(np.arange(130.0)[:, None])
    ratios = torch.pdist(points) / torch.pdist(torch.tensor(bits.to_numpy(float)))
    assert ratios.max() / ratios.min() == pytest.approx(1)


def test_related_campaigns_guide_the_start_in_any_unit(tmp_path):
    earlier = ROWS.assign(lab="A", value=0.01 * crop(ROWS) + 3)
    other = ROWS.replace("water", "oil").drop(columns="lab").assign(value=crop(ROWS) * 9)
    optimizer = played(TABLE, crop, 4, related=[earlier, other])
    assert crop(optimizer.history).iloc[0] > 30 and crop(optimizer.history).max() == 38
    assert_continues_after_saving(optimizer, tmp_path)
    plate = bb.Optimizer(TABLE, related=[earlier]).ask(6)
    assert crop(plate).mean() > crop(TABLE).quantile(0.75)


def test_a_misleading_campaign_is_overruled():
    optimizer = played(TABLE, crop, 16, related=[ROWS.assign(value=-crop(ROWS))])
    assert crop(optimizer.best()) >= 36


def test_a_cheap_fidelity_finds_the_way(tmp_path):
    def measure(rows):
        return np.sin(rows.x * 5) - (rows.x - 1.5) ** 2 + 3 * (rows.method == "rough")

    pool = pd.DataFrame(product(np.linspace(0, 3, 61), ["rough", "real"]), columns=["x", "method"])
    optimizer = played(pool, measure, 24, fidelity=("method", {"rough": 1, "real": 20}))
    assert 1 <= (optimizer.history.method == "real").sum() <= 8
    best = optimizer.best()
    assert best.method == "real" and best.x == pytest.approx(1.55, abs=0.06)
    assert_continues_after_saving(optimizer, tmp_path)


def test_a_fidelity_is_worth_less_under_the_noise_that_a_kernel_finds(rng):
    pool = pd.DataFrame(product(np.linspace(0, 1, 20), ["rough", "real"]), columns=["x", "method"])
    settings = {"kernel": RBFKernel(), "fidelity": ("method", {"rough": 1, "real": 20})}
    optimizer = told(pool, rng.normal(size=40), pool, **settings)
    scorer, points = optimizer._acquisition_after(rng, optimizer._trials), optimizer._model.points
    variance, noise = scorer.process.predict(points)[1], scorer.process._noise
    assert noise.min() > 0.3
    expected = (variance / (variance + noise)).log() / 2
    assert torch.allclose(scorer._log_correlation(points, points), expected)


SOLVENTS = pd.DataFrame({"polarity": [4.0, 6.4, 10.2]}, ["THF", "DMF", "water"])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"acquisition": "best"}, "one of ei"),
        ({"acquisition": bb.UCB1()}, "keeps no sample means"),
        ({"kernel": "rbf"}, "GPyTorch kernel"),
        ({"kernel": RBFKernel(ard_num_dims=2)}, "does not fit"),
        ({"kernel": RBFKernel(), "surrogate": SingleTaskGP}, "only one"),
        ({"surrogate": RBFKernel()}, "built already"),
        ({"descriptors": {"solvent": SOLVENTS[:2]}}, "no rows for 'water'"),
        ({"descriptors": {"solvent": SOLVENTS.assign(kind="a")}}, "'kind'"),
        ({"descriptors": {"heat": SOLVENTS}}, "holds numbers"),
        ({"descriptors": {"ligand": SOLVENTS}}, "no input 'ligand'"),
        ({"related": [ROWS]}, "no column 'value'"),
        ({"related": [ROWS[["heat"]].assign(value=1)]}, r"related\[0\].*'solvent'"),
        ({"fidelity": ("solvent", {"THF": 1, "DMF": 5})}, "a cost for each"),
        ({"fidelity": ("dose", {0.1: 9, 0.4: 5})}, "cost the most"),
    ],
)
def test_a_bad_model_names_its_cause(settings, cause):
    with pytest.raises(ValueError, match=cause):
        bb.Optimizer(TABLE, **settings)
