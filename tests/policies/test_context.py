import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close, final_regret

import bayesband as bb

OWN = np.random.default_rng(1).normal(2, 1, (9, 3))
POSTERIORS = {
    "given": lambda x: bb.BayesianLinear(x, 2.0, 0.5),
    "learned": bb.BayesianLinear,
    "logistic": bb.BayesianLogistic,
}


def policy(kind="given", rule=None, features=OWN, feedback=None, **settings):
    parts = POSTERIORS[kind](features), rule or bb.Thompson(), bb.TopK(3), feedback
    return bb.Policy(*parts, **{"seed": 0, **settings})


def trained(kind, rule=None):
    learner, chance = policy(kind, rule), np.random.default_rng(2)
    learner.tell(chance.integers(9, size=(20, 3)), chance.integers(2, size=(20, 3)))
    return learner


@pytest.mark.parametrize("feedback", [None, bb.Cascade(), bb.Total(), bb.FullInformation()])
@pytest.mark.parametrize("form", ["rounds", "log", "rows", "context"])
def test_learning_in_contexts_is_ridge_regression(form, feedback, rng, device):
    scales, arms = rng.normal(size=(12, 3)), np.argsort(rng.random((12, 9)))[:, :3]
    tables, learner = OWN * scales[:, None], policy(feedback=feedback).to(device)
    arms[3, 2], full = -1, isinstance(feedback, bb.FullInformation)
    rows = tables if full else np.take_along_axis(tables, arms[:, :, None], 1)
    outcomes = rng.integers(2, size=rows.shape[:2]).astype(float)
    seen = np.full(outcomes.shape, True) if full else arms >= 0
    if isinstance(feedback, bb.Cascade):
        seen &= outcomes.cumsum(1) - outcomes == 0
    x, y = rows[seen], outcomes[seen]
    if isinstance(feedback, bb.Total):
        x, y = (rows * seen[:, :, None]).sum(1), (outcomes := outcomes[:, 0])
    if form == "rounds":
        for action, outcome, table in zip(arms, outcomes, tables, strict=True):
            learner.tell(action, outcome, table)
    elif form == "context":
        learner.tell(arms, outcomes, context=scales)
    else:
        learner.tell(arms, outcomes, tables if form == "log" else rows)
    covariance = np.linalg.inv(np.eye(3) / 4 + x.T @ x / 0.25)
    theta = covariance @ x.T @ y / 0.25
    assert_close(learner.posterior.coefficients[0], theta)
    assert_close(learner.posterior.variance, np.diag(OWN @ covariance @ OWN.T))
    new = rng.normal(size=(9, 3))
    table = learner.explain(features=new, draws=1)
    assert_close(table["mean"].to_numpy(), new @ theta)
    assert_close(
        (table.high - table["mean"]).to_numpy(),
        1.6448536 * np.diag(new @ covariance @ new.T) ** 0.5,
        1e-6,
    )


@pytest.mark.parametrize("kind", POSTERIORS)
@pytest.mark.parametrize("rule", [bb.Thompson(), bb.GuardedThompson(), bb.UCB(4), bb.BayesUCB()])
def test_a_context_is_the_same_as_arms_with_those_features(kind, rule, rng, device):
    scales = rng.normal(size=3)
    ways = [trained(kind, rule).to(device) for _ in range(3)]
    for way in ways:
        way.add_arms(OWN * scales)
    table, late = np.vstack([OWN, OWN]), np.arange(18) >= 9
    for _ in range(5):
        expected = ways[0].ask(late).tolist()
        assert ways[1].ask(late, table * scales).tolist() == expected
        assert ways[2].ask(late, table, context=scales).tolist() == expected
    assert_close(
        *(
            trained(kind).explain(draws=1, **it).low
            for it in ({"context": scales}, {"features": OWN * scales})
        )
    )


