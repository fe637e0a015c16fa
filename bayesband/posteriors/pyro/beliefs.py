"""One run's fit and data, and how they follow new outcomes through the model's own likelihood.

The draws are reweighted. Once too few are left, they are moved if that is sound, or else refitted.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bayesband.posteriors.pyro.collapse import find_collapse
from bayesband.posteriors.pyro.density import Density, execution_at
from bayesband.posteriors.pyro.execution import COMPUTED, LATENT, Execution, bare
from bayesband.posteriors.pyro.fit import Belief, Diagnostics, Fit, effective_size, resampled
from bayesband.posteriors.pyro.inference import infer
from bayesband.posteriors.pyro.mixture import LEAST_ESS
from bayesband.posteriors.pyro.model import OPAQUE, PER_ROW, ArmModel
from bayesband.posteriors.pyro.own_guide import propose
from bayesband.posteriors.pyro.probes import are_close
from bayesband.posteriors.pyro.rows import NO_WEIGHTS, Rows, functions_of_values
from bayesband.posteriors.pyro.transport import ensemble_adjusted
from bayesband.posteriors.pyro.variational import fit_guide
from bayesband.validation.arrays import as_finite

MOST_ROWS = 1 << 22
# Weights can widen a posterior only a little beyond its draws.
_LEAST_RETAINED = 0.75
# The variance of a log likelihood over the draws, below which a refit lasts for many outcomes.
_LITTLE = 0.005
_MOST_ROWS_CACHED, _NUMBERS_CACHED, _MOST_ROWS_MOVED = 16, 1 << 21, 64
_LEAST_BETWEEN_MERGES = 256
# A first fit to so many rows starts from one to one row in so many.
_MANY_ROWS, _PILOT = 30_000, 24


class Tracker:
    """What makes a `Belief` from another, for one model. It holds no data of its own."""

    def __init__(self, model: ArmModel, guide: Any, method: str, draws: int, kept: int) -> None:
        self.model, self._guide, self._method, self._kept = model, guide, method, kept
        with model.running("does not fit PyroPosterior"):
            self.collapse = find_collapse(model) if guide is None else None
        self.is_exact = self.collapse is not None and self.collapse.size == 0
        self.draws = 1 if self.is_exact else draws

    def prior(self, generator: torch.Generator) -> Belief:
        model, rows = self.model, self.model.stand_ins.at(slice(0))
        moments = np.zeros((4, model.num_arms))
        with model.running("cannot be drawn from"):
            density = self._density(rows, model.form, moments)
            if model.conditions_itself:
                fit = infer(density, self.draws, generator, method=self._method)
            else:
                points, method = density.from_prior(self.draws, generator), Diagnostics("prior")
                fit = Fit.of(points, np.zeros(self.draws), np.zeros((0, 3)), method)
        return Belief.of(rows, fit, model.form)

    def table(self, belief: Belief) -> np.ndarray:
        """[S, P, L], as in `mixture.py`. In contexts there is none, and P is 0."""
        model, points = self.model, belief.fit.points
        if model.context_size:
            return np.zeros((len(points), 0, model.num_arms))
        with model.running("could not be read"):
            density = self._density(belief.rows, belief.form, np.zeros((4, model.num_arms)))
            readings = as_finite(density.readings(points), "the means")
        return readings.reshape(len(points), -1, model.num_arms)

    def fitted(
        self,
        belief: Belief,
        moments: np.ndarray,
        generator: torch.Generator,
        is_due: bool = True,
        is_current: bool = False,
    ) -> Belief:
        """To its rows, or under a collapse to the arms' `moments` [4, L]. A fit that is not due
        only renews the draws, and never runs NUTS or trains a user's guide."""
        model, rows, form, earlier = self.model, belief.rows, belief.form, belief.fit
        if not (rows.size or self.collapse):
            return self.prior(generator)
        with model.running("could not be fitted"):
            if is_due:
                form = model.form_for(rows, earlier.points[:3], form)
            rows, proposal = rows if form == OPAQUE else rows.merged(), None
            density = self._density(rows, form, moments)
            if rows.size > _MANY_ROWS and form == PER_ROW and not earlier.guide.any():
                some = rows.at(slice(None, None, _PILOT)).discounted(_PILOT)
                pilot = fit_guide(model.density(some, form).with_params_free(), None, generator)
                earlier = earlier._replace(guide=pilot.pack())
            if is_due and self._guide is not None:
                data = model.calls(rows, form)[0].function.args  # type: ignore[attr-defined]
                given = self._guide, model.function, data, model.known, self.draws, generator
                proposal = partial(propose, *given)
            method = "hmc" if self._method == "nuts" and not is_due else self._method
            settings: Any = {"method": method, "proposal": proposal, "is_current": is_current}
            return Belief.of(rows, infer(density, self.draws, generator, earlier, **settings), form)

    def advanced(
        self,
        belief: Belief,
        new: Rows,
        keep: float,
        told: float,
        is_due: bool,
        generator: Callable[[], torch.Generator],
    ) -> Belief:
        """With all but `keep` forgotten, and then the `new` rows, which follow those `told`."""
        if belief.form == OPAQUE and (keep < 1.0 or (new.weights != 1.0).any()):
            raise ValueError(f"the model cannot forget or weigh outcomes; {NO_WEIGHTS}")
        rows, fit = belief.rows.discounted(keep).followed_by(new), belief.fit
        is_cached = self._is_cacheable(belief, new) and all(it in belief.cache for it in _keys(new))
        if new.size and not is_cached:
            self.model.check(rows if belief.form == OPAQUE else new, fit.points[0])
        after = belief._replace(rows=rows, retained=keep * belief.retained)
        if is_due or self.model.resizes or after.retained < _LEAST_RETAINED:
            after = self.fitted(after, np.zeros(0), generator(), is_due)
        else:
            after = self._reweighted(belief, after, new, keep, generator)
        return self._compressed(after, told, told + new.size)

    def with_means_split(self, rows: Rows, counts: np.ndarray) -> Rows:
        """`rows` whose values are means of `counts` [N] outcomes, as rows that the model takes."""
        if (counts == 1).all():
            return rows
        means = rows.at(counts != 1)
        means = means.as_whole_numbers() if self.model.is_discrete else means
        return rows.at(counts == 1).followed_by(means)

    def check_taking_means(self) -> None:
        """A mean tells all that its outcomes would only if the log likelihood is linear in them."""
        model = self.model
        if self.collapse is not None or len(model.outcomes) == 2:
            return
        with model.running("could not be tried"):
            rows = (
                model.stand_ins._replace(values=0 * model.stand_ins.values + it)
                for it in model.outcomes
            )
            each = [model.likelihood(it, model.form).log_probs(model.probes) for it in rows]
        bends = np.diff(each, 2, axis=0).ravel()
        if not (len(bends) and are_close(bends, 0 * bends + bends[0], abs(np.array(each)).max())):
            raise ValueError(
                "counts= does not work with this model: the mean of outcomes does not give their "
                "likelihood, as it does for Bernoulli or Poisson ones; tell them one by one"
            )

    def caught_up(
        self, belief: Belief, then: tuple[Rows, np.ndarray], now: tuple[Rows, np.ndarray]
    ) -> Belief | None:
        """A fit to the rows and moments as they were `then`, weighted to those of `now`, if that
        leaves enough of its draws."""
        if then[0] is now[0] and np.array_equal(then[1], now[1]):
            return belief
        if not self.ignores_rows(belief):
            return None
        with self.model.running("could not be fitted"), np.errstate(invalid="ignore"):
            densities = (self._density(rows, belief.form, moments) for rows, moments in (now, then))
            change = np.subtract(*(it.log_probs(belief.fit.points) for it in densities))
        fit = belief.fit._replace(log_weights=belief.fit.log_weights + change)
        is_sound = effective_size(fit.log_weights) >= LEAST_ESS * self.draws
        return Belief.of(now[0], fit, belief.form) if is_sound else None

    def ignores_rows(self, belief: Belief) -> bool:
        """Whether the arms' means are known to depend on the latents alone."""
        return belief.form != OPAQUE

    def latents(self, belief: Belief, draws: np.ndarray) -> dict[str, np.ndarray]:
        """At the `draws` of `_sites`, without the sites that only invented rows would have."""
        has_rows = belief.rows.size and not self.ignores_rows(belief)
        rows = belief.rows.repeated(belief.rows.weights.round()) if has_rows else None
        hidden = self.model.known.idle if has_rows else self.model.sized_by_rows

        def read(run: Execution) -> dict[str, Tensor]:
            own = (
                {self.collapse.site: run.sites[self.collapse.site]["value"]}
                if self.collapse
                else {}
            )
            values = run.params | run.values(LATENT, COMPUTED) | own
            return {name: it for name, it in values.items() if name not in hidden}

        return self._sites(belief, draws, rows or self.model.stand_ins, read)

    def noise(self, belief: Belief, draws: np.ndarray) -> float:
        """The variance of a typical arm's outcome in the unit of its mean, as far as the `draws`
        of `_sites` show one; otherwise NaN."""
        model = self.model
        if belief.form != PER_ROW or len(model.known.by_row) != 1:
            return np.nan

        def read(run: Execution) -> dict[str, Tensor]:
            site = bare(run.sites[min(model.known.by_row)]["fn"])
            moments = torch.broadcast_tensors(model.read(run), site.mean, site.variance)
            return {"moments": torch.stack(moments)}

        try:
            moments = self._sites(belief, draws, model.each_arm(), read)["moments"]
        except ValueError:  # the distribution states no moments
            return np.nan
        means, centres, variances = moments.swapaxes(0, 1)
        with np.errstate(all="ignore"):
            noise = float(np.median(variances.mean(0) * means.var(0) / centres.var(0)))
        return noise if noise < np.inf else np.nan

    def _sites(
        self, belief: Belief, draws: np.ndarray, rows: Rows, read: Callable[[Execution], Any]
    ) -> dict[str, np.ndarray]:
        """The tensors that are `read` of the model on `rows`, by name, each [n, ...]. Under a
        collapse, each of the `draws` [n, .] is a point followed by the arms' means."""
        model, collapse, shapes = self.model, self.collapse, {}
        with model.running("could not be read"):
            call = model.call(rows)
            density = self._density(belief.rows, belief.form, np.zeros((4, 0)))
            known = model.sites_for(call.function)[0] if model.resizes else model.known

            def flat(draw: Tensor) -> Tensor:
                if collapse is None:
                    run = execution_at(known, draw, density.size, reads_only=True)
                else:
                    point, means = draw.tensor_split([collapse.size])
                    run = Execution(collapse.known, point, fixed=collapse.own_latents(point, means))
                values = read(run.of(call.function))
                shapes.update({name: it.shape for name, it in values.items()})
                return torch.cat([it.reshape(-1).double() for it in values.values()])

            table = density.each(flat, draws)
        parts = np.split(table, np.cumsum([it.numel() for it in shapes.values()])[:-1], axis=1)
        return {name: it.reshape(-1, *shapes[name]) for name, it in zip(shapes, parts, strict=True)}

    def _density(self, rows: Rows, form: int, moments: np.ndarray) -> Density:
        if self.collapse is not None:
            return self.collapse.density(moments)
        is_blank = form == OPAQUE and not (rows.size or self.model.conditions_itself)
        return self.model.density(self.model.stand_ins if is_blank else rows, form)

    def _reweighted(
        self,
        before: Belief,
        after: Belief,
        new: Rows,
        keep: float,
        generator: Callable[[], torch.Generator],
    ) -> Belief:
        fit, totals = before.fit, before.totals
        if keep < 1.0 and not len(totals):
            totals = self._log_likelihoods(before, before.rows, before.rows)
        change = gain = self._log_likelihoods(before, new, after.rows)
        if len(totals):
            with np.errstate(invalid="ignore"):  # a draw that the data rule out stays ruled out
                change = np.nan_to_num(gain + (keep - 1) * totals, False, -np.inf, -np.inf, -np.inf)
            totals = totals + change
        after = after._replace(
            fit=fit._replace(log_weights=fit.log_weights + change), totals=totals
        )
        if effective_size(after.fit.log_weights) >= LEAST_ESS * self.draws:
            return after
        can_move = before.form != OPAQUE and not len(totals) and new.size <= _MOST_ROWS_MOVED
        if can_move and np.isfinite(gain).all() and gain.var() > _LITTLE:
            with self.model.running("could not be fitted"):
                likelihood = self.model.likelihood(new, before.form)
                if shifted := ensemble_adjusted(fit, likelihood, gain):
                    return Belief.of(after.rows, shifted, before.form)
        return self.fitted(after, np.zeros(0), generator(), is_due=False, is_current=True)

    def _is_cacheable(self, belief: Belief, rows: Rows) -> bool:
        is_listed = self.model.is_discrete and not self.model.context_size
        return is_listed and belief.form != OPAQUE and rows.size <= _MOST_ROWS_CACHED

    def _log_likelihoods(self, belief: Belief, new: Rows, every: Rows) -> np.ndarray:
        """[S], of the `new` rows among `every` row."""
        model, points, cache = self.model, belief.fit.points, belief.cache
        if self._is_cacheable(belief, new):
            if len(cache) * len(points) > _NUMBERS_CACHED:
                cache.clear()
            gain = np.zeros(len(points))
            for key, weight in zip(_keys(new), new.weights.tolist(), strict=True):
                if (own := cache.get(key)) is None:
                    cache[key] = own = self._evaluated(Rows.of(key[:1], key[1:]), belief)
                gain += weight * own
            return gain
        if belief.form != OPAQUE:
            return self._evaluated(new.merged(), belief) if new.size else np.zeros(len(points))
        with model.running("could not be fitted"), np.errstate(invalid="ignore"):
            now, then = (model.density(it, OPAQUE).log_probs(points) for it in (every, belief.rows))
            return np.where(then > -np.inf, now - then, -np.inf)

    def _evaluated(self, rows: Rows, belief: Belief) -> np.ndarray:
        with self.model.running("could not be fitted"):
            return self.model.likelihood(rows, belief.form).log_probs(belief.fit.points)

    def _compressed(self, belief: Belief, told: float, now: float) -> Belief:
        """Merged and thinned each time that the rows may have grown by a quarter."""
        rows, model = belief.rows, self.model
        step = max(1 << max(rows.size.bit_length() - 3, 0), _LEAST_BETWEEN_MERGES)
        if belief.form != OPAQUE and told // step != now // step:
            rows, rng = rows.merged(), np.random.default_rng(int(now))
            if not model.context_size:
                rows = rows.thinned(self._kept, functions_of_values, rng)
            elif belief.form == PER_ROW and not model.known.summed:
                with model.running("could not be fitted"):
                    rows = rows.thinned(self._kept, partial(self._features, belief, rng), rng)
        if rows.size > MOST_ROWS:
            raise ValueError(
                f"the model would hold {rows.size:,} rows, above the limit of {MOST_ROWS:,}; give "
                "each observed site a term for every row, with poutine.mask in place of a subset"
            )
        return belief._replace(rows=rows)

    def _features(self, belief: Belief, rng: np.random.Generator, rows: Rows) -> np.ndarray:
        """The rows' log likelihoods [n, F], at more draws than they have latents."""
        model, fit = self.model, belief.fit
        density, call = model.likelihood(rows, PER_ROW), model.call(rows)
        used = int(np.count_nonzero(density.log_probs_and_grads(fit.points[:1])[1]))
        points = fit.points[resampled(fit.log_weights, min(2 * used + 24, self.draws), rng)]
        table = density.each(partial(model.row_log_probs, call), np.unique(points, axis=0)).T
        return np.column_stack([table[:, 0], table[:, 1:] - table[:, :1]])


def _keys(rows: Rows) -> list[tuple[int, float]]:
    return list(zip(rows.arms.tolist(), rows.values.tolist(), strict=True))
