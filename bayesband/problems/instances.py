"""Ready problems: those of the papers' experiments and lower bounds, and two common settings."""

from __future__ import annotations

import math

import numpy as np

from bayesband.backend.arrays import CPU, check_size
from bayesband.feedback import Total
from bayesband.graph import Graph
from bayesband.oracles.enumerated import Enumerated
from bayesband.oracles.fractional import UnitBall
from bayesband.oracles.partition import PartitionMatroid
from bayesband.oracles.paths.best_path import LongestPath
from bayesband.oracles.top_k import TopK
from bayesband.problems.fixed_means import Bernoulli, Gaussian
from bayesband.problems.ranking import Ranking
from bayesband.validation.alignment import beside, with_shared_axis
from bayesband.validation.arrays import ArrayLike, as_count, as_finite, as_scalar


def grid_graph(m: int) -> Graph:
    """A directed grid of (m + 1)^2 nodes, labelled (row, column), whose edges point down or right.

    Args:
        m: The number of edges along each side.
    """
    check_size((as_count(m, "m") + 1, m + 1, 64), CPU)
    down = [((i, j), (i + 1, j)) for i in range(m) for j in range(m + 1)]
    return Graph(down + [((i, j), (i, j + 1)) for i in range(m + 1) for j in range(m)])