@pytest.mark.parametrize("kind", POSTERIORS)
@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor, np.float32, np.ndarray.tolist])
def test_many_users_each_get_their_own_answer(kind, wrap, rng, device):
    learner = trained(kind, bb.UCB(1.0)).to(device)
    tables, masks = rng.normal(size=(11, 9, 3)), rng.random((11, 9)) < 0.7
    singly = [learner.ask(mask, table).tolist() for mask, table in zip(masks, tables, strict=True)]
    together = learner.ask(masks, wrap(tables)).tolist()
    assert [[arm for arm in row if arm >= 0] for row in together] == singly
    scales = tables[:, 0]
    assert learner.ask(context=scales).tolist() == [learner.ask(context=c).tolist() for c in scales]


@pytest.mark.parametrize(
    "make", [lambda: bb.BetaBernoulli(2, [1, 2]), lambda: bb.BayesianLinear([[1], [0]], 1, 1)]
)
def test_many_users_get_independent_draws(make, device):
    learner = bb.Policy(make(), bb.Thompson(), bb.TopK(1), seed=0).to(device)
    first, second = (learner.ask(users=3000)[:, 0].double().cpu() for _ in range(2))
    expected = 2 / 3 if isinstance(learner.posterior, bb.BetaBernoulli) else 1 / 2
    assert first.mean() == pytest.approx(expected, abs=0.04)
    assert (
        np.abs(np.corrcoef([first, second, first.roll(1), first.roll(1024)]) - np.eye(4)).max()
        < 0.08
    )
    assert learner.ask([[True, False], [False, True]]).tolist() == [[0], [1]]


def test_features_for_many_users_are_not_copied():
    own = np.random.default_rng(0).normal(size=(3000, 32))
    tables = np.broadcast_to(own, (3000, 3000, 32))  # above the limit of an array
    assert policy(features=own).ask(features=tables).shape == (3000, 3)


def test_a_batch_of_posteriors_takes_a_context_each(rng):
    tables, batch = (
        rng.normal(size=(2, 9, 3)),
        policy(rule=bb.Greedy(), features=np.stack([OWN] * 2)),
    )
    arms, outcomes = [[0, 1, 2], [5, 4, 3]], rng.random((2, 3))
    batch.tell(arms, outcomes, tables)
    for run in range(2):
        one = policy(rule=bb.Greedy())
        one.tell(arms[run], outcomes[run], tables[run])
        assert_close(batch.posterior.mean[run], one.posterior.mean)
        assert batch.ask(features=tables)[run].tolist() == one.ask(features=tables[run]).tolist()


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_placeholder_features_do_not_fix_the_unit(unit, rng):
    learner, theta = policy("learned", features=np.zeros((9, 3))), np.array([1, -2, 3]) / unit
    for table in rng.normal(0, unit, (8, 9, 3)):
        learner.tell([0, 1, 2], 600 + table[:3] @ theta + rng.normal(0, 0.1, 3), table)
    assert_close(learner.posterior.coefficients[0] * unit, theta * unit, 0.1)


def test_tables_are_matched_by_label(rng):
    names, table = list("abcdefghi"), pd.DataFrame(rng.normal(size=(9, 3)), list("abcdefghi"))
    ways = [policy(rule=bb.Greedy(), labels=names) for _ in range(3)]
    for way, told in zip(ways, (table.to_numpy(), table[::-1], table.loc[["b", "c"]]), strict=True):
        way.tell(["c", "b"], {"b": 1.0, "c": -2.0}, told)
        assert_close(way.posterior.mean, ways[0].posterior.mean)
    assert ways[0].ask(features=table[::-1]) == ways[0].ask(features=table.to_numpy())


