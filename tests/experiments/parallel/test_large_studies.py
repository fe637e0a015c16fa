import _thread
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import matern, thompson_ranker
from saved_examples import DIAMOND

import bayesband as bb
from bayesband.backend import arrays
from bayesband.experiments import player
from bayesband.experiments.parallel import dispatch, shards
from bayesband.experiments.parallel.checkpoint import Checkpoint
from bayesband.experiments.parallel.workers import pack, unpack
from bayesband.saving.file import Contents, read_file, write_file

RNG = np.random.default_rng(0)
RUNS = 6
MEANS, FEATURES = RNG.random((RUNS, 8)), RNG.random((RUNS, 8, 3))
TOP, RANKING = bb.TopK(2), bb.problems.Ranking(MEANS[0], 2)
SETTINGS = {"rounds": 40, "runs": RUNS, "seed": 3}


def policy_of(posterior, rule=None, oracle=TOP):
    return bb.Policy(posterior, rule or bb.Thompson(), oracle)


def plain_model():
    class Average:
        def __init__(self):
            self.mean, self.variance, self.quantile = np.zeros(8), np.ones(8), None

        def sample(self, rng):
            return rng.normal(self.mean, self.variance)

        def update(self, arms, values):
            self.mean[arms] += self.variance[arms] * (values - self.mean[arms])
            self.variance[arms] /= 1 + self.variance[arms]

    return bb.Posterior.from_model(Average())


@cache
def run_by_run():
    """Studies in which no step takes the batch as a whole."""
    route = bb.ShortestPath(bb.Graph(DIAMOND), "s", "t")
    solver = bb.Oracle.from_function(lambda scores: np.argsort(-scores)[:2])
    own_priors = policy_of(bb.NormalGamma(8, MEANS[::-1]), bb.GuardedThompson())
    episodes = bb.problems.AdaptiveCoverage(MEANS, FEATURES[0] < 0.5, 2)
    return [
        (bb.problems.Ranking(MEANS, 2), thompson_ranker(8, 2)),
        (bb.problems.Bernoulli(MEANS, TOP), policy_of(bb.BetaBernoulli(8, MEANS + 1))),
        (bb.problems.Gaussian(MEANS, TOP, MEANS), own_priors),
        (bb.problems.Uniform(MEANS, 2 * MEANS, TOP), policy_of(plain_model(), oracle=solver)),
        (bb.problems.Sampled(MEANS[0], TOP, lambda rng: rng.poisson(MEANS[0])), own_priors),
        (bb.problems.Replay(MEANS, TOP), bb.algorithms.comb_ucb1(8, TOP)),
        (bb.problems.Adversarial(MEANS[:, :5], route), bb.AdversarialPath(route.graph, "s", "t")),
        (episodes, bb.default_policy(episodes)),
    ]


@cache
def whole_batches():
    policies = {
        "linear": policy_of(bb.BayesianLinear(FEATURES)),
        "variances": policy_of(bb.BayesianLinear(FEATURES[0], 1, 1), bb.UCB(lambda t, _: t**0.5)),
        "process": policy_of(bb.GaussianProcess(FEATURES[0], matern(), 0.3)),
        "function": policy_of(
            bb.NormalGamma(8), lambda p, generator, **_: p.sample(1, generator)[0]
        ),
    }
    return bb.problems.Gaussian(MEANS, TOP), policies


def assert_same(results, expected):
    assert results.regret.keys() == expected.regret.keys()
    for name, regret in expected.regret.items():
        assert torch.equal(results.regret[name], regret), name


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs=quiet,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(dispatch, "SECONDS_TO_FIRST_SNAPSHOT", 1e-9)


@pytest.fixture
def played(monkeypatch):
    """The rounds of single runs that this process has played."""
    counts, bursts = [], player._bursts

    def counted(rounds, *rest):
        for count in bursts(rounds, *rest):
            counts.append(count * rounds.program.runs)
            yield count

    monkeypatch.setattr(player, "_bursts", counted)
    return counts


def test_any_split_gives_the_same_runs(device):
    for study in run_by_run():
        whole = bb.simulate(*study, **SETTINGS, device=device)
        assert len(whole.regret["policy"].unique(dim=0)) == RUNS
        for size in (1, 4):
            assert_same(bb.simulate(*study, **SETTINGS, device=device, share_size=size), whole)


def test_each_shard_gets_its_own_rows_of_features():
    problem, policies = whole_batches()
    both = (bb.simulate(problem, policies["linear"], **SETTINGS, share_size=n) for n in (1, RUNS))
    assert_same(*both)


