"""No oracle's answer depends on the units of its constraints or scores."""

import numpy as np
import pytest
from exact_programs import optimum
from scipy.optimize import linear_sum_assignment

import bayesband as bb


def units(rng, *shape):
    return 10.0 ** rng.uniform(-25, 25, shape)


def assert_solves(matrix, limits, scores, maximize=True):
    best = optimum(matrix, limits, scores if maximize else -scores)
    if isinstance(best, str):
        with pytest.raises(ValueError, match=best):
            bb.Polytope(matrix, limits, maximize)(scores)
        return
    amounts = bb.Polytope(matrix, limits, maximize)(scores).numpy()
    assert (amounts >= 0).all()
    assert (matrix @ amounts - limits <= 1e-7 * (abs(matrix) @ amounts + abs(limits))).all()
    assert abs(scores @ (amounts - best)) <= 1e-7 * abs(scores) @ best


@pytest.mark.parametrize("kind", ["dense", "sparse", "no limit", "penalty", "rounding noise"])
def test_a_polytope_in_any_units_equals_its_best_vertex(kind, rng):
    for trial in range(30):
        height, width = rng.integers(1, 4, 2)
        matrix, limits = rng.normal(0.5, 1, (height, width)), rng.normal(0.7, 1, height)
        scores = rng.normal(size=width)
        if kind == "sparse":
            matrix *= rng.random(matrix.shape) < 0.6
            limits *= rng.random(height) < 0.7
        elif kind == "no limit":
            matrix, limits = np.vstack([matrix, np.ones(width)]), np.append(limits, 1e30)
        elif kind == "penalty":
            scores[0] = -1e20
        elif kind == "rounding noise":
            matrix, limits = np.vstack([matrix, np.ones(width)]), np.append(limits, 9)
            matrix[0, 0] = 1e-17
        rows, columns = units(rng, len(limits)), units(rng, width)
        scaled = matrix * rows[:, None] * columns, limits * rows, scores * columns * units(rng)
        assert_solves(*scaled, maximize=trial % 3 > 0)


def test_equalities_survive_the_rounding_of_their_units(rng):
    sums = np.vstack([np.kron(np.eye(4), np.ones(4)), np.kron(np.ones(4), np.eye(4))])
    rows, columns, scores = units(rng, 16), units(rng, 16), rng.normal(size=(4, 4))
    matrix, limits = np.vstack([sums, -sums]), np.repeat([1.0, -1.0], 8)
    oracle = bb.Polytope(matrix * rows[:, None] * columns, limits * rows)
    expected = np.eye(4)[linear_sum_assignment(scores, maximize=True)[1]].ravel()
    amounts = oracle(scores.ravel() * columns).numpy()
    np.testing.assert_allclose(amounts * columns, expected, atol=1e-9)


def test_a_huge_score_does_not_drown_the_others():
    oracle = bb.Polytope([[1, 1, 1], [1, 0, 0]], [2, 1])
    assert oracle([1e30, 1, 2]).tolist() == [1, 0, 1]
    assert oracle([1e30, 2, 1], [False, True, True]).tolist() == [0, 2, 0]


@pytest.mark.parametrize("unit", [2.0**-200, 2.0**200])
def test_other_oracles_in_any_unit(unit, rng):
    costs, scores = rng.random(9), rng.random((40, 9))
    best = bb.Knapsack(costs, 2)(scores)
    for score_unit in (unit, 1 / unit):
        assert bb.Knapsack(costs * unit, 2 * unit)(scores * score_unit).equal(best)

    def assign(cells):
        rows, columns = linear_sum_assignment(cells.reshape(3, 3), maximize=True)
        return 3 * rows + columns

    scores[:, 1], available = 0.0, np.arange(9) % 4 > 0
    scarce = np.isin(np.arange(9), [0, 1, 2, 3, 4, 5])
    for oracle, mask in (bb.Matching(3, 3), scarce), (bb.Oracle.from_function(assign), available):
        assert oracle(scores * unit, mask).equal(oracle(scores, mask))


@pytest.mark.parametrize(
    "rows",
    [
        [
            [4e10, -6e-4, 3e-5],
            [2e-13, 2e-8, 200],
            [8e-15, 1e12, 1e14],
            [1e-7, 6e-12, 1e-11],
            [6e-5, 9e-4, 3e4],
        ],
        [[4e-4, -3e-5, 2e5], [-0.08, 2e-3, -3e-3], [2, -10, 4e-6], [1e3, 0.07, 8], [1e-6, 2e4, 30]],
        [
            [-7e-6, 300, 1e12],
            [1e-14, 1e9, -3e4],
            [-3e-5, 9, 3e7],
            [1e-7, 2e-4, 1e4],
            [2e11, 1e-10, 9e9],
        ],
    ],
)
def test_a_polytope_with_no_good_units_is_solved_or_refused(rows):
    *matrix, limits, scores = np.array(rows)
    try:
        amounts = bb.Polytope(matrix, limits)(scores).numpy()
    except ValueError as error:
        assert "there is no best action" in str(error)
    else:
        assert scores @ amounts == pytest.approx(scores @ optimum(matrix, limits, scores))
