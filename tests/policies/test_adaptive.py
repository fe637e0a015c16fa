import copy
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, final_regret

import bayesband as bb
from bayesband.backend.arrays import CPU
from bayesband.backend.program import Program
from bayesband.backend.random import WORLD, Stream
from bayesband.experiments.player import plan_step
from bayesband.policies.adaptive.gains import Picks
from bayesband.problems import Adaptive, AdaptiveCoverage

_RNG = np.random.default_rng(1)
COVERS, WEIGHTS, CHANCES = _RNG.random((6, 40)) < 0.35, _RNG.random(40), _RNG.uniform(0.1, 0.9, 6)
GAIN = bb.CoverageGain(COVERS, WEIGHTS)


def plain_gain(items, states, covers=COVERS, weights=WEIGHTS):
    return covers @ (weights * ~covers[items[states == 1]].any(0))


def plain_episode(scores, states, k):
    items = np.empty(0, dtype=int)
    for _ in range(k):
        worth = scores * plain_gain(items, states[items])
        worth[items] = -1
        items = np.append(items, worth.argmax())
    return items


def exact_reward(scores, k):
    """The covered weight, averaged over every combination of states."""
    total = 0.0
    for states in map(np.array, product((0, 1), repeat=6)):
        items = plain_episode(scores, states, k)
        chance = np.where(states, CHANCES, 1 - CHANCES).prod()
        total += chance * WEIGHTS[COVERS[items[states[items] == 1]].any(0)].sum()
    return total


def believer(chances, gain=GAIN, k=3):
    """A learner too sure of `chances` to change its mind."""
    posterior = bb.BetaBernoulli(6, 1e9 * chances, 1e9 * (1 - chances))
    return bb.AdaptiveSubmodular(posterior, bb.Greedy(), gain, k)


def thompson(gain=GAIN, k=3):
    return bb.AdaptiveSubmodular(bb.BetaBernoulli(6), bb.Thompson(), gain, k, seed=0)


def play(learner, answers):
    """One pick for each answer."""
    items = []
    for answer in answers:
        items.append(int(learner.ask()))
        learner.tell(items[-1], answer)
    return items


@pytest.mark.parametrize(("size", "elements"), [(4, 1), (5, 200), (70, 30)])
def test_coverage_gains_equal_the_definition_after_any_change_of_picks(device, rng, size, elements):
    covers, weights = rng.random((size, elements)) < 0.3, rng.lognormal(0, 3, elements)
    program = Program(20, device)
    picks = Picks.empty(program, 4)
    gains = bb.CoverageGain(covers, weights).plan(program, picks)
    items = np.array([rng.permutation(size)[:4] for _ in range(20)])
    for length in (0, 1, 2, 4, 4, 3, 0, 4):
        states = rng.integers(2, size=(20, 4))
        picks.items.copy_(torch.tensor(np.where(np.arange(4) < length, items, -1)))
        picks.states.copy_(torch.tensor(states))
        program.run()
        pairs = zip(items[:, :length], states[:, :length], strict=True)
        expected = np.array([plain_gain(*pair, covers, weights) for pair in pairs])
        assert_close(gains, expected)
        assert ((gains.cpu().numpy() == 0) == (expected == 0)).all()


@pytest.mark.parametrize("gain", [GAIN, plain_gain])
def test_oasm_picks_as_the_paper_says(device, rng, gain):
    learner = bb.algorithms.oasm(6, gain, 3, seed=0).to(device)
    counts, sums = np.ones(6), rng.integers(2, size=6).astype(float)
    learner.posterior.update(np.arange(6), sums)  # the paper's free sample
    for t in range(1, 60):
        states = (rng.random(6) < CHANCES).astype(int)
        scores = sums / counts + np.sqrt(2 * math.log(max(t - 1, 1)) / counts)
        items = plain_episode(scores + 1e-100, states, 3)
        for item in items:
            assert_close(learner.posterior.counts, counts)
            asked = learner.ask()
            assert (asked.item(), asked.device, learner.t) == (item, device, t)
            learner.tell(asked, states[item])
        counts[items] += 1
        sums[items] += states[items]
    assert_close(learner.posterior.sample_means, sums / counts)