@pytest.mark.parametrize("kind", ["threads", "processes", "client"])
def test_every_executor_gives_the_same_results(kind, request, monkeypatch):
    executor, usual = request.getfixturevalue(kind), torch.get_num_threads()
    monkeypatch.setattr(shards, "_NUMBERS_WORTH_A_BATCH", 200)
    for study in (*run_by_run()[3 : 4 if kind == "client" else None], whole_batches()):
        spread = bb.simulate(*study, **SETTINGS, executor=executor)
        assert_same(spread, bb.simulate(*study, **SETTINGS))
    assert torch.get_num_threads() == usual


@pytest.mark.skipif(sys.platform != "linux", reason="needs a safe fork")
def test_a_pool_may_fork_after_threads_have_run():
    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        torch.ones(1 << 20).exp()
        bb.simulate(RANKING, thompson_ranker(8, 2), rounds=2000, records=1)
        expected = bb.simulate(*whole_batches(), **SETTINGS)
        with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
            assert_same(bb.simulate(*whole_batches(), **SETTINGS, executor=pool), expected)
    finally:
        torch.set_num_threads(usual)


def test_the_number_of_threads_changes_nothing():
    features, theta = RNG.normal(size=(200, 60)), RNG.normal(size=60)
    studies = [
        (bb.problems.linear(theta), bb.algorithms.lin_ucb(60)),
        (bb.problems.Gaussian(features @ theta, TOP), policy_of(bb.BayesianLinear(features))),
    ]
    usual = torch.get_num_threads()
    try:
        for study in studies:
            results = []
            for count in (1, 2):
                torch.set_num_threads(count)
                results.append(bb.simulate(*study, rounds=10, runs=2))
                assert torch.get_num_threads() == count
            assert_same(*results)
    finally:
        torch.set_num_threads(usual)


def test_a_batch_is_split_by_the_study_alone():
    problem = bb.problems.Gaussian(np.zeros(1000), TOP)
    splits = {}
    for name, posterior in (
        ("runs", bb.NormalGamma(1000)),
        ("batch", bb.BayesianLinear(np.eye(1000, 4))),
    ):
        plays = player.Player(problem, policy_of(posterior), [100], 0, arrays.CPU)
        splits[name] = [
            shards.split(plays, range(5, 1005), spread, None) for spread in (False, True)
        ]
        for split in splits[name]:
            assert [run for shard in split for run in shard] == list(range(5, 1005))
    assert len(splits["runs"][0]) == 1 < len(splits["runs"][1])
    assert splits["batch"][0] == splits["batch"][1] and len(splits["batch"][0]) > 1


def test_runs_beyond_the_array_limit_are_split(monkeypatch):
    settings = {"rounds": 3, "runs": 100_000, "records": 1}
    whole = bb.simulate(RANKING, thompson_ranker(8, 2), **settings)
    monkeypatch.setitem(arrays.MOST_NUMBERS, "cpu", 200_000)
    monkeypatch.setitem(shards._NUMBERS_PER_SHARD, "cpu", 200_000)
    assert_same(bb.simulate(RANKING, thompson_ranker(8, 2), **settings), whole)


def test_workers_use_one_thread_and_their_errors_come_back(processes, threads):
    def report(posterior, **_):
        raise ValueError(f"{torch.get_num_threads()} threads")

    usual = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for executor in (processes, threads):
            with pytest.raises(ValueError, match="1 threads"):
                bb.simulate(
                    RANKING, policy_of(bb.NormalGamma(8), report), rounds=1, executor=executor
                )
        assert threads.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(usual)


def test_what_cannot_be_sent_or_is_no_executor(processes):
    lock = threading.Lock()
    policy = policy_of(bb.NormalGamma(8), lambda posterior, **_: lock and posterior.mean)
    with pytest.raises(ValueError, match="cannot be sent to another process"):
        bb.simulate(RANKING, policy, rounds=1, executor=processes)
    with pytest.raises(ValueError, match="executor must be"):
        bb.simulate(RANKING, policy, rounds=1, executor=4)


def test_progress_shows_under_an_executor(processes, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    slow = policy_of(bb.NormalGamma(8), lambda posterior, **_: time.sleep(0.6) or posterior.mean)
    bb.simulate(RANKING, slow, rounds=1, executor=processes)
    assert "all policies: 100%" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["processes", "client"])
