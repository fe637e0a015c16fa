"""The optimizer beside BoTorch, Optuna and BayBE, each at its defaults, on real campaigns.

Regret is (best possible - best so far) / (best possible - the table's mean).
"""

from functools import partial

import numpy as np
import pandas as pd
import torch
from benchmarks.optimizers import botorch_improvement

import bayesband as bb
from bayesband.optimization.tasks import shortfall
from reproductions import campaigns
from reproductions.report import table

STARTS, EXPERIMENTS = 5, 30


class Peer:
    """Asks for one row at a time of a table of `designs`, whose outcomes are to be maximised."""

    def __init__(self, designs, seed):
        self.designs, self.tried, self.values = designs, [], []
        torch.manual_seed(seed)

    def tell(self, rows, values):
        self.tried += rows.index.tolist()
        self.values += list(values)

    def ask(self):
        return self.designs.loc[[self.choose(self.designs.index.difference(self.tried))]]


class BoTorch(Peer):
    """`SingleTaskGP` and `LogExpectedImprovement`, with text as indicators."""

    def choose(self, untried):
        points = pd.get_dummies(self.designs, dtype=float)
        points = ((points - points.min()) / (points.max() - points.min())).fillna(0).to_numpy()
        improvement = botorch_improvement(points[self.tried], np.array(self.values))
        with torch.no_grad():
            return untried[int(improvement(torch.tensor(points[untried])[:, None]).argmax())]


class Optuna(Peer):
    """`GPSampler`. It knows no tables, so it gets the untried row that is nearest to its choice."""

    def __init__(self, designs, seed):
        import optuna
        from optuna.distributions import CategoricalDistribution, FloatDistribution

        super().__init__(designs, seed)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.GPSampler(seed=seed, n_startup_trials=STARTS)
        self.study = optuna.create_study(sampler=sampler, direction="maximize")
        self.create_trial, self.numbers = optuna.trial.create_trial, designs.select_dtypes("number")
        self.space = {
            name: FloatDistribution(cells.min(), cells.max())
            if name in self.numbers
            else CategoricalDistribution(cells.unique().tolist())
            for name, cells in designs.items()
        }

    def tell(self, rows, values):
        super().tell(rows, values)
        for row, value in zip(rows.to_dict("records"), values, strict=True):
            self.study.add_trial(
                self.create_trial(params=row, distributions=self.space, value=value)
            )

    def choose(self, untried):
        trial = self.study.ask(self.space)
        self.study.tell(trial, state=type(self.study.trials[0].state).FAIL)
        distances = sum(
            ((cells - trial.params[name]) / (np.ptp(cells) or 1)) ** 2
            if name in self.numbers
            else 1.0 * (cells != trial.params[name])
            for name, cells in self.designs.items()
        )
        return distances[untried].idxmin()


class BayBE(Peer):
    """`BotorchRecommender` over a discrete space, with a task parameter for `related` campaigns."""

    def __init__(self, designs, seed, related=()):
        from baybe import Campaign
        from baybe.parameters import CategoricalParameter, NumericalDiscreteParameter, TaskParameter
        from baybe.recommenders import BotorchRecommender
        from baybe.searchspace import SearchSpace, SubspaceDiscrete
        from baybe.targets import NumericalTarget

        super().__init__(designs, seed)
        parameters = [
            NumericalDiscreteParameter(name, cells.unique().tolist())
            if cells.dtype.kind in "if"
            else CategoricalParameter(name, cells.unique().tolist())
            for name, cells in pd.concat([designs, *related])[designs.columns].items()
        ]
        self.task = {"task": "now"} if related else {}
        if related:
            tasks = ["now", *map(str, range(len(related)))]
            parameters.append(TaskParameter("task", tasks, active_values=["now"]))
        self.campaign = Campaign(
            SearchSpace(SubspaceDiscrete(parameters, designs.assign(**self.task))),
            NumericalTarget("value").to_objective(),
            BotorchRecommender(),
            allow_recommending_already_measured=False,
            allow_recommending_already_recommended=False,
        )
        for number, earlier in enumerate(related):
            self.campaign.add_measurements(earlier.assign(task=str(number)))

    def tell(self, rows, values):
        self.campaign.add_measurements(rows.assign(value=values, **self.task))

    def ask(self, n=1):
        return self.designs.loc[self.campaign.recommend(n).index]


def search(optimizer, designs, values, starts, batch=()):
    """The rows in the order tried."""
    tried = list(starts)
    if tried:
        optimizer.tell(designs.loc[tried], values[tried])
    while len(tried) < EXPERIMENTS:
        row = optimizer.ask(*batch)
        optimizer.tell(row, values[row.index])
        tried += row.index.tolist()
    return np.array(tried)


def cold(seeds=16, names=("lnp3", "redoxmers", "hplc")):
    def ours(designs, seed):
        return bb.Optimizer(designs, seed=seed)

    def row(name):
        designs, values = campaigns.pool(*campaigns.read(name)[:3])

        def measure(build, seed):
            starts = np.random.default_rng(seed).permutation(len(values))[:STARTS]
            tried = search(build(designs, seed), designs, values, starts)
            is_top = values[tried] >= np.quantile(values, 0.99)
            return shortfall(values, tried).mean(), np.append(is_top, True).argmax() + 1

        each = (ours, BoTorch, Optuna, BayBE)
        return name, *("; ".join(campaigns.over_seeds(partial(measure, it), seeds)) for it in each)

    title = (
        f"Mean regret over {EXPERIMENTS} experiments; experiments until one of the top 1%, or "
        f"{EXPERIMENTS + 1} for none. {seeds} seeds"
    )
    table(title, ["Table", "bayesband", "BoTorch", "Optuna", "BayBE"], map(row, names))


def related(seeds=12, names=("direct_arylation",)):
    """On the other tables of `campaigns.TASKS`, one run of BayBE takes over six minutes."""

    def ours(designs, seed, earlier):
        return bb.Optimizer(designs, related=earlier, seed=seed)

    def row(name):
        tasks = campaigns.tasks_of(name)

        def measure(build, seed):
            designs, values, earlier = campaigns.with_earlier(tasks, np.random.default_rng(seed))
            tried = search(build(designs, seed, earlier), designs, values, [], batch=(5,))
            return shortfall(values, tried).mean()

        return name, *(campaigns.over_seeds(partial(measure, it), seeds)[0] for it in (ours, BayBE))

    title = f"Mean regret over 6 batches of 5, with related campaigns. {seeds} seeds"
    table(title, ["Table", "bayesband", "BayBE with a task parameter"], map(row, names))
