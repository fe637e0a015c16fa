"""Residuals and learned priors, against dense algebra and on raw features."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_draws_have, conditioned, final_regret
from scipy import optimize, special

import bayesband as bb
from bayesband.posteriors.linear import evidence, hierarchical

MODELS = [bb.BayesianLinear, bb.BayesianLogistic]


def greedy(posterior, **settings):
    return bb.Policy(posterior, bb.Greedy(), bb.TopK(1), **settings)


def world(seed, size=12, count=200):
    """Features, arms, and 0/1 outcomes that the features explain in part."""
    rng = np.random.default_rng(seed)
    features, arms = rng.normal(size=(size, 3)), rng.integers(size, size=count)
    log_odds = features @ [1.0, -0.5, 0.0] + rng.normal(0, 0.7, size) - 1
    return features, arms, 1.0 * (rng.random(count) < special.expit(log_odds[arms]))


def test_residuals_equal_dense_algebra(device, rng):
    features, arms, _ = world(0)
    arms, values = arms[arms < 10], rng.normal(size=(arms < 10).sum())
    posterior = bb.BayesianLinear(features, 1.5, 0.3, residual_std=0.4).to(device)
    prior = 1.5**2 * features @ features.T + 0.4**2 * np.eye(12)
    for end in range(1, 41):
        posterior.update(arms[end - 1], values[end - 1])
        mean, covariance = conditioned(prior, np.eye(12)[arms[:end]], values[:end], 0.3)
        assert_close(posterior.mean, mean)
        assert_close(posterior.variance, covariance.diagonal())
    assert_draws_have(posterior, covariance)
    paths = posterior.sample_paths(4000, torch.Generator().manual_seed(0))().cpu()
    assert_close(paths.mean(0), mean, 0.03)
    assert_close(paths.T.cov(), covariance, 0.02)
    posterior.forget(0.25)
    mean, covariance = conditioned(prior, np.eye(12)[arms[:40]], values[:40], 0.6)
    assert_close(posterior.mean, mean)
    assert_close(posterior.variance, covariance.diagonal())


def test_a_point_is_the_one_arm_with_its_features_or_else_a_new_arm(rng):
    features = rng.normal(size=(6, 2))[[0, 1, 2, 3, 4, 5, 5]] * [1e6, 1] + [0, 300]
    posterior, points = bb.BayesianLinear(features), np.r_[features[:6], [[0, 301]]]
    posterior.update(np.arange(21) % 7, rng.normal(size=21))
    predicted = posterior.predict(points)
    assert len(set(posterior.sample_paths(1)()[0].tolist())) == 7
    posterior.add_arms(points[5:])
    for got, expected in zip(predicted, (posterior.mean, posterior.variance), strict=True):
        assert_close(got, expected[[0, 1, 2, 3, 4, 7, 8]])


def test_residuals_under_changing_features_equal_dense_algebra(device, rng):
    own, arms, _ = world(1, size=5, count=30)
    tables, values = rng.normal(size=(31, 5, 3)), rng.normal(size=30)
    tables[:10] = own
    policy = greedy(bb.BayesianLinear(own, 1.5, 0.3, residual_std=0.4)).to(device)
    for step, (arm, value) in enumerate(zip(arms, values, strict=True)):
        policy.tell([arm], [value], None if step < 10 else tables[step])
    design = np.c_[tables[np.arange(30), arms], np.eye(5)[arms]]
    mean, covariance = conditioned(np.diag([1.5**2] * 3 + [0.4**2] * 5), design, values, 0.3)
    for _ in range(2):
        for table in (None, tables[30]):
            rows = np.c_[own if table is None else table, np.eye(5)]
            shown = policy.explain(features=table, level=2 * special.ndtr(1) - 1).sort_index()
            assert_close(shown["mean"].to_numpy(), rows @ mean)
            stds = np.sqrt((rows @ covariance * rows).sum(1))
            assert_close((shown["high"] - shown["mean"]).to_numpy(), stds)
        policy.posterior._refit([0])


@pytest.mark.parametrize("in_context", [False, True])
def test_logistic_residuals_give_the_laplace_approximation(in_context, device):
    features, arms, y = world(2, count=600)
    scales = np.random.default_rng(0).normal(1, 1.0 * in_context, (600, 3))
    policy = greedy(bb.BayesianLogistic(features, 2.0, residual_std=0.5)).to(device)
    policy.tell(arms[:, None], y[:, None], context=scales if in_context else None)
    x, prior = np.c_[features[arms] * scales, np.eye(12)[arms]], np.array([4.0] * 3 + [0.25] * 12)
    mode = optimize.root(lambda w: w / prior + x.T @ (special.expit(x @ w) - y), np.zeros(15)).x
    curvature = special.expit(x @ mode) * special.expit(-x @ mode)
    covariance = np.linalg.inv(np.diag(1 / prior) + x.T * curvature @ x)
    rows = np.c_[features, np.eye(12)]
    upper = rows @ mode + np.sqrt((rows @ covariance * rows).sum(1))
    assert_close(policy.posterior.quantile(special.ndtr(1)), special.expit(upper), 1e-3)


def test_the_learned_variances_are_the_most_probable(monkeypatch, rng):
    monkeypatch.setattr(evidence, "_TOLERANCE", 1e-6)
    features, arms, _ = world(3, size=30, count=120)
    values = (features @ [1, 2, 0] + rng.normal(0, 0.5, 30))[arms] + rng.normal(size=120)
    posterior = bb.BayesianLinear(features)
    posterior.update(arms, values)
    x, same = (features / features.std(0))[arms], arms[:, None] == arms
    contrasts = np.linalg.svd(np.ones((1, 120)))[2][1:]  # these do not depend on the offset

    def cost(logs, imagined):
        prior, residual, noise = np.exp(logs)
        gram = contrasts @ (prior * x @ x.T + residual * same + noise * np.eye(120)) @ contrasts.T
        y, shares = contrasts @ values, np.array([3 * prior, residual, noise])
        fit = np.linalg.slogdet(gram)[1] + y @ np.linalg.solve(gram, y)
        return fit + imagined / noise - np.log(shares / shares.sum()) @ [1, 2.5, 1]

    stds = [float(it) for it in (posterior.prior_std, posterior.residual_std, posterior.noise_std)]
    best = optimize.minimize(cost, np.zeros(3), args=(stds[1] ** 2,)).x
    assert stds == pytest.approx(np.exp(best / 2), rel=0.02)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("per_round", [False, True])
def test_units_and_offsets_of_features_do_not_matter(model, per_round, rng):
    features, arms, y = world(4, count=80)
    tables = features + per_round * rng.normal(size=(81, 12, 3))
    tables = np.concatenate([tables, np.ones((81, 12, 1)), tables[..., :1] > 0.5], 2)
    shown = []
    for raw in (tables, tables * [1e5, 1e-4, -3, 7, 50] + [1.7e9, 0, 40, 2, 1]):
        policy = greedy(model(0 * raw[0] if per_round else raw[0]))
        for step in range(80):
            policy.tell([arms[step]], [y[step]], raw[step] if per_round else None)
        table = policy.explain(features=raw[80] if per_round else None, draws=1)
        shown.append(table.sort_index()[["mean", "low", "high"]].to_numpy())
    assert_close(*shown, 0.02 if per_round else 1e-5)


@pytest.mark.parametrize("model", MODELS)
def test_useless_features_do_not_hide_the_arms(model, rng):
    rates, arms = rng.uniform(0.05, 0.9, 20), rng.integers(20, size=8000)
    posterior = model(rng.normal(size=(20, 2)))
    posterior.update(arms, rng.random(8000) < rates[arms])
    assert_close(posterior.mean, rates, 0.07)
    assert 0.5 < ((posterior.mean.numpy() - rates) ** 2 / posterior.variance.numpy()).mean() < 2


@pytest.mark.parametrize("model", MODELS)
def test_conformance(model, device):
    features = torch.tensor(world(0, size=7)[0], device=device)
    bb.testing.check_posterior(lambda: model(features), order_tolerance=0.15)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("in_context", [False, True])
def test_arms_come_and_go_and_a_file_continues(model, in_context, tmp_path, rng):
    features, arms, y = world(5, count=3000)
    contexts = rng.normal(1, 0.3, (3000, 3)) if in_context else None
    whole = greedy(model(features[:11]), seed=0)
    whole.add_arms(features[11:])
    whole.tell(arms[:, None], y[:, None], context=contexts)
    pruned, kept = copy.deepcopy(whole), [1, 4, 5, 11]
    pruned.remove_arms([arm for arm in range(12) if arm not in kept])
    pruned.save(tmp_path / "pruned.bb")
    loaded = bb.load(tmp_path / "pruned.bb")
    for policy in (whole, pruned, loaded):
        policy.posterior._refit([0], learns=False)
    assert torch.equal(loaded.posterior.mean, pruned.posterior.mean)
    assert_close(pruned.posterior.mean, whole.posterior.mean[kept], 2e-3)
    for ours, theirs in zip(
        pruned.posterior.coefficients, whole.posterior.coefficients, strict=True
    ):
        assert_close(ours, theirs, 0.02)


def test_daily_means_give_the_noise_of_one_outcome(rng):
    features, arms, _ = world(6, count=400)
    counts = rng.integers(1, 500, 400)
    posterior = bb.BayesianLinear(features)
    posterior.update(arms, features[arms, 0] + rng.normal(0, 2 / counts**0.5), counts=counts)
    assert posterior.noise_std == pytest.approx(2, rel=0.12)


def test_equal_outcomes_bring_few_refits_and_the_first_other_brings_one(monkeypatch):
    refits, refit = [], hierarchical.HierarchicalRegression._refit
    monkeypatch.setattr(
        hierarchical.HierarchicalRegression, "_refit", lambda *it: refits.append(refit(*it))
    )
    posterior = bb.BayesianLinear(world(7)[0])
    for step in range(300):
        posterior.update([step % 12], [0.0])
    assert (before := len(refits)) < 30
    posterior.update([3], [5000.0])
    assert len(refits) == before + 1 and posterior.noise_std > 100


def test_one_coefficient_for_each_arm_needs_no_product(rng):
    posterior, design = bb.BayesianLinear(np.eye(130)), rng.integers(130, size=(40, 5))
    posterior.update_total(design, rng.normal(size=40))
    assert posterior._has_indicators() and posterior.residual_std == 0
    mean, variance = posterior.predict(np.eye(130))
    assert_close(posterior.mean, mean)
    assert_close(posterior.variance, variance)


@pytest.mark.parametrize("feedback", [None, bb.Total()])
def test_the_default_recovers_from_misleading_features(feedback):
    """To stay with the features costs 5,000."""
    x = np.linspace(-1, 1, 15)[:, None]
    means = x[:, 0] + 3 * np.exp(-20 * x[:, 0] ** 2)
    problem = bb.problems.Gaussian(means, bb.TopK(2), 0.5, features=x, feedback=feedback)
    assert final_regret(problem, bb.default_policy(problem), rounds=1500, runs=8).mean() < 500


def test_the_default_recovers_from_noiseless_totals_over_a_large_pool(rng):
    """To stay with wrong features costs several a round. The last run's are right."""
    x = rng.normal(size=(600, 2))
    means = x[:, 0] + np.array([[1], [1], [1], [0]]) * rng.normal(size=(4, 600))
    problem = bb.problems.Gaussian(means, bb.TopK(3), 0.0, features=x, feedback=bb.Total())
    regret = bb.simulate(problem, bb.default_policy(problem), rounds=3000, runs=4, records=3).regret
    last = regret["policy"].diff()[:, -1] / 1000
    assert last.max() < 0.6 and last[3] < 0.01


