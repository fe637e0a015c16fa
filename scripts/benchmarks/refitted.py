"""Posteriors that Pyro fits: a round between refits, and a fit."""

import copy

import numpy as np
import torch

import bayesband as bb
from benchmarks.bandits import attractions, clicks_from, live_round, settled
from benchmarks.harness import Row, Work

_OBSERVATIONS = 1000
# The fewest of 500, 1,000, 2,000 and so on with which every arm is within 0.25 deviations and 20%.
_NUMPYRO_STEPS = 2000


def _click_model(num_items):
    import pyro
    from pyro.distributions import Bernoulli, Beta

    def model(arms, values):
        rates = pyro.sample("means", Beta(torch.ones(num_items), 1.0).to_event(1))
        pyro.sample("click", Bernoulli(rates[arms]).to_event(1), obs=values)

    return model


def shared_prior_model(num_items):
    import pyro
    from pyro.distributions import Bernoulli, Beta, LogNormal

    def model(arms, values):
        shapes = pyro.sample("shapes", LogNormal(torch.tensor([0.0, 2.0]), 1.0).to_event(1))
        rates = pyro.sample("means", Beta(shapes[0].expand(num_items), shapes[1]).to_event(1))
        pyro.sample("click", Bernoulli(rates[arms]).to_event(1), obs=values)

    return model


def logistic(library, distributions, num_arms):
    """Hierarchical logistic regression, in Pyro or in NumPyro. With a context, each arm has an
    intercept and all share the slopes."""

    def model(arms, values, context=None):
        level = library.sample("level", distributions.Normal(0.0, 2.0))
        spread = library.sample("spread", distributions.LogNormal(0.0, 1.0))
        with library.plate("arms", num_arms):
            own = library.sample("own", distributions.Normal(level, spread))
        log_odds = own[arms]
        if context is not None:
            with library.plate("columns", context.shape[1]):
                slopes = library.sample("slopes", distributions.Normal(0.0, 1.0))
            log_odds = log_odds + context @ slopes
        with library.plate("rows", len(arms)):
            library.sample("click", distributions.Bernoulli(logits=log_odds), obs=values)
        return own if context is None else log_odds

    return model


def _large_fits(width, num_arms=500, count=100_000):
    """Ours, and NumPyro's SVI with its compilation. Each gives draws of the intercepts."""
    import jax
    import numpyro
    import pyro
    from numpyro.infer import SVI, Trace_ELBO, autoguide

    rng = np.random.default_rng(0)
    arms, context = rng.integers(num_arms, size=count), rng.normal(size=(count, width))
    log_odds = rng.normal(-2, 0.7, num_arms)[arms] + context @ rng.normal(0, 0.5, width)
    clicks, context = 1.0 * (rng.logistic(size=count) < log_odds), context if width else None

    def ours():
        model = logistic(pyro, pyro.distributions, num_arms)
        posterior = bb.PyroPosterior(model, num_arms, width or None)
        posterior.update(arms, clicks, context=context)
        return posterior.latents()["own"].numpy()

    def theirs(steps=_NUMPYRO_STEPS):
        jax.clear_caches()
        model = logistic(numpyro, numpyro.distributions, num_arms)
        guide, key = autoguide.AutoNormal(model), jax.random.key(0)
        adam = numpyro.optim.Adam(lambda step: 0.1 * 0.02 ** (step / steps))
        fit = SVI(model, guide, adam, Trace_ELBO()).run(
            key, steps, arms, clicks, context, progress_bar=False
        )
        return np.asarray(guide.sample_posterior(key, fit.params, sample_shape=(1000,))["own"])

    return ours, theirs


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


def rows():
    import pyro

    for size in (16, 100, 1000):
        logit_normal = logistic(pyro, pyro.distributions, size)
        for name, posterior in {
            "a Beta model": bb.PyroPosterior(_click_model(size), size),
            "with a shared prior": bb.PyroPosterior(shared_prior_model(size), size),
            "logit-normal, with its refits": bb.PyroPosterior(logit_normal, size),
            "HierarchicalBernoulli": bb.HierarchicalBernoulli(size, refit_growth=None),
        }.items():
            if size == 1000 and name.startswith("logit"):  # its first rounds take minutes
                continue
            label = f"ask + tell Thompson, {name}, L={size:,}"
            conjugate = _between_refits(bb.BetaBernoulli(size))
            target = 1 / 3 if name == "a Beta model" else None
            yield Row(label, _between_refits(posterior), conjugate, "BetaBernoulli", target)
    for width in (0, 3):
        fits = zip(_large_fits(width), _large_fits(width, 20, 300), strict=True)
        ours, theirs = (Work(fit, calls_per_turn=1, rehearsal=small) for fit, small in fits)
        label = f"hierarchical logistic, 500 arms, 100,000 rows, {width} context columns"
        yield Row(label, ours, theirs, "NumPyro's SVI", 2, turns=1)
    label, model = (
        f"a first fit to {_OBSERVATIONS:,} clicks",
        logistic(pyro, pyro.distributions, 16),
    )
    for method in ("svi", "nuts"):
        ours = _first_fit(bb.PyroPosterior(model, 16, method=method))
        yield Row(f"{label}, logit-normal, {method}, L=16", ours, turns=1)
    ours = _first_fit(bb.HierarchicalBernoulli(1000, np.arange(1000) % 10))
    yield Row(f"{label}, HierarchicalBernoulli, L=1,000 in 10 groups", ours, turns=3)
