"""A hierarchical linear model of arms in contexts."""

from __future__ import annotations

from typing import Any

from bayesband.posteriors.contextual.base import ContextualPosterior
from bayesband.saving.savable import root_of
from bayesband.validation.arrays import ArrayLike, as_scalar, as_scale


class ContextualLinear(ContextualPosterior):
    """A linear regression on the user's context for each arm, drawn towards shared weights.

    In the context x, arm a has the mean (1, x) . (w_a + W' (1, features[a])). Its own weights are
    w_a ~ N(0, prior_std^2 I), and each entry of the shared W is N(0, shared_std^2). With the scales
    given, this is the exact posterior of hybrid LinUCB's model (Li et al. 2010).

    By default the scales are learned, with a relevance for each column and a noise for each arm.
    The units and offsets of contexts, features and outcomes then do not matter. A round costs
    O(L c^2), and L (c + 1)^2 may be up to 2^26.

    Args:
        num_arms: L.
        context_size: c, the number of columns in a `context=`.
        features: Of the arms, [L, d].
        prior_std: Of each own weight. With it, contexts and features are taken as they are.
        shared_std: Of each shared weight; by default `prior_std`, which it needs. With 0 the arms
            share nothing.
        noise_std: Of one outcome.

    Examples:
        >>> policy = bb.Policy(bb.ContextualLinear(2, 1), bb.Greedy(), bb.TopK(1))
        >>> for age in range(20, 70):
        ...     policy.tell([0, 1], [age < 40, age >= 40], context=[age])
        >>> policy.ask(context=[[25], [65]]).tolist()
        [[0], [1]]
    """

    def __init__(
        self,
        num_arms: int,
        context_size: int,
        features: ArrayLike | None = None,
        *,
        prior_std: float | None = None,
        shared_std: float | None = None,
        noise_std: float | None = None,
    ) -> None:
        if prior_std is None and shared_std is not None:
            raise ValueError("shared_std needs a prior_std; give both, or let both be learned")
        prior = None
        if prior_std is not None:
            own = as_scale(prior_std, "prior_std")
            shared = own if shared_std is None else as_scalar(shared_std, "shared_std", low=0)
            prior = own**2, shared**2
        super().__init__(num_arms, context_size, features, prior, noise_std)

    def _saved_arguments(self) -> dict[str, Any]:
        own, shared = self._given_prior or (None, None)
        return super()._saved_arguments() | {
            "prior_std": root_of(own),
            "shared_std": shared and root_of(shared),
        }
