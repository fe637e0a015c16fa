"""What the contextual posteriors learn from raw data, and how they serve a policy."""

import copy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, final_regret

import bayesband as bb
from bayesband.posteriors.contextual import gp

SMALL_GP = partial(bb.ContextualGaussianProcess, num_landmarks=12)
both = pytest.mark.parametrize("kind", [bb.ContextualLinear, SMALL_GP], ids=["linear", "gp"])


def world(rows=300, seed=0):
    """Contexts [N, 4], arms, outcomes and true means [N, 3]. Only the first two columns matter."""
    rng = np.random.default_rng(seed)
    contexts, arms = rng.normal(size=(rows, 4)), rng.integers(3, size=rows)
    means = contexts[:, :2] @ [[1.0, -1.0, 0.0], [0.5, 0.5, -1.0]] + [0.0, 0.5, 1.0]
    return contexts, arms, means[range(rows), arms] + 0.3 * rng.normal(size=rows), means


def taught(posterior, contexts, arms, values, step=50):
    for first in range(0, len(arms), step):
        part = slice(first, first + step)
        posterior.update(arms[part], values[part], context=contexts[part])
    return posterior


def error(posterior, contexts, means):
    return float(
        (posterior.predict(contexts)[0].cpu() - torch.tensor(means)).square().mean().sqrt()
    )


@both
def test_units_and_offsets_do_not_matter(kind, device):
    contexts, arms, values, _ = world(40)
    contexts[:20, 2], contexts[:, 3] = 0.0, 1.0
    features = np.array([[1.0, 0.0], [2.0, 1.0], [4.0, 1.0]])
    raw = contexts * [1e6, 1e-6, -50.0, 3.0] + [1.7e9, 0.0, 7.0, 5.0]
    plain = taught(kind(3, 4, features).to(device), contexts, arms, values, 4)
    other = kind(3, 4, features * [1e4, 1e-3] + 9.0).to(device)
    mean, variance = taught(other, raw, arms, 1e-4 * values + 2.0, 4).predict(raw)
    assert_close((mean - 2.0) * 1e4, plain.predict(contexts)[0], 1e-5)
    assert_close(variance * 1e8, plain.predict(contexts)[1], 1e-5)


@both
def test_it_learns_the_means_and_the_noise_and_its_intervals_cover(kind):
    contexts, arms, values, means = world()
    posterior = taught(kind(3, 4), contexts, arms, values, 300)
    mean, variance = (it.numpy() for it in posterior.predict(contexts))
    assert error(posterior, contexts, means) < 0.1
    assert_close(posterior.noise_std, [0.3] * 3, 0.05)
    assert (np.abs(mean - means) < 2 * np.sqrt(variance)).mean() > 0.85


@both
@pytest.mark.parametrize("row", [0, 3, 150])
def test_one_wild_context_does_no_harm(kind, row):
    contexts, arms, values, means = world()
    told = contexts.copy()
    told[row, 3] = 1e12
    assert error(taught(kind(3, 4), told, arms, values), contexts, means) < 0.12


def test_a_wild_value_does_not_hide_its_column():
    contexts, arms, values, means = world(600)
    told = contexts.copy()
    told[100, 0] = 1e12
    posterior = taught(bb.ContextualLinear(3, 4), told, arms, values)
    assert error(posterior, contexts, means) < 0.1


def test_the_noise_is_learned_under_a_given_prior():
    contexts, arms, values, _ = world()
    posterior = taught(bb.ContextualLinear(3, 4, prior_std=1e3), contexts, arms, values + 1e3)
    assert_close(posterior.noise_std, [0.3] * 3, 0.05)


