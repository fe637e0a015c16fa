"""Dicts and pandas objects go by their labels, and a call that could mean two things is refused."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, final_regret, matern
from saved_examples import Averages

import bayesband as bb

RNG = np.random.default_rng(0)
IDS = {
    "text": list("abcd"),
    "evenly spaced": [10, 20, 30, 40],
    "from one": [1, 2, 3, 4],
    "tuples": [("u", 1), ("u", 2), ("v", 1), ("v", 2)],
}
VALUES, SHUFFLE = np.array([0.1, 0.3, 0.6, 0.9]), [2, 0, 3, 1]
ROWS, COLUMNS = RNG.normal(size=(4, 3)), ["price", "size", "age"]
ids = pytest.mark.parametrize("labels", IDS.values(), ids=IDS)


def series(labels, values=VALUES, order=range(4)):
    return pd.Series({labels[i]: values[i] for i in order})


def table(labels, order=range(4), columns=range(3)):
    return pd.DataFrame(ROWS, series(labels).index, COLUMNS).iloc[list(order), list(columns)]


def covariance(labels, order):
    index = series(labels).index
    return pd.DataFrame(ROWS @ ROWS.T + np.eye(4), index, index).iloc[order, order[::-1]]


def policy(posterior=None, oracle=None, feedback=None, **settings):
    parts = posterior or bb.NormalGamma(4), bb.UCB(1.0), oracle or bb.TopK(2), feedback
    return bb.Policy(*parts, seed=0, **settings)


def belief(learner):
    posterior = getattr(learner, "posterior", learner)
    return torch.stack([posterior.mean, posterior.variance, posterior.counts])


POSTERIORS = {
    "beta": lambda at, o: bb.BetaBernoulli(4, series(at, order=o), series(at, 2 - VALUES)),
    "guess": lambda at, o: bb.BetaBernoulli(4, None, None, guess=series(at, order=o)),
    "normal": lambda at, o: bb.NormalGamma(4, series(at, order=o)),
    "dict": lambda at, o: bb.NormalGamma(4, series(at, order=o).to_dict()),
    "groups": lambda at, o: bb.HierarchicalBernoulli(4, series(at, list("xyyx"), o)),
    "linear": lambda at, o: bb.BayesianLinear(table(at, o)),
    "logistic": lambda at, o: bb.BayesianLogistic(table(at, o)),
    "process": lambda at, o: bb.GaussianProcess(table(at, o), matern(2), 0.3),
    "covariance": lambda at, o: bb.GaussianProcess.from_covariance(
        series(at, order=o), covariance(at, o), 0.3
    ),
}


@pytest.mark.parametrize("labels", [IDS["text"], IDS["evenly spaced"]], ids=["text", "numbers"])
@pytest.mark.parametrize("kind", POSTERIORS)
def test_a_posteriors_rows_follow_the_labels_with_what_it_has_learned(kind, labels, tmp_path):
    plain, shuffled = (POSTERIORS[kind](labels, order) for order in ([0, 1, 2, 3], SHUFFLE))
    plain.update([0, 3], [1, 0])
    shuffled.update([1, 2], pd.Series({labels[3]: 0, labels[0]: 1}))
    expected, learner = policy(plain, labels=labels), policy(shuffled, labels=labels)
    assert learner.posterior is shuffled
    learner.save(tmp_path / "p.bb")
    learners = expected, learner, bb.load(tmp_path / "p.bb")
    for each in learners:
        each.tell(labels[1:3], [1, 0])
        assert_close(belief(each), belief(expected))
    assert getattr(shuffled, "groups", None) == getattr(plain, "groups", None)


ORACLES = {
    "knapsack": lambda at, o: bb.Knapsack(series(at, [1, 1, 2, 9], o), 3),
    "partition": lambda at, o: bb.PartitionMatroid(
        series(at, [0, 0, 1, 1], o), pd.Series({1: 0, 0: 1})
    ),
    "polytope": lambda at, o: bb.Polytope(
        pd.DataFrame({at[i]: [1, i] for i in o}, ["time", "money"]),
        pd.Series({"money": 1.5, "time": 1}),
    ),
}


@ids
@pytest.mark.parametrize("kind", ORACLES)
def test_an_oracles_table_follows_the_labels(kind, labels, tmp_path):
    plain, shuffled = (ORACLES[kind](labels, order) for order in (range(4), SHUFFLE))
    expected = policy(bb.NormalGamma(4, VALUES), plain, labels=labels).ask()
    learner = policy(bb.NormalGamma(4, VALUES), shuffled, labels=labels)
    learner.save(tmp_path / "p.bb")
    assert learner.ask() == bb.load(tmp_path / "p.bb").ask() == expected
    action = plain(VALUES)
    assert torch.equal(plain(series(labels, order=SHUFFLE)), action)
    assert plain.value(action, series(labels, order=SHUFFLE)) == plain.value(action, VALUES)
    unlabelled = policy(bb.NormalGamma(4, series(labels)), shuffled)
    assert_close(unlabelled.oracle(VALUES), action)


@ids
@pytest.mark.parametrize("has_labels", [True, False])
def test_every_argument_goes_by_label(labels, has_labels):
    def build(weights):
        posterior = bb.BayesianLinear(table(labels), 1.0, 0.5)
        return policy(posterior, weights=weights, labels=labels if has_labels else None)

    plain, named = build(VALUES), build(series(labels, order=SHUFFLE))
    arms = labels if has_labels else range(4)
    action, today = [arms[3], arms[1]], table(labels, SHUFFLE, [2, 0, 1]) * 2
    context = pd.Series({"age": 3.0, "price": 1.0, "size": 2.0})
    outcome = pd.Series({labels[1]: 0.0, labels[3]: 1.0})
    for features in (today, today.iloc[[3, 2]], today.iloc[[2, 3]]):
        plain.tell(action, [1, 0], ROWS * 2, context=[1, 2, 3])
        named.tell(action, outcome, features, context=context)
    plain.tell([action, action[::-1]], [[1, 0], [0, 1]])
    named.tell([action, action[::-1]], [outcome.to_dict(), outcome])
    plain.tell([action, action[::-1]], [[1, 0], [0, 1]])
    named.tell([action, action[::-1]], pd.DataFrame([outcome, outcome]))
    assert_close(belief(named), belief(plain))
    mask = np.array([True, True, False, True])
    expected = plain.explain(mask, ROWS * 2, context=[1, 2, 3], draws=2)
    available = series(labels, mask, SHUFFLE)
    assert named.explain(available, today, context=context.to_dict(), draws=2).equals(expected)
    users = [named.ask(features=[today, table(labels)]), plain.ask(features=[ROWS * 2, ROWS])]
    assert np.array_equal(*users)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: p.tell([20, 10], pd.Series({10: 1, 99: 0})), KeyError, "99"),
        (lambda p: p.tell([20, 10], pd.Series({10: 1, 30: 0})), KeyError, "30"),
        (lambda p: p.tell([20, 10], pd.Series({10: 1})), KeyError, "no entry for 20"),
        (lambda p: p.tell([20], pd.Series({99: 1}).rename_axis("id")), KeyError, "99"),
        (lambda p: p.tell([[20, 10]], pd.DataFrame({10: [1], 30: [0]})), KeyError, "20"),
        (lambda p: p.ask(pd.Series({10: True, 20: True, 30: True, 41: True})), KeyError, "41"),
        (lambda p: p.ask(features=table(list("wxyz"))), KeyError, "'w'"),
        (lambda p: p.ask(features=table(p.labels).assign(colour=1)), KeyError, "'colour'"),
        (lambda p: p.ask(context={"age": 1, "size": 1}), KeyError, "'price'"),
        (lambda p: p.add_arms(table(p.labels, [0], [0, 1]), labels=[10]), KeyError, "'age'"),
        (lambda p: p.posterior.predict(table(p.labels).add_prefix("x")), KeyError, "'xprice'"),
        (
            lambda p: policy(bb.BayesianLinear(table(list("wxyz"))), labels=p.labels),
            KeyError,
            "'w'",
        ),
        (lambda p: policy(p.posterior, labels=p.labels[::-1]), ValueError, "another policy"),
        (lambda p: p.ask(features=table(p.labels).astype({"age": "category"})), ValueError, "age"),
        (lambda p: p.tell([10], pd.Series([1], dtype="category")), ValueError, "categorical"),
    ],
)
def test_a_name_that_does_not_fit_is_an_error(call, error, message):
    labels = IDS["evenly spaced"]
    learner = policy(bb.BayesianLinear(table(labels)), labels=labels)
    untouched = copy.deepcopy(learner)
    with pytest.raises(error, match=message):
        call(learner)
    assert torch.equal(belief(learner), belief(untouched)) and learner.ask() == untouched.ask()


@pytest.mark.parametrize(
    "call",
    [
        lambda: policy(labels=SHUFFLE, weights=pd.Series(VALUES)),
        lambda: policy(labels=SHUFFLE).ask(pd.Series([True, True, False, False])),
        lambda: policy(labels=SHUFFLE).tell([1, 0], pd.Series([1.0, 0.0])),
        lambda: policy(bb.NormalGamma(4, pd.Series(VALUES)), labels=SHUFFLE),
        lambda: policy(weights=pd.Series(VALUES).iloc[SHUFFLE]),
        lambda: policy().tell([1, 0], pd.Series([1.0, 0.0])),
        lambda: policy().tell([[1, 0]], pd.DataFrame([[1.0, 0.0]])),
        lambda: bb.Optimizer({"x": (0, 9)}).tell(
            pd.DataFrame({"x": [1, 2]}, [1, 0]), pd.Series([5.0, 6.0])
        ),
    ],
)
def test_an_index_that_could_be_either_is_refused(call):
    with pytest.raises(ValueError, match="labels or row numbers"):
        call()


@pytest.mark.parametrize("labels", [None, IDS["text"], IDS["evenly spaced"]])
def test_row_numbers_go_by_position(labels):
    learner, plain = policy(labels=labels), policy()
    action = [(labels or range(4))[arm] for arm in (3, 1)]
    log = pd.DataFrame({"item": action, "click": [1.0, 0.0]}, [7, 5])
    for told in (
        (action, log.click),
        (action, log.click.reset_index(drop=True)),
        (log.item, log.click.sort_index()),
        (log.item.astype("category"), log.click),
    ):
        learner.tell(*told), plain.tell([3, 1], [1, 0])
    assert torch.equal(belief(learner), belief(plain))


def test_parts_from_the_table_that_held_the_labels_go_with_it(tmp_path):
    films = table([7, 3, 9, 5]).rename_axis("id").assign(title=list("wxyz"), cost=[1, 1, 1, 9])
    parts = bb.BayesianLinear(films[COLUMNS]), bb.Knapsack(films.cost, 2)
    policy(*parts, labels=films.title, weights=films.cost).save(tmp_path / "p.bb")
    loaded = bb.load(tmp_path / "p.bb")
    assert loaded.weights.tolist() == [1, 1, 1, 9] and "z" not in loaded.ask()
    assert_close(loaded.posterior.inputs, ROWS)


@pytest.mark.parametrize("kind", [bb.BayesianLinear, bb.GaussianProcess])
def test_columns_go_by_name_in_new_arms_and_predictions(kind, tmp_path):
    labels = IDS["text"]
    learner = policy(kind(table(labels, [0, 1])), labels=labels[:2])
    learner.tell(labels[:2], [1, 0])
    learner.save(tmp_path / "p.bb")
    for each in (learner, bb.load(tmp_path / "p.bb")):
        each.add_arms(table(labels, [3, 2], [2, 0, 1]), labels=labels[2:])
        posterior, reordered = each.posterior, table(labels, columns=[1, 2, 0])
        assert_close(posterior.inputs, ROWS)
        assert_close(posterior.predict(reordered)[0], posterior.predict(ROWS)[0])
        paths = posterior.sample_paths()
        assert_close(paths(reordered), paths(ROWS))
        posterior.add_arms(reordered.rename(index=str.upper))
        assert_close(posterior.inputs[4:], ROWS)


def test_a_model_built_from_an_array_takes_its_names_from_the_first_table_told():
    plain, named = (policy(bb.BayesianLinear(ROWS, 1, 1)) for _ in range(2))
    for order in ([0, 1, 2], [2, 0, 1]):
        plain.tell([0, 1], [1, 0], context=[1, 2, 3])
        named.tell([0, 1], [1, 0], context=pd.Series([1, 2, 3], COLUMNS).iloc[order])
    assert torch.equal(belief(named), belief(plain))


def test_new_arms_of_an_unlabelled_policy_keep_their_tables_names():
    labels = IDS["text"]
    learner = policy(bb.NormalGamma(2, series(labels, order=[0, 1])), weights=[1, 1])
    learner.add_arms(2, prior_mean={"d": 9, "c": 5}, weights=pd.Series({"c": 1, "d": 2}))
    assert learner.weights.tolist() == [1, 1, 2, 1]
    assert learner.ask(series(labels, [False, False, True, False])).tolist() == [3]


def test_a_plain_model_that_answers_with_series():
    class Labelled(Averages):
        mean = property(lambda self: series(IDS["text"], self.sums / self.counts))
        variance = property(lambda self: series(IDS["text"], 1 / self.counts, SHUFFLE))

    posterior = bb.Posterior.from_model(Labelled())
    posterior.update([0], [1.0])
    assert posterior.variance.tolist() == [0.5, 1, 1, 1]
    with pytest.raises(ValueError, match="another order"):
        policy(posterior, labels=list("dcba"))


PROBLEMS = {
    "bernoulli": lambda means, other, rows: bb.problems.Bernoulli(
        means, bb.Knapsack(other(VALUES), 1), weights=other(1 / VALUES), features=rows
    ),
    "gaussian": lambda means, other, rows: bb.problems.Gaussian(
        means, bb.TopK(2), other(VALUES), prior=bb.NormalGamma(4, other(-VALUES))
    ),
    "uniform": lambda means, other, rows: bb.problems.Uniform(means, other(VALUES * 3), bb.TopK(1)),
    "ranking": lambda means, other, rows: bb.problems.Ranking(means, 2, features=rows),
}


@pytest.mark.parametrize("kind", PROBLEMS)
def test_a_problems_tables_go_by_label(kind):
    labels = IDS["text"]
    plain = PROBLEMS[kind](VALUES, np.array, ROWS)
    named = PROBLEMS[kind](
        series(labels), lambda values: series(labels, values, SHUFFLE), table(labels, SHUFFLE)
    )
    regrets = [final_regret(it, bb.default_policy(it), rounds=30, runs=2) for it in (plain, named)]
    assert_close(*regrets)
    with pytest.raises(ValueError, match="another order"):
        final_regret(named, policy(oracle=plain.oracle, labels=labels[::-1]), rounds=1)


def test_the_adaptive_learner_matches_its_gain_with_its_prior():
    labels, covers = IDS["text"], np.tri(4, 3)
    frame = pd.DataFrame(covers, labels, COLUMNS).iloc[SHUFFLE]
    gain = bb.CoverageGain(frame, pd.Series({"age": 3, "size": 2, "price": 1}))
    learner = bb.AdaptiveSubmodular(bb.BetaBernoulli(4, series(labels)), bb.Greedy(), gain, 3)
    assert_close(learner.gain.covers.double(), covers), assert_close(gain.weights, [1, 2, 3])
    assert learner.ask(series(labels, [True, True, False, False], SHUFFLE)) == 1
    learner.tell([1, 2], pd.Series({"c": 0, "b": 1}))
    assert learner.picks == [(1, 1), (2, 0)]


def test_edges_go_by_their_pairs_of_nodes():
    edges = [("s", "a"), ("a", "t"), ("s", "t")]
    costs = pd.Series({("s", "t"): 3.0, ("a", "t"): 1.0, ("s", "a"): 0.5})
    graph = bb.Graph(edges, edge_data={"cost": costs})
    route = bb.ShortestPath(graph, "s", "t")
    assert graph.edge_data["cost"].tolist() == [0.5, 1, 3] and route(costs).tolist() == [0, 1]
    assert policy(bb.NormalGamma(3, costs), route).posterior.mean.tolist() == [0.5, 1, 3]
    assert bb.expected_spread(graph, (costs == 3) * 1.0, ["s"]) == 2
    assert bb.problems.Gaussian(costs, route).means.tolist() == [0.5, 1, 3]


def test_an_optimizer_matches_values_with_rows():
    optimizer = bb.Optimizer(pd.DataFrame({"x": range(4)}, IDS["text"]))
    rows = pd.DataFrame({"x": [2, 0]}, ["c", "a"])
    with pytest.raises(KeyError, match="'d'"):
        optimizer.tell(rows, pd.Series({"a": 1.0, "d": 2.0}))
    optimizer.tell(rows, pd.Series({"a": 1.0, "c": 2.0}))
    assert optimizer.history.value.to_dict() == {"c": 2, "a": 1}


@pytest.mark.parametrize("as_log", [False, True])
def test_with_every_item_ranked_the_rows_must_be_named(as_log):
    def told(features, **named):
        learner = policy(bb.BayesianLogistic(np.zeros((4, 3)), 1.0), bb.TopK(4))
        arguments = SHUFFLE, [1, 0, 0, 1], features
        learner.tell(*([each] * 2 if as_log else each for each in arguments), **named)
        return learner.posterior.coefficients[0]

    for features in (ROWS, ROWS[SHUFFLE], pd.DataFrame(ROWS)):
        with pytest.raises(ValueError, match="features_of"):
            told(features)
    expected = told(ROWS, features_of="arms")
    assert torch.equal(told(ROWS[SHUFFLE], features_of="action"), expected)
    assert torch.equal(told(pd.DataFrame(ROWS).iloc[SHUFFLE]), expected)
    assert not torch.equal(told(ROWS, features_of="action"), expected)
    same = np.ones((4, 3))  # both readings agree
    assert torch.equal(told(same), told(same, features_of="arms"))
    for bad in (
        {"features": ROWS[:3], "features_of": "arms"},
        {"features": ROWS, "features_of": 1},
    ):
        with pytest.raises(ValueError, match="features"):
            told(**bad)


CHAIN = [(0, 1), (0, 2), (1, 2), (2, 3), (3, 0), (3, 1), (2, 0)]


def seeding(name=int, edges=CHAIN, **settings):
    graph = bb.Graph([(name(u), name(v)) for u, v in edges])
    return policy(bb.BetaBernoulli(len(edges)), bb.InfluenceMaximization(graph, 2, 0.5), **settings)


@pytest.mark.parametrize("name", [int, str, lambda node: (node, 0)], ids=["int", "str", "tuple"])
def test_an_influence_policy_takes_pairs_of_nodes(name):
    pairs = [(name(u), name(v)) for u, v in CHAIN[2::-1]]
    learner, plain = seeding(name), seeding(name)
    forms = [(pairs, [0, 0, 1]), (pd.DataFrame(pairs), pd.Series([0, 0, 1]))]
    forms += [(pairs, dict(zip(pairs[::-1], [1, 0, 0], strict=True)))]
    forms += [(np.array(pairs), np.array([0, 0, 1]))] * (name is int)
    for told in forms:
        learner.tell(*told), plain.tell([2, 1, 0], [0, 0, 1])
    learner.tell([pairs, [], pairs[:1]], [[0, 0, 1], [], [1]]), learner.tell(pairs[0], 1)
    plain.tell([[2, 1, 0], [], [2]], [[0, 0, 1], [], [1]]), plain.tell([2], [1])
    assert learner.t == plain.t and torch.equal(belief(learner), belief(plain))


@pytest.mark.parametrize(
    ("name", "call", "error", "message"),
    [
        (int, lambda p: p.tell(p.ask(), [1, 0]), ValueError, "look like nodes"),
        (int, lambda p: p.tell([0, 1, 3], [1, 1, 1]), ValueError, "look like nodes"),
        (int, lambda p: p.tell([[0, 1], [2, 3, 1]], [[0, 0], [1, 1, 1]]), ValueError, "like nodes"),
        (int, lambda p: p.tell(range(4), [1, 0, 0, 1]), ValueError, "look like nodes"),
        (int, lambda p: p.tell(p.ask(), [0, 1, 3]), ValueError, "pairs"),
        (str, lambda p: p.tell(p.ask(), [1, 1]), ValueError, "pairs"),
        (int, lambda p: p.tell([(1, 3)], [1]), KeyError, "no edge from 1 to 3"),
        (int, lambda _: seeding(edges=CHAIN * 2).tell([(0, 1)], [1]), ValueError, "several edges"),
    ],
)
def test_nodes_told_as_edges_are_caught(name, call, error, message):
    learner = seeding(name)
    with pytest.raises(error, match=message):
        call(learner)
    assert learner.t == 1 and not learner.posterior.counts.any()


@pytest.mark.parametrize("directed", [True, False])
def test_no_real_cascade_is_taken_for_nodes(directed, rng):
    for _ in range(10):
        graph = bb.Graph(rng.integers(12, size=(9, 2)), directed, nodes=range(12))
        learner = policy(bb.BetaBernoulli(9), bb.InfluenceMaximization(graph, 2, 0.6))
        tails, heads, edges = graph.arcs()
        fires, reached = rng.random(9) < 0.8, np.isin(range(12), learner.ask())
        for _ in range(12):
            reached[heads[reached[tails] & fires[edges]]] = True
        seen = np.unique(edges[reached[tails]])
        learner.tell(seen, fires[seen])
        learner.tell(graph.edge_ids(graph.endpoints([0, 1])), [1, 1])
        assert learner.posterior.counts.sum() == len(seen) + 2