@pytest.mark.parametrize("residual_std", [0.0, 1.0])
def test_a_log_of_totals_gives_the_residuals(residual_std, device, rng):
    x, design = rng.normal(size=(40, 2)), rng.integers(40, size=(3000, 3))
    means = x[:, 0] + residual_std * rng.normal(size=40)
    posterior = bb.BayesianLinear(x).to(device)
    posterior.update_total(design, 3e9 + means[design].sum(1) + rng.normal(size=3000))
    errors = posterior.mean.cpu().numpy() - 1e9 - means
    assert posterior.residual_std.item() == pytest.approx(residual_std, rel=0.4, abs=0.25)
    assert np.abs(errors / posterior.variance.cpu().numpy() ** 0.5).max() < 4
    assert errors.std() < 0.03 + 0.15 * residual_std


def test_a_repeated_total_is_learned_but_not_its_parts(rng):
    x, design = rng.normal(size=(40, 1)), rng.integers(40, size=(100, 2))
    means, posterior = x[:, 0] + rng.normal(size=40), bb.BayesianLinear(x)
    for arms in (design, *np.tile([0, 1], (10, 200, 1))):
        posterior.update_total(arms, means[arms].sum(1) + 0.5 * rng.normal(size=len(arms)))
    assert posterior.mean[:2].sum() == pytest.approx(means[:2].sum(), abs=0.15)
    assert posterior.variance[:2].min() > 20 * 0.25 / 2000


def test_totals_beside_single_outcomes_new_arms_and_files(tmp_path, rng):
    x, design = rng.normal(size=(20, 2)), rng.integers(20, size=(30, 3))
    means, posterior = 50 + x[:, 0] + rng.normal(size=20), bb.BayesianLinear(x)
    for _ in range(2):
        arms = np.tile(np.arange(20), 10)
        posterior.update(arms, means[arms] + 0.1 * rng.normal(size=200))
        posterior.update_total(design, means[design].sum(1) + 0.1 * rng.normal(size=30))
    posterior.add_arms(x[:2] + 1)
    posterior.remove_arms([20])
    bb.Policy(posterior, bb.Greedy(), bb.TopK(3), bb.Total()).save(tmp_path / "policy.bb")
    twin = bb.load(tmp_path / "policy.bb").posterior
    for each in (posterior, twin):
        each.update_total(design, means[design].sum(1))
    assert_close(twin.mean, posterior.mean)
    assert np.abs(posterior.mean[:20].numpy() - means).max() < 0.2
    assert posterior.variance[20] > 0.3
