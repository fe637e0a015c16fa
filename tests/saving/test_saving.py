import copy
import datetime as dt
import enum
import inspect
import json
import os
import signal
import subprocess
import sys
import threading
import uuid
from collections import defaultdict
from itertools import pairwise
from zoneinfo import ZoneInfo

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import constraints, kernels, priors
from helpers import matern, thompson_ranker
from safetensors import safe_open
from safetensors.numpy import save_file
from saved_examples import DIAMOND, POINTS, play, search

import bayesband as bb
from bayesband.saving.file import Contents, read_file, write_file
from bayesband.saving.reader import read
from bayesband.saving.savable import Savable
from bayesband.saving.writer import save

FEATURES = np.random.default_rng(0).normal(3, 1, (9, 3))
PLANE = np.random.default_rng(1).random((30, 2))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.bb"


def assert_continues(policy, path, before=12, after=12, **parts):
    play(policy, before)
    policy.save(path)
    loaded = bb.load(path, device=policy.device, **parts)
    assert type(loaded) is type(policy) and loaded.t == policy.t
    assert play(loaded, after) == play(policy, after)
    for moment in ("mean", "variance") if isinstance(policy, bb.Policy) else ():
        assert torch.equal(getattr(loaded.posterior, moment), getattr(policy.posterior, moment))
    return loaded


ARGUMENTS = {
    **dict.fromkeys(["num_items", "num_arms"], 9),
    **dict.fromkeys(["features", "actions"], FEATURES),
    **{"k": 2, "oracle": bb.TopK(2), "candidates": POINTS, "horizon": 100, "seed": 0},
    **{"dag": bb.Graph(DIAMOND), "source": "s", "target": "t"},
}


def algorithms():
    for name, build in inspect.getmembers(bb.algorithms, inspect.isfunction):
        parameters = inspect.signature(build).parameters
        needed = {key for key, p in parameters.items() if p.default is p.empty}
        is_public = name[0] != "_" and build.__module__ == "bayesband.algorithms"
        if is_public and needed <= ARGUMENTS.keys():
            yield pytest.param(build, ARGUMENTS.keys() & parameters, id=name)


@pytest.mark.parametrize(("build", "names"), list(algorithms()))
def test_every_algorithm_continues_bit_for_bit(build, names, path, device):
    assert_continues(build(**{name: ARGUMENTS[name] for name in names}).to(device), path)


def policy_of(posterior, rule=None, oracle=None, feedback=None, **settings):
    return bb.Policy(posterior, rule or bb.Thompson(), oracle or bb.TopK(2), feedback, **settings)


GRAPH = bb.Graph(DIAMOND, edge_data={"length": range(5)}, zones=["s"], nodes=[None])
SINGULAR = FEATURES @ FEATURES.T
POLICIES = {
    "learned prior": lambda: policy_of(bb.BetaBernoulli(9, None, None), bb.GuardedThompson()),
    "weights": lambda: policy_of(bb.BetaBernoulli(9, POINTS + 1, 3), bb.BayesUCB(), weights=POINTS),
    "scales": lambda: policy_of(bb.NormalGamma(9, POINTS, prior_std=0.3, noise_std=0.7)),
    "learned linear": lambda: policy_of(bb.BayesianLinear(FEATURES), bb.UCB(2.0)),
    "totals": lambda: policy_of(bb.BayesianLinear(FEATURES), feedback=bb.Total()),
    "full": lambda: policy_of(bb.NormalGamma(9), bb.Greedy(), feedback=bb.FullInformation()),
    "ball": lambda: bb.algorithms.lin_ucb(3),
    "anytime": lambda: bb.AdversarialPath(GRAPH, "s", "t"),
    "singular": lambda: policy_of(bb.GaussianProcess.from_covariance(POINTS, SINGULAR)),
    "improvement": lambda: policy_of(
        bb.GaussianProcess(PLANE), bb.ExpectedImprovement(), bb.TopK(1)
    ),
    "schedule": lambda: policy_of(
        bb.GaussianProcess(PLANE, matern()), bb.UCB(bb.schedules.CompactDomain(2))
    ),
}


@pytest.mark.parametrize("before", [0, 45])
@pytest.mark.parametrize("name", POLICIES)
def test_other_policies_continue_bit_for_bit(name, before, path, device):
    assert_continues(POLICIES[name]().to(device), path, before, after=20)


