"""Nothing is lost or half changed by copies, other processes, errors or Ctrl-C."""

import copy
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import saved_examples
import torch
from gpytorch.kernels import RBFKernel
from helpers import assert_close, matern, seeded, thompson_ranker
from saved_examples import EXAMPLES, FEATURES, POINTS, answer, policy

import bayesband as bb
from bayesband.backend import locks
from bayesband.posteriors import plain
from bayesband.posteriors.pyro import hierarchical
from bayesband.testing.state import check_copies, check_interrupts

NO_LEARNERS = {"optimizer", "ranges", "candidates", "results", "joinable-results"}
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and timers")


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def state_of(learner):
    posterior = learner.posterior
    moments = [posterior.mean, posterior.variance, posterior.counts]
    return [*moments, torch.tensor([learner.t, learner.num_arms, len(learner.labels or ())])]


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in NO_LEARNERS])
def test_every_learner_conforms(name):
    bb.testing.check_learner(saved_examples.load(name), answer)


def test_a_learner_on_cuda_conforms(device):
    bb.testing.check_learner(saved_examples.load("learned-linear").to(device), answer)


def test_the_suite_catches_a_tell_that_can_be_torn():
    class Twice(bb.Policy):
        def tell(self, action, outcome):
            for _ in range(2):
                super().tell(action, outcome)

    with pytest.raises(AssertionError, match="whole or absent"):
        bb.testing.check_learner(Twice(bb.BetaBernoulli(4), bb.Thompson(), bb.TopK(2)), answer)


def grow(learner):
    learner.add_arms(FEATURES[:1] + learner.num_arms, labels=[learner.num_arms], weights=[2])


def on_features(kind, *settings):
    return policy(kind(FEATURES, *settings), labels=range(9), weights=POINTS, half_life=3)


LOG = np.arange(40)[:, None] % 9, np.arange(40)[:, None] % 2
CHANGES = {
    "log": lambda it: it.tell(*LOG),
    "add_arms": grow,
    "forget": lambda it: it.posterior.forget(0.5),
    "to": lambda it: it.to(torch.float32 if it._state.dtype == torch.float64 else torch.float64),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    "parts",
    [(bb.BayesianLinear,), (bb.BayesianLogistic,), (bb.GaussianProcess, matern(), 0.3)],
    ids=["linear", "logistic", "process"],
)
def test_every_change_is_whole_or_absent(parts, change):
    learner = on_features(*parts)
    learner.tell(*LOG)
    check_interrupts(learner, CHANGES[change], state_of, 30)


@pytest.mark.parametrize("kind", [bb.BetaBernoulli, bb.NormalGamma, bb.HierarchicalBernoulli])
def test_new_independent_arms_are_whole_or_absent(kind):
    def change(it):
        it.add_arms([it.num_arms])
        it.tell([it.num_arms - 1], [1])

    def add(it):
        it.add_arms([it.num_arms])

    learner = policy(kind(3), labels=range(3))
    check_interrupts(learner, add, state_of, 60)
    check_copies(learner, change, state_of)


def test_a_tell_in_a_context_is_whole_or_absent():
    def change(it):
        it.tell([0, 1], [1, 0], context=[1, 2, 3])

    check_interrupts(policy(bb.BayesianLinear(FEATURES)), change, state_of, 60)


@pytest.mark.parametrize("name", ["candidates", "ranges"])
def test_an_optimizer_stays_whole(name):
    def read(it):
        history = it.history
        model = it.predict(history.iloc[:2]).to_numpy()
        return [torch.tensor(x) for x in (history["x"].tolist(), history["value"].tolist(), model)]

    optimizer = saved_examples.load(name)
    for change in (lambda it: it.tell(it.history.iloc[[0]], [5.0]), lambda it: it.ask()):
        check_interrupts(optimizer, change, read, 4)
    check_copies(optimizer, lambda it: it.tell(it.history.iloc[[1]], [1.0]), read)


class Failing(RBFKernel):
    calls_left = np.inf

    def forward(self, *points, **options):
        Failing.calls_left -= 1
        if Failing.calls_left < 0:
            raise MemoryError
        return super().forward(*points, **options)