def test_an_episode_keeps_its_scores_and_can_end_early():
    learner = thompson()
    learner.end_episode()
    assert len({int(learner.ask()) for _ in range(20)}) == 1 == learner.t
    learner.tell([4, 2], [True, False])
    assert learner.picks == [(4, 1), (2, 0)] and "picks=[(4, 1), (2, 0)]" in repr(learner)
    assert learner.ask(available=[0, 0, 1, 0, 1, 1]) == 5
    with pytest.raises(ValueError, match="no available item"):
        learner.ask(available=[0, 0, 1, 0, 1, 0])
    learner.tell([[0, 1, -1], [1, 4, 3]], [[1, 1, 7], [0, 0, 1]])
    assert (learner.t, len(learner.picks)) == (3, 2)
    learner.end_episode()
    assert (learner.t, learner.picks) == (4, [])
    assert learner.posterior.counts.tolist() == [1, 2, 1, 1, 2, 0]
    assert learner.posterior.sample_means.tolist() == [1, 0.5, 0, 1, 0.5, 0]


def test_ties_are_broken_at_random_and_a_useless_item_is_still_an_answer():
    for gain in (bb.CoverageGain(np.eye(4)), bb.CoverageGain(np.eye(4), np.zeros(4))):
        learner, firsts = bb.algorithms.oasm(4, gain, 4, seed=0), []
        for _ in range(200):
            firsts.append(int(learner.ask()))
            learner.end_episode()
        assert np.bincount(firsts, minlength=4).min() > 25
        assert sorted(play(learner, [1] * 4)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("item", "state", "error", "message"),
    [
        (2, 1, ValueError, "already told"),
        (6, 1, IndexError, "out of range"),
        (-1, 1, IndexError, "out of range"),
        (0, -1, ValueError, "0 or 1"),
        (0, 0.5, ValueError, "0 or 1"),
        (0, math.nan, ValueError, "NaN"),
        ([0, 1], 1, ValueError, "shape"),
        ([0, 1, 3], [1, 1, 1], ValueError, "at most k=3"),
        ([0, 1], [1, 2], ValueError, "0 or 1"),
        ([[0, 1], [3, 3]], [[1, 1], [1, 1]], ValueError, "episode 1 has the item 3 twice"),
        ([[0, 9]], [[1, 1]], IndexError, "out of range"),
    ],
)
def test_a_bad_answer_changes_nothing(item, state, error, message):
    learner = thompson()
    learner.tell(2, 1)
    with pytest.raises(error, match=message):
        learner.tell(item, state)
    assert (learner.picks, learner.t, learner.posterior.counts.sum()) == ([(2, 1)], 1, 0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: thompson(k=7), "above the number"),
        (lambda: thompson(COVERS), "gain must be"),
        (lambda: thompson(bb.CoverageGain(np.eye(5))), "does not fit 6"),
        (lambda: thompson(lambda items, states: [1.0]).ask(), "shape"),
        (lambda: thompson(lambda items, states: -np.ones(6)).ask(), "at least 0"),
        (lambda: thompson(lambda items, states: np.full(6, np.nan)).ask(), "NaN"),
        (lambda: thompson().replicate(2, CPU, 0).ask(), "only be simulated"),
        (
            lambda: bb.AdaptiveSubmodular(bb.NormalGamma(6), bb.ExpectedImprovement(), GAIN, 2),
            "only ranks",
        ),
        (lambda: bb.CoverageGain([[0, 2]]), "boolean"),
        (lambda: bb.CoverageGain([[0, 1]], [1, -1]), "at least 0"),
        (lambda: bb.CoverageGain([[0, 1]], [1]), "2 elements"),
        (lambda: Adaptive(CHANCES + 1, GAIN, 2), "probabilities"),
    ],
)
def test_parts_that_do_not_fit_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_learners_and_problems_of_the_other_kind_are_refused():
    problem, plain = Adaptive(CHANCES, GAIN, 3), bb.problems.Bernoulli(CHANCES, bb.TopK(3))
    hosted = bb.problems.Bernoulli(CHANCES, bb.Oracle.from_function(lambda s: [s.argmax()]))
    for world, learner, message in (
        (problem, bb.default_policy(plain), "whole action at once"),
        (problem, thompson(k=2), "StepByStep.2., but the problem uses StepByStep.3"),
        (plain, thompson(), "StepByStep.3., but the problem uses TopK"),
        (hosted, thompson(), "problems.Adaptive"),
    ):
        with pytest.raises(ValueError, match=message):
            final_regret(world, learner, rounds=1)


