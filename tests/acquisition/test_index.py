"""A user's scalar function as an acquisition."""

import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_close, final_regret, seeded
from own_parts import moss, noisy
from scipy import stats

import bayesband as bb
from bayesband.acquisition.confidence import kl_ucb
from bayesband.backend import cpu


def told(size, rng, batch=()):
    posterior = bb.BetaBernoulli(size, np.ones((*batch, size)))
    shape = (*batch, 2 * size)
    posterior.update(rng.integers(size, size=shape), rng.random(shape))
    return posterior


@pytest.mark.parametrize("size", [1, 7, 2048, 5001])
def test_scores_are_the_functions(size, rng, device):
    posterior = told(size, rng, (2,)).to(device)
    means, counts = (x.cpu().numpy() for x in (posterior.sample_means, posterior.counts))
    with np.errstate(divide="ignore"):
        bonus = np.sqrt(0.5 * np.log(1e5 / (size * counts)).clip(0) / counts)
    assert_close(moss(c=0.5)(posterior, t=10**5), means + bonus)
    bb.testing.check_acquisition(moss, told(size, rng).to(device))


def test_a_setting_needs_no_new_compilation(rng):
    posterior = told(5, rng)
    first, compiled = moss(posterior, t=99), len(cpu._entries)
    assert all(not torch.equal(moss(c=c)(posterior, t=99), first) for c in (2, 0.25))
    assert len(cpu._entries) == compiled and moss.c == 1
    assert bb.UCB1()(c=2).outcome_range == bb.UCB1().outcome_range


def test_random_inputs_are_independent_or_shared():
    posterior = bb.BetaBernoulli(3000)
    for law, function in (
        (stats.uniform, lambda uniform: uniform),
        (stats.norm, lambda normal: normal),
    ):
        assert (
            stats.kstest(bb.Index(function)(posterior, generator=seeded()), law.cdf).pvalue > 1e-4
        )
    assert len(bb.Index(lambda shared_uniform: shared_uniform)(posterior).unique()) == 1


@pytest.mark.parametrize(
    "oracle",
    [
        bb.TopK(2),
        bb.TopK(2, maximize=False),
        bb.Matching(2, 2),
        bb.Matching(2, 2, maximize=False),
        bb.Enumerated([[0, 3], [1, 2]]),
    ],
    ids=repr,
)
def test_an_infinite_score_comes_first(oracle):
    policy = bb.Policy(bb.NormalGamma(4), moss, oracle, weights=[1, 2, 3, 4])
    policy.tell([0, 3], [oracle.sign * 1e12] * 2)
    assert sorted(policy.ask().tolist()) == [1, 2]


def test_it_reads_a_linear_posterior_for_many_users(rng):
    index = bb.Index(lambda mean, variance, count: mean + math.sqrt(2 * variance) + 0 * count)
    features, contexts = rng.normal(size=(9, 3)), rng.normal(size=(6, 3))
    asked = (
        bb.Policy(bb.BayesianLinear(features, 1, 1), it, bb.TopK(2)) for it in (index, bb.UCB(2))
    )
    assert torch.equal(*(policy.ask(context=contexts) for policy in asked))


def test_it_is_saved_and_pickled_with_its_settings(tmp_path):
    problem = bb.problems.Bernoulli([0.2, 0.5, 0.6], bb.TopK(1))
    policy = bb.Policy(bb.BetaBernoulli(3), moss(c=0.1), problem.oracle)
    policy.save(tmp_path / "p.bb")
    expected = final_regret(problem, policy, rounds=60)
    for twin in (bb.load(tmp_path / "p.bb", acquisition=moss), pickle.loads(pickle.dumps(policy))):
        assert twin.acquisition.c == 0.1
        assert torch.equal(final_regret(problem, twin, rounds=60), expected)


def halved(x):
    return x / 2


def test_it_may_call_the_users_other_functions():
    assert bb.Index(lambda mean: halved(mean))(bb.BetaBernoulli(1)).item() == 0.25


def unknown_helper(mean):
    extra = 1.0
    return stats.norm.ppf(mean) + extra


