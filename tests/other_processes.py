"""Run by `test_state.py` in a process of its own, since a fault here corrupts memory or hangs."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import bayesband as bb


def new_policy():
    return bb.Policy(bb.BetaBernoulli(4), bb.Thompson(), bb.TopK(1), seed=0)


def taught(policy, rounds=50):
    for _ in range(rounds):
        policy.tell(policy.ask(), [1])
    return policy


def is_at(policy, rounds):
    return policy.t - 1 == policy.posterior.counts.sum() == rounds


def succeeds_in_a_fork(work):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(not work())
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    for start in ("fork", "spawn"):
        used, unused = taught(new_policy(), 1), new_policy()
        with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
            returned = list(pool.map(taught, [used, unused]))
        assert is_at(taught(used), 51) and is_at(unused, 0)
        assert is_at(taught(returned[0]), 101) and is_at(returned[1], 50)
        print(start)

    # A queue pickles in a thread of its own, while this one goes on.
    queue = multiprocessing.Queue()
    for _ in range(20):
        queue.put(used), taught(used)
    assert all(is_at(each := queue.get(), each.t - 1) for _ in range(20)) and is_at(used, 1051)
    print("queue")

    linear = bb.Policy(bb.BayesianLinear(np.eye(4)), bb.Thompson(), bb.TopK(1))
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            taught(linear, 1)

    taught(linear), (server := threading.Thread(target=serve)).start()
    whole = [succeeds_in_a_fork(lambda: is_at(taught(linear), linear.t - 1)) for _ in range(5)]
    stop.set(), server.join()
    assert all(whole)
    print("threads")

    torch.set_num_threads(2)
    large = bb.Policy(bb.BayesianLinear(np.ones((200_000, 8)), 1, 1), bb.UCB(1.0), bb.TopK(1))
    taught(large, 2)
    assert succeeds_in_a_fork(lambda: is_at(taught(large, 2), 4))
    print("openmp")
