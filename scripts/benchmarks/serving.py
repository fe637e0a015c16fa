"""A live service: many users at once, contexts, labels and long logs, beside plain NumPy."""

from functools import partial

import numpy as np

import bayesband as bb
from benchmarks.harness import Row, Work, duration, print_head, print_row


def _numpy_lin_ts(policy, k):
    """The leanest form: the covariance's factor is ready, and nothing is checked."""
    mean, covariance = (x.numpy() for x in policy.posterior.coefficients)
    factor, chance = np.linalg.cholesky(covariance), np.random.default_rng(0)

    def rank(features, scales=1.0):
        scores = features @ ((mean + factor @ chance.standard_normal(len(mean))) * scales)
        top = np.argpartition(scores, -k)[-k:]
        return top[np.argsort(-scores[top])]

    return rank


def _many_users(chance, items, size, users):
    features, scales = chance.normal(size=(items, size)), chance.normal(size=(users, size))
    policy = bb.algorithms.comb_lin_ts(features, bb.TopK(10))
    policy.tell(chance.integers(items, size=(50, 10)), chance.normal(size=(50, 10)))
    rank, label = _numpy_lin_ts(policy, 10), f"LinTS, 10 of {items:,}, d={size}, per user of"
    ours, peer = partial(policy.ask, users=users), lambda: [rank(features) for _ in range(users)]
    yield Row(f"{label} {users:,}", Work(ours, users), Work(peer, users), "NumPy")
    ours, peer = partial(policy.ask, context=scales), lambda: [rank(features, c) for c in scales]
    yield Row(
        f"{label} {users:,} with a context each", Work(ours, users), Work(peer, users), "NumPy"
    )
    tables = chance.normal(size=(min(users, 10**8 // features.size), items, size))
    ours, peer = partial(policy.ask, features=tables), lambda: list(map(rank, tables))
    works = Work(ours, len(tables)), Work(peer, len(tables))
    yield Row(f"{label} {len(tables):,} with a table of features each", *works, "NumPy")
    table, target = tables[0], 1 if items < 1000 else None
    works = Work(partial(policy.ask, features=table)), Work(partial(rank, table))
    yield Row(f"{label} 1 with a table of features", *works, "NumPy", target)
    works = Work(partial(policy.ask, context=scales[0])), Work(partial(rank, features, scales[0]))
    yield Row(f"{label} 1 with a context", *works, "NumPy", target)


def _mabwiser(names):
    from mabwiser.mab import MAB, LearningPolicy

    peer = MAB(names, LearningPolicy.ThompsonSampling())
    peer.fit(names[:1], [0])

    def step():
        scores = peer.predict_expectations()
        peer.partial_fit(sorted(scores, key=scores.get)[-4:], [0, 1, 0, 0])

    return step


def rows():
    chance = np.random.default_rng(0)
    yield from _many_users(chance, 10_000, 32, 1000)
    yield from _many_users(chance, 300, 8, 1000)
    for size in (16, 1000):
        names = [f"item {i}" for i in range(size)]
        named = bb.Policy(bb.BetaBernoulli(size), bb.Thompson(), bb.TopK(4), labels=names)
        step, ours = _mabwiser(names), lambda p=named: p.tell(p.ask(), [0, 1, 0, 0])
        yield Row(f"ask + tell with labels, 4 of {size:,}", Work(ours), Work(step), "MABWiser")


def print_posteriors():
    rng, size = np.random.default_rng(0), 1000
    arms, clicks = rng.integers(size, size=(10**6, 4)), rng.random((10**6, 4)) < 0.05
    names, features = np.array([f"item {i}" for i in range(size)]), rng.normal(size=(size, 20))
    columns = "A log of a million rounds", "`ask` + `tell`", "With `half_life`", "`explain`"
    print_head("Thompson, 4 of 1,000 arms", *columns)
    for name, posterior, labels in (
        ("Beta", bb.BetaBernoulli(size), None),
        ("Beta, with labels", bb.BetaBernoulli(size), names.tolist()),
        ("linear, d=20", bb.BayesianLinear(features), None),
        ("logistic, d=20", bb.BayesianLogistic(features), None),
    ):
        build = partial(bb.Policy, posterior, bb.Thompson(), bb.TopK(4), labels=labels)
        log = partial(build(bb.Cascade()).tell, names[arms] if labels else arms, clicks)
        works = [Work(log, calls_per_turn=1)]
        for policy in build(), build(half_life=1000):
            works.append(Work(lambda it=policy: it.tell(it.ask(), [0, 1, 0, 0])))
        works.append(Work(policy.explain))
        print_row(name, *(duration(*Row("", work, turns=1).measure()) for work in works))
