import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_close
from scipy import stats

import bayesband as bb
from bayesband.experiments.off_policy.reward_model import FOLDS, design_matrix, fit_rewards
from bayesband.experiments.off_policy.rows import Rows

RATES = np.array([[0.6, 0.5, 0.7, 0.8], [0.1, 0.3, 0.2, 0.05]])
LOGGING = np.array([[0.1, 0.1, 0.2, 0.6], [0.3, 0.4, 0.2, 0.1]])
ATTENTION = np.array([1.0, 0.3])


def evaluate(policy, log, **settings):
    return bb.evaluate(policy, log, **{"draws": 500} | settings)


def fixed(k=1, oracle=None, *parts, **settings):
    """Prefers 3, 1, 2, 0."""
    posterior = bb.BetaBernoulli(4, 1e9 * np.array([1, 3, 2, 4]), 1e9)
    return bb.Policy(posterior, bb.Greedy(), oracle or bb.TopK(k), *parts, **settings)


def thompson(k=1, **settings):
    return bb.Policy(bb.BetaBernoulli(4), bb.Thompson(), bb.TopK(k), **{"seed": 0} | settings)


def segment_log(rng, rows=600, scale=1.0, logging=LOGGING):
    segment = rng.integers(2, size=rows)
    items = (rng.random((rows, 1)) > logging[segment].cumsum(1)[:, :-1]).sum(1)
    clicks = 1.0 * (rng.random(rows) < scale * RATES[segment, items])
    log = {"item": items, "reward": clicks, "propensity": logging[segment, items]}
    return pd.DataFrame(log | {"segment": np.array(["keen", "idle"])[segment]})


def slate_log(rng, rounds=300):
    """Half the rounds show 1 above 3, and the others any two items."""
    is_usual = rng.random((rounds, 1)) < 0.5
    items = np.where(is_usual, [1, 3], rng.random((rounds, 4)).argsort(1)[:, :2])
    log = {
        "round": np.arange(rounds).repeat(2),
        "position": np.tile([1, 2], rounds),
        "item": items.ravel(),
        "reward": 1.0 * (rng.random((rounds, 2)) < ATTENTION * RATES[0, items]).ravel(),
        "propensity": (0.125 + 0.5 * (items == [1, 3])).ravel(),
    }
    return pd.DataFrame(log)


def decisions(rng, rounds=60, k=2, **settings):
    live, log = thompson(k, **settings), []
    for _ in range(rounds):
        log.append((decision := live.decide(draws=30), 1.0 * (rng.random(k) < 0.4)))
        live.tell(decision.action, log[-1][1])
    return log


def holds(result, truth):
    return all(
        it.low <= truth <= it.high for it in (result.doubly_robust, result.importance_weighted)
    )


def assert_same(result, expected):
    assert_close(result.summary().to_numpy(), expected.summary().to_numpy())
    assert result.rounds == expected.rounds and result.by_position == expected.by_position


