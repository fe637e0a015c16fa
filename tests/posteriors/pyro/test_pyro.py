import copy
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from pyro_models import (
    ARMS,
    assert_agrees,
    click_data,
    clicks,
    conjugate_clicks,
    exact_normal,
    normal,
    normal_data,
    small,
    state,
)
from saved_examples import play
from scipy.stats import norm

import bayesband as bb
from bayesband.posteriors.pyro.beliefs import Tracker

TOLERANCE = {"svi": 0.12, "nuts": 0.25}


@pytest.fixture
def fits(monkeypatch):
    """The number of observations in each scheduled fit so far."""
    sizes, fitted = [], Tracker.fitted

    def counted(self, belief, moments, generator, is_due=True, is_current=False):
        sizes.extend([round(belief.rows.weights.sum())] * is_due)
        return fitted(self, belief, moments, generator, is_due, is_current)

    monkeypatch.setattr(Tracker, "fitted", counted)
    return sizes


@pytest.mark.parametrize("method", TOLERANCE)
@pytest.mark.parametrize(
    ("model", "exact", "data"),
    [
        (clicks, lambda: bb.BetaBernoulli(ARMS), click_data),
        (normal, exact_normal, normal_data),
    ],
)
def test_conjugate_models_agree_with_the_closed_form(method, model, exact, data, rng, fits):
    posterior, exact = bb.PyroPosterior(model, ARMS, method=method), exact()
    assert_agrees(posterior, exact, 0.15)
    for count in (100, 40):
        observations = data(rng, count)
        posterior.update(*observations), exact.update(*observations)
        assert_agrees(posterior, exact, TOLERANCE[method])
    assert fits == [100]


