"""Large work, each in a new process: its time, and the peak resident memory with its inputs."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import bayesband as bb
from benchmarks.harness import Work, duration, print_head, print_row
from benchmarks.influence import power_law_graph


def _rounds(policy, count, **given):
    for _ in range(count):
        action = policy.ask(**given)
        policy.tell(action, np.arange(len(action)) % 2, **given)


def _many_arms():
    features = np.random.default_rng(0).normal(size=(10**6, 32))
    policy = bb.Policy(bb.BayesianLinear(features, 1.0, 1.0), bb.UCB(1.0), bb.TopK(10))
    return partial(_rounds, policy, 10)


def _large_pool():
    from gpytorch.kernels import MaternKernel

    pool = np.random.default_rng(0).random((100_000, 6))
    posterior = bb.GaussianProcess(pool, MaternKernel(), 0.1)

    def work():
        for arm in range(500):
            posterior.update([arm], [np.sin(5 * pool[arm]).sum()])
        posterior.sample(4)
        bb.select_batch(posterior, bb.UCB(2.0), 5)

    return work


def _service(count):
    posterior, names = bb.BayesianLinear(np.eye(16, 8), 1.0, 1.0), list("abcdefghijklmnop")
    policy = bb.Policy(posterior, bb.Thompson(), bb.TopK(4), labels=names)
    _rounds(policy, 1, context=np.ones(8))
    return partial(_rounds, policy, count, context=np.ones(8))


def _seeds(power, p):
    bb.InfluenceMaximization(power_law_graph(1000), 5)(p)  # compiles
    return partial(bb.InfluenceMaximization(power_law_graph(10**7, power=power), 50), p)


_SEEDS = "50 seeds, a million nodes and 10 million edges"
# What prepares each work, and the most gigabytes that it should take.
_WORKS = {
    "10 top-10 rounds of UCB over 1,000,000 arms with 32 features": (_many_arms, 1.5),
    "a GP over 100,000 candidates: 500 updates one by one, draws, a batch of 5": (_large_pool, 1.5),
    "2,000 live rounds with labels and a context": (partial(_service, 2000), None),
    "200,000 of them": (partial(_service, 200_000), None),
    f"{_SEEDS}, power law, p = 1/in-degree": (partial(_seeds, 3, "1/in-degree"), None),
    "the same, p = 0.99": (partial(_seeds, 3, 0.99), None),
    "the same with no hubs, p = 1/in-degree": (partial(_seeds, 1, "1/in-degree"), None),
    "the same with no hubs, p = 0.1": (partial(_seeds, 1, 0.1), None),
}


def _measure(prepare, threads):
    torch.set_num_threads(threads)
    with threadpool_limits(threads):
        seconds = Work(prepare(), calls_per_turn=1).turn()
    # Linux only. `getrusage` would also count what the parent held as it started this process.
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))[1]
    return seconds, int(peak) * 1024 / 1e9


def print_table():
    print_head("Work", "Time", "Peak memory", "Target")
    for label, (prepare, most) in _WORKS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, peak = pool.submit(_measure, prepare, torch.get_num_threads()).result()
        target = f"{most} GB" + " MISSED" * (peak > most) if most else ""
        print_row(label, duration(seconds), f"{peak:.2f} GB", target)