def plain_model(cells, rewards, propensities, x, is_seen, by_position):
    """One fold's function from a context and a cell to a reward."""
    cells, left, x = cells[is_seen], rewards[is_seen] - rewards[is_seen].mean(), x[is_seen]
    terms = [lambda z, cell: rewards[is_seen].mean()]
    penalty = np.diag([1.0] + [x.shape[1] - 1.0] * (x.shape[1] - 1))

    def add(key, fit):
        fits = {it: fit(key(cells) == it) for it in set(key(cells))}
        terms.append(lambda z, cell: fits.get(key(cell), lambda z: 0)(z))
        left[:] -= [terms[-1](*row) for row in zip(x, cells, strict=True)]

    def ridge(own):
        return np.linalg.solve(x[own].T @ x[own] + penalty, x[own].T @ left[own]).dot

    def offset(own, weights=None, prior=1):
        weights = np.ones(own.sum()) if weights is None else weights[own]
        rows = weights.sum() ** 2 / (weights**2).sum()
        value = np.average(left[own], weights=weights) * rows / (rows + prior)
        return lambda z: value

    add(lambda cell: 0 * cell, ridge)
    if by_position:
        add(lambda cell: cell // 4, offset)
    add(lambda cell: cell % 4, ridge)
    add(lambda cell: cell, lambda own: offset(own, 1 / propensities[is_seen], 10))
    return lambda z, cell: sum(term(z, cell) for term in terms)


@pytest.mark.parametrize("has_context", [False, True])
def test_the_estimates_are_the_plain_formulas(device, rng, has_context):
    log, prices = slate_log(rng, 100), np.array([1.0, 2.0, 0.5, 3.0])
    age = rng.uniform(20, 60, 100)
    log["reward"] += age.repeat(2) / 10
    rounds, item, reward, propensity = (log[it].to_numpy() for it in log if it != "position")
    context = age.repeat(2) if has_context else None
    result = evaluate(fixed(2, weights=prices).to(device), log, context=context)

    weights = (item == np.tile([3, 1], 100)) * prices[item] / propensity
    assert_close(result.importance_weighted.value, 5 * weights @ reward / weights.sum())
    assert_close(result.logged.value, prices[item] @ reward / 100)
    assert_close(result.effective_sample_size, weights.sum() ** 2 / (weights**2).sum())
    x = np.column_stack([np.ones(100), stats.zscore(age)])[:, : 1 + has_context]
    folds, cells = np.random.default_rng(0).permutation(100) % FOLDS, item + np.tile([0, 4], 100)
    seen = [folds[rounds] != fold for fold in range(FOLDS)]
    models = [plain_model(cells, reward, propensity, x[rounds], it, True) for it in seen]
    direct = [3 * models[f](z, 3) + 2 * models[f](z, 5) for f, z in zip(folds, x, strict=True)]
    fitted = [models[folds[t]](x[t], cell) for t, cell in zip(rounds, cells, strict=True)]
    assert_close(result.estimate, np.mean(direct) + weights @ (reward - fitted) / 100)


def test_a_folds_model_never_sees_its_rewards(rng):
    rounds, cells, folds = np.arange(50).repeat(2), rng.integers(8, size=100), np.arange(50) % FOLDS
    items = pd.RangeIndex(4)
    rows = Rows(rounds, cells, rng.random(100), np.full(100, 0.2), np.ones(100), 50, True, items)
    other = rows._replace(rewards=np.where(folds[rounds] == 2, 9.0, rows.rewards))
    design = design_matrix(rng.random((50, 80)), 50)
    one, two = (fit_rewards(it, design, folds, np.arange(8))[0] for it in (rows, other))
    assert_close(one[2], two[2])
    assert not np.allclose(one[1], two[1])


def test_a_uniform_log_of_clicks_gives_about_clopper_and_pearsons_interval(rng):
    log = pd.DataFrame({"item": np.arange(4000) % 4, "reward": np.arange(4000) < 12, "prob": 0.25})
    expected = stats.binomtest(3, 1000).proportion_ci()
    assert evaluate(fixed(), log).importance_weighted[1:] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("draw", "policy", "truth"),
    [
        (segment_log, fixed, 0.425),
        (segment_log, thompson, RATES.mean()),
        (lambda rng: segment_log(rng, 2000, 0.01), fixed, 0.00425),
        (slate_log, lambda: fixed(2), 0.8 + 0.3 * 0.5),
    ],
)
def test_the_intervals_cover_and_the_estimates_are_unbiased(rng, draw, policy, truth):
    """At a true coverage of 80% the first check fails once in 1,000 seeds."""
    results = [evaluate(policy(), draw(rng), level=0.8, seed=seed) for seed in range(40)]
    assert sum(holds(it, truth) for it in results) >= stats.binom.ppf(1e-3, 40, 0.8)
    for values in np.array([[it.estimate, it.importance_weighted.value] for it in results]).T:
        assert abs(values.mean() - truth) < 4 * values.std() / 40**0.5
    if truth > 0.1:
        assert np.median([np.ptp(it.interval) for it in results]) < 5 * values.std()


def test_rows_of_one_round_count_as_one_user(rng):
    log = slate_log(rng, 4000).assign(reward=(rng.random(4000) < 0.5).repeat(2), propensity=1.0)
    log["item"] = np.tile([3, 1], 4000)
    result = evaluate(fixed(2), log)
    for estimate in (result.doubly_robust, result.importance_weighted, result.logged):
        assert estimate.high - estimate.low == pytest.approx(2 * 1.96 / 4000**0.5, rel=0.03)