def test_the_problem_is_sent_once(kind, request, monkeypatch, tmp_path):
    executor, sizes = request.getfixturevalue(kind), []
    submit = type(executor).submit

    def measured(self, function, *arguments, **options):
        sizes.append(sum(len(it) for it in arguments if isinstance(it, bytes)))
        return submit(self, function, *arguments, **options)

    monkeypatch.setattr(type(executor), "submit", measured)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table = np.random.default_rng(0).random((20_000, 8))
    study = bb.problems.Replay(table, TOP), {name: policy_of(bb.NormalGamma(8)) for name in "ab"}
    spread = bb.simulate(*study, **SETTINGS, executor=executor)
    assert len(sizes) >= 2 * RUNS and sum(sizes) < 1.2 * table.nbytes
    assert not list(tmp_path.iterdir())
    assert_same(spread, bb.simulate(*study, **SETTINGS))


def test_a_pool_does_without_a_temporary_folder(processes, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    study = RANKING, {"a": thompson_ranker(8, 2), "b": bb.algorithms.cascade_kl_ucb(8, 2)}
    assert_same(
        bb.simulate(*study, **SETTINGS, executor=processes), bb.simulate(*study, **SETTINGS)
    )


@pytest.mark.parametrize("kind", ["threads", "processes", "client"])
def test_ctrl_c_frees_the_workers(kind, request, tmp_path):
    executor, marks = request.getfixturevalue(kind), tmp_path / "marks"
    marks.mkdir()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)

    def endless(posterior, *, t, **_):
        if t == 1:
            (marks / f"{os.getpid()}-{threading.get_ident()}").touch()
        if not marks.exists():  # so that a failure of this test does not hang the others
            raise ValueError
        return posterior.mean

    def interrupt_once_all_play():
        while marks.exists() and len(os.listdir(marks)) < (3 if kind == "threads" else 2):
            time.sleep(0.01)
        _thread.interrupt_main()

    threading.Thread(target=interrupt_once_all_play, daemon=True).start()
    policy, settings = policy_of(bb.NormalGamma(8), endless), {"runs": 40, "share_size": 1}
    try:
        with pytest.raises(KeyboardInterrupt):
            bb.simulate(RANKING, policy, rounds=10**12, **settings, executor=executor)
        # Every worker is taken, so this can only run if they have stopped.
        assert executor.submit(abs, -1).result(60) == 1
    finally:
        signal.signal(signal.SIGINT, usual)
        marks.rename(tmp_path / "done")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_dask_worker_may_be_killed(client, tmp_path):
    marker, here = tmp_path / "killed", os.getpid()

    def fatal_once(posterior, *, t, maximize, generator):
        if t == 20 and os.getpid() != here and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return posterior.sample(1, generator)[0]

    study, settings = (RANKING, policy_of(bb.NormalGamma(8), fatal_once)), {"share_size": 1}
    survived = bb.simulate(*study, **SETTINGS, **settings, executor=client.get_executor())
    assert marker.exists()
    assert_same(survived, bb.simulate(*study, **SETTINGS, **settings))


def interrupted(monkeypatch, after, *study, **settings):
    """Stop a study once `after` files have been written."""
    write, left = Checkpoint.write, iter(range(after - 1, -1, -1))

    def write_then_stop(*arguments):
        write(*arguments)
        if next(left) == 0:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write", write_then_stop)
        bb.simulate(*study, **settings)


def test_a_study_resumes_within_a_run(frequent_snapshots, played, monkeypatch, tmp_path, device):
    problem, policies = whole_batches()
    learned = policy_of(bb.GaussianProcess(FEATURES[0]))
    studies = [*run_by_run(), *((problem, policy) for policy in (*policies.values(), learned))]
    for number, study in enumerate(studies):
        settings = {**SETTINGS, "rounds": 15, "runs": RUNS, "device": device}
        expected, folder = bb.simulate(*study, **settings), tmp_path / str(number)
        played.clear()
        interrupted(monkeypatch, 6, *study, **settings, checkpoint=folder)
        assert sum(played) == 6 * RUNS
        for _ in range(2):  # the second time, nothing is left to play
            assert_same(bb.simulate(*study, **settings, checkpoint=folder), expected)
            assert sum(played) == 15 * RUNS


@pytest.mark.parametrize("kind", ["threads", "processes", "client"])
def test_a_checkpoint_passes_between_executors(
    kind, request, frequent_snapshots, played, monkeypatch, tmp_path
):
    study, settings = run_by_run()[2], {**SETTINGS, "rounds": 6}
    expected, executor = bb.simulate(*study, **settings), request.getfixturevalue(kind)
    interrupted(monkeypatch, 9, *study, **settings, checkpoint=tmp_path, executor=executor)
    interrupted(monkeypatch, 2, *study, **settings, checkpoint=tmp_path)
    assert_same(bb.simulate(*study, **settings, checkpoint=tmp_path, executor=executor), expected)


