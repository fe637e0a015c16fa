"""Ranking with independent arms, against SMPyBandits."""

import contextlib
import io
import math
from functools import cache
from itertools import cycle

import numba
import numpy as np
import scipy.special

import bayesband as bb
from benchmarks.harness import Row, Work

_SETTLING_ROUNDS = 2000


@cache
def _peer_policies():
    scipy.special.btdtri = scipy.special.betaincinv  # removed from SciPy, but imported by the peer
    with contextlib.redirect_stdout(io.StringIO()):
        from SMPyBandits import Policies
    return Policies


@numba.njit
def klucb_compiled(mean, divergence, tolerance):
    """Bisection to the peer's tolerance. It stands in for the peer's C solver, not on PyPI."""
    low, high = mean, min(1.0, mean + math.sqrt(0.5 * divergence))
    p = min(max(mean, 1e-15), 1 - 1e-15)
    while high - low > tolerance:
        q = 0.5 * (low + high)
        if p * math.log(p / q) + (1 - p) * math.log((1 - p) / (1 - q)) > divergence:
            high = q
        else:
            low = q
    return 0.5 * (low + high)


def attractions(num_items, k):
    return np.array([0.2] * k + [0.05] * (num_items - k))


def clicks_from(attraction):
    """A user who costs both sides the same small time: a function from a list to its clicks."""
    users = cycle(np.random.default_rng(0).random((997, len(attraction))) < attraction)
    return lambda ranking: next(users)[ranking]


def live_round(policy, respond):
    def step():
        action = policy.ask()
        policy.tell(action, respond(action.numpy()))

    return step


def settled(step):
    """Past the first rounds, in which unseen arms make the work easier."""
    for _ in range(_SETTLING_ROUNDS):
        step()
    return Work(step)


def _ours(name, num_items, k):
    acquisition = {"Thompson": bb.Thompson(), "KL-UCB": bb.KLUCB()}[name]
    return bb.Policy(bb.BetaBernoulli(num_items), acquisition, bb.TopK(k), bb.Cascade(), seed=0)


def _peer(name, num_items, k):
    peers, respond = _peer_policies(), clicks_from(attractions(num_items, k))
    if name == "Thompson":
        policy = peers.Thompson(num_items)
    else:
        policy = peers.klUCB(num_items, klucb=klucb_compiled)
    policy.startGame()

    def step():
        ranking = policy.choiceMultiple(k)
        for item, click in zip(ranking.tolist(), respond(ranking).tolist(), strict=True):
            policy.getReward(item, float(click))
            if click:
                break

    return settled(step)


def simulation(problem, policy, rounds, runs, device="cpu"):
    def call():
        bb.simulate(problem, policy, rounds=rounds, runs=runs, device=device, progress=False)

    return Work(call, rounds * runs)


def simulated():
    problem = bb.problems.Ranking(attractions(16, 4), 4)
    for name in ("Thompson", "KL-UCB"):
        ours = simulation(problem, _ours(name, 16, 4), rounds=2000, runs=100)
        label = f"simulate {name}, L=16, K=4, 100 runs, per run and round"
        yield Row(label, ours, _peer(name, 16, 4), "SMPyBandits", 60)


def live():
    for num_items, k, targets in ((16, 4, (3, 4)), (1000, 10, (40, 30))):
        for name, target in zip(("Thompson", "KL-UCB"), targets, strict=True):
            step = live_round(_ours(name, num_items, k), clicks_from(attractions(num_items, k)))
            label = f"ask + tell {name}, L={num_items:,}, K={k}"
            yield Row(label, settled(step), _peer(name, num_items, k), "SMPyBandits", target)
