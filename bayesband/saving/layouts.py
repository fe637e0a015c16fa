"""The names in a file: each class, with its arguments and the keys of its state.

They are frozen. Code may be moved and renamed, and this table then says where things went; what
stands in a file never changes. A key may be added only if a file without it can still be loaded.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import NamedTuple

import bayesband
from bayesband.backend.digest import is_ours


class Layout(NamedTuple):
    """Each field is a list of words."""

    arguments: str | None = ""
    """`key`, or `key=parameter` once the parameter has been renamed. `None` for a base class.

    The settings of a user's function follow under their own names."""
    attributes: str = ""
    """`key=attribute`, for state that is an attribute as it stands. A base's keys are inherited."""
    derived: str = ""
    """The keys that the class's own `_saved_state` adds. They are inherited too."""
    home: str = ""
    """Where a class that the package does not export is today."""
    optional: str = ""
    """The keys above that the first files lack. Such state then stays as the constructor made it.
    Such an argument is left out while it is `None`, which keeps the digests of older studies."""


_COEFFICIENTS = "theta=_theta factor=_factor prior_variance=_prior_variance"
_PER_ARM = "variance=_variance variance_start=_variance_start counts=_counts"

LAYOUTS = {
    # Learners
    "Learner": Layout(None, "state=_state t=_t stream=_stream", "memory"),
    "Policy": Layout(
        "posterior acquisition oracle feedback weights labels half_life restarts seed",
        derived="clicks watch",
        optional="restarts",
    ),
    "GLR": Layout("delta restart every keep_recent forgetting"),
    "Identifier": Layout("posterior acquisition oracle weights labels seed"),
    "AdaptiveSubmodular": Layout(
        "posterior acquisition gain k seed", "items=_items states=_states scores=_scores"
    ),
    "AdversarialPath": Layout(
        "dag source target horizon delta learn_scale seed", optional="learn_scale"
    ),
    "FTPL": Layout("num_arms oracle horizon learn_scale seed"),
    "Exp3M": Layout("num_arms oracle gamma seed"),
    "HybridFTRL": Layout("num_arms oracle learn_scale seed"),
    "Estimates": Layout(
        None, "gains=gains asleep=asleep scale=scale", "asks", optional="asleep scale"
    ),
    "_Weights": Layout(None, "turns=turns chances=probabilities nodes=nodes"),
    "_Marginals": Layout(None, "probabilities=probabilities start=start"),
    "Stream": Layout(None, derived="counters"),
    "CoverageGain": Layout("covers weights"),
    "FunctionGain": Layout(
        "function num_items remember", home="policies.adaptive.gains.FunctionGain"
    ),
    "Named": Layout(None, derived="arm_names feature_names context_names"),
    # Posteriors
    "BatchedState": Layout(None, derived="batch_shape dtype"),
    "KeepsRemoved": Layout(None, derived="removed"),
    "Conjugate": Layout(
        "family num_arms",
        "counts=_counts sums=_sums means=_means squares=_squares skews=_skews "
        "num_values=_num_values",
    ),
    "BetaBernoulli": Layout("num_arms alpha beta guess", "counts=_counts sums=_sums"),
    "PositionBasedModel": Layout(
        "num_arms k examination learn_prior",
        "views=_views clicks=_clicks examination=_examination factor=_factor "
        "until_refit=_until_refit",
    ),
    "DependentClickModel": Layout("num_arms k", "sums=_sums chances=_chances returns=_returns"),
    "ClickOrder": Layout(
        "num_arms k delta",
        "wins=_wins beats=_beats blocks=_blocks counts=_counts",
        home="posteriors.pairwise.ClickOrder",
    ),
    "Grouped": Layout(None, "clock=_told guide=_guide", "removed_groups"),
    "HierarchicalBernoulli": Layout(
        "num_arms groups refit_growth seed", "alpha=_prior_alpha beta=_prior_beta"
    ),
    "HierarchicalPoisson": Layout(
        "num_arms groups refit_growth seed", "sums=_sums shape=_prior_shape rate=_prior_rate"
    ),
    "HierarchicalNormal": Layout(
        "num_arms groups refit_growth seed", "centres=_prior_prior_mean spreads=_prior_spread"
    ),
    "NormalGamma": Layout(
        "num_arms prior_mean prior_std noise_std",
        "counts=_counts means=_means squares=_squares num_values=_num_values skews=_skews",
        optional="num_values skews",
    ),
    "NormalGammaWithExtremes": Layout(
        "num_arms",
        "extremes=_extremes",
        home="posteriors.conjugate.extremes.NormalGammaWithExtremes",
    ),
    "CoefficientPosterior": Layout(None, "features=_features centre=_centre unread=_unread"),
    "HierarchicalRegression": Layout(
        None,
        "residuals=_residuals residual_variance=_residual_variance retained=_retained "
        "columns=_columns indicator_variance=_indicator_variance "
        "coefficient_variances=_coefficient_variances",
        optional="residual_std residuals residual_variance retained columns indicator_variance "
        "coefficient_variances",
    ),
    "BayesianLinear": Layout(
        "features prior_std noise_std residual_std",
        f"{_COEFFICIENTS} information=_information noise_variance=_noise_variance {_PER_ARM} "
        "gram=_gram origin=_origin weight=_weight told=_told in_context=_in_context "
        "refit_due=_refit_due signal=_signal is_flat=_is_flat lowest=_lowest highest=_highest "
        "shares=_shares tally=_tally",
        optional="is_flat lowest highest shares tally",
    ),
    "BayesianLogistic": Layout(
        "features prior_std residual_std",
        f"{_COEFFICIENTS} {_PER_ARM} trials=_trials successes=_successes gram=_gram rows=_rows "
        "weights=_weights filled=_filled told=_told refit_due=_refit_due row_arms=_row_arms "
        "settled=_settled",
    ),
    "ContextualState": Layout(
        None,
        "features=_features items=_items own_mean=_own_mean own_factor=_own_factor "
        "own_precision=_own_precision shared_mean=_shared_mean shared_factor=_shared_factor "
        "levels=_levels relevance=_relevance item_relevance=_item_relevance "
        "noise_variance=_noise_variance gram=_gram degrees=_degrees counts=_counts origin=_origin "
        "unit=_unit squares=_squares fade=_fade told=_told refit_due=_refit_due "
        "fitted_to=_fitted_to extremes=_extremes centre=_centre gain=_gain metric=_metric "
        "landmarks=_landmarks whitening=_whitening",
    ),
    "ContextualLinear": Layout("num_arms context_size features prior_std shared_std noise_std"),
    "ContextualGaussianProcess": Layout(
        "num_arms context_size features num_landmarks noise_std",
        "kept=_kept stretches=_stretches steps=_steps",
    ),
    "GaussianProcess": Layout(
        "candidates kernel noise_std fit",
        "mean=_mean variance=_variance counts=_counts noise_variance=_noise_variance "
        "least_noise=_least_noise learns=_learns told=_told refit_due=_refit_due pending=_pending "
        "unit=_unit",
        "cholesky whitened room data fits reads past",
        optional="unit fit past",
    ),
    "PyroPosterior": Layout(
        "model num_arms context_size guide method num_draws refit_growth kept_per_arm seed",
        "counts=_counts num_values=_num_values means=_means squares=_squares clock=_told "
        "table=_table log_weights=_log_weights",
        # All but the first are only read, from files that were written before there were beliefs.
        "beliefs sums outcomes kept ordered ranks summary guide",
        optional="context_size guide table log_weights",
    ),
    "PlainPosterior": Layout(
        "model",
        "counts=_counts outcome_sums=_sums",
        "models mean",
        home="posteriors.plain.PlainPosterior",
    ),
    # The priors of Gaussian processes
    "MaternProcess": Layout("inputs logs centre scale", home="posteriors.gp.matern.MaternProcess"),
    "KernelProcess": Layout(
        "kernel dimensions device mean_module transform shift scale",
        home="posteriors.gp.priors.KernelProcess",
    ),
    "FittedKernel": Layout(
        "kernel spans learned fit", home="posteriors.gp.kernel_fit.FittedKernel"
    ),
    "TaskProcess": Layout(
        "kernel dimensions device column tasks task mean_module transform shift scale",
        home="posteriors.gp.conversion.TaskProcess",
    ),
    "Inducing": Layout(
        "prior sites projection means variances kept reach", home="posteriors.gp.inducing.Inducing"
    ),
    "TabulatedProcess": Layout(
        "mean covariance device", home="posteriors.gp.priors.TabulatedProcess"
    ),
    "LinearProcess": Layout("centre mean factor", home="posteriors.gp.priors.LinearProcess"),
    "ResidualProcess": Layout(
        "linear points pulls stds", home="posteriors.linear.process.ResidualProcess"
    ),
    "Conditioned": Layout(
        "prior sites values noise design", home="posteriors.gp.process.Conditioned"
    ),
    # Acquisitions
    "Index": Layout("function"),
    "Greedy": Layout(),
    "Thompson": Layout("shared"),
    "GuardedThompson": Layout("spread guard optimism", derived="revision", optional="optimism"),
    "UCB": Layout("beta cap"),
    "BayesUCB": Layout("delta"),
    "UCB1": Layout("c lag max_outcome"),
    "KLUCB": Layout(),
    "UCBV": Layout(),
    "ShuffledThompson": Layout(
        "spread guard optimism", home="acquisition.clicks.ShuffledThompson", optional="optimism"
    ),
    "PBMUCB": Layout("epsilon", home="acquisition.clicks.PBMUCB"),
    "RestartedKLUCB": Layout("c exploration", home="acquisition.restarted.RestartedKLUCB"),
    "CascadeThompson": Layout(),
    "ESCB": Layout("log_log max_outcome"),
    "BoostedGaussian": Layout("k std slack"),
    "ExpectedImprovement": Layout("best margin"),
    "ProbabilityOfImprovement": Layout("best margin"),
    "OFUL": Layout("delta norm_bound"),
    "OFULOnTheBall": Layout("delta norm_bound", home="acquisition.oful.OFULOnTheBall"),
    "CLUCB": Layout("confidence tolerance outcome_range noise_std"),
    "TopTwoThompson": Layout("confidence tolerance outcome_range noise_std redraws"),
    "FromFunction": Layout("function", home="acquisition.base.FromFunction"),
    "FinitePool": Layout("delta scale", home="acquisition.schedules.FinitePool"),
    "CompactDomain": Layout(
        "dimensions side a b delta scale", home="acquisition.schedules.CompactDomain"
    ),
    "BoundedNorm": Layout(
        "squared_norm information_gain delta scale", home="acquisition.schedules.BoundedNorm"
    ),
    # Oracles
    "TopK": Layout("k maximize order"),
    "StepByStep": Layout("k", home="policies.adaptive.episode.StepByStep"),
    "PartitionMatroid": Layout("groups capacities maximize"),
    "Matroid": Layout("num_arms is_independent maximize"),
    "FunctionOracle": Layout(
        "function maximize score_range guarantee failure_chance",
        home="oracles.host.FunctionOracle",
        optional="guarantee failure_chance",
    ),
    "SpanningTree": Layout("graph maximize"),
    "ShortestPath": Layout("graph source target"),
    "LongestPath": Layout("dag source target"),
    "Matching": Layout("rows columns maximize"),
    "Knapsack": Layout("costs budget"),
    "Enumerated": Layout("actions maximize"),
    "Polytope": Layout("A b maximize"),
    "UnitBall": Layout("dimension"),
    "Coverage": Layout("graph k"),
    "InfluenceMaximization": Layout("graph k epsilon seed"),
    "Graph": Layout("edges directed edge_data nodes zones"),
    # Feedback
    "SemiBandit": Layout(),
    "Cascade": Layout(),
    "DependentClick": Layout(),
    "PositionBased": Layout("examination"),
    "Total": Layout(),
    "FullInformation": Layout(),
    # Problems are never saved, but their digests are.
    "Ranking": Layout(None, optional="item_stop examination"),
    "Drifting": Layout(None, optional="change_points"),
    # Optimizers and results
    "Optimizer": Layout(
        "space maximize objectives limits descriptors related fidelity constraints seed initial "
        "acquisition kernel surrogate",
        "asks=_asks fitted_at=_fitted_at",
        "designs numbers statuses outcomes errors others fit fit_is_current learned",
    ),
    "Integer": Layout("low high log"),
    "Log": Layout("low high"),
    "Identification": Layout("samples answers regret finished confidence budget tolerance seconds"),
    "Results": Layout(
        "rounds regret comparator seconds cumulative spans problem_digest policy_digests metrics",
        optional="metrics",
    ),
}
_NAMES_IN_FILES = {it.home.rpartition(".")[2] or name: name for name, it in LAYOUTS.items()}


