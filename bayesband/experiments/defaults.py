"""The policy to use when nothing speaks for another."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from bayesband.acquisition.clicks import ShuffledThompson
from bayesband.acquisition.guarded import GuardedThompson
from bayesband.acquisition.improvement import ExpectedImprovement
from bayesband.backend.arrays import CPU, check_size
from bayesband.oracles.influence.nodes import NodeOracle
from bayesband.oracles.paths.best_path import ShortestPath
from bayesband.oracles.top_k import TopK
from bayesband.policies.adaptive.learner import AdaptiveSubmodular
from bayesband.policies.adversarial import FTPL, AdversarialPath, HybridFTRL
from bayesband.policies.learner import Learner
from bayesband.policies.policy import Policy
from bayesband.posteriors.base import Posterior
from bayesband.posteriors.conjugate.beta_bernoulli import BetaBernoulli
from bayesband.posteriors.conjugate.normal_gamma import NormalGamma
from bayesband.posteriors.conjugate.position_based import PositionBasedModel
from bayesband.posteriors.conjugate.restarts import GLR
from bayesband.posteriors.conjugate.satisfaction import DependentClickModel
from bayesband.posteriors.contextual.linear import ContextualLinear
from bayesband.posteriors.gp.posterior import GaussianProcess
from bayesband.posteriors.linear.logistic import BayesianLogistic
from bayesband.posteriors.linear.regression import BayesianLinear
from bayesband.problems.adaptive import Adaptive
from bayesband.problems.adversarial import Adversarial
from bayesband.problems.base import Problem, as_problem
from bayesband.problems.changing import Contextual, Drifting
from bayesband.problems.ranking import Ranking
from bayesband.validation.arrays import BINARY

_MOST_INDICATORS = 500


def default_policy(problem: Problem, *, seed: int | None = None) -> Learner:
    """The recommended policy for a problem, from its structure and never its true values.

    It is `GuardedThompson` over the problem's `prior`, or else over a posterior that suits its
    features and outcomes. For one arm at a time under a Gaussian process it uses
    `ExpectedImprovement`. For adaptive picks it is an `AdaptiveSubmodular`, and against an
    adversary a `HybridFTRL` for top-k, an `AdversarialPath` for acyclic routes and otherwise an
    `FTPL`, each with `learn_scale`.

    Args:
        problem: Gives the oracle, the feedback model, and any features and weights.
        seed: Starts the policy's random stream.

    Examples:
        >>> problem = bb.problems.Bernoulli([0.1, 0.5, 0.9], bb.TopK(2))
        >>> policy = bb.default_policy(problem, seed=0)
        >>> type(policy.posterior).__name__, len(policy.ask())
        ('BetaBernoulli', 2)
    """
    oracle = as_problem(problem).oracle
    if isinstance(problem, Adaptive):
        return AdaptiveSubmodular(
            _posterior(problem), GuardedThompson(), problem.gain, problem.k, seed=seed
        )
    if isinstance(problem, Adversarial):
        learner = _against(problem, seed)
        learner._state._arm_names = problem._arm_names
        return learner
    is_search = isinstance(problem.prior, GaussianProcess) and not oracle.combines(problem.num_arms)
    rule = ExpectedImprovement() if is_search and problem.weights is None else GuardedThompson()
    if problem.context_size is not None:
        rule = GuardedThompson(spread=0.1, optimism=1.5)
    if isinstance(problem, Ranking) and problem.item_stop is not None:
        rule = ShuffledThompson()
    if isinstance(problem, Drifting):
        return _under_drift(problem, seed)
    parts = _posterior(problem), rule, oracle
    return Policy(*parts, problem.feedback, weights=problem.weights, seed=seed)


def _under_drift(problem: Drifting, seed: int | None) -> Policy:
    posterior, rule = _posterior(problem), GuardedThompson()
    if isinstance(posterior, BetaBernoulli | NormalGamma):
        rule = GuardedThompson(spread=0.65, guard=0.7)  # forgetting does some of the exploring
    # The test for real outcomes, or errors, errs on the safe side.
    restarts = GLR(0.05 if isinstance(posterior, BetaBernoulli) else 0.5, forgetting=2.0)
    return Policy(posterior, rule, problem.oracle, problem.feedback, restarts=restarts, seed=seed)


def _against(problem: Adversarial, seed: int | None) -> Learner:
    # The first two solve their oracle's problem themselves, which a subclass may have changed.
    oracle = problem.oracle
    if type(oracle) is TopK:
        return HybridFTRL(problem.num_arms, oracle, learn_scale=True, seed=seed)
    if type(oracle) is ShortestPath and oracle.routes.acyclic:
        ends = oracle.source, oracle.target
        return AdversarialPath(oracle.graph, *ends, learn_scale=True, seed=seed)
    return FTPL(problem.num_arms, oracle, learn_scale=True, seed=seed)


def _posterior(problem: Problem) -> Posterior:
    if problem.prior is not None:
        return copy.deepcopy(problem.prior)
    posterior = _untaught(problem)
    posterior._arm_names = problem._arm_names
    if not _adds_indicators(problem):
        posterior._feature_names = problem._feature_names
    return posterior


def _untaught(problem: Problem) -> Posterior:
    size = problem.num_arms
    if problem.context_size is not None:
        contextual = ContextualLinear(size, problem.context_size, problem.features)
        contextual._context_names = problem._context_names
        return contextual
    if problem.feedback.is_total:
        return BayesianLinear(_features_for_totals(problem))
    if isinstance(problem, Ranking):
        if problem.item_stop is not None:
            return DependentClickModel(size, problem.k)
        if problem.examination is not None and problem.features is None:
            return PositionBasedModel(size, problem.k, learn_prior=True)
    if problem.features is not None:
        # An edge's features, such as 1/in-degree, go with its probability rather than its log-odds.
        has_log_odds = problem.outcome_range == BINARY and not problem.chooses_nodes
        return (BayesianLogistic if has_log_odds else BayesianLinear)(problem.features)
    if isinstance(problem.oracle, NodeOracle):
        # Under one prior for all edges a dense graph seems to ignite from anywhere. The seeds then
        # go to its fringe, where nothing is seen that would correct that.
        guess = problem.oracle.graph.inverse_in_degrees() / 2
        return BetaBernoulli(size, None, None, guess=guess)
    return BetaBernoulli(size, None, None) if problem.outcome_range == BINARY else NormalGamma(size)


def _adds_indicators(problem: Problem) -> bool:
    """Sums tie the arms' residuals together. As coefficients, at O(L^2) a round, they are exact."""
    oracle, size = problem.oracle, problem.num_arms
    has_sums = problem.feedback.is_total and oracle.combines(size) and not oracle.fractional
    return has_sums and size <= _MOST_INDICATORS and not isinstance(problem, Contextual)


def _features_for_totals(problem: Problem) -> Tensor:
    features, size = problem.features, problem.num_arms
    if features is not None and not _adds_indicators(problem):
        return features
    check_size((size, size), CPU)
    indicators = torch.eye(size, dtype=torch.float64, device=CPU)
    if features is None:
        return indicators
    return torch.cat([features, indicators.expand(*features.shape[:-1], -1)], -1)