@pytest.mark.parametrize(
    "oracle",
    [
        bb.TopK(3, False, order=[2, 0, 1]),
        bb.PartitionMatroid(list("babca"), {"a": 1, "b": 5, "c": 0}, maximize=False),
        bb.SpanningTree(GRAPH, True),
        bb.ShortestPath(bb.Graph(DIAMOND, directed=False), "t", "s"),
        bb.LongestPath(GRAPH, "s", "t"),
        bb.Matching(1, 5, False),
        bb.Knapsack([1, 2, 3, 1.5, 1], 3.5),
        bb.Enumerated([[4, 0], [], [1, 2, 3]]),
        bb.Polytope(np.ones((1, 5)), [2]),
    ],
    ids=lambda oracle: type(oracle).__name__,
)
def test_every_oracle_is_rebuilt(oracle, path):
    loaded = assert_continues(policy_of(bb.NormalGamma(5, 1.0), oracle=oracle), path, 3, 3)
    assert loaded.oracle.same_choices(oracle) and repr(loaded.oracle) == repr(oracle)


def test_batches_and_copies(path):
    given = bb.BayesianLinear(np.stack([FEATURES, FEATURES**2]))
    for posterior in (given, bb.GaussianProcess(POINTS), bb.BetaBernoulli(9)):
        policy = policy_of(posterior).replicate(2, posterior.device, seed=0)
        policy.tell([[0, 1], [2, 3]], [[0, 1], [0.5, 1]])
        policy.save(path)
        assert torch.equal(bb.load(path).ask(), policy.ask())


def kernel_zoo():
    rough = kernels.MaternKernel(
        1.5,
        ard_num_dims=2,
        lengthscale_prior=priors.LogNormalPrior(0.0, 1.0),
        lengthscale_constraint=constraints.Interval(0.1, 3.0),
    )
    rough.lengthscale = [0.3, 0.7]
    periodic = kernels.PeriodicKernel(
        active_dims=[1], period_length_prior=priors.UniformPrior(0, 2)
    )
    return [
        kernels.ScaleKernel(rough, outputscale_prior=priors.GammaPrior(2.0, 0.15)),
        kernels.RBFKernel(active_dims=[0]) * periodic + kernels.LinearKernel(),
        kernels.RQKernel() + kernels.PolynomialKernel(2) + kernels.PiecewisePolynomialKernel(1),
        kernels.SpectralMixtureKernel(2, ard_num_dims=2),
    ]


@pytest.mark.parametrize("kernel", kernel_zoo(), ids=lambda kernel: type(kernel).__name__)
def test_gpytorch_kernels_load_without_help(kernel, path):
    policy = policy_of(bb.GaussianProcess(PLANE, kernel, 0.1))
    loaded = assert_continues(policy, path, 3, 3).posterior.kernel
    assert repr(loaded) == repr(kernel)
    names = [[name for name, *_ in each.named_priors()] for each in (loaded, kernel)]
    assert names[0] == names[1]


def test_a_botorch_model_loads_without_help(path):
    from botorch.models import MixedSingleTaskGP, SingleTaskGP
    from botorch.models.transforms import Normalize

    x, y = torch.tensor(PLANE[:8] * 5), torch.tensor(PLANE[8:16, :1] + 600)
    for model in SingleTaskGP(x, y, input_transform=Normalize(2)), MixedSingleTaskGP(x / 5, y, [1]):
        assert_continues(policy_of(bb.GaussianProcess.from_botorch(model, PLANE)), path, 3, 3)


def test_a_seed_gives_replicas_their_own_streams(path):
    policy = thompson_ranker(50)
    play(policy, 3)
    policy.save(path)
    first, again, other = (play(bb.load(path, seed=seed), 3) for seed in (1, 1, 2))
    assert first == again != other and first != play(policy, 3)


