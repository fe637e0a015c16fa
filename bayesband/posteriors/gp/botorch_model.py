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
    """The BoTorch model that `to_botorch` gives, with one output and no batch shape.

    Args:
        belief: The posterior that it follows, which is not copied.
    """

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
        """The joint normal distribution at some points, differentiable in them.

        Args:
            X: [..., q, d], for q points that are taken jointly.
            output_indices: Not used, since there is one output.
            observation_noise: Whether to add the noise's variance, or the variances to add,
                [..., q, 1].
            posterior_transform: A BoTorch transform to apply to the result.

        Returns:
            A `GPyTorchPosterior`, whose mean is [..., q, 1].
        """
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
    """A BoTorch model that follows a posterior as it is updated, for BoTorch's acquisitions.

    It serves analytic and Monte Carlo acquisitions, but not those that need `fantasize`.

    Args:
        posterior: An unbatched `GaussianProcess` or `BayesianLinear`.

    Returns:
        A model whose inputs [..., q, d] are the process's points or the linear model's features,
        anywhere and not only at the arms. After `from_covariance` they are arm numbers,
        [..., q, 1].
    """
    if not isinstance(posterior, GaussianPosterior):
        raise ValueError(
            f"to_botorch needs a GaussianProcess or BayesianLinear, not {type(posterior).__name__}"
        )
    posterior.process()
    return PosteriorModel(posterior)
