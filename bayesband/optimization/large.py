"""The optimizer's process for thousands of results, where a step cannot pay for a fresh Cholesky
factor, nor for the exact variance of every design."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from bayesband.posteriors.gp.process import LEAST_NOISE, Conditioned, Process, chunks, factorise

LEAST_SITES = 1000
_BLOCK, _PROBES, _POINTS_AT_ONCE = 64, 128, 512


class CholeskyCache:
    """Cholesky factors for a list of sites that grows.

    That of all whole blocks of sites is kept, and extended by the rest. So a factor depends on its
    arguments alone, to the last bit, and a saved optimizer needs no record of earlier ones.
    """

    def __init__(self) -> None:
        self._kept: tuple[Process, Tensor, Tensor] | None = None

    def __call__(self, prior: Process, sites: Tensor, noise: Tensor) -> Tensor:
        """For the encoded `sites` [n, D], with the variances `noise` [n]."""
        split = len(sites) // _BLOCK * _BLOCK
        head, rest = self._head(prior, sites[:split], noise[:split]), sites[split:]
        if len(rest) == 0:
            return head
        known = torch.linalg.solve_triangular(
            head.mT, prior.covariance(rest, sites[:split]), upper=True, left=False
        )
        unknown = prior.covariance(rest, rest) - known @ known.mT + noise[split:].diag()
        corner, failed = torch.linalg.cholesky_ex(unknown)
        if failed:
            return factorise(prior.covariance(sites, sites), noise)
        # By columns, as LAPACK has it. NumPy asks for large pages, which fill quicker.
        whole = torch.from_numpy(np.empty((len(sites), len(sites)))).mT
        whole[:split, :split], whole[:split, split:] = head, 0.0
        whole[split:, :split], whole[split:, split:] = known, corner
        return whole

    def _head(self, prior: Process, sites: Tensor, noise: Tensor) -> Tensor:
        key, kept = torch.column_stack([sites, noise]), self._kept
        if kept is None or kept[0] is not prior or not torch.equal(kept[1], key):
            self._kept = kept = None  # frees the old factor first
            self._kept = kept = prior, key, factorise(prior.covariance(sites, sites), noise)
        return kept[2]


class Large(Conditioned):
    """The same process as `Conditioned`, with its factor from a `cache`."""

    def __init__(
        self, prior: Process, sites: Tensor, values: Tensor, noise: Tensor, cache: CholeskyCache
    ) -> None:
        self._cache = cache
        super().__init__(prior, sites, values, noise)

    def predict(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """In larger parts than usual, since each has to read the whole factor."""
        parts = (self.encode(part) for part in points.split(_POINTS_AT_ONCE))
        means, variances = zip(*((self.mean(it), self.variance(it)) for it in parts), strict=True)
        return torch.cat(means), torch.cat(variances)

    def means_at_sites(self) -> Tensor:
        return self._values - self._noise * self._site_weights

    def predict_roughly(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The exact mean and a guess at the variance [M], in O(n) a point. The guess is a fixed
        fraction of what the one site that says most would leave."""
        prior, encoded = self._prior, self._prior.encode(points)
        mean, variance = prior.mean(encoded).clone(), prior.variance(encoded).clone()
        for part in chunks(len(points), len(self._sites), self.device, least=16):
            covariance = prior.covariance(encoded[part], self._sites)
            mean[part] += covariance @ self._site_weights
            variance[part] -= self._most_explained(covariance)
        return mean, self._fraction * variance.clamp(min=0.0)

    def _factorised(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.maximum(noise, LEAST_NOISE * self._prior.variance(self._sites))
        return noise, self._cache(self._prior, self._sites, noise)

    def _most_explained(self, covariance: Tensor) -> Tensor:
        return covariance.mul_(self._inverse_stds).amax(1).square()

    @cached_property
    def _inverse_stds(self) -> Tensor:
        return (self._prior.variance(self._sites) + self._noise).rsqrt()

    @cached_property
    def _fraction(self) -> float:
        """The median for the latest sites. Their variances given those before are in the factor."""
        latest, earlier = self._sites[-_PROBES:], len(self._sites) - _PROBES
        covariance = self._prior.covariance(latest, self._sites).tril_(earlier - 1)
        bounds = self._prior.variance(latest) - self._most_explained(covariance)
        exact = (self._cholesky.diagonal().square() - self._noise)[earlier:]
        return float((exact / bounds.clamp(min=1e-300)).clamp(1e-6, 1).median())

    @cached_property
    def _site_weights(self) -> Tensor:
        return self.site_weights()
