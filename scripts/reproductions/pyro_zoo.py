"""`PyroPosterior` against exact answers and long runs of NUTS, and in Thompson sampling.

`python -m reproductions.pyro_zoo [WORD ...]` takes the models whose names have such a word.
"""

import math
import pickle
import sys
from time import process_time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from scipy.optimize import least_squares

import bayesband as bb
from bayesband.posteriors.pyro.mcmc import nuts
from bayesband.posteriors.pyro.model import OPAQUE, PER_ROW, ArmModel
from bayesband.posteriors.pyro.rows import Rows
from bayesband.posteriors.pyro.variational import fit_guide
from reproductions import pyro_models as models
from reproductions.report import final_regret, table, with_error

FIRST, BETWEEN, LAST, BATCH = 300, 440, 100_000, 2000
NUTS_DRAWS = 2000


def world(model, count, seed):
    """Rows from one draw of the prior."""
    rng = np.random.default_rng(seed)
    arms = rng.integers(model.num_arms, size=count)
    contexts = rng.normal(size=(count, model.context_size or 0))
    extra = [torch.tensor(contexts)] * bool(model.context_size)
    torch.manual_seed(seed)
    trace = pyro.poutine.trace(model.function).get_trace(torch.tensor(arms), None, *extra)
    values = math.prod(it["value"] for name, it in trace.nodes.items() if name[0] == "y")
    return Rows.of(arms, values.numpy(), contexts)


def _of_rank_two(rows):
    """The latent factors' large-sample answer. NUTS does not mix along their thin, bent ridge."""
    counts = np.bincount(rows.arms)
    means, roots = np.bincount(rows.arms, rows.values) / counts, np.sqrt(counts)

    def product(factors):
        return (factors[:8].reshape(4, 2) @ factors[8:].reshape(2, 5)).ravel()

    start = np.random.default_rng(0).normal(size=18)
    fit = least_squares(lambda it: roots * (product(it) - means), start, jac="3-point")
    tangents = np.linalg.svd(fit.jac, full_matrices=False)[0][:, : 18 - 4]
    return torch.tensor(product(fit.x)), torch.tensor(np.linalg.norm(tangents, axis=1) / roots)


def reference(model, rows, context):
    """The means and standard deviations given every row, with nothing integrated out or thinned."""
    if model.function is models.revenue:
        exact = bb.BetaBernoulli(model.num_arms, 1, 4)
        exact.update(rows.arms, rows.values)
        return (models.PRICES * it for it in (exact.mean, exact.variance.sqrt()))
    if model.function is models.regression:
        exact = bb.BayesianLinear(models.FEATURES, 1.0, 1.0)
        exact.update(rows.arms, rows.values)
        return exact.mean, exact.variance.sqrt()
    if model.function is models.logistic_in_context and rows.size == LAST:
        model = model._replace(function=models.centred_logistic)
    if model.function is models.latent_factors and rows.size == LAST:
        return _of_rank_two(rows)
    if model.function is models.latent_factors:  # under known normal noise, the means say all
        counts, _, means, _ = rows.moments(model.num_arms)
        rows = Rows.of(np.arange(model.num_arms), means, None, counts)
    inspected = ArmModel(model.function, model.num_arms, model.context_size or 0)
    generator = torch.Generator().manual_seed(1)
    with inspected.running("failed"):
        # Counting equal rows only saves time.
        counts = inspected.form == PER_ROW
        density = inspected.density(
            rows.merged() if counts else rows, PER_ROW if counts else OPAQUE
        )
        points = nuts(density, fit_guide(density, None, generator), NUTS_DRAWS, generator).points
        draws = inspected.means_in(context, points) if len(context) else density.readings(points)
    return torch.tensor(draws.mean(0)), torch.tensor(draws.std(0))


def accuracy(words=(), seed=0):
    def row(name, model):
        rows, context = world(model, LAST, seed), np.ones(model.context_size or 0)
        posterior, cells, seconds = bb.PyroPosterior(*model), [], []
        for begin, end, step in (0, FIRST, FIRST), (FIRST, BETWEEN, 1), (BETWEEN, LAST, BATCH):
            start = process_time()
            for first in range(begin, end, step):
                arms, values, contexts, _ = rows.at(slice(first, min(first + step, end)))
                posterior.update(arms, values, context=contexts if len(context) else None)
            seconds.append(f"{process_time() - start:.2g}")
            moments = posterior.predict(context) if len(context) else None
            mean, variance = moments or (posterior.mean, posterior.variance)
            exact, std = reference(model, rows.at(slice(end)), context)
            errors = ((mean - exact) / std).abs().max(), (variance.sqrt() / std - 1).abs().max()
            text = "{:.2f}, {:.0%} ({})".format(*errors, posterior.diagnostics().method)
            cells.append(f"**{text}**" if errors[0] > 0.25 or errors[1] > 0.2 else text)
        return name, *cells, ", ".join(seconds)

    chosen = (it for it in models.ZOO.items() if not words or any(w in it[0] for w in words))
    title = "The worst arm's error: of its mean in standard deviations, and of its deviation"
    header = ["Model", "At a fit", "Between fits", f"After {LAST:,}", "Seconds for each"]
    table(title, header, (row(*it) for it in chosen))


def _rates(arms, values):
    rates = models.vector("rates", dist.Beta(2.0, 8.0))
    models.observe(dist.Bernoulli(rates[arms]), arms, values)
    return rates


def _rates_by_log_odds(arms, values):
    """The same model, in a form that is not seen to be conjugate."""
    rates = models.vector("misses", dist.Beta(8.0, 2.0)).neg() + 1
    models.observe(dist.Bernoulli(logits=rates.logit()[arms]), arms, values)
    return rates


def regret(runs=100, rounds=500):
    rates = np.random.default_rng(0).beta(2, 8, (runs, models.ARMS))
    problem = bb.problems.Bernoulli(rates, bb.TopK(2))
    posteriors = {
        "BetaBernoulli": bb.BetaBernoulli(models.ARMS, 2, 8),
        "PyroPosterior, conjugate": bb.PyroPosterior(_rates, models.ARMS),
        "PyroPosterior, by its draws": bb.PyroPosterior(_rates_by_log_odds, models.ARMS),
    }
    found = {
        name: final_regret(problem, bb.Policy(it, bb.Thompson(), problem.oracle), rounds, runs)
        for name, it in posteriors.items()
    }
    title = f"Thompson sampling on {runs} worlds from the prior, 2 of 8 arms, {rounds} rounds"
    table(title, list(found), [map(with_error, found.values())])


def memory(outcomes=200_000, batch=10_000):
    def row(name):
        model = models.ZOO[name]
        rows, posterior, held = world(model, outcomes, 0), bb.PyroPosterior(*model), []
        for first in range(0, outcomes, batch):
            arms, values, contexts, _ = rows.at(slice(first, first + batch))
            posterior.update(arms, values, context=contexts if model.context_size else None)
            held.append(len(pickle.dumps(posterior)) / 1e6)
        return name, *(f"{max(held[: len(held) // share]):.1f}" for share in (10, 1))

    names = "Normal, by group", "Student-t", "Logistic in a context"
    header = ["Model", f"Up to {outcomes // 10:,} outcomes", f"Up to {outcomes:,}"]
    table("The largest state between updates, as a pickle, in MB", header, map(row, names))


if __name__ == "__main__":
    accuracy(sys.argv[1:])
