"""Gaussian processes at scale, against BoTorch's sample paths and GPyTorch's sparse regression."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch

import bayesband as bb
from benchmarks.harness import Row, Work, print_row

_POINTS_PER_BOTORCH_CHUNK = 1 << 12
_HELD_OUT, _NOISE = 5000, 0.1
# GPyTorch's fit stops this close to our held-out log-likelihood, or after so many epochs.
_CLOSE, _MOST_EPOCHS = 0.01, 2


def botorch_draws(model, n, pool, size=_POINTS_PER_BOTORCH_CHUNK, with_grads=True):
    """The values [n, size] of BoTorch's paths, a chunk of the pool at a time."""
    from botorch.sampling.pathwise import draw_matheron_paths

    paths = draw_matheron_paths(model, torch.Size([n]))
    # Only when the points need a gradient does torch use one matrix product for all the paths.
    # Otherwise it expands the features for each path, which is far slower and may not fit.
    return (paths(chunk.detach().requires_grad_(with_grads)).detach() for chunk in pool.split(size))


def wide_draws():
    from botorch.models import SingleTaskGP

    pool = torch.rand(50_000, 35, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    model = SingleTaskGP(pool[:200], pool[:200, :5].sin().sum(1, keepdim=True)).eval()
    model.requires_grad_(False)
    posterior = bb.GaussianProcess.from_botorch(model, pool)
    for n, target in (1, 4), (96, 8):
        label = f"{n} joint GP draw{'s' * (n > 1)} over 50,000 x 35, n=200"
        peers = {"BoTorch": False, "BoTorch, points that require a gradient": True}
        for name, with_grads in list(peers.items())[:n]:
            draw = partial(botorch_draws, model, n, pool, 1024, with_grads)
            peer = Work(lambda draw=draw: list(draw()), calls_per_turn=1)
            peer.rehearsal, is_quick = lambda draw=draw: next(draw()), with_grads or n == 1
            works = Work(partial(posterior.sample, n)), peer
            yield Row(label, *works, name, None if with_grads else target, turns=1 + 2 * is_quick)


class Regression:
    """`n` noisy observations in six dimensions, some held out, and candidates to draw at."""

    def __init__(self, n, num_candidates, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        points = torch.rand(
            n + _HELD_OUT + num_candidates, 6, generator=generator, dtype=torch.float64
        )
        values = (5 * points).sin().sum(1) / 2 + points[:, 0] * (3 * points[:, 1]).cos()
        values += _NOISE * torch.randn(len(points), generator=generator, dtype=torch.float64)
        sizes = n, _HELD_OUT, num_candidates
        self.points, self.held_out, self.candidates = points.to(device).split(sizes)
        self.values, self._answers, _ = values.to(device).split(sizes)

    def fit_and_draw(self):
        posterior = bb.GaussianProcess(self.points)
        posterior.update(range(len(self.points)), self.values)
        posterior.sample_paths(96)(self.candidates)
        return posterior

    def log_likelihood(self, mean, variance):
        squares = (self._answers - mean).square() / variance
        return -0.5 * float((squares + (2 * math.pi * variance).log()).mean())

    def ours(self):
        posterior = self.fit_and_draw()
        mean, variance = posterior.predict(self.held_out)
        return self.log_likelihood(mean, variance + posterior.noise_std**2)

    def with_gpytorch(self, goal=math.inf, inducing=1024):
        """Its variational GP, by natural gradients on minibatches. Gives the likelihood reached."""
        import gpytorch
        from botorch.models import SingleTaskVariationalGP

        points, values = self.points, self.values[:, None]
        kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=6))
        kernel.base_kernel.lengthscale, kernel.outputscale = 1.5, 5.0
        natural = gpytorch.variational.NaturalVariationalDistribution(inducing)
        model = SingleTaskVariationalGP(
            points[:inducing],
            values[:inducing],
            covar_module=kernel,
            inducing_points=points[:inducing].clone(),
            learn_inducing_points=False,
            variational_distribution=natural,
            likelihood=gpytorch.likelihoods.GaussianLikelihood(),
        ).to(points)
        model.likelihood.noise = 2 * _NOISE**2
        bound = gpytorch.mlls.VariationalELBO(model.likelihood, model.model, len(points))
        others = [*model.model.hyperparameters(), *model.likelihood.parameters()]
        searches = (
            gpytorch.optim.NGD(model.model.variational_parameters(), len(points), lr=0.1),
            torch.optim.Adam(others, lr=0.05),
        )
        batches = list(zip(points.split(2048), self.values.split(2048), strict=True)) * _MOST_EPOCHS
        for step, (x, y) in enumerate(batches, 1):
            # These rates average the minibatches, with more weight on the later ones.
            searches[0].param_groups[0]["lr"] = 2 / (step + 1)
            searches[1].param_groups[0]["lr"] = 0.1 / step**0.5
            model.train().zero_grad()
            (-bound(model.model(x), y)).backward()
            for search in searches:
                search.step()
            if step % 25 == 0 or step == len(batches):
                with torch.no_grad():
                    found = model.posterior(self.held_out, observation_noise=True)
                    reached = self.log_likelihood(found.mean[:, 0], found.variance[:, 0])
                if reached > goal - _CLOSE:
                    break
        list(botorch_draws(model.eval().requires_grad_(False), 96, self.candidates))
        return reached


def rows():
    yield from wide_draws()
    data, tenth, reached = Regression(100_000, 50_000), Regression(10_000, 5000), []
    few = Regression(200, 100)
    ours = Work(lambda: reached.append(data.ours()), calls_per_turn=1, rehearsal=few.ours)
    peer = Work(lambda: reached.append(data.with_gpytorch(reached[0])), calls_per_turn=1)
    peer.rehearsal = partial(few.with_gpytorch, inducing=50)
    label = "GP fit to 100,000 observations in 6-d, then 96 draws over 50,000"
    yield Row(label, ours, peer, "GPyTorch", 2, turns=1)
    print_row(
        "its held-out log-likelihood", f"{reached[0]:.3f}", "GPyTorch", f"{reached[-1]:.3f}", "", ""
    )
    yield Row("the same with a tenth of each", replace(ours, call=tenth.fit_and_draw), turns=1)
