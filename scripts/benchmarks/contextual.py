"""Live contextual rounds, against Vowpal Wabbit's SquareCB with its arm-by-context weights."""

from itertools import cycle
from time import perf_counter

import numpy as np

import bayesband as bb
from benchmarks.harness import Row, Work, duration

_ROWS = 3000


def _world(num_arms, size, num_features=0, density=1.0):
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(_ROWS, size)) * (rng.random((_ROWS, size)) < density)
    log_odds = contexts @ rng.normal(size=(size, num_arms)) / (size * density) ** 0.5
    features = rng.normal(size=(num_arms, num_features)) if num_features else None
    return contexts, (rng.logistic(log_odds) > 1).astype(float), features


def _ours(contexts, rewards, features, kind=bb.ContextualLinear):
    posterior = kind(rewards.shape[1], contexts.shape[1], features)
    rule = bb.default_policy(bb.problems.Classification([[0], [1]], [0, 1])).acquisition
    policy = bb.Policy(posterior, rule, bb.TopK(1), seed=0)
    rounds = cycle(list(zip(contexts, rewards, strict=True)))

    def step():
        context, outcomes = next(rounds)
        action = policy.ask(context=context)
        policy.tell(action, outcomes[action.numpy()], context=context)

    return step


def _square_cb(contexts, rewards):
    """The contexts are written as text beforehand, which is not timed."""
    from vowpalwabbit import Workspace

    model, rng = Workspace("--cb_explore_adf --squarecb -q UA --quiet"), np.random.default_rng(0)
    users = ["shared |U " + " ".join(f"{i}:{v:.4f}" for i, v in enumerate(x)) for x in contexts]
    arms = [f"|A {arm}" for arm in range(rewards.shape[1])]
    rounds = cycle(list(zip(users, rewards, strict=True)))

    def step():
        user, outcomes = next(rounds)
        lines = [user, *arms]
        probs = model.predict(lines)
        arm = min(np.cumsum(probs).searchsorted(rng.random()), len(arms) - 1)
        lines[1 + arm] = f"0:{-outcomes[arm]}:{probs[arm]} {arms[arm]}"
        model.learn(lines)

    return step


def _after(step, rounds):
    """The work once so many `rounds` are played, and the seconds that each of those took."""
    times = []
    for _ in range(rounds):
        start = perf_counter()
        step()
        times.append(perf_counter() - start)
    return Work(step), np.array(times)


def rows():
    _after(_ours(*_world(3, 2)), 20)  # compiles
    contexts, rewards, _ = world = _world(40, 64)
    ours, times = _after(_ours(*world), 10_000)
    peer, _ = _after(_square_cb(contexts, rewards), 10_000)
    start = f"the first 10,000 took {duration(times.mean())} each, at most {duration(times.max())}"
    yield Row(f"ask + tell, 40 arms, 64 context columns; {start}", ours, peer, "Vowpal Wabbit", 2)
    for label, step in (
        ("the same, Gaussian process", _ours(*world, bb.ContextualGaussianProcess)),
        ("1,000 arms, 50 columns", _ours(*_world(1000, 50))),
        ("1,000 arms with 10 features, 50 columns", _ours(*_world(1000, 50, 10))),
        ("20 arms, 1,000 columns of which 1% are set", _ours(*_world(20, 1000, density=0.01))),
    ):
        work, times = _after(step, 300)
        yield Row(f"{label}; the longest round took {duration(times.max())}", work, turns=3)
