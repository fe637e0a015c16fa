"""The hierarchical model solved from each arm's Gram matrix, and its variances learned.

A Gram matrix [B, L, 1 + C, 1 + C] sums the weighted outer products of (y, x), where x starts with a
constant. Variances are learned by MacKay's (1992) fixed point for the marginal likelihood, under
wide priors around their defaults.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bayesband.posteriors.contextual.sharing import Sharing

# The share of the outcomes' variance that is first expected of each group of weights. The rows are
# an arm's own, those common to all, and those of item features. The columns are the constant, the
# kernel features and the context's columns.
LEVELS = [[0.05, 0.3, 1.5], [1.0, 0.1, 0.03], [0.1, 0.1, 0.1]]
# The logs of the levels and of the relevances have normal priors, with these deviations.
_LEVEL_STD, _RELEVANCE_STD = 2.4, 1.4
# Imagined arms at the default level of the constant. Were that to collapse, the arms would seem
# alike, and nothing would be tried that could correct it.
_IMAGINED_ARMS = 1.0
_IMAGINED_OUTCOMES = 30.0
"""They hold an arm's noise at that of all arms."""


class Variances(NamedTuple):
    own: Tensor  # [B, C]
    shared: Tensor  # [B, S]
    noise: Tensor  # [B, L]


class Solution(NamedTuple):
    """The state of the filters, and what the arms tell of their prior means g."""

    means: Tensor  # [B, L, C], given g = 0
    factors: Tensor  # [B, L, C, C]
    shared_mean: Tensor  # [B, S]
    shared_factor: Tensor  # [B, S, S]
    precisions: Tensor  # [B, L, C, C], about g


def _inverse_root(information: Tensor) -> Tensor:
    """T with T' T = inverse(I + information), which is overwritten."""
    diagonal = information.diagonal(dim1=-2, dim2=-1)
    diagonal.mul_(1.0 + 1e-14).add_(1.0)
    root, failures = torch.linalg.cholesky_ex(information)
    identity = torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
    inverse = torch.linalg.solve_triangular(root, identity, upper=False)
    if failures.any():  # rounding in a vast matrix has swamped the identity
        values, vectors = torch.linalg.eigh(information[failures > 0])
        floor = (1e-15 * values[:, -1:]).clamp(min=1.0)
        inverse[failures > 0] = vectors.mT * values.maximum(floor).rsqrt()[:, :, None]
    return inverse


def solve(gram: Tensor, variances: Variances, sharing: Sharing) -> Solution:
    std, noise = variances.own.sqrt()[:, None], variances.noise[:, :, None]
    outer = std[..., None] * std[..., None, :]
    factors = _inverse_root((gram[..., 1:, 1:] * outer).div_(noise[..., None]))
    covariances = factors.mT @ factors
    whitened = (covariances @ (gram[..., 1:, 0] * std / noise)[..., None])[..., 0]
    # I - covariance would lose all its digits where the data are faint against the prior.
    is_faint = (gram.diagonal(0, 2, 3)[..., 1:] * std.square() / noise).sum(2) < 1e-6
    precisions = covariances.neg_()
    precisions.diagonal(0, 2, 3).add_(1.0)
    precisions /= outer
    precisions[is_faint] = gram[is_faint][:, 1:, 1:] / noise[is_faint][..., None]
    scales = variances.shared.sqrt()
    pooled = sharing.pooled_precision(precisions) * (scales[:, :, None] * scales[:, None])
    shared_factor = scales[:, :, None] * _inverse_root(pooled).mT
    evidence = sharing.pooled(whitened / std)[:, :, None]
    shared_mean = (shared_factor @ (shared_factor.mT @ evidence))[:, :, 0]
    return Solution(
        whitened * std, factors.mul_(std[..., None, :]), shared_mean, shared_factor, precisions
    )


def own_weights(solution: Solution, own: Tensor, prior_means: Tensor) -> Tensor:
    """The posterior mean [B, L, C] of each arm's weights, less its `prior_means`."""
    return solution.means - own[:, None] * (solution.precisions @ prior_means[..., None])[..., 0]


def marginals(solution: Solution, own: Tensor, sharing: Sharing) -> tuple[Tensor, Tensor]:
    """The posterior mean [B, L, C] and covariance [B, L, C, C] of each arm's weights."""
    prior_means = sharing.means(solution.shared_mean)
    conditional = solution.factors.mT @ solution.factors
    pull = conditional / own[:, None, None]
    shared = sharing.covariances(solution.shared_factor @ solution.shared_factor.mT)
    means = prior_means + own_weights(solution, own, prior_means)
    return means, conditional + pull @ shared @ pull.mT


class Scales(NamedTuple):
    """A weight's prior variance is a product of its group's level and of relevances."""

    levels: Tensor  # [B, 3, 3], as `LEVELS`
    relevance: Tensor  # [B, 3, C], of each basis function, for each row of the levels
    item_relevance: Tensor  # [B, D]
    noise: Tensor  # [B, L]


