import numpy as np
import pandas as pd
import pytest
from helpers import assert_close, final_regret
from scipy import sparse

import bayesband as bb
from bayesband.problems import Classification

USERS = pd.DataFrame({"age": [15, 25, 60, 70] * 5, "city": ["Oslo", "Rome"] * 10})
TASTES = pd.Series(["pop", "pop", "jazz", "folk"] * 5)


class Fixed:
    """Always plays one action."""

    def __init__(self, action):
        self.action = action

    def ask(self):
        return self.action

    def tell(self, action, outcome):
        pass


def regret_of(problem, action, rounds=400):
    return float(final_regret(problem, Fixed(action), rounds=rounds, runs=1)[0])


def test_labels_are_rewards_of_one_in_sorted_order():
    problem, table = Classification(USERS, TASTES), Classification(USERS, pd.get_dummies(TASTES))
    assert problem.labels == table.labels == ("folk", "jazz", "pop")
    assert problem.context_size == 3
    regrets = [regret_of(problem, [arm]) for arm in range(3)]
    assert regrets == [regret_of(table, [arm]) for arm in range(3)]
    assert sum(regrets) == 2 * 400
    assert_close(np.array(regrets) / 400, [0.75, 0.75, 0.5], 0.08)


def test_a_plain_learner_is_given_the_context():
    class Reader:
        def ask(self, context):
            return int(context[0] > 0.5)

        def tell(self, action, outcome, context):
            assert (action, outcome) == (context[0], 1)

    assert final_regret(Classification([[0], [1]], [0, 1]), Reader(), rounds=20, runs=2).sum() == 0


def test_rows_are_matched_by_index():
    shuffled = Classification(USERS, TASTES.sample(frac=1, random_state=0))
    assert regret_of(shuffled, [0]) == regret_of(Classification(USERS, TASTES), [0])


def test_regret_is_against_the_best_action_of_each_row():
    rewards = [[1.0, 5.0, 2.0], [4.0, 2.0, 6.0]]
    assert regret_of(Classification([[0], [1]], rewards, bb.TopK(2)), [0, 2]) == pytest.approx(
        4 * regret_of(Classification([[0], [1]], [1, 0]), [0])
    )
    clicks = Classification([[0], [1]], [[0, 1, 1], [0, 0, 0]], bb.TopK(2), bb.Cascade())
    assert regret_of(clicks, [0, 1]) == regret_of(clicks, [1, 2]) == 0


def test_regret_against_the_best_given_policy_can_be_negative(device):
    def by_age(users):
        return np.where(users["age"] < 40, "pop", "jazz")

    problem = Classification(USERS, TASTES, comparators={"pop": ["pop"] * 20, "age": by_age})
    results = bb.simulate(
        problem, bb.default_policy(problem), rounds=300, runs=2, progress=False, device=device
    )
    assert results.comparator == "the best of 2 given policies, 'age'"
    assert (results.regret["policy"][:, -1] < -40).all()
    assert regret_of(Classification(USERS, TASTES, comparators=[["pop"] * 20]), [2]) == 0


def test_sparse_contexts_play_as_dense_ones():
    contexts, labels = np.eye(4)[np.arange(20) % 4], np.arange(20) % 2
    problems = [Classification(it, labels) for it in (contexts, sparse.csr_array(contexts))]
    regrets = [final_regret(it, bb.default_policy(it), rounds=60, runs=1) for it in problems]
    assert regrets[0] == regrets[1] < 12


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ((np.ones((3, 1)), [0, 1]), {}, "3 rows, but rewards has 2"),
        ((np.ones(2), [0, 1]), {}, r"must be \[N, c\]"),
        ((np.ones((2, 1)), [[0], [1]]), {}, "flat list of N labels"),
        ((np.ones((2, 1)), [0.5, 0.2]), {}, "fractions"),
        ((np.ones((2, 1)), ["a", None]), {}, "no label in row 1"),
        ((np.ones((2, 1)), [[0, 2], [1, 0]], bb.TopK(1), bb.Cascade()), {}, "clicks"),
        ((np.ones((2, 1)), [0, 1]), {"comparators": []}, "at least one"),
        ((np.ones((2, 1)), [0, 1]), {"comparators": [[0]]}, "each of the 2 rows"),
        ((np.ones((2, 1)), [0, 1]), {"comparators": [[0, 2]]}, "not feasible"),
        ((np.ones((2, 1)), [0, 1]), {"comparators": [[[0, 1], [0, 1]]]}, "not feasible"),
    ],
)
def test_bad_input_is_refused(arguments, settings, message):
    with pytest.raises(ValueError, match=message):
        Classification(*arguments, **settings)


def test_a_policy_for_other_contexts_is_refused():
    policy = bb.Policy(bb.ContextualLinear(3, 2), bb.Thompson(), bb.TopK(1))
    with pytest.raises(ValueError, match="context_size is 2, but the problem's is 3"):
        final_regret(Classification(USERS, TASTES), policy, rounds=1)
    with pytest.raises(ValueError, match="needs a context"):
        final_regret(bb.problems.Bernoulli([0.1, 0.2, 0.3], bb.TopK(1)), policy, rounds=1)
