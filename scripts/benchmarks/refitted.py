"""Posteriors that Pyro fits: a round between refits, and a fit."""

import copy

import numpy as np
import torch

import bayesband as bb
from benchmarks.bandits import attractions, clicks_from, live_round, settled
from benchmarks.harness import Row, Work

_OBSERVATIONS = 1000


def _click_model(num_items):
    import pyro
    from pyro.distributions import Bernoulli, Beta

    def model(arms, values):
        rates = pyro.sample("means", Beta(torch.ones(num_items), 1.0).to_event(1))
        pyro.sample("click", Bernoulli(rates[arms]).to_event(1), obs=values)

    return model


def _between_refits(posterior):
    policy = bb.Policy(posterior, bb.Thompson(), bb.TopK(4), bb.Cascade(), seed=0)
    work = settled(live_round(policy, clicks_from(attractions(posterior.num_arms, 4))))
    if hasattr(posterior, "refit"):
        posterior.refit()
    return work


def _first_fit(posterior):
    chance = np.random.default_rng(0)
    arms = chance.integers(posterior.num_arms, size=_OBSERVATIONS)
    clicks = chance.random(_OBSERVATIONS) < attractions(posterior.num_arms, 4)[arms]
    return Work(lambda: copy.deepcopy(posterior).update(arms, clicks), calls_per_turn=1)


def _pyro_svi(num_items, steps=1000):
    """What a user would write: an automatic guide and Adam."""
    import pyro
    from pyro.infer import SVI, Trace_ELBO, autoguide

    chance, model = np.random.default_rng(0), _click_model(num_items)
    arms = chance.integers(num_items, size=_OBSERVATIONS)
    clicks = chance.random(_OBSERVATIONS) < attractions(num_items, 4)[arms]
    data = torch.tensor(arms), torch.tensor(clicks, dtype=torch.float32)

    def fit():
        with pyro.get_param_store().scope():
            guide = autoguide.AutoMultivariateNormal(model)
            svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
            for _ in range(steps):
                svi.step(*data)

    return Work(fit, calls_per_turn=1)


def rows():
    for size in (16, 1000):
        for posterior in (
            bb.PyroPosterior(_click_model(size), size, refit_growth=None),
            bb.HierarchicalBernoulli(size, refit_growth=None),
        ):
            label = f"ask + tell Thompson between refits, {type(posterior).__name__}, L={size:,}"
            conjugate = _between_refits(bb.BetaBernoulli(size))
            yield Row(label, _between_refits(posterior), conjugate, "BetaBernoulli")
    label, model = f"a first fit to {_OBSERVATIONS:,} clicks", _click_model(16)
    ours = _first_fit(bb.PyroPosterior(model, 16))
    yield Row(f"{label}, svi, L=16", ours, _pyro_svi(16), "pyro.infer.SVI, 1,000 steps", turns=3)
    ours = _first_fit(bb.PyroPosterior(model, 16, method="nuts"))
    yield Row(f"{label}, nuts, L=16", ours, turns=3)
    ours = _first_fit(bb.HierarchicalBernoulli(1000, np.arange(1000) % 10))
    yield Row(f"{label}, HierarchicalBernoulli, L=1,000 in 10 groups", ours, turns=3)