class Fit:
    """Learns the scales from Gram matrices whose outcomes have the variance `unit` [B].

    `kinds` [C] gives each basis function's column of the levels, and `base` [B, C] its variance at
    the level 1.
    """

    def __init__(
        self,
        gram: Tensor,
        degrees: Tensor,
        sharing: Sharing,
        kinds: Tensor,
        base: Tensor,
        unit: Tensor,
        has_spread: Tensor,
    ) -> None:
        self.unit, self.has_spread = unit[:, None], has_spread
        self.gram, self.degrees, self.sharing, self.base = gram, degrees, sharing, base
        size = len(kinds)
        # One list of weights: an arm's own, then the shared ones.
        self.basis_of = torch.cat([torch.arange(size, device=kinds.device), sharing.basis_of])
        self.item_of = torch.cat([torch.zeros_like(kinds), sharing.item_of])
        rows = torch.cat([torch.zeros_like(kinds), 1 + sharing.item_of.clamp(max=1)])
        self.level_of, self.relevance_of = 3 * rows + kinds[self.basis_of], size * rows
        self.relevance_of += self.basis_of

    def variances(self, scales: Scales) -> Variances:
        every = self.base[:, self.basis_of] * scales.levels.flatten(1)[:, self.level_of]
        every *= scales.relevance.flatten(1)[:, self.relevance_of]
        every *= scales.item_relevance[:, self.item_of]
        return Variances(every[:, : self.sharing.size], every[:, self.sharing.size :], scales.noise)

    def improved(self, scales: Scales, variances: Variances, solution: Solution) -> Scales:
        """One step. `solution` is that under `variances`."""
        own, shared, _ = variances
        covariance = solution.shared_factor @ solution.shared_factor.mT
        prior_means, precisions = self.sharing.means(solution.shared_mean), solution.precisions
        deviations = own_weights(solution, own, prior_means)
        through = precisions @ self.sharing.covariances(covariance)
        # How far the data determine each weight, from 0 to 1.
        determined = own[:, None] * (precisions.diagonal(0, 2, 3) - (through * precisions).sum(3))
        fitted = determined.sum(2) + through.diagonal(0, 2, 3).sum(2)
        noise = self._noise(prior_means + deviations, fitted)
        prior = torch.cat([own, shared], 1).clamp(min=1e-300)
        squares = torch.cat([deviations.square().sum(1), solution.shared_mean.square()], 1) / prior
        of_shared = (shared - covariance.diagonal(0, 1, 2)) / shared.clamp(min=1e-300)
        counts = torch.cat([determined.sum(1), of_shared], 1).clamp(min=0.0)

        def refitted(
            old: Tensor, index: Tensor, default: Any, std: float, imagined: Any = 0.0
        ) -> Tensor:
            members = (index[:, None] == torch.arange(old[0].numel(), device=old.device)).double()
            total, count = ((it @ members).view_as(old) for it in (squares, counts))
            # Where `up` equals `down`, the marginal posterior of log(old) is stationary.
            pull = 2.0 / std**2
            excess = pull * (old / default).log()
            up = total + imagined * default / old + (-excess).clamp(min=0.0)
            down = count + imagined + excess.clamp(min=0.0)
            ratio = (up + 2 * pull) / (down + 2 * pull)
            squares.div_(ratio.flatten(1)[:, index])  # the next factor sees only what is left
            return old * ratio

        defaults, imagined = own.new_tensor(LEVELS), own.new_tensor([_IMAGINED_ARMS, 0.0, 0.0])
        levels = refitted(scales.levels, self.level_of, defaults, _LEVEL_STD, imagined)
        relevance = refitted(scales.relevance, self.relevance_of, 1.0, _RELEVANCE_STD)
        items = refitted(scales.item_relevance, self.item_of, 1.0, _RELEVANCE_STD)
        relevance[:, :, 0] = items[:, 0] = 1.0  # these have levels to themselves
        improved = Scales(levels, relevance, items, noise)
        for new, old in zip(improved, scales, strict=True):
            new[~self.has_spread] = old[~self.has_spread]  # equal outcomes tell of no scale
        return improved

    def _noise(self, weights: Tensor, fitted: Tensor) -> Tensor:
        residual = torch.nn.functional.pad(weights, (1, 0), value=-1.0)
        squares = (residual * (self.gram @ residual[..., None])[..., 0]).sum(2).clamp(min=0.0)
        free = (self.degrees - fitted).clamp(min=0.0)
        common = (squares.sum(1, keepdim=True) + self.unit) / (free.sum(1, keepdim=True) + 1.0)
        own = (squares + _IMAGINED_OUTCOMES * common) / (free + _IMAGINED_OUTCOMES)
        return own.maximum(common)  # an arm that has not yet paid must not seem to be certain