NAN_AT_4 = np.where(np.arange(9)[:, None] == 4, np.nan, OWN)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.ask(features=NAN_AT_4), "features must be finite"),
        (lambda p: p.ask(features=[OWN] * 2 + [NAN_AT_4]), "features must be finite"),
        (lambda p: p.ask(features=OWN.T), r"\[9, 3\] or \[users, 9, 3\]"),
        (lambda p: p.ask(context=[1, 2]), "context has shape"),
        (lambda p: p.ask(features=[OWN] * 2, users=3), r"\[2, 3\]"),
        (lambda p: p.ask(np.arange(9) < [[5], [5], [0]]), "nothing is feasible"),
        (lambda p: p.tell([4], [1], NAN_AT_4), "features must be finite"),
        (lambda p: p.tell([4, 5], [1, 1], OWN[:3]), "each arm of the action"),
        (lambda p: p.tell([4, 5], [1, np.nan], OWN), "NaN"),
        (lambda p: bb.algorithms.comb_ts(9, p.oracle).ask(features=OWN), "takes no features"),
    ],
)
def test_a_bad_call_changes_nothing(call, message):
    learner, untouched = trained("learned"), trained("learned")
    with pytest.raises(ValueError, match=message):
        call(learner)
    assert learner.t == untouched.t and torch.equal(learner.ask(users=9), untouched.ask(users=9))


@pytest.mark.parametrize("noise_std", [0.5, None])
def test_a_contextual_policy_learns_within_a_budget(noise_std, rng, device):
    problem = bb.problems.Contextual(
        [2, -1, 3], bb.Knapsack(rng.uniform(1, 3, 9), 5), None, noise_std
    )
    blind = bb.Policy(bb.NormalGamma(9), bb.Thompson(), problem.oracle)
    policies = {"default": bb.default_policy(problem), "blind": blind}
    regret = bb.simulate(problem, policies, rounds=300, runs=3, records=2, device=device).regret
    first, second = regret["default"].mean(0).diff(prepend=torch.zeros(1))
    assert 0 <= second < 0.5 * first and first + second < 0.1 * regret["blind"][:, -1].mean()


def test_contextual_regret_is_each_rounds_shortfall():
    contexts = [[[1.0], [0.0]], [[0.0], [3.0]]]
    problem = bb.problems.Contextual([[1.0], [-2.0]], bb.TopK(1), contexts, 0.0)
    first_arm = bb.Policy(bb.NormalGamma(2), bb.Greedy(), bb.Oracle.from_function(lambda _: [0]))
    regret = final_regret(problem, first_arm, rounds=2000, runs=2) / 2000
    assert regret.tolist() == pytest.approx([1.5, 1.0], abs=0.15)
    with pytest.raises(ValueError, match="3 features"):
        final_regret(problem, bb.algorithms.comb_lin_ts(OWN[:2], bb.TopK(1)), rounds=1, runs=2)


def test_a_users_function_serves_one_user_at_a_time():
    def explore(posterior, *, t, maximize, generator):
        return posterior.mean + torch.rand(9, generator=generator)

    assert len(policy(rule=explore).ask(users=16).unique(dim=0)) > 12


def test_groups_of_users_fit_the_memory():
    wide = policy(features=np.eye(9, 600))
    assert wide.ask(users=1024).shape == (1024, 3)
    with pytest.raises(ValueError, match="above the limit"):
        wide.ask(users=10**10)


def test_an_infinite_feature_is_no_certain_click():
    features = OWN.copy()
    features[2, 1] = np.inf
    with pytest.raises(ValueError, match="features must be finite"):
        policy("logistic").ask(features=features)


@pytest.mark.parametrize("edges", [5, 4])
def test_seen_edges_may_bring_only_their_own_rows(edges):
    graph = bb.Graph([(0, n + 1) for n in range(edges)])
    own, told = (bb.algorithms.im_lin_ts(graph, 1, OWN[:edges]) for _ in range(2))
    own.tell([3, 0], [1, 0])
    told.tell([3, 0], [1, 0], OWN[[3, 0]])
    assert_close(told.posterior.mean, own.posterior.mean)