@pytest.mark.parametrize(("prior_std", "noise_std", "level"), [(1e4, 0.01, 600), (1e-6, 1e-6, 0)])
def test_any_unit_will_do(prior_std, noise_std, level, rng):
    posterior = small(partial(normal, prior_std=prior_std, noise_std=noise_std))
    arms = rng.integers(ARMS, size=80)
    values = rng.normal(level, noise_std, 80)
    posterior.update(arms, values)
    precision = prior_std**-2 + np.bincount(arms) / noise_std**2
    mean = np.bincount(arms, values) / noise_std**2 / precision
    assert np.allclose((posterior.mean.numpy() - mean) * precision**0.5, 0, atol=0.05)
    assert np.allclose(posterior.variance.numpy() * precision, 1, atol=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_are_joint_whatever_dtype_the_model_holds(dtype, rng):
    features = torch.tensor([[1, 0], [1, 1], [1, -1], [1, 2]], dtype=dtype)

    def model(arms, values):
        weights = pyro.sample("weights", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        means = pyro.deterministic("mean", features @ weights)
        pyro.sample("y", dist.Normal(means[arms], 0.5).to_event(1), obs=values)

    posterior, exact = small(model, num_draws=300), bb.BayesianLinear(features, 1.0, 0.5)
    observations = normal_data(rng, 30)
    posterior.update(*observations), exact.update(*observations)
    assert_agrees(posterior, exact, TOLERANCE["svi"])
    draws = posterior.sample(50)
    assert torch.allclose(2 * draws[:, 0], draws[:, 1] + draws[:, 2], atol=1e-5)


def branching(arms, values):
    means = pyro.sample("means", dist.Normal(torch.zeros(ARMS), 2.0).to_event(1))
    noise = 0.5 if means.abs().max() < 1e6 else 1.0
    pyro.sample("y", dist.Normal(means[arms], noise).to_event(1), obs=values)


def with_a_latent_per_observation(arms, values):
    means = pyro.sample("means", dist.Normal(torch.zeros(ARMS), 2.0).to_event(1))
    with pyro.plate("data", len(arms)):
        effects = pyro.sample("effects", dist.Normal(means[arms], 0.3))
        return pyro.sample("y", dist.Normal(effects, 0.4), obs=values)


def with_a_point_mass(arms, values):
    raw = pyro.sample("raw", dist.Normal(0.0, 1.0), sample_shape=(ARMS,))
    means = pyro.sample("means", dist.Delta(2.0 * raw).to_event(1))
    pyro.sample("y", dist.Normal(means[arms], 0.5).to_event(1), obs=values)


@pyro.poutine.reparam(config={"means": LocScaleReparam(0.0)})
def not_centred(arms, values):
    means = pyro.sample("means", dist.Normal(torch.zeros(ARMS), 2.0).to_event(1))
    for i in pyro.plate("data", len(values)):
        pyro.sample(f"y_{i}", dist.Normal(means[arms[i]], 0.5), obs=values[i])


@pytest.mark.parametrize(
    "model", [branching, with_a_latent_per_observation, with_a_point_mass, not_centred]
)
def test_awkward_ways_to_write_the_same_model(model, rng):
    posterior, exact = small(model, num_draws=200), exact_normal()
    for count in (ARMS, 6):
        observations = normal_data(rng, count)
        posterior.update(*observations), exact.update(*observations)
        assert_agrees(posterior, exact, TOLERANCE["svi"])


def test_a_likelihood_that_is_only_a_factor_counts_between_fits(rng, fits):
    def model(arms, values):
        means = pyro.sample("means", dist.Normal(torch.zeros(ARMS), 2.0).to_event(1))
        pyro.factor("likelihood", -2.0 * (values - means[arms]).square().sum())

    posterior, exact = small(model, num_draws=300), exact_normal()
    for count in (1500, 700):
        observations = normal_data(rng, count)
        posterior.update(*observations), exact.update(*observations)
    assert fits == [1500]
    assert_agrees(posterior, exact, TOLERANCE["svi"])


@pytest.mark.parametrize(("model", "tolerance"), [(conjugate_clicks, 1e-8), (clicks, 0.03)])
def test_conformance(model, tolerance, device):
    built = bb.PyroPosterior(model, ARMS, num_draws=400).to(device)
    bb.testing.check_posterior(partial(copy.deepcopy, built), order_tolerance=tolerance)


def test_fits_thin_out_and_memory_is_flat(rng, fits):
    posterior, exact = small(num_draws=400, refit_growth=2), bb.BetaBernoulli(ARMS)
    for arm, value in zip(*click_data(rng, 3000), strict=True):
        posterior.update([arm], [value]), exact.update([arm], [value])
    assert fits == [2**power for power in range(12)]
    assert posterior._beliefs[0].rows.size < 300
    assert torch.equal(posterior.counts, exact.counts)
    assert_agrees(posterior, exact, TOLERANCE["svi"])


def test_other_arms_learn_at_once_with_no_schedule(fits):
    def model(arms, values):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(level, 1.0).expand([len(arms)]).to_event(1), obs=values)
        return level.expand(ARMS)

    posterior = small(model, refit_growth=None)
    posterior.refit()
    posterior.update([0], [0.0])
    posterior.update([0] * 8, [5.0] * 8)
    assert fits == [1]
    assert np.allclose(posterior.mean, 4.0, atol=0.02)
    assert np.allclose(posterior.quantile(0.8), norm.ppf(0.8, 4, 0.1**0.5), atol=0.1)


def test_what_another_thread_tells_during_a_refit_is_kept(rng, monkeypatch):
    posterior, exact = small(refit_growth=None, num_draws=400), bb.BetaBernoulli(ARMS)
    first, late, fit = click_data(rng, 50), click_data(rng, 2), Tracker.fitted
    posterior.update(*first), exact.update(*first), exact.update(*late)

    def interrupted(*arguments):
        pool.submit(posterior.update, *late).result(timeout=60)
        return fit(*arguments)

    monkeypatch.setattr(Tracker, "fitted", interrupted)
    with ThreadPoolExecutor(1) as pool:
        posterior.refit()
    assert_agrees(posterior, exact, TOLERANCE["svi"])


@pytest.mark.parametrize(
    "rule",
    [
        *(bb.Thompson(), bb.Thompson(shared=True), bb.GuardedThompson(), bb.UCB(2.0)),
        *(bb.BayesUCB(), bb.UCB1(), bb.KLUCB(), bb.ExpectedImprovement()),
    ],
    ids=repr,
)
def test_every_rule_finds_the_best_arm(rule, rng):
    posterior = small()
    posterior.update(*click_data(rng, 400))
    bb.testing.check_acquisition(rule, posterior)
    assert bb.Policy(posterior, rule, bb.TopK(1), seed=0).ask().tolist() == [3]


def test_simulate_fits_each_run_and_leaves_the_policy_alone(device):
    oracle = bb.ShortestPath(bb.Graph([(0, 1), (1, 3), (0, 2), (2, 3)]), 0, 3)
    problem = bb.problems.Gaussian([[1, 1, 2, 2], [2, 2, 1, 1]], oracle, 0.5)
    policy = bb.Policy(small(normal, refit_growth=3), bb.Thompson(), oracle)
    before = state(policy.posterior)
    first, again = (
        bb.simulate(problem, policy, rounds=200, runs=2, device=device).regret["policy"]
        for _ in range(2)
    )
    assert torch.equal(first, again)
    assert (first[:, -1] < 30).all()
    assert torch.equal(state(policy.posterior), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_identically(duplicate, rng):
    posterior = small()
    posterior.update(*click_data(rng, 10))
    twin, more = duplicate(posterior), click_data(rng, 10)
    posterior.update(*more), twin.update(*more)
    assert torch.equal(state(posterior), state(twin))


class AsModule(PyroModule):
    def __init__(self):
        super().__init__()
        self.mu = PyroSample(dist.Normal(torch.zeros(ARMS), 2.0).to_event(1))

    def forward(self, arms, values):
        pyro.sample("y", dist.Normal(-self.mu[arms], 0.5).to_event(1), obs=-values)
        return self.mu


@pytest.mark.parametrize(
    ("model", "method"), [(clicks, "svi"), (normal, "nuts"), (AsModule(), "svi")]
)
def test_a_loaded_policy_continues_bit_for_bit(model, method, tmp_path, device, fits):
    posterior = small(model, method=method, num_draws=10, refit_growth=4)
    policy = bb.Policy(posterior, bb.Thompson(), bb.TopK(2), seed=0).to(device)
    play(policy, 3)
    policy.save(tmp_path / "saved.bb")
    with pytest.raises(ValueError, match="pass (posterior|model)="):
        bb.load(tmp_path / "saved.bb")
    loaded = bb.load(tmp_path / "saved.bb", model=model, device=device)
    assert play(loaded, 3) == play(policy, 3)
    assert torch.equal(state(loaded.posterior), state(posterior))
    assert fits == [2, 8, 8]


@pytest.mark.parametrize("model", [clicks, conjugate_clicks])
@pytest.mark.parametrize("value", [0.5, 2.0, -1.0])
def test_a_value_outside_the_support_is_refused_between_fits(model, value, rng):
    posterior = small(model)
    posterior.update(*click_data(rng, 50))
    before = state(posterior)
    with pytest.raises(ValueError, match="refuses these observations"):
        posterior.update([0, 1], [1.0, value])
    assert torch.equal(state(posterior), before)


def test_a_failed_fit_in_one_run_changes_no_run():
    def model(arms, values):
        pyro.factor("impossible", torch.where(values.max() > 9, -torch.inf, 0.0))
        return normal(arms, values)

    policy = bb.Policy(small(model).replicate(2, torch.device("cpu")), bb.Thompson(), bb.TopK(1))
    before = state(policy.posterior)
    with pytest.raises(ValueError, match="could not be fitted.*NaN or infinite"):
        policy.tell([[0], [0]], [[1.0], [10.0]])
    assert torch.equal(state(policy.posterior), before)
    assert policy.t == 1
    policy.tell([[0], [0]], [[1.0], [2.0]])
    assert policy.t == 2


@pytest.fixture
def improper(monkeypatch):
    monkeypatch.setattr("bayesband.posteriors.pyro.mcmc._BLOCKS", (8, 16))  # gives up sooner

    def model(arms, values):
        means = normal(arms, values)
        pyro.factor("unbounded", means.pow(4).sum())
        return means

    return model


def test_a_fit_that_cannot_converge_warns(improper):
    with pytest.warns(RuntimeWarning, match="not converged"):
        small(improper, num_draws=128).update([0], [1.0])


@pytest.mark.filterwarnings("error:.*not converged")
@pytest.mark.parametrize("seed", [3, 7])
def test_a_guide_that_became_singular_is_reported_as_not_converged(improper, seed):
    with pytest.raises(RuntimeWarning, match="not converged"):
        small(improper, num_draws=128, seed=seed)


def also(extra):
    return lambda arms, values: normal(arms, values) + extra()


def without_gradients(arms, values):
    means = torch.tensor([pyro.sample(f"m{i}", dist.Normal(0, 1)).item() for i in range(ARMS)])
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    pyro.sample("y", dist.Normal(means[arms], noise).to_event(1), obs=values)
    return means


def unsqueezed(plate):
    def model(arms, values):
        means = pyro.sample("means", dist.Normal(torch.zeros(ARMS), 1.0).to_event(1))
        with pyro.plate("data", len(arms)) if plate else nullcontext():
            pyro.sample("y", dist.Normal(means[arms, None], 1.0), obs=values)

    return model


def subsampled():
    with pyro.plate("rows", 10, subsample_size=2):
        return 0


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda arms: None, "TypeError"),
        (lambda arms, values: normal(arms, values)[arms], r"its result has the shape \[5\]"),
        (lambda arms, values: normal(arms, values).tolist(), "no tensor of means"),
        (lambda arms, values: torch.zeros(ARMS), "no latent"),
        (lambda arms, values: pyro.sample("m", dist.Normal(torch.zeros(ARMS), 1)), "observes no"),
        (also(lambda: pyro.sample("n", dist.Poisson(3.0))), "'n' is discrete"),
        (unsqueezed(plate=True), "invalid log_prob shape"),
        (unsqueezed(plate=False), "is broadcast to the shape"),
        (also(lambda: pyro.sample("mu", dist.Normal(0, 1))), "two sites are named 'mu'"),
        (also(random.Random(0).random), "random outside pyro.sample"),
        (also(subsampled), "'rows' subsamples"),
        (without_gradients, "loses its gradient"),
    ],
)
def test_a_model_that_breaks_the_contract_is_told_it(model, cause):
    with pytest.raises(ValueError, match=rf"(?s){cause}.*model\(arms, values\)"):
        small(model)
    assert not pyro.poutine.runtime.am_i_wrapped()


