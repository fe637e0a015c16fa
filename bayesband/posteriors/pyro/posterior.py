"""A user's Pyro model as a posterior."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.backend.arrays import CPU, check_size, owned
from bayesband.backend.interrupts import interruptible
from bayesband.backend.program import Program
from bayesband.backend.state import Change
from bayesband.posteriors.contextual.predicting import predict_in_contexts
from bayesband.posteriors.pyro import import_pyro, mixture
from bayesband.posteriors.pyro.fit import Belief, Diagnostics, effective_size, resampled
from bayesband.posteriors.pyro.learning import MOMENTS, LearningPosterior
from bayesband.posteriors.pyro.rows import NO_WEIGHTS, Rows, rows_of_format_1
from bayesband.posteriors.schedule import next_due
from bayesband.validation.arrays import ArrayLike, as_count

_DEFAULT_DRAWS = {"svi": 1000, "nuts": 500}
_DRAWS_FOR_NOISE = 64


class PyroPosterior(LearningPosterior):
    """The posterior of a Pyro model over the arms' means, which may be dependent.

    Every outcome counts at once, through the model's own likelihood: in closed form where the arms'
    latents are conjugate to it, and otherwise by reweighting, moving or refitting the draws.

    Args:
        model: `model(arms, values)` gets CPU tensors [N] of observations, sorted by arm, and
            observes the values with `obs=`. The arms' means [L] are its return value, or a site
            "means" or "mean".
        num_arms: L.
        context_size: c. The model is then `model(arms, values, context)`, gets [N, c] too, and
            returns each row's mean [N]. To score the arms it is called with `values=None`.
        guide: A Pyro guide with the model's arguments, or an autoguide or its class. It is trained
            at each scheduled fit, and used if it passes the check that any guide must.
        method: "svi", which fits a guide and corrects it where need be, or "nuts".
        num_draws: The joint draws that a fit keeps; by default 1,000, or 500 with NUTS.
        refit_growth: It is refitted whenever the data have grown by this factor. With `None`, only
            for the first data, when too few draws are left, and on `refit()`.
        kept_per_arm: An arm with more distinct rows is thinned to weighted ones that tell the same.
        seed: Of the fits.

    Examples:
        >>> import pyro
        >>> from pyro.distributions import Bernoulli, Beta
        >>> def revenue(arms, values):
        ...     with pyro.plate("offers", 2):
        ...         rate = pyro.sample("rate", Beta(1.0, 1.0))
        ...     with pyro.plate("visits", len(arms)):
        ...         pyro.sample("sold", Bernoulli(rate[arms]), obs=values)
        ...     return torch.tensor([10.0, 20.0]) * rate
        >>> posterior = bb.PyroPosterior(revenue, 2)
        >>> posterior.update([0, 0, 1, 1], [1, 1, 0, 0])
        >>> posterior.mean.round(decimals=6).tolist()
        [7.5, 5.0]
    """

    _word_for_removing = "remove_arms"
    _by_member = ("_beliefs",)
    context_size: int | None
    model: Callable[..., Any]

    def __init__(
        self,
        model: Callable[..., Any],
        num_arms: int,
        context_size: int | None = None,
        guide: Any = None,
        *,
        method: str = "svi",
        num_draws: int | None = None,
        refit_growth: float | None = 1.5,
        kept_per_arm: int = 1000,
        seed: int = 0,
    ) -> None:
        if not isinstance(method, str) or method not in _DEFAULT_DRAWS:
            raise ValueError(f"method must be 'svi' or 'nuts', not {method!r}")
        if guide is not None and (not callable(guide) or method == "nuts"):
            raise ValueError(f"guide must be a Pyro guide, under method='svi', not {guide!r}")
        super().__init__(num_arms, (), CPU)
        self.guide, self.method = guide, method
        self.context_size = None if context_size is None else as_count(context_size, "context_size")
        draws = _DEFAULT_DRAWS[method] if num_draws is None else num_draws
        self.num_draws = as_count(draws, "num_draws", least=2)
        self.kept_per_arm = as_count(kept_per_arm, "kept_per_arm")
        self._start_schedule(refit_growth, 0.0, seed)
        vars(self).update({name: torch.zeros_like(self._counts) for name in MOMENTS})
        self._adopt(model)
        self._set_beliefs([self._tracker.prior(self._fit_generator(0))])

    def refit(self) -> None:
        """Fit now, in every run. Other threads may go on asking and telling meanwhile."""
        with self.plans.lock:
            tracker, runs = self._tracker, self._told.nonzero()[:, 0].tolist()
            given = [
                (self._belief(run), self._moments_of(run), self._told[run].item()) for run in runs
            ]
        with interruptible():
            fits = [tracker.fitted(*it[:2], self._fit_generator(it[2])) for it in given]
            tables = [tracker.table(belief) for belief in fits]
        with self.plans.lock, Change(self):
            self._beliefs = list(self._beliefs)
            self.back_up(self._table, self._log_weights, self._refit_due)
            for run, (old, moments, _), fit, table in zip(runs, given, fits, tables, strict=True):
                if tracker is not self._tracker:
                    return
                now = self._beliefs[run].rows, self._moments_of(run)
                # If the fit cannot catch up with what was told meanwhile, the present one stays.
                if belief := tracker.caught_up(fit, (old.rows, moments), now):
                    self._install(run, belief, table, self._log_weights)
                    if self._refit_due[run] < np.inf:
                        self._refit_due[run] = next_due(self._told[run].item(), self.refit_growth)

    def predict(self, context: ArrayLike) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each arm's mean in a context, without outcome noise.

        Args:
            context: [c], or [N, c] for N users, which gives two tensors [N, L]. For a batch of
                posteriors it is [c] or [..., c].
        """
        self.require({"context"}, "predict")
        return predict_in_contexts(self, context, self.num_arms * self.num_draws)

    def latents(self, n: int | None = None) -> dict[str, Tensor]:
        """Joint draws [n, ...] of each latent, deterministic site and `pyro.param`, by name.

        They are the same until the posterior changes. A batch's shape follows the first axis.

        Args:
            n: How many; by default `num_draws`. Beyond that, draws of shared latents repeat.
        """
        n = self.num_draws if n is None else as_count(n, "n")
        with self.plans.lock:
            draws = self._whole_draws(n)
            each = [self._tracker.latents(self._belief(run), it) for run, it in enumerate(draws)]
        tables = {name: np.stack([it[name] for it in each], 1) for name in each[0]}
        return {
            name: owned(it, self.device).view(n, *self.batch_shape, *it.shape[2:])
            for name, it in tables.items()
        }

    def diagnostics(self) -> Any:
        """How the latest fit went, as a named tuple; for a batch, a list with one for each run.

        Its fields are `method`, `pareto_k`, `r_hat`, `divergences` and `effective_draws`.
        """
        with self.plans.lock:
            fits = [self._belief(run).fit for run in range(self.runs)]
        each = [
            it.diagnostics._replace(effective_draws=effective_size(it.log_weights)) for it in fits
        ]
        each = [Diagnostics("exact")] * self.runs if self._tracker.is_exact else each
        return each if self.batch_shape else each[0]

    def to_arviz(self, n: int | None = None) -> Any:
        """The `latents` as ArviZ's posterior group, with one chain. It needs the `arviz` extra.

        Args:
            n: As for `latents`.
        """
        try:
            import arviz
        except ImportError:
            raise ImportError("to_arviz needs ArviZ: pip install 'bayesband[arviz]'") from None
        draws = {name: it[None].cpu().numpy() for name, it in self.latents(n).items()}
        convert = getattr(arviz, "convert_to_datatree", None) or arviz.convert_to_inference_data
        return convert(draws)

    def add_arms(self, count: int, *, model: Callable[..., Any] | None = None) -> None:
        """Add arms at the end, and refit.

        Args:
            count: N, how many.
            model: One for L + N arms, unless the present one now has room for them.
        """
        count = as_count(count, "count")
        with self.plans.lock, Change(self):
            family, beliefs = self._family, [self._belief(run) for run in range(self.runs)]
            self._append(count, None, **dict.fromkeys(MOMENTS, 0.0))
            self._adopt(self.model if model is None else model)
            if family not in (mixture.POINTS, self._family):
                raise ValueError(
                    "the outcomes so far are kept only as sums, which the new model cannot use; "
                    "give it the same conjugate prior and likelihood as the present one"
                )
            self._refit_afresh([belief.rows for belief in beliefs])

    def _adopt(self, model: Callable[..., Any]) -> None:
        if not callable(model):
            raise ValueError(f"model must be a function model(arms, values), not {model!r}")
        check_size((self.runs, self.num_draws, 3, self.num_arms), self.device)
        import_pyro()
        from bayesband.posteriors.pyro.beliefs import Tracker
        from bayesband.posteriors.pyro.model import OPAQUE, ArmModel
        from bayesband.posteriors.pyro.own_guide import copy_of

        vars(self)["guide"] = copy_of(self.guide, model)
        with interruptible():
            inspected = ArmModel(model, self.num_arms, self.context_size or 0)
            tracker = Tracker(inspected, self.guide, self.method, self.num_draws, self.kept_per_arm)
        collapse, plain = tracker.collapse, np.outer([1.0, 0.0], np.ones(self.num_arms))
        supports = {"add_arms", *["context"] * bool(self.context_size)}
        supports |= {"forget", "weights"} if inspected.form != OPAQUE else set()
        vars(self).update(
            model=model,
            supports=type(self).supports | supports,
            _tracker=tracker,
            _family=collapse.family if collapse else mixture.POINTS,
            _line=owned(collapse.line if collapse else plain, self.device),
            _refit_due=self._refit_due.new_full((self.runs,), np.inf if tracker.is_exact else 0.0),
        )

    def _set_beliefs(self, beliefs: list[Belief]) -> None:
        self._table = owned(np.stack([self._tracker.table(it) for it in beliefs]), self.device)
        self._log_weights = owned(np.stack([it.fit.log_weights for it in beliefs]), self.device)
        self._beliefs = beliefs

    def _refit_afresh(self, data: list[Rows]) -> None:
        """From each run's moments and rows, with nothing of an earlier fit."""
        tracker, beliefs = self._tracker, []
        with interruptible():
            prior = tracker.prior(self._fit_generator(0))
            for run, (rows, told) in enumerate(zip(data, self._told.tolist(), strict=True)):
                belief = prior if tracker.collapse else prior._replace(rows=rows)
                if told and not tracker.is_exact:
                    belief = tracker.fitted(
                        belief, self._moments_of(run), self._fit_generator(told)
                    )
                    self._refit_due[run] = next_due(told, self.refit_growth)
                beliefs.append(belief)
        self._set_beliefs(beliefs)

    def _whole_draws(self, n: int) -> np.ndarray:
        """[runs, n, .]: points, each followed under a collapse by a draw of the arms' means."""
        fits, rng = [self._belief(run).fit for run in range(self.runs)], np.random.default_rng(0)
        picks = np.stack([resampled(fit.log_weights, n, rng) for fit in fits])
        points = np.stack([fit.points[own] for fit, own in zip(fits, picks, strict=True)])
        if self._tracker.collapse is None:
            return points
        program = Program(self.runs, self.device)
        keys = program.buffer(dtype=torch.int64, fill=self.seed)
        means = self._plan_given(program, self._plan_state(program), program.constant(picks), keys)
        program.run()
        return np.concatenate([points, means.cpu().numpy()], 2)

    def _believer(self) -> Any:
        """The normal posterior with its moments, and the noise that its model states."""
        from bayesband.posteriors.gp.posterior import GaussianProcess

        self._require_one_run()
        with self.plans.lock:
            check_size((self.num_arms, self.num_arms), self.device)
            mean, std = self.mean.view(-1), self.variance.view(-1).sqrt()
            draws = self.sample(4 * self.num_draws, self._fit_generator(0)).view(-1, self.num_arms)
            correlation = (
                torch.corrcoef(draws.T).nan_to_num().view(len(std), -1).fill_diagonal_(1.0)
            )
            noise = self._tracker.noise(self._belief(0), self._whole_draws(_DRAWS_FOR_NOISE)[0])
            if not noise > 0:  # as if each arm had learned only from its own outcomes
                noise = float((std.square() * (self._counts[0] + 1)).median())
        return GaussianProcess.from_covariance(mean, correlation * std * std[:, None], noise**0.5)

    def _widen(self, count: int) -> None:
        raise ValueError(
            f"the context has {count} more indicators than context_size, which is "
            f"{self.context_size}; count a column for every level"
        )

    def _lacking(self, need: str) -> tuple[str, str | None]:
        if need in ("forget", "weights"):
            return "this model", NO_WEIGHTS
        return super()._lacking(need)

    def numbers_per_run(self, rounds: int) -> int:
        fit, width = self._beliefs[0].fit, 3 + (self.context_size or 0)
        rows = 0 if self._tracker.collapse else min(rounds, self.kept_per_arm) * self.num_arms
        own = fit.points.size + fit.points.shape[1] * min(fit.points.shape[1], 2048) + rows * width
        return super().numbers_per_run(rounds) + own

    def _relocate(self, device: torch.device, runs: int | None) -> None:
        super()._relocate(device, runs)
        self._beliefs = self._beliefs * (self.runs // len(self._beliefs))

    def _saved_state(self) -> dict[str, Any]:
        beliefs = [self._belief(run).saved() for run in range(self.runs)]
        return super()._saved_state() | {"beliefs": beliefs}

    def _restore(self, state: dict[str, Any]) -> None:
        if "kept" in state:
            return self._restore_format_1(state)
        super()._restore(state)
        self._beliefs = [Belief.restored(saved) for saved in state["beliefs"]]
        if [len(it.fit.points) for it in self._beliefs] != [self._tracker.draws] * self.runs:
            raise ValueError("the draws do not fit the model")

    def _restore_format_1(self, state: dict[str, Any]) -> None:
        """Such a file has each arm's first outcomes, and of the later ones only their sum."""
        kept, counts, sums = (state[key].numpy() for key in ("kept", "counts", "sums"))
        is_discrete = self._tracker.model.is_discrete
        data = [rows_of_format_1(*own, is_discrete) for own in zip(kept, counts, sums, strict=True)]
        moments = torch.from_numpy(np.stack([rows.moments(self.num_arms) for rows in data], 1))
        names = (name.lstrip("_") for name in MOMENTS)
        super()._restore(dict(zip(names, moments, strict=True)) | state)
        self._refit_due.fill_(np.inf if self._tracker.is_exact else 0.0)
        self._refit_afresh(data)

    def __repr__(self) -> str:
        model = getattr(self.model, "__name__", type(self.model).__name__)
        settings = super().__repr__().partition("(")[2][:-1]
        return f"PyroPosterior({model}, {settings}, method={self.method!r})"