def test_the_error_of_the_trials_is_in_the_interval():
    log = pd.DataFrame({"item": np.arange(40_000) % 4, "propensity": 0.25})
    log["reward"] = 10.0 * log.item
    results = [evaluate(thompson(), log, draws=100, seed=seed) for seed in range(8)]
    assert sum(it.interval[0] < 15 < it.interval[1] for it in results) >= 6


def test_a_context_narrows_the_doubly_robust_interval_in_any_units(rng):
    log = segment_log(rng, 3000).assign(income=rng.lognormal(10, 0.3, 3000), gaps=np.nan)
    log["reward"] = log.income / 1000 + 5 * (log.segment == "keen") + rng.normal(size=3000)
    result = evaluate(fixed(), log, context=["segment", "income", "gaps"])
    assert holds(result, np.exp(10.045) / 1000 + 2.5)
    assert np.ptp(result.interval) < 0.5 * np.ptp(result.importance_weighted[1:])
    moved = log.assign(reward=1e12 * log.reward + 1e15, income=1e-9 * log.income)
    other = evaluate(fixed(), moved, context=["segment", "income"])
    assert_close((other.estimate - 1e15) / 1e12, result.estimate, 1e-6)


def test_a_policy_acts_on_each_rounds_context_features_and_stock(rng):
    features, contexts = rng.normal(size=(4, 3)), rng.normal(size=(400, 3))
    policy = bb.Policy(bb.BayesianLinear(features, 1, 1), bb.Greedy(), bb.TopK(1, maximize=False))
    policy.tell([0, 1, 2], [1.0, -1.0, 2.0])
    log, stock = segment_log(rng, 400), rng.random((400, 4)) < [1, 0.5, 0.5, 0.5]
    tables = contexts[:, None] * features
    for given in ({"context": contexts}, {"available": stock}, {"features": tables}):
        weights = (policy.ask(**given)[:, 0].numpy() == log.item) / log.propensity
        name, values = next(iter(given.items()))
        for result in (
            evaluate(policy, log, **given),
            evaluate(policy, log.assign(**{name: list(values)})),
        ):
            assert_close(result.importance_weighted.value, np.average(log.reward, weights=weights))
    assert repr(result).startswith("Mean cost per round, from 400 rounds\nDoubly robust")


def test_the_policy_is_left_as_it_is(rng):
    policy, twin, log = thompson(), thompson(), segment_log(rng)
    assert_same(evaluate(policy, log), evaluate(policy, log))
    assert policy.t == 1 and policy.ask(users=20).equal(twin.ask(users=20))


def test_what_the_log_does_not_cover_widens_the_interval(rng):
    log = segment_log(rng, 4000, logging=np.array([[0.25] * 4, [0.5, 0.25, 0.25, 0]]))
    result = evaluate(fixed(), log)
    assert result.estimate > 0.7 and holds(result, 0.425) and "rarely or never" in repr(result)
    assert result.uncovered == pytest.approx(0.5, abs=0.06) and result.interval[0] > 0.3
    log = segment_log(rng, 4000, logging=np.array([[0.5, 0.25, 0.25, 0]] * 2))
    result = evaluate(thompson(), log, draws=5000)
    assert result.uncovered == pytest.approx(0.25, abs=0.03) and holds(result, RATES.mean())
    assert 0.25 < np.ptp(result.interval) < 0.33
    result = evaluate(fixed(), log)
    assert np.isnan(result.estimate) and result.interval == (0, 1) and result.uncovered == 1
    amounts = log.assign(reward=3 * log.reward + 1)
    assert evaluate(fixed(), amounts).interval == (0, np.inf)
    assert evaluate(fixed(), amounts, reward_range=(0, 9)).interval == (0, 9)
    assert evaluate(thompson(2), log.assign(position=1)).uncovered > 0.5


@pytest.mark.parametrize("reward", [0, 1, 5.0, -2.5])
def test_equal_rewards_and_tiny_logs(rng, reward):
    for log in (segment_log(rng), pd.DataFrame({"item": [3], "propensity": 0.5})):
        result = evaluate(fixed(), log.assign(reward=reward))
        assert result.importance_weighted.value == reward and holds(result, reward)
        assert result.interval[0] < result.interval[1]