def test_copies_and_moves_continue_mid_episode(device):
    learner, answers = thompson(), [1, 0, 0, 1, 1, 0, 1] * 3
    play(learner, [1, 0, 1, 1])
    learner.ask()
    twin, picks = copy.deepcopy(learner).to(device), learner.picks
    final_regret(Adaptive(CHANCES, GAIN, 3), learner, rounds=5)
    assert (learner.picks, learner.t) == (picks, 2)
    assert play(twin, answers) == play(learner, answers)


@pytest.mark.parametrize("gain", [GAIN, plain_gain])
@pytest.mark.parametrize(("before", "has_asked"), [(0, False), (3, True), (7, False)])
def test_a_saved_learner_continues_bit_for_bit(device, tmp_path, gain, before, has_asked):
    learner, answers = bb.default_policy(Adaptive(CHANCES, gain, 3)).to(device), [1, 0, 0, 1] * 9
    play(learner, answers[:before])
    if has_asked:
        learner.ask()
    learner.save(tmp_path / "saved.bb")
    parts = {"gain": gain} if callable(gain) else {}
    loaded = bb.load(tmp_path / "saved.bb", device=device, **parts)
    assert (loaded.picks, loaded.t) == (learner.picks, learner.t)
    assert play(loaded, answers) == play(learner, answers)
    assert torch.equal(loaded.posterior.mean, learner.posterior.mean)


def test_loading_checks_the_picks_and_a_seed_redraws_the_scores(tmp_path):
    learner, path = thompson(), tmp_path / "saved.bb"
    learner.ask()
    learner.save(path)
    assert len({int(bb.load(path, seed=seed).ask()) for seed in range(10)}) > 1
    learner._items[0, 1] = 99
    learner.save(path)
    with pytest.raises(ValueError, match="item 99 is out of range"):
        bb.load(path)


def test_threads_lose_no_answer():
    learner = thompson(k=2)

    def answer(item):
        told = 0
        for _ in range(300):
            learner.ask()
            try:
                learner.tell(item, 1)
                told += 1
            except ValueError:
                learner.end_episode()
        return told

    with ThreadPoolExecutor(4) as pool:
        told = list(pool.map(answer, range(4)))
    learner.end_episode()
    assert learner.posterior.counts[:4].tolist() == told


def test_regret_is_the_exact_shortfall_from_adaptive_greedy(device):
    problem, settings = Adaptive(CHANCES, GAIN, 3), {"rounds": 2000, "device": device}
    assert not final_regret(problem, believer(CHANCES), **settings).any()
    regret = final_regret(problem, believer(1 - CHANCES), **settings) / 2000
    exact = exact_reward(CHANCES, 3) - exact_reward(1 - CHANCES, 3)
    assert abs(regret.mean() - exact) < 5 * regret.std() / 20**0.5 < 0.02 * exact


def test_a_learner_with_a_wrong_gain_is_judged_by_the_true_one():
    learner = believer(CHANCES, bb.CoverageGain(np.eye(6), [1e6, 1, 1, 1, 1, 1]), k=1)
    worth = CHANCES * (COVERS @ WEIGHTS)
    regret = final_regret(Adaptive(CHANCES, GAIN, 1), learner, rounds=10, runs=1)
    assert regret.item() == pytest.approx(10 * (worth.max() - worth[0])) != 0