@pytest.mark.parametrize("rounds", [3, 40])
def test_a_kernel_that_fails_at_any_call_changes_nothing(rounds, monkeypatch):
    monkeypatch.setattr(Failing, "calls_left", np.inf)
    points, failures = np.linspace(0, 9, 3000), 0
    learner = policy(bb.GaussianProcess(points, Failing(), 0.3), half_life=20)
    learner.tell(LOG[0] * 300, LOG[1])
    told, untouched = (LOG[0][:rounds] * 200, LOG[1][:rounds]), copy.deepcopy(learner)
    while True:
        Failing.calls_left = failures
        try:
            learner.tell(*told)
            break
        except MemoryError:
            failures, Failing.calls_left = failures + 1, np.inf
            assert all(map(torch.equal, state_of(learner), state_of(untouched)))
    Failing.calls_left = np.inf
    untouched.tell(*told)
    assert failures > 3 and all(map(torch.equal, state_of(learner), state_of(untouched)))


def test_a_fit_that_fails_forgets_nothing(monkeypatch):
    learner = policy(bb.HierarchicalBernoulli(4), half_life=2)
    learner.tell([0] * 15, [1] * 15)
    before = state_of(learner)
    monkeypatch.setattr(hierarchical.HierarchicalBernoulli, "_fit_generator", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        learner.tell([0, 1], [1, 0])
    assert all(map(torch.equal, state_of(learner), before))


class Pressing(saved_examples.Averages):
    def __init__(self, *signals):
        super().__init__()
        self.signals = signals

    def update(self, arms, values):
        for number in self.signals:
            signal.raise_signal(number)
        super().update(arms, values)


@pytest.fixture
def handled():
    def leave(*_):
        raise SystemExit

    wanted = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: leave}
    before = {number: signal.signal(number, handler) for number, handler in wanted.items()}
    yield
    after = {number: signal.signal(number, handler) for number, handler in before.items()}
    assert after == wanted


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_signals_wait_for_a_users_update(number, error, handled):
    learner = policy(bb.Posterior.from_model(Pressing(number, number)))
    with pytest.raises(error):
        learner.tell([0], [1])
    assert (learner.t, learner.posterior.counts[0], learner.posterior.mean[0]) == (2, 1, 0.5)


def test_an_update_that_hangs_can_be_left(handled, monkeypatch):
    monkeypatch.setattr(plain, "_SECONDS_BEFORE_FORCING", 1e-9)
    learner = policy(bb.Posterior.from_model(Pressing(signal.SIGINT, signal.SIGINT)))
    with pytest.raises(KeyboardInterrupt):
        learner.tell([0], [1])
    assert (learner.t, learner.posterior.mean[0]) == (1, 0)


def ring(nodes):
    return bb.Graph(np.stack([np.arange(nodes), (np.arange(nodes) + 1) % nodes], 1))


def endless_study(threads):
    torch.set_num_threads(threads)
    problem = bb.problems.Ranking([0.5] * 16, 4)
    bb.simulate(problem, thompson_ranker(), rounds=10**12, runs=2, records=1, progress=False)


# Each would take hours.
ENDLESS = {
    "expected_spread": lambda: bb.expected_spread(ring(10_000), 1.0, [0], 10**9),
    "solve": lambda: bb.InfluenceMaximization(ring(20_000), 1, 0.001).solve(0.9999),
    "simulate": lambda: endless_study(1),
    "simulate on threads": lambda: endless_study(2),
}


@posix
@pytest.mark.parametrize("name", ENDLESS)
def test_a_long_call_stops_and_leaves_no_work_running(name, handled):
    threads, learner = torch.get_num_threads(), thompson_ranker()
    bb.InfluenceMaximization(ring(9), 1).solve(0.5), bb.expected_spread(ring(9), 1.0, [0])
    learner.tell(learner.ask(), [0, 1, 0, 0])
    timer = threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        ENDLESS[name]()
    torch.set_num_threads(threads)
    for thread in threading.enumerate():
        if thread.name == "bayesband":
            thread.join()
    learner.tell(learner.ask(), [0, 1, 0, 0])
    assert learner.t == 3


@posix
def test_an_oracle_answers_as_before_once_it_was_stopped(handled):
    oracle, chances = bb.InfluenceMaximization(ring(300), 2, 0.006), np.zeros(300)
    chances[:5] = chances[100:103] = 1
    assert oracle(chances).tolist() == [0, 100]
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            oracle(0.99)
    assert oracle(chances).tolist() == [0, 100]