def test_every_form_of_a_log_gives_the_same(rng, tmp_path):
    labels = ["d", "c", "b", "a"]
    records, policy = decisions(rng, labels=labels), thompson(2, labels=labels[::-1])
    users = [{"age": age, "city": "AB"[age % 2]} for age in rng.integers(99, size=60).tolist()]
    stock = [None if t % 3 else labels[t % 2 :] for t in range(60)]
    full = [(*it, user, left) for it, user, left in zip(records, users, stock, strict=True)]
    expected = evaluate(policy, full)
    assert expected.by_position and expected.estimate != evaluate(policy, records).estimate
    dicts = [d._asdict() | {"outcome": r, "context": c, "available": a} for d, r, c, a in full]
    named = pd.DataFrame(full, columns=["choice", "clicks", "context", "available"])
    by_label = [dict(zip(d.action[::-1], r[::-1], strict=True)) for d, r in records]
    for log in (dicts, iter(dicts), pd.DataFrame(dicts), named, named.assign(clicks=by_label)):
        assert_same(evaluate(policy, log), expected)

    rows = [
        {"visit": f"v{t}", "sku": item, "place": k, "paid": r[k], "p": float(p), **users[t]}
        for t, (d, r) in enumerate(records)
        for k, (item, p) in enumerate(zip(d.action, d.position_probabilities, strict=True))
    ]
    long = pd.DataFrame(rows).sort_values("place", kind="stable")
    long.to_csv(tmp_path / "log.csv")
    names = {"round": "visit", "item": "sku", "position": "place", "reward": "paid"}
    names |= {"propensity": "p", "context": ["age", "city"]}
    expected = evaluate(policy, [it[:3] for it in full])
    for log in (long, tmp_path / "log.csv"):
        assert_same(evaluate(policy, log, **names), expected)
    assert_same(evaluate(policy, long.sort_index(), **names | {"round": None}), expected)


def test_decisions_go_by_inclusion_where_order_means_nothing(rng):
    records = decisions(rng)
    items = torch.stack([d.action for d, _ in records]).numpy()
    weights = np.isin(items, [1, 3]) / torch.stack([d.probabilities for d, _ in records]).numpy()
    expected = 2 * np.average([r for _, r in records], weights=weights)
    knapsack = fixed(oracle=bb.Knapsack([1, 1, 1, 1], 2))
    padded = [
        {"arms": [*d.action.tolist(), -1], "rewards": [*r, None], "probs": [*d[1].tolist(), 0]}
        for d, r in records
    ]
    for result in (
        evaluate(knapsack, records),
        evaluate(fixed(2), records, by_position=False),
        evaluate(fixed(2), padded),
    ):
        assert_close(result.importance_weighted.value, expected)
        assert not result.by_position


def test_rows_that_are_single_draws_from_slates(rng):
    log = slate_log(rng, 40_000).drop(columns="round")
    log = log[rng.random(len(log)) < np.tile([0.5, 0.1], 40_000)]
    result = evaluate(fixed(2), log)
    assert holds(result, 0.95) and np.ptp(result.interval) < 0.15 and result.uncovered == 0
    assert_close(result.logged.value, log.groupby("position").reward.mean().sum())


def test_a_log_may_have_items_that_the_policy_has_lost(rng):
    log, stays = slate_log(rng), bb.BetaBernoulli(2, [1e9, 3e9], 1e9)
    policy = bb.Policy(stays, bb.Greedy(), bb.TopK(2), labels=[1, 3])
    assert_same(evaluate(policy, log), evaluate(fixed(2), log))
    with pytest.raises(ValueError, match="not among the policy's labels"):
        evaluate(policy, log.assign(item=log.item + 10))


def test_a_policy_that_learned_from_the_log_is_pointed_out(rng):
    log, policy = segment_log(rng), thompson()
    policy.tell(log[["item"]].to_numpy(), log[["reward"]].to_numpy())
    assert "'mine' seems to have learned" in repr(evaluate({"mine": policy}, log))
    assert not evaluate(policy, segment_log(rng)).in_sample


