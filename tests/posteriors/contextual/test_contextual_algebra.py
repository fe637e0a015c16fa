"""The contextual posteriors against dense algebra."""

import numpy as np
import pytest
import torch
from helpers import assert_close, conditioned, seeded

import bayesband as bb
from bayesband.backend.program import Program
from bayesband.posteriors.contextual import hierarchy
from bayesband.posteriors.contextual.nystrom import Nystrom
from bayesband.posteriors.contextual.sharing import Sharing
from bayesband.posteriors.linear.context import Context

RNG = np.random.default_rng(0)
FEATURES, CONTEXTS = RNG.normal(size=(5, 2)), RNG.normal(size=(40, 6)) + 1.0
ARMS, VALUES, USER = RNG.integers(4, size=40), RNG.normal(size=40), RNG.normal(size=6)
SCALES = {"prior_std": 0.7, "shared_std": 1.3, "noise_std": 0.5}


def textbook(features, weights=1.0, contexts=CONTEXTS, user=USER, shared_std=1.3):
    """The mean [5] and the covariance [5, 5] in the user's context, by the model's kernel."""
    items = np.ones((5, 1)) if features is None else np.c_[np.ones(5), features]
    arms, rows = np.r_[ARMS, range(5)], np.c_[np.ones(45), np.r_[contexts, [user] * 5]]
    of_arms = 0.7**2 * np.eye(5) + shared_std**2 * items @ items.T
    root = np.sqrt(weights) * np.ones(40)
    kernel = of_arms[np.ix_(arms, arms)] * (rows @ rows.T)
    mean, covariance = conditioned(kernel, root[:, None] * np.eye(40, 45), root * VALUES, 0.5)
    return mean[40:], covariance[40:, 40:]


def assert_textbook(posterior, expected, arms=slice(None), user=USER):
    mean, variance = posterior.predict(user)
    assert_close(mean, expected[0][arms])
    assert_close(variance, expected[1].diagonal()[arms])


@pytest.mark.parametrize(("features", "shared_std"), [(None, 0.0), (None, 1.3), (FEATURES, 1.3)])
def test_given_scales_give_the_textbook_posterior(features, shared_std, device):
    posterior = bb.ContextualLinear(5, 6, features, **SCALES | {"shared_std": shared_std})
    posterior.to(device).update(ARMS, VALUES, context=CONTEXTS)
    assert_textbook(posterior, textbook(features, shared_std=shared_std))
    posterior.forget(0.25)
    assert_textbook(posterior, textbook(features, 0.25, shared_std=shared_std))


def test_draws_are_joint(device):
    posterior = bb.ContextualLinear(5, 6, FEATURES, **SCALES).to(device)
    posterior.update(ARMS, VALUES, context=CONTEXTS)
    context = Context(None, torch.tensor(USER[None], device=posterior.device))
    draws = posterior.plan_at(Program(1, posterior.device), context).sample(40_000, seeded())
    mean, covariance = textbook(FEATURES)
    std = np.sqrt(covariance.diagonal())
    assert_close(draws.mean(0).cpu().numpy() / std, mean / std, 0.03)
    assert_close(
        np.cov(draws.cpu().numpy().T / std[:, None]), covariance / np.outer(std, std), 0.04
    )


def test_counts_and_a_half_life_weigh_the_observations(device):
    counts = 1 + np.arange(40) % 3
    posterior = bb.ContextualLinear(5, 6, FEATURES, **SCALES)
    policy = bb.Policy(posterior, bb.Thompson(), bb.TopK(1), half_life=10).to(device)
    for rounds in (slice(0, 30), *(slice(i, i + 1) for i in range(30, 40))):
        told = ARMS[rounds, None], VALUES[rounds, None]
        policy.tell(*told, context=CONTEXTS[rounds], counts=counts[rounds, None])
    assert_textbook(posterior, textbook(FEATURES, counts * 0.5 ** (np.arange(40)[::-1] / 10)))