def name_in_files(kind: type) -> str | None:
    """`None` for a class that has no layout."""
    return _NAMES_IN_FILES.get(kind.__name__) if is_ours(kind) else None


def class_named(name: str) -> type:
    layout = LAYOUTS.get(name)
    if layout is None or layout.arguments is None:
        raise ValueError(f"{name} is no part of bayesband {bayesband.__version__}")
    module, _, own = layout.home.rpartition(".")
    return getattr(import_module(f"bayesband.{module}"), own) if own else getattr(bayesband, name)


def parameters_by_key(name: str) -> dict[str, str]:
    return _by_key(LAYOUTS[name].arguments or "")


def attributes_by_key(kind: type) -> dict[str, str]:
    return _by_key(" ".join(layout.attributes for layout in _layouts_of(kind)))


def optional_keys(kind: type) -> set[str]:
    return {key for layout in _layouts_of(kind) for key in layout.optional.split()}


def _layouts_of(kind: type) -> list[Layout]:
    """Those of the built-in classes that `kind` is or derives from."""
    return [LAYOUTS[name] for name in map(name_in_files, kind.__mro__) if name]


@cache
def _by_key(words: str) -> dict[str, str]:
    return {word.partition("=")[0]: word.rpartition("=")[2] for word in words.split()}