def test_a_compile_error_points_at_the_users_line():
    line = unknown_helper.__code__.co_firstlineno + 2
    with pytest.raises(ValueError, match=f'test_index.py", line {line} .*\n +return stats.norm'):
        bb.Policy(bb.BetaBernoulli(2), bb.Index(unknown_helper), bb.TopK(1)).ask()


def raising(count):
    raise ValueError(count)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: bb.Index(lambda counts: counts), "takes 'counts', which is none of mean"),
        (lambda: moss(d=1), "no setting 'd'"),
        (lambda: moss(c="high"), "c must hold real numbers"),
        (lambda: bb.Index(lambda mean, plan=1: mean), "cannot be named 'plan'"),
        (lambda: bb.Index(raising), "cannot raise"),
        (lambda: bb.Index(lambda **all: 0), "must name each"),
        (lambda: bb.Index(max), "plain Python function"),
        (
            lambda: bb.Policy(bb.BayesianLinear(np.eye(2)), moss, bb.TopK(1)),
            "moss .* no sample means",
        ),
        (
            lambda: bb.Policy(
                bb.Posterior.from_model(SimpleNamespace(mean=[0], update=halved)), noisy, bb.TopK(1)
            ),
            "give it an attribute variance",
        ),
    ],
)
def test_mistakes_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def forgets_to_return(t, count):
    if t < 7 or count == 0:
        return -count


def test_a_bad_score_names_the_arm_and_the_round(device):
    policy = bb.Policy(
        bb.BetaBernoulli(3), bb.Index(forgets_to_return), bb.TopK(1), labels=["a", "b", "c"]
    ).to(device)
    policy.tell([["b"]] * 8, [[1]] * 8)
    for _ in range(2):
        with pytest.raises(
            ValueError, match="forgets_to_return.. gave arm 'b' the score nan in round 9;"
        ):
            policy.ask()
    fresh = bb.Policy(bb.BetaBernoulli(3), policy.acquisition, bb.TopK(1))
    with pytest.raises(ValueError, match="arm 0 the score nan in round 7 of run 0"):
        final_regret(
            bb.problems.Bernoulli([0.5] * 3, bb.TopK(1)),
            fresh,
            rounds=500,
            records=1,
            device=device,
        )


TABLE = np.array([1.0, 2.0])


def checked(count):
    if count > 1:
        raise ValueError("too many")
    return count


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "function", [lambda count: checked(count), lambda count: TABLE[int(count)]]
)
def test_an_exception_is_a_bad_score(function):
    policy = bb.Policy(bb.BetaBernoulli(3), bb.Index(function), bb.TopK(1))
    policy.ask(), policy.tell([1, 1], [0, 0])
    with pytest.raises(ValueError, match="arm 1 the score nan"):
        policy.ask()


def factorial(n):
    return n * factorial(n - 1) if n else 1.0


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda mean: np.random.random(), "no seed decides"),
        (lambda count: factorial(count), "calls itself"),
    ],
)
def test_what_cannot_be_compiled_soundly_is_refused(function, cause):
    with pytest.raises(ValueError, match=cause):
        bb.Index(function)(bb.BetaBernoulli(2))


def test_a_function_that_is_reloaded_in_place_is_compiled_again():
    def index(mean):
        return halved(mean)

    assert bb.Index(index)(bb.BetaBernoulli(1)).item() == 0.25
    index.__code__ = (lambda count: count + 7).__code__
    assert bb.Index(index)(bb.BetaBernoulli(1)).item() == 7


@pytest.mark.parametrize("maximize", [True, False])
def test_kl_ucb_in_stages_equals_its_function_as_an_index(maximize, rng):
    posterior = bb.BetaBernoulli(40)
    posterior.update(rng.integers(35, size=200), rng.random(200) < 0.3)
    staged, whole = (
        it(posterior, t=50, maximize=maximize) for it in (bb.KLUCB(), bb.Index(kl_ucb))
    )
    np.testing.assert_allclose(staged, whole, atol=1e-14)