def test_an_arm_that_has_not_paid_is_tried_again():
    rng = np.random.default_rng(0)
    policy = bb.Policy(bb.ContextualLinear(2, 1), bb.GuardedThompson(), bb.TopK(1), seed=0)
    arms = np.r_[np.zeros(3000, int), np.ones(40, int)]
    policy.tell(arms, 2.0 * (rng.random(3040) < 0.5) * (arms == 0), context=rng.random((3040, 1)))
    assert policy.ask(context=[0.5]).tolist() == [1]
    policy.tell([1] * 200, [0.0] * 200, context=rng.random((200, 1)))
    assert policy.ask(context=[0.5]).tolist() == [0]


def test_a_policy_that_was_built_in_inference_mode_learns_outside_it():
    with torch.inference_mode():
        posterior = bb.ContextualLinear(3, 3)
        posterior._widen(1)
    contexts, arms, values, means = world()
    assert error(taught(posterior, contexts, arms, values), contexts, means) < 0.1


def test_a_useless_context_adds_little_doubt():
    rng = np.random.default_rng(0)
    contexts, arms = rng.normal(size=(2000, 20)), rng.integers(4, size=2000)
    posterior = bb.ContextualLinear(4, 20)
    taught(posterior, contexts, arms, rng.normal(arms / 4), 100)
    # Least squares would have 21 times the variance of a plain average.
    assert posterior.predict(contexts)[1].mean() < 8 * 4 / 2000


def test_a_new_arm_starts_from_what_its_features_predict():
    rng = np.random.default_rng(0)
    features, contexts = rng.normal(size=(21, 2)) * [1, 500], rng.normal(size=(600, 2))
    means, arms = contexts[:, :1] * features[:, 0] + features[:, 1] / 500, np.arange(600) % 20
    posterior = bb.ContextualLinear(20, 2, features[:20])
    posterior.update(arms, rng.normal(means[range(600), arms], 0.3), context=contexts)
    posterior.add_arms(features[20:])
    posterior.remove_arms(range(20))
    assert error(posterior, contexts, means[:, 20:]) < 0.25


@both
def test_forgetting_follows_a_change(kind):
    contexts, arms, values, means = world()
    policy = bb.Policy(kind(3, 4), bb.Thompson(), bb.TopK(1), half_life=40)
    for sign in (1, -1):
        for part in np.split(np.arange(300), 10):
            policy.tell(arms[part], sign * values[part], context=contexts[part])
    assert error(policy.posterior, contexts, -means) < 0.25


@both
def test_equal_outcomes_leave_it_unsure_and_seldom_refitted(kind):
    contexts, arms, _, _ = world(100)
    posterior = taught(kind(3, 4), contexts, arms, np.full(100, 0.1), 5)
    mean, variance = posterior.predict(contexts[0])
    assert_close(mean, [0.1] * 3)
    assert (variance > 1e-5).all()
    assert posterior._fitted_to.item() < 100


def test_the_process_learns_a_curve_and_its_lengthscales_from_a_sorted_log(monkeypatch):
    monkeypatch.setattr(gp, "KEPT", 400)
    rng = np.random.default_rng(0)
    contexts = np.c_[np.linspace(0, 24, 1000), rng.normal(size=1000)]
    means, arms = np.sin(contexts[:, :1] / 2) * [1, -1], rng.integers(2, size=1000)
    values = rng.normal(means[range(1000), arms], 0.2)
    process = taught(
        bb.ContextualGaussianProcess(2, 2, num_landmarks=30), contexts, arms, values, 1000
    )
    assert error(process, contexts, means) < 0.1
    assert error(taught(bb.ContextualLinear(2, 2), contexts, arms, values), contexts, means) > 0.5
    relative = process.lengthscales.numpy() / contexts.std(0)
    assert relative[1] > 3 * relative[0]
    assert process.counts.sum() == 1000