def grid(m: int, gap: float) -> Bernoulli:
    """The longest path across a grid of Bernoulli edges (Kveton, Wen, Ashkan and Szepesvári 2015).

    Args:
        m: The number of edges along each side.
        gap: Edges on the left column and the bottom row have the mean 0.5 + gap / 2, and the rest
            0.5 - gap / 2.
    """
    graph, gap = grid_graph(m), as_scalar(gap, "gap", 0, 1)
    rows, columns = np.array(graph.nodes)[graph.heads].T
    good = np.where(np.arange(graph.num_edges) < graph.num_edges // 2, columns == 0, rows == m)
    return Bernoulli(0.5 + gap * (good - 0.5), LongestPath(graph, (0, 0), (m, m)))


def star(nodes: int) -> Graph:
    """A star graph: node 0 joined to every other, with an edge each way (Wen et al. 2017).

    Args:
        nodes: The number of nodes, node 0 included; at least 2.
    """
    return _chains(nodes, as_count(nodes, "nodes", least=2) - 1)


def ray(nodes: int) -> Graph:
    """A ray graph: ceil(sqrt(nodes - 1)) nearly equal chains that leave node 0 (Wen et al. 2017).

    Each link has an edge each way.

    Args:
        nodes: The number of nodes, node 0 included; at least 2.
    """
    return _chains(nodes, math.ceil(math.sqrt(as_count(nodes, "nodes", least=2) - 1)))


def _chains(nodes: int, count: int) -> Graph:
    check_size((nodes, 4), CPU)
    ends = np.arange(1, nodes)
    return Graph(np.stack([(ends - count).clip(0), ends], 1), directed=False).to_directed()


def linear_grid(m: int, dimensions: int, *, runs: int = 1, seed: int = 0) -> Gaussian:
    """The longest path across a grid whose means are linear (Wen, Kveton and Ashkan 2015).

    Each run has its own N(0, 1) features and N(0, 10^2) coefficients. The noise is N(0, 1).

    Args:
        m: The number of edges along each side.
        dimensions: The number of features of each edge.
        runs: How many sets of features and coefficients to draw.
        seed: The random seed for them.
    """
    graph, rng = grid_graph(m), np.random.default_rng(as_count(seed, "seed", least=0))
    shape = as_count(runs, "runs"), graph.num_edges, as_count(dimensions, "dimensions")
    check_size(shape, CPU)
    features = rng.standard_normal(shape)
    means = (features @ rng.normal(0, 10, (runs, dimensions, 1)))[:, :, 0]
    return Gaussian(means, LongestPath(graph, (0, 0), (m, m)), 1.0, features=features)


def linear(theta: ArrayLike, actions: ArrayLike | None = None, noise_std: float = 1.0) -> Gaussian:
    """A stochastic linear bandit: an action a earns a . theta plus noise, and only that is seen.

    Args:
        theta: The true coefficients, [d] or [runs, d].
        actions: [L, d], a row for each action. By default the actions are the whole unit ball.
        noise_std: The standard deviation of the Gaussian noise.
    """
    _, (actions, theta) = with_shared_axis(actions=actions, theta=theta)
    theta, noise_std = np.atleast_1d(as_finite(theta, "theta")), as_scalar(noise_std, "noise_std")
    size = theta.shape[-1]
    if actions is None:
        # Independent noise on each coordinate adds up to noise_std along any unit vector.
        return Gaussian(theta, UnitBall(size), noise_std, features=np.eye(size), feedback=Total())
    actions = as_finite(actions, "actions")
    if actions.ndim != 2 or actions.shape[1] != size:
        raise ValueError(f"actions must be [L, {size}] like theta, but has shape {actions.shape}")
    return Gaussian(theta @ actions.T, TopK(1), noise_std, features=actions, feedback=Total())


def pricing(prices: ArrayLike, demand: ArrayLike) -> Bernoulli:
    """Dynamic pricing: choose one of P prices for each product, and see whether each sold.

    Arm = product * P + price, and regret is in revenue.

    Args:
        prices: [P] for all products, or [products, P].
        demand: The probability of a sale at each price, [P] or [products, P].
    """
    _, (demand, prices) = with_shared_axis(demand=demand, prices=prices)
    prices = beside(prices, demand, "prices") if np.ndim(prices) == 2 else prices
    demand = np.atleast_2d(as_finite(demand, "demand", 0, 1))
    prices = as_finite(prices, "prices", low=0)
    if demand.ndim != 2 or prices.shape not in (demand.shape, demand.shape[1:]):
        raise ValueError(f"prices has shape {prices.shape}, but demand has shape {demand.shape}")
    products = np.repeat(np.arange(len(demand)), demand.shape[1])
    oracle = TopK(1) if len(demand) == 1 else PartitionMatroid(products, 1)
    return Bernoulli(demand.ravel(), oracle, weights=np.broadcast_to(prices, demand.shape).ravel())


def two_level_ranking(
    num_items: int, k: int, gap: float, attraction: float = 0.2, stop: ArrayLike | None = None
) -> Ranking:
    """The lower-bound instance for cascading bandits (Kveton, Szepesvári, Wen and Ashkan 2015).

    Args:
        num_items: L, the number of items.
        k: The length of a list, and the number of better items, which come first.
        gap: How much less attractive the others are.
        attraction: The better items' probability of a click.
        stop: The probability of stopping after a click, [k] or one number; by default 1.
    """
    is_worse = np.arange(as_count(num_items, "num_items")) >= as_count(k, "k")
    return Ranking(as_scalar(attraction, "attraction") - as_scalar(gap, "gap") * is_worse, k, stop)


def disjoint_actions(means: ArrayLike, k: int, *, correlated: bool = False) -> Bernoulli:
    """A semi-bandit whose actions share no arm: action i holds the arms i * k to i * k + k - 1.

    Args:
        means: [actions], the Bernoulli mean of all the arms of each action.
        k: The number of arms in an action.
        correlated: Whether the arms of an action always have the same outcome.
    """
    means, k = np.ravel(as_finite(means, "means", 0, 1)), as_count(k, "k")
    check_size((len(means), k), CPU)
    actions = np.arange(len(means) * k).reshape(-1, k)
    groups = actions.ravel() // k if correlated else None
    return Bernoulli(means.repeat(k), Enumerated(actions), groups=groups)


def disjoint_paths(num_arms: int, k: int, gap: float) -> Bernoulli:
    """The lower-bound instance for semi-bandits (Kveton, Wen, Ashkan and Szepesvári 2015).

    There are num_arms / k paths, and all the edges of a path have the same outcome.

    Args:
        num_arms: L, the number of edges; a multiple of k.
        k: The number of edges in a path.
        gap: How much more the first path is worth than each other. Its edges have the mean 0.5.
    """
    is_worse = np.arange(_groups(num_arms, k)) > 0
    return disjoint_actions(0.5 - as_scalar(gap, "gap") / k * is_worse, k, correlated=True)


def one_per_group(num_arms: int, k: int, gap: float) -> Bernoulli:
    """The lower-bound instance for matroid bandits: take one arm from each of k equal groups.

    Args:
        num_arms: L, the number of arms; a multiple of k.
        k: The number of groups.
        gap: Each group's first arm has the Bernoulli mean 0.5, and the rest 0.5 - gap.
    """
    size, arms = _groups(num_arms, k), np.arange(num_arms)
    means = 0.5 - as_scalar(gap, "gap") * (arms % size > 0)
    return Bernoulli(means, PartitionMatroid(arms // size, 1))


def _groups(num_arms: int, k: int) -> int:
    check_size((as_count(num_arms, "num_arms"),), CPU)
    if num_arms % as_count(k, "k"):
        raise ValueError(f"k={k} must divide num_arms={num_arms}")
    return num_arms // k
