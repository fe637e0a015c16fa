"""A user's Pyro model, held to its contract, as densities for any rows of data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor

from bayesband.backend.arrays import CPU
from bayesband.posteriors.pyro import probes
from bayesband.posteriors.pyro.density import Call, Density, execution_at, sizes_of
from bayesband.posteriors.pyro.execution import OBSERVED, Execution, Sites, log_probs, total
from bayesband.posteriors.pyro.isolation import DrawingFrom, isolated
from bayesband.posteriors.pyro.rows import Rows

PER_ROW, ADDITIVE, OPAQUE = range(3)
"""How a model can be given weighted rows. Its sites have a term for each row, which is multiplied;
or its log density adds up over sets of rows; or it must see all its rows at once, as they were."""

_CONTRACT = (
    "A model is model(arms, values), for tensors [N] of the observations so far. It observes the "
    "values with obs=, and returns the means of all {} arms, or has them in a site named 'means'."
)
_CONTRACT_IN_CONTEXT = (
    "With a context_size, a model is model(arms, values, context), for tensors [N], [N] and "
    "[N, {}]. It observes the values with obs=, and returns each row's mean, also for values=None."
)
_MEAN_SITES = ("means", "mean")
# torch's default dtype, then that of the values and latents. torch will not multiply matrices of
# two dtypes, so the tensors that a model holds decide which pair works.
_PRECISIONS = (
    (torch.float32, torch.float64),
    (torch.float32, torch.float32),
    (torch.float64, torch.float64),
)
# Invented outcomes, on which a model is tried: the first that it accepts. Each is evenly spaced.
_STAND_INS = (0.0, 1.0, 2.0), (1.0, 2.0, 3.0), (0.0, 1.0), (0.25, 0.5, 0.75)
_BASE, _FRACTIONS, _FEW_REPEATS = 4, 64, 2048


class ArmModel:
    """Whatever goes wrong in the model while it is `running` is a ValueError."""

    def __init__(self, function: Callable[..., Any], num_arms: int, context_size: int) -> None:
        self.function, self.num_arms, self.context_size = function, num_arms, context_size
        failures = []
        for self._default_dtype, self.dtype in _PRECISIONS:
            try:
                with self.running("does not fit PyroPosterior", explain=True):
                    return self._inspect()
            except ValueError as failure:
                failures.append(failure)
        # A clash of dtypes is a RuntimeError, and may hide a fault that another pair reached.
        raise min(failures, key=lambda failure: isinstance(failure.__cause__, RuntimeError))

    @contextmanager
    def running(self, problem: str, explain: bool = False) -> Iterator[None]:
        try:
            with isolated(self._default_dtype):
                yield
        except Warning:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".removeprefix("ValueError: ")
            text = _CONTRACT_IN_CONTEXT if self.context_size else _CONTRACT
            contract = f"\n{text.format(self.context_size or self.num_arms)}" * explain
            raise ValueError(f"the model {problem}: {cause}{contract}") from error

    def arguments(self, rows: Rows, has_values: bool = True) -> tuple[Any, ...]:
        arms = torch.tensor(rows.arms, device=CPU)
        values, contexts = (torch.tensor(it, dtype=self.dtype, device=CPU) for it in rows[1:3])
        return arms, values if has_values else None, *[contexts] * bool(self.context_size)

    def call(self, rows: Rows, factor: float = 1.0, is_weighted: bool = False) -> Call:
        rows = rows.at(np.argsort(rows.arms, kind="stable"))
        weights = torch.tensor(rows.weights, device=CPU) if is_weighted else None
        return Call(partial(self.function, *self.arguments(rows)), factor, weights)

    def calls(self, rows: Rows, form: int) -> list[Call]:
        """Those whose sum is the log density of the prior and the weighted `rows`."""
        if form == PER_ROW:
            return [self.call(rows if rows.size else self.stand_ins.discounted(0.0), 1.0, True)]
        if form == OPAQUE:
            return [self.call(rows.repeated(rows.weights.round()))]
        # A row's weight is written in digits, and each place is a call that repeats the row.
        unit = 1 / _FRACTIONS if (rows.weights % 1).any() else 1.0
        times, calls = (rows.weights / unit).round().astype(np.int64), []
        while times.any():
            digits = times if times.sum() <= _FEW_REPEATS else times % _BASE
            calls += [self.call(rows.repeated(digits), unit)] if digits.any() else []
            times, unit = (times - digits) // _BASE, unit * _BASE
        if priors := 1 - sum(call.factor for call in calls):
            once = rows.at(slice(4)) if rows.size else self.stand_ins
            calls += [self.call(once, 2 * priors), self.call(once.followed_by(once), -priors)]
        return calls

    def density(self, rows: Rows, form: int) -> Density:
        """The posterior's. What it reads is the arms' means, or in contexts those of some rows."""
        calls, known, size = self.calls(rows, form), self.known, self.size
        shown = calls[0].function if form == OPAQUE else self.call(self.stand_ins).function
        if self.context_size:
            some = rows.at(slice(None, None, rows.size // 64 + 1)) if rows.size else self.stand_ins
            shown = partial(self.function, *self.arguments(some, has_values=False))
        elif self.resizes:
            known, size = self.sites_for(shown)
        return Density.of(calls, known, self.read, self.sizes(size, rows.size), shown)

    def likelihood(self, rows: Rows, form: int) -> Density:
        """That of the `rows` alone, at whole points. The form is not `OPAQUE`."""
        calls, none = self.calls(rows, form), rows.at(slice(0))
        has_row_terms = form == PER_ROW and not self.known.summed
        if not has_row_terms:
            calls += [it._replace(factor=-it.factor) for it in self.calls(none, form)]
        density = Density.of(calls, self.known, self.read, self.sizes(self.size, rows.size))
        if has_row_terms:
            density.log_density = lambda point: total(self._row_terms(calls[0], point))
        return density

    def _row_terms(self, call: Call, point: Tensor) -> list[Tensor]:
        run = execution_at(self.known, point, self.size, weights=call.weights).of(call.function)
        return [run.term(name) for name in run.values(OBSERVED) if name in self.known.by_row]

    def row_log_probs(self, call: Call, point: Tensor) -> Tensor:
        """[N], for a model that has a term for each row."""
        run, each = execution_at(self.known, point, self.size).of(call.function), []
        for site in (run.sites[name] for name in sorted(self.known.by_row & run.sites.keys())):
            terms = log_probs(site["fn"], site["value"])
            terms = scale_and_mask(terms, site["scale"], site["mask"])
            each.append(terms.reshape(-1, terms.shape[-1]).sum(0))
        return torch.stack(each).sum(0)

    def means_in(self, context: np.ndarray, points: np.ndarray) -> np.ndarray:
        """[n, L], in one `context` [c]."""
        rows = self.each_arm()._replace(contexts=np.tile(context, (self.num_arms, 1)))
        call = Call(partial(self.function, *self.arguments(rows, has_values=False)))
        sizes = self.sizes(self.size, rows.size)
        return Density.of([call], self.known, self.read, sizes).readings(points)

    def check(self, rows: Rows, point: np.ndarray) -> None:
        """Raise if Pyro's validation refuses the `rows`. Bounds that latents set are not its to
        judge, since another point might hold the values."""
        if self.has_latent_bounds:
            return
        with self.running("refuses these observations"), pyro.validation_enabled(True):
            function = self.call(rows).function
            if self.resizes:
                with DrawingFrom(torch.Generator().manual_seed(0)):
                    run = Execution(self.known).of(function)
            else:
                given = torch.tensor(point, device=CPU)
                run = execution_at(self.known, given, self.size, reads_only=True).of(function)
            run.terms(OBSERVED)

    def each_arm(self) -> Rows:
        return self._invented(self.num_arms, self.outcomes)

    def sizes(self, size: int, rows: int) -> tuple[int, int]:
        """A `Density`'s size and numbers."""
        return size, max(self._numbers, size) + rows * (1 + self.context_size)

    def read(self, run: Execution) -> Tensor:
        means = run.returned if self._site is None else run.sites[self._site]["value"]
        if not self.context_size and means.shape != (self.num_arms,):
            raise ValueError(f"its means have the shape {list(means.shape)}")
        return means

    def form_for(self, rows: Rows, points: np.ndarray, least: int = PER_ROW) -> int:
        """The first form from `least` that gives the right density for some of the `rows`."""
        if least == OPAQUE or rows.size < 2:
            return least
        ends = [rows.values.argmin(), rows.values.argmax()]
        some = rows.at(np.unique(np.append(ends, np.linspace(0, rows.size - 1, 4)).astype(int)))
        times = np.resize([2.0, 0.0, 1.0, 3.0], some.size)
        halves = some.at(slice(0, None, 2)), some.at(slice(1, None, 2))
        twice = halves[0].followed_by(halves[0])
        apart = [self.call(halves[0], -1.0), self.call(halves[1]), self.call(twice)]
        weighted = self.call(some._replace(weights=times), 1.0, True)
        whole, repeated = self.call(some), self.call(some.repeated(times))
        # With their discrete latents and without, since a fit sums those out.
        both = [points, points[:, : self.size]][: 1 + bool(self.known.discrete)]
        agree = partial(probes.agree, self.known, self.read, self.size)
        if not agree([whole], apart, points, reads=not self.context_size):
            return OPAQUE
        if least == PER_ROW and all(agree([repeated], [weighted], it) for it in both):
            return PER_ROW
        return ADDITIVE if agree([whole], apart, both[-1]) else OPAQUE

    def _invented(self, count: int, outcomes: tuple[float, ...]) -> Rows:
        contexts = np.random.default_rng(0).random((count, self.context_size))
        return Rows.of(np.arange(count) % self.num_arms, np.resize(outcomes, count), contexts)

    def sites_for(self, function: Callable[[], Any]) -> tuple[Sites, int]:
        with DrawingFrom(torch.Generator().manual_seed(0)):
            known = Sites.found(function, self.dtype)[0]
            known = known._replace(idle=self.known.idle, latents=known.latents - self.known.idle)
            return known, sizes_of(known, Execution(known).of(function))[0]

    def _inspect(self) -> None:
        """Find what its sites are and where the means are, and try all that a fit will do."""
        # Not L rows, so that one number for each cannot pass for one for each arm.
        counts = [count for count in (5, 6, 7) if count != self.num_arms][:2]
        generator = torch.Generator().manual_seed(0)
        self.outcomes = next((it for it in _STAND_INS if self._accepts(counts[0], it)), (1.0,))
        self.takes_fractions = self._accepts(counts[0], _STAND_INS[-1])
        self.stand_ins = self._invented(counts[0], self.outcomes)
        first, second = (self.call(self._invented(n, self.outcomes)).function for n in counts)
        with DrawingFrom(generator):
            self.known, run = Sites.found(first, self.dtype)
            self._site = self._find_means(run, counts[0])
            found = probes.compare(self.known, run, first, second, counts, self.read)
        self.known, self.resizes, self.sized_by_rows = found
        with DrawingFrom(generator):
            self.size, self._numbers = sizes_of(self.known, Execution(self.known).of(first))
        if not self.size + self.known.num_discrete:
            raise ValueError("it has no latent pyro.sample site")
        if not run.values(OBSERVED):
            raise ValueError("it observes nothing")
        if self.resizes and self.context_size:
            raise ValueError("its continuous latents must not depend on the number of rows")
        plain = Density.of([Call(first)], self.known, self.read, self.sizes(self.size, 0))
        probes.check_repeatable(self.known, first, self.read, plain.from_prior(1, generator)[0])
        self.is_discrete, self.has_latent_bounds = probes.supports(self.known, first, plain)
        points = plain.from_prior(12, generator)
        self.probes = points[np.argsort(-plain.log_probs(points), kind="stable")[:3]]
        self.form = OPAQUE if self.resizes else self.form_for(self.stand_ins, self.probes)
        self.conditions_itself = False
        with suppress(*[Exception] * (self.form == OPAQUE)):  # a plate may refuse the size 0
            empty = self.density(self.stand_ins.at(slice(0)), self.form)
            self.conditions_itself = probes.observes_more(self.known, first, empty, self.probes)
        if self.context_size:
            shape = self.means_in(self.stand_ins.contexts[0], self.probes[:1]).shape[1:]
            if shape != (self.num_arms,):
                raise ValueError(f"for {self.num_arms} rows its means have the shape {list(shape)}")

    def _accepts(self, count: int, outcomes: tuple[float, ...]) -> bool:
        function = self.call(self._invented(count, outcomes)).function
        try:
            with pyro.validation_enabled(True), DrawingFrom(torch.Generator().manual_seed(0)):
                return bool(
                    total(Sites.found(function, self.dtype)[1].terms(OBSERVED).values()).isfinite()
                )
        except (ValueError, IndexError, RuntimeError):
            return False

    def _find_means(self, run: Execution, rows: int) -> str | None:
        sites = {name: site["value"] for name, site in run.sites.items()}
        places = {None: run.returned} | {name: sites.get(name) for name in _MEAN_SITES}
        shapes = {at: list(value.shape) for at, value in places.items() if torch.is_tensor(value)}
        wanted = [rows if self.context_size else self.num_arms]
        if not (found := [at for at, shape in shapes.items() if shape == wanted]):
            seen = [f"{at or 'its result'} has the shape {shape}" for at, shape in shapes.items()]
            raise ValueError(" and ".join(seen) or "it gives no tensor of means")
        return found[0]