def test_a_plain_function_simulates_as_the_compiled_gain_does(device):
    regrets = [
        final_regret(Adaptive(CHANCES, true, 3), thompson(own), rounds=40, runs=3, device=device)
        for true, own in product((GAIN, plain_gain), repeat=2)
    ]
    for regret in regrets:
        assert_close(regret, regrets[0])
    assert not plan_step(Adaptive(CHANCES, GAIN, 3), thompson(), 1, 0)[0].needs_host


def test_each_run_has_its_own_probabilities_in_any_share_of_the_runs(rng):
    chances = rng.integers(2, size=(5, 6)).astype(float)
    program, learner = Program(2, CPU, first_run=3), thompson(k=6).replicate(2, CPU, 0)
    Adaptive(chances, GAIN, 6).plan_play(
        program, learner, Stream(0, 2, CPU, WORLD), program.memory()
    )
    program.run(3)
    assert_close(learner.posterior.sample_means, chances[3:])


def test_an_executor_and_a_checkpoint_change_nothing(rng, tmp_path):
    problem, learner = Adaptive(rng.random((4, 6)), GAIN, 3), thompson()
    whole = final_regret(problem, learner, rounds=50, runs=4)
    with ThreadPoolExecutor(2) as pool:
        settings = {"executor": pool, "checkpoint": tmp_path / "study"}
        for _ in range(2):
            assert torch.equal(final_regret(problem, learner, rounds=50, runs=4, **settings), whole)


def test_the_default_has_under_half_the_regret_of_oasm(rng):
    problem = AdaptiveCoverage(rng.beta(1, 3, (10, 30)), rng.random((30, 100)) < 0.15, 4)
    learners = bb.default_policy(problem), bb.algorithms.oasm(30, problem.gain, 4)
    default, oasm = (final_regret(problem, x, rounds=3000, runs=10).mean() for x in learners)
    assert 0 < default < oasm / 2


def test_genres_become_questions():
    genres = ["A|B", "B", "C", "(no genres listed)", "D"]
    movies = pd.DataFrame({"movieId": [10, 20, 30, 40, 50], "genres": genres})
    ratings = pd.DataFrame({"user": [*"xxyyzzz"], "item": [10, 20, 30, 30, 30, 40, 20]})
    problem = AdaptiveCoverage.from_ratings(ratings, movies, 2, films=3, favourites=1)
    assert problem.labels == ("A", "B", "C")
    # x is 1.15 deviations up on A and 1 on B, y has only C, and z is above average on nothing.
    assert_close(problem.probabilities, [1 / 3, 0, 1 / 3])
    assert problem.gain.covers.tolist() == [[0, 0, 1], [1, 0, 1], [0, 1, 0]]
    with pytest.raises(ValueError, match="film 10 is not"):
        AdaptiveCoverage.from_ratings(ratings, movies[1:])


def test_movielens(data):
    folder = data / "ml-latest-small"
    tables = bb.read_ratings(folder / "ratings.csv"), pd.read_csv(folder / "movies.csv")
    problem = AdaptiveCoverage.from_ratings(*tables, k=2)
    assert problem.gain.covers.shape == (19, 500) and 4.5 < problem.probabilities.sum() <= 5
    learners = bb.default_policy(problem), bb.algorithms.oasm(19, problem.gain, 2)
    default, oasm = (final_regret(problem, x, rounds=5000, runs=10).mean() for x in learners)
    assert 0 < default < oasm / 2


def test_a_logged_episode_without_picks_is_not_counted():
    learner = bb.algorithms.oasm(3, bb.CoverageGain(np.eye(3)), 2)
    learner.tell([[-1, -1]], [[0, 0]])
    learner.tell([[0, -1], [-1, -1], [1, 2]], [[1, 0], [0, 0], [0, 1]])
    assert learner.t == 3 and learner.posterior.counts.tolist() == [1, 1, 1]


def test_a_gain_functions_series_goes_by_label():
    posterior = bb.BetaBernoulli(3, pd.Series(1.0, list("abc")))
    gains = pd.Series({"c": 9.0, "a": 1.0, "b": 2.0})
    assert bb.AdaptiveSubmodular(posterior, bb.Greedy(), lambda *_: gains, 1).ask() == 2