class InTensors(saved_examples.Averages):
    def __init__(self):
        self.counts, self.sums = torch.ones(4).double(), torch.zeros(4).double()

    def update(self, arms, values):
        self.counts[arms] += 1
        self.sums[arms] += torch.from_numpy(values)


class Bonus:
    def __init__(self):
        self.bonus = torch.zeros(4)

    def __call__(self, posterior, **_):
        return posterior.mean + self.bonus


def tensors_in(value):
    found = []

    class Finder(pickle.Pickler):
        def reducer_override(self, it):
            if isinstance(it, torch.Tensor):
                found.append(it)
                return int, ()
            ours = type(it).__module__.startswith("bayesband") and hasattr(it, "_reduced")
            return (int, (), vars(it)) if ours else NotImplemented

    Finder(io.BytesIO()).dump(value)
    return found


def sendable():
    process = bb.GaussianProcess(POINTS, matern(), 0.3)
    process.update([0, 1], [1, 0])
    graph = bb.Graph([(0, 1)], edge_data={"length": [1.0]})
    return [
        policy(bb.Posterior.from_model(InTensors()), Bonus()),
        *(process, process.sample_paths(2, seeded()), bb.to_botorch(process).belief),
        *(graph, bb.problems.Bernoulli(POINTS, bb.TopK(2), weights=POINTS)),
        *map(saved_examples.load, ("results", "candidates", "horizon", "adaptive", "botorch")),
    ]


def test_sending_moves_no_tensor_to_shared_memory():
    for value in sendable():
        tensors = tensors_in([value, sent(value)])
        assert tensors and not any(tensor.is_shared() for tensor in tensors), value


@pytest.mark.parametrize("way", [sent, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_what_travels_together_stays_connected(way):
    posterior, rule = bb.BetaBernoulli(4), saved_examples.Averages()
    first, second = policy(posterior), policy(posterior, bb.UCB(rule.update))
    for together in ([posterior, first, second, rule], [rule, second, first, posterior][::-1]):
        shared, one, other, own_rule = way(together)
        assert one.posterior is other.posterior is shared is not posterior
        assert other.acquisition.beta.__self__ is own_rule


@pytest.mark.parametrize("way", [sent, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_is_consistent_while_another_thread_learns(way):
    learner, stop = policy(bb.BayesianLinear(FEATURES)), threading.Event()

    def learn():
        while not stop.is_set():
            learner.tell([0], [1])

    (thread := threading.Thread(target=learn)).start()
    try:
        copies = [way(learner) for _ in range(10)]
    finally:
        stop.set(), thread.join()
    assert all(twin.posterior.counts.sum() == twin.t - 1 for twin in copies)


def test_what_is_handed_out_is_a_copy():
    learner = policy(bb.GaussianProcess(POINTS, matern(), 0.3), bb.UCB(1.0), weights=POINTS)
    untouched = copy.deepcopy(learner)
    learner.ask(), untouched.ask()
    learner.posterior.inputs.zero_(), learner.weights.share_memory_().zero_()
    learner.posterior.kernel.lengthscale = 9.0
    assert saved_examples.play(learner, 5) == saved_examples.play(untouched, 5)
    assert_close(learner.posterior.predict(POINTS)[0], untouched.posterior.mean)


@posix
def test_real_processes():
    script = Path(__file__).parents[1] / "other_processes.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["fork", "spawn", "queue", "threads", "openmp"], done.stderr


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_amid_a_long_call_says_so(monkeypatch):
    monkeypatch.setattr(locks, "_SECONDS_TO_WAIT", 0.0)
    entered, released = threading.Event(), threading.Event()

    def slow(posterior, **_):
        entered.set(), released.wait()
        return posterior.mean

    busy, idle = policy(bb.BetaBernoulli(4), slow), thompson_ranker()
    idle.ask(), (thread := threading.Thread(target=busy.ask)).start(), entered.wait()
    if not (child := os.fork()):
        try:
            idle.ask(), busy.ask()
        except RuntimeError as error:
            os._exit("forked while another thread" in str(error))
        finally:
            os._exit(0)
    released.set(), thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1 and len(busy.ask()) == 2
