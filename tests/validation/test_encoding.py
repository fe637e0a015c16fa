"""Tables with text, categories and booleans, and sparse matrices, as features and as contexts."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_close
from scipy import sparse

import bayesband as bb

SHOP = pd.DataFrame(
    {
        "price": [3.0, 5.0, 4.0, 1.0],
        "genre": ["pop", "jazz", None, "pop"],
        "store": pd.Categorical([7, 12, 7, 7], categories=[99, 7, 12]),
        "new": [True, False, False, True],
    },
    index=list("abcd"),
)
BY_HAND = np.array(
    [[3, 0, 1, 0, 0, 1, 1], [5, 1, 0, 0, 1, 0, 0], [4, 0, 0, 1, 0, 1, 0], [1, 0, 1, 0, 0, 1, 1]]
)
MODELS = bb.BayesianLinear, bb.BayesianLogistic, bb.GaussianProcess


def policy_on(posterior, **settings):
    return bb.Policy(posterior, bb.Greedy(), bb.TopK(2), seed=0, **settings)


@pytest.mark.parametrize("model", MODELS)
def test_a_table_is_its_indicators_in_any_order(model, tmp_path):
    shuffled = SHOP.iloc[::-1, ::-1].astype({"genre": pd.CategoricalDtype(["pop", "jazz"])})
    new = {"new": False, "store": 12, "genre": "unheard of", "price": 2}
    means = []
    for table, row in ((BY_HAND, [[2, 0, 0, 0, 1, 0, 0]]), (SHOP, new), (shuffled, pd.Series(new))):
        policy = policy_on(model(table), labels=list("abcd"))
        policy.tell(["a", "b", "c"], [1, 0, 1])
        policy.save(tmp_path / "shop.bb")
        policy = bb.load(tmp_path / "shop.bb")
        policy.add_arms(row, labels=["e"])
        means.append(policy.posterior.mean)
    assert_close(means[1], means[0])
    assert_close(means[2], means[0], 1e-5)


def test_later_tables_are_encoded_as_the_first():
    table, array = (policy_on(bb.BayesianLinear(it, 1.0, 1.0)) for it in (SHOP, BY_HAND))
    table.tell([1, 0], [2, 1], features=SHOP.iloc[[1, 0], ::-1])
    table.tell([[2, 3]] * 2, [[0, 1]] * 2, features=[SHOP.iloc[::-1].iloc[[1, 0]]] * 2)
    array.tell([[1, 0], [2, 3], [2, 3]], [[2, 1], [0, 1], [0, 1]])
    assert_close(table.posterior.mean, array.posterior.mean)
    for points in (SHOP.iloc[1:2], SHOP.iloc[1], SHOP.to_dict("records")[1:2]):
        assert_close(table.posterior.predict(points)[0], array.posterior.mean[1:2])
    assert table.ask(features=SHOP.iloc[::-1]).equal(array.ask())


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["1.5", "2", " 3e1"], [[1.5], [2], [30]]),
        (["02139", "94110", "02139"], [[1, 0], [0, 1], [1, 0]]),
        (pd.array([1, 2, 3], dtype="Int64"), [[1], [2], [3]]),
        (np.array([True, False, True], object), [[1], [0], [1]]),
        (pd.cut([1, 9, 2], 2), [[1, 0], [0, 1], [1, 0]]),
        (["1", "2", "3"], "numbers as text"),
        (["$1,200", "$3", "$4"], "numbers as text"),
        ([1.0, "?", 3.0], r"numbers and text, such as '\?'"),
        ([1.0, np.nan, 3.0], "missing value"),
        (pd.array([True, None, False]), "missing value"),
        ([None] * 3, "only missing values"),
        (pd.date_range("2020", periods=3), "dates"),
        (["2020-01-05"] * 3, "dates"),
        ([[1], [2], [3]], "collections"),
        ([f"sku{i}" for i in range(60)], "looks like ids"),
        (pd.Categorical(range(1001)), "above the limit of 1,000"),
    ],
)
def test_a_doubtful_column_is_read_as_meant_or_refused_by_name(column, expected):
    table = pd.DataFrame({"it": column})
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=f"column 'it'.*{expected}"):
            bb.GaussianProcess(table)
    else:
        assert bb.GaussianProcess(table).inputs.tolist() == expected


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.dok_matrix])
def test_sparse_input_is_the_dense_one(kind):
    means = []
    for as_input in (np.array, kind):
        table = as_input(BY_HAND)
        policy = policy_on(bb.BayesianLinear(table, 1.0, 1.0))
        policy.tell(policy.ask(features=table), [1, 0], features=table)
        policy.tell(policy.ask(context=table), np.eye(4, 2), context=table)
        policy.add_arms(table)
        means.append([policy.posterior.mean, policy.posterior.predict(table)[0]])
    for dense, other in zip(*means, strict=True):
        assert_close(other, dense)
    with pytest.raises(ValueError, match="sparse, but is needed in full"):
        bb.GaussianProcess(kind((10**5, 10**5)))


class Recorder(bb.NormalGamma):
    """Notes the contexts that reach it."""

    supports = bb.NormalGamma.supports | {"context"}

    def __init__(self, context_size):
        super().__init__(3)
        self.context_size, self.asked, self.told = context_size, [], []

    def plan_at(self, program, context):
        program.host(lambda: self.asked.extend(context.scales.tolist()))
        return self

    def plan_update(self, program, seen):
        program.host(lambda: self.told.extend(seen.features[0].tolist()))
        super().plan_update(program, seen)

    def _widen(self, count):
        vars(self)["context_size"] += count


def test_a_level_gets_its_indicator_when_it_is_first_told():
    policy = policy_on(model := Recorder(2))
    policy.ask(context={"city": "Oslo", "age": 30})
    policy.tell([0], [1], context={"city": "Oslo", "age": 30})
    policy.ask(context={"age": 40, "city": "Rome"})
    users = pd.DataFrame({"age": [1, 2, 3], "city": ["Rome", "Bern", "Oslo"]})
    policy.tell([0, 1, 2], [1, 0, 1], context=users)
    model.update([1, 2], [0, 0], context=users.iloc[0])
    policy.ask(context=users.iloc[[1]])
    policy.ask(context=users.to_dict("list"))
    log = [[0, 1, 0, 1], [0, 2, 1, 0], [1, 3, 0, 0]]
    assert model.told == [[1, 30], *log, log[0], log[0]]
    assert model.asked == [[0, 30], [0, 40], log[1], *log]


def test_a_context_size_may_count_the_indicators():
    policy = policy_on(model := Recorder(3))
    for city in ("Oslo", "Rome", "Oslo"):
        policy.tell([0], [1], context={"city": city, "age": 5})
    policy.ask(context=sparse.coo_array(np.eye(3)))
    assert model.told == [[1, 5, 0], [0, 5, 1], [1, 5, 0]] and model.asked == np.eye(3).tolist()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({}, ValueError, "give context="),
        ({"features": np.eye(3)}, ValueError, "no features round by round"),
        ({"context": {"city": "Rome"}}, KeyError, "no entry for 'age'"),
        ({"context": {"city": "Rome", "age": None}}, ValueError, "'age' has a missing value"),
        ({"context": {"city": "Rome", "age": "old"}}, ValueError, "'age' of context holds 'old'"),
        ({"context": {"city": 2.5, "age": 1}}, ValueError, "'city' of context has held levels"),
        ({"context": [1, 2, 3]}, ValueError, r"\[2\] or \[N, 2\]"),
    ],
)
def test_a_bad_context_changes_nothing(arguments, error, cause):
    policy = policy_on(model := Recorder(2))
    policy.tell([0], [1], context={"city": "Oslo", "age": 30})
    for call in (policy.ask, lambda **given: policy.tell([0], [1], **given)):
        with pytest.raises(error, match=cause):
            call(**arguments)
    with pytest.raises(ValueError, match="outcomes must be finite"):
        policy.tell([0], [np.nan], context={"city": "Rome", "age": 30})
    assert (model.context_size, model._context_names.width, policy.t) == (2, 2, 2)


def test_a_contextual_model_grows_with_its_levels_and_is_saved_with_them(rng, tmp_path):
    users = pd.DataFrame({"age": rng.normal(size=12), "city": list("aabaacbbadca")})
    numbers = pd.get_dummies(users).to_numpy(float)
    table, array = (
        policy_on(bb.ContextualLinear(4, size, SHOP, prior_std=1, noise_std=1)) for size in (2, 5)
    )
    for user, row in zip(users.itertuples(index=False), numbers, strict=True):
        told = rng.permutation(4)[:2], rng.random(2)
        table.tell(*told, context=user, counts=3)
        array.tell(*told, context=row, counts=3)
        if user.city == "c":
            table.save(tmp_path / "users.bb")
            table = bb.load(tmp_path / "users.bb")
    assert_close(table.posterior.predict(users)[0], array.posterior.predict(numbers)[0], 1e-7)


def test_ids_in_a_live_context_are_noticed():
    policy = policy_on(Recorder(1))
    policy.tell([0] * 50, [1] * 50, context=[{"visit": f"v{i}"} for i in range(50)])
    with pytest.raises(ValueError, match="'visit' of context looks like ids"):
        policy.tell([0], [1], context={"visit": "v50"})