@pytest.mark.parametrize("features", [None, FEATURES])
def test_arms_and_columns_come_and_go_and_nothing_is_lost(features, device, tmp_path):
    contexts = CONTEXTS.copy()
    contexts[:20, 4:] = 0.0
    posterior = bb.ContextualLinear(4, 4, None if features is None else features[:4], **SCALES)
    posterior.to(device).update(ARMS[:20], VALUES[:20], context=contexts[:20, :4])
    posterior._widen(2)
    posterior.update(ARMS[20:], VALUES[20:], context=contexts[20:])
    expected = textbook(features, contexts=contexts)
    assert_textbook(posterior, expected, slice(4))
    posterior.remove_arms([0, 2])
    posterior.add_arms(1 if features is None else features[4:])
    assert_textbook(posterior, expected, [1, 3, 4])
    bb.Policy(posterior, bb.Thompson(), bb.TopK(1)).save(tmp_path / "policy.bb")
    loaded = bb.load(tmp_path / "policy.bb").posterior
    loaded.forget(0.5)
    assert_textbook(loaded, textbook(features, 0.5, contexts), [1, 3, 4])


@pytest.mark.parametrize("kind", [bb.ContextualLinear, bb.ContextualGaussianProcess])
def test_the_filters_between_refits_equal_a_rebuild(kind):
    posterior = kind(
        5, 6, FEATURES, **({} if kind is bb.ContextualLinear else {"num_landmarks": 8})
    )
    posterior.update(ARMS[:35], VALUES[:35], context=CONTEXTS[:35])
    posterior.update(ARMS[35:], VALUES[35:], context=CONTEXTS[35:])
    assert posterior._fitted_to.item() == 35
    filtered, gram = torch.stack(posterior.predict(USER)), posterior._gram
    shares = Sharing(posterior._items, posterior._rank, posterior._size)
    twin = kind(5, 6, FEATURES, **({} if kind is bb.ContextualLinear else {"num_landmarks": 8}))
    twin.update(ARMS[:35], VALUES[:35], context=CONTEXTS[:35])
    solution = hierarchy.solve(gram, twin._variances([0], twin._fit_of([0])), shares)
    for name, table in zip(posterior._filters, solution, strict=False):
        getattr(posterior, name).copy_(table)
    assert_close(torch.stack(posterior.predict(USER)), filtered)


@pytest.mark.parametrize("rank", [1, 2, 4])
def test_sharing_is_its_dense_matrix(rank):
    items = torch.tensor(np.c_[np.ones(5), RNG.normal(size=(5, 3))])
    shares = Sharing(items, rank, 3)
    dense = items[:, None, shares.item_of] * (torch.arange(3)[:, None] == shares.basis_of)
    root, own = (torch.tensor(RNG.normal(size=it)) for it in [(dense.shape[2],) * 2, (5, 3, 3)])
    covariance, precisions = root @ root.T, own @ own.mT
    assert_close(shares.means(root[:1])[0], dense @ root[0])
    assert_close(shares.covariances(covariance[None])[0], dense @ covariance @ dense.mT)
    assert_close(shares.pooled(own[None, :, 0])[0], (dense.mT @ own[:, 0, :, None]).sum(0)[:, 0])
    assert_close(
        shares.pooled_precision(precisions[None])[0], (dense.mT @ precisions @ dense).sum(0)
    )


def test_nystrom_features_give_the_kernel_and_its_gradient():
    points = torch.tensor(CONTEXTS[:12, :3])
    exact = (-0.5 * torch.cdist(points, points).square()).exp()
    features = Nystrom(points, points).features
    assert_close(features @ features.T, exact, 1e-5)

    weights = torch.tensor(RNG.normal(size=(12, 12)))
    weights = weights + weights.T

    def function(logs):
        features = Nystrom(points * logs.exp(), points[:5] * logs.exp()).features
        return (weights * (features @ features.T)).sum()

    kernel, steps = Nystrom(points, points[:5]), 1e-5 * torch.eye(3, dtype=torch.float64)
    slopes = [(function(step) - function(-step)) / 2e-5 for step in steps]
    assert_close(kernel.stretch_gradient(2 * weights @ kernel.features), torch.stack(slopes), 1e-6)
