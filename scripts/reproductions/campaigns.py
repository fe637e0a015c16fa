"""The optimizer on real campaigns: slips, descriptors, related campaigns, fronts and fidelities.

Regret is (best possible - best so far) / (best possible - the table's mean).
"""

import warnings
from functools import partial
from time import process_time

import numpy as np
import pandas as pd
import torch
from benchmarks.harness import DATA

import bayesband as bb
from bayesband.optimization.tasks import averaged, shortfall
from reproductions.report import table

FOLDER = DATA / "campaigns"
# Other seeds than those under which the settings were chosen.
_FIRST_SEED = 1000


def read(name):
    """The table, its inputs, its objectives and its descriptors."""
    index = pd.read_csv(FOLDER / "index.csv", na_filter=False)
    entry = index[index.file.str.endswith(f"/{name}.csv")].iloc[0]
    files = (pair.split("=") for pair in entry.descriptors.split(";") if pair)
    described = {column: pd.read_csv(FOLDER / file, index_col=0) for column, file in files}
    objectives = dict(target.split(":") for target in entry.targets.split(";"))
    described = {column: it.select_dtypes("number") for column, it in described.items()}
    return pd.read_csv(FOLDER / entry.file), entry.inputs.split(";"), objectives, described


def pool(rows, inputs, objectives):
    """Designs and values of the first objective, of which more is better."""
    name, direction = next(iter(objectives.items()))
    return averaged(rows[inputs], rows[name] * (1 if direction == "max" else -1))