NOON = dt.datetime(2024, 3, 1, 12)
LABELS = [
    *(7, 2**70, -0.5, float("inf"), True, "é\ud800", b"\0", (1, ("a", None)), frozenset({1, "b"})),
    *(NOON, NOON.date(), NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo")), uuid.UUID(int=5)),
    *(pd.Timestamp("2020-01-01 00:00:00.000000001", tz="Europe/Paris"), pd.Timedelta("1h")),
    *(pd.Period("2020Q1"), pd.Interval(0, 1), dt.timedelta(3)),
]


@pytest.mark.parametrize("padding", [0, 300])
def test_node_labels_come_back_equal(padding, path):
    labels = LABELS + [str(i) for i in range(padding)]
    graph = bb.Graph(list(pairwise(labels)), nodes=[None], zones=labels[:1])
    policy_of(bb.NormalGamma(graph.num_edges), oracle=bb.ShortestPath(graph, 7, NOON)).save(path)
    oracle = bb.load(path).oracle
    assert (oracle.graph.nodes, oracle.graph.zones, oracle.target) == (graph.nodes, {7}, NOON)
    assert list(map(type, oracle.graph.nodes)) == list(map(type, graph.nodes))


@pytest.mark.parametrize("label", [int, str])
def test_a_large_graph_is_saved_as_arrays(label, path, rng):
    graph = bb.Graph(rng.integers(5000, size=(50_000, 2)).astype(label))
    save([bb.SpanningTree(graph), graph], path)
    tree, loaded = read(path)
    assert tree.graph is loaded and loaded.nodes == graph.nodes
    assert np.array_equal([loaded.tails, loaded.heads], [graph.tails, graph.heads])
    assert len(json.dumps(read_file(path).description)) < 1000


def candidates(index):
    return pd.DataFrame(
        {
            "x": np.arange(12, dtype=np.float32),
            ("a", 1): pd.array(range(12), "Int16"),
            3: pd.Categorical(list("ab" * 6), list("bac"), ordered=True),
            "text": ["u", "v", None] * 4,
            "objects": pd.Series(["u", "v"] * 6, dtype=object),
            "flag": [True, False] * 6,
        }
    ).set_axis(index)


@pytest.mark.parametrize(
    "space",
    [
        candidates(pd.date_range("2024-03-30", periods=12, tz="Europe/Paris", name="day")),
        candidates(pd.MultiIndex.from_product([list("abc"), range(4)], names=["p", None])),
        candidates(pd.Index([uuid.UUID(int=i) for i in range(12)])),
        {"x": (0, 9), 1: bb.Log(1, 10), "n": bb.Integer(1, 4), "c": [None, "a", (1, 2)]},
        {"x": range(9), "n": np.array([1.0, 2.0])},
    ],
    ids=["times", "levels", "uuids", "ranges", "grid"],
)
def test_an_optimizer_continues_bit_for_bit(space, path):
    rules = iter([({"x": 1}, "<=", 100)])
    optimizer = bb.Optimizer(space, maximize=False, constraints=rules, initial=3, acquisition="ucb")
    optimizer.save(path)
    assert search(bb.load(path), 4) == search(optimizer, 4)
    optimizer.tell_failed(optimizer.ask())
    optimizer.ask()
    optimizer.save(path)
    loaded = bb.load(path)
    assert search(loaded, 2) == search(optimizer, 2)
    pd.testing.assert_frame_equal(loaded.history, optimizer.history, check_exact=True)
    predictions = [each.predict(optimizer.history) for each in (loaded, optimizer)]
    pd.testing.assert_frame_equal(*predictions, check_exact=True)


def test_an_optimizer_can_be_reseeded(path):
    bb.Optimizer({"x": (0, 9)}, seed=0).save(path)
    assert search(bb.load(path, seed=1), 2) == search(bb.Optimizer({"x": (0, 9)}, seed=1), 2)


def test_results(path):
    problem, names = bb.problems.Ranking(POINTS, 2), ["a", ("b", 0.5), None]
    results = bb.simulate(problem, dict.fromkeys(names, thompson_ranker(9, 2)), rounds=9, runs=2)
    results.save(path)
    loaded = bb.load(path)
    assert list(loaded.regret) == names and loaded.seconds == results.seconds
    assert loaded.to_frame().equals(results.to_frame()) and repr(loaded) == repr(results)
    with pytest.raises(ValueError, match="no random stream"):
        bb.load(path, seed=0)
    with pytest.raises(ValueError, match="object cannot be saved"):
        bb.simulate(problem, {object(): thompson_ranker(9, 2)}, rounds=1).save(path)


def draws(posterior, *, t, maximize, generator):
    return posterior.sample(1, generator)[0]


def best(scores):
    return [int(scores.argmax())]


def test_functions_are_passed_bare_or_wrapped(path):
    oracle = bb.Oracle.from_function(best, maximize=False, score_range=(0, 1))
    policy = policy_of(bb.BetaBernoulli(9), draws, oracle)
    for given in (best, oracle):
        assert not assert_continues(policy, path, acquisition=draws, oracle=given).oracle.maximize
    with pytest.raises(ValueError, match=r"acquisition= \(the function draws.*oracle= \(the"):
        bb.load(path)
    with pytest.raises(ValueError, match="oracle= must be the function best"):
        bb.load(path, acquisition=draws, oracle=bb.TopK(1))
    with pytest.raises(ValueError, match="needs no kernel="):
        bb.load(path, acquisition=draws, oracle=best, kernel=matern())

    rule, matroid = bb.UCB(lambda t, posterior: t), bb.Matroid(9, lambda arms: len(arms) < 3)
    policy = policy_of(bb.BetaBernoulli(9), rule, matroid)
    assert_continues(policy, path, acquisition=rule, oracle=matroid.is_independent)
    assert_continues(policy, path, beta=rule.beta, oracle=matroid)


class Tally:
    def __init__(self):
        self.sums, self.noise = defaultdict(float), np.random.default_rng(0)


class Model:
    def __init__(self):
        self.counts, self.tally, self.lock = np.ones(4), Tally(), threading.Lock()

    mean = property(lambda self: [self.tally.sums[arm] for arm in range(4)] / self.counts)
    variance = property(lambda self: 1 / self.counts)
    quantile = None

    def sample(self, rng):
        return rng.normal(self.mean, self.variance) + self.tally.noise.random(4)

    def update(self, arms, values):
        for arm, value in zip(arms.tolist(), values.tolist(), strict=True):
            self.counts[arm] += 1
            self.tally.sums[arm] += value


def test_a_plain_model_gets_its_data_back(path):
    policy = policy_of(bb.Posterior.from_model(Model()))
    assert_continues(policy, path, posterior=Model())
    assert_continues(policy, path, posterior=bb.Posterior.from_model(Model()))
    with pytest.raises(ValueError, match=r"posterior= \(a Model built as"):
        bb.load(path)


def test_a_model_that_learns_out_of_reach_is_not_silently_reset(path):
    def build():
        sums = np.zeros(4)

        class Hidden(Model):
            mean = property(lambda self: sums)

            def update(self, arms, values):
                sums[arms] += values

        return Hidden()

    policy = policy_of(bb.Posterior.from_model(build()))
    play(policy, 5)
    policy.save(path)
    with pytest.raises(ValueError, match="as it was when it was saved"):
        bb.load(path, posterior=build())


def test_subclasses_kernels_and_labels_of_the_users_own(path):
    class Beta(bb.BetaBernoulli):
        pass

    class Mine(bb.Policy):
        pass

    class Smooth(kernels.RBFKernel):
        pass

    fresh = Beta(9)
    assert_continues(policy_of(Beta(9)), path, posterior=fresh)
    assert fresh.counts.sum() == 0
    with pytest.raises(ValueError, match=r"posterior= is not built as.*\(1, 9\)"):
        bb.load(path, posterior=Beta(8))
    whole = Mine(bb.NormalGamma(9), bb.Thompson(), bb.TopK(2))
    assert_continues(copy.deepcopy(whole), path, like=whole)

    kernel = kernels.ScaleKernel(Smooth()).double()
    kernel.base_kernel.lengthscale = 0.123
    policy = policy_of(bb.GaussianProcess(PLANE, kernel))
    assert_continues(policy, path, 3, 3, kernel=kernels.ScaleKernel(Smooth()))
    with pytest.raises(ValueError, match="kernel= must be a ScaleKernel with Smooth"):
        bb.load(path, kernel=kernels.ScaleKernel(gpytorch.kernels.RBFKernel()))

    town = enum.Enum("Town", "A B C")
    route = bb.ShortestPath(bb.Graph([(town.A, town.B), (town.B, town.C)]), town.A, town.C)
    loaded = assert_continues(policy_of(bb.NormalGamma(2), oracle=route), path, oracle=route)
    assert loaded.oracle.source is town.A


def test_a_part_that_drops_an_argument_says_so(path):
    forgetful = type("Forgetful", (Savable,), {"__init__": lambda self, size: None})
    forgetful.__module__ = "bayesband.oracles"
    with pytest.raises(TypeError, match="does not keep its argument 'size'"):
        save(forgetful(3), path)


def test_truncated_corrupt_foreign_and_newer_files(path, rng):
    thompson_ranker().save(path)
    whole = path.read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            bb.load(path)
    for place in (whole.index(b"TopK"), len(whole) - 1, len(whole) - 100):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="corrupt"):
            bb.load(path)
    path.write_bytes(whole.replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(ValueError, match="version 2, which is newer"):
        bb.load(path)
    for write in (torch.save, lambda arrays, to: save_file(arrays, to)):
        write({"weights": np.ones(3)}, path)
        with pytest.raises(ValueError, match="not a file saved by bayesband"):
            bb.load(path)
    with pytest.raises(ValueError, match="a folder"):
        bb.load(path.parent)
    with pytest.raises(FileNotFoundError):
        bb.load(path.parent / "absent")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"num_arms": 16', '"num_arms": 17', r"counts is torch.float64 of shape \(1, 16\)|alpha"),
        ('"TopK", "in": "bayesband.oracles.top_k"', '"Popen", "in": "subprocess"', "no part of"),
        ('"TopK"', '"simulate"', "no part of"),
        ('"k": 4', '"k": 40', "above the number of arms"),
        ('"counters"', '"other"', "'counters' is missing"),
    ],
)
def test_contents_are_checked_as_well_as_the_checksum(old, new, message, path):
    thompson_ranker().save(path)
    description, arrays = read_file(path)
    write_file(path, Contents(json.loads(json.dumps(description).replace(old, new)), arrays))
    with pytest.raises(ValueError, match=f"is damaged.*({message})"):
        bb.load(path)