def test_code_that_keeps_its_own_state_is_not_resumed_midway(
    frequent_snapshots, monkeypatch, tmp_path
):
    class InTurn:
        calls = 0

        def __call__(self, posterior, **_):
            self.calls += 1
            return (posterior.mean * 0 + torch.arange(8)).roll(self.calls, -1)

    def studies():
        seen, asked = [], []

        def in_turn(posterior, **_):
            asked.append(None)
            return (posterior.mean * 0 + torch.arange(8)).roll(len(asked), -1)

        def grudge(t, previous):
            seen.append(t)
            return np.roll(MEANS[0], len(seen))

        adversary = bb.problems.Adversarial(grudge, TOP, num_arms=8)
        rules = [(RANKING, policy_of(bb.NormalGamma(8), rule)) for rule in (InTurn(), in_turn)]
        return *rules, (adversary, policy_of(bb.NormalGamma(8)))

    for number in range(3):
        folder = tmp_path / str(number)
        interrupted(monkeypatch, 1, *studies()[number], **SETTINGS, checkpoint=folder)
        resumed = bb.simulate(*studies()[number], **SETTINGS, checkpoint=folder)
        assert_same(resumed, bb.simulate(*studies()[number], **SETTINGS))


_KILLED_STUDY = """
import os, signal, sys
import bayesband as bb
from bayesband.experiments.parallel import dispatch

def build(scale=1.0):
    def rule(posterior, *, t, maximize, generator):
        if t == 20 and "be killed" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        return scale * posterior.sample(1, generator)[0]
    problem = bb.problems.Bernoulli([0.2, 0.4, 0.5], bb.TopK(1))
    return problem, {"a": bb.default_policy(problem), "b": bb.Policy(bb.NormalGamma(3), rule, bb.TopK(1))}

if __name__ == "__main__":
    dispatch.SECONDS_TO_FIRST_SNAPSHOT = 1e-9
    bb.simulate(*build(), rounds=30, runs=2, checkpoint=sys.argv[1])
"""  # noqa: E501


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_study_resumes_after_its_process_is_killed(tmp_path, played):
    status = subprocess.run([sys.executable, "-c", _KILLED_STUDY, tmp_path, "be killed"]).returncode
    assert status == -signal.SIGKILL
    exec(_KILLED_STUDY, script := {"__name__": "resuming"})
    resumed = bb.simulate(*script["build"](), rounds=30, runs=2, checkpoint=tmp_path)
    assert sum(played) == 2 * 11
    assert_same(resumed, bb.simulate(*script["build"](), rounds=30, runs=2))
    with pytest.raises(ValueError, match="the policy in place 2"):
        bb.simulate(*script["build"](scale=2.0), rounds=30, runs=2, checkpoint=tmp_path)


def test_results_of_another_version_are_never_mixed_in(tmp_path, monkeypatch):
    mine = policy_of(bb.GaussianProcess(FEATURES[0], matern(), 0.3), bb.UCB(2))
    study = partial(bb.simulate, RANKING, mine, rounds=2, runs=1, checkpoint=tmp_path)
    study()
    description = read_file(path := tmp_path / "study.checkpoint").description
    assert description["versions"]["bayesband"].startswith(f"{bb.__version__}+")
    for name, changed in [
        ("bayesband", {"settings": description["settings"]}),
        ("bayesband", description | {"versions": {"bayesband": f"{bb.__version__}+0"}}),
        ("gpytorch", description | {"versions": {"gpytorch": "0.1"}}),
    ]:
        write_file(path, Contents(changed, []))
        with pytest.raises(ValueError, match=f"another version of {name}"):
            study()
    sent = pack([])
    monkeypatch.setattr(bb, "__version__", "99")
    with pytest.raises(ValueError, match="a worker has bayesband 99"):
        unpack(sent)


