"""A user's kernel with no given noise: the outcomes' mean and scale are learned."""

import numpy as np
import pytest
from helpers import assert_close, assert_draws_have, conditioned, matern

import bayesband as bb

POINTS = np.random.default_rng(0).random((30, 2))
TRUTH = np.sin(4 * POINTS[:, 0])


def taught(shift, scale, width, device="cpu"):
    """Told sums of up to `width` arms, one at a time."""
    rng, process = np.random.default_rng(1), bb.GaussianProcess(POINTS, matern()).to(device)
    design, totals = np.zeros((45, 30)), np.zeros(45)
    for i, row in enumerate(design):
        arms = rng.choice(30, rng.integers(1, width + 1), replace=False)
        row[arms] = 1
        totals[i] = shift * len(arms) + scale * (row @ TRUTH + 0.05 * rng.normal())
        process.update_total(arms, totals[i])
    return process, design, totals


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1e3), (-3e-6, 1e-9)])
def test_the_unit_and_the_offset_do_not_matter(width, shift, scale, device):
    plain, moved = taught(0, 1, width, device)[0], taught(shift, scale, width, device)[0]
    assert_close((moved.mean - shift) / scale, plain.mean, 1e-6)
    assert_close(moved.variance / scale**2, plain.variance, 1e-6)
    assert float(moved.noise_std) / scale == pytest.approx(0.05, rel=0.5)
    assert np.abs(plain.mean.cpu().numpy() - TRUTH).mean() < 0.1


def test_it_is_the_exact_posterior_under_what_it_has_learned(tmp_path):
    process, design, totals = taught(50, 5, 3)
    bb.Policy(process, bb.Greedy(), bb.TopK(1)).save(tmp_path / "process.bb")
    process = bb.load(tmp_path / "process.bb").posterior
    centre, factor = process._unit[0].tolist()
    prior = factor * process.kernel(process.inputs).to_dense().numpy()
    errors = totals - centre * design.sum(1)
    mean, covariance = conditioned(prior, design, errors, float(process.noise_std))
    for moments in ((process.mean, process.variance), process.predict(POINTS)):
        assert_close(moments[0], centre + mean, 1e-6)
        assert_close(moments[1], covariance.diagonal(), 1e-6)
    assert_draws_have(process, covariance, 4000)


def test_a_given_prior_keeps_its_mean_and_scale():
    textbook = bb.GaussianProcess([0.0, 50.0], matern(), 0.1)
    tabulated = bb.GaussianProcess.from_covariance(0.0, np.eye(2))
    for process in (textbook, tabulated):
        process.update([0, 0, 0], [50.0, 51.0, 52.0])
        assert_close([process.mean[1], process.variance[1]], [0, 1])