@both
def test_a_policy_with_text_columns_is_saved_and_continues_exactly(kind, device, tmp_path):
    def play(policy, rounds):
        for t in rounds:
            user = {"age": 20 + t * 7 % 40, "plan": ["free", "pro", "team"][t % (2 + (t > 20))]}
            action = policy.ask(context=user)
            policy.tell(action, [float(action[0][0] == user["plan"][0])], context=user)
        return torch.stack(policy.posterior.predict(user))

    films = pd.DataFrame({"genre": ["a", "b", "a", "b"]}, ["first", "pick", "third", "other"])
    parts = kind(4, 2, films), bb.Thompson(), bb.TopK(1)
    policy = bb.Policy(*parts, labels=films.index, half_life=100, seed=0).to(device)
    play(policy, range(30))
    policy.remove_arms(["other"])
    policy.save(tmp_path / "policy.bb")
    loaded, twin = bb.load(tmp_path / "policy.bb", device=device), copy.deepcopy(policy)
    assert loaded.posterior.context_size == 4
    expected = play(policy, range(30, 45))
    assert all(torch.equal(play(it, range(30, 45)), expected) for it in (loaded, twin))


def test_many_users_and_trial_draws_see_their_own_contexts(device):
    contexts, arms, values, _ = world()
    posterior = taught(bb.ContextualLinear(3, 4), contexts, arms, values)
    policy = bb.Policy(posterior, bb.UCB(1.0), bb.TopK(1), seed=0).to(device)
    mean, variance = posterior.predict(contexts[:7])
    best = (mean + variance.sqrt()).argmax(1)
    assert policy.ask(context=contexts[:7])[:, 0].tolist() == best.tolist()
    table = policy.explain(context=contexts[0], draws=16)
    assert_close(table["mean"], mean[0])
    assert table["chance"].iloc[int(best[0])] == 1.0


@both
def test_a_run_of_a_batch_equals_a_single_one(kind, device):
    worlds = [world(30, seed)[:3] for seed in range(2)]
    batch = kind(3, 4).replicate(2, torch.device(device))
    for first in range(0, 30, 5):
        contexts, arms, values = (
            np.stack(it, 1)[first : first + 5] for it in zip(*worlds, strict=True)
        )
        batch.update(arms[..., None], values[..., None], context=contexts)
    single = taught(kind(3, 4), *worlds[1], 5)
    assert_close(
        torch.stack(batch.predict(np.ones(4)))[:, 1], torch.stack(single.predict(np.ones(4))), 1e-6
    )


@pytest.mark.parametrize(
    ("oracle", "feedback"),
    [
        (bb.TopK(2), bb.Cascade()),
        (bb.TopK(1, maximize=False), bb.FullInformation()),
        (bb.Matching(2, 3), None),
        (bb.Knapsack([1, 1, 1, 2, 2, 2], 2), None),
    ],
)
def test_the_context_pays_under_other_oracles_and_feedback(oracle, feedback):
    rng = np.random.default_rng(0)
    contexts = rng.normal(size=(200, 2))
    rewards = contexts @ rng.normal(size=(2, 6)) > 0.3
    problem = bb.problems.Classification(contexts, rewards, oracle, feedback)
    blind = bb.Policy(bb.BetaBernoulli(6), bb.Thompson(), oracle, feedback)
    regrets = [
        final_regret(problem, it, rounds=200, runs=2) for it in (bb.default_policy(problem), blind)
    ]
    assert regrets[0].sum() < 0.5 * regrets[1].sum()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bb.ContextualLinear(1000, 1000), "above the limit"),
        (lambda: bb.ContextualLinear(2, 99, np.ones((2, 99)), prior_std=1), "share 10,000 weights"),
        (lambda: bb.ContextualLinear(3, 2, np.ones((4, 2))), r"\[3, d\] is needed"),
        (lambda: bb.ContextualLinear(3, 2, shared_std=1.0), "needs a prior_std"),
        (lambda: bb.ContextualLinear(3, 2).mean, "predict"),
        (lambda: bb.ContextualLinear(3, 2).predict([1.0, np.nan]), "finite"),
        (lambda: bb.ContextualLinear(2, 2, np.eye(2)).add_arms(np.eye(3)), r"\[N, 2\] is needed"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
