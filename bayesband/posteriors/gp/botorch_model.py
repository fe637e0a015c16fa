"""A Gaussian posterior as a BoTorch model."""

from __future__ import annotations

from typing import Any

import torch
from botorch.models.model import Model
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from bayesband.posteriors.gaussian import GaussianPosterior

# As a fraction of the largest variance, so that BoTorch can factorise points that coincide.
_JITTER = 1e-10


class PosteriorModel(Model):
    """See `to_botorch`."""

    num_outputs = 1
    batch_shape = torch.Size()

    def __init__(self, belief: GaussianPosterior) -> None:
        super().__init__()
        self.belief = belief

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """The joint belief at `X` [..., q, d], differentiable in X."""
        process = self.belief.process()
        if X.dim() < 2 or X.shape[-1] != process.dimensions:
            raise ValueError(f"X must be [..., q, {process.dimensions}], but is {tuple(X.shape)}")
        encoded = process.encode(X.to(process.device, torch.float64))
        covariance, variance = process.covariance(encoded, encoded), process.variance(encoded)
        diagonal = variance + _JITTER * variance.detach().amax(-1, keepdim=True) + 1e-300
        if isinstance(observation_noise, Tensor):
            diagonal = diagonal + observation_noise.squeeze(-1)
        elif observation_noise:
            diagonal = diagonal + self.belief.noise_std.square()
        covariance = covariance.diagonal_scatter(diagonal, dim1=-2, dim2=-1)
        joint = MultivariateNormal(
            process.mean(encoded).to(X), to_linear_operator(covariance.to(X))
        )
        posterior = GPyTorchPosterior(joint)
        return posterior if posterior_transform is None else posterior_transform(posterior)

    def __repr__(self) -> str:
        return f"to_botorch({self.belief!r})"


def to_botorch(posterior: GaussianPosterior) -> Model:
    """A BoTorch model that follows `posterior` as it is updated.

    Its inputs are a `GaussianProcess`'s points or a `BayesianLinear`'s features, anywhere and not
    only at the arms; after `from_covariance` they are arm numbers, [..., q, 1].
    """
    if not isinstance(posterior, GaussianPosterior):
        raise ValueError(
            f"to_botorch needs a GaussianProcess or BayesianLinear, not {type(posterior).__name__}"
        )
    posterior.process()
    return PosteriorModel(posterior)
