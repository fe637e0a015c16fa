"""What the arms share: arm a's weights have the prior mean g_a = sum_k items[a, k] shared[k].

`items` [L, D] starts with a constant. Its first `rank` columns have a weight for each of the C
basis functions. The others have one for the constant alone, which bounds the S shared weights.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from bayesband.posteriors.gp.process import chunks

MOST_INTERACTIONS = 1024
MOST_COMPONENTS = 256


def rank_for(num_columns: int, size: int) -> int:
    """How many of the D columns get all C weights, where scales are learned."""
    return min(num_columns, 1 + MOST_INTERACTIONS // size)


def standardised(features: Tensor) -> Tensor:
    """[L, d] with each column centred, over a width that a wild value does not decide."""
    ordered, count = features.sort(0).values, len(features)
    skip = 1 + count // 50 if count >= 10 else 0  # the outer 2% at each end
    low, high = ordered[skip], ordered[-1 - skip]
    is_inner = high - low > 1e-13 * high.abs()
    low, high = torch.where(is_inner, low, ordered[0]), torch.where(is_inner, high, ordered[-1])
    width = high - low
    scaled = torch.where(width > 1e-13 * high.abs(), (features - low) / width, 0.0).clamp(-1, 2)
    return scaled - scaled.mean(0)


def as_items(columns: Tensor, count: int, is_ranked: bool) -> Tensor:
    """A constant and `count` columns whose rows have a mean square of 1, from centred `columns`.

    With `is_ranked` they are the principal components, largest first.
    """
    if is_ranked:
        axes = torch.linalg.svd(columns, full_matrices=False).Vh[:count]
        columns = torch.nn.functional.pad(columns @ axes.T, (0, count - len(axes)))
    norm = float(columns.square().sum(1).mean().sqrt())
    return torch.nn.functional.pad(columns / (norm or 1.0), (1, 0), value=1.0)


class Sharing:
    """The linear maps between the shared weights [B, S] and the arms' prior means [B, L, C]."""

    def __init__(self, items: Tensor, rank: int, size: int) -> None:
        self.rank, self.size, self.block = rank, size, rank * size
        places = torch.arange(self.block + items.shape[1] - rank, device=items.device)
        in_block = places < self.block
        self.item_of = torch.where(in_block, places // size, places - self.block + rank)
        self.basis_of = torch.where(in_block, places % size, 0)
        self.main, self.rest = items[:, :rank], items[:, rank:]

    def _pairs(self) -> Iterator[tuple[slice, Tensor]]:
        """Some arms at a time, with the products [., rank^2] of their items."""
        for arms in chunks(len(self.main), self.rank**2, self.main.device):
            yield arms, (self.main[arms, :, None] * self.main[arms, None]).flatten(1)

    def means(self, shared: Tensor) -> Tensor:
        means = self.main @ shared[:, : self.block].unflatten(1, (self.rank, self.size))
        means[:, :, 0] += shared[:, self.block :] @ self.rest.T
        return means

    def covariances(self, covariance: Tensor) -> Tensor:
        """[B, L, C, C], or [B, 1, C, C] if that is the same for all arms."""
        rank, size, block = self.rank, self.size, self.block
        if covariance.shape[1] == size:
            return covariance[:, None]
        blocks = covariance[:, :block, :block].reshape(-1, rank, size, rank, size).transpose(2, 3)
        blocks = blocks.reshape(-1, rank**2, size**2)
        out = torch.cat([pairs @ blocks for _, pairs in self._pairs()], 1).unflatten(
            2, (size, size)
        )
        if self.rest.numel():
            cross = self.rest @ covariance[:, block:]
            by_item = cross[:, :, :block].unflatten(2, (rank, size))
            edge = (by_item * self.main[:, :, None]).sum(2)
            out[:, :, 0] += edge
            out[:, :, :, 0] += edge
            out[:, :, 0, 0] += (cross[:, :, block:] * self.rest).sum(2)
        return out

    def pooled(self, vectors: Tensor) -> Tensor:
        """The transpose of `means`, for `vectors` [B, L, C]."""
        return torch.cat([(self.main.T @ vectors).flatten(1), vectors[:, :, 0] @ self.rest], 1)

    def pooled_precision(self, precisions: Tensor) -> Tensor:
        """What `precisions` [B, L, C, C] about the prior means say of the shared weights."""
        rank, size, block = self.rank, self.size, self.block
        blocks = precisions.new_zeros(len(precisions), rank**2, size**2)
        for arms, pairs in self._pairs():
            blocks += pairs.T @ precisions[:, arms].flatten(2)
        out = blocks.view(-1, rank, rank, size, size).transpose(2, 3).reshape(-1, block, block)
        if not self.rest.numel():
            return out
        items = torch.cat([self.main, self.rest], 1)
        edge = self.rest.T @ (precisions[:, :, 0, self.basis_of] * items[:, self.item_of])
        return torch.cat([torch.cat([out, edge[:, :, :block].mT], 2), edge], 1)
