"""float32 tables: their error, and the guards where it would be large."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, final_regret, matern, seeded, thompson_ranker

import bayesband as bb
from bayesband.backend.program import Program
from bayesband.posteriors.linear.context import Context

POINTS = np.random.default_rng(3).random((300, 3))
TRUTH = np.sin(4 * POINTS[:, 0]) * POINTS[:, 1]
MODELS = {
    "process": lambda noise: bb.GaussianProcess(POINTS, matern(1.0), noise),
    "linear": lambda noise: bb.BayesianLinear(POINTS, 1.0, noise),
    "learned linear": lambda noise: bb.BayesianLinear(POINTS),
    "logistic": lambda noise: bb.BayesianLogistic(POINTS),
}


def both(posterior, values, rounds=150):
    """In float64 and float32, after the same rounds, in each of which the variance is read."""
    pair = posterior, copy.deepcopy(posterior).to(torch.float32)
    for t, arm in enumerate(np.random.default_rng(0).integers(100, size=rounds)):
        for each in pair:
            each.update(arm, values(arm, t))
            assert each.variance.min() >= 0
    return pair


def assert_alike(wide, narrow, share):
    std = wide.variance.sqrt()
    assert narrow.mean.dtype == narrow.sample().dtype == torch.float64
    assert_close((narrow.mean - wide.mean) / std, 0, share)
    assert_close(narrow.variance.sqrt() / std, 1, share)
    assert_close((narrow.sample(3, seeded()) - wide.sample(3, seeded())) / std, 0, share)


@pytest.mark.parametrize("name", MODELS)
def test_the_error_is_a_tiny_share_of_the_standard_deviation(name, device, rng):
    outcomes = rng.normal(0, 0.1, 150)
    tell = (lambda y: float(y > 0.2)) if name == "logistic" else float
    wide, narrow = both(MODELS[name](0.1).to(device), lambda a, t: tell(TRUTH[a] + outcomes[t]))
    assert_alike(wide, narrow, 1e-3)
    assert not torch.equal(wide.mean, narrow.mean) and torch.equal(wide.counts, narrow.counts)


@pytest.mark.parametrize(("noise", "kept"), [(1e-2, torch.float32), (1e-5, torch.float64)])
def test_precise_data_take_a_process_back_to_float64(noise, kept, rng):
    outcomes = rng.normal(0, noise, 150)
    wide, narrow = both(MODELS["process"](noise), lambda arm, t: TRUTH[arm] + outcomes[t])
    assert narrow._factors.dtype == kept
    assert_alike(wide, narrow, 0.02)
    paths = (each.sample_paths(5, seeded())() for each in (wide, narrow))
    assert_close((next(paths) - next(paths)) / wide.variance.sqrt(), 0, 0.02)


def test_so_do_many_repeats():
    posterior = MODELS["process"](0.1).to(dtype=torch.float32)
    posterior.update(np.zeros(5000, int), np.ones(5000))
    assert posterior._factors.dtype == torch.float64
    posterior.forget(0.01)
    assert posterior._factors.dtype == torch.float32


@pytest.mark.parametrize(("unit", "offset"), [(1e-60, 0), (1e60, 0), (1, 1e7)])
@pytest.mark.parametrize("kind", [bb.BayesianLinear, bb.GaussianProcess])
def test_outcomes_may_have_any_unit(kind, unit, offset, rng):
    outcomes = rng.normal(0, 0.2, 30)
    wide, narrow = both(kind(POINTS), lambda a, t: offset + unit * (TRUTH[a] + outcomes[t]), 30)
    assert_alike(wide, narrow, 1e-3)
    paths = (each.sample_paths(5, seeded())() for each in (wide, narrow))
    assert_close((next(paths) - next(paths)) / wide.variance.sqrt(), 0, 1e-3)


def test_paths_far_from_the_origin(device):
    posterior = bb.GaussianProcess(POINTS + 1e6, matern(nu=0.5), 0.1).to(device)
    posterior.update(range(50), TRUTH[:50])
    paths = posterior.sample_paths(5, seeded(), dtype=torch.float32)
    assert paths.dtype == torch.float32
    assert_close(paths(), posterior.sample_paths(5, seeded())(), 1e-4)


def test_a_callers_coarse_products_are_not_used():
    posterior = bb.BayesianLinear(np.tile(POINTS, 30), 1.0, 0.1).to(torch.float32)
    posterior.update(range(50), TRUTH[:50])
    expected = posterior.sample(64, seeded())
    with torch.autocast("cpu"):
        assert torch.equal(posterior.sample(64, seeded()), expected)
    torch.set_float32_matmul_precision("medium")
    try:
        assert_close(posterior.sample(64, seeded()), expected, 1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_features_stay_float32_when_saved_grown_or_put_in_a_context(tmp_path):
    wide, narrow = both(bb.BayesianLinear(POINTS[:200]), lambda arm, _: TRUTH[arm], 20)
    bb.Policy(narrow, bb.Thompson(), bb.TopK(1)).save(tmp_path / "policy.bb")
    loaded = bb.load(tmp_path / "policy.bb").posterior
    assert torch.equal(loaded.sample(1, seeded()), narrow.sample(1, seeded()))
    moments, program = [], Program(1, wide.device)
    for each in (wide, loaded):
        each.add_arms(POINTS[200:])
        view = each.plan_at(program, Context(None, torch.tensor(POINTS[:1])))
        moments.append((view.plan_mean(program), view.plan_variance(program)))
    program.run()
    assert loaded._features.dtype == torch.float32
    assert_close(torch.stack(moments[1]), torch.stack(moments[0]), 1e-6)


def test_what_does_not_fit_is_refused():
    huge, narrow = bb.BayesianLinear(1e40 * POINTS), bb.BayesianLinear(POINTS).to(torch.float32)
    for call in (lambda: huge.to(torch.float32), lambda: narrow.add_arms(1e40 * POINTS)):
        with pytest.raises(ValueError, match="does not fit float32"):
            call()
    assert huge.dtype == torch.float64 and narrow.num_arms == 300
    with pytest.raises(ValueError, match="float64 or float32"):
        narrow.to(torch.float16)


def test_a_simulation_has_the_same_regret_and_a_checkpoint_of_its_own(tmp_path):
    problem = bb.problems.Gaussian(TRUTH, bb.TopK(2), 0.1)
    policy = bb.Policy(MODELS["process"](0.1), bb.Thompson(), bb.TopK(2))
    settings = {"rounds": 30, "runs": 4, "checkpoint": tmp_path}
    narrow = final_regret(problem, policy, dtype=torch.float32, **settings)
    assert_close(narrow.mean() / final_regret(problem, policy, rounds=30, runs=4).mean(), 1, 0.02)
    assert policy.posterior.dtype == torch.float64
    with pytest.raises(ValueError, match="differ in dtype"):
        final_regret(problem, policy, **settings)


def test_independent_posteriors_are_unchanged():
    problem, settings = bb.problems.Ranking(POINTS[:16, 0], 4), {"rounds": 50, "runs": 2}
    narrow = final_regret(problem, thompson_ranker().to(torch.float32), **settings)
    assert torch.equal(narrow, final_regret(problem, thompson_ranker(), **settings))