def _play(optimizer, values, experiments, batch=1):
    for _ in range(experiments // batch):
        rows = optimizer.ask(batch)
        optimizer.tell(rows, values[rows.index])
    return optimizer.history.index.to_numpy()


def over_seeds(measure, seeds):
    """The mean and standard error of each figure."""
    with warnings.catch_warnings(action="ignore"):
        found = np.array([measure(_FIRST_SEED + seed) for seed in range(seeds)], float)
    found = found.reshape(seeds, -1)
    return [
        f"{m:.3f} ± {s / seeds**0.5:.3f}" for m, s in zip(found.mean(0), found.std(0), strict=True)
    ]


def slips(seeds=40, names=("direct_arylation", "hplc", "mmli_opv", "oer_plate_3496")):
    def row(name):
        designs, values = pool(*read(name)[:3])

        def regrets(seed, factor):
            rows = np.random.default_rng(seed).permutation(len(values))[:16]
            told, optimizer = values[rows], bb.Optimizer(designs, seed=seed)
            told[np.argsort(told)[10]] *= factor
            optimizer.tell(designs.iloc[rows], told)
            suggested = values[_play(optimizer, values, 32, batch=8)[16:]].mean()
            found = np.array([suggested, values[optimizer.best().name]])
            return (values.max() - found) / (values.max() - values.mean())

        each = (over_seeds(partial(regrets, factor=it), seeds) for it in (1, 10, 100))
        return name, *map("; ".join, each)

    title = (
        f"Regret of the mean suggestion; of best(). 16 random, then 4 batches of 8, {seeds} seeds"
    )
    table(title, ["Table", "No slip", "One result times 10", "Times 100"], map(row, names))


def descriptors(seeds=40, names=("direct_arylation", "redoxmers", "freesolv")):
    def row(name):
        *parts, described = read(name)
        designs, values = pool(*parts)

        def regrets(seed):
            pair = (bb.Optimizer(designs, descriptors=it, seed=seed) for it in (None, described))
            return [shortfall(values, _play(it, values, 30))[-1] for it in pair]

        def reaches_99(seed):
            optimizer = bb.Optimizer(designs, descriptors=described, seed=seed)
            return values[_play(optimizer, values, 30, batch=5)].max() >= 99

        batches = over_seeds(reaches_99, 2 * seeds) if name == "direct_arylation" else [""]
        return name, *over_seeds(regrets, seeds), *batches

    header = ["Table", "Plain", "With descriptors", "99% in batches of 5, twice the seeds"]
    table(f"Regret after 30 experiments, {seeds} seeds", header, map(row, names))


TASKS = {"arylation_scope": "nucleophile_id", "merck_cn": "pair", "direct_arylation": "Temp_C"}


def tasks_of(name):
    """The designs and values of each campaign in a table."""
    rows, inputs, objectives, _ = read(name)
    inputs = [column for column in inputs if column != TASKS[name]]
    tasks = [pool(part, inputs, objectives) for _, part in rows.groupby(TASKS[name])]
    return [task for task in tasks if np.ptp(task[1]) > 0]


def with_earlier(tasks, rng):
    """One campaign's designs and values, and 50 results from each of up to ten others."""
    (designs, values), *others = (tasks[i] for i in rng.permutation(len(tasks))[:11])
    earlier = [x.assign(value=y).iloc[rng.permutation(len(y))[:50]] for x, y in others]
    return designs, values, earlier


def related(seeds=40, names=tuple(TASKS)):
    def row(name):
        tasks = tasks_of(name)

        def regrets(seed):
            rng = np.random.default_rng(seed)
            designs, values, earlier = with_earlier(tasks, rng)
            reversed_ = [it.assign(value=-it.value) for it in earlier]
            shuffled = [it.assign(value=rng.permutation(it.value)) for it in earlier]
            each = (
                bb.Optimizer(designs, related=it, seed=seed)
                for it in (None, earlier, reversed_, shuffled)
            )
            return [shortfall(values, _play(it, values, 30)).mean() for it in each]

        return name, min(len(tasks) - 1, 10), *over_seeds(regrets, seeds)

    header = ["Table", "Campaigns of 50", "Cold", "Related", "Sign reversed", "Shuffled"]
    table(f"Mean regret over 30 experiments, {seeds} seeds", header, map(row, names))


def _botorch_batch(points, outcomes, tried, size):
    from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf_discrete
    from gpytorch.mlls import ExactMarginalLogLikelihood

    model = SingleTaskGP(points[tried], outcomes[tried])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    gain = qLogNoisyExpectedHypervolumeImprovement(
        model, torch.zeros_like(outcomes[0]), points[tried], prune_baseline=True
    )
    rest = np.setdiff1d(np.arange(len(points)), tried)
    picks = optimize_acqf_discrete(gain, size, points[rest])[0]
    return rest[torch.cdist(picks, points[rest]).argmin(1)].tolist()


def fronts(seeds=16, names=("arylation_yield_cost", "lnp3")):
    from botorch.utils.multi_objective.box_decompositions.dominated import DominatedPartitioning

    def volume(outcomes):
        return float(DominatedPartitioning(0 * outcomes[0], outcomes).compute_hypervolume())

    def row(name):
        whole, inputs, objectives, _ = read(name)

        def volumes(seed):
            rows = whole.drop_duplicates(inputs).sample(400, random_state=seed, ignore_index=True)
            signed = rows[list(objectives)] * [
                1 if it == "max" else -1 for it in objectives.values()
            ]
            outcomes, points = (
                torch.tensor(((it - it.min()) / (it.max() - it.min())).fillna(0).to_numpy())
                for it in (signed, pd.get_dummies(rows[inputs], dtype=float))
            )
            start, theirs = process_time(), list(range(10))
            optimizer = bb.Optimizer(rows[inputs], objectives=objectives, seed=seed)
            optimizer.tell(rows[:10], rows[:10])
            for _ in range(5):
                plate = optimizer.ask(4)
                optimizer.tell(plate, rows.loc[plate.index])
            middle, ours = process_time(), optimizer.history.index.tolist()
            torch.manual_seed(seed)
            for _ in range(5):
                theirs += _botorch_batch(points, outcomes, theirs, 4)
            speed = (process_time() - middle) / (middle - start)
            return *(volume(outcomes[it]) / volume(outcomes) for it in (ours, theirs)), speed

        return name, len(objectives), *over_seeds(volumes, seeds)

    title = (
        f"Share of the hypervolume of 400 rows, after 10 random and 5 batches of 4, {seeds} seeds"
    )
    table(
        title, ["Table", "Objectives", "bayesband", "qLogNEHVI", "Ratio of times"], map(row, names)
    )


def fidelity(seeds=40):
    rows, _, _, described = read("freesolv")
    both = rows.melt("smiles", ["calc", "expt"], "method")
    goal, values = rows.expt.quantile(0.01), both.pop("value").to_numpy()

    def cost(seed, costs):
        space = both[both.method.isin(costs)]
        levels = ("method", costs) if len(costs) > 1 else None
        optimizer = bb.Optimizer(
            space, maximize=False, descriptors=described, fidelity=levels, seed=seed
        )
        spent = 0.0
        while spent < 100:
            row = optimizer.ask()
            optimizer.tell(row, value := values[row.index])
            spent += costs[row.method.item()]
            if row.method.item() == "expt" and value <= goal:
                break
        return spent

    def costs(seed):
        return cost(seed, {"expt": 1.0}), cost(seed, {"calc": 0.1, "expt": 1.0})

    title = f"FreeSolv: the cost, in measurements, of measuring one of the best 1%, {seeds} seeds"
    table(title, ["Measurements only", "With simulations at a tenth"], [over_seeds(costs, seeds)])


def tuning(seeds=40):
    import optuna
    from sklearn.datasets import load_diabetes
    from sklearn.linear_model import SGDRegressor

    x, y = load_diabetes(return_X_y=True)
    x, y = x / x.std(0), (y - y.mean()) / y.std()
    losses = ["squared_error", "huber", "squared_epsilon_insensitive"]

    def error(eta0, alpha, max_iter, loss):
        settings = {"learning_rate": "constant", "tol": None, "random_state": 0}
        model = SGDRegressor(loss, eta0=eta0, alpha=alpha, max_iter=max_iter, **settings)
        return np.mean((model.fit(x[:300], y[:300]).predict(x[300:]) - y[300:]) ** 2)

    def by_optuna(trial):
        rates = (
            trial.suggest_float("eta0", 1e-6, 10, log=True),
            trial.suggest_float("alpha", 1e-6, 10, log=True),
        )
        return error(
            *rates, trial.suggest_int("max_iter", 1, 20), trial.suggest_categorical("loss", losses)
        )

    def errors(seed):
        space = dict.fromkeys(["eta0", "alpha"], bb.Log(1e-6, 10))
        space |= {"max_iter": bb.Integer(1, 20), "loss": losses}
        yield error(**bb.minimize(error, space, 30, seed=seed).best())
        for sampler in (optuna.samplers.TPESampler, optuna.samplers.GPSampler):
            study = optuna.create_study(sampler=sampler(seed=seed))
            study.optimize(by_optuna, 30)
            yield study.best_value

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    title = (
        f"SGD on the diabetes data, where high rates diverge: error after 30 runs, {seeds} seeds"
    )
    found = over_seeds(lambda seed: list(errors(seed)), seeds)
    table(title, ["bayesband", "TPE", "GPSampler"], [found])