def test_a_checkpoint_of_other_settings_is_refused(tmp_path):
    def policies(**changes):
        return {"a": thompson_ranker(8, 2, seed=None), "b": policy_of(gp(), bb.UCB(2)), **changes}

    def gp(lengthscale=0.4):
        return bb.GaussianProcess(FEATURES[0], matern(lengthscale), 0.3)

    told = thompson_ranker(8, 2)
    told.tell([0, 1], [0, 1])
    usual = {"problem": RANKING, "policies": policies(), **SETTINGS, "checkpoint": tmp_path}
    first = bb.simulate(**usual)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for change, cause in [
        ({"rounds": 41}, r"rounds \(40 then, 41 now\)"),
        ({"runs": 7}, "runs"),
        ({"seed": 4}, "seed"),
        ({"records": 2}, "records"),
        ({"first_run": 1}, "first_run"),
        ({"problem": bb.problems.Ranking(MEANS[1], 2)}, "the problem"),
        ({"policies": policies(c=told)}, "the policies' names"),
        ({"policies": policies(a=told)}, "the policy in place 1"),
        ({"policies": policies(b=policy_of(gp(), bb.UCB(3)))}, "the policy in place 2"),
        ({"policies": policies(b=policy_of(gp(0.5), bb.UCB(2)))}, "the policy in place 2"),
    ]:
        with pytest.raises(ValueError, match=f"other settings, which differ in {cause}"):
            bb.simulate(**usual | change)
    assert files == {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert_same(bb.simulate(**usual | {"policies": policies()}), first)

    shard = tmp_path / "policy-1-run-0.checkpoint"
    for content in (files[shard][:-9], files[tmp_path / "policy-0-run-0.checkpoint"]):
        shard.write_bytes(content)
        with pytest.raises(ValueError, match="policy-1-run-0.*delete it to play its runs again"):
            bb.simulate(**usual)
    shard.unlink()
    assert_same(bb.simulate(**usual), first)
    with pytest.raises(ValueError, match="must be a folder"):
        bb.simulate(**usual | {"checkpoint": shard})


def test_jobs_join_into_the_whole(tmp_path):
    problem = bb.problems.Ranking(MEANS, 2)
    policies = {"a": thompson_ranker(8, 2), "b": policy_of(bb.BetaBernoulli(8, MEANS + 1))}
    jobs = []
    for first, last in pairwise([0, 1, 4, RUNS]):
        for name in policies:
            part = {"runs": last - first, "first_run": first}
            bb.simulate(problem, {name: policies[name]}, **SETTINGS | part).save(tmp_path / "job")
            jobs.append(bb.load(tmp_path / "job"))
    joined = bb.Results.join(jobs[::-1])
    assert_same(joined, bb.simulate(problem, policies, **SETTINGS))
    assert joined.spans == ((3, 0, RUNS),)
    more = joined.join(bb.simulate(problem, policies, **SETTINGS | {"seed": 4}))
    assert more.regret["a"].shape == (2 * RUNS, 40) and len(more.to_frame()) == 4 * RUNS * 40
    with pytest.raises(ValueError, match="for 6 runs, but runs=6 from first_run=1"):
        bb.simulate(problem, policies, **SETTINGS, first_run=1)


def test_jobs_that_do_not_belong_together_are_refused():
    def job(problem=RANKING, name="a", policy=None, **changes):
        return bb.simulate(problem, {name: policy or thompson_ranker(8, 2)}, **SETTINGS | changes)

    other_problem = job(bb.problems.Ranking(MEANS[1], 2), seed=4)
    for other, cause in [
        (job(first_run=5), "run 5 of 'a' is there twice"),
        (job(seed=4, rounds=50), "different rounds"),
        (other_problem, "different problems"),
        (job(seed=4, policy=policy_of(bb.NormalGamma(8))), "'a' names different policies"),
        (job(name="b", runs=2), "not played on the same runs"),
        ("a.bb", "join takes Results"),
    ]:
        with pytest.raises(ValueError, match=cause):
            job().join(other)
    assert len(job().join(other_problem, strict=False).regret["a"]) == 2 * RUNS


def test_the_command_line_spreads_and_resumes(run, client, write, played):
    table = write("x,y\n" + "".join(f"{x},{-((x - 4) ** 2)}\n" for x in range(5)))
    address = client.scheduler.address
    for command in (["matching"], ["pool", table, "--target", "y"]):
        command = ["run", "--rounds", 6, *command, "--runs", 2]
        assert run(*command, "--out", "here")[0] == 0
        keep = ["--checkpoint", command[3]]
        played.clear()
        for out, where in ("there", ["--scheduler", address]), ("again", []):
            assert run(*command, "--out", out, *keep, *where)[0] == 0
            assert pd.read_csv(f"{out}/regret.csv").equals(pd.read_csv("here/regret.csv"))
        status, _, error = run(*command, *keep, "--seed", 1)
        assert not played and status == 1 and "differ in seed" in error


def test_the_command_line_starts_workers(run, played):
    pytest.importorskip("distributed")
    status, output, _ = run("run", "--rounds", 5, "--runs", 2, "--workers", 1)
    assert status == 0 and "over 2 runs" in output and not played
    assert "not both" in run("run", "--workers", 1, "--scheduler", "127.0.0.1:1")[2]


def test_the_command_line_names_the_extra_for_dask(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, error = run("run", "--workers", 2)
    assert status == 1 and error.count("\n") == 1 and "'dask' extra" in error