def test_state_of_another_dtype_is_refused(path):
    thompson_ranker().save(path)
    description, arrays = read_file(path)
    write_file(path, Contents(description, [array.astype(np.float32) for array in arrays]))
    with pytest.raises(ValueError, match="counts is torch.float32"):
        bb.load(path)


def test_the_file_is_plain_safetensors_and_is_let_go(path):
    policy = bb.algorithms.comb_lin_ts(FEATURES, bb.TopK(2))
    policy.save(path)
    with safe_open(path, "numpy") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("bayesband", "1")
    loaded = bb.load(path)
    path.write_bytes(b"")
    assert play(loaded, 3) == play(policy, 3)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_what_is_read_only_is_not_replaced(path, monkeypatch):
    thompson_ranker(4, 2).save(path)
    before = path.read_bytes()
    if os.name == "posix" and os.geteuid() == 0:  # root may write anywhere
        monkeypatch.setattr(os, "access", lambda place, _: os.stat(place).st_mode & 0o200)
    for place in (path, path.parent):
        place.chmod(0o500)
        with pytest.raises(PermissionError, match=f"{place.name} is read-only"):
            thompson_ranker(5, 2).save(path)
        place.chmod(0o700)
    with pytest.raises(ValueError, match="it is a folder"):
        thompson_ranker(5, 2).save(f"{path}/")
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    thompson_ranker(4, 2).save("~/a.bb")
    assert (tmp_path / "a.bb").exists() and bb.load("~/a.bb").num_arms == 4
    (tmp_path / "log.csv").write_text("item,reward\n0,1\n")
    assert len(bb.read_log("~/log.csv")) == 1