@pytest.mark.parametrize(
    "options",
    [
        *({"model": 3}, {"method": "mcmc"}, {"num_draws": 1}, {"num_draws": 10**9}),
        *(
            {"refit_growth": 0.5},
            {"kept_per_arm": 0},
            {"context_size": 0},
            {"guide": 3},
            {"seed": -1},
        ),
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}|limit"):
        small(**options)


def fitted(method="svi", seed=0):
    posterior = small(method=method, num_draws=10, seed=seed)
    posterior.update(*click_data(np.random.default_rng(0), 20))
    return state(posterior)


def global_state():
    return (
        *(torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        *(torch.get_default_dtype(), torch.distributions.Distribution._validate_args),
        *(dist.is_validation_enabled(), pyro.infer.is_validation_enabled()),
        {name: value.item() for name, value in pyro.get_param_store().items()},
    )


@pytest.mark.parametrize("method", TOLERANCE)
def test_global_state_neither_matters_nor_changes(method):
    expected = fitted(method)
    assert not torch.equal(fitted(method, seed=1), expected)
    with pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.random.fork_rng():
        pyro.param("means", torch.tensor(7.0))
        torch.manual_seed(1)
        torch.distributions.Distribution.set_default_validate_args(True)
        torch.set_default_dtype(torch.float64)
        try:
            before = global_state()
            with torch.inference_mode(), pyro.poutine.trace() as outer:
                assert torch.equal(fitted(method), expected)
            assert global_state() == before
            assert not outer.trace.nodes
        finally:
            torch.set_default_dtype(torch.float32)


def test_threads_disturb_neither_each_other_nor_the_global_generator():
    expected, reference = fitted(), torch.Generator().set_state(torch.get_rng_state())
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(fitted) for _ in range(3)]
        while not all(future.done() for future in futures):
            assert torch.equal(torch.rand(5000), torch.rand(5000, generator=reference))
    assert all(torch.equal(future.result(), expected) for future in futures)


def test_pyro_is_imported_on_use_and_leaves_validation_off():
    script = """
import sys, torch, bayesband as bb
torch.distributions.Distribution.set_default_validate_args(False)
bb.PyroPosterior, bb.HierarchicalBernoulli, bb.Policy, bb.simulate
assert "pyro" not in sys.modules
bb.HierarchicalBernoulli(3)
assert "pyro" in sys.modules and not torch.distributions.Distribution._validate_args
"""
    subprocess.run([sys.executable, "-c", script], check=True)