def test_a_users_feedback_plays_no_part(rng):
    class PositionBased(bb.Feedback):
        def observe(self, action, clicks):
            return clicks * ATTENTION

    log = slate_log(rng)
    assert_same(evaluate(fixed(2, None, PositionBased()), log), evaluate(fixed(2), log))


def test_a_contextual_policy_gets_text_columns_by_name(rng):
    policy = bb.Policy(bb.ContextualLinear(4, 2), bb.Greedy(), bb.TopK(1))
    early, log = (segment_log(rng, 300).assign(age=rng.random(300)) for _ in range(2))
    columns = ["segment", "age"]
    policy.tell(early[["item"]].to_numpy(), early[["reward"]].to_numpy(), context=early[columns])
    weights = (policy.ask(context=log[columns])[:, 0].numpy() == log.item) / log.propensity
    result = evaluate(policy, log, context=columns[::-1])
    assert_close(result.importance_weighted.value, np.average(log.reward, weights=weights))


def test_several_policies(rng):
    log, policies = segment_log(rng), {"fixed": fixed(), "random": thompson()}
    results = evaluate(policies, log)
    for name, policy in policies.items():
        assert_same(results[name], evaluate(policy, log))
    assert results.summary().loc["random", "high"] == results["random"].interval[1]
    assert "effective_sample_size" in repr(results)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.drop(columns="propensity"), "no column for the propensity"),
        (lambda log: log.assign(propensity=100 * log.propensity), "percent"),
        (lambda log: log.assign(propensity=log.propensity * (log.index != 7)), "row 7 .* 0: "),
        (lambda log: log.assign(propensity=np.log(log.propensity)), "above 0 and at most 1"),
        (lambda log: log.assign(propensity=log.propensity[:9]), "row 9 .* no propensity"),
        (lambda log: log.assign(propensity="25%"), "propensities must"),
        (lambda log: log.assign(propensity=0.25), "item 1 at its position number 1 .* as often"),
        (lambda log: log.assign(round=log["round"] // 10), "repeats the item"),
        (lambda log: log.assign(position=1), "repeats the position"),
        (lambda log: log.assign(item=log.item + 1), "item 4 is not among"),
        (lambda log: log.assign(reward=np.inf), "finite"),
        (lambda log: log.assign(context=log.index), "row 1 .* another context"),
        (lambda log: log[:0], "no rows"),
        (lambda log: log.to_numpy(), "DataFrame"),
        (lambda log: [(1, 0.5, 1)], "a record must be"),
        (lambda log: [thompson().decide()], "lacks its outcome"),
        (lambda log: [(thompson(2).decide(), 1.0)], "total does not tell"),
        (lambda log: [(thompson(2).decide(), [1.0, None])], "row 0 .* no reward"),
    ],
)
def test_a_log_that_does_not_fit_is_refused(rng, change, message):
    with pytest.raises(ValueError, match=message):
        evaluate(fixed(2), change(slate_log(rng)))


@pytest.mark.parametrize(
    ("policy", "settings", "message"),
    [
        (lambda: fixed(2, None, bb.Cascade()), {}, "depends on the items above"),
        (
            lambda: bb.Policy(bb.BayesianLinear(np.eye(4)), bb.Greedy(), bb.TopK(2), bb.Total()),
            {},
            "each round's sum",
        ),
        (lambda: bb.algorithms.lin_ts(4, v=1.0), {}, "amounts"),
        (dict, {}, "empty"),
        (fixed, {"level": 95}, "level"),
        (fixed, {"context": ["age"]}, "no columns named 'age'"),
        (fixed, {"context": np.ones((3, 2))}, "3 rows, but the log has 600"),
        (fixed, {"reward_range": (0, 0.5)}, "reward_range"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(rng, policy, settings, message):
    with pytest.raises(ValueError, match=message):
        evaluate(policy(), segment_log(rng), **settings)


def test_the_open_bandit_dataset(data):
    path = data / "obd" / "random" / "men" / "men.csv"
    uniform = bb.Policy(bb.BetaBernoulli(34), bb.Thompson(), bb.TopK(3))
    result = bb.evaluate(uniform, path, context=["user_feature_0", "user_feature_1"])
    assert result.effective_sample_size > 9000 and result.uncovered == 0
    assert result.estimate == pytest.approx(3 * 0.0046, rel=0.05) and holds(result, 3 * 0.0046)