def test_an_object_with_private_slots_and_a_length_is_restored(path):
    class Schedule:
        __slots__ = ("__scale", "_shift")

        def __init__(self, number):
            self.__scale = self._shift = number

        def __len__(self):
            return 2

        def __call__(self, t, posterior):
            return self.__scale * t + self._shift

    bb.Policy(bb.NormalGamma(3), bb.UCB(Schedule(2)), bb.TopK(1)).save(path)
    assert bb.load(path, beta=Schedule(0)).acquisition.beta(3, None) == 8


def test_saving_keeps_permissions_and_links(path):
    policy, plain, link = thompson_ranker(), path.with_name("plain"), path.with_name("link")
    plain.touch()
    policy.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    play(policy, 1)
    policy.save(link)
    assert path.stat().st_mode & 0o777 == 0o640 and bb.load(path).t == 2
    assert len(list(path.parent.iterdir())) == 3
    with pytest.raises(ValueError, match="a folder"):
        policy.save(path.parent)
    with pytest.raises(FileNotFoundError, match="no folder"):
        policy.save(path.parent / "absent" / "file")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_process_killed_while_saving_leaves_the_old_file(path):
    thompson_ranker().save(path)
    before = path.read_bytes()
    script = """
import os, signal, sys
import numpy as np
from bayesband.saving.file import Contents, write_file
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
write_file(sys.argv[1], Contents(None, [np.ones(1000)]))
"""
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before


def test_a_save_is_consistent_while_another_thread_learns(path):
    policy = policy_of(bb.BetaBernoulli(9))
    learner = threading.Thread(target=lambda: [policy.tell([0], [1]) for _ in range(3000)])
    learner.start()
    for _ in range(10):
        policy.save(path)
        loaded = bb.load(path)
        assert loaded.posterior.counts.sum() == loaded.t - 1
    learner.join()
