"""Suggests experiments and learns from their outcomes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesband.acquisition.base import Acquisition
from bayesband.backend.copying import shallow_copy
from bayesband.backend.locks import Guard
from bayesband.optimization import outlook, plates, thompson
from bayesband.optimization.belief import as_rule
from bayesband.optimization.campaign import check_count
from bayesband.optimization.designs import Columns
from bayesband.optimization.encoding import as_descriptors
from bayesband.optimization.findings import Findings
from bayesband.optimization.objectives import Objectives
from bayesband.optimization.ranges import Ranges
from bayesband.optimization.related import Opening, as_related
from bayesband.optimization.scoring import ACQUISITIONS, Scorer
from bayesband.optimization.space import DONE, FAILED, PENDING, Scores, Space, SpaceFilling, Trial
from bayesband.optimization.warp import Warp
from bayesband.oracles.base import Oracle
from bayesband.posteriors.gp.matern import MaternProcess
from bayesband.saving.file import PathLike
from bayesband.saving.savable import Savable, checked_like
from bayesband.saving.writer import save
from bayesband.validation.arrays import as_count

MOST_IN_A_BATCH = 1536


class Optimizer(Findings, Savable):
    """Ask-and-tell Bayesian optimization over a table of candidates, or ranges and choices.

    The first designs fill the space. Later ones maximise an acquisition function under a Gaussian
    process with a Matérn 5/2 kernel, fitted to the outcomes. A call that raises changes nothing.

    Args:
        space: A DataFrame with a row for each candidate, or a dict that gives each input
            `(low, high)`, `Integer(low, high)`, `Log(low, high)` or a list of choices. In place
            of the list, a dict gives each choice the inputs that exist only with it.
        maximize: Whether greater outcomes are better.
        objectives: In place of `maximize`: "max" or "min" for each of up to 6 named outcomes.
        limits: `(low, high)` by outcome, with `None` for an open end. Designs outside them are of
            no use. The outcomes need not be objectives.
        descriptors: By input, a DataFrame of numbers or fingerprint bits that is indexed by its
            choices. Similar choices are then expected to do alike.
        related: Tables of earlier campaigns, such as their `history`, with the inputs and the
            objectives or a column "value". Their units may differ. They also guide the start.
        fidelity: `(input, {level: cost, ...})`, for an input of the space that says how the outcome
            is measured. Only results at the last level count; the others are cheap estimates.
        constraints: A list of linear constraints on numeric inputs, each like
            `({"a": 1, "b": 1}, "<=", 100)`, with "<=", ">=" or "==". Or functions that take a
            DataFrame of designs and give a boolean for each row. They limit what is suggested, and
            not what may be told.
        seed: Seed of all randomness; by default a fresh one.
        initial: The number of space-filling designs; by default 5 of a table, and 5 to 10 of
            ranges, or none with `related`. They go on until 2 outcomes are known.
        acquisition: "ei" (expected improvement), "pi" (probability of improvement), "ucb"
            (mean + 2 std) or "greedy" (the mean); or an `Acquisition` such as `Thompson()`, or a
            function that is one. Several objectives, limits and fidelities need "ei".
        kernel: A GPyTorch kernel over the model's coordinates: each number's place in its range,
            and a 0 or 1 for each choice, in the order of the inputs that vary. A copy is fitted.
        surrogate: `surrogate(X, Y)`, for coordinates [n, d] and standardised outcomes [n, 1] of
            which more is better. It is a BoTorch class such as `SingleTaskGP`, a function that
            builds such a model, or a Pyro model that observes Y and returns its means. That may
            also be `model(arms, values, context)`, whose one arm has X as its context.

    Examples:
        >>> optimizer = bb.Optimizer({"heat": (20, 120), "solvent": ["THF", "DMF"]}, seed=0)
        >>> plate = optimizer.ask(3)
        >>> optimizer.tell(plate.iloc[:2], [12.0, 48.5])
        >>> optimizer
        Optimizer(['heat', 'solvent'], maximize=True; 2 done, 1 pending, 0 failed)
    """

    def __init__(
        self,
        space: pd.DataFrame | Mapping[Any, Any],
        *,
        maximize: bool = True,
        objectives: Mapping[Any, str] | None = None,
        limits: Mapping[Any, tuple[float | None, float | None]] | None = None,
        descriptors: Mapping[Any, pd.DataFrame] | None = None,
        related: Sequence[pd.DataFrame] | None = None,
        fidelity: tuple[Any, Mapping[Any, float]] | None = None,
        constraints: Iterable[Any] | None = None,
        seed: int | None = None,
        initial: int | None = None,
        acquisition: str | Acquisition | Callable[..., Any] = "ei",
        kernel: Any = None,
        surrogate: Callable[..., Any] | None = None,
    ) -> None:
        fresh = int(np.random.default_rng().integers(2**62))
        self._seed, self._asks = as_count(fresh if seed is None else seed, "seed", least=0), 0
        vars(self).update(self._built(space, constraints))
        columns = self._space.columns
        self._goals = Objectives(maximize, objectives, limits, columns.names)
        self._maximize, self._objectives = bool(maximize), copy.deepcopy(objectives)
        self._limits, self._acquisition = copy.deepcopy(limits), acquisition
        self._kernel, self._surrogate = copy.deepcopy(kernel), surrogate
        self._descriptors, self._fidelity = as_descriptors(descriptors), copy.deepcopy(fidelity)
        self._related = as_related(related, columns, self._goals)
        if self._related and surrogate is not None:
            raise ValueError("a surrogate of your own cannot take related campaigns")
        usual = min(max(2 * len(columns), 5), 10) if isinstance(self._space, Ranges) else 5
        usual = 0 if self._related else usual
        self.initial = usual if initial is None else as_count(initial, "initial", least=0)
        self._guard, self._trials = Guard(), []
        vars(self).update(self._unfitted(self._space))
        self._rule = _as_rule(acquisition, self._goals.is_plain and not fidelity, self._priors[0])

    def ask(
        self,
        n: int | None = None,
        *,
        same: Any = None,
        at_most: Mapping[Any, int] | None = None,
        budget: tuple[Any, float] | None = None,
        available: Any = None,
        oracle: Oracle | None = None,
    ) -> pd.DataFrame:
        """Suggest the designs to try next, which become pending.

        Pending designs and earlier picks of the batch count as measured at their predicted means.
        Under `Thompson()`, and after the first 96 by default, a pick is the best of a sample path.

        Args:
            n: The size of the batch; by default 1. With an oracle, the most to take of its action.
            same: The names of inputs that are equal throughout the batch.
            at_most: By input, the most designs of the batch that may share one of its values.
            budget: `(prices, total)`. The prices are a numeric input, or a Series or array [L]
                for the L rows of a table.
            available: What may be used this time: a list of values by input, or a mask [L].
            oracle: Chooses the batch from a table, whose L rows are its arms, as `Knapsack` or
                `Matching` would. It goes with `available`, but with no other rule.

        Returns:
            n rows, with a column for each input. Candidates keep their index.

        Examples:
            >>> space = {"heat": [40, 60, 80], "dose": [1, 2, 5], "ligand": ["a", "b", "c"]}
            >>> plate = bb.Optimizer(space).ask(6, same=["heat"], at_most={"ligand": 2})
            >>> plate.heat.nunique(), sorted(plate.ligand)
            (1, ['a', 'a', 'b', 'b', 'c', 'c'])
        """
        with self._guard.lock:
            rng, is_table = np.random.default_rng([self._seed, self._asks + 1]), not self._ranges
            space = plates.restricted(self._space, available, is_table, rng)
            if fidelity := self._encoding.fidelity:
                space = space.restricted(fidelity.offered, rng)
            plate = plates.Plate(space, is_table, same, at_most, budget, oracle)
            n, acquisition_after = (
                self._as_batch_size(n, space, oracle is not None),
                partial(self._acquisition_after, rng),
            )
            trials, fit = list(self._trials), {}
            if plate.has_rules:
                trials += plate.fill(n, trials, acquisition_after, rng)
            else:
                trials += self._picks(n, space, trials, rng)
            designs = self._space.frame(trials[len(self._trials) :])
            # Only here does a fit become the next one's start: looking at a model changes nothing.
            if self._is_started(trials[:-1]) and self._fitted().priors is not self._priors:
                fit = {"_priors": self._fitted().priors, "_fitted_at": self._count(DONE)}
            self._commit(self._space, trials, _asks=self._asks + 1, **fit)
            return designs

    def expected_gain(self, n: int = 10) -> float:
        """How much further experiments are expected to improve on `best()`, in its unit.

        It counts the pending ones and the batch that `ask(n)` would give, and changes nothing.
        Choosing them one at a time gains somewhat more.

        Args:
            n: How many experiments, or as many as are left.
        """
        with self._guard.lock:
            best, twin = self._best(), shallow_copy(self)
            if count := int(min(as_count(n, "n"), self.remaining)):
                twin.ask(count)
            designs = self._space.stacked([it for it in twin._trials if it.status == PENDING])
            rng = np.random.default_rng(self._seed)
            return outlook.expected_gain(self._fitted(), best, designs, rng)

    def save(self, path: PathLike) -> None:
        """Write the space, every trial and the random state to one file that `load` opens.

        Args:
            path: The file. An existing one is replaced in one step.
        """
        with self._guard.lock:
            save(self, path)

    def __repr__(self) -> str:
        counts = ", ".join(f"{self._count(status)} {status}" for status in (DONE, PENDING, FAILED))
        names = self._space.columns.names
        inputs = names if len(names) <= 8 else f"{len(names):,} inputs"
        goal = (
            f"objectives={self._objectives}" if self._objectives else f"maximize={self._maximize}"
        )
        return f"Optimizer({inputs}, {goal}; {counts})"

    def _saved_arguments(self) -> dict[str, Any]:
        return {"space": self._given_space()}

    def _saved_state(self) -> dict[str, Any]:
        trials, model = self._trials, self._model
        return super()._saved_state() | {
            "designs": self._space.stacked(trials),
            "numbers": [trial.number for trial in trials],
            "statuses": [trial.status for trial in trials],
            "outcomes": self._outcomes() * self._goals.signs,
            "errors": self._outcomes("errors"),
            "others": [column.others for column in self._space.columns],
            "fit": tuple(map(np.array, zip(*(prior.fit for prior in self._priors), strict=True))),
            "learned": [parameter.requires_grad for parameter in self._kernel_parameters()],
            # A second fit to the same outcomes would start from the first, and so differ.
            "fit_is_current": model is not None and model.priors is self._priors,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        if any(others := state.get("others", ())):
            self._set_others(others)
            vars(self).update(self._unfitted(self._space))
        super()._restore(state)
        numbers, columns, count = state["numbers"], self._space.columns, len(self._goals.names)
        designs = checked_like(np.zeros((len(numbers), len(columns))), state["designs"], "designs")
        outcomes = np.reshape(state["outcomes"], (len(numbers), count))
        errors = checked_like(outcomes, state.get("errors", np.nan * outcomes), "errors")
        fields = designs, numbers, state["statuses"], outcomes, errors
        self._trials = [Trial(*trial) for trial in zip(*fields, strict=True)]
        blank = self._priors[0]
        self._priors, self._model = [], None
        for logs, *unit in zip(*(np.reshape(it, (count, -1)) for it in state["fit"]), strict=True):
            logs = checked_like(blank.logs, logs, "logs")
            self._priors.append(blank.with_fit(logs, *(it.item() for it in unit)))
        for parameter, learns in zip(
            self._kernel_parameters(), state.get("learned", ()), strict=True
        ):
            parameter.requires_grad_(learns)
        if state["fit_is_current"]:
            self._model = self._new_model(refit=False)
        # A file of format 1 has no errors, and its fit is to unwarped outcomes in the whole ranges.
        if "errors" not in state:
            is_narrowed = self._ranges and Columns.from_space(self._ranges) != columns
            if is_narrowed or not Warp(outcomes[~np.isnan(outcomes)]).is_identity:
                vars(self).update(self._unfitted(self._space))

    def _reseed(self, seed: int) -> None:
        self._seed, others = seed, [column.others for column in self._space.columns]
        vars(self).update(self._built(self._given_space(), self._constraints))
        self._set_others(others)

    def _set_others(self, others: list[tuple[Any, ...]]) -> None:
        pairs = zip(self._space.columns, others, strict=True)
        self._space.columns = Columns(replace(column, others=it) for column, it in pairs)

    def _kernel_parameters(self) -> list[Any]:
        return [] if self._kernel is None else list(self._kernel.parameters())

    def _guard_of_state(self) -> Guard:
        return self._guard

    def _is_started(self, trials: list[Trial], results: int = 2) -> bool:
        """Whether the initial designs are among `trials`, and each outcome has these `results`."""
        if sum(trial.status != FAILED for trial in trials) < self.initial:
            return False
        told = [trial.outcomes for trial in trials if trial.status == DONE]
        return bool(np.min((~np.isnan(told)).sum(0)) >= results)

    def _acquisition_after(self, rng: np.random.Generator, trials: list[Trial]) -> Scores | None:
        """What scores the pick after `trials`; `None` if it only has to fill the space."""
        if self._is_started(trials):
            seed = 0 if isinstance(self._rule, str) else int(rng.integers(2**62))
            return Scorer(self._fitted(), self._rule, trials, seed)
        trends = [it.trend for it in self._methods[: self._goals.count] if it.trend]
        if trends and self._is_started(trials, results=0):
            return Opening(self._encoding, trends, trials)
        fidelity = self._encoding.fidelity
        return SpaceFilling(self._space, trials, rng, fidelity.log_savings) if fidelity else None

    def _picks(
        self, n: int, space: Space, earlier: list[Trial], rng: np.random.Generator
    ) -> list[Trial]:
        search, trials = space.searcher(rng), list(earlier)
        first_path = thompson.first_by_paths(self._rule, n)
        while (count := len(trials) - len(earlier)) < n:
            scores, picks = self._acquisition_after(rng, trials), []
            if count >= first_path and isinstance(scores, Scorer):
                picks = thompson.by_paths(scores, self._fitted(), space, trials, n - count, rng)
            trials += picks or [
                search(scores, trials) if scores else space.space_filling(trials, rng)
            ]
        return trials[len(earlier) :]

    def _as_batch_size(self, n: int | None, space: Space, is_bound: bool) -> int:
        """If it `is_bound`, a smaller batch will do."""
        left = space.count_open(self._trials)
        n = (MOST_IN_A_BATCH if is_bound else 1) if n is None else as_count(n, "n")
        if left < (1 if is_bound else n):
            few = f"{n} were asked for, but only {left} candidates are left"
            none = "the pool is exhausted: every candidate has been tried or is pending"
            none += " or is not available" * (space is not self._space)
            raise ValueError((few if left else none) + self._two_choices())
        if n > MOST_IN_A_BATCH:
            raise ValueError(f"a batch of {n:,} is above the limit of {MOST_IN_A_BATCH:,}")
        check_count(len(self._trials) + (1 if is_bound else n))
        return n


def _as_rule(acquisition: Any, is_plain: bool, prior: MaternProcess) -> str | Acquisition:
    if not is_plain and acquisition != "ei":
        raise ValueError('several objectives, limits and fidelities need acquisition="ei"')
    if not isinstance(acquisition, str):
        return as_rule(acquisition, prior)
    if acquisition not in ACQUISITIONS:
        known = ", ".join(ACQUISITIONS)
        raise ValueError(
            f"acquisition must be one of {known} or an Acquisition, not {acquisition!r}"
        )
    return acquisition
